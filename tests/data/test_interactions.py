"""Duplicate rows merge into one interaction, which is seen and may be positive."""

import numpy as np
import pytest
from pytest import approx

from cfspark.common.errors import InputError
from cfspark.data.events import merge_duplicates
from cfspark.data.feedback import FeedbackSettings
from cfspark.data.interactions import Interactions
from cfspark.kernels.csr import CsrBlock
from cfspark.models.baseline import compute_biases, compute_row_means
from tests.reference import interactions
from tests.reference.baselines import fit_baselines
from tests.reference.interactions import parse_rows
from tests.reference.metrics import drop_scores
from tests.support import (
    DAY,
    Dataset,
    collect_values,
    create_dataframe,
    create_event_tables,
    generate_rows,
    unpack_block,
)


@pytest.mark.parametrize("duplicates", ["auto", "last", "mean", "sum", "max"])
@pytest.mark.parametrize("fields", ["", "time", "rating", "rating time", "weight", "weight time"])
def test_duplicate_rows_merge_as_in_the_reference(fields, duplicates):
    options = {
        "rated": "rating" in fields,
        "timed": "time" in fields,
        "weighted": "weight" in fields,
    }
    # Times fall into four intervals, so that many are equal.
    rows = [
        row._replace(time=row.time and row.time // (25 * DAY))
        for row in generate_rows(1, **options)
    ]
    rows.sort(key=lambda row: row[:2])
    columns = {
        name: np.array([getattr(row, name) for row in rows]) for name in interactions.Row._fields
    }
    data = {name: columns[name] for name in fields.split()}
    actual = merge_duplicates(
        CsrBlock.from_entries(30, columns["user"], columns["item"], **data), duplicates, 3
    )

    dense = interactions.merge_rows(rows, liked_from=3, duplicates=duplicates.removeprefix("auto"))
    assert (
        np.column_stack([actual.row_indices, actual.indices]).tolist()
        == np.argwhere(dense.seen).tolist()
    )
    assert actual.data["liked"].tolist() == dense.liked[dense.seen].tolist()
    for name in {*fields.split(), "rating" if options["rated"] else "weight"}:
        assert actual.data[name] == approx(getattr(dense, f"{name}s")[dense.seen])


@pytest.mark.parametrize("weights", [[0.1, 0.2, -0.3], [-0.3, 0.2, 0.1], [2.0, -3.0]])
def test_an_interaction_whose_weights_cancel_is_not_positive(weights):
    zeros = np.zeros(len(weights), int)
    actual = merge_duplicates(
        CsrBlock.from_entries(1, zeros, zeros, weight=np.array(weights)), "auto", 0
    )
    assert actual.data["liked"].tolist() == [False]


def test_duplicate_rows_count_once_with_the_latest_rating(spark):
    dataset = Dataset.from_rows(
        spark, parse_rows("u1,A,1,10 u1,A,2,20 u1,A,5,30 u2,B,4,10 u3,B,4,10 u4,C,3,10")
    )
    assert dataset.decode_lists(dataset.data.ratings.rows.collect())["u1"] == [("A", 5)]
    assert drop_scores(dataset.collect_lists("popular"))["u4"] == ["B", "A"]


def test_a_rating_of_zero_or_less_is_a_rating(spark):
    dataset = Dataset.from_rows(spark, parse_rows("u1,A,0 u1,B,4 u2,A,4 u2,C,-2 u3,C,4"))
    assert (dataset.data.count_entries("seen"), dataset.data.count_entries("liked")) == (5, 4)
    assert compute_row_means(dataset.data.ratings.T).collect_value().tolist() == [2, 4, 1]
    assert drop_scores(dataset.collect_lists("popular")) == {
        "u1": ["C"],
        "u2": ["B"],
        "u3": ["A", "B"],
    }


def test_rows_below_the_degree_limits_are_seen_but_excluded_from_training(spark):
    rows = parse_rows("u1,A u1,B u1,C u2,A u2,B u3,A")
    data = Interactions.from_events(
        *create_event_tables(create_dataframe(spark, rows)),
        FeedbackSettings(min_user_items=2, min_item_users=2),
    )
    actual = collect_values({"seen": data.seen, "positive": data.get_positive_matrix().rows})
    assert actual["seen"][0].lengths.tolist() == [3, 2, 1]
    assert unpack_block(actual["positive"][0]) == [[(0, 1), (1, 1)], [(0, 1), (1, 1)], []]


def test_a_half_life_can_be_a_percentage_of_the_median_age(rated, base):
    times = np.sort(rated.dense.times[rated.dense.seen])
    median_age = times[-1] - times[round(len(times) / 2)]
    assert rated.data.resolve_half_life("20%") == approx(0.2 * median_age * 1e6)
    assert base.data.resolve_half_life("20%") is None


def test_the_baseline_equals_the_reference(rated):
    by_user, by_item = (vector.collect_value() for vector in compute_biases(rated.data))
    assert by_user[:, None] + by_item == approx(fit_baselines(rated.dense).table)


def test_a_rating_of_extreme_magnitude_is_rejected(spark):
    with pytest.raises(InputError, match=r"input\.rating"):
        Dataset.from_rows(spark, [("u", "A", 1e18), ("u", "B", 1.0)])


def test_equal_subsets_share_one_cached_value(base):
    assert base.data.get_positive_matrix().rows is base.data.seen
    assert base.data.counts["used"] is base.data.counts["seen"]
