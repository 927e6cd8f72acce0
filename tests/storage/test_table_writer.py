from pathlib import Path
from unittest.mock import patch

import pyarrow as pa
import pytest

from cfspark.common.errors import InputError
from cfspark.distributed.output import OutputTable
from cfspark.distributed.values import create_partition_indexes
from cfspark.storage.directory import resolve_directory
from cfspark.storage.table_writer import write_tables


def create_table(spark):
    """Partition p has p rows."""
    blocks = create_partition_indexes(spark, 3).map(
        lambda index: pa.table(
            {
                "0": pa.array([f"é{index}"] * index, pa.string()),
                "1": pa.array([[index, 0.5]] * index, pa.list_(pa.float32())),
            }
        )
    )
    return OutputTable(blocks, {"user_id": "string", "features": "array<float>"})


@pytest.mark.parametrize("is_direct", [True, False])
def test_arrow_and_spark_write_the_same_table(spark, tmp_path, is_direct):
    with patch("cfspark.storage.table_writer.can_open_local_files", lambda _: is_direct):
        write_tables({resolve_directory(str(tmp_path / "table")): create_table(spark)})
    written = spark.read.parquet(str(tmp_path / "table"))
    assert written.dtypes == [("user_id", "string"), ("features", "array<float>")]
    assert sorted(map(tuple, written.collect())) == [("é1", [1, 0.5]), *[("é2", [2, 0.5])] * 2]
    assert (tmp_path / "table/_SUCCESS").exists()


def test_a_path_that_executors_do_not_share_raises_an_error(spark, tmp_path):
    write_files = OutputTable.write_local_files
    with (
        patch.object(
            OutputTable,
            "write_local_files",
            lambda table, _: write_files(table, Path(tmp_path, "absent")),
        ),
        pytest.raises(InputError, match="every executor can access"),
    ):
        write_tables({resolve_directory(str(tmp_path / "table")): create_table(spark)})
    assert not (tmp_path / "table/_SUCCESS").exists()
