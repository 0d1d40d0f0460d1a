"""Recognize the tokens, such as "t" or "yes", that stand for booleans in text."""

from collections.abc import Collection

import pyarrow as pa
import pyarrow.compute as pc

from sparkred.io.text.type_inference import normalize_strings
from sparkred.io.types import STRING

TRUE_TOKENS = ("true", "t", "1", "yes", "y")
FALSE_TOKENS = ("false", "f", "0", "no", "n")
TRUTH_BY_TOKEN = dict.fromkeys(TRUE_TOKENS, True) | dict.fromkeys(FALSE_TOKENS, False)
BOOLEAN_LITERALS = frozenset({"true", "false"})
ANSWER_TOKENS = frozenset({"yes", "y", "no", "n"})
MAX_BOOLEAN_CATEGORIES = 3  # true, false, and one more such as "unknown"


def normalize_token(text: str) -> str:
    """Return `text` in the form of the keys of `TRUTH_BY_TOKEN`."""
    return text.strip().lower()


def convert_booleans(values: pa.Array, target_type: pa.DataType) -> pa.Array:
    """Format the booleans in `values` if `target_type` is text, or parse their tokens if it is boolean.

    Return any other `values` unchanged. Strings of which some are not booleans stay strings.
    """
    if values.type == pa.bool_() and target_type == STRING:
        return values.cast(STRING)
    if values.type != STRING or target_type != pa.bool_():
        return values
    token_indices = pc.index_in(pc.utf8_lower(normalize_strings(values)), pa.array(list(TRUTH_BY_TOKEN)))
    booleans = pa.array(list(TRUTH_BY_TOKEN.values())).take(token_indices)
    if booleans.null_count == values.null_count:
        return booleans
    return pc.coalesce(booleans.cast(STRING), values)  # so that the first invalid string is the one that is reported


def find_boolean_categories(categories: pa.Array) -> dict[bool, str]:
    """Return the token of each truth value in `categories`, or an empty dict if they are not booleans.

    They are booleans if no two have the same truth value, and either all have one or both truth values occur.
    """
    if categories.type != STRING or len(categories) > MAX_BOOLEAN_CATEGORIES:
        return {}
    tokens = [category for category in categories.to_pylist() if normalize_token(category) in TRUTH_BY_TOKEN]
    category_by_truth = {TRUTH_BY_TOKEN[normalize_token(token)]: token for token in tokens}
    has_distinct_truths = len(category_by_truth) == len(tokens)
    return category_by_truth if has_distinct_truths and len(tokens) in (2, len(categories)) else {}


def has_boolean_literal(texts: Collection[str]) -> bool:
    """Return whether one of `texts` is "true" or "false", which unlike "f" or "1" cannot be a code."""
    return not BOOLEAN_LITERALS.isdisjoint(map(normalize_token, texts))


def is_same_notation(first_token: str, second_token: str) -> bool:
    """Return whether both tokens are answers, as "yes" and "y" are, or neither is, as "t" and "1"."""
    is_first_answer = normalize_token(first_token) in ANSWER_TOKENS
    return is_first_answer == (normalize_token(second_token) in ANSWER_TOKENS)
