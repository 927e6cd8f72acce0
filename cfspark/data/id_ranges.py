"""The sort keys of ids, and their range partitioning."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cfspark.ingest.id_text import is_representable, normalize_numbers, to_text

if TYPE_CHECKING:
    from pyspark.sql.types import DataType

_PREFIX_LENGTH = 20
# Greater than the prefix of any number.
_UNREPRESENTABLE_PREFIX = "9" * _PREFIX_LENGTH


@dataclass(frozen=True)
class RangePartitioner:
    """Converts the ids of one axis to sort keys, and assigns each key to a range."""

    as_text: bool
    """Whether the sources differ in type, so that their ids are matched as text."""
    output_type: pa.DataType | None
    """The first source's type, if ids are matched as text and must be cast back to it."""
    has_spellings: bool
    """Whether the first source has strings, among which other sources' numbers are looked up."""
    bounds: pa.Array
    """The lowest key of each range but the first."""

    @staticmethod
    def from_sample(
        source_types: Sequence[DataType], sample: pa.Array, range_count: int
    ) -> RangePartitioner:
        """`sample` has ids of the first source."""
        as_text, type_name = len(set(source_types)) > 1, source_types[0].typeName()
        output_type = sample.type if as_text and type_name not in ("string", "binary") else None
        has_spellings = type_name == "string" and len(source_types) > 1
        partitioner = RangePartitioner(as_text, output_type, has_spellings, None)
        keys = partitioner._normalize_keys(partitioner.encode_ids(sample)).unique().sort()
        positions = np.arange(1, range_count if len(keys) else 1) * len(keys) // range_count
        return replace(partitioner, bounds=keys.take(positions))

    def encode_ids(self, ids: pa.Array) -> pa.Array:
        """Integers that are matched as text get a prefix that preserves their numeric order.

        Ids that `output_type` cannot hold get one that sorts them last.
        """
        if not self.as_text:
            return ids
        has_output_type, ids = ids.type == self.output_type, to_text(ids).cast(pa.string())
        if self.output_type is None:
            return ids
        ids = normalize_numbers(ids)
        is_integer = pc.match_substring_regex(ids, r"^-?\d{1,19}$")
        integers = pc.if_else(is_integer, ids, "0").cast(pa.decimal128(20))
        shifted = pc.add(integers, pa.scalar(2**63 - 1))
        prefix = pc.utf8_lpad(shifted.cast(pa.string()), _PREFIX_LENGTH, "0")
        if not has_output_type:
            is_valid = pa.array(is_representable(ids, self.output_type))
            prefix = pc.if_else(is_valid, prefix, _UNREPRESENTABLE_PREFIX)
        return pc.binary_join_element_wise(prefix, ids, "")

    def decode_keys(self, keys: pa.Array) -> pa.Array:
        return keys if self.output_type is None else pc.utf8_slice_codeunits(keys, _PREFIX_LENGTH)

    def count_representable(self, keys: pa.Array) -> int:
        if self.output_type is None:
            return len(keys)
        return len(keys) - int(pc.starts_with(keys, _UNREPRESENTABLE_PREFIX).true_count)

    def find_ranges(self, keys: pa.Array) -> np.ndarray:
        """The range of each key, by a vectorized binary search of `bounds`."""
        keys = self._normalize_keys(keys)
        ranges, bound_count = np.zeros(len(keys), np.int32), len(self.bounds)
        for bit in reversed(range(bound_count.bit_length())):
            candidates = np.minimum(ranges + (1 << bit), bound_count)
            is_above = pc.greater_equal(keys, self.bounds.take(candidates - 1).cast(keys.type))
            ranges = np.where(is_above.to_numpy(zero_copy_only=False), candidates, ranges)
        return ranges

    def _normalize_keys(self, keys: pa.Array) -> pa.Array:
        """All spellings of a number go to one range, where they can be matched."""
        return normalize_numbers(keys) if self.has_spellings else keys
