from cfspark.data.entity_table import CategoricalColumn, EntityTable
from cfspark.data.id_mapping import build_id_mapping
from cfspark.ingest.event_reader import read_dataframe
from tests.support import create_dataframe, force_partition_counts


def test_ids_are_sorted_and_a_duplicate_id_keeps_its_first_row(spark):
    rows = [("c", "y"), ("a", "x"), (None, "z"), ("c", "z"), ("b", "y")]
    table = EntityTable.from_dataframe(
        spark.createDataFrame(rows, "item string, label string").coalesce(1), "item"
    )
    assert [ids.to_pylist() for ids in table.ids["item"].collect()] == [["a", "b", "c", "c"]]

    events = read_dataframe(create_dataframe(spark, [("u", "a"), ("u", "d")]))
    with force_partition_counts(spark, 3):
        id_mapping, (_, indexes) = build_id_mapping([events, table], 2)
    column = CategoricalColumn.from_column(table.align_to_mapping(indexes, id_mapping), "label")
    assert (column.names, column.count) == (["y", "x"], 2)
    assert column.codes.collect_value().tolist() == [1, 0, 0, -1]
