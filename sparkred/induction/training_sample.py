"""The rows that a rule list is learned from, and the weight that each has in the learner's loss."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from sparkred.induction import hyperparameters


@dataclass(frozen=True, kw_only=True)
class TrainingSample:
    """A labeled sample of a table, in which small classes may be oversampled.

    Attributes:
        columns: [attribute, row], numbers or category codes. NaN is missing.
        scales: The numeric scale of each attribute, or None for a categorical one.
        labels: [row], the class index.
        class_sizes: [class], the number of rows of each class in the table.
        row_weights: [row], the positive values of --weight.
        group_ids: [row], non-negative integers that are equal for the rows of one group.
    """

    columns: np.ndarray
    scales: Sequence[str | None]
    labels: np.ndarray
    class_sizes: np.ndarray
    row_weights: np.ndarray
    group_ids: np.ndarray

    def take_rows(self, rows: np.ndarray) -> TrainingSample:
        """Return the subsample at the indices `rows`."""
        return replace(
            self,
            columns=self.columns[:, rows],
            labels=self.labels[rows],
            row_weights=self.row_weights[rows],
            group_ids=self.group_ids[rows],
        )

    @property
    def majority_label(self) -> int | None:
        """The class that dominates the table, or None if there is none."""
        min_size = hyperparameters.MAJORITY_CLASS_THRESHOLD * self.class_sizes.sum()
        return int(self.class_sizes.argmax()) if self.class_sizes.max() > min_size else None

    def sum_by_class(self, values: np.ndarray | None = None) -> np.ndarray:
        """Sum `values` [row] by class, or count the rows of each class."""
        return np.bincount(self.labels, values, len(self.class_sizes))

    @cached_property
    def frequencies(self) -> np.ndarray:
        """The number of rows of a uniform sample of the same size that each row represents."""
        expected_counts = self.class_sizes * (len(self.labels) / self.class_sizes.sum())
        return np.asarray(expected_counts[self.labels] / self.sum_by_class()[self.labels])

    @property
    def population_weights(self) -> np.ndarray:
        """The sum of --weight over the rows of the table that each row represents, up to a common factor."""
        return np.asarray(self.frequencies * self.row_weights)

    def assign_folds(self, fold_count: int) -> np.ndarray:
        """Assign the groups to folds round-robin, and return the fold of each row. A single group is split by row."""
        _, first_rows, group_indices = np.unique(self.group_ids, return_index=True, return_inverse=True)
        if len(first_rows) == 1:
            return np.arange(len(self.labels)) % fold_count
        return np.asarray(first_rows.argsort().argsort()[group_indices] % fold_count)

    def compute_loss_weights(self, class_weights: np.ndarray) -> np.ndarray:
        """Return the weight of each row in the loss, which is proportional to the cost of misclassifying it.

        The weights sum to about the effective sample size, so that a complexity penalty rejects the same amount of
        noise whatever the weights and the groups are. Under equal `class_weights`, an oversampled class keeps a total
        frequency of up to `MIN_CLASS_FREQUENCY`.
        """
        frequencies = self.frequencies
        if not np.ptp(class_weights):
            min_frequencies = np.minimum(1, hyperparameters.MIN_CLASS_FREQUENCY / self.sum_by_class()[self.labels])
            frequencies = np.maximum(frequencies, min_frequencies)
        costs = self.row_weights / self.row_weights.max() * (class_weights / class_weights.max())[self.labels]
        weights = frequencies * costs
        # Kish's factor is 1 / (mean cost). One tiny class of high cost would make all other classes look unlearnable,
        # so the mean over all rows is averaged geometrically with that over the two largest classes.
        largest_mask = np.isin(self.labels, np.argsort(-self.sum_by_class(), kind="stable")[:2])
        kish_factor = (np.average(costs, weights=weights) * np.average(costs, weights=weights * largest_mask)) ** -0.5
        return np.asarray(weights * kish_factor / self._compute_design_effect(weights))

    def compute_rows_per_weight(self, weights: np.ndarray) -> np.ndarray:
        """Return, for each class, its effective number of independent rows divided by the sum of its `weights`."""
        square_sums = self.sum_by_class(np.square(weights, dtype=float)) * self._compute_design_effect(weights)
        return np.asarray(self.sum_by_class(weights) / np.where(square_sums > 0, square_sums, 1))

    def _compute_design_effect(self, weights: np.ndarray) -> float:
        """Return the factor, at least 1, by which the groups inflate the variance of the weighted class fractions."""
        if np.bincount(self.group_ids).max() == 1:
            return 1.0
        group_variance = 0.0
        row_variance = 0.0
        for label, fraction in enumerate(self.sum_by_class(weights) / weights.sum()):
            residuals = weights * ((self.labels == label) - fraction)
            group_variance += np.square(np.bincount(self.group_ids, residuals)).sum()
            row_variance += np.square(residuals).sum()
        return max(1.0, group_variance / (row_variance or 1))
