"""Row counts, notes and errors that report the result of reading a source."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from cfspark.common.errors import InputError
from cfspark.ingest.column_mapping import ID_ROLES
from cfspark.ingest.inspection import FileGroup
from cfspark.ingest.source_rows import RowCounts
from cfspark.ingest.time_parsing import DATE_ORDER, TIME_UNIT
from cfspark.ingest.validation import NO_USER, PartitionSummary, RejectedRow
from cfspark.ingest.value_parsing import LITERAL_IDS, WHOLE_NUMBER_IDS

_MAX_REASON_NOTES = 30
_TIME_FORMAT_NOTES = {
    "day_first": "Dates are parsed with the day first.",
    "month_first": "Dates are parsed with the month first.",
    "ms": "Timestamps are parsed as milliseconds since 1970.",
    "us": "Timestamps are parsed as microseconds since 1970.",
    "ns": "Timestamps are parsed as nanoseconds since 1970.",
    "digits": "Timestamps are parsed as YYYYMMDD or YYYYMMDDhhmmss.",
}


def count_rows(summaries: Sequence[PartitionSummary]) -> RowCounts:
    filtered = sum((summary.filtered for summary in summaries), Counter[str]())
    rejected = sum((summary.rejected for summary in summaries), Counter[str]())
    kept_count = sum(summary.kept_count for summary in summaries)
    return RowCounts(
        read=kept_count + filtered.total() + rejected.total(),
        kept=kept_count,
        filtered=filtered.total(),
        rejected=rejected.total(),
        reasons=dict((filtered + rejected).most_common()),
    )


def check_row_counts(
    summaries: Sequence[PartitionSummary], label: str, key: str, max_rejected: float
) -> None:
    """Raise `InputError` if the rejected fraction exceeds `max_rejected`, or no row is kept."""
    counts = count_rows(summaries)
    if not counts.read:
        raise InputError(f"{label} has no rows.")
    if counts.rejected > max_rejected * counts.read:
        examples = [row for summary in summaries for row in summary.examples][:3]
        advice = "".join(
            f'If that column is not the {role}, set {key}.{role} to another column or to "none". '
            for role in ("rating", "weight", "time")
            if examples[0].reason.startswith(f"the {role} ")
        )
        raise InputError(
            f"{counts.rejected:,} of the {counts.read:,} rows of {label} are invalid, such as:"
            f"{format_examples(examples)}\n{advice}"
            f"To skip invalid rows, increase {key}.max_rejected (currently {max_rejected:g})."
        )
    if not counts.kept:
        top_reasons = list(counts.reasons.items())[:5]
        reasons = "; ".join(f"{reason} ({count:,})" for reason, count in top_reasons)
        raise InputError(
            f"All {counts.read:,} rows of {label} were filtered or rejected: {reasons}."
        )


def format_examples(examples: Iterable[RejectedRow]) -> str:
    return "".join(f"\n  {row.file}: {row.reason}: {row.row[:120]!r}" for row in examples)


def describe_rows(summaries: Sequence[PartitionSummary], formats: Mapping[str, str]) -> list[str]:
    """Notes on the inferred `formats`, and on the rows that were filtered or rejected."""
    notes = describe_ids(formats, ID_ROLES)
    time_formats = [formats.get(DATE_ORDER), formats.get(TIME_UNIT)]
    notes += [_TIME_FORMAT_NOTES[name] for name in time_formats if name in _TIME_FORMAT_NOTES]
    for reason, count in list(count_rows(summaries).reasons.items())[:_MAX_REASON_NOTES]:
        is_rejected = any(reason in summary.rejected for summary in summaries)
        action, noun = "Rejected" if is_rejected else "Filtered", "row" if count == 1 else "rows"
        suffix = " (guests)" if reason == NO_USER else ""
        notes.append(f"{action} {count:,} {noun}: {reason}{suffix}.")
    return notes


def describe_ids(formats: Mapping[str, str], roles: Iterable[str]) -> list[str]:
    notes = []
    for role in roles:
        if formats.get(f"{role} zeros") == WHOLE_NUMBER_IDS:
            notes.append(f'The {role} ids are whole numbers, so "17.0" is parsed as "17".')
        if formats.get(f"{role} nulls") == LITERAL_IDS:
            notes.append(f"The {role} ids are text, so values such as NULL and NA are ids.")
    return notes


def describe_title(groups: Sequence[FileGroup]) -> list[str]:
    dialect = groups[0].dialect if groups else None
    has_title = dialect and len(dialect.skipped_lines) > dialect.has_header
    return (
        [f"Skipped the title line {dialect.skipped_lines[0][:60]!r}."]
        if dialect and has_title
        else []
    )
