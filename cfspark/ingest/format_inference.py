"""Infers formats that depend on an entire column, such as whether its dates put the day first.

A topic is one such decision for one column. Each chunk adds its evidence, and is parsed in the
format that its partition's evidence so far supports. If the merged evidence contradicts the format
of any chunk, the source is scanned again with fixed formats.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from cfspark.common.errors import InputError

# Any evidence for this format overrides the rest: one non-numeric value makes a column text.
TEXT_TYPE = "text"


@dataclass
class FormatInference:
    fixed_formats: Mapping[str, str] = field(default_factory=dict)
    """The formats from the settings or from an earlier scan, by topic."""
    evidence: dict[str, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))
    """By topic, the number of values that support each format."""
    used_formats: set[tuple[str, str]] = field(default_factory=set)
    """The (topic, format) pairs with which values were parsed."""
    ambiguity_errors: dict[str, str] = field(default_factory=dict)
    """By topic, the error message to raise if there is no evidence."""
    topics_with_default: set[str] = field(default_factory=set)

    def accept_default(self, topic: str) -> None:
        """Suppress the ambiguity errors of `topic` from all chunks."""
        self.topics_with_default.add(topic)

    def add_evidence(self, topic: str, counts: Mapping[str, int]) -> None:
        self.evidence[topic] += Counter({name: int(count) for name, count in counts.items()})

    def infer_format(self, topic: str, default: str, ambiguity_error: str | None = None) -> str:
        """The best format so far. The call records that the parsed values depend on it."""
        name = self.get_best_format(topic) or default
        self.used_formats.add((topic, name))
        if ambiguity_error:
            self.ambiguity_errors.setdefault(topic, ambiguity_error)
        return name

    def get_best_format(self, topic: str) -> str | None:
        counts = self.evidence[topic]
        most_frequent = max(sorted(counts), key=counts.__getitem__, default=None)
        return self.fixed_formats.get(topic, TEXT_TYPE if counts[TEXT_TYPE] else most_frequent)


class InferredFormats(NamedTuple):
    formats: dict[str, str]
    """The format of each topic that affected parsing."""
    is_consistent: bool
    """Whether every chunk was parsed in these formats."""


def merge_inferences(
    inferences: Iterable[FormatInference], label: str, key: str
) -> InferredFormats:
    """Combine the evidence of all partitions. Raises `InputError` if a topic stays ambiguous."""
    merged = FormatInference()
    for inference in inferences:
        merged.fixed_formats = inference.fixed_formats
        merged.used_formats |= inference.used_formats
        merged.topics_with_default |= inference.topics_with_default
        merged.ambiguity_errors = inference.ambiguity_errors | merged.ambiguity_errors
        for topic, counts in inference.evidence.items():
            merged.add_evidence(topic, counts)
    for topic, message in merged.ambiguity_errors.items():
        if merged.get_best_format(topic) is None and topic not in merged.topics_with_default:
            raise InputError(f"In {label}, " + message.replace("{key}", key))
    formats = {topic: merged.get_best_format(topic) or name for topic, name in merged.used_formats}
    return InferredFormats(formats, is_consistent=merged.used_formats <= set(formats.items()))
