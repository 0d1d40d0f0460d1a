"""Read Spark DataFrames, catalog tables and formats that only Spark supports, without sending rows to the driver."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import Any, cast, override

import numpy as np
import pyarrow as pa
from py4j.protocol import Py4JError
from pyspark.errors import PySparkException
from pyspark.sql import types
from pyspark.sql.pandas.types import to_arrow_type

from sparkred.engine.base import Engine
from sparkred.engine.spark import SparkEngine
from sparkred.errors import InputError
from sparkred.io.dataset import (
    ColumnSelector,
    Dataset,
    DerivedPartition,
    Partition,
    TableSize,
    compute_long_text_sizes,
    measure_table_size,
)
from sparkred.io.envelope import Envelope, flatten_spark_dataframe
from sparkred.io.partition_cache import CachePartition, cache_batches, create_partition_cache
from sparkred.io.schema_merge import FileDataset, check_unique_column_names
from sparkred.storage.uri import Location

DATAFRAME_NAME = "the DataFrame"
CATALOG_FORMAT = "table"
DICTIONARY_TYPE = pa.dictionary(pa.int32(), pa.string())
ARROW_COMPATIBLE_TYPES = (
    types.NumericType,
    types.StringType,
    types.BooleanType,
    types.DateType,
    types.TimestampNTZType,
    types.DayTimeIntervalType,
    types.BinaryType,
    types.NullType,
)


def open_with_spark(
    uri: str,
    format_name: str,
    engine: Engine,
    envelopes: Sequence[Envelope] = (),
    list_used_columns: ColumnSelector | None = None,
) -> Dataset:
    """Load `uri` with the Spark data source `format_name`, or as a catalog table if that is "table".

    `engine` must be a `SparkEngine`. See `open_spark_dataframe` for `envelopes` and `list_used_columns`.
    """
    dataframe = load_dataframe(cast(SparkEngine, engine).session, uri, format_name)
    dataset = replace(open_spark_dataframe(dataframe, engine, envelopes, list_used_columns), name=uri)
    if format_name != CATALOG_FORMAT:
        with suppress(InputError):  # no output can overwrite a URI that only Spark resolves
            return FileDataset(**vars(dataset), locations=[Location.from_uri(uri)])
    return dataset


def load_dataframe(session: Any, uri: str, format_name: str) -> Any:
    """Return a lazy DataFrame of `session` that reads `uri` as `open_with_spark` does."""
    try:
        dataframe = session.table(uri) if format_name == CATALOG_FORMAT else session.read.format(format_name).load(uri)
        _ = dataframe.schema  # Spark Connect analyzes lazily, so force any error here
    except (PySparkException, Py4JError) as error:
        raise _create_load_error(uri, format_name, error) from error
    return dataframe


def _create_load_error(uri: str, format_name: str, error: Exception) -> InputError:
    """Summarize Spark's `error` from loading `uri` as `format_name`, without its Java stack trace."""
    first_lines = str(error).splitlines()[:2]
    cause = " ".join(line.strip() for line in first_lines if not line.startswith("\tat "))
    message = (
        f"Spark cannot read {uri} as {format_name}: {cause.rstrip('.;')}. "
        "Check the name, and that the session has this catalog or this format's package."
    )
    if format_name in ("delta", "iceberg"):
        message += " Without --format, sparkred reads such a table itself."
    return InputError(message)


def open_spark_dataframe(
    dataframe: Any, engine: Engine, envelopes: Sequence[Envelope] = (), list_used_columns: ColumnSelector | None = None
) -> Dataset:
    """Evaluate `dataframe` once, and cache its rows as Arrow partitions that the tasks of `engine` can read.

    Change events that have the layout of one of `envelopes` are flattened. If there is a `list_used_columns`, only
    the columns that it returns leave the JVM, and the others read as nulls.
    """
    if envelopes:
        dataframe = flatten_spark_dataframe(dataframe, envelopes)
    if not isinstance(engine, SparkEngine):
        raise InputError("A Spark DataFrame can only be read on Spark. Run on its session, or pass a path.")
    if dataframe.isStreaming:
        raise InputError("A streaming DataFrame is unbounded. Call sparkred on each micro-batch, inside foreachBatch.")
    spark_fields = dataframe.schema.fields
    check_unique_column_names("The DataFrame", [field.name for field in spark_fields])

    aliases = [f"c{index}" for index in range(len(spark_fields))]  # so that no column name needs quoting
    expressions = []
    arrow_fields = []
    for alias, field in zip(aliases, spark_fields, strict=True):
        expression, arrow_type = _plan_column_transfer(alias, field.dataType)
        expressions.append(expression)
        arrow_fields.append((field.name, arrow_type))
    schema = pa.schema(arrow_fields)
    dataset = Dataset(DATAFRAME_NAME, schema, [])
    used_names = set(list_used_columns(dataset) if list_used_columns else schema.names)
    used_indices = [index for index, name in enumerate(schema.names) if name in used_names]
    used_schema = pa.schema(arrow_fields[index] for index in used_indices)
    dataframe = dataframe.toDF(*aliases).selectExpr(*(expressions[index] for index in used_indices))
    unused_types = {name: data_type for name, data_type in arrow_fields if name not in used_names}

    cache = partial(_cache_compact_table, create_partition_cache(engine), unused_types)
    cache_spark_partition = partial(_cache_spark_partition, cache, used_schema, engine.task_memory_bytes)
    task_results = engine.map_dataframe_partitions(cache_spark_partition, dataframe)
    partitions = cast(list[_CompactPartition], list(chain.from_iterable(task_results)))
    long_text_sizes = compute_long_text_sizes(partition.table_size for partition in partitions)
    return replace(dataset, partitions=partitions, long_text_sizes=long_text_sizes)


@dataclass(frozen=True)
class _CompactPartition(DerivedPartition):
    """Rows of a DataFrame, cached in few bytes because every job that reads them copies them out of the JVM.

    Attributes:
        unused_types: The types of the columns that `parent` lacks, which read as nulls.
        table_size: The size of the rows before their strings were dictionary-encoded.
    """

    unused_types: dict[str, pa.DataType]
    table_size: TableSize

    @override
    def read(self, columns: Sequence[str]) -> pa.Table:
        table = self.parent.read([name for name in columns if name not in self.unused_types])
        arrays = []
        for name in columns:
            array = pa.nulls(self.row_count, self.unused_types[name]) if name in self.unused_types else table[name]
            arrays.append(array.cast(DICTIONARY_TYPE) if pa.types.is_dictionary(array.type) else array)
        return pa.table(arrays, list(columns)) if arrays else table


def _cache_compact_table(cache: CachePartition, unused_types: dict[str, pa.DataType], table: pa.Table) -> Partition:
    """Store `table` with `cache`, with its strings dictionary-encoded."""
    columns = [_encode_strings(column) if column.type == pa.string() else column for column in table.columns]
    return _CompactPartition(cache(pa.table(columns, table.column_names)), unused_types, measure_table_size(table))


def _encode_strings(column: pa.ChunkedArray) -> pa.Array:
    """Dictionary-encode the strings in `column`, with the narrowest index type."""
    encoded = column.combine_chunks().dictionary_encode()
    index_type = pa.from_numpy_dtype(np.min_scalar_type(len(encoded.dictionary)))
    return encoded.cast(pa.dictionary(index_type, pa.string()))


def _plan_column_transfer(alias: str, spark_type: types.DataType) -> tuple[str, pa.DataType]:
    """Return the SQL expression that prepares the column `alias` of `spark_type` for Arrow, and its Arrow type.

    ML vectors and variants become binary: they are never attributes, and not every Spark version can convert them.
    """
    with suppress(TypeError):
        return alias, _to_arrow_type(spark_type)
    if spark_type.typeName().startswith(("char", "varchar", "time")):
        return f"CAST({alias} AS STRING) AS {alias}", pa.string()
    return f"CAST(CAST({alias} AS STRING) AS BINARY) AS {alias}", pa.binary()


def _to_arrow_type(spark_type: types.DataType) -> pa.DataType:
    """Return the Arrow type of `spark_type`, or raise TypeError if not every Spark version can transfer it."""
    if isinstance(spark_type, types.ArrayType):
        return pa.list_(_to_arrow_type(spark_type.elementType))
    if isinstance(spark_type, types.MapType):
        return pa.map_(_to_arrow_type(spark_type.keyType), _to_arrow_type(spark_type.valueType))
    if isinstance(spark_type, types.StructType) and len(set(spark_type.names)) == len(spark_type):
        return pa.struct((field.name, _to_arrow_type(field.dataType)) for field in spark_type)
    if isinstance(spark_type, types.TimestampType):
        return pa.timestamp("us", "UTC")
    if isinstance(spark_type, ARROW_COMPATIBLE_TYPES):
        return to_arrow_type(spark_type)
    raise TypeError(spark_type)


def _cache_spark_partition(
    cache: CachePartition, schema: pa.Schema, task_memory_bytes: int, batches: Iterator[pa.RecordBatch]
) -> list[Partition]:
    """Give the `batches` of one Spark partition the names and types of `schema`, and store them with `cache`."""
    cast_batches = (batch.rename_columns(schema.names).cast(schema) for batch in batches)
    return cache_batches(cache, cast_batches, task_memory_bytes)
