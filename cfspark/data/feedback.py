"""Settings that decide how events become interactions."""

from __future__ import annotations

import re
from typing import Annotated

from pydantic import AfterValidator, Field

from cfspark.common.settings import Settings
from cfspark.common.timestamps import TimeFormat, parse_duration
from cfspark.data.events import Duplicates


def _validate_half_life(half_life: str) -> str:
    percentage = re.fullmatch(r"(\d+(?:\.\d+)?)%", half_life)
    if not (percentage and float(percentage[1])):
        parse_duration(half_life)
    return half_life


HalfLife = Annotated[str, AfterValidator(_validate_half_life)]
"""A duration such as "30d", or a percentage of the median interaction age such as "20%". A
percentage suits a log of any length, and has no effect if the rows have no timestamps."""


class FeedbackSettings(Settings):
    liked_from: float = 0
    """The minimum rating of a positive interaction. An item with a lower rating is only seen."""
    duplicates: Duplicates = "auto"
    """How duplicate rows merge. `auto` takes the latest rating, or without timestamps the mean
    rating, or without ratings the sum of the weights."""
    time_format: TimeFormat = "auto"
    """The order of dates such as 01/02/2024, or the unit of numeric timestamps. With "auto"
    it is inferred from the entire column. "ordinal" is a position in each user's history."""
    min_user_items: int = Field(1, ge=0)
    """Users with fewer items are excluded from training. They still get recommendations."""
    min_item_users: int = Field(1, ge=0)
    """Items with fewer users are excluded from training."""
    max_user_items: int | None = Field(None, ge=1)
    """Users with more items are excluded from training. They still get recommendations. By default
    the limit excludes only outliers, such as bots."""
