"""Detects the separator, title lines and header of a delimited text file from its first lines."""

import codecs
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from cfspark.common.errors import InputError
from cfspark.ingest.column_mapping import ID_ROLES, ROLES
from cfspark.ingest.column_names import match_column_names, normalize_column_name
from cfspark.ingest.discovery import MAX_LINE_LENGTH
from cfspark.ingest.plausibility import Sample, holds_times
from cfspark.ingest.records import BACKSLASH, Syntax
from cfspark.ingest.source_settings import EventSource, Source

_SEPARATORS = ("::", "\t", ";", ",", "|", " ")
_SAMPLE_LINES = 100
_QUOTED_FIELD = re.compile(r'(?<![^\s,;|:])"(?:[^"]|"")*+"(?![^\s,;|:])')
_NUMBER_OR_DATE = re.compile(
    r"[-+]?[\d.,]*\d([eE][-+]?\d+)?|\d{1,4}[-/.]\w{1,3}[-/.]\d{2,4}\b.*|\d{4}-.*Z"
)
_TIMESTAMP = re.compile(r"\d{9,19}(\.\d+)?|\d{1,4}[-/.]\w{1,3}[-/.]\d{2,4}([ T].*)?")
_HAS_DIGIT = re.compile(r".*\d.*")


@dataclass(frozen=True)
class CsvDialect:
    syntax: Syntax
    columns: tuple[str, ...]
    """The names in the header, or c1, c2 and so on."""
    has_header: bool
    trailing_separators: int = 0
    """The number of separators at the end of a typical row."""
    third_is_time: bool = False
    skipped_lines: tuple[str, ...] = field(default=(), compare=False)
    """The title lines and the header."""
    first_rows: Sequence[Sequence[str]] = field(default=(), compare=False, repr=False)

    @property
    def field_count(self) -> int:
        """That of a typical row."""
        return len(self.columns) + self.trailing_separators

    def read_sample(self, columns: Sequence[str]) -> Sample:
        indexes = {name: self.columns.index(name) for name in columns if name in self.columns}
        return {name: [row[index] for row in self.first_rows] for name, index in indexes.items()}


def build_encoding_error(name: str, encoding: str, key: str, position: str = "") -> InputError:
    location = f" ({position})" if position else ""
    return InputError(
        f"{name} has bytes that are not valid {encoding.upper()}{location}. Convert it to UTF-8, "
        f"or name the encoding that it was saved in with --set {key}.encoding=NAME: such as "
        "latin-1 or cp1252 for Western European text, gbk for Chinese, or utf-16."
    )


def decode_head(name: str, head: bytes, is_complete: bool, encoding: str, key: str) -> str:
    """The complete lines in `head`, the first bytes of a file or, if `is_complete`, all of them."""
    try:
        text = codecs.getincrementaldecoder(encoding)().decode(head, is_complete)
    except UnicodeError:
        raise build_encoding_error(name, encoding, key) from None
    if "\0" in text[:200]:
        raise build_encoding_error(name, encoding, key)
    end = len(text) if is_complete else max(text.rfind("\n"), text.rfind("\r"))
    if end < 0:
        raise InputError(
            f"The first line of {name} exceeds the limit of {MAX_LINE_LENGTH:,} bytes."
        )
    return text[:end].removeprefix("\ufeff")


def detect_dialect(
    text: str, source: Source, configured_names: Sequence[str] = ()
) -> CsvDialect | None:
    """The dialect of a file that begins with `text`, or None if it is blank.

    A row that contains all of `configured_names`, the column names in the settings, is the header.
    """
    sample = re.split(r"\r\n|\r|\n", text.strip("\r\n"), maxsplit=_SAMPLE_LINES)[:_SAMPLE_LINES]
    text = "\n".join(sample)
    if not text.strip():
        return None
    syntax = Syntax(source.separator or _detect_separator(text), source.escape)
    if not syntax.escape and BACKSLASH in map(syntax.infer_escape, sample):
        syntax = replace(syntax, escape=BACKSLASH)
    typical_width = _get_modal_width([len(row) for row in syntax.split_rows(sample)])
    lines = list(syntax.split_records(text, typical_width))
    rows = syntax.split_rows(lines)
    if not any(map(any, rows)):
        return None
    header_index = _find_header_index(rows, source.header, configured_names)
    if header_index is None:
        data_start = next((index for index, row in enumerate(rows) if not _is_title(row)), 0)
    else:
        data_start = header_index + 1
    data_rows = [row for row in rows[data_start:] if any(row)]
    modal_width = _get_modal_width([len(row) for row in data_rows])
    if header_index is None:
        widths = (len(_trim_row(row)) for row in data_rows if len(row) == modal_width)
        header = [""] * max(widths, default=1)
    else:
        header = _trim_row(rows[header_index])
    return CsvDialect(
        syntax,
        _deduplicate_names(header),
        has_header=header_index is not None,
        trailing_separators=max(modal_width - len(header), 0),
        third_is_time=header_index is None
        and len(header) == 3
        and _holds_times(
            data_rows, source.time_format if isinstance(source, EventSource) else "auto"
        ),
        skipped_lines=tuple(lines[index] for index in range(data_start) if any(rows[index])),
        first_rows=[row for row in data_rows if len(row) == max(modal_width, len(header))],
    )


def _detect_separator(text: str) -> str:
    """The separator that yields a recognized header, or else the most rows of equal width."""
    if "\x01" in text.partition("\n")[0]:
        return "\x01"
    text = _QUOTED_FIELD.sub(lambda match: normalize_column_name(match[0]), text)
    lines = [line for line in text.split("\n") if line.strip()]
    scores, widths = {}, {}
    for separator in (separator for separator in _SEPARATORS if separator in text):
        rows = Syntax(separator).split_rows(lines)
        widths[separator] = _get_modal_width([len(row) for row in rows if len(row) > 1])
        modal_rows = [row for row in rows if len(row) == widths[separator]]
        scores[separator] = len(modal_rows) / max(len(rows), 1)
        if any(map(_has_id_names, (modal_rows if separator == " " else rows)[:20])):
            return separator
    # Ids and titles contain spaces far more often than any other separator.
    max_score = max((score for separator, score in scores.items() if separator != " "), default=0)
    if max_score < 0.5 and scores.get(" ", 0) > max_score:
        return " "
    candidates = [separator for separator, score in scores.items() if score >= 0.8 * max_score > 0]
    if candidates[:2] == [",", "|"] and widths["|"] > widths[","] and scores["|"] >= scores[","]:
        return "|"
    return candidates[0] if candidates else ","


def _find_header_index(
    rows: list[list[str]], has_header: bool | None, configured_names: Sequence[str]
) -> int | None:
    if has_header is False:
        return None
    width = _get_modal_width([len(_trim_row(row)) for row in rows if any(row)])
    expected = {normalize_column_name(name) for name in configured_names}
    candidates = [index for index, row in enumerate(rows) if 2 * sum(map(bool, row)) > width]
    for index in candidates[:20]:
        row = rows[index]
        has_expected_names = expected and expected <= set(map(normalize_column_name, row))
        is_comment = row[0].startswith("#") and len(row) != width
        if (_has_id_names(row) or has_expected_names) and not is_comment:
            return index
    for index in candidates:
        if len(rows[index]) >= width and not rows[index][0].startswith("#"):
            data_rows = [row for row in rows[index + 1 :] if any(row)]
            return index if has_header or _is_likely_header(rows[index], data_rows) else None
    return None


def _is_likely_header(row: list[str], data_rows: list[list[str]]) -> bool:
    """Whether `row` is a header, although it does not name both a user and an item column."""
    has_repeated_value = any(
        value and [value] == other[index : index + 1]
        for other in data_rows
        for index, value in enumerate(row)
    )
    if any(map(_NUMBER_OR_DATE.fullmatch, row)) or (has_repeated_value and row not in data_rows):
        return False
    matched_roles = {
        role for role in (*ROLES["log"], "title", "category") if match_column_names(role, row)
    }
    if matched_roles & set(ID_ROLES) or len(matched_roles) > 1:
        return True
    if "id" in map(normalize_column_name, row) or any(
        value and _matches_most_values(_NUMBER_OR_DATE, data_rows, index)
        for index, value in enumerate(row)
    ):
        return True
    has_digit_column = len(data_rows) > 2 and any(
        _matches_most_values(_HAS_DIGIT, data_rows, index) for index in range(len(row))
    )
    return has_digit_column and all(row) and not any(map(_HAS_DIGIT.match, row))


def _holds_times(rows: list[list[str]], time_format: str) -> bool:
    """Whether the third column is the time. Its format may be set because it is not obvious."""
    values = [row[2] for row in rows if len(row) > 2]
    return time_format != "auto" or _matches_most_values(_TIMESTAMP, rows, 2) or holds_times(values)


def _has_id_names(row: list[str]) -> bool:
    return all(match_column_names(role, row) for role in ID_ROLES)


def _is_title(row: list[str]) -> bool:
    width = len(_trim_row(row))
    return not width or (width == 1 and " " in row[0]) or row[0].startswith(("# ", "sep="))


def _matches_most_values(pattern: re.Pattern[str], rows: list[list[str]], column: int) -> bool:
    values = [row[column] for row in rows if len(row) > column and row[column]]
    return sum(bool(pattern.fullmatch(value)) for value in values) > 0.8 * len(values)


def _get_modal_width(widths: list[int]) -> int:
    """The most frequent of `widths`. A tie goes to the later one, since title lines come first."""
    return Counter(reversed(widths)).most_common(1)[0][0] if widths else 0


def _trim_row(row: list[str]) -> list[str]:
    """`row` without its trailing empty fields."""
    return row[: max((index + 1 for index, value in enumerate(row) if value), default=0)]


def _deduplicate_names(header: list[str]) -> tuple[str, ...]:
    """Unique, non-empty names. A duplicate only gains underscores, so that it stays ambiguous."""
    names: list[str] = []
    for position, raw_name in enumerate(header, 1):
        name = " ".join(raw_name.split()) or f"c{position}"
        while name.lower() in map(str.lower, names):
            name += "_"
        names.append(name)
    return tuple(names)
