"""Options that assign roles to columns, and set the radius within which two numbers count as equal."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import override

from sparkred.errors import InputError
from sparkred.options.base import NameList, OptionGroup, declare_option


@dataclass(frozen=True, kw_only=True)
class ColumnOptions(OptionGroup):
    """The role and the type of each column."""

    label: str | None = declare_option(None, "The label column. A row whose label is missing is unlabeled.", "COL")
    unlabelled: bool = declare_option(False, "Declare that the table has no label column.")
    id: str | NameList | None = declare_option(
        None,
        "The column that identifies a row in results, or several columns that form a composite id. "
        "A state requires an id.",
        "COLS",
    )
    group: str | None = declare_option(
        None,
        "The column that groups related rows, such as those of one patient. When columns are scored, rows of one group "
        "are not used to predict each other, and standard errors widen with their similarity. A row whose group is "
        "missing is its own group. The column is not an attribute; a state stores it, and updates keep using it. "
        "Default: the --id column, except in `rules`.",
        "COL",
    )
    weight: str | None = declare_option(
        None,
        "The column of row weights for scoring. Every labeled row needs a finite weight >= 0, and 0 excludes the row. "
        "The column is not an attribute; a state stores it, and updates keep using it.",
        "COL",
    )
    ignore: NameList = declare_option((), "The columns to exclude from the attributes, by name or glob.", "COLS")
    categorical: NameList = declare_option(
        (),
        "The columns to compare as categories, by name or glob; an exact name takes precedence over a glob. "
        "Naming the label declares it a class label, which a state cannot change later.",
        "COLS",
    )
    numeric: NameList = declare_option(
        (),
        "The columns to compare as numbers, by name or glob; an exact name takes precedence over a glob. "
        "Naming the label declares it a regression target, which a state cannot change later.",
        "COLS",
    )
    keep: NameList = declare_option((), "The attributes that are selected first and never dropped.", "COLS")

    @override
    def validate_values(self) -> None:
        if self.label is not None and self.unlabelled:
            raise InputError("--label and --unlabelled are mutually exclusive. Pass only one of them.")

    def validate_label_options(self) -> None:
        """Raise `InputError` unless the options name a label or declare that there is none."""
        if self.label is None and not self.unlabelled:
            raise InputError("No label column is specified. Pass --label COL, or --unlabelled if the table has none.")


@dataclass(frozen=True, kw_only=True)
class RadiusOptions(OptionGroup):
    """The radius of numeric attributes: the largest difference at which two values count as equal."""

    scaling: str = declare_option(
        "robust",
        "The unit in which each numeric attribute's radius is measured. `minmax` is the range. `robust` is the range "
        "after clipping (n - 1) // 100 of the n values at each end, unless no range would remain. `standard` is the "
        "population standard deviation, and `none` is 1. Infinite values are excluded from the unit, and rows are "
        "always compared unclipped.",
        choices=["robust", "minmax", "standard", "none"],
    )
    delta: float | None = declare_option(
        None,
        "The radius within which two numbers count as equal, in the units of --scaling. "
        "Default: derived from the data with --lambda, or 0.1 for neighborhoods.",
    )
    lambda_: float = declare_option(
        0.6,
        "The divisor of the default radius, which is the mean standard deviation of the scaled (under `robust`, "
        "clipped) numeric attributes divided by this number. Constant columns and small integer codes are excluded "
        "from the mean.",
        "LAMBDA",
    )

    @override
    def validate_values(self) -> None:
        self.check_option("delta", self.delta is None or 0 <= self.delta < math.inf, "a finite number >= 0")
        self.check_option("lambda_", 0 < self.lambda_ < math.inf, "a finite number > 0")

    @override
    def iter_inapplicable_options(self) -> Iterator[tuple[str, str]]:
        if self.delta is not None:
            yield "lambda_", "together with --delta, which sets the radius directly"

    @property
    def uses_neighborhoods(self) -> bool:
        """Whether the radius defines each row's neighborhood, for a method that preserves the positive region."""
        return False

    @property
    def fixed_delta(self) -> float | None:
        """The radius in scaled units, or None if it is to be derived from the data."""
        return self.delta
