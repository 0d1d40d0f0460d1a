"""Options that determine a reduct, a selection or a rule list. A `Model` stores them."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import override

from sparkred.errors import InputError
from sparkred.options.base import (
    CostsInput,
    NameList,
    OptionGroup,
    WeightMapping,
    declare_option,
    format_flag,
    to_exact_fraction,
)
from sparkred.options.columns import ColumnOptions, RadiusOptions
from sparkred.options.methods import DEFAULT_METHOD, REDUCT_METHODS, MethodSpec

MAX_EXACT_SEARCH_ROWS = 200_000
MIN_SAMPLE_ROWS = 100
BALANCED_CLASS_WEIGHT = ("balanced",)  # the parsed value of --class-weight balanced
# For `iter_inapplicable_options` of commands that never score a column.
SCORING_ONLY_OPTIONS = [(name, "when no column is scored as a predictor of the label") for name in ("group", "weight")]
COSTS_HELP = (
    "Prefer cheap columns, by this table with the columns `column`, `cost` and optionally `group`. The columns of a "
    "group have one cost, which is paid once. Every attribute needs a cost >= 0. Names may be globs: an exact name "
    "takes precedence over a glob, and an earlier glob over a later one."
)


@dataclass(frozen=True, kw_only=True)
class BudgetOptions(OptionGroup):
    """The cost of each column, and the limit on the cost of a selection."""

    costs: CostsInput | None = declare_option(None, COSTS_HELP, "FILE")
    budget: float | None = declare_option(
        None, "The maximum total cost of the selected columns, in the unit of --costs. Default: no limit.", "COST"
    )

    @override
    def validate_values(self) -> None:
        self.check_option("budget", self.budget is None or 0 <= self.budget < math.inf, "a finite number >= 0")
        if self.budget is not None and self.costs is None:
            raise InputError("--budget requires the cost of each column. Pass --costs FILE.")


@dataclass(frozen=True, kw_only=True)
class NeighborhoodOptions(OptionGroup):
    """The shape of a row's neighborhood, and the fraction of other classes that it may contain."""

    precision: float = declare_option(
        0.0,
        "The fraction of a row's neighborhood that may belong to other classes while the row still counts in a "
        "class's lower approximation. Applies to neighborhoods only.",
    )
    metric: str = declare_option(
        "chebyshev",
        "The distance that defines a neighborhood. Under `chebyshev`, neighbors differ by at most the radius in every "
        "numeric attribute. Under `euclidean`, the squares of those differences, each divided by its radius, must "
        "also sum to at most 1. Applies to neighborhoods only.",
        choices=["chebyshev", "euclidean"],
    )

    @override
    def validate_values(self) -> None:
        self.check_option("precision", 0 <= self.precision < 0.5, "a fraction >= 0 and < 0.5")


@dataclass(frozen=True, kw_only=True)
class ReduceOptions(NeighborhoodOptions, RadiusOptions, ColumnOptions):
    """All options that determine a reduct."""

    method: str = declare_option(
        DEFAULT_METHOD, "The reduction method, which defines what the reduct preserves.", choices=REDUCT_METHODS
    )
    search: str = declare_option(
        "auto",
        "How candidate attributes are ranked: `exact` counts all pairs of rows, `guided` uses a sample of pairs, and "
        f"`auto` is exact up to {MAX_EXACT_SEARCH_ROWS:,} rows. Only the methods informed, widar and semi-d have a "
        "guided search.",
        choices=["auto", "exact", "guided"],
    )
    coverage: float = declare_option(
        1.0,
        "The fraction of the discernible pairs of each type, labeled and unlabeled, that the reduct must discern. "
        "Applies to the methods informed, widar and semi-d.",
    )
    seed: int = declare_option(0, "The random seed for the samples that find predictors and guide the search.")
    costs: CostsInput | None = declare_option(None, COSTS_HELP, "FILE")

    @override
    def validate_values(self) -> None:
        self.check_option("coverage", 0 < self.coverage <= 1, "a fraction > 0 and <= 1, such as 0.999")
        self.check_minimum("seed", 0)
        self._reject_unsupported_options()

    def _reject_unsupported_options(self) -> None:
        """Raise `InputError` for a method-specific option that is in use, but that `method` does not support."""
        is_used_by_name = {
            "coverage": self.coverage != 1,
            "search": self.search == "guided",
            "precision": self.precision != 0,
            "metric": self.metric != "chebyshev",
            "unlabelled": self.unlabelled,
        }
        for name, is_used in is_used_by_name.items():
            supporting_methods = [method for method, spec in REDUCT_METHODS.items() if name in spec.supported_options]
            if is_used and self.method not in supporting_methods:
                argument = format_flag(name) if name == "unlabelled" else f"{format_flag(name)} {getattr(self, name)}"
                raise InputError(
                    f"{argument} does not apply to --method {self.method}. "
                    f"Omit it, or use --method {supporting_methods[0]}."
                )

    @override
    def iter_inapplicable_options(self) -> Iterator[tuple[str, str]]:
        if self.method_spec.default_delta is not None:
            yield "lambda_", f"to --method {self.method}, whose radius is --delta and is not derived from the data"

    def iter_inapplicable_search_options(self) -> Iterator[tuple[str, str]]:
        """Yield the options that the reduct search ignores, for commands that do no other sampling or scoring."""
        if self.method_spec.keeps_predictors:
            return
        yield from SCORING_ONLY_OPTIONS
        if "search" not in self.method_spec.supported_options or (self.search == "exact" and self.costs is None):
            yield "seed", f"to an exact search with --method {self.method}, which draws no sample"

    @property
    def method_spec(self) -> MethodSpec:
        """The specification of `method`."""
        return REDUCT_METHODS[self.method]

    @property
    @override
    def uses_neighborhoods(self) -> bool:
        return self.method_spec.preserves_positive_region

    @property
    @override
    def fixed_delta(self) -> float | None:
        return self.method_spec.default_delta if self.delta is None else self.delta

    def is_guided(self, row_count: int) -> bool:
        """Return whether the search on a table of `row_count` rows ranks candidates on a sample of pairs."""
        is_auto_guided = self.search == "auto" and row_count > MAX_EXACT_SEARCH_ROWS
        return "search" in self.method_spec.supported_options and (is_auto_guided or self.search == "guided")


@dataclass(frozen=True, kw_only=True)
class SelectOptions(BudgetOptions, ColumnOptions):
    """All options that determine a feature selection."""

    top: int | None = declare_option(
        None,
        "The number of columns to select, including those of --keep. Default: every column that predicts better than "
        "chance and adds at least 0.2% to what the list explains; there may be none.",
        "K",
    )
    sample: int | None = declare_option(
        None,
        "The number of labeled rows on which columns are scored. In a larger table, a rare class gets up to half of an "
        "equal share of the sample, so it weighs more than in the table. The neighbor model and the interaction search "
        "use at most 4,096 rows regardless. Default: 32,768, decreasing above 512 columns to a minimum of 8,192.",
        "ROWS",
    )
    seed: int = declare_option(0, "The random seed for the sample of rows.")

    @override
    def validate_values(self) -> None:
        self.check_minimum("top", 1)
        self.check_minimum("sample", MIN_SAMPLE_ROWS)
        self.check_minimum("seed", 0)

    @override
    def validate_label_options(self) -> None:
        if self.label is None:
            raise InputError("`select` requires a label column to predict. Pass --label COL, or use `reduce`.")


@dataclass(frozen=True, kw_only=True)
class RuleConstraints(OptionGroup):
    """Limits on the length of a rule list, and on each rule other than the default rule."""

    max_rules: int | None = declare_option(
        None,
        "The maximum number of rules, not counting the default rule. The rules that gain least are dropped, and the "
        "others are refitted. Default: no limit.",
        "N",
    )
    max_conditions: int | None = declare_option(
        None, "The maximum number of conditions in a rule. Default: 10, or no limit for certain rules.", "N"
    )
    min_support: int = declare_option(
        1, "The minimum number of rows of its own class that a rule, other than the default rule, must match.", "ROWS"
    )
    min_confidence: float = declare_option(
        0.0,
        "The minimum fraction of the rows matched by a rule, other than the default rule, that must be of its class.",
        "FRACTION",
    )

    @override
    def validate_values(self) -> None:
        for name in ("max_rules", "max_conditions", "min_support"):
            self.check_minimum(name, 1)
        self.check_option("min_confidence", 0 <= self.min_confidence <= 1, "a fraction from 0 to 1, such as 0.9")

    def is_satisfied_by(self, support: float, matched: float) -> bool:
        """Return whether a rule that matches `matched` rows, `support` of them of its class, meets both minimums."""
        is_confident = not self.min_confidence or support >= to_exact_fraction(self.min_confidence) * matched
        return support >= self.min_support and is_confident


def parse_class_weights(class_weight: NameList) -> dict[str, float]:
    """Return the weight of each class that the CLASS=WEIGHT entries of `class_weight` name. `balanced` names none.

    Raises:
        InputError: An entry is malformed, its weight is not a finite number > 0, or it repeats a class.
    """
    weights: dict[str, float] = {}
    if class_weight == BALANCED_CLASS_WEIGHT:
        return weights
    for entry in class_weight:
        name, separator, weight_text = entry.rpartition("=")
        try:
            weight = float(weight_text)
        except ValueError:
            weight = math.nan
        if not separator or not 0 < weight < math.inf:
            raise InputError(
                "--class-weight must be 'balanced', or CLASS=WEIGHT entries with finite weights > 0 such as "
                f"'fraud=20', got {entry!r}."
            )
        if name in weights:
            raise InputError(f"--class-weight names {name!r} twice. Give each class one weight.")
        weights[name] = weight
    return weights


@dataclass(frozen=True, kw_only=True)
class ClassWeightOptions(OptionGroup):
    """The cost of misclassifying a row of each class."""

    class_weight: NameList | WeightMapping = declare_option(
        (),
        "The cost of misclassifying a row of each class, by which the predicted class is chosen. `balanced` gives "
        "every class the same total weight. Otherwise list CLASS=WEIGHT entries, or pass a mapping in Python; a class "
        "that is not listed has the weight 1. Default: 1 for every class, or `balanced` for a rule list that would "
        "otherwise predict one class for every row.",
        "WEIGHTS",
    )

    @override
    def validate_values(self) -> None:
        parse_class_weights(self.class_weight)


@dataclass(frozen=True, kw_only=True)
class RuleOptions(ClassWeightOptions, RuleConstraints, ColumnOptions):
    """All options that determine a rule list."""

    attributes: NameList | None = declare_option(None, "The columns that rules may test. Default: all.", "COLS")
    certain: bool = declare_option(False, "Learn only rules that no row contradicts, whatever its missing values are.")
    sample: int | None = declare_option(
        None, "The number of rows from which rules are learned. Default: 65,536, or fewer on a wide table.", "ROWS"
    )
    seed: int = declare_option(0, "The random seed for the sample of rows.")

    @override
    def validate_values(self) -> None:
        self.check_minimum("sample", MIN_SAMPLE_ROWS)
        self.check_minimum("seed", 0)
        self.check_option("attributes", self.attributes != (), "at least one column")

    @override
    def iter_inapplicable_options(self) -> Iterator[tuple[str, str]]:
        yield "keep", "to rules; --attributes names the columns that they may test"
        if self.certain:
            for name in ("class_weight", "group", "weight", "min_confidence", "sample", "seed"):
                yield name, "to certain rules"
