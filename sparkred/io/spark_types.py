"""Convert tables without loss to the types of Spark SQL, which are also those of Delta."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import pyarrow as pa

from sparkred.engine.base import Engine
from sparkred.engine.local import ThreadEngine
from sparkred.errors import InputError
from sparkred.io.dataset import Dataset, Partition
from sparkred.io.types import STRING, get_canonical_type

MAX_DECIMAL_PRECISION = 38
SPARK_TYPE_BY_ARROW_TYPE = {
    pa.null(): STRING,
    pa.uint8(): pa.int16(),
    pa.uint16(): pa.int32(),
    pa.uint32(): pa.int64(),
    pa.uint64(): pa.decimal128(20, 0),
    pa.float16(): pa.float32(),
    pa.date64(): pa.date32(),
    pa.large_binary(): pa.binary(),
    pa.binary_view(): pa.binary(),
}


def to_spark_compatible_schema(schema: pa.Schema, allows_durations: bool) -> pa.Schema:
    """Return `schema` with each type replaced by one that Spark has, and that can represent its values.

    Delta has no interval type, so it sets `allows_durations` to false.

    Raises:
        InputError: There is no such type for a column.
    """
    fields = []
    for field in schema:
        try:
            fields.append((field.name, _to_spark_compatible_type(field.type, allows_durations)))
        except TypeError as error:
            raise InputError(
                f"Column {field.name!r} contains the type {error}, which the output lacks. "
                "Convert the column in the input, or write Parquet."
            ) from error
    return pa.schema(fields)


def _to_spark_compatible_type(data_type: pa.DataType, allows_durations: bool) -> pa.DataType:
    """Return the replacement for `data_type`, or raise a TypeError with the type that has none."""

    def convert_child(child_type: pa.DataType) -> pa.DataType:
        return _to_spark_compatible_type(child_type, allows_durations)

    types = pa.types
    if isinstance(data_type, pa.BaseExtensionType):
        return convert_child(data_type.storage_type)
    if types.is_dictionary(data_type):
        return convert_child(data_type.value_type)
    if types.is_struct(data_type):
        return pa.struct((field.name, convert_child(field.type)) for field in data_type)
    if types.is_map(data_type):
        return pa.map_(convert_child(data_type.key_type), convert_child(data_type.item_type))
    if types.is_list(data_type) or types.is_large_list(data_type) or types.is_fixed_size_list(data_type):
        return pa.list_(convert_child(data_type.value_type))
    if data_type in SPARK_TYPE_BY_ARROW_TYPE:
        return SPARK_TYPE_BY_ARROW_TYPE[data_type]
    if get_canonical_type(data_type) == STRING:  # includes the time of day
        return STRING
    if types.is_binary(data_type) or types.is_fixed_size_binary(data_type):
        return pa.binary()
    if types.is_timestamp(data_type):
        return pa.timestamp("us", "UTC" if data_type.tz else None)
    if types.is_duration(data_type) and allows_durations:
        return pa.duration("us")
    if types.is_decimal(data_type) and 0 <= data_type.scale <= data_type.precision <= MAX_DECIMAL_PRECISION:
        return pa.decimal128(data_type.precision, data_type.scale)
    if types.is_integer(data_type) or types.is_floating(data_type) or data_type in (pa.bool_(), pa.date32()):
        return data_type
    raise TypeError(data_type)


def read_without_loss(schema: pa.Schema, partition: Partition) -> pa.Table:
    """Read the columns of `schema` from `partition` in its types, and raise InputError if a value would change."""
    columns = []
    for field, column in zip(schema, partition.read(schema.names).columns, strict=True):
        try:
            columns.append(column.cast(field.type))
        except pa.ArrowInvalid as error:
            raise InputError(
                f"Column {field.name!r} has a value that the output's type {field.type} cannot represent: {error}. "
                "Round the column in the input, or write Parquet."
            ) from error
    return pa.Table.from_arrays(columns, schema=schema)


def build_native_table(dataset: Dataset, columns: Sequence[str], engine: Engine) -> Any:
    """Return `columns` of `dataset` as `engine.build_dataframe` does: in an Arrow table or a Spark DataFrame."""
    schema = dataset.project_schema(columns)
    if not isinstance(engine, ThreadEngine):
        schema = to_spark_compatible_schema(schema, allows_durations=True)
    return engine.build_dataframe(partial(read_without_loss, schema), dataset.partitions, schema)
