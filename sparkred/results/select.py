"""The result of `select`."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import override

from sparkred.results.base import ResultRecord
from sparkred.results.column_table import ColumnListResult
from sparkred.results.columns import SCREENED_OUT_REASON, build_suspects_table
from sparkred.results.formatting import DisplaySection, DisplayTable, format_cost, format_count, format_names


@dataclass(frozen=True)
class SelectStep(ResultRecord):
    """One selected column, with the statistics that support it.

    Attributes:
        attribute: The column name.
        gain: The decrease in squared error that is due to this column, as a fraction of the squared error with no
            columns. The gains of all steps sum to at most 1.
        score: The value that ranked the column against the other candidates of its step, on the scale of `gain`.
        evidence: How clearly the column adds to the earlier ones, in standard errors, corrected for the number of
            columns tried.
        beats_chance: Whether `evidence` exceeds the result's `chance_level`.
        stability: The fraction of 200 resamples in which the column adds to all other selected columns, and adds
            more than its six best alternatives. The scored rows are resampled but the search is not repeated, so
            this is an upper estimate.
        runner_up: The unselected column that would be the best replacement, or None if no column would help. It fits
            in `budget`.
        together_with: The columns with which this one predicts only jointly. They share their gain evenly.
        kept: Whether `keep` names the column.
        cost: What the column adds to the cost of the earlier steps: 0 if its group is already paid, and None without
            `costs`.
    """

    attribute: str
    gain: float
    score: float
    evidence: float
    beats_chance: bool
    stability: float
    runner_up: str | None
    together_with: list[str]
    kept: bool
    cost: float | None = None

    @property
    def reason(self) -> str:
        """The reason why the column was selected, as it appears in `SelectResult.reasons`."""
        if self.kept:
            return "named in --keep"
        if self.together_with:
            return f"together with {format_names(self.together_with)}"
        return "beats chance" if self.beats_chance else "within chance"


@dataclass(frozen=True)
class AttributeSwap(ResultRecord):
    """A change that an update made to a selection.

    Attributes:
        added: The new column. It takes the position of the column that it replaces. It is None if `removed` only
            frees a part of the budget.
        removed: The replaced column, or None if `added` was appended to the list.
        advantage: The improvement due to the change, on the scale of `SelectStep.gain`.
        evidence: `advantage` in standard errors.
        reason: The reason for the change, as text.
    """

    added: str | None
    removed: str | None
    advantage: float
    evidence: float
    reason: str


@dataclass(frozen=True, repr=False, kw_only=True)
class SelectResult(ColumnListResult):
    """The result of `select`: the columns that predict the label.

    It also has the fields of `FitResult` and `ColumnListResult`. `to_pandas()` has one row for each step.

    Attributes:
        selected: The selected columns, best first.
        steps: The statistics of each selected column.
        stopped: The reason why the search ended.
        chance_level: The `evidence` above which a column beats chance: 1.96 standard errors.
        scored_rows: The number of labeled rows in the sample. Duplicates of a record count once.
        measured: Whether the label is a regression target rather than a class.
        swaps: The changes to the list, if this result comes from an update.
    """

    selected: list[str]
    steps: list[SelectStep]
    stopped: str
    chance_level: float
    scored_rows: int
    measured: bool = False
    swaps: list[AttributeSwap] = field(default_factory=list)

    @property
    def chosen(self) -> list[str]:
        """The same list as `selected`. The results of `reduce` and `rules` have this property too."""
        return self.selected

    @override
    def to_records(self) -> Sequence[SelectStep]:
        return self.steps

    @override
    def build_sections(self) -> list[DisplaySection]:
        return [
            build_suspects_table(self.suspects),
            f"Selected {len(self.selected):,} of {format_count(len(self.attributes), 'attribute')}: "
            f"{format_names(self.selected, None)}",
            *self._describe_cost(),
            self._describe_scoring(),
            self._build_steps_table(),
            self.stopped,
            *(swap.reason for swap in self.swaps),
            *self.build_footer_sections(),
        ]

    def _describe_cost(self) -> list[str]:
        if self.cost is None:
            return []
        budget_clause = (
            f", within the budget of {format_cost(self.options['budget'])}" if "budget" in self.options else ""
        )
        return [f"The total cost is {format_cost(self.cost)}{budget_clause}."]

    def _describe_scoring(self) -> str:
        sentences = [
            f"The table has {format_count(self.rows, 'row')} ({self.labelled_rows:,} labeled), "
            f"and the search scored {self.scored_rows:,} of them."
        ]
        if screened_out_count := list(self.left_out.values()).count(SCREENED_OUT_REASON):
            sentences.append(f"Screening excluded {screened_out_count:,} more columns, which the search did not test.")
        if self.measured:
            sentences.append("The label is a regression target.")
        sentences.append(f"Evidence above {self.chance_level:.2f} beats chance.")
        return " ".join(sentences)

    def _build_steps_table(self) -> DisplayTable:
        rows = []
        for step_number, step in enumerate(self.steps, 1):
            statistics = (round(step.gain, 4), round(step.evidence, 2), round(step.stability, 2))
            cost_cells = [] if step.cost is None else [format_cost(step.cost)]
            rows.append((step_number, step.attribute, *cost_cells, *statistics, step.runner_up, step.reason))
        cost_headers = [] if self.cost is None else ["cost"]
        headers = ["step", "attribute", *cost_headers, "gain", "evidence", "stability", "runner-up", "reason"]
        return DisplayTable("Steps", headers, rows)
