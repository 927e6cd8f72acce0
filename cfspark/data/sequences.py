"""Each user's positive events in time order. A basket is a user's events with one timestamp."""

import numpy as np

from cfspark.kernels.csr import CsrBlock


def build_sequences(events: CsrBlock, merged: CsrBlock, liked_from: float) -> CsrBlock:
    """One entry for each item of each basket, by time and then by item.

    "age" counts the user's later baskets. An event counts if both it and its merged interaction are
    positive, so a purchase that was refunded does not. `events` is sorted by item in each row.
    """
    is_positive = merged.data["liked"][merged.find_entries(events)]
    if "rating" in events.data:
        is_positive &= events.data["rating"] >= liked_from
    elif "weight" in events.data:
        is_positive &= events.data["weight"] > 0
    events = sort_by_time(events, is_positive)
    is_new_basket = _find_changes(events, events.data["time"])
    is_distinct = is_new_basket | _find_changes(events, events.indices)
    return events.with_data(age=count_later_baskets(events)).filter_entries(is_distinct)


def sort_by_time(block: CsrBlock, entry_mask: np.ndarray) -> CsrBlock:
    """The entries of `entry_mask`, with only their times, and each row stably sorted by those."""
    block = block.with_data(time=block.data["time"]).filter_entries(entry_mask)
    return block.select_entries(block.indptr, np.lexsort((block.data["time"], block.row_indices)))


def count_later_baskets(block: CsrBlock) -> np.ndarray:
    """For each entry, the distinct later times in its row. Each row is sorted by time."""
    baskets = np.cumsum(_find_changes(block, block.data["time"]), dtype=np.int32)
    return baskets[block.repeat_per_entry(block.indptr[1:]) - 1] - baskets


def _find_changes(block: CsrBlock, values: np.ndarray) -> np.ndarray:
    """A mask of the entries that begin a row, or whose value differs from the one before."""
    is_changed = block.ranks == 0
    is_changed[1:] |= values[1:] != values[:-1]
    return is_changed
