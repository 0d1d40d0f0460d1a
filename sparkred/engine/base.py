"""The interface through which all other packages run tasks."""

import operator
import pickle
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from typing import Any, Self

import pyarrow as pa

from sparkred.engine.memory import TASK_RESULTS_FRACTION, MemoryBudget
from sparkred.engine.shuffle import ShuffleWriter, run_map_stage
from sparkred.engine.spill import SharedDirectoryStore, SpillStore
from sparkred.options.base import PathOrUri

MergeFunction = Callable[[Sequence[Any]], Any]

# Target partitions that each core gathers before their blocks are deleted. Few, so that rows are not on disk twice.
GATHER_BATCH_SIZE_PER_CORE = 2
TASK_MEMORY_PERCENT = 80  # of the memory of a process that runs one task at a time


class Engine(ABC):
    """Base class of the engines that run tasks.

    Unless a subclass says otherwise, tasks run in other processes, so functions, tasks and results are pickled.

    Attributes:
        parallelism: The number of tasks that run at once.
        memory_bytes: The memory that each process should stay within.
        budget: Tracks the data that the driver caches.
        work_dir: The parent directory of the spill store, or None for the default.
        result_copy_count: How many copies of a task's result the driver has while it receives that result.
        min_tasks_per_job: How many small tasks outweigh the cost of starting a job.
        allows_nested_threads: Whether a task may let a library start threads.
        has_distributed_input: Whether a Spark DataFrame has been read. Its rows must stay on the executors, so a
            caller must not process even a small input on the driver.
    """

    result_copy_count = 2
    min_tasks_per_job = 4
    allows_nested_threads = False
    has_distributed_input = False

    def __init__(self, parallelism: int, memory_bytes: int, work_dir: PathOrUri | None) -> None:
        self.parallelism = parallelism
        self.memory_bytes = memory_bytes
        self.budget = MemoryBudget(memory_bytes)
        self.work_dir = work_dir

    @abstractmethod
    def map_tasks[Task, Result](
        self, function: Callable[[Task], Result], tasks: Sequence[Task], title: str = "Working"
    ) -> list[Result]:
        """Call `function` on each of `tasks` under the progress `title`, and return the results in task order.

        A task may run several times, and must write the same tables each time. A SparkredError that it raises
        propagates to the caller.
        """

    def map_on_driver[Task, Result](
        self, function: Callable[[Task], Result], tasks: Sequence[Task], title: str = "Working"
    ) -> list[Result]:
        """Call `function` on each of `tasks` in this process, and return the results in task order.

        Use this for work that is too small for a job, or whose data cannot be sent to executors.
        """
        return [function(task) for task in tasks]

    def map_small_tasks[Task, Result](
        self, function: Callable[[Task], Result], tasks: Sequence[Task], title: str = "Working"
    ) -> list[Result]:
        """Call `function` on `tasks` that read few input rows: on the driver, unless `has_distributed_input`."""
        map_tasks = self.map_tasks if self.has_distributed_input else self.map_on_driver
        return map_tasks(function, tasks, title)

    def map_in_batches[Task, Result](
        self, function: Callable[[Task], Result], tasks: Sequence[Task], title: str, batch_size: int
    ) -> Iterator[Result]:
        """Yield the results of `function` on `tasks`, with at most `batch_size` of them in memory at once."""
        for start in range(0, len(tasks), batch_size):
            yield from self.map_tasks(function, tasks[start : start + batch_size], title)

    def run_shuffle[Task, Result, Gathered](
        self,
        scatter: Callable[[ShuffleWriter, Task], Result],
        tasks: Sequence[Task],
        gather: Callable[[Sequence[pa.Table]], Gathered],
        partition_count: int,
        title: str,
    ) -> tuple[list[Result], list[Gathered]]:
        """Call `scatter` on each of `tasks`, then `gather` on each of `partition_count` target partitions.

        Args:
            scatter: Takes a `ShuffleWriter` and a task, and sends tables to target partitions.
            tasks: The inputs of `scatter`.
            gather: Takes the tables that one partition received, in task order. There may be none.
            partition_count: The number of target partitions.
            title: The progress title.

        Returns:
            The results of `scatter` in task order, and those of `gather` in partition order.
        """
        spill_store = self.spill_store
        scatter_results, names_by_partition = run_map_stage(
            self.map_tasks, scatter, tasks, spill_store.put_table, title
        )
        gather_tasks = [names_by_partition.get(partition_id, []) for partition_id in range(partition_count)]
        batch_size = GATHER_BATCH_SIZE_PER_CORE * self.parallelism
        gather_results = []
        for start in range(0, partition_count, batch_size):
            task_batch = gather_tasks[start : start + batch_size]
            gather_results += self.map_tasks(partial(_run_gather_task, gather, spill_store), task_batch, title)
            spill_store.delete_tables([name for table_names in task_batch for name in table_names])
        return scatter_results, gather_results

    def map_and_merge[Task](
        self,
        function: Callable[[Task], Sequence[Any]],
        tasks: Sequence[Task],
        merge_functions: Sequence[MergeFunction],
        item_bytes: int,
        title: str,
    ) -> list[Any]:
        """Call `function` on each of `tasks`, and merge item i of all results with `merge_functions[i]`.

        `function` returns one item, of about `item_bytes` bytes, for each merge function. If all items together
        exceed the driver's budget for task results, they are merged in a shuffle instead of on the driver.
        """
        item_count = len(merge_functions)
        total_bytes = len(tasks) * item_count * item_bytes
        max_result_bytes = max(int(TASK_RESULTS_FRACTION * self.memory_bytes), 1)
        partition_count = min(item_count, total_bytes // max_result_bytes + 1)
        if partition_count <= 1:
            return _merge_by_index(merge_functions, self.map_tasks(function, tasks, title))
        scatter = partial(_scatter_items, function, partition_count)
        gather = partial(_gather_items, merge_functions, partition_count)
        _, merged_by_partition = self.run_shuffle(scatter, tasks, gather, partition_count, title)
        return [merged_by_partition[index % partition_count][index // partition_count] for index in range(item_count)]

    def initialize_workers(self, function: Callable[[], None], title: str) -> None:
        """Call `function` in the processes that run tasks, under the progress `title`."""
        self.map_tasks(operator.call, [function] * self.parallelism, title)

    @property
    def task_memory_bytes(self) -> int:
        """The memory that one task may use."""
        return self.memory_bytes * TASK_MEMORY_PERCENT // 100

    def fits_in_memory(self, size_bytes: int = 0, memory_fraction: float = 1.0) -> bool:
        """Return whether tasks can use `size_bytes` of data in driver memory, within `memory_fraction` of the budget.

        Without arguments, return whether tasks share the driver's memory at all.
        """
        return False

    def build_dataframe[Task](
        self, read_table: Callable[[Task], pa.Table], tasks: Sequence[Task], schema: pa.Schema
    ) -> Any:
        """Concatenate the results of `read_table` on `tasks` into the engine's native table type, with `schema`."""
        return pa.concat_tables([read_table(task) for task in tasks] or [schema.empty_table()])

    @cached_property
    def spill_store(self) -> SpillStore:
        """The store for temporary tables, which is created on first use and deleted by `close`."""
        return SharedDirectoryStore.create_temporary(self.work_dir)

    def close(self) -> None:
        """Release the engine's resources, and delete its temporary tables."""
        if "spill_store" in self.__dict__:  # reading the cached property would create the store
            self.__dict__.pop("spill_store").delete_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _run_gather_task[Gathered](
    gather: Callable[[Sequence[pa.Table]], Gathered], spill_store: SpillStore, table_names: list[str]
) -> Gathered:
    """Read the tables that one target partition received from `spill_store`, and call `gather` on them."""
    return gather([spill_store.get_table(name) for name in table_names])


def _merge_by_index(merge_functions: Sequence[MergeFunction], item_lists: Sequence[Sequence[Any]]) -> list[Any]:
    """Call `merge_functions[i]` on item i of all `item_lists`, for each i."""
    items_by_index = zip(*item_lists, strict=True)
    return [merge(items) for merge, items in zip(merge_functions, items_by_index, strict=True)]


def _scatter_items[Task](
    function: Callable[[Task], Sequence[Any]], partition_count: int, send: ShuffleWriter, task: Task
) -> None:
    """Call `function` on `task`, and `send` item i of its result, pickled, to partition `i % partition_count`."""
    items = function(task)
    for partition_id in range(partition_count):
        pickled_items = pickle.dumps(items[partition_id::partition_count])
        send(partition_id, pa.table({"partition_id": [partition_id], "items": [pickled_items]}))


def _gather_items(
    merge_functions: Sequence[MergeFunction], partition_count: int, tables: Sequence[pa.Table]
) -> list[Any]:
    """Merge the items in the `tables` that `_scatter_items` sent to one partition."""
    partition_id = tables[0]["partition_id"][0].as_py()
    item_lists = [pickle.loads(table["items"][0].as_py()) for table in tables]
    return _merge_by_index(merge_functions[partition_id::partition_count], item_lists)
