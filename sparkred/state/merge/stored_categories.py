"""Match the categories of a batch to those of the stored rows, and reject values that must not be stored."""

from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparkred.conformance.categories import (
    CASE_REMEDY,
    INTEGER_PATTERN,
    PADDED_NUMBER_PATTERN,
    AmbiguousCategoryError,
    CategoryMatcher,
)
from sparkred.conformance.schema import FittedColumn
from sparkred.conformance.variants import InputColumn, ValueMapping
from sparkred.engine.base import Engine
from sparkred.errors import ErrorCollector, InputError
from sparkred.io.dataset import Partition
from sparkred.io.text.spellings import are_words, map_variants
from sparkred.io.types import STRING, factorize_column, get_canonical_type, to_canonical_array
from sparkred.state.data.rows import StoredRows
from sparkred.state.merge.batch import Batch
from sparkred.state.merge.id_matching import STATE_NAME
from sparkred.state.merge.schema_resolution import SchemaMapping
from sparkred.state.metadata.manifest import VersionData

TIME_STRING_PATTERN = r"^(\d{4}-\d\d-\d\d|\d\d:\d\d:\d\d)"
MAX_STORED_EXAMPLES = 3


def list_categorical_columns(version_data: VersionData) -> list[str]:
    """Return the non-id text and float columns that the model in `version_data` compares by exact equality."""
    state_schema = version_data.shape
    summary = version_data.summary
    assert summary is not None
    # Only the summary of a reduct has `attributes` and `left_out`.
    categorical_names = {attribute.name for attribute in getattr(summary, "attributes", ()) if not attribute.numeric}
    categorical_names.add(state_schema.label_column)
    unused_names = {*summary.roles.left_out, *getattr(summary, "left_out", ())} - {summary.roles.group}
    excluded_names = {*unused_names, *state_schema.id_column_names}
    return [
        name
        for name, data_type in state_schema.types.items()
        if name not in excluded_names
        and (data_type == STRING or (data_type == pa.float64() and name in categorical_names))
    ]


def find_first_occurrences(encoded_values: pa.DictionaryArray, row_indices: np.ndarray) -> pa.Table:
    """Return a table of each distinct "value" in `encoded_values`, with its first "row_index" and its "row_count".

    `encoded_values` must come straight from `dictionary_encode`, which numbers values in order of first occurrence.
    `row_indices` has the row index of each of its elements.
    """
    codes = encoded_values.indices.fill_null(-1).to_numpy()
    first_offsets = np.searchsorted(np.maximum.accumulate(codes), np.arange(len(encoded_values.dictionary)))
    row_counts = np.bincount(codes[codes >= 0])
    return pa.table(
        {"value": encoded_values.dictionary, "row_index": row_indices[first_offsets], "row_count": row_counts}
    )


def build_category_mappings(
    batch: Batch, schema_mapping: SchemaMapping, first_occurrences: Mapping[str, pa.Table], stored_rows: StoredRows
) -> dict[str, ValueMapping]:
    """Return, for each categorical column, a mapping from categories in `batch` to their equivalents in `stored_rows`.

    `first_occurrences` has the categories of the rows to add, as `find_first_occurrences` returns them.

    Raises:
        InputError: If a category is ambiguous, or a column's type cannot represent the stored text.
    """
    # The index lists the categories cheaply, but includes those of deleted rows. A scan of the live rows must therefore
    # confirm each replacement and each error.
    indexed_categories = stored_rows.collect_categories(list(first_occurrences), batch.engine)
    unconfirmed_names = []
    for name, occurrences in first_occurrences.items():
        matcher = _create_matcher(batch, schema_mapping, name, occurrences, indexed_categories[name])
        with suppress(InputError):
            if not _match_for_storage(matcher, batch, occurrences):
                continue
        unconfirmed_names.append(name)

    errors = ErrorCollector()
    value_mappings = {}
    for name, categories in _scan_live_categories(stored_rows, unconfirmed_names, batch.engine).items():
        occurrences = first_occurrences[name]
        matcher = _create_matcher(batch, schema_mapping, name, occurrences, categories)
        with errors.catch_input_error(name):
            try:
                value_mappings[name] = _match_for_storage(matcher, batch, occurrences)
            except AmbiguousCategoryError:
                # A typed first table is not checked for case variants. If it has some, case is significant in it.
                if matcher.column.is_text_file or not _has_case_variants(stored_rows, batch.engine):
                    raise
                value_mappings[name] = _match_for_storage(replace(matcher, case_mode="keep"), batch, occurrences)
    errors.raise_if_errors()
    return value_mappings


def _create_matcher(
    batch: Batch, schema_mapping: SchemaMapping, name: str, occurrences: pa.Table, categories: pa.Array
) -> CategoryMatcher:
    """Return the matcher of the batch's `occurrences` to the `categories` of the stored column `name`."""
    add_input = batch.nonempty_inputs["add"]
    dataset = add_input.dataset
    state_schema = schema_mapping.state_schema
    input_name = schema_mapping.input_columns["add"][name]
    values = to_canonical_array(occurrences["value"])
    column = InputColumn(
        name,
        add_input.name,
        values,
        source_type=get_canonical_type(dataset.schema.field(input_name).type),
        is_text_file=dataset.has_inferred_types,
        observed_null_tokens=dataset.observed_null_tokens.get(input_name, ()),
        row_indices=occurrences["row_index"].to_numpy(),
    )
    fitted = FittedColumn(
        values.type,
        state_schema.from_text,
        categories=categories,
        table_name=STATE_NAME,
    )
    parse_spec = add_input.parse_specs[input_name]
    default_null_tokens = parse_spec.null_tokens - parse_spec.explicit_null_tokens
    rejects_null_like_codes = state_schema.parsing_policy.rejects_ambiguous_text
    return CategoryMatcher(column, fitted, batch.case_mode, default_null_tokens, rejects_null_like_codes)


def _match_for_storage(matcher: CategoryMatcher, batch: Batch, occurrences: pa.Table) -> ValueMapping:
    """Return the value mapping of `matcher`, or raise InputError for a value that could be scored but not stored.

    Scoring leaves its input as it is. An update would lose a value that it reads as null, and would keep a new
    category in a format that later batches do not match.
    """
    value_mapping = matcher.match_values()
    for value, category in value_mapping.items():
        if category is None:
            raise matcher.create_null_token_error(value, "which in the state's first file meant missing")
    column = matcher.column
    if column.values.type != STRING:
        return value_mapping
    new_values = matcher.find_unseen_values(value_mapping)
    if not len(new_values):
        return value_mapping
    if batch.nonempty_inputs["add"].feed is not None or column.source_type != STRING:
        _check_new_integers(column, new_values, matcher.categories)
    if column.is_text_file and matcher.case_mode is None:
        value_mapping |= _merge_new_case_variants(matcher, new_values, occurrences)
    return value_mapping


def _merge_new_case_variants(matcher: CategoryMatcher, new_values: pa.Array, occurrences: pa.Table) -> ValueMapping:
    """Map `new_values` that differ only by case to their most frequent variant, as the first table's reader does.

    Raises:
        InputError: There are such values, and the column contains codes.
    """
    if len(pc.utf8_lower(new_values).unique()) == len(new_values):
        return {}
    row_counts = Counter[str]()
    for row in occurrences.filter(pc.is_in(occurrences["value"], new_values)).to_pylist():
        row_counts[row["value"]] += row["row_count"]
    case_mapping = map_variants(row_counts, str.lower)
    if case_mapping and not are_words([*matcher.categories.to_pylist(), *row_counts]):
        variant, category = min(case_mapping.items())
        raise InputError(f"{matcher.column.describe_mismatch(variant, [category], 'the batch also')} {CASE_REMEDY}")
    return case_mapping


def _check_new_integers(column: InputColumn, new_values: pa.Array, categories: pa.Array) -> None:
    """Raise InputError if integers among the `new_values` of `column` may stand for times or zero-padded codes."""
    integers = new_values.filter(pc.match_substring_regex(new_values, INTEGER_PATTERN))
    if not len(integers):
        return
    times = categories.filter(pc.match_substring_regex(categories, TIME_STRING_PATTERN))
    padded_numbers = categories.filter(pc.match_substring_regex(categories, PADDED_NUMBER_PATTERN))
    if len(times) and len(times) == len(categories):
        examples = times
        remedy = "Debezium sends dates and times as integers by default. Convert that column to the stored format."
    elif len(padded_numbers) and column.source_type != STRING:
        examples = padded_numbers
        remedy = "A number does not show the leading zeros of a new code. Send that column as text."
    else:
        return
    mismatch = column.describe_mismatch(integers[0].as_py(), examples[:MAX_STORED_EXAMPLES].to_pylist(), STATE_NAME)
    raise InputError(f"{mismatch} {remedy}")


def _scan_live_categories(stored_rows: StoredRows, column_names: Sequence[str], engine: Engine) -> dict[str, pa.Array]:
    """Return the distinct values of each of `column_names` in the live `stored_rows`."""
    if not column_names:
        return {}
    partitions = stored_rows.live_dataset.partitions
    task_results = engine.map_tasks(partial(_read_used_values, column_names), partitions, "Matching categories")
    categories = {}
    for name in column_names:
        empty_values = pa.array([], stored_rows.state_schema.types[name])  # provides the type without a partition
        categories[name] = pa.concat_arrays([empty_values, *(result[name] for result in task_results)]).unique()
    return categories


def _read_used_values(column_names: Sequence[str], partition: Partition) -> dict[str, pa.Array]:
    """Return the values that occur in each of `column_names` of `partition`."""
    table = partition.read(column_names)
    used_values = {}
    for name in column_names:
        dictionary, indices = factorize_column(table[name])
        used_values[name] = dictionary.take(pc.unique(indices)).drop_null()
    return used_values


def _has_case_variants(stored_rows: StoredRows, engine: Engine) -> bool:
    """Return whether `stored_rows` have two values in one text column that differ only in case."""
    categories_by_column = stored_rows.collect_categories(stored_rows.state_schema.dictionary_columns, engine)
    return any(
        len(pc.utf8_lower(categories).unique()) < len(categories.unique())
        for categories in categories_by_column.values()
    )
