"""Kernels that count the marked pairs of two tiles: by sweeps if there are many, and otherwise one by one."""

import numpy as np

from sparkred.engine.jit import compile_inline, compile_subroutine
from sparkred.pairs.kernels.pair_lists import compute_discerning_mask, list_marked_pairs, prefetch_row
from sparkred.pairs.kernels.rectangles import get_count_index
from sparkred.pairs.kernels.simd import add_bits_to_counters, count_common_bits
from sparkred.pairs.kernels.sweep import count_matrix_bits, sweep_slot
from sparkred.pairs.kernels.types import (
    UNDISCERNED_COLUMN,
    CountBuffer,
    KernelParameters,
    PairQuery,
    SortBuffers,
    SweepBuffers,
    TilePair,
)
from sparkred.preprocessing.shard import SLOTS_PER_VECTOR, EncodedValues

MAX_PREFETCHED_VALUES = 64  # The hardware prefetcher loads the rest of a longer row.
SWEEP_COST_PER_WORD = 0.7  # In units of the cost of visiting one pair.


@compile_inline
def _compute_squared_distance(
    a_values: np.ndarray, b_values: np.ndarray, query: PairQuery, code_slot_count: int
) -> float:
    """Return the squared Euclidean distance, in radii, of two float64 [value slot] rows on the selected slots."""
    total = 0.0
    for slot in query.selected_slots:
        if slot >= code_slot_count:
            column = np.uint64(slot - code_slot_count)
            difference = (a_values[column] - b_values[column]) / query.radius[column]
            is_present = difference == difference  # NaN if either value is missing.
            total += difference * difference if is_present else 0.0
    return total


@compile_subroutine
def _count_listed_pairs(
    a: EncodedValues,
    b: EncodedValues,
    query: PairQuery,
    sweep_buffers: SweepBuffers,
    pair_count: int,
    output: CountBuffer,
) -> None:
    """Add the first `pair_count` pairs listed in `sweep_buffers`, and the slots that discern each, to `output`."""
    code_slot_count = a.codes.shape[1]
    radius = query.radius
    group_count = len(query.candidate_mask) if len(query.candidate_slots) else 0
    a_rows = sweep_buffers.listed_a_rows[:pair_count]
    b_rows = sweep_buffers.listed_b_rows[:pair_count]
    for index in range(pair_count):
        if group_count:
            prefetch_row(a, a_rows, index, MAX_PREFETCHED_VALUES)
            prefetch_row(b, b_rows, index, MAX_PREFETCHED_VALUES)
        a_row = a_rows[index]
        b_row = b_rows[index]
        group_offset = output.b_groups[b_row] if len(output.b_groups) else 0
        counts = output.counts[get_count_index(output, a_row) + np.uint64(group_offset)]
        compared_group_count = group_count
        if query.euclidean:
            a_values = a.values[a_row]
            b_values = b.values[b_row]
            squared_distance = _compute_squared_distance(a_values, b_values, query, code_slot_count)
            if squared_distance > 1:
                continue
            if group_count:
                # A value slot discerns the pair if it takes the distance above 1, so only code slots are compared.
                compared_group_count = code_slot_count // SLOTS_PER_VECTOR
                value_slot_counts = counts[1 + code_slot_count :]
                for column in range(len(radius)):
                    difference = (a_values[column] - b_values[column]) / radius[column]
                    value_slot_counts[column] += squared_distance + difference * difference > 1
        counts[UNDISCERNED_COLUMN] += 1
        for group in range(compared_group_count):
            discerning_mask = compute_discerning_mask(a, a_row, b, b_row, radius, group)
            add_bits_to_counters(counts, 1 + group * SLOTS_PER_VECTOR, discerning_mask)


@compile_subroutine
def count_marked_pairs(
    a: EncodedValues,
    b: EncodedValues,
    row_indices: np.ndarray,
    tiles: TilePair,
    query: PairQuery,
    parameters: KernelParameters,
    sweep_buffers: SweepBuffers,
    sort_buffers: SortBuffers,
    output: CountBuffer,
    is_matrix_exact: bool,
) -> None:
    """Add to `output` the undiscerned pairs of `tiles`, and the number of them that each candidate slot discerns.

    `is_matrix_exact` is the result of `mark_undiscerned_pairs`, which must have been called for `tiles`.
    """
    matrix = sweep_buffers.undiscerned_matrix
    sweep_cost = (
        parameters.sweep_threshold * (tiles.a_row_count + tiles.b_row_count)
        + parameters.sweep_cost_scale * SWEEP_COST_PER_WORD * tiles.a_row_count * tiles.words_per_row
    )
    is_sweep_cheaper = not len(query.candidate_slots) or count_matrix_bits(matrix, tiles) > sweep_cost
    if is_matrix_exact and is_sweep_cheaper and not query.euclidean and not len(output.b_groups):
        for tile_row in range(tiles.a_row_count):
            offset = tile_row * tiles.words_per_row
            marked_count = count_common_bits(matrix, offset, matrix, offset, tiles.words_per_row)
            count_index = get_count_index(output, row_indices[tiles.a_start + tile_row])
            output.counts[count_index, UNDISCERNED_COLUMN] += marked_count
        for slot in query.candidate_slots:
            sweep_slot(
                a, b, row_indices, tiles, slot, query, sweep_buffers, sort_buffers, matrix, output, np.bool_(True)
            )
    else:
        next_tile_row = int(np.int64(0))
        while next_tile_row < tiles.a_row_count:
            pair_count, next_tile_row = list_marked_pairs(
                a, b, row_indices, tiles, query, sweep_buffers, next_tile_row, is_matrix_exact
            )
            _count_listed_pairs(a, b, query, sweep_buffers, pair_count, output)
