"""Every model as a users × items score matrix, and `select_top_k` to convert one to lists.

select_top_k(data, score_knn(data, "item_knn", similarity="jaccard", neighbours=5), k=3)
"""

from math import nan

import numpy as np

from tests.reference.baselines import fit_baselines
from tests.reference.interactions import rank_scores
from tests.reference.similarity import keep_stored, orient_data, select_neighbours


def select_top_k(data, scores, *, k=10, repeats=False, fill="none"):
    """{user: [(item, score), ...]} for each user with a list. A fallback score is None."""
    lists = {}
    for u, user in enumerate(data.users):
        top_k = _select_row_top_k(data, u, scores[u], k, repeats)
        entries = [(data.items[i], float(scores[u, i])) for i in top_k]
        if fill == "popular":
            listed = {item for item, _ in entries}
            fallback_items = rank_popular(data, user, k=k, repeats=repeats)
            entries += [(item, None) for item in fallback_items if item not in listed]
        if entries:
            lists[user] = entries[:k]
    return lists


def rank_popular(data, user, *, k=10, repeats=False):
    """Return the `k` most popular eligible items for `user`, who may be unknown."""
    scores = score_popular(data)[0]
    if user in data.users:
        top_k = _select_row_top_k(data, data.users.index(user), scores, k, repeats)
    else:
        top_k = rank_scores(scores, data.popularity)[:k]
    return [data.items[i] for i in top_k]


def _select_row_top_k(data, u, scores, k, repeats):
    eligible_scores = scores if repeats else np.where(data.seen[u], nan, scores)
    return rank_scores(eligible_scores, data.popularity)[:k]


def score_knn(
    data,
    kind,
    *,
    scoring="sum",
    direction="history",
    voters=None,
    normalize="none",
    power=1,
    use_weights=False,
    half_life=None,
    as_of=None,
    **keys,
):
    """Unclipped scores of "user_knn" or "item_knn". `keys` are those of `keep_stored`.

    `direction` is for `sum` alone, and `voters` for the other scorings.
    """
    values = {"use_weights": use_weights, "half_life": half_life, "as_of": as_of}
    lists = keep_stored(data, kind, **values, **keys)
    neighbour_weights = _compute_neighbour_weights(lists, normalize, power)
    if scoring != "sum":
        return _estimate_ratings(data, kind, lists, neighbour_weights, scoring, voters)
    x = data.compute_values(**values)
    if kind == "user_knn":
        return _multiply_scores(neighbour_weights, x)
    return _multiply_scores(
        x, {"history": neighbour_weights, "candidate": neighbour_weights.T}[direction]
    )


def predict(data, kind, pairs, *, scoring="sum", **keys):
    """Return a prediction for each (user, item) in `pairs`. Either id may be unknown."""
    scores = score_knn(data, kind, scoring=scoring, **keys)
    predictions = []
    for user, item in pairs:
        known = user in data.users and item in data.items
        score = scores[data.users.index(user), data.items.index(item)] if known else nan
        if np.isnan(score):
            score = 0 if scoring == "sum" else fit_baselines(data).estimate_rating(user, item)
        if scoring != "sum":
            score = np.clip(score, np.nanmin(data.ratings), np.nanmax(data.ratings))
        predictions.append(float(score))
    return predictions


def _compute_neighbour_weights(lists, normalize="none", power=1):
    """Return the weight of each stored neighbour with a positive similarity, and 0 elsewhere."""
    neighbour_weights = np.zeros(lists.shape)
    for a, row in enumerate(lists):
        positive = row[row > 0]
        if positive.size:
            scale = {"none": 1, "max": positive.max(), "sum": positive.sum()}[normalize]
            neighbour_weights[a, row > 0] = (positive / scale) ** power
    return neighbour_weights


def _multiply_scores(left, right):
    """Return the matrix product, with NaN where every term is 0."""
    return np.where((left != 0) @ (right != 0), left @ right, nan)


def _estimate_ratings(data, kind, lists, neighbour_weights, scoring, voters):
    """centre[a, c] + Σ s · (r − centre)[v, c] / Σ s, over a's nearest v that rated c."""
    vectors = orient_data(data, kind)
    ratings = vectors.ratings
    centre = np.zeros(ratings.shape)
    if scoring == "centred":
        centre += np.nanmean(ratings, axis=1, keepdims=True)
    elif scoring == "baseline":
        centre += fit_baselines(data).table if kind == "user_knn" else fit_baselines(data).table.T
    elif scoring != "mean":
        raise ValueError(f"Unknown scoring: {scoring}.")

    scores = np.full(ratings.shape, nan)
    for a, row in enumerate(lists):
        nearest = [v for v in rank_scores(row, vectors.activity) if row[v] > 0]
        for c in range(ratings.shape[1]):
            if contributors := [v for v in nearest if vectors.seen[v, c]][:voters]:
                deviations = ratings[contributors, c] - centre[contributors, c]
                scores[a, c] = centre[a, c] + np.average(
                    deviations, weights=neighbour_weights[a, contributors]
                )
    return scores if kind == "user_knn" else scores.T


def score_popular(data, *, half_life=None, as_of=None):
    user_counts = data.compute_values(half_life=half_life, as_of=as_of).sum(axis=0)
    return np.tile(np.where(data.popularity > 0, user_counts, nan), (len(data.users), 1))


def score_history(data, *, half_life=None, as_of=None):
    """Score positive interactions by rating or ln(1 + weight). Selecting them needs `repeats`."""
    x = data.compute_values(use_weights=True, half_life=half_life, as_of=as_of)
    return np.where(data.liked, x, nan)


def compute_rp3beta_walks(data, *, alpha, beta, neighbours=100):
    """Return the truncated transition matrix: entry [j, i] is from item j to item i."""
    n_u, n_i = data.activity, data.popularity
    walks = np.full((len(data.items), len(data.items)), nan)
    for j, i in np.ndindex(walks.shape):
        common_users = data.liked[:, j] & data.liked[:, i]
        if i != j and common_users.any():
            steps = (1 / n_i[j]) ** alpha * (1 / n_u[common_users]) ** alpha
            walks[j, i] = steps.sum() / float(n_i[i]) ** beta
    return select_neighbours(walks, n_i, neighbours=neighbours)


def score_rp3beta(data, *, normalize="none", **keys):
    return _multiply_scores(
        data.compute_values(),
        _compute_neighbour_weights(compute_rp3beta_walks(data, **keys), normalize),
    )


def compute_ease_weights(data, *, regularization):
    """B: entry [j, i] is the contribution of item j to the score of item i."""
    x = data.compute_values()
    p = np.linalg.inv(x.T @ x + regularization * np.eye(len(data.items)))
    b = -p / np.diag(p)
    np.fill_diagonal(b, 0)
    return b


def score_ease(data, *, regularization):
    return data.compute_values() @ compute_ease_weights(data, regularization=regularization)


def score_blend(data, scores, *, weights, k=10, repeats=False):
    """`scores` and `weights` are keyed by model name. A top score of 0 or less adds nothing."""
    blended = np.full(data.seen.shape, nan)
    for name, weight in weights.items():
        for u, row in enumerate(scores[name]):
            top_k = _select_row_top_k(data, u, row, 10 * k, repeats)
            if top_k and row[top_k[0]] > 0:
                scaled = row[top_k] / row[top_k[0]]
                blended[u, top_k] = np.nan_to_num(blended[u, top_k]) + weight * scaled
    return blended


def solve_als_half_step(
    data, item_factors, *, regularization, feedback="implicit", confidence=1, use_weights=False
):
    """The exact user factors for fixed item factors. Pass `data.swap_axes()` for item factors.

    Each minimises Σ_i c_i (target_i − factors · item_factors[i])² + λ · n · ‖factors‖².
    """
    if feedback == "implicit":
        c = 1 + confidence * data.compute_values(use_weights=use_weights)
        targets, counts = data.liked.astype(float), data.activity
    else:
        c = data.seen.astype(float)
        targets, counts = np.nan_to_num(data.ratings), data.seen.sum(axis=1)

    y = np.asarray(item_factors, dtype=float)
    factors = np.zeros((len(data.users), y.shape[1]))
    for u in np.flatnonzero(counts):
        gram = y.T @ np.diag(c[u]) @ y + regularization * counts[u] * np.eye(y.shape[1])
        factors[u] = np.linalg.solve(gram, y.T @ (c[u] * targets[u]))
    return factors
