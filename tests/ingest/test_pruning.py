"""Pruning skips files and pushes down filters, and never changes the rows that are kept."""

import json
from datetime import UTC, datetime, timedelta

import pyarrow as pa
import pytest
from pyarrow import orc, parquet

from cfspark.common.errors import InputError
from cfspark.common.timestamps import parse_timestamp
from cfspark.ingest.discovery import SourceFile
from cfspark.ingest.partition_dates import parse_partition_period
from cfspark.ingest.partition_filter import split_conjuncts
from cfspark.ingest.pruned_input import PrunedInput

FIRST_NOON = datetime(2024, 1, 1, 12, tzinfo=UTC)
DAY_COUNT = 20
JANUARY_10 = parse_timestamp("2024-01-10")


def get_noon(day):
    """Noon of `day`, where 1 is 2024-01-01."""
    return FIRST_NOON + timedelta(days=day - 1)


def write_rows(path, rows):
    """`rows` are (user, day) pairs. The format is that of the extension of `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    records = [{"user": user, "item": 1, "time": get_noon(day)} for user, day in rows]
    if path.suffix in (".parquet", ".orc"):
        writer = parquet if path.suffix == ".parquet" else orc
        writer.write_table(pa.Table.from_pylist(records), path)
    elif path.suffix == ".json":
        lines = [json.dumps(row | {"time": int(row["time"].timestamp())}) for row in records]
        path.write_text("\n".join(lines))
    else:
        lines = [f"{row['user']},1,{row['time'].isoformat()}" for row in records]
        path.write_text("\n".join(["user,item,time", *lines]))


def write_days(root, extension, layout="date=%Y-%m-%d", extra_rows=None):
    """User n has one row, on day n. `extra_rows` are further rows by their partition's day."""
    for day in range(1, DAY_COUNT + 1):
        path = root / get_noon(day).strftime(layout) / f"part.{extension}"
        write_rows(path, [(day, day), *(extra_rows or {}).get(day, [])])
    return root


def get_users(result):
    return sorted(map(int, result.get_column(0)))


def test_one_updated_row_in_any_old_parquet_partition_is_kept(read_in_spark, tmp_path):
    for day in range(1, 101):
        rows = [(day, day), (1000, 99)] if day == 3 else [(day, day)]
        write_rows(tmp_path / f"logs/date={get_noon(day):%Y-%m-%d}/part.parquet", rows)
    as_of = parse_timestamp(f"{get_noon(101):%Y-%m-%d}")
    assert get_users(read_in_spark(tmp_path / "logs", window="2d", as_of=as_of)) == [99, 100, 1000]


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ({"date": "2024-02-29"}, ("2024-02-29", "2024-03-01")),
        ({"country": "DE", "dt": "20240101", "hour": "3"}, ("2024-01-01", "2024-01-02")),
        ({"year": "2024", "month": "2", "day": "03"}, ("2024-02-03", "2024-02-04")),
        ({"year": "2024", "month": "02"}, ("2024-02-01", "2024-03-01")),
        ({"month": "2023-12"}, ("2023-12-01", "2024-01-01")),
        ({"year": "2024"}, ("2024-01-01", "2025-01-01")),
        ({"signup_date": "2024-01-01"}, None),
        ({"date": "2023-02-29"}, None),
        ({"date": "2024-00-00"}, None),
        ({"date": "__HIVE_DEFAULT_PARTITION__"}, None),
    ],
)
def test_partition_values_give_a_period(values, expected):
    period = parse_partition_period(values, "time")
    assert (period and period[:2]) == (expected and tuple(map(parse_timestamp, expected)))


@pytest.mark.parametrize(
    "condition",
    [
        "a and b or c",
        "not (a and b)",
        "case when a and b then c end",
        r"a = 'it\'s and' ",
        "`x and y`",
        "a -- and b",
    ],
)
def test_only_a_top_level_conjunction_is_split(condition):
    assert split_conjuncts(condition) == [condition.strip()]


@pytest.mark.parametrize(
    ("extension", "layout"),
    [
        ("parquet", "date=%Y-%m-%d"),
        ("orc", "dt=%Y%m%d"),
        ("json", "year=%Y/month=%m/day=%d"),
        ("csv", "date=%Y-%m-%d"),
    ],
)
def test_window_prunes_older_partitions(read_in_spark, tmp_path, extension, layout):
    result = read_in_spark(write_days(tmp_path / "log", extension, layout), window="3d")
    assert get_users(result) == [17, 18, 19, 20]
    # The window starts on day 17, and day 16 is the margin for time zones.
    assert (result.counts.read, result.rows.pruned.file_count) == (5, 15)
    assert "Pruned 15 files" in result.notes


def test_pruned_files_are_not_inspected(read, tmp_path, monkeypatch):
    inspected_paths, read_head = [], SourceFile.read_head

    def record_read(file, **options):
        inspected_paths.append(file.path)
        return read_head(file, **options)

    monkeypatch.setattr(SourceFile, "read_head", record_read)
    result = read(write_days(tmp_path / "log", "csv"), window="3d")
    # Five files are read, and eight are the sample that verifies the partition dates.
    assert (result.counts.read, len(inspected_paths), len(set(inspected_paths))) == (5, 13, 13)


@pytest.mark.parametrize(("extension", "pruned_count"), [("parquet", 5 + 10), ("csv", 5)])
def test_as_of_keeps_backfilled_rows(read_in_spark, tmp_path, extension, pruned_count):
    root = write_days(tmp_path / "log", extension, extra_rows={18: [(100, 8)]})
    result = read_in_spark(root, window="3d", as_of=JANUARY_10)
    assert get_users(result) == [7, 8, 9, 100]
    assert result.rows.pruned.file_count == pruned_count


@pytest.mark.parametrize("extension", ["parquet", "csv"])
def test_partitions_with_later_rows_are_not_pruned(read_in_spark, tmp_path, extension):
    root = write_days(tmp_path / "log", extension, extra_rows={1: [(100, 19)]})
    result = read_in_spark(root, window="3d")
    assert (get_users(result), result.rows.pruned) == ([17, 18, 19, 20, 100], None)
    assert "were read too" in result.notes


def test_a_signup_date_does_not_prune(read, tmp_path):
    root = write_days(tmp_path / "log", "csv", "signup_date=%Y-%m-%d", {2: [(100, 19)]})
    result = read(root, window="3d")
    assert (get_users(result), result.rows.pruned) == ([17, 18, 19, 20, 100], None)


@pytest.mark.parametrize("partition", ["date=2024-01-20", "date=2025-06-01"])
def test_an_outlier_does_not_move_a_pruned_window(read, tmp_path, partition):
    for day in range(1, DAY_COUNT + 1):
        write_rows(tmp_path / f"log/date=2024-01-{day:02}/part.csv", [(day, day)] * 50)
    write_rows(tmp_path / "log" / partition / "typo.csv", [(100, 518)])
    result = read(tmp_path / "log", window="3d")
    assert sorted(set(get_users(result))) == [17, 18, 19, 20]
    assert result.rows.pruned.file_count == 15


def test_the_window_is_extended_when_the_newest_partitions_have_no_valid_rows(read, tmp_path):
    root = write_days(tmp_path / "log", "csv")
    for day in (18, 19, 20):
        write_rows(root / f"date=2024-01-{day}/part.csv", [("", day)])
    result = read(root, window="3d")
    assert (get_users(result), result.rows.pruned.file_count) == ([14, 15, 16, 17], 11)


def test_dates_that_only_pruned_rows_disambiguate_are_read(read):
    files = {
        f"date=2024-{month}-{day}/part.csv": f"user,item,time\n{day},A,{day}/{month}/2024"
        for month, day in (("01", "20"), ("03", "04"), ("03", "05"))
    }
    assert get_users(read(files, window="2d")) == [4, 5]


def test_a_partition_column_that_is_the_time_prunes_both_sides(read_in_spark):
    files = {f"dt=202401{day:02}/part.csv": f"user,item\n{day},A" for day in range(1, 21)}
    result = read_in_spark(files, window="3d", as_of=JANUARY_10)
    assert (get_users(result), result.rows.pruned.file_count) == ([7, 8, 9], 16)


@pytest.mark.parametrize(
    ("extension", "where", "expected", "pruned_count"),
    [
        ("parquet", "date between '2024-01-03' and '2024-01-05' and user != 4", [3, 5], 17),
        ("csv", "user != 2 AND date < '2024-01-04'", [1, 3], 17),
        ("parquet", "date = '2024-01-03' or user = '9'", [3, 9], 0),
        ("parquet", "date = '2024-01-03' and item = 1 or user = 9", [3, 9], 0),
    ],
)
def test_where_prunes_by_its_partition_terms(
    read_in_spark, tmp_path, extension, where, expected, pruned_count
):
    result = read_in_spark(write_days(tmp_path / "log", extension), where=where)
    assert get_users(result) == expected
    assert (result.rows.pruned or PrunedInput()).file_count == pruned_count


def test_where_uses_a_text_column_that_hides_a_partition_column(read_in_spark):
    files = {f"shop={shop}/part.csv": f"user,item,shop\n{shop},A,1" for shop in (1, 2)}
    assert get_users(read_in_spark(files, where="shop = 1")) == [1, 2]


def test_a_corrupt_file_that_is_needed_is_an_error(read_in_spark, tmp_path):
    root = write_days(tmp_path / "log", "parquet")
    (root / "date=2024-01-19/part.parquet").write_bytes(b"PAR1 truncated")
    with pytest.raises(InputError, match=r"2024-01-19.* is not a valid parquet file"):
        read_in_spark(root, window="3d")


@pytest.mark.parametrize(
    "time_sql",
    ["noon", "cast(noon as timestamp_ntz)", "date(noon)", "unix_millis(noon)"],
)
def test_filters_are_pushed_down_to_a_table(spark, read_in_spark, time_sql):
    noons = spark.range(1, 21, 1, 1).selectExpr(
        "id user", f"timestamp_seconds({int(get_noon(0).timestamp())} + id * 86400) noon"
    )
    noons.selectExpr("user", "1 item", f"{time_sql} time").createOrReplaceTempView("pushed")
    result = read_in_spark(None, table="pushed", window="3d", where="user != 18")
    assert get_users(result) == [17, 19, 20]
    assert result.counts.read == 4, result.notes  # With day 16, the margin.
    assert "user != 18" in result.rows.pruned.filter
