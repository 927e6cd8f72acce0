"""The text form of ids, by which sources of different types and spellings are matched.

A whole number is one id whether it is an integer, a float, a decimal, or the text `123` or `123.0`.
Every other id matches only the same text, so `007` is not `7`.
"""

from collections.abc import Sequence
from contextlib import suppress
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

# The JVM writes floats from 1e7 upwards as 1.2345678E7. From 1e15 they may have lost digits.
_JVM_FLOAT = r"^-?[1-9]\.\d+E([7-9]|1[0-4])$"
_INT64_LIMIT = 2.0**63


def to_text(ids: pa.Array) -> pa.Array:
    """`ids` as strings, with whole numbers of any numeric type as integers. Binary is unchanged."""
    if pa.types.is_binary(ids.type):
        return ids
    if pa.types.is_floating(ids.type):
        return pc.coalesce(_format_whole_floats(ids), ids.cast(pa.string()))
    strings = ids.cast(pa.string())
    if pa.types.is_decimal(ids.type):
        return pc.if_else(pc.equal(ids, Decimal(0)), "0", normalize_numbers(strings))
    return strings


def normalize_numbers(ids: pa.Array) -> pa.Array:
    """Respell whole numbers that are written as floats: `123.0` becomes `123`."""
    if not _contains_point(ids):
        return ids
    floats = pc.if_else(pc.match_substring_regex(ids, _JVM_FLOAT), ids, None).cast(pa.float64())
    stripped = pc.replace_substring_regex(ids, r"^(-?\d+)\.0+$", r"\1")
    return pc.coalesce(_format_whole_floats(floats).cast(ids.type), stripped)


def match_spellings(ids: pa.Array, reference_ids: pa.Array) -> pa.Array:
    """Replace each of `ids` with the spelling that its number has in `reference_ids`.

    Where either side has both spellings, such as the versions `1` and `1.0`, they stay two ids.
    """
    if not (_contains_point(ids) or _contains_point(reference_ids)):
        return ids
    reference_ids = reference_ids.sort()
    positions = pc.index_in(normalize_numbers(ids), normalize_numbers(reference_ids))
    respelled = reference_ids.take(positions)
    is_exact = pc.or_(pc.is_in(ids, reference_ids), pc.is_in(respelled, ids))
    return pc.if_else(is_exact, ids, pc.coalesce(respelled, ids))


def is_representable(ids: pa.Array, id_type: pa.DataType) -> np.ndarray:
    """Which of the normalized strings `ids` are unchanged by a cast to `id_type` and back."""
    if pa.types.is_integer(id_type):
        is_integer = pc.match_substring_regex(ids, r"^(0|-?[1-9]\d{0,18})$")
        values = pc.if_else(is_integer, ids, None).cast(pa.decimal128(20))
        limit = Decimal(2 ** (id_type.bit_width - 1))
        result = pc.and_(pc.greater_equal(values, -limit), pc.less(values, limit))
    else:
        result = pc.equal(pa.chunked_array(_cast_round_trip(ids, id_type), pa.string()), ids)
    return np.asarray(result.fill_null(False).to_numpy(zero_copy_only=False), bool)


def _cast_round_trip(ids: pa.Array, id_type: pa.DataType) -> Sequence[pa.Array]:
    """Chunks of `ids` after a cast to `id_type` and back, with null where the cast fails."""
    with suppress(pa.ArrowInvalid):
        return [to_text(ids.cast(id_type))]
    # Arrow has no cast that gives null on failure, so the invalid ids are found by bisection.
    if len(ids) == 1:
        return [pa.nulls(1, pa.string())]
    middle = len(ids) // 2
    return [*_cast_round_trip(ids[:middle], id_type), *_cast_round_trip(ids[middle:], id_type)]


def _format_whole_floats(values: pa.Array) -> pa.Array:
    """Each whole number as the text of an integer, and null for any other value."""
    is_whole = pc.and_(pc.equal(pc.floor(values), values), pc.less(pc.abs(values), _INT64_LIMIT))
    return pc.if_else(is_whole, values, None).cast(pa.int64(), safe=False).cast(pa.string())


def _contains_point(ids: pa.Array) -> bool:
    return not pa.types.is_binary(ids.type) and bool(pc.any(pc.match_substring(ids, ".")).as_py())
