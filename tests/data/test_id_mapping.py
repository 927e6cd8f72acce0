"""Ids are indexed in the order of their type, and are output unchanged."""

from dataclasses import replace
from datetime import date
from decimal import Decimal

import pyarrow as pa
import pytest
from pyspark.errors import PythonException

from cfspark.common.errors import InputError
from cfspark.data.dataframes import build_entry_table
from cfspark.data.id_mapping import build_id_mapping
from cfspark.ingest.event_reader import read_dataframe
from cfspark.ingest.id_text import is_representable
from tests.reference.interactions import parse_rows
from tests.reference.metrics import drop_scores
from tests.support import (
    Dataset,
    collect_ids,
    create_dataframe,
    create_event_tables,
    force_partition_counts,
)


def to_id_dataframe(events):
    axes = {"user": events.id_mapping.users, "item": events.id_mapping.items}
    return (
        build_entry_table(events.rows, axes, {"value": "double"}, lambda rows: [rows.values])
        .to_dataframe()
        .drop("value")
    )


def test_leading_zeros_make_different_items(spark):
    dataset = Dataset.from_rows(spark, parse_rows("u1,007 u2,007 u2,7 u3,07"))
    assert drop_scores(dataset.collect_lists("popular", k=1)) == {
        "u1": ["07"],
        "u2": ["07"],
        "u3": ["007"],
    }


@pytest.mark.parametrize(
    ("schema", "users", "items"),
    [
        ("user long, item string", [-(2**63), 5, 2**31, 2**32 + 5], ["10", "9", "Z", "é"]),
        ("user binary, item decimal(30,2)", [b"\x00", b"\xff"], [Decimal("9.50"), Decimal(10**25)]),
        ("user date, item smallint", [date(1960, 1, 1), date(2024, 2, 29)], [9, 10]),
    ],
)
def test_ids_keep_their_type_and_its_order(spark, schema, users, items):
    rows = spark.createDataFrame(list(zip(users[::-1], items, strict=True)), schema)
    with force_partition_counts(spark, 2):
        (events,) = create_event_tables(rows)
    assert collect_ids(events.id_mapping) == {"user": users, "item": items}
    assert to_id_dataframe(events).dtypes == rows.dtypes
    assert sorted(to_id_dataframe(events).collect()) == sorted(rows.collect())


def test_sources_of_different_types_match_by_text_in_the_order_of_the_first(spark):
    first = create_dataframe(spark, [(10, "b"), (9, "10"), (-3, "9")])
    with force_partition_counts(spark, 3):
        events, other_events = create_event_tables(
            first, create_dataframe(spark, [("9", 9), ("100", 10)])
        )
    assert collect_ids(events.id_mapping) == {
        "user": ["-3", "9", "10", "100"],
        "item": ["10", "9", "b"],
    }
    assert sorted(map(tuple, to_id_dataframe(other_events).collect())) == [(9, "9"), (100, "10")]


def test_match_rates_count_distinct_ids_in_any_spelling_across_partitions(spark):
    first = read_dataframe(
        create_dataframe(spark, [(str(user), "1.0") for user in range(30)] + [("0", "1")])
    )
    second = read_dataframe(
        create_dataframe(spark, [("3.0", "1"), ("25.00", "1"), ("25.00", "2"), ("07", "1.0")])
    )
    with force_partition_counts(spark, 3):
        id_mapping, _ = build_id_mapping([first, second], 31)
    assert id_mapping.get_match_rates(1) == pytest.approx({"user": 2 / 3, "item": 2 / 3})
    assert (id_mapping.users.size, id_mapping.items.size) == (31, 3)


def test_unrepresentable_ids_sort_last_and_cannot_be_output(spark):
    first = create_dataframe(spark, [(user, "A") for user in (10, 9, 2**63 - 1)])
    with force_partition_counts(spark, 3):
        events, other_events = create_event_tables(
            first, create_dataframe(spark, [("009", "A"), ("11.0", "A"), ("-0", "A")])
        )
    assert collect_ids(events.id_mapping)["user"] == ["9", "10", "11", str(2**63 - 1), "-0", "009"]
    assert sorted(row.user for row in to_id_dataframe(events).collect()) == [9, 10, 2**63 - 1]
    with pytest.raises(InputError, match='"-0", "009"'):
        to_id_dataframe(other_events)


@pytest.mark.parametrize(
    ("id_type", "valid", "invalid"),
    [
        (pa.int8(), ["-128", "0", "127"], ["128", "07", "+7", "7.5", "x"]),
        (pa.float32(), ["7", "7.5", "16777216"], ["16777217", "07", "7.50", "x"]),
        (pa.decimal128(10, 8), ["0", "7", "7.50000000"], ["100", "07", "x"]),
        (pa.date32(), ["2024-02-29"], ["2023-02-29", "7"]),
    ],
)
def test_an_id_is_representable_only_if_a_cast_preserves_it(id_type, valid, invalid):
    ids = pa.array(valid + invalid)
    assert ids.filter(is_representable(ids, id_type)).to_pylist() == valid


def test_a_source_that_changes_during_the_job_raises_an_error(spark, tmp_path):
    source, marker = (
        read_dataframe(create_dataframe(spark, [(1, "a"), (2, "b")]).coalesce(1)),
        tmp_path / "changed",
    )
    ids = source.ids.map(
        lambda ids: ids | {"user": ids["user"].take([1, 0])} if marker.exists() else ids
    )
    _, (indexes,) = build_id_mapping([replace(source, ids=ids)], 2)
    assert indexes["user"].collect()[0].tolist() == [0, 1]
    marker.touch()
    with pytest.raises(PythonException, match="A source changed during the job"):
        indexes.collect()
