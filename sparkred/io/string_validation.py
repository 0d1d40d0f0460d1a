"""Detect numbers and dates that typed input stores as strings, typically because its producer failed to parse them."""

import logging
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from sparkred.engine.base import Engine
from sparkred.errors import format_values
from sparkred.io.conversion import MAX_EXAMPLE_LENGTH
from sparkred.io.dataset import HEAD_ROW_COUNT, Dataset, Partition, map_first_partition
from sparkred.io.parsing_policy import DEFAULT_POLICY
from sparkred.io.text import patterns
from sparkred.io.text.column_checks import DISTINCT_VALUE_THRESHOLD, MAX_NON_NUMERIC_TOKENS
from sparkred.io.text.type_inference import find_common_unit, normalize_strings
from sparkred.io.types import STRING, ArrowColumn, factorize_column, is_string_type, to_canonical_array

logger = logging.getLogger(__name__)

NUMBER_PATTERN = patterns.compile_number_pattern(".", None)
LIKELY_NULL_TOKENS = ("?", "*")  # rarely intended as categories
MAX_SAMPLED_TOKENS = 20  # non-numeric strings that one partition reports for a column


class _ColumnSummary(NamedTuple):
    """Whether a column of one partition contains one of `LIKELY_NULL_TOKENS`, and its `_list_distinct_head_strings`.

    `head_strings` is empty if the column has too few distinct values to be validated.
    """

    has_likely_null_token: bool
    head_strings: list[str]


def validate_string_columns(dataset: Dataset, columns: Sequence[str], label_column: str | None, engine: Engine) -> None:
    """Add an error to `dataset.error_collector` for each of `columns` that contains numbers stored as strings.

    Strings that are all integers or all dates only cause a warning, as do likely null tokens. `label_column` is checked
    only for those tokens. Text files are skipped, because their reader has validated them.
    """
    string_columns = [
        name
        for name in [*columns, label_column]
        if name is not None and name not in dataset.long_text_sizes and is_string_type(dataset.schema.field(name).type)
    ]
    if dataset.has_inferred_types or not string_columns or not dataset.row_count:
        return
    summaries = map_first_partition(partial(_summarize_columns, string_columns), dataset, engine)
    _warn_about_likely_null_tokens([name for name, summary in summaries.items() if summary.has_likely_null_token])

    numeric_candidates = []
    for name in string_columns:
        if name == label_column:
            continue
        strings = summaries[name].head_strings
        if len(strings) <= DISTINCT_VALUE_THRESHOLD or any(map(patterns.LEADING_ZERO_CODE_PATTERN.fullmatch, strings)):
            continue
        if all(map(patterns.ISO_DATE_PATTERN.fullmatch, strings)):
            logger.warning("Column %r contains dates as text. To parse them as dates, add it to --numeric.", name)
        elif find_common_unit(strings):
            _add_numeric_string_error(dataset, name, strings[0])
        elif sum(not NUMBER_PATTERN.fullmatch(string) for string in strings) <= MAX_NON_NUMERIC_TOKENS:
            numeric_candidates.append(name)
    if numeric_candidates:
        _validate_numeric_candidates(dataset, numeric_candidates, engine)


def _summarize_columns(column_names: Sequence[str], partition: Partition) -> dict[str, _ColumnSummary]:
    """Return the summary of each of the string columns `column_names` in `partition`."""
    table = partition.read(column_names)
    tokens = pa.array(LIKELY_NULL_TOKENS, STRING)
    summaries = {}
    for name in column_names:
        values, _ = factorize_column(table[name])
        head_strings = _list_distinct_head_strings(table[name]) if len(values) > DISTINCT_VALUE_THRESHOLD else []
        summaries[name] = _ColumnSummary(bool(pc.is_in(tokens, values).true_count), head_strings)
    return summaries


def _warn_about_likely_null_tokens(affected_columns: Sequence[str]) -> None:
    """Log a warning that names the `affected_columns`, which contain one of `LIKELY_NULL_TOKENS`, if there are any."""
    if affected_columns:
        logger.warning(
            "'?' or '*' is read as a category in %s. If it means a missing value, pass --missing '?,*'.",
            format_values(affected_columns),
        )


def _list_distinct_head_strings(column: ArrowColumn) -> list[str]:
    """Return the distinct strings in the first rows of `column`, normalized, and without the default null tokens."""
    distinct_values = to_canonical_array(column[:HEAD_ROW_COUNT]).unique().drop_null()
    strings = normalize_strings(distinct_values).to_pylist()
    return [string for string in strings if string.lower() not in DEFAULT_POLICY.default_null_tokens]


def _validate_numeric_candidates(dataset: Dataset, column_names: Sequence[str], engine: Engine) -> None:
    """Scan all rows of `column_names`, whose first rows look numeric, and report the columns that are numeric."""
    sample_partition = partial(_sample_non_integer_values, column_names)
    samples = engine.map_tasks(sample_partition, dataset.partitions, "Checking string columns")
    for name in column_names:
        non_integers = sorted({string for sample in samples for string in sample[name]})
        if not non_integers:
            logger.warning(
                "Column %r contains integers as text, so it is categorical. To parse them, add it to --numeric.", name
            )
            continue
        non_numbers = [string for string in non_integers if not NUMBER_PATTERN.fullmatch(string)]
        token_count = sum(string.strip().lower() not in DEFAULT_POLICY.default_null_tokens for string in non_numbers)
        if token_count <= MAX_NON_NUMERIC_TOKENS:
            example = non_numbers[0] if non_numbers else non_integers[0]
            _add_numeric_string_error(dataset, name, example)


def _sample_non_integer_values(column_names: Sequence[str], partition: Partition) -> dict[str, list[str]]:
    """Return, for each of `column_names` in `partition`, at most one fractional number and some non-numeric strings."""
    table = partition.read(column_names)
    samples = {}
    for name in column_names:
        values = to_canonical_array(table[name]).unique().drop_null()
        is_number = pc.match_substring_regex(normalize_strings(values), f"^({NUMBER_PATTERN.pattern})$")
        fractional_numbers = values.filter(pc.and_(is_number, pc.match_substring(values, ".")))
        non_numbers = values.filter(pc.invert(is_number))[:MAX_SAMPLED_TOKENS]
        samples[name] = normalize_strings(fractional_numbers[:1]).to_pylist() + non_numbers.to_pylist()
    return samples


def _add_numeric_string_error(dataset: Dataset, column_name: str, example: str) -> None:
    message = (
        f"Column {column_name!r} of {dataset.name} contains numbers as text, with values such as "
        f"{example[:MAX_EXAMPLE_LENGTH]!r}. Add it to --numeric to parse it as numbers, to --categorical to keep it "
        "as text, or to --ignore to exclude it."
    )
    dataset.error_collector.add_error(message, column_name)
