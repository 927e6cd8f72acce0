"""Common file forms give the clean log's interactions, or an error that says what to set."""

import csv
import io
import random
import re
import tarfile
from datetime import UTC, datetime

import pyarrow as pa
import pytest
from pyarrow import feather, parquet

from cfspark.common.errors import InputError
from cfspark.ingest.inspection import check_source
from cfspark.ingest.source_settings import EventSource, TableSource
from cfspark.ingest.table_reader import read_table
from cfspark.ingest.text_reader import TextReader
from tests.command import ROOT

CASES = ROOT / "tests/tables/cases/input"
with (CASES / "clean.csv").open() as clean_file:
    CLEAN = sorted(
        (user, item, float(rating), int(time) * 10**6)
        for user, item, rating, time in list(csv.reader(clean_file))[1:]
    )
UNRATED = [(user, item, time) for user, item, _, time in CLEAN]


@pytest.mark.parametrize("name", ["recbole.inter", "chinese.csv", "mysql.tsv", "hive"])
def test_text_forms_need_no_settings(read, name):
    assert read(CASES / name).tuples == CLEAN


def test_json_forms_need_no_settings(read_in_spark):
    amazon = read_in_spark(CASES / "amazon-reviews.json")
    assert amazon.tuples == CLEAN
    assert "time = unixReviewTime. Unused: reviewTime." in amazon.notes
    assert read_in_spark(CASES / "segment.jsonl").tuples == UNRATED


@pytest.mark.parametrize(
    ("name", "message", "settings", "expected"),
    [
        ("check-ins.txt", "Column 2 holds timestamps", {"user": 1, "item": 5}, UNRATED),
        ("behaviour.csv", "too many to map", {"user": 1, "item": 2}, UNRATED),
        ("pandas-index.csv", "too many to map", {"user": 2, "item": 3, "rating": 4}, CLEAN),
    ],
)
def test_a_wide_file_with_no_header_is_not_guessed(read, name, message, settings, expected):
    for partial_settings in ({}, {"time": 5}):
        with pytest.raises(InputError, match=message):
            read(CASES / name, **partial_settings)
    assert read(CASES / name, **settings).tuples == expected


def test_a_wide_file_loses_no_ratings_silently(read):
    with pytest.raises(InputError, match=r"input\.rating=4 or --set input\.rating=none"):
        read(CASES / "pandas-index.csv", user=2, item=3)


@pytest.mark.parametrize(
    ("row", "message", "obeyed"),
    [
        ("u{n},2024-03-01 10:0{n}:00", "column 2 would be the item, .* timestamps", {"item": 2}),
        ("u{n},17093{n}0000,3", "column 2 would be the item, .* timestamps", {"item": 2}),
        ("{n},u1,3", "column 1 would be the user, .* row numbers", {"user": 1}),
        ("u{n},A,252037{n}", "column 3 would be the rating, .* too large", {"rating": 3}),
        ("u{n},A,3,{n}", "column 4 would be the time, .* near 1970", {"time": 4}),
    ],
)
def test_an_implausible_guess_stops_and_a_setting_is_obeyed(read, row, message, obeyed):
    text = "\n".join(row.format(n=n) for n in range(10))
    with pytest.raises(InputError, match=message):
        read(text)
    assert len(read(text, **obeyed).tuples) == 10


def test_columns_found_by_name_are_tested_too(read):
    rows = "".join(
        f"u{n},{'AB'[n % 2]},{n * 7},2024-03-01 10:00:{n % 60:02}\n" for n in range(2000)
    )
    with pytest.raises(InputError, match=r"score would be the rating.*weight=score"):
        read("user,item,score,time\n" + rows)
    with pytest.raises(InputError, match="content would be the item, but it has 2 distinct"):
        read("user,content,ref,time\n" + rows)
    with pytest.raises(InputError, match="item would be the item, but it holds timestamps"):
        read("user,a,b,item\n" + rows)
    assert len(read("user,item,rating,time\n" + rows).tuples) == 2000


def test_a_time_column_is_found_by_its_values(read, to_micros):
    result = read("user,item,birth_date,seen\nu1,A,1990-01-01,2024-03-01\n")
    assert result.tuples == [("u1", "A", to_micros("2024-03-01T00:00"))]
    assert "time = seen. Unused: birth_date." in result.notes
    with pytest.raises(InputError, match=r"input\.time=seen or --set input\.time=none"):
        read("user,item,seen\nu1,A,1709298000\n")


def test_time_columns_are_ambiguous_only_if_they_disagree(read, to_micros):
    text = "user,item,date,timestamp\nu1,A,2024-03-0{},2024-03-01 13:00\n"
    assert read(text.format(1)).get_column(2) == [to_micros("2024-03-01T13:00")]
    with pytest.raises(InputError, match="2 columns that could be the time"):
        read(text.format(9))


def test_table_prefixes_are_ignored(read):
    result = read("o.user_id\to.item_id\to.qty\tp.rating\nu1\tA\t3\t4.5\n")
    assert (result.tuples, result.rows.fields) == ([("u1", "A", 3)], {"user", "item", "weight"})


def test_a_dimension_tables_columns_get_no_event_role(read):
    header = (
        "users.user_id,products.product_id,products.rating,r.rating,users.created_at,session_id"
    )
    assert read(f"{header}\nu1,A,4.5,3,2020-01-01,s1\n", time="none").tuples == [("u1", "A", 3)]


def test_a_duration_named_time_is_not_used_beside_timestamps(read):
    with pytest.raises(InputError, match=r"near 1970.*time=watched"):
        read("user,item,time,watched\nu1,A,300,2024-03-01 10:00\n")


def test_following_a_hint_loses_no_ratings(read):
    with pytest.raises(InputError, match=r"input\.rating=4"):
        read("".join(f"u{n},A,170929800{n},{n % 3}\n" for n in range(9)), time=3)


def test_a_table_takes_dotted_paths(spark, tmp_path):
    parquet.write_table(pa.table({"meta": [{"key": 1, "text": "Mug"}]}), tmp_path / "items.parquet")
    source = TableSource(path=str(tmp_path / "items.parquet"), id="meta.key", title="meta.text")
    row = read_table(spark, source, "item", "items").dataframe.first()
    assert (row["meta.key"], row["meta.text"]) == (1, "Mug")


def test_a_hint_names_only_a_column_that_suits_the_role(read):
    with pytest.raises(InputError, match=r"input\.user=ss_customer_sk\.$"):
        read("ticket,ss_customer_sk,item\n1,2,3\n")


def test_a_data_set_directory_advises_its_log():
    with pytest.raises(InputError, match=r"--input \S+/movielens/ratings\.csv") as raised:
        check_source(EventSource(path=str(CASES / "movielens")))
    assert "imdbId" not in str(raised.value)


def test_one_of_a_series_of_files_is_not_advised(tmp_path):
    for name, header in (("day-1", "user,item"), ("day-2", "user,item"), ("day-3", "user,x")):
        (tmp_path / f"{name}.csv").write_text(f"{header}\n1,2\n")
    with pytest.raises(InputError, match=r"day-3\.csv has no item column"):
        check_source(EventSource(path=str(tmp_path)))


def test_another_format_is_called_by_its_name(read, tmp_path):
    feather.write_feather(pa.table({"user": [1]}), tmp_path / "log.feather")
    with tarfile.open(tmp_path / "log.tar.gz", "w:gz") as archive:
        archive.add(CASES / "clean.csv", "clean.csv")
    cases = [
        (CASES / "clean.csv.xz", "with xz"),
        (tmp_path / "log.feather", "Feather"),
        (tmp_path / "log.tar.gz", "tar archive"),
        ('{\n "data": [{"user": 1, "item": 2}]\n}', "JSON object on several lines"),
        ((CASES / "chinese.csv").read_text().encode("gbk"), "latin-1 .*gbk"),
    ]
    for content, message in cases:
        with pytest.raises(InputError, match=message):
            read(content)


@pytest.mark.parametrize("row_count", [10, 200_000])
def test_a_truncated_file_is_named(read, row_count):
    text = "".join(f"u{n},i{n * n}\n" for n in range(row_count)).encode()
    with pytest.raises(InputError, match=r"Cannot read .*log\.csv\.zst"):
        read(pa.compress(text, "zstd", asbytes=True)[:-8], name="log.csv.zst")


def test_sparks_escapes_are_read(read):
    mug, frame = 'The "Best" Mug', 'Frame, 6" x 4"'
    assert read(CASES / "spark-escapes.csv").get_column(1) == [mug, frame, mug, "Plain"]
    text = "user,item\n" + "u1,A\n" * 200 + 'u2,"6\\" x 4\\""\nu3,"C:\\dir\\"\nu4,\\\\host\n'
    assert read(text).get_column(1)[-3:] == ['6" x 4"', "C:\\dir\\", "\\\\host"]
    assert read('u1,"a,\\\\b"\n', escape="\\").get_column(1) == ["a,\\b"]


def test_a_stray_quote_is_one_reject_in_a_parallel_read(read, monkeypatch):
    readers, scan_tables = [], TextReader.scan_tables
    monkeypatch.setattr(
        TextReader,
        "scan_tables",
        lambda self, *args, **keywords: (
            readers.append(self) or scan_tables(self, *args, **keywords)
        ),
    )
    result = read('user,item\nu1,"A\n' + "u2,B\n" * 200)
    assert (result.counts.kept, result.counts.reasons) == (200, {"a quote is never closed": 1})
    assert not any(reader.whole_file_uris for reader in readers)


def test_two_stray_quotes_swallow_no_rows(read):
    text = 'user,item\nu1,"A\n' + "u2,B\n" * 200 + 'u3,12"\n'
    assert read(text.encode("utf-16"), encoding="utf-16").counts.kept == 201
    text = 'user,item,note\nu1,A,"great\nu2,B,\nu3,C,12"\n' + "u4,D,\n" * 200
    assert read(text.encode("utf-16"), encoding="utf-16").counts.kept == 202


def test_an_unused_column_of_a_table_is_not_parsed(spark):
    source = TableSource(path=str(CASES / "items-thousands.csv"))
    table = read_table(spark, source, "item", "items", used_sql="price < 100")
    assert sorted(row.price for row in table.dataframe.collect()) == [4.5, 19.9, 80, 1250.75]


def test_mllib_lists_are_read_in_their_order(read_in_spark):
    result = read_in_spark(CASES / "mllib-lists.parquet", kind="lists")
    assert result.tuples == [("u1", "C", 0), ("u1", "D", 1), ("u2", "D", 0)]


def test_arrays_of_items_give_a_row_each(read_in_spark, tmp_path):
    lines = [
        '{"user_pseudo_id": "u1", "shop": {"items": [{"item_id": "A", "quantity": 2, "price": 1},'
        ' {"item_id": "B", "quantity": 3, "price": 0}]}}',
        '{"user_pseudo_id": "u2", "shop": {"items": []}}',
    ]
    result = read_in_spark("\n".join(lines), name="log.jsonl")
    assert result.tuples == [("u1", "A", 2), ("u1", "B", 3)]
    assert result.counts.reasons == {"the event has no item": 1}
    assert read_in_spark(tmp_path / "log.jsonl", where="shop.items.price > 0").counts.kept == 1
    maps = pa.array([[("who", "u1")]], pa.map_(pa.string(), pa.string()))
    parquet.write_table(pa.table({"tags": maps, "items": [[7, 8]]}), tmp_path / "log.parquet")
    assert read_in_spark(tmp_path / "log.parquet", user="tags.who").tuples == [("u1", 7), ("u1", 8)]


def test_where_compares_nanosecond_timestamps_with_dates(read_in_spark, tmp_path, to_micros):
    times = pa.array([datetime(2024, 3, day) for day in (1, 3)], pa.timestamp("ns"))
    parquet.write_table(pa.table({"user": [1, 2], "item": [1, 1], "at": times}), tmp_path / "a.pq")
    result = read_in_spark(tmp_path / "a.pq", where="at > date'2024-03-02'")
    assert result.tuples == [(2, 1, to_micros("2024-03-03T00:00"))]


def generate_permuted_log(seed):
    """A log with its columns in any order but the user before the item, which nothing can tell."""
    rng = random.Random(seed)
    user_prefix, item_prefix = rng.choice([("", ""), ("u", "i"), ("", "SKU-"), ("u", "")])
    rows = [
        (
            f"{user_prefix}{rng.randint(1, 40)}",
            f"{item_prefix}{rng.randint(101, 400)}",
            rng.randint(1, 5),
            1_705_000_000 + rng.randrange(10**7),
        )
        for _ in range(rng.choice([12, 150]))
    ]
    time_format = rng.choice([None, "%Y-%m-%d %H:%M:%S", "%Y-%m-%dT%H:%M:%SZ"])
    users, items, ratings, times = zip(*rows, strict=True)
    if time_format:
        times = [datetime.fromtimestamp(time, UTC).strftime(time_format) for time in times]
    columns = {
        rng.choice(["user_id:token", "t.customer_id", "用户ID", "who"]): users,
        rng.choice(["item_id:token", "t.sku", "商品ID", "what"]): items,
        rng.choice(["rating:float", "stars", "评分"]): ratings,
        rng.choice(["create_time", "timestamp:float", "时间", "seen"]): times,
    }
    id_names = list(columns)[:2]
    if rng.random() < 0.4:
        columns["extra"] = rng.choice([range(len(rows)), ["pv"] * len(rows), [30.23] * len(rows)])
    names = rng.sample(list(columns), len(columns)) if rng.random() < 0.7 else list(columns)
    in_order = iter(id_names)
    names = [next(in_order) if name in id_names else name for name in names]
    table = [names] * rng.randint(0, 1) + list(zip(*map(columns.get, names), strict=True))
    text, quoting = io.StringIO(), rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
    csv.writer(text, delimiter=rng.choice(",;\t|\x01 "), quoting=quoting).writerows(table)
    return text.getvalue(), sorted((*row[:3], row[3] * 10**6) for row in rows)


def test_a_log_in_any_column_order_is_read_correctly_or_refused(read):
    read_count = 0
    for seed in range(300):
        text, expected = generate_permuted_log(seed)
        try:
            actual = read(text).tuples
        except InputError as error:
            assert re.search(r"input\.\w+", str(error)), seed
            continue
        assert actual == expected, (seed, text[:200])
        read_count += 1
    assert read_count > 60
