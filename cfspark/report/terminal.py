"""Tables and messages on standard output."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from rich import box
from rich.table import Table
from rich.text import Text

from cfspark.common.progress import create_console, escape_control_characters
from cfspark.report.labels import SPLIT_DESCRIPTIONS, format_metric_name
from cfspark.storage.metrics import select_baseline_models

if TYPE_CHECKING:
    from cfspark.evaluation.results import EvaluationResults
    from cfspark.models.base import Model
    from cfspark.storage.directory import Directory
    from cfspark.storage.manifest import Manifest

_TABLE_METRICS = ("ndcg", "precision", "recall", "coverage", "rmse")


def print_table(header: Sequence[str], rows: Sequence[Sequence[object]], left: int = 1) -> None:
    """The first `left` columns are left-aligned, and the others right-aligned."""
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True)
    for index, name in enumerate(header):
        table.add_column(
            Text(escape_control_characters(name)),
            justify="left" if index < left else "right",
            overflow="fold",
        )
    for row in rows:
        table.add_row(
            *(Text("" if cell is None else escape_control_characters(cell)) for cell in row)
        )
    create_console().print(table)


def print_message(text: str = "") -> None:
    create_console().print(escape_control_characters(text), soft_wrap=True)


def print_comparison(
    results: EvaluationResults,
    models: Mapping[str, Model],
    names: Sequence[str],
    split: str,
    fold_count: int,
    served: str | None = None,
) -> None:
    """One row for each of `names`: `served` first, and the others from best to worst."""

    def format_value(model: str, metric: str) -> str | None:
        return None if (value := results.get_metric(model, metric)) is None else f"{value:.4f}"

    def format_difference(model: str, baseline: str) -> str:
        if model == baseline or not (difference := results.compute_difference(model, baseline)):
            return ""
        return f"{difference.value:+.4f}{'*' if difference.is_significant else ' '}"

    metrics = [
        metric
        for metric in dict.fromkeys([results.metric, *_TABLE_METRICS])
        if any(format_value(name, metric) for name in names)
    ]
    ranked_names = results.rank_models(list(names))
    baselines = select_baseline_models(results, models)
    baselines.pop("popular", None)
    rows = [
        [
            name,
            *(format_value(name, metric) for metric in metrics),
            *(format_difference(name, baseline) for baseline in baselines.values()),
        ]
        for name in dict.fromkeys([*([served] if served else []), *ranked_names, *names])
    ]
    metric_name = format_metric_name(results.metric, results.k)
    folds = f", mean of {fold_count} folds" if fold_count > 1 else ""
    print_message()
    print_message(f"Top {results.primary_k}, evaluated on {SPLIT_DESCRIPTIONS[split]}{folds}")
    print_table(["model", *metrics, *(f"vs {label}" for label in baselines)], rows)
    if served and served != ranked_names[0]:
        print_message(
            f"{served} is selected for serving; {ranked_names[0]} has the best {metric_name}."
        )
    warm_count, cold_count = results.count_users("warm"), results.count_users("cold")
    cold_fraction = cold_count / max(warm_count + cold_count, 1)
    print_message(
        f"{warm_count:,} warm users; {cold_count:,} cold users ({cold_fraction:.0%}) are "
        f"{'excluded' if warm_count else 'evaluated instead'}."
    )
    print_message(
        f"* marks a statistically significant difference in {metric_name} (paired 95% interval)."
    )
    print_message()


def print_outcome(manifest: Manifest, run: Directory) -> None:
    since, is_held = manifest.since, manifest.outcome == "held"
    if since and since.ndcg is not None:
        print_message(
            f"Since the previous run, {since.users:,.0f} users with lists had a positive "
            f"interaction: hit rate {since.hit_rate:.4f}, NDCG {since.ndcg:.4f}."
        )
    if since and since.churn is not None:
        print_message(f"Churn: {since.churn:.1%} of list slots changed.")
    for result in manifest.gates:
        if not result.passed:
            action = "Failed" if is_held else "--force overrides"
            print_message(f"{action} the {result.gate} gate: {result.detail}.")
    if is_held:
        can_force = manifest.gates[0].passed
        advice = " If the change is intended, run again with --force." if can_force else ""
        print_message(f"LATEST has not moved. The run is retained in {run}.{advice}")
    elif manifest.outcome == "backfill":
        print_message(f"A later run is served, so LATEST has not moved. This backfill is in {run}")
    else:
        print_message(f"Serving {manifest.served} to {manifest.users_served:,} users from {run}")


def print_output_path(description: str, path: Directory) -> None:
    print_message(f"{description}: {path}")
