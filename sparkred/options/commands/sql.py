"""The parameters of the `sql` command."""

from dataclasses import KW_ONLY, dataclass
from typing import override

from sparkred.options.base import PathOrUri, declare_option
from sparkred.options.commands.base import Command, InMemoryInput


@dataclass(frozen=True, eq=False, repr=False)
class SqlCommand(Command):
    """Export a rule list as a SQL CASE expression."""

    result: PathOrUri | InMemoryInput
    _: KW_ONLY
    dialect: str = declare_option(
        "spark", "The database that will run the expression.", choices=["spark", "duckdb", "postgresql"]
    )
    outcome: str | None = declare_option(
        None,
        "The output column of `predict` that the expression computes. Default: the prediction.",
        choices=["prediction", "rule", "confidence", "probability"],
    )
    probability: str | None = declare_option(None, "Compute the probability of this class instead.", "CLASS")

    @override
    def validate_values(self) -> None:
        is_consistent = self.probability is None or self.outcome in (None, "probability")
        self.check_option("outcome", is_consistent, "omitted, because --probability is set")
