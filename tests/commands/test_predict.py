import pandas as pd
from pytest import approx

from tests.command import (
    POPULAR,
    get_newest_run,
    read_table,
    run_cli,
    write_csv,
)


def test_predict_gives_every_pair_a_rating_on_the_scale(tmp_path):
    rows = "u1,A,5 u1,B,5 u1,C,4 u2,A,2 u2,B,2 u2,C,1 u2,D,5"
    source = write_csv(tmp_path / "in.csv", rows, "user,item,rating")
    pairs = write_csv(tmp_path / "pairs.csv", "u1,D nobody,nothing")
    sets = [f"models.m.{key}" for key in ("kind=user_knn", "similarity=pearson", "scoring=centred")]
    run_cli("predict", "--input", source, "--pairs", pairs, "--output", tmp_path, sets=sets)
    predictions = (
        read_table(get_newest_run(tmp_path), "predictions", "m")
        .set_index(["user_id", "item_id"])
        .prediction
    )
    assert predictions.to_dict() == approx({("u1", "D"): 5, ("nobody", "nothing"): 24 / 7})
    assert not (tmp_path / "LATEST").exists()


def test_text_pairs_match_typed_ids_and_are_written_as_text(tmp_path):
    pd.DataFrame({"user": [9, 10, 10], "item": [1, 1, 2]}).to_parquet(tmp_path / "in.parquet")
    files = (
        "--input",
        tmp_path / "in.parquet",
        "--pairs",
        write_csv(tmp_path / "p.csv", "9,2 10,1 x,01"),
    )
    run_cli("predict", *files, "--output", tmp_path, sets=POPULAR)
    predictions = read_table(get_newest_run(tmp_path), "predictions", "popular").set_index(
        ["user_id", "item_id"]
    )
    assert predictions.prediction.to_dict() == {("9", "2"): 1, ("10", "1"): 2, ("x", "01"): 0}
