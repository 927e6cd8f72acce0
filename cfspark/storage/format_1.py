"""The reader of format 1, which cfspark 0.1.0 wrote.

A row has `index`, `layout` and `arrays`. `arrays` is the concatenation of the little-endian bytes
of equally long arrays, which `layout` names with their dtypes, as in "columns:<u2 value:<f8".
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cfspark.common.timestamps import SECOND
from cfspark.storage.directory import BLOCKED, INTERACTIONS
from cfspark.storage.table_layout import SparseRows

_DTYPES = {"columns": np.int32, "overlap": np.int32, "time": np.int64, "factors": np.float32}


@dataclass(frozen=True)
class PackedLayout:
    array_names: tuple[str, ...] = ()
    """The data arrays of a sparse table."""
    factor_count: int | None = None
    """The width of a dense table; None for a sparse one."""
    row_count: None = None

    @property
    def sql_types(self) -> dict[str, str]:
        return {"index": "int", "layout": "string", "arrays": "binary"}

    def decode_rows(self, table: pa.Table) -> SparseRows | np.ndarray:
        if self.factor_count is not None:
            _, arrays = _decode_arrays(table, ["factors"])
            return arrays["factors"].reshape(len(table), self.factor_count)
        lengths, arrays = _decode_arrays(table, ["columns", *self.array_names])
        return SparseRows(lengths, arrays.pop("columns"), arrays)


def infer_layouts(
    models: Mapping[str, Mapping[str, Any]], fields: Collection[str]
) -> dict[str, PackedLayout]:
    """The layout of every table that format 1 can hold for `models`, by relative path."""
    event_arrays = {*fields} if "rating" in fields else {*fields, "weight"}
    layouts = {INTERACTIONS: PackedLayout(tuple(sorted(event_arrays))), BLOCKED: PackedLayout()}
    for name, settings in models.items():
        factors = PackedLayout(factor_count=settings.get("factors"))
        layouts |= {
            f"model={name}/neighbours": PackedLayout(("value", "overlap")),
            f"model={name}/weights": PackedLayout(("value",)),
            f"model={name}/user_factors": factors,
            f"model={name}/item_factors": factors,
        }
    return layouts


def _decode_arrays(table: pa.Table, names: list[str]) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """The length of each row, and each of the arrays in `names` over all rows."""
    # Each block chose its own dtypes, so a file has one run of rows for each block.
    runs = pc.run_end_encode(table["layout"].cast(pa.string()).combine_chunks())
    lengths, start = [np.empty(0, np.int64)], 0
    parts = {name: [np.empty(0, _DTYPES.get(name, np.float64))] for name in names}
    for layout, end in zip(runs.values.to_pylist(), runs.run_ends.to_pylist(), strict=True):
        run_lengths, arrays = _unpack_bytes(table["arrays"][start:end], layout)
        lengths.append(run_lengths)
        for name, chunks in parts.items():
            if name not in arrays:
                raise ValueError(f'the layout "{layout}" has no array {name}')
            chunks.append(arrays[name].astype(chunks[0].dtype))
        start = end
    return np.concatenate(lengths), {name: np.concatenate(parts[name]) for name in names}


def _unpack_bytes(column: pa.ChunkedArray, layout: str) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    dtypes = {name: np.dtype(code) for name, code in (pair.split(":") for pair in layout.split())}
    item_sizes = np.array([dtype.itemsize for dtype in dtypes.values()])
    packed = column.cast(pa.large_binary()).combine_chunks()
    lengths = pc.binary_length(packed).to_numpy() // item_sizes.sum()
    offsets = np.frombuffer(packed.buffers()[1], np.int64)[packed.offset :]
    data = np.frombuffer(packed.buffers()[2], np.uint8)[offsets[0] : offsets[len(packed)]]
    array_numbers = np.tile(np.arange(len(dtypes), dtype=np.uint8), len(packed))
    array_of_byte = np.repeat(array_numbers, np.outer(lengths, item_sizes).ravel())
    arrays = {
        name: data[array_of_byte == number].view(dtype)
        for number, (name, dtype) in enumerate(dtypes.items())
    }
    if "seconds" in arrays:
        arrays["time"] = arrays["seconds"].astype(np.int64) * SECOND
    # Format 1 may omit the weights of a block if all are 1.
    arrays.setdefault("weight", np.ones(lengths.sum(), np.int8))
    return lengths, arrays
