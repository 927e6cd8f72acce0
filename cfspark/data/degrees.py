"""A constant-size summary of a degree distribution, for cost estimates and the report."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

_CURVE_POINT_COUNT = 120
_LARGEST_DEGREE_COUNT = 100


@dataclass(frozen=True)
class DegreeSummary:
    """A degree is the number of entries of one user, or of one item."""

    active_count: int
    """The number of nonzero degrees."""
    entry_count: int
    sum_of_squares: float
    """Σ n², the multiplications in a product whose inner dimension is this axis."""
    largest: tuple[int, ...]
    curve: tuple[tuple[int, int], ...]
    """(rank, degree) at geometrically spaced ranks, in descending order of degree."""

    @staticmethod
    def from_counts(counts: np.ndarray) -> DegreeSummary:
        descending, active_count = np.sort(counts)[::-1], int(np.count_nonzero(counts))
        positions = np.geomspace(1, max(active_count, 1), _CURVE_POINT_COUNT)
        ranks = np.unique(positions.round().astype(int))[:active_count]
        return DegreeSummary(
            active_count=active_count,
            entry_count=int(counts.sum()),
            sum_of_squares=float(np.square(counts, dtype=np.float64).sum()),
            largest=tuple(descending[:_LARGEST_DEGREE_COUNT].tolist()),
            curve=tuple(zip(ranks.tolist(), descending[ranks - 1].tolist(), strict=True)),
        )

    def estimate_top_entries(self, row_count: int) -> float:
        """The total entries of the `row_count` longest rows, interpolated from `curve`."""
        ranks = np.arange(1, min(row_count, self.active_count) + 1)
        return float(np.interp(ranks, *np.array(self.curve).T).sum()) if self.active_count else 0.0
