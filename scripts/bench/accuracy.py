"""Measure cfspark's accuracy on public data, and print the table in docs/models.md.

Every figure comes from the `cfspark` command, called in this process so that Spark starts once.
Test rows never select a model or a setting: `tune` reads only the training file.
"""

import argparse
import contextlib
import json
import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from statistics import fmean
from tempfile import mkdtemp
from typing import NamedTuple

import pandas as pd
from implementations import BENCH_DIRECTORY, ROOT, find_first_run, prepare_environment

from cfspark.cli import app
from cfspark.models.registry import DEFAULT_MODELS

WORK_DIRECTORY = BENCH_DIRECTORY / "accuracy"
RETAIL_CUTOFFS = ("2011-04-01", "2011-07-01", "2011-10-01", "2011-12-10")
TRENDING = ("models.trending.kind=popular", "models.trending.half_life=7d")
PERSONALIZED_MODELS = ("item_cf", "user_cf", "als")
KNN_BASELINE = (
    "models.knn.kind=item_knn",
    "models.knn.similarity=pearson_baseline",
    "models.knn.shrinkage=100",
    "models.knn.scoring=baseline",
    "models.knn.neighbours=1000",
    "models.knn.voters=40",
)


class TableRow(NamedTuple):
    description: str
    result: str
    reference: str


def run_cfspark(command: str, *arguments: object, settings: tuple[str, ...] = ()) -> Path:
    """Run `command`, and return its run directory."""
    output_directory = Path(mkdtemp(dir=WORK_DIRECTORY))
    options = [*map(str, arguments), *(f"--set={setting}" for setting in settings)]
    with contextlib.redirect_stdout(sys.stderr):
        app([command, *options, "--output", str(output_directory)], standalone_mode=False)
    return find_first_run(output_directory)


def read_metric(
    run_directory: Path, metric: str, k: int | None = None, segment: str = "warm"
) -> dict[str, float]:
    """The value of `metric` by model name."""
    rows = pd.read_parquet(run_directory / "metrics")
    rows = rows[(rows.metric == metric) & (rows.segment == segment)]
    rows = rows[rows.k == k] if k else rows
    return dict(zip(rows.model, rows.value, strict=True))


def select_default_models(*names: str) -> tuple[str, ...]:
    """The settings that select only the default models `names`."""
    return tuple(
        f"models.{name}.{key}={value}"
        for name in names
        for key, value in DEFAULT_MODELS[name].items()
    )


def run_peer(tool: str, train_path: Path, test_path: Path, output_path: Path) -> str:
    """Returns the peer's standard output."""
    python, module = prepare_environment(tool), "scripts.bench.peers.accuracy_peer"
    return subprocess.check_output(
        [python, "-m", module, tool, train_path, test_path, output_path], cwd=ROOT, text=True
    )


def write_temporary_csv(rows: pd.DataFrame) -> Path:
    path = Path(mkdtemp(dir=WORK_DIRECTORY), "rows.csv")
    rows.to_csv(path, index=False)
    return path


def read_leading_columns(
    path: Path, names: tuple[str, ...], separator: str = "\t", encoding: str = "utf-8"
) -> pd.DataFrame:
    """The first columns of a file, as strings. A header line is read as a row."""
    return pd.read_csv(
        path,
        sep=separator,
        encoding=encoding,
        header=None,
        names=names,
        usecols=range(len(names)),
        dtype=str,
    )


def split_randomly(rows: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame]:
    """An 80/20 split of the distinct (user, item) pairs."""
    rows = rows.drop_duplicates(["user", "item"])
    test_rows = rows.sample(frac=0.2, random_state=0)
    return rows.drop(test_rows.index), test_rows


def tune_and_evaluate(
    train_path: Path, test_path: Path, settings: tuple[str, ...]
) -> tuple[str, Path]:
    """The best model on validation rows, and the run that evaluates it on `test_path`."""
    tune_directory = run_cfspark("tune", "--input", train_path, settings=settings)
    best_model = json.loads((tune_directory / "manifest.json").read_text())["best"]
    config_path = tune_directory / "best.toml"
    return best_model, run_cfspark("evaluate", "-c", config_path, "--test", test_path)


def measure_tuned_ranking(directory: Path, minutes: float, metric: str, k: int) -> str:
    settings = (f"recommend.k={k}", f"evaluate.metric={metric}", f"tune.time={minutes}m")
    best_model, run = tune_and_evaluate(directory / "train.tsv", directory / "test.tsv", settings)
    return f"{best_model} {read_metric(run, metric, k)[best_model]:.4f}"


def measure_gowalla(data_directory: Path, _minutes: float) -> Iterator[TableRow]:
    directory = data_directory / "gowalla"
    options = "--input", directory / "train.tsv", "--test", directory / "test.tsv"
    run = run_cfspark("evaluate", *options, settings=("recommend.k=20",))
    recall = read_metric(run, "recall", 20)
    result = ", ".join(f"{name} {recall[name]:.4f}" for name in PERSONALIZED_MODELS)
    yield TableRow("Gowalla, recall@20, defaults", result, "LightGCN 0.1820")


def measure_gowalla_tuned(data_directory: Path, minutes: float) -> Iterator[TableRow]:
    result = measure_tuned_ranking(data_directory / "gowalla", minutes, "recall", 20)
    yield TableRow(f"Gowalla, recall@20, tuned for {minutes:g} minutes", result, "BSPM 0.1920")


def measure_liked_tuned(data_directory: Path, minutes: float) -> Iterator[TableRow]:
    result = measure_tuned_ranking(data_directory / "ml-1m-liked", minutes / 3, "ndcg", 10)
    description = f"MovieLens 1M, ratings ≥ 4, NDCG@10, tuned for {minutes / 3:g} minutes"
    yield TableRow(description, result, "EASE, about 0.336")


def measure_retail(data_directory: Path, _minutes: float) -> Iterator[TableRow]:
    settings = (*select_default_models(*PERSONALIZED_MODELS), *TRENDING, "evaluate.split=time")
    gains = []
    for cutoff in RETAIL_CUTOFFS:
        options = "--input", data_directory / "online-retail", "--as-of", cutoff
        ndcg = read_metric(run_cfspark("evaluate", *options, settings=settings), "ndcg", 10)
        best_model = max(PERSONALIZED_MODELS, key=ndcg.__getitem__)
        gains.append(ndcg[best_model] / ndcg["trending"] - 1)
        yield TableRow(
            f"Online Retail to {cutoff}, NDCG@10",
            f"{best_model} {ndcg[best_model]:.4f}",
            f"popular, 7-day half-life {ndcg['trending']:.4f}",
        )
    yield TableRow("Online Retail, mean gain", f"{fmean(gains):+.0%}", "the same")


def write_ml_100k_folds(data_directory: Path) -> Iterator[tuple[Path, Path]]:
    """The training and test files of each published fold, as CSV."""
    read_ratings = partial(read_leading_columns, names=("user", "item", "rating"))
    for fold in range(1, 6):
        yield (
            write_temporary_csv(read_ratings(data_directory / f"ml-100k/u{fold}.base")),
            write_temporary_csv(read_ratings(data_directory / f"ml-100k/u{fold}.test")),
        )


def measure_ratings(data_directory: Path, _minutes: float) -> Iterator[TableRow]:
    settings = (*KNN_BASELINE, *select_default_models("als_ratings"))

    def compute_rmse(train_path: Path, test_path: Path) -> dict[str, float]:
        run = run_cfspark("evaluate", "--input", train_path, "--test", test_path, settings=settings)
        return read_metric(run, "rmse", segment="all")

    fold_rmse, surprise_rmse = [], []
    for train_path, test_path in write_ml_100k_folds(data_directory):
        fold_rmse.append(compute_rmse(train_path, test_path))
        surprise_rmse.append(float(run_peer("surprise", train_path, test_path, WORK_DIRECTORY)))
    knn, als = (fmean(rmse[name] for rmse in fold_rmse) for name in ("knn", "als_ratings"))
    yield TableRow(
        "MovieLens 100K, RMSE, five folds",
        f"kNN with baselines {knn:.4f}",
        f"Surprise's KNNBaseline {fmean(surprise_rmse):.4f}",
    )
    yield TableRow("The same", f"als_ratings {als:.4f}", "SVD++ 0.919")
    split = split_randomly(pd.read_csv(data_directory / "ml-1m/ratings.csv"))
    rmse = compute_rmse(*map(write_temporary_csv, split))
    result = f"als_ratings {rmse['als_ratings']:.4f}, kNN with baselines {rmse['knn']:.4f}"
    yield TableRow("MovieLens 1M, RMSE, random 80/20 split", result, "SVD++ 0.862")


def measure_ratings_tuned(data_directory: Path, _minutes: float) -> Iterator[TableRow]:
    """Each fold is tuned separately, on its training rows."""
    models = (*KNN_BASELINE, *select_default_models("als_ratings"))
    settings = (*models, "evaluate.metric=rmse", "tune.trials=60")
    fold_rmse = []
    for train_path, test_path in write_ml_100k_folds(data_directory):
        best_model, run = tune_and_evaluate(train_path, test_path, settings)
        fold_rmse.append(read_metric(run, "rmse", segment="all")[best_model])
    description = "MovieLens 100K, RMSE, tuned for 60 trials"
    yield TableRow(description, f"{fmean(fold_rmse):.4f}", "SVD++ 0.919")


def measure_als(data_directory: Path, _minutes: float) -> Iterator[TableRow]:
    def read_pairs(path: str, separator: str = "\t", encoding: str = "utf-8") -> pd.DataFrame:
        return read_leading_columns(data_directory / path, ("user", "item"), separator, encoding)

    orders = pd.concat(
        pd.read_csv(path, dtype=str) for path in sorted(data_directory.glob("online-retail/*.csv"))
    )
    orders = orders.rename(columns={"CustomerID": "user", "StockCode": "item"})[["user", "item"]]
    orders["user"] = orders.user.str.removesuffix(".0")
    splits = {
        "Gowalla": (read_pairs("gowalla/train.tsv"), read_pairs("gowalla/test.tsv")),
        "MovieLens 1M, ratings ≥ 4": (
            read_pairs("ml-1m-liked/train.tsv"),
            read_pairs("ml-1m-liked/test.tsv"),
        ),
        "MovieLens 1M": split_randomly(read_pairs("ml-1m/ratings.csv", ",")[1:]),
        "MovieLens 100K": (read_pairs("ml-100k/u1.base"), read_pairs("ml-100k/u1.test")),
        "MovieLens latest-small": split_randomly(
            read_pairs("ml-latest-small/ratings.csv", ",")[1:]
        ),
        "Last.fm": split_randomly(read_pairs("lastfm/user_artists.dat")[1:]),
        "Book-Crossing": split_randomly(
            read_pairs("book-crossing/BX-Book-Ratings.csv", ";", "latin-1")
        ),
        "Online Retail": split_randomly(orders.dropna().reset_index(drop=True)),
    }
    for name, split in splits.items():
        train_path, test_path = map(write_temporary_csv, split)
        lists_path = train_path.with_suffix(".parquet")
        run_peer("implicit", train_path, test_path, lists_path)
        options = "--input", train_path, "--test", test_path, "--lists", lists_path
        run = run_cfspark("evaluate", *options, settings=select_default_models("als"))
        ndcg = read_metric(run, "ndcg", 10)
        yield TableRow(
            f"{name}, NDCG@10", f"als {ndcg['als']:.4f}", f"implicit's ALS {ndcg['lists']:.4f}"
        )


# Each case takes the data directory and the tuning budget in minutes.
CASES: dict[str, Callable[[Path, float], Iterator[TableRow]]] = {
    "gowalla": measure_gowalla,
    "retail": measure_retail,
    "gowalla_tuned": measure_gowalla_tuned,
    "liked_tuned": measure_liked_tuned,
    "ratings": measure_ratings,
    "ratings_tuned": measure_ratings_tuned,
    "als": measure_als,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=os.environ.get("CFSPARK_DATA", "data"))
    parser.add_argument("--only", nargs="+", choices=list(CASES), default=list(CASES))
    parser.add_argument("--minutes", type=float, default=15, help="the tuning budget on Gowalla")
    arguments = parser.parse_args()
    WORK_DIRECTORY.mkdir(parents=True, exist_ok=True)
    print("| Data and metric | cfspark | Reference |\n|---|---|---|")
    for name in arguments.only:
        for row in CASES[name](arguments.data.resolve(), arguments.minutes):
            print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main()
