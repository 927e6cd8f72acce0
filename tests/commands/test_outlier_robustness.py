"""A few extreme rows or users leave the other users' recommendations unchanged."""

import numpy as np
import pandas as pd
import pytest

from tests.command import BASE, ROOT, get_served_run, read_manifest, read_table, run_cli, write_csv

FUTURE_ROW = ROOT / "tests/tables/cases/future-row.csv"
NO_SPLIT = ("evaluate.split=none", "recommend.similar=0")


def run_job(directory, name, rows, sets):
    rows.to_csv(directory / f"{name}.csv", index=False)
    run_cli("run", "--input", directory / f"{name}.csv", "--output", directory / name, sets=sets)
    return get_served_run(directory / name)


def read_recommendations(run, excluded_users):
    rows = read_table(run, "recommendations").astype({"model": str})
    return rows[~rows.user_id.isin(excluded_users)][["model", "user_id", "item_id", "rank"]]


def compute_overlap(expected, actual):
    """For each model, the fraction of expected (user, item) pairs that are in `actual`."""
    joined = expected.merge(actual, "left", ["model", "user_id", "item_id"], indicator=True)
    return (joined._merge == "both").groupby(joined.model).mean().to_dict()


@pytest.mark.parametrize("setting", ["recommend.k=10", "rules.sold_within=30d", "input.window=30d"])
def test_one_late_timestamp_does_not_set_the_reference_time(tmp_path, setting):
    sets = (*NO_SPLIT, "models.popular.kind=popular", "models.popular.half_life=5%", setting)
    rows = pd.read_csv(FUTURE_ROW)
    expected = read_recommendations(run_job(tmp_path, "clean", rows[:-1], sets), ["u0"])
    # The year 2100, which is rejected, and 2025, which is in the past and is kept.
    for timestamp, rejected_count in ((4_102_444_000, 1), (1_750_000_000, 0)):
        rows.loc[rows.index[-1], "timestamp"] = timestamp
        run = run_job(tmp_path, str(timestamp), rows, sets)
        assert read_manifest(run)["rows"]["rejected"] == rejected_count
        assert read_manifest(run)["newest"].startswith("2017")
        assert read_recommendations(run, ["u0"]).values.tolist() == expected.values.tolist()


def generate_log(user_count, item_count, row_count):
    """Users in eight clusters, with skewed popularity, ratings, weights and timestamps."""
    rng = np.random.default_rng(0)
    users = rng.integers(user_count, size=row_count)
    groups = np.where(rng.random(row_count) < 0.8, users % 8, rng.integers(8, size=row_count))
    items = (item_count // 8 * rng.random(row_count) ** 2).astype(int) * 8 + groups
    return pd.DataFrame(
        {
            "user": users.astype(str),
            "item": items.astype(str),
            "rating": np.clip(rng.normal(3 + items % 3 - 1, 1).round(), 1, 5),
            "weight": 1.0,
            "time": 1_500_000_000 + rng.integers(90 * 86_400, size=row_count),
        }
    )


@pytest.fixture(scope="module")
def clean_run(spark, tmp_path_factory):
    rows = generate_log(400, 240, 12_000)
    return rows, run_job(tmp_path_factory.mktemp("clean"), "clean", rows, NO_SPLIT)


@pytest.mark.parametrize(
    ("seed", "column", "value"),
    [
        (0, "time", 1_750_000_000),
        (1, "time", 0),
        (2, "time", 253_402_300_000),
        (3, "rating", 1e12),
        (4, "rating", -999),
        (5, "weight", 1e308),
        (6, "user", "guest-" + "9" * 900),
        (7, "item", str(2**70)),
    ],
    ids=lambda value: str(value)[:12],
)
def test_one_extreme_value_barely_changes_other_users(tmp_path, clean_run, seed, column, value):
    rows, baseline = clean_run[0].copy(), clean_run[1]
    position = np.random.default_rng(seed).integers(len(rows))
    changed_users = [rows.user[position]]
    rows.loc[position, column] = value
    actual = read_recommendations(run_job(tmp_path, "changed", rows, NO_SPLIT), changed_users)
    overlaps = compute_overlap(read_recommendations(baseline, changed_users), actual)
    assert len(overlaps) == 5 and min(overlaps.values()) > 0.95, overlaps


def test_many_medium_bots_do_not_change_the_default_models(tmp_path):
    rows, rng = generate_log(1000, 4000, 15_000), np.random.default_rng(1)
    bots = [f"bot-{number}" for number in range(30)]
    bot_rows = pd.DataFrame(
        {
            "user": np.repeat(bots, 2000),
            "item": np.concatenate([rng.choice(rows.item.unique(), 2000, False) for _ in bots]),
            "time": rows.time.max() + 3600,
        }
    )
    rows = rows[list(bot_rows)]
    expected = run_job(tmp_path, "clean", rows, ())
    actual = run_job(tmp_path, "bots", pd.concat([rows, bot_rows]), ())
    overlaps = compute_overlap(*(read_recommendations(run, bots) for run in (expected, actual)))
    assert len(overlaps) == 4 and min(overlaps.values()) > 0.99, overlaps
    expected_ndcg = read_manifest(expected)["headline"]["value"]
    assert read_manifest(actual)["headline"]["value"] == pytest.approx(expected_ndcg, rel=0.02)
    assert any(note.startswith("30 outlier user(s)") for note in read_manifest(actual)["notes"])
    assert set(bots) <= set(read_table(actual, "recommendations").user_id)


def test_the_work_limit_counts_scoring(tmp_path):
    # ALS fits in 16 x 4,000 x 64 x 10 = 4.1e7 multiplications, and scores in 4,000² x 64 = 1.0e9.
    source = write_csv(tmp_path / "in.csv", [f"u{number},i{number}" for number in range(4000)])
    sets = (*NO_SPLIT, "limits.work=1e8")
    outcome = run_cli("run", "--input", source, "--output", tmp_path, sets=sets)
    assert "Skipping als: it needs 1.1e+09" in outcome.err
    assert read_manifest(get_served_run(tmp_path))["models"] == ["item_cf", "user_cf", "popular"]


def test_a_singular_mllib_system_is_an_input_error(tmp_path):
    keys = ("kind=als", "solver=mllib", "regularization=0", "iterations=1")
    sets = (*NO_SPLIT, *(f"models.als.{key}" for key in keys))
    source = write_csv(tmp_path / "in.csv", BASE)
    outcome = run_cli("run", "--input", source, "--output", tmp_path, sets=sets, code=2)
    assert "regularization = 0" in outcome.err and "LAPACK" not in outcome.err
