"""Opens text files, Spark sources and DataFrames behind one interface, with a column per role."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING

import pyarrow as pa

from cfspark.common.errors import InputError
from cfspark.distributed.sizing import count_cores
from cfspark.distributed.values import scan_dataframe, scan_splits
from cfspark.ingest.column_mapping import (
    ID_ROLES,
    Header,
    SourceKind,
    get_hint_template,
    reconcile_roles,
)
from cfspark.ingest.event_columns import map_event_columns
from cfspark.ingest.inspection import FileGroup
from cfspark.ingest.loading import (
    can_read_byte_ranges,
    format_file_column,
    is_mentioned,
    quote_identifier,
    translate_spark_errors,
    union_dataframes,
)
from cfspark.ingest.nested import ELEMENT_POSITION, add_schema, explode_items, format_path
from cfspark.ingest.parsing import REASON, coalesce_batches
from cfspark.ingest.positions import FILE, OFFSET, OFFSET_SQL, ROW, number_lines
from cfspark.ingest.row_groups import list_row_groups, partition_row_groups, read_row_groups
from cfspark.ingest.source_settings import EventSource
from cfspark.ingest.text_reader import ScanResult, TextReader
from cfspark.ingest.type_inference import read_typed_dataframe
from cfspark.ingest.validation import (
    LACKS_ITEM,
    WHERE_MASK,
    ValidatedPartition,
    ValidationOptions,
    validate_partition,
)

if TYPE_CHECKING:
    from pyspark.sql import DataFrame, SparkSession
    from pyspark.sql.types import DataType

_CORRUPT_RECORD = "_corrupt_record"
_BLOCK_COUNT = len(ValidatedPartition._fields) - 1


@dataclass(frozen=True)
class ColumnSource:
    """A source whose columns are mapped to roles, but not yet parsed or validated."""

    roles: dict[str, str]
    """The column of each role."""
    id_types: dict[str, DataType]
    scan: Callable[[ValidationOptions], ScanResult]
    """Runs `validate_partition` on each partition."""
    reopen_with_positions: Callable[[], ColumnSource | None] = lambda: None
    """This source with the file and position of each row, or None if it already has them."""
    header: Header | None = None
    """That of the first file group."""
    from_text: bool = False
    position_unit: str = "record"
    """What the positions of rejected rows count: "line" for delimited text."""


def open_text_source(reader: TextReader, source: EventSource, kind: SourceKind) -> ColumnSource:
    from pyspark.sql.types import StringType

    def scan_text(options: ValidationOptions) -> ScanResult:
        validate = partial(validate_partition, options)
        return reader.scan_tables(mappings, validate, _BLOCK_COUNT, formats_positions=False)

    headers = [group.header for group in reader.groups if group.header]
    mappings = [map_event_columns(header, source, kind) for header in headers]
    roles = reconcile_roles(mappings, headers)
    if source.where:
        dataframe = _read_filtered_text(reader, headers, mappings, source, kind)
        opened = _open_union([dataframe], roles, source.label, has_file_uris=False)
    else:
        opened = ColumnSource(roles, dict.fromkeys(ID_ROLES, StringType()), scan_text)
    return replace(
        opened,
        reopen_with_positions=lambda: (
            open_text_source(reader, source, kind) if reader.enable_positions() else None
        ),
        header=headers[0],
        from_text=True,
        position_unit="line",
    )


def open_spark_source(
    dataframes: list[DataFrame],
    source: EventSource,
    groups: list[FileGroup],
    kind: SourceKind,
    key: str,
) -> ColumnSource:
    """`dataframes` are the result of `load_dataframes` for `groups`."""
    headers = []
    for index, dataframe in enumerate(dataframes):
        label = groups[index].files[0].name if len(groups) > 1 else source.label
        partition_columns = groups[index].files[0].partition_columns if groups else ()
        excluded = (*partition_columns, _CORRUPT_RECORD)
        columns = tuple(column for column in dataframe.columns if column not in excluded)
        if not columns:
            raise InputError(f"{label} has no valid row.")
        header = Header(label, columns, get_hint_template(key), partition_columns)
        headers.append(add_schema(header, dataframe))
    mappings = [map_event_columns(header, source, kind) for header in headers]
    roles = reconcile_roles(mappings, headers)
    is_json = bool(groups) and groups[0].format == "json"
    projections = []
    for dataframe, header, mapping in zip(dataframes, headers, mappings, strict=True):
        dataframe = explode_items(dataframe, header, mapping)
        is_exploded = ELEMENT_POSITION in dataframe.columns
        paths = {role: format_path(header, column) for role, column in mapping.items()}
        if is_exploded and kind == "lists" and "rank" not in paths:
            paths.pop("score", None)
            paths["rank"] = ELEMENT_POSITION
        expressions = [f"{sql} {quote_identifier(role)}" for role, sql in paths.items()]
        if is_exploded or mapping["item"] not in header.columns + header.partition_columns:
            expressions.append(f"{paths['item']} is null {LACKS_ITEM}")
        if _CORRUPT_RECORD in dataframe.columns:
            expressions.append(f"nvl2({_CORRUPT_RECORD}, 'not valid JSON', null) {REASON}")
        if is_json and not is_exploded:
            expressions.append(OFFSET_SQL)
        if groups:
            expressions.append(f"input_file_name() {FILE}")
        projections.append(_select_columns(dataframe, expressions, header, source, kind, key))
    if "rank" in projections[0].columns:
        roles = {role: roles[role] for role in ID_ROLES} | {"rank": roles.get("rank", "position")}

    def open_projections(dataframes: list[DataFrame]) -> ColumnSource:
        opened = _open_union(dataframes, roles, source.label)
        # One string among JSON numbers makes Spark infer strings, such as 123.0, for all of them.
        return replace(opened, header=headers[0], from_text=opened.from_text or is_json)

    opened = open_projections([dataframe.drop(FILE) for dataframe in projections])
    is_plain_parquet = [group.format for group in groups] == ["parquet"]
    if is_plain_parquet and not (source.where or source.options):
        opened = _prefer_row_groups(dataframes[0].sparkSession, opened, groups[0])
    if sum(len(group.files) for group in groups) < 2:
        return opened
    return replace(opened, reopen_with_positions=partial(open_projections, projections))


def _prefer_row_groups(spark: SparkSession, opened: ColumnSource, group: FileGroup) -> ColumnSource:
    """Let the tasks open the files themselves, where that gives the same values as Spark's scan."""
    columns = list(opened.roles.values())
    row_groups = list_row_groups(group, columns) if can_read_byte_ranges(spark, group.files) else []
    if not row_groups:
        return opened
    partitions = partition_row_groups(row_groups, count_cores(spark))
    read_partition = partial(read_row_groups, roles=opened.roles)

    def scan_row_groups(options: ValidationOptions) -> ScanResult:
        validate = partial(_validate_batches, options, False, False)
        return ScanResult(*scan_splits(spark, partitions, read_partition, validate, _BLOCK_COUNT))

    return replace(opened, scan=scan_row_groups)


def open_dataframe(dataframe: DataFrame, roles: dict[str, str]) -> ColumnSource:
    roles = reconcile_roles([roles], [])
    return _open_union([dataframe.selectExpr(*_format_aliases(roles))], roles, "the DataFrame")


def _format_aliases(roles: Mapping[str, str]) -> list[str]:
    return [
        f"{quote_identifier(column)} {quote_identifier(role)}" for role, column in roles.items()
    ]


def _read_filtered_text(
    reader: TextReader,
    headers: Sequence[Header],
    mappings: Sequence[Mapping[str, str]],
    source: EventSource,
    kind: SourceKind,
) -> DataFrame:
    """The text of each role, and `source.where` evaluated on typed copies of its columns."""
    aliases = {role: f"_as_{role}" for role in mappings[0]}
    projections = [
        {aliases[role]: column for role, column in mapping.items()}
        | {
            column: column
            for column in header.columns + header.partition_columns
            if is_mentioned(column, source.where or "")
        }
        for header, mapping in zip(headers, mappings, strict=True)
    ]
    id_columns = {mapping[role] for mapping in mappings for role in ID_ROLES}
    id_columns &= {name for projection in projections for name in projection}
    typed = read_typed_dataframe(reader, projections, list(aliases.values()), id_columns)
    expressions = [*_format_aliases(aliases), FILE, ROW, REASON]
    return _select_columns(typed.dataframe, expressions, headers[0], source, kind, reader.key)


def _select_columns(
    dataframe: DataFrame,
    expressions: list[str],
    header: Header,
    source: EventSource,
    kind: SourceKind,
    key: str,
) -> DataFrame:
    """Select `expressions`, and `source.where` as WHERE_MASK so that filtered rows are counted."""
    from pyspark.errors import AnalysisException
    from pyspark.sql import functions

    columns = [functions.expr(expression) for expression in expressions]
    if not source.where:
        return dataframe.select(*columns)
    action = f"apply {key}.where to the columns {', '.join(header.columns)}"
    with translate_spark_errors(source, action):
        try:
            dataframe.where(source.where).schema  # noqa: B018 (Connect analyzes a plan lazily)
        except AnalysisException as error:
            if kind == "log" or "UNRESOLVED_COLUMN" not in str(error):
                raise
            return dataframe.select(*columns)
    return dataframe.select(*columns, functions.expr(source.where).alias(WHERE_MASK))


def _open_union(
    dataframes: list[DataFrame], roles: dict[str, str], label: str, has_file_uris: bool = True
) -> ColumnSource:
    """Check the type of each role, and cast it to string if `dataframes` disagree on it."""
    from_text = False
    for role, column in roles.items():
        type_names = {dataframe.schema[role].dataType.simpleString() for dataframe in dataframes}
        unsupported = "array|map|struct|void|interval|variant"
        unsupported += "" if role in ID_ROLES else "|binary"
        unsupported += "" if role in (*ID_ROLES, "time", "event") else "|date|time"
        for type_name in (name for name in type_names if re.match(unsupported, name)):
            raise InputError(
                f"The {role} cannot be {column} of {label}, whose type is {type_name}."
            )
        if len(type_names) > 1 and not type_names <= {"tinyint", "smallint", "int", "bigint"}:
            dataframes = [part.withColumn(role, part[role].cast("string")) for part in dataframes]
            from_text |= role in ID_ROLES
    union = union_dataframes(dataframes)
    has_offsets = OFFSET in union.columns

    def scan_union(options: ValidationOptions) -> ScanResult:
        validate = partial(_validate_batches, options, has_offsets, has_file_uris)
        return ScanResult(*scan_dataframe(union, validate, _BLOCK_COUNT))

    id_types = {role: union.schema[role].dataType for role in ID_ROLES}
    return ColumnSource(roles, id_types, scan_union, from_text=from_text)


def _validate_batches(
    options: ValidationOptions,
    has_offsets: bool,
    has_file_uris: bool,
    batches: Iterable[pa.RecordBatch],
) -> ValidatedPartition:
    tables = coalesce_batches(number_lines(batches) if has_offsets else batches)
    return validate_partition(options, map(format_file_column, tables) if has_file_uris else tables)
