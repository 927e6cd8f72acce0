from cfspark.storage.manifest import Manifest
from tests.command import ROOT, get_served_run, read_manifest
from tests.storage.manifests import build_manifest


def test_format_1_manifest_round_trips_with_the_same_keys_and_values():
    expected = read_manifest(get_served_run(ROOT / "tests/tables/format-1"))
    manifest = Manifest.model_validate(expected)
    assert manifest.rows.used == 35 and manifest.gates[0].passed
    assert manifest.to_dict() | {"format_version": 1} == expected


def test_since_retains_metrics_that_have_no_attribute():
    expected = {"run": "20240114T030000.000Z-abcdef", "churn": None, "ndcg": 0.5, "recall": 0.25}
    assert build_manifest(since=expected).to_dict()["since"] == expected
