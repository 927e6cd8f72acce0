"""RePlay's ItemKNN."""

from pyspark.sql import DataFrame
from pyspark.sql import functions as F
from replay.data import Dataset, FeatureHint, FeatureInfo, FeatureSchema, FeatureType
from replay.models import ItemKNN
from replay.utils.session_handler import State

from . import NEIGHBOUR_COUNT, K, spark_harness


def recommend(interactions: DataFrame) -> DataFrame:
    State(interactions.sparkSession)
    schema = FeatureSchema(
        [
            FeatureInfo("user_id", FeatureType.CATEGORICAL, FeatureHint.QUERY_ID),
            FeatureInfo("item_id", FeatureType.CATEGORICAL, FeatureHint.ITEM_ID),
            FeatureInfo("rating", FeatureType.NUMERICAL, FeatureHint.RATING),
        ]
    )
    dataset = Dataset(
        schema, interactions.withColumn("rating", F.lit(1.0)), check_consistency=False
    )
    recommendations = ItemKNN(num_neighbours=NEIGHBOUR_COUNT).fit_predict(dataset, k=K)
    return recommendations.withColumnRenamed("rating", "score")


if __name__ == "__main__":
    spark_harness.run(recommend)
