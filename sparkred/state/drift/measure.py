"""Run all drift tests on a batch, and compute the baseline for the next batch."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from msgspec.structs import replace

from sparkred.engine.base import Engine
from sparkred.io.dataset import Dataset, Partition, zip_with_row_offsets
from sparkred.io.types import is_numeric_or_temporal
from sparkred.model.summary import ColumnBaseline, DriftBaseline
from sparkred.phases import track_phase
from sparkred.preprocessing.change_set import ChangeSet
from sparkred.preprocessing.quantiles import Interval, compute_value_ranges
from sparkred.preprocessing.sentinels import find_sentinels, read_value_as_text
from sparkred.preprocessing.statistics import ColumnStatistics, compute_column_statistics
from sparkred.results.drift import DriftAlert
from sparkred.state.data.column_sample import ColumnSampler
from sparkred.state.drift.counts import (
    BELOW_RANGE_COUNT_INDEX,
    MIN_SCALE_FACTOR,
    NEAR_MAXIMUM_COUNT_INDEX,
    OUT_OF_RANGE_COUNT_INDICES,
    RANGE_MARGIN_FRACTION,
    DriftCounts,
)
from sparkred.state.drift.detector import RANGE_DRIFT, SCALE_DRIFT, SENTINEL_DRIFT, DriftDetector, build_alert
from sparkred.state.drift.fitted_rows import FittedRows
from sparkred.state.drift.heuristics import (
    GROWTH_TOLERANCE_FACTOR,
    count_new_sentinels,
    is_advancing_column,
    is_cyclic_column,
    is_date_or_timestamp,
)
from sparkred.state.drift.thresholds import ColumnThresholds, resolve_thresholds
from sparkred.state.merge.plan import MergePlan

MIN_BASELINE_ROWS = 100  # the inserted rows from which the missing fraction of an added column is estimated
VALUES_PER_CLIPPED_VALUE = 100  # a robust range excludes one value in this many at each end
ADVANCE_DECIMALS = 3
MIN_SCALE_THRESHOLD = 1 - 1 / MIN_SCALE_FACTOR  # the test for scale drift cannot detect a smaller change


@dataclass(frozen=True)
class DriftReport:
    """The drift of one batch.

    Attributes:
        alerts: The significant differences from the baseline.
        baseline: The baseline for the next batch.
    """

    alerts: list[DriftAlert]
    baseline: DriftBaseline


@track_phase("drift")
def measure_drift(baseline: DriftBaseline, plan: MergePlan, change: ChangeSet[Dataset]) -> DriftReport:
    """Compare the rows that `plan` adds with `baseline`. `change` is the change set of `plan`."""
    batch_counts = plan.counts
    stored_rows = plan.stored_rows
    engine = plan.engine
    schema = stored_rows.state_schema
    fitted_row_count = max((column.rows for column in baseline.columns.values()), default=0)
    columns = {name: column for name, column in baseline.columns.items() if name in schema.types}
    thresholds = resolve_thresholds(plan.batch.drift_thresholds, schema.known_columns)
    alerts = _detect_added_sentinels(change.final, batch_counts.new_columns, thresholds, engine)
    if not change.added.row_count or not columns or not fitted_row_count:
        return DriftReport(alerts, baseline)

    categorical_columns = [name for name, column in columns.items() if column.type == "categorical"]
    label_columns = [schema.label_column] if schema.label_column is not None and baseline.classes else []
    added_counts = DriftCounts.from_dataset(change.added, columns, categorical_columns + label_columns, engine)
    sampler = ColumnSampler(stored_rows.live_dataset, engine)
    base = plan.transaction.base
    fitted_rows = FittedRows(stored_rows, base.history, base.manifest.next_row, change.added.row_count, engine)
    detector = DriftDetector(
        baseline, added_counts, change.removed, batch_counts, sampler, fitted_rows, thresholds, engine
    )

    test_results = [detector.detect_missing_drift(name) for name in columns]
    for name, known_categories in stored_rows.collect_categories(categorical_columns, engine).items():
        test_results.append(detector.detect_category_drift(name, known_categories))
    early_counts: dict[str, int] = {}
    if label_columns:
        label_alert, early_counts = detector.detect_label_drift(label_columns[0])
        test_results.append(label_alert)
    alerts += [alert for alert in test_results if alert]

    numeric_columns = [name for name, column in columns.items() if column.range]
    numeric_report = _measure_numeric_drift(detector, change.added, numeric_columns)
    alerts += numeric_report.alerts

    next_columns = numeric_report.baseline.columns
    min_row_count = min(MIN_BASELINE_ROWS, fitted_row_count)
    incomplete_columns = {name: next_columns[name] for name in columns if next_columns[name].rows < min_row_count}
    extended_columns = _extend_added_baselines(incomplete_columns, change.added, batch_counts.inserted, engine)
    next_baseline = replace(baseline, columns=next_columns | extended_columns, early=early_counts)
    return DriftReport(alerts, next_baseline)


def _measure_numeric_drift(detector: DriftDetector, added_rows: Dataset, numeric_columns: list[str]) -> DriftReport:
    """Test the `numeric_columns` of `added_rows`. The report's baseline records how far each has advanced."""
    engine = detector.engine
    statistics_by_column = {}
    if numeric_columns:
        statistics_by_column = compute_column_statistics(added_rows, dict.fromkeys(numeric_columns, "numeric"), engine)
    sketches = {name: statistics.sketch for name, statistics in statistics_by_column.items() if statistics.sketch}

    alerts = []
    for name, sketch in sketches.items():
        statistics = statistics_by_column[name]
        has_only_infinite_values = statistics.non_null_count and not sketch.value_count
        if has_only_infinite_values and (alert := detector.detect_infinite_drift(name, statistics)):
            alerts.append(alert)

    next_columns = dict(detector.baseline.columns)
    for name, batch_range in compute_value_ranges(added_rows, sketches, True, engine).items():
        column = _NumericBatchColumn(name, statistics_by_column[name], batch_range, added_rows, detector)
        alert, next_columns[name] = column.measure_drift()
        if alert:
            alerts.append(alert)
    return DriftReport(alerts, replace(detector.baseline, columns=next_columns))


@dataclass(frozen=True)
class _NumericBatchColumn:
    """One numeric column of `added_rows`, with its `statistics` and its percentile-clipped `batch_range`."""

    name: str
    statistics: ColumnStatistics
    batch_range: Interval
    added_rows: Dataset
    detector: DriftDetector

    @property
    def _baseline(self) -> ColumnBaseline:
        return self.detector.baseline.columns[self.name]

    @property
    def _baseline_range(self) -> Interval:
        assert self._baseline.range is not None
        return self._baseline.range

    @property
    def _counts(self) -> np.ndarray:
        return self.detector.added_counts.column_counts[self.name]

    def measure_drift(self) -> tuple[DriftAlert | None, ColumnBaseline]:
        """Return the column's alert if any, and its baseline for the next batch."""
        baseline = self._baseline
        _, high = self._baseline_range
        batch_low, batch_high = self.batch_range
        sentinel_counts = count_new_sentinels(baseline, self.statistics)
        near_maximum_count = self._counts[NEAR_MAXIMUM_COUNT_INDEX]
        is_advancing = not sentinel_counts and is_advancing_column(
            baseline, self.statistics, self.batch_range, near_maximum_count, self.detector.batch_counts.inserted
        )
        next_baseline = baseline
        if is_advancing:
            advance = round((batch_high - high) / baseline.range_width, ADVANCE_DECIMALS)
            next_baseline = replace(baseline, above=advance, advanced=advance)

        thresholds = self.detector.thresholds
        if alert := _build_sentinel_alert(self.added_rows, self.name, sentinel_counts, self.statistics, thresholds):
            return alert, next_baseline
        if is_cyclic_column(self.name, self.batch_range):
            return None, next_baseline
        if alert := self._detect_range_drift(is_advancing) or self._detect_scale_drift():
            alert = dataclasses.replace(alert, values=[self._format_value(batch_low), self._format_value(batch_high)])
        return alert, next_baseline

    def _detect_range_drift(self, is_advancing: bool) -> DriftAlert | None:
        """Test for out-of-range values. Skip the high values of a column that grows with time."""
        if is_advancing or is_date_or_timestamp(self.statistics.data_type):
            count_indices = [BELOW_RANGE_COUNT_INDEX]
        else:
            count_indices = OUT_OF_RANGE_COUNT_INDICES
        baseline_total = self._baseline.non_null_count
        baseline_count = min(baseline_total, baseline_total // VALUES_PER_CLIPPED_VALUE + 1)
        alert = self.detector.detect_count_drift(self.name, RANGE_DRIFT, count_indices, baseline_count, baseline_total)
        if alert and count_indices == OUT_OF_RANGE_COUNT_INDICES and self._has_usual_growth():
            return self._detect_range_drift(is_advancing=True)
        return alert

    def _has_usual_growth(self) -> bool:
        """Return whether the high values have grown as they did in the fitted table, as the ages of accounts do."""
        growth = self.detector.fitted_rows.estimate_growth(self.name)
        margin = RANGE_MARGIN_FRACTION * self._baseline.range_width
        return growth > 0 and self.batch_range[1] <= self._baseline_range[1] + margin + GROWTH_TOLERANCE_FACTOR * growth

    def _detect_scale_drift(self) -> DriftAlert | None:
        """Test for values that have become much smaller. The alert has their magnitude relative to the baseline."""
        if not self.detector.has_scale_drift(self.name, self.statistics, self.batch_range):
            return None
        low, high = self._baseline_range
        scale = max(abs(bound) for bound in self.batch_range) / max(-low, high)
        threshold = max(MIN_SCALE_THRESHOLD, self.detector.thresholds.get((self.name, SCALE_DRIFT), 0.0))
        return build_alert(self.name, SCALE_DRIFT, 1.0, scale, threshold)

    def _format_value(self, value: float) -> str:
        """Format the float `value` for an alert, as a date or timestamp if the column is one."""
        if is_date_or_timestamp(self.statistics.data_type):
            return read_value_as_text(self.added_rows, self.name, value)
        return f"{value:.10g}"


def _build_sentinel_alert(
    dataset: Dataset,
    name: str,
    sentinel_counts: dict[float, int],
    statistics: ColumnStatistics,
    thresholds: ColumnThresholds,
) -> DriftAlert | None:
    """Report the sentinels in column `name` of `dataset`, if there are `sentinel_counts` that reach `thresholds`."""
    if not sentinel_counts:
        return None
    fraction = sum(sentinel_counts.values()) / statistics.non_null_count
    alert = build_alert(name, SENTINEL_DRIFT, 0.0, fraction, thresholds.get((name, SENTINEL_DRIFT), 0.0))
    if alert is None:
        return None
    return dataclasses.replace(alert, values=[read_value_as_text(dataset, name, value) for value in sentinel_counts])


def _detect_added_sentinels(
    dataset: Dataset, new_columns: Sequence[str], thresholds: ColumnThresholds, engine: Engine
) -> list[DriftAlert]:
    """Detect sentinel values in the `new_columns` of `dataset`, which have no baseline to be compared with."""
    numeric_columns = [name for name in new_columns if is_numeric_or_temporal(dataset.schema.field(name).type)]
    if not numeric_columns or not dataset.row_count:
        return []
    statistics_by_column = compute_column_statistics(dataset, dict.fromkeys(numeric_columns, "numeric"), engine)
    sketches = {
        name: statistics.sketch
        for name, statistics in statistics_by_column.items()
        if statistics.sketch and not statistics.extreme_values.is_integer_coded
    }
    alerts = []
    for name, column_range in compute_value_ranges(dataset, sketches, True, engine).items():
        statistics = statistics_by_column[name]
        sentinels = find_sentinels({name: statistics}, {name: column_range})
        sentinel_counts = {sentinel.value: sentinel.occurrence_count for sentinel in sentinels}
        if alert := _build_sentinel_alert(dataset, name, sentinel_counts, statistics, thresholds):
            alerts.append(alert)
    return alerts


def _extend_added_baselines(
    columns: dict[str, ColumnBaseline], added_rows: Dataset, inserted_count: int, engine: Engine
) -> dict[str, ColumnBaseline]:
    """Add the last `inserted_count` rows of `added_rows` to the row and missing counts of the added `columns`.

    The other added rows replace stored rows, which may predate the columns.
    """
    if not columns or not inserted_count:
        return {}
    first_inserted_index = added_rows.row_count - inserted_count
    tasks = [
        (partition, max(first_inserted_index - row_offset, 0))
        for partition, row_offset in zip_with_row_offsets(added_rows.partitions)
    ]
    null_counts = np.sum(engine.map_tasks(partial(_count_nulls, list(columns)), tasks, "Measuring drift"), axis=0)
    return {
        name: replace(column, rows=column.rows + inserted_count, missing=column.missing + int(null_count))
        for (name, column), null_count in zip(columns.items(), null_counts, strict=True)
    }


def _count_nulls(column_names: Sequence[str], task: tuple[Partition, int]) -> list[int]:
    """Count the nulls in each of `column_names`. `task` has the partition and the index of the first row to count."""
    partition, first_row_index = task
    return [column.null_count for column in partition.read(column_names)[first_row_index:].columns]
