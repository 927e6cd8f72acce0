"""Every command accepts the run that version 0.1.0 wrote from the critics' ratings."""

import json
import shutil
import struct

import pyarrow as pa
import pytest
from pytest import approx

from cfspark import load
from cfspark.storage.format_1 import infer_layouts
from tests.command import ROOT, get_served_run, read_lists, read_manifest, run_cli

CRITICS = ROOT / "tests/tables/critics.csv"
FORMAT_1 = ROOT / "tests/tables/format-1"
# The worked example in conf/critics.toml.
TOBY_SCORES = {"The Night Listener": 3.0, "Just My Luck": 3.0, "Lady in the Water": 2.5}


@pytest.fixture
def output(tmp_path):
    return shutil.copytree(FORMAT_1, tmp_path / "out")


def test_blocks_with_different_layouts_are_decoded_in_row_order():
    table = pa.table(
        {
            "layout": ["columns:<u2 weight:<f4 seconds:<i4", "columns:|u1 time:<i8"],
            "arrays": [struct.pack("<2H2f2i", 300, 7, 2.5, 4, 60, 61), struct.pack("<Bq", 9, 5)],
        }
    )
    rows = infer_layouts({}, ["time"])["interactions"].decode_rows(table)
    assert (rows.lengths.tolist(), rows.indices.tolist()) == ([2, 1], [300, 7, 9])
    assert rows.data["weight"].tolist() == [2.5, 4, 1]
    assert rows.data["time"].tolist() == [60_000_000, 61_000_000, 5]
    with pytest.raises(ValueError, match="has no array rating"):
        infer_layouts({}, ["rating"])["interactions"].decode_rows(table)


def test_show_reads_the_history_and_recommendations():
    shown = json.loads(run_cli("show", FORMAT_1, "--user", "Toby", "--json").out)
    assert {row["item_id"]: row["score"] for row in shown["lists"]["user_cf"]} == TOBY_SCORES
    assert [(row["item_id"], row["rating"]) for row in shown["history"]] == [
        ("Snakes on a Plane", 4.5),
        ("Superman Returns", 4.0),
        ("You, Me and Dupree", 1.0),
    ]


def test_explain_scores_with_the_stored_model(spark):
    def explain_item(item):
        return json.loads(run_cli("explain", FORMAT_1, "--user=Toby", "--item", item, "--json").out)

    assert explain_item("Superman Returns")["verdict"] == "seen"
    # Lisa Rose is Toby's nearest neighbour, and rated the film 2.5.
    assert explain_item("Lady in the Water")["shares"] == [
        {"user_id": "Lisa Rose", "share": approx(2.5), "title": None}
    ]


def test_load_reproduces_the_published_recommendations(spark):
    rows = load(spark, str(FORMAT_1)).recommend().where("user_id = 'Toby'").collect()
    assert {row.item_id: row.score for row in rows} == approx(TOBY_SCORES)


def test_refresh_converts_the_run_and_rollback_serves_it_again(spark, output):
    original = get_served_run(output)
    run_cli("refresh", "--input", CRITICS, "--output", output)
    refreshed = get_served_run(output)
    manifest = read_manifest(refreshed)
    assert (manifest["format_version"], manifest["previous"]) == (2, original.name)
    for model in ("user_cf", "item_cf", "als"):
        assert read_lists(refreshed, model) == read_lists(original, model)

    run_cli("rollback", output)
    assert get_served_run(output) == original


def test_the_run_is_the_baseline_of_the_gates(spark, output, tmp_path):
    original, truncated = get_served_run(output), tmp_path / "truncated.csv"
    truncated.write_text("".join(CRITICS.read_text().splitlines(keepends=True)[:21]))
    sets = ["models.popular.kind=popular", "evaluate.split=none"]
    run_cli("run", "--input", truncated, "--output", output, sets=sets, code=3)
    manifest = read_manifest(max((output / "runs").iterdir()))
    # 20 of the baseline's 35 rows remain.
    assert "rows" in [gate["gate"] for gate in manifest["gates"] if not gate["passed"]]
    assert (manifest["outcome"], get_served_run(output)) == ("held", original)
