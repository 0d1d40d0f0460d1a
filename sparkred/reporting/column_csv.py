"""Render a result's table of columns as CSV."""

import codecs

import pyarrow as pa

from sparkred.errors import InputError
from sparkred.io.formats.writers import write_delimited
from sparkred.results.base import CommandResult
from sparkred.results.column_table import ColumnListResult


def render_column_csv(result: CommandResult) -> bytes:
    """Render `result.columns` as UTF-8 CSV, with formulas escaped. Raise `InputError` if it has no such table."""
    if not isinstance(result, ColumnListResult):
        raise InputError(
            f"A {type(result).__name__} has no table of columns to write as CSV. Pass a result of `reduce` or "
            "`select`, or its state."
        )
    table = pa.Table.from_pylist([entry.to_dict() for entry in result.columns])
    sink = pa.BufferOutputStream()
    write_delimited(sink, table.schema, [table], ",", raw=False)
    content: bytes = sink.getvalue().to_pybytes()
    # Without a byte order mark, Excel decodes the file in the system's code page.
    return content if content.isascii() else codecs.BOM_UTF8 + content
