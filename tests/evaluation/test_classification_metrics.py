"""Classification metrics from weighted counts, compared with scikit-learn's, and their printed form."""

import json

import msgspec
import numpy as np
import pytest
from sklearn import metrics as reference

from sparkred.model.metrics import NO_PREDICTION, compute_classification_metrics
from sparkred.results.classification import ClassificationMetrics
from sparkred.results.formatting import render_text


def render_metrics(metrics):
    return render_text([*metrics.summarize_metrics(), *metrics.build_tables("here")])


@pytest.mark.parametrize("class_count", [2, 3, 9])
@pytest.mark.parametrize("seed", range(4))
def test_metrics_from_weighted_segments_match_scikit_learn(class_count, seed):
    rng = np.random.default_rng(seed)
    class_names = [f"c{index}" for index in range(class_count)]
    row_weights = rng.integers(0, 4, (30, class_count)) * rng.random(class_count)
    row_weights[0] = 0
    scores = rng.integers(0, 6, row_weights.shape) / 5  # many ties
    predictions = rng.integers(0, class_count, len(scores))
    metrics = compute_classification_metrics(class_names, row_weights, predictions, scores)

    segments, labels = np.nonzero(row_weights)
    options = {"sample_weight": row_weights[segments, labels]}
    precisions, recalls, _, supports = reference.precision_recall_fscore_support(
        labels, predictions[segments], average=None, zero_division=np.nan, **options
    )
    rankings = [(labels == index, scores[segments, index]) for index in range(class_count)]
    areas = np.array([reference.roc_auc_score(*ranking, **options) for ranking in rankings])
    average_precisions = np.array([reference.average_precision_score(*ranking, **options) for ranking in rankings])
    expected_fields = {
        "rows": supports,
        "recall": recalls,
        "precision": precisions,
        "roc_auc": areas,
        "average_precision": average_precisions,
    }
    for name, expected_values in expected_fields.items():
        np.testing.assert_allclose(np.array([entry[name] for entry in metrics.by_class], float), expected_values)
    matrix = [[metrics.confusion_matrix[actual].get(name, 0) for name in class_names] for actual in class_names]
    np.testing.assert_allclose(matrix, reference.confusion_matrix(labels, predictions[segments], **options))
    assert metrics.accuracy == pytest.approx(reference.accuracy_score(labels, predictions[segments], **options))
    assert metrics.majority_accuracy == pytest.approx(supports.max() / supports.sum())
    averaged_classes = [supports.argmin()] if class_count == 2 else range(class_count)
    assert metrics.roc_auc == pytest.approx(areas[averaged_classes].mean())
    assert metrics.average_precision == pytest.approx(average_precisions[averaged_classes].mean())


def test_constant_classifier_reports_zero_recall_and_ranks_by_class_fractions():
    metrics = compute_classification_metrics(["fraud", "ok"], np.array([[40, 160], [8, 792]]), np.array([1, 1]))
    assert metrics.positive_class == "fraud"
    assert metrics.confusion_matrix == {"fraud": {"ok": 48}, "ok": {"ok": 952}}
    assert metrics.summarize_metrics() == [
        "The class fraud is never predicted, so its recall is 0%.",
        "ROC AUC is 0.833 (chance 0.5), and average precision for fraud is 0.175 (chance 0.048).",
        "Accuracy is 95.20%, against 95.20% for always predicting the largest class.",
    ]
    assert msgspec.convert(json.loads(json.dumps(metrics.to_dict())), ClassificationMetrics) == metrics


def test_scores_are_ranked_only_within_their_fold():
    positive_scores = np.array([0.1, 0.2, 0.8, 0.9])
    scores = np.column_stack([1 - positive_scores, positive_scores])
    row_weights = np.eye(2, dtype=int)[[0, 1, 0, 1]]
    metrics = compute_classification_metrics(["a", "b"], row_weights, scores.argmax(1), scores, np.array([0, 0, 1, 1]))
    assert metrics.roc_auc == metrics.average_precision == 1


def test_rows_without_prediction_lower_recall_but_not_precision():
    row_weights = np.array([[3, 0], [0, 4], [1, 2]])
    metrics = compute_classification_metrics(["a", "b"], row_weights, np.array([0, 1, NO_PREDICTION]))
    assert (metrics.by_class[0].recall, metrics.by_class[0].precision) == (0.75, 1)
    assert metrics.accuracy == 0.7
    assert "predicted b  unclassified" in render_metrics(metrics)


def test_metrics_without_second_class_or_rows_are_undefined():
    metrics = compute_classification_metrics(["a", "b"], np.array([[3, 0]]), np.array([0]))
    assert metrics.roc_auc is metrics.average_precision is metrics.by_class[1].recall is None
    assert "ROC AUC is" not in render_metrics(metrics)
    assert compute_classification_metrics([], np.zeros((1, 0), int), np.array([0])) is None


def test_printed_metrics_of_many_classes_list_lowest_recalls_and_frequent_errors():
    row_weights = 10 * np.eye(40, dtype=int)
    row_weights[0, 39] = 7
    text = render_metrics(compute_classification_metrics([f"c{n}" for n in range(40)], row_weights, np.arange(40)))
    assert text.startswith("The class c39, whose recall is lowest, has recall 58.82% and precision 100%.")
    assert "the 30 of 40 classes with the lowest recall" in text
    assert text.splitlines()[-1].split() == ["c39", "c0", "7"]
