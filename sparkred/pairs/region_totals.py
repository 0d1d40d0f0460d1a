"""Classify rows by their neighbor counts, in the terms of `sparkred.pairs.neighbors`.

*Region totals* are an int64 [statistic, attribute set] array of the positive rows, conflicts and outvoted rows.
"""

from fractions import Fraction

import numpy as np

from sparkred.engine.jit import compile_kernel

INT64_DENOMINATOR_LIMIT = 1 << 24  # From here on, a size times the numerator of `precision` could overflow int64.

STATISTIC_COUNT = 3
POSITIVE_STATISTIC, CONFLICT_STATISTIC, OUTVOTED_STATISTIC = range(STATISTIC_COUNT)


@compile_kernel
def accumulate_region_totals(
    counts: np.ndarray, labels: np.ndarray, misclassification_limits: np.ndarray, totals: np.ndarray
) -> None:
    """Add the positive rows, conflicts and outvoted rows of the neighborhoods in `counts` to `totals`.

    Args:
        counts: int32 [row, attribute set, class] neighbor counts.
        labels: int32 [row]. Unlabeled rows are skipped.
        misclassification_limits: int64 [neighborhood size], how many neighbors may be outside the majority class.
        totals: int64 [statistic, attribute set].
    """
    for row in range(len(counts)):
        if labels[row] < 0:
            continue
        for set_index in range(counts.shape[1]):
            neighborhood_size = 0
            majority_count = 0
            same_class_count = counts[row, set_index, np.uint64(labels[row])]
            for label in range(counts.shape[2]):
                neighborhood_size += counts[row, set_index, label]
                majority_count = max(majority_count, counts[row, set_index, label])
            is_positive = neighborhood_size - majority_count <= misclassification_limits[np.uint64(neighborhood_size)]
            totals[POSITIVE_STATISTIC, set_index] += is_positive
            totals[CONFLICT_STATISTIC, set_index] += neighborhood_size - same_class_count
            totals[OUTVOTED_STATISTIC, set_index] += is_positive & (same_class_count < majority_count)


def compute_misclassification_limits(neighborhood_sizes: np.ndarray, precision: Fraction) -> np.ndarray:
    """Return `floor(neighborhood_sizes * precision)`, exactly.

    A row is in a class's lower approximation if at most that many of its neighbors are outside the class.
    """
    sizes = neighborhood_sizes.astype(np.int64 if precision.denominator < INT64_DENOMINATOR_LIMIT else object)
    return np.asarray(sizes * precision.numerator // precision.denominator, np.int64)


def compute_region_totals(counts: np.ndarray, labels: np.ndarray, precision: Fraction) -> np.ndarray:
    """Compute the region totals of rows with these `labels` from their int32 [row, attribute set, class] `counts`."""
    max_neighborhood_size = int(counts.max(initial=0)) * counts.shape[2]
    if max_neighborhood_size > counts.size:  # The bound is so loose that the exact maximum is cheaper.
        max_neighborhood_size = int(counts.sum(axis=2).max())
    limits = compute_misclassification_limits(np.arange(max_neighborhood_size + 1), precision)
    totals = np.zeros((STATISTIC_COUNT, counts.shape[1]), np.int64)
    accumulate_region_totals(counts, np.array(labels), limits, totals)
    return totals
