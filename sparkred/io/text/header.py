"""Detect the column names in the first rows of a file or sheet, and recognize titles and extra header rows."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import pyarrow as pa

from sparkred.errors import InputError, format_values
from sparkred.io.column_names import normalize_name
from sparkred.io.parsing_policy import DEFAULT_POLICY
from sparkred.io.read_spec import ReadSpec
from sparkred.io.schema_merge import check_unique_column_names
from sparkred.io.text import patterns
from sparkred.io.text.splits import OptionsRequiredError
from sparkred.io.text.type_inference import WHITESPACE
from sparkred.io.types import is_numeric_or_temporal

ROW_NAME_COLUMN = "row_names"  # the name of an unnamed first column, as R and pandas write
MAX_HEAD_ROWS = 200
MAX_HEAD_VALUES = 20_000
MAX_HEADER_COLUMNS = 200_000
MAX_TITLE_SEARCH_ROWS = 20
MAX_EXTRA_HEADER_ROWS = 3  # between the column names and the data
MIN_REFERENCE_ROWS = 3  # the data rows that are needed to recognize an extra header row
MIN_ROWS_PER_CATEGORY = 3
MAX_PROBE_ROWS = 6
MAX_PROBE_COLUMNS = 100
MIN_RECURRING_TO_ABSENT_RATIO = 5
MIN_RANGE_HEADER_COLUMNS = 6
MIN_RANGE_HEADER_FLOAT_COLUMNS = 3
MAX_YEAR_VALUE_FRACTION = 0.25
GENERATED_NAME_PATTERN = re.compile(r"c\d+")
YEAR_PATTERN = re.compile(r"(1[89]|20)\d\d")

TextRow = Sequence[str]


@dataclass(frozen=True)
class Header:
    """The column names of a table.

    Attributes:
        column_names: The names, which are unique.
        unnamed_columns: The names that were generated for empty fields. Such a column is dropped if it has no values,
            as after a trailing delimiter.
        row_count: The number of non-blank rows before the data.
    """

    column_names: list[str]
    unnamed_columns: frozenset[str]
    row_count: int


def is_blank_row(row: TextRow) -> bool:
    """Return whether every field of `row` is empty or whitespace."""
    return not "".join(row).strip(WHITESPACE)


def find_modal_field_count(rows: Sequence[TextRow]) -> int:
    """Return the most frequent length of `rows`. In a tie, return the one that occurs first."""
    field_counts = [len(row) for row in rows]
    return max(dict.fromkeys(field_counts), key=field_counts.count)


def detect_header(
    file_name: str,
    rows: Sequence[TextRow],
    line_indices: Sequence[int],
    record_indices: Sequence[int],
    read_spec: ReadSpec,
) -> Header:
    """Return the header of a table that starts with `rows`.

    Args:
        file_name: The name of the file, for error messages.
        rows: The first non-blank rows.
        line_indices: The 0-based index of each row's first line in the file. `--skip-rows` counts lines.
        record_indices: The index of each row, where a blank line or a multiline record counts as one record.
            `--header-rows` counts records.
        read_spec: The read options and the expected schema.

    Raises:
        OptionsRequiredError: If the rows have a title or no header, and the options do not account for that.
        InputError: If the names are not unique, or it is ambiguous which row has them or where the data starts.
    """
    options = read_spec.options
    expected_schema = read_spec.expected_schema
    if len(rows[0]) > MAX_HEADER_COLUMNS:
        raise InputError(
            f"{file_name} has more than {MAX_HEADER_COLUMNS:,} columns, which is the limit. Check its --delimiter."
        )
    first_row = [unicodedata.normalize("NFC", field.strip(WHITESPACE)) for field in rows[0]]
    if not options.header and not _matches_expected_names(first_row, read_spec):
        _check_title_rows(file_name, rows, line_indices, read_spec)
        if len(first_row) == len(expected_schema) == 1 and expected_schema.types != [pa.null()]:
            return Header(expected_schema.names, frozenset(), row_count=0)  # a list of ids needs no header
        if options.no_header:
            return _generate_header(first_row)
        _check_missing_header(file_name, first_row, rows[1:], read_spec)

    field_count = find_modal_field_count(rows[1:] or rows)
    while len(first_row) > field_count and not first_row[-1]:  # trailing delimiters that only the header has
        first_row.pop()
    column_names = _fill_empty_names(first_row)
    remedy = (
        "Rename the duplicates, or add --no-header if the first row is data, or --skip-rows if the column names are "
        "in a later row."
    )
    data_start_index = record_indices[0] + (options.header_rows or 1)
    header_row_count = sum(record_index < data_start_index for record_index in record_indices)
    if options.header_rows is None and read_spec.policy.rejects_ambiguous_text:
        _check_extra_header_rows(file_name, column_names, rows, line_indices, record_indices, read_spec)
    elif len(expected_schema):
        _reject_skipped_data_rows(file_name, column_names, rows[1:header_row_count], read_spec)
    check_unique_column_names(file_name, column_names, remedy)
    return Header(column_names, frozenset(column_names) - set(first_row), header_row_count)


def _matches_expected_names(row: TextRow, read_spec: ReadSpec) -> bool:
    """Return whether most non-empty fields of `row` are expected column names, or most such names are in `row`."""
    match_count = sum(read_spec.get_expected_type(field) is not None for field in row)
    non_empty_count = sum(bool(field) for field in row)
    return 2 * match_count > min(non_empty_count, len(read_spec.expected_schema))


def _contains_label(row: TextRow, read_spec: ReadSpec) -> bool:
    """Return whether a field of `row` is the label of `read_spec`, unless that label may be a column position."""
    label = normalize_name(read_spec.label_column or "")
    is_position = label.isdecimal() and int(label) <= len(row)
    return bool(label) and not is_position and label in map(normalize_name, row)


def _check_missing_header(
    file_name: str, first_row: TextRow, later_rows: Sequence[TextRow], read_spec: ReadSpec
) -> None:
    """If `first_row` looks like data, raise OptionsRequiredError with its role, or else InputError."""
    options = read_spec.options
    earlier_options = options.get_inferred()
    expects_names = not all(map(GENERATED_NAME_PATTERN.fullmatch, read_spec.expected_schema.names))
    may_lack_header = not (expects_names or options.skip_rows or options.header_rows)
    data_rows = [row for row in later_rows if len(row) >= len(first_row)]
    if may_lack_header and earlier_options.get("no_header"):
        has_generated_names = all(map(GENERATED_NAME_PATTERN.fullmatch, first_row))
        if not has_generated_names and len(_find_header_like_fields(first_row, data_rows, read_spec)) < 2:
            raise OptionsRequiredError({"no_header": True})
    if not _is_data_row(first_row, data_rows, read_spec):
        return
    if may_lack_header and not _may_be_names(first_row, data_rows, read_spec):
        raise OptionsRequiredError({"no_header": True})
    if _contains_label(first_row, read_spec) or (earlier_options.get("header") and not expects_names):
        raise OptionsRequiredError({"header": True})
    raise InputError(
        f"{file_name} seems to have no header: its first row ({format_values(first_row)}) looks like data. "
        "Add --no-header to name the columns c1, c2, ..., or --header if that row contains the column names."
    )


def _may_be_names(first_row: TextRow, data_rows: Sequence[TextRow], read_spec: ReadSpec) -> bool:
    """Return whether `first_row`, which looks like data, could also name the columns of `data_rows`.

    Names are unique, and no text among them recurs in its column. Numbers are plausible names if they are sorted, as
    years or wavelengths are, or if they are integers that do not recur.
    """
    null_tokens = _collect_null_tokens(read_spec)
    fields = {index: field for index, field in enumerate(first_row) if field.lower() not in null_tokens}
    if len(set(fields.values())) < len(fields):
        return False
    numbers = [field for field in fields.values() if _is_number_or_date(field, read_spec)]
    recurring_fields = {
        field for index, field in fields.items() if any(row[index].strip() == field for row in data_rows)
    }
    if recurring_fields.difference(numbers):
        return False
    is_sorted = len(numbers) > 1 and (_is_strictly_increasing(numbers) or _is_strictly_increasing(numbers[::-1]))
    return is_sorted or (not recurring_fields and all(map(str.isdecimal, numbers)))


def _generate_header(first_row: TextRow) -> Header:
    """Return the names c1, c2, ... for a table without a header, whose data starts with `first_row`."""
    column_names = [f"c{position}" for position in range(1, len(first_row) + 1)]
    has_trailing_delimiter = not first_row[-1]
    unnamed_columns = column_names[-1:] if has_trailing_delimiter else []
    return Header(column_names, frozenset(unnamed_columns), row_count=0)


def _fill_empty_names(header_row: TextRow) -> list[str]:
    """Return `header_row` with a generated name, which no other field has, in place of each empty field."""
    existing_names = set(header_row)
    column_names = []
    for position, field in enumerate(header_row, 1):
        generated_name = ROW_NAME_COLUMN if position == 1 else f"c{position}"
        while generated_name in existing_names:
            generated_name += "_"
        column_names.append(field or generated_name)
    return column_names


def _check_extra_header_rows(
    file_name: str,
    column_names: TextRow,
    rows: Sequence[TextRow],
    line_indices: Sequence[int],
    record_indices: Sequence[int],
    read_spec: ReadSpec,
) -> None:
    """Raise InputError if the second of `rows` looks like units, survey questions or type names, and not like data.

    If such a row is known to have the column names, raise OptionsRequiredError to skip the rows above it.
    """
    column_count = len(column_names)
    data_rows = [row for row in rows[MAX_EXTRA_HEADER_ROWS + 1 :] if len(row) >= column_count]
    if len(data_rows) < MIN_REFERENCE_ROWS or column_count < 2:
        return
    # Two fields must look like a header, unless the row has only one.
    column_indices = _find_header_like_fields(rows[1][:column_count], data_rows, read_spec)
    if not column_indices or len(column_indices) < min(2, _count_non_blank_fields(rows[1])):
        return

    last_header_index = 1
    for row in rows[2 : MAX_EXTRA_HEADER_ROWS + 1]:
        if not _find_header_like_fields(row[:column_count], data_rows, read_spec):
            break
        last_header_index += 1
    for index, row in enumerate(rows[: last_header_index + 1]):
        was_header = line_indices[index] == read_spec.options.get_inferred().get("skip_rows")
        if was_header or _contains_label(row, read_spec) or _matches_expected_names(row, read_spec):
            if index and not read_spec.options.header:
                raise OptionsRequiredError({"skip_rows": line_indices[index]})
            break
    header_row_count = record_indices[last_header_index] - record_indices[0] + 1
    example_index = column_indices[0]
    raise InputError(
        f"{file_name} seems to have a second header: line {line_indices[1] + 1} has {rows[1][example_index][:60]!r} "
        f"in column {column_names[example_index]!r}, and differs from the rows below it. Add --header-rows "
        f"{header_row_count} to skip the rows between the column names and the data, or --header-rows 1 if it is data."
    )


def _find_header_like_fields(row: TextRow, data_rows: Sequence[TextRow], read_spec: ReadSpec) -> list[int]:
    """Return the indices at which `row` has text in a numeric column of `data_rows`, or an unknown category.

    Return an empty list if any field looks like data: it is a number or a date, or it recurs in its column.
    """
    null_tokens = _collect_null_tokens(read_spec)
    column_indices = []
    for index, field in enumerate(map(str.strip, row[:MAX_PROBE_COLUMNS])):
        if field.lower() in null_tokens:
            continue
        values = _list_non_null_values(data_rows, index, null_tokens)
        if field in values or _is_number_or_date(field, read_spec):
            return []
        if not values:
            continue
        is_numeric = all(_is_number_or_date(value, read_spec) for value in values[:MAX_PROBE_ROWS])
        is_categorical = MIN_ROWS_PER_CATEGORY * len(set(values)) <= len(values)
        if is_numeric or is_categorical:
            column_indices.append(index)
    return column_indices


def _reject_skipped_data_rows(
    file_name: str, column_names: TextRow, skipped_rows: Sequence[TextRow], read_spec: ReadSpec
) -> None:
    """Raise InputError if `skipped_rows` have a number or date in a column that the state stores as such.

    A batch inherits `--header-rows` from its state, but may lack the extra header rows of the state's first file.
    """
    for row in skipped_rows:
        for name, field in zip(column_names, row, strict=False):
            expected_type = read_spec.get_expected_type(name) or pa.null()
            if is_numeric_or_temporal(expected_type) and _is_number_or_date(field.strip(), read_spec):
                raise InputError(
                    f"--header-rows {read_spec.options.header_rows} would skip a row of {file_name} that looks like "
                    f"data: it has {field!r} in column {name!r}. Set --header-rows for this batch, to 1 if its header "
                    "has only the column names."
                )


def _collect_null_tokens(read_spec: ReadSpec) -> set[str]:
    """Return the lowercase tokens that mean null by default, or in any column under `read_spec`."""
    return {*DEFAULT_POLICY.default_null_tokens, *(token for _, token in read_spec.options.null_tokens)}


def _list_non_null_values(rows: Sequence[TextRow], column_index: int, null_tokens: set[str]) -> list[str]:
    """Return the stripped fields of `rows` at `column_index`, except `null_tokens`."""
    values = (row[column_index].strip() for row in rows)
    return [value for value in values if value.lower() not in null_tokens]


def _count_non_blank_fields(row: TextRow) -> int:
    return sum(bool(field.strip(WHITESPACE)) for field in row)


def _check_title_rows(
    file_name: str, rows: Sequence[TextRow], line_indices: Sequence[int], read_spec: ReadSpec
) -> None:
    """Raise OptionsRequiredError if the first of `rows` is a title, or InputError if no header follows it.

    A title has at most half as many non-blank fields as the fullest row. The header is the first row that has nearly
    as many as the fullest.
    """
    first_row = rows[0]
    first_count = _count_non_blank_fields(first_row)
    if 2 * first_count > max(map(len, rows)):  # a shortcut that avoids counting the other rows
        return
    non_blank_counts = [_count_non_blank_fields(row) for row in rows[:MAX_TITLE_SEARCH_ROWS]]
    max_count = max(non_blank_counts)
    is_unnamed_index_and_one_column = max_count == len(first_row) == 2 and not first_row[0].strip()
    if 2 * first_count > max_count or is_unnamed_index_and_one_column:
        return

    header_index = next(
        index for index, count in enumerate(non_blank_counts) if count >= max_count - 1 and 2 * count > max_count
    )
    header_row = [field.strip() for field in rows[header_index]]
    is_header_all_text = not any(_is_number_or_date(field, read_spec) for field in header_row)
    precedes_header = not read_spec.options.no_header and (is_header_all_text or first_count == 1)
    if len(first_row) == 1 or precedes_header:
        if len(read_spec.expected_schema):
            has_names = _matches_expected_names(header_row, read_spec)
        else:
            has_names = not _is_data_row(header_row, rows[header_index + 1 :], read_spec)
        if precedes_header and has_names:
            raise OptionsRequiredError({"skip_rows": line_indices[header_index]})
        title = next(field.strip() for field in first_row if field.strip())
        raise InputError(
            f"{file_name} has a title or notes above the table: line {line_indices[0] + 1} ({title[:60]!r}) fills "
            f"{first_count} of {max_count} columns. Add --skip-rows {line_indices[header_index]}, or --header if that "
            "line contains the column names."
        )


def _is_number_or_date(field: str, read_spec: ReadSpec) -> bool:
    """Return whether `field` is a number with either decimal separator, or an ISO 8601 date."""
    options = read_spec.options
    number_text = field.replace(",", ".").replace(".", options.decimal_separator)
    return patterns.is_number_literal(number_text, options) or bool(patterns.ISO_DATE_PATTERN.fullmatch(field))


def _is_data_row(first_row: TextRow, later_rows: Sequence[TextRow], read_spec: ReadSpec) -> bool:
    """Return whether `first_row` looks like data and not like column names, compared with `later_rows`.

    Text above a numeric column is evidence of a header. A number, or text that recurs in its column, is evidence of
    data. Dates count as numbers.
    """
    null_tokens = _collect_null_tokens(read_spec)
    later_rows = [row for row in later_rows if len(row) >= len(first_row)]
    numeric_fields: list[str] = []
    text_column_indices: list[int] = []
    text_above_numbers_count = 0
    for index, field in enumerate(first_row):
        is_probed = index < MAX_PROBE_COLUMNS or index == len(first_row) - 1  # the last column is usually the label
        if not is_probed or field.lower() in null_tokens:
            continue
        if _is_number_or_date(field, read_spec):
            numeric_fields.append(field)
            continue
        values = _list_non_null_values(later_rows[:MAX_PROBE_ROWS], index, null_tokens)
        number_count = sum(_is_number_or_date(value, read_spec) for value in values)
        if 2 * number_count > len(values):
            text_above_numbers_count += 1
            if 2 * text_above_numbers_count > len(first_row):
                return False
        else:
            text_column_indices.append(index)

    if text_above_numbers_count:
        # Increasing numbers, such as years or wavelengths, can be column names too.
        return len(numeric_fields) > text_above_numbers_count and not _is_strictly_increasing(numeric_fields)
    if numeric_fields:
        return not (
            _is_pandas_range_header(first_row, later_rows) or _is_year_header(numeric_fields, first_row, later_rows)
        )
    return _has_recurring_values(first_row, later_rows, text_column_indices)


def _has_recurring_values(first_row: TextRow, later_rows: Sequence[TextRow], column_indices: Sequence[int]) -> bool:
    """Return whether most fields of `first_row` at `column_indices` recur in their columns of `later_rows`.

    A field that is absent from a column with few distinct values is evidence of a header. Several recurring fields
    must outweigh it, unless `first_row` has duplicates, which a header cannot have.
    """
    # A repeated header is not evidence of data. Validation reports it later.
    data_rows = [row for row in later_rows if list(row) != list(first_row)]
    recurring_count = 0
    absent_count = 0
    for index in column_indices:
        distinct_values = {row[index].strip() for row in data_rows}
        if first_row[index] in distinct_values:
            recurring_count += 1
        elif 2 * len(distinct_values) <= len(data_rows):
            absent_count += 1
    if 2 * recurring_count <= len(column_indices):
        return False
    has_duplicates = len(set(first_row)) < len(first_row)
    return has_duplicates or recurring_count >= MIN_RECURRING_TO_ABSENT_RATIO * absent_count


def _is_pandas_range_header(first_row: TextRow, later_rows: Sequence[TextRow]) -> bool:
    """Return whether the integers in `first_row` are the default column names of pandas: 0, 1, 2, ...

    A short sequence may be data by coincidence, so it counts only if `later_rows` have floats below the 0.
    """
    integer_indices = [index for index, field in enumerate(first_row) if field.isdecimal()]
    integer_count = len(integer_indices)
    if [first_row[index] for index in integer_indices] != [str(number) for number in range(integer_count)]:
        return False
    if integer_count >= MIN_RANGE_HEADER_COLUMNS:
        return True
    if integer_count < MIN_RANGE_HEADER_FLOAT_COLUMNS:
        return False
    return all("." in row[integer_indices[0]] for row in later_rows[:MAX_PROBE_ROWS])


def _is_year_header(numeric_fields: Sequence[str], first_row: TextRow, later_rows: Sequence[TextRow]) -> bool:
    """Return whether the `numeric_fields` of `first_row` are increasing years, and few values below them are years."""
    are_years = len(numeric_fields) > 1 and all(map(YEAR_PATTERN.fullmatch, numeric_fields))
    if not are_years or not _is_strictly_increasing(numeric_fields):
        return False
    year_indices = [index for index, field in enumerate(first_row) if field in numeric_fields]
    values = [row[index].strip() for row in later_rows[:MAX_PROBE_ROWS] for index in year_indices]
    year_count = sum(bool(YEAR_PATTERN.fullmatch(value)) for value in values)
    return year_count < MAX_YEAR_VALUE_FRACTION * len(values)


def _is_strictly_increasing(literals: Sequence[str]) -> bool:
    """Return whether the number or date `literals` increase, by the length of their integer part and then as text."""
    sort_keys = [(len(literal.partition(".")[0]), literal) for literal in literals]
    return all(previous < current for previous, current in pairwise(sort_keys))
