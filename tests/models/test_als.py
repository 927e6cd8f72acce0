from dataclasses import replace

import numpy as np
import pytest
from pytest import approx

from tests.reference import models
from tests.reference.baselines import fit_baselines
from tests.support import (
    Dataset,
    approximate_lists,
    collect_values,
    force_partition_counts,
    generate_rows,
    interleave_blocks,
)

# Three conjugate gradient steps solve for three factors exactly.
SMALL_MODEL = {"factors": 3, "regularization": 0.2}
IMPLICIT = {"confidence": 4, "use_weights": True}
EXPLICIT = {"feedback": "explicit"}


def collect_factors(state):
    blocks = collect_values(state)
    return (np.array(interleave_blocks(blocks[name])) for name in ("user_factors", "item_factors"))


def build_targets(dense, feedback):
    """Explicit ALS fits the residuals of the baseline."""
    return (
        replace(dense, ratings=dense.ratings - fit_baselines(dense).table)
        if feedback is EXPLICIT
        else dense
    )


def compute_loss(dataset, fit, feedback):
    """The objective that ALS minimizes."""
    dense, (x, y) = build_targets(dataset.dense, feedback), collect_factors(fit.state)
    if feedback is EXPLICIT:
        mask, squared_error = dense.seen, np.nansum((dense.ratings - x @ y.T) ** 2)
    else:
        confidence = 1 + feedback["confidence"] * dense.compute_values(use_weights=True)
        mask, squared_error = dense.liked, (confidence * (dense.liked - x @ y.T) ** 2).sum()
    penalty = mask.sum(axis=1) @ (x**2).sum(axis=1) + mask.sum(axis=0) @ (y**2).sum(axis=1)
    return squared_error + fit.model.regularization * penalty


@pytest.mark.parametrize("feedback", [IMPLICIT, EXPLICIT], ids=["implicit", "explicit"])
class TestBothFeedbackTypes:
    def test_item_factors_solve_the_last_half_iteration(self, rated, feedback):
        x, y = collect_factors(rated.fit("als", iterations=12, **SMALL_MODEL, **feedback).state)
        transposed = build_targets(rated.dense, feedback).swap_axes()
        assert abs(y).max() > 0.1
        assert y == approx(
            models.solve_als_half_step(transposed, x, regularization=0.2, **feedback), abs=1e-3
        )

    def test_recommendations_rank_by_factors_and_biases(self, rated, feedback):
        fit, dense = rated.fit("als", iterations=3, **SMALL_MODEL, **feedback), rated.dense
        x, y = collect_factors(fit.state)
        if feedback is EXPLICIT:
            scores = x @ y.T + fit_baselines(dense).table
        else:
            scores = np.where(dense.activity[:, None] > 0, x @ y.T, np.nan)
        actual = rated.decode_lists(rated.recommend(fit, k=100).collect())
        assert actual == approximate_lists(models.select_top_k(dense, scores, k=100), abs=1e-5)

    def test_an_update_solves_only_for_changed_users(self, rated, feedback):
        fit = rated.fit("als", iterations=1, factors=6, regularization=0.2, **feedback)
        changed_mask = rated.data.seen.map(lambda rows: np.arange(len(rows)) % 2 == 0)
        before, y = collect_factors(fit.state)
        after, _ = collect_factors(fit.model.update_state(rated.data, fit.state, changed_mask))
        expected = models.solve_als_half_step(
            build_targets(rated.dense, feedback), y, regularization=0.2, **feedback
        )
        assert after[::2] == approx(expected[::2], abs=1e-3)
        assert after[1::2].tolist() == before[1::2].tolist()


@pytest.mark.parametrize(("feedback", "iterations"), [(IMPLICIT, 50), (EXPLICIT, 100)])
@pytest.mark.integration
def test_mllib_completes_many_iterations_with_a_similar_loss(rated, feedback, iterations):
    # With few factors or iterations, the final loss depends on the initial factors.
    settings = {"factors": 16, "regularization": 0.2, "iterations": iterations, **feedback}
    cg_loss, mllib_loss = (
        compute_loss(rated, rated.fit("als", solver=solver, **settings), feedback)
        for solver in ("cg", "mllib")
    )
    assert cg_loss == approx(mllib_loss, rel=0.03)


def test_recommendations_do_not_depend_on_partitioning(spark, rated):
    settings = {"iterations": 2, **SMALL_MODEL}
    expected = rated.collect_lists("als", **settings)
    with force_partition_counts(spark, 2, 2):
        dataset = Dataset.from_rows(spark, generate_rows(1), liked_from=3)
        blocks = dataset.recommend(dataset.fit("als", **settings)).collect()
    assert dataset.decode_lists(blocks) == approximate_lists(expected, abs=1e-3)
