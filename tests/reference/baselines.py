"""Koren's regularised estimate μ + b_u + b_i, fitted by the same procedure as in Surprise."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Baselines:
    mean: float
    users: dict
    items: dict

    def estimate_rating(self, user, item):
        """An unknown user or item has no bias."""
        return self.mean + self.users.get(user, 0) + self.items.get(item, 0)

    @property
    def table(self):
        return np.array([[self.estimate_rating(u, i) for i in self.items] for u in self.users])


def fit_baselines(data, *, user_penalty=15, item_penalty=10, iterations=10):
    mean = np.nanmean(data.ratings)
    errors = data.ratings - mean
    b_u, b_i = np.zeros(len(data.users)), np.zeros(len(data.items))
    for _ in range(iterations):
        b_i = np.nansum(errors - b_u[:, None], axis=0) / (item_penalty + data.seen.sum(axis=0))
        b_u = np.nansum(errors - b_i[None, :], axis=1) / (user_penalty + data.seen.sum(axis=1))
    return Baselines(
        mean, dict(zip(data.users, b_u, strict=True)), dict(zip(data.items, b_i, strict=True))
    )
