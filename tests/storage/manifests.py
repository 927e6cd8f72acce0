"""A manifest for tests that need no run."""

from cfspark.storage.manifest import Manifest

HEADLINE = {
    "metric": "ndcg",
    "k": 10,
    "segment": "warm",
    "split": "time",
    "value": 0.3,
    "margin": 0.01,
}
BASE_MANIFEST = {
    "id": "20240115T030000.000Z-abcdef",
    "job": "run",
    "cfspark": "0.1.0",
    "settings": {},
    "served": "item_cf",
    "started": "2024-01-15T03:00:00+00:00",
    "as_of": "2024-01-05T00:00:00+00:00",
    "newest": "2024-01-04T23:00:00+00:00",
    "window_start": None,
    "days": {"2024-01-01": 40, "2024-01-02": 30, "2024-01-03": 20, "2024-01-04": 10},
    "rows": {"used": 90, "merged": 10, "users": 20},
    "users_served": 100,
    "headline": HEADLINE,
}


def build_manifest(**changes):
    return Manifest.model_validate(BASE_MANIFEST | changes)
