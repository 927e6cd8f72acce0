"""Run implementations one at a time, and compare their recommendations."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from tempfile import mkdtemp

import pandas as pd
from implementations import BENCH_DIRECTORY, ROOT, Implementation, Peer
from process_timer import Timing, time_process
from synthetic_data import DATASETS, generate_dataset


@dataclass(frozen=True)
class RunResult:
    implementation: Implementation
    timing: Timing
    output_directory: Path

    @property
    def seconds(self) -> float:
        return self.timing.seconds

    def read_step_times(self) -> dict[str, float]:
        return self.implementation.read_step_times(self.output_directory)

    def sum_step_times(self, *prefixes: str) -> float:
        """The seconds of all steps whose names start with one of `prefixes`.

        Every prefix must match, so that a renamed step is an error and not a shorter time.
        """
        times = self.read_step_times()
        for prefix in prefixes:
            if not any(step.startswith(prefix) for step in times):
                raise KeyError(f'No step starts with "{prefix}". The steps are {list(times)}.')
        return sum(seconds for step, seconds in times.items() if step.startswith(prefixes))

    def read_recommendations(self) -> pd.DataFrame:
        rows = self.implementation.read_recommendations(self.output_directory)
        return rows.astype({"user_id": str, "item_id": str})


@dataclass
class Runner:
    results_directory: Path
    data_directory: Path
    peer_timeout: float | None
    _results: dict[tuple[Implementation, Path], RunResult] = field(default_factory=dict)

    def create_directory(self, prefix: str) -> Path:
        return Path(mkdtemp(dir=self.results_directory, prefix=f"{prefix}-"))

    def resolve_dataset(self, name: str) -> Path:
        """The synthetic dataset `name`, or else `data_directory`/`name`/ratings.csv."""
        if name in DATASETS:
            return generate_dataset(name)
        return self.data_directory / name / "ratings.csv"

    def run(self, implementation: Implementation, input_path: Path) -> RunResult:
        """Time `implementation` on `input_path`. The result is cached for later cases."""
        key = implementation, input_path
        if key not in self._results:
            output_directory = self.create_directory(input_path.stem)
            timing = self.time_command(
                f"{implementation.name} on {input_path.name}",
                implementation.build_command(input_path, output_directory),
                timeout=self.peer_timeout if isinstance(implementation, Peer) else None,
            )
            self._results[key] = RunResult(implementation, timing, output_directory)
        return self._results[key]

    def time_command(
        self,
        name: str,
        command: Sequence[str | Path],
        *,
        timeout: float | None = None,
        working_directory: Path = ROOT,
        environment: Mapping[str, str] | None = None,
    ) -> Timing:
        """Raises ChildProcessError if `command` exits with a non-zero code."""
        log_path = self.create_directory("process") / "log"
        timing = time_process(
            command,
            working_directory=working_directory,
            environment=environment or {},
            timeout=timeout,
            log_path=log_path,
        )
        summary = f"{name}: {timing.outcome} after {timing.seconds:.1f} s. See {log_path}"
        if timing.outcome == "failed":
            raise ChildProcessError(summary)
        print(summary, file=sys.stderr)
        return timing


def create_runner(data_directory: Path = Path(), peer_timeout: float | None = None) -> Runner:
    """A runner that writes to a new directory under .bench/results."""
    results_directory = BENCH_DIRECTORY / "results" / f"{datetime.now():%Y%m%d-%H%M%S}"
    results_directory.mkdir(parents=True)
    return Runner(results_directory, data_directory.resolve(), peer_timeout)


def compute_agreement(left: pd.DataFrame, right: pd.DataFrame) -> float:
    """The (user_id, item_id) pairs in both tables, at any rank, as a fraction of the larger one."""
    columns = ["user_id", "item_id"]
    common_pairs = left[columns].astype(str).merge(right[columns].astype(str))
    return len(common_pairs) / max(len(left), len(right), 1)


def format_markdown_row(*cells: str) -> str:
    return f"| {' | '.join(cells)} |"


def format_markdown_header(*titles: str) -> str:
    return f"{format_markdown_row(*titles)}\n{format_markdown_row(*['---'] * len(titles))}"
