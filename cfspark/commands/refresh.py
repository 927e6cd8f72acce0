"""`cfspark refresh`: new recommendations from the served run's models and the current input."""

from __future__ import annotations

from typing import Any

import numpy as np

from cfspark.commands.job import start_job
from cfspark.commands.serving import get_previous_recommendations, write_and_publish
from cfspark.common.errors import InputError
from cfspark.config import Config, drop_withheld_settings
from cfspark.distributed.backend import describe_jobs
from cfspark.distributed.values import map_partitions
from cfspark.kernels.csr import CsrBlock
from cfspark.models.fitting import ModelSet
from cfspark.storage.directory import Directory, resolve_directory
from cfspark.storage.model_store import StoredModels
from cfspark.storage.pointer import Run, find_baseline


def load_inherited_settings(output_path: str) -> dict[str, Any]:
    """The served run's settings, so that its rules still apply. Secrets must be given again."""
    previous, _ = _require_baseline(output_path)
    return drop_withheld_settings(previous.manifest.settings)


def refresh_recommendations(
    config: Config, as_of: int | None = None, force: bool = False
) -> Directory:
    previous, warning = _require_baseline(config.output.path)
    with start_job("refresh", config, as_of, get_previous_recommendations(previous)) as job:
        if warning:
            job.progress.add_note(warning)
        with describe_jobs(job.spark, "Read the stored ids"):
            stored = StoredModels.from_directory(job.spark, previous.directory / "models")
        models, served = stored.models, config.recommend.serve
        if served == "best":
            served = previous.manifest.get_served_model()
        if served not in models:
            raise InputError(
                f'recommend.serve is "{served}", but the served run has no such model. '
                f"Its models are {', '.join(models)}."
            )
        inputs = job.load_inputs(stored)
        inputs.event_tables["input"] = inputs.event_tables["input"].persist()
        data = job.build_interactions(inputs)
        with job.progress.time_step("Update the changed users"):
            changed_mask = map_partitions(
                _find_changed_rows, data.merged, inputs.event_tables["stored"].rows
            ).persist()
            states = {
                name: model.update_state(data, inputs.states[name], changed_mask)
                for name, model in models.items()
            }
        job.manifest.best, job.manifest.served = previous.manifest.best, served
        job.manifest.fitted_by = previous.manifest.fitted_by or previous.directory.name
        job.manifest.settings["models"] = stored.metadata.models
        write_and_publish(job, inputs, ModelSet(models, data, states=states), previous, None, force)
    return job.directory


def _require_baseline(output_path: str) -> tuple[Run, str | None]:
    """The run to refresh, and a warning if it is not the one that `LATEST` names."""
    root = resolve_directory(output_path)
    run, warning = find_baseline(root)
    if run is None:
        message = f"{root} has no run to refresh. Create one with: cfspark run --output {root}"
        raise InputError(f"{warning} {message}" if warning else message)
    return run, warning


def _find_changed_rows(current: CsrBlock, stored: CsrBlock) -> np.ndarray:
    """A mask of the rows of `current` whose entries or data differ from those of `stored`."""
    positions = stored.find_entries(current)
    is_changed = positions < 0
    for name in stored.data.keys() & current.data.keys():
        is_changed |= np.append(stored.data[name], 0)[positions] != current.data[name]
    return (current.sum_rows(is_changed) > 0) | (current.lengths != stored.lengths)
