"""The base class of all settings. Each subclass is declared in the module that uses it."""

import json
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, ConfigDict

from cfspark.common.timestamps import parse_duration


class Settings(BaseModel):
    """An immutable group of keys. Attribute docstrings generate the settings reference."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        use_attribute_docstrings=True,
        defer_build=True,
        ser_json_inf_nan="strings",
    )

    def to_dict(self) -> dict[str, Any]:
        """Return JSON-compatible values, which validate back to equal settings."""
        return json.loads(self.model_dump_json())


def _validate_duration(text: str) -> str:
    parse_duration(text)
    return text


Duration = Annotated[str, AfterValidator(_validate_duration)]
