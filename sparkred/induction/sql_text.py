"""Compare a text column with categories in SQL, so that a value has the meaning that conformance gives it."""

import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress

import pyarrow as pa
import pyarrow.compute as pc

from sparkred.conformance.booleans import TRUTH_BY_TOKEN, find_boolean_categories
from sparkred.conformance.categories import CategoryMatcher, compute_category_keys
from sparkred.conformance.schema import FittedColumn
from sparkred.conformance.variants import InputColumn
from sparkred.errors import InputError
from sparkred.induction.sql_dialects import SqlDialect, format_membership
from sparkred.io.read_spec import ColumnParseSpec
from sparkred.io.types import STRING

TRIMMED_CHARACTERS = " \t\n\r\u00a0"
DOTTED_CAPITAL_I = "\u0130"  # its lower case is "i", whose upper case is "I"


def _trim_text(text: str) -> str:
    return text.strip(TRIMMED_CHARACTERS)


def _fold_case(text: str) -> str:
    return str(pc.utf8_lower(_trim_text(text)).as_py())


class TextPredicateBuilder:
    """Builds the predicates on the text column `name`, which has the `fitted` categories and `parse_spec`."""

    def __init__(self, name: str, fitted: FittedColumn, parse_spec: ColumnParseSpec, dialect: SqlDialect) -> None:
        assert fitted.categories is not None
        self._dialect = dialect
        self._fitted = fitted
        self._parse_spec = parse_spec
        self._categories: list[str] = fitted.categories.to_pylist()
        self._folded_counts = Counter(map(_fold_case, self._categories))
        self._trimmed_counts = Counter(map(_trim_text, self._categories))
        # The cast also converts a column that the database has read as booleans or integers.
        self._text = dialect.text_template.format(dialect.quote_identifier(name))
        self._trimmed_text = f"{dialect.trim_function}({self._text}, {dialect.quote_string(TRIMMED_CHARACTERS)})"
        self._spellings_by_category = self._find_other_spellings(fitted.categories)

    def _find_other_spellings(self, categories: pa.Array) -> dict[str, list[str]]:
        """Return the spellings that mean each of `categories`, and differ from it by more than case and whitespace."""
        candidates = [unicodedata.normalize(form, category) for category in self._categories for form in ("NFC", "NFD")]
        candidates += [key for key in compute_category_keys(categories).to_pylist() if key.isdecimal()]
        if find_boolean_categories(categories):
            candidates += [form for text in TRUTH_BY_TOKEN for form in (text, text.title(), text.upper())]
        spellings_by_category: dict[str, list[str]] = {}
        for spelling in sorted(set(candidates).difference(self._categories)):
            column = InputColumn("", "", pa.array([spelling]), STRING, is_text_file=False)
            matcher = CategoryMatcher(column, self._fitted, self._parse_spec.options.case, frozenset())
            with suppress(InputError):  # `predict` rejects an ambiguous spelling, and SQL treats it as unseen
                for category in matcher.match_values().values():
                    spellings_by_category.setdefault(category, []).append(spelling)
        return spellings_by_category

    def format_category_predicate(self, categories: Iterable[str]) -> str:
        """Return a predicate that is true if the column's value means one of `categories`."""
        keeps_case = self._parse_spec.options.case == "keep"
        folded_values: list[str] = []
        trimmed_values: list[str] = []
        exact_values: list[str] = []
        for category in categories:
            spellings = [category, *self._spellings_by_category.get(category, ())]
            if not keeps_case and self._folded_counts[_fold_case(category)] == 1:
                folded_values += map(_fold_case, spellings)
            elif (not keeps_case or self._fitted.from_text) and self._trimmed_counts[_trim_text(category)] == 1:
                trimmed_values += map(_trim_text, spellings)
            else:
                exact_values += spellings
        comparisons = [
            (self._format_folded_text(folded_values), folded_values),
            (self._trimmed_text, trimmed_values),
            (self._text, exact_values),
        ]
        predicates = [self._format_membership(operand, values) for operand, values in comparisons if values]
        return predicates[0] if len(predicates) == 1 else f"({' OR '.join(predicates)})"

    def format_null_token_predicates(self) -> list[str]:
        """Return a predicate that is true if the column's value is a null token, or nothing if there are no tokens."""
        tokens = self._parse_spec.null_tokens if self._fitted.from_text else self._parse_spec.explicit_null_tokens
        null_tokens = sorted(tokens.difference(self._folded_counts))
        return [self._format_membership(self._format_folded_text(null_tokens), null_tokens)] if null_tokens else []

    def _format_membership(self, operand: str, values: Sequence[str]) -> str:
        return format_membership(operand, [self._dialect.quote_string(value) for value in dict.fromkeys(values)])

    def _format_folded_text(self, folded_values: Collection[str]) -> str:
        """Return an expression for the trimmed column in lower case, which is to be compared with `folded_values`.

        Databases agree only on the lower case of ASCII letters, so the other letters that matter are translated.
        """
        characters = "".join(folded_values)
        capitals = set(pc.utf8_upper(characters).as_py()) | ({DOTTED_CAPITAL_I} if "i" in characters else set())
        translations = {
            capital: _fold_case(capital) for capital in sorted(capitals) if capital.isupper() and not capital.isascii()
        }
        if not translations:
            return f"lower({self._trimmed_text})"
        source = self._dialect.quote_string("".join(translations))
        target = self._dialect.quote_string("".join(translations.values()))
        return f"lower(translate({self._trimmed_text}, {source}, {target}))"
