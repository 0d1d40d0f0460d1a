"""Patterns for number and date literals, which are valid in both Python's `re` and Arrow's RE2."""

import datetime
import re
from functools import cache
from typing import Any

from sparkred.options.read import ReadOptions

LEADING_ZERO_CODE_PATTERN = re.compile(r"0[0-9]+")
ISO_DATE_PATTERN = re.compile(r"\d{4}-\d\d-\d\d([T ]\d\d(:\d\d(:\d\d(\.\d+)?)?)?(Z|[+-]\d\d(:?\d\d)?)?)?")
# A date without a time is excluded, because eight digits may be any integer.
ISO_BASIC_TIMESTAMP_PATTERN = re.compile(r"^(\d{4})(\d\d)(\d\d)T(\d\d)(\d\d)(\d\d)")
TIME_DIRECTIVE_PATTERN = re.compile("%[HIMSXc]")
TIME_OF_DAY_FORMATS = ["", " %H:%M", " %H:%M:%S", " %I:%M %p", " %I:%M:%S %p"]
GROUPED_DIGITS_PATTERN = r"\d(?:[\d,.' ]*\d)?"
ZERO_PATTERN = re.compile("0([.,]0+)?")
NUMBER_WITH_UNIT_PATTERN = re.compile(
    rf"[-+]?(?:(?P<currency>[$€£¥₹]) ?-?{GROUPED_DIGITS_PATTERN}"
    rf"|{GROUPED_DIGITS_PATTERN} ?(?P<unit>[^\d\s.,()+-]{{1,5}}))"
)
SPACE_CHARACTERS = " \u00a0\u202f"  # includes the no-break spaces


def build_thousands_pattern(thousands_separator: str) -> str:
    """Return a character class that matches `thousands_separator`. A space also matches the no-break spaces."""
    return f"[{SPACE_CHARACTERS}]" if thousands_separator == " " else f"[{thousands_separator}]"


@cache
def compile_number_pattern(decimal_separator: str, thousands_separator: str | None) -> re.Pattern[str]:
    """Compile a pattern for numbers with `decimal_separator` and, optionally, `thousands_separator`.

    It also matches exponents and infinity.
    """
    integer_part = "[0-9]+"
    if thousands_separator:
        separator = build_thousands_pattern(thousands_separator)
        # Indian notation has groups of two digits, as in 12,34,567.
        integer_part = f"([0-9]+|[1-9][0-9]{{0,2}}({separator}[0-9]{{2,3}})*{separator}[0-9]{{3}})"
    mantissa = f"({integer_part}([{decimal_separator}][0-9]*)?|[{decimal_separator}][0-9]+)"
    return re.compile(f"[+-]?({mantissa}([eE][+-]?[0-9]+)?|(?i:inf|infinity))")


def is_number_literal(text: str, options: ReadOptions) -> bool:
    """Return whether `text` is a number with the decimal and thousands separators of `options`."""
    return compile_number_pattern(options.decimal_separator, options.thousands_separator).fullmatch(text) is not None


def build_unit_pattern(unit: str) -> str:
    """Return an RE2 pattern, for Arrow only, that matches `unit` and the spaces around it."""
    escaped_unit = "".join(character if character.isalnum() else f"\\x{{{ord(character):x}}}" for character in unit)
    return f"[{SPACE_CHARACTERS}]*{escaped_unit}[{SPACE_CHARACTERS}]*"


@cache
def expand_date_formats(date_format: str) -> tuple[str, ...]:
    """Return the strptime formats that the `--date-format` value `date_format` accepts.

    These are the formats that it lists, separated by "|", and then the date part of each, alone and with each common
    time-of-day format.
    """
    listed_formats = date_format.split("|")
    time_start_pattern = f"[ T,]*{TIME_DIRECTIVE_PATTERN.pattern}"
    date_parts = [re.split(time_start_pattern, listed_format)[0] for listed_format in listed_formats]
    derived_formats = [
        date_part + time_part for date_part in date_parts if date_part for time_part in TIME_OF_DAY_FORMATS
    ]
    return tuple(dict.fromkeys([*listed_formats, *derived_formats]))


class JsonFloat(float):
    """A JSON number that keeps its literal in `raw_text`, so that an id such as 1.10 can be read losslessly."""

    def __init__(self, text: str) -> None:
        self.raw_text = text


def format_as_csv_text(value: Any, options: ReadOptions) -> str:
    """Format `value`, from a workbook or JSON, as a CSV field with the decimal separator of `options`."""
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, JsonFloat):
        return value.raw_text
    if isinstance(value, float):
        return repr(value).removesuffix(".0").replace(".", options.decimal_separator)
    if isinstance(value, datetime.datetime):
        return value.isoformat(" ")
    return "" if value is None else str(value)
