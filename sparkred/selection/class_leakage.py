"""Find the columns that identify one class, which explains too little of a label with several classes to be noticed."""

import numpy as np
import pyarrow as pa

from sparkred.preprocessing.sampling import RowSample
from sparkred.results.columns import format_class_leakage_reason

# The limit on false positives plus false negatives, relative to the size of the class, or of the rest if smaller.
MAX_ERROR_FRACTION = 0.06
# The rule of three: a sample can miss this many errors by chance. A class of under 50 rows thus never meets the limit.
UNOBSERVED_ERROR_COUNT = 3
# A very distinct class differs in many columns, so all but the best column must meet this limit.
MAX_RUNNER_UP_ERROR_FRACTION = 0.01
ERROR_DECIMALS = 9
RANGE_TAIL_FRACTION = 0.02  # of a class's rows, which its range may omit at each end
MIN_CATEGORY_ROWS = 5  # a rarer category is in one class by chance


def find_class_leakage(sample: RowSample, classes: pa.Array) -> dict[int, str]:
    """Return a reason for each attribute of `sample` in which a range or some values identify one of `classes`."""
    if len(classes) < 2:
        return {}
    class_sizes = sample.population_label_counts[1:]
    sample = sample.drop_unlabeled_rows()
    # The sample overrepresents small classes, so each row is weighted by the number of rows that it represents.
    row_weights = class_sizes[sample.labels] / np.bincount(sample.labels)[sample.labels]
    numbers = sample.values[:, sample.numeric_mask]
    category_ids = _assign_category_ids(sample.values[:, ~sample.numeric_mask])
    matches = np.empty(sample.values.shape, bool)
    reasons: dict[int, str] = {}
    for class_index in np.unique(sample.labels).tolist():
        class_mask = sample.labels == class_index
        group_count = min(len(np.unique(sample.groups[mask])) for mask in (class_mask, ~class_mask))
        max_error_fraction = MAX_ERROR_FRACTION - UNOBSERVED_ERROR_COUNT / max(group_count, 1)
        if max_error_fraction < 0:
            continue
        signed_weights = np.where(class_mask, row_weights, -row_weights)  # the errors that matching a row avoids
        matches[:, sample.numeric_mask] = _match_class_ranges(numbers, signed_weights)
        matches[:, ~sample.numeric_mask] = _match_class_categories(category_ids, signed_weights)
        true_positives, false_positives = (row_weights * [class_mask, ~class_mask]) @ matches
        class_size = class_sizes[class_index]
        error_counts = class_size - true_positives + false_positives
        # Rounding makes ties independent of the order of summation.
        error_fractions = (error_counts / min(class_size, class_sizes.sum() - class_size)).round(ERROR_DECIMALS)
        max_error_fraction = min(max_error_fraction, max(error_fractions.min(), MAX_RUNNER_UP_ERROR_FRACTION))
        for attribute in np.flatnonzero(error_fractions <= max_error_fraction).tolist():
            precision = true_positives[attribute] / (true_positives[attribute] + false_positives[attribute])
            recall = true_positives[attribute] / class_size
            reasons.setdefault(attribute, format_class_leakage_reason(classes[class_index].as_py(), precision, recall))
    return dict(sorted(reasons.items()))


def _assign_category_ids(codes: np.ndarray) -> np.ndarray:
    """Convert the category `codes` [row, attribute] to ids that differ between attributes. Missing is a category."""
    category_ids = np.fmax(codes, -1).astype(np.int64) + 1
    category_counts = category_ids.max(0, initial=0) + 1
    return np.asarray(category_ids + np.cumsum(category_counts) - category_counts)


def _match_class_categories(category_ids: np.ndarray, signed_weights: np.ndarray) -> np.ndarray:
    """Return a mask [row, attribute] of the `category_ids` that are frequent in the class, and mostly in it."""
    margins = np.bincount(category_ids.ravel(), signed_weights.repeat(category_ids.shape[1]))
    class_counts = np.bincount(category_ids[signed_weights > 0].ravel(), minlength=len(margins))
    return np.asarray(((class_counts >= MIN_CATEGORY_ROWS) & (margins > 0))[category_ids])


def _match_class_ranges(numbers: np.ndarray, signed_weights: np.ndarray) -> np.ndarray:
    """Return a mask [row, attribute] of the `numbers` in the range of the class, which may be a single value.

    The range omits the tails of the class, and includes missing values, where that lowers the errors.
    """
    missing_mask = np.isnan(numbers)
    class_numbers = np.sort(numbers[signed_weights > 0], axis=0)  # missing values sort last
    present_counts = np.count_nonzero(~np.isnan(class_numbers), axis=0)
    attributes = np.arange(numbers.shape[1])

    def match_range(tail_counts: np.ndarray) -> np.ndarray:
        low = class_numbers[tail_counts, attributes]
        high = class_numbers[present_counts - 1 - tail_counts, attributes]
        return np.asarray((numbers >= low) & (numbers <= high))

    full_matches = match_range(np.zeros_like(present_counts))
    trimmed_matches = match_range((RANGE_TAIL_FRACTION * present_counts).astype(int))
    use_full_range = signed_weights @ full_matches >= signed_weights @ trimmed_matches
    missing_matches = missing_mask & (signed_weights @ missing_mask > 0)
    return np.where(use_full_range, full_matches, trimmed_matches) | missing_matches
