"""Buy it again: the items that a user is most likely to put in another basket."""

from __future__ import annotations

from collections.abc import Mapping
from typing import ClassVar, Literal

import numpy as np
from pydantic import Field

from cfspark.data.interactions import MIN_WEIGHT, Interactions
from cfspark.distributed.collectives import all_reduce
from cfspark.distributed.top_k import ScoreMatrix, StoredScores
from cfspark.distributed.values import Partitioned
from cfspark.kernels.csr import CsrBlock
from cfspark.models.base import (
    FittedModel,
    ModelState,
    SearchRange,
    SearchSpace,
    SequenceModel,
    TableAxes,
)


class Repurchase(SequenceModel):
    """score(u, i) = r_i^rate_power · Σ decay^age over u's baskets with i, whatever the quantity.

    An age counts u's later baskets. r_i is the fraction of its buyers' baskets, after their first
    with i, that have i; `prior` baskets at the rate of all items are added to those.
    """

    kind: Literal["repurchase"] = "repurchase"
    decay: float = Field(0.95, gt=0, le=1)
    """The factor by which each later basket lowers a basket's weight."""
    rate_power: float = Field(0.5, ge=0, le=4)
    """The exponent of the item's repurchase rate."""
    prior: float = Field(100, gt=0)
    """Shrinks the rate of an item with few buyers towards that of all items."""

    tables: ClassVar[Mapping[str, TableAxes]] = {"scores": TableAxes("user", "item")}

    def fit_state(
        self, data: Interactions, user_mask: Partitioned[np.ndarray] | None = None
    ) -> ModelState:
        self.require_times(data)
        item_count = data.shape[1]
        purchases = data.get_sequences().map(_merge_baskets, self.decay).persist()

        def sum_by_item(block: CsrBlock) -> np.ndarray:
            """Whole numbers, so that the order of summation cannot change them."""
            names = ("repeat_count", "later_basket_count")
            return np.stack(
                [np.bincount(block.indices, block.data[n], item_count) for n in names], 1
            )

        rates = all_reduce(purchases.map(sum_by_item), 2 * item_count).map(
            _compute_rates, self.prior
        )
        scores = purchases.map(
            lambda block, factors: block.with_data(value=block.values * factors[block.indices]),
            rates.map(np.power, self.rate_power),
        )
        return {"scores": scores.persist()}

    def update_state(
        self, data: Interactions, state: ModelState, changed: Partitioned[np.ndarray]
    ) -> ModelState:
        """A fit is linear in the rows, so it costs no more than an update."""
        return self.fit_state(data)

    def build_scores(self, fit: FittedModel) -> ScoreMatrix:
        return StoredScores(fit.state["scores"])

    def get_search_space(self, data: Interactions) -> SearchSpace:
        return {
            "decay": SearchRange(0.5, 1.0),
            "rate_power": SearchRange(0.0, 2.0),
            "prior": SearchRange(3.0, 3000.0, log=True),
        }


def _merge_baskets(sequences: CsrBlock, decay: float) -> CsrBlock:
    """An entry for each of a user's items: its decayed count, and the terms of its rate."""
    order = np.lexsort((sequences.indices, sequences.row_indices))
    by_item = sequences.select_entries(sequences.indptr, order)
    is_first = by_item.find_entries(by_item) == np.arange(len(order))
    pairs, ages = np.cumsum(is_first) - 1, by_item.data["age"]
    merged = by_item.filter_entries(is_first)
    return merged.with_data(
        value=np.maximum(np.bincount(pairs, decay**ages), MIN_WEIGHT),
        repeat_count=np.bincount(pairs) - 1,
        later_basket_count=merged.data["age"],
    )


def _compute_rates(sums: np.ndarray, prior: float) -> np.ndarray:
    """`sums` has each item's repeats and later baskets. With no repeats, all rates are equal."""
    repeat_counts, basket_counts = sums.T
    mean_rate = (repeat_counts.sum() + 1) / (basket_counts.sum() + 1)
    return (repeat_counts + prior * mean_rate) / (basket_counts + prior)
