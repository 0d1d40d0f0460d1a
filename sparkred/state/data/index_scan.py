"""Scan the segment indexes for the stored rows that may be indiscernible from some row of a batch.

A stored row matches a batch row if, in every column, its code lies in the batch row's code range. The scan uses
bitmaps: the batch rows are split into blocks of 64, and each (block, column, code) has a 64-bit row mask of the batch
rows that match that code. A second level of block masks lets a stored row skip the blocks that it cannot match.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numba.cpython.unsafe.numbers import trailing_zeros

from sparkred.engine.base import Engine
from sparkred.engine.jit import compile_inline, compile_kernel
from sparkred.io.dataset import Dataset, Partition, collect_table
from sparkred.io.types import is_numeric_or_temporal, to_float_array
from sparkred.preprocessing.layout import RADIUS_TOLERANCE_FACTOR
from sparkred.preprocessing.profile import Attribute
from sparkred.preprocessing.shard import MISSING_CODE
from sparkred.state.data.rows import RowFilteredPartition, load_column_indexes

BITS_PER_WORD = 64
BATCH_ROWS_PER_PASS = BITS_PER_WORD * BITS_PER_WORD  # A block mask has 64 blocks of 64 batch rows.
COLUMNS_PER_STEP = 8  # The masks of this many columns are intersected before each test for an empty result.
INITIAL_COLUMN_COUNT = 16


@compile_kernel
def _fill_code_masks(code_ranges: np.ndarray, row_masks: np.ndarray, block_masks: np.ndarray) -> None:
    """Fill `row_masks` and `block_masks`, which must be zero, from the `code_ranges` of the batch rows.

    Args:
        code_ranges: uint8, shape (columns, 2, batch rows). The first and the last code that each batch value matches.
        row_masks: uint64, shape (blocks, columns, 256). Bit i is set if row i of the block matches the code.
        block_masks: uint64, shape (columns, 256). Bit i is set if any row of block i matches the code.
    """
    for column in range(len(code_ranges)):
        # Toggle each row's bit at both ends of its range. The prefix XOR below then sets it throughout the range.
        for row in range(code_ranges.shape[2]):
            masks_by_code = row_masks[row // BITS_PER_WORD, column]
            row_bit = np.uint64(1) << np.uint64(row % BITS_PER_WORD)
            masks_by_code[code_ranges[column, 0, row]] ^= row_bit
            masks_by_code[code_ranges[column, 1, row] + 1] ^= row_bit
        for block in range(len(row_masks)):
            masks_by_code = row_masks[block, column]
            for code in range(1, MISSING_CODE):
                masks_by_code[code] ^= masks_by_code[code - 1]
            masks_by_code[MISSING_CODE] = ~np.uint64(0)  # A missing stored value matches every batch row.
            for code in range(MISSING_CODE + 1):
                block_masks[column, code] |= np.uint64(masks_by_code[code] != 0) << np.uint64(block)


@compile_inline
def _intersect_masks(masks: np.ndarray, codes: np.ndarray, first_column: int, row: int) -> np.uint64:
    """Return the bitwise AND of the masks of the codes of `row`, over `COLUMNS_PER_STEP` columns from `first_column`.

    `masks` has shape (columns, 256), and `codes` has shape (columns, stored rows).
    """
    intersection = ~np.uint64(0)
    for offset in range(COLUMNS_PER_STEP):
        column = np.uint64(first_column + offset)
        intersection &= masks[column, codes[column, np.uint64(row)]]
    return intersection


@compile_kernel
def _mark_candidate_rows(
    codes: np.ndarray,
    row_masks: np.ndarray,
    block_masks: np.ndarray,
    candidate_blocks: np.ndarray,
    is_candidate: np.ndarray,
) -> None:
    """Set `is_candidate` for each stored row whose `codes` match some batch row in every column.

    For 64 stored rows at a time, the outer loop is over blocks. A loop over the candidate blocks of each row would
    cause a branch misprediction per row.

    Args:
        codes: uint8, shape (columns, stored rows). The number of columns is a multiple of `COLUMNS_PER_STEP`.
        row_masks: uint64, shape (blocks, columns, 256), from `_fill_code_masks`.
        block_masks: uint64, shape (columns, 256), from `_fill_code_masks`.
        candidate_blocks: uint64, shape (64,). A scratch array for the blocks that each stored row may match.
        is_candidate: bool, shape (stored rows,). The output; items that are already set stay set.
    """
    for start in range(0, len(is_candidate), BITS_PER_WORD):
        candidate_blocks[:] = 0
        for row in range(start, min(start + BITS_PER_WORD, len(is_candidate))):
            candidate_blocks[row - start] = _intersect_masks(block_masks, codes, 0, row)
        for block in range(len(row_masks)):
            block_row_masks = row_masks[block]
            pending_rows = np.uint64(0)  # Bit i is set if stored row `start + i` may match this block.
            for offset in range(BITS_PER_WORD):
                pending_rows |= (candidate_blocks[offset] >> np.uint64(block) & np.uint64(1)) << np.uint64(offset)
            while pending_rows:
                row = start + np.int64(trailing_zeros(pending_rows))  # type: ignore[call-arg, assignment]
                pending_rows &= pending_rows - np.uint64(1)  # Clear the lowest set bit.
                matching_batch_rows = ~np.uint64(0)
                first_column = 0
                while matching_batch_rows and first_column < len(codes):
                    matching_batch_rows &= _intersect_masks(block_row_masks, codes, first_column, row)
                    first_column += COLUMNS_PER_STEP
                if matching_batch_rows:
                    is_candidate[row] = True


def _compute_candidate_mask(codes: np.ndarray, code_ranges: np.ndarray) -> np.ndarray:
    """Return, for each stored row, whether its `codes` lie in the `code_ranges` of some batch row in every column.

    `codes` has shape (columns, stored rows), and `code_ranges` has shape (columns, 2, batch rows).
    """
    is_candidate = np.zeros(codes.shape[1], bool)
    for start in range(0, code_ranges.shape[2], BATCH_ROWS_PER_PASS):
        pass_ranges = np.ascontiguousarray(code_ranges[:, :, start : start + BATCH_ROWS_PER_PASS])
        block_count = math.ceil(pass_ranges.shape[2] / BITS_PER_WORD)
        masks = np.zeros((1 + block_count, len(codes), MISSING_CODE + 1), np.uint64)
        block_masks = masks[0]
        row_masks = masks[1:]
        _fill_code_masks(pass_ranges, row_masks, block_masks)
        _mark_candidate_rows(codes, row_masks, block_masks, np.empty(BITS_PER_WORD, np.uint64), is_candidate)
    return is_candidate


def _choose_next_column_count(column_count: int) -> int:
    """Return `column_count` increased by about half, in multiples of `COLUMNS_PER_STEP`."""
    additional_steps = column_count // 2 // COLUMNS_PER_STEP
    return max(INITIAL_COLUMN_COUNT, column_count + additional_steps * COLUMNS_PER_STEP)


def _extend_columns(codes: np.ndarray, code_ranges: np.ndarray, added_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return `codes` and `code_ranges` with `added_count` more columns, which the caller must fill.

    Both are padded to a multiple of `COLUMNS_PER_STEP` with columns of missing values, which match every batch row.
    """
    old_count, row_count = codes.shape
    padding_count = -added_count % COLUMNS_PER_STEP
    extended_codes = np.empty((old_count + added_count + padding_count, row_count), np.uint8)
    extended_codes[:old_count] = codes
    extended_codes[old_count + added_count :] = MISSING_CODE
    added_ranges = np.zeros((added_count + padding_count, *code_ranges.shape[1:]), np.uint8)
    return extended_codes, np.concatenate([code_ranges, added_ranges])


def _scan_segment_index(
    get_batch: Callable[[], pa.Table], radii: Mapping[str, float | None], partition: Partition
) -> Partition:
    """Return the rows of the segment `partition` whose codes match some row of the result of `get_batch`.

    The index is read in rounds of columns, and only while candidate rows remain. `radii` has the radius of each
    attribute, or None for a categorical one. The batch's column that is not in `radii` is the label's null mask.
    """
    assert isinstance(partition, RowFilteredPartition)
    batch = get_batch()
    column_names = batch.column_names
    candidate_indices = np.arange(partition.raw_partition.row_count)
    codes = np.empty((0, len(candidate_indices)), np.uint8)
    code_ranges = np.empty((0, 2, batch.num_rows), np.uint8)
    while len(candidate_indices) and len(codes) < len(column_names):
        loaded_count = len(codes)
        next_names = column_names[loaded_count : _choose_next_column_count(loaded_count)]
        codes, code_ranges = _extend_columns(codes, code_ranges, len(next_names))
        column_indexes = load_column_indexes(partition.raw_partition, next_names)
        for column, (name, column_index) in enumerate(zip(next_names, column_indexes, strict=True), loaded_count):
            candidate_codes = column_index.codes[candidate_indices] if loaded_count else column_index.codes
            batch_values = batch[name].chunk(0)
            if name in radii:
                codes[column] = candidate_codes
                code_ranges[column] = column_index.compute_code_ranges(batch_values, radii[name])
            else:  # A labeled row never forms a pair with an unlabeled one, so the null masks must be equal.
                codes[column] = candidate_codes == MISSING_CODE
                code_ranges[column] = batch_values
        retained_indices = np.flatnonzero(_compute_candidate_mask(codes, code_ranges))
        codes = codes.take(retained_indices, axis=1)
        candidate_indices = candidate_indices[retained_indices]
    return partition.select_raw_indices(candidate_indices)


def _count_discerned_adjacent_pairs(column: pa.Array, attribute: Attribute) -> int:
    """Count the pairs of consecutive values in `column` that `attribute` discerns, to estimate its selectivity."""
    if not attribute.numeric:
        if column.type == pa.null():
            return 0
        return int(pc.sum(pc.not_equal(column[1:], column[:-1])).as_py() or 0)
    if not is_numeric_or_temporal(column.type):
        return 0
    with np.errstate(invalid="ignore", over="ignore"):
        distances = np.abs(np.diff(to_float_array(column)))
        return int((distances > attribute.radius).sum())


def _build_scan_table(batch: Dataset, attributes: Sequence[Attribute], label_column: str | None) -> pa.Table:
    """Collect `batch` as a sorted table: the null mask of `label_column`, then `attributes`, most selective first."""
    label_columns = [] if label_column is None else [label_column]
    table = collect_table(batch, [*label_columns, *(attribute.name for attribute in attributes)]).combine_chunks()
    sorted_attributes = sorted(
        attributes, key=lambda attribute: -_count_discerned_adjacent_pairs(table[attribute.name].chunk(0), attribute)
    )
    columns = {name: table[name].is_null() for name in label_columns}
    columns |= {attribute.name: table[attribute.name] for attribute in sorted_attributes}
    # Sorting puts similar rows in the same block, so the scan skips most blocks.
    sort_keys = [(name, "ascending") for name in list(columns)[:COLUMNS_PER_STEP]]
    return pa.table(columns).sort_by(sort_keys).combine_chunks()


def find_candidate_rows(
    stored: Dataset, batch: Dataset, attributes: Sequence[Attribute], label_column: str | None, engine: Engine
) -> Dataset:
    """Return a superset of the `stored` rows that `attributes` do not discern from some row of `batch`.

    Rows are compared only if both have a value in `label_column` or neither has. Every task reads all of `batch`,
    so it must be small.
    """
    if not batch.row_count:
        return replace(stored, partitions=[])
    build_batch = partial(_build_scan_table, batch, attributes, label_column)
    batch_table = None if engine.has_distributed_input else build_batch()
    radii = {
        attribute.name: attribute.radius * RADIUS_TOLERANCE_FACTOR if attribute.numeric else None
        for attribute in attributes
    }
    scan_segment = partial(_scan_segment_index, build_batch if batch_table is None else lambda: batch_table, radii)
    partitions = engine.map_tasks(scan_segment, stored.partitions, "Scanning indexes")
    return replace(stored, partitions=[partition for partition in partitions if partition.row_count])
