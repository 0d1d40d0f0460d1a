"""Run one command from the command line, print its result, and map its outcome to an exit code."""

import gc
import logging
import os
import signal
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import sparkred
from sparkred.cli.log_output import configure_logging
from sparkred.cli.parser import find_log_options, parse_command_line
from sparkred.cli.startup import preload_libraries
from sparkred.errors import SparkredError
from sparkred.log_context import use_log_context
from sparkred.options.commands import COMMANDS
from sparkred.options.keywords import use_flag_names
from sparkred.options.runtime import LogOptions, RuntimeOptions

logger = logging.getLogger(__name__)

EXIT_FAILURE = 1
EXIT_INTERRUPTED = 130
COMMANDS_REQUIRING_PANDAS = ("evaluate", "report")
# Windows has no SIGHUP.
TERMINATION_SIGNALS = [number for number in signal.Signals if number.name in ("SIGTERM", "SIGHUP")]


def main(*leading_arguments: str, **defaults: Any) -> None:
    """Run the command in `leading_arguments` followed by `sys.argv`, and exit the process with its exit code.

    `defaults` has option values that the command line and the configuration file may override.
    """
    _install_signal_handlers()
    for stream_name in ("stdout", "stderr"):
        if getattr(sys, stream_name) is None:  # closed by the parent process
            setattr(sys, stream_name, open(os.devnull, "w"))  # noqa: SIM115
    exit_code = run_cli([*leading_arguments, *sys.argv[1:]], owns_process=True, **defaults)
    gc.freeze()  # skips a final collection over all objects of the libraries
    sys.exit(exit_code)


def run_cli(arguments: Sequence[str], owns_process: bool = False, **defaults: Any) -> int:
    """Run the command line `arguments`, log any error to stderr, and return the exit code.

    Args:
        arguments: The command line, without the program name.
        owns_process: Whether process-wide settings may be changed to shorten the start-up.
        **defaults: Option values that `arguments` and the configuration file may override.
    """
    with ExitStack() as stack:
        try:
            command_name, parameters = _parse_and_start_logging(arguments, defaults, owns_process, stack)
            return _execute_command(command_name, parameters, owns_process)
        except BrokenPipeError:  # the reader of stdout, such as `head`, has closed the pipe
            return EXIT_FAILURE
        except (Exception, KeyboardInterrupt) as error:
            return _log_failure(error)


def _parse_and_start_logging(
    arguments: Sequence[str], defaults: dict[str, Any], owns_process: bool, stack: ExitStack
) -> tuple[str, dict[str, Any]]:
    """Return the command's name and parameters. Configure logging until `stack` closes, even if they are invalid."""
    command_name = arguments[0] if arguments and arguments[0] in COMMANDS else None
    parameters: dict[str, Any] = {}
    log_options = None
    try:
        command_name, parameters = parse_command_line(arguments)
        parameters = defaults | parameters
        log_options = LogOptions.pop_from_keywords(parameters)
        return command_name, parameters
    finally:
        stack.enter_context(use_flag_names())
        stack.enter_context(use_log_context(command_name, parameters))
        stack.enter_context(configure_logging(log_options or find_log_options(arguments), owns_process))


def _execute_command(command_name: str, parameters: dict[str, Any], owns_process: bool) -> int:
    """Call the command's public function with `parameters`, print and save its result, and return the exit code."""
    as_json = parameters.pop("json", False)
    save_path = parameters.pop("save", None)
    if owns_process and command_name not in COMMANDS_REQUIRING_PANDAS and "master" not in parameters:
        preload_libraries()
    from sparkred.engine.factory import CURRENT_SESSION, start_session, use_hadoop_settings
    from sparkred.io.writer import validate_file_output, write_file_output

    command_class = COMMANDS[command_name]
    paths = list(map(parameters.get, command_class.get_path_parameters()))
    with ExitStack() as stack:
        if parameters.get("master") == CURRENT_SESSION and not issubclass(command_class, RuntimeOptions):
            # This job runs no task, but s3a:// and hdfs:/// paths need the session's Hadoop settings, and YARN fails
            # a cluster-mode application that starts no session.
            stack.enter_context(start_session(parameters.pop("master")))
        stack.enter_context(use_hadoop_settings([save_path, *paths], parameters.get("master")))
        if save_path:  # checked first, so that a long run does not end with an unwritable result
            validate_file_output(save_path, "--save", True, paths)
        result = getattr(sparkred, command_name)(**parameters)
        try:
            if save_path:
                write_file_output(save_path, f"{result.to_json()}\n".encode())
        finally:  # a result that cannot be saved is still printed
            _print_output(result.to_json() if as_json else repr(result))
    return int(result.exit_code)


def _log_failure(error: BaseException) -> int:
    """Log the `error` that ends the command, and return the exit code. Only a bug, or DEBUG, adds the traceback."""
    message = str(error)
    exit_code = EXIT_FAILURE
    has_traceback = logger.isEnabledFor(logging.DEBUG)
    if isinstance(error, SparkredError):
        exit_code = error.exit_code
    elif isinstance(error, KeyboardInterrupt):
        message = "Interrupted."
        exit_code = EXIT_INTERRUPTED
    elif not isinstance(error, OSError):
        message = f"Unexpected {type(error).__name__}: {error}"
        has_traceback = True
    fields = {"event": "failed", "error": type(error).__name__, "exit_code": exit_code}
    logger.error("%s", message, exc_info=error if has_traceback else None, extra=fields)
    return exit_code


def _print_output(text: str) -> None:
    """Print `text` to stdout, escaping the characters that its encoding lacks."""
    encoding = sys.stdout.encoding or "utf-8"
    try:
        print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)
    except OSError:
        # Redirect stdout, or Python would flush the buffer again at exit and report a second error.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise


def _raise_interrupt(*_: object) -> None:
    """Raise KeyboardInterrupt once. A closing terminal sends SIGHUP twice, and a repeat would abort the cleanup."""
    for number in TERMINATION_SIGNALS:
        signal.signal(number, lambda *_: None)
    raise KeyboardInterrupt


def _install_signal_handlers() -> None:
    """Handle `TERMINATION_SIGNALS` like Ctrl-C, which removes temporary files, unless they are ignored as by nohup."""
    for number in TERMINATION_SIGNALS:
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, _raise_interrupt)
