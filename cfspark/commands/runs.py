"""`cfspark runs`, `cfspark rollback` and `cfspark prune`. None of them submits a Spark job."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass

from cfspark.common.best_effort import print_warning, warn_on_failure
from cfspark.common.errors import InputError
from cfspark.report.terminal import print_message, print_table
from cfspark.storage.directory import MANIFEST, Directory, list_run_directories, resolve_directory
from cfspark.storage.pointer import inspect_served, read_latest, read_runs
from cfspark.storage.publishing import roll_back
from cfspark.storage.retention import remove_old_runs


@dataclass(frozen=True, kw_only=True)
class _RunSummary:
    """The field names are the keys of `cfspark runs --json`."""

    id: str
    job: str | None = None
    state: str
    as_of: str | None = None
    newest: str | None = None
    model: str | None = None
    metric: str | None = None
    k: int | None = None
    value: float | None = None


def list_runs(path: str, as_json: bool) -> None:
    root = resolve_directory(path)
    _, damage = inspect_served(root)
    if damage:
        print_warning(f"Warning: {damage}")
    states = {read_latest(root): "damaged" if damage else "served"}
    summaries = [_summarize_run(run, states.get(run.name)) for run in list_run_directories(root)]
    if not summaries:
        raise InputError(f"{root} has no runs.")
    if as_json:
        print(json.dumps([asdict(summary) for summary in summaries], indent=2))
        return
    rows = [
        [
            run.id,
            run.job,
            run.state,
            (run.as_of or "")[:16],
            run.model,
            run.metric and f"{run.metric} {run.value:.4f}",
        ]
        for run in summaries
    ]
    header = ["run", "job", "state", "as of", "model", "metric"]
    print_table(header, rows, len(header))


def roll_back_run(path: str, name: str | None) -> None:
    run = roll_back(resolve_directory(path), name)
    with warn_on_failure("print the result"):
        print_message(f"Serving {run.manifest.served} from {run.directory}")


def prune_runs(path: str, keep: int) -> None:
    root = resolve_directory(path)
    removed = remove_old_runs(root, keep, all_jobs=True)
    print_message(f"Removed {len(removed):,} run(s) from {root}. These remain:")
    list_runs(path, as_json=False)


def _summarize_run(directory: Directory, state: str | None) -> _RunSummary:
    """`state` overrides the manifest's outcome."""
    if not (runs := read_runs([directory])):
        default_state = "damaged" if (directory / MANIFEST).is_present() else "incomplete"
        return _RunSummary(id=directory.name, state=state or default_state)
    manifest = runs[0].manifest
    headline = manifest.headline
    return _RunSummary(
        id=directory.name,
        job=manifest.job,
        state=state or manifest.outcome or "done",
        as_of=manifest.as_of,
        newest=manifest.newest,
        model=manifest.served or manifest.best,
        metric=headline.metric if headline else None,
        k=headline.k if headline else None,
        value=headline.value if headline else None,
    )
