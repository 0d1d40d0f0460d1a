"""Rewrite command-line flags in messages as Python keywords, unless the caller is the command line.

Every message is written once, with flags. This module converts exceptions, log records and printed results.
"""

import dataclasses
import functools
import logging
import re
import shlex
from collections.abc import Iterator
from contextlib import contextmanager

from sparkred.errors import SparkredError
from sparkred.log_context import add_record_hook, rewrite_message
from sparkred.options.base import format_flag, get_option_type
from sparkred.options.commands import COMMANDS

# A quoted string may continue in another kind of quotes, as the shell's 'it'\''s' does.
QUOTED_STRING = r"""(?:'(?:[^'\\\n]|\\.)*'|"(?:[^"\\\n]|\\.)*")(?:\\?'[^'\n]*'|"[^"\n]*")*"""
SHELL_QUOTED_STRING = r"""(?:'[^'\n]*'|"[^"\n]*")(?:\\'|'[^'\n]*'|"[^"\n]*")*"""
UNQUOTED_WORD = r"""(?!--)[^\s'"`()]*[^\s'"`().,;:!?]"""
# The alternatives before the flag consume the text that must stay as it is. An apostrophe after a letter is no quote.
FLAG_OR_LITERAL = re.compile(rf"`[^`\n]*`|(?<!\w){QUOTED_STRING}|(?<![\w/.-])(?P<flag>--[a-z]+(?:-[a-z]+)*)(?!\w)")
FLAG_VALUE = re.compile(rf"(?P<separator>[ =])(?:(?P<quoted>{SHELL_QUOTED_STRING})|(?P<word>{UNQUOTED_WORD}))")
NUMBER = re.compile(r"-?(?:\d+(?:\.\d+)?(?:e[-+]?\d+)?)")
PLACEHOLDER = re.compile(r"[A-Z]+")  # such as COL
PROSE_WORD = re.compile(r"[a-z]+(?:-[a-z]+)*")
# Lower-case words that are values of options that declare no choices. Any other lower-case word is prose.
KNOWN_VALUES = {
    "format": {"csv", "tsv", "parquet", "orc", "arrow", "jsonl", "json", "xlsx", "arff", "keel"}
    | {"delta", "iceberg", "hudi", "table"},
    "delimiter": {"tab", "space", "comma", "semicolon", "pipe"},
    "thousands": {"space"},
    "encoding": {"gbk"},
    "master": {"local", "session", "yarn"},
    "class_weight": {"balanced"},
    "fail_on": {"change", "drift", "refusal"},
    "reject_on": {"change", "drift", "refusal"},
}

# Process-wide and not a context variable, because worker threads log too.
_is_command_line = False


@dataclasses.dataclass(frozen=True)
class _Keyword:
    """What the conversion needs to know about one option."""

    name: str
    value_type: type | None
    known_values: frozenset[str]


@functools.cache
def _build_keywords_by_flag() -> dict[str, _Keyword]:
    keywords: dict[str, _Keyword] = {}
    for command_class in COMMANDS.values():
        for field in dataclasses.fields(command_class):
            if not field.metadata:
                continue
            flag = format_flag(field.name)
            known_values = {*field.metadata["choices"], *KNOWN_VALUES.get(field.name, ())}
            if flag in keywords:  # commands may differ in their choices
                known_values |= keywords[flag].known_values
            keywords[flag] = _Keyword(field.name, get_option_type(field), frozenset(known_values))
    return keywords


def convert_flags_to_keywords(text: str, as_code: bool = False) -> str:
    """Rewrite each known flag in `text`, and the value after it, as a Python keyword argument.

    Quoted values and shell commands in backticks stay as they are. With `as_code`, each keyword is put in backticks;
    otherwise only one that has no value and does not start `text`.

    >>> convert_flags_to_keywords("Pass --max-rules 4 or --force, lower --delta, or run `sparkred refit --top 3`.")
    'Pass max_rules=4 or force=True, lower `delta`, or run `sparkred refit --top 3`.'
    """
    if "--" not in text:
        return text
    parts = []
    position = 0
    while match := FLAG_OR_LITERAL.search(text, position):
        keyword = _build_keywords_by_flag().get(match["flag"])
        if keyword is None:
            parts.append(text[position : match.end()])
            position = match.end()
        else:
            parts.append(text[position : match.start()])
            argument, position = _format_argument(keyword, text, match.end())
            # Inside a sentence, a keyword without a value would read as an ordinary word.
            is_bare_keyword = argument == keyword.name and match.start() > 0
            parts.append(f"`{argument}`" if as_code or is_bare_keyword else argument)
    return "".join(parts) + text[position:]


def _format_argument(keyword: _Keyword, text: str, flag_end: int) -> tuple[str, int]:
    """Return the Python form of the flag that ends at `text[flag_end]`, and the index at which its value ends."""
    if keyword.value_type is bool:
        return f"{keyword.name}=True", flag_end
    match = FLAG_VALUE.match(text, flag_end)
    if match is None:
        return keyword.name, flag_end
    word = match["word"]
    if word is None:
        return f"{keyword.name}={_unquote_shell_word(match['quoted'])!r}", match.end()
    if PLACEHOLDER.fullmatch(word) or (keyword.value_type in (int, float) and NUMBER.fullmatch(word)):
        return f"{keyword.name}={word}", match.end()
    if match["separator"] == " " and PROSE_WORD.fullmatch(word) and word not in keyword.known_values:
        return keyword.name, flag_end
    return f"{keyword.name}={word!r}", match.end()


def _unquote_shell_word(quoted: str) -> str:
    try:
        return "".join(shlex.split(quoted))
    except ValueError:  # a backslash before the closing double quote
        return quoted[1:-1]


def format_for_caller(text: str) -> str:
    """Return `text` with flags if the caller is the command line, and with keywords otherwise."""
    return text if _is_command_line else convert_flags_to_keywords(text)


@contextmanager
def use_flag_names() -> Iterator[None]:
    """Keep the flags in all messages while the context is active. The command line runs inside it."""
    global _is_command_line
    previous = _is_command_line
    _is_command_line = True
    try:
        yield
    finally:
        _is_command_line = previous


@contextmanager
def convert_messages_for_caller() -> Iterator[None]:
    """Apply `format_for_caller` to log records and to a `SparkredError`. Use it around every Python entry point."""
    add_record_hook(_convert_log_record)
    try:
        yield
    except SparkredError as error:
        error.args = tuple(format_for_caller(arg) if isinstance(arg, str) else arg for arg in error.args)
        raise


def _convert_log_record(record: logging.LogRecord) -> None:
    """Apply `format_for_caller` to the message of `record`."""
    rewrite_message(record, format_for_caller)
