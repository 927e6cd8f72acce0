"""Reads user-item events from a configured source or a DataFrame into `SourceRows`."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from time import time as get_epoch_seconds
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pyarrow as pa

from cfspark.common.errors import InputError
from cfspark.common.reference_time import DaySummary
from cfspark.common.timestamps import DAY, SECOND, TimeFormat, parse_duration
from cfspark.distributed.values import create_partition_indexes
from cfspark.ingest.accounting import check_row_counts, count_rows, describe_rows, describe_title
from cfspark.ingest.column_mapping import ID_ROLES, SourceKind, map_columns
from cfspark.ingest.column_names import match_column_names
from cfspark.ingest.column_source import (
    ColumnSource,
    open_dataframe,
    open_spark_source,
    open_text_source,
)
from cfspark.ingest.discovery import SourceFile
from cfspark.ingest.event_columns import describe_mapping, sample_unused_times
from cfspark.ingest.file_pruning import FilePruner, select_matching_files
from cfspark.ingest.format_inference import merge_inferences
from cfspark.ingest.inspection import SourceListing, list_source
from cfspark.ingest.loading import load_dataframes, translate_spark_errors
from cfspark.ingest.plausibility import YEAR_1973, Objection, check_parsed_values
from cfspark.ingest.pushdown import TablePruner
from cfspark.ingest.selection import Pruner, Selection, find_reference_candidates, select_days
from cfspark.ingest.source_rows import SourceRows
from cfspark.ingest.source_settings import Column, EventSource
from cfspark.ingest.text_reader import ScanResult, TextReader
from cfspark.ingest.validation import PartitionSummary, ValidationOptions, sample_evenly
from cfspark.ingest.value_parsing import get_fixed_id_formats

if TYPE_CHECKING:
    from pyspark.sql import DataFrame, SparkSession

_MAX_WINDOW_ATTEMPTS = 3


def read_events(
    spark: SparkSession,
    source: EventSource,
    *,
    as_of: int | None = None,
    key: str = "input",
    kind: SourceKind = "log",
    id_formats: Mapping[str, str] | None = None,
    listing: SourceListing | None = None,
) -> SourceRows:
    """The valid rows of `source` with a timestamp before `as_of`. Duplicates are not merged.

    `id_formats` gives the format of text ids by role; None infers it from `source`.
    `listing` is the result of `check_source`; without it, the source is listed here.
    """
    listing = listing or list_source(source, key)
    reader = _EventReader(spark, source, listing, kind, as_of, id_formats or {})
    action = f"read {source.label} with {key}.where" if source.where else None
    notes: tuple[str, ...] = ()
    if kind == "log" and listing.is_prunable(as_of):
        try:
            with translate_spark_errors(source, action):
                return reader.read_pruned()
        except InputError as error:
            # A part can fail where the whole does not: its dates may be ambiguous, or too many of
            # its rows invalid. The entire source then determines the result, or the error.
            reason = str(error).partition("\n")[0].removesuffix(", such as:")
            notes = (f"Nothing was pruned, because reading only a part failed: {reason}",)
    with translate_spark_errors(source, action):
        return reader.read_selection(Selection(notes=notes))


def read_dataframe(
    dataframe: DataFrame,
    *,
    user: Column = None,
    item: Column = None,
    rating: Column = None,
    weight: Column = None,
    time: Column = None,
    time_format: TimeFormat = "auto",
    kind: SourceKind = "log",
) -> SourceRows:
    """The valid rows of `dataframe`, independent of its session's configuration."""
    roles = map_columns(
        dataframe.columns,
        kind,
        user=user,
        item=item,
        rating=rating,
        weight=weight,
        time=time,
        time_format=time_format,
    )
    opened, source = open_dataframe(dataframe, roles), EventSource(time_format=time_format)
    options = _build_options(opened, source, "the DataFrame", "input", kind, None, {})
    return _scan_rows(opened, source, options, kind)


class _OpenedSelection(NamedTuple):
    columns: ColumnSource
    options: ValidationOptions
    notes: list[str]


@dataclass
class _EventReader:
    spark: SparkSession
    source: EventSource
    listing: SourceListing
    kind: SourceKind
    as_of: int | None
    id_formats: Mapping[str, str]

    def read_selection(
        self, selection: Selection, opened: _OpenedSelection | None = None
    ) -> SourceRows:
        opened = opened or self._open_selection(selection, self.source)
        rows = _scan_rows(opened.columns, self.source, opened.options, self.kind)
        rows = replace(rows, notes=(*opened.notes, *selection.notes, *rows.notes))
        if pruned := selection.pruned:
            notes = (*rows.notes, pruned.format_note())
            return replace(rows, name=self.source.label, pruned=pruned, notes=notes)
        return rows

    def read_pruned(self) -> SourceRows:
        """Read only the part of the source that `where`, `window` and `as_of` can keep."""
        pruner, as_of = self._create_pruner(), self.as_of
        window = parse_duration(self.source.window) if self.source.window else None
        if window and as_of is None:
            return self._read_newest_window(pruner, window)
        start = as_of - window if window and as_of is not None else None
        return self.read_selection(pruner.select_rows(start, as_of))

    def _read_newest_window(self, pruner: Pruner, window: int) -> SourceRows:
        """Estimate the reference time, and read further back until the rows read confirm it."""
        estimate = pruner.estimate_days()
        estimate = estimate and select_days(estimate, estimate.min_times <= _get_max_time())
        if estimate is None or (estimated_time := estimate.find_reference_time()) is None:
            return self.read_selection(pruner.select_rows(None, None))
        start = estimated_time - pruner.time_resolution - window
        for _ in range(_MAX_WINDOW_ATTEMPTS):
            selection = pruner.select_rows(start, None)
            if not selection.omits_older_rows:
                return self.read_selection(selection)
            opened = self._open_selection(selection, self.source)
            days, options = _scan_days(opened.columns, opened.options)
            if not (candidates := find_reference_candidates(days, estimate, start)):
                break
            newest = min(candidates)
            if newest - window < start:
                start = newest - pruner.time_resolution - window
                continue
            # Outliers are filtered only if some row precedes the window, which may not be known.
            has_older_rows = days.min_times[0] < newest - window
            if len(candidates) > 1 or (days.count_rows_after(newest) and not has_older_rows):
                break
            options = replace(options, window_start=newest - window, window_end=newest)
            return self.read_selection(selection, opened._replace(options=options))
        return self.read_selection(pruner.select_rows(None, None))

    def _create_pruner(self) -> Pruner:
        unfiltered = self.source.model_copy(update={"where": None})

        def scan_files(files: list[SourceFile]) -> DaySummary:
            opened = self._open_selection(Selection(files), unfiltered)
            return _scan_days(opened.columns, replace(opened.options, as_of=None))[0]

        time_column = None
        if self.source.window or self.as_of is not None:
            files = self.listing.inspect_last_file().files if self.listing.files else None
            time_column = self._open_selection(Selection(files), unfiltered).columns.roles["time"]
        if not self.listing.files:
            return TablePruner(self.source, self._table, time_column)
        files = select_matching_files(self.spark, self.listing, self.source.where)
        return FilePruner(self.listing, self.source, files, time_column, scan_files)

    @cached_property
    def _table(self) -> DataFrame:
        return load_dataframes(self.spark, self.source, [])[0]

    def _open_selection(self, selection: Selection, source: EventSource) -> _OpenedSelection:
        spark, key, kind = self.spark, self.listing.key, self.kind
        groups = self.listing.inspect_files(selection.files)
        if groups and groups[0].dialect:
            columns = open_text_source(TextReader(spark, source, groups, key), source, kind)
        else:
            dataframes = load_dataframes(spark, source, groups) if groups else [self._table]
            if selection.pruned and selection.pruned.filter:
                dataframes = [dataframe.where(selection.pruned.filter) for dataframe in dataframes]
            columns = open_spark_source(dataframes, source, groups, kind, key)
        file_names = [file.name for group in groups for file in group.files]
        label = file_names[0] if len(file_names) == 1 else source.label
        options = _build_options(columns, source, label, key, kind, self.as_of, self.id_formats)
        notes = describe_title(groups)
        if columns.header and kind == "log":
            notes.insert(0, describe_mapping(columns.header, columns.roles))
        return _OpenedSelection(columns, options, notes)


def _scan_consistently(
    opened: ColumnSource, options: ValidationOptions
) -> tuple[ScanResult, dict[str, str], ValidationOptions]:
    """A scan in which every chunk used the same formats, those formats, and its options."""
    while True:
        result = opened.scan(options)
        inferences = (summary.inference for summary in result.summaries)
        inferred = merge_inferences(inferences, options.label, options.key)
        if inferred.is_consistent:
            return result, inferred.formats, options
        options = replace(options, fixed_formats={**inferred.formats, **options.fixed_formats})


def _scan_days(
    opened: ColumnSource, options: ValidationOptions
) -> tuple[DaySummary, ValidationOptions]:
    """The days of the valid rows, and `options` with any formats that the scan had to fix."""
    result, _, options = _scan_consistently(opened, options)
    return _merge_days(result.summaries), options


def _merge_days(summaries: list[PartitionSummary]) -> DaySummary:
    return DaySummary.merge_summaries(
        summary.day_summary for summary in summaries if summary.day_summary
    )


def _get_max_time() -> int:
    """The time after which a row is rejected as being in the future."""
    return int(get_epoch_seconds()) * SECOND + DAY


def _scan_rows(
    opened: ColumnSource, source: EventSource, options: ValidationOptions, kind: SourceKind
) -> SourceRows:
    """Scan until the formats, the time window and the positions of rejected rows are final."""
    window = parse_duration(source.window) if source.window and kind == "log" else None
    if window and options.as_of is not None:
        options = replace(options, window_start=options.as_of - window)
    id_types = opened.id_types
    while True:
        (summaries, (ids, columns, rejects)), formats, options = _scan_consistently(opened, options)
        counts = count_rows(summaries)
        days = _merge_days(summaries)
        oldest, newest = days.min_time, days.find_reference_time()
        if window and newest and options.window_start is None and (oldest or 0) < newest - window:
            options = replace(options, window_start=newest - window, window_end=newest)
        elif counts.rejected and (reopened := opened.reopen_with_positions()):
            opened = reopened
        else:
            break
    check_row_counts(summaries, options.label, options.key, source.max_rejected)
    samples = {
        role: sample_evenly(pa.concat_arrays([summary.samples[role] for summary in summaries]))
        for role in ID_ROLES
    }
    if kind == "log":
        ratings = np.concatenate([summary.rating_sample for summary in summaries])
        _check_guessed_columns(opened, source, samples, ratings, newest)
    fields = options.fields
    if kind == "lists" and "rank" not in fields:
        partition_indexes = create_partition_indexes(columns.spark, len(summaries))
        columns = columns.map(_add_row_order_rank, partition_indexes)
        fields |= {"rank"}
    return SourceRows(
        name=options.label,
        ids=ids,
        columns=columns,
        fields=fields,
        types=id_types,
        samples=samples,
        counts=counts,
        oldest=oldest,
        newest=newest,
        days=days.day_counts,
        rejects=rejects.to_dataframe("file string, row string, reason string")
        if counts.rejected
        else None,
        notes=tuple(describe_rows(summaries, formats)),
    )


def _check_guessed_columns(
    opened: ColumnSource,
    source: EventSource,
    samples: Mapping[str, pa.Array],
    ratings: np.ndarray,
    newest: int | None,
) -> None:
    is_named_rating = bool(match_column_names("rating", [opened.roles.get("rating", "")], 1))
    objections = check_parsed_values(samples, ratings, is_named_rating)
    # Small numbers order the events well enough, unless another column has their real times.
    is_near_1970 = newest is not None and newest < YEAR_1973 and source.time_format == "auto"
    if is_near_1970 and opened.header:
        for column in sample_unused_times(opened.header, opened.roles):
            evidence = f"holds times near 1970, and {column} holds timestamps"
            objections.append(Objection("time", evidence, [f"time={column}"]))
    for objection in objections:
        if opened.header and getattr(source, objection.role) is None:
            raise opened.header.build_implausible_error(objection, opened.roles[objection.role])


def _build_options(
    opened: ColumnSource,
    source: EventSource,
    label: str,
    key: str,
    kind: SourceKind,
    as_of: int | None,
    id_formats: Mapping[str, str],
) -> ValidationOptions:
    from pyspark.sql.pandas.types import to_arrow_type

    if kind == "log" and (as_of is not None or source.window):
        requirement = f"{f'{key}.window' if source.window else '--as-of'} needs timestamps"
        if "time" not in opened.roles:
            raise InputError(
                f"{requirement}, but {label} has no time column. "
                f"Specify one with --set {key}.time=NAME."
            )
        if source.time_format == "ordinal":
            raise InputError(f'{requirement}, but {key}.time_format is "ordinal".')
    event_weights = source.events if "event" in opened.roles else {}
    fields = {"rank" if role == "score" else role for role in opened.roles} - {"event"}
    configured_formats = source.model_dump(include={"decimal", "time_format"}, exclude_none=True)
    return ValidationOptions(
        label=label,
        key=key,
        id_types={role: to_arrow_type(id_type) for role, id_type in opened.id_types.items()},
        fields=frozenset(fields | {"weight"} if event_weights else fields),
        from_text=opened.from_text,
        position_unit=opened.position_unit,
        event_weights=event_weights,
        as_of=as_of,
        max_time=_get_max_time() if kind == "log" else None,
        fixed_formats=configured_formats | get_fixed_id_formats(id_formats),
    )


def _add_row_order_rank(columns: dict[str, np.ndarray], partition: int) -> dict[str, np.ndarray]:
    return columns | {"rank": np.arange(len(columns["user"]), dtype=float) + (partition << 32)}
