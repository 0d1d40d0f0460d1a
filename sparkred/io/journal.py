"""Replace the files of an output directory where the storage cannot swap two directories atomically.

While the directory may contain files of two outputs, a journal in it lists the files of the one that is complete:
first the previous output, then the new one. Replacing the journal is the commit. A file's name is its path relative to
the directory.
"""

import json
import posixpath
from collections.abc import Collection
from contextlib import suppress

from sparkred.errors import InputError
from sparkred.storage.base import Storage
from sparkred.storage.errors import create_storage_error

# The journal is JSON, named as a part file: a reader that does not know it fails, and does not return both outputs.
# The name sorts after those of the parts, so a paginated listing that includes a new part includes the journal too.
JOURNAL_NAME = "part-write-in-progress.parquet"
SUCCESS_MARKER_NAME = "_SUCCESS"


def read_journal(storage: Storage, directory: str, existing_names: Collection[str]) -> set[str]:
    """Return the file names of the complete output in `directory`, whose listing is `existing_names`."""
    path = f"{directory}/{JOURNAL_NAME}"
    try:
        names = set(json.loads(storage.read_file(path).to_pybytes())["files"])
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"The journal {path} is corrupt. Delete its directory, and write the output again.") from error
    if missing_names := names - {SUCCESS_MARKER_NAME, *existing_names}:
        reason = (
            f"it lists {min(missing_names)}, which is missing. "
            "Retry when no other run writes this directory; if that fails too, delete the directory"
        )
        raise create_storage_error(storage.canonicalize_path(path), reason)
    return names


def write_journal(storage: Storage, directory: str, names: Collection[str], staging_path: str | None = None) -> None:
    """Atomically record `names` as the complete output in `directory`, through a temporary file at `staging_path`."""
    with storage.replace_atomically(f"{directory}/{JOURNAL_NAME}", staging_path) as sink:
        sink.write(json.dumps({"files": sorted(names)}).encode())
    storage.sync_path(directory)


def list_file_names(storage: Storage, directory: str) -> set[str]:
    """Return the names of the files at any depth in `directory`."""
    return {file.path.removeprefix(f"{directory}/") for file in storage.list_files_recursively(directory)}


def list_output_names(storage: Storage, directory: str) -> set[str]:
    """Return the file names of the complete output in `directory`; none if no output was committed there."""
    names = list_file_names(storage, directory)
    return read_journal(storage, directory, names) if JOURNAL_NAME in names else names


def move_files(storage: Storage, names: Collection[str], source_directory: str, target_directory: str) -> None:
    """Durably move the files `names` from `source_directory` to `target_directory`."""
    directories = {posixpath.dirname(f"{target_directory}/{name}") for name in names}
    for directory in directories:
        storage.create_directory(directory)
    for name in names:
        storage.move_path(f"{source_directory}/{name}", f"{target_directory}/{name}")
    for directory in {*directories, target_directory}:
        storage.sync_path(directory)


def publish_with_journal(storage: Storage, names: Collection[str], staging_directory: str, directory: str) -> None:
    """Move the files `names` from `staging_directory` to `directory`, replacing its content."""
    journal_staging_path = f"{staging_directory}/journal"
    previous_names = list_output_names(storage, directory)
    storage.create_directory(directory)
    try:
        write_journal(storage, directory, previous_names, journal_staging_path)
        storage.delete_files([f"{directory}/{SUCCESS_MARKER_NAME}"])
        move_files(storage, names, staging_directory, directory)
        write_journal(storage, directory, [*names, SUCCESS_MARKER_NAME], journal_staging_path)
    except BaseException:
        with suppress(OSError):  # report the first error; the journal stays valid
            _apply_journal(storage, directory)
        raise
    _apply_journal(storage, directory)


def _apply_journal(storage: Storage, directory: str) -> None:
    """Delete the files in `directory` that its journal does not list, and then the journal."""
    existing_names = list_file_names(storage, directory)
    output_names = read_journal(storage, directory, existing_names)
    obsolete_names = existing_names - output_names - {JOURNAL_NAME}
    storage.delete_files(posixpath.join(directory, name) for name in sorted(obsolete_names))
    used_entry_names = {name.partition("/")[0] for name in output_names}
    for entry in storage.list_directory(directory):
        if entry.is_directory and entry.name not in used_entry_names:
            storage.delete_directory(entry.path)
    storage.sync_path(directory)
    if SUCCESS_MARKER_NAME in output_names - existing_names:
        storage.write_file(f"{directory}/{SUCCESS_MARKER_NAME}", b"")
    storage.delete_files([f"{directory}/{JOURNAL_NAME}"])
