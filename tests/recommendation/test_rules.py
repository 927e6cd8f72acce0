"""Rules apply during top-K selection: to scored rows, fallback rows and similar items."""

from collections import Counter

import numpy as np
import pytest

from cfspark.common.errors import InputError
from cfspark.recommendation.recommender import (
    Recommender,
    RecommendSettings,
    build_similarity_table,
)
from cfspark.recommendation.rules import Rules, RuleSettings
from tests.reference import models, similarity
from tests.support import DAY, approximate_lists, build_block, collect_values

K, ITEMS = 5, range(20)
SETTINGS = {
    "blocked_items": {"blocked_items": [3, "11", "absent"]},
    "available": {"available": "stock > 0"},
    "sold_within": {"sold_within": "9d"},
    "blocked_pairs": {"blocked_pairs": "pairs.csv"},
    "per_category": {"per_category": 1},
}
SETTINGS["all"] = {key: value for rule in SETTINGS.values() for key, value in rule.items()}
MODELS = {"item_knn": {"neighbours": 2}, "user_knn": {"neighbours": 2}, "popular": {}}
IN_STOCK = np.array([item % 4 > 0 for item in ITEMS])
CATEGORIES = np.array([-1 if item == 7 else item % 3 for item in ITEMS], np.int32)
BLOCKED_ITEMS_BY_USER = [[item for item in ITEMS if (user + item) % 5 == 0] for user in range(30)]


def create_rules(data, settings):
    stock, categories, pairs = IN_STOCK, CATEGORIES, build_block(BLOCKED_ITEMS_BY_USER)
    return Rules(
        RuleSettings(**settings),
        data.seen.map(lambda _: stock) if "available" in settings else None,
        data.seen.map(lambda _: pairs) if "blocked_pairs" in settings else None,
        data.popularity.map(lambda _: categories),
    )


def apply_rules(dense, settings, entries, user=None):
    """The first K of `entries` that the rules in `settings` allow."""
    is_recent = dense.liked & (dense.times >= np.nanmax(dense.times) - 9 * DAY)
    category_counts, allowed = Counter(), []
    for item, score in entries:
        violations = {
            "blocked_items": item in (3, 11),
            "available": not IN_STOCK[item],
            "sold_within": not is_recent[:, item].any(),
            "blocked_pairs": user is not None and item in BLOCKED_ITEMS_BY_USER[user],
            "per_category": CATEGORIES[item] >= 0 and category_counts[CATEGORIES[item]],
        }
        if not any(violations[key] for key in settings):
            category_counts[CATEGORIES[item]] += 1
            allowed.append((item, score))
    return allowed[:K]


@pytest.fixture(scope="module")
def recommendations(rated):
    data, values, options = rated.data, {}, RecommendSettings(k=K, fill_half_life=None)
    for kind, settings in MODELS.items():
        fit = rated.fit(kind, **settings)
        for rule, rule_settings in SETTINGS.items():
            for repeats in (False, True):
                spec = create_rules(data, rule_settings).build_top_k_spec(data, K, repeats)
                values[kind, rule, repeats] = Recommender(data, spec, options).recommend(fit)
    return collect_values(values)


@pytest.mark.parametrize("repeats", [False, True])
@pytest.mark.parametrize("rule", SETTINGS)
@pytest.mark.parametrize("kind", MODELS)
def test_recommendations_are_the_top_k_that_the_rules_allow(
    rated, recommendations, kind, rule, repeats
):
    dense = rated.dense
    scores = (
        models.score_popular(dense)
        if kind == "popular"
        else models.score_knn(dense, kind, **MODELS[kind])
    )
    unfiltered = models.select_top_k(dense, scores, k=100, repeats=repeats, fill="popular")
    expected = {
        user: apply_rules(dense, SETTINGS[rule], entries, user)
        for user, entries in unfiltered.items()
    }
    assert expected != {user: entries[:K] for user, entries in unfiltered.items()}
    assert rated.decode_lists(recommendations[kind, rule, repeats]) == approximate_lists(
        {user: entries for user, entries in expected.items() if entries}
    )


def test_rules_apply_to_similar_items(rated):
    settings, dense = SETTINGS["all"], rated.dense
    spec = create_rules(rated.data, settings).build_top_k_spec(rated.data, K, False)
    axis, table = build_similarity_table(rated.fit("item_knn"), spec)
    assert axis == "item"
    assert sorted(row[:3] for row in table.to_dataframe().collect()) == sorted(
        (item, neighbour, rank)
        for item, entries in similarity.build_neighbour_lists(dense, "item_knn").items()
        for rank, (neighbour, _) in enumerate(apply_rules(dense, settings, entries), 1)
    )


def test_sold_within_requires_timestamps(base):
    with pytest.raises(InputError, match="needs timestamps"):
        Rules(RuleSettings(sold_within="1d")).build_top_k_spec(base.data, K, False)
