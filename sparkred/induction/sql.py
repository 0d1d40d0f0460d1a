"""Export rules as a SQL `CASE` expression that computes what `predict` does."""

import pyarrow as pa

from sparkred.induction.domains import get_fitted_schema
from sparkred.induction.prediction import to_rule_values
from sparkred.induction.sql_dialects import SqlDialect, format_membership
from sparkred.induction.sql_text import TextPredicateBuilder
from sparkred.io.read_spec import ReadSpec
from sparkred.io.text.type_inference import parse_null_sentinels
from sparkred.io.types import STRING, is_numeric_or_temporal
from sparkred.options.read import ReadOptions
from sparkred.results.rules import RuleCondition, RulesResult


class ConditionFormatter:
    """Formats the conditions of the rules in `result` as predicates in `dialect`."""

    def __init__(self, result: RulesResult, dialect: SqlDialect) -> None:
        read_spec = ReadSpec(ReadOptions.from_stored(result.read_options, {}))
        self._dialect = dialect
        self._schema = get_fitted_schema(result)
        self._parse_specs = read_spec.build_parse_specs([*result.types, *result.left_out])
        self._text_builders = {
            name: TextPredicateBuilder(name, fitted, self._parse_specs[name], dialect)
            for name, fitted in self._schema.items()
            if fitted.data_type == STRING
        }

    def _format_column(self, name: str) -> str:
        """Return the column `name`, rounded to float32 if the rules were learned from such numbers."""
        column = self._dialect.quote_identifier(name)
        return f"CAST({column} AS REAL)" if self._schema[name].is_float32 else column

    def format_condition(self, condition: RuleCondition) -> str:
        """Return a predicate that is true for the rows that satisfy `condition`."""
        name = condition.attribute
        column = self._format_column(name)
        data_type = self._schema[name].data_type
        if condition.values is not None:
            if data_type == STRING:
                return self._text_builders[name].format_category_predicate(map(str, condition.values))
            literals = [self._dialect.format_literal(value, data_type) for value in condition.values]
            return format_membership(column, literals)
        missing_predicates = self._format_missing_predicates(condition)
        if condition.missing:
            return f"({' OR '.join([f'{column} IS NULL', *missing_predicates])})"
        predicates = [
            f"{column} {operator} {self._dialect.format_literal(threshold, data_type, is_threshold=True)}"
            for operator, threshold in ((">", condition.above), ("<=", condition.at_most))
            if threshold is not None
        ]
        if not predicates:
            predicates.append(f"{column} IS NOT NULL")
        predicates.extend(f"NOT {predicate}" for predicate in missing_predicates)
        return " AND ".join(predicates)

    def _format_missing_predicates(self, condition: RuleCondition) -> list[str]:
        """Return predicates for the non-NULL values that `condition` must treat as missing: NaN and null tokens."""
        name = condition.attribute
        data_type = self._schema[name].data_type
        if data_type == STRING:
            return self._text_builders[name].format_null_token_predicates()
        column = self._format_column(name)
        predicates = []
        is_number = is_numeric_or_temporal(data_type) and not pa.types.is_temporal(data_type)
        if is_number and condition.at_most is None:  # every dialect sorts NaN last, so an upper bound excludes it
            predicates.append(self._dialect.is_nan_template.format(column))
        parse_spec = self._parse_specs[name]
        sentinels = to_rule_values(parse_null_sentinels(parse_spec.explicit_null_tokens, parse_spec.options, data_type))
        if sentinels:
            literals = [self._dialect.format_literal(value, data_type) for value in sentinels]
            predicates.append(format_membership(column, literals))
        return predicates


def build_case_expression(result: RulesResult, dialect: SqlDialect, outcomes: pa.Array) -> str:
    """Return a `CASE` expression in `dialect` for the outcome of the first rule of `result` that a row matches.

    `outcomes` has one value for each of `result.all_rules`.
    """
    formatter = ConditionFormatter(result, dialect)
    literals = [dialect.format_literal(value, outcomes.type) for value in to_rule_values(outcomes)]
    *rule_literals, default_literal = literals
    branches = []
    for rule, literal in zip(result.rules, rule_literals, strict=True):
        premise = "\n    AND ".join(map(formatter.format_condition, rule.conditions))
        branches.append(f"  WHEN {premise} THEN {literal}")
    if not branches:
        branches.append("  WHEN FALSE THEN NULL")  # CASE requires at least one WHEN
    return "\n".join(["CASE", *branches, f"  ELSE {default_literal}", "END"])
