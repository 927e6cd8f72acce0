"""Point lookups in the tables of a run, without Spark."""

from __future__ import annotations

import difflib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from cfspark.common.errors import InputError
from cfspark.common.filesystem import resolve_filesystem
from cfspark.common.timestamps import STEP
from cfspark.storage.directory import (
    BLOCKED,
    INTERACTIONS,
    MODEL_METADATA,
    DamagedFileError,
    Directory,
)
from cfspark.storage.integrity import list_parquet_files
from cfspark.storage.model_metadata import ModelMetadata, read_model_metadata
from cfspark.storage.pointer import Run
from cfspark.storage.table_layout import SparseRows

_MAX_SUGGESTIONS, _MAX_CANDIDATES, _SUGGESTION_PREFIX_LENGTH = 5, 2000, 3


@dataclass(frozen=True)
class Entity:
    """A row of `models/users` or `models/items`."""

    index: int
    id: Any
    title: str | None
    is_allowed: bool

    @property
    def label(self) -> str:
        return format_label(self.id, self.title)


@dataclass(frozen=True)
class RankedItem:
    """A row of `recommendations` or `similar_items`."""

    item_id: Any
    rank: int
    score: float | None
    """None for a fallback."""
    other_columns: dict[str, Any]
    """Whichever of `source`, `reasons` and `overlap` the table has."""


@dataclass(frozen=True)
class HistoryEntry:
    item: Entity
    field_values: dict[str, float]
    """Whichever of `rating`, `weight` and `time` the input has."""


@dataclass(frozen=True)
class History:
    item_count: int
    entries: list[HistoryEntry]
    """The first entries in the order of `order_history`."""


@dataclass(frozen=True)
class RunReader:
    run: Run

    def __post_init__(self) -> None:
        if not (self.model_directory / MODEL_METADATA).is_present():
            raise InputError(
                f"{self.run.directory} was written by cfspark {self.run.manifest.job}, and has no "
                "recommendations."
            )

    @property
    def model_directory(self) -> Directory:
        return self.run.directory / "models"

    @cached_property
    def metadata(self) -> ModelMetadata:
        return read_model_metadata(self.model_directory)

    def select_models(self, name: str | None) -> list[str]:
        """`name`, or if it is None every model with recommendations, the served one first."""
        served, models = self.run.manifest.served, self.run.manifest.models
        if name not in (None, *models):
            raise InputError(
                f'Run {self.run.directory.name} has no recommendations of the model "{name}". '
                f"Its models are {', '.join(models)}."
            )
        return [name] if name else sorted(models, key=lambda model: model != served)

    def find_entity(self, axis: str, query: str) -> Entity:
        """The only user or item whose id is `query`, or else whose title is or contains it."""
        query, lowercase = query.strip(), query.strip().lower()
        id_text, title = pc.field(f"{axis}_id").cast(pa.string()), pc.utf8_lower(pc.field("title"))
        partial_match = pc.match_substring(title, lowercase)
        for condition in (id_text == query, title == lowercase, partial_match):
            candidates = self._read_candidates(axis, condition) if query else []
            # A number that is part of a title is more likely a mistyped id.
            if len(candidates) == 1 and not (condition is partial_match and query.isdigit()):
                return candidates[0]
            if candidates:
                break
        problem = f"matches several {axis}s" if len(candidates) > 1 else "was not found"
        if not candidates:
            prefix = lowercase[:_SUGGESTION_PREFIX_LENGTH]
            id_match = pc.match_substring(pc.utf8_lower(id_text), prefix)
            candidates = self._read_candidates(axis, id_match | pc.match_substring(title, prefix))
        candidates.sort(key=lambda entity: -_compute_similarity(entity, lowercase))
        suggestions = "; ".join(entity.label for entity in candidates[:_MAX_SUGGESTIONS])
        raise InputError(
            f'{axis.capitalize()} "{query}" {problem} in run {self.run.directory.name}.'
            + (f" Closest matches: {suggestions}" if suggestions else "")
        )

    def read_ranked_items(self, model: str, axis: str, entity: Entity) -> list[RankedItem]:
        """By rank, a user's recommendations or an item's similar items."""
        table, item_column = (
            ("recommendations", "item_id")
            if axis == "user"
            else ("similar_items", "similar_item_id")
        )
        directory = self.run.directory / table / f"model={model}"
        if not directory.is_present():
            return []
        rows = _read_matching_rows(directory, f"{axis}_id", [entity.id]).sort_by("rank")
        return [
            RankedItem(row.pop(item_column), row.pop("rank"), row.pop("score"), row)
            for row in rows.drop_columns(f"{axis}_id").to_pylist()
        ]

    def read_titles(self, axis: str, ids: Sequence[Any]) -> dict[Any, str | None]:
        rows = _read_matching_rows(self.model_directory / f"{axis}s", f"{axis}_id", ids)
        return {entity.id: entity.title for entity in _to_entities(rows, axis)}

    def has_interaction(self, user: Entity, item: Entity) -> bool:
        return item.index in self._read_user_row(INTERACTIONS, user).indices

    def is_blocked_pair(self, user: Entity, item: Entity) -> bool:
        has_table = self.metadata.has_blocked_pairs(self.model_directory)
        return has_table and item.index in self._read_user_row(BLOCKED, user).indices

    def read_history(self, user: Entity, max_count: int) -> History:
        row = self._read_user_row(INTERACTIONS, user)
        data = {name: row.data[name] for name in self.metadata.fields}
        positions = order_history(row.indices, data)[:max_count]
        if "time" in data and self.metadata.feedback.get("time_format") == "ordinal":
            data["steps_ago"] = -data.pop("time") // STEP
        items = _read_matching_rows(self.model_directory / "items", "index", row.indices[positions])
        items_by_index = {item.index: item for item in _to_entities(items, "item")}
        entries = [
            HistoryEntry(
                items_by_index[row.indices[position]],
                {name: array[position].item() for name, array in data.items()},
            )
            for position in positions
        ]
        return History(len(row.indices), entries)

    def _read_candidates(self, axis: str, condition: pc.Expression) -> list[Entity]:
        candidates: list[Entity] = []
        for rows in _read_row_groups(self.model_directory / f"{axis}s"):
            candidates += _to_entities(rows.filter(condition)[:_MAX_CANDIDATES], axis)
            if len(candidates) >= _MAX_CANDIDATES:
                break
        return candidates

    def _read_user_row(self, path: str, user: Entity) -> SparseRows:
        layout = self.metadata.get_layout(self.model_directory, path)
        table = _read_matching_rows(self.model_directory / path, "index", [user.index])
        try:
            row = layout.decode_rows(table)
        except ValueError as error:
            message = f"The table {self.model_directory / path} is damaged: {error}."
            raise DamagedFileError(message) from error
        assert isinstance(row, SparseRows)
        return row


def order_history(items: np.ndarray, data: Mapping[str, np.ndarray]) -> np.ndarray:
    """The display order of one user's interactions: by descending time, rating and then weight."""
    sort_keys = [-data[name] for name in ("weight", "rating", "time") if name in data]
    return np.lexsort([items, *sort_keys])


def format_label(entity_id: Any, title: str | None) -> str:
    return f"{title} [{entity_id}]" if title else str(entity_id)


def _to_entities(id_table: pa.Table, axis: str) -> list[Entity]:
    return [
        Entity(row["index"], row[f"{axis}_id"], row["title"], row["allowed"])
        for row in id_table.to_pylist()
    ]


def _compute_similarity(entity: Entity, query: str) -> float:
    names = (str(name).lower() for name in (entity.id, entity.title) if name is not None)
    return max(difflib.SequenceMatcher(None, query, name).ratio() for name in names)


def _read_matching_rows(
    directory: Directory, column: str, values: Sequence[Any] | np.ndarray
) -> pa.Table:
    """The rows whose `column` is in `values`."""

    def may_match(row_group: pq.RowGroupMetaData) -> bool:
        chunks = map(row_group.column, range(row_group.num_columns))
        bounds = next(chunk.statistics for chunk in chunks if chunk.path_in_schema == column)
        if not (bounds and bounds.has_min_max):
            return True
        return any(bounds.min <= value <= bounds.max for value in values)

    return pa.concat_tables(
        rows.filter(pc.is_in(rows[column], pa.array(values, rows[column].type)))
        for rows in _read_row_groups(directory, may_match)
    )


def _read_row_groups(
    directory: Directory, is_needed: Callable[[pq.RowGroupMetaData], bool] = lambda _: True
) -> Iterator[pa.Table]:
    """Each file's empty table, for its schema, and then its needed row groups.

    Arrow's dataset scanner would do this on threads that abort the process if they still hold a
    Python file system, such as Hadoop's, at exit.
    """
    filesystem, root = resolve_filesystem(directory.uri)
    if not (paths := list_parquet_files(directory)):
        raise DamagedFileError(f"{directory} has no parquet file.")
    for path in paths:
        with filesystem.open_input_file(f"{root}/{path}") as stream:
            file = pq.ParquetFile(stream, pre_buffer=False)
            yield file.schema_arrow.empty_table()
            for index in range(file.num_row_groups):
                if is_needed(file.metadata.row_group(index)):
                    yield file.read_row_group(index, use_threads=False)
