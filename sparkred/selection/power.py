"""Decide whether a sample has enough labeled rows for the significance test to detect a weak predictor."""

import math
from statistics import NormalDist

import numpy as np

from sparkred.selection.scorer import AttributeScorer, compute_critical_z_score

# The test has power if it detects, with probability TARGET_POWER, an attribute whose mean differs between two classes
# by MIN_EFFECT_SIZE standard deviations. Such an attribute has a ROC AUC of 0.57 on its own.
MIN_EFFECT_SIZE = 0.25
TARGET_POWER = 0.8
BALANCED_BINARY_IMPURITY = 0.5  # the Gini impurity of two classes of equal size


def compute_detectable_effect_size(scorer: AttributeScorer) -> float:
    """Return the smallest standardized mean difference that the test of `scorer` detects with `TARGET_POWER`.

    For two classes with n0 and n1 rows, the standard error of that difference is sqrt(1 / n0 + 1 / n1), which equals
    sqrt(2 / (row count * Gini impurity)). The second form extends to more classes and to a binned regression target.
    Unequal weights (Kish's formula) and correlation within groups reduce the row counts.
    """
    sample = scorer.sample
    class_sizes = np.bincount(sample.class_ids, sample.weights) ** 2 / np.bincount(sample.class_ids, sample.weights**2)
    impurity = min(1 - ((class_sizes / class_sizes.sum()) ** 2).sum(), BALANCED_BINARY_IMPURITY)
    if impurity <= 0:
        return math.inf
    effective_row_count = class_sizes.sum() / scorer.additive_model.compute_label_design_effect()
    required_z_score = compute_critical_z_score(scorer.comparison_count) + NormalDist().inv_cdf(TARGET_POWER)
    return required_z_score * math.sqrt(2 / (effective_row_count * impurity))


def has_statistical_power(scorer: AttributeScorer) -> bool:
    """Return whether the test of `scorer` would detect a weak predictor, so that finding none is evidence of none."""
    return compute_detectable_effect_size(scorer) <= MIN_EFFECT_SIZE
