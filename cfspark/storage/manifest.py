"""The typed contents of a run's `manifest.json`. Times are ISO 8601 strings in UTC."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict

from cfspark.ingest.pruned_input import PrunedInput

PUBLISHING_JOBS = ("run", "refresh")
Outcome = Literal["published", "held", "backfill"]


@dataclass(frozen=True)
class InputRowCounts:
    """`read` = `used` + `merged` + `filtered` + `rejected`."""

    read: int = 0
    used: int = 0
    merged: int = 0
    filtered: int = 0
    rejected: int = 0
    reasons: dict[str, int] = field(default_factory=dict)
    """The number of filtered or rejected rows for each reason."""
    liked: int = 0
    users: int = 0
    items: int = 0


@dataclass(frozen=True)
class Headline:
    """One model's primary metric."""

    metric: str
    k: int | None
    segment: str
    split: str | None
    value: float
    margin: float
    """Half the width of the 95% confidence interval of `value`."""

    def is_comparable_to(self, other: Headline) -> bool:
        return (self.metric, self.k, self.split) == (other.metric, other.k, other.split)


@dataclass(frozen=True)
class GateResult:
    gate: str
    passed: bool
    detail: str


@dataclass(frozen=True)
class ListStatistics:
    """Counts over the first `k` ranks of one model's recommendations."""

    model: str
    k: int
    user_count: int
    row_count: int
    distinct_item_count: int
    fallback_fraction: float

    @property
    def mean_length(self) -> float:
        return self.row_count / max(self.user_count, 1)


@dataclass(frozen=True)
class TrialRecord:
    """One trial of a hyperparameter search."""

    model: str
    settings: dict[str, Any]
    value: float
    seconds: float


class SincePreviousRun(BaseModel):
    """The churn since `run`, and its lists' metrics on later rows. Other metrics are extra keys."""

    model_config = ConfigDict(extra="allow", defer_build=True)

    run: str
    churn: float | None = None
    users: float | None = None
    hit_rate: float | None = None
    ndcg: float | None = None


class Manifest(BaseModel):
    """A job assigns the attributes as it runs. Those that it never assigns are not written."""

    model_config = ConfigDict(defer_build=True)

    id: str
    job: str
    cfspark: str
    started: str
    application: str | None = None
    """YARN's application id, in cluster mode."""
    as_of: str | None = None
    settings: dict[str, Any]
    """The configuration as JSON, with secrets redacted."""
    outcome: Outcome | None = None
    best: str | None = None
    served: str | None = None
    headline: Headline | None = None

    inputs: dict[str, str] = {}
    match_rates: dict[str, dict[str, float]] = {}
    oldest: str | None = None
    newest: str | None = None
    window_start: str | None = None
    days: dict[str, int] = {}
    rows: InputRowCounts = InputRowCounts()
    pruned: PrunedInput | None = None
    """The part of the input that was not read, and so is not in `rows`."""

    split: str | None = None
    folds: int = 1
    holdout: float | None = None
    trials: list[TrialRecord] = []

    fitted_by: str | None = None
    fitted_headline: Headline | None = None
    models: list[str] = []
    users_served: int = 0
    lists: ListStatistics | None = None
    since: SincePreviousRun | None = None
    previous: str | None = None
    gates: list[GateResult] = []
    """The first is the validation of the recommendations, which `--force` cannot override."""
    parquet_file_count: int = 0

    finished: str | None = None
    times: dict[str, float] = {}
    notes: list[str] = []

    @property
    def is_publishable(self) -> bool:
        """Whether the job is one that writes recommendations and can move `LATEST`."""
        return self.job in PUBLISHING_JOBS

    def get_served_model(self) -> str:
        """`served`, for a job that is known to have selected a model."""
        if self.served is None:
            raise ValueError(f"Run {self.id} of cfspark {self.job} has no served model.")
        return self.served

    def get_fitted_headline(self) -> Headline | None:
        """The headline of the run that fitted the models, since a refresh evaluates nothing."""
        return self.headline or self.fitted_headline

    def to_dict(self) -> dict[str, Any]:
        return self.model_dump(exclude_unset=True)
