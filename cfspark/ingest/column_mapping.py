"""Maps the columns of a source to roles: user, item, rating and so on."""

import re
import shlex
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from cfspark.common.errors import InputError
from cfspark.ingest.column_names import (
    find_related_names,
    get_prefix,
    is_entity_table,
    match_column_names,
    normalize_column_name,
)
from cfspark.ingest.plausibility import Objection, Sample, select_finest_time
from cfspark.ingest.source_settings import Column

SourceKind = Literal["log", "pairs", "lists"]
ID_ROLES = ("user", "item")
ROLES = {
    "log": (*ID_ROLES, "rating", "weight", "event", "time"),
    "pairs": ID_ROLES,
    "lists": (*ID_ROLES, "rank", "score"),
}
_MAX_LISTED_COLUMNS = 40
_ITEM_ARRAY_NAME = re.compile("(item|product|sku|recommendation)s")


def get_hint_template(key: str) -> str:
    """The `Header.hint_template` of a source whose settings are under `key`."""
    return f"--set {key}.{{role}}={{column}}"


@dataclass(frozen=True)
class Header:
    """The columns of one file or table."""

    label: str
    columns: tuple[str, ...]
    hint_template: str
    """How the user assigns a {column} to a {role}, for error messages."""
    partition_columns: tuple[str, ...] = ()
    """Additional columns from directory names, such as date=2024-01-01."""
    positional_roles: tuple[str, ...] | None = None
    """The default role of each column if the file has no header, and otherwise None."""
    nested_columns: tuple[str, ...] = ()
    """The dotted paths of the fields inside structs, and inside arrays of structs."""
    array_columns: tuple[str, ...] = ()
    map_columns: tuple[str, ...] = ()
    read_sample: Callable[[Sequence[str]], Sample] | None = field(default=None, compare=False)
    """Returns the first values of the given columns. It may submit a Spark job."""
    is_ordinal: bool = False
    """Whether the time is a position in each user's history."""

    def find_column(self, column: str | int) -> str | None:
        """Resolve a column name, a dotted path, or a position from 1."""
        columns, text = self.columns + self.partition_columns, str(column)
        if isinstance(column, str):
            if column in columns + self.nested_columns or get_prefix(column) in self.map_columns:
                return column
            for names in (columns, self.nested_columns):
                normalized = normalize_column_name(column)
                matches = [name for name in names if normalize_column_name(name) == normalized]
                if len(matches) == 1:
                    return matches[0]
        is_position = text.isdecimal() and 0 < int(text) <= len(columns)
        return columns[int(text) - 1] if is_position else None

    def map_roles(
        self, configured: Mapping[str, Column], required: Sequence[str] = ID_ROLES
    ) -> dict[str, str]:
        """The column of each role in `configured`, where None means to infer it from the names."""
        mapping: dict[str, str] = {}
        for role, column in configured.items():
            if column is not None and column != "none":
                name = self.find_column(column)
                if name is None:
                    raise self.build_missing_error(role, f'no column "{column}" for the {role}')
                if name in mapping.values():
                    problem = f'"{name}" assigned to the {role} and to another role'
                    raise self.build_missing_error(role, problem, list(mapping.values()))
                mapping[role] = name
        for role in (role for role, column in configured.items() if column is None):
            if candidates := self._find_candidates(role, mapping):
                mapping[role] = self.select_column(role, candidates)
        for role in required:
            if role not in mapping:
                raise self.build_missing_error(role, f"no {role} column", list(mapping.values()))
        return {role: mapping[role] for role in configured if role in mapping}

    def select_column(self, role: str, candidates: Sequence[str]) -> str:
        """The only one of `candidates`, or the most precise of time columns that agree."""
        if len(candidates) == 1:
            return candidates[0]
        read_sample = self.read_sample if role == "time" and not self.is_ordinal else None
        if read_sample and (finest := select_finest_time(read_sample(candidates))):
            return finest
        raise InputError(
            f"{self.label} has {len(candidates)} columns that could be the {role}: "
            f"{', '.join(map(self.describe_column, candidates))}. "
            f"Specify one with {self.format_hints(role, candidates)}."
        )

    def build_missing_error(
        self, role: str, problem: str, assigned: Sequence[str] = ()
    ) -> InputError:
        """The hint proposes only columns whose names suit `role`."""
        columns = self.columns + self.nested_columns
        description = f"Its columns are {format_columns(columns)}"
        if self.positional_roles is not None:
            description = f"It has no header, and {len(self.columns)} columns"
        related = find_related_names(role, [name for name in columns if name not in assigned])
        hint = self.format_hints(role, related)
        return InputError(f"{self.label} has {problem}. {description}. Specify one with {hint}.")

    def build_implausible_error(self, objection: Objection, column: str) -> InputError:
        role, reference = objection.role, self._format_reference(column)
        alternatives = [text.format(column=reference) for text in objection.alternatives]
        if role not in ID_ROLES:
            alternatives.append(f"{role}=none")
        return InputError(
            f"In {self.label}, {self.describe_column(column)} would be the {role}, but it "
            f"{objection.evidence}. Specify the right column with {self.format_hints(role, [])}"
            + "".join(f", or set {text}" for text in alternatives)
            + f". To use it anyway, set {role}={reference}."
        )

    def describe_column(self, column: str) -> str:
        is_numbered = self.positional_roles is not None and column in self.columns
        return f"column {self._format_reference(column)}" if is_numbered else column

    def format_hints(self, role: str, columns: Sequence[str]) -> str:
        placeholder = "NAME" if self.positional_roles is None else "POSITION"
        hints = [
            self.hint_template.format(role=role, column=reference)
            for reference in [*map(self._format_reference, columns[:3])] or [placeholder]
        ]
        return " or ".join(
            re.sub(r"(?<=^--set ).*", lambda match: shlex.quote(match[0]), hint) for hint in hints
        )

    def _format_reference(self, column: str) -> str:
        is_numbered = self.positional_roles is not None and column in self.columns
        return str(self.columns.index(column) + 1) if is_numbered else column

    def _find_candidates(self, role: str, mapping: Mapping[str, str]) -> list[str]:
        def match_unassigned(columns: Sequence[str]) -> list[str]:
            name_role = "step" if role == "time" and self.is_ordinal else role
            unassigned = [column for column in columns if column not in mapping.values()]
            return match_column_names(name_role, unassigned) or match_column_names(role, unassigned)

        if self.positional_roles is not None:
            default = dict(zip(self.positional_roles, self.columns, strict=False)).get(role)
            is_free = default is not None and default not in mapping.values()
            return [str(default)] if is_free else match_unassigned(self.partition_columns)
        parents = {*map(get_prefix, self.nested_columns), *self.map_columns}
        columns = [column for column in self.columns if column not in parents]
        nested = list(self.nested_columns)
        if role in ID_ROLES:
            # An id such as properties.product_id is better than a top-level title.
            for names in (columns, list(self.partition_columns), nested):
                unassigned = [name for name in names if name not in mapping.values()]
                if matches := match_column_names(role, unassigned, tier_count=1):
                    return matches
        else:
            # A field of another table or struct, such as product.rating, describes no event.
            user_prefix, item_prefix = (get_prefix(mapping.get(name, "")) for name in ID_ROLES)
            nested = [name for name in nested if get_prefix(name) == item_prefix]
            columns = [
                name
                for name in columns
                if match_column_names(role, [name.replace(".", "")])
                or (
                    get_prefix(name) == item_prefix
                    if user_prefix == item_prefix
                    else not is_entity_table(get_prefix(name))
                )
            ]
        arrays = [
            name
            for name in self.array_columns
            if role == "item" and name not in parents and _ITEM_ARRAY_NAME.fullmatch(name.lower())
        ]
        return (
            match_unassigned(columns)
            or match_unassigned(self.partition_columns)
            or match_unassigned(nested)
            or arrays
        )


def format_columns(columns: Sequence[str]) -> str:
    names = ", ".join(name[:60] for name in columns[:_MAX_LISTED_COLUMNS])
    omitted_count = len(columns) - _MAX_LISTED_COLUMNS
    return f"{names} and {omitted_count:,} more" if omitted_count > 0 else names


def reconcile_roles(mappings: list[dict[str, str]], headers: Sequence[Header]) -> dict[str, str]:
    """Drop "score" from `mappings` with "rank", check that their roles agree, return the first."""
    for mapping in mappings:
        if "rank" in mapping:
            mapping.pop("score", None)
    for header, mapping in zip(headers, mappings, strict=False):
        for role in sorted(mapping.keys() ^ mappings[0].keys()):
            present, absent = (header, headers[0]) if role in mapping else (headers[0], header)
            raise InputError(
                f"{present.label} has a {role} column, but {absent.label} has none. Exclude one "
                f"of the files, or ignore the column with {header.format_hints(role, ['none'])}."
            )
    return mappings[0]


def map_columns(
    columns: Sequence[str],
    kind: SourceKind = "log",
    *,
    user: Column = None,
    item: Column = None,
    rating: Column = None,
    weight: Column = None,
    time: Column = None,
    time_format: str = "auto",
) -> dict[str, str]:
    """The column of each role in a DataFrame. A role that is None is inferred from the names.

    >>> map_columns(["CustomerID", "what", "Quantity"], item="what")
    {'user': 'CustomerID', 'item': 'what', 'weight': 'Quantity'}
    """
    configured = {"user": user, "item": item, "rating": rating, "weight": weight, "time": time}
    is_ordinal = time_format == "ordinal"
    header = Header("The DataFrame", tuple(columns), '{role}="{column}"', is_ordinal=is_ordinal)
    return header.map_roles({role: configured.get(role) for role in ROLES[kind] if role != "event"})
