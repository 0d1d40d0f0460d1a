"""The public function `apply`."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from sparkred.api.context import CommandContext, open_context
from sparkred.api.discretize import open_discretized_dataset, replace_binned_columns
from sparkred.api.dispatch import define_public_function, run_command
from sparkred.api.loading import inherit_read_options, load_column_selection, load_result_fields
from sparkred.engine.base import Engine
from sparkred.errors import InputError
from sparkred.io.column_names import find_column, list_id_columns, normalize_name
from sparkred.io.dataset import Dataset, collect_table
from sparkred.io.formats.dataframes import is_from_package, to_spark_dataframe_or_none
from sparkred.io.reader import open_for_copy, reject_inapplicable_read_options
from sparkred.io.spark_types import build_native_table
from sparkred.io.writer import is_delimited_output, write_table
from sparkred.options.base import NameList, PathOrUri
from sparkred.options.commands import ApplyCommand, InMemoryInput
from sparkred.options.read import ReadOptions
from sparkred.results.deserialization import deserialize_result
from sparkred.results.tables import ApplyResult, DiscretizeResult


@define_public_function(ApplyCommand)
def apply(
    data: PathOrUri | InMemoryInput,
    result: PathOrUri | InMemoryInput | None = None,
    *,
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
) -> Any:
    """Project `data` onto the id, the selected columns and the label of `result`.

    If `result` comes from `reducts`, its first reduct applies. If it comes from `discretize`, keep every column
    instead, and replace the numbers with their bins. In pandas the bins are ordered categoricals.

    Returns:
        With `output`, an `ApplyResult` that describes the written table. Otherwise the table itself: a pandas, Polars
        or Spark DataFrame if `data` is one, a Spark DataFrame if `data` is a path, a state or a catalog table that is
        read on the session `spark`, and else an Arrow table.

    Raises:
        InputError: `result` is unreadable or has no columns, `data` lacks one of its columns, or `output` exists and
            `overwrite` is not set.
        StorageError: A file cannot be read or written.

    Examples:
        >>> import sparkred
        >>> table = {"a": list("ppqq"), "copy": list("rrss"), "b": list("tutu"), "y": ["yes", "no", "no", "no"]}
        >>> sparkred.apply(table, sparkred.reduce(table, label="y")).column_names
        ['a', 'b', 'y']
    """
    return run_command(ApplyCommand, _run_apply, locals())


def _run_apply(command: ApplyCommand) -> Any:
    spark_frame = load_spark_input(command)
    data = command.data if spark_frame is None else spark_frame
    result_fields = load_result_fields(command.result)
    read_options = inherit_read_options(result_fields.get("read_options", {}), command)
    if "cuts" in result_fields:
        return _apply_discretization(command, data, deserialize_result(DiscretizeResult, result_fields), read_options)
    result_fields = load_column_selection(result_fields)
    if not _get_selected_columns(result_fields):
        raise InputError(
            "The result has no selected columns, so only the id and the label would remain. Pass a result that has "
            "some; for a state, `sparkred history` lists the columns of each version."
        )
    is_dataframe = spark_frame is not None or is_from_package(data, "pandas") or is_from_package(data, "polars")
    if command.output is None and is_dataframe:
        return _project_dataframe(data, result_fields)
    return _project_table(command, data, result_fields, read_options)


def load_spark_input(command: ApplyCommand) -> Any:
    """Return the input of `command` as a lazy Spark DataFrame if it is one, or is a catalog table to return as one."""
    is_catalog_table = isinstance(command.data, str) and command.format == "table"
    if is_catalog_table and command.spark is not None and command.output is None:
        from sparkred.io.formats.spark import load_dataframe

        return load_dataframe(command.spark, str(command.data), "table")
    return to_spark_dataframe_or_none(command.data)


def build_returned_table(data: Any, dataset: Dataset, column_names: Sequence[str], engine: Engine) -> Any:
    """Return `column_names` of `dataset`, which derives from `data`.

    On the caller's Spark session this is a DataFrame, unless `data` is in the driver's memory. Else it is Arrow.
    """
    is_distributed = isinstance(data, str | os.PathLike | Dataset) or to_spark_dataframe_or_none(data) is not None
    table = build_native_table(dataset, column_names, engine) if is_distributed else None
    return collect_table(dataset, column_names) if table is None else table


def _get_selected_columns(result_fields: Mapping[str, Any]) -> list[str]:
    return list(result_fields.get("reduct", result_fields.get("selected", [])))


def _resolve_output_columns(result_fields: Mapping[str, Any], column_names: Sequence[str]) -> list[str]:
    """Return the result's id, selected and label columns, in that order, as `column_names` spells them.

    The id and the label are optional, because new data to score may have neither.
    """
    normalized_names = {normalize_name(name) for name in column_names}

    def list_present_columns(role: str) -> list[str]:
        return [name for name in list_id_columns(result_fields.get(role)) if normalize_name(name) in normalized_names]

    output_names = [*list_present_columns("id"), *_get_selected_columns(result_fields), *list_present_columns("label")]
    return [find_column(name, column_names, "The result", by_position=False) for name in output_names]


def _project_dataframe(frame: Any, result_fields: Mapping[str, Any]) -> Any:
    """Select the result's columns from a Spark, pandas or Polars `frame`, without reading its rows."""
    if to_spark_dataframe_or_none(frame) is not None:
        output_columns = _resolve_output_columns(result_fields, frame.columns)
        return frame.select(*("`" + name.replace("`", "``") + "`" for name in output_columns))
    key_by_name = {str(key): key for key in frame.columns}  # pandas column keys need not be strings
    index_names = [name for name in frame.index.names if name is not None] if is_from_package(frame, "pandas") else []
    output_columns = _resolve_output_columns(result_fields, [*key_by_name, *index_names])
    return frame[[key_by_name[name] for name in output_columns if name in key_by_name]]


def _project_table(
    command: ApplyCommand, data: Any, result_fields: Mapping[str, Any], read_options: ReadOptions
) -> Any:
    """Read the result's columns from `data`, and write them to `command.output` or return them."""
    with open_context(command, data) as context:
        dataset = open_for_copy(
            data,
            read_options,
            context.engine,
            is_delimited_output(command),
            id_columns=list_id_columns(result_fields.get("id")),
            categorical_columns=result_fields.get("options", {}).get("categorical", ()),
        )
        reject_unused_read_options(command, dataset)
        output_columns = _resolve_output_columns(result_fields, dataset.schema.names)
        if command.output is None:
            return build_returned_table(data, dataset, output_columns, context.engine)
        return write_output_table(command, dataset, output_columns, context)


def _apply_discretization(command: ApplyCommand, data: Any, result: DiscretizeResult, read_options: ReadOptions) -> Any:
    """Bin `data` by the cuts of `result`, and write the table to `command.output` or return it."""
    with open_context(command, data) as context:
        dataset = open_discretized_dataset(data, result, read_options, context.engine)
        reject_unused_read_options(command, dataset)
        if command.output is not None:
            return write_output_table(command, dataset, dataset.schema.names, context)
        if is_from_package(data, "pandas") or is_from_package(data, "polars"):
            return replace_binned_columns(data, dataset, result)
        return build_returned_table(data, dataset, dataset.schema.names, context.engine)


def reject_unused_read_options(command: ApplyCommand, dataset: Dataset) -> None:
    """Raise `InputError` if `command` sets a read option that does not apply to the format of `dataset`."""
    reject_inapplicable_read_options(command.extract_options(ReadOptions).get_non_default_values(), [dataset])


def write_output_table(
    command: ApplyCommand, dataset: Dataset, column_names: list[str], context: CommandContext
) -> ApplyResult:
    """Write the columns `column_names` of `dataset` to `command.output`, which must be set."""
    written = write_table(dataset, column_names, command, context.engine)
    return ApplyResult(
        columns=written.column_names,
        rows=dataset.row_count,
        output=str(command.output),
        seconds=context.measure_timings(),
        guarded_cells=written.escaped_count,
        output_version=written.delta_version,
    )
