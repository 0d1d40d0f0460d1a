"""Log the start, the findings and the end of a command."""

import logging
import time
from collections.abc import Callable

import sparkred
from sparkred.log_context import get_log_context
from sparkred.phases import collect_phase_timings, is_collecting_phase_timings, measure_phase_seconds
from sparkred.results.base import CommandResult

logger = logging.getLogger(__name__)

# The fields of results that are logged, if they are not zero or empty. None of them can contain a row id or a value.
LOGGED_FIELDS = (
    *("dry_run", "replayed", "applied_in", "restored", "version", "rows"),
    *("inserted", "replaced", "unchanged", "deleted", "expired", "stale", "unknown_deletes", "unknown_labels"),
    *("new_columns", "retired_columns", "renamed_columns", "widened_columns", "extra_columns", "unmerged_columns"),
    *("selected", "reduct", "added", "removed", "refitted", "failed_on", "rejected_on", "is_reduct", "missed_pairs"),
    *("changed_thresholds", "oldest_version", "files_removed", "bytes_removed"),
)
SOURCE_VERSION_FIELDS = ("source_version", "latest_source_version")  # A Delta table starts at version 0.
COUNTED_FIELDS = ("rules", "weakened", "came", "went", "reducts")  # lists of which only the length is logged


def run_with_events[Result](run: Callable[[], Result]) -> Result:
    """Call `run`, which runs the command of the current log context, and time its phases and log its events."""
    if is_collecting_phase_timings():  # a part of another command, such as the fit of one fold of `evaluate`
        return run()
    command_name = get_log_context().command
    logger.info("Started %s, with sparkred %s.", command_name, sparkred.__version__, extra={"event": "started"})
    start_time = time.perf_counter()
    with collect_phase_timings():
        result = run()
        phase_seconds = {name: round(seconds, 3) for name, seconds in measure_phase_seconds().items()}
    total_seconds = round(time.perf_counter() - start_time, 3)
    exit_code = 0
    if isinstance(result, CommandResult):
        exit_code = result.exit_code
        _log_result(result)
    phase_list = ", ".join(f"{name} {seconds:.2f}" for name, seconds in phase_seconds.items())
    logger.info(
        "Finished %s with exit code %d in %.2f s%s.",
        command_name,
        exit_code,
        total_seconds,
        f" ({phase_list})" if phase_list else "",
        extra={"event": "finished", "exit_code": exit_code, "seconds": total_seconds, "phases": phase_seconds},
    )
    return result


def _log_result(result: CommandResult) -> None:
    """Log the counts and column names in `result`."""
    fields = vars(result)
    summary = {name: fields[name] for name in LOGGED_FIELDS if fields.get(name)}
    summary |= {name: fields[name] for name in SOURCE_VERSION_FIELDS if fields.get(name) is not None}
    summary |= {name: len(fields[name]) for name in COUNTED_FIELDS if fields.get(name)}
    if summary:
        text = ", ".join(f"{name}={value!r}" for name, value in summary.items())
        logger.info("Result: %s.", text, extra={"event": "result", "result": summary})
