"""Builds the filter that Spark pushes down to a database, a catalog table or a table format."""

from __future__ import annotations

from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from cfspark.common.reference_time import DaySummary
from cfspark.common.timestamps import DAY, SECOND, format_timestamp, parse_timestamp
from cfspark.ingest.loading import get_reader_options, quote_identifier
from cfspark.ingest.partition_filter import is_deterministic
from cfspark.ingest.pruned_input import PrunedInput
from cfspark.ingest.selection import TIME_ZONE_MARGIN, Selection
from cfspark.ingest.source_settings import EventSource
from cfspark.ingest.time_parsing import TICKS_PER_SECOND, infer_epoch_unit

if TYPE_CHECKING:
    from pyspark.sql import DataFrame

_TEMPORAL_TYPES = ("date", "timestamp", "timestamp_ntz")
_UNIT_SAMPLE_SIZE = 1000
# Bounds outside this range are omitted: not every database or integer type can represent them.
_MIN_BOUND, _MAX_BOUND = parse_timestamp("1900-01-01"), parse_timestamp("2200-01-01")
_PARTITIONING_OPTIONS = ("partitioncolumn", "lowerbound", "upperbound", "numpartitions")


class TablePruner:
    """A `Pruner` of a source that only Spark can open. `dataframe` has all of its rows."""

    time_resolution = 0

    def __init__(self, source: EventSource, dataframe: DataFrame, time_column: str | None) -> None:
        self._source, self._dataframe, self._time_column = source, dataframe, time_column or ""
        self._time_sql = quote_identifier(self._time_column)
        self._where = source.where if source.where and is_deterministic(source.where) else None

    def select_rows(self, start: int | None, end: int | None) -> Selection:
        lower = start is not None and self._format_bound(">=", start - TIME_ZONE_MARGIN)
        upper = end is not None and self._format_bound("<", end + TIME_ZONE_MARGIN)
        terms = [self._where] if self._where else []
        if bounds := " AND ".join(bound for bound in (lower, upper) if bound):
            # Rows with no timestamp are read, so that they count towards `max_rejected`.
            terms.append(f"{bounds} OR {self._time_sql} IS NULL")
        if not terms:
            return Selection()
        condition = terms[0] if len(terms) == 1 else " AND ".join(f"({term})" for term in terms)
        return Selection(pruned=PrunedInput(filter=condition), omits_older_rows=bool(lower))

    def estimate_days(self) -> DaySummary | None:
        """The rows of each day, from an aggregate of the time column alone."""
        if self._time_type is None:
            return None
        days = self._aggregate_in_postgresql() or self._aggregate_in_spark()
        times = (f"{self._format_micros(name)} {name}" for name in ("min_time", "max_time"))
        rows = days.selectExpr("row_count", *times).dropna().collect()
        values = np.array(rows, np.int64).reshape(-1, 3)
        values = values[(values[:, 1] >= _MIN_BOUND) & (values[:, 2] < _MAX_BOUND)]
        return DaySummary.merge_summaries([DaySummary(*values.T)])

    @cached_property
    def _time_type(self) -> str | None:
        """One of `_TEMPORAL_TYPES`, the unit of an integer column, or None for any other column."""
        type_name = dict(self._dataframe.dtypes).get(self._time_column)
        if type_name not in ("int", "bigint"):
            return type_name if type_name in _TEMPORAL_TYPES else None
        times = self._dataframe.selectExpr(f"{self._time_sql} time").dropna()
        sample = [time for (time,) in times.take(_UNIT_SAMPLE_SIZE)]
        return infer_epoch_unit(sample, self._source.time_format)

    def _format_bound(self, operator: str, time: int) -> str | None:
        if self._time_type is None or not _MIN_BOUND <= time < _MAX_BOUND:
            return None
        if self._time_type in TICKS_PER_SECOND:
            literal = str(time // SECOND * TICKS_PER_SECOND[self._time_type])
        else:
            text = str(format_timestamp(time))[: 10 if self._time_type == "date" else 19]
            literal = f"{self._time_type.upper()} '{text.replace('T', ' ')}'"
        return f"{self._time_sql} {operator} {literal}"

    def _format_micros(self, column_sql: str) -> str:
        if self._time_type in _TEMPORAL_TYPES:
            return f"unix_micros(cast({column_sql} as timestamp))"
        scale = SECOND / TICKS_PER_SECOND[str(self._time_type)]
        return f"try_cast(double({column_sql}) * {scale} as bigint)"

    def _aggregate_in_spark(self) -> DataFrame:
        from pyspark.sql import functions

        rows = self._dataframe.where(self._where or "true").selectExpr(f"{self._time_sql} time")
        day = functions.expr(f"floor({self._format_micros('time')} / {DAY})")
        aggregates = ("count(*) row_count", "min(time) min_time", "max(time) max_time")
        return rows.groupBy(day).agg(*map(functions.expr, aggregates))

    def _aggregate_in_postgresql(self) -> DataFrame | None:
        """Spark's JDBC source pushes down no aggregate, and would fetch every row's timestamp."""
        options = get_reader_options(self._source)
        by_name = {name.lower(): value for name, value in options.items()}
        if not by_name.get("url", "").startswith("jdbc:postgresql:"):
            return None
        relation = by_name.get("dbtable") or f"({by_name.get('query')}) AS source_rows"
        column = '"' + self._time_column.replace('"', '""') + '"'
        day = f"CAST({column} AS date)"
        if self._time_type in TICKS_PER_SECOND:
            day = f"{column} / {DAY // SECOND * TICKS_PER_SECOND[self._time_type]}"
        query = (
            f"SELECT count(*) AS row_count, min({column}) AS min_time, max({column}) AS max_time "
            f"FROM {relation} GROUP BY {day}"
        )
        omitted = ("dbtable", "query", "customschema", *_PARTITIONING_OPTIONS)
        options = {name: value for name, value in options.items() if name.lower() not in omitted}
        return self._dataframe.sparkSession.read.load(format="jdbc", query=query, **options)
