"""Combine the partitions of one or more files into a dataset: align their columns by name, and promote their types."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import override

import pyarrow as pa
import pyarrow.compute as pc

from sparkred.engine.base import Engine
from sparkred.errors import InputError, format_values
from sparkred.io.casts import cast_to_nearest_float
from sparkred.io.column_names import normalize_name
from sparkred.io.dataset import Dataset, DerivedPartition, Partition, compute_max_partition_rows, pack_into_ranges
from sparkred.io.files import InputFile
from sparkred.io.read_spec import ReadSpec
from sparkred.io.text.type_inference import parse_column
from sparkred.io.types import DICTIONARY_STRING, STRING, ArrowColumn, get_value_type, is_string_type
from sparkred.options.read import ReadOptions
from sparkred.storage.uri import Location

# Maps a column of the dataset to its name in one file, or to None if the file lacks it. Equal names are omitted.
type ColumnMapping = dict[str, str | None]
# A partition's files, each with its number of rows in it, then the partition, and the mapping that its files share.
type FilePartitionMapping = tuple[Sequence[tuple[InputFile, int]], Partition, ColumnMapping]


@dataclass(frozen=True)
class FileDataset(Dataset):
    """A dataset that was read from files."""

    locations: Sequence[Location] = ()  # the input paths, which no output may overwrite


@dataclass(frozen=True)
class AlignedPartition(DerivedPartition):
    """A partition of `file`, read with the column names and types of the dataset's `schema`."""

    file: InputFile
    column_mapping: ColumnMapping
    constant_columns: dict[str, pa.Array]  # a value for each file, such as that of a Hive partition column
    schema: pa.Schema
    file_row_counts: Sequence[int] = ()  # if the partition continues in further files, the rows of each file

    @override
    def read(self, columns: Sequence[str]) -> pa.Table:
        stored_columns = self._read_stored_columns(columns)
        arrays = []
        for name in columns:
            if name in self.constant_columns:
                runs = zip(self.constant_columns[name], self.file_row_counts or [self.row_count], strict=True)
                arrays.append(pa.concat_arrays([pa.repeat(value, row_count) for value, row_count in runs]))
            elif name in stored_columns:
                arrays.append(stored_columns[name])
            else:
                arrays.append(pa.nulls(self.row_count))
        with self.file.translate_read_errors():
            promoted_arrays = [
                _promote_column(array, self.schema.field(name).type)
                for name, array in zip(columns, arrays, strict=True)
            ]
        return pa.Table.from_arrays(promoted_arrays, list(columns))

    def _read_stored_columns(self, columns: Sequence[str]) -> dict[str, pa.ChunkedArray]:
        """Read those of `columns` that the file stores, and key them by their names in the dataset."""
        physical_names = {}
        for name in columns:
            physical_name = self.column_mapping.get(name, name)
            if physical_name is not None and name not in self.constant_columns:
                physical_names[name] = physical_name
        if not physical_names:
            return {}
        table = self.parent.read(list(physical_names.values()))
        return dict(zip(physical_names, table.columns, strict=True))


@dataclass(frozen=True)
class CoalescedPartition:
    """Several small partitions that are read as one, to avoid the overhead of a task for each."""

    partitions: Sequence[AlignedPartition]

    @property
    def row_count(self) -> int:
        """The number of rows in all `partitions`."""
        return sum(partition.row_count for partition in self.partitions)

    def read(self, columns: Sequence[str]) -> pa.Table:
        """Read `columns` from each of `partitions`, and concatenate the tables."""
        if not columns:  # a table without columns keeps its row count only if it is a projection
            return pa.table([pa.nulls(self.row_count)], ["rows"]).select([])
        tables = [partition.read(columns) for partition in self.partitions]
        if any(table.schema != tables[0].schema for table in tables[1:]):  # only some files dictionary-encode a column
            schema = pa.schema(self.partitions[0].schema.field(name) for name in columns)
            tables = [table.cast(schema) for table in tables]
        return pa.concat_tables(tables)


def _promote_column(column: ArrowColumn, target_type: pa.DataType) -> ArrowColumn:
    """Cast `column` to `target_type`, except that dictionary-encoded strings stay encoded."""
    if column.type == target_type:
        return column
    if column.type == DICTIONARY_STRING and (target_type == STRING or is_string_type(target_type)):
        return column
    if pa.types.is_decimal(column.type) and pa.types.is_floating(target_type):
        column = cast_to_nearest_float(column)
    if pa.types.is_timestamp(target_type):
        return pc.cast(column, options=pc.CastOptions(target_type, allow_time_truncate=True))
    return column.cast(target_type, safe=not pa.types.is_floating(target_type))


def check_unique_column_names(
    table_name: str, column_names: Sequence[str], remedy: str = "Rename or remove the duplicate columns."
) -> None:
    """Raise an InputError that names `table_name` and ends with `remedy` if `column_names` has duplicates."""
    duplicate_names = [name for name, count in Counter(column_names).items() if count > 1]
    if duplicate_names:
        raise InputError(f"{table_name} has more than one column named {format_values(duplicate_names)}. {remedy}")


def build_column_mapping(dataset_columns: Sequence[str], file_columns: Sequence[str]) -> ColumnMapping:
    """Map each of `dataset_columns` that is not in `file_columns` to its match after normalization, or to None."""
    dataset_names = set(dataset_columns)
    file_names = set(file_columns)
    unmatched_file_names = {normalize_name(name): name for name in file_columns if name not in dataset_names}
    return {name: unmatched_file_names.get(normalize_name(name)) for name in dataset_columns if name not in file_names}


def require_same_columns(
    first_file: InputFile, dataset_columns: Sequence[str], file: InputFile, file_columns: Sequence[str]
) -> ColumnMapping:
    """Return the column mapping of `file`, whose `file_columns` must match the `dataset_columns` of `first_file`.

    Raises:
        InputError: Either file has a column that the other lacks, even after the names are normalized.
    """
    column_mapping = build_column_mapping(dataset_columns, file_columns)
    inverse_mapping = build_column_mapping(file_columns, dataset_columns)
    missing_columns = [name for name, match in column_mapping.items() if match is None]
    extra_columns = [name for name, match in inverse_mapping.items() if match is None]
    differences = []
    if missing_columns:
        differences.append(f"lacks {format_values(missing_columns)}")
    if extra_columns:
        differences.append(f"adds {format_values(extra_columns)}")
    if differences:
        raise InputError(
            f"{file.name} has different columns from {first_file.name}: it {' and '.join(differences)}. "
            "Write all files with the same columns, or select the files of one table with a glob."
        )
    return column_mapping


def find_common_type(data_types: Iterable[pa.DataType]) -> pa.DataType | None:
    """Return the narrowest type to which all `data_types` can be promoted, or None if there is none."""
    distinct_types = [data_type for data_type in dict.fromkeys(data_types) if not pa.types.is_null(data_type)]
    if not distinct_types:
        return pa.null()
    if len(distinct_types) == 1:
        return distinct_types[0]
    value_types = [get_value_type(data_type) for data_type in distinct_types]
    if any(map(pa.types.is_timestamp, value_types)):  # Arrow does not promote dates to timestamps
        value_types = [pa.timestamp("s") if pa.types.is_date(data_type) else data_type for data_type in value_types]
    try:
        schemas = [pa.schema([("", data_type)]) for data_type in value_types]
        return pa.unify_schemas(schemas, promote_options="permissive")[0].type
    except pa.ArrowException:
        return None


def merge_file_partitions(
    name: str,
    schema: pa.Schema,
    files: Sequence[InputFile],
    file_partitions: Sequence[FilePartitionMapping],
    read_spec: ReadSpec,
    long_text_sizes: dict[str, int],
    engine: Engine,
    partition_types: Mapping[str, pa.DataType] | None = None,
) -> FileDataset:
    """Create the dataset `name` from the non-empty `file_partitions`, with Hive partition columns after `schema`.

    The type of a partition column is inferred, unless it is in `partition_types`.
    """
    non_empty_partitions = [
        (runs, partition, mapping) for runs, partition, mapping in file_partitions if partition.row_count
    ]
    run_files = [file for runs, _, _ in non_empty_partitions for file, _ in runs]
    hive_columns = _parse_hive_partition_columns(schema, run_files, read_spec, partition_types or {})
    for key, values in hive_columns.items():
        schema = schema.append(pa.field(key, values.type))
    aligned_partitions = []
    start = 0
    for runs, partition, mapping in non_empty_partitions:
        # The slice is copied, because pickling it would serialize the whole array.
        constants = {key: pa.concat_arrays([values.slice(start, len(runs))]) for key, values in hive_columns.items()}
        row_counts = [row_count for _, row_count in runs]
        aligned_partitions.append(AlignedPartition(partition, run_files[start], mapping, constants, schema, row_counts))
        start += len(runs)
    return create_file_dataset(name, schema, files, aligned_partitions, long_text_sizes, engine)


def create_file_dataset(
    name: str,
    schema: pa.Schema,
    files: Sequence[InputFile],
    aligned_partitions: Sequence[AlignedPartition],
    long_text_sizes: dict[str, int],
    engine: Engine,
) -> FileDataset:
    """Create the dataset at the path `name` from the `aligned_partitions` of `files`, and coalesce small ones."""
    max_rows = compute_max_partition_rows(len(schema), long_text_sizes, engine.task_memory_bytes)
    index_ranges = pack_into_ranges([partition.row_count for partition in aligned_partitions], max_rows)
    partitions = [CoalescedPartition(aligned_partitions[indices.start : indices.stop]) for indices in index_ranges]
    locations = [Location.from_uri(name), *(Location(file.name, file.storage, file.path) for file in files)]
    return FileDataset(name, schema, partitions, long_text_sizes=long_text_sizes, locations=locations)


def _parse_hive_partition_columns(
    schema: pa.Schema, files: Sequence[InputFile], read_spec: ReadSpec, partition_types: Mapping[str, pa.DataType]
) -> dict[str, pa.Array]:
    """Parse the `key=value` directories of `files` into one array for each key, with one element for each file.

    A key that is also a column of `schema` is skipped, so that the values in the files take precedence.
    """
    columns = {}
    for key in dict.fromkeys(key for file in files for key in file.partition_values):
        if key in schema.names:
            continue
        raw_values = pa.array([file.partition_values.get(key) for file in files], STRING)
        if key in partition_types:
            with suppress(pa.ArrowException):  # there is no cast to the null type, and a directory may be renamed
                columns[key] = raw_values.cast(partition_types[key])
                continue
        parse_spec = read_spec.build_parse_specs([*schema.names, key])[key]
        # The format options and the default null tokens describe the content of the files, not directory names.
        null_tokens = parse_spec.explicit_null_tokens or frozenset({""})
        values, _ = parse_column(raw_values, replace(parse_spec, options=ReadOptions(), null_tokens=null_tokens))
        columns[key] = values.cast(STRING) if values.type == DICTIONARY_STRING else values
    return columns
