"""Learn an ordered list of rules from a sample with noisy labels.

1. A pilot cross-validation estimates the error rate, which sets the regularization.
2. Sequential covering builds a list. For each class, a rule is grown by information gain and pruned to its best
   smoothed precision. The best of these rules is appended, and its rows are removed.
3. Refinement refits each rule to the list around it, from last to first. A rule stays only if it lowers the loss by
   more than a penalty on its description length.
4. Exception rules are prepended.
5. If one class dominates, the class weights differ, or the pilot does not beat the majority class, accuracy says
   little. The rules are then split into segments of different risk, and compete with a list built by splits alone.
6. `max_rules` is enforced, and thresholds are moved to round numbers.

The tuned constants are in `sparkred.induction.hyperparameters`.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from sparkred.induction import hyperparameters
from sparkred.induction.class_weights import compute_class_weights
from sparkred.induction.conditions import EncodedRule, ExistingRule
from sparkred.induction.covering import SequentialCovering
from sparkred.induction.kernels import NET_GAIN, RuleObjective
from sparkred.induction.refinement import RuleListRefiner
from sparkred.induction.risk_splits import RiskSplitter
from sparkred.induction.rule_list import CandidateRule, RuleListEvaluator
from sparkred.induction.rule_search import RuleSearcher
from sparkred.induction.significance import PROBABILITY_EPSILON, SignificanceTest
from sparkred.induction.training_sample import TrainingSample
from sparkred.options.base import NameList
from sparkred.options.model import BALANCED_CLASS_WEIGHT, RuleConstraints


def _build_net_gain_objective(regularization: float) -> RuleObjective:
    """Return the objective `gain - loss - penalty`, with the description length penalty scaled by `regularization`."""
    return RuleObjective(NET_GAIN, hyperparameters.RULE_PENALTY, hyperparameters.PENALTY_PER_NAT * regularization)


class RuleListLearner:
    """Learns an ordered rule list from weighted, labeled rows.

    Args:
        searcher: Finds rules on the sample.
        class_weights: [class], the cost of misclassifying a row.
        weights: [row], the weights in the loss, which include `class_weights`.
    """

    def __init__(self, searcher: RuleSearcher, class_weights: np.ndarray, weights: np.ndarray) -> None:
        self.searcher = searcher
        self.sample = searcher.sample
        self.class_weights = class_weights
        self.labels = self.sample.labels.astype(np.intp)
        self.weights = weights.astype(np.float32)
        self.class_priors = self.sample.sum_by_class(weights) / weights.sum()
        self.evaluator = RuleListEvaluator(self.labels, self.class_priors)
        self.top_rule_attributes: set[int] = set()  # the attributes in the best rules of all lists built so far

    def fit_rules(self, existing_rules: Sequence[ExistingRule] = ()) -> list[CandidateRule]:
        """Return the rules in order, without the default rule, reusing the `existing_rules` that are still accurate."""
        error_rate = self._estimate_held_out_error()
        regularization = self._configure_loss(error_rate)
        refiner = RuleListRefiner(
            self.searcher, self.evaluator, _build_net_gain_objective(regularization), self.weights
        )

        rules = self._build_rule_list(regularization, self.weights, existing_rules)
        if not existing_rules:
            rules = self._try_top_attributes(rules, regularization)
            rules = self._try_majority_class_default(rules, regularization)
        rules = refiner.add_exception_rules(rules)
        if self.evaluator.significance_test is None:
            return refiner.finish_rules(rules, error_rate)

        splitter = RiskSplitter(self.searcher, self.evaluator, self.weights)
        rules = refiner.finish_rules(splitter.split_rules(rules), error_rate)
        net_evidence = self.evaluator.compute_net_evidence(rules, self.weights)
        if not existing_rules:
            split_rules = refiner.finish_rules(splitter.split_rules([]), error_rate)
            split_evidence = self.evaluator.compute_net_evidence(split_rules, self.weights)
            # A tie goes to the first list, whose rules describe the minority classes.
            if split_evidence > max(0, net_evidence + hyperparameters.EVIDENCE_TIE_TOLERANCE):
                return split_rules
        return rules if net_evidence > 0 else []

    def _configure_loss(self, error_rate: float) -> float:
        """Set the evaluator's log loss weight and significance test, and return the regularization.

        Only a list that ranks risk gets a significance test. It is relaxed if the pilot's `error_rate` is far below
        that of the majority class, because there is then little noise for a rule to fit.
        """
        error_ratio = error_rate / max(1 - self.class_priors.max(), PROBABILITY_EPSILON)
        has_unequal_costs = self.class_weights.max() > hyperparameters.UNEQUAL_COST_RATIO * self.class_weights.min()
        # In both cases many rows are near the decision boundary, where the 0-1 error easily fits noise.
        is_error_noisy = error_ratio > hyperparameters.NO_SKILL_ERROR_RATIO or has_unequal_costs
        ranks_risk = is_error_noisy or self.sample.majority_label is not None
        regularization = self._compute_regularization(error_rate)
        if not ranks_risk or len(self.labels) < hyperparameters.MIN_RISK_RANKING_ROWS:
            penalty_per_nat = hyperparameters.PENALTY_PER_NAT * regularization
            self.evaluator.log_loss_weight = penalty_per_nat / hyperparameters.LOG_LOSS_PER_DESCRIPTION_NAT
            return regularization

        strictness = min(1.0, error_ratio / hyperparameters.FULL_STRICTNESS_ERROR_RATIO)
        if is_error_noisy:  # the weight of the log loss grows with the regularization, so only that error is discounted
            regularization *= hyperparameters.RISK_REGULARIZATION_FACTOR**strictness
        self.evaluator.log_loss_weight = hyperparameters.PENALTY_PER_NAT * regularization
        rows_per_weight = self.sample.compute_rows_per_weight(self.weights)
        self.evaluator.significance_test = SignificanceTest(rows_per_weight, strictness)
        return regularization

    def _estimate_held_out_error(self) -> float:
        """Estimate the weighted error rate of a rule list by cross-validation on at most `PILOT_MAX_ROWS` rows."""
        row_count = len(self.labels)
        if row_count > hyperparameters.PILOT_MAX_ROWS:
            rows = np.arange(hyperparameters.PILOT_MAX_ROWS) * row_count // hyperparameters.PILOT_MAX_ROWS
            pilot_searcher = RuleSearcher(self.sample.take_rows(rows), RuleConstraints())
            return RuleListLearner(pilot_searcher, self.class_weights, self.weights[rows])._estimate_held_out_error()
        fold_count = hyperparameters.PILOT_FOLD_COUNT
        fold_ids = self.sample.assign_folds(fold_count)
        needed_fold_count = math.ceil(hyperparameters.PILOT_TARGET_HELD_OUT_ROWS * fold_count / row_count)
        error_weight = 0.0
        held_out_weight = 0.0
        for fold_id in range(min(fold_ids.max() + 1, needed_fold_count)):
            is_held_out = fold_ids == fold_id
            training_weights = self.weights * ~is_held_out
            rules = self._build_rule_list(hyperparameters.PILOT_REGULARIZATION, training_weights)
            is_misclassified = self.evaluator.predict_labels(rules, training_weights) != self.labels
            error_weight += self.weights[is_misclassified & is_held_out].sum()
            held_out_weight += self.weights[is_held_out].sum()
        return float(error_weight / held_out_weight)

    def _compute_regularization(self, error_rate: float) -> float:
        """Return the factor on the complexity penalty. It grows with the errors per class that `error_rate` implies."""
        errors_per_class = error_rate * self.weights.sum() / len(np.unique(self.labels))
        unclipped = hyperparameters.MIN_REGULARIZATION * errors_per_class**hyperparameters.REGULARIZATION_EXPONENT
        return float(np.clip(unclipped, hyperparameters.MIN_REGULARIZATION, hyperparameters.MAX_REGULARIZATION))

    def _build_rule_list(
        self,
        regularization: float,
        weights: np.ndarray,
        existing_rules: Sequence[ExistingRule] = (),
        default_label: int | None = None,
    ) -> list[CandidateRule]:
        """Build a list by covering, pruning and refinement, and add to `top_rule_attributes` from its best rules."""
        covering = SequentialCovering(self.searcher, self.evaluator)
        rules = covering.build_rules(regularization, weights, existing_rules, default_label)
        lenient_objective = _build_net_gain_objective(regularization * hyperparameters.INITIAL_PRUNING_FACTOR)
        rules = self.evaluator.prune_rules(rules, lenient_objective, weights)
        refiner = RuleListRefiner(self.searcher, self.evaluator, _build_net_gain_objective(regularization), weights)
        for _ in range(hyperparameters.REFINEMENT_PASS_COUNT):
            rules = refiner.refine_rules(rules)
        for rule in sorted(rules, key=lambda rule: -rule.score)[: hyperparameters.TOP_RULE_COUNT]:
            if rule.binned_conditions is not None:
                buffer, size = rule.binned_conditions
                self.top_rule_attributes.update(buffer.attributes[:size])
        return rules

    def _try_top_attributes(self, rules: list[CandidateRule], regularization: float) -> list[CandidateRule]:
        """Return a list learned on `top_rule_attributes` only, if they are few and it has a lower loss than `rules`.

        Among many irrelevant attributes, some always outscore by chance a relevant one that gains little by itself.
        """
        max_attribute_count = len(self.sample.columns) / hyperparameters.MIN_ATTRIBUTE_REDUCTION_FACTOR
        if not 0 < len(self.top_rule_attributes) < max_attribute_count:
            return rules
        attributes = np.array(sorted(self.top_rule_attributes))
        self.searcher.set_active_attributes(attributes)
        alternative_rules = self._build_rule_list(regularization, self.weights)
        self.searcher.set_active_attributes(np.arange(len(self.sample.columns)))
        for rule in alternative_rules:
            assert rule.binned_conditions is not None
            buffer = rule.binned_conditions.buffer
            buffer.attributes[:] = attributes[buffer.attributes]  # back to indices among all attributes
        objective = _build_net_gain_objective(regularization)
        loss = self.evaluator.compute_penalized_loss(rules, objective, self.weights)
        alternative_loss = self.evaluator.compute_penalized_loss(alternative_rules, objective, self.weights)
        return alternative_rules if alternative_loss < loss else rules

    def _try_majority_class_default(self, rules: list[CandidateRule], regularization: float) -> list[CandidateRule]:
        """Return a list whose default is the dominant class, if there is one and the list is about as good as `rules`.

        Such a list describes the minority classes, which are usually of more interest to a reader.
        """
        majority_label = self.sample.majority_label
        if majority_label is None:
            return rules
        alternative_rules = self._build_rule_list(regularization, self.weights, default_label=majority_label)
        objective = _build_net_gain_objective(regularization)
        loss = self.evaluator.compute_penalized_loss(rules, objective, self.weights)
        alternative_loss = self.evaluator.compute_penalized_loss(alternative_rules, objective, self.weights)
        max_loss = loss + hyperparameters.MAJORITY_DEFAULT_TOLERANCE * math.sqrt(max(loss, 0.0)) + regularization
        return alternative_rules if alternative_loss < max_loss else rules


class LearnedRuleList(NamedTuple):
    """The result of `learn_rule_list`."""

    rules: list[EncodedRule | int]  # without the default rule; a reused rule is its index in `existing_rules`
    class_weights: np.ndarray  # [class], the weights that the rules were learned with
    is_auto_balanced: bool  # whether balanced weights replaced the default ones


def learn_rule_list(
    sample: TrainingSample,
    class_names: Sequence[str],
    class_weight: NameList,
    constraints: RuleConstraints,
    existing_rules: Sequence[ExistingRule] = (),
) -> LearnedRuleList:
    """Learn an ordered rule list from `sample`, reusing those of `existing_rules` that are still accurate.

    If `class_weight`, the value of --class-weight, is empty and the rules would all predict one class, they are
    learned again with balanced weights.
    """
    min_support = math.ceil(constraints.min_support * len(sample.labels) / sample.class_sizes.sum())
    searcher = RuleSearcher(sample, constraints.extract_options(RuleConstraints, min_support=min_support))
    class_totals = dict(zip(class_names, sample.sum_by_class(sample.population_weights).tolist(), strict=True))

    def create_learner(class_weight: NameList) -> RuleListLearner:
        class_weights = np.array(list(compute_class_weights(class_weight, class_totals).values()))
        return RuleListLearner(searcher, class_weights, sample.compute_loss_weights(class_weights))

    learner = create_learner(class_weight)
    rules = learner.fit_rules(existing_rules)
    is_constant = bool(rules) and not np.ptp(learner.evaluator.predict_labels(rules, sample.population_weights))
    is_auto_balanced = is_constant and not class_weight
    if is_auto_balanced:
        learner = create_learner(BALANCED_CLASS_WEIGHT)
        rules = learner.fit_rules(existing_rules) or rules
    encoded_rules = [
        EncodedRule(rule.conditions, rule.label) if rule.existing_index is None else rule.existing_index
        for rule in rules
    ]
    return LearnedRuleList(encoded_rules, learner.class_weights, is_auto_balanced)
