"""The base classes of the commands, and the option groups that several commands have in common."""

import os
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import InitVar, dataclass, fields
from typing import Any, ClassVar, Protocol, Self, get_args, override

from sparkred.options.base import NameList, OptionGroup, PathOrUri, declare_option
from sparkred.options.columns import ColumnOptions
from sparkred.options.drift import DriftOptions
from sparkred.options.read import ReadOptions
from sparkred.options.runtime import RuntimeOptions

POSITIONAL_ARGUMENT_HELP = {
    "data": "The path or URI of the input table: a file, a directory of files, a Delta or Iceberg table, or a state.",
    "state": "The directory of a state, as a path or an s3:// or hdfs:// URI.",
    "result": "The JSON file of a saved result of `reduce`, `select`, `rules` or `evaluate`, or a state.",
    "version": "The number of a version, as listed by `sparkred history`.",
}


def has_extension(path: PathOrUri | None, extension_pattern: str) -> bool:
    """Return whether `path`, without any URI query, ends in a dot and the regular expression `extension_pattern`."""
    return bool(re.search(rf"(?i)\.{extension_pattern}(\?\w+=.*)?$", str(path)))


class InMemoryInput(Protocol):
    """An object passed instead of a path: a pandas, Polars, Arrow, NumPy or Spark table, or a result."""


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Command(OptionGroup):
    """The validated arguments of one call. A field not made by `declare_option` is a positional argument.

    The docstring of each concrete command is its one-line summary in `sparkred --help`.
    """

    required_flags: ClassVar[tuple[str, ...]] = ()  # options that only Python callers may omit
    _explicit_keywords: ClassVar[frozenset[str]]
    explicit_keywords: InitVar[Collection[str]] = ()  # an InitVar, so that it is not listed among the options

    def __post_init__(self, explicit_keywords: Collection[str]) -> None:
        object.__setattr__(self, "_explicit_keywords", frozenset(explicit_keywords))
        super().__post_init__()

    @classmethod
    def from_arguments(cls, *arguments: Any, inherited: Mapping[str, Any] | None = None, **keywords: Any) -> Self:
        """Validate the caller's `arguments` and `keywords`, and reject options that have no effect on this command.

        `inherited` has values from a state, which override `keywords` and are never rejected: a command that has no
        use for the state's weight column must still exclude it from the attributes.
        """
        command = cls(*arguments, **keywords, explicit_keywords=keywords.keys())
        command.reject_inapplicable_options()
        if inherited:
            return cls(*arguments, **{**keywords, **inherited}, explicit_keywords=keywords.keys())
        return command

    @classmethod
    def get_path_parameters(cls) -> list[str]:
        """Return the names of the parameters that accept a path or URI."""
        return [field.name for field in fields(cls) if os.PathLike[str] in get_args(field.type)]

    @classmethod
    def get_table_parameters(cls) -> list[str]:
        """Return the names of the parameters that accept an input table, shown as DATA in `--help`."""
        return [field.name for field in fields(cls) if field.metadata.get("metavar", field.name.upper()) == "DATA"]

    def get_explicit_values(self, group: type[OptionGroup]) -> dict[str, Any]:
        """Return the options of `group` that reached `from_arguments` as keywords, even at their default values.

        The public function must default these options to `UNSET`, or all of them count as passed.
        """
        return {name: getattr(self, name) for name in group.get_field_names() if name in self._explicit_keywords}


@dataclass(frozen=True, eq=False, repr=False)
class TableCommand(Command, RuntimeOptions, ReadOptions, ColumnOptions):
    """A command that reads one table and assigns roles to its columns."""

    data: PathOrUri | InMemoryInput


@dataclass(frozen=True, eq=False, repr=False)
class StateCommand(Command):
    """A command that operates on an existing state."""

    state: PathOrUri


@dataclass(frozen=True, kw_only=True)
class NewStateOptions(DriftOptions):
    """Options that store the rows and the result of a search as a new state."""

    state: PathOrUri | None = declare_option(
        None,
        "Create a state in this directory, with the rows and the result, for later calls of `update`. Requires --id. "
        "An existing state is never overwritten.",
        "DIR",
    )
    store: NameList = declare_option(
        (),
        "The columns that the state stores although they are not attributes, such as a load date for "
        "`sparkred update --expire`.",
        "COLS",
    )

    @override
    def iter_inapplicable_options(self) -> Iterator[tuple[str, str]]:
        if self.state is None:
            for name in ("store", *DriftOptions.get_field_names()):
                yield name, "without --state"


@dataclass(frozen=True, kw_only=True)
class DryRunOptions(OptionGroup):
    """The option that replaces a search with an estimate of its cost."""

    dry_run: bool = declare_option(
        False,
        "Only profile the table, estimate the time and memory of the search, and name any option that would reduce "
        "them. A long reduct search prints the same estimate before it starts.",
    )


@dataclass(frozen=True, kw_only=True)
class AttributeSetOptions(OptionGroup):
    """The option that names the set of attributes to examine."""

    attributes: NameList | None = declare_option(None, "The set of attributes to examine.", "COLS")


@dataclass(frozen=True, kw_only=True)
class OverwriteOptions(OptionGroup):
    """The option that permits replacing an existing output."""

    overwrite: bool = declare_option(False, "Replace the output if it exists. An input is never replaced.")


@dataclass(frozen=True, kw_only=True)
class TableOutputOptions(OverwriteOptions):
    """Options for writing an output table."""

    output: PathOrUri | None = declare_option(
        None, "Write the table to this .parquet, .csv, .tsv or .jsonl file, Parquet directory or Delta table.", "PATH"
    )
    output_format: str | None = declare_option(
        None,
        "The format of --output. A Delta table is written in one commit, and keeps its history with --overwrite. "
        "Default: the format of the suffix, or a Parquet directory without one.",
        choices=["parquet", "delta"],
    )
    partition_by: NameList | None = declare_option(
        None,
        "Write a Parquet or Delta output with a subdirectory for each value of these columns. `apply` copies them even "
        "if they are not selected. Default: the partition columns of the Delta table that is replaced, if any.",
        "COLS",
    )
    raw: bool = declare_option(
        False,
        "Do not escape formulas in a .csv or .tsv output. By default, text that a spreadsheet would run as a formula "
        "is prefixed with an apostrophe, and a notice counts those values. Negative numbers are never escaped.",
    )

    @override
    def iter_inapplicable_options(self) -> Iterator[tuple[str, str]]:
        if self.output is None:
            for name in ("overwrite", "output_format", "partition_by"):
                yield name, "without --output"
        if has_extension(self.output, r"([ct]sv|jsonl|ndjson)(\.\w+)?"):
            for name in ("output_format", "partition_by"):
                yield name, "if --output is a .csv, .tsv or .jsonl file"
        if not has_extension(self.output, r"[ct]sv(\.\w+)?"):
            yield "raw", "unless --output is a .csv or .tsv file"
