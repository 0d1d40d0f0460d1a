"""Read the live rows of a state version: the rows of its segments, except those that its tombstones list."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Self

import numpy as np
import pyarrow as pa

from sparkred.engine.base import Engine
from sparkred.io.dataset import Dataset, Partition
from sparkred.io.types import to_canonical_array
from sparkred.state.data.directory import StateDirectory
from sparkred.state.data.files import CorruptFileError, StoredFile
from sparkred.state.data.index import ColumnIndex, read_index
from sparkred.state.metadata.manifest import Segment, VersionData
from sparkred.state.metadata.schema import StateSchema

logger = logging.getLogger(__name__)

EMPTY_ROW_IDS = np.empty(0, np.int64)
# Arrow filters a table row by row, but a single column in runs of rows, which is faster if nearly all rows are kept.
MIN_COLUMNWISE_FILTER_FRACTION = 0.97


@dataclass(frozen=True)
class StoredFilePartition:
    """A partition with all rows of one data file."""

    directory: StateDirectory
    file: StoredFile
    schema: pa.Schema
    dictionary_columns: Sequence[str] = ()

    @property
    def row_count(self) -> int:
        """The number of rows in the file, including deleted ones."""
        return self.file.rows

    def read(self, columns: Sequence[str]) -> pa.Table:
        """Read `columns` with the types in `schema`. Those in `dictionary_columns` are dictionary-encoded."""
        dictionary_columns = set(self.dictionary_columns).intersection(columns)
        table = self.file.read_table(self.directory, columns, list(dictionary_columns))
        for index, name in enumerate(columns):
            data_type = self.schema.field(name).type
            # Parquet does not preserve every Arrow type; for example, it has no duration.
            if name not in dictionary_columns and table.field(index).type != data_type:
                table = table.set_column(index, name, table.column(index).cast(data_type))
        return table


@dataclass(frozen=True, eq=False)
class RowFilteredPartition:
    """The rows of a segment, filtered by row id.

    Attributes:
        raw_partition: All rows of the segment, in the order of their row ids.
        row_id_column: The name of the column with the row ids.
        row_ids: The sorted ids of the rows to exclude. Some of them may be absent from `raw_partition`.
        row_count: The number of rows that pass the filter.
        is_allowlist: If true, `row_ids` lists the rows to keep instead.
    """

    raw_partition: Partition
    row_id_column: str
    row_ids: np.ndarray
    row_count: int
    is_allowlist: bool = False

    def read(self, columns: Sequence[str]) -> pa.Table:
        """Read `columns` of the rows that pass the filter."""
        if self.row_count == self.raw_partition.row_count:
            return self.raw_partition.read(columns)
        if self.is_allowlist and list(columns) == [self.row_id_column]:
            return pa.table({self.row_id_column: self.row_ids})
        table = self.raw_partition.read(list(dict.fromkeys([*columns, self.row_id_column])))
        raw_row_ids = table[self.row_id_column].to_numpy()
        table = table.select(list(columns))
        listed_indices = np.searchsorted(raw_row_ids, self.row_ids).clip(max=len(raw_row_ids) - 1)
        listed_indices = listed_indices[raw_row_ids[listed_indices] == self.row_ids]
        if self.is_allowlist:
            return table.take(listed_indices)
        keep_mask = np.ones(len(raw_row_ids), bool)
        keep_mask[listed_indices] = False
        if self.row_count < MIN_COLUMNWISE_FILTER_FRACTION * self.raw_partition.row_count:
            return table.filter(keep_mask)
        return pa.table({name: table[name].filter(keep_mask) for name in columns})

    def select_raw_indices(self, raw_indices: np.ndarray) -> Self:
        """Return a partition of the rows that pass the filter and have one of `raw_indices` in `raw_partition`."""
        row_ids = EMPTY_ROW_IDS
        if len(raw_indices):
            row_ids = self.raw_partition.read([self.row_id_column]).column(0).to_numpy()[raw_indices]
        row_ids = row_ids[np.isin(row_ids, self.row_ids, invert=not self.is_allowlist)]
        return replace(self, row_ids=row_ids, row_count=len(row_ids), is_allowlist=True)


def load_column_indexes(
    raw_partition: Partition, columns: Sequence[str], include_codes: bool = True
) -> list[ColumnIndex]:
    """Read the indexes of `columns` for `raw_partition`. Build them from its rows if the file is absent or corrupt.

    If `include_codes` is false, only the `distinct_values` of each index may be used.
    """
    if isinstance(raw_partition, StoredFilePartition) and raw_partition.file.index:
        schema = pa.schema(map(raw_partition.schema.field, columns))
        try:
            return read_index(raw_partition.directory, raw_partition.file.index, schema, include_codes)
        except CorruptFileError as error:
            logger.warning("%s Reading the rows instead; the next `sparkred vacuum` rebuilds the index.", error.problem)
    return [ColumnIndex.from_column(column) for column in raw_partition.read(columns).columns]


def has_segment_index(dataset: Dataset) -> bool:
    """Return whether every partition of `dataset` is a segment of a state, and at least one of them has an index."""
    raw_partitions = [
        partition.raw_partition for partition in dataset.partitions if isinstance(partition, RowFilteredPartition)
    ]
    if len(raw_partitions) < len(dataset.partitions):
        return False
    return any(isinstance(partition, StoredFilePartition) and partition.file.index for partition in raw_partitions)


def _list_distinct_values(columns: Sequence[str], partition: Partition) -> list[pa.Array]:
    """Return the distinct non-null values of each of `columns` in `partition`, ignoring its row filter."""
    raw_partition = partition.raw_partition if isinstance(partition, RowFilteredPartition) else partition
    column_indexes = load_column_indexes(raw_partition, columns, include_codes=False)
    values_by_column = []
    for name, column_index in zip(columns, column_indexes, strict=True):
        distinct_values = column_index.distinct_values
        if distinct_values is None:
            distinct_values = to_canonical_array(raw_partition.read([name]).column(0)).unique().drop_null()
        values_by_column.append(distinct_values)
    return values_by_column


def scan_categories(dataset: Dataset, columns: Sequence[str], engine: Engine) -> dict[str, pa.Array]:
    """Return the distinct values of the categorical `columns` in the segments of `dataset`, including deleted rows."""
    if not columns:
        return {}
    task_results = engine.map_tasks(partial(_list_distinct_values, columns), dataset.partitions, "Listing categories")
    categories = {}
    for index, name in enumerate(columns):
        chunks = [values_by_column[index] for values_by_column in task_results]
        categories[name] = pa.chunked_array(chunks, dataset.schema.field(name).type).unique()
    return categories


def slice_segment_row_ids(row_ids: np.ndarray, segment: Segment) -> np.ndarray:
    """Return the slice of the sorted `row_ids` that lies within the bounds of `segment`."""
    start, stop = np.searchsorted(row_ids, [segment.first_row, segment.last_row + 1])
    return row_ids[start:stop]


def merge_row_ids(row_id_arrays: Sequence[np.ndarray]) -> np.ndarray:
    """Merge the disjoint `row_id_arrays` into one sorted array."""
    return np.sort(np.concatenate([EMPTY_ROW_IDS, *row_id_arrays]))


@dataclass(frozen=True, eq=False)
class StoredRows:
    """The segments of a state version, and the ids of their deleted rows. A row that is not deleted is live.

    Attributes:
        name: The state's URI, for messages.
        state_schema: The stored columns.
        segments: The segments, in the order of their row ids.
        raw_partitions: One partition for each segment, including its deleted rows.
        tombstones: The row ids in each tombstone file.
        deleted_row_ids: The sorted ids of all deleted rows.
        is_remote: Whether the state is on a remote file system.
    """

    name: str
    state_schema: StateSchema
    segments: list[Segment]
    raw_partitions: list[Partition]
    tombstones: dict[StoredFile, np.ndarray]
    deleted_row_ids: np.ndarray
    is_remote: bool = False

    @classmethod
    def from_version_data(cls, directory: StateDirectory, content: VersionData) -> Self:
        """Read the tombstones of `content` from `directory`. The segments are read lazily."""
        state_schema = content.shape
        arrow_schema = state_schema.arrow_schema
        dictionary_columns = state_schema.dictionary_columns
        raw_partitions: list[Partition] = [
            StoredFilePartition(directory, segment.file, arrow_schema, dictionary_columns)
            for segment in content.segments
        ]
        tombstones = {file: file.read_table(directory).column(0).to_numpy() for file in content.tombstones}
        return cls(
            name=directory.uri,
            state_schema=state_schema,
            segments=content.segments,
            raw_partitions=raw_partitions,
            tombstones=tombstones,
            deleted_row_ids=merge_row_ids(list(tombstones.values())),
            is_remote=directory.storage.is_remote,
        )

    @property
    def live_dataset(self) -> Dataset:
        """The live rows in the order of their row ids, one partition per segment. The row ids are the last column."""
        row_id_column = self.state_schema.row_column
        partitions: list[Partition] = []
        for segment, raw_partition in zip(self.segments, self.raw_partitions, strict=True):
            deleted_row_ids = slice_segment_row_ids(self.deleted_row_ids, segment)
            partitions.append(RowFilteredPartition(raw_partition, row_id_column, deleted_row_ids, segment.live))
        return self.create_dataset(partitions)

    def create_dataset(self, partitions: list[Partition]) -> Dataset:
        """Return a dataset of `partitions` with the state's schema."""
        state_schema = self.state_schema
        return Dataset(
            self.name, state_schema.arrow_schema, partitions, state_schema.declared, is_remote=self.is_remote
        )

    def collect_categories(self, columns: Sequence[str], engine: Engine) -> dict[str, pa.Array]:
        """Return the distinct values of the categorical `columns`, including deleted rows. Scan each column once."""
        uncached_columns = [name for name in columns if name not in self._category_cache]
        self._category_cache.update(scan_categories(self.live_dataset, uncached_columns, engine))
        return {name: self._category_cache[name] for name in columns}

    @cached_property
    def _category_cache(self) -> dict[str, pa.Array]:
        return {}

    def select_rows(self, row_ids: np.ndarray) -> list[Partition]:
        """Return partitions with the live rows that have the sorted `row_ids`."""
        row_id_column = self.state_schema.row_column
        partitions: list[Partition] = []
        for segment, raw_partition in zip(self.segments, self.raw_partitions, strict=True):
            selected_ids = slice_segment_row_ids(row_ids, segment)
            if len(selected_ids):
                partitions.append(
                    RowFilteredPartition(
                        raw_partition, row_id_column, selected_ids, len(selected_ids), is_allowlist=True
                    )
                )
        return partitions

    def exclude_rows(self, row_ids: np.ndarray) -> Self:
        """Return a copy in which the live rows with the sorted `row_ids` are deleted. Drop segments left empty."""
        segments = []
        raw_partitions = []
        for segment, raw_partition in zip(self.segments, self.raw_partitions, strict=True):
            live_count = segment.live - len(slice_segment_row_ids(row_ids, segment))
            if live_count:
                segments.append(replace(segment, live=live_count))
                raw_partitions.append(raw_partition)
        deleted_row_ids = merge_row_ids([self.deleted_row_ids, row_ids])
        return replace(self, segments=segments, raw_partitions=raw_partitions, deleted_row_ids=deleted_row_ids)
