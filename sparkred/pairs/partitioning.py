"""Partition rows into buckets by their keys, so that every undiscerned pair lies within one bucket.

A row descends a tree of splits on the keys of selected attributes. If its value is missing, or in the numeric bin at
the split point, it goes to both children, and its copy in the upper child is a *replica*. Two such rows form a pair in
both children. The lower child owns the pair; the upper child counts all its pairs, and then subtracts these *duplicate
pairs*, which are few. With 5% missing values, 32 buckets contain each row 1.3 times on average.

Wide radii and mostly missing values allow no useful split. Such a bucket consists of several shards.
"""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from sparkred.engine.base import ShuffleWriter
from sparkred.engine.spill import SpillStore
from sparkred.preprocessing.encoder import (
    EncodedTable,
    RowLoader,
    RowSource,
    estimate_selectivity,
    group_duplicate_rows,
)
from sparkred.preprocessing.layout import ShardLayout
from sparkred.preprocessing.packing import PackedRows, downcast_integers, unpack_rows
from sparkred.preprocessing.shard import (
    MISSING_CODE,
    ShardHandle,
    SpilledArrays,
    SpilledShard,
    pack_arrays,
    unpack_arrays,
)

SAMPLED_ROWS_PER_SHARD = 1024
MAX_SPLIT_WORK_FRACTION = 0.85  # A split must reduce the work to at most this fraction.
SPLIT_COST_TOLERANCE = 1.15  # A preferred slot is chosen if its work is within this factor of the best split's.
MAX_REPLICATION_FACTOR = 4.0  # The limit on the average number of copies of a row.
PROVENANCE_TYPES = (np.int64, np.uint32, np.uint8)  # Of the fields of `RowProvenance`.
MAX_TREE_DEPTH = 32  # Each level has one bit in `RowProvenance.replica_masks`.


class RowProvenance(NamedTuple):
    """The origin of each row of a repartitioned shard."""

    table_indices: np.ndarray  # The row's index in the table.
    replica_masks: np.ndarray  # uint32, with a bit for each tree level at which the row is a replica.
    is_replicated: np.ndarray  # uint8, 1 if another bucket contains the row too.


class ShardRef(NamedTuple):
    """A shard, with the mapping of its rows to table row indices.

    A shard of the table has a `row_offset`. A repartitioned shard has a spilled `RowProvenance`, and its own
    `selectivity`, because its rows are more similar on the partition slots.
    """

    handle: ShardHandle
    row_offset: int = 0
    provenance: SpilledArrays | None = None
    selectivity: np.ndarray | None = None

    def to_table_indices(self, rows: np.ndarray) -> np.ndarray:
        """Convert `rows` from indices in this shard to indices in the table."""
        if self.provenance:
            return np.asarray(RowProvenance(*self.provenance.load_arrays()).table_indices[rows])
        return rows.astype(np.int64) + self.row_offset

    def get_replica_masks(self, rows: np.ndarray) -> np.ndarray:
        """Return the `RowProvenance.replica_masks` of `rows`, which are 0 in a shard of the table."""
        if self.provenance:
            return np.asarray(RowProvenance(*self.provenance.load_arrays()).replica_masks[rows])
        return np.zeros(len(rows), np.uint32)


class PartitionNode(NamedTuple):
    """A split on the keys of `slot`. Each child is another node, or a bucket, given as its fraction of the rows."""

    slot: int
    max_lower_key: int
    min_upper_key: int
    lower_child: PartitionNode | float
    upper_child: PartitionNode | float


PartitionTree = PartitionNode | float


def list_bucket_fractions(tree: PartitionTree) -> list[float]:
    """List the estimated fraction of the rows in each bucket of `tree`, lower children first."""
    if not isinstance(tree, PartitionNode):
        return [tree]
    return list_bucket_fractions(tree.lower_child) + list_bucket_fractions(tree.upper_child)


def collect_partition_slots(tree: PartitionTree) -> set[int]:
    """Return the slots that `tree` splits on."""
    if not isinstance(tree, PartitionNode):
        return set()
    return {tree.slot} | collect_partition_slots(tree.lower_child) | collect_partition_slots(tree.upper_child)


def _compute_branch_masks(keys: np.ndarray, max_lower_key: int, min_upper_key: int) -> tuple[np.ndarray, np.ndarray]:
    """Return which `keys` go to the lower child and which to the upper. `MISSING_CODE`, the largest, goes to both."""
    return (keys <= max_lower_key) | (keys == MISSING_CODE), keys >= min_upper_key


def _sample_keys(slots: np.ndarray, sample_fraction: float, handle: ShardHandle) -> np.ndarray:
    """Return the [slot, row] keys of `slots` for a random `sample_fraction` of a shard's rows."""
    rows = np.random.default_rng(0).integers(handle.row_count, size=int(sample_fraction * handle.row_count) + 1)
    return np.asarray(handle.load_shard().encoded.keys[np.ix_(slots, rows)])


def _sample_table_keys(table: EncodedTable, slots: np.ndarray, row_count: int) -> np.ndarray:
    """Return the [slot, row] keys of `slots` for about `row_count` random rows of `table`."""
    if table.pool:
        return np.asarray(table.pool.draw_uniform_rows(row_count).encoded.keys[slots])
    sample_keys = partial(_sample_keys, slots, row_count / table.row_count)
    return np.concatenate(table.engine.map_tasks(sample_keys, table.shards, "Sampling keys"), axis=1)


class _Split(NamedTuple):
    slot_index: int  # Into the slots that were sampled.
    max_lower_key: int
    replicated_fraction: float  # Of the node's rows, which go to both children.


def _choose_split(
    keys: np.ndarray, key_radius: np.ndarray, replication_factor: float, used_slot_indices: list[int]
) -> _Split | None:
    """Choose a split for the rows with the [slot, row] `keys`, or return None if none saves enough work.

    `replication_factor` and `used_slot_indices` describe the splits from the root to this node.
    """
    histograms = np.stack([np.bincount(slot_keys, minlength=MISSING_CODE + 1) for slot_keys in keys]) / keys.shape[1]
    key_fractions = histograms[:, :MISSING_CODE]
    missing_fractions = histograms[:, MISSING_CODE:]
    # These arrays are [slot, max_lower_key].
    lower_fractions = key_fractions.cumsum(axis=1) + missing_fractions
    replicated_fractions = missing_fractions + key_fractions * key_radius[:, None]
    upper_fractions = 1 - lower_fractions + replicated_fractions
    # The pairs of both children, and the duplicate pairs that are counted again to subtract them.
    work_fractions = lower_fractions**2 + upper_fractions**2 + replicated_fractions**2
    is_allowed = replication_factor * (1 + replicated_fractions) <= MAX_REPLICATION_FACTOR
    work_fractions = np.where(is_allowed, work_fractions, np.inf)

    work_limit = min(work_fractions.min() * SPLIT_COST_TOLERANCE, MAX_SPLIT_WORK_FRACTION)
    acceptable_indices = np.flatnonzero(work_fractions.min(axis=1) <= work_limit).tolist()
    if not acceptable_indices:
        return None
    # Prefer an unused slot: if an attribute is split only once, many of its witnesses stay within the buckets.
    unused_indices = [index for index in acceptable_indices if index not in used_slot_indices]
    slot_index = (unused_indices or acceptable_indices)[0]
    max_lower_key = int(work_fractions[slot_index].argmin())
    return _Split(slot_index, max_lower_key, replicated_fractions[slot_index, max_lower_key])


def build_partition_tree(table: EncodedTable, slots: np.ndarray, max_bucket_fraction: float) -> PartitionTree:
    """Sample `table`, and split it on `slots` until no bucket exceeds `max_bucket_fraction` or no split helps.

    Earlier `slots` are preferred. Each split is chosen for the rows that reach it, so the rows with a dominant value
    are split further on other slots.
    """
    sampled_keys = _sample_table_keys(table, slots, math.ceil(SAMPLED_ROWS_PER_SHARD / max_bucket_fraction))
    key_radius = table.layout.key_radius[slots]

    def build_subtree(keys: np.ndarray, replication_factor: float, used_slot_indices: list[int]) -> PartitionTree:
        row_fraction = keys.shape[1] / sampled_keys.shape[1]
        if row_fraction <= max_bucket_fraction or len(used_slot_indices) == MAX_TREE_DEPTH:
            return row_fraction
        split = _choose_split(keys, key_radius, replication_factor, used_slot_indices)
        if split is None:
            return row_fraction
        min_upper_key = split.max_lower_key + 1 - int(key_radius[split.slot_index])
        child_replication_factor = replication_factor * (1 + split.replicated_fraction)
        lower_child, upper_child = (
            build_subtree(keys[:, branch_mask], child_replication_factor, [*used_slot_indices, split.slot_index])
            for branch_mask in _compute_branch_masks(keys[split.slot_index], split.max_lower_key, min_upper_key)
        )
        return PartitionNode(int(slots[split.slot_index]), split.max_lower_key, min_upper_key, lower_child, upper_child)

    return build_subtree(sampled_keys, 1.0, [])


def _route_rows(
    tree: PartitionTree, keys: np.ndarray, rows: np.ndarray, replica_masks: np.ndarray, depth: int
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield, for each bucket of `tree`, the `rows` that belong to it and their replica masks."""
    if not isinstance(tree, PartitionNode):
        yield rows, replica_masks
        return
    is_lower, is_upper = _compute_branch_masks(keys[tree.slot].take(rows), tree.max_lower_key, tree.min_upper_key)
    upper_replica_masks = replica_masks | is_lower * np.uint32(1 << depth)
    branches = [(tree.lower_child, is_lower, replica_masks), (tree.upper_child, is_upper, upper_replica_masks)]
    for child, is_in_child, child_masks in branches:
        indices = np.flatnonzero(is_in_child)
        yield from _route_rows(child, keys, rows.take(indices), child_masks.take(indices), depth + 1)


def _scatter_rows(
    load_rows: RowLoader,
    layout: ShardLayout,
    tree: PartitionTree,
    partition_offsets: Sequence[int],
    send: ShuffleWriter,
    task: tuple[RowSource, int],
) -> None:
    """Send each row of `task`, which is a source and the index of its first row, to its buckets in `tree`.

    Bucket `b` has the shuffle partitions from `partition_offsets[b]` to the next offset, which get its rows in turn.
    """
    source, row_offset = task
    shard = load_rows(source, None)
    packed_rows = PackedRows.from_shard(shard, layout)
    root_masks = np.zeros(shard.row_count, np.uint32)
    routes = list(_route_rows(tree, shard.encoded.keys, np.arange(shard.row_count), root_masks, depth=0))
    is_replicated = np.bincount(np.concatenate([rows for rows, _ in routes])) > 1
    for (start, stop), (bucket_rows, replica_masks) in zip(pairwise(partition_offsets), routes, strict=True):
        partition_count = stop - start
        for index in range(min(partition_count, len(bucket_rows))):
            rows = bucket_rows[index::partition_count]
            provenance = RowProvenance(
                rows + row_offset, replica_masks[index::partition_count], is_replicated[rows].view(np.uint8)
            )
            partition_id = start + (index + row_offset) % partition_count
            send(partition_id, pack_arrays([*map(downcast_integers, provenance), *packed_rows.take_arrays(rows)]))


def _gather_bucket_shard(layout: ShardLayout, spill_store: SpillStore, received: Sequence[pa.Table]) -> ShardRef | None:
    """Combine the rows `received` from `_scatter_rows` into one spilled shard. Return None if there are none."""
    if not received:
        return None
    messages = [unpack_arrays(message) for message in received]
    parts = [PackedRows.from_arrays(arrays[len(PROVENANCE_TYPES) :]) for arrays in messages]
    shard = group_duplicate_rows(unpack_rows(parts, layout), layout)
    provenance_arrays = [
        np.concatenate([arrays[index] for arrays in messages], dtype=dtype, casting="unsafe")
        for index, dtype in enumerate(PROVENANCE_TYPES)
    ]
    return ShardRef(
        SpilledShard.spill_shard(spill_store, shard),
        provenance=SpilledArrays.spill_arrays(spill_store, provenance_arrays),
        selectivity=estimate_selectivity(shard, layout),
    )


def repartition_shards(
    table: EncodedTable, row_offset: int, tree: PartitionTree, max_shard_fraction: float
) -> list[list[ShardRef]]:
    """Shuffle the rows of `table` into the buckets of `tree`, and return the shards of each bucket.

    Each new shard has at most about `max_shard_fraction` of the rows, whose indices start at `row_offset`. If `table`
    is not encoded yet, its rows come straight from its dataset, and it stays so.
    """
    bucket_fractions = list_bucket_fractions(tree)
    if not table.row_count:
        return [[] for _ in bucket_fractions]
    engine = table.engine
    shard_counts = [max(1, math.ceil(fraction / max_shard_fraction)) for fraction in bucket_fractions]
    partition_offsets = list(accumulate(shard_counts, initial=0))
    load_rows, sources = table.plan_reading()
    tasks = [(source, row_offset + source_offset) for source, source_offset in sources]
    scatter = partial(_scatter_rows, load_rows, table.layout, tree, partition_offsets)
    gather = partial(_gather_bucket_shard, table.layout, engine.spill_store)
    _, new_refs = engine.run_shuffle(scatter, tasks, gather, partition_offsets[-1], "Repartitioning rows by key")
    return [list(filter(None, new_refs[start:stop])) for start, stop in pairwise(partition_offsets)]


def iter_duplicate_pairs(
    a_masks: np.ndarray, b_masks: np.ndarray | None
) -> Iterator[tuple[np.ndarray, np.ndarray | None]]:
    """Yield, exactly once, each pair of rows whose replica masks share a bit. Another bucket owns these pairs.

    The pairs are between `a_masks` and `b_masks`, or within `a_masks` if `b_masks` is None. Each item is
    `(a_indices, b_indices)` for all pairs between two lists, or `(a_indices, None)` for all pairs within one.
    """
    other_masks = a_masks if b_masks is None else b_masks

    def iter_overlapping_pairs(
        a_indices: np.ndarray, b_indices: np.ndarray | None, bits: int
    ) -> Iterator[tuple[np.ndarray, np.ndarray | None]]:
        """Yield the pairs that share the lowest of `bits`, and recurse on the other pairs with the higher bits."""
        a_subset_masks = a_masks[a_indices]
        b_subset_masks = other_masks[a_indices if b_indices is None else b_indices]
        bits &= int(np.bitwise_or.reduce(a_subset_masks) & np.bitwise_or.reduce(b_subset_masks))
        if not bits:
            return
        lowest_bit = bits & -bits
        higher_bits = bits & (bits - 1)
        a_has_bit = a_subset_masks & lowest_bit > 0
        a_with_bit = a_indices[a_has_bit]
        a_without_bit = a_indices[~a_has_bit & (a_subset_masks & higher_bits > 0)]
        if b_indices is None:
            b_with_bit = None
            b_without_bit = a_without_bit
        else:
            b_has_bit = b_subset_masks & lowest_bit > 0
            b_with_bit = b_indices[b_has_bit]
            b_without_bit = b_indices[~b_has_bit]
        yield a_with_bit, b_with_bit
        yield from iter_overlapping_pairs(a_without_bit, b_indices, higher_bits)
        yield from iter_overlapping_pairs(a_with_bit, b_without_bit, higher_bits)

    b_replicas = None if b_masks is None else np.flatnonzero(b_masks)
    return iter_overlapping_pairs(np.flatnonzero(a_masks), b_replicas, (1 << MAX_TREE_DEPTH) - 1)
