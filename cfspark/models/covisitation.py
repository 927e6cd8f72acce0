"""Co-visitation: the items that follow closely on a user's latest ones."""

from __future__ import annotations

from collections.abc import Mapping
from typing import ClassVar, Literal

import numpy as np
from pydantic import Field

from cfspark.data.interactions import MIN_WEIGHT, Interactions
from cfspark.data.sequences import count_later_baskets, sort_by_time
from cfspark.distributed.collectives import gather_rows, get_row_indexes, transpose_matrix
from cfspark.distributed.product import SparseProduct
from cfspark.distributed.top_k import TopKSpec
from cfspark.distributed.values import Partitioned
from cfspark.kernels.csr import CsrBlock
from cfspark.kernels.windows import PairWeights, select_window_top_k
from cfspark.models.base import (
    FittedModel,
    ModelState,
    PersonalizedModel,
    SearchRange,
    SearchSpace,
    SequenceModel,
    TableAxes,
)
from cfspark.models.neighbours import MAX_NEIGHBOURS, NEIGHBOUR_BYTES, POSITIVE_SUM


class Covisitation(SequenceModel, PersonalizedModel):
    """s(j, i) = Σ max(d, 1)^−distance_power / (n_j^source_power · n_i^target_power).

    The sum is over the events of i within `window` events of one of j in a user's sequence, d
    baskets apart; n counts an item's users. score(u, i) = Σ decay^age · s(j, i) over u's positive
    items j, where an age counts the later times at which u last had another item.
    """

    kind: Literal["covisitation"] = "covisitation"
    window: int = Field(10, ge=1, le=1000)
    """The number of events before and after an event that it is paired with."""
    distance_power: float = Field(0.6, ge=0, le=4)
    """Lowers the weight of a pair with the baskets between its events."""
    backward: float = Field(0.7, gt=0, le=10)
    """A further factor on a pair in which i precedes j."""
    source_power: float = Field(0.6, ge=0, le=2)
    """Lowers the weight of a popular item of the history."""
    target_power: float = Field(0.2, ge=0, le=2)
    """Penalizes popular neighbours."""
    neighbours: int = Field(100, ge=1, le=MAX_NEIGHBOURS)
    """The number of neighbours that are stored for each item."""
    decay: float = Field(0.7, gt=0, le=1)
    """The factor by which each later step lowers the weight of an item of the history."""
    self_weight: float = Field(1, ge=0, le=100)
    """s(j, j) as a multiple of j's highest similarity, for `recommend.repeats`."""

    tables: ClassVar[Mapping[str, TableAxes]] = {"neighbours": TableAxes("item", "item")}
    contribution_axis: ClassVar[str | None] = "item"

    def fit_state(
        self, data: Interactions, user_mask: Partitioned[np.ndarray] | None = None
    ) -> ModelState:
        self.require_times(data)
        sequences = data.get_sequences()
        positions = sequences.map(lambda block: block.with_data(position=block.ranks))
        occurrences = transpose_matrix(positions, data.shape[1])
        users = occurrences.map(lambda block: block.indices)
        powers = self.distance_power, self.source_power, self.target_power
        neighbours = occurrences.map(
            select_window_top_k,
            get_row_indexes(occurrences),
            gather_rows(sequences, users, data.count_entries("liked")),
            data.popularity.map(_compute_pair_weights, *powers, self.window, self.backward),
            TopKSpec(self.neighbours, data.popularity).build_candidate_index(),
        )
        return {"neighbours": neighbours.persist()}

    def build_scores(self, fit: FittedModel) -> SparseProduct:
        data, neighbours = fit.data, fit.state["neighbours"]
        self.require_times(data)
        item_count = data.shape[1]
        return SparseProduct(
            data.merged.map(_weight_history, self.decay),
            neighbours.map(_add_diagonal, get_row_indexes(neighbours), self.self_weight),
            POSITIVE_SUM,
            width=item_count,
            right_entry_count=item_count * min(item_count, self.neighbours + 1),
            column_values=self.compute_item_scale(data),
        )

    def estimate_flops(self, data: Interactions) -> float:
        return float(data.count_entries("liked") * (2 * self.window + self.neighbours))

    def estimate_row_bytes(self) -> int:
        return NEIGHBOUR_BYTES * self.neighbours

    def get_search_space(self, data: Interactions) -> SearchSpace:
        return super().get_search_space(data) | {
            "window": SearchRange(2, 50, log=True),
            "distance_power": SearchRange(0.0, 1.5),
            "backward": SearchRange(0.1, 1.0),
            "source_power": SearchRange(0.2, 1.0),
            "target_power": SearchRange(0.0, 0.6),
            "decay": SearchRange(0.4, 1.0),
            "self_weight": SearchRange(0.3, 10.0, log=True),
        }


def _compute_pair_weights(
    popularity: np.ndarray,
    distance_power: float,
    source_power: float,
    target_power: float,
    window: int,
    backward: float,
) -> PairWeights:
    distances, counts = np.maximum(np.arange(window + 1), 1.0), np.maximum(popularity, 1.0)
    factors = counts**-source_power, counts**-target_power
    return PairWeights(window, distances**-distance_power, float(backward), *factors)


def _weight_history(merged: CsrBlock, decay: float) -> CsrBlock:
    history = sort_by_time(merged, merged.data["liked"])
    return history.with_data(value=np.maximum(decay ** count_later_baskets(history), MIN_WEIGHT))


def _add_diagonal(neighbours: CsrBlock, indexes: np.ndarray, self_weight: float) -> CsrBlock:
    """Each row of `neighbours` is in descending order. One with no entries gets none."""
    has_entry = (neighbours.lengths > 0) & (self_weight > 0)
    values = self_weight * neighbours.values[neighbours.indptr[:-1][has_entry]]
    diagonal = CsrBlock.from_lengths(has_entry, indexes[has_entry], value=values)
    return CsrBlock.stack_columns([diagonal, neighbours.with_data(value=neighbours.values)])
