"""Real Spark servers on loopback."""

import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pyspark

from tests.command import ROOT

SPARK_HOME = Path(pyspark.__file__).parent
FAST_START_OPTIONS = "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC"


def find_free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def build_environment(**variables):
    inherited = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("PYSPARK", "PYTHONPATH"))
    }
    defaults = {"SPARK_LOCAL_IP": "127.0.0.1", "JAVA_TOOL_OPTIONS": FAST_START_OPTIONS}
    return inherited | defaults | variables


@contextmanager
def start_server(command, port, directory, environment):
    with (directory / f"server-{port}.log").open("w") as log:
        process = subprocess.Popen(
            command, cwd=directory, env=environment, stdout=log, stderr=log, start_new_session=True
        )
    try:
        for _ in range(240):
            with socket.socket() as probe:
                if process.poll() is not None or probe.connect_ex(("127.0.0.1", port)) == 0:
                    break
            time.sleep(0.5)
        assert process.poll() is None, Path(log.name).read_text()
        yield
    finally:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


@contextmanager
def start_standalone_cluster(directory):
    """Yield the URL of a master with two one-core workers, which cannot import the checkout."""
    spark_home = directory / "spark"
    for name in ("bin", "jars", "python"):
        shutil.copytree(SPARK_HOME / name, spark_home / name)
    environment = build_environment(
        SPARK_HOME=str(spark_home),
        PATH=f"{Path(sys.base_prefix, 'bin')}:{os.defpath}",
        SPARK_SCALA_VERSION="2.13",
    )
    launcher = [*_build_isolation_prefix(), spark_home / "bin/spark-class"]

    def start_daemon(class_name, port, *arguments):
        address = ["--host", "127.0.0.1", "--port", str(port), "--webui-port", "0"]
        command = [*launcher, f"org.apache.spark.deploy.{class_name}", *address, *arguments]
        return start_server(command, port, directory, environment)

    master_port = find_free_port()
    master_url = f"spark://127.0.0.1:{master_port}"
    with ExitStack() as servers:
        servers.enter_context(start_daemon("master.Master", master_port))
        for port in (find_free_port(), find_free_port()):
            resources = ["--cores", "1", "--memory", "1g", "--work-dir", directory / str(port)]
            servers.enter_context(start_daemon("worker.Worker", port, *resources, master_url))
        yield master_url


def _build_isolation_prefix():
    """A command prefix that hides the checkout and its environment, where that is permitted."""
    script = 'mount -t tmpfs none "$1" && mount -t tmpfs none "$2" && shift 2 && exec "$@"'
    prefix = ["unshare", "--mount", "sh", "-c", script, "-", sys.prefix, ROOT]
    works = shutil.which("unshare") and subprocess.run([*prefix, "true"], cwd="/").returncode == 0
    return prefix if works and shutil.which("java", path=os.defpath) else []
