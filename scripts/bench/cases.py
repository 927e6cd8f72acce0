"""The cases of speed.py. To add one, write a generator of comparisons and list it in `CASES`."""

import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
import pandas as pd
from cluster import build_cluster_settings, summarize_event_log
from implementations import (
    CFSPARK,
    DEFAULT_RUN,
    ITEM_KNN,
    USER_KNN,
    CfsparkJob,
    Peer,
    create_single_model_job,
)
from peers import ALS_SETTINGS, MAX_EVALUATED_USER_ID, K
from runner import Runner, RunResult, compute_agreement
from synthetic_data import add_outliers, generate_dataset, split_dataset

REPLAY = Peer("RePlay", "with_replay", "replay")
PAIR_JOIN = Peer("the plain pair join", "with_pair_join")
EMPTY_SESSION = "from pyspark.sql import SparkSession; SparkSession.builder.getOrCreate().stop()"
MLLIB_ITERATIONS = 3


@dataclass(frozen=True)
class Comparison:
    """One row of the table: cfspark's time and a reference time."""

    workload: str
    seconds: float
    reference_name: str
    reference_seconds: float
    target_ratio: float | None = None
    """The minimum `ratio` that meets the target."""
    note: str = ""
    timed_out: bool = False
    """Whether the reference was killed, so that `reference_seconds` is a lower bound."""
    agreement: float | None = None
    has_many_ties: bool = False
    """Whether most neighbour lists are truncated within a tie, so that `agreement` may be low."""

    @property
    def ratio(self) -> float:
        return self.reference_seconds / self.seconds


def _create_library_peers(kind: str) -> list[Peer]:
    names = ["implicit", "similaripy"] if kind == "item_knn" else ["similaripy"]
    return [Peer(name, f"with_{name}", name, (kind,)) for name in names]


def _compute_run_agreement(result: RunResult, reference: RunResult) -> float | None:
    """None if `reference` timed out."""
    if reference.timing.outcome != "succeeded":
        return None
    return compute_agreement(result.read_recommendations(), reference.read_recommendations())


def compare_item_knn(
    dataset: str, peers: list[Peer], target_ratio: float | None, runner: Runner
) -> Iterator[Comparison]:
    """Whole processes. The reference is the fastest of `peers`."""
    input_path = runner.resolve_dataset(dataset)
    result = runner.run(ITEM_KNN, input_path)
    reference = min((runner.run(peer, input_path) for peer in peers), key=lambda run: run.seconds)
    yield Comparison(
        f"Item kNN and top 10, {dataset}",
        result.seconds,
        reference.implementation.name,
        reference.seconds,
        target_ratio,
        note=f"driver {result.timing.peak_memory.driver_bytes >> 20} MiB",
        timed_out=reference.timing.outcome == "timed out",
        agreement=_compute_run_agreement(result, reference),
    )


def compare_default_run(runner: Runner) -> Iterator[Comparison]:
    input_path = runner.resolve_dataset("ml-1m")
    seconds, reference_seconds = (
        runner.run(job, input_path).seconds for job in (DEFAULT_RUN, REPLAY)
    )
    yield Comparison("The default run, ml-1m", seconds, "RePlay's one model", reference_seconds, 1)


def compare_kernels(dataset: str, runner: Runner) -> Iterator[Comparison]:
    input_path = runner.resolve_dataset(dataset)
    for kind, name in (("item_knn", "ItemCF"), ("user_knn", "UserCF")):
        result = runner.run(Peer("kernels", "with_kernels", None, (kind,)), input_path)
        peer_results = [runner.run(peer, input_path) for peer in _create_library_peers(kind)]
        row_sums = np.load(result.output_directory / "similarities.npy")
        for peer_result in peer_results:
            # A peer includes each row among its own neighbours, with similarity 1.
            expected = np.maximum(np.load(peer_result.output_directory / "similarities.npy") - 1, 0)
            np.testing.assert_allclose(row_sums, expected, rtol=1e-4, atol=1e-4)
        for step, seconds in result.read_step_times().items():
            reference = min(peer_results, key=lambda run: run.read_step_times()[step])
            yield Comparison(
                f"{name} {step} kernel, {dataset}",
                seconds,
                reference.implementation.name,
                reference.read_step_times()[step],
                target_ratio=2,
                agreement=_compute_run_agreement(result, reference),
                has_many_ties=(kind, dataset) == ("user_knn", "shop"),
            )


def compare_als(runner: Runner) -> Iterator[Comparison]:
    """cfspark runs the fewest iterations that reach MLlib's NDCG."""
    train_path, test_path = split_dataset(generate_dataset("20m"))
    ground_truth = pd.read_csv(test_path).query(f"user <= {MAX_EVALUATED_USER_ID}").astype(str)
    ground_truth.columns = ["user_id", "item_id"]

    def compute_ndcg(result: RunResult) -> float:
        hits = result.read_recommendations().merge(ground_truth)
        relevant_counts = ground_truth.groupby("user_id").size()
        dcg = (1 / np.log2(hits["rank"] + 1)).groupby(hits.user_id).sum()
        ideal_dcg = np.cumsum(1 / np.log2(np.arange(2, K + 2)))[relevant_counts.clip(upper=K) - 1]
        return float((dcg.reindex(relevant_counts.index, fill_value=0) / ideal_dcg).mean())

    reference = runner.run(Peer("MLlib", "with_mllib", None, (str(MLLIB_ITERATIONS),)), train_path)
    reference_ndcg, reference_times = compute_ndcg(reference), reference.read_step_times()
    job = create_single_model_job("ALS", "als").with_settings(
        *(f"models.one.{key}={value}" for key, value in ALS_SETTINGS.items())
    )
    for iterations in range(MLLIB_ITERATIONS, 4 * MLLIB_ITERATIONS):
        result = runner.run(job.with_settings(f"models.one.iterations={iterations}"), train_path)
        if (ndcg := compute_ndcg(result)) >= reference_ndcg:
            break
    note = (
        f"NDCG {ndcg:.4f} in {iterations} iterations; "
        f"MLlib {reference_ndcg:.4f} in {MLLIB_ITERATIONS}"
    )
    fit_seconds, top_k_seconds = result.sum_step_times("Fit"), result.sum_step_times("Recommend")
    yield Comparison("ALS fit, 20m", fit_seconds, "MLlib", reference_times["fit"], 5, note)
    yield Comparison("ALS top 10, 20m", top_k_seconds, "MLlib", reference_times["top 10"], 5)


def compare_start_up(runner: Runner) -> Iterator[Comparison]:
    demo = runner.time_command(
        "demo", [CFSPARK, "demo", "--output", runner.create_directory("demo")]
    )
    session = runner.time_command("An empty session", [sys.executable, "-c", EMPTY_SESSION])
    yield Comparison("`demo`", demo.seconds, "an empty SparkSession", session.seconds, 1 / 4)
    output_directory = runner.run(ITEM_KNN, generate_dataset("20m")).output_directory
    commands = {
        "`show`, 20m": ["show", str(output_directory), "--user", "7"],
        "`--help`": ["--help"],
    }
    for name, arguments in commands.items():
        timing = runner.time_command(name, [CFSPARK, *arguments])
        yield Comparison(name, timing.seconds, "one second", 1, 1)


def compare_core_counts(runner: Runner) -> Iterator[Comparison]:
    def time_job(job: CfsparkJob) -> float:
        return runner.run(job, generate_dataset("20m")).sum_step_times("Fit", "Recommend")

    one_core_seconds = time_job(ITEM_KNN.with_settings("spark.master=local[1]"))
    workload = "Fit and top 10, all cores, 20m"
    yield Comparison(workload, time_job(ITEM_KNN), "one core", one_core_seconds, 1.7)


def compare_executors(runner: Runner) -> Iterator[Comparison]:
    event_log_directory = runner.create_directory("events")
    cluster_job = ITEM_KNN.with_settings(*build_cluster_settings(2, event_log_directory))
    result, reference = (
        runner.run(job, generate_dataset("20m")) for job in (cluster_job, ITEM_KNN)
    )
    yield Comparison(
        "Item kNN on two 2 GB executors, 20m",
        result.seconds,
        "local mode",
        reference.seconds,
        note=f"{summarize_event_log(event_log_directory).shuffle_bytes / 1e9:.2f} GB shuffled",
        agreement=_compute_run_agreement(result, reference),
    )


def compare_outliers(runner: Runner) -> Iterator[Comparison]:
    input_path = generate_dataset("2m")
    for job in (ITEM_KNN, USER_KNN):
        reference, result = runner.run(job, input_path), runner.run(job, add_outliers(input_path))
        workload = f"{job.name} with an outlier user and item, 2m"
        note = f"driver {reference.timing.peak_memory.driver_bytes >> 20} MiB without"
        yield Comparison(workload, result.seconds, "without them", reference.seconds, 1 / 2, note)


def compare_refresh(runner: Runner) -> Iterator[Comparison]:
    """UserCF is excluded, because its fit would dominate the run and inflate the ratio."""
    input_path = generate_dataset("20m")
    reference = runner.run(DEFAULT_RUN.with_settings("limits.work=1e11"), input_path)
    timing = runner.time_command(
        "refresh",
        [CFSPARK, "refresh", "--input", input_path, "--output", reference.output_directory],
    )
    reference_name = "the default run without UserCF"
    yield Comparison("`refresh`, 20m", timing.seconds, reference_name, reference.seconds, 2)


_ITEM_KNN_LIBRARIES = _create_library_peers("item_knn")
CASES: dict[str, Callable[[Runner], Iterator[Comparison]]] = {
    "replay-1m": partial(compare_item_knn, "ml-1m", [REPLAY], 8),
    "default-1m": compare_default_run,
    "join-1m": partial(compare_item_knn, "ml-1m", [PAIR_JOIN], None),
    "item-20m": partial(compare_item_knn, "20m", _ITEM_KNN_LIBRARIES, 1 / 2),
    "item-shop": partial(compare_item_knn, "shop", _ITEM_KNN_LIBRARIES, 1 / 2),
    "item-100m": partial(compare_item_knn, "100m", _ITEM_KNN_LIBRARIES, 1),
    "kernels-20m": partial(compare_kernels, "20m"),
    "kernels-shop": partial(compare_kernels, "shop"),
    "als": compare_als,
    "start-up": compare_start_up,
    "cores": compare_core_counts,
    "executors": compare_executors,
    "outliers": compare_outliers,
    "refresh": compare_refresh,
    "replay-20m": partial(compare_item_knn, "20m", [REPLAY], 100),
}
