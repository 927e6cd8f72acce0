"""Outliers that would dominate the models: users with too many items, and off-scale ratings."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

_MIN_OUTLIER_ITEMS = 1000
_UPPER_QUARTILE_RATIO = 32
_GAP_RATIO = 3
_MAX_OUTLIER_USER_FRACTION = 0.2
_EXTREME_VALUE_COUNT = 256


def find_max_user_items(item_counts: np.ndarray) -> int | None:
    """The largest item count of an ordinary user, or None if no user is an outlier.

    An outlier has 1,000 items or more, and over 32 times the upper quartile or 3 times as
    many as any ordinary user. Outliers count only if they have most of the co-occurring pairs.

    >>> find_max_user_items(np.array([5, 8, 9, 12, 20, 4000]))
    20
    """
    counts = np.sort(item_counts[item_counts > 0]).astype(np.float64)
    first = max(int(len(counts) * (1 - _MAX_OUTLIER_USER_FRACTION)), 1)
    if len(counts) <= first:
        return None
    candidates, predecessors = counts[first:], counts[first - 1 : -1]
    is_outlier = (candidates >= _MIN_OUTLIER_ITEMS) & (
        (candidates > _UPPER_QUARTILE_RATIO * counts[(len(counts) - 1) * 3 // 4])
        | (candidates > _GAP_RATIO * predecessors)
    )
    ordinary, outliers = np.split(counts, [first + np.append(is_outlier, True).argmax()])
    return int(ordinary[-1]) if outliers @ outliers > ordinary @ ordinary else None


class ValueCounts(NamedTuple):
    """Distinct values in ascending order, each with its number of occurrences."""

    values: np.ndarray
    counts: np.ndarray


def count_extreme_ratings(ratings: np.ndarray) -> ValueCounts:
    """The lowest and the highest distinct ratings of one partition."""
    return _keep_extremes(*np.unique(ratings, return_counts=True))


def find_rating_scale(extremes: Sequence[ValueCounts], rating_count: int) -> tuple[float, float]:
    """The lowest and highest rating, excluding a few that are far from all others.

    >>> find_rating_scale([ValueCounts(np.array([1, 5, 45.0]), np.array([50, 50, 1]))], 101)
    (1.0, 5.0)
    """
    values, positions = np.unique(
        np.concatenate([part.values for part in extremes]), return_inverse=True
    )
    if not len(values):
        return np.inf, -np.inf
    counts = np.bincount(positions, np.concatenate([part.counts for part in extremes]))
    values, counts = _keep_extremes(values, counts)
    max_outliers = max(rating_count // 1000, min(rating_count // 20, 3))

    def count_candidates(counts_from_end: np.ndarray) -> int:
        within_limit = np.cumsum(counts_from_end[: _EXTREME_VALUE_COUNT - 1]) <= max_outliers
        return int(np.count_nonzero(within_limit))

    low, high = count_candidates(counts), len(values) - 1 - count_candidates(counts[::-1])
    while True:
        max_gap = _GAP_RATIO * max(values[high] - values[low], abs(values[high]), abs(values[low]))
        if high + 1 < len(values) and not 0 < max_gap < values[high + 1] - values[high]:
            high += 1
        elif low > 0 and not 0 < max_gap < values[low] - values[low - 1]:
            low -= 1
        else:
            return float(values[low]), float(values[high])


def _keep_extremes(values: np.ndarray, counts: np.ndarray) -> ValueCounts:
    middle = slice(_EXTREME_VALUE_COUNT, -_EXTREME_VALUE_COUNT)
    return ValueCounts(np.delete(values, middle), np.delete(counts, middle))
