"""Compute exact ranges and standard deviations of numeric columns, independently of row order and partitioning."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cache, partial

import numpy as np

from sparkred.engine.base import Engine
from sparkred.io.dataset import Dataset, Partition
from sparkred.io.types import to_float_array
from sparkred.preprocessing.kernels import (
    FIXED_POINT_BITS,
    HALF_BITS,
    SQUARE_LIMB_COUNT,
    SUM_LIMB_COUNT,
    compute_fixed_point_moments,
)

Interval = tuple[float, float]
_SignedColumn = tuple[str, int]  # a column name, and 1 for its values or -1 for their negation
_IntervalCounts = tuple[int, np.ndarray, np.ndarray]  # the count below an interval; the values in it; their counts

SKETCH_GROWTH_FACTOR = 1.05
DENSE_WINDOW_SIGMAS = 4.5  # standard deviations of the rank that the global percentile has within one partition
QUANTILE_SCAN_BYTES_PER_PARTITION = 1000  # the estimated size of one `_IntervalCounts`


def _compute_first_percentile_rank(value_count: int) -> int:
    """Return the 0-based index of the 1st percentile among `value_count` sorted values."""
    return (value_count - 1) // 100


@cache
def _compute_sketch_ranks(value_count: int) -> np.ndarray:
    """Return the indices that a sketch keeps of `value_count` sorted values. They are symmetric and dense at the ends.

    All indices around the 1st and 99th percentiles are kept, so that similar partitions determine those percentiles
    without a second pass.
    """
    step_count = int(math.log(value_count + 1, SKETCH_GROWTH_FACTOR)) + 1
    geometric_ranks = (SKETCH_GROWTH_FACTOR ** np.arange(step_count)).astype(np.int64) - 1
    percentile_rank = _compute_first_percentile_rank(value_count)
    window_radius = int(DENSE_WINDOW_SIGMAS * math.sqrt(value_count / 100))
    window_ranks = np.arange(percentile_rank - window_radius, percentile_rank + window_radius + 1)
    ranks = np.append(geometric_ranks, window_ranks)
    ranks = ranks[(ranks >= 0) & (ranks < value_count)]
    return np.unique(np.concatenate([ranks, value_count - 1 - ranks]))


@dataclass(frozen=True)
class QuantileSketch:
    """A subset of the sorted finite values of a partition or a column, including the minimum and the maximum.

    Attributes:
        value_count: The number of finite values that the sketch summarizes.
        points: The values at `_compute_sketch_ranks(value_count)`; in a merged sketch, only the minimum and maximum.
        quantile_bounds: In a merged sketch, the result of `_compute_quantile_bounds`.
    """

    value_count: int
    points: np.ndarray
    quantile_bounds: dict[int, Interval] | None = None

    @classmethod
    def from_sorted_values(cls, sorted_values: np.ndarray) -> QuantileSketch:
        """Build the sketch of one partition from its finite `sorted_values`."""
        return cls(len(sorted_values), sorted_values[_compute_sketch_ranks(len(sorted_values))])

    @classmethod
    def merge_all(cls, sketches: Sequence[QuantileSketch]) -> QuantileSketch:
        """Merge the `sketches` of all partitions of a column. The result cannot be merged again."""
        non_empty_sketches = [sketch for sketch in sketches if sketch.value_count]
        if len(non_empty_sketches) < 2:
            return (non_empty_sketches or sketches)[0]
        minimum = min(sketch.points[0] for sketch in non_empty_sketches)
        maximum = max(sketch.points[-1] for sketch in non_empty_sketches)
        value_count = sum(sketch.value_count for sketch in non_empty_sketches)
        return cls(value_count, np.array([minimum, maximum]), _compute_quantile_bounds(non_empty_sketches))

    @property
    def extremes(self) -> Interval:
        """The minimum and the maximum. The sketch must not be empty."""
        return float(self.points[0]), float(self.points[-1])

    def negate_values(self) -> QuantileSketch:
        """Return the sketch of the negated values."""
        return QuantileSketch(self.value_count, -self.points[::-1])


def _compute_bounds_at_rank(sketches: Sequence[QuantileSketch], rank: int) -> Interval:
    """Return an interval that contains the value at `rank` among all values that `sketches` summarize."""
    if len(sketches) == 1:  # fast path for wide tables, where this runs for thousands of columns
        ranks = _compute_sketch_ranks(sketches[0].value_count)
        points = sketches[0].points
        return float(points[ranks.searchsorted(rank, "right") - 1]), float(points[ranks.searchsorted(rank)])
    points = np.concatenate([sketch.points for sketch in sketches])
    order = np.argsort(points)
    rank_gaps = [np.diff(_compute_sketch_ranks(sketch.value_count)) for sketch in sketches]
    # The omitted values between two points count as the lower point for the lower bound, and vice versa.
    lower_bound_weights = np.concatenate([weights for gaps in rank_gaps for weights in (gaps, [1])])
    upper_bound_weights = np.concatenate([weights for gaps in rank_gaps for weights in ([1], gaps)])
    low, high = (
        points[order[np.searchsorted(np.cumsum(weights[order]), rank, "right")]]
        for weights in (lower_bound_weights, upper_bound_weights)
    )
    return float(low), float(high)


def _compute_quantile_bounds(sketches: Sequence[QuantileSketch]) -> dict[int, Interval]:
    """Bound the 1st percentile of the values of `sketches` (key 1), and that of the negated values (key -1)."""
    rank = _compute_first_percentile_rank(sum(sketch.value_count for sketch in sketches))
    return {
        1: _compute_bounds_at_rank(sketches, rank),
        -1: _compute_bounds_at_rank([sketch.negate_values() for sketch in sketches], rank),
    }


def _scan_quantile_bounds(bounds: dict[_SignedColumn, Interval], partition: Partition) -> list[_IntervalCounts]:
    """Count, for each interval of `bounds`, the finite values of `partition` below it and each value inside it."""
    table = partition.read(list(dict.fromkeys(name for name, _ in bounds)))
    interval_counts = []
    for (name, sign), (low, high) in bounds.items():
        values = to_float_array(table[name]) * sign
        values = values[np.flatnonzero(values <= high)]
        below_count = np.count_nonzero((values < low) & (values > -np.inf))
        distinct_values, counts = np.unique(values[values >= low], return_counts=True)
        interval_counts.append((int(below_count), distinct_values, counts))
    return interval_counts


def _select_value_at_rank(rank: int, partition_counts: Sequence[_IntervalCounts]) -> float:
    """Return the value at `rank`, from the `partition_counts` of an interval that contains it."""
    below_counts, value_arrays, count_arrays = zip(*partition_counts, strict=True)
    values = np.concatenate(value_arrays)
    order = np.argsort(values)
    cumulative_counts = sum(below_counts) + np.cumsum(np.concatenate(count_arrays)[order])
    return float(values[order[np.searchsorted(cumulative_counts, rank, "right")]])


def _compute_percentile_ranges(
    dataset: Dataset, sketches: dict[str, QuantileSketch], engine: Engine
) -> dict[str, Interval]:
    """Compute the exact 1st and 99th percentiles of each column of `sketches`.

    The 99th percentile is computed as the 1st of the negated column. `dataset` is scanned only for the percentiles
    that the sketches do not determine.
    """
    bounds = {
        (name, sign): interval
        for name, sketch in sketches.items()
        for sign, interval in (sketch.quantile_bounds or _compute_quantile_bounds([sketch])).items()
    }
    percentiles = {key: low for key, (low, high) in bounds.items() if low == high}
    unresolved_bounds = {key: interval for key, interval in bounds.items() if key not in percentiles}
    if unresolved_bounds:
        scan_partition = partial(_scan_quantile_bounds, unresolved_bounds)
        merge_functions = [
            partial(_select_value_at_rank, _compute_first_percentile_rank(sketches[name].value_count))
            for name, _ in unresolved_bounds
        ]
        values = engine.map_and_merge(
            scan_partition,
            dataset.partitions,
            merge_functions,
            QUANTILE_SCAN_BYTES_PER_PARTITION,
            "Finding percentiles",
        )
        percentiles |= zip(unresolved_bounds, values, strict=True)
    return {name: (percentiles[name, 1], -percentiles[name, -1]) for name in sketches}


def compute_value_ranges(
    dataset: Dataset, sketches: dict[str, QuantileSketch], is_robust: bool, engine: Engine
) -> dict[str, Interval]:
    """Compute the range of each column of `sketches` that has a finite value.

    The range is from the 1st to the 99th percentile if `is_robust` and those differ, and otherwise from the minimum
    to the maximum.
    """
    non_empty_sketches = {name: sketch for name, sketch in sketches.items() if sketch.value_count}
    ranges = {name: sketch.extremes for name, sketch in non_empty_sketches.items()}
    if is_robust:
        percentile_ranges = _compute_percentile_ranges(dataset, non_empty_sketches, engine)
        ranges |= {name: (low, high) for name, (low, high) in percentile_ranges.items() if low < high}
    return ranges


def _combine_limbs(limbs: Sequence[int]) -> int:
    """Return the integer whose base 2**HALF_BITS digits are `limbs`, least significant first."""
    return sum(limb << (index * HALF_BITS) for index, limb in enumerate(limbs))


@dataclass(frozen=True)
class MomentScan:
    """The pass that computes the population standard deviations of some columns, after clipping each to its range.

    Attributes:
        ranges: The range of each column. Its bounds differ.
        value_counts: The number of finite values of each column.
    """

    ranges: dict[str, Interval]
    value_counts: dict[str, int]

    def compute_moments(self, get_values: Callable[[str], np.ndarray]) -> np.ndarray:
        """Return the fixed-point sum and sum of squares of `get_values` of each column, as int64 [column, limb]."""
        moments = np.zeros((len(self.ranges), SUM_LIMB_COUNT + SQUARE_LIMB_COUNT), np.int64)
        for (name, (low, high)), limbs in zip(self.ranges.items(), moments, strict=True):
            compute_fixed_point_moments(get_values(name), low, high, limbs)
        return moments

    def scan_partition(self, partition: Partition) -> np.ndarray:
        """Read the columns from `partition`, and return their `compute_moments`."""
        table = partition.read(list(self.ranges))
        return self.compute_moments(lambda name: to_float_array(table[name]))

    def compute_deviations(self, partition_moments: Sequence[np.ndarray]) -> dict[str, float]:
        """Return the standard deviation of each column, from the `partition_moments` of all partitions."""
        moments = np.sum(partition_moments, axis=0).tolist() if self.ranges else []
        deviations = {}
        for (name, (low, high)), limbs in zip(self.ranges.items(), moments, strict=True):
            value_count = self.value_counts[name]
            value_sum = _combine_limbs(limbs[:SUM_LIMB_COUNT])
            square_sum = _combine_limbs(limbs[SUM_LIMB_COUNT:])
            variance = Fraction(value_count * square_sum - value_sum**2, value_count**2)
            deviations[name] = math.sqrt(variance) / (1 << FIXED_POINT_BITS) * (high - low)
        return deviations
