"""Read Parquet, ORC and Arrow IPC files, which store their types, and which tasks can usually read in place."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, islice
from types import MappingProxyType
from typing import Any, Protocol

import pyarrow as pa

from sparkred.engine.base import Engine
from sparkred.errors import InputError
from sparkred.io.dataset import (
    ESTIMATED_VALUE_BYTES,
    PARTITIONS_PER_TASK_MEMORY,
    Dataset,
    Partition,
    TableSize,
    compute_long_text_sizes,
    compute_max_partition_rows,
    measure_long_text_sizes,
    pack_into_ranges,
)
from sparkred.io.files import InputFile
from sparkred.io.formats.calendars import LegacyCalendarPartition
from sparkred.io.formats.pandas_metadata import (
    UNNAMED_INDEX_PREFIX,
    add_range_index,
    find_declared_types,
    iter_named_range_indexes,
)
from sparkred.io.formats.registry import InputFormat
from sparkred.io.hive import read_partition_types
from sparkred.io.partition_cache import CachePartition, cache_batches, create_partition_cache
from sparkred.io.read_spec import ReadSpec
from sparkred.io.schema_merge import (
    ColumnMapping,
    check_unique_column_names,
    find_common_type,
    merge_file_partitions,
    require_same_columns,
)

METADATA_THREAD_COUNT = 16  # on an object store, reading a footer costs a round trip and almost no CPU time
ARROW_FILE_MAGIC = b"ARROW1"
SPARK_VERSION_KEY = b"org.apache.spark.version"
LONG_TEXT_MEMORY_FACTOR = 8  # long text is copied several times while it is processed


@dataclass(frozen=True)
class ArrowIpcSplit:
    """A whole Arrow IPC file or stream. It is not a `Partition`, because its row count is unknown until it is read."""

    file: InputFile

    def iter_batches(self) -> Iterator[pa.RecordBatch]:
        """Yield the record batches of the file."""
        with self.file.translate_read_errors(), self.file.open_raw() as stream:
            reader = _open_ipc_reader(stream)
            if isinstance(reader, pa.RecordBatchReader):
                yield from reader
            else:
                yield from map(reader.get_batch, range(reader.num_record_batches))


class SizedSplit(Partition, Protocol):
    """A split whose row count is known from the footer, so that it can be read in place."""

    def iter_batches(self) -> Iterator[pa.RecordBatch]:
        """Stream all columns in batches of bounded size."""
        ...


type ColumnarSplit = SizedSplit | ArrowIpcSplit  # the rows of a file that one task decodes


@dataclass(frozen=True)
class ColumnarFilePlan:
    """The schema and the splits of one columnar file, from its footer."""

    schema: pa.Schema
    splits: Sequence[ColumnarSplit]
    size_stats: TableSize = (0, {})
    intended_types: Mapping[str, pa.DataType] = MappingProxyType({})  # where the writer meant another type
    legacy_calendar_columns: Collection[str] = ()


@dataclass(frozen=True)
class PartitionedFiles:
    """The result of `partition_files`. Both lists have one element for each file."""

    plans: list[ColumnarFilePlan]
    partitions_by_file: list[list[Partition]]
    long_text_sizes: dict[str, int]  # as in `Dataset`, keyed by the column names in the files
    is_remote: bool  # whether some partition is read in place from remote storage


def plan_arrow_splits(file: InputFile, stream: pa.NativeFile, engine: Engine) -> ColumnarFilePlan:
    """Read the schema of the Arrow IPC `file` from `stream`. The whole file is one split."""
    return ColumnarFilePlan(_open_ipc_reader(stream).schema, [ArrowIpcSplit(file)])


def _open_ipc_reader(stream: pa.NativeFile) -> Any:
    """Open `stream` in Arrow's IPC file format or streaming format, whichever its first bytes indicate."""
    is_file_format = stream.read(len(ARROW_FILE_MAGIC)) == ARROW_FILE_MAGIC
    stream.seek(0)
    return pa.ipc.open_file(stream) if is_file_format else pa.ipc.open_stream(stream)


def pack_row_groups(row_counts: Sequence[int], max_rows: int) -> list[tuple[range, int]]:
    """Pack row groups or stripes with `row_counts` into ranges of up to `max_rows` rows.

    Returns:
        The index range and the row count of each range that has rows.
    """
    ranges = []
    for indices in pack_into_ranges(row_counts, max_rows):
        row_count = sum(row_counts[indices.start : indices.stop])
        if row_count:
            ranges.append((indices, row_count))
    return ranges


def open_columnar_files(
    name: str, files: Sequence[InputFile], input_format: InputFormat, read_spec: ReadSpec, engine: Engine
) -> Dataset:
    """Open `files`, which have `input_format` and the same columns, as one dataset called `name`."""
    partitioned = partition_files(files, input_format, engine)
    file_schemas = []
    partitions_by_file = []
    for plan, partitions in zip(partitioned.plans, partitioned.partitions_by_file, strict=True):
        file_schema, partitions = _apply_writer_metadata(plan, partitions, read_spec)
        file_schemas.append(file_schema)
        partitions_by_file.append(partitions)
    schema, column_mappings = _merge_schemas(files, file_schemas, read_spec)
    file_partitions = [
        ([(file, partition.row_count)], partition, column_mapping)
        for file, partitions, column_mapping in zip(files, partitions_by_file, column_mappings, strict=True)
        for partition in partitions
    ]
    partition_types = read_partition_types([plan.schema for plan in partitioned.plans])
    dataset = merge_file_partitions(
        name, schema, files, file_partitions, read_spec, partitioned.long_text_sizes, engine, partition_types
    )
    declared_types = find_declared_types(partitioned.plans[0].schema)
    return replace(dataset, declared_types=declared_types, is_remote=partitioned.is_remote)


def partition_files(files: Sequence[InputFile], input_format: InputFormat, engine: Engine) -> PartitionedFiles:
    """Read the footers of `files`, which have `input_format`, and divide each file into partitions for `engine`."""
    plan_file = partial(_plan_file, input_format, engine)
    if len(files) == 1:
        plans = [plan_file(files[0])]
    else:
        with ThreadPoolExecutor(METADATA_THREAD_COUNT) as pool:
            plans = list(pool.map(plan_file, files))

    long_text_sizes = compute_long_text_sizes(plan.size_stats for plan in plans)
    column_count = max((len(plan.schema) for plan in plans), default=0)
    splits = [split for plan in plans for split in plan.splits]
    partitions_by_split = iter(_partition_splits(splits, column_count, long_text_sizes, engine))
    partitions_by_file = [list(chain.from_iterable(islice(partitions_by_split, len(plan.splits)))) for plan in plans]
    if not long_text_sizes:  # a footer can understate or omit the sizes, so measure the partitions that were decoded
        long_text_sizes = measure_long_text_sizes(list(chain.from_iterable(partitions_by_file)))

    is_remote = any(
        file.storage.is_remote and any(partition in plan.splits for partition in partitions)
        for file, plan, partitions in zip(files, plans, partitions_by_file, strict=True)
    )
    for plan, partitions in zip(plans, partitions_by_file, strict=True):
        if plan.legacy_calendar_columns:
            partitions[:] = [
                LegacyCalendarPartition(partition, plan.legacy_calendar_columns) for partition in partitions
            ]
    return PartitionedFiles(plans, partitions_by_file, long_text_sizes, is_remote)


def _plan_file(input_format: InputFormat, engine: Engine, file: InputFile) -> ColumnarFilePlan:
    """Plan the splits of `file`, and reject duplicate column names."""
    with file.translate_read_errors(), file.open_raw() as stream:
        plan: ColumnarFilePlan = input_format.plan_splits(file, stream, engine)
    check_unique_column_names(file.name, plan.schema.names)
    return plan


def _partition_splits(
    splits: Sequence[ColumnarSplit], column_count: int, long_text_sizes: dict[str, int], engine: Engine
) -> list[list[Partition]]:
    """Return the partitions of each of `splits`.

    A split that fits in a task is its own partition. A larger one, or one of unknown size, is decoded once, and cached
    as several partitions.
    """
    max_rows = compute_max_partition_rows(column_count, long_text_sizes, engine.task_memory_bytes)
    # With fewer splits than threads, the lower limit stays, so that repartitioning gives every thread a partition.
    has_idle_threads = engine.allows_nested_threads and len(splits) < engine.parallelism
    if not has_idle_threads:
        text_bytes_per_row = LONG_TEXT_MEMORY_FACTOR * sum(long_text_sizes.values())
        bytes_per_row = ESTIMATED_VALUE_BYTES * max(1, column_count) + text_bytes_per_row
        max_split_bytes = engine.task_memory_bytes // PARTITIONS_PER_TASK_MEMORY
        max_rows = max(max_rows, max_split_bytes // bytes_per_row)

    partitions_by_split: list[list[Partition]] = []
    oversized_splits: dict[int, ColumnarSplit] = {}
    for index, split in enumerate(splits):
        if isinstance(split, ArrowIpcSplit) or split.row_count > max_rows:
            oversized_splits[index] = split
            partitions_by_split.append([])
        else:
            partitions_by_split.append([split])
    if oversized_splits:
        repartition = partial(_repartition_split, create_partition_cache(engine), engine.task_memory_bytes)
        task_results = engine.map_tasks(repartition, list(oversized_splits.values()), "Reading")
        for index, partitions in zip(oversized_splits, task_results, strict=True):
            partitions_by_split[index] = partitions
    return partitions_by_split


def _repartition_split(cache: CachePartition, task_memory_bytes: int, split: ColumnarSplit) -> list[Partition]:
    """Decode `split`, and store its rows with `cache` as partitions that fit in `task_memory_bytes`."""
    return cache_batches(cache, split.iter_batches(), task_memory_bytes)


def _apply_writer_metadata(
    plan: ColumnarFilePlan, partitions: list[Partition], read_spec: ReadSpec
) -> tuple[pa.Schema, list[Partition]]:
    """Return the schema and the `partitions` of the file of `plan`, corrected for the conventions of its writer.

    A column gets its intended type, unless the state stores it in the file's type. An unnamed pandas index is
    dropped, and a named `RangeIndex` becomes the first column.
    """
    column_types = {field.name: field.type for field in plan.schema if not field.name.startswith(UNNAMED_INDEX_PREFIX)}
    for name, intended_type in plan.intended_types.items():
        if name in column_types and read_spec.get_expected_type(name) != column_types[name]:
            column_types[name] = intended_type
    row_count = sum(partition.row_count for partition in partitions)
    for name, index_range in iter_named_range_indexes(plan.schema):
        if name in column_types or len(index_range) != row_count:
            continue
        if read_spec.policy.restores_range_index or read_spec.get_expected_type(name):
            column_types = {name: pa.int64()} | column_types
            partitions = add_range_index(partitions, name, index_range)
    return pa.schema(column_types), partitions


def _merge_schemas(
    files: Sequence[InputFile], file_schemas: Sequence[pa.Schema], read_spec: ReadSpec
) -> tuple[pa.Schema, list[ColumnMapping]]:
    """Return the schema to which all `file_schemas` can be promoted, and the column mapping of each of `files`."""
    merged_schema = file_schemas[0]
    id_names = read_spec.resolve_id_columns(merged_schema.names)
    column_mappings: list[ColumnMapping] = []
    for file, file_schema in zip(files, file_schemas, strict=True):
        if file_schema == merged_schema:
            column_mappings.append({})
            continue
        column_mapping = require_same_columns(files[0], merged_schema.names, file, file_schema.names)
        column_mappings.append(column_mapping)
        merged_fields = []
        for field in merged_schema:
            file_type = file_schema.field(column_mapping.get(field.name, field.name)).type
            merged_type = _merge_column_type(field, file_type, file, is_id=field.name in id_names)
            merged_fields.append((field.name, merged_type))
        merged_schema = pa.schema(merged_fields)
    return merged_schema, column_mappings


def _merge_column_type(field: pa.Field, file_type: pa.DataType, file: InputFile, is_id: bool) -> pa.DataType:
    """Return the common type of `field` and of `file_type`, the type of the same column in `file`.

    Raises:
        InputError: There is no common type, or `is_id` and the promotion to floats could round the ids.
    """
    common_type = find_common_type([field.type, file_type])
    is_only_one_float = pa.types.is_floating(file_type) != pa.types.is_floating(field.type)
    rounds_ids = is_id and is_only_one_float and pa.null() not in (file_type, field.type)
    if common_type is None or rounds_ids:
        raise InputError(
            f"Column {field.name!r} is {file_type} in {file.name}, but {field.type} in the preceding files. "
            "Write the column with the same type in all files."
        )
    if pa.types.is_timestamp(common_type) and field.type != file_type and not is_id:
        return pa.timestamp("us", common_type.tz)  # only ids need nanoseconds, whose range ends in the year 2262
    return common_type
