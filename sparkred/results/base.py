"""The base classes of all results, which convert them to text, JSON, HTML and pandas."""

import dataclasses
import datetime
import json
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import sparkred
from sparkred.errors import InputError
from sparkred.options.keywords import format_for_caller
from sparkred.results.formatting import DisplaySection, render_html, render_text

if TYPE_CHECKING:
    import pandas
    from matplotlib.axes import Axes


def to_json_value(value: Any) -> Any:
    """Convert `value` recursively to types that JSON supports.

    Dates and times become ISO 8601 strings. Other unsupported values, including infinity and NaN, become `str(value)`.
    """
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, float) and math.isfinite(value):
        return value
    if isinstance(value, ResultRecord):
        return value.to_dict()
    if isinstance(value, Mapping):
        return {str(key): to_json_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_json_value(item) for item in value]
    if isinstance(value, datetime.date):
        return value.isoformat()
    return str(value)


@dataclasses.dataclass(frozen=True)
class ResultRecord:
    """An immutable record whose fields can be read as attributes or as keys.

    `record.rows` and `record["rows"]` are equivalent, so the same code works on a result and on its parsed JSON.
    """

    def __getitem__(self, name: str) -> Any:
        if not (isinstance(name, str) and hasattr(self, name)):
            raise KeyError(name)
        return getattr(self, name)

    def __iter__(self) -> Iterator[str]:
        """Iterate over the JSON keys. This also implements `name in record`."""
        return (field.name for field in dataclasses.fields(self) if field.repr)

    def to_dict(self) -> dict[str, Any]:
        """Convert the record to a dict of JSON-compatible values.

        Returns:
            The fields by name, except those that are declared with `repr=False`, such as tables.
        """
        return {name: to_json_value(getattr(self, name)) for name in self}

    def to_stored_dict(self) -> dict[str, Any]:
        """Convert the record like `to_dict`, but without the keys that are derived from its fields."""
        return {name: to_json_value(getattr(self, name)) for name in ResultRecord.__iter__(self)}


@dataclasses.dataclass(frozen=True)
class Timings(ResultRecord):
    """The elapsed time of a command.

    Attributes:
        search: The seconds spent in the search, excluding startup, reading, encoding and loading kernels.
        total: The seconds from the call to the result.
        phases: The seconds spent in each phase, such as `read`, `search` and `commit`. No time is in two phases.
    """

    search: float = 0.0
    total: float = 0.0
    phases: dict[str, float] = dataclasses.field(default_factory=dict, compare=False)

    def format_summary(self) -> str:
        """Return the sentence that ends the printed form of a result."""
        return f"The search took {self.search:.2f} s, and the whole command took {self.total:.2f} s."


# Subclasses must also pass `repr=False`, or `dataclass` replaces the `__repr__` below with a list of fields.
@dataclasses.dataclass(frozen=True, repr=False)
class CommandResult(ResultRecord):
    """The return value of a public function. It displays as text in a terminal, and as HTML in a notebook."""

    @property
    def exit_code(self) -> int:
        """The exit code of the command that produced this result."""
        return 0

    def build_sections(self) -> list[DisplaySection]:
        """Build the paragraphs and tables of the printed form."""
        raise NotImplementedError

    def to_records(self) -> Sequence[ResultRecord | Mapping[str, Any]]:
        """Return the rows of `to_pandas`."""
        return [self]

    def to_json(self) -> str:
        """Serialize the result.

        Returns:
            The JSON object that `--json` prints and `--save` writes.
        """
        return json.dumps(self.to_dict(), allow_nan=False)

    # The return types are quoted because `inspect.signature` would evaluate the names.
    def to_pandas(self, field: str | None = None) -> "pandas.DataFrame":  # noqa: UP037
        """Convert a list of the result to a DataFrame.

        Args:
            field: The name of a list of records, such as `columns` or `tradeoff`. The default is the result's main
                list, such as its steps or rules.

        Returns:
            One row for each item, or a single row if the result has no main list. The names of nested fields are
            joined with `_`, as in `chosen_accuracy`.

        Raises:
            InputError: `field` is not a list of records.
        """
        import pandas

        records: Any = self.to_records() if field is None else getattr(self, field, None)
        if field is not None and not (isinstance(records, list) and all(map(dataclasses.is_dataclass, records))):
            raise InputError(
                f"{type(self).__name__} has no list of records named {field!r}. Check the name of the field."
            )
        return pandas.json_normalize([to_json_value(record) for record in records], sep="_")

    def plot(self) -> "Axes":  # noqa: UP037
        """Draw the main chart of a result of `reduce`, `select` or `evaluate`. It is a shortcut for `sparkred.plot`."""
        return sparkred.plot(self)  # imported on first use, so this layer loads neither `reporting` nor matplotlib

    def __repr__(self) -> str:
        return render_text([_convert_option_names(section) for section in self.build_sections()])

    def _repr_html_(self) -> str:
        return render_html([_convert_option_names(section) for section in self.build_sections()])


def _convert_option_names(section: DisplaySection) -> DisplaySection:
    """Return `section` with the options in its text spelled as the caller writes them: as flags or as keywords."""
    if isinstance(section, str):
        return format_for_caller(section)
    # Only a table's reasons name options. Its other columns contain the user's data, which must stay as it is.
    rows = [
        [
            format_for_caller(value) if header == "reason" else value
            for header, value in zip(section.columns, row, strict=True)
        ]
        for row in section.rows
    ]
    return dataclasses.replace(section, title=format_for_caller(section.title), rows=rows)
