"""Every similarity measure, one pair at a time, and the resulting neighbour lists.

In each matrix, entry [a, b] describes b as a neighbour of a.
"""

from math import log, nan, sqrt

import numpy as np

from tests.reference.baselines import fit_baselines
from tests.reference.interactions import rank_scores, round_score

RATING_MEASURES = ("pearson", "euclidean", "adjusted_cosine", "pearson_baseline")
MEASURES = ("cosine", "jaccard", "count", "lift", "llr", "tfidf", "bm25", *RATING_MEASURES)
TOLERANCE = 1e-12


def orient_data(data, kind):
    """Return `data` with one row for each user or item that `kind` compares."""
    return {"user_knn": data, "item_knn": data.swap_axes()}[kind]


def count_overlaps(data, kind, *, similarity="cosine"):
    """|C| for every pair: common ratings for a rating measure, else common positives."""
    vectors = orient_data(data, kind)
    members = (vectors.seen if similarity in RATING_MEASURES else vectors.liked).astype(int)
    return members @ members.T


def compute_similarities(data, kind, *, similarity="cosine", min_overlap=1, **keys):
    """s(a, b) for every pair. `keys` are those of `_build_set_measure`."""
    build = _build_rating_measure if similarity in RATING_MEASURES else _build_set_measure
    measure = build(data, kind, similarity, **keys)
    overlap = count_overlaps(data, kind, similarity=similarity)
    s = np.full(overlap.shape, nan)
    for a, b in np.argwhere(overlap >= max(min_overlap, 1)):
        if a != b:
            s[a, b] = measure(a, b)
    return s


def select_neighbours(s, counts, *, neighbours=100, min_similarity=0):
    """Keep each row's best entries above `min_similarity`. `counts` breaks ties."""
    kept = np.full(s.shape, nan)
    for a, row in enumerate(s):
        top_k = [b for b in rank_scores(row, counts) if round_score(row[b]) > min_similarity][
            :neighbours
        ]
        kept[a, top_k] = row[top_k]
    return kept


def keep_stored(data, kind, *, neighbours=100, min_similarity=0, **keys):
    """s(a, b) where b is in top(a). `keys` are those of `compute_similarities`."""
    s = compute_similarities(data, kind, **keys)
    counts = orient_data(data, kind).activity
    return select_neighbours(s, counts, neighbours=neighbours, min_similarity=min_similarity)


def build_neighbour_lists(data, kind, **keys):
    """{a: [(b, similarity), ...]} by id, for each a that has a neighbour."""
    vectors = orient_data(data, kind)
    ids = vectors.users
    return {
        ids[a]: [(ids[b], float(row[b])) for b in top_k]
        for a, row in enumerate(keep_stored(data, kind, **keys))
        if (top_k := rank_scores(row, vectors.activity))
    }


def _build_set_measure(
    data, kind, name, *, shrinkage=0, alpha=0.5, damping=0, k1=1.2, b=0.75, **values
):
    """s as a function of two positions. `values` are the keys of `vectors.values`."""
    vectors = orient_data(data, kind)
    x, liked = vectors.compute_values(**values), vectors.liked
    n, n_c = vectors.activity, vectors.popularity
    total, members = np.count_nonzero(n), np.count_nonzero(n_c)  # N and M
    overlap = count_overlaps(data, kind)

    n_c = n_c.clip(min=1)  # a member with no positive interaction is in no C
    w = 1 / np.log1p(n_c) if damping == "log" else n_c ** -float(damping)
    idf = np.log(1 + (total - n_c + 0.5) / (n_c + 0.5))

    def compute_weighted_cosine(p, q):
        norms = (x[p] @ x[p]) ** (1 - alpha) * (x[q] @ x[q]) ** alpha + shrinkage
        return (w * x[p] * x[q]).sum() / norms if norms else nan

    def compute_jaccard(p, q):
        return overlap[p, q] / (n[p] + n[q] - overlap[p, q] + shrinkage)

    def get_overlap(p, q):
        return overlap[p, q]

    def compute_lift(p, q):
        return overlap[p, q] * members / (n[p] * n[q])

    def compute_llr(p, q):
        both = overlap[p, q]
        if both * members <= n[p] * n[q]:
            return nan
        return _compute_g_squared(
            [[both, n[p] - both], [n[q] - both, members - n[p] - n[q] + both]]
        )

    def compute_tfidf(p, q):
        return _compute_cosine(np.sqrt(x[p]) * idf, np.sqrt(x[q]) * idf)

    def compute_bm25_vector(p):
        r, length = x[p, liked[p]], x[p].sum() / (x.sum() / total)
        vector = np.zeros_like(idf)
        vector[liked[p]] = idf[liked[p]] * r * (k1 + 1) / (r + k1 * (1 - b + b * length))
        return vector

    def compute_bm25(p, q):
        return compute_bm25_vector(p) @ compute_bm25_vector(q)

    return {
        "cosine": compute_weighted_cosine,
        "jaccard": compute_jaccard,
        "count": get_overlap,
        "lift": compute_lift,
        "llr": compute_llr,
        "tfidf": compute_tfidf,
        "bm25": compute_bm25,
    }[name]


def _build_rating_measure(data, kind, name, *, shrinkage=0, **_keys_of_set_measures):
    """s as a function of two positions, over the co-rated entries."""
    ratings = data.ratings
    if name == "adjusted_cosine":
        ratings = ratings - np.nanmean(ratings, axis=1, keepdims=True)
    if name == "pearson_baseline":
        ratings = ratings - fit_baselines(data).table
    if kind == "item_knn":
        ratings = ratings.T
    compare = {"pearson": _compute_pearson, "euclidean": _compute_euclidean}.get(
        name, _compute_cosine
    )

    def compute_similarity(p, q):
        both = ~np.isnan(ratings[p]) & ~np.isnan(ratings[q])
        shrinkage_factor = both.sum() / (both.sum() + shrinkage)
        return compare(ratings[p, both], ratings[q, both]) * shrinkage_factor

    return compute_similarity


def _compute_cosine(p, q):
    lengths = sqrt(p @ p), sqrt(q @ q)
    if min(lengths) < TOLERANCE:
        return nan
    value = p @ q / (lengths[0] * lengths[1])
    # Rounding must not turn 0 into a positive similarity, which would contribute to scores.
    return 0.0 if abs(value) < TOLERANCE else min(max(value, -1.0), 1.0)


def _compute_pearson(p, q):
    return _compute_cosine(p - p.mean(), q - q.mean())


def _compute_euclidean(p, q):
    return 1 / (1 + sqrt((p - q) @ (p - q)))


def _compute_g_squared(cells):
    """2 Σ observed · ln(observed / expected)."""
    observed = np.array(cells)
    expected = np.outer(observed.sum(axis=1), observed.sum(axis=0)) / observed.sum()
    return 2 * sum(o * log(o / e) for o, e in zip(observed.flat, expected.flat, strict=True) if o)
