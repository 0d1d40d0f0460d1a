"""Format values, and render paragraphs and tables as escaped text or HTML."""

import html
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

MAX_NAMES_SHOWN = 30
SECONDS_PER_MINUTE = 60
SECONDS_PER_HOUR = 3600
MIN_PERCENT_DECIMALS = 2
MAX_PERCENT_DECIMALS = 13
TRUNCATION_TOLERANCE = 1e-6  # in units of the last digit; without it, 0.29 would be truncated to 28.99%


@dataclass(frozen=True)
class DisplayTable:
    """A table in the printed form of a result.

    Attributes:
        title: The line above the table.
        columns: The column headers.
        rows: The values of each row. A table without rows is not rendered.
    """

    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[Any]]


DisplaySection = str | DisplayTable  # a paragraph or a table; empty sections are not rendered


def _format_name(value: Any) -> str:
    """Convert `value` to a string. A composite id is formatted as a tuple of its parts."""
    if isinstance(value, list | tuple):
        return str(tuple(part if isinstance(part, int | float) else str(part) for part in value))
    return str(value)


def format_names(items: Iterable[Any], limit: int | None = MAX_NAMES_SHOWN) -> str:
    """Join the first `limit` of `items` with commas, and count the rest. A `limit` of None shows all items."""
    names = [_format_name(item) for item in items]
    if not names:
        return "none"
    text = ", ".join(names[:limit])
    if limit and len(names) > limit:
        text += f" and {len(names) - limit:,} more"
    return text


def format_count(count: int, noun: str) -> str:
    """Format `count` followed by `noun`, which is pluralized unless `count` is 1."""
    if count == 1:
        return f"{count:,} {noun}"
    suffix = "es" if noun.endswith("s") else "s"
    return f"{count:,} {noun}{suffix}"


def format_cost(cost: float) -> str:
    """Format `cost` with thousands separators, and without the rounding error of a sum of floats."""
    return f"{cost:,.12g}"


def format_duration(seconds: float) -> str:
    """Format `seconds` in hours, minutes or seconds. The shortest duration shown is one second."""
    if seconds > 2 * SECONDS_PER_HOUR:
        return f"{seconds / SECONDS_PER_HOUR:,.1f} h"
    if seconds > 2 * SECONDS_PER_MINUTE:
        return f"{seconds / SECONDS_PER_MINUTE:.0f} min"
    return f"{max(1, seconds):.0f} s"


def format_percent(fraction: float | None) -> str:
    """Format `fraction` as a percentage, rounded down so that a value below 1 is never shown as 100%."""
    if fraction is None:
        return "-"
    if fraction >= 1:
        return "100%"
    # Add decimals until the distance from 100% has two significant digits.
    decimals = MIN_PERCENT_DECIMALS
    while decimals < MAX_PERCENT_DECIMALS and (1 - fraction) * 10 ** (decimals + 2) < 10:
        decimals += 1
    truncated_percent = int(fraction * 10 ** (decimals + 2) + TRUNCATION_TOLERANCE) / 10**decimals
    return f"{truncated_percent:.{decimals}f}%"


def _format_table_value(value: Any) -> str:
    if value is None:
        return "-"
    if isinstance(value, bool) or not isinstance(value, int | float):
        return str(value)
    return f"{value:,}" if isinstance(value, int) else f"{value:.6g}"


def _escape_control_characters(text: str) -> str:
    """Replace control characters in `text` with escape sequences, so that input data cannot control the terminal."""
    return "".join(ascii(char)[1:-1] if unicodedata.category(char) == "Cc" else char for char in text)


def _measure_display_width(text: str) -> int:
    """Count the terminal columns of `text`: two for a wide East Asian character, and none for a combining one."""
    width = 0
    for char in text:
        if unicodedata.east_asian_width(char) in ("W", "F"):
            width += 2
        elif not unicodedata.combining(char):
            width += 1
    return width


def _pad_text(text: str, width: int, align_right: bool) -> str:
    padding = " " * (width - _measure_display_width(text))
    return padding + text if align_right else text + padding


def _render_text_table(table: DisplayTable) -> str:
    """Render `table` with aligned columns. A column that contains a number is right-aligned."""
    text_rows = [
        [_escape_control_characters(_format_table_value(value)) for value in row]
        for row in (table.columns, *table.rows)
    ]
    widths = [max(map(_measure_display_width, column)) for column in zip(*text_rows, strict=True)]
    is_numeric = [any(isinstance(value, int | float) for value in column) for column in zip(*table.rows, strict=True)]
    lines = []
    for row in text_rows:
        padded_values = [_pad_text(text, widths[index], is_numeric[index]) for index, text in enumerate(row)]
        lines.append("  " + "  ".join(padded_values).rstrip())
    return "\n".join(["", _escape_control_characters(table.title), *lines, ""])


def _drop_empty_sections(sections: Sequence[DisplaySection]) -> list[DisplaySection]:
    return [section for section in sections if (section.rows if isinstance(section, DisplayTable) else section)]


def render_text(sections: Sequence[DisplaySection]) -> str:
    """Render `sections` for a terminal, with one blank line before and after each table."""
    blocks = [
        _render_text_table(section) if isinstance(section, DisplayTable) else _escape_control_characters(section)
        for section in _drop_empty_sections(sections)
    ]
    return "\n".join(blocks).replace("\n\n\n", "\n\n").strip("\n")


def _render_html_row(tag: str, values: Sequence[Any]) -> str:
    elements = "".join(f"<{tag}>{html.escape(_format_table_value(value))}</{tag}>" for value in values)
    return f"<tr>{elements}</tr>"


def _render_html_table(table: DisplayTable) -> str:
    header = _render_html_row("th", table.columns)
    body = "".join(_render_html_row("td", row) for row in table.rows)
    return f"<p><b>{html.escape(table.title)}</b></p><table><thead>{header}</thead>{body}</table>"


def render_html(sections: Sequence[DisplaySection]) -> str:
    """Render `sections` as an HTML fragment for a notebook."""
    elements = [
        _render_html_table(section) if isinstance(section, DisplayTable) else f"<p>{html.escape(section)}</p>"
        for section in _drop_empty_sections(sections)
    ]
    # These classes prevent MathJax from reading a `$` in a column name as the start of a formula.
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(elements)}</div>'
