"""Define the history of a state, which has one entry for every version, and look up applied batches in it.

The history outlives erased rows, so it contains no id or value of a row.
"""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

import msgspec
import pyarrow as pa

from sparkred.errors import InputError
from sparkred.io.dataset import DeltaVersion
from sparkred.results.drift import DriftAlert
from sparkred.state.data.files import StoredFile
from sparkred.state.merge.batch import Batch
from sparkred.state.merge.fingerprint import compute_fingerprint

_STRING_LIST_TYPE = pa.list_(pa.string())
_DRIFT_ALERT_TYPE = pa.struct(
    {"column": "string", "kind": "string", **dict.fromkeys(["before", "now", "score", "threshold"], "double")}
)
_ARCHIVE_SCHEMA = pa.schema(
    {
        "version": pa.int64(),
        "parent": pa.int64(),
        "operation": pa.string(),
        "time": pa.string(),
        "rows": pa.int64(),
        "reduct": _STRING_LIST_TYPE,
        "batch_id": pa.string(),
        "fingerprint": pa.string(),
        "extra_columns": _STRING_LIST_TYPE,
        "inserted": pa.int64(),
        "replaced": pa.int64(),
        "deleted": pa.int64(),
        "drifted": pa.list_(_DRIFT_ALERT_TYPE),
        "alerts": _STRING_LIST_TYPE,
        "renamed": pa.list_(_STRING_LIST_TYPE),
        "source_version": pa.int64(),
        "details": pa.string(),
    }
)
_DETAIL_FIELDS = ("read_options", "outcome", "outcome_file")  # Stored as one JSON object in the column `details`.


@dataclass(frozen=True)
class HistoryEntry:
    """The permanent record of one version. The field names are part of the state format.

    Attributes:
        version: The version number.
        parent: The version that this one builds on: the previous version, or the one that a rollback restored.
        operation: "reduce", "update", "refit", "rollback" or "vacuum".
        time: The commit time, in ISO 8601 and UTC.
        rows: The number of rows in the table.
        reduct: The model's selected attributes.
        batch_id: The id that the caller assigned to the batch.
        fingerprint: A hash of the batch's content.
        extra_columns: The columns of the batch that are neither stored nor included in `fingerprint`.
        inserted: The number of rows that the batch inserted.
        replaced: The number of rows that the batch replaced.
        deleted: The number of rows that the batch deleted.
        drifted: The drift alerts, without their values.
        alerts: The conditions of `fail_on` that occurred, set or not, so that a replay has the same exit code.
        renamed: The old and the new name of each renamed column.
        source_version: The version of the Delta table that the state follows.
        read_options: The state's stored read options at the time that it read the batch.
        outcome: The result fields that a replay returns, without ids and values.
        outcome_file: The file with `outcome` including ids and values. A vacuum removes it.
    """

    version: int
    parent: int
    operation: str
    time: str
    rows: int
    reduct: list[str]
    batch_id: str | None = None
    fingerprint: str | None = None
    extra_columns: list[str] = field(default_factory=list)
    inserted: int = 0
    replaced: int = 0
    deleted: int = 0
    drifted: list[DriftAlert] = field(default_factory=list)
    alerts: list[str] = field(default_factory=list)
    renamed: list[tuple[str, str]] = field(default_factory=list)
    source_version: int | None = None
    read_options: dict[str, Any] | None = None
    outcome: dict[str, Any] = field(default_factory=dict)
    outcome_file: StoredFile | None = None


def get_current_time() -> datetime:
    """Return the current time in UTC. Commits and vacuums all use this clock."""
    return datetime.now(UTC)


def serialize_history(entries: Sequence[HistoryEntry]) -> pa.Table:
    """Convert `entries` to the table that the history archive stores."""
    records = msgspec.to_builtins(entries)
    for record in records:
        record["details"] = json.dumps({name: record[name] for name in _DETAIL_FIELDS})
    return pa.Table.from_pylist(records, _ARCHIVE_SCHEMA)


def deserialize_history(table: pa.Table) -> list[HistoryEntry]:
    """Convert the `table` of a history archive to entries. Archives of older formats have no column `details`."""
    records = [record | json.loads(record.get("details", "{}")) for record in table.to_pylist()]
    return msgspec.convert(records, list[HistoryEntry])


def iter_lineage(entries: Sequence[HistoryEntry]) -> Iterator[HistoryEntry]:
    """Yield the last of `entries` and its ancestors, newest first. This omits the versions that were rolled back."""
    ancestor_version = entries[-1].version
    for entry in reversed(entries):
        if entry.version == ancestor_version:
            yield entry
            ancestor_version = entry.parent


def find_update(entries: Sequence[HistoryEntry], batch_id: str | None) -> HistoryEntry | None:
    """Return the update with `batch_id` that has not been rolled back, or the last update if `batch_id` is None."""
    updates = (entry for entry in iter_lineage(entries) if entry.operation == "update")
    return next((entry for entry in updates if batch_id in (None, entry.batch_id)), None)


def find_applied_batch(
    entries: Sequence[HistoryEntry], batch: Batch, id_columns: Sequence[str], stored_delta_version: DeltaVersion | None
) -> HistoryEntry | None:
    """Return the update among `entries` that applied `batch` and has not been rolled back, or None if there is none.

    A batch without a batch id is compared only with the last update, and is new if it advances `stored_delta_version`.

    Raises:
        InputError: An update has the same batch id as `batch`, but different content.
    """
    batch_id = batch.options.batch_id
    update = find_update(entries, batch_id)
    if update is None:
        return None
    if batch_id is None and batch.resolve_delta_version(stored_delta_version) != stored_delta_version:
        return None
    if update.fingerprint == compute_fingerprint(batch, id_columns, update.extra_columns, str(update.fingerprint)):
        return update
    if batch_id is None:
        return None
    raise InputError(
        f"Batch {batch_id!r} was applied in version {update.version} with different content. Pass a new --batch-id, or "
        f"undo that batch with `sparkred rollback STATE {update.parent}`, which also undoes all later batches."
    )
