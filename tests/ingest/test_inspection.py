"""Discovery and validation of sources before Spark starts."""

import gzip
import subprocess
import sys

import pytest
from pyarrow import fs

from cfspark.common.errors import InputError
from cfspark.common.redaction import redact_secrets, redact_settings
from cfspark.ingest import discovery
from cfspark.ingest.column_mapping import map_columns
from cfspark.ingest.discovery import list_files
from cfspark.ingest.inspection import check_source
from cfspark.ingest.source_settings import EventSource


@pytest.mark.parametrize(
    ("content", "settings", "message"),
    [
        (None, {}, r"log\.csv does not exist"),
        (b"", {}, r"log\.csv is empty"),
        (b"\n \n", {}, r"log\.csv is empty"),
        (b"user,b,c\n1,2,3\n", {}, r"no item column.*user, b, c.*--set input\.item=NAME"),
        (b"a,b,c\n1,2,3\n", {}, "no user column"),
        (b"who,what\nu1,A\nu2,B\nu3,C\n", {}, "no user column"),
        (b"u1\nu2\n", {}, "no item column"),
        (b"user_id,customer,item\n", {}, r"could be the user: user_id, customer.*input\.user"),
        (b"user,user,item\n", {}, "could be the user"),
        (b"user,item\n", {"rating": "stars"}, 'no column "stars"'),
        (b"user,item\n", {"time": 3}, 'no column "3"'),
        (b"user,item\n", {"events": {"view": 1}}, "no event column"),
        (b"user,item\n", {"options": {"sep": ";"}}, r"input\.separator"),
        ("user,item\n".encode("utf-16"), {}, r"input\.encoding"),
        (b"x" * 2**21, {}, "the limit"),
        (b"PK\x03\x04", {}, "save it as CSV"),
        (gzip.compress(b"u1,A\n"), {}, r"ends in \.gz"),
        (b"PAR1 cut short", {}, "not a valid parquet file"),
    ],
    ids=range(18),
)
def test_invalid_source_raises_with_its_cause(tmp_path, content, settings, message):
    path = tmp_path / "log.csv"
    if content is not None:
        path.write_bytes(content)
    with pytest.raises(InputError, match=message):
        check_source(EventSource(path=str(path), **settings))


def test_files_must_have_the_same_roles(read):
    with pytest.raises(InputError, match=r"b\.csv has a rating column, but .*a\.csv has none"):
        read({"a.csv": "user,item\nu1,A", "b.csv": "user,item,rating\nu1,A,3"})


def test_a_delta_table_is_not_read_as_plain_parquet(tmp_path):
    (tmp_path / "_delta_log").mkdir()
    with pytest.raises(InputError, match=r"input\.format=delta"):
        check_source(EventSource(path=str(tmp_path)))


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("", "a.csv b.tsv day=1/c.csv"),
        ("*.csv", "a.csv"),
        ("**/*.csv", "a.csv day=1/c.csv"),
        ("day=*", "day=1/c.csv"),
        ("{a,b}.?sv", "a.csv b.tsv"),
    ],
)
def test_directories_and_globs_list_their_data_files(tmp_path, pattern, expected):
    for name in ("a.csv", "b.tsv", "day=1/c.csv", "_SUCCESS", ".a.crc", "README", "_tmp/d.csv"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    actual = list_files(f"{tmp_path}/{pattern}", "input")
    assert [file.name for file in actual] == [f"{tmp_path}/{name}" for name in expected.split()]


def test_a_glob_lists_only_the_directories_that_can_match(tmp_path, monkeypatch):
    listed_paths = set()

    class RecordingFileSystem:
        def get_file_info(self, paths):
            infos = fs.LocalFileSystem().get_file_info(paths)
            if isinstance(paths, fs.FileSelector):
                listed_paths.update(info.path for info in infos if info.is_file)
            return infos

    for name in ("2023/orders/a.csv", "2024-1/orders/b.csv", "2024-1/images/c.csv"):
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text("1,2")
    monkeypatch.setattr(discovery, "resolve_filesystem", lambda path: (RecordingFileSystem(), path))
    (file,) = list_files(f"{tmp_path}/2024-*/orders", "input")
    assert (listed_paths, file.size) == ({f"{tmp_path}/2024-1/orders/b.csv"}, 3)


def test_id_column_has_priority_over_name_column():
    actual = map_columns(["title", "movieId", "session_id", "userId", "when"], time="none")
    assert actual == {"user": "userId", "item": "movieId"}


@pytest.mark.parametrize(
    "options",
    [
        {"password": "hunter2"},
        {"sfPassword": "hunter2"},
        {"fs.s3a.secret.key": "hunter2"},
        {"url": "jdbc:postgresql://ann:hunter2@db/shop"},
        {"url": "jdbc:postgresql://db/shop?user=ann&password=hunter2&ssl=true"},
        {"url": "jdbc:sqlserver://db;user=ann;PWD={x;hunter2};encrypt=true"},
        {"url": "jdbc:oracle:thin:ann/hunter2@db:1521/shop"},
    ],
)
def test_secrets_are_redacted_from_settings_and_messages(options):
    settings = {"input": {"user": "key", "events": {"token": 2}, "options": options}}
    redacted = redact_settings(settings)["input"]
    assert "hunter2" not in str(redacted)
    assert (redacted["user"], redacted["events"]) == ("key", {"token": 2})
    assert "hunter2" not in redact_secrets(f"Login failed for {options}", settings)


def test_conflicting_jdbc_path_is_redacted():
    with pytest.raises(InputError, match="would ignore") as caught:
        check_source(EventSource(path="s3a://ann:hunter2@bucket/log", format="jdbc"))
    assert "hunter2" not in str(caught.value)


def test_inspection_does_not_import_spark():
    code = "import sys, cfspark.ingest.inspection; sys.exit('pyspark' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
