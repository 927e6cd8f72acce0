"""The hyperparameter search, on one partition and on several."""

import time

import pytest
from pytest import approx

from cfspark.evaluation.comparison import EvaluationSettings
from cfspark.evaluation.tuning import HyperparameterSearch, TuningSettings
from tests.evaluation.folds import FIVE_PARTITIONS, create_progress, prepare_fold
from tests.support import create_model

MODELS = {"knn": create_model("item_knn", neighbours=3), "random": create_model("random")}


def run_search(spark, models, trial_count, conf=None):
    with prepare_fold(spark, EvaluationSettings(), 4, conf) as fold:
        search = HyperparameterSearch(fold, TuningSettings(trials=trial_count), create_progress())
        return search, search.run(models)


@pytest.fixture(scope="module")
def single_partition_search(spark):
    return run_search(spark, MODELS, 7)


@pytest.mark.parametrize("conf", FIVE_PARTITIONS)
@pytest.mark.integration
def test_five_partitions_give_the_trials_of_one(spark, single_partition_search, conf):
    expected, expected_models = single_partition_search
    search, best_models = run_search(spark, MODELS, 7, conf)
    assert search.fold.evaluator.held_out.partition_count == 5
    assert {trial.name for trial in search.trials} >= set(MODELS)
    assert [(trial.model, trial.score) for trial in search.trials] == [
        (trial.model, approx(trial.score, rel=1e-12)) for trial in expected.trials
    ]
    assert best_models == expected_models


def test_trials_share_a_cached_state_and_the_first_includes_its_fit_time(spark, monkeypatch):
    model_type, states, delay = type(MODELS["knn"]), [], 1.0
    fit_state = model_type.fit_state

    def fit_slowly(*arguments):
        time.sleep(delay)
        states.append(fit_state(*arguments))
        return states[-1]

    monkeypatch.setattr(model_type, "fit_state", fit_slowly)
    search, _ = run_search(spark, {"knn": MODELS["knn"]}, 4)
    # One fit for the configured settings, and one for the three sampled trials.
    assert (len(search.trials), len(states)) == (4, 2)
    assert all(table.node.stored for state in states for table in state.values())
    assert min(trial.seconds for trial in search.trials[:2]) > delay
