"""The fields and records that the results of `reduce`, `select` and `rules` have in common."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from sparkred.options.base import IdColumns
from sparkred.results.base import CommandResult, ResultRecord, Timings
from sparkred.results.formatting import DisplaySection, DisplayTable, format_count, format_names

MAX_DROPPED_NAMES_SHOWN = 4
MAX_DROP_REASONS_SHOWN = 30

# The reasons of the columns that have another role. States and saved results store them, so they must not change.
LABEL_REASON = "the label"
ID_REASON = "the id column"
COMPOSITE_ID_REASON = "a part of the id"
GROUP_REASON = "the group column"
WEIGHT_REASON = "the weight column"
PASSTHROUGH_REASON = "named in --store"

# The values of `DropReason.kind`. They are stored in states and saved results, so they must not change.
DROP_KIND_IDENTIFIER = "identifier"
DROP_KIND_CONSTANT = "constant"
DROP_KIND_COPY = "copy"
DROP_KIND_REDUNDANT = "redundant"
DROP_KIND_NO_SIGNAL = "no signal"
DROP_KIND_OUTRANKED = "outranked"
DROP_KIND_TOO_FEW_LABELS = "too few labels to tell"
DROP_KIND_COST = "cost"
DROP_KIND_SCREENED_OUT = "screened out"
STALE_REASON_SUFFIX = " (as of the last full scan)"

# Reasons why the screening of a very wide table excluded a column from the search.
CONSTANT_REASON = "constant"
OVER_BUDGET_REASON = "costs more than the budget"
SCREENED_OUT_REASON = "screened out: other columns are more related to the label, so the search did not test it"
DROP_KIND_BY_SCREENING_REASON = {
    CONSTANT_REASON: DROP_KIND_CONSTANT,
    OVER_BUDGET_REASON: DROP_KIND_COST,
    SCREENED_OUT_REASON: DROP_KIND_SCREENED_OUT,
}

CLASS_LEAKAGE_PREFIX = "Possible target leakage: it identifies "
CLASS_NAME_PATTERN = re.compile(f"(?<=^{CLASS_LEAKAGE_PREFIX})the class .*(?=, with )", re.DOTALL)


@dataclass(frozen=True)
class AttributeInfo(ResultRecord):
    """An attribute, which is a column that rows are compared on.

    Attributes:
        name: The column name.
        type: `numeric` or `categorical`.
        radius: The largest difference, in the column's own units, at which two values are still indiscernible.
            None for a categorical attribute. In JSON, an infinite radius is the string `"inf"`.
        missing: The number of missing values.
    """

    name: str
    type: str
    radius: float | None
    missing: int


@dataclass(frozen=True)
class DropReason(ResultRecord):
    """The reason why a column was not selected.

    Every reason is the outcome of a test, on which the order of the rows has no effect. A copy, a function of a
    selected column and an absence of signal are verified on the whole table. Only `select` and the `informed` method
    test prediction.

    Attributes:
        kind: The category of the reason.

            - `identifier`: the column was excluded as an identifier.
            - `constant`: it has at most one distinct value.
            - `copy`: it matches a selected column value for value, possibly in other units or with another
              spelling. Numbers must be monotonically related.
            - `redundant`: one selected column determines it, or it adds nothing to the prediction from the one or
              two `columns`. Failing that, it adds nothing to all predictors together, or discerns no additional rows.
            - `no signal`: it predicts no better than chance, alone or together with the predictors, although the
              labels suffice to detect a weak effect.
            - `too few labels to tell`: the test could have missed an effect, or its outcome is borderline.
            - `screened out`: the table is very wide, and the search tested only the columns that are more related to
              the label. The column may still have signal.
            - `outranked`: it is related to the label, but improves the prediction too little to be selected.
            - `cost`: it is related to the label, but does not fit in the budget or is not worth its cost.
        reason: The reason as text.
        columns: The selected columns that `reason` names.
    """

    kind: str
    reason: str
    columns: list[str] = field(default_factory=list)


def mark_stale_reasons(drop_reasons: Mapping[str, DropReason]) -> dict[str, DropReason]:
    """Return `drop_reasons` after a batch that was not tested, with a qualifier on each claim that it could refute."""
    marked_reasons = dict(drop_reasons)
    for name, drop in drop_reasons.items():
        if drop.columns or drop.kind in (DROP_KIND_CONSTANT, DROP_KIND_NO_SIGNAL):
            reason = drop.reason.removesuffix(STALE_REASON_SUFFIX) + STALE_REASON_SUFFIX
            marked_reasons[name] = replace(drop, reason=reason)
    return marked_reasons


def format_class_leakage_reason(class_name: object, precision: float, recall: float) -> str:
    """Return the reason for a suspect column that identifies the class `class_name` with `precision` and `recall`."""
    return (
        f"{CLASS_LEAKAGE_PREFIX}the class {str(class_name)!r}, with {precision:.0%} precision and {recall:.0%} recall. "
        "Check that it is known before the label is."
    )


def redact_suspects(suspects: Mapping[str, str]) -> dict[str, str]:
    """Return `suspects` without class names in the reasons. Those are row values, which a manifest must not contain."""
    return {name: CLASS_NAME_PATTERN.sub("one class", reason) for name, reason in suspects.items()}


def build_suspects_table(suspects: Mapping[str, str]) -> DisplayTable:
    """Build the table of `suspects`, which maps each column that could mislead a model to the reason."""
    return DisplayTable("Suspect columns (check these first)", ["column", "reason"], list(suspects.items()))


def build_excluded_columns_table(exclusion_reasons: Mapping[str, str]) -> DisplayTable:
    """Build the table of the columns that are not attributes, from `exclusion_reasons` by column name."""
    return DisplayTable("Excluded columns", ["column", "reason"], list(exclusion_reasons.items()))


@dataclass(frozen=True, repr=False, kw_only=True)
class FitResult(CommandResult):
    """The fields that `ReduceResult`, `SelectResult` and `RulesResult` share.

    Attributes:
        suspects: The reason for each column that could mislead a model. The tests use up to 2,048 labeled and 2,048
            unlabeled rows, and detect the following.

            - Target leakage, by value or by missingness: the column alone removes 85% of the leave-out loss.
            - Leakage of one class: a range or some values of the column identify a class of 50 or more rows, with at
              most 6% errors, or fewer in a small class. Other columns than the best need at most 1%.
            - Joint leakage: the first two or three predictors together remove 90%, and each is needed for that.
            - A time: more than 10 distinct dates or timestamps, or numbers such as 19990314.
            - A row identifier: 98% of the rows have a unique value, and the column is categorical, is named like a
              key, or contains integers that have few gaps, are evenly spread or lie within a tenth of each other.
            - A group identifier: integers or categories with 50 or more values, whose name ends in the word `id`.
        reasons: For each selected attribute, the reason why it was selected.
        dropped: For each column that was not selected, the reason.
        rows: The number of rows in the table.
        labelled_rows: The number of rows that have a label.
        classes: The number of rows in each class. The state of a reduct or a selection does not store this field,
            because class names are row values.
        attributes: All attributes that the search could select from.
        left_out: For each column that was excluded before the search, the reason.
        label: The name of the label column, or None if the table is unlabeled.
        id: The name of the id column, a list of names for a composite id, or None.
        data: The name of the table.
        options: The search options that differ from their defaults.
        read_options: The read options that differ from their defaults.
        version: The version of the state, or None if no state was written.
        source_version: The version of the Delta table that the new state follows, or None.
        seconds: The elapsed time.
    """

    suspects: dict[str, str] = field(default_factory=dict)
    reasons: dict[str, str] = field(default_factory=dict)
    dropped: dict[str, DropReason] = field(default_factory=dict)
    rows: int
    labelled_rows: int
    classes: dict[str, int] = field(default_factory=dict)
    attributes: list[AttributeInfo]
    left_out: dict[str, str]
    label: str | None
    id: IdColumns | None
    data: str | None = None
    options: dict[str, Any]
    read_options: dict[str, Any] = field(default_factory=dict)
    version: int | None = None
    source_version: int | None = None
    seconds: Timings = field(default_factory=Timings)

    def build_footer_sections(self) -> list[DisplaySection]:
        """Build the last sections: the unselected columns grouped by reason, the state's version, and the time."""
        reason_by_column = self.left_out | {name: drop.reason for name, drop in self.dropped.items()}
        columns_by_reason: dict[str, list[str]] = {}
        for name, reason in reason_by_column.items():
            columns_by_reason.setdefault(reason, []).append(name)
        rows = [(format_names(names, MAX_DROPPED_NAMES_SHOWN), reason) for reason, names in columns_by_reason.items()]

        sections: list[DisplaySection] = [
            DisplayTable("Columns not selected", ["columns", "reason"], rows[:MAX_DROP_REASONS_SHOWN])
        ]
        omitted_count = len(rows) - MAX_DROP_REASONS_SHOWN
        if omitted_count > 0:
            sections.append(f"The --json output has {format_count(omitted_count, 'more reason')}.")
        if self.version is not None:
            sections.append(f"The state is stored as version {self.version}.")
        sections.append(self.seconds.format_summary())
        return sections
