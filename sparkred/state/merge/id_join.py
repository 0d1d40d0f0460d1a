"""Join the rows of a batch to the stored rows on their ids, in a hash join that shuffles only the ids."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparkred.conformance.variants import compute_match_keys
from sparkred.engine.base import Engine
from sparkred.engine.shuffle import ShuffleWriter, run_map_stage, send_rows
from sparkred.io.dataset import InMemoryPartition, Partition
from sparkred.io.partition_cache import create_partition_cache
from sparkred.io.types import build_id_keys, to_canonical_array
from sparkred.state.data.directory import StateDirectory
from sparkred.state.data.rows import StoredRows, merge_row_ids
from sparkred.state.feeds.decisions import extract_changes
from sparkred.state.feeds.markers import OP_SKIP
from sparkred.state.feeds.positions import (
    OPERATION_COLUMN,
    compute_id_buckets,
    concat_packed_partitions,
    scatter_position_file,
    select_overlapping_files,
    send_packed_rows,
    summarize_positions,
    validate_positions_comparable,
)
from sparkred.state.merge.batch import Batch, InputMetadata, ShuffleBlocks
from sparkred.state.merge.id_validation import reject_invalid_ids
from sparkred.state.merge.partition_join import (
    ROW_ID_COLUMN,
    ROW_INDEX_COLUMN,
    SKIPPED_ROW_ID,
    STORED_IDS_INPUT,
    STORED_POSITIONS_INPUT,
    JoinResult,
    PartitionJoiner,
    get_id_aliases,
)
from sparkred.state.merge.schema_resolution import SchemaMapping, cast_to_stored_type
from sparkred.state.metadata.manifest import PositionFile
from sparkred.state.metadata.schema import StateSchema

# The same for every engine and memory budget, because the partitioning determines the order of new rows.
IDS_PER_PARTITION = 400_000


@dataclass(frozen=True)
class JoinTarget:
    """The state version that a batch is joined to."""

    directory: StateDirectory
    stored_rows: StoredRows
    next_row_id: int
    position_files: Sequence[PositionFile]
    mirrors_source: bool  # whether it has exactly the ids of the Delta table that it follows


@dataclass(frozen=True)
class _ShuffledBatch:
    """The ids of all inputs of a batch, by hash partition."""

    blocks_by_role: dict[str, ShuffleBlocks]
    skipped_count: int  # tombstones and control records
    position_files: Sequence[PositionFile]  # the stored files that can show that one of its changes is stale


@dataclass(frozen=True)
class _IdStatistics:
    """What one map task found in its partition of an input table."""

    null_id_count: int
    skipped_count: int  # tombstones and control records
    position_summary: pa.Table


def join_on_id(
    batch: Batch, schema_mapping: SchemaMapping, target: JoinTarget, unavailable_columns: Sequence[str]
) -> JoinResult:
    """Find the row of `target` that each row of `batch` replaces or deletes, and assign row ids to the new rows.

    Args:
        batch: The batch. A change feed is reduced to at most one change for each id.
        schema_mapping: The batch's names for the stored columns.
        target: The stored rows and positions.
        unavailable_columns: The columns in which a feed has the connector's marker for an unchanged value.

    Raises:
        InputError: If an id is null, duplicated or ambiguous, or the changes to an id cannot be ordered.
    """
    inputs = batch.nonempty_inputs
    if not inputs:
        return JoinResult()
    state_schema = schema_mapping.state_schema
    partition_count = _choose_partition_count(batch, target)
    shuffled_batch = _shuffle_batch_ids(batch, schema_mapping, target, unavailable_columns, partition_count)
    stored_blocks = _shuffle_join_target(target, state_schema, shuffled_batch, partition_count, batch.engine)
    blocks_by_input = shuffled_batch.blocks_by_role | stored_blocks

    joiner = PartitionJoiner(
        input_metadata={role: batch_input.metadata for role, batch_input in inputs.items()},
        state_schema=state_schema,
        case_mode=batch.case_mode,
        is_label_update=schema_mapping.is_label_update,
        is_snapshot=batch.is_snapshot,
        mirrors_source=target.mirrors_source,
        next_row_id=target.next_row_id,
        cache_partition=batch.cache_partition,
    )
    tasks = [
        {input_name: blocks[partition_id] for input_name, blocks in blocks_by_input.items() if partition_id in blocks}
        for partition_id in range(partition_count)
    ]
    task_results = batch.map_tasks(joiner, tasks, "Matching ids")

    join_result = JoinResult(
        target_row_ids={
            role: np.full(batch_input.dataset.row_count, SKIPPED_ROW_ID)
            for role, batch_input in inputs.items()
            if role != "delete"
        },
        deleted_row_ids=merge_row_ids([result.deleted_row_ids for _, result in task_results]),
        label_erasure_row_ids=merge_row_ids([result.label_erasure_row_ids for _, result in task_results]),
        superseded_count=shuffled_batch.skipped_count,
    )
    for row_indices, partition_result in task_results:
        join_result.merge_partition_result(partition_result, row_indices, target.next_row_id)
    return join_result


def _choose_partition_count(batch: Batch, target: JoinTarget) -> int:
    """Return the number of hash partitions for the join. A small `batch` needs one, however large `target` is."""
    batch_row_count = sum(batch_input.dataset.row_count for batch_input in batch.nonempty_inputs.values())
    if batch_row_count <= IDS_PER_PARTITION:
        return 1
    return math.ceil((batch_row_count + target.stored_rows.live_dataset.row_count) / IDS_PER_PARTITION)


def _compute_partition_ids(id_columns: Sequence[pa.Array], partition_count: int) -> np.ndarray:
    """Return the hash partition, below `partition_count`, of each id in `id_columns`."""
    if partition_count == 1:
        return np.zeros(len(id_columns[0]), np.int32)
    partition_ids = compute_id_buckets(id_columns) % np.uint64(partition_count)
    return partition_ids.astype(np.min_scalar_type(partition_count))


def _shuffle_batch_ids(
    batch: Batch,
    schema_mapping: SchemaMapping,
    target: JoinTarget,
    unavailable_columns: Sequence[str],
    partition_count: int,
) -> _ShuffledBatch:
    """Shuffle the ids of each input of `batch` into `partition_count` hash partitions.

    Raise InputError if an id is null, or if a feed's positions are not comparable with those in `target`.
    """
    state_schema = schema_mapping.state_schema
    blocks_by_role = {}
    skipped_count = 0
    position_files: list[PositionFile] = []
    for role, batch_input in batch.nonempty_inputs.items():
        scatter = partial(
            _scatter_batch_ids,
            batch_input.metadata,
            schema_mapping.input_columns[role],
            state_schema,
            unavailable_columns,
            partition_count,
        )
        task_statistics, blocks = batch.shuffle_rows(scatter, batch_input.partitions_with_offsets, "Reading ids")
        blocks_by_role[role] = blocks
        null_id_count = sum(statistics.null_id_count for statistics in task_statistics)
        reject_invalid_ids(batch_input.name, state_schema.id_column_names, null_id_count)
        skipped_count += sum(statistics.skipped_count for statistics in task_statistics)
        if batch_input.feed and not batch.is_snapshot:
            position_summary = pa.concat_tables(statistics.position_summary for statistics in task_statistics)
            validate_positions_comparable(target.position_files, position_summary, batch_input.name)
            position_files = select_overlapping_files(target.position_files, position_summary)
    return _ShuffledBatch(blocks_by_role, skipped_count, position_files)


def _scatter_batch_ids(
    metadata: InputMetadata,
    input_columns: Mapping[str, str],
    state_schema: StateSchema,
    unavailable_columns: Sequence[str],
    partition_count: int,
    send: ShuffleWriter,
    task: tuple[Partition, int],
) -> _IdStatistics:
    """Send the ids in one partition of an input table to their hash partitions, each with its row index.

    For a change feed, also send the columns of `extract_changes`, and omit tombstones and control records.
    """
    partition, first_row_index = task
    input_id_names = [input_columns[name] for name in state_schema.id_column_names]
    records = pa.table({ROW_INDEX_COLUMN: np.arange(first_row_index, first_row_index + partition.row_count)})
    if metadata.feed:
        soft_delete_columns = metadata.soft_delete_spec.columns if metadata.soft_delete_spec else []
        column_names = list(dict.fromkeys([*input_columns.values(), *metadata.feed.columns, *soft_delete_columns]))
        table = partition.read(column_names)
        changes = extract_changes(table, metadata, input_columns, state_schema.label_column, unavailable_columns)
        is_change = pc.not_equal(changes[OPERATION_COLUMN], OP_SKIP)
        records = changes.append_column(ROW_INDEX_COLUMN, records[ROW_INDEX_COLUMN]).filter(is_change)
        id_table = table.select(input_id_names).filter(is_change)
    else:
        id_table = partition.read(input_id_names)

    id_columns = [
        cast_to_stored_type(id_table[input_columns[name]], name, state_schema, metadata.name)
        for name in state_schema.id_column_names
    ]
    for alias, id_column in zip(get_id_aliases(state_schema), id_columns, strict=True):
        records = records.append_column(alias, id_column)
    send_packed_rows(send, records, _compute_partition_ids(id_columns, partition_count))
    return _IdStatistics(
        # A Delta table can add and then remove a row without an id, so its ids are validated after netting.
        null_id_count=0 if metadata.follows_delta else build_id_keys(id_columns).null_count,
        skipped_count=partition.row_count - len(records),
        position_summary=summarize_positions(records),
    )


def _shuffle_join_target(
    target: JoinTarget, state_schema: StateSchema, shuffled_batch: _ShuffledBatch, partition_count: int, engine: Engine
) -> dict[str, ShuffleBlocks]:
    """Shuffle the stored ids and feed positions of `target` into `partition_count` hash partitions.

    With a single partition, keep only those that may match an id of `shuffled_batch`, which then fit in memory.
    """
    position_files = shuffled_batch.position_files
    id_filters = []
    bucket_filter = None
    if partition_count == 1:
        batch_blocks = [block for blocks in shuffled_batch.blocks_by_role.values() for block in blocks.get(0, ())]
        if not batch_blocks:
            return {}
        batch_id_table = concat_packed_partitions(batch_blocks).select(get_id_aliases(state_schema))
        batch_id_columns = [to_canonical_array(column) for column in batch_id_table.columns]
        id_filters = [compute_match_keys(column, is_id=True) for column in batch_id_columns]
        bucket_filter = compute_id_buckets(batch_id_columns) if position_files else None
    cache_partition = InMemoryPartition if partition_count == 1 else create_partition_cache(engine)

    scatter_positions = partial(scatter_position_file, target.directory, partition_count, bucket_filter)
    _, position_blocks = run_map_stage(
        engine.map_tasks, scatter_positions, position_files, cache_partition, "Reading positions"
    )
    scatter_ids = partial(_scatter_stored_ids, state_schema, partition_count, id_filters)
    stored_partitions = target.stored_rows.live_dataset.partitions
    _, id_blocks = run_map_stage(engine.map_tasks, scatter_ids, stored_partitions, cache_partition, "Matching ids")
    return {STORED_IDS_INPUT: id_blocks, STORED_POSITIONS_INPUT: position_blocks}


def _scatter_stored_ids(
    state_schema: StateSchema,
    partition_count: int,
    id_filters: Sequence[pa.Array],
    send: ShuffleWriter,
    partition: Partition,
) -> None:
    """Send the ids and row ids in the stored `partition` to their hash partitions.

    `id_filters` is empty, or has for each id column the match keys that a row must have to be sent.
    """
    columns = [to_canonical_array(column) for column in partition.read(state_schema.unique_columns).columns]
    id_aliases = get_id_aliases(state_schema)
    table = pa.table(columns, [*id_aliases, ROW_ID_COLUMN])
    for alias, batch_keys in zip(id_aliases, id_filters, strict=False):
        stored_keys = compute_match_keys(to_canonical_array(table[alias]), is_id=True)
        table = table.filter(pc.is_in(stored_keys, batch_keys))
    id_columns = [to_canonical_array(table[alias]) for alias in id_aliases]
    send_rows(send, table, _compute_partition_ids(id_columns, partition_count))
