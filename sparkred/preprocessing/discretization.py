"""Discretize numeric attributes by Fayyad and Irani's MDL criterion (IJCAI 1993), exactly and at any table size.

Each column is range-partitioned into sorted *runs* of *entries*. An entry is a value, a class, and the number of rows
that have both. Each round then searches the runs for the best cut of every interval that may still be split.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import NamedTuple, override

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparkred.engine.base import Engine, ShuffleWriter
from sparkred.engine.jit import compile_inline, compile_kernel
from sparkred.io.dataset import Dataset, DerivedPartition, Partition
from sparkred.io.partition_cache import CachePartition, create_partition_cache
from sparkred.io.types import to_canonical_array, to_float_array, to_float_array_or_raise
from sparkred.preprocessing.profile import Profile
from sparkred.preprocessing.shard import UNLABELED, pack_arrays, unpack_arrays

BYTES_PER_ENTRY = 100  # peak memory while a task sorts entries
SAMPLES_PER_RUN = 64
SAMPLE_BYTES_PER_RUN = 8 * SAMPLES_PER_RUN
LOG_TABLE_SIZE = 4096
ENTRY_COLUMNS = ["value", "label", "rows"]
# Costs are fixed-point integers. These limits on their fractional bits keep row_count * log2(row_count) within int64.
MAX_COST_FRACTION_BITS = 44
MAX_SCALED_ROW_COUNT_BITS = 56
LEFT, RIGHT, N_LOG_N = range(3)  # the rows of the `class_totals` argument of `find_min_entropy_cut`


class _RunSummary(NamedTuple):
    """The statistics of one column's entries in one shuffle partition."""

    entry_count: int
    min_value: float
    max_value: float
    class_counts: np.ndarray  # [class]


class _SortedRun(NamedTuple):
    """A range of one column's values, stored as a slice of a partition that has `ENTRY_COLUMNS`."""

    partition_id: int
    entry_slice: slice
    min_value: float
    max_value: float
    preceding_class_counts: np.ndarray  # [class] rows with lower values


class _ValueInterval(NamedTuple):
    """The values of one column from `low` to `high`, both inclusive."""

    column_index: int
    low: float
    high: float
    preceding_class_counts: np.ndarray  # [class] rows with lower values
    class_counts: np.ndarray  # [class] rows in the interval


class _CutCandidate(NamedTuple):
    """A cut of an interval. Candidates are ordered by cost, and then by position."""

    cost: int  # row count times entropy, summed over both sides, in fixed point
    left_max: float  # the largest value left of the cut
    right_min: float  # the smallest value right of the cut; NaN if that is in a later run
    left_class_counts: list[int]


@cache
def _build_log_table(scale: float) -> np.ndarray:
    """Tabulate log2(n) * `scale` as integers, for n below `LOG_TABLE_SIZE`.

    Each entry is a sum over the prime factors of n, so that mathematically equal costs are exactly equal.
    """
    log_table = np.zeros(LOG_TABLE_SIZE, np.int64)
    for number in range(2, LOG_TABLE_SIZE):
        is_prime = log_table[number] == 0  # no smaller prime has contributed to it
        if is_prime:
            for exponent in range(1, int(math.log(LOG_TABLE_SIZE - 1, number)) + 1):
                log_table[number**exponent :: number**exponent] += round(math.log2(number) * scale)
    return log_table


@compile_inline
def _compute_n_log_n(count: int, log_table: np.ndarray, scale: float) -> int:
    """Return `count` * log2(`count`) * `scale` as an integer."""
    return int(count * log_table[count] if count < len(log_table) else np.int64(count * math.log2(count) * scale))


@compile_kernel
def find_min_entropy_cut(
    values: np.ndarray,
    labels: np.ndarray,
    row_counts: np.ndarray,
    class_totals: np.ndarray,
    log_table: np.ndarray,
    scale: float,
) -> tuple[int, int]:
    """Find the cut with the lowest weighted class entropy, by moving entries from the right side to the left.

    Costs are integers, so that the result does not depend on where a run starts.

    Args:
        values: float64 [entry], sorted.
        labels: [entry], class indices.
        row_counts: [entry], the number of rows of each entry.
        class_totals: int64 [3, class], overwritten. `LEFT` and `RIGHT` are the class counts on each side before the
            first entry moves. `N_LOG_N` is scratch space for each class's n * log2(n), summed over both sides.
        log_table: int64 [LOG_TABLE_SIZE], from `_build_log_table(scale)`.
        scale: The fixed-point scale of costs.

    Returns:
        The lowest cost and the index of the last entry left of that cut, which is -1 if there is no cut.
    """
    left_count = right_count = class_term_sum = 0
    for label in range(class_totals.shape[1]):
        left_count += class_totals[LEFT, label]
        right_count += class_totals[RIGHT, label]
        left_term = _compute_n_log_n(class_totals[LEFT, label], log_table, scale)
        right_term = _compute_n_log_n(class_totals[RIGHT, label], log_table, scale)
        class_totals[N_LOG_N, label] = left_term + right_term
        class_term_sum += class_totals[N_LOG_N, label]
    best_cost = 0
    best_entry = -1
    for entry in range(len(values)):
        label = labels[entry]
        row_count = row_counts[entry]
        left_count += row_count
        right_count -= row_count
        class_totals[LEFT, label] += row_count
        class_totals[RIGHT, label] -= row_count
        left_term = _compute_n_log_n(class_totals[LEFT, label], log_table, scale)
        right_term = _compute_n_log_n(class_totals[RIGHT, label], log_table, scale)
        class_term_sum += left_term + right_term - class_totals[N_LOG_N, label]
        class_totals[N_LOG_N, label] = left_term + right_term
        if right_count and (entry + 1 == len(values) or values[entry] != values[entry + 1]):
            cost = _compute_n_log_n(left_count, log_table, scale) + _compute_n_log_n(right_count, log_table, scale)
            cost -= class_term_sum
            if best_entry < 0 or cost < best_cost:
                best_cost = cost
                best_entry = entry
    return best_cost, best_entry


def _sample_partition_values(column_names: Sequence[str], step: int, partition: Partition) -> list[np.ndarray]:
    """Return every `step`-th sorted value in `partition` of each of `column_names`."""
    table = partition.read(column_names)
    return [np.sort(to_float_array_or_raise(name, table[name]))[step // 2 :: step].copy() for name in column_names]


def _compute_run_boundaries(run_count: int, samples: Sequence[np.ndarray]) -> np.ndarray:
    """Return the lower bound of each of `run_count` runs but the first, as quantiles of `samples`.

    NaN sorts last, so a NaN boundary starts a run that stays empty.
    """
    sorted_values = np.sort(np.concatenate([*samples, [np.nan]]))
    return np.asarray(sorted_values[np.arange(1, run_count) * len(sorted_values) // run_count])


@dataclass(frozen=True)
class _RangeShuffle:
    """A shuffle with one partition for each group of columns and each run."""

    column_groups: list[list[str]]
    run_boundaries: dict[str, np.ndarray]
    label_column: str
    classes: pa.Array
    cache_partition: CachePartition

    def _build_entries(self, values: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Aggregate the labeled, non-missing `values` into sorted entries: values, class indices and row counts."""
        class_count = len(self.classes)
        usable_mask = (labels != UNLABELED) & ~np.isnan(values)
        distinct_values, value_ranks = np.unique(values[usable_mask], return_inverse=True)
        keys, row_counts = np.unique(value_ranks * class_count + labels[usable_mask], return_counts=True)
        return distinct_values[keys // class_count], (keys % class_count).astype(np.int16), row_counts.astype(np.int32)

    def scatter_entries(self, send: ShuffleWriter, partition: Partition) -> None:
        """Aggregate each column of `partition` into entries, and `send` each range of them to its run."""
        table = partition.read([*self.run_boundaries, self.label_column])
        class_indices = pc.index_in(to_canonical_array(table[self.label_column]), self.classes)
        labels = class_indices.fill_null(UNLABELED).to_numpy()
        for group_index, column_names in enumerate(self.column_groups):
            split_arrays = []  # three arrays per column, each split into runs
            for name in column_names:
                entries = self._build_entries(to_float_array_or_raise(name, table[name]), labels)
                split_indices = np.searchsorted(entries[0], self.run_boundaries[name])
                split_arrays += [np.split(array, split_indices) for array in entries]
            run_count = len(split_arrays[0])
            for run_index, run_arrays in enumerate(zip(*split_arrays, strict=True)):
                send(group_index * run_count + run_index, pack_arrays(list(run_arrays)))

    def gather_entries(self, tables: Sequence[pa.Table]) -> tuple[Partition, list[_RunSummary]]:
        """Sort each column's entries in `tables`. Return them in one cached partition, with a summary per column."""
        arrays = map(np.concatenate, zip(*map(unpack_arrays, tables), strict=True))
        sorted_tables = []
        summaries = []
        # Each iteration takes one column's three arrays from the iterator.
        for values, labels, row_counts in zip(arrays, arrays, arrays, strict=True):
            order = np.argsort(values, kind="stable")
            sorted_tables.append(pa.table([values[order], labels[order], row_counts[order]], ENTRY_COLUMNS))
            class_counts = np.bincount(labels, row_counts, len(self.classes)).astype(np.int64)
            summaries.append(
                _RunSummary(len(values), values.min(initial=np.inf), values.max(initial=-np.inf), class_counts)
            )
        return self.cache_partition(pa.concat_tables(sorted_tables)), summaries


def _find_best_cut_in_run(
    entries: pa.Table, run: _SortedRun, interval: _ValueInterval, scale: float
) -> _CutCandidate | None:
    """Return the best cut of `interval` that follows a value of `run`, or None if there is none."""
    run_arrays = [column.to_numpy() for column in entries[run.entry_slice].columns]
    start = run_arrays[0].searchsorted(interval.low)
    stop = run_arrays[0].searchsorted(interval.high, "right")
    values, labels, row_counts = (np.array(array[start:stop]) for array in run_arrays)
    left_counts = np.maximum(run.preceding_class_counts - interval.preceding_class_counts, 0)
    class_totals = np.stack([left_counts, interval.class_counts - left_counts, np.zeros_like(left_counts)])
    cost, last_left = find_min_entropy_cut(values, labels, row_counts, class_totals, _build_log_table(scale), scale)
    if last_left < 0:
        return None
    first_right = last_left + 1
    left_counts += np.bincount(labels[:first_right], row_counts[:first_right], len(left_counts)).astype(np.int64)
    right_min = float(values[first_right]) if first_right < len(values) else math.nan
    return _CutCandidate(cost, float(values[last_left]), right_min, left_counts.tolist())


def _find_best_cuts(
    scale: float, task: tuple[Partition, list[tuple[_SortedRun, _ValueInterval]]]
) -> list[_CutCandidate | None]:
    """Find the best cut for each run and interval of `task`, whose partition stores those runs."""
    partition, queries = task
    entries = partition.read(ENTRY_COLUMNS)
    return [_find_best_cut_in_run(entries, run, interval, scale) for run, interval in queries]


def _compute_entropy(class_counts: np.ndarray) -> float:
    """Return the entropy in bits of the positive `class_counts`."""
    fractions = class_counts / class_counts.sum()
    return float(-np.sum(fractions * np.log2(fractions)))


def _satisfies_mdl_criterion(left_counts: np.ndarray, right_counts: np.ndarray) -> bool:
    """Return whether a cut into the class counts `left_counts` and `right_counts` saves more bits than it costs."""
    # Each array below has the whole interval first, then the two sides.
    distributions = [counts[counts > 0] for counts in (left_counts + right_counts, left_counts, right_counts)]
    row_counts = np.array([counts.sum() for counts in distributions])
    class_counts = [len(counts) for counts in distributions]
    signed_entropies = np.array([_compute_entropy(counts) for counts in distributions]) * [1, -1, -1]
    saved_bits = signed_entropies @ row_counts
    cut_bits = math.log2(row_counts[0] - 1) + math.log2(3 ** class_counts[0] - 2) - signed_entropies @ class_counts
    return bool(saved_bits > cut_bits)


def _compute_midpoint(low: float, high: float) -> float:
    """Return a finite cut point in [`low`, `high`), preferably the midpoint rounded to 15 significant digits."""
    midpoint = low / 2 + high / 2
    candidates = (float(f"{midpoint:.15g}"), midpoint, low, math.nextafter(high, low))
    cut_point = next(candidate for candidate in candidates if math.isfinite(candidate) and low <= candidate < high)
    return cut_point + 0.0  # turns -0.0 into 0.0


def _sort_into_runs(
    dataset: Dataset, profile: Profile, column_names: list[str], engine: Engine
) -> tuple[list[Partition], list[list[_SortedRun]], list[np.ndarray]]:
    """Shuffle `column_names` of `dataset` into sorted runs that each fit in the memory of a task.

    Returns:
        The partitions that store the entries, each column's non-empty runs, and each column's class counts.
    """
    partitions = [partition for partition in dataset.partitions if partition.row_count]
    column_count = len(column_names)
    max_task_entries = max(engine.task_memory_bytes // BYTES_PER_ENTRY, 1)
    run_count = -(-dataset.row_count // max_task_entries)
    columns_per_worker = -(-column_count // engine.parallelism)
    group_size = max(1, min(max_task_entries // dataset.row_count, columns_per_worker))
    column_groups = [column_names[start : start + group_size] for start in range(0, column_count, group_size)]

    boundaries = [np.empty(0)] * column_count
    if run_count > 1:
        sample_values = partial(_sample_partition_values, column_names, max(1, max_task_entries // SAMPLES_PER_RUN))
        merge_functions = [partial(_compute_run_boundaries, run_count)] * column_count
        boundaries = engine.map_and_merge(
            sample_values, partitions, merge_functions, SAMPLE_BYTES_PER_RUN, "Sampling values"
        )
    shuffle = _RangeShuffle(
        column_groups=column_groups,
        run_boundaries=dict(zip(column_names, boundaries, strict=True)),
        label_column=str(profile.label),
        classes=profile.classes,
        cache_partition=create_partition_cache(engine),
    )
    _, results = engine.run_shuffle(
        shuffle.scatter_entries, partitions, shuffle.gather_entries, len(column_groups) * run_count, "Sorting values"
    )

    runs_by_column: list[list[_SortedRun]] = [[] for _ in column_names]
    class_counts_by_column = [np.zeros(len(profile.classes), np.int64) for _ in column_names]
    for partition_id, (_, summaries) in enumerate(results):
        first_column_index = partition_id // run_count * group_size
        entry_offset = 0
        for column_index, summary in enumerate(summaries, first_column_index):
            preceding_counts = class_counts_by_column[column_index]
            if summary.entry_count:
                entry_slice = slice(entry_offset, entry_offset + summary.entry_count)
                run = _SortedRun(partition_id, entry_slice, summary.min_value, summary.max_value, preceding_counts)
                runs_by_column[column_index].append(run)
            entry_offset += summary.entry_count
            class_counts_by_column[column_index] = preceding_counts + summary.class_counts
    return [partition for partition, _ in results], runs_by_column, class_counts_by_column


def _search_intervals(
    intervals: list[_ValueInterval],
    partitions: list[Partition],
    runs_by_column: list[list[_SortedRun]],
    scale: float,
    engine: Engine,
) -> list[_CutCandidate | None]:
    """Run one job that finds the best cut of each of `intervals`. The result is None where there is no cut."""
    queries_by_partition: dict[int, list[tuple[_SortedRun, _ValueInterval]]] = {}
    for interval in intervals:
        for run in runs_by_column[interval.column_index]:
            if run.min_value <= interval.high and run.max_value >= interval.low:
                queries_by_partition.setdefault(run.partition_id, []).append((run, interval))
    tasks = [(partitions[partition_id], queries) for partition_id, queries in queries_by_partition.items()]
    results = engine.map_tasks(partial(_find_best_cuts, scale), tasks, "Finding cut points")

    # Intervals contain arrays and are not hashable, so they are keyed by identity.
    candidates_by_interval: dict[int, list[_CutCandidate]] = {id(interval): [] for interval in intervals}
    for queries, candidates in zip(queries_by_partition.values(), results, strict=True):
        for (_, interval), candidate in zip(queries, candidates, strict=True):
            if candidate is not None:
                candidates_by_interval[id(interval)].append(candidate)
    return [min(candidates_by_interval[id(interval)], default=None) for interval in intervals]


def _split_interval(
    interval: _ValueInterval, cut: _CutCandidate, runs: list[_SortedRun]
) -> tuple[_ValueInterval, _ValueInterval]:
    """Return the parts of `interval` left and right of `cut`. `runs` are those of the interval's column."""
    right_min = cut.right_min
    if math.isnan(right_min):
        right_min = float(next(run.min_value for run in runs if run.min_value > cut.left_max))
    left_counts = np.array(cut.left_class_counts)
    left_interval = interval._replace(high=cut.left_max, class_counts=left_counts)
    right_interval = interval._replace(
        low=right_min,
        preceding_class_counts=interval.preceding_class_counts + left_counts,
        class_counts=interval.class_counts - left_counts,
    )
    return left_interval, right_interval


def _has_multiple_classes(interval: _ValueInterval) -> bool:
    return bool(np.count_nonzero(interval.class_counts) > 1)


def find_cut_points(dataset: Dataset, profile: Profile, engine: Engine) -> dict[str, list[float]]:
    """Return the sorted MDL cut points of each numeric attribute of `profile`.

    Only the labeled rows of `dataset` that have a value are used. Of cuts with equal cost, the lowest is chosen.
    """
    column_names = [attribute.name for attribute in profile.attributes if attribute.numeric]
    partitions, runs_by_column, class_counts_by_column = _sort_into_runs(dataset, profile, column_names, engine)
    scale = 2.0 ** min(MAX_COST_FRACTION_BITS, MAX_SCALED_ROW_COUNT_BITS - dataset.row_count.bit_length())
    cut_points: dict[str, list[float]] = {name: [] for name in column_names}
    intervals = [
        _ValueInterval(column_index, -math.inf, math.inf, np.zeros_like(class_counts), class_counts)
        for column_index, class_counts in enumerate(class_counts_by_column)
    ]
    while open_intervals := list(filter(_has_multiple_classes, intervals)):
        best_cuts = _search_intervals(open_intervals, partitions, runs_by_column, scale, engine)
        intervals = []
        for interval, cut in zip(open_intervals, best_cuts, strict=True):
            if cut is None:
                continue
            left, right = _split_interval(interval, cut, runs_by_column[interval.column_index])
            if _satisfies_mdl_criterion(left.class_counts, right.class_counts):
                cut_points[column_names[interval.column_index]].append(_compute_midpoint(left.high, right.low))
                intervals += [left, right]
    return {name: sorted(points) for name, points in cut_points.items()}


@dataclass(frozen=True)
class _DiscretizedPartition(DerivedPartition):
    """A partition in which the numbers of some columns are replaced by the names of their bins."""

    bins: dict[str, tuple[list[float], list[str]]]  # the cut points and the bin names of each column

    @override
    def read(self, columns: Sequence[str]) -> pa.Table:
        table = self.parent.read(columns)
        for column_index, name in enumerate(columns):
            if name in self.bins:
                cut_points, bin_names = self.bins[name]
                values = to_float_array(table[name])
                bin_indices = pa.array(np.searchsorted(cut_points, values), mask=np.isnan(values))
                table = table.set_column(column_index, name, pa.array(bin_names).take(bin_indices))
        return table


def discretize_dataset(dataset: Dataset, bins: dict[str, tuple[list[float], list[str]]]) -> Dataset:
    """Return a lazy view of `dataset` with bin names in the columns of `bins`.

    `bins` maps a column name to its cut points and its bin names.
    """
    schema = pa.schema(
        pa.field(column.name, pa.string()) if column.name in bins else column for column in dataset.schema
    )
    partitions = [_DiscretizedPartition(partition, bins) for partition in dataset.partitions]
    return replace(dataset, schema=schema, partitions=partitions)
