"""`cfspark predict`: a rating or a preference score for each (user, item) pair of a file."""

from __future__ import annotations

from cfspark.commands.inputs import AuxiliaryInput
from cfspark.commands.job import start_job
from cfspark.commands.model_selection import select_models
from cfspark.config import Config
from cfspark.models.fitting import ModelSet
from cfspark.recommendation.recommender import build_prediction_table
from cfspark.report.terminal import print_output_path
from cfspark.storage.directory import Directory
from cfspark.storage.table_writer import write_tables


def predict_pairs(config: Config, as_of: int | None, pairs_path: str) -> Directory:
    pairs_input = AuxiliaryInput(config.input.derive_source(pairs_path), "pairs")
    with start_job("predict", config, as_of, {"pairs": pairs_input}) as job:
        inputs = job.load_inputs()
        data = job.build_interactions(inputs)
        pairs = inputs.event_tables["pairs"].rows.persist()
        id_mapping = inputs.id_mapping.with_types_of(inputs.rows["pairs"])
        models = select_models(config, data, job.progress)
        model_set = ModelSet(models, data, pairs.map(lambda block: block.lengths > 0))
        served = config.recommend.serve
        if served == "best":
            served = min(models, key=lambda name: not models[name].predicts_ratings)
        names = list(model_set) if config.recommend.others else [served]
        for name in names:
            with job.progress.time_step(f"Predict with {name}"):
                table = build_prediction_table(model_set.fit_model(name), pairs, id_mapping)
                write_tables({job.directory / "predictions" / f"model={name}": table})
        job.manifest.served, job.manifest.models = served, names
        job.write_manifest()
        print_output_path(f"Predictions of {', '.join(names)}", job.directory / "predictions")
    return job.directory
