"""The three nested subsets of merged interactions, and their statistics.

"seen" has every entry, "used" the entries within the limits on user and item degrees, and "liked"
the used entries that are positive.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from cfspark.common.reference_time import DaySummary
from cfspark.data.degrees import DegreeSummary
from cfspark.data.feedback import FeedbackSettings
from cfspark.data.id_mapping import IdMapping
from cfspark.data.outliers import ValueCounts, count_extreme_ratings, find_max_user_items
from cfspark.distributed.collectives import all_gather_vector, all_reduce
from cfspark.distributed.values import Broadcast, Partitioned, map_broadcasts, persist_values
from cfspark.kernels.csr import CsrBlock

T = TypeVar("T")


class AxisPair(NamedTuple, Generic[T]):
    users: T
    items: T


class PartitionSummary(NamedTuple):
    extreme_ratings: ValueCounts
    """Of the users within `max_user_items`, as is `days`."""
    days: DaySummary
    outlier_user_count: int
    outlier_entry_count: int


@dataclass(frozen=True)
class Subsets:
    merged: Partitioned[CsrBlock]
    seen: Partitioned[CsrBlock]
    counts: dict[str, AxisPair[Broadcast[np.ndarray]]]
    degrees: dict[str, AxisPair[DegreeSummary]]
    summaries: list[PartitionSummary]
    detected_max_user_items: int | None
    """The limit that excludes the outlier users, if there are any."""


def compute_subsets(
    merged: Partitioned[CsrBlock],
    id_mapping: IdMapping,
    feedback: FeedbackSettings,
    max_user_items: int | None,
) -> Subsets:
    """Mark, cache and count the subsets of `merged`, in one job."""
    item_count, max_length = id_mapping.items.size, max_user_items or np.inf
    names = ["seen", "liked"]
    if max_user_items or max(feedback.min_user_items, feedback.min_item_users) > 1:
        item_degrees = _count_item_entries(merged.map(drop_long_rows, max_length), item_count)
        merged = merged.map(_mark_used_entries, item_degrees, feedback, max_length)
        names.append("used")
    # `seen` has no data arrays, so a stage reads it much faster than `merged`.
    merged, seen = persist_values(merged, merged.map(select_subset, "seen"))

    counts: dict[str, AxisPair[Broadcast[np.ndarray]]] = {}
    for name in names:
        rows = merged.map(select_subset, name)
        user_degrees = all_gather_vector(rows.map(lambda block: block.lengths))
        counts[name] = AxisPair(
            user_degrees.persist(), _count_item_entries(rows, item_count).persist()
        )
    summaries, detected_limit, *pairs = map_broadcasts(
        lambda *values: values,
        merged.map(_summarize_partition, max_length).all_gather(),
        counts["seen"].users.map(find_max_user_items),
        *(map_broadcasts(_summarize_degrees, *pair) for pair in counts.values()),
    ).collect_value(id_mapping.users.ids)
    degrees = dict(zip(names, pairs, strict=True))
    counts.setdefault("used", counts["seen"])
    degrees.setdefault("used", degrees["seen"])
    return Subsets(merged, seen, counts, degrees, summaries, detected_limit)


def select_subset(merged: CsrBlock, subset: str, values: np.ndarray | None = None) -> CsrBlock:
    """The entries of `subset`. Their only data is `values`, which has one for each merged entry."""
    block = merged.with_data() if values is None else merged.with_data(value=values)
    return block.filter_entries(merged.data[subset]) if subset in merged.data else block


def drop_long_rows(block: CsrBlock, max_length: float) -> CsrBlock:
    """`block` with every row that has over `max_length` entries made empty."""
    row_mask = block.lengths <= max_length
    return block if row_mask.all() else block.filter_entries(block.repeat_per_entry(row_mask))


def _count_item_entries(rows: Partitioned[CsrBlock], item_count: int) -> Broadcast[np.ndarray]:
    counts = rows.map(lambda block: np.bincount(block.indices, minlength=item_count))
    return all_reduce(counts, item_count)


def _mark_used_entries(
    merged: CsrBlock, item_degrees: np.ndarray, feedback: FeedbackSettings, max_user_items: float
) -> CsrBlock:
    user_mask = (merged.lengths >= feedback.min_user_items) & (merged.lengths <= max_user_items)
    is_used = merged.repeat_per_entry(user_mask)
    is_used &= item_degrees[merged.indices] >= feedback.min_item_users
    masks = {"used": is_used, "liked": merged.data["liked"] & is_used}
    return merged.with_data(**merged.data | masks)


def _summarize_partition(merged: CsrBlock, max_user_items: float) -> PartitionSummary:
    inliers = drop_long_rows(merged, max_user_items)
    return PartitionSummary(
        count_extreme_ratings(inliers.data.get("rating", np.empty(0))),
        DaySummary.from_times(inliers.data.get("time", np.empty(0, np.int64))),
        int(np.count_nonzero(merged.lengths > max_user_items)),
        len(merged.indices) - len(inliers.indices),
    )


def _summarize_degrees(
    user_degrees: np.ndarray, item_degrees: np.ndarray
) -> AxisPair[DegreeSummary]:
    return AxisPair(*map(DegreeSummary.from_counts, (user_degrees, item_degrees)))
