"""Run a peer on a given split, for accuracy.py. Arguments: TOOL TRAIN TEST OUTPUT.

`implicit` writes each user's top-20 ALS list, and `surprise` prints KNNBaseline's RMSE.
Both use their default settings, except that ALS has 64 factors.
"""

import sys

import pandas as pd


def write_implicit_recommendations(train: pd.DataFrame, output_path: str) -> None:
    import numpy as np
    from implicit.als import AlternatingLeastSquares
    from scipy.sparse import csr_matrix
    from threadpoolctl import threadpool_limits

    (users, user_ids), (items, item_ids) = pd.factorize(train.user), pd.factorize(train.item)
    interactions = csr_matrix((np.ones(len(train), "f4"), (users, items)))
    with threadpool_limits(1, "blas"):
        model = AlternatingLeastSquares(factors=64, random_state=0)
        model.fit(interactions, show_progress=False)
        top_items, _ = model.recommend(np.arange(len(user_ids)), interactions, N=20)
    ranks = np.tile(np.arange(1, 21), len(user_ids))
    recommendations = {
        "user_id": user_ids.repeat(20),
        "item_id": item_ids[top_items.ravel()],
        "rank": ranks,
    }
    pd.DataFrame(recommendations).to_parquet(output_path)


def print_surprise_rmse(train: pd.DataFrame, test: pd.DataFrame) -> None:
    from surprise import Dataset, KNNBaseline, Reader, accuracy

    columns = ["user", "item", "rating"]
    train_set = Dataset.load_from_df(
        train[columns], Reader(rating_scale=(1, 5))
    ).build_full_trainset()
    model = KNNBaseline(verbose=False).fit(train_set)
    print(accuracy.rmse(model.test(test[columns].itertuples(index=False)), verbose=False))


if __name__ == "__main__":
    tool, *paths, output_path = sys.argv[1:]
    train, test = (pd.read_csv(path, dtype={"user": str, "item": str}) for path in paths)
    if tool == "implicit":
        write_implicit_recommendations(train, output_path)
    else:
        print_surprise_rmse(train, test)
