"""With `time_format = "ordinal"`, splits and half-lives count steps in each user's history."""

import json

import pytest

from tests.command import get_served_run, read_lists, read_manifest, read_table, run_cli, write_csv

ORDINAL = "input.time_format=ordinal"
HEADER = "user,item,order_number"


def test_ages_count_from_each_users_last_step(spark, tmp_path):
    # A is 0, 0 and 2 steps old, B 1 and 1, and C 0 and 2. The median age is 1 step.
    log = write_csv(tmp_path / "log.csv", "1,A,2 1,B,1 2,A,900 2,B,899 2,C,898 3,A,5 3,C,7", HEADER)
    sets = [ORDINAL, "models.popular.kind=popular", "models.popular.half_life=100%"]
    sets += ["recommend.repeats=true", "evaluate.split=none"]
    run_cli("run", "--input", log, "--output", tmp_path, sets=sets)
    run = get_served_run(tmp_path)
    assert read_lists(run, "popular")["1"] == ["A", "C", "B"]
    scores = read_table(run, "recommendations", "popular").groupby("item_id").score.first()
    assert scores.tolist() == pytest.approx([1 + 1 + 0.25, 0.5 + 0.5, 1 + 0.25])
    assert read_manifest(run)["newest"] is None
    shown = json.loads(run_cli("show", tmp_path, "--user", "3", "--json").out)
    assert [(row["item_id"], row["steps_ago"]) for row in shown["history"]] == [("C", 0), ("A", 2)]
    run_cli("refresh", "--output", tmp_path)
    assert read_lists(get_served_run(tmp_path), "popular") == read_lists(run, "popular")


def test_the_split_holds_out_each_users_last_steps(spark, tmp_path):
    rows = [
        f"{user},{(user + item) % 9},{user * 10 + item}" for user in range(250) for item in range(3)
    ]
    log = write_csv(tmp_path / "log.csv", rows, HEADER)
    sets = [ORDINAL, "models.popular.kind=popular"]
    run_cli("run", "--input", log, "--output", tmp_path, sets=sets)
    assert read_manifest(get_served_run(tmp_path))["split"] == "last"


@pytest.mark.parametrize("setting", ["input.window=3d", "recommend.fill_half_life=3d"])
def test_a_duration_is_refused(spark, tmp_path, setting):
    log = write_csv(tmp_path / "log.csv", "1,A,1 1,B,2", HEADER)
    sets = [ORDINAL, setting, "models.popular.kind=popular", "evaluate.split=none"]
    assert "ordinal" in run_cli("run", "--input", log, "--output", tmp_path, sets=sets, code=2).err
