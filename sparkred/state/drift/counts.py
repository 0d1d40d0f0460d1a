"""Count the values of a batch that are missing or outside the ranges of the drift baseline."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import numpy as np

from sparkred.engine.base import Engine, MergeFunction
from sparkred.io.dataset import Dataset, Partition
from sparkred.io.types import to_float_array
from sparkred.io.value_counts import FrequencyTable
from sparkred.model.summary import ColumnBaseline
from sparkred.preprocessing.statistics import STATISTICS_BYTES_PER_COLUMN

RANGE_MARGIN_FRACTION = 0.2  # of the baseline range; a value this far past either bound still counts as within it
MIN_INTEGER_MARGIN = 2  # so that a small count can grow by 2 without being out of range
NEAR_MAXIMUM_DIVISOR = 50  # a value is near the maximum if it is below it by at most the range divided by this
MIN_SCALE_FACTOR = 20  # a value is scaled down if its magnitude is this many times smaller than the baseline range's

# The elements of each array in `DriftCounts.column_counts`.
MISSING_COUNT_INDEX = 0
BELOW_RANGE_COUNT_INDEX = 1
ABOVE_RANGE_COUNT_INDEX = 2
NEAR_MAXIMUM_COUNT_INDEX = 3  # values near or above the baseline maximum
SCALED_DOWN_COUNT_INDEX = 4
COUNTS_PER_COLUMN = 5
OUT_OF_RANGE_COUNT_INDICES = [BELOW_RANGE_COUNT_INDEX, ABOVE_RANGE_COUNT_INDEX]


@dataclass(frozen=True)
class DriftCounts:
    """Counts of the values of some rows, relative to the baseline.

    Attributes:
        row_count: The number of rows.
        column_counts: For each column, an array that the `*_COUNT_INDEX` constants index.
        value_counts: The frequency of each value, for the columns for which it was requested.
    """

    row_count: int
    column_counts: dict[str, np.ndarray]
    value_counts: dict[str, FrequencyTable]

    @classmethod
    def from_dataset(
        cls, dataset: Dataset, baselines: dict[str, ColumnBaseline], frequency_columns: list[str], engine: Engine
    ) -> Self:
        """Count the values of `dataset` against `baselines`, and the frequencies in `frequency_columns`, in one job."""
        partitions = [partition for partition in dataset.partitions if partition.row_count]
        count_partition = partial(_count_against_baseline, baselines, frequency_columns)
        merge_functions: list[MergeFunction] = [sum, *(FrequencyTable.merge_all for _ in frequency_columns)]
        column_counts, *frequencies = engine.map_and_merge(
            count_partition, partitions, merge_functions, STATISTICS_BYTES_PER_COLUMN, "Measuring drift"
        )
        return cls(
            row_count=dataset.row_count,
            column_counts=dict(zip(baselines, column_counts, strict=True)),
            value_counts=dict(zip(frequency_columns, frequencies, strict=True)),
        )


def _count_against_baseline(
    baselines: dict[str, ColumnBaseline], frequency_columns: Sequence[str], partition: Partition
) -> list[Any]:
    """Return the counts of `partition`, of shape [baseline, count], then a table for each of `frequency_columns`."""
    table = partition.read(list(dict.fromkeys([*baselines, *frequency_columns])))
    column_counts = np.zeros((len(baselines), COUNTS_PER_COLUMN), np.int64)
    for (name, baseline), counts in zip(baselines.items(), column_counts, strict=True):
        counts[MISSING_COUNT_INDEX] = table[name].null_count
        if baseline.range:
            for index, mask in compute_range_masks(to_float_array(table[name]), baseline).items():
                counts[index] = np.count_nonzero(mask)
    return [column_counts, *(FrequencyTable.from_column(table[name]) for name in frequency_columns)]


def compute_range_masks(values: np.ndarray, baseline: ColumnBaseline) -> dict[int, np.ndarray]:
    """Compare the numeric `values` with the range of `baseline`, and return a mask for each `*_COUNT_INDEX`."""
    assert baseline.range is not None
    low, high = baseline.range
    margin = RANGE_MARGIN_FRACTION * baseline.range_width
    has_integer_bounds = low.is_integer() and high.is_integer()
    margins = np.where(has_integer_bounds & (values == np.floor(values)), max(margin, MIN_INTEGER_MARGIN), margin)
    advanced_high = high + baseline.advanced * baseline.range_width
    _, maximum = baseline.extremes
    return {
        BELOW_RANGE_COUNT_INDEX: values < low - margins,
        ABOVE_RANGE_COUNT_INDEX: values > advanced_high + margins,
        NEAR_MAXIMUM_COUNT_INDEX: values >= maximum - baseline.range_width / NEAR_MAXIMUM_DIVISOR,
        SCALED_DOWN_COUNT_INDEX: np.abs(values) < max(-low, high) / MIN_SCALE_FACTOR,
    }
