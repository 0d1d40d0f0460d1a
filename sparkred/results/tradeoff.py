"""The trade-off between the cost of a list of columns and its coverage or held-out score."""

from collections.abc import Sequence
from dataclasses import dataclass

from sparkred.results.base import ResultRecord
from sparkred.results.formatting import DisplayTable, format_cost, format_names, format_percent
from sparkred.results.scores import format_score

MAX_TRADEOFF_NAMES_SHOWN = 6


@dataclass(frozen=True)
class TradeoffPoint(ResultRecord):
    """A list of columns, with its cost and its coverage (`reduce`) or held-out score (`evaluate`).

    Attributes:
        columns: The column names. In an evaluation, they are those that most folds selected.
        cost: The total cost, with each group paid once. In an evaluation, it is the mean over the folds.
        coverage: The fraction of the discernible pairs that `columns` discern, in the pair type where it is lowest.
        score: The primary metric of the main model on held-out rows.
        standard_error: The standard error of `score`.
    """

    columns: list[str]
    cost: float
    coverage: float | None = None
    score: float | None = None
    standard_error: float | None = None

    def format_value(self) -> str:
        """Format `score` with its standard error if the point has one, and otherwise `coverage`."""
        if self.score is None:
            return format_percent(self.coverage)
        return format_score(self.score, self.standard_error or 0)


def build_tradeoff_table(points: Sequence[TradeoffPoint], value_name: str) -> DisplayTable:
    """Build the table of `points`, in which `value_name` is "coverage" or the name of the metric."""
    rows = [
        (format_cost(point.cost), point.format_value(), format_names(point.columns, MAX_TRADEOFF_NAMES_SHOWN))
        for point in points
    ]
    return DisplayTable(f"Cost against {value_name}", ["cost", value_name, "columns"], rows)
