"""A stored run keeps its settings and rules, and holds no user who has left the input."""

import json
import random
import shutil

import pandas as pd
import pytest
from pytest import approx

from cfspark import load
from tests.command import (
    BASE,
    ITEM_CF,
    POPULAR,
    ROOT,
    get_served_run,
    read_lists,
    read_manifest,
    read_table,
    run_cli,
    write_csv,
)
from tests.support import force_partition_counts

SHOP_SETTINGS = """
[recommend]
k = 4
similar = 3
reasons = 2
fill_by = "country"
fill_half_life = "2d"
serve = "item_cf"

[evaluate]
split = "none"

[rules]
available = "stock > 0"
sold_within = "20d"
blocked_items = ["i01"]
per_category = 2

[models]
user_cf = { kind = "user_knn", neighbours = 2 }
item_cf = { kind = "item_knn", neighbours = 5 }
both = { kind = "blend", weights = { item_cf = 2, user_cf = 1 } }
"""
USERS = [f"u{number:02}" for number in range(30)]
COLD_USERS = ["cold-de", "cold-fr"]
ERASED = "erased-user"


def to_pandas(dataframe):
    return pd.DataFrame(dataframe.collect(), columns=dataframe.columns)


def to_rows(dataframe):
    """The rows of a Spark or pandas dataframe, sorted, with floats rounded to 9 decimal places."""
    dataframe = dataframe if isinstance(dataframe, pd.DataFrame) else to_pandas(dataframe)
    if "reasons" in dataframe:
        reasons = dataframe.reasons.map(lambda entries: [entry["item_id"] for entry in entries])
        dataframe = dataframe.assign(reasons=reasons)
    return sorted(json.loads(dataframe.to_json(orient="values", double_precision=9)))


def read_published(output, model, name="recommendations"):
    return to_rows(read_table(get_served_run(output), name, model))


def explain_pair(output, user, item):
    return json.loads(run_cli("explain", output, "--user", user, "--item", item, "--json").out)


@pytest.fixture(scope="module")
def shop(spark, tmp_path_factory):
    """The output directory of a run with every item rule, a user table and `fill_by`."""
    directory, generator = tmp_path_factory.mktemp("shop"), random.Random(1)
    orders = [
        f"{user},i{item:02},2024-03-{generator.randint(15, 28)}"
        for number, user in enumerate(USERS)
        for item in generator.sample(range(10 * (number % 2), 10 * (number % 2) + 14), 4)
    ]
    orders += [f"{user},stale,2024-02-01" for user in USERS[:20]]
    items = [f"i{number:02},c{number % 3},{number % 4}" for number in range(24)] + ["stale,c0,5"]
    users = [f"{user},{('de', 'fr')[number % 2]}" for number, user in enumerate(USERS + COLD_USERS)]
    pairs = [
        f"{user},i{number:02}" for user in ("u00", "u01", "cold-de") for number in (2, 10, 11, 13)
    ]
    paths = {
        "input.path": write_csv(directory / "orders.csv", orders, "user,item,time"),
        "items.path": write_csv(directory / "items.csv", items, "item,category,stock"),
        "users.path": write_csv(directory / "users.csv", users, "user,country"),
        "rules.blocked_pairs": write_csv(directory / "pairs.csv", pairs),
    }
    (directory / "cf.toml").write_text(SHOP_SETTINGS)
    sets = [f"{key}={path}" for key, path in paths.items()]
    run_cli("run", "-c", directory / "cf.toml", "--output", directory / "out", sets=sets)
    return directory / "out"


@pytest.fixture(scope="module")
def loaded(spark, shop):
    return load(spark, str(shop))


def test_a_loaded_run_gives_the_published_recommendations(shop, loaded):
    published = read_lists(get_served_run(shop), "item_cf")
    assert set(published) == {*USERS, *COLD_USERS}
    assert to_rows(loaded.recommend()) == read_published(shop, "item_cf")
    assert to_rows(loaded.similar()) == read_published(shop, "item_cf", "similar_items")


@pytest.mark.parametrize(
    ("subdirectory", "model"), [("", "both"), ("models", None), ("models", "user_cf")]
)
def test_a_run_or_its_models_directory_loads_with_its_rules(spark, shop, subdirectory, model):
    fitted = load(spark, str(get_served_run(shop) / subdirectory), model)
    assert to_rows(fitted.recommend()) == read_published(shop, model or "item_cf")


def test_rules_and_user_attributes_survive_reindexing_by_new_user_ids(spark, shop, loaded):
    known = ["cold-de", "cold-fr", "u00", "u01", "u29"]
    users = spark.createDataFrame([(user,) for user in ["a-new", "u00-new", *known]], ["user"])
    with force_partition_counts(spark, 2):
        rows = to_rows(loaded.recommend(users=users))
    expected = [row for row in read_published(shop, "item_cf") if row[0] in known]
    assert [row for row in rows if row[0] in known] == expected

    # A new user has no attribute, like a cold user when fill_by is off.
    overall = [row[1:] for row in to_rows(loaded.recommend(fill_by=None)) if row[0] == "cold-fr"]
    assert len(overall) == 4
    assert [row[1:] for row in rows if row[0] == "a-new"] == overall


def test_keywords_override_the_stored_settings_and_add_to_the_stored_rules(shop, loaded):
    published = read_lists(get_served_run(shop), "item_cf")
    blocked = published["u00"][0]
    dataframe = to_pandas(loaded.recommend(k=1, reasons=0, blocked_items=[blocked]))
    assert "reasons" not in dataframe
    assert dict(zip(dataframe.user_id, dataframe.item_id, strict=True)).items() >= {
        (user, next(item for item in items if item != blocked))
        for user, items in published.items()
        if user in USERS
    }
    assert len(dataframe) == len(published)

    # The stored 20 days still exclude "stale", which is the most popular item.
    assert "stale" not in set(to_pandas(loaded.recommend(sold_within="1y")).item_id)
    with pytest.raises(ValueError, match='fill_by is "city"'):
        loaded.recommend(fill_by="city")


def test_settings_and_rules_survive_save_and_load(spark, shop, loaded, tmp_path):
    loaded.save(str(tmp_path))
    reloaded = load(spark, str(tmp_path))
    assert to_rows(reloaded.recommend()) == read_published(shop, "item_cf")
    assert to_rows(reloaded.similar()) == read_published(shop, "item_cf", "similar_items")


@pytest.mark.integration
def test_refresh_and_load_apply_the_published_rules_in_five_and_six_partitions(
    spark, shop, tmp_path
):
    output = shutil.copytree(shop, tmp_path / "out")
    with force_partition_counts(spark, 5):
        run_cli("refresh", "--output", output)
    assert len(list(get_served_run(output).glob("models/interactions/*.parquet"))) == 5
    assert get_served_run(output).name != get_served_run(shop).name
    for model in ("item_cf", "user_cf", "both"):
        assert read_published(output, model) == read_published(shop, model)
    with force_partition_counts(spark, 6):
        rows = to_rows(load(spark, str(output)).recommend())
    assert rows == read_published(shop, "item_cf")


def test_a_loaded_run_keeps_repeats_fill_and_its_user_selection(spark, tmp_path):
    users = write_csv(tmp_path / "users.csv", "u1 u4 stranger", "user")
    sets = ["models.history.kind=history", "evaluate.split=none", f"rules.users={users}"]
    sets += ["recommend.repeats=true", "recommend.fill=none"]
    output = tmp_path / "out"
    run_cli("run", "--input", write_csv(tmp_path / "in.csv", BASE), "--output", output, sets=sets)
    rows = to_rows(load(spark, str(output)).recommend())
    assert [row[:2] for row in rows] == [["u1", "A"], ["u1", "B"], ["u4", "A"]]
    assert rows == read_published(output, "history")


def test_a_run_with_no_settings_in_models_json_takes_them_from_its_manifest(spark, tmp_path):
    run = get_served_run(shutil.copytree(ROOT / "tests/tables/format-1", tmp_path / "out"))
    content = read_manifest(run)
    content["settings"]["recommend"] |= {"k": 1, "fill": "popular", "fill_by": "country"}
    (run / "manifest.json").write_text(json.dumps(content))
    with pytest.warns(UserWarning, match='fill_by attribute "country"'):
        rows = to_rows(load(spark, str(run / "models"), "item_cf").recommend().dropna())
    assert rows == to_rows(read_table(run, "recommendations", "item_cf").query("rank == 1"))


@pytest.mark.parametrize("command", ["run", "refresh"])
def test_a_user_who_left_the_input_is_in_no_table_of_the_next_run(spark, tmp_path, command):
    output, source = tmp_path / "out", tmp_path / "in.csv"
    pairs = write_csv(tmp_path / "pairs.csv", f"{ERASED},D u5,D")
    sets = ["models.user_cf.kind=user_knn", "models.user_cf.neighbours=1", "evaluate.split=none"]
    sets += ["models.als.kind=als", "models.als.factors=2", f"rules.blocked_pairs={pairs}"]
    sets += ["recommend.k=2"]
    write_csv(source, f"{BASE} {ERASED},A {ERASED},B")
    run_cli("run", "--input", source, "--output", output, sets=sets)
    assert ["u1", ERASED] in [row[:2] for row in read_published(output, "user_cf", "similar_users")]

    run_cli(command, "--input", write_csv(source, BASE), "--output", output, "--force", sets=sets)
    run = get_served_run(output)
    users = read_table(run, "models/users")
    assert sorted(users.user_id) == ["u1", "u2", "u3", "u4", "u5"]
    for path in run.rglob("*.parquet"):
        assert ERASED not in pd.read_parquet(path).to_csv(), path
    for path in [*run.rglob("*.json"), run / "report.html"]:
        assert ERASED not in path.read_text(), path
    for name in ("interactions", "model=user_cf/neighbours", "model=als/user_factors"):
        assert set(read_table(run, f"models/{name}")["index"]) == set(users["index"]), name
    assert list(read_table(run, "models/blocked")["index"]) == list(
        users["index"][users.user_id == "u5"]
    )

    # u1 = {A, B} and u2 = {A, B, C} have a cosine of 2 / √6.
    similar_users = read_published(output, "user_cf", "similar_users")
    assert [row[0] for row in similar_users] == sorted(users.user_id)
    assert similar_users[0] == ["u1", "u2", 1, approx(2 / 6**0.5), 2]
    fitted = load(spark, str(output), "user_cf")
    assert to_rows(fitted.similar()) == similar_users
    assert to_rows(fitted.recommend()) == read_published(output, "user_cf")


def test_a_stored_index_that_the_id_table_lacks_is_not_mapped_to_another_user(spark, tmp_path):
    run = get_served_run(shutil.copytree(ROOT / "tests/tables/format-1", tmp_path / "out"))
    users = read_table(run, "models/users").sort_values("index")
    removed = set(users.user_id.iloc[[1, -1]])
    shutil.rmtree(run / "models/users")
    (run / "models/users").mkdir()
    users[~users.user_id.isin(removed)].astype({"title": "string", "group": "Int32"}).to_parquet(
        run / "models/users/part-0.parquet", index=False
    )
    published = to_rows(read_table(run, "similar_users", "user_cf").drop(columns="rank"))
    rows = to_rows(load(spark, str(run), "user_cf").similar().drop("rank"))
    assert rows == [row for row in published if not removed & set(row[:2])]


def test_every_command_accepts_glob_characters_in_the_output_path(spark, tmp_path):
    output, source = tmp_path / "out {a} [b] 50% *?", write_csv(tmp_path / "in.csv", BASE)
    for command in ("run", "run", "refresh"):
        run_cli(command, "--input", source, "--output", output, sets=ITEM_CF)
        assert read_lists(get_served_run(output), "item_cf")["u1"] == ["C", "D"]
    assert read_manifest(get_served_run(output))["since"]["churn"] == 0
    assert explain_pair(output, "u1", "C")["score"] == approx(2 / 8**0.5 + 1 / 6**0.5)
    shown = json.loads(run_cli("show", output, "--user", "u1", "--json").out)
    assert [row["item_id"] for row in shown["lists"]["item_cf"]] == ["C", "D"]
    assert to_rows(load(spark, str(output)).recommend()) == read_published(output, "item_cf")


def test_a_refresh_has_no_headline_metric(tmp_path):
    output, source = tmp_path / "out", ROOT / "tests/tables/critics.csv"
    run_cli("run", "--input", source, "--output", output, sets=[POPULAR[0]])
    assert read_manifest(get_served_run(output))["headline"]["metric"] == "ndcg"
    run_cli("refresh", "--output", output)
    assert read_manifest(get_served_run(output))["headline"] is None
