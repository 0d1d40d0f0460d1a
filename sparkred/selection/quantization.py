"""Quantize every column of a sample to a common scale of integer levels, and encode its label as classes."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from sparkred.preprocessing.sampling import RowSample
from sparkred.selection.duplicates import RECORD_ID_COLUMN, merge_duplicate_rows
from sparkred.selection.kernels import MAX_GAP, MISSING_LEVEL, quantize_by_rank

MAX_CATEGORY_RANK = 500  # rarer categories share this rank's level, which keeps differences within int16
MAX_CLASSES = 64  # further classes are merged into these round-robin, since run time grows with the class count
MIN_RELATIVE_WEIGHT = 2.0**-30  # relative to the largest row weight
MAX_HASH_COEFFICIENT = 1 << 62
TARGET_BIN_COUNT = 32  # a regression target is discretized into this many classes
TARGET_WINSORIZE_FRACTION = 0.01  # of the rows, at each end of a regression target
MAX_UNWINSORIZED_ROWS = 20  # with more rows, at least one is clipped at each end
MAX_FOLDS = 64
MAX_SIMILARITY_PAIRS = 4096  # few enough that the products of gaps sum exactly in float32
MIN_GAP_VARIANCE = 1e-9  # avoids a division by zero for a constant attribute
DUPLICATE_SIMILARITY_THRESHOLD = 0.95  # more similar attributes are copies: they discern the same pairs of rows
CORRELATED_SIMILARITY_THRESHOLD = 0.15
MAX_CORRELATION_COLUMNS = 2000  # limits the quadratic cost of comparing all pairs of columns


def quantize_column(values: np.ndarray, numeric: bool) -> np.ndarray:
    """Convert `values` to int16 levels. NaN becomes `MISSING_LEVEL`.

    `numeric` values are quantized by rank, so that units and outliers have no effect. Category codes are ordered by
    descending frequency and placed `MAX_GAP` apart.
    """
    if numeric:
        levels = np.full(len(values), MISSING_LEVEL, np.int16)
        present_rows = np.flatnonzero(~np.isnan(values))
        sorted_rows = present_rows[np.argsort(values[present_rows])]
        quantize_by_rank(np.ascontiguousarray(values), sorted_rows, levels)
        return levels
    codes = np.fmax(values, -1).astype(np.int64)  # NaN becomes -1, which indexes the last level below
    category_counts = np.bincount(codes + 1)[1:]
    category_levels = np.minimum(_rank_by_frequency(category_counts), MAX_CATEGORY_RANK) * MAX_GAP
    return np.append(category_levels, MISSING_LEVEL).astype(np.int16)[codes]


def _rank_by_frequency(counts: np.ndarray) -> np.ndarray:
    """Return the rank of each of `counts`, with 0 for the largest."""
    return np.argsort(np.argsort(-counts, kind="stable"))


def discretize_target(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Winsorize the regression target `values` and scale it to [0, 1]. Return it with the bin index of each value."""
    finite_values = np.sort(values[np.isfinite(values)])
    finite_count = len(finite_values)
    tail_count = int(TARGET_WINSORIZE_FRACTION * finite_count)
    if finite_count > MAX_UNWINSORIZED_ROWS:
        tail_count = max(tail_count, 1)
    if finite_count and finite_values[0] < finite_values[-1]:
        if finite_values[tail_count] == finite_values[-1 - tail_count]:  # winsorizing would leave a constant
            tail_count = 0
        low = finite_values[tail_count]
        high = finite_values[-1 - tail_count]
    else:  # only infinities distinguish the rows
        values = np.isposinf(values).astype(float) - np.isneginf(values)
        low = -1.0
        high = 1.0
    scaled_values = (np.clip(values, low, high) / 2 - low / 2) / (high / 2 - low / 2)  # halving avoids overflow
    return scaled_values, np.round(scaled_values * (TARGET_BIN_COUNT - 1)).astype(np.int64)


def encode_classes(labels: np.ndarray) -> np.ndarray:
    """Convert `labels` to consecutive class ids from 0, merging classes if there are more than `MAX_CLASSES`."""
    _, class_ids, class_sizes = np.unique(labels, return_inverse=True, return_counts=True)
    if len(class_sizes) <= MAX_CLASSES:
        return class_ids
    return _rank_by_frequency(class_sizes)[class_ids] % MAX_CLASSES


@dataclass(frozen=True)
class Contrast:
    """The quantized difference of two strongly correlated numeric attributes (see `contrasts`)."""

    attributes: tuple[int, int]
    levels: np.ndarray  # int16 [row]


@dataclass(frozen=True)
class QuantizedSample:
    """The rows on which attributes are scored, sorted by class and shuffled within each class."""

    columns: np.ndarray  # int16 [attribute, row]: the levels
    numeric_mask: np.ndarray  # bool [attribute]
    class_ids: np.ndarray  # [row]: consecutive from 0; for a regression target, its bins
    regression_targets: np.ndarray | None  # [row]: scaled to [0, 1]; None for classification
    group_ids: np.ndarray  # int32 [row]: consecutive from 0, in random order
    weights: np.ndarray  # [row]: their mean is 1
    source_rows: np.ndarray  # [row]: the index in the `RowSample`
    contrasts: tuple[Contrast, ...] = ()

    @classmethod
    def from_sample(cls, sample: RowSample, seed: int) -> QuantizedSample:
        """Quantize `sample`, merge its duplicated records, and shuffle its rows with `seed`."""
        columns = np.stack(list(map(quantize_column, sample.values.T, sample.numeric_mask, strict=True)))
        rng = np.random.default_rng(seed)
        row_hashes = np.einsum("ar,a->r", columns, rng.integers(MAX_HASH_COEFFICIENT, size=len(columns)))
        weights = np.maximum(sample.weights / sample.weights.max(), MIN_RELATIVE_WEIGHT)
        record_ids = sample.extra_columns.get(RECORD_ID_COLUMN)
        rows, group_ids, weights = merge_duplicate_rows(
            columns, row_hashes, sample.labels, sample.groups, weights, record_ids
        )
        labels = sample.labels[rows]
        targets, class_labels = discretize_target(labels) if sample.is_regression_target else (None, labels)
        class_ids = encode_classes(class_labels)

        # Sorting by a hash of the levels before shuffling makes the order independent of the columns' units.
        shuffled_order = np.lexsort((weights, labels, row_hashes[rows]))[rng.permutation(len(rows))]
        _, first_group_positions = np.unique(group_ids[shuffled_order], return_index=True)
        shuffled_group_ids = np.argsort(np.argsort(first_group_positions))
        order = shuffled_order[np.argsort(class_ids[shuffled_order], kind="stable")]
        return cls(
            columns=columns.take(rows[order], 1),
            numeric_mask=sample.numeric_mask,
            class_ids=class_ids[order],
            regression_targets=None if targets is None else targets[order],
            group_ids=shuffled_group_ids[group_ids[order]].astype(np.int32),
            weights=weights[order] / weights[order].mean(),
            source_rows=rows[order],
        )

    def select_attributes(self, attributes: list[int]) -> QuantizedSample:
        """Return the same rows with only `attributes`, renumbered from 0, and without contrasts."""
        return replace(self, columns=self.columns[attributes], numeric_mask=self.numeric_mask[attributes], contrasts=())

    def select_rows(self, rows: np.ndarray) -> QuantizedSample:
        """Return the same attributes with only the ascending `rows`, and without contrasts."""
        return QuantizedSample(
            columns=self.columns.take(rows, 1),
            numeric_mask=self.numeric_mask,
            class_ids=encode_classes(self.class_ids[rows]),
            regression_targets=None if self.regression_targets is None else self.regression_targets[rows],
            group_ids=np.unique(self.group_ids[rows], return_inverse=True)[1].astype(np.int32),
            weights=self.weights[rows] / self.weights[rows].mean(),
            source_rows=self.source_rows[rows],
        )

    def append_numeric_columns(self, columns: list[np.ndarray]) -> QuantizedSample:
        """Return the same rows with the levels in `columns` as additional numeric attributes."""
        if not columns:
            return self
        numeric_mask = np.append(self.numeric_mask, np.ones(len(columns), bool))
        return replace(self, columns=np.vstack([self.columns, *columns]), numeric_mask=numeric_mask)

    @property
    def row_count(self) -> int:
        """The number of rows, in which a duplicated record counts once."""
        return len(self.class_ids)

    @cached_property
    def nonconstant_mask(self) -> np.ndarray:
        """A mask of the attributes with more than one level."""
        return self.columns.min(1) < self.columns.max(1)

    @cached_property
    def fold_count(self) -> int:
        """The number of folds: one per group, up to `MAX_FOLDS`."""
        return min(MAX_FOLDS, int(self.group_ids.max()) + 1)

    @cached_property
    def fold_ids(self) -> np.ndarray:
        """The fold of each row. Gains are summed by fold, and their variance over the folds measures sampling noise."""
        return self.group_ids % self.fold_count

    @cached_property
    def _pair_gaps(self) -> np.ndarray:
        """The gaps, float32 [attribute, pair], of up to `MAX_SIMILARITY_PAIRS` random pairs of rows."""
        row_count = self.row_count
        pair_indices = np.arange(min(MAX_SIMILARITY_PAIRS, row_count * (row_count - 1) // 2 + 1))
        shuffled_rows = np.random.default_rng(0).permutation(row_count)
        strides = 1 + pair_indices // row_count
        left_rows = shuffled_rows[pair_indices % row_count]
        right_rows = shuffled_rows[(pair_indices + strides) % row_count]
        differences = np.abs(self.columns.take(left_rows, 1) - self.columns.take(right_rows, 1))
        return np.minimum(differences, MAX_GAP).astype(np.float32)

    @cached_property
    def _gap_moments(self) -> tuple[np.ndarray, np.ndarray]:
        """The mean and the standard deviation of each attribute's `_pair_gaps`."""
        pair_count = np.float64(self._pair_gaps.shape[1])
        means = self._pair_gaps.sum(1) / pair_count
        mean_squares = np.einsum("ap,ap->a", self._pair_gaps, self._pair_gaps) / pair_count
        return means, np.sqrt(np.maximum(mean_squares - means**2, MIN_GAP_VARIANCE))

    def compute_similarity(self, attributes: int | slice) -> np.ndarray:
        """Return the correlation between the gaps of `attributes` and those of every attribute, on random row pairs.

        It is 1 for a copy, whatever its units or category names, and about 0 for an independent attribute.
        """
        means, standard_deviations = self._gap_moments
        pair_count = self._pair_gaps.shape[1]
        mean_products = (self._pair_gaps[attributes] @ self._pair_gaps.T).astype(np.float64) / pair_count
        covariances = mean_products - np.multiply.outer(means[attributes], means)
        return covariances / np.multiply.outer(standard_deviations[attributes], standard_deviations)

    @cached_property
    def correlated_mask(self) -> np.ndarray:
        """A mask of the attributes that correlate with a non-copy; all False above `MAX_CORRELATION_COLUMNS`."""
        if len(self.columns) > MAX_CORRELATION_COLUMNS:
            return np.zeros(len(self.columns), bool)
        similarity = self.compute_similarity(slice(None))
        is_correlated = (similarity > CORRELATED_SIMILARITY_THRESHOLD) & (similarity <= DUPLICATE_SIMILARITY_THRESHOLD)
        return np.count_nonzero(is_correlated, axis=1) > 0
