"""The public function `discretize`, and the binning of a table by its result."""

from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from sparkred.api.context import open_context
from sparkred.api.dispatch import define_public_function, run_command
from sparkred.conformance.conformer import open_conformed_dataset
from sparkred.conformance.schema import FittedColumn
from sparkred.engine.base import Engine
from sparkred.errors import InputError
from sparkred.io.column_names import find_column
from sparkred.io.dataset import Dataset, collect_table
from sparkred.io.formats.dataframes import is_from_package
from sparkred.io.text.patterns import ISO_DATE_PATTERN
from sparkred.io.type_names import parse_data_type
from sparkred.io.types import MICROSECONDS_PER_DAY, get_canonical_type
from sparkred.io.writer import validate_table_output, write_table
from sparkred.options.base import NameList, PathOrUri
from sparkred.options.commands import DiscretizeCommand, InMemoryInput
from sparkred.options.read import ReadOptions
from sparkred.preprocessing.discretization import discretize_dataset, find_cut_points
from sparkred.preprocessing.profile import profile_table
from sparkred.progress import Stopwatch
from sparkred.results.tables import DiscretizeResult
from sparkred.selection.model import ZERO_RADIUS_OPTIONS

MILLISECONDS_PER_DAY = MICROSECONDS_PER_DAY / 1000


@define_public_function(DiscretizeCommand)
def discretize(
    data: PathOrUri | InMemoryInput,
    *,
    label: str | None = None,
    unlabelled: bool | None = None,
    id: str | NameList | None = None,
    group: str | None = None,
    weight: str | None = None,
    ignore: NameList = (),
    categorical: NameList = (),
    numeric: NameList | None = None,
    keep: NameList = (),
    overwrite: bool = False,
    output: PathOrUri | None = None,
    output_format: str | None = None,
    partition_by: NameList | None = None,
    raw: bool = False,
    format: str | None = None,
    delimiter: str | None = None,
    quote: str | None = None,
    encoding: str | None = None,
    no_header: bool = False,
    header: bool = False,
    skip_rows: int = 0,
    header_rows: int | None = None,
    sheet: str | int | None = None,
    missing: NameList | None = None,
    case: str | None = None,
    decimal: str | None = None,
    thousands: str | None = None,
    date_format: str | None = None,
    master: str | None = None,
    spark: Any = None,
    threads: int | None = None,
    memory: str | None = None,
    work_dir: PathOrUri | None = None,
) -> DiscretizeResult:
    """Find cut points for each numeric attribute of `data` that separate the classes of `label`.

    The cuts follow Fayyad and Irani's minimum description length criterion. Of equally good cuts, the lowest is
    chosen. With `output`, the table is written with bins instead of the numbers. `apply` bins any other table by the
    result.

    Returns:
        A `DiscretizeResult`, with the `cuts` and the names of the `bins` of each numeric attribute.

    Raises:
        InputError: An option or the table is invalid, the label has fewer than two classes, or no attribute is
            numeric.
        StorageError: A file cannot be read or written.

    Examples:
        >>> import sparkred
        >>> table = {"x": [0.5, 1.0, 2.0, 2.5] * 5, "y": ["no", "no", "yes", "yes"] * 5}
        >>> result = sparkred.discretize(table, label="y")
        >>> result.cuts, sparkred.apply({"x": [7, None]}, result)["x"].to_pylist()
        ({'x': [1.5]}, ['(1.5, inf]', None])
    """
    return run_command(DiscretizeCommand, _run_discretize, locals())


def _run_discretize(command: DiscretizeCommand) -> DiscretizeResult:
    with open_context(command, command.data) as context:
        dataset, roles = context.open_input(command)
        read_options = dataset.read_options
        if command.output is not None:
            validate_table_output(command, dataset)
        profile = profile_table(dataset, roles, ZERO_RADIUS_OPTIONS, context.engine)
        if len(profile.classes) < 2:
            raise InputError(f"The label {roles.label!r} has fewer than two classes. Pass another column as --label.")
        if not any(attribute.numeric for attribute in profile.attributes):
            raise InputError(f"{dataset.name} has no numeric attribute to discretize. Declare one with --numeric.")
        stopwatch = Stopwatch()
        with stopwatch.measure_time():
            cuts_by_column = find_cut_points(dataset, profile, context.engine)
        result = DiscretizeResult(
            cuts=cuts_by_column,
            bins={
                name: _format_bin_labels(cuts, get_canonical_type(dataset.schema.field(name).type))
                for name, cuts in cuts_by_column.items()
            },
            unchanged=[name for name in dataset.schema.names if name not in cuts_by_column],
            rows=dataset.row_count,
            labelled_rows=profile.labeled_row_count,
            label=roles.label,
            id=roles.id,
            left_out=profile.exclusion_reasons,
            options=command.get_non_default_values(["categorical"]),
            read_options=read_options.get_non_default_values(),
            output=None if command.output is None else str(command.output),
            types={name: _format_type_name(dataset.schema.field(name).type) for name in cuts_by_column},
            units={name: unit for name, unit in dataset.units.items() if name in cuts_by_column},
        )
        if command.output is not None:
            binned = open_discretized_dataset(command.data, result, read_options, context.engine)
            write_table(binned, binned.schema.names, command, context.engine)
        return replace(result, seconds=context.measure_timings(stopwatch.elapsed_seconds))


def _format_type_name(data_type: pa.DataType) -> str:
    """Return the name of the canonical type of `data_type`, except that float32 keeps its own name."""
    return str(data_type if data_type == pa.float32() else get_canonical_type(data_type))


def _get_fitted_schema(result: DiscretizeResult) -> dict[str, FittedColumn]:
    """Return the fitted schema of the columns that `result` cuts. A result of release 0.2.0 does not record it."""
    schema = {}
    for name in result.cuts:
        if name in result.types:
            data_type = parse_data_type(result.types[name])
            is_float32 = data_type == pa.float32()
            schema[name] = FittedColumn(
                get_canonical_type(data_type), unit=result.units.get(name), is_float32=is_float32
            )
    return schema


def _format_bin_labels(cuts: list[float], data_type: pa.DataType) -> list[str]:
    """Return the names of the `len(cuts) + 1` intervals that `cuts` define, such as "(-inf, 40]".

    For a temporal `data_type` the cuts are days since 1970. They are shown as dates, unless two would look the same.
    """
    boundaries = [repr(cut).removesuffix(".0") for cut in cuts]
    if pa.types.is_date(data_type) or pa.types.is_timestamp(data_type):
        times = np.rint(np.multiply(cuts, MILLISECONDS_PER_DAY)).astype("datetime64[ms]")
        formatted_times = np.datetime_as_string(times, "D" if pa.types.is_date(data_type) else "auto").tolist()
        if len(set(formatted_times)) == len(cuts):
            boundaries = formatted_times
    return [f"({low}, {high}]" for low, high in pairwise(["-inf", *boundaries, "inf"])]


def open_discretized_dataset(data: Any, result: DiscretizeResult, read_options: ReadOptions, engine: Engine) -> Dataset:
    """Open `data` with all its columns, and replace the values of each column that `result` cuts with bin names."""
    dataset = open_conformed_dataset(
        data,
        _get_fitted_schema(result),
        read_options,
        engine,
        id_columns=[result.id] if result.id else [],
        categorical_columns=result.options.get("categorical", ()),
        numeric_columns=[name for name in result.cuts if name not in result.types],
        unvalidated_columns=result.unchanged,
    )
    binning_by_column = {}
    for name, cuts in result.cuts.items():
        if cuts != sorted(cuts) or len(result.bins.get(name, ())) != len(cuts) + 1:
            raise InputError(
                f"The result's cuts of {name!r} do not match its bins. "
                "The cuts must be ascending, and there must be one more bin than cuts."
            )
        column_name = find_column(name, dataset.schema.names, "The result", by_position=False)
        if name not in result.types:
            _require_dates_for_date_bins(dataset, column_name, result.bins[name])
        binning_by_column[column_name] = (cuts, result.bins[name])
    return discretize_dataset(dataset, binning_by_column)


def _require_dates_for_date_bins(dataset: Dataset, column_name: str, bin_names: list[str]) -> None:
    """Raise InputError if `bin_names` are intervals of dates, and `column_name` of `dataset` has numbers."""
    data_type = get_canonical_type(dataset.schema.field(column_name).type)
    if ISO_DATE_PATTERN.search(bin_names[0]) and data_type in (pa.int64(), pa.float64()):
        raise InputError(
            f"Column {column_name!r} has bins of dates such as {bin_names[0]!r}, but {dataset.name} contains numbers. "
            "Convert the column to dates."
        )


def replace_binned_columns(frame: Any, dataset: Dataset, result: DiscretizeResult) -> Any:
    """Return a copy of the pandas or Polars `frame` in which only the binned columns are taken from `dataset`."""
    labels_by_column = {
        find_column(name, dataset.schema.names, "", by_position=False): labels for name, labels in result.bins.items()
    }
    binned_table = collect_table(dataset, list(labels_by_column))
    if is_from_package(frame, "polars"):
        return frame.with_columns(*type(frame)(binned_table).lazy().collect())
    import pandas

    key_by_name = {str(key): key for key in frame.columns}  # pandas column keys need not be strings
    frame = frame.copy()
    for name, labels in labels_by_column.items():
        frame[key_by_name.get(name, name)] = pandas.Categorical(binned_table[name].to_pandas(), labels, ordered=True)
    return frame
