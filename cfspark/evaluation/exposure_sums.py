"""The sums behind the exposure metrics: slots per item, and cosines between a list's items.

A group is the lists of one model, truncated to one k, for one set of users. All groups share one
shuffle, by item.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import product
from typing import TYPE_CHECKING, NamedTuple, TypeVar

import numpy as np

from cfspark.data.interactions import Interactions
from cfspark.distributed.product import SparseProduct
from cfspark.distributed.values import (
    Broadcast,
    Partitioned,
    create_partition_indexes,
    map_partitions,
    zip_partitions,
)
from cfspark.evaluation.batching import split_rows
from cfspark.kernels.csr import CsrBlock
from cfspark.kernels.hashing import draw_uniform, mix_bits
from cfspark.kernels.tables import split_by_partition
from cfspark.models.similarity import PLAIN_COSINE

if TYPE_CHECKING:
    from scipy.sparse import csr_array

# The item pairs of one model, over all users and cut-offs.
PAIR_BUDGET = 1_000_000
_MAX_ALWAYS_EXACT_K = 10


class ExposureSums(NamedTuple):
    """Each field has one row per group, ordered by model, then k, then user mask."""

    slot_counts: csr_array
    """Groups by items."""
    cosine_sums: np.ndarray
    """The sum over lists of the mean cosine between a list's items."""
    list_counts: np.ndarray
    """The number of lists with at least two items."""


class _SlotCounts(NamedTuple):
    """Parallel arrays."""

    items: np.ndarray
    counts: np.ndarray
    groups: np.ndarray


class _ItemPairs(NamedTuple):
    """Parallel arrays."""

    items: np.ndarray
    other_items: np.ndarray
    weights: np.ndarray
    groups: np.ndarray


_Table = TypeVar("_Table", _SlotCounts, _ItemPairs)


class _Message(NamedTuple):
    """One partition's contribution to the items that the receiving partition owns."""

    slots: _SlotCounts
    pairs: _ItemPairs
    list_counts: np.ndarray


def compute_exposure_sums(
    lists: Sequence[Partitioned[CsrBlock]],
    ks: Sequence[int],
    user_masks: Partitioned[list[np.ndarray]],
    user_count: int,
    train: Interactions,
) -> Broadcast[ExposureSums]:
    """`user_count` is the number of users that `user_masks` select in all partitions.

    A cosine sum is Σ w_ij·cos(i, j), where w_ij adds up the pair's weight in each list. So a
    cosine is computed once, however many lists contain the pair.
    """
    partition_count, item_count = train.id_mapping.partition_count, train.shape[1]
    pair_limit = math.ceil(PAIR_BUDGET / (len(ks) * max(user_count, 1)))

    def build_messages(
        model_lists: Sequence[CsrBlock], masks: list[np.ndarray], user_hashes: np.ndarray
    ) -> dict[int, _Message]:
        slots, pairs, list_counts = [], [], []
        for group, (block, k, mask) in enumerate(product(model_lists, ks, masks)):
            lengths = np.minimum(block.lengths, k) * mask
            is_sampled = (k > _MAX_ALWAYS_EXACT_K) & (lengths * (lengths - 1) // 2 > pair_limit)
            pairs.append(_enumerate_pairs(block, lengths * ~is_sampled, item_count, group))
            pairs.append(_sample_pairs(block, lengths * is_sampled, user_hashes, pair_limit, group))
            slots.append(_count_slots(block, lengths, item_count, group))
            list_counts.append(np.count_nonzero(lengths > 1))
        slots_by_owner = _partition_by_item(_concatenate_tables(slots), partition_count)
        pairs_by_owner = _partition_by_item(_concatenate_tables(pairs), partition_count)
        return {
            # Only partition 0 receives `list_counts`, so that each list is counted once.
            owner: _Message(slots_by_owner[owner], table, np.array(list_counts) * (owner == 0))
            for owner, table in enumerate(pairs_by_owner)
        }

    def merge_pairs(messages: list[_Message], partition: int) -> CsrBlock:
        pairs = _concatenate_tables([message.pairs for message in messages])
        row_count = len(range(partition, item_count, partition_count))
        rows = pairs.items // partition_count
        return CsrBlock.from_entries(
            row_count, rows, pairs.other_items, value=pairs.weights, group=pairs.groups
        )

    def sum_block(pairs: CsrBlock, cosines: np.ndarray, messages: list[_Message]) -> ExposureSums:
        from scipy.sparse import csr_array

        list_counts = np.sum([message.list_counts for message in messages], axis=0)
        slots = _concatenate_tables([message.slots for message in messages])
        terms = pairs.values * np.nan_to_num(cosines)
        return ExposureSums(
            csr_array((slots.counts, (slots.groups, slots.items)), (len(list_counts), item_count)),
            np.bincount(pairs.data["group"], terms, len(list_counts)),
            list_counts,
        )

    outgoing = map_partitions(
        build_messages, zip_partitions(*lists), user_masks, train.id_mapping.users.hashes
    )
    received = outgoing.shuffle(partition_count).persist()
    pairs = received.map(merge_pairs, create_partition_indexes(received.spark, partition_count))
    matrix = train.get_positive_matrix()
    norms = matrix.T.compute_row_sums().map(np.sqrt)
    cosines = SparseProduct(
        matrix.columns, matrix.rows, PLAIN_COSINE, item_count, matrix.entry_count, norms, norms
    )
    return pairs.map(sum_block, cosines.score_pairs(pairs), received).all_gather().map(_sum_blocks)


def _sum_blocks(blocks: list[ExposureSums]) -> ExposureSums:
    return ExposureSums(*(sum(terms[1:], terms[0]) for terms in zip(*blocks, strict=True)))


def _concatenate_tables(tables: Sequence[_Table]) -> _Table:
    return type(tables[0])(*map(np.concatenate, zip(*tables, strict=True)))


def _partition_by_item(table: _Table, partition_count: int) -> list[_Table]:
    """For each partition, the rows of `table` whose item it owns."""
    return [
        type(table)(*(column[rows] for column in table))
        for _, rows in split_by_partition(table.items % partition_count, partition_count)
    ]


def _take_prefixes(lists: CsrBlock, lengths: np.ndarray, rows: slice = slice(None)) -> CsrBlock:
    """The first `lengths[r]` items of each list r in `rows`."""
    lengths = lengths[rows]
    offsets = lists.indptr[:-1][rows] - (np.cumsum(lengths) - lengths)
    entries = np.repeat(offsets, lengths) + np.arange(lengths.sum())
    return CsrBlock.from_lengths(lengths, lists.indices[entries])


def _count_slots(lists: CsrBlock, lengths: np.ndarray, item_count: int, group: int) -> _SlotCounts:
    """The items in the first `lengths` slots of the lists, and the slot count of each."""
    counts = np.zeros(item_count, np.int64)
    for rows in split_rows(lengths):
        counts += np.bincount(_take_prefixes(lists, lengths, rows).indices, minlength=item_count)
    items = np.flatnonzero(counts).astype(np.int32)
    return _SlotCounts(items, counts[items], np.full(len(items), group, np.int32))


def _enumerate_pairs(
    lists: CsrBlock, lengths: np.ndarray, item_count: int, group: int
) -> _ItemPairs:
    """All pairs in the first `lengths` slots of the lists. The weights of each list add up to 1."""
    from scipy import sparse

    prefixes = _take_prefixes(lists, lengths)
    weights = prefixes.repeat_per_entry(2 / np.maximum(lengths * (lengths - 1), 1))
    left, right = (
        sparse.csr_array((values, prefixes.indices, prefixes.indptr), (len(lists), item_count))
        for values in (weights, np.ones(len(weights)))
    )
    pairs = sparse.triu(left.T @ right, 1)
    groups = np.full(pairs.nnz, group, np.int32)
    return _ItemPairs(pairs.row.astype(np.int32), pairs.col.astype(np.int32), pairs.data, groups)


def _sample_pairs(
    lists: CsrBlock, lengths: np.ndarray, user_hashes: np.ndarray, sample_size: int, group: int
) -> _ItemPairs:
    """As `_enumerate_pairs`, for `sample_size` uniform draws per list, seeded by the user's id."""
    rows = np.flatnonzero(lengths)[:, None]
    seeds = user_hashes[rows] ^ mix_bits(
        np.arange(sample_size if len(rows) else 0, dtype=np.uint64)
    )
    first_ranks = (draw_uniform(seeds) * lengths[rows]).astype(np.int64)
    second_ranks = (draw_uniform(mix_bits(seeds)) * (lengths[rows] - 1)).astype(np.int64)
    second_ranks += second_ranks >= first_ranks
    items = [lists.indices[lists.indptr[rows] + ranks] for ranks in (first_ranks, second_ranks)]
    first, second = np.minimum(*items).ravel(), np.maximum(*items).ravel()
    # An external list may repeat an item. `_enumerate_pairs` gives such a pair no weight either.
    weights = (first != second) / sample_size
    return _ItemPairs(first, second, weights, np.full(len(first), group, np.int32))
