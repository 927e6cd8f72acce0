"""The benchmark's job through cfspark's Python API, in a session with Spark's defaults."""

import sys

from pyspark.sql import SparkSession

import cfspark

from . import NEIGHBOUR_COUNT, K

if __name__ == "__main__":
    input_path, output_directory = sys.argv[1:]
    spark = SparkSession.builder.config("spark.driver.memory", "8g").getOrCreate()
    rows = spark.read.csv(input_path, "user int, item int, rating float, time long", header=True)
    recommendations = cfspark.ItemKNN(neighbours=NEIGHBOUR_COUNT).fit(rows).recommend(K)
    recommendations.write.parquet(f"{output_directory}/lists.parquet")
