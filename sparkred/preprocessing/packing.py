"""Pack encoded rows for a shuffle: each value once, in the narrowest type that represents its column exactly."""

from collections.abc import Sequence
from itertools import batched
from typing import NamedTuple

import numpy as np

from sparkred.preprocessing.layout import ShardLayout
from sparkred.preprocessing.shard import UNLABELED, Shard

NARROW_TYPES = (np.uint8, np.uint16, np.float32)  # In an integer type, the largest value means missing.
PROBED_VALUE_COUNT = 64  # The first values rule out most types.


def downcast_integers(values: np.ndarray) -> np.ndarray:
    """Return the non-negative integers `values` in the narrowest unsigned type."""
    return values.astype(np.min_scalar_type(values.max(initial=0)))


def _cast_floats(values: np.ndarray, dtype: type) -> np.ndarray:
    """Cast the float64 `values` to `dtype`, which may be lossy."""
    if np.issubdtype(dtype, np.integer):
        values = np.where(np.isnan(values), np.iinfo(dtype).max, values)
    with np.errstate(invalid="ignore", over="ignore"):
        return values.astype(dtype, copy=False)


def _restore_floats(values: np.ndarray) -> np.ndarray:
    """Invert `_cast_floats`."""
    if np.issubdtype(values.dtype, np.integer):
        return np.where(values == np.iinfo(values.dtype).max, np.nan, values)
    return values.astype(np.float64, copy=False)


def _downcast_floats(values: np.ndarray) -> np.ndarray:
    """Return the float64 `values` in the first of `NARROW_TYPES` that loses nothing, or else unchanged."""
    for dtype in NARROW_TYPES:
        probes = (values[:PROBED_VALUE_COUNT], values)
        if all(np.array_equal(_restore_floats(_cast_floats(probe, dtype)), probe, equal_nan=True) for probe in probes):
            return _cast_floats(values, dtype)
    return values


class PackedRows(NamedTuple):
    """The labels and attribute values of some rows, without keys and padding."""

    labels: np.ndarray  # [row], counted from `UNLABELED`
    codes: np.ndarray  # uint8 [code slot, row]
    value_groups: Sequence[tuple[np.ndarray, np.ndarray]]  # for each type, its value slots and their [slot, row] values

    @classmethod
    def from_shard(cls, shard: Shard, layout: ShardLayout) -> PackedRows:
        """Pack the rows of `shard`, which has `layout`."""
        code_count = np.count_nonzero(layout.slots < layout.code_slot_count)
        value_columns = np.ascontiguousarray(shard.encoded.values[:, : len(layout.slots) - code_count].T)
        columns_by_type: dict[np.dtype, dict[int, np.ndarray]] = {}
        for value_slot, column in enumerate(map(_downcast_floats, value_columns)):
            columns_by_type.setdefault(column.dtype, {})[value_slot] = column
        value_groups = [(np.array(list(group)), np.stack(list(group.values()))) for group in columns_by_type.values()]
        return cls(downcast_integers(shard.labels - UNLABELED), shard.encoded.keys[:code_count], value_groups)

    @classmethod
    def from_arrays(cls, arrays: Sequence[np.ndarray]) -> PackedRows:
        """Restore the rows from the `arrays` that `take_arrays` returned."""
        labels, codes, *group_arrays = arrays
        return cls(labels, codes, [(slots, values) for slots, values in batched(group_arrays, 2, strict=True)])

    def take_arrays(self, row_indices: np.ndarray) -> list[np.ndarray]:
        """Return the rows at `row_indices` as a flat list of arrays."""
        arrays = [self.labels.take(row_indices), self.codes.take(row_indices, axis=1)]
        for value_slots, values in self.value_groups:
            arrays += [value_slots, values.take(row_indices, axis=1)]
        return arrays


def unpack_rows(parts: Sequence[PackedRows], layout: ShardLayout) -> Shard:
    """Return one shard with `layout` that has the rows of all `parts`, in order."""
    encoded, labels = layout.allocate_arrays(sum(len(part.labels) for part in parts))
    start = 0
    for part in parts:
        row_slice = slice(start, start + len(part.labels))
        labels[row_slice] = part.labels.astype(np.int32) + UNLABELED
        encoded.keys[: len(part.codes), row_slice] = part.codes
        value_columns = np.full((len(layout.radius), len(part.labels)), np.nan)
        for value_slots, values in part.value_groups:
            value_columns[value_slots] = _restore_floats(values)
        layout.store_values(value_columns, encoded, row_slice)
        start = row_slice.stop
    return Shard(encoded, labels)
