"""Open the input tables of a batch with the read options and types of the state's first table."""

import logging
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import pyarrow as pa

from sparkred.engine.base import Engine
from sparkred.errors import InputError
from sparkred.io.column_names import normalize_name
from sparkred.io.dataset import Dataset
from sparkred.io.discovery import detect_table_format, discover_files
from sparkred.io.formats.registry import FORMAT_BY_SUFFIX
from sparkred.io.read_spec import ReadSpec, check_null_token_columns
from sparkred.io.reader import import_table_reader, open_with_spec, reject_inapplicable_read_options
from sparkred.io.types import is_numeric_or_temporal
from sparkred.options.batch import BatchOptions
from sparkred.options.read import ReadOptions
from sparkred.phases import set_phase_size, track_phase
from sparkred.state.drift.thresholds import merge_thresholds
from sparkred.state.feeds.change_feed import (
    OPERATION_COLUMNS,
    detect_soft_deletes,
    find_column_marking_writes,
    find_operation_column,
    open_feed,
)
from sparkred.state.feeds.connectors import DELTA_OPERATION_COLUMN
from sparkred.state.merge.batch import Batch, BatchInput
from sparkred.state.merge.new_columns import find_new_columns, open_new_columns
from sparkred.state.metadata.manifest import VersionData
from sparkred.state.metadata.schema import StateSchema
from sparkred.storage.uri import Location

logger = logging.getLogger(__name__)


@track_phase("read")
def read_batch(
    tables: Mapping[str, Any],
    options: BatchOptions,
    read_keywords: dict[str, Any],
    version_data: VersionData,
    engine: Engine,
) -> Batch:
    """Open `tables` as a batch for the state version that `version_data` describes.

    Args:
        tables: Paths or in-memory tables, keyed by option: "add", "delete", "changes", "snapshot" or "add_columns".
            None is ignored. "delete" may also be a collection of ids.
        options: The update's options.
        read_keywords: Read options that override the stored ones for this batch.
        version_data: The stored schema, read options and Delta version.
        engine: Runs the tasks that read the tables.

    Raises:
        InputError: If there is nothing to apply, a table cannot be read, or a read option does not apply.
    """
    tables = {option: data for option, data in tables.items() if data is not None}
    changes_settings = options.reset_positions or options.drift_threshold or options.drift_ignore
    if not (tables or options.retire or options.rename or options.expire or changes_settings):
        raise InputError(
            "There is nothing to apply. Pass --add, --delete, --changes, --snapshot, --expire, --add-columns, "
            "--rename, --retire, --drift-threshold or --drift-ignore."
        )
    state_schema = version_data.shape
    if isinstance(tables.get("delete"), list | tuple | set | range):
        tables["delete"] = _build_id_table(state_schema.id_column_names, list(tables["delete"]))
    path_count = sum(isinstance(data, str | os.PathLike) for data in tables.values())

    inputs = {}
    for option, data in tables.items():
        read_spec = _build_read_spec(option, data, options, read_keywords, state_schema, is_only_path=path_count == 1)
        if option == "changes":
            batch_input = _open_changes(data, read_spec, options, version_data, engine)
        else:
            batch_input = _open_rows(option, data, read_spec, options, state_schema, engine)
        if "header_rows" in batch_input.dataset.applicable_options and "header_rows" not in read_keywords:
            _check_header_rows(batch_input.dataset, read_spec)
        inputs[option] = batch_input

    datasets = [batch_input.dataset for batch_input in inputs.values()]
    set_phase_size(sum(dataset.row_count for dataset in datasets), sum(dataset.estimated_bytes for dataset in datasets))
    _validate_read_overrides(ReadOptions(**read_keywords), datasets, state_schema)
    add_input = inputs.get("changes") or inputs.get("snapshot") or inputs.get("add")
    is_snapshot = add_input is not None and ("snapshot" in inputs or add_input.replaces_feed)
    add_columns_input = inputs.get("add_columns")
    added_names = add_columns_input.dataset.schema.names if add_columns_input else []
    new_columns = find_new_columns(add_input, version_data, added_names) if add_input else []
    if add_input and new_columns and options.merge_schema:
        add_columns_input = open_new_columns(add_input, new_columns, state_schema.id_column_names, is_snapshot, engine)
    column_names = list(dict.fromkeys([*state_schema.known_columns, *added_names, *new_columns]))
    return Batch(
        add_input=add_input,
        delete_input=inputs.get("delete"),
        add_columns_input=add_columns_input,
        new_columns=new_columns,
        drift_thresholds=merge_thresholds(version_data.drift_thresholds, options, column_names),
        is_snapshot=is_snapshot,
        options=options,
        case_mode=ReadOptions.from_stored(dict(state_schema.read_options), read_keywords).case,
        engine=engine,
    )


def _validate_read_overrides(overrides: ReadOptions, datasets: list[Dataset], state_schema: StateSchema) -> None:
    """Raise InputError if one of `overrides` applies to none of `datasets`, or --missing names an unknown column."""
    reject_inapplicable_read_options(overrides.get_non_default_values(), datasets)
    input_names = [name for dataset in datasets for name in dataset.schema.names]
    check_null_token_columns(overrides, [*state_schema.known_columns, *input_names])


def _build_read_spec(
    option: str,
    data: Any,
    options: BatchOptions,
    read_keywords: dict[str, Any],
    state_schema: StateSchema,
    is_only_path: bool,
) -> ReadSpec:
    """Return how to read `data`, the table that was passed to `option`.

    `is_only_path` says that the batch has just one table that is a path, so an explicit --format must be meant for it.
    """
    stored_options = dict(state_schema.read_options)
    typed_columns = list(state_schema.types)
    unvalidated_columns: Sequence[str] = []
    if option == "delete":
        # A list of ids needs no header, so skipping title rows that it does not have would silently drop ids.
        stored_options |= {"skip_rows": 0, "header_rows": None}
        typed_columns = state_schema.id_column_names
        unvalidated_columns = ["*"]
    elif option != "add_columns":
        marker_columns = [name for name in (*OPERATION_COLUMNS, options.op) if name and name not in state_schema.types]
        unvalidated_columns = [*state_schema.unstored, *options.retire, *marker_columns]

    read_options = ReadOptions.from_stored(stored_options, read_keywords)
    is_format_forced = is_only_path and read_keywords.get("format")
    # Each table of a batch may have its own format, so a file's suffix overrides the stored format.
    if read_options.format and not is_format_forced and _has_format_suffix(data):
        read_options = replace(read_options, format=None)
    policy = state_schema.parsing_policy.adapt_to_missing_option(read_options, is_overridden="missing" in read_keywords)
    return ReadSpec(
        read_options,
        id_columns=[[name] for name in state_schema.id_column_names],
        unvalidated_columns=unvalidated_columns,
        expected_schema=pa.schema({name: state_schema.types[name] for name in typed_columns}),
        units=state_schema.units,
        policy=policy,
    )


def _get_known_names(state_schema: StateSchema) -> set[str]:
    """Return the normalized names of the stored and unstored columns in `state_schema`."""
    return set(map(normalize_name, state_schema.known_columns))


def _open_rows(
    option: str, data: Any, read_spec: ReadSpec, options: BatchOptions, state_schema: StateSchema, engine: Engine
) -> BatchInput:
    """Open `data` for an `option` other than --changes.

    Delete markers are applied in a snapshot. Raise InputError if a table for --add or --delete is a change feed.
    """
    dataset = open_with_spec(data, read_spec, engine)
    if option == "snapshot":
        logger.debug("Batch plan: a snapshot, which is compared with all stored rows.")
        return BatchInput(dataset, read_spec, feed=detect_soft_deletes(dataset, options, engine))
    operation_column = None
    if option == "delete":
        operation_column = find_column_marking_writes(dataset, engine)
    elif option == "add":
        operation_column = find_operation_column(dataset.schema.names)
        if soft_delete_spec := detect_soft_deletes(dataset, options, engine):
            operation_column = soft_delete_spec.operation_column
        elif operation_column and normalize_name(operation_column) in _get_known_names(state_schema):
            operation_column = None
    if operation_column:
        is_detected_by_name = find_operation_column([operation_column]) is not None
        op_remedy = "" if is_detected_by_name else f" with --op {operation_column!r}"
        raise InputError(
            f"{dataset.name} looks like a change feed, because it has the column {operation_column!r}, but --{option} "
            f"would apply the same operation to every row. Pass it to --changes{op_remedy}, or drop that column."
        )
    return BatchInput(dataset, read_spec)


def _open_changes(
    data: Any, read_spec: ReadSpec, options: BatchOptions, version_data: VersionData, engine: Engine
) -> BatchInput:
    """Open `data` for --changes: a change feed, or a Delta table, whose changes since the stored version are read."""
    delta_changes = None
    if _is_delta_table(data):
        delta_reader = import_table_reader("delta")
        location = Location.from_uri(data)
        operation_columns = _list_feed_operation_columns(options, version_data)
        try:
            delta_changes = delta_reader.open_changes(location, version_data.delta_version, operation_columns, engine)
        except InputError:
            table = delta_reader.open_table(location, engine)
            if not _can_replace_feed(table, options, version_data):
                raise
            logger.info("Reading all of %s, because its change feed cannot span a renamed column.", table.redacted_name)
            snapshot = _open_rows("snapshot", table, read_spec, options, version_data.shape, engine)
            return replace(snapshot, replaces_feed=True)
    if delta_changes is None:
        logger.debug("Batch plan: each row is a change, because the state does not follow this table.")
        dataset, feed = open_feed(data, read_spec, options, engine)
        return BatchInput(dataset, read_spec, feed)

    logger.debug(
        "Batch plan: the change feed of the followed Delta table after version %s.", version_data.source_version
    )
    dataset, feed = open_feed(delta_changes, read_spec, BatchOptions(op=DELTA_OPERATION_COLUMN, force=True), engine)
    table_columns = [name for name in dataset.schema.names if name not in feed.columns]
    table_rows = replace(dataset, schema=dataset.project_schema(table_columns))
    soft_delete_spec = detect_soft_deletes(table_rows, options, engine)
    open_followed_table = partial(delta_reader.open_table, location, engine, delta_changes.delta_version.version)
    return BatchInput(dataset, read_spec, feed, open_followed_table, soft_delete_spec)


def _can_replace_feed(table: Dataset, options: BatchOptions, version_data: VersionData) -> bool:
    """Return whether a column of the Delta `table` was renamed or dropped, and a snapshot has the effect of its feed.

    That requires that the state follows `table`, and had all of its rows and no others.
    """
    last_read = version_data.delta_version
    if last_read is None or table.delta_version is None or table.delta_version.table != last_read.table:
        return False
    table_names = set(map(normalize_name, table.schema.names))
    lacks_stored_column = not table_names.issuperset(map(normalize_name, version_data.shape.types))
    return bool(options.rename or lacks_stored_column) and last_read.row_count == version_data.row_count


def _list_feed_operation_columns(options: BatchOptions, version_data: VersionData) -> list[str]:
    """Return the normalized column names which show that the rows of a Delta table are themselves a change feed."""
    if options.op:
        return [normalize_name(options.op)]
    # A followed table can have an operation column too, which must not make its replacement look like a feed.
    known_names = _get_known_names(version_data.shape) if version_data.delta_version else set()
    return [name for name in OPERATION_COLUMNS if name not in known_names]


def _is_delta_table(data: Any) -> bool:
    """Return whether `data` is the path or URI of a Delta table."""
    if not isinstance(data, str | os.PathLike):
        return False
    with suppress(InputError):  # such as a URI that only Spark can read
        return detect_table_format(Location.from_uri(data)) == "delta"
    return False


def _has_format_suffix(data: Any) -> bool:
    """Return whether `data` is a path to at least one file whose suffix identifies its format."""
    if not isinstance(data, str | os.PathLike):
        return False
    with suppress(InputError):  # such as a catalog table, or a directory with several formats
        files = discover_files(os.fspath(data), ReadOptions())[0]
        return any(file.suffix in FORMAT_BY_SUFFIX for file in files)
    return False


def _check_header_rows(dataset: Dataset, read_spec: ReadSpec) -> None:
    """Raise InputError if `read_spec` has several header rows, and `dataset` cannot show whether it has them too.

    Only a numeric or temporal value distinguishes a data row from an additional header row.
    """
    header_row_count = read_spec.options.header_rows or 1
    stored_types = (read_spec.get_expected_type(name) or pa.null() for name in dataset.schema.names)
    if header_row_count > 1 and not any(map(is_numeric_or_temporal, stored_types)):
        raise InputError(
            f"The state's first file had {header_row_count} header rows, and {dataset.name} has no numeric column that "
            f"shows whether it has them too. Pass --header-rows {header_row_count} if it does, or --header-rows 1."
        )


def _build_id_table(id_column_names: Sequence[str], ids: list[Any]) -> pa.Table:
    """Convert `ids`, which are scalars or tuples, to a table with the columns `id_column_names`."""
    rows = []
    for id_value in ids:
        row = id_value if isinstance(id_value, list | tuple) else [id_value]
        if len(row) != len(id_column_names):
            raise InputError(
                f"{id_value!r} is not a valid id for this state. "
                f"Pass a list of ids, each as ({', '.join(id_column_names)})."
            )
        rows.append(row)
    try:
        return pa.table({name: [row[index] for row in rows] for index, name in enumerate(id_column_names)})
    except (pa.ArrowException, OverflowError) as error:
        raise InputError(
            f"The ids to delete are not all of one type ({error}). Pass them in the stored type."
        ) from error
