"""A rejected row's position identifies its line, however the file is split among tasks."""

import re
from unittest.mock import patch

import pytest

from cfspark.ingest import byte_ranges
from tests.support import override_conf, use_spark_reader


@pytest.mark.parametrize("uses_spark_reader", [False, True])
def test_position_identifies_the_line_in_any_block(spark, read_in_spark, uses_spark_reader):
    lines = ["user,item", *(f"u{number:03},{'A' * (number % 2)}" for number in range(40))]
    content = "\r\n".join(lines).encode()
    with (
        use_spark_reader(spark, uses_spark_reader),
        override_conf(spark, {"spark.sql.files.maxPartitionBytes": 101}),
        patch.object(byte_ranges, "_MIN_PARTITION_BYTES", 4),
    ):
        rejects = read_in_spark(content, max_rejected=1).rows.rejects.collect()
    assert len(rejects) == 20 and any("after byte" in reject.row for reject in rejects)
    line_starts = [0, *(match.end() for match in re.finditer(b"\n", content))]
    for reject in rejects:
        match = re.fullmatch(r"line (\d+)(?: after byte (\d+))?: user=(\w+), item=", reject.row)
        starts = [start for start in line_starts if start >= int(match[2] or 0)]
        assert content[starts[int(match[1]) - 1] :].startswith(match[3].encode())
