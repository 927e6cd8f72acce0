"""Item and user tables."""

import pytest

from cfspark.ingest.source_settings import TableSource
from cfspark.ingest.table_reader import read_table


def test_item_table_has_clean_ids_and_typed_columns(spark, tmp_path):
    path = tmp_path / "items.csv"
    path.write_text("SKU;Name;Category;stock;zip\n1.0;1984;books;0,5;007\n2.0;2001;;0;12\n")
    table = read_table(spark, TableSource(path=str(path)), "item", "items")
    assert (table.id, table.title, table.category) == ("SKU", "Name", "Category")
    rows = table.dataframe.where("stock > 0").collect()
    assert list(map(tuple, rows)) == [("1", "1984", "books", 0.5, "007")]


@pytest.mark.parametrize(
    ("path", "role", "row_count", "first_row"),
    [
        ("ml-1m/movies.dat", "item", 3883, {"title": "Toy Story (1995)"}),
        ("ml-1m/users.dat", "user", 6040, {"gender": "F", "age": 1, "zip_code": "48067"}),
        ("ml-100k/u.item", "item", 1682, {"genres": "Animation|Children's|Comedy"}),
        ("lastfm/artists.dat", "item", 17632, {"name": "MALICE MIZER"}),
    ],
)
def test_public_tables_are_read_without_column_settings(
    spark, real_data, path, role, row_count, first_row
):
    encoding = "utf-8" if "lastfm" in path else "latin-1"
    source = TableSource(path=str(real_data / path), encoding=encoding)
    table = read_table(spark, source, role, "table")
    rows = {row[table.id]: row.asDict() for row in table.dataframe.collect()}
    assert len(rows) == row_count and first_row.items() <= rows["1"].items()
