"""Test whether one attribute is associated with the label, from a contingency table of its bins and the classes.

The scorer's test is built to select few irrelevant attributes, so it can miss a rare value or a weak effect. These
tests guard the opposite claim, that an attribute has no signal. In a contingency table [bin, class], bin 0 counts the
missing values.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property
from statistics import NormalDist

import numpy as np
import pyarrow as pa

from sparkred.engine.jit import compile_kernel
from sparkred.io.dataset import Dataset
from sparkred.io.types import to_float_array
from sparkred.preprocessing.profile import Profile
from sparkred.preprocessing.sampling import RowSample
from sparkred.selection.quantization import MAX_CLASSES, QuantizedSample
from sparkred.selection.scorer import compute_critical_z_score
from sparkred.selection.verification import ColumnDecoder

# Divided by the number of attributes. It is twice the usual level, so that a borderline attribute is inconclusive.
ABSENCE_SIGNIFICANCE_LEVEL = 0.1
TEST_COUNT = 3  # the largest number of tests in `_compute_max_z_score`
# To confirm an association, each count is moved this far toward its expectation, since chi-squared overstates the
# evidence of a few rows in a rare class.
CONTINUITY_CORRECTION = 2
MIN_EXPECTED_COUNT = 5  # Cochran's condition for a chi-squared test
QUANTILE_COUNT = 16
MAX_CATEGORY_BINS = 128
COUNT_BYTES = 8


class Association(Enum):
    """The outcome of the tests of one attribute."""

    PRESENT = auto()
    ABSENT = auto()
    INCONCLUSIVE = auto()  # the evidence is borderline
    UNTESTABLE = auto()  # too few labeled rows differ from the most frequent value


def classify_association(
    counts: np.ndarray, is_numeric: bool, is_regression: bool, attribute_count: int, labeled_fraction: float
) -> Association:
    """Test the contingency table `counts` of one of `attribute_count` attributes.

    `counts` covers `labeled_fraction` of the rows. An effect that would be significant on all rows is not absent.
    """
    absence_z_score = -NormalDist().inv_cdf(ABSENCE_SIGNIFICANCE_LEVEL / attribute_count) * math.sqrt(labeled_fraction)
    if _compute_max_z_score(counts, is_numeric, is_regression, 0) > absence_z_score:
        z_score = _compute_max_z_score(counts, is_numeric, is_regression, CONTINUITY_CORRECTION)
        is_confirmed = z_score > compute_critical_z_score(TEST_COUNT * attribute_count)
        return Association.PRESENT if is_confirmed else Association.INCONCLUSIVE
    row_count = counts.sum()
    varying_row_count = row_count - counts.sum(1).max()
    minority_fraction = 1 - counts.sum(0).max() / row_count
    return Association.ABSENT if varying_row_count * minority_fraction >= MIN_EXPECTED_COUNT else Association.UNTESTABLE


def _compute_max_z_score(counts: np.ndarray, is_numeric: bool, is_regression: bool, correction: float) -> float:
    """Return the highest z-score of the tests on all bins of `counts`, on missingness, and on the present values."""
    present_counts = counts[1:]
    z_scores = [_compute_z_score(present_counts, is_numeric, is_regression, correction)]
    if counts[0].any():
        missingness_counts = np.stack([counts[0], present_counts.sum(0)])
        z_scores.append(_compute_z_score(missingness_counts, False, is_regression, correction))
    if is_numeric or counts[0].any():
        z_scores.append(_compute_z_score(counts, False, is_regression, correction))
    return max(z_scores)


def _compute_z_score(counts: np.ndarray, rank_bins: bool, rank_classes: bool, correction: float) -> float:
    """Return the z-score of a chi-squared test of `counts`, with each residual reduced by `correction`.

    This is Pearson's test. With `rank_bins` or `rank_classes` it is the Kruskal-Wallis test, which for two groups is
    the Mann-Whitney test, and with both it is Spearman's.
    """
    counts = counts[counts.any(1)][:, counts.any(0)]
    if min(counts.shape) < 2:
        return 0.0
    bin_sizes = counts.sum(1)
    class_sizes = counts.sum(0)
    expected_counts = np.outer(bin_sizes, class_sizes / class_sizes.sum())
    differences = counts - expected_counts
    residuals = (differences - differences.clip(-correction, correction)) / np.sqrt(expected_counts)
    degrees_of_freedom = 1
    if rank_classes:
        residuals = residuals @ _build_rank_contrast(class_sizes)
    else:
        degrees_of_freedom *= len(class_sizes) - 1
    if rank_bins:
        residuals = _build_rank_contrast(bin_sizes) @ residuals
    else:
        degrees_of_freedom *= len(bin_sizes) - 1
    # Wilson-Hilferty: the cube root of chi-squared over its degrees of freedom is approximately normal.
    variance = 2 / (9 * degrees_of_freedom)
    return (math.cbrt(np.square(residuals).sum() / degrees_of_freedom) - 1 + variance) / math.sqrt(variance)


def _build_rank_contrast(sizes: np.ndarray) -> np.ndarray:
    """Return the unit vector that projects Pearson residuals on the centered midranks of groups with `sizes`."""
    contrast = (np.cumsum(sizes) - sizes / 2 - sizes.sum() / 2) * np.sqrt(sizes)
    return np.asarray(contrast / np.linalg.norm(contrast))


def count_sample_contingency(sample: QuantizedSample, attribute: int) -> np.ndarray:
    """Return the contingency table of `attribute` in `sample`, with one bin for each level that occurs."""
    levels = np.maximum(sample.columns[attribute], -1) + 1
    bin_by_level = np.cumsum(np.bincount(levels, minlength=2)[1:] > 0)
    bins = np.append(0, bin_by_level)[levels]
    class_count = sample.class_ids.max() + 1
    cell_count = (bin_by_level[-1] + 1) * class_count
    return np.bincount(bins * class_count + sample.class_ids, minlength=cell_count).reshape(-1, class_count)


@compile_kernel
def _count_by_bin_and_class(
    values: np.ndarray, rows: np.ndarray, class_ids: np.ndarray, edges: np.ndarray, counts: np.ndarray
) -> None:
    """Add the `values` [row] at `rows` [index], which have `class_ids` [index], to `counts` [bin, class].

    A present value is in bin 1 plus the number of `edges` [edge] that it reaches.
    """
    for index in range(len(rows)):
        value = values[rows[index]]
        bin_index = np.int64(value == value)
        for edge_index in range(len(edges)):  # vectorized, and so faster than a binary search
            bin_index += value >= edges[edge_index]
        counts[bin_index, class_ids[index]] += 1


def _compute_quantile_edges(sample_values: np.ndarray) -> np.ndarray:
    """Return bin edges at quantiles of `sample_values` and of their distinct values. The mode gets its own bin."""
    sorted_values = np.sort(sample_values[~np.isnan(sample_values)])
    if not len(sorted_values):
        return sorted_values
    distinct_values, value_counts = np.unique(sorted_values, return_counts=True)
    mode = distinct_values[value_counts.argmax()]
    quantiles = [
        values[np.arange(1, QUANTILE_COUNT) * len(values) // QUANTILE_COUNT]
        for values in (sorted_values, distinct_values)
    ]
    return np.unique(np.concatenate([*quantiles, [mode, np.nextafter(mode, np.inf)]]))


def _compute_bin_edges(decoder: ColumnDecoder, sample_values: np.ndarray) -> np.ndarray:
    """Return the bin edges of the column of `decoder`. Beyond `MAX_CATEGORY_BINS`, adjacent categories share a bin."""
    if decoder.categories is None:
        return _compute_quantile_edges(sample_values)
    category_count = len(decoder.categories)
    return np.linspace(0, category_count, min(category_count, MAX_CATEGORY_BINS), endpoint=False)[1:].round()


@dataclass(frozen=True)
class ContingencyCheck:
    """A `TableCheck` whose record is the concatenated contingency tables of `attributes` over all labeled rows.

    Attributes:
        attributes: The attributes to count.
        bin_edges: The bin edges of each attribute.
        label: The label column.
        target_edges: The edges that divide a regression target into classes. Empty for classification.
        weight_column: The column whose value 0 excludes a row, or None.
    """

    attributes: list[ColumnDecoder]
    bin_edges: list[np.ndarray]
    label: ColumnDecoder
    target_edges: np.ndarray
    weight_column: str | None

    @classmethod
    def from_attributes(
        cls, attributes: Sequence[int], profile: Profile, sample: RowSample, weight_column: str | None
    ) -> ContingencyCheck:
        """Create the check of `attributes` for the table that has `profile` and `sample`."""
        decoders = [ColumnDecoder.from_attribute(profile, attribute) for attribute in attributes]
        is_regression = profile.is_regression_target
        return cls(
            attributes=decoders,
            bin_edges=list(map(_compute_bin_edges, decoders, sample.values.T[list(attributes)], strict=True)),
            label=ColumnDecoder(str(profile.label), None if is_regression else profile.classes),
            target_edges=_compute_quantile_edges(sample.labels) if is_regression else np.empty(0),
            weight_column=weight_column,
        )

    @property
    def column_names(self) -> list[str]:
        """The attributes, the label and the weight."""
        names = [decoder.name for decoder in (*self.attributes, self.label)]
        return names if self.weight_column is None else [*names, self.weight_column]

    @cached_property
    def _record_shape(self) -> tuple[int, int]:
        """The number of bins of all attributes, and the number of classes."""
        classes = self.label.categories
        class_count = len(self.target_edges) + 1 if classes is None else min(len(classes), MAX_CLASSES)
        return self._bin_ends[-1], class_count

    @cached_property
    def _bin_ends(self) -> list[int]:
        """The index in a record at which each attribute's bins end. Those are one more than its edges, and bin 0."""
        return list(np.cumsum([len(edges) + 2 for edges in self.bin_edges]))

    def split_by_attribute(self, record: np.ndarray) -> list[np.ndarray]:
        """Return a view of the contingency table of each attribute in `record`."""
        return np.split(record, self._bin_ends[:-1])

    def estimate_record_bytes(self, dataset: Dataset) -> int:
        """Return the size of one record for each partition of `dataset`."""
        return COUNT_BYTES * math.prod(self._record_shape) * len(dataset.partitions)

    def compute_records(self, table: pa.Table) -> np.ndarray:
        """Return one record, which counts the labeled rows of `table`."""
        labels = self.label.decode_values(table)
        counted_mask = ~np.isnan(labels)
        if self.weight_column is not None:
            counted_mask &= to_float_array(table[self.weight_column]) > 0
        rows = np.flatnonzero(counted_mask)
        if self.label.categories is None:
            class_ids = np.searchsorted(self.target_edges, labels[rows], "right")
        else:
            class_ids = labels[rows].astype(np.int64) % MAX_CLASSES
        record = np.zeros(self._record_shape, np.int64)
        for decoder, edges, counts in zip(
            self.attributes, self.bin_edges, self.split_by_attribute(record), strict=True
        ):
            values = decoder.decode_values(table).view()
            values.flags.writeable = False  # numba would compile separately for writable and read-only arrays
            _count_by_bin_and_class(values, rows, class_ids, edges, counts)
        return record[None]

    def split_records(self, records: np.ndarray, split_count: int) -> list[np.ndarray]:
        """Assign `records` to one of `split_count` merge tasks, by a checksum of the counts to balance them."""
        split_index = int(records.ravel() @ np.arange(records.size)) % split_count
        return [records if index == split_index else records[:0] for index in range(split_count)]

    def merge_records(self, records: np.ndarray) -> np.ndarray:
        """Return the sum of `records` as one record."""
        return np.asarray(records.sum(0, keepdims=True))
