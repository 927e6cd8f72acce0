"""cfspark's kernel without Spark, one block per core, on the same job as the other libraries."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from scipy.sparse import coo_matrix, csr_matrix

from cfspark.kernels.accumulate import ScoreThresholds
from cfspark.kernels.csr import CsrBlock
from cfspark.kernels.multiply import multiply_blocks
from cfspark.kernels.tables import IndexedRows
from cfspark.kernels.top_k import CandidateIndex, RowConstraints
from cfspark.models.neighbours import POSITIVE_SUM
from cfspark.models.similarity import PLAIN_COSINE

from . import NEIGHBOUR_COUNT, K, pandas_harness

CORE_COUNT = os.cpu_count() or 1


def fit(vectors: csr_matrix, rows: np.ndarray | None) -> csr_matrix:
    left, right = _to_block(vectors), _to_indexed_rows(vectors.T.tocsr())
    norms, row_count = np.sqrt(left.lengths), len(left)
    candidates = CandidateIndex.from_priority(NEIGHBOUR_COUNT, left.lengths)

    def select_top_k(block_rows: np.ndarray) -> CsrBlock:
        diagonal = CsrBlock.from_lengths(np.ones(len(block_rows), int), block_rows)
        constraints = RowConstraints.create_constraints(len(block_rows), diagonal)
        operands = left.take_rows(block_rows), right, norms[block_rows], norms
        top_k, _ = multiply_blocks(
            PLAIN_COSINE, ScoreThresholds(), *operands, constraints, candidates
        )
        return top_k

    rows = np.arange(row_count) if rows is None else rows
    return _map_row_blocks(select_top_k, rows, (row_count, row_count))


def recommend(left: csr_matrix, right: csr_matrix, seen: csr_matrix) -> coo_matrix:
    left_block, right_rows, excluded = _to_block(left), _to_indexed_rows(right), _to_block(seen)
    candidates = CandidateIndex.from_priority(K, seen.getnnz(axis=0))
    item_scale = np.ones(seen.shape[1])

    def select_top_k(block_rows: np.ndarray) -> CsrBlock:
        constraints = RowConstraints.create_constraints(
            len(block_rows), excluded.take_rows(block_rows)
        )
        operands = left_block.take_rows(block_rows), right_rows, None, item_scale
        top_k, _ = multiply_blocks(
            POSITIVE_SUM, ScoreThresholds(), *operands, constraints, candidates
        )
        return top_k

    return _map_row_blocks(select_top_k, np.arange(len(left_block)), seen.shape).tocoo(copy=False)


def _to_block(matrix: csr_matrix) -> CsrBlock:
    data = {} if (matrix.data == 1).all() else {"value": matrix.data}
    return CsrBlock(
        matrix.indptr.astype(np.int64), matrix.indices.astype(np.int32, copy=False), data
    )


def _to_indexed_rows(matrix: csr_matrix) -> IndexedRows[CsrBlock]:
    return IndexedRows(np.arange(matrix.shape[0]), _to_block(matrix))


def _map_row_blocks(
    select_top_k: Callable[[np.ndarray], CsrBlock], rows: np.ndarray, shape: tuple[int, int]
) -> csr_matrix:
    """Apply `select_top_k` to `rows`, one thread per core. Other rows of the result are empty."""
    row_blocks = [rows[core::CORE_COUNT] for core in range(CORE_COUNT)]
    with ThreadPoolExecutor(CORE_COUNT) as pool:
        stacked = CsrBlock.stack_rows(
            [block.with_data(value=block.values) for block in pool.map(select_top_k, row_blocks)]
        )
    positions = np.full(shape[0], len(rows))
    positions[np.concatenate(row_blocks)] = np.arange(len(rows))
    result = stacked.pad_rows(len(rows) + 1).take_rows(positions)
    return csr_matrix((result.values, result.indices, result.indptr), shape)


if __name__ == "__main__":
    # Load the kernels for 16-bit and 32-bit indexes, as other libraries do on import.
    for width in (9, 70_000):
        identity = csr_matrix((np.ones(width, "f4"), (np.arange(width), np.arange(width))))
        recommend(identity, fit(identity, None), identity)
    pandas_harness.run(fit, recommend)
