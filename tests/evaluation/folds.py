"""A small fold whose held-out rows have users and items that the training rows lack."""

from contextlib import contextmanager

import pytest
from rich.console import Console

from cfspark.common.progress import Progress
from cfspark.data.feedback import FeedbackSettings
from cfspark.distributed.sizing import MAX_REPLICATED_ENTRIES, ROW_BLOCKS
from cfspark.evaluation.comparison import EvaluationProtocol
from cfspark.evaluation.splits import Fold
from cfspark.recommendation.recommender import RecommendSettings
from tests.support import create_dataframe, create_event_tables, generate_rows, override_conf

TRAIN_ROWS, TEST_ROWS = generate_rows(6), generate_rows(7, users=38, items=22, size=220)
# With over four partitions, rows are either replicated to every task or sent on request.
FIVE_PARTITIONS = [
    pytest.param({ROW_BLOCKS: 5}, id="replicated"),
    pytest.param({ROW_BLOCKS: 5, MAX_REPLICATED_ENTRIES: 0}, id="requested"),
]


def create_progress():
    return Progress(Console(quiet=True))


@contextmanager
def prepare_fold(spark, settings, k, conf=None):
    """Yield a `FoldEvaluation`, while the Spark settings in `conf` are in effect."""
    with override_conf(spark, conf or {}):
        dataframes = [create_dataframe(spark, rows) for rows in (TRAIN_ROWS, TEST_ROWS)]
        fold = Fold(*(events.persist() for events in create_event_tables(*dataframes)))
        recommend = RecommendSettings(k=k, fill_half_life=None)
        protocol = EvaluationProtocol(settings, recommend, FeedbackSettings(liked_from=3))
        yield protocol.prepare_fold(fold)
