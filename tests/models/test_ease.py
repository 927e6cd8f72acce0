import numpy as np
from pyspark import TaskContext

from cfspark.distributed import product
from cfspark.models import ease
from tests.reference import models
from tests.support import (
    Dataset,
    approximate_lists,
    create_model,
    force_partition_counts,
    generate_rows,
)


def record_tasks(monkeypatch, module, function_name, directory):
    """Make each Spark task that calls the function create a file in `directory`."""
    function = getattr(module, function_name)

    def record_and_call(*arguments):
        (directory / str(TaskContext.get().taskAttemptId())).touch()
        return function(*arguments)

    directory.mkdir()
    monkeypatch.setattr(module, function_name, record_and_call)


def test_the_gram_product_runs_in_all_partitions_and_the_inversion_in_one(
    spark, monkeypatch, tmp_path
):
    with force_partition_counts(spark, 3):
        dataset = Dataset.from_rows(spark, generate_rows(1), liked_from=3)
        record_tasks(monkeypatch, product, "multiply_blocks", tmp_path / "gram")
        record_tasks(monkeypatch, ease, "_solve_weights", tmp_path / "inversion")
        blocks = dataset.fit("ease", regularization=3).state["weights"].collect()
    assert len(list((tmp_path / "gram").iterdir())) == 3
    assert len(list((tmp_path / "inversion").iterdir())) == 1
    weights = dataset.decode_lists(blocks, "item", "item")
    actual = [[score for _, score in sorted(weights[item])] for item in dataset.dense.items]
    expected = models.compute_ease_weights(dataset.dense, regularization=3)
    np.testing.assert_allclose(actual, expected, atol=1e-6)


def test_user_and_item_scaling_follow_the_degrees(rated):
    dense = rated.dense
    x, user_degrees, item_degrees = dense.compute_values(), dense.activity, dense.popularity
    weights = np.maximum(user_degrees, 1) ** -0.5
    weights *= user_degrees.sum() / (weights @ user_degrees)
    penalties = 4 * (item_degrees / item_degrees.mean()) ** 0.3
    p = np.linalg.inv(x.T @ (x * weights[:, None]) + np.diag(penalties))
    scores = np.where(user_degrees[:, None] > 0, x @ (np.eye(len(p)) - p / np.diag(p)), np.nan)
    actual = rated.collect_lists("ease", regularization=4, user_scaling=0.5, item_scaling=0.3)
    assert actual == approximate_lists(models.select_top_k(dense, scores), abs=1e-6)


def test_max_items_selects_the_most_popular_items_and_reports_the_rest(base):
    # For A and B only, XᵀX + I = [[5, 2], [2, 4]]. The weight of A for B is 2/5; of B for A, 2/4.
    expected = {"u3": [("B", 0.4)], "u4": [("B", 0.4)], "u5": [("A", 0.5)]}
    actual = base.collect_lists("ease", regularization=1, max_items=2)
    assert actual == approximate_lists(expected, abs=1e-6)
    (note,) = create_model("ease", max_items=2).get_notes(base.data)
    assert note.endswith("Only the fallback can recommend the other 2.")
