"""The reference time of the events: the newest timestamp that is not an outlier.

Decay, `input.window`, `rules.sold_within` and the gates measure from it, so a few mistyped dates
must not move it.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from cfspark.common.timestamps import DAY, SECOND

# The newest rows are outliers if they are at most `_MAX_OUTLIER_FRACTION` of the log and follow a
# long gap. The gap is measured in median ages, and a larger fraction needs a longer gap.
_MAX_OUTLIER_FRACTION = 0.05
_MIN_RELATIVE_GAP = 0.1
_RELATIVE_GAP_PER_FRACTION = 40
_MIN_GAP = 3600 * SECOND
# In a dense log, a few isolated rows are outliers after a shorter gap, for any total duration.
_ISOLATED_ROW_COUNT = 10
_MIN_ISOLATED_GAP = 2 * DAY
_SPACINGS_PER_ISOLATED_ROW = 100
# A gap up to this length, such as a long weekend, is normal if more rows than that follow it.
_MAX_NORMAL_GAP = 4 * DAY


@dataclass(frozen=True)
class DaySummary:
    """Parallel arrays with one element for each UTC day that has rows, in ascending order."""

    row_counts: np.ndarray
    min_times: np.ndarray
    max_times: np.ndarray

    @staticmethod
    def from_times(times: np.ndarray) -> DaySummary:
        return _group_by_day(np.broadcast_to(np.int64(1), len(times)), times, times)

    @staticmethod
    def from_day_counts(counts: Mapping[int, int]) -> DaySummary:
        """`counts` maps days since 1970 to row counts. Each row is taken to be at midnight."""
        times = np.array(list(counts), np.int64) * DAY
        return _group_by_day(np.array(list(counts.values()), np.int64), times, times)

    @staticmethod
    def merge_summaries(summaries: Iterable[DaySummary]) -> DaySummary:
        arrays = [(part.row_counts, part.min_times, part.max_times) for part in summaries]
        return _group_by_day(*np.concatenate([np.empty((3, 0), np.int64), *arrays], axis=1))

    @property
    def day_counts(self) -> dict[int, int]:
        return dict(zip((self.min_times // DAY).tolist(), self.row_counts.tolist(), strict=True))

    @property
    def min_time(self) -> int | None:
        return int(self.min_times[0]) if len(self.min_times) else None

    def find_reference_time(self) -> int | None:
        """The newest timestamp before the first outlying gap, or None if there are no rows."""
        if not len(self.row_counts):
            return None
        cumulative_counts = np.cumsum(self.row_counts)
        later_fractions = 1 - cumulative_counts[:-1] / cumulative_counts[-1]
        median_days = np.searchsorted(cumulative_counts, cumulative_counts[:-1] / 2)
        median_ages = self.max_times[:-1] - self.min_times[median_days]
        relative_gaps = np.maximum(_MIN_RELATIVE_GAP, _RELATIVE_GAP_PER_FRACTION * later_fractions)
        later_counts = cumulative_counts[-1] - cumulative_counts[:-1]
        row_spacings = 2 * median_ages / cumulative_counts[:-1]
        isolated_gaps = _SPACINGS_PER_ISOLATED_ROW * later_counts * row_spacings
        max_gaps = np.where(
            later_counts <= _ISOLATED_ROW_COUNT,
            np.minimum(relative_gaps * median_ages, np.maximum(isolated_gaps, _MIN_ISOLATED_GAP)),
            np.maximum(relative_gaps * median_ages, np.minimum(median_ages, _MAX_NORMAL_GAP)),
        )
        gaps = self.min_times[1:] - self.max_times[:-1]
        precedes_outliers = (later_fractions <= _MAX_OUTLIER_FRACTION + 1e-12) & (
            gaps > np.maximum(_MIN_GAP, max_gaps)
        )
        return int(self.max_times[np.append(precedes_outliers, True).argmax()])

    def count_rows_after(self, reference_time: int) -> int:
        return int(self.row_counts[self.min_times > reference_time].sum())


def _group_by_day(
    row_counts: np.ndarray, min_times: np.ndarray, max_times: np.ndarray
) -> DaySummary:
    days = min_times // DAY
    days -= days.min() if len(days) else 0
    totals = np.bincount(days, row_counts).astype(np.int64)
    minima = np.full(len(totals), np.iinfo(np.int64).max)
    maxima = np.full(len(totals), np.iinfo(np.int64).min)
    np.minimum.at(minima, days, min_times)
    np.maximum.at(maxima, days, max_times)
    return DaySummary(totals[totals > 0], minima[totals > 0], maxima[totals > 0])
