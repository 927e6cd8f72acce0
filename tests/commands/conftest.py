import pytest


@pytest.fixture(autouse=True)
def _shared_session(spark):
    """Commands find this session, and so do not start their own."""
