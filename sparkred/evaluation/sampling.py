"""Draw the bounded sample that models are evaluated on, independently of the table's row order."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from sparkred.engine.base import Engine
from sparkred.errors import InputError
from sparkred.evaluation.alignment import align_tables
from sparkred.io.column_names import find_column, find_columns, list_id_columns
from sparkred.io.dataset import Dataset
from sparkred.io.types import (
    build_id_keys,
    is_numeric_or_temporal,
    to_canonical_array,
    to_float_array,
)
from sparkred.options.columns import RadiusOptions
from sparkred.options.commands import EvaluateCommand
from sparkred.options.methods import SELECT_METHOD
from sparkred.preprocessing.encoder import EncodedTable, encode_dataset
from sparkred.preprocessing.profile import profile_table
from sparkred.preprocessing.roles import TIME_REASON, ColumnRoles
from sparkred.preprocessing.sampling import draw_sample
from sparkred.preprocessing.shard import UNLABELED
from sparkred.selection.diagnostics import find_suspects
from sparkred.selection.predictors import find_predictors

MAX_TARGET_MAGNITUDE = 1e70  # the variance of a squared error must fit in a float
_PER_ROW_FIELDS = ("values", "labels", "group_ids", "weights", "population_weights")  # their last axis is the row


@dataclass(frozen=True)
class SampledRows:
    """A sample of a table, as NumPy arrays.

    Attributes:
        attribute_names: The attributes, in tie-breaking order.
        numeric_attributes: The names of the numeric attributes.
        label_column: The name of the label.
        class_names: The name of each class, by its index. Empty for a regression target.
        values: float64 [attribute, row], numbers or category indices, with NaN for missing.
        labels: [row], a class index or `UNLABELED`; for a regression target, its value or NaN.
        group_ids: [row], equal for the rows of one group.
        weights: [row], the weights from --weight.
        population_weights: [row], the weight divided by the sampling fraction of the row's class.
    """

    attribute_names: Sequence[str]
    numeric_attributes: frozenset[str]
    label_column: str
    class_names: Sequence[str]
    values: np.ndarray
    labels: np.ndarray
    group_ids: np.ndarray
    weights: np.ndarray
    population_weights: np.ndarray

    @property
    def class_count(self) -> int:
        """The number of classes, or 0 for a regression target."""
        return len(self.class_names)

    @property
    def labeled_mask(self) -> np.ndarray:
        """The boolean mask of the rows that have a label."""
        return np.asarray(self.labels != UNLABELED if self.class_count else ~np.isnan(self.labels))

    @cached_property
    def values_by_name(self) -> dict[str, np.ndarray]:
        """The values of each attribute, by its name."""
        return dict(zip(self.attribute_names, self.values, strict=True))

    @property
    def class_fractions(self) -> np.ndarray:
        """The estimated fraction of each class in the whole table. All rows must be labeled."""
        class_weights = np.bincount(self.labels, self.population_weights, self.class_count)
        return np.asarray(class_weights / self.population_weights.sum())

    @property
    def has_multi_row_groups(self) -> bool:
        """Whether any group has more than one row."""
        return len(np.unique(self.group_ids)) < len(self.group_ids)

    def take_rows(self, selector: np.ndarray) -> SampledRows:
        """Return the rows that `selector`, a boolean mask or an array of indices, selects."""
        return replace(self, **{name: getattr(self, name)[..., selector] for name in _PER_ROW_FIELDS})

    def to_api_arguments(self) -> dict[str, object]:
        """Return the keyword arguments that run `sparkred.reduce` or `sparkred.select` on these rows.

        All column types are explicit, so that a small subset of rows cannot change the inferred types.
        """
        numeric_columns = sorted(self.numeric_attributes)
        categorical_columns = sorted(set(self.attribute_names) - self.numeric_attributes)
        if self.class_count:
            categorical_columns.append(self.label_column)
        else:
            numeric_columns.append(self.label_column)
        arguments: dict[str, object] = {
            "label": self.label_column,
            "numeric": numeric_columns,
            "categorical": categorical_columns,
        }
        columns = {**self.values_by_name, self.label_column: pa.array(self.labels, mask=~self.labeled_mask)}

        def add_role_column(option: str, values: np.ndarray) -> None:
            unique_name = option + "_" * max(map(len, columns))  # longer than every other name
            columns[unique_name] = values
            arguments[option] = unique_name

        if self.has_multi_row_groups:
            add_role_column("group", self.group_ids)
        if np.ptp(self.weights):
            add_role_column("weight", self.weights)
        return {"data": pa.table(columns), **arguments}


@dataclass(frozen=True)
class EvaluationSample:
    """Everything that cross-validation needs from the input tables, collected before the engine closes.

    Attributes:
        rows: The sampled rows of the input table, followed by those of --test.
        table: The encoded input table, without the rows of --test.
        suspects: The reason why each suspicious column would mislead a model.
        kept_attributes: The attributes of --keep.
        rival_attributes: The attributes of --attributes, with which the selection is compared.
        group_column: The column that defines groups: --group, or the id if it repeats within a table.
        is_subsampled: Whether a table has more rows than were drawn.
        times: [row], the values of --time, in days or as the column's own numbers; NaN for missing.
        has_calendar_times: Whether `times` are days since the Unix epoch.
        test_dataset_name: The name of the table of --test.
        test_mask: bool [row], set for the rows of --test.
    """

    rows: SampledRows
    table: EncodedTable
    suspects: dict[str, str]
    kept_attributes: list[str]
    rival_attributes: list[str] | None
    group_column: str | None
    is_subsampled: bool
    times: np.ndarray | None = None
    has_calendar_times: bool = False
    test_dataset_name: str | None = None
    test_mask: np.ndarray | None = None

    @property
    def kept_indices(self) -> list[int]:
        """The indices of `kept_attributes` among the attributes."""
        return [self.rows.attribute_names.index(name) for name in self.kept_attributes]

    @property
    def input_table_mask(self) -> np.ndarray:
        """The boolean mask of the rows that come from the input table, and not from --test."""
        return np.ones(len(self.rows.labels), bool) if self.test_mask is None else ~self.test_mask


def _encode_tables(
    dataset: Dataset, roles: ColumnRoles, test_dataset: Dataset | None, command: EvaluateCommand, engine: Engine
) -> tuple[list[EncodedTable], ColumnRoles]:
    """Encode `dataset` and, if given, `test_dataset` with one profile. Return the tables and the roles used."""
    # Only the radius options apply, so that every method is scored on the same rows, even one that skips empty rows.
    radius_options = command.extract_options(RadiusOptions)
    allow_regression = command.method == SELECT_METHOD or not command.has_explicit_method
    profile = profile_table(dataset, roles, radius_options, engine, allow_regression).require_attributes(dataset.name)
    if test_dataset is None:
        return [encode_dataset(dataset, profile, engine)], roles

    # `dataset` alone decides the attributes and their types. The categories and classes must cover both tables.
    types = {attribute.name: "numeric" if attribute.numeric else "categorical" for attribute in profile.attributes}
    roles = replace(
        roles, candidates=profile.attribute_names, forced=types, named=set(types), measured=profile.is_regression_target
    )
    dataset, test_dataset = align_tables(dataset, test_dataset, roles.required_columns, profile)
    joint_profile = replace(
        profile_table(dataset.concat_with(test_dataset), roles, radius_options, engine, allow_regression),
        exclusion_reasons=profile.exclusion_reasons,
        labeled_row_count=profile.labeled_row_count,
    )
    return [encode_dataset(dataset, joint_profile, engine), encode_dataset(test_dataset, joint_profile, engine)], roles


def _concatenate_samples(
    samples: Sequence[SampledRows], columns_by_sample: Sequence[dict[str, pa.Array]], group_columns: Sequence[str]
) -> SampledRows:
    """Concatenate `samples`, and number the groups of `group_columns` across all of them.

    `columns_by_sample` has the values of those columns. A row without a group gets an id of its own.
    """
    arrays: dict[str, Any] = {
        name: np.concatenate([getattr(sample, name) for sample in samples], -1) for name in _PER_ROW_FIELDS
    }
    row_indices = np.arange(len(arrays["labels"]))
    if group_columns:
        id_parts = [pa.chunked_array(columns[name] for columns in columns_by_sample) for name in group_columns]
        group_codes = pc.dictionary_encode(build_id_keys(id_parts)).indices
        arrays["group_ids"] = np.where(group_codes.is_null(), -1 - row_indices, group_codes.fill_null(0))
    else:
        arrays["group_ids"] = row_indices
    return replace(samples[0], **arrays)


def draw_evaluation_sample(
    dataset: Dataset, roles: ColumnRoles, test_dataset: Dataset | None, command: EvaluateCommand, engine: Engine
) -> EvaluationSample:
    """Profile `dataset`, and draw up to `command.max_rows` labeled rows from it and from `test_dataset`.

    As many unlabeled rows are drawn from `dataset`, for the selection method to use.
    """
    rival_patterns = command.attributes or ()
    time_column = None if command.time is None else find_column(command.time, dataset.schema.names, "--time")
    if time_column is not None:
        roles = _assign_time_role(
            roles, time_column, find_columns(rival_patterns, dataset.schema.names, "--attributes")
        )
    tables, roles = _encode_tables(dataset, roles, test_dataset, command, engine)
    input_table = tables[0]
    attribute_names = input_table.profile.attribute_names
    kept_indices = input_table.resolve_attribute_indices(roles.keep, "--keep")
    rival_indices = input_table.resolve_attribute_indices(rival_patterns, "--attributes")

    group_columns = list_id_columns(roles.group or roles.id)
    extra_columns = [name for name in (*group_columns, time_column) if name is not None]
    draws = [
        draw_stratified_rows(table, roles, command.max_rows, command.seed, max_unlabeled_rows, extra_columns)
        for table, max_unlabeled_rows in zip(tables, (command.max_rows, 0), strict=False)
    ]
    samples, columns_by_sample, completeness_flags = zip(*draws, strict=True)
    # Two tables may each number their rows from 1, so an id defines groups only if it repeats within one table.
    if roles.group is None and not any(sample.has_multi_row_groups for sample in samples):
        group_columns = []
    rows = _concatenate_samples(samples, columns_by_sample, group_columns)

    predictors = find_predictors(input_table, roles, command.seed, kept_indices)
    evaluation_sample = EvaluationSample(
        rows=rows,
        table=input_table,
        suspects=find_suspects(input_table, roles, predictors),
        kept_attributes=[attribute_names[index] for index in kept_indices],
        rival_attributes=[attribute_names[index] for index in rival_indices] or None,
        group_column=",".join(group_columns) or None,
        is_subsampled=not all(completeness_flags),
    )
    if time_column is not None:
        times = _parse_time_column(time_column, columns_by_sample[0][time_column])
        has_calendar_times = times.type == pa.date32() or pa.types.is_timestamp(times.type)
        return replace(evaluation_sample, times=to_float_array(times), has_calendar_times=has_calendar_times)
    if test_dataset is not None:
        test_mask = np.arange(len(rows.labels)) >= len(samples[0].labels)
        return replace(evaluation_sample, test_dataset_name=test_dataset.redacted_name, test_mask=test_mask)
    return evaluation_sample


def draw_stratified_rows(
    table: EncodedTable,
    roles: ColumnRoles,
    max_rows: int,
    seed: int,
    max_unlabeled_rows: int = 0,
    extra_columns: Sequence[str] = (),
) -> tuple[SampledRows, dict[str, pa.Array], bool]:
    """Draw up to `max_rows` labeled rows and `max_unlabeled_rows` unlabeled rows from `table`.

    Rare classes are oversampled, because the rarest class limits the precision of a metric. `population_weights`
    corrects for that.

    Returns:
        The rows, their `extra_columns`, and whether no row was omitted. If `max_unlabeled_rows` is 0, unlabeled rows do
        not count as omitted.
    """
    profile = table.profile
    sample = draw_sample(
        table,
        roles,
        max_rows,
        seed,
        max_unlabeled_rows=max_unlabeled_rows,
        oversample_small_classes=True,
        extra_columns=extra_columns,
    )
    # Stratum 0 is the unlabeled rows. The others are the classes, or all labeled rows of a regression target.
    if profile.is_regression_target:
        _validate_target_magnitude(str(profile.label), sample.labels)
        strata = np.where(np.isnan(sample.labels), 0, 1)
    else:
        strata = sample.labels + 1
    population_counts = sample.population_label_counts
    sample_counts = np.bincount(strata, minlength=len(population_counts))
    rows = SampledRows(
        attribute_names=profile.attribute_names,
        numeric_attributes=frozenset(attribute.name for attribute in profile.attributes if attribute.numeric),
        label_column=str(profile.label),
        class_names=[str(name) for name in profile.classes.to_pylist()],
        values=sample.values.T,
        labels=sample.labels,
        group_ids=sample.groups,
        weights=sample.weights,
        population_weights=sample.weights * (population_counts[strata] / sample_counts[strata]),
    )
    first_stratum = 0 if max_unlabeled_rows else 1
    is_complete = bool((sample_counts == population_counts)[first_stratum:].all())
    return rows, sample.extra_columns, is_complete


def _validate_target_magnitude(label_column: str, targets: np.ndarray) -> None:
    """Raise InputError if the magnitude of any of `targets` exceeds `MAX_TARGET_MAGNITUDE`."""
    oversized_targets = targets[np.abs(targets) > MAX_TARGET_MAGNITUDE]
    if len(oversized_targets):
        raise InputError(
            f"The label {label_column!r} contains {oversized_targets.max()}, but its magnitude must be at most "
            f"{MAX_TARGET_MAGNITUDE}. Correct the value, or add it to --missing."
        )


def _assign_time_role(roles: ColumnRoles, time_column: str, rival_columns: Sequence[str]) -> ColumnRoles:
    """Exclude `time_column` from the candidates of `roles`, unless an option or `rival_columns` names it.

    A model is tested only on times later than those it was trained on, so time is not an attribute by default.
    """
    if time_column == roles.label:
        raise InputError(f"--time and --label both name {time_column!r}. Set them to different columns.")
    if time_column not in roles.candidates or time_column in roles.named or time_column in rival_columns:
        return replace(roles, named=roles.named | {time_column})
    return roles.exclude_columns({time_column: TIME_REASON})


def _parse_time_column(column_name: str, column: pa.Array) -> pa.Array:
    """Return `column` as numbers or timestamps. Text must be ISO 8601, because other formats are ambiguous."""
    if is_numeric_or_temporal(column.type):
        return column
    strings = column.cast(pa.string()).to_pandas()
    times = pd.to_datetime(strings, format="ISO8601", utc=True, errors="coerce")
    invalid_strings = strings[times.isna() & strings.notna()]
    if len(invalid_strings):
        raise InputError(
            f"--time names {column_name!r}, which contains {min(invalid_strings)!r}. "
            "Set it to a column of numbers, or of ISO 8601 dates such as 2024-01-31."
        )
    return to_canonical_array(pa.array(times))
