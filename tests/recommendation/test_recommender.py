"""Tie-breaking and the fallback."""

import numpy as np
import pytest

from cfspark.data.entity_table import CategoricalColumn
from cfspark.data.feedback import FeedbackSettings
from cfspark.data.interactions import Interactions
from cfspark.recommendation.recommender import Recommender, RecommendSettings
from cfspark.recommendation.rules import Rules
from tests.reference import models
from tests.reference.interactions import merge_rows, parse_rows
from tests.reference.metrics import drop_scores
from tests.support import BASE, Dataset, collect_ids, create_dataframe, create_event_tables


def create_dataset(events, rows):
    data = Interactions.from_events(events, FeedbackSettings())
    return Dataset(data, merge_rows(rows), collect_ids(events.id_mapping))


def collect_fallback_items(dataset, settings, user_groups=None):
    """`history` scores only seen items, so every recommendation comes from the fallback."""
    spec = Rules().build_top_k_spec(dataset.data, settings.k, repeats=False)
    recommender = Recommender(dataset.data, spec, settings, user_groups)
    blocks = recommender.recommend(dataset.fit("history")).collect()
    return drop_scores(dataset.decode_lists(blocks))


@pytest.mark.parametrize(("step", "partition_count"), [(1, 1), (-1, 7)])
def test_tie_breaking_does_not_depend_on_row_order(spark, step, partition_count):
    rows = parse_rows("u1,D u2,C u3,B u4,A u5,E")[::step]
    (events,) = create_event_tables(create_dataframe(spark, rows).repartition(partition_count))
    items_by_user = drop_scores(create_dataset(events, rows).collect_lists("popular", k=2))
    actual = {user: "".join(items) for user, items in items_by_user.items()}
    assert actual == {"u1": "AB", "u2": "AB", "u3": "AC", "u4": "BC", "u5": "AB"}


def test_the_fallback_ranks_by_time_decayed_popularity(rated):
    actual = collect_fallback_items(rated, RecommendSettings(k=4, fill_half_life="3d"))
    scores = models.score_popular(rated.dense, half_life="3d")
    assert actual == drop_scores(models.select_top_k(rated.dense, scores, k=4))


def test_a_cold_user_first_gets_the_popular_items_of_their_group(spark):
    events, _ = create_event_tables(
        create_dataframe(spark, BASE), create_dataframe(spark, parse_rows("v1,A v2,A"))
    )
    dataset = create_dataset(events, BASE)
    # u3, whose items are A, C and D, is in a group with only v1. v2 is in no group.
    codes = dataset.data.popularity.map(lambda _: np.array([0, 0, 1, 0, 0, 1, -1], np.int32))
    user_groups = CategoricalColumn(codes, ["x", "y"], 2)
    actual = collect_fallback_items(dataset, RecommendSettings(k=4), user_groups)
    assert (actual["v1"], actual["v2"], actual["u4"]) == (list("ACDB"), list("ABCD"), list("BCD"))
