"""Parse a command line and its TOML configuration file into a command name and keywords."""

import argparse
import dataclasses
import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import Any, NoReturn, override

import sparkred
from sparkred.errors import InputError
from sparkred.options.base import OptionGroup, format_flag, get_option_type
from sparkred.options.commands import COMMANDS, POSITIONAL_ARGUMENT_HELP, Command
from sparkred.options.read import ReadOptions, resolve_encoding
from sparkred.options.runtime import LogOptions, RuntimeOptions

# The option groups that have their own section in `--help`, by title.
HELP_GROUPS: dict[str, type[OptionGroup]] = {
    "read options": ReadOptions,
    "runtime options": RuntimeOptions,
    "log options": LogOptions,
}


class _RaisingArgumentParser(argparse.ArgumentParser):
    """A parser that raises `InputError` for a usage error, instead of exiting."""

    @override
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message[0].upper()}{message[1:]}. See `{self.prog} --help`.")


class _ExtendListAction(argparse.Action):
    """Concatenates the values of a list option that is passed more than once."""

    def __call__(self, _: argparse.ArgumentParser, namespace: argparse.Namespace, value: Any, __: Any = None) -> None:
        previous_value = getattr(namespace, self.dest, None)
        setattr(namespace, self.dest, value if previous_value is None else f"{previous_value},{value}")


class _StoreOnceAction(argparse.Action):
    """Stores a single value, and rejects a different second value instead of silently replacing the first."""

    def __call__(self, _: argparse.ArgumentParser, namespace: argparse.Namespace, value: Any, flag: Any = None) -> None:
        previous_value = getattr(namespace, self.dest, value)
        if previous_value != value:
            hint = "; to read several files, pass their directory or a glob" if self.metavar == "DATA" else ""
            raise InputError(f"{flag} is passed twice, as {previous_value!r} and {value!r}. Pass it once{hint}.")
        setattr(namespace, self.dest, value)


def build_parser(command_names: Collection[str] = COMMANDS) -> argparse.ArgumentParser:
    """Build the parser of the command line.

    Every command is listed, but only those in `command_names` get their arguments, which is the slow part.
    """
    parser = _RaisingArgumentParser(prog="sparkred", description=sparkred.__doc__, allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"sparkred {sparkred.__version__}")
    subparsers = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, command_class in COMMANDS.items():
        summary = str(command_class.__doc__)
        subparser = subparsers.add_parser(
            name,
            prog=f"sparkred {name}",
            usage=f"sparkred {name} {' '.join(_get_positional_names(command_class)).upper()} [options]",
            help=summary[0].lower() + summary[1:].removesuffix("."),
            description=summary,
            argument_default=argparse.SUPPRESS,
            allow_abbrev=False,
        )
        if name in command_names:
            _add_positional_arguments(subparser, command_class)
            _add_declared_options(subparser, command_class)
            _add_output_options(subparser)
    return parser


def _get_positional_names(command_class: type[Command]) -> list[str]:
    """Return the fields of `command_class` that are not options. Only `declare_option` gives a field metadata."""
    return [field.name for field in dataclasses.fields(command_class) if not field.metadata]


def _add_positional_arguments(parser: argparse.ArgumentParser, command_class: type[Command]) -> None:
    for name in _get_positional_names(command_class):
        # Optional for argparse, because the configuration file may supply it.
        parser.add_argument(name, nargs="?", default=None, metavar=name.upper(), help=POSITIONAL_ARGUMENT_HELP[name])


def _add_declared_options(parser: argparse.ArgumentParser, command_class: type[Command]) -> None:
    """Add a flag to `parser` for each option of `command_class` and of `LogOptions`. The values stay strings."""
    section_by_option: dict[str, argparse._ArgumentGroup] = {}
    for title, option_group in HELP_GROUPS.items():
        section_by_option |= dict.fromkeys(option_group.get_field_names(), parser.add_argument_group(title))
    for field in (*dataclasses.fields(command_class), *dataclasses.fields(LogOptions)):
        if not field.metadata.get("flag"):
            continue
        section = section_by_option.get(field.name, parser)
        flag = format_flag(field.name)
        value_type = get_option_type(field)
        help_text = field.metadata["help"].replace("%", "%%")
        if value_type is bool:
            section.add_argument(flag, dest=field.name, action="store_true", help=help_text)
            continue
        if field.default not in (None, ()):
            help_text += f" Default: {field.default!r}."
        metavar = "|".join(field.metadata["choices"]) or field.metadata["metavar"]
        action = _ExtendListAction if value_type is tuple else _StoreOnceAction
        section.add_argument(flag, dest=field.name, action=action, metavar=metavar, help=help_text)


def _add_output_options(parser: argparse.ArgumentParser) -> None:
    """Add the flags that every command has, and that no Python function has, to `parser`."""
    section = parser.add_argument_group("output and configuration")
    section.add_argument(
        "--json", action="store_true", help="Print the result as one JSON object, and nothing else, on stdout."
    )
    section.add_argument(
        "--save",
        action=_StoreOnceAction,
        metavar="FILE",
        help="Also write the result as JSON to this file, which commands such as `apply` and `report` can read.",
    )
    section.add_argument(
        "--config",
        action=_StoreOnceAction,
        metavar="FILE",
        help="Read options and arguments from this TOML file. The command line overrides it.",
    )


def parse_command_line(arguments: Sequence[str]) -> tuple[str, dict[str, Any]]:
    """Parse `arguments`, and merge in the file that `--config` names.

    Returns:
        The command's name, and its positional arguments and the options that were passed, by keyword.
    """
    arguments = _attach_missing_values(arguments)
    namespace = build_parser(arguments).parse_args(arguments)
    keywords = {name: value for name, value in vars(namespace).items() if value is not None}
    command_name = keywords.pop("command")
    command_class = COMMANDS[command_name]
    keywords = _merge_config(keywords, command_class.get_field_names())
    help_hint = f"See `sparkred {command_name} --help`."
    for name in _get_positional_names(command_class):
        if name not in keywords:
            raise InputError(f"{name.upper()} is missing. {POSITIONAL_ARGUMENT_HELP[name]} {help_hint}")
    for name in command_class.required_flags:
        if name not in keywords:
            raise InputError(f"{format_flag(name)} is missing. {help_hint}")
    return command_name, keywords


def find_log_options(arguments: Sequence[str]) -> LogOptions:
    """Return the log options with which to report that `arguments` are invalid. Only their format matters."""
    parser = _RaisingArgumentParser(add_help=False, allow_abbrev=False, argument_default=argparse.SUPPRESS)
    parser.add_argument("--log-format")
    parser.add_argument("--config")
    with suppress(InputError):
        keywords = vars(parser.parse_known_args(arguments)[0])
        if "log_format" not in keywords:
            option_names = {name for command_class in COMMANDS.values() for name in command_class.get_field_names()}
            keywords = _merge_config(keywords, option_names)
        return LogOptions(log_format=keywords.get("log_format", "text"))
    return LogOptions()


def _merge_config(keywords: dict[str, Any], option_names: Collection[str]) -> dict[str, Any]:
    """Replace any entry "config" of `keywords` by the settings in that file which `keywords` do not override."""
    if "config" not in keywords:
        return keywords
    settings = _read_config(keywords.pop("config"), option_names)
    if "log_level" in keywords:
        settings.pop("quiet", None)
    return settings | keywords


def _attach_missing_values(arguments: Sequence[str]) -> list[str]:
    """Rewrite `--missing VALUE` in `arguments` as `--missing=VALUE`, because argparse takes -999,-99 for a flag."""
    arguments = list(arguments)
    for index in reversed(range(1, len(arguments))):
        if arguments[index - 1] == "--missing" and not arguments[index].startswith("--"):
            arguments[index - 1 : index + 1] = [f"--missing={arguments[index]}"]
    return arguments


def _read_config(path: str, option_names: Collection[str]) -> dict[str, Any]:
    """Return the settings in the TOML file at `path`, with each key converted to its Python keyword.

    A section is accepted only as the value of one of `option_names`, such as `costs`.
    """
    import tomllib

    try:
        with open(path, "rb") as file:
            content = file.read()
        text = content.decode(resolve_encoding(content))
    except OSError as error:
        raise InputError(f"Cannot open --config {path}: {error.strerror}. Check the path.") from error
    except UnicodeError as error:
        raise InputError(f"--config {path} is not UTF-8 text. Save it as UTF-8.") from error
    lines = re.split(r"\r\n?|\n", text)
    try:
        settings = tomllib.loads("\n".join(lines))
    except tomllib.TOMLDecodeError as error:
        line = lines[error.lineno - 1]
        remedy = 'Write one setting on each line, such as label = "class".'
        if "\\" in line:
            remedy = "A backslash in double quotes starts an escape sequence, so write a Windows path in single quotes."
        raise InputError(f"--config {path} is not valid TOML: {error} in {line[:80]!r}. {remedy}") from error
    keywords = {"lambda_" if key == "lambda" else key.replace("-", "_"): value for key, value in settings.items()}
    for key, value in keywords.items():
        if isinstance(value, dict) and key not in option_names:
            raise InputError(
                f"--config {path} has the section [{key}]. Remove that line: settings must be at the top level."
            )
    return keywords
