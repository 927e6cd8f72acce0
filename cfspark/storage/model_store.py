"""Loading stored models.

Stored tables refer to users and items by index. Loading builds a new id mapping from the stored ids
and any others, and translates, so a stored model does not depend on its original partitioning.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from cfspark.common.filesystem import escape_glob
from cfspark.data.entity_table import CategoricalColumn, EntityTable, get_boolean_column
from cfspark.data.events import EventTable
from cfspark.data.feedback import FeedbackSettings
from cfspark.data.id_mapping import AXES, IdMapping, SourceIndexes, build_id_mapping, reindex_table
from cfspark.data.interactions import Interactions
from cfspark.distributed.collectives import all_gather_vector
from cfspark.distributed.values import Broadcast, Partitioned, persist_values, zip_partitions
from cfspark.kernels.tables import IndexedRows, take_rows
from cfspark.models.base import Model, ModelState
from cfspark.models.fitting import ModelSet, estimate_footprint
from cfspark.models.registry import MODEL_REGISTRY
from cfspark.recommendation.recommender import RecommendSettings
from cfspark.recommendation.rules import Rules, RuleSettings
from cfspark.storage.directory import BLOCKED, INTERACTIONS, Directory
from cfspark.storage.model_metadata import ModelMetadata, read_model_metadata
from cfspark.storage.serving_policy import ServingPolicy
from cfspark.storage.table_scan import scan_tables

if TYPE_CHECKING:
    from pyspark.sql import SparkSession

_UNKNOWN_INDEX = -1


@dataclass(frozen=True)
class _LoadedTables:
    events: EventTable
    states: dict[str, ModelState]
    blocked_pairs: Partitioned[Any] | None


@dataclass(frozen=True)
class StoredModels:
    """Stored models whose ids have been read, and whose other tables have not."""

    spark: SparkSession
    directory: Directory
    metadata: ModelMetadata
    entity_tables: list[EntityTable]
    """The users and the items."""

    @staticmethod
    def from_directory(spark: SparkSession, directory: Directory) -> StoredModels:
        metadata = read_model_metadata(directory)
        entity_tables = []
        for axis in AXES:
            reader = spark.read
            # Inferring the schema costs a Spark job.
            if id_type := metadata.id_types.get(axis):
                reader.schema(f"{axis}_id {id_type}, index int, allowed boolean, group int")
            dataframe = reader.parquet(escape_glob((directory / f"{axis}s").uri))
            dataframe = dataframe.select(f"{axis}_id", "index", "allowed", "group")
            entity_tables.append(EntityTable.from_dataframe(dataframe, axis))
        return StoredModels(spark, directory, metadata, entity_tables)

    @property
    def models(self) -> dict[str, Model]:
        return {
            name: MODEL_REGISTRY[settings["kind"]].model_validate(settings)
            for name, settings in self.metadata.models.items()
        }

    def select_model(self, name: str) -> StoredModels:
        """Restrict the models to `name` and its parts."""
        names = [name, *self.models[name].parts]
        models = {selected: self.metadata.models[selected] for selected in names}
        return replace(self, metadata=self.metadata.model_copy(update={"models": models}))

    def load(
        self, id_mapping: IdMapping, source_indexes: Sequence[SourceIndexes]
    ) -> tuple[EventTable, dict[str, ModelState]]:
        """The interactions and each model's state. `source_indexes` are for `entity_tables`."""
        tables = self._load_tables(id_mapping, source_indexes, include_blocked=False)
        return tables.events, tables.states

    def load_fitted(self) -> tuple[ModelSet, ServingPolicy]:
        """The models on the interactions that they scored, and the policy that was published."""
        metadata = self.metadata
        k = metadata.recommend.get("k", RecommendSettings().k)
        footprint = estimate_footprint(self.models.values(), k)
        id_mapping, source_indexes = build_id_mapping(self.entity_tables, metadata.rows, footprint)
        tables = self._load_tables(
            id_mapping, source_indexes, metadata.has_blocked_pairs(self.directory)
        )
        # A model that was stored without `max_user_items` was fitted on every user.
        feedback = FeedbackSettings.model_validate(
            {"max_user_items": id_mapping.items.size} | metadata.feedback
        )
        data = Interactions.from_events(tables.events, feedback, metadata.now)
        data.release_events()
        users, items = (
            table.align_to_mapping(indexes, id_mapping)
            for table, indexes in zip(self.entity_tables, source_indexes, strict=True)
        )
        rules = Rules(
            RuleSettings(per_category=metadata.per_category or None),
            get_boolean_column(items, "allowed"),
            tables.blocked_pairs,
            _get_group_codes(items),
        )
        user_groups = None
        if metadata.user_group_count is not None:
            user_groups = CategoricalColumn(_get_group_codes(users), [], metadata.user_group_count)
        settings = RecommendSettings.model_validate(metadata.recommend)
        user_mask = get_boolean_column(users, "allowed")
        policy = ServingPolicy.from_settings(data, settings, rules, user_mask, user_groups)
        return ModelSet(self.models, data, states=tables.states), policy

    def _load_tables(
        self, id_mapping: IdMapping, source_indexes: Sequence[SourceIndexes], include_blocked: bool
    ) -> _LoadedTables:
        models = self.models
        axes_by_path: dict[str, tuple[str, str | None]] = {INTERACTIONS: AXES}
        if include_blocked:
            axes_by_path[BLOCKED] = AXES
        for name, model in models.items():
            axes_by_path |= {f"model={name}/{key}": axes for key, axes in model.tables.items()}
        layouts = {path: self.metadata.get_layout(self.directory, path) for path in axes_by_path}
        scanned = scan_tables(self.spark, self.directory, layouts, id_mapping.partition_count == 1)

        translations = self._build_translations(source_indexes)
        tables = {}
        for path, (row_axis, column_axis) in axes_by_path.items():
            known_rows = scanned[path].map(
                _drop_unknown_indexes,
                translations[row_axis],
                column_axis and translations[column_axis],
            )
            tables[path] = reindex_table(
                known_rows, (row_axis, column_axis), translations, id_mapping
            )
        # The first job that needs one table computes them all, which releases the scan's cache.
        tables = dict(zip(tables, persist_values(*tables.values()), strict=True))
        states = {
            name: {key: tables[f"model={name}/{key}"] for key in model.tables}
            for name, model in models.items()
        }
        events = EventTable(id_mapping, tables[INTERACTIONS], frozenset(self.metadata.fields))
        return _LoadedTables(events, states, tables.get(BLOCKED))

    def _build_translations(
        self, source_indexes: Sequence[SourceIndexes]
    ) -> dict[str, Broadcast[np.ndarray]]:
        translations = [
            zip_partitions(table.columns["index"], indexes[table.axis])
            .all_gather()
            .map(_build_translation)
            for table, indexes in zip(self.entity_tables, source_indexes, strict=True)
        ]
        return dict(zip(AXES, persist_values(*translations), strict=True))


def _get_group_codes(id_table: Partitioned[pa.Table]) -> Broadcast[np.ndarray]:
    """The `group` column as one array, with -1 for null."""
    return all_gather_vector(id_table["group"].map(lambda groups: groups.fill_null(-1).to_numpy()))


def _build_translation(index_pairs: list[tuple[pa.ChunkedArray, np.ndarray]]) -> np.ndarray:
    """The new index of each stored index, or `_UNKNOWN_INDEX` where the id table has no row.

    The last element is always `_UNKNOWN_INDEX`, so a clipped lookup covers larger indexes too.
    """
    stored_indexes, new_indexes = map(np.concatenate, zip(*index_pairs, strict=True))
    translation = np.full(stored_indexes.max(initial=0) + 2, _UNKNOWN_INDEX, np.int32)
    translation[stored_indexes] = new_indexes
    return translation


def _drop_unknown_indexes(
    block: IndexedRows[Any], row_translation: np.ndarray, column_translation: np.ndarray | None
) -> tuple[np.ndarray, Any]:
    """Drop the rows and entries of `block` whose stored index is not in the id table."""
    rows = block.rows
    if column_translation is not None:
        rows = rows.filter_entries(
            column_translation.take(rows.indices, mode="clip") != _UNKNOWN_INDEX
        )
    known = np.flatnonzero(row_translation.take(block.indexes, mode="clip") != _UNKNOWN_INDEX)
    return block.indexes[known], rows if len(known) == len(rows) else take_rows(rows, known)
