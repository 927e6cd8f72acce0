"""The conventional Spark implementation: a self-join that shuffles one row per co-rated pair.

`positives` is a DataFrame of distinct (user_id, item_id). The results have cfspark's columns,
except `source`.
"""

from pyspark.sql import Window
from pyspark.sql import functions as F


def compute_similar(positives, kind, *, similarity="cosine", neighbours=100):
    """item_id, similar_item_id, rank, score, overlap; or the same for users."""
    a, c = {"item_knn": ("item_id", "user_id"), "user_knn": ("user_id", "item_id")}[kind]
    b = f"similar_{a}"
    overlap, n_a, n_b = F.col("overlap"), F.col("n_a"), F.col("n_b")
    score = {
        # One division of integers, so that mathematically equal cosines compare equal.
        "cosine": F.sqrt(overlap * overlap / (n_a * n_b)),
        "jaccard": overlap / (n_a + n_b - overlap),
        "count": overlap.cast("double"),
    }[similarity]

    sizes = positives.groupBy(a).count()
    pairs = (
        positives.select(a, c)
        .join(positives.select(F.col(a).alias(b), c), c, "inner")
        .where(F.col(a) != F.col(b))
        .groupBy(a, b)
        .agg(F.count("*").alias("overlap"))
        .join(sizes.toDF(a, "n_a"), a, "inner")
        .join(sizes.toDF(b, "n_b"), b, "inner")
        .withColumn("score", score)
    )
    order = [F.desc("score"), F.desc("n_b"), b]
    return _select_top_k(pairs, a, order, neighbours).select(a, b, "rank", "score", "overlap")


def recommend(positives, kind, *, k=10, direction="history", **keys):
    """user_id, item_id, rank, score, by `sum` scoring. `keys` are those of `compute_similar`."""
    lists = compute_similar(positives, kind, **keys)
    if kind == "user_knn":
        edges = lists.select("user_id", F.col("similar_user_id").alias("via"), "score")
        reached = positives.select(F.col("user_id").alias("via"), "item_id")
    else:
        ends = ["item_id", "similar_item_id"]
        liked, candidate = {"history": ends, "candidate": ends[::-1]}[direction]
        edges = lists.select(F.col(liked).alias("via"), F.col(candidate).alias("item_id"), "score")
        reached = positives.select("user_id", F.col("item_id").alias("via"))

    scores = (
        edges.join(reached, "via", "inner")
        .groupBy("user_id", "item_id")
        .agg(F.sum("score").alias("score"))
        .join(positives, ["user_id", "item_id"], "left_anti")
        .join(positives.groupBy("item_id").count(), "item_id", "inner")
    )
    # A sum's last digits depend on the order of its terms, and must not decide a tie.
    order = [F.col("score").cast("float").desc(), F.desc("count"), "item_id"]
    return _select_top_k(scores, "user_id", order, k).select("user_id", "item_id", "rank", "score")


def _select_top_k(rows, partition_column, order, k):
    rank = F.row_number().over(Window.partitionBy(partition_column).orderBy(*order))
    return rows.withColumn("rank", rank).where(F.col("rank") <= k)
