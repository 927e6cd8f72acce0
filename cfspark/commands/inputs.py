"""Reading all of a job's sources into one id mapping."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from cfspark.commands.entity_tables import build_protocol, get_table_sources, read_entity_table
from cfspark.common.errors import InputError
from cfspark.common.progress import Progress
from cfspark.config import Config
from cfspark.data.entity_table import get_boolean_column
from cfspark.data.events import EventTable
from cfspark.data.id_mapping import AXES, IdMapping, IdSource, build_id_mapping
from cfspark.data.matching import SourceRole, check_source_matches
from cfspark.distributed.values import Partitioned
from cfspark.evaluation.comparison import EvaluationProtocol
from cfspark.ingest.column_mapping import SourceKind
from cfspark.ingest.event_reader import read_events
from cfspark.ingest.inspection import SourceListing, check_source
from cfspark.ingest.source_rows import SourceRows
from cfspark.ingest.source_settings import EventSource
from cfspark.ingest.value_parsing import infer_id_format
from cfspark.models.base import ModelState
from cfspark.models.fitting import estimate_footprint
from cfspark.storage.model_store import StoredModels

if TYPE_CHECKING:
    from pyspark.sql import SparkSession

_MAX_SMALL_INPUT_BYTES = 64 << 20
# Sources that cfspark wrote. If they match no id of the input, that is for the gates to detect.
_RUN_SOURCE_LABELS = {"previous": "the previous run's lists", "stored": "the stored models"}
_SOURCE_ROLES: dict[str, SourceRole] = {"test": "test", "pairs": "pairs"}


@dataclass(frozen=True)
class AuxiliaryInput:
    """A source of (user, item) rows besides the main input."""

    source: EventSource
    kind: SourceKind = "log"


@dataclass(frozen=True)
class Inputs:
    id_mapping: IdMapping
    rows: dict[str, SourceRows]
    event_tables: dict[str, EventTable]
    """Under "input", and under the name of each auxiliary input."""
    protocol: EvaluationProtocol
    titles: dict[str, Partitioned[pa.ChunkedArray]]
    user_table_mask: Partitioned[np.ndarray] | None
    """Selects the users in the user table."""
    rule_user_mask: Partitioned[np.ndarray] | None
    """Selects the users in `rules.users`."""
    states: dict[str, ModelState] = field(default_factory=dict)
    """The stored models' states. Their interactions are `event_tables["stored"]`."""
    match_rates: dict[str, dict[str, float]] = field(default_factory=dict)
    """By source name and axis, the fraction of the source's distinct ids that the input has."""


def check_inputs(
    config: Config, auxiliary_inputs: Mapping[str, AuxiliaryInput], as_of: int | None
) -> dict[str, SourceListing]:
    """List each source, and raise `InputError` for any fault that is detectable without Spark."""
    if not (config.input.path or config.input.table or config.input.format):
        raise InputError("There is no input. Name a file, directory or glob with --input PATH.")
    listings = {"input": check_source(config.input, as_of=as_of)}
    for key, source in get_table_sources(config).items():
        listings[key] = check_source(source, key)
    for name, auxiliary in auxiliary_inputs.items():
        listings[name] = check_source(auxiliary.source, kind=auxiliary.kind)
    return listings


def is_small_input(listings: Mapping[str, SourceListing]) -> bool:
    return 0 < listings["input"].byte_count < _MAX_SMALL_INPUT_BYTES


def read_inputs(
    spark: SparkSession,
    config: Config,
    as_of: int | None,
    auxiliary_inputs: Mapping[str, AuxiliaryInput],
    progress: Progress,
    stored: StoredModels | None = None,
    listings: Mapping[str, SourceListing] | None = None,
) -> Inputs:
    """`listings` is the result of `check_inputs`. A source that it lacks is listed here."""
    listings = listings or {}
    if config.rules.blocked_pairs:
        blocked = AuxiliaryInput(config.input.derive_source(config.rules.blocked_pairs), "pairs")
        auxiliary_inputs = {**auxiliary_inputs, "blocked": blocked}
    table_sources = get_table_sources(config)
    with progress.time_step("Read"):
        input_rows = read_events(spark, config.input, as_of=as_of, listing=listings.get("input"))
        # A small file cannot tell whether its 1.0 is a number or a version, but the input can.
        id_formats = {axis: infer_id_format(ids) for axis, ids in input_rows.samples.items()}
        auxiliary_rows = _read_auxiliary_inputs(
            spark, auxiliary_inputs, listings, id_formats, progress
        )
        entity_tables = {
            key: read_entity_table(spark, config, key, id_formats, progress, listings.get(key))
            for key in table_sources
        }
    progress.add_note(*input_rows.notes)
    for source_rows in auxiliary_rows.values():
        progress.add_note(*(f"{source_rows.name}: {note}" for note in source_rows.notes))

    with progress.time_step("Index"):
        rows = {"input": input_rows} | auxiliary_rows
        stored_tables = stored.entity_tables if stored else []
        sources: list[IdSource] = [*rows.values(), *entity_tables.values(), *stored_tables]
        models = stored.models if stored else config.models
        max_k = max([config.recommend.k, *config.evaluate.k])
        footprint = estimate_footprint(models.values(), max_k)
        id_mapping, source_indexes = build_id_mapping(sources, input_rows.counts.kept, footprint)
        names = [*rows, *entity_tables, *["stored"] * len(stored_tables)]
        labels = {name: source.name for name, source in rows.items()} | _RUN_SOURCE_LABELS
        labels |= {key: source.label for key, source in table_sources.items()}
        match_rates = _report_match_rates(id_mapping, names, labels, progress)
        _check_matches(id_mapping, sources, names, labels)
        event_tables = {
            name: EventTable.from_source(rows[name], indexes, id_mapping)
            for name, indexes in zip(rows, source_indexes, strict=False)
        }
        tables = {
            key: entity_tables[key].align_to_mapping(indexes, id_mapping)
            for key, indexes in zip(entity_tables, source_indexes[len(rows) :], strict=False)
        }
        states: dict[str, ModelState] = {}
        if stored:
            stored_indexes = source_indexes[-len(stored_tables) :]
            event_tables["stored"], states = stored.load(id_mapping, stored_indexes)
        user_table, rule_users = tables.get("users"), tables.get("rules.users")
        return Inputs(
            id_mapping=id_mapping,
            rows=rows,
            event_tables=event_tables,
            protocol=build_protocol(config, tables, event_tables.get("blocked")),
            titles={axis: tables[f"{axis}s"]["title"] for axis in AXES if f"{axis}s" in tables},
            user_table_mask=get_boolean_column(user_table, "listed") if user_table else None,
            rule_user_mask=get_boolean_column(rule_users, "listed") if rule_users else None,
            states=states,
            match_rates=match_rates,
        )


def _read_auxiliary_inputs(
    spark: SparkSession,
    auxiliary_inputs: Mapping[str, AuxiliaryInput],
    listings: Mapping[str, SourceListing],
    id_formats: Mapping[str, str],
    progress: Progress,
) -> dict[str, SourceRows]:
    rows = {}
    for name, auxiliary in auxiliary_inputs.items():
        try:
            rows[name] = read_events(
                spark,
                auxiliary.source,
                kind=auxiliary.kind,
                id_formats=id_formats,
                listing=listings.get(name),
            )
        except InputError as error:
            if name != "previous":
                raise
            progress.add_note(f"The served run's lists are damaged; using its manifest. {error}")
    return rows


def _report_match_rates(
    id_mapping: IdMapping, names: list[str], labels: Mapping[str, str], progress: Progress
) -> dict[str, dict[str, float]]:
    """Print and return the match rate of each source. `names` are in the order of indexing."""
    match_rates: dict[str, dict[str, float]] = {}
    for position, name in enumerate(names[1:], 1):
        match_rates.setdefault(name, {}).update(id_mapping.get_match_rates(position))
    for name, rates in match_rates.items():
        summary = " and ".join(f"{rate:.1%} of {axis} ids" for axis, rate in rates.items())
        progress.print_message(f"Match rate of {labels[name]}: {summary} are in the input.")
    return match_rates


def _check_matches(
    id_mapping: IdMapping, sources: list[IdSource], names: list[str], labels: Mapping[str, str]
) -> None:
    """Raise `InputError` for a user-supplied source that matches nothing on an axis."""
    # A source may name only cold ids that an earlier one of these sources introduces.
    reference_names = [name for name in ("items", "users", "test") if name in names]
    other_names = [
        name for name in names[1:] if name not in (*reference_names, *_RUN_SOURCE_LABELS)
    ]
    for count, name in enumerate([*reference_names, *other_names]):
        references = [names.index(reference) for reference in reference_names[:count]]
        role = _SOURCE_ROLES.get(name, "other")
        check_source_matches(id_mapping, sources, role, labels[name], names.index(name), references)
