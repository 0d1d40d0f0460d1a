"""Create the engine for a run, and start a Spark session only if the user has none."""

import logging
import os
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any

from sparkred.engine.base import Engine
from sparkred.engine.local import ThreadEngine
from sparkred.engine.ownership import remove_abandoned_directories
from sparkred.errors import InputError
from sparkred.log_context import get_log_context
from sparkred.options.runtime import RuntimeOptions
from sparkred.storage.uri import HADOOP_DEPENDENT_URI_PATTERN, HADOOP_SETTINGS, Location

logger = logging.getLogger(__name__)

CURRENT_SESSION = "session"  # the value of --master that selects the running or preconfigured session
HADOOP_KEY_PATTERN = r"^(spark\.hadoop\.)?fs\.(s3a\.|defaultFS)"

DEFAULT_SPARK_CONF = {
    "spark.ui.showConsoleProgress": "false",
    "spark.locality.wait": "0",  # fetching a remote bucket is faster than waiting for the executor that has it
}
LOCAL_SPARK_CONF = {
    "spark.driver.bindAddress": "127.0.0.1",
    "spark.driver.host": "127.0.0.1",
    "spark.ui.enabled": "false",
    "spark.log.level": "FATAL",  # ERROR prints a stack trace for each failed task; the raised exception has it too
    "spark.python.unix.domain.socket.enabled": "true",  # makes the overhead of a task several times smaller
}

# The session that `use_hadoop_settings` started before `create_engine` was called, if any.
_early_started_session: ContextVar[Any] = ContextVar("early_started_session", default=None)


def create_engine(options: RuntimeOptions, session: Any = None) -> Engine:
    """Return a Spark engine if there is a `session` or `options.master`, and otherwise an in-process engine.

    First remove the temporary directories that ended runs have left.

    Args:
        options: The master URL, thread count, memory and work directory.
        session: The Spark session of the input DataFrame, or the one that the caller passed.

    Raises:
        InputError: If `options` conflict with the running session, or Spark cannot start.
    """
    work_dir = None if options.work_dir is None else Location.from_uri(options.work_dir)
    remove_abandoned_directories(work_dir)
    engine: Engine
    if session is None and options.master is None:
        engine = ThreadEngine(options.threads, options.memory_bytes, work_dir)
        engine_description = "threads in this process, because there is no --master and no Spark input"
    else:
        session, owns_session = _resolve_session(options, session)
        from sparkred.engine.spark import SparkEngine

        engine = SparkEngine(session, options.threads, options.memory_bytes, work_dir, owns_session=owns_session)
        engine_description = "a new Spark session" if owns_session else "the caller's Spark session"
        _log_spark_application(session)
    logger.debug(
        "Engine: %s. It runs %d tasks at once (%s), with %d MB for each process (%s).",
        engine_description,
        engine.parallelism,
        "limited by --threads" if options.threads else "by default",
        engine.memory_bytes >> 20,
        "set by --memory" if options.memory else "by default",
    )
    return engine


def _log_spark_application(session: Any) -> None:
    """Log the id under which Spark's UI and history server show the jobs of `session`."""
    if not logger.isEnabledFor(logging.INFO):
        return
    if master_url := _get_master_url(session):
        description = f"application {session.sparkContext.applicationId} on {master_url}"
    else:
        description = f"Connect session {session.session_id}"
    logger.info("Running as Spark %s.", description, extra={"event": "spark"})


def _resolve_session(options: RuntimeOptions, session: Any) -> tuple[Any, bool]:
    """Return the Spark session to run on, and whether sparkred started it. Prefer `session`, then the active one."""
    if session is not None and options.spark not in (None, session):
        raise InputError("`spark=` is not the session that the DataFrame belongs to. Omit it.")
    early_started_session = _early_started_session.get()
    if session is None and early_started_session is None:
        session = _get_active_session()
    if session is None:
        return early_started_session or start_session(options.master or CURRENT_SESSION), True
    if options.master not in (None, CURRENT_SESSION, _get_master_url(session)):
        raise InputError(
            f"--master {options.master} does not apply, because a Spark session is already running. "
            f"Pass master={CURRENT_SESSION!r} to use that session, or stop it first."
        )
    return session, False


@contextmanager
def use_hadoop_settings(uris: Iterable[Any], master: str | None, session: Any = None) -> Iterator[None]:
    """Resolve s3a:// and hdfs:/// `uris` with the Hadoop settings of the Spark session, within this context.

    The session is `session`, else the active one, else a new one on `master`. It must be started here, because URIs
    are validated before the engine is created. Do nothing if there is no session, or if no URI needs the settings.
    """
    with ExitStack() as stack:
        needs_settings = any(isinstance(uri, str) and HADOOP_DEPENDENT_URI_PATTERN.match(uri) for uri in uris)
        if needs_settings and HADOOP_SETTINGS.get() is None:
            session = session or _get_active_session()
            if session is None and master is not None:
                session = start_session(master)
                stack.callback(session.stop)
                session_token = _early_started_session.set(session)
                stack.callback(_early_started_session.reset, session_token)
            if session is not None:
                settings_token = HADOOP_SETTINGS.set(_read_hadoop_settings(session))
                stack.callback(HADOOP_SETTINGS.reset, settings_token)
        yield


def start_session(master: str) -> Any:
    """Start a Spark session on `master`: a master URL, a Spark Connect URL, or `CURRENT_SESSION`."""
    try:
        from pyspark.sql import SparkSession
    except ImportError as error:
        raise InputError("--master requires pyspark. Install sparkred's `spark` extra, or omit --master.") from error
    if master.startswith("sc://"):
        return SparkSession.builder.remote(master).create()
    spark_conf: dict[str, Any] = DEFAULT_SPARK_CONF | (LOCAL_SPARK_CONF if master.startswith("local") else {})
    builder = SparkSession.builder.config(map=spark_conf)
    if master != CURRENT_SESSION:
        os.environ.setdefault("PYSPARK_PYTHON", sys.executable)  # this interpreter is known to have sparkred
        builder = builder.master(master)
    try:
        if not _has_explicit_application_name():
            builder = builder.appName(get_log_context().format_name())
        return builder.getOrCreate()
    except Exception as error:  # py4j and pyspark raise many exception types, all for setup problems
        exception_lines = (line for line in str(error).splitlines() if "Exception:" in line)
        cause = next(exception_lines, str(error)).strip(": ")
        raise InputError(
            f"Spark did not start on --master {master}: {cause} Check the URL, and that Java 17 or later is installed; "
            "or omit --master to run in process."
        ) from error


def _has_explicit_application_name() -> bool:
    """Return whether spark-submit has started this process with a name other than its default, the script's name."""
    if "PYSPARK_GATEWAY_PORT" not in os.environ:
        return False
    from pyspark import SparkConf, SparkContext

    SparkContext._ensure_initialized()  # connects to the JVM of spark-submit, which has the settings
    return SparkConf().get("spark.app.name") not in (None, os.path.basename(sys.argv[0]))


def _get_master_url(session: Any) -> str | None:
    """Return the master URL of `session`, or None for a Spark Connect session, which has no SparkContext."""
    is_spark_connect = ".connect." in type(session).__module__
    return None if is_spark_connect else str(session.sparkContext.master)


def _get_active_session() -> Any:
    """Return the running Spark session or None, without importing pyspark if nothing else has."""
    if "pyspark.sql" not in sys.modules:
        return None
    from pyspark.sql import SparkSession

    return SparkSession.getActiveSession() or SparkSession._instantiatedSession


def _read_hadoop_settings(session: Any) -> dict[str, str]:
    """Return the S3A settings and the default file system of `session`, by Hadoop key."""
    if _get_master_url(session) is None:  # Spark Connect hides credentials, so those must come from the environment
        settings = {key: value for key, value in session.conf.getAll.items() if re.match(HADOOP_KEY_PATTERN, key)}
    else:
        settings = dict(session._jsparkSession.sessionState().newHadoopConf().getValByRegex(HADOOP_KEY_PATTERN))
    # In reverse order, `fs.*` follows and so overrides `spark.hadoop.fs.*`.
    return {key.removeprefix("spark.hadoop."): value for key, value in sorted(settings.items(), reverse=True)}
