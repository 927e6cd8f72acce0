"""The ALS factor update, solved by conjugate gradients (Takács et al. 2011)."""

from typing import NamedTuple

import numpy as np

from cfspark.kernels.csr import CsrBlock
from cfspark.kernels.dense import compute_dot
from cfspark.kernels.intrinsics import prefetch_element
from cfspark.kernels.jit import compile_fastmath, compile_inline, compile_nonallocating
from cfspark.kernels.tables import IndexedRows

_UNROLL_FACTOR = 4


class _SolverWorkspace(NamedTuple):
    """One row's system (Σ weight·yyᵀ + λnI) x = Σ target·y, and the solver's three vectors."""

    y_rows: np.ndarray
    weights: np.ndarray
    targets: np.ndarray
    zeros: np.ndarray
    gradient: np.ndarray
    direction: np.ndarray
    product: np.ndarray
    """The system matrix times `direction`."""


def solve_factors(
    rows: CsrBlock,
    initial_factors: np.ndarray,
    fixed_factors: IndexedRows[np.ndarray],
    gram: np.ndarray | None,
    regularization: float,
    step_count: int,
) -> np.ndarray:
    """Return each row's factors x after `step_count` steps from `initial_factors`.

    Sums run over the row's n entries; y is the row of `fixed_factors` for an entry's column.

    With `gram` = YᵀY, a value v is extra confidence:  (YᵀY + Σ v·yyᵀ + λnI) x = Σ (1 + v) y.
    Without it, v is the target:                       (Σ yyᵀ + λnI) x = Σ v·y.
    """
    factors, factor_count = initial_factors.astype(np.float32), initial_factors.shape[1]
    gram_root = np.empty((0, factor_count)) if gram is None else _compute_square_root(gram)
    capacity = len(gram_root) + rows.lengths.max(initial=0) + _UNROLL_FACTOR
    weights, targets, zeros = np.zeros((3, capacity), np.float32)
    gradient, direction, product = np.empty((3, factor_count), np.float32)
    y_rows = np.zeros((capacity, factor_count), np.float32)
    y_rows[: len(gram_root)], weights[: len(gram_root)] = gram_root, 1
    _solve_rows(
        rows.indptr,
        fixed_factors.find_positions(rows.indices).view(np.uint32),
        rows.values.astype(np.float32, copy=False),
        factors,
        fixed_factors.rows,
        len(gram_root),
        np.float32(regularization),
        step_count,
        _SolverWorkspace(y_rows, weights, targets, zeros, gradient, direction, product),
    )
    return factors


def _compute_square_root(gram: np.ndarray) -> np.ndarray:
    """Return R with RᵀR = `gram`. Its rows enter each system as additional y with weight 1."""
    eigenvalues, eigenvectors = np.linalg.eigh(gram)
    return (eigenvectors * np.sqrt(np.maximum(eigenvalues, 0))).T


def decompose_factors(
    values: np.ndarray, y_rows: np.ndarray, gram: np.ndarray | None, regularization: float
) -> np.ndarray:
    """Return one row's exact x as one summand per entry (Hu, Koren and Volinsky, section 5)."""
    y_rows = y_rows.astype(np.float64)
    system = y_rows.T @ y_rows if gram is None else gram + (y_rows.T * values) @ y_rows
    system += regularization * len(values) * np.eye(y_rows.shape[1])
    return (values if gram is None else 1 + values)[:, None] * y_rows @ np.linalg.pinv(system)


@compile_fastmath
def _add_scaled(output: np.ndarray, scale: float | np.float32, vector: np.ndarray) -> None:
    for index in range(len(output)):
        output[index] += scale * vector[index]


@compile_fastmath
def _add_outer_products(
    output: np.ndarray,
    vector: np.ndarray,
    y_rows: np.ndarray,
    weights: np.ndarray,
    targets: np.ndarray,
) -> None:
    """Add Σ (weight·y·vector − target) y to `output`.

    Unrolled so that four rows share each load and store: `len(weights)` must be a multiple of 4.
    """
    for row in range(0, len(weights), _UNROLL_FACTOR):
        y0, y1, y2, y3 = y_rows[row], y_rows[row + 1], y_rows[row + 2], y_rows[row + 3]
        s0 = s1 = s2 = s3 = np.float32(0)
        for factor in range(len(output)):
            x = vector[factor]
            s0, s1 = s0 + y0[factor] * x, s1 + y1[factor] * x
            s2, s3 = s2 + y2[factor] * x, s3 + y3[factor] * x
        s0 = s0 * weights[row] - targets[row]
        s1 = s1 * weights[row + 1] - targets[row + 1]
        s2 = s2 * weights[row + 2] - targets[row + 2]
        s3 = s3 * weights[row + 3] - targets[row + 3]
        for factor in range(len(output)):
            output[factor] += s0 * y0[factor] + s1 * y1[factor] + s2 * y2[factor] + s3 * y3[factor]


@compile_inline
def _gather_factors(
    output: np.ndarray, fixed_factors: np.ndarray, indices: np.ndarray, start: int, stop: int
) -> None:
    """Copy `fixed_factors[indices[start:stop]]` to contiguous memory: every step rereads them."""
    factor_count = fixed_factors.shape[1]
    for entry in range(start, stop):
        prefetch_start = np.int64(indices[min(entry + 8, len(indices) - 1)]) * factor_count
        for offset in range(0, factor_count, 16):
            prefetch_element(fixed_factors, prefetch_start + offset)
        source, destination = fixed_factors[indices[entry]], output[entry - start]
        for factor in range(factor_count):
            destination[factor] = source[factor]


@compile_fastmath
def _multiply_system(
    output: np.ndarray,
    vector: np.ndarray,
    ridge: np.float32,
    workspace: _SolverWorkspace,
    row_count: int,
    targets: np.ndarray,
) -> None:
    """Set `output` to the system matrix times `vector`, minus Σ target·y."""
    for factor in range(len(output)):
        output[factor] = ridge * vector[factor]
    _add_outer_products(output, vector, workspace.y_rows, workspace.weights[:row_count], targets)


@compile_nonallocating
def _solve_rows(
    indptr: np.ndarray,
    indices: np.ndarray,
    values: np.ndarray,
    factors: np.ndarray,
    fixed_factors: np.ndarray,
    gram_row_count: int,
    regularization: np.float32,
    step_count: int,
    workspace: _SolverWorkspace,
) -> None:
    """Update `factors` in place. `gram_row_count` is 0 for explicit feedback."""
    gradient, direction, product = workspace.gradient, workspace.direction, workspace.product
    factor_count = factors.shape[1]
    for row in range(len(factors)):
        x, start, stop = factors[row], indptr[row], indptr[row + 1]
        if start == stop:
            x[:] = 0
            continue
        _gather_factors(workspace.y_rows[gram_row_count:], fixed_factors, indices, start, stop)
        end = gram_row_count + stop - start
        padded_end, ridge = end + -end % _UNROLL_FACTOR, regularization * np.float32(stop - start)
        for entry in range(start, stop):
            value, position = values[entry], gram_row_count + entry - start
            workspace.weights[position] = value if gram_row_count else 1
            workspace.targets[position] = 1 + value if gram_row_count else value
        workspace.weights[end:padded_end], workspace.targets[end:padded_end] = 0, 0
        _multiply_system(gradient, x, ridge, workspace, padded_end, workspace.targets)
        for factor in range(factor_count):
            direction[factor] = gradient[factor]
        error = compute_dot(gradient, gradient)
        tolerance = max(error * 1e-12, 1e-30)
        for _ in range(step_count):
            if error <= tolerance:
                break
            _multiply_system(product, direction, ridge, workspace, padded_end, workspace.zeros)
            curvature = compute_dot(direction, product)
            if not curvature > 0:
                break
            _add_scaled(x, -error / curvature, direction)
            _add_scaled(gradient, -error / curvature, product)
            previous_error, error = error, compute_dot(gradient, gradient)
            for factor in range(factor_count):
                direction[factor] = gradient[factor] + error / previous_error * direction[factor]
