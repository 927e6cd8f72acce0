"""Every dialect and encoding of one table is read as the same rows."""

import csv
import gzip
import io
import random
from datetime import UTC, datetime, timedelta, timezone

import pytest

from cfspark.common.errors import InputError
from cfspark.ingest.source_settings import AuxiliarySource
from tests.support import use_spark_reader

INDIA = timezone(timedelta(hours=5, minutes=30))
TIME_FORMATTERS = [
    lambda t: f"{t.timestamp():.0f}",
    lambda t: f"{t.timestamp():.0f}.0",
    lambda t: f"{t.timestamp():.0f}000",
    lambda t: f"{t.timestamp():.0f}000000",
    lambda t: f"{t.timestamp():.0f}000000000",
    lambda t: t.astimezone(INDIA).isoformat(),
    lambda t: f"{t:%Y-%m-%dT%H:%M:%S.000Z}",
    lambda t: f"{t:%Y-%m-%d %H:%M:%S}",
    lambda t: f"{t:%Y/%m/%d %H:%M:%S} UTC",
    lambda t: f"{t:%d.%m.%Y %H:%M:%S}",
    lambda t: f"{t.month}/{t.day}/{t:%y %I:%M:%S %p}",
    lambda t: f"{t:%d-%b-%Y %H:%M:%S}",
    lambda t: f"{t:%B %d, %Y %H:%M:%S}",
    lambda t: f"{t:%a, %d %b %Y %H:%M:%S} +0000",
    lambda t: f"{t:%Y%m%d%H%M%S}",
]
COLUMN_NAMES = [
    ["user", "userId", "User-ID", "CustomerID", "visitorid", "USER_ID"],
    ["item", "movieId", "ISBN", "StockCode", "Product ID"],
    ["rating", "Book-Rating", "STARS"],
    ["time", "timestamp", "InvoiceDate", "created_at"],
]


def generate_text_file(seed):
    """The bytes of a file in a random dialect, its settings, and the expected rows."""
    rng = random.Random(seed)
    separator = rng.choice([",", "\t", ";", "|", "::", " "])
    items = ["007", "7", "café", "B:2", "NA", "85123A"]
    if separator != "::":
        items += ["Tom, Dick; Harry", '12" disc']
    start = datetime(2024, 1, 1, tzinfo=UTC)
    rows = [
        (
            rng.choice(["u1", "u2", "4294967301", "Zoë"]),
            rng.choice(items),
            rng.choice([-2.0, 0.0, 0.5, 3.5, 5.0]),
            start + timedelta(days=day, seconds=rng.randrange(86_400)),
        )
        for day in range(25)
    ]
    format_time = rng.choice(TIME_FORMATTERS)
    decimal_separator = rng.choice(".,") if separator in ";\t" else "."
    table = [
        [u, i, f"{r:g}".replace(".", decimal_separator), format_time(t)] for u, i, r, t in rows
    ]
    has_header = rng.random() < 0.75
    if has_header:
        note = "two\nlines" if separator != "::" and rng.random() < 0.3 else "plain"
        table = [[*map(rng.choice, COLUMN_NAMES), "Note"]] + [[*row, note] for row in table]
        order = rng.sample(range(5), 5)
        table = [[row[index] for index in order] for row in table]
    if separator != " " and rng.random() < 0.2:
        table = [[f" {value} " for value in row] for row in table]
    if separator != " " and rng.random() < 0.2:
        table = [[*row, ""] for row in table]
    if rng.random() < 0.3:
        table.insert(rng.randrange(len(table)), rng.choice([[], [""] * len(table[0])]))
    if has_header and rng.random() < 0.3:
        table = [["Ratings, as of March"], [], *table]
    line_terminator = rng.choice(["\n", "\r\n"])
    text = io.StringIO()
    if separator == "::":
        text.write("".join("::".join(row) + line_terminator for row in table))
    else:
        quoting = rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
        csv.writer(
            text, delimiter=separator, lineterminator=line_terminator, quoting=quoting
        ).writerows(table)
    encoding = rng.choice(["utf-8", "utf-8", "utf-8-sig", "latin-1", "utf-16"])
    name, data = "log.txt", text.getvalue().encode(encoding)
    if rng.random() < 0.2:
        name, data = "log.txt.gz", gzip.compress(data)
    expected = sorted((u, i, r, int(t.timestamp()) * 10**6) for u, i, r, t in rows)
    return data, {"name": name, "encoding": encoding}, expected


def test_every_dialect_yields_the_same_rows(read):
    for seed in range(150):
        data, settings, expected = generate_text_file(seed)
        result = read(data, **settings)
        assert (result.tuples, result.counts.read) == (expected, len(expected)), seed


@pytest.mark.parametrize("seed", range(1000, 1008))
def test_dialects_yield_the_same_rows_in_spark(spark, read_in_spark, seed):
    data, settings, expected = generate_text_file(seed)
    with use_spark_reader(spark, seed % 2 == 0):
        assert read_in_spark(data, **settings).tuples == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("u1,A\nu2,B", [("u1", "A"), ("u2", "B")]),
        ("u1,A", [("u1", "A")]),
        ("Lisa Rose,Superman,3\nToby,Time,4", [("Lisa Rose", "Superman", 3), ("Toby", "Time", 4)]),
        ("ann,Time\nbob,Stars", [("ann", "Time"), ("bob", "Stars")]),
        ("a|1,B,3\na|2,C,4", [("a|1", "B", 3), ("a|2", "C", 4)]),
        ("u1;A;4,5\nu2;B;3,5", [("u1", "A", 4.5), ("u2", "B", 3.5)]),
        ("  1   10  4\n 22    7  5\n", [("1", "10", 4), ("22", "7", 5)]),
        ("My export\n\nu1,A\nu2,B\nu3,C", [("u1", "A"), ("u2", "B"), ("u3", "C")]),
        ("sep=;\nuser;item\nu1;A", [("u1", "A")]),
        (",user,item\n0,u1,A\n1,u2,B", [("u1", "A"), ("u2", "B")]),
        ("user,item\nu1,A\n\ufeffuser,item\nu2,B", [("u1", "A"), ("u2", "B")]),
        ('user, item\nu1, "A, B"\nu2,"Al" Y', [("u1", "A, B"), ("u2", '"Al" Y')]),
        ("u1,A,978300760\nu2,B,978300761", [("u1", "A", 978300760e6), ("u2", "B", 978300761e6)]),
    ],
)
def test_dialect_is_detected_from_the_first_lines(read, text, expected):
    assert read(text).tuples == expected


def test_double_colon_field_may_contain_a_colon(read):
    result = read("u1::A::4::100\nu1::B:2::3::200\nu2::A::5::300")
    assert result.get_column(1) == ["A", "B:2", "A"]


@pytest.mark.parametrize("valid_row_count", [0, 40])
def test_latin_1_requires_the_encoding_setting(read, valid_row_count):
    data = (f"u1,{'x' * 900}\n" * valid_row_count + "u1,café\nu2,cafè\n").encode("latin-1")
    with pytest.raises(InputError, match=r"log\.csv .*input\.encoding"):
        read(data)
    assert set(read(data, encoding="latin-1").get_column(1)) >= {"café", "cafè"}


def test_files_with_other_column_orders_are_matched_by_name(read):
    result = read({"a.csv": "user,item\nu1,A", "b.csv": "item;user\nB;u2", "c.csv": "u3,C"})
    assert result.tuples == [("u1", "A"), ("u2", "B"), ("u3", "C")]


def test_unmatched_quote_rejects_only_its_row(read):
    result = read('user,item\nu1,"A\nu2,B\nu3,"C"\nu4,"D\nE"\n', max_rejected=0.5)
    assert result.tuples == [("u2", "B"), ("u3", "C"), ("u4", "D\nE")]
    assert result.counts.reasons == {"a quote is never closed": 1}


def test_columns_are_selected_by_name_or_position(read):
    text = "who,what,Stars,n\nu1,A,5,2\n"
    assert read(text, user="who", item=2, rating="none", weight="4").tuples == [("u1", "A", 2)]
    assert read("A,u1,7\n", user=2, item=1, weight=3).tuples == [("u1", "A", 7)]


def test_headerless_test_file_ignores_the_input_column_names(read):
    assert read("u1,A,4\n", user="who", source=AuxiliarySource).tuples == [("u1", "A", 4)]


def test_pairs_ignore_every_other_column_and_key(read):
    result = read("item,user,rating\nA,u1,?\n", kind="pairs", user="who", item=2, window="1d")
    assert result.tuples == [("u1", "A")]


def test_lists_rank_by_rank_or_else_by_score(read):
    assert read("user,item,score,rank\nu1,A,,2\n", kind="lists").tuples == [("u1", "A", 2)]
    assert read("user,item,score\nu1,A,0.5\n", kind="lists").tuples == [("u1", "A", -0.5)]
