"""The parameters of the commands that search for, verify or evaluate a set of attributes or a rule list."""

from collections.abc import Iterator
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar, override

from sparkred.errors import InputError
from sparkred.options.base import CostsInput, NameList, PathOrUri, declare_option
from sparkred.options.columns import RadiusOptions
from sparkred.options.commands.base import (
    AttributeSetOptions,
    DryRunOptions,
    InMemoryInput,
    NewStateOptions,
    TableCommand,
)
from sparkred.options.methods import (
    DEFAULT_METHOD,
    DEFAULT_METHOD_WITH_COSTS,
    REDUCT_METHODS,
    SELECT_METHOD,
    MethodSpec,
    get_default_method,
)
from sparkred.options.model import (
    COSTS_HELP,
    SCORING_ONLY_OPTIONS,
    BudgetOptions,
    ClassWeightOptions,
    ReduceOptions,
    RuleConstraints,
    RuleOptions,
    SelectOptions,
)
from sparkred.options.read import ReadOptions
from sparkred.options.runtime import RuntimeOptions

SEED_LIMIT = 2**32  # scikit-learn rejects larger seeds


@dataclass(frozen=True, kw_only=True)
class ReductSearchOptions(ReduceOptions):
    """The options of a command that only searches for or verifies a reduct. Its default method depends on `costs`."""

    method: str = declare_option(
        None,
        "The reduction method, which defines what the reduct preserves. "
        f"Default: {DEFAULT_METHOD}, or {DEFAULT_METHOD_WITH_COSTS} if --costs is set.",
        choices=REDUCT_METHODS,
    )

    iter_inapplicable_options = ReduceOptions.iter_inapplicable_search_options

    @override
    def _resolve_dependent_defaults(self) -> None:
        object.__setattr__(self, "method", self.method or get_default_method(self.costs is not None))


@dataclass(frozen=True, eq=False, repr=False)
class ReduceCommand(TableCommand, DryRunOptions, NewStateOptions, ReductSearchOptions):
    """Find a reduct."""


@dataclass(frozen=True, eq=False, repr=False)
class VerifyCommand(TableCommand, ReductSearchOptions, AttributeSetOptions):
    """Check whether a set of attributes is a reduct."""


@dataclass(frozen=True, eq=False, repr=False)
class ReductsCommand(TableCommand, RadiusOptions):
    """Find the core, and list the reducts."""

    costs: CostsInput | None = declare_option(None, COSTS_HELP, "FILE")
    _: KW_ONLY
    preserve: str = declare_option(
        "pairs",
        "What a reduct must preserve: every discernible pair of rows, the positive region, or each row's generalized "
        "decision (the set of classes in its neighborhood). The last is limited to 2,000 pairs of classes that occur "
        "together in neighborhoods.",
        choices=["pairs", "positive-region", "generalized-decision"],
    )
    limit: int = declare_option(100, "The maximum number of reducts to list. Use 1 for just a smallest one.", "N")
    time_limit: float = declare_option(
        30.0,
        "Stop searching at most this many seconds after the table is read, and return the best reducts found, marked "
        "as not proven. Use inf for no limit. The core and one reduct are always found, and a running pass over the "
        "table is completed.",
        "SECONDS",
    )

    @override
    def validate_values(self) -> None:
        self.check_minimum("limit", 1)
        self.check_option("time_limit", self.time_limit > 0, "a number of seconds > 0, or inf for no limit")
        if self.preserve != "pairs" and self.label is None:
            raise InputError(f"--preserve {self.preserve} requires a label column. Pass --label COL.")

    @override
    def iter_inapplicable_options(self) -> Iterator[tuple[str, str]]:
        yield from SCORING_ONLY_OPTIONS


@dataclass(frozen=True, eq=False, repr=False)
class SelectCommand(TableCommand, DryRunOptions, NewStateOptions, SelectOptions):
    """Select the columns that best predict the label."""


@dataclass(frozen=True, eq=False, repr=False)
class RulesCommand(TableCommand, NewStateOptions, RuleOptions):
    """Learn if-then rules."""

    _: KW_ONLY
    result: PathOrUri | InMemoryInput | None = declare_option(
        None,
        "Let rules test only the columns of this saved reduct, selection or state. Its label and read options apply "
        "too.",
        "PATH",
    )

    @override
    def iter_inapplicable_options(self) -> Iterator[tuple[str, str]]:
        if self.result is not None:
            yield "attributes", "together with --result, which also names the columns"


@dataclass(frozen=True, eq=False, repr=False)
class EvaluateCommand(TableCommand, BudgetOptions, ClassWeightOptions, RuleConstraints, ReduceOptions):
    """Cross-validate models on the columns that a method selects."""

    _: KW_ONLY
    method: str = declare_option(
        None,
        "The method that selects the columns in each fold. "
        f"Default: select if --top or --costs is set or the label is a regression target, else {DEFAULT_METHOD}.",
        choices=[*REDUCT_METHODS, SELECT_METHOD],
    )
    seed: int = declare_option(0, "The random seed for the sample of rows, the folds, the method and the tree models.")
    top: int | None = declare_option(
        None, "Use K columns: those of `sparkred select --top K`, or the first K of a reduct.", "K"
    )
    attributes: NameList | None = declare_option(
        None, "A rival list of columns, which is scored alongside the columns that the method selects.", "COLS"
    )
    time: str | None = declare_option(
        None,
        "Split the rows by this time column, so that each fold trains on earlier rows and is scored on later ones. It "
        "may contain numbers, dates, or ISO text such as 2024-01. Equal times stay in one period, so there may be "
        "fewer periods than folds, and rows without a time are not used. The column is not an attribute unless "
        "--keep, --attributes, --numeric or --categorical names it.",
        "COL",
    )
    test: PathOrUri | InMemoryInput | None = declare_option(
        None, "Train on the input table, and score on this table, which is read with the same options.", "DATA"
    )
    folds: int = declare_option(5, "The number of cross-validation folds.", "N")
    max_rows: int = declare_option(
        10_000, "Sample at most this many labeled rows, as many unlabeled rows, and as many rows of --test.", "N"
    )

    # False if `method` is a default, which a regression target may still change. Set during construction.
    has_explicit_method: ClassVar[bool] = True

    @override
    def _resolve_dependent_defaults(self) -> None:
        if self.method is None:
            object.__setattr__(self, "has_explicit_method", False)
            implies_select = self.top is not None or self.costs is not None
            object.__setattr__(self, "method", SELECT_METHOD if implies_select else DEFAULT_METHOD)

    @override
    def validate_values(self) -> None:
        if self.label is None:
            raise InputError("`evaluate` requires a label column. Pass --label COL.")
        if self.time is not None and self.test is not None:
            raise InputError("--time and --test both define the held-out rows. Pass only one of them.")
        self.check_option("attributes", self.attributes != (), "at least one column")
        if self.method == SELECT_METHOD:
            self.reject_options_if_set((name, "to --method select") for name in RadiusOptions.get_field_names())
        else:
            self.reject_options_if_set([("budget", f"to --method {self.method}, but only to --method select")])
        self.check_minimum("top", 1)
        self.check_minimum("folds", 2)
        self.check_option("max_rows", self.max_rows >= self.folds, f"at least the number of folds ({self.folds})")
        self.check_option("seed", self.seed < SEED_LIMIT, "an integer < 2^32")

    @property
    @override
    def method_spec(self) -> MethodSpec:
        """The specification of `method`. For `select`, that of the default method, whose radii profile the table."""
        return REDUCT_METHODS[DEFAULT_METHOD if self.method == SELECT_METHOD else self.method]

    def get_evaluation_options(self) -> dict[str, Any]:
        """Return the non-default options, other than the tables and the read and runtime options."""
        excluded_names = {"data", "test", *RuntimeOptions.get_field_names(), *ReadOptions.get_field_names()}
        return self.get_non_default_values([name for name in self.get_field_names() if name not in excluded_names])
