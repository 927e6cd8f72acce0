"""Column tiling of the right operand B, so that a row's sums fit in the CPU cache."""

import math

import numpy as np

from cfspark.kernels.csr import CsrBlock

_CACHED_SUM_COUNT = 1 << 14
# Each tile rescans A and merges every row's top K again. Both costs are in multiplications.
_COST_PER_A_ENTRY = 32
_COST_PER_OUTPUT_ENTRY = 16


def choose_tile_width(
    slot_count: int,
    sum_count: int,
    flop_count: int,
    a_entry_count: int,
    output_entry_count: int,
    b: CsrBlock,
) -> int:
    """Return the number of slots per tile, where each slot has `sum_count` sums.

    The total overhead of the tiles does not exceed `flop_count`, the cost of the product itself.
    """
    overhead = _COST_PER_A_ENTRY * a_entry_count + _COST_PER_OUTPUT_ENTRY * output_entry_count
    tile_count = min(
        slot_count * sum_count // _CACHED_SUM_COUNT,
        flop_count // max(overhead, 1),
        # Each tile has an `indptr` element for every row of B. They must not outnumber the entries.
        len(b.indices) // max(len(b), 1),
    )
    return max(math.ceil(slot_count / max(tile_count, 1)), 1)


def stack_tiles(b: CsrBlock, slot_count: int, tile_width: int) -> CsrBlock:
    """Split `b`, whose column indices are slots, into tiles and concatenate them vertically."""
    if tile_width >= slot_count:
        return b
    rows = b.indices // np.int32(tile_width) * np.int32(len(b)) + b.row_indices
    tile_count = math.ceil(slot_count / tile_width)
    return CsrBlock.from_entries(tile_count * len(b), rows, b.indices, **b.data)
