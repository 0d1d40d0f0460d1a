"""Compute metrics of held-out predictions, with standard errors.

Each metric is a smooth function of the row weights. A row's *influence* is its first-order contribution to the metric.
Sums of influences over independent units give the variance, and two metrics on the same rows subtract row by row.
For ROC AUC this equals DeLong's variance.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from sparkred.evaluation.models import Predictions
from sparkred.evaluation.sampling import SampledRows
from sparkred.model.metrics import TIE_DECIMALS, ScoreRanking, compute_classification_metrics, rank_classes
from sparkred.results.classification import ClassificationMetrics
from sparkred.results.scores import EvaluationMetrics

# This fraction of each probability is distributed by class frequency, to keep log loss finite.
LOG_LOSS_SMOOTHING = 0.01

RowMetrics = dict[str, np.ndarray]  # by metric name: each held-out row's term, or NaN where the metric is undefined


def _compute_auc_pseudovalues(ranking: ScoreRanking, positive_mask: np.ndarray) -> np.ndarray:
    """Return one value per row whose weighted mean is the ROC AUC of `ranking`.

    A value's deviation from the AUC is proportional to the row's influence.
    """
    positives_above = 1 - (ranking.positive_fractions.cumsum() - ranking.positive_fractions / 2)  # ties count half
    positive_derivatives = (ranking.negatives_below - ranking.roc_auc) / ranking.positive_total
    negative_derivatives = (positives_above - ranking.roc_auc) / ranking.negative_total
    derivatives = np.where(positive_mask, positive_derivatives[ranking.ranks], negative_derivatives[ranking.ranks])
    return np.asarray(ranking.roc_auc + derivatives * ranking.total_weight)


def _compute_average_precision_pseudovalues(ranking: ScoreRanking, positive_mask: np.ndarray) -> np.ndarray:
    """Return one value per row whose weighted mean is the average precision of `ranking`, as for ROC AUC."""
    # A row changes the precision at every threshold up to its score. A positive row also adds a term to the mean.
    sensitivities = ranking.positive_fractions / ranking.weights_at_least
    negative_derivatives = -np.cumsum(sensitivities * ranking.precisions)
    added_term_derivatives = (ranking.precisions - ranking.average_precision) / ranking.positive_total
    positive_derivatives = np.cumsum(sensitivities * (1 - ranking.precisions)) + added_term_derivatives
    derivatives = np.where(positive_mask, positive_derivatives[ranking.ranks], negative_derivatives[ranking.ranks])
    return np.asarray(ranking.average_precision + derivatives * ranking.total_weight)


def _encode_weighted_labels(rows: SampledRows) -> np.ndarray:
    """Return an array [row, class] with the population weight of each of `rows` in the column of its class."""
    return np.asarray((rows.labels[:, None] == np.arange(rows.class_count)) * rows.population_weights[:, None])


def compute_row_metrics(
    predictions: Predictions, test: SampledRows, training: SampledRows, positive_class: int | None
) -> RowMetrics:
    """Compute each `test` row's term of each metric, from one fold's `predictions`.

    ROC AUC and average precision rank rows only within their fold, because two folds' models need not be calibrated
    alike. Balanced accuracy predicts as if all classes were equally frequent.

    Args:
        predictions: A model's predictions for `test`.
        test: The held-out rows.
        training: The rows that the model was fitted on, which give the class priors.
        positive_class: The class that ROC AUC and average precision refer to, or None for the one-vs-rest mean.
    """
    labels = test.labels
    probabilities = predictions.probabilities
    if probabilities is None:
        residuals = predictions.labels - labels
        return {"r2": residuals**2, "mean_absolute_error": np.abs(residuals)}
    priors = training.class_fractions
    priors = np.maximum(priors, priors[priors > 0].min() / 2)  # a class without training rows needs a positive prior
    rankings = rank_classes(probabilities, _encode_weighted_labels(test))

    def average_over_classes(compute_pseudovalues: Callable[[ScoreRanking, np.ndarray], np.ndarray]) -> np.ndarray:
        pseudovalues = [
            compute_pseudovalues(ranking, labels == class_index)
            for class_index, ranking in rankings.items()
            if positive_class in (None, class_index)
        ]
        return np.mean(pseudovalues, 0) if pseudovalues else np.full(len(labels), np.nan)

    true_class_probabilities = probabilities[np.arange(len(labels)), labels]
    smoothed_probabilities = (1 - LOG_LOSS_SMOOTHING) * true_class_probabilities + LOG_LOSS_SMOOTHING * priors[labels]
    return {
        "roc_auc": average_over_classes(_compute_auc_pseudovalues),
        "average_precision": average_over_classes(_compute_average_precision_pseudovalues),
        "balanced_accuracy": (probabilities / priors).round(TIE_DECIMALS).argmax(1) == labels,
        "accuracy": predictions.labels == labels,
        "log_loss": -np.log(smoothed_probabilities),
    }


def compute_held_out_classification(
    fold_predictions: Sequence[Predictions], test_sets: Sequence[SampledRows]
) -> ClassificationMetrics | None:
    """Compute the metrics by class of one classifier, from its `fold_predictions` for the rows `test_sets`."""
    return compute_classification_metrics(
        test_sets[0].class_names,
        row_weights=np.concatenate([_encode_weighted_labels(test) for test in test_sets]),
        predictions=np.concatenate([predictions.labels for predictions in fold_predictions]),
        scores=np.concatenate([predictions.probabilities for predictions in fold_predictions]),
        fold_ids=np.repeat(np.arange(len(test_sets)), [len(test.labels) for test in test_sets]),
    )


@dataclass(frozen=True)
class MetricEstimate:
    """The value of a metric, and each held-out row's influence on it."""

    value: float
    influence: np.ndarray

    def __sub__(self, other: MetricEstimate) -> MetricEstimate:
        return MetricEstimate(self.value - other.value, self.influence - other.influence)

    def compute_standard_error(self, unit_ids: np.ndarray) -> float:
        """Compute the cluster-robust standard error, where `unit_ids` numbers each row's cluster from 0."""
        unit_count = unit_ids.max() + 1
        unit_influences = np.bincount(unit_ids, self.influence)
        return float(np.sqrt((unit_influences**2).sum() * unit_count / (unit_count - 1)))


def _estimate_stratified_mean(values: np.ndarray, weights: np.ndarray, strata: np.ndarray) -> MetricEstimate | None:
    """Average the weighted means of `values` over `strata`, ignoring NaN. Return None if all `values` are NaN."""
    if np.isnan(values).all():
        return None
    weights = np.where(np.isnan(values), 0, weights)
    values = np.nan_to_num(values)
    stratum_weights = np.bincount(strata, weights)
    stratum_means = np.bincount(strata, weights * values) / stratum_weights
    influence = weights * (values - stratum_means[strata]) / stratum_weights[strata] / len(stratum_weights)
    return MetricEstimate(float(stratum_means.mean()), influence)


def _estimate_metric(
    metric_name: str, row_terms: np.ndarray, labels: np.ndarray, weights: np.ndarray
) -> MetricEstimate | None:
    """Aggregate the `row_terms` from `compute_row_metrics` into `metric_name`, or return None if it is undefined."""
    single_stratum = np.zeros(len(labels), int)
    strata = np.unique(labels, return_inverse=True)[1] if metric_name == "balanced_accuracy" else single_stratum
    mean = _estimate_stratified_mean(row_terms.astype(float), weights, strata)
    if metric_name != "r2":
        return mean
    squared_deviations = (labels - np.average(labels, weights=weights)) ** 2
    variance = _estimate_stratified_mean(squared_deviations, weights, single_stratum)
    if mean is None or variance is None or not np.ptp(labels):
        return None
    unexplained_fraction = mean.value / variance.value
    influence = (unexplained_fraction * variance.influence - mean.influence) / variance.value
    return MetricEstimate(1 - unexplained_fraction, influence)


@dataclass(frozen=True)
class CrossValidationScores:
    """One model's metrics over all folds, or the paired differences between two such results."""

    estimates: dict[str, MetricEstimate]
    fold_scores: list[float | None]  # each fold's accuracy, or its R² for a regression target

    @classmethod
    def from_folds(cls, fold_metrics: Sequence[RowMetrics], test_sets: Sequence[SampledRows]) -> CrossValidationScores:
        """Pool the `fold_metrics` of the held-out rows `test_sets`. Undefined metrics are omitted."""
        labels = np.concatenate([test.labels for test in test_sets])
        weights = np.concatenate([test.population_weights for test in test_sets])
        estimates = {}
        for metric_name in fold_metrics[0]:
            row_terms = np.concatenate([row_metrics[metric_name] for row_metrics in fold_metrics])
            estimate = _estimate_metric(metric_name, row_terms, labels, weights)
            if estimate is not None:
                estimates[metric_name] = estimate
        fold_metric_name = "accuracy" if test_sets[0].class_count else "r2"
        fold_estimates = [
            _estimate_metric(fold_metric_name, row_metrics[fold_metric_name], test.labels, test.population_weights)
            for row_metrics, test in zip(fold_metrics, test_sets, strict=True)
        ]
        return cls(estimates, [None if estimate is None else estimate.value for estimate in fold_estimates])

    def __sub__(self, other: CrossValidationScores) -> CrossValidationScores:
        estimates = {name: estimate - other.estimates[name] for name, estimate in self.estimates.items()}
        fold_scores = [
            None if score is None or other_score is None else score - other_score
            for score, other_score in zip(self.fold_scores, other.fold_scores, strict=True)
        ]
        return CrossValidationScores(estimates, fold_scores)

    def to_metrics(self, unit_ids: np.ndarray) -> EvaluationMetrics:
        """Build the result record, with standard errors that treat each unit as one case.

        `unit_ids` has the unit of each held-out row, numbered from 0, with the rows in fold order.
        """
        values = {name: estimate.value for name, estimate in self.estimates.items()}
        errors = {name: estimate.compute_standard_error(unit_ids) for name, estimate in self.estimates.items()}
        return EvaluationMetrics(**values, errors=errors, folds=self.fold_scores)
