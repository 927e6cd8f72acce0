import numpy as np
import pytest

from cfspark.common.reference_time import DaySummary
from cfspark.common.timestamps import DAY
from cfspark.data.outliers import count_extreme_ratings, find_max_user_items, find_rating_scale

# 2,000 rows, evenly spaced over 100 days.
TIMES = 17_000 * DAY + np.arange(2000) * (DAY // 20)


@pytest.mark.parametrize(
    ("row_count", "gap_days", "is_outlier"),
    [
        (1, 3000, True),
        (1, 6, True),
        (1, 4, False),
        (11, 3000, True),
        (100, 3000, True),
        (100, 30, False),
        (110, 3000, False),
    ],
)
def test_a_few_rows_after_a_long_gap_do_not_set_the_reference_time(row_count, gap_days, is_outlier):
    late_times = np.full(row_count, TIMES[-1] + gap_days * DAY)
    summary = DaySummary.from_times(np.append(late_times, TIMES))
    assert summary.find_reference_time() == (TIMES[-1] if is_outlier else late_times[0])


def test_one_late_row_is_an_outlier_in_a_long_log():
    times = np.arange(100_000) * (DAY // 27)
    summary = DaySummary.from_times(np.append(times, times[-1] + 5 * DAY))
    assert summary.find_reference_time() == times[-1]


def test_the_first_hour_after_a_weekend_is_not_an_outlier():
    times = np.append(np.arange(20_000) * (DAY // 1000), np.full(80, 23 * DAY))
    assert DaySummary.from_times(times).find_reference_time() == 23 * DAY


def test_the_reference_time_is_the_same_for_any_partitioning():
    times = np.random.default_rng(0).permutation([*TIMES, 0, -DAY, 20_000 * DAY, 90_000 * DAY])
    parts = [*np.array_split(times, 7), times[:0]]
    summary = DaySummary.merge_summaries(map(DaySummary.from_times, parts))
    assert (summary.min_time, summary.find_reference_time()) == (-DAY, TIMES[-1])
    assert summary.count_rows_after(TIMES[-1]) == 2
    assert summary.day_counts[17_050] == 20
    assert DaySummary.merge_summaries([]).find_reference_time() is None


@pytest.mark.parametrize(
    ("heavy_counts", "expected"),
    [
        ([], None),
        ([15_000] * 300, 100),
        (list(range(200, 15_000, 200)), 2400),
        ([1000] * 300, 100),
        ([999] * 300, None),
        # One user with 2,000 items has fewer pairs than the others together.
        ([2000], None),
    ],
)
def test_outlier_users_are_found_with_or_without_a_gap(heavy_counts, expected):
    # The upper quartile is 76 or 77, so without a gap the threshold is between 2,400 and 2,600.
    counts = np.array([*np.repeat(np.arange(1, 101), 50), *heavy_counts, 0, 0])
    assert find_max_user_items(counts) == expected


@pytest.mark.parametrize(
    ("extra_ratings", "expected"),
    [
        ([], (1, 5)),
        ([45, -1e300, 1e300], (1, 5)),
        ([0.5, 10], (0.5, 10)),
        ([99] * 50, (1, 99)),
        # Play counts have a long tail with no wide gap.
        ([15, 45, 135], (1, 135)),
    ],
)
def test_the_rating_scale_excludes_only_a_few_distant_ratings(extra_ratings, expected):
    ratings = np.append(np.tile(np.arange(1.0, 6), 200), extra_ratings)
    extremes = [count_extreme_ratings(part) for part in np.array_split(ratings, 3)]
    assert find_rating_scale(extremes, len(ratings)) == expected
