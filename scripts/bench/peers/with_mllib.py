"""MLlib's ALS. The third argument is the iteration count.

`recommendForAllUsers` is timed, although it includes seen items. The written lists exclude them,
and cover only the evaluated users.
"""

import json
import sys
from pathlib import Path
from time import perf_counter

import numpy as np
import pandas as pd
from pyspark.ml import recommendation
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from . import ALS_SETTINGS, MAX_EVALUATED_USER_ID, K, spark_harness


def recommend(interactions: DataFrame) -> DataFrame:
    interactions.count()
    block_count = interactions.sparkSession.sparkContext.defaultParallelism
    start_time = perf_counter()
    model = recommendation.ALS(
        rank=int(ALS_SETTINGS["factors"]),
        regParam=ALS_SETTINGS["regularization"],
        alpha=ALS_SETTINGS["confidence"],
        maxIter=int(sys.argv[3]),
        implicitPrefs=True,
        numUserBlocks=block_count,
        numItemBlocks=block_count,
        userCol="user_id",
        itemCol="item_id",
        seed=0,
    ).fit(interactions.withColumn("rating", F.lit(1.0)))
    fit_end_time = perf_counter()
    model.recommendForAllUsers(K).write.format("noop").mode("overwrite").save()
    steps = {"fit": fit_end_time - start_time, "top 10": perf_counter() - fit_end_time}
    Path(sys.argv[2], "steps.json").write_text(json.dumps(steps))

    users = (
        model.userFactors.where(f"id <= {MAX_EVALUATED_USER_ID}")
        .toPandas()
        .set_index("id")
        .features
    )
    items = model.itemFactors.toPandas().set_index("id").features
    seen = interactions.where(f"user_id <= {MAX_EVALUATED_USER_ID}").toPandas()
    scores = np.stack(users).astype("f4") @ np.stack(items).astype("f4").T
    scores[users.index.get_indexer(seen.user_id), items.index.get_indexer(seen.item_id)] = -np.inf
    top_items = np.argsort(-scores)[:, :K]
    columns = {"user_id": users.index.repeat(K), "item_id": items.index[top_items.ravel()]}
    ranks = np.tile(np.arange(1, K + 1), len(users))
    return interactions.sparkSession.createDataFrame(pd.DataFrame(columns | {"rank": ranks}))


if __name__ == "__main__":
    spark_harness.run(recommend)
