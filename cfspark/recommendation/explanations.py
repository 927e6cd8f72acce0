"""The decomposition of a score into the contributions of items, neighbours or models."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from cfspark.data.id_mapping import AxisMapping
from cfspark.distributed.product import SparseProduct
from cfspark.distributed.top_k import TopKSpec
from cfspark.distributed.values import Partitioned, zip_partitions
from cfspark.kernels.csr import CsrBlock
from cfspark.kernels.tables import IndexedRows
from cfspark.models.base import FittedModel
from cfspark.models.blend import Blend, combine_candidates, get_candidates

_UNLIMITED_COUNT = 2**31 - 1


class Contribution(NamedTuple):
    share: float
    source_type: str
    """One of "item", "user" and "model"."""
    source: Any
    """The id, or the model's name."""


class Explanation(NamedTuple):
    score: float | None
    """None if the model gives the pair no score."""
    contributions: list[Contribution]
    """In descending order."""


def build_reasons_column(
    fit: FittedModel, recommendations: Partitioned[CsrBlock], max_count: int
) -> Partitioned[pa.Array]:
    """For each recommendation, the `max_count` history items that contribute most to its score.

    The list is empty for a fallback entry, and for a model that is not an item-based product.
    """
    scores = fit.build_scores() if fit.model.contribution_axis == "item" else None
    if isinstance(scores, SparseProduct):
        contributions = scores.compute_contributions(recommendations, max_count)
    else:
        contributions = recommendations.map(lambda block: CsrBlock.create_empty(len(block.indices)))
    reasons = contributions.map(_select_reasons, recommendations).persist()
    return _attach_ids(reasons, fit.data.id_mapping.items)


def explain_pair(fit: FittedModel, pair: Partitioned[CsrBlock], spec: TopKSpec) -> Explanation:
    """Explain the score of the one entry in `pair`. A blend's score depends on `spec`."""
    if isinstance(fit.model, Blend):
        return _explain_blend(fit, fit.model, pair, spec)
    axis, contribution_lists = fit.model.contribution_axis, None
    if axis:
        rows = fit.model.compute_contributions(fit, pair, _UNLIMITED_COUNT).persist()
        contribution_lists = _attach_ids(rows, fit.data.id_mapping[axis], f"{axis}_id")
    blocks = zip_partitions(fit.build_scores().score_pairs(pair), contribution_lists).collect()
    ((score, lists),) = ((scores.item(), lists) for scores, lists in blocks if len(scores))
    if np.isnan(score):
        return Explanation(None, [])
    if axis is None:
        return Explanation(float(score), [])
    entries = lists[0].as_py()
    return Explanation(
        float(score), [Contribution(entry["share"], axis, entry[f"{axis}_id"]) for entry in entries]
    )


def _explain_blend(
    fit: FittedModel, model: Blend, pair: Partitioned[CsrBlock], spec: TopKSpec
) -> Explanation:
    part_scores = [
        combine_candidates({name: get_candidates(fit.parts[name], spec)}, {name: weight})
        for name, weight in model.weights.items()
    ]
    blocks = zip_partitions(*(scores.score_pairs(pair) for scores in part_scores)).collect()
    shares = {
        name: float(share)
        for name, share in zip(model.weights, np.concatenate(blocks, axis=1)[:, 0], strict=True)
        if not np.isnan(share)
    }
    names = sorted(shares, key=lambda name: -shares[name])
    return Explanation(
        sum(shares.values()) if shares else None,
        [Contribution(shares[name], "model", name) for name in names],
    )


def _select_reasons(contributions: CsrBlock, recommendations: CsrBlock) -> CsrBlock:
    """The positive contributions to recommendations that are not from the fallback."""
    has_score = contributions.repeat_per_entry(~np.isnan(recommendations.values))
    return contributions.filter_entries((contributions.values > 0) & has_score)


def _attach_ids(
    contributions: Partitioned[CsrBlock], axis: AxisMapping, id_field: str = "item_id"
) -> Partitioned[pa.Array]:
    """Each row of `contributions` as a list of (`id_field`, share) structs."""

    def build_lists(block: CsrBlock, ids: IndexedRows[pa.Array]) -> pa.Array:
        fields = [ids.take_rows(block.indices), pa.array(block.values)]
        structs = pa.StructArray.from_arrays(fields, [id_field, "share"])
        return pa.ListArray.from_arrays(block.indptr.astype(np.int32), structs)

    requested = contributions.map(lambda block: block.indices)
    return contributions.map(build_lists, axis.gather_ids(requested))
