"""Input from a real PostgreSQL server, and from Iceberg and Delta tables with deleted rows."""

import json
import re
import subprocess
import sys

import pyspark
import pytest

from tests.cluster.artifacts import fetch_jars
from tests.cluster.postgresql import DRIVER_COORDINATE, USER, start_postgresql
from tests.cluster.servers import build_environment
from tests.command import POPULAR, ROOT, get_served_run, read_manifest, read_table

pytestmark = pytest.mark.integration

SPARK_VERSION = ".".join(pyspark.__version__.split(".")[:2])
# A table format's jars are built for one minor version of Spark.
TABLE_FORMAT_JARS = {
    ("iceberg", "3.5"): ["org.apache.iceberg:iceberg-spark-runtime-3.5_2.12:1.10.1"],
    ("delta", "4.3"): [
        f"io.delta:delta-{name}:4.5.0"
        for name in ("spark_4.3_2.13", "storage", "kernel-api", "kernel-defaults")
    ],
}
TABLE_FORMAT_SETTINGS = {
    "iceberg": {
        "spark.sql.extensions": "org.apache.iceberg.spark.extensions.IcebergSparkSessionExtensions",
        "spark.sql.catalog.lake": "org.apache.iceberg.spark.SparkCatalog",
        "spark.sql.catalog.lake.type": "hadoop",
        "spark.sql.catalog.lake.warehouse": "spark-warehouse",
        "spark.sql.defaultCatalog": "lake",
    },
    "delta": {
        "spark.sql.extensions": "io.delta.sql.DeltaSparkSessionExtension",
        "spark.sql.catalog.spark_catalog": "org.apache.spark.sql.delta.catalog.DeltaCatalog",
        "spark.databricks.delta.snapshotPartitions": "1",
    },
}
# With these a deletion leaves its rows in the data files, and writes a file that masks them.
MERGE_ON_READ_PROPERTIES = {
    "iceberg": "'format-version' = '2', 'write.delete.mode' = 'merge-on-read'",
    "delta": "'delta.enableDeletionVectors' = 'true'",
}
DELETE_FILE_GLOBS = {"iceberg": "*-deletes.parquet", "delta": "deletion_vector_*.bin"}
# Users 1 to 10 each have an order at noon on each of the 100 days up to 2024-04-09.
CREATE_ORDERS = """
    CREATE TABLE orders AS
    SELECT day * 10 + user_id AS order_id, user_id, day * 10 + user_id AS item_id,
        CASE WHEN user_id = 10 THEN 'cancelled' ELSE 'paid' END AS status,
        TIMESTAMP '2024-01-01 12:00' + day * INTERVAL '1 day' AS created_at
    FROM generate_series(0, 99) AS day, generate_series(1, 10) AS user_id
"""


def run_steps(directory, coordinates, steps, settings=None):
    jars = ",".join(map(str, fetch_jars(*coordinates)))
    settings = {"spark.master": "local[2]", "spark.jars": jars, **(settings or {})}
    process = subprocess.run(
        [sys.executable, "-m", "tests.cluster.run_commands", *map(json.dumps, (settings, steps))],
        cwd=directory,
        env=build_environment(PYTHONPATH=str(ROOT), JAVA_TOOL_OPTIONS=""),
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert process.returncode == 0, process.stdout + process.stderr[-20_000:]


def build_run(output, *overrides, flags=()):
    sets = [word for override in (*POPULAR, *overrides) for word in ("--set", override)]
    return ["run", "--output", output, *flags, *sets]


def read_item_ids(output):
    return sorted(read_table(get_served_run(output), "models/items").item_id)


def read_documented_parallel_settings():
    blocks = re.findall(r"```toml\n(.*?)```", (ROOT / "docs/input.md").read_text(), re.DOTALL)
    (block,) = (block for block in blocks if "partitionColumn" in block)
    return block


@pytest.fixture(scope="module")
def postgresql_runs(tmp_path_factory):
    """The directory of three runs' outputs, and the server's log of their statements by table."""
    directory = tmp_path_factory.mktemp("postgresql")
    (directory / "parallel.toml").write_text(read_documented_parallel_settings())
    with start_postgresql() as server:
        server.execute_sql(CREATE_ORDERS)
        server.execute_sql("CREATE VIEW dated AS TABLE orders; CREATE VIEW newest AS TABLE orders")
        connection = (f"input.options.url={server.jdbc_url}", f"input.options.user={USER}")
        driver = "input.options.driver=org.postgresql.Driver"
        filtered = (*connection, driver, "input.format=jdbc", "input.where=status = 'paid'")
        filtered += ("input.window=5d",)
        as_of = ("--as-of", "2024-02-01")
        steps = [
            build_run("dated", *filtered, "input.options.dbtable=dated", flags=as_of),
            build_run("newest", *filtered, "input.options.dbtable=newest"),
            build_run("parallel", *connection, flags=("-c", "parallel.toml")),
        ]
        run_steps(directory, [DRIVER_COORDINATE], steps)
        lines = server.log_path.read_text().splitlines()
    executed = [line for line in lines if " execute " in line and "1=0" not in line]
    return directory, {
        table: [line for line in executed if f"FROM {table} " in line]
        for table in ("dated", "newest", "orders")
    }


def test_where_window_and_as_of_reach_postgresql(postgresql_runs):
    directory, statements = postgresql_runs
    (statement,) = statements["dated"]
    assert "\"status\" = 'paid'" in statement
    assert '"created_at" >= \'2024-01-26' in statement
    assert '"created_at" < \'2024-02-02' in statement
    expected = [day * 10 + user for day in range(26, 31) for user in range(1, 10)]
    assert read_item_ids(directory / "dated") == expected
    manifest = read_manifest(get_served_run(directory / "dated"))
    assert manifest["rows"]["read"] == (5 + 2) * 9
    assert "status = 'paid'" in manifest["pruned"]["filter"]


def test_a_window_without_as_of_fetches_no_older_row(postgresql_runs):
    directory, statements = postgresql_runs
    aggregate, *scans = statements["newest"]
    assert "GROUP BY" in aggregate
    assert scans
    assert all('"created_at" >= \'2024-04-03' in statement for statement in scans)
    expected = [day * 10 + user for day in range(94, 100) for user in range(1, 10)]
    assert read_item_ids(directory / "newest") == expected


def test_jdbc_rows_are_fetched_through_a_cursor(postgresql_runs):
    """The driver names a portal, such as C_1, only if it fetches the result in batches."""
    _, statements = postgresql_runs
    assert re.search(r"execute \S+/C_\d+:", statements["dated"][0])


def test_the_documented_parallel_read_has_every_row_once(postgresql_runs):
    directory, statements = postgresql_runs
    assert len({statement.partition("WHERE")[2] for statement in statements["orders"]}) == 8
    assert read_manifest(get_served_run(directory / "parallel"))["rows"]["read"] == 1000
    assert read_item_ids(directory / "parallel") == list(range(1, 1001))


@pytest.mark.parametrize("table_format", TABLE_FORMAT_SETTINGS)
def test_deleted_rows_of_a_table_are_not_read(tmp_path, table_format):
    if not (coordinates := TABLE_FORMAT_JARS.get((table_format, SPARK_VERSION))):
        pytest.skip(f"no {table_format} jars are listed for Spark {SPARK_VERSION}")
    # Item n is ordered on day n // 4.
    create_table = f"""
        CREATE TABLE default.orders USING {table_format}
        TBLPROPERTIES ({MERGE_ON_READ_PROPERTIES[table_format]}) AS
        SELECT id % 4 user_id, id item_id,
            timestamp_seconds(1704110400 + id div 4 * 86400) created_at
        FROM range(0, 40, 1, 1)
    """
    steps = [
        create_table,
        "DELETE FROM default.orders WHERE user_id = 1",
        build_run("out", "input.table=default.orders", "input.window=2d"),
    ]
    run_steps(tmp_path, coordinates, steps, TABLE_FORMAT_SETTINGS[table_format])
    assert list((tmp_path / "spark-warehouse").rglob(DELETE_FILE_GLOBS[table_format]))
    assert read_item_ids(tmp_path / "out") == [28, 30, 31, 32, 34, 35, 36, 38, 39]
    manifest = read_manifest(get_served_run(tmp_path / "out"))
    assert manifest["rows"]["read"] == (3 + 1) * 3
    assert "created_at" in manifest["pruned"]["filter"]
