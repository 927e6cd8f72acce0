"""A table that leaves the pipeline, as a DataFrame or as parquet files."""

from __future__ import annotations

import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

import pyarrow as pa
import pyarrow.parquet as pq

from cfspark.distributed.values import Partitioned, create_partition_indexes

if TYPE_CHECKING:
    from pyspark.sql import DataFrame

# Row groups this small let a reader find one user's rows without reading a whole file.
ROW_GROUP_BYTES = 4 << 20
_HIGH_CARDINALITY_COLUMNS = ("index", "score", "prediction")
_LOW_CARDINALITY_LISTS = ("rating", "weight", "overlap")


@dataclass(frozen=True)
class OutputTable:
    blocks: Partitioned[pa.Table]
    sql_types: Mapping[str, str]
    """The name and type of each column of `blocks`, by position."""
    casts: Mapping[str, str] = field(default_factory=dict)
    """By column, a Spark SQL expression that converts it to its final type."""

    def to_dataframe(self) -> DataFrame:
        schema = ", ".join(f"`{name}` {sql_type}" for name, sql_type in self.sql_types.items())
        expressions = (f"{self.casts.get(name, f'`{name}`')} `{name}`" for name in self.sql_types)
        return self.blocks.to_dataframe(schema).selectExpr(*expressions)

    def write_local_files(self, directory: Path) -> Partitioned[str | None]:
        """Each task writes its block to the existing `directory`, and returns the file's name.

        Spark's writer gives the same table, but converting it to JVM rows takes several times as
        long. The table must have no `casts`.
        """
        partitions = create_partition_indexes(self.blocks.spark, self.blocks.partition_count)
        return self.blocks.map(_write_block, partitions, list(self.sql_types), directory)


def uses_dictionary(column: str, is_list: bool) -> bool:
    """Whether parquet's dictionary encoding repays its cost for `column`."""
    if is_list:
        return column in _LOW_CARDINALITY_LISTS
    return column not in _HIGH_CARDINALITY_COLUMNS


def _write_block(
    block: pa.Table, partition: int, names: Sequence[str], directory: Path
) -> str | None:
    """Atomic, so that a repeated or speculative task replaces the file with an identical one."""
    if partition and not len(block):
        return None
    block, name = block.rename_columns(names), f"part-{partition:05}.parquet"
    if not directory.is_dir():
        return name  # This executor does not share the path. The caller finds the file missing.
    lists = {column.name for column in block.schema if pa.types.is_list(column.type)}
    temporary_path = directory / f".{name}.{secrets.token_hex(4)}"
    with pa.OSFile(str(temporary_path), "wb") as file:
        pq.write_table(
            block,
            file,
            row_group_size=max(1, len(block) * ROW_GROUP_BYTES // max(block.nbytes, 1)),
            use_dictionary=[
                f"{column}.list.element" if column in lists else column
                for column in names
                if uses_dictionary(column, column in lists)
            ],
            write_statistics=[column for column in names if column not in lists],
            write_page_checksum=True,
            store_schema=False,
        )
    temporary_path.replace(directory / name)
    return name
