"""Read in-memory tables: Arrow tables and streams, DataFrames, NumPy arrays, SciPy matrices and dictionaries."""

import math
import numbers
import uuid
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from sparkred.engine.base import Engine
from sparkred.errors import InputError
from sparkred.io.dataset import (
    Dataset,
    compute_long_text_sizes,
    decode_schema,
    measure_long_text_sizes,
    measure_table_size,
    partition_table,
)
from sparkred.io.partition_cache import cache_batches, create_partition_cache
from sparkred.io.read_spec import ReadSpec
from sparkred.io.schema_merge import check_unique_column_names
from sparkred.io.sparse import encode_runs, split_sparse_matrix

IN_MEMORY_DATASET_NAME = "the table"


def open_in_memory_data(data: Any, engine: Engine, read_spec: ReadSpec | None = None) -> Dataset:
    """Convert `data` to Arrow, and partition it for the tasks of `engine`.

    `data` is a pandas or Polars DataFrame, a NumPy array, a SciPy sparse matrix, a dictionary of columns and such
    matrices, an Arrow table, or any object that exports an Arrow stream. Anything else raises InputError.
    The strings of a pandas DataFrame are parsed by `read_spec`.
    """
    declared_types: dict[str, str] = {}
    if is_pandas := is_from_package(data, "pandas"):
        data, declared_types = _convert_pandas_dataframe(data)
    elif is_from_package(data, "polars"):
        data = _convert_polars_dataframe(data)
    elif isinstance(data, np.ndarray):
        data = _convert_numpy_array(data)
    elif is_sparse_matrix(data):  # before dict, which is a base class of the DOK format
        data = _convert_dictionary({"c": data})
    elif isinstance(data, dict):
        data = _convert_dictionary(data)
    if not isinstance(data, pa.Table):
        return _open_arrow_stream(data, engine)
    check_unique_column_names("The table", data.schema.names)
    table = data.replace_schema_metadata()
    long_text_sizes = compute_long_text_sizes([measure_table_size(table)])
    dataset = Dataset(IN_MEMORY_DATASET_NAME, table.schema, [], declared_types, long_text_sizes=long_text_sizes)
    if is_pandas and read_spec and len(table):
        from sparkred.io.text.frames import parse_string_columns

        table, dataset = parse_string_columns(table, dataset, read_spec, engine)
    return replace(dataset, schema=decode_schema(dataset.schema), partitions=partition_table(table, engine))


def is_from_package(data: Any, package: str) -> bool:
    """Return whether the class of `data`, or a base class, is defined in `package`, without importing that."""
    return any(cls.__module__.partition(".")[0] == package for cls in type(data).__mro__)


def is_sparse_matrix(data: Any) -> bool:
    """Return whether `data` is a SciPy sparse matrix or array, without importing SciPy."""
    return hasattr(type(data), "tocsc") and is_from_package(data, "scipy")


def _convert_dictionary(data: dict[Any, Any]) -> pa.Table:
    """Convert `data` to Arrow. Each of its values is one column, or a sparse matrix of columns."""
    columns = []
    for key, values in data.items():
        columns += split_sparse_matrix(key, values) if is_sparse_matrix(values) else [(str(key), values)]
    return _build_table(columns)


def _open_arrow_stream(data: Any, engine: Engine) -> Dataset:
    """Consume the Arrow stream that `data` exports, and cache its rows."""
    try:
        reader = pa.RecordBatchReader.from_stream(data)
    except (TypeError, pa.ArrowException) as error:
        raise _create_unsupported_type_error(data) from error
    check_unique_column_names("The table", reader.schema.names)
    partitions = cache_batches(create_partition_cache(engine), _iter_stream_batches(reader), engine.task_memory_bytes)
    schema = reader.schema.remove_metadata()
    return Dataset(IN_MEMORY_DATASET_NAME, schema, partitions, long_text_sizes=measure_long_text_sizes(partitions))


def _iter_stream_batches(reader: pa.RecordBatchReader) -> Iterator[pa.RecordBatch]:
    """Yield the batches of `reader`, and raise a failure of its producer as an InputError."""
    try:
        yield from reader
    except (OSError, pa.ArrowInvalid) as error:
        raise InputError(f"The input Arrow stream failed: {error}. Check the query or file that it reads.") from error


def _create_unsupported_type_error(data: Any) -> InputError:
    return InputError(
        f"An object of type {type(data).__name__} is not a table. Pass a path, a pandas, Polars or Spark DataFrame, "
        "an Arrow table or stream, a 2-D NumPy array, or a SciPy sparse matrix."
    )


def _convert_pandas_dataframe(dataframe: Any) -> tuple[pa.Table, dict[str, str]]:
    """Convert `dataframe` to Arrow, with its named index levels first. Also return its `Dataset.declared_types`."""
    if getattr(dataframe, "ndim", 0) != 2:
        raise _create_unsupported_type_error(dataframe)
    data_columns = [(_format_column_name(key), series) for key, series in dataframe.items()]
    data_column_names = {name for name, _ in data_columns}
    index_columns = []
    for level, key in enumerate(dataframe.index.names):
        name = _format_column_name(key)
        if key is not None and name not in data_column_names:
            index_columns.append((name, dataframe.index.get_level_values(level)))
    columns = index_columns + data_columns
    # Strings are categorical by default, and declaring them so would exempt them from identifier detection.
    declared_types = {
        name: "categorical"
        for name, series in columns
        if series.dtype.name == "category" and series.dtype.categories.dtype.kind != "O"
    }
    return _build_table(columns), declared_types


def _format_column_name(key: Any) -> str:
    """Convert the pandas column label `key` to a string. The levels of a MultiIndex are joined by underscores."""
    if isinstance(key, tuple):
        return "_".join(str(level) for level in key if level != "")
    return str(key)


def _convert_polars_dataframe(dataframe: Any) -> pa.Table:
    """Convert `dataframe`, a Polars DataFrame or LazyFrame, to Arrow."""
    if hasattr(dataframe, "collect"):
        dataframe = dataframe.collect()
    if not hasattr(dataframe, "columns"):
        raise _create_unsupported_type_error(dataframe)
    return dataframe.to_arrow()


def _convert_numpy_array(array: np.ndarray) -> pa.Table:
    """Convert a structured or 2-D `array` to Arrow. The columns of a 2-D array are named c1, c2 and so on."""
    if array.dtype.names and array.ndim == 1:
        return _build_table([(name, array[name]) for name in array.dtype.names])
    if array.ndim != 2:
        raise InputError(f"The array must be 2-D, with one row for each instance, got shape {array.shape}.")
    if isinstance(array, np.matrix):
        array = np.asarray(array)
    return _build_table([(f"c{position}", values) for position, values in enumerate(array.T, start=1)])


def _build_table(columns: Sequence[tuple[str, Any]]) -> pa.Table:
    """Build an Arrow table from `columns`, which are pairs of a name and array-like values of equal length."""
    arrays = [_convert_column(name, values) for name, values in columns]
    lengths = {len(array) for array in arrays}
    if len(lengths) > 1:
        raise InputError(f"All columns must have the same length, got lengths from {min(lengths)} to {max(lengths)}.")
    return pa.Table.from_arrays(arrays, [name for name, _ in columns])


def _convert_column(name: str, values: Any) -> pa.Array:
    """Convert the array-like `values` of the column `name` to Arrow, with NaN as null."""
    dtype: Any = getattr(values, "dtype", None)
    is_sparse = hasattr(dtype, "fill_value")
    if is_sparse and np.can_cast(dtype.subtype, np.float64) and isinstance(dtype.fill_value, float | int | np.generic):
        array = getattr(values, "array", values)
        stored_values = array.sp_values.astype(np.result_type(dtype.subtype, dtype.fill_value))
        return encode_runs(array.sp_index.indices, stored_values, dtype.fill_value, len(array))
    if is_sparse:
        values = values.sparse.to_dense()
    elif getattr(dtype, "name", "") == "category" and dtype.categories.dtype.name.startswith(("interval", "period")):
        values = values.array.rename_categories(str)  # the bins of pandas.cut would otherwise become nested data
    elif getattr(dtype, "kind", "") == "S":  # NumPy byte strings
        values = np.char.decode(values, errors="replace")
    try:
        return pa.array(values, from_pandas=True)
    except pa.ArrowException, OverflowError, TypeError:
        return _convert_object_column(name, np.asarray(values, object))


def _convert_object_column(name: str, objects: np.ndarray) -> pa.Array:
    """Convert the Python `objects` of the column `name`, for which Arrow cannot infer a type."""
    if objects.ndim != 1:
        raise InputError(f"Column {name!r} must be one-dimensional, with one value for each row.")
    values = [None if _is_missing(value) else value for value in objects]
    non_null_values = [value for value in values if value is not None]

    def build_array(convert: Callable[[Any], Any], data_type: pa.DataType) -> pa.Array:
        return pa.array([None if value is None else convert(value) for value in values], data_type)

    if all(isinstance(value, numbers.Integral) for value in non_null_values):
        return build_array(lambda value: str(int(value)), pa.string())  # beyond 64 bits, and floats would lose digits
    if all(isinstance(value, uuid.UUID) for value in non_null_values):
        return build_array(str, pa.string())
    if all(isinstance(value, numbers.Number) and not isinstance(value, complex) for value in non_null_values):
        return build_array(float, pa.float64())
    _reject_mixed_types(name, values)
    # Arbitrary objects cannot be compared. A binary column is excluded from the attributes, and the result says so.
    return build_array(lambda value: repr(value).encode(errors="replace"), pa.binary())


def _reject_mixed_types(name: str, values: Sequence[Any]) -> None:
    """Raise InputError if the `values` of the column `name` include both strings and numbers or dates."""
    string_indices = [index for index, value in enumerate(values) if isinstance(value, str)]
    typed_indices = [
        index for index, value in enumerate(values) if isinstance(value, numbers.Real) or hasattr(value, "isoformat")
    ]
    if string_indices and typed_indices:
        string_index = string_indices[0]
        typed_index = typed_indices[0]
        raise InputError(
            f"Column {name!r} mixes text, such as {values[string_index]!r} in row {string_index + 1:,}, with other "
            f"values, such as {values[typed_index]} in row {typed_index + 1:,}. Convert it to numbers "
            "(pandas.to_numeric) or to text (astype('string')), or drop it."
        )


def _is_missing(value: Any) -> bool:
    """Return whether `value` is None, NaN, `pandas.NA` or `pandas.NaT`, without importing pandas."""
    if value is None or type(value).__name__ in ("NAType", "NaTType"):
        return True
    return isinstance(value, float) and math.isnan(value)


def to_spark_dataframe_or_none(data: Any) -> Any:
    """Return `data` as a `pyspark.sql.DataFrame` if it is a classic, Connect or pandas-on-Spark one, or else None."""
    if not is_from_package(data, "pyspark"):
        return None
    cls = type(data)  # a Connect DataFrame instance resolves any attribute as a column
    if hasattr(cls, "to_spark"):
        return data.to_spark()
    return data if hasattr(cls, "mapInArrow") else None
