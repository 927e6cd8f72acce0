"""An exact quantile of partitioned integers, in two passes."""

from typing import NamedTuple

import numpy as np

from cfspark.distributed.values import Partitioned

_SAMPLE_SIZE = 1024


class _Sample(NamedTuple):
    value_count: int
    stride: int
    values: np.ndarray


class _Bracket(NamedTuple):
    """The quantile has `rank` values before it, and lies between `low` and `high`."""

    rank: int
    low: int
    high: int


class _Histogram(NamedTuple):
    """One partition's values within the bracket."""

    rank: int
    count_below: int
    values: np.ndarray
    counts: np.ndarray


def compute_quantile(values: Partitioned[np.ndarray], fraction: float) -> int | None:
    """The value with `fraction` of all values before it in order, or None if there are none."""
    sorted_values = values.map(np.sort)
    bracket = sorted_values.map(_sample_evenly).all_gather().map(_find_bracket, fraction)
    histograms = sorted_values.map(_count_within_bracket, bracket)
    return histograms.all_gather().map(_select_quantile).collect_value()


def _sample_evenly(sorted_values: np.ndarray) -> _Sample:
    stride = len(sorted_values) // _SAMPLE_SIZE + 1
    return _Sample(len(sorted_values), stride, sorted_values[stride - 1 :: stride])


def _find_bracket(samples: list[_Sample], fraction: float) -> _Bracket:
    """A sampled value stands for `stride` values, so a rank errs by a stride per partition."""
    value_count = sum(sample.value_count for sample in samples)
    rank = min(round(fraction * value_count), value_count - 1)
    values = np.concatenate([sample.values for sample in samples])
    strides = [sample.stride for sample in samples]
    order = np.argsort(values)
    min_ranks = np.cumsum(np.repeat(strides, [len(sample.values) for sample in samples])[order])
    below, above = values[order][min_ranks + sum(strides) <= rank], values[order][min_ranks > rank]
    low, high = below[-1] if len(below) else -(2**63), above[0] if len(above) else 2**63 - 1
    return _Bracket(rank, low, high)


def _count_within_bracket(sorted_values: np.ndarray, bracket: _Bracket) -> _Histogram:
    start = int(np.searchsorted(sorted_values, bracket.low))
    end = np.searchsorted(sorted_values, bracket.high, "right")
    return _Histogram(bracket.rank, start, *np.unique(sorted_values[start:end], return_counts=True))


def _select_quantile(histograms: list[_Histogram]) -> int | None:
    values = np.concatenate([histogram.values for histogram in histograms])
    if not len(values):
        return None
    order = np.argsort(values)
    ranks = np.cumsum(np.concatenate([histogram.counts for histogram in histograms])[order])
    ranks += sum(histogram.count_below for histogram in histograms)
    return int(values[order][np.searchsorted(ranks, histograms[0].rank, "right")])
