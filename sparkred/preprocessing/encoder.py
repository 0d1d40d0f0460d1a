"""Encode a dataset into shards, which stay in memory if they fit the budget and are spilled otherwise."""

import logging
import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import accumulate
from typing import Any, cast

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparkred.engine.base import Engine
from sparkred.engine.memory import SHARDS_FRACTION
from sparkred.engine.spill import SpillStore
from sparkred.errors import InputError
from sparkred.io.column_names import find_columns
from sparkred.io.dataset import Dataset, Partition, zip_with_row_offsets
from sparkred.io.lookup import read_ids
from sparkred.io.types import ArrowColumn, factorize_column, to_float_array_or_raise
from sparkred.io.value_counts import get_index_buffers
from sparkred.options.base import IdColumns
from sparkred.options.columns import RadiusOptions
from sparkred.phases import track_phase
from sparkred.preprocessing.kernels import apply_lookup_table, hash_rows
from sparkred.preprocessing.layout import ShardLayout
from sparkred.preprocessing.profile import Profile, profile_table
from sparkred.preprocessing.roles import IDENTIFIER_REASON_PREFIX, ColumnRoles
from sparkred.preprocessing.shard import (
    MISSING_CODE,
    UNLABELED,
    DuplicateGroups,
    EncodedValues,
    Shard,
    ShardHandle,
    SpilledShard,
)
from sparkred.results.columns import LABEL_REASON

logger = logging.getLogger(__name__)

PREPROCESS_SECONDS_PER_VALUE = 3e-8  # CPU time to read, profile and encode one value
SHARDS_PER_TASK_MEMORY = 4  # a shard may use a quarter of a task's memory
SELECTIVITY_SAMPLE_PAIRS = 1024
MAX_DEDUPLICATED_FRACTION = 0.5  # duplicates become weights only if less than this fraction of the rows remains
MIN_ROWS_TO_DEDUPLICATE = 4096
# A sample of 8 * sqrt(row_count) rows has about 32 duplicate pairs if every row has one duplicate.
DUPLICATE_SAMPLE_FACTOR = 8
MIN_SAMPLED_DUPLICATES = 8


RowSource = ShardHandle | Partition  # consecutive rows of a table, encoded or not
RowLoader = Callable[[Any, np.ndarray | None], Shard]  # takes a `RowSource`, and row indices or None for all rows


@dataclass(frozen=True)
class RowPool:
    """A uniform sample of the unlabeled rows of a table and of each class, in which small classes are oversampled.

    Attributes:
        table: The sampled rows, encoded in the driver's memory. Its engine runs on the driver.
        table_indices: For each sampled row, the index in the whole table of that row or of a duplicate.
        population_label_counts: The `EncodedTable.label_counts` of the whole table.
    """

    table: EncodedTable
    table_indices: np.ndarray
    population_label_counts: np.ndarray

    def draw_uniform_rows(self, row_count: int) -> Shard:
        """Draw `row_count` rows with replacement, so that each label has its share of the whole table."""
        shard = self.table.shards[0].load_shard()
        weights = (self.population_label_counts / np.maximum(self.table.label_counts, 1))[shard.labels + 1]
        return shard.take_rows(np.random.default_rng(0).choice(shard.row_count, row_count, p=weights / weights.sum()))


@dataclass(frozen=True)
class EncodedTable:
    """The rows of a dataset as shards, with the profile and the layout by which they are encoded.

    A table that has a `pool` is encoded only when `shards` or `shard_offsets` is first used.

    Attributes:
        dataset: The rows before encoding.
        profile: The attributes and classes.
        layout: The slot of each attribute.
        initial_shards: The encoded rows, or None if the table has a `pool` instead.
        selectivity: [2, slot], the estimated fraction of row pairs that a slot does not discern: first by its exact
            values, then by its keys alone.
        engine: The engine that runs jobs on the shards.
        pool: A sample of the rows, from which smaller samples are drawn without a job. The tables of a
            `ChangeSet` share the pool of its final table, so for the others it only provides estimates.
        known_label_counts: The `label_counts` of a table that has a `pool`.
    """

    dataset: Dataset
    profile: Profile
    layout: ShardLayout
    initial_shards: Sequence[ShardHandle] | None
    selectivity: np.ndarray
    engine: Engine
    pool: RowPool | None = None
    known_label_counts: np.ndarray | None = None

    @cached_property
    def shards(self) -> Sequence[ShardHandle]:
        """The encoded rows, in the order of `dataset`. Unless `is_encoded`, this runs a job over the whole table."""
        if self.initial_shards is not None:
            return self.initial_shards
        shards, _ = _encode_shards(self.dataset, self.profile, self.layout, self.engine)
        return shards

    @property
    def is_encoded(self) -> bool:
        """Whether `shards` is available without a job."""
        return self.initial_shards is not None or "shards" in self.__dict__

    @cached_property
    def row_count(self) -> int:
        """The number of rows, including duplicates."""
        return int(self.label_counts.sum())

    @property
    def fits_in_memory(self) -> bool:
        """Whether the shards are in the driver's memory, or would be if they were encoded now."""
        if self.is_encoded:
            return all(isinstance(shard, Shard) for shard in self.shards)
        return self.engine.fits_in_memory(self.row_count * self.layout.row_bytes, SHARDS_FRACTION)

    @property
    def max_shard_rows(self) -> int:
        """The row count of the largest shard, which is an estimate unless `is_encoded`."""
        if self.is_encoded:
            return max((shard.row_count for shard in self.shards), default=0)
        max_rows = compute_max_shard_rows(self.row_count, self.layout, self.engine)
        return min(self.row_count, max(max_rows, *(partition.row_count for partition in self.dataset.partitions)))

    @property
    def shard_count(self) -> int:
        """The number of shards, which is an estimate unless `is_encoded`."""
        return len(self.shards) if self.is_encoded else math.ceil(self.row_count / self.max_shard_rows)

    @property
    def spill_store(self) -> SpillStore | None:
        """The store for per-row intermediate results, or None if they may stay in memory as the shards do."""
        return None if self.fits_in_memory else self.engine.spill_store

    def plan_reading(self) -> tuple[RowLoader, list[tuple[RowSource, int]]]:
        """Plan a pass that reads the shards if `is_encoded`, and otherwise encodes each partition and discards it.

        Returns:
            The function with which a task loads a source, and each source with the index of its first row.
        """
        if self.is_encoded:
            return _load_shard_rows, list(zip(self.shards, self.shard_offsets, strict=False))
        partitions = [partition for partition in self.dataset.partitions if partition.row_count]
        return partial(encode_partition_rows, self.profile, self.layout), [*zip_with_row_offsets(partitions)]

    def project_attributes(self, attributes: Sequence[int]) -> EncodedTable:
        """Return the table with only `attributes`, in that order. It must have a `pool`, and is not encoded yet."""
        pool = cast(RowPool, self.pool)
        profile = self.profile.project_attributes(attributes)
        layout = ShardLayout.from_profile(profile, is_projection=True)
        selectivity = np.ones((2, len(layout.key_counts)))
        selectivity[:, layout.slots] = self.selectivity[:, self.layout.slots[list(attributes)]]
        pool_table = replace(pool.table, profile=profile, layout=layout, initial_shards=None, pool=None)
        pool = replace(pool, table=pool_table)
        return replace(self, profile=profile, layout=layout, initial_shards=None, selectivity=selectivity, pool=pool)

    def concat_with(self, other: EncodedTable) -> EncodedTable:
        """Append the rows of `other`, which has the same profile and pool. The larger table has the selectivity."""
        larger_table = self if self.row_count > other.row_count else other
        dataset = self.dataset.concat_with(other.dataset)
        shards = [*self.shards, *other.shards] if self.is_encoded and other.is_encoded else None
        label_counts = self.label_counts + other.label_counts
        return replace(larger_table, dataset=dataset, initial_shards=shards, known_label_counts=label_counts)

    def resolve_attribute_indices(self, patterns: Collection[str], option: str) -> list[int]:
        """Return the indices of the attributes that `patterns` match by name, glob or position.

        Raises:
            InputError: A pattern matches no column, or a column that is not an attribute. The message names `option`.
        """
        index_by_name = {name: index for index, name in enumerate(self.profile.attribute_names)}
        column_names = find_columns(patterns, self.dataset.schema.names, option)
        for name in column_names:
            if name not in index_by_name:
                reason = self.profile.exclusion_reasons.get(name, LABEL_REASON)
                if IDENTIFIER_REASON_PREFIX in reason:
                    remedy = "Include it with --categorical or --numeric"
                else:
                    remedy = f"Remove it from {option}"
                raise InputError(f"{option} names {name!r}, which is not an attribute ({reason}). {remedy}.")
        return [index_by_name[name] for name in column_names]

    def read_row_identifiers(self, id_columns: IdColumns | None, row_indices: Sequence[int]) -> list[Any]:
        """Read the ids of the rows at `row_indices`, or return those indices if `id_columns` is None."""
        if id_columns is None:
            return [int(row_index) for row_index in row_indices]
        return read_ids(self.dataset, id_columns, row_indices, self.engine)

    @cached_property
    def shard_offsets(self) -> list[int]:
        """The index of each shard's first row, followed by the total row count."""
        return [0, *accumulate(shard.row_count for shard in self.shards)]

    @cached_property
    def label_counts(self) -> np.ndarray:
        """The number of unlabeled rows, then the row count of each class. A regression target is one class."""
        if self.pool:
            return cast(np.ndarray, self.known_label_counts)
        class_count = len(self.profile.classes) + int(self.profile.is_regression_target)
        counts = np.zeros(1 + class_count, np.int64)
        for shard in self.shards:
            counts[: len(shard.label_counts)] += shard.label_counts
        return counts

    @property
    def row_counts_by_class(self) -> dict[str, int]:
        """The row count of each non-empty class, by name."""
        class_counts = zip(self.profile.classes.to_pylist(), self.label_counts[1:].tolist(), strict=False)
        return {str(class_name): row_count for class_name, row_count in class_counts if row_count}


def encode_categories(column: ArrowColumn, categories: pa.Array, missing_value: float, output: np.ndarray) -> None:
    """Write the index in `categories` of each value of `column` to `output`, or `missing_value` if it has none."""
    if not len(categories):
        output[:] = missing_value
        return
    dictionary, dictionary_indices = factorize_column(column)
    category_indices = pc.index_in(dictionary, categories).to_numpy(zero_copy_only=False)
    lookup_table = np.full(len(category_indices) + 1, missing_value, output.dtype)
    is_known = category_indices == category_indices  # unknown categories are NaN
    np.copyto(lookup_table[:-1], category_indices, casting="unsafe", where=is_known)
    apply_lookup_table(*get_index_buffers(dictionary_indices), lookup_table, output)


def _encode_attributes(
    profile: Profile, layout: ShardLayout, table: pa.Table, encoded: EncodedValues, row_slice: slice
) -> None:
    """Encode the attribute columns of `table` into the rows `row_slice` of `encoded`."""
    value_columns = np.full((len(layout.radius), row_slice.stop - row_slice.start), np.nan)
    for attribute, slot, column in zip(profile.attributes, layout.slots.tolist(), table.columns, strict=False):
        if slot < layout.code_slot_count:
            encode_categories(column, profile.categories[attribute.name], MISSING_CODE, encoded.keys[slot, row_slice])
            continue
        slot_values = value_columns[slot - layout.code_slot_count]
        if attribute.numeric:
            # Adding 0.0 turns -0.0 into 0.0, and skipping NaN leaves one NaN pattern: equal rows get equal bytes.
            values = to_float_array_or_raise(attribute.name, column)
            np.add(values, 0.0, out=slot_values, where=values == values)
        else:
            encode_categories(column, profile.categories[attribute.name], np.nan, slot_values)
    layout.store_values(value_columns, encoded, row_slice)


def encode_labels(profile: Profile, table: pa.Table, output: np.ndarray) -> None:
    """Write the class index of each row of `table` to `output`."""
    if profile.label is None:
        output[:] = UNLABELED
    elif profile.is_regression_target:
        targets = to_float_array_or_raise(profile.label, table[profile.label])
        output[:] = np.where(np.isnan(targets), UNLABELED, 0)
    else:
        encode_categories(table[profile.label], profile.classes, UNLABELED, output)


def _encode_rows(
    profile: Profile, layout: ShardLayout, encoded: EncodedValues, labels: np.ndarray, table: pa.Table, row_slice: slice
) -> None:
    """Encode `table`, which has `profile.column_names`, into the rows `row_slice` of `encoded` and `labels`."""
    _encode_attributes(profile, layout, table, encoded, row_slice)
    slice_labels = labels[row_slice]
    encode_labels(profile, table, slice_labels)
    if profile.treat_empty_rows_as_unlabeled:
        empty_row_mask = encoded.keys[:, row_slice].min(0, initial=MISSING_CODE) == MISSING_CODE
        slice_labels[empty_row_mask] = UNLABELED


def _encode_partition(
    profile: Profile, layout: ShardLayout, encoded: EncodedValues, labels: np.ndarray, task: tuple[Partition, int]
) -> None:
    """Encode one partition into `encoded` and `labels`. `task` is the partition and the index of its first row."""
    partition, row_offset = task
    row_slice = slice(row_offset, row_offset + partition.row_count)
    _encode_rows(profile, layout, encoded, labels, partition.read(profile.column_names), row_slice)


def encode_partition_rows(
    profile: Profile, layout: ShardLayout, partition: Partition, row_indices: np.ndarray | None
) -> Shard:
    """Encode the rows of `partition` at `row_indices`, or all of them if that is None, into a new shard."""
    table = partition.read(profile.column_names)
    if row_indices is not None:
        table = table.take(row_indices)
    encoded, labels = layout.allocate_arrays(table.num_rows)
    _encode_rows(profile, layout, encoded, labels, table, slice(0, table.num_rows))
    return Shard(encoded, labels)


def _load_shard_rows(handle: ShardHandle, row_indices: np.ndarray | None) -> Shard:
    shard = handle.load_shard()
    return shard if row_indices is None else shard.take_rows(row_indices)


def estimate_selectivity(shard: Shard, layout: ShardLayout) -> np.ndarray:
    """Estimate `EncodedTable.selectivity` from a random sample of the row pairs of `shard`."""
    pair_count = min(SELECTIVITY_SAMPLE_PAIRS, 2 * shard.row_count)
    first_rows, second_rows = np.random.default_rng(0).integers(shard.row_count, size=(2, pair_count))

    first_keys = shard.encoded.keys[:, first_rows]
    second_keys = shard.encoded.keys[:, second_rows]
    key_distances = np.maximum(first_keys, second_keys) - np.minimum(first_keys, second_keys)
    are_present = (first_keys != MISSING_CODE) & (second_keys != MISSING_CODE)
    discerned_by_key = (key_distances > layout.key_radius[:, None]) & are_present
    key_selectivity = 1 - discerned_by_key.sum(1) / (pair_count + 1)  # the + 1 keeps the estimate above 0

    values = shard.encoded.values
    with np.errstate(invalid="ignore", over="ignore"):
        discerned_by_value = np.abs(values[first_rows] - values[second_rows]) > layout.radius
    value_selectivity = 1 - discerned_by_value.sum(0) / (pair_count + 1)
    exact_selectivity = np.append(key_selectivity[: layout.code_slot_count], value_selectivity)
    return np.stack([exact_selectivity, key_selectivity])


def hash_shard_rows(shard: Shard) -> np.ndarray:
    """Return a uint64 hash of the attribute values of each row of `shard`."""
    hashes = np.empty(shard.row_count, np.uint64)
    hash_rows(shard.encoded.codes.view(np.uint64), shard.encoded.values.view(np.uint64), hashes)
    return hashes


def _sample_has_duplicates(shard: Shard) -> bool:
    """Return whether a random sample of `shard` has enough duplicate rows to justify sorting all rows."""
    draw_count = DUPLICATE_SAMPLE_FACTOR * math.isqrt(shard.row_count)
    sample_rows = np.unique(np.random.default_rng(0).integers(shard.row_count, size=draw_count))
    distinct_count = len(np.unique(hash_shard_rows(shard.take_rows(sample_rows))))
    min_duplicate_count = min(MIN_SAMPLED_DUPLICATES, shard.row_count // MIN_SAMPLED_DUPLICATES)
    return len(sample_rows) - distinct_count >= min_duplicate_count


def _find_duplicate_groups(shard: Shard) -> DuplicateGroups:
    """Sort the rows of `shard` by label and hash, and group adjacent rows that are equal."""
    order = np.argsort(hash_shard_rows(shard))
    order = order[np.argsort(shard.labels[order].astype(np.int16), kind="stable")]
    starts_group = np.append(True, np.diff(shard.labels[order]) != 0)
    block_size = MIN_ROWS_TO_DEDUPLICATE
    for array in (shard.encoded.codes, shard.encoded.values):  # Hashes can collide, so compare the values.
        for block_start in range(0, shard.row_count - 1, block_size):
            words = array.view(np.uint64).take(order[block_start : block_start + block_size + 1], 0)
            starts_group[block_start + 1 : block_start + len(words)] |= (words[1:] != words[:-1]).any(1)
    group_ids = np.empty(shard.row_count, np.uint32)
    group_ids[order] = np.cumsum(starts_group) - 1
    return DuplicateGroups(group_ids, order[starts_group].astype(np.uint32))


def group_duplicate_rows(shard: Shard, layout: ShardLayout) -> Shard:
    """Return `shard`, which has `layout`, with `duplicates` set if that saves enough work, or else unchanged."""
    if layout.is_projection or shard.row_count < MIN_ROWS_TO_DEDUPLICATE or not _sample_has_duplicates(shard):
        return shard
    grouped_shard = replace(shard, duplicates=_find_duplicate_groups(shard))
    if grouped_shard.deduplicated_row_count < MAX_DEDUPLICATED_FRACTION * shard.row_count:
        return grouped_shard
    return shard


def _encode_and_spill_shard(
    profile: Profile, layout: ShardLayout, spill_store: SpillStore, partitions: Sequence[Partition]
) -> tuple[SpilledShard, np.ndarray]:
    """Encode `partitions` into one shard in `spill_store`, and return it with its estimated selectivity."""
    encoded, labels = layout.allocate_arrays(sum(partition.row_count for partition in partitions))
    for task in zip_with_row_offsets(partitions):
        _encode_partition(profile, layout, encoded, labels, task)
    shard = group_duplicate_rows(Shard(encoded, labels), layout)
    return SpilledShard.spill_shard(spill_store, shard), estimate_selectivity(shard, layout)


def compute_max_shard_rows(row_count: int, layout: ShardLayout, engine: Engine) -> int:
    """Return the maximum number of rows per shard for a table of `row_count` rows.

    Larger shards let splitting skip more pairs, but a task must be able to map two shards at once.
    """
    if engine.fits_in_memory(row_count * layout.row_bytes, SHARDS_FRACTION):
        return row_count
    return engine.task_memory_bytes // SHARDS_PER_TASK_MEMORY // layout.row_bytes


def _group_partitions(partitions: Sequence[Partition], max_rows: int) -> list[list[Partition]]:
    """Group consecutive `partitions` into groups of about equal size, up to about `max_rows`, to balance tasks."""
    total_row_count = sum(partition.row_count for partition in partitions)
    group_count = -(-total_row_count // max(max_rows, 1))
    groups: dict[int, list[Partition]] = {}
    for partition, row_offset in zip_with_row_offsets(partitions):
        middle_row = row_offset + partition.row_count // 2
        groups.setdefault(middle_row * group_count // total_row_count, []).append(partition)
    return list(groups.values())


def _encode_shards(
    dataset: Dataset, profile: Profile, layout: ShardLayout, engine: Engine
) -> tuple[Sequence[ShardHandle], np.ndarray]:
    """Encode `dataset` into one in-memory shard if it fits, or else into spilled shards. Also estimate selectivity."""
    partitions = [partition for partition in dataset.partitions if partition.row_count]
    if not partitions:
        return [], np.ones((2, len(layout.key_counts)))

    encoded_bytes = dataset.row_count * layout.row_bytes
    if engine.fits_in_memory(encoded_bytes, SHARDS_FRACTION):
        encoded, labels = layout.allocate_arrays(dataset.row_count)
        encode_partition = partial(_encode_partition, profile, layout, encoded, labels)
        engine.map_tasks(encode_partition, zip_with_row_offsets(partitions), "Encoding")
        shard = group_duplicate_rows(Shard(encoded, labels), layout)
        engine.budget.reserve_bytes(shard, encoded_bytes)
        return [shard], estimate_selectivity(shard, layout)

    partition_groups = _group_partitions(partitions, compute_max_shard_rows(dataset.row_count, layout, engine))
    logger.debug(
        "Spilling %d shards, because tasks cannot share %d bytes of memory.", len(partition_groups), encoded_bytes
    )
    encode_shard = partial(_encode_and_spill_shard, profile, layout, engine.spill_store)
    shards, selectivities = zip(*engine.map_tasks(encode_shard, partition_groups, "Encoding"), strict=True)
    return shards, np.mean(selectivities, axis=0)


def encode_dataset(dataset: Dataset, profile: Profile, engine: Engine) -> EncodedTable:
    """Encode all rows of `dataset` by `profile`."""
    layout = ShardLayout.from_profile(profile)
    shards, selectivity = _encode_shards(dataset, profile, layout, engine)
    return EncodedTable(dataset, profile, layout, shards, selectivity, engine)


@track_phase("profile")
def profile_and_encode(
    dataset: Dataset, roles: ColumnRoles, options: RadiusOptions, engine: Engine, allow_regression: bool = False
) -> EncodedTable:
    """Profile `dataset` and encode it for a search. A regression target raises InputError unless `allow_regression`."""
    profile = profile_table(dataset, roles, options, engine, allow_regression).require_attributes(dataset.name)
    return encode_dataset(dataset, profile, engine)
