"""The `Dataset` abstraction: a schema, and partitions that any task can read independently."""

import logging
import re
import sys
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import accumulate
from typing import Protocol

import pyarrow as pa

from sparkred.engine.base import Engine
from sparkred.engine.memory import MIN_TASK_MEMORY_BYTES, RAW_ROWS_FRACTION
from sparkred.engine.spill import SpillStore
from sparkred.errors import ErrorCollector
from sparkred.io.types import decode_sparse_column, is_sparse_type
from sparkred.options.read import ReadOptions
from sparkred.storage.uri import Location

logger = logging.getLogger(__name__)

MAX_VALUES_PER_PARTITION = 12_000_000  # about 100 MB of Arrow data, which bounds the memory of a reading task
PARTITIONS_PER_TASK_MEMORY = 4  # a task also makes copies of the partition that it reads
MAX_ROWS_PER_PARTITION = 1 << 20
MAX_PARTITION_TEXT_BYTES = 4 << 20  # of long text, which is copied several times when its values are counted
LONG_TEXT_THRESHOLD_BYTES = 64  # a column whose mean value size exceeds this is a long text column
ESTIMATED_VALUE_BYTES = 8  # of a value in any other column
HEAD_ROW_COUNT = 1000

type ColumnSelector = Callable[[Dataset], Collection[str]]  # takes a dataset that has a schema but no rows
type TableSize = tuple[int, Mapping[str, int]]  # a row count, and the total bytes of each variable-width column


class Partition(Protocol):
    """Consecutive rows that one task reads. It is small when pickled, unless the engine runs in this process."""

    @property
    def row_count(self) -> int:
        """The number of rows, which is known without reading them."""
        ...

    def read(self, columns: Sequence[str]) -> pa.Table:
        """Read `columns`, in that order and in the dataset's types. Strings may be dictionary-encoded."""
        ...


@dataclass(frozen=True)
class DerivedPartition(ABC):
    """Base class of partitions that have the rows of `parent`, with other columns or values."""

    parent: Partition

    @property
    def row_count(self) -> int:
        """The number of rows, which is that of `parent`."""
        return self.parent.row_count

    @abstractmethod
    def read(self, columns: Sequence[str]) -> pa.Table:
        """Read from `parent` what `columns` require, and return `columns`."""


@dataclass(frozen=True)
class InMemoryPartition:
    """A partition that is an Arrow table in the memory of this process."""

    table: pa.Table

    @property
    def row_count(self) -> int:
        """The number of rows in `table`."""
        return int(self.table.num_rows)

    def read(self, columns: Sequence[str]) -> pa.Table:
        """Select `columns` from `table`, without copying them."""
        return self.table.select(list(columns))


@dataclass(frozen=True)
class SpilledPartition:
    """A partition that is stored in `spill_store` under `name`."""

    spill_store: SpillStore
    name: str
    row_count: int
    column_bytes: Mapping[str, int]  # from `measure_table_size`

    def read(self, columns: Sequence[str]) -> pa.Table:
        """Load the spilled table, and select `columns`."""
        return self.spill_store.get_table(self.name).select(list(columns))


@dataclass(frozen=True)
class SparsePartition:
    """The `row_count` rows from `start` of `source`, a whole table whose sparse columns are decoded on each read."""

    source: Partition
    start: int
    row_count: int

    def read(self, columns: Sequence[str]) -> pa.Table:
        """Decode `columns` in the rows of this partition."""
        table = self.source.read(columns).slice(self.start, self.row_count)
        return pa.table(list(map(decode_sparse_column, table.columns)), list(columns)) if columns else table


@dataclass(frozen=True)
class DeltaVersion:
    """One version of a Delta table. States store these fields in their manifests."""

    table: str  # the table's id, which survives a move, and differs for a table that is recreated at the same path
    version: int
    row_count: int | None = None  # of the table at `version`; None in states of format 2
    commit_checksum: int | None = None  # CRC-32 of the log's commit file for `version`; None if it was unavailable
    location_checksum: int | None = None  # CRC-32 of the table's `Location.canonical_uri`


@dataclass(frozen=True)
class Dataset:
    """A table whose rows are read lazily, one partition at a time.

    Attributes:
        name: The path or description by which messages refer to the table.
        schema: The column names and types.
        partitions: The rows, in order.
        declared_types: "categorical" or "numeric" for each column that the input format declares as such.
        row_name_column: The first column of a text file, if the header left it unnamed.
        excluded_columns: The columns that the input format marks as not being attributes, each with the reason.
        long_text_sizes: The mean value size in bytes of each column in which it exceeds `LONG_TEXT_THRESHOLD_BYTES`.
        has_inferred_types: Whether the types were inferred from text, and not stored with the data.
        applicable_options: The names of the read options that have an effect on this table.
        units: For each string column that was parsed as numbers, the unit that was stripped: "%", "kg" or "".
        observed_null_tokens: For each column, the default null tokens that occurred in it.
        is_remote: Whether every read of a partition is a download.
        delta_version: The version that was read, if the input is a Delta table.
        read_options: The options with which the table was read, including those that were inferred from it.
        error_collector: The validation errors that have not been raised yet. See `ReadSpec.defers_errors`.
    """

    name: str
    schema: pa.Schema
    partitions: Sequence[Partition]
    declared_types: dict[str, str] = field(default_factory=dict)
    row_name_column: str | None = None
    excluded_columns: dict[str, str] = field(default_factory=dict)
    long_text_sizes: dict[str, int] = field(default_factory=dict)
    has_inferred_types: bool = False
    applicable_options: frozenset[str] = frozenset()
    units: dict[str, str] = field(default_factory=dict)
    observed_null_tokens: dict[str, set[str]] = field(default_factory=dict)
    is_remote: bool = False
    delta_version: DeltaVersion | None = None
    read_options: ReadOptions = field(default_factory=ReadOptions)
    error_collector: ErrorCollector = field(default_factory=ErrorCollector, compare=False)

    @property
    def row_count(self) -> int:
        """The number of rows in all partitions."""
        return sum(partition.row_count for partition in self.partitions)

    @property
    def estimated_bytes(self) -> int:
        """The estimated size in memory of all rows and columns."""
        return self.row_count * self.estimate_row_bytes(self.schema.names)

    @property
    def redacted_name(self) -> str:
        """The name without the user information and query string of a URI, which may contain credentials."""
        return re.sub(r"://(?:[^/]*@)?([^?]*).*", r"://\1", self.name)

    def cache_columns(self, engine: Engine, columns: Sequence[str] | None = None) -> Dataset:
        """Read `columns` (default: all) once, and return a dataset whose partitions have only the cached columns.

        The columns are cached in memory if they fit in the budget for raw rows. Otherwise remote data is spilled,
        unless the work directory is remote too. If neither applies, or the table is sparse, this dataset is returned.
        """
        if all(isinstance(partition, SparsePartition) for partition in self.partitions):
            return self
        column_names = self.schema.names if columns is None else columns
        estimated_bytes = self.row_count * self.estimate_row_bytes(column_names)
        if engine.fits_in_memory(estimated_bytes, RAW_ROWS_FRACTION):
            cache = partial(cache_table, engine=engine)
        elif self.is_remote and not _has_remote_work_directory(engine):
            cache = partial(spill_table, engine.spill_store)
        else:
            logger.debug(
                "%s is read again in each pass: tasks cannot share %d bytes of memory.", self.name, estimated_bytes
            )
            return self
        partitions = engine.map_tasks(lambda partition: cache(partition.read(column_names)), self.partitions, "Reading")
        return replace(self, partitions=partitions, is_remote=False)

    def estimate_row_bytes(self, columns: Sequence[str]) -> int:
        """Estimate the size in memory of one row of `columns`."""
        return sum(self.long_text_sizes.get(name, ESTIMATED_VALUE_BYTES) for name in columns)

    def project_schema(self, columns: Sequence[str]) -> pa.Schema:
        """Return the schema of `columns`, in that order and without metadata."""
        return pa.schema((name, self.schema.field(name).type) for name in columns)

    def concat_with(self, other: Dataset) -> Dataset:
        """Return this dataset followed by the rows of `other`, which must have the same columns."""
        return replace(self, partitions=[*self.partitions, *other.partitions])


def _has_remote_work_directory(engine: Engine) -> bool:
    return bool(engine.work_dir and Location.from_uri(engine.work_dir).storage.is_remote)


def compute_max_partition_rows(
    column_count: int, long_text_sizes: Mapping[str, int] | None = None, task_memory_bytes: int = sys.maxsize
) -> int:
    """Return the row limit of a partition with `column_count` columns and these `Dataset.long_text_sizes`.

    The limit is lower for tasks with few `task_memory_bytes`.
    """
    max_bytes = max(task_memory_bytes, MIN_TASK_MEMORY_BYTES) // PARTITIONS_PER_TASK_MEMORY
    max_values = min(MAX_VALUES_PER_PARTITION, max_bytes // ESTIMATED_VALUE_BYTES)
    text_bytes_per_row = sum(long_text_sizes.values()) if long_text_sizes else 0
    value_row_limit = max_values // max(1, column_count)
    text_row_limit = MAX_PARTITION_TEXT_BYTES // max(1, text_bytes_per_row)
    return max(1, min(value_row_limit, text_row_limit, MAX_ROWS_PER_PARTITION))


def compute_long_text_sizes(table_sizes: Iterable[TableSize]) -> dict[str, int]:
    """Compute `Dataset.long_text_sizes` from `table_sizes`, the sizes of the parts of one table."""
    total_row_count = 0
    total_bytes = Counter[str]()
    for row_count, column_bytes in table_sizes:
        total_row_count += row_count
        total_bytes.update(column_bytes)
    if not total_row_count:
        return {}
    return {
        name: byte_count // total_row_count
        for name, byte_count in total_bytes.items()
        if byte_count > LONG_TEXT_THRESHOLD_BYTES * total_row_count
    }


def measure_table_size(table: pa.Table) -> TableSize:
    """Return the row count of `table` and the bytes of its variable-width columns, which a small table omits."""
    min_measured_bytes = MAX_PARTITION_TEXT_BYTES // 16
    if table.get_total_buffer_size() < min_measured_bytes:
        return table.num_rows, {}
    named_columns = zip(table.column_names, table.columns, strict=True)
    column_bytes = {name: column.nbytes for name, column in named_columns if not pa.types.is_primitive(column.type)}
    return table.num_rows, column_bytes


def measure_long_text_sizes(partitions: Sequence[Partition]) -> dict[str, int]:
    """Compute `Dataset.long_text_sizes` from those of `partitions` that are in memory or spilled."""
    in_memory_sizes = [
        measure_table_size(partition.table) for partition in partitions if isinstance(partition, InMemoryPartition)
    ]
    spilled_sizes = [
        (partition.row_count, partition.column_bytes)
        for partition in partitions
        if isinstance(partition, SpilledPartition)
    ]
    return compute_long_text_sizes([*in_memory_sizes, *spilled_sizes])


def cache_table(table: pa.Table, engine: Engine) -> Partition:
    """Wrap `table` in an in-memory partition, which counts against the memory budget of `engine` while it exists."""
    partition = InMemoryPartition(table)
    engine.budget.reserve_bytes(partition, table.nbytes)
    return partition


def spill_table(spill_store: SpillStore, table: pa.Table) -> Partition:
    """Write `table` to `spill_store`, and return a partition that reads it back."""
    name = spill_store.put_table(table)
    row_count, column_bytes = measure_table_size(table)
    return SpilledPartition(spill_store, name, row_count, column_bytes)


def partition_table(table: pa.Table, engine: Engine) -> list[Partition]:
    """Slice `table` into partitions, which are spilled if the tasks of `engine` do not share this process's memory."""
    long_text_sizes = compute_long_text_sizes([measure_table_size(table)])
    max_rows = compute_max_partition_rows(table.num_columns, long_text_sizes, engine.task_memory_bytes)
    starts = range(0, table.num_rows, max_rows)
    store_table = InMemoryPartition if engine.fits_in_memory() else partial(spill_table, engine.spill_store)
    if not any(map(is_sparse_type, table.schema.types)):
        return [store_table(table.slice(start, max_rows)) for start in starts]
    source = store_table(table)
    return [SparsePartition(source, start, min(max_rows, table.num_rows - start)) for start in starts]


def decode_schema(schema: pa.Schema) -> pa.Schema:
    """Return `schema` with the types in which the sparse columns are read."""
    return pa.schema(
        field.with_type(field.type.value_type) if is_sparse_type(field.type) else field for field in schema
    )


def zip_with_row_offsets(partitions: Sequence[Partition], first_offset: int = 0) -> list[tuple[Partition, int]]:
    """Pair each of `partitions` with the index of its first row, counting from `first_offset`."""
    row_offsets = accumulate((partition.row_count for partition in partitions), initial=first_offset)
    return list(zip(partitions, row_offsets, strict=False))


def pack_into_ranges(sizes: Sequence[int], max_size: int) -> list[range]:
    """Group consecutive `sizes` greedily into index ranges that sum to at most `max_size`.

    An item that exceeds `max_size` gets a range of its own.
    """
    ranges: list[range] = []
    last_range_size = 0
    for index, size in enumerate(sizes):
        if ranges and last_range_size + size <= max_size:
            ranges[-1] = range(ranges[-1].start, index + 1)
            last_range_size += size
        else:
            ranges.append(range(index, index + 1))
            last_range_size = size
    return ranges


def read_with_schema(partition: Partition, schema: pa.Schema) -> pa.Table:
    """Read the columns of `schema` from `partition`, and cast them to exactly its types."""
    return partition.read(schema.names).cast(schema)


def map_first_partition[Result](function: Callable[[Partition], Result], dataset: Dataset, engine: Engine) -> Result:
    """Call `function` on the first non-empty partition of `dataset`, which has rows."""
    first_partition = next(partition for partition in dataset.partitions if partition.row_count)
    (result,) = engine.map_small_tasks(function, [first_partition], "Checking the first rows")
    return result


def collect_table(dataset: Dataset, columns: Sequence[str]) -> pa.Table:
    """Read `columns` of all rows of `dataset` into one table in this process, in the dataset's types."""
    schema = dataset.project_schema(columns)
    tables = [read_with_schema(partition, schema) for partition in dataset.partitions]
    return pa.concat_tables(tables or [schema.empty_table()])


def create_dataset(name: str, table: pa.Table, engine: Engine) -> Dataset:
    """Create a dataset called `name` from the in-memory `table`, partitioned for the tasks of `engine`."""
    return Dataset(name, decode_schema(table.schema), partition_table(table, engine))
