"""Parses timestamps to microseconds since 1970, UTC, regardless of time zone and locale."""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cfspark.common.timestamps import SECOND, STEP
from cfspark.ingest.format_inference import FormatInference
from cfspark.ingest.value_parsing import (
    encode_distinct,
    is_text,
    match_pattern,
    parse_numbers,
    to_mask,
)

NO_TIME = np.iinfo(np.int64).min
DATE_ORDER, TIME_UNIT = "date order", "time unit"
TICKS_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
_YEAR_1, _YEAR_10000 = -62_135_596_800, 253_402_300_800
_YEAR_1995, _YEAR_2100 = 788_918_400, 4_102_444_800
_YEAR_1900 = -2_208_988_800
_EXCEL_1970 = 25_569
_MAX_STEP = 2**31
# The formats of "a b c", the date's three fields, where they leave no doubt about the order.
_ORDERED_FORMATS = ("%Y %m %d", "%Y %b %d", "%b %d %Y", "%d %b %Y", "%b %d %y", "%d %b %y")
_NUMERIC_FORMATS = {"day_first": ("%d %m %Y", "%d %m %y"), "month_first": ("%m %d %Y", "%m %d %y")}
_CLOCK_FORMATS = ("%H %M %S %z", "%I %M %S%p %z", "%H %M %S%p %z")
_DATE_PATTERN = (
    r"^(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? +)?"
    r"(?P<a>\d{1,4}|[a-z]{3,9})(?:st|nd|rd|th)?[-/., 年]+"
    r"(?P<b>\d{1,2}|[a-z]{3,9})(?:st|nd|rd|th)?[-/., 月]+(?P<c>\d{4}|\d{1,2})日?"
    r"(?:(?:t|,? +|,? at )(?P<hour>\d\d?)[:.时](?P<minute>\d\d)分?"
    r"(?:[:.]?(?P<second>\d\d)秒?(?:[.,](?P<fraction>\d{1,6})\d*)?)?"
    r"[ \x{202f}]?(?P<meridiem>[ap]m)?)?"
    r" ?(?:z|utc|gmt)?(?:(?P<sign>[-+])(?P<hours>\d\d?):?(?P<minutes>\d\d)?)?$"
)


def parse_time_column(values: pa.Array, inference: FormatInference) -> np.ndarray:
    """`values` as microseconds, with NO_TIME for each missing or invalid timestamp."""
    if inference.fixed_formats.get("time_format") == "ordinal":
        return _parse_steps(values, inference)
    if is_text(values):
        for arrow_type in (pa.int64(), pa.timestamp("us"), pa.timestamp("us", "UTC")):
            with suppress(pa.ArrowInvalid):
                values[:1].cast(arrow_type)  # Fail early: a failing cast converts every value.
                return parse_time_column(values.cast(arrow_type), inference)
        text, indexes = encode_distinct(values)
        return _parse_strings(pc.utf8_lower(pc.utf8_trim_whitespace(text)), inference)[indexes]
    if pa.types.is_temporal(values.type):
        micros = values.cast(pa.timestamp("us", getattr(values.type, "tz", None)), safe=False)
        return np.asarray(micros.cast(pa.int64()).fill_null(NO_TIME))
    arrow_type = pa.int64() if pa.types.is_integer(values.type) else pa.float64()
    numbers = values.cast(arrow_type, safe=False)
    if not numbers.null_count:
        return _parse_epoch_numbers(numbers.to_numpy(), inference)
    timestamps = np.full(len(values), NO_TIME)
    timestamps[to_mask(numbers.is_valid())] = _parse_epoch_numbers(
        numbers.drop_null().to_numpy(), inference
    )
    return timestamps


def infer_epoch_unit(numbers: Sequence[int], time_format: str) -> str | None:
    """The unit that `time_format` names, or else the one in which all `numbers` are plausible."""
    if time_format in (*TICKS_PER_SECOND, "excel") or not numbers:
        return time_format if time_format in TICKS_PER_SECOND else None
    for unit, scale in TICKS_PER_SECOND.items():
        if _YEAR_1995 * scale <= min(numbers) and max(numbers) < _YEAR_2100 * scale:
            return unit
    return None


def _parse_steps(values: pa.Array, inference: FormatInference) -> np.ndarray:
    if pa.types.is_temporal(values.type):
        return np.full(len(values), NO_TIME)
    steps = parse_numbers(values, "time", inference)
    is_valid = np.abs(steps) < _MAX_STEP
    return np.where(is_valid, np.round(np.where(is_valid, steps, 0) * STEP), NO_TIME).astype(
        np.int64
    )


def _parse_strings(text: pa.Array, inference: FormatInference) -> np.ndarray:
    timestamps = np.full(len(text), NO_TIME)
    if (is_grouped := match_pattern(text, r"^\d{1,3}([., \x{a0}\x{202f}]\d{3}){2,}$")).any():
        text = pc.if_else(is_grouped, pc.replace_substring_regex(text, r"\D", ""), text)
    is_integer = match_pattern(text, r"^-?(\d{1,18}|[1-8]\d{18})$")
    # A spreadsheet's 9.78E+08 has lost its digits, so it is not a valid timestamp.
    is_decimal = match_pattern(text, r"^-?\d+[.,]\d+$|^\d\.\d{8,}e\+?\d\d?$")
    decimal_text = pc.replace_substring(text.filter(is_decimal), ",", ".")
    timestamps[is_integer] = _parse_epoch_numbers(
        text.filter(is_integer).cast(pa.int64()).to_numpy(), inference
    )
    timestamps[is_decimal] = _parse_epoch_numbers(
        decimal_text.cast(pa.float64()).to_numpy(), inference
    )
    is_date = ~(is_integer | is_decimal) & match_pattern(text, _DATE_PATTERN)
    timestamps[is_date] = _parse_dates(text.filter(is_date), inference)
    return timestamps


def _parse_epoch_numbers(numbers: np.ndarray, inference: FormatInference) -> np.ndarray:
    """Convert numbers in one unit for the column, which is inferred from their magnitudes."""
    if not len(numbers):
        return np.empty(0, np.int64)
    plausible_by_unit = {
        unit: (numbers >= _YEAR_1995 * scale) & (numbers < _YEAR_2100 * scale)
        for unit, scale in TICKS_PER_SECOND.items()
    }
    evidence = {unit: int(np.count_nonzero(mask)) for unit, mask in plausible_by_unit.items()}
    inference.add_evidence(TIME_UNIT, evidence)
    is_plausible = np.logical_or.reduce(list(plausible_by_unit.values()))
    magnitudes = np.abs(numbers[~is_plausible])
    is_compact_date = (magnitudes >= 1900_01_01) & (magnitudes < 2100_00_00)
    is_compact_datetime = (magnitudes >= 1900_01_01_000000) & (magnitudes < 2100_00_00_000000)
    if len(magnitudes) == len(numbers) and (is_compact_date | is_compact_datetime).mean() > 0.99:
        inference.add_evidence(TIME_UNIT, {"digits": len(numbers)})
    else:
        magnitude_counts = np.bincount(
            np.searchsorted([1e8, 1e11, 1e14, 1e17], magnitudes), minlength=6
        )
        inference.add_evidence(
            TIME_UNIT, dict(zip(TICKS_PER_SECOND, magnitude_counts[1:], strict=False))
        )
    configured_format = inference.fixed_formats.get("time_format", "")
    ambiguity_error = None
    if ((numbers > _EXCEL_1970) & (numbers < 3 * _EXCEL_1970)).all():
        ambiguity_error = (
            f"the time {numbers[0]} could be a spreadsheet's day number or a count of seconds. "
            "Add --set {key}.time_format=excel or s."
        )
    else:
        inference.accept_default(TIME_UNIT)
    unit = (
        configured_format
        if configured_format in (*TICKS_PER_SECOND, "excel")
        else inference.infer_format(TIME_UNIT, "s", ambiguity_error)
    )
    if unit == "digits":
        digits = pa.array(numbers).cast(pa.int64(), safe=False).cast(pa.string())
        digits = pc.utf8_rpad(digits, 14, "0")
        iso_text = pc.replace_substring_regex(digits, "^(....)" + "(..)" * 5, r"\1-\2-\3 \4:\5:\6")
        is_valid = match_pattern(iso_text, _DATE_PATTERN)
        timestamps = np.full(len(numbers), NO_TIME)
        timestamps[is_valid] = _parse_dates(iso_text.filter(is_valid), inference)
        return timestamps
    if unit == "excel":
        numbers, unit = np.round((numbers - float(_EXCEL_1970)) * 86_400_000), "ms"
        configured_format = unit
    scale = TICKS_PER_SECOND[unit]
    is_valid = (numbers >= float(_YEAR_1 * scale)) & (numbers < float(_YEAR_10000 * scale))
    if unit != configured_format:
        is_valid &= plausible_by_unit[unit] | ~is_plausible
    numbers = np.where(is_valid, numbers, 0)
    micros = numbers // 1000 if unit == "ns" else numbers * (SECOND // scale)
    return np.where(is_valid, np.round(micros).astype(np.int64, copy=False), NO_TIME)


def _parse_dates(text: pa.Array, inference: FormatInference) -> np.ndarray:
    """Parse strings that match `_DATE_PATTERN`, whose groups a, b and c are the date's fields."""
    if not len(text):
        return np.empty(0, np.int64)
    parts = pc.extract_regex(text, _DATE_PATTERN)

    def join_parts(*names: str) -> pa.Array:
        return pc.binary_join_element_wise(*map(parts.field, names), " ")

    dates, date_indexes = encode_distinct(join_parts("a", "b", "c"))
    midnights = _parse_days(dates, date_indexes, text, inference)[date_indexes]
    clock_parts = join_parts("hour", "minute", "second", "meridiem", "sign", "hours", "minutes")
    clocks, clock_indexes = encode_distinct(clock_parts)
    template = "{:0>2} {:0>2} {:0>2}{} {:+>1}{:0>2}{:0>2}"
    clock_text = [template.format(*clock.split(" ")) for clock in clocks.to_pylist()]
    times_of_day = _parse_formats(clock_text, _CLOCK_FORMATS)[clock_indexes]
    fractions = pc.utf8_rpad(parts.field("fraction"), 6, "0").cast(pa.int64()).to_numpy()
    # A time with no date is on the first day of 1900.
    timestamps = midnights + times_of_day - _YEAR_1900 * SECOND + fractions
    return np.where((midnights == NO_TIME) | (times_of_day == NO_TIME), NO_TIME, timestamps)


def _parse_days(
    dates: pa.Array, row_indexes: np.ndarray, text: pa.Array, inference: FormatInference
) -> np.ndarray:
    """The midnight of each of the distinct `dates`. `row_indexes` has that of each of `text`."""
    words = pc.replace_substring_regex(dates, "([a-z]{3})[a-z]*", r"\1").to_pylist()
    midnights = _parse_formats(words, _ORDERED_FORMATS)
    by_order = {
        order: _parse_formats(words, formats) for order, formats in _NUMERIC_FORMATS.items()
    }
    by_day, by_month = (by_order[order] != NO_TIME for order in ("day_first", "month_first"))
    row_counts = np.bincount(row_indexes)
    evidence = {"day_first": by_day & ~by_month, "month_first": by_month & ~by_day}
    inference.add_evidence(DATE_ORDER, {key: row_counts[evidence[key]].sum() for key in evidence})
    if not (by_day | by_month).any():
        return midnights
    if (order := inference.fixed_formats.get("time_format", "")) not in by_order:
        ambiguity_error = None
        is_ambiguous = by_day & by_month & (by_order["day_first"] != by_order["month_first"])
        for example in text.filter(is_ambiguous[row_indexes])[:1].to_pylist():
            ambiguity_error = (
                f'the date "{example}" could have the day or the month first, and no other row '
                "determines the order. Add --set {key}.time_format=day_first or month_first."
            )
        order = inference.infer_format(DATE_ORDER, "day_first", ambiguity_error)
    return np.where(midnights == NO_TIME, by_order[order], midnights)


def _parse_formats(text: Sequence[str], formats: Sequence[str]) -> np.ndarray:
    """Each of `text` in the first of the `strptime` formats that fits it, or NO_TIME."""
    import pandas as pd

    values, timestamps = np.array(text, object), np.full(len(text), NO_TIME)
    for time_format in formats:
        if (is_unparsed := timestamps == NO_TIME).any():
            parsed = pd.to_datetime(values[is_unparsed], "coerce", format=time_format, utc=True)
            timestamps[is_unparsed] = parsed.as_unit("us").asi8
    return timestamps
