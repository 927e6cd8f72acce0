"""Validation of recommendations, independent of the top-K kernels, and their statistics."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from operator import add
from typing import NamedTuple

import numpy as np

from cfspark.distributed.top_k import TopKSpec
from cfspark.distributed.values import (
    Broadcast,
    Partitioned,
    map_broadcasts,
    zip_partitions,
)
from cfspark.kernels.csr import CsrBlock
from cfspark.storage.gates import ListComparison
from cfspark.storage.manifest import GateResult, ListStatistics


@dataclass(frozen=True)
class ServedLists:
    """The recommendations of the served run, in rank order and in the new run's index."""

    model: str
    k: int
    rows: Partitioned[CsrBlock]
    fallback_fraction: float
    """Over all `k` ranks. `rows` has no scores to derive it from."""


@dataclass(frozen=True)
class ValidationResult:
    gate: GateResult
    statistics: ListStatistics
    """Of the model to serve."""
    comparison: ListComparison | None


class _BlockCounts(NamedTuple):
    user_count: int
    row_count: int
    fallback_count: int
    items: np.ndarray
    """Distinct item indexes."""


class _ListSummary(NamedTuple):
    statistics: ListStatistics
    lost_item_count: int
    """Listed items with no interaction in the input."""


def validate_recommendations(
    lists: Mapping[str, Partitioned[CsrBlock]],
    served: str,
    spec: TopKSpec,
    item_counts: Broadcast[np.ndarray],
    previous: ServedLists | None = None,
) -> Broadcast[ValidationResult]:
    """Validate every model's lists, and in the same pass compute the statistics for the gates.

    The result is lazy, so that it can share a job. `item_counts` is the number of interactions of
    each item. Ranks need no check: they are positions in a list, so they can have no gap.
    """

    def summarize_lists(rows: Partitioned[CsrBlock], model: str, k: int) -> Broadcast[_ListSummary]:
        counts = rows.map(_count_block, k).all_gather()
        return counts.map(_summarize_blocks, model, k, item_counts)

    comparison = None
    if previous:
        model, k = previous.model if previous.model in lists else served, min(spec.k, previous.k)
        comparison = map_broadcasts(
            _compare_lists,
            summarize_lists(previous.rows, previous.model, k),
            summarize_lists(lists[model], model, k),
            summarize_lists(lists[served], served, k),
            previous.fallback_fraction,
            item_counts,
            spec.column_mask,
        )
    rules = spec.excluded, spec.column_mask, spec.groups, spec.max_per_group, spec.k
    violations = zip_partitions(*(rows.map(count_violations, *rules) for rows in lists.values()))
    summary = summarize_lists(lists[served], served, spec.k)
    return violations.all_gather().map(_build_result, list(lists), summary, comparison)


def _count_block(lists: CsrBlock, k: int) -> _BlockCounts:
    lists = lists.truncate_rows(k)
    return _BlockCounts(
        user_count=int(np.count_nonzero(lists.lengths)),
        row_count=len(lists.indices),
        fallback_count=int(np.isnan(lists.values).sum()),
        items=np.flatnonzero(np.bincount(lists.indices)).astype(np.int32),
    )


def _summarize_blocks(
    blocks: Sequence[_BlockCounts], model: str, k: int, item_counts: np.ndarray
) -> _ListSummary:
    """Runs on an executor, so that the driver receives no item indexes."""
    is_listed = np.zeros(len(item_counts), bool)
    for block in blocks:
        is_listed[block.items] = True
    row_count = sum(block.row_count for block in blocks)
    statistics = ListStatistics(
        model=model,
        k=k,
        user_count=sum(block.user_count for block in blocks),
        row_count=row_count,
        distinct_item_count=int(is_listed.sum()),
        fallback_fraction=sum(block.fallback_count for block in blocks) / max(row_count, 1),
    )
    return _ListSummary(statistics, int((is_listed & (item_counts == 0)).sum()))


def _compare_lists(
    previous: _ListSummary,
    new: _ListSummary,
    new_served: _ListSummary,
    previous_fallback_fraction: float,
    item_counts: np.ndarray,
    item_mask: np.ndarray | None,
) -> ListComparison:
    is_available = item_counts > 0 if item_mask is None else (item_counts > 0) & item_mask
    return ListComparison(
        served=replace(previous.statistics, fallback_fraction=previous_fallback_fraction),
        new=new.statistics,
        lost_item_count=previous.lost_item_count,
        available_item_count=int(is_available.sum()),
        new_served_length=new_served.statistics.mean_length,
    )


def _build_result(
    block_violations: Sequence[Sequence[Counter[str]]],
    model_names: list[str],
    served: _ListSummary,
    comparison: ListComparison | None,
) -> ValidationResult:
    """`block_violations` is indexed by partition, and then by position in `model_names`."""
    messages = [
        f"{name} has {count:,} {violation}"
        for name, counts in zip(model_names, zip(*block_violations, strict=True), strict=True)
        for violation, count in reduce(add, counts).items()
    ]
    if not served.statistics.user_count:
        messages.append(f"{served.statistics.model} has no item for any user")
    gate = GateResult("lists", not messages, "; ".join(messages) or "no list violates a rule")
    return ValidationResult(gate, served.statistics, comparison)


def count_violations(
    lists: CsrBlock,
    excluded: CsrBlock | None,
    item_mask: np.ndarray | None,
    groups: np.ndarray | None,
    max_per_group: int,
    k: int,
) -> Counter[str]:
    is_fallback = np.isnan(lists.values)
    masks = {
        "lists that are too long": lists.lengths > k,
        "repeated items": lists.find_entries(lists) != np.arange(len(is_fallback)),
        "infinite scores": np.isinf(lists.values),
        "missing scores": is_fallback[:-1] & ~is_fallback[1:] & (lists.ranks[1:] > 0),
    }
    if excluded is not None:
        masks["seen or blocked items"] = excluded.find_entries(lists) >= 0
    if item_mask is not None:
        masks["unavailable items"] = ~item_mask[lists.indices]
    if groups is not None:
        entry_groups = groups[lists.indices]
        keys = (lists.row_indices.astype(np.int64) << 32 | entry_groups)[entry_groups >= 0]
        masks["overfull categories"] = np.unique(keys, return_counts=True)[1] > max_per_group
    return +Counter({name: int(np.count_nonzero(mask)) for name, mask in masks.items()})
