"""`cfspark run`: compare the models, refit them on all rows, and publish their recommendations."""

from __future__ import annotations

from functools import partial

from cfspark.commands.evaluate import TOO_FEW_ROWS, compare_models
from cfspark.commands.job import start_job
from cfspark.commands.model_selection import select_models
from cfspark.commands.serving import get_previous_recommendations, write_and_publish
from cfspark.config import Config
from cfspark.evaluation.results import EvaluationResults
from cfspark.models.fitting import ModelSet
from cfspark.storage.directory import Directory, resolve_directory
from cfspark.storage.metrics import build_headline
from cfspark.storage.pointer import Run, find_baseline


def run_pipeline(config: Config, as_of: int | None = None, force: bool = False) -> Directory:
    previous, warning = find_baseline(resolve_directory(config.output.path), allow_damaged=True)
    has_split = config.evaluate.split != "none"
    with start_job("run", config, as_of, get_previous_recommendations(previous)) as job:
        if warning:
            job.progress.add_note(warning)
        inputs = job.load_inputs()
        if has_split or previous:
            inputs.event_tables["input"] = inputs.event_tables["input"].persist()
        data = job.build_interactions(inputs)
        models = select_models(config, data, job.progress)
        select_served = partial(_select_served, config.recommend.serve, list(models), previous)
        results = None
        if has_split:
            results = compare_models(job, inputs, models, {}, select_served=select_served)
            if results is None:
                job.progress.add_note(TOO_FEW_ROWS)
        served = job.manifest.served = select_served(results)
        job.manifest.headline = build_headline(results, served, job.manifest.split)
        write_and_publish(job, inputs, ModelSet(models, data), previous, results, force)
    return job.directory


def _select_served(
    serve_setting: str, names: list[str], previous: Run | None, results: EvaluationResults | None
) -> str:
    """The best model, unless its lead over the served model is not statistically significant."""
    if serve_setting != "best":
        return serve_setting
    if results is None:
        return names[0]
    best = results.rank_models(names)[0]
    previous_model = previous.manifest.get_served_model() if previous else best
    difference = results.compute_difference(best, previous_model)
    return previous_model if difference and not difference.is_significant else best
