"""Parses and validates the columns of one partition, and counts each excluded row by reason."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cfspark.common.reference_time import DaySummary
from cfspark.ingest.column_mapping import ID_ROLES
from cfspark.ingest.format_inference import FormatInference
from cfspark.ingest.parsing import REASON
from cfspark.ingest.positions import FILE, ROW, find_misaligned_rows, format_positions
from cfspark.ingest.time_parsing import NO_TIME, parse_time_column
from cfspark.ingest.value_parsing import (
    MAX_ID_LENGTH,
    clean_ids,
    encode_distinct,
    is_blank,
    is_text,
    parse_numbers,
    to_mask,
)

WHERE_MASK = "_where_mask"
# In a log of nested events, many, such as page views, are about no item.
LACKS_ITEM = "_lacks_item"
NO_USER = "no user"
_MAX_SAMPLE_SIZE = 2048
_MAX_REPORTED_EVENT_TYPES = 20


class RejectedRow(NamedTuple):
    file: str
    row: str
    """The row's position, and its values in the mapped columns."""
    reason: str


_REJECTS_SCHEMA = pa.schema(dict.fromkeys(RejectedRow._fields, pa.string()))


@dataclass(frozen=True)
class ValidationOptions:
    label: str
    key: str
    id_types: Mapping[str, pa.DataType]
    fields: frozenset[str]
    from_text: bool = False
    position_unit: str = "record"
    event_weights: Mapping[str, float] = field(default_factory=dict)
    as_of: int | None = None
    """Rows with this or a later timestamp are filtered."""
    window_start: int | None = None
    window_end: int | None = None
    """Rows outside [`window_start`, `window_end`] are filtered."""
    max_time: int | None = None
    """Rows with a later timestamp are rejected."""
    fixed_formats: Mapping[str, str] = field(default_factory=dict)
    """See `FormatInference.fixed_formats`."""

    @property
    def is_ordinal(self) -> bool:
        return self.fixed_formats.get("time_format") == "ordinal"


@dataclass
class PartitionSummary:
    inference: FormatInference
    kept_count: int = 0
    filtered: Counter[str] = field(default_factory=Counter)
    rejected: Counter[str] = field(default_factory=Counter)
    examples: list[RejectedRow] = field(default_factory=list)
    samples: dict[str, pa.Array] = field(default_factory=dict)
    rating_sample: np.ndarray = field(default_factory=lambda: np.empty(0))
    day_summary: DaySummary | None = None
    """None if no kept row has a timestamp."""


class ValidatedPartition(NamedTuple):
    """The summary of one partition, and its block of each partitioned value of `SourceRows`."""

    summary: PartitionSummary
    ids: dict[str, pa.Array]
    columns: dict[str, np.ndarray]
    rejects: pa.Table


def validate_partition(
    options: ValidationOptions, tables: Iterable[pa.Table]
) -> ValidatedPartition:
    """Validate the chunks of one partition.

    The distinct ids are sorted. Spark may recompute the partition with its rows in another order,
    and the indexes derived from the first computation must still apply.
    """
    summary = PartitionSummary(FormatInference(options.fixed_formats))
    chunks = [_ValidatedChunk(table, options, summary) for table in tables if len(table)]
    ids, columns = {}, {}
    for name in sorted(options.fields):
        arrays = [chunk.columns[name][chunk.kept_rows] for chunk in chunks]
        if name in ID_ROLES:
            dictionaries = [chunk.ids[name] for chunk in chunks]
            id_type = options.id_types[name]
            ids[name], columns[name] = _merge_dictionaries(dictionaries, arrays, id_type)
            summary.samples[name] = sample_evenly(ids[name])
        else:
            empty = np.empty(0, np.int64 if name == "time" else float)
            columns[name] = np.concatenate([empty, *arrays])
    summary.kept_count = len(columns["user"])
    if "rating" in columns:
        summary.rating_sample = sample_evenly(pa.array(columns["rating"]), 4).to_numpy()
    if summary.kept_count and "time" in columns and not options.is_ordinal:
        summary.day_summary = DaySummary.from_times(columns["time"])
    reject_tables = [table for chunk in chunks for table in chunk.rejects]
    rejects = pa.concat_tables([_REJECTS_SCHEMA.empty_table(), *reject_tables])
    summary.examples = [RejectedRow(*row.values()) for row in rejects[:3].to_pylist()]
    return ValidatedPartition(summary, ids, columns, rejects)


def sample_evenly(values: pa.Array, scale: int = 1) -> pa.Array:
    """At most `scale` × `_MAX_SAMPLE_SIZE` of `values`, at a constant stride."""
    return values.take(np.arange(0, len(values), len(values) // (scale * _MAX_SAMPLE_SIZE) + 1))


def _merge_dictionaries(
    dictionaries: list[pa.Array], chunk_indexes: list[np.ndarray], id_type: pa.DataType
) -> tuple[pa.Array, np.ndarray]:
    """The sorted distinct ids that `chunk_indexes` refer to, and each row's index into them."""
    if not dictionaries:
        return pa.array([], id_type), np.empty(0, np.int32)
    used_masks = [np.zeros(len(dictionary), bool) for dictionary in dictionaries]
    for is_used, indexes in zip(used_masks, chunk_indexes, strict=True):
        is_used[indexes] = True
    ids, codes = encode_distinct(pa.concat_arrays(list(map(pc.filter, dictionaries, used_masks))))
    order = pc.sort_indices(ids).to_numpy()
    ranks = np.empty(len(ids), np.int32)
    ranks[order] = np.arange(len(ids), dtype=np.int32)
    remapped, start = [], 0
    for is_used, indexes in zip(used_masks, chunk_indexes, strict=True):
        end = start + int(is_used.sum())
        lookup = np.zeros(len(is_used), np.int32)
        lookup[is_used] = ranks[codes[start:end]]
        remapped.append(lookup[indexes])
        start = end
    return ids.take(order), np.concatenate(remapped)


class _ValidatedChunk:
    """The parsed columns of one table. An excluded row is counted under its first reason."""

    def __init__(
        self, table: pa.Table, options: ValidationOptions, summary: PartitionSummary
    ) -> None:
        self._raw = {name: table[name].combine_chunks() for name in table.column_names}
        self._options, self._summary = options, summary
        self._is_kept = np.ones(len(table), bool)
        self.ids: dict[str, pa.Array] = {}
        self.columns: dict[str, np.ndarray] = {}
        self.rejects: list[pa.Table] = []
        if REASON in self._raw:
            for reason in pc.unique(self._raw[REASON].drop_null()).to_pylist():
                self._reject_rows(to_mask(pc.equal(self._raw[REASON], reason)), reason)
        if WHERE_MASK in self._raw:
            self._filter_rows(~to_mask(self._raw[WHERE_MASK]), f"excluded by {options.key}.where")
        event_weights = self._parse_events(table) if options.event_weights else None
        if LACKS_ITEM in self._raw:
            self._filter_rows(to_mask(self._raw[LACKS_ITEM]), "the event has no item")
        self._parse_ids()
        if "time" in self._raw:
            self._parse_times()
        self._parse_numbers(event_weights)
        self.kept_rows = slice(None) if self._is_kept.all() else self._is_kept
        del self._raw

    def _parse_events(self, table: pa.Table) -> np.ndarray:
        """The weight of each row's event type."""
        configured, setting = self._options.event_weights, f"{self._options.key}.events"
        names, indexes = encode_distinct(self._raw["event"].cast(pa.string()).fill_null(""))
        names = pc.utf8_lower(pc.utf8_trim_whitespace(names))
        positions = pc.index_in(names, pa.array([name.strip().lower() for name in configured]))
        weights = pa.array(configured.values(), pa.float64()).take(positions)
        weights = weights.to_numpy(zero_copy_only=False)
        unlisted = np.flatnonzero(np.isnan(weights))[:_MAX_REPORTED_EVENT_TYPES]
        is_aligned = ~find_misaligned_rows(table) if len(unlisted) else True
        for index in unlisted:
            reason = f'event "{names[index].as_py()[:60]}" is not in {setting}'
            self._filter_rows((indexes == index) & is_aligned, reason)
        self._filter_rows(np.isnan(weights)[indexes], f"another event type is not in {setting}")
        return np.asarray(weights[indexes])

    def _parse_ids(self) -> None:
        for role in ID_ROLES:
            ids, indexes = encode_distinct(self._raw[role])
            ids = clean_ids(ids, role, self._options.from_text, self._summary.inference)
            self.ids[role], self.columns[role] = ids, indexes
            if ids.null_count and role == "user":
                self._filter_rows(to_mask(ids.is_null())[indexes], NO_USER)
            elif ids.null_count:
                self._reject_rows(to_mask(ids.is_null())[indexes], "no item")
            if is_text(ids):
                is_too_long = to_mask(pc.greater(pc.utf8_length(ids), MAX_ID_LENGTH))
                if is_too_long.any():
                    reason = f"the {role} id is longer than {MAX_ID_LENGTH:,} characters"
                    self._reject_rows(is_too_long[indexes], reason)

    def _parse_times(self) -> None:
        options, setting = self._options, f"{self._options.key}.window"
        times = self.columns["time"] = parse_time_column(self._raw["time"], self._summary.inference)
        self._reject_rows(times == NO_TIME, "the time is missing or invalid")
        if options.as_of is not None:
            self._filter_rows(times >= options.as_of, "timestamp at or after --as-of")
        if options.max_time is not None and not options.is_ordinal:
            self._reject_rows(times > options.max_time, "the time is in the future")
        if options.window_end is not None:
            self._filter_rows(times > options.window_end, f"outlier timestamp after {setting}")
        if options.window_start is not None:
            self._filter_rows(times < options.window_start, f"older than {setting}")

    def _parse_numbers(self, event_weights: np.ndarray | None) -> None:
        numbers = {
            role: parse_numbers(self._raw[role], role, self._summary.inference)
            for role in ("rating", "weight", "rank", "score")
            if role in self._raw
        }
        if event_weights is not None and "weight" in numbers:
            # Events such as views have no quantity.
            is_missing = is_blank(pc.utf8_trim_whitespace(self._raw["weight"].cast(pa.string())))
            numbers["weight"] = event_weights * np.where(is_missing, 1, numbers["weight"])
        elif event_weights is not None:
            numbers["weight"] = event_weights
        for role, values in numbers.items():
            self._reject_rows(~np.isfinite(values), f"the {role} is missing or not a number")
        self.columns |= numbers
        if "score" in numbers:
            self.columns["rank"] = -numbers["score"]

    def _filter_rows(self, mask: np.ndarray, reason: str) -> None:
        self._exclude_rows(mask, reason, self._summary.filtered)

    def _reject_rows(self, mask: np.ndarray, reason: str) -> None:
        indexes = self._exclude_rows(mask, reason, self._summary.rejected)
        if count := len(indexes):
            table = pa.table({name: column.take(indexes) for name, column in self._raw.items()})
            files = table[FILE] if FILE in self._raw else pa.repeat(self._options.label, count)
            rows = _format_rows(table, self._options.position_unit)
            self.rejects.append(pa.table([files, rows, pa.repeat(reason, count)], _REJECTS_SCHEMA))

    def _exclude_rows(self, mask: np.ndarray, reason: str, counts: Counter[str]) -> np.ndarray:
        """Exclude the rows in `mask` that are still kept, and return their indexes."""
        indexes = np.flatnonzero(mask & self._is_kept)
        if len(indexes):
            self._is_kept[indexes] = False
            counts[reason] += len(indexes)
        return indexes


def _format_rows(table: pa.Table, position_unit: str) -> pa.Array:
    """Each row's position and mapped values. A malformed row shows only its position."""
    roles = [name for name in table.column_names if not name.startswith("_")]
    text = pc.binary_join_element_wise(*(_format_values(role, table[role]) for role in roles), ", ")
    is_malformed = find_misaligned_rows(table)
    if REASON in table.column_names:
        is_malformed = is_malformed | np.asarray(table[REASON].is_valid())
    table = format_positions(table, position_unit)
    if ROW not in table.column_names:
        return pc.if_else(is_malformed, "", text)
    return pc.if_else(is_malformed, table[ROW], pc.binary_join_element_wise(table[ROW], text, ": "))


def _format_values(role: str, values: pa.Array) -> pa.Array:
    if pa.types.is_binary(values.type):
        values = pa.array([value and value.hex() for value in values.to_pylist()], pa.string())
    text = values.cast(pa.string()).fill_null("")
    # Two unmatched quotes enclose the unmapped columns of the lines between them.
    text = pc.if_else(pc.match_substring(text, "\n"), "(several lines)", text)
    return pc.binary_join_element_wise(f"{role}=", text, "")
