"""Splits that keep orders intact, metrics in bounded memory, and the served model's metrics."""

import subprocess
import sys
import time
from contextlib import suppress

import numpy as np
import pandas as pd
import psutil
import pytest

from tests.command import (
    ROOT,
    get_newest_run,
    get_served_run,
    read_lists,
    read_manifest,
    read_metric,
    run_cli,
    write_csv,
)

START, DAY = 1_600_000_000, 86_400
POPULAR_MODEL = "models.popular.kind=popular"


def write_log(directory, rows):
    return write_csv(
        directory / "log.csv", [",".join(map(str, row)) for row in rows], "user,item,time"
    )


def run_evaluation(directory, rows, *settings, code=0):
    """Returns the run directory (None after an error) and standard error."""
    arguments = "--input", write_log(directory, rows), "--output", directory / "out"
    outcome = run_cli("evaluate", *arguments, sets=(POPULAR_MODEL, *settings), code=code)
    return None if code else get_newest_run(directory / "out"), outcome.err


def count_users(run, segment):
    return read_metric(run, "users", segment).get("popular", 0)


def compute_ndcg(recommendations, relevant_items):
    gains = 1 / np.log2(np.arange(2, 12))
    return np.mean(
        [
            sum(gains[rank] for rank, item in enumerate(recommendations[user]) if item in items)
            / gains[: len(items)].sum()
            for user, items in relevant_items.items()
        ]
    )


@pytest.mark.integration
def test_the_served_model_is_within_5_percent_of_the_best_on_future_orders(real_data, tmp_path):
    source, orders = real_data / "online-retail", tmp_path / "orders"
    orders.mkdir()
    for file in [*source.glob("2011-09-*.csv"), *source.glob("2011-10-*.csv")]:
        (orders / file.name).write_bytes(file.read_bytes())
    options = "-c", ROOT / "conf/shop.toml", "--as-of", "2011-11-01"
    run_cli("run", *options, "--input", orders, "--output", tmp_path / "out")
    run = get_served_run(tmp_path / "out")

    def read_quantities(files):
        rows = pd.concat(pd.read_csv(file, dtype={"StockCode": str}) for file in files)
        rows = rows.dropna(subset="CustomerID").query("UnitPrice > 0")
        return rows.groupby([rows.CustomerID.astype(int), "StockCode"]).Quantity.sum()

    past, future = read_quantities(orders.iterdir()), read_quantities(source.glob("2011-11-*.csv"))
    is_warm = future.index.isin(past.index.unique("CustomerID"), level="CustomerID")
    new_purchases = future[is_warm & (future > 0) & ~future.index.isin(past.index)]
    relevant_items = new_purchases.reset_index().groupby("CustomerID").StockCode.agg(set)
    ndcg = {
        model: compute_ndcg(
            {int(float(user)): items for user, items in read_lists(run, model).items()},
            relevant_items,
        )
        for model in read_manifest(run)["models"]
    }
    assert ndcg[read_manifest(run)["served"]] >= 0.95 * max(ndcg.values()), ndcg
    assert read_manifest(run)["split"] == "time"


def test_auto_widens_the_time_holdout_until_200_users_are_warm(tmp_path):
    # Of 1,200 rows, the latest 10% belong to 120 users, 15% to 180 and 20% to 240.
    rows = [
        (f"u{user}", f"i{(user + day) % 9}", START + day * DAY + user)
        for user in range(300)
        for day in range(4)
    ]
    run, stderr = run_evaluation(tmp_path, rows)
    assert (read_manifest(run)["split"], count_users(run, "warm")) == ("time", 240)
    assert read_manifest(run)["holdout"] == 0.2
    assert "Widened evaluate.holdout from 0.1 to 0.2" in stderr


@pytest.mark.parametrize("split", ["auto", "last"])
def test_the_last_split_holds_out_complete_orders(tmp_path, split):
    # 20 users order 5 items, then the 4 items that one user with a single order also has.
    rows = [(f"u{user}", f"a{item}", START + user) for user in range(20) for item in range(5)]
    rows += [
        (f"u{user}", f"b{item}", START + DAY + user) for user in range(21) for item in range(4)
    ]
    run, stderr = run_evaluation(tmp_path, rows, f"evaluate.split={split}")
    assert (count_users(run, "warm"), count_users(run, "cold")) == (20, 0)
    assert read_metric(run, "precision")["popular"] == pytest.approx(4 / 10)
    assert ("Falling back to the last split" in stderr) == (split == "auto")


SINGLE_ORDERS = [
    (f"u{user}", f"i{(user + item) % 30}", START + user * 3600)
    for user in range(100)
    for item in range(8)
]


def test_the_random_split_holds_out_complete_orders(tmp_path):
    run, _ = run_evaluation(tmp_path, SINGLE_ORDERS, "evaluate.split=random")
    assert count_users(run, "warm") == 0 < count_users(run, "cold")


def test_auto_reports_that_single_orders_cannot_be_split(tmp_path):
    _, stderr = run_evaluation(tmp_path, SINGLE_ORDERS, code=2)
    assert "input.time=none" in stderr
    run, _ = run_evaluation(tmp_path, SINGLE_ORDERS, "input.time=none")
    assert count_users(run, "warm") > 0


@pytest.mark.parametrize("extra_rows", [[], [("u0", "i29", START + DAY)]])
def test_a_constant_time_column_is_split_as_if_there_were_none(tmp_path, extra_rows):
    rows = [(user, item, START) for user, item, _ in SINGLE_ORDERS] + extra_rows
    untimed_run, _ = run_evaluation(tmp_path, rows, "input.time=none")
    run, stderr = run_evaluation(tmp_path, rows)
    assert read_manifest(run)["split"] == "random" and "the same timestamp" in stderr
    assert read_metric(run, "ndcg") == read_metric(untimed_run, "ndcg")


def test_the_time_split_trains_on_a_bulk_import_at_the_first_timestamp(tmp_path):
    rows = [(f"u{user}", f"i{item}", START) for user in range(200) for item in range(12)]
    rows += [(f"u{user}", "new", START + DAY + user) for user in range(200)]
    run, _ = run_evaluation(tmp_path, rows)
    assert (read_manifest(run)["split"], count_users(run, "warm")) == ("time", 200)


@pytest.mark.parametrize(
    ("outlier_days", "expected"), [(1000, [30, 30, 31]), (-5000, [31, 30, 30])]
)
def test_one_outlying_timestamp_does_not_set_the_time_segments(tmp_path, outlier_days, expected):
    train = [(f"u{user}", "a" if user < 91 else "b", START - DAY) for user in range(92)]
    held_out = [f"u{user},b,{START + user * DAY}" for user in range(90)]
    held_out.append(f"u90,b,{START + outlier_days * DAY}")
    test_file = write_csv(tmp_path / "test.csv", held_out, "user,item,time")
    arguments = "--input", write_log(tmp_path, train), "--test", test_file, "--output", tmp_path
    run_cli("evaluate", *arguments, sets=[POPULAR_MODEL])
    segments = "time=early", "time=middle", "time=late"
    assert [count_users(get_newest_run(tmp_path), segment) for segment in segments] == expected


def test_the_table_and_the_report_start_with_the_served_model(tmp_path):
    # Two disjoint clusters of users, which item_cf separates and a random ranking does not.
    rows = [
        (f"u{user}", f"i{user % 2}-{(user // 2 + day) % 8}", START + day * DAY + user)
        for user in range(40)
        for day in range(6)
    ]
    settings = "models.item_cf.kind=item_knn", "models.noise.kind=random", "recommend.serve=noise"
    arguments = "--input", write_log(tmp_path, rows), "--output", tmp_path
    stdout = run_cli("run", *arguments, sets=settings).out
    assert read_manifest(get_served_run(tmp_path))["best"] == "item_cf"
    assert (
        "<h1>noise is served, with NDCG@10"
        in (get_served_run(tmp_path) / "report.html").read_text()
    )
    assert stdout.index("\nnoise ") < stdout.index("\nitem_cf ")


def measure_python_peak_bytes(command, max_bytes):
    """The largest resident set of any Python process of `command`, which stops at `max_bytes`."""
    peak_bytes = 0
    with psutil.Popen(command, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None and peak_bytes < max_bytes:
            with suppress(psutil.NoSuchProcess):
                members = [process, *process.children(recursive=True)]
                sizes = [member.memory_info().rss for member in members if member.name() != "java"]
                peak_bytes = max(peak_bytes, *sizes)
            time.sleep(0.1)
        if process.poll() is None:
            for member in members:
                with suppress(psutil.NoSuchProcess):
                    member.kill()
    return peak_bytes


@pytest.mark.integration
def test_metrics_at_the_largest_k_stay_within_a_task_memory_of_1_gib(tmp_path):
    # Every item has one user, and each list has 50 million pairs.
    rows = [f"u{item % 100},i{item}" for item in range(12_000)]
    command = [sys.executable, "-m", "cfspark", "evaluate", "--output", tmp_path]
    command += ["--input", write_csv(tmp_path / "log.csv", rows)]
    for setting in ("models.noise.kind=random", "recommend.k=10000", "evaluate.k=[10, 1000]"):
        command += ["--set", setting]
    assert measure_python_peak_bytes(command, 1 << 30) < 1 << 30
    diversity = pd.read_parquet(get_newest_run(tmp_path) / "metrics").query(
        "metric == 'diversity' and segment == 'warm' and k == 10000"
    )
    # A pair's cosine is 1 if one user has both items, which holds for 1% of the pairs, else 0.
    assert diversity.value.item() == pytest.approx(0.99, abs=0.003)
