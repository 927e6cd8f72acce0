"""Selects the files of a partitioned directory that `where`, `window` and `--as-of` need.

A partition's date need not be that of its rows. Late and backfilled rows are common, and can be in
any later partition, so a later file is skipped only on proof. A row is not written before it
occurs, so older partitions are skipped by name, once their parquet statistics confirm that, or for
other files a sample.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING

import numpy as np

from cfspark.common.reference_time import DaySummary
from cfspark.common.timestamps import DAY
from cfspark.ingest.discovery import SourceFile
from cfspark.ingest.inspection import INSPECTION_THREAD_COUNT, SourceListing
from cfspark.ingest.parquet_footer import TimeRange, read_time_ranges
from cfspark.ingest.partition_dates import PartitionPeriod, parse_partition_period
from cfspark.ingest.partition_filter import filter_partitions
from cfspark.ingest.pruned_input import PrunedInput
from cfspark.ingest.selection import TIME_ZONE_MARGIN, Selection
from cfspark.ingest.source_settings import EventSource

if TYPE_CHECKING:
    from pyspark.sql import SparkSession

_SCAN_SAMPLE_SIZE = 8


class FilePruner:
    """A `Pruner` of files. `scan_days` reads the given files and summarizes their timestamps."""

    def __init__(
        self,
        listing: SourceListing,
        source: EventSource,
        files: Sequence[SourceFile],
        time_column: str | None,
        scan_days: Callable[[list[SourceFile]], DaySummary],
    ) -> None:
        self._listing, self._source, self._files = listing, source, list(files)
        self._time_column, self._scan_days = time_column or "", scan_days
        self._group = listing.inspect_last_file()
        self._periods: dict[str, PartitionPeriod] = {
            file.uri: period
            for file in (files if time_column else ())
            if file.size
            and (period := parse_partition_period(file.partition_values, self._time_column))
        }

    @property
    def time_resolution(self) -> int:
        return max(period.end - 1 - period.start for period in self._periods.values())

    def estimate_days(self) -> DaySummary | None:
        """Each partition's bytes, spread evenly over its days."""
        period_bytes: Counter[PartitionPeriod] = Counter()
        for file in self._files:
            if period := self._periods.get(file.uri):
                period_bytes[period] += file.size
        summaries = []
        for period, byte_count in period_bytes.items():
            starts = np.arange(period.start, period.end, DAY)
            counts = np.full(len(starts), byte_count // len(starts) + 1)
            summaries.append(DaySummary(counts, starts, starts + DAY - 1))
        return DaySummary.merge_summaries(summaries) if summaries else None

    def select_rows(self, start: int | None, end: int | None) -> Selection:
        older = [] if start is None else self._list_older_files(start)
        notes: tuple[str, ...] = ()
        if older and not self._verify_partition_dates(older):
            older = []
            notes = (
                f"Partitions before {self._listing.key}.window were read too, because their dates "
                f"could not be shown to bound the column {self._time_column}.",
            )
        later = [] if end is None else self._list_later_files(end)
        skipped_uris = {file.uri for file in older + later}
        files = [file for file in self._files if file.uri not in skipped_uris]
        file_count = len(self._listing.files) - len(files)
        byte_count = self._listing.byte_count - sum(file.size for file in files)
        pruned = PrunedInput(file_count, byte_count) if file_count else None
        return Selection(files, pruned, omits_older_rows=bool(older), notes=notes)

    def _list_older_files(self, start: int) -> list[SourceFile]:
        """The files of the partitions before `start`, oldest first."""
        dated = [file for file in self._files if file.uri in self._periods]
        older = [file for file in dated if self._get_time_limit(file) <= start]
        return sorted(older, key=self._get_time_limit)

    def _list_later_files(self, end: int) -> list[SourceFile]:
        """The files that are certain to have no row before `end`."""
        later = [
            file
            for file in self._files
            if file.uri in self._periods and self._periods[file.uri].start >= end
        ]
        if all(map(self._is_dated_by_partition, later)):
            return later
        return [
            file
            for file, ranges in zip(later, self._read_time_ranges(later), strict=True)
            if ranges is not None and all(time_range.min_time >= end for time_range in ranges)
        ]

    def _verify_partition_dates(self, files: list[SourceFile]) -> bool:
        """Whether `files`, which are in date order, appear to have no row after their partition."""
        if all(map(self._is_dated_by_partition, files)):
            return True
        file_ranges = self._read_time_ranges(files)
        if None not in file_ranges:
            return all(
                time_range.max_time < self._get_time_limit(file)
                for file, ranges in zip(files, file_ranges, strict=True)
                for time_range in ranges or ()
            )
        max_times = self._scan_days(_sample_files(files, _SCAN_SAMPLE_SIZE)).max_times
        return len(max_times) > 0 and max_times[-1] < self._get_time_limit(files[-1])

    def _get_time_limit(self, file: SourceFile) -> int:
        return self._periods[file.uri].end + TIME_ZONE_MARGIN

    def _is_dated_by_partition(self, file: SourceFile) -> bool:
        """Whether the time column is the partition's date itself."""
        is_hidden = self._time_column in (_get_text_columns(self._listing) or ())
        return self._periods[file.uri].column == self._time_column and not is_hidden

    def _read_time_ranges(self, files: list[SourceFile]) -> list[list[TimeRange] | None]:
        def read_ranges(file: SourceFile) -> list[TimeRange] | None:
            if self._group.format != "parquet" or self._time_column in file.partition_columns:
                return None
            return read_time_ranges(file, self._time_column, self._source.time_format)

        with ThreadPoolExecutor(INSPECTION_THREAD_COUNT) as pool:
            return list(pool.map(read_ranges, files))


def select_matching_files(
    spark: SparkSession, listing: SourceListing, condition: str | None
) -> list[SourceFile]:
    """The files of `listing` whose partition values do not rule out `condition`."""
    if not condition:
        return listing.files
    return filter_partitions(spark, listing.files, condition, _get_text_columns(listing))


def _get_text_columns(listing: SourceListing) -> tuple[str, ...] | None:
    dialect = listing.inspect_last_file().dialect
    return dialect.columns if dialect else None


def _sample_files(files: list[SourceFile], max_count: int) -> list[SourceFile]:
    """Evenly spaced `files`, including the first and the last."""
    indexes = np.linspace(0, len(files) - 1, min(max_count, len(files))).round().astype(int)
    return [files[index] for index in indexes]
