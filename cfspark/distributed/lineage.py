"""Caching a stage's output, bounding its query plan and lineage, and releasing it.

A lost executor costs only recomputation, because the RDD lineage is retained.
"""

from __future__ import annotations

import atexit
import logging
import uuid
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Any

from cfspark.common.filesystem import escape_glob, resolve_filesystem
from cfspark.distributed.backend import is_classic, preserves_partitioning
from cfspark.distributed.sizing import SCRATCH
from cfspark.distributed.task import BLOCK_SCHEMA

if TYPE_CHECKING:
    from pyspark.sql import DataFrame

_logger = logging.getLogger(__name__)

# Past this, serializing a task (classic) or analysing a plan (Connect) nears the JVM's limits.
MAX_LINEAGE_LENGTH = 24

# A finalizer can run inside another call to the JVM, so it only appends its action here.
_pending_releases: deque[Callable[[], object]] = deque()


@dataclass(eq=False)
class _Scope:
    finalizers: list[weakref.finalize[Any, Any]] = field(default_factory=list)
    pinned: list[object] = field(default_factory=list)


_scopes: list[_Scope] = []
_pinned_for_session: set[Checkpoint | BlockFrame] = set()


class Checkpoint:
    """Owns a checkpoint directory, which is deleted when no lineage includes it."""


@dataclass(frozen=True, eq=False)
class BlockFrame:
    """A DataFrame of `BLOCK_SCHEMA`. If it is cached, it is unpersisted with its last reference."""

    dataframe: DataFrame
    partition_count: int
    lineage_length: int = 1
    """Classic: the stages since the last shuffle. Connect: the stages in the query plan."""
    checkpoints: frozenset[Checkpoint] = frozenset()
    cached_parent: BlockFrame | None = None


def cache_frame(frame: BlockFrame, needs_partitioning: bool) -> BlockFrame:
    """Persist `frame`. With `needs_partitioning`, later stages can read it without a shuffle."""
    dataframe, count = frame.dataframe, frame.partition_count
    if is_classic(dataframe.sparkSession):
        dataframe = truncate_plan(dataframe, count)
    elif needs_partitioning and count > 1:
        dataframe = register_view(dataframe.repartition(count, "route"))
    else:
        dataframe = register_view(dataframe)
    cached = replace(frame, dataframe=dataframe.persist())
    _release_with(cached, dataframe.unpersist)
    return cached


def truncate_lineage(frame: BlockFrame) -> BlockFrame:
    """Replace a long lineage with a reliable checkpoint, or without `SCRATCH` with a shuffle."""
    spark, count = frame.dataframe.sparkSession, frame.partition_count
    dataframe, checkpoints = frame.dataframe, frame.checkpoints
    if scratch := spark.conf.get(SCRATCH, None):
        directory, checkpoint = f"{scratch}/{uuid.uuid4().hex}", Checkpoint()
        dataframe.write.option("parquet.enable.dictionary", "false").parquet(directory)
        _release_with(checkpoint, partial(_delete_directory, directory))
        atexit.register(_delete_directory, directory)
        dataframe = spark.read.schema(BLOCK_SCHEMA).parquet(escape_glob(directory))
        checkpoints = frozenset([checkpoint])
    elif not is_classic(spark):
        # Nothing else shortens a Connect plan. This copy does not survive its executor.
        dataframe = dataframe.localCheckpoint()
    return BlockFrame(dataframe.repartition(count, "route"), count, 1, checkpoints)


def truncate_plan(dataframe: DataFrame, partition_count: int = 1) -> DataFrame:
    """The same RDD under a query plan of one node. Classic sessions only.

    A plan is a tree, so one that reuses its inputs grows exponentially; `persist` does not shorten
    it, and `localCheckpoint` would discard the lineage. `mapInArrow` also forgets its input's
    partitioning, so the new node declares that rows are in `partition_count` partitions by route.
    """
    spark: Any = dataframe.sparkSession
    java_session, java_frame = spark._jsparkSession, dataframe._jdf
    # The RDD of `toRdd` refers to its plan, which Spark's UI would expand again for each reader.
    rdd = java_frame.queryExecution().executedPlan().execute()
    java_frame = java_session.internalCreateDataFrame(rdd, java_frame.schema(), False)
    if partition_count > 1 and preserves_partitioning(spark):
        plan = java_frame.logicalPlan()
        arguments = spark.sparkContext._gateway.new_array(
            _get_java_class(spark, "java.lang.Object"), plan.productArity()
        )
        for index in range(len(arguments)):
            arguments[index] = plan.productElement(index)
        hash_partitioning = "org.apache.spark.sql.catalyst.plans.physical.HashPartitioning"
        # LogicalRDD(output, rdd, outputPartitioning, ...), whose first column is the route.
        arguments[2] = _get_java_class(spark, hash_partitioning)(
            arguments[0].take(1), partition_count
        )
        dataset = _get_java_class(spark, "org.apache.spark.sql.classic.Dataset")
        java_frame = dataset.ofRows(java_session, plan.makeCopy(arguments))
    return type(dataframe)(java_frame, spark)


def register_view(dataframe: DataFrame) -> DataFrame:
    """The same plan under a name, since a Connect request can nest only a few stages."""
    name = f"cfspark_{uuid.uuid4().hex}"
    dataframe.createTempView(name)
    return dataframe.sparkSession.table(name)


def pin_frames(frames: Sequence[BlockFrame]) -> None:
    """Retain the inputs of a DataFrame that is handed to a caller, whose lifetime is unknown.

    Outside a scope, a classic session retains only checkpoints, and recomputes an unpersisted
    input from its RDD. Connect would plan it again, possibly with other partitions.
    """
    if _scopes:
        _scopes[-1].pinned += frames
    else:
        for frame in frames:
            is_recomputable = is_classic(frame.dataframe.sparkSession)
            _pinned_for_session.update(frame.checkpoints if is_recomputable else [frame])


@contextmanager
def open_cache_scope() -> Iterator[None]:
    """On exit, unpersist everything that was cached in the scope, and delete its checkpoints."""
    _scopes.append(scope := _Scope())
    try:
        yield
    finally:
        _scopes.remove(scope)
        for finalizer in scope.finalizers:
            finalizer()
        release_unreferenced()


def release_unreferenced() -> None:
    """Unpersist the frames, and delete the checkpoints, whose last reference is gone."""
    while _pending_releases:
        try:
            _pending_releases.popleft()()
        except Exception:
            # The value's session may have stopped, which has released its cache already.
            _logger.debug("Could not release a cached value.", exc_info=True)


def _release_with(owner: object, release: Callable[[], object]) -> None:
    finalizer = weakref.finalize(owner, _pending_releases.append, release)
    if _scopes:
        _scopes[-1].finalizers.append(finalizer)


def _delete_directory(uri: str) -> None:
    filesystem, path = resolve_filesystem(uri)
    with suppress(FileNotFoundError):
        filesystem.delete_dir(path)


def _get_java_class(spark: Any, name: str) -> Any:
    return getattr(spark._jvm, name)
