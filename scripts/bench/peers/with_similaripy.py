"""ItemCF or UserCF on similaripy."""

import numpy as np
import similaripy
from scipy.sparse import coo_matrix, csr_matrix

from . import NEIGHBOUR_COUNT, K, pandas_harness


def fit(vectors: csr_matrix, rows: np.ndarray | None) -> csr_matrix:
    # Plus one, since each vector is its own nearest neighbour. That entry scores only seen items.
    return similaripy.cosine(
        vectors, k=NEIGHBOUR_COUNT + 1, target_rows=rows, format_output="csr", verbose=False
    )


def recommend(left: csr_matrix, right: csr_matrix, seen: csr_matrix) -> coo_matrix:
    return similaripy.dot_product(left, right, k=K, filter_cols=seen, verbose=False)


if __name__ == "__main__":
    pandas_harness.run(fit, recommend)
