"""Gates: comparisons with the served run that a new run must pass to be published."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from pydantic import Field

from cfspark.common.settings import Duration, Settings
from cfspark.common.timestamps import DAY, parse_duration, parse_timestamp
from cfspark.evaluation.results import LOWER_IS_BETTER
from cfspark.storage.manifest import GateResult, ListStatistics, Manifest
from cfspark.storage.time_span import TimeSpan


class GateSettings(Settings):
    enabled: bool = True
    """Compare a run with the served one before publishing. Lists are validated regardless."""
    max_rows_lost: float = Field(0.1, ge=0, le=1)
    """The fraction of the served run's rows, in the period that both cover, that may be missing."""
    max_users_lost: float = Field(0.5, ge=0, le=1)
    """The fraction by which the number of users with lists, or with rows, may fall."""
    max_metric_drop: float = Field(1 / 3, ge=0, le=1)
    """The fraction by which the metric may worsen. Only a statistically significant drop fails."""
    max_list_length_drop: float = Field(0.5, ge=0, le=1)
    """The fraction by which the mean list length may fall."""
    max_distinct_items_drop: float = Field(2 / 3, ge=0, le=1)
    """The fraction by which the number of distinct recommended items may fall."""
    max_fallback_rise: float = Field(1 / 3, ge=0, le=1)
    """The amount by which the fraction of rows with `source = "fill"` may rise."""
    max_item_ids_lost: float = Field(0.5, ge=0, le=1)
    """The fraction of the item ids in the served lists that may be absent from the input."""
    max_age: Duration | None = None
    """The maximum age of the newest row, at `--as-of` or else at the run's start."""


@dataclass(frozen=True)
class ListComparison:
    """The served run's lists and the new run's, at the smaller k, and of one model if possible."""

    served: ListStatistics
    new: ListStatistics
    lost_item_count: int | None = None
    """Items in the served lists with no interaction in the new input."""
    available_item_count: int | None = None
    """Items in the new input that the rules allow: a bound on any model's distinct items."""
    new_served_length: float | None = None
    """The mean list length of the model that the new run serves, which may not be `new.model`."""


def is_backfill(new: Manifest, served: Manifest) -> bool:
    """Whether `new` is as of an earlier time than the served run."""
    if new.as_of is None:
        return False
    as_of, span = parse_timestamp(new.as_of), TimeSpan.from_manifest(served)
    if span.as_of is not None:
        return as_of < span.as_of
    return span.min_newest is not None and as_of <= span.min_newest


def check_gates(
    new: Manifest, served: Manifest | None, gates: GateSettings, lists: ListComparison | None = None
) -> list[GateResult]:
    """Compare two manifests. Without `lists`, the list gates use the manifests' statistics."""
    if not gates.enabled:
        return []
    results = list(_check_age(new, gates))
    if served is not None and not is_backfill(new, served):
        for gate in (_check_rows, _check_newest, _check_users, _check_metric):
            results += gate(new, served, gates)
        if lists := lists or _compare_stored_statistics(new, served):
            for list_gate in (_check_list_length, _check_distinct_items, _check_fallback):
                results += list_gate(lists, gates)
            results += _check_item_ids(lists, served, gates)
    return results


def compute_data_age(manifest: Manifest) -> int | None:
    """The age of the newest row in microseconds, at `as_of` or else at the run's start."""
    if manifest.newest is None:
        return None
    now = parse_timestamp(manifest.as_of or manifest.started)
    return now - parse_timestamp(manifest.newest)


def _check_age(new: Manifest, gates: GateSettings) -> Iterator[GateResult]:
    if gates.max_age is None:
        return
    if (age := compute_data_age(new)) is None:
        yield GateResult("max_age", False, "the rows have no timestamps")
    else:
        detail = f"the newest row is {age / DAY:,.1f} days old; the limit is {gates.max_age}"
        yield GateResult("max_age", age <= parse_duration(gates.max_age), detail)


def _check_rows(new: Manifest, served: Manifest, gates: GateSettings) -> Iterator[GateResult]:
    """Compare per day, so that new rows on one day do not mask the loss of another day."""
    if new.days and served.days:
        # `input.window` covers its first day only partly, so that day is not compared.
        first_day = (new.window_start or "")[:10]
        served_days = TimeSpan.from_manifest(served).days
        shared_days = {day: count for day, count in served_days.items() if day > first_day}
        served_count = sum(shared_days.values())
        lost_count = sum(max(count - new.days.get(day, 0), 0) for day, count in shared_days.items())
    else:
        served_count, new_count = (run.rows.used + run.rows.merged for run in (served, new))
        lost_count = max(served_count - new_count, 0)
    lost_fraction, limit = lost_count / max(served_count, 1), gates.max_rows_lost
    detail = (
        f"{lost_count:,} of the served run's {served_count:,} rows are missing "
        f"({lost_fraction:.1%}); the limit is {limit:.0%}"
    )
    yield GateResult("rows", lost_fraction <= limit, detail)


def _check_newest(new: Manifest, served: Manifest, _gates: GateSettings) -> Iterator[GateResult]:
    served_newest = TimeSpan.from_manifest(served).min_newest
    if new.newest and served_newest is not None:
        difference = parse_timestamp(new.newest) - served_newest
        change = f"{abs(difference) / DAY:,.2f} days {'older' if difference < 0 else 'newer'}"
        detail = f"the newest row is {change} than the served run's"
        yield GateResult("newest", difference >= 0, detail)


def _check_users(new: Manifest, served: Manifest, gates: GateSettings) -> Iterator[GateResult]:
    """Users with rows are counted too, since a user table's users get lists for any input."""
    served_counts = {"lists": served.users_served, "rows": served.rows.users}
    new_counts = {"lists": new.users_served, "rows": new.rows.users}
    worst = min(new_counts, key=lambda kind: new_counts[kind] / max(served_counts[kind], 1))
    served_count, new_count, limit = served_counts[worst], new_counts[worst], gates.max_users_lost
    detail = (
        f"{new_count:,} users have {worst}, against {served_count:,}; "
        f"the limit is a fall of {limit:.0%}"
    )
    yield GateResult("users", new_count >= served_count * (1 - limit), detail)


def _check_metric(new: Manifest, served: Manifest, gates: GateSettings) -> Iterator[GateResult]:
    before, after = served.get_fitted_headline(), new.headline
    if not before or not after or not after.is_comparable_to(before):
        return
    drop = (after.value - before.value) * (1 if after.metric in LOWER_IS_BETTER else -1)
    margin = (after.margin**2 + before.margin**2) ** 0.5
    detail = (
        f"{after.metric} is {after.value:.4f}, against {before.value:.4f} "
        f"(95% margin of error ±{margin:.4f}); the limit is {gates.max_metric_drop:.0%} worse"
    )
    yield GateResult("metric", drop <= max(gates.max_metric_drop * before.value, margin), detail)


def _compare_stored_statistics(new: Manifest, served: Manifest) -> ListComparison | None:
    """For a served run whose recommendations are unreadable."""
    if new.lists and served.lists and new.lists.k == served.lists.k:
        return ListComparison(served.lists, new.lists)
    return None


def _check_list_length(lists: ListComparison, gates: GateSettings) -> Iterator[GateResult]:
    old, new, limit = lists.served.mean_length, lists.new.mean_length, gates.max_list_length_drop
    new = new if lists.new_served_length is None else lists.new_served_length
    detail = (
        f"the mean list length at k = {lists.new.k} is {new:.1f}, against {old:.1f}; "
        f"the limit is a fall of {limit:.0%}"
    )
    yield GateResult("list_length", new >= old * (1 - limit), detail)


def _check_distinct_items(lists: ListComparison, gates: GateSettings) -> Iterator[GateResult]:
    """Models differ in coverage by orders of magnitude, so across models only a bound is used."""
    old, limit = lists.served.distinct_item_count, gates.max_distinct_items_drop
    if lists.new.model == lists.served.model:
        new, subject = lists.new.distinct_item_count, f"{lists.new.model} recommends"
    elif lists.available_item_count is not None:
        new, subject = lists.available_item_count, "the input and rules allow"
    else:
        return
    detail = (
        f"{subject} {new:,} distinct items, against {old:,} in the served lists; "
        f"the limit is a fall of {limit:.0%}"
    )
    yield GateResult("distinct_items", old - new <= old * limit, detail)


def _check_fallback(lists: ListComparison, gates: GateSettings) -> Iterator[GateResult]:
    if lists.new.model != lists.served.model:
        return
    old, new = lists.served.fallback_fraction, lists.new.fallback_fraction
    detail = (
        f"{new:.1%} of the rows of {lists.new.model} are fallback rows, against {old:.1%}; "
        f"the limit is a rise of {gates.max_fallback_rise * 100:.0f} percentage points"
    )
    yield GateResult("fallback", new - old <= gates.max_fallback_rise, detail)


def _check_item_ids(
    lists: ListComparison, served: Manifest, gates: GateSettings
) -> Iterator[GateResult]:
    if lists.lost_item_count is None:
        return
    lost_count, item_count = lists.lost_item_count, lists.served.distinct_item_count
    allowed_count = item_count * gates.max_item_ids_lost
    # A served run whose reference time was in the future may list only its future rows' items.
    is_exempt = item_count <= TimeSpan.from_manifest(served).future_row_count
    detail = (
        f"{lost_count:,} of the {item_count:,} item ids in the served lists are not in the input; "
        f"the limit is {gates.max_item_ids_lost:.0%}"
    )
    if not is_exempt:
        yield GateResult("item_ids", lost_count <= allowed_count, detail)
