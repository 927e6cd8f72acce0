"""Evaluation results, and the statistical significance of differences between models."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field
from functools import cached_property
from statistics import fmean
from typing import NamedTuple

import numpy as np

LOWER_IS_BETTER = ("rmse", "mae")


class MetricKey(NamedTuple):
    model: str
    metric: str
    k: int | None
    segment: str


class MetricDifference(NamedTuple):
    """A difference in the primary metric, with its paired 95% confidence interval."""

    value: float
    low: float
    high: float

    @property
    def is_significant(self) -> bool:
        return self.low > 0 or self.high < 0


@dataclass(frozen=True)
class EvaluationResults:
    metric: str
    k: int | None
    segment: str
    """With `metric` and `k`, defines the primary metric: "warm", or "all" if no user is warm."""
    values: dict[MetricKey, float]
    margins: dict[tuple[str, str | None], float]
    """Half the 95% interval of two models' difference, or with None of one model's value."""
    lorenz: dict[str, list[float]] = field(default_factory=dict)

    @cached_property
    def names(self) -> list[str]:
        return list(dict.fromkeys(key.model for key in self.values))

    @cached_property
    def primary_k(self) -> int:
        """The first cut-off at which lists are evaluated."""
        return self.k or next((key.k for key in self.values if key.k), 0)

    def get_primary_metric(self, model: str) -> float | None:
        return self.values.get(MetricKey(model, self.metric, self.k, self.segment))

    def get_metric(self, model: str, metric: str, segment: str | None = None) -> float | None:
        k = None if metric in LOWER_IS_BETTER else self.primary_k
        return self.values.get(MetricKey(model, metric, k, segment or self.segment))

    def count_users(self, segment: str) -> int:
        return round(self.get_metric(self.names[0], "users", segment) or 0)

    def rank_models(self, models: list[str]) -> list[str]:
        """The `models` that have the primary metric, best first. The sort is stable."""
        sign = 1 if self.metric in LOWER_IS_BETTER else -1
        values = {
            model: value
            for model in models
            if (value := self.get_primary_metric(model)) is not None
        }
        return sorted(values, key=lambda model: sign * values[model])

    def compute_difference(self, model: str, other: str) -> MetricDifference | None:
        value, other_value = self.get_primary_metric(model), self.get_primary_metric(other)
        if value is None or other_value is None:
            return None
        difference, margin = value - other_value, self.margins[model, other]
        return MetricDifference(difference, difference - margin, difference + margin)

    @staticmethod
    def pool_folds(folds: list[EvaluationResults]) -> EvaluationResults:
        """The mean over folds, with each fold's values as the segment `fold=N`.

        Folds share users, so the margin is the mean of other_value: the bound for any correlation.
        """
        if len(folds) == 1:
            return folds[0]
        values, margins, first = defaultdict(list), defaultdict(list), folds[0]
        for number, fold in enumerate(folds, 1):
            for key, value in fold.values.items():
                values[key].append(value)
                if key.segment == first.segment:
                    values[key._replace(segment=f"fold={number}")].append(value)
            for pair, margin in fold.margins.items():
                margins[pair].append(margin)
        return EvaluationResults(
            first.metric,
            first.k,
            first.segment,
            {key: fmean(samples) for key, samples in values.items()},
            {pair: fmean(samples) for pair, samples in margins.items()},
            first.lorenz,
        )


def compute_moments(observations: list[np.ndarray]) -> np.ndarray:
    """The count, sums and cross products of each model's observations. Blocks' moments add up."""
    table = np.stack([np.ones(len(observations[0])), *observations])
    return table @ table.T


def compute_margins(
    moments: np.ndarray, values: dict[str, float], metric: str
) -> dict[tuple[str, str | None], float]:
    """Student's t intervals on the paired differences, from the `moments` of `values`."""
    from scipy.special import stdtrit

    n, means = moments[0, 0], moments[0, 1:] / moments[0, 0]
    # A metric is its observations' mean times a constant, or for rmse the mean's square root.
    slopes = np.array(list(values.values())) / np.where(means > 0, means, 1)
    slopes /= 2 if metric == "rmse" else 1
    covariance = (moments[1:, 1:] / n - np.outer(means, means)) * np.outer(slopes, slopes)

    def compute_margin(variance: float) -> float:
        if n < 2:
            return float(max(1.0, *values.values()))
        return float(stdtrit(n - 1, 0.975) * np.sqrt(max(variance, 0) / (n - 1)))

    margins: dict[tuple[str, str | None], float] = {}
    for row, model in enumerate(values):
        margins[model, None] = compute_margin(covariance[row, row])
        for column, other in enumerate(values):
            margins[model, other] = compute_margin(
                covariance[row, row] + covariance[column, column] - 2 * covariance[row, column]
            )
    return margins
