"""Publishing, rollback and retention, on manifests alone."""

import json
import multiprocessing

import pytest

from cfspark.common.errors import InputError
from cfspark.storage.directory import MANIFEST, create_run_directory, resolve_directory
from cfspark.storage.gates import (
    GateSettings,
)
from cfspark.storage.manifest import GateResult
from cfspark.storage.pointer import read_served_run, require_run
from cfspark.storage.publishing import publish_run, roll_back
from cfspark.storage.retention import remove_old_runs
from tests.storage.manifests import build_manifest

VALID_LISTS = GateResult("lists", True, "")


def publish_manifest(path, validation=VALID_LISTS, force=False, **change):
    root = resolve_directory(str(path))
    run = create_run_directory(root)
    manifest = build_manifest(**change)

    def write_manifest():
        run.write_json(MANIFEST, manifest.to_dict())

    publish_run(root, run, manifest, validation, GateSettings(), force, write_manifest)
    return run.name


def read_latest_id(path):
    return (path / "LATEST").read_text().strip()


def test_invalid_lists_are_never_served(tmp_path):
    valid_run, invalid_run = (
        publish_manifest(tmp_path),
        publish_manifest(tmp_path, GateResult("lists", False, "NaN"), force=True),
    )
    with pytest.raises(InputError, match="cannot be served: NaN"):
        roll_back(resolve_directory(str(tmp_path)), invalid_run)
    assert read_latest_id(tmp_path) == valid_run


def test_concurrent_publishers_leave_the_latest_as_of_served(tmp_path):
    dates = [f"2024-01-{day:02}T00:00:00+00:00" for day in (9, 12, 6, 11, 7, 10)]
    context = multiprocessing.get_context("fork")
    processes = [
        context.Process(target=publish_manifest, args=[tmp_path], kwargs={"as_of": date})
        for date in dates
    ]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    assert [process.exitcode for process in processes] == [0] * len(dates)
    assert require_run(resolve_directory(str(tmp_path))).manifest.as_of == max(dates)


def test_pruning_retains_the_served_run_running_jobs_and_foreign_directories(tmp_path):
    root = resolve_directory(str(tmp_path))
    names = [publish_manifest(tmp_path) for _ in range(4)]
    in_progress, evaluation = create_run_directory(root), create_run_directory(root)
    evaluation.write_json(MANIFEST, build_manifest(job="evaluate").to_dict())
    for name in ("notes", "20200101T000000.000Z-abcdef"):
        (tmp_path / "runs" / name).mkdir()
    roll_back(root, names[0])
    remove_old_runs(root, 2)
    expected = {names[0], names[3], in_progress.name, evaluation.name, "notes"}
    assert {path.name for path in (tmp_path / "runs").iterdir()} == expected


def test_a_damaged_old_run_is_skipped_and_retained(tmp_path):
    root, names = resolve_directory(str(tmp_path)), [publish_manifest(tmp_path) for _ in range(3)]
    old = tmp_path / "runs/20200101T000000.000Z-abcdef"
    (tmp_path / "runs" / names[0]).rename(old)
    (old / "manifest.json").write_text("")
    assert roll_back(root, None).directory.name == names[1]
    remove_old_runs(root, 1)
    assert {path.name for path in (tmp_path / "runs").iterdir()} == {old.name, names[1]}


def test_a_later_format_version_is_rejected(tmp_path):
    (tmp_path / "runs" / publish_manifest(tmp_path) / "manifest.json").write_text(
        json.dumps({"format_version": 99})
    )
    with pytest.raises(InputError, match="Upgrade cfspark"):
        read_served_run(resolve_directory(str(tmp_path)))
