"""Convert the dates that Spark writes in its legacy calendar, which is Julian before 1582-10-15, to Gregorian."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import override

import numpy as np
import pyarrow as pa

from sparkred.io.dataset import DerivedPartition
from sparkred.io.types import MICROSECONDS_PER_DAY

GREGORIAN_START_DAY = -141_427  # 1582-10-15, in days since 1970-01-01
JULIAN_EPOCH_DAY = -719_470  # March 1 of the Julian year 0
DAYS_PER_JULIAN_CENTURY = 36_525
TICKS_PER_DAY = {"day": 1, "ms": MICROSECONDS_PER_DAY // 1000, "us": MICROSECONDS_PER_DAY}


@dataclass(frozen=True)
class LegacyCalendarPartition(DerivedPartition):
    """A partition whose `legacy_columns` are rebased, so that each value has the date that Spark shows."""

    legacy_columns: Collection[str]

    @override
    def read(self, columns: Sequence[str]) -> pa.Table:
        table = self.parent.read(columns)
        for index, name in enumerate(columns):
            if name in self.legacy_columns:
                table = table.set_column(index, name, _rebase_to_gregorian(table[name]))
        return table


def _rebase_to_gregorian(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Shift each Julian date or timestamp in `column` to the Gregorian one with the same year, month and day."""
    ticks_per_day = TICKS_PER_DAY.get(getattr(column.type, "unit", "day"))
    if ticks_per_day is None:  # nanosecond timestamps start in 1677
        return column
    integer_type = pa.int32() if pa.types.is_date(column.type) else pa.int64()
    ticks = column.cast(integer_type).fill_null(0).to_numpy()
    days = ticks // ticks_per_day
    centuries = (days - JULIAN_EPOCH_DAY) // DAYS_PER_JULIAN_CENTURY
    # The calendars agree in the third century. Three of every four centuries have a leap day that is only Julian.
    shifts = np.where(days < GREGORIAN_START_DAY, 2 - centuries + centuries // 4, 0)
    rebased_ticks = pa.array(ticks + shifts * ticks_per_day, integer_type, mask=column.is_null().to_numpy())
    return pa.chunked_array([rebased_ticks.cast(column.type)])
