"""Business rules. They apply during top-K selection, so that each user still gets K items."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pydantic import Field

from cfspark.common.errors import InputError
from cfspark.common.settings import Duration, Settings
from cfspark.common.timestamps import parse_duration
from cfspark.data.interactions import Interactions
from cfspark.distributed.collectives import all_gather_vector, all_reduce, get_row_indexes
from cfspark.distributed.top_k import TopKSpec
from cfspark.distributed.values import Broadcast, Partitioned, map_broadcasts, map_partitions
from cfspark.ingest.id_text import match_spellings, normalize_numbers, to_text
from cfspark.kernels.csr import CsrBlock


class RuleSettings(Settings):
    available: str | None = None
    """A Spark SQL condition on the item table, such as `stock > 0`. Only items that satisfy it are
    recommended."""
    sold_within: Duration | None = None
    """Recommend only items that have a positive interaction within this duration."""
    blocked_items: list[str | int] = Field(default=[])
    """Items that are never recommended."""
    blocked_pairs: str | None = None
    """A file of (user, item) pairs that are never recommended."""
    per_category: int | None = Field(None, ge=1)
    """The maximum number of items of one category in a list. An item counts under its first
    category."""
    users: str | None = None
    """A file of user ids. Only these users get recommendations."""


@dataclass(frozen=True)
class Rules:
    """The rule settings, with the data that was loaded for them."""

    settings: RuleSettings = field(default_factory=RuleSettings)
    available: Partitioned[np.ndarray] | None = None
    """The mask of the items that satisfy `settings.available`."""
    blocked_pairs: Partitioned[CsrBlock] | None = None
    categories: Broadcast[np.ndarray] | None = None
    """Each item's category code, or -1."""

    def build_top_k_spec(
        self,
        data: Interactions,
        k: int,
        repeats: bool,
        user_mask: Partitioned[np.ndarray] | None = None,
    ) -> TopKSpec:
        """`repeats` allows seen items. `user_mask` selects the users; None selects all."""
        exclusions = [] if self.blocked_pairs is None else [self.blocked_pairs]
        exclusions += [] if repeats else [data.seen]
        max_per_group = self.settings.per_category or 0
        return TopKSpec(
            k,
            priority=data.popularity,
            excluded=map_partitions(_merge_exclusions, *exclusions) if exclusions else None,
            row_mask=user_mask,
            column_mask=self._build_item_mask(data),
            groups=self.categories if max_per_group else None,
            max_per_group=max_per_group,
        )

    def _build_item_mask(self, data: Interactions) -> Broadcast[np.ndarray] | None:
        """The items that every rule allows, or None if no rule restricts them."""
        masks = [] if self.available is None else [all_gather_vector(self.available)]
        items = data.id_mapping.items
        item_indexes = get_row_indexes(items.ids)
        if items.representable_count < items.size:
            masks.append(all_gather_vector(item_indexes.map(np.less, items.representable_count)))
        if blocked_ids := [str(item) for item in self.settings.blocked_items]:
            matches = item_indexes.map(_find_matching_items, items.ids, blocked_ids)
            masks.append(matches.all_gather().map(_build_unblocked_mask, blocked_ids, items.size))
        if duration := self.settings.sold_within:
            if data.now is None:
                raise InputError(
                    f'rules.sold_within = "{duration}" needs timestamps, and the input has none. '
                    "Name their column with --set input.time=NAME."
                )
            data.require_clock_times("rules.sold_within")
            start_time = data.now - parse_duration(duration)
            counts = data.merged.map(_count_positives, start_time, data.reference_time, items.size)
            masks.append(all_reduce(counts, items.size))
        if not masks:
            return None
        return map_broadcasts(lambda *arrays: np.logical_and.reduce(arrays), *masks).persist()


def _merge_exclusions(*blocks: CsrBlock) -> CsrBlock:
    if len(blocks) == 1:
        return blocks[0]
    return CsrBlock.stack_columns([block.with_data() for block in blocks])


def _find_matching_items(indexes: np.ndarray, ids: pa.Array, blocked_ids: list[str]) -> pa.Table:
    """The index and id of each item that equals one of `blocked_ids` in any numeric notation."""
    ids = to_text(ids)
    blocked_keys = normalize_numbers(pa.array(blocked_ids, ids.type))
    items = pa.table({"index": indexes, "id": ids})
    return items.filter(pc.is_in(normalize_numbers(ids), blocked_keys))


def _build_unblocked_mask(
    matches: list[pa.Table], blocked_ids: list[str], item_count: int
) -> np.ndarray:
    items = pa.concat_tables(matches)
    ids = items["id"].combine_chunks()
    is_blocked = pc.is_in(ids, match_spellings(pa.array(blocked_ids, ids.type), ids))
    mask = np.ones(item_count, bool)
    mask[items["index"].filter(is_blocked).to_numpy()] = False
    return mask


def _count_positives(
    block: CsrBlock, start_time: int, end_time: int, item_count: int
) -> np.ndarray:
    """Each item's positive interactions from `start_time` to `end_time`, inclusive."""
    times = block.data["time"]
    is_counted = block.data["liked"] & (times >= start_time) & (times <= end_time)
    return np.bincount(block.indices[is_counted], minlength=item_count)
