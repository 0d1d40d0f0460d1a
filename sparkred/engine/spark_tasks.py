"""The executor's side of a Spark job: functions from the blocks of one partition to the blocks that its tasks write.

A task runs once its input blocks have arrived. If Spark recomputes a DataFrame and gets other rows, blocks with other
names arrive. The task then has no result, nor has any task that depends on it, and the driver raises an error.
"""

import threading
import zlib
from collections import ChainMap, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from itertools import count
from queue import Queue
from typing import Any, NamedTuple, override

import pyarrow as pa

from sparkred.engine.failures import DeterministicFailure
from sparkred.engine.spark_blocks import (
    Block,
    BlockName,
    BlockStore,
    deserialize_table,
    dump_pickle,
    load_pickle,
    serialize_table,
)

RESULT_PREFIX = "result/"
TABLE_PREFIX = "table/"
MESSAGE_PREFIX = "message/"
END_OF_MESSAGES_PREFIX = "end/"


class TableInfo(NamedTuple):
    """The `name` and serialized size of a table that a task wrote, and the `is_encoded` argument of `put_table`."""

    name: str
    size_bytes: int
    is_encoded: bool


class TaskOutput(NamedTuple):
    """The content of a result block: the `result` of the task with `task_index`, and the `tables` that it wrote."""

    task_index: int
    result: Any
    tables: list[TableInfo]


class TaskStore(BlockStore):
    """The spill store of one running task, which reads from `input_blocks` and writes blocks to `partition_id`."""

    def __init__(
        self,
        job_id: int,
        task_index: int,
        partition_id: int,
        input_blocks: Mapping[str, pa.Buffer],
        adds_checksums: bool = False,
    ) -> None:
        self.task_index = task_index
        self._task_id = f"{job_id}/{task_index}"
        self._partition_id = partition_id
        self._input_blocks = input_blocks
        self._adds_checksums = adds_checksums
        self._tables: list[TableInfo] = []
        self._output_queue: Queue[Block | None] = Queue(maxsize=1)

    @override
    def put_table(self, table: pa.Table, is_encoded: bool = False) -> str:
        data = serialize_table(table)
        checksum = zlib.crc32(data) if self._adds_checksums else ""
        name = f"{TABLE_PREFIX}{self._task_id}/{len(self._tables)}/{checksum}/"
        self._tables.append(TableInfo(name, data.size, is_encoded))
        self.write_block(Block(self._partition_id, name, data))
        return BlockName(name)

    @override
    def get_table(self, name: str) -> pa.Table:
        return deserialize_table(self._input_blocks[name])

    def load_object(self, name: str) -> Any:
        """Unpickle the input block `name`."""
        return load_pickle(self._input_blocks[name], self)

    def write_block(self, block: Block) -> None:
        """Pass `block` to the iterator that `run_function` returned."""
        self._output_queue.put(block)

    def run_function(self, function: Callable[[TaskStore], Any]) -> Iterator[Block]:
        """Call `function` with this store, and yield each block that it writes, and then its result block.

        It runs on a second thread, so that Spark receives each block at once and the output need not fit in memory.
        """
        future = Future[Any]()

        def set_result() -> None:
            try:
                future.set_result(function(self))
            except BaseException as error:
                future.set_exception(error)
            self._output_queue.put(None)

        threading.Thread(target=set_result, daemon=True).start()
        yield from iter(self._output_queue.get, None)
        output = TaskOutput(self.task_index, future.result(), self._tables)
        yield Block(self._partition_id, f"{RESULT_PREFIX}{self._task_id}", dump_pickle(output).data)


class TaskSpec(NamedTuple):
    """One task of a stage.

    Attributes:
        task_index: The index of the task in its job.
        input_partition_id: The partition in which the blocks with `input_names` arrive.
        input_names: The blocks that the task waits for. There is at least one.
        output_partition_id: The partition of the job's output to which the task writes.
    """

    task_index: int
    input_partition_id: int
    input_names: frozenset[str]
    output_partition_id: int


def format_pickle_name(job_id: int, task_index: int | str) -> str:
    """Return the name of the block with the pickled task `task_index`, or with the pickled function of that name."""
    return f"pickle/{job_id}/{task_index}"


@dataclass(frozen=True)
class Job:
    """A map stage, which a shuffle and a gather stage follow if `gather_task_count` is not 0.

    Attributes:
        job_id: The number of the job.
        broadcasts: Broadcast variables, whose values map names to the blocks that every task can read.
        map_task_count: The number of tasks of the map stage. The indices of the gather tasks follow theirs.
        gather_task_count: The number of target partitions of the shuffle.
    """

    job_id: int
    broadcasts: Sequence[Any]
    map_task_count: int
    gather_task_count: int

    def _create_store(self, task_index: int, partition_id: int, input_blocks: dict[str, pa.Buffer]) -> TaskStore:
        blocks = ChainMap(input_blocks, *(broadcast.value for broadcast in self.broadcasts))
        return TaskStore(self.job_id, task_index, partition_id, blocks)

    def run_map_tasks(self, tasks: Sequence[TaskSpec], blocks: Iterator[Block]) -> Iterator[Block]:
        """Run those of `tasks` whose inputs are in `blocks`. Keep each block only until its last task has run."""
        tasks_by_input = defaultdict(list)
        for task in tasks:
            for name in task.input_names:
                tasks_by_input[task.input_partition_id, name].append(task)
        inputs: dict[int, dict[str, pa.Buffer]] = defaultdict(dict)  # by task index
        for block in blocks:
            for task_index, _, input_names, partition_id in tasks_by_input[block.partition_id, block.name]:
                inputs[task_index][block.name] = block.data
                if len(inputs[task_index]) == len(input_names):
                    store = self._create_store(task_index, partition_id, inputs.pop(task_index))
                    yield from store.run_function(self._call_map_function)

    def _call_map_function(self, store: TaskStore) -> Any:
        """Call the job's function on the task of `store`. If a scatter function succeeds, notify all its targets."""
        function = store.load_object(format_pickle_name(self.job_id, "function"))
        task = store.load_object(format_pickle_name(self.job_id, store.task_index))
        if not self.gather_task_count:
            return function(task)
        message_indices = count()

        def send_table(partition_id: int, table: pa.Table) -> None:
            name = f"{MESSAGE_PREFIX}{store.task_index}/{next(message_indices)}"
            store.write_block(Block(int(partition_id), name, serialize_table(table)))

        result = function(send_table, task)
        if not isinstance(result, DeterministicFailure):
            for partition_id in range(self.gather_task_count):
                store.write_block(Block(partition_id, f"{END_OF_MESSAGES_PREFIX}{store.task_index}", pa.py_buffer(b"")))
        return result

    def run_gather_tasks(self, input_names: frozenset[str], blocks: Iterator[Block]) -> Iterator[Block]:
        """Run the gather task of each partition whose messages, and blocks with `input_names`, are all in `blocks`.

        The tables and results of the map tasks are in `blocks` too, and are passed on.
        """
        messages: dict[int, list[Block]] = defaultdict(list)  # by partition id, as is `inputs`
        inputs: dict[int, dict[str, pa.Buffer]] = defaultdict(dict)
        for block in blocks:
            if block.name.startswith(MESSAGE_PREFIX):
                messages[block.partition_id].append(block)
            elif block.name.startswith(END_OF_MESSAGES_PREFIX) or block.name in input_names:
                inputs[block.partition_id][block.name] = block.data
            else:
                yield block
        for partition_id, input_blocks in inputs.items():
            if len(input_blocks) == self.map_task_count + len(input_names):
                store = self._create_store(self.map_task_count + partition_id, partition_id, input_blocks)
                yield from store.run_function(partial(self._call_gather_function, messages.pop(partition_id, [])))

    def _call_gather_function(self, messages: Sequence[Block], store: TaskStore) -> Any:
        gather = store.load_object(format_pickle_name(self.job_id, "gather"))
        return gather([deserialize_table(message.data) for message in sorted(messages, key=_parse_message_indices)])


def _parse_message_indices(message: Block) -> list[int]:
    """Return the index of the task that sent `message`, and the index of the message in that task."""
    return [int(index) for index in message.name.removeprefix(MESSAGE_PREFIX).split("/")]


def run_dataframe_task(
    job_id: int, pickled_function: pa.Buffer, partition_id: int, batches: Iterator[pa.RecordBatch]
) -> Iterator[Block]:
    """Call `pickled_function` on the `batches` of the partition of a DataFrame that has `partition_id`.

    The names of its tables include checksums, because a DataFrame may have other rows when Spark recomputes it.
    """
    store = TaskStore(job_id, partition_id, partition_id, {}, adds_checksums=True)
    return store.run_function(lambda _: load_pickle(pickled_function, store)(batches))


def route_blocks(partition_ids_by_name: Mapping[str, Sequence[int]], blocks: Iterator[Block]) -> Iterator[Block]:
    """Yield each of `blocks` once for each of its ids in `partition_ids_by_name`."""
    for block in blocks:
        for partition_id in partition_ids_by_name.get(block.name, ()):
            yield block._replace(partition_id=partition_id)
