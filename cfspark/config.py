"""Load and validate the settings from a TOML file and `--set` assignments."""

from __future__ import annotations

import difflib
import re
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from functools import reduce
from pathlib import Path
from typing import Any, Self, TypeVar

from pydantic import Field, SerializeAsAny, ValidationError, model_validator

from cfspark.common.errors import InputError
from cfspark.common.redaction import is_withheld, redact_settings
from cfspark.common.settings import Settings
from cfspark.data.feedback import FeedbackSettings
from cfspark.evaluation.comparison import EvaluationSettings
from cfspark.evaluation.tuning import TuningSettings
from cfspark.ingest.source_settings import AuxiliarySource, EventSource, TableSource
from cfspark.models.base import Model
from cfspark.models.fitting import Limits
from cfspark.models.registry import DEFAULT_MODELS, MODEL_REGISTRY, REPEAT_MODELS
from cfspark.recommendation.recommender import RecommendSettings
from cfspark.recommendation.rules import RuleSettings
from cfspark.storage.directory import OutputSettings
from cfspark.storage.gates import GateSettings

TomlTable = dict[str, Any]
SettingsType = TypeVar("SettingsType", bound=Settings)


class InputSettings(FeedbackSettings, EventSource):
    """The table of ratings or events."""

    def derive_source(self, path: str) -> EventSource:
        """A source at `path` with this input's reader settings and column mapping."""
        fields = self.model_dump(include=set(EventSource.model_fields) - {"table", "window"})
        if self.path is None:
            fields |= {"format": None, "options": {}}
        return AuxiliarySource(**fields | {"path": path})


class UserTableSettings(TableSource):
    """A table with a row per user. Users with no interactions get the fallback list."""

    segments: list[str] = Field(default=[])
    """Columns by whose values the metrics are broken down."""

    @property
    def is_configured(self) -> bool:
        return bool(self.path or self.table or self.format)


class ItemTableSettings(UserTableSettings):
    """A table with a row per item, for titles, categories and availability."""

    category: str | None = None
    """The category column, if it is not detected by name. Of `A|B`, the first is used."""


class Config(Settings):
    input: InputSettings = Field(default_factory=InputSettings)
    items: ItemTableSettings = Field(default_factory=ItemTableSettings)
    users: UserTableSettings = Field(default_factory=UserTableSettings)
    output: OutputSettings = Field(default_factory=OutputSettings)
    recommend: RecommendSettings = Field(default_factory=RecommendSettings)
    rules: RuleSettings = Field(default_factory=RuleSettings)
    evaluate: EvaluationSettings = Field(default_factory=EvaluationSettings)
    tune: TuningSettings = Field(default_factory=TuningSettings)
    gates: GateSettings = Field(default_factory=GateSettings)
    limits: Limits = Field(default_factory=Limits)
    spark: dict[str, str] = Field(default={}, repr=False)
    """Spark configuration properties, such as `"spark.driver.memory" = "8g"`."""
    models: dict[str, SerializeAsAny[Model]]
    optional: frozenset[str] = Field(frozenset(), exclude=True)
    """The default models that the user did not name, which a run may skip."""

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        names = ", ".join(self.models)
        if self.recommend.serve not in ("best", *self.models):
            raise ValueError(f'recommend.serve is "{self.recommend.serve}". The models are {names}')
        for name, model in self.models.items():
            for component in model.parts:
                if component not in self.models or self.models[component].parts:
                    raise ValueError(
                        f'models.{name} cannot blend "{component}". The models are {names}'
                    )
        dependent_keys = {
            "items": ["rules.available", "rules.per_category", "items.segments"],
            "users": ["recommend.fill_by", "users.segments"],
        }
        for table, keys in dependent_keys.items():
            for key in keys if not getattr(self, table).is_configured else []:
                group, _, field_name = key.partition(".")
                if getattr(getattr(self, group), field_name):
                    raise ValueError(f"{key} needs a table of {table}: set {table}.path")
        return self


def load_config(
    path: Path | None,
    assignments: Sequence[str],
    base: TomlTable | None = None,
    overrides: TomlTable | None = None,
) -> Config:
    """Merge `base`, the file at `path`, `assignments` and `overrides`. Later values win."""
    raw_settings = _merge_tables(_merge_sources(path, assignments, base or {}), overrides or {})
    tables = raw_settings.get("models", {})
    if not isinstance(tables, dict) or not all(
        isinstance(table, dict) for table in tables.values()
    ):
        raise InputError(
            "Each model is a table, such as [models.item_cf] or --set models.item_cf.KEY=VALUE."
        )
    if "optional" in raw_settings or not isinstance(raw_settings.get("spark", {}), dict):
        raise InputError(
            _describe_unknown_key(("optional" if "optional" in raw_settings else "spark",), Config)
        )
    recommend = _get_subtable(raw_settings, "recommend")
    named_models = [*tables, str(recommend.get("serve"))]
    defaults = DEFAULT_MODELS | (REPEAT_MODELS if recommend.get("repeats") is True else {})
    return _validate_settings(
        Config,
        raw_settings
        | {
            "models": _build_models(tables, defaults),
            "spark": dict(_flatten_spark_settings(raw_settings.get("spark", {}))),
            "optional": frozenset(defaults.keys() - set(named_models)),
        },
    )


def load_spark_settings(path: Path | None, assignments: Sequence[str]) -> dict[str, str]:
    """Only `[spark]`, of settings that may be incomplete without those of a stored run."""
    raw_settings = _merge_sources(path, assignments, {})
    return dict(_flatten_spark_settings(_get_subtable(raw_settings, "spark")))


def _merge_sources(path: Path | None, assignments: Sequence[str], base: TomlTable) -> TomlTable:
    tables = [_read_toml(path) if path else {}, *map(_parse_assignment, assignments)]
    return reduce(_merge_tables, tables, base)


def drop_withheld_settings(table: TomlTable) -> TomlTable:
    """Settings to reuse: `table` redacted, without its unset keys and withheld `spark` values.

    A withheld path or reader option keeps its placeholder, so that reading that source fails until
    the value is given again.
    """
    settings = _drop_unset_keys(redact_settings(table))
    if "spark" in settings:
        spark = settings["spark"]
        settings["spark"] = {key: value for key, value in spark.items() if not is_withheld(value)}
    return settings


def _drop_unset_keys(table: TomlTable) -> TomlTable:
    return {
        key: _drop_unset_keys(value) if isinstance(value, dict) else value
        for key, value in table.items()
        if value is not None
    }


def _build_models(tables: dict[str, TomlTable], defaults: dict[str, TomlTable]) -> dict[str, Model]:
    """Tables with a `kind` replace the default set. Others override keys of a default model."""
    selected = {} if any("kind" in table for table in tables.values()) else dict(defaults)
    for name, table in tables.items():
        if (
            not re.fullmatch(r"[A-Za-z]\w{0,63}", name.replace("-", "_"), re.ASCII)
            or name == "best"
        ):
            raise InputError(f'A model cannot be called "{name}". Use letters, digits, _ and -.')
        if "kind" not in table and name not in defaults:
            raise InputError(
                f"models.{name} needs a kind ({', '.join(MODEL_REGISTRY)}), as it is not one "
                f"of the default models ({', '.join(defaults)})."
            )
        selected[name] = table if "kind" in table else defaults[name] | table
    models = {}
    for name, table in selected.items():
        if (model_class := MODEL_REGISTRY.get(str(table["kind"]))) is None:
            raise InputError(
                f'models.{name}.kind is "{table["kind"]}". '
                f"The kinds are {', '.join(MODEL_REGISTRY)}."
            )
        models[name] = _validate_settings(model_class, table, ("models", name))
    return models


def _get_subtable(raw_settings: TomlTable, name: str) -> TomlTable:
    return raw_settings[name] if isinstance(raw_settings.get(name), dict) else {}


def _read_toml(path: Path) -> TomlTable:
    try:
        return tomllib.loads(path.read_text("utf-8-sig"))
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read the settings in {path}: {error}") from error


def _parse_assignment(assignment: str) -> TomlTable:
    """Parse KEY=VALUE. KEY is a dotted TOML key. A VALUE that is not TOML is a string."""
    key, separator, text = (part.strip() for part in assignment.partition("="))
    try:
        nested = tomllib.loads(f"{key} = 0" if separator else "=")
    except ValueError:
        # The text after the key may be a secret, so the message omits it.
        prefix = re.split(r"[^\w.-]", key)[0]
        raise InputError(
            f'--set takes KEY=VALUE, such as recommend.k=20. Check the one that starts "{prefix}".'
        ) from None
    try:
        value = tomllib.loads(f"value = {text}")["value"]
    except ValueError:
        value = text
    leaf = nested
    while isinstance(child := next(iter(leaf.values())), dict):
        leaf = child
    leaf[next(iter(leaf))] = (
        value if isinstance(value, bool | int | float | list | dict | str) else text
    )
    return nested


def _merge_tables(base: TomlTable, overrides: TomlTable) -> TomlTable:
    merged = dict(base)
    for key, value in overrides.items():
        are_tables = isinstance(value, dict) and isinstance(base.get(key), dict)
        merged[key] = _merge_tables(base[key], value) if are_tables else value
    return merged


def _flatten_spark_settings(
    table: Mapping[str, Any], prefix: str = ""
) -> Iterator[tuple[str, str]]:
    """Spark properties as (key, value), from quoted keys or from nested tables."""
    for key, value in table.items():
        if isinstance(value, dict):
            yield from _flatten_spark_settings(value, f"{prefix}{key}.")
        else:
            text = str(value).lower() if isinstance(value, bool) else str(value)
            yield f"spark.{(prefix + key).removeprefix('spark.')}", text


def _validate_settings(
    settings_class: type[SettingsType], raw_settings: TomlTable, prefix: tuple[str, ...] = ()
) -> SettingsType:
    try:
        return settings_class.model_validate(raw_settings)
    except ValidationError as failure:
        error = failure.errors()[0]
    path = tuple(map(str, error["loc"]))
    if error["type"] == "extra_forbidden":
        raise InputError(_describe_unknown_key(path, settings_class, prefix))
    key = ".".join(prefix + path[: 1 if prefix else 2])
    reason = error["msg"].removeprefix("Value error, ").replace("Input should", "it should")
    raise InputError(f"{key}: {reason}." if key else f"{reason}.")


def _describe_unknown_key(
    path: tuple[str, ...], settings_class: type[Settings], prefix: tuple[str, ...] = ()
) -> str:
    valid_keys = []
    for name, field in settings_class.model_fields.items():
        nested_fields = getattr(field.annotation, "model_fields", {})
        valid_keys += [] if field.exclude else [name, *(f"{name}.{key}" for key in nested_fields)]
    (nearest,) = difflib.get_close_matches(".".join(path), valid_keys, 1, cutoff=0)
    unknown_key, suggestion = ".".join(prefix + path), ".".join((*prefix, nearest))
    return f"There is no setting {unknown_key}. The nearest is {suggestion}."
