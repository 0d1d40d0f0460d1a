"""Test whether rules separate the classes by more than chance, by minimum description length."""

from dataclasses import dataclass

import numpy as np

from sparkred.induction import hyperparameters

PROBABILITY_EPSILON = 1e-12  # keeps the log loss finite


@dataclass(frozen=True)
class SignificanceTest:
    """Requires rules to save more log loss than their description length plus a margin.

    The description length counts the conditions that could have been chosen, so it corrects for multiple testing.

    Attributes:
        rows_per_weight: [class], the number of independent rows in one unit of weight. Class weights change the cost
            of an error but not the evidence, so the test undoes them.
        strictness: The factor, from 0 to 1, on the log loss that must be saved.
    """

    rows_per_weight: np.ndarray
    strictness: float

    def is_rule_significant(
        self, description_length: float, weights_without: np.ndarray, weights_with: np.ndarray
    ) -> bool:
        """Test a rule of `description_length` nats, given the decided weights [rule, class] without and with it."""
        saving = self._compute_log_loss(weights_without) - self._compute_log_loss(weights_with)
        return saving >= self.strictness * (description_length + hyperparameters.RULE_SIGNIFICANCE_MARGIN)

    def compute_net_evidence(self, description_length: float, class_weights: np.ndarray) -> float:
        """Return the log loss that a list saves beyond the required amount, given its `class_weights` [rule, class]."""
        saving = self._compute_log_loss(class_weights.sum(0)) - self._compute_log_loss(class_weights)
        return saving - self.strictness * (description_length + hyperparameters.LIST_SIGNIFICANCE_MARGIN)

    def _compute_log_loss(self, class_weights: np.ndarray) -> float:
        """Return the log loss of predicting the class fractions of each segment of `class_weights` [..., class]."""
        counts = class_weights * self.rows_per_weight
        fractions = counts / (counts.sum(-1, keepdims=True) + PROBABILITY_EPSILON)
        return float(-(counts * np.log(fractions + PROBABILITY_EPSILON)).sum())
