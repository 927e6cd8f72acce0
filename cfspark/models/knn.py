"""UserCF and ItemCF: one algorithm, with the axes swapped."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Annotated, ClassVar, Literal

import numpy as np
from pydantic import Field, field_validator

from cfspark.data.degrees import DegreeSummary
from cfspark.data.interactions import Interactions
from cfspark.distributed.collectives import transpose_matrix
from cfspark.distributed.product import SparseProduct
from cfspark.distributed.values import Partitioned
from cfspark.kernels.accumulate import Accumulator, ScoreThresholds, Sums
from cfspark.kernels.csr import CsrBlock
from cfspark.kernels.jit import compile_inline
from cfspark.models.base import FittedModel, ModelState, SearchRange, SearchSpace, TableAxes
from cfspark.models.baseline import (
    centre_rows,
    compute_biases,
    compute_residuals,
    compute_row_means,
)
from cfspark.models.neighbours import NeighbourhoodModel
from cfspark.models.similarity import MEASURES, RATING_MEASURES, SimilarityPlan

# The measures that read each of these settings.
_MEASURES_BY_SETTING = {
    "alpha": ["cosine"],
    "damping": ["cosine"],
    "k1": ["bm25"],
    "b": ["bm25"],
    "shrinkage": ["cosine", "jaccard", *RATING_MEASURES],
}


@compile_inline
def _accumulate_user_neighbour(similarity: float, rating: float) -> Sums:
    return 1.0, similarity, similarity * rating


@compile_inline
def _accumulate_item_neighbour(rating: float, similarity: float) -> Sums:
    return 1.0, similarity, similarity * rating


@compile_inline
def _finalize_weighted_mean(sums: Sums, user_offset: float, item_offset: float, _: Sums) -> float:
    _count, weight_sum, weighted_rating_sum = sums
    return user_offset + item_offset + weighted_rating_sum / weight_sum


_USER_WEIGHTED_MEAN = Accumulator(_accumulate_user_neighbour, _finalize_weighted_mean)
_ITEM_WEIGHTED_MEAN = Accumulator(_accumulate_item_neighbour, _finalize_weighted_mean)


class KNN(NeighbourhoodModel):
    similarity: str = "cosine"
    """The similarity measure; docs/formulas.md defines each one."""
    alpha: float = Field(0.5, ge=0, le=1)
    """For `cosine`: the asymmetry of the norms. A value above 0.5 penalizes popular neighbours."""
    damping: Annotated[float, Field(ge=0, le=4)] | Literal["log"] = 0.0
    """For `cosine`: an entry that n vectors have in common has the weight n^−damping, or with
    `"log"` 1 / ln(1 + n)."""
    shrinkage: float = Field(0, ge=0)
    """Shrinks similarities with a small overlap towards 0."""
    k1: float = Field(1.2, ge=0, le=1000)
    """For `bm25`: the saturation parameter. Weights saturate more slowly with a higher value."""
    b: float = Field(0.75, ge=0, le=1)
    """For `bm25`: the strength of length normalization."""
    min_overlap: int = Field(1, ge=1)
    """The minimum number of entries that two neighbours have in common."""
    min_similarity: float = Field(0, allow_inf_nan=True, lt=math.inf)
    """Keep only neighbours with a higher similarity; `-inf` keeps all."""
    scoring: Literal["sum", "mean", "centred", "baseline"] = "sum"
    """`sum` adds neighbour weights over positive interactions. The others predict a rating."""
    voters: int | None = Field(None, ge=1)
    """For predicting a rating: use at most this many of the nearest neighbours that have one."""

    @field_validator("similarity")
    @classmethod
    def _validate_similarity(cls, name: str) -> str:
        if name not in MEASURES:
            raise ValueError(f'"{name}" is not one of {", ".join(MEASURES)}')
        return name

    @property
    def predicts_ratings(self) -> bool:
        return self.scoring != "sum"

    def get_notes(self, data: Interactions) -> list[str]:
        notes = super().get_notes(data)
        unused = [
            key for key, names in _MEASURES_BY_SETTING.items() if self.similarity not in names
        ]
        unused += ["trend", "discount"] if self.predicts_ratings else ["voters"]
        if ignored := [k for k in unused if getattr(self, k) != KNN.model_fields[k].default]:
            notes.append(
                f'With similarity = "{self.similarity}" and scoring = "{self.scoring}", these '
                f"settings have no effect: {', '.join(ignored)}."
            )
        return notes

    def plan_similarity(self, data: Interactions) -> SimilarityPlan:
        return MEASURES[self.similarity](self, data)

    def get_thresholds(self) -> ScoreThresholds:
        min_score = self.min_similarity
        # A similarity that exceeds `min_similarity` only by a rounding error is not kept.
        min_score += abs(min_score) * 1e-12 if math.isfinite(min_score) else 0
        return ScoreThresholds(min_first_sum=float(self.min_overlap), min_score=float(min_score))

    def get_inner_degrees(self, data: Interactions) -> DegreeSummary:
        subset = "used" if self.similarity in RATING_MEASURES else "liked"
        _, inner_degrees = self.orient_pair(*data.degrees[subset])
        return inner_degrees

    def build_weighted_mean(
        self, data: Interactions, neighbour_weights: Partitioned[CsrBlock]
    ) -> SparseProduct:
        """offset + Σ s·(r − the neighbour's offset) / Σ s"""
        ratings, user_offsets, item_offsets = data.ratings, None, None
        if self.scoring == "baseline":
            biases = compute_biases(data)
            ratings, user_offsets, item_offsets = compute_residuals(data), biases.user, biases.item
        elif self.scoring == "centred":
            vectors = self.orient_matrix(ratings)
            user_offsets, item_offsets = self.orient_pair(compute_row_means(vectors), None)
            ratings = self.orient_matrix(centre_rows(vectors))
        if self.is_user_based:
            left, right, accumulator = neighbour_weights, ratings.rows, _USER_WEIGHTED_MEAN
            right_entry_count = ratings.entry_count
        else:
            left, right, accumulator = ratings.rows, neighbour_weights, _ITEM_WEIGHTED_MEAN
            right_entry_count = self.count_neighbour_entries(data)
        return SparseProduct(
            left,
            right,
            accumulator,
            width=data.id_mapping.items.size,
            right_entry_count=right_entry_count,
            row_values=user_offsets,
            column_values=item_offsets,
            thresholds=ScoreThresholds(max_contributors=self.voters or 0),
        )

    def get_search_space(self, data: Interactions) -> SearchSpace:
        if self.predicts_ratings:
            space: SearchSpace = {"neighbours": SearchRange(40, 2000, log=True)}
            space["voters"] = SearchRange(10, 100, log=True)
            if self.similarity in RATING_MEASURES:
                space["shrinkage"] = SearchRange(5.0, 500.0, log=True)
            return space
        space = super().get_search_space(data)
        if self.similarity == "cosine":
            space |= {"alpha": SearchRange(0.1, 0.9), "damping": SearchRange(0.0, 1.2)}
        if self.similarity == "bm25":
            space |= {"k1": SearchRange(0.1, 100.0, log=True), "b": SearchRange(0.0, 1.0)}
        return space


class UserKNN(KNN):
    """UserCF: score(u, i) = Σ s(u, v) over u's neighbours v that have i as a positive item."""

    kind: Literal["user_knn"] = "user_knn"

    tables: ClassVar[Mapping[str, TableAxes]] = {"neighbours": TableAxes("user", "user")}
    is_user_based: ClassVar[bool] = True
    contribution_axis: ClassVar[str | None] = "user"

    def build_scores(self, fit: FittedModel) -> SparseProduct:
        data, neighbour_weights = fit.data, self.compute_neighbour_weights(fit)
        if self.predicts_ratings:
            return self.build_weighted_mean(data, neighbour_weights)
        return self.build_weighted_sum(data, neighbour_weights, self.get_positive_matrix(data).rows)

    def update_state(
        self, data: Interactions, state: ModelState, changed: Partitioned[np.ndarray]
    ) -> ModelState:
        neighbours = state["neighbours"]
        stale_mask = neighbours.map(_find_stale_users, changed, data.counts["seen"].users)
        refitted = self.fit_state(data, stale_mask)["neighbours"]
        return {"neighbours": neighbours.map(_replace_rows, refitted, stale_mask).persist()}


class ItemKNN(KNN):
    """ItemCF: score(u, i) = Σ s(j, i) over u's positive items j that have i as a neighbour."""

    kind: Literal["item_knn"] = "item_knn"
    direction: Literal["history", "candidate"] = "history"
    """For `sum`: use the neighbours of each item in the history, or those of the candidate item."""

    tables: ClassVar[Mapping[str, TableAxes]] = {"neighbours": TableAxes("item", "item")}

    @property
    def scores_by_candidate(self) -> bool:
        return self.predicts_ratings or self.direction == "candidate"

    def build_scores(self, fit: FittedModel) -> SparseProduct:
        data, neighbour_weights = fit.data, self.compute_neighbour_weights(fit)
        if self.voters:
            neighbour_weights = neighbour_weights.map(
                lambda block: block.with_data(value=block.values, rank=block.ranks)
            )
        if self.scores_by_candidate:
            neighbour_weights = transpose_matrix(neighbour_weights, data.id_mapping.items.size)
        if self.predicts_ratings:
            return self.build_weighted_mean(data, neighbour_weights)
        return self.build_weighted_sum(data, self.get_positive_matrix(data).rows, neighbour_weights)

    def get_search_space(self, data: Interactions) -> SearchSpace:
        space = super().get_search_space(data)
        if not self.predicts_ratings:
            space["direction"] = ["history", "candidate"]
        return space


def _find_stale_users(
    neighbours: CsrBlock, changed_mask: np.ndarray, history_lengths: np.ndarray
) -> np.ndarray:
    """The changed users, and those with a neighbour that no longer has any interactions."""
    return changed_mask | (neighbours.sum_rows(history_lengths[neighbours.indices] == 0) > 0)


def _replace_rows(block: CsrBlock, replacements: CsrBlock, row_mask: np.ndarray) -> CsrBlock:
    """`replacements` has entries only in the rows that `row_mask` selects."""
    retained = block.filter_entries(block.repeat_per_entry(~row_mask))
    return CsrBlock.stack_columns([retained, replacements])
