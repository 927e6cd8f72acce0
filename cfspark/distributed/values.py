"""Distributed values: `Partitioned`, with a block in each partition, and `Broadcast`.

Transformations are lazy, and a chain of them runs in one task. Only `materialize_values`,
`collect`, `collect_value`, `to_dataframe` and the two scans submit a Spark job.

A mapped function is pickled, so it must not close over a distributed value or a DataFrame. It must
be deterministic, since Spark may run it again, and must not modify its arguments, which other
functions in the task may share. `serialization` lists the types that can pass between tasks.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar

import pyarrow as pa

from cfspark.distributed.execution import (
    collect_node,
    export_node,
    materialize_nodes,
    scan_partitions,
)
from cfspark.distributed.graph import Node
from cfspark.distributed.task import Batches, ScanFunction

if TYPE_CHECKING:
    from pyspark.sql import DataFrame, SparkSession

T = TypeVar("T", covariant=True)
U = TypeVar("U")


@dataclass(frozen=True, eq=False)
class Distributed(Generic[T]):
    """An argument that each task reads: its own block of a `Partitioned`, or a `Broadcast`."""

    spark: SparkSession
    node: Node

    __iter__ = None  # Without this, `__getitem__` would make unpacking loop for ever.

    def persist(self) -> Self:
        """Cache the value when it is first computed, until its last reference is gone."""
        return persist_values(self)[0]


class Partitioned(Distributed[T]):
    """One block for each of `partition_count` partitions."""

    @property
    def partition_count(self) -> int:
        return self.node.partition_count

    def map(self, function: Callable[..., U], *arguments: Any) -> Partitioned[U]:
        return map_partitions(function, self, *arguments)

    def __getitem__(self, key: object) -> Partitioned[Any]:
        return self.map(lambda block: block[key])

    def shuffle(self: Partitioned[Mapping[int, U]], partition_count: int) -> Partitioned[list[U]]:
        """Deliver each block's {partition: message}. Messages arrive in the senders' order."""
        node = Node("shuffle", partition_count, function=_list_messages, arguments=(self.node,))
        return Partitioned(self.spark, node)

    def all_gather(self) -> Broadcast[list[T]]:
        """The list of all blocks."""
        node = Node("gather", 1, True, function=_wrap_in_list, arguments=(self.node,))
        return Broadcast(self.spark, node)

    def collect(self, *materialized: Distributed[Any]) -> list[T]:
        """The blocks, on the driver. Only for summaries that do not grow with the input.

        The same job also computes and caches the persisted values in `materialized`.
        """
        return collect_node(self.spark, self.node, [value.node for value in materialized])

    def to_dataframe(self: Partitioned[pa.Table], schema: str) -> DataFrame:
        """The rows of each block's table. Columns bind to `schema` by position."""
        return export_node(self.spark, self.node, schema)


class Broadcast(Distributed[T]):
    """One value that every task can read."""

    def map(self, function: Callable[..., U], *arguments: Any) -> Broadcast[U]:
        return map_broadcasts(function, self, *arguments)

    def __getitem__(self, key: object) -> Broadcast[Any]:
        return self.map(lambda value: value[key])

    def collect_value(self, *materialized: Distributed[Any]) -> T:
        """As `Partitioned.collect`, for the one value."""
        return collect_node(self.spark, self.node, [value.node for value in materialized])[0]


def map_partitions(function: Callable[..., U], *arguments: Any) -> Partitioned[U]:
    """Apply `function` in each partition. At least one of `arguments` is `Partitioned`."""
    return _create_map(function, arguments, Partitioned)


def map_broadcasts(function: Callable[..., U], *arguments: Any) -> Broadcast[U]:
    """Apply `function` once. `arguments` has a `Broadcast`, and no `Partitioned`."""
    return _create_map(function, arguments, Broadcast)


def zip_partitions(*values: Any) -> Partitioned[tuple[Any, ...]]:
    """The blocks of `values` in each partition, as a tuple."""
    return map_partitions(lambda *blocks: blocks, *values)


def create_partition_indexes(spark: SparkSession, partition_count: int) -> Partitioned[int]:
    return Partitioned(spark, Node("index", partition_count))


def persist_values(*values: Any) -> list[Any]:
    """`persist` each of `values`, such that the job that first needs one computes them all."""
    persisted = [
        value if value.node.operation in ("map", "stored") else value.map(lambda block: block)
        for value in values
    ]
    nodes = [value.node for value in persisted if value.node.stored is None]
    for node in nodes:
        node.is_persisted = True
        node.siblings = tuple(dict.fromkeys([*node.siblings, *map(weakref.ref, nodes)]))
    return persisted


def materialize_values(*values: Distributed[Any]) -> None:
    """Compute and cache the persisted values among `values` and their inputs, in one job."""
    if values:
        materialize_nodes(values[0].spark, [value.node for value in values])


def scan_dataframe(
    dataframe: DataFrame, function: ScanFunction, output_count: int
) -> tuple[list[Any], list[Partitioned[Any]]]:
    """Apply `function` to the record batches of each partition of `dataframe` that has rows.

    `function` returns a small summary and then `output_count` blocks. The summaries are collected,
    and the blocks are cached. With no rows there are no summaries, and one partition.
    """
    spark = dataframe.sparkSession
    summaries, channels = scan_partitions(dataframe, function, output_count)
    if not summaries:
        empty = create_partition_indexes(spark, 1).map(partial(_scan_no_rows, function))
        return [], [empty[index + 1] for index in range(output_count)]
    nodes = [Node("stored", len(summaries), stored=channel) for channel in channels]
    return summaries, [Partitioned(spark, node) for node in nodes]


def scan_splits(
    spark: SparkSession,
    splits: Sequence[U],
    read_split: Callable[[U], Batches],
    function: ScanFunction,
    output_count: int,
) -> tuple[list[Any], list[Partitioned[Any]]]:
    """As `scan_dataframe`, where each task reads one of `splits` itself."""
    results = create_partition_indexes(spark, len(splits)).map(
        lambda index: function(read_split(splits[index]))
    )
    blocks = persist_values(*(results[index + 1] for index in range(output_count)))
    return results[0].collect(*blocks), blocks


def _create_map(function: Callable[..., Any], arguments: Sequence[Any], value_type: Any) -> Any:
    inputs = [argument for argument in arguments if isinstance(argument, Distributed)]
    counts = {value.partition_count for value in inputs if isinstance(value, Partitioned)}
    if len(counts) != (value_type is Partitioned):
        raise ValueError(f"A {value_type.__name__} cannot have inputs of {counts} partitions.")
    nodes = tuple(arg.node if isinstance(arg, Distributed) else arg for arg in arguments)
    node = Node("map", max(counts, default=1), not counts, function, nodes)
    return value_type(inputs[0].spark, node)


def _list_messages(messages: Mapping[int, U]) -> list[U]:
    return list(messages.values())


def _wrap_in_list(block: U) -> list[U]:
    return [block]


def _scan_no_rows(function: ScanFunction, _partition_index: int) -> Sequence[Any]:
    return function(iter(()))
