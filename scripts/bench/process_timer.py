"""Measure the wall-clock time of a process, and the peak memory of its process tree."""

import os
import signal
import subprocess
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Literal

import psutil

_SAMPLE_INTERVAL_SECONDS = 0.25


@dataclass
class PeakMemory:
    """The maximum resident set size over all samples."""

    tree_bytes: int = 0
    """Summed over the process tree."""
    driver_bytes: int = 0
    """Of the root process alone."""


@dataclass(frozen=True)
class Timing:
    outcome: Literal["succeeded", "timed out", "failed"]
    seconds: float
    peak_memory: PeakMemory


def time_process(
    command: Sequence[str | Path],
    *,
    working_directory: Path,
    environment: Mapping[str, str],
    timeout: float | None,
    log_path: Path,
) -> Timing:
    """Run `command` in a new process group, which is killed after `timeout` seconds.

    `environment` is added to this process's environment variables.
    """
    # A killed Spark does not delete its shuffle files, so they go to a temporary directory.
    with log_path.open("w") as log_file, TemporaryDirectory(dir=log_path.parent) as local_directory:
        start_time = time.perf_counter()
        process = subprocess.Popen(
            command,
            cwd=working_directory,
            env={**os.environ, **environment, "SPARK_LOCAL_DIRS": local_directory},
            stdin=subprocess.DEVNULL,
            stdout=log_file,
            stderr=log_file,
            process_group=0,
        )
        with _monitor_process_tree(process) as peak_memory:
            with suppress(subprocess.TimeoutExpired):
                process.wait(timeout)
            seconds, exit_code = time.perf_counter() - start_time, process.returncode
    if exit_code is None:
        return Timing("timed out", seconds, peak_memory)
    return Timing("failed" if exit_code else "succeeded", seconds, peak_memory)


@contextmanager
def _monitor_process_tree(process: subprocess.Popen[bytes]) -> Iterator[PeakMemory]:
    """Sample the memory of `process` and its descendants. On exit, kill its process group."""
    root, peak, stop_event = psutil.Process(process.pid), PeakMemory(), threading.Event()
    descendants: set[psutil.Process] = set()

    def sample_memory() -> None:
        while not stop_event.wait(_SAMPLE_INTERVAL_SECONDS):
            with suppress(psutil.NoSuchProcess):
                children = root.children(recursive=True)
                descendants.update(children)
                driver_bytes = root.memory_info().rss
                tree_bytes = driver_bytes + sum(child.memory_info().rss for child in children)
                peak.driver_bytes = max(peak.driver_bytes, driver_bytes)
                peak.tree_bytes = max(peak.tree_bytes, tree_bytes)

    sampler = threading.Thread(target=sample_memory)
    sampler.start()
    try:
        yield peak
    finally:
        stop_event.set()
        sampler.join()
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        # Spark's Python workers are in another process group, and exit when their JVM does.
        psutil.wait_procs(descendants, timeout=10)
