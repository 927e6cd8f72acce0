"""A tiled sparse product equals the dense product."""

from collections import Counter

import numpy as np
import pytest

from cfspark.kernels import multiply
from cfspark.kernels.accumulate import ScoreThresholds
from cfspark.kernels.csr import CsrBlock
from cfspark.kernels.multiply import multiply_blocks
from cfspark.kernels.tables import IndexedRows
from cfspark.kernels.tiles import choose_tile_width
from cfspark.kernels.top_k import CandidateIndex, RowConstraints
from cfspark.models.neighbours import SIGNED_SUM


def build_csr_block(dense, **extra_data):
    rows, columns = np.nonzero(dense)
    data = {name: array[rows, columns] for name, array in ({"value": dense} | extra_data).items()}
    return CsrBlock.from_entries(len(dense), rows, columns, **data)


def compute_dense_scores(a, b, ranks, max_contributors):
    """Return (sums, overlaps) over the `max_contributors` entries with the lowest ranks."""
    terms = a[:, :, None] * b
    if max_contributors:
        order = np.where(terms != 0, ranks, np.inf).argsort(axis=1).argsort(axis=1)
        terms = terms * (order < max_contributors)
    return terms.sum(axis=1), (terms != 0).sum(axis=1)


def select_reference_top_k(scores, candidates, priority, groups, max_per_group, k):
    selected, group_counts = [], Counter()
    for column in sorted(np.flatnonzero(candidates), key=lambda c: (-scores[c], -priority[c], c)):
        group_counts[groups[column]] += 1
        if not max_per_group or groups[column] < 0 or group_counts[groups[column]] <= max_per_group:
            selected.append(column)
    return selected[:k]


@pytest.mark.parametrize("seed", range(24))
def test_any_tile_width_gives_the_dense_top_k_and_pair_scores(monkeypatch, seed):
    rng = np.random.default_rng(seed)
    rows, inner, columns = 15, 12, 50
    tile_width, k = rng.choice([1, 7, 25, 49]), rng.choice([1, 4, 60])
    max_contributors, max_per_group = 2 * (seed % 2), 2 * (seed % 3 == 0)
    monkeypatch.setattr(multiply, "choose_tile_width", lambda *_: int(tile_width))
    # Small integers sum exactly and produce many ties.
    a = rng.integers(1, 3, (rows, inner)) * (rng.random((rows, inner)) < rng.random((rows, 1)))
    b = rng.integers(-1, 3, (inner, columns)) * (rng.random((inner, columns)) < 0.4)
    ranks = rng.random(b.shape).argsort(axis=0).astype(np.int32)
    excluded, pair_mask = rng.random((2, rows, columns)) < 0.2
    row_mask, column_mask = rng.random(rows) < 0.9, rng.random(columns) < 0.9
    priority, groups = rng.integers(0, 4, columns), rng.integers(-1, 4, columns)

    lists, pair_scores = multiply_blocks(
        *(SIGNED_SUM, ScoreThresholds(max_contributors=max_contributors), build_csr_block(a)),
        *(IndexedRows(np.arange(inner), build_csr_block(b, rank=ranks)), None, np.ones(columns)),
        RowConstraints.create_constraints(rows, build_csr_block(excluded), row_mask),
        CandidateIndex.from_priority(int(k), priority, column_mask, groups, max_per_group),
        build_csr_block(pair_mask),
    )

    scores, overlaps = compute_dense_scores(a, b, ranks, max_contributors)
    scored = (overlaps > 0) & column_mask & row_mask[:, None]
    assert [indices.tolist() for indices in np.split(lists.indices, lists.indptr[1:-1])] == [
        select_reference_top_k(
            scores[row], scored[row] & ~excluded[row], priority, groups, max_per_group, k
        )
        for row in range(rows)
    ]
    np.testing.assert_array_equal(lists.values, scores[lists.row_indices, lists.indices])
    np.testing.assert_array_equal(lists.data["overlap"], overlaps[lists.row_indices, lists.indices])
    np.testing.assert_array_equal(pair_scores, np.where(scored, scores, np.nan)[pair_mask])


def test_only_a_wide_product_with_long_rows_is_tiled():
    b = CsrBlock.from_lengths(np.full(10, 1000), np.zeros(10_000))
    assert choose_tile_width(1_000_000, 1, 10**9, 1000, 1000, b) < 20_000
    assert choose_tile_width(1_000_000, 1, 10_000, 1000, 1000, b) == 1_000_000
    assert choose_tile_width(20_000, 1, 10**9, 1000, 1000, b) == 20_000
