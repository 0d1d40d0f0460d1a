"""The held-out scores of models, with their standard errors."""

import math
from dataclasses import dataclass, field

from sparkred.results.base import ResultRecord

METRIC_DISPLAY_NAMES = {
    "roc_auc": "ROC AUC",
    "average_precision": "average precision",
    "balanced_accuracy": "balanced accuracy",
    "log_loss": "log loss",
    "accuracy": "accuracy",
    "r2": "R²",
    "mean_absolute_error": "mean absolute error",
}
LOSS_METRICS = ("log_loss", "mean_absolute_error")
SCORE_DECIMALS = 3


def format_score(value: float, error: float, signed: bool = False, decimals: int = SCORE_DECIMALS) -> str:
    """Format `value` ± its standard `error`. With `signed`, a positive value gets a plus sign."""
    sign = "+" if signed else ""
    return f"{value:{sign}z,.{decimals}f} ± {error:,.{decimals}f}"


@dataclass(frozen=True, kw_only=True)
class EvaluationMetrics(ResultRecord):
    """The held-out scores of one model on one list of columns, or the differences between two such lists.

    A metric that does not apply to the label is None. Differences are paired by row, so they are often more precise
    than either score.

    Attributes:
        roc_auc: The area under the ROC curve, computed within each fold. For more than two classes, it is the
            one-vs-rest mean.
        average_precision: The average precision, computed within each fold. It is that of the rarer of two classes,
            or the one-vs-rest mean of more.
        balanced_accuracy: The mean recall of the classes, with the model predicting as if all classes were equally
            frequent.
        log_loss: The log loss in nats. 1% of each probability is distributed by class frequency, so it is finite.
        accuracy: The fraction of correct predictions. It favors the largest class.
        r2: The fraction of the held-out variance of a regression target that the model explains.
        mean_absolute_error: The mean absolute error, in the units of the regression target.
        errors: The standard error of each metric that applies, by name. A group, or a row with its duplicates, counts
            as one observation.
        folds: The accuracy in each fold, or R² for a regression target.
    """

    roc_auc: float | None = None
    average_precision: float | None = None
    balanced_accuracy: float | None = None
    log_loss: float | None = None
    accuracy: float | None = None
    r2: float | None = None
    mean_absolute_error: float | None = None
    errors: dict[str, float] = field(default_factory=dict)
    folds: list[float | None]

    def format_metric(self, metric: str, signed: bool = False) -> str:
        """Format the field `metric` with its standard error. With `signed`, a positive value gets a plus sign."""
        error = self.errors[metric]
        decimals = SCORE_DECIMALS
        if metric == "mean_absolute_error" and error > 0:
            # This metric has the label's scale, so show two significant digits of its standard error.
            decimals = max(0, 1 - math.floor(math.log10(error)))
        return format_score(self[metric], error, signed, decimals)


@dataclass(frozen=True)
class ModelScore(ResultRecord):
    """The scores of one model on the selected columns, on all columns, and on the rival list.

    The rival list is a fixed list of columns to compare with, passed as `attributes`. Without it, the three fields
    that refer to it are None.

    Attributes:
        classifier: The name of the model, even if it is a regressor.
        chosen: The scores on the columns that the method selected in each fold.
        all: The scores on all columns.
        chosen_minus_all: The differences between `chosen` and `all`.
        rival: The scores on the rival list.
        rival_minus_all: The differences between `rival` and `all`.
        chosen_minus_rival: The differences between `chosen` and `rival`.
    """

    classifier: str
    chosen: EvaluationMetrics
    all: EvaluationMetrics
    chosen_minus_all: EvaluationMetrics
    rival: EvaluationMetrics | None = None
    rival_minus_all: EvaluationMetrics | None = None
    chosen_minus_rival: EvaluationMetrics | None = None


@dataclass(frozen=True)
class ScoreCurvePoint(ResultRecord):
    """The primary metric of the main model, on a prefix of each fold's selected columns.

    Attributes:
        columns: The length of the prefix. A fold that selected fewer columns uses all of them.
        score: The value of the primary metric.
        standard_error: The standard error of `score`.
        difference: `score` minus the score on all columns.
        difference_error: The standard error of `difference`.
    """

    columns: int
    score: float
    standard_error: float
    difference: float
    difference_error: float
