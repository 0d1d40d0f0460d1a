"""Find the files of a table, and their format, from the path of a file or directory or from a glob."""

import fnmatch
import json
import logging
import os
import posixpath
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from urllib.parse import unquote

from sparkred.errors import InputError, format_values
from sparkred.io.commit_markers import find_uncommitted_paths
from sparkred.io.files import InputFile, get_suffix, is_hidden_path, reject_inaccessible_input
from sparkred.io.formats.registry import FORMAT_BY_SUFFIX, InputFormat, detect_format
from sparkred.io.hive import parse_partition_values
from sparkred.io.journal import JOURNAL_NAME, read_journal
from sparkred.options.read import ReadOptions
from sparkred.storage.base import FILE_TYPE_DIRECTORY, FileInfo, Storage
from sparkred.storage.uri import Location

logger = logging.getLogger(__name__)

WILDCARD_PATTERN = re.compile(r"[*?\[]")
RECURSIVE_WILDCARD = "**"
PART_FILE_PREFIX = "part-"
# The data files of these formats still contain deleted and replaced rows, so they must be read through the log.
TABLE_FORMAT_BY_LOG_DIRECTORY = {"_delta_log": "delta", ".hoodie": "hudi", "metadata": "iceberg"}
ICEBERG_METADATA_PATTERN = re.compile(r"\.metadata\.json(\.gz)?$")
STATE_FILE_PATTERN = re.compile(r"(?P<state>.*)/(?:rows|deleted)/\d{8,}-[0-9a-f]{12}-[0-9a-f]{12}\.parquet")
FIRST_MANIFEST_PATH = "manifests/00000001.json"
STREAMING_LOG_DIRECTORY = "_spark_metadata"
STREAMING_BATCH_PATTERN = re.compile(r"\d+(\.compact)?")


def discover_files(uri: str, options: ReadOptions) -> tuple[list[InputFile], InputFormat]:
    """Return the non-empty data files that `uri` denotes, sorted by path, and their common format.

    If some files have the suffix of `options.format`, or by default of any known format, the others are skipped with
    a warning.

    Raises:
        InputError: There is no data, or the files have several formats.
    """
    location = Location.from_uri(uri)
    with reject_inaccessible_input(location.name):
        files = [file for file in _list_input_files(location) if file.size]
    if not files:
        raise InputError(f"{location.name} is empty. Export the table again, or pass another file.")

    requested_format = FORMAT_BY_SUFFIX[options.format.lower()] if options.format else None
    recognized_files = [file for file in files if file.suffix in FORMAT_BY_SUFFIX]
    if requested_format is not None:
        recognized_files = [file for file in recognized_files if FORMAT_BY_SUFFIX[file.suffix] == requested_format]
    format_names = sorted({FORMAT_BY_SUFFIX[file.suffix].names[0] for file in recognized_files})
    if len(format_names) > 1:
        raise InputError(
            f"{location.name} contains files of several formats: {format_values(format_names)}. "
            "Select one with --format."
        )
    if 0 < len(recognized_files) < len(files):
        recognized_paths = {file.path for file in recognized_files}
        skipped_names = [file.name for file in files if file.path not in recognized_paths]
        logger.warning("Skipping files whose suffix does not match the input format: %s.", format_values(skipped_names))
        files = recognized_files
    return files, requested_format or detect_format(files[0], options)


def _list_input_files(location: Location) -> list[InputFile]:
    """List the committed files that `location` denotes, and raise InputError if there are none."""
    listing_cache = DirectoryListingCache(location.storage)
    info = location.storage.get_file_info(location.path)
    if info and info.file_type == "device":
        raise InputError(
            f"{location.name} is a pipe or a device, but the input is read more than once. Save it to a file."
        )
    if info and info.file_type == "file":
        files = [InputFile(location.storage, info.path, location.name, info.size, version=info.version)]
    else:
        root, pattern = (location.path, []) if info else _split_glob(location)
        files = _list_matching_files(location, root, pattern, listing_cache)
    files = _filter_committed_files(files, location.name, listing_cache)
    if not files:
        raise InputError(
            f"There are no data files in {location.name}. Check the path{_describe_working_directory(location)}."
        )
    return files


def _split_glob(location: Location) -> tuple[str, list[str]]:
    """Split the path of `location`, which does not exist, into a root directory and the components of a glob.

    A component with wildcard characters is literal if a directory has exactly that name.
    """
    components = location.path.split("/")
    for index, component in enumerate(components):
        if WILDCARD_PATTERN.search(component) and not location.storage.get_file_info("/".join(components[: index + 1])):
            if index > 0:
                return "/".join(components[:index]), components[index:]
            break  # a wildcard in the bucket name has no directory to list
    raise InputError(
        f"There is no file or directory {location.name}. Check the path{_describe_working_directory(location)}."
    )


def _list_matching_files(
    location: Location, root: str, pattern: Sequence[str], listing_cache: DirectoryListingCache
) -> list[InputFile]:
    """List the files under `root` that match `pattern` and are not hidden, named as the user wrote `location`."""
    if location.name.count("/") >= len(pattern):
        name_prefix = location.name.rstrip("/").rsplit("/", len(pattern))[0] + "/"
    else:
        name_prefix = ""
    matches = listing_cache.iter_glob_matches(root or "/", pattern)
    info_by_relative_path = {info.path[len(root) + 1 :]: info for info in matches}
    return [
        InputFile(
            location.storage,
            info.path,
            name=name_prefix + relative_path,
            size=info.size,
            partition_values=parse_partition_values(relative_path),
            version=info.version,
        )
        for relative_path, info in sorted(info_by_relative_path.items())
        if not is_hidden_path(relative_path)
    ]


class DirectoryListingCache:
    """A view of `storage` that lists each directory at most once."""

    def __init__(self, storage: Storage) -> None:
        self.storage = storage
        self._listings: dict[str, dict[str, FileInfo]] = {}

    def list_directory(self, directory: str) -> list[FileInfo]:
        """Return the entries of `directory`."""
        if directory not in self._listings:
            self._listings[directory] = {entry.name: entry for entry in self.storage.list_directory(directory)}
        return list(self._listings[directory].values())

    def has_child(self, directory: str, name: str) -> bool:
        """Return whether `directory` has an accessible entry called `name`, without listing the directory."""
        if directory in self._listings:
            return name in self._listings[directory]
        with suppress(PermissionError):  # access to an ancestor of the table's directory may be denied
            return self.storage.get_file_info(posixpath.join(directory, name)) is not None
        return False

    def iter_glob_matches(self, directory: str, pattern: Sequence[str]) -> Iterator[FileInfo]:
        """Yield the files under `directory` that match `pattern`, or that are inside a directory that matches it.

        `pattern` has one glob for each path component, and `**` matches any number of components.
        """
        component = pattern[0] if pattern else RECURSIVE_WILDCARD
        remaining_pattern = pattern[1:]
        is_recursive = component == RECURSIVE_WILDCARD
        if is_recursive:
            self._prefetch_recursive_listing(directory)
            if remaining_pattern:
                yield from self.iter_glob_matches(directory, remaining_pattern)
        for entry in self.list_directory(directory):
            if is_recursive or entry.name == component or fnmatch.fnmatchcase(entry.name, component):
                if entry.is_directory and not is_hidden_path(entry.name):
                    yield from self.iter_glob_matches(entry.path, pattern if is_recursive else remaining_pattern)
                elif entry.file_type == "file" and not remaining_pattern:
                    yield entry

    def _prefetch_recursive_listing(self, root: str) -> None:
        """Cache all directories under `root` if this is an object store, where that takes far fewer requests."""
        is_object_store = not self.storage.supports_directory_rename
        if root in self._listings or not is_object_store:
            return
        self._listings[root] = {}
        for entry in self.storage.list_files_recursively(root):
            while entry.path != root:
                parent_directory = entry.path.rpartition("/")[0]
                self._listings.setdefault(parent_directory, {})[entry.name] = entry
                entry = FileInfo(parent_directory, FILE_TYPE_DIRECTORY)


def _filter_committed_files(
    files: list[InputFile], input_name: str, listing_cache: DirectoryListingCache
) -> list[InputFile]:
    """Return the `files` that their writer has committed and has not replaced, and log the others.

    Raises:
        InputError: Some of `files` belong to a state or to a Delta, Iceberg or Hudi table.
    """
    excluded_paths: set[str] = set()
    for directory, descendants in _group_by_ancestor(files, input_name).items():
        _reject_table_data_files(directory, descendants, input_name, listing_cache)
        excluded_paths |= _find_uncommitted_stream_paths(directory, descendants, listing_cache)
    for directory, paths in _group_part_files(files).items():
        siblings = []
        with suppress(PermissionError):  # the right to read one file does not include listing its directory
            siblings = listing_cache.list_directory(directory)
        excluded_paths |= find_uncommitted_paths(listing_cache.storage, siblings, paths)
        if any(entry.name == JOURNAL_NAME for entry in siblings):
            excluded_paths |= set(paths) - _list_journaled_paths(directory, listing_cache)
    if excluded_paths:
        logger.warning(
            "Skipping files that their writer has not committed, or has replaced: %s.",
            format_values(map(posixpath.basename, sorted(excluded_paths))),
        )
    return [file for file in files if file.path not in excluded_paths]


def _group_by_ancestor(files: Sequence[InputFile], input_name: str) -> dict[str, list[InputFile]]:
    """Map every ancestor directory of `files` to the files under it. Raise InputError for a data file of a state."""
    files_by_ancestor: dict[str, list[InputFile]] = {}
    for file in files:
        path = file.path if file.storage.is_remote else file.storage.canonicalize_path(file.path)  # resolves symlinks
        if match := STATE_FILE_PATTERN.fullmatch(path):
            raise InputError(
                f"{input_name} includes data files of the state {match['state']}, which also contain deleted and "
                "replaced rows. Pass the state's directory instead."
            )
        parent = posixpath.dirname(path)
        while parent not in ("", path):
            files_by_ancestor.setdefault(parent, []).append(file)
            path = parent
            parent = posixpath.dirname(path)
    return files_by_ancestor


def _reject_table_data_files(
    directory: str, files: Sequence[InputFile], input_name: str, listing_cache: DirectoryListingCache
) -> None:
    """Raise InputError if `directory` is a Delta, Iceberg or Hudi table, and `files` may be its data files."""
    if not any(get_suffix(file.path) in ("parquet", "orc") for file in files):
        return
    table_format = _detect_directory_table_format(directory, listing_cache)
    if table_format is None:
        return
    if table_format == "hudi":
        remedy = "Read that table with Spark: pass --master URL --format hudi."
    else:
        remedy = "Pass the table's directory instead."
    raise InputError(
        f"{input_name} includes data files of the {table_format.title()} table {directory}, which also contain "
        f"deleted and replaced rows. {remedy}"
    )


def _find_uncommitted_stream_paths(
    directory: str, files: Sequence[InputFile], listing_cache: DirectoryListingCache
) -> set[str]:
    """Return the paths of the part `files` that the Structured Streaming log in `directory`, if any, does not list."""
    part_paths = [file.path for file in files if posixpath.basename(file.path).startswith(PART_FILE_PREFIX)]
    if not part_paths or not listing_cache.has_child(directory, STREAMING_LOG_DIRECTORY):
        return set()
    committed_names = _read_streaming_log(posixpath.join(directory, STREAMING_LOG_DIRECTORY), listing_cache)
    return {path for path in part_paths if posixpath.basename(path) not in committed_names}


def _group_part_files(files: Sequence[InputFile]) -> dict[str, list[str]]:
    """Return the paths of the part `files`, keyed by each directory that may have a commit marker for them."""
    paths_by_directory: dict[str, list[str]] = {}
    for file in files:
        directory, name = posixpath.split(file.path)
        if name.startswith(PART_FILE_PREFIX):
            paths_by_directory.setdefault(directory, []).append(file.path)
            while "=" in posixpath.basename(directory):  # a journal is in the root of a partitioned table
                directory = posixpath.dirname(directory)
                paths_by_directory.setdefault(directory, []).append(file.path)
    return paths_by_directory


def _list_journaled_paths(directory: str, listing_cache: DirectoryListingCache) -> set[str]:
    """Return the paths of the complete output in `directory`, which has a journal."""
    existing_names = [
        info.path.removeprefix(f"{directory}/") for info in listing_cache.iter_glob_matches(directory, [])
    ]
    return {f"{directory}/{name}" for name in read_journal(listing_cache.storage, directory, existing_names)}


def is_state_directory(uri: object) -> bool:
    """Return whether `uri` is the path of a state, by its first manifest, which vacuum empties but never deletes."""
    if not isinstance(uri, str | os.PathLike):
        return False
    with suppress(OSError, InputError):  # only Spark may be able to resolve `uri`; its reader reports any error
        location = Location.from_uri(uri)
        return location.storage.get_file_info(f"{location.path}/{FIRST_MANIFEST_PATH}") is not None
    return False


def detect_table_format(location: Location) -> str | None:
    """Return "delta", "iceberg" or "hudi" if `location` is a whole table of that format, and otherwise None."""
    if ICEBERG_METADATA_PATTERN.search(location.path):
        return "iceberg"
    with suppress(FileNotFoundError, PermissionError):  # `discover_files` reports these errors
        info = location.storage.get_file_info(location.path)
        if info and info.is_directory:
            return _detect_directory_table_format(location.path, DirectoryListingCache(location.storage))
    return None


def _detect_directory_table_format(directory: str, listing_cache: DirectoryListingCache) -> str | None:
    """Return the table format whose log is in `directory`, or None."""
    for log_directory, table_format in TABLE_FORMAT_BY_LOG_DIRECTORY.items():
        if not listing_cache.has_child(directory, log_directory):
            continue
        if table_format != "iceberg":
            return table_format
        # "metadata" is a common directory name, so its content must be checked too.
        entries = listing_cache.list_directory(posixpath.join(directory, log_directory))
        if any(ICEBERG_METADATA_PATTERN.search(entry.name) for entry in entries):
            return table_format
    return None


def _read_streaming_log(log_directory: str, listing_cache: DirectoryListingCache) -> set[str]:
    """Return the names of the data files that the Structured Streaming log in `log_directory` has committed."""
    entries = listing_cache.list_directory(log_directory)
    batch_files = [entry for entry in entries if STREAMING_BATCH_PATTERN.fullmatch(entry.name)]
    batch_files.sort(key=lambda entry: int(entry.name.partition(".")[0]), reverse=True)
    committed_names: set[str] = set()
    for batch_file in batch_files:
        try:
            lines = listing_cache.storage.read_file(batch_file.path).to_pybytes().splitlines()
            records = [json.loads(line) for line in lines[1:]]  # the first line is the format version
            added_paths = [record["path"] for record in records if record["action"] == "add"]
            committed_names.update(unquote(posixpath.basename(path)) for path in added_paths)
        except (ValueError, KeyError, TypeError) as error:
            raise InputError(
                f"The streaming log file {batch_file.path} is corrupt. Restore it, or copy the table without its log."
            ) from error
        if batch_file.name.endswith(".compact"):  # a compacted batch includes all earlier ones
            break
    return committed_names


def _describe_working_directory(location: Location) -> str:
    """Return a clause that names the working directory if `location` is a relative path, and otherwise ""."""
    if ":/" in location.name or os.path.isabs(location.name):
        return ""
    return f", which is relative to {os.getcwd()}"
