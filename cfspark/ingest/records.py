"""Splits lines into fields with Arrow's CSV parser. This is the one definition of quoting.

A field is quoted if quotes enclose all of it, apart from spaces. Any other quote is a literal
character. A line that Arrow would split differently is first rewritten as standard CSV.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

MAX_RECORD_NEWLINES = 1000
BACKSLASH = "\\"
# The content of a quoted field, by the character that escapes a quote in it.
_QUOTED_CONTENT = {'"': '(?:[^"]|"")*', BACKSLASH: r'(?:[^"\\]|\\.)*'}
# What a separator of several bytes becomes, since Arrow takes only one.
_UNIT_SEPARATOR = "\x1f"
# Two quotes around complete rows with this many separators are unrelated, and enclose no field.
_MIN_ENCLOSED_SEPARATORS = 4


class ParsedLines(NamedTuple):
    columns: pa.Table
    """The requested fields of the lines that have the expected count."""
    other_counts: dict[int, int]
    """By line index, the field count of each other line."""


@dataclass(frozen=True)
class Syntax:
    separator: str
    """A space stands for any run of spaces and tabs."""
    escape: str | None = None
    """What precedes a quote inside a quoted field. With None, each line decides."""

    @property
    def delimiter(self) -> str:
        """The separator in standard lines."""
        return self.separator if len(self.separator.encode()) == 1 else _UNIT_SEPARATOR

    def standardize_lines(self, lines: pa.Array) -> pa.Array:
        """`lines` as CSV that Arrow splits correctly, with null where a quote is not closed."""
        standard = lines
        if self.separator != self.delimiter:
            standard = pc.replace_substring(lines, self.separator, self.delimiter)
        has_quotes = (np.frombuffer(lines.buffers()[2] or b"", np.uint8) == ord('"')).any()
        if not has_quotes and self.separator != " ":
            return standard
        is_irregular = pc.invert(pc.match_substring_regex(lines, self._regular_pattern))
        rewritten = [self.standardize_line(line) for line in lines.filter(is_irregular).to_pylist()]
        return pc.replace_with_mask(standard, is_irregular, pa.array(rewritten, pa.string()))

    def standardize_line(self, line: str) -> str | None:
        escape, fields = self.escape or self.infer_escape(line), []
        line = line.strip() if self.separator == " " else line
        for match in self._field_patterns[escape].finditer(line):
            if match["unclosed"] is not None:
                return None
            if (content := match["quoted"]) is None:
                content = match["unquoted"].replace('"', '""')
            elif escape == BACKSLASH:
                content = re.sub(r'\\(["\\])', r"\1", content).replace('"', '""')
            fields.append(f'"{content.strip()}"')
            if not match["end"]:
                break
        return self.delimiter.join(fields)

    def infer_escape(self, line: str) -> str:
        """A backslash if only that makes every quote of `line` part of a quoted field."""

        def has_only_field_quotes(escape: str) -> bool:
            matches = self._field_patterns[escape].finditer(line)
            return all(m["unclosed"] is None and '"' not in (m["unquoted"] or "") for m in matches)

        is_escaped = '\\"' in line and has_only_field_quotes(BACKSLASH)
        return BACKSLASH if is_escaped and not has_only_field_quotes('"') else '"'

    def parse_lines(self, lines: pa.Array, count: int, indexes: Sequence[int]) -> ParsedLines:
        """The fields at `indexes` of the standard `lines` that have `count` fields."""
        other_counts: dict[int, int] = {}

        def skip_row(row: csv.InvalidRow) -> str:
            other_counts[row.number - 2] = row.actual_columns
            return "skip"

        # Behind a header, Arrow cannot take the start of the first line for a byte-order mark.
        names = [str(index) for index in range(count)]
        data = join_lines(pa.concat_arrays([pa.array([self.delimiter.join(names)]), lines]))
        types = {names[index]: pa.string() for index in indexes}
        columns = csv.read_csv(
            pa.BufferReader(data),
            csv.ReadOptions(use_threads=False, block_size=data.size + 1),
            csv.ParseOptions(
                delimiter=self.delimiter,
                newlines_in_values=True,
                ignore_empty_lines=False,
                invalid_row_handler=skip_row,
            ),
            csv.ConvertOptions(check_utf8=False, column_types=types, include_columns=list(types)),
        )
        return ParsedLines(columns, other_counts)

    def split_rows(self, lines: Sequence[str]) -> list[list[str]]:
        """The trimmed fields of a few lines of any width. An unclosed line has none."""
        standard = {
            index: standard_line
            for index, line in enumerate(lines)
            if (standard_line := self.standardize_line(line)) is not None
        }
        rows: list[list[str]] = [[] for _ in lines]
        count = 1
        while standard:
            indexes = list(standard)
            parsed = self.parse_lines(pa.array(standard.values(), pa.string()), count, range(count))
            others = {indexes[index]: other for index, other in parsed.other_counts.items()}
            parsed_indexes = [index for index in indexes if index not in others]
            for index, row in zip(parsed_indexes, parsed.columns.to_pylist(), strict=True):
                rows[index] = list(row.values())
            standard = {index: standard[index] for index in others}
            count = min(others.values(), default=0)
        return rows

    def find_record_end(self, lines: Sequence[str], width: int | None = None) -> int | None:
        """How many of `lines` the record has whose first line leaves a quote open.

        That is 1 if the quote is a stray one, and None if `lines` end before that is known.
        `width` is the field count of a complete row.
        """
        record, end = lines[0], None
        for count, line in enumerate(lines[1 : MAX_RECORD_NEWLINES + 1], 2):
            record += "\n" + line
            if '"' in line and not self._continuation_pattern.match(line):
                return 1
            if '"' in line and self.standardize_line(record) is not None:
                end = count
                break
        if end is None and len(lines) > MAX_RECORD_NEWLINES:
            return 1
        enclosed = lines[1:end]
        if end is None:
            could_be_rows = bool(enclosed)
        else:
            separator_count = len(enclosed) * ((width or 1) - 1)
            could_be_rows = len(enclosed) > 1 and separator_count >= _MIN_ENCLOSED_SEPARATORS
        if could_be_rows and all(len(row) == width for row in self.split_rows(enclosed)):
            return 1
        return end

    def split_records(self, text: str, width: int | None = None) -> Iterator[str]:
        """The lines of `text`, joined where a quoted field contains newlines."""
        lines, start = re.split(r"\r\n|\r|\n", text.removeprefix("\ufeff")), 0
        while start < len(lines):
            count = 1
            if '"' in lines[start] and self.standardize_line(lines[start]) is None:
                following = lines[start : start + MAX_RECORD_NEWLINES + 1]
                count = self.find_record_end(following, width) or 1
            yield "\n".join(lines[start : start + count])
            start += count

    @property
    def _separator_pattern(self) -> str:
        return r"[ \t]+" if self.separator == " " else re.escape(self.separator)

    @cached_property
    def _field_patterns(self) -> dict[str, re.Pattern[str]]:
        padding = "" if self.separator == " " else " *+"
        return {
            escape: re.compile(
                rf'(?:{padding}"(?P<quoted>{content}+)"{padding}'
                rf'|{padding}"(?P<unclosed>{content}+)\\?\Z'
                rf"|(?P<unquoted>.*?))(?P<end>{self._separator_pattern}|\Z)",
                re.DOTALL,
            )
            for escape, content in _QUOTED_CONTENT.items()
        }

    @cached_property
    def _continuation_pattern(self) -> re.Pattern[str]:
        """A line that continues a quoted field, and closes it properly if at all."""
        escapes = [self.escape] if self.escape else list(_QUOTED_CONTENT)
        content = "|".join(f"{_QUOTED_CONTENT[escape]}+" for escape in escapes)
        return re.compile(rf'(?:{content})(?:\Z|" *(?:{self._separator_pattern}|\Z))')

    @property
    def _regular_pattern(self) -> str:
        """For Arrow's regular expressions: the lines that need no rewriting."""
        if self.separator != self.delimiter:
            return '^[^"]*$'
        separator = f"\\x{ord(self.separator):02x}"
        quoted = r'"(?:[^"\\]|"")*"'
        unquoted = r'[^" \t]+' if self.separator == " " else f'[^"{separator}]*'
        return f"^(?:{quoted}|{unquoted})(?:{separator}(?:{quoted}|{unquoted}))*$"


def join_lines(lines: pa.Array) -> pa.Buffer:
    terminated = pc.binary_join_element_wise(lines.cast(pa.binary()), b"", b"\n")
    _, offsets, data = terminated.buffers()
    return data[: int(np.frombuffer(offsets, np.int32)[len(terminated)])]
