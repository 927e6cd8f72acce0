"""Fits models on a fold's training rows, and evaluates their lists as they would be served."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Annotated, Literal, NamedTuple, Self

import numpy as np
from pydantic import Field, model_validator

from cfspark.common.errors import InputError
from cfspark.common.progress import Progress
from cfspark.common.settings import Settings
from cfspark.data.entity_table import CategoricalColumn
from cfspark.data.events import EventTable
from cfspark.data.feedback import FeedbackSettings
from cfspark.data.interactions import Interactions
from cfspark.distributed.top_k import TopKSpec
from cfspark.distributed.values import Partitioned, materialize_values
from cfspark.evaluation.evaluator import Evaluator
from cfspark.evaluation.results import LOWER_IS_BETTER, EvaluationResults, MetricKey
from cfspark.evaluation.segments import build_detailed_dimensions
from cfspark.evaluation.splits import Fold, Split, Splitter
from cfspark.evaluation.stability import add_fake_profiles, compute_list_overlap
from cfspark.kernels.csr import CsrBlock
from cfspark.models.base import FittedModel, Model, ModelState
from cfspark.models.fitting import ModelSet
from cfspark.models.simple import Popular
from cfspark.recommendation.recommender import MAX_K, Recommender, RecommendSettings
from cfspark.recommendation.rules import Rules

Metric = Literal[
    "ndcg", "precision", "recall", "map", "mrr", "hit_rate", "precision_pooled", "recall_pooled",
    "serendipity", "rmse", "mae",
]  # fmt: skip
SampleCallback = Callable[
    [ModelSet, Mapping[str, Partitioned[CsrBlock]], TopKSpec, Partitioned[CsrBlock]], None
]
"""Receives the models, their lists, the top-K spec and the ground truth while they are cached."""


class EvaluationSettings(Settings):
    split: Split = "auto"
    """Which rows are held out. `none` skips the comparison."""
    holdout: float = Field(0.1, gt=0, lt=1)
    """The fraction of rows that is held out."""
    folds: int = Field(1, ge=1, le=100)
    """Repeat the comparison: on k folds for `random`, else on windows rolling back in time."""
    metric: Metric = "ndcg"
    """The primary metric, by which models are ranked at `recommend.k`."""
    k: list[Annotated[int, Field(ge=1, le=MAX_K)]] = Field(default=[], max_length=20)
    """Further cut-offs to report."""
    fake_profiles: float = Field(0, ge=0, le=1)
    """For `robustness`: fit each model once more, with this fraction of fake users added."""
    seed: int = 0
    """The seed of the random split and the fake profiles."""

    @model_validator(mode="after")
    def _check_total_holdout(self) -> Self:
        if self.split != "random" and self.folds * self.holdout >= 1:
            raise ValueError("folds × holdout leaves no rows to train on")
        return self


@dataclass(frozen=True)
class EvaluationProtocol:
    """The parameters of a comparison, apart from its events and its models."""

    settings: EvaluationSettings
    recommend: RecommendSettings
    feedback: FeedbackSettings
    rules: Rules = field(default_factory=Rules)
    user_groups: CategoricalColumn | None = None
    user_labels: Mapping[str, CategoricalColumn] = field(default_factory=dict)
    item_labels: Mapping[str, CategoricalColumn] = field(default_factory=dict)

    @property
    def ks(self) -> list[int]:
        return list(dict.fromkeys([self.recommend.k, *self.settings.k]))

    def split_events(
        self, events: EventTable, warn: Callable[[str], None] | None = None
    ) -> tuple[str, list[Fold]]:
        """`warn` receives a message if the holdout is widened or the split falls back."""
        settings, repeats = self.settings, self.recommend.repeats
        splitter = Splitter(
            events, settings.holdout, settings.folds, settings.seed, self.feedback, repeats
        )
        return splitter.create_folds(settings.split, warn)

    def prepare_fold(self, fold: Fold) -> FoldEvaluation | None:
        """None if `fold` has no positive training interaction, or no ground truth."""
        train, repeats = Interactions.from_events(fold.train, self.feedback), self.recommend.repeats
        evaluator = Evaluator.from_events(train, fold.held_out, repeats)
        user_count = evaluator.warm_user_count + evaluator.cold_user_count
        if not (train.count_entries("liked") and user_count):
            return None
        top_k = self.rules.build_top_k_spec(train, max(self.ks), repeats, evaluator.user_mask)
        recommender = Recommender(train, top_k, self.recommend, self.user_groups)
        return FoldEvaluation(self, fold, evaluator, recommender)


class _ModelOutputs(NamedTuple):
    recommendations: dict[str, Partitioned[CsrBlock]]
    predictions: dict[str, Partitioned[np.ndarray]]


@dataclass(frozen=True)
class FoldEvaluation:
    """One fold's cached interactions, on which any number of models can be evaluated."""

    protocol: EvaluationProtocol
    fold: Fold
    evaluator: Evaluator
    recommender: Recommender

    def create_model_set(
        self, models: Mapping[str, Model], states: Mapping[str, ModelState] | None = None
    ) -> ModelSet:
        return ModelSet(models, self.evaluator.train, self.evaluator.user_mask, states)

    def can_predict_ratings(self, model: Model) -> bool:
        return model.predicts_ratings and "rating" in self.evaluator.fields

    def compare(
        self,
        models: Mapping[str, Model],
        external_lists: Mapping[str, Partitioned[CsrBlock]],
        progress: Progress,
        states: Mapping[str, ModelState] | None = None,
        sample_callback: SampleCallback | None = None,
    ) -> EvaluationResults:
        """All metrics of `models` and `external_lists`. A model in `states` is not fitted again."""
        settings = self.protocol.settings
        needs_ratings = settings.metric in LOWER_IS_BETTER
        if needs_ratings and not any(map(self.can_predict_ratings, models.values())):
            raise InputError(
                f'evaluate.metric = "{settings.metric}" needs ratings, and a model that predicts '
                "them."
            )
        model_set, outputs = self.create_model_set(models, states), _ModelOutputs({}, {})
        groups = model_set.group_by_job(model_set.list_dependencies(list(models)))
        # A single group shares the job that computes the metrics.
        final_group = groups.pop() if len(groups) == 1 else []
        for names in groups:
            with progress.time_step(_format_step(names)):
                self._add_outputs(outputs, model_set, names)
                materialize_values(*outputs.recommendations.values(), *outputs.predictions.values())
        with progress.time_step(_format_step(final_group) if final_group else "Compute metrics"):
            self._add_outputs(outputs, model_set, final_group)
            lists = {name: outputs.recommendations[name] for name in models}
            results = self._compute_metrics(lists | dict(external_lists), outputs.predictions)
            if sample_callback:
                sample_callback(
                    model_set, lists, self.recommender.top_k, self.evaluator.ground_truth
                )
        if settings.fake_profiles:
            with progress.time_step("Add fake profiles"):
                results.values.update(self._compute_robustness(models, outputs.recommendations))
        return results

    def _add_outputs(self, outputs: _ModelOutputs, model_set: ModelSet, names: list[str]) -> None:
        for name in names:
            fitted = model_set.fit_model(name)
            outputs.recommendations[name] = self.recommender.recommend(fitted).persist()
            if self.can_predict_ratings(fitted.model):
                outputs.predictions[name] = fitted.predict(self.evaluator.held_out).persist()

    def _compute_metrics(
        self,
        recommendations: Mapping[str, Partitioned[CsrBlock]],
        predictions: Mapping[str, Partitioned[np.ndarray]],
    ) -> EvaluationResults:
        protocol, evaluator = self.protocol, self.evaluator
        popular_scores = FittedModel(Popular(), evaluator.train, {}).build_scores()
        popular = popular_scores.select_top_k(self.recommender.top_k)
        dimensions = build_detailed_dimensions(
            evaluator.ground_truth,
            "time" in evaluator.fields,
            evaluator.train,
            protocol.user_labels,
            protocol.item_labels,
        )
        return evaluator.compute_results(
            recommendations, predictions, protocol.settings.metric, protocol.ks, popular, dimensions
        )

    def _compute_robustness(
        self, models: Mapping[str, Model], clean_lists: Mapping[str, Partitioned[CsrBlock]]
    ) -> dict[MetricKey, float]:
        """The overlap of `clean_lists` with the lists of a second fit, with fake profiles."""
        settings, ks, top_k = self.protocol.settings, self.protocol.ks, self.recommender.top_k
        events = add_fake_profiles(
            self.fold.train, self.evaluator.train, settings.fake_profiles, settings.seed
        )
        attacked = Interactions.from_events(events, self.protocol.feedback)

        def pad_rows(rows: Partitioned[CsrBlock]) -> Partitioned[CsrBlock]:
            return rows.map(lambda block, seen: block.pad_rows(len(seen)), attacked.seen)

        user_mask = pad_rows(self.evaluator.ground_truth).map(lambda block: block.lengths > 0)
        excluded = top_k.excluded and pad_rows(top_k.excluded)
        top_k = replace(top_k, priority=attacked.popularity, excluded=excluded, row_mask=user_mask)
        model_set = ModelSet(models, attacked, user_mask)
        recommender = Recommender(attacked, top_k, self.protocol.recommend)
        values = {}
        for name, lists in clean_lists.items():
            attacked_lists = recommender.recommend(model_set.fit_model(name))
            overlaps = compute_list_overlap(pad_rows(lists), attacked_lists, ks)
            for k, overlap in zip(ks, overlaps, strict=True):
                if overlap is not None:
                    values[MetricKey(name, "robustness", k, "all")] = overlap
        return values


def _format_step(names: list[str]) -> str:
    return f"Validate {', '.join(names)}"
