"""An S3-compatible server (SeaweedFS) through s3a://, configured by `fs.s3a.*` alone."""

import json
import os
import sys

import pytest
from pyarrow import fs

from tests.cluster import scheduled_runs
from tests.cluster.artifacts import fetch_jars, fetch_program
from tests.cluster.hadoop import HADOOP_VERSION
from tests.cluster.servers import SPARK_HOME, build_environment, find_free_port, start_server

pytestmark = pytest.mark.integration
ACCESS_KEY, SECRET_KEY = "test-access", "test-secret"
OUTPUT = "s3a://shop/listes [é]"


@pytest.fixture(scope="module")
def endpoint(tmp_path_factory):
    directory, port = tmp_path_factory.mktemp("s3"), find_free_port()
    identity = {
        "name": "job",
        "credentials": [{"accessKey": ACCESS_KEY, "secretKey": SECRET_KEY}],
        "actions": ["Admin", "Read", "Write", "List"],
    }
    (directory / "s3.json").write_text(json.dumps({"identities": [identity]}))
    port_options = [f"{name}.port" for name in ("master", "volume", "filer")]
    port_options += [f"{name}.port.grpc" for name in ("master", "volume", "filer", "s3")]
    command = [
        *(fetch_program("seaweedfs", "weed"), "server", f"-dir={directory}"),
        *("-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false"),
        *("-master.volumeSizeLimitMB=256", "-volume.max=32"),
        *("-s3", f"-s3.port={port}", "-s3.port.iceberg=0", "-s3.config=s3.json"),
        *(f"-{option}={find_free_port()}" for option in port_options),
    ]
    with start_server(command, port, directory, os.environ):
        yield f"http://127.0.0.1:{port}"


def upload_directory(endpoint, directory, monkeypatch):
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    store = fs.S3FileSystem(
        access_key=ACCESS_KEY,
        secret_key=SECRET_KEY,
        endpoint_override=endpoint,
        region="us-east-1",
        allow_bucket_creation=True,
    )
    store.create_dir("shop")
    fs.copy_files(str(directory), f"shop/{directory.name}", destination_filesystem=store)


def write_settings(path, endpoint, secret_key):
    hadoop_jar, *sdk_jars = fetch_jars(
        f"org.apache.hadoop:hadoop-aws:{HADOOP_VERSION}",
        "software.amazon.awssdk:bundle:2.35.4",
        "software.amazon.s3.analyticsaccelerator:analyticsaccelerator-s3:1.3.1",
    )
    properties = {
        "endpoint": endpoint,
        "endpoint.region": "us-east-1",
        "path.style.access": "true",
        "access.key": ACCESS_KEY,
        "secret.key": secret_key,
        "aws.credentials.provider": "org.apache.hadoop.fs.s3a.SimpleAWSCredentialsProvider",
    }
    class_path = os.pathsep.join(map(str, sdk_jars))
    path.write_text(
        f'[input]\npath = "s3a://shop/{scheduled_runs.INPUT_GLOB}"\n[output]\npath = "{OUTPUT}"\n'
        f'[spark]\n"spark.jars" = "{hadoop_jar}"\n"spark.driver.extraClassPath" = "{class_path}"\n'
        + "".join(f'"spark.hadoop.fs.s3a.{key}" = "{value}"\n' for key, value in properties.items())
    )
    return ["--jars", hadoop_jar, "--driver-class-path", class_path]


def test_consecutive_runs_on_an_object_store(spark, endpoint, tmp_path, monkeypatch):
    upload_directory(endpoint, scheduled_runs.write_ratings(tmp_path), monkeypatch)
    expected_list = scheduled_runs.compute_local_list(tmp_path, "7")
    submit_options = write_settings(tmp_path / "job.toml", endpoint, SECRET_KEY)
    submit_options += ["--conf", f"spark.pyspark.python={sys.executable}"]
    client = scheduled_runs.Client(tmp_path, build_environment(SPARK_HOME=str(SPARK_HOME)))
    client.submit_job(
        submit_options, "run", "-c", "job.toml", "--as-of", scheduled_runs.FIRST_AS_OF
    )
    for job, as_of in (
        ("run", scheduled_runs.SECOND_AS_OF),
        ("refresh", scheduled_runs.THIRD_AS_OF),
    ):
        client.run_command(job, "-c", "job.toml", "--as-of", as_of)
    client.check_rollback(OUTPUT, expected_list, "-c", "job.toml")

    write_settings(tmp_path / "denied.toml", endpoint, "wrong-secret")
    message = client.run_command("runs", OUTPUT, "-c", "denied.toml", code=1).stderr
    assert "AccessDenied" in message
    assert "wrong-secret" not in message
