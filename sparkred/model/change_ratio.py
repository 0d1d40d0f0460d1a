"""Measure how much of a table has changed since a model last scanned all of it."""

from collections import Counter
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import Any, Self

import numpy as np
import pyarrow as pa

from sparkred.engine.base import Engine
from sparkred.io.dataset import Dataset, Partition
from sparkred.io.value_counts import FrequencyTable
from sparkred.preprocessing.change_set import ChangeSet
from sparkred.preprocessing.roles import ColumnRoles
from sparkred.results.columns import FitResult, mark_stale_reasons

# A smaller change hardly affects statistics from a sample, and each full scan is amortized over this many changes.
MAX_CHANGE_FRACTION = 0.05
MAX_BATCH_ROWS = 250_000


@dataclass(frozen=True)
class ChangeRatio:
    """The size of a change that is small enough for a model's sample-based statistics to remain valid.

    Attributes:
        fraction: The sum, over the batches since the last full scan, of the largest fraction of any class that the
            batch added or removed. The unlabeled rows count as one class.
        label_counts: The number of unlabeled rows after the batch, followed by the number of rows of each class.
    """

    fraction: float
    label_counts: np.ndarray

    @classmethod
    def from_change_set(
        cls, change: ChangeSet[Dataset], roles: ColumnRoles, previous_fraction: float, engine: Engine
    ) -> Self | None:
        """Add the fraction that `change` affects to `previous_fraction`. Return None if a full scan is due."""
        batch_row_count = change.added.row_count + change.removed.row_count
        remaining_row_budget = (MAX_CHANGE_FRACTION - previous_fraction) * change.retained.row_count
        if batch_row_count > min(MAX_BATCH_ROWS, remaining_row_budget):
            return None

        retained_counts, added_counts, removed_counts = _count_labels_by_dataset(
            [change.retained, change.added, change.removed], roles, engine
        )
        changed_counts = added_counts + removed_counts
        class_fractions = [count / max(retained_counts[label], 1) for label, count in changed_counts.items()]
        fraction = previous_fraction + max(class_fractions, default=0)
        if fraction > MAX_CHANGE_FRACTION:
            return None
        final_counts = retained_counts + added_counts
        unlabeled_count = final_counts.pop(None, 0)
        return cls(fraction, np.array([unlabeled_count, *final_counts.values()]))

    def rescale_result[R: FitResult](self, result: R) -> R:
        """Return `result` with the current row counts. Missing-value counts are scaled, not recounted."""
        row_count = int(self.label_counts.sum())
        labeled_row_count = row_count - int(self.label_counts[0])
        attributes = [
            replace(attribute, missing=round(attribute.missing * row_count / result.rows))
            for attribute in result.attributes
        ]
        drop_reasons = mark_stale_reasons(result.dropped)
        return replace(
            result, rows=row_count, labelled_rows=labeled_row_count, attributes=attributes, dropped=drop_reasons
        )


def _count_labels_by_dataset(datasets: list[Dataset], roles: ColumnRoles, engine: Engine) -> list[Counter[Any]]:
    """Count the rows per label of each of `datasets`, in a single job."""
    partitions = [partition for dataset in datasets for partition in dataset.partitions]
    partition_counts = iter(engine.map_tasks(partial(_count_labels, roles), partitions, "Counting labels"))
    return [sum(islice(partition_counts, len(dataset.partitions)), Counter[Any]()) for dataset in datasets]


def _count_labels(roles: ColumnRoles, partition: Partition) -> Counter[Any]:
    """Count the rows of `partition` per label. None is the key for unlabeled rows; a regression target is one class."""
    labels = pa.nulls(partition.row_count) if roles.label is None else partition.read([roles.label]).column(0)
    counts = Counter[Any]({None: labels.null_count})
    if roles.measured:
        counts[True] = partition.row_count - labels.null_count
    elif labels.null_count < partition.row_count:
        frequencies = FrequencyTable.merge_all([FrequencyTable.from_column(labels)])
        counts.update(dict(zip(frequencies.values.to_pylist(), frequencies.counts.tolist(), strict=True)))
    return counts
