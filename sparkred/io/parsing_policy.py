"""The parsing rules that depend on the format in which a state was created.

A batch must be parsed like the rows that its state already stores, or equal input values would not compare equal.
States created in format 1 (`exact_values` is false in their manifest) therefore keep `LEGACY_POLICY` for life.
All other input uses `DEFAULT_POLICY`.
"""

from dataclasses import dataclass, replace

from sparkred.options.read import DEFAULT_NULL_TOKENS, SPREADSHEET_ERRORS, ReadOptions


@dataclass(frozen=True)
class ParsingPolicy:
    """Switches for the parsing rules that differ between state formats.

    Attributes:
        default_null_tokens: The lowercase strings that mean null unless `--missing` replaces them.
        matches_nulls_by_value: Whether `--missing` also matches typed values, and not only tokens in text files.
        preserves_identifiers: Whether ids and categories keep every digit. If not, they may become floats.
        parses_strings_as_stored_type: Whether a string column is parsed if the state stores it as numbers or dates.
        folds_case_in_typed_input: Whether `--case fold` also applies to typed input, such as Parquet.
        rounds_decimals: Whether a decimal becomes the nearest float. Arrow's cast can be off in the last digit.
        restores_range_index: Whether a named pandas `RangeIndex` becomes a column even if the state has none for it.
        rejects_ambiguous_text: Whether single-quoted fields, extra header rows, and null tokens that may be category
            codes raise an error.
    """

    default_null_tokens: frozenset[str]
    matches_nulls_by_value: bool = True
    preserves_identifiers: bool = True
    parses_strings_as_stored_type: bool = True
    folds_case_in_typed_input: bool = True
    rounds_decimals: bool = True
    restores_range_index: bool = True
    rejects_ambiguous_text: bool = True

    def adapt_to_missing_option(self, options: ReadOptions, is_overridden: bool) -> ParsingPolicy:
        """Return the policy for a batch that is read with `options`.

        Only a `--missing` that a format 1 state stored is limited to text files. It matches typed values if it was
        passed for this batch (`is_overridden`), or if it has a `COLUMN=TOKEN` entry, which format 1 did not support.
        """
        has_column_entry = any("=" in entry for entry in options.missing or ())
        if is_overridden or has_column_entry:
            return replace(self, matches_nulls_by_value=True)
        return self


ERROR_TOKENS = frozenset(map(str.lower, SPREADSHEET_ERRORS))
UNCOMMON_NULL_TOKENS = ERROR_TOKENS | {"?", "*", "\\n"}  # other programs, such as pandas, leave these as text
DEFAULT_POLICY = ParsingPolicy(default_null_tokens=frozenset(map(str.lower, DEFAULT_NULL_TOKENS)) | ERROR_TOKENS)
LEGACY_POLICY = ParsingPolicy(
    default_null_tokens=DEFAULT_POLICY.default_null_tokens
    - {"#n/a", "\\n", *ERROR_TOKENS},  # these are ordinary values
    matches_nulls_by_value=False,
    preserves_identifiers=False,
    parses_strings_as_stored_type=False,
    folds_case_in_typed_input=False,
    rounds_decimals=False,
    restores_range_index=False,
    rejects_ambiguous_text=False,
)


def select_parsing_policy(exact_values: bool) -> ParsingPolicy:
    """Return the policy of a state whose manifest has this value of `exact_values`."""
    return DEFAULT_POLICY if exact_values else LEGACY_POLICY
