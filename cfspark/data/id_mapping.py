"""Maps ids to dense indexes in id order, by a distributed sort.

Each partition of each source sends its distinct ids to the task that owns their range. That task
sorts them and responds with their ranks. All sources are indexed together, so an id that occurs
only in a test file or an item table is a row with no entries. `id_text` defines which ids match.
"""

from __future__ import annotations

import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from operator import attrgetter
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cfspark.common.errors import InputError
from cfspark.data.id_ranges import RangePartitioner
from cfspark.distributed.collectives import all_gather_rows, gather_rows, scatter_rows
from cfspark.distributed.memory import get_task_memory
from cfspark.distributed.sizing import choose_row_partition_count
from cfspark.distributed.values import (
    Broadcast,
    Distributed,
    Partitioned,
    create_partition_indexes,
    map_partitions,
    persist_values,
)
from cfspark.ingest.id_text import match_spellings, to_text
from cfspark.kernels.hashing import hash_bytes
from cfspark.kernels.tables import IndexedRows, split_by_partition, take_rows

if TYPE_CHECKING:
    from pyspark.sql.types import DataType

AXES = ("user", "item")
SourceIndexes = Partitioned[dict[str, np.ndarray]]
"""For each partition of a source, by axis, the index of each of its ids."""

# A neighbour list or a row of factors takes about as much memory as this many interactions.
_ENTRIES_PER_ID = 15
_OUTPUT_ROW_BYTES = 24
# Every task holds a few vectors with an element for each id, such as counts and norms.
_VECTOR_BYTES_PER_ID = 32
# Up to this many ids are broadcast once for all output tables.
_MAX_BROADCAST_IDS = 200_000


@dataclass(frozen=True)
class IdFootprint:
    """What a task holds for each id, besides its interactions."""

    row_bytes: Mapping[str, int] = field(default_factory=dict)
    """By axis."""
    k: int = 0
    """Each user's output rows, which hold two ids and three other columns."""

    def estimate_bytes(self, sizes: Mapping[str, int], id_bytes: Mapping[str, int]) -> int:
        output_bytes = 2 * sizes["user"] * self.k * (_OUTPUT_ROW_BYTES + sum(id_bytes.values()))
        return output_bytes + sum(
            sizes[axis] * (self.row_bytes.get(axis, 0) + 2 * id_bytes[axis]) for axis in AXES
        )


class IdSource(Protocol):
    @property
    def ids(self) -> Partitioned[dict[str, pa.Array]]: ...
    @property
    def types(self) -> dict[str, DataType]: ...
    @property
    def samples(self) -> dict[str, pa.Array]: ...


@dataclass(frozen=True)
class AxisMapping:
    """The mapping of the users, or of the items."""

    size: int
    ids: Partitioned[pa.Array]
    """The id of each of a block's rows: of `type`, or its text where sources differ in type."""
    type: DataType
    as_text: bool
    representable_count: int
    """The number of ids that the first source's type can hold. They have the lowest indexes."""

    def gather_ids(self, requested: Partitioned[np.ndarray]) -> Distributed[IndexedRows[pa.Array]]:
        """For each partition, at least the ids of the indexes that `requested` lists."""
        if self.size <= _MAX_BROADCAST_IDS:
            return self._all_ids
        return gather_rows(self.ids, requested, self.size)

    @cached_property
    def _all_ids(self) -> Broadcast[IndexedRows[pa.Array]]:
        return all_gather_rows(self.ids).persist()

    @cached_property
    def hashes(self) -> Partitioned[np.ndarray]:
        return self.ids.map(_hash_ids)


@dataclass(frozen=True)
class IdMapping:
    users: AxisMapping
    items: AxisMapping
    overlaps: Mapping[str, np.ndarray] = field(default_factory=dict, compare=False)
    """By axis, element [a, b] is the number of distinct ids that sources a and b share."""
    id_bytes: Mapping[str, int] = field(default_factory=dict, compare=False)
    """By axis, an estimate of an id's mean size."""

    @property
    def partition_count(self) -> int:
        return self.users.ids.partition_count

    def __getitem__(self, axis: str) -> AxisMapping:
        return self.users if axis == "user" else self.items

    def with_types_of(self, source: IdSource) -> IdMapping:
        """The mapping for results whose ids have the types of `source`."""
        users, items = (replace(self[axis], type=source.types[axis]) for axis in AXES)
        return replace(self, users=users, items=items)

    def get_match_rates(self, position: int) -> dict[str, float]:
        """By axis, the fraction of the distinct ids of source `position` that the first has."""
        return {
            axis: float(counts[position, 0] / counts[position, position])
            for axis, counts in self.overlaps.items()
            if counts[position, position]
        }


class _KeyBatch(NamedTuple):
    """The keys of one axis and source partition that fall in one range."""

    positions: np.ndarray
    """The position of each key among the partition's ids."""
    keys: pa.Array


class _Request(NamedTuple):
    partition: int
    checksum: int
    batches: dict[str, _KeyBatch]


class _RankBatch(NamedTuple):
    positions: np.ndarray
    ranks: np.ndarray
    """The rank of each key within its range."""


class _Response(NamedTuple):
    checksum: int
    """That of the request."""
    batches: dict[str, _RankBatch]


class _RangeCounts(NamedTuple):
    id_count: int
    representable_count: int
    overlaps: np.ndarray


class _SortedRange(NamedTuple):
    keys: dict[str, pa.Array]
    responses: list[dict[int, _Response]]
    """By source, then by source partition."""
    counts: dict[str, _RangeCounts]


def build_id_mapping(
    sources: Sequence[IdSource], row_count: int, footprint: IdFootprint | None = None
) -> tuple[IdMapping, list[SourceIndexes]]:
    """Index the ids of `sources`, which have about `row_count` rows. The first gives the types."""
    spark = sources[0].ids.spark
    id_bytes = {axis: _estimate_id_bytes(sources, axis) for axis in AXES}
    range_count = choose_row_partition_count(spark, row_count, row_count * max(id_bytes.values()))
    types, partitioners = {}, {}
    for axis in AXES:
        axis_sources = [source for source in sources if axis in source.types]
        source_types = [source.types[axis] for source in axis_sources]
        types[axis], sample = source_types[0], axis_sources[0].samples[axis]
        partitioners[axis] = RangePartitioner.from_sample(source_types, sample, range_count)

    requests = []
    for source in sources:
        partitions = create_partition_indexes(spark, source.ids.partition_count)
        messages = source.ids.map(_build_requests, partitions, partitioners, range_count)
        requests.append(messages.shuffle(range_count))
    ranges = map_partitions(_sort_range, partitioners, *requests)
    all_responses = ranges.map(attrgetter("responses"))
    sorted_keys, *responses = persist_values(
        ranges.map(attrgetter("keys")), *(all_responses[index] for index in range(len(sources)))
    )
    range_counts = ranges.map(attrgetter("counts")).collect(sorted_keys)
    offsets = {
        axis: np.cumsum([0] + [counts[axis].id_count for counts in range_counts]) for axis in AXES
    }
    sizes = {axis: int(offsets[axis][-1]) for axis in AXES}
    if max(sizes.values()) >= 2**31:
        raise InputError(f"The number of users or items exceeds the limit of {2**31 - 1:,}.")
    entry_count = max(row_count, _ENTRIES_PER_ID * sum(sizes.values()))
    vector_bytes = _VECTOR_BYTES_PER_ID * sum(sizes.values())
    get_task_memory(spark).require_bytes(vector_bytes, f"for {sum(sizes.values()):,} ids")
    extra_bytes = (footprint or IdFootprint()).estimate_bytes(sizes, id_bytes)
    partition_count = choose_row_partition_count(spark, entry_count, extra_bytes)

    def scatter_ids(axis: str) -> Partitioned[pa.Array]:
        starts, decode_keys = offsets[axis], partitioners[axis].decode_keys
        indexed_ids = sorted_keys[axis].map(
            lambda keys, index: (np.arange(starts[index], starts[index + 1]), decode_keys(keys)),
            create_partition_indexes(spark, range_count),
        )
        return scatter_rows(indexed_ids, sizes[axis], partition_count)

    users, items = (
        AxisMapping(
            sizes[axis],
            ids,
            types[axis],
            partitioners[axis].as_text,
            sum(counts[axis].representable_count for counts in range_counts),
        )
        for axis, ids in zip(AXES, persist_values(*map(scatter_ids, AXES)), strict=True)
    )
    overlaps = {
        axis: np.sum([counts[axis].overlaps for counts in range_counts], 0) for axis in AXES
    }
    source_indexes = [
        source.ids.map(_apply_responses, messages.shuffle(source.ids.partition_count), offsets)
        for source, messages in zip(sources, responses, strict=True)
    ]
    return IdMapping(users, items, overlaps, id_bytes), source_indexes


def _estimate_id_bytes(sources: Sequence[IdSource], axis: str) -> int:
    samples = [source.samples[axis] for source in sources if axis in source.types]
    return max(sample.nbytes // max(len(sample), 1) for sample in samples)


def reindex_table(
    blocks: Partitioned[tuple[np.ndarray, Any]],
    axes: tuple[str, str | None],
    translations: Mapping[str, Distributed[np.ndarray]],
    id_mapping: IdMapping,
) -> Partitioned[Any]:
    """Convert `blocks` of (indexes, rows) under another mapping to a table under `id_mapping`.

    `axes` names the axis of the rows, and of the columns if the table is sparse. `translations`
    has the new index of each old one, by axis. Ids that the types of `id_mapping` cannot hold are
    dropped, so that no model can output them.
    """
    row_axis, column_axis = axes
    row_limit = id_mapping[row_axis].representable_count
    column_limit = column_axis and id_mapping[column_axis].representable_count

    def translate_block(
        block: tuple[np.ndarray, Any], new_rows: np.ndarray, new_columns: np.ndarray | None
    ) -> tuple[np.ndarray, Any]:
        old_indexes, table = block
        if new_columns is not None:
            table = replace(table, indices=new_columns[table.indices])
            table = table.filter_entries(table.indices < column_limit)
        indexes = new_rows[old_indexes]
        retained = np.flatnonzero(indexes < row_limit)
        if len(retained) == len(indexes):
            return indexes, table
        return indexes[retained], take_rows(table, retained)

    new_columns = column_axis and translations[column_axis]
    translated = blocks.map(translate_block, translations[row_axis], new_columns)
    return scatter_rows(translated, id_mapping[row_axis].size, id_mapping.partition_count)


def format_ids(ids: pa.Array) -> pa.Array:
    """The text by which ids from two sources match."""
    return to_text(ids)


def _hash_ids(ids: pa.Array) -> np.ndarray:
    return hash_bytes(format_ids(ids))


def _compute_checksum(ids: Mapping[str, pa.Array]) -> int:
    """A checksum of the values and the order of one source partition's ids."""
    checksum = 0
    for axis in sorted(ids):
        checksum = zlib.crc32(_hash_ids(ids[axis]).data, checksum)
    return checksum


def _build_requests(
    ids: dict[str, pa.Array],
    partition: int,
    partitioners: dict[str, RangePartitioner],
    range_count: int,
) -> dict[int, _Request]:
    checksum = _compute_checksum(ids)
    requests = {owner: _Request(partition, checksum, {}) for owner in range(range_count)}
    for axis, axis_ids in ids.items():
        keys = partitioners[axis].encode_ids(axis_ids)
        positions = np.arange(len(keys), dtype=np.int32)
        owners = partitioners[axis].find_ranges(keys)
        for owner, selection in split_by_partition(owners, range_count):
            selected = positions[selection]
            requests[owner].batches[axis] = _KeyBatch(selected, keys.take(selected))
    return requests


def _sort_range(
    partitioners: dict[str, RangePartitioner], *source_requests: list[_Request]
) -> _SortedRange:
    """Sort the distinct keys of one range, and respond to each request with its keys' ranks."""
    responses = [
        {request.partition: _Response(request.checksum, {}) for request in requests}
        for requests in source_requests
    ]
    result = _SortedRange({}, responses, {})
    for axis, partitioner in partitioners.items():
        source_batches = [
            {sent.partition: sent.batches[axis] for sent in requests if axis in sent.batches}
            for requests in source_requests
        ]
        key_type = partitioner.bounds.type
        source_keys = [
            pa.concat_arrays(
                [pa.array([], key_type), *(batch.keys.cast(key_type) for batch in batches.values())]
            )
            for batches in source_batches
        ]
        if partitioner.has_spellings:
            source_keys[1:] = [match_spellings(keys, source_keys[0]) for keys in source_keys[1:]]
        encoded = pa.concat_arrays(source_keys).dictionary_encode()
        order = pc.sort_indices(encoded.dictionary).to_numpy()
        result.keys[axis] = encoded.dictionary.take(order)
        distinct_ranks = np.empty(len(order), np.int32)
        distinct_ranks[order] = np.arange(len(order))
        all_ranks, start = distinct_ranks[encoded.indices.to_numpy()], 0
        membership = np.zeros((len(source_requests), len(order)), bool)
        for source, batches in enumerate(source_batches):
            for partition, batch in batches.items():
                ranks = all_ranks[start : start + len(batch.positions)]
                responses[source][partition].batches[axis] = _RankBatch(batch.positions, ranks)
                membership[source, ranks] = True
                start += len(ranks)
        overlaps = np.array([np.count_nonzero(membership & row, axis=1) for row in membership])
        representable_count = partitioner.count_representable(result.keys[axis])
        result.counts[axis] = _RangeCounts(len(order), representable_count, overlaps)
    return result


def _apply_responses(
    ids: dict[str, pa.Array], responses: list[_Response], offsets: dict[str, np.ndarray]
) -> dict[str, np.ndarray]:
    """The index of each of `ids`, which Spark may have read again since the requests were sent."""
    if {response.checksum for response in responses} != {_compute_checksum(ids)}:
        raise InputError(
            "A source changed during the job: Spark recomputed one of its partitions and got "
            "different ids. Run again on a source that is not modified, and whose partitioning "
            "is deterministic."
        )
    indexes = {axis: np.empty(len(axis_ids), np.int32) for axis, axis_ids in ids.items()}
    for owner, response in enumerate(responses):
        for axis, batch in response.batches.items():
            indexes[axis][batch.positions] = batch.ranks + offsets[axis][owner]
    return indexes
