"""The user and item tables: the columns that the settings select, and the rules built on them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Literal

import pyarrow as pa

from cfspark.common.errors import InputError
from cfspark.common.progress import Progress
from cfspark.config import Config, UserTableSettings
from cfspark.data.entity_table import CategoricalColumn, EntityTable, get_boolean_column
from cfspark.data.events import EventTable
from cfspark.distributed.sizing import count_cores
from cfspark.distributed.values import Partitioned
from cfspark.evaluation.comparison import EvaluationProtocol
from cfspark.ingest.inspection import SourceListing
from cfspark.ingest.loading import quote_identifier, translate_spark_errors
from cfspark.ingest.source_settings import TableSource
from cfspark.ingest.table_reader import read_table
from cfspark.kernels.csr import CsrBlock
from cfspark.recommendation.rules import Rules

if TYPE_CHECKING:
    from pyspark.sql import SparkSession


def get_table_sources(config: Config) -> dict[str, TableSource]:
    """The configured tables, by settings key."""
    tables = {"items": config.items, "users": config.users}
    sources: dict[str, TableSource] = {
        key: tables[key] for key in tables if tables[key].is_configured
    }
    if config.rules.users:
        sources["rules.users"] = TableSource(
            path=config.rules.users, encoding=config.input.encoding
        )
    return sources


def read_entity_table(
    spark: SparkSession,
    config: Config,
    key: str,
    id_formats: Mapping[str, str],
    progress: Progress,
    listing: SourceListing | None,
) -> EntityTable:
    """One row per id of the table `key`, with the columns that `config` needs under fixed names."""
    from pyspark.sql import functions

    source = get_table_sources(config)[key]
    axis: Literal["user", "item"] = "item" if key == "items" else "user"
    used = [config.recommend.fill_by] if key == "users" else []
    used += [config.items.category, config.rules.available] if key == "items" else []
    used += source.segments if isinstance(source, UserTableSettings) else []
    used_sql = " ".join(filter(None, used))
    table = read_table(spark, source, axis, key, id_formats[axis], listing, used_sql)
    progress.add_note(*table.notes)
    column_names = ", ".join(table.dataframe.columns)

    def build_text_sql(column: str | None) -> str:
        if column and column.lower() not in map(str.lower, table.dataframe.columns):
            raise InputError(
                f"{source.label} has no column {column}. Its columns are {column_names}."
            )
        return f"nullif(trim(string({quote_identifier(column)})), '')" if column else "string(null)"

    expressions = {"title": build_text_sql(table.title)}
    if isinstance(source, UserTableSettings):
        expressions |= {f"segment {column}": build_text_sql(column) for column in source.segments}
    if key == "users":
        expressions["user_groups"] = build_text_sql(config.recommend.fill_by)
    if key == "items":
        category = config.items.category or table.category
        if config.rules.per_category and not category:
            raise InputError(
                f"{source.label} has no category column. Name one with --set items.category=NAME."
            )
        first_category = f"substring_index({build_text_sql(category)}, '|', 1)"
        expressions["category"] = f"nullif(trim({first_category}), '')"
        expressions["available"] = config.rules.available or "true"
    with translate_spark_errors(source, f"use the columns {column_names} of {source.label}"):
        if key == "items":
            table.dataframe.where(expressions["available"]).schema  # noqa: B018 (It must be boolean.)
        # For a duplicated id: the most frequent title, and otherwise the minimum, so false wins.
        aggregates = {"title": functions.mode} if table.title else {}
        id_column = functions.expr(quote_identifier(table.id)).alias("id")
        merged = table.dataframe.groupBy(id_column).agg(
            *(
                aggregates.get(name, functions.min)(functions.expr(sql)).alias(name)
                for name, sql in expressions.items()
            )
        )
        entity_table = EntityTable.from_dataframe(merged.coalesce(count_cores(spark)), axis)
    if not entity_table.size:
        raise InputError(f"{source.label} has no rows.")
    return entity_table


def build_protocol(
    config: Config, tables: Mapping[str, Partitioned[pa.Table]], blocked_pairs: EventTable | None
) -> EvaluationProtocol:
    """`tables` holds the results of `read_entity_table` by key, aligned to the id mapping."""

    def encode_segments(key: str) -> dict[str, CategoricalColumn]:
        return {
            name: CategoricalColumn.from_column(tables[key], f"segment {name}")
            for name in getattr(config, key).segments
        }

    item_segments, categories, user_groups = encode_segments("items"), None, None
    if "items" in tables and (config.rules.per_category or config.evaluate.split != "none"):
        categories = CategoricalColumn.from_column(tables["items"], "category")
        item_segments["category"] = categories
    if config.recommend.fill_by:
        user_groups = CategoricalColumn.from_column(tables["users"], "user_groups")
    rules = Rules(
        config.rules,
        get_boolean_column(tables["items"], "available") if config.rules.available else None,
        blocked_pairs.rows.map(CsrBlock.with_data).persist() if blocked_pairs else None,
        categories.codes if categories else None,
    )
    user_segments = encode_segments("users")
    return EvaluationProtocol(
        config.evaluate,
        config.recommend,
        config.input,
        rules,
        user_groups,
        user_segments,
        item_segments,
    )
