"""Turn the arguments of a public function into a validated `Command`, and run it."""

import dataclasses
import functools
import inspect
import re
from collections.abc import Callable, Mapping
from typing import Any

from sparkred.api.context import find_spark_session
from sparkred.api.events import run_with_events
from sparkred.engine.factory import use_hadoop_settings
from sparkred.errors import InputError
from sparkred.io.discovery import is_state_directory
from sparkred.log_context import use_log_context
from sparkred.options.commands import POSITIONAL_ARGUMENT_HELP, Command
from sparkred.options.keywords import convert_flags_to_keywords, convert_messages_for_caller
from sparkred.options.runtime import RuntimeOptions

# Start of the first docstring section that follows `Args:`.
SECTION_AFTER_ARGS = re.compile(r"^(?=Returns:|Examples:|>>> )", re.MULTILINE)

TABLE_OBJECTS = "a pandas, Polars or Spark DataFrame, an Arrow table, a sparse matrix, or a dict of columns"
RESULT_OBJECTS = "a result object, or its JSON as a dict"
# What Python callers can pass instead of a path, by parameter name.
IN_MEMORY_ALTERNATIVES = {
    **dict.fromkeys(["data", "test", "add", "add_columns", "changes", "snapshot"], TABLE_OBJECTS),
    **dict.fromkeys(["result", "evaluation"], RESULT_OBJECTS),
    "delete": f"a list of ids (tuples for a composite id), {TABLE_OBJECTS}",
    "costs": "a DataFrame, a pandas Series, or a dict from each column to its cost or to (cost, group)",
}


class _Unset:
    """The type of `UNSET`."""

    def __repr__(self) -> str:
        return "UNSET"


# Default of a parameter for which "omitted" differs from every value, None included.
UNSET: Any = _Unset()


def define_public_function[**Parameters, Result](
    command_class: type[Command],
) -> Callable[[Callable[Parameters, Result]], Callable[Parameters, Result]]:
    """Return a decorator for the public function whose parameters are the fields of `command_class`.

    The decorated function gets an `Args:` section, built from the option declarations. It also accepts the keyword
    `lambda` for `lambda_`, and raises `InputError` for an unknown keyword, which may come from a configuration file.
    Its exceptions and log records name options as keywords, unless the command line is the caller.
    """
    parameter_names = set(command_class.get_field_names())

    def decorate(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
        ordered_names = list(inspect.signature(function).parameters)

        @functools.wraps(function)
        def call_function(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
            if "lambda" in kwargs:  # a reserved word, so the parameter has a trailing underscore
                kwargs["lambda_"] = kwargs.pop("lambda")
            command_name = function.__name__
            for name in kwargs:
                if name not in parameter_names:
                    raise InputError(f"{command_name} has no option {name!r}. See `sparkred {command_name} --help`.")
            arguments = dict(zip(ordered_names, args, strict=False)) | kwargs
            with convert_messages_for_caller(), use_log_context(command_name, arguments):
                return run_with_events(lambda: function(*args, **kwargs))

        call_function.__doc__ = _insert_args_section(function, command_class)
        return call_function

    return decorate


def run_command[C: Command, Result](
    command_class: type[C], implementation: Callable[[C], Result], parameters: Mapping[str, Any]
) -> Result:
    """Build a `command_class` from `parameters`, and return the result of calling `implementation` on it.

    Args:
        command_class: The class that declares and validates the parameters.
        implementation: The function that does the work.
        parameters: The public function's `locals()`. Those that are `UNSET` count as omitted.
    """
    arguments = {name: value for name, value in parameters.items() if value is not UNSET}
    paths = [arguments.get(name) for name in command_class.get_path_parameters()]
    runtime_options = RuntimeOptions.pop_from_keywords(dict(arguments))
    with use_hadoop_settings(paths, runtime_options.master, find_spark_session(runtime_options, paths)):
        return implementation(_build_command(command_class, arguments))


def _build_command[C: Command](command_class: type[C], arguments: dict[str, Any]) -> C:
    """Validate `arguments`, after replacing each table argument that is a state with the state's live rows."""
    if getattr(arguments.get("label"), "ndim", 0):
        raise InputError(
            "label must be the name of a column, got an array. Add the labels to the table as a column. For a sparse "
            "matrix X and labels y, pass the table {'x': X, 'y': y} and label='y'."
        )
    table_parameters = command_class.get_table_parameters()
    state_parameters = [name for name in table_parameters if is_state_directory(arguments.get(name))]
    if not state_parameters:
        return command_class.from_arguments(**arguments)
    from sparkred.api.loading import build_command_from_states

    return build_command_from_states(command_class, arguments, state_parameters)


def _insert_args_section(function: Callable[..., Any], command_class: type[Command]) -> str:
    """Return the docstring of `function`, with an entry for each parameter from the fields of `command_class`."""
    fields = {field.name: field for field in dataclasses.fields(command_class)}
    entries = [f"    {name}: {_describe_parameter(fields[name])}\n" for name in inspect.signature(function).parameters]
    args_section = f"Args:\n{''.join(entries)}\n"
    return SECTION_AFTER_ARGS.sub(lambda _: args_section, inspect.getdoc(function) or "", count=1)


def _describe_parameter(field: dataclasses.Field[Any]) -> str:
    """Return the help of `field` for Python callers, with its choices and the objects that it accepts."""
    help_text = field.metadata.get("help") or POSITIONAL_ARGUMENT_HELP[field.name]
    sentences = [convert_flags_to_keywords(help_text, as_code=True)]
    if choices := field.metadata.get("choices"):
        sentences.append(f"One of {', '.join(map(repr, choices))}.")
    if field.name in IN_MEMORY_ALTERNATIVES:
        sentences.append(f"Also accepts {IN_MEMORY_ALTERNATIVES[field.name]}.")
    return " ".join(sentences)
