"""Koren's baseline rating μ + b_u + b_i, with the regularization and iterations of Surprise."""

from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from cfspark.data.interactions import Interactions
from cfspark.distributed.collectives import all_gather_vector
from cfspark.distributed.matrix import SparseMatrix
from cfspark.distributed.values import Broadcast, persist_values
from cfspark.kernels.csr import CsrBlock

_USER_REGULARIZATION, _ITEM_REGULARIZATION, _ITERATIONS = 15, 10, 10
# Up to this many ratings, all iterations together take less time than one shuffle.
_MAX_SINGLE_TASK_RATINGS = 3_000_000


class Biases(NamedTuple):
    """An id with no ratings has a bias of 0."""

    user: Broadcast[np.ndarray]
    """μ + b_u"""
    item: Broadcast[np.ndarray]
    """b_i"""


_biases_by_data: WeakKeyDictionary[Interactions, Biases] = WeakKeyDictionary()


def compute_biases(data: Interactions) -> Biases:
    if data not in _biases_by_data:
        ratings = data.ratings
        if ratings.entry_count <= _MAX_SINGLE_TASK_RATINGS:
            ratings = ratings.coalesce_rows()
        mean = ratings.compute_row_sums().map(
            lambda sums, counts: sums.sum() / max(counts.sum(), 1), ratings.row_lengths
        )
        mean = mean.persist()
        user = ratings.row_lengths.map(lambda counts, value: np.full(len(counts), value), mean)
        for _ in range(_ITERATIONS):
            item = _solve_biases(ratings.T, user, _ITEM_REGULARIZATION)
            user = _solve_biases(ratings, item.map(np.add, mean), _USER_REGULARIZATION)
            user = user.map(np.add, mean)
        _biases_by_data[data] = Biases(*persist_values(user, item))
    return _biases_by_data[data]


def compute_residuals(data: Interactions) -> SparseMatrix:
    """The ratings minus their baselines."""
    biases = compute_biases(data)
    return data.ratings.map_values(lambda rating, user, item: rating - user - item, *biases)


def compute_row_means(ratings: SparseMatrix) -> Broadcast[np.ndarray]:
    return ratings.compute_row_sums().map(
        lambda sums, counts: sums / np.maximum(counts, 1), ratings.row_lengths
    )


def centre_rows(ratings: SparseMatrix) -> SparseMatrix:
    """The ratings minus their row's mean."""
    return ratings.map_values(lambda rating, mean, _: rating - mean, compute_row_means(ratings))


def _solve_biases(
    ratings: SparseMatrix, column_biases: Broadcast[np.ndarray], regularization: float
) -> Broadcast[np.ndarray]:
    def solve_block(block: CsrBlock, biases: np.ndarray) -> np.ndarray:
        residual_sums = block.sum_rows(block.values - biases[block.indices])
        return residual_sums / (regularization + block.lengths)

    return all_gather_vector(ratings.rows.map(solve_block, column_biases))
