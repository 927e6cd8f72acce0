"""The similarity measures. Each has a weighting, the sums to accumulate and a final formula.

a and b are two users or two items, where b is the candidate neighbour of a. C is the set of entries
c that they have in common, n counts a vector's entries, and h is the shrinkage.
To add a measure, write a function that returns its `SimilarityPlan` and list it in `MEASURES`.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Literal, Protocol

import numpy as np

from cfspark.data.interactions import Interactions
from cfspark.distributed.matrix import SparseMatrix
from cfspark.distributed.values import Broadcast
from cfspark.kernels.accumulate import Accumulator, Sums
from cfspark.kernels.jit import compile_inline
from cfspark.kernels.top_k import NO_SCORE
from cfspark.models.baseline import centre_rows, compute_residuals

# A difference below this fraction of its terms is a rounding error.
_RELATIVE_TOLERANCE = 1e-11


class SimilarityModel(Protocol):
    """The settings and methods of a model that a measure uses. `knn.KNN` documents them."""

    @property
    def alpha(self) -> float: ...

    @property
    def damping(self) -> float | Literal["log"]: ...

    @property
    def shrinkage(self) -> float: ...

    @property
    def k1(self) -> float: ...

    @property
    def b(self) -> float: ...

    def get_vectors(self, data: Interactions) -> SparseMatrix: ...

    def orient_matrix(self, matrix: SparseMatrix) -> SparseMatrix: ...

    def orient_pair(self, first: int, second: int) -> tuple[int, int]: ...


@dataclass(frozen=True)
class SimilarityPlan:
    """s(a, b) = finalize(sums, row_values[a], column_values[b], constants).

    The sums are Σ terms(left[a, c], right[b, c]), with both functions from `accumulator`.
    """

    accumulator: Accumulator
    left: SparseMatrix
    right: SparseMatrix
    row_values: Broadcast[np.ndarray] | None = None
    column_values: Broadcast[np.ndarray] | None = None
    constants: tuple[float, float] = (0.0, 0.0)


Measure = Callable[[SimilarityModel, Interactions], SimilarityPlan]


@compile_inline
def _accumulate_overlap(x: float, y: float) -> Sums:
    return (1.0,)


@compile_inline
def accumulate_overlap_and_dot(x: float, y: float) -> Sums:
    return 1.0, x * y


@compile_inline
def _accumulate_squared_difference(x: float, y: float) -> Sums:
    return 1.0, (x - y) * (x - y)


@compile_inline
def _accumulate_dot_and_norms(x: float, y: float) -> Sums:
    return 1.0, x * y, x * x, y * y


@compile_inline
def _accumulate_moments(x: float, y: float) -> Sums:
    return 1.0, x * y, x * x, y * y, x, y


@compile_inline
def _get_last_sum(sums: Sums, _a: float, _b: float, _constants: Sums) -> float:
    return sums[-1]


@compile_inline
def _finalize_cosine(sums: Sums, norm_a: float, norm_b: float, constants: Sums) -> float:
    shrinkage, bound = constants
    norms = norm_a * norm_b
    return max(min(sums[-1] / (norms + shrinkage), bound), -bound) if norms > 0 else NO_SCORE


@compile_inline
def _finalize_plain_cosine(sums: Sums, norm_a: float, norm_b: float, _constants: Sums) -> float:
    return min(sums[0] / (norm_a * norm_b), 1.0)


PLAIN_COSINE = Accumulator(_accumulate_overlap, _finalize_plain_cosine)


def plan_cosine(model: SimilarityModel, data: Interactions) -> SimilarityPlan:
    """Σ w_c·x_a·x_b / (‖a‖^2(1−α) · ‖b‖^2α + h)"""
    vectors, alpha = model.get_vectors(data), model.alpha
    left = vectors
    if model.damping:
        weights = vectors.column_lengths.map(_compute_damping_weights, model.damping)
        left = _scale_columns(vectors, weights)
    terms = _accumulate_overlap if left.is_binary else accumulate_overlap_and_dot
    squared_norms = vectors.compute_row_sums(2)
    return SimilarityPlan(
        Accumulator(terms, _finalize_cosine),
        left=left,
        right=vectors,
        row_values=squared_norms.map(np.power, 1 - alpha),
        column_values=squared_norms.map(np.power, alpha),
        constants=(model.shrinkage, 1.0 if alpha == 0.5 else math.inf),
    )


def _compute_damping_weights(degrees: np.ndarray, damping: float | str) -> np.ndarray:
    degrees = np.maximum(degrees, 2.0)
    return 1 / np.log1p(degrees) if damping == "log" else degrees ** -float(damping)


def _scale_columns(matrix: SparseMatrix, weights: Broadcast[np.ndarray]) -> SparseMatrix:
    return matrix.map_values(lambda value, _, weight: value * weight, by_column=weights)


def _count_active_ids(model: SimilarityModel, data: Interactions) -> tuple[int, int]:
    """The numbers of non-empty rows and of non-empty columns in the model's vectors."""
    users, items = data.degrees["liked"]
    return model.orient_pair(users.active_count, items.active_count)


def _plan_set_measure(
    finalize: Callable[..., float], model: SimilarityModel, data: Interactions
) -> SimilarityPlan:
    """A function of |C|, n_a and n_b. Its constants are h and M, the number of active columns."""
    vectors = model.orient_matrix(data.get_positive_matrix())
    _, column_count = _count_active_ids(model, data)
    sizes = vectors.compute_row_sums()
    return SimilarityPlan(
        Accumulator(_accumulate_overlap, finalize),
        left=vectors,
        right=vectors,
        row_values=sizes,
        column_values=sizes,
        constants=(model.shrinkage, float(column_count)),
    )


@compile_inline
def _finalize_jaccard(sums: Sums, n_a: float, n_b: float, constants: Sums) -> float:
    """|C| / (n_a + n_b − |C| + h)"""
    (overlap,), (shrinkage, _) = sums, constants
    return overlap / (n_a + n_b - overlap + shrinkage)


@compile_inline
def _finalize_lift(sums: Sums, n_a: float, n_b: float, constants: Sums) -> float:
    """|C|·M / (n_a·n_b)"""
    (overlap,), (_, total) = sums, constants
    return overlap * total / (n_a * n_b)


@compile_inline
def _compute_llr_term(observed: float, row_sum: float, column_sum: float, total: float) -> float:
    """O·ln(O / E) for one cell of a contingency table."""
    excess = (observed * total - row_sum * column_sum) / (row_sum * column_sum)
    return observed * math.log1p(excess) if observed > 0 else 0.0


@compile_inline
def _finalize_llr(sums: Sums, n_a: float, n_b: float, constants: Sums) -> float:
    """Dunning's G² = 2 Σ O·ln(O / E) over the 2×2 table, where |C| exceeds its expectation."""
    (overlap,), (_, total) = sums, constants
    if overlap * total <= n_a * n_b:
        return NO_SCORE
    both = _compute_llr_term(overlap, n_a, n_b, total)
    only_a = _compute_llr_term(n_a - overlap, n_a, total - n_b, total)
    only_b = _compute_llr_term(n_b - overlap, total - n_a, n_b, total)
    neither = _compute_llr_term(total - n_a - n_b + overlap, total - n_a, total - n_b, total)
    return max(2 * (both + (only_a + only_b) + neither), 0.0)


def _get_frequencies(model: SimilarityModel, data: Interactions) -> SparseMatrix:
    """r: the model's vectors, with negative values replaced by 0."""
    vectors = model.get_vectors(data)
    return vectors if vectors.is_binary else vectors.map_values(lambda r, *_: np.maximum(r, 0))


def _compute_squared_idf(model: SimilarityModel, data: Interactions) -> Broadcast[np.ndarray]:
    """idf_c², where idf_c = ln(1 + (N − n_c + ½) / (n_c + ½)) and N counts the vectors."""
    vector_count, _ = _count_active_ids(model, data)
    return model.get_vectors(data).column_lengths.map(
        lambda n_c: np.log1p((vector_count - n_c + 0.5) / (n_c + 0.5)) ** 2
    )


def plan_tfidf(model: SimilarityModel, data: Interactions) -> SimilarityPlan:
    """The cosine of vectors weighted √r · idf_c."""
    frequencies, squared_idf = _get_frequencies(model, data), _compute_squared_idf(model, data)
    roots = frequencies
    if not frequencies.is_binary:
        roots = frequencies.map_values(lambda r, *_: np.sqrt(r))
    norms = _scale_columns(frequencies, squared_idf).compute_row_sums().map(np.sqrt)
    return SimilarityPlan(
        Accumulator(accumulate_overlap_and_dot, _finalize_cosine),
        left=_scale_columns(roots, squared_idf),
        right=roots,
        row_values=norms,
        column_values=norms,
        constants=(0.0, 1.0),
    )


def plan_bm25(model: SimilarityModel, data: Interactions) -> SimilarityPlan:
    """The dot product of vectors weighted idf_c · r(k1 + 1) / (r + k1(1 − b + b·Σr / mean Σr))."""
    frequencies, k1, b = _get_frequencies(model, data), model.k1, model.b

    def compute_length_norms(row_sums: np.ndarray, row_lengths: np.ndarray) -> np.ndarray:
        mean = row_sums.sum() / max(np.count_nonzero(row_lengths), 1)
        return np.maximum(k1 * (1 - b + b * row_sums / (mean or 1)), 1e-300)

    norms = frequencies.compute_row_sums().map(compute_length_norms, frequencies.row_lengths)
    saturated = frequencies.map_values(lambda r, norm, _: r * (k1 + 1) / (r + norm), by_row=norms)
    return SimilarityPlan(
        Accumulator(accumulate_overlap_and_dot, _get_last_sum),
        left=_scale_columns(saturated, _compute_squared_idf(model, data)),
        right=saturated,
    )


def _plan_rating_measure(
    accumulator: Accumulator,
    get_ratings: Callable[[Interactions], SparseMatrix],
    model: SimilarityModel,
    data: Interactions,
) -> SimilarityPlan:
    """A function of the co-rated entries. Its constants are h and the squared rounding error."""
    squared_error = (_RELATIVE_TOLERANCE * max(map(abs, data.scale))) ** 2
    vectors = model.orient_matrix(get_ratings(data))
    return SimilarityPlan(accumulator, vectors, vectors, constants=(model.shrinkage, squared_error))


@compile_inline
def _compute_correlation(n: float, xy: float, xx: float, yy: float, shrinkage: float) -> float:
    correlation = max(min(xy / math.sqrt(xx * yy), 1.0), -1.0)
    return correlation * (n / (n + shrinkage)) if abs(correlation) > _RELATIVE_TOLERANCE else 0.0


@compile_inline
def _finalize_pearson(sums: Sums, _a: float, _b: float, constants: Sums) -> float:
    """The correlation over the co-rated entries. It is undefined if either variance is 0."""
    (n, xy, xx, yy, x, y), (shrinkage, _) = sums, constants
    variance_x, variance_y = n * xx - x * x, n * yy - y * y  # Both times n².
    if variance_x <= _RELATIVE_TOLERANCE * n * xx or variance_y <= _RELATIVE_TOLERANCE * n * yy:
        return NO_SCORE
    return _compute_correlation(n, n * xy - x * y, variance_x, variance_y, shrinkage)


@compile_inline
def _finalize_co_rated_cosine(sums: Sums, _a: float, _b: float, constants: Sums) -> float:
    (n, xy, xx, yy), (shrinkage, squared_error) = sums, constants
    if min(xx, yy) > squared_error:
        return _compute_correlation(n, xy, xx, yy, shrinkage)
    return NO_SCORE


@compile_inline
def _finalize_euclidean(sums: Sums, _a: float, _b: float, constants: Sums) -> float:
    """|C| / (|C| + h) / (1 + √Σ (r_a − r_b)²)"""
    (overlap, squared_distance), (shrinkage, _) = sums, constants
    return overlap / (overlap + shrinkage) / (1 + math.sqrt(squared_distance))


_PEARSON = Accumulator(_accumulate_moments, _finalize_pearson)
_EUCLIDEAN = Accumulator(_accumulate_squared_difference, _finalize_euclidean)
_CO_RATED_COSINE = Accumulator(_accumulate_dot_and_norms, _finalize_co_rated_cosine)

IMPLICIT_MEASURES: dict[str, Measure] = {
    "cosine": plan_cosine,
    "jaccard": partial(_plan_set_measure, _finalize_jaccard),
    "count": partial(_plan_set_measure, _get_last_sum),
    "lift": partial(_plan_set_measure, _finalize_lift),
    "llr": partial(_plan_set_measure, _finalize_llr),
    "tfidf": plan_tfidf,
    "bm25": plan_bm25,
}
RATING_MEASURES: dict[str, Measure] = {
    "pearson": partial(_plan_rating_measure, _PEARSON, lambda data: data.ratings),
    "euclidean": partial(_plan_rating_measure, _EUCLIDEAN, lambda data: data.ratings),
    "adjusted_cosine": partial(
        _plan_rating_measure, _CO_RATED_COSINE, lambda data: centre_rows(data.ratings)
    ),
    "pearson_baseline": partial(_plan_rating_measure, _CO_RATED_COSINE, compute_residuals),
}
MEASURES = IMPLICIT_MEASURES | RATING_MEASURES
