"""Carry exceptions from Spark tasks to the caller, so that Spark retries only those that may be transient."""

import re
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from py4j.protocol import Py4JError
from pyspark.errors import PySparkException

from sparkred.errors import ExecutionError, SparkredError, StorageError

SPARK_ERRORS = (PySparkException, Py4JError, ConnectionError)  # py4j raises ConnectionError after the JVM exits

# Spark reports a failed task only as text, which includes the Python worker's traceback.
STORAGE_ERROR_PATTERN = re.compile(rf"^\s*{StorageError.__module__}\.{StorageError.__name__}: (.*)", re.MULTILINE)
EXCEPTION_PATTERN = re.compile(r"^\s*(?::\s|Caused by: )?([\w.]+(?:Error|Exception)(?:: .*)?)$", re.MULTILINE)
JOB_ABORT_PATTERN = re.compile(r"Job (?:aborted|\d+ cancelled).*")
GRPC_DETAILS_PATTERN = re.compile(r'^\s*details = "(.*)"$', re.MULTILINE)


class RemoteTracebackError(Exception):
    """The formatted traceback of an exception in a task. Pickling drops an exception's traceback and its cause."""


@dataclass(frozen=True)
class DeterministicFailure:
    """The result of a task that raised an `error` which a retry would raise again."""

    error: SparkredError
    formatted_traceback: str


def run_task(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call `function` with `arguments` on an executor, and return a SparkredError as a `DeterministicFailure`.

    An I/O error may be transient, so it is raised as a StorageError, and Spark retries the task.
    """
    try:
        return function(*arguments)
    except OSError as error:
        raise StorageError(" ".join(str(error).splitlines())) from error  # one line, for STORAGE_ERROR_PATTERN
    except SparkredError as error:
        return DeterministicFailure(error, traceback.format_exc())


def raise_first_failure(results: list[Any]) -> None:
    """Raise the error of the first `DeterministicFailure` in `results`, if there is one."""
    for result in results:
        if isinstance(result, DeterministicFailure):
            raise result.error from RemoteTracebackError(result.formatted_traceback)


def create_recomputation_error() -> ExecutionError:
    """Return the error for a job whose tasks did not receive the tables that were read from a DataFrame."""
    return ExecutionError(
        "Spark recomputed the input DataFrame, because its cached rows were lost or the session has no cache, and "
        "returned different rows or a different order. Write the DataFrame to a table, and pass that table."
    )


@contextmanager
def translate_job_errors(title: str) -> Iterator[None]:
    """Raise StorageError if the job named `title` fails because of an I/O error in a task, else ExecutionError."""
    try:
        yield
    except SPARK_ERRORS as error:
        error_text = str(error)
        if messages := STORAGE_ERROR_PATTERN.findall(error_text):
            raise StorageError(messages[-1]) from error
        raise ExecutionError(
            f"The Spark job {title!r} failed: {_summarize_report(error_text).rstrip('.')}. "
            "Check the executor logs, and retry the command."
        ) from error


def _summarize_report(error_text: str) -> str:
    """Return the line of Spark's `error_text` that names the cause: a Python exception, or the reason to abort."""
    _, _, python_traceback = error_text.rpartition("Traceback (most recent call last):")
    if python_traceback != error_text and (exception := EXCEPTION_PATTERN.search(python_traceback)):
        return exception[1]
    if reason := JOB_ABORT_PATTERN.search(error_text):
        return reason[0]
    if details := GRPC_DETAILS_PATTERN.search(error_text):
        return details[1]
    return error_text.strip().partition("\n")[0]
