from dataclasses import dataclass

import numpy as np
import pytest

from cfspark.distributed.quantile import compute_quantile


@dataclass
class InMemoryValue:
    """Stands in for `Partitioned` and `Broadcast`, so that many cases run without Spark."""

    blocks: list

    def map(self, function, *arguments):
        arguments = [a.collect_value() if isinstance(a, InMemoryValue) else a for a in arguments]
        return InMemoryValue([function(block, *arguments) for block in self.blocks])

    def all_gather(self):
        return InMemoryValue([self.blocks])

    def collect_value(self):
        (value,) = self.blocks
        return value


@pytest.mark.parametrize("sizes", [[1], [0, 3, 0], [5000], [7, 30_000, 0, 2049, 1024]])
@pytest.mark.parametrize("spread", [1, 5, 2**60])
def test_the_quantile_is_exact_for_uneven_blocks_and_many_ties(sizes, spread):
    rng = np.random.default_rng(len(sizes))
    blocks = [rng.integers(-spread, spread, size) + n * spread for n, size in enumerate(sizes)]
    ordered, values = np.sort(np.concatenate(blocks)), InMemoryValue(blocks)
    for rank in {0, 1 % len(ordered), len(ordered) - 1, *rng.integers(len(ordered), size=20)}:
        assert compute_quantile(values, rank / len(ordered)) == ordered[rank]
    assert compute_quantile(values, 1) == ordered[-1]


def test_no_values_have_no_quantile():
    assert compute_quantile(InMemoryValue([np.empty(0, int)] * 2), 0.5) is None
