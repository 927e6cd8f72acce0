"""Expected sizes are in MiB, from 384 for the JVM and 512 for each core's workers."""

from types import SimpleNamespace

import pytest

from cfspark.common.errors import InputError
from cfspark.common.machine import Machine, inspect_machine
from cfspark.data.id_mapping import IdFootprint, build_id_mapping
from cfspark.distributed.collectives import all_gather_vector
from cfspark.distributed.memory import (
    MIB,
    OVERHEAD,
    TASK_MEMORY,
    choose_local_resources,
    estimate_task_memory,
    get_task_memory,
    request_overhead,
)
from cfspark.distributed.sizing import count_cores, should_replicate
from cfspark.ingest.event_reader import read_dataframe
from tests.support import (
    Dataset,
    create_dataframe,
    force_partition_counts,
    generate_rows,
    override_conf,
)


def parse_settings(text):
    return dict(f"spark.{assignment}".split("=") for assignment in text.split())


def create_session(text):
    """Only the settings of a session, with no executor alive."""
    return SimpleNamespace(conf=parse_settings(text))


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ("master=yarn executor.memory=4g", 409 - 384 - 512),
        ("master=yarn executor.memoryOverhead=2g", 2048 - 384 - 512),
        ("master=yarn executor.memoryOverhead=8g executor.cores=4", 1952 - 512),
        ("master=yarn executor.memoryOverhead=8g executor.cores=4 task.cpus=2", 3904 - 512),
        ("master=yarn executor.pyspark.memory=2g", 2048 - 1792),
        ("master=k8s://h executor.memory=10g kubernetes.memoryOverheadFactor=0.4", 3712 - 512),
        ("master=local[2] driver.memory=3g", 1536),
        ("master=local[*] driver.memory=4g", (8192 - 4096 - 768) // 4 - 512),
        ("master=spark://h executor.memory=2g", (8192 - 2048 - 384) // 4 - 512),
        ("master=spark://h executor.memory=512m executor.cores=1", 2048 - 512 - 384 - 512),
        ("master=local[16]", 128),
    ],
)
def test_task_memory_is_what_python_has(settings, expected):
    memory = estimate_task_memory(parse_settings(settings).get, lambda: Machine(8192 * MIB, 4))
    assert memory.byte_count // MIB == expected


def test_a_container_that_is_too_small_is_refused_with_a_flag_that_suffices():
    with pytest.raises(InputError, match=f"--conf {OVERHEAD}=2432m"):
        get_task_memory(create_session("master=yarn executor.cores=2"))
    session = create_session("master=yarn executor.cores=2 executor.memoryOverhead=2432m")
    assert get_task_memory(session).byte_count == 512 * MIB


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ("master=yarn", {OVERHEAD: "1408m"}),
        ("master=k8s://h executor.cores=4", {OVERHEAD: "4480m"}),
        ("master=yarn executor.memory=20g", {OVERHEAD: "2048m"}),
        ("master=yarn cfspark.taskMemory=2g", {OVERHEAD: "2944m"}),
        ("master=yarn executor.memoryOverhead=500m", {}),
        ("master=spark://h", {}),
    ],
)
def test_overhead_is_requested_unless_the_user_has_set_it(settings, expected):
    assert request_overhead(parse_settings(settings)) == expected


@pytest.mark.parametrize(
    ("membership", "limits"),
    [
        ("0::/a/b", {"a/memory.max": 300 * MIB, "a/b/memory.max": "max"}),
        ("0::/not/mounted", {"memory.max": 300 * MIB}),
        ("5:cpu:/a\n4:memory:/a", {"memory/a/memory.limit_in_bytes": 300 * MIB}),
    ],
)
def test_a_cgroup_limits_the_machines_memory(tmp_path, membership, limits):
    files = {f"sys/fs/cgroup/{name}": limit for name, limit in limits.items()}
    for name, content in (files | {"proc/self/cgroup": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    assert inspect_machine(tmp_path).memory_bytes == 300 * MIB


def test_a_machine_is_refused_only_if_not_even_one_task_fits():
    def require_minimum(memory_mib):
        machine = Machine(memory_mib * MIB, 16)
        settings = {"spark.master": "local[*]", "spark.driver.memory": "700m"}
        estimate_task_memory(settings.get, lambda: machine).require_bytes(128 * MIB, "to run")

    require_minimum(2048)
    with pytest.raises(InputError, match=r"Lower spark\.driver\.memory"):
        require_minimum(1536)


def test_local_mode_runs_only_the_tasks_that_fit():
    assert choose_local_resources(Machine(6144 * MIB, 64)) == (2048 * MIB, 3)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ("dynamicAllocation.enabled=true dynamicAllocation.maxExecutors=10 executor.cores=4", 40),
        ("dynamicAllocation.enabled=true", 64),
        ("executor.instances=6 executor.cores=4 task.cpus=2", 12),
    ],
)
def test_the_core_count_is_that_of_the_cluster_to_come(settings, expected):
    assert count_cores(create_session(f"master=yarn {settings}")) == expected


def test_a_table_that_exceeds_a_task_is_not_replicated():
    session = create_session("cfspark.taskMemory=24m")
    assert [should_replicate(session, count, 2) for count in (MIB, MIB + 1)] == [True, False]


def test_partition_counts_grow_with_k_and_id_length(spark):
    def count_partitions(id_length, k):
        rows = [(f"{user:0{id_length}}", "item") for user in range(100)]
        source = read_dataframe(create_dataframe(spark, rows))
        with override_conf(spark, {TASK_MEMORY: "1m"}):
            return build_id_mapping([source], 100, IdFootprint({}, k))[0].partition_count

    # 100 users × k rows × 2 copies × (24 + 8 + the id and its offset) bytes, in waves of 2 tasks.
    assert [count_partitions(*case) for case in ((4, 10), (4, 400), (200, 100))] == [1, 4, 6]


@pytest.mark.parametrize(
    ("feedback", "shape"), [("implicit", (60, 8)), ("explicit", (8, 60)), ("implicit", (60, 30))]
)
def test_als_gives_the_same_factors_when_they_exceed_a_task(spark, monkeypatch, feedback, shape):
    rows = generate_rows(0, users=shape[0], items=shape[1], size=100, timed=False)
    with force_partition_counts(spark, 2):
        dataset = Dataset.from_rows(spark, rows, liked_from=3)

        def fit_factors():
            state = dataset.fit("als", factors=3, iterations=1, feedback=feedback).state
            return [all_gather_vector(table).collect_value() for table in state.values()]

        expected = fit_factors()
        monkeypatch.setattr("cfspark.models.als.count_receivable_entries", lambda _: 3 * 20)
        for actual_factors, expected_factors in zip(fit_factors(), expected, strict=True):
            assert actual_factors == pytest.approx(expected_factors, abs=1e-3)
