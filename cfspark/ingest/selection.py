"""The part of a source to read, and the interface of the classes that choose it."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from cfspark.common.reference_time import DaySummary
from cfspark.common.timestamps import DAY
from cfspark.ingest.discovery import SourceFile
from cfspark.ingest.pruned_input import PrunedInput

# Exceeds every UTC offset, since a partition's date or a database's clock may be in any zone.
TIME_ZONE_MARGIN = DAY
# Factors by which the estimated row counts of the unread days may be wrong.
_ESTIMATE_ERROR_FACTORS = (1 / 8, 1, 8)


@dataclass(frozen=True)
class Selection:
    """A superset of the rows that validation keeps. The default is the entire source."""

    files: list[SourceFile] | None = None
    pruned: PrunedInput | None = None
    omits_older_rows: bool = False
    notes: tuple[str, ...] = ()


class Pruner(Protocol):
    def select_rows(self, start: int | None, end: int | None) -> Selection:
        """At least the rows that satisfy `where` and have a timestamp in [`start`, `end`)."""

    def estimate_days(self) -> DaySummary | None:
        """Counts about proportional to each day's rows, or None if time cannot prune the source."""

    @property
    def time_resolution(self) -> int:
        """The expected error of the times in `estimate_days`."""


def select_days(days: DaySummary, day_mask: np.ndarray) -> DaySummary:
    return DaySummary(days.row_counts[day_mask], days.min_times[day_mask], days.max_times[day_mask])


def find_reference_candidates(read: DaySummary, estimate: DaySummary, start: int) -> set[int]:
    """The possible reference times of a source of which the rows from `start` on were `read`.

    Whether the newest rows are outliers depends on the older ones. So the reference time is
    computed without them, and with their `estimate` at several scales.
    """
    older = select_days(estimate, estimate.max_times < start)
    read_weight = max(estimate.row_counts.sum() - older.row_counts.sum(), 1)
    older_counts = older.row_counts * (read.row_counts.sum() / read_weight)
    summaries = [read]
    for factor in _ESTIMATE_ERROR_FACTORS:
        counts = np.ceil(older_counts * factor).astype(np.int64)
        scaled = DaySummary(counts, older.min_times, older.max_times)
        summaries.append(DaySummary.merge_summaries([scaled, read]))
    return {time for days in summaries if (time := days.find_reference_time()) is not None}
