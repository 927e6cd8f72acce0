"""ItemCF on implicit. It has no UserCF, and cannot find the neighbours of only some rows."""

import numpy as np
from implicit.nearest_neighbours import (
    CosineRecommender,
    ItemItemRecommender,
    NearestNeighboursScorer,
)
from scipy.sparse import coo_matrix, csr_matrix

from . import NEIGHBOUR_COUNT, K, pandas_harness


def fit(vectors: csr_matrix, _rows: np.ndarray | None) -> csr_matrix:
    # Plus one, since each vector is its own nearest neighbour. That entry scores only seen items.
    model = CosineRecommender(K=NEIGHBOUR_COUNT + 1)
    model.fit(vectors.T.tocsr(), show_progress=False)
    return model.similarity


def recommend(left: csr_matrix, right: csr_matrix, seen: csr_matrix) -> coo_matrix:
    model = ItemItemRecommender()
    model.similarity = right.astype(np.float64, copy=False)
    model.scorer = NearestNeighboursScorer(model.similarity)
    users = np.arange(seen.shape[0])
    top_items, scores = model.recommend(users, left.astype(np.float64, copy=False), N=K)
    user, rank = np.nonzero(top_items >= 0)
    return coo_matrix((scores[user, rank], (user, top_items[user, rank])), shape=seen.shape)


if __name__ == "__main__":
    pandas_harness.run(fit, recommend)
