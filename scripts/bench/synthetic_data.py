"""Seeded long-tailed datasets: `python scripts/bench/synthetic_data.py 2m 20m shop`."""

import argparse
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numba
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from implementations import BENCH_DIRECTORY
from pyarrow import csv

DATASET_DIRECTORY = BENCH_DIRECTORY / "logs"
CLUSTER_COUNT = 40
IN_CLUSTER_PROBABILITY = 0.6
"""The probability that an item is drawn from one of the user's two item clusters."""
YEAR_SECONDS = 365 * 86_400
START_TIME = 1_700_000_000


@dataclass(frozen=True)
class DatasetSpec:
    user_count: int
    item_count: int
    row_count: int
    min_user_rows: int = 20
    """Every user has this many rows, plus a log-normally distributed number."""
    sigma: float = 1.23
    """The σ of that log-normal distribution."""
    offset: float = 130
    exponent: float = 1.8
    """The item of rank r is drawn in proportion to (r + offset)^−exponent."""
    is_shop: bool = False
    """String ids and rows in time order. Otherwise integer ids in user order, as in MovieLens."""


# "20m" has the cost of MovieLens 20M: Σ items-per-user² ≈ 1e10 and Σ users-per-item² ≈ 3e11.
DATASETS = {
    "2m": DatasetSpec(13_800, 27_000, 2_000_000),
    "20m": DatasetSpec(138_000, 27_000, 20_000_000),
    "100m": DatasetSpec(690_000, 27_000, 100_000_000),
    "songs-1m": DatasetSpec(
        25_000, 9_000, 1_000_000, min_user_rows=5, sigma=1, offset=60, exponent=1.1
    ),
    "songs-20m": DatasetSpec(
        400_000, 90_000, 20_000_000, min_user_rows=5, sigma=1, offset=300, exponent=1.1
    ),
    "shop": DatasetSpec(
        1_000_000,
        200_000,
        10_000_000,
        min_user_rows=1,
        sigma=1.1,
        offset=30,
        exponent=1,
        is_shop=True,
    ),
}


def generate_dataset(name: str) -> Path:
    """A CSV file of user, item, rating and time with distinct pairs, written on first use."""
    path = DATASET_DIRECTORY / f"{name}.csv"
    if not path.exists():
        DATASET_DIRECTORY.mkdir(parents=True, exist_ok=True)
        temporary_path = path.with_suffix(".part")
        with temporary_path.open("wb") as file:
            file.write(b"user,item,rating,time\n")
            for batch in _generate_batches(DATASETS[name]):
                options = csv.WriteOptions(include_header=False, quoting_style="none")
                csv.write_csv(batch, file, options)
        temporary_path.rename(path)
    return path


def add_outliers(source_path: Path) -> Path:
    """Copy a dataset of integer ids, plus a user with 100,000 items and an item with all users."""
    path = source_path.with_stem(f"{source_path.stem}-outliers")
    if not path.exists():
        users = csv.read_csv(source_path)["user"].unique().to_pylist()
        pairs = [*((0, item) for item in range(1, 100_001)), *((user, 0) for user in users)]
        rows = "".join(f"{user},{item},3,{START_TIME}\n" for user, item in pairs)
        path.write_bytes(source_path.read_bytes() + rows.encode())
    return path


def split_dataset(source_path: Path) -> tuple[Path, Path]:
    """The training and test files of a random 90/10 split."""
    train_path = source_path.with_stem(f"{source_path.stem}-train")
    test_path = source_path.with_stem(f"{source_path.stem}-test")
    if not test_path.exists():
        rows = csv.read_csv(source_path).select(["user", "item"])
        is_test = np.random.default_rng(0).random(len(rows)) < 0.1
        csv.write_csv(rows.filter(~is_test), train_path)
        csv.write_csv(rows.filter(is_test), test_path)
    return train_path, test_path


def _generate_batches(spec: DatasetSpec) -> Iterator[pa.Table]:
    """The rows of one range of users at a time. A dataset in time order is a single batch."""
    rng = np.random.default_rng(0)
    row_counts = _draw_row_counts(rng, spec)
    popularity = (rng.permutation(spec.item_count) + spec.offset) ** -float(spec.exponent)
    item_cdf = popularity.cumsum() / popularity.sum()
    item_bias, user_bias = rng.normal(0, 0.45, spec.item_count), rng.normal(0, 0.4, spec.user_count)
    first_times = rng.uniform(0, 0.95 * YEAR_SECONDS, spec.user_count)
    # A cluster is a range of item indexes, so ids are permuted to be independent of it.
    item_ids = _build_ids("sku-", rng.permutation(spec.item_count), spec)
    user_ids = _build_ids("customer-", np.arange(spec.user_count), spec)

    batch_count = 1 if spec.is_shop else max(spec.row_count // 2_000_000, 1)
    for batch_users in np.array_split(np.arange(spec.user_count), batch_count):
        items, in_cluster = _draw_items(rng, row_counts[batch_users], item_cdf)
        users = batch_users.repeat(row_counts[batch_users])
        ratings = rng.normal(3.2 + 0.6 * in_cluster + item_bias[items] + user_bias[users], 0.7)
        batch = pa.table(
            {
                "user": user_ids.take(users),
                "item": item_ids.take(items),
                "rating": (2 * ratings).round().clip(1, 10) / 2,
                "time": START_TIME + rng.uniform(first_times[users], YEAR_SECONDS).astype(np.int64),
            }
        )
        yield batch.sort_by("time") if spec.is_shop else batch


def _draw_row_counts(rng: np.random.Generator, spec: DatasetSpec) -> np.ndarray:
    """The number of rows of each user. They sum to `spec.row_count`."""
    weights = rng.lognormal(0, spec.sigma, spec.user_count)
    weights = weights.clip(max=np.quantile(weights, 0.9999))
    remaining_rows = spec.row_count - spec.min_user_rows * spec.user_count
    return spec.min_user_rows + rng.multinomial(remaining_rows, weights / weights.sum())


@numba.njit
def _draw_items(
    rng: np.random.Generator, row_counts: np.ndarray, item_cdf: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Each user's distinct items, and whether each was drawn from one of the user's clusters.

    `item_cdf` is the cumulative distribution of popularity. Clusters are equal intervals of it.
    """
    items = np.empty(row_counts.sum(), np.int32)
    in_cluster = np.empty(len(items), np.bool_)
    last_user = np.full(len(item_cdf), -1)
    row = 0
    for user, row_count in enumerate(row_counts):
        clusters = rng.integers(0, CLUSTER_COUNT, 2)
        end = row + row_count
        while row < end:
            draw, quantile = rng.random(), rng.random()
            if draw < IN_CLUSTER_PROBABILITY:
                cluster = clusters[int(draw < IN_CLUSTER_PROBABILITY / 3)]
                quantile = (cluster + quantile) / CLUSTER_COUNT
            item = np.searchsorted(item_cdf[:-1], quantile)
            if last_user[item] != user:
                last_user[item] = user
                items[row], in_cluster[row] = item, draw < IN_CLUSTER_PROBABILITY
                row += 1
    return items, in_cluster


def _build_ids(prefix: str, indexes: np.ndarray, spec: DatasetSpec) -> pa.Array:
    numbers = pa.array(indexes + 1)
    if not spec.is_shop:
        return numbers
    return pc.binary_join_element_wise(prefix, pc.utf8_lpad(numbers.cast(pa.string()), 7, "0"), "")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="+", choices=DATASETS)
    for name in parser.parse_args().names:
        print(generate_dataset(name))
