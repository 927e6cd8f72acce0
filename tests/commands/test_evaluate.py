from pytest import approx

from tests.command import (
    BASE,
    POPULAR,
    get_newest_run,
    read_metric,
    run_cli,
    write_csv,
)


def test_external_lists_are_evaluated_on_the_same_ground_truth(tmp_path):
    test = write_csv(tmp_path / "test.csv", "u4,C u4,D u5,A")
    external_lists = write_csv(
        tmp_path / "lists.csv", "u4,D,0.2 u4,B,0.9 u9,A,1", "user,item,score"
    )
    files = (
        "--input",
        write_csv(tmp_path / "in.csv", BASE),
        "--test",
        test,
        "--lists",
        external_lists,
    )
    run_cli("evaluate", *files, "--output", tmp_path, sets=(POPULAR[0], "recommend.k=2"))
    # The external list for u4 is B, D, and u5 has none. The popular lists are B, C and A, C.
    assert read_metric(get_newest_run(tmp_path), "recall") == approx(
        {"lists": 0.25, "popular": 0.75}
    )
    assert read_metric(get_newest_run(tmp_path), "mrr") == approx({"lists": 0.25, "popular": 0.75})


def test_external_lists_of_only_unknown_users_are_rejected(tmp_path):
    files = (
        "--input",
        write_csv(tmp_path / "in.csv", BASE),
        "--lists",
        write_csv(tmp_path / "l.csv", "U-4,B"),
    )
    result = run_cli("evaluate", *files, "--output", tmp_path, sets=POPULAR[:1], code=2)
    assert 'ids such as "U-4"' in result.err
