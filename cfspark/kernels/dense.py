"""Top-K selection and pair scores for products of dense factor matrices."""

from typing import NamedTuple

import numpy as np

from cfspark.kernels.csr import CsrBlock
from cfspark.kernels.jit import compile_fastmath, compile_kernel, compile_nonallocating
from cfspark.kernels.tables import IndexedRows
from cfspark.kernels.top_k import (
    NO_SCORE,
    CandidateIndex,
    RowConstraints,
    TopKWorkspace,
    select_candidates,
)

# Bounds the memory of a batch. Smaller batches are slower, because BLAS repacks B for each.
_BATCH_SCORE_COUNT = 1 << 22
_MIN_BATCH_SIZE = 16


class _TopKOutput(NamedTuple):
    lengths: np.ndarray
    columns: np.ndarray
    scores: np.ndarray


def select_dense_top_k(
    a: np.ndarray,
    b: IndexedRows[np.ndarray],
    constraints: RowConstraints,
    candidates: CandidateIndex,
) -> CsrBlock:
    """Return the top K of each row of a·bᵀ. An all-zero row of `a` or `b` has no scores."""
    right = b.take_rows(candidates.columns)
    slots, zero_slots = np.arange(len(right), dtype=np.uint32), np.flatnonzero(~right.any(axis=1))
    rows = np.flatnonzero(constraints.row_mask & a.any(axis=1))
    workspace, capacity = TopKWorkspace.allocate_for(candidates), len(rows) * candidates.k
    lengths = np.zeros(len(a), np.int64)
    columns, scores = np.empty(capacity, np.int32), np.empty(capacity)
    batch_size = max(_MIN_BATCH_SIZE, _BATCH_SCORE_COUNT // max(1, len(right)))
    buffer = np.empty((min(batch_size, len(rows)), len(right)), np.result_type(a, right))
    end = 0
    for start in range(0, len(rows), batch_size):
        batch = rows[start : start + batch_size]
        products = np.matmul(a[batch], right.T, out=buffer[: len(batch)])
        output = _TopKOutput(lengths, columns[end:], scores[end:])
        end += _select_batch_top_k(
            products, batch, slots, zero_slots, constraints, candidates, workspace, output
        )
    return CsrBlock.from_lengths(lengths, columns[:end], value=scores[:end])


@compile_nonallocating
def _select_batch_top_k(
    products: np.ndarray,
    rows: np.ndarray,
    slots: np.ndarray,
    zero_slots: np.ndarray,
    constraints: RowConstraints,
    candidates: CandidateIndex,
    workspace: TopKWorkspace,
    output: _TopKOutput,
) -> int:
    """Write the top K of each row of `products` to `output`, and return the entry count."""
    excluded_indptr, end = constraints.excluded_indptr, 0
    for index in range(len(rows)):
        row, scores = rows[index], products[index]
        for slot in zero_slots:
            scores[slot] = NO_SCORE
        for column in constraints.excluded[excluded_indptr[row] : excluded_indptr[row + 1]]:
            if candidates.slots[column] >= 0:
                scores[candidates.slots[column]] = NO_SCORE
        for slot in workspace.positions[: select_candidates(scores, slots, candidates, workspace)]:
            output.lengths[row] += 1
            output.columns[end], output.scores[end] = candidates.columns[slot], scores[slot]
            end += 1
    return end


@compile_kernel
def compute_pair_dots(
    a: np.ndarray, b: np.ndarray, a_rows: np.ndarray, b_rows: np.ndarray
) -> np.ndarray:
    """Return a[a_rows[n]]·b[b_rows[n]] for each n, or NaN where either row is all zeros."""
    dots = np.full(len(a_rows), np.nan)
    for pair in range(len(dots)):
        x, y = a[a_rows[pair]], b[b_rows[pair]]
        if compute_dot(x, x) > 0 and compute_dot(y, y) > 0:
            dots[pair] = compute_dot(x, y)
    return dots


@compile_fastmath
def compute_dot(x: np.ndarray, y: np.ndarray) -> float:
    total = np.float32(0)
    for index in range(len(x)):
        total += x[index] * y[index]
    return total  # type: ignore[return-value]
