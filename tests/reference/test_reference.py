"""Checks the reference implementations against published and hand-calculated values."""

from math import inf, log, log2, sqrt

import numpy as np
import pytest
from pytest import approx

from tests.reference import metrics, models, pair_join
from tests.reference.baselines import fit_baselines
from tests.reference.interactions import Row, load_table, merge_rows, parse_rows
from tests.reference.similarity import build_neighbour_lists

CRITICS = merge_rows(load_table("critics.csv"))
TOY = merge_rows(load_table("toy-train.csv"))
BASE = merge_rows(parse_rows("u1,A u1,B u2,A u2,B u2,C u3,A u3,C u3,D u4,A u5,B"))
FILMS = ["The Night Listener", "Lady in the Water", "Just My Luck"]


def approximate_value(value):
    return approx(value, abs=1e-6)


def approximate_entries(ids, scores):
    return [(name, approximate_value(score)) for name, score in zip(ids, scores, strict=True)]


def recommend_knn(data, kind, k=10, **keys):
    return models.select_top_k(data, models.score_knn(data, kind, **keys), k=k)


@pytest.mark.parametrize(
    ("rows", "duplicates", "rating"),
    [
        ("u,A,5,10 u,A,1,30 u,A,2,30", None, 2),
        ("u,A,5 u,A,2", None, 3.5),
        ("u,A,5,10 u,A,1,30", "max", 5),
        ("u,A,5,10 u,A,1,30", "sum", 6),
    ],
)
def test_duplicate_ratings_are_merged_by_the_configured_rule(rows, duplicates, rating):
    assert merge_rows(parse_rows(rows), duplicates=duplicates).ratings.tolist() == [[rating]]


def test_returned_item_is_seen_but_not_positive():
    data = merge_rows([Row("u", "A", weight=2), Row("u", "A", weight=-2), Row("u", "B", weight=3)])
    assert data.seen.tolist() == [[True, True]]
    assert data.compute_values(use_weights=True)[0] == approximate_value([0, log(4)])


def test_interaction_weight_halves_with_each_half_life():
    data = merge_rows(parse_rows("u,A,4,0 u,B,3,172800"))
    assert data.compute_values(half_life="1d").tolist() == [[0.25, 1]]
    assert models.score_history(data, half_life="1d").tolist() == [[1, 3]]


def test_pearson_neighbours_match_published_values():
    lists = build_neighbour_lists(CRITICS, "user_knn", similarity="pearson", min_similarity=-inf)
    names = "Lisa Rose,Mick LaSalle,Claudia Puig,Jack Matthews,Gene Seymour,Michael Phillips"
    scores = [0.991241, 0.924473, 0.893405, 0.662849, 0.381246, -1]
    assert lists["Toby"] == approximate_entries(names.split(","), scores)


def test_euclidean_neighbours_match_published_values():
    lists = build_neighbour_lists(CRITICS, "user_knn", similarity="euclidean", neighbours=3)
    names = ["Mick LaSalle", "Michael Phillips", "Claudia Puig"]
    assert lists["Toby"] == approximate_entries(names, [0.4, 0.387426, 0.356789])


@pytest.mark.parametrize(
    ("keys", "scores"),
    [
        ({"scoring": "mean", "neighbours": 2, "voters": 1}, [3, 2.5, 3]),
        ({"scoring": "mean"}, [3.347790, 2.832550, 2.530981]),
        ({"scoring": "centred"}, [3.293360, 2.862307, 2.576052]),
    ],
)
def test_predicted_ratings_match_published_values(keys, scores):
    lists = recommend_knn(CRITICS, "user_knn", similarity="pearson", **keys)
    assert dict(lists["Toby"]) == dict(approximate_entries(FILMS, scores))


def test_pearson_takes_its_means_over_the_co_rated_entries():
    data = merge_rows(parse_rows("a,1,3 a,2,2 a,4,1 a,5,4 b,1,5 b,2,3 b,3,3 b,5,5"))
    assert build_neighbour_lists(data, "user_knn", similarity="pearson")["a"] == [
        ("b", approximate_value(0.866025))
    ]


@pytest.mark.parametrize(
    ("kind", "keys", "scores"),
    [
        ("user_knn", {}, [0.632456, 0.6, 0.632456]),
        ("user_knn", {"similarity": "jaccard"}, [0.4, 0.428571, 0.4]),
        ("user_knn", {"damping": "log"}, [0.424593, 0.450584, 0.484326]),
        ("item_knn", {}, [0.707107, 0.816497, 0.707107]),
        ("item_knn", {"damping": "log"}, [0.394644, 0.455695, 0.394644]),
        ("item_knn", {"alpha": 0.75}, [0.594604, 0.737788, 0.840896]),
    ],
)
def test_toy_similarities_match_hand_calculation(kind, keys, scores):
    a, others = ("1", "234") if kind == "user_knn" else ("5", "347")
    actual = dict(build_neighbour_lists(TOY, kind, **keys)[a])
    assert [actual[b] for b in others] == approximate_value(scores)


@pytest.mark.parametrize(
    ("keys", "score"),
    [
        # Of the 5 users, u2 and u3 have C, and u3 has D. Each of the two has 3 of the 4 items.
        ({"similarity": "count"}, 1),
        ({"similarity": "lift"}, 1 * 5 / (2 * 1)),
        ({"similarity": "llr"}, 2 * (log(1 / 0.4) + log(1 / 1.6) + 3 * log(3 / 2.4))),
        ({"similarity": "tfidf"}, 1 / sqrt(2)),
        ({"similarity": "bm25"}, log(1 + 1.5 / 3.5) ** 2 * (2.2 / 2.02) * (2.2 / 1.66)),
        ({"similarity": "jaccard", "shrinkage": 2}, 1 / 4),
        ({"damping": 1, "shrinkage": 1}, (1 / 3) / (sqrt(2) + 1)),
    ],
)
def test_set_measures_match_hand_calculation(keys, score):
    assert dict(build_neighbour_lists(BASE, "item_knn", **keys)["C"])["D"] == approximate_value(
        score
    )


def test_adjusted_cosine_subtracts_user_means():
    data = merge_rows(parse_rows("u,A,5 u,B,4 u,C,0 v,A,1 v,B,2 v,C,3"))
    lists = build_neighbour_lists(data, "item_knn", similarity="adjusted_cosine", shrinkage=2)
    assert lists["A"] == [("B", approximate_value(2 / sqrt(5) * 2 / 4))]  # (2, −1) and (1, 0)


def test_baseline_iteration_updates_items_before_users():
    fitted = fit_baselines(merge_rows(parse_rows("u,A,5 u,B,3 v,B,1")), iterations=1)
    b_u = (2 - 2 / 11 + 0 + 2 / 12) / 17
    assert fitted.estimate_rating("u", "A") == approximate_value(3 + b_u + 2 / 11)
    assert fitted.estimate_rating("new", "B") == approximate_value(3 - 2 / 12)


def test_toy_recommendations_match_hand_calculation():
    by_users = recommend_knn(TOY, "user_knn", k=1, neighbours=2)
    assert by_users["2"] == [("5", approximate_value(1.264911))]
    assert by_users["4"] == [("4", approximate_value(1.132456))]
    assert recommend_knn(TOY, "item_knn", k=2, neighbours=10)["2"] == approximate_entries(
        "51", [1.523603, 1.115355]
    )


def test_direction_selects_history_or_candidate_neighbours():
    # The single neighbours are A → C, B → A, C → A and D → C.
    assert recommend_knn(BASE, "item_knn", neighbours=1)["u4"] == approximate_entries(
        "C", [0.707107]
    )
    lists = recommend_knn(BASE, "item_knn", neighbours=1, direction="candidate")
    assert lists["u4"] == approximate_entries("CB", [0.707107, 0.577350])


def test_ranking_uses_unclipped_scores_and_predictions_are_clipped():
    data = merge_rows(parse_rows("u1,A,5 u1,B,5 u1,C,4 u2,A,2 u2,B,2 u2,C,1 u2,D,5"))
    keys = {"similarity": "pearson", "scoring": "centred"}
    assert recommend_knn(data, "user_knn", **keys) == {"u1": [("D", approximate_value(7.166667))]}
    assert models.predict(
        data, "user_knn", [("u1", "D"), ("new", "new")], **keys
    ) == approximate_value([5, 24 / 7])


def test_ties_go_to_the_more_popular_item_and_then_the_lower_id():
    data = merge_rows(parse_rows("u1,9 u2,10 u3,Z u4,Z"))
    lists = models.select_top_k(data, np.ones((4, 3)), repeats=True)
    assert metrics.drop_scores(lists)["u1"] == ["Z", "10", "9"]


def test_short_lists_are_extended_by_the_popularity_fallback():
    data = merge_rows(parse_rows("u1,A u2,A u2,B u3,C u3,D"))
    lists = models.select_top_k(data, models.score_knn(data, "item_knn"), k=3, fill="popular")
    assert lists["u1"] == [("B", approximate_value(0.707107)), ("C", None), ("D", None)]


def test_rp3beta_sums_transition_probabilities_over_common_users():
    scores = models.score_rp3beta(BASE, alpha=1, beta=1)
    from_a = [(1 / 2 + 1 / 3) / 4 / 3, (1 / 3 + 1 / 3) / 4 / 2, (1 / 3) / 4 / 1]
    assert scores[BASE.users.index("u4"), 1:] == approximate_value(from_a)


def test_ease_is_a_ridge_regression_of_each_item_on_the_others():
    x = TOY.compute_values()
    others = x[:, 1:]
    ridge = np.linalg.solve(others.T @ others + 2 * np.eye(6), others.T @ x[:, 0])
    assert models.score_ease(TOY, regularization=2)[:, 0] == approximate_value(others @ ridge)


def test_a_blend_divides_by_each_models_top_unseen_score():
    scores = {"popular": models.score_popular(BASE), "items": models.score_knn(BASE, "item_knn")}
    blended = models.score_blend(BASE, scores, weights={"popular": 1, "items": 2})
    assert models.select_top_k(BASE, blended)["u1"] == approximate_entries(
        "CD", [3, 1 / 2 + 2 * 0.5 / 1.115355]
    )


def test_als_update_scales_regularization_by_interaction_count():
    data, y = merge_rows(parse_rows("u,A,4 u,B,2 v,C,5")), [[1], [2], [3]]
    implicit = models.solve_als_half_step(data, y, regularization=0.5, confidence=2)
    explicit = models.solve_als_half_step(data, y, regularization=0.5, feedback="explicit")
    assert implicit[0] == approximate_value([3 * (1 + 2) / (3 * (1 + 4) + 9 + 1)])
    assert explicit[0] == approximate_value([(4 + 2 * 2) / (1 + 4 + 1)])


def test_accuracy_metrics_match_hand_calculation():
    truth = {"a": {1, 3, 8, 9}, "b": {4}, "c": {5}}
    assert metrics.compute_accuracy({"a": [1, 2, 3], "b": [4]}, truth, k=3) == approximate_value(
        {
            "precision": 0.333333,
            "recall": 0.5,
            "ndcg": 0.567973,
            "map": 0.518519,
            "mrr": 0.666667,
            "hit_rate": 0.666667,
            "precision_pooled": 0.75,
            "recall_pooled": 0.5,
        }
    )


def test_exposure_metrics_match_hand_calculation():
    # A, B, C and D have 4, 3, 2 and 1 users. u4's popular list is B, C and u5's is A, C.
    truth = metrics.select_ground_truth(BASE, merge_rows(parse_rows("u4,C u4,D u5,A u1,A")))
    assert truth == {"u4": {"C", "D"}, "u5": {"A"}}
    lists = {"u4": ["C", "D"], "u5": ["A", "D"], "u1": ["B"]}
    assert metrics.compute_exposure(lists, truth, BASE, k=2) == approximate_value(
        {
            "coverage": 3 / 4,
            "entropy": 1.5,
            "gini": 1 / 2,
            "matthew": 1 / 2 - 1 / 3,
            "popularity": log(3 * 2 * 5 * 2) / 4,
            "novelty": log2(5 / 2 * 5 * 5 / 4 * 5) / 4,
            "diversity": 1 - (1 / sqrt(2) + 1 / 2) / 2,
            "serendipity": 1 / 4,
        }
    )


def test_rating_errors_and_churn_match_hand_calculation():
    assert metrics.compute_rating_errors([4, 1], [1, 5]) == approximate_value(
        {"rmse": sqrt(12.5), "mae": 3.5}
    )
    assert metrics.compute_churn({"a": [1, 2], "b": [3, 4]}, {"a": [2, 1], "b": [3, 5]}) == 1 / 4


@pytest.fixture
def two_partition_spark(spark):
    previous = spark.conf.get("spark.sql.shuffle.partitions")
    spark.conf.set("spark.sql.shuffle.partitions", "2")
    yield spark
    spark.conf.set("spark.sql.shuffle.partitions", previous)


@pytest.mark.parametrize(
    ("kind", "keys"),
    [("user_knn", {}), ("item_knn", {"similarity": "jaccard", "direction": "candidate"})],
)
def test_the_pair_join_gives_the_dense_lists(two_partition_spark, kind, keys):
    rows = ", ".join(f"({row.user}, {row.item})" for row in load_table("toy-train.csv"))
    positives = two_partition_spark.sql(f"VALUES {rows}").toDF("user_id", "item_id")
    actual = pair_join.recommend(positives, kind, k=3, neighbours=2, **keys).collect()
    assert {(row.user_id, row.rank): (row.item_id, row.score) for row in actual} == {
        (int(user), rank): (int(item), approximate_value(score))
        for user, top_k in recommend_knn(TOY, kind, k=3, neighbours=2, **keys).items()
        for rank, (item, score) in enumerate(top_k, start=1)
    }
