import tomllib

from pytest import approx

from tests.command import (
    get_newest_run,
    read_manifest,
    read_metric,
    run_cli,
)


def test_tune_writes_settings_that_reproduce_its_metrics_in_evaluate(demo, tmp_path):
    models = ("models.a.kind=item_knn", "models.b.kind=user_knn", "models.b.neighbours=2")
    source = demo[0] / "sample/ratings.csv"
    run_cli("tune", "--input", source, "--output", tmp_path, sets=(*models, "tune.trials=10"))
    search = get_newest_run(tmp_path)
    trials, ndcg = read_manifest(search)["trials"], read_metric(search, "ndcg")
    assert len(trials) == 10
    for name in "ab":
        trial_values = [trial["value"] for trial in trials if trial["model"] == name]
        assert ndcg[name] == approx(max(trial_values)) and ndcg[name] >= trial_values[0]
    best = tomllib.loads((search / "best.toml").read_text())
    assert next(iter(best["models"])) == max(ndcg, key=ndcg.get)

    run_cli("evaluate", "-c", search / "best.toml", "--output", tmp_path)
    assert read_metric(get_newest_run(tmp_path), "ndcg") == approx(ndcg)
