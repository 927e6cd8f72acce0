"""YARN and HDFS, with default executor memory and the containers' memory checks on."""

import json
import socket
import sys

import pytest

import cfspark
from cfspark.common.filesystem import read_text, write_atomically
from cfspark.storage.directory import resolve_directory
from tests.cluster import scheduled_runs
from tests.cluster.hadoop import start_hadoop_cluster
from tests.cluster.servers import SPARK_HOME
from tests.command import BASE, POPULAR, run_cli, write_csv
from tests.support import create_dataframe, override_conf

pytestmark = pytest.mark.integration


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with start_hadoop_cluster(tmp_path_factory.mktemp("hadoop")) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def cluster_options(tmp_path_factory):
    archive = tmp_path_factory.mktemp("archive") / "cfspark.tar.gz"
    return [
        *("--master", "yarn", "--deploy-mode", "cluster", *run_cli("pack", archive).out.split()),
        # Spark's jars are installed on the node, and need no upload.
        *("--conf", f"spark.yarn.jars=local:{SPARK_HOME}/jars/*"),
    ]


def test_consecutive_runs_in_both_deploy_modes(spark, cluster, cluster_options, tmp_path):
    cluster.upload_path(
        scheduled_runs.write_ratings(tmp_path), f"/data/{scheduled_runs.INPUT_NAME}"
    )
    expected_list = scheduled_runs.compute_local_list(tmp_path, "7")
    (tmp_path / "job.toml").write_text(
        f'[input]\npath = "/data/{scheduled_runs.INPUT_GLOB}"\n[output]\npath = "listes [é]"\n'
    )
    client = scheduled_runs.Client(tmp_path, cluster.environment)
    client_options = [
        *("client" if option == "cluster" else option for option in cluster_options),
        *("--conf", f"spark.pyspark.driver.python={sys.executable}"),
    ]
    options = [*cluster_options, "--files", "job.toml"]
    client.submit_job(
        client_options, "run", "-c", "job.toml", "--as-of", scheduled_runs.FIRST_AS_OF
    )
    client.submit_job(options, "run", "-c", "job.toml", "--as-of", scheduled_runs.SECOND_AS_OF)
    client.submit_job(options, "refresh", "-c", "job.toml", "--as-of", scheduled_runs.THIRD_AS_OF)
    client.check_rollback("listes [é]", expected_list)
    assert not (tmp_path / "listes [é]").exists()
    assert "beyond the 'PHYSICAL' memory limit" not in cluster.read_logs("hadoop.log")


def test_a_held_run_is_not_computed_again_by_the_next_attempt(cluster, cluster_options, tmp_path):
    cluster.upload_path(write_csv(tmp_path / "log.csv", BASE), "/held/log.csv")
    sets = [word for key in (*POPULAR, "gates.max_age=1d") for word in ("--set", key)]
    client = scheduled_runs.Client(tmp_path, cluster.environment)
    arguments = "--input", "/held/log.csv", "--output", "hdfs:///held/out", *sets
    client.submit_job([*cluster_options, "--num-executors", "1"], "run", *arguments, code=1)
    runs = json.loads(client.run_command("runs", "hdfs:///held/out", "--json").stdout)
    assert [run["state"] for run in runs] == ["held"]
    assert "from this application's earlier attempt" in cluster.read_logs("stdout")


def test_the_api_saves_to_the_sessions_default_file_system(spark, cluster):
    ratings = create_dataframe(spark, [tuple(row.split(",")) for row in BASE.split()])
    fitted = cfspark.ItemKNN().fit(ratings)
    with override_conf(spark, {"fs.defaultFS": cluster.filesystem.getUri().toString()}):
        fitted.save("/models/a b")
        loaded = cfspark.load(spark, "/models/a b")
    assert cluster.filesystem.exists(cluster.create_path("/models/a b/models.json"))
    assert sorted(loaded.recommend().collect()) == sorted(fitted.recommend().collect())


def test_a_file_is_replaced_and_leaves_no_temporary_file(spark, cluster):
    directory = resolve_directory(f"{cluster.filesystem.getUri().toString()}/a?b#c %20")
    assert directory.read_text("LATEST") is None
    for content in (b"first", b"second"):
        write_atomically(f"{directory.uri}/LATEST", content)
    assert (directory.list_names(), directory.read_text("LATEST")) == (["LATEST"], "second")


def test_an_unreachable_name_node_is_not_taken_for_a_missing_file(spark):
    with socket.socket() as closed, override_conf(spark, {"ipc.client.connect.max.retries": 0}):
        closed.bind(("127.0.0.1", 0))
        with pytest.raises(OSError, match="ConnectException") as raised:
            read_text(f"hdfs://127.0.0.1:{closed.getsockname()[1]}/out/LATEST")
    assert not isinstance(raised.value, FileNotFoundError)
