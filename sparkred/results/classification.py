"""The metrics of a classifier, by class and overall. `model/metrics.py` computes them."""

from dataclasses import dataclass

from sparkred.results.base import ResultRecord
from sparkred.results.formatting import DisplaySection, DisplayTable, format_percent

RowWeight = int | float  # a number of rows, or the sum of their weights
MAX_CLASSES_SHOWN = 30
MAX_MATRIX_CLASSES = 6  # with more, the confusion matrix is too wide for a terminal
MAX_CONFUSIONS_SHOWN = 10


def round_row_weight(weight: RowWeight) -> RowWeight:
    """Round `weight` for display: to an integer or, if it is between 0 and 1, to two significant digits."""
    return float(f"{weight:.2g}") if 0 < weight < 1 else round(weight)


def format_area(area: float | None) -> str:
    """Format `area`, a ROC AUC or an average precision, which is None if it is undefined."""
    return "-" if area is None else f"{area:.3f}"


@dataclass(frozen=True, kw_only=True)
class ClassMetrics(ResultRecord):
    """The metrics of one class against all others. If rows are weighted, each number of rows is a sum of weights.

    Attributes:
        label: The name of the class.
        rows: The number of rows of the class.
        predicted: The number of rows, of any class, for which the class is predicted.
        unclassified: The number of rows of the class that get no prediction, because no certain rule covers them.
        recall: The fraction of `rows` for which the class is predicted, or None if there are no such rows.
        precision: The fraction of the `predicted` rows that are of the class, or None if it is never predicted.
        roc_auc: The area under the ROC curve of the class's probability, or None if it is undefined.
        average_precision: The mean precision over all thresholds on that probability, weighted by the increase in
            recall, or None if it is undefined. Its chance level is the class's fraction of the rows.
    """

    label: str
    rows: RowWeight
    predicted: RowWeight
    unclassified: RowWeight
    recall: float | None
    precision: float | None
    roc_auc: float | None
    average_precision: float | None


@dataclass(frozen=True, kw_only=True)
class ClassificationMetrics(ResultRecord):
    """How well a classifier predicts and ranks each class.

    Attributes:
        roc_auc: The mean `roc_auc` of the classes, or None if it is undefined for all of them.
        average_precision: The `average_precision` of `positive_class` or, without one, the mean of the classes.
        positive_class: The rarer of two classes, or None for another number of classes.
        accuracy: The fraction of the rows whose class is predicted.
        majority_accuracy: The accuracy of always predicting the largest class.
        by_class: The metrics of each class.
        confusion_matrix: The number of rows by actual class, and then by predicted class. Zeros are omitted.
    """

    roc_auc: float | None
    average_precision: float | None
    positive_class: str | None
    accuracy: float
    majority_accuracy: float
    by_class: list[ClassMetrics]
    confusion_matrix: dict[str, dict[str, RowWeight]]

    @property
    def chance_average_precision(self) -> float:
        """The `average_precision` of a classifier that ignores all columns."""
        if self.positive_class is not None:
            return 1 - self.majority_accuracy
        return 1 / sum(entry.rows > 0 for entry in self.by_class)

    @property
    def focus_class(self) -> ClassMetrics:
        """The class that summaries name: `positive_class`, or else the smallest class with the lowest recall."""
        return next(entry for entry in self.list_classes_by_recall() if self.positive_class in (None, entry.label))

    def list_classes_by_recall(self) -> list[ClassMetrics]:
        """Return `by_class` in ascending order of recall and then of size, with the classes that have no rows last."""
        return sorted(self.by_class, key=lambda entry: (entry.recall is None, entry.recall, entry.rows))

    def list_frequent_errors(self) -> list[tuple[str, str, RowWeight]]:
        """Return the actual class, predicted class and rows of the largest entries off the matrix's diagonal."""
        errors = [
            (actual, predicted, weight)
            for actual, weights in self.confusion_matrix.items()
            for predicted, weight in weights.items()
            if predicted != actual
        ]
        return sorted(errors, key=lambda error: -error[2])[:MAX_CONFUSIONS_SHOWN]

    def describe_ranking(self) -> str:
        """Return a sentence on ROC AUC and average precision, or an empty string if they are undefined."""
        if self.roc_auc is None:
            return ""
        subject = "mean average precision" if self.positive_class is None else "average precision"
        class_clause = "" if self.positive_class is None else f" for {self.positive_class}"
        return (
            f"ROC AUC is {self.roc_auc:.3f} (chance 0.5), and {subject}{class_clause} is "
            f"{format_area(self.average_precision)} (chance {self.chance_average_precision:.3f})."
        )

    def describe_recall(self, prefix: str = "The class") -> str:
        """Return a sentence on the recall and precision of `focus_class`. `prefix` precedes the name of the class."""
        entry = self.focus_class
        subject = f"{prefix} {entry.label}"
        if self.positive_class is None:
            subject += ", whose recall is lowest,"
        if entry.precision is None:
            return f"{subject} is never predicted, so its recall is 0%."
        return f"{subject} has recall {format_percent(entry.recall)} and precision {format_percent(entry.precision)}."

    def describe_accuracy(self) -> str:
        """Return a sentence that compares the accuracy with the majority-class baseline."""
        return (
            f"Accuracy is {format_percent(self.accuracy)}, against {format_percent(self.majority_accuracy)} for always "
            "predicting the largest class."
        )

    def summarize_metrics(self) -> list[str]:
        """Return the sentences on recall and precision, on ranking, and on accuracy."""
        return [text for text in (self.describe_recall(), self.describe_ranking(), self.describe_accuracy()) if text]

    def _build_class_table(self, scope: str) -> DisplayTable:
        """Build the table of each class's metrics. `scope` ends its title, as in "on held-out rows"."""
        title = f"Metrics by class {scope}"
        entries = self.by_class
        if len(entries) > MAX_CLASSES_SHOWN:
            title += f" (the {MAX_CLASSES_SHOWN} of {len(entries):,} classes with the lowest recall)"
            entries = self.list_classes_by_recall()[:MAX_CLASSES_SHOWN]
        rows = [
            (
                entry.label,
                round_row_weight(entry.rows),
                format_percent(entry.recall),
                format_percent(entry.precision),
                format_area(entry.roc_auc),
                format_area(entry.average_precision),
            )
            for entry in entries
        ]
        return DisplayTable(title, ["class", "rows", "recall", "precision", "ROC AUC", "average precision"], rows)

    def _build_confusion_table(self, scope: str) -> DisplayTable:
        """Build the confusion matrix or, for many classes, a table of its largest entries off the diagonal."""
        if len(self.by_class) > MAX_MATRIX_CLASSES:
            errors = [(*classes, round_row_weight(weight)) for *classes, weight in self.list_frequent_errors()]
            return DisplayTable(f"The most frequent errors {scope}", ["class", "predicted", "rows"], errors)
        labels = [entry.label for entry in self.by_class]
        headers = ["class", *(f"predicted {label}" for label in labels)]
        has_unclassified_rows = any(entry.unclassified for entry in self.by_class)
        if has_unclassified_rows:
            headers.append("unclassified")
        rows = []
        for entry in self.by_class:
            weights = [self.confusion_matrix[entry.label].get(label, 0) for label in labels]
            if has_unclassified_rows:
                weights.append(entry.unclassified)
            rows.append((entry.label, *map(round_row_weight, weights)))
        return DisplayTable(f"Confusion matrix {scope}", headers, rows)

    def build_tables(self, scope: str) -> list[DisplaySection]:
        """Build the table of classes and the confusion matrix. `scope` ends their titles."""
        return [self._build_class_table(scope), self._build_confusion_table(scope)]
