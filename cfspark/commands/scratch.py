"""The directory for a job's checkpoints, and the check that executors share the output path."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import pyarrow as pa

from cfspark.common.best_effort import warn_on_failure
from cfspark.common.errors import InputError
from cfspark.distributed.backend import describe_jobs, is_classic, is_local
from cfspark.distributed.output import OutputTable
from cfspark.distributed.sizing import SCRATCH, count_cores
from cfspark.distributed.values import create_partition_indexes
from cfspark.storage.directory import Directory
from cfspark.storage.integrity import read_footers
from cfspark.storage.table_writer import write_tables

if TYPE_CHECKING:
    from pyspark.sql import SparkSession


@contextmanager
def open_scratch_directory(spark: SparkSession, run: Directory) -> Iterator[None]:
    """Point `SCRATCH` at a directory for this run alone, and remove that directory on exit.

    A classic session in local mode with a local `run` needs neither the directory nor the check.
    """
    if is_local(spark) and run.uri.startswith("file:") and is_classic(spark):
        yield
        return
    run_scratch = run / "_scratch"
    _check_shared_storage(spark, run, run_scratch / "probe")
    configured_uri = spark.conf.get(SCRATCH, None)
    scratch = Directory(configured_uri) / run.name if configured_uri else run_scratch
    if configured_uri or not (is_local(spark) and is_classic(spark)):
        spark.conf.set(SCRATCH, scratch.uri)
    try:
        yield
    finally:
        with warn_on_failure(f"reset {SCRATCH}"):
            spark.conf.set(SCRATCH, configured_uri or "")
        for directory in dict.fromkeys([scratch, run_scratch]):
            with warn_on_failure(f"remove the scratch directory {directory}"):
                directory.remove_directory()


def _check_shared_storage(spark: SparkSession, run: Directory, probe: Directory) -> None:
    task_count = max(count_cores(spark), 2)
    requirement = f"{run} must be a directory that the driver and every executor can access"
    rows = create_partition_indexes(spark, task_count).map(lambda index: pa.table({"0": [index]}))
    try:
        with describe_jobs(spark, "Check the output directory"):
            write_tables({probe: OutputTable(rows, {"partition": "bigint"})})
        row_count = sum(footer.num_rows for footer in read_footers(probe).values())
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"{requirement}: {str(error).splitlines()[0]}") from error
    if row_count != task_count:
        raise InputError(f"{requirement}, but the driver does not see what Spark writes there.")
