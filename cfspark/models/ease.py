"""EASE (Steck 2019): the closed-form linear autoencoder."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import ClassVar, Literal

import numpy as np
from pydantic import Field

from cfspark.data.interactions import Interactions
from cfspark.distributed.collectives import get_row_indexes, partition_vector
from cfspark.distributed.memory import get_task_memory
from cfspark.distributed.product import SparseProduct
from cfspark.distributed.top_k import TopKSpec
from cfspark.distributed.values import Broadcast, Partitioned
from cfspark.kernels.csr import CsrBlock
from cfspark.kernels.tables import IndexedRows
from cfspark.models.base import (
    FittedModel,
    ModelState,
    SearchRange,
    SearchSpace,
    TableAxes,
    WeightedModel,
)
from cfspark.models.neighbours import POSITIVE_SUM, SIGNED_SUM

# Peak bytes for each pair of items, in the task that inverts the Gram matrix.
_ITEM_PAIR_BYTES = 48


class EASE(WeightedModel):
    """P = (XᵀX + λI)⁻¹ and B_ji = −P_ji / P_ii, with a zero diagonal; the scores are X·B.

    B is dense, and one task inverts the matrix, so B covers the most popular items that fit a
    task's memory. `use_weights` and `half_life` apply to the history that is scored, not to B.
    """

    kind: Literal["ease"] = "ease"
    regularization: float = Field(250, ge=1e-6)
    """λ."""
    user_scaling: float = Field(0, ge=0, le=2)
    """A user with n positive interactions has the weight n^−user_scaling in XᵀX, rescaled so that
    the mean weight of an interaction is 1."""
    item_scaling: float = Field(0, ge=-1, le=2)
    """An item with n positive interactions has the penalty λ·(n / mean n)^item_scaling."""
    max_items: int | None = Field(None, ge=1)
    """The maximum number of items in B. By default, as many as fit a task's memory."""

    tables: ClassVar[Mapping[str, TableAxes]] = {"weights": TableAxes("item", "item")}

    def fit_state(
        self, data: Interactions, user_mask: Partitioned[np.ndarray] | None = None
    ) -> ModelState:
        item_count = self._count_selected_items(data)
        selected_items = data.popularity.map(
            lambda popularity: np.argsort(-popularity, kind="stable")[:item_count]
        )
        gram = self._compute_gram(data, selected_items, item_count)
        messages = gram.map(
            lambda block, indexes: {0: IndexedRows(indexes, block.with_data(value=block.values))},
            get_row_indexes(gram),
        )
        weights = messages.shuffle(1).map(
            _solve_weights, selected_items, data.popularity, self.regularization, self.item_scaling
        )
        return {"weights": weights.shuffle(gram.partition_count)[0].persist()}

    def build_scores(self, fit: FittedModel) -> SparseProduct:
        data = fit.data
        return SparseProduct(
            self.get_positive_matrix(data).rows,
            fit.state["weights"],
            SIGNED_SUM,
            width=data.id_mapping.items.size,
            right_entry_count=self._count_selected_items(data) ** 2,
            column_values=self.compute_item_scale(data),
        )

    def estimate_flops(self, data: Interactions) -> float:
        users = data.degrees["liked"].users
        item_count = self._count_selected_items(data)
        return users.sum_of_squares + item_count**3 + users.entry_count * item_count

    def get_notes(self, data: Interactions) -> list[str]:
        items = data.degrees["liked"].items
        selected_count = self._count_selected_items(data)
        if selected_count == items.active_count:
            return []
        limit = "max_items" if self.max_items else "task memory"
        return [
            f"Fitted on the {selected_count:,} most popular items, limited by {limit}. Only the "
            f"fallback can recommend the other {items.active_count - selected_count:,}."
        ]

    def get_search_space(self, data: Interactions) -> SearchSpace:
        return super().get_search_space(data) | {
            "regularization": SearchRange(10.0, 10_000.0, log=True),
            "user_scaling": SearchRange(0.0, 1.0),
            "item_scaling": SearchRange(-0.2, 1.0),
            "discount": SearchRange(-0.2, 0.3),
        }

    def _count_selected_items(self, data: Interactions) -> int:
        items = data.degrees["liked"].items
        task_bytes = get_task_memory(data.seen.spark).byte_count
        memory_limit = math.isqrt(task_bytes // _ITEM_PAIR_BYTES)
        return min(items.active_count, self.max_items or memory_limit)

    def _compute_gram(
        self, data: Interactions, selected_items: Broadcast[np.ndarray], selected_count: int
    ) -> Partitioned[CsrBlock]:
        """XᵀX for `selected_items`. Each partition computes the rows of its own items."""
        item_users, item_count = data.get_positive_matrix().T, data.id_mapping.items.size
        item_mask = selected_items.map(lambda items: np.isin(np.arange(item_count), items))
        user_weights = item_users.column_lengths.map(_compute_user_weights, self.user_scaling)
        weighted = item_users.map_values(lambda _, __, weight: weight, by_column=user_weights)
        product = SparseProduct(
            weighted.rows,
            item_users.columns,
            POSITIVE_SUM,
            width=item_count,
            right_entry_count=item_users.entry_count,
            column_values=item_mask.map(lambda mask: mask * 1.0),
        )
        row_mask = partition_vector(item_mask, data.id_mapping.partition_count)
        return product.select_top_k(
            TopKSpec(selected_count, data.popularity, row_mask=row_mask, column_mask=item_mask)
        )


def _compute_user_weights(item_counts: np.ndarray, user_scaling: float) -> np.ndarray:
    weights = np.maximum(item_counts, 1.0) ** -user_scaling
    return weights * (max(item_counts.sum(), 1) / max((weights * item_counts).sum(), 1e-300))


def _solve_weights(
    gram_blocks: list[IndexedRows[CsrBlock]],
    selected_items: np.ndarray,
    popularity: np.ndarray,
    regularization: float,
    item_scaling: float,
) -> dict[int, CsrBlock]:
    """The rows of B for each partition, from the Gram rows of all partitions in order."""
    from scipy.linalg import inv

    size = len(selected_items)
    positions = np.full(len(popularity), -1)
    positions[selected_items] = np.arange(size)
    matrix = np.zeros((size, size))
    for block in gram_blocks:
        row_positions = block.rows.repeat_per_entry(positions[block.indexes])
        matrix[row_positions, positions[block.rows.indices]] = block.rows.values
    if size:
        relative_popularity = popularity[selected_items] / popularity[selected_items].mean()
        matrix[np.diag_indices(size)] += regularization * relative_popularity**item_scaling
        matrix = inv(matrix.T, overwrite_a=True, check_finite=False).T
        matrix /= -matrix.diagonal().copy()
        np.fill_diagonal(matrix, 0)

    def build_block(row_positions: np.ndarray) -> CsrBlock:
        is_selected = row_positions >= 0
        values = matrix[row_positions[is_selected]].astype(np.float32).ravel()
        columns = np.tile(selected_items.astype(np.int32), np.count_nonzero(is_selected))
        return CsrBlock.from_lengths(is_selected * size, columns, value=values)

    return {
        partition: build_block(positions[block.indexes])
        for partition, block in enumerate(gram_blocks)
    }
