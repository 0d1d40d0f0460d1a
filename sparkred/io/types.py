"""Map Arrow's types to the few canonical types in which sparkred compares values, and convert columns to them."""

from collections.abc import Sequence
from functools import cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparkred.errors import InputError

type ArrowColumn = pa.Array | pa.ChunkedArray

STRING = pa.string()
DICTIONARY_STRING = pa.dictionary(pa.int32(), STRING)
MICROSECONDS_PER_DAY = 86_400_000_000
NANOSECONDS_PER_DAY = 1000 * MICROSECONDS_PER_DAY
MAX_INT64_DIGITS = 18  # every integer with this many digits fits in int64
INT32_BYTES = 4


@cache
def get_canonical_type(data_type: pa.DataType) -> pa.DataType | None:
    """Return the type in which values of `data_type` are compared and stored, or None for nested and binary data.

    Decimals and nanosecond timestamps are canonical, because ids must keep every digit. In other columns,
    `convert_dataset` has already rounded them.
    """
    types = pa.types
    if types.is_dictionary(data_type):
        return get_canonical_type(data_type.value_type)
    if types.is_null(data_type) or types.is_boolean(data_type) or types.is_uint64(data_type):
        return data_type
    if types.is_integer(data_type):
        return pa.int64()
    if types.is_floating(data_type):
        return pa.float64()
    if types.is_decimal(data_type):
        fits_in_int64 = data_type.scale == 0 and data_type.precision <= MAX_INT64_DIGITS
        return pa.int64() if fits_in_int64 else data_type
    if types.is_date(data_type):
        return pa.date32()
    if types.is_timestamp(data_type):
        return pa.timestamp("ns" if data_type.unit == "ns" else "us", "UTC" if data_type.tz else None)
    if types.is_duration(data_type):
        return pa.duration("us")
    is_string = types.is_string(data_type) or types.is_large_string(data_type) or types.is_string_view(data_type)
    if is_string or types.is_time(data_type):
        return STRING
    return None


def get_value_type(data_type: pa.DataType) -> pa.DataType:
    """Return the type of the values if `data_type` is a dictionary type, and otherwise `data_type` itself."""
    return data_type.value_type if pa.types.is_dictionary(data_type) else data_type


def is_sparse_type(data_type: pa.DataType) -> bool:
    """Return whether `data_type` is run-end encoded, which is how a sparse column is stored in memory."""
    return isinstance(data_type, pa.RunEndEncodedType)


def decode_sparse_column(column: ArrowColumn) -> ArrowColumn:
    """Return `column` with a value for each row, if it is sparse, and otherwise unchanged."""
    return pc.run_end_decode(column) if is_sparse_type(column.type) else column


def is_string_type(data_type: pa.DataType) -> bool:
    """Return whether `data_type` is one of Arrow's string types, dictionary-encoded or not."""
    value_type = get_value_type(data_type)
    return get_canonical_type(value_type) == STRING and not pa.types.is_time(value_type)


def is_numeric_or_temporal(data_type: pa.DataType) -> bool:
    """Return whether the canonical type `data_type` is a number, date, timestamp or duration."""
    return data_type not in (pa.string(), pa.bool_(), pa.null())


def combine_chunks(column: ArrowColumn) -> pa.Array:
    """Return `column` as one contiguous array."""
    if not isinstance(column, pa.ChunkedArray):
        return column
    try:
        return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    except pa.ArrowInvalid, pa.ArrowNotImplementedError:
        if not pa.types.is_dictionary(column.type):
            raise
        # Arrow cannot unify dictionaries that contain a null, or whose union overflows their index type.
        return pa.concat_arrays([to_canonical_array(chunk) for chunk in column.chunks]).dictionary_encode()


def get_string_offsets(strings: pa.Array) -> np.ndarray:
    """Return the offset of each of `strings` in the array's data buffer, followed by the end offset of the last."""
    offset_buffer = strings.buffers()[1]
    return np.frombuffer(offset_buffer, np.int32, count=len(strings) + 1, offset=INT32_BYTES * strings.offset)


def get_string_bytes(strings: pa.Array) -> bytes:
    """Return the concatenated UTF-8 bytes of `strings`."""
    offsets = get_string_offsets(strings)
    data_buffer = strings.buffers()[2]
    return bytes(data_buffer[offsets[0] : offsets[-1]]) if data_buffer else b""


def to_canonical_array(column: ArrowColumn) -> pa.Array:
    """Convert `column` to one array of its canonical type. NaN becomes null, and -0.0 becomes 0.0."""
    array = combine_chunks(column)
    if pa.types.is_dictionary(array.type):
        return to_canonical_array(array.dictionary).take(array.indices)
    if pa.types.is_large_string(array.type) and array.offset:  # Arrow cannot cast a slice that starts past 2 GB
        array = pa.concat_arrays([array])
    canonical_type = get_canonical_type(array.type)
    if array.type != canonical_type:  # even a no-op cast is slow over thousands of columns
        array = array.cast(canonical_type, safe=False)
    if pa.types.is_floating(array.type):
        return pa.array(array.to_numpy(zero_copy_only=False) + 0.0, from_pandas=True)
    return array


def factorize_column(column: ArrowColumn) -> tuple[pa.Array, pa.Array]:
    """Return a dictionary of canonical values for `column`, and each row's index into it.

    An existing dictionary is reused, so its values may be duplicated, null or unused.
    """
    if pa.types.is_dictionary(column.type):
        array = combine_chunks(column)
        return to_canonical_array(array.dictionary), array.indices
    encoded = pc.dictionary_encode(to_canonical_array(column))
    return encoded.dictionary, encoded.indices


def build_id_keys(id_columns: Sequence[ArrowColumn]) -> pa.Array:
    """Combine `id_columns` into one key for each row, which is null if any component is null.

    A single column is its own key. A composite id becomes a string such as `(1, 'a')`, whose quoting ensures that
    distinct ids have distinct keys.
    """
    arrays = [to_canonical_array(column) for column in id_columns]
    if len(arrays) == 1:
        return arrays[0]
    fragments: list[pa.Array | str] = []
    for array in arrays:
        fragments.append(", " if fragments else "(")
        if array.type == STRING:
            fragments += ["'", pc.replace_substring(array, "'", "''"), "'"]
        else:
            fragments.append(array.cast(STRING))
    fragments.append(")")
    separator = ""
    return pc.binary_join_element_wise(*fragments, separator)


def to_float_array_or_raise(column_name: str, column: ArrowColumn) -> np.ndarray:
    """Convert `column` with `to_float_array`, and raise an InputError for `column_name` if a string is not a number."""
    try:
        return to_float_array(column)
    except pa.ArrowInvalid as error:
        raise InputError(
            f"--numeric includes column {column_name!r}, which contains non-numeric text ({error}). "
            "Correct the values, or remove the column from --numeric."
        ) from error


def to_float_array(column: ArrowColumn) -> np.ndarray:
    """Convert `column` to float64, with NaN for null. Dates, timestamps and durations are measured in days."""
    if pa.types.is_floating(column.type):
        return np.asarray(column.to_numpy(zero_copy_only=False), np.float64)
    array = to_canonical_array(column)
    divisor = 1
    if pa.types.is_date(array.type):
        array = array.cast(pa.int32())
    elif pa.types.is_temporal(array.type):
        divisor = NANOSECONDS_PER_DAY if array.type.unit == "ns" else MICROSECONDS_PER_DAY
        array = array.cast(pa.int64())
    return np.asarray(array.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False) / divisor)
