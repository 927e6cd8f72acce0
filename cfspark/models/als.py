"""Matrix factorisation by alternating least squares."""

from __future__ import annotations

from collections.abc import Mapping
from typing import ClassVar, Literal, NamedTuple

import numpy as np
from pydantic import Field

from cfspark.data.interactions import Interactions
from cfspark.distributed.collectives import (
    RoutingTable,
    gather_rows,
    partition_vector,
    repartition_rows,
)
from cfspark.distributed.matrix import SparseMatrix
from cfspark.distributed.product import DenseProduct
from cfspark.distributed.sizing import count_receivable_entries, should_iterate_in_one_task
from cfspark.distributed.values import Broadcast, Partitioned, materialize_values, persist_values
from cfspark.kernels.csr import CsrBlock
from cfspark.kernels.hashing import draw_uniform, seed_hashes
from cfspark.kernels.least_squares import decompose_factors, solve_factors
from cfspark.kernels.tables import IndexedRows
from cfspark.kernels.top_k import select_largest
from cfspark.models.als_distributed import update_by_partial_sums
from cfspark.models.base import (
    FittedModel,
    ModelState,
    SearchRange,
    SearchSpace,
    TableAxes,
    WeightedModel,
)
from cfspark.models.baseline import compute_biases, compute_residuals
from cfspark.models.mllib import fit_mllib_factors

Factors = Partitioned[np.ndarray]

# An iteration starts from the previous solution, so three conjugate gradient steps suffice.
_WARM_START_STEPS, _COLD_START_STEPS = 3, 30
# Each iteration's factors stay cached until their job ends.
_ITERATIONS_PER_JOB = 10
_GRAM_BATCH_ROWS = 4096


class _RatingBlocks(NamedTuple):
    """The rows of one side, and the routing table that brings them the other side's factors."""

    rows: Partitioned[CsrBlock]
    routing: RoutingTable


class ALS(WeightedModel):
    """score(u, i) = x_u · y_i. The penalty λ on a row's factors is scaled by its entries.

    Implicit (Hu, Koren and Volinsky 2008): Σ c·(p − x·y)² over all pairs, with p = 1 and
    c = 1 + confidence·w for a positive interaction.
    Explicit: Σ (r − μ − b_u − b_i − x·y)² over the ratings.
    """

    kind: Literal["als"] = "als"
    feedback: Literal["implicit", "explicit"] = "implicit"
    """Fit positive interactions, or predict ratings."""
    factors: int = Field(64, ge=1, le=2048)
    """The length of each user's and item's vector."""
    iterations: int = Field(10, ge=1, le=10_000)
    """The number of iterations, each of which solves for all users and then all items."""
    regularization: float = Field(0.1, ge=0, le=1e6)
    """λ."""
    confidence: float = Field(1, ge=0, le=1e6)
    """For implicit feedback: the extra weight of a positive interaction."""
    seed: int = 0
    """Seeds the initial factors, which are hashed from each item's id."""
    solver: Literal["cg", "mllib"] = "cg"
    """Conjugate gradients on cfspark's blocks, or Spark MLlib as the reference."""

    tables: ClassVar[Mapping[str, TableAxes]] = {
        "user_factors": TableAxes("user"),
        "item_factors": TableAxes("item"),
    }

    @property
    def predicts_ratings(self) -> bool:
        return self.feedback == "explicit"

    @property
    def is_iterative(self) -> bool:
        return self.solver == "cg"

    def fit_state(
        self, data: Interactions, user_mask: Partitioned[np.ndarray] | None = None
    ) -> ModelState:
        targets = self._build_targets(data)
        if self.solver == "mllib" and targets.entry_count:
            factors = persist_values(*fit_mllib_factors(self, targets))
            return dict(zip(self.tables, factors, strict=True))
        user_count, item_count = targets.shape
        fit_count = self._choose_partition_count(targets)
        by_user, by_item = (self._build_blocks(side, fit_count) for side in (targets, targets.T))
        # Of two sides that are too large to receive, the smaller is sent a part to each partition.
        is_pinned = max(targets.shape) * self.factors > count_receivable_entries(targets.rows.spark)
        pinned = (by_user if user_count > item_count else by_item) if is_pinned else None

        def update_side(
            blocks: _RatingBlocks, other: _RatingBlocks, initial: Factors, fixed: Factors
        ) -> Factors:
            # The next stage reads the factors, and the one after it starts from them.
            fixed = fixed.persist() if fit_count > 1 else fixed
            if other is not pinned:
                return self._update_factors(blocks, initial, fixed, _WARM_START_STEPS)
            entry_counts = blocks.rows.map(lambda block: block.lengths)
            settings = self._reduce_gram(fixed), self.regularization, _WARM_START_STEPS
            return update_by_partial_sums(
                initial, entry_counts, fixed, other.rows, other.routing, *settings
            )

        hashes = repartition_rows(data.id_mapping.items.hashes, item_count, fit_count)
        y = hashes.map(_initialize_factors, by_item.rows, self.factors, self.seed)
        x = by_user.rows.map(lambda block, rank: np.zeros((len(block), rank), "f4"), self.factors)
        iterations_per_job = 2 if is_pinned else _ITERATIONS_PER_JOB
        for iteration in range(1, self.iterations + 1):
            x = update_side(by_user, by_item, x, y)
            y = update_side(by_item, by_user, y, x)
            if iteration % iterations_per_job == 0 and iteration < self.iterations:
                materialize_values(*persist_values(x, y))
        x = repartition_rows(x, user_count, targets.rows.partition_count)
        y = repartition_rows(y, item_count, targets.rows.partition_count)
        return dict(zip(self.tables, persist_values(x, y), strict=True))

    def update_state(
        self, data: Interactions, state: ModelState, changed: Partitioned[np.ndarray]
    ) -> ModelState:
        x, y = state["user_factors"], state["item_factors"]
        rows = self._build_targets(data).rows.map(
            lambda block, mask: block.filter_entries(block.repeat_per_entry(mask)), changed
        )
        blocks = _RatingBlocks(rows, self._build_routing_table(rows, data.shape[1]))
        updated = self._update_factors(blocks, x.map(np.zeros_like), y, _COLD_START_STEPS)
        x = x.map(lambda old, new, mask: np.where(mask[:, None], new, old), updated, changed)
        return state | {"user_factors": x.persist()}

    def build_scores(self, fit: FittedModel) -> DenseProduct:
        data, x, y = fit.data, fit.state["user_factors"], fit.state["item_factors"]
        count = x.partition_count
        if self.predicts_ratings:
            biases, ratings = compute_biases(data), data.ratings
            user_vectors = biases.user, ratings.row_lengths
            item_vectors = biases.item, ratings.column_lengths
            x = x.map(_append_bias, *(partition_vector(v, count) for v in user_vectors), 0)
            y = y.map(_append_bias, *(partition_vector(v, count) for v in item_vectors), 1)
        else:
            y = y.map(
                lambda block, scale: block * np.maximum(scale, 1e-20).astype("f4")[:, None],
                partition_vector(self.compute_item_scale(data), count),
            )
        return DenseProduct(x, y, data.shape[1] * self.factors)

    def compute_contributions(
        self, fit: FittedModel, pairs: Partitioned[CsrBlock], max_count: int
    ) -> Partitioned[CsrBlock]:
        """The contributions to the user's exact factors, which the fitted factors approximate."""
        data, y, regularization = fit.data, fit.state["item_factors"], self.regularization

        def decompose_scores(
            histories: CsrBlock,
            pair_block: CsrBlock,
            item_factors: IndexedRows[np.ndarray],
            gram: np.ndarray | None,
            item_scale: np.ndarray | None,
        ) -> CsrBlock:
            contributions = np.zeros(len(histories.indices))
            pair_factors = item_factors.take_rows(pair_block.indices)
            for pair, item in enumerate(pair_block.indices):
                row = slice(*histories.indptr[pair : pair + 2])
                factors = item_factors.take_rows(histories.indices[row])
                terms = decompose_factors(histories.values[row], factors, gram, regularization)
                scale = 1 if item_scale is None else item_scale[item]
                contributions[row] = terms @ pair_factors[pair] * scale
            return select_largest(histories, contributions, max_count)

        histories = self._build_targets(data).rows.map(
            lambda block, pair_block: block.take_rows(pair_block.row_indices), pairs
        )
        requested = histories.map(lambda a, b: np.append(a.indices, b.indices), pairs)
        return histories.map(
            decompose_scores,
            pairs,
            gather_rows(y, requested, data.shape[1] * self.factors),
            self._reduce_gram(y),
            None if self.predicts_ratings else self.compute_item_scale(data),
        )

    def estimate_flops(self, data: Interactions) -> float:
        users, items = data.degrees["used" if self.predicts_ratings else "liked"]
        # Each half-iteration takes two passes over the entries in each matrix product.
        fitting = 4 * (1 + _WARM_START_STEPS) * users.entry_count * self.iterations
        return float(self.factors * (fitting + users.active_count * items.active_count))

    def get_search_space(self, data: Interactions) -> SearchSpace:
        sizes: SearchSpace = {"factors": [16, 32, 64, 128, 256]}
        if self.predicts_ratings:
            return sizes | {"regularization": SearchRange(0.03, 0.4, log=True)}
        return (
            super().get_search_space(data)
            | sizes
            | {
                "regularization": SearchRange(0.003, 3.0, log=True),
                "confidence": SearchRange(0.3, 300.0, log=True),
            }
        )

    def estimate_row_bytes(self) -> int:
        """The factors before and after an update, each in a block and in its serialized copy."""
        return 16 * self.factors

    def _choose_partition_count(self, targets: SparseMatrix) -> int:
        """One if stages would cost more than they save; else enough to fit what a task receives."""
        spark, entry_count = targets.rows.spark, targets.entry_count
        step_multiplications = (
            (1 + _WARM_START_STEPS)
            * self.factors
            * (2 * entry_count + self.factors * max(targets.shape))
        )
        factor_bytes = self.estimate_row_bytes() * sum(targets.shape)
        if should_iterate_in_one_task(spark, step_multiplications, entry_count, factor_bytes):
            return 1
        receivable_rows = max(1, count_receivable_entries(spark) // self.factors)
        # A block requests at most one row for each of its entries.
        min_count = (
            1 if min(targets.shape) <= receivable_rows else entry_count // receivable_rows + 1
        )
        return max(targets.rows.partition_count, min_count)

    def _build_targets(self, data: Interactions) -> SparseMatrix:
        """The values that `solve_factors` takes."""
        if self.predicts_ratings:
            return compute_residuals(data)
        confidence = self.confidence
        return self.get_positive_matrix(data).map_values(
            lambda weight, *_: confidence * np.maximum(weight, 0)
        )

    def _build_blocks(self, targets: SparseMatrix, partition_count: int) -> _RatingBlocks:
        """Both parts are computed once, so that an iteration shuffles only factors."""
        rows = targets.rows.map(lambda block: block.with_data(value=block.values.astype("f4")))
        rows = repartition_rows(rows, targets.shape[0], partition_count).persist()
        return _RatingBlocks(rows, self._build_routing_table(rows, targets.shape[1]).persist())

    def _build_routing_table(self, rows: Partitioned[CsrBlock], column_count: int) -> RoutingTable:
        requested = rows.map(lambda block: block.indices)
        entry_count = column_count * self.factors
        return RoutingTable.from_requests(requested, rows.partition_count, entry_count)

    def _update_factors(
        self, blocks: _RatingBlocks, initial: Factors, fixed: Factors, step_count: int
    ) -> Factors:
        received, gram = blocks.routing.send_rows(fixed), self._reduce_gram(fixed)
        return blocks.rows.map(
            solve_factors, initial, received, gram, self.regularization, step_count
        )

    def _reduce_gram(self, factors: Factors) -> Broadcast[np.ndarray] | None:
        """YᵀY, which only implicit feedback needs."""
        if self.predicts_ratings:
            return None
        return factors.map(_compute_gram).all_gather().map(sum)


def _compute_gram(factors: np.ndarray) -> np.ndarray:
    """In double precision, so that the partition count does not change the next factors."""
    gram = np.zeros((factors.shape[1],) * 2)
    for start in range(0, len(factors), _GRAM_BATCH_ROWS):
        batch = factors[start : start + _GRAM_BATCH_ROWS].astype(np.float64)
        gram += batch.T @ batch
    return gram


def _initialize_factors(hashes: np.ndarray, rows: CsrBlock, rank: int, seed: int) -> np.ndarray:
    """An item with no interactions starts at zero, so that it does not change the Gram matrix."""
    draws = draw_uniform(seed_hashes(hashes, seed)[:, None] + np.arange(rank, dtype=np.uint64))
    return ((draws - 0.5) / np.sqrt(rank)).astype(np.float32) * (rows.lengths > 0)[:, None]


def _append_bias(
    factors: np.ndarray, biases: np.ndarray, rating_counts: np.ndarray, bias_column: int
) -> np.ndarray:
    """Two more factors, (b, 1) for a user and (1, b) for an item, so that x·y adds the biases."""
    extra = np.ones((len(biases), 2), np.float32)
    extra[:, bias_column] = biases
    return np.hstack([factors, extra]) * (rating_counts > 0)[:, None]
