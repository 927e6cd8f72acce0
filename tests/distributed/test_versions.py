"""Unusable versions are refused by name, and large tasks run on every supported one."""

from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pyarrow as pa
import pytest

from cfspark import InputError, Popular, load
from cfspark.distributed import versions
from cfspark.distributed.values import create_partition_indexes
from tests.command import POPULAR, run_cli, write_csv
from tests.support import override_conf


@pytest.fixture
def set_versions(monkeypatch):
    def set_reported_versions(spark_version, java_version, has_distutils=True):
        jvm = Mock(**{"java.lang.System.getProperty.return_value": java_version})
        pyspark = SimpleNamespace(__version__=spark_version, SparkContext=SimpleNamespace(_jvm=jvm))
        monkeypatch.setattr(versions, "pyspark", pyspark)
        monkeypatch.setattr(versions, "find_spec", lambda _: has_distutils)

    return set_reported_versions


@pytest.mark.parametrize(
    ("reported", "message"),
    [
        (("3.4.4", "17"), "PySpark 3.4.4 is not supported"),
        (("3.5.6", "17", False), "imports distutils"),
        (("3.5.6", "21"), "on Java 21"),
        (("3.5.1+amzn.0", "25"), "on Java 25"),
        (("3.5.0", "17"), None),
        (("3.5.0", "1.8"), None),
        (("4.0.0", "21", False), None),
    ],
)
def test_only_unusable_combinations_are_refused(set_versions, reported, message):
    set_versions(*reported)
    if message:
        with pytest.raises(InputError, match=message):
            versions.check_versions()
    else:
        versions.check_versions()


def test_the_command_and_the_api_refuse_java_21_on_spark_3(spark, set_versions, tmp_path):
    set_versions("3.5.0", "21")
    ratings = write_csv(tmp_path / "ratings.csv", "a,b")
    result = run_cli("run", "--input", ratings, "--output", tmp_path / "out", sets=POPULAR, code=2)
    assert "on Java 21" in result.err
    with pytest.raises(InputError, match="on Java 21"):
        Popular().fit(spark.range(1).selectExpr("id user", "id item"))
    with pytest.raises(InputError, match="on Java 21"):
        load(spark, str(tmp_path))


def test_a_job_restores_the_callers_batch_size(spark):
    key = "spark.sql.execution.arrow.maxRecordsPerBatch"
    with override_conf(spark, {key: 777}):
        assert create_partition_indexes(spark, 2).collect() == [0, 1]
        assert spark.conf.get(key) == "777"


@pytest.mark.integration
def test_a_task_receives_and_exports_over_1_gib(spark):
    row_count, row_bytes = 1100, 1 << 20

    def build_rows(blocks):
        data = pa.py_buffer(np.concatenate(blocks))
        offsets = pa.py_buffer(np.arange(row_count + 1, dtype=np.int32) * row_bytes)
        return pa.table(
            [pa.Array.from_buffers(pa.binary(), row_count, [None, offsets, data])], ["x"]
        )

    halves = create_partition_indexes(spark, 2).map(
        lambda _: {0: np.zeros(row_count * row_bytes // 2, np.uint8)}
    )
    rows = halves.shuffle(1).map(build_rows).to_dataframe("x binary")
    assert rows.selectExpr("sum(length(x))").first()[0] == row_count * row_bytes
