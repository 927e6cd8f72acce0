"""The session and I/O for the peers that run on Spark."""

import os
import sys
from collections.abc import Callable

from pyspark.sql import DataFrame, SparkSession


def run(recommend: Callable[[DataFrame], DataFrame]) -> None:
    input_path, output_directory = sys.argv[1:3]
    spark = _create_session()
    rows = spark.read.csv(input_path, header=True, inferSchema=True)
    interactions = rows.select(rows.columns[:2]).toDF("user_id", "item_id")
    # A small file is one partition, which would leave the self-join on one core.
    interactions = interactions.repartition(_get_partition_count(), "user_id").cache()
    recommend(interactions).write.parquet(f"{output_directory}/lists.parquet")
    spark.stop()


def _create_session() -> SparkSession:
    """All cores, with RePlay's default heap fraction and partition count."""
    os.environ["PYSPARK_PYTHON"] = sys.executable
    os.environ.setdefault("SPARK_LOCAL_IP", "127.0.0.1")
    memory_bytes = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return SparkSession.builder.config(
        map={
            "spark.master": "local[*]",
            "spark.driver.memory": f"{int(0.7 * memory_bytes) >> 20}m",
            "spark.sql.shuffle.partitions": str(_get_partition_count()),
            "spark.ui.enabled": "false",
        }
    ).getOrCreate()


def _get_partition_count() -> int:
    return 3 * (os.cpu_count() or 1)
