import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import chisquare

from cfspark.kernels.csr import CsrBlock
from cfspark.kernels.fallback import extend_lists, rank_candidates
from cfspark.kernels.hashing import seed_hashes
from cfspark.kernels.top_k import CandidateIndex, RowConstraints
from tests.kernels.reference_top_k import (
    COLUMN,
    COLUMN_COUNT,
    ROW_COUNT,
    TOP_K_SPECS,
    build_list_strategy,
)
from tests.support import build_block, unpack_block


@given(
    TOP_K_SPECS,
    build_list_strategy(st.lists(COLUMN, max_size=4), ROW_COUNT),
    build_list_strategy(st.integers(0, 3), COLUMN_COUNT),
)
def test_lists_are_extended_in_ranking_order_under_constraints(spec, prefixes, scores):
    prefixes = [spec.filter_eligible(row, columns) for row, columns in enumerate(prefixes)]
    ranking = spec.rank_columns({column: score for column, score in enumerate(scores) if score > 0})
    order = rank_candidates(np.array(scores), spec.build_candidate_index())
    assert unpack_block(
        extend_lists(
            build_block(prefixes), order, spec.build_row_constraints(), spec.build_candidate_index()
        )
    ) == [
        [
            (column, 1 if column in columns else None)
            for column in spec.filter_eligible(row, columns + ranking)
        ]
        for row, columns in enumerate(prefixes)
    ]


def sample_lists(seeds, k=3, column_count=10):
    constraints = RowConstraints.create_constraints(len(seeds), build_block([[0]] * len(seeds)))
    empty = CsrBlock.create_empty(len(seeds))
    candidates = CandidateIndex.from_priority(k, np.zeros(column_count))
    return extend_lists(
        empty, np.arange(column_count), constraints, candidates, seeds
    ).indices.reshape(-1, k)


def test_seeded_rows_sample_eligible_columns_uniformly():
    lists = sample_lists(seed_hashes(np.arange(5000, dtype=np.uint64), 1))
    assert all(len(set(columns)) == 3 for columns in lists.tolist())
    for rank in range(3):
        counts = np.bincount(lists[:, rank])
        assert counts[0] == 0
        assert chisquare(counts[1:]).pvalue > 0.001


def test_seeded_row_is_independent_of_preceding_rows():
    seeds = seed_hashes(np.arange(20, dtype=np.uint64), 1)
    assert sample_lists(seeds)[::-1].tolist() == sample_lists(seeds[::-1].copy()).tolist()
