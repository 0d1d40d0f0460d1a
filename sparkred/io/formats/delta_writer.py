"""Write a Delta table in one commit: tasks write the data files, and `deltalake` commits them on the driver."""

import json
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from itertools import count

import pyarrow as pa
from deltalake import CommitProperties, DeltaTable, Schema
from deltalake.transaction import AddAction, create_table_with_add_actions

from sparkred.engine.base import Engine
from sparkred.errors import CommitConflictError, InputError, SparkredError, format_values, summarize_error
from sparkred.io.dataset import Dataset
from sparkred.io.formats.delta_log import get_table_config, load_table, read_commit, translate_delta_errors
from sparkred.io.journal import JOURNAL_NAME, write_journal
from sparkred.io.part_files import PartFile, PartFileWriter
from sparkred.io.spark_types import to_spark_compatible_schema
from sparkred.storage.uri import Location

CONSTRAINT_PROPERTY_PREFIX = "delta.constraints."
RUN_ID_KEY = "sparkred.runId"  # in the commit's information
# The features that CREATE OR REPLACE enables again if the new schema or the properties use them.
RECREATED_FEATURES = {
    "appendOnly",
    "changeDataFeed",
    "checkConstraints",
    "generatedColumns",
    "invariants",
    "timestampNtz",
}


def load_replaceable_table(target: Location, overwrite: bool) -> DeltaTable | None:
    """Return the latest version of the table at `target`, or None if there is no table.

    Raises:
        InputError: There is a table, and `overwrite` is false or the table's properties forbid the write.
    """
    with translate_delta_errors(target):
        uri, storage_options = get_table_config(target)
        has_log = target.storage.get_file_info(f"{target.path}/_delta_log") is not None
        if not (has_log and DeltaTable.is_deltatable(uri, storage_options)):
            return None
    if not overwrite:
        raise InputError(
            f"--output {target.name} is an existing Delta table. Choose another path, or pass --overwrite to commit "
            "a version that replaces its rows."
        )
    table = load_table(target)
    for name, value in table.metadata().configuration.items():
        is_append_only = name == "delta.appendOnly" and value.lower() == "true"
        maps_columns = name == "delta.columnMapping.mode" and value.lower() != "none"
        if is_append_only or maps_columns or name.startswith(CONSTRAINT_PROPERTY_PREFIX):
            raise InputError(
                f"Cannot replace the rows of the Delta table {target.name}, because it has the property {name}. "
                "Write another table, and copy its rows with the engine that manages this one."
            )
    return table


def write_delta_table(
    dataset: Dataset,
    schema: pa.Schema,
    partition_columns: Sequence[str],
    target: Location,
    engine: Engine,
    overwrite: bool,
) -> tuple[int, int]:
    """Commit the columns of `dataset` that `schema` has as the only rows of the table at `target`.

    Returns:
        The version that was committed, and the size of its data files in bytes.

    Raises:
        CommitConflictError: Another writer committed that version first.
    """
    schema = to_spark_compatible_schema(schema, allows_durations=False)
    delta_schema = _to_delta_schema(schema)
    storage = target.storage
    table = load_replaceable_table(target, overwrite)
    if table is not None:
        _requires_new_definition(target, table, delta_schema, partition_columns)  # to fail before writing
    else:
        # Until there is a log, the journal prevents readers from taking the data files for a Parquet table.
        storage.create_directory(target.path)
        write_journal(storage, target.path, names=())
    writer = PartFileWriter(storage, target.path, schema, partition_columns)
    try:
        files = writer.write_dataset(dataset, engine)
        table = load_replaceable_table(target, overwrite)  # again, because another writer may have committed since
    except BaseException:
        with suppress(OSError):  # report the first error; Delta's VACUUM removes files that no commit lists
            writer.delete_files()
        raise
    # The files stay if the commit fails, because it may have taken effect although its response was lost.
    version = _commit_files(target, table, delta_schema, writer, files)
    storage.delete_files([f"{target.path}/{JOURNAL_NAME}"])
    return version, sum(file.size_bytes for file in files)


def _to_delta_schema(schema: pa.Schema) -> Schema:
    """Convert `schema`, or raise InputError if Delta rejects it, as for names that differ only by case."""
    try:
        return Schema.from_arrow(schema)
    except Exception as error:  # `deltalake` raises the base class
        raise InputError(
            f"Delta rejects the output's columns: {summarize_error(error)}. Rename them, or write Parquet."
        ) from error


def _build_add_action(file: PartFile, partition_columns: Sequence[str]) -> AddAction:
    return AddAction(
        path=file.path,
        size=file.size_bytes,
        partition_values=dict(zip(partition_columns, file.key, strict=True)),
        modification_time=time.time_ns() // 1_000_000,
        data_change=True,
        stats=json.dumps({"numRecords": file.row_count}),
    )


def _requires_new_definition(
    target: Location, table: DeltaTable, schema: Schema, partition_columns: Sequence[str]
) -> bool:
    """Return whether the write must be a CREATE OR REPLACE, which gives `table` a new id and a new protocol.

    That is the only way for `deltalake` to commit existing files with other partition columns or a new feature.

    Raises:
        InputError: It must, and `table` would lose a feature or a custom property.
    """
    features = set(table.protocol().writer_features or ())
    adds_naive_timestamps = "timestampNtz" not in features and '"timestamp_ntz"' in schema.to_json()
    if table.metadata().partition_columns == list(partition_columns) and not adds_naive_timestamps:
        return False
    custom_properties = [name for name in table.metadata().configuration if not name.startswith("delta.")]
    if lost_names := sorted([*(features - RECREATED_FEATURES), *custom_properties]):
        raise InputError(
            f"Cannot change the partition columns of the Delta table {target.name}, or add its first timestamp without "
            f"a time zone, because it would lose these features or properties: {format_values(lost_names)}. "
            "Write another table."
        )
    return True


def _commit_files(
    target: Location, table: DeltaTable | None, schema: Schema, writer: PartFileWriter, files: Sequence[PartFile]
) -> int:
    """Commit the `files` of `writer` as the next version of `table`, or as a new table. Return that version."""
    partition_columns = list(writer.partition_columns)
    actions = [_build_add_action(file, partition_columns) for file in files]
    next_version = 0 if table is None else table.version() + 1
    # After a retry, the table would also contain the files that the other writer added.
    properties = CommitProperties({RUN_ID_KEY: writer.run_id}, max_commit_retries=0)
    uri, storage_options = get_table_config(target)
    create_table = partial(
        create_table_with_add_actions,
        uri,
        schema,
        actions,
        partition_by=partition_columns,
        storage_options=storage_options,
        commit_properties=properties,
    )
    commit_error = None
    try:
        with translate_delta_errors(target, "Write another table.", action="commit to"):
            if table is None:
                create_table(mode="error")
            elif _requires_new_definition(target, table, schema, partition_columns):
                old = table.metadata()
                create_table(
                    mode="overwrite", name=old.name, description=old.description, configuration=old.configuration
                )
            else:
                table.create_write_transaction(
                    list(actions), "overwrite", schema, partition_columns, commit_properties=properties
                )
    except SparkredError as error:
        if read_commit(target, next_version) is None:
            raise
        commit_error = error  # The commit may still be this run's, if its response was lost or its checkpoint failed.
    for version in count(next_version):  # CREATE OR REPLACE follows any commits that `table` lacks
        commit = read_commit(target, version)
        if commit is None:
            break
        if writer.run_id.encode() in commit:
            return version
    raise CommitConflictError(
        f"Commit conflict on --output {target.name}: another writer committed version {next_version}. "
        "Nothing was committed; retry the command."
    ) from commit_error
