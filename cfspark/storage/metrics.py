"""The `metrics` table, and the manifest's headline metric."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

import pyarrow as pa

from cfspark.evaluation.results import EvaluationResults, MetricKey
from cfspark.storage.directory import Directory
from cfspark.storage.manifest import Headline

if TYPE_CHECKING:
    from cfspark.models.base import Model

_SCHEMA = pa.schema(
    {
        "model": pa.string(),
        "metric": pa.string(),
        "k": pa.int32(),
        "segment": pa.string(),
        "value": pa.float64(),
    }
)
_BASELINE_KINDS = ("als", "popular")


class MetricRow(NamedTuple):
    model: str
    metric: str
    k: int | None
    segment: str
    value: float


def write_metrics(
    run: Directory,
    results: EvaluationResults | None,
    models: Mapping[str, Model],
    extra_values: Mapping[MetricKey, float] | None = None,
) -> None:
    rows = build_metric_rows(results, models) if results else []
    rows += _convert_to_rows(extra_values or {})
    (run / "metrics").write_table(pa.Table.from_pylist([row._asdict() for row in rows], _SCHEMA))


def build_metric_rows(results: EvaluationResults, models: Mapping[str, Model]) -> list[MetricRow]:
    return _convert_to_rows(results.values | _compute_baseline_differences(results, models))


def build_headline(
    results: EvaluationResults | None, model: str, split: str | None
) -> Headline | None:
    """The primary metric of `model`, or None if it was not evaluated."""
    if results is None or (value := results.get_primary_metric(model)) is None:
        return None
    margin = results.margins[model, None]
    return Headline(results.metric, results.k, results.segment, split, value, margin)


def select_baseline_models(
    results: EvaluationResults, models: Mapping[str, Model]
) -> dict[str, str]:
    """By label, the models that differences are measured from: the best, overall and per kind."""
    ranked_names = results.rank_models(list(models))
    baselines = {"best": ranked_names[0]}
    for kind in _BASELINE_KINDS:
        if names := [name for name in ranked_names if models[name].kind == kind]:
            baselines[kind] = names[0]
    return baselines


def _convert_to_rows(values: Mapping[MetricKey, float]) -> list[MetricRow]:
    return [MetricRow(*key, float(value)) for key, value in values.items()]


def _compute_baseline_differences(
    results: EvaluationResults, models: Mapping[str, Model]
) -> dict[MetricKey, float]:
    values = {}
    for label, baseline in select_baseline_models(results, models).items():
        for model in results.names:
            if difference := results.compute_difference(model, baseline):
                bounds = {"": difference.value, "_low": difference.low, "_high": difference.high}
                for suffix, value in bounds.items():
                    metric = f"{results.metric}_gap_to_{label}{suffix}"
                    values[MetricKey(model, metric, results.k, results.segment)] = value
    return values
