"""Derive the totals, class weights and metrics of a rule list from the counts of its rules."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from sparkred.induction.class_weights import compute_class_weights, sum_class_totals
from sparkred.model.metrics import NO_PREDICTION, compute_classification_metrics
from sparkred.options.model import BALANCED_CLASS_WEIGHT
from sparkred.results.classification import ClassificationMetrics
from sparkred.results.rules import DecisionRule, RulesResult


def compute_rule_metrics(rules: Sequence[DecisionRule]) -> ClassificationMetrics | None:
    """Return the metrics of the counted `rules`, default rule last, or None if they decide no row."""
    class_names = list(sum_class_totals(rules))
    class_indices = {name: index for index, name in enumerate(class_names)}
    totals = np.array([[rule.class_totals.get(name, 0) for name in class_names] for rule in rules])
    predictions = [
        NO_PREDICTION if rule.label is None else class_indices.get(str(rule.label), NO_PREDICTION) for rule in rules
    ]
    return compute_classification_metrics(class_names, totals, np.array(predictions))


def apply_counted_rules(result: RulesResult, rules: Sequence[DecisionRule], row_count: int) -> RulesResult:
    """Return `result` with the counted `rules`, default rule last, and their totals for a table of `row_count` rows."""
    class_counts: Counter[str] = Counter()
    for rule in rules:
        class_counts.update(rule.classes)
    correct_count = sum(rule.classes.get(str(rule.label), 0) for rule in rules if rule.label is not None)
    labeled_row_count = class_counts.total()
    class_weight = BALANCED_CLASS_WEIGHT if result.auto_balanced else tuple(result.options.get("class_weight", ()))
    return replace(
        result,
        rules=list(rules[:-1]),
        default=rules[-1],
        rows=row_count,
        labelled_rows=labeled_row_count,
        accuracy=correct_count / labeled_row_count if labeled_row_count else None,
        metrics=compute_rule_metrics(rules),
        class_weights=compute_class_weights(class_weight, sum_class_totals(rules)) if class_weight else {},
        classes=dict(sorted(class_counts.items())),
    )
