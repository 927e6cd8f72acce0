"""Evaluates the terms of `where` that refer only to partition columns, without opening a file."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

from cfspark.ingest.discovery import SourceFile
from cfspark.ingest.loading import quote_identifier

if TYPE_CHECKING:
    from pyspark.sql import SparkSession

_TOKEN = re.compile(
    r"""[rR]'[^']*'|[rR]"[^"]*"|'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*"|`[^`]*`|--|/\*|[\w.]+|\S""",
    re.DOTALL,
)
# Functions whose value does not depend on the row's columns alone.
_CONTEXT_FUNCTION = re.compile(
    r"\b(rand\w*|uniform|uuid|shuffle|monotonically_increasing_id|spark_partition_id"
    r"|input_file_\w+|reflect|java_method)\s*\(",
    re.IGNORECASE,
)
# Where no column has one of these names, Spark takes it for a function instead of failing.
_USER_FUNCTION = re.compile(r"\b(current_|session_)?user\b", re.IGNORECASE)
_NULL_VALUE = "__HIVE_DEFAULT_PARTITION__"
_INDEX = "_partition_index"


def is_deterministic(condition: str) -> bool:
    return not _CONTEXT_FUNCTION.search(condition)


def split_conjuncts(condition: str) -> list[str]:
    """The operands of the top-level AND of a SQL `condition`, or else `condition` itself.

    >>> split_conjuncts("a between 1 and 2 AND (b or c) and d = ' and '")
    ['a between 1 and 2', '(b or c)', "d = ' and '"]
    """
    conjuncts, start, depth, is_in_between = [], 0, 0, False
    for token in _TOKEN.finditer(condition):
        word = token[0].lower()
        depth += (word in ("(", "[", "case")) - (word in (")", "]", "end"))
        if depth < 0 or word in ("--", "/*") or (word == "or" and not depth):
            return [condition]
        if depth:
            continue
        if word == "and" and not is_in_between:
            conjuncts.append(condition[start : token.start()].strip())
            start = token.end()
        elif word in ("and", "between"):
            is_in_between = word == "between"
    return [condition] if depth else [*conjuncts, condition[start:].strip()]


def filter_partitions(
    spark: SparkSession,
    files: Sequence[SourceFile],
    condition: str,
    text_columns: Collection[str] | None,
) -> list[SourceFile]:
    """The `files` whose partition values do not rule out `condition`.

    `text_columns` are the columns inside text files, which hide partition columns of the same
    name. It is None for other formats.
    """
    from pyspark.errors import PySparkException

    values = [file.partition_values for file in files]
    hidden = {column.lower() for column in text_columns or ()}
    types = {
        column: sql_type
        for column in values[0]
        if column.lower() not in hidden
        and re.search(re.escape(column), condition, re.IGNORECASE)
        and all(column in row for row in values)
        and (sql_type := _infer_type({row[column] for row in values}, text_columns is not None))
    }
    if not types:
        return list(files)
    keys = [tuple(row[column] for column in types) for row in values]
    distinct_keys = list(dict.fromkeys(keys))
    # The values need no escaping, given the patterns in `_infer_type`. VALUES takes no Spark job.
    rows = ", ".join(
        f"({index}, {', '.join(map(repr, key))})" for index, key in enumerate(distinct_keys)
    )
    raw_names = [f"_partition_value_{position}" for position in range(len(types))]
    casts = [
        f"cast(nullif({raw_name}, '{_NULL_VALUE}') as {sql_type}) {quote_identifier(column)}"
        for raw_name, (column, sql_type) in zip(raw_names, types.items(), strict=True)
    ]
    table = spark.sql(f"VALUES {rows} AS _partitions({_INDEX}, {', '.join(raw_names)})")
    partitions = table.selectExpr(_INDEX, *casts)
    kept_keys = set(distinct_keys)
    for conjunct in filter(is_deterministic, split_conjuncts(condition)):
        if _USER_FUNCTION.search(conjunct):
            continue
        # A term that needs another column, or is invalid, is left to the scan of the rows.
        with suppress(PySparkException):
            matches = partitions.where(conjunct).select(_INDEX).collect()
            kept_keys &= {distinct_keys[index] for (index,) in matches}
    return [file for file, key in zip(files, keys, strict=True) if key in kept_keys]


def _infer_type(values: set[str], is_text: bool) -> str | None:
    """The SQL type that the scan gives a partition column, or None where that is not certain."""
    types = {
        r"\d{1,9}": "bigint" if is_text else "int",
        r"\d{4}-\d\d-\d\d": "string" if is_text else "date",
        r"\d{4}-\d\d|(?!(nan|inf|infinity)$)[a-z][\w-]*": "string",
    }
    for pattern, sql_type in types.items():
        if all(re.fullmatch(pattern, value, re.I | re.A) for value in values - {_NULL_VALUE}):
            return sql_type
    return None
