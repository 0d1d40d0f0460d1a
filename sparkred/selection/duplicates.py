"""Distinguish duplicated records from rows that are equal by chance, so that a duplicate is not counted as evidence.

Rows have the same *pattern* if all their attribute values are equal. A *record* is one independent observation, which
may occur as several rows.
"""

from collections.abc import Iterable

import numpy as np

RECORD_ID_COLUMN = "\0record"  # screening adds it, because rows that differ may be equal in the surviving columns
MAX_DUPLICATE_WEIGHT = 8  # a record with more copies weighs as much as this many
# Equal rows count as chance collisions up to this multiple of their expected number under independent columns.
MAX_COLLISION_RATIO = 1.2
MAX_COLLISION_RATIO_MIXED_LABELS = 1000  # the same, if equal rows have mixed labels
MIXED_LABELS_THRESHOLD = 0.25  # label disagreement among equal rows, relative to that among all rows
MIN_RECORDS_FOR_GCD = 10  # the counts of fewer records may have a common divisor by chance
# Equal rows are always expected with fewer patterns than the first, and no column with more values than the second.
DISTINCT_ROWS_THRESHOLD = 64
LOW_CARDINALITY_THRESHOLD = 10


def _encode_key_combinations(*keys: np.ndarray) -> np.ndarray:
    """Return an id for each row, consecutive from 0, that is equal where all of the arrays `keys` are equal."""
    combination_ids = np.zeros(len(keys[0]), np.int64)
    for key in keys:
        _, key_ids = np.unique(key, return_inverse=True)
        _, combination_ids = np.unique(combination_ids * len(key) + key_ids, return_inverse=True)
    return combination_ids


def _compute_label_disagreement(set_ids: np.ndarray, labels: np.ndarray) -> float:
    """Return the fraction of row pairs in a set that have different `labels`, averaged over sets of 2 or more rows."""
    set_sizes = np.bincount(set_ids)
    set_label_ids = _encode_key_combinations(set_ids, labels)
    agreeing_row_counts = np.bincount(set_label_ids)[set_label_ids] - 1
    agreeing_pair_counts = np.bincount(set_ids, agreeing_row_counts)
    pair_counts = set_sizes * (set_sizes - 1)
    has_pairs = set_sizes > 1
    return float(1 - (agreeing_pair_counts[has_pairs] / pair_counts[has_pairs]).mean())


def is_repetition_expected(counts_by_column: Iterable[np.ndarray], pattern_ids: np.ndarray, labels: np.ndarray) -> bool:
    """Return whether `pattern_ids` has repeats that are expected by chance, given the value counts of each column.

    Correlated columns produce more equal rows than independent ones. Such rows have mixed `labels`, whereas duplicates
    share theirs, so mixed labels raise the tolerated number.
    """
    row_count = len(pattern_ids)
    pattern_sizes = np.bincount(pattern_ids)
    if len(pattern_sizes) == row_count:
        return False
    pattern_disagreement = _compute_label_disagreement(pattern_ids, labels)
    overall_disagreement = _compute_label_disagreement(np.zeros_like(pattern_ids), labels)
    has_mixed_labels = pattern_disagreement > MIXED_LABELS_THRESHOLD * overall_disagreement
    max_collision_ratio = MAX_COLLISION_RATIO_MIXED_LABELS if has_mixed_labels else MAX_COLLISION_RATIO
    equal_pair_count = int(pattern_sizes @ (pattern_sizes - 1))
    min_expected_pair_count = equal_pair_count / max_collision_ratio

    expected_pair_count = float(row_count * (row_count - 1))  # of equal rows, if the columns were independent
    max_cardinality = 0
    for value_counts in counts_by_column:
        expected_pair_count *= int(value_counts @ value_counts) / row_count**2
        max_cardinality = max(max_cardinality, len(value_counts))
        is_small_domain = len(pattern_sizes) < DISTINCT_ROWS_THRESHOLD and max_cardinality <= LOW_CARDINALITY_THRESHOLD
        if expected_pair_count < min_expected_pair_count and not is_small_domain:
            return False
    return True


def _assign_oversampled_record_ids(set_ids: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return a record id for each row of a table in which equal rows are expected.

    `set_ids` is equal for rows with the same pattern and label. Duplicates are detectable only if a whole class was
    oversampled, in which case the sizes of its sets have a common divisor: the number of copies of each record.
    """
    order = np.argsort(set_ids, kind="stable")
    set_sizes = np.bincount(set_ids)
    set_starts = np.cumsum(set_sizes) - set_sizes
    class_by_set = _encode_key_combinations(labels[order[set_starts]])
    copies_by_class = np.zeros(class_by_set.max() + 1, np.int64)
    np.gcd.at(copies_by_class, class_by_set, set_sizes)
    copies_by_class[np.bincount(class_by_set) < MIN_RECORDS_FOR_GCD] = np.gcd.reduce(set_sizes)
    is_balanced_design = (set_sizes == copies_by_class[class_by_set]).all()
    if len(set_sizes) < 2 * MIN_RECORDS_FOR_GCD or is_balanced_design:
        copies_by_class[:] = 1
    positions_in_set = np.empty(len(set_ids), np.int64)
    positions_in_set[order] = np.arange(len(set_ids)) - set_starts[set_ids[order]]
    return _encode_key_combinations(set_ids, positions_in_set // copies_by_class[class_by_set[set_ids]])


def assign_record_ids(columns: np.ndarray, pattern_ids: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return an id for each row of `columns` [attribute, row], which the copies of one record share.

    `pattern_ids` numbers the distinct rows consecutively from 0, regardless of their `labels`.
    """
    if is_repetition_expected((np.unique(column, return_counts=True)[1] for column in columns), pattern_ids, labels):
        return _assign_oversampled_record_ids(_encode_key_combinations(pattern_ids, labels), labels)
    return pattern_ids


def merge_duplicate_rows(
    columns: np.ndarray,
    row_hashes: np.ndarray,
    labels: np.ndarray,
    group_ids: np.ndarray,
    weights: np.ndarray,
    record_ids: np.ndarray | None,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Merge the copies of each record in `columns` [attribute, row] into one row, and sum their `weights`.

    `row_hashes` is equal for rows with the same pattern. Copies with different `labels` stay separate rows, and form a
    group. Rows that already share one of `group_ids` are not merged. `record_ids` are inferred unless given.

    Returns:
        The indices of the remaining rows, their group ids and their weights.
    """
    pattern_ids = _encode_key_combinations(row_hashes)
    is_ungrouped = np.bincount(group_ids)[group_ids] == 1
    has_equal_rows = pattern_ids.max() + 1 < len(pattern_ids)
    # Negating the keys of ungrouped rows keeps them distinct from the keys of grouped rows.
    if has_equal_rows and is_ungrouped.any():
        record_ids = assign_record_ids(columns, pattern_ids, labels) if record_ids is None else np.asarray(record_ids)
        group_ids = _encode_key_combinations(np.where(is_ungrouped, -1 - record_ids, group_ids))
    merge_keys = np.where(is_ungrouped, -1 - group_ids, np.arange(len(group_ids)))
    merged_row_ids = _encode_key_combinations(merge_keys, labels)
    _, rows = np.unique(merged_row_ids, return_index=True)
    copy_counts = np.bincount(group_ids)[group_ids]
    weight_factors = np.where(is_ungrouped, np.minimum(1, MAX_DUPLICATE_WEIGHT / copy_counts), 1)
    return rows, group_ids[rows], np.bincount(merged_row_ids, weights * weight_factors)
