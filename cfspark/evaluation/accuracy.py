"""Ranking accuracy: how much of the ground truth the recommendations contain, and at which rank."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from cfspark.evaluation.batching import slice_rows, split_rows
from cfspark.kernels.csr import CsrBlock
from cfspark.kernels.jit import compile_kernel

MEAN_METRICS = ("precision", "recall", "ndcg", "map", "mrr", "hit_rate", "serendipity")
"""The metrics that are means over users."""
STATISTICS = (*MEAN_METRICS, "hits", "slots", "relevant", "users")


class HitSums(NamedTuple):
    by_segment: np.ndarray
    """Segments × cut-offs × `STATISTICS`."""
    by_user: np.ndarray
    """Users × `STATISTICS`, at the first cut-off."""


def sum_hits(
    recommendations: CsrBlock,
    ground_truth: CsrBlock,
    popular: CsrBlock,
    segments: np.ndarray,
    ks: np.ndarray,
    segment_count: int,
) -> HitSums:
    """`segments` has a row per dimension: the segment of each ground truth entry, or -1.

    The first dimension has one segment, which contains every entry.
    """
    by_segment = np.zeros((segment_count, len(ks), len(STATISTICS)))
    by_user = np.empty((len(recommendations), len(STATISTICS)))
    for rows in split_rows(recommendations.lengths):
        lists, truth = slice_rows(recommendations, rows), slice_rows(ground_truth, rows)
        entries = slice(ground_truth.indptr[rows.start], ground_truth.indptr[rows.stop])
        batch_sums, by_user[rows] = _accumulate_statistics(
            lists.indptr,
            _find_hits(lists, truth),
            _find_ranks(lists, slice_rows(popular, rows), ks.max()),
            truth.indptr,
            segments[:, entries].copy(),
            ks,
            segment_count,
        )
        by_segment += batch_sums
    return HitSums(by_segment, by_user)


def compute_accuracy_metrics(sums: np.ndarray) -> dict[str, float]:
    """The metrics of one segment at one cut-off, from its sums of `STATISTICS`."""
    totals = dict(zip(STATISTICS, sums.tolist(), strict=True))
    return {name: totals[name] / totals["users"] for name in MEAN_METRICS} | {
        "precision_pooled": totals["hits"] / max(totals["slots"], 1),
        "recall_pooled": totals["hits"] / totals["relevant"],
        "users": totals["users"],
    }


def _find_hits(lists: CsrBlock, ground_truth: CsrBlock) -> np.ndarray:
    """The ground truth entry of each list entry, or -1. An item that is listed twice hits once."""
    hit_entries = ground_truth.find_entries(lists)
    hit_entries[lists.find_entries(lists) != np.arange(len(hit_entries))] = -1
    return hit_entries


def _find_ranks(lists: CsrBlock, other: CsrBlock, default_rank: int) -> np.ndarray:
    """The rank of each list entry in the same row of `other`, or else `default_rank`."""
    entries = other.find_entries(lists)
    return np.where(entries < 0, default_rank, entries - lists.repeat_per_entry(other.indptr[:-1]))


@compile_kernel
def _accumulate_statistics(
    indptr: np.ndarray,
    hit_entries: np.ndarray,
    popular_ranks: np.ndarray,
    truth_indptr: np.ndarray,
    segments: np.ndarray,
    ks: np.ndarray,
    segment_count: int,
) -> tuple[np.ndarray, np.ndarray]:
    gains = 1 / np.log2(np.arange(2, ks.max() + 2))
    ideal_dcgs = np.cumsum(gains)
    user_count, dimension_count = len(indptr) - 1, len(segments)
    by_segment = np.zeros((segment_count, len(ks), len(STATISTICS)))
    by_user = np.zeros((user_count, len(STATISTICS)))
    relevant_counts = np.zeros(segment_count, np.int64)
    active_codes = np.empty(segment_count + 1, np.int64)
    for user in range(user_count):
        active_count = 0
        for dimension in range(dimension_count):
            for segment in segments[dimension, truth_indptr[user] : truth_indptr[user + 1]]:
                if segment >= 0:
                    active_codes[active_count] = segment * dimension_count + dimension
                    active_count += relevant_counts[segment] == 0
                    relevant_counts[segment] += 1
        for code in active_codes[:active_count]:
            segment, dimension = code // dimension_count, code % dimension_count
            relevant_count, relevant_counts[segment] = relevant_counts[segment], 0
            for k_index, k in enumerate(ks):
                slot_count = min(k, indptr[user + 1] - indptr[user])
                max_hits = min(k, relevant_count)
                hits = dcg = precision_sum = reciprocal_rank = unexpected_hits = 0.0
                for rank in range(slot_count):
                    entry = hit_entries[indptr[user] + rank]
                    if entry >= 0 and segments[dimension, entry] == segment:
                        hits += 1
                        dcg += gains[rank]
                        precision_sum += hits / (rank + 1)
                        reciprocal_rank = max(reciprocal_rank, 1 / (rank + 1))
                        unexpected_hits += popular_ranks[indptr[user] + rank] >= k
                statistics = (
                    hits / k,
                    hits / relevant_count,
                    dcg / ideal_dcgs[max_hits - 1],
                    precision_sum / max_hits,
                    reciprocal_rank,
                    min(hits, 1.0),
                    unexpected_hits / k,
                    hits,
                    float(slot_count),
                    float(relevant_count),
                    1.0,
                )
                for index, value in enumerate(statistics):
                    by_segment[segment, k_index, index] += value
                    if segment == 0 and k_index == 0:
                        by_user[user, index] = value
    return by_segment, by_user
