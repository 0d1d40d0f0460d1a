"""Compute, in one pass, the column statistics that type inference needs: value counts, quantiles and extremes."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import cast

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparkred.engine.base import Engine
from sparkred.io.dataset import Dataset, Partition
from sparkred.io.types import (
    ArrowColumn,
    get_canonical_type,
    is_numeric_or_temporal,
    to_canonical_array,
    to_float_array_or_raise,
)
from sparkred.io.value_counts import FrequencyTable
from sparkred.preprocessing.cardinality import CardinalityStats, compute_cardinality
from sparkred.preprocessing.quantiles import QuantileSketch
from sparkred.preprocessing.roles import (
    CONSECUTIVE_INTEGERS_REASON,
    ID_NAME_REASON,
    RARE_VALUES_REASON,
    ROW_NAME_REASON,
    UNIQUE_VALUES_REASON,
)

MAX_VALUE_COUNTS_ENTRIES = 20_000  # a column with more distinct values is counted by a separate job, on demand
MAX_VALUE_COUNTS_BYTES = 1 << 20
STATISTICS_BYTES_PER_COLUMN = 12_000  # the estimated size of one `_PartitionStatistics`
MAX_INTEGER_CODES = 10  # at most this many distinct integers are treated as codes, not as a scale
MIN_IDENTIFIER_DISTINCT_COUNT = 10  # a column with fewer distinct values never counts as mostly rare values
MIN_IDENTIFIER_NON_NULL_COUNT = 5  # a column with fewer values is never identifier-like because of them
ID_NAME_PATTERN = re.compile(r"(?<![A-Za-z])id$|(?<![A-Z])ID$|Id$")
MAX_EXACT_FLOAT_INTEGER = 2**53  # larger integers collide when converted to float64
TAIL_LENGTH = 1024  # so many sorted values usually include the extreme distinct ones
_EXTREMES_PER_TAIL = MAX_INTEGER_CODES + 1
_EXTREME_INDICES = np.r_[:_EXTREMES_PER_TAIL, -_EXTREMES_PER_TAIL:0]


@dataclass(frozen=True)
class ExtremeValues:
    """The smallest and the largest distinct values of a numeric column, in ascending order, with their counts.

    Up to `MAX_INTEGER_CODES + 1` values are kept from each tail, so a column of integer codes is represented in full.
    """

    values: np.ndarray
    counts: np.ndarray

    @classmethod
    def from_sorted_values(cls, sorted_values: np.ndarray) -> ExtremeValues:
        """Extract the extreme values from `sorted_values`, which must not contain NaN."""
        is_run_end = sorted_values[1:] != sorted_values[:-1]  # at the last index of each value but the last
        tails = (is_run_end[:TAIL_LENGTH], is_run_end[-TAIL_LENGTH:])
        if len(is_run_end) > 2 * TAIL_LENGTH and all(np.count_nonzero(tail) > _EXTREMES_PER_TAIL for tail in tails):
            is_run_end[TAIL_LENGTH:-TAIL_LENGTH] = False  # listing these runs would take half as long as the sort
        run_ends = np.flatnonzero(is_run_end)
        if len(run_ends) > 2 * _EXTREMES_PER_TAIL:
            run_ends = np.concatenate([run_ends[:_EXTREMES_PER_TAIL], run_ends[-_EXTREMES_PER_TAIL:]])
        boundaries = np.concatenate([[-1], run_ends, [len(sorted_values) - 1]])
        boundaries = boundaries[: 1 + len(sorted_values)]  # an empty array has no last run
        return cls._from_distinct_values(sorted_values[boundaries[1:]], boundaries[1:] - boundaries[:-1])

    @classmethod
    def merge_all(cls, partition_extremes: Sequence[ExtremeValues]) -> ExtremeValues:
        """Merge the `partition_extremes` of one column."""
        if len(partition_extremes) == 1:
            return partition_extremes[0]
        values = np.concatenate([extremes.values for extremes in partition_extremes])
        counts = np.concatenate([extremes.counts for extremes in partition_extremes])
        distinct_values, inverse = np.unique(values, return_inverse=True)
        return cls._from_distinct_values(distinct_values, np.bincount(inverse, counts))

    @classmethod
    def _from_distinct_values(cls, values: np.ndarray, counts: np.ndarray) -> ExtremeValues:
        """Keep both tails of the sorted distinct `values` and their `counts`."""
        indices = _EXTREME_INDICES if len(values) > len(_EXTREME_INDICES) else slice(None)
        return cls(values[indices], counts[indices])

    @property
    def is_integer_coded(self) -> bool:
        """Whether the column has only integers, and at most `MAX_INTEGER_CODES` distinct ones."""
        return len(self.values) <= MAX_INTEGER_CODES and all(value.is_integer() for value in self.values.tolist())


@dataclass(frozen=True)
class _PartitionStatistics:
    """The statistics of one column in one partition, or merged over all partitions.

    Attributes:
        non_null_count: The number of rows that have a value.
        value_counts: The frequency of each value, if there are few distinct values.
        sketch: The quantile sketch of a numeric column.
        unique_integer_ranges: For each partition, its minimum and maximum if all its rows have distinct integers.
        extreme_values: The tails of a numeric column.
        is_integer_id: Whether the column is named like an id and has only integers.
    """

    non_null_count: int
    value_counts: FrequencyTable | None = None
    sketch: QuantileSketch | None = None
    unique_integer_ranges: Sequence[tuple[int, int] | None] = (None,)
    extreme_values: ExtremeValues | None = None
    is_integer_id: bool = False


def _compute_categorical_statistics(column: ArrowColumn) -> _PartitionStatistics:
    """Count the values of `column`, and keep the counts if they are small enough to send to the driver."""
    frequencies = FrequencyTable.from_column(column)
    is_small = (
        len(frequencies.counts) <= MAX_VALUE_COUNTS_ENTRIES and frequencies.values.nbytes <= MAX_VALUE_COUNTS_BYTES
    )
    return _PartitionStatistics(int(frequencies.counts.sum()), frequencies if is_small else None)


def _find_unique_integer_range(
    column: ArrowColumn, sorted_values: np.ndarray, distinct_count: int
) -> tuple[int, int] | None:
    """Return the minimum and maximum of `column` if all its values are distinct integers, and otherwise None.

    `sorted_values` are the values of `column` as finite floats, of which `distinct_count` are distinct.
    """
    if pa.types.is_integer(column.type) and max(-sorted_values[0], sorted_values[-1]) >= MAX_EXACT_FLOAT_INTEGER:
        sorted_values = np.unique(to_canonical_array(column).to_numpy())
        distinct_count = len(sorted_values)
    elif distinct_count == len(column) and (sorted_values != np.floor(sorted_values)).any():
        return None
    if distinct_count != len(column):
        return None
    return int(sorted_values[0]), int(sorted_values[-1])


def _compute_numeric_statistics(name: str, column: ArrowColumn) -> _PartitionStatistics:
    """Sort `column` as floats, and derive its statistics. Value counts are kept only for up to two distinct values."""
    sorted_values = np.require(to_float_array_or_raise(name, column), requirements="W")  # Arrow's memory is read-only
    sorted_values.sort()
    sorted_values = sorted_values[: np.searchsorted(sorted_values, np.nan)]
    finite_start = np.searchsorted(sorted_values, -np.inf, "right")
    finite_stop = np.searchsorted(sorted_values, np.inf)
    finite_values = sorted_values[finite_start:finite_stop]
    distinct_count = int(np.count_nonzero(sorted_values[1:] != sorted_values[:-1])) + 1
    integer_range = None
    if len(finite_values) == len(column):
        integer_range = _find_unique_integer_range(column, finite_values, distinct_count)
    has_id_name = ID_NAME_PATTERN.search(name.strip()) is not None
    return _PartitionStatistics(
        non_null_count=len(sorted_values),
        value_counts=FrequencyTable.from_column(column) if distinct_count <= 2 else None,
        sketch=QuantileSketch.from_sorted_values(finite_values),
        unique_integer_ranges=[integer_range],
        extreme_values=ExtremeValues.from_sorted_values(sorted_values),
        is_integer_id=has_id_name and np.array_equal(sorted_values, np.floor(finite_values)),
    )


def _compute_partition_statistics(
    is_numeric_by_name: dict[str, bool], partition: Partition
) -> list[_PartitionStatistics]:
    """Compute the statistics in `partition` of each column of `is_numeric_by_name`."""
    columns = partition.read(list(is_numeric_by_name)).columns
    return [
        _compute_numeric_statistics(name, column) if is_numeric else _compute_categorical_statistics(column)
        for (name, is_numeric), column in zip(is_numeric_by_name.items(), columns, strict=True)
    ]


def _merge_statistics(partitions: Sequence[_PartitionStatistics]) -> _PartitionStatistics:
    """Merge the statistics of one column over all `partitions`."""
    if len(partitions) == 1:
        return partitions[0]
    frequency_tables = [partition.value_counts for partition in partitions if partition.value_counts is not None]
    frequencies = FrequencyTable.merge_all(frequency_tables) if len(frequency_tables) == len(partitions) else None
    sketches = [partition.sketch for partition in partitions if partition.sketch]
    extremes = [partition.extreme_values for partition in partitions if partition.extreme_values]
    return _PartitionStatistics(
        non_null_count=sum(partition.non_null_count for partition in partitions),
        value_counts=frequencies if frequencies and len(frequencies.counts) <= MAX_VALUE_COUNTS_ENTRIES else None,
        sketch=QuantileSketch.merge_all(sketches) if sketches else None,
        unique_integer_ranges=[bounds for partition in partitions for bounds in partition.unique_integer_ranges],
        extreme_values=ExtremeValues.merge_all(extremes) if extremes else None,
        is_integer_id=all(partition.is_integer_id for partition in partitions),
    )


class ColumnStatistics:
    """The statistics of one column over a whole dataset.

    Attributes:
        data_type: The canonical Arrow type of the column.
        non_null_count: The number of rows that have a value.
        sketch: The quantile sketch, if the column was read as numeric.
        cached_cardinality: The cardinality, if it is known without another job. It is initially None if a partition
            has more than two distinct numbers, or if the value counts were too large to collect.
    """

    def __init__(self, dataset: Dataset, name: str, merged_statistics: _PartitionStatistics, engine: Engine) -> None:
        self._dataset = dataset
        self._name = name
        self._merged_statistics = merged_statistics
        self._engine = engine
        self.data_type = get_canonical_type(dataset.schema.field(name).type)
        self.non_null_count = merged_statistics.non_null_count
        self.sketch = merged_statistics.sketch
        self.cached_cardinality: CardinalityStats | None = None
        if merged_statistics.value_counts:
            frequencies = FrequencyTable.merge_all([merged_statistics.value_counts])
            self.cached_cardinality = CardinalityStats.from_value_counts(frequencies)

    def compute_cardinality(self) -> CardinalityStats:
        """Return the cardinality of the column, running a counting job unless it is cached."""
        if self.cached_cardinality is None:
            self.cached_cardinality = compute_cardinality(self._dataset, self._name, self._engine)
        return self.cached_cardinality

    def get_value_counts(self, values: pa.Array) -> np.ndarray:
        """Return the number of rows that have each of `values`. The column must have few distinct values."""
        frequencies = FrequencyTable.merge_all([cast(FrequencyTable, self._merged_statistics.value_counts)])
        return np.asarray(frequencies.counts[pc.index_in(values, frequencies.values).to_numpy()])

    @property
    def has_more_than_two_values(self) -> bool:
        """Whether the column has more than two distinct non-null values."""
        return self.cached_cardinality is None or self.cached_cardinality.distinct_count > 2

    @property
    def extreme_values(self) -> ExtremeValues:
        """The smallest and largest values. The column must have been read as numeric."""
        return cast(ExtremeValues, self._merged_statistics.extreme_values)

    def find_identifier_reason(self) -> str | None:
        """Return the reason why the column looks like a row identifier, or None. This may run a counting job."""
        if self._name == self._dataset.row_name_column:
            return ROW_NAME_REASON
        if self.non_null_count < MIN_IDENTIFIER_NON_NULL_COUNT or pa.types.is_temporal(self.data_type):
            return None
        if self.data_type == pa.string():
            if self._has_mostly_rare_values():
                return RARE_VALUES_REASON
            if self.compute_cardinality().distinct_count == self._dataset.row_count:
                return UNIQUE_VALUES_REASON
            return None
        if self._has_consecutive_integers():
            return CONSECUTIVE_INTEGERS_REASON
        if self._merged_statistics.is_integer_id and self._has_mostly_rare_values():
            return ID_NAME_REASON
        return None

    def _has_mostly_rare_values(self) -> bool:
        """Return whether there are many distinct values, and more than half of the non-null rows have a rare one."""
        cardinality = self.compute_cardinality()
        return (
            cardinality.distinct_count >= MIN_IDENTIFIER_DISTINCT_COUNT
            and 2 * cardinality.rare_row_count > cardinality.non_null_count
        )

    def _has_consecutive_integers(self) -> bool:
        """Return whether the column is a permutation of a range of integers."""
        partition_ranges = self._merged_statistics.unique_integer_ranges
        ranges = sorted(bounds for bounds in partition_ranges if bounds is not None)
        if len(ranges) < len(partition_ranges):
            return False
        minimum = ranges[0][0]
        maximum = max(high for _, high in ranges)
        if maximum - minimum != self.non_null_count - 1:
            return False
        are_disjoint = all(high < next_low for (_, high), (next_low, _) in pairwise(ranges))
        return are_disjoint or self.compute_cardinality().distinct_count == self.non_null_count


def _is_read_as_numeric(dataset: Dataset, name: str, type_override: str | None) -> bool:
    if type_override is not None:
        return type_override == "numeric"
    return is_numeric_or_temporal(get_canonical_type(dataset.schema.field(name).type))


def compute_column_statistics(
    dataset: Dataset, type_overrides: Mapping[str, str | None], engine: Engine
) -> dict[str, ColumnStatistics]:
    """Compute the statistics of each column of `type_overrides` in one pass. `dataset` must not be empty.

    Each column maps to "numeric", to "categorical", or to None if its Arrow type decides.
    """
    is_numeric_by_name = {
        name: _is_read_as_numeric(dataset, name, type_override) for name, type_override in type_overrides.items()
    }
    partitions = [partition for partition in dataset.partitions if partition.row_count]
    compute_statistics = partial(_compute_partition_statistics, is_numeric_by_name)
    merge_functions = [_merge_statistics] * len(type_overrides)
    merged_statistics = engine.map_and_merge(
        compute_statistics, partitions, merge_functions, STATISTICS_BYTES_PER_COLUMN, "Profiling"
    )
    return {
        name: ColumnStatistics(dataset, name, statistics, engine)
        for name, statistics in zip(type_overrides, merged_statistics, strict=True)
    }
