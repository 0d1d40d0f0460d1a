"""Open a change feed, and identify the columns that give the operation and the position of each change."""

import logging
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparkred.engine.base import Engine
from sparkred.errors import InputError, format_values
from sparkred.io.column_names import find_column, normalize_name
from sparkred.io.dataset import Dataset, Partition
from sparkred.io.read_spec import ReadSpec
from sparkred.io.reader import open_with_spec
from sparkred.io.types import STRING, ArrowColumn, get_canonical_type, to_canonical_array
from sparkred.options.batch import BatchOptions
from sparkred.state.feeds import position_encoding
from sparkred.state.feeds.connect_types import convert_epoch_times, reject_binary_decimals
from sparkred.state.feeds.connectors import (
    CONNECTORS,
    DEBEZIUM_LOG_FIELDS,
    DELTA_OPERATION_COLUMN,
    DMS_OPERATION_COLUMN,
    END_TIME_COLUMNS,
    Connector,
)
from sparkred.state.feeds.markers import (
    FAR_FUTURE_PATTERN,
    OP_DELETE,
    OP_INITIAL_LOAD,
    OP_PREIMAGE,
    OP_SKIP,
    OP_UNKNOWN,
    OP_UPSERT,
    OperationMarker,
    infer_marker,
    is_marker_name,
    is_soft_delete_name,
)
from sparkred.state.feeds.scan import scan_partitions
from sparkred.state.feeds.validation import check_dropped_deletes, check_single_table, check_skipped_rows

logger = logging.getLogger(__name__)

MAX_LISTED_TOKENS = 25
_REMOVAL_OPERATIONS = {OP_DELETE, OP_PREIMAGE}
_NON_DELETE_OPERATIONS = {OP_PREIMAGE, OP_UPSERT, OP_INITIAL_LOAD}
TIMESTAMP_PREFIX_PATTERN = r"^\d{4}-\d\d-\d\d[ T]\d\d:"

_CONNECTOR_BY_MARKER = {name: connector for connector in CONNECTORS.values() for name in connector.markers}
_ENVELOPES = [connector.envelope for connector in CONNECTORS.values() if connector.envelope]
_METADATA_PREFIXES = tuple(prefix for connector in CONNECTORS.values() for prefix in connector.metadata_prefixes)
OPERATION_COLUMNS = tuple(name for name in _CONNECTOR_BY_MARKER if name != normalize_name(DMS_OPERATION_COLUMN))
_METADATA_COLUMNS = (
    *OPERATION_COLUMNS,
    *(name for connector in CONNECTORS.values() for name in connector.order_columns),
    *(name for connector in CONNECTORS.values() for name in connector.additional_markers),
)
_METADATA_PATTERNS = (
    *(f"{prefix}*" for prefix in dict.fromkeys(_METADATA_PREFIXES)),
    *(name for name in _METADATA_COLUMNS if not name.startswith(_METADATA_PREFIXES)),
)
_GENERIC_CONNECTOR = Connector(  # for an operation column that only `--op` identifies
    markers={},
    order_columns=[*CONNECTORS["Delta Lake"].order_columns, *CONNECTORS["Debezium"].order_columns],
    unavailable_value=CONNECTORS["Debezium"].unavailable_value,
)


@dataclass(frozen=True)
class FeedSpec:
    """The metadata columns of a table of changes."""

    table_name: str
    # By column name. The first determines the operation, and each of the others can turn it into a delete.
    markers: Mapping[str, OperationMarker]
    order_columns: Sequence[str]  # most significant first
    unavailable_value: str | None = None  # the connector's marker for an unchanged value that it does not send

    @property
    def operation_column(self) -> str:
        """The name of the column that determines the operation of each row."""
        return next(iter(self.markers))

    @property
    def columns(self) -> list[str]:
        """The columns that `decode_operations` and the ordering read."""
        return list(dict.fromkeys([*self.markers, *self.order_columns]))

    @property
    def is_delta(self) -> bool:
        """Whether the feed has the format of Delta Lake's change data feed."""
        return normalize_name(self.operation_column) == DELTA_OPERATION_COLUMN

    def is_metadata_column(self, name: str) -> bool:
        """Return whether column `name` describes the change and not the row."""
        return name in self.columns or is_connector_column(name)

    def decode_operations(self, table: pa.Table) -> np.ndarray:
        """Return the `OP_*` operation code of each row of `table`, which must have the marker columns."""
        operations, *additional_operations = (self._decode_marker(name, table[name]) for name in self.markers)
        for marker_operations in additional_operations:
            operations[marker_operations == OP_DELETE] = OP_DELETE
        return operations

    def read_operations(self, partition: Partition) -> np.ndarray:
        """Read the marker columns of `partition`, and return the operation of each row."""
        return self.decode_operations(partition.read(list(self.markers)))

    def _decode_marker(self, name: str, column: ArrowColumn) -> np.ndarray:
        """Return the operation codes in `column`, the marker column `name`. Raise InputError for an unknown value."""
        marker = self.markers[name]
        operations = marker.decode_column(column)
        unknown_indices = np.flatnonzero(operations == OP_UNKNOWN)
        if not len(unknown_indices):
            return operations
        value = column[unknown_indices[0]].as_py()
        formatted_value = "a missing value" if value is None else repr(value)
        known_tokens = format_values(filter(None, marker.operation_by_token), MAX_LISTED_TOKENS)
        expected = "a time or null" if marker.is_deletion_time else f"one of {known_tokens}"
        raise InputError(
            f"Column {name!r} of {self.table_name} has {formatted_value}, which is not a known operation. "
            f"Use {expected}, or name another column with --op. After a truncation, send the table with --snapshot."
        )

    def encode_positions(self, name: str, values: ArrowColumn) -> pa.Array:
        """Encode the `values` of order column `name` as bytes that sort like them. See `position_encoding`."""
        if normalize_name(name) in END_TIME_COLUMNS:
            values = to_canonical_array(values)
            is_far_future = pc.match_substring_regex(values.cast(STRING), FAR_FUTURE_PATTERN)
            values = pc.if_else(is_far_future, None, values)
        try:
            return position_encoding.encode_positions(values)
        except position_encoding.UnorderedValueError as error:
            raise InputError(
                f"Column {name!r} of {self.table_name} has text such as {error.args[0]!r}, whose order is not known. "
                "Set --order to a column of numbers, log sequence numbers or times written as 2024-12-31 23:59:59."
            ) from error

    def get_position_key(self, name: str) -> str:
        """Return the name under which a state stores the positions of order column `name`.

        Debezium's two names for a log field, such as `__source_lsn` and `__lsn`, have the same key.
        """
        key = normalize_name(name)
        source_field = key.removeprefix("__source_")
        is_debezium_log_field = key.startswith("__source_") and source_field in DEBEZIUM_LOG_FIELDS
        return f"__{source_field}" if is_debezium_log_field else key


def open_feed(data: Any, read_spec: ReadSpec, options: BatchOptions, engine: Engine) -> tuple[Dataset, FeedSpec]:
    """Open `data` for `--changes`, and return its flat table and the description of its metadata columns.

    Raises:
        InputError: If the table cannot be read with `read_spec`, or has no valid operation column.
        RefusedBatchError: If it has lost its deletes or mixes several tables, and `options.force` is not set.
    """
    # The rows of a Delta table are never unwrapped, even if they look like events in an envelope.
    envelopes = () if options.op == DELTA_OPERATION_COLUMN else _ENVELOPES
    feed_read_spec = replace(
        read_spec,
        metadata_columns=[*_METADATA_PATTERNS, options.op or DMS_OPERATION_COLUMN, *options.order],
        envelopes=envelopes,
        defers_errors=True,  # so that a Base64 decimal is reported with its own remedy first
    )
    dataset = open_with_spec(data, feed_read_spec, engine)
    operation_column = _require_operation_column(dataset, options, read_spec.expected_schema.names)
    feed = _create_feed(dataset, operation_column, options)
    if _get_connector(operation_column).uses_connect_types:
        reject_binary_decimals(dataset, read_spec, engine)
        dataset = convert_epoch_times(dataset, read_spec, engine)
    if not read_spec.defers_errors:
        dataset.error_collector.raise_if_errors()
    if feed.operation_column == DMS_OPERATION_COLUMN and not feed.order_columns:
        feed = replace(feed, order_columns=_find_dms_timestamp(dataset, read_spec, engine))

    may_skip_rows = OP_SKIP in feed.markers[operation_column].operation_by_token.values()
    operation_counts = _count_operations(dataset, feed, engine) if may_skip_rows else Counter()
    if operation_counts[OP_SKIP]:
        check_skipped_rows(dataset, feed, read_spec, engine)
    if not options.force:
        check_dropped_deletes(dataset, feed, operation_counts)
        check_single_table(dataset, feed, engine)
    if operation_counts.keys() == {OP_SKIP}:  # such a feed may lack even the id column
        dataset = replace(dataset, partitions=[])
    return dataset, feed


def find_operation_column(names: Sequence[str]) -> str | None:
    """Return the one of `names` that can only be a connector's operation column or delete marker, or None."""
    return next(iter(_find_matching_columns(OPERATION_COLUMNS, names)), None)


def is_connector_column(name: str) -> bool:
    """Return whether `name` is a metadata column of any connector."""
    return normalize_name(name) in _METADATA_COLUMNS or normalize_name(name).startswith(_METADATA_PREFIXES)


def detect_soft_deletes(dataset: Dataset, options: BatchOptions, engine: Engine) -> FeedSpec | None:
    """Return the marker columns of `dataset` if `options.op` or a connector's column marks a row as deleted."""
    names = dataset.schema.names
    name = _resolve_column(options.op, names, "--op") if options.op else find_operation_column(names)
    may_be_dms_feed = name is None and DMS_OPERATION_COLUMN in names
    if may_be_dms_feed and OP_UNKNOWN not in _scan_operations(dataset, DMS_OPERATION_COLUMN, engine):
        name = DMS_OPERATION_COLUMN
    if name is None:
        return None
    feed = _create_feed(dataset, name, options)
    return feed if _count_operations(dataset, feed, engine).keys() & _REMOVAL_OPERATIONS else None


def warn_of_delete_markers(dataset: Dataset, engine: Engine) -> None:
    """Log a warning if a connector's column marks rows of `dataset` as deleted, since the model is fitted on them."""
    with suppress(InputError):  # the column has a connector's name, but other values
        if feed := detect_soft_deletes(dataset, BatchOptions(), engine):
            logger.warning(
                "Column %r marks rows of %s as deleted, and they are stored like the others. "
                "To delete them, send the same table to `sparkred update STATE --snapshot`.",
                feed.operation_column,
                dataset.name,
            )


def find_deletion_columns(dataset: Dataset, engine: Engine) -> list[str]:
    """Return the columns of `dataset`, other than a connector's, whose name and values mark a row as deleted."""
    candidate_names = [
        name for name in dataset.schema.names if is_marker_name(name) and normalize_name(name) not in _METADATA_COLUMNS
    ]
    operations_by_column = {name: _scan_operations(dataset, name, engine) for name in candidate_names}
    return [
        name
        for name, operations in operations_by_column.items()
        if OP_UNKNOWN not in operations and operations & _REMOVAL_OPERATIONS
    ]


def find_column_marking_writes(dataset: Dataset, engine: Engine) -> str | None:
    """Return the name of an operation column that marks some rows of `dataset` as other than deletes, or None."""
    names = dataset.schema.names
    if name := find_operation_column(names):
        feed = _create_feed(dataset, name, BatchOptions())
        return name if _count_operations(dataset, feed, engine).keys() & _NON_DELETE_OPERATIONS else None
    for name in filter(is_marker_name, names):
        operations = _scan_operations(dataset, name, engine)
        # A soft-delete column that marks no row is ordinary data in a table of rows to delete.
        is_operation_column = OP_DELETE in operations or not is_soft_delete_name(name)
        if is_operation_column and OP_UNKNOWN not in operations and operations & _NON_DELETE_OPERATIONS:
            return name
    return None


def _find_matching_columns(keys: Iterable[str], names: Sequence[str]) -> list[str]:
    """Return those of `names` whose normalized form is in `keys`, in the order of `keys`."""
    name_by_key = {normalize_name(name): name for name in names}
    return [name_by_key[key] for key in keys if key in name_by_key]


def _resolve_column(name: str, names: Sequence[str], option: str) -> str:
    """Find `name`, the value of `option`, in `names`. It may be the path of an envelope field, as in `source.lsn`."""
    flattened_name = "__" + name.replace(".", "_")
    is_path = flattened_name in names and not _find_matching_columns([normalize_name(name)], names)
    return flattened_name if is_path else find_column(name, names, option)


def _require_operation_column(dataset: Dataset, options: BatchOptions, stored_names: Collection[str]) -> str:
    """Return the operation column of `dataset` that --op or a connector names, or raise InputError.

    The column `Op` of AWS DMS counts only if it is not one of `stored_names`.
    """
    names = dataset.schema.names
    if options.op:
        return _resolve_column(options.op, names, "--op")
    if name := find_operation_column(names):
        return name
    if DMS_OPERATION_COLUMN in names and DMS_OPERATION_COLUMN not in stored_names:
        return DMS_OPERATION_COLUMN
    if "_airbyte_data" in names:
        raise InputError(
            f"{dataset.name} has each row as JSON text in column '_airbyte_data'. In the Airbyte destination, choose "
            "root level flattening, or the format JSON Lines or Parquet."
        )
    raise InputError(
        f"{dataset.name} has no operation column, such as {format_values(OPERATION_COLUMNS[:2])} or "
        f"{DMS_OPERATION_COLUMN!r}. Name it with --op, or pass plain rows to --add. "
        "A CSV file needs a header row: in AWS DMS, set AddColumnName."
    )


def _get_connector(operation_column: str) -> Connector:
    """Return the connector that writes `operation_column`, or a generic one."""
    return _CONNECTOR_BY_MARKER.get(normalize_name(operation_column), _GENERIC_CONNECTOR)


def _get_marker(dataset: Dataset, name: str) -> OperationMarker:
    """Return how to decode column `name` of `dataset`: as its connector does, or as its name and type suggest."""
    connector_marker = _get_connector(name).markers.get(normalize_name(name))
    return connector_marker or infer_marker(name, dataset.schema.field(name).type)


def _create_feed(dataset: Dataset, operation_column: str, options: BatchOptions) -> FeedSpec:
    """Describe `dataset` as a feed with `operation_column`, ordered by `options.order` or as its connector is."""
    names = dataset.schema.names
    connector = _get_connector(operation_column)
    markers = {operation_column: _get_marker(dataset, operation_column)}
    for name in _find_matching_columns(connector.additional_markers, names):
        markers[name] = connector.additional_markers[normalize_name(name)]
    order_columns = (
        [_resolve_column(name, names, "--order") for name in options.order]
        or _find_matching_columns(connector.order_columns, names)
        or _find_matching_columns(_GENERIC_CONNECTOR.order_columns, names)
    )
    feed = FeedSpec(dataset.name, markers, order_columns, connector.unavailable_value)
    for name in feed.columns:
        if get_canonical_type(dataset.schema.field(name).type) is None:
            raise InputError(f"Column {name!r} of {dataset.name} is nested or binary. Send it as text or numbers.")
    return feed


def _scan_operations(dataset: Dataset, name: str, engine: Engine) -> set[int]:
    """Return the operations of the non-null values of column `name`, with `OP_UNKNOWN` for unrecognized ones."""
    if get_canonical_type(dataset.schema.field(name).type) is None:
        return {OP_UNKNOWN}
    marker = _get_marker(dataset, name)
    return set().union(*scan_partitions(partial(_list_operations, name, marker), dataset, engine))


def _list_operations(name: str, marker: OperationMarker, partition: Partition) -> set[int]:
    """Return the operations in column `name` of `partition`. Null counts only if `marker` has an operation for it."""
    values = to_canonical_array(partition.read([name])[0]).unique()
    if None not in marker.operation_by_token:
        values = values.drop_null()
    return set(marker.decode_column(values).tolist())


def _count_operations(dataset: Dataset, feed: FeedSpec, engine: Engine) -> Counter[int]:
    """Count the rows of `dataset` by operation code. Only codes that occur are keys of the result."""
    return sum(scan_partitions(partial(_count_partition_operations, feed), dataset, engine), Counter())


def _count_partition_operations(feed: FeedSpec, partition: Partition) -> Counter[int]:
    counts_by_code = np.bincount(feed.read_operations(partition)).tolist()
    return Counter(dict(enumerate(counts_by_code)))


def _find_dms_timestamp(dataset: Dataset, read_spec: ReadSpec, engine: Engine) -> list[str]:
    """Return the column that the DMS setting TimestampColumnName adds: it has any name, and follows `Op`."""
    names = dataset.schema.names
    if names[0] != DMS_OPERATION_COLUMN or len(names) == 1 or read_spec.get_expected_name(names[1]) is not None:
        return []
    is_timestamp_column = all(scan_partitions(partial(_has_only_timestamps, names[1]), dataset, engine))
    return [names[1]] if is_timestamp_column else []


def _has_only_timestamps(name: str, partition: Partition) -> bool:
    """Return whether every value of column `name` in `partition` is a timestamp, or text that starts like one."""
    column = partition.read([name])[0]
    if column.null_count or get_canonical_type(column.type) is None:
        return False
    is_timestamp = pc.match_substring_regex(to_canonical_array(column).cast(STRING), TIMESTAMP_PREFIX_PATTERN)
    return not is_timestamp.false_count
