"""Count exactly the rows of a table that each rule matches and decides."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from functools import partial

import numpy as np

from sparkred.engine.base import Engine
from sparkred.induction.prediction import (
    ColumnTypes,
    ConditionMatcher,
    encode_dictionary,
    iter_rule_matches,
    to_rule_values,
)
from sparkred.io.dataset import Dataset, Partition, zip_with_row_offsets
from sparkred.io.types import (
    get_canonical_type,
    to_canonical_array,
)
from sparkred.preprocessing.sampling import parse_row_weights
from sparkred.results.rules import DecisionRule

TASKS_PER_BATCH_AND_THREAD = 32  # bounds the task results that the driver holds at once
MANTISSA_BITS = 53
LOW_MANTISSA_BITS = 26  # an int64 sum of either part of the mantissas cannot overflow
NO_CLASS = -1  # equals no class index


@dataclass
class RuleCounts:
    """Additive counts of labeled rows for each rule, keyed by the rule's index in its list.

    Attributes:
        matched: The rows that the rule matches, regardless of other rules.
        support: The matched rows that are of the rule's class.
        decided: The rows that the rule is the first to match, keyed by `(rule index, class name)`.
        weights: The exact sum of the row weights of the `decided` rows, with the same keys. Empty without weights.
        contradicted: The rows of other classes that would match if a missing value satisfied any condition.
    """

    matched: Counter[int] = field(default_factory=Counter)
    support: Counter[int] = field(default_factory=Counter)
    decided: Counter[tuple[int, str]] = field(default_factory=Counter)
    weights: defaultdict[tuple[int, str], Fraction] = field(default_factory=partial(defaultdict, Fraction))
    contradicted: Counter[int] = field(default_factory=Counter)

    @classmethod
    def from_rules(cls, rules: Sequence[DecisionRule]) -> RuleCounts:
        """Return the counts that are stored in `rules`. Rules do not store `contradicted`."""
        counts = cls()
        for index, rule in enumerate(rules):
            counts.matched[index] = rule.matched
            counts.support[index] = rule.support
            for class_name, row_count in rule.classes.items():
                counts.decided[index, class_name] = row_count
            for class_name, weight in rule.weights.items():
                counts.weights[index, class_name] = Fraction(weight)
        return counts

    def add_counts(self, other: RuleCounts, sign: int = 1) -> RuleCounts:
        """Add `other` to these counts in place, or subtract it if `sign` is -1, and return `self`."""
        for name, totals in vars(self).items():
            for key, value in getattr(other, name).items():
                totals[key] += sign * value
        return self

    def apply_to_rules(self, rules: Sequence[DecisionRule]) -> list[DecisionRule]:
        """Return copies of `rules` with these counts, and with the confidence and probability that follow from them."""
        class_counts_by_rule: list[dict[str, int]] = [{} for _ in rules]
        for (index, class_name), row_count in sorted((+self.decided).items()):  # unary plus drops counts <= 0
            class_counts_by_rule[index][class_name] = row_count
        counted_rules = []
        for index, (rule, class_counts) in enumerate(zip(rules, class_counts_by_rule, strict=True)):
            has_label = rule.label is not None
            support = self.support[index]
            matched = self.matched[index]
            decided = sum(class_counts.values())
            if has_label and not rule.conditions:
                # Derived from all rules, so that the default rule can change its class without a recount.
                support = sum(counts.get(str(rule.label), 0) for counts in class_counts_by_rule)
            # Stored sums are rounded, so subtracting a batch can leave a slightly negative remainder.
            weights = {name: max(0.0, float(self.weights[index, name])) for name in class_counts if self.weights}
            confidence = support / matched if has_label and matched else None
            probability = class_counts.get(str(rule.label), 0) / decided if has_label and decided else confidence
            counted_rules.append(
                DecisionRule(
                    rule.id,
                    rule.conditions,
                    rule.label,
                    support,
                    confidence,
                    matched,
                    decided,
                    probability,
                    class_counts,
                    rule.first_probability,
                    weights,
                )
            )
        return counted_rules


def _sum_exactly(values: np.ndarray) -> Fraction:
    """Sum the finite `values` without rounding, so that the result depends on neither their order nor partitions."""
    fractions, exponents = np.frexp(values)
    mantissas = np.ldexp(fractions, MANTISSA_BITS).astype(np.int64)
    total = Fraction()
    for exponent in np.unique(exponents).tolist():
        high_parts, low_parts = np.divmod(mantissas[exponents == exponent], 1 << LOW_MANTISSA_BITS)
        mantissa_sum = (int(high_parts.sum()) << LOW_MANTISSA_BITS) + int(low_parts.sum())
        total += mantissa_sum * Fraction(2) ** (exponent - MANTISSA_BITS)
    return total


def _count_partition_matches(
    rules: Sequence[DecisionRule],
    types: ColumnTypes,
    label_column: str,
    weight_column: str | None,
    count_contradictions: bool,
    partition: Partition,
) -> tuple[RuleCounts, np.ndarray]:
    """Return what `count_matches` does for one `partition`, with row indices relative to its start."""
    table = partition.read(list(types))
    class_values, class_indices = encode_dictionary(to_canonical_array(table[label_column]))
    class_names = [str(value) for value in to_rule_values(class_values)]
    index_by_class = {name: index for index, name in enumerate(class_names)}
    unlabeled_index = len(class_names)
    labeled_mask = class_indices != unlabeled_index
    row_weights = None
    if weight_column is not None:
        row_weights = parse_row_weights(weight_column, to_canonical_array(table[weight_column]), labeled_mask)
    matcher = ConditionMatcher(table, types, partition.row_count)
    counts = RuleCounts()
    matches = iter_rule_matches(rules, matcher, labeled_mask)
    for rule_index, (matched_rows, decided_rows) in enumerate(matches):
        rule = rules[rule_index]
        rule_class = NO_CLASS if rule.label is None else index_by_class.get(str(rule.label), NO_CLASS)
        matched_classes = class_indices[matched_rows]
        counts.matched[rule_index] = int((matched_classes != unlabeled_index).sum())
        counts.support[rule_index] = int((matched_classes == rule_class).sum())
        decided_classes = class_indices[decided_rows]
        class_sizes = np.bincount(decided_classes)
        for class_index in np.flatnonzero(class_sizes).tolist():
            key = (rule_index, class_names[class_index])
            counts.decided[key] = int(class_sizes[class_index])
            if row_weights is not None:
                counts.weights[key] = _sum_exactly(row_weights[decided_rows[decided_classes == class_index]])
        if count_contradictions:
            possible_classes = class_indices[matcher.find_matching_rows(rule.conditions, missing_matches=True)]
            is_contradiction = (possible_classes != unlabeled_index) & (possible_classes != rule_class)
            counts.contradicted[rule_index] = int(is_contradiction.sum())
    # After the loop, `decided_rows` is that of the default rule.
    uncovered_rows = decided_rows if rules[-1].label is None else decided_rows[:0]
    return counts, uncovered_rows


def count_matches(
    rules: Sequence[DecisionRule],
    dataset: Dataset,
    label_column: str,
    engine: Engine,
    weight_column: str | None = None,
    count_contradictions: bool = False,
) -> tuple[RuleCounts, list[int]]:
    """Count exactly the rows of `dataset` for each of `rules`, which must end with the default rule.

    Returns:
        The counts, with `weights` only if `weight_column` is set and `contradicted` only if `count_contradictions` is;
        and the indices of the uncovered rows, which are the labeled rows that a default rule without a class decides.
    """
    tested_columns = [condition.attribute for rule in rules for condition in rule.conditions]
    column_names = [name for name in (*tested_columns, label_column, weight_column) if name is not None]
    types = {name: get_canonical_type(dataset.schema.field(name).type) for name in column_names}
    partitions = [partition for partition in dataset.partitions if partition.row_count]
    partition_results = engine.map_in_batches(
        partial(_count_partition_matches, rules, types, label_column, weight_column, count_contradictions),
        partitions,
        "Counting matches",
        TASKS_PER_BATCH_AND_THREAD * engine.parallelism,
    )
    total_counts = RuleCounts()
    uncovered_rows = []
    for (counts, row_indices), (_, row_offset) in zip(partition_results, zip_with_row_offsets(partitions), strict=True):
        total_counts.add_counts(counts)
        uncovered_rows += (row_indices + row_offset).tolist()
    return total_counts, uncovered_rows
