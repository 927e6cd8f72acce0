"""Runs the `cfspark` command in process, to share one Spark session, and reads its output."""

import contextlib
import io
import json
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from cfspark.cli import main

ROOT = Path(__file__).parents[1]
BASE = "u1,A u1,B u2,A u2,B u2,C u3,A u3,C u3,D u4,A u5,B"
ITEM_CF = ("models.item_cf.kind=item_knn", "evaluate.split=none")
POPULAR = ("models.popular.kind=popular", "evaluate.split=none")


@dataclass
class CommandResult:
    code: int
    out: str
    err: str


def run_cli(*arguments, sets=(), code=0):
    """Run the command with a `--set` for each of `sets`, and assert that it exits with `code`."""
    argv = [*map(str, arguments), *(token for override in sets for token in ("--set", override))]
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        try:
            main(argv)
        except SystemExit as system_exit:
            result = CommandResult(system_exit.code, out.getvalue(), err.getvalue())
    assert result.code == code, result.out + result.err
    return result


def write_csv(path, rows, header="user,item"):
    """Write `rows`, a list of lines or a whitespace-separated string, and return `path`."""
    lines = rows.split() if isinstance(rows, str) else rows
    path.write_text("\n".join([header, *lines]) + "\n")
    return path


def get_served_run(output):
    return output / "runs" / (output / "LATEST").read_text().strip()


def get_newest_run(output):
    return max((output / "runs").iterdir())


def read_manifest(run):
    return json.loads((run / "manifest.json").read_text())


def read_table(run, name, model=None):
    return pd.read_parquet(run / name / f"model={model}" if model else run / name)


def read_lists(run, model):
    """{user: [item, ...]}"""
    rows = read_table(run, "recommendations", model).sort_values("rank")
    return rows.groupby("user_id").item_id.agg(list).to_dict()


def read_metric(run, name, segment="warm"):
    rows = read_table(run, "metrics").query("metric == @name and segment == @segment")
    return dict(zip(rows.model, rows.value, strict=True))
