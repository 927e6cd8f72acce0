"""Row-wise top-K selection under constraints: excluded columns, masks and limits per group."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from cfspark.kernels.csr import CsrBlock
from cfspark.kernels.jit import compile_inline, compile_kernel
from cfspark.kernels.selection import select_top_positions

NO_SCORE = -np.inf
"""The score of a column that must not be selected."""


class RowConstraints(NamedTuple):
    """The rows that get a result and, in CSR form, the columns that each row may not select."""

    row_mask: np.ndarray
    excluded_indptr: np.ndarray
    excluded: np.ndarray

    @staticmethod
    def create_constraints(
        row_count: int, excluded: CsrBlock | None = None, row_mask: np.ndarray | None = None
    ) -> RowConstraints:
        """By default, all rows are selected and no column is excluded."""
        excluded = CsrBlock.create_empty(row_count) if excluded is None else excluded
        row_mask = np.ones(row_count, bool) if row_mask is None else row_mask
        return RowConstraints(row_mask, excluded.indptr, excluded.indices)


class CandidateIndex(NamedTuple):
    """The eligible columns, renumbered as slots 0, 1, ... in descending order of priority.

    A tie therefore goes to the lower slot, and the most frequent columns share cache lines.
    """

    k: int
    """The requested K, reduced to the length of the longest feasible list."""
    columns: np.ndarray
    """Each slot's column."""
    slots: np.ndarray
    """Each column's slot, or -1."""
    groups: np.ndarray
    """Each slot's one-based group, or 0 for none."""
    max_per_group: int
    """0 means no limit."""

    @staticmethod
    def from_priority(
        k: int,
        priority: np.ndarray,
        column_mask: np.ndarray | None = None,
        groups: np.ndarray | None = None,
        max_per_group: int = 0,
        partition: int = 0,
        partition_count: int = 1,
    ) -> CandidateIndex:
        """Index the columns c ≡ `partition` (mod `partition_count`) that `column_mask` selects.

        `groups` holds each column's zero-based group, or -1.
        """
        columns = np.arange(partition, len(priority), partition_count, dtype=np.int32)
        columns = columns if column_mask is None else columns[column_mask[columns]]
        columns = columns[np.argsort(-priority[columns], kind="stable")]
        slots = np.full(len(priority), -1, np.int32)
        slots[columns] = np.arange(len(columns))
        if groups is None or not max_per_group:
            return CandidateIndex(min(k, len(columns)), columns, slots, np.zeros(0, np.int32), 0)
        slot_groups = (groups[columns] + 1).astype(np.int32)
        group_sizes = np.bincount(slot_groups, minlength=1)
        max_length = int(group_sizes[0] + np.minimum(group_sizes[1:], max_per_group).sum())
        return CandidateIndex(min(k, max_length), columns, slots, slot_groups, max_per_group)


class TopKWorkspace(NamedTuple):
    """Preallocated arrays for `select_candidates`, which writes its result to `positions`."""

    keys: np.ndarray
    positions: np.ndarray
    pivots: np.ndarray
    group_counts: np.ndarray
    """The number of selected slots in each group. All are zero between rows."""

    @staticmethod
    def allocate_for(candidates: CandidateIndex) -> TopKWorkspace:
        capacity = len(candidates.columns) + 1
        positions, pivots = np.empty((2, capacity), np.int64)
        group_counts = np.zeros(candidates.groups.max(initial=0) + 1, np.int64)
        return TopKWorkspace(np.empty(capacity), positions, pivots, group_counts)


@compile_inline
def select_candidates(
    scores: np.ndarray, slots: np.ndarray, candidates: CandidateIndex, workspace: TopKWorkspace
) -> int:
    """Write the positions of the top K `scores` to `workspace.positions`; return their count.

    With a limit per group, the selection is repeated at a greater depth until K are admitted.
    """
    depth, positions, group_counts = candidates.k, workspace.positions, workspace.group_counts
    while True:
        selected_count = select_top_positions(
            scores, slots, depth, workspace.keys, positions, workspace.pivots
        )
        if not candidates.max_per_group:
            return selected_count
        count = 0
        for index in range(selected_count):
            position = positions[index]
            if count < candidates.k and admit_candidate(slots[position], candidates, group_counts):
                positions[count] = position
                count += 1
        for index in range(count):
            group_counts[candidates.groups[slots[positions[index]]]] = 0
        if count == candidates.k or selected_count < depth:
            return count
        depth = min(4 * depth, len(positions))


@compile_inline
def admit_candidate(slot: int, candidates: CandidateIndex, group_counts: np.ndarray) -> bool:
    """Return whether the group of `slot` is below its limit and, if so, increment its count."""
    if not candidates.max_per_group or not candidates.groups[slot]:
        return True
    if group_counts[candidates.groups[slot]] >= candidates.max_per_group:
        return False
    group_counts[candidates.groups[slot]] += 1
    return True


def select_largest(rows: CsrBlock, values: np.ndarray, k: int) -> CsrBlock:
    """Return each row's `k` entries with the largest `values`, which become their "value"."""
    return select_stored_top_k(
        rows.with_data(**rows.data | {"value": values}),
        RowConstraints.create_constraints(len(rows)),
        CandidateIndex.from_priority(k, np.zeros(rows.indices.max(initial=0) + 1)),
    )


def select_stored_top_k(
    rows: CsrBlock, constraints: RowConstraints, candidates: CandidateIndex
) -> CsrBlock:
    """Return the top K of each row. Duplicate columns are summed and keep the first's data."""
    indptr, entries, scores = _select_stored_entries(
        rows.indptr,
        candidates.slots[rows.indices],
        rows.values,
        constraints,
        candidates,
        TopKWorkspace.allocate_for(candidates),
    )
    selected = rows.select_entries(indptr, entries)
    return selected.with_data(**selected.data | {"value": scores})


@compile_kernel
def _select_stored_entries(
    indptr: np.ndarray,
    slots: np.ndarray,
    values: np.ndarray,
    constraints: RowConstraints,
    candidates: CandidateIndex,
    workspace: TopKWorkspace,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    slot_count = len(candidates.columns)
    row_scores, row_slots = np.empty(slot_count), np.empty(slot_count, np.uint32)
    # Never reset: an entry before `indptr[row]` is stale, and means that the slot is absent.
    first_entry = np.full(slot_count, -1, np.int64)
    position_by_slot = np.empty(slot_count, np.int64)
    output_indptr = np.zeros(len(indptr), np.int64)
    entries, scores = np.empty(len(slots), np.int64), np.empty(len(slots))
    excluded_indptr, end = constraints.excluded_indptr, 0
    for row in range(len(indptr) - 1):
        count = 0
        for entry in range(indptr[row], indptr[row + 1] if constraints.row_mask[row] else 0):
            slot = slots[entry]
            if slot >= 0 and first_entry[slot] >= indptr[row]:
                row_scores[position_by_slot[slot]] += values[entry]
            elif slot >= 0:
                first_entry[slot], position_by_slot[slot] = entry, count
                row_scores[count], row_slots[count] = values[entry], slot
                count += 1
        for column in constraints.excluded[excluded_indptr[row] : excluded_indptr[row + 1]]:
            slot = candidates.slots[column]
            if slot >= 0 and first_entry[slot] >= indptr[row]:
                row_scores[position_by_slot[slot]] = NO_SCORE
        selected_count = select_candidates(row_scores[:count], row_slots, candidates, workspace)
        for position in workspace.positions[:selected_count]:
            entries[end], scores[end] = first_entry[row_slots[position]], row_scores[position]
            end += 1
        output_indptr[row + 1] = end
    return output_indptr, entries[:end], scores[:end]
