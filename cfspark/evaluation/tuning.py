"""Hyperparameter search on validation rows: each model's settings, then a blend's weights."""

from __future__ import annotations

import time
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from pydantic import Field

from cfspark.common.progress import Progress
from cfspark.common.settings import Duration, Settings
from cfspark.common.timestamps import SECOND, parse_duration
from cfspark.distributed.values import Partitioned
from cfspark.evaluation.comparison import FoldEvaluation
from cfspark.evaluation.results import LOWER_IS_BETTER
from cfspark.kernels.csr import CsrBlock
from cfspark.models.base import FittedModel, Model, ModelState, SearchRange, SearchSpace
from cfspark.models.blend import Blend, combine_candidates, get_candidates

BLEND = "blend"
# Neighbour lists are fitted once at their maximum length, and shared by this many trials.
_TRIALS_PER_NEIGHBOUR_FIT = 3
_BLEND_BUDGET_FRACTION = 0.15
_MAX_BLEND_PARTS = 4
_BLEND_WEIGHT_RANGE = SearchRange(0.01, 1.0, log=True)
# A part whose weight is at most this fraction of the largest is dropped from the blend.
_MIN_RELATIVE_WEIGHT = 0.03


class TuningSettings(Settings):
    time: Duration | None = None
    """The time limit of the search. With neither `time` nor `trials`, ten minutes."""
    trials: int | None = Field(None, ge=1)
    """The maximum number of trials. Without `time`, the search is deterministic."""
    seed: int = 0
    """The seed of the sampler that suggests settings."""


@dataclass(frozen=True)
class Trial:
    name: str
    model: Model
    parameters: dict[str, Any]
    """The sampled hyperparameters."""
    score: float
    """The metric, negated where lower is better."""
    seconds: float


@dataclass
class HyperparameterSearch:
    fold: FoldEvaluation
    settings: TuningSettings
    progress: Progress
    start_time: float = field(default_factory=time.monotonic)
    trials: list[Trial] = field(default_factory=list)
    _best_fits: dict[str, FittedModel] = field(default_factory=dict)
    """The fit of each model's best trial. The reference keeps its state persisted."""

    def run(self, models: Mapping[str, Model]) -> dict[str, Model]:
        """`models` with their best settings, and their blend if it beats all of them."""
        names = [
            name
            for name, model in models.items()
            if not model.parts and (self.fold.can_predict_ratings(model) or not self._uses_ratings)
        ]
        spaces = {name: models[name].get_search_space(self.fold.evaluator.train) for name in names}
        studies = {name: self._create_study() for name in names if spaces[name]}
        model_budget = 1 if self._uses_ratings else 1 - _BLEND_BUDGET_FRACTION
        with self.progress.time_step("Search each model"):
            for name in names:
                self._run_trial(name, models[name], {})
            while studies and self._get_budget_used() < model_budget:
                name = min(studies, key=self._compute_weighted_cost)
                self._sample_trials(name, studies[name], spaces[name])
        best_models = dict(models) | {name: self.get_best_trial(name).model for name in names}
        if not self._uses_ratings:
            blend_name = next((name for name, model in models.items() if model.parts), BLEND)
            with self.progress.time_step("Search the blend"):
                if blend := self._search_blend(names, blend_name):
                    best_models[blend_name] = blend
        return best_models

    @property
    def states(self) -> dict[str, ModelState]:
        """The state of each model's best trial."""
        return {name: fitted.state for name, fitted in self._best_fits.items()}

    def get_best_trial(self, name: str) -> Trial:
        return max(self._list_trials(name), key=lambda trial: trial.score)

    @property
    def _uses_ratings(self) -> bool:
        return self.fold.protocol.settings.metric in LOWER_IS_BETTER

    def _list_trials(self, name: str) -> list[Trial]:
        return [trial for trial in self.trials if trial.name == name]

    def _get_budget_used(self) -> float:
        """The fraction of the trial limit or of the time limit, whichever is larger."""
        max_trials, time_limit = self.settings.trials, self.settings.time
        fractions = [len(self.trials) / max_trials] if max_trials else []
        if time_limit or not max_trials:
            elapsed = (time.monotonic() - self.start_time) * SECOND
            fractions.append(elapsed / parse_duration(time_limit or "10m"))
        return max(fractions)

    def _compute_weighted_cost(self, name: str) -> float:
        """The budget that a model has used, weighted so that those near the best score get most."""
        trials = self._list_trials(name)
        is_counted = self.settings.trials and not self.settings.time
        cost = len(trials) if is_counted else sum(trial.seconds for trial in trials)
        best_score = max(trial.score for trial in self.trials)
        regret = (best_score - self.get_best_trial(name).score) / max(abs(best_score), 1e-12)
        return cost * (1 + 10 * min(regret, 1)) ** 2

    def _create_study(self) -> Any:
        import optuna

        optuna.logging.set_verbosity(optuna.logging.ERROR)
        sampler = optuna.samplers.TPESampler(
            seed=self.settings.seed % 2**32, n_startup_trials=4, multivariate=True
        )
        return optuna.create_study(direction="maximize", sampler=sampler)

    def _sample_trials(self, name: str, study: Any, space: SearchSpace) -> None:
        """Run one trial, and if the model has neighbour lists, further trials that share them."""
        best_model = self.get_best_trial(name).model
        if not study.trials:
            initial = {key: getattr(best_model, key) for key in space}
            study.enqueue_trial(
                {key: value for key, value in initial.items() if _is_in_domain(value, space[key])}
            )
        scoring_keys: set[str] = getattr(best_model, "scoring_keys", set())
        fixed_parameters: dict[str, Any] = {}
        shared_fit = None
        for index in range(_TRIALS_PER_NEIGHBOUR_FIT if scoring_keys else 1):
            if index:
                study.enqueue_trial(fixed_parameters)
            suggestion = study.ask()
            parameters = {key: _suggest_value(suggestion, key, space[key]) for key in space}
            model = type(best_model)(**best_model.model_dump() | parameters)
            if scoring_keys and not index:
                fixed_parameters = {
                    key: value
                    for key, value in suggestion.params.items()
                    if key not in scoring_keys
                }
                neighbour_range = space["neighbours"]
                assert isinstance(neighbour_range, SearchRange)
                widest = model.model_copy(update={"neighbours": neighbour_range.high})
                shared_fit = self._fit_model(name, widest)
            study.tell(suggestion, self._run_trial(name, model, parameters, shared_fit))
            if self._get_budget_used() >= 1:
                break

    def _fit_model(self, name: str, model: Model) -> FittedModel:
        """The first trial that reads the persisted state computes it, and later trials reuse it."""
        return self.fold.create_model_set({name: model}).fit_model(name)

    def _run_trial(
        self,
        name: str,
        model: Model,
        parameters: dict[str, Any],
        shared_fit: FittedModel | None = None,
    ) -> float:
        if shared_fit and model.shares_state_with(shared_fit.model):
            fitted = replace(shared_fit, model=model)
        else:
            fitted = self._fit_model(name, model)
        if self._uses_ratings:
            score = -self._compute_metric({}, {name: fitted.predict(self.fold.evaluator.held_out)})
        else:
            score = self._compute_metric({name: self.fold.recommender.recommend(fitted)}, {})
        if self._record_trial(name, model, parameters, score):
            self._best_fits[name] = fitted
        return score

    def _compute_metric(
        self,
        recommendations: dict[str, Partitioned[CsrBlock]],
        predictions: dict[str, Partitioned[np.ndarray]],
    ) -> float:
        """The primary metric of the one model in `recommendations` or `predictions`."""
        protocol = self.fold.protocol
        results = self.fold.evaluator.compute_results(
            recommendations, predictions, protocol.settings.metric, protocol.ks[:1]
        )
        (name,) = [*recommendations, *predictions]
        return results.get_primary_metric(name) or 0.0

    def _record_trial(
        self, name: str, model: Model, parameters: dict[str, Any], score: float
    ) -> bool:
        """Returns whether the trial is the model's best so far.

        Its duration is all the time since the previous trial, so it includes the fit.
        """
        seconds = time.monotonic() - self.start_time - sum(trial.seconds for trial in self.trials)
        self.trials.append(Trial(name, model, parameters, score, seconds))
        if is_best := self.get_best_trial(name) is self.trials[-1]:
            metric = self.fold.protocol.settings.metric
            self.progress.print_message(
                f"Trial {len(self.trials)}: {name} has {metric} {abs(score):.4f}"
            )
        return is_best

    def _search_blend(self, names: list[str], blend_name: str) -> Model | None:
        """The best blend of the best of `names`, or None if a single model is at least as good."""
        parts = sorted(names, key=lambda name: -self.get_best_trial(name).score)[:_MAX_BLEND_PARTS]
        if len(parts) < 2 or blend_name in names or self._get_budget_used() >= 1:
            return None
        recommender, study = self.fold.recommender, self._create_study()
        # The candidates are computed once, so a trial only adds their scores.
        candidates = {
            part: get_candidates(self._best_fits[part], recommender.top_k).persist()
            for part in parts
        }
        min_weight, max_weight = _BLEND_WEIGHT_RANGE.low, _BLEND_WEIGHT_RANGE.high
        study.enqueue_trial(
            {part: max_weight if part in parts[:2] else min_weight for part in parts}
        )
        while not study.trials or self._get_budget_used() < 1:
            suggestion = study.ask()
            parameters = {
                part: _suggest_value(suggestion, part, _BLEND_WEIGHT_RANGE) for part in parts
            }
            threshold = _MIN_RELATIVE_WEIGHT * max(parameters.values())
            weights = {part: weight for part, weight in parameters.items() if weight > threshold}
            lists = combine_candidates(candidates, weights).select_top_k(recommender.top_k)
            score = self._compute_metric({blend_name: recommender.add_fallback(lists)}, {})
            self._record_trial(blend_name, Blend(weights=weights), parameters, score)
            study.tell(suggestion, score)
        best_blend = self.get_best_trial(blend_name)
        return best_blend.model if best_blend.score > self.get_best_trial(parts[0]).score else None


def _is_in_domain(value: Any, domain: SearchRange | list[Any]) -> bool:
    if isinstance(domain, list):
        return value in domain
    return isinstance(value, int | float) and domain.low <= value <= domain.high


def _suggest_value(suggestion: Any, key: str, domain: SearchRange | list[Any]) -> Any:
    """`suggestion` is an Optuna trial."""
    if isinstance(domain, list):
        return suggestion.suggest_categorical(key, domain)
    if isinstance(domain.low, int):
        return suggestion.suggest_int(key, domain.low, domain.high, log=domain.log)
    value = float(f"{suggestion.suggest_float(key, domain.low, domain.high, log=domain.log):.3g}")
    return f"{value:g}{domain.unit}" if domain.unit else value
