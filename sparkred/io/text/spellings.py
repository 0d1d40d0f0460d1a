"""Merge the categories of a column that are one word in different letter cases."""

import re
from collections.abc import Callable, Collection, Mapping

import pyarrow as pa

from sparkred.io.types import STRING, ArrowColumn, factorize_column

WORD_PATTERN = re.compile(r"[^\W\d_]{3}|^(no|ok)$")
GENOTYPE_PATTERN = re.compile(r"(([a-z])\2)+")  # such as AaBb, in lowercase
ABBREVIATION_SETS = ({"y", "n"}, {"t", "f"}, {"m", "f"})


def are_words(categories: Collection[str]) -> bool:
    """Return whether `categories`, the values of one column, are words, and not codes in which case may matter."""
    lowercase_values = {category.lower() for category in categories}
    if any(map(GENOTYPE_PATTERN.fullmatch, lowercase_values)):
        return False
    word_count = sum(bool(WORD_PATTERN.search(value)) for value in lowercase_values)
    return 2 * word_count >= len(lowercase_values) or lowercase_values in ABBREVIATION_SETS


def map_variants(counts: Mapping[str, int], normalize: Callable[[str], str]) -> dict[str, str]:
    """Map each value of `counts` to a more frequent one that `normalize` makes equal to it, if there is one."""
    if len(set(map(normalize, counts))) == len(counts):  # avoids the sort in the common case
        return {}
    modes = {normalize(value): value for value in sorted(counts, key=lambda value: (counts[value], value))}
    return {value: modes[normalize(value)] for value in counts if value != modes[normalize(value)]}


def choose_spellings(counts: Mapping[str, int]) -> dict[str, str] | None:
    """Map each case variant in `counts` to the most frequent one. Return None if there are variants among codes."""
    spellings = map_variants(counts, str.lower)
    if not spellings:
        return spellings
    is_abbreviation_set = set(map(str.lower, counts)) in ABBREVIATION_SETS
    are_variants_words = all(
        WORD_PATTERN.search(variant.lower()) for variant in spellings
    )  # h and H are codes anywhere
    return spellings if is_abbreviation_set or (are_variants_words and are_words(counts)) else None


def replace_spellings(spellings: Mapping[str, str], column: ArrowColumn) -> pa.Array:
    """Return the string `column`, dictionary-encoded, with each key of `spellings` replaced by its value."""
    values, indices = factorize_column(column)
    replaced_values = pa.array([spellings.get(value, value) for value in values.to_pylist()], STRING)
    return replaced_values.dictionary_encode().take(indices)
