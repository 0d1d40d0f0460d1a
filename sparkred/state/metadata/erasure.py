"""Remove the values of deleted rows from the drift baseline and from the ranges of a reduct's attributes."""

import logging
import math
import sys
from collections import Counter
from collections.abc import Collection, Sequence
from decimal import Decimal

from msgspec.structs import replace

from sparkred.engine.base import Engine
from sparkred.errors import format_values
from sparkred.io.dataset import Dataset
from sparkred.model.baseline import hash_class_label
from sparkred.model.summary import ColumnBaseline, DriftBaseline, ReductSummary, StoredAttribute
from sparkred.preprocessing.value_lookup import AdjacentValues, find_adjacent_values

logger = logging.getLogger(__name__)

ERASED_CLASSES_KEY = "erased"  # the key in `DriftBaseline.classes` of all classes that have no live row
NO_RANGE = (0.0, 0.0)  # the range of a column that had no finite value
MIN_INTEGER_STEP = 2  # a step of 1 would map each integer to a different one, which could be reversed
EXTREME_TOLERANCE = 0.01  # exceeds the rounding error of `ColumnBaseline.below` and `above`


def _choose_rounding_step(low: float, high: float) -> Decimal:
    """Return a rounding step of 1% to 10% of the range from `low` to `high`, or more if its values are too sparse."""
    width = Decimal(high - low or abs(high))
    step = Decimal(1).scaleb(width.adjusted() - 1)
    min_step = Decimal(2 * math.ulp(max(-low, high)))
    if low.is_integer() and high.is_integer():
        min_step = max(min_step, Decimal(MIN_INTEGER_STEP))
    return max(step, min_step)


def _round_to_next_multiple(value: float, step: Decimal) -> float:
    """Return the smallest multiple of `step` that is strictly greater than `value`."""
    multiple = math.floor(Decimal(repr(value)) / step) + 1
    return min(float(multiple * step), sys.float_info.max)


def _round_fraction(distance: float, unit: float) -> float:
    """Return `distance / unit` with three significant digits, or 0 for a negative `distance`."""
    return float(f"{max(distance, 0.0) / unit:.3g}")


def _round_deleted_bounds(column: ColumnBaseline, adjacent_values: Sequence[AdjacentValues]) -> ColumnBaseline:
    """Round each bound of `column.range` outward if no live row has that value.

    `adjacent_values` has the live values nearest to the lower and to the upper bound. The range is not measured again,
    because that would hide the drift since the model was fitted.
    """
    assert column.range is not None
    low, high = column.range
    should_round_low = adjacent_values[0].lower != low and not column.rounded[0]
    should_round_high = adjacent_values[1].lower != high and not column.rounded[1]
    if column.range == NO_RANGE or not (should_round_low or should_round_high):
        return column
    step = _choose_rounding_step(low, high)
    # Subtracting from 0.0 avoids the negative zero that unary minus would produce.
    new_low = 0.0 - _round_to_next_multiple(-low, step) if should_round_low else low
    new_high = _round_to_next_multiple(high, step) if should_round_high else high
    minimum, maximum = column.extremes
    advanced_high = high + column.advanced * column.range_width
    widened_column = replace(column, range=(new_low, new_high))
    return replace(
        widened_column,
        below=_round_fraction(new_low - minimum, widened_column.range_width),
        above=_round_fraction(maximum - new_high, widened_column.range_width),
        advanced=_round_fraction(advanced_high - new_high, widened_column.range_width),
        rounded=(should_round_low or column.rounded[0], should_round_high or column.rounded[1]),
    )


def _clip_extremes(column: ColumnBaseline, minimum: float, maximum: float) -> ColumnBaseline:
    """Limit `column.extremes`, which would approximate a deleted outlier, to the live `minimum` and `maximum`."""
    assert column.range is not None
    low, high = column.range

    def clip_fraction(stored_fraction: float, live_distance: float) -> float:
        live_fraction = _round_fraction(live_distance, column.range_width)
        exceeds_live_values = stored_fraction - live_fraction > EXTREME_TOLERANCE * max(live_fraction, 1)
        return live_fraction if exceeds_live_values else stored_fraction

    return replace(
        column,
        below=clip_fraction(column.below, low - minimum),
        above=clip_fraction(column.above, maximum - high),
        advanced=clip_fraction(column.advanced, maximum - high),
    )


def erase_ranges(baseline: DriftBaseline, live_rows: Dataset, engine: Engine) -> DriftBaseline:
    """Return `baseline` with each range bound rounded, and each extreme clipped, unless it occurs in `live_rows`.

    A bound moves outward by at most a tenth of the range, or by at most 2 in a narrow range of integers.
    """
    ranges = {name: column.range for name, column in baseline.columns.items() if column.range}
    # The values adjacent to the smallest and the largest float are a column's finite minimum and maximum.
    max_float = sys.float_info.max
    probe_values = {name: [*bounds, -max_float, max_float] for name, bounds in ranges.items()}
    adjacent_values = find_adjacent_values(live_rows, probe_values, engine)
    columns = dict(baseline.columns)
    for name, bounds in ranges.items():
        column = _round_deleted_bounds(columns[name], [adjacent_values[name, bound] for bound in bounds])
        live_minimum = adjacent_values[name, -max_float].upper
        live_maximum = adjacent_values[name, max_float].lower
        columns[name] = _clip_extremes(column, live_minimum, live_maximum)
    return replace(baseline, columns=columns)


def erase_class_checksums(baseline: DriftBaseline, live_classes: Collection[object]) -> DriftBaseline:
    """Merge the classes of `baseline` that are not in `live_classes` under `ERASED_CLASSES_KEY`.

    Their checksums must be removed, because a checksum can confirm a guessed label.
    """
    live_keys = {hash_class_label(label) for label in live_classes}

    def merge_counts(counts: dict[str, int]) -> dict[str, int]:
        merged_counts = Counter[str]()
        for key, row_count in counts.items():
            merged_counts[key if key in live_keys else ERASED_CLASSES_KEY] += row_count
        return dict(merged_counts)

    return replace(baseline, classes=merge_counts(baseline.classes), early=merge_counts(baseline.early))


def copy_rounded_ranges(summary: ReductSummary, baseline: DriftBaseline) -> list[StoredAttribute]:
    """Return the attributes of `summary` with the ranges that were rounded in `baseline`.

    An attribute's range only affects how its values are binned. Its radius defines the reduct, so it must not change.
    """
    attributes = []
    revealing_radius_names = []
    for attribute in summary.attributes:
        column = baseline.columns.get(attribute.name)
        if column is None or column.range is None or not any(column.rounded):
            attributes.append(attribute)
            continue
        low, high = column.range
        attributes.append(replace(attribute, low=low, high=high))
        radius_from_range = (summary.delta or 0.0) * (attribute.high - attribute.low)
        if attribute.radius and attribute.radius == radius_from_range:
            revealing_radius_names.append(attribute.name)
    if revealing_radius_names:
        logger.warning(
            "The radius of %s is delta times a range that ended at a deleted row's value, so that value can still be "
            "computed. A vacuum does not change radii; to replace them, run `sparkred refit`, then `sparkred vacuum`.",
            format_values(revealing_radius_names),
        )
    return attributes
