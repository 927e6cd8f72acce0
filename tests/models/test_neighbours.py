import pytest
from pytest import approx

from cfspark.data.feedback import FeedbackSettings
from cfspark.data.interactions import Interactions
from cfspark.models.base import FittedModel
from cfspark.recommendation.recommender import build_recommendation_table
from cfspark.recommendation.rules import Rules
from tests.reference import models
from tests.support import approximate_lists, create_event_tables, create_model


def test_a_model_reuses_a_state_with_more_neighbours(rated):
    model = create_model("item_knn", neighbours=3, normalize="sum")
    larger_fit = rated.fit("item_knn", neighbours=12)
    blocks = rated.recommend(FittedModel(model, rated.data, larger_fit.state)).collect()
    scores = models.score_knn(rated.dense, "item_knn", neighbours=3, normalize="sum")
    assert rated.decode_lists(blocks) == approximate_lists(models.select_top_k(rated.dense, scores))
    assert model.shares_state_with(larger_fit.model)
    assert not larger_fit.model.shares_state_with(model)
    assert not create_model("item_knn", neighbours=3, alpha=0.6).shares_state_with(larger_fit.model)


@pytest.mark.parametrize(
    ("kind", "inner_axis", "outer_axis"),
    [("item_knn", "user", "item"), ("user_knn", "item", "user")],
)
def test_an_outlier_is_excluded_from_similarities_and_reported_but_still_seen(
    spark, kind, inner_axis, outer_axis
):
    # Id 0 has 100,000 rows, which alone would give 10¹⁰ pairs.
    outlier_rows = spark.range(100_000).selectExpr(f"0L {inner_axis}", f"id {outer_axis}")
    ordinary_rows = spark.sql("VALUES (1, 100000), (1, 100001), (2, 100000), (2, 0)")
    (events,) = create_event_tables(outlier_rows.union(ordinary_rows))
    data = Interactions.from_events(events, FeedbackSettings(max_user_items=100_000))
    model = create_model(kind)
    (note,) = model.get_notes(data)
    assert note.startswith(f"1 {inner_axis}(s) with over 4 times the 2 {outer_axis}s")
    # Fitting takes 2² + 2² multiplications, and scoring about 100 for each row.
    assert model.estimate_flops(data) == approx(100 * 100_000, rel=1e-3)

    fit = FittedModel(model, data, model.fit_state(data))
    blocks = fit.build_scores().select_top_k(Rules().build_top_k_spec(data, 3, repeats=False))
    rows = build_recommendation_table(fit, blocks, data.id_mapping).to_dataframe().collect()
    pairs = {(row[f"{inner_axis}_id"], row[f"{outer_axis}_id"]) for row in rows}
    assert pairs == {(0, 100_000), (1, 0), (2, 100_001)}
