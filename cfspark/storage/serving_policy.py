"""The settings and rules that are stored with models."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from cfspark.data.entity_table import CategoricalColumn
from cfspark.data.interactions import Interactions
from cfspark.distributed.top_k import TopKSpec
from cfspark.distributed.values import Partitioned
from cfspark.recommendation.recommender import RecommendSettings
from cfspark.recommendation.rules import Rules


@dataclass(frozen=True)
class ServingPolicy:
    """Everything besides the models and interactions that determines the recommendations."""

    settings: RecommendSettings
    rules: Rules
    top_k: TopKSpec
    """The top-K selection under `settings` and `rules`. Its `row_mask` selects the served users."""
    user_groups: CategoricalColumn | None
    """The users' `settings.fill_by` attribute."""

    @staticmethod
    def from_settings(
        data: Interactions,
        settings: RecommendSettings,
        rules: Rules,
        user_mask: Partitioned[np.ndarray] | None,
        user_groups: CategoricalColumn | None = None,
    ) -> ServingPolicy:
        """`user_mask` selects the users to serve; None selects all."""
        top_k = rules.build_top_k_spec(data, settings.k, settings.repeats, user_mask)
        return ServingPolicy(settings, rules, top_k, user_groups)
