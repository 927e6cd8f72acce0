"""Parses columns of ids and of numbers."""

from collections.abc import Mapping
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cfspark.ingest.format_inference import FormatInference
from cfspark.ingest.id_text import normalize_numbers, to_text

MAX_ID_LENGTH = 1000
# How databases, pandas, R and spreadsheets write a missing value.
NULL_MARKERS = ("NULL", "null", "\\N", "NaN", "nan", "NA", "N/A", "n/a", "#N/A", "<NA>", "None")
# The two ways to read a text column of ids. A tie goes to the first in alphabetical order.
LITERAL_IDS, WHOLE_NUMBER_IDS = "literal", "whole"
# An id such as 1.1 is strong evidence that 1.0 is a version: a tenth of such ids decides.
_VERSION_VOTES = 9
_PLAIN_NUMBER = r"^[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d{1,3})?$"


def to_mask(values: pa.Array) -> np.ndarray:
    """A NumPy boolean array, with null as false."""
    return np.array(values.fill_null(False).to_numpy(zero_copy_only=False))


def match_pattern(text: pa.Array, pattern: str) -> np.ndarray:
    return to_mask(pc.match_substring_regex(text, pattern))


def is_text(values: pa.Array) -> bool:
    return bool(pa.types.is_string(values.type) or pa.types.is_large_string(values.type))


def encode_distinct(values: pa.Array) -> tuple[pa.Array, np.ndarray]:
    """The distinct `values`, including null, and each row's index into them."""
    encoded = pc.dictionary_encode(values, null_encoding="encode")
    return encoded.dictionary, encoded.indices.to_numpy()


def is_blank(text: pa.Array) -> np.ndarray:
    """A mask of the trimmed strings that are null, empty or in NULL_MARKERS."""
    return to_mask(pc.is_in(text.fill_null(""), pa.array(["", *NULL_MARKERS], text.type)))


def clean_ids(ids: pa.Array, role: str, from_text: bool, inference: FormatInference) -> pa.Array:
    """`ids` in their output form, with null for a missing id.

    In a text column whose ids are mostly whole numbers, 17850.0 is 17850 and NULL is missing. In
    any other column they are ids like any other. Only distinct ids count as evidence.
    """
    if pa.types.is_floating(ids.type):
        return pc.if_else(pc.is_nan(ids), None, ids)
    if not is_text(ids):
        return ids
    trimmed = pc.utf8_trim_whitespace(ids)
    ids = pc.if_else(pc.equal(trimmed, ""), None, trimmed if from_text else ids)
    if not from_text:
        return ids
    is_missing = is_blank(trimmed)
    normalized = normalize_numbers(ids)
    is_whole = match_pattern(normalized, r"^-?\d+$")
    other_ids = ids.filter(~(is_whole | is_missing))
    version_count = match_pattern(other_ids, r"^\d+(\.\d+)+$").sum()
    literal_votes = len(other_ids) + (_VERSION_VOTES - 1) * version_count
    zeros_topic, nulls_topic = f"{role} zeros", f"{role} nulls"
    for topic in (zeros_topic, nulls_topic):
        inference.add_evidence(
            topic, {WHOLE_NUMBER_IDS: is_whole.sum(), LITERAL_IDS: literal_votes}
        )

    def has_whole_numbers(topic: str) -> bool:
        return inference.infer_format(topic, WHOLE_NUMBER_IDS) == WHOLE_NUMBER_IDS

    if not normalized.equals(ids) and has_whole_numbers(zeros_topic):
        ids = normalized
    if is_missing.sum() > ids.null_count and has_whole_numbers(nulls_topic):
        ids = pc.if_else(is_missing, None, ids)
    return ids


def infer_id_format(sample: pa.Array) -> str:
    """The format in which to read text ids that must match the already cleaned ids in `sample`."""
    inference, ids = FormatInference(), to_text(sample)
    if not is_text(ids):
        return LITERAL_IDS
    clean_ids(ids, "sample", True, inference)
    return inference.infer_format("sample zeros", WHOLE_NUMBER_IDS)


def get_fixed_id_formats(id_formats: Mapping[str, str]) -> dict[str, str]:
    """The `FormatInference.fixed_formats` that make `clean_ids` read each role in its format."""
    return {
        f"{role} {topic}": id_format
        for role, id_format in id_formats.items()
        for topic in ("zeros", "nulls")
    }


def parse_numbers(values: pa.Array, name: str, inference: FormatInference) -> np.ndarray:
    """`values` as float64, with NaN for each invalid number."""
    topic = f"decimal separator of {name}"
    if not is_text(values):
        return values.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
    text, indexes = encode_distinct(values)
    with suppress(pa.ArrowInvalid):
        text[:1].cast(pa.float64())  # Fail early: a failing cast still converts every value.
        parsed = text.cast(pa.float64()).to_numpy(zero_copy_only=False)
        if not match_pattern(text, r"^[-+]?[1-9]\d{0,2}\.\d{3}$").any():
            inference.add_evidence(topic, {".": to_mask(pc.match_substring(text, ".")).sum()})
            return np.asarray(parsed)[indexes]
    text = pc.replace_substring(pc.utf8_trim_whitespace(text), "−", "-")
    text = pc.replace_substring_regex(text, r"[ '’\x{a0}\x{202f}](\d{3})", r"\1")
    text = pc.replace_substring_regex(text, r"^\((\d.*)\)$|^(\d.*)-$", r"-\1\2")
    parses_with_point = match_pattern(text, _PLAIN_NUMBER) | match_pattern(
        text, r"^[-+]?[1-9]\d{0,2}(,\d{3})+(\.\d*)?$"
    )
    parses_with_comma = match_pattern(
        text, r"^[-+]?(\d*|[1-9]\d{0,2}(\.\d{3})+)(,\d+([eE][-+]?\d+)?)?$"
    )
    parses_with_comma &= match_pattern(text, r"\d")
    inference.add_evidence(topic, {".": (parses_with_point & ~parses_with_comma).sum()})
    inference.add_evidence(topic, {",": (parses_with_comma & ~parses_with_point).sum()})
    is_ambiguous = parses_with_point & parses_with_comma & match_pattern(text, "[.,]")
    if is_ambiguous.any():
        # 1.200 among whole quantities is as ambiguous as 1,200 is anywhere.
        is_count = name not in ("rating", "score") and match_pattern(text, r"^-?\d+$").any()
        ambiguity_error = None
        for example in text.filter(is_ambiguous & (is_count | match_pattern(text, ",")))[
            :1
        ].to_pylist():
            ambiguity_error = (
                f'the {name} "{example}" could have a decimal or a thousands separator. '
                'Specify the decimal separator with --set {key}.decimal="." or ",".'
            )
        configured = inference.fixed_formats.get("decimal")
        if (configured or inference.infer_format(topic, ".", ambiguity_error)) == ",":
            parses_with_point &= ~is_ambiguous
    comma_as_point = pc.replace_substring(pc.replace_substring(text, ".", ""), ",", ".")
    text = pc.if_else(parses_with_point, pc.replace_substring(text, ",", ""), comma_as_point)
    parsed = pc.if_else(parses_with_point | parses_with_comma, text, None).cast(pa.float64())
    return np.asarray(parsed.to_numpy(zero_copy_only=False))[indexes]
