"""Statistical tests of a batch against the drift baseline."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from statistics import median

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparkred.engine.base import Engine
from sparkred.io.dataset import Dataset
from sparkred.model.baseline import hash_class_label
from sparkred.model.summary import DriftBaseline
from sparkred.preprocessing.quantiles import Interval
from sparkred.preprocessing.statistics import ColumnStatistics
from sparkred.results.base import to_json_value
from sparkred.results.drift import DriftAlert
from sparkred.results.versions import BatchCounts
from sparkred.state.data.column_sample import ColumnSampler
from sparkred.state.drift.counts import (
    MIN_SCALE_FACTOR,
    MISSING_COUNT_INDEX,
    OUT_OF_RANGE_COUNT_INDICES,
    SCALED_DOWN_COUNT_INDEX,
    DriftCounts,
)
from sparkred.state.drift.fitted_rows import FittedRows, list_usual_counts
from sparkred.state.drift.heuristics import is_sequence_continuation
from sparkred.state.drift.thresholds import ColumnThresholds

# Values of `DriftAlert.kind`. States store them, so they must not change.
MISSING_DRIFT = "missing"
RANGE_DRIFT = "range"
SCALE_DRIFT = "scale"
CATEGORY_DRIFT = "categories"
LABEL_DRIFT = "labels"
SENTINEL_DRIFT = "placeholder"

FALSE_ALERT_PROBABILITY = 0.001  # of any alert on a batch that has the same distribution as the table
TESTS_PER_COLUMN = 2  # missing values, and either the range or the categories
MIN_EXCESS_VALUE_COUNT = 10  # more or fewer values than expected; the rows of a tiny batch are rarely independent
# As Cohen's h. Examples that are reported: missing values from 0% to 4%, 10% to 25%, or 15% to 0%; 9% of the values
# out of range; 1% of the values in new categories; a class from 20% to 45%, or from 1% to 4%.
MIN_EFFECT_SIZES = {MISSING_DRIFT: 0.4, RANGE_DRIFT: 0.4, CATEGORY_DRIFT: 0.2, LABEL_DRIFT: 0.5}
FEWER_MISSING_EFFECT_FACTOR = 2  # a batch without missing values is common, so a decrease needs a larger effect
RARE_CLASS_FACTOR = 4  # Cohen's h is insensitive for a rare class, so a change by this factor also counts
MIN_SCALED_VALUE_COUNT = 100
MAX_USUAL_SMALL_FRACTION = 0.9  # if this many values are usually small, a batch of only small values is no surprise
MAX_CYCLE_LENGTH = 60  # a column with no more distinct values may be an hour or a minute, and be 0 in a whole batch
MAX_DISCRETE_VALUE_COUNT = 20  # a batch with no more distinct values is not tested for a scale change within the range
MAX_REPORTED_CATEGORIES = 5
FRACTION_DECIMALS = 4
SCALE_DECIMALS = 6


def _compute_log_likelihood(count: float, total: float) -> float:
    """Return the maximum Bernoulli log-likelihood of `count` successes in `total` trials."""
    return sum(outcomes * math.log(outcomes / total) for outcomes in (count, total - count) if outcomes > 0)


def _compute_log_likelihood_ratio(
    baseline_count: float, baseline_total: float, batch_count: float, batch_total: float
) -> float:
    """Return the log-likelihood ratio of separate proportions for the baseline and the batch against a common one."""
    baseline_likelihood = _compute_log_likelihood(baseline_count, baseline_total)
    batch_likelihood = _compute_log_likelihood(batch_count, batch_total)
    pooled_likelihood = _compute_log_likelihood(baseline_count + batch_count, baseline_total + batch_total)
    return baseline_likelihood + batch_likelihood - pooled_likelihood


def _compute_default_threshold(drift_type: str, baseline_fraction: float, is_increase: bool) -> float:
    """Return the smallest change from `baseline_fraction` that is large for `drift_type`, or infinity if none is."""
    effect_size = MIN_EFFECT_SIZES[drift_type]
    if drift_type == MISSING_DRIFT and not is_increase:
        effect_size *= FEWER_MISSING_EFFECT_FACTOR
    # Cohen's h is twice the difference between the angles of two fractions.
    angle = math.asin(baseline_fraction**0.5) + (effect_size if is_increase else -effect_size) / 2
    threshold = abs(math.sin(angle) ** 2 - baseline_fraction) if 0 <= angle <= math.pi / 2 else math.inf
    if drift_type != LABEL_DRIFT:
        return threshold
    factor = RARE_CLASS_FACTOR if is_increase else 1 / RARE_CLASS_FACTOR
    return min(threshold, abs(factor - 1) * baseline_fraction)


def build_alert(
    name: str, drift_type: str, baseline_value: float, batch_value: float, threshold: float
) -> DriftAlert | None:
    """Return an alert for column `name` if `batch_value` differs from `baseline_value` by at least `threshold`."""
    score = abs(batch_value - baseline_value)
    if score < threshold:
        return None
    decimals = SCALE_DECIMALS if drift_type == SCALE_DRIFT else FRACTION_DECIMALS
    return DriftAlert(
        name,
        drift_type,
        before=round(baseline_value, decimals),
        now=round(batch_value, decimals),
        score=round(score, decimals),
        threshold=round(threshold, decimals),
    )


@dataclass(frozen=True)
class DriftDetector:
    """Tests the columns of one batch against the baseline. Each `detect_*` method returns an alert or None.

    Attributes:
        baseline: The statistics of the fitted table.
        added_counts: The counts of the rows that the batch adds.
        removed_rows: The deleted rows, and the old versions of the `batch_counts.replaced` replaced rows.
        batch_counts: The numbers of inserted, replaced, deleted and unchanged rows.
        sampler: Reads a sample of the stored rows to confirm a suspected drift.
        fitted_rows: Reads the newest fitted rows, which may show that a suspected drift is usual.
        thresholds: The thresholds that replace the default ones.
        engine: The engine that runs the tasks.
    """

    baseline: DriftBaseline
    added_counts: DriftCounts
    removed_rows: Dataset
    batch_counts: BatchCounts
    sampler: ColumnSampler
    fitted_rows: FittedRows
    thresholds: ColumnThresholds
    engine: Engine

    @cached_property
    def _removed_counts(self) -> DriftCounts:
        """The counts of `removed_rows`. They are computed lazily, since only a suspected drift justifies the read."""
        baselines = {name: self.baseline.columns[name] for name in self.added_counts.column_counts}
        return DriftCounts.from_dataset(self.removed_rows, baselines, [], self.engine)

    def _is_significant(self, baseline_count: float, baseline_total: int, count: float, total: float) -> bool:
        """Return whether chance cannot explain the difference between two fractions, with a Bonferroni correction."""
        test_count = TESTS_PER_COLUMN * len(self.baseline.columns) + len(self.baseline.classes)
        log_ratio = _compute_log_likelihood_ratio(baseline_count, baseline_total, count, total)
        return log_ratio >= math.log(test_count / FALSE_ALERT_PROBABILITY)

    def detect_fraction_drift(
        self,
        name: str,
        drift_type: str,
        baseline_count: float,
        baseline_total: int,
        batch_count: float,
        batch_total: float,
        match_fitted_rows: Callable[[], np.ndarray] | None,
    ) -> DriftAlert | None:
        """Test whether `batch_count / batch_total` differs from `baseline_count / baseline_total` in column `name`.

        The difference must reach the threshold, involve at least `MIN_EXCESS_VALUE_COUNT` values, and be statistically
        significant. For ranges and categories, only an increase counts. If the batch differs, `match_fitted_rows`
        marks the fitted rows that count towards the fraction, and the batch is tested against the closest fraction that
        is usual among them.
        """
        if min(batch_total, baseline_total) <= 0:
            return None
        batch_count = min(max(batch_count, 0), batch_total)
        baseline_fraction = baseline_count / baseline_total
        batch_fraction = float(batch_count / batch_total)
        excess_count = (batch_fraction - baseline_fraction) * batch_total
        if drift_type not in (RANGE_DRIFT, CATEGORY_DRIFT):
            excess_count = abs(excess_count)
        if excess_count < MIN_EXCESS_VALUE_COUNT:
            return None

        if not self._is_significant(baseline_count, baseline_total, batch_count, batch_total):
            return None
        default_threshold = _compute_default_threshold(
            drift_type, baseline_fraction, batch_fraction > baseline_fraction
        )
        threshold = self.thresholds.get((name, drift_type), default_threshold)
        alert = build_alert(name, drift_type, baseline_fraction, batch_fraction, threshold)
        if alert is None or match_fitted_rows is None:
            return alert

        usual_fractions = [baseline_fraction]
        for count, total in list_usual_counts(match_fitted_rows(), math.ceil(batch_total)):
            if self._is_significant(baseline_count, baseline_total, count, total):
                usual_fractions.append(count / total)
        usual_count = baseline_total * median([min(usual_fractions), batch_fraction, max(usual_fractions)])
        return self.detect_fraction_drift(name, drift_type, usual_count, baseline_total, batch_count, batch_total, None)

    def detect_count_drift(
        self, name: str, drift_type: str, count_indices: list[int], baseline_count: int, baseline_total: int
    ) -> DriftAlert | None:
        """Test the sum of the counts at `count_indices` in column `name` against `baseline_count / baseline_total`.

        A deviation that the old versions of the replaced rows already had is not drift. This matters when a batch
        resends stored rows only to add their labels.
        """

        def measure_counts(counts: DriftCounts) -> tuple[int, int, float]:
            """Return the tested count, the number of values that it is a part of, and its excess over the baseline."""
            count = int(counts.column_counts[name][count_indices].sum())
            total = counts.row_count
            if drift_type != MISSING_DRIFT:
                total -= int(counts.column_counts[name][MISSING_COUNT_INDEX])
            return count, total, count - total * baseline_count / max(baseline_total, 1)

        batch_count, batch_total, batch_excess = measure_counts(self.added_counts)
        detect_drift = partial(self.detect_fraction_drift, name, drift_type, baseline_count, baseline_total)
        match_fitted_rows = partial(
            self.fitted_rows.match_counted_values, name, self.baseline.columns[name], count_indices
        )
        alert = detect_drift(batch_count, batch_total, match_fitted_rows)
        if alert is None or not self.batch_counts.replaced:
            return alert

        _, _, removed_excess = measure_counts(self._removed_counts)
        replaced_excess = removed_excess * self.batch_counts.replaced / self.removed_rows.row_count
        explained_excess = median([0, replaced_excess, batch_excess])  # clamped between 0 and `batch_excess`
        unexplained_alert = detect_drift(batch_count - explained_excess, batch_total, match_fitted_rows)
        return replace(unexplained_alert, now=alert.now) if unexplained_alert else None

    def detect_missing_drift(self, name: str) -> DriftAlert | None:
        """Detect a change in the missing fraction of column `name`."""
        baseline = self.baseline.columns[name]
        return self.detect_count_drift(name, MISSING_DRIFT, [MISSING_COUNT_INDEX], baseline.missing, baseline.rows)

    def detect_infinite_drift(self, name: str, statistics: ColumnStatistics) -> DriftAlert | None:
        """Detect range drift in column `name`, whose `statistics` show only infinite values in the batch."""
        stored_counts = self.sampler.count_values(name)
        alert = self.detect_count_drift(
            name, RANGE_DRIFT, OUT_OF_RANGE_COUNT_INDICES, stored_counts.infinite_count, stored_counts.non_null_count
        )
        if alert is None:
            return None
        values = statistics.extreme_values.values
        return replace(alert, values=[str(values[0]), str(values[-1])])

    def has_scale_drift(self, name: str, statistics: ColumnStatistics, batch_range: Interval) -> bool:
        """Return whether the batch's values of column `name` are all 0, or `MIN_SCALE_FACTOR` times too small."""
        baseline = self.baseline.columns[name]
        low, high = baseline.range or batch_range
        batch_low, batch_high = batch_range
        is_scaled_down = MIN_SCALE_FACTOR * max(abs(batch_low), abs(batch_high)) < max(-low, high)
        if not is_scaled_down or statistics.non_null_count < MIN_SCALED_VALUE_COUNT:
            return False
        if self.batch_counts.inserted < MIN_SCALED_VALUE_COUNT and not self._has_scaled_replacements(name):
            return False
        is_small = self.fitted_rows.match_counted_values(name, baseline, [SCALED_DOWN_COUNT_INDEX])
        usual_counts = list_usual_counts(is_small, statistics.non_null_count)
        if any(count >= MAX_USUAL_SMALL_FRACTION * total for count, total in usual_counts):
            return False
        if batch_high < low or batch_low > high:
            return True
        if batch_range == (0, 0):
            stored_counts = self.sampler.count_values(name)
            is_mostly_nonzero = stored_counts.zero_count < stored_counts.non_null_count / 2
            may_be_cyclic = low >= 0 and stored_counts.distinct_count <= MAX_CYCLE_LENGTH
            return is_mostly_nonzero and not may_be_cyclic
        # A range that was not clipped at percentiles may come from one outlier, unless the fitted rows confirm it.
        is_range_typical = bool(usual_counts) or baseline.above > baseline.advanced
        return is_range_typical and len(statistics.extreme_values.values) > MAX_DISCRETE_VALUE_COUNT

    def _has_scaled_replacements(self, name: str) -> bool:
        """Return whether enough replaced rows became small in column `name`, and most rows of the batch changed."""
        baseline = self.baseline.columns[name]
        small_count = self.added_counts.column_counts[name][SCALED_DOWN_COUNT_INDEX]
        unchanged_count = self.batch_counts.unchanged * (1 - baseline.missing / max(baseline.rows, 1))
        if not self.batch_counts.replaced or unchanged_count > small_count:
            return False
        removed_small_count = self._removed_counts.column_counts[name][SCALED_DOWN_COUNT_INDEX]
        already_small_count = min(removed_small_count, self.batch_counts.replaced)
        return bool(small_count - already_small_count >= MIN_SCALED_VALUE_COUNT)

    def _count_new_labels(self, label_column: str) -> tuple[dict[str, float], int]:
        """Count the labels in `label_column` that the batch adds, minus those that its replaced rows already had.

        Returns:
            The net count of each class by `hash_class_label`, including every class of the baseline, and the number of
            labels that were subtracted.
        """
        frequencies = self.added_counts.value_counts[label_column]
        class_keys = [hash_class_label(label) for label in frequencies.values.to_pylist()]
        class_counts = dict.fromkeys(self.baseline.classes, 0.0)
        class_counts.update(zip(class_keys, frequencies.counts.tolist(), strict=True))
        if not self.batch_counts.replaced:
            return class_counts, 0

        removed_counts = DriftCounts.from_dataset(self.removed_rows, {}, [label_column], self.engine)
        removed_frequencies = removed_counts.value_counts[label_column]
        removed_label_count = int(removed_frequencies.counts.sum())
        if not removed_label_count:
            return class_counts, 0
        # Deleted and replaced rows cannot be distinguished here, so assume that they have the same class distribution.
        resent_count = max(0, removed_label_count - self.batch_counts.deleted)
        resent_class_counts = removed_frequencies.counts * resent_count / removed_label_count
        for label, count in zip(removed_frequencies.values.to_pylist(), resent_class_counts, strict=True):
            key = hash_class_label(label)
            class_counts[key] = class_counts.get(key, 0) - count
        return class_counts, resent_count

    def detect_label_drift(self, label_column: str) -> tuple[DriftAlert | None, dict[str, int]]:
        """Detect a change in the class distribution of `label_column`, allowing for labels that arrive late.

        If the batch has fewer labels than the baseline predicts, the pending labels may be of any class. Each class is
        therefore tested at the possible count that is closest to its expected count.

        Returns:
            The alert for the class whose fraction has grown most, if any, and the next `DriftBaseline.early`.
        """
        frequencies = self.added_counts.value_counts[label_column]
        labels_by_key = {hash_class_label(label): label for label in frequencies.values.to_pylist()}
        batch_label_count = int(frequencies.counts.sum())
        class_counts, resent_count = self._count_new_labels(label_column)
        new_label_count = batch_label_count - resent_count

        baseline_label_count = sum(self.baseline.classes.values())
        baseline_row_count = max(baseline_label_count, *(column.rows for column in self.baseline.columns.values()))
        predicted_label_count = self.added_counts.row_count * baseline_label_count / baseline_row_count
        eventual_label_count = max(batch_label_count, predicted_label_count) - resent_count
        pending_label_count = eventual_label_count - new_label_count

        alerts = []
        early_counts = {}
        for key, count in class_counts.items():
            baseline_count = self.baseline.classes.get(key, 0)
            baseline_fraction = baseline_count / baseline_label_count
            early_count = self.baseline.early.get(key, 0)
            min_count = count + min(early_count, 0)
            max_count = count + pending_label_count + max(early_count, 0)
            closest_count = median([min_count, eventual_label_count * baseline_fraction, max_count])
            if key in self.baseline.classes:
                early_counts[key] = round(early_count + count - closest_count + pending_label_count * baseline_fraction)
            alert = self.detect_fraction_drift(
                label_column,
                LABEL_DRIFT,
                baseline_count,
                baseline_label_count,
                closest_count,
                eventual_label_count,
                partial(self.fitted_rows.match_class, label_column, key),
            )
            if alert:
                observed_fraction = round(float(np.clip(count / max(new_label_count, 1), 0, 1)), FRACTION_DECIMALS)
                values = [to_json_value(labels_by_key[key])] if key in labels_by_key else []
                alerts.append(replace(alert, now=observed_fraction, values=values))
        largest_increase = min(alerts, key=lambda alert: (alert.before - alert.now, str(alert.values)), default=None)
        return largest_increase, early_counts

    def detect_category_drift(self, name: str, known_categories: pa.Array) -> DriftAlert | None:
        """Detect that unusually many values of column `name` are not among `known_categories`.

        The expected fraction is the number of known categories per baseline value, which is the rate at which new
        categories have appeared so far. The alert lists the most frequent new categories.
        """
        baseline_total = self.baseline.columns[name].non_null_count
        frequencies = self.added_counts.value_counts[name]
        is_new = pc.invert(pc.is_in(frequencies.values, known_categories.cast(frequencies.values.type)))
        new_frequencies = frequencies.filter_values(is_new.to_numpy(zero_copy_only=False))
        alert = self.detect_fraction_drift(
            name,
            CATEGORY_DRIFT,
            baseline_count=min(len(known_categories), baseline_total),
            baseline_total=baseline_total,
            batch_count=new_frequencies.counts.sum(),
            batch_total=frequencies.counts.sum(),
            match_fitted_rows=partial(self.fitted_rows.match_transient_categories, name),
        )
        if alert is None or not len(known_categories):
            return None
        if is_sequence_continuation(name, new_frequencies.values, known_categories, alert.now):
            return None
        sort_keys = pa.table({"count": new_frequencies.counts, "value": new_frequencies.values})
        order = pc.sort_indices(sort_keys, [("count", "descending"), ("value", "ascending")])
        top_categories = new_frequencies.values.take(order[:MAX_REPORTED_CATEGORIES]).tolist()
        return replace(alert, values=to_json_value(top_categories))
