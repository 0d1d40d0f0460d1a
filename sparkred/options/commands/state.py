"""The parameters of the commands that update, inspect or maintain a state."""

from collections.abc import Iterator
from dataclasses import KW_ONLY, dataclass, fields
from typing import Any, override

from sparkred.errors import InputError
from sparkred.options.base import (
    CostsInput,
    NameList,
    OptionGroup,
    PathOrUri,
    WeightMapping,
    declare_option,
    format_flag,
)
from sparkred.options.batch import BatchOptions
from sparkred.options.columns import ColumnOptions
from sparkred.options.commands.base import (
    InMemoryInput,
    StateCommand,
)
from sparkred.options.model import (
    ClassWeightOptions,
    ReduceOptions,
    RuleConstraints,
    RuleOptions,
    SelectOptions,
)
from sparkred.options.read import ReadOptions
from sparkred.options.runtime import RuntimeOptions

MAX_RETENTION_DAYS = 100_000


@dataclass(frozen=True, eq=False, repr=False)
class UpdateCommand(StateCommand, RuntimeOptions, ReadOptions, BatchOptions):
    """Apply a batch to a state."""

    add: PathOrUri | InMemoryInput | None = declare_option(
        None,
        "A table of rows to insert or replace; a row identical to the stored one is no change. A table of only ids "
        "and labels relabels rows, and its unknown ids are reported and not inserted.",
        "DATA",
    )
    delete: PathOrUri | InMemoryInput | None = declare_option(
        None, "A table with the ids of the rows to delete. Unknown ids are reported.", "DATA"
    )
    add_columns: PathOrUri | InMemoryInput | None = declare_option(
        None, "A table with the id and the columns to add. Rows that it does not list get missing values.", "DATA"
    )
    _: KW_ONLY
    changes: PathOrUri | InMemoryInput | None = declare_option(
        None, "A change feed: a table in which each row has an operation, such as insert, update or delete.", "DATA"
    )
    snapshot: PathOrUri | InMemoryInput | None = declare_option(
        None, "The complete current table. Stored rows that it does not contain are deleted.", "DATA"
    )
    search: str | None = declare_option(
        None,
        "Use `exact` to check against all pairs of rows a reduct that was estimated from a sample. "
        "Default: the search that the state was created with.",
        choices=["auto", "exact"],
    )

    @property
    def batch_tables(self) -> dict[str, Any]:
        """The tables that were passed, by option name."""
        names = ("changes", "snapshot", "add", "delete", "add_columns")
        return {name: getattr(self, name) for name in names if getattr(self, name) is not None}

    @override
    def validate_values(self) -> None:
        flags = [format_flag(name) for name in self.batch_tables if name != "add_columns"]
        if len(flags) > 1 and flags != ["--add", "--delete"]:
            raise InputError(f"{flags[0]} and {flags[1]} both define which rows change. Run an update for each.")

    @override
    def iter_inapplicable_options(self) -> Iterator[tuple[str, str]]:
        if self.changes is None:
            yield "order", "without --changes"
        if self.changes is None and self.snapshot is None:
            yield "op", "without --changes or --snapshot"
        if self.add is None and self.changes is None and self.snapshot is None:
            yield "erase_labels", "without --add, --changes or --snapshot"
            yield "merge_schema", "without --add, --changes or --snapshot"
        if self.add_columns is not None:
            yield "merge_schema", "with --add-columns"


@dataclass(frozen=True, eq=False, repr=False)
class HistoryCommand(StateCommand):
    """List the versions of a state."""


@dataclass(frozen=True, eq=False, repr=False)
class RollbackCommand(StateCommand, RuntimeOptions):
    """Restore an earlier version of a state, as a new version."""

    version: int | str

    @override
    def validate_values(self) -> None:
        if not str(self.version).isdecimal():
            raise InputError(f"The version must be a number listed by `sparkred history`, got {self.version!r}.")


def declare_refit_option(group: type[OptionGroup], name: str) -> Any:
    """Declare the option `name` of `group` again, with the default None, which keeps the state's stored value."""
    metadata = next(field.metadata for field in fields(group) if field.name == name)
    description = metadata["help"].partition(" Default:")[0]
    return declare_option(None, f"{description} Default: the stored value.", metadata["metavar"], metadata["choices"])


@dataclass(frozen=True, eq=False, repr=False)
class RefitCommand(StateCommand, RuntimeOptions):
    """Recompute the types, radii and model of a state, with the stored options or new ones."""

    _: KW_ONLY
    method: str | None = declare_refit_option(ReduceOptions, "method")
    search: str | None = declare_refit_option(ReduceOptions, "search")
    coverage: float | None = declare_refit_option(ReduceOptions, "coverage")
    scaling: str | None = declare_refit_option(ReduceOptions, "scaling")
    delta: float | None = declare_refit_option(ReduceOptions, "delta")
    lambda_: float | None = declare_refit_option(ReduceOptions, "lambda_")
    precision: float | None = declare_refit_option(ReduceOptions, "precision")
    metric: str | None = declare_refit_option(ReduceOptions, "metric")
    seed: int | None = declare_refit_option(ReduceOptions, "seed")
    top: int | None = declare_refit_option(SelectOptions, "top")
    sample: int | None = declare_refit_option(SelectOptions, "sample")
    costs: CostsInput | None = declare_refit_option(SelectOptions, "costs")
    budget: float | None = declare_refit_option(SelectOptions, "budget")
    max_rules: int | None = declare_refit_option(RuleConstraints, "max_rules")
    max_conditions: int | None = declare_refit_option(RuleConstraints, "max_conditions")
    min_support: int | None = declare_refit_option(RuleConstraints, "min_support")
    min_confidence: float | None = declare_refit_option(RuleConstraints, "min_confidence")
    class_weight: NameList | WeightMapping | None = declare_refit_option(ClassWeightOptions, "class_weight")
    certain: bool | None = declare_refit_option(RuleOptions, "certain")
    group: str | None = declare_refit_option(ColumnOptions, "group")
    weight: str | None = declare_refit_option(ColumnOptions, "weight")
    ignore: NameList | None = declare_option(
        None,
        "The columns to exclude from the attributes, by name or glob. They stay stored, so batches must still "
        "contain them, and resetting this option restores them; `sparkred update --retire` erases a column. "
        "A column that was never stored must be added with `sparkred update --add-columns`. "
        "Default: the stored value.",
        "COLS",
    )
    categorical: NameList | None = declare_refit_option(ColumnOptions, "categorical")
    numeric: NameList | None = declare_refit_option(ColumnOptions, "numeric")
    keep: NameList | None = declare_refit_option(ColumnOptions, "keep")
    missing: NameList = declare_option(
        (),
        "Additional values that mean missing, as WORD or COLUMN=WORD. The stored rows are rewritten without these "
        "values, and only a rollback restores them.",
        "WORDS",
    )
    reset: NameList = declare_option((), "The stored options to reset to their defaults, such as delta.", "OPTIONS")

    def collect_option_changes(self) -> dict[str, Any]:
        """Return the model options to change, by name. The value is None for an option that `reset` names."""
        excluded_names = ("state", "missing", "reset", *RuntimeOptions.get_field_names())
        name_by_flag = {format_flag(name): name for name in self.get_field_names() if name not in excluded_names}
        reset_names = [name_by_flag.get(format_flag(entry.lstrip("-")), "") for entry in self.reset]
        is_valid = all(reset_names) and not self.get_non_default_values(reset_names)
        self.check_option("reset", is_valid, "names of model options of `refit` that are not also being set")
        return dict.fromkeys(reset_names) | self.get_non_default_values(name_by_flag.values())


@dataclass(frozen=True, eq=False, repr=False)
class VacuumCommand(StateCommand, RuntimeOptions):
    """Compact a state, and remove its old versions."""

    _: KW_ONLY
    retain_days: float = declare_option(
        7, "Keep every version that was the current one at some time within this many days.", "DAYS"
    )
    erase_days: float = declare_option(
        30, "The interval in days at which large files are rewritten, to erase even a few deleted rows.", "DAYS"
    )

    @override
    def validate_values(self) -> None:
        for name in ("retain_days", "erase_days"):
            is_in_range = 0 <= getattr(self, name) <= MAX_RETENTION_DAYS
            self.check_option(name, is_in_range, f"a number from 0 to {MAX_RETENTION_DAYS:,}")
