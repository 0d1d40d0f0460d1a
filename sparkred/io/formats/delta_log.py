"""Read a Delta table's log: load a version, identify it, and count its rows."""

import os
import re
import zlib
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from deltalake import DeltaTable
from deltalake.exceptions import DeltaError

from sparkred.errors import InputError, SparkredError, StorageError, format_values, summarize_error
from sparkred.io.dataset import DeltaVersion
from sparkred.io.formats.columnar import METADATA_THREAD_COUNT
from sparkred.io.formats.table_files import NO_DELETED_POSITIONS, TableDataFile
from sparkred.storage.uri import Location

# Any other reader feature may change how data files are interpreted, or which commits are valid.
SUPPORTED_READER_FEATURES = {
    "columnMapping",
    "deletionVectors",
    "timestampNtz",
    "typeWidening",
    "v2Checkpoint",
    "vacuumProtocolCheck",
    "variantType",
}
LOG_REMEDY = "Check that its log is complete and readable."
# The Rust `object_store` crate's messages for a failed request. `deltalake` wraps them in several exception classes.
OBJECT_STORE_FAILURE_PATTERN = re.compile(
    r"Generic (?!DeltaTable)\w+ error|lacked (the necessary privileges|valid authentication)"
)


@contextmanager
def translate_delta_errors(location: Location, remedy: str = LOG_REMEDY, action: str = "read") -> Iterator[None]:
    """Raise StorageError for an I/O failure of `action`, and InputError with `remedy` for a missing or invalid file."""
    try:
        yield
    except SparkredError:
        raise
    except (DeltaError, OSError, pa.ArrowInvalid) as error:
        message = f"Cannot {action} the Delta table {location.name}: {summarize_error(error)}."
        is_os_failure = isinstance(error, OSError) and not isinstance(error, FileNotFoundError)
        if is_os_failure or OBJECT_STORE_FAILURE_PATTERN.search(str(error)):
            raise StorageError(f"{message} Check the storage and its permissions, then retry.") from error
        raise InputError(f"{message} {remedy}") from error


def get_table_config(location: Location) -> tuple[str, dict[str, str]]:
    """Return the URI and the storage options with which `deltalake` accesses `location`."""
    uri = location.name if location.storage.is_remote else location.path
    return location.storage.get_object_store_config(location.path) or (uri, {})


def load_table(location: Location, version: int | None = None, remedy: str = LOG_REMEDY) -> DeltaTable:
    """Load `version` (default: the latest) of the table at `location`, and reject unknown reader features."""
    with translate_delta_errors(location, remedy):
        uri, storage_options = get_table_config(location)
        table = DeltaTable(uri, version, storage_options=storage_options)
    reader_features = {name.removesuffix("-preview") for name in table.protocol().reader_features or ()}
    unsupported_features = sorted(reader_features - SUPPORTED_READER_FEATURES)
    if unsupported_features:
        raise InputError(
            f"The Delta table {location.name} uses {format_values(unsupported_features)}, which sparkred does not "
            "support. To read it with Spark, pass --master URL --format delta."
        )
    return table


def read_commit(location: Location, version: int) -> bytes | None:
    """Return the log's commit file for `version`, or None if log cleanup has removed it."""
    with translate_delta_errors(location), suppress(FileNotFoundError):
        return bytes(location.storage.read_file(f"{location.path}/_delta_log/{version:020}.json"))
    return None


def compute_commit_checksum(location: Location, version: int) -> int | None:
    """Return the CRC-32 of the commit file for `version`, or None if that is missing."""
    commit = read_commit(location, version)
    return None if commit is None else zlib.crc32(commit)


def compute_location_checksum(location: Location) -> int:
    """Return the CRC-32 of the canonical form of `location`."""
    return zlib.crc32(os.fsencode(location.canonical_uri))


def build_delta_version(location: Location, table: DeltaTable, row_count: int) -> DeltaVersion:
    """Identify the loaded version of `table`, which has `row_count` live rows."""
    return DeltaVersion(
        str(table.metadata().id),
        table.version(),
        row_count,
        compute_commit_checksum(location, table.version()),
        compute_location_checksum(location),
    )


def count_live_rows(location: Location, table: DeltaTable) -> int:
    """Count the rows of `table` from its log. Only files without statistics have their Parquet footers read."""
    with translate_delta_errors(location):
        add_actions = pa.table(table.get_add_actions())
    row_count: int = pc.sum(add_actions["num_records"], min_count=0).as_py()
    paths = add_actions["path"].filter(add_actions["num_records"].is_null()).to_pylist()
    row_count += sum(footer.num_rows for footer in read_footers(location, paths))
    if "deletion_vector" in add_actions.column_names:
        row_count -= pc.sum(pc.struct_field(add_actions["deletion_vector"], "cardinality"), min_count=0).as_py()
    return row_count


def read_footers(location: Location, paths: Iterable[str]) -> list[pq.FileMetaData]:
    """Read the Parquet footers of `paths`, which are URIs from the log of the table at `location`."""

    def read_footer(path: str) -> pq.FileMetaData:
        data_file = TableDataFile(location.resolve_uri(unquote(path)), {}, NO_DELETED_POSITIONS)
        file = data_file.resolve_input_file()
        with file.translate_read_errors(), file.open_raw() as stream:
            return pq.read_metadata(stream)

    with ThreadPoolExecutor(METADATA_THREAD_COUNT) as pool:
        return list(pool.map(read_footer, paths))
