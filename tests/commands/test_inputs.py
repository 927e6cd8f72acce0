"""Item and user tables, business rules, and row accounting."""

import json

import pandas as pd
import pytest

from tests.command import (
    BASE,
    ITEM_CF,
    POPULAR,
    ROOT,
    get_served_run,
    read_lists,
    read_manifest,
    read_metric,
    read_table,
    run_cli,
    write_csv,
)

ITEMS = [
    "A,Apple,fruit,5",
    "B,Banana,fruit|yellow,5",
    "C,Cherry,fruit,5",
    "D,Dill,herb,5",
    "E,Egg,,0",
]


def test_rules_hold_for_model_rows_fallback_rows_and_similar_items(tmp_path):
    rows = f"{BASE} u2,E u3,E u5,E u2,POST u3,POST u4,POST"
    items = write_csv(
        tmp_path / "items.csv", [*ITEMS, "POST,Postage,,9"], "item,title,category,stock"
    )
    sets = (
        *ITEM_CF,
        f"items.path={items}",
        "rules.available=stock > 0",
        'rules.blocked_items=["POST"]',
        "rules.per_category=1",
        f"rules.blocked_pairs={write_csv(tmp_path / 'pairs.csv', 'u5,A u5,Z')}",
        f"rules.users={write_csv(tmp_path / 'users.csv', 'u4 u5 new', 'user')}",
    )
    run_cli("run", "--input", write_csv(tmp_path / "in.csv", rows), "--output", tmp_path, sets=sets)
    # For u4, C scores 2/√8 + 2/√6 and B 2/√12 + 1/3. For u5, A is blocked.
    assert read_lists(get_served_run(tmp_path), "item_cf") == {
        "u4": ["C", "D"],
        "u5": ["C", "D"],
        "new": ["A", "D"],
    }
    similar = read_table(get_served_run(tmp_path), "similar_items", "item_cf")
    assert set(similar.similar_item_id) <= set("ABCD")
    assert not similar[similar.similar_item_id != "D"].item_id.duplicated().any()


def test_item_table_changes_no_score_and_gives_the_most_frequent_title(tmp_path):
    rows = ["A,?", "A,Apple", "A,Apple", *(f"unsold{n},x" for n in range(20))]
    items = f"items.path={write_csv(tmp_path / 'items.csv', rows, 'item,title')}"
    files, scores = ("--input", write_csv(tmp_path / "in.csv", BASE), "--output", tmp_path), []
    for extra_sets in ((), (items,)):
        keys = "models.als.kind=als", "models.als.factors=2", "models.als.iterations=1"
        run_cli("run", *files, sets=(*keys, "evaluate.split=none", *extra_sets))
        scores.append(read_table(get_served_run(tmp_path), "recommendations").score.tolist())
    assert scores[1] == pytest.approx(scores[0], abs=1e-5)
    assert "Apple [A]" in run_cli("show", tmp_path, "--user", "u4").out


def test_rules_that_leave_no_item_publish_nothing(tmp_path):
    files = "--input", write_csv(tmp_path / "in.csv", BASE), "--output", tmp_path
    sets = (*POPULAR, 'rules.blocked_items=["A", "B", "C", "D"]')
    assert "no item for any user" in run_cli("run", *files, sets=sets, code=3).out
    assert not (tmp_path / "LATEST").exists()


def test_cold_user_gets_the_popular_items_of_the_fill_by_group(tmp_path):
    users = write_csv(
        tmp_path / "users.csv", "u1,west u2,west u3,east e,east w,west n,north", "id,region"
    )
    sets = (*ITEM_CF, f"users.path={users}", "recommend.fill_by=region", "recommend.k=3")
    run_cli("run", "--input", write_csv(tmp_path / "in.csv", BASE), "--output", tmp_path, sets=sets)
    lists = read_lists(get_served_run(tmp_path), "item_cf")
    assert (lists["e"], lists["w"], lists["n"]) == (list("ACD"), list("ABC"), list("ABC"))
    cold = read_table(get_served_run(tmp_path), "recommendations").query("user_id == 'e'")
    assert set(cold.source) == {"fill"} and cold.score.isna().all()


def test_each_category_is_a_metric_segment(demo):
    segments = set(read_table(demo[1], "metrics").segment)
    assert {"activity=low", "items=tail", "time=late", "category=Western"} <= segments
    assert (
        0
        < read_metric(demo[1], "users", "category=Western")["als"]
        < read_metric(demo[1], "users")["als"]
    )


def test_every_row_is_accounted_for_and_filtered_users_still_get_lists(tmp_path):
    rows = [f"{pair},buy" for pair in BASE.split()] + [
        "u1,A,view",
        ",A,buy",
        "u1,C,wish",
        "u1,,buy",
    ]
    source = write_csv(tmp_path / "in.csv", rows, "user,item,event")
    sets = (
        *POPULAR,
        "input.events={view=1, buy=5}",
        "input.min_user_items=2",
        "input.max_rejected=0.1",
    )
    result = run_cli("run", "--input", source, "--output", tmp_path, sets=sets)
    counts = read_manifest(get_served_run(tmp_path))["rows"]
    expected = {"read": 14, "used": 8, "merged": 1, "filtered": 4, "rejected": 1}
    assert {name: counts[name] for name in expected} == expected
    assert "wish" in result.err
    (reject,) = read_table(get_served_run(tmp_path), "rejects").to_dict("records")
    assert (
        reject["file"].endswith("in.csv") and "u1" in reject["row"] and "item" in reject["reason"]
    )
    assert read_lists(get_served_run(tmp_path), "popular")["u5"] == list("ACD")


def test_no_secret_reaches_a_run_directory_or_the_terminal(tmp_path):
    sets = (*POPULAR, "input.options.password=hunter2", "spark.hadoop.fs.s3a.secret.key=hunter3")
    pd.read_csv(write_csv(tmp_path / "in.csv", BASE)).to_parquet(tmp_path / "in.parquet")
    result = run_cli("run", "--input", tmp_path / "in.parquet", "--output", tmp_path, sets=sets)
    written = [path.read_bytes() for path in get_served_run(tmp_path).rglob("*") if path.is_file()]
    assert not any(
        b"hunter" in content for content in [*written, (result.out + result.err).encode()]
    )


@pytest.mark.integration
def test_shop_config_runs_on_the_real_orders(real_data, tmp_path):
    files = "-c", ROOT / "conf/shop.toml", "--input", real_data / "online-retail"
    run_cli("run", *files, "--output", tmp_path, sets=ITEM_CF)
    recommendations = read_table(get_served_run(tmp_path), "recommendations")
    assert read_manifest(get_served_run(tmp_path))["rows"]["read"] == 541_909
    assert "17850" in set(recommendations.user_id) and not {"POST", "M", "DOT"} & set(
        recommendations.item_id
    )


def test_show_finds_a_title_and_prints_json(demo):
    output, run, _ = demo
    user = json.loads(run_cli("show", output, "--user", "7", "--json").out)
    assert {name: [row["item_id"] for row in rows] for name, rows in user["lists"].items()} == {
        name: read_lists(run, name)["7"] for name in read_manifest(run)["models"]
    }
    rated = [line.split(",") for line in (output / "sample/ratings.csv").read_text().split()]
    ratings = {item: float(rating) for user_id, item, rating, _ in rated if user_id == "7"}
    assert user["seen"] == len(ratings)
    assert all(ratings[row["item_id"]] == row["rating"] for row in user["history"])

    seen = user["history"][0]
    item = json.loads(run_cli("show", run, "--item", seen["title"].upper(), "--json").out)
    assert item["item_id"] == seen["item_id"] and len(item["lists"]["item_cf"]) == 10
    assert seen["title"] in run_cli("show", output, "--item", seen["title"] + "xx", code=2).err


@pytest.mark.parametrize("arguments", [("--user", "nobody"), ("--user", "1", "--model", "svd"), ()])
def test_show_rejects_an_unknown_user_or_model(demo, arguments):
    assert run_cli("show", demo[0], *arguments, code=2).err.startswith("cfspark: ")
