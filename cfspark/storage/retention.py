"""Removal of old runs, by `output.keep` and by `cfspark prune`."""

from __future__ import annotations

from datetime import UTC, datetime, timedelta
from itertools import islice

from cfspark.common.errors import InputError
from cfspark.storage.directory import MANIFEST, RUNNING, Directory, list_run_directories
from cfspark.storage.pointer import (
    acquire_publish_lock,
    inspect_served,
    list_by_priority,
    read_runs,
)

_MAX_RUN_DURATION = timedelta(days=7)


def remove_old_runs(root: Directory, keep: int, all_jobs: bool = False) -> list[Directory]:
    """Retain the served run and `keep - 1` complete rollback targets; return the removed runs.

    A held run or a backfill is removed once it is older than all retained runs. With `all_jobs`,
    so is every other run directory, even of a running job. Otherwise a directory with no manifest
    is removed after `_MAX_RUN_DURATION`.
    """
    if not list_run_directories(root):
        raise InputError(f"{root} has no runs.")
    with acquire_publish_lock(root):
        retained = _select_retained(root, keep)
        manifests = {run.directory: run.manifest for run in read_runs(list_run_directories(root))}
        abandoned_before = f"{datetime.now(UTC) - _MAX_RUN_DURATION:%Y%m%dT%H%M%S}"

        def is_expired(run: Directory) -> bool:
            manifest, is_older = manifests.get(run), run.name < min(retained)
            if manifest and manifest.is_publishable:
                return is_older or manifest.outcome == "published"
            is_abandoned = run.name < abandoned_before and not (run / MANIFEST).is_present()
            return is_abandoned or (all_jobs and is_older)

        expired = [
            run
            for run in list_run_directories(root)
            if run.name not in retained and is_expired(run)
        ]
        _remove_runs(expired)
    return expired


def _select_retained(root: Directory, keep: int) -> list[str]:
    served, damage = inspect_served(root)
    if damage or not served:
        reason = damage or f"{root} has no served run."
        raise InputError(f"{reason} Nothing was removed. Publish a run or roll back first.")
    others = list_by_priority(root, served)[1:]
    complete = islice((run for run in others if not run.find_damage()), keep - 1)
    return [run.directory.name for run in (served, *complete)]


def _remove_runs(expired: list[Directory]) -> None:
    """Attempt every removal before raising, so that one failure retains no other run."""
    failures = []
    for run in expired:
        try:
            # These go first, so that a partly removed run can be neither served nor finished.
            run.remove_file(MANIFEST)
            run.remove_file(RUNNING)
            run.remove_directory()
        except OSError as error:
            failures.append(f"Cannot remove {run}: {error}")
    if failures:
        raise OSError("\n".join(failures))
