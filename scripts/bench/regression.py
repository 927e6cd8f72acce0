"""Time whole processes of this checkout and of an earlier commit, and compare their lists.

Each case prints one Markdown row; step times go to standard error. Outputs and logs are kept under
.bench/results. The exit code is 1 if a process fails.
"""

import argparse
import os
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from tempfile import mkdtemp

import pandas as pd
import pyarrow as pa
from cluster import (
    LOOPBACK_ENVIRONMENT,
    EventLogSummary,
    build_cluster_settings,
    summarize_event_log,
)
from implementations import (
    BENCH_DIRECTORY,
    DEFAULT_RUN,
    ITEM_KNN,
    ROOT,
    CfsparkJob,
    find_first_run,
    read_manifest_times,
)
from pyarrow import parquet
from runner import (
    Runner,
    compute_agreement,
    create_runner,
    format_markdown_header,
    format_markdown_row,
)

DEFAULT_BASELINE = "7093395"
EXECUTOR_GIGABYTES = 4
WARM_UP_ROW_COUNT = 100_000
ML_20M, ML_1M = Path("ml-20m/interactions.parquet"), Path("ml-1m/ratings.csv")


@dataclass(frozen=True)
class Case:
    job: CfsparkJob
    input_path: Path | None
    """Absolute, or relative to --data. None for `demo`, which generates its input."""
    uses_executors: bool = False


CASES = {
    "knn-executors": Case(ITEM_KNN, ML_20M, uses_executors=True),
    "knn-local": Case(ITEM_KNN, ML_20M),
    "default-executors": Case(DEFAULT_RUN, ML_1M, uses_executors=True),
    "default-local": Case(DEFAULT_RUN, ML_1M),
    "demo": Case(CfsparkJob("Demo", subcommand=("demo",)), None),
}


@dataclass(frozen=True)
class Checkout:
    side: str
    """Either "baseline" or "current"."""
    directory: Path

    @property
    def environment(self) -> dict[str, str]:
        """PYTHONPATH precedes the installed cfspark. Executors and their workers inherit it."""
        return LOOPBACK_ENVIRONMENT | {"PYTHONPATH": str(self.directory)}


@dataclass(frozen=True)
class Measurement:
    seconds: float
    run_directory: Path
    event_log: EventLogSummary | None


def export_commit(commit: str) -> Path:
    """Extract `commit` under .bench, once: Numba's cache is valid only for the same source path."""
    git = ["git", "-C", str(ROOT)]
    revision = subprocess.run(
        [*git, "rev-parse", "--verify", "--quiet", "--end-of-options", f"{commit}^{{commit}}"],
        stdout=subprocess.PIPE,
        text=True,
    ).stdout.strip()
    if not revision:
        sys.exit(f"--baseline {commit} is not a commit in {ROOT}.")
    directory = BENCH_DIRECTORY / "checkouts" / revision
    if not directory.exists():
        directory.parent.mkdir(parents=True, exist_ok=True)
        temporary_directory = Path(mkdtemp(dir=directory.parent))
        archive = subprocess.check_output([*git, "archive", revision, "cfspark"])
        subprocess.run(["tar", "-x", "-C", temporary_directory], input=archive, check=True)
        temporary_directory.rename(directory)
    return directory


def verify_import_path(runner: Runner, checkout: Checkout) -> None:
    """Exit unless a process with the environment of `checkout` imports cfspark from it."""
    module_path = subprocess.check_output(
        [sys.executable, "-c", "import cfspark; print(cfspark.__file__)"],
        cwd=runner.results_directory,
        env=os.environ | checkout.environment,
        text=True,
    ).strip()
    if Path(module_path).parent != checkout.directory / "cfspark":
        sys.exit(f"The {checkout.side} side imports {module_path}, not {checkout.directory}.")


def measure_case(runner: Runner, checkout: Checkout, name: str, case: Case) -> Measurement:
    # This is the working directory, which Python puts on sys.path. It contains no package.
    directory = runner.create_directory(f"{name}-{checkout.side}")
    output_directory, event_log_directory = directory / "output", directory / "events"
    job = case.job
    if case.uses_executors:
        event_log_directory.mkdir()
        job = job.with_settings(*build_cluster_settings(EXECUTOR_GIGABYTES, event_log_directory))
    options: list[str | Path] = ["--output", output_directory]
    if case.input_path:
        options = job.build_options(runner.data_directory / case.input_path, output_directory)
    timing = runner.time_command(
        f"{name}, {checkout.side}",
        [sys.executable, "-m", "cfspark", *job.subcommand, *options],
        working_directory=directory,
        environment=checkout.environment,
    )
    event_log = summarize_event_log(event_log_directory) if case.uses_executors else None
    return Measurement(timing.seconds, find_first_run(output_directory), event_log)


def warm_up_kernels(runner: Runner, checkouts: Sequence[Checkout], cases: Sequence[Case]) -> None:
    """Run each distinct job once per checkout, in local mode, on the first rows of its input.

    The jobs compile different kernels, so one of them cannot fill the cache for the others.
    """
    for case in dict.fromkeys(replace(case, uses_executors=False) for case in cases):
        if case.input_path:
            head_path = runner.create_directory("warm-up-input") / case.input_path.name
            copy_first_rows(runner.data_directory / case.input_path, head_path)
            case = replace(case, input_path=head_path)
        for checkout in checkouts:
            measure_case(runner, checkout, "warm-up", case)


def copy_first_rows(source_path: Path, target_path: Path) -> None:
    if source_path.suffix == ".parquet":
        batch = next(parquet.ParquetFile(source_path).iter_batches(WARM_UP_ROW_COUNT))
        parquet.write_table(pa.Table.from_batches([batch]), target_path)
    else:
        with source_path.open("rb") as file:
            target_path.write_bytes(b"".join(islice(file, WARM_UP_ROW_COUNT)))


def format_agreement(baseline: Measurement, current: Measurement) -> str:
    """For each model, the fraction of (user, item) slots that both runs have."""
    tables = [side.run_directory / "recommendations" for side in (baseline, current)]
    cells = []
    for partition in sorted({path.name for table in tables for path in table.glob("model=*")}):
        model, paths = partition.removeprefix("model="), [table / partition for table in tables]
        if all(path.exists() for path in paths):
            left, right = (pd.read_parquet(path, columns=["user_id", "item_id"]) for path in paths)
            # Six digits show one differing slot in a million.
            cells.append(f"{model} {compute_agreement(left, right):.6f}")
        else:
            cells.append(f"{model} in one run only")
    return ", ".join(cells)


def format_case(name: str, baseline: Measurement | None, current: Measurement | None) -> str:
    """The Markdown row of a case. A side that was not run is None, and is shown as "-"."""
    sides = baseline, current
    logs = [side.event_log if side else None for side in sides]
    counts = [
        " → ".join(f"{getattr(log, field):,}" if log else "-" for log in logs) if any(logs) else ""
        for field in ("job_count", "shuffle_count", "shuffle_bytes")
    ]
    return format_markdown_row(
        name,
        *(f"{side.seconds:.1f} s" if side else "-" for side in sides),
        f"{baseline.seconds / current.seconds:.2f}" if baseline and current else "-",
        format_agreement(baseline, current) if baseline and current else "-",
        *counts,
    )


def run_case(runner: Runner, checkouts: Sequence[Checkout], name: str) -> bool:
    """Print the row of case `name`, and return whether every side succeeded."""
    measurements: dict[str, Measurement] = {}
    for checkout in checkouts:
        try:
            measurement = measure_case(runner, checkout, name, CASES[name])
        except ChildProcessError as error:
            print(error, file=sys.stderr)
            continue
        measurements[checkout.side] = measurement
        for step, seconds in read_manifest_times(measurement.run_directory).items():
            print(f"{seconds:8.1f} s  {step}", file=sys.stderr)
    print(format_case(name, measurements.get("baseline"), measurements.get("current")), flush=True)
    return len(measurements) == len(checkouts)


def parse_case_names(text: str) -> list[str]:
    names = text.split(",")
    for name in names:
        if name not in CASES:
            raise argparse.ArgumentTypeError(f'"{name}" is not one of {", ".join(CASES)}')
    return names


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--data",
        type=Path,
        default=os.environ.get("CFSPARK_DATA", "data"),
        metavar="DIR",
        help=f"contains {ML_20M} and {ML_1M}",
    )
    parser.add_argument(
        "--baseline", default=DEFAULT_BASELINE, metavar="COMMIT", help="default: %(default)s"
    )
    parser.add_argument(
        "--only",
        type=parse_case_names,
        default=list(CASES),
        metavar="CASES",
        help=f"comma-separated, of {', '.join(CASES)}",
    )
    parser.add_argument("--sides", choices=["current", "baseline", "both"], default="both")
    parser.add_argument("--no-warm-up", action="store_true", help="the kernels are compiled")
    arguments = parser.parse_args()
    for name in arguments.only:
        if (path := CASES[name].input_path) and not (arguments.data / path).is_file():
            parser.error(f"{name} needs {arguments.data / path}, which is not a file; set --data")
    return arguments


def main() -> int:
    arguments = parse_arguments()
    checkouts = []
    if arguments.sides != "current":
        checkouts.append(Checkout("baseline", export_commit(arguments.baseline)))
    if arguments.sides != "baseline":
        checkouts.append(Checkout("current", ROOT))
    runner = create_runner(arguments.data)
    for checkout in checkouts:
        verify_import_path(runner, checkout)
    if not arguments.no_warm_up:
        warm_up_kernels(runner, checkouts, [CASES[name] for name in arguments.only])
    header = format_markdown_header(
        *("Case", f"Baseline ({arguments.baseline})", "Current", "Baseline / current"),
        *("Slots that agree", "Jobs", "Shuffles", "Shuffle bytes"),
    )
    print(header, flush=True)
    successes = [run_case(runner, checkouts, name) for name in arguments.only]
    return 0 if all(successes) else 1


if __name__ == "__main__":
    sys.exit(main())
