"""Assign each attribute of a table a slot in its shards, and define the keys of its values."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from sparkred.preprocessing.kernels import bin_values, transpose_keys
from sparkred.preprocessing.profile import Profile
from sparkred.preprocessing.shard import MISSING_CODE, SLOTS_PER_VECTOR, EncodedValues, Shard, allocate_aligned

RADIUS_TOLERANCE_FACTOR = 1 + 1e-6  # absorbs rounding error, so that 0.4 - 0.3 does not exceed a radius of 0.1
MIN_BIN_WIDTH = 1e-300  # avoids division by zero in a constant column
BYTES_PER_VALUE_SLOT = 8
LABEL_BYTES_PER_ROW = 8  # the int32 label and the uint32 entry of `Shard.rows_by_label`


def _pad_slot_count(slot_count: int) -> int:
    """Round `slot_count` up to a multiple of `SLOTS_PER_VECTOR`."""
    return -(-slot_count // SLOTS_PER_VECTOR) * SLOTS_PER_VECTOR


@dataclass(frozen=True)
class ShardLayout:
    """The slot of each attribute in a shard, and how its values are binned into one-byte keys.

    Attributes:
        slots: [attribute], the slot of each attribute.
        code_slot_count: The number of code slots, including padding. The value slots follow them.
        radius: [value slot], the radius including `RADIUS_TOLERANCE_FACTOR`.
        bin_origin: [value slot]. A value's key is (value - bin_origin) // bin_width, clipped to the slot's keys.
        bin_width: [value slot].
        key_counts: [slot], the number of possible keys.
        key_radius: [slot]. Two rows whose keys differ by more than this are discernible.
        is_projection: Whether the rows have other attributes too, so that equal rows are not duplicates.
    """

    slots: np.ndarray
    code_slot_count: int
    radius: np.ndarray
    bin_origin: np.ndarray
    bin_width: np.ndarray
    key_counts: np.ndarray
    key_radius: np.ndarray
    is_projection: bool = False

    @property
    def row_bytes(self) -> int:
        """The size of one encoded row: its codes, values, keys and label."""
        value_bytes = BYTES_PER_VALUE_SLOT * len(self.radius)
        return self.code_slot_count + value_bytes + len(self.key_counts) + LABEL_BYTES_PER_ROW

    def get_radius(self, attribute: int) -> float:
        """Return the largest difference of two decoded values that `attribute` does not discern."""
        value_slot = self.slots[attribute] - self.code_slot_count
        return float(self.radius[value_slot]) if value_slot >= 0 else 0.0

    def decode_attributes(self, shard: Shard, attributes: Sequence[int]) -> np.ndarray:
        """Return float64 [attribute, row]: the numbers or category indices of `shard`, with NaN for missing."""
        slots = self.slots[list(attributes)]
        code_mask = slots < self.code_slot_count
        code_to_float = np.append(np.arange(MISSING_CODE), np.nan)
        values = np.empty((len(slots), shard.row_count))
        values[code_mask] = code_to_float[shard.encoded.keys[slots[code_mask]]]
        values[~code_mask] = shard.encoded.values.T[slots[~code_mask] - self.code_slot_count]
        return values

    def compare_rows(self, shard: Shard, row_pairs: np.ndarray) -> np.ndarray:
        """Return bool [pair, attribute]: whether the attribute discerns the pair of the [pair, 2] `row_pairs`."""
        attributes = range(len(self.slots))
        first_values, second_values = (
            self.decode_attributes(shard.take_rows(rows), attributes) for rows in row_pairs.T
        )
        with np.errstate(invalid="ignore", over="ignore"):
            return np.asarray(list(map(self.get_radius, attributes)) < np.abs(first_values - second_values).T)

    def allocate_arrays(self, row_count: int) -> tuple[EncodedValues, np.ndarray]:
        """Allocate uninitialized attribute arrays and labels for `row_count` rows."""
        codes = allocate_aligned(np.uint8, row_count, self.code_slot_count)
        values = allocate_aligned(np.float64, row_count, len(self.radius))
        keys = np.empty((len(self.key_counts), row_count), np.uint8)
        return EncodedValues(codes, values, keys), np.empty(row_count, np.int32)

    def store_values(self, value_columns: np.ndarray, encoded: EncodedValues, row_slice: slice) -> None:
        """Complete the rows `row_slice` of `encoded`, given the keys of their code slots and the other `value_columns`.

        `value_columns` is float64 [value slot, row], with NaN in the padding.
        """
        keys = encoded.keys[:, row_slice]
        keys[np.setdiff1d(np.arange(len(keys)), self.slots)] = MISSING_CODE
        for slot in self.slots[self.slots >= self.code_slot_count].tolist():
            value_slot = slot - self.code_slot_count
            origin = self.bin_origin[value_slot]
            bin_values(value_columns[value_slot], origin, self.bin_width[value_slot], self.key_counts[slot], keys[slot])
        encoded.values[row_slice] = value_columns.T
        transpose_keys(encoded.keys, row_slice.start, row_slice.stop, encoded.codes)

    @classmethod
    def from_profile(cls, profile: Profile, is_projection: bool = False) -> ShardLayout:
        """Assign each attribute of `profile` a code slot if its categories fit in a byte, and else a value slot."""
        category_counts = [
            None if attribute.numeric else len(profile.categories[attribute.name]) for attribute in profile.attributes
        ]
        code_mask = np.array([count is not None and count <= MISSING_CODE for count in category_counts], bool)
        code_slot_count = _pad_slot_count(int(code_mask.sum()))
        value_slot_count = _pad_slot_count(int((~code_mask).sum()))
        slots = np.where(code_mask, np.cumsum(code_mask), code_slot_count + np.cumsum(~code_mask)).astype(np.int64) - 1

        radius = np.zeros(value_slot_count)
        bin_origin = np.zeros(value_slot_count)
        bin_width = np.ones(value_slot_count)
        key_counts, key_radius = np.zeros((2, code_slot_count + value_slot_count), np.int64)
        for attribute, category_count, slot in zip(profile.attributes, category_counts, slots.tolist(), strict=True):
            if slot < code_slot_count:
                key_counts[slot] = category_count or 0
                continue
            value_slot = slot - code_slot_count
            value_range = category_count or attribute.high - attribute.low
            radius[value_slot] = attribute.radius * RADIUS_TOLERANCE_FACTOR
            bin_origin[value_slot] = attribute.low
            # Bins are slightly wider than the radius, so that rounding cannot put close values two bins apart.
            width = max(radius[value_slot] * RADIUS_TOLERANCE_FACTOR, value_range / (MISSING_CODE - 1), MIN_BIN_WIDTH)
            bin_width[value_slot] = min(width, np.finfo(float).max)
            key_counts[slot] = int(value_range / bin_width[value_slot]) + 1
            key_radius[slot] = 1 if attribute.radius > 0 else 0
        return cls(slots, code_slot_count, radius, bin_origin, bin_width, key_counts, key_radius, is_projection)
