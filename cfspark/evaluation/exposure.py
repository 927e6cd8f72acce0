"""Exposure metrics: how recommendations are distributed over the items, regardless of accuracy."""

from __future__ import annotations

import numpy as np

_LORENZ_POINT_COUNT = 101


def compute_exposure_metrics(
    slot_counts: np.ndarray, popularity: np.ndarray, item_mask: np.ndarray, user_count: int
) -> dict[str, float]:
    """`slot_counts` has each item's number of lists. `item_mask` selects the training items."""
    if not slot_counts.any() or not item_mask.any():
        return {"coverage": 0.0}
    fractions, gini = slot_counts / slot_counts.sum(), compute_gini(slot_counts[item_mask])
    return {
        "coverage": np.count_nonzero(slot_counts[item_mask]) / np.count_nonzero(item_mask),
        "entropy": float(-fractions[fractions > 0] @ np.log2(fractions[fractions > 0])) + 0.0,
        "gini": gini,
        "matthew": gini - compute_gini(popularity[item_mask]),
        "popularity": float(fractions @ np.log1p(popularity)),
        "novelty": float(fractions @ np.log2(user_count / np.maximum(popularity, 1))),
    }


def compute_gini(counts: np.ndarray) -> float:
    """Σ (2j − n − 1)·p_(j) / (n − 1), with the fractions p in ascending order.

    >>> compute_gini(np.array([0, 0, 5])), compute_gini(np.array([2, 2, 2]))
    (1.0, 0.0)
    """
    n = len(counts)
    weighted_sum = (2.0 * np.arange(1, n + 1) - n - 1) @ np.sort(counts)
    return float(weighted_sum / (max(n - 1, 1) * max(counts.sum(), 1)))


def compute_lorenz_curve(counts: np.ndarray) -> list[float]:
    """The fraction of the total that the lowest 0%, 1%, ... 100% of `counts` account for."""
    cumulative = np.append(0, np.cumsum(np.sort(counts))) / max(counts.sum(), 1)
    positions = np.linspace(0, len(counts), _LORENZ_POINT_COUNT)
    return np.interp(positions, np.arange(len(cumulative)), cumulative).tolist()
