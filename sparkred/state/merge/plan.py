"""Plan how a batch changes the stored rows (`plan_merge`), then commit the plan (`MergePlan.commit_version`)."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from sparkred.engine.base import Engine
from sparkred.io.dataset import Dataset, Partition, pack_into_ranges, zip_with_row_offsets
from sparkred.io.lookup import DatasetSlice
from sparkred.model.summary import StoredModel
from sparkred.options.drift import THRESHOLD_DEFAULT
from sparkred.phases import track_phase
from sparkred.preprocessing.change_set import ChangeSet
from sparkred.results.versions import BatchCounts, UpdateResult
from sparkred.state.create import RowIdPartition
from sparkred.state.data.rows import EMPTY_ROW_IDS, StoredRows, merge_row_ids, slice_segment_row_ids
from sparkred.state.data.segments import (
    append_rows,
    append_tombstones,
    compute_max_segment_rows,
    write_all_rows,
    write_model,
)
from sparkred.state.feeds.decisions import find_unavailable_values
from sparkred.state.feeds.positions import append_positions
from sparkred.state.feeds.reconciliation import is_source_mirror, reconcile_with_source
from sparkred.state.merge.batch import Batch
from sparkred.state.merge.expiry import ExpiryPolicy
from sparkred.state.merge.fingerprint import compute_fingerprint
from sparkred.state.merge.id_join import JoinTarget, join_on_id
from sparkred.state.merge.id_matching import check_id_types
from sparkred.state.merge.missing_columns import require_stored_columns
from sparkred.state.merge.partition_join import JoinResult
from sparkred.state.merge.renames import RenamedStateVersion
from sparkred.state.merge.routing import RoutedRows, route_rows_to_segments
from sparkred.state.merge.schema_evolution import evolve_schema
from sparkred.state.merge.schema_resolution import SchemaMapping, resolve_schema
from sparkred.state.merge.stored_categories import build_category_mappings, list_categorical_columns
from sparkred.state.merge.upsert import Upserter, UpsertResult, upsert_rows
from sparkred.state.merge.validation import check_all_null_columns, check_deletion_columns, check_mass_delete
from sparkred.state.metadata.manifest import PositionFile, VersionData
from sparkred.state.metadata.replay import extract_outcome, redact_outcome, write_outcome
from sparkred.state.metadata.schema import StateSchema
from sparkred.state.metadata.transaction import Transaction
from sparkred.state.metadata.version import StateVersion


@dataclass(frozen=True)
class MergePlan:
    """The effect of a batch on the stored rows. Nothing is written to the state before `commit_version`.

    Attributes:
        transaction: The transaction whose base version the plan applies to.
        batch: The batch to apply.
        stored_rows: The rows of the base version, with the columns and types that they have after the batch.
        removed_row_ids: The stored rows that are deleted, expired or replaced.
        added_rows: The inserted rows and the new versions of replaced rows, all with new row ids.
        counts: The numbers of inserted, replaced and deleted rows, and the column changes.
        engine: Runs the tasks that write the files.
        position_files: The stored files of change feed positions that the new version keeps.
        new_positions: The positions of the changes that the batch applies.
    """

    transaction: Transaction
    batch: Batch
    stored_rows: StoredRows
    removed_row_ids: np.ndarray
    added_rows: Dataset
    counts: BatchCounts
    engine: Engine
    position_files: Sequence[PositionFile]
    new_positions: Sequence[Partition]

    def to_change_set(self) -> ChangeSet[Dataset]:
        """Return the retained, removed and added rows, from which a model is updated."""
        retained_rows = self.stored_rows.exclude_rows(self.removed_row_ids).live_dataset
        removed_rows = self.stored_rows.create_dataset(self.stored_rows.select_rows(self.removed_row_ids))
        return ChangeSet(retained_rows, removed_rows, self.added_rows)

    @track_phase("commit")
    def commit_version(
        self, model: StoredModel | None, result: UpdateResult | None = None, alerts: Sequence[str] = ()
    ) -> StateVersion:
        """Write the planned changes and the updated `model`, and commit them as the next version.

        Args:
            model: The updated model, or None if the table has not changed.
            result: The update's result, which is recorded so that a replay of the batch can return it.
            alerts: The --fail-on conditions that the batch raised.

        Returns:
            The new version, or the base version if there is neither a change nor a batch id to record.
        """
        base = self.transaction.base
        batch_id = self.batch.options.batch_id
        version_data = self._write_data_files(model)
        if model is None and batch_id is None and version_data == base.content:
            return base
        next_row_id = base.manifest.next_row + self.added_rows.row_count
        id_column_names = self.stored_rows.state_schema.id_column_names
        outcome = extract_outcome(result) if result else {}
        drift_alerts = result.drifted if result else []
        return self.transaction.commit_manifest(
            replace(base.manifest, content=version_data, next_row=next_row_id),
            "update",
            batch_id=batch_id,
            fingerprint=compute_fingerprint(self.batch, id_column_names, self.counts.extra_columns),
            extra_columns=self.counts.extra_columns,
            inserted=self.counts.inserted,
            replaced=self.counts.replaced,
            deleted=self.counts.deleted,
            renamed=list(self.counts.renamed_columns.items()),
            drifted=[replace(drift_alert, values=[]) for drift_alert in drift_alerts],  # the history stores no values
            alerts=list(alerts),
            read_options=base.content.shape.read_options,
            outcome=redact_outcome(outcome),
            outcome_file=write_outcome(self.transaction.writer, outcome),
        )

    def preview_version(self, model: StoredModel | None) -> StateVersion:
        """Return the base version with the metadata and the row count that committing `model` would store."""
        base = self.transaction.base
        version_data = self._apply_batch_metadata(base.content)
        history_entry = base.manifest.recent[-1]
        if model is not None:
            row_count = self.to_change_set().final.row_count
            history_entry = replace(history_entry, rows=row_count, reduct=model.summary.reduct)
            version_data = replace(version_data, shape=self.stored_rows.state_schema, summary=model.summary)
        return replace(base, manifest=replace(base.manifest, content=version_data, recent=[history_entry]))

    def _apply_batch_metadata(self, version_data: VersionData) -> VersionData:
        """Return `version_data` with the Delta version and the drift thresholds that the state has after the batch."""
        delta_version = self.batch.resolve_delta_version(self.transaction.base.content.delta_version)
        return replace(version_data, delta_version=delta_version, drift_thresholds=self.batch.drift_thresholds)

    def _write_data_files(self, model: StoredModel | None) -> VersionData:
        """Write the new positions and, unless `model` is None, the row changes and `model`."""
        writer = self.transaction.writer
        version_data = self.transaction.base.content
        if model is not None:
            version_data = write_model(writer, self._write_row_changes(), model, self.engine)
        positions = append_positions(writer, self.position_files, self.new_positions, self.engine)
        return replace(self._apply_batch_metadata(version_data), positions=positions)

    def _write_row_changes(self) -> VersionData:
        """Append the added rows and the tombstones of the removed ones, or rewrite all rows if a column changed."""
        writer = self.transaction.writer
        state_schema = self.stored_rows.state_schema
        if state_schema.types != self.transaction.base.content.shape.types or self.counts.renamed_columns:
            segments = write_all_rows(writer, state_schema, self.to_change_set().final.partitions, self.engine)
            return VersionData(state_schema, segments)
        retained_rows = self.stored_rows.exclude_rows(self.removed_row_ids)
        segments = append_rows(writer, retained_rows, self.added_rows.partitions, self.engine)
        tombstones = append_tombstones(writer, self.stored_rows, self.removed_row_ids, segments)
        return VersionData(state_schema, segments, tombstones)


@dataclass(frozen=True)
class _JoinedBatch:
    """A batch whose columns are mapped to stored columns, and whose ids are joined to stored rows."""

    batch: Batch
    schema_mapping: SchemaMapping
    join_target: JoinTarget
    join_result: JoinResult
    unavailable_values: Mapping[str, str]  # by column, the connector's marker for a value that has not changed

    def route_rows(self, role: str, categorical_columns: Sequence[str] = ()) -> RoutedRows:
        """Shuffle the rows of the input with `role` by segment, and collect the values of `categorical_columns`."""
        return route_rows_to_segments(
            self.batch, role, self.schema_mapping, self.join_result, self.join_target, categorical_columns
        )


@dataclass(frozen=True)
class _RowChanges:
    """The rows that a batch deletes, expires, replaces and inserts."""

    deleted_row_ids: np.ndarray  # deleted by an input table, or absent from a snapshot
    expired_row_ids: np.ndarray  # all stored rows that are past the cutoff, even if also deleted or replaced
    removed_row_ids: np.ndarray  # deleted, expired or replaced
    update_results: Sequence[UpsertResult]  # for the batch's rows with stored ids
    insert_results: Sequence[UpsertResult]  # for its rows with new ids

    @property
    def replaced_count(self) -> int:
        """The number of stored rows that get a new version."""
        return sum(result.partition.row_count for result in self.update_results)

    @property
    def dropped_count(self) -> int:
        """The number of stored rows that are removed without a new version, whether deleted or expired."""
        return len(self.removed_row_ids) - self.replaced_count

    @property
    def expired_only_count(self) -> int:
        """The number of stored rows that are dropped only because they expire."""
        return self.dropped_count - len(self.deleted_row_ids)


@track_phase("merge")
def plan_merge(transaction: Transaction, batch: Batch, engine: Engine) -> MergePlan:
    """Compute how `batch` changes the base version of `transaction`, without writing to the state.

    The changes apply in this order: columns are added and retired, rows are deleted, rows are upserted, and rows
    expire. Call `commit_version` on the returned plan to store them.

    Raises:
        InputError: If the batch does not match the stored columns, types or ids.
        RefusedBatchError: If the batch looks like a faulty export, and --force is not set.
    """
    base = transaction.base
    schema_mapping = resolve_schema(batch, base.stored_rows.state_schema)
    expiry_policy = ExpiryPolicy.from_options(batch.options, schema_mapping.state_schema)
    if not batch.options.force:
        check_deletion_columns(batch, base.stored_rows)

    joined = _join_batch(batch, schema_mapping, base)
    require_stored_columns(batch, schema_mapping, joined.join_result, base.stored_rows)
    routed_rows = joined.route_rows("add", list_categorical_columns(base.content))
    check_id_types(batch, schema_mapping, base.stored_rows)
    value_mappings = build_category_mappings(batch, schema_mapping, routed_rows.first_occurrences, base.stored_rows)
    state_schema = schema_mapping.promote_types(routed_rows.promoted_types)
    stored_rows = _apply_column_changes(joined, state_schema)
    upserter = _create_upserter(joined, state_schema, value_mappings, expiry_policy)
    row_changes = _compute_row_changes(joined, stored_rows, routed_rows, upserter, engine)
    if not batch.options.force:
        _validate_row_changes(joined, stored_rows, routed_rows, row_changes)

    return MergePlan(
        transaction=transaction,
        batch=batch,
        stored_rows=stored_rows,
        removed_row_ids=row_changes.removed_row_ids,
        added_rows=_assign_row_ids(row_changes, stored_rows, base.manifest.next_row),
        counts=_count_changes(joined, row_changes, base, state_schema),
        engine=engine,
        position_files=joined.join_target.position_files,
        new_positions=joined.join_result.new_positions,
    )


def _join_batch(batch: Batch, schema_mapping: SchemaMapping, base: StateVersion) -> _JoinedBatch:
    """Join the ids of `batch` to the rows of `base`, and verify the result against a followed Delta table."""
    join_target = JoinTarget(
        directory=base.directory,
        stored_rows=base.stored_rows,
        next_row_id=base.manifest.next_row,
        position_files=[] if batch.options.reset_positions else base.content.positions,
        mirrors_source=is_source_mirror(base.content, batch),
    )
    unavailable_values = find_unavailable_values(batch, schema_mapping.input_columns.get("add", {}))
    join_result = join_on_id(batch, schema_mapping, join_target, list(unavailable_values))
    if batch.options.merge_schema:  # The ids that are not stored are those of the rows that the batch inserts.
        join_result.unknown_id_counts.pop("add_columns", None)
        join_result.unknown_id_examples.pop("add_columns", None)
    reconcile_with_source(base.content, batch, schema_mapping, join_result)
    return _JoinedBatch(batch, schema_mapping, join_target, join_result, unavailable_values)


def _apply_column_changes(joined: _JoinedBatch, state_schema: StateSchema) -> StoredRows:
    """Return a view of the stored rows with the columns and types of `state_schema`, filled from --add-columns."""
    stored_rows = joined.join_target.stored_rows
    if state_schema.types == stored_rows.state_schema.types:
        return stored_rows
    return evolve_schema(stored_rows, state_schema, joined.route_rows("add_columns").partitions_by_segment)


def _create_upserter(
    joined: _JoinedBatch,
    state_schema: StateSchema,
    value_mappings: Mapping[str, Mapping[Any, Any]],
    expiry_policy: ExpiryPolicy | None,
) -> Upserter:
    """Return the task function that compares the rows of the batch with the stored rows."""
    batch = joined.batch
    input_float32_columns = batch.add_input.float32_columns if batch.add_input else []
    return Upserter(
        state_schema=state_schema,
        batch_columns=joined.schema_mapping.upserted_columns,
        value_mappings=value_mappings,
        float32_columns={*state_schema.narrow, *input_float32_columns},
        erases_labels=batch.options.erase_labels,
        expiry_policy=expiry_policy,
        cache_partition=batch.cache_partition,
        unavailable_values=joined.unavailable_values,
        force=batch.options.force,
    )


def _compute_row_changes(
    joined: _JoinedBatch, stored_rows: StoredRows, routed_rows: RoutedRows, upserter: Upserter, engine: Engine
) -> _RowChanges:
    """Find the `stored_rows` that expire or are deleted, and compare `routed_rows` with those that have their ids."""
    join_result = joined.join_result
    expired_row_ids = EMPTY_ROW_IDS
    if upserter.expiry_policy:
        expired_row_ids = upserter.expiry_policy.find_expired_row_ids(stored_rows, engine)
    deleted_row_ids = join_result.deleted_row_ids
    if joined.batch.is_snapshot:
        deleted_row_ids = _find_absent_row_ids(stored_rows, join_result, engine)
    update_results, insert_results = upsert_rows(
        upserter, joined.batch, routed_rows, stored_rows, join_result.label_erasure_row_ids
    )
    deleted_or_replaced_ids = merge_row_ids([deleted_row_ids, *(result.replaced_row_ids for result in update_results)])
    other_expired_ids = np.setdiff1d(expired_row_ids, deleted_or_replaced_ids, assume_unique=True)
    removed_row_ids = merge_row_ids([deleted_or_replaced_ids, other_expired_ids])
    return _RowChanges(deleted_row_ids, expired_row_ids, removed_row_ids, update_results, insert_results)


def _find_absent_row_ids(stored_rows: StoredRows, join_result: JoinResult, engine: Engine) -> np.ndarray:
    """Return the row ids of the `stored_rows` that no row of a snapshot matched in `join_result`."""
    matched_row_ids = np.sort(join_result.target_row_ids.get("add", EMPTY_ROW_IDS))
    tasks = []
    for segment, partition in zip(stored_rows.segments, stored_rows.live_dataset.partitions, strict=True):
        segment_matches = slice_segment_row_ids(matched_row_ids, segment)
        if len(segment_matches) < partition.row_count:
            tasks.append((partition, segment_matches))
    find_unmatched = partial(_find_unmatched_row_ids, stored_rows.state_schema.row_column)
    return merge_row_ids(engine.map_tasks(find_unmatched, tasks, "Finding deleted rows"))


def _find_unmatched_row_ids(row_id_column: str, task: tuple[Partition, np.ndarray]) -> np.ndarray:
    """Return the row ids in the partition of `task` that are not among its matched row ids."""
    partition, matched_row_ids = task
    row_ids = partition.read([row_id_column])[row_id_column]
    return np.setdiff1d(row_ids, matched_row_ids, assume_unique=True)


def _validate_row_changes(
    joined: _JoinedBatch, stored_rows: StoredRows, routed_rows: RoutedRows, row_changes: _RowChanges
) -> None:
    """Raise RefusedBatchError if `row_changes` delete most of `stored_rows`, or a column of `routed_rows` is empty."""
    unexpired_deletes = np.setdiff1d(row_changes.deleted_row_ids, row_changes.expired_row_ids, assume_unique=True)
    check_mass_delete(
        joined.batch,
        stored_count=stored_rows.live_dataset.row_count,
        deleted_count=len(row_changes.deleted_row_ids),
        expired_count=row_changes.expired_only_count,
        absent_count=len(unexpired_deletes),
    )
    erased_counts = sum((result.erased_counts for result in row_changes.update_results), Counter[str]())
    column_names = joined.schema_mapping.upserted_columns
    check_all_null_columns(joined.batch, column_names, routed_rows, erased_counts, stored_rows)


def _count_changes(
    joined: _JoinedBatch, row_changes: _RowChanges, base: StateVersion, state_schema: StateSchema
) -> BatchCounts:
    """Summarize `row_changes`, and the column changes from `base` to `state_schema`, for the update's result."""
    join_result = joined.join_result
    old_types = base.stored_rows.state_schema.types
    new_types = state_schema.types
    unknown_ids = [id_value for examples in join_result.unknown_id_examples.values() for id_value in examples]
    old_thresholds = base.content.drift_thresholds
    new_thresholds = dict.fromkeys(old_thresholds, THRESHOLD_DEFAULT) | joined.batch.drift_thresholds
    return BatchCounts(
        inserted=sum(result.partition.row_count for result in row_changes.insert_results),
        replaced=row_changes.replaced_count,
        unchanged=sum(result.unchanged_count for result in row_changes.update_results) + join_result.unchanged_count,
        deleted=row_changes.dropped_count,
        expired=row_changes.expired_only_count + sum(result.expired_count for result in row_changes.insert_results),
        stale=join_result.stale_count,
        superseded=join_result.superseded_count,
        kept_labels=sum(result.kept_label_count for result in row_changes.update_results),
        unknown_deletes=join_result.unknown_id_counts["delete"],
        unknown_labels=join_result.unknown_id_counts["add"],
        unknown_column_ids=join_result.unknown_id_counts["add_columns"],
        unknown_ids=[_to_json_id(id_value) for id_value in unknown_ids],
        extra_columns=joined.schema_mapping.extra_columns,
        unmerged_columns=[name for name in joined.batch.new_columns if name not in new_types],
        new_columns=[name for name in new_types if name not in old_types],
        retired_columns=[name for name in old_types if name not in new_types],
        widened_columns=[name for name in old_types if name in new_types and new_types[name] != old_types[name]],
        renamed_columns=base.new_names if isinstance(base, RenamedStateVersion) else {},
        changed_thresholds={key: value for key, value in new_thresholds.items() if value != old_thresholds.get(key)},
    )


def _assign_row_ids(row_changes: _RowChanges, stored_rows: StoredRows, next_row_id: int) -> Dataset:
    """Return the rows that `row_changes` add, in segment-sized partitions, with row ids from `next_row_id`."""
    state_schema = stored_rows.state_schema
    results = [*row_changes.update_results, *row_changes.insert_results]
    partitions = [result.partition for result in results if result.partition.row_count]
    row_counts = [partition.row_count for partition in partitions]
    coalesced_partitions = [
        DatasetSlice([(partitions[index], slice(None)) for index in index_range])
        for index_range in pack_into_ranges(row_counts, compute_max_segment_rows(state_schema))
    ]
    numbered_partitions: list[Partition] = [
        RowIdPartition(partition, state_schema.row_column, first_row_id)
        for partition, first_row_id in zip_with_row_offsets(coalesced_partitions, next_row_id)
    ]
    return stored_rows.create_dataset(numbered_partitions)


def _to_json_id(id_value: Any) -> Any:
    """Return `id_value` with each part that JSON cannot represent, such as a date, converted to a string."""
    if isinstance(id_value, tuple):
        return tuple(map(_to_json_id, id_value))
    return id_value if isinstance(id_value, int | float | str) else str(id_value)
