"""Ids match by one rule across sources and runs, and are never null or merged in the output."""

import pandas as pd
import pytest

from tests.command import (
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

CASES = ROOT / "tests/tables/cases"
POPULAR = "models.popular.kind=popular"
NO_SPLIT = "evaluate.split=none"
# Item 1 has three users, item 2 has two and item 3 has one.
INTEGER_LOG = pd.DataFrame({"user": [7, 8, 8, 9, 9, 9], "item": [1, 1, 2, 1, 2, 3]})


def write_parquet(path, frame=INTEGER_LOG):
    frame.to_parquet(path)
    return path


def run_command(command, source, output, *arguments, sets=(), code=0):
    models = [] if any(key.startswith("models.") for key in sets) else [POPULAR]
    sets = (*models, NO_SPLIT, *sets)
    return run_cli(command, "--input", source, "--output", output, *arguments, sets=sets, code=code)


def read_stored_ids(run, axis):
    return sorted(read_table(run, f"models/{axis}s")[f"{axis}_id"])


@pytest.mark.parametrize(
    ("id_type", "setting", "user_ids", "invalid_id"),
    [
        ("int64", "users.path", "7 007 guest-1", "007"),
        ("int32", "rules.users", "7 4294967303", "4294967303"),
        ("float64", "users.path", "7 guest-1", "guest-1"),
    ],
)
def test_an_output_id_that_the_input_type_cannot_hold_exits_2(
    tmp_path, id_type, setting, user_ids, invalid_id
):
    source = write_parquet(tmp_path / "in.parquet", INTEGER_LOG.astype(id_type))
    users = write_csv(tmp_path / "users.csv", user_ids, "user")
    outcome = run_command("run", source, tmp_path / "out", sets=[f"{setting}={users}"], code=2)
    assert f'"{invalid_id}"' in outcome.err
    assert not (tmp_path / "out/LATEST").exists()


def test_unrepresentable_ids_that_are_never_output_are_not_stored(tmp_path):
    items = write_csv(tmp_path / "items.csv", "1,One 01,Padded 2,Two GIFT,Card", "item,title")
    pairs = write_csv(tmp_path / "blocked.csv", "7,3 8,GIFT guest-1,2")
    sets = f"items.path={items}", f"rules.blocked_pairs={pairs}"
    run_command("run", write_parquet(tmp_path / "in.parquet"), tmp_path / "out", sets=sets)
    run = get_served_run(tmp_path / "out")
    assert read_stored_ids(run, "item") == [1, 2, 3]
    assert read_stored_ids(run, "user") == [7, 8, 9]
    assert read_lists(run, "popular") == {7: [2], 8: [3]}


@pytest.mark.parametrize("command", ["run", "refresh"])
def test_text_ids_of_the_previous_run_do_not_block_an_integer_log(tmp_path, command):
    output = tmp_path / "out"
    sets = "models.m.kind=item_knn", "recommend.reasons=1"
    old_log = write_csv(
        tmp_path / "old.csv", "7,1 8,1 8,2 9,1 9,2 9,3 guest,1 guest,GIFT 007,1 007,02"
    )
    run_command("run", old_log, output, sets=sets)
    run_command(command, write_parquet(tmp_path / "in.parquet"), output, "--force", sets=sets)
    run = get_served_run(output)
    assert read_lists(run, "m") == {7: [2, 3], 8: [3]}
    assert read_stored_ids(run, "user") == [7, 8, 9]
    assert read_stored_ids(run, "item") == [1, 2, 3]
    similar = read_table(run, "similar_items", "m")
    assert set(similar.item_id) | set(similar.similar_item_id) == {1, 2, 3}


@pytest.mark.parametrize(
    ("command", "option"),
    [
        ("predict", "--pairs={}"),
        ("evaluate", "--test={}"),
        ("evaluate", "--lists={}"),
        ("run", "--set=items.path={}"),
        ("run", "--set=rules.blocked_pairs={}"),
    ],
)
def test_zero_padded_item_ids_exit_2_with_an_example_from_each_side(tmp_path, command, option):
    option = option.format(CASES / "padded-pairs.csv")
    files = "--input", CASES / "integer-ids.parquet", "--output", tmp_path
    outcome = run_cli(command, *files, option, sets=[POPULAR], code=2)
    assert '"066371300' in outcome.err and '"66371300' in outcome.err


@pytest.mark.parametrize(
    ("command", "option", "rows"),
    [
        ("evaluate", "--test={}", "007,2 008,3"),
        ("evaluate", "--test={}", " ".join(f"{letter}x,2" for letter in "abcdefghijkl")),
        ("predict", "--pairs={}", "U-7,2"),
        ("predict", "--pairs={}", "70,20"),
        ("run", "--set=users.path={}", "70,1"),
        ("run", "--set=rules.users={}", "70,1"),
    ],
    ids=["padded", "other-format", "prefixed", "both-axes", "user-table", "rules-users"],
)
def test_unmatched_user_ids_exit_2(tmp_path, command, option, rows):
    option = option.format(write_csv(tmp_path / "other.csv", rows))
    source = write_parquet(tmp_path / "in.parquet")
    assert "No user id of" in run_command(command, source, tmp_path / "out", option, code=2).err


def test_cold_ids_are_accepted_and_match_rates_are_printed(tmp_path):
    source, output = write_parquet(tmp_path / "in.parquet"), tmp_path / "out"
    pairs = write_csv(tmp_path / "pairs.csv", "70,1 guest,1 guest,40")
    outcome = run_command("predict", source, output, "--pairs", pairs)
    assert "0.0% of user ids and 50.0% of item ids" in outcome.err
    predictions = (
        read_table(get_newest_run(output), "predictions")
        .set_index(["user_id", "item_id"])
        .prediction
    )
    assert predictions.to_dict() == {("70", "1"): 3, ("guest", "1"): 3, ("guest", "40"): 0}

    test = write_csv(tmp_path / "test.csv", "70,1 guest,1")
    run_command("evaluate", source, tmp_path / "evaluation", "--test", test)
    assert read_metric(get_newest_run(tmp_path / "evaluation"), "ndcg", "cold") == {"popular": 1}


def test_float_ids_match_integers_text_and_blocked_items(tmp_path):
    offset = 10**15
    source = write_parquet(tmp_path / "in.parquet", (INTEGER_LOG + offset).astype(float))
    users = write_parquet(tmp_path / "users.parquet", pd.DataFrame({"user": [offset + 7]}))
    sets = f"rules.users={users}", f'rules.blocked_items=["{offset + 2}.0"]'
    run_command("run", source, tmp_path / "out", sets=sets)
    assert read_lists(get_served_run(tmp_path / "out"), "popular") == {offset + 7: [offset + 3]}


def test_integer_pairs_match_strings_that_are_spelled_as_floats(tmp_path):
    source = write_parquet(tmp_path / "in.parquet", INTEGER_LOG.astype(float).astype(str))
    pairs = write_parquet(tmp_path / "pairs.parquet", pd.DataFrame({"user": [7], "item": [2]}))
    run_command("predict", source, tmp_path / "out", "--pairs", pairs)
    predictions = read_table(get_newest_run(tmp_path / "out"), "predictions", "popular")
    assert predictions.to_dict("records") == [{"user_id": 7, "item_id": 2, "prediction": 2}]


@pytest.mark.parametrize("irregular_id", ["guest-1", "12.5"])
def test_one_irregular_id_does_not_change_how_the_other_ids_are_read(tmp_path, irregular_id):
    days = tmp_path / "days"
    days.mkdir()
    write_csv(days / "1.csv", [f"{user},A" for user in range(601)])
    write_csv(days / "2.csv", [*(f"{user}.0,B" for user in range(168)), "NULL,B", "NA,B"])
    write_csv(days / "3.csv", [f"{irregular_id},A"])
    run_command("run", days, tmp_path / "out")
    run = get_served_run(tmp_path / "out")
    assert read_manifest(run)["rows"]["users"] == 602
    assert read_stored_ids(run, "user") == sorted([*map(str, range(601)), irregular_id])


def test_version_ids_are_output_unchanged_and_match_a_file_of_integer_versions(tmp_path):
    source = write_csv(tmp_path / "in.csv", "a,1 a,1.0 a,1.1 a,1.10 a,2.0 a,3.0 b,1.1")
    pairs = write_csv(tmp_path / "blocked.csv", "b,2.0")
    sets = f"rules.blocked_pairs={pairs}", "rules.blocked_items=[1]"
    run_command("run", source, tmp_path / "out", sets=sets)
    assert read_lists(get_served_run(tmp_path / "out"), "popular") == {"b": ["1.0", "1.10", "3.0"]}


def test_other_sources_are_read_in_the_id_format_of_the_input(tmp_path):
    source = write_csv(tmp_path / "in.csv", "a,1 a,1.0 a,1.1 a,2.0 b,1.1")
    pairs = write_csv(tmp_path / "blocked.csv", "b,1.0")
    items = write_csv(tmp_path / "items.csv", "1.0,Old 2.0,New", "item,title")
    sets = f"rules.blocked_pairs={pairs}", f"items.path={items}"
    run_command("run", source, tmp_path / "out", sets=sets)
    run = get_served_run(tmp_path / "out")
    assert read_lists(run, "popular") == {"b": ["1", "2.0"]}
    titles = read_table(run, "models/items").set_index("item_id").title.dropna()
    assert titles.to_dict() == {"1.0": "Old", "2.0": "New"}


@pytest.mark.parametrize("extension", ["parquet", "jsonl"])
def test_one_irregular_id_does_not_split_the_ids_of_typed_files(tmp_path, extension):
    days = tmp_path / "days"
    days.mkdir()
    for day, users in enumerate([[1, 2, 12345678], [1.0, 12345678.0], ["guest-1"]]):
        frame, path = pd.DataFrame({"user": users, "item": f"I{day}"}), days / f"{day}.{extension}"
        if extension == "parquet":
            frame.to_parquet(path)
        else:
            frame.to_json(path, orient="records", lines=True)
    run_command("run", days, tmp_path / "out")
    assert read_stored_ids(get_served_run(tmp_path / "out"), "user") == [
        "1",
        "12345678",
        "2",
        "guest-1",
    ]
