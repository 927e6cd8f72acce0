"""The models on DataFrames, with the caller's column names and types."""

import json
import subprocess
import sys
from math import log1p

import pytest
from pydantic import ValidationError
from pytest import approx

import cfspark
from cfspark import Blend, History, InputError, ItemKNN, Popular, UserKNN
from tests.reference import metrics, models
from tests.reference.interactions import merge_rows
from tests.support import BASE, create_dataframe, force_partition_counts, generate_rows

RELOAD_SCRIPT = """
import json, sys
import cfspark
from cfspark.distributed.session import start_session

spark = start_session({"spark.master": "local[1]"})
print(json.dumps(cfspark.load(spark, sys.argv[1]).recommend(fill="none").collect()))
"""


def collect_rows(dataframe):
    return sorted(map(tuple, dataframe.collect()))


@pytest.fixture(scope="module")
def orders(spark):
    return create_dataframe(spark, BASE).toDF("customer", "sku.code")


@pytest.fixture(scope="module")
def fitted(orders):
    return ItemKNN().fit(orders, user="customer", item="sku.code")


def test_recommendations_use_the_input_column_names(fitted):
    actual = fitted.recommend(k=2, blocked_items=["D"])
    assert actual.columns == ["customer", "sku.code", "rank", "score", "source"]
    assert collect_rows(actual)[0] == ("u1", "C", 1, approx(1.115355), "model")
    assert {row[1] for row in collect_rows(actual)} == set("ABC")


def test_fit_leaves_no_work_pending_and_every_call_labels_its_jobs(spark, tmp_path):
    store = spark.sparkContext._jsc.sc().statusStore()

    def list_job_descriptions():
        spark.sparkContext._jsc.sc().listenerBus().waitUntilEmpty()
        jobs = store.jobsList(None)
        return {
            job.jobId(): str(job.description())
            for job in map(jobs.apply, range(min(jobs.size(), 60)))
        }

    ratings = create_dataframe(spark, BASE)
    last_job_id = max(list_job_descriptions(), default=-1)
    fitted = ItemKNN().fit(ratings)
    assert fitted._model_set.fit_model("model").state["neighbours"].node.stored is not None
    fitted.recommend()
    fitted.save(str(tmp_path))
    descriptions = {
        text for job_id, text in list_job_descriptions().items() if job_id > last_job_id
    }
    assert all(text.startswith("Some(cfspark: ") for text in descriptions)
    for label in ("Fit item_knn", "Recommend with item_knn", "Save item_knn"):
        assert f"Some(cfspark: {label})" in descriptions


def test_known_and_unknown_users_get_recommendations(spark, fitted):
    users = spark.sql("VALUES ('u5'), ('new'), ('u5'), (null)")
    assert collect_rows(fitted.recommend(k=1, users=users)) == [
        ("new", "A", 1, None, "fill"),
        ("u5", "A", 1, approx(0.577350), "model"),
    ]


def test_an_empty_user_dataframe_gives_no_recommendations(orders, fitted):
    actual = fitted.recommend(users=orders.where("false"))
    assert (actual.columns[:2], collect_rows(actual)) == (orders.columns, [])


def test_similar_items_include_their_overlap(fitted):
    actual = fitted.similar(k=1)
    assert actual.columns == ["sku.code", "similar_sku.code", "rank", "score", "overlap"]
    assert collect_rows(actual)[0] == ("A", "C", 1, approx(0.707107), 2)


def test_predictions_use_the_id_types_of_the_pairs(spark):
    ratings = create_dataframe(spark, [(2**32 + 1, 1, 4.0), (2**32 + 1, 2, 2.0), (1, 1, 5.0)])
    fitted = UserKNN(scoring="mean").fit(ratings)
    pairs = spark.sql("VALUES ('1', 2), ('1', 2), ('new', 3)").toDF("user", "item")
    actual = fitted.predict(pairs)
    assert actual.dtypes[:2] == pairs.dtypes
    assert collect_rows(actual) == [("1", 2, 2), ("1", 2, 2), ("new", 3, approx(11 / 3))]


@pytest.mark.parametrize("duplicate_user", ["a", "b"])
def test_duplicate_weights_in_one_partition_survive_reindexing(spark, duplicate_user):
    events = create_dataframe(
        spark, [("a", "X"), ("b", "X"), (duplicate_user, "X"), (duplicate_user, "X")]
    )
    with force_partition_counts(spark, 2):
        actual = (
            History()
            .fit(events)
            .predict(create_dataframe(spark, [(duplicate_user, "X"), ("A", "X"), ("aa", "X")]))
        )
        assert {row.user: row.prediction for row in actual.collect()}[duplicate_user] == approx(
            log1p(3)
        )


@pytest.mark.integration
def test_a_saved_blend_gives_the_same_recommendations_in_a_new_process(orders, tmp_path):
    parts = {"knn": ItemKNN(), "popular": Popular()}
    blend = Blend(weights={"knn": 1, "popular": 0.5}, models=parts)
    fitted = blend.fit(orders, user="customer", item="sku.code")
    fitted.save(str(tmp_path))
    printed = subprocess.check_output([sys.executable, "-c", RELOAD_SCRIPT, tmp_path], text=True)
    assert sorted(map(tuple, json.loads(printed))) == collect_rows(fitted.recommend(fill="none"))
    with pytest.raises(InputError, match="not empty"):
        fitted.save(str(tmp_path))
    with pytest.raises(InputError, match="no neighbour lists"):
        fitted.similar()


def test_compare_returns_the_reference_metrics(spark):
    train, test = generate_rows(8), generate_rows(9, size=80)
    candidates = {"knn": ItemKNN(), "popular": Popular()}
    actual = cfspark.compare(
        candidates, create_dataframe(spark, train), create_dataframe(spark, test), k=3, liked_from=4
    )
    values = {row[:4]: row.value for row in actual.collect()}
    dense = merge_rows(train, liked_from=4)
    lists = metrics.drop_scores(models.select_top_k(dense, models.score_popular(dense), k=3))
    ground_truth = metrics.select_ground_truth(dense, merge_rows(test, liked_from=4))
    assert values["popular", "ndcg", 3, "all"] == approx(
        metrics.compute_accuracy(lists, ground_truth, k=3)["ndcg"]
    )
    difference = values["knn", "ndcg", 3, "warm"] - values["popular", "ndcg", 3, "warm"]
    assert values["knn", "ndcg_gap_to_popular", 3, "warm"] == approx(difference)


def test_compare_averages_rmse_over_folds(spark):
    candidates = {"mean": UserKNN(scoring="mean"), "popular": Popular()}
    ratings = create_dataframe(spark, generate_rows(8, timed=False))
    actual = cfspark.compare(candidates, ratings, k=[3, 5], metric="rmse", folds=2).collect()
    rmse = {row.segment: row.value for row in actual if row.metric == "rmse"}
    assert rmse["warm"] == approx((rmse["fold=1"] + rmse["fold=2"]) / 2)
    assert {row.k for row in actual} == {None, 3, 5}


def test_compare_rejects_a_test_set_with_no_new_interactions(spark):
    with pytest.raises(InputError, match="no held-out positive interactions"):
        cfspark.compare(
            {"popular": Popular()}, create_dataframe(spark, BASE), create_dataframe(spark, BASE)
        )


def test_an_unknown_keyword_is_rejected(orders, fitted):
    with pytest.raises(ValidationError, match="neighbors"):
        ItemKNN(neighbors=5)
    with pytest.raises(ValidationError, match="liked_form"):
        ItemKNN().fit(orders, liked_form=3)
    with pytest.raises(ValidationError, match="repeat"):
        fitted.recommend(repeat=True)


def test_a_missing_blend_part_is_named_in_the_error(orders):
    with pytest.raises(InputError, match='named "knn"'):
        Blend(weights={"knn": 1}).fit(orders, user="customer", item="sku.code")
