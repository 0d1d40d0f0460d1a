"""Build the initial rule list by sequential covering."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from sparkred.induction import hyperparameters
from sparkred.induction.conditions import ExistingRule
from sparkred.induction.kernels import SMOOTHED_PRECISION, RuleObjective
from sparkred.induction.rule_list import CandidateRule, RuleListEvaluator
from sparkred.induction.rule_search import RuleSearcher

WEIGHT_EPSILON = 1e-9  # a smaller sum of row weights counts as no rows


class _CachedCandidate(NamedTuple):
    """The best rule for one class in sequential covering, with the uncovered weights at the time it was grown."""

    rule: CandidateRule
    matched_weight: float  # of the uncovered rows that the rule matches
    total_weight: float  # of all uncovered rows

    def is_reusable(self, uncovered_weights: np.ndarray, total_weight: float) -> bool:
        """Return whether `uncovered_weights`, which sum to `total_weight`, have changed little since then."""
        min_fraction = hyperparameters.MIN_CANDIDATE_REUSE_FRACTION
        return (
            uncovered_weights[self.rule.matched_rows].sum() >= min_fraction * self.matched_weight
            and total_weight >= min_fraction**2 * self.total_weight
        )


@dataclass(frozen=True)
class SequentialCovering:
    """Builds rule lists from the rules that `searcher` finds."""

    searcher: RuleSearcher
    evaluator: RuleListEvaluator

    def build_rules(
        self,
        regularization: float,
        weights: np.ndarray,
        existing_rules: Sequence[ExistingRule],
        default_label: int | None,
    ) -> list[CandidateRule]:
        """Repeatedly append the most precise rule of any class but `default_label`, and remove the rows it matches.

        Each of `existing_rules` is appended as soon as it is accurate enough on the uncovered rows.
        """
        objectives = self._build_objectives(regularization, weights)
        # `min_confidence` applies to all rows that a rule matches, so covered rows must then count in full.
        overlap_weight = self.evaluator.overlap_scale * hyperparameters.COVERING_OVERLAP_WEIGHT
        if self.searcher.constraints.min_confidence:
            overlap_weight = 1
        overlap_weights = weights * np.float32(overlap_weight)
        uncovered_weights = weights.copy()
        pending_rules = dict(enumerate(existing_rules))
        candidate_cache: dict[int, _CachedCandidate] = {}
        rules: list[CandidateRule] = []
        while True:
            for index, existing_rule in list(pending_rules.items()):
                if self._is_existing_rule_accurate(existing_rule, uncovered_weights):
                    del pending_rules[index]
                    rules.append(CandidateRule(existing_rule.matched_rows, existing_rule.label, existing_index=index))
                    uncovered_weights[existing_rule.matched_rows] = 0
            best_rule = self._find_best_covering_rule(
                candidate_cache, uncovered_weights, overlap_weights, objectives, default_label
            )
            if best_rule is None:
                return rules
            has_low_score = best_rule.score < hyperparameters.LOW_SCORE_THRESHOLD
            if has_low_score and len(rules) >= hyperparameters.LOW_SCORE_MAX_LIST_LENGTH:
                return rules
            del candidate_cache[best_rule.label]
            rules.append(best_rule)
            uncovered_weights[best_rule.matched_rows] = 0

    def _build_objectives(self, regularization: float, weights: np.ndarray) -> list[RuleObjective]:
        """Return the objective of each class, with the unweighted constraints converted to the scale of `weights`."""
        sample = self.searcher.sample
        constraints = self.searcher.constraints
        class_weights = sample.sum_by_class(weights)
        class_frequencies = sample.sum_by_class(sample.frequencies * (weights > 0))
        class_means = class_weights / np.maximum(class_frequencies, WEIGHT_EPSILON)
        other_means = (class_weights.sum() - class_weights) / np.maximum(
            class_frequencies.sum() - class_frequencies, WEIGHT_EPSILON
        )
        min_gains = constraints.min_confidence * class_means
        max_losses = (1 - constraints.min_confidence) * other_means
        min_confidences = min_gains / np.maximum(min_gains + max_losses, WEIGHT_EPSILON)
        penalty_scale = regularization**hyperparameters.COVERING_REGULARIZATION_EXPONENT
        return [
            RuleObjective(
                criterion=SMOOTHED_PRECISION,
                rule_penalty=hyperparameters.COVERING_RULE_PENALTY,
                penalty_per_nat=hyperparameters.COVERING_PENALTY_PER_NAT * penalty_scale,
                min_support=constraints.min_support * class_mean,
                min_confidence=min_confidence,
            )
            for class_mean, min_confidence in zip(class_means.tolist(), min_confidences.tolist(), strict=True)
        ]

    def _is_existing_rule_accurate(self, rule: ExistingRule, uncovered_weights: np.ndarray) -> bool:
        """Return whether the class of `rule` has the least cost on its uncovered rows, and has `min_probability`."""
        rows = rule.matched_rows[uncovered_weights[rule.matched_rows] > 0]
        class_weights = self.evaluator.sum_class_weights(rows, uncovered_weights)
        class_frequencies = self.evaluator.sum_class_weights(rows, self.searcher.sample.frequencies)
        has_least_cost = class_weights[rule.label] >= max(class_weights.max(), WEIGHT_EPSILON)
        return bool(has_least_cost and class_frequencies[rule.label] >= rule.min_probability * class_frequencies.sum())

    def _find_best_covering_rule(
        self,
        candidate_cache: dict[int, _CachedCandidate],
        uncovered_weights: np.ndarray,
        overlap_weights: np.ndarray,
        objectives: Sequence[RuleObjective],
        default_label: int | None,
    ) -> CandidateRule | None:
        """Grow or reuse one rule for each remaining class, and return the best that matches some but not all rows.

        `objectives` and `candidate_cache` are indexed by class, and the cache is updated in place. A row of another
        class counts against a rule with the larger of its `uncovered_weights` and `overlap_weights`.
        """
        class_weights = np.bincount(self.evaluator.labels, uncovered_weights)
        total_weight = class_weights.sum()
        largest_classes = np.argsort(-class_weights, kind="stable")[: hyperparameters.MAX_CANDIDATE_CLASSES].tolist()
        candidate_labels = [
            label for label in largest_classes if 0 < class_weights[label] < total_weight and label != default_label
        ]
        may_reuse = len(candidate_labels) > hyperparameters.MAX_ALWAYS_REGROW_CLASSES
        candidate_rules = []
        for label in candidate_labels:
            candidate = candidate_cache.get(label) if may_reuse else None
            if candidate is None or not candidate.is_reusable(uncovered_weights, total_weight):
                row_losses = np.maximum(uncovered_weights, overlap_weights)
                row_gains = np.where(self.evaluator.labels == label, uncovered_weights, -row_losses)
                rule = self.searcher.optimize_rule(label, None, row_gains, objectives[label])
                candidate = _CachedCandidate(rule, uncovered_weights[rule.matched_rows].sum(), total_weight)
                candidate_cache[label] = candidate
            if 0 < candidate.matched_weight < candidate.total_weight:
                candidate_rules.append(candidate.rule)
        return max(candidate_rules, key=lambda rule: rule.score, default=None)
