"""Display names that the terminal output and the HTML report share."""

from __future__ import annotations

SPLIT_DESCRIPTIONS = {
    "time": "the latest rows (time split)",
    "last": "each user's latest rows (last split)",
    "random": "random pairs (random split)",
    "test": "the test rows",
}
_ACRONYMS = ("ndcg", "map", "mrr", "rmse", "mae")


def format_metric_name(metric: str, k: int | None = None) -> str:
    """
    >>> format_metric_name("ndcg", 10), format_metric_name("recall", 5), format_metric_name("rmse")
    ('NDCG@10', 'recall@5', 'RMSE')
    """
    name = metric.upper() if metric in _ACRONYMS else metric
    return f"{name}@{k}" if k else name
