"""The settings for the location and format of a source."""

import codecs
from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from cfspark.common.redaction import redact_location, redact_secrets
from cfspark.common.settings import Duration, Settings
from cfspark.common.timestamps import TimeFormat

Column = str | int | None


def _normalize_encoding(name: str) -> str:
    try:
        "".encode(name)
        return codecs.lookup(name).name.removesuffix("-sig")
    except LookupError:
        raise ValueError(f'"{name}" is not an encoding such as "latin-1" or "utf-16"') from None


def _parse_separator(text: str) -> str:
    if not text or set(text) & set('"\r\n'):
        raise ValueError('a separator must be non-empty text with no quote or newline, such as ";"')
    return {"tab": "\t", "\\t": "\t", "space": " "}.get(text, text)


class Source(Settings):
    """The location and format of a table."""

    path: str | None = None
    """A file, directory or glob."""
    table: str | None = None
    """A table in Spark's catalog, instead of `path`."""
    format: str | None = None
    """Any Spark data source, such as "jdbc" or "delta". Text, parquet, ORC and JSON Lines are
    detected from their content."""
    options: dict[str, str | int | float | bool] = Field(default={}, repr=False)
    """Options for Spark's reader of that format. Only those known to be safe are stored."""
    encoding: Annotated[str, AfterValidator(_normalize_encoding)] = "utf-8"
    """The encoding of text files, such as "latin-1", "cp1252" or "utf-16"."""
    separator: Annotated[str, AfterValidator(_parse_separator)] | None = None
    """The field separator of a text file. By default it is detected from the first lines."""
    header: bool | None = None
    """Whether a text file has a header row. By default it is detected from the first lines."""
    escape: Literal['"', "\\"] | None = None
    """The character before a quote inside a quoted field: a second quote, or a backslash as Spark
    writes. By default it is detected."""
    decimal: Literal[".", ","] | None = None
    """The decimal separator, for a column with only ambiguous numbers such as 1,234."""

    @property
    def label(self) -> str:
        """The name to show in messages."""
        if self.path:
            return redact_location(self.path)
        return redact_secrets(self.table or f"the {self.format} source")


class EventSource(Source):
    """A table with one row per user-item event."""

    user: Column = None
    """The column of user ids: a name, a dotted path, or a position from 1. By default it is found
    by name."""
    item: Column = None
    """The column of item ids."""
    rating: Column = None
    """The column of ratings, or "none"."""
    weight: Column = None
    """The column of quantities, plays or other weights, or "none"."""
    event: Column = None
    """The column of event types, whose weights are in `events`."""
    time: Column = None
    """The column of timestamps, or "none"."""
    time_format: TimeFormat = "auto"
    """The order of dates such as 01/02/2024, or the unit of numeric timestamps. With "auto"
    it is inferred from the entire column. "ordinal" is a position in each user's history."""
    where: str | None = None
    """A Spark SQL condition on any of the source's columns. Other rows are filtered."""
    events: dict[str, float] = Field(default={})
    """Each event type's weight, which multiplies the row's weight. Other types are filtered."""
    window: Duration | None = None
    """Use only this much history, such as "90d", before --as-of or else the newest row."""
    max_rejected: float = Field(default=0.01, ge=0, le=1)
    """The fraction of invalid rows above which the run fails."""


class AuxiliarySource(EventSource):
    """A source other than the input, which inherits the input's settings where they apply."""


class TableSource(Source):
    """A table with a row for each item or user."""

    id: Column = None
    """The column of ids: a name, or a position from 1. By default it is found by name."""
    title: Column = None
    """The column of display names, or "none"."""
