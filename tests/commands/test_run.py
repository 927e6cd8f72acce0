import os
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
from pytest import approx

from tests.command import (
    BASE,
    ITEM_CF,
    POPULAR,
    ROOT,
    get_newest_run,
    get_served_run,
    read_lists,
    read_manifest,
    read_metric,
    read_table,
    run_cli,
    write_csv,
)

MODELS = {"item_cf", "user_cf", "als", "popular", "als_ratings"}


def test_demo_prints_the_comparison_and_a_list_with_titles(demo):
    output, run, result = demo
    assert all(f"\n{model} " in result.out for model in MODELS)
    titles = pd.read_csv(output / "sample/items.csv", dtype=str).set_index("item").title
    assert all(
        titles[item] in result.out for item in read_lists(run, read_manifest(run)["served"])["1"]
    )
    assert "Read" in result.err and "WARN" not in result.err


def test_a_run_writes_the_tables_of_every_model(demo):
    _, run, _ = demo
    recommendations = read_table(run, "recommendations")
    assert list(recommendations) == ["user_id", "item_id", "rank", "score", "source", "model"]
    assert recommendations.groupby("model", observed=True).size().to_dict() == dict.fromkeys(
        MODELS, 12_000
    )
    for axis in ("user", "item"):
        columns = [f"{axis}_id", f"similar_{axis}_id", "rank", "score", "overlap"]
        assert list(read_table(run, f"similar_{axis}s", f"{axis}_cf")) == columns
    assert list(read_table(run, "metrics")) == ["model", "metric", "k", "segment", "value"]


def test_the_best_model_on_warm_users_is_served(demo):
    _, run, _ = demo
    ndcg = read_metric(run, "ndcg")
    assert read_manifest(run)["served"] == read_manifest(run)["best"] == max(ndcg, key=ndcg.get)
    assert min(ndcg["item_cf"], ndcg["user_cf"], ndcg["als"]) > ndcg["popular"]
    assert set(read_metric(run, "rmse")) == {"als_ratings"}
    differences = [
        read_metric(run, f"ndcg_gap_to_als{end}")["popular"] for end in ("_low", "", "_high")
    ]
    assert (
        differences[0] < differences[1] == approx(ndcg["popular"] - ndcg["als"])
        and differences[1] < differences[2] < 0
    )


def test_critics_config_gives_the_worked_example(tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    run_cli("run", "-c", "conf/critics.toml", "--output", tmp_path)
    toby = (
        read_table(get_served_run(tmp_path), "recommendations")
        .query("user_id == 'Toby'")
        .sort_values("rank")
    )
    assert list(toby.item_id) == ["The Night Listener", "Just My Luck", "Lady in the Water"]
    assert list(toby.score) == approx([3.0, 3.0, 2.5])


def test_textbook_config_gives_the_published_table(real_data, tmp_path):
    directory = real_data / "ml-1m-textbook"
    files = "--input", directory / "train.csv", "--test", directory / "test.csv"
    run_cli("evaluate", "-c", ROOT / "conf/textbook.toml", *files, "--output", tmp_path)
    published = {
        "popular": (12.85, 6.17, 2.47, 7.724),
        "user_cf": (25.23, 12.12, 20.35, 7.289),
        "user_cf_iif": (25.36, 12.18, 21.33, 7.261),
        "item_cf": (22.01, 10.57, 19.35, 7.249),
        "item_cf_iuf": (22.51, 10.81, 17.53, 7.346),
    }
    scales = {"precision_pooled": 100, "recall_pooled": 100, "coverage": 100, "popularity": 1}
    for column, (name, scale) in enumerate(scales.items()):
        actual = {
            model: scale * value
            for model, value in read_metric(get_newest_run(tmp_path), name, "all").items()
        }
        assert actual == approx({model: row[column] for model, row in published.items()}, abs=0.1)
    assert not (tmp_path / "LATEST").exists()


def test_input_too_small_for_a_split_still_gets_lists(tmp_path):
    source = write_csv(tmp_path / "in.csv", "u1,A,1700000000 u2,B,1700000001", "user,item,time")
    result = run_cli("run", "--input", source, "--output", tmp_path, sets=ITEM_CF[:1])
    assert "too few rows" in result.err
    assert read_lists(get_served_run(tmp_path), "item_cf") == {"u1": ["B"], "u2": ["A"]}


def test_a_default_model_above_the_work_limit_is_skipped_and_a_named_one_runs(tmp_path):
    # ItemCF fits BASE in Σ n² = 24 multiplications, and scores 10 rows × 4 items in 40.
    sets = (
        "limits.work=20",
        "models.item_cf.neighbours=5",
        "evaluate.split=none",
        "recommend.others=false",
    )
    result = run_cli(
        "run", "--input", write_csv(tmp_path / "in.csv", BASE), "--output", tmp_path, sets=sets
    )
    assert "Skipping user_cf" in result.err and "item_cf needs about 6.4e+01" in result.err
    assert read_manifest(get_served_run(tmp_path))["models"] == ["item_cf"]


@pytest.mark.parametrize(
    ("content", "sets", "expected_text"),
    [
        (None, (), "in.csv"),
        ("", (), "in.csv"),
        ("user,item\n", (), "in.csv"),
        ("user,colour\nu1,red\n", (), "input.item"),
        ("user,item\nu1,A\n", ("input.where=user = 'nobody'",), "input.where"),
        (
            "user,item\nu1,A\n",
            ("models.m.kind=user_knn", "models.m.similarity=pearson", "evaluate.split=none"),
            "ratings",
        ),
        ("user,item\nu1,A\n", ("evaluate.split=time",), "needs times"),
        ("user,item,rating\nu1,A,1\n", ("input.liked_from=4",), "input.liked_from"),
    ],
)
def test_bad_input_exits_2_with_no_traceback_and_leaves_no_run(
    tmp_path, content, sets, expected_text
):
    if content is not None:
        (tmp_path / "in.csv").write_text(content)
    output = tmp_path / "out"
    result = run_cli("run", "--input", tmp_path / "in.csv", "--output", output, sets=sets, code=2)
    assert expected_text in result.err and "Traceback" not in result.err
    assert not list(output.glob("runs/*")) and not (output / "LATEST").exists()


@pytest.mark.integration
def test_spark_submit_runs_the_job_with_the_code_in_a_zip(tmp_path):
    package = tmp_path / "cfspark.zip"
    subprocess.run([sys.executable, "-m", "zipfile", "-c", package, ROOT / "cfspark"], check=True)
    bin_directory = Path(sys.executable).parent
    sets = [argument for key in POPULAR for argument in ("--set", key)]
    job = [
        ROOT / "jobs/run.py",
        "--input",
        write_csv(tmp_path / "in.csv", BASE),
        "--output",
        "out",
        *sets,
    ]
    process = subprocess.run(
        [bin_directory / "spark-submit", "--master", "local[1]", "--py-files", package, *job],
        cwd=tmp_path,
        env=os.environ | {"PATH": f"{bin_directory}:{os.environ['PATH']}"},
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stdout + process.stderr
    assert "Serving popular to 5 users" in process.stdout
    assert read_lists(get_served_run(tmp_path / "out"), "popular")["u4"] == ["B", "C", "D"]
