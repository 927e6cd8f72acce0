"""Scans delimited text files, by byte range or with Spark's reader. Both feed one parser."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial, reduce
from typing import TYPE_CHECKING, Any, NamedTuple
from urllib.parse import quote

import pyarrow as pa
import pyarrow.compute as pc

from cfspark.distributed.sizing import count_cores
from cfspark.distributed.task import ScanFunction
from cfspark.distributed.values import (
    Partitioned,
    scan_dataframe,
    scan_splits,
)
from cfspark.ingest.byte_ranges import ByteRange, partition_ranges, read_lines
from cfspark.ingest.dialect import build_encoding_error
from cfspark.ingest.inspection import FileGroup
from cfspark.ingest.loading import (
    can_read_byte_ranges,
    format_file_column,
    load_files,
    quote_identifier,
)
from cfspark.ingest.parsing import (
    CONTENT,
    GROUP,
    INVALID_BYTES,
    IS_WHOLE_FILE,
    MULTILINE_RECORD,
    QUOTE_AT_END,
    REASON,
    ParseOptions,
    parse_batches,
)
from cfspark.ingest.positions import FILE, OFFSET_SQL, ROW, format_positions
from cfspark.ingest.source_settings import Source

if TYPE_CHECKING:
    from pyspark.sql import DataFrame, SparkSession

_FILE_REASONS = (MULTILINE_RECORD, QUOTE_AT_END, INVALID_BYTES)
_MAX_SPECULATIVE_BYTES = 64 << 20

TableConsumer = Callable[[Iterable[pa.Table]], Sequence[Any]]
"""Returns the summary of one partition's tables, followed by its blocks."""
Projection = Mapping[str, str]
"""For one file group, the source column of each output column."""


class ScanResult(NamedTuple):
    summaries: list[Any]
    """One for each partition."""
    outputs: list[Partitioned[Any]]


class _FileError(NamedTuple):
    """An error that concerns an entire file: one of `_FILE_REASONS`."""

    reason: str
    file_name: str


class _TextSummary(NamedTuple):
    consumer_summary: Any
    error_positions: dict[_FileError, str]


class TextReader:
    """Text files, and the read modes that earlier scans have shown to be necessary."""

    def __init__(
        self, spark: SparkSession, source: Source, groups: list[FileGroup], key: str
    ) -> None:
        self.spark, self.source, self.groups, self.key = spark, source, groups, key
        self.files = [file for group in groups for file in group.files]
        self.tracks_positions = False
        """Whether each line has its file and offset, which doubles the cost of reading."""
        self._has_positions = False
        """Whether the last scan yielded each row's exact file and line even so."""
        is_ascii_compatible = "a\n".encode(source.encoding) == b"a\n"
        self.whole_file_uris = {
            file.uri
            for file in self.files
            if not is_ascii_compatible or file.uri.endswith((".zst", ".lz4"))
        }
        """The files that cannot be split at newline bytes, and so are each read by one task."""

    def scan_tables(
        self,
        projections: Sequence[Projection],
        consume: TableConsumer,
        output_count: int,
        formats_positions: bool = True,
    ) -> ScanResult:
        """`scan_dataframe` over tables of parsed fields, with one of `projections` per group.

        With `formats_positions` the tables have ROW, and otherwise its numeric components.
        """
        options = []
        for group, projection in zip(self.groups, projections, strict=True):
            assert group.dialect
            columns = group.dialect.columns
            column_indexes = {
                name: columns.index(column)
                for name, column in projection.items()
                if column in columns
            }
            dialect = replace(group.dialect, first_rows=())
            options.append(ParseOptions(dialect, self.source.encoding, column_indexes))
        partition_columns = {
            name: None
            for projection, group_options in zip(projections, options, strict=True)
            for name in projection
            if name not in group_options.column_indexes
        }
        function = partial(_scan_partition, options, consume, formats_positions)
        while True:
            result = self._scan_lines(projections, list(partition_columns), function, output_count)
            error_positions = {
                error: position
                for summary in result.summaries
                for error, position in summary.error_positions.items()
            }
            if not self._prepare_rescan(error_positions):
                summaries = [summary.consumer_summary for summary in result.summaries]
                return ScanResult(summaries, result.outputs)

    def enable_positions(self) -> bool:
        """Make later scans yield each row's file and line. Returns False if they already do."""
        is_changed = not (self._has_positions or self.tracks_positions or self.whole_file_uris)
        self.tracks_positions |= is_changed
        return is_changed

    def _prepare_rescan(self, error_positions: Mapping[_FileError, str]) -> bool:
        """Switch to a read mode that locates or avoids the errors. Returns False if none does."""
        if error_positions and self.enable_positions():
            return True
        previous_count = len(self.whole_file_uris)
        for error, position in sorted(error_positions.items()):
            matches = (file for file in self.files if error.file_name.endswith(file.path))
            file = next(matches, self.files[0])
            if error.reason == INVALID_BYTES:
                raise build_encoding_error(file.name, self.source.encoding, self.key, position)
            # A large file with multiline records also has some that lie within one split.
            if error.reason == MULTILINE_RECORD or file.size <= _MAX_SPECULATIVE_BYTES:
                self.whole_file_uris.add(file.uri)
        return len(self.whole_file_uris) > previous_count

    def _scan_lines(
        self,
        projections: Sequence[Projection],
        partition_columns: list[str],
        function: ScanFunction,
        output_count: int,
    ) -> ScanResult:
        needs_spark_reader = partition_columns or self.whole_file_uris
        if needs_spark_reader or not can_read_byte_ranges(self.spark, self.files):
            lines = self._load_lines(projections, partition_columns)
            result = ScanResult(*scan_dataframe(lines, function, output_count))
            self._has_positions = len(self.files) == 1 and len(result.summaries) == 1
            return result
        self._has_positions = len(self.files) == 1
        partitions = partition_ranges(list(self._list_file_ranges()), count_cores(self.spark))
        return ScanResult(*scan_splits(self.spark, partitions, read_lines, function, output_count))

    def _list_file_ranges(self) -> Iterator[ByteRange]:
        for index, group in enumerate(self.groups):
            for file in group.files:
                constants: dict[str, int | str] = {GROUP: index} if len(self.groups) > 1 else {}
                if self.tracks_positions and len(self.files) > 1:
                    constants[FILE] = f"file:{quote(file.path)}"
                yield ByteRange(file.path, 0, file.size, constants)

    def _load_lines(
        self, projections: Sequence[Projection], partition_columns: list[str]
    ) -> DataFrame:
        """The input of `parse_batches`. Optional columns are omitted: each slows the scan."""
        whole_uris, dataframes = self.whole_file_uris, []
        for index, (group, projection) in enumerate(zip(self.groups, projections, strict=True)):
            available = {
                name: quote_identifier(column)
                for name, column in projection.items()
                if column in group.files[0].partition_columns
            }
            expressions = [
                f"string({available.get(name, 'null')}) {quote_identifier(name)}"
                for name in partition_columns
            ]
            if len(self.groups) > 1:
                expressions.append(f"{index} {GROUP}")
            if self.tracks_positions or whole_uris:
                expressions.append(OFFSET_SQL)
            if (self.tracks_positions and len(self.files) > 1) or whole_uris:
                expressions.append(f"input_file_name() {FILE}")
            for is_whole in (False, True):
                if files := [file for file in group.files if (file.uri in whole_uris) == is_whole]:
                    file_format = "binaryFile" if is_whole else "text"
                    content = f"binary({'content' if is_whole else 'value'}) {CONTENT}"
                    flag = [f"{is_whole} {IS_WHOLE_FILE}"] if whole_uris else []
                    dataframe = load_files(self.spark, file_format, files, {})
                    dataframes.append(dataframe.selectExpr(content, *flag, *expressions))
        return reduce(lambda left, right: left.union(right), dataframes)


def _scan_partition(
    options: list[ParseOptions],
    consume: TableConsumer,
    formats_positions: bool,
    batches: Iterable[pa.RecordBatch],
) -> Sequence[Any]:
    error_positions: dict[_FileError, str] = {}

    def parse_tables() -> Iterator[pa.Table]:
        for table in map(format_file_column, parse_batches(options, batches)):
            if table[REASON].null_count < len(table):
                is_file_error = pc.is_in(table[REASON], pa.array(_FILE_REASONS))
                for row in format_positions(table.filter(is_file_error)).to_pylist():
                    error_positions.setdefault(_FileError(row[REASON], row.get(FILE, "")), row[ROW])
            yield format_positions(table) if formats_positions else table

    summary, *blocks = consume(parse_tables())
    return _TextSummary(summary, error_positions), *blocks
