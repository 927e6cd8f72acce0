import re
from collections import Counter
from dataclasses import dataclass
from datetime import datetime

import pyarrow as pa
import pytest

from cfspark.distributed.values import zip_partitions
from cfspark.ingest import text_reader
from cfspark.ingest.event_reader import read_events
from cfspark.ingest.parsing import CONTENT, GROUP, IS_WHOLE_FILE
from cfspark.ingest.positions import FILE, OFFSET
from cfspark.ingest.source_settings import EventSource

LINES_PER_PARTITION = 4


@dataclass
class FakePartitioned:
    blocks: list

    def to_dataframe(self, _schema):
        return pa.concat_tables(self.blocks).to_pylist()


def scan_in_process(partitions, function, output_count):
    """A fake `scan_dataframe`, whose DataFrame is one record batch per partition."""
    results = [function(iter([batch])) for batch in partitions]
    outputs = [[result[index + 1] for result in results] for index in range(output_count)]
    return [result[0] for result in results], list(map(FakePartitioned, outputs))


def load_lines_in_process(reader, _projections, _partition_columns):
    """The output of Spark's text and binaryFile sources, in very small partitions."""
    for group_index, group in enumerate(reader.groups):
        for file in group.files:
            is_whole = file.uri in reader.whole_file_uris
            data = pa.input_stream(file.path, None if is_whole else "detect").read()
            lines = (
                [data] if is_whole else re.split(rb"\r\n|\r|\n", data.removeprefix(b"\xef\xbb\xbf"))
            )
            for start in range(0, len(lines), LINES_PER_PARTITION):
                contents = lines[start : start + LINES_PER_PARTITION]
                constants = {GROUP: group_index, IS_WHOLE_FILE: is_whole}
                if reader.tracks_positions or reader.whole_file_uris:
                    constants[OFFSET] = sum(len(line) + 1 for line in lines[:start])
                    constants[FILE] = file.uri
                columns = {name: [value] * len(contents) for name, value in constants.items()}
                yield pa.record_batch({CONTENT: contents, **columns})


class CollectedRows:
    """`SourceRows` as sorted tuples of user, item and then the other fields in name order."""

    def __init__(self, rows):
        self.rows, self.counts, self.notes = rows, rows.counts, " ".join(rows.notes)
        self.tuples = []
        if isinstance(rows.ids, FakePartitioned):
            blocks = zip(rows.ids.blocks, rows.columns.blocks, strict=True)
        else:
            blocks = zip_partitions(rows.ids, rows.columns).collect()
        for ids, columns in blocks:
            assert set(columns) == rows.fields
            assert all(len(set(columns[role])) == len(ids[role]) for role in ids)
            values = [ids[role].take(columns[role]).to_pylist() for role in ("user", "item")]
            values += [columns[name].tolist() for name in sorted(rows.fields - set(ids))]
            self.tuples += zip(*values, strict=True)
        self.tuples.sort()
        counts = self.counts
        assert counts.read == len(self.tuples) + counts.filtered + counts.rejected
        assert Counter(counts.reasons).total() == counts.filtered + counts.rejected

    def get_column(self, index):
        return [row[index] for row in self.tuples]


def create_reader(spark, directory):
    def read(content, *, name="log.csv", as_of=None, kind="log", source=EventSource, **settings):
        """`content` is text or bytes, {file name: content} for a directory, or an existing path."""
        path = directory / name
        if isinstance(content, dict):
            path = directory / "logs"
            files = {path / relative_path: data for relative_path, data in content.items()}
        elif isinstance(content, str | bytes):
            files = {path: content}
        else:
            path, files = content, {}
        for file, data in files.items():
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(data if isinstance(data, bytes) else data.encode())
        configured = source(path=path and str(path), **settings)
        return CollectedRows(read_events(spark, configured, as_of=as_of, kind=kind))

    return read


@pytest.fixture
def read(tmp_path, monkeypatch):
    """Reads text files without a JVM. Only Spark's delivery of the lines is faked."""
    monkeypatch.setattr(text_reader, "can_read_byte_ranges", lambda *_: False)
    monkeypatch.setattr(text_reader, "scan_dataframe", scan_in_process)
    monkeypatch.setattr(text_reader.TextReader, "_load_lines", load_lines_in_process)
    return create_reader(None, tmp_path)


@pytest.fixture
def read_in_spark(spark, tmp_path):
    return create_reader(spark, tmp_path)


@pytest.fixture
def collect_rows():
    return CollectedRows


@pytest.fixture
def to_micros():
    return lambda text: round(datetime.fromisoformat(text + "+00:00").timestamp() * 1e6)
