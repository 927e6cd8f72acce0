"""Settings for a job on two executors, and the statistics in its Spark event log."""

import json
import sys
from dataclasses import dataclass
from pathlib import Path

LOOPBACK_ENVIRONMENT = {"SPARK_LOCAL_IP": "127.0.0.1"}


@dataclass(frozen=True)
class EventLogSummary:
    job_count: int
    shuffle_count: int
    """The stages that ran shuffle map tasks. Skipped stages are not counted."""
    shuffle_bytes: int


def build_cluster_settings(executor_gigabytes: int, event_log_directory: Path) -> tuple[str, ...]:
    """`--set` assignments for a standalone master with two one-core workers.

    Spark's local-cluster mode runs the master and the workers in the driver's JVM. Each executor
    is a separate JVM, which inherits the driver's environment variables.
    """
    return (
        f"spark.master=local-cluster[2,1,{executor_gigabytes * 1024}]",
        f"spark.executor.memory={executor_gigabytes}g",
        "spark.executor.cores=1",
        f"spark.pyspark.python={sys.executable}",
        "spark.eventLog.enabled=true",
        f"spark.eventLog.dir={event_log_directory}",
        "spark.eventLog.compress=false",
        "spark.eventLog.rolling.enabled=true",
    )


def summarize_event_log(event_log_directory: Path) -> EventLogSummary:
    """`event_log_directory` holds the rolling event log of one application."""
    paths = list(event_log_directory.rglob("events_*"))
    if not paths:
        raise FileNotFoundError(f"{event_log_directory} contains no Spark event log.")
    job_count, shuffle_bytes, shuffle_stage_ids = 0, 0, set()
    for path in paths:
        with path.open(encoding="utf-8") as file:
            for event in map(json.loads, file):
                if event["Event"] == "SparkListenerJobStart":
                    job_count += 1
                # A task that was lost with its executor has no metrics.
                elif event.get("Task Type") == "ShuffleMapTask" and "Task Metrics" in event:
                    shuffle_stage_ids.add(event["Stage ID"])
                    write_metrics = event["Task Metrics"]["Shuffle Write Metrics"]
                    shuffle_bytes += write_metrics["Shuffle Bytes Written"]
    return EventLogSummary(job_count, len(shuffle_stage_ids), shuffle_bytes)
