"""Writes tables as parquet directories."""

from __future__ import annotations

import re
from collections.abc import Mapping, Set
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING

from cfspark.common.errors import InputError
from cfspark.common.filesystem import resolve_filesystem
from cfspark.distributed.backend import can_open_local_files, describe_jobs
from cfspark.distributed.output import ROW_GROUP_BYTES, OutputTable, uses_dictionary
from cfspark.distributed.values import zip_partitions
from cfspark.storage.directory import Directory

if TYPE_CHECKING:
    from pyspark.sql import DataFrame

_MAX_CONCURRENT_WRITES = 4
_SUCCESS_MARKER = "_SUCCESS"


def write_tables(tables: Mapping[Directory, OutputTable]) -> None:
    """Tables on a local or mounted disk share one job. Spark's writer takes one for each other."""
    local_tables = {
        directory: table
        for directory, table in tables.items()
        if directory.uri.startswith("file:")
        and can_open_local_files(table.blocks.spark)
        and not table.casts
    }
    if local_tables:
        _write_local_tables(local_tables)
    others = {key: table.to_dataframe() for key, table in tables.items() if key not in local_tables}
    # The cost of a small table is mostly the driver's planning.
    with ThreadPoolExecutor(_MAX_CONCURRENT_WRITES) as pool:
        list(pool.map(write_dataframe, others, others.values()))


def write_dataframe(directory: Directory, dataframe: DataFrame) -> None:
    table_name = "/".join(directory.uri.split("/")[-2:])
    with describe_jobs(dataframe.sparkSession, f"Write {table_name}"):
        dataframe.write.options(**_build_parquet_options(dataframe)).parquet(directory.uri)
    _check_files_visible(directory)


def _write_local_tables(tables: Mapping[Directory, OutputTable]) -> None:
    writes = []
    for directory, table in tables.items():
        directory.create_directory()
        writes.append(table.write_local_files(Path(resolve_filesystem(directory.uri)[1])))
    by_table = zip(*zip_partitions(*writes).collect(), strict=True)
    for directory, file_names in zip(tables, by_table, strict=True):
        _check_files_visible(directory, set(filter(None, file_names)))
        directory.write_text(_SUCCESS_MARKER, "")


def _check_files_visible(directory: Directory, expected_names: Set[str] = frozenset()) -> None:
    """Every table has a file, even if it is empty."""
    names = {name for name in directory.list_names() if name.endswith(".parquet")}
    if not names or not names >= expected_names:
        raise InputError(
            f"The driver cannot see the files that the executors were to write to {directory}. "
            "Use a path that the driver and every executor can access."
        )


def _build_parquet_options(dataframe: DataFrame) -> dict[str, str]:
    """Disable per-element work that no reader uses. It would double the cost of list columns."""
    options = {
        "parquet.block.size": str(ROW_GROUP_BYTES),
        "parquet.size.statistics.enabled": "false",
    }
    for column, sql_type in dataframe.dtypes:
        is_list = bool(re.fullmatch(r"array<\w+>", sql_type))
        path = f"{column}.list.element" if is_list else column
        if is_list:
            options[f"parquet.column.statistics.enabled#{path}"] = "false"
        if not uses_dictionary(column, is_list):
            options[f"parquet.enable.dictionary#{path}"] = "false"
    return options
