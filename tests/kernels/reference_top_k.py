"""Hypothesis strategies for top-K specifications, and a pure Python reference selection."""

from collections import Counter
from dataclasses import dataclass

import numpy as np
from hypothesis import strategies as st

from cfspark.kernels.top_k import CandidateIndex, RowConstraints
from tests.support import build_block

ROW_COUNT, COLUMN_COUNT = 3, 12
COLUMN = st.integers(0, COLUMN_COUNT - 1)
MOSTLY_TRUE = st.sampled_from([True, True, True, False])


def build_list_strategy(element, length):
    return st.lists(element, min_size=length, max_size=length)


@dataclass
class ReferenceTopK:
    k: int
    priority: list
    column_mask: list
    groups: list
    max_per_group: int
    excluded: list
    row_mask: list

    def build_row_constraints(self):
        return RowConstraints.create_constraints(
            ROW_COUNT, build_block(self.excluded), np.array(self.row_mask)
        )

    def build_candidate_index(self):
        vectors = map(np.array, (self.priority, self.column_mask, self.groups))
        return CandidateIndex.from_priority(self.k, *vectors, self.max_per_group)

    def rank_columns(self, scores):
        """Sort the columns of {column: score} by descending score, then by the tie rule."""
        return sorted(scores, key=lambda column: (-scores[column], -self.priority[column], column))

    def filter_eligible(self, row, columns):
        """Return the first k of `columns` that satisfy the constraints of `row`."""
        selected, group_counts = [], Counter()
        for column in columns:
            group = self.groups[column]
            is_full = (
                self.max_per_group and group >= 0 and group_counts[group] >= self.max_per_group
            )
            if (
                self.column_mask[column]
                and column not in self.excluded[row] + selected
                and not is_full
            ):
                selected.append(column)
                group_counts[group] += 1
        return selected[: self.k] if self.row_mask[row] else []

    def select_top_k(self, scores):
        """Return each row's [(column, score), ...], given a {column: score} for each row."""
        return [
            [
                (column, row_scores[column])
                for column in self.filter_eligible(row, self.rank_columns(row_scores))
            ]
            for row, row_scores in enumerate(scores)
        ]


TOP_K_SPECS = st.builds(
    ReferenceTopK,
    k=st.integers(1, 4) | st.just(COLUMN_COUNT + 1),
    priority=build_list_strategy(st.integers(0, 2), COLUMN_COUNT),
    column_mask=build_list_strategy(MOSTLY_TRUE, COLUMN_COUNT),
    groups=build_list_strategy(st.sampled_from([0, 0, 0, 1, 2, -1]), COLUMN_COUNT),
    max_per_group=st.integers(0, 2),
    excluded=build_list_strategy(st.lists(COLUMN, max_size=4), ROW_COUNT),
    row_mask=build_list_strategy(MOSTLY_TRUE, ROW_COUNT),
)
