"""The results of `history` and `vacuum`."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, override

from sparkred.options.drift import DriftThresholds
from sparkred.results.base import CommandResult, ResultRecord, Timings
from sparkred.results.drift import DriftAlert, describe_thresholds, format_thresholds
from sparkred.results.formatting import DisplaySection, DisplayTable, format_count, format_names

MAX_COLUMNS_SHOWN = 3  # for each change or alert of a version
ROW_COUNT_FIELDS = ("inserted", "replaced", "deleted", "expired", "unchanged", "stale")
TIMESTAMP_LENGTH = len("YYYY-MM-DDTHH:MM:SS")


@dataclass(frozen=True, kw_only=True)
class VersionInfo(ResultRecord):
    """One version of a state.

    Attributes:
        version: The version number.
        parent: The version that this one is based on: the previous one, or the one that a rollback restored.
        operation: `reduce` for the first version, and then `update`, `refit`, `rollback` or `vacuum`.
        time: The commit time in ISO 8601 format, in UTC.
        rows: The number of rows in this version.
        reduct: The attributes of the reduct or the selection, or those that the rules test.
        batch_id: The id of the batch that this version applied, or None.
        fingerprint: The hash of the batch's contents, which identifies a retry, or None.
        extra_columns: The columns of the batch that the state does not store.
        inserted: The number of rows that the batch inserted.
        replaced: The number of rows that the batch replaced.
        deleted: The number of rows that the batch deleted.
        expired: The number of stored or new rows that expired. Like `unchanged` and `stale`, it is None if the release
            that wrote the version did not record it.
        unchanged: The number of rows of the batch that were identical to the stored ones.
        stale: The number of changes that were skipped, because they were older than the last change to their id.
        new_columns: The columns that this version added.
        retired_columns: The columns that this version removed.
        widened_columns: The columns that this version promoted to a wider type.
        unmerged_columns: The new columns of the batch that were not stored, because `merge_schema` was not set.
        changed_thresholds: The drift thresholds that the update set or, with the value `default`, removed.
        refitted: The reason why the update refitted the model, or None.
        drifted: The drift that the batch showed, without the `values`.
        alerts: The `fail_on` conditions that the batch triggered, whether or not `fail_on` named them.
        renamed: The old and the new name of each column that this version renamed.
        source_version: The version of the followed Delta table that this version reflects, or None.
        added: The attributes that were added to `reduct` since the previous version.
        removed: The attributes that were removed from `reduct` since the previous version.
        in_effect: False if a rollback has undone this version.
        restorable: False if a vacuum has expired this version, so that `rollback` cannot restore it.
    """

    version: int
    parent: int
    operation: str
    time: str
    rows: int
    reduct: list[str]
    batch_id: str | None
    fingerprint: str | None
    extra_columns: list[str]
    inserted: int
    replaced: int
    deleted: int
    expired: int | None = 0
    unchanged: int | None = 0
    stale: int | None = 0
    new_columns: list[str] = field(default_factory=list)
    retired_columns: list[str] = field(default_factory=list)
    widened_columns: list[str] = field(default_factory=list)
    unmerged_columns: list[str] = field(default_factory=list)
    changed_thresholds: DriftThresholds = field(default_factory=dict)
    refitted: str | None = None
    drifted: list[DriftAlert]
    alerts: list[str]
    renamed: list[tuple[str, str]]
    source_version: int | None
    added: list[str]
    removed: list[str]
    in_effect: bool
    restorable: bool

    def describe_operation(self) -> str:
        """Return the operation, with the version that a rollback restored, or the refit that an update included."""
        if self.operation == "rollback":
            return f"rollback to {self.parent}"
        return f"{self.operation} and refit" if self.refitted else self.operation

    def list_row_counts(self) -> list[str]:
        """Return a phrase for each row count that is not 0, such as `12 inserted`."""
        return [f"{self[name]:,} {name}" for name in ROW_COUNT_FIELDS if self[name]]

    def list_schema_changes(self) -> list[str]:
        """Return a phrase for each kind of change to the stored columns or their drift thresholds."""
        names_by_change = {
            "added": self.new_columns,
            "renamed": [f"{old_name} to {new_name}" for old_name, new_name in self.renamed],
            "retired": self.retired_columns,
            "widened": self.widened_columns,
            "did not merge": self.unmerged_columns,
        }
        phrases = [
            f"{change} {format_names(names, MAX_COLUMNS_SHOWN)}" for change, names in names_by_change.items() if names
        ]
        if self.changed_thresholds:
            phrases.append(f"set drift threshold {format_thresholds(self.changed_thresholds)}")
        return phrases

    def list_alerts(self) -> list[str]:
        """Return the names of the alerts, with the columns that drifted."""
        phrases = [alert for alert in self.alerts if alert != "drift"]
        if drifted_columns := dict.fromkeys(alert.column for alert in self.drifted):
            phrases.append(f"drift in {format_names(drifted_columns, MAX_COLUMNS_SHOWN)}")
        return phrases


def _build_version_row(info: VersionInfo) -> dict[str, Any]:
    """Build the row of the printed history table for the version `info`, by header."""
    statuses = []
    if not info.in_effect:
        statuses.append("rolled back")
    if not info.restorable:
        statuses.append("expired")
    return {
        "version": info.version,
        "time (UTC)": info.time[:TIMESTAMP_LENGTH].replace("T", " "),
        "operation": info.describe_operation(),
        "batch": info.batch_id or "",
        "source": "" if info.source_version is None else info.source_version,
        "rows": info.rows,
        "row changes": ", ".join(info.list_row_counts()),
        "schema changes": "; ".join(info.list_schema_changes()),
        "alerts": "; ".join(info.list_alerts()),
        "status": ", ".join(statuses),
        "attributes": " ".join([*(f"+{name}" for name in info.added), *(f"-{name}" for name in info.removed)]),
    }


@dataclass(frozen=True, repr=False)
class HistoryResult(CommandResult):
    """The result of `history`: every version of a state.

    `to_pandas()` has one row for each version.

    Attributes:
        version: The latest version.
        rows: The number of rows in the latest version.
        reduct: The attributes of the latest reduct or selection, or those that the latest rules test.
        versions: All versions, oldest first.
        summary: The model summary in the latest manifest. This field is not in the JSON.
        task: The command that created the state: `reduce`, `select` or `rules`.
        drift_thresholds: The current drift thresholds, each a number or `off`, by `COLUMN` or `COLUMN:KIND`.
    """

    version: int
    rows: int
    reduct: list[str]
    versions: list[VersionInfo]
    summary: dict[str, Any] = field(repr=False)
    task: str = "reduce"
    drift_thresholds: DriftThresholds = field(default_factory=dict)

    @override
    def to_records(self) -> Sequence[VersionInfo]:
        return self.versions

    @override
    def build_sections(self) -> list[DisplaySection]:
        rows = [_build_version_row(info) for info in self.versions]
        headers = [header for header in rows[0] if any(row[header] != "" for row in rows)]
        subject = {"rules": "The rules test", "select": "The selection has"}.get(self.task, "The reduct has")
        return [
            DisplayTable("Versions", headers, [[row[header] for header in headers] for row in rows]),
            f"{subject} {format_count(len(self.reduct), 'attribute')}: {format_names(self.reduct, None)}",
            describe_thresholds(self.drift_thresholds),
        ]


@dataclass(frozen=True, repr=False)
class VacuumResult(CommandResult):
    """The result of `vacuum`.

    Attributes:
        version: The state's version after the vacuum.
        oldest_version: The oldest version that `rollback` can still restore.
        files_removed: The number of files that were removed.
        bytes_removed: The total size of those files.
        bytes_written: The size of the files that the vacuum wrote.
        seconds: The elapsed time.
    """

    version: int
    oldest_version: int
    files_removed: int
    bytes_removed: int
    bytes_written: int
    seconds: Timings

    @override
    def build_sections(self) -> list[DisplaySection]:
        return [
            f"The vacuum removed {format_count(self.files_removed, 'file')} "
            f"({format_count(self.bytes_removed, 'byte')}), and wrote {format_count(self.bytes_written, 'byte')}.",
            f"The state is at version {self.version}. The oldest restorable version is {self.oldest_version}.",
        ]
