"""No secret and no unused column reaches the output directory or the terminal."""

import gzip
import json
import re

import pandas as pd
import pytest

from tests.command import (
    BASE,
    POPULAR,
    get_newest_run,
    get_served_run,
    read_lists,
    read_manifest,
    read_table,
    run_cli,
    write_csv,
)
from tests.support import use_spark_reader

PRIVATE_VALUES = "ann@example.com,4111111111111111"
HEADER = "user,item,rating,email,card"
VALID_ROWS = [f"{pair},5,{PRIVATE_VALUES}" for pair in BASE.split()]
# The parquet reader ignores these options, so nothing connects to the hosts.
SECRET_OPTIONS = (
    "input.options.url=jdbc:postgresql://h:5432/db?user=a&password=p@zq1x",
    "input.options.URL=jdbc:sqlserver://h;password=ab&zq2x",
    "input.options.sessionInitStatement=set role reader identified by zq3x",
)
SECRET_SPARK_SETTINGS = (
    "spark.executorEnv.DB_PASS=zq4x",
    'spark.shop.client={"id": "zq5x"}',
    "spark.shop.header=Bearer zq6x",
)


def read_all_text(directory, *outcomes):
    """Every file under `directory`, with parquet decoded, and what the commands printed."""
    texts = [outcome.out + outcome.err for outcome in outcomes]
    for path in filter(lambda path: path.is_file(), directory.rglob("*")):
        is_parquet = path.suffix == ".parquet"
        texts.append(pd.read_parquet(path).to_csv() if is_parquet else path.read_text("latin-1"))
    return "\n".join(texts)


def assert_no_private_value(directory, *outcomes):
    text = read_all_text(directory, *outcomes)
    assert [value for value in ("example.com", "41111111") if value in text] == []


@pytest.fixture
def output_directory(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def parquet_log(tmp_path):
    pd.read_csv(write_csv(tmp_path / "log.csv", BASE)).to_parquet(tmp_path / "log.parquet")
    return tmp_path / "log.parquet"


def test_run_stores_no_secret_and_refresh_requires_withheld_options(parquet_log, output_directory):
    sets = (*POPULAR, *SECRET_OPTIONS, *SECRET_SPARK_SETTINGS, "spark.sql.shuffle.partitions=200")
    outcome = run_cli("run", "--input", parquet_log, "--output", output_directory, sets=sets)
    assert not re.search(r"zq\dx", read_all_text(output_directory, outcome))
    settings = read_manifest(get_served_run(output_directory))["settings"]
    assert settings["input"]["options"]["url"] == "jdbc:postgresql://h:5432/db?***"
    assert settings["spark"]["spark.sql.shuffle.partitions"] == "200"

    error = run_cli("refresh", "--output", output_directory, code=2).err
    assert all(option.partition("=")[0] in error for option in SECRET_OPTIONS)
    run_cli("refresh", "--output", output_directory, sets=SECRET_OPTIONS)
    assert read_manifest(get_served_run(output_directory))["settings"]["spark"] == {
        "spark.sql.shuffle.partitions": "200"
    }
    run_cli("explain", output_directory, "--user", "u4", "--item", "B")


def test_best_toml_has_no_secret_and_requires_withheld_options(tmp_path, output_directory):
    rows = [(user, (user + step) % 12) for user in range(40) for step in range(6)]
    pd.DataFrame(rows, columns=["user", "item"]).to_parquet(tmp_path / "log.parquet")
    sets = ("models.popular.kind=popular", "tune.trials=1", *SECRET_OPTIONS, *SECRET_SPARK_SETTINGS)
    run_cli("tune", "--input", tmp_path / "log.parquet", "--output", output_directory, sets=sets)
    best = get_newest_run(output_directory) / "best.toml"
    assert not re.search(r"zq\dx", best.read_text())
    assert (
        "input.options.url" in run_cli("run", "-c", best, "--output", output_directory, code=2).err
    )


def test_refresh_does_not_copy_secrets_that_an_older_version_stored(parquet_log, output_directory):
    run_cli("run", "--input", parquet_log, "--output", output_directory, sets=POPULAR)
    old_manifest = read_manifest(get_served_run(output_directory))
    old_manifest["settings"]["spark"] = {"spark.executorEnv.DB_PASS": "zq4x"}
    old_manifest["settings"]["input"]["options"] = {"login": "zq7x"}
    (get_served_run(output_directory) / "manifest.json").write_text(json.dumps(old_manifest))
    refused = run_cli("refresh", "--output", output_directory, code=2)
    outcome = run_cli("refresh", "--output", output_directory, sets=["input.options.login=other"])
    text = read_all_text(get_served_run(output_directory), refused, outcome)
    assert "zq4x" not in text and "zq7x" not in text


def test_errors_show_no_secret(tmp_path, output_directory):
    outcome = run_cli(
        "run", "--output", output_directory, sets=["input.options.password zq1x"], code=2
    )
    assert "input.options.password" in outcome.err and "zq1x" not in outcome.err
    # No driver has this scheme, so no connection is attempted.
    sets = ("input.format=jdbc", "input.options.url=jdbc:none://h/db;password=ab&zq2x")
    outcome = run_cli("run", "--output", output_directory, sets=sets, code=2)
    assert "zq2x" not in outcome.err


@pytest.mark.parametrize(
    ("uses_spark_reader", "where"),
    [(False, ()), (True, ()), (False, ("input.where=user != 'x'",))],
    ids=["ranges", "spark reader", "where"],
)
def test_rejects_contain_positions_and_used_columns(
    spark, tmp_path, output_directory, uses_spark_reader, where
):
    expected = {
        f"u6,A,bad,{PRIVATE_VALUES}": "line 12: user=u6, item=A, rating=bad",
        f"u6,{PRIVATE_VALUES}": "line 13 (field count 3)",
        f"u6,A,5,5,{PRIVATE_VALUES}": "line 14 (field count 6)",
        f"u6,A,{PRIVATE_VALUES},,": "line 15 (field count 6)",
    }
    (tmp_path / "logs").mkdir()
    write_csv(tmp_path / "logs/a.csv", VALID_ROWS, HEADER)
    write_csv(tmp_path / "logs/b.csv", [*VALID_ROWS, *expected], HEADER)
    sets = (*POPULAR, "input.max_rejected=0.5", *where)
    with use_spark_reader(spark, uses_spark_reader):
        outcome = run_cli(
            "run", "--input", tmp_path / "logs", "--output", output_directory, sets=sets
        )
    assert_no_private_value(output_directory, outcome)
    rejects = read_table(get_served_run(output_directory), "rejects")
    assert list(rejects.columns) == ["file", "row", "reason"]
    assert sorted(rejects.row) == list(expected.values())
    assert set(rejects.file) == {str(tmp_path / "logs/b.csv")}
    assert read_lists(get_served_run(output_directory), "popular")["u5"] == list("ACD")


@pytest.mark.parametrize(
    ("name", "row", "position"),
    [
        ("log.csv", f"u6,,5,{PRIVATE_VALUES}", "line 2012: user=u6, item=, rating=5"),
        ("log.csv.gz", f"u6,,5,{PRIVATE_VALUES}", "line 2012: user=u6, item=, rating=5"),
        ("log.csv", f'u6,"A,5,{PRIVATE_VALUES}', "line 2012"),
        ("log.csv", f'u6,A,"5,{PRIVATE_VALUES}\nu7,A,5",,', "line 2012: user=u6"),
        ("log.csv", "u6,A,5,é@example.com,4111111111111111", "line 2012"),
    ],
    ids=["no item", "gzip", "open quote", "two stray quotes", "bad bytes"],
)
def test_error_shows_position_and_no_unused_column(tmp_path, output_directory, name, row, position):
    content = "\n".join([HEADER, *VALID_ROWS * 201, row]).encode("latin-1")
    (tmp_path / name).write_bytes(gzip.compress(content) if name.endswith(".gz") else content)
    sets = (*POPULAR, "input.max_rejected=0")
    outcome = run_cli(
        "run", "--input", tmp_path / name, "--output", output_directory, sets=sets, code=2
    )
    assert_no_private_value(output_directory, outcome)
    assert position in outcome.err


def test_broken_json_is_reported_by_position(tmp_path, output_directory):
    line = '{"user": "u1", "item": "A", "email": "ann@example.com"}'
    (tmp_path / "log.jsonl").write_text("\n".join([line, line, line[:-1]]))
    arguments = ("run", "--input", tmp_path / "log.jsonl", "--output", output_directory)
    outcome = run_cli(*arguments, sets=POPULAR, code=2)
    assert_no_private_value(output_directory, outcome)
    assert "not valid JSON: 'record 3'" in outcome.err


@pytest.mark.parametrize("role", ["user", "item"])
def test_entity_table_notes_show_no_values(tmp_path, output_directory, role):
    ids = [*"ABCD", *(f"u{number}" for number in range(1, 101)), ""]
    path = write_csv(
        tmp_path / "table.csv", [f"{id_},{PRIVATE_VALUES}" for id_ in ids], "id,email,card"
    )
    sets = (*POPULAR, f"{role}s.path={path}")
    log = write_csv(tmp_path / "log.csv", BASE)
    outcome = run_cli("run", "--input", log, "--output", output_directory, sets=sets)
    assert_no_private_value(output_directory, outcome)
    assert "no id: 'line 106'" in " ".join(read_manifest(get_served_run(output_directory))["notes"])
