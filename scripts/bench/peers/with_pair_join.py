"""The plain self-join, which the tests also use as a reference."""

from functools import partial

from tests.reference import pair_join

from . import NEIGHBOUR_COUNT, K, spark_harness

if __name__ == "__main__":
    spark_harness.run(
        partial(pair_join.recommend, kind="item_knn", neighbours=NEIGHBOUR_COUNT, k=K)
    )
