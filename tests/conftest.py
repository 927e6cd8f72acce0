import os
from pathlib import Path

import pytest
from hypothesis import settings

os.environ["NUMBA_BOUNDSCHECK"] = "1"

# No deadline, because the first call of a kernel compiles it.
settings.register_profile("cfspark", deadline=None, derandomize=True, database=None)
settings.load_profile("cfspark")


@pytest.fixture(scope="session")
def spark():
    from cfspark.distributed.session import start_session

    spark = start_session({"spark.master": "local[2]", "spark.driver.memory": "3g"}, small=True)
    yield spark
    spark.stop()


@pytest.fixture(scope="session")
def real_data():
    """The directory of public data sets, which may not be redistributed."""
    directory = os.environ.get("CFSPARK_DATA")
    if not directory or not Path(directory).is_dir():
        pytest.skip("CFSPARK_DATA is not set to a directory")
    return Path(directory).resolve()


@pytest.fixture(scope="session")
def rated(spark):
    """Random ratings from 1 to 5, with timestamps and duplicates. Positive from 3."""
    from tests.support import Dataset, generate_rows

    return Dataset.from_rows(spark, generate_rows(1), liked_from=3)


@pytest.fixture(scope="session")
def bought(spark):
    """Random quantities, with timestamps, duplicates and returns."""
    from tests.support import Dataset, generate_rows

    return Dataset.from_rows(spark, generate_rows(2, size=150, rated=False, weighted=True))


@pytest.fixture(scope="session")
def base(spark):
    from tests.support import BASE, Dataset

    return Dataset.from_rows(spark, BASE)


@pytest.fixture(scope="session")
def demo(spark, tmp_path_factory):
    """The demo's output directory, run directory and `CommandResult`."""
    from tests.command import get_served_run, run_cli

    output = tmp_path_factory.mktemp("demo")
    result = run_cli("demo", "--output", output)
    return output, get_served_run(output), result
