"""Reads the tables that describe items or users."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Literal, NamedTuple

from cfspark.common.errors import InputError
from cfspark.ingest.accounting import describe_ids, format_examples
from cfspark.ingest.column_mapping import Header, get_hint_template
from cfspark.ingest.column_names import match_column_names, normalize_column_name
from cfspark.ingest.inspection import FileGroup, SourceListing, list_source
from cfspark.ingest.loading import (
    is_mentioned,
    load_dataframes,
    quote_identifier,
    translate_spark_errors,
    union_dataframes,
)
from cfspark.ingest.nested import add_schema, format_path
from cfspark.ingest.parsing import REASON
from cfspark.ingest.positions import FILE, ROW
from cfspark.ingest.source_settings import TableSource
from cfspark.ingest.text_reader import TextReader
from cfspark.ingest.type_inference import read_typed_dataframe
from cfspark.ingest.validation import RejectedRow

if TYPE_CHECKING:
    from pyspark.sql import DataFrame, SparkSession

_MAX_REJECTED = 0.01
_GENRES = (
    "unknown Action Adventure Animation Children's Comedy Crime Documentary Drama Fantasy "
    "Film-Noir Horror Musical Mystery Romance Sci-Fi Thriller War Western"
)
# By role, separator and column count. MovieLens names these columns only in its READMEs.
_MOVIELENS_COLUMNS = {
    ("item", "::", 3): "movie_id title genres",
    ("user", "::", 5): "user_id gender age occupation zip_code",
    ("item", "|", 24): f"movie_id title release_date video_release_date imdb_url {_GENRES}",
    ("user", "|", 5): "user_id age gender occupation zip_code",
}


@dataclass(frozen=True)
class SourceTable:
    dataframe: DataFrame
    """All columns of the rows that have an id. Ids may have duplicates."""
    id: str
    title: str | None = None
    category: str | None = None
    notes: tuple[str, ...] = ()


class _TableColumns(NamedTuple):
    id: str
    title: str | None
    category: str | None


def read_table(
    spark: SparkSession,
    source: TableSource,
    role: Literal["user", "item"],
    key: str,
    id_format: str | None = None,
    listing: SourceListing | None = None,
    used_sql: str | None = None,
) -> SourceTable:
    """`id_format` is the format of text ids; None infers it from `source`.

    `listing` is the result of `check_source`; without it, the source is listed here. If
    `used_sql` is given, a text column that it does not mention is not parsed, and is null.
    """
    groups = (listing or list_source(source, key)).inspect_files()
    with translate_spark_errors(source):
        if groups and groups[0].dialect:
            return _read_text_table(spark, source, groups, role, key, id_format, used_sql)
        dataframe = union_dataframes(load_dataframes(spark, source, groups))
        header = Header(source.label, tuple(dataframe.columns), get_hint_template(key))
        header = add_schema(header, dataframe)
        columns = _map_table_columns(header, source, role)
        # A nested field that a setting names becomes a column, with its path as the name.
        dataframe = dataframe.selectExpr(
            "*",
            *(
                f"{format_path(header, path)} {quote_identifier(path)}"
                for path in header.nested_columns
                if path in columns or is_mentioned(path, used_sql or "")
            ),
        )
        dataframe = dataframe.where(f"{quote_identifier(columns.id)} is not null")
        return SourceTable(dataframe, columns.id, columns.title, columns.category)


def _read_text_table(
    spark: SparkSession,
    source: TableSource,
    groups: list[FileGroup],
    role: str,
    key: str,
    id_format: str | None,
    used_sql: str | None,
) -> SourceTable:
    projections, mappings = [], []
    for group in groups:
        assert group.header and group.dialect
        header, file_columns = group.header, group.header.columns
        known_names = _MOVIELENS_COLUMNS.get(
            (role, group.dialect.syntax.separator, len(file_columns))
        )
        if known_names and header.positional_roles:
            header = replace(header, columns=tuple(known_names.split()), positional_roles=None)
        projection = dict(zip(header.columns, file_columns, strict=True))
        projections.append(projection | {name: name for name in header.partition_columns})
        mappings.append(_map_table_columns(header, source, role))
        if mappings[-1].id != mappings[0].id:
            raise InputError(f"{header.label} lacks the other files' id column {mappings[0].id}.")
    columns = mappings[0]
    names = list(dict.fromkeys(name for projection in projections for name in projection))
    required = {*columns, *(_GENRES.split() if columns.category is None else ())}
    unused = [
        name
        for name in names
        if used_sql is not None and name not in required and not is_mentioned(name, used_sql)
    ]
    projections = [
        {name: column for name, column in projection.items() if name not in unused}
        for projection in projections
    ]
    reader = TextReader(spark, source, groups, key)
    reader.enable_positions()  # A missing id is detected only after the scan, and needs a position.
    typed = read_typed_dataframe(
        reader, projections, [columns.title or ""], [columns.id], id_format
    )
    reason_sql = f"coalesce({REASON}, if({quote_identifier(columns.id)} is null, 'no id', null))"
    notes = describe_ids(typed.formats, [columns.id])
    notes += _check_rejected_rows(typed.dataframe, reason_sql, source.label)
    dataframe = typed.dataframe.where(f"{reason_sql} is null").selectExpr(
        *(f"{'string(null) ' * (name in unused)}{quote_identifier(name)}" for name in names)
    )
    category, genres = columns.category, _GENRES.split()
    if category is None and set(genres) <= set(dataframe.columns):
        labels = ", ".join(f'if({quote_identifier(name)} = 1, "{name}", null)' for name in genres)
        dataframe = dataframe.selectExpr("*", f"concat_ws('|', {labels}) genres")
        category = "genres"
    return SourceTable(dataframe, columns.id, columns.title, category, tuple(notes))


def _check_rejected_rows(dataframe: DataFrame, reason_sql: str, label: str) -> list[str]:
    """Raise if there are no rows or too many are rejected, and otherwise return any note."""
    ((row_count, rejected_count, example),) = (
        dataframe.selectExpr(f"{reason_sql} reason", f"{FILE} file", f"{ROW} row")
        .selectExpr("count(*)", "count(reason)", "min(if(reason is null, null, struct(*)))")
        .collect()
    )
    if not row_count:
        raise InputError(f"{label} has a header but no rows.")
    if not rejected_count:
        return []
    problem = f"{rejected_count:,} of the {row_count:,} rows of {label} are invalid"
    examples = format_examples([RejectedRow(example.file, example.row, example.reason)])
    if rejected_count > _MAX_REJECTED * row_count:
        raise InputError(f"{problem}. Correct or remove them. For example:{examples}")
    return [f"{problem}, such as:{examples}"]


def _map_table_columns(header: Header, source: TableSource, role: str) -> _TableColumns:
    configured = {"id": source.id or "none", "title": source.title or "none"}
    mapping = header.map_roles(configured, required=())
    id_column = mapping["id"] if "id" in mapping else _infer_id_column(header, role)
    title = mapping.get("title")
    unassigned = [column for column in header.columns if column not in (id_column, title)]
    if source.title is None:
        is_positional = header.positional_roles and role == "item"
        titles = unassigned if is_positional else match_column_names("title", unassigned)
        title = next(iter(titles), None)
    category = next(iter(match_column_names("category", unassigned)), None)
    return _TableColumns(id_column, title, category)


def _infer_id_column(header: Header, role: str) -> str:
    if header.positional_roles:
        return header.columns[0]
    matches = match_column_names(role, header.columns)
    titles = match_column_names("title", header.columns)
    candidates = (
        [column for column in matches if column not in titles]
        or [column for column in header.columns if normalize_column_name(column) == "id"]
        or matches
    )
    if len(candidates) != 1:
        problem = "more than one id column" if candidates else "no id column"
        raise header.build_missing_error("id", problem)
    return candidates[0]
