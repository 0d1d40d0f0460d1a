"""Compute each row's neighbor counts by class as a dataset that a state stores, and update them for a batch."""

from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparkred.engine.base import ShuffleWriter
from sparkred.engine.memory import NEIGHBOR_COUNTS_FRACTION
from sparkred.engine.spill import SpillStore
from sparkred.io.dataset import Dataset, Partition
from sparkred.io.lookup import DatasetSlice
from sparkred.io.partition_cache import CachePartition, create_partition_cache
from sparkred.pairs import scan
from sparkred.pairs.blocks import PairBlocks
from sparkred.pairs.kernels.types import PairQuery
from sparkred.pairs.neighbor_classes import ClassScanner
from sparkred.pairs.neighbor_scan import (
    LabeledShards,
    count_neighbors,
    count_owned_neighbors,
    count_with_deduplication,
    load_labeled_shards,
    sum_counts_by_row,
)
from sparkred.pairs.neighbors import INT32_BYTES, ShardSlice, slice_shards
from sparkred.pairs.partitioning import ShardRef
from sparkred.pairs.planner import PairPlanner, build_query, order_by_selectivity
from sparkred.pairs.region_totals import STATISTIC_COUNT, compute_region_totals
from sparkred.pairs.scan import ScanConfig
from sparkred.preprocessing.change_set import ChangeSet
from sparkred.preprocessing.encoder import EncodedTable
from sparkred.preprocessing.shard import Shard, ShardHandle, SpilledArrays, pack_arrays, unpack_arrays

ROW_COLUMN = "row"
COUNTS_COLUMN = "counts"  # A list for each row: its [attribute set, class] neighbor counts, flattened.
COUNTS_PER_INT64 = 2  # `slice_shards` measures memory in int64 counts, and these counts are int32.


@dataclass(frozen=True)
class NeighborClassCounter:
    """A counter, used inside tasks, of neighbors by class under several attribute sets, with one query for each.

    Counts are int32 [row, attribute set, class]. They are 0 for an unlabeled row.
    """

    queries: Sequence[PairQuery]
    class_count: int
    precision: Fraction

    @classmethod
    def from_attribute_sets(
        cls, table: EncodedTable, attribute_sets: Sequence[Sequence[int]], precision: Fraction, euclidean: bool
    ) -> NeighborClassCounter:
        """Create a counter for the neighborhoods in `table` under each of `attribute_sets`."""
        queries = [build_query(table, attributes, [], euclidean) for attributes in attribute_sets]
        return cls(queries, len(table.profile.classes), precision)

    def slice_table(self, table: EncodedTable) -> list[ShardSlice]:
        """Divide `table` into slices whose counts fit in one task's memory."""
        return slice_shards(table, 1 + len(self.queries) * self.class_count // COUNTS_PER_INT64)

    def allocate_counts(self, row_count: int) -> np.ndarray:
        """Allocate zeroed counts for `row_count` rows."""
        return np.zeros((row_count, len(self.queries), self.class_count), np.int32)

    def count_neighbors_in(
        self, shard: Shard, rows: np.ndarray, neighbor_shards: LabeledShards, scan_config: ScanConfig
    ) -> np.ndarray:
        """Count the neighbors that the `rows` of `shard` have in `neighbor_shards`."""
        counts = self.allocate_counts(len(rows))
        if not len(rows):
            return counts
        for neighbor_shard, neighbor_rows in neighbor_shards:
            row_lists = [(rows, neighbor_rows)]
            for set_index, query in enumerate(self.queries):
                count_function = ClassScanner(query, self.class_count, scan_config).count_by_class
                set_counts = count_with_deduplication(count_function, shard, rows, neighbor_shard, row_lists)
                counts[:, set_index] += set_counts[:, 0]
        return counts

    def compute_region_totals(self, counts: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """Compute the [statistic, attribute set] region totals of the rows with these `counts` and `labels`."""
        return compute_region_totals(counts, labels, self.precision)


@dataclass(frozen=True)
class NeighborCountTask:
    """A slice of the table, with what a task needs to produce the neighbor counts of its rows."""

    shard_slice: ShardSlice
    input_rows: DatasetSlice  # The same rows, not encoded.
    # For each attribute set, the table indices and counts of the rows that have neighbors. None if the table has one
    # shard, in which the task counts them itself.
    precomputed_counts: Sequence[SpilledArrays | None] | None

    def compute_counts(self, counter: NeighborClassCounter) -> np.ndarray:
        """Return the counts of all rows of the slice, from `precomputed_counts` or else from `counter`."""
        shard_slice = self.shard_slice
        counts = counter.allocate_counts(shard_slice.row_count)
        if self.precomputed_counts is None:
            shard = shard_slice.handle.load_shard()
            rows = shard_slice.select_labeled_rows(shard)
            neighbor_shards = load_labeled_shards([shard_slice.handle])
            labeled_counts = counter.count_neighbors_in(shard, rows, neighbor_shards, shard_slice.scan_config)
            counts[rows - shard_slice.start] = labeled_counts
            return counts
        for set_index, spilled_counts in enumerate(self.precomputed_counts):
            if spilled_counts:
                table_indices, set_counts = spilled_counts.load_arrays()
                counts[table_indices - shard_slice.row_offset, set_index] = set_counts
        return counts


def _shuffle_counts_by_row(
    query: PairQuery, class_count: int, slice_offsets: list[int], send: ShuffleWriter, task: tuple[ShardSlice, ShardRef]
) -> None:
    """Count a bucket slice's neighbors in one shard, and `send` each row's counts to the table slice that has the row.

    `slice_offsets` is the table index of the first row of each table slice.
    """
    shard_slice, neighbor_ref = task
    shard_ref = shard_slice.shard_ref
    shard = shard_slice.handle.load_shard()
    rows = shard_slice.select_labeled_rows(shard)
    if not len(rows):
        return
    query = order_by_selectivity(query, shard_ref.selectivity)
    count_function = ClassScanner(query, class_count, shard_slice.scan_config).count_by_class
    counts = count_owned_neighbors(count_function, shard, rows, shard_ref, neighbor_ref)[:, 0]
    table_indices = shard_ref.to_table_indices(rows)
    slice_indices = np.searchsorted(slice_offsets, table_indices, "right") - 1
    has_neighbors = counts.any(axis=1)
    for slice_index in np.unique(slice_indices[has_neighbors]).tolist():
        is_sent = has_neighbors & (slice_indices == slice_index)
        send(slice_index, pack_arrays([table_indices[is_sent], counts[is_sent]]))


def _spill_summed_counts(spill_store: SpillStore, received: Sequence[pa.Table]) -> SpilledArrays | None:
    """Sum the counts `received` for each row, and spill the table indices and sums. Return None if there are none."""
    if not received:
        return None
    return SpilledArrays.spill_arrays(spill_store, sum_counts_by_row([unpack_arrays(message) for message in received]))


def _count_in_buckets(
    planner: PairPlanner, query: PairQuery, class_count: int, table_slices: Sequence[ShardSlice]
) -> list[SpilledArrays | None]:
    """Count all neighbors under `query` in a shuffle, and return the spilled counts of each of `table_slices`."""
    table = planner.table
    tasks = [
        (shard_slice, neighbor_ref)
        for bucket in planner.repartition_if_cheaper(query)
        for shard_slice in slice_shards(table, 1 + class_count // COUNTS_PER_INT64, bucket.shard_refs)
        for neighbor_ref in bucket.shard_refs
    ]
    slice_offsets = [table_slice.row_offset for table_slice in table_slices]
    scatter = partial(_shuffle_counts_by_row, query, class_count, slice_offsets)
    gather = partial(_spill_summed_counts, table.engine.spill_store)
    _, counts_by_slice = table.engine.run_shuffle(scatter, tasks, gather, len(table_slices), "Counting neighbors")
    return counts_by_slice


def prepare_count_tasks(table: EncodedTable, counter: NeighborClassCounter) -> list[NeighborCountTask]:
    """Create a task for each slice of `table`.

    If `table` has several shards, this runs a shuffle for each attribute set of `counter` to precompute the counts.
    """
    table_slices = counter.slice_table(table)
    counts_by_set = []
    if len(table.shards) > 1:
        planner = PairPlanner(table)
        counts_by_set = [
            _count_in_buckets(planner, query, counter.class_count, table_slices) for query in counter.queries
        ]
    tasks = []
    for slice_index, table_slice in enumerate(table_slices):
        start = table_slice.row_offset
        input_rows = DatasetSlice.from_dataset(table.dataset, start, start + table_slice.row_count)
        precomputed_counts = [counts_by_slice[slice_index] for counts_by_slice in counts_by_set]
        tasks.append(NeighborCountTask(table_slice, input_rows, precomputed_counts or None))
    return tasks


def find_rows_with_neighbors(
    shard_slice: ShardSlice, neighbor_shards: LabeledShards, queries: Sequence[PairQuery]
) -> np.ndarray:
    """Return, in label order, the rows of `shard_slice` with a neighbor in `neighbor_shards` under any of `queries`."""
    shard = shard_slice.handle.load_shard()
    rows = shard_slice.select_labeled_rows(shard)
    shard_blocks = [
        (neighbor_shard, PairBlocks.from_cross_product(rows, neighbor_rows))
        for neighbor_shard, neighbor_rows in neighbor_shards
    ]
    has_neighbor = np.zeros(len(rows), bool)
    for query in queries:
        has_neighbor |= count_neighbors(shard, rows, shard_blocks, query, shard_slice.scan_config)[:, 0] > 0
    return np.asarray(rows[has_neighbor])


def _build_counts_table(input_rows: DatasetSlice, key_column: str, counts: np.ndarray) -> pa.Table:
    """Build a table of `counts`, in which each row is identified by its `key_column` value in `input_rows`."""
    list_offsets = np.arange(len(counts) + 1, dtype=np.int32) * counts[0].size
    count_lists = pa.ListArray.from_arrays(list_offsets, counts.ravel())
    return pa.table({ROW_COLUMN: input_rows.read([key_column])[0], COUNTS_COLUMN: count_lists})


def _build_counts_dataset(partitions: Sequence[Partition]) -> Dataset:
    schema = pa.schema({ROW_COLUMN: pa.int64(), COUNTS_COLUMN: pa.list_(pa.int32())})
    return Dataset("neighbor counts", schema, partitions)


@dataclass(frozen=True)
class _CountPartitionWriter:
    """A writer of counts partitions for consecutive rows of `dataset`."""

    dataset: Dataset
    key_column: str
    cache_partition: CachePartition

    def write_partition(self, row_offset: int, counts: np.ndarray) -> Partition:
        """Store the `counts` of the rows from `row_offset` on."""
        input_rows = DatasetSlice.from_dataset(self.dataset, row_offset, row_offset + len(counts))
        return self.cache_partition(_build_counts_table(input_rows, self.key_column, counts))


def _create_partition_writer(table: EncodedTable, key_column: str) -> _CountPartitionWriter:
    cache_partition = create_partition_cache(table.engine, NEIGHBOR_COUNTS_FRACTION)
    return _CountPartitionWriter(table.dataset, key_column, cache_partition)


def can_cache_neighbor_counts(table: EncodedTable, set_count: int, copy_count: int = 1) -> bool:
    """Return whether `copy_count` copies of the counts of `table` for `set_count` attribute sets fit in memory."""
    required_bytes = INT32_BYTES * copy_count * table.row_count * set_count * len(table.profile.classes)
    return required_bytes <= table.engine.budget.get_available_bytes(NEIGHBOR_COUNTS_FRACTION)


def _compute_counts_partition(
    counter: NeighborClassCounter, key_column: str, cache_partition: CachePartition, task: NeighborCountTask
) -> Partition:
    return cache_partition(_build_counts_table(task.input_rows, key_column, task.compute_counts(counter)))


def compute_neighbor_counts(table: EncodedTable, counter: NeighborClassCounter, key_column: str) -> Dataset:
    """Count the neighbors of every row of `table`, and return them in a dataset with each row's `key_column` value."""
    cache_partition = create_partition_cache(table.engine, NEIGHBOR_COUNTS_FRACTION)
    compute_partition = partial(_compute_counts_partition, counter, key_column, cache_partition)
    tasks = prepare_count_tasks(table, counter)
    return _build_counts_dataset(table.engine.map_tasks(compute_partition, tasks, "Counting neighbors"))


@dataclass(frozen=True)
class StoredNeighborCounts:
    """The counts of the table before a batch, with the mapping to the rows and classes after it."""

    dataset: Dataset
    class_mapping: np.ndarray  # The current index of each stored class, or -1 if it no longer has rows.
    retained_before_removed: np.ndarray  # For each removed row in order, the number of retained rows before it.

    def read_retained_counts(self, shard_slice: ShardSlice, counter: NeighborClassCounter) -> np.ndarray:
        """Read the stored counts of `shard_slice`, a slice of the retained rows, with the classes of `counter`."""
        retained_indices = np.arange(shard_slice.row_offset, shard_slice.row_offset + shard_slice.row_count)
        stored_indices = retained_indices + np.searchsorted(self.retained_before_removed, retained_indices, "right")
        start = int(stored_indices[0])
        stop = int(stored_indices[-1]) + 1
        count_lists = DatasetSlice.from_dataset(self.dataset, start, stop).read([COUNTS_COLUMN])[0]
        stored_shape = (len(count_lists), len(counter.queries), len(self.class_mapping))
        stored_counts = pc.list_flatten(count_lists).to_numpy().reshape(stored_shape)
        retained_counts = stored_counts.take(stored_indices - start, axis=0)
        if np.array_equal(self.class_mapping, np.arange(counter.class_count)):
            return np.asarray(retained_counts)

        is_current_class = self.class_mapping >= 0
        counts = counter.allocate_counts(len(retained_counts))
        counts[:, :, self.class_mapping[is_current_class]] = retained_counts[:, :, is_current_class]
        return counts


@dataclass(frozen=True)
class UpdatedNeighborCounts:
    """The counts after a batch, and their [statistic, attribute set] region totals."""

    retained_totals: np.ndarray  # After the removals and before the additions.
    final_totals: np.ndarray
    dataset: Dataset


class _SliceUpdate(NamedTuple):
    """The result of updating one slice of the retained rows."""

    retained_totals: np.ndarray
    final_totals: np.ndarray
    partition: Partition
    added_row_counts: list[np.ndarray]  # For each added shard, the neighbors that its labeled rows have in this slice.


@dataclass(frozen=True)
class _CountUpdateTask:
    """The task function that applies a batch to the counts of one slice of the retained rows."""

    counter: NeighborClassCounter
    stored_counts: StoredNeighborCounts
    prefilter_queries: Sequence[PairQuery]
    removed_shards: Sequence[ShardHandle]
    added_shards: Sequence[ShardHandle]
    partition_writer: _CountPartitionWriter

    def __call__(self, shard_slice: ShardSlice) -> _SliceUpdate:
        counter = self.counter
        scan_config = shard_slice.scan_config
        shard = shard_slice.handle.load_shard()
        removed_shards = load_labeled_shards(self.removed_shards)
        added_shards = load_labeled_shards(self.added_shards)
        counts = self.stored_counts.read_retained_counts(shard_slice, counter)
        labels = shard.labels[shard_slice.start : shard_slice.stop]

        affected_rows = find_rows_with_neighbors(shard_slice, [*removed_shards, *added_shards], self.prefilter_queries)
        affected_indices = affected_rows - shard_slice.start
        removed_counts = counter.count_neighbors_in(shard, affected_rows, removed_shards, scan_config)
        added_counts = counter.count_neighbors_in(shard, affected_rows, added_shards, scan_config)
        counts_after_removal = counts[affected_indices] - removed_counts
        counts[affected_indices] = counts_after_removal + added_counts

        # The two totals differ only in the affected rows.
        affected_labels = labels[affected_indices]
        final_totals = counter.compute_region_totals(counts, labels)
        retained_totals = (
            final_totals
            - counter.compute_region_totals(counts[affected_indices], affected_labels)
            + counter.compute_region_totals(counts_after_removal, affected_labels)
        )
        added_row_counts = [
            counter.count_neighbors_in(added_shard, added_rows, [(shard, affected_rows)], scan_config)
            for added_shard, added_rows in added_shards
        ]
        partition = self.partition_writer.write_partition(shard_slice.row_offset, counts)
        return _SliceUpdate(retained_totals, final_totals, partition, added_row_counts)


def update_neighbor_counts(
    stored_counts: StoredNeighborCounts,
    counter: NeighborClassCounter,
    reduct: Sequence[int],
    change: ChangeSet[EncodedTable],
    key_column: str,
) -> UpdatedNeighborCounts:
    """Update `stored_counts` for the rows that `change` removes and adds, and count the neighbors of the added rows.

    Each attribute set of `counter` must lack at most one attribute of `reduct`, and so contains one of its two halves.
    Only the retained rows with a removed or added neighbor under one of the halves are recounted.
    """
    retained = change.retained
    added = change.added
    middle = len(reduct) // 2
    prefilter_queries = [build_query(retained, half, []) for half in (reduct[:middle], reduct[middle:])]
    retained_writer = _create_partition_writer(retained, key_column)
    update_slice = _CountUpdateTask(
        counter, stored_counts, prefilter_queries, change.removed.shards, added.shards, retained_writer
    )
    updates = retained.engine.map_tasks(update_slice, counter.slice_table(retained), "Updating neighbor counts")

    retained_totals = np.zeros((STATISTIC_COUNT, len(counter.queries)), np.int64)
    final_totals = np.zeros_like(retained_totals)
    partitions = []
    for update in updates:
        retained_totals += update.retained_totals
        final_totals += update.final_totals
        partitions.append(update.partition)

    added_shards = load_labeled_shards(added.shards)
    for shard_index, (shard, rows) in enumerate(added_shards):
        counts_in_batch = counter.count_neighbors_in(shard, rows, added_shards, scan.DEFAULT_SCAN_CONFIG)
        counts = counter.allocate_counts(shard.row_count)
        counts[rows] = sum((update.added_row_counts[shard_index] for update in updates), counts_in_batch)
        final_totals += counter.compute_region_totals(counts, shard.labels)
        added_writer = _create_partition_writer(added, key_column)
        partitions.append(added_writer.write_partition(added.shard_offsets[shard_index], counts))
    return UpdatedNeighborCounts(retained_totals, final_totals, _build_counts_dataset(partitions))
