"""The model classes by `kind`, and the models that are compared by default."""

from typing import Any

from cfspark.models.als import ALS
from cfspark.models.base import Model
from cfspark.models.blend import Blend
from cfspark.models.covisitation import Covisitation
from cfspark.models.ease import EASE
from cfspark.models.knn import ItemKNN, UserKNN
from cfspark.models.repurchase import Repurchase
from cfspark.models.rp3beta import RP3Beta
from cfspark.models.simple import History, Popular, Random

MODEL_REGISTRY: dict[str, type[Model]] = {
    model.model_fields["kind"].default: model
    for model in (
        *(ItemKNN, UserKNN, ALS, Popular, History, Random, RP3Beta, EASE),
        *(Covisitation, Repurchase, Blend),
    )
}

# Tuned on validation splits of six public data sets; docs/models.md has the method. The half-lives
# are relative to the median interaction age, and have no effect without timestamps.
DEFAULT_MODELS: dict[str, dict[str, Any]] = {
    "item_cf": {
        "kind": "item_knn",
        "alpha": 0.45,
        "damping": 0.55,
        "neighbours": 200,
        "normalize": "sum",
        "half_life": "40%",
    },
    "user_cf": {
        "kind": "user_knn",
        "alpha": 0.6,
        "damping": 0.5,
        "neighbours": 150,
        "power": 1.5,
        "half_life": "100%",
        "trend": "8%",
        "trend_power": 0.75,
    },
    "als": {
        "kind": "als",
        "confidence": 4,
        "regularization": 0.3,
        "trend": "8%",
        "trend_power": 0.5,
    },
    "popular": {"kind": "popular", "half_life": "5%"},
    "als_ratings": {"kind": "als", "feedback": "explicit", "regularization": 0.08},
}
REPEAT_MODELS: dict[str, dict[str, Any]] = {"repurchase": {"kind": "repurchase"}}
"""The models that join `DEFAULT_MODELS` where `recommend.repeats` is on."""

EXTRA_TUNED_MODELS: dict[str, dict[str, Any]] = {
    "ease": {"kind": "ease", "user_scaling": 0.4, "item_scaling": 0.2, "max_items": 5000},
    "rp3beta": {"kind": "rp3beta", "alpha": 0.7, "beta": 0.4, "neighbours": 200},
}
"""The models that `tune` searches in addition to `DEFAULT_MODELS`."""
