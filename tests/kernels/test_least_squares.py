import numpy as np
import pytest
from pytest import approx

from cfspark.kernels.least_squares import solve_factors
from cfspark.kernels.tables import IndexedRows
from tests.reference.interactions import merge_rows
from tests.reference.models import solve_als_half_step
from tests.support import build_block, generate_rows


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("feedback", ["implicit", "explicit"])
def test_conjugate_gradients_converge_to_the_exact_solution_from_random_factors(seed, feedback):
    data, rng = merge_rows(generate_rows(seed, size=120), liked_from=4), np.random.default_rng(seed)
    x, y = (rng.standard_normal((len(ids), 5), np.float32) for ids in (data.users, data.items))
    values = 3 * data.compute_values(use_weights=True) if feedback == "implicit" else data.ratings
    rows = build_block([[(i, row[i]) for i in np.flatnonzero(row > 0)] for row in values])
    gram = y.T @ y if feedback == "implicit" else None
    solved = solve_factors(rows, x, IndexedRows(np.arange(len(y)), y), gram, 0.2, 30)
    parameters = {"regularization": 0.2, "feedback": feedback, "confidence": 3, "use_weights": True}
    assert solved == approx(solve_als_half_step(data, y, **parameters), abs=1e-4)
