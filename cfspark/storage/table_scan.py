"""Reading several stored tables in one Spark job."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial, reduce
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from cfspark.common.filesystem import escape_glob
from cfspark.distributed.task import Batches
from cfspark.distributed.values import Partitioned, scan_dataframe
from cfspark.kernels.csr import CsrBlock
from cfspark.kernels.tables import IndexedRows
from cfspark.storage.directory import DamagedFileError, Directory
from cfspark.storage.table_layout import SparseRows, TableLayout

if TYPE_CHECKING:
    from pyspark.sql import SparkSession


@dataclass(frozen=True)
class _ScanSummary:
    """Of one partition. The keys are the tables' paths."""

    row_counts: dict[str, int] = field(default_factory=dict)
    errors: dict[str, str] = field(default_factory=dict)


def scan_tables(
    spark: SparkSession, directory: Directory, layouts: Mapping[str, TableLayout], is_small: bool
) -> dict[str, Partitioned[IndexedRows[Any]]]:
    """Decode and cache the table at each relative path of `layouts`, with its stored indexes.

    The tables are read as one union, in which each has columns of its own. With `is_small`, one
    task reads them all. Raises `DamagedFileError` if a table does not match its layout.
    """
    from pyspark.sql.pandas.types import to_arrow_schema

    dataframes = []
    for number, (path, layout) in enumerate(layouts.items()):
        schema = ", ".join(f"`{name}` {sql_type}" for name, sql_type in layout.sql_types.items())
        dataframe = spark.read.schema(schema).parquet(escape_glob((directory / path).uri))
        dataframes.append(dataframe.toDF(*_get_union_columns(number, layout)))
    union = reduce(
        lambda left, right: left.unionByName(right, allowMissingColumns=True), dataframes
    )
    decode = partial(_decode_tables, layouts, to_arrow_schema(union.schema))
    summaries, tables = scan_dataframe(
        union.coalesce(1) if is_small else union, decode, len(layouts)
    )
    for path, layout in layouts.items():
        errors = [summary.errors[path] for summary in summaries if path in summary.errors]
        row_count = sum(summary.row_counts[path] for summary in summaries)
        if layout.row_count not in (None, row_count):
            errors.append(f"it has {row_count:,} rows, but {layout.row_count:,} were written")
        if errors:
            raise DamagedFileError(f"The table {directory / path} is damaged: {errors[0]}.")
    return dict(zip(layouts, tables, strict=True))


def _get_union_columns(table_number: int, layout: TableLayout) -> dict[str, str]:
    """The table's column for each of its columns in the union."""
    return {f"table_{table_number}_{column}": column for column in layout.sql_types}


def _decode_tables(
    layouts: Mapping[str, TableLayout], schema: pa.Schema, batches: Batches
) -> list[Any]:
    """The partition's `_ScanSummary`, and then its `IndexedRows` of each table."""
    batch_list = list(batches)
    union = pa.Table.from_batches(batch_list) if batch_list else schema.empty_table()
    summary = _ScanSummary()
    blocks: list[IndexedRows[Any] | None] = []
    for number, (path, layout) in enumerate(layouts.items()):
        table = _select_table(union, number, layout)
        summary.row_counts[path] = len(table)
        try:
            rows: Any = layout.decode_rows(table)
        except ValueError as error:
            summary.errors[path] = str(error)
            blocks.append(None)
            continue
        if isinstance(rows, SparseRows):
            rows = CsrBlock.from_lengths(rows.lengths, rows.indices, **rows.data)
        blocks.append(IndexedRows(table["index"].to_numpy(), rows))
    return [summary, *blocks]


def _select_table(union: pa.Table, table_number: int, layout: TableLayout) -> pa.Table:
    columns = _get_union_columns(table_number, layout)
    table = union.select(list(columns)).rename_columns(list(columns.values()))
    return table.filter(table["index"].is_valid()) if table["index"].null_count else table
