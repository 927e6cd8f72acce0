"""The sparse product kernel: each row of A·B is accumulated, then reduced to its top K.

A score is summed in one task, in the order of A's row, so it is bit-identical for any
partitioning.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from cfspark.kernels.intrinsics import load_tuple, prefetch_element
from cfspark.kernels.jit import compile_inline, compile_nonallocating
from cfspark.kernels.top_k import (
    NO_SCORE,
    CandidateIndex,
    RowConstraints,
    TopKWorkspace,
    select_candidates,
)

Sums = tuple[float, ...]

_CACHE_LINE_BYTES = 64
_PREFETCH_LINE_COUNT = 4


@dataclass(frozen=True)
class Accumulator:
    """Reduces the entries common to a row of A and a column of B to a score.

    Both functions must be decorated with `compile_inline`.
    """

    terms: Callable[[float, float], Sums]
    """Maps (value in A, value in B) to an increment for each sum. The first increment must be
    positive; if it is 1, the first sum is the overlap."""
    finalize: Callable[[Sums, float, float, Sums], float]
    """Maps (sums, row value, column value, constants) to the score, or to `NO_SCORE`."""

    @property
    def sum_count(self) -> int:
        return len(self.terms(1.0, 1.0))


class ScoreThresholds(NamedTuple):
    """A score is kept if it exceeds `min_score` and its first sum is at least `min_first_sum`."""

    constants: tuple[float, float] = (0.0, 0.0)
    """The last argument of `Accumulator.finalize`."""
    min_first_sum: float = 5e-324
    min_score: float = NO_SCORE
    max_contributors: int = 0
    """The maximum number of entries summed into a score, or 0 for no limit. The entries with the
    lowest "rank" in B are used or, if B has no ranks, the first in A's row."""


class Operand(NamedTuple):
    """A CSR matrix. If `values` is empty, every entry is 1. `ranks` may be empty too."""

    indptr: np.ndarray
    indices: np.ndarray
    values: np.ndarray
    ranks: np.ndarray


class ProductWorkspace(NamedTuple):
    """Preallocated arrays that the kernel reuses for every row."""

    sums: np.ndarray
    """`Accumulator.sum_count` consecutive sums for each slot. All are zero between rows."""
    candidate_slots: np.ndarray
    candidate_scores: np.ndarray
    candidate_overlaps: np.ndarray
    exceeds_limit: np.ndarray
    """For each slot, whether it has more than `max_contributors` contributors."""
    contributors: np.ndarray
    """Shape (n, 2): the position of an entry in A, and that of an entry in B."""
    rank_offsets: np.ndarray
    """The buckets of the counting sort that orders `contributors`."""


class PairScores(NamedTuple):
    """The slots requested for each row, in CSR form, and the output array for their scores."""

    indptr: np.ndarray
    slots: np.ndarray
    scores: np.ndarray


class TopKBuffer(NamedTuple):
    """Each row's top K in CSR form, in descending order of score."""

    indptr: np.ndarray
    slots: np.ndarray
    scores: np.ndarray
    overlaps: np.ndarray

    @staticmethod
    def allocate_empty(row_count: int, capacity: int) -> TopKBuffer:
        return TopKBuffer(
            indptr=np.zeros(row_count + 1, np.int64),
            slots=np.empty(capacity, np.int32),
            scores=np.empty(capacity),
            overlaps=np.empty(capacity, np.int32),
        )


@compile_inline
def _get_value(operand: Operand, entry: int) -> float:
    return operand.values[entry] if len(operand.values) else 1.0


@compile_inline
def _prefetch_rows(a: Operand, b: Operand, entry: Any) -> None:
    """Prefetch the rows of B that the entries of A after `entry` refer to: access is random."""
    last_entry = len(a.indices) - 1
    prefetch_element(b.indptr, a.indices[min(entry + 16, last_entry)])
    start = np.int64(b.indptr[a.indices[min(entry + 4, last_entry)]])
    for line in range(_PREFETCH_LINE_COUNT):
        prefetch_element(b.indices, start + line * _CACHE_LINE_BYTES // b.indices.itemsize)
    for line in range(_PREFETCH_LINE_COUNT if len(b.values) else 0):
        prefetch_element(b.values, start + line * (_CACHE_LINE_BYTES // 8))


@compile_inline
def _add_terms(sums: np.ndarray, slot: int, terms: Sums) -> None:
    for index in range(len(terms)):
        sums[np.uint64(slot * len(terms) + index)] += terms[index]


@compile_inline
def _sort_contributors(
    a: Operand,
    b: Operand,
    row: int,
    slots: np.ndarray,
    sum_count: int,
    max_contributors: int,
    workspace: ProductWorkspace,
) -> int:
    """Reset the sums of the slots that exceed `max_contributors`, and list their contributors.

    Fills `workspace.contributors` in order of rank, by a counting sort, and returns its length.
    """
    sums, exceeds_limit, offsets = workspace.sums, workspace.exceeds_limit, workspace.rank_offsets
    any_exceeds_limit = False
    for slot in slots:
        exceeds_limit[slot] = sums[slot * sum_count] > max_contributors
        if exceeds_limit[slot]:
            sums[slot * sum_count : (slot + 1) * sum_count] = 0.0
            any_exceeds_limit = True
    if not any_exceeds_limit:
        return 0
    offsets[:] = 0
    for is_scatter_pass in range(2):
        for a_entry in range(a.indptr[row], a.indptr[row + 1]):
            inner = a.indices[a_entry]
            for b_entry in range(b.indptr[inner], b.indptr[inner + 1]):
                if exceeds_limit[b.indices[b_entry]]:
                    rank = b.ranks[b_entry] if len(b.ranks) else 0
                    if is_scatter_pass:
                        workspace.contributors[offsets[rank], 0] = a_entry
                        workspace.contributors[offsets[rank], 1] = b_entry
                    offsets[rank + 1 - is_scatter_pass] += 1
        for rank in range(1, 0 if is_scatter_pass else len(offsets)):
            offsets[rank] += offsets[rank - 1]
    return int(offsets[-1])


@compile_inline
def _merge_previous_top_k(
    slots: np.ndarray, previous: TopKBuffer, row: int, workspace: ProductWorkspace
) -> int:
    """Drop the candidates without a score, append `row` of `previous`, and return the count."""
    merged_slots, scores = workspace.candidate_slots, workspace.candidate_scores
    overlaps, count = workspace.candidate_overlaps, 0
    for index in range(len(slots)):
        if scores[index] > NO_SCORE:
            merged_slots[count], scores[count] = slots[index], scores[index]
            overlaps[count] = overlaps[index]
            count += 1
    for entry in range(previous.indptr[row], previous.indptr[row + 1]):
        merged_slots[count], scores[count] = previous.slots[entry], previous.scores[entry]
        overlaps[count] = previous.overlaps[entry]
        count += 1
    return count


@cache
def compile_product_kernel(
    accumulator: Accumulator, limits_contributors: bool
) -> Callable[..., None]:
    """Return the product kernel with the functions of `accumulator` inlined into its loops.

    The kernel scores the contiguous `tile_slots`, merges them with the top K of the `previous`
    tiles, and writes the result to `output`. `flop_counts` holds each row's multiplications.
    """
    terms: Any = accumulator.terms
    finalize, sum_count = accumulator.finalize, accumulator.sum_count

    def multiply_tile(
        a: Operand,
        b: Operand,
        tile_slots: np.ndarray,
        flop_counts: np.ndarray,
        row_values: np.ndarray,
        slot_values: np.ndarray,
        thresholds: ScoreThresholds,
        constraints: RowConstraints,
        candidates: CandidateIndex,
        selection: TopKWorkspace,
        workspace: ProductWorkspace,
        pairs: PairScores,
        previous: TopKBuffer,
        output: TopKBuffer,
    ) -> None:
        sums, touched_slots = workspace.sums, workspace.candidate_slots
        scores, overlaps = workspace.candidate_scores, workspace.candidate_overlaps
        constants, max_contributors = thresholds.constants, thresholds.max_contributors
        min_first_sum, min_score = thresholds.min_first_sum, thresholds.min_score
        end = 0
        for row in range(len(flop_counts)):
            output.indptr[row + 1] = end
            previous_count = previous.indptr[row + 1] - previous.indptr[row]
            if flop_counts[row] == 0 and previous_count == 0:
                continue

            # If a row touches most slots, scanning the tile is cheaper than tracking the slots.
            is_dense, touched_count = flop_counts[row] > len(tile_slots) // 2, np.uint64(0)
            for a_entry in range(a.indptr[row], a.indptr[row + 1]):
                _prefetch_rows(a, b, np.int64(a_entry))
                inner, a_value = a.indices[a_entry], _get_value(a, a_entry)
                start, stop = b.indptr[inner], b.indptr[inner + 1]
                if is_dense and not len(b.values):
                    for b_entry in range(start, stop):
                        _add_terms(sums, b.indices[b_entry], terms(a_value, 1.0))
                elif is_dense:
                    for b_entry in range(start, stop):
                        _add_terms(sums, b.indices[b_entry], terms(a_value, b.values[b_entry]))
                else:
                    for b_entry in range(start, stop):
                        slot = b.indices[b_entry]
                        touched_slots[touched_count] = slot
                        touched_count += np.uint64(sums[np.uint64(slot * sum_count)] == 0)
                        _add_terms(sums, slot, terms(a_value, _get_value(b, b_entry)))
            slots = tile_slots if is_dense else touched_slots[:touched_count]

            # Few slots exceed `max_contributors`, so only those are summed again in rank order.
            if limits_contributors and a.indptr[row + 1] - a.indptr[row] > max_contributors:
                count = _sort_contributors(a, b, row, slots, sum_count, max_contributors, workspace)
                contributors = workspace.contributors
                for index in range(count):
                    left, right = contributors[index, 0], contributors[index, 1]
                    slot = b.indices[right]
                    if sums[slot * sum_count] < max_contributors:
                        _add_terms(sums, slot, terms(_get_value(a, left), _get_value(b, right)))

            for pair in range(pairs.indptr[row], pairs.indptr[row + 1]):
                slot = pairs.slots[pair]
                if slot >= 0 and sums[slot * sum_count] >= min_first_sum:
                    slot_sums = load_tuple(sums, slot, sum_count)
                    score = finalize(slot_sums, row_values[row], slot_values[slot], constants)
                    pairs.scores[pair] = score if score > min_score else np.nan
            excluded_indptr = constraints.excluded_indptr
            for column in constraints.excluded[excluded_indptr[row] : excluded_indptr[row + 1]]:
                if candidates.slots[column] >= 0:
                    sums[candidates.slots[column] * sum_count] = 0.0

            # LLVM unswitches this loop on `is_dense`, and vectorizes the dense version.
            row_value, first_slot = row_values[row], np.uint64(tile_slots[0])
            is_full = 0 < previous_count == candidates.k
            threshold = previous.scores[previous.indptr[row + 1] - 1] if is_full else min_score
            for index in range(np.uint64(len(slots))):
                target = first_slot + index if is_dense else np.uint64(touched_slots[index])
                slot_sums = load_tuple(sums, target, sum_count)
                score = finalize(slot_sums, row_value, slot_values[target], constants)
                is_kept = (slot_sums[0] >= min_first_sum) & (score > threshold)
                scores[index] = score if is_kept else NO_SCORE
                overlaps[index] = slot_sums[0]
                for offset in range(sum_count):
                    sums[target * np.uint64(sum_count) + np.uint64(offset)] = 0.0

            if previous_count:
                slots = touched_slots[: _merge_previous_top_k(slots, previous, row, workspace)]
            selected_count = select_candidates(scores[: len(slots)], slots, candidates, selection)
            for position in selection.positions[:selected_count]:
                output.slots[end], output.scores[end] = slots[position], scores[position]
                output.overlaps[end] = overlaps[position]
                end += 1
            output.indptr[row + 1] = end

    return compile_nonallocating(multiply_tile)
