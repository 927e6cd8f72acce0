"""`repurchase` and `covisitation`, which read baskets."""

import numpy as np
import pytest

from cfspark.common.errors import InputError
from tests.command import get_served_run, read_lists, read_manifest, run_cli, write_csv
from tests.reference import sequences
from tests.reference.interactions import Row
from tests.support import DAY, Dataset, force_partition_counts, generate_rows


def generate_baskets(is_rated):
    rows = generate_rows(5, size=500, rated=is_rated, weighted=not is_rated)
    return [row._replace(time=row.time // (15 * DAY) * 15 * DAY) for row in rows]


@pytest.mark.parametrize(("is_rated", "partition_count"), [(True, 1), (False, 3)])
def test_scores_equal_the_dense_reference(spark, is_rated, partition_count):
    rows = generate_baskets(is_rated)
    with force_partition_counts(spark, partition_count):
        dataset = Dataset.from_rows(spark, rows, liked_from=3)
        dense = dataset.dense
        baskets = sequences.list_baskets(rows, dense, liked_from=3)
        cases = {
            "repurchase": (sequences.score_repurchase, {"decay": 0.8, "rate_power": 1, "prior": 5}),
            "covisitation": (sequences.score_covisitation, {"window": 3, "neighbours": 6}),
        }
        for kind, (score_densely, settings) in cases.items():
            actual = np.zeros(dense.seen.shape)
            for user, entries in dataset.collect_lists(kind, 99, repeats=True, **settings).items():
                for item, score in entries:
                    actual[dense.users.index(user), dense.items.index(item)] = score
            assert actual == pytest.approx(score_densely(baskets, dense, **settings), rel=1e-9)


def test_baskets_count_and_quantities_do_not(spark):
    # Fuel is 9,000 units in one of three baskets. The rates are (0 + 0.6) / 3 and (2 + 0.6) / 3.
    rows = [Row("u", "fuel", None, 1, 9000), *(Row("u", "milk", None, time) for time in (1, 2, 3))]
    settings = {"decay": 0.5, "rate_power": 1, "prior": 1}
    lists = Dataset.from_rows(spark, rows).collect_lists("repurchase", repeats=True, **settings)
    milk, fuel = (1 + 0.5 + 0.25) * 2.6 / 3, 0.25 * 0.6 / 3
    assert lists == {"u": [("milk", pytest.approx(milk)), ("fuel", pytest.approx(fuel))]}


@pytest.mark.parametrize("kind", ["repurchase", "covisitation"])
def test_an_input_without_times_is_refused(base, kind):
    with pytest.raises(InputError, match=f"A {kind} model needs times"):
        base.fit(kind)


def test_repeats_add_repurchase_to_the_defaults_and_refresh_updates_it(spark, tmp_path):
    rows = ["u,A,2024-01-01", "u,A,2024-01-02", "u,B,2024-01-02", "v,B,2024-01-02"]
    log = write_csv(tmp_path / "log.csv", rows, "user,item,date")
    sets = ["recommend.repeats=true", "recommend.serve=repurchase", "recommend.others=false"]
    run_cli("run", "--input", log, "--output", tmp_path, sets=[*sets, "evaluate.split=none"])
    assert read_manifest(get_served_run(tmp_path))["served"] == "repurchase"
    assert read_lists(get_served_run(tmp_path), "repurchase")["u"] == ["A", "B"]
    write_csv(log, [*rows, "u,B,2024-01-03", "u,B,2024-01-04"], "user,item,date")
    run_cli("refresh", "--output", tmp_path)
    assert read_lists(get_served_run(tmp_path), "repurchase")["u"] == ["B", "A"]
    assert "rank 1" in run_cli("explain", tmp_path, "--user", "u", "--item", "B").out
