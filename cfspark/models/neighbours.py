"""The base of neighbourhood models: finding the neighbours, and scoring with their weights."""

from __future__ import annotations

from typing import ClassVar, Literal, TypeVar

import numpy as np
from pydantic import Field

from cfspark.data.degrees import DegreeSummary
from cfspark.data.interactions import MIN_WEIGHT, Interactions
from cfspark.distributed.collectives import get_row_indexes
from cfspark.distributed.matrix import SparseMatrix
from cfspark.distributed.product import SparseProduct
from cfspark.distributed.top_k import TopKSpec
from cfspark.distributed.values import Partitioned
from cfspark.kernels.accumulate import Accumulator, ScoreThresholds, Sums
from cfspark.kernels.csr import CsrBlock
from cfspark.kernels.jit import compile_inline
from cfspark.models.base import (
    FittedModel,
    Model,
    ModelState,
    SearchRange,
    SearchSpace,
    WeightedModel,
)
from cfspark.models.similarity import SimilarityPlan, accumulate_overlap_and_dot

T = TypeVar("T")

MAX_NEIGHBOURS = 100_000
NEIGHBOUR_BYTES = 32
"""An index, a score and an overlap, in a block and in its serialized copy."""

# An outlier's degree exceeds both this, and this multiple of the highest ordinary degree.
_MIN_OUTLIER_DEGREE, _MIN_OUTLIER_RATIO = 20_000, 4


@compile_inline
def _accumulate_positive_dot(x: float, y: float) -> Sums:
    return (x * y,)


@compile_inline
def _finalize_scaled_sum(sums: Sums, _row_value: float, item_scale: float, _: Sums) -> float:
    return sums[-1] * item_scale


POSITIVE_SUM = Accumulator(_accumulate_positive_dot, _finalize_scaled_sum)
SIGNED_SUM = Accumulator(accumulate_overlap_and_dot, _finalize_scaled_sum)


class NeighbourhoodModel(WeightedModel):
    """The outer axis has the neighbours. Their vectors are compared along the inner axis."""

    neighbours: int = Field(100, ge=1, le=MAX_NEIGHBOURS)
    """The number of neighbours that are stored for each user or item."""
    normalize: Literal["none", "max", "sum"] = "none"
    """For scoring, divide the positive similarities in each list by their maximum or their sum."""
    power: float = Field(1, ge=0, le=8)
    """The exponent that is applied to each similarity after `normalize`."""

    is_user_based: ClassVar[bool] = False
    """Whether the outer axis is the users."""
    scoring_keys: ClassVar[set[str]] = {
        *("neighbours", "normalize", "power", "trend", "trend_power", "discount"),
        *("scoring", "direction", "voters"),
    }
    """The settings that do not affect the similarities."""

    @property
    def scores_by_candidate(self) -> bool:
        """Whether an item is scored from its own neighbours, and not from the history's."""
        return False

    def plan_similarity(self, data: Interactions) -> SimilarityPlan:
        raise NotImplementedError

    def get_thresholds(self) -> ScoreThresholds:
        return ScoreThresholds(min_score=0.0)

    def orient_pair(self, first: T, second: T) -> tuple[T, T]:
        """Convert (user, item) order to (outer, inner) order, or the reverse."""
        return (first, second) if self.is_user_based else (second, first)

    def orient_matrix(self, matrix: SparseMatrix) -> SparseMatrix:
        """Convert a user by item matrix to an outer by inner matrix, or the reverse."""
        return matrix if self.is_user_based else matrix.T

    def get_inner_degrees(self, data: Interactions) -> DegreeSummary:
        _, inner_degrees = self.orient_pair(*data.degrees["liked"])
        return inner_degrees

    def get_vectors(self, data: Interactions) -> SparseMatrix:
        """The weighted positive interactions, with a row for each id of the outer axis."""
        return self.orient_matrix(self.get_positive_matrix(data))

    def fit_state(
        self, data: Interactions, user_mask: Partitioned[np.ndarray] | None = None
    ) -> ModelState:
        plan = self.plan_similarity(data)
        left = plan.left.rows
        if (max_degree := self._find_max_ordinary_degree(data)) is not None:
            left = left.map(_drop_outlier_columns, plan.left.column_lengths, max_degree)
        outer_size, _ = plan.left.shape
        similarities = SparseProduct(
            left,
            plan.right.columns,
            plan.accumulator,
            width=outer_size,
            right_entry_count=plan.right.entry_count,
            row_values=plan.row_values,
            column_values=plan.column_values,
            thresholds=self.get_thresholds()._replace(constants=plan.constants),
        )
        diagonal = get_row_indexes(left).map(
            lambda indexes: CsrBlock.from_lengths(np.ones(len(indexes), int), indexes)
        )
        priority, _ = self.orient_pair(*data.counts["liked"])
        row_mask = user_mask if self.is_user_based else None
        spec = TopKSpec(self.neighbours, priority, excluded=diagonal, row_mask=row_mask)
        return {"neighbours": similarities.select_top_k(spec).persist()}

    def compute_neighbour_weights(self, fit: FittedModel) -> Partitioned[CsrBlock]:
        """The positive stored similarities, after `neighbours`, `normalize` and `power`."""
        settings = self.neighbours, self.normalize, self.power
        return fit.state["neighbours"].map(_compute_weights, *settings)

    def build_weighted_sum(
        self, data: Interactions, left: Partitioned[CsrBlock], right: Partitioned[CsrBlock]
    ) -> SparseProduct:
        """The positive entries of `left` · `right`, multiplied by each item's scale."""
        if self.is_user_based:
            right_entry_count = data.count_entries("liked")
        else:
            right_entry_count = self.count_neighbour_entries(data)
        return SparseProduct(
            left,
            right,
            SIGNED_SUM if self.use_weights else POSITIVE_SUM,
            width=data.id_mapping.items.size,
            right_entry_count=right_entry_count,
            column_values=self.compute_item_scale(data),
            thresholds=ScoreThresholds(min_score=0.0),
        )

    def count_neighbour_entries(self, data: Interactions) -> int:
        """An upper bound on the entries of the neighbour table."""
        outer_size, _ = self.orient_pair(*data.shape)
        return outer_size * min(outer_size, self.neighbours)

    def estimate_flops(self, data: Interactions) -> float:
        outlier_flops = sum(degree**2 for degree in self._list_outlier_degrees(data))
        fitting_flops = self.get_inner_degrees(data).sum_of_squares - outlier_flops
        return fitting_flops + self._estimate_scoring_flops(data)

    def get_notes(self, data: Interactions) -> list[str]:
        if not (outlier_degrees := self._list_outlier_degrees(data)):
            return []
        outer_axis, inner_axis = self.orient_pair("user", "item")
        return [
            f"{len(outlier_degrees)} {inner_axis}(s) with over {_MIN_OUTLIER_RATIO} times the "
            f"{self._find_max_ordinary_degree(data):,} {outer_axis}s of any other are excluded "
            f"from the {outer_axis} similarities. Their interactions still count as seen."
        ]

    def estimate_row_bytes(self) -> int:
        return NEIGHBOUR_BYTES * self.neighbours

    def shares_state_with(self, fitted: Model) -> bool:
        if not isinstance(fitted, NeighbourhoodModel) or fitted.neighbours < self.neighbours:
            return False
        excluded = self.scoring_keys
        return self.model_dump(exclude=excluded) == fitted.model_dump(exclude=excluded)

    def get_search_space(self, data: Interactions) -> SearchSpace:
        return super().get_search_space(data) | {
            "neighbours": SearchRange(20, 600, log=True),
            "normalize": ["none", "sum", "max"],
            "power": SearchRange(0.6, 2.5),
            "discount": SearchRange(-0.2, 0.4),
        }

    def _estimate_scoring_flops(self, data: Interactions) -> float:
        users, items = data.degrees["used" if self.predicts_ratings else "liked"]
        if self.is_user_based:
            # A user is a neighbour in proportion to their degree, so the mean is size-biased.
            mean_degree = users.sum_of_squares / max(users.entry_count, 1)
            return users.active_count * min(self.neighbours * mean_degree, users.entry_count)
        if self.scores_by_candidate:
            # At worst, every item has the most popular items as its neighbours.
            return items.active_count * items.estimate_top_entries(self.neighbours)
        return items.entry_count * min(self.neighbours, items.active_count)

    def _find_max_ordinary_degree(self, data: Interactions) -> int | None:
        """The highest inner degree below the outliers, such as bots; None if there are none."""
        degrees = self.get_inner_degrees(data).largest
        for higher, lower in zip(degrees[-2::-1], degrees[:0:-1], strict=True):
            if lower and higher > max(_MIN_OUTLIER_DEGREE, _MIN_OUTLIER_RATIO * lower):
                return lower
        return None

    def _list_outlier_degrees(self, data: Interactions) -> list[int]:
        if (max_degree := self._find_max_ordinary_degree(data)) is None:
            return []
        return [degree for degree in self.get_inner_degrees(data).largest if degree > max_degree]


def _drop_outlier_columns(block: CsrBlock, degrees: np.ndarray, max_degree: int) -> CsrBlock:
    return block.filter_entries(degrees[block.indices] <= max_degree)


def _compute_weights(block: CsrBlock, max_count: int, normalize: str, power: float) -> CsrBlock:
    """Each row of `block` is in descending order of similarity."""
    block = block.with_data(value=block.values).truncate_rows(max_count)
    block = block.filter_entries(block.values > 0)
    weights = block.values
    if normalize == "sum":
        weights = weights / block.repeat_per_entry(block.sum_rows(weights))
    elif normalize == "max":
        weights = weights / weights[block.repeat_per_entry(block.indptr[:-1])]
    return block.with_data(value=np.maximum(weights**power, MIN_WEIGHT))
