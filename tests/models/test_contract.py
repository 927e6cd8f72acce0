"""The properties that every model must have. To cover a new model, add it to `MODELS`."""

from collections import defaultdict
from functools import reduce
from math import isfinite

import pytest

from cfspark.data.feedback import FeedbackSettings
from cfspark.data.interactions import Interactions
from cfspark.distributed.sizing import MAX_REPLICATED_ENTRIES, should_replicate
from cfspark.distributed.values import persist_values
from cfspark.models.fitting import ModelSet
from cfspark.models.registry import MODEL_REGISTRY
from cfspark.recommendation.recommender import (
    Recommender,
    RecommendSettings,
    build_prediction_table,
    build_recommendation_table,
)
from cfspark.recommendation.rules import Rules
from cfspark.storage.directory import resolve_directory
from cfspark.storage.model_store import StoredModels
from cfspark.storage.model_writer import build_model_output
from cfspark.storage.table_writer import write_tables
from tests.reference import models
from tests.reference.baselines import fit_baselines
from tests.reference.interactions import Row, merge_rows
from tests.support import (
    Dataset,
    approximate_lists,
    collect_ids,
    collect_values,
    create_dataframe,
    create_event_tables,
    create_model,
    force_partition_counts,
    generate_rows,
    override_conf,
)

MODELS = {
    "item_cf": create_model("item_knn", neighbours=3, half_life="20%"),
    "user_cf": create_model("user_knn", neighbours=3),
    "item_ratings": create_model(
        "item_knn", similarity="pearson_baseline", scoring="baseline", voters=3
    ),
    "als": create_model("als", factors=4, iterations=2),
    "als_ratings": create_model("als", factors=4, iterations=2, feedback="explicit"),
    "rp3beta": create_model("rp3beta", neighbours=3),
    "ease": create_model("ease", regularization=2),
    "covisitation": create_model("covisitation", window=2, neighbours=5),
    "repurchase": create_model("repurchase"),
    "popular": create_model("popular"),
    "history": create_model("history"),
    "random": create_model("random"),
    "blend": create_model("blend", weights={"item_cf": 1, "als": 0.5}),
}
# ALS sums its Gram matrix over the partitions, so its rounding depends on their number.
INEXACT_MODELS = {"als", "als_ratings", "blend"}
# Operands are always replicated to four partitions or fewer.
PARTITION_COUNT = 5
# Users 1 and 2³² + 1 would collide as int32, and items 7 and 07 would collide as numbers.
ROWS = [
    row._replace(
        user=row.user // 2 + row.user % 2 * 2**32, item="0" * (row.item % 3) + str(row.item // 3)
    )
    for row in generate_rows(3, users=16, items=12, size=90)
]
USER_WITHOUT_POSITIVES, COLD_USER, COLD_ITEM = 99, -(2**40), "new"
ROWS.append(ROWS[0]._replace(user=USER_WITHOUT_POSITIVES, rating=1.0))
DENSE = merge_rows(ROWS, liked_from=3)
PAIRS = [(u, i) for u in (*DENSE.users[:3], COLD_USER) for i in (*DENSE.items[:4], COLD_ITEM)]
K = 100

pytestmark = pytest.mark.parametrize("name", MODELS)


def create_sources(spark):
    """The event tables of `ROWS` and of `PAIRS`."""
    pairs = create_dataframe(spark, [Row(*pair) for pair in PAIRS])
    return create_event_tables(create_dataframe(spark, ROWS), pairs)


def create_model_set(events):
    return ModelSet(MODELS, Interactions.from_events(events, FeedbackSettings(liked_from=3)))


def fit_models(model_set):
    return {name: model_set.fit_model(name) for name in model_set}


def build_recommendations(model_set):
    """{name: blocks}, persisted so that one job computes all of them."""
    data, fits = model_set.data, fit_models(model_set)
    spec = Rules().build_top_k_spec(data, K, repeats=False)
    recommender = Recommender(data, spec, RecommendSettings(k=K))
    return dict(zip(fits, persist_values(*map(recommender.recommend, fits.values())), strict=True))


def collect_tables(tables):
    """Collect {name: OutputTable} as {name: rows}, in one Spark job."""
    labelled = [
        table.to_dataframe().selectExpr("*", f"'{name}' model") for name, table in tables.items()
    ]
    rows_by_model = defaultdict(list)
    for row in reduce(lambda left, right: left.union(right), labelled).collect():
        rows_by_model[row.model].append(row)
    return rows_by_model


def collect_recommendation_rows(model_set):
    id_mapping = model_set.data.id_mapping
    return collect_tables(
        {
            name: build_recommendation_table(model_set.fit_model(name), blocks, id_mapping)
            for name, blocks in build_recommendations(model_set).items()
        }
    )


def collect_results(model_set):
    """{(name, output): {user: [(item, score), ...]}} for all models, from one Spark job."""
    dataset = Dataset(model_set.data, DENSE, collect_ids(model_set.data.id_mapping))
    pairs, values = dataset.build_all_pairs(), {}
    for name, recommendations in build_recommendations(model_set).items():
        values[name, "recommendations"] = recommendations
        values[name, "predictions"] = pairs.map(
            lambda block, predicted: block.with_data(value=predicted),
            model_set.fit_model(name).predict(pairs),
        )
    return {key: dataset.decode_lists(blocks) for key, blocks in collect_values(values).items()}


@pytest.fixture(scope="module")
def sources(spark):
    return create_sources(spark)


@pytest.fixture(scope="module")
def model_set(sources):
    events, _ = sources
    return create_model_set(events)


@pytest.fixture(scope="module")
def recommendations(model_set):
    return collect_recommendation_rows(model_set)


@pytest.fixture
def rows_by_user(recommendations, name):
    grouped = defaultdict(list)
    for row in sorted(recommendations[name], key=lambda row: row.rank):
        grouped[row.user_id].append(row)
    return grouped


@pytest.fixture(scope="module")
def predictions(model_set, sources):
    _, pair_events = sources
    pairs, id_mapping = pair_events.rows.persist(), model_set.data.id_mapping
    return collect_tables(
        {
            name: build_prediction_table(fit, pairs, id_mapping)
            for name, fit in fit_models(model_set).items()
        }
    )


@pytest.fixture(scope="module")
def reloaded_recommendations(spark, model_set, tmp_path_factory):
    directory = resolve_directory(str(tmp_path_factory.mktemp("models")))
    output = build_model_output(directory, fit_models(model_set))
    write_tables(output.tables)
    output.write_metadata()
    loaded_set, _ = StoredModels.from_directory(spark, directory).load_fitted()
    return collect_recommendation_rows(loaded_set)


@pytest.fixture(scope="module")
def single_partition_results(model_set):
    assert model_set.data.seen.partition_count == 1
    return collect_results(model_set)


@pytest.fixture(scope="module", params=["replicated", "routed"])
def partitioned_results(spark, request):
    is_routed = request.param == "routed"
    conf = {MAX_REPLICATED_ENTRIES: 0} if is_routed else {}
    with force_partition_counts(spark, PARTITION_COUNT), override_conf(spark, conf):
        events, _ = create_sources(spark)
        partitioned_set = create_model_set(events)
        assert partitioned_set.data.seen.partition_count == PARTITION_COUNT
        assert should_replicate(spark, len(ROWS), PARTITION_COUNT) != is_routed
        return collect_results(partitioned_set)


def test_every_kind_is_covered_and_its_settings_round_trip(name):
    assert {model.kind for model in MODELS.values()} == set(MODEL_REGISTRY)
    assert create_model(**MODELS[name].to_dict()) == MODELS[name]


def test_seen_items_are_not_recommended(recommendations, name):
    assert recommendations[name]
    recommended = {(row.user_id, row.item_id) for row in recommendations[name]}
    assert not recommended & {(row.user, row.item) for row in ROWS}


def test_output_ids_equal_input_ids(rows_by_user):
    assert set(rows_by_user) == {*DENSE.users, COLD_USER}
    assert {row.item_id for rows in rows_by_user.values() for row in rows} == set(DENSE.items)


def test_k_above_item_count_gives_each_unseen_item_once_with_consecutive_ranks(rows_by_user):
    for user, rows in rows_by_user.items():
        assert [row.rank for row in rows] == list(range(1, len(rows) + 1))
        assert sorted(row.item_id for row in rows) == sorted(models.rank_popular(DENSE, user, k=K))


def test_scores_are_finite_and_descending_and_fallback_rows_come_last(rows_by_user):
    for rows in rows_by_user.values():
        scores = [row.score for row in rows if row.score is not None]
        assert all(map(isfinite, scores))
        assert scores == sorted(scores, reverse=True)
        expected_sources = ["model"] * len(scores) + ["fill"] * (len(rows) - len(scores))
        assert [row.source for row in rows] == expected_sources


def test_known_users_get_scores_and_a_cold_user_gets_the_fallback(rows_by_user, name):
    scored_users = {user for user, rows in rows_by_user.items() if rows[0].source == "model"}
    assert (COLD_USER in scored_users) == (name in ("popular", "random"))
    assert len(scored_users) > len(rows_by_user) / 2 or name in ("history", "repurchase")


def test_every_pair_gets_a_prediction_even_with_unknown_ids(predictions, name):
    actual = {(row.user_id, row.item_id): row.prediction for row in predictions[name]}
    assert sorted(actual) == sorted(PAIRS)
    assert all(map(isfinite, actual.values()))
    for pair, prediction in actual.items():
        is_cold = COLD_USER in pair or COLD_ITEM in pair
        if MODELS[name].predicts_ratings:
            assert 1 <= prediction <= 5
            assert not is_cold or prediction == pytest.approx(
                fit_baselines(DENSE).estimate_rating(*pair)
            )
        elif is_cold and name not in ("popular", "random"):
            assert prediction == 0


def test_a_reloaded_model_gives_the_same_recommendations(
    recommendations, reloaded_recommendations, name
):
    assert set(reloaded_recommendations[name]) == set(recommendations[name])


def test_results_do_not_depend_on_partitioning(single_partition_results, partitioned_results, name):
    for output in ("recommendations", "predictions"):
        expected = single_partition_results[name, output]
        assert set(expected) == {*DENSE.users, COLD_USER}
        if name in INEXACT_MODELS:
            expected = approximate_lists(expected, abs=1e-3)
        assert partitioned_results[name, output] == expected, output
