"""Format names, numbers and options for the report."""

from typing import Any

from sparkred.options.base import format_flag
from sparkred.options.methods import REDUCT_METHODS, SELECT_METHOD
from sparkred.results.formatting import format_names, render_text

METHOD_DESCRIPTIONS = {name: method.description for name, method in REDUCT_METHODS.items()} | {
    SELECT_METHOD: "Feature selection: the columns that jointly predict the label best.",
    "rules": "If-then rules, with exact counts over the whole table.",
}
FRACTION_RESOLUTION = 0.001


def escape_control_characters(value: Any) -> str:
    """Convert `value` to a string with escape sequences for control characters, as in terminal output.

    This does not escape HTML. The template engine does that.
    """
    return render_text([format_names([value])])


def format_fraction(fraction: float) -> str:
    """Format `fraction` as a percentage with at most one decimal, without rounding it to 0% or 100%."""
    if 0 < fraction < FRACTION_RESOLUTION:
        return "<0.1%"
    if 1 - FRACTION_RESOLUTION < fraction < 1:
        return ">99.9%"
    return f"{fraction:.1%}".replace(".0%", "%")


def format_cli_flags(options: dict[str, Any]) -> str:
    """Format `options` as command-line flags, such as `--top 3 --keep a,b`, omitting those that are None."""
    arguments = []
    for name, value in options.items():
        if value is None:
            continue
        arguments.append(format_flag(name))
        if name == "costs":  # the result stores the contents of the file, which the table of columns shows
            arguments.append("FILE")
        elif isinstance(value, list):
            arguments.append(",".join(map(str, value)))
        elif value is not True:
            arguments.append(str(value))
    return " ".join(arguments)
