"""Lossless casts between canonical types, which convert the values of a batch to the types that a state stores."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from sparkred.errors import InputError
from sparkred.io.types import ArrowColumn

LEADING_ZERO_PATTERN = r"^[+-]?0\d"  # a code such as 007, whose leading zeros a number would lose
_INTEGER_PATTERN = r"^[+-]?\d+(\.0*)?$"
_CAST_ERRORS = (pa.ArrowInvalid, pa.ArrowNotImplementedError)
_MAX_EXACT_FLOAT_INTEGER = 2**53
_RECREATE_STATE_REMEDY = "Correct the batch, or create a new state from all rows."


def try_cast(values: pa.Array, target_type: pa.DataType) -> pa.Array | None:
    """Cast `values` to `target_type`, or return None if that would change any value. Both types are canonical."""
    if values.type == target_type:
        return values
    if values.null_count == len(values):
        return pa.nulls(len(values), target_type)
    with suppress(*_CAST_ERRORS):
        if values.type == pa.string():
            return _try_parse_strings(values, target_type)
        if target_type == pa.string():
            return _try_format_integers(values)
        if pa.types.is_decimal(values.type) and target_type == pa.float64():
            floats = cast_to_nearest_float(values)
            round_trip = floats.cast(pa.string()).cast(values.type)
            return floats if round_trip.equals(values) else None
        is_same_family = get_type_family(values.type) == get_type_family(target_type)
        if is_same_family and not _may_have_lost_precision(values, target_type):
            converted = values.cast(target_type, safe=not pa.types.is_temporal(target_type))
            round_trip = converted.cast(values.type)
            return converted if round_trip.equals(values) else None
    return None


def cast_or_promote(
    values: pa.Array, stored_type: pa.DataType, column_name: str, table_name: str, allow_promotion: bool = True
) -> pa.Array:
    """Cast a batch's `values` to `stored_type`, or else to the wider type to which the stored column must be promoted.

    A column of the null type can take any type. With `allow_promotion`, integers and decimals can become float64.

    Raises:
        InputError: No such cast is lossless. The message names `column_name` and `table_name`.
    """
    converted = try_cast(values, stored_type)
    if converted is not None:
        return converted
    if stored_type == pa.null():
        return values
    is_promotable = pa.types.is_integer(stored_type) or pa.types.is_decimal(stored_type)
    promoted_type = pa.float64() if allow_promotion and is_promotable else stored_type
    converted = try_cast(values, promoted_type)
    if converted is not None:
        return converted
    invalid_value = find_first_invalid_value(values, promoted_type)
    raise InputError(
        f"Column {column_name!r} is stored as {describe_data_type(stored_type)}, but {table_name} contains "
        f"{invalid_value!r}, which that type cannot represent. {_RECREATE_STATE_REMEDY}"
    )


def promote_array(stored_values: pa.Array, promoted_type: pa.DataType, column_name: str) -> pa.Array:
    """Cast `stored_values` to `promoted_type`, which `cast_or_promote` chose for the batch.

    Raises:
        InputError: The cast would change a stored value of `column_name`.
    """
    converted = try_cast(stored_values, promoted_type)
    if converted is None:
        invalid_value = find_first_invalid_value(stored_values, promoted_type)
        raise InputError(
            f"The batch would promote column {column_name!r} to {describe_data_type(promoted_type)}, which cannot "
            f"represent the stored value {invalid_value!r} exactly. {_RECREATE_STATE_REMEDY}"
        )
    return converted


def to_orderable_array(values: pa.Array) -> pa.Array | None:
    """Convert canonical `values` to numbers or UTC timestamps, so that they can be compared by order.

    Return None for strings that are neither numbers nor ISO 8601 timestamps.
    """
    if values.type == pa.string():
        for candidate_type in (pa.int64(), pa.float64(), pa.timestamp("us"), pa.timestamp("us", "UTC")):
            parsed = try_cast(values, candidate_type)
            if parsed is not None:
                return to_orderable_array(parsed)
        return None
    if pa.types.is_date(values.type) or pa.types.is_timestamp(values.type):
        return values.cast(pa.timestamp(getattr(values.type, "unit", "us")))
    return values.cast(pa.int64()) if pa.types.is_duration(values.type) else values


def find_first_invalid_value(
    values: pa.Array, target: Any, convert: Callable[[pa.Array, Any], object] = try_cast
) -> object:
    """Find by bisection the first of `values` that cannot be converted, as an example for an error message.

    `convert(values, target)` must return None, which signals failure, for the whole array.
    """
    values = values.drop_null()
    while len(values) > 1:
        middle = len(values) // 2
        first_half = values[:middle]
        values = first_half if convert(first_half, target) is None else values[middle:]
    return values[0].as_py()


def describe_data_type(data_type: pa.DataType) -> str:
    """Describe the values of `data_type` for an error message, such as "integers"."""
    if pa.types.is_decimal(data_type) and data_type.scale:
        return f"decimals with scale {data_type.scale}"
    if pa.types.is_integer(data_type) or pa.types.is_decimal(data_type):
        return "integers"
    if pa.types.is_timestamp(data_type):
        return "timestamps with a time zone" if data_type.tz else "timestamps without a time zone"
    descriptions = {pa.string(): "text", pa.float64(): "numbers", pa.bool_(): "booleans", pa.date32(): "dates"}
    return descriptions.get(data_type, str(data_type))


def cast_to_nearest_float(values: ArrowColumn) -> ArrowColumn:
    """Cast decimal or float32 `values` to the float64 that their printed digits would give in a text file.

    Arrow's direct cast can be off in the last digit: it makes the decimal 0.35 slightly larger than the float 0.35.
    """
    return values.cast(pa.string()).cast(pa.float64())


def to_float32_equivalent(values: pa.Array, include_integers: bool = False) -> pa.Array:
    """Map each of the float64 `values` to the other float64 that stands for the same float32, or to null.

    A float32 reaches float64 in two ways. The float32 0.1 is 0.10000000149011612 when it is widened, and 0.1 when it
    is printed to a CSV file and parsed. This function maps either form to the other, and any other value to null.

    Integers map to null unless `include_integers`: their two forms are so close that a count could really change from
    one to the other.
    """
    float32_values = values.cast(pa.float32(), safe=False)
    widened = float32_values.cast(pa.float64())
    printed = cast_to_nearest_float(float32_values)
    widened_if_printed = pc.if_else(pc.equal(values, printed), widened, None)
    equivalents = pc.if_else(pc.equal(values, widened), printed, widened_if_printed)
    if include_integers:
        return equivalents
    is_integer = pc.equal(pc.floor(values), values)
    return pc.if_else(is_integer, None, equivalents)


def _may_have_lost_precision(values: pa.Array, target_type: pa.DataType) -> bool:
    """Return whether `values` are floats that may already have lost digits which `target_type` would represent."""
    if not pa.types.is_floating(values.type):
        return False
    has_decimal_digits = bool(getattr(target_type, "scale", 0))
    return has_decimal_digits or pc.max(pc.abs(values)).as_py() >= _MAX_EXACT_FLOAT_INTEGER


def get_type_family(data_type: pa.DataType) -> str:
    """Return the name of the group of types within which a cast from `data_type` preserves meaning.

    A round trip alone does not prove that: Arrow can cast a number to a date, or drop a time zone, and cast it back.
    """
    if pa.types.is_date(data_type) or pa.types.is_timestamp(data_type):
        return "instant" if getattr(data_type, "tz", None) else "calendar"
    if pa.types.is_duration(data_type) or pa.types.is_null(data_type):
        return str(data_type)
    return "number"


def _try_format_integers(values: pa.Array) -> pa.Array | None:
    """Format `values` as strings if all are integers, and otherwise return None: other values have several formats."""
    if pa.types.is_boolean(values.type) or getattr(values.type, "scale", 0):
        return None
    integers = try_cast(values, pa.int64()) if pa.types.is_floating(values.type) else values
    if integers is None or get_type_family(integers.type) != "number":
        return None
    return integers.cast(pa.string())


def _try_parse_strings(strings: pa.Array, target_type: pa.DataType) -> pa.Array | None:
    """Parse `strings` as `target_type`. Return None if that loses information; Arrow raises for invalid syntax."""
    if get_type_family(target_type) != "number" or pa.types.is_boolean(target_type):
        return strings.cast(target_type)
    if pc.any(pc.match_substring_regex(strings, LEADING_ZERO_PATTERN)).as_py():
        return None
    if pa.types.is_floating(target_type):
        floats = strings.cast(target_type)
        is_integer = pc.utf8_is_digit(pc.utf8_ltrim(strings, "+-"))
        is_inexact_integer = pc.and_(is_integer, pc.greater(pc.abs(floats), _MAX_EXACT_FLOAT_INTEGER - 1.0))
        if pc.any(pc.or_(is_inexact_integer, pc.is_nan(floats))).as_py():
            return None
        return pc.add(floats, 0.0)  # turns -0.0 into 0.0
    if pa.types.is_integer(target_type) and pc.match_substring_regex(strings, _INTEGER_PATTERN).false_count:
        return None  # Arrow would accept hexadecimal, such as 0x1F
    return pc.replace_substring_regex(strings, r"^\+|\.0*$", "").cast(target_type)
