"""Format 2 is exact, is readable without cfspark, and reports missing data."""

import json
import shutil
from typing import ClassVar

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pytest import approx

from cfspark import InputError, load
from cfspark.kernels.csr import CsrBlock
from cfspark.models.base import FittedModel, Model
from cfspark.models.registry import MODEL_REGISTRY
from cfspark.storage.directory import resolve_directory
from cfspark.storage.format_2 import choose_layout, profile_block
from cfspark.storage.model_store import StoredModels
from cfspark.storage.model_writer import build_model_output
from cfspark.storage.table_writer import write_tables
from tests.command import ROOT, get_served_run, run_cli
from tests.support import Dataset, collect_values, force_partition_counts, generate_rows

FORMAT_2 = ROOT / "tests/tables/format-2"


def create_block(**data):
    """Rows of 1, 0 and 1 entries."""
    arrays = {name: np.array(values) for name, values in data.items()}
    return CsrBlock.from_lengths(np.array([1, 0, 1]), np.array([5, 70_000]), **arrays)


def to_bytes(block):
    is_dense = isinstance(block, np.ndarray)
    arrays = {"": block} if is_dense else {"": block.lengths, "/": block.indices, **block.data}
    return {name: (array.dtype, array.shape, array.tobytes()) for name, array in arrays.items()}


@pytest.mark.parametrize(
    ("name", "first", "second", "expected_columns"),
    [
        ("rating", [4.5, -0.0], [1.0, 2.0], {"rating": "array<float>"}),
        ("rating", [4.5, 3.0], [0.1, 1e300], {"rating": "array<double>"}),
        ("rating", [1.0, 1.0], [1.0, 1.0], {"rating": "array<float>"}),
        ("weight", [1.0, 1.0], [1.0, 1.0], {}),
        ("weight", [1.0, 1.0], [1.0, 2.0], {"weight": "array<float>"}),
        ("time", [-(10**6), 10**15], [0, 10**6], {"seconds": "array<int>"}),
        ("time", [0, 10**6], [0, 2**31 * 10**6], {"seconds": "array<bigint>"}),
        ("time", [0, 10**6], [1, 10**15], {"time": "array<bigint>"}),
        ("is_new", [True, False], [False, False], {"is_new": "array<boolean>"}),
    ],
)
def test_the_layout_is_the_narrowest_that_is_exact_for_all_blocks(
    name, first, second, expected_columns
):
    blocks = [create_block(**{name: first}), create_block(**{name: second})]
    empty_block = CsrBlock.create_empty(3)
    layout = choose_layout([profile_block(block) for block in (empty_block, *blocks)])
    assert layout.sql_types == {"index": "int", "indices": "array<int>"} | expected_columns
    assert layout.row_count == 4
    indexes = np.array([10, 11, 12])
    assert len(layout.encode_rows(empty_block, indexes)) == 0
    for block in blocks:
        table = layout.encode_rows(block, indexes)
        rows = layout.decode_rows(table)
        assert (table["index"].to_pylist(), rows.indices.tolist()) == ([10, 12], [5, 70_000])
        assert to_bytes(rows.data[name]) == to_bytes(block.data[name])


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        (None, "weight is missing"),
        ([[2.0], None], "null lists"),
        ([[2.0], [None]], "null elements"),
        ([[2.0, 3.0], []], "differ in length"),
    ],
)
def test_a_missing_array_is_an_error(weights, message):
    layout = choose_layout([profile_block(create_block(weight=[2.0, 3.0]))])
    table = pa.table({"indices": [[5], [6]]} | ({"weight": weights} if weights else {}))
    with pytest.raises(ValueError, match=message):
        layout.decode_rows(table)


def test_pandas_reads_the_fixture():
    models = get_served_run(FORMAT_2) / "models"
    users, items = (
        pd.read_parquet(models / f"{axis}s").set_index("index")[f"{axis}_id"]
        for axis in ("user", "item")
    )

    def read_row(table, user, column_ids, array):
        rows = pd.read_parquet(models / table).explode(["indices", array])
        rows = rows[rows["index"].map(users) == user]
        return dict(zip(rows["indices"].map(column_ids), rows[array], strict=True))

    assert read_row("interactions", "Toby", items, "rating") == {
        "Snakes on a Plane": 4.5,
        "Superman Returns": 4.0,
        "You, Me and Dupree": 1.0,
    }
    # Over the three films, Toby's deviations are (4, 2.5, -6.5) / 3, Lisa's (1, 1, -2) / 3 and
    # Mick's (1, 0, -1).
    assert read_row("model=user_cf/neighbours", "Toby", users, "value") == approx(
        {"Lisa Rose": 19.5 / (64.5 * 6) ** 0.5, "Mick LaSalle": 10.5 / (64.5 * 2) ** 0.5}
    )
    factors = pd.read_parquet(models / "model=als/item_factors")
    assert list(factors) == ["index", "item_id", "features"]
    assert dict(zip(factors["index"], factors.item_id, strict=True)) == items.to_dict()
    assert to_bytes(np.stack(factors.features))[""][:2] == (np.float32, (6, 2))


def test_the_documented_sql_query_reads_the_fixture(spark):
    manual = (ROOT / "docs/output.md").read_text()
    query = manual.partition("```sql")[2].partition("```")[0]
    tables = ", ".join(
        f"{name} AS (SELECT * FROM parquet.`{get_served_run(FORMAT_2)}/models/{name}`)"
        for name in ("interactions", "users", "items")
    )
    expected = pd.read_csv(ROOT / "tests/tables/critics.csv").itertuples(index=False, name=None)
    assert sorted(map(tuple, spark.sql(f"WITH {tables} {query}").collect())) == sorted(expected)


def test_the_fixture_loads(spark):
    rows = load(spark, str(FORMAT_2)).recommend().where("user_id = 'Toby'").collect()
    expected = {"The Night Listener": 3.0, "Just My Luck": 3.0, "Lady in the Water": 2.5}
    assert {row.item_id: row.score for row in rows} == approx(expected)


@pytest.mark.parametrize(
    ("damage_table", "message"),
    [
        (lambda table: table.drop_columns("rating"), "the column rating is missing"),
        (lambda table: table.slice(1), "it has 6 rows, but 7 were written"),
    ],
)
def test_load_reports_a_damaged_table(spark, tmp_path, damage_table, message):
    models = shutil.copytree(get_served_run(FORMAT_2) / "models", tmp_path / "saved")
    (path,) = (models / "interactions").glob("*.parquet")
    pq.write_table(damage_table(pq.read_table(path)), path)
    with pytest.raises(InputError, match=f"interactions is damaged: {message}"):
        load(spark, str(models))


def test_unknown_metadata_keys_are_ignored_and_missing_ones_are_reported(tmp_path):
    output = shutil.copytree(FORMAT_2, tmp_path / "out")
    path = get_served_run(output) / "models/models.json"
    metadata = json.loads(path.read_text()) | {"later_key": 1}
    metadata["tables"]["interactions"]["later_key"] = 1
    path.write_text(json.dumps(metadata))
    assert json.loads(run_cli("show", output, "--user", "Toby", "--json").out)["seen"] == 3

    del metadata["tables"]["interactions"]["arrays"]["rating"]["column"]
    path.write_text(json.dumps(metadata))
    error = run_cli("show", output, "--user", "Toby", code=2).err
    assert "damaged at the key tables.interactions.arrays.rating" in error


class CustomModel(Model):
    kind: str = "custom"
    tables: ClassVar = {
        "pairs": ("user", "item"),
        "empty": ("user", "user"),
        "embeddings": ("item", None),
        "biases": ("item", None),
    }


def test_any_tables_and_arrays_are_loaded_bit_for_bit_in_five_partitions(
    spark, tmp_path, monkeypatch
):
    monkeypatch.setitem(MODEL_REGISTRY, "custom", CustomModel)
    directory = resolve_directory(str(tmp_path))
    with force_partition_counts(spark, 5):
        data = Dataset.from_rows(spark, generate_rows(3)).data
        item_hashes = data.id_mapping.items.hashes
        state = {
            "pairs": data.seen.map(
                lambda rows: rows.with_data(value=rows.indices / 7, count=rows.indices * 3)
            ),
            "empty": data.seen.map(lambda rows: CsrBlock.create_empty(len(rows))),
            "embeddings": item_hashes.map(lambda hashes: np.outer(hashes, [1, -3]).astype("f4")),
            "biases": item_hashes.map(lambda hashes: hashes / 3),
        }
        output = build_model_output(directory, {"custom": FittedModel(CustomModel(), data, state)})
        write_tables(output.tables)
        output.write_metadata()
        model_set, _ = StoredModels.from_directory(spark, directory).load_fitted()

    original = state | {"events": data.events}
    loaded = model_set.fit_model("custom").state | {"events": model_set.data.events}
    blocks = collect_values({("original", key): original[key] for key in original} | loaded)
    for key in original:
        assert len(blocks[key]) == 5
        assert [*map(to_bytes, blocks[key])] == [*map(to_bytes, blocks["original", key])], key
