"""Gates on the recommendations, and future dates in a served run, through the command line."""

import json
import random
import shutil
from datetime import UTC, datetime, timedelta

import pytest

from tests.command import (
    BASE,
    ITEM_CF,
    POPULAR,
    ROOT,
    get_newest_run,
    get_served_run,
    read_lists,
    read_manifest,
    run_cli,
    write_csv,
)

FUTURE_ROW_INPUT = ROOT / "tests/tables/cases/future-row.csv"
ITEM_IDS = range(1001, 1201)


def write_orders(path, prefix=""):
    """300 users with 8 of 200 items each."""
    generator = random.Random(0)
    rows = [
        f"u{user},{prefix}{item}" for user in range(300) for item in generator.sample(ITEM_IDS, 8)
    ]
    return write_csv(path, rows)


def write_catalogue(path, item_count):
    return write_csv(path, [f"{item},5" for item in ITEM_IDS[:item_count]], "item,stock")


def run_job(job, source, output, *flags, sets=(), code=0):
    return run_cli(job, "--input", source, "--output", output, *flags, sets=sets, code=code)


def get_failed_gates(output):
    return {
        gate["gate"]
        for gate in read_manifest(get_newest_run(output))["gates"]
        if not gate["passed"]
    }


def update_manifest(run, **changes):
    """Also removes the keys that version 0.1.0 did not write."""
    content = read_manifest(run) | changes
    for key in ("lists", "parquet_file_count"):
        content.pop(key, None)
    (run / "manifest.json").write_text(json.dumps(content))


def format_date(days_ahead):
    return f"{datetime.now(UTC) + timedelta(days=days_ahead):%Y-%m-%dT%H:%M}"


@pytest.fixture(scope="module")
def published_shop(spark, tmp_path_factory):
    directory = tmp_path_factory.mktemp("shop")
    catalogue = write_catalogue(directory / "items.csv", 200)
    sets = (*ITEM_CF, f"items.path={catalogue}", "rules.available=stock > 0")
    run_job("run", write_orders(directory / "orders.csv"), directory / "out", sets=sets)
    update_manifest(get_served_run(directory / "out"))
    return directory


@pytest.fixture
def shop(published_shop, tmp_path):
    return shutil.copytree(published_shop, tmp_path / "shop")


def run_shop(shop, job="run", sets=ITEM_CF, code=0):
    sets = (*sets, f"items.path={shop / 'items.csv'}", "rules.available=stock > 0")
    return run_job(job, shop / "orders.csv", shop / "out", sets=sets, code=code)


@pytest.mark.parametrize("as_of", ["2062-03-04", format_date(2.1)], ids=["years", "days"])
def test_as_of_over_two_days_ahead_exits_2_before_spark_starts(tmp_path, as_of):
    output = tmp_path / "out"
    result = run_job("run", FUTURE_ROW_INPUT, output, "--as-of", as_of, sets=POPULAR, code=2)
    assert "--as-of" in result.err and "Start Spark" not in result.err
    assert not output.exists()


@pytest.mark.parametrize("future_key", ["as_of", "newest", "window"])
def test_future_dates_in_the_served_run_do_not_block_publishing(tmp_path, future_key):
    rows = [f"{row},2017-03-0{1 + index % 3}" for index, row in enumerate(BASE.split())]
    source, output = write_csv(tmp_path / "in.csv", rows, "user,item,time"), tmp_path / "out"
    run_job("run", source, output, sets=POPULAR)
    first_run = get_served_run(output)
    future_newest = {"newest": "2062-03-04T00:00:00+00:00"}
    changes = {
        "as_of": {"as_of": "2062-03-04T00:00:00+00:00"},
        "newest": future_newest | {"days": read_manifest(first_run)["days"] | {"2062-03-04": 5}},
        "window": future_newest | {"days": {"2062-03-04": 1}},
    }
    update_manifest(first_run, **changes[future_key])

    run_job("run", source, output, "--as-of", format_date(0), sets=POPULAR)
    assert get_served_run(output) == get_newest_run(output) != first_run


def test_as_of_tomorrow_does_not_make_today_a_backfill(tmp_path):
    for days_ahead in (1, 0):
        run_job("run", FUTURE_ROW_INPUT, tmp_path, "--as-of", format_date(days_ahead), sets=POPULAR)
        assert get_served_run(tmp_path) == get_newest_run(tmp_path)


@pytest.mark.parametrize("job", ["run", "refresh"])
def test_changed_item_id_format_is_held(tmp_path, job):
    source, output = write_orders(tmp_path / "orders.csv"), tmp_path / "out"
    sets = (*ITEM_CF, "rules.blocked_items=[1001]")
    run_job("run", source, output, sets=sets)
    expected = get_served_run(output)

    run_job(job, write_orders(source, prefix="SKU-"), output, sets=sets, code=3)
    assert "item_ids" in get_failed_gates(output) and get_served_run(output) == expected


@pytest.mark.parametrize(
    ("job", "sets", "item_count", "expected"),
    [
        ("refresh", (), 3, {"list_length", "distinct_items"}),
        ("run", ITEM_CF, 3, {"list_length", "distinct_items"}),
        ("run", ITEM_CF, 30, {"distinct_items"}),
        ("run", POPULAR, 30, {"distinct_items"}),
    ],
)
def test_truncated_item_table_is_held(shop, job, sets, item_count, expected):
    served_run = get_served_run(shop / "out")
    write_catalogue(shop / "items.csv", item_count)
    run_shop(shop, job, sets, code=3)
    assert expected <= get_failed_gates(shop / "out") and get_served_run(shop / "out") == served_run


def test_fallback_only_lists_are_held_until_the_thresholds_allow_them(shop):
    sets = (*ITEM_CF, "models.item_cf.min_overlap=100", "gates.max_distinct_items_drop=1")
    run_shop(shop, sets=sets, code=3)
    assert get_failed_gates(shop / "out") == {"fallback"}
    run_shop(shop, sets=(*sets, "gates.max_fallback_rise=1"))
    assert read_manifest(get_served_run(shop / "out"))["lists"]["fallback_fraction"] == 1
    # The served run's fraction is now 1, so there is no rise.
    run_shop(shop, sets=sets)


@pytest.mark.parametrize(
    "sets", [(*ITEM_CF, "recommend.k=1"), (*ITEM_CF, "recommend.k=500"), POPULAR]
)
def test_changing_k_or_the_model_passes_the_list_gates(shop, sets):
    run_shop(shop, sets=sets)
    gates = {
        gate["gate"]
        for gate in read_manifest(get_served_run(shop / "out"))["gates"]
        if gate["passed"]
    }
    assert {"list_length", "distinct_items", "item_ids"} <= gates


def test_list_statistics_equal_those_of_the_written_table(spark, tmp_path):
    spark.conf.set("spark.cfspark.rowBlocks", "3")
    try:
        run_job("run", write_orders(tmp_path / "orders.csv"), tmp_path, sets=POPULAR)
    finally:
        spark.conf.unset("spark.cfspark.rowBlocks")
    items = {
        item for row in read_lists(get_served_run(tmp_path), "popular").values() for item in row
    }
    assert read_manifest(get_served_run(tmp_path))["lists"] == {
        "model": "popular",
        "k": 10,
        "user_count": 300,
        "row_count": 3000,
        "distinct_item_count": len(items),
        "fallback_fraction": 0,
    }


def test_refresh_has_no_headline_metric(tmp_path):
    source = write_orders(tmp_path / "orders.csv")
    run_job("run", source, tmp_path, sets=["models.popular.kind=popular"])
    expected = read_manifest(get_served_run(tmp_path))["headline"]
    run_job("refresh", source, tmp_path)
    fitted, refreshed = json.loads(run_cli("runs", tmp_path, "--json").out)
    assert fitted["value"] == expected["value"] and refreshed["value"] is None
    assert read_manifest(get_served_run(tmp_path))["fitted_headline"] == expected


def test_a_work_limit_below_every_estimate_leaves_one_model(tmp_path):
    source = write_csv(tmp_path / "in.csv", BASE)
    run_job("run", source, tmp_path, sets=["limits.work=1", "evaluate.split=none"])
    assert read_manifest(get_served_run(tmp_path))["models"] == ["popular"]
