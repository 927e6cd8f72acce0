"""The column of each role in a source of events, from its settings, names and values."""

import re
from collections.abc import Mapping
from dataclasses import replace

from cfspark.common.errors import InputError
from cfspark.ingest.column_mapping import ID_ROLES, ROLES, Header, SourceKind, format_columns
from cfspark.ingest.column_names import get_prefix, match_column_names
from cfspark.ingest.plausibility import (
    Sample,
    check_item_count,
    check_positions,
    holds_numbers,
    holds_ratings,
    holds_times,
)
from cfspark.ingest.source_settings import AuxiliarySource, Column, EventSource

# A column with such a name describes a user or an item, or is an id, whatever its values are.
_NOT_EVENT_TIME = re.compile(
    r"birth|dob|sign.?up|regist|join|releas|publi|expir|since|launch|phone|isbn|zip"
    r"|price|amount|(id|no|nr|number|code|key)$|出生|生日|注册|註冊|上架|发布|發佈",
    re.IGNORECASE,
)
_EVENT_TIME = re.compile(
    r"^at$|seen|view|watch|play|click|visit|bought|purchas|order|rated|event|action|time|stamp",
    re.IGNORECASE,
)


def map_event_columns(header: Header, source: EventSource, kind: SourceKind) -> dict[str, str]:
    """Raises `InputError` where a guess would be unsafe.

    The settings describe the main input. Pairs, lists and test files use those that apply to them.
    """
    is_auxiliary = isinstance(source, AuxiliarySource)
    configured = _select_settings(header, source, kind)
    header = replace(header, is_ordinal=source.time_format == "ordinal")
    if is_auxiliary:
        header = replace(header, hint_template='the name "{role}" in its header row')
    header = _limit_positional_roles(header, configured, kind)
    required: tuple[str, ...] = (
        (*ID_ROLES, "event") if kind == "log" and source.events else ID_ROLES
    )
    if header.is_ordinal and kind == "log" and not is_auxiliary:
        required = (*required, "time")
    mapping = header.map_roles(configured, required)
    if kind == "log" and header.positional_roles is not None and configured["rating"] is None:
        _check_unused_ratings(header, mapping, configured)
    if kind == "log" and "time" not in mapping and configured["time"] is None and not is_auxiliary:
        mapping |= _find_time_by_values(header, mapping)
    guessed = {role for role in mapping if configured[role] is None}
    if source.time_format != "auto":
        guessed.discard("time")
    _check_guesses(header, mapping, guessed, is_log=kind == "log" and not is_auxiliary)
    return mapping


def holds_events(header: Header | None, mapping: Mapping[str, str]) -> bool:
    """Whether a text file is a log, as opposed to a table that merely has enough columns."""
    if not (header and header.read_sample) or header.positional_roles is None:
        return True
    sample = header.read_sample(list(mapping.values()))
    return all(holds_numbers(sample.get(mapping[role], ())) for role in mapping.keys() & {"rating"})


def describe_mapping(header: Header, mapping: Mapping[str, str]) -> str:
    used = ", ".join(f"{role} = {header.describe_column(name)}" for role, name in mapping.items())
    unused = [header.describe_column(name) for name in _list_unused(header, mapping)]
    return f"Columns: {used}." + (f" Unused: {format_columns(unused)}." if unused else "")


def _select_settings(header: Header, source: EventSource, kind: SourceKind) -> dict[str, Column]:
    configured: dict[str, Column] = {role: getattr(source, role, None) for role in ROLES[kind]}
    for role, column in configured.items():
        if column is None or column == "none":
            continue
        is_absent = header.find_column(column) is None
        if kind != "log":
            is_overridden = isinstance(column, int) and match_column_names(role, header.columns)
            configured[role] = None if is_absent or is_overridden else column
        elif is_absent and isinstance(source, AuxiliarySource):
            configured[role] = None if header.positional_roles or role == "time" else column
    if configured.get("event") is None and not (kind == "log" and source.events):
        configured.pop("event", None)
    return configured


def _limit_positional_roles(
    header: Header, configured: Mapping[str, Column], kind: SourceKind
) -> Header:
    """Position says nothing about a file with more columns than user, item, rating and time."""
    roles = header.positional_roles
    if kind != "log" or not (roles and header.read_sample) or len(header.columns) <= len(roles):
        return header
    sample = header.read_sample(header.columns)
    prefix = f"{header.label} has no header, and {len(header.columns)} columns"
    if missing_roles := [role for role in ID_ROLES if configured[role] is None]:
        observations = "".join(
            f" Column {position} holds timestamps."
            for position, values in enumerate(sample.values(), 1)
            if holds_times(values)
        )
        hints = " and ".join(header.format_hints(role, []) for role in missing_roles)
        raise InputError(f"{prefix}, too many to map by position.{observations} Specify {hints}.")
    return replace(header, positional_roles=())


def _check_unused_ratings(
    header: Header, mapping: Mapping[str, str], configured: Mapping[str, Column]
) -> None:
    """With no header, settings for other roles can displace the ratings from their position."""
    if "rating" in mapping or not header.read_sample:
        return
    assigned = {name for role, name in mapping.items() if configured[role] is not None}
    sample = header.read_sample([name for name in header.columns if name not in assigned])
    candidates = [name for name, values in sample.items() if holds_ratings(values)]
    if candidates := [name for name in candidates if name not in map(mapping.get, ID_ROLES)]:
        raise InputError(
            f"{header.label} has no header, and "
            f"{' or '.join(map(header.describe_column, candidates))} could hold ratings. "
            f"Specify {header.format_hints('rating', [*candidates[:2], 'none'])}."
        )


def _list_unused(header: Header, mapping: Mapping[str, str]) -> list[str]:
    used = {*mapping.values(), *map(get_prefix, (*mapping.values(), *header.nested_columns))}
    columns = header.columns + header.nested_columns + header.partition_columns
    return [name for name in columns if name not in used]


def sample_unused_times(header: Header, mapping: Mapping[str, str]) -> Sample:
    """The first values of the unused columns that hold timestamps, and could be of events."""
    prefixes = ("", get_prefix(mapping["item"]))
    columns = [
        name
        for name in _list_unused(header, mapping)
        if name not in (*header.partition_columns, *header.array_columns, *header.map_columns)
        and (name in header.columns or get_prefix(name) in prefixes)
        and not _NOT_EVENT_TIME.search(name)
    ]
    sample = header.read_sample(columns) if header.read_sample and columns else {}
    return {name: values for name, values in sample.items() if holds_times(values)}


def _find_time_by_values(header: Header, mapping: Mapping[str, str]) -> dict[str, str]:
    """An unused column of dates is the time if its name allows; of any other, the user decides."""
    if not (sample := sample_unused_times(header, mapping)):
        return {}
    column = header.select_column("time", list(sample))
    is_certain = _EVENT_TIME.search(column) and not holds_numbers(sample[column])
    if header.positional_roles is None and not is_certain:
        raise InputError(
            f"{header.label} has no column with the name of a time, but {column} holds values "
            f"such as {max(sample[column])}, which could be timestamps. "
            f"Specify {header.format_hints('time', [column, 'none'])}."
        )
    return {"time": column}


def _check_guesses(
    header: Header, mapping: Mapping[str, str], guessed: set[str], is_log: bool
) -> None:
    """Test the first rows. Columns that are found by name are also tested after the scan."""
    if not header.read_sample:
        return
    objections, item = [], mapping["item"]
    if header.positional_roles is not None:
        in_file = {role: name for role, name in mapping.items() if name in header.columns}
        if in_file.keys() >= set(ID_ROLES):
            objections = check_positions(header.read_sample(header.columns), in_file, is_log)
    elif is_log and "item" in guessed and item in header.columns[:-1]:
        next_column = header.columns[header.columns.index(item) + 1]
        is_weak_match = not match_column_names("item", [item], tier_count=1)
        if is_weak_match and next_column not in mapping.values():
            sample = header.read_sample([item, next_column])
            objections = check_item_count(sample[item], sample[next_column])
    for objection in objections:
        if objection.role in guessed:
            raise header.build_implausible_error(objection, mapping[objection.role])
