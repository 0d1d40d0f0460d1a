"""The record of a drift finding, and the printed form of findings and thresholds."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from sparkred.options.drift import DriftThresholds
from sparkred.results.base import ResultRecord
from sparkred.results.formatting import DisplaySection, DisplayTable, format_names

DRIFT_MESSAGE_TEMPLATES = {
    "missing": "{current} of its values are missing, compared with {baseline}",
    "range": "{current} of its values lie far outside its range",
    "scale": "its values have shrunk to {current} of their usual size",
    "placeholder": "{current} of its values look like a sentinel for missing data",
    "categories": "{current} of its values are new categories",
    "labels": "a class has {current} of the new labels, compared with {baseline}",
}


@dataclass(frozen=True)
class DriftAlert(ResultRecord):
    """One difference between a batch and the baseline, which is the table at the last fit or refit.

    Attributes:
        column: The column that drifted.
        kind: The type of drift.

            - `missing`: the fraction of missing values changed.
            - `range`: values lie outside the baseline's range by more than a fifth of its width.
            - `scale`: values are below a twentieth of their usual size.
            - `placeholder`: an isolated value far from all stored ones looks like a sentinel, such as -999.
            - `categories`: the batch has categories that the state has never had.
            - `labels`: the class distribution changed.
        before: The fraction of values concerned in the baseline. For `scale`, it is 1.
        now: The same fraction in the batch. For `scale`, it is the size of the values relative to the baseline.
        values: The categories, class, sentinel values or range concerned. The history does not keep this field.
        score: The difference between `now` and `before`, from 0 to 1, without the part that is expected, for example
            because labels arrive late. None if a release before 0.3.0 recorded the alert.
        threshold: The score from which this kind of drift is reported for the column, or None if `score` is.
    """

    column: str
    kind: str
    before: float
    now: float
    values: list[Any] = field(default_factory=list)
    score: float | None = None
    threshold: float | None = None

    @property
    def message(self) -> str:
        """A description of the drift, as a clause about the column."""
        template = DRIFT_MESSAGE_TEMPLATES[self.kind]
        message = template.format(baseline=f"{100 * self.before:.3g}%", current=f"{100 * self.now:.3g}%")
        separator = " to " if self.kind in ("range", "scale") else ", "
        values = separator.join(map(str, self.values))
        return f"{message}: {values}" if values else message


def format_thresholds(thresholds: DriftThresholds) -> str:
    """Format `thresholds` as entries of the option `drift_threshold`."""
    return format_names((f"{target}={threshold}" for target, threshold in thresholds.items()), None)


def describe_thresholds(thresholds: DriftThresholds) -> str:
    """Return a paragraph that lists a state's `thresholds`, or "" if it has none."""
    return f"The state has these drift thresholds: {format_thresholds(thresholds)}." if thresholds else ""


def build_drift_sections(alerts: Sequence[DriftAlert]) -> list[DisplaySection]:
    """Build the table of `alerts`, and the paragraphs that say how to resolve them."""
    if not alerts:
        return ["No drift was detected."]
    rows = [(alert.column, alert.kind, alert.score, alert.threshold, alert.message) for alert in alerts]
    sections: list[DisplaySection] = [
        DisplayTable("Drift", ["column", "kind", "score", "threshold", "in this batch"], rows),
        "If the data is correct, run `sparkred refit` once the batch is committed, to make it the new baseline. "
        "If a column varies this much, set --drift-threshold above its score, or name it in --drift-ignore.",
    ]
    if any(alert.kind == "placeholder" for alert in alerts):
        sections.append(
            "Run `sparkred refit --missing COLUMN=VALUE` to read a sentinel as missing, in later batches too."
        )
    return sections
