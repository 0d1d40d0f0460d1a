"""The parameters of the commands that describe or transform a table, or export a result."""

from collections.abc import Iterator
from dataclasses import KW_ONLY, dataclass
from typing import override

from sparkred.errors import InputError
from sparkred.options.base import PathOrUri, declare_option
from sparkred.options.columns import RadiusOptions
from sparkred.options.commands.base import (
    AttributeSetOptions,
    Command,
    InMemoryInput,
    OverwriteOptions,
    TableCommand,
    TableOutputOptions,
    has_extension,
)
from sparkred.options.model import (
    SCORING_ONLY_OPTIONS,
    NeighborhoodOptions,
)
from sparkred.options.read import ReadOptions
from sparkred.options.runtime import RuntimeOptions


@dataclass(frozen=True, eq=False, repr=False)
class ApplyCommand(Command, RuntimeOptions, ReadOptions, TableOutputOptions):
    """Project a table onto the columns of a result, or bin it by saved cuts."""

    required_flags = ("output",)

    data: PathOrUri | InMemoryInput
    result: PathOrUri | InMemoryInput | None = declare_option(
        None, "The JSON file of a saved result, or a state. Default: the input table, if that is a state.", "PATH"
    )

    @override
    def validate_values(self) -> None:
        if self.result is None:
            raise InputError("--result is required. Pass a result, its saved JSON file, or a state.")


@dataclass(frozen=True, eq=False, repr=False)
class PredictCommand(ApplyCommand):
    """Append to each row the class that a rule list predicts."""

    _: KW_ONLY
    prefix: str | None = declare_option(None, "The prefix for the names of the four appended columns.", "TEXT")
    probability: str | None = declare_option(
        None, "The class whose probability the column `probability` gives. Default: the predicted class.", "CLASS"
    )


@dataclass(frozen=True, eq=False, repr=False)
class ReportCommand(Command, RuntimeOptions, OverwriteOptions):
    """Write an HTML report on a result or a state, or its table of columns as CSV."""

    result: PathOrUri | InMemoryInput
    output: PathOrUri = declare_option(
        "report.html", "The .html file to write, or a .csv file for the table that has a row for each column.", "FILE"
    )
    _: KW_ONLY
    evaluation: PathOrUri | InMemoryInput | None = declare_option(
        None, "A saved result of `evaluate` for the same label, whose scores are added to the report.", "FILE"
    )
    title: str | None = declare_option(None, "The title of the report. Default: derived from the label.", "TEXT")

    @override
    def validate_values(self) -> None:
        self.check_option("output", has_extension(self.output, "(html?|csv)"), "a file name that ends in .html or .csv")

    @override
    def iter_inapplicable_options(self) -> Iterator[tuple[str, str]]:
        if has_extension(self.output, "csv"):
            yield from ((name, "if --output is a .csv file") for name in ("evaluation", "title"))


@dataclass(frozen=True, eq=False, repr=False)
class DescribeCommand(TableCommand, RadiusOptions):
    """Show the inferred type and role of each column."""


@dataclass(frozen=True, eq=False, repr=False)
class RegionsCommand(TableCommand, TableOutputOptions, NeighborhoodOptions, RadiusOptions, AttributeSetOptions):
    """Find the neighborhood and region of each row, and the rows whose labels conflict."""

    _: KW_ONLY
    top: int | None = declare_option(
        None, "Use the K columns that `sparkred select --top K` selects, instead of --attributes.", "K"
    )

    @override
    def validate_values(self) -> None:
        self.check_minimum("top", 1)
        if self.top is not None and self.attributes is not None:
            raise InputError("--top and --attributes are mutually exclusive. Pass only one of them.")
        if self.label is None:
            raise InputError("`regions` requires a label column. Pass --label COL.")

    @override
    def iter_inapplicable_options(self) -> Iterator[tuple[str, str]]:
        yield "lambda_", "to neighborhoods, whose radius is --delta and is not derived from the data"
        yield from SCORING_ONLY_OPTIONS
        if self.attributes is not None:
            yield "keep", "together with --attributes, which names the complete set"


@dataclass(frozen=True, eq=False, repr=False)
class DiscretizeCommand(TableCommand, TableOutputOptions):
    """Split numeric attributes into bins that separate the classes."""

    @override
    def validate_values(self) -> None:
        if self.label is None:
            raise InputError("`discretize` requires a label column. Pass --label COL.")

    @override
    def iter_inapplicable_options(self) -> Iterator[tuple[str, str]]:
        yield from SCORING_ONLY_OPTIONS
        yield "keep", "to `discretize`, which drops no attribute"
