"""The public function `regions`."""

from typing import Any

import pyarrow as pa

from sparkred.api.context import open_context
from sparkred.api.dispatch import define_public_function, run_command
from sparkred.engine.base import Engine
from sparkred.errors import InputError
from sparkred.io.dataset import Dataset
from sparkred.io.formats.dataframes import is_from_package
from sparkred.io.spark_types import build_native_table
from sparkred.io.writer import validate_table_output, write_table
from sparkred.options.base import NameList, PathOrUri, to_exact_fraction
from sparkred.options.commands import InMemoryInput, RegionsCommand
from sparkred.options.model import ReduceOptions
from sparkred.pairs.approximations import Approximations, compute_approximations
from sparkred.pairs.warmup import warm_up_kernels
from sparkred.preprocessing.encoder import EncodedTable
from sparkred.preprocessing.roles import ColumnRoles
from sparkred.progress import Stopwatch
from sparkred.reduction.preconditions import NO_NEIGHBORHOODS_MESSAGE
from sparkred.results.tables import ClassRegions, ConflictingRow, RegionsResult
from sparkred.selection.predictors import create_scorer
from sparkred.selection.search import search_attributes


@define_public_function(RegionsCommand)
def regions(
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
    attributes: NameList | None = None,
    scaling: str = "robust",
    delta: float | None = None,
    lambda_: float = 0.6,
    precision: float = 0.0,
    metric: str = "chebyshev",
    overwrite: bool = False,
    output: PathOrUri | None = None,
    output_format: str | None = None,
    partition_by: NameList | None = None,
    raw: bool = False,
    top: int | None = None,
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
) -> RegionsResult:
    """Find the neighborhood and region of each row of `data`, and the lower and upper approximation of each class.

    Neighborhoods are computed on `attributes`, by default all of them. To find wrong labels, pass
    `top=4, precision=0.3`: with many attributes every row is its own only neighbor, so no label is outvoted.

    Returns:
        A `RegionsResult`. Its `table` has one row for each input row, and `output` receives the same rows. It is a
        Spark DataFrame if the command ran on the caller's session, a pandas or Polars DataFrame if `data` is one, and
        otherwise an Arrow table. It is None if sparkred started the Spark session itself.

    Raises:
        InputError: An option or the table is invalid, `label` is omitted, or no labeled row has a value.
        StorageError: A file cannot be read or written.

    Examples:
        >>> import sparkred
        >>> result = sparkred.regions({"a": ["p", "p", "q"], "y": ["yes", "no", "no"]}, label="y")
        >>> result.table["region"].to_pylist()
        ['boundary', 'boundary', 'positive']
    """
    return run_command(RegionsCommand, _run_regions, locals())


def _run_regions(command: RegionsCommand) -> RegionsResult:
    options = command.extract_options(ReduceOptions, method="neighborhood")
    with open_context(command, command.data) as context:
        engine = context.engine
        table, roles = context.encode_input(command, options)
        if command.output is not None:
            validate_table_output(command, table.dataset)
        attribute_names = table.profile.attribute_names
        attributes = table.resolve_attribute_indices(command.attributes or attribute_names, "--attributes")
        class_sizes = table.label_counts[1:].tolist()  # index 0 counts the rows without a class
        included_row_count = sum(class_sizes)
        if not included_row_count:
            raise InputError(NO_NEIGHBORHOODS_MESSAGE)
        if command.top:
            attributes = list(search_attributes(create_scorer(table, roles, 0), [], command.top).feature_weights)
        warm_up_kernels(engine)
        stopwatch = Stopwatch()
        with stopwatch.measure_time():
            approximations = compute_approximations(
                table, attributes, to_exact_fraction(options.precision), options.metric == "euclidean", roles.id
            )
        row_regions = approximations.dataset
        if command.output is not None:
            write_table(row_regions, row_regions.schema.names, command, engine)
        positive_row_count = int(approximations.lower_counts.sum())
        return RegionsResult(
            attributes=[attribute_names[index] for index in attributes],
            rows=table.row_count,
            excluded_rows=table.row_count - included_row_count,
            positive_rows=positive_row_count,
            outvoted_rows=approximations.outvoted_count,
            dependency=positive_row_count / included_row_count,
            delta=table.profile.delta,
            classes=_summarize_classes(table.profile.classes.to_pylist(), class_sizes, approximations),
            most_conflicts=_list_conflicting_rows(table, roles, approximations),
            output=None if command.output is None else str(command.output),
            table=_convert_to_input_type(row_regions, command.data, engine),
            seconds=context.measure_timings(stopwatch.elapsed_seconds),
        )


def _summarize_classes(labels: list[Any], class_sizes: list[int], approximations: Approximations) -> list[ClassRegions]:
    """Return the sizes of the approximations and regions of each class in `labels`."""
    included_row_count = sum(class_sizes)
    lower_counts = approximations.lower_counts.tolist()
    upper_counts = approximations.upper_counts.tolist()
    summaries = []
    for label, size, lower_count, upper_count in zip(labels, class_sizes, lower_counts, upper_counts, strict=True):
        boundary_count = upper_count - lower_count
        negative_count = included_row_count - upper_count
        accuracy = lower_count / upper_count if upper_count else None
        summaries.append(ClassRegions(label, size, lower_count, upper_count, boundary_count, negative_count, accuracy))
    return summaries


def _list_conflicting_rows(
    table: EncodedTable, roles: ColumnRoles, approximations: Approximations
) -> list[ConflictingRow]:
    """Return the id and the conflict count of the rows that have the most neighbors with another label."""
    top_rows = approximations.top_conflict_rows
    row_ids = table.read_row_identifiers(roles.id, [row_index for row_index, _ in top_rows])
    return [ConflictingRow(row_id, count) for row_id, (_, count) in zip(row_ids, top_rows, strict=True)]


def _convert_to_input_type(dataset: Dataset, data: Any, engine: Engine) -> Any:
    """Return `dataset` as the engine's table type, converting an Arrow table to pandas or Polars if `data` is one."""
    table = build_native_table(dataset, dataset.schema.names, engine)
    if isinstance(table, pa.Table):
        if is_from_package(data, "polars"):
            return type(data)(table)
        if is_from_package(data, "pandas"):
            return table.to_pandas().set_axis(data.index)
    return table
