"""Partition counts: enough to use every core, and for each block to fit a task's memory."""

from __future__ import annotations

import math
from functools import lru_cache
from typing import TYPE_CHECKING

from cfspark.distributed.backend import is_classic, is_local
from cfspark.distributed.memory import count_executor_cores, get_task_memory, uses_containers

if TYPE_CHECKING:
    from pyspark.sql import SparkSession

# Spark settings that override the choices below. Results do not depend on them.
ROW_BLOCKS = "spark.cfspark.rowBlocks"
COLUMN_BLOCKS = "spark.cfspark.columnBlocks"
MAX_REPLICATED_ENTRIES = "spark.cfspark.maxReplicatedEntries"
# A directory that every executor can reach, for the checkpoints that cut a long lineage.
SCRATCH = "spark.cfspark.scratch"

# Below this many entries, one more partition costs more in stages than its core saves.
_MIN_BLOCK_ENTRIES = 150_000
# Planning and scheduling a stage take about half a second, as this arithmetic does on one core.
_STAGE_OVERHEAD_MULTIPLICATIONS = 1_500_000_000
# Peak bytes in a task for each entry of its own block, and for each entry of B that it receives.
_LOCAL_ENTRY_BYTES = 120
_RECEIVED_ENTRY_BYTES = 40
# A replicated entry exists as received bytes, in its sender's block and in the joined table.
_REPLICATED_ENTRY_BYTES = 24
# Half of these bytes may be one Arrow column of ids, whose offsets overflow at 2 GiB.
_MAX_EXTRA_BYTES = 3 << 30
# Parquet holds a row in as little as 3 bytes.
_BYTES_PER_FILE_BYTE = 32
_DEFAULT_SPLIT_BYTES = 128 << 20
# What dynamic allocation is assumed to give where it has no maximum.
_UNBOUNDED_CORE_COUNT = 64
_DEFAULT_MAX_REPLICATED_ENTRIES = 200_000_000
# With so few partitions, each one requests nearly every row.
_MAX_ALWAYS_REPLICATED = 4


def choose_row_partition_count(spark: SparkSession, entry_count: int, extra_bytes: int = 0) -> int:
    """Beyond one wave of tasks, a multiple of the cores, so that none is idle in the last wave.

    `extra_bytes` is the peak size of the rows' other tables, such as their lists and factors.
    """
    if override := spark.conf.get(ROW_BLOCKS, None):
        return int(override)
    core_count, task_bytes = count_cores(spark), get_task_memory(spark).byte_count
    min_count = max(
        math.ceil(entry_count * _LOCAL_ENTRY_BYTES / task_bytes),
        count_blocks_for_bytes(spark, extra_bytes),
    )
    if min_count > core_count:
        return core_count * math.ceil(min_count / core_count)
    return max(1, min_count, min(core_count, entry_count // _MIN_BLOCK_ENTRIES))


def count_blocks_for_bytes(spark: SparkSession, byte_count: int) -> int:
    return math.ceil(byte_count / min(get_task_memory(spark).byte_count, _MAX_EXTRA_BYTES))


def count_receivable_entries(spark: SparkSession) -> int:
    """The four-byte entries of another table that a task can receive beside its own block."""
    return get_task_memory(spark).byte_count // _REPLICATED_ENTRY_BYTES


def limit_scan_partitions(spark: SparkSession) -> None:
    """Size the splits of Spark's file scans for a task's memory, unless the user has set them."""
    key = "spark.sql.files.maxPartitionBytes"
    split_bytes = get_task_memory(spark).byte_count // _BYTES_PER_FILE_BYTE
    if split_bytes < _DEFAULT_SPLIT_BYTES and not spark.conf.get(key, None):
        spark.conf.set(key, split_bytes)


def should_iterate_in_one_task(
    spark: SparkSession, multiplication_count: int, entry_count: int, extra_bytes: int
) -> bool:
    """Whether one step of `multiplication_count` takes a core less time than a stage's overhead.

    The task must also hold `entry_count` entries and `extra_bytes`.
    """
    return (
        not spark.conf.get(ROW_BLOCKS, None)
        and multiplication_count <= _STAGE_OVERHEAD_MULTIPLICATIONS
        and entry_count * _LOCAL_ENTRY_BYTES + extra_bytes <= get_task_memory(spark).byte_count
    )


def choose_column_partition_count(spark: SparkSession, entry_count: int) -> int:
    if override := spark.conf.get(COLUMN_BLOCKS, None):
        return int(override)
    task_bytes = get_task_memory(spark).byte_count
    return max(1, math.ceil(entry_count * _RECEIVED_ENTRY_BYTES / task_bytes))


def should_replicate(spark: SparkSession, entry_count: int, reader_count: int) -> bool:
    """Whether sending a table to every reader is cheaper than a further shuffle of requests."""
    if entry_count > count_receivable_entries(spark):
        return False
    if reader_count <= _MAX_ALWAYS_REPLICATED:
        return True
    limit = spark.conf.get(MAX_REPLICATED_ENTRIES, None) or _DEFAULT_MAX_REPLICATED_ENTRIES
    return entry_count * reader_count <= float(limit)


def count_cores(spark: SparkSession) -> int:
    """The tasks that can run at once when the cluster has given all that Spark may ask for."""

    def get_integer(key: str, default: int = 0) -> int:
        return int(spark.conf.get(f"spark.{key}", None) or default)

    if not is_local(spark) and not get_integer("default.parallelism"):
        core_count = get_integer("cores.max")
        if (spark.conf.get("spark.dynamicAllocation.enabled", None) or "").lower() == "true":
            elastic_count = get_integer("dynamicAllocation.maxExecutors") * count_executor_cores(
                spark
            )
            limits = [count for count in (core_count, elastic_count) if 0 < count < 2**31 - 1]
            core_count = min(limits, default=_UNBOUNDED_CORE_COUNT)
        elif uses_containers(spark.conf.get("spark.master", None) or ""):
            core_count = get_integer("executor.instances", 2) * count_executor_cores(spark)
        if core_count:
            return max(1, core_count // get_integer("task.cpus", 1))
    return spark.sparkContext.defaultParallelism if is_classic(spark) else _query_core_count(spark)


@lru_cache(maxsize=4)
def _query_core_count(spark: SparkSession) -> int:
    """Connect has no SparkContext, so one job per session finds the default parallelism."""
    return spark.range(1 << 16).selectExpr("spark_partition_id()").distinct().count()
