"""Fitting a set of models on the same interactions."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np
from pydantic import Field

from cfspark.common.settings import Settings
from cfspark.data.id_mapping import AXES, IdFootprint
from cfspark.data.interactions import Interactions
from cfspark.distributed.values import Partitioned
from cfspark.models.base import FittedModel, Model, ModelState

_MAX_SHARED_JOB_ENTRIES = 3_000_000
_LIST_ENTRY_BYTES = 24


class Limits(Settings):
    work: float = Field(1e12, gt=0)
    """A default model is skipped if its estimated number of multiplications exceeds this. A model
    that you configure explicitly always runs."""


def estimate_footprint(models: Iterable[Model], k: int) -> IdFootprint:
    """What each id costs a task that holds the states and the top `k` lists of `models`."""
    row_bytes = dict.fromkeys(AXES, 0)
    for model in models:
        row_bytes["user"] += _LIST_ENTRY_BYTES * k
        for row_axis, _ in model.tables.values():
            row_bytes[row_axis] += model.estimate_row_bytes()
    return IdFootprint(row_bytes, k)


class ModelSet:
    """Named models on the same `data`. `states` has those that are already fitted.

    `user_mask` selects the users that will be scored; None selects all.
    """

    def __init__(
        self,
        models: Mapping[str, Model],
        data: Interactions,
        user_mask: Partitioned[np.ndarray] | None = None,
        states: Mapping[str, ModelState] | None = None,
    ) -> None:
        self.models, self.data, self._user_mask = models, data, user_mask
        self._states = dict(states or {})

    def fit_model(self, name: str) -> FittedModel:
        """Fit the model and its parts, unless they are fitted already. May submit Spark jobs."""
        model = self.models[name]
        if name not in self._states:
            self._states[name] = model.fit_state(self.data, self._user_mask)
        parts = {part: self.fit_model(part) for part in model.parts}
        return FittedModel(model, self.data, self._states[name], parts)

    def __iter__(self) -> Iterator[str]:
        """The model names. Blends come last, so that their fit times exclude their parts'."""
        return iter(sorted(self.models, key=lambda name: bool(self.models[name].parts)))

    def group_by_job(self, names: Sequence[str]) -> list[list[str]]:
        """Group `names` such that each group's models can share one Spark job and its stages.

        On a large input only iterative models share, since a task holds the operands of every
        model in its stage.
        """
        if self.data.count_entries("seen") <= _MAX_SHARED_JOB_ENTRIES:
            return [list(names)]
        groups: dict[str | None, list[str]] = {}
        for name in names:
            groups.setdefault(None if self.models[name].is_iterative else name, []).append(name)
        return list(groups.values())

    def list_dependencies(self, names: list[str]) -> list[str]:
        """`names` and the names of their parts, in iteration order."""
        parts = {part for name in names for part in self.models[name].parts}
        return [name for name in self if name in names or name in parts]
