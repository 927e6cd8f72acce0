"""Laziness, caching, lifetimes and lineage of distributed values."""

import gc

import numpy as np
import pytest

from cfspark.distributed.backend import preserves_partitioning
from cfspark.distributed.graph import CachedChannel, DriverValue
from cfspark.distributed.lineage import open_cache_scope, release_unreferenced
from cfspark.distributed.sizing import SCRATCH
from cfspark.distributed.values import (
    create_partition_indexes,
    map_partitions,
    materialize_values,
    persist_values,
    scan_dataframe,
)
from tests.distributed.job_log import count_cached_rdds, record_jobs
from tests.support import override_conf


def count_live_caches(spark):
    release_unreferenced()
    return count_cached_rdds(spark)


def test_a_persisted_value_is_lazy_and_computed_once(spark):
    with record_jobs(spark) as jobs:
        draws = create_partition_indexes(spark, 2).map(lambda _: np.random.default_rng().random())
        draws = draws.persist()
    assert jobs.job_count == 0
    assert draws.collect() == draws.map(float).collect() == draws.all_gather().collect_value()


def test_cached_values_are_zipped_without_a_shuffle(spark):
    partitions = create_partition_indexes(spark, 3)
    tens, ones = partitions.map(lambda n: 10 * n).persist(), partitions.map(abs).persist()
    for value in (tens, ones):
        materialize_values(value)
    with record_jobs(spark) as jobs:
        assert map_partitions(lambda a, b: a + b, tens, ones).collect() == [0, 11, 22]
    assert (jobs.job_count, jobs.shuffle_count) == (1, 0 if preserves_partitioning(spark) else 1)


def test_independent_shuffles_share_a_stage(spark):
    partitions = create_partition_indexes(spark, 2)
    swapped = partitions.map(lambda n: {1 - n: n}).shuffle(2)
    total = partitions.map(lambda n: n + 1).all_gather().map(sum)
    with record_jobs(spark) as jobs:
        assert swapped.map(lambda messages, n: [*messages, n], total).collect() == [[1, 3], [0, 3]]
    assert (jobs.job_count, jobs.shuffle_count) == (1, 1)


def test_only_a_small_broadcast_reaches_the_driver(spark):
    partitions = create_partition_indexes(spark, 2)
    count = partitions.all_gather().map(len)
    small, medium, large = persist_values(
        *(count.map(lambda _, size: np.arange(size) + 0.1, n) for n in (5, 50_000, 500_000))
    )
    materialize_values(small)
    storage_types = [type(value.node.stored) for value in (small, medium, large)]
    assert storage_types == [DriverValue, DriverValue, CachedChannel]
    last_elements = partitions.map(lambda _, *arrays: [a[-1] for a in arrays], small, medium, large)
    assert last_elements.collect() == [[4.1, 49_999.1, 499_999.1]] * 2


def test_a_value_is_unpersisted_with_its_last_reference_or_its_scope(spark):
    gc.collect()
    initial_count = count_live_caches(spark)
    value = create_partition_indexes(spark, 2).map(str).persist()
    derived = value.map(lambda text: text * 2).persist()
    materialize_values(value)
    materialize_values(derived)
    assert count_live_caches(spark) == initial_count + 2
    never_computed = value.map(len).persist()
    del value, never_computed
    assert count_live_caches(spark) == initial_count + 1
    with open_cache_scope():
        scoped = derived.map(len).persist()
        assert scoped.collect() == [2, 2]
    assert count_live_caches(spark) == initial_count + 1


def test_lost_blocks_are_recomputed_from_their_lineage(spark):
    _, (ids,) = scan_dataframe(spark.range(0, 3, 1, 3), read_ids, 1)
    doubled = ids.map(lambda block: 2 * block).persist()
    materialize_values(doubled)
    for value in (doubled, ids):
        value.node.stored.frame.dataframe.unpersist(blocking=True)
    assert doubled.all_gather().collect_value() == [[0, 0], [1, 1], [2, 2]]


def read_ids(batches):
    return None, [value for batch in batches for value in batch[0].tolist()]


@pytest.mark.parametrize(
    ("condition", "expected"), [("id % 2 = 1", [[1], [3]]), ("id = 2", [[2]]), ("id < 0", [])]
)
def test_empty_input_partitions_leave_no_gap(spark, condition, expected):
    _, (ids,) = scan_dataframe(spark.range(0, 4, 1, 4).where(condition), read_ids, 1)
    assert [block for block in ids.map(list).collect() if block] == expected


@pytest.mark.parametrize("has_scratch", [False, True])
def test_a_long_lineage_is_cut_and_old_checkpoints_are_deleted(
    spark, tmp_path, monkeypatch, has_scratch
):
    monkeypatch.setattr("cfspark.distributed.execution.MAX_LINEAGE_LENGTH", 2)
    scratch = tmp_path / "scratch [1]"
    with override_conf(spark, {SCRATCH: scratch if has_scratch else ""}):
        value = create_partition_indexes(spark, 2)
        for _ in range(6):
            value = value.map(lambda n: n + 1).persist()
            materialize_values(value)
        assert value.collect() == [6, 7]
    assert value.node.stored.frame.lineage_length <= 2
    count_live_caches(spark)
    assert len(list(tmp_path.glob("*/*"))) == has_scratch


def test_inputs_must_have_one_partition_count(spark):
    with pytest.raises(ValueError, match="partitions"):
        map_partitions(max, *(create_partition_indexes(spark, count) for count in (2, 3)))
