"""Express the engine's tasks as one Spark job, whose inputs are the blocks that the tasks refer to.

A task that reads no cached block is a partition of its own. Tasks that each read one cached partition are mapped over
those partitions. Otherwise the job begins with a shuffle, which brings each task its blocks.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from itertools import chain, count
from typing import Any, NamedTuple

import pyarrow as pa
from pyspark import StorageLevel

from sparkred.engine.failures import SPARK_ERRORS, create_recomputation_error, raise_first_failure
from sparkred.engine.spark_backends import START_BLOCK_NAME, BlockCollection, SparkBackend, read_blocks
from sparkred.engine.spark_blocks import deserialize_table, dump_pickle, load_pickle
from sparkred.engine.spark_store import JobOutput, SparkStore
from sparkred.engine.spark_tasks import (
    RESULT_PREFIX,
    TABLE_PREFIX,
    Job,
    TaskSpec,
    format_pickle_name,
    route_blocks,
    run_dataframe_task,
)

type TaskInputs = dict[int, frozenset[str]]  # the names of the blocks that each task reads, by task index


class GatherStage(NamedTuple):
    """The second stage of a shuffle, which calls `function` on each of `partition_count` target partitions."""

    function: Callable[[Sequence[pa.Table]], Any]
    partition_count: int


class TaskGroups(NamedTuple):
    """Tasks that are mapped over `collection`: the inputs of each, grouped by the partition id of those inputs."""

    collection: BlockCollection
    inputs_by_partition: Mapping[int, TaskInputs]
    is_shuffled: bool = False


class JobRunner:
    """Runs jobs on `backend`, and records in `store` the tables that their tasks write."""

    def __init__(self, backend: SparkBackend, store: SparkStore) -> None:
        self._backend = backend
        self._store = store
        self._job_ids = count()

    def run_tasks(
        self, function: Callable[..., Any], tasks: Sequence[Any], parallelism: int, gather: GatherStage | None = None
    ) -> list[Any]:
        """Call `function` on each of `tasks`, of which `parallelism` can run at once, and return the results in order.

        With `gather`, `function` is a scatter function, and the results of `gather` follow those of `tasks`.
        """
        job_id = next(self._job_ids)
        function_name = format_pickle_name(job_id, "function")
        gather_name = format_pickle_name(job_id, "gather")
        task_names = [format_pickle_name(job_id, index) for index in range(len(tasks))]
        pickles = {name: dump_pickle(task) for name, task in zip(task_names, tasks, strict=True)}
        pickles[function_name] = dump_pickle(function)
        pickles[gather_name] = dump_pickle(gather.function if gather else None)
        tables_by_task = [pickles[function_name].block_names | pickles[name].block_names for name in task_names]
        reader_counts = Counter(chain(*tables_by_task, pickles[gather_name].block_names))
        is_shared = any(reader_count > 1 for reader_count in reader_counts.values())

        with ExitStack() as cleanup:
            pickle_blocks = {name: pickled.data for name, pickled in pickles.items()}
            broadcasts = self._store.distribute_blocks(sorted(reader_counts), pickle_blocks, is_shared, cleanup)
            broadcast_variables = list({id(variable): variable for variable in broadcasts.values()}.values())
            inputs = {
                index: (tables_by_task[index] | {function_name, task_name}).difference(broadcasts)
                for index, task_name in enumerate(task_names)
            }
            partition_count = gather.partition_count if gather else 0
            job = Job(job_id, broadcast_variables, len(tasks), partition_count)
            task_groups = self._group_tasks(inputs, parallelism)
            collection = self._map_groups(job, task_groups)
            if gather:
                gather_inputs = (pickles[gather_name].block_names | {gather_name}).difference(broadcasts)
                routed = self._route_blocks(dict.fromkeys(gather_inputs, range(partition_count)))
                shuffled = self._backend.shuffle_blocks([collection, *routed], partition_count)
                collection = self._backend.map_partitions(partial(job.run_gather_tasks, gather_inputs), shuffled)
            has_store = any(pickled.has_store for pickled in pickles.values())
            has_shuffle = bool(gather) or any(groups.is_shuffled for groups in task_groups)
            output = JobOutput(collection, StorageLevel.DISK_ONLY if has_store else None, has_shuffle)
            results = self._collect_results(output)
            if output.table_names:  # Spark needs the broadcast variables to recompute these tables.
                self._store.cleanup.enter_context(cleanup.pop_all())
        if len(results) < len(tasks) + partition_count:
            raise create_recomputation_error()
        return results

    def run_dataframe_tasks(self, function: Callable[[Iterator[pa.RecordBatch]], Any], dataframe: Any) -> list[Any]:
        """Call `function` on the batches of each non-empty partition of `dataframe`, and return the results."""
        pickled_function = dump_pickle(function)
        run_task = partial(run_dataframe_task, next(self._job_ids), pickled_function.data)
        # The second replica avoids recomputing a DataFrame, which may then have its rows in a different order.
        storage_level = StorageLevel.DISK_ONLY_2 if pickled_function.has_store else None
        return self._collect_results(JobOutput(self._backend.map_dataframe(run_task, dataframe), storage_level))

    def _collect_results(self, output: JobOutput) -> list[Any]:
        """Compute and persist `output`, and return the results of its tasks in order."""
        if output.storage_level:
            self._backend.persist_collection(output.collection, output.storage_level)
        try:
            result_blocks = self._backend.collect_blocks(output.collection, (RESULT_PREFIX,))
        except BaseException:
            with suppress(*SPARK_ERRORS):
                self._backend.unpersist_collection(output.collection)
            raise
        task_outputs = [(block.partition_id, load_pickle(block.data, self._store)) for block in result_blocks]
        task_outputs.sort(key=lambda item: item[1].task_index)
        tables = [(partition_id, table) for partition_id, task_output in task_outputs for table in task_output.tables]
        self._store.add_output(output, tables)
        results = [task_output.result for _, task_output in task_outputs]
        raise_first_failure(results)
        return results

    def _group_tasks(self, inputs: TaskInputs, parallelism: int) -> list[TaskGroups]:
        """Return collections in whose partitions the tasks find their `inputs`."""
        groups = []
        if independent_indices := [index for index, names in inputs.items() if not names]:
            start_inputs = [{index: frozenset([START_BLOCK_NAME])} for index in independent_indices]
            groups.append(TaskGroups(self._backend.create_range(len(start_inputs)), dict(enumerate(start_inputs))))
        if cached_inputs := {index: names for index, names in inputs.items() if names}:
            groups += self._group_by_location(cached_inputs, parallelism) or [
                self._shuffle_inputs(cached_inputs, parallelism)
            ]
        return groups

    def _group_by_location(self, inputs: TaskInputs, parallelism: int) -> list[TaskGroups] | None:
        """Group the tasks by the cached partition that contains their `inputs`.

        Return None if a task reads several partitions, or if the tasks share so few that cores would be idle.
        """
        inputs_by_output: dict[JobOutput, dict[int, TaskInputs]] = defaultdict(lambda: defaultdict(dict))
        for index, names in inputs.items():
            locations = map(self._store.get_location, names)
            (output, partition_id), *others = {(location.output, location.partition_id) for location in locations}
            if others:
                return None
            inputs_by_output[output][partition_id][index] = names
        has_equal_inputs = len(set(inputs.values())) < len(inputs)
        if has_equal_inputs and sum(map(len, inputs_by_output.values())) < parallelism:
            return None
        return [TaskGroups(output.collection, groups) for output, groups in inputs_by_output.items()]

    def _shuffle_inputs(self, inputs: TaskInputs, parallelism: int) -> TaskGroups:
        """Shuffle its `inputs` to each task. Tasks with equal inputs share at most `parallelism` copies of them."""
        task_counts = Counter[frozenset[str]]()
        partition_ids: dict[tuple[frozenset[str], int], int] = {}
        inputs_by_partition: dict[int, TaskInputs] = defaultdict(dict)
        for index, names in inputs.items():
            copy_index = task_counts[names] % parallelism
            task_counts[names] += 1
            partition_id = partition_ids.setdefault((names, copy_index), len(partition_ids))
            inputs_by_partition[partition_id][index] = names
        partition_ids_by_name = defaultdict(list)
        for (names, _), partition_id in partition_ids.items():
            for name in names:
                partition_ids_by_name[name].append(partition_id)
        shuffled = self._backend.shuffle_blocks(self._route_blocks(partition_ids_by_name), len(partition_ids))
        return TaskGroups(shuffled, inputs_by_partition, is_shuffled=True)

    def _route_blocks(self, partition_ids_by_name: Mapping[str, Sequence[int]]) -> list[BlockCollection]:
        """Return collections with a copy of each cached block for each of its ids in `partition_ids_by_name`."""
        route = partial(route_blocks, partition_ids_by_name)
        outputs = self._store.list_outputs(partition_ids_by_name)
        return [self._backend.map_partitions(route, output.collection) for output in outputs]

    def _map_groups(self, job: Job, all_groups: Sequence[TaskGroups]) -> BlockCollection:
        """Return the blocks that the tasks in `all_groups` write. Each group writes to a partition id of its own."""
        output_partition_ids = count()
        collections = []
        for collection, inputs_by_partition, _ in all_groups:
            task_specs = []
            for input_partition_id, inputs in inputs_by_partition.items():
                partition_id = next(output_partition_ids)
                if job.gather_task_count:  # The tables and results of scatter tasks pass through the shuffle.
                    partition_id %= job.gather_task_count
                task_specs += [
                    TaskSpec(index, input_partition_id, names, partition_id) for index, names in inputs.items()
                ]
            collections.append(self._backend.map_partitions(partial(job.run_map_tasks, task_specs), collection))
        return self._backend.union_collections(collections)

    def build_dataframe(self, table_names: Sequence[str], spark_schema: Any) -> Any:
        """Return a DataFrame with `spark_schema` of the tables with `table_names`, which are all that one job wrote."""
        (output,) = self._store.list_outputs(table_names)

        def read_rows(batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
            for block in read_blocks(batches):
                if block.name.startswith(TABLE_PREFIX):
                    yield from deserialize_table(block.data).to_batches()

        return self._backend.to_dataframe(output.collection).mapInArrow(read_rows, spark_schema)
