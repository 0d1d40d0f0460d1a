"""Blocks: the named byte strings that Spark stores and shuffles, and the pickles that refer to them.

A block is a table, a shuffle message, a pickled task or a task's result. Spark receives it as rows of a bounded size,
called chunks, because the JVM's heap and Spark Connect's messages are small.
"""

import io
import pickle
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, NoReturn, override

import pyarrow as pa
from pyspark import cloudpickle

from sparkred.engine.spill import SpillStore

type Chunk = tuple[int, str, int, int, bytes]  # a block's partition id, name and size, then an offset and the data


class Block(NamedTuple):
    """The `data` called `name`, which is in the partition with `partition_id`, or is being shuffled to it."""

    partition_id: int
    name: str
    data: pa.Buffer


class BlockName(str):
    """The name of a block that later tasks can read. `dump_pickle` finds instances of this class in a task."""

    __slots__ = ()


class BlockStore(SpillStore):
    """A spill store whose tables are blocks. Unpickling replaces it with the store of the current process."""

    @override
    def __reduce__(self) -> tuple[Any, ...]:
        return _get_process_store, ()


def _get_process_store() -> NoReturn:
    """Mark the position of a `BlockStore` in a pickle. `load_pickle` substitutes another function for this one."""
    raise pickle.UnpicklingError("A BlockStore must be unpickled by load_pickle.")


class Pickle(NamedTuple):
    """The pickled `data` of an object, the `block_names` in it, and whether it contains a `BlockStore`."""

    data: pa.Buffer
    block_names: frozenset[str]
    has_store: bool


def dump_pickle(value: Any) -> Pickle:
    """Pickle `value`, which may contain closures, and record what it refers to."""
    block_names = set[str]()
    has_store = False

    class RecordingPickler(cloudpickle.CloudPickler):
        def reducer_override(self, item: Any) -> Any:
            nonlocal has_store
            if isinstance(item, BlockName):
                block_names.add(str(item))
            has_store = has_store or isinstance(item, BlockStore)
            return super().reducer_override(item)

    file = io.BytesIO()
    RecordingPickler(file).dump(value)
    return Pickle(pa.py_buffer(file.getvalue()), frozenset(block_names), has_store)


def load_pickle(data: pa.Buffer, store: BlockStore) -> Any:
    """Unpickle the `data` from `dump_pickle`, with `store` in place of every `BlockStore`."""

    class SubstitutingUnpickler(pickle.Unpickler):
        def find_class(self, module_name: str, name: str) -> Any:
            found = super().find_class(module_name, name)
            return (lambda: store) if found is _get_process_store else found

    return SubstitutingUnpickler(io.BytesIO(data)).load()


def serialize_table(table: pa.Table) -> pa.Buffer:
    """Return `table` in Arrow's stream format."""
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    return sink.getvalue()


def deserialize_table(data: pa.Buffer) -> pa.Table:
    """Return the table that `serialize_table` wrote to `data`, without copying it."""
    return pa.ipc.open_stream(data).read_all()


def split_blocks(blocks: Iterable[Block], chunk_bytes: int) -> Iterator[Chunk]:
    """Split each of `blocks` into one or more chunks of at most `chunk_bytes`."""
    for partition_id, name, data in blocks:
        for offset in range(0, max(data.size, 1), chunk_bytes):
            yield partition_id, name, data.size, offset, data[offset : offset + chunk_bytes].to_pybytes()


def join_chunks(chunks: Iterable[Chunk]) -> Iterator[Block]:
    """Yield each block as soon as all its `chunks` have arrived, which they may do in any order."""
    buffers: dict[tuple[int, str], pa.Buffer] = {}
    received_bytes: dict[tuple[int, str], int] = {}
    for partition_id, name, size, offset, data in chunks:
        key = (partition_id, name)
        if key not in buffers:
            buffers[key] = pa.allocate_buffer(size)
            received_bytes[key] = 0
        memoryview(buffers[key]).cast("B")[offset : offset + len(data)] = data
        received_bytes[key] += len(data)
        if received_bytes[key] == size:
            del received_bytes[key]
            yield Block(partition_id, name, buffers.pop(key))
