"""Run a selection method in each training fold, fit models on its columns, and score them on the held-out rows."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

import sparkred
from sparkred.engine.local import ThreadEngine
from sparkred.errors import InputError
from sparkred.evaluation.holdout import build_splits, validate_labels
from sparkred.evaluation.metrics import (
    CrossValidationScores,
    RowMetrics,
    compute_held_out_classification,
    compute_row_metrics,
)
from sparkred.evaluation.models import (
    Predictions,
    choose_primary_model,
    fit_predict_models,
    list_model_names,
    pin_global_settings,
)
from sparkred.evaluation.sampling import EvaluationSample, SampledRows
from sparkred.evaluation.splits import TrainTestSplit, assign_labeled_record_ids, assign_unit_ids
from sparkred.evaluation.tradeoff import add_tradeoff, choose_lower_budgets
from sparkred.model.costs import match_costs
from sparkred.model.metrics import find_positive_class
from sparkred.options.columns import ColumnOptions
from sparkred.options.commands import EvaluateCommand
from sparkred.options.methods import SELECT_METHOD
from sparkred.options.model import ReduceOptions
from sparkred.phases import track_phase
from sparkred.progress import Stopwatch, track_progress
from sparkred.results.base import Timings
from sparkred.results.classification import ClassificationMetrics
from sparkred.results.evaluate import EvaluateResult, FoldInfo
from sparkred.results.scores import ModelScore, ScoreCurvePoint
from sparkred.selection.budget import create_budget

MAX_CURVE_POINTS = 8
SECONDS_PER_DAY = 86_400

ColumnsByFold = Sequence[Collection[str]]
_FitTask = tuple[int, frozenset[str]]  # a fold index and a set of columns


def run_selection_method(training: SampledRows, command: EvaluateCommand, kept_attributes: Sequence[str]) -> list[str]:
    """Run `command.method` on the `training` rows, and return the columns that it selects, in order.

    Options that name columns were already applied to the whole table, so only the other options are forwarded.
    """
    forwarded_options = set(ReduceOptions.get_field_names()) - set(ColumnOptions.get_field_names())
    arguments: dict[str, Any] = command.get_non_default_values(forwarded_options)
    arguments |= training.to_api_arguments() | {"keep": kept_attributes, "threads": command.threads}
    if command.costs is not None:
        arguments["costs"] = match_costs(command.costs, training.attribute_names)
    if command.method == SELECT_METHOD:
        del arguments["method"]
        return sparkred.select(top=command.top, budget=command.budget, **arguments).selected
    return sparkred.reduce(**arguments).reduct[: command.top]


def _select_columns_by_fold(
    sample: EvaluationSample, splits: Sequence[TrainTestSplit], command: EvaluateCommand
) -> list[list[str]]:
    """Run the selection method on the training rows of each of `splits`."""
    selected_by_fold = []
    with track_progress("Selecting columns", len(splits)) as report_progress:
        for fold_number, split in enumerate(splits, 1):
            training = sample.rows.take_rows(split.training_mask)
            try:
                selected_by_fold.append(run_selection_method(training, command, sample.kept_attributes))
            except InputError as error:
                raise InputError(
                    f"In training fold {fold_number} (row numbers are relative to the fold): {error}"
                ) from error
            report_progress(fold_number)
    return selected_by_fold


def choose_curve_sizes(max_size: int) -> list[int]:
    """Return the column counts at which the score curve is evaluated: all up to `max_size`, or a geometric subset."""
    if max_size <= MAX_CURVE_POINTS:
        return list(range(1, max_size + 1))
    return np.unique(np.geomspace(1, max_size, MAX_CURVE_POINTS).round().astype(int)).tolist()


def _select_cheaper_lists(
    sample: EvaluationSample,
    splits: Sequence[TrainTestSplit],
    selected_by_fold: list[list[str]],
    command: EvaluateCommand,
) -> list[list[list[str]]]:
    """Return cheaper alternatives to `selected_by_fold`: selections under lower budgets, or prefixes of a reduct."""
    if command.costs is None:
        return []
    if command.method != SELECT_METHOD:
        sizes = choose_curve_sizes(max(map(len, selected_by_fold)))
        return [[columns[:size] for columns in selected_by_fold] for size in sizes]
    budgets = choose_lower_budgets(sample, selected_by_fold, command.costs, command.budget)
    return [_select_columns_by_fold(sample, splits, replace(command, budget=budget)) for budget in budgets]


@dataclass(frozen=True)
class _ScoreRequest:
    """A list of columns to cross-validate.

    Attributes:
        columns_by_fold: The columns to use in each fold.
        model_names: The models to fit.
        detailed_model: The one of `model_names` whose metrics by class are needed, if any.
    """

    columns_by_fold: ColumnsByFold
    model_names: Sequence[str]
    detailed_model: str | None = None

    @property
    def tasks(self) -> list[_FitTask]:
        """The task of each fold."""
        return [(fold, frozenset(columns)) for fold, columns in enumerate(self.columns_by_fold)]


@dataclass(frozen=True)
class _ListScores:
    """The outcome of a `_ScoreRequest`.

    Attributes:
        by_model: The scores of each model.
        classification: The metrics by class of the request's `detailed_model`.
        auto_balanced_fold_count: The number of folds in which that model fell back to balanced class weights.
    """

    by_model: dict[str, CrossValidationScores]
    classification: ClassificationMetrics | None = None
    auto_balanced_fold_count: int = 0


def _score_column_lists(
    rows: SampledRows,
    splits: Sequence[TrainTestSplit],
    requests: Sequence[_ScoreRequest],
    command: EvaluateCommand,
) -> list[_ListScores]:
    """Cross-validate each of `requests`.

    A set of columns is fitted once per fold, with the models of the first request that has it. So the requests for all
    models must come first.
    """
    test_sets = [rows.take_rows(split.test_mask) for split in splits]
    held_out_rows = rows.take_rows(_list_test_rows(splits))
    positive_class = find_positive_class(held_out_rows.class_fractions) if rows.class_count else None
    models_by_task: dict[_FitTask, Sequence[str]] = {}
    for request in requests:
        for task in request.tasks:
            models_by_task.setdefault(task, request.model_names)
    detailed_fits = {(task, request.detailed_model) for request in requests for task in request.tasks}

    def fit_and_score(task: _FitTask) -> tuple[dict[str, RowMetrics], dict[str, Predictions]]:
        fold, columns = task
        task_models = models_by_task[task]
        training = rows.take_rows(splits[fold].training_mask & rows.labeled_mask)
        all_predictions = fit_predict_models(
            training, test_sets[fold], columns, command.seed, task_models, command, command.class_weight
        )
        row_metrics = {}
        detailed_predictions = {}  # The others are discarded, because each has one probability per row and class.
        for model_name, predictions in zip(task_models, all_predictions, strict=True):
            row_metrics[model_name] = compute_row_metrics(predictions, test_sets[fold], training, positive_class)
            if (task, model_name) in detailed_fits:
                detailed_predictions[model_name] = predictions
        return row_metrics, detailed_predictions

    with pin_global_settings(), ThreadEngine(command.threads) as engine:
        task_results = engine.map_tasks(fit_and_score, list(models_by_task), "Fitting models")
    results_by_task = dict(zip(models_by_task, task_results, strict=True))

    def aggregate_folds(request: _ScoreRequest) -> _ListScores:
        fold_metrics, fold_predictions = zip(*(results_by_task[task] for task in request.tasks), strict=True)
        scores_by_model = {
            model_name: CrossValidationScores.from_folds([metrics[model_name] for metrics in fold_metrics], test_sets)
            for model_name in request.model_names
        }
        if request.detailed_model is None:
            return _ListScores(scores_by_model)
        predictions = [by_model[request.detailed_model] for by_model in fold_predictions]
        classification = compute_held_out_classification(predictions, test_sets)
        return _ListScores(scores_by_model, classification, sum(fold.is_auto_balanced for fold in predictions))

    return [aggregate_folds(request) for request in requests]


def _list_test_rows(splits: Sequence[TrainTestSplit]) -> np.ndarray:
    """Return the indices of the held-out rows of all `splits`, in fold order."""
    return np.concatenate([np.flatnonzero(split.test_mask) for split in splits])


def _score_selection(
    sample: EvaluationSample,
    splits: Sequence[TrainTestSplit],
    selected_by_fold: list[list[str]],
    cheaper_lists: Sequence[ColumnsByFold],
    command: EvaluateCommand,
) -> tuple[list[_ListScores], dict[int, CrossValidationScores], list[CrossValidationScores]]:
    """Cross-validate the columns `selected_by_fold`, and the lists that they are compared with.

    Returns:
        Every model's scores on all columns, on the selected columns and, if there is one, on the rival list; the
        primary model's scores on prefixes of the selected columns, by prefix length; and those on `cheaper_lists`.
    """
    rows = sample.rows
    model_names = list_model_names(rows.class_count)
    primary_model = choose_primary_model(rows.class_count)
    list_requests = [
        _ScoreRequest([rows.attribute_names] * len(splits), model_names, "rules" if "rules" in model_names else None),
        _ScoreRequest(selected_by_fold, model_names, primary_model if rows.class_count else None),
    ]
    if sample.rival_attributes:
        list_requests.append(_ScoreRequest([sample.rival_attributes] * len(splits), model_names))
    curve_sizes = choose_curve_sizes(max(map(len, selected_by_fold)))
    prefixes = [[columns[:size] for columns in selected_by_fold] for size in curve_sizes]
    primary_requests = [_ScoreRequest(columns, [primary_model]) for columns in [*prefixes, *cheaper_lists]]
    results = _score_column_lists(rows, splits, list_requests + primary_requests, command)
    primary_scores = [scores.by_model[primary_model] for scores in results[len(list_requests) :]]
    scores_by_size = dict(zip(curve_sizes, primary_scores, strict=False))
    return results[: len(list_requests)], scores_by_size, primary_scores[len(prefixes) :]


def _build_model_score(model_name: str, list_scores: Sequence[_ListScores], unit_ids: np.ndarray) -> ModelScore:
    """Compare the `list_scores` of `model_name`: those of all columns, the selected columns, and any rival list."""
    all_scores = list_scores[0].by_model[model_name]
    selected_scores = list_scores[1].by_model[model_name]
    model_score = ModelScore(
        classifier=model_name,
        chosen=selected_scores.to_metrics(unit_ids),
        all=all_scores.to_metrics(unit_ids),
        chosen_minus_all=(selected_scores - all_scores).to_metrics(unit_ids),
    )
    has_rival = len(list_scores) > 2
    if not has_rival:
        return model_score
    rival_scores = list_scores[2].by_model[model_name]
    return replace(
        model_score,
        rival=rival_scores.to_metrics(unit_ids),
        rival_minus_all=(rival_scores - all_scores).to_metrics(unit_ids),
        chosen_minus_rival=(selected_scores - rival_scores).to_metrics(unit_ids),
    )


def _choose_primary_metric(rows: SampledRows, scores: CrossValidationScores) -> str:
    """Return the name of the headline metric, which never rewards predicting the largest class.

    ROC AUC is used only for two classes: with many, it is high for almost any set of columns.
    """
    if not rows.class_count:
        return "r2"
    return "roc_auc" if rows.class_count == 2 and "roc_auc" in scores.estimates else "balanced_accuracy"


def _build_score_curve(
    scores_by_size: dict[int, CrossValidationScores],
    baseline_scores: CrossValidationScores,
    metric_name: str,
    unit_ids: np.ndarray,
) -> list[ScoreCurvePoint]:
    """Return `metric_name` for each column count of `scores_by_size`, and its difference from `baseline_scores`."""
    curve = []
    for size, scores in scores_by_size.items():
        metrics = scores.to_metrics(unit_ids)
        differences = (scores - baseline_scores).to_metrics(unit_ids)
        point = ScoreCurvePoint(
            columns=size,
            score=metrics[metric_name],
            standard_error=metrics.errors[metric_name],
            difference=differences[metric_name],
            difference_error=differences.errors[metric_name],
        )
        curve.append(point)
    return curve


def _build_fold_record(sample: EvaluationSample, split: TrainTestSplit) -> FoldInfo:
    """Return the labeled row counts of `split` and, under --time, its first held-out time."""
    first_test_time: str | float | None = None
    if sample.times is not None:
        first_test_time = float(sample.times[split.test_mask].min())
        if sample.has_calendar_times:
            timestamp = np.datetime64(round(first_test_time * SECONDS_PER_DAY), "s")
            first_test_time = str(timestamp).removesuffix("T00:00:00")
    training_row_count = int((split.training_mask & sample.rows.labeled_mask).sum())
    return FoldInfo(training_row_count, int(split.test_mask.sum()), first_test_time)


def _get_split_type(sample: EvaluationSample) -> str:
    if sample.test_mask is not None:
        return "test"
    return "random" if sample.times is None else "time"


@track_phase("evaluate")
def cross_validate(sample: EvaluationSample, command: EvaluateCommand) -> EvaluateResult:
    """Select columns in each training fold of `sample`, and compare models on them with models on all columns.

    Raises:
        InputError: --keep has more columns than --top, or `sample` has too few rows, groups or labels to be split.
    """
    rows = sample.rows
    table = sample.table
    kept_count = len(sample.kept_attributes)
    if command.top is not None and kept_count > command.top:
        raise InputError(f"--keep names {kept_count} columns, but --top is {command.top}. Raise --top.")
    create_budget(command, rows.attribute_names, sample.kept_indices)  # fail before the first fold
    validate_labels(sample, command)
    if not rows.class_count:  # Reducts are not defined for a regression target.
        command = replace(command, method=SELECT_METHOD)

    record_ids = assign_labeled_record_ids(rows)
    unit_ids = assign_unit_ids(rows.group_ids, record_ids, command.folds)
    splits = build_splits(sample, unit_ids, command)
    stopwatch = Stopwatch()
    with stopwatch.measure_time():
        selected_by_fold = _select_columns_by_fold(sample, splits, command)
        cheaper_lists = _select_cheaper_lists(sample, splits, selected_by_fold, command)
    list_scores, scores_by_size, cheaper_scores = _score_selection(
        sample, splits, selected_by_fold, cheaper_lists, command
    )

    test_rows = _list_test_rows(splits)
    _, test_unit_ids = np.unique(unit_ids[test_rows], return_inverse=True)
    all_column_scores = list_scores[0].by_model
    primary_model = choose_primary_model(rows.class_count)
    primary_metric = _choose_primary_metric(rows, all_column_scores[primary_model])
    class_counts = table.row_counts_by_class
    options = command.get_evaluation_options()
    if sample.test_dataset_name is not None:
        options = options | {"test": sample.test_dataset_name}
    result = EvaluateResult(
        suspects=sample.suspects,
        method=command.method,
        label=rows.label_column,
        metric=primary_metric,
        model=primary_model,
        scores=[_build_model_score(model_name, list_scores, test_unit_ids) for model_name in all_column_scores],
        metrics=list_scores[1].classification,
        rule_metrics=list_scores[0].classification,
        auto_balanced_folds=list_scores[0].auto_balanced_fold_count,
        curve=_build_score_curve(scores_by_size, all_column_scores[primary_model], primary_metric, test_unit_ids),
        chosen=selected_by_fold,
        rival=sample.rival_attributes,
        attributes=len(rows.attribute_names),
        split=_get_split_type(sample),
        folds=[_build_fold_record(sample, split) for split in splits],
        group=sample.group_column,
        repeated_rows=len(record_ids) - len(np.unique(record_ids)),
        untimed_rows=0 if sample.times is None else int(np.isnan(sample.times[rows.labeled_mask]).sum()),
        majority_accuracy=float(rows.take_rows(test_rows).class_fractions.max()) if rows.class_count else None,
        rare_classes={name: row_count for name, row_count in class_counts.items() if row_count < command.folds},
        data=table.dataset.redacted_name,
        classes=class_counts,
        rows=table.row_count,
        labelled_rows=table.profile.labeled_row_count,
        used_labelled_rows=int((rows.labeled_mask & sample.input_table_mask).sum()),
        used_unlabelled_rows=int((~rows.labeled_mask).sum()),
        is_sample=sample.is_subsampled,
        left_out=table.profile.exclusion_reasons,
        options=options,
        read_options=table.dataset.read_options.get_non_default_values(),
        seconds=Timings(stopwatch.elapsed_seconds),
    )
    if command.costs is None:
        return result
    cheaper_metrics = [scores.to_metrics(test_unit_ids) for scores in cheaper_scores]
    return add_tradeoff(result, zip(cheaper_lists, cheaper_metrics, strict=True), rows.attribute_names, command.costs)
