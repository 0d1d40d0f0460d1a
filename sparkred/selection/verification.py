"""Check on all rows of a table what a sample suggested, in one job that reads only the columns concerned."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Protocol

import numpy as np
import pyarrow as pa

from sparkred.engine.base import Engine, ShuffleWriter
from sparkred.engine.memory import TASK_RESULTS_FRACTION
from sparkred.io.dataset import Dataset, Partition
from sparkred.io.types import to_float_array
from sparkred.preprocessing.encoder import encode_categories
from sparkred.preprocessing.profile import Profile
from sparkred.preprocessing.shard import pack_arrays, unpack_arrays

JOB_TITLE = "Verifying reasons"
MERGE_MEMORY_FACTOR = 4  # the memory that merging needs, relative to the size of its input


@dataclass(frozen=True)
class ColumnDecoder:
    """Converts the column `name` to the values of a `RowSample`. `categories` is None for a numeric column."""

    name: str
    categories: pa.Array | None = None

    @classmethod
    def from_attribute(cls, profile: Profile, attribute_index: int) -> ColumnDecoder:
        """Create the decoder of the attribute of `profile` at `attribute_index`."""
        attribute = profile.attributes[attribute_index]
        return cls(attribute.name, None if attribute.numeric else profile.categories[attribute.name])

    def decode_values(self, table: pa.Table) -> np.ndarray:
        """Return float64 [row]: the number or the category index in each row of `table`, with NaN for missing."""
        if self.categories is None:
            return to_float_array(table[self.name])
        values = np.empty(table.num_rows)
        encode_categories(table[self.name], self.categories, np.nan, values)
        return values


class TableCheck(Protocol):
    """An aggregation over all rows. Its partial results are arrays of records, which can be concatenated."""

    @property
    def column_names(self) -> list[str]:
        """The columns to read."""
        ...

    def estimate_record_bytes(self, dataset: Dataset) -> int:
        """Return an upper bound on the total size of the records of all partitions of `dataset`."""
        ...

    def compute_records(self, table: pa.Table) -> np.ndarray:
        """Return the records of the rows in `table`."""
        ...

    def split_records(self, records: np.ndarray, split_count: int) -> list[np.ndarray]:
        """Divide the `records` of one partition among `split_count` merge tasks."""
        ...

    def merge_records(self, records: np.ndarray) -> np.ndarray:
        """Reduce `records` to a few. The results of different merge tasks can be merged again."""
        ...


def _compute_partition_records(checks: Sequence[TableCheck], partition: Partition) -> list[np.ndarray]:
    table = partition.read(list(dict.fromkeys(name for check in checks for name in check.column_names)))
    return [check.compute_records(table) for check in checks]


def _scatter_records(checks: Sequence[TableCheck], split_count: int, send: ShuffleWriter, partition: Partition) -> None:
    records_by_check = _compute_partition_records(checks, partition)
    splits = [
        check.split_records(records, split_count) for check, records in zip(checks, records_by_check, strict=True)
    ]
    for split_index, arrays in enumerate(zip(*splits, strict=True)):
        send(split_index, pack_arrays(list(arrays)))


def _merge_results(checks: Sequence[TableCheck], task_results: Sequence[list[np.ndarray]]) -> list[np.ndarray]:
    """Merge `task_results`, each of which has one array of records for each of `checks`."""
    return [
        check.merge_records(np.concatenate([arrays[index] for arrays in task_results]))
        for index, check in enumerate(checks)
    ]


def _gather_records(checks: Sequence[TableCheck], tables: Sequence[pa.Table]) -> list[np.ndarray]:
    return _merge_results(checks, [unpack_arrays(table) for table in tables])


def run_checks(checks: Sequence[TableCheck], dataset: Dataset, engine: Engine) -> list[np.ndarray]:
    """Return the merged records of each of `checks` over all rows of `dataset`. Without checks, no job runs.

    Records that exceed the driver's budget for task results are merged in a shuffle.
    """
    if not checks:
        return []
    partitions = [partition for partition in dataset.partitions if partition.row_count]
    max_split_bytes = min(TASK_RESULTS_FRACTION * engine.memory_bytes, engine.task_memory_bytes / MERGE_MEMORY_FACTOR)
    split_count = 1 + int(sum(check.estimate_record_bytes(dataset) for check in checks) / max_split_bytes)
    if split_count == 1:
        task_results = engine.map_tasks(partial(_compute_partition_records, checks), partitions, JOB_TITLE)
    else:
        scatter = partial(_scatter_records, checks, split_count)
        _, task_results = engine.run_shuffle(
            scatter, partitions, partial(_gather_records, checks), split_count, JOB_TITLE
        )
    return _merge_results(checks, task_results)
