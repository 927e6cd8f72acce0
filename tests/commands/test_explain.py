import json

import pytest
from pytest import approx

from tests.command import BASE, get_served_run, read_table, run_cli, write_csv

SETTINGS = """
[recommend]
k = 2
reasons = 1

[evaluate]
split = "none"

[rules]
blocked_items = ["X"]

[models]
item_cf = { kind = "item_knn" }
user_cf = { kind = "user_knn" }
both = { kind = "blend", weights = { item_cf = 2, user_cf = 1 } }
"""


@pytest.fixture(scope="module")
def output(spark, tmp_path_factory):
    directory = tmp_path_factory.mktemp("explain")
    (directory / "cf.toml").write_text(SETTINGS)
    source, pairs = (
        write_csv(directory / "in.csv", f"{BASE} u6,X u7,Y"),
        write_csv(directory / "no.csv", "u5,C"),
    )
    sets = [f"rules.blocked_pairs={pairs}"]
    run_cli("run", "-c", directory / "cf.toml", "--input", source, "--output", directory, sets=sets)
    return directory


def explain_pair(output, user, item, *flags):
    printed = run_cli("explain", output, "--user", user, "--item", item, "--json", *flags)
    return json.loads(printed.out)


def test_a_listed_item_is_explained_by_the_history_items(output):
    explanation = explain_pair(output, "u1", "C")
    assert (explanation["verdict"], explanation["rank"]) == ("listed", 1)
    shares = {share["item_id"]: share["share"] for share in explanation["shares"]}
    assert shares == approx({"A": 2 / 8**0.5, "B": 1 / 6**0.5})


@pytest.mark.parametrize(("model", "key"), [("user_cf", "user_id"), ("both", "model")])
def test_shares_sum_to_the_stored_score(output, model, key):
    rows = read_table(get_served_run(output), "recommendations", model)
    (stored,) = rows.query("user_id == 'u1' and item_id == 'C'").score
    shares = explain_pair(output, "u1", "C", "--model", model)["shares"]
    assert len(shares) == 2 and all(key in share for share in shares)
    assert sum(share["share"] for share in shares) == approx(stored)


@pytest.mark.parametrize(
    ("user", "item", "verdict"),
    [
        ("u1", "A", "seen"),
        ("u1", "X", "blocked"),
        ("u5", "C", "blocked"),
        ("u1", "Y", "no vote"),
        ("u7", "A", "fill"),
    ],
)
def test_an_item_with_no_score_has_a_verdict(output, user, item, verdict):
    explanation = explain_pair(output, user, item)
    assert (explanation["verdict"], explanation["score"], explanation["shares"]) == (
        verdict,
        None,
        [],
    )


def test_an_item_outside_the_top_k_shows_the_threshold(output):
    # u4 has only A, whose similarity is 2/√8 to C, 2/√12 to B and 1/2 to D.
    printed = run_cli("explain", output, "--user", "u4", "--item", "D").out
    assert "score of 0.5 is below the top-K threshold of 0.57735" in printed


def test_reasons_name_the_history_item_that_contributes_most(output):
    rows = read_table(get_served_run(output), "recommendations").set_index(
        ["model", "user_id", "item_id"]
    )
    assert list(rows.reasons["item_cf", "u1", "C"]) == [{"item_id": "A", "share": approx(0.5**0.5)}]
    assert not len(rows.reasons["item_cf", "u7", "A"]) and not len(
        rows.reasons["user_cf", "u1", "C"]
    )
