"""Output tables, in which indexes are replaced by the original ids."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa

from cfspark.common.errors import InputError
from cfspark.data.id_mapping import AxisMapping
from cfspark.distributed.output import OutputTable
from cfspark.distributed.values import Distributed, Partitioned
from cfspark.ingest.id_text import is_representable
from cfspark.kernels.csr import CsrBlock
from cfspark.kernels.tables import IndexedRows

_MAX_EXAMPLE_COUNT = 3


def build_entry_table(
    rows: Partitioned[CsrBlock],
    axes: dict[str, AxisMapping],
    value_types: dict[str, str],
    build_values: Callable[..., list[np.ndarray | pa.Array]],
    *arguments: Distributed[Any],
) -> OutputTable:
    """A row for each entry: its two ids, named by `axes`, then the columns of `value_types`.

    `build_values` computes those columns from a block of `rows` and from `arguments`.
    Raises `InputError` if an entry has an id that the type of its axis cannot hold.
    """
    (row_name, row_axis), (column_name, column_axis) = axes.items()

    def build_table(
        block: CsrBlock, row_ids: pa.Array, column_ids: IndexedRows[pa.Array], *blocks: Any
    ) -> pa.Table:
        arrays = [
            row_ids.take(block.row_indices),
            column_ids.take_rows(block.indices),
            *build_values(block, *blocks),
        ]
        return pa.table(arrays, [str(index) for index in range(len(arrays))])

    column_ids = column_axis.gather_ids(rows.map(lambda block: block.indices))
    if _may_cast_lossily(row_axis):
        used_ids = rows.map(lambda block, ids: ids.filter(block.lengths > 0), row_axis.ids)
        _check_representable(used_ids, row_name, row_axis)
    if _may_cast_lossily(column_axis):
        used_ids = rows.map(lambda block, ids: ids.take_rows(np.unique(block.indices)), column_ids)
        _check_representable(used_ids, column_name, column_axis)
    id_types = {name: get_id_sql_type(axis) for name, axis in axes.items()}
    tables = rows.map(build_table, row_axis.ids, column_ids, *arguments)
    return OutputTable(tables, id_types | value_types, build_id_casts(axes))


def get_id_sql_type(axis: AxisMapping) -> str:
    return "string" if axis.as_text else axis.type.simpleString()


def get_ranks_and_scores(lists: CsrBlock) -> list[np.ndarray | pa.Array]:
    """Scores that tie to within rounding are made equal, so that none increases with the rank."""
    ranks, scores = lists.ranks, lists.values.astype(np.float64)
    while len(inversions := 1 + np.flatnonzero((scores[1:] > scores[:-1]) & (ranks[1:] > 0))):
        scores[inversions] = scores[inversions - 1]
    return [ranks + 1, pa.array(scores, mask=np.isnan(scores))]


def build_id_casts(axes: dict[str, AxisMapping]) -> dict[str, str]:
    """The expressions that cast ids that were matched as text back to the input's type."""
    casts = {}
    for name, axis in axes.items():
        if get_id_sql_type(axis) != axis.type.simpleString():
            # The first source may have the string 123.0 for the id that another has as an integer.
            is_integer = axis.type.typeName() in ("byte", "short", "integer", "long")
            value = f"cast({name} as decimal(20, 0))" if is_integer else name
            casts[name] = f"cast({value} as {axis.type.simpleString()})"
    return casts


def _may_cast_lossily(axis: AxisMapping) -> bool:
    return axis.representable_count < axis.size and axis.type.typeName() not in ("string", "binary")


def _check_representable(used_ids: Partitioned[pa.Array], column: str, axis: AxisMapping) -> None:
    from pyspark.sql.pandas.types import to_arrow_type

    def find_invalid_ids(ids: pa.Array, id_type: pa.DataType) -> list[str]:
        return list(ids.filter(~is_representable(ids, id_type))[:_MAX_EXAMPLE_COUNT].to_pylist())

    by_partition = used_ids.map(find_invalid_ids, to_arrow_type(axis.type)).collect()
    if invalid_ids := sorted({id_ for ids in by_partition for id_ in ids}):
        examples = ", ".join(f'"{id_}"' for id_ in invalid_ids[:_MAX_EXAMPLE_COUNT])
        raise InputError(
            f"The output column {column} has the input's type, {axis.type.simpleString()}, which "
            f"cannot hold ids such as {examples}. Remove those ids from the table that has them, "
            "or store the input's ids as strings."
        )
