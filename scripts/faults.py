"""Kill runs, and check that readers always see a complete run.

An executor is killed during a stage, and then the driver at 20 points of a run. This takes a few
minutes, writes to a temporary directory, and kills only processes that it started.
"""

import contextlib
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import pandas as pd
import psutil

from cfspark.data.sample import write_sample

KILL_POINT_COUNT = 20
SETTINGS = ["models.item_cf.kind=item_knn", "evaluate.split=none"]
TWO_EXECUTORS = [
    "spark.master=local-cluster[2,1,1024]",
    f"spark.pyspark.python={sys.executable}",
    "spark.cfspark.rowBlocks=4",
]
# Progress steps. Each is printed when it ends.
FIRST_STEP, MERGE_STEP, RECOMMEND_STEP, LAST_STEP = (
    "Start Spark",
    "Pack",
    "Recommend",
    "Check",
)


class ServedRun(NamedTuple):
    run_id: str
    recommendations: pd.DataFrame


class KillPoint(NamedTuple):
    step: str
    delay_seconds: float


def start_run(input_path: Path, output_directory: Path, settings: list[str]) -> psutil.Popen:
    options = ["--input", input_path, "--output", output_directory]
    assignments = [f"--set={setting}" for setting in settings]
    command = [sys.executable, "-m", "cfspark", "run", *options, *assignments]
    return psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)


def wait_for_step(driver: psutil.Popen, step: str) -> None:
    if not any(f" s  {step}" in line for line in driver.stderr):
        sys.exit(f'The run exited without printing the step "{step}".')


def kill_processes(processes: list[psutil.Process]) -> None:
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()


def read_served_run(output_directory: Path) -> ServedRun:
    """Read as a consumer does: the pointer, the manifest, and then the served model's table."""
    run_id = (output_directory / "LATEST").read_text().strip()
    run_directory = output_directory / "runs" / run_id
    served_model = json.loads((run_directory / "manifest.json").read_text())["served"]
    rows = pd.read_parquet(run_directory / "recommendations" / f"model={served_model}")
    return ServedRun(run_id, rows.sort_values(["user_id", "rank"], ignore_index=True))


def time_complete_run(input_path: Path, output_directory: Path) -> float:
    """The seconds from the end of `FIRST_STEP` to the end of `LAST_STEP`."""
    driver = start_run(input_path, output_directory, SETTINGS)
    wait_for_step(driver, FIRST_STEP)
    start_time = time.monotonic()
    wait_for_step(driver, LAST_STEP)
    seconds = time.monotonic() - start_time
    assert driver.wait() == 0, driver.stderr.read()
    return seconds


def choose_kill_points(run_seconds: float) -> list[KillPoint]:
    """Points during writing and publishing, and the rest evenly spaced over the run."""
    late_points = [
        *(KillPoint(RECOMMEND_STEP, delay) for delay in (0.4, 0.9, 1.4)),
        *(KillPoint(LAST_STEP, delay) for delay in (0, 0.005, 0.02, 0.06, 0.3)),
    ]
    count = KILL_POINT_COUNT - len(late_points)
    delays = [run_seconds * index / count for index in range(count)]
    return [*(KillPoint(FIRST_STEP, delay) for delay in delays), *late_points]


def kill_drivers(input_path: Path, output_directory: Path, expected: pd.DataFrame) -> None:
    for point in choose_kill_points(time_complete_run(input_path, output_directory)):
        previous_id = read_served_run(output_directory).run_id
        driver = start_run(input_path, output_directory, SETTINGS)
        wait_for_step(driver, point.step)
        process_tree = [driver, *driver.children(recursive=True)]
        time.sleep(point.delay_seconds)
        with contextlib.suppress(psutil.NoSuchProcess):
            process_tree += driver.children(recursive=True)
        kill_processes(process_tree)
        driver.wait()
        served = read_served_run(output_directory)
        pd.testing.assert_frame_equal(served.recommendations, expected, check_exact=True)
        label = "previous" if served.run_id == previous_id else "new"
        print(
            f'Killed {point.delay_seconds:.3f} s after "{point.step}": '
            f"the {label} run is served, and is complete."
        )
    previous_id = read_served_run(output_directory).run_id
    time_complete_run(input_path, output_directory)
    assert read_served_run(output_directory).run_id != previous_id
    print("The next run published without a clean-up.")


def kill_executor(input_path: Path, output_directory: Path, expected: pd.DataFrame) -> None:
    driver = start_run(input_path, output_directory, [*SETTINGS, *TWO_EXECUTORS])
    wait_for_step(driver, MERGE_STEP)
    while not (executors := find_busy_executors(driver)):
        assert driver.poll() is None, "The run exited before any executor was seen running a task."
    kill_processes([executors[0], *executors[0].children(recursive=True)])
    assert driver.wait() == 0, driver.stderr.read()
    actual = read_served_run(output_directory).recommendations
    pd.testing.assert_frame_equal(actual, expected, check_exact=True)
    print("Killed an executor during a stage: the lists are unchanged.")


def find_busy_executors(driver: psutil.Popen) -> list[psutil.Process]:
    """The executors of `driver` that have a running Python worker."""
    with contextlib.suppress(psutil.NoSuchProcess):
        return [
            process
            for process in driver.children(recursive=True)
            if any("CoarseGrainedExecutorBackend" in argument for argument in process.cmdline())
            and any(
                worker.status() == psutil.STATUS_RUNNING
                for worker in process.children(recursive=True)
            )
        ]
    return []


def main() -> None:
    with tempfile.TemporaryDirectory() as directory:
        input_path, _ = write_sample(Path(directory))
        output_directory = Path(directory, "out")
        time_complete_run(input_path, output_directory)
        expected = read_served_run(output_directory).recommendations
        kill_executor(input_path, Path(directory, "cluster"), expected)
        kill_drivers(input_path, output_directory, expected)


if __name__ == "__main__":
    main()
