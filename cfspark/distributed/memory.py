"""The memory that a task has for its blocks. Python workers live outside the JVM's heap."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import TYPE_CHECKING

import pyarrow as pa

from cfspark.common.errors import InputError
from cfspark.common.machine import Machine, inspect_machine
from cfspark.distributed.backend import LOCAL_MASTER, describe_jobs, is_classic, is_local

if TYPE_CHECKING:
    from pyspark.sql import SparkSession

TASK_MEMORY = "spark.cfspark.taskMemory"
"""Overrides the estimate below, such as "2g"."""
OVERHEAD, PYSPARK_MEMORY = "spark.executor.memoryOverhead", "spark.executor.pyspark.memory"

MIB = 1 << 20
# The JVM's classes, compiled code, thread stacks and Arrow buffers.
_JVM_NATIVE_BYTES = 384 * MIB
_DRIVER_PYTHON_BYTES = 384 * MIB
# For each core: a worker that has compiled kernels, and an idle one that a chain of stages left.
_WORKER_BYTES = 512 * MIB
# `PYSPARK_MEMORY` limits a worker's address space, of which its libraries map this much.
_WORKER_ADDRESS_BYTES = 1792 * MIB
_MIN_TASK_BYTES = 128 * MIB
_REQUESTED_TASK_BYTES = 512 * MIB
# Where no container reserves memory, a task takes no more than this or its part of the heap.
_UNRESERVED_TASK_BYTES = 1024 * MIB

GetSetting = Callable[[str], str | None]


@dataclass(frozen=True)
class TaskMemory:
    byte_count: int
    advise: Callable[[int], str]
    """What gives each task that many bytes."""
    shared_byte_count: int | None = None
    """Where tasks share a machine's memory, what one of them can have alone."""

    def require_bytes(self, byte_count: int, purpose: str) -> None:
        available = self.byte_count if self.shared_byte_count is None else self.shared_byte_count
        if available < byte_count:
            raise InputError(
                f"Each task needs {byte_count // MIB:,} MiB of Python memory {purpose}, but has "
                f"{max(available, 0) // MIB:,} MiB. "
                f"{self.advise(max(byte_count, _REQUESTED_TASK_BYTES))}"
            )


def get_task_memory(spark: SparkSession) -> TaskMemory:
    """Raises `InputError` if no task can run. The executors that are alive do not change it."""

    def get_setting(key: str) -> str | None:
        return spark.conf.get(key, None)

    def get_machine() -> Machine:
        return (
            inspect_machine() if is_classic(spark) and is_local(spark) else _probe_executor(spark)
        )

    memory = estimate_task_memory(get_setting, get_machine)
    if not get_setting(TASK_MEMORY):
        memory.require_bytes(_MIN_TASK_BYTES, "for its blocks")
    return memory


def estimate_task_memory(get_setting: GetSetting, get_machine: Callable[[], Machine]) -> TaskMemory:
    if override := get_setting(TASK_MEMORY):
        return TaskMemory(parse_size(override), lambda _: f"Increase {TASK_MEMORY}.")
    if uses_containers(get_setting("spark.master") or ""):
        memory = _estimate_container_memory(get_setting)
    else:
        memory = _estimate_machine_memory(get_setting, get_machine())
    if address_limit := parse_size(get_setting(PYSPARK_MEMORY) or "0"):
        core_count = int(get_setting("spark.executor.cores") or 1)
        usable_bytes = address_limit // core_count - _WORKER_ADDRESS_BYTES
        if usable_bytes < memory.byte_count:
            return TaskMemory(
                usable_bytes,
                lambda needed: (
                    f"{PYSPARK_MEMORY} limits address space, most of which libraries take. Remove "
                    f"it, or pass --conf {PYSPARK_MEMORY}="
                    f"{core_count * (_WORKER_ADDRESS_BYTES + needed) // MIB}m."
                ),
            )
    return memory


def count_executor_cores(spark: SparkSession) -> int:
    """Unless it is set, a container has one core, and a standalone executor all of its worker's."""
    if core_count := spark.conf.get("spark.executor.cores", None):
        return int(core_count)
    is_container = uses_containers(spark.conf.get("spark.master", None) or "")
    return 1 if is_container else _probe_executor(spark).core_count


def request_overhead(settings: Mapping[str, str]) -> dict[str, str]:
    """The setting that makes room for Python in each container, unless `settings` has it."""
    if OVERHEAD in settings or not uses_containers(settings.get("spark.master", "")):
        return {}
    task_bytes = parse_size(settings.get(TASK_MEMORY, f"{_REQUESTED_TASK_BYTES}b"))
    overhead = max(_get_overhead(settings.get), _compute_overhead(settings.get, task_bytes))
    return {OVERHEAD: f"{overhead // MIB}m"}


def choose_local_resources(machine: Machine) -> tuple[int, int]:
    """The heap's bytes, a third of the memory, and the most tasks that fit the rest."""
    heap_bytes = max(machine.memory_bytes // 3, 512 * MIB)
    python_bytes = machine.memory_bytes - heap_bytes - _JVM_NATIVE_BYTES - _DRIVER_PYTHON_BYTES
    return heap_bytes, max(1, python_bytes // (_WORKER_BYTES + _REQUESTED_TASK_BYTES))


def uses_containers(master: str) -> bool:
    return master.startswith(("yarn", "k8s://"))


def parse_size(text: str) -> int:
    """The bytes of a Spark memory setting, whose default unit is MiB.

    >>> parse_size("2G"), parse_size("512"), parse_size("3kb")
    (2147483648, 536870912, 3072)
    """
    if not (match := re.fullmatch(r"(\d+)\s*(b|[kmgt]?)b?", text.strip().lower())):
        raise InputError(f'"{text}" is not a memory size, such as "512m" or "2g".')
    return int(match[1]) << 10 * "bkmgt".index(match[2] or "m")


def _count_container_tasks(get_setting: GetSetting) -> int:
    core_count = int(get_setting("spark.executor.cores") or 1)
    return max(1, core_count // int(get_setting("spark.task.cpus") or 1))


def _get_overhead(get_setting: GetSetting) -> int:
    """As Spark computes it."""
    if overhead := get_setting(OVERHEAD):
        return parse_size(overhead)
    factor = get_setting(f"{OVERHEAD}Factor") or get_setting(
        "spark.kubernetes.memoryOverheadFactor"
    )
    minimum = parse_size(get_setting("spark.executor.minMemoryOverhead") or "384m")
    heap_bytes = parse_size(get_setting("spark.executor.memory") or "1g")
    return max(int(float(factor or 0.1) * heap_bytes), minimum)


def _compute_overhead(get_setting: GetSetting, task_bytes: int) -> int:
    python_bytes = _count_container_tasks(get_setting) * (_WORKER_BYTES + task_bytes)
    return _JVM_NATIVE_BYTES + max(0, python_bytes - parse_size(get_setting(PYSPARK_MEMORY) or "0"))


def _estimate_container_memory(get_setting: GetSetting) -> TaskMemory:
    reserved_bytes = _get_overhead(get_setting) + parse_size(get_setting(PYSPARK_MEMORY) or "0")
    return TaskMemory(
        (reserved_bytes - _JVM_NATIVE_BYTES) // _count_container_tasks(get_setting) - _WORKER_BYTES,
        lambda needed: f"Pass --conf {OVERHEAD}={_compute_overhead(get_setting, needed) // MIB}m.",
    )


def _estimate_machine_memory(get_setting: GetSetting, machine: Machine) -> TaskMemory:
    """Local mode, or a standalone worker whose cores all run executors of this size."""
    master = get_setting("spark.master") or ""
    if re.fullmatch(LOCAL_MASTER, master):
        threads = re.findall(r"\[(\d+|\*)", master) or ["1"]
        task_count = machine.core_count if threads[0] == "*" else int(threads[0])
        heap_bytes = parse_size(get_setting("spark.driver.memory") or "1g")
        executor_bytes = machine.memory_bytes - _DRIVER_PYTHON_BYTES
        advice = "Lower spark.driver.memory"
    else:
        core_count = int(get_setting("spark.executor.cores") or machine.core_count)
        task_count = max(1, core_count // int(get_setting("spark.task.cpus") or 1))
        heap_bytes = parse_size(get_setting("spark.executor.memory") or "1g")
        executor_bytes = machine.memory_bytes * core_count // max(machine.core_count, core_count)
        advice = "Lower --executor-memory"
    python_bytes = executor_bytes - heap_bytes - _JVM_NATIVE_BYTES
    # A small job uses few of the cores, so a machine with many is not refused.
    free_bytes = max(python_bytes // task_count - _WORKER_BYTES, _MIN_TASK_BYTES)
    return TaskMemory(
        min(free_bytes, max(heap_bytes // task_count, _UNRESERVED_TASK_BYTES)),
        lambda needed: (
            f"Python uses what the heap leaves of the machine's {machine.memory_bytes // MIB:,} "
            f"MiB. {advice}, or if that memory is free pass --conf {TASK_MEMORY}={needed // MIB}m."
        ),
        python_bytes - _WORKER_BYTES // 2,
    )


@lru_cache(maxsize=4)
def _probe_executor(spark: SparkSession) -> Machine:
    """One job for each session, since no setting describes a worker's machine."""
    rows = spark.range(0, 1, 1, 1).mapInArrow(_report_machine, "memory_bytes long, core_count long")
    with describe_jobs(spark, "Measure an executor's memory"):
        return Machine(*rows.collect()[0])


def _report_machine(batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    for _ in batches:
        yield pa.RecordBatch.from_pylist([inspect_machine()._asdict()])
