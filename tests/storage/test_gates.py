"""Gates, on manifests alone."""

from dataclasses import replace

import pytest

from cfspark.common.timestamps import parse_timestamp
from cfspark.storage.gates import (
    GateSettings,
    ListComparison,
    check_gates,
)
from cfspark.storage.manifest import ListStatistics
from cfspark.storage.time_span import TimeSpan
from tests.storage.manifests import BASE_MANIFEST, HEADLINE, build_manifest


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({}, []),
        ({"days": BASE_MANIFEST["days"] | {"2024-01-02": 20}}, []),
        ({"days": BASE_MANIFEST["days"] | {"2024-01-02": 19, "2024-01-05": 500}}, ["rows"]),
        (
            {
                "days": {"2024-01-02": 5, "2024-01-03": 20, "2024-01-04": 10},
                "window_start": "2024-01-02T20:00",
            },
            [],
        ),
        ({"days": {}, "rows": {"used": 89, "merged": 0, "users": 20}}, ["rows"]),
        ({"newest": "2024-01-04T22:00:00+00:00"}, ["newest"]),
        ({"newest": "2024-01-01T22:00:00+00:00", "as_of": "2024-01-02T00:00:00+00:00"}, []),
        ({"users_served": 50}, []),
        ({"users_served": 49}, ["users"]),
        # One row with a mistyped year moves the window past all other rows.
        ({"window_start": "2027-01-01", "rows": {"users": 1}}, ["users"]),
        ({"headline": HEADLINE | {"value": 0.21}}, []),
        ({"headline": HEADLINE | {"value": 0.19}}, ["metric"]),
        ({"headline": HEADLINE | {"value": 0.19, "margin": 0.2}}, []),
        ({"headline": HEADLINE | {"value": 0.01, "split": "last"}}, []),
    ],
)
def test_each_gate_fails_just_past_its_threshold(change, expected):
    results = check_gates(build_manifest(**change), build_manifest(), GateSettings())
    assert [result.gate for result in results if not result.passed] == expected


LISTS = ListStatistics(
    "item_cf", k=10, user_count=100, row_count=1000, distinct_item_count=300, fallback_fraction=0.1
)


@pytest.mark.parametrize(
    ("change", "lost_count", "available_count", "expected"),
    [
        ({"row_count": 500, "distinct_item_count": 100, "fallback_fraction": 0.43}, 150, 400, []),
        ({"row_count": 499}, 0, 400, ["list_length"]),
        ({"distinct_item_count": 99}, 0, 400, ["distinct_items"]),
        ({"fallback_fraction": 0.44}, 0, 400, ["fallback"]),
        ({}, 151, 400, ["item_ids"]),
        ({"model": "popular", "distinct_item_count": 20, "fallback_fraction": 0.9}, 0, 100, []),
        ({"model": "popular", "distinct_item_count": 20}, 0, 99, ["distinct_items"]),
    ],
)
def test_list_gates_fail_just_past_their_thresholds(change, lost_count, available_count, expected):
    comparison = ListComparison(LISTS, replace(LISTS, **change), lost_count, available_count)
    results = check_gates(build_manifest(), build_manifest(), GateSettings(), comparison)
    assert [result.gate for result in results if not result.passed] == expected


def test_metric_gate_compares_with_the_run_that_fitted_a_refreshed_model():
    refreshed = build_manifest(job="refresh", headline=None, fitted_headline=HEADLINE)
    results = check_gates(
        build_manifest(headline=HEADLINE | {"value": 0.19}), refreshed, GateSettings()
    )
    assert [result.gate for result in results if not result.passed] == ["metric"]


@pytest.mark.parametrize(("day", "future_row_count"), [("2023-12-31", 0), ("2037-01-01", 1)])
def test_time_span_ignores_outlying_and_future_days(day, future_row_count):
    days = {"2017-01-01": 50, "2017-01-02": 50}
    manifest = build_manifest(as_of="2062-03-04", newest=f"{day}T12:00", days=days | {day: 1})
    assert TimeSpan.from_manifest(manifest) == TimeSpan(
        as_of=None,
        days=days,
        future_row_count=future_row_count,
        min_newest=parse_timestamp("2017-01-02"),
        max_newest=parse_timestamp("2017-01-02T23:59:59.999999"),
    )


def test_the_age_gate_counts_from_as_of_and_needs_no_served_run():
    results = [
        check_gates(build_manifest(), None, GateSettings(max_age=limit)) for limit in ("1h", "59m")
    ]
    assert [result.passed for (result,) in results] == [True, False]
