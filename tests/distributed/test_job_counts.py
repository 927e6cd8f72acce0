"""Budgets for jobs and shuffles, which dominate the time of a small run on a cluster."""

import gc

import pytest

from cfspark.data.sample import write_sample
from cfspark.distributed.backend import preserves_partitioning
from cfspark.distributed.collectives import all_gather_vector
from cfspark.distributed.lineage import release_unreferenced
from cfspark.distributed.planner import plan_stages
from cfspark.distributed.sizing import MAX_REPLICATED_ENTRIES, SCRATCH
from cfspark.distributed.values import materialize_values
from cfspark.kernels.least_squares import solve_factors
from tests.command import ITEM_CF, run_cli
from tests.distributed.job_log import count_cached_rdds, record_jobs
from tests.support import Dataset, force_partition_counts, generate_rows, override_conf


@pytest.fixture(autouse=True)
def _require_partitioned_unions(spark):
    if not preserves_partitioning(spark):
        pytest.skip("Before Spark 4.1, a union shuffles its co-partitioned inputs")


def record_run(spark, directory, partition_count, sets=()):
    ratings, _ = write_sample(directory)
    gc.collect()
    release_unreferenced()
    cached_count = count_cached_rdds(spark)
    with force_partition_counts(spark, partition_count), record_jobs(spark) as jobs:
        run_cli("run", "--input", ratings, "--output", directory / "out", sets=sets)
    assert count_cached_rdds(spark) <= cached_count
    assert all((text or "").startswith("cfspark: ") for text in jobs.descriptions)
    return jobs


def test_item_knn_in_8_partitions_takes_12_shuffles_and_no_checkpoint(spark, tmp_path):
    with override_conf(spark, {SCRATCH: tmp_path / "scratch"}):
        jobs = record_run(spark, tmp_path, 8, ITEM_CF)
    assert jobs.shuffle_count <= 12
    assert not (tmp_path / "scratch").exists()


# Version 0.1.0 took 171 jobs, and 232 or 448 shuffles.
@pytest.mark.parametrize(
    ("partition_count", "max_shuffle_count"),
    [(2, 232 // 3), pytest.param(8, 448 // 3, marks=pytest.mark.integration)],
)
def test_the_default_run_is_within_its_budget(spark, tmp_path, partition_count, max_shuffle_count):
    jobs = record_run(spark, tmp_path, partition_count)
    assert jobs.job_count <= 171 // 3
    assert jobs.shuffle_count <= max_shuffle_count


def test_an_als_iteration_shuffles_only_factors(spark):
    # 200 rows of 2 factors are 1.6 kB for each of 5 partitions. The ratings are over 100 kB.
    rows = generate_rows(0, users=200, items=200, size=60_000, timed=False)
    logs = []
    with force_partition_counts(spark, 5), override_conf(spark, {MAX_REPLICATED_ENTRIES: 0}):
        dataset = Dataset.from_rows(spark, rows)
        materialize_values(dataset.data.get_positive_matrix().columns)
        for iterations in (1, 3):
            with record_jobs(spark) as jobs:
                state = dataset.fit("als", factors=2, iterations=iterations).state
                materialize_values(*state.values())
            logs.append(jobs)
    # One shuffle builds both routing tables, and each half-iteration takes one more.
    assert [(jobs.job_count, jobs.shuffle_count) for jobs in logs] == [(1, 3), (1, 7)]
    assert max(logs[1].shuffle_bytes) < 40_000


def test_small_als_models_iterate_in_one_task_each(spark, monkeypatch):
    monkeypatch.setattr("cfspark.distributed.sizing._MIN_BLOCK_ENTRIES", 1)
    monkeypatch.setattr("cfspark.distributed.sizing.count_cores", lambda _: 3)
    rows = generate_rows(0, users=40, items=30, size=400, timed=False)
    data = Dataset.from_rows(spark, rows)
    assert data.data.id_mapping.partition_count == 3

    def fit_factors():
        states = [data.fit("als", factors=2, iterations=4, seed=seed).state for seed in (0, 1)]
        return [all_gather_vector(state["user_factors"]) for state in states]

    serial_factors = fit_factors()
    stages = plan_stages([factors.node for factors in serial_factors], {})
    solving_stages = [
        stage
        for stage in stages
        if any(getattr(step, "function", None) is solve_factors for step in stage.task.steps)
    ]
    assert [stage.partition_count for stage in solving_stages] == [1, 1]
    with force_partition_counts(spark, 3):
        parallel_factors = fit_factors()
    for serial, parallel in zip(serial_factors, parallel_factors, strict=True):
        assert serial.collect_value() == pytest.approx(parallel.collect_value(), abs=1e-3)
