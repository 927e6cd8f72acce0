"""Values that are published in textbooks, or calculated by hand."""

from math import inf

import pytest
from pytest import approx

from tests.reference.interactions import load_table, parse_rows
from tests.support import Dataset, approximate_lists

FILMS = ["The Night Listener", "Lady in the Water", "Just My Luck"]


@pytest.fixture(scope="module")
def critics(spark):
    return Dataset.from_rows(spark, load_table("critics.csv"))


@pytest.fixture(scope="module")
def toy(spark):
    return Dataset.from_rows(spark, load_table("toy-train.csv"))


def collect_neighbours(dataset, axis, **settings):
    blocks = dataset.fit(f"{axis}_knn", **settings).state["neighbours"].collect()
    return dataset.decode_lists(blocks, axis, axis)


def build_expected(ids, scores):
    return approximate_lists({0: list(zip(ids, scores, strict=True))}, abs=1e-6)[0]


def test_pearson_neighbours_equal_the_published_values(critics):
    names = "Lisa Rose,Mick LaSalle,Claudia Puig,Jack Matthews,Gene Seymour,Michael Phillips"
    scores = [0.991241, 0.924473, 0.893405, 0.662849, 0.381246, -1]
    actual = collect_neighbours(critics, "user", similarity="pearson", min_similarity=-inf)
    assert actual["Toby"] == build_expected(names.split(","), scores)


def test_euclidean_neighbours_equal_the_published_values(critics):
    names, scores = ["Mick LaSalle", "Michael Phillips", "Claudia Puig"], [0.4, 0.387426, 0.356789]
    assert collect_neighbours(critics, "user", similarity="euclidean")["Toby"][
        :3
    ] == build_expected(names, scores)


def test_voters_1_predicts_the_rating_of_the_nearest_neighbour_that_has_one(critics):
    recommendations = critics.collect_lists(
        "user_knn", similarity="pearson", neighbours=2, scoring="mean", voters=1
    )
    films = ["The Night Listener", "Just My Luck", "Lady in the Water"]
    assert recommendations["Toby"] == build_expected(films, [3, 3, 2.5])


@pytest.mark.parametrize(
    ("scoring", "scores"),
    [("mean", [3.347790, 2.832550, 2.530981]), ("centred", [3.293360, 2.862307, 2.576052])],
)
def test_predicted_ratings_equal_the_published_values(critics, scoring, scores):
    recommendations = critics.collect_lists("user_knn", similarity="pearson", scoring=scoring)
    assert recommendations["Toby"] == build_expected(FILMS, scores)


def test_pearson_takes_its_means_over_the_co_rated_entries(spark):
    dataset = Dataset.from_rows(
        spark, parse_rows("a,1,3 a,2,2 a,4,1 a,5,4 b,1,5 b,2,3 b,3,3 b,5,5")
    )
    assert collect_neighbours(dataset, "user", similarity="pearson")["a"] == build_expected(
        "b", [0.866025]
    )


@pytest.mark.parametrize(
    ("axis", "settings", "scores"),
    [
        ("user", {}, [0.632456, 0.6, 0.632456]),
        ("user", {"similarity": "jaccard"}, [0.4, 0.428571, 0.4]),
        ("user", {"damping": "log"}, [0.424593, 0.450584, 0.484326]),
        ("item", {}, [0.707107, 0.816497, 0.707107]),
        ("item", {"damping": "log"}, [0.394644, 0.455695, 0.394644]),
        ("item", {"alpha": 0.75}, [0.594604, 0.737788, 0.840896]),
    ],
)
def test_similarities_equal_the_hand_calculated_values(toy, axis, settings, scores):
    row_id, neighbour_ids = ("1", "234") if axis == "user" else ("5", "347")
    actual = dict(collect_neighbours(toy, axis, **settings)[row_id])
    assert [actual[neighbour] for neighbour in neighbour_ids] == approx(scores, abs=1e-6)


def test_recommendations_equal_the_hand_calculated_values(toy):
    user_based = toy.collect_lists("user_knn", k=1, neighbours=2)
    assert user_based["2"] == build_expected("5", [1.264911])
    assert user_based["4"] == build_expected("4", [1.132456])
    assert toy.collect_lists("item_knn", k=2, neighbours=10)["2"] == build_expected(
        "51", [1.523603, 1.115355]
    )


def test_seen_items_are_excluded_from_recommendations(base):
    recommendations = base.collect_lists("item_knn")
    assert recommendations["u1"] == build_expected("CD", [1.115355, 0.5])
    assert recommendations["u2"] == build_expected("D", [1.207107])
    assert recommendations["u3"] == build_expected("B", [0.985599])
    assert recommendations["u5"] == build_expected("AC", [0.577350, 0.408248])


def test_short_lists_are_not_padded_and_fallback_rows_have_no_score(spark):
    dataset = Dataset.from_rows(spark, parse_rows("u1,A u2,A u2,B u3,C u3,D"))
    assert dataset.collect_lists("item_knn", k=3) == {"u1": build_expected("B", [0.707107])}
    with_fallback = dataset.collect_lists("item_knn", k=3, fill="popular")
    assert with_fallback["u1"] == build_expected("BCD", [0.707107, None, None])


def test_k_above_the_item_count_recommends_every_unseen_item(base):
    recommendations = base.collect_lists("popular", k=100)
    actual = {
        user: "".join(item for item, _ in entries) for user, entries in recommendations.items()
    }
    assert actual == {"u1": "CD", "u2": "D", "u3": "B", "u4": "BCD", "u5": "ACD"}


def test_ranking_uses_unclipped_scores_and_predictions_are_clipped(spark):
    dataset = Dataset.from_rows(
        spark, parse_rows("u1,A,5 u1,B,5 u1,C,4 u2,A,2 u2,B,2 u2,C,1 u2,D,5")
    )
    settings = {"similarity": "pearson", "scoring": "centred"}
    assert dataset.collect_lists("user_knn", **settings) == {"u1": build_expected("D", [7.166667])}
    (predicted,) = dataset.fit("user_knn", **settings).predict(dataset.build_all_pairs()).collect()
    assert predicted.reshape(2, 4)[0, 3] == 5


@pytest.mark.parametrize("kind", ["user_knn", "item_knn"])
def test_time_decay_does_not_underflow_for_an_inactive_user(spark, kind):
    rows = parse_rows("inactive,A,4,1000000000 new,A,4,1700000000 new,B,4,1700000000")
    ((item, score),) = Dataset.from_rows(spark, rows).collect_lists(kind, half_life="1d")[
        "inactive"
    ]
    assert item == "B"
    assert score > 0
