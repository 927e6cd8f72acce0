"""How much recommendations change: between two runs, or after fake profiles are injected."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa

from cfspark.data.events import EventTable
from cfspark.data.interactions import Interactions
from cfspark.distributed.values import Partitioned, create_partition_indexes
from cfspark.evaluation.batching import slice_rows, split_rows
from cfspark.kernels.csr import CsrBlock

_TARGET_ITEM_COUNT = 10


def compute_list_overlap(
    before: Partitioned[CsrBlock], after: Partitioned[CsrBlock], ks: Sequence[int]
) -> list[float | None]:
    """At each k, the fraction of the entries of `after` that are in the same row of `before`.

    Users with an empty list in `before` are ignored. With no entries, the result is None.
    """

    def count_matches(old: CsrBlock, new: CsrBlock) -> np.ndarray:
        new = new.filter_entries(new.repeat_per_entry(old.lengths > 0))
        masks = [old.truncate_rows(k).find_entries(new.truncate_rows(k)) >= 0 for k in ks]
        return np.array([(is_match.sum(), len(is_match)) for is_match in masks])

    def count_in_batches(old: CsrBlock, new: CsrBlock) -> np.ndarray:
        batches = split_rows(old.lengths + new.lengths)
        counts = [count_matches(slice_rows(old, rows), slice_rows(new, rows)) for rows in batches]
        return np.sum(counts, axis=0)

    totals = np.sum(before.map(count_in_batches, after).collect(), axis=0)
    return [float(matches / slots) if slots else None for matches, slots in totals]


def add_fake_profiles(
    events: EventTable, train: Interactions, fraction: float, seed: int
) -> EventTable:
    """A bandwagon attack: add `fraction` more users, of mean activity, who give maximum ratings.

    Each has the same ten target items from the less popular half, and filler items sampled by
    popularity. Their indexes follow the last real user's, so real rows keep their positions.
    """
    users, partition_count = events.id_mapping.users, events.id_mapping.partition_count
    degrees = train.degrees["seen"].users
    real_count, fake_count = users.size, max(1, round(fraction * degrees.active_count))
    filler_count = max(1, degrees.entry_count // max(degrees.active_count, 1))
    field_values = {"rating": train.scale[1], "weight": 1.0, "time": train.reference_time}

    def append_profiles(block: CsrBlock, popularity: np.ndarray, partition: int) -> CsrBlock:
        ranking = np.argsort(-popularity, kind="stable")[: max(np.count_nonzero(popularity), 1)]
        rng = np.random.default_rng(seed % 2**64)
        targets = rng.choice(ranking[len(ranking) // 2 :], _TARGET_ITEM_COUNT)
        cumulative, profiles = np.cumsum(popularity), []
        for index in range((partition - real_count) % partition_count, fake_count, partition_count):
            draws = np.random.default_rng([seed % 2**64, index]).random(filler_count)
            fillers = np.searchsorted(cumulative, draws * cumulative[-1])
            profiles.append(np.union1d(targets, fillers))
        items = np.concatenate([np.empty(0, int), *profiles])
        data = {
            name: np.full(len(items), field_values[name], array.dtype)
            for name, array in block.data.items()
        }
        lengths = np.array([len(profile) for profile in profiles], int)
        return CsrBlock.stack_rows([block, CsrBlock.from_lengths(lengths, items, **data)])

    partitions = create_partition_indexes(events.rows.spark, partition_count)
    rows = events.rows.map(append_profiles, train.popularity, partitions)
    padded_ids = users.ids.map(_pad_with_nulls, rows.map(len))
    all_users = replace(users, size=real_count + fake_count, ids=padded_ids)
    return EventTable(replace(events.id_mapping, users=all_users), rows, events.fields)


def _pad_with_nulls(ids: pa.Array, length: int) -> pa.Array:
    return pa.concat_arrays([ids, pa.nulls(length - len(ids), ids.type)])
