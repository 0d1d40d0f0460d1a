"""Count the pairs of a sparse categorical table from its non-modal values: those that differ from the column's mode.

Without missing values, the selected attributes partition the rows into groups of equal rows, and the undiscerned pairs
are exactly the pairs within a group.
"""

from collections.abc import Collection
from functools import partial
from typing import NamedTuple

import numpy as np

from sparkred.engine.base import Engine
from sparkred.engine.jit import compile_kernel
from sparkred.engine.memory import SHARDS_FRACTION
from sparkred.pairs.blocks import LABELED_PAIRS, PAIR_TYPES, UNLABELED_PAIRS
from sparkred.pairs.kernels.types import UNDISCERNED_COLUMN
from sparkred.pairs.partitioning import ShardRef
from sparkred.pairs.planner import list_shard_refs
from sparkred.preprocessing.encoder import EncodedTable
from sparkred.preprocessing.layout import ShardLayout
from sparkred.preprocessing.profile import Profile
from sparkred.preprocessing.shard import MISSING_CODE, UNLABELED, ShardHandle

MIN_SPARSE_SELECTIVITY = 0.85  # The average attribute must fail to discern at least this fraction of the pairs.
MIN_SPARSE_ATTRIBUTES = 100
INDEX_BYTES_PER_VALUE = 32
KEY_BITS = 8  # A category id is `slot << KEY_BITS | key`.
KEY_MASK = (1 << KEY_BITS) - 1
SCRATCH_ARRAY_COUNT = 4


def estimate_non_modal_count(layout: ShardLayout, selectivity: np.ndarray, row_count: int) -> float:
    """Estimate the number of non-modal values in `row_count` rows from the [2, slot] `selectivity`.

    If a small fraction p of a column is non-modal, the column discerns about 2p of the pairs.
    """
    return float(row_count * (1 - selectivity[0][layout.slots]).sum() / 2)


def should_use_sparse_index(
    profile: Profile, layout: ShardLayout, selectivity: np.ndarray, row_count: int, engine: Engine
) -> bool:
    """Return whether the table is wide, categorical, complete and sparse, with an index that fits on the driver.

    In such a table, each attribute's slot equals its index.
    """
    if len(layout.slots) < MIN_SPARSE_ATTRIBUTES or len(layout.radius) or any(profile.missing_counts.values()):
        return False
    index_bytes = INDEX_BYTES_PER_VALUE * (row_count + estimate_non_modal_count(layout, selectivity, row_count))
    is_sparse = selectivity[0][layout.slots].mean() >= MIN_SPARSE_SELECTIVITY
    return bool(is_sparse and index_bytes <= engine.budget.get_available_bytes(SHARDS_FRACTION))


def _find_modal_keys(slot_count: int, handle: ShardHandle) -> np.ndarray:
    """Return the most frequent key of each of the first `slot_count` slots of a shard."""
    keys = handle.load_shard().encoded.keys[:slot_count]
    return np.array([np.bincount(slot_keys).argmax() for slot_keys in keys], np.uint8)


def _extract_non_modal_values(modal_keys: np.ndarray, shard_ref: ShardRef) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Convert a shard to sparse form, by omitting each value that is its column's most frequent category.

    `modal_keys` has the one-byte code (key) of that category for each encoded column (slot).

    Returns:
        The category id and table row index of each remaining value, and the labels of all rows of the shard.
    """
    shard = shard_ref.handle.load_shard()
    keys = shard.encoded.keys
    rows_by_slot = [np.flatnonzero(keys[slot] != modal_key) for slot, modal_key in enumerate(modal_keys)]
    category_ids = [keys[slot, rows] + np.int32(slot << KEY_BITS) for slot, rows in enumerate(rows_by_slot)]
    table_indices = shard_ref.to_table_indices(np.concatenate(rows_by_slot)).astype(np.uint32)
    return np.concatenate(category_ids), table_indices, shard.labels


class SparseColumnIndex(NamedTuple):
    """An inverted index, on the driver, from each non-modal category to its rows. Categories are ordered by slot."""

    row_indices: np.ndarray  # uint32 [non-modal value], grouped by category.
    row_offsets: np.ndarray  # [category + 1]: where each category starts in `row_indices`.
    category_offsets: np.ndarray  # [slot + 1]: the first category of each slot.
    labels: np.ndarray  # int32 [row]

    @classmethod
    def try_build(cls, table: EncodedTable) -> SparseColumnIndex | None:
        """Run the jobs that index `table`. Return None if it fails `should_use_sparse_index` or has a missing value."""
        engine = table.engine
        if not should_use_sparse_index(table.profile, table.layout, table.selectivity, table.row_count, engine):
            return None
        slot_count = len(table.layout.slots)
        title = "Building the sparse index"
        (modal_keys,) = engine.map_tasks(partial(_find_modal_keys, slot_count), table.shards[:1], title)
        results = engine.map_tasks(partial(_extract_non_modal_values, modal_keys), list_shard_refs(table), title)
        category_ids, row_indices, labels = map(np.concatenate, zip(*results, strict=True))
        if (modal_keys == MISSING_CODE).any() or (category_ids & KEY_MASK == MISSING_CODE).any():
            return None

        order = np.argsort(category_ids, kind="stable")
        distinct_ids, start_offsets = np.unique(category_ids[order], return_index=True)
        return cls(
            row_indices=row_indices[order],
            row_offsets=np.append(start_offsets, len(row_indices)),
            category_offsets=np.searchsorted(distinct_ids >> KEY_BITS, range(slot_count + 1)),
            labels=labels,
        )

    def compute_slot_totals(self, selected_attributes: Collection[int]) -> np.ndarray:
        """Return int64 [pair type, 1 + slot]: the undiscerned pairs of `selected_attributes`, then each slot's gain."""
        selected_slots = np.fromiter(selected_attributes, np.int64)
        # The labeled pairs are all pairs of labeled rows, minus those within one class.
        totals = self._count_within_groups(selected_slots, self.labels != UNLABELED)
        same_class_totals = self._count_within_groups(selected_slots, self.labels - UNLABELED)
        totals[LABELED_PAIRS] -= same_class_totals[LABELED_PAIRS]
        return totals

    def _count_within_groups(self, selected_slots: np.ndarray, group_ids: np.ndarray) -> np.ndarray:
        """Return the slot totals of the pairs of rows with equal, non-negative `group_ids`."""
        max_group_count = len(self.row_indices) + int(group_ids.max()) + 1
        scratch = np.zeros((SCRATCH_ARRAY_COUNT, max_group_count), np.int32)
        totals = np.zeros((len(PAIR_TYPES), len(self.category_offsets)), np.int64)
        count_pairs_in_groups(self, selected_slots, group_ids.astype(np.int32), scratch, totals)
        return totals


@compile_kernel
def count_pairs_in_groups(
    index: SparseColumnIndex, selected_slots: np.ndarray, group_ids: np.ndarray, scratch: np.ndarray, totals: np.ndarray
) -> None:
    """Refine the groups by `selected_slots`, and count the pairs within a group and those that each slot discerns.

    Args:
        index: The non-modal values.
        selected_slots: int64 slots.
        group_ids: int32 [row], overwritten. No group may contain both labeled and unlabeled rows.
        scratch: int32 [4, initial groups + non-modal values], zeroed.
        totals: int64 [pair type, 1 + slot], to which the counts are added.
    """
    child_group_ids = scratch[0]
    group_sizes = scratch[1]
    same_category_counts = scratch[2]
    non_modal_counts = scratch[3]
    row_offsets = index.row_offsets
    category_offsets = index.category_offsets

    # For each category of a selected slot, move its rows from each group to a new child of that group.
    next_group_id = len(group_sizes) - len(index.row_indices)
    for slot in selected_slots:
        for category in range(category_offsets[slot], category_offsets[slot + 1]):
            first_child_id = next_group_id
            for row in index.row_indices[row_offsets[category] : row_offsets[category + 1]]:
                if child_group_ids[group_ids[row]] < first_child_id:
                    child_group_ids[group_ids[row]] = next_group_id
                    next_group_id += 1
                group_ids[row] = child_group_ids[group_ids[row]]

    for row in range(len(group_ids)):
        pair_type = UNLABELED_PAIRS if index.labels[row] == UNLABELED else LABELED_PAIRS
        totals[pair_type, UNDISCERNED_COLUMN] += group_sizes[group_ids[row]]
        group_sizes[group_ids[row]] += 1

    # Start as if a slot had only modal values, and add the change in its gain as each non-modal value is set. That row
    # is then discerned from the rest of its group, except from the rows of its category. Its pairs with the earlier
    # non-modal rows had already been counted.
    for slot in range(len(category_offsets) - 1):
        for category in range(category_offsets[slot], category_offsets[slot + 1]):
            rows = index.row_indices[row_offsets[category] : row_offsets[category + 1]]
            for row in rows:
                group_id = group_ids[row]
                pair_type = UNLABELED_PAIRS if index.labels[row] == UNLABELED else LABELED_PAIRS
                discerned_count = group_sizes[group_id] - 1 - same_category_counts[group_id]
                totals[pair_type, 1 + slot] += discerned_count - non_modal_counts[group_id]
                same_category_counts[group_id] += 1
                non_modal_counts[group_id] += 1
            for row in rows:
                same_category_counts[group_ids[row]] = 0
        for row in index.row_indices[row_offsets[category_offsets[slot]] : row_offsets[category_offsets[slot + 1]]]:
            non_modal_counts[group_ids[row]] = 0
