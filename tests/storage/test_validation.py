import numpy as np

from cfspark.storage.validation import count_violations
from tests.support import build_block


def test_each_kind_of_violation_is_counted():
    lists = build_block([[(0, 3), (0, 2)], [(1, np.nan), (2, 1)], [(3, np.inf)], []])
    excluded, item_mask, groups = (
        build_block([[], [1], [], []]),
        np.arange(4) < 3,
        np.array([-1, 7, 7, 7]),
    )
    assert count_violations(lists, excluded, item_mask, groups, 1, 2) == {
        **dict.fromkeys(["repeated items", "missing scores", "infinite scores"], 1),
        **dict.fromkeys(["seen or blocked items", "unavailable items", "overfull categories"], 1),
    }
