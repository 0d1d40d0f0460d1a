"""The result of `rules`."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from textwrap import TextWrapper
from typing import Any, override

from sparkred.results.base import ResultRecord
from sparkred.results.classification import ClassificationMetrics
from sparkred.results.columns import FitResult, build_suspects_table
from sparkred.results.domains import ColumnDomain
from sparkred.results.formatting import DisplaySection, DisplayTable, format_count, format_names, format_percent

RuleValue = bool | int | float | str  # a date or a time is an ISO 8601 string, and a duration is in days
MAX_RULES_SHOWN = 100
MAX_VALUES_SHOWN = 12
MAX_LINE_WIDTH = 70  # a condition that would make a line longer starts a new line
MAX_CONDITION_WIDTH = 82  # a single condition that is longer is wrapped
CONDITION_WRAPPER = TextWrapper(
    MAX_CONDITION_WIDTH, subsequent_indent=" " * 6, replace_whitespace=False, expand_tabs=False, break_on_hyphens=False
)
LOW_RECALL_THRESHOLD = 0.25  # below this recall of a class, the summary suggests class weights
# A rule has weakened if its confidence or probability fell by this much, and by this many standard deviations.
WEAKENED_RULE_THRESHOLD = 0.01
WEAKENED_RULE_Z_THRESHOLD = 2


@dataclass(frozen=True)
class RuleCondition(ResultRecord):
    """A condition on one attribute.

    A condition without `values`, `above` and `at_most` tests whether the value is missing or present.

    Attributes:
        attribute: The column that is tested.
        values: The categories that match, or None.
        above: The exclusive lower bound, or None. A date or a time is an ISO 8601 string, and a duration is in days.
        at_most: The inclusive upper bound in the same format, or None.
        missing: Whether the condition requires a missing value.
        integer: Whether the attribute contained only integers when the rule was learned. A range that includes one
            integer is then printed as an equality. This does not affect which values match.
    """

    attribute: str
    values: tuple[RuleValue, ...] | None = None
    above: RuleValue | None = None
    at_most: RuleValue | None = None
    missing: bool = False
    integer: bool = field(default=False, compare=False)

    def __str__(self) -> str:
        if self.values is not None:
            # Quote the values that would be ambiguous in a comma-separated list.
            categories = [repr(value) if value == "" or "," in str(value) else value for value in self.values]
            if len(categories) == 1:
                return f"{self.attribute} = {categories[0]}"
            return f"{self.attribute} in {{{format_names(categories, MAX_VALUES_SHOWN)}}}"
        if self.integer and isinstance(self.above, int) and self.at_most == self.above + 1:
            return f"{self.attribute} = {self.at_most}"
        if self.above is not None and self.at_most is not None:
            return f"{self.above} < {self.attribute} <= {self.at_most}"
        if self.at_most is not None:
            return f"{self.attribute} <= {self.at_most}"
        if self.above is not None:
            return f"{self.attribute} > {self.above}"
        return f"{self.attribute} is {'missing' if self.missing else 'present'}"


@dataclass(frozen=True)
class DecisionRule(ResultRecord):
    """A rule that predicts `label` for a row that meets all its conditions and matches no earlier rule.

    All counts refer to the labeled rows of the table. Only `weights` is weighted.

    Attributes:
        id: The rule's number, which it keeps across updates. The default rule has the id 0.
        conditions: The conditions, all of which must hold. The default rule has none.
        label: The predicted class, which has the least cost on the `decided` rows. Under unequal weights it need not be
            their largest class. It is None for the default of certain rules.
        support: The number of rows of the class `label` that match the rule, regardless of other rules.
        confidence: `support / matched`, or None if no row matches.
        matched: The number of rows of any class that match the rule, regardless of other rules.
        decided: The number of rows for which this is the first matching rule.
        probability: The fraction of the `decided` rows that have the class `label`, or None if there are none.
        classes: The number of `decided` rows in each class.
        first_probability: The `probability` at the time when the rules were last learned.
        weights: The sum of the `weight` column over the `decided` rows of each class. Empty without that option.
    """

    id: int
    conditions: list[RuleCondition]
    label: RuleValue | None
    support: int = 0
    confidence: float | None = None
    matched: int = 0
    decided: int = 0
    probability: float | None = None
    classes: dict[str, int] = field(default_factory=dict)
    first_probability: float | None = None
    weights: dict[str, float] = field(default_factory=dict)

    @property
    def class_totals(self) -> Mapping[str, float]:
        """`weights` if the rows are weighted, and otherwise `classes`."""
        return self.weights or self.classes

    @property
    def premise(self) -> str:
        """The conditions joined with "and", or "otherwise" for the default rule."""
        return " and ".join(map(str, self.conditions)) or "otherwise"

    def __str__(self) -> str:
        return f"if {self.premise} then {self.label}" if self.conditions else f"otherwise {self.label}"


def _wrap_premise(rule: DecisionRule) -> list[str]:
    """Split the conditions of `rule` into lines, breaking between conditions where possible."""
    lines = [str(rule.conditions[0]) if rule.conditions else rule.premise]
    for condition in rule.conditions[1:]:
        clause = f"and {condition}"
        if len(lines[-1]) + len(clause) < MAX_LINE_WIDTH:
            lines[-1] += f" {clause}"
        else:
            lines.append(f"  {clause}")
    return [wrapped_line for line in lines for wrapped_line in CONDITION_WRAPPER.wrap(line)]


def build_rule_sections(title: str, rules: Sequence[DecisionRule]) -> list[DisplaySection]:
    """Build a table of the first `MAX_RULES_SHOWN` of `rules` under `title`. A long rule spans several rows."""
    rows: list[Sequence[Any]] = []
    for rule in rules[:MAX_RULES_SHOWN]:
        first_line, *continuation_lines = _wrap_premise(rule)
        statistics = (rule.decided, format_percent(rule.probability), rule.support, format_percent(rule.confidence))
        rows.append((rule.id, first_line, str(rule.label), *statistics))
        rows.extend(("", line, "", "", "", "", "") for line in continuation_lines)
    headers = ["rule", "if", "then", "decided", "probability", "support", "confidence"]
    sections: list[DisplaySection] = [DisplayTable(title, headers, rows)]
    omitted_count = len(rules) - MAX_RULES_SHOWN
    if omitted_count > 0:
        sections.append(f"The --json output has {format_count(omitted_count, 'more rule')}.")
    return sections


@dataclass(frozen=True, repr=False, kw_only=True)
class RulesResult(FitResult):
    """The result of `rules`: an ordered list of rules, with exact counts on the whole table.

    It also has the fields of `FitResult`. `to_pandas()` has one row for each rule, including the default rule.

    Attributes:
        rules: The rules in order, without the default rule. The first rule that matches a row decides its class.
        default: The rule for rows that no other rule matches. For certain rules, its label is None.
        certain: Whether these are certain rules, which only match rows of their own class.
        accuracy: The fraction of the table's labeled rows that the rules classify correctly. It is measured on the
            training rows; `evaluate` measures it on held-out rows.
        metrics: Recall and precision by class, the confusion matrix, ROC AUC and average precision, also on the
            training rows. They are weighted by the `weight` column, but not by `class_weights`.
        class_weights: The cost of misclassifying a row of each class. Empty if no class weights apply.
        auto_balanced: Whether the rules were learned with balanced class weights because they would otherwise
            predict one class for every row.
        uncovered: The labeled rows that no certain rule covers, as ids or as 0-based positions.
        sampled_rows: The number of rows that the rules were learned from.
        learnt_from: The number of rows in each class at the time when the rules were last learned.
        next_id: The id that the next new rule will get.
        types: The Arrow type name of each attribute and of the label.
        units: The unit, such as `%` or `kg`, of each column that was parsed from text to numbers.
        from_text: Whether the column types were inferred from a text format.
        domains: The training values of each tested column, to which `predict` matches new values.
    """

    rules: list[DecisionRule]
    default: DecisionRule
    certain: bool
    accuracy: float | None
    metrics: ClassificationMetrics | None = None
    class_weights: dict[str, float] = field(default_factory=dict)
    auto_balanced: bool = False
    uncovered: list[Any] = field(default_factory=list)
    sampled_rows: int
    learnt_from: dict[str, int]
    next_id: int
    types: dict[str, str]
    units: dict[str, str]
    from_text: bool
    domains: dict[str, ColumnDomain] = field(default_factory=dict)

    @property
    def chosen(self) -> list[str]:
        """The attributes that the rules test, in order of first use."""
        return list(dict.fromkeys(condition.attribute for rule in self.rules for condition in rule.conditions))

    @property
    def all_rules(self) -> list[DecisionRule]:
        """The rules, followed by the default rule."""
        return [*self.rules, self.default]

    @override
    def to_records(self) -> Sequence[dict[str, Any]]:
        field_names = ("label", "decided", "probability", "support", "confidence")
        return [
            {"id": rule.id, "if": rule.premise, **{name: rule[name] for name in field_names}} for rule in self.all_rules
        ]

    def summarize_rules(self) -> list[str]:
        """Return paragraphs on the list's size, and on its weights and metrics or, for certain rules, its coverage."""
        rule_count = format_count(len(self.rules), "certain rule" if self.certain else "rule")
        summary = (
            f"The list has {rule_count} for {self.label}, and tests {len(self.chosen):,} of "
            f"{format_count(len(self.attributes), 'attribute')}."
        )
        labeled_rows = format_count(self.labelled_rows, "labeled row")
        if self.certain:
            covered_count = self.labelled_rows - self.default.decided
            summary += f" The rules cover {covered_count:,} of {labeled_rows}."
            return [summary, self._describe_uncovered_rows()] if self.default.decided else [summary]

        if not self.rules:
            summary += " No rule improves on the default rule by more than chance."
        if self.sampled_rows < self.labelled_rows:
            summary += f" The rules were learned from a sample of {format_count(self.sampled_rows, 'row')}."
        paragraphs = [summary]
        if self.class_weights:
            paragraphs.append(self._describe_class_weights())
        if self.metrics:
            paragraphs.append(
                " ".join([f"These figures are measured {self.metrics_scope}.", *self.metrics.summarize_metrics()])
            )
            if not self.class_weights and self.rules and (self.metrics.focus_class.recall or 0) < LOW_RECALL_THRESHOLD:
                paragraphs.append(
                    "To raise the lowest recall at the expense of precision, pass --class-weight balanced."
                )
        return paragraphs

    @property
    def metrics_scope(self) -> str:
        """The rows that `metrics` is measured on, as a phrase."""
        is_weighted = any(rule.weights for rule in self.all_rules)
        return f"on the {'weighted ' if is_weighted else ''}training rows"

    def _describe_class_weights(self) -> str:
        weights = format_names([f"{name} = {weight:.3g}" for name, weight in self.class_weights.items()])
        if not self.auto_balanced:
            return f"The class weights are {weights}."
        return (
            "With equal class weights every rule would predict the same class, so the rules were learned with balanced "
            f"weights: {weights}. Set --class-weight to the actual costs."
        )

    def _describe_uncovered_rows(self) -> str:
        sentence = f"No rule covers the other {self.default.decided:,}"
        if self.uncovered:
            identifier_type = "rows (0-based)" if self.id is None else "ids"
            sentence += f": {identifier_type} {format_names(self.uncovered)}"
        return f"{sentence}."

    @override
    def build_sections(self) -> list[DisplaySection]:
        title = "Rules (the first match decides; support and confidence ignore the other rules)"
        return [
            build_suspects_table(self.suspects),
            *self.summarize_rules(),
            *(self.metrics.build_tables(self.metrics_scope) if self.metrics else ()),
            *build_rule_sections(title, self.rules if self.certain else self.all_rules),
            "" if self.certain else "Run `sparkred evaluate` to measure the same figures on held-out rows.",
            *self.build_footer_sections(),
        ]


def _is_significant_decrease(
    old_fraction: float | None, old_row_count: int, new_fraction: float | None, new_row_count: int
) -> bool:
    """Return whether a fraction of rows fell by `WEAKENED_RULE_THRESHOLD`, and by more than sampling noise."""
    old_fraction = old_fraction or 0.0
    decrease = old_fraction - (new_fraction or 0.0)
    # The binomial standard deviation, in rows, for a batch whose size is the change in the row count.
    standard_deviation = math.sqrt(abs(new_row_count - old_row_count) * old_fraction * (1 - old_fraction))
    exceeds_noise = decrease * new_row_count > WEAKENED_RULE_Z_THRESHOLD * standard_deviation
    return decrease >= WEAKENED_RULE_THRESHOLD and exceeds_noise


def _has_weakened(old: DecisionRule, new: DecisionRule) -> bool:
    """Return whether a rule's confidence or probability fell significantly from `old` to `new`."""
    lost_confidence = _is_significant_decrease(old.confidence, old.matched, new.confidence, new.matched)
    lost_probability = _is_significant_decrease(old.probability, old.decided, new.probability, new.decided)
    return lost_confidence or lost_probability


def diff_rules(before: RulesResult, after: RulesResult) -> dict[str, Any]:
    """Compare the rules of `before` and `after`, which are matched by id and label.

    Returns:
        The `VersionResult` fields `weakened`, `came` (the added rules) and `went` (the removed rules).
    """
    old_rules = {(rule.id, rule.label): rule for rule in before.all_rules}
    new_rules = {(rule.id, rule.label): rule for rule in after.all_rules}
    return {
        "weakened": [
            rule for key, rule in new_rules.items() if key in old_rules and _has_weakened(old_rules[key], rule)
        ],
        "came": [rule for key, rule in new_rules.items() if key not in old_rules],
        "went": [rule for key, rule in old_rules.items() if key not in new_rules],
    }
