"""ALS factors from Spark MLlib: the reference solver."""

from __future__ import annotations

import atexit
import shutil
import tempfile
from typing import TYPE_CHECKING, NamedTuple, Protocol

import numpy as np
import pyarrow as pa

from cfspark.common.errors import InputError
from cfspark.distributed.backend import is_classic, is_local
from cfspark.distributed.collectives import get_row_indexes, scatter_rows
from cfspark.distributed.matrix import SparseMatrix
from cfspark.distributed.sizing import SCRATCH, count_cores
from cfspark.distributed.task import Batches
from cfspark.distributed.values import Partitioned, scan_dataframe
from cfspark.kernels.csr import CsrBlock

if TYPE_CHECKING:
    from pyspark.sql import DataFrame, SparkSession


class ALSSettings(Protocol):
    """The settings of `als.ALS` that are passed to MLlib."""

    @property
    def factors(self) -> int: ...

    @property
    def iterations(self) -> int: ...

    @property
    def regularization(self) -> float: ...

    @property
    def seed(self) -> int: ...

    @property
    def predicts_ratings(self) -> bool: ...


class ALSFactors(NamedTuple):
    user: Partitioned[np.ndarray]
    item: Partitioned[np.ndarray]


def fit_mllib_factors(settings: ALSSettings, targets: SparseMatrix) -> ALSFactors:
    """Fit `targets`, which has the values that `solve_factors` takes. Submits Spark jobs."""
    from pyspark.ml.recommendation import ALS

    rows, is_implicit = targets.rows, not settings.predicts_ratings
    _set_checkpoint_directory(rows.spark)
    block_count = max(rows.partition_count, count_cores(rows.spark))
    estimator = ALS(
        rank=settings.factors,
        maxIter=settings.iterations,
        regParam=settings.regularization,
        implicitPrefs=is_implicit,
        alpha=1.0,
        seed=settings.seed,
        numUserBlocks=block_count,
        numItemBlocks=block_count,
        checkpointInterval=5,
    )
    ratings = rows.map(_build_rating_table, get_row_indexes(rows), is_implicit)
    try:
        fitted = estimator.fit(ratings.to_dataframe("user int, item int, rating float"))
    except Exception as error:
        if "LAPACK" not in str(error):
            raise
        raise InputError(
            f'With solver = "mllib" and regularization = {settings.regularization:g}, a '
            "least-squares system is singular. Raise the model's regularization, or set "
            'solver = "cg".'
        ) from None
    user_count, item_count = targets.shape
    return ALSFactors(
        _partition_factors(fitted.userFactors, user_count, settings.factors, rows.partition_count),
        _partition_factors(fitted.itemFactors, item_count, settings.factors, rows.partition_count),
    )


def _build_rating_table(block: CsrBlock, user_indexes: np.ndarray, is_implicit: bool) -> pa.Table:
    # MLlib treats an implicit value of 0 as no preference.
    values = np.maximum(block.values, 1e-30) if is_implicit else block.values
    users = block.repeat_per_entry(user_indexes)
    return pa.table({"user": users, "item": block.indices, "rating": values.astype("f4")})


def _set_checkpoint_directory(spark: SparkSession) -> None:
    """Without checkpoints, the lineage of many iterations overflows the JVM's stack."""
    context = spark.sparkContext if is_classic(spark) else None
    if context is None or context.getCheckpointDir():
        return
    if scratch_directory := spark.conf.get(SCRATCH, None):
        context.setCheckpointDir(f"{scratch_directory}/mllib")
    elif is_local(spark):
        directory = tempfile.mkdtemp(prefix="cfspark-")
        atexit.register(shutil.rmtree, directory, ignore_errors=True)
        context.setCheckpointDir(f"file:{directory}")


def _partition_factors(
    dataframe: DataFrame, row_count: int, rank: int, partition_count: int
) -> Partitioned[np.ndarray]:
    """MLlib's (id, features) rows as a dense table. A missing id gets zeros."""

    def read_factors(batches: Batches) -> tuple[None, tuple[np.ndarray, np.ndarray]]:
        indexes, values = [np.empty(0, np.int32)], [np.empty(0, np.float32)]
        for batch in batches:
            indexes.append(batch["id"].to_numpy())
            values.append(batch["features"].flatten().to_numpy())
        return None, (np.concatenate(indexes), np.concatenate(values).reshape(-1, rank))

    _, (indexed_factors,) = scan_dataframe(dataframe, read_factors, 1)
    return scatter_rows(indexed_factors, row_count, partition_count)
