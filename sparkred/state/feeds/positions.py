"""The position of the last change applied to each id, which orders changes across batches.

A position is the encoded value of a feed's order column, such as a log sequence number. An *entry* is a hash of an id
(its key) with the operation and the positions of its last change. Entries are stored in append-only files. The manifest
records the largest position of each file, so a batch that arrives in order reads none of them.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparkred.conformance.variants import compute_match_keys
from sparkred.engine.base import Engine
from sparkred.engine.shuffle import ShuffleWriter, run_map_stage, send_rows
from sparkred.errors import InputError, format_values
from sparkred.io.dataset import Partition
from sparkred.io.partition_cache import CachePartition, create_partition_cache
from sparkred.io.text.type_inference import normalize_strings
from sparkred.io.types import STRING, to_canonical_array
from sparkred.state.data.directory import StateDirectory
from sparkred.state.data.files import POSITION_DIRECTORY, DataFileWriter, StoredFile
from sparkred.state.data.rows import StoredRows
from sparkred.state.data.segments import find_compaction_start
from sparkred.state.merge.fingerprint import hash_rows
from sparkred.state.metadata.manifest import PositionFile

KEY_COLUMN = "key"
NORMALIZED_KEY_COLUMN = "normalized_key"  # optional; null where it equals the key
OPERATION_COLUMN = "operation"
VERSION_COLUMN = "version"  # the state version that wrote the entry
PACKED_COLUMN = "entry"
POSITION_COLUMN_PREFIX = "position:"
MAX_FILE_ROWS = 1_000_000

# The low bits of a key are the id's hash bucket. Erasure keeps only those bits, which are too few to identify an id.
BUCKET_MASK = np.uint64((1 << 20) - 1)
FULL_KEY_FLAG = np.uint64(1 << 63)


def compute_id_buckets(id_columns: Sequence[pa.Array]) -> np.ndarray:
    """Return the hash bucket of each id in `id_columns`. Ids that differ only in format have the same bucket."""
    normalized_columns = [compute_match_keys(column, is_id=True) for column in id_columns]
    return hash_rows(normalized_columns, len(id_columns[0])) & BUCKET_MASK


def compute_position_keys(id_columns: Sequence[pa.Array]) -> np.ndarray:
    """Return the 64-bit key under which the position of each id in `id_columns` is stored."""
    hashes = hash_rows(id_columns, len(id_columns[0]))
    return FULL_KEY_FLAG | (hashes & ~BUCKET_MASK) | compute_id_buckets(id_columns)


def append_position_keys(changes: pa.Table, id_columns: Sequence[pa.Array]) -> pa.Table:
    """Append the key of each id in `id_columns` to `changes`, and its normalized key if any id has a different one.

    The normalized key is the same in every file format, whereas the key depends on the format of the stored id.
    """
    keys = compute_position_keys(id_columns)
    changes = changes.append_column(KEY_COLUMN, pa.array(keys))
    normalized_columns = [
        normalize_strings(column) if column.type == STRING else compute_match_keys(column, is_id=True)
        for column in id_columns
    ]
    if all(map(pa.Array.equals, normalized_columns, id_columns, strict=True)):
        return changes
    normalized_keys = compute_position_keys(normalized_columns)
    return changes.append_column(NORMALIZED_KEY_COLUMN, pa.array(normalized_keys, mask=normalized_keys == keys))


def _get_normalized_keys(table: pa.Table) -> pa.ChunkedArray:
    """Return the normalized key of each change or entry in `table`."""
    if NORMALIZED_KEY_COLUMN not in table.column_names:
        return table[KEY_COLUMN]
    return pc.coalesce(table[NORMALIZED_KEY_COLUMN], table[KEY_COLUMN])


def get_position_columns(table: pa.Table) -> list[str]:
    """Return the names of the position columns of `table`, most significant first."""
    return [name for name in table.column_names if name.startswith(POSITION_COLUMN_PREFIX)]


def get_key_columns(table: pa.Table) -> list[str]:
    """Return the names of the columns of `table` that contain hashes of ids."""
    return [name for name in (KEY_COLUMN, NORMALIZED_KEY_COLUMN) if name in table.column_names]


def summarize_positions(changes: pa.Table) -> pa.Table:
    """Return three rows for the position columns of `changes`: the minimum, the maximum, and a null if there is one."""
    columns = {}
    for name in get_position_columns(changes):
        minimum, maximum = pc.min_max(changes[name]).as_py().values()
        columns[name] = pa.array([minimum, maximum, None if changes[name].null_count else minimum], pa.binary())
    return pa.table(columns)


def select_overlapping_files(files: Sequence[PositionFile], changes: pa.Table) -> list[PositionFile]:
    """Return the `files` that can contain a position at or after one in `changes`."""
    position_columns = get_position_columns(changes)
    if not position_columns:
        return []
    leading_column = position_columns[0]
    lower_bound = b"" if changes[leading_column].null_count else pc.min(changes[leading_column]).as_py()
    return [
        file
        for file in files
        if leading_column not in file.non_null_columns or file.upper_bounds[leading_column] >= lower_bound
    ]


def validate_positions_comparable(files: Sequence[PositionFile], changes: pa.Table, feed_name: str) -> None:
    """Raise InputError unless the positions in `changes` can be compared with those in the stored `files`."""
    stored_bounds = {name: bound for file in files for name, bound in file.upper_bounds.items()}
    batch_bounds = _compute_upper_bounds(changes)
    if not stored_bounds or not batch_bounds:
        return
    # The first byte of an encoded position identifies its type.
    retyped_columns = [
        name for name, bound in batch_bounds.items() if name in stored_bounds and stored_bounds[name][0] != bound[0]
    ]
    if retyped_columns:
        cause = f"its positions in {_format_columns(retyped_columns)} have another type than those of earlier batches"
    elif stored_bounds.keys().isdisjoint(get_position_columns(changes)):
        cause = (
            f"it is ordered by {_format_columns(list(batch_bounds))}, and earlier batches by "
            f"{_format_columns(list(stored_bounds))}"
        )
    else:
        return
    raise InputError(
        f"Cannot order {feed_name} after the earlier batches: {cause}. Pass the same --order as before, or pass "
        "--reset-positions once if the source has changed."
    )


def _format_columns(names: Sequence[str]) -> str:
    """Format the position columns `names` for a message, as the names of their order columns."""
    return format_values(name.removeprefix(POSITION_COLUMN_PREFIX) for name in names)


def scatter_position_file(
    directory: StateDirectory, partition_count: int, buckets: np.ndarray | None, send: ShuffleWriter, file: PositionFile
) -> None:
    """Send the entries of `file` to `partition_count` hash partitions; only those in `buckets`, if that is set."""
    entries = file.file.read_table(directory)
    if buckets is not None:
        entries = entries.filter(np.isin(entries[KEY_COLUMN].to_numpy() & BUCKET_MASK, buckets))
    _send_by_bucket(send, entries, partition_count)


def _send_by_bucket(send: ShuffleWriter, table: pa.Table, partition_count: int) -> None:
    """Send each row of `table` to the one of `partition_count` partitions that has the hash bucket of its key."""
    buckets = table[KEY_COLUMN].to_numpy() & BUCKET_MASK
    send_packed_rows(send, table, buckets % np.uint64(partition_count))


def send_packed_rows(send: ShuffleWriter, table: pa.Table, partition_ids: np.ndarray) -> None:
    """Send each row of `table` to the partition that `partition_ids` assigns to it, in the format of `pack_table`."""

    def send_packed_table(partition_id: int, partition_table: pa.Table) -> None:
        send(partition_id, pack_table(partition_table))

    send_rows(send_packed_table, table, partition_ids)


def pack_table(table: pa.Table) -> pa.Table:
    """Return `table` as one struct column, so that a task can read it without knowing its column names."""
    return pa.table({PACKED_COLUMN: table.to_struct_array()})


def concat_packed_partitions(partitions: Sequence[Partition]) -> pa.Table:
    """Unpack and concatenate `partitions` of `pack_table` output. A column that one lacks is null in its rows."""
    tables = [pa.Table.from_struct_array(partition.read([PACKED_COLUMN]).column(0)) for partition in partitions]
    return pa.concat_tables(tables, promote_options="default")


def find_last_applied_positions(
    entries: pa.Table, changes: pa.Table, is_stored: np.ndarray, normalizes_ids: bool
) -> pa.Table:
    """Return the newest of `entries` for the id of each of `changes`, or a row of nulls if there is none.

    An id that is not stored cannot be mapped to its stored format, so it matches by normalized key if `normalizes_ids`
    is set. If it has no entry, it may have been erased, so it takes the entry of its hash bucket.
    """
    keys = changes[KEY_COLUMN].to_numpy()
    newest_first = entries.take(np.argsort(entries[VERSION_COLUMN].to_numpy(), kind="stable")[::-1])
    entry_indices = pc.index_in(keys, newest_first[KEY_COLUMN])
    if normalizes_ids and NORMALIZED_KEY_COLUMN in {*entries.column_names, *changes.column_names}:
        normalized_indices = pc.index_in(_get_normalized_keys(changes), _get_normalized_keys(newest_first))
        entry_indices = pc.if_else(is_stored, entry_indices, normalized_indices)
    bucket_indices = pc.index_in(pa.array(keys & BUCKET_MASK, mask=is_stored), newest_first[KEY_COLUMN])
    return newest_first.take(pc.coalesce(entry_indices, bucket_indices))


def _compute_upper_bounds(table: pa.Table) -> dict[str, bytes]:
    """Return the maximum of each position column of `table` that is not all null."""
    bounds = {name: pc.max(table[name]).as_py() for name in get_position_columns(table)}
    return {name: bound for name, bound in bounds.items() if bound is not None}


def _write_entries(writer: DataFileWriter, entries: pa.Table) -> PositionFile:
    """Write `entries` as one position file, and return its manifest record."""
    position_columns = get_position_columns(entries)
    file = writer.write_table(POSITION_DIRECTORY, entries, [*get_key_columns(entries), *position_columns], "zstd")
    non_null_columns = [name for name in position_columns if not entries[name].null_count]
    return PositionFile(file, _compute_upper_bounds(entries), non_null_columns)


def _drop_duplicate_keys(entries: pa.Table) -> pa.Table:
    """Keep the last of `entries` for each key."""
    reversed_indices = np.unique(entries[KEY_COLUMN].to_numpy()[::-1], return_index=True)[1]
    return entries.take(len(entries) - 1 - reversed_indices)


def _write_merged_entries(writer: DataFileWriter, task: tuple[Sequence[StoredFile], Partition]) -> PositionFile:
    """Merge the earlier files and the new packed entries of `task` into one file, with one entry for each key."""
    earlier_files, partition = task
    entries = concat_packed_partitions([partition])
    entries = entries.append_column(VERSION_COLUMN, pa.array(np.full(len(entries), writer.version, np.int32)))
    tables = [*(file.read_table(writer.directory) for file in earlier_files), entries]
    return _write_entries(writer, _drop_duplicate_keys(pa.concat_tables(tables, promote_options="default")))


def append_positions(
    writer: DataFileWriter, files: Sequence[PositionFile], partitions: Sequence[Partition], engine: Engine
) -> list[PositionFile]:
    """Write the packed entries in `partitions`, and return the position files of the next version.

    Those are `files` and the new ones. A single partition may be compacted with the newest of `files`.
    """
    if not partitions:
        return list(files)
    if len(partitions) > 1:
        tasks: list[tuple[Sequence[StoredFile], Partition]] = [((), partition) for partition in partitions]
        return [*files, *engine.map_tasks(partial(_write_merged_entries, writer), tasks, "Storing positions")]
    row_counts = [*(file.file.rows for file in files), partitions[0].row_count]
    merge_start = min(find_compaction_start(row_counts, MAX_FILE_ROWS), len(files))
    merged_file = _write_merged_entries(writer, ([file.file for file in files[merge_start:]], partitions[0]))
    return [*files[:merge_start], merged_file]


@dataclass(frozen=True)
class _ErasedPartition:
    """The entries of one hash partition after erasure."""

    entries: Partition
    erased_count: int


def erase_deleted_ids(
    writer: DataFileWriter, files: Sequence[PositionFile], stored_rows: StoredRows, oldest_version: int, engine: Engine
) -> list[PositionFile]:
    """Reduce the keys of deleted ids to their hash buckets, where the last change is at `oldest_version` or earlier.

    An id is deleted if `stored_rows` lacks it. Return the rewritten position files, or `files` if no key is affected.
    """
    if not files:
        return []
    entry_count = sum(file.file.rows for file in files)
    partition_count = 1 + (entry_count + stored_rows.live_dataset.row_count) // MAX_FILE_ROWS
    cache_partition = create_partition_cache(engine)
    scatter_entries = partial(scatter_position_file, writer.directory, partition_count, None)
    _, entry_blocks = run_map_stage(engine.map_tasks, scatter_entries, files, cache_partition, "Reading positions")
    scatter_keys = partial(_scatter_live_keys, stored_rows.state_schema.id_column_names, partition_count)
    _, key_blocks = run_map_stage(
        engine.map_tasks, scatter_keys, stored_rows.live_dataset.partitions, cache_partition, "Reading ids"
    )
    tasks = [(blocks, key_blocks.get(partition_id, [])) for partition_id, blocks in entry_blocks.items()]
    partitions = engine.map_tasks(partial(_erase_partition, oldest_version, cache_partition), tasks, "Erasing ids")
    if not any(partition.erased_count for partition in partitions):
        return list(files)
    return engine.map_tasks(partial(_write_partition, writer), partitions, "Storing positions")


def _scatter_live_keys(
    id_column_names: Sequence[str], partition_count: int, send: ShuffleWriter, partition: Partition
) -> None:
    """Send the position key of each stored row in `partition` to its hash partition."""
    keys = compute_position_keys([to_canonical_array(column) for column in partition.read(id_column_names).columns])
    _send_by_bucket(send, pa.table({KEY_COLUMN: keys}), partition_count)


def _erase_partition(
    oldest_version: int, cache_partition: CachePartition, task: tuple[Sequence[Partition], Sequence[Partition]]
) -> _ErasedPartition:
    """Erase the ids in one hash partition that are not live and have not changed after `oldest_version`.

    `task` has the packed position entries of that partition, and the packed keys of its live rows.
    """
    entry_blocks, key_blocks = task
    entries = _drop_duplicate_keys(concat_packed_partitions(entry_blocks))
    keys = entries[KEY_COLUMN].to_numpy()
    live_keys = concat_packed_partitions(key_blocks)[KEY_COLUMN].to_numpy() if key_blocks else keys[:0]
    is_full_key = keys > BUCKET_MASK
    is_old_enough = entries[VERSION_COLUMN].to_numpy() <= oldest_version
    is_erased = is_full_key & ~np.isin(keys, live_keys) & is_old_enough
    keys = np.where(is_erased, keys & BUCKET_MASK, keys)
    entries = entries.set_column(entries.column_names.index(KEY_COLUMN), KEY_COLUMN, pa.array(keys))
    if NORMALIZED_KEY_COLUMN in entries.column_names:
        normalized_keys = pc.if_else(is_erased, None, entries[NORMALIZED_KEY_COLUMN])
        column_index = entries.column_names.index(NORMALIZED_KEY_COLUMN)
        entries = entries.set_column(column_index, NORMALIZED_KEY_COLUMN, normalized_keys)
    # A bucket keeps the largest position of the ids that were erased from it.
    sort_keys = [(name, "ascending", "at_start") for name in get_position_columns(entries)]
    entries = _drop_duplicate_keys(entries.take(pc.sort_indices(entries, sort_keys)))
    return _ErasedPartition(cache_partition(pack_table(entries)), int(is_erased.sum()))


def _write_partition(writer: DataFileWriter, partition: _ErasedPartition) -> PositionFile:
    return _write_entries(writer, concat_packed_partitions([partition.entries]))
