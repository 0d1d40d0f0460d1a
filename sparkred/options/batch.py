"""Options that control how `update` applies a batch."""

from dataclasses import dataclass
from typing import override

from sparkred.errors import InputError
from sparkred.options.base import NameList, declare_option
from sparkred.options.drift import DriftOptions

ALERT_EXIT_CODES = {"change": 3, "drift": 4, "refusal": 5}  # by the names that --fail-on and --reject-on take
EXIT_BATCH_NOT_APPLIED = 6  # if either option names refusal, for a batch that only --force would apply


@dataclass(frozen=True, kw_only=True)
class BatchOptions(DriftOptions):
    """The options of a batch, other than its tables."""

    op: str | None = declare_option(
        None,
        "The column of --changes or --snapshot that contains the operation or a delete marker. It can be a field of an "
        "envelope. Default: the column of the detected connector.",
        "COL",
    )
    order: NameList = declare_option(
        (),
        "The columns by which the changes of a feed are ordered. They can be fields of an envelope, such as "
        "source.lsn. Default: the columns of the detected connector.",
        "COLS",
    )
    reset_positions: bool = declare_option(
        False, "Discard the stored feed positions first, after the source was reset. Works with or without a batch."
    )
    expire: str | None = declare_option(
        None,
        "Delete the rows, stored or in this batch, whose value in this column is less than --before. "
        "Rows with a missing value are kept.",
        "COL",
    )
    before: str | None = declare_option(
        None,
        "The cutoff for --expire: a number, or an ISO 8601 date or time such as 2024-12-31. "
        "Times with a time zone are compared in UTC.",
        "VALUE",
    )
    retire: NameList = declare_option(
        (), "Erase these columns, given by name or glob, from the state, and repair the reduct.", "COLS"
    )
    rename: NameList = declare_option(
        (),
        "Rename stored columns, the id and the label included, and rewrite the rows. The batch uses the new names. "
        "A column that already has its new name is skipped. Stored options follow the column: a glob that would lose "
        "it gets the new name added, and a glob that would gain a column or match none is replaced by the names that "
        "it matched, so it no longer applies to columns added later.",
        "OLD=NEW",
    )
    merge_schema: bool = declare_option(
        False,
        "Store the new columns of --changes, --snapshot or --add, except those that the state ignores. A followed "
        "Delta table or a snapshot provides their values for all rows; otherwise other rows get missing values.",
    )
    batch_id: str | None = declare_option(
        None, "A unique name for this batch. A batch whose name is already in the history is not applied again.", "ID"
    )
    erase_labels: bool = declare_option(
        False,
        "Let a missing label in the batch erase the stored label, which is otherwise kept. A change feed needs this "
        "only if it contains neither a delete nor a preimage with the label; the `before` field of an envelope does "
        "not count as a preimage.",
    )
    force: bool = declare_option(
        False, "Apply a batch even if it resembles a faulty export, such as one that deletes most rows."
    )
    dry_run: bool = declare_option(False, "Report the rows and the reduct as they would be, and write nothing.")
    fail_on: NameList = declare_option(
        (),
        "The alerts that cause a nonzero exit code: `change` (3) if the selected columns or rules change, `drift` (4) "
        "if drift is detected, and `refusal` if the result is degenerate (5) or the batch needs --force (6). "
        "With 3 to 5, the batch is committed.",
        "WHAT",
    )
    reject_on: NameList = declare_option(
        (),
        "The alerts that reject the batch, with the names and exit codes of --fail-on. The result is reported, but "
        "nothing is committed, so the batch id can be used again.",
        "WHAT",
    )

    @override
    def validate_values(self) -> None:
        for name in ("fail_on", "reject_on"):
            has_known_alerts = set(getattr(self, name)) <= set(ALERT_EXIT_CODES)
            self.check_option(name, has_known_alerts, f"a subset of {', '.join(ALERT_EXIT_CODES)}")
        has_valid_id = self.batch_id is None or bool(self.batch_id.strip())
        self.check_option("batch_id", has_valid_id, "a non-blank name, such as the date")
        if (self.expire is None) != (self.before is None):
            raise InputError("--expire and --before require each other. Pass both --expire COL and --before VALUE.")
