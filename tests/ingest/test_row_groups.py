import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from cfspark.ingest.event_reader import read_events
from cfspark.ingest.row_groups import RowGroup, partition_row_groups
from cfspark.ingest.source_settings import EventSource
from tests.support import use_spark_reader


def test_row_groups_are_divided_evenly_and_in_order():
    groups = [RowGroup("a", number, 1_000_000) for number in range(6)]
    assert partition_row_groups(groups, 2) == [groups[:3], groups[3:]]
    assert partition_row_groups([RowGroup("a", 0, 5), RowGroup("b", 0, 5)], 2) == [
        [RowGroup("a", 0, 5), RowGroup("b", 0, 5)]
    ]


@pytest.mark.parametrize("uses_spark_reader", [False, True])
def test_both_parquet_readers_give_the_same_rows(spark, tmp_path, uses_spark_reader):
    columns = {"rating": [1.5, 2, 3, None], "item": [9, 8, 9, 8], "user": ["b", "a", None, "c"]}
    pq.write_table(pa.table(columns), tmp_path / "log.parquet", row_group_size=2)
    with use_spark_reader(spark, uses_spark_reader):
        rows = read_events(spark, EventSource(path=str(tmp_path), max_rejected=1))
    (ids,), (values,) = rows.ids.collect(), rows.columns.collect()
    assert ids["user"].take(values["user"]).to_pylist() == ["b", "a"]
    assert ids["item"].take(values["item"]).to_pylist() == [9, 8]
    assert values["rating"].tolist() == [1.5, 2]
    assert (rows.counts.filtered, rows.counts.rejected) == (1, 1)
