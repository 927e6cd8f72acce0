"""Merged interactions, cached once, and the matrices that models share."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from cfspark.common.errors import InputError
from cfspark.common.reference_time import DaySummary
from cfspark.common.timestamps import STEP, format_timestamp, parse_duration
from cfspark.data.degrees import DegreeSummary
from cfspark.data.events import EventTable, merge_duplicates
from cfspark.data.feedback import FeedbackSettings
from cfspark.data.id_mapping import IdMapping
from cfspark.data.outliers import find_rating_scale
from cfspark.data.sequences import build_sequences
from cfspark.data.subsets import (
    AxisPair,
    PartitionSummary,
    compute_subsets,
    drop_long_rows,
    select_subset,
)
from cfspark.distributed.matrix import SparseMatrix, compute_column_sums
from cfspark.distributed.quantile import compute_quantile
from cfspark.distributed.values import Broadcast, Partitioned
from cfspark.kernels.csr import CsrBlock

# The lower bound of a weight, such that a product of three weights does not underflow.
MIN_WEIGHT = 1e-100
_MAX_RATING_MAGNITUDE = 1e15
# A hyperparameter search tries many half-lives, and must not cache a matrix for each.
_MAX_CACHED_MATRICES = 8


class _Weighting(NamedTuple):
    use_weights: bool
    half_life: float | None
    """In microseconds."""


@dataclass(eq=False, repr=False)
class Interactions:
    """One entry per (user, item), in the subsets "seen", "used" and "liked": see `subsets`."""

    id_mapping: IdMapping
    fields: frozenset[str]
    feedback: FeedbackSettings
    max_user_items: int | None
    """The configured limit, or else the one that excludes the outlier users."""
    merged: Partitioned[CsrBlock]
    """Each entry has "liked", and any of "used", "rating", "weight" and "time"."""
    seen: Partitioned[CsrBlock]
    """The entries of `merged`, without data."""
    counts: dict[str, AxisPair[Broadcast[np.ndarray]]]
    """For each subset, the entry count of each user and of each item."""
    degrees: dict[str, AxisPair[DegreeSummary]]
    scale: tuple[float, float]
    """The minimum and maximum rating, excluding outliers."""
    reference_time: int | None
    """The latest timestamp that is not an outlier."""
    now: int | None
    """The time from which ages are measured."""
    late_entry_count: int
    """The number of entries after `reference_time`."""
    summaries: list[PartitionSummary]
    unmerged: Partitioned[CsrBlock] | None
    """The events, which only fitting reads."""

    _sequences: Partitioned[CsrBlock] | None = field(default=None, init=False)
    _matrices: dict[_Weighting, SparseMatrix] = field(default_factory=dict, init=False)
    _recent_popularity: dict[float, Broadcast[np.ndarray]] = field(default_factory=dict, init=False)
    _median_age: int | None = field(default=None, init=False)

    @staticmethod
    def from_events(
        events: EventTable, feedback: FeedbackSettings, now: int | None = None
    ) -> Interactions:
        """Merge and cache `events`. This takes one job, and a second if there are outlier users."""
        id_mapping, max_user_items = events.id_mapping, feedback.max_user_items
        rows = events.rows
        if feedback.time_format == "ordinal" and "time" in events.fields:
            rows = rows.map(_align_last_steps)
        merged = rows.map(merge_duplicates, feedback.duplicates, feedback.liked_from)
        subsets = compute_subsets(merged, id_mapping, feedback, max_user_items)
        if max_user_items is None and subsets.detected_max_user_items is not None:
            max_user_items = subsets.detected_max_user_items
            subsets = compute_subsets(subsets.merged, id_mapping, feedback, max_user_items)

        summaries = subsets.summaries
        scale = find_rating_scale(
            [summary.extreme_ratings for summary in summaries],
            subsets.degrees["seen"].users.entry_count - _count_outlier_entries(summaries),
        )
        if "rating" in events.fields and _MAX_RATING_MAGNITUDE < max(map(abs, scale)) < np.inf:
            raise InputError(
                f"A rating is beyond ±{_MAX_RATING_MAGNITUDE:g}. Select the rating column with "
                "--set input.rating=NAME, or ignore ratings with --set input.rating=none."
            )
        days = DaySummary.merge_summaries(summary.days for summary in summaries)
        reference_time = days.find_reference_time()
        return Interactions(
            id_mapping=id_mapping,
            fields=events.fields,
            feedback=feedback,
            max_user_items=max_user_items,
            merged=subsets.merged,
            seen=subsets.seen,
            counts=subsets.counts,
            degrees=subsets.degrees,
            scale=scale,
            reference_time=reference_time,
            now=reference_time if now is None else now,
            late_entry_count=0 if reference_time is None else days.count_rows_after(reference_time),
            summaries=summaries,
            unmerged=rows,
        )

    @property
    def shape(self) -> tuple[int, int]:
        return self.id_mapping.users.size, self.id_mapping.items.size

    @property
    def excluded_counts(self) -> dict[str, int]:
        """The number of entries that are excluded from training, by reason."""
        outlier_count = _count_outlier_entries(self.summaries)
        unused_count = self.count_entries("seen") - self.count_entries("used")
        counts = {
            "above max_user_items": outlier_count,
            "below min_user_items or min_item_users": unused_count - outlier_count,
        }
        return {reason: count for reason, count in counts.items() if count}

    @property
    def notes(self) -> list[str]:
        """A message for each kind of outlier in the data."""
        notes = []
        if user_count := sum(summary.outlier_user_count for summary in self.summaries):
            notes.append(
                f"{user_count:,} outlier user(s) have over {self.max_user_items:,} items and are "
                "excluded from training. Raise input.max_user_items to include them."
            )
        if self.late_entry_count:
            notes.append(
                f"{self.late_entry_count:,} interaction(s) have outlier timestamps, long after "
                f"{format_timestamp(self.reference_time)}. They are weighted as if they had the "
                "median age."
            )
        low, high = self.scale
        ratings = np.concatenate([summary.extreme_ratings.values for summary in self.summaries])
        if len(outliers := ratings[(ratings < low) | (ratings > high)]):
            notes.append(
                f"Outlier ratings such as {outliers.max():g} are clipped to the range of the "
                f"others, {low:g} to {high:g}."
            )
        return notes

    @property
    def events(self) -> Partitioned[CsrBlock]:
        """`merged` without the subset masks: events that merge to these interactions."""

        def drop_masks(block: CsrBlock) -> CsrBlock:
            names = [name for name in block.data if name not in ("liked", "used")]
            return block.with_data(**{name: block.data[name] for name in names})

        return self.merged.map(drop_masks)

    @property
    def popularity(self) -> Broadcast[np.ndarray]:
        """Each item's number of positive interactions."""
        return self.counts["liked"].items

    @cached_property
    def ratings(self) -> SparseMatrix:
        """The users × items matrix of all used ratings, positive or not."""
        if "rating" not in self.fields:
            raise InputError(
                "A model needs ratings, and the input has none. Select the rating column with "
                "--set input.rating=NAME, or use a model for implicit feedback."
            )
        rows = self.merged.map(
            lambda block, scale: select_subset(block, "used", block.data["rating"].clip(*scale)),
            self.scale,
        )
        return SparseMatrix.from_rows(
            rows, self.shape, self.count_entries("used"), self.counts["used"], is_binary=False
        )

    def count_entries(self, subset: str) -> int:
        return self.degrees[subset].users.entry_count

    def remove_outlier_users(self, events: EventTable) -> EventTable:
        """`events` without the users above `max_user_items`, so that they affect no split."""
        if self.max_user_items is None:
            return events
        user_mask = self.seen.map(lambda block, limit: block.lengths <= limit, self.max_user_items)
        return events.filter_events(events.rows.map(CsrBlock.repeat_per_entry, user_mask)).persist()

    def compute_recent_popularity(self, half_life: str | None) -> Broadcast[np.ndarray]:
        """`popularity`, with each interaction decayed by its age."""
        duration = self.resolve_half_life(half_life)
        if duration is None:
            return self.popularity
        if duration not in self._recent_popularity:
            rows = self._build_positive_rows(_Weighting(False, duration))
            sums = compute_column_sums(rows, self.popularity, self.shape[1])
            self._recent_popularity[duration] = sums.persist()
        return self._recent_popularity[duration]

    def get_positive_matrix(
        self, use_weights: bool = False, half_life: str | None = None
    ) -> SparseMatrix:
        """The users × items matrix of positive interactions.

        A value is 1, or with `use_weights` the rating or ln(1 + weight), times the time decay.
        """
        weighting = _Weighting(use_weights, self.resolve_half_life(half_life))
        if weighting not in self._matrices:
            if len(self._matrices) >= _MAX_CACHED_MATRICES:
                del self._matrices[next(iter(self._matrices))]
            is_binary = weighting == _Weighting(False, None)
            rows = self._binary_rows if is_binary else self._build_positive_rows(weighting)
            self._matrices[weighting] = SparseMatrix.from_rows(
                rows, self.shape, self.count_entries("liked"), self.counts["liked"], is_binary
            )
        return self._matrices[weighting]

    def get_sequences(self) -> Partitioned[CsrBlock]:
        """See `build_sequences`. The events must have times."""
        if self._sequences is None:
            assert self.unmerged is not None
            sequences = self.unmerged.map(build_sequences, self.merged, self.feedback.liked_from)
            self._sequences = sequences.persist()
        return self._sequences

    def release_events(self) -> None:
        """Let Spark unpersist what only fitting needs. No sequence model can be fitted after it."""
        self.unmerged = self._sequences = None

    def require_clock_times(self, setting: str) -> None:
        if self.feedback.time_format == "ordinal":
            raise InputError(
                f'{setting} is a duration, but with time_format = "ordinal" times count steps.'
            )

    def resolve_half_life(self, half_life: str | None) -> float | None:
        """A `HalfLife` in microseconds, or None if it has no effect. A percentage may run a job."""
        if half_life is None:
            return None
        if half_life.endswith("%"):
            return float(half_life[:-1]) / 100 * self._compute_median_age() or None
        if "time" not in self.fields:
            raise InputError(
                f'A half-life of "{half_life}" needs times, and the input has none. '
                "Select the timestamp column with --set input.time=NAME."
            )
        self.require_clock_times(f'A half-life of "{half_life}"')
        return parse_duration(half_life)

    @cached_property
    def _binary_rows(self) -> Partitioned[CsrBlock]:
        if self.count_entries("liked") == self.count_entries("seen"):
            return self.seen
        return self.merged.map(select_subset, "liked").persist()

    def _build_positive_rows(self, weighting: _Weighting) -> Partitioned[CsrBlock]:
        merged = self.merged
        if weighting.half_life and self.late_entry_count:
            median_age = self._compute_median_age()
            merged = merged.map(_replace_late_times, self.reference_time, median_age)
        return merged.map(_weight_positive_entries, weighting, self.scale, self.now)

    def _compute_median_age(self) -> int:
        """The age at `reference_time`, excluding outliers. Only the first call submits a job."""
        if self.reference_time is None:
            return 0
        if self._median_age is None:
            inliers = self.merged.map(drop_long_rows, self.max_user_items or np.inf)
            times = inliers.map(
                lambda block, max_time: block.data["time"][block.data["time"] <= max_time],
                self.reference_time,
            )
            median_time = compute_quantile(times, 0.5)
            self._median_age = 0 if median_time is None else self.reference_time - median_time
            if self.feedback.time_format == "ordinal":
                self._median_age = max(self._median_age, STEP)
        return self._median_age


def _count_outlier_entries(summaries: list[PartitionSummary]) -> int:
    return sum(summary.outlier_entry_count for summary in summaries)


def _align_last_steps(events: CsrBlock) -> CsrBlock:
    """Shift each user's positions to end at 0, so that an age is the steps before the last one."""
    times, last_times = events.data["time"], np.full(len(events), np.iinfo(np.int64).min)
    np.maximum.at(last_times, events.row_indices, times)
    return events.with_data(**events.data | {"time": times - events.repeat_per_entry(last_times)})


def _replace_late_times(merged: CsrBlock, reference_time: int, median_age: int) -> CsrBlock:
    times = merged.data["time"]
    times = np.where(times > reference_time, reference_time - median_age, times)
    return merged.with_data(**merged.data | {"time": times})


def _weight_positive_entries(
    merged: CsrBlock, weighting: _Weighting, scale: tuple[float, float], now: int
) -> CsrBlock:
    values = np.ones(len(merged.indices))
    if weighting.use_weights and "rating" in merged.data:
        values = merged.data["rating"].clip(*scale)
    elif weighting.use_weights:
        values = np.log1p(np.maximum(merged.data["weight"], MIN_WEIGHT))
    if weighting.half_life:
        ages = np.maximum(now - merged.data["time"], 0)
        values = values * np.maximum(np.exp2(-ages / weighting.half_life), MIN_WEIGHT)
    return select_subset(merged, "liked", values)
