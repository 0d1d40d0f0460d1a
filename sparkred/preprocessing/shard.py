"""Encoded rows, in the memory layout of the counting kernels.

Each attribute has a *slot*, which is its column in a shard. The first slots are *code slots*: one byte per row, for
attributes with few categories. The others are *value slots*: one float64 per row, for numeric attributes and for those
with many categories (radius 0). Both groups of slots are padded with missing values to a multiple of the vector width.
"""

import json
import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from sparkred.engine.spill import SpillStore

SLOTS_PER_VECTOR = 8  # slots compared by one SIMD instruction
MISSING_CODE = 255  # the code and the key of a missing value
UNLABELED = -1
CACHE_LINE_BYTES = 64


def allocate_aligned(dtype: type, *shape: int) -> np.ndarray:
    """Allocate an uninitialized array of `dtype` and `shape` that is aligned to a cache line.

    A SIMD load that spans two cache lines runs at half speed.
    """
    byte_count = math.prod(shape) * np.dtype(dtype).itemsize
    buffer = np.empty(byte_count + CACHE_LINE_BYTES, np.uint8)
    offset = -buffer.ctypes.data % CACHE_LINE_BYTES
    return buffer[offset : offset + byte_count].view(dtype).reshape(shape)


class EncodedValues(NamedTuple):
    """The attribute values of a shard.

    Attributes:
        codes: uint8 [row, code slot], the index of each category.
        values: float64 [row, value slot], with NaN for missing.
        keys: uint8 [slot, row], the code or the bin of the value. Column-major, because splitting reads one slot.
    """

    codes: np.ndarray
    values: np.ndarray
    keys: np.ndarray


class DuplicateGroups(NamedTuple):
    """The rows of a shard, grouped by equal attribute values and label. Groups are ordered by label."""

    group_ids: np.ndarray  # uint32 [row]
    representative_rows: np.ndarray  # uint32 [group]: one row of the group

    def split_counts_by_bit(self, group_ids: np.ndarray) -> list[tuple[int, np.ndarray]]:
        """Count how often each group occurs in `group_ids`, and decompose the counts into powers of two.

        Returns:
            For each bit, its weight and the representative rows of the groups whose count has that bit set.
        """
        counts = np.bincount(group_ids, minlength=len(self.representative_rows))
        bit_count = max(1, int(counts.max()).bit_length())
        weights = (1 << bit for bit in range(bit_count))
        return [(weight, self.representative_rows[(counts & weight) > 0]) for weight in weights]


@dataclass(frozen=True)
class Shard:
    """Encoded rows and their labels, in memory."""

    encoded: EncodedValues
    labels: np.ndarray  # int32 [row]: a class index, or UNLABELED
    label_order: tuple[np.ndarray, np.ndarray] | None = None  # `rows_by_label` and `label_counts`, if precomputed
    duplicates: DuplicateGroups | None = None  # set only if many rows are duplicates

    def __post_init__(self) -> None:
        # Memory-mapped arrays are read-only, and numba would compile separately for writable and read-only arrays.
        for array in self.encoded:
            array.flags.writeable = False

    def __reduce__(self) -> tuple[type[Shard], tuple[EncodedValues, np.ndarray]]:
        return Shard, (self.encoded, self.labels)

    @property
    def row_count(self) -> int:
        """The number of rows, including duplicates."""
        return len(self.labels)

    @cached_property
    def rows_by_label(self) -> np.ndarray:
        """The row indices sorted by label, with unlabeled rows first."""
        if self.label_order:
            return self.label_order[0]
        return np.argsort(self.labels.astype(np.int16), kind="stable").astype(np.uint32)

    @cached_property
    def label_counts(self) -> np.ndarray:
        """The number of unlabeled rows, then the row count of each class up to the last one present."""
        if self.label_order:
            return self.label_order[1]
        return np.bincount(self.labels + 1, minlength=1)

    def take_rows(self, row_indices: np.ndarray) -> Shard:
        """Return a new shard with copies of the rows at `row_indices`."""
        codes, values, keys = self.encoded
        encoded = EncodedValues(codes.take(row_indices, 0), values.take(row_indices, 0), keys.take(row_indices, 1))
        return Shard(encoded, self.labels[row_indices])

    def to_weighted_rows(self, row_indices: np.ndarray) -> list[tuple[int, np.ndarray]]:
        """Express `row_indices`, which are sorted by label, as weighted lists of deduplicated rows.

        Returns:
            Pairs of a weight, which is a power of two, and row indices sorted by label. The weights of the lists that
            contain a row sum to the number of its duplicates in `row_indices`.
        """
        if self.duplicates is None:
            return [(1, row_indices)]
        if row_indices is self.rows_by_label:
            return self._all_weighted_rows
        return self.duplicates.split_counts_by_bit(self.duplicates.group_ids[row_indices])

    @cached_property
    def _all_weighted_rows(self) -> list[tuple[int, np.ndarray]]:
        """The result of `to_weighted_rows` for all rows, cached because every task of every pass needs it."""
        return self.duplicates.split_counts_by_bit(self.duplicates.group_ids) if self.duplicates else []

    @property
    def deduplicated_row_count(self) -> int:
        """The number of rows that the kernels process once duplicates are replaced by weights."""
        if not self.duplicates:
            return self.row_count
        return sum(len(row_indices) for _, row_indices in self.to_weighted_rows(self.rows_by_label))

    def load_shard(self) -> Shard:
        """Return this shard, so that it can be used like a `SpilledShard`."""
        return self


def concatenate_shards(shards: list[Shard]) -> Shard:
    """Return one shard with the rows of all `shards`, in order."""
    codes, values, keys = zip(*(shard.encoded for shard in shards), strict=True)
    encoded = EncodedValues(np.concatenate(codes), np.concatenate(values), np.concatenate(keys, axis=1))
    return Shard(encoded, np.concatenate([shard.labels for shard in shards]))


def pack_arrays(arrays: list[np.ndarray]) -> pa.Table:
    """Store numeric `arrays` in a table of one row, with one list column per array that is named for its shape."""
    columns = [pa.LargeListArray.from_arrays([0, array.size], array.reshape(-1)) for array in arrays]
    return pa.table(columns, names=[json.dumps(array.shape) for array in arrays])


def unpack_arrays(table: pa.Table) -> list[np.ndarray]:
    """Return the arrays that `pack_arrays` stored in `table`."""
    return [
        column.chunk(0).values.to_numpy().reshape(json.loads(shape_json))
        for shape_json, column in zip(table.column_names, table.columns, strict=True)
    ]


@dataclass(frozen=True)
class SpilledArrays:
    """A reference to NumPy arrays in a spill store."""

    spill_store: SpillStore
    name: str

    @classmethod
    def spill_arrays(cls, spill_store: SpillStore, arrays: list[np.ndarray]) -> SpilledArrays:
        """Write `arrays` to `spill_store`, and return a reference to them."""
        return cls(spill_store, spill_store.put_table(pack_arrays(arrays), is_encoded=True))

    def load_arrays(self) -> list[np.ndarray]:
        """Read the arrays from the spill store."""
        return unpack_arrays(self.spill_store.get_table(self.name))


@dataclass(frozen=True)
class SpilledShard:
    """A reference to a shard in a spill store, with the counts that planning needs without loading it."""

    arrays: SpilledArrays
    row_count: int
    label_counts: np.ndarray
    deduplicated_row_count: int

    @classmethod
    def spill_shard(cls, spill_store: SpillStore, shard: Shard) -> SpilledShard:
        """Write `shard` to `spill_store`, and return a reference to it."""
        arrays = [*shard.encoded, shard.labels, shard.rows_by_label, *(shard.duplicates or ())]
        spilled_arrays = SpilledArrays.spill_arrays(spill_store, arrays)
        return cls(spilled_arrays, shard.row_count, shard.label_counts, shard.deduplicated_row_count)

    def load_shard(self) -> Shard:
        """Read the shard from the spill store."""
        codes, values, keys, labels, rows_by_label, *duplicate_arrays = self.arrays.load_arrays()
        return Shard(
            EncodedValues(codes, values, keys),
            labels,
            label_order=(rows_by_label, self.label_counts),
            duplicates=DuplicateGroups(*duplicate_arrays) if duplicate_arrays else None,
        )


ShardHandle = Shard | SpilledShard
