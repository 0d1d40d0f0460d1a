"""Compare the rows of a batch with the stored rows that have their ids, and keep those that are new or differ."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparkred.conformance.variants import apply_value_mapping
from sparkred.errors import RefusedBatchError
from sparkred.io.casts import to_float32_equivalent
from sparkred.io.dataset import Partition
from sparkred.io.partition_cache import CachePartition
from sparkred.io.types import combine_chunks, to_canonical_array
from sparkred.state.data.rows import EMPTY_ROW_IDS, StoredRows, slice_segment_row_ids
from sparkred.state.merge.batch import Batch
from sparkred.state.merge.expiry import ExpiryPolicy
from sparkred.state.merge.routing import RoutedRows, collect_sorted_columns
from sparkred.state.metadata.schema import StateSchema


@dataclass(frozen=True)
class UpsertResult:
    """The effect of the batch's rows in one target partition.

    Attributes:
        partition: The rows to store, with all columns but without row ids.
        replaced_row_ids: The stored rows that differ from the batch's rows with their ids.
        unchanged_count: The number of rows that equal their stored row, and do not expire.
        erased_counts: For each column, the number of stored values that become null.
        kept_label_count: The number of rows without a label that keep their stored label.
        expired_count: The number of rows with new ids that expire immediately.
    """

    partition: Partition
    replaced_row_ids: np.ndarray
    unchanged_count: int = 0
    erased_counts: Counter[str] = field(default_factory=Counter)
    kept_label_count: int = 0
    expired_count: int = 0


@dataclass(frozen=True)
class _UpdateTask:
    """One stored segment, and the rows of the batch whose ids it contains."""

    batch_partitions: Sequence[Partition]
    segment_partition: Partition  # includes its deleted rows
    label_erasure_row_ids: np.ndarray  # rows in which a null label replaces the stored one


def upsert_rows(
    upserter: Upserter,
    batch: Batch,
    routed_rows: RoutedRows,
    stored_rows: StoredRows,
    label_erasure_row_ids: np.ndarray,
) -> tuple[list[UpsertResult], list[UpsertResult]]:
    """Apply `upserter` to each target partition of `routed_rows`.

    Returns:
        The results for the ids in `stored_rows`, and the results for new ids.
    """
    update_tasks = []
    insert_tasks = []
    for segment_index, partitions in routed_rows.partitions_by_segment.items():
        if segment_index < len(stored_rows.raw_partitions):
            segment_erasures = slice_segment_row_ids(label_erasure_row_ids, stored_rows.segments[segment_index])
            update_tasks.append(_UpdateTask(partitions, stored_rows.raw_partitions[segment_index], segment_erasures))
        else:
            insert_tasks.append(partitions)
    # An update reads a whole segment, so it runs on the engine even if the batch is small.
    update_results = batch.engine.map_tasks(upserter.update_rows, update_tasks, "Comparing rows")
    insert_results = batch.map_tasks(upserter.insert_rows, insert_tasks, "Sorting new rows")
    return update_results, insert_results


@dataclass(frozen=True)
class Upserter:
    """Computes the rows to store from the rows of a batch. A column that the batch lacks keeps its stored values.

    Attributes:
        state_schema: The stored columns and types after the batch.
        batch_columns: The stored columns that the batch has.
        value_mappings: For each column, the stored equivalent of each category that the batch writes differently.
        float32_columns: The columns that are known to have been float32, in the state's input or in the batch.
        erases_labels: Whether a null label always replaces the stored label.
        expiry_policy: The condition under which rows expire, if any.
        cache_partition: Stores the resulting rows until the commit.
        unavailable_values: For each column, the connector's marker for a value that has not changed.
        force: Whether to store null for an unavailable value of a new id, instead of raising an error.
    """

    state_schema: StateSchema
    batch_columns: Sequence[str]
    value_mappings: Mapping[str, Mapping[Any, Any]]
    float32_columns: Collection[str]
    erases_labels: bool
    expiry_policy: ExpiryPolicy | None
    cache_partition: CachePartition
    unavailable_values: Mapping[str, str]
    force: bool

    def insert_rows(self, batch_partitions: Sequence[Partition]) -> UpsertResult:
        """Return the rows of `batch_partitions`, whose ids are all new, except those that expire immediately."""
        columns, row_ids = self._read_batch_rows(batch_partitions)
        for name in self.unavailable_values:
            columns[name] = self._replace_unavailable_with_null(name, columns[name])
        is_expired = self._compute_expired_mask(columns, len(row_ids))
        return UpsertResult(self._cache_rows(columns, ~is_expired), EMPTY_ROW_IDS, expired_count=int(is_expired.sum()))

    def update_rows(self, task: _UpdateTask) -> UpsertResult:
        """Compare the batch's rows in `task` with the stored rows, and return those that differ and do not expire."""
        state_schema = self.state_schema
        columns, row_ids = self._read_batch_rows(task.batch_partitions)
        segment_table = task.segment_partition.read(state_schema.arrow_schema.names)
        segment_indices = np.searchsorted(segment_table[state_schema.row_column].to_numpy(), row_ids)
        covers_segment = len(row_ids) == task.segment_partition.row_count

        is_changed = np.zeros(len(row_ids), bool)
        erased_counts = Counter[str]()
        kept_label_count = 0
        for name in state_schema.types:
            old_values = segment_table[name]
            if not covers_segment:
                old_values = combine_chunks(old_values).take(segment_indices)
            old_values = to_canonical_array(old_values)
            if name in state_schema.id_column_names or name not in columns or columns[name].equals(old_values):
                columns[name] = old_values
                continue
            new_values = columns[name]
            if name in self.unavailable_values:
                new_values = pc.if_else(self._compute_unavailable_mask(name, new_values), old_values, new_values)
            if name == state_schema.label_column and not self.erases_labels:
                may_erase = np.isin(row_ids, task.label_erasure_row_ids)
                labels = pc.if_else(may_erase, new_values, pc.coalesce(new_values, old_values))
                kept_label_count = new_values.null_count - labels.null_count
                new_values = labels
            erased_counts[name] = pc.and_(new_values.is_null(), old_values.is_valid()).true_count
            columns[name] = self._restore_float32_equivalents(name, new_values, old_values)
            is_changed |= _compute_distinct_mask(columns[name], old_values)

        is_retained = ~self._compute_expired_mask(columns, len(row_ids))
        return UpsertResult(
            partition=self._cache_rows(columns, is_changed & is_retained),
            replaced_row_ids=row_ids[is_changed],
            unchanged_count=int((is_retained & ~is_changed).sum()),
            erased_counts=erased_counts,
            kept_label_count=kept_label_count,
        )

    def _read_batch_rows(self, batch_partitions: Sequence[Partition]) -> tuple[dict[str, pa.Array], np.ndarray]:
        """Return the columns of `batch_partitions` after the value mappings, and their row ids, sorted by row id."""
        columns = collect_sorted_columns(batch_partitions, self.batch_columns, self.state_schema)
        row_ids = columns.pop(self.state_schema.row_column).to_numpy()
        for name, value_mapping in self.value_mappings.items():
            columns[name] = apply_value_mapping(columns[name], value_mapping)
        return columns, row_ids

    def _compute_expired_mask(self, columns: Mapping[str, pa.Array], row_count: int) -> np.ndarray:
        """Return a mask of the `row_count` rows in `columns` that are past the expiry cutoff, if there is one."""
        if self.expiry_policy is None:
            return np.zeros(row_count, bool)
        return self.expiry_policy.compute_expired_mask(columns[self.expiry_policy.column])

    def _cache_rows(self, columns: Mapping[str, pa.Array], mask: np.ndarray) -> Partition:
        """Cache the rows of `columns` that `mask` selects, in the stored column order and dictionary encoding."""
        arrow_mask = pa.array(mask)
        dictionary_columns = set(self.state_schema.dictionary_columns)
        output_columns = {}
        for name in self.state_schema.types:
            values = columns[name].filter(arrow_mask) if arrow_mask.false_count else columns[name]
            output_columns[name] = values.dictionary_encode() if name in dictionary_columns else values
        return self.cache_partition(pa.table(output_columns))

    def _compute_unavailable_mask(self, name: str, values: pa.Array) -> pa.Array:
        """Return a mask of the `values` of column `name` that are the connector's marker for an unchanged value."""
        return pc.equal(values, self.unavailable_values[name]).fill_null(False)

    def _replace_unavailable_with_null(self, name: str, values: pa.Array) -> pa.Array:
        """Set the unavailable `values` of column `name` to null. Without `force`, any is a RefusedBatchError."""
        is_unavailable = self._compute_unavailable_mask(name, values)
        if is_unavailable.true_count and not self.force:
            raise RefusedBatchError(
                f"Column {name!r} is {self.unavailable_values[name]!r} for ids that the state does not have, so no "
                "stored value can replace it. Send those rows with --add first, set REPLICA IDENTITY FULL on the "
                "source table, or pass --force to store the values as missing."
            )
        return pc.if_else(is_unavailable, None, values)

    def _restore_float32_equivalents(self, name: str, new_values: pa.Array, old_values: pa.Array) -> pa.Array:
        """Return `new_values` of column `name`, with `old_values` wherever the two differ only by float32 conversion.

        For example, 0.1 and 0.10000000149011612 are the same float32, so that is not a change.
        """
        if new_values.type != pa.float64():
            return new_values
        new_floats = np.array(new_values)
        old_floats = np.array(old_values)
        # The exact test formats floats as text, which is slow, so it runs only on values with the same float32.
        with np.errstate(over="ignore"):
            is_same_float32 = new_floats.astype(np.float32) == old_floats.astype(np.float32)
        candidate_indices = np.flatnonzero((new_floats != old_floats) & is_same_float32)
        equivalents = to_float32_equivalent(new_values.take(candidate_indices), name in self.float32_columns)
        equivalent_indices = candidate_indices[np.array(equivalents) == old_floats[candidate_indices]]
        if not len(equivalent_indices):
            return new_values
        new_floats[equivalent_indices] = old_floats[equivalent_indices]
        return pa.array(new_floats, from_pandas=True)  # converts NaN back to null


def _compute_distinct_mask(left: pa.Array, right: pa.Array) -> np.ndarray:
    """Return a mask of the rows where `left` IS DISTINCT FROM `right`: two nulls are equal."""
    return np.asarray(pc.coalesce(pc.not_equal(left, right), pc.xor(left.is_null(), right.is_null())))
