"""The differences between classic Spark and Spark Connect, and between Spark versions."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pyspark.sql import SparkSession

LOCAL_MASTER = r"local(\[.*\])?"
_JOB_DESCRIPTION = "spark.job.description"
_MAX_BATCH_ROWS = "spark.sql.execution.arrow.maxRecordsPerBatch"
# Below this, a Spark broadcast costs more than the copies in the tasks' closures.
_MIN_BROADCAST_BYTES = 64 << 10


def is_classic(spark: SparkSession) -> bool:
    """Whether the session has a SparkContext, which a Connect session lacks."""
    return hasattr(spark, "_jsc")


def is_local(spark: SparkSession) -> bool:
    return bool(re.fullmatch(LOCAL_MASTER, spark.conf.get("spark.master", None) or ""))


def parse_version(text: str) -> tuple[int, ...]:
    """The major and minor numbers of a version.

    >>> parse_version("3.5.1-amzn-0"), parse_version("21")
    ((3, 5), (21,))
    """
    return tuple(map(int, re.findall(r"\d+", text)[:2]))


@lru_cache(maxsize=4)
def _get_spark_version(spark: SparkSession) -> tuple[int, ...]:
    return parse_version(spark.version)


def preserves_partitioning(spark: SparkSession) -> bool:
    """Whether a union of co-partitioned frames needs no shuffle (SPARK-52921)."""
    return _get_spark_version(spark) >= (4, 1)


@contextmanager
def limit_batch_rows(spark: SparkSession, max_row_count: int) -> Iterator[None]:
    """Bound the Arrow batches of the queries that are planned here, unless Spark does by bytes."""
    if _get_spark_version(spark) >= (4, 1):
        yield
        return
    previous = spark.conf.get(_MAX_BATCH_ROWS, None)
    spark.conf.set(_MAX_BATCH_ROWS, str(max_row_count))
    try:
        yield
    finally:
        if previous is None:
            spark.conf.unset(_MAX_BATCH_ROWS)
        else:
            spark.conf.set(_MAX_BATCH_ROWS, previous)


def broadcast_bytes(spark: SparkSession, data: bytes) -> Any:
    """A Spark broadcast of `data`, or `data` itself where it must travel in the task's closure."""
    is_worthwhile = is_classic(spark) and len(data) >= _MIN_BROADCAST_BYTES
    return spark.sparkContext.broadcast(data) if is_worthwhile else data


@contextmanager
def describe_jobs(spark: SparkSession, description: str) -> Iterator[None]:
    """Label the jobs that this thread submits in the Spark UI. Connect labels its jobs itself."""
    if not is_classic(spark):
        yield
        return
    context = spark.sparkContext
    previous = context.getLocalProperty(_JOB_DESCRIPTION)
    context.setLocalProperty(_JOB_DESCRIPTION, f"cfspark: {description}")
    try:
        yield
    finally:
        context.setLocalProperty(_JOB_DESCRIPTION, previous)  # type: ignore[arg-type]


def can_open_local_files(spark: SparkSession) -> bool:
    """Whether a `file:` path means the same to this process and to tasks.

    Spark requires that of its own driver and executors, but a Connect client is neither.
    """
    return is_classic(spark)
