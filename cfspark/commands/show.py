"""`cfspark show`: a user's history and recommendations, or similar items. It starts no Spark."""

from __future__ import annotations

import json
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

from cfspark.common.timestamps import format_timestamp
from cfspark.report.terminal import print_message, print_table
from cfspark.storage.directory import resolve_directory
from cfspark.storage.lookup import (
    Entity,
    History,
    HistoryEntry,
    RankedItem,
    RunReader,
    format_label,
)
from cfspark.storage.pointer import require_run

_MAX_TABLE_COLUMNS = 3


@dataclass(frozen=True)
class _EntityDetails:
    run_id: str
    served_model: str | None
    axis: str
    entity: Entity
    history: History | None
    """None for an item."""
    lists: dict[str, list[RankedItem]]
    """By model name."""
    item_titles: dict[Any, str | None]


def show_entity(path: str, axis: str, query: str, model: str | None, as_json: bool = False) -> None:
    """`query` is an id or a title. With `model` None, every model's list is shown."""
    details = _read_details(RunReader(require_run(resolve_directory(path))), axis, query, model)
    if as_json:
        print(json.dumps(_build_json(details), indent=2, default=str))
    else:
        _print_details(details)


def _read_details(reader: RunReader, axis: str, query: str, model: str | None) -> _EntityDetails:
    model_names, entity = reader.select_models(model), reader.find_entity(axis, query)
    lists = {name: reader.read_ranked_items(name, axis, entity) for name in model_names}
    item_ids = [item.item_id for items in lists.values() for item in items]
    k = reader.metadata.recommend["k"]
    return _EntityDetails(
        run_id=reader.run.directory.name,
        served_model=reader.run.manifest.served,
        axis=axis,
        entity=entity,
        history=reader.read_history(entity, k) if axis == "user" else None,
        lists={name: items for name, items in lists.items() if items or axis == "user"},
        item_titles=reader.read_titles("item", item_ids),
    )


def _build_json(details: _EntityDetails) -> dict[str, Any]:
    document: dict[str, Any] = {
        "run": details.run_id,
        "served": details.served_model,
        f"{details.axis}_id": details.entity.id,
        "title": details.entity.title,
    }
    if details.history:
        document["seen"] = details.history.item_count
        document["history"] = [
            {"item_id": entry.item.id, "title": entry.item.title}
            | {
                name: format_timestamp(int(value)) if name == "time" else value
                for name, value in entry.field_values.items()
            }
            for entry in details.history.entries
        ]
    document["lists"] = {
        name: [
            {"item_id": item.item_id, "title": details.item_titles[item.item_id]}
            | {"rank": item.rank, "score": item.score, **item.other_columns}
            for item in items
        ]
        for name, items in details.lists.items()
    }
    return document


def _print_details(details: _EntityDetails) -> None:
    label, columns = details.entity.label, {}
    if details.history:
        print_message(f"User {label} has interacted with {details.history.item_count:,} items.")
        columns["history"] = [_format_history_entry(entry) for entry in details.history.entries]
    else:
        print_message(f"Items similar to {label}:")
    for name, items in details.lists.items():
        header = f"{name} (served)" if name == details.served_model else name
        columns[header] = [_format_item(item, details.item_titles[item.item_id]) for item in items]
    if not columns:
        print_message("No model has similar items for this item.")
    all_headers = list(columns)
    for start in range(0, len(all_headers), _MAX_TABLE_COLUMNS):
        headers = all_headers[start : start + _MAX_TABLE_COLUMNS]
        rows = list(zip_longest(*(columns[header] for header in headers)))
        print_message()
        print_table(headers, rows, left=len(headers))


def _format_history_entry(entry: HistoryEntry) -> str:
    rating = entry.field_values.get("rating")
    return entry.item.label + ("" if rating is None else f" ★{rating:g}")


def _format_item(item: RankedItem, title: str | None) -> str:
    score = "fill" if item.score is None else f"{item.score:.4g}"
    return f"{item.rank:>2} {format_label(item.item_id, title)} {score}"
