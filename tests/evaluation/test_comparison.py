"""A complete comparison against the dense reference, and on several partitions against one."""

from dataclasses import replace

import numpy as np
import pytest
from pytest import approx
from scipy import stats

from cfspark.common.errors import InputError
from cfspark.data.entity_table import CategoricalColumn
from cfspark.distributed.sizing import ROW_BLOCKS
from cfspark.evaluation import exposure_sums
from cfspark.evaluation.comparison import EvaluationSettings
from cfspark.evaluation.results import MetricKey
from cfspark.evaluation.stability import add_fake_profiles
from cfspark.models.fitting import ModelSet
from tests.evaluation.folds import (
    FIVE_PARTITIONS,
    TEST_ROWS,
    TRAIN_ROWS,
    create_progress,
    prepare_fold,
)
from tests.reference import metrics, models
from tests.reference.interactions import merge_rows
from tests.support import build_block, create_model, interleave_blocks, unpack_block

KS = (4, 2, 9)
MODEL_SETTINGS = {
    "items": {"kind": "item_knn", "neighbours": 3},
    "ratings": {"kind": "user_knn", "scoring": "mean", "neighbours": 8},
}
MODELS = {name: create_model(**keys) for name, keys in MODEL_SETTINGS.items()}
TRAIN, HELD_OUT = merge_rows(TRAIN_ROWS, liked_from=3), merge_rows(TEST_ROWS, liked_from=3)
TRUTH = metrics.select_ground_truth(TRAIN, HELD_OUT)
SETTINGS = EvaluationSettings(k=KS, fake_profiles=0.2, seed=5)


def compute_reference_lists(train, name, k=9):
    lists = models.select_top_k(
        train, models.score_knn(train, **MODEL_SETTINGS[name]), k=k, fill="popular"
    )
    cold = {user: models.rank_popular(train, user, k=k) for user in TRUTH}
    return cold | metrics.drop_scores(lists)


def compare_models(evaluation):
    """Evaluate `MODELS` and two external lists, with a custom item segment."""
    codes = evaluation.evaluator.train.popularity.map(lambda counts: np.arange(len(counts)) % 3 - 1)
    labels = {"shelf": CategoricalColumn(codes, ["a"], 2)}
    blocks = {size: build_block([[5, 5, 6]] * size) for size in range(41)}
    same = evaluation.evaluator.ground_truth.map(lambda block: blocks[len(block)])
    external_lists = {"same": same, "none": same.map(lambda block: block.truncate_rows(0))}
    evaluation = replace(evaluation, protocol=replace(evaluation.protocol, item_labels=labels))
    return evaluation.compare(MODELS, external_lists, create_progress())


def replace_settings(evaluation, **options):
    settings = EvaluationSettings(k=KS, **options)
    return replace(evaluation, protocol=replace(evaluation.protocol, settings=settings))


@pytest.fixture(scope="module")
def evaluation(spark):
    with prepare_fold(spark, SETTINGS, KS[0]) as evaluation:
        return evaluation


@pytest.fixture(scope="module")
def results(evaluation):
    return compare_models(evaluation)


def assert_metrics(results, name, k, segment, expected):
    actual = {metric: results.values[MetricKey(name, metric, k, segment)] for metric in expected}
    assert actual == approx(expected), (name, k, segment)


@pytest.mark.parametrize("segment", ["all", "warm", "cold"])
@pytest.mark.parametrize("name", MODELS)
def test_every_list_metric_equals_the_reference(results, name, segment):
    lists, truth = (
        compute_reference_lists(TRAIN, name),
        metrics.select_segment(TRUTH, TRAIN, segment),
    )
    for k in KS:
        expected = metrics.compute_accuracy(lists, truth, k=k) | {"users": len(truth)}
        expected |= metrics.compute_exposure(lists, truth, TRAIN, k=k)
        assert_metrics(results, name, k, segment, expected)


def test_rating_errors_count_every_held_out_rating_with_the_baseline_for_new_ids(results):
    entries = np.argwhere(HELD_OUT.seen)
    pairs = [(HELD_OUT.users[u], HELD_OUT.items[i]) for u, i in entries]
    predicted = np.array(models.predict(TRAIN, pairs=pairs, **MODEL_SETTINGS["ratings"]))
    warm = np.array([user in TRAIN.users for user, _ in pairs])
    for segment, mask in {"all": warm | ~warm, "warm": warm, "cold": ~warm}.items():
        expected = metrics.compute_rating_errors(
            predicted[mask], HELD_OUT.ratings[HELD_OUT.seen][mask]
        )
        assert_metrics(results, "ratings", None, segment, expected)
    assert MetricKey("items", "rmse", None, "all") not in results.values


def test_a_segment_is_evaluated_on_its_subset_of_the_ground_truth(results):
    activity = dict(zip(TRAIN.users, TRAIN.seen.sum(axis=1), strict=True))
    low, high = np.quantile(list(activity.values()), [1 / 3, 2 / 3])
    head = models.rank_popular(TRAIN, "nobody", k=len(TRAIN.items) // 5)
    times = {
        (user, item): HELD_OUT.times[HELD_OUT.users.index(user), HELD_OUT.items.index(item)]
        for user, items in TRUTH.items()
        for item in items
    }
    _, early, late, _ = np.linspace(min(times.values()), max(times.values()), 4)
    segments = {
        "activity=low": lambda user, _: 0 < activity.get(user, 0) <= low,
        "activity=medium": lambda user, _: low < activity.get(user, 0) <= high,
        "activity=high": lambda user, _: high < activity.get(user, 0),
        "items=head": lambda _, item: item in head,
        "items=tail": lambda _, item: item not in head,
        "shelf=a": lambda _, item: item % 3 == 1,
        "time=early": lambda *pair: times[pair] < early,
        "time=middle": lambda *pair: early <= times[pair] < late,
        "time=late": lambda *pair: late <= times[pair],
    }
    assert {key.segment for key in results.values} == {"all", "warm", "cold", *segments}
    lists = compute_reference_lists(TRAIN, "items")
    for segment, is_member in segments.items():
        truth = {user: {i for i in items if is_member(user, i)} for user, items in TRUTH.items()}
        assert_metrics(results, "items", 4, segment, metrics.compute_accuracy(lists, truth, k=4))


def test_a_difference_has_the_paired_interval_over_the_warm_users(results):
    warm = metrics.select_segment(TRUTH, TRAIN, "warm")
    a, b = (
        [metrics.compute_accuracy(lists, {user: warm[user]}, k=4)["ndcg"] for user in warm]
        for lists in (compute_reference_lists(TRAIN, name) for name in MODELS)
    )
    interval = stats.ttest_rel(a, b).confidence_interval()
    assert (results.metric, results.k, results.segment) == ("ndcg", 4, "warm")
    assert results.compute_difference("items", "ratings") == approx(
        (np.mean(a) - np.mean(b), *interval)
    )


def test_robustness_is_the_fraction_of_slots_that_fake_profiles_do_not_change(evaluation, results):
    events = add_fake_profiles(evaluation.fold.train, evaluation.evaluator.train, 0.2, 5)
    profiles = interleave_blocks([unpack_block(block) for block in events.rows.collect()])
    fakes = profiles[evaluation.fold.train.id_mapping.users.size :]
    assert len(fakes) == 0.2 * len(TRAIN.users)
    assert len(set.intersection(*map(set, fakes))) >= 3

    rows = [(100 + index, item, 5.0, 0) for index, fake in enumerate(fakes) for item, _ in fake]
    attacked = merge_rows(TRAIN_ROWS + rows, liked_from=3)
    for k in KS:
        before, after = (compute_reference_lists(data, "items", k) for data in (TRAIN, attacked))
        churn = metrics.compute_churn({user: after[user] for user in TRUTH}, before)
        assert 0 < churn < 1
        assert_metrics(results, "items", k, "all", {"robustness": 1 - churn})


def test_external_lists_are_evaluated_unchanged_even_if_empty_or_with_duplicates(results):
    expected = metrics.compute_accuracy(dict.fromkeys(TRUTH, (5, 5, 6)), TRUTH, k=4)
    assert_metrics(results, "same", 4, "all", expected | {"coverage": 2 / len(TRAIN.items)})
    assert_metrics(results, "none", 4, "all", {"ndcg": 0, "precision_pooled": 0, "coverage": 0})
    assert np.isfinite(list(results.values.values())).all()


def test_external_lists_are_evaluated_without_any_model(evaluation):
    external_lists = {"truth": evaluation.evaluator.ground_truth}
    results = replace_settings(evaluation).compare({}, external_lists, create_progress())
    assert results.get_primary_metric("truth") == approx(1)


@pytest.mark.parametrize("conf", FIVE_PARTITIONS)
def test_five_partitions_give_the_results_of_one(spark, results, conf):
    with prepare_fold(spark, SETTINGS, KS[0], conf) as evaluation:
        actual = compare_models(evaluation)
    assert evaluation.evaluator.held_out.partition_count == 5
    assert actual.values == approx(results.values, rel=1e-12)
    assert actual.margins == approx(results.margins)
    assert actual.lorenz == results.lorenz


@pytest.mark.parametrize(
    ("groups", "expected_steps"),
    [
        ([["items", "ratings"]], ["Validate items, ratings"]),
        ([["items"], ["ratings"]], ["Validate items", "Validate ratings", "Compute metrics"]),
    ],
)
def test_each_group_of_models_is_one_step(evaluation, results, monkeypatch, groups, expected_steps):
    monkeypatch.setattr(ModelSet, "group_by_job", lambda _self, _names: list(groups))
    progress = create_progress()
    actual = replace_settings(evaluation).compare(MODELS, {}, progress)
    assert list(progress.seconds) == expected_steps
    assert actual.values.items() <= results.values.items()


def test_sampled_diversity_is_near_the_reference_for_any_partitioning(spark, monkeypatch):
    monkeypatch.setattr(exposure_sums, "PAIR_BUDGET", 2000)
    estimates = []
    for count in (1, 3):
        with prepare_fold(spark, EvaluationSettings(k=[10]), 18, {ROW_BLOCKS: count}) as evaluation:
            values = evaluation.compare({"items": MODELS["items"]}, {}, create_progress()).values
        estimates.append({k: values[MetricKey("items", "diversity", k, "all")] for k in (10, 18)})
    expected = {
        k: metrics.compute_exposure(compute_reference_lists(TRAIN, "items", k), TRUTH, TRAIN, k=k)[
            "diversity"
        ]
        for k in (10, 18)
    }
    assert estimates[0] == approx(estimates[1], rel=1e-12)
    assert estimates[0][10] == approx(expected[10])
    assert 1e-9 < abs(estimates[0][18] - expected[18]) < 0.02


def test_an_error_metric_needs_a_model_that_predicts_ratings(evaluation):
    evaluation = replace_settings(evaluation, metric="rmse")
    with pytest.raises(InputError, match="a model that predicts them"):
        evaluation.compare({"items": MODELS["items"]}, {}, create_progress())
