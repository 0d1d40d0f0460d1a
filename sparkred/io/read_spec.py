"""`ReadSpec`, the caller's requirements for a table, and the `ColumnParseSpec` that it derives for each column."""

import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import pyarrow as pa

from sparkred.errors import InputError
from sparkred.io.column_names import find_columns, find_id_columns, list_id_columns, normalize_name
from sparkred.io.dataset import ColumnSelector
from sparkred.io.envelope import Envelope
from sparkred.io.parsing_policy import DEFAULT_POLICY, ParsingPolicy
from sparkred.io.types import STRING, get_canonical_type, is_numeric_or_temporal
from sparkred.options.base import NameList
from sparkred.options.read import ReadOptions


@dataclass(frozen=True)
class ColumnParseSpec:
    """How the raw values of one column are parsed, in any input format.

    Attributes:
        options: The read options.
        null_tokens: The lowercase strings that mean null in a text file.
        explicit_null_tokens: The null tokens that `--missing` names. They also apply to typed input, where they
            match by value.
        expected_type: If string, the values are not parsed. If boolean, that type is tried. If float64, a code with
            leading zeros is a number: 007 is 7.
        is_id: Whether the column is an id, whose values keep every digit.
        is_lossless: Whether distinct strings must not become the same number, as in an id or a category.
        is_numeric_or_temporal: Whether strings must be parsed as numbers or dates.
        folds_case: Whether strings are converted to lowercase.
        is_validated: Whether suspicious values raise an error.
        allows_mixed_types: Whether the column may contain both numbers and non-numeric text.
        infers_format: Whether its strings count as evidence for the number and date formats of the table.
    """

    options: ReadOptions
    null_tokens: frozenset[str]
    explicit_null_tokens: frozenset[str] = frozenset()
    expected_type: pa.DataType | None = None
    is_id: bool = False
    is_lossless: bool = False
    is_numeric_or_temporal: bool = False
    folds_case: bool = False
    is_validated: bool = True
    allows_mixed_types: bool = False
    infers_format: bool = False


class _NullTokenSets(NamedTuple):
    """The `null_tokens` and `explicit_null_tokens` of a `ColumnParseSpec`."""

    all_tokens: frozenset[str]
    explicit_tokens: frozenset[str]


@dataclass(frozen=True)
class _ResolvedColumns:
    """The column lists of a `ReadSpec`, resolved to the column names of one table."""

    ids: set[str]
    unvalidated: set[str]  # includes the ids
    format_evidence: set[str]
    categorical: set[str]
    numeric: set[str]  # takes precedence for a column that is also in `categorical`


@dataclass(frozen=True)
class ReadSpec:
    """The read options, and the roles that the caller will give to the columns.

    The column lists accept names, globs and positions.

    Attributes:
        options: The read options.
        id_columns: The ids, each in the form that `--id` accepts.
        label_column: The label, if any.
        categorical_columns: The columns that are categories, and may mix numbers with non-numeric text.
        numeric_columns: The columns that must be parsed as numbers or dates.
        unvalidated_columns: The columns that are neither validated nor case-folded. Ids never are.
        format_columns: The unvalidated columns that still count as evidence for the number and date formats.
        metadata_columns: The metadata columns of a change feed. They are read losslessly and are not validated,
            unless `expected_schema` has them.
        envelopes: The layouts of nested change events to flatten.
        list_used_columns: If set, Spark reads only the columns that it returns, and the others are null.
        expected_schema: The stored schema, if the table is a batch for a state.
        units: The `Dataset.units` of the stored table.
        policy: The parsing rules of the state's format.
        defers_errors: Whether validation errors stay in `Dataset.error_collector`, so that the caller can add its
            own and raise them all in one message.
        is_for_copy: Whether the table is read to be copied. Typed columns then keep their types, and JSON strings
            are not parsed.
        keeps_raw_text: Whether the fields of a text file stay unparsed strings.
        backslash_escapes: Whether a CSV file escapes quotes with a backslash. None, which means that this is
            detected, until a field has proved the detection wrong.
        task_memory_bytes: The memory of a task that parses text, which limits the size of its chunks.
        threads_per_file: The engine's threads for each text file.
    """

    options: ReadOptions
    id_columns: Sequence[NameList] = ()
    label_column: str | None = None
    categorical_columns: Sequence[str] = ()
    numeric_columns: Sequence[str] = ()
    unvalidated_columns: Sequence[str] = ()
    format_columns: Sequence[str] = ()
    metadata_columns: Sequence[str] = ()
    envelopes: Sequence[Envelope] = ()
    list_used_columns: ColumnSelector | None = None
    expected_schema: pa.Schema = field(default_factory=lambda: pa.schema([]))
    units: Mapping[str, str] = field(default_factory=dict)
    policy: ParsingPolicy = DEFAULT_POLICY
    defers_errors: bool = False
    is_for_copy: bool = False
    keeps_raw_text: bool = False
    backslash_escapes: bool | None = None
    task_memory_bytes: int = sys.maxsize
    threads_per_file: int = 1

    @cached_property
    def _expected_name_lookup(self) -> dict[str, str]:
        """The names in `expected_schema`, keyed by both their exact and their normalized form."""
        by_normalized_name = {normalize_name(name): name for name in self.expected_schema.names}
        by_exact_name = {name: name for name in self.expected_schema.names}
        return by_normalized_name | by_exact_name

    def get_expected_name(self, name: str) -> str | None:
        """Return the column of `expected_schema` that matches `name` exactly or after normalization, or None."""
        lookup = self._expected_name_lookup
        if not lookup:
            return None
        return lookup.get(name, lookup.get(normalize_name(name)))

    def get_expected_type(self, name: str) -> pa.DataType | None:
        """Return the canonical type of the column of `expected_schema` that matches `name`, or None."""
        expected_name = self.get_expected_name(name)
        if expected_name is None:
            return None
        return get_canonical_type(self.expected_schema.field(expected_name).type)

    def resolve_id_columns(self, column_names: Sequence[str]) -> set[str]:
        """Return the `column_names` that belong to an id. An unknown id is skipped, for the caller to report."""
        id_names: set[str] = set()
        for references in self.id_columns:
            with suppress(InputError):
                id_names.update(list_id_columns(find_id_columns(references, column_names)))
        return id_names

    def build_parse_specs(self, column_names: Sequence[str]) -> dict[str, ColumnParseSpec]:
        """Return the parse spec of each of `column_names`, which are all the columns of a table."""
        columns = self._resolve_columns(column_names)
        table_tokens, tokens_by_column = self._resolve_null_tokens(column_names)
        configured_names = columns.unvalidated | columns.categorical | columns.numeric | tokens_by_column.keys()

        parse_specs: dict[str, ColumnParseSpec] = {}
        default_spec = None  # built once and shared, because a wide table has thousands of columns
        for name in column_names:
            if name in configured_names or self._expected_name_lookup:
                parse_specs[name] = self._create_parse_spec(name, columns, tokens_by_column.get(name, table_tokens))
            else:
                default_spec = default_spec or self._create_parse_spec(name, columns, table_tokens)
                parse_specs[name] = default_spec

        for name in match_columns(self.metadata_columns, column_names):
            if self.get_expected_name(name) is None:
                parse_specs[name] = self._create_metadata_spec(table_tokens, tokens_by_column.get(name))
        return parse_specs

    def _resolve_columns(self, column_names: Sequence[str]) -> _ResolvedColumns:
        """Resolve the column lists of this spec against `column_names`."""
        ids = self.resolve_id_columns(column_names)
        unvalidated = ids | match_columns(self.unvalidated_columns, column_names)
        categorical = match_columns(self.categorical_columns, column_names)
        labels = set() if self.label_column is None else match_columns([self.label_column], column_names)
        # An exact name in `categorical_columns` takes precedence over a glob in `numeric_columns`.
        never_numeric = unvalidated | labels | set(self.categorical_columns)
        numeric = match_columns(self.numeric_columns, column_names) - never_numeric
        numeric |= {name for name in column_names if self.get_expected_name(name) in self.units}
        return _ResolvedColumns(
            ids, unvalidated, match_columns(self.format_columns, column_names), categorical, numeric
        )

    def _create_parse_spec(self, name: str, columns: _ResolvedColumns, tokens: _NullTokenSets) -> ColumnParseSpec:
        """Return the parse spec of the column `name`, from its role in `columns`, its stored type and its `tokens`."""
        policy = self.policy
        stored_type = self.get_expected_type(name)
        is_id = name in columns.ids
        is_numeric = name in columns.numeric
        is_categorical = name in columns.categorical and not is_numeric
        is_nominal = is_id or is_categorical
        is_validated = name not in columns.unvalidated
        is_lossless = stored_type == STRING or (is_nominal and stored_type != pa.float64())

        if stored_type in (STRING, pa.bool_()):
            expected_type = stored_type
        elif is_numeric:
            expected_type = pa.float64()
        else:
            expected_type = None

        if stored_type is None:
            parses_strings = is_numeric
        else:
            is_stored_as_number_or_date = is_numeric_or_temporal(stored_type) and not is_nominal
            parses_strings = policy.parses_strings_as_stored_type and is_stored_as_number_or_date

        if stored_type in (None, pa.null()):
            is_plain_copy = self.is_for_copy and not self._expected_name_lookup
            infers_format = not is_nominal and (is_validated or is_plain_copy or name in columns.format_evidence)
        else:
            infers_format = is_numeric_or_temporal(stored_type)

        return ColumnParseSpec(
            self.options,
            null_tokens=tokens.all_tokens,
            explicit_null_tokens=tokens.explicit_tokens if policy.matches_nulls_by_value else frozenset(),
            expected_type=expected_type,
            is_id=policy.preserves_identifiers and is_id,
            is_lossless=policy.preserves_identifiers and is_lossless,
            is_numeric_or_temporal=parses_strings,
            folds_case=self.options.case == "fold" and is_validated,
            is_validated=is_validated,
            allows_mixed_types=is_categorical,
            infers_format=infers_format,
        )

    def _create_metadata_spec(
        self, table_tokens: _NullTokenSets, column_tokens: _NullTokenSets | None
    ) -> ColumnParseSpec:
        """Return the parse spec of a change feed's metadata column.

        Unless the column has its own `column_tokens`, its null tokens are the defaults and `table_tokens`, except for
        integers: a token such as 0 is a valid log position.
        """
        if column_tokens is None:
            candidates = self.policy.default_null_tokens | table_tokens.all_tokens
            non_integer_tokens = frozenset(token for token in candidates if not token.lstrip("-").isdecimal())
            column_tokens = _NullTokenSets(non_integer_tokens, explicit_tokens=frozenset())
        return ColumnParseSpec(
            self.options,
            null_tokens=column_tokens.all_tokens,
            explicit_null_tokens=column_tokens.explicit_tokens,
            is_id=True,
            is_lossless=self.options.has_plain_numbers,
            is_validated=False,
        )

    def _resolve_null_tokens(self, column_names: Sequence[str]) -> tuple[_NullTokenSets, dict[str, _NullTokenSets]]:
        """Return the null tokens of the table, and those of the `column_names` that `--missing` names.

        A `TOKEN` entry replaces the default tokens in all columns. `COLUMN=TOKEN` adds a token to one column, and
        `COLUMN=` disables the default tokens in it. Default tokens that an earlier table had apply to typed input too.
        """
        entries = self.options.null_tokens
        table_wide_tokens = frozenset(token for pattern, token in entries if not pattern)
        replaces_defaults = bool(table_wide_tokens) or self.options.missing == ()
        default_tokens = frozenset() if replaces_defaults else self.policy.default_null_tokens
        inferred_tokens = default_tokens.intersection(self.options.get_inferred().get("missing", ()))

        added_tokens_by_column: dict[str, set[str]] = {}
        for pattern, token in entries:
            if pattern:
                for name in match_columns([pattern], column_names):
                    added_tokens_by_column.setdefault(name, set()).add(token)

        tokens_by_column = {}
        for name, added_tokens in added_tokens_by_column.items():
            explicit_tokens = table_wide_tokens | added_tokens | {""}
            if "" in added_tokens:
                tokens_by_column[name] = _NullTokenSets(explicit_tokens, explicit_tokens)
            else:
                tokens_by_column[name] = _NullTokenSets(
                    explicit_tokens | default_tokens, explicit_tokens | inferred_tokens
                )
        return _NullTokenSets(table_wide_tokens | default_tokens, table_wide_tokens | inferred_tokens), tokens_by_column


def check_null_token_columns(options: ReadOptions, column_names: Sequence[str]) -> None:
    """Raise InputError if a `COLUMN=TOKEN` entry of `options.missing` matches none of `column_names`."""
    patterns = [pattern for pattern, _ in options.null_tokens if pattern]
    find_columns(patterns, list(dict.fromkeys(column_names)), "--missing")


def format_missing_option(column_tokens: Iterable[tuple[str, str]]) -> str:
    """Format the shell-quoted `--missing` option that makes each (column name, token) in `column_tokens` null."""
    entries = []
    for name, token in column_tokens:
        # "=" would end the column name, so such a name is written as a glob with "?" for each special character.
        pattern = re.sub(r"[=[]", "?", name) if "=" in name else name
        entry = f"{pattern}={token}"
        needs_csv_quotes = re.search('[,"\n]', entry)
        entries.append('"' + entry.replace('"', '""') + '"' if needs_csv_quotes else entry)
    shell_escaped_value = ",".join(entries).replace("'", "'\\''")
    return f"--missing '{shell_escaped_value}'"


def match_columns(patterns: Sequence[str], column_names: Sequence[str]) -> set[str]:
    """Return the `column_names` that `patterns` denote. An unmatched pattern is skipped, for the caller to report."""
    return set(find_columns(patterns, column_names, None))
