"""Retention, damaged served runs and exit codes after publishing, through the command line."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from cfspark.commands import serving
from cfspark.storage.directory import Directory
from tests.command import (
    BASE,
    POPULAR,
    get_newest_run,
    get_served_run,
    read_manifest,
    run_cli,
    write_csv,
)


def run_job(job, output, *flags, rows=BASE, sets=(), code=0):
    source = write_csv(output.parent / "in.csv", rows)
    arguments = job, "--input", source, "--output", output, *flags
    return run_cli(*arguments, sets=(*POPULAR, *sets), code=code)


def list_runs(output):
    return sorted((output / "runs").iterdir())


def truncate_file(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def find_parquet_file(directory):
    return next(directory.rglob("*.parquet"))


DAMAGE = {
    "manifest truncated": lambda run: truncate_file(run / "manifest.json"),
    "manifest binary": lambda run: (run / "manifest.json").write_bytes(b"\xff\xfe\x00"),
    "manifest without keys": lambda run: (run / "manifest.json").write_text(
        '{"format_version": 1}'
    ),
    "manifest with a wrong type": lambda run: (run / "manifest.json").write_text(
        json.dumps(read_manifest(run) | {"rows": {"used": "many"}})
    ),
    "lists truncated": lambda run: truncate_file(find_parquet_file(run / "recommendations")),
    "lists deleted": lambda run: shutil.rmtree(run / "recommendations"),
    "model truncated": lambda run: truncate_file(find_parquet_file(run / "models/interactions")),
    "models.json truncated": lambda run: truncate_file(run / "models/models.json"),
    "metrics deleted": lambda run: find_parquet_file(run / "metrics").unlink(),
    "run deleted": shutil.rmtree,
}


@pytest.fixture(scope="module")
def two_runs(spark, tmp_path_factory):
    output = tmp_path_factory.mktemp("runs") / "out"
    for _ in range(2):
        run_job("run", output)
    return output


@pytest.fixture
def output(two_runs, tmp_path):
    return shutil.copytree(two_runs, tmp_path / "out")


def test_retention_keeps_the_run_that_was_rolled_back_to(output):
    first, _ = list_runs(output)
    run_cli("rollback", output)
    run_job("run", output, sets=["output.keep=2"])
    assert list_runs(output) == [first, get_served_run(output)]
    run_cli("rollback", output)
    assert get_served_run(output) == first


def test_retention_does_not_count_a_damaged_run(output):
    first, second = list_runs(output)
    run_job("run", output)
    DAMAGE["lists truncated"](second)
    run_cli("prune", output, "--keep", 2)
    assert list_runs(output) == [first, get_served_run(output)]


def test_prune_keep_1_removes_older_runs_of_every_job_and_outcome(output):
    expected = get_served_run(output)
    prefix = expected.name[:4]
    variants = [{"outcome": "held"}, {"outcome": "backfill"}, {"job": "predict"}, {}, {}]
    for index, changes in enumerate(variants):
        run = shutil.copytree(expected, output / f"runs/{prefix}0101T000000.000Z-00000{index}")
        (run / "manifest.json").write_text(json.dumps(read_manifest(run) | changes))
    truncate_file(list_runs(output)[3] / "manifest.json")
    (list_runs(output)[4] / "manifest.json").unlink()
    (output / "runs/notes").mkdir()

    result = run_cli("prune", output, "--keep", 1)
    assert list_runs(output) == [expected, output / "runs/notes"]
    assert "Removed 6 run(s)" in result.out and "Start Spark" not in result.err


def test_prune_removes_nothing_given_bad_arguments_or_a_damaged_served_run(output):
    expected = list_runs(output)
    assert "--keep" in run_cli("prune", output, "--keep", 0, code=2).err
    assert "has no runs" in run_cli("prune", output / "absent", "--keep", 1, code=2).err
    DAMAGE["lists truncated"](get_served_run(output))
    assert "Nothing was removed" in run_cli("prune", output, "--keep", 1, code=2).err
    assert list_runs(output) == expected


def test_a_job_whose_directory_is_pruned_does_not_publish(output, monkeypatch):
    expected, write_table = get_served_run(output), Directory.write_table

    def remove_run_and_write(directory, table):
        shutil.rmtree(Path(str(directory)).parent)
        write_table(directory, table)

    monkeypatch.setattr(Directory, "write_table", remove_run_and_write)
    assert "was pruned" in run_job("run", output, code=1).err
    assert get_served_run(output) == get_newest_run(output) == expected


@pytest.mark.parametrize("damage", DAMAGE)
def test_runs_and_rollback_warn_of_a_damaged_served_run(output, damage):
    first, second = list_runs(output)
    DAMAGE[damage](second)
    result = run_cli("runs", output, "--json")
    expected = ["published"] if damage == "run deleted" else ["published", "damaged"]
    assert [run["state"] for run in json.loads(result.out)] == expected
    assert "Warning" in result.err and second.name in result.err
    run_cli("rollback", output, second.name, code=2)
    assert "Warning" in run_cli("rollback", output).err and get_served_run(output) == first


@pytest.mark.parametrize("content", [b"", b"garbage\n", b"\xff\xfe", None])
def test_rollback_repairs_a_damaged_or_missing_latest(output, content):
    expected = get_served_run(output)
    (output / "LATEST").unlink()
    if content is not None:
        (output / "LATEST").write_bytes(content)
    assert "LATEST" in run_cli("runs", output).err
    assert "Warning" in run_cli("rollback", output).err and get_served_run(output) == expected


@pytest.mark.parametrize(
    ("job", "damage"),
    [
        ("run", "manifest truncated"),
        ("run", "lists truncated"),
        ("run", "run deleted"),
        ("refresh", "model truncated"),
    ],
)
def test_gates_compare_with_the_newest_complete_run(output, job, damage):
    first, second = list_runs(output)
    DAMAGE[damage](second)
    assert "rows gate" in run_job(job, output, rows="u1,A u2,B u3,A u3,C", code=3).out
    result = run_job(job, output)
    assert "Warning" in result.err and first.name in result.err
    assert (
        get_served_run(output) == get_newest_run(output)
        and read_manifest(get_served_run(output))["previous"] == first.name
    )


def test_gates_use_the_manifest_of_the_only_run_when_its_lists_are_damaged(output):
    first, second = list_runs(output)
    shutil.rmtree(first)
    DAMAGE["lists truncated"](second)
    result = run_job("run", output, sets=['rules.blocked_items=["A", "B", "C"]'], code=3)
    assert "distinct_items gate" in result.out
    run_job("run", output)


@pytest.mark.parametrize("command", ["run", "refresh", "runs", "rollback"])
def test_a_later_format_version_is_refused(output, command):
    expected = get_served_run(output)
    (expected / "manifest.json").write_text('{"format_version": 99}')
    arguments = ["--output", output] if command in ("run", "refresh") else [output]
    assert "Upgrade cfspark" in run_cli(command, *arguments, code=2).err
    assert get_served_run(output) == expected


def raise_os_error(*_):
    raise OSError("injected failure")


@pytest.mark.parametrize("step", ["pruning", "scratch removal", "fsync", "printing", "SIGTERM"])
def test_a_failure_after_publishing_exits_0_with_a_warning(spark, output, monkeypatch, step):
    old_run, fsync = get_served_run(output), os.fsync
    if step in ("pruning", "scratch removal"):
        monkeypatch.setattr(Directory, "remove_directory", raise_os_error)
    if step == "scratch removal":
        monkeypatch.setattr("cfspark.commands.scratch.is_local", lambda _: False)
    elif step == "fsync":
        monkeypatch.setattr(
            os,
            "fsync",
            lambda fd: fsync(fd) if get_served_run(output) == old_run else raise_os_error(),
        )
    elif step == "printing":
        monkeypatch.setattr(serving, "print_outcome", raise_os_error)
    elif step == "SIGTERM":
        monkeypatch.setattr(
            serving, "print_outcome", lambda *_: signal.raise_signal(signal.SIGTERM)
        )

    result = run_job("run", output, sets=["output.keep=1"] if step == "pruning" else [])
    assert "Warning" in result.err and get_served_run(output) == get_newest_run(output) != old_run


def test_a_failure_before_latest_moves_exits_1_and_leaves_no_published_run(output, monkeypatch):
    expected = list_runs(output)
    monkeypatch.setattr(os, "fsync", raise_os_error)
    run_job("run", output, code=1)
    assert list_runs(output) == expected and get_served_run(output) == expected[-1]


def test_rollback_exits_0_when_standard_output_is_a_closed_pipe(output):
    first, _ = list_runs(output)
    read_end, write_end = os.pipe()
    os.close(read_end)
    command = [sys.executable, "-m", "cfspark", "rollback", output]
    exit_code = subprocess.run(command, stdout=write_end, check=False).returncode
    os.close(write_end)
    assert exit_code == 0 and get_served_run(output) == first


def test_corrupt_pages_in_the_served_lists_do_not_block_the_next_run(tmp_path):
    arguments = (
        "run",
        "--input",
        write_csv(tmp_path / "pages.csv", BASE),
        "--output",
        tmp_path / "out",
    )
    run_cli(*arguments, sets=POPULAR)
    for path in get_served_run(tmp_path / "out").glob("recommendations/*/*.parquet"):
        content = path.read_bytes()
        path.write_bytes(content[:4] + bytes(64) + content[68:])
    assert "lists are damaged" in run_cli(*arguments, sets=POPULAR).err
    assert "list_length" in [
        gate["gate"] for gate in read_manifest(get_served_run(tmp_path / "out"))["gates"]
    ]
