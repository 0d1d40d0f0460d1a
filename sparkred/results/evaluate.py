"""The result of `evaluate`."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, override

from sparkred.results.base import CommandResult, ResultRecord, Timings
from sparkred.results.classification import ClassificationMetrics
from sparkred.results.columns import build_excluded_columns_table, build_suspects_table
from sparkred.results.formatting import DisplaySection, DisplayTable, format_cost, format_count, format_names
from sparkred.results.scores import (
    LOSS_METRICS,
    METRIC_DISPLAY_NAMES,
    EvaluationMetrics,
    ModelScore,
    ScoreCurvePoint,
    format_score,
)
from sparkred.results.tradeoff import TradeoffPoint, build_tradeoff_table

# In standard errors. Folds share training rows, so scores on pure noise often deviate by more than two.
WEAK_Z_THRESHOLD = 2
STRONG_Z_THRESHOLD = 3
MIN_VISIBLE_DIFFERENCE = 0.0005  # a smaller difference is printed as 0.000
# Class weights are suggested if a class has a lower recall than this, and less than this ratio to the largest class.
LOW_RECALL = 0.5
SMALL_CLASS_RATIO = 0.5


@dataclass(frozen=True)
class FoldInfo(ResultRecord):
    """The size of one train-test split.

    Attributes:
        training_rows: The number of labeled rows in the training set.
        test_rows: The number of labeled rows that were held out.
        since: The first held-out time if the split is by `time`, and otherwise None.
    """

    training_rows: int
    test_rows: int
    since: str | float | None


@dataclass(frozen=True, repr=False, kw_only=True)
class EvaluateResult(CommandResult):
    """The result of `evaluate`: the held-out scores of the columns that a method selects.

    `to_pandas()` has one row for each model, with columns such as `classifier`, `chosen_roc_auc`, `all_roc_auc`,
    `rival_roc_auc` and `chosen_accuracy`.

    Attributes:
        suspects: The reason for each column that could mislead a model, such as target leakage.
        method: The method that selected the columns.
        label: The name of the label column.
        metric: The name of the primary metric: `roc_auc`, `balanced_accuracy` or `r2`.
        model: The name of the main model, which `curve` and the printed summary refer to.
        scores: The scores of each model.
        metrics: The held-out recall and precision by class and confusion matrix of the main model on the selected
            columns, or None for a regression target. Its numbers of rows are weighted by `weight`, and scaled up if the
            rows were sampled.
        rule_metrics: The same for rules that are learned from all columns, or None if rules were not evaluated.
        auto_balanced_folds: The number of folds in which those rules were learned with balanced class weights, because
            they would otherwise have predicted one class for every row.
        curve: The primary metric of the main model by number of columns, at up to eight sizes.
        tradeoff: The primary metric of the main model on the selected columns and on cheaper lists, by ascending cost.
            It is empty without `costs`.
        cost: The mean cost of the selected columns over the folds, or None without `costs`.
        total_cost: The cost of all attributes, or None without `costs`.
        chosen: The selected columns, as one list for each fold.
        rival: The fixed list of columns that was passed as `attributes` for comparison, or None.
        attributes: The number of attributes.
        split: How rows were held out: `random`, `time` or `test`.
        folds: The size of each split.
        group: The column whose groups were never split between training and test rows, or None.
        repeated_rows: The number of rows that duplicate another row, and were kept on its side of each split.
        untimed_rows: The number of labeled rows that were not used, because their `time` value is missing.
        majority_accuracy: The accuracy of always predicting the largest class, or None for a regression target.
        rare_classes: The number of rows in each class that has fewer rows than there are folds. These classes are
            still evaluated, and a class of one row always counts as a misclassification.
        data: The name of the table.
        classes: The number of rows in each class. It is empty for a regression target.
        rows: The number of rows in the table.
        labelled_rows: The number of rows that have a label.
        used_labelled_rows: The number of labeled rows that the evaluation used.
        used_unlabelled_rows: The number of unlabeled rows that were available to the method.
        is_sample: Whether the evaluation used a sample, because the table exceeds `max_rows`.
        left_out: For each column that is excluded from the attributes, the reason.
        options: The options that differ from their defaults.
        read_options: The read options that differ from their defaults, including those inferred from the table.
        seconds: The elapsed time. `search` is the time that the method took to select columns.
    """

    suspects: dict[str, str]
    method: str
    label: str
    metric: str
    model: str
    scores: list[ModelScore]
    metrics: ClassificationMetrics | None = None
    rule_metrics: ClassificationMetrics | None = None
    auto_balanced_folds: int = 0
    curve: list[ScoreCurvePoint]
    tradeoff: list[TradeoffPoint] = field(default_factory=list)
    cost: float | None = None
    total_cost: float | None = None
    chosen: list[list[str]]
    rival: list[str] | None
    attributes: int
    split: str
    folds: list[FoldInfo]
    group: str | None
    repeated_rows: int
    untimed_rows: int
    majority_accuracy: float | None
    rare_classes: dict[str, int]
    data: str
    classes: dict[str, int]
    rows: int
    labelled_rows: int
    used_labelled_rows: int
    used_unlabelled_rows: int
    is_sample: bool
    left_out: dict[str, str]
    options: dict[str, Any]
    read_options: dict[str, Any] = field(default_factory=dict)
    seconds: Timings

    @property
    def main_model_score(self) -> ModelScore:
        """The entry of `scores` for the main model."""
        return next(score for score in self.scores if score.classifier == self.model)

    @property
    def chance_score(self) -> float:
        """The value of the primary metric for a model that ignores all columns."""
        return {"roc_auc": 0.5, "r2": 0}.get(self.metric, 1 / max(1, len(self.classes)))

    @property
    def fold_counts_by_column(self) -> Counter[str]:
        """The number of folds that selected each column."""
        return Counter(name for columns in self.chosen for name in columns)

    @property
    def metrics_scope(self) -> str:
        """The phrase that says which rows `metrics` and `rule_metrics` count."""
        if "weight" in self.options:
            return "on weighted held-out rows"
        total_weight = sum(entry.rows for entry in self.metrics.by_class) if self.metrics else 0
        is_scaled = round(total_weight) > sum(fold.test_rows for fold in self.folds)
        return "on held-out rows, scaled up from a sample" if is_scaled else "on held-out rows"

    def format_column_count_range(self) -> str:
        """Format the smallest and largest number of columns that a fold selected, as in "3 to 5"."""
        return _format_count_range([len(columns) for columns in self.chosen])

    @override
    def to_records(self) -> Sequence[ModelScore]:
        return self.scores

    @override
    def build_sections(self) -> list[DisplaySection]:
        fold_clause = f" in each of {len(self.folds)} folds" if len(self.folds) > 1 else ""
        return [
            build_suspects_table(self.suspects),
            f"Method {self.method} selected {self.format_column_count_range()} of "
            f"{format_count(self.attributes, 'attribute')}{fold_clause}.",
            *self.summarize_scores(),
            *self.summarize_classification(),
            *(self.metrics.build_tables(f"of {self.model} {self.metrics_scope}") if self.metrics else []),
            *self.summarize_rule_scores(),
            *self.build_score_tables(),
            self._build_curve_table(),
            *self._build_cost_sections(),
            *self._describe_selected_columns(),
            *self.describe_splits(),
            build_excluded_columns_table(self.left_out),
            self.seconds.format_summary(),
        ]

    def summarize_scores(self) -> list[str]:
        """Return paragraphs that compare the main model's primary metric with chance and with all columns.

        They also compare it with the `rival` columns, if the user passed such a list as `attributes`.
        """
        main_score = self.main_model_score
        headline = (
            f"On held-out rows, {self.model} has {METRIC_DISPLAY_NAMES[self.metric]} "
            f"{main_score.chosen.format_metric(self.metric)} with the selected columns. "
            f"The chance level is {self.chance_score:.2g}."
        )
        comparisons = [self._describe_comparison(main_score.all, main_score.chosen_minus_all, "all columns")]
        if main_score.rival and main_score.chosen_minus_rival:
            comparisons.append(
                self._describe_comparison(main_score.rival, main_score.chosen_minus_rival, "the rival list")
            )
        gain_over_chance = main_score.chosen[self.metric] - self.chance_score
        if not _is_above_margin(gain_over_chance, STRONG_Z_THRESHOLD * main_score.chosen.errors[self.metric]):
            return [headline, "That is not clearly better than chance.", *comparisons]
        return [headline, *comparisons, *self._describe_sufficient_column_count()]

    def _describe_comparison(
        self, baseline: EvaluationMetrics, differences: EvaluationMetrics, baseline_name: str
    ) -> str:
        """Return a sentence on whether the selected columns score better or worse than `baseline`."""
        difference = differences[self.metric]
        error = differences.errors[self.metric]
        direction = "better" if difference > 0 else "worse"
        if _is_above_margin(abs(difference), STRONG_Z_THRESHOLD * error):
            verdict = direction
        elif _is_above_margin(abs(difference), WEAK_Z_THRESHOLD * error):
            verdict = f"possibly {direction}"
        else:
            verdict = "not clearly different"
        return (
            f"Compared with {baseline[self.metric]:z.3f} on {baseline_name}, the score is {verdict} "
            f"({differences.format_metric(self.metric, signed=True)})."
        )

    def summarize_classification(self) -> list[str]:
        """Return the sentences on `metrics`, with the remedy if the main model misses most of a smaller class."""
        if self.metrics is None:
            return []
        sentences = self.metrics.summarize_metrics()
        focus_class = self.metrics.focus_class
        is_small_class = focus_class.rows < SMALL_CLASS_RATIO * max(entry.rows for entry in self.metrics.by_class)
        if is_small_class and (focus_class.recall or 0) < LOW_RECALL and "class_weight" not in self.options:
            sentences.append(
                f"Here {self.model} predicts the most probable class. To raise the recall of small classes at the "
                "cost of precision, pass --class-weight balanced."
            )
        return sentences

    def summarize_rule_scores(self) -> list[str]:
        """Return sentences on the rules that were learned from all columns, if rules were evaluated."""
        rule_scores = next((score.all for score in self.scores if score.classifier == "rules"), None)
        if rule_scores is None:
            return []
        comparison = (
            f"Rules learned from all columns have held-out {METRIC_DISPLAY_NAMES[self.metric]} "
            f"{rule_scores.format_metric(self.metric)}, and {self.model} has "
            f"{self.main_model_score.all[self.metric]:.3f}."
        )
        accuracy = (
            f"The accuracy of the rules is {rule_scores.format_metric('accuracy')}, against "
            f"{self.majority_accuracy or 0:.3f} for always predicting the largest class."
        )
        sentences = [comparison, accuracy]
        if self.rule_metrics:
            sentences.insert(1, self.rule_metrics.describe_recall("With the rules, the class"))
        if self.auto_balanced_folds:
            sentences.append(
                f"In {self.auto_balanced_folds} of {format_count(len(self.folds), 'fold')}, the rules were learned "
                "with balanced class weights, because they would otherwise have predicted one class for every row."
            )
        return sentences

    def _describe_sufficient_column_count(self) -> list[str]:
        """Return a paragraph on the shortest prefix of the selected columns that is sufficient, if there is one.

        A prefix is sufficient if it, and each longer one on the curve, is at most one standard error below all columns.
        """
        longest_insufficient_count = max(
            (point.columns for point in self.curve if _is_above_margin(-point.difference, point.difference_error)),
            default=0,
        )
        sufficient_points = [point for point in self.curve[:-1] if point.columns > longest_insufficient_count]
        if not sufficient_points:
            return []
        shortest = sufficient_points[0]
        difference = format_score(shortest.difference, shortest.difference_error, signed=True)
        paragraph = (
            f"Truncated to {format_count(shortest.columns, 'column')}, the list scores as well as all "
            f"{self.attributes:,} ({difference})."
        )
        best = max(self.curve, key=lambda point: point.score)
        if _is_above_margin(best.score - shortest.score, WEAK_Z_THRESHOLD * best.standard_error):
            paragraph += f" With {best.columns:,} columns, it scores higher ({best.score:.3f})."
        return [paragraph]

    def build_score_tables(self) -> list[DisplayTable]:
        """Build two tables: the primary metric of every model, and the other metrics of the main model."""
        score_fields = ["chosen", "all", "chosen_minus_all"]
        if self.rival:
            score_fields += ["rival", "chosen_minus_rival"]
        headers = [name.replace("_minus_", " - ") for name in score_fields]

        def format_row(score: ModelScore, metric: str) -> list[str]:
            return [score[name].format_metric(metric, signed="_minus_" in name) for name in score_fields]

        model_rows = [(score.classifier, *format_row(score, self.metric)) for score in self.scores]
        main_score = self.main_model_score
        metric_rows = []
        for metric, display_name in METRIC_DISPLAY_NAMES.items():
            if metric != self.metric and metric in main_score.chosen.errors:
                row_name = display_name
                if metric in LOSS_METRICS:
                    row_name += " (lower is better)"
                elif metric == "accuracy":
                    row_name += f" (largest class: {self.majority_accuracy or 0:.3f})"
                metric_rows.append((row_name, *format_row(main_score, metric)))
        metric_name = METRIC_DISPLAY_NAMES[self.metric]
        title = f"{metric_name[0].upper()}{metric_name[1:]} on held-out rows, ± one standard error"
        return [
            DisplayTable(title, ["model", *headers], model_rows),
            DisplayTable(f"Other scores of {self.model}", ["score", *headers], metric_rows),
        ]

    def _build_curve_table(self) -> DisplayTable:
        rows = [
            (
                point.columns,
                format_score(point.score, point.standard_error),
                format_score(point.difference, point.difference_error, signed=True),
            )
            for point in self.curve
        ]
        title = f"By the number of columns: {METRIC_DISPLAY_NAMES[self.metric]} of {self.model}"
        return DisplayTable(title, ["columns", "score", "minus all"], rows)

    def _build_cost_sections(self) -> list[DisplaySection]:
        if self.cost is None or self.total_cost is None:
            return []
        return [
            build_tradeoff_table(self.tradeoff, METRIC_DISPLAY_NAMES[self.metric]),
            f"The selected columns cost {format_cost(self.cost)} on average, and all attributes cost "
            f"{format_cost(self.total_cost)}.",
        ]

    def _describe_selected_columns(self) -> list[str]:
        """Return sentences that list the columns that every fold selected, and those that only some did."""
        fold_counts = self.fold_counts_by_column
        fold_count = len(self.folds)
        in_every_fold = [name for name, count in fold_counts.items() if count == fold_count]
        in_some_folds = [f"{name} ({count})" for name, count in fold_counts.most_common() if count < fold_count]
        subject = "Every fold" if fold_count > 1 else "The method"
        sentences = [f"{subject} selected these columns: {format_names(in_every_fold)}."]
        if in_some_folds:
            sentences.append(f"Only some folds selected these: {format_names(in_some_folds)}.")
        return sentences

    def describe_splits(self) -> list[str]:
        """Return a paragraph on which rows were held out, followed by the caveats that apply."""
        paragraphs = [self._describe_held_out_rows()]
        if self.group is not None:
            paragraphs.append(f"No value of {self.group} was on both sides of a split.")
        if self.repeated_rows:
            duplicates = format_count(self.repeated_rows, "duplicate row")
            paragraphs.append(f"Each split kept {duplicates} on the same side as the original.")
        if self.untimed_rows:
            paragraphs.append(f"The splits omit {format_count(self.untimed_rows, 'labeled row')} without a time.")
        if self.is_sample:
            paragraphs.append(
                f"These rows are a sample of {format_count(self.rows, 'row')} ({self.labelled_rows:,} labeled), and "
                "--max-rows sets its size. The whole table may need more columns, and may yield better models."
            )
        if self.rare_classes:
            class_sizes = format_names(f"{name} ({row_count})" for name, row_count in self.rare_classes.items())
            paragraphs.append(f"These classes have too few rows to be tested in every fold: {class_sizes}.")
        if self.rival:
            paragraphs.append("If the rival list was selected on the held-out rows, its scores are optimistic.")
        return paragraphs

    def _describe_held_out_rows(self) -> str:
        test_rows = format_count(sum(fold.test_rows for fold in self.folds), "labeled row")
        if self.split == "random":
            paragraph = f"{test_rows} were held out in turn, in {len(self.folds)} random folds."
        elif self.split == "time":
            start_time = self.folds[0].since
            start_text = f"{start_time:.15g}" if isinstance(start_time, float) else start_time
            paragraph = (
                f"{test_rows} from {start_text} on were held out, in {format_count(len(self.folds), 'fold')} "
                "trained only on earlier rows."
            )
        else:
            paragraph = f"{test_rows} of --test were held out."
        training_row_range = _format_count_range([fold.training_rows for fold in self.folds])
        paragraph += f" Each model was trained on {training_row_range} rows."
        if self.used_unlabelled_rows:
            paragraph += f" The method also used up to {format_count(self.used_unlabelled_rows, 'unlabeled row')}."
        return paragraph


def _is_above_margin(difference: float, margin: float) -> bool:
    """Return whether `difference` exceeds `margin`, and is large enough not to be printed as zero."""
    return difference > max(margin, MIN_VISIBLE_DIFFERENCE)


def _format_count_range(counts: Sequence[int]) -> str:
    """Format the range of `counts` as "3 to 5", or as one number if all are equal."""
    return " to ".join(f"{count:,}" for count in sorted({min(counts), max(counts)}))
