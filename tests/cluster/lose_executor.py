"""A driver program: fit models, kill an executor, and print the lists from before and after."""

import json
import re
import sys

import psutil
from pyspark.sql import SparkSession

import cfspark


def collect_lists(fitted_models):
    return [sorted(map(tuple, fitted.recommend(k=3).collect())) for fitted in fitted_models]


def kill_executor(context):
    """Kill this application's executor with the most cached blocks, and return their count."""
    summaries = context._jsc.sc().statusStore().executorList(True)
    executor = max(map(summaries.apply, range(summaries.size())), key=lambda e: e.rddBlocks())
    arguments = f"--executor-id {executor.id()} .*--app-id {context.applicationId} "
    (process,) = (
        process
        for process in psutil.process_iter(["cmdline"])
        if re.search(arguments, " ".join(process.info["cmdline"] or []))
    )
    process.kill()
    return executor.rddBlocks()


def main():
    spark = SparkSession.builder.getOrCreate()
    ratings = spark.read.csv(sys.argv[1], header=True, inferSchema=True).repartition(3)
    models = [cfspark.ItemKNN(), cfspark.ALS(factors=4, iterations=2)]
    fitted_models = [model.fit(ratings) for model in models]
    before = collect_lists(fitted_models)
    print(json.dumps({"lost_blocks": kill_executor(spark.sparkContext), "before": before}))
    print(json.dumps({"after": collect_lists(fitted_models)}))


if __name__ == "__main__":
    main()
