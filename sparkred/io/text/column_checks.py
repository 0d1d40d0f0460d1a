"""Reject a string column that was probably misread: unparsed numbers or dates, or variants of one category."""

import logging
import re
import unicodedata
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple, NoReturn

import pyarrow as pa

from sparkred.errors import InputError
from sparkred.io.read_spec import ColumnParseSpec, format_missing_option
from sparkred.io.text import patterns
from sparkred.io.text.spellings import choose_spellings, map_variants
from sparkred.io.text.type_inference import find_common_unit, try_parse_dates
from sparkred.io.text.value_formats import ANY_NUMBER_PATTERN, NON_ISO_DATE_PATTERN, list_date_formats
from sparkred.io.value_counts import FrequencyTable

logger = logging.getLogger(__name__)

VALUE_SAMPLE_SIZE = 500
MIN_MATCH_FRACTION = 0.8  # of the rows, for a column to count as numbers or dates
DISTINCT_VALUE_THRESHOLD = 10  # fewer distinct values may be categories
MAX_NON_NUMERIC_TOKENS = 3
MAX_DATE_PROBE_VALUES = 50
MAX_VALUE_CHARACTERS_SHOWN = 60
UPPERCASE_CODE_PATTERN = re.compile("[A-Z]{2,3}")
# A number with a currency sign, a unit, or an accounting minus such as (5) or 5-.
AFFIXED_NUMBER_PATTERN = re.compile(r"([-(\u2212]?[$€£¥₹]? ?-?)(\d[\d,.]*)(?P<suffix> ?[^\d\s.,]{0,5})")

ValuePredicate = Callable[[str], bool]
ValueCounts = dict[str, float]  # for each sampled value, the number of rows that it represents


class ValueOccurrence(NamedTuple):
    """A value, and the row in which it occurs."""

    value: str
    position: str  # such as "row 5 (line 6) of data.csv"


@dataclass(frozen=True)
class TextColumn:
    """A column that was parsed as strings.

    Attributes:
        name: The name of the column.
        frequencies: Its distinct values, or a sample of them, with their row counts.
        parse_spec: The rules by which it was parsed.
        find_first_match: A function that scans the column for the first value that satisfies a predicate.
    """

    name: str
    frequencies: FrequencyTable
    parse_spec: ColumnParseSpec
    find_first_match: Callable[[ValuePredicate], ValueOccurrence | None]

    def sample_value_counts(self) -> ValueCounts:
        """Return a sample of the non-empty distinct values, each with the number of rows that it represents."""
        sample = self.frequencies.sample_values(VALUE_SAMPLE_SIZE)
        value_count_pairs = zip(sample.values.to_pylist(), sample.counts.tolist(), strict=True)
        return {value: count for value, count in value_count_pairs if value}

    def find_position(self, value: str) -> str:
        """Describe the first row that contains `value`. Return "" if there is none."""
        occurrence = self.find_first_match(value.__eq__)
        return occurrence.position if occurrence else ""

    def raise_on_match(self, is_invalid: ValuePredicate, description: str, remedy: str) -> None:
        """Raise the error of `create_value_error` for the first value that satisfies `is_invalid`, if there is one."""
        if occurrence := self.find_first_match(is_invalid):
            raise self.create_value_error(occurrence, description, remedy)

    def create_value_error(self, occurrence: ValueOccurrence, description: str, remedy: str) -> InputError:
        """Return an error that says that `occurrence` contradicts `description`, such as "contains dates"."""
        if not self.parse_spec.is_numeric_or_temporal:  # otherwise a fitted type or --numeric rules these out
            remedy += " To read the column as text, add it to --categorical; to exclude it, add it to --ignore."
        return InputError(
            f"Column {self.name!r} {description}, but {occurrence.position} has "
            f"{occurrence.value[:MAX_VALUE_CHARACTERS_SHOWN]!r}. {remedy}"
        )


def detect_unit(column: TextColumn, stored_unit: str | None) -> str:
    """Return the unit or currency sign to strip so that `column` is read as numbers, or "" if there is none.

    Every value must have the unit, which must equal `stored_unit` unless that is None. The column must be declared
    numeric, or have too many distinct values to be categorical.
    """
    values = list(column.sample_value_counts())
    unit = find_common_unit(values)
    if not unit or stored_unit not in (None, unit):
        return ""
    return unit if _is_continuous(column, values) else ""


def _is_continuous(column: TextColumn, distinct_values: Collection[str]) -> bool:
    """Return whether `column` must be parsed as numbers or dates, or has too many `distinct_values` for categories."""
    if column.parse_spec.is_numeric_or_temporal:
        return True
    has_fractions = any(column.parse_spec.options.decimal_separator in value for value in distinct_values)
    min_distinct_count = MAX_NON_NUMERIC_TOKENS if has_fractions else DISTINCT_VALUE_THRESHOLD
    return len(distinct_values) >= min_distinct_count


def check_unparsed_values(column: TextColumn, expected_type: pa.DataType | None) -> None:
    """Raise InputError if `column` is mostly numbers or dates, or if `expected_type` is numeric or temporal."""
    must_parse = expected_type is not None and not pa.types.is_null(expected_type) and expected_type != pa.bool_()
    value_counts = column.sample_value_counts()
    if not value_counts:
        return
    if not must_parse and not any(_may_be_number_or_date(value) for value in value_counts):
        return
    expects_dates = must_parse and pa.types.is_temporal(expected_type)
    _check_dates(column, value_counts, expects_dates)
    _check_numbers(column, value_counts, expects_numbers=must_parse and not expects_dates)


def _may_be_number_or_date(value: str) -> bool:
    """Return whether `value` starts with a non-letter, or could be a date such as "May 1, 2024"."""
    return not value[0].isalpha() or (value[-1].isdigit() and " " in value)


def _compute_match_fraction(value_counts: ValueCounts, predicate: Callable[[str], object]) -> float:
    """Return the fraction of the rows in `value_counts` whose value satisfies `predicate`."""
    return sum(count for value, count in value_counts.items() if predicate(value)) / sum(value_counts.values())


def _reject_invalid_tokens(
    column: TextColumn, sampled_values: Collection[str], is_invalid: ValuePredicate, description: str
) -> None:
    """Raise InputError if a value of `column` satisfies `is_invalid`.

    The message suggests a `--missing` option with the invalid `sampled_values`, unless there are too many of them to
    be null tokens.
    """
    occurrence = column.find_first_match(is_invalid)
    if occurrence is None:
        return
    sampled_tokens = islice(filter(is_invalid, sampled_values), DISTINCT_VALUE_THRESHOLD + 1)
    tokens = dict.fromkeys([occurrence.value, *sampled_tokens])
    if len(tokens) > DISTINCT_VALUE_THRESHOLD:
        remedy = "Correct that value and the many similar ones."
    else:
        option = format_missing_option((column.name, token[:MAX_VALUE_CHARACTERS_SHOWN]) for token in tokens)
        remedy = f"Correct the value or, if it means missing, add {option}."
    raise column.create_value_error(occurrence, description, remedy)


def _check_dates(column: TextColumn, value_counts: ValueCounts, expects_dates: bool) -> None:
    """Raise InputError, with the reason why it was not parsed, if `column` is mostly dates or if `expects_dates`."""
    options = column.parse_spec.options
    iso_fraction = _compute_match_fraction(value_counts, patterns.ISO_DATE_PATTERN.fullmatch)
    non_iso_dates = [
        value
        for value in value_counts
        if NON_ISO_DATE_PATTERN.fullmatch(value) and not patterns.ISO_DATE_PATTERN.fullmatch(value)
    ]
    non_iso_fraction = _compute_match_fraction(value_counts, set(non_iso_dates).__contains__)
    if not expects_dates and iso_fraction + non_iso_fraction < MIN_MATCH_FRACTION:
        return

    def is_unparsable(value: str) -> bool:
        return bool(value) and try_parse_dates(pa.array([value]), options) is None

    if not iso_fraction and any(map(is_unparsable, non_iso_dates[:MAX_DATE_PROBE_VALUES])):
        description = f"contains dates, which are parsed as {options.date_format or '2024-12-31'}"
        prefix = f"{options.date_format}|" if options.date_format else ""
        flags = [f"--date-format '{prefix}{candidate}'" for candidate in list_date_formats(pa.array(non_iso_dates))]
        remedy = f"Specify their format with {' or '.join(flags) or '--date-format in strptime codes'}."
        column.raise_on_match(is_unparsable, description, remedy)
    _reject_invalid_tokens(column, value_counts, is_unparsable, "contains dates")
    # Each value can be parsed alone, so the values are incompatible with each other.
    description = "contains dates in more than one format, or with and without a time zone"
    column.raise_on_match(bool, description, "Write them all in one format.")


def _check_numbers(column: TextColumn, value_counts: ValueCounts, expects_numbers: bool) -> None:
    """Raise InputError, with the reason why it was not parsed, if `column` is mostly numbers or `expects_numbers`."""
    options = column.parse_spec.options
    match_number = patterns.compile_number_pattern(options.decimal_separator, options.thousands_separator).fullmatch

    def is_non_numeric(value: str) -> bool:
        return bool(value) and not match_number(value)

    def has_fractional_part(value: str) -> bool:
        return options.decimal_separator in value and bool(match_number(value))

    check_number_separators(column)
    leading_zero_fraction = _compute_match_fraction(value_counts, _has_leading_zero)
    if leading_zero_fraction and not expects_numbers:
        # Values such as 007 make the column categorical, unless they are rare and most values are non-integers.
        are_leading_zeros_rare = leading_zero_fraction < 1 - MIN_MATCH_FRACTION
        if are_leading_zeros_rare and _compute_match_fraction(value_counts, has_fractional_part) > 0.5:
            column.raise_on_match(_has_leading_zero, "contains non-integer numbers", "Remove its leading zero.")
        return

    non_numeric_values = [value for value in value_counts if is_non_numeric(value)]
    _check_units(column, value_counts, non_numeric_values)
    distinct_number_count = len(value_counts) - len(non_numeric_values)
    are_most_rows_numeric = _compute_match_fraction(value_counts, match_number) >= MIN_MATCH_FRACTION
    are_most_distinct_values_numeric = (
        len(non_numeric_values) <= MAX_NON_NUMERIC_TOKENS and distinct_number_count >= DISTINCT_VALUE_THRESHOLD
    )
    if expects_numbers or are_most_rows_numeric or are_most_distinct_values_numeric:
        description = "contains numbers" if distinct_number_count else "must contain numbers"
        _reject_invalid_tokens(column, value_counts, is_non_numeric, description)
    if expects_numbers:
        column.raise_on_match(_has_leading_zero, "contains numbers", "Remove its leading zero.")


def _has_leading_zero(value: str) -> bool:
    return bool(patterns.LEADING_ZERO_CODE_PATTERN.fullmatch(value))


def check_number_separators(column: TextColumn, unit: str = "") -> None:
    """Raise InputError if `column` is mostly numbers, after removing `unit`, and some have unresolved separators."""
    options = column.parse_spec.options

    def strip_unit(value: str) -> str:
        return value.replace(unit, "", 1).strip()

    def is_text(value: str) -> bool:
        return bool(value) and not any(map(str.isdigit, value)) and not ANY_NUMBER_PATTERN.fullmatch(value)

    def has_other_separators(value: str) -> bool:
        return bool(ANY_NUMBER_PATTERN.fullmatch(strip_unit(value))) and not patterns.is_number_literal(
            strip_unit(value), options
        )

    value_counts = column.sample_value_counts()
    number_fraction = _compute_match_fraction(
        value_counts, lambda value: ANY_NUMBER_PATTERN.fullmatch(strip_unit(value))
    )
    if number_fraction >= MIN_MATCH_FRACTION and any(map(has_other_separators, value_counts)):
        # One word prevents the inference of the separators, so it is the cause to report.
        _reject_invalid_tokens(column, value_counts, is_text, "contains numbers")
        remedy = "Specify the separators of all numbers in the table, such as --decimal ',' or --thousands ','."
        column.raise_on_match(has_other_separators, "contains numbers", remedy)


def _check_units(column: TextColumn, value_counts: ValueCounts, non_numeric_values: Sequence[str]) -> None:
    """Raise InputError if the `non_numeric_values` of `column` are numbers with a currency, unit or accounting minus.

    A column is accepted if it has several different units, or few enough distinct values to be categorical.
    """
    matches = [AFFIXED_NUMBER_PATTERN.fullmatch(value) for value in non_numeric_values]
    suffixes_by_value = {match[0]: match["suffix"] for match in matches if match}
    if not suffixes_by_value:
        return
    text_values = set(non_numeric_values) - suffixes_by_value.keys()
    if _compute_match_fraction(value_counts, text_values.__contains__) > 1 - MIN_MATCH_FRACTION:
        return
    units = {suffix.strip(" )-") for suffix in suffixes_by_value.values()}
    if len(units) != 1 or not _is_continuous(column, value_counts):
        return

    def is_text(value: str) -> bool:
        return bool(value) and not AFFIXED_NUMBER_PATTERN.fullmatch(value)

    if len(non_numeric_values) == len(value_counts):
        # Every number has the unit, so a text value is the likely reason why the column was not parsed.
        _reject_invalid_tokens(column, value_counts, is_text, "contains numbers")
    remedy = (
        "Write all values with the same unit or currency in every batch, or all without one, and write negative "
        "numbers as -1."
    )
    column.raise_on_match(suffixes_by_value.__contains__, "contains numbers", remedy)


def resolve_category_variants(column: TextColumn, is_stored: bool) -> dict[str, str]:
    """Return the spelling that replaces each word of `column` that differs from another only by case.

    Raise InputError if codes differ only by case, or categories only by a trailing period or their Unicode form.
    Nothing is replaced or raised with `--case`, or if the column `is_stored`: the stored categories then decide.
    """
    frequencies = column.frequencies
    max_category_count = max(DISTINCT_VALUE_THRESHOLD, frequencies.counts.sum() / 2)
    if not frequencies.is_complete or len(frequencies.counts) > max_category_count:
        return {}  # names or free text, not categories
    counts = dict(zip(frequencies.values.to_pylist(), frequencies.counts.tolist(), strict=True))
    if "" in counts and column.parse_spec.options.missing is not None:
        logger.warning(
            "Empty strings in column %r are read as a category. To read them as missing, start --missing with a comma.",
            column.name,
        )

    case_option = column.parse_spec.options.case
    is_undecided = case_option is None and not is_stored
    spellings = choose_spellings(counts) if is_undecided else {}
    if spellings is None:
        _reject_variants(column, map_variants(counts, str.lower), "case", "Add --case fold to merge them")
    if len(counts) <= VALUE_SAMPLE_SIZE and (variants := map_variants(counts, _normalize_category)):
        if is_undecided:
            _reject_variants(column, variants, "a trailing period or their Unicode form", "Write them identically")
        if case_option != "keep":
            logger.warning("In column %r, %r and %r are read as different values.", column.name, *variants.popitem())
    if spellings:
        logger.warning("In column %r, %r is read as %r.", column.name, *min(spellings.items()))
    return spellings


def _reject_variants(column: TextColumn, variants: dict[str, str], difference: str, remedy: str) -> NoReturn:
    """Raise InputError for one of the `variants` of a category of `column`, which differ only by `difference`."""
    rare_value, frequent_value = variants.popitem()
    raise InputError(
        f"Column {column.name!r} has categories that differ only by {difference}: {frequent_value!r} in "
        f"{column.find_position(frequent_value)}, and {rare_value!r} in {column.find_position(rare_value)}. "
        f"{remedy}, or add --case keep to keep them distinct."
    )


def check_ambiguous_null_tokens(column: TextColumn, null_tokens: set[str]) -> None:
    """Raise InputError if one of the `null_tokens` that occur in `column` has the format of its other values.

    Among region or country codes, for example, NA may mean North America or Namibia.
    """
    if not any(null_tokens):  # there are none, or only the empty string
        return
    codes = column.frequencies.sample_values(VALUE_SAMPLE_SIZE).values.to_pylist()
    for token in sorted(null_tokens):
        if matches_code_format(token, codes):
            remedy = format_null_token_remedy(column.name, token)
            raise InputError(f"Column {column.name!r} has {token!r} among codes such as {codes[0]!r}. {remedy}")


def matches_code_format(token: str, codes: Sequence[str]) -> bool:
    """Return whether `token` and all `codes` are two capital letters, or all are three. False if there are no codes."""
    if not codes:
        return False
    return all(len(code) == len(token) and UPPERCASE_CODE_PATTERN.fullmatch(code) for code in [token, *codes])


def format_null_token_remedy(column_name: str, token: str) -> str:
    """Format the remedy for a `token` that may be either a value or a null in the column `column_name`."""
    if token:
        value_option = format_missing_option([(column_name, "")])
    else:
        value_option = "--missing '?' (a list without the empty string)"
    null_option = format_missing_option([(column_name, token)])
    return f"Add {value_option} if it is a value, or {null_option} if it means missing."


def _normalize_category(value: str) -> str:
    """Apply NFKC normalization to `value`, which unifies full-width letters, and remove a trailing period."""
    return unicodedata.normalize("NFKC", value).removesuffix(".")
