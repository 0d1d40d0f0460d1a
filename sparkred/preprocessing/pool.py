"""Profile a large table and draw its row pool, the sample that spares most commands from encoding all rows.

A row is in the pool if the hash of its values is below a threshold for its class. So one pass draws the pool, and it
depends neither on the order of the rows nor on the partitioning. But that takes all duplicates of a row or none, which
does not represent a table with many duplicates. Such a table gets no pool, and is encoded.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa

from sparkred.engine.base import Engine
from sparkred.engine.local import ThreadEngine, get_usable_core_count
from sparkred.io.column_names import list_id_columns
from sparkred.io.dataset import Dataset, InMemoryPartition, Partition, zip_with_row_offsets
from sparkred.io.types import factorize_column, to_canonical_array, to_float_array_or_raise
from sparkred.options.columns import RadiusOptions
from sparkred.phases import track_phase
from sparkred.preprocessing.change_set import ChangeSet
from sparkred.preprocessing.encoder import (
    EncodedTable,
    RowPool,
    encode_categories,
    encode_dataset,
    encode_labels,
    encode_partition_rows,
)
from sparkred.preprocessing.kernels import hash_values, mix_into_hashes
from sparkred.preprocessing.layout import ShardLayout
from sparkred.preprocessing.profile import Profile, compute_partial_profile
from sparkred.preprocessing.quantiles import MomentScan
from sparkred.preprocessing.roles import ColumnRoles
from sparkred.preprocessing.sampling import compute_class_quotas
from sparkred.preprocessing.shard import UNLABELED, Shard, concatenate_shards

MAX_ROWS_WITHOUT_POOL = 200_000
MAX_POOL_ROWS = 200_000
MAX_POOL_FRACTION = 0.25
MAX_POOL_VALUES = 1 << 23
# However small the limits above are, the pool has more rows than `select` and the diagnostics draw by default.
MIN_LABELED_ROWS = 40_000
MIN_LABELED_ROWS_IF_WIDE = 10_000
MIN_LABELED_VALUES = 20_000_000
MIN_UNLABELED_ROWS = 4096
QUOTA_MARGIN_SIGMAS = 4  # The number of rows below a threshold is random, so it aims this far above the quota.
HISTOGRAM_BIN_COUNT = 64
MAX_DESIGN_EFFECT = 4  # Duplicates may multiply the variance of an estimate from the pool by this factor.
POOL_MEMORY_FACTOR = 8  # The memory budget of a search in the pool is at least this multiple of its encoded size.
HASH_RANGE = 2.0**64


class _PartitionSample(NamedTuple):
    """The rows of one partition that are in the pool, and the histogram of the hashes of all its rows."""

    distinct_rows: pa.Table
    table_indices: np.ndarray  # [distinct row]
    multiplicities: np.ndarray  # [distinct row]
    hash_histogram: np.ndarray  # [1 + class, bin]


def _copy_used_dictionary(column: pa.ChunkedArray) -> pa.Array:
    """Return the dictionary-encoded `column` with a new dictionary of only the values that it uses.

    The old one can be far larger than `column`, and would keep a whole memory-mapped partition alive.
    """
    dictionary, indices = factorize_column(column)
    encoded_indices = indices.dictionary_encode()
    return pa.DictionaryArray.from_arrays(encoded_indices.indices, dictionary.take(encoded_indices.dictionary))


def _take_rows(table: pa.Table, row_indices: np.ndarray) -> pa.Table:
    """Copy the rows at `row_indices` of `table`, so that they share no memory with it."""
    columns = [
        _copy_used_dictionary(column) if pa.types.is_dictionary(column.type) else column
        for column in table.take(row_indices).columns
    ]
    return pa.table(columns, table.column_names)


@dataclass(frozen=True)
class _PoolScan:
    """The work of drawing the pool from one partition.

    Attributes:
        profile: The attributes and classes. The radii are not used.
        extra_columns: The other columns of the pool, which are hashed too.
        label_counts: The `EncodedTable.label_counts` of the whole table.
        sampling_rates: The fraction of the unlabeled rows to take, then that of each class.
    """

    profile: Profile
    extra_columns: Sequence[str]
    label_counts: np.ndarray
    sampling_rates: np.ndarray

    @classmethod
    def from_roles(cls, profile: Profile, roles: ColumnRoles, label_counts: np.ndarray) -> Self:
        """Plan the scan of a table with `label_counts`, whose pool includes the group or id columns of `roles`."""
        target_columns = [profile.label] if profile.label is not None and profile.is_regression_target else []
        extra_columns = [*target_columns, *list_id_columns(roles.group or roles.id)]
        return cls(profile, extra_columns, label_counts, _compute_sampling_rates(label_counts, len(profile.attributes)))

    @property
    def column_names(self) -> list[str]:
        """The columns that `sample_rows` needs."""
        return list(dict.fromkeys([*self.profile.column_names, *self.extra_columns]))

    def sample_rows(self, table: pa.Table, numbers: Mapping[str, np.ndarray], row_offset: int) -> _PartitionSample:
        """Select the pool's rows from `table`, a partition whose first row has the index `row_offset`.

        `numbers` has the numeric attributes of `table` as floats.
        """
        labels = np.empty(table.num_rows, np.int32)
        encode_labels(self.profile, table, labels)
        strata = labels + 1
        hashes = self._hash_rows(table, numbers, labels)
        sampled_rows = np.flatnonzero(hashes <= (self.sampling_rates * HASH_RANGE)[strata])
        _, first_indices, multiplicities = np.unique(hashes[sampled_rows], return_index=True, return_counts=True)
        row_order = np.argsort(first_indices)
        distinct_rows = sampled_rows[first_indices[row_order]]

        bins = strata * HISTOGRAM_BIN_COUNT + (hashes % HISTOGRAM_BIN_COUNT).astype(np.int32)
        histogram = np.bincount(bins, minlength=len(self.sampling_rates) * HISTOGRAM_BIN_COUNT).astype(np.int32)
        return _PartitionSample(
            _take_rows(table, distinct_rows),
            row_offset + distinct_rows,
            multiplicities[row_order],
            histogram.reshape(-1, HISTOGRAM_BIN_COUNT),
        )

    def _hash_rows(self, table: pa.Table, numbers: Mapping[str, np.ndarray], labels: np.ndarray) -> np.ndarray:
        """Return a uint64 hash of each row of `table`, which has these `numbers` and encoded `labels`."""
        profile = self.profile
        hashes = np.zeros(table.num_rows, np.uint64)
        category_indices = np.empty(table.num_rows)
        for attribute in profile.attributes:
            if attribute.numeric:
                mix_into_hashes(numbers[attribute.name], hashes)
            else:
                encode_categories(table[attribute.name], profile.categories[attribute.name], np.nan, category_indices)
                mix_into_hashes(category_indices, hashes)
        for name in self.extra_columns:
            hashes ^= hash_values(to_canonical_array(table[name]))
            mix_into_hashes(np.zeros(table.num_rows), hashes)
        mix_into_hashes(labels.astype(np.float64), hashes)
        return hashes


def _compute_sampling_rates(label_counts: np.ndarray, attribute_count: int) -> np.ndarray:
    """Return the fraction to sample of each of `label_counts`: the unlabeled rows, and then each class."""
    unlabeled_count = int(label_counts[0])
    max_rows = min(MAX_POOL_ROWS, int(MAX_POOL_FRACTION * label_counts.sum()), MAX_POOL_VALUES // attribute_count)
    min_labeled_rows = min(MIN_LABELED_ROWS, max(MIN_LABELED_ROWS_IF_WIDE, MIN_LABELED_VALUES // attribute_count))
    labeled_quota = max(max_rows - min(unlabeled_count, max_rows // 2), min_labeled_rows)
    class_quotas = compute_class_quotas(label_counts[1:], labeled_quota)
    unlabeled_quota = max(max_rows - int(class_quotas.sum()), MIN_UNLABELED_ROWS)
    quotas = np.append(unlabeled_quota, class_quotas)
    return np.asarray(np.minimum((quotas + QUOTA_MARGIN_SIGMAS * np.sqrt(quotas)) / np.maximum(label_counts, 1), 1))


def _has_many_duplicates(hash_histogram: np.ndarray) -> bool:
    """Return whether duplicates make a row of the [stratum, bin] `hash_histogram` much more uneven than chance."""
    return bool((hash_histogram.var(axis=1) > MAX_DESIGN_EFFECT * hash_histogram.mean(axis=1)).any())


def _list_tasks(dataset: Dataset) -> list[tuple[Partition, int]]:
    """List the non-empty partitions of `dataset`, each with the index of its first row."""
    return list(zip_with_row_offsets([partition for partition in dataset.partitions if partition.row_count]))


def _scan_partition(
    moment_scan: MomentScan, pool_scan: _PoolScan, task: tuple[Partition, int]
) -> tuple[np.ndarray, _PartitionSample]:
    """Read a partition once for both scans. `task` is the partition and the index of its first row."""
    partition, row_offset = task
    table = partition.read(pool_scan.column_names)
    numeric_names = [attribute.name for attribute in pool_scan.profile.attributes if attribute.numeric]
    numbers = {name: to_float_array_or_raise(name, table[name]) for name in numeric_names}
    return moment_scan.compute_moments(numbers.__getitem__), pool_scan.sample_rows(table, numbers, row_offset)


def _build_pool(
    dataset: Dataset, profile: Profile, label_counts: np.ndarray, samples: Sequence[_PartitionSample], engine: Engine
) -> RowPool:
    """Combine the `samples` of the partitions of `dataset`, and encode them in the driver's memory."""
    partitions = []
    table_indices = []
    for sample in samples:
        row_indices = np.repeat(np.arange(len(sample.multiplicities)), sample.multiplicities)
        has_duplicates = len(row_indices) > len(sample.multiplicities)
        partitions.append(
            InMemoryPartition(sample.distinct_rows.take(row_indices) if has_duplicates else sample.distinct_rows)
        )
        table_indices.append(sample.table_indices[row_indices])
    schema = dataset.project_schema(samples[0].distinct_rows.column_names)
    pool_dataset = replace(dataset, schema=schema, partitions=partitions, is_remote=False)

    encoded_bytes = pool_dataset.row_count * ShardLayout.from_profile(profile).row_bytes
    driver_engine = ThreadEngine(
        min(engine.parallelism, get_usable_core_count()), max(engine.memory_bytes, POOL_MEMORY_FACTOR * encoded_bytes)
    )
    pool = RowPool(encode_dataset(pool_dataset, profile, driver_engine), np.concatenate(table_indices), label_counts)
    engine.budget.reserve_bytes(pool, 2 * encoded_bytes)  # The raw columns are about as large.
    return pool


def _try_build_pool(
    dataset: Dataset, profile: Profile, pool_scan: _PoolScan, samples: Sequence[_PartitionSample], engine: Engine
) -> RowPool | None:
    """Build the pool from the `samples` of `pool_scan`. Return None if they do not represent `dataset`."""
    hash_histogram = np.sum([sample.hash_histogram for sample in samples], axis=0)
    if _has_many_duplicates(hash_histogram[pool_scan.sampling_rates < 1]):
        return None
    pool = _build_pool(dataset, profile, pool_scan.label_counts, samples, engine)
    return pool if pool.table.label_counts[pool_scan.label_counts > 0].all() else None


def _create_table(
    dataset: Dataset, profile: Profile, label_counts: np.ndarray, pool: RowPool | None, engine: Engine
) -> EncodedTable:
    """Return the table of `dataset`, which has `label_counts`. It is encoded now only if `pool` is None."""
    if pool is None:
        return encode_dataset(dataset, profile, engine)
    return EncodedTable(dataset, profile, pool.table.layout, None, pool.table.selectivity, engine, pool, label_counts)


@track_phase("profile")
def profile_and_sample(
    dataset: Dataset, roles: ColumnRoles, options: RadiusOptions, engine: Engine, allow_regression: bool = False
) -> EncodedTable:
    """Profile `dataset` as `profile_and_encode` does, but draw a pool from a large table instead of encoding it.

    `options` must not be those of a neighborhood method, which changes the labels of rows without values.
    """
    partial_profile = compute_partial_profile(dataset, roles, options, engine, allow_regression)
    profile = partial_profile.profile.require_attributes(dataset.name)
    if dataset.row_count <= MAX_ROWS_WITHOUT_POOL:
        return encode_dataset(dataset, partial_profile.compute_radii(dataset, engine), engine)

    label_counts = partial_profile.label_counts
    pool_scan = _PoolScan.from_roles(profile, roles, label_counts)
    scan_partition = partial(_scan_partition, partial_profile.moment_scan, pool_scan)
    moments, samples = zip(*engine.map_tasks(scan_partition, _list_tasks(dataset), "Drawing a sample"), strict=True)
    profile = partial_profile.set_radii(moments)
    pool = _try_build_pool(dataset, profile, pool_scan, samples, engine)
    return _create_table(dataset, profile, label_counts, pool, engine)


def _count_partition_labels(profile: Profile, partition: Partition) -> np.ndarray:
    """Return the `EncodedTable.label_counts` of `partition`."""
    labels = np.full(partition.row_count, UNLABELED, np.int32)
    if profile.label is not None:
        encode_labels(profile, partition.read([profile.label]), labels)
    return np.bincount(labels + 1, minlength=1 + len(profile.classes))


def _count_labels(dataset: Dataset, profile: Profile, engine: Engine) -> np.ndarray:
    """Return the `EncodedTable.label_counts` of `dataset`, by reading only its label column."""
    partition_counts = engine.map_tasks(partial(_count_partition_labels, profile), dataset.partitions, "Profiling")
    return sum(partition_counts, np.zeros(1 + len(profile.classes), np.int64))


def _scan_final_partition(
    pool_scan: _PoolScan, fetched_indices: np.ndarray, task: tuple[Partition, int]
) -> tuple[_PartitionSample, list[int], Shard]:
    """Read a partition once. Return its sample, each attribute's null count, and its rows among `fetched_indices`."""
    partition, row_offset = task
    profile = pool_scan.profile
    table = partition.read(pool_scan.column_names)
    cached_partition = InMemoryPartition(table)
    _, sample = _scan_partition(MomentScan({}, {}), pool_scan, (cached_partition, row_offset))
    null_counts = [table[name].null_count for name in profile.attribute_names]
    start, stop = np.searchsorted(fetched_indices, [row_offset, row_offset + partition.row_count])
    row_indices = fetched_indices[start:stop] - row_offset
    fetched_rows = encode_partition_rows(profile, ShardLayout.from_profile(profile), cached_partition, row_indices)
    return sample, null_counts, fetched_rows


def sample_change(
    change: ChangeSet[Dataset], profile: Profile, roles: ColumnRoles, fetched_indices: np.ndarray, engine: Engine
) -> tuple[ChangeSet[EncodedTable], Shard]:
    """Draw the pool of `change.final`, in a pass that also computes `profile.missing_counts` and fetches some rows.

    Returns:
        The tables of `change`, which share the pool or are encoded if there is none, and the rows of `change.final`
        at the sorted `fetched_indices`.
    """
    datasets = (change.retained, change.removed, change.added)
    retained_counts, removed_counts, added_counts = (_count_labels(dataset, profile, engine) for dataset in datasets)
    pool_scan = _PoolScan.from_roles(profile, roles, retained_counts + added_counts)
    scan_partition = partial(_scan_final_partition, pool_scan, fetched_indices)
    results = engine.map_tasks(scan_partition, _list_tasks(change.final), "Drawing a sample")
    samples, null_counts, shards = zip(*results, strict=True)
    missing_counts = dict(zip(profile.attribute_names, np.sum(null_counts, axis=0).tolist(), strict=True))
    profile = replace(profile, missing_counts=missing_counts)
    pool = _try_build_pool(change.final, profile, pool_scan, samples, engine)
    sampled_change = ChangeSet(
        retained=_create_table(change.retained, profile, retained_counts, pool, engine),
        removed=_create_table(change.removed, profile, removed_counts, pool, engine),
        added=_create_table(change.added, profile, added_counts, pool, engine),
    )
    return sampled_change, concatenate_shards(shards)
