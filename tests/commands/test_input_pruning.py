"""A job lists its input once, and records what it pruned."""

from cfspark.ingest import inspection
from cfspark.ingest.discovery import SourceFile
from tests.command import POPULAR, get_served_run, read_lists, read_manifest, run_cli, write_csv


def write_log(root, column):
    for day in range(1, 21):
        directory = root / f"{column}=2024-01-{day:02}"
        directory.mkdir(parents=True)
        rows = [f"u{user},{(user + day % 3)},2024-01-{day:02}T12:00" for user in range(5)]
        write_csv(directory / "part.csv", rows, "user,item,time")
    return root


def test_pruning_changes_neither_the_lists_nor_the_gates(spark, tmp_path):
    output, manifests, lists = tmp_path / "out", [], []
    # A column named "shard" is not taken for a date, so that input is read in full.
    for index, column in enumerate(["shard", "date", "shard"]):
        source = write_log(tmp_path / str(index), column)
        run_cli("run", "--input", source, "--output", output, sets=(*POPULAR, "input.window=3d"))
        manifests.append(read_manifest(get_served_run(output)))
        lists.append(read_lists(get_served_run(output), "popular"))
    full, pruned, _ = manifests
    assert lists[0] == lists[1] == lists[2]
    assert [manifest["rows"]["read"] for manifest in manifests] == [100, 25, 100]
    assert "pruned" not in full
    # Each file has a header of 15 bytes, and five rows of 22.
    assert pruned["pruned"] == {"file_count": 15, "byte_count": 15 * 125, "filter": None}
    assert any("Pruned 15 files" in note for note in pruned["notes"])
    for key in ("days", "oldest", "newest", "window_start"):
        assert pruned[key] == full[key]
    for manifest in manifests[1:]:
        (gate,) = (gate for gate in manifest["gates"] if gate["gate"] == "rows")
        assert gate["detail"].startswith("0 of the served run's 15 rows are missing")


def test_a_job_lists_and_inspects_its_input_once(spark, tmp_path, monkeypatch):
    calls = []

    def record_calls(owner, name):
        function = getattr(owner, name)

        def record_call(subject, *arguments, **options):
            calls.append((name, getattr(subject, "path", subject)))
            return function(subject, *arguments, **options)

        monkeypatch.setattr(owner, name, record_call)

    record_calls(inspection, "list_files")
    record_calls(SourceFile, "read_head")
    source = write_log(tmp_path / "log", "date")
    run_cli("run", "--input", source, "--output", tmp_path / "out", sets=POPULAR)
    assert len(calls) == len(set(calls)) == 1 + 20
