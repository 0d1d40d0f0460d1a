"""Match rules against the unencoded values of a table, to find each row's deciding rule.

A row is *decided* by the first rule of the list that matches it. Only the columns that rules test are read.
"""

from collections.abc import Iterator, Mapping, Sequence
from functools import cache, lru_cache
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparkred.errors import InputError, format_values
from sparkred.induction.certain import pack_bits
from sparkred.induction.class_weights import find_class_name
from sparkred.induction.conditions import EncodedCondition
from sparkred.io.type_names import parse_data_type
from sparkred.io.types import (
    MICROSECONDS_PER_DAY,
    STRING,
    ArrowColumn,
    factorize_column,
    is_numeric_or_temporal,
    to_float_array,
)
from sparkred.results.base import to_json_value
from sparkred.results.rules import DecisionRule, RuleCondition, RulesResult, RuleValue

MAX_CACHED_BITS = 1 << 29  # for the condition bitmaps of one table
EXACT_INTEGER_LIMIT = 2**53  # float64 represents every integer of smaller magnitude
BITS_PER_WORD_LOG2 = 6
BIT_INDEX_MASK = 63
MAX_CLASSES_SHOWN = 12
ColumnTypes = Mapping[str, pa.DataType]


def get_rule_column_types(result: RulesResult) -> dict[str, pa.DataType]:
    """Return the training type of each column that the rules of `result` test, followed by that of the label."""
    return {name: parse_data_type(result.types[name]) for name in [*result.chosen, str(result.label)]}


def _is_exact_integer(value: Any) -> bool:
    return isinstance(value, float) and value.is_integer() and abs(value) < EXACT_INTEGER_LIMIT


def to_rule_values(array: pa.Array) -> list[Any]:
    """Convert `array`, in a canonical type, to the JSON values that rules store. Durations become numbers of days."""
    values = to_float_array(array).tolist() if pa.types.is_duration(array.type) else array.to_pylist()
    return [int(value) if _is_exact_integer(value) else to_json_value(value) for value in values]


def from_rule_values(values: Sequence[RuleValue | None], data_type: pa.DataType) -> pa.Array:
    """Convert the `values` that rules store to an array of `data_type`. This is the inverse of `to_rule_values`."""
    if pa.types.is_duration(data_type):
        return pa.array([days and round(float(days) * MICROSECONDS_PER_DAY) for days in values], data_type)
    return pa.array([None if value is None else str(value) for value in values], STRING).cast(data_type)


def format_threshold(threshold: float, data_type: pa.DataType) -> RuleValue:
    """Convert `threshold` to the value that a rule stores for a column of `data_type`.

    For dates and timestamps, `threshold` is in days since 1970, and the stored value is ISO 8601 text.
    """
    if not (pa.types.is_date(data_type) or pa.types.is_timestamp(data_type)):
        return int(threshold) if threshold.is_integer() and abs(threshold) < EXACT_INTEGER_LIMIT else threshold
    instant = np.datetime64(round(threshold * MICROSECONDS_PER_DAY), "us")
    text = str(np.datetime_as_string(instant, "D" if pa.types.is_date(data_type) else "auto"))
    if not getattr(data_type, "tz", None):
        return text
    return f"{text}Z" if "T" in text else f"{text}T00:00Z"


def parse_threshold(value: RuleValue | None) -> float | None:
    """Convert a rule's stored bound `value` to the units of `to_float_array`. This inverts `format_threshold`."""
    if isinstance(value, str):
        return float(np.datetime64(value.removesuffix("Z"), "us").astype(np.int64) / MICROSECONDS_PER_DAY)
    return None if value is None else float(value)


class ConditionMatcher:
    """Finds the rows of one `table` that match rule conditions, and caches a bitmap for each condition.

    `types` has the training type of each tested column, to which `table` must already be conformed. `row_count` is
    explicit, as `table` may have no columns.
    """

    def __init__(self, table: pa.Table, types: ColumnTypes, row_count: int) -> None:
        self._types = types
        self._all_rows_bitmap = pack_bits(np.ones(row_count, bool))
        self._get_numeric_column = cache(lambda name: to_float_array(table[name]))
        self._get_encoded_column = cache(lambda name: encode_dictionary(table[name]))
        max_cached_bitmaps = MAX_CACHED_BITS // (row_count + 1)
        self._get_condition_bitmap = lru_cache(max_cached_bitmaps)(
            lambda condition: pack_bits(self._evaluate_condition(condition))
        )

    def _evaluate_condition(self, condition: RuleCondition) -> np.ndarray:
        """Return a boolean mask of the rows that satisfy `condition`."""
        name = condition.attribute
        data_type = self._types[name]
        if is_numeric_or_temporal(data_type) and condition.values is None:
            lower_bound = parse_threshold(condition.above)
            upper_bound = parse_threshold(condition.at_most)
            interval = EncodedCondition(0, None, lower_bound, upper_bound, condition.missing)
            return interval.match_values(self._get_numeric_column(name))
        distinct_values, indices = self._get_encoded_column(name)
        if condition.values is None:  # "is missing" or "is not missing"
            value_matches = distinct_values.is_null().to_numpy(False) == condition.missing
        else:
            accepted_values = from_rule_values(condition.values, data_type)
            if accepted_values.type == distinct_values.type:
                value_matches = pc.is_in(distinct_values, accepted_values).to_numpy(False)
            else:
                value_matches = np.isin(to_float_array(distinct_values), to_float_array(accepted_values))
        return np.asarray(np.append(value_matches, condition.missing)[indices])

    def find_matching_rows(self, conditions: Sequence[RuleCondition], missing_matches: bool = False) -> np.ndarray:
        """Return the ascending indices of the rows that satisfy all `conditions`.

        With `missing_matches`, a missing value satisfies every condition on its column.
        """
        bitmap = self._all_rows_bitmap.copy()
        for condition in conditions:
            matches = self._get_condition_bitmap(condition)
            if missing_matches:
                matches = matches | self._get_condition_bitmap(RuleCondition(condition.attribute, missing=True))
            bitmap &= matches
        return _find_set_bits(bitmap)


def _find_set_bits(bitmap: np.ndarray) -> np.ndarray:
    """Return the indices of the set bits in `bitmap`, an array of 64-bit words. Only nonzero words are unpacked."""
    word_indices = np.flatnonzero(bitmap)
    bit_indices = np.flatnonzero(np.unpackbits(bitmap[word_indices].view(np.uint8), bitorder="little").view(bool))
    if len(word_indices) == len(bitmap):
        return bit_indices
    word_offsets = word_indices[bit_indices >> BITS_PER_WORD_LOG2] << BITS_PER_WORD_LOG2
    return np.asarray(word_offsets | bit_indices & BIT_INDEX_MASK)


def encode_dictionary(column: ArrowColumn) -> tuple[pa.Array, np.ndarray]:
    """Return the distinct values of `column`, and each row's index into them.

    The index of a missing value is either `len(values)` or that of a null among the values.
    """
    values, indices = factorize_column(column)
    return values, indices.cast(pa.int64()).fill_null(len(values)).to_numpy()


def iter_rule_matches(
    rules: Sequence[DecisionRule], matcher: ConditionMatcher, is_undecided: np.ndarray
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """For each of `rules` in order, yield the indices of the rows that it matches, and of those that it decides.

    Only rows in the boolean mask `is_undecided` can be decided. The mask is cleared in place as they are.
    """
    for rule in rules:
        matched_rows = matcher.find_matching_rows(rule.conditions)
        decided_rows = matched_rows[is_undecided[matched_rows]]
        is_undecided[decided_rows] = False
        yield matched_rows, decided_rows


def find_first_matches(result: RulesResult, table: pa.Table, row_count: int) -> np.ndarray:
    """Return, for each of the `row_count` rows of `table`, the index in `result.all_rules` of its deciding rule."""
    matcher = ConditionMatcher(table, get_rule_column_types(result), row_count)
    rule_indices = np.zeros(row_count, np.int64)
    matches = iter_rule_matches(result.all_rules, matcher, np.ones(row_count, bool))
    for rule_index, (_, decided_rows) in enumerate(matches):
        rule_indices[decided_rows] = rule_index
    return rule_indices


def compute_class_probabilities(result: RulesResult, class_name: str) -> list[float]:
    """Return, for each of `result.all_rules`, the fraction of its decided rows whose class is `class_name`.

    A rule that decides no labeled row or has no class, as the default of certain rules, gets the fraction in the
    whole table.
    """
    class_counts = [
        rule.classes if rule.decided and rule.label is not None else result.classes for rule in result.all_rules
    ]
    return [counts.get(class_name, 0) / max(sum(counts.values()), 1) for counts in class_counts]


def resolve_class_name(result: RulesResult, reference: str) -> str:
    """Return the key of `result.classes` that `reference`, the value of --probability, matches after normalization."""
    class_name = find_class_name(reference, result.classes)
    if class_name is None:
        raise InputError(
            f"--probability must be a class of {result.label!r}, got {reference!r}. "
            f"Use one of {format_values(result.classes, MAX_CLASSES_SHOWN)}."
        )
    return class_name


def build_outcome_table(result: RulesResult, probability_class: str | None = None) -> pa.Table:
    """Return the four columns that `predict` appends, with one row for each rule of `result.all_rules`.

    The column `probability` refers to `probability_class`, or by default to each rule's own class.

    Raises:
        InputError: `probability_class` is not a class of `result`.
    """
    rules = result.all_rules
    label_type = parse_data_type(result.types[str(result.label)])
    probabilities: Sequence[float | None] = [rule.probability for rule in rules]
    if probability_class is not None:
        probabilities = compute_class_probabilities(result, resolve_class_name(result, probability_class))
    return pa.table(
        {
            "prediction": from_rule_values([rule.label for rule in rules], label_type),
            "rule": [rule.id for rule in rules],
            "confidence": pa.array([rule.confidence for rule in rules], pa.float64()),
            "probability": pa.array(probabilities, pa.float64()),
        }
    )
