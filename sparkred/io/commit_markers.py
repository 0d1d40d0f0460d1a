"""Find the part files of a directory that the commit markers of Databricks exclude."""

import json
import re
from collections.abc import Sequence

from sparkred.errors import InputError
from sparkred.storage.base import FileInfo, Storage

# Databricks writes _started_<id> before a job's files, and _committed_<id> with the names that it added and removed.
TRANSACTION_ID_PATTERN = re.compile(r"-tid-(\d+)-")
STARTED_PREFIX = "_started_"
COMMITTED_PREFIX = "_committed_"


def find_uncommitted_paths(storage: Storage, entries: Sequence[FileInfo], paths: Sequence[str]) -> set[str]:
    """Return those of `paths` that are uncommitted or replaced. `entries` is the listing of their directory."""
    excluded_names = _find_databricks_exclusions(storage, entries)
    return {path for path in paths if path.rpartition("/")[2] in excluded_names}


def _find_databricks_exclusions(storage: Storage, entries: Sequence[FileInfo]) -> set[str]:
    """Return the names in `entries` that a transaction removed, or that their own transaction did not commit."""
    transaction_ids = set()
    added_names = set()
    excluded_names = set()
    for entry in entries:
        if entry.file_type != "file" or not entry.name.startswith((STARTED_PREFIX, COMMITTED_PREFIX)):
            continue
        transaction_ids.add(entry.name.rpartition("_")[2])
        if entry.name.startswith(COMMITTED_PREFIX) and entry.size:  # an empty marker is still being written
            try:
                changes = json.loads(storage.read_file(entry.path).to_pybytes())
                added_names.update(changes["added"])
                excluded_names.update(changes["removed"])
            except (ValueError, KeyError, TypeError) as error:
                raise InputError(
                    f"The commit marker {entry.path} is corrupt. Restore it, or write the table again."
                ) from error
    for entry in entries:
        # VACUUM deletes old markers, so a file whose transaction has no marker is committed.
        match = TRANSACTION_ID_PATTERN.search(entry.name)
        if match and match[1] in transaction_ids and entry.name not in added_names:
            excluded_names.add(entry.name)
    return excluded_names
