"""Quote identifiers and format literals for each SQL dialect, so that names and values stay text."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from sparkred.errors import InputError
from sparkred.induction.prediction import from_rule_values
from sparkred.io.types import STRING

# Control characters and no-break spaces are invisible, and a database setting decides whether a backslash is an escape.
UNSAFE_CHARACTERS = r"[\x00-\x1f\x7f-\xa0\\]"
MAX_EXACT_FLOAT32_INTEGER = 2**24


@dataclass(frozen=True)
class SqlDialect:
    """The syntax of one database. Each template has one `{}` for its operand.

    Attributes:
        name: The database's name, for error messages.
        identifier_quote: The character that encloses a column name.
        unsafe_pattern: A pattern with one group for the characters that a string literal must not contain.
        text_template: Converts a value of any type to text that is compared by code point, whatever its collation.
        trim_function: The function that removes its second argument's characters from both ends of its first.
        is_nan_template: Tests a number of any type for NaN.
        double_template: Gives a number in exponent notation the type float64.
        double_type: The name of that type.
        instant_keyword: The type of a timestamp with a time zone.
        local_time_keyword: The type of a timestamp without one.
        substitutes_variables: Whether `${...}` is replaced by a variable, even inside quotes.
        supports_nul: Whether text can contain the character NUL.
    """

    name: str
    identifier_quote: str = '"'
    unsafe_pattern: str = f"({UNSAFE_CHARACTERS})"
    text_template: str = 'CAST({} AS TEXT) COLLATE "C"'
    trim_function: str = "btrim"
    is_nan_template: str = "isnan({})"
    double_template: str = "{}"
    double_type: str = "FLOAT8"
    instant_keyword: str = "TIMESTAMPTZ"
    local_time_keyword: str = "TIMESTAMP"
    substitutes_variables: bool = False
    supports_nul: bool = True

    def quote_identifier(self, name: str) -> str:
        """Quote the column `name`. Raise `InputError` if the dialect cannot express it."""
        if self.substitutes_variables and "${" in name:
            raise InputError(
                f"{self.name} cannot reference the column {name!r}, because it substitutes ${{...}} as a variable. "
                "Rename the column."
            )
        quote = self.identifier_quote
        return quote + name.replace(quote, quote + quote) + quote

    def quote_string(self, text: str) -> str:
        """Return a string expression for `text`, in which each unsafe character is a call to `chr`."""
        if "\0" in text and not self.supports_nul:
            raise InputError(
                f"The rules contain the value {text!r}, but {self.name} text cannot contain a NUL character. "
                "Remove it from the table, and learn the rules again."
            )
        terms = []
        for index, segment in enumerate(re.split(self.unsafe_pattern, text)):
            if index % 2:  # `split` returns the captured separators at the odd indices
                terms.append(f"chr({ord(segment)})")
            elif segment:
                terms.append("'" + segment.replace("'", "''") + "'")
        return " || ".join(terms) or "''"

    def format_literal(self, value: Any, data_type: pa.DataType, is_threshold: bool = False) -> str:
        """Format a rule's `value` for a column of `data_type`. `is_threshold` marks the bound of a range."""
        if value is None:
            return "NULL"
        if data_type == pa.bool_():
            return "TRUE" if value else "FALSE"
        if data_type == STRING:
            return self.quote_string(str(value))
        if pa.types.is_temporal(data_type):
            return self._format_temporal_literal(value, data_type)
        number = float(value)
        allows_integer_literal = abs(number) < MAX_EXACT_FLOAT32_INTEGER if is_threshold else data_type != pa.float64()
        if number.is_integer() and allows_integer_literal:
            return str(int(value))
        if math.isinf(number):
            return f"CAST('{number}' AS {self.double_type})"
        literal = repr(number)
        # Without an exponent, it would be a DECIMAL.
        return self.double_template.format(literal if "e" in literal else f"{literal}e0")

    def _format_temporal_literal(self, value: Any, data_type: pa.DataType) -> str:
        scalar = from_rule_values([value], data_type)[0]
        if pa.types.is_duration(data_type):
            return f"INTERVAL '{scalar.value} microseconds'"
        if pa.types.is_date(data_type):
            keyword = "DATE"
        else:
            keyword = self.instant_keyword if data_type.tz else self.local_time_keyword
        return f"{keyword} '{scalar.as_py()}'"


def format_membership(operand: str, literals: Sequence[str]) -> str:
    """Return a predicate that is true if `operand` equals one of `literals`."""
    return f"{operand} = {literals[0]}" if len(literals) == 1 else f"{operand} IN ({', '.join(literals)})"


SQL_DIALECTS = {
    "spark": SqlDialect(
        "Spark SQL",
        identifier_quote="`",
        unsafe_pattern=rf"({UNSAFE_CHARACTERS}|'|\$(?=\{{))",  # Spark 4.0 reads '' as two adjacent literals
        text_template="CAST({} AS STRING)",
        double_type="DOUBLE",
        instant_keyword="TIMESTAMP",
        local_time_keyword="TIMESTAMP_NTZ",
        substitutes_variables=True,
    ),
    "duckdb": SqlDialect("DuckDB", trim_function="trim"),
    "postgresql": SqlDialect(
        "PostgreSQL", is_nan_template="{} = 'NaN'::FLOAT8", double_template="{}::FLOAT8", supports_nul=False
    ),
}
