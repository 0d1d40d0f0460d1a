"""Read Delta tables and their change feeds: `deltalake` reads the log, and tasks read the data files."""

import posixpath
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial
from urllib.parse import unquote, urlsplit

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from deltalake import DeltaTable

from sparkred.engine.base import Engine
from sparkred.errors import InputError
from sparkred.io.column_names import normalize_name
from sparkred.io.dataset import Dataset, DeltaVersion, Partition, measure_long_text_sizes
from sparkred.io.formats.delta_log import (
    build_delta_version,
    compute_location_checksum,
    count_live_rows,
    load_table,
    translate_delta_errors,
)
from sparkred.io.formats.delta_validation import (
    SNAPSHOT_REMEDY,
    check_column_case,
    check_feed_continuity,
    check_metadata_changes,
    describe_feed_gap,
    read_commits,
)
from sparkred.io.formats.table_files import NO_DELETED_POSITIONS, TableDataFile, open_table_data_files
from sparkred.io.partition_cache import cache_batches, create_partition_cache
from sparkred.io.types import STRING
from sparkred.storage.uri import Location

# By default, DataFusion buffers one row group for every core.
SINGLE_PARTITION_SESSION_CONFIG = {"datafusion.execution.target_partitions": 1}
CHANGE_FEED_COLUMN_TYPES = {"_change_type": STRING, "_commit_version": pa.int64()}


def _resolve_path(table: DeltaTable, uri: str) -> str:
    """Return the normalized absolute path of `uri`, which may be relative to the root of `table`."""
    return posixpath.normpath(unquote(posixpath.join(urlsplit(table.table_uri).path, urlsplit(uri).path)))


def _read_deletion_vectors(table: DeltaTable, add_actions: pa.Table) -> dict[str, np.ndarray]:
    """Map the path of each of `add_actions` that has a deletion vector to the indices of its deleted rows."""
    if "deletion_vector" not in add_actions.column_names:
        return {}
    deleted_indices = {
        _resolve_path(table, uri.as_py()): np.flatnonzero(~is_live.values.to_numpy(zero_copy_only=False))
        for batch in table.deletion_vectors()
        for uri, is_live in zip(*pa.record_batch(batch).columns, strict=True)
    }
    paths = add_actions["path"].filter(add_actions["deletion_vector"].is_valid()).to_pylist()
    return {path: deleted_indices[_resolve_path(table, path)] for path in paths}


def read_latest_version(location: Location) -> int:
    """Return the latest version of the table at `location`, without listing its data files."""
    return load_table(location).version()


def open_table(location: Location, engine: Engine, version: int | None = None) -> Dataset:
    """Open the live rows of `version` (default: the latest) of the table at `location`."""
    table = load_table(location, version)
    schema = pa.schema(table.schema().to_arrow())
    data_files = _list_data_files(location, table)
    candidate_names, field_ids = _get_column_mapping(table, schema)
    dataset = open_table_data_files(location, schema, data_files, candidate_names, field_ids, engine)
    return replace(dataset, delta_version=build_delta_version(location, table, dataset.row_count))


def _list_data_files(location: Location, table: DeltaTable) -> list[TableDataFile]:
    """List the data files of `table`, each with its partition values and its deleted rows."""
    with translate_delta_errors(location):
        add_actions = pa.table(table.get_add_actions())
        deletion_vectors = _read_deletion_vectors(table, add_actions)
    if not len(add_actions):
        return []
    partition_values = {
        name: add_actions["partition"].combine_chunks().field(name) for name in table.metadata().partition_columns
    }
    return [
        TableDataFile(
            location.resolve_uri(unquote(path)),
            constant_columns={name: values.take([index]) for name, values in partition_values.items()},
            deleted_positions=deletion_vectors.get(path, NO_DELETED_POSITIONS),
        )
        for index, path in enumerate(add_actions["path"].to_pylist())
    ]


def _get_column_mapping(table: DeltaTable, schema: pa.Schema) -> tuple[dict[str, list[str]], dict[str, int]]:
    """Return the physical name of each column of `schema` in the data files of `table`, and any field ids.

    Partition columns are omitted, because their values come from the log.
    """
    partition_columns = table.metadata().partition_columns
    mapping_mode = table.metadata().configuration.get("delta.columnMapping.mode")
    physical_names = {}
    field_ids = {}
    for field in schema:
        if field.name in partition_columns:
            continue
        field_metadata = field.metadata or {}
        if mapping_mode in ("name", "id"):
            physical_names[field.name] = [field_metadata[b"delta.columnMapping.physicalName"].decode()]
        else:
            physical_names[field.name] = [field.name]
        if mapping_mode == "id":
            field_ids[field.name] = int(field_metadata[b"delta.columnMapping.id"])
    return physical_names, field_ids


def open_changes(
    location: Location, last_read: DeltaVersion | None, operation_columns: Collection[str], engine: Engine
) -> Dataset | None:
    """Open the change feed of the table at `location`, from the version after `last_read` to the latest.

    `last_read` is the version of the Delta table that the state follows, if it follows one.

    Returns:
        The feed. None if the state does not follow this table and the table has one of `operation_columns`
        (normalized names): its own rows are then the change events.

    Raises:
        InputError: The state does not follow this table, or the feed would be incomplete or wrong.
    """
    table = load_table(location)
    table_schema = pa.schema(table.schema().to_arrow())
    table_id = str(table.metadata().id)
    if last_read is None or last_read.table != table_id:
        if last_read is not None and last_read.location_checksum == compute_location_checksum(location):
            raise InputError(
                f"The state follows the table with the id {last_read.table}, but {location.name} was recreated "
                f"with the id {table_id}. {SNAPSHOT_REMEDY}"
            )
        if any(normalize_name(name) in operation_columns for name in table_schema.names):
            return None
        raise _create_unfollowed_table_error(location, last_read)

    check_feed_continuity(location, table, last_read)
    table_columns = zip(table_schema.names, table_schema.types, strict=True)
    feed_schema = pa.schema([*table_columns, *CHANGE_FEED_COLUMN_TYPES.items()])
    partitions = _read_change_feed(location, table, last_read, feed_schema, engine)
    return Dataset(
        f"the change feed of {location.name}",
        feed_schema,
        partitions,
        long_text_sizes=measure_long_text_sizes(partitions),
        delta_version=build_delta_version(location, table, count_live_rows(location, table)),
    )


def _create_unfollowed_table_error(location: Location, last_read: DeltaVersion | None) -> InputError:
    if last_read is None:
        cause = f"The state has never read the Delta table {location.name}."
    else:
        cause = (
            f"The state follows the table with the id {last_read.table}, which is not the Delta table {location.name}."
        )
    return InputError(f"{cause} If that is its source now: {SNAPSHOT_REMEDY}")


def _read_change_feed(
    location: Location, table: DeltaTable, last_read: DeltaVersion, feed_schema: pa.Schema, engine: Engine
) -> list[Partition]:
    """Validate the commits of `table` after `last_read`, and cache their changes as partitions with `feed_schema`."""
    versions = range(last_read.version + 1, table.version() + 1)
    if not versions:
        return []
    commits = read_commits(location, versions)
    check_metadata_changes(location, table, last_read, commits)
    with translate_delta_errors(location, describe_feed_gap(versions)):
        feed = table.load_cdf(versions[0], versions[-1], session_config=SINGLE_PARTITION_SESSION_CONFIG)
        batches = pa.RecordBatchReader.from_stream(feed)
        normalize_batch = partial(_normalize_feed_batch, feed_schema, table.metadata().partition_columns)
        partitions = cache_batches(
            create_partition_cache(engine), map(normalize_batch, batches), engine.task_memory_bytes
        )
    check_column_case(location, feed_schema.names, commits)  # after `load_cdf`, which reports vacuumed files
    return partitions


def _normalize_feed_batch(schema: pa.Schema, partition_columns: Sequence[str], batch: pa.RecordBatch) -> pa.RecordBatch:
    """Cast `batch` to `schema`, and replace empty strings in `partition_columns` with null.

    An empty partition value means null in Delta, but `load_cdf` returns it unchanged.
    """
    columns = {field.name: batch[field.name].cast(field.type) for field in schema}
    for name in partition_columns:
        values = columns[name]
        if values.type == STRING:
            columns[name] = pc.if_else(pc.equal(values, ""), None, values)
    return pa.record_batch(columns)
