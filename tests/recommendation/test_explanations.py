"""The contributions to a score, compared with the score and with hand-calculated values."""

import numpy as np
import pytest
from pytest import approx

from cfspark.models.baseline import compute_biases
from tests.support import (
    Dataset,
    collect_values,
    force_partition_counts,
    format_test_id,
    generate_rows,
    unpack_block,
)

UNLIMITED_COUNT = 1000
CONVERGED_ALS = {"kind": "als", "factors": 3, "iterations": 40, "regularization": 0.3}
ADDITIVE_MODELS = [
    {"kind": "item_knn", "neighbours": 6, "half_life": "30d", "trend": "20d"},
    {"kind": "item_knn", "neighbours": 6, "direction": "candidate", "use_weights": True},
    {"kind": "user_knn", "neighbours": 6, "normalize": "sum", "discount": 0.5},
    {"kind": "user_knn", "neighbours": 9, "scoring": "mean", "voters": 2},
    {"kind": "rp3beta", "neighbours": 6},
    {"kind": "ease", "regularization": 3},
    CONVERGED_ALS | {"trend": "20d"},
]
RESIDUAL_MODELS = [
    {"kind": "item_knn", "neighbours": 9, "scoring": "baseline", "voters": 2},
    {"kind": "user_knn", "neighbours": 9, "scoring": "baseline"},
    CONVERGED_ALS | {"feedback": "explicit"},
]


def collect_contributions(dataset, settings, max_count):
    """For every pair, a list of (contributor index, contribution)."""
    fit = dataset.fit(**settings)
    blocks = fit.model.compute_contributions(fit, dataset.build_all_pairs(), max_count).collect()
    return [row for block in blocks for row in unpack_block(block)]


def sum_contributions(rows):
    return np.array([sum(value for _, value in row) for row in rows])


@pytest.fixture(scope="module")
def explanations(rated):
    """For each model, the scores of all pairs and their contributions."""
    pairs, values = rated.build_all_pairs(), {}
    for settings in ADDITIVE_MODELS + RESIDUAL_MODELS:
        fit = rated.fit(**settings)
        values[format_test_id(settings)] = fit.model.compute_contributions(
            fit, pairs, UNLIMITED_COUNT
        ).map(lambda block, scores: (scores, block), fit.build_scores().score_pairs(pairs))
    return {
        case: (scores, unpack_block(block))
        for case, ((scores, block),) in collect_values(values).items()
    }


@pytest.mark.parametrize("settings", ADDITIVE_MODELS, ids=format_test_id)
def test_contributions_are_descending_and_sum_to_the_score(explanations, settings):
    scores, rows = explanations[format_test_id(settings)]
    has_score = ~np.isnan(scores)
    assert has_score.sum() > 100 and max(map(len, rows)) > 1
    tolerance = {"abs": 2e-3} if settings["kind"] == "als" else {"rel": 1e-9, "abs": 1e-12}
    assert sum_contributions(rows)[has_score] == approx(scores[has_score], **tolerance)
    assert all(row == sorted(row, key=lambda entry: -round(entry[1], 9)) for row in rows)


@pytest.mark.parametrize("settings", RESIDUAL_MODELS, ids=format_test_id)
def test_rating_contributions_sum_to_the_score_minus_the_baseline(rated, explanations, settings):
    scores, rows = explanations[format_test_id(settings)]
    biases = compute_biases(rated.data)
    baselines = biases.user.map(np.add.outer, biases.item).collect_value()
    residuals, has_score = scores - baselines.ravel(), ~np.isnan(scores)
    tolerance = 5e-3 if settings["kind"] == "als" else 1e-9
    assert sum_contributions(rows)[has_score] == approx(residuals[has_score], abs=tolerance)


def test_each_contribution_is_the_similarity_of_one_history_item(base):
    # The history of u1 is A and B. s(A, C) = 2/√8 and s(B, C) = 1/√6.
    rows = collect_contributions(base, {"kind": "item_knn"}, UNLIMITED_COUNT)
    assert rows[2] == [(0, approx(0.707107, abs=1e-6)), (1, approx(0.408248, abs=1e-6))]
    assert collect_contributions(base, {"kind": "item_knn"}, max_count=1)[2] == rows[2][:1]


def test_contributions_do_not_depend_on_partitioning(spark, rated):
    expected = collect_contributions(rated, ADDITIVE_MODELS[0], max_count=2)
    with force_partition_counts(spark, 2, 2):
        dataset = Dataset.from_rows(spark, generate_rows(1), liked_from=3)
        actual = collect_contributions(dataset, ADDITIVE_MODELS[0], max_count=2)
    item_count = len(rated.ids["item"])
    by_user = [expected[i : i + item_count] for i in range(0, len(expected), item_count)]
    assert actual == [row for rows in by_user[::2] + by_user[1::2] for row in rows]
