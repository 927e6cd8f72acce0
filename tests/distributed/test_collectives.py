"""Rows reach the right partitions, whether tables are replicated or routed."""

import numpy as np
import pytest

from cfspark.distributed.collectives import (
    all_gather_vector,
    all_reduce,
    gather_rows,
    scatter_rows,
    transpose_matrix,
)
from cfspark.distributed.sizing import MAX_REPLICATED_ENTRIES
from cfspark.distributed.values import create_partition_indexes, map_partitions
from cfspark.kernels.tables import IndexedRows
from tests.support import (
    build_block,
    collect_values,
    interleave_blocks,
    override_conf,
    unpack_block,
)

HEIGHT, WIDTH = 11, 4
ROWS = [[(c, 10 * r + c) for c in range(WIDTH) if (r + c) % 3 and r != 5] for r in range(HEIGHT)]


@pytest.fixture(scope="module", params=[1, 2, 5])
def partition_count(request):
    return request.param


@pytest.fixture(scope="module")
def results(spark, partition_count):
    table, partitions = build_block(ROWS), create_partition_indexes(spark, partition_count)
    rows = partitions.map(lambda n: table.take_rows(np.arange(n, HEIGHT, partition_count)))
    requested = partitions.map(lambda n: np.array([9, n, 9]))
    messages = partitions.map(lambda n: {0: n, partition_count - 1: n})
    scattered = partitions.map(lambda n: (np.array([6 - n]), np.array([n + 1.0])))
    column_counts = rows.map(lambda block: np.bincount(block.indices, minlength=WIDTH))
    with override_conf(spark, {MAX_REPLICATED_ENTRIES: 0}):
        gathered = gather_rows(rows, requested, HEIGHT)
        return collect_values(
            {
                "shuffled": messages.shuffle(partition_count),
                "vector": all_gather_vector(rows.map(lambda block: block.lengths)),
                "reduced": all_reduce(column_counts, WIDTH),
                "gathered": map_partitions(IndexedRows.take_rows, gathered, requested),
                "transposed": transpose_matrix(rows, WIDTH),
                "scattered": scatter_rows(scattered, 7, partition_count),
            }
        )


def test_messages_arrive_in_sender_order_and_a_partition_with_none_runs(results, partition_count):
    senders = list(range(partition_count))
    expected = [senders if n in (0, partition_count - 1) else [] for n in senders]
    assert list(results["shuffled"]) == expected


def test_every_partition_reads_a_gathered_and_a_reduced_vector(results, partition_count):
    sums = [sum(column in dict(row) for row in ROWS) for column in range(WIDTH)]
    assert list(map(list, results["vector"])) == [list(map(len, ROWS))] * partition_count
    assert list(map(list, results["reduced"])) == [sums] * partition_count


def test_each_partition_receives_its_requested_rows(results, partition_count):
    expected = [[ROWS[9], ROWS[n], ROWS[9]] for n in range(partition_count)]
    assert list(map(unpack_block, results["gathered"])) == expected


def test_a_transposed_row_is_sorted_by_index(results):
    assert interleave_blocks(list(map(unpack_block, results["transposed"]))) == [
        [(r, dict(row)[column]) for r, row in enumerate(ROWS) if column in dict(row)]
        for column in range(WIDTH)
    ]


def test_a_row_that_is_not_scattered_is_zero(results, partition_count):
    expected = [0] * (7 - partition_count) + list(range(partition_count, 0, -1))
    assert interleave_blocks(results["scattered"]) == expected
