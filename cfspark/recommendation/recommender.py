"""From any model's scores to recommendations: top-K selection, the fallback and output tables."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

import numpy as np
import pyarrow as pa
from pydantic import Field

from cfspark.common.settings import Settings
from cfspark.data.dataframes import build_entry_table, get_id_sql_type, get_ranks_and_scores
from cfspark.data.entity_table import CategoricalColumn
from cfspark.data.feedback import HalfLife
from cfspark.data.id_mapping import IdMapping
from cfspark.data.interactions import Interactions
from cfspark.distributed.collectives import partition_vector, transpose_matrix
from cfspark.distributed.output import OutputTable
from cfspark.distributed.product import SparseProduct
from cfspark.distributed.top_k import StoredScores, TopKSpec
from cfspark.distributed.values import Partitioned
from cfspark.kernels.csr import CsrBlock
from cfspark.kernels.fallback import extend_lists, rank_candidates
from cfspark.kernels.top_k import CandidateIndex, RowConstraints
from cfspark.models.base import FittedModel
from cfspark.models.neighbours import POSITIVE_SUM
from cfspark.recommendation.explanations import build_reasons_column

MAX_K = 10_000


class RecommendSettings(Settings):
    k: int = Field(10, ge=1, le=MAX_K)
    """The number of recommendations for each user."""
    fill: Literal["popular", "none"] = "popular"
    """The fallback, which completes lists with fewer than `k` items, such as a cold user's."""
    fill_half_life: HalfLife | None = "5%"
    """The half-life of a positive interaction in the fallback's popularity ranking."""
    fill_by: str | None = None
    """A column of the user table. A cold user first gets the items that are popular among users
    with the same value."""
    repeats: bool = False
    """Allow recommendations of items that the user has already seen."""
    similar: int = Field(10, ge=0, le=MAX_K)
    """The number of rows per id in `similar_items` and `similar_users`, up to the model's
    `neighbours`."""
    reasons: int = Field(0, ge=0, le=100)
    """For item-based models, add to each row this many of the history items that contribute most to
    its score."""
    serve: str = "best"
    """The model whose recommendations consumers should read: `"best"`, or a model's name."""
    others: bool = True
    """Also write the recommendations of the models that are not served."""


@dataclass(eq=False)
class Recommender:
    """Applies one `TopKSpec` and fallback to any model. A fallback entry has the value NaN."""

    data: Interactions
    top_k: TopKSpec
    settings: RecommendSettings
    user_groups: CategoricalColumn | None = None
    """The user table's `fill_by` column."""
    _group_fallback: Partitioned[CsrBlock] | None = field(default=None, init=False, repr=False)

    def recommend(self, fit: FittedModel) -> Partitioned[CsrBlock]:
        return self.add_fallback(fit.build_scores().select_top_k(self.top_k))

    def add_fallback(self, recommendations: Partitioned[CsrBlock]) -> Partitioned[CsrBlock]:
        if self.settings.fill == "none":
            return recommendations.map(lambda block: block.with_data(value=block.values))
        if self.user_groups is not None and self._group_fallback is None:
            self._group_fallback = self._build_group_fallback(self.user_groups)
        return recommendations.map(
            _append_fallback,
            self._group_fallback,
            self.data.compute_recent_popularity(self.settings.fill_half_life),
            self.top_k.build_row_constraints(recommendations.map(len)),
            self.top_k.build_candidate_index(),
        )

    def _build_group_fallback(self, groups: CategoricalColumn) -> Partitioned[CsrBlock]:
        """For each cold user, the most popular items in the user's group."""
        data, item_count = self.data, self.data.id_mapping.items.size
        memberships = partition_vector(groups.codes, data.id_mapping.partition_count).map(
            lambda codes: CsrBlock.from_lengths(codes >= 0, codes[codes >= 0])
        )
        positives = data.get_positive_matrix(False, self.settings.fill_half_life)
        ones = data.popularity.map(np.ones_like)
        members = transpose_matrix(memberships, groups.count)
        group_popularity = SparseProduct(
            members, positives.rows, POSITIVE_SUM, item_count, positives.entry_count, None, ones
        )
        # 2K items, so that K remain for a user who has blocked some of them.
        group_spec = replace(self.top_k, k=2 * self.top_k.k, excluded=None, row_mask=None)
        group_items = group_popularity.select_top_k(group_spec).persist()
        cold_memberships = memberships.map(
            lambda block, seen: block.filter_entries(block.repeat_per_entry(seen.lengths == 0)),
            data.seen,
        )
        entry_count = groups.count * group_spec.k
        scores = SparseProduct(
            cold_memberships, group_items, POSITIVE_SUM, item_count, entry_count, None, ones
        )
        return scores.select_top_k(self.top_k).persist()


def _append_fallback(
    block: CsrBlock,
    group_items: CsrBlock | None,
    popularity: np.ndarray,
    constraints: RowConstraints,
    candidates: CandidateIndex,
) -> CsrBlock:
    """Complete each row with its `group_items`, and then in order of `popularity`."""
    if group_items is not None:
        group_items = group_items.filter_entries(block.find_entries(group_items) < 0)
        group_items = group_items.with_data(value=np.full(len(group_items.indices), np.nan))
        block = CsrBlock.stack_columns([block.with_data(value=block.values), group_items])
    return extend_lists(block, rank_candidates(popularity, candidates), constraints, candidates)


def build_recommendation_table(
    fit: FittedModel,
    recommendations: Partitioned[CsrBlock],
    id_mapping: IdMapping,
    max_reasons: int = 0,
) -> OutputTable:
    """user_id, item_id, rank, score, source, and reasons unless `max_reasons` is 0."""
    items = id_mapping.items
    value_types = {"rank": "int", "score": "double", "source": "string"}
    extra_columns, casts = [], {}
    if max_reasons:
        extra_columns.append(build_reasons_column(fit, recommendations, max_reasons))
        reasons_type = "array<struct<item_id: {}, share: double>>"
        value_types["reasons"] = reasons_type.format(get_id_sql_type(items))
        if get_id_sql_type(items) != items.type.simpleString():
            casts["reasons"] = f"cast(reasons as {reasons_type.format(items.type.simpleString())})"

    def build_columns(block: CsrBlock, *extra_arrays: pa.Array) -> list[np.ndarray | pa.Array]:
        sources = pa.array(["model", "fill"]).take(np.isnan(block.values).view(np.int8))
        return [*get_ranks_and_scores(block), sources, *extra_arrays]

    axes = {"user_id": id_mapping.users, "item_id": items}
    table = build_entry_table(recommendations, axes, value_types, build_columns, *extra_columns)
    return replace(table, casts={**table.casts, **casts})


class Neighbours(NamedTuple):
    axis: str
    rows: Partitioned[CsrBlock]


class SimilarityTable(NamedTuple):
    axis: str
    table: OutputTable
    """AXIS_id, similar_AXIS_id, rank, score, overlap"""


def select_neighbours(fit: FittedModel, spec: TopKSpec) -> Neighbours | None:
    """The top `spec.k` stored neighbours, if the model has any. Item rules in `spec` apply."""
    if "neighbours" not in fit.state:
        return None
    axis, rows = fit.model.tables["neighbours"].rows, fit.state["neighbours"]
    if axis == "user":
        return Neighbours(axis, rows.map(CsrBlock.truncate_rows, spec.k))
    item_spec = replace(spec, excluded=None, row_mask=None)
    return Neighbours(axis, StoredScores(rows).select_top_k(item_spec))


def build_similarity_table(fit: FittedModel, spec: TopKSpec) -> SimilarityTable | None:
    """The result of `select_neighbours`, with the input's ids."""
    if (neighbours := select_neighbours(fit, spec)) is None:
        return None

    def build_columns(block: CsrBlock) -> list[np.ndarray | pa.Array]:
        return [*get_ranks_and_scores(block), block.data["overlap"]]

    axis, value_types = neighbours.axis, {"rank": "int", "score": "double", "overlap": "int"}
    axes = dict.fromkeys([f"{axis}_id", f"similar_{axis}_id"], fit.data.id_mapping[axis])
    table = build_entry_table(neighbours.rows, axes, value_types, build_columns)
    return SimilarityTable(axis, table)


def build_prediction_table(
    fit: FittedModel, pairs: Partitioned[CsrBlock], id_mapping: IdMapping
) -> OutputTable:
    """user_id, item_id, prediction"""
    rows = pairs.map(lambda block, values: block.with_data(value=values), fit.predict(pairs))
    axes = {"user_id": id_mapping.users, "item_id": id_mapping.items}
    return build_entry_table(
        rows.persist(), axes, {"prediction": "double"}, lambda block: [block.values]
    )


def select_served_users(
    data: Interactions, extra_users: Partitioned[np.ndarray] | None
) -> Partitioned[np.ndarray]:
    """The mask of the users that have interactions or are in the mask `extra_users`."""
    has_history = data.seen.map(lambda block: block.lengths > 0)
    return has_history if extra_users is None else has_history.map(np.logical_or, extra_users)
