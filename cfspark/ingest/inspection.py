"""Inspects a source on the driver, without Spark, and groups its files by format and schema."""

import re
import shlex
from collections.abc import Hashable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace

import pyarrow as pa

from cfspark.common.errors import InputError
from cfspark.common.redaction import is_withheld, redact_secrets
from cfspark.ingest.column_mapping import (
    ID_ROLES,
    ROLES,
    Header,
    SourceKind,
    get_hint_template,
    reconcile_roles,
)
from cfspark.ingest.dialect import CsvDialect, decode_head, detect_dialect
from cfspark.ingest.discovery import SourceFile, list_files
from cfspark.ingest.event_columns import holds_events, map_event_columns
from cfspark.ingest.parquet_footer import read_footer
from cfspark.ingest.source_settings import AuxiliarySource, EventSource, Source, TableSource

INSPECTION_THREAD_COUNT = 8
_MAX_DATA_SET_FILES = 30
_FORMAT_ALIASES = {"csv": "text", "tsv": "text", "jsonl": "json", "ndjson": "json"}


@dataclass
class FileGroup:
    """Files that can be read with the same schema and options."""

    format: str
    dialect: CsvDialect | None = None
    """Only for text files."""
    header: Header | None = None
    """Only for text files."""
    options: dict[str, str] = field(default_factory=dict)
    parquet_schema: pa.Schema | None = None
    files: list[SourceFile] = field(default_factory=list)
    row_group_sizes: list[list[int]] = field(default_factory=list)
    """For each of `files`, if they are parquet, the row count of each row group."""


class SourceListing:
    """The files of a source, which are listed once, and each inspected at most once."""

    def __init__(
        self, source: Source, key: str, files: list[SourceFile], format_name: str | None = None
    ) -> None:
        self.source, self.key, self.files = source, key, files
        """`files` is empty for a source that only Spark can open."""
        self._format_name = format_name
        self._group_by_uri: dict[str, FileGroup | None] = {}
        self._dialect_by_header: dict[str, CsvDialect] = {}

    @property
    def byte_count(self) -> int:
        return sum(file.size for file in self.files)

    def is_prunable(self, as_of: int | None) -> bool:
        """Whether the settings and `as_of` could make it unnecessary to read part of the source."""
        source = self.source
        if not isinstance(source, EventSource):
            return False
        has_filter = bool(source.where or source.window or as_of is not None)
        return has_filter and (not self.files or any(file.partition_values for file in self.files))

    def inspect_files(self, files: Sequence[SourceFile] | None = None) -> list[FileGroup]:
        """The groups of `files`, by default of all. Empty if only Spark can open the source."""
        if not self.files:
            return []
        source, key, files = self.source, self.key, self.files if files is None else files
        with ThreadPoolExecutor(INSPECTION_THREAD_COUNT) as pool:
            groups = _merge_groups(list(filter(None, pool.map(self._get_file_group, files))))
        if not groups:
            raise InputError(f"{source.label} is empty.")
        if other := next((group for group in groups if group.format != groups[0].format), None):
            raise InputError(
                f"{groups[0].files[0].name} is {groups[0].format}, but {other.files[0].name} is "
                f"{other.format}. Select one file format with a glob in {key}.path."
            )
        if groups[0].dialect and source.options:
            raise InputError(
                f"{key}.options do not apply to a text file such as {groups[0].files[0].name}. "
                f"Use {key}.separator, {key}.header and {key}.encoding."
            )
        return groups

    def inspect_last_file(self) -> FileGroup:
        """The group of the last nonempty file, as a sample of the source."""
        last_file = next(filter(self._get_file_group, reversed(self.files)), self.files[-1])
        return self.inspect_files([last_file])[0]

    def _get_file_group(self, file: SourceFile) -> FileGroup | None:
        if file.uri not in self._group_by_uri:
            with _translate_file_errors(self.source):
                self._group_by_uri[file.uri] = self._inspect_file(file)
        return self._group_by_uri[file.uri]

    def _inspect_file(self, file: SourceFile) -> FileGroup | None:
        """A group of `file` alone, or None if it is empty."""
        source, key = self.source, self.key
        head = file.read_head(stops_at_parquet=self._format_name in (None, "parquet"))
        detected_format = file.detect_format(head.data)
        group = FileGroup(self._format_name or detected_format, files=[file])
        header = Header(file.name, (), get_hint_template(key), file.partition_columns)
        if not head.data:
            return None
        if group.format == "parquet":
            footer = read_footer(file)
            schema = footer.schema.to_arrow_schema()
            sizes = [footer.row_group(index).num_rows for index in range(footer.num_row_groups)]
            return replace(group, parquet_schema=schema, row_group_sizes=[sizes])
        if group.format == "json":
            decode_head(file.name, b"\n" + head.data, False, source.encoding, key)
            if head.data.lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"["):
                return replace(group, options={"multiLine": "true"})
        if group.format != "text":
            return group
        text = decode_head(file.name, head.data, head.is_complete, source.encoding, key)
        first_line = text.partition("\n")[0].rstrip("\r")
        dialect = self._dialect_by_header.get(first_line)
        dialect = dialect or detect_dialect(text, source, _list_configured_names(source))
        if dialect is None:
            return None
        if dialect.has_header and dialect.skipped_lines == (first_line,):
            self._dialect_by_header[first_line] = dialect
        header = replace(header, columns=dialect.columns, read_sample=dialect.read_sample)
        if not dialect.has_header:
            other_roles = ("time",) if dialect.third_is_time else ("rating", "time")
            header = replace(header, positional_roles=(*ID_ROLES, *other_roles))
        return replace(group, dialect=dialect, header=header)


def check_source(
    source: Source, key: str = "input", kind: SourceKind = "log", as_of: int | None = None
) -> SourceListing:
    """List `source`, and raise any `InputError` that can be detected without starting Spark.

    Of a source whose files may be pruned, only one file is inspected.
    """
    listing = list_source(source, key)
    is_deferred = listing.files and kind == "log" and listing.is_prunable(as_of)
    try:
        groups = [listing.inspect_last_file()] if is_deferred else listing.inspect_files()
        if isinstance(source, EventSource):
            _map_text_columns(groups, source, kind)
    except InputError as error:
        is_input = kind == "log" and type(source) is not AuxiliarySource
        if not (is_input and (logs := _find_logs(listing))):
            raise
        raise InputError(
            f"{source.label} contains files of different kinds. Read only the log, with "
            f"{' or '.join(f'--input {shlex.quote(file.name)}' for file in logs)}. "
            f"(Reading them all fails: {str(error).partition('. ')[0]}.)"
        ) from None
    return listing


def _map_text_columns(
    groups: Sequence[FileGroup], source: EventSource, kind: SourceKind
) -> dict[str, str]:
    """Other formats have types and nested fields, and are mapped when Spark has opened them."""
    headers = [group.header for group in groups if group.dialect and group.header]
    mappings = [map_event_columns(header, source, kind) for header in headers]
    return reconcile_roles(mappings, headers) if headers else {}


def _find_logs(listing: SourceListing) -> list[SourceFile]:
    """In a data set as it unpacks, the files that could be the log, with the most roles first.

    A test file is not one, nor is one of a series such as day-1, day-2.
    """
    source, files = listing.source, listing.files
    if not isinstance(source, EventSource) or not 1 < len(files) <= _MAX_DATA_SET_FILES:
        return []
    stems = [re.sub(r"[\d_-]+", "", file.name.rpartition("/")[2]) for file in files]
    ranked = []
    for file, stem in zip(files, stems, strict=True):
        with suppress(InputError):
            groups = listing.inspect_files([file])
            mapping = _map_text_columns(groups, source, "log")
            is_candidate = stems.count(stem) == 1 and not re.search(r"(^|\.)test", stem.lower())
            if is_candidate and mapping and holds_events(groups[0].header, mapping):
                ranked.append((len(mapping), file.size, file))
    ranked.sort(key=lambda entry: entry[:2], reverse=True)
    rated = [file for _, _, file in ranked if "rating" in file.name.rpartition("/")[2].lower()]
    return (rated or [file for _, _, file in ranked])[:3]


def list_source(source: Source, key: str) -> SourceListing:
    _check_withheld_settings(source, key)
    format_name = source.format and source.format.lower()
    format_name = format_name and _FORMAT_ALIASES.get(format_name, format_name)
    if source.table and (source.path or format_name):
        raise InputError(f"{key}.table cannot be combined with {key}.path or {key}.format.")
    if source.path and format_name == "jdbc":
        raise InputError(
            f'{key}.format is "jdbc", which would ignore {source.label}. Set only one of them.'
        )
    if source.table or format_name not in (None, "text", "parquet", "orc", "json"):
        return SourceListing(source, key, [])
    if not source.path:
        raise InputError(f"No source is configured. Set {key}.path or {key}.table.")
    with _translate_file_errors(source):
        return SourceListing(source, key, list_files(source.path, key), format_name)


def _check_withheld_settings(source: Source, key: str) -> None:
    """Reject values that a manifest or best.toml withheld: without them other rows may be read."""
    path_key = key if key == "rules.users" else f"{key}.path"
    if isinstance(source, AuxiliarySource):
        path_key = "rules.blocked_pairs"  # Other auxiliary sources are arguments, and not stored.
    values: dict[str, object] = {path_key: source.path, f"{key}.table": source.table}
    for name, value in source.options.items():
        values[f'{key}.options."{name}"' if "." in name else f"{key}.options.{name}"] = value
    if names := [name for name, value in values.items() if is_withheld(value)]:
        raise InputError(
            f"The stored settings omit {', '.join(names)}, which may contain secrets. "
            "Provide each again with --set KEY=VALUE or in the settings file."
        )


@contextmanager
def _translate_file_errors(source: Source) -> Iterator[None]:
    """Re-raise an error about a file of `source` as `InputError`, with secrets redacted."""
    try:
        yield
    except OSError as error:
        reason = redact_secrets(str(error), source.model_dump())
        raise InputError(f"Cannot read {source.label}: {reason}") from None
    except InputError as error:
        raise InputError(redact_secrets(str(error), source.model_dump())) from None


def _list_configured_names(source: Source) -> list[str]:
    roles = ("id", "title") if isinstance(source, TableSource) else ROLES["log"]
    return [
        column
        for column in (getattr(source, role, None) for role in roles)
        if isinstance(column, str) and column != "none" and not column.isdecimal()
    ]


def _merge_groups(file_groups: Sequence[FileGroup]) -> list[FileGroup]:
    """Merge groups of one file each, which are left unchanged."""
    groups: dict[Hashable, FileGroup] = {}
    for inspected in file_groups:
        empty = replace(inspected, files=[], row_group_sizes=[])
        group = groups.setdefault(_get_group_key(inspected), empty)
        group.files += inspected.files
        group.row_group_sizes += inspected.row_group_sizes
        if group.dialect and inspected.dialect:
            lines = group.dialect.skipped_lines + inspected.dialect.skipped_lines
            group.dialect = replace(group.dialect, skipped_lines=tuple(dict.fromkeys(lines)))
    return list(groups.values())


def _get_group_key(group: FileGroup) -> Hashable:
    fields = tuple((column.name, column.type) for column in group.parquet_schema or ())
    partition_columns = group.files[0].partition_columns
    return group.format, group.dialect, fields, tuple(group.options), partition_columns
