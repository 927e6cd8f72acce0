"""An ALS update that never moves the fixed factors, for when they exceed a task's memory.

One popular item can have more users than a task can hold factors for. So each product of the
conjugate gradient method is summed where those factors are, and only its operand and partial sums
are shuffled. The steps are those of `solve_factors`, but each takes two shuffles.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from cfspark.distributed.collectives import RoutingTable
from cfspark.distributed.values import Broadcast, Partitioned
from cfspark.kernels.csr import CsrBlock
from cfspark.kernels.dense import compute_pair_dots
from cfspark.kernels.tables import IndexedRows, split_by_partition

Factors = Partitioned[np.ndarray]


class _Iterate(NamedTuple):
    """The solver's vectors, with a row for each row of a block."""

    solution: np.ndarray
    gradient: np.ndarray
    direction: np.ndarray


def update_by_partial_sums(
    initial: Factors,
    entry_counts: Partitioned[np.ndarray],
    fixed: Factors,
    fixed_rows: Partitioned[CsrBlock],
    routing: RoutingTable,
    gram: Broadcast[np.ndarray] | None,
    regularization: float,
    step_count: int,
) -> Factors:
    """`fixed_rows` are the entries by the fixed side. `routing` sends them rows of `initial`."""
    partition_count = initial.partition_count
    gram = gram and gram.persist()

    def multiply_system(vectors: Factors, subtracts_targets: bool) -> Factors:
        operands = fixed, routing.send_rows(vectors), gram is not None, subtracts_targets
        sums = fixed_rows.map(_sum_entries, *operands, partition_count).shuffle(partition_count)
        return vectors.map(_add_sums, sums, entry_counts, gram, regularization, partition_count)

    gradient = multiply_system(initial, subtracts_targets=True)
    iterate = initial.map(_start_iterate, gradient, entry_counts).persist()
    for _ in range(step_count):
        product = multiply_system(iterate.map(lambda block: block.direction), False)
        iterate = iterate.map(_advance_iterate, product).persist()
    return iterate.map(lambda block: block.solution)


def _sum_entries(
    rows: CsrBlock,
    fixed: np.ndarray,
    vectors: IndexedRows[np.ndarray],
    is_implicit: bool,
    subtracts_targets: bool,
    partition_count: int,
) -> dict[int, IndexedRows[np.ndarray]]:
    """For each column of `rows`, Σ (weight·y·vector − target) y over this block's entries."""
    from scipy.sparse import csr_array

    positions = vectors.find_positions(rows.indices)
    coefficients = np.nan_to_num(
        compute_pair_dots(fixed, vectors.rows, rows.row_indices, positions)
    )
    if is_implicit:
        coefficients *= rows.values
    if subtracts_targets:
        coefficients -= rows.values + is_implicit
    columns, inverse = np.unique(rows.indices, return_inverse=True)
    matrix = csr_array((coefficients.astype("f4"), inverse, rows.indptr), (len(rows), len(columns)))
    sums = matrix.T @ fixed
    return {
        owner: IndexedRows(columns[selection], sums[selection])
        for owner, selection in split_by_partition(columns % partition_count, partition_count)
    }


def _add_sums(
    vectors: np.ndarray,
    sums: list[IndexedRows[np.ndarray]],
    entry_counts: np.ndarray,
    gram: np.ndarray | None,
    regularization: float,
    partition_count: int,
) -> np.ndarray:
    product = regularization * entry_counts[:, None] * vectors.astype(np.float64)
    if gram is not None:
        product += vectors @ gram
    for part in sums:
        product[part.indexes // partition_count] += part.rows
    return product.astype(np.float32)


def _start_iterate(initial: np.ndarray, gradient: np.ndarray, entry_counts: np.ndarray) -> _Iterate:
    has_entries = (entry_counts > 0)[:, None]
    return _Iterate(initial * has_entries, gradient * has_entries, gradient * has_entries)


def _advance_iterate(iterate: _Iterate, product: np.ndarray) -> _Iterate:
    """A row that has converged, or has no curvature, does not change."""

    def divide_dots(numerators: np.ndarray, denominators: np.ndarray) -> np.ndarray:
        return np.divide(numerators, denominators, np.zeros_like(errors), where=is_active)[:, None]

    errors = np.einsum("ij,ij->i", iterate.gradient, iterate.gradient)
    curvatures = np.einsum("ij,ij->i", iterate.direction, product)
    is_active = (errors > 1e-30) & (curvatures > 0)
    steps = divide_dots(errors, curvatures)
    gradient = iterate.gradient - steps * product
    direction = (
        gradient
        + divide_dots(np.einsum("ij,ij->i", gradient, gradient), errors) * iterate.direction
    )
    return _Iterate(iterate.solution - steps * iterate.direction, gradient, direction)
