"""The interface through which a stored table of any format version is decoded."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Protocol

import numpy as np
import pyarrow as pa


@dataclass(frozen=True)
class SparseRows:
    """Rows in CSR order: row r has the next `lengths[r]` elements of every array."""

    lengths: np.ndarray
    indices: np.ndarray
    data: dict[str, np.ndarray]


class TableLayout(Protocol):
    @property
    def sql_types(self) -> dict[str, str]:
        """The Spark SQL type of each column that `decode_rows` reads, and of `index`."""

    @property
    def row_count(self) -> int | None:
        """The number of parquet rows that were written, if the format records it."""

    def decode_rows(self, table: pa.Table) -> SparseRows | np.ndarray:
        """A row for each row of `table`. Raises `ValueError` if `table` violates the layout."""
