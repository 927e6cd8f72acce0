"""Train/test splits. Events are split before they are merged, so that none leaks into training.

An order is the rows of one user that share a timestamp. No split separates them.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np

from cfspark.common.errors import InputError
from cfspark.data.events import EventTable, merge_duplicates
from cfspark.data.feedback import FeedbackSettings
from cfspark.distributed.collectives import all_gather_vector
from cfspark.distributed.quantile import compute_quantile
from cfspark.distributed.values import Partitioned
from cfspark.kernels.csr import CsrBlock
from cfspark.kernels.hashing import draw_uniform, mix_bits, seed_hashes

Split = Literal["auto", "time", "last", "random", "none"]
MIN_WARM_USERS = 200
# `auto` widens the fraction that all folds hold out in small steps, so that a metric changes little
# from one run to the next, and always trains on at least half of the rows.
_HOLDOUT_STEP = 0.05
_MAX_WIDENED_HOLDOUT = 0.5
# A timestamp on more than this fraction of all rows is a default value or the time of an export.
_PLACEHOLDER_FRACTION = 0.9


@dataclass(frozen=True)
class Fold:
    train: EventTable
    held_out: EventTable
    holdout: float | None = None
    """The fraction of rows that the split aimed to hold out; None for an explicit test set."""


class _FoldSummary(NamedTuple):
    warm_user_count: int
    min_time: int
    """Of all events, in the fold or not."""


@dataclass(frozen=True)
class Splitter:
    """Fold n holds out the n-th slice of size `holdout`: going back in time, or at random."""

    events: EventTable
    holdout: float
    fold_count: int
    seed: int
    feedback: FeedbackSettings
    repeats: bool

    def create_folds(
        self, split: Split, warn: Callable[[str], None] | None = None
    ) -> tuple[str, list[Fold]]:
        """The split that was used, and its folds. `warn` receives a message for each adjustment."""
        warn = warn or (lambda _message: None)
        has_times = "time" in self.events.fields
        if split in ("time", "last") and not has_times:
            raise InputError(
                f'evaluate.split = "{split}" needs times, and the input has none. Select the '
                "timestamp column with --set input.time=NAME, or use the random split."
            )
        if not has_times:
            return "random", self._split_randomly(self._draw_per_pair())
        if self.feedback.time_format == "ordinal" and split != "random":
            if split == "time":
                warn("Positions in two users' histories are not comparable. Using the last split.")
            return "last", self._split_by_last_orders()
        if split == "time":
            folds, _ = self._split_by_time()
            return "time", folds
        if split == "last":
            return "last", self._split_by_last_orders()
        if split != "random" and (folds := self._search_time_split(warn)):
            return "time", folds
        placeholder = self._find_placeholder_time()
        if placeholder is not None:
            warn(
                f"Over {_PLACEHOLDER_FRACTION:.0%} of the rows have the same timestamp, so it does "
                "not identify orders. Using the random split, which treats those rows as untimed."
            )
        if split == "random" or placeholder is not None:
            pair_draws = self._draw_per_pair()
            draws = self.events.rows.map(_share_draws_within_orders, pair_draws, placeholder)
            return "random", self._split_randomly(draws.persist())
        folds = self._split_by_last_orders()
        warn(
            f"No time split leaves {MIN_WARM_USERS} warm users to evaluate. Falling back to the "
            "last split, which trains on other users' later rows and can overstate accuracy."
            if self._summarize_fold(folds[0]).warm_user_count
            else "No user has a new item after their first timestamp, so no split can compare the "
            "models. To hold out parts of orders, use --set input.time=none."
        )
        return "last", folds

    @property
    def _times(self) -> Partitioned[np.ndarray]:
        return self.events.rows.map(lambda block: block.data["time"])

    def _search_time_split(self, warn: Callable[[str], None]) -> list[Fold]:
        """The narrowest time split, from `holdout` up, that leaves `MIN_WARM_USERS`, if any."""
        if self.events.id_mapping.users.size < MIN_WARM_USERS:
            return []
        holdout, max_holdout = self.holdout, _MAX_WIDENED_HOLDOUT / self.fold_count
        while True:
            folds, warm_user_count = replace(self, holdout=holdout)._split_by_time()
            if warm_user_count >= MIN_WARM_USERS:
                break
            if holdout >= max_holdout - 1e-9:
                return []
            holdout = min(round(holdout + _HOLDOUT_STEP / self.fold_count, 12), max_holdout)
        if holdout != self.holdout:
            warn(
                f"Widened evaluate.holdout from {self.holdout:.3g} to {holdout:.3g}, so that the "
                f"time split leaves at least {MIN_WARM_USERS} warm users to evaluate."
            )
        return folds

    def _find_placeholder_time(self) -> int | None:
        median = compute_quantile(self._times, 0.5)
        counts = self._times.map(lambda times: np.array([np.sum(times == median), len(times)]))
        match_count, row_count = np.sum(counts.collect(), axis=0)
        return median if match_count > _PLACEHOLDER_FRACTION * row_count else None

    def _split_by_time(self) -> tuple[list[Fold], int]:
        """The folds, and the number of warm users in the first."""
        fractions = [1 - self.holdout * count for count in range(self.fold_count, 0, -1)]
        starts = np.array([compute_quantile(self._times, fraction) or 0 for fraction in fractions])
        folds = self._split_at_times(starts)
        summary = self._summarize_fold(folds[0])
        # The rows of the first timestamp are always trained on, however many they are. They rarely
        # reach a window, so the minimum is checked here instead of in a job of its own.
        if starts[0] <= summary.min_time:
            folds = self._split_at_times(np.maximum(starts, summary.min_time + 1))
            summary = self._summarize_fold(folds[0])
        return folds, summary.warm_user_count

    def _split_at_times(self, starts: np.ndarray) -> list[Fold]:
        """`starts` has the first timestamp of each held-out window, in ascending order."""

        def find_slices(times: np.ndarray) -> np.ndarray:
            return len(starts) - np.searchsorted(starts, times, "right")

        return self._create_rolling_folds(self._times.map(find_slices))

    def _split_by_last_orders(self) -> list[Fold]:
        slices = self.events.rows.map(_slice_user_histories, self.holdout, self.fold_count)
        return self._create_rolling_folds(slices.persist())

    def _split_randomly(self, draws: Partitioned[np.ndarray]) -> list[Fold]:
        width = self.holdout if self.fold_count == 1 else 1 / self.fold_count
        slices = draws.map(lambda block: (block / width).astype(np.int32))
        folds = []
        for index in range(self.fold_count):
            train = self.events.filter_events(slices.map(np.not_equal, index))
            held_out = self.events.filter_events(slices.map(np.equal, index))
            if "time" in self.events.fields:
                # A pair can be in several orders. If one is trained on, the pair is not held out.
                is_new = train.rows.map(
                    lambda seen, block: seen.find_entries(block) < 0, held_out.rows
                )
                held_out = held_out.filter_events(is_new)
            folds.append(Fold(train, held_out, width))
        return folds

    def _create_rolling_folds(self, slices: Partitioned[np.ndarray]) -> list[Fold]:
        """Fold n holds out slice n and trains on the slices after it, which are earlier in time."""
        return [
            Fold(
                self.events.filter_events(slices.map(np.greater, index)),
                self.events.filter_events(slices.map(np.equal, index)),
                self.holdout,
            )
            for index in range(self.fold_count)
        ]

    def _draw_per_pair(self) -> Partitioned[np.ndarray]:
        """For each event, a number in [0, 1) that depends only on `seed` and its two ids."""
        seed, id_mapping = self.seed, self.events.id_mapping

        def draw_block(
            block: CsrBlock, user_hashes: np.ndarray, item_hashes: np.ndarray
        ) -> np.ndarray:
            user_seeds = mix_bits(seed_hashes(user_hashes, seed))
            return draw_uniform(block.repeat_per_entry(user_seeds) ^ item_hashes[block.indices])

        item_hashes = all_gather_vector(id_mapping.items.hashes)
        return self.events.rows.map(draw_block, id_mapping.users.hashes, item_hashes)

    def _summarize_fold(self, fold: Fold) -> _FoldSummary:
        """Submits one job, which shuffles nothing."""
        feedback, repeats = self.feedback, self.repeats

        def summarize_block(times: np.ndarray, train: CsrBlock, held_out: CsrBlock) -> _FoldSummary:
            merged = merge_duplicates(held_out, feedback.duplicates, feedback.liked_from)
            has_truth = select_ground_truth(merged, train, repeats).lengths > 0
            warm_user_count = int(np.count_nonzero(has_truth & (train.lengths > 0)))
            return _FoldSummary(warm_user_count, int(times.min(initial=2**62)))

        summaries = self._times.map(summarize_block, fold.train.rows, fold.held_out.rows).collect()
        return _FoldSummary(
            sum(summary.warm_user_count for summary in summaries),
            min(summary.min_time for summary in summaries),
        )


def _slice_user_histories(rows: CsrBlock, holdout: float, fold_count: int) -> np.ndarray:
    """The slice of each event: 0 for its user's latest orders, `fold_count` if never held out."""
    permutation = np.lexsort((rows.data["time"], rows.row_indices))
    starts, ends = _find_order_bounds(rows, rows.data["time"][permutation])
    later_counts = rows.repeat_per_entry(rows.indptr[1:]) - ends
    is_first_order = starts == rows.repeat_per_entry(rows.indptr[:-1])
    lengths, slices = rows.repeat_per_entry(rows.lengths), np.zeros(len(permutation), np.int32)
    for count in range(1, fold_count + 1):
        slices[permutation] += is_first_order | (later_counts >= count * holdout * lengths - 1e-9)
    return slices


def _find_order_bounds(rows: CsrBlock, sorted_times: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each entry, its order's start and end offsets. `sorted_times` ascends within each row."""
    is_start = rows.ranks == 0
    is_start[1:] |= sorted_times[1:] != sorted_times[:-1]
    offsets = np.append(np.flatnonzero(is_start), len(is_start))
    sizes = np.diff(offsets)
    return np.repeat(offsets[:-1], sizes), np.repeat(offsets[1:], sizes)


def _share_draws_within_orders(
    rows: CsrBlock, draws: np.ndarray, placeholder_time: int | None
) -> np.ndarray:
    """Give each order the draw of one of its pairs. Rows at `placeholder_time` keep their own."""
    times = rows.data["time"]
    # The pair is selected by a hash of its draw: selecting by the draw itself would bias it.
    permutation = np.lexsort((mix_bits(draws.view(np.uint64)), times, rows.row_indices))
    starts, _ = _find_order_bounds(rows, times[permutation])
    order_draws = np.empty_like(draws)
    order_draws[permutation] = draws[permutation[starts]]
    return np.where(times == placeholder_time, draws, order_draws)


def select_ground_truth(held_out: CsrBlock, seen: CsrBlock, repeats: bool) -> CsrBlock:
    """The positive entries of `held_out` that can be recommended."""
    return held_out.filter_entries(
        held_out.data["liked"] & (repeats or seen.find_entries(held_out) < 0)
    )
