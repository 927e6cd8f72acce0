"""Each `CsrBlock` operation equals the same operation on a list of lists."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from cfspark.kernels.csr import CsrBlock, group_by_key
from tests.support import build_block, unpack_block

ROW = st.lists(st.tuples(st.integers(0, 7), st.integers(-5, 5)), max_size=6)
ROWS = st.lists(ROW, max_size=6)
TWO_TABLES = st.lists(st.tuples(ROW, ROW), max_size=6).map(
    lambda pairs: ([a for a, _ in pairs], [b for _, b in pairs])
)


@given(st.lists(st.integers(0, 4)))
def test_grouping_is_a_stable_sort(keys):
    starts, order = group_by_key(np.array(keys, int), 5)
    assert order.tolist() == sorted(range(len(keys)), key=keys.__getitem__)
    assert np.diff(starts).tolist() == [keys.count(key) for key in range(5)]


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 9), st.integers(0, 9))))
def test_entries_keep_their_order_within_a_row(entries):
    rows, columns, values = np.array(entries, int).reshape(-1, 3).T
    block = CsrBlock.from_entries(4, rows, columns, value=values)
    assert unpack_block(block) == [[(c, v) for r, c, v in entries if r == row] for row in range(4)]


@given(ROWS)
def test_row_indices_ranks_and_row_sums(rows):
    block = build_block(rows)
    expected = [(row, rank) for row, entries in enumerate(rows) for rank in range(len(entries))]
    assert list(zip(block.row_indices, block.ranks, strict=True)) == expected
    assert block.sum_rows(block.values).tolist() == [sum(v for _, v in entries) for entries in rows]


@given(ROWS, st.integers(0, 4))
def test_filtering_truncation_and_padding_preserve_row_boundaries(rows, count):
    block = build_block(rows)
    assert unpack_block(block.filter_entries(block.values > 0)) == [
        [e for e in r if e[1] > 0] for r in rows
    ]
    assert unpack_block(block.truncate_rows(count)) == [row[:count] for row in rows]
    assert unpack_block(block.pad_rows(len(rows) + count)) == rows + [[]] * count


@given(ROWS.filter(len), st.lists(st.integers(0, 99)))
def test_rows_can_be_taken_in_any_order_and_more_than_once(rows, indexes):
    indexes = [index % len(rows) for index in indexes]
    assert unpack_block(build_block(rows).take_rows(np.array(indexes, int))) == [
        rows[index] for index in indexes
    ]


@given(TWO_TABLES)
def test_blocks_stack_vertically_and_horizontally(tables):
    a, b = tables
    assert unpack_block(CsrBlock.stack_rows([build_block(a), build_block(b)])) == a + b
    assert unpack_block(CsrBlock.stack_columns([build_block(a), build_block(b)])) == list(
        map(list.__add__, a, b)
    )


@given(TWO_TABLES)
def test_lookup_returns_the_first_entry_with_the_same_row_and_column(tables):
    rows, queries = tables
    expected = [
        next((value for column, value in entries if column == query_column), np.nan)
        for entries, row_queries in zip(rows, queries, strict=True)
        for query_column, _ in row_queries
    ]
    np.testing.assert_array_equal(build_block(rows).lookup_values(build_block(queries)), expected)
