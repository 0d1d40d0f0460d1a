"""Match the values of a new table to fitted categories.

A value that equals exactly one category after normalization is that category. A value that could be several
categories, or could be either a category or a new value, is rejected. Any other value is *unseen*. Each value is
matched on its own, so the result does not depend on the other rows.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from sparkred.conformance import booleans
from sparkred.conformance.schema import FittedColumn
from sparkred.conformance.variants import (
    InputColumn,
    ValueMapping,
    compute_match_keys,
    filter_equivalents,
    find_variants,
)
from sparkred.errors import InputError
from sparkred.io.casts import LEADING_ZERO_PATTERN, describe_data_type
from sparkred.io.text.column_checks import UPPERCASE_CODE_PATTERN, format_null_token_remedy, matches_code_format
from sparkred.io.text.spellings import are_words
from sparkred.io.text.type_inference import normalize_strings, replace_null_tokens
from sparkred.io.types import STRING, get_string_bytes

INTEGER_PATTERN = r"^-?\d+$"
PADDED_NUMBER_PATTERN = rf"{LEADING_ZERO_PATTERN}|^\+\d"  # such as 007 or +7, which no number is formatted as
CASE_REMEDY = "Pass --case fold to read them as one category, or pass --case keep if they are distinct."
ZERO_PADDING_PATTERN = r"^0+(\d+)$"


class AmbiguousCategoryError(InputError):
    """A value may be a fitted category or a new one. The option `case` decides which."""


def compute_category_keys(values: pa.Array) -> pa.Array:
    """Return the match keys of `values`, with the leading zeros of integers removed too."""
    keys = compute_match_keys(values)
    if keys.type != STRING or b"0" not in get_string_bytes(keys):
        return keys
    return pc.replace_substring_regex(keys, ZERO_PADDING_PATTERN, r"\1")


def _fold_case(strings: pa.Array) -> pa.Array:
    return pc.utf8_lower(normalize_strings(strings))


def _list_letter_cases(text: str) -> list[bool]:
    """Return whether each letter of `text` is in uppercase."""
    return [character.isupper() for character in text if character.isalpha()]


@dataclass(frozen=True)
class CategoryMatcher:
    """Matches the values of `column` to the categories of `fitted`.

    Attributes:
        column: The new values.
        fitted: The fitted column, whose type is text or float64.
        case_mode: The value of --case.
        default_null_tokens: The lowercase strings that are null in a text file, and that --missing does not name.
        rejects_null_like_codes: Whether a null token such as NA is rejected among codes of its format.
    """

    column: InputColumn
    fitted: FittedColumn
    case_mode: str | None
    default_null_tokens: frozenset[str]
    rejects_null_like_codes: bool = True

    @property
    def categories(self) -> pa.Array:
        """The fitted categories."""
        assert self.fitted.categories is not None
        return self.fitted.categories

    @cached_property
    def _has_words(self) -> bool:
        """Whether the categories are words, and not codes in which case may matter."""
        return are_words(_fold_case(self.categories).to_pylist())

    def match_values(self) -> ValueMapping:
        """Return the category, or None for null, of each value that must be replaced.

        Raises:
            InputError: A value is ambiguous, or the column has a type that the categories cannot have.
        """
        self._check_observed_null_tokens()
        if self._has_only_exact_matches():
            return {}
        values = self.column.values.unique().drop_null()
        variants_by_value = find_variants(values, self.categories, compute_category_keys)
        value_mapping = self._match_booleans(values)
        for value, variants in variants_by_value.items():
            if value not in value_mapping:
                value_mapping[value] = self._choose_variant(value, variants)
        value_mapping = {value: category for value, category in value_mapping.items() if category != value}
        if values.type != STRING:
            return value_mapping

        unseen_values = self.find_unseen_values(value_mapping)
        self._check_source_type(unseen_values)
        return value_mapping | dict.fromkeys(self._find_null_tokens(unseen_values))

    def find_unseen_values(self, value_mapping: ValueMapping) -> pa.Array:
        """Return the distinct strings of `column` that are neither categories nor keys of `value_mapping`."""
        known_values = pa.concat_arrays([self.categories, pa.array([*value_mapping, None], STRING)])
        return self.column.values.filter(pc.invert(pc.is_in(self.column.values, known_values))).unique()

    def _has_only_exact_matches(self) -> bool:
        """Return whether each value is text that equals a category, and cannot be another. This is the common case."""
        if self.column.source_type != STRING or self.categories.type != STRING:
            return False
        values = self.column.values
        has_unseen_values = pc.is_in(values, self.categories).false_count > values.null_count
        return not has_unseen_values and normalize_strings(self.categories) is self.categories

    def _describe_mismatch(self, value: Any, categories: set[Any]) -> str:
        return self.column.describe_mismatch(value, categories, self.fitted.table_name)

    def _choose_variant(self, value: Any, variants: set[Any]) -> Any:
        """Return the one of `variants` that `value` stands for, or `value` itself if it is distinct from them."""
        if self.column.source_type != self.column.values.type:
            return self._require_single_variant(value, variants)  # a number or a boolean has no text format
        equivalents = self.column.find_format_equivalents(value, variants, self.fitted.table_name)
        if value in variants:
            return value
        is_format_lossy = self.column.is_text_file or self.fitted.from_text or not isinstance(value, str)
        if self.case_mode == "keep":
            return min(equivalents) if is_format_lossy and len(equivalents) == 1 else value
        if equivalents:
            return self._require_single_variant(value, equivalents)

        closest_variants = filter_equivalents(value, variants, _fold_case)
        closest_variants = closest_variants or filter_equivalents(value, variants, compute_match_keys)
        if not closest_variants:  # they differ in leading zeros, which a format can lose but does not add
            is_padded = value.strip().startswith("0") and value.strip() != "0"
            return value if is_padded else self._require_single_variant(value, variants)
        category = self._require_single_variant(value, closest_variants)
        differs_in_case = _list_letter_cases(value) != _list_letter_cases(category)
        if differs_in_case and self.case_mode is None and not self._has_words:
            raise AmbiguousCategoryError(f"{self._describe_mismatch(value, {category})} {CASE_REMEDY}")
        return category

    def _require_single_variant(self, value: Any, variants: set[Any]) -> Any:
        """Return the only one of `variants`, or raise an error that says that `value` could be any of them."""
        if len(variants) == 1:
            return min(variants)
        message = f"{self._describe_mismatch(value, variants)} It could be any of them."
        if self.column.source_type != STRING:
            raise InputError(f"{message} Send that column as text.")
        raise AmbiguousCategoryError(f"{message} Write it as one of them, or pass --case keep if it is distinct.")

    def _match_booleans(self, values: pa.Array) -> ValueMapping:
        """If the categories are booleans, map each other boolean token in `values` to its category."""
        category_by_truth = booleans.find_boolean_categories(self.categories)
        if not category_by_truth:
            return {}
        is_complete_pair = self.fitted.has_all_categories and len(self.categories) == len(category_by_truth) == 2
        is_token = pc.is_in(_fold_case(values), pa.array(list(booleans.TRUTH_BY_TOKEN)))
        value_mapping = {}
        for value in values.filter(is_token).to_pylist():
            truth = booleans.TRUTH_BY_TOKEN.get(booleans.normalize_token(value))
            if truth is None or truth not in category_by_truth:
                continue
            category = category_by_truth[truth]
            if booleans.has_boolean_literal([value, category]):
                value_mapping[value] = category
            elif is_complete_pair and self.case_mode != "keep":
                if not booleans.is_same_notation(value, category):
                    raise AmbiguousCategoryError(
                        f"{self._describe_mismatch(value, set(category_by_truth.values()))} If it means {category!r}, "
                        "write it that way, or as true or false. If it is distinct, pass --case keep."
                    )
                value_mapping[value] = category
        return value_mapping

    def _check_source_type(self, unseen_values: pa.Array) -> None:
        """Raise InputError if `unseen_values` were numbers or booleans, and no category is one."""
        source_type = self.column.source_type
        if source_type == STRING or not (len(unseen_values) and len(self.categories)):
            return
        if source_type == pa.bool_():
            is_compatible = bool(booleans.find_boolean_categories(self.categories))
        else:
            is_compatible = pc.match_substring_regex(self.categories, INTEGER_PATTERN).true_count > 0
        if self.fitted.has_all_categories and not is_compatible:
            raise InputError(
                f"Column {self.column.name!r} has text such as {self.categories[0].as_py()!r} in "
                f"{self.fitted.table_name}, but {self.column.table_name} has {describe_data_type(source_type)} there. "
                "Send that column as text."
            )

    def _check_observed_null_tokens(self) -> None:
        """Raise InputError if a token that was read as null is, or looks like, one of the categories."""
        if self.categories.type != STRING:
            return
        for token in sorted(self.column.observed_null_tokens):
            if pc.index(normalize_strings(self.categories), token).as_py() >= 0:
                raise self.create_null_token_error(token, f"which {self.fitted.table_name} has as a value")
            self._reject_null_like_code(token)

    def _find_null_tokens(self, unseen_values: pa.Array) -> list[str]:
        """Return the `unseen_values` of a typed table that would have been null in the fitted text file."""
        if self.column.is_text_file or not self.fitted.from_text or not len(unseen_values):
            return []
        non_null_values, tokens = replace_null_tokens(normalize_strings(unseen_values), self.default_null_tokens)
        for token in sorted(tokens):
            self._reject_null_like_code(token)
        return list(unseen_values.filter(non_null_values.is_null()).to_pylist())

    def _reject_null_like_code(self, token: str) -> None:
        """Raise InputError if `token` has the format of all categories. Among country codes, NA may be Namibia."""
        if self.rejects_null_like_codes and UPPERCASE_CODE_PATTERN.fullmatch(token):
            codes = [category for category in self.categories.to_pylist() if category]
            if matches_code_format(token, codes):
                conflict = f"and {self.fitted.table_name} has codes such as {codes[0]!r}"
                raise self.create_null_token_error(token, conflict)

    def create_null_token_error(self, token: str, conflict: str) -> InputError:
        """Return the error for a `token` that may be either null or a value. The clause `conflict` says why."""
        return InputError(
            f"Column {self.column.name!r} of {self.column.table_name} has {token!r}, {conflict}. "
            f"{format_null_token_remedy(self.column.name, token)}"
        )
