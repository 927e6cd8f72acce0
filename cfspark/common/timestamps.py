"""Timestamps and durations, which are integer microseconds throughout cfspark."""

from __future__ import annotations

import re
from datetime import UTC, datetime, timedelta
from typing import Literal

from cfspark.common.errors import InputError

TimeFormat = Literal["auto", "day_first", "month_first", "s", "ms", "us", "ns", "excel", "ordinal"]

SECOND = 1_000_000
DAY = 86_400 * SECOND
STEP = SECOND
"""The time between consecutive positions of an "ordinal" time column."""

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_UNITS = {"s": SECOND, "m": 60 * SECOND, "h": 3600 * SECOND, "d": DAY, "w": 7 * DAY, "y": 365 * DAY}


def parse_timestamp(text: str) -> int:
    """Parse an ISO 8601 date or timestamp. Without an offset, it is UTC.

    >>> parse_timestamp("1970-01-01T01:00:01+01:00")
    1000000
    """
    try:
        parsed = datetime.fromisoformat(text.strip())
    except ValueError:
        raise InputError(
            f'"{text}" is not a timestamp such as 2024-03-01 or 2024-03-01T06:00:00+01:00.'
        ) from None
    since_epoch = parsed.replace(tzinfo=parsed.tzinfo or UTC) - _EPOCH
    return since_epoch // timedelta(microseconds=1)


def parse_duration(text: str) -> int:
    """Parse a duration such as `30d` into microseconds.

    >>> parse_duration("1.5s")
    1500000
    """
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?([smhdwy])", text.strip())
    duration = round(float(match[1]) * _UNITS[match[2]]) if match else 0
    if not 0 < duration <= 1000 * _UNITS["y"]:
        raise ValueError(f'"{text}" is not a duration such as "30d" (units: s, m, h, d, w, y)')
    return duration


def format_timestamp(time: int | None) -> str | None:
    """Format microseconds since the Unix epoch as ISO 8601."""
    if time is None:
        return None
    return (_EPOCH + timedelta(microseconds=time)).isoformat()
