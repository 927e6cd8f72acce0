"""Evaluates the recommendations and predictions of all models against held-out rows, in one job."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

import numpy as np

from cfspark.data.events import EventTable, merge_duplicates
from cfspark.data.interactions import Interactions
from cfspark.distributed.values import Broadcast, Partitioned, map_broadcasts, zip_partitions
from cfspark.evaluation.accuracy import (
    MEAN_METRICS,
    STATISTICS,
    compute_accuracy_metrics,
    sum_hits,
)
from cfspark.evaluation.exposure import compute_exposure_metrics, compute_lorenz_curve
from cfspark.evaluation.exposure_sums import ExposureSums, compute_exposure_sums
from cfspark.evaluation.results import (
    LOWER_IS_BETTER,
    EvaluationResults,
    MetricKey,
    compute_margins,
    compute_moments,
)
from cfspark.evaluation.segments import Dimension, build_basic_dimensions
from cfspark.evaluation.splits import select_ground_truth
from cfspark.kernels.csr import CsrBlock

_USER_SEGMENTS = ("all", "warm", "cold")
_TRAINING_CURVE = "(training)"


class _PartialSums(NamedTuple):
    sums: np.ndarray
    moments: np.ndarray


class _PairedMetrics(NamedTuple):
    values: dict[MetricKey, float]
    moments: np.ndarray
    """Of the paired observations, from which the confidence intervals follow."""


class _ExposureMetrics(NamedTuple):
    values: dict[MetricKey, float]
    lorenz_curves: dict[str, list[float]]


class _AllMetrics(NamedTuple):
    accuracy: _PairedMetrics | None
    errors: _PairedMetrics | None
    exposure: _ExposureMetrics | None


@dataclass(frozen=True)
class Evaluator:
    train: Interactions
    held_out: Partitioned[CsrBlock]
    """The merged held-out interactions, positive or not."""
    ground_truth: Partitioned[CsrBlock]
    fields: frozenset[str]
    warm_user_count: int
    """The number of users with ground truth and training rows."""
    cold_user_count: int
    """The number of users with ground truth and no training rows."""

    @staticmethod
    def from_events(train: Interactions, events: EventTable, repeats: bool) -> Evaluator:
        duplicates, liked_from = train.feedback.duplicates, train.feedback.liked_from
        held_out = events.rows.map(merge_duplicates, duplicates, liked_from).persist()
        ground_truth = held_out.map(select_ground_truth, train.seen, repeats)
        masks = ground_truth.map(_select_warm_and_cold_users, train.seen)
        warm_count, cold_count = np.sum(masks.map(np.sum, 1).collect(), axis=0).tolist()
        return Evaluator(train, held_out, ground_truth, events.fields, warm_count, cold_count)

    @property
    def user_mask(self) -> Partitioned[np.ndarray]:
        """Selects the users who have a held-out row."""
        return self.held_out.map(lambda block: block.lengths > 0)

    def compute_results(
        self,
        recommendations: Mapping[str, Partitioned[CsrBlock]],
        predictions: Mapping[str, Partitioned[np.ndarray]],
        metric: str,
        ks: Sequence[int],
        popular: Partitioned[CsrBlock] | None = None,
        dimensions: Sequence[Dimension] = (),
    ) -> EvaluationResults:
        """The primary metric is `metric` at `ks[0]`.

        `popular` has the popularity baseline's lists. Without it, exposure is not computed.
        """
        accuracy = errors = exposure = None
        if recommendations:
            accuracy = self._build_accuracy(recommendations, metric, ks, popular, dimensions)
        if predictions:
            errors = self._build_rating_errors(predictions, metric)
        if popular is not None:
            exposure = self._build_exposure(recommendations, ks)
        metrics = map_broadcasts(_AllMetrics, accuracy, errors, exposure).collect_value()
        values = {key: value for group in metrics if group for key, value in group.values.items()}

        segment = "warm" if self.warm_user_count else "all"
        if metric in LOWER_IS_BETTER:
            models, k, paired = list(predictions), None, metrics.errors
        else:
            models, k, paired = list(recommendations), ks[0], metrics.accuracy
        primary_values = {model: values[MetricKey(model, metric, k, segment)] for model in models}
        margins = compute_margins(paired.moments, primary_values, metric) if paired else {}
        curves = metrics.exposure.lorenz_curves if metrics.exposure else {}
        return EvaluationResults(metric, k, segment, values, margins, curves)

    def _build_accuracy(
        self,
        recommendations: Mapping[str, Partitioned[CsrBlock]],
        metric: str,
        ks: Sequence[int],
        popular: Partitioned[CsrBlock] | None,
        dimensions: Sequence[Dimension],
    ) -> Broadcast[_PairedMetrics]:
        dimensions = [*build_basic_dimensions(self.ground_truth, self.train), *dimensions]
        segment_names = [name for dimension in dimensions for name in dimension.names]
        sizes = [len(dimension.names) for dimension in dimensions]
        models, has_warm_users = list(recommendations), self.warm_user_count > 0
        paired_statistic = STATISTICS.index(metric if metric in MEAN_METRICS else "hits")

        def sum_partition(
            truth: CsrBlock,
            seen: CsrBlock,
            popular_lists: CsrBlock | None,
            dimension_codes: Sequence[np.ndarray],
            model_lists: Sequence[CsrBlock],
        ) -> _PartialSums:
            segments = _number_segments(dimension_codes, sizes)
            if popular_lists is None:
                popular_lists = CsrBlock.create_empty(len(truth))
            model_sums = [
                sum_hits(lists, truth, popular_lists, segments, np.array(ks), len(segment_names))
                for lists in model_lists
            ]
            user_mask = (truth.lengths > 0) & (seen.lengths >= has_warm_users)
            return _PartialSums(
                np.array([sums.by_segment for sums in model_sums]),
                compute_moments([sums.by_user[user_mask, paired_statistic] for sums in model_sums]),
            )

        def compute_metrics(total: _PartialSums) -> _PairedMetrics:
            values = {
                MetricKey(models[model], name, ks[k], segment_names[segment]): value
                for model, segment, k in np.argwhere(total.sums[..., STATISTICS.index("users")])
                for name, value in compute_accuracy_metrics(total.sums[model, segment, k]).items()
            }
            return _PairedMetrics(values, total.moments)

        codes = zip_partitions(*(dimension.codes for dimension in dimensions))
        lists = zip_partitions(*recommendations.values())
        partial_sums = self.ground_truth.map(sum_partition, self.train.seen, popular, codes, lists)
        return partial_sums.all_gather().map(_add_partial_sums).map(compute_metrics)

    def _build_rating_errors(
        self, predictions: Mapping[str, Partitioned[np.ndarray]], metric: str
    ) -> Broadcast[_PairedMetrics]:
        models, has_warm_users = list(predictions), self.warm_user_count > 0

        def sum_partition(
            held_out: CsrBlock, seen: CsrBlock, predicted: Sequence[np.ndarray]
        ) -> _PartialSums:
            is_warm = held_out.repeat_per_entry(seen.lengths > 0)
            errors = np.abs(np.array(predicted) - held_out.data["rating"])
            by_segment = [errors, errors[:, is_warm], errors[:, ~is_warm]]
            sums = [[(group**power).sum(axis=1) for power in range(3)] for group in by_segment]
            observations = by_segment[has_warm_users] ** (2 if metric == "rmse" else 1)
            return _PartialSums(np.array(sums), compute_moments(list(observations)))

        def compute_metrics(total: _PartialSums) -> _PairedMetrics:
            values = {}
            for segment, sums in zip(_USER_SEGMENTS, total.sums, strict=True):
                for model, (count, error_sum, square_sum) in zip(models, sums.T, strict=True):
                    if count:
                        mae, rmse = error_sum / count, np.sqrt(square_sum / count)
                        values[MetricKey(model, "mae", None, segment)] = float(mae)
                        values[MetricKey(model, "rmse", None, segment)] = float(rmse)
            return _PairedMetrics(values, total.moments)

        predicted = zip_partitions(*predictions.values())
        partial_sums = self.held_out.map(sum_partition, self.train.seen, predicted)
        return partial_sums.all_gather().map(_add_partial_sums).map(compute_metrics)

    def _build_exposure(
        self, recommendations: Mapping[str, Partitioned[CsrBlock]], ks: Sequence[int]
    ) -> Broadcast[_ExposureMetrics]:
        models = list(recommendations)
        user_counts = np.array([self.warm_user_count, self.cold_user_count])
        train_user_count = self.train.degrees["seen"].users.active_count

        def compute_metrics(
            sums: ExposureSums, popularity: np.ndarray, item_degrees: np.ndarray
        ) -> _ExposureMetrics:
            item_mask = item_degrees > 0
            values: dict[MetricKey, float] = {}
            curves = {_TRAINING_CURVE: compute_lorenz_curve(popularity[item_mask])}
            for index, (model, k) in enumerate(product(models, ks)):
                # Each model and k has two groups: the warm users, then the cold users.
                groups = slice(2 * index, 2 * index + 2)
                slot_counts = sums.slot_counts[groups].toarray()
                for segment, rows in zip(_USER_SEGMENTS, ([0, 1], [0], [1]), strict=True):
                    if not user_counts[rows].any():
                        continue
                    metrics = compute_exposure_metrics(
                        slot_counts[rows].sum(axis=0), popularity, item_mask, train_user_count
                    )
                    if list_count := sums.list_counts[groups][rows].sum():
                        cosine_sum = sums.cosine_sums[groups][rows].sum()
                        metrics["diversity"] = float(1 - cosine_sum / list_count)
                    for name, value in metrics.items():
                        values[MetricKey(model, name, k, segment)] = value
                curves.setdefault(model, compute_lorenz_curve(slot_counts.sum(axis=0)[item_mask]))
            return _ExposureMetrics(values, curves)

        masks = self.ground_truth.map(_select_warm_and_cold_users, self.train.seen)
        sums = compute_exposure_sums(
            list(recommendations.values()), ks, masks, int(user_counts.sum()), self.train
        )
        return sums.map(compute_metrics, self.train.popularity, self.train.counts["seen"].items)


def _select_warm_and_cold_users(ground_truth: CsrBlock, seen: CsrBlock) -> list[np.ndarray]:
    has_truth, is_warm = ground_truth.lengths > 0, seen.lengths > 0
    return [has_truth & is_warm, has_truth & ~is_warm]


def _number_segments(dimension_codes: Sequence[np.ndarray], sizes: Sequence[int]) -> np.ndarray:
    """Offset each dimension's codes to number all segments. A code out of range becomes -1."""
    offsets = np.cumsum([0, *sizes[:-1]])
    segments = [
        np.where((codes >= 0) & (codes < size), codes.astype(np.int32) + offset, -1)
        for codes, size, offset in zip(dimension_codes, sizes, offsets, strict=True)
    ]
    return np.array(segments, np.int32)


def _add_partial_sums(partitions: list[_PartialSums]) -> _PartialSums:
    return _PartialSums(*(np.sum(arrays, axis=0) for arrays in zip(*partitions, strict=True)))
