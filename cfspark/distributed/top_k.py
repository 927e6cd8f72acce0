"""The specification of a row-wise top-K selection, and score matrices that support one."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from cfspark.distributed.values import Broadcast, Partitioned, map_broadcasts, map_partitions
from cfspark.kernels.csr import CsrBlock
from cfspark.kernels.top_k import CandidateIndex, RowConstraints, select_stored_top_k


@dataclass(frozen=True)
class TopKSpec:
    """Ties go to the column with the higher `priority`, and then to the lower index."""

    k: int
    priority: Broadcast[np.ndarray]
    excluded: Partitioned[CsrBlock] | None = None
    """The columns that each row may not select."""
    row_mask: Partitioned[np.ndarray] | None = None
    """The rows that get a result; None selects all."""
    column_mask: Broadcast[np.ndarray] | None = None
    """The columns that any row may select; None selects all."""
    groups: Broadcast[np.ndarray] | None = None
    """Each column's group, or -1. A row selects at most `max_per_group` columns of one group."""
    max_per_group: int = 0

    def build_row_constraints(self, row_counts: Partitioned[int]) -> Partitioned[RowConstraints]:
        return row_counts.map(RowConstraints.create_constraints, self.excluded, self.row_mask)

    def build_candidate_index(self) -> Broadcast[CandidateIndex]:
        return map_broadcasts(CandidateIndex.from_priority, *self._get_column_arguments())

    def build_partial_index(
        self, column_partitions: Partitioned[int], column_partition_count: int
    ) -> Partitioned[CandidateIndex]:
        """For each task, the columns c ≡ its column partition (mod `column_partition_count`)."""
        arguments = *self._get_column_arguments(), column_partitions, column_partition_count
        return map_partitions(CandidateIndex.from_priority, *arguments)

    def _get_column_arguments(self) -> tuple[Any, ...]:
        return self.k, self.priority, self.column_mask, self.groups, self.max_per_group


class ScoreMatrix(Protocol):
    """A matrix of scores that is never materialized."""

    def select_top_k(self, spec: TopKSpec, /) -> Partitioned[CsrBlock]:
        """The highest entries of each row, in descending order."""

    def score_pairs(self, pairs: Partitioned[CsrBlock], /) -> Partitioned[np.ndarray]:
        """The score of each entry of `pairs`, or NaN where there is none."""


@dataclass(frozen=True)
class StoredScores:
    """Scores as a sparse matrix. Where a row has a column twice, the values are summed."""

    rows: Partitioned[CsrBlock]

    def select_top_k(self, spec: TopKSpec) -> Partitioned[CsrBlock]:
        constraints = spec.build_row_constraints(self.rows.map(len))
        return self.rows.map(select_stored_top_k, constraints, spec.build_candidate_index())

    def score_pairs(self, pairs: Partitioned[CsrBlock]) -> Partitioned[np.ndarray]:
        def lookup_sums(block: CsrBlock, pair_block: CsrBlock) -> np.ndarray:
            sums = np.bincount(block.find_entries(block), block.values, len(block.indices))
            return block.with_data(value=sums).lookup_values(pair_block)

        return self.rows.map(lookup_sums, pairs)
