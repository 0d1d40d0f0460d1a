"""Validate output paths, and write files and tables atomically."""

import logging
import os
import posixpath
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from importlib.util import find_spec
from typing import Any

import pyarrow as pa

from sparkred.engine.base import Engine
from sparkred.errors import InputError, StorageError
from sparkred.io.column_names import find_column
from sparkred.io.dataset import Dataset, read_with_schema
from sparkred.io.discovery import PART_FILE_PREFIX, detect_table_format, is_state_directory
from sparkred.io.files import COMPRESSION_BY_SUFFIX, get_suffix, is_hidden_path
from sparkred.io.formats.writers import DELIMITER_BY_SUFFIX, WRITER_BY_SUFFIX, write_delimited
from sparkred.io.journal import (
    JOURNAL_NAME,
    SUCCESS_MARKER_NAME,
    list_file_names,
    list_output_names,
    move_files,
    publish_with_journal,
)
from sparkred.io.part_files import PartFileWriter, to_reorderable_schema
from sparkred.io.schema_merge import FileDataset
from sparkred.io.types import get_value_type, is_string_type
from sparkred.options.base import PathOrUri
from sparkred.options.commands.base import TableOutputOptions
from sparkred.phases import set_phase_size, track_phase
from sparkred.results.formatting import format_count
from sparkred.storage.base import FileInfo
from sparkred.storage.uri import Location

logger = logging.getLogger(__name__)

OUTPUT_CODEC_BY_SUFFIX = {suffix: COMPRESSION_BY_SUFFIX[suffix] for suffix in ("gz", "bz2", "zst")}
# The output formats that are directories. Any other format is the suffix of a file.
PARQUET_DIRECTORY = "parquet directory"
DELTA_TABLE = "delta table"
# Readers disagree on how to parse other types, such as floats and timestamps, from a directory name.
PARTITION_TYPE_CHECKS = (is_string_type, pa.types.is_integer, pa.types.is_boolean, pa.types.is_date32, pa.types.is_null)


@dataclass
class WrittenTable:
    """The columns and size of an output, how many values were escaped, and its version if it is a Delta table."""

    column_names: list[str]
    size_bytes: int = 0
    escaped_count: int = 0
    delta_version: int | None = None


def validate_file_output(path: PathOrUri, option: str, overwrite: bool, reserved_paths: Iterable[object]) -> None:
    """Raise InputError if the output file `path` is not writable, is reserved, or exists and `overwrite` is false.

    Args:
        path: The file to write.
        option: The flag that supplied `path`, for messages.
        overwrite: Whether an existing file may be replaced.
        reserved_paths: The command's inputs, states and other outputs. Items that are not paths are ignored.
    """
    target = _resolve_output_location(path)
    if not target.storage.is_remote and not os.access(os.path.dirname(target.path), os.W_OK):
        raise InputError(f"Cannot write {option} {path}: its directory must exist and be writable.")
    reserved_uris = []
    for reserved_path in reserved_paths:
        if isinstance(reserved_path, str | os.PathLike):
            with suppress(InputError):  # a URI that only Spark can resolve cannot be the output
                reserved_uris.append(Location.from_uri(reserved_path).canonical_uri)
    if target.canonical_uri in reserved_uris:
        raise InputError(f"{option} {target.name} is also the input, or another output. Choose another path.")
    _check_existing_file(target, option, overwrite)


@track_phase("write")
def write_file_output(path: PathOrUri, content: bytes) -> None:
    """Atomically write `content` to `path`, which must have passed `validate_file_output`."""
    target = _resolve_output_location(path)
    with _translate_write_errors(target), target.storage.open_atomic_output(target.path) as sink:
        sink.write(content)
    set_phase_size(0, len(content))
    logger.info("Wrote %s: %d bytes.", target.name, len(content), extra={"event": "written", "bytes": len(content)})


def validate_table_output(options: TableOutputOptions, dataset: Dataset) -> None:
    """Raise InputError if `options.output` has an unknown format, overlaps `dataset`, or must not be replaced.

    `write_table` calls this too. Call it before an expensive computation, to fail early.
    """
    target = _resolve_table_location(options)
    output_format, _ = _parse_output_format(options)
    output_uri = target.canonical_uri
    input_locations = dataset.locations if isinstance(dataset, FileDataset) else ()
    input_uris = (location.canonical_uri for location in input_locations)
    if any(input_uri.startswith(output_uri) or output_uri.startswith(input_uri) for input_uri in input_uris):
        raise InputError(f"--output {target.name} is also the input, contains it or is inside it. Choose another path.")
    with _translate_write_errors(target):
        _reject_output_inside_table(target)
        if output_format == DELTA_TABLE:
            _check_existing_delta_table(target, options.overwrite)
        elif detect_table_format(target) == "delta":
            raise InputError(
                f"--output {target.name} is a Delta table. To replace its rows, pass --output-format delta and "
                "--overwrite. Otherwise choose another path."
            )
        elif output_format == PARQUET_DIRECTORY:
            _check_existing_directory(target, options.overwrite)
        else:
            _check_existing_file(target, "--output", options.overwrite)


@track_phase("write")
def write_table(dataset: Dataset, columns: Sequence[str], options: TableOutputOptions, engine: Engine) -> WrittenTable:
    """Atomically write `columns` of `dataset`, and any other partition columns, to `options.output`.

    The driver writes a single file, and the tasks of `engine` write the files of a directory or a Delta table.
    """
    validate_table_output(options, dataset)
    output_format, _ = _parse_output_format(options)
    target = _resolve_table_location(options)
    with _translate_write_errors(target):
        partition_columns = _resolve_partition_columns(dataset, options, target)
        schema = dataset.project_schema(list(dict.fromkeys([*columns, *partition_columns])))
        if len(partition_columns) == len(schema):
            raise InputError("--partition-by names every column of the output. Leave one for the data files.")
        written = WrittenTable(schema.names)
        if output_format == DELTA_TABLE:
            write_delta_table = _import_delta_writer().write_delta_table
            written.delta_version, written.size_bytes = write_delta_table(
                dataset, schema, partition_columns, target, engine, options.overwrite
            )
        elif output_format == PARQUET_DIRECTORY:
            written.size_bytes = _write_parquet_directory(dataset, schema, partition_columns, target, engine)
        else:
            written.escaped_count, written.size_bytes = _write_single_file(dataset, schema, options, target)
    set_phase_size(dataset.row_count, written.size_bytes)
    version_text = "" if written.delta_version is None else f", version {written.delta_version}"
    fields = {"rows": dataset.row_count, "bytes": written.size_bytes, "output_version": written.delta_version}
    logger.info(
        "Wrote %s%s: %d rows, %d bytes.",
        target.name,
        version_text,
        dataset.row_count,
        written.size_bytes,
        extra={"event": "written", **fields},
    )
    return written


def _write_single_file(
    dataset: Dataset, schema: pa.Schema, options: TableOutputOptions, target: Location
) -> tuple[int, int]:
    """Write the columns of `dataset` that `schema` has to `target`. Return the escaped value count and the size."""
    output_format, codec = _parse_output_format(options)
    escaped_count = 0
    tables = (read_with_schema(partition, schema) for partition in dataset.partitions)
    with target.storage.open_atomic_output(target.path) as file, pa.output_stream(file, codec) as sink:
        if output_format in DELIMITER_BY_SUFFIX:
            escaped_count = write_delimited(sink, schema, tables, DELIMITER_BY_SUFFIX[output_format], options.raw)
        else:
            WRITER_BY_SUFFIX[output_format](sink, schema, tables)
    if escaped_count:
        logger.warning(
            "Escaped %s in %s with a leading apostrophe, to prevent formula injection in spreadsheets. "
            "To write values unchanged, pass --raw, or write .parquet or .jsonl.",
            format_count(escaped_count, "value"),
            target.name,
        )
    info = target.storage.get_file_info(target.path)
    return escaped_count, info.size if info else 0


def is_delimited_output(options: TableOutputOptions) -> bool:
    """Return whether `options` have a CSV or TSV output, to which the fields of a text input are copied verbatim."""
    return options.output is not None and _parse_output_format(options)[0] in DELIMITER_BY_SUFFIX


def _import_delta_writer() -> Any:
    """Import the module that writes Delta tables, or raise InputError if its library is missing."""
    if find_spec("deltalake") is None:
        raise InputError(
            "--output-format delta requires deltalake on the driver. Run `pip install deltalake`, or install "
            "sparkred's `delta` extra."
        )
    from sparkred.io.formats import delta_writer

    return delta_writer


def _resolve_output_location(path: PathOrUri) -> Location:
    """Return the location of `path` with symlinks resolved, so that a write replaces a link's target, not the link."""
    location = Location.from_uri(path)
    if location.storage.is_remote:
        return location
    return replace(location, path=location.storage.canonicalize_path(location.path))


def _resolve_table_location(options: TableOutputOptions) -> Location:
    assert options.output is not None
    return _resolve_output_location(options.output)


def _parse_output_format(options: TableOutputOptions) -> tuple[str, str | None]:
    """Return the format of `options.output`, and its compression codec or None."""
    if options.output_format == "delta":
        return DELTA_TABLE, None
    assert options.output is not None
    name = Location.from_uri(options.output).name
    codec = OUTPUT_CODEC_BY_SUFFIX.get(get_suffix(name))
    uncompressed_name = posixpath.splitext(name)[0] if codec else name
    suffix = get_suffix(uncompressed_name)
    if suffix == "parquet" and not codec:
        return PARQUET_DIRECTORY if options.partition_by else suffix, None
    if options.output_format == "parquet" or not (suffix or codec):
        return PARQUET_DIRECTORY, None
    if suffix == "parquet" or suffix not in (*WRITER_BY_SUFFIX, *DELIMITER_BY_SUFFIX):
        raise InputError(
            f"Cannot infer the output format from the path {name!r}. End it in .parquet, .csv, .tsv or .jsonl (the "
            "last three optionally followed by .gz), or in a slash for a directory of Parquet files. "
            "For a Delta table, pass --output-format delta."
        )
    return suffix, codec


def _resolve_partition_columns(dataset: Dataset, options: TableOutputOptions, target: Location) -> list[str]:
    """Return the columns of `dataset` that `options` name, or else those of the Delta table that `target` replaces."""
    references = options.partition_by or ()
    option = "--partition-by"
    if options.partition_by is None and options.output_format == "delta":
        table = _import_delta_writer().load_replaceable_table(target, options.overwrite)
        references = table.metadata().partition_columns if table else ()
        option = "Without --partition-by, the partitioning of the existing table"
    names = [find_column(reference, dataset.schema.names, option, by_position=False) for reference in references]
    for name in names:
        data_type = get_value_type(dataset.schema.field(name).type)
        if not any(has_type(data_type) for has_type in PARTITION_TYPE_CHECKS):
            raise InputError(
                f"{option} names {name!r}, whose type is {data_type}. Partition by text, integers, booleans or dates."
            )
    return list(dict.fromkeys(names))


def _reject_output_inside_table(target: Location) -> None:
    """Raise InputError if an ancestor of `target` is a state, or a Delta, Iceberg or Hudi table."""
    path = target.path
    while path := path.rpartition("/")[0]:
        ancestor = replace(target, path=path)
        table_format = detect_table_format(ancestor)
        if table_format or is_state_directory(ancestor):
            description = f"{table_format.title()} table" if table_format else "state"
            raise InputError(f"--output {target.name} is inside the {description} {path}. Choose another path.")


def _check_existing_file(target: Location, option: str, overwrite: bool) -> None:
    """Raise InputError if something exists at `target`, unless it is a file and `overwrite` is true."""
    with _translate_write_errors(target):
        info = target.storage.get_file_info(target.path)
    if info and not info.is_file:
        raise InputError(f"{option} {target.name} exists, and is not a file. Choose another path.")
    if info and not overwrite:
        raise InputError(f"{option} {target.name} exists. Choose another path, or pass --overwrite to replace it.")


def _list_output_directory(target: Location) -> list[FileInfo]:
    """Return the entries of `target`, and raise InputError if it exists and is not a directory."""
    info = target.storage.get_file_info(target.path)
    if info and not info.is_directory:
        raise InputError(f"--output {target.name} exists, and is not a directory. Choose another path.")
    return target.storage.list_directory(target.path) if info else []


def _check_existing_directory(target: Location, overwrite: bool) -> None:
    """Raise InputError if `target` has anything but part files and hidden files, in `key=value` directories or not.

    Replacing a complete output requires `overwrite`.
    """
    entries = _list_output_directory(target)
    if not entries:
        return
    # An unrelated directory may be large, so its subdirectories are listed only if all of them are partitions.
    foreign_names = [entry.name for entry in entries if not entry.is_file and "=" not in entry.name] or [
        name for name in list_file_names(target.storage, target.path) if not _is_output_file(name)
    ]
    if foreign_names:
        raise InputError(
            f"--output {target.name} contains {min(foreign_names)}, which is not part of a previous output. "
            "Choose another directory."
        )
    if not overwrite and list_output_names(target.storage, target.path):
        raise InputError(f"--output {target.name} exists. Choose another path, or pass --overwrite to replace it.")


def _is_output_file(relative_path: str) -> bool:
    *directories, name = relative_path.split("/")
    is_in_partition = all("=" in directory for directory in directories)
    return is_in_partition and (name.startswith(PART_FILE_PREFIX) or is_hidden_path(name))


def _check_existing_delta_table(target: Location, overwrite: bool) -> None:
    """Raise InputError unless `target` is a replaceable Delta table, is empty, or has only an uncommitted write."""
    visible_names = [entry.name for entry in _list_output_directory(target) if not is_hidden_path(entry.name)]
    output_names = list_output_names(target.storage, target.path) if JOURNAL_NAME in visible_names else visible_names
    table = _import_delta_writer().load_replaceable_table(target, overwrite)
    if table is None and output_names:
        raise InputError(f"--output {target.name} is neither empty nor a Delta table. Choose another directory.")


@contextmanager
def _translate_write_errors(target: Location) -> Iterator[None]:
    """Raise an I/O failure on `target` as a StorageError, and a type that its format lacks as an InputError."""
    try:
        yield
    except OSError as error:
        raise StorageError(f"Cannot write {target.name}. {error}") from error
    except pa.ArrowNotImplementedError as error:
        raise InputError(f"Cannot write {target.name}: {error}. Choose another output format.") from error


def _write_parquet_directory(
    dataset: Dataset, schema: pa.Schema, partition_columns: Sequence[str], target: Location, engine: Engine
) -> int:
    """Write staged Parquet files, publish them as `target`, which stays a complete output, and return their size."""
    storage = target.storage
    if partition_columns:
        schema = to_reorderable_schema(schema)
    with storage.reserve_staging_path(target.path) as staging_directory:
        writer = PartFileWriter(storage, staging_directory, schema, partition_columns)
        files = writer.write_dataset(dataset, engine) or [writer.write_file(schema.empty_table())]  # keeps the schema
        names = [file.path for file in files]
        size_bytes = sum(file.size_bytes for file in files)
        if storage.supports_directory_rename:
            new_directory = f"{staging_directory}/output"  # without the files of repeated tasks
            move_files(storage, names, staging_directory, new_directory)
            storage.write_file(f"{new_directory}/{SUCCESS_MARKER_NAME}", b"")
            if storage.replace_directory(new_directory, target.path):
                return size_bytes
            staging_directory = new_directory
        publish_with_journal(storage, names, staging_directory, target.path)
    return size_bytes
