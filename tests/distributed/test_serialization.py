import json
from collections import Counter

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis.extra.numpy import arrays, floating_dtypes, integer_dtypes
from scipy.sparse import csr_array

from cfspark.distributed.routing import compute_routes
from cfspark.distributed.serialization import (
    deserialize_value,
    downcast_array,
    serialize_value,
    split_into_chunks,
)
from tests.support import build_block, unpack_block


def round_trip_value(value):
    batches = split_into_chunks(serialize_value(value))
    return deserialize_value([chunk.as_buffer() for batch in batches for chunk in batch])


@given(arrays(floating_dtypes(endianness="=") | integer_dtypes(endianness="="), 5))
def test_downcasting_is_lossless(array):
    np.testing.assert_array_equal(downcast_array(array).astype(array.dtype), array)


@pytest.mark.parametrize(
    ("common", "outlier", "item_size"),
    [
        (5.0, 1, 1),
        (5.0, -0.0, 4),
        (5.0, 0.5, 4),
        (5.0, 0.1, 8),
        (5, 256, 2),
        (5, -1, 4),
        (5, 2**31, 8),
    ],
)
def test_a_single_outlier_decides_the_downcast_type(common, outlier, item_size):
    array = np.full(100_000, common)
    array[1] = outlier
    assert downcast_array(array).itemsize == item_size


@pytest.mark.parametrize(
    "array",
    [
        np.random.default_rng(0).random(700_000),
        np.arange(300_000) % 6 * 1.0,
        np.arange(200_000)[::2],
        np.ones((3, 0), np.float32),
        np.arange(6).reshape(2, 3).T,
        np.array([True, False]),
    ],
    ids=lambda array: f"{array.dtype}{array.shape}",
)
def test_an_array_round_trips_and_is_writable(array):
    result = round_trip_value(array)
    np.testing.assert_array_equal(result, array, strict=True)
    assert result.flags.writeable


def test_containers_arrow_data_and_records_round_trip():
    value = {
        1: [None, True, 2**70, 0.1, float("inf"), "é", np.uint64(2**63)],
        ("a", "b"): Counter(x=2),
        "arrow": (pa.array(["a", None, "c"])[1:], pa.table({"x": [1]}), pa.array([], pa.int8())),
    }
    assert round_trip_value(value) == value
    rows = [[(1, 0.5)], [], [(0, 2.0)]]
    assert unpack_block(round_trip_value(build_block(rows))) == rows
    assert round_trip_value(csr_array(np.eye(2))).toarray().tolist() == [[1, 0], [0, 1]]


def test_only_cfspark_records_are_written_or_read():
    with pytest.raises(TypeError, match="object cannot be sent"):
        serialize_value(object())
    header = json.dumps([["record", "pathlib", "Path", "a"], []]).encode()
    with pytest.raises(TypeError, match="not a cfspark record"):
        deserialize_value([len(header).to_bytes(8), header])


def test_spark_hashes_each_route_to_its_partition(spark):
    counts = [1, 2, 3, 7, 64, 1000]
    rows = [str((count, *pair)) for count in counts for pair in enumerate(compute_routes(count))]
    hashed = spark.sql(f"SELECT col2, pmod(hash(col3), col1) FROM VALUES {','.join(rows)}")
    assert list(map(tuple, hashed.collect())) == [(n, n) for count in counts for n in range(count)]
