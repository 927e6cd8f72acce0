"""Consecutive runs of a job on remote storage, over generated ratings of MovieLens 1M's size."""

import json
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from tests.cluster.servers import SPARK_HOME
from tests.command import ROOT, get_served_run, read_lists, run_cli

FIRST_AS_OF, SECOND_AS_OF, THIRD_AS_OF = "2024-12-29", "2024-12-30", "2024-12-31"
INPUT_NAME = "notes d'été"
INPUT_GLOB = f"{INPUT_NAME}/part [0-1].{{csv,tsv}}"
DEFAULT_MODELS = ["item_cf", "user_cf", "als", "popular", "als_ratings"]


def write_ratings(directory):
    """A million ratings of 6,000 users in two files, and a third file that `INPUT_GLOB` omits."""
    rng, row_count = np.random.default_rng(0), 1_000_000
    users = rng.integers(6000, size=row_count)
    items = (rng.pareto(0.6, row_count) * 60).astype(int) + users % 20 * 180
    rows = pd.DataFrame(
        {
            "user": users,
            "item": items % 3700,
            "rating": rng.integers(1, 6, row_count),
            "time": 1_704_067_200 + rng.integers(365 * 86_400, size=row_count),
        }
    )
    (directory / INPUT_NAME).mkdir()
    for index in range(2):
        rows[index::2].to_csv(directory / INPUT_NAME / f"part {index}.csv", index=False)
    (directory / INPUT_NAME / "part 2.csv").write_text("not,the,log\n")
    return directory / INPUT_NAME


def compute_local_list(directory, user):
    """The first run's `item_cf` list of `user`, in local mode on the local disk."""
    sets = ("evaluate.split=none", "recommend.serve=item_cf", "recommend.others=false")
    paths = ("--input", directory / INPUT_GLOB, "--output", directory / "local")
    run_cli("run", *paths, "--as-of", FIRST_AS_OF, sets=sets)
    return read_lists(get_served_run(directory / "local"), "item_cf")[user]


@dataclass(frozen=True)
class Client:
    """Runs commands as separate processes, in `directory`."""

    directory: Path
    environment: dict

    def run_process(self, *command, code=0):
        # cfspark chooses a garbage collector for a JVM that it starts itself.
        starts_jvm = command[0] == sys.executable
        process = subprocess.run(
            command,
            cwd=self.directory,
            env=self.environment | ({"JAVA_TOOL_OPTIONS": ""} if starts_jvm else {}),
            capture_output=True,
            text=True,
            timeout=900,
        )
        assert process.returncode == code, process.stdout + process.stderr[-20_000:]
        return process

    def submit_job(self, options, job, *arguments, code=0):
        submit = SPARK_HOME / "bin/spark-submit"
        return self.run_process(submit, *options, ROOT / f"jobs/{job}.py", *arguments, code=code)

    def run_command(self, *arguments, code=0):
        return self.run_process(sys.executable, "-m", "cfspark", *arguments, code=code)

    def check_rollback(self, output, expected_list, *options):
        """After two runs and a refresh, rolling back to the first run serves its lists."""
        runs = json.loads(self.run_command("runs", output, "--json", *options).stdout)
        assert [(run["job"], run["state"]) for run in runs] == [
            ("run", "published"),
            ("run", "published"),
            ("refresh", "served"),
        ]
        self.run_command("rollback", output, runs[0]["id"], *options)
        shown = self.run_command("show", output, "--user", "7", "--json", *options)
        document = json.loads(shown.stdout)
        assert document["run"] == runs[0]["id"]
        assert sorted(document["lists"]) == sorted(DEFAULT_MODELS)
        assert [str(row["item_id"]) for row in document["lists"]["item_cf"]] == expected_list
