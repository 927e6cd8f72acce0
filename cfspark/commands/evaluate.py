"""`cfspark evaluate`: compare the models on held-out rows."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from cfspark.commands.inputs import AuxiliaryInput, Inputs
from cfspark.commands.job import Job, start_job
from cfspark.commands.model_selection import select_models
from cfspark.common.errors import InputError
from cfspark.config import Config
from cfspark.distributed.values import Partitioned
from cfspark.evaluation.comparison import SampleCallback
from cfspark.evaluation.results import EvaluationResults
from cfspark.evaluation.splits import Fold
from cfspark.ingest.source_settings import AuxiliarySource
from cfspark.kernels.csr import CsrBlock
from cfspark.models.base import Model
from cfspark.report.terminal import print_comparison
from cfspark.storage.directory import Directory
from cfspark.storage.metrics import build_headline, write_metrics

TOO_FEW_ROWS = "The input has too few rows for a holdout split, so no model can be evaluated."


def evaluate_models(
    config: Config, as_of: int | None, test_path: str | None, list_paths: Sequence[str]
) -> Directory:
    test_input = (
        {"test": AuxiliaryInput(config.input.derive_source(test_path))} if test_path else {}
    )
    list_inputs = _build_list_inputs(list_paths, config)
    if not test_path and config.evaluate.split == "none":
        raise InputError('evaluate.split = "none" leaves no rows to evaluate on. Set --test PATH.')
    with start_job("evaluate", config, as_of, test_input | list_inputs) as job:
        inputs = job.load_inputs()
        inputs.event_tables["input"] = inputs.event_tables["input"].persist()
        models = select_models(config, job.build_interactions(inputs), job.progress)
        external_lists = {
            name: inputs.event_tables[name].rows.map(sort_by_rank).persist() for name in list_inputs
        }
        results = compare_models(job, inputs, models, external_lists, job.collect_samples)
        if results is None:
            no_ground_truth = f"{test_path} has no positive interaction that is new to its user."
            raise InputError(no_ground_truth if test_path else TOO_FEW_ROWS)
        write_metrics(job.directory, results, models)
        job.manifest.headline = build_headline(results, str(job.manifest.best), job.manifest.split)
        job.write_manifest()
    return job.directory


def compare_models(
    job: Job,
    inputs: Inputs,
    models: Mapping[str, Model],
    external_lists: Mapping[str, Partitioned[CsrBlock]],
    sample_callback: SampleCallback | None = None,
    select_served: Callable[[EvaluationResults], str] | None = None,
) -> EvaluationResults | None:
    """Evaluate, print the comparison and record the best model. None if no fold has ground truth.

    `select_served` returns the model that will be served, which the table lists first.
    """
    protocol, events = inputs.protocol, inputs.event_tables["input"]
    with job.progress.time_step("Split"):
        if "test" in inputs.event_tables:
            split, folds = "test", [Fold(events, inputs.event_tables["test"])]
        else:
            split, folds = protocol.split_events(events, job.progress.add_note)
        evaluation = protocol.prepare_fold(folds[0])
    fold_results: list[EvaluationResults] = []
    for index, fold in enumerate(folds):
        evaluation = protocol.prepare_fold(fold) if index else evaluation
        if evaluation is not None:
            callback = None if fold_results else sample_callback
            fold_results.append(
                evaluation.compare(models, external_lists, job.progress, None, callback)
            )
    if not fold_results:
        return None
    results = job.report_data.results = EvaluationResults.pool_folds(fold_results)
    job.manifest.split, job.manifest.folds = split, len(fold_results)
    job.manifest.holdout = folds[0].holdout
    job.manifest.best = results.rank_models(list(models))[0]
    served = select_served(results) if select_served else None
    print_comparison(results, models, [*models, *external_lists], split, len(fold_results), served)
    return results


def sort_by_rank(rows: CsrBlock) -> CsrBlock:
    """Order each row's entries by their "rank" array, and drop the data arrays."""
    order = np.lexsort((rows.data["rank"], rows.row_indices))
    return rows.with_data().select_entries(rows.indptr, order)


def _build_list_inputs(paths: Sequence[str], config: Config) -> dict[str, AuxiliaryInput]:
    names = ["lists"] if len(paths) == 1 else [f"lists_{index + 1}" for index in range(len(paths))]
    if conflicts := config.models.keys() & names:
        raise InputError(f"--lists reserves the model name {conflicts.pop()}. Rename that model.")
    parsing_settings = config.input.model_dump(include={"encoding", "decimal", "max_rejected"})
    return {
        name: AuxiliaryInput(AuxiliarySource(path=path, **parsing_settings), "lists")
        for name, path in zip(names, paths, strict=True)
    }
