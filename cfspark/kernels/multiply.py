"""The product of two sparse blocks: prepares the operands and runs the kernel on each tile."""

from typing import NamedTuple

import numpy as np

from cfspark.kernels.accumulate import (
    Accumulator,
    Operand,
    PairScores,
    ProductWorkspace,
    ScoreThresholds,
    TopKBuffer,
    compile_product_kernel,
)
from cfspark.kernels.csr import CsrBlock
from cfspark.kernels.jit import compile_kernel
from cfspark.kernels.tables import IndexedRows
from cfspark.kernels.tiles import choose_tile_width, stack_tiles
from cfspark.kernels.top_k import CandidateIndex, RowConstraints, TopKWorkspace


class BlockProduct(NamedTuple):
    top_k: CsrBlock
    """The top K of each row, with the data arrays "value" and "overlap"."""
    pair_scores: np.ndarray
    """The score of each requested pair, or NaN where it has none."""


def multiply_blocks(
    accumulator: Accumulator,
    thresholds: ScoreThresholds,
    a: CsrBlock,
    b: IndexedRows[CsrBlock],
    row_values: np.ndarray | None,
    column_values: np.ndarray | None,
    constraints: RowConstraints,
    candidates: CandidateIndex,
    pairs: CsrBlock | None = None,
) -> BlockProduct:
    """Compute the top K of each row of a·b, and the scores of the entries of `pairs`.

    `row_values` and `column_values` are passed to `accumulator.finalize`; None means zeros.
    """
    pairs = CsrBlock.create_empty(len(a)) if pairs is None else pairs
    slot_count, sum_count = len(candidates.columns), accumulator.sum_count
    left = _build_operand(CsrBlock(a.indptr, b.find_positions(a.indices), a.data), np.uint32)
    right = CsrBlock(b.rows.indptr, candidates.slots[b.rows.indices], b.rows.data)
    if slot_count < len(candidates.slots):
        right = right.filter_entries(right.indices >= 0)

    def count_row_flops(right_indptr: np.ndarray) -> np.ndarray:
        right_lengths = np.diff(right_indptr).astype(np.int32)
        return _count_flops(a.indptr, left.indices, right_lengths) * constraints.row_mask

    flop_counts = count_row_flops(right.indptr)
    capacity = int(np.minimum(flop_counts, candidates.k).sum())
    tile_width = choose_tile_width(
        slot_count, sum_count, int(flop_counts.sum()), len(a.indices), capacity, right
    )
    # The kernel is bound by reading B from memory, so its indices use the narrowest type.
    index_type = np.uint16 if slot_count <= 1 << 16 else np.uint32
    tiles = _build_operand(stack_tiles(right, slot_count, tile_width), index_type)
    contributor_capacity = flop_counts.max(initial=0) if thresholds.max_contributors else 0
    workspace = ProductWorkspace(
        sums=np.zeros(slot_count * sum_count),
        candidate_slots=np.empty(slot_count + 1, np.uint32),
        candidate_scores=np.empty(slot_count),
        candidate_overlaps=np.empty(slot_count, np.int32),
        exceeds_limit=np.empty(slot_count, np.bool_),
        contributors=np.empty((contributor_capacity, 2), np.uint64),
        rank_offsets=np.empty(tiles.ranks.max(initial=0) + 2, np.int64),
    )
    pair_scores = np.full(len(pairs.indices), np.nan)
    common_arguments = (
        np.zeros(len(a)) if row_values is None else row_values.astype(np.float64),
        np.zeros(slot_count) if column_values is None else column_values[candidates.columns] * 1.0,
        thresholds,
        constraints,
        candidates,
        TopKWorkspace.allocate_for(candidates),
        workspace,
        PairScores(pairs.indptr, candidates.slots[pairs.indices], pair_scores),
    )
    multiply_tile = compile_product_kernel(accumulator, thresholds.max_contributors > 0)
    top_k = TopKBuffer.allocate_empty(len(a), 0)
    for tile_index, start in enumerate(range(0, slot_count, tile_width)):
        tile = tiles._replace(indptr=tiles.indptr[tile_index * len(right) :][: len(right) + 1])
        tile_slots = np.arange(start, min(start + tile_width, slot_count), dtype=np.uint32)
        flop_counts = flop_counts if tile_width == slot_count else count_row_flops(tile.indptr)
        previous, top_k = top_k, TopKBuffer.allocate_empty(len(a), capacity)
        multiply_tile(left, tile, tile_slots, flop_counts, *common_arguments, previous, top_k)
    end = top_k.indptr[-1]
    data = {"value": top_k.scores[:end], "overlap": top_k.overlaps[:end]}
    columns = candidates.columns[top_k.slots[:end]]
    return BlockProduct(CsrBlock(top_k.indptr, columns, data), pair_scores)


@compile_kernel
def _count_flops(indptr: np.ndarray, indices: np.ndarray, right_lengths: np.ndarray) -> np.ndarray:
    """Return the number of multiplications for each row of the left operand."""
    flop_counts = np.zeros(len(indptr) - 1, np.int64)
    for row in range(len(flop_counts)):
        for entry in range(indptr[row], indptr[row + 1]):
            flop_counts[row] += right_lengths[indices[entry]]
    return flop_counts


def _build_operand(block: CsrBlock, index_type: type[np.unsignedinteger]) -> Operand:
    # With unsigned indices, Numba omits its check for negative ones.
    indices = block.indices
    return Operand(
        indptr=block.indptr.view(np.uint64),
        indices=indices.view(index_type) if index_type is np.uint32 else indices.astype(index_type),
        values=block.data.get("value", np.empty(0)).astype(np.float64, copy=False),
        ranks=block.data.get("rank", np.empty(0, np.int32)),
    )
