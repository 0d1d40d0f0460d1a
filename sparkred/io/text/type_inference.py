"""Parse the strings of one column as numbers, dates or normalized text."""

import datetime
import unicodedata
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from itertools import filterfalse, islice
from types import NoneType
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparkred.io.read_spec import ColumnParseSpec
from sparkred.io.text import patterns
from sparkred.io.types import (
    DICTIONARY_STRING,
    STRING,
    ArrowColumn,
    combine_chunks,
    get_canonical_type,
    get_string_bytes,
    get_string_offsets,
)
from sparkred.options.read import ReadOptions, parse_datetime

STRING_TYPES = frozenset({STRING, DICTIONARY_STRING})
NUMBER_PROBE_COUNT = 8
ASCII_WHITESPACE = " \t\r\n\0"
WHITESPACE = ASCII_WHITESPACE + "\u00a0\u200b\u202f\u3000\ufeff"
# In the order in which they are tried.
TEMPORAL_TYPES = (pa.date32(), *(pa.timestamp(unit, zone) for unit in ("us", "ns") for zone in (None, "UTC")))


def parse_column(column: ArrowColumn, parse_spec: ColumnParseSpec) -> tuple[pa.Array, set[str]]:
    """Convert `column` to the first type that can represent all of its values under `parse_spec`.

    Returns:
        The converted column, and the null tokens that occurred in it. The column has type null if all values are null,
        and is dictionary-encoded if they remain strings.
    """
    array = combine_chunks(column)
    if array.null_count == len(array):
        return pa.nulls(len(array)), set()
    if array.type in STRING_TYPES:
        return _parse_strings(array, parse_spec)
    needs_literals = parse_spec.expected_type == STRING or (parse_spec.is_lossless and array.type == pa.float64())
    if needs_literals and get_canonical_type(array.type) is not None:
        return _parse_strings(array.cast(STRING), parse_spec)
    return replace_null_sentinels(array, parse_spec), set()


def _parse_strings(array: pa.Array, parse_spec: ColumnParseSpec) -> tuple[pa.Array, set[str]]:
    """Implement `parse_column` for an `array` of strings, which may be dictionary-encoded."""
    infers_type = parse_spec.expected_type != STRING
    # Dictionary encoding lets each distinct string be parsed once. Numbers rarely repeat, so they skip that step.
    if infers_type and array.type == STRING and _has_number_in_head(array, parse_spec.options):
        strings = normalize_strings(array)
        indices = None
    else:
        encoded = _encode_dictionary(array)
        strings = normalize_strings(encoded.dictionary)
        indices = encoded.indices

    def expand_to_rows(values: pa.Array) -> pa.Array:
        return values if indices is None else values.take(indices)

    # Among numbers and dates an empty string is always null, even if `--missing` does not list it.
    null_tokens = parse_spec.null_tokens | {""} if infers_type else parse_spec.null_tokens
    values, observed_tokens = replace_null_tokens(strings, null_tokens)
    if infers_type and values.null_count < len(values):
        parsed = _try_parse_values(values, parse_spec)
        if parsed is not None:
            return expand_to_rows(replace_null_sentinels(parsed, parse_spec)), observed_tokens
        if "" not in parse_spec.null_tokens:
            values, observed_tokens = replace_null_tokens(strings, parse_spec.null_tokens)
    if values.null_count == len(values):
        return pa.nulls(len(array)), observed_tokens
    if parse_spec.folds_case:
        values = pc.utf8_lower(values)
    # Normalization may have made distinct strings equal, so they are encoded again.
    return expand_to_rows(values.dictionary_encode()), observed_tokens


def _encode_dictionary(strings: pa.Array) -> pa.DictionaryArray:
    return strings if strings.type == DICTIONARY_STRING else strings.dictionary_encode()


def try_parse_numeric_or_temporal(strings: pa.Array, parse_spec: ColumnParseSpec, unit: str = "") -> pa.Array | None:
    """Remove `unit` from `strings`, and parse them as numbers or dates by `parse_spec`. Return None if that fails."""
    if unit:
        strings = pc.replace_substring_regex(strings, patterns.build_unit_pattern(unit), "", max_replacements=1)
    parsed, _ = parse_column(strings, replace(parse_spec, is_lossless=False))
    return None if parsed.type == DICTIONARY_STRING else parsed


def find_common_unit(strings: Sequence[str]) -> str:
    """Return the currency sign or unit if all `strings` are numbers with the same one, and otherwise "".

    A zero needs no unit.
    """
    units = set()
    for string in filterfalse(patterns.ZERO_PATTERN.fullmatch, strings):
        match = patterns.NUMBER_WITH_UNIT_PATTERN.fullmatch(string)
        if not match:
            return ""
        units.add(match["currency"] or match["unit"])
    return units.pop() if len(units) == 1 else ""


def encode_raw_column(column: ArrowColumn) -> pa.Array:
    """Dictionary-encode the strings of `column` without parsing them. If all are empty, return an array of nulls.

    A column of any other type keeps its type.
    """
    array = combine_chunks(column)
    if array.type not in STRING_TYPES:
        return array
    encoded = _encode_dictionary(array)
    return encoded if len(get_string_bytes(encoded.dictionary)) else pa.nulls(len(array))


def convert_python_values(values: Sequence[Any], options: ReadOptions) -> pa.Array:
    """Convert `values`, from a workbook or JSON, to an array for `parse_column`.

    Strings, booleans and numbers keep their type if all values share it. Any other values are formatted as CSV fields
    with the decimal separator of `options`.
    """
    python_types = set(map(type, values)) - {NoneType}
    if python_types <= {str} or python_types == {bool}:
        return pa.array(values)
    if python_types <= {int, float}:
        with suppress(OverflowError, pa.ArrowInvalid):
            return pa.array(values)
    strings = [None if value is None else patterns.format_as_csv_text(value, options) for value in values]
    return pa.array(strings, STRING)


def normalize_strings(strings: pa.Array) -> pa.Array:
    """Trim `strings`, replace no-break spaces and apply Unicode NFC. Return the same object if nothing changes."""
    data = get_string_bytes(strings)
    if not data.isascii():
        normalized = pc.replace_substring(pc.utf8_trim(strings, WHITESPACE), "\u00a0", " ")
        if not unicodedata.is_normalized("NFC", data.decode(errors="replace")):
            composed = [unicodedata.normalize("NFC", text) if text else text for text in normalized.to_pylist()]
            normalized = pa.array(composed, STRING)
    elif any(byte in data for byte in ASCII_WHITESPACE.encode()):
        normalized = pc.ascii_trim(strings, ASCII_WHITESPACE)
    else:
        return strings
    return strings if normalized.equals(strings) else normalized


def replace_null_tokens(strings: pa.Array, null_tokens: frozenset[str]) -> tuple[pa.Array, set[str]]:
    """Replace each of `strings` whose lowercase form is in `null_tokens` with null.

    Returns:
        The new array, and the distinct strings that were replaced, in their original case.
    """
    offsets = get_string_offsets(strings)
    has_value = offsets[1:] > offsets[:-1]  # false for both nulls and empty strings
    observed_tokens = set()
    if "" in null_tokens and len(strings) - np.count_nonzero(has_value) > strings.null_count:
        observed_tokens.add("")

    # For speed, only the strings that end in the last byte of some token are compared with the tokens.
    data = get_string_bytes(strings)
    token_last_bytes = [byte for byte in _collect_last_bytes(null_tokens) if byte in data]
    if token_last_bytes:
        last_bytes = _take_bytes(strings, offsets[1:] - 1)
        candidate_indices = np.flatnonzero(np.isin(last_bytes, token_last_bytes) & has_value)
        candidates = strings.take(candidate_indices)
        is_token = pc.is_in(pc.utf8_lower(candidates), pa.array(list(null_tokens), STRING))
        if is_token.true_count:
            observed_tokens.update(candidates.filter(is_token).unique().to_pylist())
            null_mask = np.zeros(len(strings), bool)
            null_mask[candidate_indices] = is_token.to_numpy(zero_copy_only=False)
            # Unlike `if_else`, `take` also removes the tokens' bytes from the data buffer.
            strings = strings.take(pa.array(np.arange(len(strings)), mask=null_mask))
            has_value &= ~null_mask

    if "" in observed_tokens:
        validity_buffer = pa.py_buffer(np.packbits(has_value, bitorder="little"))
        offset_buffer = pa.py_buffer(get_string_offsets(strings))
        strings = pa.StringArray.from_buffers(len(strings), offset_buffer, _get_data_buffer(strings), validity_buffer)
    return strings, observed_tokens


def replace_null_sentinels(column: ArrowColumn, parse_spec: ColumnParseSpec) -> ArrowColumn:
    """Replace each number or date in `column` that equals an explicit null token of `parse_spec` with null.

    The comparison is by value, so the token -999 also matches -999.0.
    """
    if not parse_spec.explicit_null_tokens:
        return column
    sentinels = parse_null_sentinels(parse_spec.explicit_null_tokens, parse_spec.options, column.type)
    if not len(sentinels):
        return column
    return pc.if_else(pc.is_in(column, sentinels), None, column)


@cache
def parse_null_sentinels(null_tokens: frozenset[str], options: ReadOptions, data_type: pa.DataType) -> pa.Array:
    """Parse `null_tokens` as values of `data_type`, and skip those that it cannot represent.

    A number may have the separators of `options` or the default ones. The result is empty unless `data_type` is a
    number, date or timestamp.
    """
    is_temporal = pa.types.is_date(data_type) or pa.types.is_timestamp(data_type)
    is_float = pa.types.is_floating(data_type)
    is_numeric = is_float or pa.types.is_integer(data_type) or pa.types.is_decimal(data_type)
    sentinels = [pa.array([], data_type)]
    if is_temporal or is_numeric:
        for token in filter(None, null_tokens):
            literal = pa.array([token.upper()])  # tokens are lowercase, but ISO 8601 requires "T" and "Z"
            if is_temporal:
                parsed = try_parse_dates(literal, options)
            else:
                parsed = _try_parse_numbers(literal, options, allow_leading_zeros=True)
                if parsed is None:
                    parsed = _try_parse_numbers(literal, ReadOptions(), allow_leading_zeros=True)
            if parsed is not None:
                with suppress(pa.ArrowInvalid):
                    sentinels.append(parsed.cast(data_type, safe=not is_float))
    return pa.concat_arrays(sentinels)


@cache
def _collect_last_bytes(tokens: frozenset[str]) -> set[int]:
    """Return the last UTF-8 byte of each non-empty string in `tokens`, in both lowercase and uppercase."""
    return {variant.encode()[-1] for token in tokens if token for variant in (token.lower(), token.upper())}


def _get_data_buffer(strings: pa.Array) -> pa.Buffer | None:
    _validity_buffer, _offset_buffer, data_buffer = strings.buffers()
    return data_buffer


def _take_bytes(strings: pa.Array, offsets: np.ndarray) -> np.ndarray:
    """Return the bytes at `offsets` in the data buffer of `strings`. An offset out of range gives an arbitrary byte."""
    return np.frombuffer(_get_data_buffer(strings) or b" ", np.uint8).take(offsets, mode="clip")


def _has_number_in_head(strings: pa.Array, options: ReadOptions) -> bool:
    """Return whether one of the first `NUMBER_PROBE_COUNT` of `strings` is a number under `options`."""
    for scalar in islice(strings, NUMBER_PROBE_COUNT):
        text = scalar.as_py()
        if text and text[-1].isdigit() and patterns.is_number_literal(text.strip(), options):
            return True
    return False


def _get_first_non_null(strings: pa.Array) -> str:
    """Return the first of `strings` that is not null. There must be one."""
    first_string = strings[0].as_py()
    if first_string is None:
        first_index = pc.index(strings.is_valid(), True).as_py()
        first_string = strings[first_index].as_py()
    return str(first_string)


def _try_parse_values(strings: pa.Array, parse_spec: ColumnParseSpec) -> pa.Array | None:
    """Parse `strings` as booleans if `parse_spec` expects them, or else as dates or numbers. Return None on failure."""
    if parse_spec.expected_type == pa.bool_():
        with suppress(pa.ArrowInvalid):
            return strings.cast(parse_spec.expected_type)
    dates = try_parse_dates(strings, parse_spec.options)
    if dates is not None:
        return dates
    if parse_spec.is_lossless:
        return _try_parse_integers(strings)
    return _try_parse_numbers(strings, parse_spec.options, allow_leading_zeros=parse_spec.expected_type == pa.float64())


def _try_parse_integers(strings: pa.Array) -> pa.Array | None:
    """Parse `strings` as int64 if formatting the integers gives the same strings, and otherwise return None.

    A trailing ".0" is accepted, because pandas writes it in an integer column that has missing values.
    """
    if not _get_first_non_null(strings)[-1].isdigit():
        return None
    if b"." in get_string_bytes(strings):
        strings = pc.replace_substring_regex(strings, r"\.0$", "")
    with suppress(pa.ArrowInvalid):
        integers = _cast_after_probe(strings, _get_first_non_null(strings), pa.int64())
        return integers if integers.cast(STRING).equals(strings) else None
    return None


def _cast_after_probe(strings: pa.Array, first_string: str, data_type: pa.DataType) -> pa.Array:
    """Cast `strings` to `data_type`. Try `first_string` alone first, because Arrow is slow on each invalid value."""
    pa.array([first_string]).cast(data_type)
    return strings.cast(data_type)


def _has_leading_zeros(strings: pa.Array) -> bool:
    """Return whether any of `strings` is a zero followed by one or more digits, such as 007."""
    offsets = get_string_offsets(strings)
    candidate_indices = np.flatnonzero(_take_bytes(strings, offsets[:-1]) == ord("0"))
    if not len(candidate_indices):
        return False
    start_offsets = offsets[candidate_indices]
    has_second_byte = offsets[candidate_indices + 1] - start_offsets > 1
    may_have_second_digit = _take_bytes(strings, start_offsets + 1) >= ord("0")  # excludes "0." and "0,"
    candidate_indices = candidate_indices[has_second_byte & may_have_second_digit]
    return bool(len(candidate_indices) and pc.ascii_is_decimal(strings.take(candidate_indices)).true_count)


def _try_parse_numbers(strings: pa.Array, options: ReadOptions, allow_leading_zeros: bool) -> pa.Array | None:
    """Parse `strings` with the separators of `options`: as int64 if all are integers, and otherwise as float64.

    Return None if one is not a number, or is a code such as 007 and `allow_leading_zeros` is false.
    """
    if not patterns.is_number_literal(_get_first_non_null(strings), options):
        return None
    if not allow_leading_zeros and _has_leading_zeros(strings):
        return None
    thousands_separator = options.thousands_separator
    if thousands_separator or options.decimal_separator != ".":
        number_pattern = patterns.compile_number_pattern(options.decimal_separator, thousands_separator).pattern
        if pc.match_substring_regex(strings, f"^({number_pattern})$").false_count:
            return None
        if thousands_separator:
            strings = pc.replace_substring_regex(strings, patterns.build_thousands_pattern(thousands_separator), "")
        strings = pc.replace_substring(strings, options.decimal_separator, ".")

    data = get_string_bytes(strings)
    # Searching for a decimal point is faster than deleting the digits, and one is enough to select float64.
    non_integer_bytes = b"." if b"." in data else data.translate(None, b"0123456789-")
    try:
        if non_integer_bytes.strip(b"+"):
            return strings.cast(pa.float64())
        if non_integer_bytes:  # only plus signs, which Arrow does not accept in an integer
            strings = pc.replace_substring_regex(strings, r"^\+(\d)", r"\1")
        return strings.cast(pa.int64())
    except pa.ArrowInvalid:  # not a number, or an integer beyond int64, whose digits only a string preserves
        return None


def try_parse_dates(strings: pa.Array, options: ReadOptions) -> pa.Array | None:
    """Parse the normalized `strings` as dates or timestamps.

    Return None unless all of them match `options.date_format`, or all are in ISO 8601.
    """
    first_string = _get_first_non_null(strings)
    if options.date_format:
        dates = try_parse_formatted_dates(strings, options.date_format)
        if dates is not None:
            return dates
    if patterns.ISO_BASIC_TIMESTAMP_PATTERN.match(first_string):
        strings = pc.replace_substring_regex(
            strings, patterns.ISO_BASIC_TIMESTAMP_PATTERN.pattern, r"\1-\2-\3T\4:\5:\6"
        )
        first_string = _get_first_non_null(strings)
    if not patterns.ISO_DATE_PATTERN.fullmatch(first_string):
        return None
    if pc.starts_with(strings, "0000").true_count:  # Arrow accepts the year 0, but Python does not
        return None
    for data_type in TEMPORAL_TYPES:
        with suppress(pa.ArrowInvalid):
            return _cast_after_probe(strings, first_string, data_type)
    return None


def try_parse_formatted_dates(strings: pa.Array, date_format: str) -> pa.Array | None:
    """Parse `strings` by the `--date-format` value `date_format`.

    Return None if a string does not match, or if only some have a time zone. This uses Python's strptime, because
    Arrow's converts February 31 to a day in March.
    """
    formats = list(patterns.expand_date_formats(date_format))
    with suppress(ValueError):
        _parse_datetime(_get_first_non_null(strings), formats)  # fails before a non-date column is deduplicated
        datetimes_by_string = {}
        has_any_time = False
        for text in strings.unique().drop_null().to_pylist():
            parsed, has_time = _parse_datetime(text, formats)
            datetimes_by_string[text] = parsed
            has_any_time |= has_time
        is_naive_flags = {parsed.tzinfo is None for parsed in datetimes_by_string.values()}
        if len(is_naive_flags) != 1:
            return None
        timestamps = pa.array([datetimes_by_string.get(text) for text in strings.to_pylist()])
        if timestamps.type.tz:
            return timestamps.cast(pa.timestamp("us", "UTC"))
        return timestamps if has_any_time else timestamps.cast(pa.date32())
    return None


def _parse_datetime(text: str, formats: list[str]) -> tuple[datetime.datetime, bool]:
    """Parse `text` with the first of `formats` that matches, and move that format to the front of the list.

    Returns:
        The datetime, and whether the format has a time of day.

    Raises:
        ValueError: If no format matches.
    """
    if any(map(str.isdigit, text)):
        for index, date_format in enumerate(formats):
            with suppress(ValueError):
                parsed = parse_datetime(text, date_format)
                formats.insert(0, formats.pop(index))
                return parsed, bool(patterns.TIME_DIRECTIVE_PATTERN.search(date_format))
    raise ValueError(text)
