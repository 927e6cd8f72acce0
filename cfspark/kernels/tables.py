"""Row operations common to CSR blocks, NumPy arrays and Arrow data."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import numpy as np
import pyarrow as pa

from cfspark.kernels.csr import CsrBlock, group_by_key

Table = TypeVar("Table", CsrBlock, np.ndarray, pa.Array)


@dataclass(frozen=True)
class IndexedRows(Generic[Table]):
    """A subset of a table's rows. `indexes` holds the index of each in the full table."""

    indexes: np.ndarray
    rows: Table

    def find_positions(self, indexes: np.ndarray) -> np.ndarray:
        """Return the position in `rows` of each of `indexes`, which must all be present."""
        if np.array_equal(self.indexes, np.arange(len(self.indexes))):
            return indexes
        positions = np.zeros(self.indexes.max(initial=0) + 1, np.int32)
        positions[self.indexes] = np.arange(len(self.indexes), dtype=np.int32)
        return positions[indexes]

    def take_rows(self, indexes: np.ndarray) -> Table:
        return take_rows(self.rows, self.find_positions(indexes))


def take_rows(table: Any, rows: np.ndarray) -> Any:
    if isinstance(table, CsrBlock):
        return table.take_rows(rows)
    return table[rows] if isinstance(table, np.ndarray) else table.take(rows)


def stack_tables(tables: Sequence[Any]) -> Any:
    if isinstance(tables[0], CsrBlock):
        return CsrBlock.stack_rows(tables)
    if isinstance(tables[0], pa.Table):
        return pa.concat_tables(tables)
    return np.concatenate(tables) if isinstance(tables[0], np.ndarray) else pa.concat_arrays(tables)


def split_by_partition(
    destinations: np.ndarray, partition_count: int
) -> Iterator[tuple[int, np.ndarray | slice]]:
    """Yield each partition's index and the ascending positions that have it as destination."""
    if partition_count == 1:
        yield 0, slice(None)
        return
    offsets, order = group_by_key(destinations, partition_count)
    for partition in range(partition_count):
        yield partition, order[offsets[partition] : offsets[partition + 1]]
