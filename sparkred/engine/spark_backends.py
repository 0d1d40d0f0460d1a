"""Distributed collections of blocks: RDDs on a classic session, and DataFrames on Spark Connect, which has no RDDs."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from functools import cached_property, partial, reduce
from itertools import batched, chain
from typing import Any, NamedTuple, override

import pyarrow as pa
import pyspark
from pyspark import StorageLevel
from pyspark.errors import PySparkException
from pyspark.sql import functions

from sparkred.engine.spark_blocks import Block, Chunk, join_chunks, split_blocks

type BlockCollection = Any  # an RDD or a DataFrame, whose rows are chunks
type BlockFunction = Callable[[Iterator[Block]], Iterator[Block]]
type DataFrameFunction = Callable[[int, Iterator[pa.RecordBatch]], Iterator[Block]]  # takes a partition id and its rows

START_BLOCK_NAME = "start"
CHUNK_SCHEMA = pa.schema(
    {"partition_id": pa.int32(), "name": pa.string(), "size": pa.int64(), "start": pa.int64(), "data": pa.binary()}
)
CHUNK_DDL = "partition_id int, name string, size long, start long, data binary"
RDD_CHUNK_BYTES = 256 << 10
DATAFRAME_CHUNK_BYTES = 8 << 10  # Spark puts up to 10,000 rows in a batch, and a Connect message has at most 128 MB.
BATCH_BYTES = 4 << 20
MAX_INLINE_BYTES = 64 << 10  # A smaller value is sent faster in the closure of a job than as a broadcast variable.


class InlineBroadcast(NamedTuple):
    """A `value` that is sent in the closure of a job, with the interface of a broadcast variable."""

    value: dict[str, pa.Buffer]


class SparkBackend(ABC):
    """The operations on collections of blocks in `session`. Only `collect_blocks` runs a job.

    Attributes:
        max_broadcast_bytes: The limit on the total size of the blocks that one job receives by `broadcast_blocks`.
    """

    max_broadcast_bytes: int

    def __init__(self, session: Any) -> None:
        self.session = session

    @abstractmethod
    def create_range(self, partition_count: int) -> BlockCollection:
        """Create `partition_count` partitions, each with one empty block called `START_BLOCK_NAME`."""

    @abstractmethod
    def upload_blocks(self, blocks: Sequence[Block], cleanup: ExitStack) -> BlockCollection:
        """Create a partition for each of the driver's `blocks`. The collection is valid until `cleanup` is closed."""

    def broadcast_blocks(self, blocks: dict[str, pa.Buffer], cleanup: ExitStack) -> Any:
        """Return an object whose `value` is `blocks` in every task, until `cleanup` is closed."""
        return InlineBroadcast(blocks)

    @abstractmethod
    def map_partitions(self, function: BlockFunction, collection: BlockCollection) -> BlockCollection:
        """Call `function` on the blocks of each partition of `collection`."""

    @abstractmethod
    def map_dataframe(self, function: DataFrameFunction, dataframe: Any) -> BlockCollection:
        """Call `function` on each non-empty partition of `dataframe`."""

    @abstractmethod
    def union_collections(self, collections: Sequence[BlockCollection]) -> BlockCollection:
        """Return the partitions of all `collections`."""

    @abstractmethod
    def shuffle_blocks(self, collections: Sequence[BlockCollection], partition_count: int) -> BlockCollection:
        """Move each block of `collections` to the partition with its id, which is below `partition_count`."""

    @abstractmethod
    def persist_collection(self, collection: BlockCollection, storage_level: StorageLevel) -> None:
        """Cache `collection` when it is first computed, if the session supports that."""

    @abstractmethod
    def unpersist_collection(self, collection: BlockCollection) -> None:
        """Remove `collection` from the cache."""

    def delete_shuffle_files(self, collection: BlockCollection) -> None:  # noqa: B027
        """Delete the output of the shuffles that computed `collection`, if the session supports that."""

    @abstractmethod
    def collect_blocks(self, collection: BlockCollection, prefixes: tuple[str, ...]) -> Iterator[Block]:
        """Compute `collection`, and return the blocks whose names start with one of `prefixes`."""

    @abstractmethod
    def to_dataframe(self, collection: BlockCollection) -> Any:
        """Return `collection` as a DataFrame with `CHUNK_DDL`."""


class RddBackend(SparkBackend):
    """Keeps blocks in RDDs, and processes them with `mapPartitions`."""

    max_broadcast_bytes = 128 << 20  # A broadcast passes through the driver's JVM, whose default heap is 1 GB.

    @override
    def create_range(self, partition_count: int) -> BlockCollection:
        chunks = [(partition_id, START_BLOCK_NAME, 0, 0, b"") for partition_id in range(partition_count)]
        return self.session.sparkContext.parallelize(chunks, partition_count)

    @override
    def upload_blocks(self, blocks: Sequence[Block], cleanup: ExitStack) -> BlockCollection:
        # `parallelize` would keep all blocks in the JVM's heap, and send them in task messages, whose size is limited.
        partitions = []
        for block in blocks:
            broadcast = self.broadcast_blocks({block.name: block.data}, cleanup)
            read_block = partial(_read_broadcast_block, block.partition_id, broadcast)
            partitions.append(self.map_partitions(read_block, self.create_range(1)))
        return self.union_collections(partitions)

    @override
    def broadcast_blocks(self, blocks: dict[str, pa.Buffer], cleanup: ExitStack) -> Any:
        if sum(data.size for data in blocks.values()) <= MAX_INLINE_BYTES:
            return InlineBroadcast(blocks)
        broadcast = self.session.sparkContext.broadcast(blocks)
        cleanup.callback(broadcast.destroy)
        return broadcast

    @override
    def map_partitions(self, function: BlockFunction, collection: BlockCollection) -> BlockCollection:
        return collection.mapPartitions(lambda chunks: split_blocks(function(join_chunks(chunks)), RDD_CHUNK_BYTES))

    @override
    def map_dataframe(self, function: DataFrameFunction, dataframe: Any) -> BlockCollection:
        # Python's pickles of tuples load several times faster than the JVM's pickles of rows.
        return _map_dataframe(function, dataframe, RDD_CHUNK_BYTES).rdd.map(tuple)

    @override
    def union_collections(self, collections: Sequence[BlockCollection]) -> BlockCollection:
        return self.session.sparkContext.union(collections) if len(collections) > 1 else collections[0]

    @override
    def shuffle_blocks(self, collections: Sequence[BlockCollection], partition_count: int) -> BlockCollection:
        keyed_chunks = self.union_collections(collections).keyBy(lambda chunk: chunk[0])
        return keyed_chunks.partitionBy(partition_count, int).values()

    @override
    def persist_collection(self, collection: BlockCollection, storage_level: StorageLevel) -> None:
        collection.persist(storage_level)

    @override
    def unpersist_collection(self, collection: BlockCollection) -> None:
        collection.unpersist()

    @override
    def delete_shuffle_files(self, collection: BlockCollection) -> None:
        collection.cleanShuffleDependencies()

    @override
    def collect_blocks(self, collection: BlockCollection, prefixes: tuple[str, ...]) -> Iterator[Block]:
        return join_chunks(collection.filter(lambda chunk: chunk[1].startswith(prefixes)).collect())

    @override
    def to_dataframe(self, collection: BlockCollection) -> Any:
        small_chunks = collection.mapPartitions(lambda chunks: split_blocks(join_chunks(chunks), DATAFRAME_CHUNK_BYTES))
        return self.session.createDataFrame(small_chunks, CHUNK_DDL, verifySchema=False)


class ConnectBackend(SparkBackend):
    """Keeps blocks in DataFrames, and processes them with `mapInArrow`."""

    # There are no broadcast variables, and one message has the closures of a job and of all jobs that it depends on.
    max_broadcast_bytes = 4 << 20

    @override
    def create_range(self, partition_count: int) -> BlockCollection:
        partition_ids = self.session.range(0, partition_count, 1, partition_count)
        return partition_ids.selectExpr("int(id)", f"'{START_BLOCK_NAME}'", "0L", "0L", "X''").toDF(*CHUNK_SCHEMA.names)

    @override
    def upload_blocks(self, blocks: Sequence[Block], cleanup: ExitStack) -> BlockCollection:
        # The client uploads a large table in several messages.
        chunks = pa.Table.from_batches(_write_batches(blocks, DATAFRAME_CHUNK_BYTES))
        return self.shuffle_blocks([self.session.createDataFrame(chunks)], len(blocks))

    @override
    def map_partitions(self, function: BlockFunction, collection: BlockCollection) -> BlockCollection:
        def map_batches(batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
            return _write_batches(function(read_blocks(batches)), DATAFRAME_CHUNK_BYTES)

        return collection.mapInArrow(map_batches, CHUNK_DDL)

    @override
    def map_dataframe(self, function: DataFrameFunction, dataframe: Any) -> BlockCollection:
        return _map_dataframe(function, dataframe, DATAFRAME_CHUNK_BYTES)

    @override
    def union_collections(self, collections: Sequence[BlockCollection]) -> BlockCollection:
        return reduce(lambda first, second: first.union(second), collections)

    @override
    def shuffle_blocks(self, collections: Sequence[BlockCollection], partition_count: int) -> BlockCollection:
        collection = self.union_collections(collections)
        if self._is_spark_4_0:  # Hashing may put several ids in one partition, whose tasks then run in sequence.
            return collection.repartition(partition_count, "partition_id")
        return collection.repartitionById(partition_count, "partition_id")

    @cached_property
    def _is_spark_4_0(self) -> bool:
        return any(version.startswith("4.0.") for version in (self.session.version, pyspark.__version__))

    @override
    def persist_collection(self, collection: BlockCollection, storage_level: StorageLevel) -> None:
        with suppress(PySparkException):  # A serverless platform has no cache, so every job recomputes its inputs.
            collection.persist(storage_level)

    @override
    def unpersist_collection(self, collection: BlockCollection) -> None:
        with suppress(PySparkException):  # There may be no cache, or the plan may refer to a view that was dropped.
            collection.unpersist()

    @override
    def collect_blocks(self, collection: BlockCollection, prefixes: tuple[str, ...]) -> Iterator[Block]:
        has_prefix = functions.col("name").rlike(f"^({'|'.join(map(re.escape, prefixes))})")
        return join_chunks(collection.where(has_prefix).collect())

    @override
    def to_dataframe(self, collection: BlockCollection) -> Any:
        return collection


def _read_broadcast_block(partition_id: int, broadcast: Any, start_blocks: Iterator[Block]) -> Iterator[Block]:
    """Replace the one block in `start_blocks` with the block in `broadcast`."""
    for _ in start_blocks:
        ((name, data),) = broadcast.value.items()
        yield Block(partition_id, name, data)


def _map_dataframe(function: DataFrameFunction, dataframe: Any, chunk_bytes: int) -> Any:
    """Return a DataFrame of the blocks that `function` yields for each non-empty partition of `dataframe`."""

    def map_batches(batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        nonempty_batches = filter(len, batches)
        if (first_batch := next(nonempty_batches, None)) is not None:
            partition_id = first_batch[0][0].as_py()
            rows = (batch.remove_column(0) for batch in chain([first_batch], nonempty_batches))
            yield from _write_batches(function(partition_id, rows), chunk_bytes)

    # TaskContext has another partition id if Spark recomputes this DataFrame as part of a union.
    return dataframe.select(functions.spark_partition_id(), "*").mapInArrow(map_batches, CHUNK_DDL)


def _write_batches(blocks: Iterable[Block], chunk_bytes: int) -> Iterator[pa.RecordBatch]:
    """Split `blocks` into chunks of `chunk_bytes`, and yield those in batches with `CHUNK_SCHEMA`."""
    for chunks in batched(split_blocks(blocks, chunk_bytes), BATCH_BYTES // chunk_bytes, strict=False):
        yield pa.record_batch(list(zip(*chunks, strict=True)), schema=CHUNK_SCHEMA)


def read_blocks(batches: Iterable[pa.RecordBatch]) -> Iterator[Block]:
    """Yield the blocks whose chunks are the rows of `batches`."""
    chunks: Iterator[Chunk] = (
        chunk for batch in batches for chunk in zip(*(column.to_pylist() for column in batch.columns), strict=True)
    )
    return join_chunks(chunks)
