"""Compute column statistics on one stored segment, with which drift detection confirms a suspected shift."""

from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from sparkred.engine.base import Engine
from sparkred.io.dataset import Dataset, Partition
from sparkred.io.types import to_float_array


@dataclass(frozen=True)
class NumericColumnCounts:
    """Counts of the non-missing values of a numeric column."""

    non_null_count: int
    zero_count: int
    infinite_count: int
    distinct_count: int


@dataclass(frozen=True)
class ColumnSampler:
    """Reads single columns of the oldest segment of `stored_dataset`, so that the cost is independent of its size."""

    stored_dataset: Dataset
    engine: Engine

    @cached_property
    def _sample_partitions(self) -> list[Partition]:
        """A list of the oldest non-empty partition, or an empty list if there are no rows."""
        return [partition for partition in self.stored_dataset.partitions if partition.row_count][:1]

    def count_values(self, column: str) -> NumericColumnCounts:
        """Count the non-missing, zero, infinite and distinct values of the numeric `column`."""
        counts = self.engine.map_tasks(partial(_count_values, column), self._sample_partitions, "Measuring drift")
        return counts[0] if counts else NumericColumnCounts(0, 0, 0, 0)


def _count_values(column: str, partition: Partition) -> NumericColumnCounts:
    values = to_float_array(partition.read([column])[0])
    values = values[~np.isnan(values)]
    return NumericColumnCounts(
        non_null_count=len(values),
        zero_count=int((values == 0).sum()),
        infinite_count=int(np.isinf(values).sum()),
        distinct_count=len(np.unique(values)),
    )
