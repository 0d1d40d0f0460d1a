"""Open a path, a URI or an in-memory table as a `Dataset`, by dispatching to the reader for its format."""

import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from sparkred.engine.base import Engine
from sparkred.engine.local import ThreadEngine
from sparkred.errors import InputError
from sparkred.io.conversion import convert_dataset
from sparkred.io.dataset import Dataset
from sparkred.io.discovery import detect_table_format, discover_files
from sparkred.io.envelope import flatten_dataset
from sparkred.io.formats.dataframes import open_in_memory_data, to_spark_dataframe_or_none
from sparkred.io.formats.registry import FORMAT_BY_SUFFIX, FORMAT_NAMES_TEXT
from sparkred.io.read_spec import ReadSpec, check_null_token_columns
from sparkred.options.base import format_flag
from sparkred.options.read import ReadOptions
from sparkred.phases import set_phase_size, track_phase
from sparkred.storage.uri import Location

logger = logging.getLogger(__name__)

UNIVERSAL_OPTIONS = [("encoding", "utf-8"), ("decimal", ".")]  # true of typed tables too
LIBRARY_BY_TABLE_FORMAT = {"delta": "deltalake", "iceberg": "pyiceberg"}
PANDAS_UNNAMED_COLUMN = "Unnamed: 0"  # the name that pandas.read_csv gives to an unnamed first column


def open_dataset(data: Any, options: ReadOptions, engine: Engine, **spec_fields: Any) -> Dataset:
    """Open `data`, a path, a URI or an in-memory table, with `options`. `spec_fields` are fields of `ReadSpec`.

    Raises:
        InputError: `data` is invalid, or one of `options` does not apply to it.
    """
    dataset = open_with_spec(data, ReadSpec(options, **spec_fields), engine)
    check_null_token_columns(options, dataset.schema.names)
    reject_inapplicable_read_options(options.get_non_default_values(ReadOptions.get_field_names()), [dataset])
    return dataset


@track_phase("read")
def open_with_spec(data: Any, read_spec: ReadSpec, engine: Engine) -> Dataset:
    """Open `data` as `read_spec` requires.

    Unlike `open_dataset`, this ignores read options that do not apply, because they may be stored options that were
    passed for an earlier table.
    """
    dataset = _dispatch_to_reader(data, read_spec, engine)
    if read_spec.envelopes:
        dataset = flatten_dataset(dataset, read_spec.envelopes)
    if not read_spec.defers_errors:
        dataset.error_collector.raise_if_errors()
    set_phase_size(dataset.row_count, dataset.estimated_bytes)
    if dataset is not data or dataset.delta_version:
        _log_opened_table(dataset)
    inferred = dataset.read_options.get_inferred()
    if inferred and dataset is not data:
        values = {name: ",".join(value) if name == "missing" else value for name, value in inferred.items() if value}
        flags = [format_flag(name) + ("" if value is True else f" {value!r}") for name, value in values.items()]
        logger.warning("Inferred these read options from %s: %s", dataset.name, ", ".join(flags))
    if dataset.schema.names[:1] == [PANDAS_UNNAMED_COLUMN]:
        dataset = replace(dataset, row_name_column=PANDAS_UNNAMED_COLUMN)
    applicable_options = dataset.applicable_options | {"missing", "case"}
    if isinstance(data, str | os.PathLike):
        applicable_options |= {"format"}
    read_options = read_spec.options.replace_inferred(inferred)
    return convert_dataset(
        replace(dataset, applicable_options=applicable_options, read_options=read_options), read_spec, engine
    )


def _log_opened_table(dataset: Dataset) -> None:
    version = dataset.delta_version.version if dataset.delta_version else None
    logger.info(
        "Opened %s%s: %d rows, %d columns.",
        dataset.name,
        "" if version is None else f" at Delta version {version}",
        dataset.row_count,
        len(dataset.schema),
        extra={"event": "table_opened", "rows": dataset.row_count, "source_version": version},
    )


def open_for_copy(
    data: Any, options: ReadOptions, engine: Engine, verbatim: bool = False, **spec_fields: Any
) -> Dataset:
    """Open `data` to copy its rows to an output, so without validating or case-folding any column.

    With `verbatim`, the fields of a text file stay unparsed strings, so `1.50` and `?` are preserved. `spec_fields`
    are further fields of `ReadSpec`.
    """
    read_spec = ReadSpec(options, unvalidated_columns=("*",), is_for_copy=True, keeps_raw_text=verbatim, **spec_fields)
    return open_with_spec(data, read_spec, engine)


def reject_inapplicable_read_options(options: Mapping[str, Any], datasets: Sequence[Dataset]) -> None:
    """Raise InputError if one of the read options in `options` applies to none of `datasets`."""
    inapplicable_flags = [
        format_flag(name)
        for name, value in options.items()
        if (name, value) not in UNIVERSAL_OPTIONS
        and not any(name in dataset.applicable_options for dataset in datasets)
    ]
    if inapplicable_flags:
        dataset_names = " or ".join(dataset.name for dataset in datasets) or "a batch without a table"
        if len(inapplicable_flags) == 1:
            explanation = "it is for other input formats. Omit it."
        else:
            explanation = "they are for other input formats. Omit them."
        raise InputError(f"{' and '.join(inapplicable_flags)} cannot apply to {dataset_names}: {explanation}")


def import_table_reader(table_format: str) -> Any:
    """Import the module that reads `table_format`, "delta" or "iceberg". Raise InputError if its library is missing."""
    library = LIBRARY_BY_TABLE_FORMAT[table_format]
    if find_spec(library) is None:
        raise InputError(
            f"Reading {table_format.title()} tables requires {library}. Run `pip install {library}`, or install "
            f"sparkred's `{table_format}` extra. To read the table with Spark instead, pass --master URL "
            f"--format {table_format}."
        )
    return import_module(f"sparkred.io.formats.{table_format}")


# The functions below import each reader on demand, because imports dominate the time of a short run.


def _dispatch_to_reader(data: Any, read_spec: ReadSpec, engine: Engine) -> Dataset:
    """Open `data` with the reader for its Python type, without converting its columns."""
    if isinstance(data, Dataset):
        return data
    spark_dataframe = to_spark_dataframe_or_none(data)
    if spark_dataframe is not None:
        from sparkred.io.formats.spark import open_spark_dataframe

        return open_spark_dataframe(spark_dataframe, engine, read_spec.envelopes, read_spec.list_used_columns)
    if isinstance(data, str | os.PathLike):
        return _open_uri(os.fspath(data), read_spec, engine)
    return open_in_memory_data(data, engine, read_spec)


def _open_uri(uri: str, read_spec: ReadSpec, engine: Engine) -> Dataset:
    """Open `uri` as a Delta or Iceberg table, as plain files, or with Spark if only Spark reads its format."""
    if not uri:
        raise InputError("The input path is empty. Pass the path of a file or directory.")
    requested_format = read_spec.options.format
    if requested_format and requested_format.lower() not in FORMAT_BY_SUFFIX:
        return _open_non_file_format(uri, requested_format, read_spec, engine)
    location = Location.from_uri(uri)
    table_format = detect_table_format(location)
    if table_format in LIBRARY_BY_TABLE_FORMAT:
        return import_table_reader(table_format).open_table(location, engine)
    return _open_files(uri, read_spec, engine)


def _open_non_file_format(uri: str, requested_format: str, read_spec: ReadSpec, engine: Engine) -> Dataset:
    """Open `uri` in `requested_format`, which is not one of sparkred's file formats.

    On Spark, the session reads it, even if it is Delta or Iceberg. Without Spark, only those two can be read.
    """
    if not isinstance(engine, ThreadEngine):
        from sparkred.io.formats.spark import open_with_spark

        return open_with_spark(uri, requested_format, engine, read_spec.envelopes, read_spec.list_used_columns)
    table_format = requested_format.lower()
    if table_format not in LIBRARY_BY_TABLE_FORMAT:
        raise InputError(
            f"--format must be one of {FORMAT_NAMES_TEXT}, {', '.join(LIBRARY_BY_TABLE_FORMAT)}, got "
            f"{requested_format!r}. To read a catalog table or another format with Spark, also pass --master."
        )
    return import_table_reader(table_format).open_table(Location.from_uri(uri), engine)


def _open_files(uri: str, read_spec: ReadSpec, engine: Engine) -> Dataset:
    """Open the text or columnar files that the file, directory or glob `uri` denotes."""
    files, input_format = discover_files(uri, read_spec.options)
    if input_format.is_text:
        from sparkred.io.text.reader import open_text_files

        dataset = open_text_files(uri, files, input_format, read_spec, engine)
    else:
        from sparkred.io.formats.columnar import open_columnar_files

        dataset = open_columnar_files(uri, files, input_format, read_spec, engine)
    return replace(dataset, applicable_options=input_format.option_names)
