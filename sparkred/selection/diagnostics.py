"""Add diagnostics to a result: the suspect columns, the reason for dropping each column, and the table's metadata."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from sparkred.phases import track_phase
from sparkred.preprocessing.encoder import EncodedTable
from sparkred.preprocessing.roles import IDENTIFIER_REASON_PREFIX, ColumnRoles
from sparkred.preprocessing.sampling import RowSample, compute_class_quotas, draw_sample
from sparkred.results.column_table import ColumnListResult
from sparkred.results.columns import (
    DROP_KIND_BY_SCREENING_REASON,
    DROP_KIND_IDENTIFIER,
    DROP_KIND_REDUNDANT,
    DropReason,
)
from sparkred.selection.class_leakage import find_class_leakage
from sparkred.selection.drop_reasons import find_drop_reasons
from sparkred.selection.predictors import Predictors
from sparkred.selection.suspects import find_identifier_columns, find_joint_leakage, find_target_leakage

# The diagnostic sample has up to this many labeled rows, and as many unlabeled rows.
MAX_SAMPLE_ROWS = 2048
MAX_SAMPLE_VALUES = 1 << 19  # lowers the row count on a wide table
MIN_SAMPLE_ROWS = 256
GAIN_DECIMALS = 6  # more digits would only enlarge the JSON


def _compute_sample_size(table: EncodedTable) -> int:
    return min(MAX_SAMPLE_ROWS, max(MIN_SAMPLE_ROWS, MAX_SAMPLE_VALUES // len(table.profile.attributes)))


def _limit_sample(sample: RowSample, max_row_count: int) -> RowSample:
    """Return about `max_row_count` rows of `sample`, which has labeled rows only. Small classes are oversampled."""
    if len(sample.labels) <= max_row_count:
        return sample
    _, class_starts, class_sizes = np.unique(sample.labels, return_index=True, return_counts=True)
    strata = zip(class_starts, class_sizes, compute_class_quotas(class_sizes, max_row_count), strict=True)
    rows = np.concatenate([start + np.arange(quota) * size // quota for start, size, quota in strata])
    _, group_ids = np.unique(sample.groups[rows], return_inverse=True)
    return replace(
        sample,
        values=sample.values[rows],
        labels=sample.labels[rows],
        groups=group_ids,
        weights=sample.weights[rows],
        extra_columns={},
    )


def _draw_diagnostic_sample(table: EncodedTable, roles: ColumnRoles) -> RowSample:
    row_count = _compute_sample_size(table)
    return draw_sample(table, roles, row_count, 0, max_unlabeled_rows=row_count, oversample_small_classes=True)


def find_suspects(
    table: EncodedTable, roles: ColumnRoles, predictors: Predictors | None = None, sample: RowSample | None = None
) -> dict[str, str]:
    """Return the columns of `table` that would mislead a model, each with the reason, and target leakage first.

    Joint leakage is tested only among `predictors`. `sample` is a sample of any size of the rows that have a class. If
    it is None, a job draws one.
    """
    sample = _limit_sample(sample, _compute_sample_size(table)) if sample else _draw_diagnostic_sample(table, roles)
    return _collect_suspects(table, sample, predictors)


def _collect_suspects(table: EncodedTable, sample: RowSample, predictors: Predictors | None) -> dict[str, str]:
    names = table.profile.attribute_names
    reasons = find_target_leakage(sample, table.engine)
    if predictors and not reasons:
        reasons = find_joint_leakage(predictors.scorer, predictors.feature_weights, names)
    for other_reasons in (find_class_leakage(sample, table.profile.classes), find_identifier_columns(table, sample)):
        for attribute, reason in other_reasons.items():
            reasons.setdefault(attribute, reason)
    return {names[attribute]: reason for attribute, reason in reasons.items()}


def _collect_drop_reasons(
    table: EncodedTable,
    roles: ColumnRoles,
    sample: RowSample,
    selected_attributes: Sequence[int],
    predictors: Predictors | None,
    default_reason: str,
) -> dict[str, DropReason]:
    """Return, by name, why each identifier-like column and each attribute not in `selected_attributes` was dropped."""
    names = table.profile.attribute_names
    tested_reasons = find_drop_reasons(table, roles, sample, selected_attributes, predictors)
    drop_reasons = {
        name: DropReason(DROP_KIND_IDENTIFIER, reason)
        for name, reason in table.profile.exclusion_reasons.items()
        if reason.startswith(IDENTIFIER_REASON_PREFIX)
    }
    for name, reason in table.profile.exclusion_reasons.items():
        if reason in DROP_KIND_BY_SCREENING_REASON:
            drop_reasons[name] = DropReason(DROP_KIND_BY_SCREENING_REASON[reason], reason)
    for attribute in sorted(set(range(len(names))) - set(selected_attributes)):
        drop_reasons[names[attribute]] = tested_reasons.get(attribute, DropReason(DROP_KIND_REDUNDANT, default_reason))
    return drop_reasons


@track_phase("diagnostics")
def add_diagnostics[ResultT: ColumnListResult](
    result: ResultT,
    table: EncodedTable,
    roles: ColumnRoles,
    selected_attributes: Sequence[int],
    predictors: Predictors | None,
    default_reason: str,
) -> ResultT:
    """Return `result` with its `data`, `classes`, `marginal_gains`, `suspects` and `dropped` filled in from `table`.

    Args:
        result: The result of a reduction or a selection.
        table: The table that it was computed on.
        roles: The roles of the table's columns.
        selected_attributes: The indices of the attributes in the result.
        predictors: The attributes that predict the label. If None, no reason that depends on them is tested.
        default_reason: The reason for a dropped attribute to which no more specific one applies.
    """
    result = replace(result, data=table.dataset.redacted_name, classes=table.row_counts_by_class)
    if not table.row_count:
        return result
    if predictors:
        gains = predictors.scorer.additive_model.score_attributes(()).gains.clip(0, 1).round(GAIN_DECIMALS)
        result = replace(result, marginal_gains=dict(zip(table.profile.attribute_names, gains.tolist(), strict=True)))
    sample = _draw_diagnostic_sample(table, roles)
    drop_reasons = _collect_drop_reasons(table, roles, sample, selected_attributes, predictors, default_reason)
    return replace(result, suspects=_collect_suspects(table, sample, predictors), dropped=drop_reasons)
