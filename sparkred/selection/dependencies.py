"""Find the attributes that are copies or functions of another attribute in a sample, and verify them on all rows."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from sparkred.io.dataset import Dataset
from sparkred.preprocessing.profile import Profile
from sparkred.preprocessing.sampling import RowSample
from sparkred.selection.verification import ColumnDecoder

# A function is reported only if independent attributes would have violated it this many times.
MIN_EXPECTED_VIOLATIONS = 10
# It also requires that this fraction of the source's values recur. A value that occurs once cannot violate it, so two
# independent columns of amounts that are 0 in the same rows would otherwise determine each other.
MIN_RECURRING_VALUE_FRACTION = 0.5
MIN_DUPLICATE_ROWS_TO_RECUR = 10  # fewer equal rows may be copies of one record
MAX_RANDOM_WEIGHT = 1024  # small enough that the sums in `_find_function_candidates` stay below 2 ** 53
MAX_HASH_COEFFICIENT = 1 << 62
MISSING_KEY = np.iinfo(np.int64).min
PAIR_BYTES = 16

type AttributePair = tuple[int, int]  # a source and a target


@dataclass(frozen=True)
class Dependency:
    """The claim that the attribute `target` is a function of the attribute `source`, with missing as a value.

    If `is_copy`, the function is one-to-one, both are missing in the same rows, and two numeric attributes are related
    monotonically.
    """

    source: int
    target: int
    is_copy: bool
    is_numeric: bool  # both attributes

    @property
    def attribute_pairs(self) -> list[AttributePair]:
        """The directions in which the attributes must be functions of each other."""
        if self.is_copy and not self.is_numeric:
            return [(self.source, self.target), (self.target, self.source)]
        return [(self.source, self.target)]

    def is_satisfied_by(self, records: Mapping[AttributePair, np.ndarray]) -> bool:
        """Return whether the claim holds, given the merged `records` of a `FunctionCheck` for `attribute_pairs`."""
        if any(_find_conflicts(records[pair]).any() for pair in self.attribute_pairs):
            return False
        if not self.is_copy:
            return True
        key_pairs = records[self.source, self.target]
        if _find_missing_mismatches(key_pairs).any():
            return False
        increases, decreases, _ = _compare_adjacent_targets(key_pairs[key_pairs[:, 0] != MISSING_KEY])
        return not self.is_numeric or bool(increases.all() or decreases.all())


def find_sample_dependencies(
    sample: RowSample, sources: Sequence[int], candidates: Sequence[int], is_whole_table: bool
) -> list[Dependency]:
    """Return the dependencies of `candidates` on `sources` that hold in `sample`, copies first.

    For each candidate, these are the first source that it is a copy of, and the first that it is a function of.
    """
    ranks = _compute_dense_ranks(sample.values)
    targets = np.array(candidates, int)
    if not is_whole_table:
        # An attribute that is nearly constant in the sample would be a function of every source.
        non_median_counts = (ranks != np.median(ranks, axis=0)).sum(0)
        targets = targets[2 * non_median_counts[targets] >= MIN_EXPECTED_VIOLATIONS]
    row_hashes = ranks @ np.random.default_rng(0).integers(MAX_HASH_COEFFICIENT, size=ranks.shape[1])
    _, distinct_rows = np.unique(row_hashes, return_index=True)

    copies: dict[int, Dependency] = {}
    functions: dict[int, Dependency] = {}
    for source, candidate_mask in zip(sources, _find_function_candidates(ranks, sources, targets), strict=True):
        if not candidate_mask.any():
            continue
        source_ranks = ranks[:, source]
        dependents = targets[candidate_mask]
        dependents = dependents[_build_function_mask(source_ranks, ranks[:, dependents])]
        numeric_mask = sample.numeric_mask[source] & sample.numeric_mask[dependents]
        for index in np.flatnonzero(_build_copy_mask(source_ranks, ranks[:, dependents], numeric_mask)):
            target = int(dependents[index])
            copies.setdefault(target, Dependency(source, target, is_copy=True, is_numeric=bool(numeric_mask[index])))
        if not _has_recurring_values(source_ranks, distinct_rows):
            continue
        for target, is_numeric in zip(dependents.tolist(), numeric_mask.tolist(), strict=True):
            if _estimate_violation_count(source_ranks, ranks[:, target]) >= MIN_EXPECTED_VIOLATIONS:
                functions.setdefault(target, Dependency(source, target, is_copy=False, is_numeric=is_numeric))
    return [*copies.values(), *functions.values()]


def _compute_dense_ranks(values: np.ndarray) -> np.ndarray:
    """Return the rank, from 1, of each of `values` [row, attribute] among its column's distinct values; 0 for NaN."""
    order = np.argsort(values, axis=0)
    sorted_values = np.sort(values, axis=0)
    is_new_value = np.vstack([np.ones_like(sorted_values[:1], bool), sorted_values[1:] != sorted_values[:-1]])
    sorted_ranks = np.cumsum(is_new_value, 0, np.int16) * ~np.isnan(sorted_values)
    ranks = np.empty(values.shape, np.int16)
    np.put_along_axis(ranks, order, sorted_ranks, 0)
    return ranks


def _find_function_candidates(ranks: np.ndarray, sources: Sequence[int], targets: np.ndarray) -> np.ndarray:
    """Return a mask [source, target] of the `targets` that may be a function of each of `sources`.

    This prefilter draws row weights that sum to 0 among the rows with the same source value. Their product with the
    `ranks` [row, attribute] of any function of the source is then exactly 0.
    """
    random_weights = np.random.default_rng(0).integers(MAX_RANDOM_WEIGHT, size=len(ranks))
    centered_weights = np.empty((len(sources), len(ranks)))
    for index, source_ranks in enumerate(ranks.T[list(sources)]):
        value_counts = np.bincount(source_ranks)[source_ranks]
        weight_sums = np.bincount(source_ranks, random_weights)[source_ranks]
        centered_weights[index] = random_weights * value_counts - weight_sums
    return np.asarray(centered_weights @ ranks[:, targets] == 0)


def _build_function_mask(source_ranks: np.ndarray, target_ranks: np.ndarray) -> np.ndarray:
    """Return a mask of the columns of `target_ranks` [row, target] that are functions of `source_ranks` [row]."""
    _, first_rows, value_indices = np.unique(source_ranks, return_index=True, return_inverse=True)
    return np.asarray((target_ranks == target_ranks[first_rows[value_indices]]).all(0))


def _build_copy_mask(source_ranks: np.ndarray, target_ranks: np.ndarray, numeric_mask: np.ndarray) -> np.ndarray:
    """Return a mask of the copies among `target_ranks` [row, target], which are functions of `source_ranks` [row].

    The targets in `numeric_mask` must have the order of the source, or the reverse order.
    """
    present_mask = source_ranks > 0
    value_count = source_ranks.max()
    reversed_ranks = (value_count + 1 - source_ranks) * present_mask
    is_monotonic = (source_ranks == target_ranks.T).all(1) | (reversed_ranks == target_ranks.T).all(1)
    is_one_to_one = (target_ranks.max(0) == value_count) & (present_mask == (target_ranks.T > 0)).all(1)
    return np.where(numeric_mask, is_monotonic, is_one_to_one)


def _has_recurring_values(source_ranks: np.ndarray, distinct_rows: np.ndarray) -> bool:
    """Return whether enough values of `source_ranks` [row] occur in several of `distinct_rows`, or are frequent."""
    row_counts = np.bincount(source_ranks)
    recurring_mask = (np.bincount(source_ranks[distinct_rows]) > 1) | (row_counts >= MIN_DUPLICATE_ROWS_TO_RECUR)
    return bool(recurring_mask.sum() >= MIN_RECURRING_VALUE_FRACTION * np.count_nonzero(row_counts))


def _estimate_violation_count(source_ranks: np.ndarray, target_ranks: np.ndarray) -> float:
    """Return how many rows would contradict an earlier row if `target_ranks` were independent of `source_ranks`."""
    repeat_count = len(source_ranks) - np.count_nonzero(np.bincount(source_ranks))
    value_fractions = np.bincount(target_ranks) / len(target_ranks)
    return float(repeat_count * (1 - value_fractions @ value_fractions))


def _to_sort_keys(values: np.ndarray) -> np.ndarray:
    """Convert float64 `values` to int64 keys in the same order, with `MISSING_KEY` for NaN."""
    bits = (values + 0.0).view(np.int64)  # adding 0.0 turns -0.0 into 0.0
    keys = bits ^ ((bits >> 63) & np.iinfo(np.int64).max)
    keys[np.isnan(values)] = MISSING_KEY
    return keys


def _sort_distinct_pairs(key_pairs: np.ndarray) -> np.ndarray:
    """Sort `key_pairs` [pair, 2] by source key, and remove each pair that equals the previous one."""
    key_pairs = key_pairs.take(np.argsort(key_pairs[:, 0]), 0)
    is_distinct = np.ones(len(key_pairs), bool)
    is_distinct[1:] = (key_pairs[1:, 0] != key_pairs[:-1, 0]) | (key_pairs[1:, 1] != key_pairs[:-1, 1])
    return key_pairs.compress(is_distinct, 0)


def _find_conflicts(key_pairs: np.ndarray) -> np.ndarray:
    """Return a mask of the sorted, distinct `key_pairs` whose successor has the same source key."""
    return np.asarray(key_pairs[1:, 0] == key_pairs[:-1, 0])


def _find_missing_mismatches(key_pairs: np.ndarray) -> np.ndarray:
    """Return a mask of the `key_pairs` in which exactly one key is missing."""
    return np.asarray((key_pairs[:, 0] == MISSING_KEY) != (key_pairs[:, 1] == MISSING_KEY))


def _compare_adjacent_targets(key_pairs: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return masks of the `key_pairs` whose successor has a greater, a smaller and an equal target key."""
    current_keys = key_pairs[:-1, 1]
    next_keys = key_pairs[1:, 1]
    return next_keys > current_keys, next_keys < current_keys, next_keys == current_keys


@dataclass(frozen=True)
class FunctionCheck:
    """A `TableCheck` whose records are the distinct pairs of a `source` key and a `target` key, sorted by source.

    Merge tasks receive disjoint ranges of source keys, which are chosen from `sampled_keys`.
    """

    source: ColumnDecoder
    target: ColumnDecoder
    sampled_keys: np.ndarray

    @classmethod
    def from_attributes(cls, attribute_pair: AttributePair, profile: Profile, sample: RowSample) -> FunctionCheck:
        """Create the check of `attribute_pair` for the table that has `profile` and `sample`."""
        source, target = attribute_pair
        return cls(
            source=ColumnDecoder.from_attribute(profile, source),
            target=ColumnDecoder.from_attribute(profile, target),
            sampled_keys=np.unique(_to_sort_keys(sample.values[:, source])),
        )

    @property
    def column_names(self) -> list[str]:
        """The source and the target."""
        return [self.source.name, self.target.name]

    def estimate_record_bytes(self, dataset: Dataset) -> int:
        """Return the size of one pair for each row of `dataset`, or for each source category in each partition."""
        if self.source.categories is None:
            return PAIR_BYTES * dataset.row_count
        return PAIR_BYTES * min(dataset.row_count, (len(self.source.categories) + 1) * len(dataset.partitions))

    def compute_records(self, table: pa.Table) -> np.ndarray:
        """Return the distinct pairs of `table`, or only a few if two of them already refute the function."""
        key_columns = [_to_sort_keys(decoder.decode_values(table)) for decoder in (self.source, self.target)]
        key_pairs = _sort_distinct_pairs(np.column_stack(key_columns))
        return self.merge_records(key_pairs) if _find_conflicts(key_pairs).any() else key_pairs

    def split_records(self, records: np.ndarray, split_count: int) -> list[np.ndarray]:
        """Divide `records` into `split_count` ranges of source keys."""
        boundaries = self.sampled_keys[np.arange(1, split_count) * len(self.sampled_keys) // split_count]
        return np.split(records, np.searchsorted(records[:, 0], boundaries))

    def merge_records(self, records: np.ndarray) -> np.ndarray:
        """Return a few of `records` that refute every `Dependency` that all of them refute.

        These are the ends of the range, for comparison with other ranges, and the first examples of each relation
        between adjacent pairs. A missing source key sorts first and has no order, hence two examples and two first
        pairs.
        """
        key_pairs = _sort_distinct_pairs(records)
        retained_mask = np.zeros(len(key_pairs), bool)
        retained_mask[:2] = True
        retained_mask[-1:] = True
        retained_mask[np.flatnonzero(_find_missing_mismatches(key_pairs))[:1]] = True
        for relation_mask in (_find_conflicts(key_pairs), *_compare_adjacent_targets(key_pairs)):
            example_indices = np.flatnonzero(relation_mask)[:2]
            retained_mask[example_indices] = True
            retained_mask[example_indices + 1] = True
        return key_pairs[retained_mask]
