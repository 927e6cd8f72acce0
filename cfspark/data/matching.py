"""Rejects a source whose ids do not match the input's."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Literal

import pyarrow as pa
import pyarrow.compute as pc

from cfspark.common.errors import InputError
from cfspark.data.id_mapping import IdMapping, IdSource
from cfspark.ingest.id_text import normalize_numbers, to_text

SourceRole = Literal["test", "pairs", "other"]

# Test users and the ids of pairs may all be cold, provided that the other axis matches.
_COLD_AXES = {"test": ("user",), "pairs": ("user", "item"), "other": ()}
_MAX_COMPARED_IDS = 100
# Fewer ids than this are no evidence of a source's id format.
_MIN_FORMAT_SAMPLE = 10
_CHARACTER_CLASSES = (r"\d", r"[^\W\d_]", r"[\W_]")


def check_source_matches(
    id_mapping: IdMapping,
    sources: Sequence[IdSource],
    role: SourceRole,
    label: str,
    position: int = 1,
    reference_positions: Sequence[int] = (),
) -> None:
    """Raise `InputError` if `sources[position]` shares no id with the input on one of its axes.

    `id_mapping` was built from `sources`, of which the first is the input. An id of the sources at
    `reference_positions` also counts as a match. A Spark job runs only for an axis with no match.
    """
    input_source, source = sources[0], sources[position]
    unmatched_axes = [
        axis
        for axis in source.types
        if len(source.samples[axis])
        and not id_mapping.overlaps[axis][position, [0, *reference_positions]].any()
    ]
    for axis in unmatched_axes:
        may_be_cold = axis in _COLD_AXES[role] and len(unmatched_axes) == 1
        if may_be_cold and _has_input_format(source, input_source, axis):
            continue
        example, input_example = (_get_sample(side, axis)[0] for side in (source, input_source))
        raise InputError(
            f'No {axis} id of {label} is in the input. It has ids such as "{example}", and the '
            f'input has ids such as "{input_example}". Write the ids identically in both sources.'
        )


def _has_input_format(source: IdSource, input_source: IdSource, axis: str) -> bool:
    """Whether the unmatched ids of `source` are new ids, and not the input's in another format."""
    sample = _get_sample(source, axis)
    if len(sample) >= _MIN_FORMAT_SAMPLE:
        input_formats = set(map(_get_character_classes, _get_sample(input_source, axis)))
        if input_formats.isdisjoint(map(_get_character_classes, sample)):
            return False
    keys = _strip_formatting(pa.array(sample[:_MAX_COMPARED_IDS], pa.string())).to_pylist()
    return not any(input_source.ids[axis].map(_contains_respelling, keys).collect())


def _contains_respelling(input_ids: pa.Array, keys: list[str]) -> bool:
    """Whether an input id equals one of `keys`, apart from formatting and a prefix on one side."""
    if pa.types.is_binary(input_ids.type):
        return False
    input_keys = _strip_formatting(to_text(input_ids))
    # A suffix must hold a digit and must not split a number: sku1001 has 1001, but not 001.
    suffixes = [
        key[start:]
        for key in keys
        for start in range(1, len(key))
        if not key[start - 1].isdigit() and re.search(r"\d", key[start:])
    ]
    matches = pc.is_in(input_keys, pa.array([*filter(None, keys), *suffixes], pa.string()))
    if numbered_keys := [key[-64:] for key in keys if re.search(r"\d", key)]:
        pattern = rf"\D({'|'.join(numbered_keys)})$"
        matches = pc.or_(matches, pc.match_substring_regex(input_keys, pattern))
    return bool(pc.any(matches).as_py())


def _strip_formatting(ids: pa.Array) -> pa.Array:
    """Remove letter case, leading zeros and punctuation: `SKU-007` becomes `sku7`."""
    lowercase = pc.utf8_lower(normalize_numbers(ids))
    unpadded = pc.replace_substring_regex(lowercase, r"(^|\D)0+(\d)", r"\1\2")
    return pc.replace_substring_regex(unpadded, r"[^\pL\pN]", "")


def _get_character_classes(id_: str) -> tuple[bool, ...]:
    return tuple(bool(re.search(pattern, id_)) for pattern in _CHARACTER_CLASSES)


def _get_sample(source: IdSource, axis: str) -> list[str]:
    ids = to_text(source.samples[axis]).unique().to_pylist()
    return [id_.hex() if isinstance(id_, bytes) else id_ for id_ in ids] or [""]
