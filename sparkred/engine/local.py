"""The in-process engine, whose threads use every core because kernels and Arrow release the GIL."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextvars import copy_context
from typing import override

from sparkred.engine.base import Engine
from sparkred.engine.memory import MIN_TASK_MEMORY_BYTES
from sparkred.options.base import PathOrUri
from sparkred.progress import PROGRESS_POLL_SECONDS, track_progress

DEFAULT_MEMORY_BYTES = 4 << 30


def get_usable_core_count() -> int:
    """Return the number of CPU cores that this process may run on."""
    return os.process_cpu_count() or 1


class ThreadEngine(Engine):
    """Runs tasks on a thread pool. Tasks share the driver's memory, so nothing is pickled.

    Each thread needs `MIN_TASK_MEMORY_BYTES`. So `memory_bytes` limits `threads`, and its default grows with the cores.
    """

    result_copy_count = 1
    min_tasks_per_job = 1
    allows_nested_threads = True

    def __init__(
        self, threads: int | None = None, memory_bytes: int | None = None, work_dir: PathOrUri | None = None
    ) -> None:
        threads = threads or get_usable_core_count()
        memory_bytes = memory_bytes or max(DEFAULT_MEMORY_BYTES, MIN_TASK_MEMORY_BYTES * get_usable_core_count())
        super().__init__(max(1, min(threads, memory_bytes // MIN_TASK_MEMORY_BYTES)), memory_bytes, work_dir)
        self._pool = ThreadPoolExecutor(self.parallelism, thread_name_prefix="sparkred")

    @override
    def map_tasks[Task, Result](
        self, function: Callable[[Task], Result], tasks: Sequence[Task], title: str = "Working"
    ) -> list[Result]:
        if len(tasks) <= 1:
            return [function(task) for task in tasks]
        futures = [self._pool.submit(copy_context().run, function, task) for task in tasks]  # for the log context
        results: list[Result] = []
        try:
            with track_progress(title, len(tasks)) as report_progress:
                for future in futures:
                    while wait([future], PROGRESS_POLL_SECONDS).not_done:
                        report_progress(len(results))
                    results.append(future.result())
                    report_progress(len(results))
        finally:
            for future in futures:
                future.cancel()
        return results

    @override
    def map_on_driver[Task, Result](
        self, function: Callable[[Task], Result], tasks: Sequence[Task], title: str = "Working"
    ) -> list[Result]:
        return self.map_tasks(function, tasks, title)

    @override
    def initialize_workers(self, function: Callable[[], None], title: str) -> None:
        function()

    @property
    @override
    def task_memory_bytes(self) -> int:
        return self.memory_bytes // self.parallelism

    @override
    def fits_in_memory(self, size_bytes: int = 0, memory_fraction: float = 1.0) -> bool:
        return size_bytes <= self.budget.get_available_bytes(memory_fraction)

    @override
    def close(self) -> None:
        try:
            self._pool.shutdown(cancel_futures=True)
        finally:
            super().close()
