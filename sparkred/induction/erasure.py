"""Remove the values of deleted rows from rules. Each live row is still decided by the same rule."""

import math
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal

import pyarrow as pa

from sparkred.engine.base import Engine
from sparkred.induction.conditions import INTEGER_SCALE, REAL_SCALE, TIME_SCALE, choose_round_threshold
from sparkred.induction.domains import erase_domain_values
from sparkred.induction.match_counts import count_matches
from sparkred.induction.prediction import format_threshold, parse_threshold, to_rule_values
from sparkred.induction.statistics import apply_counted_rules
from sparkred.io.dataset import Dataset
from sparkred.preprocessing.value_lookup import AdjacentValues, find_adjacent_values, find_distinct_values
from sparkred.results.rules import DecisionRule, RuleCondition, RulesResult, RuleValue


def _is_round_for_gap(threshold: float, gap_width: float) -> bool:
    """Return whether `threshold` is a multiple of a power of ten >= `gap_width`. A gap has at most one of those."""
    last_digit_exponent = int(Decimal(repr(threshold)).normalize().as_tuple().exponent)
    return threshold == 0 or 10.0**last_digit_exponent >= gap_width


def _choose_replacement_threshold(threshold: float, adjacent: AdjacentValues, column_type: pa.DataType) -> float:
    """Return a number that splits the live values as `threshold` does, derived only from those `adjacent` to it."""
    lower, upper = adjacent
    if lower == threshold:
        return threshold
    if math.isinf(upper):
        return lower if math.isfinite(lower) else 0.0
    if math.isinf(lower):
        return min(math.floor(upper) - 1.0, math.nextafter(upper, -math.inf))
    if _is_round_for_gap(threshold, upper - lower):
        return threshold
    if pa.types.is_temporal(column_type):
        return choose_round_threshold(lower, upper, TIME_SCALE)
    return choose_round_threshold(lower, upper, INTEGER_SCALE if pa.types.is_integer(column_type) else REAL_SCALE)


@dataclass(frozen=True)
class _LiveValues:
    """The live categories of the columns that rules test, and the live values adjacent to each of their thresholds."""

    schema: pa.Schema
    categories: Mapping[str, Collection[RuleValue]]
    adjacent_values: Mapping[tuple[str, float], AdjacentValues]

    def erase_threshold(self, column_name: str, threshold: RuleValue | None) -> RuleValue | None:
        """Return a replacement for `threshold` on `column_name` that reveals no deleted value."""
        number = parse_threshold(threshold)
        if number is None:
            return None
        column_type = self.schema.field(column_name).type
        replacement = _choose_replacement_threshold(number, self.adjacent_values[column_name, number], column_type)
        return threshold if replacement == number else format_threshold(replacement, column_type)

    def erase_condition(self, condition: RuleCondition) -> RuleCondition:
        """Return a condition that matches the same live rows as `condition`. Its `values` may be empty."""
        column_name = condition.attribute
        if condition.values is not None:
            live_categories = tuple(value for value in condition.values if value in self.categories[column_name])
            return replace(condition, values=live_categories)
        above = self.erase_threshold(column_name, condition.above)
        at_most = self.erase_threshold(column_name, condition.at_most)
        return replace(condition, above=above, at_most=at_most)


def _find_live_values(rules: Sequence[DecisionRule], dataset: Dataset, engine: Engine) -> _LiveValues:
    """Look up the categories and the thresholds of `rules` in `dataset`."""
    conditions = [condition for rule in rules for condition in rule.conditions]
    categorical_columns = sorted({condition.attribute for condition in conditions if condition.values is not None})
    distinct_values = find_distinct_values(dataset, categorical_columns, engine)
    thresholds = defaultdict[str, list[float]](list)
    for condition in conditions:
        for number in (parse_threshold(condition.above), parse_threshold(condition.at_most)):
            if number is not None:
                thresholds[condition.attribute].append(number)
    categories = {name: set(to_rule_values(values)) for name, values in distinct_values.items()}
    return _LiveValues(dataset.schema, categories, find_adjacent_values(dataset, thresholds, engine))


def erase_rule_values(
    result: RulesResult, dataset: Dataset, live_classes: pa.Array, weight_column: str | None, engine: Engine
) -> RulesResult:
    """Return `result` without the categories, thresholds and class names that only deleted rows had.

    `dataset` contains the live rows, and `live_classes` their distinct labels. A rule is removed if one of its
    conditions has no category left. A rule whose class has no live row gets the largest class, or None if no row has a
    label.
    """
    live_values = _find_live_values(result.rules, dataset, engine)
    labels = {str(label): label for label in to_rule_values(live_classes)}
    largest_class = max(sorted(labels), key=lambda name: result.classes.get(name, 0), default=None)
    fallback_label = None if largest_class is None else labels[largest_class]
    rules = []
    for rule in result.all_rules:
        conditions = [live_values.erase_condition(condition) for condition in rule.conditions]
        label = rule.label if rule.label is None or str(rule.label) in labels else fallback_label
        if all(condition.values != () for condition in conditions):
            rules.append(replace(rule, conditions=conditions, label=label))
    if rules != result.all_rules:
        counts, _ = count_matches(rules, dataset, str(result.label), engine, weight_column)
        result = apply_counted_rules(result, counts.apply_to_rules(rules), dataset.row_count)
    result = erase_domain_values(result, dataset, engine)
    training_class_counts = {name: row_count for name, row_count in result.learnt_from.items() if name in labels}
    return replace(result, learnt_from=training_class_counts)
