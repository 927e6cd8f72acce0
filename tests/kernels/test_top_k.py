"""Top-K selection from stored scores and from sparse and dense products equals a full sort."""

import tracemalloc
from collections import defaultdict
from math import sqrt

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from cfspark.kernels.accumulate import ScoreThresholds
from cfspark.kernels.dense import select_dense_top_k
from cfspark.kernels.multiply import multiply_blocks
from cfspark.kernels.tables import IndexedRows
from cfspark.kernels.top_k import CandidateIndex, RowConstraints, select_stored_top_k
from cfspark.models.neighbours import SIGNED_SUM
from tests.kernels.reference_top_k import (
    COLUMN,
    COLUMN_COUNT,
    ROW_COUNT,
    TOP_K_SPECS,
    build_list_strategy,
)
from tests.support import build_block, unpack_block

SMALL_INTEGER = st.integers(-2, 3)
INNER_COUNT = 4


def sum_by_column(entries):
    sums = defaultdict(int)
    for column, value in entries:
        sums[column] += value
    return sums


def index_all_rows(rows):
    return IndexedRows(np.arange(len(rows), dtype=np.int32), rows)


@given(
    TOP_K_SPECS,
    build_list_strategy(st.lists(st.tuples(COLUMN, SMALL_INTEGER), max_size=30), ROW_COUNT),
)
def test_stored_top_k_sums_duplicate_columns_and_applies_constraints(spec, rows):
    assert unpack_block(
        select_stored_top_k(
            build_block(rows), spec.build_row_constraints(), spec.build_candidate_index()
        )
    ) == spec.select_top_k(map(sum_by_column, rows))


@given(
    TOP_K_SPECS,
    build_list_strategy(st.dictionaries(st.integers(0, INNER_COUNT - 1), SMALL_INTEGER), ROW_COUNT),
    build_list_strategy(st.dictionaries(COLUMN, SMALL_INTEGER), INNER_COUNT),
)
def test_sparse_product_top_k_applies_constraints(spec, a, b):
    left, right = (build_block([list(row.items()) for row in rows]) for rows in (a, b))
    actual, _ = multiply_blocks(
        SIGNED_SUM,
        ScoreThresholds(),
        left,
        index_all_rows(right),
        None,
        np.ones(COLUMN_COUNT),
        spec.build_row_constraints(),
        spec.build_candidate_index(),
    )
    scores = [
        sum_by_column((column, x * y) for inner, x in row.items() for column, y in b[inner].items())
        for row in a
    ]
    assert unpack_block(actual) == spec.select_top_k(scores)


@given(
    TOP_K_SPECS,
    build_list_strategy(build_list_strategy(SMALL_INTEGER, 2), ROW_COUNT),
    build_list_strategy(build_list_strategy(SMALL_INTEGER, 2), COLUMN_COUNT),
)
def test_dense_product_top_k_applies_constraints_and_skips_zero_rows(spec, a, b):
    scores = [{n: np.dot(x, y) for n, y in enumerate(b) if any(x) and any(y)} for x in a]
    actual = select_dense_top_k(
        np.array(a, "f4"),
        index_all_rows(np.array(b, "f4")),
        spec.build_row_constraints(),
        spec.build_candidate_index(),
    )
    assert unpack_block(actual) == spec.select_top_k(scores)


def test_scores_that_differ_only_by_rounding_are_tied():
    low, high = sorted([1 / sqrt(2), 3 / sqrt(18)])
    assert low < high
    actual = select_stored_top_k(
        build_block([[(0, high), (1, low)]]),
        RowConstraints.create_constraints(1),
        CandidateIndex.from_priority(1, np.array([1, 2])),
    )
    assert actual.indices.tolist() == [1]


def test_group_limit_skips_any_number_of_higher_scores_in_a_full_group():
    groups = np.array([0] * 500 + [1])
    candidates = CandidateIndex.from_priority(2, np.zeros(501), groups=groups, max_per_group=1)
    rows = build_block([[(column, -column) for column in range(501)]])
    assert select_stored_top_k(
        rows, RowConstraints.create_constraints(1), candidates
    ).indices.tolist() == [0, 500]


def test_dense_top_k_does_not_materialize_the_score_matrix():
    user_count, item_count = 2_000, 50_000
    rng = np.random.default_rng(0)
    a, b = (rng.standard_normal((rows, 8), np.float32) for rows in (user_count, item_count))
    arguments = (
        index_all_rows(b),
        RowConstraints.create_constraints(user_count),
        CandidateIndex.from_priority(1, np.zeros(item_count)),
    )
    select_dense_top_k(a, *arguments)  # Compile before measuring memory.
    tracemalloc.start()
    actual = select_dense_top_k(a, *arguments)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < user_count * item_count * 4 / 10
    assert actual.indices[-50:].tolist() == (a[-50:] @ b.T).argmax(axis=1).tolist()
