"""Print docs/settings.md, from the types that declare the settings."""

import inspect
import json
from collections.abc import Iterator
from typing import Any

from cfspark.common.settings import Settings
from cfspark.config import Config
from cfspark.models.registry import DEFAULT_MODELS, MODEL_REGISTRY

OPENING = """\
# Settings

<!-- Made by: python scripts/settings_reference.py > docs/settings.md -->

Every key has a default, and no file is needed. Give a TOML file with `-c FILE.toml`, and single
keys with `--set group.key=value`, which wins over the file. Paths are relative to the folder that
you run in. A span is a number and a unit (`s`, `m`, `h`, `d`, `w`, `y`), such as `"30d"`. A
half-life is a span, or a share of the median row's age such as `"20%"`, which does nothing where
rows have no times. Each range is also a limit: past it, the run stops before Spark starts.
"""
MODELS = """\
## `[models.NAME]`

Tables with a `kind` replace the default set. Keys without one amend the default model of that
name, as in `--set models.item_cf.neighbours=50`. The same keys are the keywords of the Python
classes. This is the default set; `als_ratings` joins it only where the input has ratings.
"""
_BOUNDS = {"minimum": "≥", "exclusiveMinimum": ">", "maximum": "≤", "exclusiveMaximum": "<"}
_TYPES = {"string": "text", "integer": "whole number", "array": "list", "object": "table"}


def page() -> Iterator[str]:
    yield OPENING
    for name, field in Config.model_fields.items():
        if inspect.isclass(field.annotation) and issubclass(field.annotation, Settings):
            yield f"## `[{name}]`\n\n{table(field.annotation)}"
    yield f"## `[spark]`\n\n{Config.model_fields['spark'].description}\n"
    yield f"{MODELS}\n```toml\n[models]"
    for name, keys in DEFAULT_MODELS.items():
        yield f"{name} = {{ {', '.join(f'{key} = {json.dumps(keys[key])}' for key in keys)} }}"
    yield "```\n"
    for kind, model in MODEL_REGISTRY.items():
        yield f'### `kind = "{kind}"`\n\n{inspect.getdoc(model)}\n\n{table(model)}'


def table(group: type[Settings]) -> str:
    rows = ["| Key | Default | Takes | Meaning |", "|---|---|---|---|"]
    for key, schema in group.model_json_schema()["properties"].items():
        default = schema.get("default")
        shown = "" if default is None else f"`{json.dumps(default)}`"
        meaning = " ".join(schema.get("description", "").split()).replace("|", r"\|")
        rows += [f"| `{key}` | {shown} | {takes(schema)} | {meaning} |"] * (key != "kind")
    return "\n".join(rows) + "\n"


def takes(schema: dict[str, Any]) -> str:
    if "anyOf" in schema:
        return " or ".join(takes(own) for own in schema["anyOf"] if own.get("type") != "null")
    if "enum" in schema or "const" in schema:
        return ", ".join(f"`{json.dumps(own)}`" for own in schema.get("enum") or [schema["const"]])
    bounds = [f"{sign} {schema[name]:,.15g}" for name, sign in _BOUNDS.items() if name in schema]
    return f"{_TYPES.get(schema['type'], schema['type'])} {', '.join(bounds)}".strip()


if __name__ == "__main__":
    print("\n".join(page()).rstrip())
