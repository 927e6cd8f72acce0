"""Reads the footer of a parquet file on the driver, and no other byte of it."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import pyarrow as pa

from cfspark.common.errors import InputError
from cfspark.common.timestamps import DAY, SECOND
from cfspark.ingest.discovery import PARQUET_MAGIC, SourceFile
from cfspark.ingest.time_parsing import TICKS_PER_SECOND, infer_epoch_unit

if TYPE_CHECKING:
    from pyarrow.parquet import FileMetaData

# A file ends with the footer's length, in four bytes, and the magic number.
_TRAILER_BYTES = 8


class TimeRange(NamedTuple):
    min_time: int
    max_time: int


def read_footer(file: SourceFile) -> FileMetaData:
    from pyarrow import parquet

    try:
        with file.filesystem.open_input_file(file.path) as stream:
            end = stream.seek(max(file.size - _TRAILER_BYTES, 0))
            trailer = stream.read(_TRAILER_BYTES)
            length = int.from_bytes(trailer[:4], "little") if trailer[4:] == PARQUET_MAGIC else 0
            footer = stream.read(end - stream.seek(max(end - length, 0)))
    except OSError as error:
        raise InputError(f"Cannot read {file.name}: {error}") from None
    try:
        return parquet.read_metadata(pa.BufferReader(PARQUET_MAGIC + footer + trailer))
    except (OSError, pa.ArrowException) as error:
        raise InputError(f"{file.name} is not a valid parquet file: {error}") from None


def read_time_ranges(file: SourceFile, column: str, time_format: str) -> list[TimeRange] | None:
    """The range of `column` in each nonempty row group, or None if the statistics do not say."""
    footer = read_footer(file)
    paths = [footer.schema.column(index).path for index in range(footer.num_columns)]
    schema = footer.schema.to_arrow_schema()
    if schema.names.count(column) != 1 or column not in paths:
        return None
    ranges = []
    for row_group in map(footer.row_group, range(footer.num_row_groups)):
        if not row_group.num_rows:
            continue
        statistics = row_group.column(paths.index(column)).statistics
        if not (statistics and statistics.has_min_max and statistics.physical_type != "INT96"):
            return None
        bounds = [statistics.min_raw, statistics.max_raw]
        if not (times := _convert_to_micros(bounds, schema.field(column).type, time_format)):
            return None
        ranges.append(TimeRange(*times))
    return ranges


def _convert_to_micros(values: list[int], data_type: pa.DataType, time_format: str) -> list[int]:
    """Raw statistics as microseconds, or an empty list if their unit is unknown."""
    if pa.types.is_date32(data_type):
        return [value * DAY for value in values]
    unit = None
    if pa.types.is_timestamp(data_type):
        unit = data_type.unit
    elif pa.types.is_signed_integer(data_type):
        unit = infer_epoch_unit(values, time_format)
    return [value * SECOND // TICKS_PER_SECOND[unit] for value in values] if unit else []
