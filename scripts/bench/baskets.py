"""Measure next-basket Recall@10 of the served model, beside each user's most frequent items.

`cfspark run` reads only the history file, and selects its model on each user's last baskets there.
"""

import argparse
import json
from pathlib import Path

import pandas as pd
from accuracy import WORK_DIRECTORY, run_cfspark

K = 10
SETTINGS = ("input.time_format=ordinal", "recommend.repeats=true", "recommend.others=false")


def compute_recall(lists: pd.DataFrame, future: pd.DataFrame) -> float:
    """The mean over the users of `future`. Both have user_id and product_id."""
    truth = future[["user_id", "product_id"]].drop_duplicates()
    matches = truth.merge(lists[["user_id", "product_id"]], how="left", indicator="match")
    return float(matches.match.eq("both").groupby(matches.user_id).mean().mean())


def rank_by_frequency(history: pd.DataFrame) -> pd.DataFrame:
    """Each user's items by their basket count, with ties and the remainder by overall sales."""
    history = history.drop_duplicates()
    sales = history.product_id.value_counts().rename("sales").reset_index()
    counts = history.groupby(["user_id", "product_id"]).size().rename("baskets").reset_index()
    best_sellers = history[["user_id"]].drop_duplicates().merge(sales.head(K), how="cross")
    candidates = pd.concat([counts.merge(sales), best_sellers.assign(baskets=0)])
    ranked = candidates.sort_values(["baskets", "sales"], ascending=False)
    return ranked.drop_duplicates(["user_id", "product_id"]).groupby("user_id").head(K)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="contains next-basket/")
    directory = parser.parse_args().data / "next-basket"
    WORK_DIRECTORY.mkdir(parents=True, exist_ok=True)
    for name in ("tafeng", "dunnhumby"):
        history_path = directory / f"{name}_history.csv.gz"
        run = run_cfspark("run", "--input", history_path, settings=SETTINGS)
        served = json.loads((run / "manifest.json").read_text())["served"]
        lists = pd.read_parquet(run / "recommendations" / f"model={served}")
        lists = lists[["user_id", "item_id"]].astype(int).rename(columns={"item_id": "product_id"})
        future = pd.read_csv(directory / f"{name}_future.csv.gz")
        baseline = compute_recall(rank_by_frequency(pd.read_csv(history_path)), future)
        print(f"| {name} | {served} {compute_recall(lists, future):.4f} | {baseline:.4f} |")


if __name__ == "__main__":
    main()
