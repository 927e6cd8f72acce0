"""Sources that require Spark's readers."""

from datetime import date, datetime
from decimal import Decimal

import pyarrow as pa
import pytest
from pyarrow import orc, parquet

from cfspark.common.errors import InputError
from cfspark.ingest.event_reader import read_dataframe

NOON = datetime(2024, 3, 1, 12)


def test_parquet_keeps_id_types_and_matches_files_by_name(read_in_spark, tmp_path, to_micros):
    (tmp_path / "p").mkdir()
    first = {"user": [4294967301, None], "item": [" 007", "B"], "time": [NOON, NOON]}
    second = {"time": pa.array([NOON], pa.timestamp("ns")), "itemId": ["C"], "user": [5]}
    parquet.write_table(pa.table(first), tmp_path / "p/a.parquet")
    parquet.write_table(pa.table(second), tmp_path / "p/b [1].parquet")
    result = read_in_spark(tmp_path / "p")
    noon = to_micros("2024-03-01T12:00")
    assert result.tuples == [(5, "C", noon), (4294967301, " 007", noon)]
    assert result.rows.types["user"].simpleString() == "bigint"
    assert result.counts.reasons == {"no user": 1}


def test_orc_is_read(read_in_spark, tmp_path):
    orc.write_table(pa.table({"user": [1], "item": ["A"], "plays": [3]}), tmp_path / "log.orc")
    assert read_in_spark(tmp_path / "log.orc").tuples == [(1, "A", 3)]


def test_malformed_json_line_is_rejected_with_its_file(read_in_spark):
    line = '{"user": 1, "item": "A"}\n'
    result = read_in_spark({"a.jsonl": line, "b.jsonl": line + '{"user": 2,\n'}, max_rejected=0.5)
    assert result.tuples == [(1, "A")] * 2
    ((file, row, reason),) = result.rows.rejects.collect()
    assert (file[-8:], row, reason) == ("/b.jsonl", "record 2", "not valid JSON")


def test_partition_directories_are_columns(read_in_spark, to_micros):
    files = {f"date=2024-03-0{day}/part.csv": f"user,item\nu{day},A\n" for day in (1, 2)}
    result = read_in_spark(files | {"_SUCCESS": ""}, where="date > '2024-03-01'")
    assert result.tuples == [("u2", "A", to_micros("2024-03-02T00:00"))]


def test_only_the_file_with_quoted_newlines_is_read_whole(read_in_spark):
    files = {"a é+.csv": 'user,item\nu1,"A\nB"\nu3\n', "b 10:30.csv": "item,user\nC,u2\n"}
    result = read_in_spark(files, max_rejected=0.5)
    assert result.tuples == [("u1", "A\nB"), ("u2", "C")]
    assert result.rows.rejects.first().file.endswith("/a é+.csv")


def test_where_compares_numbers_as_numbers(read_in_spark):
    text = "user;item;Unit Price\nu1;007;0,5\nu2;7;10\nu3;7;0\nu4;7;\nu5;POST;2\n"
    result = read_in_spark(text, where="`unit price` > 0 and item != 'POST'")
    assert (result.tuples, result.counts.filtered) == ([("u1", "007"), ("u2", "7")], 3)


@pytest.mark.parametrize("where", ["user = 'nobody'", "colour = 'red'", "user =="])
def test_empty_or_invalid_where_raises_with_its_key(read_in_spark, where):
    with pytest.raises(InputError, match=r"input\.where"):
        read_in_spark("user,item\nu1,A\n", where=where)


def test_a_catalog_table_is_read(spark, read_in_spark):
    spark.sql("select 1 user, 2 item union all select 3, 4").createOrReplaceTempView("clicks")
    assert read_in_spark(None, table="clicks", where="user > 1").tuples == [(3, 4)]
    with pytest.raises(InputError, match="Cannot read clacks"):
        read_in_spark(None, table="clacks")


def test_jdbc_source_is_read_and_errors_omit_the_password(spark, read_in_spark):
    spark._jvm.System.setProperty("derby.stream.error.file", "/dev/null")
    options = {"url": "jdbc:derby:memory:shop;create=true", "dbtable": "orders"}
    spark.sql("select 1 customer_id, 2 sku, 3 qty").write.format("jdbc").options(**options).save()
    assert read_in_spark(None, format="jdbc", options=options).tuples == [(1, 2, 3)]
    options = options | {"dbtable": '"hunter2"', "password": "hunter2"}
    with pytest.raises(InputError, match="Cannot read the jdbc source") as caught:
        read_in_spark(None, format="jdbc", options=options)
    assert "hunter2" not in str(caught.value)


def test_lists_without_rank_keep_their_row_order(read_in_spark):
    result = read_in_spark("user,item\nu1,C\nu1,A\nu1,B\n", kind="lists")
    assert [item for _, item, _ in sorted(result.tuples, key=lambda row: row[2])] == list("CAB")


def test_output_lists_are_read_including_fallback_rows(read_in_spark, tmp_path):
    lists = {"user_id": [1, 1], "item_id": ["B", "A"], "rank": [1, 2], "score": [0.5, None]}
    parquet.write_table(pa.table(lists | {"source": ["model", "fill"]}), tmp_path / "k.parquet")
    result = read_in_spark(tmp_path / "k.parquet", kind="lists", user="who", where="price > 0")
    assert result.tuples == [(1, "A", 2), (1, "B", 1)]


def test_dataframe_timestamps_ignore_the_session_time_zone(spark, collect_rows, to_micros):
    session = spark.newSession()
    session.conf.set("spark.sql.session.timeZone", "Asia/Tokyo")
    dataframe = session.sql(
        "select 1.50 `a.b`, date'2024-01-01' item, 4.5 rating, timestamp'2024-03-01 12:00:00Z' time"
    )
    assert collect_rows(read_dataframe(dataframe, user="a.b")).tuples == [
        (Decimal("1.50"), date(2024, 1, 1), 4.5, to_micros("2024-03-01T12:00"))
    ]
    with pytest.raises(InputError, match=r'no user column.*user="NAME"'):
        read_dataframe(dataframe)
    with pytest.raises(InputError, match="has no rows"):
        read_dataframe(dataframe.limit(0), user="a.b")


def test_online_retail_needs_no_settings(read_in_spark, real_data):
    result = read_in_spark(real_data / "online-retail")
    assert (result.counts.read, result.counts.reasons) == (541_909, {"no user": 135_080})
    assert result.rows.fields == {"user", "item", "time", "weight"}
    users = set(result.get_column(0))
    assert len(users) == 4372 and "17850" in users
    assert len({row[:2] for row in result.tuples}) == 267_615
    assert min(result.get_column(3)) < 0
