"""Feature encoding, the models that `evaluate` fits, and their metrics with standard errors."""

import numpy as np
import pandas as pd
import pytest
from evaluation_support import make_sampled_rows, predict_training_labels
from sklearn import metrics
from sklearn.naive_bayes import GaussianNB

import sparkred
from sparkred.evaluation import models
from sparkred.evaluation.features import MAX_CATEGORIES, encode_features
from sparkred.evaluation.metrics import LOG_LOSS_SMOOTHING, CrossValidationScores, compute_row_metrics


def test_encode_features_fits_encoding_on_training_rows_only():
    training_rows = make_sampled_rows([0, 1, 0, 1], ["x"], x=[1, 2, np.nan, 4], category=[0, 1, 1, np.nan])
    typical_row = make_sampled_rows([0], ["x"], x=[2], category=[0])
    outlier_row = make_sampled_rows([0], ["x"], x=[np.inf], category=[7])
    typical_features = encode_features(training_rows, typical_row, ["x", "category"])
    outlier_features = encode_features(training_rows, outlier_row, ["x", "category"])
    assert np.array_equal(typical_features.design_matrix[:4], outlier_features.design_matrix[:4])
    assert np.isfinite(outlier_features.design_matrix).all()
    assert outlier_features.category_codes[4, -1] == 0


def test_encode_features_limits_one_hot_columns_to_max_categories():
    rows = make_sampled_rows([0, 1] * 250, category=range(500))
    assert encode_features(rows, rows, ["category"]).design_matrix.shape == (1000, MAX_CATEGORIES + 1)


def test_models_learn_from_missingness_and_predict_majority_class_without_columns():
    rows = make_sampled_rows([0] * 20 + [1] * 10, ["x"], x=[1, 2] * 10 + [np.nan] * 10)
    assert all((predictions == rows.labels).all() for predictions in predict_training_labels(rows, ["x"]))
    assert not np.any(predict_training_labels(rows, []))


def test_naive_bayes_applies_class_prior_once_for_mixed_column_types():
    rng = np.random.default_rng(3)
    labels = (np.arange(200) < 40).astype(int)
    rows = make_sampled_rows(labels, ["x"], x=rng.normal(1.5 * labels), uninformative=np.arange(200) % 2)
    numeric_values = encode_features(rows, rows, ["x"]).numeric_values[:200]
    expected = GaussianNB(var_smoothing=models.VARIANCE_SMOOTHING).fit(numeric_values, labels).predict(numeric_values)
    [actual] = predict_training_labels(rows, ["x", "uninformative"], ["naive Bayes"])
    assert expected.sum() > 10
    assert np.array_equal(actual, expected)


def compute_sklearn_metrics(predictions, labels, weights, class_fractions):
    """Return scikit-learn's metrics by name. `predictions` is [row] for regression, or [row, class] probabilities."""
    if predictions.ndim == 1:
        return {
            "r2": metrics.r2_score(labels, predictions, sample_weight=weights),
            "mean_absolute_error": metrics.mean_absolute_error(labels, predictions, sample_weight=weights),
        }
    one_vs_rest_aucs = [
        metrics.roc_auc_score(labels == class_index, probabilities, sample_weight=weights)
        for class_index, probabilities in enumerate(predictions.T)
    ]
    average_precisions = [
        metrics.average_precision_score(labels == class_index, probabilities, sample_weight=weights)
        for class_index, probabilities in enumerate(predictions.T)
    ]
    prior_corrected_classes = (predictions / class_fractions).argmax(1)
    smoothed_probabilities = (1 - LOG_LOSS_SMOOTHING) * predictions + LOG_LOSS_SMOOTHING * class_fractions
    return {
        "roc_auc": np.mean(one_vs_rest_aucs),
        "average_precision": average_precisions[1] if len(class_fractions) == 2 else np.mean(average_precisions),
        "accuracy": metrics.accuracy_score(labels, predictions.argmax(1), sample_weight=weights),
        "balanced_accuracy": metrics.balanced_accuracy_score(labels, prior_corrected_classes, sample_weight=weights),
        "log_loss": metrics.log_loss(labels, smoothed_probabilities, sample_weight=weights),
    }


def make_noisy_predictions(rng, labels, class_count):
    """Return predictions that correlate with `labels`: values if `class_count` is 0, and otherwise probabilities."""
    if not class_count:
        return labels + rng.normal(size=len(labels))
    # Small integers yield few distinct probabilities, so that ties occur.
    class_scores = rng.integers(1, 4, (len(labels), class_count)) + np.eye(class_count)[labels]
    return (class_scores / class_scores.sum(1, keepdims=True)).round(12)


def score_predictions(values, rows):
    """Score `values`, which are probabilities or regression predictions for `rows`. Of two classes, 1 is positive."""
    predictions = models.Predictions(values.argmax(1), values) if rows.class_count else models.Predictions(values)
    row_metrics = compute_row_metrics(predictions, rows, rows, 1 if rows.class_count == 2 else None)
    return CrossValidationScores.from_folds([row_metrics], [rows])


@pytest.mark.parametrize("class_count", [0, 2, 3])
def test_metrics_match_sklearn_and_standard_errors_match_infinitesimal_jackknife(class_count):
    """Check the metrics of one model, and its differences from a second. A `class_count` of 0 means regression."""
    rng = np.random.default_rng(class_count)
    group_ids = np.arange(60) % 12
    labels = rng.integers(class_count, size=60) if class_count else rng.normal(size=60)
    rows = make_sampled_rows(labels, population_weights=rng.uniform(1, 3, 60))
    class_fractions = rows.class_fractions if class_count else None
    first_predictions = make_noisy_predictions(rng, labels, class_count)
    second_predictions = make_noisy_predictions(rng, labels, class_count)
    first_scores = score_predictions(first_predictions, rows)
    second_scores = score_predictions(second_predictions, rows)

    def compute_expected_metrics(weights):
        first_metrics = pd.Series(compute_sklearn_metrics(first_predictions, labels, weights, class_fractions))
        second_metrics = pd.Series(compute_sklearn_metrics(second_predictions, labels, weights, class_fractions))
        return pd.DataFrame({"first": first_metrics, "difference": first_metrics - second_metrics})

    expected_metrics = compute_expected_metrics(rows.population_weights)
    derivatives = []  # of each metric with respect to one group's weight, by finite differences
    for group_id in range(12):
        perturbed_weights = rows.population_weights * np.where(group_ids == group_id, 1 + 1e-6, 1)
        derivatives.append((compute_expected_metrics(perturbed_weights) - expected_metrics) / 1e-6)
    expected_errors = (sum(derivative**2 for derivative in derivatives) * 12 / 11) ** 0.5
    for column, scores in {"first": first_scores, "difference": first_scores - second_scores}.items():
        actual = scores.to_metrics(group_ids)
        assert {metric: actual[metric] for metric in actual.errors} == pytest.approx(expected_metrics[column].to_dict())
        assert actual.errors == pytest.approx(expected_errors[column].to_dict(), rel=1e-3)


@pytest.mark.parametrize("max_rows", [10_000, 400])
def test_evaluate_imbalanced_classes_reports_metrics_of_whole_table(max_rows, monkeypatch):
    monkeypatch.setattr(models, "BOOSTING_ROUND_COUNT", 20)
    rng = np.random.default_rng(0)
    labels = np.arange(5000) < 50
    table = {"signal": rng.normal(2.0 * labels), "noise": rng.normal(size=5000), "y": labels}
    result = sparkred.evaluate(table, label="y", top=1, attributes="noise", folds=3, max_rows=max_rows)
    score = result.main_model_score
    printed_text = repr(result)
    assert printed_text.index("ROC AUC") < printed_text.index("accuracy")
    assert score.chosen.roc_auc > 0.85 > 0.62 > score.rival.roc_auc
    assert score.chosen.balanced_accuracy > 0.72 > 0.62 > score.rival.balanced_accuracy
    assert score.chosen.errors["roc_auc"] < 0.04  # the sample contains all 50 positive rows
    # The metrics use the class fractions of the table, not those of the sample.
    assert result.majority_accuracy == pytest.approx(0.99)
    assert score.rival.accuracy == pytest.approx(0.99, abs=0.003)
    assert score.chosen.log_loss < -0.99 * np.log(0.99) - 0.01 * np.log(0.01)
    assert "the rival list, the score is better" in printed_text


def test_evaluate_applies_row_weights_to_selection_models_and_metrics():
    rng = np.random.default_rng(0)
    has_high_weight = np.arange(300) < 100
    a, b = rng.choice([-1, 1], (2, 300)) * rng.uniform(1, 2, (2, 300))
    table = {"a": a, "b": b, "w": np.where(has_high_weight, 100, 1), "y": np.where(has_high_weight, a, b) > 0}
    options = {"label": "y", "top": 1, "folds": 2}
    assert sparkred.evaluate(table, **options, ignore="w").chosen == [["b"]] * 2
    result = sparkred.evaluate(table, **options, weight="w")
    assert result.chosen == [["a"]] * 2
    assert result.main_model_score.chosen.accuracy > 0.95
    assert result.main_model_score.all.accuracy > 0.95
