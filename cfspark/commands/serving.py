"""The steps that `run` and `refresh` share: fit, recommend, write, validate and publish."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from cfspark.commands.evaluate import sort_by_rank
from cfspark.commands.inputs import AuxiliaryInput, Inputs
from cfspark.commands.job import Job
from cfspark.common.best_effort import warn_on_failure
from cfspark.common.errors import GateFailedError
from cfspark.common.timestamps import parse_timestamp
from cfspark.data.id_mapping import AXES
from cfspark.data.interactions import Interactions
from cfspark.distributed.output import OutputTable
from cfspark.distributed.values import Distributed, Partitioned, materialize_values
from cfspark.evaluation.evaluator import Evaluator
from cfspark.evaluation.results import EvaluationResults, MetricKey
from cfspark.evaluation.stability import compute_list_overlap
from cfspark.ingest.source_settings import EventSource
from cfspark.kernels.csr import CsrBlock
from cfspark.models.base import FittedModel
from cfspark.models.fitting import ModelSet
from cfspark.recommendation.recommender import (
    Recommender,
    build_recommendation_table,
    build_similarity_table,
    select_served_users,
)
from cfspark.report.terminal import print_outcome
from cfspark.storage.directory import DamagedFileError, Directory
from cfspark.storage.integrity import compute_null_fraction, read_footers
from cfspark.storage.manifest import SincePreviousRun
from cfspark.storage.metrics import write_metrics
from cfspark.storage.model_store import ServingPolicy
from cfspark.storage.model_writer import build_model_output
from cfspark.storage.pointer import Run
from cfspark.storage.publishing import publish_run
from cfspark.storage.retention import remove_old_runs
from cfspark.storage.table_writer import write_tables
from cfspark.storage.time_span import TimeSpan
from cfspark.storage.validation import ServedLists, ValidationResult, validate_recommendations


def get_previous_recommendations(previous: Run | None) -> dict[str, AuxiliaryInput]:
    """The served recommendations as an auxiliary input, for the gates and the `since` metrics."""
    if previous is None:
        return {}
    table = _get_served_table(previous)
    try:
        has_files = bool(read_footers(table))
    except DamagedFileError:
        return {}
    # A rejected row of an earlier run's output must not fail this run.
    source = EventSource(path=table.uri, max_rejected=1)
    return {"previous": AuxiliaryInput(source, "lists")} if has_files else {}


def write_and_publish(
    job: Job,
    inputs: Inputs,
    model_set: ModelSet,
    previous: Run | None,
    results: EvaluationResults | None,
    force: bool,
) -> None:
    """Raises `GateFailedError` if the run is held."""
    manifest, data, protocol = job.manifest, model_set.data, inputs.protocol
    served, settings = manifest.get_served_model(), job.config.recommend
    user_mask = inputs.rule_user_mask or select_served_users(data, inputs.user_table_mask)
    policy = ServingPolicy.from_settings(
        data, settings, protocol.rules, user_mask, protocol.user_groups
    )
    names = list(model_set) if settings.others else model_set.list_dependencies([served])
    lists = _fit_and_recommend(job, model_set, names, policy)

    with job.progress.time_step("Write"):
        fitted_models = {name: model_set.fit_model(name) for name in names}
        model_output = build_model_output(
            job.directory / "models", fitted_models, policy, inputs.titles, served
        )
        tables = _build_output_tables(job.directory, fitted_models, lists, policy)
        write_tables(tables | model_output.tables)
        model_output.write_metadata()

    with job.progress.time_step("Check"):
        previous_lists = _load_served_lists(inputs, previous)
        _, item_counts = data.counts["seen"]
        lazy_validation = validate_recommendations(
            lists, served, policy.top_k, item_counts, previous_lists
        ).persist()
        job.collect_samples(
            model_set, {served: lists[served]} | lists, policy.top_k, materialized=[lazy_validation]
        )
        validation = lazy_validation.collect_value()
        manifest.models, manifest.lists = list(lists), validation.statistics
        manifest.users_served = validation.statistics.user_count
        if previous and manifest.fitted_by and served == previous.manifest.served:
            manifest.fitted_headline = previous.manifest.get_fitted_headline()
        since_metrics = {}
        if previous and previous_lists:
            since_metrics = _compare_with_previous(
                job, inputs, previous, previous_lists.rows, lists[served]
            )
        write_metrics(job.directory, results, model_set.models, since_metrics)
    _publish_and_prune(job, validation, force)


def _get_served_table(run: Run) -> Directory:
    return run.directory / "recommendations" / f"model={run.manifest.served}"


def _load_served_lists(inputs: Inputs, previous: Run | None) -> ServedLists | None:
    if previous is None or "previous" not in inputs.event_tables:
        return None
    return ServedLists(
        model=previous.manifest.get_served_model(),
        k=previous.manifest.settings["recommend"]["k"],
        rows=inputs.event_tables["previous"].rows.map(sort_by_rank).persist(),
        fallback_fraction=compute_null_fraction(_get_served_table(previous), "score"),
    )


def _fit_and_recommend(
    job: Job, model_set: ModelSet, names: list[str], policy: ServingPolicy
) -> dict[str, Partitioned[CsrBlock]]:
    """Fit `names`, and materialize the lists to write: two Spark jobs for each group of models."""
    recommender = Recommender(model_set.data, policy.top_k, policy.settings, policy.user_groups)
    listed_names = names if policy.settings.others else [job.manifest.get_served_model()]
    lists: dict[str, Partitioned[CsrBlock]] = {}
    for group in model_set.group_by_job(names):
        with job.progress.time_step(f"Fit {', '.join(group)}"):
            states = [model_set.fit_model(name).state for name in group]
            materialize_values(*(table for state in states for table in state.values()))
        if listed_group := [name for name in group if name in listed_names]:
            with job.progress.time_step(f"Recommend with {', '.join(listed_group)}"):
                for name in listed_group:
                    lists[name] = recommender.recommend(model_set.fit_model(name)).persist()
                dependencies = _list_output_dependencies(job, model_set.data, policy)
                materialize_values(*lists.values(), *dependencies)
    return {name: lists[name] for name in listed_names}


def _list_output_dependencies(
    job: Job, data: Interactions, policy: ServingPolicy
) -> list[Distributed[Any]]:
    """The values that the output tables read. `to_dataframe` would submit a job for each."""
    spec, no_indexes = policy.top_k, data.seen.map(lambda block: block.indices[:0])
    values = [
        *(data.id_mapping[axis].ids for axis in AXES),
        *(data.id_mapping[axis].gather_ids(no_indexes) for axis in AXES),
        *job.titles.values(),
        data.events,
        spec.row_mask,
        spec.column_mask,
        spec.groups,
        policy.rules.blocked_pairs,
        policy.user_groups.codes if policy.user_groups else None,
    ]
    return [value for value in values if value is not None]


def _build_output_tables(
    run: Directory,
    fitted_models: Mapping[str, FittedModel],
    lists: Mapping[str, Partitioned[CsrBlock]],
    policy: ServingPolicy,
) -> dict[Directory, OutputTable]:
    tables, similarity_spec = {}, replace(policy.top_k, k=policy.settings.similar)
    for name, rows in lists.items():
        fitted = fitted_models[name]
        tables[run / "recommendations" / f"model={name}"] = build_recommendation_table(
            fitted, rows, fitted.data.id_mapping, policy.settings.reasons
        )
        if similarity_spec.k and (similar := build_similarity_table(fitted, similarity_spec)):
            tables[run / f"similar_{similar.axis}s" / f"model={name}"] = similar.table
    return tables


def _compare_with_previous(
    job: Job,
    inputs: Inputs,
    previous: Run,
    previous_lists: Partitioned[CsrBlock],
    new_lists: Partitioned[CsrBlock],
) -> dict[MetricKey, float]:
    """Record the churn, and the metrics of `previous_lists` on the events after their run."""
    k = job.config.recommend.k
    (overlap,) = compute_list_overlap(previous_lists, new_lists, [k])
    churn = None if overlap is None else 1 - overlap
    metrics = _evaluate_on_later_events(job, inputs, previous, previous_lists)
    warm_metrics = {key.metric: value for key, value in metrics.items() if key.segment == "warm"}
    job.manifest.since = SincePreviousRun(run=previous.directory.name, churn=churn, **warm_metrics)
    churn_key = MetricKey(job.manifest.get_served_model(), "churn", k, "all")
    return ({} if churn is None else {churn_key: churn}) | {
        key._replace(segment=f"since:{key.segment}"): value for key, value in metrics.items()
    }


def _evaluate_on_later_events(
    job: Job, inputs: Inputs, previous: Run, previous_lists: Partitioned[CsrBlock]
) -> dict[MetricKey, float]:
    newest, cutoff = job.manifest.newest, TimeSpan.from_manifest(previous.manifest).max_newest
    if not newest or cutoff is None or parse_timestamp(newest) <= cutoff:
        return {}
    events, settings = inputs.event_tables["input"], job.config.recommend
    is_later = events.rows.map(lambda block: block.data["time"] > cutoff)
    earlier_events = events.filter_events(is_later.map(np.logical_not))
    train = Interactions.from_events(earlier_events, job.config.input)
    evaluator = Evaluator.from_events(train, events.filter_events(is_later), settings.repeats)
    if not evaluator.warm_user_count:
        return {}
    return evaluator.compute_results({"previous": previous_lists}, {}, "ndcg", [settings.k]).values


def _publish_and_prune(job: Job, validation: ValidationResult, force: bool) -> None:
    publish_run(
        job.root,
        job.directory,
        job.manifest,
        validation.gate,
        job.config.gates,
        force,
        job.write_manifest,
        validation.comparison,
    )
    job.is_published = job.manifest.outcome == "published"
    with warn_on_failure("print the outcome"):
        print_outcome(job.manifest, job.directory)
    if job.manifest.outcome == "held":
        raise GateFailedError
    if job.is_published and job.config.output.keep:
        with warn_on_failure("remove old runs"):
            remove_old_runs(job.root, job.config.output.keep)
