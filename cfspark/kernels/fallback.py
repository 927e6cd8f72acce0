"""Extends lists from one ranking common to all rows, in O(K) per row instead of O(columns)."""

from __future__ import annotations

import numpy as np

from cfspark.kernels.csr import CsrBlock
from cfspark.kernels.hashing import mix_bits
from cfspark.kernels.jit import compile_kernel
from cfspark.kernels.top_k import CandidateIndex, RowConstraints, TopKWorkspace, admit_candidate


def rank_candidates(scores: np.ndarray, candidates: CandidateIndex) -> np.ndarray:
    """Return the slots whose column has a positive score, in descending order of score."""
    slot_scores = scores[candidates.columns]
    return np.argsort(-slot_scores, kind="stable")[: np.count_nonzero(slot_scores > 0)]


def extend_lists(
    lists: CsrBlock,
    order: np.ndarray,
    constraints: RowConstraints,
    candidates: CandidateIndex,
    seeds: np.ndarray | None = None,
) -> CsrBlock:
    """Extend each list to length K with the first eligible slots of `order`, valued NaN.

    With `seeds`, row r uses a random permutation of `order` that depends only on `seeds[r]`.
    """
    indptr, slots, values = _extend_lists(
        lists.indptr,
        candidates.slots[lists.indices],
        lists.values,
        order.copy(),
        np.empty(0, np.uint64) if seeds is None else seeds,
        constraints,
        candidates,
        TopKWorkspace.allocate_for(candidates).group_counts,
    )
    return CsrBlock(indptr, candidates.columns[slots], {"value": values})


@compile_kernel
def _extend_lists(
    input_indptr: np.ndarray,
    input_slots: np.ndarray,
    input_values: np.ndarray,
    order: np.ndarray,
    seeds: np.ndarray,
    constraints: RowConstraints,
    candidates: CandidateIndex,
    group_counts: np.ndarray,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    capacity = constraints.row_mask.sum() * candidates.k
    indptr = np.zeros(len(input_indptr), np.int64)
    slots, values = np.empty(capacity, np.int32), np.full(capacity, np.nan)
    last_excluding_row = np.full(len(candidates.columns), -1, np.int64)
    swaps = np.empty(len(order), np.int64)
    excluded_indptr, end = constraints.excluded_indptr, 0
    for row in range(len(indptr) - 1):
        limit = end + candidates.k if constraints.row_mask[row] else end
        for entry in range(input_indptr[row], input_indptr[row + 1]):
            if end < limit and admit_candidate(input_slots[entry], candidates, group_counts):
                slots[end], values[end] = input_slots[entry], input_values[entry]
                last_excluding_row[input_slots[entry]] = row
                end += 1
        for entry in range(excluded_indptr[row], excluded_indptr[row + 1] if end < limit else 0):
            if candidates.slots[constraints.excluded[entry]] >= 0:
                last_excluding_row[candidates.slots[constraints.excluded[entry]]] = row

        # A partial Fisher-Yates shuffle, which is undone afterwards so that rows are independent.
        step = 0
        while end < limit and step < len(order):
            swaps[step] = step
            if len(seeds):
                offset = mix_bits(seeds[row] + np.uint64(step)) % np.uint64(len(order) - step)
                swaps[step] += np.int64(offset)
            order[step], order[swaps[step]] = order[swaps[step]], order[step]
            slot = order[step]
            if last_excluding_row[slot] != row and admit_candidate(slot, candidates, group_counts):
                slots[end] = slot
                end += 1
            step += 1
        for index in range(step - 1, -1, -1):
            order[index], order[swaps[index]] = order[swaps[index]], order[index]
        for entry in range(indptr[row], end if candidates.max_per_group else 0):
            group_counts[candidates.groups[slots[entry]]] = 0
        indptr[row + 1] = end
    return indptr, slots[:end], values[:end]
