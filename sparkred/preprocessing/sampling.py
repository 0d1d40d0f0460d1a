"""Sample rows by their position in an order that depends only on their content, never on the input order.

Rows are sorted by a 64-bit key: the label in the high bits, with unlabeled rows first, and a hash of the row's values
in the low bits. Duplicate rows have the same key, but each has its own position.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from sparkred.engine.base import ShuffleWriter
from sparkred.engine.memory import TASK_RESULTS_FRACTION
from sparkred.engine.spill import SpillStore
from sparkred.errors import InputError
from sparkred.io.column_names import list_id_columns
from sparkred.io.dataset import Partition
from sparkred.io.types import (
    build_id_keys,
    factorize_column,
    is_numeric_or_temporal,
    to_canonical_array,
    to_float_array,
    to_float_array_or_raise,
)
from sparkred.preprocessing.encoder import EncodedTable, RowLoader, RowPool, RowSource, hash_shard_rows
from sparkred.preprocessing.kernels import hash_rows, hash_values
from sparkred.preprocessing.limits import MAX_CLASSES
from sparkred.preprocessing.roles import ColumnRoles
from sparkred.preprocessing.shard import (
    UNLABELED,
    Shard,
    ShardHandle,
    SpilledArrays,
    SpilledShard,
    concatenate_shards,
)

KEY_BYTES = 8
LABEL_BITS = MAX_CLASSES.bit_length()
HASH_BITS = 64 - LABEL_BITS
KEY_FILTER_SIZE = 1 << 22
ZERO_WEIGHT_KEY = np.uint64(2**64 - 1)  # sorts after every class, so that a row of weight 0 is never drawn
MIN_CLASS_QUOTA = 2


def parse_row_weights(column_name: str, column: pa.Array, labeled_mask: np.ndarray) -> np.ndarray:
    """Convert `column` to weights, which must be finite and >= 0 where `labeled_mask` is set. Other rows get 1."""
    if is_numeric_or_temporal(column.type) or column.type == pa.bool_():
        weights = to_float_array(column)
    else:
        weights = np.full(len(column), np.nan)
    valid_mask = (weights >= 0) & (weights < np.inf)
    invalid_rows = np.flatnonzero(labeled_mask & ~valid_mask)
    if len(invalid_rows):
        invalid_value = column[int(invalid_rows[0])].as_py()
        description = "a missing value" if invalid_value is None else repr(invalid_value)
        raise InputError(
            f"--weight names {column_name!r}, which contains {description}. "
            "Every labeled row must have a finite weight >= 0."
        )
    return np.where(labeled_mask, weights, 1.0)


@dataclass(frozen=True)
class _SamplingShard:
    """A shard, with the partitions that it was encoded from and the extra columns to read from them."""

    shard_handle: ShardHandle
    row_offset: int
    partitions: Sequence[Partition]
    extra_columns: Sequence[str]
    weight_column: str | None

    def read_keys_and_columns(self) -> tuple[np.ndarray, dict[str, pa.Array]]:
        """Return the sort key of each row, and the extra columns by name."""
        shard = self.shard_handle.load_shard()
        tables = [partition.read(self.extra_columns) for partition in self.partitions] if self.extra_columns else []
        columns = {
            name: pa.concat_arrays([to_canonical_array(table[name]) for table in tables]) for name in self.extra_columns
        }
        hashes = hash_shard_rows(shard)
        for column in columns.values():
            hash_rows(hashes[:, None].copy(), hash_values(column)[:, None].copy(), hashes)
        keys = (shard.labels + 1).astype(np.uint64) << np.uint64(HASH_BITS) | hashes >> np.uint64(LABEL_BITS)
        if self.weight_column is not None:
            weights = parse_row_weights(self.weight_column, columns[self.weight_column], shard.labels != UNLABELED)
            keys[weights == 0] = ZERO_WEIGHT_KEY
        return keys, columns


def _compute_sort_keys(shard: _SamplingShard) -> np.ndarray:
    keys, _ = shard.read_keys_and_columns()
    return keys


def _scatter_sort_keys(run_boundaries: np.ndarray, send: ShuffleWriter, shard: _SamplingShard) -> None:
    """Range-partition the sort keys of `shard` at `run_boundaries`, and `send` each range to its run."""
    keys = np.sort(_compute_sort_keys(shard))
    for run_index, run_keys in enumerate(np.split(keys, np.searchsorted(keys, run_boundaries))):
        send(run_index, pa.table({"key": run_keys}))


def _sort_and_find_label_offsets(label_count: int, keys: np.ndarray) -> np.ndarray:
    """Sort `keys` in place, and return where each of `label_count` labels starts, followed by where the last ends."""
    keys.sort()
    return np.searchsorted(keys, np.arange(label_count + 1, dtype=np.uint64) << np.uint64(HASH_BITS))


def _spill_sorted_run(
    label_count: int, spill_store: SpillStore, tables: Sequence[pa.Table]
) -> tuple[np.ndarray, SpilledArrays]:
    """Sort the keys in `tables` and write them to `spill_store`. Return their label offsets and the spilled run."""
    keys = np.concatenate([table["key"].to_numpy() for table in tables])
    label_offsets = _sort_and_find_label_offsets(label_count, keys)
    return label_offsets, SpilledArrays.spill_arrays(spill_store, [keys])


def _take_keys_from_run(task: tuple[SpilledArrays, np.ndarray]) -> np.ndarray:
    spilled_run, positions = task
    keys = spilled_run.load_arrays()[0]
    return np.asarray(keys[positions])


def _compute_run_boundaries(label_counts: np.ndarray, run_count: int) -> np.ndarray:
    """Return the keys that split the order into `run_count` runs of about equal length.

    They are interpolated from `label_counts`, because hashes are uniformly distributed within a label.
    """
    label_ends = np.cumsum(label_counts)
    positions = np.arange(1, run_count) * label_ends[-1] // run_count
    labels = np.searchsorted(label_ends, positions, "right")
    remaining_fractions = (label_ends[labels] - positions) / label_counts[labels]
    return np.asarray((labels + 1 - remaining_fractions) * 2.0**HASH_BITS, np.uint64)


def _fetch_rows_by_key(
    requested_keys: np.ndarray, spill_store: SpillStore | None, shard: _SamplingShard
) -> tuple[np.ndarray, np.ndarray, ShardHandle, dict[str, pa.Array]]:
    """Return those `requested_keys` that occur in `shard`, and for one row of each its index, values and columns."""
    keys, columns = shard.read_keys_and_columns()
    key_filter = np.zeros(KEY_FILTER_SIZE, bool)  # a filter on the low bits rejects most rows with one lookup
    key_filter[requested_keys % KEY_FILTER_SIZE] = True
    row_indices = np.flatnonzero(key_filter[keys % KEY_FILTER_SIZE])
    row_indices = row_indices[np.argsort(keys[row_indices])]
    if len(row_indices):
        insertion_points = np.searchsorted(keys[row_indices], requested_keys)
        row_indices = row_indices[np.minimum(insertion_points, len(row_indices) - 1)]
        row_indices = np.sort(row_indices[keys[row_indices] == requested_keys])
    matched_rows = shard.shard_handle.load_shard().take_rows(row_indices)
    matched_columns = {name: column.take(row_indices) for name, column in columns.items()}
    handle = matched_rows if spill_store is None else SpilledShard.spill_shard(spill_store, matched_rows)
    return keys[row_indices], shard.row_offset + row_indices, handle, matched_columns


def _build_sampling_shards(
    table: EncodedTable, extra_columns: Sequence[str], weight_column: str | None
) -> list[_SamplingShard]:
    """Pair each shard of `table` with the partitions that it was encoded from, if there are `extra_columns`."""
    partitions = [partition for partition in table.dataset.partitions if partition.row_count] if extra_columns else []
    partition_ends = np.cumsum([partition.row_count for partition in partitions])
    partition_offsets = np.searchsorted(partition_ends, table.shard_offsets, "right")
    return [
        _SamplingShard(shard, row_offset, partitions[start:stop], extra_columns, weight_column)
        for shard, row_offset, (start, stop) in zip(
            table.shards, table.shard_offsets, pairwise(partition_offsets), strict=False
        )
    ]


class DrawnRows(NamedTuple):
    """The distinct rows at some positions of a `HashOrderSampler`."""

    shard: Shard
    shard_indices: np.ndarray  # For each position, its row in `shard`.
    table_indices: np.ndarray  # For each row of `shard`, its index in the table.
    extra_columns: dict[str, pa.Array]  # For the rows of `shard`.


class HashOrderSampler:
    """The rows of a table sorted by label and hash, from which samples are drawn by position.

    The constructor runs a job that hashes and sorts all rows. Keys that do not fit in memory are spilled in sorted
    runs. The hash covers the attributes and `extra_columns`, of which one may be the `weight_column`.

    Attributes:
        label_offsets: The position of the first unlabeled row, that of each class's first row, and the end position.
    """

    def __init__(
        self, table: EncodedTable, extra_columns: Sequence[str] = (), weight_column: str | None = None
    ) -> None:
        self._table = table
        self._extra_columns = extra_columns
        self._sampling_shards = _build_sampling_shards(table, extra_columns, weight_column)
        self._spilled_runs: Sequence[SpilledArrays] = ()
        engine = table.engine
        label_count = len(table.label_counts)
        run_count = 1
        if table.spill_store:
            run_count += KEY_BYTES * table.row_count // int(TASK_RESULTS_FRACTION * engine.memory_bytes)

        label_offsets_by_run: Sequence[np.ndarray]
        if run_count == 1:
            shard_keys = engine.map_tasks(_compute_sort_keys, self._sampling_shards, "Hashing rows")
            self._sorted_keys = np.concatenate([np.empty(0, np.uint64), *shard_keys])
            label_offsets_by_run = [_sort_and_find_label_offsets(label_count, self._sorted_keys)]
        else:
            scatter = partial(_scatter_sort_keys, _compute_run_boundaries(table.label_counts, run_count))
            gather = partial(_spill_sorted_run, label_count, engine.spill_store)
            _, runs = engine.run_shuffle(scatter, self._sampling_shards, gather, run_count, "Hashing rows")
            label_offsets_by_run, self._spilled_runs = zip(*runs, strict=True)
        self.label_offsets = np.sum(label_offsets_by_run, axis=0)
        self._run_offsets = np.cumsum([0, *(offsets[-1] for offsets in label_offsets_by_run)])

    def _lookup_keys(self, positions: np.ndarray) -> np.ndarray:
        """Return the sort key at each of `positions`."""
        if not self._spilled_runs:
            return np.asarray(self._sorted_keys[positions])
        distinct_positions, inverse = np.unique(positions, return_inverse=True)
        positions_by_run = np.split(distinct_positions, np.searchsorted(distinct_positions, self._run_offsets[1:-1]))
        tasks = [
            (run, run_positions - offset)
            for run, run_positions, offset in zip(self._spilled_runs, positions_by_run, self._run_offsets, strict=False)
        ]
        keys_by_run = self._table.engine.map_tasks(_take_keys_from_run, tasks, "Drawing a sample")
        return np.asarray(np.concatenate(keys_by_run)[inverse])

    def draw_rows(self, positions: np.ndarray) -> DrawnRows:
        """Collect the rows at `positions` on the driver."""
        table = self._table
        requested_keys, inverse = np.unique(self._lookup_keys(positions), return_inverse=True)
        # Each shard can have a duplicate of every requested row.
        max_row_count = min(table.row_count, len(requested_keys) * table.shard_count)
        fits_in_results = max_row_count * table.layout.row_bytes <= TASK_RESULTS_FRACTION * table.engine.memory_bytes
        fetch_shard_rows = partial(_fetch_rows_by_key, requested_keys, None if fits_in_results else table.spill_store)
        results = table.engine.map_tasks(fetch_shard_rows, self._sampling_shards, "Drawing a sample")
        keys_by_shard, indices_by_shard, handles, columns_by_shard = zip(*results, strict=True)
        _, row_index_by_key = np.unique(np.concatenate(keys_by_shard), return_index=True)
        shards = [handle.load_shard() for handle in handles]
        shard = shards[0] if len(shards) == 1 else concatenate_shards(shards)
        extra_columns = {
            name: pa.concat_arrays([columns[name] for columns in columns_by_shard]) for name in self._extra_columns
        }
        shard_indices = row_index_by_key[inverse].reshape(positions.shape)
        return DrawnRows(shard, shard_indices, np.concatenate(indices_by_shard), extra_columns)


@dataclass(frozen=True)
class RowSample:
    """Sampled rows as NumPy arrays, sorted by label (unlabeled rows first) and then by hash.

    Attributes:
        values: float64 [row, attribute], a number or the index of a category in the profile; NaN for missing.
        numeric_mask: bool [attribute], set for numeric attributes.
        labels: [row], a class index or `UNLABELED`; for a regression target, its value or NaN.
        is_regression_target: Whether the label is continuous.
        groups: [row], group ids from 0. A row without a group has an id of its own.
        weights: [row], positive weights.
        extra_columns: The additional columns that the caller requested.
        population_label_counts: The number of unlabeled rows in the whole table, then that of each class.
    """

    values: np.ndarray
    numeric_mask: np.ndarray
    labels: np.ndarray
    is_regression_target: bool
    groups: np.ndarray
    weights: np.ndarray
    extra_columns: dict[str, pa.Array] = field(default_factory=dict)
    population_label_counts: np.ndarray = field(default_factory=lambda: np.zeros(0))

    def drop_unlabeled_rows(self) -> RowSample:
        """Return the labeled rows, with renumbered groups and without extra columns or population counts."""
        labeled_mask = ~np.isnan(self.labels) if self.is_regression_target else self.labels != UNLABELED
        _, group_ids = np.unique(self.groups[labeled_mask], return_inverse=True)
        return RowSample(
            values=self.values[labeled_mask],
            numeric_mask=self.numeric_mask,
            labels=self.labels[labeled_mask],
            is_regression_target=self.is_regression_target,
            groups=group_ids,
            weights=self.weights[labeled_mask],
        )


def compute_class_quotas(class_sizes: np.ndarray, max_rows: int) -> np.ndarray:
    """Allocate about `max_rows` rows to the classes, oversampling the small ones.

    Each class first gets up to half of an equal allocation. The rest is proportional to the remaining `class_sizes`.
    """
    class_count = max(1, int(np.count_nonzero(class_sizes)))
    base_quotas = np.minimum(class_sizes, max(MIN_CLASS_QUOTA, max_rows // (2 * class_count)))
    unallocated_count = max(0, max_rows - int(base_quotas.sum()))
    remaining_sizes = class_sizes - base_quotas
    proportional_quotas = remaining_sizes * unallocated_count // max(1, int(remaining_sizes.sum()))
    return np.minimum(class_sizes, base_quotas + proportional_quotas)


def _draw_systematic_indices(population_size: int, max_count: int, rng: np.random.Generator) -> np.ndarray:
    """Draw up to `max_count` evenly spaced indices below `population_size`, from a random start.

    In the hash order, this represents each class and each duplicated row in proportion to its frequency.
    """
    if population_size <= max_count:
        return np.arange(population_size)
    return (np.arange(max_count) * population_size + rng.integers(population_size)) // max(max_count, 1)


def _compute_label_quotas(label_counts: np.ndarray, max_labeled_rows: int, max_unlabeled_rows: int) -> np.ndarray:
    """Return how many of `label_counts`, the unlabeled rows and then each class, to draw with oversampling."""
    return np.append(min(label_counts[0], max_unlabeled_rows), compute_class_quotas(label_counts[1:], max_labeled_rows))


def _draw_positions(stratum_offsets: np.ndarray, quotas: Iterable[int], seed: int) -> np.ndarray:
    """Draw up to `quotas[i]` positions in the hash order from `stratum_offsets[i]` up to the next offset."""
    rng = np.random.default_rng(seed)
    strata = zip(pairwise(stratum_offsets), quotas, strict=True)
    return np.concatenate(
        [start + _draw_systematic_indices(stop - start, quota, rng) for (start, stop), quota in strata]
    )


def _can_draw_from_pool(pool: RowPool, quotas: np.ndarray, column_names: Sequence[str]) -> bool:
    """Return whether `pool` has `column_names`, and at least `quotas` rows of each label."""
    has_columns = set(column_names).issubset(pool.table.dataset.schema.names)
    return has_columns and bool((quotas <= pool.table.label_counts).all())


def _assign_group_ids(column: pa.Array) -> np.ndarray:
    """Number the distinct values of `column` from 0. Each null gets a number of its own."""
    dictionary, indices = factorize_column(column)
    group_keys = np.where(column.is_null(), len(dictionary) + np.arange(len(column)), indices.fill_null(0))
    return np.unique(group_keys, return_inverse=True)[1]


def draw_sample(
    table: EncodedTable,
    roles: ColumnRoles,
    max_labeled_rows: int,
    seed: int,
    *,
    max_unlabeled_rows: int = 0,
    oversample_small_classes: bool = False,
    extra_columns: Sequence[str] = (),
) -> RowSample:
    """Draw a stratified sample from `table` that does not depend on its row order.

    The sample is drawn from the table's pool, without a job, if that has the rows and columns for it.

    Args:
        table: The table to sample. It must not be empty.
        roles: The group and weight columns. Without a group column, the id defines the groups.
        max_labeled_rows: The maximum number of labeled rows.
        seed: The random seed.
        max_unlabeled_rows: The maximum number of unlabeled rows.
        oversample_small_classes: Whether to use `compute_class_quotas` instead of proportional allocation.
        extra_columns: Additional columns to read for the sampled rows.
    """
    profile = table.profile
    group_columns = list_id_columns(roles.group or roles.id)
    target_column = profile.label if profile.is_regression_target else None
    requested_columns = dict.fromkeys((target_column, *group_columns, roles.weight, *extra_columns))
    column_names = [name for name in requested_columns if name is not None]
    pool = table.pool if oversample_small_classes and roles.weight is None else None
    pool_quotas = _compute_label_quotas(table.label_counts, max_labeled_rows, max_unlabeled_rows)
    if pool and _can_draw_from_pool(pool, pool_quotas, column_names):
        sampler = HashOrderSampler(pool.table, column_names)
        label_counts = table.label_counts
    else:
        sampler = HashOrderSampler(table, column_names, roles.weight)
        label_counts = np.diff(sampler.label_offsets)  # without the rows of weight 0

    if oversample_small_classes:
        quotas = _compute_label_quotas(label_counts, max_labeled_rows, max_unlabeled_rows)
        positions = _draw_positions(sampler.label_offsets, quotas, seed)
    else:
        positions = _draw_positions(sampler.label_offsets[[0, 1, -1]], [max_unlabeled_rows, max_labeled_rows], seed)
    drawn = sampler.draw_rows(positions)
    row_indices = drawn.shard_indices
    columns = {name: column.take(row_indices) for name, column in drawn.extra_columns.items()}

    class_indices = drawn.shard.labels[row_indices]
    labels = class_indices if target_column is None else to_float_array_or_raise(target_column, columns[target_column])
    if group_columns:
        group_ids = _assign_group_ids(build_id_keys([columns[name] for name in group_columns]))
    else:
        group_ids = np.arange(len(row_indices))
    if roles.weight is None:
        weights = np.ones(len(row_indices))
    else:
        weights = parse_row_weights(roles.weight, columns[roles.weight], class_indices != UNLABELED)
    return RowSample(
        values=table.layout.decode_attributes(drawn.shard.take_rows(row_indices), range(len(profile.attributes))).T,
        numeric_mask=np.array([attribute.numeric for attribute in profile.attributes]),
        labels=labels,
        is_regression_target=profile.is_regression_target,
        groups=group_ids,
        weights=weights,
        extra_columns={name: columns[name] for name in extra_columns},
        population_label_counts=label_counts,
    )


def _load_task_rows(load_rows: RowLoader, task: tuple[RowSource, np.ndarray]) -> Shard:
    return load_rows(*task)


def fetch_rows(table: EncodedTable, row_indices: np.ndarray) -> tuple[Shard, np.ndarray]:
    """Collect the few rows of `table` at `row_indices` on the driver.

    Returns:
        A shard with the distinct rows in table order, and the index in that shard of each of `row_indices`.
    """
    distinct_indices, inverse = np.unique(row_indices, return_inverse=True)
    load_rows, sources = table.plan_reading()
    indices_by_source = np.split(
        distinct_indices, np.searchsorted(distinct_indices, [offset for _, offset in sources[1:]])
    )
    tasks = [
        (source, indices - offset)
        for (source, offset), indices in zip(sources, indices_by_source, strict=True)
        if len(indices)
    ]
    shards = table.engine.map_tasks(partial(_load_task_rows, load_rows), tasks, "Fetching rows")
    return concatenate_shards(shards), inverse.reshape(row_indices.shape)
