"""Which of the configured models a job fits."""

from __future__ import annotations

from cfspark.common.progress import Progress
from cfspark.config import Config
from cfspark.data.interactions import Interactions
from cfspark.models.base import Model

# About ten seconds on one core.
_MIN_REPORTED_FLOPS = 2e10


def select_models(config: Config, data: Interactions, progress: Progress) -> dict[str, Model]:
    """The configured models, less default ones that exceed `limits.work` or do not suit `data`."""
    limit = config.limits.work
    optional = config.optional - {part for model in config.models.values() for part in model.parts}
    estimates = {
        name: model.estimate_flops(data)
        for name, model in config.models.items()
        if name not in optional or model.suits_data(data)
    }
    skipped = {name for name, flops in estimates.items() if name in optional and flops > limit}
    if skipped == estimates.keys():
        cheapest = min(estimates, key=estimates.__getitem__)
        skipped.remove(cheapest)
        progress.add_note(f"Every model exceeds limits.work; using the cheapest, {cheapest}.")
    selected = {}
    for name, flops in estimates.items():
        if name in skipped:
            progress.add_note(
                f"Skipping {name}: it needs {flops:.1e} multiplications, "
                f"and limits.work is {limit:.1e}."
            )
            continue
        if flops > min(limit, _MIN_REPORTED_FLOPS):
            progress.print_message(f"{name} needs about {flops:.1e} multiplications.")
        selected[name] = config.models[name]
        progress.add_note(*(f"{name}: {note}" for note in selected[name].get_notes(data)))
    return selected
