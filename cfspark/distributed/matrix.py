"""A distributed sparse matrix, partitioned by rows and by columns."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from cfspark.distributed.collectives import (
    all_gather_vector,
    all_reduce,
    partition_vector,
    repartition_rows,
    transpose_matrix,
)
from cfspark.distributed.values import Broadcast, Partitioned
from cfspark.kernels.csr import CsrBlock

ValueFunction = Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray]
"""Maps (values, their rows' elements, their columns' elements) to new values."""


@dataclass(frozen=True, eq=False)
class SparseMatrix:
    """Both orientations are lazy, so one that nothing reads costs nothing."""

    rows: Partitioned[CsrBlock]
    columns: Partitioned[CsrBlock]
    shape: tuple[int, int]
    entry_count: int
    row_lengths: Broadcast[np.ndarray]
    column_lengths: Broadcast[np.ndarray]
    is_binary: bool

    @staticmethod
    def from_rows(
        rows: Partitioned[CsrBlock],
        shape: tuple[int, int],
        entry_count: int,
        lengths: tuple[Broadcast[np.ndarray], Broadcast[np.ndarray]],
        is_binary: bool,
    ) -> SparseMatrix:
        """`lengths` has the entry count of each row, and of each column."""
        columns = transpose_matrix(rows, shape[1]).persist()
        return SparseMatrix(rows, columns, shape, entry_count, *lengths, is_binary)

    @property
    def T(self) -> SparseMatrix:
        return replace(
            self,
            rows=self.columns,
            columns=self.rows,
            shape=self.shape[::-1],
            row_lengths=self.column_lengths,
            column_lengths=self.row_lengths,
        )

    def compute_row_sums(self, power: int = 1) -> Broadcast[np.ndarray]:
        """Each row's sum of values raised to `power`."""
        if self.is_binary:
            return self.row_lengths.map(lambda lengths: lengths.astype(np.float64))
        sums = self.rows.map(lambda block: block.sum_rows(block.values**power))
        return all_gather_vector(sums).persist()

    def map_values(
        self,
        function: ValueFunction,
        by_row: Broadcast[np.ndarray] | None = None,
        by_column: Broadcast[np.ndarray] | None = None,
    ) -> SparseMatrix:
        """Apply `function` to every value. A vector that is None is all ones."""

        def apply_transposed(values: np.ndarray, column: np.ndarray, row: np.ndarray) -> np.ndarray:
            return function(values, row, column)

        rows = _map_block_values(self.rows, function, by_row, by_column)
        columns = _map_block_values(self.columns, apply_transposed, by_column, by_row)
        return replace(self, rows=rows, columns=columns, is_binary=False)

    def coalesce_rows(self) -> SparseMatrix:
        """The same matrix in one partition, where iterations need no shuffle."""
        if self.rows.partition_count == 1:
            return self
        rows = repartition_rows(self.rows, self.shape[0], 1)
        return replace(self, rows=rows, columns=transpose_matrix(rows, self.shape[1]))


def compute_column_sums(
    rows: Partitioned[CsrBlock], column_lengths: Broadcast[np.ndarray], column_count: int
) -> Broadcast[np.ndarray]:
    """The column sums of positive values, without a transposition.

    They are added in fixed point, so the partitioning cannot change the last bit.
    """

    def reduce_columns(block: CsrBlock, values: np.ndarray, operation: np.ufunc) -> np.ndarray:
        result = np.zeros(column_count, values.dtype)
        operation.at(result, block.indices, values)
        return result

    def sum_fixed_point(block: CsrBlock, units: np.ndarray) -> np.ndarray:
        multiples = np.rint(block.values / units[block.indices]).astype(np.int64)
        return reduce_columns(block, multiples, np.add)

    maxima = rows.map(lambda block: reduce_columns(block, block.values, np.maximum))
    units = all_reduce(maxima, column_count, np.maximum).map(
        lambda maximum, lengths: 2.0 ** (np.frexp(maximum * lengths)[1] - 62), column_lengths
    )
    return all_reduce(rows.map(sum_fixed_point, units), column_count).map(np.multiply, units)


def _map_block_values(
    rows: Partitioned[CsrBlock],
    function: ValueFunction,
    by_row: Broadcast[np.ndarray] | None,
    by_column: Broadcast[np.ndarray] | None,
) -> Partitioned[CsrBlock]:
    def map_block(block: CsrBlock, row: np.ndarray | None, column: np.ndarray | None) -> CsrBlock:
        row = np.ones(1) if row is None else block.repeat_per_entry(row)
        column = np.ones(1) if column is None else column[block.indices]
        return block.with_data(value=function(block.values, row, column))

    return rows.map(map_block, by_row and partition_vector(by_row, rows.partition_count), by_column)
