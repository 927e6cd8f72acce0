"""The jobs that a session ran, from Spark's status store."""

from contextlib import contextmanager
from dataclasses import dataclass, field

from py4j.protocol import Py4JError


@dataclass
class JobLog:
    descriptions: list = field(default_factory=list)
    shuffle_bytes: list = field(default_factory=list)
    """For each stage that wrote a shuffle."""

    @property
    def job_count(self):
        return len(self.descriptions)

    @property
    def shuffle_count(self):
        return len(self.shuffle_bytes)


@contextmanager
def record_jobs(spark):
    """Yield a `JobLog`, which is filled on exit."""
    context = spark.sparkContext._jsc.sc()
    scheduler, store, job_log = context.dagScheduler(), context.statusStore(), JobLog()
    first_job, first_stage = (read_counter(scheduler, name) for name in ("JobId", "StageId"))
    yield job_log
    context.listenerBus().waitUntilEmpty()
    for job_id in range(first_job, read_counter(scheduler, "JobId")):
        description = store.job(job_id).description()
        job_log.descriptions.append(description.get() if description.isDefined() else None)
    for stage_id in range(first_stage, read_counter(scheduler, "StageId")):
        try:
            byte_count = store.lastStageAttempt(stage_id).shuffleWriteBytes()
        except Py4JError:
            continue  # The store evicts skipped stages first.
        job_log.shuffle_bytes += [byte_count] if byte_count else []


def read_counter(scheduler, name):
    field = scheduler.getClass().getDeclaredField(f"next{name}")
    field.setAccessible(True)
    return int(field.get(scheduler))


def count_cached_rdds(spark):
    return spark.sparkContext._jsc.getPersistentRDDs().size()
