import sys
from pathlib import Path

import pyspark
import pytest

from tests.cluster.servers import SPARK_HOME, build_environment, find_free_port, start_server

pytestmark = pytest.mark.integration


@pytest.mark.skipif(pyspark.__version__ < "4", reason="PySpark 3.5 ships no Connect server")
def test_the_default_run_through_connect_equals_local_mode(check_default_run, tmp_path):
    port = find_free_port()
    command = [
        *(SPARK_HOME / "bin/spark-submit", "--master", "local[2]", "--driver-memory", "2g"),
        *("--class", "org.apache.spark.sql.connect.service.SparkConnectServer"),
        *("--conf", "spark.connect.grpc.binding.address=127.0.0.1"),
        *("--conf", f"spark.connect.grpc.binding.port={port}"),
        *("--conf", "spark.ui.enabled=false", "spark-internal"),
    ]
    environment = build_environment(SPARK_HOME=str(SPARK_HOME), PYSPARK_PYTHON=sys.executable)
    with start_server(command, port, tmp_path, environment):
        check_default_run(
            [Path(sys.executable).with_name("cfspark"), "run"],
            build_environment(SPARK_REMOTE=f"sc://127.0.0.1:{port}"),
            tmp_path / "out",
            "spark.cfspark.rowBlocks=2",
        )
