"""The results of `describe`, `regions`, `discretize`, `apply`, `predict` and `report`."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, override

from sparkred.options.base import IdColumns
from sparkred.results.base import CommandResult, ResultRecord, Timings
from sparkred.results.columns import AttributeInfo, build_excluded_columns_table
from sparkred.results.formatting import DisplaySection, DisplayTable, format_count, format_names, format_percent
from sparkred.results.reduce import describe_outvoted_and_excluded_rows

MAX_EXAMPLE_VALUES = 4
MAX_CLASSES_SHOWN = 30
MAX_BINS_SHOWN = 8


@dataclass(frozen=True)
class AttributeDescription(AttributeInfo):
    """An attribute with example values. It also has the fields of `AttributeInfo`.

    Attributes:
        stored_as: The Arrow type that the column was read as.
        categories: The number of distinct values, or None for a numeric attribute.
        examples: The first four categories, or the minimum and maximum of a numeric attribute.
    """

    stored_as: str
    categories: int | None
    examples: list[Any]


def _format_examples(attribute: AttributeDescription) -> str:
    """Format the range of a numeric `attribute`, or the category count and examples of a categorical one."""
    if attribute.categories is None:
        return " to ".join(f"{bound:.6g}" if isinstance(bound, float) else str(bound) for bound in attribute.examples)
    ellipsis = ", ..." if attribute.categories > MAX_EXAMPLE_VALUES else ""
    return f"{attribute.categories:,}: {format_names(attribute.examples)}{ellipsis}"


@dataclass(frozen=True, repr=False)
class DescribeResult(CommandResult):
    """The result of `describe`: the types, radii and classes that sparkred infers for a table.

    `to_pandas()` has one row for each attribute.

    Attributes:
        rows: The number of rows in the table.
        label: The name of the label column, or None if the table is unlabeled.
        labelled_rows: The number of rows that have a label.
        classes: The number of rows in each class. It is empty for a regression target.
        delta: The radius of the numeric attributes in scaled units, or None if there is no numeric attribute.
        attributes: The attributes, in the table's column order.
        left_out: For each column that is excluded from the attributes, the reason.
        seconds: The elapsed time.
    """

    rows: int
    label: str | None
    labelled_rows: int
    classes: dict[Any, int]
    delta: float | None
    attributes: list[AttributeDescription]
    left_out: dict[str, str]
    seconds: Timings

    @override
    def to_records(self) -> Sequence[ResultRecord]:
        return self.attributes

    @override
    def build_sections(self) -> list[DisplaySection]:
        rows = [
            [info.name, info.type, info.stored_as, info.missing, info.radius, _format_examples(info)]
            for info in self.attributes
        ]
        summary = f"The table has {format_count(self.rows, 'row')} and {format_count(len(rows), 'attribute')}."
        if self.delta is not None:
            summary += f" Delta is {self.delta:.4g}."
        return [
            summary,
            "" if self.label is None else self._describe_label(),
            DisplayTable("Attributes", ["name", "type", "read as", "missing", "radius", "values"], rows),
            build_excluded_columns_table(self.left_out),
        ]

    def _describe_label(self) -> str:
        if self.classes:
            class_sizes = [f"{name} ({row_count:,})" for name, row_count in self.classes.items()]
            description = f"has the classes {format_names(class_sizes, MAX_CLASSES_SHOWN)}"
        elif self.labelled_rows:
            description = "is a regression target"
        else:
            description = "has no values"
        unlabeled_rows = format_count(self.rows - self.labelled_rows, "row")
        return f"The label {self.label} {description}. It is missing in {unlabeled_rows}."


@dataclass(frozen=True)
class ClassRegions(ResultRecord):
    """The sizes of one class's approximations and regions.

    Attributes:
        label: The class.
        rows: The number of rows with this label.
        lower: The number of rows in the lower approximation.
        upper: The number of rows in the upper approximation.
        boundary: The number of rows that are in the upper approximation but not in the lower one.
        negative: The number of rows outside the upper approximation, not counting excluded rows.
        accuracy: `lower / upper`, or None if `upper` is 0.
    """

    label: Any
    rows: int
    lower: int
    upper: int
    boundary: int
    negative: int
    accuracy: float | None


@dataclass(frozen=True)
class ConflictingRow(ResultRecord):
    """A row that has neighbors of another class.

    Attributes:
        row: The row's id, or its 0-based position if the table has no id column.
        conflicts: The number of its neighbors that have another label.
    """

    row: Any
    conflicts: int


@dataclass(frozen=True, repr=False)
class RegionsResult(CommandResult):
    """The result of `regions`: the approximations of each class, and the region of each row.

    `to_pandas()` has one row for each class.

    Attributes:
        attributes: The attributes that define the neighborhoods.
        rows: The number of rows in the table.
        excluded_rows: The number of rows that are in no region, because they are unlabeled or have no value for any
            attribute.
        positive_rows: The size of the positive region, which is the union of all lower approximations.
        outvoted_rows: The number of rows that lie in the lower approximation of a class other than their own.
        dependency: `positive_rows` as a fraction of the rows that are not excluded.
        delta: The radius of the numeric attributes in scaled units, or None if there is no numeric attribute.
        classes: The approximations of each class.
        most_conflicts: The ten rows with the most neighbors of another class.
        output: The path that the per-row table was written to, or None.
        seconds: The elapsed time.
        table: One row for each input row. This field is not in the JSON. It is a pandas or Polars DataFrame if the
            input was one, a Spark DataFrame on the caller's session (a local checkpoint, which Spark Connect supports
            from 4.0), and otherwise an Arrow table. It is None if sparkred started the Spark session itself; pass
            `output` in that case. It has these columns:

            - `id`, or `row` (the 0-based position) if the table has no id column. A composite id has one column for
              each part, such as `id_shop` and `id_day`.
            - `label`: the row's label.
            - `region`: `positive`, `boundary` or `excluded`.
            - `neighbours`: the size of the neighborhood, including the row itself.
            - `conflicts`: the number of neighbors with another label.
            - `count_CLASS`: the number of neighbors in each class.
            - `lower`: the class whose lower approximation contains the row.
            - `upper`: the classes whose upper approximations contain the row. It is in the negative region of all
              other classes.
            - `outvoted`: whether `lower` is a class other than the row's label.
    """

    attributes: list[str]
    rows: int
    excluded_rows: int
    positive_rows: int
    outvoted_rows: int
    dependency: float
    delta: float | None
    classes: list[ClassRegions]
    most_conflicts: list[ConflictingRow]
    output: str | None
    seconds: Timings
    table: Any = field(repr=False)

    @override
    def to_records(self) -> Sequence[ResultRecord]:
        return self.classes

    @override
    def build_sections(self) -> list[DisplaySection]:
        count_fields = ["rows", "lower", "upper", "boundary", "negative"]
        class_rows = [
            [str(regions.label), *(regions[name] for name in count_fields), format_percent(regions.accuracy)]
            for regions in self.classes
        ]
        conflict_rows = [(format_names([conflict.row]), conflict.conflicts) for conflict in self.most_conflicts]
        if self.output:
            output_note = f"The region of every row was written to {self.output}."
        else:
            output_note = "Pass --output PATH to write the region of every row."
        return [
            f"Under {format_names(self.attributes)}, the positive region has {self.positive_rows:,} of "
            f"{format_count(self.rows - self.excluded_rows, 'row')}, so the dependency is "
            f"{format_percent(self.dependency)}. "
            + describe_outvoted_and_excluded_rows(self.outvoted_rows, self.excluded_rows),
            DisplayTable("Approximations", ["class", *count_fields, "accuracy"], class_rows),
            DisplayTable("Rows with the most conflicts", ["row", "neighbors of another class"], conflict_rows),
            output_note,
        ]


@dataclass(frozen=True, repr=False)
class DiscretizeResult(CommandResult):
    """The result of `discretize`: the cut points of each numeric attribute.

    `cuts` and `bins` may be edited in a saved result before it is passed to `apply`. `to_pandas()` has one row for
    each numeric attribute.

    Attributes:
        cuts: The ascending cut points of each numeric attribute. A date or timestamp is in days since 1970.
        bins: The bin names of each numeric attribute, such as `(-inf, 40]`: one for the values up to each cut point,
            and one for the values above the last.
        unchanged: The other columns of the table, which are not binned.
        rows: The number of rows in the table.
        labelled_rows: The number of rows that have a label. Only these determine the cut points.
        label: The name of the label column.
        id: The name of the id column, a list of names for a composite id, or None.
        left_out: For each column that is excluded from the attributes, the reason.
        options: The options that differ from their defaults.
        read_options: The read options that differ from their defaults.
        output: The path that the binned table was written to, or None.
        seconds: The elapsed time.
        types: The Arrow type name of each numeric attribute.
        units: The unit, such as `%` or `kg`, of each numeric attribute that was parsed from text to numbers.
    """

    cuts: dict[str, list[float]]
    bins: dict[str, list[str]]
    unchanged: list[str]
    rows: int
    labelled_rows: int
    label: str | None
    id: IdColumns | None
    left_out: dict[str, str]
    options: dict[str, Any]
    read_options: dict[str, Any]
    output: str | None
    seconds: Timings = field(default_factory=Timings)
    types: dict[str, str] = field(default_factory=dict)
    units: dict[str, str] = field(default_factory=dict)

    @override
    def to_records(self) -> Sequence[dict[str, Any]]:
        return [{"attribute": name, "cuts": cuts, "bins": self.bins[name]} for name, cuts in self.cuts.items()]

    @override
    def build_sections(self) -> list[DisplaySection]:
        rows = [
            (name, len(bins), format_names(bins, MAX_BINS_SHOWN)) for name, bins in self.bins.items() if self.cuts[name]
        ]
        title = f"Bins, computed from {format_count(self.labelled_rows, 'labeled row')}"
        sections: list[DisplaySection] = [DisplayTable(title, ["attribute", "bins", ""], rows)]
        uncut_attributes = [name for name, cuts in self.cuts.items() if not cuts]
        if uncut_attributes:
            sections.append(
                "These attributes have one bin, because no cut meets the MDL criterion: "
                f"{format_names(uncut_attributes)}."
            )
        sections.append(build_excluded_columns_table(self.left_out))
        if self.output:
            sections.append(f"Wrote {format_count(self.rows, 'row')} to {self.output}.")
        sections.append(self.seconds.format_summary())
        return sections


@dataclass(frozen=True, repr=False)
class ApplyResult(CommandResult):
    """The result of `apply` or `predict` with `output`: a summary of the table that was written.

    Attributes:
        columns: The names of the columns that were written.
        rows: The number of rows that were written.
        output: The path of the table.
        seconds: The elapsed time.
        guarded_cells: The number of values that were prefixed with an apostrophe, because a spreadsheet would
            otherwise evaluate them as formulas.
        unseen: For each categorical column that the rules of `predict` test, the fraction of the rows whose category
            the training table did not have. It is None if the result does not record all categories of the column.
        output_version: The version of the Delta table that was committed, or None for another format.
    """

    columns: list[str]
    rows: int
    output: str
    seconds: Timings = field(default_factory=Timings)
    guarded_cells: int = 0
    unseen: dict[str, float | None] = field(default_factory=dict)
    output_version: int | None = None

    @override
    def build_sections(self) -> list[DisplaySection]:
        unseen_rows = [
            (name, "unknown" if fraction is None else format_percent(fraction))
            for name, fraction in self.unseen.items()
        ]
        target = self.output if self.output_version is None else f"version {self.output_version} of {self.output}"
        return [
            f"Wrote {format_count(self.rows, 'row')} to {target}, with the columns {format_names(self.columns)}.",
            DisplayTable("Rows with a category that the training table did not have", ["column", "rows"], unseen_rows),
        ]


@dataclass(frozen=True, repr=False)
class ReportResult(CommandResult):
    """The result of `report`: a summary of the file that was written.

    Attributes:
        output: The path of the file.
        bytes_written: The size of the file.
        seconds: The elapsed time.
    """

    output: str
    bytes_written: int
    seconds: Timings

    @override
    def build_sections(self) -> list[DisplaySection]:
        size = format_count(self.bytes_written, "byte")
        return [f"Wrote {self.output} ({size})."]
