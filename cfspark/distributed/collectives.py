"""Collective operations on tables whose rows are spread over partitions.

Of n partitions, partition p holds rows p, p + n, p + 2n and so on, which spreads heavy rows evenly.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from cfspark.distributed.sizing import should_replicate
from cfspark.distributed.values import (
    Broadcast,
    Distributed,
    Partitioned,
    create_partition_indexes,
    map_partitions,
)
from cfspark.kernels.csr import CsrBlock
from cfspark.kernels.tables import IndexedRows, split_by_partition, stack_tables, take_rows


def get_row_indexes(table: Partitioned[Any]) -> Partitioned[np.ndarray]:
    """The global index of each row of each block."""
    count = table.partition_count
    return table.map(
        lambda block, partition: np.arange(len(block), dtype=np.int32) * count + partition,
        create_partition_indexes(table.spark, count),
    )


def all_gather_vector(vector: Partitioned[np.ndarray]) -> Broadcast[np.ndarray]:
    """A partitioned vector as one array, in index order."""
    return vector.all_gather().map(_interleave_blocks)


def all_gather_rows(table: Partitioned[Any]) -> Broadcast[IndexedRows[Any]]:
    return table.all_gather().map(_index_blocks)


def partition_vector(
    vector: Broadcast[np.ndarray], partition_count: int
) -> Partitioned[np.ndarray]:
    """The inverse of `all_gather_vector`."""
    return create_partition_indexes(vector.spark, partition_count).map(
        lambda partition, array: array[partition::partition_count].copy(), vector
    )


def all_reduce(
    vectors: Partitioned[np.ndarray], length: int, operation: np.ufunc = np.add
) -> Broadcast[np.ndarray]:
    """Combine every partition's array of `length` elements with a commutative `operation`."""
    count, combine = vectors.partition_count, partial(reduce, operation)
    # Every reader gets every partition's array, unless they are first reduced in slices.
    if should_replicate(vectors.spark, length * count, count):
        return vectors.all_gather().map(combine)
    slices = vectors.map(lambda array: {target: array[target::count] for target in range(count)})
    return all_gather_vector(slices.shuffle(count).map(combine))


def scatter_rows(
    rows: Partitioned[tuple[np.ndarray, Any]], row_count: int, partition_count: int
) -> Partitioned[Any]:
    """Build a table from (indexes, rows) in any partition. A row that none has is empty."""

    def split_rows(block: tuple[np.ndarray, Any]) -> dict[int, IndexedRows[Any]]:
        indexes, table = block
        positions = np.arange(len(indexes))
        return {
            target: IndexedRows(indexes[selection], take_rows(table, positions[selection]))
            for target, selection in split_by_partition(indexes % partition_count, partition_count)
        }

    received = rows.map(split_rows).shuffle(partition_count).map(_concatenate_rows)
    partitions = create_partition_indexes(rows.spark, partition_count)
    return received.map(_arrange_rows, partitions, row_count, partition_count)


def repartition_rows(
    table: Partitioned[Any], row_count: int, partition_count: int
) -> Partitioned[Any]:
    if partition_count == table.partition_count:
        return table
    indexed = map_partitions(lambda *pair: pair, get_row_indexes(table), table)
    return scatter_rows(indexed, row_count, partition_count)


class _Request(NamedTuple):
    requester: int
    row_indexes: np.ndarray


@dataclass(frozen=True)
class RoutingTable:
    """Which rows each partition of a table sends to each requester, like MLlib's out-blocks."""

    requests: Partitioned[list[_Request]] | None
    """None if every requester gets the entire table."""
    requester_count: int
    column_partition_count: int

    @staticmethod
    def from_requests(
        requested: Partitioned[np.ndarray],
        owner_count: int,
        entry_count: int,
        column_partition_count: int = 1,
    ) -> RoutingTable:
        """The table has `owner_count` partitions and about `entry_count` entries.

        Requester t gets only the columns c ≡ t (mod `column_partition_count`) of a sparse table.
        """
        spark, count = requested.spark, requested.partition_count
        if column_partition_count == 1 and should_replicate(spark, entry_count, count):
            return RoutingTable(None, count, 1)

        def build_requests(row_indexes: np.ndarray, requester: int) -> dict[int, _Request]:
            distinct = np.flatnonzero(np.bincount(row_indexes)).astype(np.int32)
            return {
                owner: _Request(requester, distinct[selection])
                for owner, selection in split_by_partition(distinct % owner_count, owner_count)
            }

        requests = requested.map(build_requests, create_partition_indexes(spark, count))
        return RoutingTable(requests.shuffle(owner_count), count, column_partition_count)

    def persist(self) -> RoutingTable:
        requests = self.requests and self.requests.persist()
        return RoutingTable(requests, self.requester_count, self.column_partition_count)

    def send_rows(self, table: Partitioned[Any]) -> Distributed[IndexedRows[Any]]:
        if self.requests is None:
            return all_gather_rows(table)
        counts = table.partition_count, self.column_partition_count
        responses = table.map(_answer_requests, self.requests, *counts)
        return responses.shuffle(self.requester_count).map(_concatenate_rows)


def gather_rows(
    table: Partitioned[Any],
    requested: Partitioned[np.ndarray],
    entry_count: int,
    column_partition_count: int = 1,
) -> Distributed[IndexedRows[Any]]:
    """Give each partition of `requested` at least the rows of `table` that it lists."""
    return RoutingTable.from_requests(
        requested, table.partition_count, entry_count, column_partition_count
    ).send_rows(table)


def transpose_matrix(rows: Partitioned[CsrBlock], column_count: int) -> Partitioned[CsrBlock]:
    """The columns of a matrix as rows, each sorted by index so that its sums have one order."""
    count = rows.partition_count

    def split_columns(block: CsrBlock, row_indexes: np.ndarray) -> dict[int, IndexedRows[CsrBlock]]:
        messages = {}
        for target, entries in split_by_partition(block.indices % count, count):
            part = block
            if not isinstance(entries, slice):
                part = block.select_entries(np.searchsorted(entries, block.indptr), entries)
            nonempty = np.flatnonzero(part.lengths)
            indptr = np.append(part.indptr[nonempty], len(part.indices))
            part = CsrBlock(indptr, part.indices, part.data)
            messages[target] = IndexedRows(row_indexes[nonempty], part)
        return messages

    def transpose_block(messages: list[IndexedRows[CsrBlock]], partition: int) -> CsrBlock:
        received = _concatenate_rows(messages)
        order = np.argsort(received.indexes, kind="stable")
        ordered = received.rows.take_rows(order) if count > 1 else received.rows
        return CsrBlock.from_entries(
            len(range(partition, column_count, count)),
            ordered.indices // count,
            ordered.repeat_per_entry(received.indexes[order]),
            **ordered.data,
        )

    messages = rows.map(split_columns, get_row_indexes(rows)).shuffle(count)
    return messages.map(transpose_block, create_partition_indexes(rows.spark, count))


def _answer_requests(
    block: Any, requests: list[_Request], owner_count: int, column_partition_count: int
) -> dict[int, IndexedRows[Any]]:
    responses = {}
    for requester, row_indexes in requests:
        rows = take_rows(block, row_indexes // owner_count)
        if column_partition_count > 1 and isinstance(rows, CsrBlock):
            column_partition = requester % column_partition_count
            rows = rows.filter_entries(rows.indices % column_partition_count == column_partition)
        responses[requester] = IndexedRows(row_indexes, rows)
    return responses


def _interleave_blocks(blocks: list[np.ndarray]) -> np.ndarray:
    array = np.empty((sum(map(len, blocks)), *blocks[0].shape[1:]), blocks[0].dtype)
    for partition, block in enumerate(blocks):
        array[partition :: len(blocks)] = block
    return array


def _index_blocks(blocks: list[Any]) -> IndexedRows[Any]:
    if isinstance(blocks[0], np.ndarray):
        array = _interleave_blocks(blocks)
        return IndexedRows(np.arange(len(array), dtype=np.int32), array)
    indexes = [
        np.arange(len(block), dtype=np.int32) * len(blocks) + partition
        for partition, block in enumerate(blocks)
    ]
    return IndexedRows(np.concatenate(indexes), stack_tables(blocks))


def _concatenate_rows(parts: list[IndexedRows[Any]]) -> IndexedRows[Any]:
    indexes = stack_tables([part.indexes for part in parts])
    return IndexedRows(indexes, stack_tables([part.rows for part in parts]))


def _arrange_rows(
    received: IndexedRows[Any], partition: int, row_count: int, partition_count: int
) -> Any:
    """One partition's block, in index order. Of two rows with one index, the first is used."""
    rows = received.rows
    positions = np.full(len(range(partition, row_count, partition_count)), -1)
    positions[received.indexes[::-1] // partition_count] = np.arange(len(received.indexes))[::-1]
    if isinstance(rows, CsrBlock):
        return rows.pad_rows(len(rows) + 1).take_rows(positions % (len(rows) + 1))
    if isinstance(rows, np.ndarray):
        return np.concatenate([rows, np.zeros((1, *rows.shape[1:]), rows.dtype)])[positions]
    return rows.take(pa.array(positions, mask=positions < 0))
