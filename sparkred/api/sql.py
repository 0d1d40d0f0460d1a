"""The public function `sql`, which exports a learned rule list."""

from sparkred.api.dispatch import define_public_function, run_command
from sparkred.api.loading import load_rules
from sparkred.induction.prediction import build_outcome_table
from sparkred.induction.sql import build_case_expression
from sparkred.induction.sql_dialects import SQL_DIALECTS
from sparkred.options.base import PathOrUri
from sparkred.options.commands import InMemoryInput, SqlCommand
from sparkred.results.sql import SqlResult


@define_public_function(SqlCommand)
def sql(
    result: PathOrUri | InMemoryInput,
    *,
    dialect: str = "spark",
    outcome: str | None = None,
    probability: str | None = None,
) -> SqlResult:
    """Export the rule list in `result` as a SQL `CASE` expression that computes the same values as `predict`.

    Returns:
        A `SqlResult`, whose `sql` is the text of the expression.

    Raises:
        InputError: `result` is unreadable or has no rules, or an option is invalid.

    Examples:
        >>> import sparkred
        >>> result = sparkred.rules({"age": [20, 30, 60, 70] * 9, "y": ["no", "no", "yes", "yes"] * 9}, label="y")
        >>> sparkred.sql(result, dialect="postgresql")
        CASE
          WHEN "age" <= 50 THEN 'no'
          ELSE 'yes'
        END
    """
    return run_command(SqlCommand, _run_sql, locals())


def _run_sql(command: SqlCommand) -> SqlResult:
    result = load_rules(command.result)
    outcome = command.outcome or ("prediction" if command.probability is None else "probability")
    outcomes = build_outcome_table(result, command.probability)[outcome].combine_chunks()
    return SqlResult(build_case_expression(result, SQL_DIALECTS[command.dialect], outcomes), command.dialect)
