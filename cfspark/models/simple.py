"""Baseline models, which have no state to fit."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

import numpy as np

from cfspark.data.feedback import HalfLife
from cfspark.data.interactions import Interactions
from cfspark.distributed.collectives import all_gather_vector
from cfspark.distributed.top_k import ScoreMatrix, StoredScores, TopKSpec
from cfspark.distributed.values import Broadcast, Partitioned
from cfspark.kernels.csr import CsrBlock
from cfspark.kernels.fallback import extend_lists, rank_candidates
from cfspark.kernels.hashing import draw_uniform, mix_bits, seed_hashes
from cfspark.kernels.top_k import CandidateIndex, RowConstraints
from cfspark.models.base import FittedModel, Model, SearchRange, SearchSpace


class Popular(Model):
    """Ranks items by their number of positive interactions."""

    kind: Literal["popular"] = "popular"
    half_life: HalfLife | None = None
    """The age at which a positive interaction's weight is halved."""

    def build_scores(self, fit: FittedModel) -> ScoreMatrix:
        return _ItemScores(
            fit.data.compute_recent_popularity(self.half_life), fit.data.seen.map(len)
        )

    def get_search_space(self, data: Interactions) -> SearchSpace:
        if "time" not in data.fields:
            return {}
        return {"half_life": SearchRange(0.5, 1000.0, log=True, unit="%")}


class History(Model):
    """Ranks each user's positive items by weight. It is the baseline for `recommend.repeats`."""

    kind: Literal["history"] = "history"
    half_life: HalfLife | None = None
    """The age at which a positive interaction's weight is halved."""

    def build_scores(self, fit: FittedModel) -> ScoreMatrix:
        return StoredScores(fit.data.get_positive_matrix(True, self.half_life).rows)


class Random(Model):
    """Samples the training items uniformly. Each user's sample is seeded by the user's id."""

    kind: Literal["random"] = "random"
    seed: int = 0
    """The random seed."""

    def build_scores(self, fit: FittedModel) -> ScoreMatrix:
        id_mapping = fit.data.id_mapping
        return _RandomScores(
            user_seeds=id_mapping.users.hashes.map(seed_hashes, self.seed),
            item_hashes=all_gather_vector(id_mapping.items.hashes),
            item_degrees=fit.data.counts["used"].items,
        )


@dataclass(frozen=True)
class _ItemScores:
    """A score matrix whose rows all equal `scores`."""

    scores: Broadcast[np.ndarray]
    row_counts: Partitioned[int]

    def select_top_k(self, spec: TopKSpec) -> Partitioned[CsrBlock]:
        constraints = spec.build_row_constraints(self.row_counts)
        return constraints.map(_select_top_items, self.scores, spec.build_candidate_index())

    def score_pairs(self, pairs: Partitioned[CsrBlock]) -> Partitioned[np.ndarray]:
        return pairs.map(lambda block, scores: scores[block.indices] * 1.0, self.scores)


@dataclass(frozen=True)
class _RandomScores:
    """A recommendation's score is 1 / rank. A pair's score is an independent uniform draw."""

    user_seeds: Partitioned[np.ndarray]
    item_hashes: Broadcast[np.ndarray]
    item_degrees: Broadcast[np.ndarray]

    def select_top_k(self, spec: TopKSpec) -> Partitioned[CsrBlock]:
        constraints = spec.build_row_constraints(self.user_seeds.map(len))
        return constraints.map(
            _sample_items, self.user_seeds, self.item_degrees, spec.build_candidate_index()
        )

    def score_pairs(self, pairs: Partitioned[CsrBlock]) -> Partitioned[np.ndarray]:
        return pairs.map(_draw_pair_scores, self.user_seeds, self.item_hashes)


def _select_top_items(
    constraints: RowConstraints, scores: np.ndarray, candidates: CandidateIndex
) -> CsrBlock:
    empty = CsrBlock.create_empty(len(constraints.row_mask))
    block = extend_lists(empty, rank_candidates(scores, candidates), constraints, candidates)
    return block.with_data(value=scores[block.indices].astype(np.float64))


def _sample_items(
    constraints: RowConstraints,
    user_seeds: np.ndarray,
    item_degrees: np.ndarray,
    candidates: CandidateIndex,
) -> CsrBlock:
    # In id order, which new interactions change less than they change the popularity order.
    slots = candidates.slots[(candidates.slots >= 0) & (item_degrees > 0)].astype(np.int64)
    empty = CsrBlock.create_empty(len(user_seeds))
    block = extend_lists(empty, slots, constraints, candidates, user_seeds)
    return block.with_data(value=1 / (1.0 + block.ranks))


def _draw_pair_scores(
    pairs: CsrBlock, user_seeds: np.ndarray, item_hashes: np.ndarray
) -> np.ndarray:
    return draw_uniform(pairs.repeat_per_entry(mix_bits(user_seeds)) ^ item_hashes[pairs.indices])
