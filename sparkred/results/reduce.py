"""The results of `reduce`: a reduct, or the estimate of a dry run."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn, override

from sparkred.options.methods import REDUCT_METHODS
from sparkred.results.base import CommandResult, ResultRecord
from sparkred.results.column_table import ColumnListResult
from sparkred.results.columns import build_suspects_table
from sparkred.results.formatting import (
    DisplaySection,
    DisplayTable,
    format_cost,
    format_count,
    format_duration,
    format_names,
    format_percent,
)
from sparkred.results.tradeoff import TradeoffPoint, build_tradeoff_table

PAIR_COUNT_FIELDS = ("pairs", "kinds", "conflicting_pairs")  # estimated together, or not at all
CONFIDENCE_LEVEL = 0.999  # of every bound that is computed from a sample
BYTES_PER_GIGABYTE = 2**30
PAIR_TYPE_DISPLAY_NAMES = {"labelled": "labeled", "unlabelled": "unlabeled"}


@dataclass(frozen=True)
class ReduceStep(ResultRecord):
    """One step of forward selection. A field that does not apply to the method is None.

    Attributes:
        attribute: The attribute that the step added.
        gain: The number of pairs that `attribute` discerns and the earlier attributes do not.
        coverage: The fraction of all discernible pairs that the attributes up to this step discern.
        labelled_coverage: The same fraction for labeled pairs only.
        unlabelled_coverage: The same fraction for unlabeled pairs only.
        positive_rows: The size of the positive region under the attributes up to this step.
        estimated: Whether the step was chosen on a sample.
    """

    attribute: str
    gain: int | None = None
    coverage: float | None = None
    labelled_coverage: float | None = None
    unlabelled_coverage: float | None = None
    positive_rows: int | None = None
    estimated: bool = False


@dataclass(frozen=True)
class PairCoverageInfo(ResultRecord):
    """The reduct's coverage of one pair type, labeled or unlabeled.

    Attributes:
        pairs: The number of pairs of this type that all attributes together discern.
        missed: The number of those pairs that the reduct does not discern.
        coverage: The fraction of `pairs` that the reduct discerns, or None if `pairs` is 0.
        coverage_bound: A lower bound on `coverage` with 99.9% confidence. It is set only if a guided search ended on
            the sample.
    """

    pairs: int
    missed: int
    coverage: float | None
    coverage_bound: float | None = None


@dataclass(frozen=True)
class WitnessInfo(ResultRecord):
    """A witness: two rows that only one attribute of the reduct discerns, which proves that it is needed.

    Attributes:
        rows: The ids of the two rows, or their 0-based positions if the table has no id column.
        values: The attribute's value in each of the two rows.
    """

    rows: list[Any]
    values: list[Any]


@dataclass(frozen=True, repr=False, kw_only=True)
class ReduceResult(ColumnListResult):
    """The result of `reduce`: a reduct, the steps that found it, and the proof that each attribute is needed.

    It also has the fields of `ColumnListResult`. A field that does not apply to the method is None or empty.
    `to_pandas()` has one row for each attribute that the search started from, and then one for each step. It has the
    fields of `ReduceStep`, and the columns `in_reduct`, `reason` and `source`. The source is `predictor`,
    `unconfirmed`, `step`, or `initial` for any other attribute that the search started from.

    Attributes:
        reduct: The attributes of the reduct, in the order selected.
        predictors: The attributes that are in the reduct because they predict the label.
        unconfirmed: The best-ranked attributes that are in the reduct because the labels are too few to confirm or
            reject them. They are not predictors, and may be noise.
        started_from: What the search started from, and why. It is empty in a result that release 0.2.0 saved.
        steps: The steps of forward selection, before pruning.
        pruned: The attributes that forward selection added and pruning removed.
        stopped: The reason why forward selection ended.
        method: The reduction method.
        search: The search strategy, `exact` or `guided`.
        delta: The radius of the numeric attributes in scaled units, or None if there is no numeric attribute.
        estimated: The names of the fields that come from a sample. All other fields are exact.
        is_estimate: Whether the reduct itself comes from a sample, because a guided search ended on it.
        pairs: The number of discernible pairs, which is `|Dis(C)|` for the set C of all attributes.
        kinds: The coverage of each pair type, under the keys `labelled` and `unlabelled`.
        conflicting_pairs: The number of pairs with different labels that no attribute discerns.
        witnesses: For each attribute of the reduct, two rows that only it discerns.
        positive_rows: The size of the positive region under the reduct B, which is `|POS(B)|`.
        positive_rows_of_all: The size of the positive region under all attributes.
        positive_rows_without: For each attribute of the reduct, the size of the positive region without it.
        dependency: `positive_rows` as a fraction of the rows that are not excluded.
        outvoted_rows: The number of rows that lie in the lower approximation of a class other than their own.
        excluded_rows: The number of rows that are in no region, because they are unlabeled or have no value for any
            attribute.
        tradeoff: With `costs`, the cheapest sets found for several coverages in ascending order of cost, and then the
            reduct. Only the reduct must contain the predictors. It is empty after an update, and for a method that
            preserves the positive region.
    """

    reduct: list[str]
    predictors: list[str] = field(default_factory=list)
    unconfirmed: list[str] = field(default_factory=list)
    started_from: str = ""
    steps: list[ReduceStep]
    pruned: list[str]
    stopped: str
    method: str
    search: str
    delta: float | None
    estimated: list[str]
    is_estimate: bool = False
    pairs: int | None = None
    kinds: dict[str, PairCoverageInfo] = field(default_factory=dict)
    conflicting_pairs: int | None = None
    witnesses: dict[str, WitnessInfo] = field(default_factory=dict)
    positive_rows: int | None = None
    positive_rows_of_all: int | None = None
    positive_rows_without: dict[str, int] = field(default_factory=dict)
    dependency: float | None = None
    outvoted_rows: int | None = None
    excluded_rows: int | None = None
    tradeoff: list[TradeoffPoint] = field(default_factory=list)

    @property
    def chosen(self) -> list[str]:
        """The same list as `reduct`. The results of `select` and `rules` have this property too."""
        return self.reduct

    @override
    def to_records(self) -> Sequence[dict[str, Any]]:
        sources = {step.attribute: "step" for step in self.steps}
        initial_steps = [ReduceStep(name) for name in self.reduct if name not in sources]
        sources |= dict.fromkeys(self.predictors, "predictor") | dict.fromkeys(self.unconfirmed, "unconfirmed")
        return [
            {
                **step.to_dict(),
                "in_reduct": step.attribute in self.reduct,
                "source": sources.get(step.attribute, "initial"),
                "reason": self.reasons.get(step.attribute),
            }
            for step in [*initial_steps, *self.steps]
        ]

    @override
    def build_sections(self) -> list[DisplaySection]:
        delta_clause = "" if self.delta is None else f" and delta {self.delta:.4g}"
        return [
            build_suspects_table(self.suspects),
            f"The reduct has {len(self.reduct):,} of {format_count(len(self.attributes), 'attribute')}: "
            f"{format_names(self.reduct, None)}",
            self._describe_cost(),
            build_tradeoff_table(self.tradeoff, "estimated coverage" if "tradeoff" in self.estimated else "coverage"),
            f"The table has {format_count(self.rows, 'row')} ({self.labelled_rows:,} labeled). "
            f"The method is {self.method}, with {self.search} search{delta_clause}.",
            *describe_starting_attributes(self.started_from, self.predictors, self.unconfirmed),
            self._build_steps_table(),
            self.stopped,
            f"Pruning removed {format_names(self.pruned) if self.pruned else 'no attribute'}.",
            *self.describe_guarantees(),
            self._build_witnesses_table(),
            DisplayTable(
                "Positive region without each attribute",
                ["attribute", "positive rows without it"],
                list(self.positive_rows_without.items()),
            ),
            *self.build_footer_sections(),
        ]

    @property
    def has_estimated_counts(self) -> bool:
        """Whether `pairs` and `conflicting_pairs` come from a sample. The reduct is proven unless `is_estimate`."""
        return "pairs" in self.estimated

    def describe_guarantees(self) -> list[str]:
        """Return paragraphs on what the reduct preserves: pair coverage, conflicts and the positive region."""
        qualifier = "about " if self.has_estimated_counts else ""
        coverage_qualifier = "about " if self.is_estimate else ""
        paragraphs = []
        for pair_type, info in self.kinds.items():
            if not info.pairs:
                continue
            pair_count = format_count(info.pairs, f"discernible {PAIR_TYPE_DISPLAY_NAMES[pair_type]} pair")
            coverage = f"{coverage_qualifier}{format_percent(info.coverage)}"
            paragraph = f"The reduct discerns {coverage} of {qualifier}{pair_count}."
            if self.is_estimate:
                lower_bound = format_percent(info.coverage_bound)
                paragraph += f" The coverage is at least {lower_bound}, with {CONFIDENCE_LEVEL:.1%} confidence."
            paragraphs.append(paragraph)
        if self.conflicting_pairs:
            radius_cause = "the radius is too wide (lower --delta) or " if self.delta else ""
            paragraphs.append(
                f"No attribute discerns {qualifier}{format_count(self.conflicting_pairs, 'pair')} with different "
                f"labels. If that number is high, {radius_cause}the labels conflict "
                "(`sparkred regions` finds the rows)."
            )
        if self.positive_rows is not None:
            paragraphs.append(
                f"The positive region has {format_count(self.positive_rows, 'row')} ({self.positive_rows_of_all:,} "
                f"under all attributes), and the dependency is {format_percent(self.dependency)}. "
                + describe_outvoted_and_excluded_rows(self.outvoted_rows or 0, self.excluded_rows or 0)
            )
        return paragraphs

    def _describe_cost(self) -> str:
        """Return a paragraph with the cost of the reduct, and of each attribute that it has regardless of cost."""
        if self.cost is None:
            return ""
        paragraph = f"The reduct costs {format_cost(self.cost)}."
        forced_names = sorted([*self.predictors, *self.unconfirmed], key=self.column_costs.__getitem__, reverse=True)
        if prices := [f"{name} ({format_cost(cost)})" for name in forced_names if (cost := self.column_costs[name])]:
            paragraph += (
                f" The informed method keeps these attributes whatever they cost: {format_names(prices)}. "
                "Pass --method widar to minimize only the cost, or --ignore to exclude a column."
            )
        elif not REDUCT_METHODS[self.method].keeps_predictors:
            paragraph += (
                " It is chosen to discern rows cheaply, and may omit columns that predict the label. To keep those, "
                "pass --method informed. To buy prediction within a budget, use `sparkred select --budget`."
            )
        return paragraph

    def _build_steps_table(self) -> DisplayTable:
        """Build the table of steps, with only the columns that apply to the method."""
        columns: dict[str, Sequence[Any]] = {
            "step": range(1, len(self.steps) + 1),
            "attribute": [step.attribute for step in self.steps],
        }
        if self.pairs is not None:
            columns["gain"] = [step.gain for step in self.steps]
            columns["coverage"] = [format_percent(step.coverage) for step in self.steps]
        has_both_pair_types = sum(info.pairs > 0 for info in self.kinds.values()) == len(PAIR_TYPE_DISPLAY_NAMES)
        if has_both_pair_types:
            columns["labeled"] = [format_percent(step.labelled_coverage) for step in self.steps]
            columns["unlabeled"] = [format_percent(step.unlabelled_coverage) for step in self.steps]
        if self.positive_rows is not None:
            columns["positive rows"] = [step.positive_rows for step in self.steps]
        columns[""] = ["estimated" if step.estimated else "" for step in self.steps]
        return DisplayTable("Steps", list(columns), list(zip(*columns.values(), strict=True)))

    def _build_witnesses_table(self) -> DisplayTable:
        rows = [
            (name, format_names(witness.rows), format_names(witness.values)) for name, witness in self.witnesses.items()
        ]
        headers = ["attribute", "ids" if self.id else "rows (0-based)", "values"]
        return DisplayTable("Witnesses (two rows that only this attribute discerns)", headers, rows)


def describe_starting_attributes(started_from: str, predictors: list[str], unconfirmed: list[str]) -> list[str]:
    """Return the paragraph `started_from`, and one each that lists any `predictors` and `unconfirmed` attributes."""
    paragraphs = [started_from] if started_from else []
    if predictors:
        paragraphs.append(f"These attributes predict the label: {format_names(predictors, None)}.")
    if unconfirmed:
        paragraphs.append(f"These attributes are unconfirmed: {format_names(unconfirmed, None)}.")
    return paragraphs


def describe_outvoted_and_excluded_rows(outvoted_count: int, excluded_count: int) -> str:
    """Return a sentence that reports `outvoted_count` outvoted rows and `excluded_count` rows in no region."""
    return (
        f"The table has {format_count(outvoted_count, 'outvoted row')}, and "
        f"{format_count(excluded_count, 'unlabeled or empty row')} in no region."
    )


@dataclass(frozen=True, repr=False)
class DryRunEstimate(CommandResult):
    """The result of `reduce` or `select` with `dry_run`: the estimated cost of the search.

    Attributes:
        rows: The number of rows in the table.
        attributes: The number of attributes.
        search: The search that the estimate is for: `exact` or `guided`, or `sampled` for `select`.
        estimated_seconds: The estimated run time. Strongly related columns make a search take longer.
        estimated_bytes: The estimated memory of each process.
        advice: Text that names an option that would reduce the cost. It may be empty.
    """

    rows: int
    attributes: int
    search: str
    estimated_seconds: float
    estimated_bytes: int
    advice: str

    def __getattr__(self, name: str) -> NoReturn:
        """Raise an `AttributeError` that explains why the field `name` is absent.

        This method also lets type checkers accept `result.reduct` on the type `ReduceResult | DryRunEstimate`.
        """
        raise AttributeError(f"A dry run only estimates, so its result has no {name!r}. Call again without dry_run.")

    @override
    def build_sections(self) -> list[DisplaySection]:
        table_size = f"{format_count(self.rows, 'row')} x {format_count(self.attributes, 'attribute')}"
        gigabytes = self.estimated_bytes / BYTES_PER_GIGABYTE
        return [
            f"The {self.search} search on {table_size} needs roughly {format_duration(self.estimated_seconds)} and "
            f"{gigabytes:.1f} GB per process. It takes longer if columns are strongly related.",
            self.advice,
        ]
