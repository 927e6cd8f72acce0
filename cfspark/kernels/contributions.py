"""Each inner entry's contribution to a score, for accumulators linear in their last sum."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from cfspark.kernels.accumulate import Accumulator
from cfspark.kernels.csr import CsrBlock
from cfspark.kernels.jit import compile_kernel
from cfspark.kernels.tables import IndexedRows
from cfspark.kernels.top_k import select_largest

# Rows are processed in batches of about this many contributions, to bound memory.
_BATCH_ENTRY_COUNT = 1 << 22


class _SparsityPattern(NamedTuple):
    indptr: np.ndarray
    indices: np.ndarray


def compute_block_contributions(
    accumulator: Accumulator,
    max_contributors: int,
    max_count: int,
    a: CsrBlock,
    b: IndexedRows[CsrBlock],
    row_values: np.ndarray | None,
    column_values: np.ndarray | None,
    pairs: CsrBlock,
) -> CsrBlock:
    """Return a row for each entry of `pairs`: its `max_count` largest contributions.

    The column indices of the result are inner indices of the product a·b.
    """
    column_count = int(1 + max(b.rows.indices.max(initial=0), pairs.indices.max(initial=0)))
    a_pattern = _SparsityPattern(a.indptr, b.find_positions(a.indices))
    b_pattern = _SparsityPattern(b.rows.indptr, b.rows.indices)
    a_values, b_values, capacities = a.values, b.rows.values, a.lengths * pairs.lengths
    # Called from Python, the accumulator's functions broadcast over arrays.
    terms: Any = accumulator.terms
    finalize: Any = accumulator.finalize

    def compute_batch(rows: np.ndarray) -> CsrBlock:
        batch = pairs.take_rows(rows)
        pair_pattern = _SparsityPattern(batch.indptr, batch.indices)
        pair_indexes, a_entries, b_entries = _find_contributors(
            rows, a_pattern, b_pattern, pair_pattern, column_count, int(capacities[rows].sum())
        )
        block = CsrBlock.from_entries(
            len(batch.indices),
            pair_indexes,
            a.indices[a_entries],
            a_value=a_values[a_entries],
            b_value=b_values[b_entries],
            b_entry=b_entries,
        )
        if max_contributors and "rank" in b.rows.data:
            ranks = b.rows.data["rank"][block.data["b_entry"]]
            block = select_largest(block, -1.0 * ranks, max_contributors)
        block = block.truncate_rows(max_contributors) if max_contributors else block
        *other_terms, last_term = np.broadcast_arrays(
            *terms(block.data["a_value"], block.data["b_value"])
        )
        # Copied, because Numba triggers a FutureWarning on a view from `broadcast_arrays`.
        sums = [block.repeat_per_entry(block.sum_rows(term.copy())) for term in other_terms]
        row_value: Any = 0.0
        column_value: Any = 0.0
        if row_values is not None:
            row_value = block.repeat_per_entry(batch.repeat_per_entry(row_values[rows]))
        if column_values is not None:
            column_value = block.repeat_per_entry(column_values[batch.indices])
        with_entry, without_entry = (
            finalize((*sums, term), row_value, column_value, ())
            for term in (last_term, 0 * last_term)
        )
        return select_largest(block.with_data(), np.asarray(with_entry - without_entry), max_count)

    boundaries = 1 + np.flatnonzero(np.diff(np.cumsum(capacities) // _BATCH_ENTRY_COUNT))
    batches = np.split(np.arange(len(a)), boundaries)
    return CsrBlock.stack_rows([compute_batch(rows) for rows in batches])


@compile_kernel
def _find_contributors(
    rows: np.ndarray,
    a: _SparsityPattern,
    b: _SparsityPattern,
    pairs: _SparsityPattern,
    column_count: int,
    capacity: int,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return parallel arrays (pair, entry of A, entry of B), one element for each product term.

    Row n of `pairs` corresponds to row `rows[n]` of `a`.
    """
    pair_by_column = np.full(column_count, -1, np.int64)
    output, count = np.empty((3, capacity), np.int64), 0
    for index, row in enumerate(rows):
        start, stop = pairs.indptr[index], pairs.indptr[index + 1]
        for pair in range(start, stop):
            pair_by_column[pairs.indices[pair]] = pair
        for a_entry in range(a.indptr[row], a.indptr[row + 1] if stop > start else 0):
            inner = a.indices[a_entry]
            for b_entry in range(b.indptr[inner], b.indptr[inner + 1]):
                pair = pair_by_column[b.indices[b_entry]]
                if pair >= start:
                    output[0, count], output[1, count], output[2, count] = pair, a_entry, b_entry
                    count += 1
    return output[0, :count], output[1, :count], output[2, :count]
