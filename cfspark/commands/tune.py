"""`cfspark tune`: search for the best settings on a validation split, and write `best.toml`."""

from __future__ import annotations

import time

import tomli_w

from cfspark.commands.evaluate import TOO_FEW_ROWS
from cfspark.commands.job import start_job
from cfspark.commands.model_selection import select_models
from cfspark.common.errors import InputError
from cfspark.config import Config, drop_withheld_settings
from cfspark.evaluation.tuning import HyperparameterSearch
from cfspark.models.base import Model
from cfspark.models.registry import EXTRA_TUNED_MODELS, MODEL_REGISTRY
from cfspark.report.terminal import print_comparison, print_output_path
from cfspark.storage.directory import Directory
from cfspark.storage.manifest import TrialRecord
from cfspark.storage.metrics import build_headline, write_metrics

BEST_SETTINGS = "best.toml"


def tune_models(config: Config, as_of: int | None = None) -> Directory:
    start_time = time.monotonic()
    if config.evaluate.split == "none":
        raise InputError('tune needs a validation split, and evaluate.split is "none".')
    with start_job("tune", _add_extra_models(config), as_of, {}) as job:
        inputs = job.load_inputs()
        inputs.event_tables["input"] = inputs.event_tables["input"].persist()
        models = select_models(job.config, job.build_interactions(inputs), job.progress)
        with job.progress.time_step("Split"):
            events = inputs.event_tables["input"]
            split, folds = inputs.protocol.split_events(events, job.progress.add_note)
            evaluation = inputs.protocol.prepare_fold(folds[0])
        if evaluation is None:
            raise InputError(TOO_FEW_ROWS)
        search = HyperparameterSearch(evaluation, config.tune, job.progress, start_time)
        tuned = search.run(models)
        results = job.report_data.results = evaluation.compare(
            tuned, {}, job.progress, search.states, job.collect_samples
        )
        best = results.rank_models(list(tuned))[0]
        job.directory.write_text(BEST_SETTINGS, _format_toml(config, {best: tuned[best]} | tuned))
        write_metrics(job.directory, results, tuned)
        job.manifest.split, job.manifest.best = split, best
        job.manifest.headline = build_headline(results, best, split)
        job.manifest.trials = [
            TrialRecord(trial.name, trial.parameters, abs(trial.score), round(trial.seconds, 2))
            for trial in search.trials
        ]
        job.write_manifest()
        print_comparison(results, tuned, list(tuned), split, fold_count=1)
        description = f"The best settings of {len(search.trials)} trials"
        print_output_path(description, job.directory / BEST_SETTINGS)
    return job.directory


def _add_extra_models(config: Config) -> Config:
    """With the default models, a search also tries `EXTRA_TUNED_MODELS`."""
    if not config.optional & config.models.keys():
        return config
    extra_models = {
        name: MODEL_REGISTRY[settings["kind"]](**settings)
        for name, settings in EXTRA_TUNED_MODELS.items()
    }
    models, optional = config.models | extra_models, config.optional | set(extra_models)
    return config.model_copy(update={"models": models, "optional": optional})


def _format_toml(config: Config, models: dict[str, Model]) -> str:
    """The user's settings, without secrets and the `tune` and `output` groups, and `models`."""
    overrides = config.model_dump(exclude_unset=True, exclude={"models", "tune", "output"})
    groups = {name: group for name, group in drop_withheld_settings(overrides).items() if group}
    model_tables = {
        name: {"kind": model.kind} | model.model_dump(exclude_defaults=True)
        for name, model in models.items()
    }
    return tomli_w.dumps(groups | {"models": model_tables})
