"""Reads local parquet files with each task opening its own row groups.

Spark's scan yields the same values, but converting them from JVM rows takes ten times as long.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from cfspark.common.errors import InputError
from cfspark.ingest.inspection import FileGroup

_MIN_PARTITION_ROWS, _MAX_PARTITION_ROWS = 1 << 18, 1 << 24
_BATCH_ROWS = 1 << 18
# Spark converts other types, such as timestamps and unsigned integers, by its own rules.
_IDENTICAL_TYPES = (pa.int32(), pa.int64(), pa.float32(), pa.float64(), pa.string())


class RowGroup(NamedTuple):
    path: str
    number: int
    row_count: int


def list_row_groups(group: FileGroup, columns: Sequence[str]) -> list[RowGroup]:
    """The nonempty row groups of `group`, or none if `columns` need Spark's reader."""
    types = {field.name: field.type for field in group.parquet_schema or ()}
    if not all(types.get(column, pa.null()) in _IDENTICAL_TYPES for column in columns):
        return []
    return [
        RowGroup(file.path, number, row_count)
        for file, sizes in zip(group.files, group.row_group_sizes, strict=True)
        for number, row_count in enumerate(sizes)
        if row_count
    ]


def partition_row_groups(row_groups: Sequence[RowGroup], core_count: int) -> list[list[RowGroup]]:
    """Consecutive runs of about equal row count, a multiple of `core_count` if large enough."""
    total_rows = sum(group.row_count for group in row_groups)
    partition_count = core_count * math.ceil(total_rows / _MAX_PARTITION_ROWS / core_count)
    size = max(math.ceil(total_rows / partition_count), _MIN_PARTITION_ROWS)
    partitions: dict[int, list[RowGroup]] = {}
    ends = itertools.accumulate(group.row_count for group in row_groups)
    for group, end in zip(row_groups, ends, strict=True):
        partitions.setdefault((end - 1 - group.row_count // 2) // size, []).append(group)
    return list(partitions.values())


def read_row_groups(
    row_groups: Sequence[RowGroup], roles: Mapping[str, str]
) -> Iterator[pa.RecordBatch]:
    """The column of each of `roles`, under the role's name."""
    for path, groups in itertools.groupby(row_groups, lambda group: group.path):
        try:
            with pq.ParquetFile(path, page_checksum_verification=True) as file:
                numbers, columns = [group.number for group in groups], list(roles.values())
                for batch in file.iter_batches(_BATCH_ROWS, numbers, columns, use_threads=False):
                    yield pa.record_batch({role: batch[name] for role, name in roles.items()})
        except (OSError, pa.ArrowException) as error:
            raise InputError(f"Cannot read {path}: {' '.join(str(error).split())}") from None
