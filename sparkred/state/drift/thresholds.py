"""Maintain the drift thresholds that a state stores, and resolve them to columns.

A threshold's *target* is a column name or a glob, optionally followed by a colon and one kind of drift.
"""

import math
from collections.abc import Callable, Sequence
from itertools import product

from sparkred.io.column_names import GLOB_CHARACTERS, find_columns
from sparkred.options.drift import THRESHOLD_DEFAULT, THRESHOLD_OFF, DriftOptions, DriftThresholds
from sparkred.results.drift import DRIFT_MESSAGE_TEMPLATES

type ColumnThresholds = dict[tuple[str, str], float]  # by column name and kind of drift; infinite if off


def _split_target(target: str, column_names: Sequence[str]) -> tuple[str, str]:
    """Return the column pattern of `target`, and its kind of drift, which is "" for all kinds."""
    pattern, _, kind = target.rpartition(":")
    if pattern and kind in DRIFT_MESSAGE_TEMPLATES and target not in column_names:
        return pattern, kind
    return target, ""


def _format_target(pattern: str, kind: str) -> str:
    return f"{pattern}:{kind}" if kind else pattern


def _sort_by_precedence(thresholds: DriftThresholds, column_names: Sequence[str]) -> list[tuple[str, str, float | str]]:
    """Return the pattern, kind and value of each of `thresholds`, so that an entry overrides the earlier ones.

    A name overrides a glob, a longer glob overrides a shorter one, and then one kind overrides all kinds.
    """
    entries = [(*_split_target(target, column_names), value) for target, value in thresholds.items()]
    return sorted(entries, key=lambda entry: (entry[0] in column_names, len(entry[0]), entry[0], entry[1]))


def merge_thresholds(stored: DriftThresholds, options: DriftOptions, column_names: Sequence[str]) -> DriftThresholds:
    """Return the `stored` thresholds with the entries of `options`. An entry without a kind replaces all kinds.

    Raises:
        InputError: An entry matches none of `column_names`.
    """
    new_thresholds = {}
    for target, value in options.parse_drift_thresholds().items():
        pattern, kind = _split_target(target, column_names)
        flag = "--drift-ignore" if target in options.drift_ignore else "--drift-threshold"
        matched_names = find_columns([pattern], column_names, flag)
        if set(GLOB_CHARACTERS).isdisjoint(pattern):
            pattern = matched_names[0]  # A position would later refer to another column.
        new_thresholds[_format_target(pattern, kind)] = value
    retained = {
        target: value
        for target, value in stored.items()
        if _split_target(target, column_names)[0] not in new_thresholds
    }
    return {target: value for target, value in (retained | new_thresholds).items() if value != THRESHOLD_DEFAULT}


def rename_thresholds(
    thresholds: DriftThresholds, old_names: Sequence[str], rename_pattern: Callable[[str], list[str]]
) -> DriftThresholds:
    """Return `thresholds`, which refer to `old_names`, with each pattern replaced by those from `rename_pattern`."""
    return {
        _format_target(new_pattern, kind): value
        for pattern, kind, value in _sort_by_precedence(thresholds, old_names)
        for new_pattern in rename_pattern(pattern)
    }


def resolve_thresholds(thresholds: DriftThresholds, column_names: Sequence[str]) -> ColumnThresholds:
    """Return the threshold of each of `column_names` and each kind of drift to which one of `thresholds` applies."""
    resolved: ColumnThresholds = {}
    for pattern, kind, value in _sort_by_precedence(thresholds, column_names):
        keys = product(find_columns([pattern], column_names, None), [kind] if kind else DRIFT_MESSAGE_TEMPLATES)
        resolved |= dict.fromkeys(keys, math.inf if value == THRESHOLD_OFF else float(value))
    return resolved
