"""`cfspark explain`: why an item has its rank in a user's recommendations, or is absent."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cfspark.common.progress import Progress
from cfspark.config import drop_withheld_settings, load_config
from cfspark.data.id_mapping import IdMapping, format_ids
from cfspark.distributed.backend import describe_jobs
from cfspark.distributed.collectives import all_gather_vector
from cfspark.distributed.session import start_session
from cfspark.distributed.values import Partitioned, map_partitions
from cfspark.kernels.csr import CsrBlock
from cfspark.recommendation.explanations import Contribution, Explanation, explain_pair
from cfspark.report.terminal import print_message, print_table
from cfspark.storage.directory import resolve_directory
from cfspark.storage.lookup import Entity, RunReader, format_label
from cfspark.storage.model_store import StoredModels
from cfspark.storage.pointer import require_run

_MAX_PRINTED_SHARES = 15
_MAX_SMALL_INPUT_ROWS = 3_000_000
# The keys are the values of "verdict" in the JSON output.
_VERDICT_TEMPLATES = {
    "listed": "is at rank {rank}, with a score of {score:.6g}",
    "fill": "is at rank {rank} as a popularity fallback: the model scored fewer than k items",
    "no list": "is absent: this user is not served",
    "seen": "is absent: the user has already interacted with it",
    "blocked": "is absent: the rules exclude it",
    "no vote": "is absent: the model gives it no score",
    "category full": "is absent: it scores {score:.6g}, but its category is at rules.per_category",
    "below the cut": "is absent: its score of {score:.6g} is below the top-K threshold of "
    "{threshold:.6g}",
}


@dataclass(frozen=True)
class _Share:
    """One term of a score."""

    value: float
    source_type: str | None = None
    """One of "item", "user" and "model", or None for the residual."""
    source: Any = None
    """The id, or the model's name."""
    title: str | None = None

    @property
    def label(self) -> str:
        if self.source_type is None:
            return "residual (baseline, popularity or fitting error)"
        prefix = "user " if self.source_type == "user" else ""
        return prefix + format_label(self.source, self.title)

    def to_dict(self) -> dict[str, Any]:
        if self.source_type is None:
            return {"share": self.value}
        if self.source_type == "model":
            return {"model": self.source, "share": self.value}
        return {f"{self.source_type}_id": self.source, "share": self.value, "title": self.title}


@dataclass(frozen=True)
class _Diagnosis:
    verdict: str
    rank: int | None = None
    score: float | None = None
    threshold: float | None = None
    """The lowest score in the user's recommendations, if `score` is below it."""
    shares: list[_Share] = field(default_factory=list)


def explain_recommendation(
    path: str,
    user_query: str,
    item_query: str,
    model: str | None,
    config_path: Path | None,
    overrides: Sequence[str],
    as_json: bool,
) -> None:
    """Spark starts with the run's settings, then `config_path` and the `--set` `overrides`."""
    reader = RunReader(require_run(resolve_directory(path)))
    model_name = reader.select_models(model)[0]
    user, item = reader.find_entity("user", user_query), reader.find_entity("item", item_query)
    stored_settings = drop_withheld_settings(reader.run.manifest.settings)
    config = load_config(config_path, overrides, stored_settings)
    diagnosis = _diagnose_pair(reader, model_name, user, item, config.spark)
    if not as_json:
        _print_diagnosis(diagnosis, model_name, user, item)
        return
    document = {
        "run": reader.run.directory.name,
        "model": model_name,
        "user_id": user.id,
        "item_id": item.id,
        "title": item.title,
        "verdict": diagnosis.verdict,
        "rank": diagnosis.rank,
        "score": diagnosis.score,
        "cut": diagnosis.threshold,
        "shares": [share.to_dict() for share in diagnosis.shares],
    }
    print(json.dumps(document, indent=2, default=str))


def _print_diagnosis(diagnosis: _Diagnosis, model: str, user: Entity, item: Entity) -> None:
    verdict = _VERDICT_TEMPLATES[diagnosis.verdict].format(
        rank=diagnosis.rank, score=diagnosis.score, threshold=diagnosis.threshold
    )
    print_message(f"For user {user.label} and model {model}, {item.label} {verdict}.")
    rows = [[share.label, f"{share.value:.6g}"] for share in diagnosis.shares]
    if len(omitted := diagnosis.shares[_MAX_PRINTED_SHARES:]) > 1:
        omitted_total = sum(share.value for share in omitted)
        rows[_MAX_PRINTED_SHARES:] = [[f"{len(omitted):,} more", f"{omitted_total:.6g}"]]
    if rows:
        print_message()
        print_table(["contributor", "share"], rows)


def _diagnose_pair(
    reader: RunReader, model: str, user: Entity, item: Entity, spark_conf: Mapping[str, str]
) -> _Diagnosis:
    """Spark starts only if the stored tables do not determine the verdict."""
    recommendations = reader.read_ranked_items(model, "user", user)
    entry = next((entry for entry in recommendations if entry.item_id == item.id), None)
    settings = reader.metadata.recommend
    if entry and entry.score is None:
        return _Diagnosis("fill", entry.rank)
    if not settings["repeats"] and reader.has_interaction(user, item):
        return _Diagnosis("seen")
    if not item.is_allowed or reader.is_blocked_pair(user, item):
        return _Diagnosis("blocked")
    if not user.is_allowed:
        return _Diagnosis("no list")

    score, contributions = _score_pair(reader, model, user, item, spark_conf)
    if entry and entry.score is not None:
        shares = _build_shares(reader, contributions, entry.score)
        return _Diagnosis("listed", entry.rank, entry.score, shares=shares)
    if not score:
        return _Diagnosis("no vote")
    shares = _build_shares(reader, contributions, score)
    scores = [entry.score for entry in recommendations if entry.score is not None]
    if len(scores) == settings["k"] and score <= scores[-1] + 1e-6 * abs(score):
        return _Diagnosis("below the cut", score=score, threshold=scores[-1], shares=shares)
    verdict = "category full" if reader.metadata.per_category else "no vote"
    return _Diagnosis(verdict, score=score, shares=shares)


def _score_pair(
    reader: RunReader, model: str, user: Entity, item: Entity, spark_conf: Mapping[str, str]
) -> Explanation:
    progress = Progress()
    with progress.time_step("Start Spark"):
        spark = start_session(spark_conf, reader.run.manifest.rows.used < _MAX_SMALL_INPUT_ROWS)
    step = f"Score with {model}"
    with progress.time_step(step), describe_jobs(spark, step):
        stored = StoredModels.from_directory(spark, reader.model_directory)
        model_set, policy = stored.select_model(model).load_fitted()
        pair = _build_pair_matrix(model_set.data.id_mapping, user.id, item.id).persist()
        top_k = replace(policy.top_k, row_mask=pair.map(lambda rows: rows.lengths > 0))
        return explain_pair(model_set.fit_model(model), pair, top_k)


def _build_pair_matrix(id_mapping: IdMapping, user_id: Any, item_id: Any) -> Partitioned[CsrBlock]:
    """A users × items matrix whose only entry is (`user_id`, `item_id`)."""

    def match_id(ids: pa.Array, target_id: Any) -> np.ndarray:
        target_text = format_ids(pa.array([target_id], ids.type))[0]
        return pc.equal(format_ids(ids), target_text).to_numpy(zero_copy_only=False)

    def build_block(user_mask: np.ndarray, item_mask: np.ndarray) -> CsrBlock:
        return CsrBlock.from_lengths(user_mask, np.flatnonzero(item_mask & user_mask.any()))

    item_mask = all_gather_vector(id_mapping.items.ids.map(match_id, item_id))
    return map_partitions(build_block, id_mapping.users.ids.map(match_id, user_id), item_mask)


def _build_shares(
    reader: RunReader, contributions: list[Contribution], score: float
) -> list[_Share]:
    """`contributions` with their titles, and any residual that makes them sum to `score`."""
    shares = [_Share(*contribution) for contribution in contributions]
    if shares and (axis := shares[0].source_type) in ("user", "item"):
        titles = reader.read_titles(axis, [share.source for share in shares])
        shares = [replace(share, title=titles[share.source]) for share in shares]
    residual = score - sum(share.value for share in shares)
    return [*shares, _Share(residual)] if abs(residual) > 1e-9 * abs(score) else shares
