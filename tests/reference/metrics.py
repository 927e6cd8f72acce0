"""Every metric but robustness. `lists` is {user: [item, ...]}, `truth` {user: {item, ...}}."""

from collections import Counter
from itertools import combinations
from math import log, log2, nan, sqrt
from statistics import fmean

from tests.reference.models import rank_popular
from tests.reference.similarity import count_overlaps


def select_ground_truth(train, held_out, *, repeats=False):
    """T(u), for each user for whom it is not empty. Both arguments are `DenseInteractions`."""
    seen = _group_items_by_user(train, train.seen)
    truth = {
        user: liked if repeats else liked - seen.get(user, set())
        for user, liked in _group_items_by_user(held_out, held_out.liked).items()
    }
    return {user: items for user, items in truth.items() if items}


def select_segment(truth, train, name):
    """Return the ground truth of "all", "warm" or "cold" users."""
    is_warm_values = {"all": (True, False), "warm": (True,), "cold": (False,)}[name]
    return {user: items for user, items in truth.items() if (user in train.users) in is_warm_values}


def compute_accuracy(lists, truth, *, k):
    """Return {name: value} for the metrics that need no training data."""
    evaluated = _truncate_lists(lists, truth, k)
    user_metrics = [_compute_user_metrics(evaluated[user], truth[user], k) for user in evaluated]
    hits = sum(len(set(evaluated[user]) & set(truth[user])) for user in evaluated)
    slots = sum(len(items) for items in evaluated.values())
    return {name: fmean(user[name] for user in user_metrics) for name in user_metrics[0]} | {
        "precision_pooled": hits / slots if slots else 0.0,
        "recall_pooled": hits / sum(len(items) for items in truth.values()),
    }


def _compute_user_metrics(items, relevant, k):
    ranks = sorted(items.index(item) + 1 for item in relevant if item in items)
    ideal = range(1, min(k, len(relevant)) + 1)
    return {
        "precision": len(ranks) / k,
        "recall": len(ranks) / len(relevant),
        "ndcg": sum(1 / log2(r + 1) for r in ranks) / sum(1 / log2(r + 1) for r in ideal),
        "map": sum(hits / r for hits, r in enumerate(ranks, start=1)) / len(ideal),
        "mrr": 1 / ranks[0] if ranks else 0,
        "hit_rate": 1 if ranks else 0,
    }


def compute_exposure(lists, truth, train, *, k, repeats=False):
    """Return {name: value} for the other list metrics, over the evaluated users."""
    evaluated = _truncate_lists(lists, truth, k)
    slots = [item for items in evaluated.values() for item in items]
    exposure_counts = Counter(slots)
    user_counts = dict(zip(train.items, train.popularity.tolist(), strict=True))
    concentration = compute_gini([exposure_counts[item] for item in train.items])
    unexpected_hits = [
        set(items) & set(truth[user]) - set(rank_popular(train, user, k=k, repeats=repeats))
        for user, items in evaluated.items()
    ]
    return {
        "coverage": len(exposure_counts) / len(train.items),
        "entropy": -sum(n / len(slots) * log2(n / len(slots)) for n in exposure_counts.values()),
        "gini": concentration,
        "matthew": concentration - compute_gini(user_counts.values()),
        "popularity": _compute_mean(log(1 + user_counts[item]) for item in slots),
        # A count of 0 is clipped to 1, which keeps the mean finite.
        "novelty": _compute_mean(
            -log2(max(user_counts[item], 1) / len(train.users)) for item in slots
        ),
        "diversity": _compute_diversity(evaluated.values(), train),
        "serendipity": fmean(len(hits) / k for hits in unexpected_hits),
    }


def compute_gini(counts):
    n, total = len(counts), sum(counts)
    if n < 2 or not total:
        return nan
    terms = ((2 * j - n - 1) * count / total for j, count in enumerate(sorted(counts), start=1))
    return sum(terms) / (n - 1)


def _compute_diversity(lists, train):
    """The mean over the lists that have at least two items."""
    overlaps = count_overlaps(train, "item_knn")

    def compute_cosine(a, b):
        i, j = train.items.index(a), train.items.index(b)
        return overlaps[i, j] / sqrt(overlaps[i, i] * overlaps[j, j]) if overlaps[i, j] else 0

    return _compute_mean(
        1 - fmean(compute_cosine(a, b) for a, b in combinations(items, 2))
        for items in lists
        if len(items) > 1
    )


def compute_rating_errors(predictions, ratings):
    errors = [p - r for p, r in zip(predictions, ratings, strict=True)]
    return {"rmse": sqrt(fmean(e * e for e in errors)), "mae": fmean(abs(e) for e in errors)}


def compute_churn(lists, previous):
    """The fraction of entries whose item was not in the same user's previous list, at any rank."""
    return _compute_mean(
        item not in previous.get(user, ()) for user in lists for item in lists[user]
    )


def drop_scores(lists):
    """Remove the scores from the result of `models.select_top_k`."""
    return {user: [item for item, _ in entries] for user, entries in lists.items()}


def _truncate_lists(lists, truth, k):
    return {user: list(lists.get(user, ()))[:k] for user, items in truth.items() if items}


def _group_items_by_user(data, mask):
    return {
        user: {item for item, is_selected in zip(data.items, row, strict=True) if is_selected}
        for user, row in zip(data.users, mask, strict=True)
    }


def _compute_mean(values):
    values = list(values)
    return fmean(values) if values else nan
