"""Successive runs into one output directory: gates, backfills, rollback, refresh and pruning."""

import json
import os
import shutil
from pathlib import Path

import pandas as pd
import pytest
from pandas.testing import assert_frame_equal

from cfspark import load
from cfspark.data.sample import write_sample
from tests.command import (
    BASE,
    ITEM_CF,
    POPULAR,
    ROOT,
    get_newest_run,
    get_served_run,
    read_lists,
    read_manifest,
    read_metric,
    read_table,
    run_cli,
    write_csv,
)


def write_daily_files(tmp_path):
    """One file per day of September and October 2011: real orders if available, or synthetic."""
    real = Path(os.environ.get("CFSPARK_DATA", "none"), "online-retail")
    directory = tmp_path / "orders"
    directory.mkdir()
    if real.is_dir():
        for file in [*real.glob("2011-09-*.csv"), *real.glob("2011-10-*.csv")]:
            shutil.copyfile(file, directory / file.name)
        return directory
    rows = pd.read_csv(write_sample(tmp_path)[0])
    rows["time"] = pd.Timestamp("2011-09-01") + pd.to_timedelta(
        rows.time.rank(pct=True) * 60.9, "D"
    ).dt.round("s")
    for day, day_rows in rows.groupby(rows.time.dt.date):
        day_rows.to_csv(directory / f"{day}.csv", index=False)
    return directory


def read_run_states(output):
    return [run["state"] for run in json.loads(run_cli("runs", output, "--json").out)]


@pytest.mark.integration
def test_runs_on_incomplete_input_are_held_and_rollback_restores_the_previous_run(tmp_path):
    orders, output = write_daily_files(tmp_path), tmp_path / "out"

    def run_as_of(day, *flags, code=0, excluded_patterns=()):
        source = shutil.copytree(
            orders, tmp_path / f"in-{day}", ignore=shutil.ignore_patterns(*excluded_patterns)
        )
        arguments = "--input", source, "--output", output, "--as-of", f"2011-10-{day}", *flags
        return run_cli("run", *arguments, sets=ITEM_CF, code=code).out

    run_as_of(20)
    first = get_served_run(output)
    assert "Churn" in run_as_of(21)
    second = get_served_run(output)
    assert 0 < read_metric(second, "churn", "all")["item_cf"] < 0.5
    assert read_metric(second, "hit_rate", "since:warm")["previous"] > 0

    assert "Failed the newest gate" in run_as_of(
        22, code=3, excluded_patterns=["2011-10-1[5-9]*", "2011-10-2*"]
    )
    assert "Failed the rows gate" in run_as_of(23, code=3, excluded_patterns=["2011-09-[12]*"])
    assert read_lists(get_newest_run(output), "item_cf") and get_served_run(output) == second
    assert "backfill" in run_as_of(10, "--force") and get_served_run(output) == second

    run_cli("rollback", output)
    assert get_served_run(output) == first
    assert "--force overrides the rows gate" in run_as_of(
        24, "--force", excluded_patterns=["2011-09-[12]*"]
    )
    assert read_run_states(output) == [
        "published",
        "published",
        "held",
        "held",
        "backfill",
        "served",
    ]
    run_cli("rollback", output)
    assert get_served_run(output) == first
    assert "no run that was served before" in run_cli("rollback", output, code=2).err


def test_refresh_repeats_the_run_and_gives_a_new_user_a_personalized_list(tmp_path):
    sets = (*ITEM_CF, "models.user_cf.kind=user_knn", "models.als.kind=als", "models.als.factors=3")
    source = write_csv(tmp_path / "in.csv", f"{BASE} u3,E u6,E u6,A")
    run_cli(
        "run", "--input", source, "--output", tmp_path, sets=(*sets, 'rules.blocked_items=["E"]')
    )
    run = get_served_run(tmp_path)

    run_cli("refresh", "--input", source, "--output", tmp_path)
    assert get_served_run(tmp_path) != run
    assert_frame_equal(
        read_table(get_served_run(tmp_path), "recommendations"), read_table(run, "recommendations")
    )

    shutil.rmtree(run)
    write_csv(source, f"{BASE} u3,E u6,E u6,A a-new-user,D u5,AA")
    run_cli("refresh", "--input", source, "--output", tmp_path)
    new = read_table(get_served_run(tmp_path), "recommendations").query(
        "user_id == 'a-new-user' and source == 'model'"
    )
    by_model = new.sort_values("rank").groupby("model", observed=True).item_id.agg(list)
    # D's stored neighbours are C at 1/√2 and A at 1/√5. Its one other user has A and C.
    assert by_model["item_cf"] == ["C", "A"] and by_model["user_cf"] == ["A", "C"]
    assert sorted(by_model["als"]) == ["A", "B", "C"]


def test_empty_input_leaves_latest_unchanged_and_old_runs_are_pruned(tmp_path):
    source, sets = write_csv(tmp_path / "in.csv", BASE), (*POPULAR, "output.keep=1")
    run_cli("run", "--input", source, "--output", tmp_path, sets=sets)
    first = get_served_run(tmp_path)
    run_cli(
        "run",
        "--input",
        write_csv(tmp_path / "none.csv", ""),
        "--output",
        tmp_path,
        sets=sets,
        code=2,
    )
    assert get_served_run(tmp_path) == first
    run_cli("run", "--input", source, "--output", tmp_path, sets=sets)
    assert list((tmp_path / "runs").iterdir()) == [get_served_run(tmp_path)] != [first]


def test_a_directory_in_format_1_still_opens(spark, tmp_path):
    """It holds the critics' ratings, with Pearson neighbours as in conf/critics.toml."""
    output = shutil.copytree(ROOT / "tests/tables/format-1", tmp_path / "out")
    expected = {"The Night Listener": 3.0, "Just My Luck": 3.0, "Lady in the Water": 2.5}
    assert read_manifest(get_served_run(output))["format_version"] == 1 and read_run_states(
        output
    ) == ["served"]

    entity = json.loads(run_cli("show", output, "--user", "Toby", "--json").out)
    assert {row["item_id"]: row["score"] for row in entity["lists"]["user_cf"]} == pytest.approx(
        expected
    )
    assert {row["item_id"]: row["rating"] for row in entity["history"]}["Snakes on a Plane"] == 4.5
    loaded = load(spark, str(output), "user_cf").recommend().where("user_id = 'Toby'").collect()
    assert {row.item_id: row.score for row in loaded} == pytest.approx(expected)

    old = get_served_run(output)
    run_cli("refresh", "--input", ROOT / "tests/tables/critics.csv", "--output", output)
    assert all(
        read_lists(get_served_run(output), name) == read_lists(old, name)
        for name in ("user_cf", "item_cf", "als")
    )
