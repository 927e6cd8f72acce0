"""Ranking accuracy metrics, without Spark."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx

from cfspark.evaluation import batching
from cfspark.evaluation.accuracy import compute_accuracy_metrics, sum_hits
from cfspark.kernels.csr import CsrBlock
from tests.reference import metrics
from tests.support import build_block

ITEM = st.integers(0, 9)
USER = st.tuples(st.lists(ITEM, max_size=7), st.sets(ITEM, max_size=5))


def compute_metrics(lists, truth, *ks):
    truth = build_block(truth)
    segments = np.zeros((1, len(truth.indices)), np.int32)
    sums, _ = sum_hits(
        build_block(lists), truth, CsrBlock.create_empty(len(truth)), segments, np.array(ks), 1
    )
    return [compute_accuracy_metrics(k_sums) for k_sums in sums[0]]


def assert_metrics(actual, **expected):
    assert {name: actual[name] for name in expected} == approx(expected, abs=1e-6)


@given(st.lists(USER).filter(lambda users: any(truth for _, truth in users)))
def test_every_metric_equals_the_reference_at_several_k(users):
    lists, truth = zip(*users, strict=True)
    for k, actual in zip((3, 1, 10), compute_metrics(lists, truth, 3, 1, 10), strict=True):
        assert_metrics(
            actual, **metrics.compute_accuracy(dict(enumerate(lists)), dict(enumerate(truth)), k=k)
        )


def test_metrics_in_small_batches_equal_the_reference(monkeypatch):
    monkeypatch.setattr(batching, "MAX_BATCH_ENTRIES", 2)
    lists, truth = [[1, 2, 3], [4], [], [5, 6, 7, 8, 9], [2]], [[1, 3, 8], [4], [5], [], [0, 2]]
    expected = metrics.compute_accuracy(dict(enumerate(lists)), dict(enumerate(truth)), k=3)
    assert_metrics(*compute_metrics(lists, truth, 3), **expected)


def test_metrics_equal_a_hand_calculation():
    (actual,) = compute_metrics([[1, 2, 3], [4], []], [[1, 3, 8, 9], [4], [5]], 3)
    assert_metrics(
        actual, precision=0.333333, recall=0.5, ndcg=0.567973, map=0.518519, mrr=0.666667
    )
    assert_metrics(actual, hit_rate=0.666667, precision_pooled=0.75, recall_pooled=0.5)


def test_the_ideal_list_comes_from_the_truth_and_not_from_the_hits():
    assert_metrics(*compute_metrics([[0, 8, 9]], [[0, 1]], 3), ndcg=0.613147)
    assert_metrics(*compute_metrics([[0, 8, 1]], [[0, 1]], 3), ndcg=0.919721)


def test_users_without_a_list_count_and_users_without_truth_do_not():
    (actual,) = compute_metrics([[0, 9], [], [], [0, 1]], [[0], [1], [2], []], 2)
    assert_metrics(
        actual, precision=0.166667, recall=0.333333, ndcg=0.333333, map=0.333333, users=3
    )


def test_a_duplicate_entry_hits_once():
    assert_metrics(*compute_metrics([[1, 1, 1]], [[0, 1]], 3), precision=0.333333, recall=0.5)
