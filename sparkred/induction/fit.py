"""Learn a rule list on a sample of an encoded table, then validate it with exact counts over all rows."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial

import numpy as np
import pyarrow as pa

from sparkred.errors import InputError
from sparkred.induction.certain import learn_certain_rules
from sparkred.induction.class_weights import compute_class_weights, find_least_cost_classes, sum_class_totals
from sparkred.induction.conditions import (
    INTEGER_SCALE,
    TIME_SCALE,
    EncodedCondition,
    EncodedRule,
    ExistingRule,
    infer_numeric_scale,
)
from sparkred.induction.learner import learn_rule_list
from sparkred.induction.match_counts import count_matches
from sparkred.induction.prediction import ConditionMatcher, format_threshold, to_rule_values
from sparkred.induction.training_sample import TrainingSample
from sparkred.io.types import get_canonical_type
from sparkred.options.model import BALANCED_CLASS_WEIGHT, RuleOptions
from sparkred.preprocessing.encoder import EncodedTable
from sparkred.preprocessing.profile import Profile
from sparkred.preprocessing.roles import ColumnRoles
from sparkred.preprocessing.sampling import RowSample, draw_sample
from sparkred.results.rules import DecisionRule, RuleCondition

MAX_SAMPLE_VALUES = 2_400_000  # rows times attributes
SAMPLE_SIZE_RANGE = (8_192, 65_536)
CERTAIN_BYTES_PER_VALUE = 32
PROBABILITY_DROP_TOLERANCE = 0.05
UNASSIGNED_RULE_ID = 0


def compute_min_probability(rule: DecisionRule) -> float:
    """Return the lowest probability of `rule` that sampling noise around its initial probability can explain."""
    initial_probability = rule.first_probability or 0.0
    standard_error = math.sqrt(initial_probability * (1 - initial_probability) / max(rule.decided, 1))
    return initial_probability - max(PROBABILITY_DROP_TOLERANCE, 2 * standard_error)


def _choose_sample_size(table: EncodedTable, options: RuleOptions) -> int:
    """Return the maximum number of rows to learn from. Certain rules need all labeled rows in memory."""
    attribute_count = len(table.profile.attribute_names)
    if not options.certain:
        return options.sample or int(np.clip(MAX_SAMPLE_VALUES // attribute_count, *SAMPLE_SIZE_RANGE))
    labeled_row_count = table.profile.labeled_row_count
    if labeled_row_count * attribute_count * CERTAIN_BYTES_PER_VALUE > table.engine.memory_bytes:
        raise InputError(
            f"--certain loads all {labeled_row_count:,} labeled rows into one process at {CERTAIN_BYTES_PER_VALUE} "
            "bytes per value, which exceeds the memory limit. Raise --memory, pass fewer --attributes, "
            "or omit --certain."
        )
    return labeled_row_count


def _decode_condition(
    profile: Profile, data_types: dict[str, pa.DataType], scales: Sequence[str | None], condition: EncodedCondition
) -> RuleCondition:
    """Convert the attribute index, category codes and thresholds of `condition` to a name and column values."""
    name = profile.attribute_names[condition.attribute]
    codes = condition.category_codes
    values = codes and tuple(to_rule_values(profile.categories[name].take(codes)))
    above = None if condition.above is None else format_threshold(condition.above, data_types[name])
    at_most = None if condition.at_most is None else format_threshold(condition.at_most, data_types[name])
    return RuleCondition(name, values, above, at_most, condition.missing, scales[condition.attribute] == INTEGER_SCALE)


def _merge_and_decode_conditions(
    conditions: Sequence[EncodedCondition], decode_condition: Callable[[EncodedCondition], RuleCondition]
) -> list[RuleCondition]:
    """Intersect the `conditions` on each attribute into one, and decode these in order of first appearance."""
    merged: dict[int, EncodedCondition] = {}
    for condition in conditions:
        previous = merged.get(condition.attribute, condition)
        category_codes = condition.category_codes
        if category_codes:
            category_codes = tuple(sorted(set(category_codes).intersection(previous.category_codes or ())))
        lower_bounds = [bound for bound in (condition.above, previous.above) if bound is not None]
        upper_bounds = [bound for bound in (condition.at_most, previous.at_most) if bound is not None]
        merged[condition.attribute] = condition._replace(
            category_codes=category_codes,
            above=max(lower_bounds, default=None),
            at_most=min(upper_bounds, default=None),
        )
    return [decode_condition(condition) for condition in merged.values()]


def draw_rule_sample(
    table: EncodedTable, roles: ColumnRoles, options: RuleOptions, reusable_rules: Sequence[DecisionRule]
) -> RowSample:
    """Draw the labeled rows of `table` to learn from, with the unencoded columns that `reusable_rules` test."""
    tested_columns = sorted({condition.attribute for rule in reusable_rules for condition in rule.conditions})
    return draw_sample(
        table,
        replace(roles, id=None, group=None, weight=None) if options.certain else replace(roles, id=None),
        _choose_sample_size(table, options),
        options.seed,
        oversample_small_classes=True,
        extra_columns=tested_columns,
    )


def _fit_sample_rules(
    table: EncodedTable, sample: RowSample, options: RuleOptions, reusable_rules: Sequence[DecisionRule]
) -> tuple[list[DecisionRule], bool]:
    """Return the uncounted rules for `sample`, and whether balanced class weights replaced the default ones."""
    profile = table.profile
    data_types = {name: get_canonical_type(table.dataset.schema.field(name).type) for name in profile.attribute_names}
    columns = sample.values.T
    labels = sample.labels
    classes = to_rule_values(profile.classes)
    scales = [
        (TIME_SCALE if pa.types.is_temporal(data_type) else infer_numeric_scale(column)) if is_numeric else None
        for column, is_numeric, data_type in zip(columns, sample.numeric_mask, data_types.values(), strict=True)
    ]

    matcher = ConditionMatcher(pa.table(sample.extra_columns), data_types, len(labels))
    reusable_rules = [rule for rule in reusable_rules if rule.label in classes]
    existing_rules = [
        ExistingRule(
            matcher.find_matching_rows(rule.conditions), classes.index(rule.label), compute_min_probability(rule)
        )
        for rule in reusable_rules
    ]
    if options.certain:
        learned_rules = learn_certain_rules(columns, scales, labels, options, existing_rules)
        is_auto_balanced = False
    else:
        training_sample = TrainingSample(
            columns=columns,
            scales=scales,
            labels=labels,
            class_sizes=sample.population_label_counts[1:],
            row_weights=sample.weights,
            group_ids=sample.groups,
        )
        learned_rules, _, is_auto_balanced = learn_rule_list(
            training_sample, list(map(str, classes)), options.class_weight, options, existing_rules
        )

    decode_condition = cache(partial(_decode_condition, profile, data_types, scales))
    rules = []
    for learned_rule in learned_rules:
        if isinstance(learned_rule, EncodedRule):
            conditions = _merge_and_decode_conditions(learned_rule.conditions, decode_condition)
            rules.append(DecisionRule(UNASSIGNED_RULE_ID, conditions, classes[learned_rule.label]))
        else:  # the index of a reused rule
            rules.append(reusable_rules[learned_rule])
    return rules, is_auto_balanced


def _finalize_rules(
    rules: list[DecisionRule], table: EncodedTable, weight_column: str | None, options: RuleOptions
) -> tuple[list[DecisionRule], list[int]]:
    """Append a default rule to `rules`, and correct them with exact counts over `table` until they are stable.

    Each rule gets the class of least cost on the rows that it decides. A rule that decides no row, or violates the
    constraints in `options`, is dropped.

    Returns:
        The counted rules with the default rule last, and the indices of the rows that no certain rule covers.
    """
    classes = to_rule_values(table.profile.classes)
    class_indices = {str(label): index for index, label in enumerate(classes)}
    default_rule = DecisionRule(UNASSIGNED_RULE_ID, [], None if options.certain else classes[0])
    rules = [*rules, default_rule]
    while True:
        counts, uncovered_rows = count_matches(
            rules, table.dataset, str(table.profile.label), table.engine, weight_column
        )
        counted_rules = counts.apply_to_rules(rules)
        table_totals = sum_class_totals(counted_rules)
        class_weights = compute_class_weights(options.class_weight, table_totals)
        rules = []
        for rule in counted_rules:
            class_totals = rule.class_totals if any(rule.class_totals.values()) else table_totals
            least_cost_classes = find_least_cost_classes(class_totals, class_weights)
            label = classes[min(class_indices[name] for name in least_cost_classes)]
            if rule.label is not None and label != rule.label:
                rules.append(replace(rule, label=label))
            elif not rule.conditions or (rule.decided and options.is_satisfied_by(rule.support, rule.matched)):
                rules.append(rule)
        if rules[:-1] == counted_rules[:-1]:
            return counts.apply_to_rules(rules), uncovered_rows


def learn_rules(
    table: EncodedTable,
    sample: RowSample,
    weight_column: str | None,
    options: RuleOptions,
    reusable_rules: Sequence[DecisionRule],
) -> tuple[list[DecisionRule], list[int], bool]:
    """Learn rules on `sample`, keeping those of `reusable_rules` that are still useful, and count them over `table`.

    Returns:
        The rules, with the default rule last and without ids; the indices of the rows that no certain rule covers; and
        whether balanced class weights replaced the default ones.
    """
    rules, is_auto_balanced = _fit_sample_rules(table, sample, options, reusable_rules)
    balanced_options = replace(options, class_weight=BALANCED_CLASS_WEIGHT)
    rules, uncovered_rows = _finalize_rules(
        rules, table, weight_column, balanced_options if is_auto_balanced else options
    )
    # The exact counts can make a list constant that is not constant on the sample.
    is_constant = len(rules) > 1 and len({rule.label for rule in rules if rule.decided}) == 1
    if is_constant and not (options.class_weight or options.certain or is_auto_balanced):
        return *_finalize_rules(rules[:-1], table, weight_column, balanced_options), True
    return rules, uncovered_rows, is_auto_balanced
