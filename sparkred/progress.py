"""Report progress and notices, never on stdout, and time the search."""

import logging
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta

from sparkred.phases import track_phase

logger = logging.getLogger(__name__)

PROGRESS_BAR_DELAY_SECONDS = 0.5
PROGRESS_BAR_FORMAT = "{desc} {percentage:3.0f}%|{bar}| {elapsed} elapsed, {remaining} remaining"
PROGRESS_LOG_INTERVAL_SECONDS = 15
PROGRESS_POLL_SECONDS = 0.5  # How often an engine reports progress while it waits for tasks.


class ThrottledLogger:
    """Logs progress at most once in `PROGRESS_LOG_INTERVAL_SECONDS`, and not in the first such interval."""

    def __init__(self) -> None:
        self._last_log_time = time.monotonic()

    def log_progress(self, message: str) -> None:
        """Log `message` at level INFO, or discard it if the interval has not elapsed."""
        now = time.monotonic()
        if now - self._last_log_time >= PROGRESS_LOG_INTERVAL_SECONDS:
            self._last_log_time = now
            logger.info(message)


@contextmanager
def track_progress(title: str, task_count: int) -> Iterator[Callable[[int], None]]:
    """Show the progress of `task_count` tasks under `title`: as a bar on a terminal, else as periodic log records.

    Yields:
        A function to call with the number of tasks completed so far.
    """
    if logger.isEnabledFor(logging.INFO) and sys.stderr.isatty():
        from tqdm import tqdm

        with tqdm(
            desc=title,
            total=task_count,
            leave=False,
            delay=PROGRESS_BAR_DELAY_SECONDS,
            bar_format=PROGRESS_BAR_FORMAT,
            miniters=0,
        ) as bar:
            yield lambda completed_count: bar.update(completed_count - bar.n)
        return

    start_time = time.monotonic()
    progress_logger = ThrottledLogger()

    def log_progress(completed_count: int) -> None:
        elapsed_seconds = time.monotonic() - start_time
        if not completed_count:
            progress_logger.log_progress(f"{title}: 0%, {timedelta(seconds=round(elapsed_seconds))} elapsed")
        elif completed_count < task_count:
            remaining_seconds = elapsed_seconds * (task_count - completed_count) / completed_count
            percent = 100 * completed_count // task_count
            remaining_time = timedelta(seconds=round(remaining_seconds))
            progress_logger.log_progress(f"{title}: {percent}%, {remaining_time} remaining")

    yield log_progress


@dataclass
class Stopwatch:
    """Accumulates the time spent inside `measure_time` blocks, which run as the phase `search`."""

    elapsed_seconds: float = 0.0

    @contextmanager
    def measure_time(self) -> Iterator[None]:
        """Add the duration of the block to `elapsed_seconds`."""
        start_time = time.perf_counter()
        with track_phase("search"):
            yield
        self.elapsed_seconds += time.perf_counter() - start_time
