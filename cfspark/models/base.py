"""The model interface. A model is its settings: it fits a state, and builds scores from that state.

Seen items, rules, cold users and top-K selection are handled in `cfspark.recommendation`.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

import numpy as np
from pydantic import Field

from cfspark.common.errors import InputError
from cfspark.common.settings import Settings
from cfspark.data.feedback import HalfLife
from cfspark.data.interactions import MIN_WEIGHT, Interactions
from cfspark.distributed.collectives import partition_vector
from cfspark.distributed.matrix import SparseMatrix
from cfspark.distributed.product import SparseProduct
from cfspark.distributed.top_k import ScoreMatrix
from cfspark.distributed.values import Broadcast, Partitioned
from cfspark.kernels.csr import CsrBlock
from cfspark.models.baseline import compute_biases

ModelState = dict[str, Partitioned[Any]]
"""The persisted result of a fit: a sparse or dense table for each name in `Model.tables`."""


class TableAxes(NamedTuple):
    """Each axis is "user" or "item"."""

    rows: str
    columns: str | None = None
    """None for a dense table."""


class SearchRange(NamedTuple):
    """The interval in which `tune` searches a setting. Integer bounds give integer values."""

    low: float
    high: float
    log: bool = False
    """Whether values are sampled on a logarithmic scale."""
    unit: str = ""
    """A suffix that makes the value a string, such as "%"."""


SearchSpace = dict[str, SearchRange | list[Any]]


class Model(Settings):
    kind: str

    tables: ClassVar[Mapping[str, TableAxes]] = {}
    """The axes of each table in the model's state."""
    contribution_axis: ClassVar[str | None] = None
    """Whether a score is a sum of contributions by "user" or by "item"; None if it is neither."""

    def fit_state(
        self, data: Interactions, user_mask: Partitioned[np.ndarray] | None = None
    ) -> ModelState:
        """`user_mask` selects the users that will be scored; None selects all."""
        return {}

    def build_scores(self, fit: FittedModel) -> ScoreMatrix:
        """The user by item score matrix."""
        raise NotImplementedError

    def compute_contributions(
        self, fit: FittedModel, pairs: Partitioned[CsrBlock], max_count: int
    ) -> Partitioned[CsrBlock]:
        """A row for each pair: its `max_count` largest contributions, along `contribution_axis`."""
        scores = self.build_scores(fit)
        assert isinstance(scores, SparseProduct)
        return scores.compute_contributions(pairs, max_count)

    def update_state(
        self, data: Interactions, state: ModelState, changed: Partitioned[np.ndarray]
    ) -> ModelState:
        """Refit, on `data`, the rows of `state` for the users that the mask `changed` selects."""
        return state

    def suits_data(self, data: Interactions) -> bool:
        """Whether `data` has what the model learns from. If not, a default model is omitted."""
        min_rating, max_rating = data.scale
        return not self.predicts_ratings or min_rating < max_rating

    def estimate_flops(self, data: Interactions) -> float:
        """The multiplications to fit and to score all users; 0 if the cost is linear in `data`."""
        return 0

    def estimate_row_bytes(self) -> int:
        """A task's peak bytes for each row of one of the model's `tables`."""
        return 0

    def get_search_space(self, data: Interactions) -> SearchSpace:
        """The settings that `tune` searches."""
        return {}

    def get_notes(self, data: Interactions) -> list[str]:
        """Messages for the user about how the model treats `data`."""
        return []

    def shares_state_with(self, fitted: Model) -> bool:
        """Whether this model can use the state of `fitted` with no refit."""
        return self == fitted

    @property
    def parts(self) -> list[str]:
        """The names of the models whose scores this model combines."""
        return []

    @property
    def is_iterative(self) -> bool:
        """Whether fitting takes many stages, which such models share if fitted in one job."""
        return False

    @property
    def predicts_ratings(self) -> bool:
        return False


class SequenceModel(Model):
    """A model that reads each user's baskets in time order."""

    def suits_data(self, data: Interactions) -> bool:
        return "time" in data.fields

    def require_times(self, data: Interactions) -> None:
        if not self.suits_data(data):
            raise InputError(
                f"A {self.kind} model needs times, and the input has none. Select the timestamp "
                "column with --set input.time=NAME, and for positions set "
                'input.time_format="ordinal".'
            )


class PersonalizedModel(Model):
    """A model whose scores are multiplied by a factor for each item, the same for all users."""

    trend: HalfLife | None = None
    """Multiply an item's scores by its trend: the mean weight of its positive interactions, decayed
    with this half-life."""
    trend_power: float = Field(1, ge=0, le=4)
    """The exponent of the `trend` factor."""
    discount: float = Field(0, ge=-2, le=2)
    """Divide an item's scores by n^discount, where n counts its positive interactions."""

    def compute_item_scale(self, data: Interactions) -> Broadcast[np.ndarray]:
        recent_popularity = data.compute_recent_popularity(self.trend)
        return data.popularity.map(
            _compute_item_scale, recent_popularity, self.trend_power, self.discount
        )

    def get_search_space(self, data: Interactions) -> SearchSpace:
        if "time" not in data.fields:
            return {}
        return {
            "trend": SearchRange(1.0, 300.0, log=True, unit="%"),
            "trend_power": SearchRange(0.0, 1.5),
        }


class WeightedModel(PersonalizedModel):
    """A personalized model that can weight positive interactions by their value and age."""

    use_weights: bool = False
    """Weight a positive interaction by its rating, or by ln(1 + weight), instead of 1."""
    half_life: HalfLife | None = None
    """The age at which a positive interaction's weight is halved."""

    contribution_axis: ClassVar[str | None] = "item"

    def get_positive_matrix(self, data: Interactions) -> SparseMatrix:
        return data.get_positive_matrix(self.use_weights, self.half_life)

    def get_search_space(self, data: Interactions) -> SearchSpace:
        space = super().get_search_space(data)
        if "time" in data.fields:
            space["half_life"] = SearchRange(3.0, 1000.0, log=True, unit="%")
        min_rating, max_rating = data.scale
        if "weight" in data.fields or min_rating < max_rating:
            space["use_weights"] = [False, True]
        return space


@dataclass(frozen=True)
class FittedModel:
    """A model with its state, and the interactions that it scores."""

    model: Model
    data: Interactions
    state: ModelState
    parts: Mapping[str, FittedModel] = field(default_factory=dict)

    def build_scores(self) -> ScoreMatrix:
        """May submit a job, to find the median age for a relative half-life."""
        return self.model.build_scores(self)

    def predict(self, pairs: Partitioned[CsrBlock]) -> Partitioned[np.ndarray]:
        """For each pair, a rating within the scale or else a preference. Never NaN."""
        scores = self.build_scores().score_pairs(pairs)
        if not self.model.predicts_ratings:
            return scores.map(np.nan_to_num)
        biases = compute_biases(self.data)
        user_biases = partition_vector(biases.user, self.data.id_mapping.partition_count)
        return scores.map(_predict_ratings, pairs, user_biases, biases.item, *self.data.scale)


def _compute_item_scale(
    popularity: np.ndarray, recent_popularity: np.ndarray, trend_power: float, discount: float
) -> np.ndarray:
    popularity = np.maximum(popularity, 1.0)
    trend = (np.maximum(recent_popularity, 0) / popularity) ** trend_power
    return np.maximum(trend, MIN_WEIGHT) / popularity**discount


def _predict_ratings(
    scores: np.ndarray,
    pairs: CsrBlock,
    user_biases: np.ndarray,
    item_biases: np.ndarray,
    min_rating: float,
    max_rating: float,
) -> np.ndarray:
    """A pair with no score gets its baseline rating."""
    baselines = pairs.repeat_per_entry(user_biases) + item_biases[pairs.indices]
    return np.clip(np.where(np.isnan(scores), baselines, scores), min_rating, max_rating)
