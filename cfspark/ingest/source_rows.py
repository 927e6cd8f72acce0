"""The valid rows of one source: the output of ingestion and the input of the id mapping."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from cfspark.distributed.values import Partitioned
from cfspark.ingest.pruned_input import PrunedInput

if TYPE_CHECKING:
    from pyspark.sql import DataFrame
    from pyspark.sql.types import DataType


@dataclass(frozen=True)
class RowCounts:
    """A source's row counts: read = kept + filtered + rejected."""

    read: int
    kept: int
    filtered: int = 0
    rejected: int = 0
    reasons: dict[str, int] = field(default_factory=dict)
    """The number of rows filtered or rejected for each reason."""


@dataclass(frozen=True)
class SourceRows:
    """A source in the partitions in which it was scanned. A block may be empty."""

    name: str
    """The name to show in messages, such as its path."""
    ids: Partitioned[dict[str, pa.Array]]
    """For "user" and "item", a partition's distinct ids, sorted and without nulls."""
    columns: Partitioned[dict[str, np.ndarray | pa.Array]]
    """One entry per row. "user" and "item" are int32 indexes into `ids`. Where the source has
    them, "rating", "weight" and "rank" are finite float64, and "time" is int64 microseconds."""
    fields: frozenset[str]
    """The keys of `columns`."""
    types: dict[str, DataType]
    """The Spark type of the user ids and of the item ids."""
    samples: dict[str, pa.Array]
    """At most a few thousand user ids and item ids, sampled evenly."""
    counts: RowCounts
    oldest: int | None = None
    newest: int | None = None
    """The reference time: the newest timestamp that is not an outlier."""
    days: dict[int, int] = field(default_factory=dict)
    """Kept rows per UTC day since 1970."""
    rejects: DataFrame | None = None
    """The rejected rows as (file, row, reason), or None if there are none."""
    pruned: PrunedInput | None = None
    """What was not read, and so is not in `counts`."""
    notes: tuple[str, ...] = ()
    """Messages about the inferred formats and the excluded rows."""
