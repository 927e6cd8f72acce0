"""`LATEST`: the id of the run to serve. It is replaced atomically, and only by a complete run."""

from __future__ import annotations

import fcntl
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

from pydantic import ValidationError

from cfspark.common.best_effort import warn_on_failure
from cfspark.common.errors import InputError
from cfspark.common.filesystem import resolve_filesystem
from cfspark.storage.directory import (
    MANIFEST,
    RUN_ID,
    DamagedFileError,
    Directory,
    list_run_directories,
)
from cfspark.storage.integrity import find_damage
from cfspark.storage.manifest import Manifest

LATEST = "LATEST"
_PUBLISHABLE_KEYS = {"outcome", "served", "previous", "gates", "as_of", "newest", "days", "rows"}


@dataclass(frozen=True)
class Run:
    """A run directory that has a valid manifest."""

    directory: Directory
    manifest: Manifest

    @staticmethod
    def from_directory(directory: Directory) -> Run | None:
        """None if there is no manifest. Raises `DamagedFileError` if it is invalid."""
        content = directory.read_json(MANIFEST)
        if content is None:
            return None
        prefix = f"{directory}/{MANIFEST} is damaged"
        try:
            manifest = Manifest.model_validate(content)
        except ValidationError as error:
            first_error = error.errors()[0]
            key = ".".join(map(str, first_error["loc"]))
            raise DamagedFileError(f'{prefix}: key "{key}": {first_error["msg"]}.') from None
        if manifest.is_publishable and (missing_keys := _PUBLISHABLE_KEYS - content.keys()):
            raise DamagedFileError(f'{prefix}: no key "{min(missing_keys)}".')
        return Run(directory, manifest)

    def find_damage(self) -> str | None:
        return find_damage(self.directory, self.manifest)


def read_latest(root: Directory) -> str | None:
    """The run id in `LATEST`, or None if the file is missing or holds anything else."""
    try:
        name = (root.read_text(LATEST) or "").strip()
    except UnicodeDecodeError:
        return None
    return name if RUN_ID.fullmatch(name) else None


def read_served_run(root: Directory) -> Run | None:
    """The run that `LATEST` names, or None if it has no manifest."""
    name = read_latest(root)
    return Run.from_directory(root / "runs" / name) if name else None


def inspect_served(root: Directory) -> tuple[Run | None, str | None]:
    """The served run if its manifest is readable, and a message on any damage to it or `LATEST`.

    A later format version is not damage: it raises `InputError`.
    """
    try:
        run = read_served_run(root)
    except DamagedFileError as error:
        return None, str(error)
    if run and run.manifest.is_publishable:
        return run, run.find_damage()
    if name := read_latest(root):
        return None, f"{root}/{LATEST} names run {name}, which is missing or incomplete."
    if (root / LATEST).is_present():
        return None, f"{root}/{LATEST} is damaged: it holds no run id."
    return None, f"{root}/{LATEST} is missing." if next(iterate_published(root), None) else None


def find_baseline(root: Directory, allow_damaged: bool = False) -> tuple[Run | None, str | None]:
    """The served run if it is complete, else the newest complete published run and a warning.

    With `allow_damaged`, the last resort is a run of which only the manifest is known to be intact.
    """
    run, damage = inspect_served(root)
    if damage is None:
        return run, None
    candidates = list_by_priority(root, run)
    if baseline := next((run for run in candidates if not run.find_damage()), None):
        action = (
            f"Using {baseline.directory.name}, the newest complete published run, as the baseline"
        )
    elif baseline := next(iter(candidates), None) if allow_damaged else None:
        action = f"No published run is complete, so the baseline is {baseline.directory.name}"
    else:
        action = "There is no complete published run to compare with"
    return baseline, f"Warning: {damage} {action}."


def iterate_published(root: Directory) -> Iterator[Run]:
    """The runs with a readable manifest whose outcome is "published", newest first."""
    for directory in reversed(list_run_directories(root)):
        for run in read_runs([directory]):
            if run.manifest.outcome == "published":
                yield run


def iterate_predecessors(root: Directory, run: Run) -> Iterator[Run]:
    """The runs that were served before `run`, most recent first, without rolled-back runs.

    Where a `previous` run has no readable manifest, the next older published run replaces it.
    """
    visited = {run.directory.name}
    while name := run.manifest.previous:
        older = (other for other in iterate_published(root) if other.directory.name < name)
        predecessor = next(chain(read_runs([root / "runs" / name]), older), None)
        if predecessor is None or predecessor.directory.name in visited:
            return
        run = predecessor
        visited.add(run.directory.name)
        yield run


def list_by_priority(root: Directory, served_run: Run | None) -> list[Run]:
    """`served_run`, its predecessors, and then the other published runs from the newest."""
    history = [served_run, *iterate_predecessors(root, served_run)] if served_run else []
    return list({run.directory: run for run in chain(history, iterate_published(root))}.values())


def require_run(directory: Directory) -> Run:
    """The served run of an output directory, or the run in a run directory."""
    if run := read_served_run(directory) or Run.from_directory(directory):
        return run
    if damage := inspect_served(directory)[1]:
        raise InputError(f"{damage} Serve a complete run with: cfspark rollback {directory}")
    raise InputError(
        f"{directory} has no run to serve. Create one with: cfspark run --output {directory}"
    )


def read_runs(directories: Iterable[Directory]) -> list[Run]:
    """Skips directories with no valid manifest, so that a damaged old run fails no new job."""
    runs = []
    for directory in directories:
        with suppress(InputError):
            runs += [run] if (run := Run.from_directory(directory)) else []
    return runs


def write_latest(root: Directory, run: Directory) -> None:
    if path := _get_local_path(run):
        _sync_paths([*path.rglob("*"), path, path.parent])
    root.write_text(LATEST, f"{run.name}\n")
    with warn_on_failure(f"flush {root}/{LATEST} to disk"):
        if path := _get_local_path(root):
            _sync_paths([path / LATEST, path])


@contextmanager
def acquire_publish_lock(root: Directory) -> Iterator[None]:
    """An exclusive lock, on local file systems only. It is released if its process dies."""
    path = _get_local_path(root)
    if path is None:
        yield
        return
    with (path / ".lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def _get_local_path(directory: Directory) -> Path | None:
    filesystem, path = resolve_filesystem(directory.uri)
    return Path(path) if filesystem.type_name == "local" else None


def _sync_paths(paths: list[Path]) -> None:
    """Ensures that after a power failure `LATEST` names no file that was only in the page cache."""
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
