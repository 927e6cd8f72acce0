"""Runs planned stages on Spark: each is one `mapInArrow`, after at most one shuffle."""

from __future__ import annotations

import pickle
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial, reduce
from typing import TYPE_CHECKING, Any

from cfspark.distributed.backend import (
    broadcast_bytes,
    is_classic,
    limit_batch_rows,
    preserves_partitioning,
)
from cfspark.distributed.graph import CachedChannel, DriverValue, Node
from cfspark.distributed.lineage import (
    MAX_LINEAGE_LENGTH,
    BlockFrame,
    cache_frame,
    pin_frames,
    register_view,
    release_unreferenced,
    truncate_lineage,
    truncate_plan,
)
from cfspark.distributed.planner import Stage, create_channel, load_driver_value, plan_stages
from cfspark.distributed.routing import format_routes
from cfspark.distributed.serialization import CHUNKS_PER_BATCH
from cfspark.distributed.task import (
    BLOCK_COLUMNS,
    BLOCK_SCHEMA,
    DRIVER,
    EXECUTOR,
    Output,
    ScanFunction,
    group_chunks,
    run_scan,
)

if TYPE_CHECKING:
    from pyspark.sql import DataFrame, SparkSession


def materialize_nodes(spark: SparkSession, targets: Sequence[Node]) -> None:
    """Store the persisted nodes among `targets` and their ancestors, in at most one job."""
    _run_job(spark, plan_stages(targets, {}))


def collect_node(spark: SparkSession, node: Node, others: Sequence[Node]) -> list[Any]:
    """The value of each partition. The same job materializes the node's ancestors and `others`."""
    if isinstance(node.stored, DriverValue) and not others:
        return [load_driver_value(node.stored)]
    output = Output("result", create_channel())
    by_sender = _run_job(spark, plan_stages([node, *others], {node: output}))[output.channel]
    return _unpickle_results(by_sender)[: node.partition_count]


def export_node(spark: SparkSession, node: Node, schema: str) -> DataFrame:
    """A lazy DataFrame of the Arrow table in each partition of `node`."""
    materialize_nodes(spark, [node])
    *earlier, last = stages = plan_stages([node], {node: Output("rows", "")})
    with limit_batch_rows(spark, CHUNKS_PER_BATCH):
        frames = _build_frames(spark, earlier, _count_reads(stages))
    dataframe = _build_input(spark, last, frames).dataframe.mapInArrow(last.task.run, schema)
    sources = [source for stage in stages for source in stage.inputs]
    pin_frames([_get_frame(source, frames) for source in sources])
    return dataframe


def scan_partitions(
    dataframe: DataFrame, function: ScanFunction, output_count: int
) -> tuple[list[Any], list[CachedChannel]]:
    """Cache the outputs of `function` for each partition with rows, and collect its summaries."""
    release_unreferenced()
    channels = [create_channel() for _ in range(output_count + 1)]
    rows = dataframe.mapInArrow(partial(run_scan, function, channels), BLOCK_SCHEMA)
    input_count = 0
    if is_classic(dataframe.sparkSession):
        rows = truncate_plan(rows)
        input_count = rows._jdf.queryExecution().toRdd().getNumPartitions()
    # Unlike TaskContext's partition id, this is also right when a later stage recomputes the scan.
    rows = _assign_partitions(rows, "spark_partition_id()", input_count)
    frame = cache_frame(BlockFrame(rows, max(input_count, 1)), needs_partitioning=False)
    by_sender = _collect_driver_rows([frame])[channels[0]]
    if by_sender and list(by_sender) != list(range(input_count)):
        frame = _renumber_partitions(frame, list(by_sender))
    return _unpickle_results(by_sender), [CachedChannel(frame, name) for name in channels[1:]]


def _assign_partitions(rows: DataFrame, index_sql: str, partition_count: int) -> DataFrame:
    route = f"{format_routes(partition_count)}[{index_sql}]" if partition_count > 1 else "route"
    return _replace_columns(rows, route=route, sender=index_sql)


def _renumber_partitions(frame: BlockFrame, senders: list[int]) -> BlockFrame:
    """Number `senders` from 0, since Spark runs no Python on an empty partition."""
    index_sql = f"int(array_position(array({','.join(map(str, senders))}), sender) - 1)"
    rows = _assign_partitions(frame.dataframe, index_sql, len(senders))
    if len(senders) == 1:
        return BlockFrame(rows, 1, cached_parent=frame)
    # The shuffle's files hold the rows, so they are not cached a second time.
    rows = rows.repartition(len(senders), "route")
    if is_classic(rows.sparkSession):
        rows = truncate_plan(rows, len(senders))
    return BlockFrame(rows, len(senders), cached_parent=frame)


def _run_job(spark: SparkSession, stages: list[Stage]) -> dict[str, dict[int, list[Any]]]:
    """Run `stages`, mark their persisted nodes as stored, and return the chunks for the driver."""
    if not stages:
        return {}
    release_unreferenced()
    read_counts = _count_reads(stages)
    collected = [stage for stage in stages if _writes_to_driver(stage) or not read_counts[stage]]
    # At Spark's default, a batch of chunks takes 1 GiB of the JVM's direct memory for each task.
    with limit_batch_rows(spark, CHUNKS_PER_BATCH):
        frames = _build_frames(spark, stages, read_counts + Counter(collected))
        chunks = _collect_driver_rows([frames[stage] for stage in collected])
    for stage in stages:
        for node, channel in stage.persisted.items():
            if channel in chunks:
                node.mark_stored(DriverValue(broadcast_bytes(spark, b"".join(chunks[channel][0]))))
            else:
                node.mark_stored(CachedChannel(frames[stage], channel))
    return chunks


def _writes_to_driver(stage: Stage) -> bool:
    return any(output.kind in ("result", "broadcast") for _, output in stage.outputs)


def _count_reads(stages: Sequence[Stage]) -> Counter[Any]:
    return Counter(source for stage in stages for source in stage.inputs)


def _build_frames(
    spark: SparkSession, stages: Sequence[Stage], read_counts: Mapping[Any, int]
) -> dict[Stage, BlockFrame]:
    frames: dict[Stage, BlockFrame] = {}
    for stage in stages:
        frame = _build_input(spark, stage, frames)
        frame = replace(frame, dataframe=frame.dataframe.mapInArrow(stage.task.run, BLOCK_SCHEMA))
        # Results for the driver are pickles, which must not reach a checkpoint.
        has_results = any(output.kind == "result" for _, output in stage.outputs)
        if frame.lineage_length > MAX_LINEAGE_LENGTH and not has_results:
            frame = truncate_lineage(frame)
        if stage.persisted or read_counts[stage] > 1:
            has_blocks = any(not node.is_broadcast for node in stage.persisted)
            frame = cache_frame(frame, needs_partitioning=has_blocks)
        elif not is_classic(spark):
            frame = replace(frame, dataframe=register_view(frame.dataframe))
        frames[stage] = frame
    return frames


def _get_frame(source: Stage | BlockFrame, frames: Mapping[Stage, BlockFrame]) -> BlockFrame:
    return frames[source] if isinstance(source, Stage) else source


def _build_input(
    spark: SparkSession, stage: Stage, frames: Mapping[Stage, BlockFrame]
) -> BlockFrame:
    """The rows that `stage` reads, in its partitions. Only remote rows are shuffled."""
    count = stage.partition_count
    local: list[DataFrame] = []
    remote: list[DataFrame] = []
    local_lengths, all_lengths = [0], [0]
    for source, channels in stage.inputs.items():
        frame = _get_frame(source, frames)
        local_channels, remote_channels = channels.local - channels.remote, channels.remote
        if count == 1 and not (isinstance(source, Stage) and source.partition_count > 1):
            # One task fetches cached blocks directly. Blocks that are yet to be computed go through
            # a shuffle, or that task would compute them all.
            local_channels, remote_channels = local_channels | remote_channels, set()
        if local_channels:
            local.append(_select_channels(frame, local_channels))
            local_lengths.append(frame.lineage_length)
        if remote_channels:
            targets = f"explode(if(target is null, {format_routes(count)}, array(target)))"
            remote.append(_replace_columns(_select_channels(frame, remote_channels), route=targets))
        all_lengths.append(frame.lineage_length * (bool(local_channels) + bool(remote_channels)))

    if not stage.inputs:
        rows = _create_placeholder_rows(spark, count)
    elif count == 1:
        rows = _union_frames([*local, _union_frames(remote).repartition(1)] if remote else local)
        rows = rows.coalesce(1)
    else:
        if remote and local and preserves_partitioning(spark):
            remote = [_union_frames(remote).repartition(count, "route")]
        # Spark removes this shuffle if every input is partitioned by route already.
        rows = _union_frames(local + remote).repartition(count, "route")
    length = 1 + (max(local_lengths) if is_classic(spark) else sum(all_lengths))
    checkpoints = [_get_frame(source, frames).checkpoints for source in stage.inputs]
    return BlockFrame(rows, count, length, frozenset().union(*checkpoints))


def _create_placeholder_rows(spark: SparkSession, partition_count: int) -> DataFrame:
    """One row for each partition of a stage that has no input."""
    values = [f"{format_routes(partition_count)}[int(id)]", "0", f"'{EXECUTOR}'", "''", "0", "0"]
    columns = [
        f"{value} {name}" for value, name in zip([*values, "X''"], BLOCK_COLUMNS, strict=True)
    ]
    return spark.range(0, partition_count, 1, partition_count).selectExpr(*columns)


def _select_channels(frame: BlockFrame, channels: Collection[str]) -> DataFrame:
    return frame.dataframe.where(f"channel in ({','.join(map(repr, sorted(channels)))})")


def _replace_columns(rows: DataFrame, **expressions: str) -> DataFrame:
    return rows.selectExpr(
        *(f"{expressions[name]} {name}" if name in expressions else name for name in BLOCK_COLUMNS)
    )


def _union_frames(dataframes: Sequence[DataFrame]) -> DataFrame:
    return reduce(lambda left, right: left.union(right), dataframes)


def _collect_driver_rows(frames: Sequence[BlockFrame]) -> dict[str, dict[int, list[Any]]]:
    rows = _union_frames([frame.dataframe for frame in frames]).where(f"reader = '{DRIVER}'")
    return group_chunks((row.channel, row.sender, row.position, row.data) for row in rows.collect())


def _unpickle_results(by_sender: Mapping[int, list[Any]]) -> list[Any]:
    return [pickle.loads(b"".join(chunks)) for chunks in by_sender.values()]
