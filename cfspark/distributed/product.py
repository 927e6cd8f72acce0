"""The top K of each row of a product, as a join of A's row blocks with B's column blocks."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import reduce
from typing import Any, NamedTuple, TypeVar

import numpy as np

from cfspark.distributed.collectives import gather_rows, partition_vector
from cfspark.distributed.sizing import choose_column_partition_count
from cfspark.distributed.top_k import TopKSpec
from cfspark.distributed.values import (
    Broadcast,
    Distributed,
    Partitioned,
    create_partition_indexes,
    map_partitions,
)
from cfspark.kernels.accumulate import Accumulator, ScoreThresholds
from cfspark.kernels.contributions import compute_block_contributions
from cfspark.kernels.csr import CsrBlock
from cfspark.kernels.dense import compute_pair_dots, select_dense_top_k
from cfspark.kernels.multiply import BlockProduct, multiply_blocks
from cfspark.kernels.tables import IndexedRows
from cfspark.kernels.top_k import CandidateIndex, RowConstraints, select_stored_top_k

T = TypeVar("T")


class _Operands(NamedTuple):
    """For each task: the selected rows of A, the rows of B that they touch, and both vectors."""

    left: Partitioned[CsrBlock]
    right: Distributed[IndexedRows[CsrBlock]]
    row_values: Partitioned[np.ndarray] | None
    column_values: Broadcast[np.ndarray] | None


@dataclass(frozen=True)
class SparseProduct:
    """Scores from two sparse matrices. The inner dimension is never split."""

    a: Partitioned[CsrBlock]
    b: Partitioned[CsrBlock]
    accumulator: Accumulator
    width: int
    """The number of B's columns."""
    right_entry_count: int
    """An estimate of B's entries, which sets the number of column partitions."""
    row_values: Broadcast[np.ndarray] | None = None
    column_values: Broadcast[np.ndarray] | None = None
    thresholds: ScoreThresholds = field(default_factory=ScoreThresholds)

    def select_top_k(self, spec: TopKSpec) -> Partitioned[CsrBlock]:
        grid = _TaskGrid(self.a, self.right_entry_count)
        constraints = spec.build_row_constraints(self.a.map(len))
        products = self._multiply_blocks(grid, constraints, grid.build_candidate_index(spec))
        return grid.merge_top_k(products.map(lambda product: product.top_k), spec)

    def score_pairs(self, pairs: Partitioned[CsrBlock]) -> Partitioned[np.ndarray]:
        grid, width = _TaskGrid(self.a, self.right_entry_count), self.width
        constraints = pairs.map(
            lambda block: RowConstraints.create_constraints(len(block), None, block.lengths > 0)
        )
        candidates = grid.column_partitions.map(
            lambda *partition: CandidateIndex.from_priority(
                0, np.zeros(width), None, None, 0, *partition
            ),
            grid.column_partition_count,
        )
        products = self._multiply_blocks(grid, constraints, candidates, grid.replicate_rows(pairs))
        scores = products.map(lambda product: product.pair_scores)
        return grid.merge_results(scores, lambda parts: reduce(np.fmax, parts))

    def compute_contributions(
        self, pairs: Partitioned[CsrBlock], max_count: int
    ) -> Partitioned[CsrBlock]:
        """A row for each pair: the `max_count` inner entries that add most to its score."""
        grid = _TaskGrid(self.a, self.right_entry_count)
        contributions = map_partitions(
            compute_block_contributions,
            self.accumulator,
            self.thresholds.max_contributors,
            max_count,
            *self._distribute_operands(grid, pairs.map(lambda block: block.lengths > 0)),
            grid.replicate_rows(pairs),
        )
        return grid.merge_results(contributions, CsrBlock.stack_columns)

    def _multiply_blocks(
        self,
        grid: _TaskGrid,
        constraints: Partitioned[RowConstraints],
        candidates: Partitioned[CandidateIndex],
        pairs: Partitioned[CsrBlock] | None = None,
    ) -> Partitioned[BlockProduct]:
        return map_partitions(
            multiply_blocks,
            self.accumulator,
            self.thresholds,
            *self._distribute_operands(grid, constraints.map(lambda block: block.row_mask)),
            grid.replicate_rows(constraints),
            candidates,
            pairs,
        )

    def _distribute_operands(self, grid: _TaskGrid, row_mask: Partitioned[np.ndarray]) -> _Operands:
        left = grid.replicate_rows(self.a.map(_select_rows, row_mask))
        requested = left.map(lambda block: block.indices)
        right = gather_rows(self.b, requested, self.right_entry_count, grid.column_partition_count)
        row_values = None
        if self.row_values is not None:
            row_values = partition_vector(self.row_values, self.a.partition_count)
            row_values = grid.replicate_rows(row_values)
        return _Operands(left, right, row_values, self.column_values)


@dataclass(frozen=True)
class DenseProduct:
    """Scores from two dense tables of factors, through BLAS. A row of zeros has no scores."""

    a: Partitioned[np.ndarray]
    b: Partitioned[np.ndarray]
    """One row per column of the product."""
    right_entry_count: int

    def select_top_k(self, spec: TopKSpec) -> Partitioned[CsrBlock]:
        grid = _TaskGrid(self.a, self.right_entry_count)
        candidates = grid.build_candidate_index(spec)
        requested = candidates.map(lambda index: index.columns)
        top_k = grid.replicate_rows(self.a).map(
            select_dense_top_k,
            gather_rows(self.b, requested, self.right_entry_count, grid.column_partition_count),
            grid.replicate_rows(spec.build_row_constraints(self.a.map(len))),
            candidates,
        )
        return grid.merge_top_k(top_k, spec)

    def score_pairs(self, pairs: Partitioned[CsrBlock]) -> Partitioned[np.ndarray]:
        def score_block(a: np.ndarray, b: IndexedRows[np.ndarray], block: CsrBlock) -> np.ndarray:
            return compute_pair_dots(a, b.rows, block.row_indices, b.find_positions(block.indices))

        requested = pairs.map(lambda block: block.indices)
        return self.a.map(
            score_block, gather_rows(self.b, requested, self.right_entry_count), pairs
        )


class _TaskGrid:
    """Of m column partitions, task t has row partition t // m and column partition t % m."""

    def __init__(self, a: Partitioned[Any], right_entry_count: int) -> None:
        self.row_partition_count = a.partition_count
        count = choose_column_partition_count(a.spark, right_entry_count)
        self.column_partition_count = count
        self.tasks = create_partition_indexes(a.spark, a.partition_count * count)
        self.column_partitions = self.tasks.map(lambda task: task % count)

    def build_candidate_index(self, spec: TopKSpec) -> Partitioned[CandidateIndex]:
        return spec.build_partial_index(self.column_partitions, self.column_partition_count)

    def replicate_rows(self, rows: Partitioned[T]) -> Partitioned[T]:
        """A copy of each row block for each of its tasks."""
        count = self.column_partition_count
        if count == 1:
            return rows
        copies = rows.map(
            lambda block, partition: {partition * count + offset: block for offset in range(count)},
            create_partition_indexes(rows.spark, self.row_partition_count),
        )
        return copies.shuffle(self.tasks.partition_count)[0]

    def merge_results(
        self, results: Partitioned[T], combine: Callable[..., T], *arguments: Any
    ) -> Partitioned[T]:
        """Combine the results of each row block's tasks."""
        count = self.column_partition_count
        if count == 1:
            return results
        messages = results.map(lambda result, task: {task // count: result}, self.tasks)
        return messages.shuffle(self.row_partition_count).map(combine, *arguments)

    def merge_top_k(self, results: Partitioned[CsrBlock], spec: TopKSpec) -> Partitioned[CsrBlock]:
        def merge_blocks(blocks: list[CsrBlock], candidates: CandidateIndex) -> CsrBlock:
            constraints = RowConstraints.create_constraints(len(blocks[0]))
            return select_stored_top_k(CsrBlock.stack_columns(blocks), constraints, candidates)

        return self.merge_results(results, merge_blocks, spec.build_candidate_index())


def _select_rows(block: CsrBlock, row_mask: np.ndarray) -> CsrBlock:
    return block if row_mask.all() else block.filter_entries(block.repeat_per_entry(row_mask))
