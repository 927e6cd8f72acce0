import codecs
from unittest.mock import patch

from hypothesis import given
from hypothesis import strategies as st

from cfspark.ingest import byte_ranges
from cfspark.ingest.byte_ranges import ByteRange, partition_ranges, read_lines
from cfspark.ingest.parsing import CONTENT

TEXTS = st.lists(st.sampled_from([b"a", b"b,c", b"\n", b"\n", b"\r\n", b"\r"]), min_size=1)


@given(st.lists(TEXTS.map(b"".join), min_size=1, max_size=3), st.integers(1, 9), st.booleans())
def test_every_line_is_read_once_for_any_partitioning(tmp_path_factory, texts, core_count, has_bom):
    directory, files = tmp_path_factory.mktemp("ranges"), []
    for index, text in enumerate(texts):
        size = (directory / str(index)).write_bytes(codecs.BOM_UTF8 * has_bom + text)
        files.append(ByteRange(str(directory / str(index)), 0, size, {"file": index}))
    with patch.multiple(byte_ranges, _MIN_PARTITION_BYTES=4, _READ_BYTES=3):
        batches = [
            batch for ranges in partition_ranges(files, core_count) for batch in read_lines(ranges)
        ]
    actual = [(row[CONTENT], row["file"]) for batch in batches for row in batch.to_pylist()]
    assert actual == [
        (line, index) for index, text in enumerate(texts) for line in text.splitlines()
    ]
