"""Add the running command, its state and its batch id to the log records of all of sparkred's loggers."""

import functools
import logging
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

URI_USER_INFO = re.compile(r"(?<=://)[^/:\s]*(?::\S*)?@")  # A secret key may contain a slash.
URI_PARAMETERS = re.compile(r"(://\S*?[?;])[\w-]+=\S*")  # Spark Connect and JDBC separate them by semicolons.


@dataclass
class LogContext:
    """What a log record or a Spark job belongs to. A field that does not apply is None.

    Attributes:
        command: The name of the running command.
        state: The path or URI of its state, without credentials.
        batch_id: The id of the batch of an update.
        base_version: The latest version of the state that the command has opened.
        phase: The name of the current phase, which `track_phase` maintains.
    """

    command: str | None = None
    state: str | None = None
    batch_id: str | None = None
    base_version: int | None = None
    phase: str | None = None

    def format_name(self) -> str:
        """Return a name for the command, such as `sparkred update s3://bucket/state`."""
        return " ".join(filter(None, ["sparkred", self.command, self.state]))


_current_context: ContextVar[LogContext | None] = ContextVar("log_context", default=None)


def get_log_context() -> LogContext:
    """Return the context of the running command, or an empty one outside a command."""
    return _current_context.get() or LogContext()


@contextmanager
def use_log_context(command_name: str | None, arguments: Mapping[str, Any]) -> Iterator[None]:
    """Attribute the records inside the block to the command with `arguments`, unless a command is already running."""
    state = arguments.get("state")
    batch_id = arguments.get("batch_id")
    context = _current_context.get() or LogContext(
        command_name,
        state=None if state is None else redact_credentials(str(state)),
        batch_id=None if batch_id is None else str(batch_id),
    )
    token = _current_context.set(context)
    try:
        yield
    finally:
        _current_context.reset(token)


def redact_credentials(text: str) -> str:
    """Mask the user information and the parameters of each URI in `text`.

    >>> redact_credentials("Opened s3://key:secret@bucket/table?access_key=key and a?b=c.csv")
    'Opened s3://***@bucket/table?*** and a?b=c.csv'
    """
    return URI_PARAMETERS.sub(r"\1***", URI_USER_INFO.sub("***@", text))


def rewrite_message(record: logging.LogRecord, rewrite: Callable[[str], str]) -> None:
    """Apply `rewrite` to the message of `record`. A message that stays the same keeps its template and arguments."""
    message = record.getMessage()
    new_message = rewrite(message)
    if new_message != message:
        record.msg = new_message
        record.args = ()


@functools.cache  # so that each hook is added once
def add_record_hook(hook: Callable[[logging.LogRecord], None]) -> None:
    """Call `hook` on every new record of a sparkred logger, before any handler receives the record.

    A filter cannot do this: that of a parent logger does not see the records of its children, and the logger of a
    lazily imported module does not exist yet when a command starts.
    """
    create_record = logging.getLogRecordFactory()

    def create_hooked_record(*args: Any, **kwargs: Any) -> logging.LogRecord:
        record = create_record(*args, **kwargs)
        if str(record.name).partition(".")[0] == "sparkred":  # `logging.makeLogRecord` passes None
            hook(record)
        return record

    logging.setLogRecordFactory(create_hooked_record)


def _add_context(record: logging.LogRecord) -> None:
    """Set each field of the current `LogContext` as an attribute of `record`, and mask credentials in its message."""
    vars(record).update(vars(get_log_context()))
    if record.levelno < logging.ERROR:  # An error about a malformed URI must show that URI.
        rewrite_message(record, redact_credentials)


add_record_hook(_add_context)
