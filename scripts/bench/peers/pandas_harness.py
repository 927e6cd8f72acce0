"""I/O and kernel timing for the peers that run without Spark."""

import json
import sys
from collections.abc import Callable
from pathlib import Path
from time import perf_counter

import numpy as np
import pandas as pd
from scipy.sparse import coo_matrix, csr_matrix

Fit = Callable[[csr_matrix, np.ndarray | None], csr_matrix]
"""Maps (row vectors, row indexes or None for all) to those rows' neighbours. Others are empty."""
Recommend = Callable[[csr_matrix, csr_matrix, csr_matrix], coo_matrix]
"""Maps (left, right, seen) to the top K of each row of left · right, excluding `seen`."""

# UserCF costs thirty times as much as ItemCF, so it is timed on one user in this many.
USER_STRIDE = 32


def run(fit: Fit, recommend: Recommend) -> None:
    input_path, output_directory, kind = sys.argv[1:]
    columns = list(pd.read_csv(input_path, nrows=0).columns[:2])
    rows = pd.read_csv(input_path, usecols=columns, engine="pyarrow")
    (user, user_ids), (item, item_ids) = (pd.factorize(rows[column]) for column in columns)
    interactions = csr_matrix((np.ones(len(rows), np.float32), (user, item)))
    vectors = {"item_knn": interactions.T, "user_knn": interactions}[kind].tocsr()
    user_sample = None if kind == "item_knn" else np.arange(0, len(user_ids), USER_STRIDE)

    start_time = perf_counter()
    neighbours = fit(vectors, user_sample)
    steps = {"similarity": perf_counter() - start_time}
    operands = interactions, neighbours, interactions
    if user_sample is not None:
        operands, user_ids = (
            (neighbours[user_sample], interactions, interactions[user_sample]),
            user_ids[user_sample],
        )
    start_time = perf_counter()
    top_k = recommend(*operands)
    steps["scoring"] = perf_counter() - start_time

    top_k.eliminate_zeros()
    recommendations = {
        "user_id": user_ids[top_k.row],
        "item_id": item_ids[top_k.col],
        "score": top_k.data,
    }
    pd.DataFrame(recommendations).to_parquet(Path(output_directory, "lists.parquet"))
    # A row's sum does not depend on how a library breaks ties.
    np.save(Path(output_directory, "similarities.npy"), np.ravel(neighbours.sum(axis=1)))
    Path(output_directory, "steps.json").write_text(json.dumps(steps))
