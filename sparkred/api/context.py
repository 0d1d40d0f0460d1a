"""The engine, the timer and the input table of one running command."""

import dataclasses
import time
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from typing import Any

from sparkred.engine.base import Engine
from sparkred.engine.factory import create_engine
from sparkred.errors import InputError
from sparkred.io.column_names import find_column
from sparkred.io.dataset import Dataset
from sparkred.io.formats.dataframes import to_spark_dataframe_or_none
from sparkred.io.reader import open_dataset
from sparkred.io.string_validation import validate_string_columns
from sparkred.options.columns import ColumnOptions, RadiusOptions
from sparkred.options.commands import NewStateOptions, TableCommand
from sparkred.options.read import ReadOptions
from sparkred.options.runtime import RuntimeOptions
from sparkred.phases import measure_phase_seconds, track_phase
from sparkred.preprocessing.encoder import EncodedTable, profile_and_encode
from sparkred.preprocessing.profile import Profile, profile_table, raise_if_read_problems
from sparkred.preprocessing.roles import ColumnRoles, assign_roles
from sparkred.results.base import Timings


@dataclass(frozen=True)
class CommandContext:
    """The engine of a running command, and the `time.perf_counter` value at which the command started."""

    engine: Engine
    start_time: float

    def measure_timings(self, search_seconds: float = 0.0) -> Timings:
        """Return the timings of a result: `search_seconds`, the time since the command started, and its phases."""
        return Timings(search_seconds, time.perf_counter() - self.start_time, measure_phase_seconds())

    @track_phase("read")
    def open_input(
        self, command: TableCommand, time_column: str | None = None, read_options: ReadOptions | None = None
    ) -> tuple[Dataset, ColumnRoles]:
        """Open and validate the table of `command`, and assign a role to each column.

        The columns that the roles require are cached, and so is `time_column`, even if it is ignored.
        `read_options`, if any, replaces those of `command`.
        """
        passthrough_patterns = command.store if isinstance(command, NewStateOptions) else ()
        column_options = command.extract_options(ColumnOptions)  # unlike `command`, these can be pickled
        dataset = open_dataset(
            command.data,
            read_options or command.extract_options(ReadOptions),
            self.engine,
            id_columns=[name for name in (command.id, command.group) if name is not None],
            label_column=command.label,
            categorical_columns=command.categorical,
            numeric_columns=command.numeric,
            unvalidated_columns=command.ignore,
            list_used_columns=partial(_list_used_columns, column_options, passthrough_patterns, time_column),
            defers_errors=True,
        )
        roles = assign_roles(dataset, command, passthrough_patterns)
        if isinstance(command, NewStateOptions) and command.state is not None:
            from sparkred.state.feeds.change_feed import warn_of_delete_markers

            warn_of_delete_markers(dataset, self.engine)
        dataset = dataset.cache_columns(self.engine, _list_required_columns(dataset, roles, time_column))
        if isinstance(command.data, Dataset):  # the rows of a state, which were validated when they were stored
            roles = dataclasses.replace(roles, is_stored=True)
        else:
            inferred_columns = [name for name in roles.candidates if name not in roles.forced]
            validate_string_columns(dataset, inferred_columns, roles.label, self.engine)
        raise_if_read_problems(dataset, roles, command if isinstance(command, RadiusOptions) else None, self.engine)
        return dataset, roles

    def profile_input(
        self, command: TableCommand, radius_options: RadiusOptions, allow_regression: bool = False
    ) -> tuple[Dataset, Profile]:
        """Open the table of `command`, and profile it with `radius_options` without encoding it, for a dry run."""
        dataset, roles = self.open_input(command)
        profile = profile_table(dataset, roles, radius_options, self.engine, allow_regression)
        return dataset, profile.require_attributes(dataset.name)

    def encode_input(self, command: TableCommand, radius_options: RadiusOptions) -> tuple[EncodedTable, ColumnRoles]:
        """Open the table of `command`, and encode it for pair counting with `radius_options`."""
        dataset, roles = self.open_input(command)
        return profile_and_encode(dataset, roles, radius_options, self.engine), roles


def _list_required_columns(dataset: Dataset, roles: ColumnRoles, time_column: str | None) -> list[str]:
    """Return the columns of `dataset` that `roles` require, and the one that `time_column` denotes, if any."""
    time_columns = [] if time_column is None else [find_column(time_column, dataset.schema.names, "--time")]
    return list(dict.fromkeys([*roles.required_columns, *time_columns]))


def _list_used_columns(
    options: ColumnOptions, passthrough_patterns: Collection[str], time_column: str | None, dataset: Dataset
) -> list[str]:
    """Return the required columns of `dataset`, and those that `warn_of_delete_markers` reads even if ignored."""
    from sparkred.state.feeds.change_feed import DMS_OPERATION_COLUMN, find_operation_column

    roles = assign_roles(dataset, options, passthrough_patterns)
    operation_column = find_operation_column(dataset.schema.names) or DMS_OPERATION_COLUMN
    return [*_list_required_columns(dataset, roles, time_column), operation_column]


@contextmanager
def open_context(options: RuntimeOptions, *tables: Any) -> Iterator[CommandContext]:
    """Start the engine that `options` select, and close it on exit.

    If one of `tables` is a Spark DataFrame, the engine runs on its session.
    """
    start_time = time.perf_counter()
    with track_phase("start"):
        engine = create_engine(options, find_spark_session(options, tables))
    with engine:
        yield CommandContext(engine, start_time)


def find_spark_session(options: RuntimeOptions, tables: Iterable[Any]) -> Any:
    """Return the session of the first Spark DataFrame in `tables`, or else `options.spark`, which may be None."""
    for table in tables:
        spark_frame = to_spark_dataframe_or_none(table)
        if spark_frame is not None:
            return spark_frame.sparkSession
    return options.spark


def require_optional_packages(command_name: str, extra_name: str, package_by_module: dict[str, str]) -> None:
    """Raise `InputError` if a module in `package_by_module` is not installed.

    The message names the command `command_name`, the missing pip packages, and the extra `extra_name` that has them.
    """
    missing_packages = [package for module, package in package_by_module.items() if find_spec(module) is None]
    if missing_packages:
        raise InputError(
            f"`{command_name}` requires {' and '.join(missing_packages)}. "
            f"Run `pip install {' '.join(missing_packages)}`, "
            f'or `pip install ".[{extra_name}]"` in a clone of sparkred.'
        )
