"""The times in a served run's manifest that later runs are compared with.

Dates after the run's start and outlying dates are ignored, so that they block no later run.
"""

from __future__ import annotations

from dataclasses import dataclass

from cfspark.common.reference_time import DaySummary
from cfspark.common.timestamps import DAY, SECOND, parse_timestamp
from cfspark.storage.manifest import Manifest


@dataclass(frozen=True)
class TimeSpan:
    """Times are in microseconds since 1970."""

    as_of: int | None
    days: dict[str, int]
    """Rows per ISO date, without the ignored days."""
    future_row_count: int
    """Rows dated so long after the run's start that the reader would reject them."""
    min_newest: int | None = None
    max_newest: int | None = None
    """Bounds on the newest row's time. They differ if the manifest's `newest` is ignored."""

    @staticmethod
    def from_manifest(manifest: Manifest) -> TimeSpan:
        started = parse_timestamp(manifest.started)
        as_of = parse_timestamp(manifest.as_of) if manifest.as_of else None
        # `started` is truncated to a whole second.
        as_of = None if as_of is None or as_of >= started + SECOND else as_of
        midnights = {day: parse_timestamp(day) for day in manifest.days}
        past_counts = {
            midnights[day] // DAY: row_count
            for day, row_count in manifest.days.items()
            if midnights[day] <= started
        }
        future_row_count = sum(
            count for day, count in manifest.days.items() if midnights[day] > started + DAY
        )
        last_midnight = DaySummary.from_day_counts(past_counts).find_reference_time()
        if last_midnight is None or manifest.newest is None:
            return TimeSpan(as_of, {}, future_row_count)
        days = {
            day: count for day, count in manifest.days.items() if midnights[day] <= last_midnight
        }
        newest = parse_timestamp(manifest.newest)
        max_newest = min(newest, last_midnight + DAY - 1)
        min_newest = newest if newest <= min(max_newest, started) else min(newest, last_midnight)
        return TimeSpan(as_of, days, future_row_count, min_newest, max_newest)
