import subprocess

import pytest

from cfspark.data.sample import write_sample
from tests.command import get_served_run, read_table, run_cli

KEY_COLUMNS = ["model", "user_id", "rank"]


@pytest.fixture(scope="session")
def check_default_run(spark, tmp_path_factory):
    """A function that runs the default job with a command, and compares it with local mode."""
    directory = tmp_path_factory.mktemp("local")
    ratings, _ = write_sample(directory)
    sets = ("models.als.iterations=3", "models.als_ratings.iterations=3")
    run_cli("run", "--input", ratings, "--output", directory, sets=sets)

    def read_recommendations(output):
        rows = read_table(get_served_run(output), "recommendations")
        return rows.astype({"model": str}).set_index(KEY_COLUMNS).sort_index()

    def check_command(command, environment, output, *overrides):
        options = [word for setting in (*sets, *overrides) for word in ("--set", setting)]
        process = subprocess.run(
            [*command, "--input", ratings, "--output", output, *options],
            cwd=output.parent,
            env=environment,
            capture_output=True,
            text=True,
            timeout=900,
        )
        assert process.returncode == 0, process.stdout + process.stderr[-20_000:]
        actual, expected = map(read_recommendations, (output, directory))
        for model in ("item_cf", "user_cf", "popular"):
            assert actual.loc[model].equals(expected.loc[model])
        for model in ("als", "als_ratings"):
            scores = (rows.loc[model].score.to_numpy() for rows in (actual, expected))
            assert next(scores) == pytest.approx(next(scores), rel=1e-3)
        assert not (get_served_run(output) / "_scratch").exists()

    return check_command
