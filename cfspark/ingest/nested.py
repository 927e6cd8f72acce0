"""Dotted paths into the structs, maps and arrays of a DataFrame."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from cfspark.common.errors import InputError
from cfspark.ingest.column_mapping import Header
from cfspark.ingest.loading import quote_identifier
from cfspark.ingest.plausibility import Sample

if TYPE_CHECKING:
    from pyspark.sql import DataFrame

ELEMENT_POSITION = "_element_position"
_ELEMENT = "_element"
_SAMPLE_ROW_COUNT = 100


def add_schema(header: Header, dataframe: DataFrame) -> Header:
    """`header` with the nested fields of `dataframe`, and with its first rows as the sample."""
    fields = [field for field in dataframe.schema if field.name in header.columns]
    kinds = [pair for field in fields for pair in _list_paths(field.name, field.dataType)]
    leaves = (path for path, kind in kinds if kind not in ("struct", "array", "map"))
    header = replace(
        header,
        nested_columns=tuple(path for path in leaves if path not in header.columns),
        array_columns=tuple(path for path, kind in kinds if kind == "array"),
        map_columns=tuple(path for path, kind in kinds if kind == "map"),
    )
    return replace(header, read_sample=partial(_read_sample, header, dataframe))


def format_path(header: Header, path: str) -> str:
    """Spark SQL for `path`. A column whose own name has a dot takes precedence."""
    is_column = path in header.columns + header.partition_columns
    return ".".join(map(quote_identifier, [path] if is_column else path.split(".")))


def explode_items(dataframe: DataFrame, header: Header, mapping: Mapping[str, str]) -> DataFrame:
    """If the item is in an array, a row for each element, which takes the array's place.

    An empty array gives one row, with a null element. Rows get ELEMENT_POSITION.
    """
    from pyspark.sql import functions

    arrays = {role: _list_enclosing_arrays(header, path) for role, path in mapping.items()}
    for role, enclosing in arrays.items():
        if len(enclosing) > 1 or enclosing not in ([], arrays["item"]):
            raise InputError(
                f"The {role} cannot be {mapping[role]} of {header.label}, which is in the array "
                f"{enclosing[-1]}. Only one array is expanded: the one with the item."
            )
    if not arrays["item"]:
        return dataframe
    (path,) = arrays["item"]
    elements = functions.posexplode_outer(functions.expr(format_path(header, path)))
    exploded = dataframe.select("*", elements.alias(ELEMENT_POSITION, _ELEMENT))
    column, *inner_names = [path] if path in header.columns else path.split(".")
    replacement = functions.col(_ELEMENT)
    if inner_names:
        inner_path = ".".join(map(quote_identifier, inner_names))
        replacement = functions.col(quote_identifier(column)).withField(inner_path, replacement)
    return exploded.withColumn(column, replacement)


def _list_paths(path: str, data_type: Any) -> Iterator[tuple[str, str]]:
    """Each path at or under `path`, and its type's name. An array's elements share its path."""
    yield path, data_type.typeName()
    if data_type.typeName() == "array":
        yield from _list_paths(path, data_type.elementType)
    elif data_type.typeName() == "struct":
        for field in data_type:
            yield from _list_paths(f"{path}.{field.name}", field.dataType)


def _list_enclosing_arrays(header: Header, path: str) -> list[str]:
    return [array for array in header.array_columns if f"{path}.".startswith(f"{array}.")]


def _read_sample(header: Header, dataframe: DataFrame, columns: Sequence[str]) -> Sample:
    rows = dataframe.selectExpr(*(f"string({format_path(header, name)})" for name in columns))
    values = rows.take(_SAMPLE_ROW_COUNT)
    return {name: [row[index] or "" for row in values] for index, name in enumerate(columns)}
