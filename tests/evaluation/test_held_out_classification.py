"""The metrics by class that `evaluate` reports for held-out rows."""

import numpy as np
import pandas as pd
import pytest
from evaluation_support import make_rare_class_table, make_visits_table
from sklearn import metrics as reference

import sparkred
from sparkred.evaluation import cross_validation


@pytest.fixture
def recorded_predictions(monkeypatch):
    """Return a dict that collects `(test_rows, predictions)` for each fold, by model name and number of columns."""
    folds_by_fit = {}
    fit_predict_models = cross_validation.fit_predict_models

    def record_predictions(training_rows, test_rows, columns, seed, model_names, *arguments):
        all_predictions = list(fit_predict_models(training_rows, test_rows, columns, seed, model_names, *arguments))
        for model_name, predictions in zip(model_names, all_predictions, strict=True):
            folds_by_fit.setdefault((model_name, len(columns)), []).append((test_rows, predictions))
        return all_predictions

    monkeypatch.setattr(cross_validation, "fit_predict_models", record_predictions)
    return folds_by_fit


def make_noisy_visits_table(thresholds):
    """Return visits whose class is the interval of `thresholds` that contains `x` plus noise, with weights `w`."""
    visits = make_visits_table()
    rng = np.random.default_rng(1)
    class_indices = np.digitize(visits.x + rng.normal(0, 0.5, len(visits)), thresholds)
    return visits.assign(y=np.array(list("cba"))[class_indices], w=rng.integers(1, 4, len(visits)))


def assert_matches_scikit_learn(metrics, folds):
    labels = np.concatenate([test_rows.labels for test_rows, _ in folds])
    weights = np.concatenate([test_rows.weights for test_rows, _ in folds])
    predicted = np.concatenate([predictions.labels for _, predictions in folds])
    class_names = [entry.label for entry in metrics.by_class]
    matrix = [[metrics.confusion_matrix[actual].get(name, 0) for name in class_names] for actual in class_names]
    np.testing.assert_allclose(matrix, reference.confusion_matrix(labels, predicted, sample_weight=weights))
    for index, entry in enumerate(metrics.by_class):
        fold_values = [
            reference.average_precision_score(
                test_rows.labels == index,
                predictions.probabilities[:, index].round(12),
                sample_weight=test_rows.weights,
            )
            for test_rows, predictions in folds
        ]
        fold_weights = [test_rows.weights.sum() for test_rows, _ in folds]
        assert entry.average_precision == pytest.approx(np.average(fold_values, weights=fold_weights))


@pytest.mark.parametrize(
    ("thresholds", "options"),
    [
        ([1], {"group": "person"}),
        ([1], {"time": "day", "weight": "w"}),
        ([0, 1], {"test": make_noisy_visits_table([0, 1])[200:], "weight": "w"}),
    ],
    ids=["group", "time", "test"],
)
def test_evaluate_reports_metrics_by_class_of_held_out_predictions(recorded_predictions, thresholds, options):
    table = make_noisy_visits_table(thresholds)[:200]
    result = sparkred.evaluate(table, label="y", top=1, folds=2, threads=1, **options)
    assert [entry.label for entry in result.metrics.by_class] == sorted(set(table.y))
    assert_matches_scikit_learn(result.metrics, recorded_predictions["boosting", 1])
    assert_matches_scikit_learn(result.rule_metrics, recorded_predictions["rules", result.attributes])
    for name in ("roc_auc", "average_precision", "accuracy"):
        assert result.metrics[name] == pytest.approx(result.main_model_score.chosen[name])
        assert result.rule_metrics[name] == pytest.approx(result.scores[-1].all[name])


def test_evaluate_sample_scales_confusion_matrix_to_whole_table():
    table = make_rare_class_table()
    result = sparkred.evaluate(table, label="y", top=1, folds=2, max_rows=400, threads=1)
    assert {entry.label: entry.rows for entry in result.metrics.by_class} == pytest.approx(dict(table.y.value_counts()))
    assert "Confusion matrix of boosting on held-out rows, scaled up from a sample" in repr(result)


def test_evaluate_rare_class_prints_recall_before_accuracy_and_never_accuracy_without_baseline():
    result = sparkred.evaluate(make_rare_class_table(), label="y", top=1, folds=2, threads=1)
    lines = repr(result).splitlines()
    assert "The class fraud is never predicted, so its recall is 0%." in lines[:4]
    assert any("pass class_weight='balanced'" in line for line in lines)
    accuracy_lines = [line for line in lines if "accuracy" in line.lower().replace("balanced accuracy", "")]
    assert len(accuracy_lines) == 3
    assert all("largest class" in line for line in accuracy_lines)


def get_rare_class(metrics):
    return next(entry for entry in metrics.by_class if entry.label == "fraud")


@pytest.mark.parametrize(
    ("options", "flags_by_boosting", "flags_by_rules"),
    [
        ({}, False, True),
        ({"class_weight": {"fraud": 1}}, False, False),
        ({"class_weight": "fraud=15"}, True, True),
        ({"class_weight": "balanced"}, True, True),
        ({"class_weight": "balanced", "max_rows": 600}, True, True),
    ],
)
def test_evaluate_flags_risky_segment_according_to_class_weight(options, flags_by_boosting, flags_by_rules):
    table = make_rare_class_table().drop(columns="x")
    segment_recall = (table.segment[table.y == "fraud"] == "a").mean()
    result = sparkred.evaluate(table, label="y", top=1, folds=2, threads=1, **options)
    assert get_rare_class(result.metrics).recall == pytest.approx(segment_recall * flags_by_boosting, abs=0.02)
    assert get_rare_class(result.rule_metrics).recall == pytest.approx(segment_recall * flags_by_rules, abs=0.02)


def test_evaluate_learns_rules_when_some_rows_have_no_group():
    table = make_visits_table(120).astype({"person": "Int64"})
    table.loc[:30, "person"] = None
    assert sparkred.evaluate(table, label="y", group="person", top=1, folds=2, threads=1).rule_metrics.accuracy > 0.9


def test_evaluate_regression_target_has_no_metrics_by_class():
    table = pd.DataFrame({"x": np.arange(40) / 7, "y": np.arange(40) / 3})
    result = sparkred.evaluate(table, label="y", folds=2, threads=1)
    assert result.metrics is result.rule_metrics is None
    assert "recall" not in repr(result)
