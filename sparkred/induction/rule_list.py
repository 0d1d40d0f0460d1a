"""Compute the loss of an ordered rule list on a labeled sample, and prune the rules that do not lower it enough."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from sparkred.induction import hyperparameters
from sparkred.induction.conditions import EncodedCondition
from sparkred.induction.kernels import RuleBuffer, RuleObjective
from sparkred.induction.significance import PROBABILITY_EPSILON, SignificanceTest


class BinnedConditions(NamedTuple):
    """The conditions of a rule on histogram bins: the first `size` entries of `buffer`."""

    buffer: RuleBuffer
    size: int


@dataclass(frozen=True)
class CandidateRule:
    """A rule of a list that is being learned: either a new rule, or an existing one whose conditions are fixed."""

    matched_rows: np.ndarray  # indices of the sample rows that satisfy the conditions, regardless of earlier rules
    label: int
    binned_conditions: BinnedConditions | None = None  # set for a new rule
    existing_index: int | None = None  # set for an existing rule: its index among the existing rules
    score: float = 0.0
    conditions: Sequence[EncodedCondition] = ()  # on column values; set in the last step of learning

    @property
    def description_length(self) -> float:
        """The cost of the conditions in nats. Those of an existing rule cost nothing."""
        if self.binned_conditions is None:
            return 0.0
        buffer, size = self.binned_conditions
        return float(buffer.costs[:size].sum())

    def compute_penalty(self, objective: RuleObjective) -> float:
        """Return the complexity penalty under `objective`."""
        return objective.rule_penalty + objective.penalty_per_nat * self.description_length


class RuleListEvaluator:
    """Evaluates rule lists against the labels of a sample.

    A rule *decides* the rows that it is the first to match. The default rule, whose index is the length of the list,
    decides the remaining rows. Methods take row weights so that a caller can hold out rows by giving them weight 0.
    """

    def __init__(self, labels: np.ndarray, class_priors: np.ndarray) -> None:
        self.labels = labels
        self.class_priors = class_priors
        self.class_count = len(class_priors)
        self.all_row_indices = np.arange(len(labels), dtype=np.uint32)
        self.overlap_scale = min(1.0, hyperparameters.MAX_FULL_OVERLAP_WEIGHT_ROWS / len(labels))
        self.log_loss_weight = 0.0  # the coefficient of the log loss; the learner sets it after the pilot run
        self.significance_test: SignificanceTest | None = None  # likewise

    def sum_class_weights(self, rows: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Sum the `weights` of `rows` by class."""
        return np.bincount(self.labels[rows], weights[rows], self.class_count)

    def predict_labels(self, rules: Sequence[CandidateRule], weights: np.ndarray) -> np.ndarray:
        """Return, for each row, the class with the largest sum of `weights` in the one of `rules` that decides it."""
        first_matches, class_weights = self._sum_decided_weights(rules, weights)
        return np.asarray(class_weights.argmax(1)[first_matches])

    def compute_penalized_loss(
        self, rules: Sequence[CandidateRule], objective: RuleObjective, weights: np.ndarray
    ) -> float:
        """Return the loss of `rules` on rows with `weights`, plus their complexity penalties under `objective`."""
        _, class_weights = self._sum_decided_weights(rules, weights)
        penalty = sum(rule.compute_penalty(objective) for rule in rules)
        return float(self._compute_segment_losses(class_weights).sum() + penalty)

    def compute_net_evidence(self, rules: Sequence[CandidateRule], weights: np.ndarray) -> float:
        """Return the nats by which `rules` together pass `significance_test`, which is negative if they fail it."""
        assert self.significance_test is not None
        _, class_weights = self._sum_decided_weights(rules, weights)
        return self.significance_test.compute_net_evidence(
            sum(rule.description_length for rule in rules), class_weights
        )

    def iter_row_gains_in_reverse(
        self, rules: list[CandidateRule], weights: np.ndarray
    ) -> Iterator[tuple[int, np.ndarray]]:
        """Yield the index of each of `rules`, last to first, with the loss that each row saves by matching that rule.

        The saving is relative to the later rule that would otherwise decide the row. A row that an earlier rule
        decides has a gain of 0 if it is of the rule's class, and otherwise a small loss.

        Each rule's label is updated in place to its majority class. The caller may replace the rule at the yielded
        index, and the gains for earlier rules then reflect the rows that the replacement matches.
        """
        first_matches = self.find_first_matches(rules)
        default_class_weights = self.sum_class_weights(np.flatnonzero(first_matches == len(rules)), weights)
        overlap_weight = self.overlap_scale * hyperparameters.REFINEMENT_OVERLAP_WEIGHT
        fallback_losses = self._compute_class_losses(default_class_weights)[self.labels]
        for index in reversed(range(len(rules))):
            reaches_rule = first_matches >= index
            matched_rows = rules[index].matched_rows
            class_weights = self.sum_class_weights(matched_rows[reaches_rule[matched_rows]], weights)
            rule_losses = self._compute_class_losses(class_weights)[self.labels]
            label = int(class_weights.argmax())
            rules[index] = replace(rules[index], label=label)
            overlap_gains = np.float32(-overlap_weight) * (self.labels != label)
            yield index, np.where(reaches_rule, fallback_losses - rule_losses, overlap_gains) * weights
            matched_rows = rules[index].matched_rows  # the caller may have replaced the rule
            fallback_losses[matched_rows] = rule_losses[matched_rows]

    def prune_rules(
        self, rules: list[CandidateRule], objective: RuleObjective, weights: np.ndarray
    ) -> list[CandidateRule]:
        """Return the `rules` that lower the loss by more than their penalty under `objective`, testing the last first.

        A rule must also pass `significance_test`, if there is one. The `score` of each returned rule is its loss
        reduction minus its penalty.
        """
        first_matches, class_weights = self._sum_decided_weights(rules, weights)
        next_matches = np.full(len(first_matches), len(rules))  # for each row, the first later rule that matches it
        kept_rules = []
        for index in reversed(range(len(rules))):
            rule = rules[index]
            decided_rows = rule.matched_rows[first_matches[rule.matched_rows] == index]
            # Without the rule, its rows would fall through to these later rules.
            fallback_rules, fallback_indices = np.unique(next_matches[decided_rows], return_inverse=True)
            moved_weights = self._sum_class_weights_by_rule(
                fallback_indices, decided_rows, weights, len(fallback_rules)
            )
            merged_weights = class_weights[fallback_rules] + moved_weights
            # One call for all segments, because its overhead exceeds its arithmetic.
            segment_weights = np.vstack([merged_weights, class_weights[fallback_rules], class_weights[index]])
            losses = self._compute_segment_losses(segment_weights)
            net_gain = losses[: len(fallback_rules)].sum() - losses[len(fallback_rules) :].sum()
            net_gain -= rule.compute_penalty(objective)
            if net_gain > 0 and self._is_significant(rule, merged_weights, segment_weights[len(fallback_rules) :]):
                kept_rules.append(replace(rule, score=net_gain))
                next_matches[rule.matched_rows] = index
            else:
                class_weights[fallback_rules] = merged_weights
        return kept_rules[::-1]

    def find_first_matches(self, rules: Sequence[CandidateRule]) -> np.ndarray:
        """Return, for each row, the index of the first of `rules` that matches it, or `len(rules)` if none does."""
        first_matches = np.full(len(self.labels), len(rules))
        for index in reversed(range(len(rules))):
            first_matches[rules[index].matched_rows] = index
        return first_matches

    def _sum_decided_weights(
        self, rules: Sequence[CandidateRule], weights: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the deciding rule of each row, and the sums of `weights` by deciding rule and class."""
        first_matches = self.find_first_matches(rules)
        class_weights = self._sum_class_weights_by_rule(first_matches, self.all_row_indices, weights, len(rules) + 1)
        return first_matches, class_weights

    def _sum_class_weights_by_rule(
        self, rule_indices: np.ndarray, rows: np.ndarray, weights: np.ndarray, rule_count: int
    ) -> np.ndarray:
        """Sum the `weights` of `rows` into an array [rule, class]. `rule_indices` has the rule of each of `rows`."""
        flat_indices = rule_indices * self.class_count + self.labels[rows]
        sums = np.bincount(flat_indices, weights[rows], rule_count * self.class_count)
        return sums.reshape(rule_count, self.class_count)

    def _is_significant(self, rule: CandidateRule, weights_without: np.ndarray, weights_with: np.ndarray) -> bool:
        """Apply `significance_test`, if any, to the weights [rule, class] of the rules that `rule` affects."""
        test = self.significance_test
        return test is None or test.is_rule_significant(rule.description_length, weights_without, weights_with)

    def _compute_segment_losses(self, class_weights: np.ndarray) -> np.ndarray:
        """Return the loss of the rows that each rule decides, given their `class_weights` [rule, class]."""
        return np.asarray((class_weights * self._compute_class_losses(class_weights)).sum(1))

    def _compute_class_losses(self, class_weights: np.ndarray) -> np.ndarray:
        """Return the loss of one row of each class in a rule that decides rows with `class_weights` [..., class].

        The loss combines the 0-1 error, the Brier score and the log loss. The last two reward a rule that separates a
        level of risk without changing the predicted class.
        """
        probabilities = (class_weights + self.class_priors) / (class_weights.sum(-1, keepdims=True) + 1)
        is_misclassified = np.arange(self.class_count) != probabilities.argmax(-1, keepdims=True)
        brier_scores = 1 - 2 * probabilities + (probabilities**2).sum(-1, keepdims=True)
        log_probabilities = np.log(probabilities + PROBABILITY_EPSILON)
        return np.asarray((is_misclassified + brier_scores) / 2 - self.log_loss_weight * log_probabilities, np.float32)
