import pandas as pd
import pytest

from cfspark.data.sample import write_sample
from tests.reference import metrics, models
from tests.reference.interactions import merge_rows


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    return write_sample(tmp_path_factory.mktemp("sample") / "new")


def test_the_sample_is_deterministic(paths, tmp_path):
    second_paths = write_sample(tmp_path)
    assert [path.read_bytes() for path in second_paths] == [path.read_bytes() for path in paths]


def test_every_rated_film_has_a_unique_title(paths):
    ratings, items = map(pd.read_csv, paths)
    assert list(ratings) == ["user", "item", "rating", "time"]
    assert list(items) == ["item", "title", "genres"]
    assert not ratings.duplicated(["user", "item"]).any()
    assert set(ratings["item"]) <= set(items["item"])
    assert items["title"].nunique() == len(items) == 400


def test_a_personalized_model_outperforms_popular_on_a_time_split(paths):
    rows = pd.read_csv(paths[0]).sort_values("time").to_numpy().tolist()
    train_size = len(rows) * 9 // 10
    train = merge_rows(rows[:train_size])
    truth = metrics.select_segment(
        metrics.select_ground_truth(train, merge_rows(rows[train_size:])), train, "warm"
    )

    def compute_ndcg(scores):
        lists = metrics.drop_scores(models.select_top_k(train, scores))
        return metrics.compute_accuracy(lists, truth, k=10)["ndcg"]

    assert len(truth) > 200
    assert compute_ndcg(models.score_ease(train, regularization=100)) > 1.5 * compute_ndcg(
        models.score_popular(train)
    )
