"""Sample users and items for the report, with their recommendations or neighbours."""

from __future__ import annotations

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa

from cfspark.data.id_mapping import IdMapping
from cfspark.distributed.collectives import get_row_indexes, partition_vector
from cfspark.distributed.top_k import TopKSpec
from cfspark.distributed.values import Distributed, Partitioned, map_partitions, zip_partitions
from cfspark.kernels.csr import CsrBlock
from cfspark.models.fitting import ModelSet
from cfspark.recommendation.recommender import select_neighbours
from cfspark.storage.lookup import order_history

Titles = Mapping[str, Partitioned[pa.ChunkedArray]]

_MAX_LIST_LENGTH = 10
# The quantiles of the degree at which samples are taken.
_USER_QUANTILES = (0.15, 0.5, 0.9)
_ITEM_QUANTILES = (1, 0.99, 0.9, 0.6)


@dataclass(frozen=True)
class SampleEntry:
    item_index: int
    rating: float | None = None
    is_fallback: bool = False
    is_hit: bool = False


@dataclass(frozen=True)
class Sample:
    """One user or item."""

    index: int
    degree: int
    lists: dict[str, list[SampleEntry]]
    """By model name."""
    history: list[SampleEntry] = field(default_factory=list)


@dataclass(frozen=True)
class Samples:
    users: list[Sample] = field(default_factory=list)
    items: list[Sample] = field(default_factory=list)
    user_labels: dict[int, object] = field(default_factory=dict)
    item_labels: dict[int, object] = field(default_factory=dict)
    """By index, the title, or the id if there is no title."""


def collect_samples(
    model_set: ModelSet,
    lists: Mapping[str, Partitioned[CsrBlock]],
    spec: TopKSpec,
    titles: Titles,
    ground_truth: Partitioned[CsrBlock] | None = None,
    materialized: Sequence[Distributed[Any]] = (),
) -> Samples:
    """Submits two jobs, of which the first also computes the persisted values in `materialized`."""
    data, neighbour_spec = model_set.data, replace(spec, k=_MAX_LIST_LENGTH)
    item_neighbours = {}
    for name in lists:
        if neighbours := select_neighbours(model_set.fit_model(name), neighbour_spec):
            axis, rows = neighbours
            if axis == "item":
                item_neighbours[name] = rows
    user_samples = map_partitions(
        _sample_users,
        get_row_indexes(data.merged),
        data.merged,
        ground_truth,
        list(lists),
        *lists.values(),
    )
    user_counts = partition_vector(data.popularity, data.id_mapping.partition_count)
    item_samples = map_partitions(
        _sample_items,
        get_row_indexes(user_counts),
        user_counts,
        list(item_neighbours),
        *item_neighbours.values(),
    )
    blocks = zip_partitions(user_samples, item_samples).collect(*materialized)
    # Rows are spread evenly over the partitions, so any one partition is representative.
    users, items = (max(samples, key=len) for samples in zip(*blocks, strict=True))
    return _attach_labels(users, items, data.id_mapping, titles)


def _select_rows(degrees: np.ndarray, quantiles: Sequence[float]) -> list[int]:
    """The distinct rows at `quantiles` of the non-zero `degrees`."""
    order = np.argsort(degrees, kind="stable")[np.count_nonzero(degrees == 0) :]
    positions = (round(quantile * (len(order) - 1)) for quantile in quantiles if len(order))
    return [int(order[position]) for position in dict.fromkeys(positions)]


def _sample_users(
    user_indexes: np.ndarray,
    interactions: CsrBlock,
    ground_truth: CsrBlock | None,
    model_names: list[str],
    *lists: CsrBlock,
) -> list[Sample]:
    samples = []
    for row in _select_rows(interactions.lengths * (lists[0].lengths > 0), _USER_QUANTILES):
        seen = _take_row(interactions, row)
        ratings = seen.data.get("rating")
        history = [
            SampleEntry(
                int(seen.indices[entry]), None if ratings is None else float(ratings[entry])
            )
            for entry in order_history(seen.indices, seen.data)[:_MAX_LIST_LENGTH]
        ]
        relevant_items = _take_row(ground_truth, row).indices if ground_truth else ()
        entries = _build_entries(model_names, lists, row, relevant_items)
        samples.append(Sample(int(user_indexes[row]), len(seen.indices), entries, history))
    return samples


def _sample_items(
    item_indexes: np.ndarray, user_counts: np.ndarray, model_names: list[str], *lists: CsrBlock
) -> list[Sample]:
    if not lists:
        return []
    return [
        Sample(
            int(item_indexes[row]), int(user_counts[row]), _build_entries(model_names, lists, row)
        )
        for row in _select_rows(user_counts * (lists[0].lengths > 0), _ITEM_QUANTILES)
    ]


def _take_row(block: CsrBlock, row: int) -> CsrBlock:
    return block.take_rows(np.array([row]))


def _build_entries(
    model_names: list[str], lists: Sequence[CsrBlock], row: int, relevant_items: Container[int] = ()
) -> dict[str, list[SampleEntry]]:
    entries = {}
    for name, block in zip(model_names, lists, strict=True):
        head = _take_row(block, row).truncate_rows(_MAX_LIST_LENGTH)
        entries[name] = [
            SampleEntry(item, is_fallback=bool(np.isnan(score)), is_hit=item in relevant_items)
            for item, score in zip(head.indices.tolist(), head.values, strict=True)
        ]
    return entries


def _attach_labels(
    users: list[Sample], items: list[Sample], id_mapping: IdMapping, titles: Titles
) -> Samples:
    def request_labels(axis: str, indexes: list[int]) -> Partitioned[dict[int, object]]:
        ids = id_mapping[axis].ids
        return map_partitions(_find_labels, get_row_indexes(ids), ids, titles.get(axis), indexes)

    listed_items = [
        entry.item_index
        for sample in (*users, *items)
        for entries in (sample.history, *sample.lists.values())
        for entry in entries
    ]
    blocks = zip_partitions(
        request_labels("user", [user.index for user in users]),
        request_labels("item", [item.index for item in items] + listed_items),
    )
    samples = Samples(users, items)
    for user_labels, item_labels in blocks.collect():
        samples.user_labels.update(user_labels)
        samples.item_labels.update(item_labels)
    return samples


def _find_labels(
    indexes: np.ndarray, ids: pa.Array, titles: pa.ChunkedArray | None, requested: list[int]
) -> dict[int, object]:
    return {
        int(indexes[row]): (titles is not None and titles[row].as_py()) or ids[row].as_py()
        for row in np.flatnonzero(np.isin(indexes, requested))
    }
