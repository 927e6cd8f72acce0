"""Publishing and rollback: the two operations that move `LATEST`."""

from __future__ import annotations

from collections.abc import Callable

from cfspark.common.best_effort import print_warning
from cfspark.common.errors import InputError
from cfspark.storage.directory import MANIFEST, Directory, list_run_directories
from cfspark.storage.gates import (
    GateSettings,
    ListComparison,
    check_gates,
    is_backfill,
)
from cfspark.storage.integrity import list_parquet_files
from cfspark.storage.manifest import GateResult, Manifest
from cfspark.storage.pointer import (
    Run,
    acquire_publish_lock,
    find_baseline,
    inspect_served,
    iterate_predecessors,
    list_by_priority,
    read_latest,
    read_runs,
    write_latest,
)


def publish_run(
    root: Directory,
    run: Directory,
    manifest: Manifest,
    validation: GateResult,
    settings: GateSettings,
    force: bool,
    write_manifest: Callable[[], None],
    lists: ListComparison | None = None,
) -> None:
    """Check the gates against the currently served run, record the outcome, and move `LATEST`.

    `manifest` is updated before `write_manifest` is called. `force` overrides the gates, but a run
    that fails `validation`, or a backfill, is never published.
    """
    with acquire_publish_lock(root):
        served, _ = find_baseline(root, allow_damaged=True)
        gate_results = check_gates(manifest, served.manifest if served else None, settings, lists)
        if not validation.passed or not (force or all(result.passed for result in gate_results)):
            manifest.outcome = "held"
        elif served and is_backfill(manifest, served.manifest):
            manifest.outcome = "backfill"
        else:
            manifest.outcome = "published"
        manifest.previous = served.directory.name if served else None
        manifest.gates = [validation, *gate_results]
        manifest.parquet_file_count = len(list_parquet_files(run))
        write_manifest()
        if manifest.outcome == "published":
            try:
                write_latest(root, run)
            except BaseException:
                # A run that was never served must not remain as a published one.
                if read_latest(root) != run.name:
                    run.remove_file(MANIFEST)
                raise


def read_earlier_manifests(root: Directory, run: Directory, max_count: int) -> list[Manifest]:
    """The publishable runs among the `max_count` runs before `run`, oldest first."""
    directories = [other for other in list_run_directories(root) if other.name < run.name]
    manifests = [other.manifest for other in read_runs(directories[-max_count:])]
    return [manifest for manifest in manifests if manifest.is_publishable]


def roll_back(root: Directory, name: str | None) -> Run:
    """Serve the run `name`, or by default the served run's predecessor."""
    if not list_run_directories(root):
        raise InputError(f"{root} has no runs.")
    with acquire_publish_lock(root):
        target = _get_named_run(root, name) if name else _find_rollback_target(root)
        write_latest(root, target.directory)
    return target


def _get_named_run(root: Directory, name: str) -> Run:
    directory = root / "runs" / name
    run = Run.from_directory(directory) if directory in list_run_directories(root) else None
    if run is None:
        raise InputError(f"{root} has no complete run {name}. List them with: cfspark runs {root}")
    if not run.manifest.is_publishable:
        raise InputError(f"{name} is from cfspark {run.manifest.job}, and has no lists to serve.")
    if not (validation := run.manifest.gates[0]).passed:
        raise InputError(f"{name} cannot be served: {validation.detail}.")
    if damage := run.find_damage():
        raise InputError(f"{name} cannot be served: {damage}")
    return run


def _find_rollback_target(root: Directory) -> Run:
    """The served run's most recent complete predecessor, or the baseline if it is damaged."""
    served, damage = inspect_served(root)
    if damage:
        print_warning(f"Warning: {damage}")
        candidates = iter(list_by_priority(root, served))
    else:
        candidates = iterate_predecessors(root, served) if served else iter([])
    for run in candidates:
        if (candidate_damage := run.find_damage()) is None:
            return run
        if candidate_damage != damage:
            print_warning(f"Warning: {candidate_damage} Skipping run {run.directory.name}.")
    raise InputError(
        f"{root} has no run that was served before this one and is complete. "
        f"List them with: cfspark runs {root}"
    )
