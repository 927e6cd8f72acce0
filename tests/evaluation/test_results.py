import numpy as np
import pytest
from pytest import approx
from scipy import stats

from cfspark.evaluation.results import (
    EvaluationResults,
    MetricKey,
    compute_margins,
    compute_moments,
)


def create_results(metric, **values):
    keyed = {MetricKey(model, metric, 10, "warm"): value for model, value in values.items()}
    return EvaluationResults(metric, 10, "warm", keyed, {("a", "b"): 0.1 * values["a"]})


@pytest.mark.parametrize("user_count", [2, 5, 400])
def test_margins_are_students_intervals_for_any_partitioning(user_count):
    rng = np.random.default_rng(user_count)
    a = rng.random(user_count)
    b = 0.9 * a + 0.1 * rng.random(user_count)
    moments = compute_moments([a[:1], b[:1]]) + compute_moments([a[1:], b[1:]])
    margins = compute_margins(moments, {"a": a.mean(), "b": b.mean()}, "ndcg")
    assert margins["a", "b"] == approx(np.ptp(stats.ttest_rel(a, b).confidence_interval()) / 2)
    assert margins["a", None] == approx(np.ptp(stats.ttest_1samp(a, 0).confidence_interval()) / 2)
    assert margins["a", "a"] == 0


def test_the_margin_of_an_rmse_difference_agrees_with_a_bootstrap():
    rng = np.random.default_rng(0)
    errors = rng.normal(size=2000)
    a, b = errors**2, (errors + rng.normal(0, 0.4, 2000)) ** 2
    margins = compute_margins(
        compute_moments([a, b]), {"a": a.mean() ** 0.5, "b": b.mean() ** 0.5}, "rmse"
    )
    draws = rng.integers(2000, size=(2000, 2000))
    differences = a[draws].mean(axis=1) ** 0.5 - b[draws].mean(axis=1) ** 0.5
    assert margins["a", "b"] == approx(
        np.ptp(np.quantile(differences, [0.025, 0.975])) / 2, rel=0.1
    )


def test_the_margin_for_one_user_covers_any_difference():
    assert (
        compute_margins(compute_moments([np.ones(1), np.zeros(1)]), {"a": 1, "b": 0}, "ndcg")[
            "a", "b"
        ]
        >= 1
    )


def test_a_difference_is_significant_only_outside_its_margin():
    assert create_results("ndcg", a=0.5, b=0.4).compute_difference("a", "b").is_significant
    assert not create_results("ndcg", a=0.5, b=0.46).compute_difference("a", "b").is_significant


def test_models_rank_by_descending_accuracy_or_ascending_error_with_stable_ties():
    assert create_results("ndcg", a=1, b=2, c=2).rank_models(list("acbd")) == list("cba")
    assert create_results("rmse", a=2, b=1, c=2).rank_models(list("abc")) == list("bac")


def test_folds_are_averaged_and_each_is_kept_as_a_segment():
    pooled = EvaluationResults.pool_folds(
        [create_results("ndcg", a=0.2), create_results("ndcg", a=0.4)]
    )
    by_segment = {key.segment: value for key, value in pooled.values.items()}
    assert by_segment == approx({"warm": 0.3, "fold=1": 0.2, "fold=2": 0.4})
    assert pooled.margins["a", "b"] == approx(0.03)
