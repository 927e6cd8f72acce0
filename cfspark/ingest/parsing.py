"""Splits lines of delimited text into string columns, on the executors.

Each line is a row or a counted reject, so that one malformed line costs no other.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cfspark.common.errors import InputError
from cfspark.ingest.dialect import CsvDialect
from cfspark.ingest.discovery import MAX_LINE_LENGTH
from cfspark.ingest.positions import FIELD_COUNT, FILE, LINE, number_lines
from cfspark.ingest.records import MAX_RECORD_NEWLINES, join_lines
from cfspark.ingest.value_parsing import to_mask

# Input columns: the bytes of a line or of an entire file, and the index of its file group.
CONTENT, IS_WHOLE_FILE, GROUP = "_content", "_is_whole_file", "_group"
# The output column with the reason why a row is malformed, and some of its values.
REASON = "_reason"
UNCLOSED_QUOTE = "a quote is never closed"
# The line's record continues on later lines, or may do so beyond the lines that the task has.
MULTILINE_RECORD = "a quoted field has line breaks"
QUOTE_AT_END = "a quote is never closed, at the end of a file or split"
INVALID_BYTES = "invalid bytes"
_CODECS = {"gz": "gzip", "bz2": "bz2", "zst": "zstd", "lz4": "lz4"}
_MAX_BLANK_FIELDS = 1000
_CHUNK_ROWS, _CHUNK_BYTES = 1 << 18, 1 << 25


@dataclass(frozen=True)
class ParseOptions:
    """How to split the lines of one file group."""

    dialect: CsvDialect
    encoding: str
    column_indexes: Mapping[str, int]
    """The field index of each output column."""


class _DecodedLines(NamedTuple):
    lines: pa.Array | None
    """None for bytes that cannot be decoded."""
    chunk_row: int | None = None
    """The index of the chunk's row from which all `lines` come, if there is only one."""
    line_numbers: np.ndarray | None = None
    """Only for the lines of a whole file."""


def coalesce_batches(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.Table]:
    """Combine small batches, to amortize per-call costs. GROUP and IS_WHOLE_FILE stay constant."""
    pending: list[pa.RecordBatch] = []
    row_count = byte_count = 0
    for batch in batches:
        if pending and any(
            name in batch.column_names and batch[name][0] != pending[0][name][0]
            for name in (GROUP, IS_WHOLE_FILE)
        ):
            yield pa.Table.from_batches(pending)
            pending, row_count, byte_count = [], 0, 0
        pending.append(batch)
        row_count, byte_count = row_count + len(batch), byte_count + batch.get_total_buffer_size()
        if row_count >= _CHUNK_ROWS or byte_count >= _CHUNK_BYTES:
            yield pa.Table.from_batches(pending)
            pending, row_count, byte_count = [], 0, 0
    if row_count:
        yield pa.Table.from_batches(pending)


def parse_batches(
    options_by_group: Sequence[ParseOptions], batches: Iterable[pa.RecordBatch]
) -> Iterator[pa.Table]:
    """Parse the CONTENT of one partition. Each row gets LINE, and other columns pass through."""
    for chunk in coalesce_batches(number_lines(batches)):
        names = chunk.column_names
        options = options_by_group[chunk[GROUP][0].as_py() if GROUP in names else 0]
        is_whole_file = IS_WHOLE_FILE in names and chunk[IS_WHOLE_FILE][0].as_py()
        extra = chunk.select(
            [name for name in names if name not in (CONTENT, IS_WHOLE_FILE, GROUP)]
        )
        decode_chunk = _decode_files if is_whole_file else _decode_lines
        for lines, chunk_row, line_numbers in decode_chunk(chunk, options):
            if lines is None:
                table = _build_rejects(options, [INVALID_BYTES], [None])
                line_indexes = np.zeros(1, int)
            else:
                table, line_indexes = _parse_lines(lines, options, has_records=is_whole_file)
            row_indexes = line_indexes if chunk_row is None else np.full(len(table), chunk_row)
            has_all_rows = chunk_row is None and len(table) == len(chunk)
            extra_columns = extra if has_all_rows else extra.take(row_indexes)
            for name in extra.column_names:
                if name == LINE and line_numbers is not None:
                    table = table.append_column(name, pa.array(line_numbers).take(line_indexes))
                else:
                    table = table.append_column(name, extra_columns[name])
            yield table


def _decode_lines(chunk: pa.Table, options: ParseOptions) -> Iterator[_DecodedLines]:
    raw_lines = chunk[CONTENT].combine_chunks()
    if options.encoding == "utf-8":
        try:
            yield _DecodedLines(raw_lines.cast(pa.string()))
            return
        except pa.ArrowInvalid:
            pass  # Python's decoder reports the offset.
    try:
        text = join_lines(raw_lines).to_pybytes().decode(options.encoding)
        yield _DecodedLines(pa.array(text.split("\n")[:-1]))
    except UnicodeDecodeError as error:
        yield _DecodedLines(None, error.object.count(b"\n", 0, error.start))


def _decode_files(chunk: pa.Table, options: ParseOptions) -> Iterator[_DecodedLines]:
    for index, (name, content) in enumerate(zip(chunk[FILE], chunk[CONTENT], strict=True)):
        codec = _CODECS.get(name.as_py().rpartition(".")[2])
        try:
            text = pa.input_stream(content.as_buffer(), codec).read().decode(options.encoding)
        except OSError as error:
            raise InputError(f"Cannot read {name.as_py()}: {error}") from None
        except UnicodeDecodeError as error:
            valid_prefix = error.object[: error.start].decode(options.encoding, "replace")
            yield _DecodedLines(None, index, np.array([valid_prefix.count("\n") + 1]))
            continue
        dialect, next_line = options.dialect, 1
        records = list(dialect.syntax.split_records(text, dialect.field_count))
        for start in range(0, len(records), _CHUNK_ROWS):
            batch = pa.array(records[start : start + _CHUNK_ROWS], pa.string())
            line_counts = pc.count_substring(batch, "\n").to_numpy().astype(np.int64) + 1
            yield _DecodedLines(batch, index, next_line + np.cumsum(line_counts) - line_counts)
            next_line += int(line_counts.sum())


def _parse_lines(
    lines: pa.Array, options: ParseOptions, has_records: bool
) -> tuple[pa.Table, np.ndarray]:
    """The output columns, FIELD_COUNT and REASON of each data line, and its index in `lines`.

    With `has_records`, the lines of a multiline record are already joined.
    """
    dialect, width = options.dialect, len(options.dialect.columns)
    is_data = _find_data_lines(lines, dialect)
    too_long = np.flatnonzero(is_data & (pc.binary_length(lines).to_numpy() > MAX_LINE_LENGTH))
    reasons: dict[Any, str] = dict.fromkeys(
        too_long, f"the line is longer than {MAX_LINE_LENGTH:,} characters"
    )
    is_data[too_long] = False
    indexes = np.flatnonzero(is_data)
    standard = dialect.syntax.standardize_lines(lines if is_data.all() else lines.filter(is_data))
    if standard.null_count:
        is_unclosed = to_mask(standard.is_null())
        unclosed = indexes[is_unclosed]
        reasons |= dict.fromkeys(unclosed, UNCLOSED_QUOTE)
        reasons |= {} if has_records else _find_multiline_record(lines, unclosed, dialect)
        indexes, standard = indexes[~is_unclosed], standard.drop_null()

    table, other_counts = _parse_fields(standard, options, dialect.field_count)
    if dialect.trailing_separators:
        # Where the usual row ends with separators, one that has values there has too many fields.
        has_values = to_mask(pc.invert(_ends_with_blanks(standard, dialect, dialect.field_count)))
        has_values[list(other_counts)] = False
        table = table.filter(np.delete(~has_values, list(other_counts)))
        other_counts |= dict.fromkeys(np.flatnonzero(has_values), dialect.field_count)
    if not (reasons or other_counts):
        return table, indexes
    parts, part_indexes = [table], [np.delete(indexes, list(other_counts))]
    positions_by_count = defaultdict(list)
    for position, count in other_counts.items():
        positions_by_count[count].append(position)
    rejected_counts: dict[Any, int] = {}
    for count, positions in positions_by_count.items():
        other_lines, other_indexes = standard.take(positions), indexes[positions]
        is_valid = np.zeros(len(positions), bool)
        if width <= count <= width + _MAX_BLANK_FIELDS:
            is_valid = to_mask(_ends_with_blanks(other_lines, dialect, count))
            parts.append(_parse_fields(other_lines.filter(is_valid), options, count)[0])
            part_indexes.append(other_indexes[is_valid])
        reason = f"{'fewer' if count < width else 'more'} than {width} fields"
        reasons |= dict.fromkeys(other_indexes[~is_valid], reason)
        rejected_counts |= dict.fromkeys(other_indexes[~is_valid], count)
    parts.append(_build_rejects(options, [*reasons.values()], [*map(rejected_counts.get, reasons)]))
    indexes = np.concatenate([*part_indexes, np.array(list(reasons), np.int64)])
    order = np.argsort(indexes, kind="stable")
    return pa.concat_tables(parts).take(order), indexes[order]


def _find_data_lines(lines: pa.Array, dialect: CsvDialect) -> np.ndarray:
    """A mask of the lines that are not blank, a title or a header."""
    blank_characters = dialect.syntax.separator + ' \t"\x1a'
    is_data = pc.binary_length(pc.utf8_ltrim(lines, blank_characters)).to_numpy() > 0
    for byte_order_mark in ("", "\ufeff") if dialect.skipped_lines else ():
        # Concatenated files repeat their header, including its byte-order mark.
        skipped_lines = [byte_order_mark + line for line in dialect.skipped_lines]
        if len(skipped_lines) == 1:
            is_data &= to_mask(pc.not_equal(lines, skipped_lines[0]))
        else:
            is_data &= ~to_mask(pc.is_in(lines, pa.array(skipped_lines)))
    return np.asarray(is_data)


def _find_multiline_record(
    lines: pa.Array, unclosed_indexes: np.ndarray, dialect: CsvDialect
) -> dict[int, str]:
    """The reason for each unclosed line that is no stray quote. One multiline record suffices."""
    reasons = {}
    for index in unclosed_indexes:
        following = lines[index : index + MAX_RECORD_NEWLINES + 1].to_pylist()
        line_count = dialect.syntax.find_record_end(following, dialect.field_count)
        if line_count is None:
            reasons[index] = QUOTE_AT_END
        elif line_count > 1:
            return reasons | {index: MULTILINE_RECORD}
    return reasons


def _ends_with_blanks(lines: pa.Array, dialect: CsvDialect, field_count: int) -> pa.Array:
    """Whether the fields after the dialect's columns are blank, in lines of `field_count`."""
    blank_field = f'\\x{ord(dialect.syntax.delimiter):02x}(?: *|"")'
    blank_count = field_count - len(dialect.columns)
    return pc.match_substring_regex(lines, f"(?:{blank_field}){{{blank_count}}}$")


def _parse_fields(
    lines: pa.Array, options: ParseOptions, field_count: int
) -> tuple[pa.Table, dict[int, int]]:
    """The rows of the `lines` that have `field_count` fields, and the counts of the others."""
    indexes = options.column_indexes
    parsed = options.dialect.syntax.parse_lines(lines, field_count, list(indexes.values()))
    row_count = len(lines) - len(parsed.other_counts)
    unusual_count = None if field_count == options.dialect.field_count else field_count
    columns = {name: parsed.columns[str(index)] for name, index in indexes.items()}
    columns[FIELD_COUNT] = pa.repeat(pa.scalar(unusual_count, pa.int32()), row_count)
    columns[REASON] = pa.nulls(row_count, pa.string())
    return pa.table(columns), parsed.other_counts


def _build_rejects(
    options: ParseOptions, reasons: list[str], field_counts: list[int | None]
) -> pa.Table:
    columns = {name: pa.repeat("", len(reasons)) for name in options.column_indexes}
    columns[FIELD_COUNT] = pa.array(field_counts, pa.int32())
    columns[REASON] = pa.array(reasons, pa.string())
    return pa.table(columns)
