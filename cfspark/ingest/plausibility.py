"""Tests a guessed column mapping against values. A column that the user has named is obeyed."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from cfspark.common.timestamps import DAY, SECOND
from cfspark.ingest.format_inference import FormatInference
from cfspark.ingest.time_parsing import NO_TIME, parse_time_column
from cfspark.ingest.value_parsing import is_blank, is_text, parse_numbers

Sample = Mapping[str, Sequence[str]]
"""The first values of each column, as text."""

# With fewer rows, a pattern in a column can be chance.
_MIN_ROW_COUNT, _MIN_ROW_NUMBER_COUNT = 5, 10
_MIN_MATCH_FRACTION = 0.9
_MAX_SCALE_VALUE, _MAX_RATING, _MIN_ID_VALUE = 10, 100, 10_000
_MAX_RATING_LEVELS = 1000
_MAX_HANDFUL = 10
_AS_WEIGHT = "weight={column} if they are counts"
YEAR_1973, _YEAR_1995, _YEAR_2040 = (years * 365 * DAY for years in (3, 25, 70))
# A date and a timestamp of one event differ by up to a day and a time zone's offset.
_MAX_TIME_DIFFERENCE = DAY + 14 * 3600 * SECOND
_DATE = re.compile(
    r"(\d{4}[-/.年]\d\d?[-/.月]\d\d?日?|\d\d?[-/.]\d\d?[-/.]\d{4})([ T].*)?|.*\b\d\d?:\d\d:\d\d\b.*"
)


class Objection(NamedTuple):
    role: str
    evidence: str
    """Completes "COLUMN, the ROLE, ..."."""
    alternatives: Sequence[str] = ()
    """Settings that may be what the user means, as KEY=VALUE, where {column} is the column."""


def parse_sample_times(values: Sequence[str], date_order: str = "day_first") -> np.ndarray | None:
    """Microseconds for each of `values`, or None unless nearly all are timestamps of events."""
    text = pa.array(values, pa.string())
    times = parse_time_column(text, FormatInference({"time_format": date_order}))
    present_times = times[~is_blank(text)]
    is_number = np.isfinite(_parse_sample_numbers(values))
    is_plausible = (present_times >= _YEAR_1995) & (present_times < _YEAR_2040)
    is_plausible |= (present_times != NO_TIME) & (not is_number.any())
    return times if len(present_times) and is_plausible.mean() >= _MIN_MATCH_FRACTION else None


def holds_times(values: Sequence[str]) -> bool:
    orders = ("day_first", "month_first")
    return any(parse_sample_times(values, order) is not None for order in orders)


def holds_numbers(values: Sequence[str]) -> bool:
    return len(_get_numbers(values)) > 0


def holds_ratings(values: Sequence[str]) -> bool:
    """Whether `values` are small numbers, as on a scale of stars."""
    numbers = _get_numbers(values)
    has_repeats = len(numbers) <= _MIN_ROW_COUNT or len(np.unique(numbers)) < len(numbers)
    return len(numbers) > 0 and has_repeats and np.abs(numbers).max() <= _MAX_SCALE_VALUE


def select_finest_time(sample: Sample) -> str | None:
    """Of columns with the same times, the most precise. None if they disagree."""

    def list_readings(values: Sequence[str]) -> list[np.ndarray]:
        readings = (parse_sample_times(values, order) for order in ("day_first", "month_first"))
        return [times for times in readings if times is not None]

    def is_same_time(left: np.ndarray, right: np.ndarray) -> bool:
        is_missing = (left == NO_TIME) | (right == NO_TIME)
        is_close = np.abs(left.astype(float) - right) < _MAX_TIME_DIFFERENCE
        return bool((is_close | is_missing).mean() >= 0.99)

    readings = {name: times for name, values in sample.items() if (times := list_readings(values))}
    if not readings:
        return None
    finest = max(
        readings,
        key=lambda name: (
            np.count_nonzero(readings[name][-1] != NO_TIME),
            np.count_nonzero(readings[name][0] % DAY),
            holds_numbers(sample[name]),
        ),
    )
    is_agreed = all(
        any(is_same_time(left, right) for left in readings[finest] for right in others)
        for others in readings.values()
    )
    return finest if is_agreed else None


def check_positions(sample: Sample, mapping: Mapping[str, str], is_log: bool) -> list[Objection]:
    """Objections to a mapping by position. Only in a log do users repeat."""
    values = {role: [value for value in sample[name] if value] for role, name in mapping.items()}
    objections = []
    has_time = "time" in values and holds_times(values["time"])
    for role in ("user", "item"):
        could_be_epoch = len(sample) > 2 and not has_time and len(values[role]) >= _MIN_ROW_COUNT
        if _holds_dates(values[role]) or (could_be_epoch and _holds_epoch_times(values[role])):
            objections.append(Objection(role, f"holds timestamps, such as {values[role][0]}"))
    users = values["user"]
    start = int(users[0]) if users and re.fullmatch("[0-9]{1,18}", users[0]) else 0
    is_consecutive = users == [str(start + index) for index in range(len(users))]
    if is_log and len(users) >= _MIN_ROW_NUMBER_COUNT and is_consecutive:
        objections.append(Objection("user", "holds row numbers", ["user=2 and item=3"]))
    if len(ratings := _get_numbers(values.get("rating", ()))):
        is_large = np.median(np.abs(ratings)) > _MAX_RATING
        if is_large and (len(ratings) >= _MIN_ROW_COUNT or np.abs(ratings).min() >= _MIN_ID_VALUE):
            evidence = f"holds numbers such as {values['rating'][0]}, too large for ratings"
            alternative = "time={column}" if holds_times(values["rating"]) else _AS_WEIGHT
            objections.append(Objection("rating", evidence, [alternative]))
        elif not holds_ratings(values["rating"]) and len(ratings) >= _MIN_ROW_COUNT:
            objections += [
                Objection(role, "holds only small numbers, as ratings do, and column 3 does not")
                for role in ("user", "item")
                if holds_ratings(values[role]) and not _is_sorted(values[role])
            ]
    if "rating" in values:
        objections += check_item_count(values["item"], values["rating"])
    times = _get_numbers(values.get("time", ()))
    if len(times) >= _MIN_ROW_COUNT and np.abs(times).max() * SECOND < YEAR_1973 and not has_time:
        evidence = f"holds numbers such as {values['time'][0]}, which as seconds are near 1970"
        objections.append(
            Objection("time", evidence, ["time_format=ordinal if they are positions"])
        )
    return objections


def check_item_count(items: Sequence[str], next_values: Sequence[str]) -> list[Objection]:
    """An objection if there is a handful of `items`, and the next column looks like the items."""
    item_count, next_count = len(set(items)), len(set(next_values))
    numbers = _get_numbers(next_values)
    has_ids = not len(numbers) or ((numbers % 1 == 0).all() and np.median(numbers) > _MAX_RATING)
    has_handful = item_count <= _MAX_HANDFUL and next_count > 5 * _MAX_HANDFUL
    if has_handful and has_ids and not (_is_sorted(items) or holds_times(next_values)):
        evidence = f"has {item_count} distinct values in the first rows, and the next {next_count}"
        return [Objection("item", evidence)]
    return []


def check_parsed_values(
    id_samples: Mapping[str, pa.Array], ratings: np.ndarray, is_named_rating: bool
) -> list[Objection]:
    """Objections from samples of entire columns. A column named as a rating may hold counts."""
    objections = [
        Objection(role, f"holds timestamps, such as {ids[0].as_py()}")
        for role, ids in id_samples.items()
        if is_text(ids) and _holds_dates(ids.to_pylist())
    ]
    if len(ratings):
        level_count, typical = len(np.unique(ratings)), np.median(np.abs(ratings))
        has_many_levels = level_count > _MAX_RATING_LEVELS and np.abs(ratings).max() > _MAX_RATING
        if typical >= _MIN_ID_VALUE or (has_many_levels and not is_named_rating):
            evidence = f"has {level_count:,} or more distinct values, around {typical:,.0f}"
            objections.append(Objection("rating", evidence, [_AS_WEIGHT]))
    return objections


def _holds_dates(values: Sequence[str]) -> bool:
    matches = [bool(_DATE.fullmatch(value)) for value in values]
    return sum(matches) >= _MIN_MATCH_FRACTION * max(len(matches), 1) and holds_times(values)


def _holds_epoch_times(values: Sequence[str]) -> bool:
    """Ids of that size are often consecutive, or else spread over all of their digits."""
    times = parse_sample_times(values) if holds_numbers(values) else None
    if times is None or times.min() < _YEAR_1995 or times.max() >= _YEAR_2040:
        return False
    return bool(np.ptp(times) > 10 * SECOND * len(times) and len(values[0]) != 8)


def _is_sorted(values: Sequence[str]) -> bool:
    """Whether equal values are adjacent, so that the first rows show only a few of them."""
    return sum(left != right for left, right in pairwise(values)) < len(set(values))


def _parse_sample_numbers(values: Sequence[str]) -> np.ndarray:
    if not values:
        return np.empty(0)
    return parse_numbers(pa.array(values, pa.string()), "rating", FormatInference())


def _get_numbers(values: Sequence[str]) -> np.ndarray:
    """The numbers among `values`, or none unless nearly all that are present are numbers."""
    numbers = _parse_sample_numbers([value for value in values if value])
    is_number = np.isfinite(numbers)
    is_numeric = is_number.sum() >= _MIN_MATCH_FRACTION * len(numbers)
    return numbers[is_number] if is_numeric else numbers[:0]
