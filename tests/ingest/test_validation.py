"""Parsing of ids, numbers, timestamps and events, and the counts of excluded rows."""

import pyarrow as pa
import pytest

from cfspark.common.errors import InputError
from cfspark.common.timestamps import parse_timestamp
from cfspark.ingest.validation import ValidationOptions, validate_partition


def format_log(column, values):
    return f"user;item;{column}\n" + "".join(
        f"u{index:02};A;{value}\n" for index, value in enumerate(values)
    )


def test_ids_are_preserved_as_written(read):
    assert read("5,007\n4294967301,7\n2147483648,07\n").tuples == [
        ("2147483648", "07"),
        ("4294967301", "7"),
        ("5", "007"),
    ]


def test_whole_number_ids_lose_a_trailing_zero_fraction(read):
    result = read("user,item\n17850.0,A\n17850,B\n,C\nNULL,D\n")
    assert result.tuples == [("17850", "A"), ("17850", "B")]
    assert result.counts.reasons == {"no user": 2}
    assert "whole numbers" in result.notes and "guests" in result.notes


def test_one_text_id_does_not_change_a_whole_number_column(read):
    result = read("user,item\nv2,A\n1.0,A\nNULL,A\n1,A\n2.00,A\n1.2345678E7,A\n")
    assert set(result.get_column(0)) == {"v2", "1", "2", "12345678"}


@pytest.mark.parametrize("ids", ["1 1.0 2.0 3.0 1.1", "1 1.0 NULL alice bob carol"])
def test_a_column_of_text_ids_is_read_as_written(read, ids):
    result = read("user,item\n" + "".join(f"{id_},A\n" for id_ in ids.split()))
    assert set(result.get_column(0)) == set(ids.split())


def test_non_positive_ratings_and_duplicates_are_kept(read):
    assert read("u1,A,0\nu1,A,4\nu2,C,-2\n").get_column(2) == [0, 4, -2]


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (["1,234", "1", "1", "1", "1", "2,5"], [1.234, 1, 1, 1, 1, 2.5]),
        (["1,234", "1", "1", "1", "1", "2.5"], [1234, 1, 1, 1, 1, 2.5]),
        (["1.234", "1", "1", "1", "1", "2,5"], [1234, 1, 1, 1, 1, 2.5]),
        (["1.234", "+2", "1e3", "0.5"], [1.234, 2, 1000, 0.5]),
        (["1 234,5", "1.000.000", "−3", "(2)", "4-"], [1234.5, 1e6, -3, -2, -4]),
    ],
)
def test_decimal_separator_is_inferred_from_the_entire_column(read, values, expected):
    assert read(format_log("quantity", values)).get_column(2) == expected


@pytest.mark.parametrize(("value", "decimal"), [("1,234", "."), ("1.234", ",")])
def test_ambiguous_decimal_separator_raises(read, value, decimal):
    with pytest.raises(InputError, match=rf'"{value}".*input\.decimal'):
        read(format_log("quantity", [value, "5"]))
    assert read(format_log("quantity", [value, "5"]), decimal=decimal).get_column(2) == [1234, 5]


@pytest.mark.parametrize("zeros", ["", "000", "000000"])
def test_as_of_filters_at_the_same_instant_in_any_unit(read, to_micros, zeros):
    text = format_log(
        "time", [f"{seconds}{zeros}" for seconds in (1709164800, 1709251199, 1709251200)]
    )
    result = read(text, as_of=parse_timestamp("2024-03-01"))
    assert result.get_column(2) == [to_micros("2024-02-29T00:00"), to_micros("2024-02-29T23:59:59")]
    assert [result.rows.oldest, result.rows.newest] == result.get_column(2)
    assert (result.rows.days, result.counts.filtered) == ({19782: 2}, 1)


def test_time_unit_is_inferred_from_the_entire_column(read):
    assert read(format_log("time", [0, 1000, 2000, 3000, 1709164800000])).get_column(2)[1] == 10**6


def test_timestamp_in_another_unit_is_rejected(read):
    result = read(format_log("time", [1709164800000] * 7 + [1709164800]), max_rejected=0.5)
    assert (set(result.get_column(2)), result.counts.rejected) == ({1709164800 * 10**6}, 1)


@pytest.mark.parametrize(("last", "first"), [("13/02/2024", "02-01"), ("02/13/2024", "01-02")])
def test_date_order_is_inferred_from_the_entire_column(read, to_micros, last, first):
    result = read(format_log("date", ["01/02/2024"] * 9 + [last]))
    assert result.get_column(2) == [to_micros(f"2024-{first}T00:00")] * 9 + [
        to_micros("2024-02-13T00:00")
    ]


def test_ambiguous_date_order_raises(read, to_micros):
    with pytest.raises(InputError, match=r'"01/02/2024".*input\.time_format'):
        read(format_log("date", ["01/02/2024"]))
    result = read(format_log("date", ["01/02/2024"]), time_format="month_first")
    assert result.get_column(2) == [to_micros("2024-01-02T00:00")]


def test_spreadsheet_day_numbers_require_time_format(read, to_micros):
    with pytest.raises(InputError, match=r"45352\.25.*input\.time_format"):
        read(format_log("date", ["45352,25"]))
    assert read(format_log("time", [45352] * 7 + [10])).get_column(2)[-1] == 10 * 10**6
    result = read(format_log("date", ["45352,25"]), time_format="excel")
    assert result.get_column(2) == [to_micros("2024-03-01T06:00")]


@pytest.mark.parametrize("value", ["2023-02-29", "2024-13-01", "2024-01-01 25:00", "1.7E+09", ""])
def test_invalid_timestamps_are_rejected(read, value):
    assert read(format_log("time", ["2024-01-01", value]), max_rejected=0.5).counts.rejected == 1


def test_the_window_ends_at_as_of_or_else_at_the_newest_row(read):
    text = format_log("time", [f"2024-03-0{day}" for day in range(1, 8)])
    assert read(text, window="2d").get_column(0) == ["u04", "u05", "u06"]
    result = read(text, window="2d", as_of=parse_timestamp("2024-03-04"))
    assert (result.get_column(0), result.counts.filtered) == (["u01", "u02"], 5)


@pytest.mark.parametrize("settings", [{"window": "1d"}, {"as_of": 0}])
def test_time_filters_require_a_time_column(read, settings):
    with pytest.raises(InputError, match=r"needs timestamps.*log\.csv"):
        read("u1,A\n", **settings)


def test_timestamps_are_utc_unless_they_have_an_offset():
    assert parse_timestamp("1970-01-02") == parse_timestamp("1970-01-02T01:00+01:00") == 86_400e6
    with pytest.raises(InputError, match="yesterday"):
        parse_timestamp("yesterday")


def test_event_types_weight_rows_and_unlisted_types_are_reported(read):
    text = "user,item,event,qty\nu1,A,view,\nu2,A,Purchase,2\nu3,A,share,1\n"
    result = read(text, events={"view": 1, "purchase": 5})
    assert result.tuples == [("u1", "A", 1), ("u2", "A", 10)]
    assert result.counts.filtered == 1 and '"share" is not in input.events' in result.notes


def test_each_rejected_row_has_its_file_and_reason(read):
    invalid_rows = {
        "u2,,1": "no item",
        "u3,A,good": "the rating is missing or not a number",
        "u3,A,1e999": "the rating is missing or not a number",
        "u4,A,1,2": "more than 3 fields",
        "u5": "fewer than 3 fields",
        f"u6,{'x' * 1001},1": "the item id is longer than 1,000 characters",
    }
    valid_text = "user,item,rating\n" + "u1,A,5\n" * 3
    result = read(
        {"a.csv": valid_text, "b.csv": valid_text + "\n".join(invalid_rows)}, max_rejected=0.5
    )
    assert sorted(row["reason"] for row in result.rows.rejects) == sorted(invalid_rows.values())
    (no_item,) = (row["row"] for row in result.rows.rejects if row["reason"] == "no item")
    assert no_item.endswith(": user=u2, item=, rating=1")
    assert all(row["file"].endswith("/logs/b.csv") for row in result.rows.rejects)
    assert (result.counts.read, result.counts.kept) == (12, 6)


def test_more_than_one_percent_of_rejected_rows_raises(read):
    assert read("u1,A,5\n" * 99 + "u2,B,x\n").counts.rejected == 1
    pattern = r"(?s)1 of the 99 rows.*user=u2, item=B, rating=x.*input\.max_rejected"
    with pytest.raises(InputError, match=pattern):
        read("u1,A,5\n" * 98 + "u2,B,x\n")


def test_line_over_the_length_limit_is_rejected(read):
    result = read("u1,A\n" * 30 + "u2," + "x" * 2**20 + "\n", max_rejected=0.5)
    assert result.counts.reasons == {"the line is longer than 1,048,576 characters": 1}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("user,item\n", r"log\.csv has .*no rows"),
        ("user,item\n,A\n", r"log\.csv were filtered or rejected: no user"),
    ],
)
def test_error_for_no_kept_rows_names_the_file(read, text, message):
    with pytest.raises(InputError, match=message):
        read(text)


@pytest.mark.parametrize("order", [[0, 1, 2, 3, 4], [4, 3, 2, 1, 0], [2, 4, 0, 3, 1]])
@pytest.mark.parametrize("chunk_size", [2, 5])
def test_distinct_ids_do_not_depend_on_row_order(order, chunk_size):
    rows = {"user": [30, 4, None, 30, 200], "item": ["b", "c", "z", "a", "b"]}
    table = pa.table(rows).take(order)
    id_types = {"user": pa.int64(), "item": pa.string()}
    options = ValidationOptions("log", "input", id_types, frozenset(id_types))
    chunks = [table[start : start + chunk_size] for start in range(0, len(table), chunk_size)]
    result = validate_partition(options, chunks)
    assert result.ids["user"].to_pylist() == [4, 30, 200]
    assert result.ids["item"].to_pylist() == ["a", "b", "c"]
    expected_by_row = {0: (1, 1), 1: (0, 2), 3: (1, 0), 4: (2, 1)}
    actual = list(zip(result.columns["user"], result.columns["item"], strict=True))
    assert actual == [expected_by_row[row] for row in order if row in expected_by_row]


def test_notes_distinguish_filtered_from_rejected_rows(read):
    result = read("user,item\nu1,A\n,B\n,C\nu2,\n", max_rejected=0.5)
    assert result.notes.endswith(" Filtered 2 rows: no user (guests). Rejected 1 row: no item.")
