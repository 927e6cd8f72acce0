"""Reads text files with inferred numeric types, so that SQL such as `stock > 0` is correct."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cfspark.ingest.format_inference import TEXT_TYPE, FormatInference, merge_inferences
from cfspark.ingest.loading import quote_identifier
from cfspark.ingest.parsing import REASON
from cfspark.ingest.positions import FILE, ROW
from cfspark.ingest.text_reader import Projection, TextReader
from cfspark.ingest.value_parsing import (
    clean_ids,
    get_fixed_id_formats,
    is_blank,
    match_pattern,
    parse_numbers,
)

if TYPE_CHECKING:
    from pyspark.sql import DataFrame


class TypedText(NamedTuple):
    dataframe: DataFrame
    """The projected columns, followed by FILE, ROW and REASON."""
    formats: dict[str, str]
    """The inferred formats, by topic."""


class _TypeSummary(NamedTuple):
    inference: FormatInference
    has_rejects: bool


def read_typed_dataframe(
    reader: TextReader,
    projections: Sequence[Projection],
    raw_columns: Collection[str] = (),
    id_columns: Collection[str] = (),
    id_format: str | None = None,
) -> TypedText:
    """`raw_columns` stay unchanged, and `id_columns` are cleaned as ids, in `id_format` if set."""
    projected = dict.fromkeys(name for projection in projections for name in projection)
    names = [*projected, FILE, ROW, REASON]
    typed_columns = [name for name in projected if name not in (*raw_columns, *id_columns)]
    decimal = reader.source.decimal
    fixed_formats: dict[str, str] = {"decimal": decimal} if decimal else {}
    fixed_formats |= get_fixed_id_formats(dict.fromkeys(id_columns, id_format)) if id_format else {}
    consume = partial(
        _collect_evidence, names, reader.files[0].name, typed_columns, id_columns, fixed_formats
    )
    summaries, (tables,) = reader.scan_tables(projections, consume, 1)
    if any(summary.has_rejects for summary in summaries) and reader.enable_positions():
        summaries, (tables,) = reader.scan_tables(projections, consume, 1)
    inferences = [summary.inference for summary in summaries]
    types = {}
    for name in typed_columns:
        observed = set().union(*(inference.evidence[f"type of {name}"] for inference in inferences))
        if observed and TEXT_TYPE not in observed:
            types[name] = "double" if "double" in observed else "bigint"
        else:
            for inference in inferences:
                inference.accept_default(f"decimal separator of {name}")
    formats = merge_inferences(inferences, reader.source.label, reader.key).formats
    schema = ", ".join(f"{quote_identifier(name)} {types.get(name, 'string')}" for name in names)
    if not summaries:
        return TypedText(reader.spark.createDataFrame([], schema), formats)
    converted = tables.map(
        _convert_table, types, typed_columns, id_columns, fixed_formats | formats
    )
    return TypedText(converted.to_dataframe(schema), formats)


def _collect_evidence(
    names: list[str],
    default_file: str,
    typed_columns: list[str],
    id_columns: Collection[str],
    fixed_formats: Mapping[str, str],
    chunks: Iterable[pa.Table],
) -> tuple[_TypeSummary, pa.Table]:
    """The evidence for the type of each column in one partition, and the partition's text."""
    empty = pa.schema(dict.fromkeys(names, pa.string())).empty_table()
    table = pa.concat_tables([empty, *chunks], promote_options="permissive")
    table = table.set_column(names.index(FILE), FILE, table[FILE].fill_null(default_file))
    inference = FormatInference(fixed_formats)
    for name in id_columns:
        clean_ids(pc.unique(table[name]), name, True, inference)
    for name in typed_columns:
        values = pc.utf8_trim_whitespace(pc.unique(table[name]))
        values = values.filter(~is_blank(values))
        is_text = ~np.isfinite(parse_numbers(values, name, inference))
        # Codes such as 007, and those too long for an integer, would lose digits.
        is_text |= match_pattern(values, r"^0\d|^\d{19,}$")
        is_integer = match_pattern(values, r"^-?\d{1,18}$")
        counts = {
            TEXT_TYPE: is_text.sum(),
            "bigint": is_integer.sum(),
            "double": (~is_integer).sum(),
        }
        inference.add_evidence(f"type of {name}", counts)
    return _TypeSummary(inference, has_rejects=table[REASON].null_count < len(table)), table


def _convert_table(
    table: pa.Table,
    types: Mapping[str, str],
    typed_columns: list[str],
    id_columns: Collection[str],
    formats: Mapping[str, str],
) -> pa.Table:
    columns = {name: table[name].combine_chunks() for name in table.column_names}
    for name in id_columns:
        columns[name] = clean_ids(columns[name], name, True, FormatInference(formats))
    for name in typed_columns:
        values = pc.utf8_trim_whitespace(columns[name])
        if types.get(name) == "double":
            numbers = parse_numbers(values, name, FormatInference(formats))
            columns[name] = pa.array(numbers, from_pandas=True)
        elif types.get(name) == "bigint":
            columns[name] = pc.if_else(is_blank(values), None, values).cast(pa.int64())
        else:
            columns[name] = pc.if_else(pc.equal(values, ""), None, values)
    return pa.table(columns)
