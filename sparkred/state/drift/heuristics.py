"""Recognize columns that are expected to change with time, and new values that look like sentinels."""

import math
import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparkred.io.conversion import EPOCH_DAY_BOUNDS
from sparkred.io.types import to_float_array
from sparkred.model.summary import ColumnBaseline
from sparkred.preprocessing.change_set import MAX_CATEGORICAL_NUMBER_COUNT
from sparkred.preprocessing.quantiles import Interval
from sparkred.preprocessing.sentinels import (
    ALL_NINES_PATTERN,
    MAX_SENTINELS_PER_TAIL,
    MIN_GAP_RATIO,
    MIN_LONG_TAIL_GAP_RATIO,
    MIN_SENTINEL_FREQUENCY,
)
from sparkred.preprocessing.statistics import ColumnStatistics
from sparkred.state.drift.counts import RANGE_MARGIN_FRACTION

# Column names such as "month", "OrderMonth", "wk_no" or "day_of_week", but not "price_per_day".
CALENDAR_NAME_PATTERN = re.compile(
    r"(?i)(^|(?<!per)([_ .]|(?-i:(?<=[a-z])(?=[A-Z]))))(quarter|qtr|month|mon|mth|week|wk|day|do[wmy])"
    r"(.?(of.?[a-z]+|number|num|no))?$"
)
# Text that contains a year, a month name or a quarter.
CALENDAR_TEXT_PATTERN = (
    r"(?i)(^|\D)(19|20)\d\d(\D|$)|\b(jan(uary)?|feb(ruary)?|mar(ch)?|apr(il)?|may|june?|july?|aug(ust)?"
    r"|sep(t|tember)?|oct(ober)?|(nov|dec)(ember)?|q[1-4])\b"
)
MAX_DAYS_PER_YEAR = 366
MAX_SEQUENCE_STEP_FRACTION = 0.2  # of a batch; a more frequent new value in a column of zeros is a flag being set
NEGLIGIBLE_RANGE_DIVISOR = 1e4  # a minimum that is negative by less than the range divided by this counts as 0
MIN_ADVANCING_FRACTION = 0.9  # of the inserted values, which must be near or above the baseline maximum
GROWTH_TOLERANCE_FACTOR = 2  # a counter may grow this many times faster per row than in the baseline
MAX_GAP_BATCH_WIDTH_FRACTION = 0.25  # of the baseline range; the widest batch that may resume a counter after a gap
MAX_NUMERIC_DATE_RATIO = 1.1  # maximum / minimum of dates written as numbers, such as 20310517 or seconds since 1970


def is_date_or_timestamp(data_type: pa.DataType) -> bool:
    """Return whether `data_type` is a date or a timestamp, as opposed to a time of day or a duration."""
    return bool(pa.types.is_date(data_type) or pa.types.is_timestamp(data_type))


def is_cyclic_column(name: str, batch_range: Interval) -> bool:
    """Return whether `name` and `batch_range` suggest a calendar field that wraps around, such as a month."""
    low, high = batch_range
    return bool(CALENDAR_NAME_PATTERN.search(name)) and 0 <= low <= high <= MAX_DAYS_PER_YEAR


def is_sequence_continuation(name: str, new_values: pa.Array, known_values: pa.Array, new_fraction: float) -> bool:
    """Return whether the `new_values` of the categorical column `name` continue a sequence of `known_values`.

    Examples are "Apr-2018" after "Mar-2018", and the next integer in a column of years or counts that has had only one
    or two values. `new_fraction` is the fraction of the batch's values that are new.
    """
    if new_values.type == pa.string():
        return all(
            pc.all(pc.match_substring_regex(values, CALENDAR_TEXT_PATTERN)).as_py()
            for values in (new_values, known_values)
        )
    if is_date_or_timestamp(new_values.type) or CALENDAR_NAME_PATTERN.search(name):
        return True
    known_numbers = to_float_array(known_values)
    increments = np.sort(to_float_array(new_values)) - known_numbers.max(initial=-np.inf)
    is_consecutive = np.array_equal(increments, np.arange(len(new_values)) + 1)
    is_flag_set = new_fraction > MAX_SEQUENCE_STEP_FRACTION and known_numbers.min() == 0
    return len(known_values) <= MAX_CATEGORICAL_NUMBER_COUNT and is_consecutive and not is_flag_set


def is_advancing_column(
    baseline: ColumnBaseline,
    statistics: ColumnStatistics,
    batch_range: Interval,
    near_maximum_count: int,
    inserted_count: int,
) -> bool:
    """Return whether a batch exceeds the maximum of `baseline` because the column grows like a clock or a counter.

    Args:
        baseline: The column when the model was fitted.
        statistics: The column in the batch.
        batch_range: The range of the batch's values.
        near_maximum_count: The number of the batch's values that are near or above the baseline maximum.
        inserted_count: The number of rows that the batch inserts.
    """
    minimum, maximum = baseline.extremes
    low, high = batch_range
    if high <= maximum:
        return False
    if is_date_or_timestamp(statistics.data_type):
        return True
    inserted_value_count = min(inserted_count, statistics.non_null_count)
    if not inserted_value_count or near_maximum_count < MIN_ADVANCING_FRACTION * inserted_value_count:
        return False

    max_growth = GROWTH_TOLERANCE_FACTOR * baseline.range_width * inserted_count / max(baseline.rows, 1)
    integer_step = 1 if high.is_integer() else 0
    continues_trend = high <= maximum + RANGE_MARGIN_FRACTION * baseline.range_width + max_growth + integer_step
    resumes_after_gap = 0 < high - low <= min(max_growth, MAX_GAP_BATCH_WIDTH_FRACTION * baseline.range_width)
    is_numeric_date = high.is_integer() and high < MAX_NUMERIC_DATE_RATIO * minimum
    return continues_trend or resumes_after_gap or is_numeric_date


def count_new_sentinels(baseline: ColumnBaseline, statistics: ColumnStatistics) -> dict[float, int]:
    """Find the likely sentinel values in a batch's column with `statistics`, and return the frequency of each.

    A sentinel, such as -999 for "unknown", is one of few values far outside the extremes of `baseline`, and either is
    repeated or looks like a code.
    """
    minimum, maximum = baseline.extremes
    span = (maximum - minimum) or 1
    extreme_values = statistics.extreme_values
    frequencies = dict(zip(extreme_values.values.tolist(), extreme_values.counts.tolist(), strict=True))
    finite_values = [value for value in frequencies if math.isfinite(value)]
    is_non_negative_column = minimum > -span / NEGLIGIBLE_RANGE_DIVISOR

    sentinels = {}
    for is_upper_tail in (False, True):
        # The distance beyond the extreme on this side, as a multiple of the span.
        gaps = {value: (value - maximum if is_upper_tail else minimum - value) / span for value in finite_values}
        are_negatives_outliers = is_non_negative_column and not is_upper_tail
        outliers = [value for value in gaps if gaps[value] > MIN_GAP_RATIO or (are_negatives_outliers and value < 0)]
        if len(outliers) > MAX_SENTINELS_PER_TAIL:
            continue
        has_ordinary_values = len(frequencies) > len(outliers)
        for value in outliers:
            is_repeated = frequencies[value] >= MIN_SENTINEL_FREQUENCY and has_ordinary_values
            if is_date_or_timestamp(statistics.data_type):
                is_in_last_year = value > EPOCH_DAY_BOUNDS[1] - MAX_DAYS_PER_YEAR  # such as 9999-12-31
                is_far_past = not is_upper_tail and gaps[value] > MIN_LONG_TAIL_GAP_RATIO
                is_sentinel = is_in_last_year or (is_repeated and is_far_past)
            else:
                min_gap = MIN_LONG_TAIL_GAP_RATIO if is_upper_tail else MIN_GAP_RATIO
                is_isolated = gaps[value] > min_gap or outliers == [-1]
                is_sentinel = bool(ALL_NINES_PATTERN.fullmatch(repr(value))) or (is_repeated and is_isolated)
            if is_sentinel and gaps[value] > 0:
                sentinels[value] = int(frequencies[value])
    return sentinels
