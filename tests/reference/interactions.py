"""Merges rows into dense matrices with one interaction per (user, item). Also the tie rule."""

import csv
from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 604_800}


class Row(NamedTuple):
    user: Any
    item: Any
    rating: float | None = None
    time: float | None = None  # seconds
    weight: float = 1


@dataclass(frozen=True)
class DenseInteractions:
    """Ids are sorted. Ratings, weights and times are NaN where a pair is not seen."""

    users: list
    items: list
    seen: np.ndarray
    liked: np.ndarray
    ratings: np.ndarray | None
    weights: np.ndarray
    times: np.ndarray | None

    def swap_axes(self):
        """Return the transposed interactions: users and items exchange roles."""
        tables = {name: t.T for name, t in vars(self).items() if isinstance(t, np.ndarray)}
        return replace(self, users=self.items, items=self.users, **tables)

    @property
    def popularity(self):
        """The number of positive interactions of each item."""
        return self.liked.sum(axis=0)

    @property
    def activity(self):
        """The number of positive interactions of each user."""
        return self.liked.sum(axis=1)

    def compute_values(self, *, use_weights=False, half_life=None, as_of=None):
        """Return x: the weight of each positive interaction, and 0 elsewhere."""
        x = self.liked.astype(float)
        if use_weights:
            x = self.ratings if self.ratings is not None else np.log1p(self.weights.clip(min=0))
        if half_life is not None:
            now = np.nanmax(self.times) if as_of is None else as_of
            x = x * 0.5 ** ((now - self.times) / parse_seconds(half_life))
        return np.where(self.liked, x, 0.0)


def merge_rows(rows, *, liked_from=0, duplicates=None):
    """Merge duplicate rows. Each is a `Row`, or a tuple of its fields."""
    rows = [Row(*row) for row in rows]
    rated, timed = rows[0].rating is not None, rows[0].time is not None
    duplicates = duplicates or ("sum" if not rated else "last" if timed else "mean")
    users, items = sorted({row.user for row in rows}), sorted({row.item for row in rows})

    rows_by_pair = defaultdict(list)
    for row in rows:
        rows_by_pair[users.index(row.user), items.index(row.item)].append(row)

    ratings, weights, times = np.full((3, len(users), len(items)), np.nan)
    for pair, group in rows_by_pair.items():
        timestamps = [row.time or 0 for row in group]
        times[pair] = max(timestamps)
        row_weights = [row.weight for row in group]
        weights[pair] = _merge_values(row_weights, timestamps, "sum" if rated else duplicates)
        if rated:
            ratings[pair] = _merge_values([row.rating for row in group], timestamps, duplicates)

    return DenseInteractions(
        users=users,
        items=items,
        seen=~np.isnan(weights),
        liked=ratings >= liked_from if rated else weights > 0,
        ratings=ratings if rated else None,
        weights=weights,
        times=times if timed else None,
    )


def _merge_values(values, times, rule):
    if rule == "last":
        _, value = max(zip(times, values, strict=True))  # on equal times, the higher
        return value
    return {"mean": fmean, "sum": sum, "max": max}[rule](values)


def rank_scores(scores, counts):
    """Sort the scored positions by descending score, descending count and ascending id."""
    scored = np.flatnonzero(~np.isnan(scores)).tolist()
    return sorted(scored, key=lambda b: (-round_score(scores[b]), -counts[b], b))


def round_score(score):
    """Round to 12 digits, so that mathematically equal scores compare equal."""
    return float(f"{score:.12g}")


def parse_seconds(duration):
    """Convert a duration such as "30d" to seconds. A number is returned unchanged."""
    return float(duration[:-1]) * SECONDS[duration[-1]] if isinstance(duration, str) else duration


def parse_rows(text):
    """Parse "u1,A,5,100 u2,B,3,200". Ids are strings."""
    return [_parse_row(row.split(",")) for row in text.split()]


def load_table(name):
    """Load the rows of a file in tests/tables. Ids are strings."""
    with (Path(__file__).parents[1] / "tables" / name).open(newline="") as file:
        _header, *rows = csv.reader(file)
    return [_parse_row(fields) for fields in rows]


def _parse_row(fields):
    user, item, *numbers = fields
    return Row(user, item, *map(float, numbers))
