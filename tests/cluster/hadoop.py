"""A NameNode, DataNode, ResourceManager and NodeManager on loopback, in one JVM."""

import os
import sys
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import psutil
from py4j.java_gateway import GatewayParameters, JavaGateway, launch_gateway
from py4j.protocol import Py4JJavaError

from tests.cluster.artifacts import fetch_jars
from tests.cluster.servers import FAST_START_OPTIONS, SPARK_HOME, build_environment, find_free_port

HADOOP_VERSION = next(SPARK_HOME.glob("jars/hadoop-client-api-*")).stem.rpartition("-")[2]
_JAVA_OPTIONS = [
    *("-Xmx1g", *FAST_START_OPTIONS.split()),
    "--add-opens=java.base/java.lang=ALL-UNNAMED",
]
_SERVER_ADDRESSES = [
    *(f"resourcemanager.{name}address" for name in ("", "scheduler.", "admin.", "webapp.")),
    "resourcemanager.resource-tracker.address",
]


@dataclass(frozen=True)
class HadoopCluster:
    jvm: object
    filesystem: object
    environment: dict
    """For clients, with `HADOOP_CONF_DIR`."""
    directory: Path

    def create_path(self, path):
        return self.jvm.org.apache.hadoop.fs.Path(str(path))

    def upload_path(self, source, destination):
        paths = map(self.create_path, (f"file:{source}", destination))
        self.filesystem.copyFromLocalFile(*paths)

    def download_path(self, source, destination):
        paths = map(self.create_path, (source, f"file:{destination}"))
        self.filesystem.copyToLocalFile(False, *paths, True)
        return destination

    def read_logs(self, name):
        return "\n".join(path.read_text() for path in sorted(self.directory.rglob(name)))


@contextmanager
def start_hadoop_cluster(directory):
    """Containers are killed if they exceed their physical memory, as by default."""
    jars = fetch_jars(
        f"org.apache.hadoop:hadoop-client-minicluster:{HADOOP_VERSION}",
        "org.junit.jupiter:junit-jupiter-api:5.8.2",
        "org.opentest4j:opentest4j:1.2.0",
        *(f"org.bouncycastle:{name}-jdk18on:1.82" for name in ("bcprov", "bcpkix", "bcutil")),
    )
    with (directory / "hadoop.log").open("w") as log:
        port, process = launch_gateway(
            jarpath=str(next(SPARK_HOME.glob("jars/py4j-*"))),
            classpath=os.pathsep.join([*map(str, jars), f"{SPARK_HOME}/jars/*"]),
            javaopts=[*_JAVA_OPTIONS, f"-Dtest.build.data={directory}"],
            die_on_exit=True,
            cwd=directory,
            redirect_stdout=log,
            redirect_stderr=log,
            return_proc=True,
        )
        gateway = JavaGateway(gateway_parameters=GatewayParameters(port=port))
        try:
            yield _start_daemons(gateway.jvm, directory)
        except Py4JJavaError as error:
            # The message is read from the JVM, which is about to be stopped.
            raise RuntimeError(str(error)) from None
        finally:
            for child in psutil.Process(process.pid).children(recursive=True):
                child.kill()
            gateway.close()
            process.kill()
            process.wait()


def _start_daemons(jvm, directory):
    hadoop = jvm.org.apache.hadoop
    configuration = hadoop.yarn.conf.YarnConfiguration()
    java_home = jvm.java.lang.System.getProperty("java.home")
    container_path = f"{Path(sys.base_prefix, 'bin')}:{os.defpath}"
    client_settings = {
        **{f"yarn.{name}": f"127.0.0.1:{find_free_port()}" for name in _SERVER_ADDRESSES},
        "dfs.replication": 1,
    }
    server_settings = {
        "yarn.minicluster.fixed.ports": "true",
        "yarn.minicluster.use-rpc": "true",
        "yarn.minicluster.control-resource-monitoring": "true",
        "yarn.minicluster.yarn.nodemanager.resource.memory-mb": 12288,
        "yarn.nodemanager.bind-host": "127.0.0.1",
        "yarn.nodemanager.pmem-check-enabled": "true",
        # Spark's own JVMs exceed the default limit on virtual memory.
        "yarn.nodemanager.vmem-check-enabled": "false",
        "yarn.nodemanager.disk-health-checker.enable": "false",
        "yarn.nodemanager.admin-env": (
            f"MALLOC_ARENA_MAX=4,JAVA_HOME={java_home},PATH={container_path},"
            "SPARK_LOCAL_IP=127.0.0.1,SPARK_LOCAL_HOSTNAME=localhost,"
            f"JAVA_TOOL_OPTIONS={FAST_START_OPTIONS},"
            # The archive has the kernels that the tests compiled, which check their bounds.
            f"NUMBA_BOUNDSCHECK=1,XDG_CACHE_HOME={directory}/cache"
        ),
        # A larger increment would round containers up, and hide a request that is too small.
        "yarn.scheduler.minimum-allocation-mb": 128,
        "yarn.scheduler.capacity.maximum-am-resource-percent": 1,
        "yarn.scheduler.capacity.root.queues": "default",
        "yarn.scheduler.capacity.root.default.capacity": 100,
    }
    for key, value in (client_settings | server_settings).items():
        configuration.set(key, str(value))
    hdfs = getattr(hadoop.hdfs, "MiniDFSCluster$Builder")(configuration).build()
    hdfs.waitActive()
    yarn = hadoop.yarn.server.MiniYARNCluster("yarn", 1, 1, 1)
    yarn.init(configuration)
    yarn.start()
    assert yarn.waitForNodeManagersToConnect(60_000)

    client_settings["fs.defaultFS"] = hdfs.getURI().toString()
    properties = "".join(
        f"<property><name>{key}</name><value>{value}</value></property>"
        for key, value in client_settings.items()
    )
    conf_directory = directory / "conf"
    conf_directory.mkdir()
    for name in ("core-site.xml", "yarn-site.xml"):
        (conf_directory / name).write_text(f"<configuration>{properties}</configuration>")
    environment = build_environment(HADOOP_CONF_DIR=str(conf_directory), SPARK_HOME=str(SPARK_HOME))
    return HadoopCluster(jvm, hdfs.getFileSystem(), environment, directory)
