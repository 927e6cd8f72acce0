"""Sorted top-K selection that minimizes branch mispredictions.

For short rows, selection costs more than accumulation, and a heap mispredicts at every level.
"""

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros

from cfspark.kernels.jit import compile_inline

_CHUNK_SIZE = 64
_MAX_INSERTION_SORT_SIZE = 10
_MIN_FLOAT = float(np.finfo(np.float64).min)


@compile_inline
def select_top_positions(
    scores: np.ndarray,
    slots: np.ndarray,
    k: int,
    keys: np.ndarray,
    entries: np.ndarray,
    pivots: np.ndarray,
) -> int:
    """Write the positions of the `k` highest `scores` to `entries`, and return their count.

    A tie goes to the lower slot. Candidates that precede the current k-th are buffered, and the
    buffer is truncated to `k` whenever it exceeds 2k. An entry packs the slot into its high 32
    bits and the position into its low 32 bits, so that entries compare by slot.
    """
    size, threshold, last_key, last_entry = 0, _MIN_FLOAT, -np.inf, 0
    for start in range(0, len(scores) if k else 0, _CHUNK_SIZE):
        chunk, bitmask = scores[start : start + _CHUNK_SIZE], 0
        # Most chunks have no score above the threshold, which this vectorized loop detects.
        for index in range(len(chunk)):
            bitmask |= (chunk[index] >= threshold) << index
        while bitmask:
            position = np.uint64(start + trailing_zeros(bitmask))
            bitmask &= bitmask - 1
            # Rounded to 11 digits, so that 1/√2 and 3/√18 tie although their last bits differ.
            scaled = np.float64(scores[position]) * 65537.0
            key = scaled - (scaled - scores[position])
            entry = int(np.int64(slots[position]) << 32 | np.int64(position))
            keys[np.uint64(size)], entries[np.uint64(size)] = key, entry
            size += not _is_before(last_key, last_entry, key, entry)
        if size > 2 * k:
            _sort_range(keys, entries, size, k - 1, k, pivots)
            size, last_key, last_entry = k, keys[k - 1], entries[k - 1]
            threshold = last_key - abs(last_key) * 1e-10
    selected_count = min(size, k)
    _sort_range(keys, entries, size, 0, selected_count, pivots)
    for index in range(selected_count):
        entries[index] &= 0xFFFFFFFF
    return selected_count


@compile_inline
def _is_before(key: float, entry: int, other_key: float, other_entry: int) -> bool:
    return (key > other_key) | ((key == other_key) & (entry < other_entry))


@compile_inline
def _sort_range(
    keys: np.ndarray, entries: np.ndarray, size: int, first: int, last: int, pivots: np.ndarray
) -> None:
    """Partial quicksort of `size` elements: only positions [`first`, `last`) end up sorted."""
    start, depth, pivots[0] = 0, 0, size
    while start < last:
        end = pivots[depth]
        if end > first and end - start > _MAX_INSERTION_SORT_SIZE:
            depth += 1
            pivots[depth] = _partition_entries(keys[start:end], entries[start:end]) + start
            continue
        if end > first:
            _insertion_sort(keys[start:end], entries[start:end])
        start, depth = end + 1, depth - 1


@compile_inline
def _partition_entries(keys: np.ndarray, entries: np.ndarray) -> int:
    """Branchless Lomuto partition around a median of three. Return the pivot's position."""
    step, last = len(keys) // 4, len(keys) - 1
    a, b, c = step, 2 * step, 3 * step
    ab = _is_before(keys[a], entries[a], keys[b], entries[b])
    bc = _is_before(keys[b], entries[b], keys[c], entries[c])
    ac = _is_before(keys[a], entries[a], keys[c], entries[c])
    median = b if ab == bc else c if ab == ac else a
    pivot_key, pivot = keys[median], entries[median]
    keys[median], entries[median] = keys[last], entries[last]
    target = np.uint64(0)
    for index in range(np.uint64(last)):
        key, entry = keys[index], entries[index]
        keys[index], entries[index] = keys[target], entries[target]
        keys[target], entries[target] = key, entry
        target += np.uint64(_is_before(key, entry, pivot_key, pivot))
    keys[last], entries[last] = keys[target], entries[target]
    keys[target], entries[target] = pivot_key, pivot
    return int(np.int64(target))


@compile_inline
def _insertion_sort(keys: np.ndarray, entries: np.ndarray) -> None:
    for index in range(1, len(keys)):
        key, entry, target = keys[index], entries[index], index
        while target and _is_before(key, entry, keys[target - 1], entries[target - 1]):
            keys[target], entries[target] = keys[target - 1], entries[target - 1]
            target -= 1
        keys[target], entries[target] = key, entry
