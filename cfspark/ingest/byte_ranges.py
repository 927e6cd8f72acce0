"""Reads the lines of uncompressed local text files, with each task opening its own byte ranges.

Spark's text source yields the same lines, but converting them from JVM rows takes longer than
parsing and validating them.
"""

from __future__ import annotations

import codecs
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from cfspark.ingest.parsing import CONTENT
from cfspark.ingest.positions import OFFSET

_MAX_PARTITION_BYTES = 128 << 20
_MIN_PARTITION_BYTES = 2 << 20
_READ_BYTES = 2 << 20


@dataclass(frozen=True)
class ByteRange:
    """The lines of a file whose first byte is in [`start`, `end`)."""

    path: str
    start: int
    end: int
    constant_columns: Mapping[str, int | str]
    """Columns to add to each line."""


def partition_ranges(files: Sequence[ByteRange], core_count: int) -> list[list[ByteRange]]:
    """Split entire `files` into equal partitions, a multiple of `core_count` if large enough."""
    total_bytes = sum(file.end for file in files)
    partition_count = core_count * math.ceil(total_bytes / _MAX_PARTITION_BYTES / core_count)
    size = max(math.ceil(total_bytes / partition_count), _MIN_PARTITION_BYTES)
    partitions: list[list[ByteRange]] = [[] for _ in range(math.ceil(total_bytes / size))]
    file_offset = 0
    for file in files:
        for index in range(file_offset // size, math.ceil((file_offset + file.end) / size)):
            start = index * size - file_offset
            end = min(start + size, file.end)
            partitions[index].append(replace(file, start=max(start, 0), end=end))
        file_offset += file.end
    return partitions


def read_lines(ranges: Sequence[ByteRange]) -> Iterator[pa.RecordBatch]:
    for byte_range in ranges:
        constants = {**byte_range.constant_columns, OFFSET: byte_range.start}
        for data in _read_complete_lines(byte_range):
            lines = pc.split_pattern(pa.array([_normalize_newlines(data)]), b"\n").values
            columns = {name: pa.repeat(value, len(lines)) for name, value in constants.items()}
            yield pa.record_batch({CONTENT: lines, **columns})


def _read_complete_lines(byte_range: ByteRange) -> Iterator[bytes]:
    with Path(byte_range.path).open("rb") as file:
        if byte_range.start:
            file.seek(byte_range.start - 1)
            file.readline()
        while (offset := file.tell()) < byte_range.end and (
            data := file.read(min(byte_range.end - offset, _READ_BYTES))
        ):
            data += b"" if data.endswith(b"\n") else file.readline()
            yield data if offset else data.removeprefix(codecs.BOM_UTF8)


def _normalize_newlines(data: bytes) -> bytes:
    """Replace CRLF and CR with LF, and remove the final line terminator."""
    data = data.replace(b"\r\n", b"\n").replace(b"\r", b"\n") if b"\r" in data else data
    return data.removesuffix(b"\n")
