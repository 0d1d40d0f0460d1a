"""Measure the positive region of a set of attributes from each row's neighbors, and return only totals to the driver.

A row's neighborhood is the labeled rows that no selected attribute discerns from it, itself included. The row is
*positive* if at most a fraction `precision` of its neighborhood is outside the majority class, and *outvoted* if it is
positive but not in that class. A *conflict* is a neighbor with a different label.
"""

import operator
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import partial, reduce
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from sparkred.engine.base import ShuffleWriter
from sparkred.engine.spill import SpillStore
from sparkred.pairs import scan
from sparkred.pairs.blocks import divide_rounding_up
from sparkred.pairs.kernels.types import PairQuery
from sparkred.pairs.neighbor_classes import CLASS_TREE_FANOUT, UNREACHABLE_COUNT, ClassScanner
from sparkred.pairs.neighbor_scan import (
    CountFunction,
    count_owned_neighbors,
    get_count_column_count,
    get_labeled_rows,
    load_labeled_shards,
    sum_counts_by_row,
)
from sparkred.pairs.partitioning import RowProvenance, ShardRef
from sparkred.pairs.planner import Bucket, PairPlanner, build_query, list_shard_refs, order_by_selectivity
from sparkred.pairs.region_totals import (
    CONFLICT_STATISTIC,
    OUTVOTED_STATISTIC,
    POSITIVE_STATISTIC,
    STATISTIC_COUNT,
    compute_misclassification_limits,
    compute_region_totals,
)
from sparkred.pairs.scan import ScanConfig
from sparkred.preprocessing.encoder import EncodedTable
from sparkred.preprocessing.shard import Shard, ShardHandle, SpilledArrays, pack_arrays, unpack_arrays
from sparkred.progress import ThrottledLogger

INT32_BYTES = 4
INT64_BYTES = 8
MAX_COUNT_ARRAY_COPIES = 16  # A generous bound on the arrays of per-row counts that a task has at one time.
CLASSES_PER_COUNT_ARRAY = 5  # Counts by class have that many times fewer copies.
MERGE_BYTES_PER_COUNT = 16  # The memory to merge one shuffled count, if each row's bucket needs one task.
PARALLEL_ROWS_THRESHOLD = 600  # A smaller shard is not sliced just to use more cores.
MAX_ROWS_PER_TASK = 250_000
MAX_SHARDS_PER_TASK = 8  # Bounds the input of a task. With fewer, more partial counts must be shuffled.
CACHED_CANDIDATE_COUNT = 2  # The search requests the regions of only the best candidates again.

# Attribute sets, each with its column of region totals.
PrecomputedRegions = Sequence[tuple[Collection[int], np.ndarray]]
# The rows of a shard slice that have a conflict. None stands for all of its labeled rows.
ConflictingRows = np.ndarray | SpilledArrays | None


@dataclass(frozen=True)
class RegionStats:
    """The region totals of one attribute set as scalars, or of several sets as arrays."""

    positive_count: np.ndarray
    conflict_count: np.ndarray  # Summed over rows, so each conflicting pair is counted twice.
    outvoted_count: np.ndarray


@dataclass(frozen=True)
class ShardSlice:
    """The rows of a shard from `start` up to `stop`, whose neighbors one task counts."""

    shard_ref: ShardRef
    start: int
    stop: int
    scan_config: ScanConfig

    @property
    def handle(self) -> ShardHandle:
        """The handle of the whole shard."""
        return self.shard_ref.handle

    @property
    def row_count(self) -> int:
        """The number of rows in the slice."""
        return self.stop - self.start

    @property
    def row_offset(self) -> int:
        """The table index of row `start`. It is not valid for a repartitioned shard."""
        return self.shard_ref.row_offset + self.start

    def select_labeled_rows(self, shard: Shard) -> np.ndarray:
        """Return the labeled rows of this slice of the loaded `shard`, in label order."""
        rows = get_labeled_rows(shard)
        return np.asarray(rows[(rows >= self.start) & (rows < self.stop)])


def slice_shards(
    table: EncodedTable, counts_per_row: int, shard_refs: Sequence[ShardRef] | None = None
) -> list[ShardSlice]:
    """Slice `shard_refs`, by default the shards of `table`, so that `counts_per_row` int64 counts fit in each task."""
    engine = table.engine
    bytes_per_row = INT64_BYTES * MAX_COUNT_ARRAY_COPIES * counts_per_row
    max_slice_rows = max(1, min(MAX_ROWS_PER_TASK, engine.task_memory_bytes // bytes_per_row))
    slices = []
    for shard_ref in list_shard_refs(table) if shard_refs is None else shard_refs:
        row_count = shard_ref.handle.row_count
        slice_count = divide_rounding_up(row_count, max_slice_rows)
        if row_count > PARALLEL_ROWS_THRESHOLD:
            # Round up, so that every core gets the same number of slices.
            cores_per_shard = divide_rounding_up(engine.parallelism, len(table.shards))
            slice_count = min(row_count, divide_rounding_up(slice_count, cores_per_shard) * cores_per_shard)
        offsets = [row_count * index // slice_count for index in range(slice_count + 1)]
        slices += [ShardSlice(shard_ref, start, stop, scan.DEFAULT_SCAN_CONFIG) for start, stop in pairwise(offsets)]
    return slices


class _SliceTask(NamedTuple):
    """A slice, and the shards of its bucket in which one task counts its neighbors."""

    shard_slice: ShardSlice
    neighbor_shard_refs: Sequence[ShardRef]
    bucket_has_more_shards: bool  # If so, other tasks count the same rows too.
    conflicting_rows: ConflictingRows = None  # The rows to count.

    def count_neighbors(self, count_function: CountFunction, shard: Shard, rows: np.ndarray) -> np.ndarray:
        """Sum `count_function` over the neighbor shards, for the `rows` of the slice's loaded `shard`."""
        counts_by_shard = (
            count_owned_neighbors(count_function, shard, rows, self.shard_slice.shard_ref, neighbor_ref)
            for neighbor_ref in self.neighbor_shard_refs
        )
        return reduce(operator.iadd, counts_by_shard)

    def find_shared_rows(self, rows: np.ndarray) -> np.ndarray:
        """Return a mask of the `rows` whose neighbors other tasks count too."""
        is_shared = np.full(len(rows), self.bucket_has_more_shards)
        if provenance := self.shard_slice.shard_ref.provenance:
            is_shared |= RowProvenance(*provenance.load_arrays()).is_replicated[rows] > 0
        return is_shared


@dataclass(frozen=True)
class _NeighborCountPass:
    """The task functions of one scan for region totals.

    At precision 0, only conflicts are counted. A row without one is positive, and stays so as attributes are added, so
    later scans skip it. The counts of a row that is in several tasks are summed in a shuffle. With many classes, only
    such a row needs a count for each class.
    """

    query: PairQuery
    class_count: int
    precision: Fraction
    partition_count: int  # Of that shuffle.
    spill_store: SpillStore | None

    def count_slice(self, send: ShuffleWriter | None, task: _SliceTask) -> tuple[np.ndarray, ConflictingRows]:
        """Count the neighbors of the rows of `task`, and `send` the counts that other tasks must add to.

        Returns:
            The partial totals of the other rows, and the rows that a scan for a larger attribute set must count.
        """
        shard_ref = task.shard_slice.shard_ref
        shard = shard_ref.handle.load_shard()
        if task.conflicting_rows is None:
            rows = task.shard_slice.select_labeled_rows(shard)
        elif isinstance(task.conflicting_rows, SpilledArrays):
            rows = task.conflicting_rows.load_arrays()[0].copy()
        else:
            rows = task.conflicting_rows

        query = order_by_selectivity(self.query, shard_ref.selectivity)
        scanner = ClassScanner(query, self.class_count, task.shard_slice.scan_config)
        is_shared = task.find_shared_rows(rows)
        totals = np.zeros((STATISTIC_COUNT, get_count_column_count(query)), np.int64)
        if self.precision and self.class_count > CLASS_TREE_FANOUT:
            totals += self._compute_majority_totals(scanner, task, shard, rows[~is_shared])
            rows = rows[is_shared]
            is_shared = is_shared[is_shared]

        count_function = scanner.count_by_class if self.precision else scanner.count_conflicts
        counts = task.count_neighbors(count_function, shard, rows)
        labels = shard.labels[rows]
        conflicting_rows = self._store_conflicting_rows(rows, counts)
        if send:
            self._send_counts(send, shard_ref.to_table_indices(rows[is_shared]), labels[is_shared], counts[is_shared])
            counts = counts[~is_shared]
            labels = labels[~is_shared]
        return totals + self._compute_partial_totals(counts, labels), conflicting_rows

    def merge_shuffled_counts(self, received: Sequence[pa.Table]) -> np.ndarray | int:
        """Sum the counts `received` for each row, and return their partial totals, or 0 if there are none."""
        if not received:
            return 0
        messages = [unpack_arrays(message) for message in received]
        all_indices, summed_counts = sum_counts_by_row([(indices, counts) for indices, _, counts in messages])
        all_labels = np.empty(len(all_indices), np.int32)
        for indices, labels, _ in messages:
            all_labels[np.searchsorted(all_indices, indices)] = labels
        return self._compute_partial_totals(summed_counts, all_labels)

    def _compute_majority_totals(
        self, scanner: ClassScanner, task: _SliceTask, shard: Shard, rows: np.ndarray
    ) -> np.ndarray:
        """Compute the partial totals of `rows`, which only `task` counts, without a count for each class."""
        conflict_counts = task.count_neighbors(scanner.count_conflicts, shard, rows)
        same_class_counts = task.count_neighbors(scanner.count_same_class, shard, rows)
        sizes = conflict_counts + same_class_counts
        limits = compute_misclassification_limits(sizes, self.precision)

        # Another class can make a row positive only if the row's own class is within the limit.
        may_be_outvoted = same_class_counts <= limits
        may_be_outvoted[:, 1:] &= np.isin(np.arange(sizes.shape[1] - 1), self.query.candidate_slots)
        indices = np.flatnonzero(may_be_outvoted.any(axis=1))
        min_counts = np.where(may_be_outvoted, sizes - limits, UNREACHABLE_COUNT)[indices]
        neighbor_shards = load_labeled_shards([neighbor_ref.handle for neighbor_ref in task.neighbor_shard_refs])
        is_outvoted = scanner.find_majorities(shard, rows[indices], neighbor_shards, min_counts)

        totals = np.zeros((STATISTIC_COUNT, sizes.shape[1]), np.int64)
        totals[OUTVOTED_STATISTIC] = is_outvoted.sum(axis=0)
        totals[POSITIVE_STATISTIC] = totals[OUTVOTED_STATISTIC] - (conflict_counts > limits).sum(axis=0)
        totals[CONFLICT_STATISTIC] = conflict_counts.sum(axis=0)
        return totals

    def _store_conflicting_rows(self, rows: np.ndarray, counts: np.ndarray) -> ConflictingRows:
        """Return the `rows` that have a conflict, spilled if possible, or None if later scans cannot use them."""
        if self.precision or not len(self.query.candidate_slots):
            return None
        conflicting_rows = rows[counts[:, 0] > 0]
        if self.spill_store is None:
            return np.asarray(conflicting_rows)
        return SpilledArrays.spill_arrays(self.spill_store, [conflicting_rows])

    def _send_counts(
        self, send: ShuffleWriter, table_indices: np.ndarray, labels: np.ndarray, counts: np.ndarray
    ) -> None:
        """Send the `counts` and `labels` of the rows at `table_indices`, except for rows whose counts are all 0."""
        sent_indices = np.flatnonzero(counts.any(axis=tuple(range(1, counts.ndim))))
        partition_ids = table_indices[sent_indices] % self.partition_count
        for partition_id in np.unique(partition_ids).tolist():
            indices = sent_indices[partition_ids == partition_id]
            send(partition_id, pack_arrays([table_indices[indices], labels[indices], counts[indices].astype(np.int32)]))

    def _compute_partial_totals(self, counts: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """Compute region totals in which the positive rows are replaced by minus the non-positive rows.

        A row without conflicts then contributes 0, so it need not be counted or sent.
        """
        if self.precision:
            totals = compute_region_totals(counts, labels, self.precision)
            totals[POSITIVE_STATISTIC] -= len(labels)
        else:
            totals = np.zeros((STATISTIC_COUNT, counts.shape[1]), np.int64)
            totals[POSITIVE_STATISTIC] = -np.count_nonzero(counts, axis=0)
            totals[CONFLICT_STATISTIC] = counts.sum(axis=0)
        return totals


class PositiveRegionCounter:
    """A counter of the positive region of `table` under sets of attributes, which caches its results.

    Args:
        table: The encoded rows.
        precision: The fraction of a positive row's neighborhood that may be outside the majority class.
        euclidean: Whether numeric attributes are combined by Euclidean distance, instead of Chebyshev distance.
        precomputed_regions: Totals that are already known.
    """

    def __init__(
        self, table: EncodedTable, precision: Fraction, euclidean: bool, precomputed_regions: PrecomputedRegions = ()
    ) -> None:
        self.table = table
        self.precision = precision
        self.euclidean = euclidean
        self.attributes = range(len(table.layout.slots))
        self._planner = PairPlanner(table)
        self._progress_logger = ThrottledLogger()
        self._stats_by_set: dict[frozenset[int], RegionStats] = {}
        # For each set, the buckets that were scanned, and the conflicting rows of each of their tasks.
        self._conflicting_rows_by_set: dict[frozenset[int], tuple[list[Bucket], Sequence[ConflictingRows]]] = {}
        for attributes, totals in precomputed_regions:
            self._record_region(attributes, totals)

    def has_cached_region(self, selected_attributes: Collection[int]) -> bool:
        """Return whether `compute_region` can answer for `selected_attributes` without a scan."""
        return frozenset(selected_attributes) in self._stats_by_set

    def compute_region(self, selected_attributes: Collection[int]) -> RegionStats:
        """Return the region totals under `selected_attributes`, scanning the table unless they are cached."""
        selected_set = frozenset(selected_attributes)
        if selected_set not in self._stats_by_set:
            self._record_region(selected_set, self._run_count_pass(selected_set, candidates=[])[:, 0])
        return self._stats_by_set[selected_set]

    def compute_candidate_regions(self, selected_attributes: Collection[int], candidates: Sequence[int]) -> RegionStats:
        """Scan the table for the region totals under `selected_attributes` plus each one of `candidates`."""
        selected_set = frozenset(selected_attributes)
        totals = self._run_count_pass(selected_set, candidates)
        self._record_region(selected_set, totals[:, 0])
        candidate_totals = totals[:, 1 + self.table.layout.slots[list(candidates)]]
        best_first = np.lexsort((candidate_totals[CONFLICT_STATISTIC], -candidate_totals[POSITIVE_STATISTIC]))
        for index in best_first[:CACHED_CANDIDATE_COUNT]:
            self._record_region(selected_set | {candidates[index]}, candidate_totals[:, index])
        return RegionStats(*candidate_totals)

    def _record_region(self, selected_attributes: Collection[int], totals: np.ndarray) -> None:
        self._stats_by_set[frozenset(selected_attributes)] = RegionStats(*totals)

    def _plan_tasks(self, selected_set: frozenset[int], buckets: list[Bucket]) -> list[_SliceTask]:
        """Create the tasks for `buckets`, limited to rows that had a conflict under a subset of `selected_set`."""
        table = self.table
        tasks = []
        for bucket in buckets:
            shard_refs = bucket.shard_refs
            has_more_shards = len(shard_refs) > MAX_SHARDS_PER_TASK
            counts_each_class = self.precision and (has_more_shards or len(buckets) > 1)
            array_count = 1 + len(table.profile.classes) // CLASSES_PER_COUNT_ARRAY if counts_each_class else 1
            for shard_slice in slice_shards(table, array_count * (1 + len(table.layout.key_counts)), shard_refs):
                for start in range(0, len(shard_refs), MAX_SHARDS_PER_TASK):
                    neighbor_refs = shard_refs[start : start + MAX_SHARDS_PER_TASK]
                    tasks.append(_SliceTask(shard_slice, neighbor_refs, has_more_shards))

        scanned_subsets = [
            scanned_set
            for scanned_set, (scanned_buckets, _) in self._conflicting_rows_by_set.items()
            if scanned_set <= selected_set and scanned_buckets is buckets
        ]
        if not scanned_subsets:
            return tasks
        _, rows_by_task = self._conflicting_rows_by_set[max(scanned_subsets, key=len)]
        return [task._replace(conflicting_rows=rows) for task, rows in zip(tasks, rows_by_task, strict=True)]

    def _choose_partition_count(self, query: PairQuery, labeled_row_count: int, tasks_per_row: int) -> int:
        """Return the number of shuffle partitions at which each one's counts fit in a task's memory.

        `tasks_per_row` is the maximum number of map tasks that emit partial neighbor counts for the same row.
        """
        counted_class_count = len(self.table.profile.classes) if self.precision else 1
        element_count = labeled_row_count * get_count_column_count(query) * counted_class_count
        bytes_per_element = MERGE_BYTES_PER_COUNT + INT32_BYTES * (tasks_per_row - 1)
        return divide_rounding_up(bytes_per_element * element_count, self.table.engine.task_memory_bytes)

    def _run_count_pass(self, selected_set: frozenset[int], candidates: Sequence[int]) -> np.ndarray:
        """Scan the table, and return region totals with the columns of `count_neighbors`."""
        table = self.table
        labeled_row_count = int(table.label_counts[1:].sum())
        if not labeled_row_count:
            return np.zeros((STATISTIC_COUNT, 1 + len(table.layout.key_counts)), np.int64)

        query = build_query(table, selected_set, candidates, self.euclidean)
        buckets = self._planner.repartition_if_cheaper(query)
        tasks = self._plan_tasks(selected_set, buckets)
        tasks_per_row = divide_rounding_up(max(len(bucket.shard_refs) for bucket in buckets), MAX_SHARDS_PER_TASK)
        partition_count = self._choose_partition_count(query, labeled_row_count, tasks_per_row)
        class_count = len(table.profile.classes)
        count_pass = _NeighborCountPass(query, class_count, self.precision, partition_count, table.spill_store)

        if len(buckets) > 1 or tasks_per_row > 1:
            results, shuffled_totals = table.engine.run_shuffle(
                count_pass.count_slice, tasks, count_pass.merge_shuffled_counts, partition_count, "Counting neighbors"
            )
        else:
            results = table.engine.map_tasks(partial(count_pass.count_slice, None), tasks, "Counting neighbors")
            shuffled_totals = []
        if candidates:
            self._conflicting_rows_by_set[selected_set] = (buckets, [rows for _, rows in results])

        totals = np.asarray(sum([task_totals for task_totals, _ in results] + shuffled_totals))
        totals[POSITIVE_STATISTIC] += labeled_row_count  # See `_compute_partial_totals`.
        self._progress_logger.log_progress(
            f"Searching: {totals[POSITIVE_STATISTIC, 0]:,} of {labeled_row_count:,} rows are in the positive region of "
            f"{len(selected_set)} of {len(self.attributes)} attributes"
        )
        return totals
