"""The top-level kernel of a scan, which processes each block of pairs with the cheapest technique that applies.

- Split, if the block is large: group both sides by the key of a selected slot. Only equal or adjacent keys, and missing
  values, can still form undiscerned pairs (`split`).
- Rectangle, if every pair is undiscerned: count in linear time, by a histogram or a merge (`rectangles`).
- Sweep, if many pairs are undiscerned: store two tiles' pairs as a bit matrix, and count by AND and popcount (`sweep`).
- List, if few are: compare the two rows of each pair, on eight slots at a time (`pair_lists`).
"""

from sparkred.engine.jit import compile_inline, compile_kernel
from sparkred.pairs.kernels.collect import SKIPPED_COUNTER, collect_marked_pairs
from sparkred.pairs.kernels.count import count_marked_pairs
from sparkred.pairs.kernels.rectangles import count_rectangle_pairs
from sparkred.pairs.kernels.split import pop_next_block, split_block_in_half
from sparkred.pairs.kernels.sweep import get_tile_pair, initialize_block_tiles, mark_undiscerned_pairs
from sparkred.pairs.kernels.types import (
    UNDISCERNED_COLUMN,
    CountBuffer,
    KernelParameters,
    PairQuery,
    SignatureBuffer,
    SortBuffers,
    SplitBuffers,
    SweepBuffers,
)
from sparkred.preprocessing.shard import EncodedValues


@compile_inline
def _pop_candidate_total(output: CountBuffer, query: PairQuery) -> int:
    """Return the sum of the candidate slots' totals in `output`, and reset them to 0."""
    total = 0
    for slot in query.candidate_slots:
        total += output.counts[0, 1 + slot]
        output.counts[0, 1 + slot] = 0
    return total


@compile_kernel
def traverse_blocks(
    a: EncodedValues,
    b: EncodedValues,
    query: PairQuery,
    parameters: KernelParameters,
    split_buffers: SplitBuffers,
    sweep_buffers: SweepBuffers,
    sort_buffers: SortBuffers,
    output: CountBuffer,
    doubled_output: CountBuffer,
    signatures: SignatureBuffer,
    is_collecting: bool,
) -> bool:
    """Count or collect the undiscerned pairs of the blocks on `split_buffers.stack`.

    Args:
        a: The shard of side A.
        b: The shard of side B.
        query: The selected and candidate slots.
        parameters: Sizes and cost thresholds.
        split_buffers: The blocks to process, and scratch space.
        sweep_buffers: Scratch space.
        sort_buffers: Scratch space.
        output: Receives int64 [row, 1 + slot] counts.
        doubled_output: Receives int64 [1, 1 + slot] totals of self-join rectangles, with each pair counted twice.
        signatures: Receives the pairs if `is_collecting`.
        is_collecting: Whether to collect signatures. The two count buffers are then scratch space.

    Returns:
        False if the scan stopped because `signatures` overflowed.
    """
    row_indices = split_buffers.row_indices
    while True:
        block = pop_next_block(a.keys, b.keys, query, parameters, split_buffers)
        a_start, a_stop, b_start, b_stop, is_self_join, depth = block
        a_count = a_stop - a_start
        b_count = b_stop - b_start
        if not a_count:
            return True
        max_side_rows = max(a_count, b_count)
        is_dense = 2 * a_count * b_count > parameters.sweep_threshold * (a_count + b_count)
        if is_collecting:
            is_large = max_side_rows > parameters.tile_size
        else:
            is_large = max_side_rows > parameters.max_block_rows or is_dense

        if depth == query.rectangle_depth and is_large:
            a_rows = row_indices[a_start:a_stop]
            b_rows = row_indices[b_start:b_stop]
            rectangle_output = doubled_output if is_self_join else output
            count_rectangle_pairs(
                a, a_rows, b, b_rows, is_self_join, query, sweep_buffers.histogram, sort_buffers, rectangle_output
            )
            if not is_collecting:
                # A self-join has also paired each row with itself.
                doubled_output.counts[0, UNDISCERNED_COLUMN] -= a_count * is_self_join
                continue
            # Skip a rectangle in which no candidate discerns a pair, so that many equal rows are never enumerated.
            if not _pop_candidate_total(rectangle_output, query) and not query.collects_all:
                pair_count = a_count * (a_count - 1) // 2 if is_self_join else a_count * b_count
                signatures.counters[SKIPPED_COUNTER] += pair_count
                continue
            if max_side_rows > parameters.max_block_rows:
                split_block_in_half(split_buffers, block, len(row_indices))
                continue

        tile_pair_count = initialize_block_tiles(block, parameters, a.values.shape[1], sweep_buffers)
        for tile_pair_index in range(tile_pair_count):
            tiles = get_tile_pair(block, parameters, tile_pair_index)
            if not tiles.a_row_count:
                continue
            is_exact = mark_undiscerned_pairs(
                a, b, row_indices, block, tiles, query, parameters, sweep_buffers, sort_buffers, output
            )
            if not is_collecting:
                count_marked_pairs(
                    a, b, row_indices, tiles, query, parameters, sweep_buffers, sort_buffers, output, is_exact
                )
            elif not collect_marked_pairs(
                a, b, row_indices, tiles, query, parameters, sweep_buffers, sort_buffers, output, is_exact, signatures
            ):
                return False
