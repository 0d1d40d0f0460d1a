"""Numba kernels that encode, sum and hash the values of a column or a row."""

import numpy as np
import pyarrow as pa

from sparkred.engine.jit import compile_inline, compile_kernel
from sparkred.io.types import (
    factorize_column,
    get_string_bytes,
    get_string_offsets,
    is_numeric_or_temporal,
    to_float_array,
)
from sparkred.io.value_counts import get_index_or_default
from sparkred.preprocessing.shard import MISSING_CODE

FIXED_POINT_BITS = 52
HALF_BITS = FIXED_POINT_BITS // 2
HALF_MASK = (1 << HALF_BITS) - 1
SUM_LIMB_COUNT = 2  # a limb is one base 2**HALF_BITS digit of a multi-word integer
SQUARE_LIMB_COUNT = 4
TRANSPOSE_BLOCK_ROWS = 256  # this many rows of codes stay in the L1 cache
HASH_MULTIPLIER = 0x9E3779B97F4A7C15  # 2**64 divided by the golden ratio
HASH_SHIFT = 29
INFINITY_BITS = 0x7FF << 52
NAN_WORD = INFINITY_BITS + 1


@compile_kernel
def apply_lookup_table(
    indices: np.ndarray, validity_bitmap: np.ndarray, bit_offset: int, lookup_table: np.ndarray, output: np.ndarray
) -> None:
    """Set `output[row]` to `lookup_table[indices[row]]`, or to the last entry of `lookup_table` for a null.

    Args:
        indices: int32 [row], the indices of an Arrow dictionary array.
        validity_bitmap: uint8, Arrow's validity bits; empty if there are no nulls.
        bit_offset: The bit of row 0 in `validity_bitmap`.
        lookup_table: [dictionary size + 1].
        output: [row], of the same dtype as `lookup_table`.
    """
    null_index = len(lookup_table) - 1
    for row in range(len(indices)):
        output[row] = lookup_table[get_index_or_default(null_index, indices, validity_bitmap, bit_offset, row)]


@compile_kernel
def bin_values(values: np.ndarray, origin: float, width: float, bin_count: int, keys: np.ndarray) -> None:
    """Write the equal-width bin of each of `values` [row] to `keys` [row], or `MISSING_CODE` for NaN.

    There are `bin_count` bins of `width`, starting at `origin`. Values outside them go to the first or last bin.
    """
    for row in range(len(values)):
        position = (values[row] - origin) / width
        keys[row] = np.int32(min(max(position, 0.0), bin_count - 1.0)) if position == position else MISSING_CODE


@compile_kernel
def transpose_keys(keys: np.ndarray, start_row: int, stop_row: int, codes: np.ndarray) -> None:
    """Copy the code slots of `keys` [slot, row] to `codes` [row, code slot], from `start_row` up to `stop_row`."""
    for block_start in range(start_row, stop_row, TRANSPOSE_BLOCK_ROWS):
        for slot in range(codes.shape[1]):
            block_keys = keys[slot, block_start : min(block_start + TRANSPOSE_BLOCK_ROWS, stop_row)]
            block_codes = codes[block_start:]
            for row in range(len(block_keys)):
                block_codes[row, slot] = block_keys[row]


@compile_kernel
def compute_fixed_point_moments(values: np.ndarray, low: float, high: float, limbs: np.ndarray) -> None:
    """Sum the finite `values` and their squares in fixed point, so that the result is independent of their order.

    Args:
        values: float64 [row]. Each is clipped to [`low`, `high`] and mapped to [0, 2**FIXED_POINT_BITS].
        low: The lower clipping bound.
        high: The upper clipping bound, greater than `low`.
        limbs: int64 [6], the output: two limbs of the sum, then four of the sum of squares. Limb k of either has
            the weight 2 ** (k * HALF_BITS).
    """
    sum_0 = sum_1 = 0
    squares_0 = squares_1 = squares_2 = squares_3 = 0
    # Halving prevents overflow in the widest ranges, but would underflow in the narrowest.
    scale = 1.0 if high - low < np.inf else 0.5
    for value in values:
        if abs(value) < np.inf:
            fraction = (min(max(value, low), high) * scale - low * scale) / (high * scale - low * scale)
            fixed_point = np.int64(fraction * (1 << FIXED_POINT_BITS))
            high_bits = int(fixed_point >> HALF_BITS)
            low_bits = int(fixed_point & HALF_MASK)
            sum_0 += low_bits
            sum_1 += high_bits
            low_square = low_bits * low_bits
            cross_term = 2 * high_bits * low_bits
            high_square = high_bits * high_bits
            squares_0 += low_square & HALF_MASK
            squares_1 += (low_square >> HALF_BITS) + (cross_term & HALF_MASK)
            squares_2 += (cross_term >> HALF_BITS) + (high_square & HALF_MASK)
            squares_3 += high_square >> HALF_BITS
    limbs[0] = sum_0
    limbs[1] = sum_1
    limbs[2] = squares_0
    limbs[3] = squares_1
    limbs[4] = squares_2
    limbs[5] = squares_3


@compile_inline
def _update_hash(state: np.uint64, word: np.uint64) -> np.uint64:
    """Mix `word` into the hash `state` with one multiply-xorshift round."""
    state = (state ^ word) * np.uint64(HASH_MULTIPLIER)
    return state ^ (state >> np.uint64(HASH_SHIFT))


@compile_kernel
def hash_rows(code_words: np.ndarray, value_words: np.ndarray, hashes: np.ndarray) -> None:
    """Hash each row of `code_words` and `value_words`, both uint64 [row, word], into `hashes`, uint64 [row]."""
    for row in range(len(hashes)):
        state = np.uint64(1)
        for word in code_words[row]:
            state = _update_hash(state, word)
        for word in value_words[row]:
            state = _update_hash(state, word)
        hashes[row] = _update_hash(_update_hash(state, np.uint64(0)), np.uint64(0))


@compile_kernel
def _mix_float_bits(float_bits: np.ndarray, hashes: np.ndarray) -> None:
    """Mix `float_bits`, uint64 [row], into `hashes`, uint64 [row]. All NaNs count as one value, as do both zeros."""
    for row in range(len(hashes)):
        word = float_bits[row]
        magnitude = word << np.uint64(1)
        word = np.uint64(0) if magnitude == 0 else word
        word = np.uint64(NAN_WORD) if magnitude > np.uint64(INFINITY_BITS << 1) else word
        hashes[row] = _update_hash(_update_hash(hashes[row], word), np.uint64(1))


def mix_into_hashes(values: np.ndarray, hashes: np.ndarray) -> None:
    """Mix each of the float64 `values` into the uint64 hash of its row in `hashes`."""
    float_bits = np.ascontiguousarray(values).view(np.uint64)
    float_bits.flags.writeable = False  # Like an Arrow buffer, so that numba compiles the kernel only once.
    _mix_float_bits(float_bits, hashes)


@compile_kernel
def _hash_strings(offsets: np.ndarray, string_bytes: np.ndarray, hashes: np.ndarray) -> None:
    """Hash each string into `hashes` [string]. `offsets` [string + 1] delimits them in `string_bytes` [byte]."""
    for index in range(len(offsets) - 1):
        state = np.uint64(1)
        for byte in string_bytes[offsets[index] - offsets[0] : offsets[index + 1] - offsets[0]]:
            state = _update_hash(state, np.uint64(byte))
        hashes[index] = _update_hash(state, np.uint64(0))


def hash_values(column: pa.Array) -> np.ndarray:
    """Return a uint64 hash for each row of `column` that depends only on the row's value."""
    if not is_numeric_or_temporal(column.type):
        strings, indices = factorize_column(column.cast(pa.string()))
        hashes = np.zeros(len(strings) + 1, np.uint64)  # the last entry is the hash of null
        _hash_strings(get_string_offsets(strings), np.frombuffer(get_string_bytes(strings), np.uint8), hashes)
        return hashes[indices.fill_null(-1).to_numpy()]
    if column.type in (pa.int64(), pa.uint64()):  # float64 cannot represent all of these exactly
        words = column.fill_null(0).to_numpy().copy()
    else:  # NaN has many bit patterns, so an arbitrary constant replaces it.
        words = np.nan_to_num(to_float_array(column), nan=np.pi)
    null_flags = np.asarray(column.is_null()).astype(np.uint64)
    hashes = np.empty(len(column), np.uint64)
    hash_rows(words.view(np.uint64)[:, None], null_flags[:, None], hashes)
    return hashes
