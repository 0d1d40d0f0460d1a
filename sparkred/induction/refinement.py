"""Improve a rule list under one objective: refit, add, drop and round its rules."""

from dataclasses import dataclass, replace

import numpy as np

from sparkred.induction import hyperparameters
from sparkred.induction.conditions import match_conditions
from sparkred.induction.kernels import RuleObjective
from sparkred.induction.rule_list import CandidateRule, RuleListEvaluator
from sparkred.induction.rule_search import RuleSearcher
from sparkred.induction.thresholds import tune_conditions


@dataclass(frozen=True)
class RuleListRefiner:
    """Lowers the loss of a list on rows with `weights`, plus its complexity penalty under `objective`."""

    searcher: RuleSearcher
    evaluator: RuleListEvaluator
    objective: RuleObjective
    weights: np.ndarray

    def refine_rules(self, rules: list[CandidateRule]) -> list[CandidateRule]:
        """Refit each new rule in `rules`, in place, to the list around it, and return the pruned list."""
        for index, row_gains in self.evaluator.iter_row_gains_in_reverse(rules, self.weights):
            rule = rules[index]
            if rule.binned_conditions is None:
                continue
            refined_rule = self.searcher.optimize_rule(rule.label, rule.binned_conditions, row_gains, self.objective)
            if self.searcher.satisfies_constraints(refined_rule):
                rules[index] = refined_rule
        return self.evaluator.prune_rules(rules, self.objective, self.weights)

    def add_exception_rules(self, rules: list[CandidateRule]) -> list[CandidateRule]:
        """Prepend rules that correct misclassifications of `rules`, for as long as that lowers the penalized loss."""
        predictions = self.evaluator.predict_labels(rules, self.weights)
        loss = self.evaluator.compute_penalized_loss(rules, self.objective, self.weights)
        for label in np.unique(self.evaluator.labels).tolist():
            while True:
                # +1 for a row that predicting `label` would correct, and -1 for a row that it would make wrong.
                accuracy_changes = (self.evaluator.labels == label).astype(np.float32) - (
                    self.evaluator.labels == predictions
                )
                exception_rule = self.searcher.optimize_rule(
                    label, None, self.weights * accuracy_changes, self.objective
                )
                if exception_rule.score <= 0:
                    break
                extended_rules = self.evaluator.prune_rules([exception_rule, *rules], self.objective, self.weights)
                is_kept = extended_rules and extended_rules[0].binned_conditions is exception_rule.binned_conditions
                if not is_kept or not self.searcher.satisfies_constraints(exception_rule):
                    break
                # The significance test can prune other rules at a loss, so without this check the list could cycle.
                extended_loss = self.evaluator.compute_penalized_loss(extended_rules, self.objective, self.weights)
                if extended_loss >= loss:
                    break
                rules = extended_rules
                loss = extended_loss
                predictions = self.evaluator.predict_labels(rules, self.weights)
        return rules

    def finish_rules(self, rules: list[CandidateRule], error_rate: float) -> list[CandidateRule]:
        """Refine `rules`, enforce `max_rules`, and round their thresholds as far as `error_rate` allows."""
        rules = self._enforce_max_rules(self.refine_rules(rules))
        return self.evaluator.prune_rules(self._round_thresholds(rules, error_rate), self.objective, self.weights)

    def _enforce_max_rules(self, rules: list[CandidateRule]) -> list[CandidateRule]:
        """Drop the lowest-scoring `rules` in rounds, refining the others each time, until `max_rules` is met."""
        max_rules = self.searcher.constraints.max_rules
        while max_rules and len(rules) > max_rules:
            drop_count = 1 + (len(rules) - max_rules) // hyperparameters.EXCESS_RULES_DIVISOR
            dropped_indices = np.argsort([rule.score for rule in rules], kind="stable")[:drop_count]
            kept_rules = [rule for index, rule in enumerate(rules) if index not in dropped_indices]
            rules = self.refine_rules(kept_rules)
        return rules

    def _round_thresholds(self, rules: list[CandidateRule], error_rate: float) -> list[CandidateRule]:
        """Set the `conditions` of each new rule in `rules` from its bins. A higher `error_rate` allows rounder ones."""
        gain_tolerance = min(
            hyperparameters.MAX_ROUNDING_TOLERANCE, hyperparameters.ROUNDING_TOLERANCE_PER_ERROR_RATE * error_rate
        )
        sample = self.searcher.sample
        # A change in the matched rows could violate either constraint.
        preserve_matches = self.searcher.constraints.min_confidence > 0 or self.searcher.constraints.min_support > 1
        for index, row_gains in self.evaluator.iter_row_gains_in_reverse(rules, self.weights):
            rule = rules[index]
            if rule.binned_conditions is None:
                continue
            conditions = self.searcher.decode_conditions(rule.binned_conditions)
            conditions = tune_conditions(
                conditions, sample.columns, sample.scales, row_gains, gain_tolerance, preserve_matches
            )
            matched_rows = np.flatnonzero(match_conditions(conditions, sample.columns))
            rules[index] = replace(rule, matched_rows=matched_rows, conditions=conditions)
        return rules
