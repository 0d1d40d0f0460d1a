"""The spill store for executors that share no directory, whose tables are blocks in Spark's cache."""

from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate, count
from typing import Any, NamedTuple, override

import pyarrow as pa
from pyspark import StorageLevel

from sparkred.engine.failures import SPARK_ERRORS, create_recomputation_error
from sparkred.engine.spark_backends import BlockCollection, SparkBackend
from sparkred.engine.spark_blocks import Block, BlockName, BlockStore, deserialize_table, serialize_table
from sparkred.engine.spark_tasks import TableInfo

type RunJob = Callable[[Callable[[], Any], str, int], Any]  # `SparkEngine.run_job`


@dataclass(eq=False)
class JobOutput:
    """The output of a job.

    Attributes:
        collection: Its blocks.
        storage_level: How it is persisted, or None if the job cannot write tables.
        has_shuffle: Whether the job shuffles blocks. A shuffle in the caller's DataFrame does not count.
        table_names: Its tables that have not been deleted, in order. The values are unused.
    """

    collection: BlockCollection
    storage_level: StorageLevel | None
    has_shuffle: bool = False
    table_names: dict[str, None] = field(default_factory=dict)


class TableLocation(NamedTuple):
    """The `output` and the partition in it that contain `table`."""

    output: JobOutput
    partition_id: int
    table: TableInfo


class SparkStore(BlockStore):
    """The driver's catalog of the tables that Spark has cached or broadcast, and of those that the driver wrote.

    Attributes:
        cleanup: Destroys the broadcast variables that Spark needs to recompute a table. `delete_all` closes it.
    """

    def __init__(self, backend: SparkBackend, run_job: RunJob, max_fetch_bytes: int) -> None:
        self.cleanup = ExitStack()
        self._backend = backend
        self._run_job = run_job
        self._max_fetch_bytes = max_fetch_bytes
        self._max_broadcast_bytes = min(max_fetch_bytes, backend.max_broadcast_bytes)
        self._driver_table_ids = count()
        self._driver_blocks: dict[str, pa.Buffer] = {}
        self._fetched_blocks: dict[str, pa.Buffer] = {}
        self._outputs: list[JobOutput] = []
        self._locations: dict[str, TableLocation] = {}
        self._broadcasts: dict[str, Any] = {}

    @override
    def put_table(self, table: pa.Table, is_encoded: bool = False) -> str:
        name = f"driver/{next(self._driver_table_ids)}/"
        self._driver_blocks[name] = serialize_table(table)
        return BlockName(name)

    @override
    def get_table(self, name: str) -> pa.Table:
        if name in self._driver_blocks:
            return deserialize_table(self._driver_blocks[name])
        if name not in self._fetched_blocks:
            # A job reads the whole output, so it also fetches the tables that the caller is likely to read next.
            table_names = list(self._locations[name].output.table_names)
            next_names = table_names[table_names.index(name) + 1 :]
            sizes = {next_name: self._locations[next_name].table.size_bytes for next_name in next_names}
            fetch_blocks = partial(self._fetch_blocks, [name, *_take_within_limit(sizes, self._max_fetch_bytes)])
            self._fetched_blocks = self._run_job(fetch_blocks, "Fetching rows", 1)
        return deserialize_table(self._fetched_blocks[name])

    def _fetch_blocks(self, names: Collection[str]) -> dict[str, pa.Buffer]:
        """Run a job that returns the cached blocks with `names` to the driver."""
        collection = self._backend.union_collections([output.collection for output in self.list_outputs(names)])
        blocks = {block.name: block.data for block in self._backend.collect_blocks(collection, tuple(names))}
        if len(blocks) < len(names):
            raise create_recomputation_error()
        return blocks

    def get_location(self, name: str) -> TableLocation:
        """Return where Spark has cached the block `name`."""
        return self._locations[name]

    def list_outputs(self, names: Iterable[str]) -> list[JobOutput]:
        """Return the distinct outputs that contain the blocks with `names`."""
        return list(dict.fromkeys(self._locations[name].output for name in names))

    def add_output(self, output: JobOutput, tables: Iterable[tuple[int, TableInfo]]) -> None:
        """Record that `output` contains `tables`, each with its partition id. Release it if there are none."""
        for partition_id, table in tables:
            output.table_names[table.name] = None
            self._locations[table.name] = TableLocation(output, partition_id, table)
        self._outputs.append(output)
        self._release_unused_outputs()

    def distribute_blocks(
        self, table_names: Collection[str], pickles: dict[str, pa.Buffer], is_shared: bool, job_cleanup: ExitStack
    ) -> dict[str, Any]:
        """Broadcast the small inputs of a job, and ensure that all its other inputs have a location.

        Args:
            table_names: The tables that the job reads.
            pickles: The pickled function and tasks of the job, by name.
            is_shared: Whether several tasks read the same table. Encoded tables are then broadcast if all of them fit.
            job_cleanup: Releases the resources that only this job needs.

        Returns:
            The broadcast variable of each input that has one, by name.
        """
        blocks = pickles | {name: self._driver_blocks[name] for name in table_names if name in self._driver_blocks}
        sizes = {name: data.size for name, data in sorted(blocks.items(), key=lambda item: item[1].size)}
        small_blocks = {name: blocks.pop(name) for name in _take_within_limit(sizes, self._max_broadcast_bytes)}
        self._upload_blocks({name: data for name, data in blocks.items() if name not in self._locations})
        job_cleanup.callback(self.delete_tables, list(pickles))

        cached_tables = [self._locations[name].table for name in table_names if name not in self._driver_blocks]
        encoded_sizes = {table.name: table.size_bytes for table in cached_tables if table.is_encoded}
        broadcast_names = [*small_blocks]
        if is_shared and sum(encoded_sizes.values()) <= self._max_broadcast_bytes:
            broadcast_names += encoded_sizes
            if new_names := [name for name in encoded_sizes if name not in self._broadcasts]:
                small_blocks |= self._fetch_blocks(new_names)

        small_pickles = {name: small_blocks.pop(name) for name in pickles if name in small_blocks}
        for name, data in small_blocks.items():
            if name not in self._broadcasts:
                self._broadcasts[name] = self._backend.broadcast_blocks({name: data}, self.cleanup)
        pickle_broadcast = self._backend.broadcast_blocks(small_pickles, job_cleanup)
        return {name: self._broadcasts.get(name, pickle_broadcast) for name in broadcast_names}

    def _upload_blocks(self, data_by_name: dict[str, pa.Buffer]) -> None:
        """Give each of the driver's blocks in `data_by_name` a location in a new collection."""
        blocks = [Block(index, name, data) for index, (name, data) in enumerate(data_by_name.items())]
        if blocks:
            collection = self._backend.upload_blocks(blocks, self.cleanup)
            self._backend.persist_collection(collection, StorageLevel.DISK_ONLY)
            tables = [(block.partition_id, TableInfo(block.name, block.data.size, False)) for block in blocks]
            self.add_output(JobOutput(collection, StorageLevel.DISK_ONLY), tables)

    @override
    def delete_tables(self, names: Sequence[str]) -> None:
        for name in names:
            self._driver_blocks.pop(name, None)
            self._broadcasts.pop(name, None)
            if location := self._locations.pop(name, None):
                del location.output.table_names[name]
        self._release_unused_outputs()

    def _release_unused_outputs(self) -> None:
        """Unpersist each output that has no tables. Spark can still recompute it for an output that depends on it."""
        # Deleting shuffle files stops at a persisted ancestor, so descendants are released first.
        for output in [output for output in reversed(self._outputs) if not output.table_names]:
            self._outputs.remove(output)
            if output.has_shuffle:
                self._backend.delete_shuffle_files(output.collection)
            if output.storage_level:
                self._backend.unpersist_collection(output.collection)

    @override
    def delete_all(self) -> None:
        # An error that ended the session has released everything, and is the error to report.
        with suppress(*SPARK_ERRORS), self.cleanup:
            self.delete_tables([*self._driver_blocks, *self._locations])


def _take_within_limit(sizes: dict[str, int], max_bytes: int) -> list[str]:
    """Return the first names in `sizes` whose sizes sum to at most `max_bytes`."""
    return [name for name, total in zip(sizes, accumulate(sizes.values()), strict=True) if total <= max_bytes]
