"""The argument types and constants that the kernels share.

Terms:
    slot: The column index of an attribute in an encoded shard. Code slots (categorical) precede value slots (numeric).
    slot group: `SLOTS_PER_VECTOR` consecutive slots, which one vector instruction compares.
    key: A one-byte summary of a value: its category code, or its numeric bin.
    undiscerned pair: A pair of rows that no selected slot discerns.
    block: All pairs between two ranges of the row index buffer, side A and side B. In a self-join the two ranges are
        the same, and each unordered pair occurs once.
    rectangle: A block in which every pair is undiscerned.
    tile: At most `KernelParameters.tile_size` consecutive rows of one side of a block.
    marked pair: A pair whose bit is set in `SweepBuffers.undiscerned_matrix`.
    sweep: A bit-parallel comparison of all pairs of two tiles on one slot.

Kernels cast an index to uint64 to skip numba's check for negative indices. They cast a constant argument to int64 or
bool_, because numba would otherwise compile the callee again for that literal.
"""

from typing import NamedTuple

import numpy as np

# Bit `i` of a bitset is bit `i & BIT_INDEX_MASK` of word `i >> WORD_SHIFT`.
WORD_BITS = 64
WORD_SHIFT = 6
BIT_INDEX_MASK = 63

# The columns of a block on `SplitBuffers.stack`:
#   A_START to B_STOP: the ranges of the two sides in `SplitBuffers.row_indices`.
#   IS_SELF_JOIN: 1 if the block is the pairs within one range.
#   SPLIT_DEPTH: the number of selected slots that the block has been split on.
#   FREE_OFFSET: the start of the unused part of `SplitBuffers.row_indices`.
#   IS_SHARED: 1 until the block is assigned to one subtask.
A_START, A_STOP, B_START, B_STOP, IS_SELF_JOIN, SPLIT_DEPTH, FREE_OFFSET, IS_SHARED = range(8)

# The column of `CountBuffer.counts` for the undiscerned pairs. Column `1 + slot` counts those that `slot` discerns.
UNDISCERNED_COLUMN = 0


class PairQuery(NamedTuple):
    """A request to find, among the pairs that no selected slot discerns, those that each candidate slot discerns.

    Attributes:
        selected_slots: int64, in the order in which blocks are split.
        candidate_slots: int64, ascending.
        selected_mask: uint8 [slot group], with a bit for each selected slot.
        candidate_mask: uint8 [slot group], with a bit for each candidate slot.
        radius: float64 [value slot], including the rounding tolerance.
        key_counts: int64 [slot], the number of distinct keys.
        max_key_distance: int64 [slot]. Rows whose keys differ by more are discerned.
        selectivity: float64 [slot], the estimated fraction of pairs that the slot does not discern. It affects only
            the speed.
        split_slot_count: The number of leading `selected_slots` that are selective enough to split on.
        rectangle_depth: The split depth at which every block is a rectangle. It is -1 if a value slot is selected or
            required, because numeric bins do not decide whether a pair is discerned.
        euclidean: Whether a pair must also be within Euclidean distance 1, in radii, to be undiscerned.
        required_slots: int64, empty or one slot. Only the pairs that this slot discerns are counted.
        collects_all: Whether a collecting scan also keeps the pairs that no candidate slot discerns.
    """

    selected_slots: np.ndarray
    candidate_slots: np.ndarray
    selected_mask: np.ndarray
    candidate_mask: np.ndarray
    radius: np.ndarray
    key_counts: np.ndarray
    max_key_distance: np.ndarray
    selectivity: np.ndarray
    split_slot_count: int
    rectangle_depth: int
    euclidean: bool
    required_slots: np.ndarray
    collects_all: bool = False


class KernelParameters(NamedTuple):
    """The sizes and cost thresholds of one kernel call, and the subtask that it runs."""

    tile_size: int  # Rows on each side of one bit matrix.
    max_block_rows: int  # Rows on each side of the largest block whose sorted tiles fit in `SortBuffers`.
    split_threshold: float  # Pairs per row above which splitting a block is faster than sweeping it.
    sweep_threshold: float  # Pairs per row above which sweeping the candidates is faster than visiting each pair.
    sweep_cost_scale: float  # A factor on every estimate of a sweep's cost.
    max_assigned_block_pairs: float  # Pairs in the largest block that is assigned whole to one subtask.
    subtask_index: int


class SplitBuffers(NamedTuple):
    """Scratch arrays for splitting blocks."""

    row_indices: np.ndarray  # uint32 indices of shard rows. Each split copies its block to a higher offset.
    stack: np.ndarray  # int64 [block, column]: the pending blocks.
    stack_size: np.ndarray  # int64 [1]
    key_offsets: np.ndarray  # int64 [side, key]: where each key's rows start in `row_indices`.
    subtask_loads: np.ndarray  # float64 [subtask]: the estimated work assigned so far.


class SortBuffers(NamedTuple):
    """Output and scratch arrays for sorting the values of one slot."""

    values: np.ndarray  # float64: the sorted runs.
    source_indices: np.ndarray  # uint32: the index that each sorted value had in the list of rows that was sorted.
    scratch_values: np.ndarray
    scratch_source_indices: np.ndarray
    radix_entries: np.ndarray  # uint64: a radix key in the high half, and the index of its value in the low half.
    scratch_radix_entries: np.ndarray
    digit_offsets: np.ndarray  # uint32 [low or high digit, digit value]
    pending_ranges: np.ndarray  # int64 [range, 2]: a stack of ranges that are still to be sorted.


class SweepBuffers(NamedTuple):
    """Scratch arrays for processing one pair of tiles."""

    undiscerned_matrix: np.ndarray  # int64 [row of tile A * word]: a bitset over tile B for each row of tile A.
    scratch_matrix: np.ndarray  # The same shape as `undiscerned_matrix`.
    key_masks: np.ndarray  # int64 [key * word]: a bitset over tile B for each key.
    is_mask_nonempty: np.ndarray  # int64 [key]: 0 if that bitset is empty.
    run_lengths: np.ndarray  # int64 [tile * value slot]: the length of the sorted run, or -1 until it is sorted.
    listed_a_rows: np.ndarray  # uint32 [pair]: the output of `list_marked_pairs`.
    listed_b_rows: np.ndarray
    histogram: np.ndarray  # int32 [code slot, code]


class CountBuffer(NamedTuple):
    """The output array of a counting kernel.

    The counts for row `r` of side A are added to `counts[(r - row_offset) * row_stride]`. So `row_stride` is 1 for
    counts per row, and 0 for totals. With `b_groups`, it is the number of groups, and each pair is added at the offset
    of its row of side B. The query must then have no rectangles.
    """

    counts: np.ndarray  # int64 [row, 1 + slot]
    row_offset: int
    row_stride: int
    b_groups: np.ndarray = np.zeros(0, np.int32)  # int32 [row of shard B], or empty.


class TilePair(NamedTuple):
    """A tile of each side of a block: its range in the row index buffer, and the index of its sorted runs."""

    a_start: int
    a_row_count: int
    a_tile_index: int
    b_start: int
    b_row_count: int
    b_tile_index: int
    words_per_row: int  # Of the bit matrix.
    run_capacity: int  # Elements of `SortBuffers.values` that are reserved for one sorted run.


class SignatureBuffer(NamedTuple):
    """The output arrays of a collecting kernel. The signature of a pair is the set of slots that discern it."""

    bits: np.ndarray  # int64 [pair // 64, slot]: bit `pair % 64` is set if the slot discerns the pair.
    row_pairs: np.ndarray  # uint32 [pair, side], or empty if row indices are not collected.
    staging: np.ndarray  # uint8 [slot group + 1, pair % 64]. The last row is nonzero if a candidate discerns the pair.
    counters: np.ndarray  # int64 [2]: the pairs collected, and those skipped because no candidate discerns them.
