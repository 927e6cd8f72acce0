"""Tables with a row per item or per user: titles, categories and attributes."""

from __future__ import annotations

from dataclasses import dataclass
from operator import attrgetter
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cfspark.data.id_mapping import IdMapping, SourceIndexes
from cfspark.distributed.collectives import all_gather_rows, scatter_rows
from cfspark.distributed.task import Batches
from cfspark.distributed.values import Broadcast, Partitioned, scan_dataframe, zip_partitions
from cfspark.kernels.tables import IndexedRows

if TYPE_CHECKING:
    from pyspark.sql import DataFrame
    from pyspark.sql.types import DataType

_SAMPLE_SIZE = 256
# Only this many of the most frequent labels get a segment.
MAX_SEGMENTS = 25


class _ScanSummary(NamedTuple):
    row_count: int
    sample: pa.Array


@dataclass(frozen=True)
class EntityTable:
    """A table in the partitions of its scan. It can be indexed together with the events."""

    axis: str
    ids: Partitioned[dict[str, pa.Array]]
    columns: Partitioned[pa.Table]
    types: dict[str, DataType]
    samples: dict[str, pa.Array]
    size: int

    @staticmethod
    def from_dataframe(dataframe: DataFrame, axis: str) -> EntityTable:
        """`dataframe` is not empty, and its first column is the id."""
        from pyspark.sql.pandas.types import to_arrow_schema

        schema = to_arrow_schema(dataframe.schema)

        def read_partition(batches: Batches) -> tuple[_ScanSummary, dict[str, pa.Array], pa.Table]:
            tables = [pa.Table.from_batches([batch]).cast(schema) for batch in batches]
            table = pa.concat_tables([schema.empty_table(), *tables])
            table = table.filter(pc.invert(pc.is_null(table[0], nan_is_null=True)))
            # Spark may recompute the partition with its rows in another order. The sort is stable,
            # so the first row of a duplicate id remains first.
            table = table.take(pc.sort_indices(table[0]))
            ids = table[0].combine_chunks()
            columns = table.remove_column(0).append_column("listed", ids.is_valid())
            return _ScanSummary(len(ids), sample_ids(ids)), {axis: ids}, columns

        summaries, (ids, columns) = scan_dataframe(dataframe, read_partition, 2)
        types = {axis: dataframe.schema[0].dataType}
        samples = {axis: pa.concat_arrays([summary.sample for summary in summaries])}
        row_count = sum(summary.row_count for summary in summaries)
        return EntityTable(axis, ids, columns, types, samples, row_count)

    def align_to_mapping(
        self, source_indexes: SourceIndexes, id_mapping: IdMapping
    ) -> Partitioned[pa.Table]:
        """A row for every id of `id_mapping`. "listed" is null for ids that the table lacks."""
        rows = zip_partitions(source_indexes[self.axis], self.columns)
        return scatter_rows(rows, id_mapping[self.axis].size, id_mapping.partition_count).persist()


class _Encoding(NamedTuple):
    codes: np.ndarray
    labels: pa.Array


@dataclass(frozen=True)
class CategoricalColumn:
    """A dictionary-encoded text column. Codes are in descending order of frequency."""

    codes: Broadcast[np.ndarray]
    """The code of each id's label, or -1 for null."""
    names: list[str]
    """The `MAX_SEGMENTS` most frequent labels."""
    count: int
    """The number of distinct labels."""

    @staticmethod
    def from_column(table: Partitioned[pa.Table], column: str) -> CategoricalColumn:
        labels = table.map(lambda block: block[column].combine_chunks())
        encoding = all_gather_rows(labels).map(_encode_labels)
        codes = encoding.map(attrgetter("codes")).persist()
        names, label_count = encoding.map(
            lambda encoded: (encoded.labels[:MAX_SEGMENTS].to_pylist(), len(encoded.labels))
        ).collect_value(codes)
        return CategoricalColumn(codes, names, label_count)


def sample_ids(ids: pa.Array) -> pa.Array:
    return ids.take(np.arange(0, len(ids), len(ids) // _SAMPLE_SIZE + 1))


def get_boolean_column(table: Partitioned[pa.Table], column: str) -> Partitioned[np.ndarray]:
    """A column of booleans, in which null is false."""
    return table.map(lambda rows: rows[column].fill_null(False).to_numpy().astype(bool))


def _encode_labels(column: IndexedRows[pa.Array]) -> _Encoding:
    counts = pa.table(pc.value_counts(column.rows.drop_null()).flatten(), ["label", "count"])
    counts = counts.sort_by([("count", "descending"), ("label", "ascending")])
    labels = counts["label"].combine_chunks()
    codes = np.empty(len(column.indexes), np.int32)
    codes[column.indexes] = pc.index_in(column.rows, labels).fill_null(-1)
    return _Encoding(codes, labels)
