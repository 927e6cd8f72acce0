"""Sources whose meaning depends on more than their rows: time zones and table formats."""

import os
import subprocess
import sys
from datetime import datetime
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyspark
import pytest
from pyarrow import orc

from tests.command import POPULAR, ROOT, get_served_run, read_manifest, run_cli

# An embedded database, whose one row is a literal.
JDBC_SETTINGS = (
    "input.format=jdbc",
    "input.options.url=jdbc:derby:memory:shop;create=true",
    "input.options.query=select * from (values (1, 2, timestamp('2024-03-01 12:00:00'))) "
    "as orders (user_id, item_id, created_at)",
)
METADATA_FILES = {
    "delta": "_delta_log/00000000000000000000.json",
    "hudi": ".hoodie/hoodie.properties",
    "iceberg": "metadata/00000-5f1c.metadata.json",
}


@pytest.mark.parametrize(("source", "launcher"), [("orc", "python"), ("jdbc", "spark-submit")])
@pytest.mark.integration
def test_timestamps_do_not_depend_on_the_time_zone(tmp_path, source, launcher):
    rows = {"user": [1], "item": [2], "time": [datetime(2024, 3, 1, 12)]}
    orc.write_table(pa.table(rows), tmp_path / "log.orc")
    (tmp_path / "job.py").write_text("from cfspark.cli import main\nmain()\n")
    submit = [Path(pyspark.__file__).parent / "bin/spark-submit", "--master", "local[1]"]
    command = submit if launcher == "spark-submit" else [sys.executable]
    sets = (*POPULAR, *(JDBC_SETTINGS if source == "jdbc" else ["input.path=log.orc"]))
    arguments = ["run", "--output", "out", "--set", "recommend.repeats=true"]
    arguments += [argument for assignment in sets for argument in ("--set", assignment)]
    environment = {"TZ": "Asia/Tokyo", "PYTHONPATH": str(ROOT), "PYSPARK_PYTHON": sys.executable}
    process = subprocess.run(
        [*command, "job.py", *arguments],
        cwd=tmp_path,
        env=os.environ | environment,
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stdout + process.stderr
    assert read_manifest(get_served_run(tmp_path / "out"))["newest"] == "2024-03-01T12:00:00+00:00"


def write_table(root, metadata_file):
    (root / "data/date=2024-03-01").mkdir(parents=True)
    rows = pd.DataFrame({"user": [1, 2], "item": [1, 2]})
    rows.to_parquet(root / "data/date=2024-03-01/part.parquet")
    (root / metadata_file).parent.mkdir()
    (root / metadata_file).write_text("{}")


@pytest.mark.parametrize("table_format", METADATA_FILES)
@pytest.mark.parametrize(
    "path",
    [
        "lake/orders",
        "lake/orders/data/date=*",
        "lake/orders/data/date=2024-03-01/part.parquet",
        "lake/*/data",
        "lake",
    ],
)
def test_files_of_a_table_format_are_rejected(tmp_path, table_format, path):
    write_table(tmp_path / "lake/orders", METADATA_FILES[table_format])
    for sets in (POPULAR, (*POPULAR, "input.format=parquet")):
        arguments = ("run", "--input", tmp_path / path, "--output", tmp_path / "out")
        error = run_cli(*arguments, sets=sets, code=2).err
        assert f"input.path={tmp_path}/lake/orders and input.format={table_format}" in error


def test_plain_files_next_to_a_table_are_read(tmp_path):
    write_table(tmp_path / "lake/orders", METADATA_FILES["delta"])
    write_table(tmp_path / "lake/orders_export", "metadata/schema.json")
    path = tmp_path / "lake/*_export/data"
    run_cli("run", "--input", path, "--output", tmp_path / "out", sets=POPULAR)
    assert read_manifest(get_served_run(tmp_path / "out"))["rows"]["read"] == 2
