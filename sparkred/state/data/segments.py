"""Write segments, tombstones and pair states, in tasks so that no process has to load an entire table."""

import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparkred.engine.base import Engine
from sparkred.io.dataset import Dataset, Partition, compute_max_partition_rows, pack_into_ranges
from sparkred.io.types import ArrowColumn, factorize_column, to_canonical_array
from sparkred.model.summary import StoredModel
from sparkred.phases import track_phase
from sparkred.state.data.files import (
    INDEX_DIRECTORY,
    PAIR_STATE_DIRECTORY,
    ROWS_DIRECTORY,
    TOMBSTONE_DIRECTORY,
    CorruptFileError,
    DataFileWriter,
    StoredFile,
)
from sparkred.state.data.index import compute_min_indexed_rows, write_index
from sparkred.state.data.rows import StoredFilePartition, StoredRows, merge_row_ids, slice_segment_row_ids
from sparkred.state.metadata.manifest import PairStateFiles, Segment, VersionData
from sparkred.state.metadata.schema import StateSchema

logger = logging.getLogger(__name__)

MIN_DISTRIBUTED_WRITE_ROWS = 10_000  # The driver writes pair states that have fewer rows.
MIN_FILES_PER_MERGE = 4
MIN_MERGE_GROWTH_FACTOR = 3  # A merged file has at least this multiple of the rows of its oldest input.
MIN_LIVE_ROWS_PER_DELETED_ROW = 2  # An update rewrites a segment at this ratio, when a third of it is deleted.

# An existing segment to keep, or the partitions to write as one new segment.
PlannedSegment = Segment | Sequence[Partition]


def find_compaction_start(row_counts: Sequence[int], max_merged_rows: float = math.inf) -> int:
    """Return the index from which the newest files should be merged into one, or `len(row_counts)` for no merge.

    A file is merged with the newer ones only if they have twice its rows, so each rewrite triples the size of the file
    that contains a row. The number of files, and of rewrites per row, is therefore logarithmic in the number of
    batches: 365 equal batches leave at most 14 files, and write each row at most 6 times on average.

    Args:
        row_counts: The number of rows in each file, oldest first.
        max_merged_rows: The maximum number of rows in the merged file.
    """
    for start in range(len(row_counts) - MIN_FILES_PER_MERGE + 1):
        merged_row_count = sum(row_counts[start:])
        if MIN_MERGE_GROWTH_FACTOR * row_counts[start] <= merged_row_count <= max_merged_rows:
            return start
    return len(row_counts)


def compute_max_segment_rows(state_schema: StateSchema) -> int:
    """Return the maximum number of rows in a segment with `state_schema`, which is that of one partition."""
    column_count = len(state_schema.types) + 1  # including the row id column
    return compute_max_partition_rows(column_count)


def write_planned_segments(
    writer: DataFileWriter, state_schema: StateSchema, plan: Sequence[PlannedSegment], engine: Engine
) -> list[Segment]:
    """Write the new segments of `plan` in parallel, and return all of its segments in order."""
    partition_groups = [planned for planned in plan if not isinstance(planned, Segment)]
    write_group = partial(write_segment, writer, state_schema)
    new_segments = iter(engine.map_tasks(write_group, partition_groups, "Storing rows"))
    return [planned if isinstance(planned, Segment) else next(new_segments) for planned in plan]


def write_all_rows(
    writer: DataFileWriter, state_schema: StateSchema, partitions: Sequence[Partition], engine: Engine
) -> list[Segment]:
    """Write `partitions` as new segments, combining consecutive ones up to the maximum size of a segment."""
    nonempty_partitions = [partition for partition in partitions if partition.row_count]
    row_counts = [partition.row_count for partition in nonempty_partitions]
    groups = pack_into_ranges(row_counts, compute_max_segment_rows(state_schema))
    plan = [nonempty_partitions[group.start : group.stop] for group in groups]
    return write_planned_segments(writer, state_schema, plan, engine)


def write_segment(writer: DataFileWriter, state_schema: StateSchema, partitions: Sequence[Partition]) -> Segment:
    """Write `partitions`, which are in the order of their row ids, as one segment. Index it if it is large."""
    columns = state_schema.arrow_schema.names
    dictionary_columns = set(state_schema.dictionary_columns)
    table = pa.concat_tables(_to_stored_types(partition.read(columns), dictionary_columns) for partition in partitions)
    file = writer.write_table(ROWS_DIRECTORY, table, state_schema.unique_columns)
    if file.rows >= compute_min_indexed_rows(state_schema):
        file = replace(file, index=write_index(writer, table.drop_columns(state_schema.unique_columns)))
    row_ids = table[state_schema.row_column]
    return Segment(file, first_row=row_ids[0].as_py(), last_row=row_ids[-1].as_py(), live=table.num_rows)


def _to_stored_types(table: pa.Table, dictionary_columns: set[str]) -> pa.Table:
    """Dictionary-encode the `dictionary_columns` of `table`, and cast the others to their canonical types."""
    return pa.table(
        {
            name: _encode_dictionary(table[name]) if name in dictionary_columns else to_canonical_array(table[name])
            for name in table.column_names
        }
    )


def _encode_dictionary(strings: ArrowColumn) -> pa.Array:
    values, indices = factorize_column(strings)
    if values.null_count:  # Arrow cannot concatenate dictionaries that contain a null.
        return pc.dictionary_encode(values).take(indices)
    return pa.DictionaryArray.from_arrays(indices.cast(pa.int32()), values, safe=False)


def _build_segment_index(writer: DataFileWriter, state_schema: StateSchema, segment_file: StoredFile) -> StoredFile:
    """Write an index for `segment_file`, and return its record with that index and with column checksums."""
    directory = writer.directory
    columns = [name for name in state_schema.types if name not in state_schema.unique_columns]
    partition = StoredFilePartition(directory, segment_file, state_schema.arrow_schema, state_schema.dictionary_columns)
    table = partition.read(columns)
    file_with_checksums = StoredFile.from_bytes(segment_file.path, segment_file.read_verified_bytes(directory))
    return replace(file_with_checksums, index=write_index(writer, table))


def _replace_segment_files(
    segments: Sequence[Segment], old_files: Sequence[StoredFile], new_files: Sequence[StoredFile]
) -> list[Segment]:
    replacements = dict(zip(old_files, new_files, strict=True))
    return [replace(segment, file=replacements.get(segment.file, segment.file)) for segment in segments]


def _write_missing_indexes(writer: DataFileWriter, content: VersionData, engine: Engine) -> list[Segment]:
    """Index the large segments of `content` that have no index file: those of format 1, and those that lost it."""
    min_indexed_rows = compute_min_indexed_rows(content.shape)
    large_files = [segment.file for segment in content.segments if segment.file.rows >= min_indexed_rows]
    index_sizes = writer.directory.list_file_sizes(INDEX_DIRECTORY) if large_files else {}
    unindexed_files = [
        file for file in large_files if not file.index or index_sizes.get(file.index.path) != file.index.size
    ]
    build_index = partial(_build_segment_index, writer, content.shape)
    indexed_files = engine.map_tasks(build_index, unindexed_files, "Indexing rows")
    return _replace_segment_files(content.segments, unindexed_files, indexed_files)


def repair_indexes(writer: DataFileWriter, content: VersionData, engine: Engine) -> VersionData:
    """Return `content` with a new index in place of each one that is missing or does not match its checksum."""
    indexed_files = [segment.file for segment in content.segments if segment.file.index]
    repaired_files = engine.map_tasks(partial(_repair_index, writer, content.shape), indexed_files, "Checking indexes")
    return replace(content, segments=_replace_segment_files(content.segments, indexed_files, repaired_files))


def _repair_index(writer: DataFileWriter, state_schema: StateSchema, segment_file: StoredFile) -> StoredFile:
    """Return `segment_file` unchanged if its index is intact, and otherwise with a rebuilt index."""
    assert segment_file.index is not None
    try:
        segment_file.index.read_verified_bytes(writer.directory)
    except CorruptFileError as error:
        logger.warning("%s Rebuilding the index from the rows.", error.problem)
        return _build_segment_index(writer, state_schema, segment_file)
    return segment_file


def append_rows(
    writer: DataFileWriter, retained_rows: StoredRows, added_partitions: Sequence[Partition], engine: Engine
) -> list[Segment]:
    """Write `added_partitions` after `retained_rows`, and return all segments of the next version.

    This also merges the newest small segments, and rewrites each segment in which a third of the rows are deleted.
    """
    state_schema = retained_rows.state_schema
    partitions = [*retained_rows.live_dataset.partitions, *added_partitions]
    plan: list[PlannedSegment] = [[partition] for partition in partitions]
    for index, segment in enumerate(retained_rows.segments):
        if segment.live > MIN_LIVE_ROWS_PER_DELETED_ROW * segment.deleted_count:
            plan[index] = segment
    row_counts = [partition.row_count for partition in partitions]
    merge_start = find_compaction_start(row_counts, compute_max_segment_rows(state_schema))
    if added_partitions and merge_start < len(partitions):
        plan[merge_start:] = [partitions[merge_start:]]
    return write_planned_segments(writer, state_schema, plan, engine)


def append_tombstones(
    writer: DataFileWriter, stored_rows: StoredRows, removed_row_ids: np.ndarray, next_segments: Sequence[Segment]
) -> list[StoredFile]:
    """Add `removed_row_ids` to the tombstones of `stored_rows`, and return the tombstone files for `next_segments`.

    The newest small tombstone files are merged into the new one.
    """
    if not any(segment.deleted_count for segment in next_segments):
        return []
    existing_files = list(stored_rows.tombstones)
    if not len(removed_row_ids):
        return existing_files
    row_id_arrays = [*stored_rows.tombstones.values(), removed_row_ids]
    row_counts = [len(row_ids) for row_ids in row_id_arrays]
    merge_start = min(find_compaction_start(row_counts), len(existing_files))
    merged_row_ids = merge_row_ids(row_id_arrays[merge_start:])
    new_files = write_tombstones(writer, stored_rows.state_schema, merged_row_ids, next_segments)
    return existing_files[:merge_start] + new_files


def write_tombstones(
    writer: DataFileWriter, state_schema: StateSchema, deleted_row_ids: np.ndarray, segments: Sequence[Segment]
) -> list[StoredFile]:
    """Write the `deleted_row_ids` that lie in `segments` to one tombstone file, or to none if there are no such ids."""
    row_ids = merge_row_ids(
        [slice_segment_row_ids(deleted_row_ids, segment) for segment in segments if segment.deleted_count]
    )
    if not len(row_ids):
        return []
    table = pa.table({state_schema.row_column: row_ids})
    return [writer.write_table(TOMBSTONE_DIRECTORY, table, unique_columns=table.column_names)]


@track_phase("commit")
def write_model(writer: DataFileWriter, content: VersionData, model: StoredModel, engine: Engine) -> VersionData:
    """Write the pair states of `model` and any missing segment index. Return `content` with them and its summary."""
    pair_states = _write_pair_states(writer, model.pair_states, engine)
    segments = _write_missing_indexes(writer, content, engine)
    return replace(content, segments=segments, summary=model.summary, pair_states=pair_states)


def _write_pair_states(
    writer: DataFileWriter, datasets: Mapping[str, Dataset], engine: Engine
) -> dict[str, PairStateFiles]:
    """Write one file for each non-empty partition of `datasets`. A partition that is already stored keeps its file."""
    tasks = [
        (name, dataset.schema.names, partition)
        for name, dataset in datasets.items()
        for partition in dataset.partitions
        if partition.row_count and not _get_reusable_file(partition, dataset.schema)
    ]
    write_file = partial(_write_pair_state_file, writer)
    is_small = sum(partition.row_count for _, _, partition in tasks) < MIN_DISTRIBUTED_WRITE_ROWS
    new_files = map(write_file, tasks) if is_small else iter(engine.map_tasks(write_file, tasks, "Storing pair states"))
    pair_states = {}
    for name, dataset in datasets.items():
        files = [
            _get_reusable_file(partition, dataset.schema) or next(new_files)
            for partition in dataset.partitions
            if partition.row_count
        ]
        pair_states[name] = PairStateFiles(dataset.schema.remove_metadata(), files)
    return pair_states


def _get_reusable_file(partition: Partition, schema: pa.Schema) -> StoredFile | None:
    """Return the file of `partition` if it is an entire stored file with `schema`, and otherwise None."""
    return partition.file if isinstance(partition, StoredFilePartition) and partition.schema == schema else None


def _write_pair_state_file(writer: DataFileWriter, task: tuple[str, Sequence[str], Partition]) -> StoredFile:
    pair_state_name, columns, partition = task
    return writer.write_table(f"{PAIR_STATE_DIRECTORY}/{pair_state_name}", partition.read(columns))
