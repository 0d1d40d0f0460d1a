"""Split the rows of each rule into segments of different risk, whether or not they differ in their predicted class."""

from dataclasses import dataclass

import numpy as np

from sparkred.induction import hyperparameters
from sparkred.induction.kernels import LIKELIHOOD_RATIO, RuleBuffer, RuleObjective
from sparkred.induction.rule_list import BinnedConditions, CandidateRule, RuleListEvaluator
from sparkred.induction.rule_search import RuleSearcher, allocate_rule_buffer


def _append_conditions(inherited: BinnedConditions, added: BinnedConditions) -> BinnedConditions:
    """Return the conjunction of both. The `inherited` conditions cost little, as their own rule pays for them."""
    inherited_costs = np.minimum(inherited.buffer.costs, hyperparameters.INHERITED_CONDITION_COST)
    array_pairs = zip(inherited.buffer._replace(costs=inherited_costs), added.buffer, strict=True)
    buffer = RuleBuffer(*(np.concatenate([first[: inherited.size], second]) for first, second in array_pairs))
    return BinnedConditions(buffer, inherited.size + added.size)


@dataclass(frozen=True)
class RiskSplitter:
    """Splits rules recursively, as a decision tree splits its leaves, while a likelihood ratio test allows it."""

    searcher: RuleSearcher
    evaluator: RuleListEvaluator
    weights: np.ndarray

    def split_rules(self, rules: list[CandidateRule]) -> list[CandidateRule]:
        """Return `rules` with specializations inserted before each of them, and before the default rule."""
        first_matches = self.evaluator.find_first_matches(rules)
        no_conditions = BinnedConditions(allocate_rule_buffer(self.searcher.max_conditions), 0)
        default_rule = CandidateRule(np.arange(len(first_matches)), 0, no_conditions)
        # A stack of rules with the rows that they decide, on which the first rule of the list is at the top.
        pending = [(rule, np.flatnonzero(first_matches == index)) for index, rule in enumerate([*rules, default_rule])]
        pending.reverse()
        split_rules = []
        while pending:
            rule, decided_rows = pending.pop()
            specialization = self._find_specialization(rule, decided_rows)
            if specialization is None:
                split_rules.append(rule)
                continue
            is_matched = np.isin(decided_rows, specialization.matched_rows, kind="table")
            pending.append((rule, decided_rows[~is_matched]))
            pending.append((specialization, decided_rows[is_matched]))
        return split_rules[:-1]

    def _find_specialization(self, rule: CandidateRule, decided_rows: np.ndarray) -> CandidateRule | None:
        """Return `rule` with the further conditions that best separate the classes of `decided_rows`, or None."""
        if rule.binned_conditions is None:  # the conditions of an existing rule are not on bins
            return None
        segment = self._find_best_segment(decided_rows, self.searcher.max_conditions - rule.binned_conditions.size)
        if segment is None or segment.binned_conditions is None:
            return None
        segment_rows = decided_rows[np.isin(decided_rows, segment.matched_rows, kind="table")]
        specialization = CandidateRule(
            matched_rows=rule.matched_rows[np.isin(rule.matched_rows, segment.matched_rows, kind="table")],
            label=int(self.evaluator.sum_class_weights(segment_rows, self.weights).argmax()),
            binned_conditions=_append_conditions(rule.binned_conditions, segment.binned_conditions),
        )
        return specialization if self.searcher.satisfies_constraints(specialization) else None

    def _find_best_segment(self, rows: np.ndarray, max_conditions: int) -> CandidateRule | None:
        """Return the conditions whose split of `rows` saves the most log loss beyond their cost, or None."""
        class_weights = self.evaluator.sum_class_weights(rows, self.weights)
        labels = np.argsort(-class_weights, kind="stable")[
            : min(np.count_nonzero(class_weights), hyperparameters.MAX_SPLIT_CLASSES)
        ]
        if len(labels) == 1:
            return None
        no_conditions = BinnedConditions(allocate_rule_buffer(max_conditions), 0)
        segments = []
        for label in labels.tolist():
            objective = RuleObjective(
                criterion=LIKELIHOOD_RATIO,
                rule_penalty=0.0,
                penalty_per_nat=1.0,
                total_gain=float(class_weights[label]),
                total_loss=float(class_weights.sum() - class_weights[label]),
            )
            row_gains = np.zeros_like(self.weights)
            row_gains[rows] = np.where(self.evaluator.labels[rows] == label, self.weights[rows], -self.weights[rows])
            segment = self.searcher.optimize_rule(label, no_conditions, row_gains, objective)
            if segment.description_length > 0:
                segments.append(segment)
        return max(segments, key=lambda segment: segment.score, default=None)
