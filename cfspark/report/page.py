"""`report.html`: a self-contained page for one run, with no script and no network request."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import jinja2
from markupsafe import Markup

from cfspark.common.progress import escape_control_characters
from cfspark.data.degrees import DegreeSummary
from cfspark.evaluation.results import LOWER_IS_BETTER, EvaluationResults, MetricDifference
from cfspark.models.base import Model
from cfspark.report.charts import AxisSpec, Bar, Plot
from cfspark.report.labels import SPLIT_DESCRIPTIONS, format_metric_name
from cfspark.report.samples import Samples
from cfspark.storage.manifest import Manifest, TrialRecord
from cfspark.storage.metrics import select_baseline_models

REPORT = "report.html"
MAX_TREND_RUNS = 60

_TABLE_METRICS = (
    *("ndcg", "precision", "recall", "map", "hit_rate", "coverage", "gini", "novelty"),
    *("diversity", "rmse"),
)
_MAX_PLOTTED_TRIALS = 200
_MAX_TABLE_RUNS = 10
_MAX_TEXT_LENGTH = 400
_MIN_STEP_SECONDS = 0.05


@dataclass
class ReportData:
    """What a job collects for its report, besides its manifest."""

    user_degrees: DegreeSummary | None = None
    item_degrees: DegreeSummary | None = None
    models: Mapping[str, Model] = field(default_factory=dict)
    results: EvaluationResults | None = None
    samples: Samples = field(default_factory=Samples)


@dataclass(frozen=True)
class _SegmentRow:
    name: str
    user_count: float
    values: dict[str, float]


@dataclass(frozen=True)
class _ComparisonSection:
    results: EvaluationResults
    split: str
    best: str
    leading_model: str
    """The model in the heading: the served model if it has the primary metric, or else `best`."""
    model_names: list[str]
    lower_is_better: bool
    differences: dict[str, MetricDifference | None]
    """Of `leading_model` from the baselines and from the best other model."""
    bars: list[Bar]
    metrics: dict[str, dict[str, float]]
    ranking_metric: str
    segments: list[_SegmentRow]
    plots: list[Plot | None]


@dataclass(frozen=True)
class _HistorySection:
    runs: Sequence[Manifest]
    """Newest first."""
    plots: list[Plot | None]


def render_report(manifest: Manifest, data: ReportData, earlier: Sequence[Manifest]) -> str:
    """`earlier` holds the manifests of the preceding runs, oldest first."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        finalize=_sanitize_value,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    results = data.results
    steps = [Bar(step, seconds) for step, seconds in manifest.times.items()]
    return environment.get_template(REPORT).render(
        run=manifest,
        format_metric_name=format_metric_name,
        model_names=list(dict.fromkeys([*data.models, *(results.names if results else [])])),
        samples=data.samples,
        degree_plots=[
            _plot_degrees("Item popularity", "item rank", "users", data.item_degrees),
            _plot_degrees("User activity", "user rank", "items", data.user_degrees),
        ],
        step_bars=[step for step in steps if step.value >= _MIN_STEP_SECONDS],
        comparison=results and _build_comparison(results, data.models, manifest),
        history=_build_history([*earlier, manifest]) if manifest.gates else None,
        search=_plot_trials(manifest.trials, results.metric) if results else {},
    )


def _sanitize_value(value: Any) -> Any:
    if isinstance(value, Markup | int | float):
        return value
    text = escape_control_characters("" if value is None else value)
    return text if len(text) <= _MAX_TEXT_LENGTH else f"{text[:_MAX_TEXT_LENGTH]}…"


def _plot_degrees(
    title: str, x_label: str, y_label: str, degrees: DegreeSummary | None
) -> Plot | None:
    x, y = (AxisSpec(label, is_logarithmic=True) for label in (x_label, y_label))
    return Plot.from_series(title, x, y, {"": degrees.curve if degrees else ()}, is_line=True)


def _build_comparison(
    results: EvaluationResults, models: Mapping[str, Model], manifest: Manifest
) -> _ComparisonSection:
    baselines = select_baseline_models(results, models)
    best, ranked_names = baselines.pop("best"), results.rank_models(results.names)
    # A served model has no value if the metric is a rating error and it predicts no ratings.
    served = manifest.served or best
    leading_model = served if served in ranked_names else best
    ranked_names = list(dict.fromkeys([leading_model, *ranked_names]))
    model_names = list(dict.fromkeys([served, *ranked_names, *results.names]))
    runner_up = ranked_names[1:2]
    if leading_model == best:
        compared_names = [*baselines.values(), *runner_up]
    else:
        compared_names = [*runner_up, *baselines.values()]

    def get_values(metric: str, segment: str = results.segment) -> dict[str, float]:
        values = {name: results.get_metric(name, metric, segment) for name in model_names}
        return {name: value for name, value in values.items() if value is not None}

    lower_is_better = results.metric in LOWER_IS_BETTER
    ranking_metric = "ndcg" if lower_is_better else results.metric
    accuracy = get_values(ranking_metric)
    coverage_plot = Plot.from_series(
        "Accuracy against coverage",
        AxisSpec("coverage", includes_zero=True),
        AxisSpec(format_metric_name(ranking_metric, results.primary_k), includes_zero=True),
        {name: [(coverage, accuracy[name])] for name, coverage in get_values("coverage").items()},
    )
    return _ComparisonSection(
        results=results,
        split=SPLIT_DESCRIPTIONS[str(manifest.split)],
        best=best,
        leading_model=leading_model,
        model_names=model_names,
        lower_is_better=lower_is_better,
        differences={
            name: results.compute_difference(leading_model, name)
            for name in compared_names
            if name != leading_model
        },
        bars=[
            Bar(name, value, results.margins[name, None])
            for name in ranked_names
            if (value := results.get_primary_metric(name)) is not None
        ],
        metrics={
            metric: values
            for metric in (results.metric, *_TABLE_METRICS)
            if (values := get_values(metric))
        },
        ranking_metric=ranking_metric,
        segments=[
            _SegmentRow(segment, max(get_values("users", segment).values()), values)
            for segment in dict.fromkeys(key.segment for key in results.values)
            if (values := get_values(ranking_metric, segment))
        ],
        plots=[coverage_plot, _plot_lorenz_curves(results.lorenz)],
    )


def _plot_lorenz_curves(curves: Mapping[str, Sequence[float]]) -> Plot | None:
    series = {
        name: [(100 * index / (len(curve) - 1), 100 * value) for index, value in enumerate(curve)]
        for name, curve in curves.items()
    }
    x, y = AxisSpec("% of items"), AxisSpec("% of slots")
    return Plot.from_series("Exposure (Lorenz curve)", x, y, series, is_line=True)


def _build_history(runs: Sequence[Manifest]) -> _HistorySection:
    """`runs` ends with the current run. Only metrics comparable to that run's are plotted."""

    def plot_trend(title: str, y_label: str, values: Sequence[float | None]) -> Plot | None:
        points = [(x, y) for x, y in enumerate(values, 1 - len(runs)) if y is not None]
        x, y = AxisSpec("runs before this one"), AxisSpec(y_label, includes_zero=True)
        series = {"": points if len(points) > 1 else []}
        return Plot.from_series(title, x, y, series, is_line=True)

    plots = []
    if current := runs[-1].headline:
        metric_values = [
            run.headline.value if run.headline and run.headline.is_comparable_to(current) else None
            for run in runs
        ]
        metric_name = format_metric_name(current.metric, current.k)
        plots.append(plot_trend("Served model", metric_name, metric_values))
    churn_values = [run.since.churn if run.since else None for run in runs]
    plots.append(plot_trend("Interactions", "used", [run.rows.used for run in runs]))
    plots.append(plot_trend("Churn", "fraction of slots", churn_values))
    return _HistorySection(runs[::-1][:_MAX_TABLE_RUNS], plots)


def _plot_trials(trials: Sequence[TrialRecord], metric: str) -> dict[str, list[Plot | None]]:
    """For each model, a plot of `metric` against each searched setting."""
    points_by_model: dict[str, dict[str, list[Any]]] = defaultdict(lambda: defaultdict(list))
    for trial in trials:
        for key, setting in trial.settings.items():
            if isinstance(setting, str) and setting.endswith("%"):
                key, setting = f"{key}, %", float(setting[:-1])
            setting = str(setting).lower() if isinstance(setting, bool) else setting
            points_by_model[trial.model][key].append((setting, trial.value))

    def plot_setting(model: str, key: str, points: list[Any]) -> Plot | None:
        settings = [setting for setting, _ in points]
        low, high = min(settings), max(settings)
        x = AxisSpec(key, is_logarithmic=not isinstance(low, str) and 0 < 20 * low < high)
        y = AxisSpec(format_metric_name(metric))
        return Plot.from_series("", x, y, {model: points[-_MAX_PLOTTED_TRIALS:]})

    return {
        model: [plot_setting(model, key, points) for key, points in points_by_key.items()]
        for model, points_by_key in points_by_model.items()
    }
