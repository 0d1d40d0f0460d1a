"""Read the Parquet data files that the log of a Delta or Iceberg table lists, as one dataset."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from sparkred.engine.base import Engine
from sparkred.errors import InputError, format_values
from sparkred.io.dataset import Dataset, Partition, zip_with_row_offsets
from sparkred.io.files import InputFile, reject_inaccessible_input
from sparkred.io.formats.columnar import METADATA_THREAD_COUNT, partition_files
from sparkred.io.formats.registry import PARQUET_FORMAT
from sparkred.io.schema_merge import AlignedPartition, create_file_dataset
from sparkred.storage.uri import Location

logger = logging.getLogger(__name__)

NO_DELETED_POSITIONS = np.empty(0, np.int64)
FIELD_ID_KEY = b"PARQUET:field_id"


@dataclass(frozen=True, eq=False)
class TableDataFile:
    """A data file that the log of a table lists."""

    location: Location
    constant_columns: dict[str, pa.Array]  # one-element arrays with the values of columns that the file may lack
    deleted_positions: np.ndarray  # the sorted indices of its deleted rows

    def resolve_input_file(self) -> InputFile:
        """Look up the file in its storage, and raise InputError if it is missing."""
        location = self.location
        with reject_inaccessible_input(location.name):
            info = location.storage.get_file_info(location.path)
        if info is None:
            raise InputError(
                f"{location.name} is missing, but its table's log lists it. Restore it, or repair the table."
            )
        return InputFile(location.storage, location.path, location.name, info.size, version=info.version)


@dataclass(frozen=True, eq=False)
class PositionDeletePartition:
    """The rows of `parent`, except for those whose indices are in `deleted_positions`."""

    parent: Partition
    deleted_positions: np.ndarray

    @property
    def row_count(self) -> int:
        """The number of rows that are not deleted."""
        return self.parent.row_count - len(self.deleted_positions)

    def read(self, columns: Sequence[str]) -> pa.Table:
        """Read `columns` of the rows that are not deleted."""
        is_live = np.bincount(self.deleted_positions, minlength=self.parent.row_count) == 0
        return self.parent.read(columns).filter(is_live)


def open_table_data_files(
    location: Location,
    schema: pa.Schema,
    data_files: Sequence[TableDataFile],
    candidate_names: Mapping[str, Sequence[str]],
    field_ids: Mapping[str, int],
    engine: Engine,
) -> Dataset:
    """Open the live rows of `data_files` as a dataset with the table's `schema`.

    Args:
        location: The table's location.
        schema: The table's current schema.
        data_files: The files of the table version, in any order.
        candidate_names: For each column, the names that it may have in a data file.
        field_ids: The field id of each column, if the table has ids. They are used for every file that has ids too.
        engine: The engine whose tasks will read the dataset.
    """
    data_files = sorted(data_files, key=lambda data_file: data_file.location.path)
    with ThreadPoolExecutor(METADATA_THREAD_COUNT) as pool:
        files = list(pool.map(TableDataFile.resolve_input_file, data_files))
    partitioned = partition_files(files, PARQUET_FORMAT, engine)
    file_schemas = [plan.schema for plan in partitioned.plans]
    physical_names_by_file = [
        _resolve_physical_names(file, file_schema, candidate_names, field_ids)
        for file, file_schema in zip(files, file_schemas, strict=True)
    ]
    long_text_sizes = {
        name: partitioned.long_text_sizes[physical_name]
        for physical_names in physical_names_by_file
        for name, physical_name in physical_names.items()
        if physical_name in partitioned.long_text_sizes
    }
    schema = _drop_columns_with_renamed_fields(schema, file_schemas, physical_names_by_file)

    aligned_partitions = []
    for data_file, file, partitions, physical_names in zip(
        data_files, files, partitioned.partitions_by_file, physical_names_by_file, strict=True
    ):
        constants = {name: value for name, value in data_file.constant_columns.items() if name not in physical_names}
        column_mapping = {name: physical_names.get(name) for name in schema.names if physical_names.get(name) != name}
        for partition in _iter_live_partitions(partitions, data_file.deleted_positions):
            aligned_partitions.append(AlignedPartition(partition, file, column_mapping, constants, schema))
    dataset = create_file_dataset(location.name, schema, files, aligned_partitions, long_text_sizes, engine)
    return replace(dataset, is_remote=partitioned.is_remote)


def _iter_live_partitions(partitions: Sequence[Partition], deleted_positions: np.ndarray) -> Iterator[Partition]:
    """Yield the `partitions` of one file without the rows at `deleted_positions`, and skip those that become empty."""
    for partition, row_offset in zip_with_row_offsets(partitions):
        start, stop = np.searchsorted(deleted_positions, [row_offset, row_offset + partition.row_count])
        local_positions = deleted_positions[start:stop] - row_offset
        if len(local_positions) < partition.row_count:
            yield PositionDeletePartition(partition, local_positions) if len(local_positions) else partition


def _resolve_physical_names(
    file: InputFile, file_schema: pa.Schema, candidate_names: Mapping[str, Sequence[str]], field_ids: Mapping[str, int]
) -> dict[str, str]:
    """Map each column of the table that `file` stores to its name in `file_schema`.

    Columns are matched by `field_ids` if both the table and the file have ids. Otherwise they are matched by
    `candidate_names`, exactly or else case-insensitively.
    """
    name_by_field_id = {}
    for field in file_schema:
        if raw_field_id := (field.metadata or {}).get(FIELD_ID_KEY):
            name_by_field_id[int(raw_field_id)] = field.name
    if field_ids and name_by_field_id:
        return {
            name: name_by_field_id[field_id] for name, field_id in field_ids.items() if field_id in name_by_field_id
        }
    if not any(candidate_names.values()):
        raise InputError(f"{file.name} has no field ids, and its table has no name mapping. Rewrite the table.")

    name_lookup = {name.lower(): name for name in file_schema.names} | {name: name for name in file_schema.names}
    physical_names = {}
    for name, candidates in candidate_names.items():
        for candidate in candidates:
            physical_name = name_lookup.get(candidate, name_lookup.get(candidate.lower()))
            if physical_name is not None:
                physical_names[name] = physical_name
    return physical_names


def _drop_columns_with_renamed_fields(
    schema: pa.Schema, file_schemas: Sequence[pa.Schema], physical_names_by_file: Sequence[Mapping[str, str]]
) -> pa.Schema:
    """Return `schema` without the nested columns whose inner fields have other names in one of `file_schemas`.

    Arrow matches inner fields by name, so it would read a renamed field as null.
    """
    dropped_names = set()
    for file_schema, physical_names in zip(file_schemas, physical_names_by_file, strict=True):
        for name, physical_name in physical_names.items():
            file_field_names = _collect_nested_field_names(file_schema.field(physical_name))
            if not file_field_names <= _collect_nested_field_names(schema.field(name)):
                dropped_names.add(name)
    if dropped_names:
        logger.warning(
            "Skipping nested columns whose inner fields have other names in the data files: %s.",
            format_values(sorted(dropped_names)),
        )
    return pa.schema((field.name, field.type) for field in schema if field.name not in dropped_names)


def _collect_nested_field_names(field: pa.Field) -> set[str]:
    """Return the names of the struct fields at every depth within `field`."""
    names: set[str] = set()
    for index in range(field.type.num_fields):
        child = field.type.field(index)
        if pa.types.is_struct(field.type):
            names.add(child.name)
        names |= _collect_nested_field_names(child)
    return names
