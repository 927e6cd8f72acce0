"""Indexed events, grouped by user. They are not yet merged, so they can be split by time."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from cfspark.data.id_mapping import AXES, IdMapping, SourceIndexes
from cfspark.distributed.values import Partitioned, create_partition_indexes
from cfspark.ingest.source_rows import SourceRows
from cfspark.kernels.csr import CsrBlock
from cfspark.kernels.jit import compile_kernel
from cfspark.kernels.tables import split_by_partition

Duplicates = Literal["auto", "last", "mean", "sum", "max"]
_LAST, _MEAN, _SUM, _MAX = range(4)
_Columns = dict[str, np.ndarray]


@dataclass(frozen=True)
class EventTable:
    id_mapping: IdMapping
    rows: Partitioned[CsrBlock]
    """Each user's events, sorted by item, with a data array for each of `fields`."""
    fields: frozenset[str]
    """Any of "rating", "weight", "time" and "rank"."""

    @staticmethod
    def from_source(
        source: SourceRows, source_indexes: SourceIndexes, id_mapping: IdMapping
    ) -> EventTable:
        count, user_count = id_mapping.partition_count, id_mapping.users.size

        def split_by_user(columns: _Columns, indexes: _Columns) -> dict[int, _Columns]:
            indexed = columns | {axis: indexes[axis][columns[axis]] for axis in AXES}
            targets = (indexes["user"] % count)[columns["user"]]
            return {
                target: {name: column[selection] for name, column in indexed.items()}
                for target, selection in split_by_partition(targets, count)
            }

        def build_block(messages: list[_Columns], partition: int) -> CsrBlock:
            columns = {
                name: np.concatenate([message[name] for message in messages])
                for name in messages[0]
            }
            rows, items = columns.pop("user") // count, columns.pop("item")
            row_count = len(range(partition, user_count, count))
            by_row = CsrBlock.from_entries(row_count, rows, np.arange(len(rows), dtype=np.int32))
            order = _sort_by_column(by_row.indptr, by_row.indices, items)
            return CsrBlock(by_row.indptr, items, columns).select_entries(by_row.indptr, order)

        messages = source.columns.map(split_by_user, source_indexes).shuffle(count)
        rows = messages.map(build_block, create_partition_indexes(messages.spark, count))
        return EventTable(id_mapping, rows, source.fields - set(AXES))

    def persist(self) -> EventTable:
        return replace(self, rows=self.rows.persist())

    def filter_events(self, mask: Partitioned[np.ndarray]) -> EventTable:
        return replace(self, rows=self.rows.map(CsrBlock.filter_entries, mask))


def merge_duplicates(rows: CsrBlock, duplicates: Duplicates, liked_from: float) -> CsrBlock:
    """One entry per (user, item): "liked", "rating" or "weight" or both, and any latest "time"."""
    data = dict(rows.data)
    if "rating" not in data:
        data.setdefault("weight", np.ones(len(rows.indices)))
    is_first = np.ones(len(rows.indices), bool)
    is_first[1:] = rows.indices[1:] != rows.indices[:-1]
    is_first[rows.indptr[:-1][rows.lengths > 0]] = True
    if not is_first.all():
        offsets = np.append(np.flatnonzero(is_first), len(is_first))
        times = data.get("time", np.zeros(len(is_first), np.int64))
        rules = {"rating": "last" if "time" in data else "mean", "weight": "sum"}
        if duplicates != "auto":
            rules["rating" if "rating" in data else "weight"] = duplicates
        for name in data.keys() & rules.keys():
            rule = ("last", "mean", "sum", "max").index(rules[name])
            data[name] = _reduce_duplicates(offsets, data[name], times, rule)
        if "time" in data:
            data["time"] = np.maximum.reduceat(times, offsets[:-1])
        rows = rows.with_data().filter_entries(is_first)
    liked = data["rating"] >= liked_from if "rating" in data else data["weight"] > 0
    return rows.with_data(**data, liked=liked)


@compile_kernel
def _sort_by_column(indptr: np.ndarray, positions: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """Sort each row's `positions` by `columns[position]`."""
    keys = np.empty(len(positions), np.int64)
    for row in range(len(indptr) - 1):
        is_sorted = True
        for entry in range(indptr[row], indptr[row + 1]):
            keys[entry] = (np.int64(columns[positions[entry]]) << 32) | positions[entry]
            is_sorted &= entry == indptr[row] or keys[entry - 1] < keys[entry]
        if not is_sorted:
            keys[indptr[row] : indptr[row + 1]].sort()
    return keys & 0xFFFFFFFF


@compile_kernel
def _reduce_duplicates(
    offsets: np.ndarray, values: np.ndarray, times: np.ndarray, rule: int
) -> np.ndarray:
    """Reduce `values` between consecutive `offsets` by `rule`."""
    combined = np.empty(len(offsets) - 1)
    for group in range(len(combined)):
        start, end = offsets[group], offsets[group + 1]
        if end - start == 1:
            combined[group] = values[start]
        elif rule in (_LAST, _MAX):
            best = start
            for row in range(start + 1, end):
                time_difference = times[row] - times[best] if rule == _LAST else 0
                if time_difference > 0 or (time_difference == 0 and values[row] > values[best]):
                    best = row
            combined[group] = values[best]
        else:
            # Sorted, so that the sum does not depend on the order of the input's rows.
            total, magnitude = 0.0, 0.0
            for value in np.sort(values[start:end]):
                total, magnitude = total + value, magnitude + abs(value)
            # Rounding must not leave a positive weight after a full refund: 0.1 + 0.2 - 0.3.
            total = total if abs(total) > magnitude * 1e-12 else 0.0
            combined[group] = total / (end - start) if rule == _MEAN else total
    return combined
