"""Batches of rows, which keep a metric's temporary arrays small for any k."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from cfspark.kernels.csr import CsrBlock

MAX_BATCH_ENTRIES = 1 << 20


def split_rows(lengths: np.ndarray) -> Iterator[slice]:
    """Consecutive row ranges, at least one, of `MAX_BATCH_ENTRIES` entries plus one row at most."""
    boundaries = 1 + np.flatnonzero(np.diff(np.cumsum(lengths) // MAX_BATCH_ENTRIES))
    return (slice(*bounds) for bounds in pairwise([0, *boundaries.tolist(), len(lengths)]))


def slice_rows(matrix: CsrBlock, rows: slice) -> CsrBlock:
    """A range of rows, as a view without `data`."""
    indptr = matrix.indptr[rows.start : rows.stop + 1]
    return CsrBlock(indptr - indptr[0], matrix.indices[indptr[0] : indptr[-1]])
