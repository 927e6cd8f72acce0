"""The DataFrame API: the models in the caller's SparkSession, with the caller's column names.

`ItemKNN(neighbours=50).fit(ratings).recommend(k=10)` is a DataFrame. A model's keywords are the
keys of its TOML table.
"""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
from pydantic import Field, InstanceOf

from cfspark.common.errors import InputError
from cfspark.common.progress import Progress
from cfspark.data.dataframes import build_id_casts, get_id_sql_type
from cfspark.data.entity_table import EntityTable, get_boolean_column, sample_ids
from cfspark.data.events import EventTable
from cfspark.data.feedback import FeedbackSettings
from cfspark.data.id_mapping import (
    AXES,
    IdFootprint,
    IdMapping,
    IdSource,
    SourceIndexes,
    build_id_mapping,
    reindex_table,
)
from cfspark.data.interactions import Interactions
from cfspark.data.matching import check_source_matches
from cfspark.distributed.backend import describe_jobs
from cfspark.distributed.collectives import all_gather_vector, get_row_indexes, partition_vector
from cfspark.distributed.output import OutputTable
from cfspark.distributed.sizing import count_blocks_for_bytes
from cfspark.distributed.values import (
    Broadcast,
    Partitioned,
    materialize_values,
    persist_values,
    zip_partitions,
)
from cfspark.distributed.versions import check_versions
from cfspark.evaluation.comparison import EvaluationProtocol, EvaluationSettings
from cfspark.evaluation.results import EvaluationResults
from cfspark.evaluation.splits import Fold
from cfspark.ingest.column_mapping import map_columns
from cfspark.ingest.event_reader import read_dataframe
from cfspark.ingest.loading import quote_identifier
from cfspark.models import als, base, blend, covisitation, ease, knn, repurchase, rp3beta, simple
from cfspark.models.base import FittedModel
from cfspark.models.fitting import ModelSet, estimate_footprint
from cfspark.recommendation.recommender import (
    Recommender,
    RecommendSettings,
    build_prediction_table,
    build_recommendation_table,
    build_similarity_table,
    select_served_users,
)
from cfspark.recommendation.rules import Rules, RuleSettings
from cfspark.storage.directory import MODEL_METADATA, resolve_directory
from cfspark.storage.metrics import build_metric_rows
from cfspark.storage.model_store import StoredModels
from cfspark.storage.model_writer import build_model_output
from cfspark.storage.pointer import require_run
from cfspark.storage.serving_policy import ServingPolicy
from cfspark.storage.table_writer import write_tables

if TYPE_CHECKING:
    from pyspark.sql import DataFrame, SparkSession
    from pyspark.sql.types import DataType

_COLUMN_ROLES = ("user", "item", "rating", "weight", "time")
_DEFAULT_MODEL_NAME = "model"


class _Estimator(base.Model):
    def fit(self, ratings: DataFrame, **options: Any) -> Fitted:
        """Fit the model on a DataFrame of interactions, and cache its state on the executors.

        `user`, `item`, `rating`, `weight` and `time` name the columns that cannot be inferred. The
        other keywords are `liked_from`, `duplicates`, `time_format`, `min_user_items`,
        `min_item_users` and `max_user_items`.
        """
        column_names = _pop_options(options, _COLUMN_ROLES)
        feedback = FeedbackSettings(**options)
        column_names["time_format"] = feedback.time_format
        models = _add_blend_parts({_DEFAULT_MODEL_NAME: self})
        with describe_jobs(ratings.sparkSession, f"Fit {self.kind}"):
            footprint = estimate_footprint(models.values(), RecommendSettings().k)
            (events,) = _read_events([ratings], column_names, footprint)
            data = Interactions.from_events(events, feedback)
            user_mask = select_served_users(data, None)
            policy = ServingPolicy.from_settings(data, RecommendSettings(), Rules(), user_mask)
            columns = map_columns(ratings.columns, **column_names)
            fitted = Fitted(ModelSet(models, data), _DEFAULT_MODEL_NAME, columns, policy)
            fitted._materialize_state()
            data.release_events()
        return fitted


class ItemKNN(knn.ItemKNN, _Estimator):
    """ItemCF: items similar to those of the user's positive interactions."""


class UserKNN(knn.UserKNN, _Estimator):
    """UserCF: the items of similar users' positive interactions."""


class ALS(als.ALS, _Estimator):
    """Matrix factorisation of implicit feedback or of ratings."""


class RP3Beta(rp3beta.RP3Beta, _Estimator):
    """A three-step random walk on the user-item graph."""


class EASE(ease.EASE, _Estimator):
    """The closed-form linear autoencoder."""


class Covisitation(covisitation.Covisitation, _Estimator):
    """The items that follow closely on the user's latest ones."""


class Repurchase(repurchase.Repurchase, _Estimator):
    """The items that the user buys again, for `recommend(repeats=True)`."""


class Popular(simple.Popular, _Estimator):
    """The items with the most positive interactions."""


class History(simple.History, _Estimator):
    """The items in the user's history, for `recommend(repeats=True)`."""


class Random(simple.Random, _Estimator):
    """Items sampled uniformly."""


class Blend(blend.Blend, _Estimator):
    """A weighted sum of `models`, by the names in `weights`."""

    models: dict[str, InstanceOf[base.Model]] = Field(default={}, exclude=True)


@dataclass(frozen=True)
class Fitted:
    """A fitted model. Its state is cached on the executors while this object is referenced."""

    _model_set: ModelSet
    _name: str
    _columns: dict[str, str]
    _policy: ServingPolicy

    @property
    def model(self) -> base.Model:
        return self._model_set.models[self._name]

    def recommend(
        self, k: int | None = None, users: DataFrame | None = None, **options: Any
    ) -> DataFrame:
        """user, item, rank, score, source: for every served user, or for `users`, known or not.

        With no arguments, a loaded run gives the recommendations that it published. `k`, `fill`,
        `fill_half_life`, `fill_by=None`, `repeats` and `reasons` override its settings, and
        `blocked_items` and `sold_within` add to its rules.
        """
        added_rules = _pop_options(options, ("blocked_items", "sold_within"))
        rule_settings = RuleSettings(**self._policy.rules.settings.model_dump() | added_rules)
        settings = self._override_settings(options if k is None else options | {"k": k})
        rules = replace(self._policy.rules, settings=rule_settings)
        user_groups = self._policy.user_groups if settings.fill_by else None
        model_set, user_mask = self._model_set, self._policy.top_k.row_mask
        id_mapping = model_set.data.id_mapping
        with self._describe_jobs("Recommend with"):
            if users is None and not _fits_lists(model_set, settings.k):
                # Indexing the served users again gives a partition count that suits this k.
                users = self._export_served_users()
            if users is not None:
                user_table = self._read_users(users)
                reindexer = _Reindexer.from_source(model_set, user_table, settings.k)
                model_set = reindexer.reindex_models(model_set)
                rules = reindexer.reindex_rules(rules)
                if user_groups:
                    codes = reindexer.reindex_codes(user_groups.codes, "user")
                    user_groups = replace(user_groups, codes=codes)
                id_mapping = reindexer.new_mapping
                aligned_users = user_table.align_to_mapping(reindexer.source_indexes, id_mapping)
                user_mask = get_boolean_column(aligned_users, "listed")
                user_mapping = replace(id_mapping.users, type=user_table.types["user"])
                id_mapping = replace(id_mapping, users=user_mapping)
            fitted = model_set.fit_model(self._name)
            top_k = rules.build_top_k_spec(model_set.data, settings.k, settings.repeats, user_mask)
            recommender = Recommender(model_set.data, top_k, settings, user_groups)
            recommendations = recommender.recommend(fitted).persist()
            return self._export_table(
                build_recommendation_table(fitted, recommendations, id_mapping, settings.reasons)
            )

    def similar(self, k: int | None = None) -> DataFrame:
        """id, similar id, rank, score, overlap: the neighbours of each item, or of each user.

        `k` defaults to a loaded run's `recommend.similar`, and otherwise to 10.
        """
        if k is None:
            k = self._policy.settings.similar or RecommendSettings().similar
        top_k = replace(self._policy.top_k, k=RecommendSettings(k=k).k)
        with self._describe_jobs("Select the neighbours of"):
            similarities = build_similarity_table(self._model_set.fit_model(self._name), top_k)
            if similarities is None:
                raise InputError(f"A model of the kind {self.model.kind} has no neighbour lists.")
            return self._export_table(similarities.table)

    def predict(self, pairs: DataFrame) -> DataFrame:
        """user, item, prediction: a rating or a preference for each pair, known or not."""
        column_names: dict[str, Any] = {
            axis: self._columns[axis] for axis in AXES if self._columns[axis] in pairs.columns
        }
        with self._describe_jobs("Predict with"):
            source = read_dataframe(pairs, kind="pairs", **column_names)
            reindexer = _Reindexer.from_source(self._model_set, source, 0)
            fitted = reindexer.reindex_models(self._model_set).fit_model(self._name)
            id_mapping = reindexer.new_mapping
            pair_matrix = EventTable.from_source(source, reindexer.source_indexes, id_mapping).rows
            predictions = build_prediction_table(
                fitted, pair_matrix.persist(), id_mapping.with_types_of(source)
            )
            return self._export_table(predictions)

    def save(self, path: str) -> None:
        """Write the model to a new or empty directory, in the format of a run's `models/`."""
        directory = resolve_directory(path)
        if directory.list_names():
            raise InputError(f"{directory} is not empty. Save the model to a new directory.")
        with self._describe_jobs("Save"):
            output = build_model_output(
                directory,
                _fit_all_models(self._model_set),
                self._policy,
                served=self._name,
                id_columns=self._columns,
            )
            write_tables(output.tables)
        output.write_metadata()

    def _describe_jobs(self, action: str) -> AbstractContextManager[None]:
        return describe_jobs(self._model_set.data.merged.spark, f"{action} {self.model.kind}")

    def _materialize_state(self) -> None:
        data, fitted_models = self._model_set.data, _fit_all_models(self._model_set).values()
        materialize_values(
            *(table for fitted in fitted_models for table in fitted.state.values()),
            data.merged,
            *(data.id_mapping[axis].ids for axis in AXES),
        )

    def _override_settings(self, overrides: Mapping[str, Any]) -> RecommendSettings:
        stored = self._policy.settings
        settings = RecommendSettings(**stored.model_dump() | dict(overrides))
        if settings.fill_by not in (None, stored.fill_by):
            raise ValueError(
                f'fill_by is "{settings.fill_by}", but the model stores no such user attribute.'
            )
        if settings.fill_by and settings.fill != "none" and self._policy.user_groups is None:
            warnings.warn(
                f'The run does not store its fill_by attribute "{settings.fill_by}", so cold users '
                "get the overall popular list. Run cfspark refresh to store the attribute.",
                stacklevel=3,
            )
        return settings

    def _export_served_users(self) -> DataFrame:
        users, user_mask = self._model_set.data.id_mapping.users, self._policy.top_k.row_mask
        blocks = users.ids.map(
            lambda ids, mask: pa.table({"id": ids if mask is None else ids.filter(mask)}), user_mask
        )
        casts = build_id_casts({"id": users})
        return OutputTable(blocks, {"id": get_id_sql_type(users)}, casts).to_dataframe()

    def _read_users(self, users: DataFrame) -> EntityTable:
        column = self._columns["user"] if len(users.columns) > 1 else users.columns[0]
        # An `EntityTable` needs at least one row, and drops null ids.
        null_row = users.sparkSession.sql("SELECT null")
        user_ids = users.selectExpr(quote_identifier(column)).union(null_row)
        return EntityTable.from_dataframe(user_ids, "user")

    def _export_table(self, table: OutputTable) -> DataFrame:
        """`table` as a DataFrame, with the caller's names for the id columns."""
        dataframe = table.to_dataframe()
        names = {
            f"{prefix}{axis}_id": prefix + self._columns[axis]
            for axis in AXES
            for prefix in ("", "similar_")
        }
        return dataframe.toDF(*(names.get(column, column) for column in dataframe.columns))


def load(spark: SparkSession, path: str, model: str | None = None) -> Fitted:
    """Load a model with the settings and rules that it was published or saved with.

    `path` is an output directory, a run, a run's `models/` or a saved model. `model` defaults to
    the served one.
    """
    check_versions()
    directory = resolve_directory(path)
    if not (directory / MODEL_METADATA).is_present():
        directory = require_run(directory).directory / "models"
    with describe_jobs(spark, "Load a model"):
        stored = StoredModels.from_directory(spark, directory)
        name = model or stored.metadata.served
        if name is None or name not in stored.models:
            raise InputError(
                f"model is {name!r}, but must be one of the models in {directory}: "
                f"{', '.join(stored.models)}."
            )
        model_set, policy = stored.select_model(name).load_fitted()
    return Fitted(model_set, name, stored.metadata.columns, policy)


def compare(
    models: Mapping[str, base.Model],
    ratings: DataFrame,
    test: DataFrame | None = None,
    k: int | Sequence[int] = 10,
    **options: Any,
) -> DataFrame:
    """model, metric, k, segment, value: on `test`, or else on rows held out of `ratings`.

    Of several `k`, the first is the primary cutoff. The other keywords are those of `fit`, `fill`,
    `fill_half_life`, `repeats`, and the keys of `[evaluate]`.
    """
    primary_k, *other_ks = k if isinstance(k, Sequence) else [k]
    recommend_options = _pop_options(options, ("fill", "fill_half_life", "repeats"))
    recommend = RecommendSettings(k=primary_k, **recommend_options)
    evaluation_options = _pop_options(options, EvaluationSettings.model_fields)
    settings = EvaluationSettings(k=other_ks, **evaluation_options)
    column_names = _pop_options(options, _COLUMN_ROLES)
    feedback = FeedbackSettings(**options)
    column_names["time_format"] = feedback.time_format
    protocol = EvaluationProtocol(settings, recommend, feedback)
    models = _add_blend_parts(models)
    if test is None and settings.split == "none":
        raise InputError('split="none" holds out no rows to evaluate on. Pass `test`.')
    with describe_jobs(ratings.sparkSession, "Compare models"):
        dataframes = [ratings] if test is None else [ratings, test]
        footprint = estimate_footprint(models.values(), max([primary_k, *other_ks]))
        tables = _read_events(dataframes, column_names, footprint)
        train, *tests = (events.persist() for events in tables)
        if tests:
            folds = [Fold(train, tests[0])]
        else:
            _, folds = protocol.split_events(train, warnings.warn)
        fold_results = [
            prepared.compare(models, {}, Progress.create_silent())
            for prepared in map(protocol.prepare_fold, folds)
            if prepared
        ]
    if not fold_results:
        raise InputError("There are no held-out positive interactions to evaluate the models on.")
    rows = build_metric_rows(EvaluationResults.pool_folds(fold_results), models)
    schema = "model string, metric string, k int, segment string, value double"
    return ratings.sparkSession.createDataFrame(rows, schema)


@dataclass(frozen=True)
class _MappedIds:
    """The ids of an `IdMapping`, as an `IdSource` for another."""

    ids: Partitioned[dict[str, pa.Array]]
    types: dict[str, DataType]
    samples: dict[str, pa.Array]

    @staticmethod
    def from_mapping(id_mapping: IdMapping) -> _MappedIds:
        ids = zip_partitions(id_mapping.users.ids, id_mapping.items.ids).map(
            lambda blocks: dict(zip(AXES, blocks, strict=True))
        )
        samples = ids.map(lambda block: {axis: sample_ids(block[axis]) for axis in AXES}).collect()
        return _MappedIds(ids, {axis: id_mapping[axis].type for axis in AXES}, samples[0])


@dataclass(frozen=True)
class _Reindexer:
    """Moves tables from a fitted model's id mapping to one that also has the ids of a source."""

    old_mapping: IdMapping
    new_mapping: IdMapping
    translations: dict[str, Broadcast[np.ndarray]]
    """By axis, the new index of each old index."""
    source_indexes: SourceIndexes

    @staticmethod
    def from_source(model_set: ModelSet, source: IdSource, k: int) -> _Reindexer:
        data, footprint = model_set.data, estimate_footprint(model_set.models.values(), k)
        sources = [_MappedIds.from_mapping(data.id_mapping), source]
        new_mapping, (new_indexes, source_indexes) = build_id_mapping(
            sources, data.count_entries("seen"), footprint
        )
        if len(source.types) == len(AXES):
            check_source_matches(new_mapping, sources, "pairs", "the pairs DataFrame")
        vectors = persist_values(*(all_gather_vector(new_indexes[axis]) for axis in AXES))
        translations = dict(zip(AXES, vectors, strict=True))
        return _Reindexer(data.id_mapping, new_mapping, translations, source_indexes)

    def reindex_rows(
        self, table: Partitioned[Any], axes: tuple[str, str | None]
    ) -> Partitioned[Any]:
        indexed_rows = zip_partitions(get_row_indexes(table), table)
        return reindex_table(indexed_rows, axes, self.translations, self.new_mapping)

    def reindex_models(self, model_set: ModelSet) -> ModelSet:
        states = {
            name: {
                key: self.reindex_rows(table, fitted.model.tables[key]).persist()
                for key, table in fitted.state.items()
            }
            for name, fitted in _fit_all_models(model_set).items()
        }
        data = model_set.data
        events = EventTable(self.new_mapping, self.reindex_rows(data.events, AXES), data.fields)
        new_data = Interactions.from_events(events, data.feedback, data.now)
        new_data.release_events()
        return ModelSet(model_set.models, new_data, states=states)

    def reindex_rules(self, rules: Rules) -> Rules:
        return replace(
            rules,
            available=rules.available and self.reindex_rows(rules.available, ("item", None)),
            blocked_pairs=rules.blocked_pairs and self.reindex_rows(rules.blocked_pairs, AXES),
            categories=rules.categories and self.reindex_codes(rules.categories, "item"),
        )

    def reindex_codes(self, codes: Broadcast[np.ndarray], axis: str) -> Broadcast[np.ndarray]:
        """Reindex an array of group codes. An id that `old_mapping` lacks gets -1."""
        # New rows are filled with 0, so the codes are offset by 1 while they are reindexed.
        offset_codes = partition_vector(codes, self.old_mapping.partition_count).map(np.add, 1)
        return all_gather_vector(self.reindex_rows(offset_codes, (axis, None)).map(np.subtract, 1))


def _fits_lists(model_set: ModelSet, k: int) -> bool:
    """Whether the partitions, which were sized when the model was fitted, can hold lists of `k`."""
    id_mapping, spark = model_set.data.id_mapping, model_set.data.merged.spark
    byte_count = estimate_footprint(model_set.models.values(), k).estimate_bytes(
        {axis: id_mapping[axis].size for axis in AXES}, id_mapping.id_bytes
    )
    return count_blocks_for_bytes(spark, byte_count) <= id_mapping.partition_count


def _fit_all_models(model_set: ModelSet) -> dict[str, FittedModel]:
    names = model_set.list_dependencies(list(model_set.models))
    return {name: model_set.fit_model(name) for name in names}


def _pop_options(options: dict[str, Any], names: Iterable[str]) -> dict[str, Any]:
    return {name: options.pop(name) for name in names if name in options}


def _read_events(
    dataframes: list[DataFrame], column_names: dict[str, Any], footprint: IdFootprint
) -> list[EventTable]:
    """The training rows and any test rows, under one id mapping."""
    check_versions()
    sources = [read_dataframe(dataframe, **column_names) for dataframe in dataframes]
    id_mapping, source_indexes = build_id_mapping(sources, sources[0].counts.kept, footprint)
    if len(sources) > 1:
        check_source_matches(id_mapping, sources, "test", "the test DataFrame")
    return [
        EventTable.from_source(source, indexes, id_mapping)
        for source, indexes in zip(sources, source_indexes, strict=True)
    ]


def _add_blend_parts(models: Mapping[str, base.Model]) -> dict[str, base.Model]:
    """`models`, and the parts that each `Blend` among them holds in its own `models`."""
    all_models = dict(models)
    for name, model in models.items():
        nested_models = model.models if isinstance(model, Blend) else {}
        for part_name in model.parts:
            part = all_models.setdefault(part_name, nested_models.get(part_name, model))
            if part.parts or part != nested_models.get(part_name, part):
                raise InputError(
                    f'The blend "{name}" needs exactly one model named "{part_name}", which must '
                    "not be a blend."
                )
    return all_models
