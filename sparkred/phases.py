"""Divide the run time of a command into named phases, for its result, its log and the names of its Spark jobs."""

import logging
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

from sparkred.log_context import get_log_context

logger = logging.getLogger(__name__)

PHASES_WITHOUT_ROWS = ("start", "compile", "render")


@dataclass
class _PhaseTimer:
    """The phase timings of one command, and the size that `set_phase_size` has last set.

    Attributes:
        thread_id: The thread that runs the command. Tasks on other threads run concurrently, so they have no phases.
        seconds_by_phase: The time spent in each phase up to `last_update_time`, in order of first use.
    """

    thread_id: int = field(default_factory=threading.get_ident)
    seconds_by_phase: dict[str, float] = field(default_factory=dict)
    last_update_time: float = 0.0
    row_count: int = 0
    byte_count: int = 0

    def update_seconds(self) -> None:
        """Add the time since the last call to the current phase, if there is one."""
        now = time.perf_counter()
        if phase := get_log_context().phase:
            self.seconds_by_phase[phase] = self.seconds_by_phase.get(phase, 0.0) + now - self.last_update_time
        self.last_update_time = now


_current_timer: ContextVar[_PhaseTimer | None] = ContextVar("phase_timer", default=None)


def _get_timer() -> _PhaseTimer | None:
    """Return the timer of the command that this thread runs, if any."""
    timer = _current_timer.get()
    return timer if timer and timer.thread_id == threading.get_ident() else None


def is_collecting_phase_timings() -> bool:
    """Return whether the caller, or the thread that started its task, is inside `collect_phase_timings`."""
    return _current_timer.get() is not None


@contextmanager
def collect_phase_timings() -> Iterator[None]:
    """Time the phases inside the block, which is one command. Elsewhere, the functions of this module do nothing."""
    token = _current_timer.set(_PhaseTimer())
    try:
        yield
    finally:
        _current_timer.reset(token)


@contextmanager
def track_phase(name: str) -> Iterator[None]:
    """Run the block or the decorated function as the phase `name`, and log its size and duration at level DEBUG.

    A phase may run several times. A nested phase pauses the enclosing one, so no time is counted twice.
    """
    timer = _get_timer()
    context = get_log_context()
    enclosing_phase = context.phase
    if timer is None or name == enclosing_phase:
        yield
        return
    timer.update_seconds()
    context.phase = name
    previous_seconds = timer.seconds_by_phase.get(name, 0.0)
    try:
        yield
    finally:
        timer.update_seconds()
        _log_phase(name, timer.seconds_by_phase[name] - previous_seconds, timer)
        context.phase = enclosing_phase


def _log_phase(name: str, seconds: float, timer: _PhaseTimer) -> None:
    row_count, byte_count = (0, 0) if name in PHASES_WITHOUT_ROWS else (timer.row_count, timer.byte_count)
    fields = {"event": "phase", "rows": row_count, "bytes": byte_count, "seconds": round(seconds, 3)}
    logger.debug("Phase %s: %d rows, %d bytes, %.3f s.", name, row_count, byte_count, seconds, extra=fields)


def set_phase_size(row_count: int, byte_count: int) -> None:
    """Set the size of the data that the current phase processes. It holds for later phases until the next call."""
    if timer := _get_timer():
        timer.row_count = row_count
        timer.byte_count = byte_count


def measure_phase_seconds() -> dict[str, float]:
    """Return the seconds that the running command has spent in each phase so far."""
    timer = _get_timer()
    if timer is None:
        return {}
    timer.update_seconds()
    return dict(timer.seconds_by_phase)
