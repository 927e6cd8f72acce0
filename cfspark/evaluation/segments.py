"""Segments: the subsets of the ground truth for which metrics are reported separately."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from cfspark.common.reference_time import DaySummary
from cfspark.data.entity_table import CategoricalColumn
from cfspark.data.interactions import Interactions
from cfspark.distributed.collectives import partition_vector
from cfspark.distributed.values import Broadcast, Partitioned
from cfspark.kernels.csr import CsrBlock

_HEAD_FRACTION = 0.2


@dataclass(frozen=True)
class Dimension:
    """A set of disjoint segments."""

    names: list[str]
    codes: Partitioned[np.ndarray]
    """For each ground truth entry, the index of its segment in `names`, or -1."""


class _TimeSummary(NamedTuple):
    days: DaySummary
    negated_days: DaySummary
    """Negation turns early outliers into late ones, which `DaySummary` detects."""


class _Period(NamedTuple):
    start: int
    end: int


def build_basic_dimensions(
    ground_truth: Partitioned[CsrBlock], train: Interactions
) -> list[Dimension]:
    is_cold = ground_truth.map(
        lambda block, seen: block.repeat_per_entry(seen.lengths == 0), train.seen
    )
    return [Dimension(["all"], is_cold.map(np.zeros_like)), Dimension(["warm", "cold"], is_cold)]


def build_detailed_dimensions(
    ground_truth: Partitioned[CsrBlock],
    has_times: bool,
    train: Interactions,
    user_labels: Mapping[str, CategoricalColumn],
    item_labels: Mapping[str, CategoricalColumn],
) -> list[Dimension]:
    def segment_by_user(name: str, labels: list[str], codes: Broadcast[np.ndarray]) -> Dimension:
        user_codes = partition_vector(codes, ground_truth.partition_count)
        entry_codes = ground_truth.map(CsrBlock.repeat_per_entry, user_codes)
        return Dimension([f"{name}={label}" for label in labels], entry_codes)

    def segment_by_item(name: str, labels: list[str], codes: Broadcast[np.ndarray]) -> Dimension:
        entry_codes = ground_truth.map(lambda block, item_codes: item_codes[block.indices], codes)
        return Dimension([f"{name}={label}" for label in labels], entry_codes)

    activity_codes = train.counts["seen"].users.map(_assign_activity_terciles)
    dimensions = [
        segment_by_user("activity", ["low", "medium", "high"], activity_codes),
        segment_by_item("items", ["head", "tail"], train.popularity.map(_mark_tail_items)),
        *(segment_by_user(key, column.names, column.codes) for key, column in user_labels.items()),
        *(segment_by_item(key, column.names, column.codes) for key, column in item_labels.items()),
    ]
    if has_times:
        times = ground_truth.map(lambda block: block.data["time"])
        period = times.map(_summarize_times).all_gather().map(_find_period)
        names = ["time=early", "time=middle", "time=late"]
        dimensions.append(Dimension(names, times.map(_assign_time_intervals, period)))
    return dimensions


def _assign_activity_terciles(degrees: np.ndarray) -> np.ndarray:
    """The tercile of each warm user's number of training interactions; -1 for a cold user."""
    bounds = np.quantile(degrees[degrees > 0], [1 / 3, 2 / 3]) if degrees.any() else [0, 0]
    return np.where(degrees > 0, np.searchsorted(bounds, degrees), -1)


def _mark_tail_items(popularity: np.ndarray) -> np.ndarray:
    """0 for the top `_HEAD_FRACTION` of the items with a positive interaction, else 1."""
    codes = np.ones(len(popularity), np.int32)
    head_size = int(np.ceil(_HEAD_FRACTION * np.count_nonzero(popularity)))
    codes[np.argsort(-popularity, kind="stable")[:head_size]] = 0
    return codes


def _summarize_times(times: np.ndarray) -> _TimeSummary:
    return _TimeSummary(DaySummary.from_times(times), DaySummary.from_times(-times))


def _find_period(summaries: list[_TimeSummary]) -> _Period:
    """The first and last timestamps that are not outliers."""
    days = DaySummary.merge_summaries(summary.days for summary in summaries)
    negated_days = DaySummary.merge_summaries(summary.negated_days for summary in summaries)
    return _Period(-(negated_days.find_reference_time() or 0), days.find_reference_time() or 0)


def _assign_time_intervals(times: np.ndarray, period: _Period) -> np.ndarray:
    """Divide `period` into three equal intervals. An outlier belongs to the nearest one."""
    fractions = (times - period.start) / max(period.end - period.start, 1)
    return np.clip(fractions * 3, 0, 2).astype(np.int32)
