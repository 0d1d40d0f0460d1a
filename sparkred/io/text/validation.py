"""Validate the string columns of a parsed table, and locate the row that an error message cites."""

import logging
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow as pa

from sparkred.errors import ErrorCollector, InputError
from sparkred.io.dataset import Partition, zip_with_row_offsets
from sparkred.io.read_spec import ReadSpec
from sparkred.io.schema_merge import build_column_mapping
from sparkred.io.text.column_checks import (
    TextColumn,
    ValueOccurrence,
    ValuePredicate,
    check_ambiguous_null_tokens,
    check_number_separators,
    check_unparsed_values,
    detect_unit,
    resolve_category_variants,
)
from sparkred.io.text.splits import TextFilePlan
from sparkred.io.text.value_formats import ValueFormats
from sparkred.io.types import DICTIONARY_STRING, STRING, combine_chunks, get_string_bytes
from sparkred.io.value_counts import FrequencyTable

logger = logging.getLogger(__name__)

MAX_LINE_LOOKUP_ROWS = 200_000  # finding a line number parses the file up to that row again
TOTALS_LABEL_PATTERN = re.compile(r"(grand )?totals?:?|合计|总计", re.IGNORECASE)

type FileRuns = Sequence[tuple[TextFilePlan, int]]


@dataclass(frozen=True)
class ParsedChunk:
    """The parsed rows of one chunk of a file, or of several small files.

    Attributes:
        file_runs: The plan of each file, in order, with its number of rows in this chunk.
        schema: The column names of those files, with the types that were inferred from this chunk alone.
        partitions: The cached rows.
        frequencies: The value counts of each string column.
        observed_null_tokens: The null tokens that occurred in each column, in their original case.
        value_formats: The formats that parse each string column, if its parse spec has `infers_format`.
    """

    file_runs: FileRuns
    schema: pa.Schema
    partitions: Sequence[Partition]
    frequencies: dict[str, FrequencyTable]
    observed_null_tokens: dict[str, set[str]]
    value_formats: dict[str, ValueFormats]

    @property
    def file_plan(self) -> TextFilePlan:
        """The plan of the first file."""
        return self.file_runs[0][0]

    def iter_partition_runs(self) -> Iterator[tuple[Partition, FileRuns]]:
        """Yield each partition, with the files that have rows in it and the number of those rows."""
        file_offsets = np.cumsum([0, *(row_count for _, row_count in self.file_runs)])
        for partition, start in zip_with_row_offsets(self.partitions):
            row_counts = np.diff(file_offsets.clip(start, start + partition.row_count)).tolist()
            runs = zip(self.file_runs, row_counts, strict=True)
            yield partition, [(file_plan, row_count) for (file_plan, _), row_count in runs if row_count]


def validate_columns(
    schema: pa.Schema, chunks: Sequence[ParsedChunk], read_spec: ReadSpec, errors: ErrorCollector
) -> tuple[dict[str, str], dict[str, set[str]], dict[str, dict[str, str]]]:
    """Validate the string columns of `chunks`, whose merged schema is `schema`, and add the failures to `errors`.

    Returns:
        The values of `Dataset.units` and `Dataset.observed_null_tokens`, and the spellings to replace in each column.

    Raises:
        InputError: If the header is repeated among the rows.
    """
    if not chunks:
        return {}, {}, {}
    columns, observed_null_tokens = _merge_chunk_statistics(schema, chunks, read_spec)
    if len(schema) > 1:
        if len(columns) == len(schema):
            _reject_repeated_header(list(columns.values()))
        first_column = columns.get(schema.names[0])
        if first_column is not None and not first_column.parse_spec.allows_mixed_types:
            with errors.catch_input_error():
                _reject_totals_row(first_column, chunks)

    units = {}
    spellings_by_column = {}
    for name, column in columns.items():
        if not column.parse_spec.is_validated:
            continue
        with errors.catch_input_error(name):
            if unit := _validate_values(column, chunks[0].file_plan, read_spec):
                units[name] = unit
            elif name not in chunks[0].file_plan.declared_types:
                is_stored = read_spec.get_expected_type(name) not in (None, pa.null())
                if spellings := resolve_category_variants(column, is_stored):
                    spellings_by_column[name] = spellings
        if name not in units and read_spec.policy.rejects_ambiguous_text:
            with errors.catch_input_error(name):
                check_ambiguous_null_tokens(column, observed_null_tokens.get(name, set()))
    for name, unit in units.items():
        logger.warning("The values of column %r are read as numbers, without their unit %r.", name, unit)
    return units, observed_null_tokens, spellings_by_column


def _merge_chunk_statistics(
    schema: pa.Schema, chunks: Sequence[ParsedChunk], read_spec: ReadSpec
) -> tuple[dict[str, TextColumn], dict[str, set[str]]]:
    """Merge the value counts and the observed null tokens of `chunks`, by the column names of `schema`.

    Returns:
        The string columns, and for every column the observed null tokens that `--missing` does not name. There are no
        such tokens if the file format defines its own.
    """
    column_names = schema.names
    column_mappings = [build_column_mapping(column_names, chunk.schema.names) for chunk in chunks]
    uses_default_null_tokens = chunks[0].file_plan.null_tokens is None
    columns = {}
    observed_null_tokens = {}
    for name, parse_spec in read_spec.build_parse_specs(column_names).items():
        frequency_tables = []
        tokens: set[str] = set()
        for chunk, column_mapping in zip(chunks, column_mappings, strict=True):
            name_in_chunk = column_mapping.get(name, name) or ""
            if name_in_chunk in chunk.frequencies:
                frequency_tables.append(chunk.frequencies[name_in_chunk])
            tokens.update(chunk.observed_null_tokens.get(name_in_chunk, ()))
        if frequency_tables and schema.field(name).type == STRING:
            frequencies = FrequencyTable.merge_all(frequency_tables)
            columns[name] = TextColumn(name, frequencies, parse_spec, partial(_find_first_match, chunks, name))
        if uses_default_null_tokens:
            explicit_tokens = parse_spec.explicit_null_tokens
            observed_null_tokens[name] = {token for token in tokens if token.lower() not in explicit_tokens}
    return columns, observed_null_tokens


def _validate_values(column: TextColumn, file_plan: TextFilePlan, read_spec: ReadSpec) -> str:
    """Raise InputError if `column` contains unparsed numbers or dates.

    Return the unit of a column whose values are all numbers with that unit, and "" for any other.
    """
    parse_spec = column.parse_spec
    stored_type = read_spec.get_expected_type(column.name)
    expected_type = file_plan.data_types.get(column.name, stored_type or parse_spec.expected_type)
    if not parse_spec.allows_mixed_types and expected_type != STRING:
        stored_unit = None
        if stored_type and parse_spec.is_numeric_or_temporal:
            stored_name = read_spec.get_expected_name(column.name) or ""
            stored_unit = read_spec.units.get(stored_name, "")
        if unit := detect_unit(column, stored_unit):
            check_number_separators(column, unit)
            return unit
        check_unparsed_values(column, expected_type)
    return ""


def _find_first_match(
    chunks: Sequence[ParsedChunk], column_name: str, predicate: ValuePredicate
) -> ValueOccurrence | None:
    """Scan the string column `column_name` of `chunks` for the first value that satisfies `predicate`.

    This reads the cached rows, so call it only when an error is likely.
    """
    scanned_row_counts: Counter[str] = Counter()  # by file path
    for chunk in chunks:
        name_in_chunk = build_column_mapping([column_name], chunk.schema.names).get(column_name, column_name)
        for partition, file_runs in chunk.iter_partition_runs():
            match = None if name_in_chunk is None else _search_partition(partition, name_in_chunk, predicate)
            value, row_index = match or ("", partition.row_count)
            for file_plan, row_count in file_runs:
                if row_index < row_count:
                    row_number = scanned_row_counts[file_plan.file.path] + row_index + 1
                    return ValueOccurrence(value, _describe_row_position(file_plan, row_number))
                scanned_row_counts[file_plan.file.path] += row_count
                row_index -= row_count
    return None


def _search_partition(partition: Partition, column_name: str, predicate: ValuePredicate) -> tuple[str, int] | None:
    """Return the first string in `column_name` of `partition` that satisfies `predicate`, and its row index."""
    column = combine_chunks(partition.read([column_name])[0])
    if column.type != DICTIONARY_STRING:
        return None
    codes = column.indices.fill_null(-1).to_numpy()
    dictionary = column.dictionary.to_pylist()
    for code in dict.fromkeys(codes.tolist()):  # each distinct value once, in order of first occurrence
        if code >= 0 and predicate(dictionary[code]):
            return dictionary[code], int(np.argmax(codes == code))
    return None


def _describe_row_position(file_plan: TextFilePlan, row_number: int) -> str:
    """Describe the 1-based `row_number` of the file of `file_plan`, with its line number if that is cheap to find."""
    position = f"row {row_number:,}"
    find_line_number = getattr(file_plan.whole_file_split, "find_line_number", None)  # only CSV has it
    if find_line_number and row_number <= MAX_LINE_LOOKUP_ROWS:
        position += f" (line {find_line_number(row_number):,})"
    return f"{position} of {file_plan.file.name}"


def _reject_repeated_header(columns: Sequence[TextColumn]) -> None:
    """Raise InputError if each of `columns` first contains its own name in the same row.

    A repeated header makes every column a string column. Without this check it could be read as data.
    """
    if not all(column.name.encode() in get_string_bytes(column.frequencies.values) for column in columns):
        return
    position, *other_positions = {column.find_position(column.name) for column in columns}
    if position and not other_positions:
        raise InputError(
            f"The header is repeated in {position}. Remove that row, or pass a directory of separate files."
        )


def _reject_totals_row(column: TextColumn, chunks: Sequence[ParsedChunk]) -> None:
    """Raise InputError if the last value of `column` in `chunks` is a label such as "Total" that no other row has."""
    last_chunk = chunks[-1]
    if not last_chunk.partitions or column.name not in last_chunk.frequencies:
        return
    last_value = last_chunk.partitions[-1].read([column.name])[0][-1].as_py()
    if not last_value or not TOTALS_LABEL_PATTERN.fullmatch(last_value):
        return
    counts = dict(zip(column.frequencies.values.to_pylist(), column.frequencies.counts, strict=True))
    if counts.get(last_value, 1) == 1 and (position := column.find_position(last_value)):
        raise InputError(
            f"The table ends in a row of totals: {position} has {last_value!r} in column {column.name!r}. "
            "Remove that row or, if it is data, add the column to --categorical."
        )
