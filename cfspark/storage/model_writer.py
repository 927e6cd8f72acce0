"""Fitted models as the parquet tables and `models.json` that docs/output.md describes."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from cfspark.data.dataframes import build_id_casts, get_id_sql_type
from cfspark.data.feedback import FeedbackSettings
from cfspark.data.id_mapping import AXES, AxisMapping
from cfspark.data.interactions import Interactions
from cfspark.distributed.collectives import get_row_indexes, partition_vector
from cfspark.distributed.output import OutputTable
from cfspark.distributed.values import Broadcast, Partitioned, map_partitions, zip_partitions
from cfspark.kernels.csr import CsrBlock
from cfspark.kernels.tables import take_rows
from cfspark.models.base import FittedModel
from cfspark.recommendation.recommender import select_served_users
from cfspark.storage.directory import BLOCKED, INTERACTIONS, MODEL_METADATA, Directory
from cfspark.storage.format_2 import ListLayout, choose_layout, profile_block
from cfspark.storage.model_metadata import ModelMetadata
from cfspark.storage.serving_policy import ServingPolicy


@dataclass(frozen=True)
class ModelOutput:
    """The caller writes `tables`, with any others, and then calls `write_metadata`."""

    directory: Directory
    tables: dict[Directory, OutputTable]
    metadata: ModelMetadata

    def write_metadata(self) -> None:
        contents = self.metadata.model_dump(mode="json", exclude_unset=True)
        self.directory.write_json(MODEL_METADATA, contents)


@dataclass(frozen=True)
class _RowSelection:
    """The rows of one axis that are stored."""

    axis: str
    mapping: AxisMapping
    row_mask: Partitioned[np.ndarray] | None

    def filter_rows(self, table: Partitioned[Any]) -> Partitioned[Any]:
        return table if self.row_mask is None else table.map(_filter_rows, self.row_mask)

    def get_indexes(self) -> Partitioned[np.ndarray]:
        return self.filter_rows(get_row_indexes(self.mapping.ids))

    def export_with_ids(
        self, table: Partitioned[pa.Table], sql_types: dict[str, str]
    ) -> OutputTable:
        """`table`, which has the selected rows, with the id inserted after its column `index`."""
        id_column = f"{self.axis}_id"
        id_types = {"index": "int", id_column: get_id_sql_type(self.mapping)}
        with_ids = table.map(
            lambda block, ids: block.add_column(1, "id", ids), self.filter_rows(self.mapping.ids)
        )
        return OutputTable(
            with_ids, id_types | sql_types, build_id_casts({id_column: self.mapping})
        )


@dataclass(frozen=True)
class _Table:
    selection: _RowSelection
    rows: Partitioned[Any]

    def export_rows(self, layout: ListLayout) -> OutputTable:
        rows = self.selection.filter_rows(self.rows)
        encoded = rows.map(layout.encode_rows, self.selection.get_indexes())
        if layout.kind == "dense":
            return self.selection.export_with_ids(encoded, layout.sql_types)
        return OutputTable(encoded, layout.sql_types)


def build_model_output(
    directory: Directory,
    fitted_models: Mapping[str, FittedModel],
    policy: ServingPolicy | None = None,
    titles: Mapping[str, Partitioned[pa.ChunkedArray]] | None = None,
    served: str | None = None,
    id_columns: Mapping[str, str] | None = None,
) -> ModelOutput:
    """What to write for `fitted_models`, which share their interactions, and for `policy`.

    One Spark job chooses the layouts of all tables. The id mapping also holds the users of the
    previous run and of `rules.blocked_pairs`; a user who has no interactions and is not served by
    `policy` is omitted from every table.
    """
    data = next(iter(fitted_models.values())).data
    selections = _select_rows(data, policy)
    tables = {INTERACTIONS: _Table(selections["user"], data.events)}
    if policy and policy.rules.blocked_pairs:
        blocked_pairs = policy.rules.blocked_pairs.map(CsrBlock.with_data)
        tables[BLOCKED] = _Table(selections["user"], blocked_pairs)
    for name, fitted in fitted_models.items():
        for key, rows in fitted.state.items():
            row_axis, _ = fitted.model.tables[key]
            tables[f"model={name}/{key}"] = _Table(selections[row_axis], rows)

    id_tables = {
        axis: _build_id_table(selections[axis], (titles or {}).get(axis), policy) for axis in AXES
    }
    profiles = [
        table.selection.filter_rows(table.rows).map(profile_block) for table in tables.values()
    ]
    by_partition = zip_partitions(*profiles).collect(*id_tables.values())
    layouts = dict(zip(tables, map(choose_layout, zip(*by_partition, strict=True)), strict=True))

    outputs = {directory / path: tables[path].export_rows(layouts[path]) for path in tables}
    for axis, id_table in id_tables.items():
        outputs[directory / f"{axis}s"] = selections[axis].export_with_ids(
            id_table, {"title": "string", "allowed": "boolean", "group": "int"}
        )
    metadata = ModelMetadata(
        models={name: fitted.model.to_dict() for name, fitted in fitted_models.items()},
        served=served,
        feedback=data.feedback.model_dump(include=set(FeedbackSettings.model_fields)),
        fields=sorted(data.fields),
        now=data.now,
        rows=data.count_entries("seen"),
        recommend=policy.settings.to_dict() if policy else {},
        per_category=policy.top_k.max_per_group if policy else 0,
        user_group_count=policy.user_groups.count if policy and policy.user_groups else None,
        columns=dict(id_columns or {axis: f"{axis}_id" for axis in AXES}),
        id_types={axis: data.id_mapping[axis].type.simpleString() for axis in AXES},
        tables=layouts,
    )
    return ModelOutput(directory, outputs, metadata)


def _select_rows(data: Interactions, policy: ServingPolicy | None) -> dict[str, _RowSelection]:
    """By axis. Ids that the input's type cannot hold are not stored."""
    served_mask = policy.top_k.row_mask if policy else None
    row_masks = {"user": served_mask and select_served_users(data, served_mask), "item": None}
    selections = {}
    for axis, row_mask in row_masks.items():
        mapping = data.id_mapping[axis]
        if mapping.representable_count < mapping.size:
            is_valid = get_row_indexes(mapping.ids).map(np.less, mapping.representable_count)
            row_mask = is_valid.map(np.logical_and, row_mask) if row_mask else is_valid
        selections[axis] = _RowSelection(axis, mapping, row_mask)
    return selections


def _build_id_table(
    selection: _RowSelection,
    titles: Partitioned[pa.ChunkedArray] | None,
    policy: ServingPolicy | None,
) -> Partitioned[pa.Table]:
    ids = selection.mapping.ids
    allowed: Partitioned[np.ndarray] | None = None
    groups: Broadcast[np.ndarray] | None = None
    if policy and selection.axis == "user":
        allowed, groups = (
            policy.top_k.row_mask,
            policy.user_groups.codes if policy.user_groups else None,
        )
    elif policy:
        item_mask, groups = policy.top_k.column_mask, policy.top_k.groups
        allowed = partition_vector(item_mask, ids.partition_count) if item_mask else None
    group_codes = partition_vector(groups, ids.partition_count) if groups else None
    return selection.filter_rows(
        map_partitions(_create_id_block, get_row_indexes(ids), titles, allowed, group_codes)
    )


def _create_id_block(
    indexes: np.ndarray,
    titles: pa.ChunkedArray | None,
    allowed: np.ndarray | None,
    groups: np.ndarray | None,
) -> pa.Table:
    return pa.table(
        {
            "index": indexes,
            "title": pa.nulls(len(indexes), pa.string()) if titles is None else titles,
            "allowed": np.ones(len(indexes), bool) if allowed is None else allowed,
            "group": pa.nulls(len(indexes), pa.int32()) if groups is None else groups,
        }
    )


def _filter_rows(block: Any, row_mask: np.ndarray) -> Any:
    return block if row_mask.all() else take_rows(block, np.flatnonzero(row_mask))
