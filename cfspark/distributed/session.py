"""Starts Spark. Under spark-submit it leaves the master, memory and log level unchanged."""

import os
import re
import sys
import tempfile
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from pyspark import SparkConf, SparkContext
from pyspark.sql import SparkSession

from cfspark.common.errors import InputError
from cfspark.common.machine import inspect_machine
from cfspark.distributed.backend import LOCAL_MASTER, is_classic
from cfspark.distributed.jvm import build_jvm_options
from cfspark.distributed.memory import MIB, choose_local_resources, request_overhead
from cfspark.distributed.versions import check_versions

_GATEWAY_VARIABLE = "PYSPARK_GATEWAY_PORT"
_COMMON_CONF = {
    # Plans are many and small, and `sizing` chooses their partition counts.
    "spark.sql.adaptive.enabled": "false",
    "spark.sql.legacy.parquet.nanosAsLong": "true",
    "spark.sql.session.timeZone": "UTC",
}
_CLASSIC_CONF = {
    # ORC and JDBC readers interpret timestamps in the JVM's default zone, not the session's.
    "spark.executorEnv.TZ": "UTC",
    # Fetching a cached block is quicker than waiting seconds for the executor that holds it.
    "spark.locality.wait": "100ms",
    "spark.buffer.size": "1048576",
    "spark.sql.codegen.cache.maxEntries": "2000",
    "spark.python.sql.dataFrameDebugging.enabled": "false",
    "spark.ui.showConsoleProgress": "false",
}
# Nothing crosses a network, and the workers run the code that is installed here.
_LOCAL_CONF = {
    # Page faults are expensive, so a worker retains the memory that one task frees for the next.
    # In a container, that memory would count against the limit while the worker is idle.
    "spark.executorEnv.MALLOC_MMAP_THRESHOLD_": str(1 << 30),
    "spark.executorEnv.MALLOC_TRIM_THRESHOLD_": str(1 << 30),
    "spark.python.daemon.module": "cfspark.distributed.daemon",
    "spark.python.unix.domain.socket.enabled": "true",
    "spark.shuffle.compress": "false",
    "spark.shuffle.checksum.enabled": "false",
    "spark.shuffle.file.buffer": "1m",
    "spark.sql.artifact.isolation.enabled": "false",
    "spark.cleaner.periodicGC.interval": "1min",
}


def start_session(conf: Mapping[str, str] | None = None, small: bool = False) -> SparkSession:
    """A session with cfspark's settings, overridden by `conf`. `small` is true of a small input."""
    warnings.filterwarnings("ignore", "PySpark does not yet fully support pandas")
    conf = dict(conf or {})
    if _is_remote(conf):
        return _create_session(_COMMON_CONF | conf)
    with _capture_child_stderr():
        conf = _launch_jvm(conf, small)
        return _create_session(conf | request_overhead(dict(SparkConf().getAll()) | conf))


def start_jvm(conf: Mapping[str, str]) -> None:
    """Start the JVM that a session with `conf` would use, for its file systems."""
    if not _is_remote(conf):
        with _capture_child_stderr():
            _launch_jvm(dict(conf), is_small_input=False)


def is_application_master() -> bool:
    """Whether this is the driver in YARN's cluster mode."""
    return {"CONTAINER_ID", "SPARK_YARN_STAGING_DIR", _GATEWAY_VARIABLE} <= os.environ.keys()


def _is_remote(conf: Mapping[str, str]) -> bool:
    return "SPARK_REMOTE" in os.environ or "spark.remote" in conf


def _launch_jvm(conf: dict[str, str], is_small_input: bool) -> dict[str, str]:
    """Start the JVM unless it runs, or connect to spark-submit's. Return `conf` with defaults."""
    if _GATEWAY_VARIABLE in os.environ:
        return _get_submit_defaults() | conf
    if re.fullmatch(LOCAL_MASTER, conf.get("spark.master", "local")):
        os.environ["PYSPARK_PYTHON"] = sys.executable
        os.environ.setdefault("SPARK_LOCAL_IP", "127.0.0.1")
        conf = _get_local_defaults(is_small_input) | conf
    conf = _COMMON_CONF | _CLASSIC_CONF | {"spark.log.level": "OFF"} | conf
    SparkContext._ensure_initialized(conf=SparkConf(loadDefaults=False).setAll(list(conf.items())))
    return conf


def _create_session(conf: Mapping[str, str]) -> SparkSession:
    check_versions()
    spark = SparkSession.builder.appName("cfspark").config(map=dict(conf)).getOrCreate()
    # Under spark-submit the driver's JVM is already running, so no start option can set its zone.
    if is_classic(spark) and spark._jvm is not None:
        time_zone = spark._jvm.java.util.TimeZone
        time_zone.setDefault(time_zone.getTimeZone("UTC"))
    return spark


def _get_submit_defaults() -> dict[str, str]:
    """cfspark's settings, except those that spark-submit has set."""
    SparkContext._ensure_initialized()
    submitted = dict(SparkConf().getAll())
    defaults = _COMMON_CONF | _CLASSIC_CONF
    is_local = re.fullmatch(LOCAL_MASTER, submitted.get("spark.master", "local"))
    # The daemon starts before --py-files arrive, so it needs cfspark to be installed.
    if is_local and not submitted.get("spark.submit.pyFiles"):
        defaults |= _LOCAL_CONF
    return {key: value for key, value in defaults.items() if key not in submitted}


def _get_local_defaults(is_small_input: bool) -> dict[str, str]:
    machine = inspect_machine()
    heap_bytes, max_task_count = choose_local_resources(machine)
    return _LOCAL_CONF | {
        "spark.master": f"local[{'*' if max_task_count >= machine.core_count else max_task_count}]",
        "spark.driver.defaultJavaOptions": build_jvm_options(is_small_input),
        "spark.sql.codegen.wholeStage": str(not is_small_input).lower(),
        "spark.driver.memory": f"{heap_bytes // MIB}m",
        "spark.ui.enabled": "false",
    }


@contextmanager
def _capture_child_stderr() -> Iterator[None]:
    """Redirect the standard error of a JVM that starts here, and show it if the start fails."""
    if _GATEWAY_VARIABLE in os.environ:
        yield
        return
    original_stderr = os.dup(2)
    with tempfile.NamedTemporaryFile() as log_file:
        os.dup2(log_file.fileno(), 2)
        try:
            yield
        except InputError:
            raise
        except Exception as error:
            output = Path(log_file.name).read_text()
            raise RuntimeError(f"Spark did not start:\n{output}\n{error}") from error
        finally:
            os.dup2(original_stderr, 2)
            os.close(original_stderr)
