"""The paper's first two experiments: accuracy by percentage of hidden labels, and each method's reducts."""

import sys
from dataclasses import replace
from functools import cache

import numpy as np
from paper_common import LABEL, SCALING, SEED, THREAD_COUNT, draw_hidden_mask

from sparkred.api.context import open_context
from sparkred.evaluation.cross_validation import run_selection_method
from sparkred.evaluation.models import fit_predict_models, pin_global_settings
from sparkred.evaluation.sampling import draw_stratified_rows
from sparkred.evaluation.splits import assign_stratified_folds
from sparkred.options.commands import EvaluateCommand
from sparkred.preprocessing.shard import UNLABELED

HIDDEN_PERCENTS = (40, 50, 60, 70, 80, 90)
FOLD_COUNT = 5
LABELED_ONLY = "WIDAR, labeled only"
ALL_COLUMNS = "all columns"
METHOD_OPTIONS = {"WIDAR": "widar", LABELED_ONLY: "widar", "semi-d": "semi-d", "semi-p": "semi-p"}
CLASSIFIERS = ("k-NN", "CART", "naive Bayes")


def encode_table(table):
    """Return all rows of the Arrow `table` as the `SampledRows` that sparkred's evaluation functions take."""
    command = EvaluateCommand(table, label=LABEL, scaling=SCALING, threads=THREAD_COUNT)
    with open_context(command) as context:
        return draw_stratified_rows(*context.encode_input(command, command), table.num_rows, SEED)[0]


def hide_encoded_labels(rows, hidden_percent):
    """Return a copy of the encoded `rows` in which `hidden_percent` percent are unlabeled."""
    hidden_mask = draw_hidden_mask(len(rows.labels), hidden_percent)
    return replace(rows, labels=np.where(hidden_mask, UNLABELED, rows.labels))


def find_reduct(rows, method):
    """Return the column names that `method`, a key of `METHOD_OPTIONS`, selects from `rows`."""
    if method == LABELED_ONLY:
        rows = rows.take_rows(rows.labeled_mask)
    command = EvaluateCommand(rows, label=LABEL, method=METHOD_OPTIONS[method], scaling=SCALING, threads=THREAD_COUNT)
    return run_selection_method(rows, command, ())


def score_classifiers(training_rows, test_rows, column_names):
    """Fit each of `CLASSIFIERS` on `column_names` of `training_rows`, and return their percent accuracies."""
    with pin_global_settings():
        predictions_by_model = fit_predict_models(training_rows, test_rows, column_names, SEED, CLASSIFIERS)
        return np.array([100 * np.mean(predictions.labels == test_rows.labels) for predictions in predictions_by_model])


class CrossValidation:
    """Cross-validation on one dataset. Labels are hidden from the reduction method, but not from the classifiers."""

    def __init__(self, table):
        self.rows = encode_table(table)
        # Each row is its own group, because the paper does not keep duplicates in one fold.
        group_ids = np.arange(table.num_rows)
        fold_ids = assign_stratified_folds(self.rows, group_ids, FOLD_COUNT, SEED)
        self.folds = [
            (self.rows.take_rows(fold_ids != fold), self.rows.take_rows(fold_ids == fold)) for fold in range(FOLD_COUNT)
        ]
        self.select_columns = cache(self._select_columns)
        self.score_fold = cache(self._score_fold)  # Different methods often find the same reduct.

    def _select_columns(self, fold, method, hidden_percent):
        training_rows, _ = self.folds[fold]
        if method == ALL_COLUMNS:
            return frozenset(training_rows.values_by_name)
        return frozenset(find_reduct(hide_encoded_labels(training_rows, hidden_percent), method))

    def _score_fold(self, fold, column_names):
        return score_classifiers(*self.folds[fold], column_names)

    def compute_accuracies(self, method, hidden_percent):
        """Return each classifier's mean accuracy on the columns that `method` selects at `hidden_percent`."""
        accuracies = [
            self.score_fold(fold, self.select_columns(fold, method, hidden_percent)) for fold in range(FOLD_COUNT)
        ]
        return np.mean(accuracies, axis=0)

    def compute_mean_size(self, method):
        """Return the number of columns that `method` selects, averaged over the folds and `HIDDEN_PERCENTS`."""
        sizes = [
            len(self.select_columns(fold, method, hidden_percent))
            for hidden_percent in HIDDEN_PERCENTS
            for fold in range(FOLD_COUNT)
        ]
        return np.mean(sizes)

    def compare_protocols(self, hidden_percent):
        """Return WIDAR's accuracies at `hidden_percent` under three interpretations of the paper's protocol."""
        visible_label_accuracies = []
        for fold, (training_rows, test_rows) in enumerate(self.folds):
            column_names = self.select_columns(fold, "WIDAR", hidden_percent)
            visible_rows = hide_encoded_labels(training_rows, hidden_percent)
            visible_label_accuracies.append(score_classifiers(visible_rows, test_rows, column_names))
        full_reduct = frozenset(find_reduct(hide_encoded_labels(self.rows, hidden_percent), "WIDAR"))
        return {
            "held-out rows": self.compute_accuracies("WIDAR", hidden_percent),
            "held-out rows, learning from visible labels only": np.mean(visible_label_accuracies, axis=0),
            "the training rows themselves": score_classifiers(self.rows, self.rows, full_reduct),
        }


def _write_protocol_table(validation, docs):
    """Write the accuracies under each protocol, at the lowest and the highest percentage of hidden labels."""
    lowest_accuracies = validation.compare_protocols(HIDDEN_PERCENTS[0])
    highest_accuracies = validation.compare_protocols(HIDDEN_PERCENTS[-1])
    rows = []
    for protocol in lowest_accuracies:
        accuracy_pairs = zip(lowest_accuracies[protocol], highest_accuracies[protocol], strict=True)
        rows.append([protocol, *(f"{first:.1f} / {last:.1f}" for first, last in accuracy_pairs)])
    docs.write_table("letter", ["scored on", *CLASSIFIERS], rows)


def run_accuracy_experiment(tables, docs):
    """Cross-validate every method on each of `tables`, and write a figure and two tables with `docs`."""
    validations = {name: CrossValidation(table) for name, table in tables.items()}
    methods = [*METHOD_OPTIONS, ALL_COLUMNS]
    accuracies = {}  # By dataset and method: an array of shape (hidden percents, classifiers).
    for name, validation in validations.items():
        print(f"accuracy: {name}", file=sys.stderr)
        accuracies[name] = {
            method: np.array([validation.compute_accuracies(method, percent) for percent in HIDDEN_PERCENTS])
            for method in methods
        }

    panels = {
        f"{name}, {classifier}": {method: accuracies[name][method][:, classifier_index] for method in methods}
        for name in tables
        for classifier_index, classifier in enumerate(CLASSIFIERS)
    }
    docs.write_figure("paper-accuracy", panels, HIDDEN_PERCENTS, "labels hidden (%)", "accuracy (%)")

    def format_accuracy_and_size(name, method):
        return f"{accuracies[name][method].mean():.1f} ({validations[name].compute_mean_size(method):.1f})"

    rows = [[name, *(format_accuracy_and_size(name, method) for method in methods)] for name in tables]
    mean_accuracies = [np.mean([accuracies[name][method] for name in tables]) for method in methods]
    rows.append(["mean", *(f"{accuracy:.1f}" for accuracy in mean_accuracies)])
    docs.write_table("accuracy", ["dataset", *methods], rows)
    _write_protocol_table(validations["letter"], docs)


def run_reduct_experiment(tables, docs):
    """Find each method's reduct of the whole of each of `tables` with half the labels hidden, and list it in `docs`."""
    table_rows = []
    for name, table in tables.items():
        rows = hide_encoded_labels(encode_table(table), 50)
        attribute_names = [column_name for column_name in table.column_names if column_name != LABEL]
        for method in METHOD_OPTIONS:
            positions = [attribute_names.index(column_name) + 1 for column_name in find_reduct(rows, method)]
            size_text = f"{len(positions)} of {len(rows.values_by_name)}"
            table_rows.append([name, method, size_text, ", ".join(map(str, positions))])
    docs.write_table("reducts", ["dataset", "method", "size", "columns, in the order chosen"], table_rows)
