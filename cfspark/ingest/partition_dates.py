"""The period that partition directories such as date=2024-01-01 or year=2024/month=1 denote."""

import re
from calendar import monthrange
from collections.abc import Mapping
from datetime import date
from typing import NamedTuple

from cfspark.common.timestamps import DAY
from cfspark.ingest.column_names import match_column_names, normalize_column_name

# The date of an event or of its ingestion. No row is dated after either, unlike a signup_date.
_DATE_COLUMN = re.compile(
    r"(event|ingest(ion)?|load|log|export|batch|process(ing)?|part(ition)?|p)?(date|dt|ds|day|month)"
)
_DATE_VALUE = re.compile(r"((?:19|2\d)\d\d)-?(\d\d)(?:-?(\d\d))?")


class PartitionPeriod(NamedTuple):
    start: int
    end: int
    """The period is [`start`, `end`), in microseconds since 1970."""
    column: str | None = None
    """The column that holds the entire date, if one does."""


def parse_partition_period(values: Mapping[str, str], time_column: str) -> PartitionPeriod | None:
    """The period of a file with the partition `values`, or None if they contain no valid date."""
    for column, value in values.items():
        is_date_column = (
            column == time_column
            or _DATE_COLUMN.fullmatch(normalize_column_name(column))
            or match_column_names("time", [column])
        )
        if is_date_column and (match := _DATE_VALUE.fullmatch(value)):
            period = _build_period(*map(int, filter(None, match.groups())))
            return period and period._replace(column=column if match[3] else None)
    by_name = {column.lower(): value for column, value in values.items()}
    fields = []
    for name, pattern in (("year", r"(19|2\d)\d\d"), ("month", r"\d\d?"), ("day", r"\d\d?")):
        if not re.fullmatch(pattern, by_name.get(name, "")):
            break
        fields.append(int(by_name[name]))
    return _build_period(*fields) if fields else None


def _build_period(
    year: int, month: int | None = None, day: int | None = None
) -> PartitionPeriod | None:
    if 0 in (month, day):
        return None
    try:
        first = date(year, month or 1, day or 1)
        last = date(year, month or 12, day or monthrange(year, month or 12)[1])
    except ValueError:
        return None
    epoch = date(1970, 1, 1)
    return PartitionPeriod((first - epoch).days * DAY, ((last - epoch).days + 1) * DAY)
