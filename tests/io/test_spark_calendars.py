"""Test dates and timestamps in Spark's legacy calendar, and ORC timestamps outside the range of nanoseconds."""

import datetime
import random

import pyarrow as pa
import pyarrow.parquet as pq
import pyorc
import pytest
from reader_support import read_table

EPOCH = datetime.date(1970, 1, 1)
GREGORIAN_START = datetime.date(1582, 10, 15)
JULIAN_MONTH_LENGTHS = (31, 28, 31, 30, 31, 30, 31, 31, 30, 31, 30, 31)
NOON = datetime.time(12, 30)


def count_legacy_days(date):
    """Count the days since 1970 that Spark's legacy calendar stores for `date`, by summing Julian years and months."""
    if date >= GREGORIAN_START:
        return (date - EPOCH).days
    days_in_past_years = sum(366 if year % 4 == 0 else 365 for year in range(1, date.year))
    leap_day = date.year % 4 == 0 and date.month > 2
    days_in_past_months = sum(JULIAN_MONTH_LENGTHS[: date.month - 1]) + leap_day
    first_julian_day = (datetime.date(1, 1, 1) - EPOCH).days - 2
    return first_julian_day + days_in_past_years + days_in_past_months + date.day - 1


def create_dates():
    generator = random.Random(0)
    dates = [datetime.date.fromordinal(generator.randint(1, 560_000)) for _ in range(100)]
    for year in range(100, 1700, 100):
        dates += [datetime.date(year, 2, 28), datetime.date(year, 3, 1)]
    return [*dates, datetime.date.min, datetime.date(1582, 10, 4), GREGORIAN_START, datetime.date.max]


@pytest.mark.parametrize(
    ("metadata", "is_legacy"),
    [
        ({"org.apache.spark.version": "4.3.0", "org.apache.spark.legacyDateTime": ""}, True),
        ({"org.apache.spark.version": "2.4.8"}, True),
        ({"org.apache.spark.version": "4.3.0"}, False),
        ({}, False),
    ],
)
def test_read_parquet_rebases_dates_only_in_legacy_calendar(tmp_path, metadata, is_legacy):
    dates = create_dates()
    days = [count_legacy_days(date) if is_legacy else (date - EPOCH).days for date in dates]
    microseconds = [(day * 86_400 + 45_000) * 10**6 for day in days]
    columns = {
        "day": pa.array([*days, None], pa.date32()),
        "instant": pa.array([*microseconds, None], pa.timestamp("us", "UTC")),
    }
    pq.write_table(pa.table(columns, metadata=metadata), tmp_path / "table.parquet")

    table = read_table(tmp_path / "table.parquet")

    assert table["day"].to_pylist() == [*dates, None]
    assert table["instant"].to_pylist() == [*(datetime.datetime.combine(d, NOON, datetime.UTC) for d in dates), None]


def test_read_orc_directory_keeps_timestamps_outside_nanosecond_range(tmp_path):
    years_by_file = {"a.orc": [2030, 2031], "b.orc": [2032, 9999, None]}
    expected_rows = []
    for file_name, years in years_by_file.items():
        rows = [(year, year and datetime.datetime(year, 12, 31, 23, 59, 59, 500_000)) for year in years]
        expected_rows += rows
        with open(tmp_path / file_name, "wb") as file, pyorc.Writer(file, "struct<year:int,until:timestamp>") as writer:
            writer.writerows((year, until and until.replace(tzinfo=datetime.UTC)) for year, until in rows)

    assert [tuple(row.values()) for row in read_table(tmp_path).to_pylist()] == expected_rows


@pytest.mark.spark
@pytest.mark.long
@pytest.mark.parametrize("file_format", ["parquet", "orc"])
def test_read_returns_dates_that_spark_wrote_in_legacy_calendar(tmp_path, spark, file_format):
    dates = create_dates()
    expressions = [
        "CAST(text AS DATE) AS day",
        "CAST(text || ' 12:30:00' AS TIMESTAMP) AS instant",
        "CAST(text || ' 12:30:00' AS TIMESTAMP_NTZ) AS local_time",
    ]
    frame = spark.createDataFrame([(date.isoformat(),) for date in dates], "text string").selectExpr(*expressions)
    settings = [f"spark.sql.parquet.{kind}RebaseModeInWrite" for kind in ("datetime", "int96")]
    try:
        for setting in settings:
            spark.conf.set(setting, "LEGACY")
        frame.coalesce(1).write.format(file_format).save(str(tmp_path / "table"))
    finally:
        for setting in settings:
            spark.conf.unset(setting)

    table = read_table(tmp_path / "table")

    assert table["day"].to_pylist() == dates
    assert [instant.date() for instant in table["instant"].to_pylist()] == dates
    assert table["local_time"].to_pylist() == [datetime.datetime.combine(date, NOON) for date in dates]
