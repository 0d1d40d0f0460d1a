"""Find the number and date formats that fit every value of a column, and choose those of a table among them."""

import re
from collections.abc import Collection, Sequence
from functools import partial
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from sparkred.errors import InputError
from sparkred.io.text import patterns
from sparkred.io.text.type_inference import find_common_unit, try_parse_formatted_dates
from sparkred.options.read import ReadOptions, are_date_formats_ambiguous

# (decimal separator, thousands separator), with the simplest first.
NUMBER_SEPARATOR_PAIRS = [
    (".", None),
    (",", None),
    (".", ","),
    (",", "."),
    (",", " "),
    (".", " "),
    (".", "'"),
    (",", "'"),
    (".", "_"),
]
ANY_NUMBER_PATTERN = re.compile(
    "|".join(patterns.compile_number_pattern(*pair).pattern for pair in NUMBER_SEPARATOR_PAIRS)
)
MONTH_NAME_PATTERN = "(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
NON_ISO_DATE_PATTERN = re.compile(
    rf"(\d\d?([./-])\d\d?\2\d{{4}}|\d\d?/\d\d?/\d\d|\d{{4}}([./-])\d\d?\3\d\d?|\d{{4}}年\d\d?月\d\d?日"
    rf"|\d\d?[ -]{MONTH_NAME_PATTERN}[ -]\d\d(\d\d)?|{MONTH_NAME_PATTERN} \d\d?,? \d{{4}})([ T]\d\d?:\d\d.*)?",
    re.IGNORECASE,
)
CANDIDATE_DATE_FORMATS = [
    separator.join(f"%{code}" for code in field_order)
    for separator in "/.-"
    for field_order in ("dmY", "mdY", "Ymd", "dmy", "mdy")
]
CANDIDATE_DATE_FORMATS += ["%y/%m/%d", "%Y年%m月%d日"]
CANDIDATE_DATE_FORMATS += ["%d %b %Y", "%d-%b-%Y", "%d-%b-%y", "%d %B %Y", "%b %d, %Y", "%B %d, %Y"]
AMBIGUOUS_CENTURY_YEARS = pa.array(range(2050, 2069))  # strptime reads 55 as 2055, but it may well be 1955
UNIT_PATTERN = r"[$€£¥₹] ?| ?[^\d\s.,()+-]{1,5}$"
PLAIN_SEPARATORS = (".", None)
PERIOD_THOUSANDS_SEPARATORS = (",", ".")

# The entries of `NUMBER_SEPARATOR_PAIRS` or of `CANDIDATE_DATE_FORMATS` that parse every value of a column.
ValueFormats = frozenset[Any]


def list_date_formats(strings: pa.Array) -> list[str]:
    """Return the `CANDIDATE_DATE_FORMATS` that parse all `strings`."""
    return [candidate for candidate in CANDIDATE_DATE_FORMATS if try_parse_formatted_dates(strings, candidate)]


def find_value_formats(strings: pa.Array) -> ValueFormats:
    """Return the formats that parse all `strings`, which are distinct and not null. The first rules out most text."""
    first_string = strings[0].as_py()
    if NON_ISO_DATE_PATTERN.fullmatch(first_string):
        return frozenset(filter(partial(_has_known_century, strings), list_date_formats(strings)))
    if find_common_unit([first_string]):
        strings = pc.replace_substring_regex(strings, UNIT_PATTERN, "", max_replacements=1)
    elif not ANY_NUMBER_PATTERN.fullmatch(first_string):
        return frozenset()
    strings = strings.filter(pc.invert(pc.ascii_is_decimal(strings)))  # plain digits fit every pair
    candidates = NUMBER_SEPARATOR_PAIRS[:-1]  # an underscore is more likely to be part of a code
    return frozenset(pair for pair in candidates if _are_numbers(strings, pair))


def _are_numbers(strings: pa.Array, separators: tuple[str, str | None]) -> bool:
    """Return whether all `strings` are numbers with `separators`. Arrow is called only if the first is one."""
    pattern = patterns.compile_number_pattern(*separators)
    if not len(strings):
        return True
    if not pattern.fullmatch(strings[0].as_py()):
        return False
    return not pc.match_substring_regex(strings, f"^({pattern.pattern})$").false_count


def _has_known_century(strings: pa.Array, date_format: str) -> bool:
    """Return whether `strings`, in `date_format`, have no two-digit year that may be in either century."""
    if "%y" not in date_format:
        return True
    years = pc.year(try_parse_formatted_dates(strings, date_format))
    return not pc.is_in(years, AMBIGUOUS_CENTURY_YEARS).true_count


def choose_value_formats(column_formats: Collection[ValueFormats], options: ReadOptions) -> dict[str, Any]:
    """Return the `decimal`, `thousands` and `date_format` options that are the only reading of `column_formats`.

    An option is omitted if `options` set it, or if the columns are ambiguous or contradict each other, which
    validation then reports. The options that were inferred from an earlier table settle an ambiguity.
    """
    number_columns = [formats for formats in column_formats if not formats.isdisjoint(NUMBER_SEPARATOR_PAIRS)]
    date_columns = [formats for formats in column_formats if not formats.isdisjoint(CANDIDATE_DATE_FORMATS)]
    inferred: dict[str, Any] = {}
    if number_columns and not options.has_number_format:
        inferred |= _choose_separators(frozenset.intersection(*number_columns), options)
    if date_columns and options.date_format is None:
        inferred |= _choose_date_formats(date_columns, options)
    return inferred


def _choose_separators(pairs: ValueFormats, options: ReadOptions) -> dict[str, Any]:
    """Return the `decimal` and `thousands` options for a table whose numbers are all valid with each of `pairs`."""
    earlier_pair = (options.get_inferred().get("decimal"), options.get_inferred().get("thousands"))
    has_ambiguous_periods = {PLAIN_SEPARATORS, PERIOD_THOUSANDS_SEPARATORS} <= pairs and (",", None) not in pairs
    if has_ambiguous_periods and earlier_pair == PERIOD_THOUSANDS_SEPARATORS:
        raise InputError(
            "Numbers such as 1.250 are ambiguous in this table, because the first table had periods as thousands "
            "separators. Add --decimal ',' --thousands '.' if this one does too, or --decimal '.' for fractions."
        )
    if not pairs or PLAIN_SEPARATORS in pairs:
        return {}
    if (",", None) in pairs and (".", ",") in pairs:  # as in 1,234
        if earlier_pair not in pairs:
            return {}
        pairs = frozenset({earlier_pair})
    decimal, thousands = min(pairs, key=NUMBER_SEPARATOR_PAIRS.index)
    return {"decimal": decimal, "thousands": thousands}


def _choose_date_formats(date_columns: Sequence[ValueFormats], options: ReadOptions) -> dict[str, Any]:
    """Return the `date_format` option for `date_columns`. An ambiguous one follows another column if it can."""
    certain_formats = {min(formats) for formats in date_columns if not are_date_formats_ambiguous(formats)}
    earlier_formats = options.get_inferred().get("date_format", "").split("|")
    chosen_formats: set[str] = set()
    for formats in date_columns:
        chosen_formats |= formats & certain_formats or formats.intersection(earlier_formats)
    if not chosen_formats or are_date_formats_ambiguous(chosen_formats):
        return {}
    return {"date_format": "|".join(sorted(chosen_formats))}
