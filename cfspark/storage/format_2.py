"""Format 2: a table has one parquet row for each index, and one list column for each array.

`models.json` holds each table's `ListLayout`, so the format does not enumerate tables or arrays.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import TYPE_CHECKING, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cfspark.common.timestamps import SECOND
from cfspark.storage.table_layout import SparseRows

if TYPE_CHECKING:
    from cfspark.kernels.csr import CsrBlock

_INDICES, _FEATURES = "indices", "features"
_SQL_TYPES = {
    "bool": "boolean",
    "int32": "int",
    "int64": "bigint",
    "float32": "float",
    "float64": "double",
}
# The candidates for each NumPy kind, narrowest first. Parquet stores no number in under 4 bytes.
_ELEMENT_TYPES = {
    "b": ["bool"],
    "f": ["float32", "float64"],
    "i": ["int32", "int64"],
    "u": ["int32", "int64"],
}


@dataclass(frozen=True)
class ArrayLayout:
    """How one array is stored: as `column` × `scale`, or as `constant` with no column."""

    dtype: str
    """The NumPy type of the decoded array."""
    column: str | None = None
    element_type: str | None = None
    """The NumPy type of the column's elements."""
    scale: int = 1
    constant: float | None = None

    def __post_init__(self) -> None:
        is_column = self.element_type in _SQL_TYPES and (self.column or "").isidentifier()
        is_constant = self.column is None and self.constant is not None
        if not (is_column or is_constant):
            raise ValueError("An array needs either a column and element_type, or a constant.")


@dataclass(frozen=True)
class ListLayout:
    kind: Literal["sparse", "dense"]
    row_count: int
    """A sparse table omits its empty rows."""
    arrays: dict[str, ArrayLayout]
    row_shape: tuple[int, ...] = ()
    """The shape of one row of a dense table."""

    @property
    def sql_types(self) -> dict[str, str]:
        return {"index": "int"} | {
            array.column: f"array<{_SQL_TYPES[array.element_type]}>"
            for array in self.arrays.values()
            if array.column and array.element_type
        }

    def encode_rows(self, rows: CsrBlock | np.ndarray, indexes: np.ndarray) -> pa.Table:
        """The columns of `sql_types`. An array that is not narrowed is not copied."""
        if isinstance(rows, np.ndarray):
            offsets = np.arange(len(rows) + 1) * np.prod(self.row_shape, dtype=np.int64)
        else:
            nonempty = np.flatnonzero(rows.lengths)
            offsets, indexes = np.append(rows.indptr[nonempty], rows.indptr[-1]), indexes[nonempty]
        arrays, columns = _get_arrays(rows), {"index": pa.array(indexes, pa.int32())}
        for name, array in self.arrays.items():
            if array.column:
                # A block with no entries may lack the table's arrays.
                values = arrays[name] if offsets[-1] else np.empty(0)
                values = values // array.scale if array.scale > 1 else values
                columns[array.column] = pa.ListArray.from_arrays(
                    pa.array(offsets, pa.int32()), values.astype(array.element_type, copy=False)
                )
        return pa.table(columns)

    def decode_rows(self, table: pa.Table) -> SparseRows | np.ndarray:
        first_name = _FEATURES if self.kind == "dense" else _INDICES
        lengths, _ = _read_list_column(table, first_name)
        arrays = {}
        for name, array in self.arrays.items():
            if array.column is None:
                arrays[name] = np.full(lengths.sum(), array.constant, array.dtype)
                continue
            column_lengths, elements = _read_list_column(table, array.column)
            if not np.array_equal(column_lengths, lengths):
                raise ValueError(f"the lists of {array.column} and {first_name} differ in length")
            values = elements.to_numpy().astype(array.dtype)
            arrays[name] = values * array.scale if array.scale > 1 else values
        if self.kind == "dense":
            return arrays[_FEATURES].reshape(len(table), *self.row_shape)
        return SparseRows(lengths, arrays.pop(_INDICES), arrays)


@dataclass(frozen=True)
class ArrayProfile:
    """The encodings that reproduce an array exactly."""

    dtype: str
    element_type: str
    seconds_type: str | None
    """For timestamps that are all whole seconds, the element type of those seconds."""
    is_unit_weight: bool


@dataclass(frozen=True)
class BlockProfile:
    row_count: int
    row_shape: tuple[int, ...] | None
    """None for a sparse block."""
    arrays: dict[str, ArrayProfile]


def profile_block(rows: CsrBlock | np.ndarray) -> BlockProfile:
    arrays = {name: _profile_array(name, array) for name, array in _get_arrays(rows).items()}
    if isinstance(rows, np.ndarray):
        return BlockProfile(len(rows), rows.shape[1:], arrays)
    return BlockProfile(int(np.count_nonzero(rows.lengths)), None, arrays)


def choose_layout(profiles: Sequence[BlockProfile]) -> ListLayout:
    """The narrowest layout that is exact for every block of a table."""
    profiles = [profile for profile in profiles if profile.row_count] or profiles[:1]
    names = dict.fromkeys(name for profile in profiles for name in profile.arrays)
    arrays = {
        name: _choose_array_layout(name, [profile.arrays[name] for profile in profiles])
        for name in names
    }
    row_count, row_shape = sum(profile.row_count for profile in profiles), profiles[0].row_shape
    kind: Literal["sparse", "dense"] = "sparse" if row_shape is None else "dense"
    return ListLayout(kind, row_count, arrays, row_shape or ())


def _get_arrays(rows: CsrBlock | np.ndarray) -> dict[str, np.ndarray]:
    if isinstance(rows, np.ndarray):
        return {_FEATURES: rows.ravel()}
    return {_INDICES: rows.indices, **dict(sorted(rows.data.items()))}


def _profile_array(name: str, array: np.ndarray) -> ArrayProfile:
    seconds_type = None
    if name == "time":
        seconds = array // SECOND
        if np.array_equal(seconds * SECOND, array):
            seconds_type = _find_element_type(seconds)
    is_unit_weight = name == "weight" and bool((array == 1).all())
    return ArrayProfile(array.dtype.name, _find_element_type(array), seconds_type, is_unit_weight)


def _find_element_type(array: np.ndarray) -> str:
    *narrow_types, widest_type = _ELEMENT_TYPES[array.dtype.kind]
    for dtype in narrow_types:
        with np.errstate(all="ignore"):
            if np.can_cast(array.dtype, dtype) or np.array_equal(array.astype(dtype), array):
                return dtype
    return widest_type


def _choose_array_layout(name: str, profiles: list[ArrayProfile]) -> ArrayLayout:
    dtype = _promote_types([profile.dtype for profile in profiles])
    if all(profile.is_unit_weight for profile in profiles):
        return ArrayLayout(dtype, constant=1)
    seconds_types = [profile.seconds_type for profile in profiles if profile.seconds_type]
    if len(seconds_types) == len(profiles):
        return ArrayLayout(dtype, "seconds", _promote_types(seconds_types), scale=SECOND)
    return ArrayLayout(dtype, name, _promote_types([profile.element_type for profile in profiles]))


def _promote_types(dtypes: list[str]) -> str:
    return reduce(np.promote_types, map(np.dtype, dtypes)).name


def _read_list_column(table: pa.Table, column: str) -> tuple[np.ndarray, pa.ChunkedArray]:
    """The length of each list, and the elements of all. Spark reads a missing column as nulls."""
    if column not in table.column_names or table[column].null_count:
        raise ValueError(f"the column {column} is missing or has null lists")
    elements = pc.list_flatten(table[column])
    if elements.null_count:
        raise ValueError(f"the column {column} has null elements")
    return pc.list_value_length(table[column]).to_numpy(), elements
