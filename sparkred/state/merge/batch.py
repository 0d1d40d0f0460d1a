"""The input tables and options of one update, opened but not yet compared with the state."""

import logging
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import pyarrow as pa

from sparkred.engine.base import Engine
from sparkred.engine.shuffle import ShuffleWriter, run_map_stage
from sparkred.errors import InputError
from sparkred.io.column_names import normalize_name
from sparkred.io.dataset import Dataset, DeltaVersion, InMemoryPartition, Partition, zip_with_row_offsets
from sparkred.io.partition_cache import CachePartition, create_partition_cache
from sparkred.io.read_spec import ColumnParseSpec, ReadSpec
from sparkred.options.batch import BatchOptions
from sparkred.options.drift import DriftThresholds
from sparkred.state.feeds.change_feed import FeedSpec

logger = logging.getLogger(__name__)

MAX_DRIVER_BATCH_BYTES = 4 << 20  # the driver processes this much in less time than Spark takes to start a job

ShuffleBlocks = dict[int, list[Partition]]  # the tables that a shuffle's tasks sent, by target partition id


@dataclass(frozen=True)
class InputMetadata:
    """The part of a `BatchInput` that tasks need, which is small when pickled."""

    name: str
    is_text_file: bool
    feed: FeedSpec | None = None
    follows_delta: bool = False
    soft_delete_spec: FeedSpec | None = None


@dataclass(frozen=True)
class BatchInput:
    """One input table of a batch.

    Attributes:
        dataset: Its rows.
        read_spec: How it was read.
        feed: Its operation and order columns, if it is a change feed or a snapshot with delete markers.
        open_followed_table: Opens the current rows of the Delta table that the state follows. Set only if `dataset`
            is the changes that this table has recorded since the state last read it.
        soft_delete_spec: The columns that mark rows of the followed table as deleted.
        replaces_feed: Whether `dataset` is a snapshot of the followed table, whose feed could not be read.
        column_checksums: A cache of the checksums that `compute_fingerprint` has computed, by column name.
    """

    dataset: Dataset
    read_spec: ReadSpec
    feed: FeedSpec | None = None
    open_followed_table: Callable[[], Dataset] | None = None
    soft_delete_spec: FeedSpec | None = None
    replaces_feed: bool = False
    column_checksums: dict[str, int] = field(default_factory=dict)

    @property
    def name(self) -> str:
        """The table's name in messages."""
        return self.dataset.name

    @property
    def metadata(self) -> InputMetadata:
        """The description of this input that is sent to tasks."""
        return InputMetadata(
            name=self.name,
            is_text_file=self.dataset.has_inferred_types,
            feed=self.feed,
            follows_delta=self.follows_delta,
            soft_delete_spec=self.soft_delete_spec,
        )

    @property
    def follows_delta(self) -> bool:
        """Whether this input is the change feed of the Delta table that the state follows."""
        return self.open_followed_table is not None

    @cached_property
    def parse_specs(self) -> dict[str, ColumnParseSpec]:
        """The parsing rules of each column, by name."""
        return self.read_spec.build_parse_specs(self.dataset.schema.names)

    @property
    def float32_columns(self) -> list[str]:
        """The names of the columns whose input type is float32."""
        return [column.name for column in self.dataset.schema if column.type == pa.float32()]

    @property
    def partitions_with_offsets(self) -> list[tuple[Partition, int]]:
        """The non-empty partitions, each with the index of its first row."""
        return zip_with_row_offsets([partition for partition in self.dataset.partitions if partition.row_count])

    def find_input_column(self, stored_name: str, stored_names: Collection[str]) -> str | None:
        """Return this table's name for the stored column `stored_name`, or None if it lacks that column.

        Without an exact match, compare normalized names, except for columns that are exactly one of `stored_names`.

        Raises:
            InputError: If several columns match.
        """
        if self.dataset.schema.get_field_index(stored_name) >= 0:
            return stored_name
        normalized_name = normalize_name(stored_name)
        matching_names = [
            name
            for name in self.dataset.schema.names
            if name not in stored_names and normalize_name(name) == normalized_name
        ]
        if len(matching_names) > 1:
            raise InputError(
                f"{self.name} has both {matching_names[0]!r} and {matching_names[1]!r} for the stored column "
                f"{stored_name!r}. Remove one of them."
            )
        return matching_names[0] if matching_names else None


@dataclass(frozen=True)
class Batch:
    """The rows and columns that one update adds and deletes. No process ever loads all of a large batch.

    Each input has a *role*: "add", "delete" or "add_columns".

    Attributes:
        add_input: Rows to upsert, a change feed or a snapshot.
        delete_input: The ids of rows to delete.
        add_columns_input: Ids with the values of new columns, from --add-columns or --merge-schema.
        new_columns: The columns of `add_input` that the state has never seen, which --merge-schema adds.
        drift_thresholds: The stored drift thresholds, with the changes in `options`.
        is_snapshot: Whether `add_input` is the whole table, so that stored rows that it lacks are deleted.
        options: The update's options.
        case_mode: The value of --case, for categories that differ from stored ones only in case.
        engine: Runs the tasks.
    """

    add_input: BatchInput | None
    delete_input: BatchInput | None
    add_columns_input: BatchInput | None
    new_columns: list[str]
    drift_thresholds: DriftThresholds
    is_snapshot: bool
    options: BatchOptions
    case_mode: str | None
    engine: Engine

    @property
    def nonempty_inputs(self) -> dict[str, BatchInput]:
        """The inputs that have rows, by role, with deletes first."""
        inputs = {"delete": self.delete_input, "add": self.add_input, "add_columns": self.add_columns_input}
        return {
            role: batch_input for role, batch_input in inputs.items() if batch_input and batch_input.dataset.row_count
        }

    def resolve_delta_version(self, stored_version: DeltaVersion | None) -> DeltaVersion | None:
        """Return the Delta version that a state at `stored_version` records after this batch.

        A snapshot that is not a Delta table returns None, so the state stops following its table.
        """
        if self.add_input and (self.is_snapshot or self.add_input.follows_delta):
            return self.add_input.dataset.delta_version
        return stored_version

    @cached_property
    def fits_on_driver(self) -> bool:
        """Whether the batch is processed in driver memory, because it is small and not a Spark DataFrame."""
        datasets = [batch_input.dataset for batch_input in self.nonempty_inputs.values()]
        total_bytes = sum(dataset.estimated_bytes for dataset in datasets)
        fits = total_bytes <= MAX_DRIVER_BATCH_BYTES and not self.engine.has_distributed_input
        logger.debug(
            "Merge plan: %s. The batch has %d bytes, and the driver merges up to %d unless Spark has read them.",
            "on the driver" if fits else "in tasks",
            total_bytes,
            MAX_DRIVER_BATCH_BYTES,
        )
        return fits

    @cached_property
    def cache_partition(self) -> CachePartition:
        """The function with which a task stores rows of this batch for later tasks."""
        return InMemoryPartition if self.fits_on_driver else create_partition_cache(self.engine)

    def map_tasks[Task, Result](
        self, function: Callable[[Task], Result], tasks: Sequence[Task], title: str
    ) -> list[Result]:
        """Call `function` on each of `tasks`, on the driver if the batch is small.

        The tasks must not read much more data than the batch has.
        """
        map_tasks = self.engine.map_on_driver if self.fits_on_driver else self.engine.map_tasks
        return map_tasks(function, tasks, title)

    def shuffle_rows[Task, Result](
        self, scatter: Callable[[ShuffleWriter, Task], Result], tasks: Sequence[Task], title: str
    ) -> tuple[list[Result], ShuffleBlocks]:
        """Call `scatter` on each of `tasks`, and return its results and the rows that it sent to each partition.

        A small batch is shuffled in driver memory.
        """
        return run_map_stage(self.map_tasks, scatter, tasks, self.cache_partition, title)
