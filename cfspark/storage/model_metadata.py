"""The typed contents of `models.json`, which is written last and marks stored models complete."""

from __future__ import annotations

from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationError

from cfspark.common.errors import InputError
from cfspark.storage import format_1
from cfspark.storage.directory import (
    BLOCKED,
    FORMAT_VERSION,
    MANIFEST,
    MODEL_METADATA,
    DamagedFileError,
    Directory,
)
from cfspark.storage.format_2 import ListLayout
from cfspark.storage.table_layout import TableLayout


class ModelMetadata(BaseModel):
    """Unknown keys are ignored, so that a later release can add some within one format version.

    Groups of settings stay JSON here, because their classes import Numba, which `show` avoids.
    """

    model_config = ConfigDict(frozen=True, defer_build=True)

    format_version: int = FORMAT_VERSION
    models: dict[str, dict[str, Any]]
    """Each model's settings, by name."""
    served: str | None = None
    """The model that `cfspark.load` returns by default."""
    feedback: dict[str, Any]
    """The `FeedbackSettings` that the interactions were merged with."""
    fields: list[str]
    """Those of "rating", "weight" and "time" that the input has."""
    now: int | None
    """The time from which ages are measured, in microseconds."""
    rows: int
    """The number of merged interactions."""
    recommend: dict[str, Any] = {}
    """The `RecommendSettings`."""
    per_category: int = 0
    """`rules.per_category`, or 0 for no limit."""
    user_group_count: int | None = None
    """The number of distinct values of the `fill_by` attribute, if it is stored."""
    columns: dict[str, str] = {"user": "user_id", "item": "item_id"}
    """The names of the id columns in the DataFrames of the Python API."""
    id_types: dict[str, str] = {}
    """The Spark SQL type of the ids, by axis. Format 1 does not record them."""
    tables: dict[str, ListLayout] = {}
    """By relative path. Format 1 does not record them."""

    def get_layout(self, directory: Directory, path: str) -> TableLayout:
        """The layout of the table `path` of the models in `directory`."""
        is_format_1 = self.format_version == 1
        layouts = format_1.infer_layouts(self.models, self.fields) if is_format_1 else self.tables
        if path not in layouts:
            raise DamagedFileError(f"{directory / MODEL_METADATA} does not list the table {path}.")
        if not (directory / path).is_present():
            raise DamagedFileError(f"The table {directory / path} is missing.")
        return layouts[path]

    def has_blocked_pairs(self, directory: Directory) -> bool:
        return BLOCKED in self.tables or (directory / BLOCKED).is_present()


def read_model_metadata(directory: Directory) -> ModelMetadata:
    """In a run's `models/`, the manifest supplies the keys that format 1 may lack."""
    contents = directory.read_json(MODEL_METADATA)
    if contents is None:
        raise InputError(f"{directory} holds no stored models: it has no {MODEL_METADATA}.")
    if directory.name == "models" and "served" not in contents:
        run_directory = Directory(directory.uri.removesuffix("/models"))
        if manifest := run_directory.read_json(MANIFEST):
            contents["served"] = manifest["served"]
            contents.setdefault("recommend", manifest["settings"]["recommend"])
    try:
        return ModelMetadata.model_validate(contents)
    except ValidationError as error:
        first_error = error.errors()[0]
        key = ".".join(map(str, first_error["loc"]))
        raise DamagedFileError(
            f"{directory / MODEL_METADATA} is damaged at the key {key}: {first_error['msg']}."
        ) from error
