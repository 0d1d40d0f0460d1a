"""Write a dataset as Parquet part files in tasks, so that the driver receives only their names."""

import logging
import uuid
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from sparkred.engine.base import Engine
from sparkred.engine.shuffle import ShuffleWriter, send_rows
from sparkred.errors import InputError, format_values
from sparkred.io.dataset import Dataset, Partition, compute_max_partition_rows
from sparkred.io.formats.writers import write_parquet
from sparkred.io.hive import PartitionKey, build_data_file_schema, format_partition_directory, group_rows_by_partition
from sparkred.io.spark_types import read_without_loss, to_spark_compatible_schema
from sparkred.storage.base import Storage

logger = logging.getLogger(__name__)

MAX_OUTPUT_PARTITIONS = 10_000
MAX_EXTRA_FILES_PER_TASK = 16  # beyond one file for each output partition; more small files justify a shuffle
COUNT_BATCH_SIZE = 256  # tasks whose key counts the driver holds at once
ID_LENGTH = 12


def _generate_id() -> str:
    return uuid.uuid4().hex[:ID_LENGTH]


def to_reorderable_schema(schema: pa.Schema) -> pa.Schema:
    """Return `schema` with types in which Arrow can concatenate and reorder rows, as partitioning requires."""
    fields = []
    for column in schema:
        if "_view" in str(column.type):  # `take` supports no string or binary view, at any depth
            fields += to_spark_compatible_schema(pa.schema([column]), allows_durations=True)
        elif pa.types.is_dictionary(column.type):  # the union of several dictionaries may overflow a narrower index
            fields.append(column.with_type(pa.dictionary(pa.int32(), column.type.value_type, column.type.ordered)))
        else:
            fields.append(column)
    return pa.schema(fields)


class PartFile(NamedTuple):
    """A file that a task has written at the relative `path`, with `row_count` rows of the output partition `key`."""

    path: str
    key: PartitionKey
    row_count: int
    size_bytes: int


@dataclass(frozen=True)
class PartFileWriter:
    """Writes rows with `schema` under `directory` of `storage`, in a subdirectory for each key of `partition_columns`.

    Attributes:
        run_id: A part of the name of every file of this writer, and of no other file.
    """

    storage: Storage
    directory: str
    schema: pa.Schema
    partition_columns: Sequence[str]
    run_id: str = field(default_factory=_generate_id)

    def write_dataset(self, dataset: Dataset, engine: Engine) -> list[PartFile]:
        """Write the rows of `dataset` in the tasks of `engine`, and return the files that make up the output.

        Every file name is random, so if a task runs twice, only the files of the attempt that returned are listed.
        """
        tasks = list(enumerate(partition for partition in dataset.partitions if partition.row_count))
        if self.partition_columns:
            files_by_task = self._write_partitioned(tasks, dataset.long_text_sizes, engine)
        else:
            files_by_task = engine.map_tasks(self._write_task, tasks, "Writing")
        files = [file for task_files in files_by_task for file in task_files]
        for file in [] if self.storage.is_remote else files:
            if self.storage.get_file_info(f"{self.directory}/{file.path}") is None:
                raise InputError(
                    f"The driver cannot access the files that the executors wrote in {self.directory}. "
                    "Set --output to a directory on a shared disk, s3:// or hdfs://."
                )
        return files

    def _write_partitioned(
        self, tasks: Sequence[tuple[int, Partition]], long_text_sizes: Mapping[str, int], engine: Engine
    ) -> list[list[PartFile]]:
        """Validate the keys, and write the rows. Shuffle them first if each task would write many small files."""
        row_counts = Counter[PartitionKey]()
        unshuffled_file_count = 0
        for task_counts in engine.map_in_batches(self._count_keys, tasks, "Counting partitions", COUNT_BATCH_SIZE):
            row_counts.update(task_counts)
            unshuffled_file_count += len(task_counts)
            self._check_partition_count(len(row_counts))
        needs_shuffle = unshuffled_file_count > len(row_counts) + MAX_EXTRA_FILES_PER_TASK * len(tasks)
        logger.debug(
            "Writing %d partitions %s a shuffle, because %d unshuffled tasks would write %d files.",
            len(row_counts),
            "with" if needs_shuffle else "without",
            len(tasks),
            unshuffled_file_count,
        )
        if not needs_shuffle:
            return engine.map_tasks(self._write_task, tasks, "Writing")
        offsets = accumulate(row_counts.values(), initial=0)
        rank_ranges = {key: (start, start + row_counts[key]) for key, start in zip(row_counts, offsets, strict=False)}
        rows_per_target = compute_max_partition_rows(len(self.schema), long_text_sizes, engine.task_memory_bytes)
        target_count = -(-row_counts.total() // rows_per_target)
        scatter = partial(self._scatter_rows, rank_ranges, rows_per_target)
        _, files_by_task = engine.run_shuffle(scatter, tasks, self._write_gathered, target_count, "Writing")
        return files_by_task

    def _count_keys(self, task: tuple[int, Partition]) -> dict[PartitionKey, int]:
        """Count the rows of each key in the partition of `task`, and reject a key that has no directory name."""
        _, partition = task
        row_counts = {}
        for key, row_indices in group_rows_by_partition(partition.read(self.partition_columns), self.partition_columns):
            format_partition_directory(self.partition_columns, key)
            row_counts[key] = len(row_indices)
            self._check_partition_count(len(row_counts))
        return row_counts

    def _check_partition_count(self, partition_count: int) -> None:
        if partition_count > MAX_OUTPUT_PARTITIONS:
            raise InputError(
                f"Partitioning by {format_values(self.partition_columns)} would create more than "
                f"{MAX_OUTPUT_PARTITIONS:,} directories. Pass columns with fewer distinct values as --partition-by."
            )

    def _scatter_rows(
        self,
        rank_ranges: Mapping[PartitionKey, tuple[int, int]],
        rows_per_target: int,
        send: ShuffleWriter,
        task: tuple[int, Partition],
    ) -> None:
        """Send the rows of `task` to targets of about `rows_per_target` rows, each with few keys.

        `rank_ranges` has the positions that each key would occupy if the table were grouped by key. Each row draws one
        of them, so a frequent key is spread evenly over consecutive targets.
        """
        task_index, partition = task
        table = read_without_loss(self.schema, partition)
        rng = np.random.default_rng(task_index)
        ranks = np.empty(table.num_rows, np.int64)
        for key, row_indices in group_rows_by_partition(table, self.partition_columns):
            ranks[row_indices] = rng.integers(*rank_ranges[key], size=len(row_indices))
        send_rows(send, table, ranks // rows_per_target)

    def _write_gathered(self, tables: Sequence[pa.Table]) -> list[PartFile]:
        return self._write_rows(pa.concat_tables(tables), task_index=0) if tables else []

    def _write_task(self, task: tuple[int, Partition]) -> list[PartFile]:
        task_index, partition = task
        return self._write_rows(read_without_loss(self.schema, partition), task_index)

    def _write_rows(self, table: pa.Table, task_index: int) -> list[PartFile]:
        """Write one file for each key in `table`, one at a time."""
        if not self.partition_columns:
            return [self.write_file(table, (), task_index)]
        file_schema = build_data_file_schema(self.schema, self.partition_columns)
        # `take` would concatenate the chunks again for every key.
        data = table.select(file_schema.names).cast(file_schema).combine_chunks()
        groups = group_rows_by_partition(table, self.partition_columns)
        return [self.write_file(data.take(row_indices), key, task_index) for key, row_indices in groups]

    def write_file(self, table: pa.Table, key: PartitionKey = (), task_index: int = 0) -> PartFile:
        """Write `table` durably to a new file in the directory of `key`, or in the root if `key` is empty."""
        subdirectory = format_partition_directory(self.partition_columns, key) if key else ""
        directory = f"{self.directory}/{subdirectory}".removesuffix("/")
        name = f"part-{task_index:06}-{self.run_id}-{_generate_id()}.parquet"
        self.storage.create_directory(directory)
        try:
            with self.storage.open_output_stream(f"{directory}/{name}") as sink:
                write_parquet(sink, table.schema, [table])
                size_bytes = sink.tell()
        except pa.ArrowNotImplementedError as error:
            raise InputError(f"Cannot write Parquet: {error}. Choose another output format.") from error
        self.storage.sync_path(f"{directory}/{name}")
        self.storage.sync_path(directory)
        return PartFile(subdirectory + name, key, table.num_rows, size_bytes)

    def delete_files(self) -> None:
        """Delete all files of this writer, including those of failed attempts."""
        files = self.storage.list_files_recursively(self.directory)
        self.storage.delete_files(file.path for file in files if self.run_id in file.name)
