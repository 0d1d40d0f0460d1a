"""The Spark engine, which spills to a shared directory if there is one, and otherwise to Spark's cache."""

import gc
import logging
import sys
import time
import zipimport
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, suppress
from contextvars import copy_context
from functools import cache, cached_property, partial
from typing import Any, override

import pyarrow as pa
import pyspark

from sparkred.engine.base import Engine
from sparkred.engine.failures import SPARK_ERRORS, create_recomputation_error, run_task, translate_job_errors
from sparkred.engine.memory import SAMPLED_ROWS_FRACTION
from sparkred.engine.shuffle import ShuffleWriter
from sparkred.engine.spark_backends import ConnectBackend, RddBackend
from sparkred.engine.spark_jobs import GatherStage, JobRunner
from sparkred.engine.spark_monitoring import FailureMonitor, JobLabel
from sparkred.engine.spark_store import SparkStore
from sparkred.engine.spill import SharedDirectoryStore, SpillStore
from sparkred.errors import InputError
from sparkred.options.base import PathOrUri
from sparkred.progress import PROGRESS_POLL_SECONDS, track_progress

logger = logging.getLogger(__name__)

MIN_SPARK_MAJOR_VERSION = 4
DEFAULT_MEMORY_BYTES = 1536 << 20
DEFAULT_CONNECT_PARALLELISM = 8  # Spark Connect does not report the number of cores


@cache
def _reduce_worker_overhead() -> None:
    """Stop this Python worker from scanning old objects and rereading zip files on `sys.path` between tasks.

    Each of those takes longer than a small task.
    """
    gc.freeze()
    for path, finder in list(sys.path_importer_cache.items()):
        if isinstance(finder, zipimport.zipimporter):
            del sys.path_importer_cache[path]


def _run_task_on_worker(may_tune_worker: bool, function: Callable[..., Any], *arguments: Any) -> Any:
    """Call `function` through `run_task`, and then reduce the worker's overhead if `may_tune_worker` is true."""
    try:
        return run_task(function, *arguments)
    finally:
        if may_tune_worker:
            _reduce_worker_overhead()


def _store_table[Task](store: SpillStore, read_table: Callable[[Task], pa.Table], task: Task) -> tuple[str, int]:
    """Write the result of `read_table` on `task` to `store`, and return its name and its row count."""
    table = read_table(task)
    return store.put_table(table), table.num_rows


class SparkEngine(Engine):
    """Runs tasks in Spark jobs, on a classic session or on Spark Connect.

    Attributes:
        session: The Spark session.
        owns_session: Whether sparkred started the session, and so may tune its workers and must stop it.
    """

    def __init__(
        self,
        session: Any,
        parallelism: int | None = None,
        memory_bytes: int | None = None,
        work_dir: PathOrUri | None = None,
        owns_session: bool = False,
    ) -> None:
        major_version = int(pyspark.__version__.partition(".")[0])
        if major_version < MIN_SPARK_MAJOR_VERSION:
            raise InputError(
                f"Spark {pyspark.__version__} cannot run tasks on Python 3.14 or later. "
                f"Use Spark {MIN_SPARK_MAJOR_VERSION}, or pass a path and run in process."
            )
        self.session = session
        self.owns_session = owns_session
        is_spark_connect = ".connect." in type(session).__module__
        self._spark_context: Any = None if is_spark_connect else session.sparkContext
        self._requested_parallelism = parallelism
        super().__init__(self._resolve_parallelism(), memory_bytes or DEFAULT_MEMORY_BYTES, work_dir)
        backend = ConnectBackend(session) if is_spark_connect else RddBackend(session)
        self._spark_store = SparkStore(backend, self._run_job, int(SAMPLED_ROWS_FRACTION * self.memory_bytes))
        self._job_runner = JobRunner(backend, self._spark_store)
        self._failure_monitor = None if is_spark_connect else FailureMonitor(self._spark_context)

    def _resolve_parallelism(self) -> int:
        """Return the requested parallelism, or else the session's current default."""
        if self._requested_parallelism:
            return self._requested_parallelism
        return self._spark_context.defaultParallelism if self._spark_context else DEFAULT_CONNECT_PARALLELISM

    @override
    def map_tasks[Task, Result](
        self, function: Callable[[Task], Result], tasks: Sequence[Task], title: str = "Working"
    ) -> list[Result]:
        if not tasks:
            return []
        action = partial(self._job_runner.run_tasks, self._wrap_function(function), tasks, self.parallelism)
        return self._run_job(action, title, len(tasks))

    def map_dataframe_partitions[Result](
        self, function: Callable[[Iterator[pa.RecordBatch]], Result], dataframe: Any
    ) -> list[Result]:
        """Call `function` on the Arrow batches of each non-empty partition of `dataframe`, and return the results."""
        self.has_distributed_input = True
        action = partial(self._job_runner.run_dataframe_tasks, self._wrap_function(function), dataframe)
        return self._run_job(action, "Reading", task_count=1)

    @override
    def run_shuffle[Task, Result, Gathered](
        self,
        scatter: Callable[[ShuffleWriter, Task], Result],
        tasks: Sequence[Task],
        gather: Callable[[Sequence[pa.Table]], Gathered],
        partition_count: int,
        title: str,
    ) -> tuple[list[Result], list[Gathered]]:
        if self.spill_store is not self._spark_store or not tasks or not partition_count:
            return super().run_shuffle(scatter, tasks, gather, partition_count, title)
        gather_stage = GatherStage(self._wrap_function(gather), partition_count)
        scatter_function = self._wrap_function(scatter)
        action = partial(self._job_runner.run_tasks, scatter_function, tasks, self.parallelism, gather_stage)
        results = self._run_job(action, title, len(tasks) + partition_count)
        return results[: len(tasks)], results[len(tasks) :]

    def _wrap_function(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Return a function that calls `function` on an executor, and translates its exceptions as `run_task` does."""
        return partial(_run_task_on_worker, self.owns_session, function)

    def _run_job[Result](self, action: Callable[[], Result], title: str, task_count: int) -> Result:
        """Call `action`, which runs Spark jobs with `task_count` tasks in all, and label those jobs with `title`."""
        start_time = time.perf_counter()
        with translate_job_errors(title):
            label = JobLabel.from_title(title)
            try:
                if self.owns_session and self._spark_context:
                    result = self._run_with_progress(action, label, task_count)
                else:  # Tracking progress needs another thread, which would lack the caller's job group and pool.
                    result = label.run_action(self.session, action)
            finally:
                self._log_failures(label)
            self.parallelism = self._resolve_parallelism()  # executors may have been added during the job
        logger.debug("Spark job %r: %d tasks, %.3f s.", title, task_count, time.perf_counter() - start_time)
        return result

    def _log_failures(self, finished_job: JobLabel | None = None) -> None:
        if self._failure_monitor:
            self._failure_monitor.log_new_failures(finished_job)

    def _run_with_progress[Result](self, action: Callable[[], Result], label: JobLabel, task_count: int) -> Result:
        """Call `action` on another thread, and meanwhile report how many of its `task_count` tasks have completed."""
        future = self._job_submission_pool.submit(copy_context().run, label.run_action, self.session, action)
        tracker = self._spark_context.statusTracker()
        with track_progress(label.title, task_count) as report_progress:
            while wait([future], PROGRESS_POLL_SECONDS).not_done:
                jobs = filter(None, map(tracker.getJobInfo, label.list_job_ids(self._spark_context)))
                stages = filter(None, (tracker.getStageInfo(stage_id) for job in jobs for stage_id in job.stageIds))
                completed_count = sum(stage.numCompletedTasks for stage in stages)
                report_progress(min(task_count, completed_count))
                self._log_failures()
        return future.result()

    @cached_property
    def _job_submission_pool(self) -> ThreadPoolExecutor:
        return ThreadPoolExecutor(max_workers=1)

    @override
    def build_dataframe[Task](
        self, read_table: Callable[[Task], pa.Table], tasks: Sequence[Task], schema: pa.Schema
    ) -> Any:
        """Return a Spark DataFrame with `schema` of the results of `read_table` on `tasks`.

        It is a local checkpoint, so it outlives the spill store. Return None if the engine owns the session, because
        closing the engine would invalidate the DataFrame.
        """
        if self.owns_session:
            return None
        from pyspark.sql.pandas.types import from_arrow_schema

        spark_schema = from_arrow_schema(schema)
        if not tasks:
            return self.session.createDataFrame([], spark_schema)
        title = "Building a DataFrame"
        stored_tables = self.map_tasks(partial(_store_table, self._spark_store, read_table), tasks, title)
        table_names, row_counts = zip(*stored_tables, strict=True)

        def create_checkpoint() -> Any:
            dataframe = self._job_runner.build_dataframe(table_names, spark_schema).localCheckpoint()
            if dataframe.count() != sum(row_counts):
                raise create_recomputation_error()
            return dataframe

        return self._run_job(create_checkpoint, title, len(tasks))

    @cached_property
    def spill_store(self) -> SpillStore:
        """The store for temporary tables: a shared directory if executors can access one, else Spark's cache.

        Without `work_dir`, the system's temporary directory is tried only if no executor can be on another host.
        """
        if self.work_dir or self._is_single_host():
            store = SharedDirectoryStore.create_temporary(self.work_dir)
            with ExitStack() as cleanup:
                cleanup.callback(store.delete_all)
                probes = [store] * self.parallelism
                if all(self.map_tasks(SharedDirectoryStore.is_accessible, probes, "Starting executors")):
                    cleanup.pop_all()
                    return store
            if self.work_dir:
                raise InputError(
                    f"The executors cannot access {store.directory}. Omit --work-dir, or set it to a directory on a "
                    "shared disk, s3:// or hdfs:// that the driver and all executors can access."
                )
        logger.debug("Spill store: Spark's cache, because the executors share no directory with the driver.")
        return self._spark_store

    def _is_single_host(self) -> bool:
        """Return whether all executors must be on the driver's host."""
        master = self.session.conf.get("spark.master", "")
        driver_host = self.session.conf.get("spark.driver.host", "")
        return master.startswith("local") or driver_host in ("127.0.0.1", "localhost")

    @override
    def close(self) -> None:
        try:
            if self._failure_monitor:
                self._failure_monitor.log_remaining_failures()
            self._spark_store.delete_all()
            if self.owns_session:
                with suppress(*SPARK_ERRORS):  # A signal to the process group may have ended the JVM already.
                    self.session.stop()
                self._job_submission_pool.shutdown()
        finally:
            super().close()
