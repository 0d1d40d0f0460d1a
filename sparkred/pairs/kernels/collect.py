"""Kernels that collect undiscerned pairs as signatures (the slots that discern a pair), and that count signatures."""

import numpy as np

from sparkred.engine.jit import compile_inline, compile_kernel, compile_subroutine
from sparkred.pairs.kernels.pair_lists import compute_discerning_mask, list_marked_pairs
from sparkred.pairs.kernels.simd import count_set_bits, count_trailing_zeros, transpose_bits
from sparkred.pairs.kernels.sweep import count_matrix_bits, filter_discerned_pairs
from sparkred.pairs.kernels.types import (
    BIT_INDEX_MASK,
    UNDISCERNED_COLUMN,
    WORD_BITS,
    WORD_SHIFT,
    CountBuffer,
    KernelParameters,
    PairQuery,
    SignatureBuffer,
    SortBuffers,
    SweepBuffers,
    TilePair,
)
from sparkred.preprocessing.shard import SLOTS_PER_VECTOR, EncodedValues

COLLECTED_COUNTER, SKIPPED_COUNTER = range(2)  # Indices into `SignatureBuffer.counters`.
MAX_SKIP_RATIO = 4  # Above this many skipped pairs per collected pair, sweeps remove the pairs to skip in bulk.
ALL_BITS_SET = -1


@compile_inline
def _stage_signatures(
    a: EncodedValues,
    b: EncodedValues,
    a_rows: np.ndarray,
    b_rows: np.ndarray,
    query: PairQuery,
    staging: np.ndarray,
    first_lane: int,
) -> None:
    """Write the signatures of the pairs `(a_rows[i], b_rows[i])` to `staging[:, first_lane + i]`.

    `staging` is uint8 [slot group + 1, lane]. Its last row becomes nonzero where a candidate slot discerns the pair.
    The outer loop is over slot groups, which keeps the inner loops short.
    """
    candidate_hits = staging[-1, first_lane:]
    for index in range(len(a_rows)):
        candidate_hits[index] = query.collects_all
    for group, candidate_bits in enumerate(query.candidate_mask):
        discerning_masks = staging[group, first_lane:]
        for index in range(len(a_rows)):
            discerning_masks[index] = compute_discerning_mask(a, a_rows[index], b, b_rows[index], query.radius, group)
        for index in range(len(a_rows)):
            candidate_hits[index] |= discerning_masks[index] & candidate_bits


@compile_kernel
def append_signatures(
    a: EncodedValues,
    b: EncodedValues,
    a_rows: np.ndarray,
    b_rows: np.ndarray,
    query: PairQuery,
    signatures: SignatureBuffer,
) -> bool:
    """Append to `signatures` each pair `(a_rows[i], b_rows[i])` that a candidate slot of `query` discerns.

    `a_rows` and `b_rows` are uint32 [pair]. Pairs are staged 64 at a time, one in each lane (bit position of a word),
    and then transposed into `signatures.bits`. The other pairs are counted as skipped.

    Returns:
        False if `signatures` overflowed.
    """
    staging = signatures.staging
    bits = signatures.bits
    row_pairs = signatures.row_pairs
    collected_count = signatures.counters[COLLECTED_COUNTER]
    capacity = WORD_BITS * (len(bits) - 1)
    start = 0
    fits = True
    while start < len(a_rows) and fits:
        word_index = collected_count >> WORD_SHIFT
        first_lane = collected_count & BIT_INDEX_MASK
        stop = min(start + WORD_BITS - first_lane, len(a_rows))
        _stage_signatures(a, b, a_rows[start:stop], b_rows[start:stop], query, staging, first_lane)
        if len(row_pairs):
            for index in range(stop - start):
                row_pairs[collected_count + index, 0] = a_rows[start + index]
                row_pairs[collected_count + index, 1] = b_rows[start + index]

        # Compact the lanes: overwrite each pair that no candidate discerns with the last staged pair.
        lane_count = first_lane + stop - start
        for lane in range(lane_count - 1, first_lane - 1, -1):
            if not staging[-1, np.uint64(lane)]:
                lane_count -= 1
                signatures.counters[SKIPPED_COUNTER] += 1
                if lane < lane_count:
                    for group in range(len(staging)):
                        staging[group, lane] = staging[group, lane_count]
                if len(row_pairs):
                    for side in range(2):
                        last_row = row_pairs[WORD_BITS * word_index + lane_count, side]
                        row_pairs[WORD_BITS * word_index + lane, side] = last_row

        fits = WORD_BITS * word_index + lane_count <= capacity
        collected_count = min(WORD_BITS * word_index + lane_count, capacity)
        start = stop
        if lane_count == WORD_BITS or start == len(a_rows):
            for group in range(len(staging) - 1):
                transpose_bits(staging, WORD_BITS * group, bits[word_index], SLOTS_PER_VECTOR * group)
            if lane_count < WORD_BITS:  # The unused lanes contain stale signatures.
                for slot in range(bits.shape[1]):
                    bits[word_index, slot] &= (1 << lane_count) - 1
    signatures.counters[COLLECTED_COUNTER] = collected_count
    return fits


@compile_subroutine
def collect_marked_pairs(
    a: EncodedValues,
    b: EncodedValues,
    row_indices: np.ndarray,
    tiles: TilePair,
    query: PairQuery,
    parameters: KernelParameters,
    sweep_buffers: SweepBuffers,
    sort_buffers: SortBuffers,
    unused_counts: CountBuffer,
    is_matrix_exact: bool,
    signatures: SignatureBuffer,
) -> bool:
    """Append the marked pairs of `tiles` to `signatures`, and return False if it overflowed.

    `is_matrix_exact` is the result of `mark_undiscerned_pairs`. `unused_counts` is only passed on, and not written.
    """
    counters = signatures.counters
    matrix = sweep_buffers.undiscerned_matrix
    tile_row = np.int64(0)
    sweep_cost = parameters.sweep_threshold * (tiles.a_row_count + tiles.b_row_count)
    can_prefilter = is_matrix_exact and count_matrix_bits(matrix, tiles) > sweep_cost
    while tile_row < tiles.a_row_count:
        if can_prefilter and counters[SKIPPED_COUNTER] > MAX_SKIP_RATIO * counters[COLLECTED_COUNTER]:
            can_prefilter = False
            # Unmark the rows that are already processed, so that their pairs are not counted as skipped twice.
            for word_index in range(tile_row * tiles.words_per_row):
                matrix[word_index] = 0
            filter_discerned_pairs(
                a, b, row_indices, tiles, query.candidate_slots, query, sweep_buffers, sort_buffers, unused_counts
            )
            counters[SKIPPED_COUNTER] += count_matrix_bits(sweep_buffers.scratch_matrix, tiles)
        pair_count, tile_row = list_marked_pairs(
            a, b, row_indices, tiles, query, sweep_buffers, tile_row, is_matrix_exact
        )
        a_rows = sweep_buffers.listed_a_rows[:pair_count]
        b_rows = sweep_buffers.listed_b_rows[:pair_count]
        if not append_signatures(a, b, a_rows, b_rows, query, signatures):
            return False
    return True


@compile_kernel
def count_undiscerned_signatures(bits: np.ndarray, selected_slots: np.ndarray, counts: np.ndarray) -> None:
    """Count the pairs in `bits` that none of `selected_slots` discerns.

    Args:
        bits: int64 [pair // 64, slot] signatures. An empty signature is padding.
        selected_slots: int64 slots.
        counts: int64 [1 + slot]. The number of those pairs is added to element 0, and the number of them that each
            slot discerns to the other elements.
    """
    gains = counts[1:]
    for slot_words in bits:
        discerned_lanes = 0
        occupied_lanes = 0
        for slot in selected_slots:
            discerned_lanes |= slot_words[np.uint64(slot)]
        if discerned_lanes != ALL_BITS_SET:
            for slot in range(len(slot_words)):
                occupied_lanes |= slot_words[slot]
                gains[slot] += count_set_bits(slot_words[slot] & ~discerned_lanes)
            counts[UNDISCERNED_COLUMN] += count_set_bits(occupied_lanes & ~discerned_lanes)


@compile_kernel
def copy_undiscerned_signatures(bits: np.ndarray, selected_slots: np.ndarray, output_bits: np.ndarray) -> None:
    """Copy the signatures that contain none of `selected_slots` from `bits` to the start of `output_bits`.

    Both arrays are int64 [pair // 64, slot]. `output_bits` must be zeroed and large enough.
    """
    copied_count = 0
    for slot_words in bits:
        pending_lanes = 0
        for word in slot_words:
            pending_lanes |= word
        for slot in selected_slots:
            pending_lanes &= ~slot_words[np.uint64(slot)]
        while pending_lanes:
            lane = count_trailing_zeros(pending_lanes)
            output_words = output_bits[copied_count >> WORD_SHIFT]
            for slot in range(len(slot_words)):
                output_words[slot] |= (slot_words[slot] >> lane & 1) << (copied_count & BIT_INDEX_MASK)
            copied_count += 1
            pending_lanes &= pending_lanes - 1
