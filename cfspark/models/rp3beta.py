"""RP3beta (Paudel et al. 2016): a three-step random walk, with a penalty on popular items."""

from __future__ import annotations

from collections.abc import Mapping
from typing import ClassVar, Literal

import numpy as np
from pydantic import Field

from cfspark.data.interactions import Interactions
from cfspark.distributed.product import SparseProduct
from cfspark.kernels.accumulate import Accumulator, Sums
from cfspark.kernels.jit import compile_inline
from cfspark.models.base import FittedModel, SearchRange, SearchSpace, TableAxes
from cfspark.models.neighbours import NeighbourhoodModel
from cfspark.models.similarity import SimilarityPlan, accumulate_overlap_and_dot


@compile_inline
def _finalize_walk(sums: Sums, source_factor: float, target_factor: float, _: Sums) -> float:
    return sums[1] * source_factor * target_factor


class RP3Beta(NeighbourhoodModel):
    """s(j, i) = Σ (1/n_j)^α (1/n_u)^α / n_i^β over the users u that items j and i have in common.

    Only positive interactions count, and n is the number of those.
    """

    kind: Literal["rp3beta"] = "rp3beta"
    alpha: float = Field(1, ge=0, le=4)
    """α, the exponent of each transition probability."""
    beta: float = Field(0.5, ge=0, le=4)
    """β, the exponent of the popularity penalty on the target item."""

    tables: ClassVar[Mapping[str, TableAxes]] = {"neighbours": TableAxes("item", "item")}

    def plan_similarity(self, data: Interactions) -> SimilarityPlan:
        item_users = data.get_positive_matrix().T
        item_degrees = item_users.row_lengths.map(np.maximum, 1.0)
        user_degrees = item_users.column_lengths.map(np.maximum, 1.0)
        transitions = item_users.map_values(
            lambda _, __, factor: factor, by_column=user_degrees.map(np.power, -self.alpha)
        )
        return SimilarityPlan(
            Accumulator(accumulate_overlap_and_dot, _finalize_walk),
            left=transitions,
            right=item_users,
            row_values=item_degrees.map(np.power, -self.alpha),
            column_values=item_degrees.map(np.power, -self.beta),
        )

    def build_scores(self, fit: FittedModel) -> SparseProduct:
        histories = self.get_positive_matrix(fit.data).rows
        return self.build_weighted_sum(fit.data, histories, self.compute_neighbour_weights(fit))

    def get_search_space(self, data: Interactions) -> SearchSpace:
        return super().get_search_space(data) | {
            "alpha": SearchRange(0.2, 1.3),
            "beta": SearchRange(0.0, 0.9),
        }
