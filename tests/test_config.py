import math

import pytest

from cfspark.common.errors import InputError
from cfspark.common.redaction import redact_settings
from cfspark.config import drop_withheld_settings, load_config
from cfspark.models.registry import DEFAULT_MODELS
from tests.command import ROOT


def load_assignments(*assignments):
    return load_config(None, assignments)


def test_a_key_without_a_kind_overrides_a_default_model():
    models = load_assignments("models.item_cf.neighbours=50").models
    assert list(models) == list(DEFAULT_MODELS)
    assert models["item_cf"] == load_assignments().models["item_cf"].model_copy(
        update={"neighbours": 50}
    )


def test_a_table_with_a_kind_replaces_the_default_models_and_uses_class_defaults():
    (model,) = load_assignments("models.item_cf.kind=item_knn").models.values()
    assert (model.alpha, model.damping, model.neighbours, model.half_life) == (0.5, 0, 100, None)


def test_values_are_parsed_as_toml_with_a_string_fallback():
    config = load_assignments(
        "input.where=price > 0 and shop = 'a'",
        "evaluate.k=[5, 20]",
        "models.user_cf.min_similarity=-inf",
        "spark.driver.memory=2g",
        'spark."spark.ui.enabled"=true',
        "output.path=2024-01-01",
    )
    assert config.input.where == "price > 0 and shop = 'a'" and config.evaluate.k == [5, 20]
    assert config.models["user_cf"].min_similarity == -math.inf
    assert config.spark == {"spark.driver.memory": "2g", "spark.ui.enabled": "true"}
    assert config.output.path == "2024-01-01"


def test_settings_round_trip_through_the_manifest():
    config = load_assignments(
        "models.m.kind=user_knn", "models.m.min_similarity=-inf", "rules.blocked_items=[1]"
    )
    reloaded = load_config(None, [], drop_withheld_settings(config.to_dict()))
    assert reloaded.to_dict() == config.to_dict() and reloaded.models == config.models


def test_dropping_withheld_settings_preserves_rules():
    rules = {"available": "signature_required=0", "blocked_pairs": "s3a://b/no.csv?sig=abc"}
    reusable = drop_withheld_settings(
        redact_settings({"rules": rules, "spark": {"a.secret": "abc"}})
    )
    assert reusable == {"rules": rules | {"blocked_pairs": "s3a://b/no.csv?***"}, "spark": {}}


@pytest.mark.parametrize(
    ("assignment", "message"),
    [
        ("models.item_cf.neighbors=5", "The nearest is models.item_cf.neighbours"),
        ("recomend.k=5", "The nearest is recommend"),
        ("input.liked=4", "The nearest is input.liked_from"),
        ("recommend.k=0", "recommend.k: it should be greater than or equal to 1"),
        ("recommend.k=1000000", "recommend.k: it should be less than or equal to 10000"),
        ("models.item_cf.neighbours=1000000", "less than or equal to 100000"),
        ("models.item_cf.similarity=cos", "not one of cosine"),
        ("models.item_cf.half_life=soon", "not a duration"),
        ("models.item_cf.shrinkage=nan", "finite"),
        ("models.mine.neighbours=5", "models.mine needs a kind"),
        ("models.mine.kind=svd", "The kinds are item_knn"),
        ('models."../x".kind=popular', "cannot be called"),
        ('models.b={kind="blend", weights={a=1}}', 'cannot blend "a"'),
        ("recommend.serve=mine", "The models are item_cf"),
        ("rules.per_category=2", "set items.path"),
        ("models=3", "Each model is a table"),
        ("recommend.k", "KEY=VALUE"),
    ],
)
def test_an_invalid_setting_raises_a_specific_error(assignment, message):
    with pytest.raises(InputError, match=message):
        load_assignments(assignment)


@pytest.mark.parametrize("file", sorted((ROOT / "conf").glob("*.toml")), ids=lambda path: path.name)
def test_example_configs_load_with_a_bom_and_crlf(file, tmp_path):
    windows_copy = tmp_path / file.name
    windows_copy.write_text(file.read_text(), "utf-8-sig", newline="\r\n")
    assert load_config(windows_copy, []) == load_config(file, [])
