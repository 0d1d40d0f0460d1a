"""Options that control how a table is read."""

import codecs
import json
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from itertools import permutations
from typing import Any, override

from sparkred.errors import InputError
from sparkred.options.base import NameList, OptionGroup, declare_option

DEFAULT_NULL_TOKENS = ("", "?", "*", "NA", "N/A", "#N/A", "\\N", "NaN", "null")
SPREADSHEET_ERRORS = ("#DIV/0!", "#VALUE!", "#REF!", "#NAME?", "#NUM!", "#NULL!", "#SPILL!", "#CALC!")
DELIMITER_ALIASES = {"tab": "\t", "\\t": "\t", "space": " ", "comma": ",", "semicolon": ";", "pipe": "|"}
BYTE_ORDER_MARK_ENCODINGS = ("utf-8-sig", "utf-16", "utf-32")
MAX_HEADER_ROWS = 20
YEAR_DIRECTIVE_PATTERN = re.compile("%[YyGcxDF]")


@dataclass(frozen=True, kw_only=True)
class ReadOptions(OptionGroup):
    """The file format of a table, and how its text is parsed into values."""

    format: str | None = declare_option(
        None,
        "The file format: csv, tsv, parquet, orc, arrow, jsonl, json, xlsx, arff, keel, delta or iceberg. On Spark it "
        "can also be `table` for a catalog table, or any format that the session reads. Among several tables of a "
        "batch, it applies to those whose suffix names no format. Default: detected from the file.",
        metavar="NAME",
    )
    delimiter: str | None = declare_option(
        None,
        "The field delimiter of a CSV file: one character, `tab` or `space`. "
        "Default: the character that splits the first lines evenly.",
        metavar="CHAR",
    )
    quote: str | None = declare_option(
        None, "The quote character of a CSV file: a double or a single quote. Default: a double quote.", metavar="CHAR"
    )
    encoding: str | None = declare_option(
        None,
        "The encoding of a CSV, JSON or ARFF file that has no byte order mark, such as gbk or cp1252. It is never "
        "guessed. Default: utf-8.",
        metavar="NAME",
    )
    no_header: bool = declare_option(
        False,
        "Read the first row of a CSV file or workbook as data. The columns are named c1, c2 and so on, and options "
        "also accept `1`, `2`, `first` and `last`.",
    )
    header: bool = declare_option(
        False, "Read the first row of a CSV file or workbook as column names, even if it looks like data."
    )
    skip_rows: int = declare_option(
        0, "The number of lines to skip above the table in a CSV or JSON file or workbook, such as a title.", "N"
    )
    header_rows: int | None = declare_option(
        None,
        "The number of header rows in a CSV file or workbook. The first contains the column names, and the others, "
        "such as units or types, are skipped. Default: 1.",
        metavar="N",
    )
    sheet: str | int | None = declare_option(
        None, "The sheet of a workbook, by name or position. Required if several sheets contain data.", metavar="NAME"
    )
    missing: NameList | None = declare_option(
        None,
        "The values that mean missing, in any type of table. COLUMN=WORD adds one for a single column. Plain words "
        "replace the default list for text files, ``,?,*,NA,N/A,#N/A,\\N,NaN,null``, whose first entry is the empty "
        "string, and spreadsheet errors such as ``#DIV/0!``. "
        "An entry that contains a comma goes in double quotes, as in CSV. Where a state or result has stored "
        "entries, COLUMN=WORD adds to them, COLUMN= replaces those of its column, and plain words replace the stored "
        "plain words. If COLUMN is a position, a state stores that column's name instead, except a state of release "
        "0.2.0, which keeps the position.",
        metavar="WORDS",
    )
    case: str | None = declare_option(
        None,
        "How to treat categories that differ only by case, in any type of table: `fold` reads them in lower case, and "
        "`keep` keeps them distinct. Default: in text, words take their most frequent spelling, and codes are "
        "rejected.",
        choices=("fold", "keep"),
    )
    decimal: str | None = declare_option(
        None, "The decimal mark of numbers stored as text: '.' or ','. Default: inferred.", metavar="CHAR"
    )
    thousands: str | None = declare_option(
        None,
        "The thousands separator of numbers stored as text: a comma, a period, an apostrophe, an underscore or "
        "`space`.",
        metavar="CHAR",
    )
    date_format: str | None = declare_option(
        None,
        "The strptime format of dates stored as text, such as %d/%m/%Y, which also reads such dates followed by a "
        "time. Separate several formats with `|`. ISO 8601 dates are always read.",
        metavar="FORMAT",
    )

    @override
    def validate_values(self) -> None:
        self._validate_header_options()
        self.check_option("quote", self.quote in (None, '"', "'"), "a double or a single quote")
        self._validate_number_format()
        self._validate_date_format()
        self._validate_delimiter()
        is_known_encoding = self.encoding is None or _is_text_encoding(self.encoding)
        self.check_option("encoding", is_known_encoding, "a text encoding such as utf-8, gbk or cp1252")

    def _validate_header_options(self) -> None:
        self.check_minimum("skip_rows", 0)
        if self.header and self.no_header:
            raise InputError("--header and --no-header are mutually exclusive. Pass only one of them.")
        is_in_range = self.header_rows is None or 1 <= self.header_rows <= MAX_HEADER_ROWS
        self.check_option("header_rows", is_in_range, f"an integer from 1 to {MAX_HEADER_ROWS}")
        if self.header_rows and self.no_header:
            raise InputError("--header-rows and --no-header are mutually exclusive. Pass only one of them.")

    def _validate_number_format(self) -> None:
        self.check_option("decimal", self.decimal in (None, ".", ","), "'.' or ','")
        is_supported = self.thousands_separator in (None, ",", ".", "'", "_", " ")
        self.check_option("thousands", is_supported, "',', '.', \"'\", '_' or 'space'")
        self.check_option("thousands", self.thousands != self.decimal_separator, "different from --decimal")

    def _validate_date_format(self) -> None:
        formats = [] if self.date_format is None else self.date_format.split("|")
        self.check_option("date_format", all(map(_is_date_format, formats)), "a strptime format such as %d/%m/%Y")
        is_ambiguous = are_date_formats_ambiguous(formats)
        self.check_option("date_format", not is_ambiguous, "formats that cannot parse the same text as different dates")

    def _validate_delimiter(self) -> None:
        delimiter = self.delimiter_char
        if delimiter is None:
            return
        reserved_characters = ('"', self.quote, "\r", "\n", "\0")
        is_valid = len(delimiter) == 1 and delimiter.isascii() and delimiter not in reserved_characters
        self.check_option("delimiter", is_valid, "one ASCII character other than a quote, or tab or space")

    @classmethod
    def from_stored(cls, stored: dict[str, Any], overrides: dict[str, Any]) -> ReadOptions:
        """Combine the options `stored` with an earlier table and the caller's `overrides`, which take precedence.

        The entries of `missing` are merged, as that option's help describes.
        """
        inferred = stored.get("inferred", {})
        stored = {name: value for name, value in stored.items() if name != "inferred"}
        if "encoding" in stored and not overrides.get("encoding"):
            inferred = inferred | {"encoding": stored["encoding"]}  # assumed for this table, so the reader checks it
        if overrides.get("header") or overrides.get("no_header"):
            stored = stored | {"header": False, "no_header": False}
        if overrides.get("no_header"):
            stored = stored | {"header_rows": None}
        options = cls(**stored | overrides).replace_inferred(inferred)
        if overrides.get("missing") is None or not stored.get("missing"):
            return options
        # A new null token for one column must not turn the stored tokens of other columns back into values.
        new_tokens = options.null_tokens
        replaced_columns = {column for column, token in new_tokens if not column or not token} if new_tokens else {""}
        stored_entries = zip(stored["missing"], cls(missing=stored["missing"]).null_tokens, strict=True)
        retained_entries = [entry for entry, (column, _) in stored_entries if column not in replaced_columns]
        return replace(options, missing=[*retained_entries, *(options.missing or ())])

    def get_inferred(self) -> Mapping[str, Any]:
        """Return the options that were inferred from a table, by name."""
        return {}

    def replace_inferred(self, inferred: Mapping[str, Any]) -> ReadOptions:
        """Return these options with `inferred` as the result of `get_inferred`."""
        return (
            self.extract_options(InferredReadOptions, inferred=dict(inferred))
            if inferred
            else self.extract_options(ReadOptions)
        )

    def apply_value_formats(self, inferred: Mapping[str, Any]) -> ReadOptions:
        """Return these options with the number and date formats of `inferred`, except those that are already set."""
        names = [] if self.has_number_format else ["decimal", "thousands"]
        if self.date_format is None:
            names.append("date_format")
        formats = {name: inferred[name] for name in names if name in inferred}
        return replace(self, **formats) if formats else self

    @property
    def has_number_format(self) -> bool:
        """Whether `decimal` or `thousands` is set, so that neither is inferred."""
        return self.decimal is not None or self.thousands is not None

    @property
    def has_plain_numbers(self) -> bool:
        """Whether numbers have a decimal point and no thousands separator."""
        return self.decimal_separator == "." and self.thousands is None

    @property
    def decimal_separator(self) -> str:
        """The decimal separator, which is a period unless `decimal` is set."""
        return self.decimal or "."

    @property
    def null_tokens(self) -> list[tuple[str, str]]:
        """The entries of `missing` as `(column, lower-case token)`. The column is "" for a token of all columns."""
        entries = (entry.split("=", 1) if entry.find("=") > 0 else ["", entry] for entry in self.missing or ())
        return [(column, token.strip().lower()) for column, token in entries]

    @property
    def delimiter_char(self) -> str | None:
        """The delimiter, with an alias such as "tab" resolved to its character."""
        return self.delimiter and DELIMITER_ALIASES.get(self.delimiter.lower(), self.delimiter)

    @property
    def thousands_separator(self) -> str | None:
        """The thousands separator, with "space" resolved to its character."""
        return " " if self.thousands == "space" else self.thousands


@dataclass(frozen=True, kw_only=True)
class InferredReadOptions(ReadOptions):
    """Read options, together with those that the reader inferred from a table.

    A later table inherits the explicit options as they are. Its own rows determine the others, so `inferred` only
    settles what those rows leave ambiguous.
    """

    inferred: dict[str, Any] = field(hash=False)

    @override
    def get_inferred(self) -> Mapping[str, Any]:
        return self.inferred


def resolve_encoding(head: bytes, encoding: str | None = None) -> str:
    """Return the codec that the byte order mark at the start of `head` declares, or `encoding` if there is none."""
    declared_encoding = json.detect_encoding(head)  # the standard library's reader of byte order marks, for any text
    if declared_encoding in BYTE_ORDER_MARK_ENCODINGS:
        return declared_encoding
    return codecs.lookup(encoding or "utf-8").name.removesuffix("-sig")


def _is_text_encoding(name: str) -> bool:
    try:
        "a".encode(name)
    except LookupError, ValueError:
        return False
    return True


def parse_datetime(text: str, date_format: str) -> datetime:
    """Parse `text` with the strptime `date_format`. The year defaults to 1900, which strptime deprecates."""
    if YEAR_DIRECTIVE_PATTERN.search(date_format):
        return datetime.strptime(text, date_format)
    return datetime.strptime(f"{text};1900", f"{date_format};%Y")


def _is_date_format(date_format: str) -> bool:
    """Return whether `date_format` has a strptime directive, and can parse a date that it has formatted."""
    try:
        parse_datetime(datetime(2024, 12, 31, tzinfo=UTC).strftime(date_format), date_format)
    except ValueError, re.error:
        return False
    return "%" in date_format


def are_date_formats_ambiguous(formats: Iterable[str]) -> bool:
    """Return whether two of the strptime `formats` can parse the same text as different dates."""
    probe = datetime(2001, 2, 3)  # its year, month and day are each valid as any of the three
    for write_format, read_format in permutations(formats, 2):
        with suppress(ValueError):
            if parse_datetime(probe.strftime(write_format), read_format).date() != probe.date():
                return True
    return False
