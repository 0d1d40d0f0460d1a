"""Infer which columns are attributes, and the type and radius of each."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparkred.engine.base import Engine
from sparkred.errors import InputError
from sparkred.io.dataset import Dataset
from sparkred.io.types import get_canonical_type, is_numeric_or_temporal
from sparkred.options.columns import RadiusOptions
from sparkred.phases import track_phase
from sparkred.preprocessing.limits import MAX_CLASSES, check_category_count, check_class_count
from sparkred.preprocessing.quantiles import (
    Interval,
    MomentScan,
    QuantileSketch,
    compute_value_ranges,
)
from sparkred.preprocessing.roles import ColumnRoles
from sparkred.preprocessing.sentinels import Sentinel, find_sentinels, reject_input_sentinels
from sparkred.preprocessing.statistics import ColumnStatistics, compute_column_statistics
from sparkred.preprocessing.target import detect_regression_target
from sparkred.results.columns import SCREENED_OUT_REASON, AttributeInfo

MAX_REASONS_SHOWN = 5


@dataclass(frozen=True)
class Attribute:
    """A column on which rows are compared."""

    name: str
    numeric: bool
    radius: float = 0.0  # in the column's units; two values that differ by more are discernible
    low: float = 0.0  # `low` and `high` are the range from which the scaling unit was computed
    high: float = 0.0


@dataclass(frozen=True)
class Profile:
    """The attributes of a table with their types and radii, and the statistics that encoding needs.

    Attributes:
        attributes: The attributes in tie-breaking order. Other modules refer to an attribute by its index here.
        delta: The radius in scaling units, or None if there are no numeric attributes.
        exclusion_reasons: The reason why each excluded column is not an attribute.
        label: The label column.
        classes: The distinct labels, sorted so that class indices do not depend on row order.
        categories: The sorted distinct values of each categorical attribute.
        missing_counts: The number of missing values of each attribute.
        labeled_row_count: The number of rows that have a label.
        treat_empty_rows_as_unlabeled: Whether to ignore the label of a row whose attributes are all missing. Such a
            row would be a neighbor of every other row.
        is_regression_target: Whether the label is continuous. If so, `classes` is empty, and every labeled row is
            encoded as class 0.
        extremes: The minimum and maximum finite value of each numeric attribute.
        sentinels: The sentinel values in the rows of a state. In an input table they raise an error instead.
    """

    attributes: list[Attribute]
    delta: float | None
    exclusion_reasons: dict[str, str]
    label: str | None
    classes: pa.Array = field(default_factory=lambda: pa.nulls(0))
    categories: dict[str, pa.Array] = field(default_factory=dict)
    missing_counts: dict[str, int] = field(default_factory=dict)
    labeled_row_count: int = 0
    treat_empty_rows_as_unlabeled: bool = False
    is_regression_target: bool = False
    extremes: dict[str, Interval] = field(default_factory=dict)
    sentinels: list[Sentinel] = field(default_factory=list)

    @property
    def attribute_names(self) -> list[str]:
        """The names of the attributes, in order."""
        return [attribute.name for attribute in self.attributes]

    @property
    def column_names(self) -> list[str]:
        """The attribute names, followed by the label column if there is one."""
        return self.attribute_names + ([] if self.label is None else [self.label])

    @property
    def screened_out_count(self) -> int:
        """The number of columns that screening compared with the attributes, and rejected."""
        return list(self.exclusion_reasons.values()).count(SCREENED_OUT_REASON)

    def to_attribute_infos(self) -> list[AttributeInfo]:
        """Return the record that a result reports for each attribute."""
        return [
            AttributeInfo(
                attribute.name,
                "numeric" if attribute.numeric else "categorical",
                attribute.radius if attribute.numeric else None,
                self.missing_counts[attribute.name],
            )
            for attribute in self.attributes
        ]

    def project_attributes(self, indices: Sequence[int]) -> Profile:
        """Return a profile that encodes only the attributes at `indices`, in that order."""
        attributes = [self.attributes[index] for index in indices]
        categories = {
            attribute.name: self.categories[attribute.name] for attribute in attributes if not attribute.numeric
        }
        return replace(self, attributes=attributes, categories=categories)

    def require_attributes(self, table_name: str) -> Profile:
        """Return this profile, or raise an InputError that mentions `table_name` if it has no attributes."""
        if self.attributes:
            return self
        exclusions = list(self.exclusion_reasons.items())[:MAX_REASONS_SHOWN]
        reasons = "; ".join(f"{name!r} is {reason}" for name, reason in exclusions)
        details = f" ({reasons})" if reasons else ""
        raise InputError(
            f"No column of {table_name} is an attribute{details}. "
            "Pass a table with more columns, or include a column with --categorical or --numeric."
        )


def sort_values(values: pa.Array) -> pa.Array:
    """Return `values` in ascending order."""
    return values.take(pc.sort_indices(values)) if len(values) else values


def _collect_categories(name: str, statistics: ColumnStatistics) -> pa.Array:
    """Return the sorted distinct values of column `name`, or raise InputError if they exceed a limit."""
    cardinality = statistics.compute_cardinality()
    check_category_count(name, cardinality.distinct_count)
    if cardinality.distinct_values is None:
        raise InputError(
            f"The categories of {name!r} are too long to fit in memory. Exclude it with --ignore, or raise --memory."
        )
    return sort_values(cardinality.distinct_values)


def _collect_classes(label_column: str, statistics: ColumnStatistics) -> pa.Array:
    """Return the sorted distinct values of `label_column`, or raise InputError if there are too many."""
    cardinality = statistics.cached_cardinality
    # The cardinality is cached unless the value counts were too large to collect.
    check_class_count(label_column, cardinality.distinct_count if cardinality else MAX_CLASSES + 1)
    return sort_values(statistics.compute_cardinality().distinct_values)


def _find_identifier_columns(roles: ColumnRoles, statistics: dict[str, ColumnStatistics]) -> dict[str, str]:
    """Map each identifier-like candidate of `roles` to the reason. Columns that an option names are exempt."""
    reasons = {name: statistics[name].find_identifier_reason() for name in roles.candidates if name not in roles.named}
    return {name: reason for name, reason in reasons.items() if reason}


def _select_numeric_sketches(
    attribute_names: list[str], roles: ColumnRoles, statistics: dict[str, ColumnStatistics]
) -> dict[str, QuantileSketch]:
    """Return the sketch of each numeric attribute. Two distinct numbers are categories unless declared numeric."""
    sketches = {}
    for name in attribute_names:
        sketch = statistics[name].sketch
        if sketch and (roles.forced.get(name) == "numeric" or statistics[name].has_more_than_two_values):
            sketches[name] = sketch
    return sketches


def _compute_scaling_units(ranges: dict[str, Interval], deviations: dict[str, float], scaling: str) -> dict[str, float]:
    """Return the unit of each column of `ranges` under `scaling`. A radius is delta times the unit."""
    units = {}
    for name, (low, high) in ranges.items():
        if math.isinf(high - low):
            raise InputError(
                f"The range of column {name!r} is too wide for a float. Rescale it, or exclude it with --ignore."
            )
        if scaling == "standard":
            units[name] = deviations.get(name, 0.0)
        elif scaling == "none":
            units[name] = 1.0
        else:
            units[name] = high - low
    return units


@dataclass(frozen=True)
class PartialProfile:
    """A profile that lacks only its radii, which can need one more pass, for the standard deviations.

    Attributes:
        profile: The profile, in which every radius is 0, and `delta` is None unless it was given.
        label_counts: The number of unlabeled rows, then the row count of each class. A regression target is one class.
        moment_scan: The pass. It has no columns if the radii do not depend on standard deviations.
        integer_coded_columns: The numeric attributes whose radius stays 0.
        options: How radii are computed.
    """

    profile: Profile
    label_counts: np.ndarray
    moment_scan: MomentScan
    integer_coded_columns: set[str]
    options: RadiusOptions

    def compute_radii(self, dataset: Dataset, engine: Engine) -> Profile:
        """Run `moment_scan` on `dataset` if it has columns, and return the complete profile."""
        partitions = dataset.partitions if self.moment_scan.ranges else []
        moments = engine.map_tasks(self.moment_scan.scan_partition, partitions, "Computing standard deviations")
        return self.set_radii(moments)

    def set_radii(self, partition_moments: Sequence[np.ndarray]) -> Profile:
        """Return the complete profile, given the `partition_moments` that `moment_scan` computed.

        Unless delta was given, it is the mean scaled standard deviation divided by `options.lambda_`. Constant and
        integer-coded columns take no part in that mean.
        """
        attributes = self.profile.attributes
        ranges = {attribute.name: (attribute.low, attribute.high) for attribute in attributes if attribute.numeric}
        deviations = self.moment_scan.compute_deviations(partition_moments)
        units = _compute_scaling_units(ranges, deviations, self.options.scaling)
        delta = self.profile.delta
        if delta is None:
            scaled_deviations = [
                deviation / units[name]
                for name, deviation in deviations.items()
                if deviation and name not in self.integer_coded_columns
            ]
            delta = math.fsum(scaled_deviations) / max(len(scaled_deviations), 1) / self.options.lambda_
        radii = {name: delta * unit for name, unit in units.items() if name not in self.integer_coded_columns}
        attributes = [replace(attribute, radius=radii.get(attribute.name, 0.0)) for attribute in attributes]
        return replace(self.profile, attributes=attributes, delta=delta if ranges else None)


def _profile_numeric_columns(
    dataset: Dataset,
    roles: ColumnRoles,
    statistics: dict[str, ColumnStatistics],
    sketches: dict[str, QuantileSketch],
    options: RadiusOptions,
    delta: float | None,
    engine: Engine,
) -> tuple[dict[str, Interval], set[str], list[Sentinel]]:
    """Return the range of each column of `sketches`, the integer-coded columns, and the sentinel values."""
    is_robust = options.scaling == "robust"
    ranges = dict.fromkeys(sketches, (0.0, 0.0)) | compute_value_ranges(dataset, sketches, is_robust, engine)
    integer_coded_columns = set()
    if is_robust and options.delta is None:
        integer_coded_columns = {name for name in ranges if statistics[name].extreme_values.is_integer_coded}

    sentinels = []
    if is_robust and delta != 0:
        exempt_columns = roles.named | integer_coded_columns
        sentinels = find_sentinels({name: statistics[name] for name in ranges if name not in exempt_columns}, ranges)
    if not roles.is_stored:
        reject_input_sentinels(dataset, sentinels)
    return ranges, integer_coded_columns, sentinels


def raise_if_read_problems(dataset: Dataset, roles: ColumnRoles, options: RadiusOptions | None, engine: Engine) -> None:
    """Raise one InputError for the errors that were collected while reading `dataset`, if there are any.

    If `options` is set, the numeric columns are profiled first, so that the same message also reports the sentinel
    values that would fail the next run.
    """
    if dataset.error_collector and options:
        numeric_columns = [
            name
            for name in roles.candidates
            if is_numeric_or_temporal(get_canonical_type(dataset.schema.field(name).type))
        ]
        with dataset.error_collector.catch_input_error():
            profile_table(dataset, replace(roles, candidates=numeric_columns, label=None), options, engine)
    dataset.error_collector.raise_if_errors()


@track_phase("profile")
def profile_table(
    dataset: Dataset,
    roles: ColumnRoles,
    options: RadiusOptions,
    engine: Engine,
    allow_regression: bool = False,
    delta: float | None = None,
) -> Profile:
    """Infer the attributes, their types and their radii from all rows of `dataset`.

    Args:
        dataset: The table to profile.
        roles: The label and the candidate attributes.
        options: How radii are computed.
        engine: The engine that scans `dataset`.
        allow_regression: Whether the label may be a regression target.
        delta: The delta that the table's other columns already have, when profiling added columns.

    Raises:
        InputError: `dataset` is empty, exceeds a limit, has a sentinel value, or has a disallowed regression target.
    """
    return compute_partial_profile(dataset, roles, options, engine, allow_regression, delta).compute_radii(
        dataset, engine
    )


def compute_partial_profile(
    dataset: Dataset,
    roles: ColumnRoles,
    options: RadiusOptions,
    engine: Engine,
    allow_regression: bool = False,
    delta: float | None = None,
) -> PartialProfile:
    """Infer everything that `profile_table` does for the same arguments, except the radii."""
    if not dataset.row_count:
        raise InputError(f"There are no rows in {dataset.name}. Pass a table with at least two rows.")
    type_overrides = {name: roles.forced.get(name) for name in roles.candidates}
    if roles.label is not None:
        type_overrides[roles.label] = "categorical"
    statistics = compute_column_statistics(dataset, type_overrides, engine)

    is_regression_target = False
    classes = pa.nulls(0)
    labeled_row_count = 0
    class_sizes = np.empty(0, np.int64)
    if roles.label is not None:
        label_statistics = statistics[roles.label]
        labeled_row_count = label_statistics.non_null_count
        is_regression_target = detect_regression_target(roles, label_statistics, allow_regression)
        if is_regression_target:
            class_sizes = np.array([labeled_row_count])
        else:
            classes = _collect_classes(roles.label, label_statistics)
            if len(classes):
                class_sizes = label_statistics.get_value_counts(classes)

    exclusion_reasons = roles.left_out | _find_identifier_columns(roles, statistics)
    attribute_names = [name for name in roles.candidates if name not in exclusion_reasons]
    sketches = _select_numeric_sketches(attribute_names, roles, statistics)
    delta = delta or options.fixed_delta
    ranges, integer_coded_columns, sentinels = _profile_numeric_columns(
        dataset, roles, statistics, sketches, options, delta, engine
    )
    numeric_attributes = {
        name: Attribute(name, numeric=True, low=low, high=high) for name, (low, high) in ranges.items()
    }
    categorical_names = [name for name in attribute_names if name not in numeric_attributes]
    profile = Profile(
        attributes=[numeric_attributes.get(name, Attribute(name, numeric=False)) for name in attribute_names],
        delta=delta,
        exclusion_reasons=exclusion_reasons,
        label=roles.label,
        classes=classes,
        categories={name: _collect_categories(name, statistics[name]) for name in categorical_names},
        missing_counts={name: dataset.row_count - statistics[name].non_null_count for name in attribute_names},
        labeled_row_count=labeled_row_count,
        treat_empty_rows_as_unlabeled=options.uses_neighborhoods,
        is_regression_target=is_regression_target,
        extremes={name: sketch.extremes for name, sketch in sketches.items() if sketch.value_count},
        sentinels=sentinels,
    )

    needs_deviations = delta is None or options.scaling == "standard"
    moment_ranges = {name: (low, high) for name, (low, high) in ranges.items() if needs_deviations and low < high}
    moment_scan = MomentScan(moment_ranges, {name: sketches[name].value_count for name in moment_ranges})
    label_counts = np.append(dataset.row_count - labeled_row_count, class_sizes)
    return PartialProfile(profile, label_counts, moment_scan, integer_coded_columns, options)
