"""The results of the commands that commit a version of a state: `update`, `refit` and `rollback`."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, override

from sparkred.errors import format_values
from sparkred.options.base import IdColumns
from sparkred.options.batch import ALERT_EXIT_CODES
from sparkred.options.drift import DriftThresholds
from sparkred.results.base import CommandResult, ResultRecord, Timings
from sparkred.results.columns import build_suspects_table
from sparkred.results.drift import DriftAlert, build_drift_sections, describe_thresholds
from sparkred.results.formatting import DisplaySection, DisplayTable, format_cost, format_count, format_names
from sparkred.results.reduce import describe_starting_attributes
from sparkred.results.rules import DecisionRule, build_rule_sections

# The fields of `VersionResult` that describe a change to the model, and not the state after it.
MODEL_CHANGE_FIELDS = ("added", "removed", "reasons", "refitted", "refusal", "weakened", "came", "went")


def diff_attributes(before: Sequence[str], after: Sequence[str]) -> tuple[list[str], list[str]]:
    """Return the attributes that were added, and those that were removed, between `before` and `after`."""
    added = [name for name in after if name not in before]
    removed = [name for name in before if name not in after]
    return added, removed


@dataclass(frozen=True)
class AttributeChange(ResultRecord):
    """The reason why an attribute was added to or removed from a reduct or a selection.

    Attributes:
        attribute: The column name.
        change: `added` or `removed`.
        reason: The cause, as text.
        pairs: The ids of pairs of rows that only this attribute discerns, or discerned before it was removed.
    """

    attribute: str
    change: str
    reason: str
    pairs: list[list[Any]]


def _format_id_pairs(pairs: Sequence[Sequence[Any]]) -> str:
    return "; ".join(f"{format_names([first_id])} and {format_names([second_id])}" for first_id, second_id in pairs)


@dataclass(frozen=True, repr=False, kw_only=True)
class VersionResult(CommandResult):
    """The result of `refit` and `rollback`: a state's latest version, compared with the version before the command.

    `to_pandas()` has one row for each current or removed attribute.

    Attributes:
        reduct: The current attributes: those of the reduct or the selection, or those that the rules test.
        added: The attributes that the command added to `reduct`.
        removed: The attributes that the command removed from `reduct`.
        rows: The number of rows in the state after the command.
        version: The state's version after the command.
        id: The name of the id column. For a composite id it is a list of names, and each row id in the result is a
            list of parts.
        label: The name of the label column, or None if the table is unlabeled.
        read_options: The state's read options that differ from their defaults.
        selected: The same names as `reduct` for a state created by `select`, and otherwise None.
        rules: The current rules for a state created by `rules`, and otherwise None.
        default: The default rule for a state created by `rules`, and otherwise None.
        weakened: The rules whose confidence or probability fell by at least one percentage point, and by more than
            chance.
        came: The rules that were added.
        went: The rules that were removed, with their last counts.
        predictors: The attributes that are in the reduct because they predict the label, for the `informed` method.
        unconfirmed: The best-ranked attributes that the `informed` method keeps while the labels are too few to confirm
            them.
        started_from: What the last search for the reduct started from, and why. It is empty if the state has no reduct.
        suspects: The reason for each column that could mislead a model.
        cost: The total cost of `reduct`, or None if the state has no costs.
        delta: The radius of the numeric attributes in scaled units, or None.
        pairs: The number of discernible pairs, or None if the method does not count pairs.
        positive_rows: The size of the positive region, or None if the method does not use it.
        is_estimate: Whether the reduct comes from a sample. After an update it does if the state's reduct did, unless
            the batch changed the table and `search` was `exact`.
        estimated: The names of the fields that come from a sample.
        reasons: The cause of each change in `added` and `removed`.
        refitted: The reason why the types, radii and attributes were recomputed from scratch, or None if they were not.
        refusal: The reason why the reduct is now meaningless, for example that no discernible pair remains, or None.
            The version is committed even so, unless `reject_on` names `refusal`.
        restored: The version that a rollback restored, or None.
        source_version: The version of the followed Delta table that the state reflects, or None.
        drift_thresholds: The state's drift thresholds, each a number or `off`, by `COLUMN` or `COLUMN:KIND`.
        seconds: The elapsed time.
    """

    reduct: list[str]
    added: list[str]
    removed: list[str]
    rows: int
    version: int
    id: IdColumns
    label: str | None
    read_options: dict[str, Any]
    selected: list[str] | None = None
    rules: list[DecisionRule] | None = None
    default: DecisionRule | None = None
    weakened: list[DecisionRule] = field(default_factory=list)
    came: list[DecisionRule] = field(default_factory=list)
    went: list[DecisionRule] = field(default_factory=list)
    predictors: list[str] = field(default_factory=list)
    unconfirmed: list[str] = field(default_factory=list)
    started_from: str = ""
    suspects: dict[str, str] = field(default_factory=dict)
    cost: float | None = None
    delta: float | None = None
    pairs: int | None = None
    positive_rows: int | None = None
    is_estimate: bool = False
    estimated: list[str] = field(default_factory=list)
    reasons: list[AttributeChange] = field(default_factory=list)
    refitted: str | None = None
    refusal: str | None = None
    restored: int | None = None
    source_version: int | None = None
    drift_thresholds: DriftThresholds = field(default_factory=dict)
    seconds: Timings = field(default_factory=Timings)

    @override
    def to_records(self) -> Sequence[dict[str, Any]]:
        changes = dict.fromkeys(self.reduct, "kept")
        changes |= dict.fromkeys(self.added, "added") | dict.fromkeys(self.removed, "removed")
        return [{"attribute": name, "change": change} for name, change in changes.items()]

    @override
    def build_sections(self) -> list[DisplaySection]:
        return [
            *(self._build_attribute_change_sections() if self.rules is None else self._build_rule_change_sections()),
            *self.build_operation_sections(),
            describe_thresholds(self.drift_thresholds),
            self.describe_current_version(),
            self.seconds.format_summary(),
        ]

    def _build_rule_change_sections(self) -> list[DisplaySection]:
        sections: list[DisplaySection] = [
            f"The state has {format_count(len(self.rules or ()), 'rule')} "
            f"({len(self.weakened):,} weakened, {len(self.came):,} added, {len(self.went):,} removed)."
        ]
        if self.refusal:
            sections.append(self.refusal)
        if self.refitted:
            sections.append(f"The rules were learned again, because {self.refitted}.")
        sections += build_rule_sections("Weakened rules", self.weakened)
        sections += build_rule_sections("Added rules", self.came)
        sections += build_rule_sections("Removed rules", self.went)
        return sections

    def _build_attribute_change_sections(self) -> list[DisplaySection]:
        model_name = "reduct" if self.selected is None else "selection"
        sections: list[DisplaySection] = [
            build_suspects_table(self.suspects),
            f"The {model_name} has {format_count(len(self.reduct), 'attribute')}: {format_names(self.reduct, None)}",
            *describe_starting_attributes(self.started_from, self.predictors, self.unconfirmed),
        ]
        if self.cost is not None:
            sections.append(f"The total cost is {format_cost(self.cost)}.")
        if self.refusal:
            sections.append(self.refusal)
        if self.is_estimate:
            sections.append(f"The coverage of the {model_name} is estimated from a sample of pairs.")
        if self.added:
            sections.append(f"These attributes were added: {format_names(self.added)}.")
        if self.removed:
            sections.append(f"These attributes were removed: {format_names(self.removed)}.")
        if not self.added and not self.removed:
            sections.append("No attribute was added or removed.")
        rows = [(entry.attribute, entry.change, entry.reason, _format_id_pairs(entry.pairs)) for entry in self.reasons]
        sections.append(DisplayTable("Reasons", ["attribute", "change", "reason", "ids"], rows))
        if self.refitted:
            sections.append(f"The types, radii and {model_name} were recomputed from scratch, because {self.refitted}.")
        return sections

    def describe_current_version(self) -> str:
        """Return a paragraph with the state's version, row count and source version."""
        paragraph = f"The state is at version {self.version}, with {format_count(self.rows, 'row')}."
        if self.source_version is not None:
            paragraph += f" The source version is {self.source_version}."
        return paragraph

    def build_operation_sections(self) -> list[DisplaySection]:
        """Build the sections that are specific to the command, such as the version that a rollback restored."""
        return [] if self.restored is None else [f"Version {self.restored} was restored."]


@dataclass(frozen=True, repr=False)
class BatchCounts:
    """The effect of a batch on a state's rows, columns and drift thresholds.

    Every row of a change feed is counted in one of `inserted`, `replaced`, `unchanged`, `deleted`, `unknown_deletes`,
    `expired`, `stale` and `superseded`.

    Attributes:
        inserted: The number of rows with a new id.
        replaced: The number of stored rows whose values changed.
        unchanged: The number of rows that are identical to the stored row with their id.
        deleted: The number of stored rows that were deleted.
        expired: The number of deleted rows that only `expire` removed, plus the new rows that expired immediately.
            It can therefore exceed `deleted`.
        stale: The number of changes that were skipped, because they are older than the last change to their id.
        superseded: The number of feed rows that need no action: preimages, duplicates, tombstones and earlier changes
            to an id.
        kept_labels: The number of rows that arrived without a label, and kept their stored label.
        unknown_deletes: The number of ids to delete that are not in the state.
        unknown_labels: The number of ids to relabel that are not in the state.
        unknown_column_ids: The number of ids in `add_columns` that are not in the state.
        unknown_ids: The first ten ids of each of those three groups.
        extra_columns: The columns of the batch that the state does not store.
        unmerged_columns: Those of `extra_columns` that are new, and that `merge_schema` would add.
        new_columns: The columns that were added to the state.
        retired_columns: The columns that were removed from the state.
        widened_columns: The columns that were promoted to a wider type.
        renamed_columns: The new name of each renamed column, by its old name.
        changed_thresholds: The drift thresholds that were set, with the value `default` for those that were removed.
    """

    inserted: int = 0
    replaced: int = 0
    unchanged: int = 0
    deleted: int = 0
    expired: int = 0
    stale: int = 0
    superseded: int = 0
    kept_labels: int = 0
    unknown_deletes: int = 0
    unknown_labels: int = 0
    unknown_column_ids: int = 0
    unknown_ids: list[Any] = field(default_factory=list)
    extra_columns: list[str] = field(default_factory=list)
    unmerged_columns: list[str] = field(default_factory=list)
    new_columns: list[str] = field(default_factory=list)
    retired_columns: list[str] = field(default_factory=list)
    widened_columns: list[str] = field(default_factory=list)
    renamed_columns: dict[str, str] = field(default_factory=dict)
    changed_thresholds: DriftThresholds = field(default_factory=dict)

    @property
    def has_table_changes(self) -> bool:
        """Whether the batch changed any stored row or column."""
        row_changes = self.inserted or self.replaced or self.deleted
        column_changes = self.new_columns or self.retired_columns or self.widened_columns or self.renamed_columns
        return bool(row_changes or column_changes)


@dataclass(frozen=True, repr=False, kw_only=True)
class UpdateResult(BatchCounts, VersionResult):
    """The result of `update`: the state after a batch, and the effect of the batch.

    It also has the fields of `VersionResult` and `BatchCounts`.

    Attributes:
        replayed: Whether the batch had already been applied. If so, the counts, `added`, `removed`, `reasons`,
            `drifted`, `source_version` and the exit code are those of the first run, while `reduct`, `rows` and
            `version` are the state's current ones.
        batch_id: The id of the batch, or None.
        applied_in: The version that contains the batch, which for a replay is that of the first run. None if the
            batch was not committed, or changed nothing and had no id.
        bytes_written: The size of the files that the update wrote.
        latest_source_version: The latest version of the followed Delta table, or None. It is greater than
            `source_version` after a rejection, and after a replay if the table has advanced.
        dry_run: Whether this was a dry run. If so, nothing was written, and every field except `version` is as it
            would be after the update.
        drifted: The differences between the batch and the baseline. They are reported until `refit` makes the
            current table the baseline.
        failed_on: The conditions in `fail_on` that the batch triggered when it was applied.
        rejected_on: The conditions in `reject_on` that the batch triggered. If there are any, nothing was written.
            The counts, `added`, `removed`, `reasons` and `drifted` are then what the batch would have caused, while
            `reduct`, `rows`, `version` and `source_version` are the state's current ones. A replay is never rejected.
    """

    replayed: bool
    batch_id: str | None
    applied_in: int | None
    bytes_written: int
    latest_source_version: int | None = None
    dry_run: bool = False
    drifted: list[DriftAlert] = field(default_factory=list)
    failed_on: list[str] = field(default_factory=list)
    rejected_on: list[str] = field(default_factory=list)

    @property
    def exit_code(self) -> int:
        """The highest code in `rejected_on`, or else in `failed_on`: 3 for `change`, 4 for `drift`, 5 for `refusal`."""
        return max((ALERT_EXIT_CODES[condition] for condition in self.rejected_on or self.failed_on), default=0)

    @override
    def build_sections(self) -> list[DisplaySection]:
        sections = super().build_sections()
        if self.rejected_on:
            return [self.describe_exit_code(), "The changes below are those that it would have made.", *sections]
        return sections

    def describe_exit_code(self) -> str:
        """Return a paragraph that says which conditions set the exit code, or "" if it is 0."""
        if self.rejected_on:
            remedy = "Correct the input"
            if self.source_version is not None and self.source_version < (self.latest_source_version or 0):
                remedy = (
                    f"The cause is in the source table's commits after version {self.source_version}, up to "
                    f"{self.latest_source_version}. Commit a correction to that table"
                )
            return (
                f"The batch {'would be' if self.dry_run else 'was'} rejected, because --reject-on matched "
                f"{self._describe_conditions(self.rejected_on)}. Nothing was committed, and the exit code is "
                f"{self.exit_code}. {remedy} and run the same command again, or omit --reject-on to accept the batch."
            )
        if self.failed_on:
            conditions = self._describe_conditions(self.failed_on)
            return f"--fail-on matched {conditions}, so the exit code is {self.exit_code}."
        return ""

    def _describe_conditions(self, conditions: Sequence[str]) -> str:
        """Join `conditions`, each with the columns that caused it."""
        columns_by_condition = {
            "change": self.added + self.removed,
            "drift": list(dict.fromkeys(alert.column for alert in self.drifted)),
        }
        return " and ".join(
            f"{condition} in {format_values(names)}" if (names := columns_by_condition.get(condition)) else condition
            for condition in conditions
        )

    @override
    def describe_current_version(self) -> str:
        if self.rejected_on or not self.dry_run:
            return super().describe_current_version()
        return (
            f"This was a dry run, so the state stays at version {self.version}. "
            f"It would have {format_count(self.rows, 'row')}."
        )

    @override
    def build_operation_sections(self) -> list[DisplaySection]:
        return [
            *self._describe_row_changes(),
            *self._describe_column_changes(),
            *build_drift_sections(self.drifted),
            "" if self.rejected_on else self.describe_exit_code(),
        ]

    def _describe_row_changes(self) -> list[str]:
        paragraphs = []
        if self.replayed:
            paragraphs.append(f"This batch was already applied, in version {self.applied_in}. That run reported:")
        paragraphs.append(
            f"The batch inserted {format_count(self.inserted, 'row')}, replaced {self.replaced:,}, "
            f"deleted {self.deleted:,} and left {self.unchanged:,} unchanged."
        )
        if self.expired:
            paragraphs.append(f"{format_count(self.expired, 'stored or new row')} expired.")
        if self.stale:
            paragraphs.append(
                f"The update skipped {format_count(self.stale, 'stale change')}. If the source's positions were reset, "
                "send the batch again with --reset-positions and a new --batch-id."
            )
        if self.kept_labels:
            paragraphs.append(
                f"{format_count(self.kept_labels, 'row')} arrived without a label and kept the stored one. "
                "Pass --erase-labels to erase it instead."
            )
        unknown_id_counts = {
            "to delete": self.unknown_deletes,
            "to relabel": self.unknown_labels,
            "with new columns": self.unknown_column_ids,
        }
        skipped_counts = ", ".join(f"{count:,} {purpose}" for purpose, count in unknown_id_counts.items() if count)
        if skipped_counts:
            paragraphs.append(f"Unknown ids were skipped ({skipped_counts}), such as {format_names(self.unknown_ids)}.")
        return paragraphs

    def _describe_column_changes(self) -> list[str]:
        columns_by_change = {
            "were added": self.new_columns,
            "were retired": self.retired_columns,
            "were renamed": [f"{old_name} to {new_name}" for old_name, new_name in self.renamed_columns.items()],
            "were promoted to a wider type": self.widened_columns,
            "are in the batch, but the state does not store them": self.extra_columns,
            "are new, and an update with --merge-schema stores them": self.unmerged_columns,
        }
        return [
            f"These columns {change}: {format_names(names)}." for change, names in columns_by_change.items() if names
        ]
