"""Compute classification metrics from weighted counts, which may be those of single rows or of rules."""

from collections.abc import Sequence

import numpy as np

from sparkred.results.classification import ClassificationMetrics, ClassMetrics

NO_PREDICTION = -1
TIE_DECIMALS = 12  # scores are rounded to this many decimals, so that rounding errors do not break ties


class ScoreRanking:
    """The weights of positive and negative rows at each distinct score, in ascending order of score.

    Both totals must be positive.

    Attributes:
        ranks: [input], the index of each input score among the distinct scores.
        positive_total: The weight of all positive rows.
        negative_total: The weight of all negative rows.
        total_weight: The weight of all rows.
        positive_fractions: [rank], the fraction of `positive_total` at each score.
        negatives_below: [rank], the fraction of `negative_total` with a lower score. Ties count half.
        weights_at_least: [rank], the weight of all rows with this score or a higher one.
        precisions: [rank], the fraction of `weights_at_least` that is positive.
    """

    def __init__(self, scores: np.ndarray, positive_weights: np.ndarray, negative_weights: np.ndarray) -> None:
        """Rank `scores`, each of which has the given weights of positive and negative rows, not both 0."""
        _, self.ranks = np.unique(scores.round(TIE_DECIMALS), return_inverse=True)
        positives = np.bincount(self.ranks, positive_weights)
        negatives = np.bincount(self.ranks, negative_weights)
        self.positive_total = positives.sum()
        self.negative_total = negatives.sum()
        self.total_weight = self.positive_total + self.negative_total
        self.positive_fractions = positives / self.positive_total
        self.negatives_below = (negatives.cumsum() - negatives / 2) / self.negative_total
        self.weights_at_least = np.cumsum((positives + negatives)[::-1])[::-1]
        self.precisions = np.cumsum(positives[::-1])[::-1] / self.weights_at_least

    @property
    def roc_auc(self) -> float:
        """The probability that a positive row has a higher score than a negative one. Ties count half."""
        return float(self.positive_fractions @ self.negatives_below)

    @property
    def average_precision(self) -> float:
        """The mean, over the positive rows, of the precision of a threshold at the row's score."""
        return float(self.positive_fractions @ self.precisions)


def find_positive_class(class_totals: np.ndarray) -> int | None:
    """Return the index of the smaller of two `class_totals`, 1 for a tie, or None unless two classes have rows."""
    if len(class_totals) != 2 or not class_totals.all():
        return None
    return 0 if class_totals[0] < class_totals[1] else 1


def rank_classes(scores: np.ndarray, row_weights: np.ndarray) -> dict[int, ScoreRanking]:
    """Rank each class against all others, by class index. A class is omitted if it has no rows, or all of them.

    `scores` and `row_weights` are [segment, class], and every segment must have a positive weight.
    """
    present_classes = np.flatnonzero(row_weights.any(0)).tolist()
    if len(present_classes) < 2:
        return {}
    segment_weights = row_weights.sum(1)
    return {
        index: ScoreRanking(scores[:, index], row_weights[:, index], segment_weights - row_weights[:, index])
        for index in present_classes
    }


def _average_over_folds(
    metric_name: str, fold_rankings: Sequence[dict[int, ScoreRanking]], class_indices: Sequence[int]
) -> float | None:
    """Average `metric_name` over `class_indices` in each fold, and then over the folds by weight. None if undefined."""
    fold_means = []
    fold_weights = []
    for rankings_by_class in fold_rankings:
        rankings = [rankings_by_class[index] for index in class_indices if index in rankings_by_class]
        if rankings:
            fold_means.append(np.mean([getattr(ranking, metric_name) for ranking in rankings]))
            fold_weights.append(rankings[0].total_weight)
    return float(np.average(fold_means, weights=fold_weights)) if fold_means else None


def compute_classification_metrics(
    class_names: Sequence[str],
    row_weights: np.ndarray,
    predictions: np.ndarray,
    scores: np.ndarray | None = None,
    fold_ids: np.ndarray | None = None,
) -> ClassificationMetrics | None:
    """Compute the metrics of a classifier from its segments, or return None if they contain no rows.

    A *segment* is a set of rows with one prediction and one score for each class: a single row, or those that a rule
    decides.

    Args:
        class_names: The name of each class.
        row_weights: [segment, class], the number of rows, or the sum of their weights.
        predictions: [segment], the index of the predicted class, or `NO_PREDICTION`.
        scores: [segment, class], the predicted probabilities. Default: the class fractions of `row_weights`.
        fold_ids: [segment], the fold. Scores are ranked only within a fold, because two models need not be calibrated
            alike, and folds are averaged by their weight. Default: one fold.
    """
    segment_weights = row_weights.sum(1)
    nonempty_mask = segment_weights > 0
    if not nonempty_mask.any():
        return None
    if scores is None:
        scores = row_weights / np.where(nonempty_mask, segment_weights, 1)[:, None]
    if fold_ids is None:
        fold_ids = np.zeros(len(predictions), int)
    fold_masks = [nonempty_mask & (fold_ids == fold) for fold in np.unique(fold_ids)]
    fold_rankings = [rank_classes(scores[mask], row_weights[mask]) for mask in fold_masks]

    def sum_by_prediction(weights: np.ndarray) -> np.ndarray:
        """Return the sum of `weights` for each predicted class, followed by that for `NO_PREDICTION`."""
        sums = np.zeros(len(class_names) + 1, weights.dtype)
        np.add.at(sums, predictions, weights)
        return sums

    predicted_totals = sum_by_prediction(segment_weights).tolist()
    by_class = []
    confusion_matrix = {}
    for index, name in enumerate(class_names):
        confusion_row = sum_by_prediction(row_weights[:, index])
        actual_total = confusion_row.sum().item()
        correct_total = confusion_row[index].item()
        class_metrics = ClassMetrics(
            label=name,
            rows=actual_total,
            predicted=predicted_totals[index],
            unclassified=confusion_row[NO_PREDICTION].item(),
            recall=correct_total / actual_total if actual_total else None,
            precision=correct_total / predicted_totals[index] if predicted_totals[index] else None,
            roc_auc=_average_over_folds("roc_auc", fold_rankings, [index]),
            average_precision=_average_over_folds("average_precision", fold_rankings, [index]),
        )
        by_class.append(class_metrics)
        confusion_matrix[name] = {
            class_names[predicted]: confusion_row[predicted].item()
            for predicted in np.flatnonzero(confusion_row[:NO_PREDICTION]).tolist()
        }

    class_totals = [entry.rows for entry in by_class]
    positive_index = find_positive_class(np.array(class_totals))
    averaged_classes = range(len(class_names)) if positive_index is None else [positive_index]
    return ClassificationMetrics(
        roc_auc=_average_over_folds("roc_auc", fold_rankings, averaged_classes),
        average_precision=_average_over_folds("average_precision", fold_rankings, averaged_classes),
        positive_class=None if positive_index is None else class_names[positive_index],
        accuracy=sum(confusion_matrix[name].get(name, 0) for name in class_names) / sum(class_totals),
        majority_accuracy=max(class_totals) / sum(class_totals),
        by_class=by_class,
        confusion_matrix=confusion_matrix,
    )
