"""Each measure's neighbours, with each of its settings, compared with the dense reference."""

from math import inf

import pytest
from pydantic import ValidationError

from cfspark.models.similarity import MEASURES
from tests.reference import similarity
from tests.support import approximate_lists, collect_values, create_model, format_test_id

AXES = {"user_knn": "user", "item_knn": "item"}
IMPLICIT_SETTINGS = [
    *({"similarity": name} for name in MEASURES if name not in similarity.RATING_MEASURES),
    {"alpha": 0.8},
    {"alpha": 0, "shrinkage": 3},
    {"damping": "log"},
    {"damping": 0.7, "alpha": 0.3},
    {"min_overlap": 2},
    {"min_similarity": 0.5},
    {"neighbours": 3},
    {"use_weights": True, "shrinkage": 2},
    {"half_life": "20d"},
    {"half_life": "20d", "use_weights": True, "damping": "log", "alpha": 0.7},
    {"similarity": "jaccard", "shrinkage": 4, "neighbours": 4},
    {"similarity": "count", "min_similarity": 1, "neighbours": 5},
    {"similarity": "lift", "min_overlap": 2, "shrinkage": 4},
    {"similarity": "tfidf", "use_weights": True},
    {"similarity": "tfidf", "half_life": "20d", "shrinkage": 4},
    {"similarity": "bm25", "use_weights": True, "k1": 5, "b": 0.3},
    {"similarity": "bm25", "half_life": "20d"},
]
RATING_SETTINGS = [
    {"similarity": name, **settings}
    for name in similarity.RATING_MEASURES
    for settings in (
        {},
        {"min_similarity": -inf},
        {"shrinkage": 5, "min_overlap": 3, "neighbours": 4},
    )
]
CASES = {
    f"{source}-{kind}-{format_test_id(settings)}": (source, kind, settings)
    for source, options in {
        "rated": IMPLICIT_SETTINGS + RATING_SETTINGS,
        "bought": IMPLICIT_SETTINGS,
    }.items()
    for kind in AXES
    for settings in options
}


@pytest.fixture(scope="module")
def datasets(rated, bought):
    return {"rated": rated, "bought": bought}


@pytest.fixture(scope="module")
def neighbours(datasets):
    return collect_values(
        {
            name: datasets[source].fit(kind, **settings).state["neighbours"]
            for name, (source, kind, settings) in CASES.items()
        }
    )


@pytest.mark.parametrize("case", CASES)
def test_neighbours_and_overlaps_equal_the_reference(datasets, neighbours, case):
    source, kind, settings = CASES[case]
    dataset, (block,) = datasets[source], neighbours[case]
    expected = similarity.build_neighbour_lists(dataset.dense, kind, **settings)
    overlaps = similarity.count_overlaps(
        dataset.dense, kind, similarity=settings.get("similarity", "cosine")
    )
    assert expected
    assert dataset.decode_lists([block], AXES[kind], AXES[kind]) == approximate_lists(expected)
    assert block.data["overlap"].tolist() == overlaps[block.row_indices, block.indices].tolist()


def test_rounding_keeps_bounded_similarities_within_one(neighbours):
    unbounded = ("count", "lift", "llr", "bm25")
    for name, (_, _, settings) in CASES.items():
        if settings.get("similarity") not in unbounded and "alpha" not in settings:
            assert abs(neighbours[name][0].values).max() <= 1, name


def test_the_reference_covers_every_measure():
    assert set(MEASURES) == set(similarity.MEASURES)


def test_an_unknown_measure_is_rejected_with_the_valid_names():
    with pytest.raises(ValidationError, match="not one of cosine, jaccard"):
        create_model("item_knn", similarity="cosin")


def test_settings_that_a_measure_ignores_are_reported(rated):
    (note,) = create_model("item_knn", similarity="tfidf", shrinkage=5, k1=2).get_notes(rated.data)
    assert note.endswith("these settings have no effect: k1, shrinkage.")
