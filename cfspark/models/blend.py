"""A weighted sum of other models."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Annotated, Literal

import numpy as np
from pydantic import Field

from cfspark.distributed.top_k import ScoreMatrix, StoredScores, TopKSpec
from cfspark.distributed.values import Partitioned, map_partitions
from cfspark.kernels.csr import CsrBlock
from cfspark.models.base import FittedModel, Model

# Each model supplies this many candidates for each of the K recommendations.
_CANDIDATE_FACTOR = 10
# A blended score depends on K. `score_pairs` uses this value.
_PAIR_SCORING_K = 10


class Blend(Model):
    """Σ weight · score / the user's top score, over each model's top 10·k. A missing score is 0."""

    kind: Literal["blend"] = "blend"
    weights: dict[str, Annotated[float, Field(gt=0, le=1e6)]] = Field(min_length=1)
    """The weight of each model, by its name."""

    @property
    def parts(self) -> list[str]:
        return list(self.weights)

    def build_scores(self, fit: FittedModel) -> ScoreMatrix:
        return _BlendedScores(fit, self.weights)


def get_candidates(part: FittedModel, spec: TopKSpec) -> Partitioned[CsrBlock]:
    """One model's candidates for a blend's `spec`, divided by each row's top score."""
    candidate_spec = replace(
        spec, k=_CANDIDATE_FACTOR * spec.k, max_per_group=_CANDIDATE_FACTOR * spec.max_per_group
    )
    return part.build_scores().select_top_k(candidate_spec).map(_normalize_scores)


def combine_candidates(
    candidates: dict[str, Partitioned[CsrBlock]], weights: dict[str, float]
) -> StoredScores:
    """The weighted sum of `candidates`. Both arguments are keyed by model name."""
    blocks = (candidates[name] for name in weights)
    return StoredScores(map_partitions(_stack_weighted_blocks, list(weights.values()), *blocks))


@dataclass(frozen=True)
class _BlendedScores:
    fit: FittedModel
    weights: dict[str, float]

    def select_top_k(self, spec: TopKSpec) -> Partitioned[CsrBlock]:
        return self._combine_parts(spec).select_top_k(spec)

    def score_pairs(self, pairs: Partitioned[CsrBlock]) -> Partitioned[np.ndarray]:
        data, user_mask = self.fit.data, pairs.map(lambda block: block.lengths > 0)
        spec = TopKSpec(_PAIR_SCORING_K, data.popularity, excluded=data.seen, row_mask=user_mask)
        return self._combine_parts(spec).score_pairs(pairs)

    def _combine_parts(self, spec: TopKSpec) -> StoredScores:
        candidates = {name: get_candidates(part, spec) for name, part in self.fit.parts.items()}
        return combine_candidates(candidates, self.weights)


def _normalize_scores(block: CsrBlock) -> CsrBlock:
    """Each row of `block` is in descending order."""
    top_scores = np.abs(block.values[block.repeat_per_entry(block.indptr[:-1])])
    return block.with_data(value=block.values / np.where(top_scores > 0, top_scores, 1))


def _stack_weighted_blocks(weights: list[float], *blocks: CsrBlock) -> CsrBlock:
    return CsrBlock.stack_columns(
        [
            block.with_data(value=block.values * weight)
            for block, weight in zip(blocks, weights, strict=True)
        ]
    )
