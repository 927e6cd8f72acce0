"""The block join equals the plain pair join, and does not depend on the partitioning."""

import random

import pytest
from chispa import assert_approx_df_equality

from cfspark.data.feedback import FeedbackSettings
from cfspark.data.interactions import Interactions
from cfspark.recommendation.recommender import (
    build_recommendation_table,
    build_similarity_table,
)
from cfspark.recommendation.rules import Rules
from tests.reference import pair_join
from tests.support import (
    Dataset,
    collect_ids,
    collect_values,
    create_dataframe,
    create_event_tables,
    force_partition_counts,
    generate_rows,
    override_conf,
)


def assert_same_rows(actual, expected):
    """Compare in the order of ids and ranks, which the last digits of a score cannot change."""
    columns = expected.columns
    expected = expected.to(actual.select(*columns).schema)
    actual, expected = (
        rows.select(*columns).coalesce(1).sort(columns[0], "rank") for rows in (actual, expected)
    )
    assert_approx_df_equality(actual, expected, 1e-9, ignore_nullable=True)


@pytest.mark.parametrize(
    ("seed", "blocks", "kind", "settings"),
    [
        (1, (1, 1), "item_knn", {"similarity": "count", "direction": "candidate"}),
        (2, (2, 1), "user_knn", {"similarity": "jaccard"}),
        (3, (1, 2), "item_knn", {"similarity": "cosine"}),
    ],
)
def test_the_block_product_equals_the_pair_join(spark, seed, blocks, kind, settings):
    rows = generate_rows(seed, users=80, items=50, size=700, rated=False, timed=False)
    positives = create_dataframe(spark, sorted(set(rows))).toDF("user_id", "item_id")
    with (
        force_partition_counts(spark, *blocks),
        override_conf(spark, {"spark.sql.shuffle.partitions": 1}),
    ):
        dataset = Dataset.from_rows(spark, rows)
        fit = dataset.fit(kind, neighbours=7, **settings)
        assert_same_rows(
            build_similarity_table(
                fit, Rules().build_top_k_spec(dataset.data, 7, True)
            ).table.to_dataframe(),
            pair_join.compute_similar(
                positives, kind, neighbours=7, similarity=settings["similarity"]
            ),
        )
        assert_same_rows(
            build_recommendation_table(
                fit, dataset.recommend(fit, k=5).persist(), dataset.data.id_mapping
            ).to_dataframe(),
            pair_join.recommend(positives, kind, k=5, neighbours=7, **settings),
        )


MODELS = [
    ("item_knn", {"damping": 0.6, "use_weights": True, "half_life": "30d", "normalize": "sum"}),
    ("user_knn", {"similarity": "pearson", "scoring": "centred", "voters": 2}),
]


def collect_outputs(spark, rows, partitions):
    """Neighbours, lists and predictions by id, with every bit of every score."""
    (events,) = create_event_tables(create_dataframe(spark, rows).repartition(partitions))
    dataset = Dataset(
        Interactions.from_events(events, FeedbackSettings(liked_from=2)),
        None,
        collect_ids(events.id_mapping),
    )
    outputs, pairs = [], dataset.build_all_pairs()
    for kind, settings in MODELS:
        fit, axis = dataset.fit(kind, neighbours=6, **settings), kind.removesuffix("_knn")
        predicted = pairs.map(
            lambda block, values: block.with_data(value=values), fit.predict(pairs)
        )
        values = collect_values(
            fit.state | {"lists": dataset.recommend(fit, 4, "popular"), "predictions": predicted}
        )
        outputs += [dataset.decode_lists(values["neighbours"], axis, axis)]
        outputs += [
            dataset.decode_lists(values["lists"]),
            dataset.decode_lists(values["predictions"]),
        ]
    return outputs


@pytest.mark.parametrize(("users", "blocks", "partitions"), [(30, (2, 3), 7), (4, (5, 1), 3)])
def test_output_is_the_same_to_the_bit_for_any_blocks_partitions_and_row_order(
    spark, users, blocks, partitions
):
    rows = generate_rows(5, users=users, size=60 + 7 * users)
    with force_partition_counts(spark, 1):
        expected = collect_outputs(spark, rows, 1)
    with force_partition_counts(spark, *blocks):
        assert (
            collect_outputs(spark, random.Random(0).sample(rows, len(rows)), partitions) == expected
        )
    assert all(expected)
