"""A standalone master with two workers, which run the packed code."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from cfspark.data.sample import write_sample
from tests.cluster.servers import SPARK_HOME, build_environment, start_standalone_cluster
from tests.command import ROOT, run_cli

pytestmark = pytest.mark.integration
ENVIRONMENT = build_environment(SPARK_HOME=str(SPARK_HOME))


@pytest.fixture(scope="module")
def submit_command(tmp_path_factory):
    directory = tmp_path_factory.mktemp("cluster")
    archive_options = run_cli("pack", directory / "cfspark.tar.gz").out.split()
    with start_standalone_cluster(directory) as master_url:
        yield [
            *(SPARK_HOME / "bin/spark-submit", "--master", master_url, *archive_options),
            *("--conf", f"spark.pyspark.driver.python={sys.executable}"),
        ]


def test_the_default_run_on_executors_equals_local_mode(
    submit_command, check_default_run, tmp_path
):
    sets = ("spark.cfspark.rowBlocks=5", "spark.cfspark.maxReplicatedEntries=0")
    command = [*submit_command, ROOT / "jobs/run.py"]
    check_default_run(command, ENVIRONMENT, tmp_path / "out [1]", *sets)


def test_a_fitted_model_survives_a_lost_executor(submit_command, tmp_path):
    program = Path(__file__).with_name("lose_executor.py")
    ratings, _ = write_sample(tmp_path)
    command = [*submit_command, "--conf", "spark.cfspark.rowBlocks=4", program, ratings]
    process = subprocess.run(
        command, cwd=tmp_path, env=ENVIRONMENT, capture_output=True, text=True, timeout=900
    )
    assert process.returncode == 0, process.stdout + process.stderr[-20_000:]
    first, second = (json.loads(line) for line in process.stdout.splitlines() if line[:2] == '{"')
    assert first["lost_blocks"] > 0
    assert [len(rows) for rows in first["before"]] == [3 * 1200] * 2
    assert second["after"] == first["before"]
