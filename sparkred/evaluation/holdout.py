"""Choose the held-out rows by the options of `evaluate`, and reject a sample that cannot be scored."""

from collections.abc import Sequence

import numpy as np

from sparkred.errors import InputError, format_values
from sparkred.evaluation.sampling import EvaluationSample
from sparkred.evaluation.splits import (
    TrainTestSplit,
    assign_stratified_folds,
    build_time_splits,
    remove_train_test_overlap,
)
from sparkred.induction.class_weights import reject_unknown_classes
from sparkred.options.commands import EvaluateCommand
from sparkred.results.formatting import format_count

MAX_UNSEEN_CLASS_FRACTION = 0.1  # of the test rows; more suggests that the two tables spell their classes differently


def _validate_test_labels(sample: EvaluationSample, test_mask: np.ndarray, training_labels: np.ndarray) -> None:
    """Raise InputError if --test has no labeled rows, or too many whose class is not among `training_labels`."""
    rows = sample.rows
    if not test_mask.any():
        raise InputError(f"No row of --test has a label in {rows.label_column!r}. Pass a table with labeled rows.")
    if not rows.class_count:
        return
    test_labels = rows.labels[test_mask]
    unseen_mask = ~np.isin(test_labels, training_labels)
    if unseen_mask.mean() > MAX_UNSEEN_CLASS_FRACTION:
        unseen_classes = [rows.class_names[label] for label in np.unique(test_labels[unseen_mask])]
        raise InputError(
            f"The label {rows.label_column!r} contains {format_values(unseen_classes)} in --test, but not in "
            f"{sample.table.dataset.name}. Use the same class names in both tables."
        )


def validate_labels(sample: EvaluationSample, command: EvaluateCommand) -> None:
    """Raise InputError unless `sample` has enough labeled rows and distinct labels for training and testing.

    The classes must also include those that --class-weight names.
    """
    rows = sample.rows
    input_labels = rows.labels[rows.labeled_mask & sample.input_table_mask]
    distinct_labels, label_counts = np.unique(input_labels, return_counts=True)
    min_rows_per_label = 2 if rows.class_count else 1
    if (label_counts >= min_rows_per_label).sum() < 2:
        requirement = "two classes of at least two rows each" if rows.class_count else "rows with two different values"
        raise InputError(
            f"The label {rows.label_column!r} needs {requirement} for training and testing. Label more rows."
        )
    if command.class_weight and not rows.class_count:
        raise InputError(
            f"--class-weight requires classes, but the label {rows.label_column!r} is a regression target. "
            "Omit it, or name the label in --categorical."
        )
    reject_unknown_classes(command.class_weight, rows.class_names)
    if sample.test_mask is not None:
        _validate_test_labels(sample, sample.test_mask, distinct_labels)
    elif len(input_labels) < command.folds:
        subject = "sample" if sample.is_subsampled else "table"
        row_count_text = format_count(len(input_labels), "labeled row")
        raise InputError(f"--folds is {command.folds}, but the {subject} has {row_count_text}. Lower --folds.")


def _describe_units(sample: EvaluationSample) -> str:
    """Return what error messages call the units of `sample`, as a plural noun phrase."""
    return "distinct records" if sample.group_column is None else f"groups by {sample.group_column!r}"


def _choose_splits(sample: EvaluationSample, unit_ids: np.ndarray, command: EvaluateCommand) -> list[TrainTestSplit]:
    """Split `sample` by --test, by --time, or else into stratified random folds. No unit is on both sides."""
    rows = sample.rows
    labeled_mask = rows.labeled_mask
    if sample.test_mask is not None:
        holdout_split = TrainTestSplit(~sample.test_mask, sample.test_mask)
        return remove_train_test_overlap([holdout_split], rows, unit_ids, command.folds, command.seed)
    if sample.times is not None:
        time_splits = build_time_splits(sample.times, labeled_mask, command.folds)
        if not time_splits:
            raise InputError(
                f"--time names {command.time!r}, but the labeled rows have fewer than two distinct times. "
                "Set it to another column."
            )
        return remove_train_test_overlap(time_splits, rows, unit_ids, command.folds, command.seed)
    unit_count = len(np.unique(unit_ids[labeled_mask]))
    if unit_count < command.folds:
        raise InputError(
            f"--folds is {command.folds}, but the number of {_describe_units(sample)} is {unit_count:,}. Lower --folds."
        )
    row_folds = assign_stratified_folds(rows, unit_ids, command.folds, command.seed)
    return [TrainTestSplit(row_folds != fold, labeled_mask & (row_folds == fold)) for fold in range(command.folds)]


def _validate_splits(sample: EvaluationSample, splits: Sequence[TrainTestSplit], unit_ids: np.ndarray) -> None:
    """Raise InputError unless each of `splits` trains on two distinct labels, and together they test two.

    They must also test two units, which is the minimum for a standard error.
    """
    rows = sample.rows
    unit_noun = _describe_units(sample)
    tested_units = {unit for split in splits for unit in unit_ids[split.test_mask].tolist()}
    distinct_label_counts = [len(np.unique(rows.labels[split.training_mask & rows.labeled_mask])) for split in splits]
    if len(tested_units) < 2 or 0 in distinct_label_counts:
        raise InputError(f"There are too few {unit_noun} to train on some and test on two others. Add more rows.")
    if 1 in distinct_label_counts:
        fold_number = distinct_label_counts.index(1) + 1
        location = "later" if sample.times is not None else f"in too few {unit_noun}"
        raise InputError(
            f"All training rows of fold {fold_number} have the same {rows.label_column!r}: the other values occur "
            f"only {location}. Add more rows with those values."
        )
    test_labels = np.concatenate([rows.labels[split.test_mask] for split in splits])
    if len(np.unique(test_labels)) == 1:
        raise InputError(
            f"All held-out rows have the same {rows.label_column!r}, so the metrics are undefined. "
            "Hold out rows with different labels."
        )


def build_splits(sample: EvaluationSample, unit_ids: np.ndarray, command: EvaluateCommand) -> list[TrainTestSplit]:
    """Return the splits of `sample` that `command` asks for, or raise InputError if they cannot be scored."""
    splits = _choose_splits(sample, unit_ids, command)
    _validate_splits(sample, splits, unit_ids)
    return splits
