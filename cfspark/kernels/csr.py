"""One block of a sparse matrix, in compressed sparse row (CSR) format."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from cfspark.kernels.jit import compile_kernel


@dataclass(frozen=True)
class CsrBlock:
    """Row r holds the entries from `indptr[r]` to `indptr[r + 1]`. Their order is preserved.

    `data` holds named arrays with one element per entry. "value" holds the matrix's values; if it
    is absent, every entry is 1. A ranked list is a row in descending order of score.
    """

    indptr: np.ndarray
    indices: np.ndarray
    data: dict[str, np.ndarray] = field(default_factory=dict)

    @staticmethod
    def from_lengths(lengths: np.ndarray, columns: np.ndarray, **data: np.ndarray) -> CsrBlock:
        indptr = np.zeros(len(lengths) + 1, np.int64)
        np.cumsum(lengths, out=indptr[1:])
        return CsrBlock(indptr, columns.astype(np.int32, copy=False), data)

    @staticmethod
    def from_entries(
        row_count: int, rows: np.ndarray, columns: np.ndarray, **data: np.ndarray
    ) -> CsrBlock:
        """Build a block from coordinates. The entries of a row keep their input order."""
        indptr, order = group_by_key(rows, row_count)
        columns = columns.astype(np.int32, copy=False)
        return CsrBlock(indptr, columns[order], {name: data[name][order] for name in data})

    @staticmethod
    def create_empty(row_count: int) -> CsrBlock:
        indptr = np.zeros(row_count + 1, np.int64)
        return CsrBlock(indptr, np.empty(0, np.int32), {"value": np.empty(0)})

    @staticmethod
    def stack_rows(blocks: Sequence[CsrBlock]) -> CsrBlock:
        """Concatenate `blocks` vertically. Each must have the `data` keys of the first."""
        if len(blocks) == 1:
            return blocks[0]
        data = {
            name: np.concatenate([block.data[name] for block in blocks]) for name in blocks[0].data
        }
        return CsrBlock.from_lengths(
            np.concatenate([block.lengths for block in blocks]),
            np.concatenate([block.indices for block in blocks]),
            **data,
        )

    @staticmethod
    def stack_columns(blocks: Sequence[CsrBlock]) -> CsrBlock:
        """Concatenate row r of all `blocks` into row r. Column indices are not offset."""
        stacked = CsrBlock.stack_rows(blocks)
        joined = stacked.take_rows(np.arange(len(stacked)).reshape(len(blocks), -1).T.ravel())
        return CsrBlock(joined.indptr[:: len(blocks)].copy(), joined.indices, joined.data)

    def __len__(self) -> int:
        return len(self.indptr) - 1

    @property
    def lengths(self) -> np.ndarray:
        """The entry count of each row."""
        return np.diff(self.indptr)

    @property
    def row_indices(self) -> np.ndarray:
        """The row index of each entry."""
        return self.repeat_per_entry(np.arange(len(self), dtype=np.int32))

    @property
    def ranks(self) -> np.ndarray:
        """The zero-based position of each entry within its row."""
        row_starts = self.repeat_per_entry(self.indptr[:-1])
        return (np.arange(len(self.indices)) - row_starts).astype(np.int32)

    @property
    def values(self) -> np.ndarray:
        return self.data["value"] if "value" in self.data else np.ones(len(self.indices))

    def repeat_per_entry(self, row_values: np.ndarray) -> np.ndarray:
        """Expand an array with one element per row to one element per entry."""
        return np.repeat(row_values, self.lengths)

    def sum_rows(self, entry_values: np.ndarray) -> np.ndarray:
        """Sum `entry_values` within each row, sequentially, so that rounding is reproducible."""
        return _sum_rows(self.indptr, entry_values.astype(np.float64, copy=False))

    def with_data(self, **data: np.ndarray) -> CsrBlock:
        """Return the same sparsity pattern with all data arrays replaced by `data`."""
        return CsrBlock(self.indptr, self.indices, data)

    def filter_entries(self, mask: np.ndarray) -> CsrBlock:
        if mask.all():
            return self
        positions = np.flatnonzero(mask)
        return self.select_entries(np.searchsorted(positions, self.indptr), positions)

    def take_rows(self, rows: np.ndarray) -> CsrBlock:
        indptr, positions = _find_row_entries(self.indptr, rows.astype(np.int64, copy=False))
        return self.select_entries(indptr, positions)

    def select_entries(self, indptr: np.ndarray, positions: np.ndarray) -> CsrBlock:
        """Return the entries at `positions`, divided into rows by `indptr`."""
        data = {name: array[positions] for name, array in self.data.items()}
        return CsrBlock(indptr, self.indices[positions], data)

    def pad_rows(self, row_count: int) -> CsrBlock:
        """Append empty rows until there are `row_count`."""
        indptr = np.pad(self.indptr, (0, row_count - len(self)), "edge")
        return CsrBlock(indptr, self.indices, self.data)

    def truncate_rows(self, max_length: int) -> CsrBlock:
        """Keep the first `max_length` entries of each row."""
        if self.lengths.max(initial=0) <= max_length:
            return self
        return self.filter_entries(self.ranks < max_length)

    def find_entries(self, queries: CsrBlock) -> np.ndarray:
        """Return the position of the first entry with each query's row and column, or -1."""
        column_count = int(max(self.indices.max(initial=0), queries.indices.max(initial=0))) + 1
        return _find_entries(
            self.indptr, self.indices, queries.indptr, queries.indices, column_count
        )

    def lookup_values(self, queries: CsrBlock) -> np.ndarray:
        """Return the value at each entry of `queries`, or NaN where this block has none."""
        return np.append(self.values, np.nan)[self.find_entries(queries)]


def group_by_key(keys: np.ndarray, key_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Stably sort `keys` in [0, `key_count`). Return the group offsets and the permutation."""
    return _counting_sort(keys.astype(np.int32, copy=False), int(key_count))


@compile_kernel
def _counting_sort(keys: np.ndarray, key_count: int) -> tuple[np.ndarray, np.ndarray]:
    offsets = np.zeros(key_count + 2, np.int64)
    for key in keys:
        offsets[key + 2] += 1
    for key in range(key_count):
        offsets[key + 2] += offsets[key + 1]
    order = np.empty(len(keys), np.int64)
    for position in range(len(keys)):
        bucket = keys[position] + 1
        order[offsets[bucket]] = position
        offsets[bucket] += 1
    return offsets[:-1], order


@compile_kernel
def _find_row_entries(indptr: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the `indptr` of the selected `rows`, and the source position of each entry."""
    new_indptr = np.zeros(len(rows) + 1, np.int64)
    for index in range(len(rows)):
        new_indptr[index + 1] = new_indptr[index] + indptr[rows[index] + 1] - indptr[rows[index]]
    positions = np.empty(new_indptr[-1], np.int64)
    for index in range(len(rows)):
        offset = indptr[rows[index]] - new_indptr[index]
        for entry in range(new_indptr[index], new_indptr[index + 1]):
            positions[entry] = entry + offset
    return new_indptr, positions


@compile_kernel
def _sum_rows(indptr: np.ndarray, values: np.ndarray) -> np.ndarray:
    sums = np.zeros(len(indptr) - 1)
    for row in range(len(sums)):
        total = 0.0
        for entry in range(indptr[row], indptr[row + 1]):
            total += values[entry]
        sums[row] = total
    return sums


@compile_kernel
def _find_entries(
    indptr: np.ndarray,
    indices: np.ndarray,
    query_indptr: np.ndarray,
    query_indices: np.ndarray,
    column_count: int,
) -> np.ndarray:
    # Never reset: a position before `indptr[row]` is stale, and means that the column is absent.
    position_by_column = np.full(column_count, -1, np.int64)
    positions = np.empty(len(query_indices), np.int64)
    for row in range(len(indptr) - 1):
        for entry in range(indptr[row + 1] - 1, indptr[row] - 1, -1):
            position_by_column[indices[entry]] = entry
        for query in range(query_indptr[row], query_indptr[row + 1]):
            position = position_by_column[query_indices[query]]
            positions[query] = position if position >= indptr[row] else -1
    return positions
