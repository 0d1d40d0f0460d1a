"""Write the log records of the command line to stderr, as text or as JSON."""

import json
import logging
import os
import sys
import threading
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from datetime import datetime
from typing import Any, TextIO, override

from sparkred.log_context import LogContext, get_log_context
from sparkred.options.runtime import LogOptions

STDOUT_DESCRIPTOR = 1
STDERR_DESCRIPTOR = 2
STANDARD_ATTRIBUTES = {*vars(logging.makeLogRecord({})), "message", "asctime"}  # A record's others are its fields.


def _format_time(record: logging.LogRecord) -> str:
    return datetime.fromtimestamp(record.created).astimezone().isoformat(timespec="milliseconds")


class _PlainFormatter(logging.Formatter):
    """Formats a record as its message, which for an error follows the program's name."""

    @override
    def formatMessage(self, record: logging.LogRecord) -> str:
        return f"sparkred: {record.message}" if record.levelno >= logging.ERROR else record.message


class _TextFormatter(logging.Formatter):
    """Formats a record with its time and level, and the command and batch id of `context`."""

    def __init__(self, context: LogContext) -> None:
        super().__init__()
        self._label = " ".join(filter(None, [context.command, context.batch_id]))

    @override
    def formatMessage(self, record: logging.LogRecord) -> str:
        suffix = f" (exit code {vars(record)['exit_code']})" if vars(record).get("event") == "failed" else ""
        return f"{_format_time(record)} {record.levelname} [{self._label}] {record.name}: {record.message}{suffix}"


class _JsonFormatter(logging.Formatter):
    """Formats a record as one line of JSON. `context` applies to the records of other libraries too."""

    def __init__(self, context: LogContext) -> None:
        super().__init__()
        self._context = context

    @override
    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": _format_time(record),
            "level": record.levelname,
            "message": record.getMessage(),
            "logger": record.name,
            "command": self._context.command,
        }
        for name, value in (vars(self._context) | vars(record)).items():
            if name not in STANDARD_ATTRIBUTES and value is not None:
                entry.setdefault(name, value)
        if record.exc_info:
            entry["traceback"] = self.formatException(record.exc_info)
        return json.dumps(entry, default=str)


class _StderrHandler(logging.StreamHandler[TextIO]):
    """Writes to a stream that may be closed, as a terminal is after SIGHUP."""

    @override
    def handleError(self, record: logging.LogRecord) -> None:
        """Discard `record`. The default prints a traceback to stderr, which may be redirected to this handler."""


class _SparkSubmitHandler(_StderrHandler):
    """Writes to the stderr of spark-submit's JVM, or to `stream` once that JVM has exited."""

    def __init__(self, stream: TextIO) -> None:
        from pyspark import SparkContext

        super().__init__(stream)
        SparkContext._ensure_initialized()  # connects to the running JVM, and creates no context
        jvm: Any = SparkContext._jvm
        self._jvm_stream = jvm.java.lang.System.err
        self._is_writing = False

    @override
    def emit(self, record: logging.LogRecord) -> None:
        from py4j.protocol import Py4JError

        if self._is_writing:  # py4j logs its own failure to write, which must not recurse.
            return
        line = f"{self.format(record)}\n".encode(errors="backslashreplace")
        self._is_writing = True
        try:
            self._jvm_stream.write(line, 0, len(line))
        except Py4JError, ConnectionError:
            super().emit(record)
        finally:
            self._is_writing = False


def _is_merged_by_spark_submit() -> bool:
    """Return whether this process is the job of spark-submit, which reads its stdout and stderr from one pipe."""
    return (
        "PYSPARK_GATEWAY_PORT" in os.environ
        and os.path.sameopenfile(STDOUT_DESCRIPTOR, STDERR_DESCRIPTOR)
        and not sys.stderr.isatty()
    )


@contextmanager
def _redirect_stderr_to_log() -> Iterator[TextIO]:
    """Log each line that Python, a native library or a child process such as Spark's JVM writes to stderr.

    Yields:
        A stream to the original stderr.
    """
    read_descriptor, write_descriptor = os.pipe()
    end_marker = uuid.uuid4().hex  # The JVM outlives the block and keeps the pipe open, so there is no end of file.

    def log_lines() -> None:
        with open(read_descriptor, errors="backslashreplace") as pipe:
            for line in iter(lambda: pipe.readline().rstrip(), end_marker):
                if line:
                    logging.getLogger("stderr").warning("%s", line)

    reader = threading.Thread(target=log_lines, name="sparkred-stderr", daemon=True)
    reader.start()
    with open(os.dup(STDERR_DESCRIPTOR), "w", errors="backslashreplace") as original_stream:
        os.dup2(write_descriptor, STDERR_DESCRIPTOR)
        try:
            yield original_stream
        finally:
            sys.stderr.flush()
            os.dup2(original_stream.fileno(), STDERR_DESCRIPTOR)
            os.write(write_descriptor, f"\n{end_marker}\n".encode())
            reader.join()
            os.close(write_descriptor)


@contextmanager
def configure_logging(options: LogOptions, owns_process: bool) -> Iterator[None]:
    """Send the log records and Python warnings inside the block to stderr, as `options` require.

    The block must be inside `use_log_context`. Only if `owns_process` may the file descriptor of stderr be redirected.
    """
    is_json = options.log_format == "json"
    is_spark_submit = owns_process and _is_merged_by_spark_submit()
    handler = (_SparkSubmitHandler if is_spark_submit else _StderrHandler)(sys.stderr)
    handler.setLevel("ERROR" if options.quiet else (options.log_level or "info").upper())
    if is_json:
        handler.setFormatter(_JsonFormatter(get_log_context()))
    elif options.log_level or is_spark_submit:
        handler.setFormatter(_TextFormatter(get_log_context()))
    else:
        handler.setFormatter(_PlainFormatter())
        # In interactive use, events would only repeat the printed result.
        handler.addFilter(lambda record: record.levelno >= logging.ERROR or not hasattr(record, "event"))

    package_logger = logging.getLogger("sparkred")
    with ExitStack() as stack:
        stack.callback(package_logger.setLevel, package_logger.level)
        package_logger.setLevel(handler.level)
        stack.callback(logging.root.removeHandler, handler)
        logging.root.addHandler(handler)  # Other libraries keep the root logger's level, which is WARNING.
        stack.callback(logging.captureWarnings, False)
        logging.captureWarnings(True)
        if is_spark_submit or (is_json and owns_process):
            handler.setStream(stack.enter_context(_redirect_stderr_to_log()))
        yield
