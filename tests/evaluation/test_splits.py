from collections import Counter
from math import ceil

import pytest
from pydantic import ValidationError

from cfspark.common.errors import InputError
from cfspark.data.feedback import FeedbackSettings
from cfspark.evaluation.comparison import EvaluationSettings
from cfspark.evaluation.splits import Splitter
from tests.reference.interactions import parse_rows
from tests.support import (
    START,
    collect_ids,
    collect_values,
    create_dataframe,
    create_event_tables,
    force_partition_counts,
    generate_rows,
)

ROWS = generate_rows(4, users=40, size=400)
ALL_ROWS = sorted((row.user, row.item, row.time) for row in ROWS)


def create_splitter(events, holdout=0.2, fold_count=1, seed=0):
    return Splitter(events, holdout, fold_count, seed, FeedbackSettings(), False)


def collect_folds(events, split, **options):
    """Each fold's training and held-out rows, as sorted (user, item, seconds)."""
    _, folds = create_splitter(events, **options).create_folds(split)
    ids, count = collect_ids(events.id_mapping), events.id_mapping.partition_count

    def decode_rows(blocks):
        return sorted(
            (ids["user"][row * count + partition], ids["item"][column], time // 10**6)
            for partition, block in enumerate(blocks)
            for row, column, time in zip(
                block.row_indices,
                block.indices,
                block.data.get("time", 0 * block.row_indices.astype(int)),
                strict=True,
            )
        )

    tables = [table.rows for fold in folds for table in (fold.train, fold.held_out)]
    rows = list(map(decode_rows, collect_values(dict(enumerate(tables))).values()))
    return list(zip(rows[::2], rows[1::2], strict=True))


def get_pairs(rows):
    return {row[:2] for row in rows}


@pytest.fixture(scope="module")
def events(spark):
    return create_event_tables(create_dataframe(spark, ROWS))[0].persist()


@pytest.fixture(scope="module")
def partitioned_events(spark):
    with force_partition_counts(spark, 5):
        return create_event_tables(create_dataframe(spark, ROWS[::-1]).repartition(5))[0].persist()


def test_time_windows_roll_back_and_train_only_on_earlier_rows(events):
    by_time = sorted(ALL_ROWS, key=lambda row: row[2])
    assert collect_folds(events, "time", fold_count=3) == [
        (sorted(by_time[: end - 80]), sorted(by_time[end - 80 : end])) for end in (400, 320, 240)
    ]


def test_last_holds_out_each_users_latest_rows_and_keeps_one_for_training(events):
    (train, held_out), (second_train, second_held_out) = collect_folds(
        events, "last", holdout=0.25, fold_count=2
    )
    assert sorted(train + held_out) == ALL_ROWS
    assert sorted(second_train + second_held_out) == train
    for user, size in Counter(row.user for row in ROWS).items():
        times = sorted(time for row_user, _, time in ALL_ROWS if row_user == user)
        start = size - min(ceil(size / 4), size - 1)
        assert sorted(time for row_user, _, time in held_out if row_user == user) == times[start:]


def test_a_random_split_holds_out_its_fraction_of_complete_pairs_by_the_seed(events):
    ((train, held_out),) = collect_folds(events, "random", holdout=0.3)
    assert sorted(train + held_out) == ALL_ROWS
    assert not get_pairs(train) & get_pairs(held_out)
    assert len(get_pairs(held_out)) / len(get_pairs(ALL_ROWS)) == pytest.approx(0.3, abs=0.08)
    assert collect_folds(events, "random", holdout=0.3, seed=1) != [(train, held_out)]


def test_random_folds_hold_out_every_row_once(events):
    folds = collect_folds(events, "random", fold_count=4)
    assert sorted(row for _, held_out in folds for row in held_out) == ALL_ROWS
    for train, held_out in folds:
        assert sorted(train + held_out) == ALL_ROWS
        assert not get_pairs(train) & get_pairs(held_out)


@pytest.mark.parametrize("kind", ["time", "last", "random"])
def test_a_split_is_the_same_for_any_partitioning_and_row_order(events, partitioned_events, kind):
    assert collect_folds(partitioned_events, kind) == collect_folds(events, kind)


@pytest.mark.parametrize("kind", ["time", "last", "random"])
def test_no_split_separates_an_order_and_random_keeps_a_pair_on_one_side(spark, kind):
    rows = [
        (user, (user * day + line) % 40, None, START + day * 86_400 + user)
        for user in range(60)
        for day in range(6)
        for line in range(1 + (user + day) % 5)
    ]
    with force_partition_counts(spark, 2):
        orders = create_event_tables(create_dataframe(spark, rows))[0].persist()
    for train, held_out in collect_folds(orders, kind, fold_count=2):
        assert train and held_out
        assert not {row[::2] for row in train} & {row[::2] for row in held_out}
        if kind == "random":
            assert not get_pairs(train) & get_pairs(held_out)
            assert len(train) / len(rows) == pytest.approx(0.5, abs=0.1)


def test_duplicate_rows_are_on_one_side_of_a_random_split(spark):
    rows = create_dataframe(spark, parse_rows("u1,A u1,B u1,C u1,D u2,A u2,B u2,C u2,D u1,A"))
    single, multiple = (
        create_event_tables(rows.repartition(count))[0].persist() for count in (1, 4)
    )
    folds = collect_folds(single, "auto", fold_count=2)
    assert folds == collect_folds(multiple, "auto", fold_count=2)
    for train, held_out in folds:
        assert len(train + held_out) == 9
        assert not get_pairs(train) & get_pairs(held_out)
    assert create_splitter(single).create_folds("auto")[0] == "random"
    with pytest.raises(InputError, match=r"input\.time"):
        create_splitter(single).create_folds("last")


@pytest.mark.parametrize(("users", "expected"), [(199, "last"), (200, "time")])
def test_auto_splits_by_time_where_that_leaves_200_warm_users(spark, users, expected):
    # Each user has an early and a late row. The last user's late row is of an item already seen.
    rows = [(user, item, None, START + item) for user in range(users) for item in (0, 1)]
    rows += [(users, 0, None, START), (users, 0, None, START + 1)]
    assert (
        create_splitter(
            create_event_tables(create_dataframe(spark, rows))[0].persist(), holdout=0.5
        ).create_folds("auto")[0]
        == expected
    )


def test_windows_must_leave_rows_to_train_on():
    with pytest.raises(ValidationError, match="no rows to train on"):
        EvaluationSettings(split="time", holdout=0.25, folds=4)
