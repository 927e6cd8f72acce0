"""Each model's recommendations and predictions, compared with the dense reference."""

from itertools import product

import numpy as np
import pytest
from pytest import approx

from cfspark.common.errors import InputError
from cfspark.models.fitting import ModelSet
from tests.reference import models
from tests.support import approximate_lists, collect_values, create_model, format_test_id

K = 6
SUM_SETTINGS = [
    {},
    {"neighbours": 3},
    {"neighbours": 5, "normalize": "max", "power": 2},
    {"neighbours": 5, "normalize": "sum", "power": 0.5},
    {"use_weights": True, "neighbours": 8},
    {"half_life": "15d", "neighbours": 8},
    {"similarity": "jaccard", "use_weights": True, "half_life": "15d"},
    {"similarity": "pearson", "min_similarity": -1.5},
]
RATING_SETTINGS = [
    {"scoring": scoring, **settings}
    for scoring in ("mean", "centred", "baseline")
    for settings in (
        {"similarity": "pearson", "min_similarity": -1.5},
        {"similarity": "pearson_baseline", "shrinkage": 10, "neighbours": 8, "voters": 2},
        {"voters": 1},
        {"neighbours": 4, "normalize": "sum", "power": 2},
    )
]
KNN_MODELS = [
    *product(("user_knn", "item_knn"), SUM_SETTINGS + RATING_SETTINGS),
    *(("item_knn", settings | {"direction": "candidate"}) for settings in SUM_SETTINGS),
]
OTHER_MODELS = [
    ("popular", {}),
    ("popular", {"half_life": "10d"}),
    ("history", {}),
    ("history", {"half_life": "10d"}),
    ("rp3beta", {"alpha": 1, "beta": 0}),
    ("rp3beta", {"alpha": 0.7, "beta": 0.4, "neighbours": 4, "normalize": "sum"}),
    ("ease", {"regularization": 3}),
]
CASES = {
    f"{kind}-{format_test_id(settings)}": (kind, settings)
    for kind, settings in KNN_MODELS + OTHER_MODELS
}
RECOMMEND_OPTIONS = {"default": {}, "fallback": {"fill": "popular"}, "repeats": {"repeats": True}}


def compute_expected_scores(dense, kind, settings):
    if kind.endswith("knn"):
        return models.score_knn(dense, kind, **settings)
    if kind == "ease":
        return np.where(dense.activity[:, None] > 0, models.score_ease(dense, **settings), np.nan)
    return getattr(models, f"score_{kind}")(dense, **settings)


def get_tolerance(kind):
    """EASE stores its weights in single precision."""
    return {"abs": 1e-6} if kind == "ease" else {"rel": 1e-9}


@pytest.fixture(scope="module")
def results(rated):
    values, pairs = {}, rated.build_all_pairs()
    for case, (kind, settings) in CASES.items():
        fit = rated.fit(kind, **settings)
        values[case, "predictions"] = fit.predict(pairs)
        values |= {
            (case, name): rated.recommend(fit, K, **options)
            for name, options in RECOMMEND_OPTIONS.items()
        }
    return collect_values(values)


@pytest.mark.parametrize("case", CASES)
def test_recommendations_equal_the_reference(rated, results, case):
    kind, settings = CASES[case]
    scores = compute_expected_scores(rated.dense, kind, settings)
    for name, options in RECOMMEND_OPTIONS.items():
        expected = models.select_top_k(rated.dense, scores, k=K, **options)
        assert rated.decode_lists(results[case, name]) == approximate_lists(
            expected, **get_tolerance(kind)
        ), name


@pytest.mark.parametrize("case", CASES)
def test_predictions_equal_the_reference(rated, results, case):
    (kind, settings), dense = CASES[case], rated.dense
    if kind.endswith("knn"):
        expected = models.predict(dense, kind, product(dense.users, dense.items), **settings)
    else:
        expected = np.nan_to_num(compute_expected_scores(dense, kind, settings)).ravel()
    assert results[case, "predictions"][0] == approx(expected, **get_tolerance(kind))


@pytest.mark.parametrize("kind", ["user_knn", "item_knn"])
def test_quantities_are_weighted_by_their_logarithm(bought, kind):
    expected = models.select_top_k(
        bought.dense, models.score_knn(bought.dense, kind, use_weights=True)
    )
    assert bought.collect_lists(kind, use_weights=True) == approximate_lists(expected)


@pytest.mark.parametrize("k", [1, 5])
def test_a_blend_equals_the_reference(rated, k):
    parts = {"item_cf": ("item_knn", {"neighbours": 9}), "popular": ("popular", {})}
    weights = {"item_cf": 0.7, "popular": 0.4}
    part_models = {name: create_model(kind, **settings) for name, (kind, settings) in parts.items()}
    model_set = ModelSet(
        part_models | {"blend": create_model("blend", weights=weights)}, rated.data
    )
    blocks = rated.recommend(model_set.fit_model("blend"), k).collect()
    scores = {name: compute_expected_scores(rated.dense, *part) for name, part in parts.items()}
    blended = models.score_blend(rated.dense, scores, weights=weights, k=k)
    assert rated.decode_lists(blocks) == approximate_lists(
        models.select_top_k(rated.dense, blended, k=k)
    )


def test_trend_and_discount_scale_each_items_scores(rated):
    dense = rated.dense
    trend = dense.compute_values(half_life="10d").sum(axis=0) / dense.popularity
    scores = models.score_knn(dense, "item_knn") * trend**0.5 / dense.popularity**0.3
    actual = rated.collect_lists("item_knn", trend="10d", trend_power=0.5, discount=0.3)
    assert actual == approximate_lists(models.select_top_k(dense, scores))


def test_random_recommendations_are_determined_by_the_seed(rated):
    first, repeated, reseeded = (
        rated.collect_lists("random", k=3, seed=seed) for seed in (1, 1, 2)
    )
    assert first == repeated != reseeded
    assert len({item for entries in first.values() for item, _ in entries}) >= 15


@pytest.mark.parametrize(
    ("settings", "column_key"),
    [({"similarity": "pearson"}, "input.rating"), ({"half_life": "3d"}, "input.time")],
)
def test_a_missing_column_is_reported_with_its_setting(base, settings, column_key):
    with pytest.raises(InputError, match=column_key):
        base.fit("item_knn", **settings)
