"""Dense scores of the models that read each user's baskets in time order."""

from collections import defaultdict

import numpy as np

from tests.reference.interactions import rank_scores


def list_baskets(rows, dense, liked_from):
    """{user index: [sorted item indexes of each basket, oldest first]}"""
    by_time = defaultdict(lambda: defaultdict(set))
    for row in rows:
        user, item = dense.users.index(row.user), dense.items.index(row.item)
        is_positive = row.weight > 0 if row.rating is None else row.rating >= liked_from
        if is_positive and dense.liked[user, item]:
            by_time[user][row.time].add(item)
    return {user: [sorted(times[t]) for t in sorted(times)] for user, times in by_time.items()}


def score_repurchase(baskets_by_user, dense, decay, rate_power, prior):
    counts = np.zeros(dense.seen.shape)
    repeats, chances = np.zeros((2, len(dense.items)))
    for user, baskets in baskets_by_user.items():
        for index, basket in enumerate(baskets):
            counts[user, basket] += decay ** (len(baskets) - 1 - index)
            for item in set().union(*baskets[:index]):
                chances[item] += 1
                repeats[item] += item in basket
    mean_rate = (repeats.sum() + 1) / (chances.sum() + 1)
    return counts * ((repeats + prior * mean_rate) / (chances + prior)) ** rate_power


def score_covisitation(baskets_by_user, dense, window, neighbours):
    """With the default powers, decay and self weight."""
    similarities = np.zeros((len(dense.items),) * 2)
    for baskets in baskets_by_user.values():
        events = [(step, item) for step, basket in enumerate(baskets) for item in basket]
        for position, (step, source) in enumerate(events):
            for other_step, target in events[max(position - window, 0) : position + window + 1]:
                weight = max(abs(other_step - step), 1) ** -0.6 * (0.7 if other_step < step else 1)
                similarities[source, target] += weight * (source != target)
    counts = np.maximum(dense.popularity, 1.0)
    similarities /= np.outer(counts**0.6, counts**0.2)
    for item, row in enumerate(similarities):
        row[rank_scores(row, dense.popularity)[neighbours:]] = 0
        row[item] = row.max()
    histories = np.zeros(dense.seen.shape)
    for user, item in zip(*np.nonzero(dense.liked), strict=True):
        times = dense.times[user, dense.liked[user]]
        histories[user, item] = 0.7 ** len(set(times[times > dense.times[user, item]]))
    return histories @ similarities
