"""Sums over the pairs of events that are close together in a user's sequence."""

from typing import NamedTuple

import numpy as np

from cfspark.kernels.csr import CsrBlock
from cfspark.kernels.jit import compile_kernel
from cfspark.kernels.tables import IndexedRows
from cfspark.kernels.top_k import CandidateIndex, RowConstraints, select_stored_top_k

# The pairs that are held at once, before the top K of their rows is selected.
_BATCH_PAIR_COUNT = 1 << 21


class PairWeights(NamedTuple):
    window: int
    """The number of events on each side that an event is paired with."""
    by_distance: np.ndarray
    """By the number of baskets between two events, up to `window`."""
    backward: float
    """A further factor where the other event is in an earlier basket."""
    row_factors: np.ndarray
    column_factors: np.ndarray


def select_window_top_k(
    occurrences: CsrBlock,
    row_indexes: np.ndarray,
    sequences: IndexedRows[CsrBlock],
    weights: PairWeights,
    candidates: CandidateIndex,
) -> CsrBlock:
    """For each item, the top K other items by their summed weights. "overlap" counts the pairs.

    An item's row of `occurrences` has each of its users, with the "position" in that sequence.
    """
    rows = sequences.rows
    users = sequences.find_positions(occurrences.indices)
    starts, ends = rows.indptr[users], rows.indptr[users + 1]
    events = np.stack([starts + occurrences.data["position"], starts, ends], axis=1)
    capacities = np.minimum(2 * weights.window * occurrences.lengths, len(weights.column_factors))
    batch_starts = np.flatnonzero(np.diff(np.cumsum(capacities) // _BATCH_PAIR_COUNT)) + 1
    blocks = []
    for batch in np.split(np.arange(len(occurrences)), batch_starts):
        lengths, columns, sums, counts = _sum_windows(
            occurrences.indptr,
            batch,
            events,
            rows.indices,
            rows.data["age"],
            weights,
            capacities[batch].sum(),
        )
        scores = sums * np.repeat(weights.row_factors[row_indexes[batch]], lengths)
        pairs = CsrBlock.from_lengths(
            lengths, columns, value=scores * weights.column_factors[columns]
        )
        top_k = select_stored_top_k(
            pairs, RowConstraints.create_constraints(len(batch)), candidates
        )
        overlaps = counts[pairs.find_entries(top_k)]
        blocks.append(top_k.with_data(value=top_k.values, overlap=overlaps))
    return CsrBlock.stack_rows(blocks)


@compile_kernel
def _sum_windows(
    indptr: np.ndarray,
    batch: np.ndarray,
    events: np.ndarray,
    items: np.ndarray,
    ages: np.ndarray,
    weights: PairWeights,
    capacity: int,
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Each row of `events` has an event's offset in `items`, and its sequence's start and end."""
    lengths, columns = np.zeros(len(batch), np.int64), np.empty(capacity, np.int32)
    sums, counts = np.zeros(capacity), np.zeros(capacity, np.int32)
    # Never reset: a slot before `row_start` is stale, and means that the item is absent.
    slots, slot_count = np.full(len(weights.column_factors), -1, np.int64), 0
    for index, row in enumerate(batch):
        row_start = slot_count
        for entry in range(indptr[row], indptr[row + 1]):
            event, start, end = events[entry, 0], events[entry, 1], events[entry, 2]
            last = min(end - 1, event + weights.window)
            for other in range(max(start, event - weights.window), last + 1):
                item, distance = items[other], ages[event] - ages[other]
                if item == items[event]:
                    continue
                if slots[item] < row_start:
                    slots[item], columns[slot_count] = slot_count, item
                    slot_count += 1
                direction = weights.backward if distance < 0 else 1.0
                sums[slots[item]] += weights.by_distance[abs(distance)] * direction
                counts[slots[item]] += 1
        lengths[index] = slot_count - row_start
    return lengths, columns[:slot_count], sums[:slot_count], counts[:slot_count]
