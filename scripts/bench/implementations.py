"""The implementations under test: commands that read one file and write top-10 lists."""

import json
import subprocess
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import pandas as pd

ROOT = Path(__file__).resolve().parents[2]
BENCH_DIRECTORY = ROOT / ".bench"
CFSPARK = Path(sys.executable).with_name("cfspark")

ENVIRONMENT_PACKAGES = {
    "replay": ["replay-rec[spark]==0.22.*", "pandas<3"],
    "implicit": ["implicit", "pandas", "pyarrow"],
    "surprise": ["scikit-surprise", "numpy<2", "pandas"],
    "similaripy": ["similaripy", "pandas", "pyarrow"],
}


@dataclass(frozen=True)
class CfsparkJob:
    """A cfspark subcommand, with `settings` as its `--set` assignments."""

    name: str
    settings: tuple[str, ...] = ()
    subcommand: tuple[str, ...] = ("run",)

    def with_settings(self, *settings: str) -> Self:
        return replace(self, settings=(*self.settings, *settings))

    def build_options(self, input_path: Path, output_directory: Path) -> list[str | Path]:
        assignments = [argument for setting in self.settings for argument in ("--set", setting)]
        return ["--input", input_path, "--output", output_directory, *assignments]

    def build_command(self, input_path: Path, output_directory: Path) -> list[str | Path]:
        return [CFSPARK, *self.subcommand, *self.build_options(input_path, output_directory)]

    def read_recommendations(self, output_directory: Path) -> pd.DataFrame:
        """The rows of the run's single model, without the fallback, which no peer has."""
        table_directory = find_first_run(output_directory) / "recommendations"
        return pd.read_parquet(table_directory).query("source == 'model'")

    def read_step_times(self, output_directory: Path) -> dict[str, float]:
        return read_manifest_times(find_first_run(output_directory))


@dataclass(frozen=True)
class Peer:
    """A module in peers/. `environment` is a key of `ENVIRONMENT_PACKAGES`; None is cfspark's."""

    name: str
    module: str
    environment: str | None = None
    arguments: tuple[str, ...] = ()

    def build_command(self, input_path: Path, output_directory: Path) -> list[str | Path]:
        python = prepare_environment(self.environment) if self.environment else sys.executable
        module = f"scripts.bench.peers.{self.module}"
        return [python, "-m", module, input_path, output_directory, *self.arguments]

    def read_recommendations(self, output_directory: Path) -> pd.DataFrame:
        return pd.read_parquet(output_directory / "lists.parquet")

    def read_step_times(self, output_directory: Path) -> dict[str, float]:
        return json.loads((output_directory / "steps.json").read_text())


Implementation = CfsparkJob | Peer


def create_single_model_job(name: str, kind: str) -> CfsparkJob:
    """A run with no evaluation, of one model named "one" with the defaults of `kind`."""
    return CfsparkJob(name, (f"models.one.kind={kind}", "evaluate.split=none"))


ITEM_KNN = create_single_model_job("Item kNN", "item_knn")
USER_KNN = create_single_model_job("User kNN", "user_knn")
DEFAULT_RUN = CfsparkJob("The default run")


def find_first_run(output_directory: Path) -> Path:
    return min((output_directory / "runs").iterdir())


def read_manifest_times(run_directory: Path) -> dict[str, float]:
    return json.loads((run_directory / "manifest.json").read_text())["times"]


def prepare_environment(name: str) -> Path:
    """Install the virtual environment `name` if it is out of date, and return its interpreter."""
    directory, packages = BENCH_DIRECTORY / "environments" / name, ENVIRONMENT_PACKAGES[name]
    python, package_list = directory / "bin" / "python", directory / "installed.txt"
    if not package_list.exists() or package_list.read_text().splitlines() != packages:
        print(f"Installing {name} into {directory}", file=sys.stderr)
        subprocess.run([sys.executable, "-m", "venv", directory], check=True)
        subprocess.run([python, "-m", "pip", "install", "--quiet", *packages], check=True)
        package_list.write_text("\n".join(packages))
    return python
