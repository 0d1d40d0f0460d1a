"""Read individual rows of a dataset, and ranges of rows, by row index."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, batched
from typing import Any

import numpy as np
import pyarrow as pa

from sparkred.engine.base import Engine
from sparkred.io.column_names import list_id_columns
from sparkred.io.dataset import Dataset, Partition, zip_with_row_offsets
from sparkred.io.types import to_canonical_array
from sparkred.options.base import IdColumns

type ValueCoordinate = tuple[str, int]  # a column name and a row index


def _read_partition_values(task: tuple[Partition, list[ValueCoordinate]]) -> list[Any]:
    """Return the values of the partition in `task` at its coordinates, whose row indices are relative to it."""
    partition, coordinates = task
    column_names = list(dict.fromkeys(name for name, _ in coordinates))
    table = partition.read(column_names)
    return [to_canonical_array(table[name].slice(row_index, 1))[0].as_py() for name, row_index in coordinates]


def read_values_at(dataset: Dataset, coordinates: Sequence[ValueCoordinate], engine: Engine) -> list[Any]:
    """Return the Python value of `dataset` at each (column name, row index) in `coordinates`, in the same order."""
    row_offsets = [0, *accumulate(partition.row_count for partition in dataset.partitions)]
    row_indices = [row_index for _, row_index in coordinates]
    partition_ids = (np.searchsorted(row_offsets, row_indices, "right") - 1).tolist()

    coordinates_by_partition: dict[int, list[ValueCoordinate]] = {}
    for partition_id, (name, row_index) in zip(partition_ids, coordinates, strict=True):
        local_row_index = int(row_index) - row_offsets[partition_id]
        coordinates_by_partition.setdefault(partition_id, []).append((name, local_row_index))

    tasks = [
        (dataset.partitions[partition_id], local_coordinates)
        for partition_id, local_coordinates in coordinates_by_partition.items()
    ]
    task_results = engine.map_tasks(_read_partition_values, tasks, "Reading rows")
    value_iterators = dict(zip(coordinates_by_partition, map(iter, task_results), strict=True))
    return [next(value_iterators[partition_id]) for partition_id in partition_ids]


def _list_id_coordinates(id_columns: IdColumns | None, row_indices: Sequence[int]) -> list[ValueCoordinate]:
    return [(name, row_index) for row_index in row_indices for name in list_id_columns(id_columns)]


def _group_id_values(id_columns: IdColumns, values: list[Any]) -> list[Any]:
    """Convert the `values` at `_list_id_coordinates` to one id for each row. A composite id is a tuple."""
    column_count = len(list_id_columns(id_columns))
    return values if column_count <= 1 else list(batched(values, column_count, strict=True))


def read_ids(dataset: Dataset, id_columns: IdColumns, row_indices: Sequence[int], engine: Engine) -> list[Any]:
    """Return the value of `id_columns` in each of `row_indices` of `dataset`. A composite id is a tuple."""
    return _group_id_values(id_columns, read_values_at(dataset, _list_id_coordinates(id_columns, row_indices), engine))


def read_ids_and_values(
    dataset: Dataset, id_columns: IdColumns | None, coordinates: Sequence[ValueCoordinate], engine: Engine
) -> tuple[list[Any], list[Any]]:
    """Return the row's id and the value at each of `coordinates`, in one job. Without `id_columns`, ids are indices."""
    row_indices = [int(row_index) for _, row_index in coordinates]
    values = read_values_at(dataset, [*coordinates, *_list_id_coordinates(id_columns, row_indices)], engine)
    ids = row_indices if id_columns is None else _group_id_values(id_columns, values[len(coordinates) :])
    return ids, values[: len(coordinates)]


@dataclass(frozen=True)
class DatasetSlice:
    """A non-empty range of the rows of a dataset, which can be read as one partition.

    It references only the partitions that overlap the range, so no others are sent to a task.
    """

    partition_slices: list[tuple[Partition, slice]]

    @classmethod
    def from_dataset(cls, dataset: Dataset, start: int, stop: int) -> DatasetSlice:
        """Select the rows of `dataset` from index `start` up to, but not including, `stop`."""
        partition_slices = [
            (partition, slice(max(start - row_offset, 0), stop - row_offset))
            for partition, row_offset in zip_with_row_offsets(dataset.partitions)
            if row_offset < stop and row_offset + partition.row_count > start
        ]
        return cls(partition_slices)

    @property
    def row_count(self) -> int:
        """The number of rows in the range."""
        return sum(len(range(partition.row_count)[row_slice]) for partition, row_slice in self.partition_slices)

    def read(self, columns: Sequence[str]) -> pa.Table:
        """Read `columns` of the rows in the range."""
        return pa.concat_tables(partition.read(columns)[row_slice] for partition, row_slice in self.partition_slices)


def _search_partition(column_name: str, values: np.ndarray, partition: Partition) -> np.ndarray:
    """Count the rows of `partition` that are less than (result[0]) and at most (result[1]) each of `values`."""
    sorted_values = partition.read([column_name])[0].to_numpy()
    return np.stack([np.searchsorted(sorted_values, values), np.searchsorted(sorted_values, values, "right")])


def search_sorted_column(
    dataset: Dataset, column_name: str, values: np.ndarray, engine: Engine
) -> tuple[np.ndarray, np.ndarray]:
    """Binary-search for `values` in `column_name`, a column of `dataset` that is sorted in ascending order.

    Returns:
        For each of `values`, the number of rows with a smaller value, and whether the column contains it.
    """
    partitions = dataset.partitions if values.size else []
    partition_counts = engine.map_tasks(partial(_search_partition, column_name, values), partitions, "Finding rows")
    less_counts, less_or_equal_counts = sum(partition_counts, np.zeros((2, *values.shape), np.int64))
    return less_counts, less_or_equal_counts > less_counts
