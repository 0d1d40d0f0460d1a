"""The reduce side of the join on ids, which joins one hash partition of a batch to that partition of the state."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparkred.conformance.variants import InputColumn
from sparkred.io.dataset import Partition
from sparkred.io.partition_cache import CachePartition
from sparkred.io.types import build_id_keys, to_canonical_array
from sparkred.state.data.rows import EMPTY_ROW_IDS
from sparkred.state.feeds.decisions import FeedDecision, decide_delta_changes, decide_ordered_changes
from sparkred.state.feeds.positions import (
    append_position_keys,
    concat_packed_partitions,
    get_position_columns,
    pack_table,
)
from sparkred.state.merge.batch import InputMetadata
from sparkred.state.merge.id_matching import map_to_stored_ids
from sparkred.state.merge.id_validation import reject_invalid_ids, validate_id_array
from sparkred.state.metadata.schema import StateSchema

MAX_UNKNOWN_ID_EXAMPLES = 10
SKIPPED_ROW_ID = -1  # the target of an input row that is not written

# The inputs of a join task, in addition to the roles of the batch's tables.
STORED_IDS_INPUT = "stored ids"
STORED_POSITIONS_INPUT = "stored positions"

ROW_INDEX_COLUMN = "row index"  # a row's position in its input table
ROW_ID_COLUMN = "row id"  # the serial number of a stored row, as opposed to the user's id


@dataclass
class JoinResult:
    """The stored rows that the rows of a batch, or of one of its hash partitions, refer to.

    Attributes:
        target_row_ids: By role, for each input row: the row id of the stored row with its id, or `SKIPPED_ROW_ID`.
            Rows with new ids get consecutive row ids from `JoinTarget.next_row_id`.
        deleted_row_ids: The stored rows that the batch deletes.
        label_erasure_row_ids: The stored rows whose label a change feed removed, so that a null label replaces it.
        new_row_count: The number of rows with new ids.
        unknown_id_counts: By role, the number of ids that were skipped because they are not stored.
        unknown_id_examples: By role, the first few of those ids.
        stale_count: The number of changes that are older than the last change applied to their id.
        superseded_count: The number of preimages, duplicates, tombstones and earlier changes to an id.
        unchanged_count: The number of ids whose changes cancel out.
        net_row_count: Rows added minus rows removed, for a followed Delta table.
        new_positions: The packed position entries of the applied changes.
        recovered_values: By column, tables of `ROW_INDEX_COLUMN` and "value" that replace unavailable values.
    """

    target_row_ids: dict[str, np.ndarray] = field(default_factory=dict)
    deleted_row_ids: np.ndarray = field(default_factory=EMPTY_ROW_IDS.copy)
    label_erasure_row_ids: np.ndarray = field(default_factory=EMPTY_ROW_IDS.copy)
    new_row_count: int = 0
    unknown_id_counts: Counter[str] = field(default_factory=Counter)
    unknown_id_examples: dict[str, list[Any]] = field(default_factory=dict)
    stale_count: int = 0
    superseded_count: int = 0
    unchanged_count: int = 0
    net_row_count: int = 0
    new_positions: list[Partition] = field(default_factory=list)
    recovered_values: dict[str, list[pa.Table]] = field(default_factory=dict)

    def record_unknown_ids(self, role: str, id_columns: Sequence[pa.Array], unknown_indices: np.ndarray) -> None:
        """Count the ids at `unknown_indices` of `id_columns` as unknown for `role`, and keep a few as examples."""
        self.unknown_id_counts[role] += len(unknown_indices)
        example_columns = [column.take(unknown_indices[:MAX_UNKNOWN_ID_EXAMPLES]).to_pylist() for column in id_columns]
        is_composite = len(id_columns) > 1
        self.unknown_id_examples[role] = (
            list(zip(*example_columns, strict=True)) if is_composite else example_columns[0]
        )

    def merge_partition_result(
        self, partition_result: JoinResult, row_indices: Mapping[str, np.ndarray], next_row_id: int
    ) -> None:
        """Add `partition_result`, whose targets belong to the input rows at `row_indices`.

        Each partition numbers its new rows from `next_row_id`, so they are shifted past those of earlier partitions.
        """
        for role, row_ids in partition_result.target_row_ids.items():
            is_new_row = row_ids >= next_row_id
            self.target_row_ids[role][row_indices[role]] = np.where(is_new_row, row_ids + self.new_row_count, row_ids)
        self.new_row_count += partition_result.new_row_count
        self.unknown_id_counts += partition_result.unknown_id_counts
        for role, examples in partition_result.unknown_id_examples.items():
            all_examples = [*self.unknown_id_examples.get(role, ()), *examples]
            self.unknown_id_examples[role] = all_examples[:MAX_UNKNOWN_ID_EXAMPLES]
        self.stale_count += partition_result.stale_count
        self.superseded_count += partition_result.superseded_count
        self.unchanged_count += partition_result.unchanged_count
        self.net_row_count += partition_result.net_row_count
        self.new_positions += partition_result.new_positions
        for name, tables in partition_result.recovered_values.items():
            self.recovered_values.setdefault(name, []).extend(tables)


def get_id_aliases(state_schema: StateSchema) -> list[str]:
    """Return names for the id columns of `state_schema` that cannot collide with other columns in the shuffle."""
    return [f"id {index}" for index in range(len(state_schema.id_column_names))]


@dataclass(frozen=True)
class PartitionJoiner:
    """The task function that joins one hash partition of a batch to the same partition of the state."""

    input_metadata: Mapping[str, InputMetadata]  # by role, deletes first
    state_schema: StateSchema
    case_mode: str | None
    is_label_update: bool
    is_snapshot: bool
    mirrors_source: bool
    next_row_id: int
    cache_partition: CachePartition

    def __call__(self, inputs: Mapping[str, Sequence[Partition]]) -> tuple[dict[str, np.ndarray], JoinResult]:
        """Join the shuffled `inputs` of one hash partition, which are keyed by role or by a `STORED_*_INPUT` name.

        Returns:
            By role, the index in its input table of each row that has a target; and the result with those targets.
        """
        id_column_names = self.state_schema.id_column_names
        stored_id_columns, stored_row_ids = self._read_stored_ids(inputs.get(STORED_IDS_INPUT, ()))
        stored_ids = build_id_keys(stored_id_columns)
        row_indices = {}
        result = JoinResult()
        for role, metadata in self.input_metadata.items():
            if role not in inputs:
                continue
            records = concat_packed_partitions(inputs[role])
            id_columns = self._read_batch_ids(records, metadata, stored_id_columns)
            ids = build_id_keys(id_columns)
            matched_row_ids = stored_row_ids.take(pc.index_in(ids, stored_ids))
            target_row_ids = matched_row_ids.fill_null(SKIPPED_ROW_ID).to_numpy(zero_copy_only=False, writable=True)

            if metadata.feed:
                is_stored = target_row_ids != SKIPPED_ROW_ID
                position_partitions = inputs.get(STORED_POSITIONS_INPUT)
                decision = self._decide_feed_changes(records, id_columns, is_stored, metadata, position_partitions)
                self._record_decision(decision, records, id_columns, target_row_ids, result)
                selected_indices = decision.write_indices
                reject_invalid_ids(metadata.name, id_column_names, ids.take(selected_indices).null_count)
            else:
                validate_id_array(ids, id_column_names, metadata.name)
                selected_indices = np.arange(len(records))

            self._record_targets(role, target_row_ids[selected_indices], selected_indices, ids, id_columns, result)
            if role != "delete":
                row_indices[role] = records[ROW_INDEX_COLUMN].to_numpy()[selected_indices]
        return row_indices, result

    def _record_targets(
        self,
        role: str,
        target_row_ids: np.ndarray,
        selected_indices: np.ndarray,
        ids: pa.Array,
        id_columns: Sequence[pa.Array],
        result: JoinResult,
    ) -> None:
        """Store in `result` the `target_row_ids` of the records at `selected_indices` of the input with `role`.

        An id that is not stored gets a new row id if its row is inserted, and is otherwise counted as unknown.
        """
        if role == "add":  # An id that the same batch deletes is inserted as a new row.
            target_row_ids[np.isin(target_row_ids, result.deleted_row_ids)] = SKIPPED_ROW_ID
        unmatched_indices = np.flatnonzero(target_row_ids == SKIPPED_ROW_ID)
        if role == "add" and not self.is_label_update:
            # New rows are numbered in the order of their ids, so the order of the batch has no effect.
            result.new_row_count = len(unmatched_indices)
            id_order = pc.sort_indices(ids.take(selected_indices[unmatched_indices]))
            target_row_ids[unmatched_indices[id_order]] = self.next_row_id + np.arange(result.new_row_count)
        else:
            result.record_unknown_ids(role, id_columns, selected_indices[unmatched_indices])
        if role == "delete":
            result.deleted_row_ids = target_row_ids[target_row_ids != SKIPPED_ROW_ID]
        else:
            result.target_row_ids[role] = target_row_ids

    def _read_stored_ids(self, partitions: Sequence[Partition]) -> tuple[list[pa.Array], pa.Array]:
        """Return the id columns and the row ids in `partitions`."""
        state_schema = self.state_schema
        if not partitions:
            empty_id_columns = [pa.nulls(0, state_schema.types[name]) for name in state_schema.id_column_names]
            return empty_id_columns, pa.array(EMPTY_ROW_IDS)
        column_names = [*get_id_aliases(state_schema), ROW_ID_COLUMN]
        table = pa.concat_tables(partition.read(column_names) for partition in partitions)
        *id_columns, row_ids = map(to_canonical_array, table.columns)
        return id_columns, row_ids

    def _read_batch_ids(
        self, records: pa.Table, metadata: InputMetadata, stored_id_columns: Sequence[pa.Array]
    ) -> list[pa.Array]:
        """Return the id columns of `records`, with each id replaced by its equivalent in `stored_id_columns`."""
        state_schema = self.state_schema
        row_indices = records[ROW_INDEX_COLUMN].to_numpy()
        aliases = get_id_aliases(state_schema)
        id_columns = []
        for name, alias, stored_ids in zip(state_schema.id_column_names, aliases, stored_id_columns, strict=True):
            ids = to_canonical_array(records[alias])
            column = InputColumn(name, metadata.name, ids, ids.type, metadata.is_text_file, row_indices=row_indices)
            id_columns.append(map_to_stored_ids(column, stored_ids, self.case_mode, state_schema.from_text))
        return id_columns

    def _decide_feed_changes(
        self,
        changes: pa.Table,
        id_columns: Sequence[pa.Array],
        is_stored: np.ndarray,
        metadata: InputMetadata,
        position_partitions: Sequence[Partition] | None,
    ) -> FeedDecision:
        """Reduce `changes` to at most one for each id: by netting for a followed Delta table, else by position."""
        assert metadata.feed is not None
        ids = build_id_keys(id_columns)
        if metadata.follows_delta:
            return decide_delta_changes(changes, ids, is_stored & self.mirrors_source, metadata)
        if get_position_columns(changes) and not self.is_snapshot:
            changes = append_position_keys(changes, id_columns)
        stored_positions = concat_packed_partitions(position_partitions) if position_partitions else None
        normalizes_ids = self.case_mode != "keep" or metadata.is_text_file or self.state_schema.from_text
        return decide_ordered_changes(changes, ids, is_stored, stored_positions, metadata.feed, normalizes_ids)

    def _record_decision(
        self,
        decision: FeedDecision,
        changes: pa.Table,
        id_columns: Sequence[pa.Array],
        target_row_ids: np.ndarray,
        result: JoinResult,
    ) -> None:
        """Store in `result` the deletes, counts, positions and recovered values of `decision` about `changes`."""
        delete_indices = decision.delete_indices
        is_stored = target_row_ids[delete_indices] != SKIPPED_ROW_ID
        result.deleted_row_ids = target_row_ids[delete_indices[is_stored]]
        result.label_erasure_row_ids = np.setdiff1d(target_row_ids[decision.label_erasure_indices], [SKIPPED_ROW_ID])

        # A delete of an absent id is expected if the batch also created the row, or if it is a snapshot's old marker.
        id_codes = pc.dictionary_encode(build_id_keys(id_columns), null_encoding="encode").indices.to_numpy()
        is_only_change = np.bincount(id_codes)[id_codes[delete_indices]] == 1
        unknown_delete_indices = delete_indices[:0] if self.is_snapshot else delete_indices[~is_stored & is_only_change]
        result.record_unknown_ids("delete", id_columns, unknown_delete_indices)

        result.stale_count = decision.stale_count
        result.unchanged_count = decision.unchanged_count
        result.net_row_count = decision.net_row_count
        delete_count = len(result.deleted_row_ids) + len(unknown_delete_indices)
        applied_count = len(decision.write_indices) + delete_count + decision.unchanged_count
        result.superseded_count = len(changes) - decision.stale_count - applied_count
        if decision.new_positions is not None:
            result.new_positions = [self.cache_partition(pack_table(decision.new_positions))]
        for name, (change_indices, values) in decision.recovered_values.items():
            row_indices = changes[ROW_INDEX_COLUMN].take(change_indices)
            result.recovered_values[name] = [pa.table({ROW_INDEX_COLUMN: row_indices, "value": values})]
