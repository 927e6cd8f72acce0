"""Values as bytes, and bytes as the rows of a DataFrame.

A serialized value is a JSON header followed by array and Arrow IPC buffers. It holds no pickle, so
reading a checkpoint from shared storage runs no code.
"""

from __future__ import annotations

import dataclasses
import importlib
import json
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

# At Spark's default of 10,000 rows in a batch, no batch reaches Spark 3.5's limit of 1 GiB.
CHUNK_BYTES = 64 << 10
CHUNKS_PER_BATCH = 64
_ALIGNMENT = 64
_HEADER_LENGTH_BYTES = 8

_NARROWER_TYPES = {"f": (np.uint8, np.float32), "i": (np.uint8, np.uint16, np.int32)}
_MIN_DOWNCAST_LENGTH = 1 << 14
_CONTAINERS: dict[str, Any] = {kind.__name__: kind for kind in (list, tuple, dict, Counter)}


def downcast_array(array: np.ndarray) -> np.ndarray:
    """`array` in the smallest type that holds every element exactly."""
    for dtype in _NARROWER_TYPES.get(array.dtype.kind, ()):
        if np.dtype(dtype).itemsize < array.itemsize:
            with np.errstate(all="ignore"):
                sample = array[:: len(array) // 256 + 1]
                if (sample.astype(dtype) == sample).all():
                    narrow = array.astype(dtype)
                    # -0.0 equals 0, but no integer type holds its sign.
                    loses_sign = dtype is np.uint8 and np.signbit(array).any()
                    if (narrow == array).all() and not loses_sign:
                        return narrow
    return array


def serialize_value(value: object) -> bytes:
    """`value` may nest scalars, containers, arrays, Arrow data and cfspark's own records."""
    buffers: list[Any] = []
    tree = _encode_value(value, buffers)
    header = json.dumps([tree, [len(buffer) for buffer in buffers]]).encode()
    parts, size = [len(header).to_bytes(_HEADER_LENGTH_BYTES), header], _HEADER_LENGTH_BYTES
    size += len(header)
    for buffer in buffers:
        padding = bytes(-size % _ALIGNMENT)
        parts += [padding, buffer]
        size += len(padding) + len(buffer)
    return b"".join(parts)


def deserialize_value(chunks: Sequence[Any]) -> Any:
    """The value whose bytes are the concatenation of `chunks`. Its arrays are writable."""
    data = np.concatenate([np.frombuffer(chunk, np.uint8) for chunk in chunks])
    offset = _HEADER_LENGTH_BYTES + int.from_bytes(data[:_HEADER_LENGTH_BYTES].tobytes())
    tree, lengths = json.loads(data[_HEADER_LENGTH_BYTES:offset].tobytes())
    buffers = []
    for length in lengths:
        offset += -offset % _ALIGNMENT
        buffers.append(data[offset : offset + length])
        offset += length
    return _decode_value(tree, buffers)


def split_into_chunks(data: bytes) -> Iterator[pa.Array]:
    """`data` as binary arrays of at most `CHUNK_BYTES` per element, without a copy."""
    buffer, batch_bytes = pa.py_buffer(data), CHUNK_BYTES * CHUNKS_PER_BATCH
    for start in range(0, buffer.size, batch_bytes):
        part = buffer[start : start + batch_bytes]
        offsets = np.append(np.arange(0, part.size, CHUNK_BYTES), part.size).astype(np.int32)
        buffers = [None, pa.py_buffer(offsets), part]
        yield pa.Array.from_buffers(pa.binary(), len(offsets) - 1, buffers)


def _encode_value(value: Any, buffers: list[Any]) -> Any:
    """A JSON scalar, or `[tag, ...]`. Array data is appended to `buffers`."""
    value_type = type(value)
    if value is None or value_type in (bool, int, float, str):
        return value
    if isinstance(value, np.ndarray | np.generic):
        array = np.asarray(value)
        # Moving bytes through the JVM costs far more than downcasting and upcasting them.
        is_long = array.ndim == 1 and len(array) > _MIN_DOWNCAST_LENGTH
        stored = np.ascontiguousarray(downcast_array(array) if is_long else array)
        buffers.append(stored.reshape(-1).view(np.uint8).data)
        return ["numpy", len(buffers) - 1, stored.dtype.str, array.dtype.str, array.shape]
    if isinstance(value, pa.Table | pa.Array | pa.ChunkedArray):
        table = value if isinstance(value, pa.Table) else pa.table({"values": value})
        sink = pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, table.schema) as writer:
            writer.write_table(table)
        buffers.append(sink.getvalue())
        tag = "array" if isinstance(value, pa.Array) else value_type.__name__
        return ["arrow", len(buffers) - 1, tag]
    if value_type.__name__ == "csr_array":  # By name, so that most tasks need not import SciPy.
        arrays = value.data, value.indices, value.indptr
        return ["csr_array", _encode_value(arrays, buffers), value.shape]
    if value_type in _CONTAINERS.values():
        items = value.items() if isinstance(value, dict) else value
        return [value_type.__name__, *(_encode_value(item, buffers) for item in items)]
    if dataclasses.is_dataclass(value):
        value = tuple(getattr(value, field.name) for field in dataclasses.fields(value))
    if not (isinstance(value, tuple) and value_type.__module__.startswith("cfspark.")):
        raise TypeError(f"A value of type {value_type.__name__} cannot be sent between tasks.")
    fields = (_encode_value(field, buffers) for field in value)
    return ["record", value_type.__module__, value_type.__name__, *fields]


def _decode_value(tree: Any, buffers: list[np.ndarray]) -> Any:
    if not isinstance(tree, list):
        return tree
    match tree:
        case ["numpy", index, stored_dtype, dtype, shape]:
            return buffers[index].view(stored_dtype).astype(dtype, copy=False).reshape(shape)[()]
        case ["arrow", index, tag]:
            table = pa.ipc.open_stream(pa.py_buffer(buffers[index])).read_all()
            if tag == "Table":
                return table
            return table[0].combine_chunks() if tag == "array" else table[0]
        case ["csr_array", arrays, shape]:
            from scipy.sparse import csr_array

            return csr_array(_decode_value(arrays, buffers), tuple(shape))
        case ["record", module, name, *fields]:
            return _import_record_type(module, name)(*(_decode_value(f, buffers) for f in fields))
    container = _CONTAINERS[tree[0]]
    items = [_decode_value(item, buffers) for item in tree[1:]]
    return container(dict(items) if issubclass(container, dict) else items)


def _import_record_type(module: str, name: str) -> Any:
    if module.startswith("cfspark.") and "__" not in module:
        record_type = getattr(importlib.import_module(module), name)
        if dataclasses.is_dataclass(record_type) or hasattr(record_type, "_fields"):
            return record_type
    raise TypeError(f"{module}.{name} is not a cfspark record type.")
