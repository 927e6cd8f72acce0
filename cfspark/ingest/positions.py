"""The position of a row in its file, which a rejected row shows in place of the row's text.

A task knows only its own block of a file. It counts lines from the block's byte offset, so the
first block gives plain line numbers.
"""

from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

FILE = "_file"
# A row's number from 1, among the lines that start after the first OFFSET bytes of its file.
LINE, OFFSET = "_line", "_offset"
# The number of fields in a row that has more or fewer than expected, and otherwise null.
FIELD_COUNT = "_field_count"
# The formatted position, which replaces those three columns in a DataFrame.
ROW = "_row"
# OFFSET in Spark SQL. A block after the first skips the line that starts at its first byte.
OFFSET_SQL = f"input_file_block_start() + bigint(input_file_block_start() > 0) {OFFSET}"
_FIELD_COUNT_SUFFIX = ")"


def number_lines(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    """Add LINE, which restarts wherever FILE or OFFSET changes."""
    last_block, last_line = None, 0
    for batch in filter(len, batches):
        keys = batch.select([name for name in (FILE, OFFSET) if name in batch.column_names])
        first_block, next_block = ([key[index] for key in keys.columns] for index in (0, -1))
        start = last_line + 1 if first_block == last_block else 1
        lines = np.arange(start, start + len(batch))
        if first_block != next_block:
            changes = [np.asarray(pc.not_equal(key[1:], key[:-1])) for key in keys.columns]
            for index in np.flatnonzero(np.logical_or.reduce(changes)) + 1:
                lines[index:] -= lines[index] - 1
        last_block, last_line = next_block, int(lines[-1])
        yield batch.append_column(LINE, pa.array(lines))


def format_positions(table: pa.Table, unit: str = "line") -> pa.Table:
    """Replace LINE, OFFSET and FIELD_COUNT with ROW: "line 7 after byte 4096 (field count 5)"."""
    names = [name for name in (LINE, OFFSET, FIELD_COUNT) if name in table.column_names]
    if LINE not in names:
        return table
    parts = [_format_numbers(f"{unit} ", table[LINE])]
    if OFFSET in names:
        offsets = pc.if_else(pc.equal(table[OFFSET], 0), None, table[OFFSET])
        parts.append(_format_numbers(" after byte ", offsets))
    if FIELD_COUNT in names:
        parts.append(_format_numbers(" (field count ", table[FIELD_COUNT], _FIELD_COUNT_SUFFIX))
    positions = pc.binary_join_element_wise(*parts, "", null_handling="replace")
    return table.drop_columns(names).append_column(ROW, positions)


def find_misaligned_rows(table: pa.Table) -> np.ndarray:
    """A mask of the rows with an irregular field count, whose values may be in other columns."""
    if FIELD_COUNT in table.column_names:
        return np.asarray(table[FIELD_COUNT].is_valid())
    if ROW in table.column_names:
        return np.asarray(pc.ends_with(table[ROW], _FIELD_COUNT_SUFFIX).fill_null(False))
    return np.zeros(len(table), bool)


def _format_numbers(prefix: str, numbers: pa.ChunkedArray, suffix: str = "") -> pa.ChunkedArray:
    return pc.binary_join_element_wise(prefix, numbers.cast(pa.string()), suffix, "")
