"""Test data in cfspark's and the reference's representations, and helpers to compare them."""

from contextlib import contextmanager
from dataclasses import dataclass
from unittest.mock import patch

import numpy as np
import pandas as pd
from pytest import approx

from cfspark.data.events import EventTable
from cfspark.data.feedback import FeedbackSettings
from cfspark.data.id_mapping import AXES, build_id_mapping
from cfspark.data.interactions import Interactions
from cfspark.distributed.sizing import COLUMN_BLOCKS, ROW_BLOCKS
from cfspark.distributed.values import zip_partitions
from cfspark.ingest.event_reader import read_dataframe
from cfspark.kernels.csr import CsrBlock
from cfspark.models.base import FittedModel
from cfspark.models.registry import MODEL_REGISTRY
from cfspark.recommendation.recommender import Recommender, RecommendSettings, select_served_users
from cfspark.recommendation.rules import Rules
from tests.reference.interactions import DenseInteractions, Row, merge_rows, parse_rows

BASE = parse_rows("u1,A u1,B u2,A u2,B u2,C u3,A u3,C u3,D u4,A u5,B")
START, DAY = 1_700_000_000, 86_400


def generate_rows(seed, *, users=30, items=20, size=260, rated=True, timed=True, weighted=False):
    """Generate `size` rows over 100 days, with duplicates and skewed activity and popularity."""
    rng = np.random.default_rng(seed)

    def sample_skewed_ids(count):
        return rng.permutation(count)[(count * rng.random(size) ** 1.7).astype(int)].tolist()

    return [
        Row(
            user,
            item,
            float(rng.integers(1, 6)) if rated else None,
            START + int(rng.integers(100 * DAY)) if timed else None,
            float(rng.choice([-2, 1, 2, 3, 9])) if weighted else 1,
        )
        for user, item in zip(sample_skewed_ids(users), sample_skewed_ids(items), strict=True)
    ]


def create_dataframe(spark, rows):
    """Create a DataFrame from `rows`, omitting the columns that have only default values."""
    table = pd.DataFrame([Row(*row) for row in rows]).dropna(axis="columns")
    unweighted = ["weight"] if (table.weight == 1).all() else []
    return spark.createDataFrame(table.drop(columns=unweighted))


def create_event_tables(*frames):
    """Create an `EventTable` for each of `frames`, with one common id mapping."""
    sources = [read_dataframe(frame) for frame in frames]
    id_mapping, codes = build_id_mapping(sources, sources[0].counts.kept)
    return [
        EventTable.from_source(source, source_codes, id_mapping)
        for source, source_codes in zip(sources, codes, strict=True)
    ]


@contextmanager
def override_conf(spark, settings):
    for key, value in settings.items():
        spark.conf.set(key, str(value).lower() if isinstance(value, bool) else str(value))
    try:
        yield
    finally:
        for key in settings:
            spark.conf.unset(key)


def force_partition_counts(spark, rows, columns=1):
    return override_conf(spark, {ROW_BLOCKS: rows, COLUMN_BLOCKS: columns})


def use_spark_reader(spark, is_on=True):
    """Read text files with Spark's reader, as on a cluster, instead of by byte range."""
    return patch("cfspark.ingest.loading.can_open_local_files", lambda _: not is_on)


def collect_values(values):
    """Collect {key: Partitioned} as {key: a value for each partition}, in one Spark job."""
    return dict(
        zip(values, zip(*zip_partitions(*values.values()).collect(), strict=True), strict=True)
    )


def interleave_blocks(parts):
    """Merge the rows of all partitions into ascending order of their global index."""
    return [parts[n % len(parts)][n // len(parts)] for n in range(sum(map(len, parts)))]


def build_block(rows):
    """Build a `CsrBlock` from rows whose entries are `column` or `(column, value)`."""
    entries = [e if isinstance(e, tuple) else (e, 1) for row in rows for e in row]
    columns, values = np.array(entries, float).reshape(-1, 2).T.copy()
    return CsrBlock.from_lengths(np.array([len(row) for row in rows], int), columns, value=values)


def unpack_block(block):
    """Convert `block` to rows of (column, value). A fallback entry has the value None."""
    values = [None if np.isnan(value) else value for value in block.values.tolist()]
    entries = list(zip(block.indices.tolist(), values, strict=True))
    return [entries[block.indptr[n] : block.indptr[n + 1]] for n in range(len(block))]


def approximate_lists(lists, **tolerance):
    """Wrap each score of {id: [(id, score), ...]} in `approx`."""
    tolerance = tolerance or {"rel": 1e-9}
    return {
        row_id: [
            (entry, None if score is None else approx(score, **tolerance))
            for entry, score in entries
        ]
        for row_id, entries in lists.items()
    }


def create_model(kind, **keys):
    return MODEL_REGISTRY[kind](**keys)


def collect_ids(id_mapping):
    ids = collect_values({axis: id_mapping[axis].ids for axis in AXES})
    return {axis: interleave_blocks([part.to_pylist() for part in ids[axis]]) for axis in ids}


@dataclass
class Dataset:
    """The same interactions as cfspark's `Interactions` and as the dense reference."""

    data: Interactions
    dense: DenseInteractions
    ids: dict

    @staticmethod
    def from_rows(spark, rows, **feedback):
        (events,) = create_event_tables(create_dataframe(spark, rows))
        data = Interactions.from_events(events, FeedbackSettings(**feedback))
        return Dataset(data, merge_rows(rows, **feedback), collect_ids(data.id_mapping))

    def fit(self, kind, **keys):
        model = create_model(kind, **keys)
        return FittedModel(model, self.data, model.fit_state(self.data))

    def recommend(self, fit, k=10, fill="none", repeats=False):
        spec = Rules().build_top_k_spec(self.data, k, repeats, select_served_users(self.data, None))
        return Recommender(
            self.data, spec, RecommendSettings(k=k, fill=fill, fill_half_life=None)
        ).recommend(fit)

    def build_all_pairs(self):
        item_count = self.data.shape[1]
        return self.data.seen.map(
            lambda rows: CsrBlock.from_lengths(
                np.full(len(rows), item_count), np.tile(np.arange(item_count), len(rows))
            )
        )

    def decode_lists(self, parts, rows="user", columns="item"):
        """Decode collected blocks to {id: [(id, score), ...]}, omitting empty rows."""
        rows_by_id = zip(
            self.ids[rows], interleave_blocks([unpack_block(part) for part in parts]), strict=True
        )
        return {
            row_id: [(self.ids[columns][column], score) for column, score in entries]
            for row_id, entries in rows_by_id
            if entries
        }

    def collect_lists(self, kind, k=10, fill="none", repeats=False, **keys):
        """Fit a model and return its recommendations as {user: [(item, score), ...]}."""
        return self.decode_lists(self.recommend(self.fit(kind, **keys), k, fill, repeats).collect())


def format_test_id(keys):
    """Format the settings `keys` as a pytest parameter id."""
    return ",".join(f"{key}={value}" for key, value in keys.items()) or "defaults"
