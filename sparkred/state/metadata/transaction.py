"""Commit a new state version with optimistic concurrency control, and retry after a conflict.

A transaction writes its data files first, and then creates its manifest. Readers see only that last step, which is
atomic, and which fails if another writer has created the manifest of the same version.
"""

import logging
import random
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from types import TracebackType
from typing import Any, Final, Self

from sparkred.engine.base import Engine
from sparkred.errors import CommitConflictError, InputError
from sparkred.log_context import get_log_context, redact_credentials
from sparkred.options.base import PathOrUri
from sparkred.phases import set_phase_size, track_phase
from sparkred.state.data.directory import StateDirectory, open_state_directory
from sparkred.state.data.files import (
    DERIVED_DIRECTORIES,
    HISTORY_DIRECTORY,
    PAIR_STATE_DIRECTORY,
    SCRATCH_DIRECTORY,
    CorruptFileError,
    DataFileWriter,
    StoredFile,
    parse_file_version,
)
from sparkred.state.data.segments import repair_indexes
from sparkred.state.metadata import history
from sparkred.state.metadata.manifest import EXPIRED_MANIFEST, LATEST_VERSION_FILE, Manifest, get_manifest_path
from sparkred.state.metadata.version import (
    StateVersion,
    find_latest_version,
    open_latest_readable_version,
    open_version,
    require_latest_version,
)

logger = logging.getLogger(__name__)

MAX_COMMIT_ATTEMPTS = 8
MAX_RETRY_DELAY_SECONDS = 0.2
MAX_MANIFEST_HISTORY_ENTRIES = 16  # At this length, the entries in a manifest move to the history archive.
TRUNCATED_MANIFEST = b""  # The contents of an expiring manifest while a vacuum frees space on a full disk.


class Transaction:
    """One attempt to commit the version after `base`.

    Use it as a context manager. On exit, it deletes its data files unless a manifest may list them, and replaces an
    exception that another writer caused by CommitConflictError. It never retries: `run_transaction` does that.

    Attributes:
        base: The version on which the transaction builds.
        bytes_written: The total size of the committed data files and manifest, or 0 before the commit.
    """

    def __init__(self, base: StateVersion) -> None:
        self.base: Final = base
        self.bytes_written = 0
        self._writer: DataFileWriter | None = None
        self._may_be_committed = False

    @property
    def writer(self) -> DataFileWriter:
        """The writer of this transaction's data files."""
        if self._writer is None:  # Created lazily, so that a transaction that writes nothing needs no cleanup.
            self._writer = DataFileWriter(self.base.directory, self.base.version + 1)
        return self._writer

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, error_type: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if self._may_be_committed:
            return
        if self._writer is not None:
            with suppress(OSError):  # Report the original error instead. A vacuum removes the remaining files.
                self.base.directory.delete_files(self._writer.list_written_files())
        if isinstance(error, Exception):
            _raise_root_cause(error, self.base.directory, self.base.version)

    @track_phase("commit")
    def commit_manifest(
        self, manifest: Manifest, operation: str, parent: int | None = None, **entry_fields: Any
    ) -> StateVersion:
        """Add a history entry to `manifest`, and commit it as the version after `base`.

        Args:
            manifest: The manifest of `base` with this transaction's changes.
            operation: The name of the command, for the history.
            parent: The version whose content the new one builds on, if that is not `base`.
            **entry_fields: Optional fields of the `HistoryEntry`, which describe a batch.

        Returns:
            The committed version.

        Raises:
            CommitConflictError: Another writer has committed this version.
            InputError: The executors wrote files that the driver cannot access.
        """
        directory = self.base.directory
        version = self.writer.version
        content = manifest.content
        entry = history.HistoryEntry(
            version=version,
            parent=self.base.version if parent is None else parent,
            operation=operation,
            time=history.get_current_time().isoformat(),
            rows=content.row_count,
            reduct=content.summary.reduct if content.summary else [],
            source_version=content.source_version,
            **entry_fields,
        )
        manifest = self._append_history_entry(manifest, entry)
        manifest_bytes = manifest.to_json_bytes()
        self.bytes_written = self._verify_new_files(manifest) + len(manifest_bytes)
        self._create_manifest_file(get_manifest_path(version), manifest_bytes)
        set_phase_size(entry.rows, self.bytes_written)
        logger.info(
            "Committed version %d: %d rows, %d bytes written.",
            version,
            entry.rows,
            self.bytes_written,
            extra={"event": "committed", "version": version, "rows": entry.rows, "bytes": self.bytes_written},
        )
        try:
            directory.replace_atomically(LATEST_VERSION_FILE, b"%d\n" % version)
        except OSError as error:
            logger.warning("Version %d is committed, but %s was not updated: %s", version, LATEST_VERSION_FILE, error)
        return StateVersion(directory, version, manifest)

    def _append_history_entry(self, manifest: Manifest, entry: history.HistoryEntry) -> Manifest:
        """Return `manifest` with `entry`. First write a new archive if `recent` is full or the archive is corrupt."""
        if len(manifest.recent) >= MAX_MANIFEST_HISTORY_ENTRIES or self.base.archived_history is None:
            archive = self.writer.write_table(HISTORY_DIRECTORY, history.serialize_history(self.base.history))
            return replace(manifest, archive=archive, recent=[entry])
        return replace(manifest, recent=[*manifest.recent, entry])

    def _verify_new_files(self, manifest: Manifest) -> int:
        """Check that the driver can access each new file of `manifest`, and return their total size.

        An executor that does not share the driver's disk writes to its own disk without any error.
        """
        purged_files = list(manifest.purged.values())
        purged_indexes = [file.index for file in purged_files if file.index]
        outcome_files = [entry.outcome_file for entry in manifest.recent if entry.outcome_file]
        listed_files = manifest.files + purged_files + purged_indexes + outcome_files
        new_files = {file for file in listed_files if parse_file_version(file.path) == self.writer.version}
        actual_sizes = self.writer.list_written_files() if new_files else {}
        if any(actual_sizes.get(file.path) != file.size for file in new_files):
            raise create_unshared_storage_error(self.base.directory)
        return sum(file.size for file in new_files)

    def _create_manifest_file(self, path: str, manifest_bytes: bytes) -> None:
        """Atomically create `path`, which commits the version. Raise CommitConflictError if another writer did."""
        directory = self.base.directory
        self._may_be_committed = True
        try:
            directory.create_if_absent(path, manifest_bytes, self.writer.generate_path(SCRATCH_DIRECTORY, "json"))
        except FileExistsError as error:
            existing_bytes = directory.read_bytes(path).to_pybytes()
            if existing_bytes == manifest_bytes:
                return  # The storage client resent a request whose response was lost.
            # A manifest that a vacuum has emptied may have been this one, and later versions may list its files.
            self._may_be_committed = existing_bytes in (EXPIRED_MANIFEST, TRUNCATED_MANIFEST)
            raise _create_conflict_error(directory, self.base.version) from error


def run_transaction[R](
    state_uri: PathOrUri,
    body: Callable[[Transaction], R],
    *,
    skip_corrupt: bool = False,
    prepare_base: Callable[[StateVersion], StateVersion] | None = None,
) -> R:
    """Call `body` with a transaction on the latest version of `state_uri`, and retry after a commit conflict.

    Args:
        state_uri: The state directory.
        body: Writes data files and calls `commit_manifest`, or returns without a commit. It may be called up to
            `MAX_COMMIT_ATTEMPTS` times, each time with a new transaction.
        skip_corrupt: Build on the newest readable manifest and on the recoverable history, as a rollback must.
        prepare_base: Transforms the latest version into the transaction's base, for example by renaming columns.

    Returns:
        The return value of the successful call of `body`.

    Raises:
        CommitConflictError: Another writer committed first in the last attempt.
    """

    def attempt_commit(base: StateVersion) -> R:
        with _translate_errors(base.directory, base.version):
            if skip_corrupt:
                base = _discard_corrupt_history(base)
            if prepare_base is not None:
                base = prepare_base(base)
        with Transaction(base) as transaction:
            return body(transaction)

    return _retry_on_latest_version(state_uri, attempt_commit, skip_corrupt)


def read_latest_version[R](state_uri: PathOrUri, read: Callable[[StateVersion], R]) -> R:
    """Call `read` with the latest version of `state_uri`, and retry if a concurrent vacuum deletes its files."""

    def attempt_read(state: StateVersion) -> R:
        with _translate_errors(state.directory, state.version):
            return read(state)

    return _retry_on_latest_version(state_uri, attempt_read)


def open_latest_version(state_uri: PathOrUri) -> StateVersion:
    """Open the latest version of `state_uri`. Unlike in `read_latest_version`, reads of its files are not retried."""
    return _retry_on_latest_version(state_uri, lambda state: state)


def _retry_on_latest_version[R](
    state_uri: PathOrUri, action: Callable[[StateVersion], R], skip_corrupt: bool = False
) -> R:
    """Call `action` with the latest version of `state_uri` until it succeeds, at most `MAX_COMMIT_ATTEMPTS` times.

    Two errors cause a retry: a commit conflict, and a corrupt pair state. After the latter, `action` gets a version
    without pair states, which the model then recomputes.
    """
    directory = open_state_directory(state_uri)
    open_state = open_latest_readable_version if skip_corrupt else open_version
    has_corrupt_pair_state = False

    def run_attempt(version: int) -> R:
        with _translate_errors(directory, version):
            state = open_state(directory, version)
        _log_opened_version(state)
        return action(_drop_pair_states(state) if has_corrupt_pair_state else state)

    for _ in range(MAX_COMMIT_ATTEMPTS - 1):
        version = require_latest_version(directory)
        try:
            return run_attempt(version)
        except CommitConflictError:
            logger.info("Another writer committed version %d first; retrying on the latest version.", version + 1)
            time.sleep(random.uniform(0, MAX_RETRY_DELAY_SECONDS))
        except CorruptFileError as error:
            if not error.path.startswith(f"{PAIR_STATE_DIRECTORY}/"):
                raise
            logger.warning("%s Rebuilding the pair states from the rows.", error.problem)
            has_corrupt_pair_state = True
    return run_attempt(require_latest_version(directory))


def _log_opened_version(state: StateVersion) -> None:
    """Log `state` and make it that of the running command, unless the command has already opened this version."""
    context = get_log_context()
    if context.base_version == state.version:
        return
    context.base_version = state.version
    context.state = context.state or redact_credentials(state.directory.uri)
    row_count = state.content.row_count
    source_version = state.content.source_version
    logger.info(
        "Opened version %d of the state at %s: %d rows%s.",
        state.version,
        state.directory.uri,
        row_count,
        "" if source_version is None else f", source version {source_version}",
        extra={"event": "state_opened", "rows": row_count, "source_version": source_version},
    )


def _drop_pair_states(state: StateVersion) -> StateVersion:
    content = replace(state.content, pair_states={})
    return replace(state, manifest=replace(state.manifest, content=content))


def _discard_corrupt_history(state: StateVersion) -> StateVersion:
    """Return `state` with only the recoverable history entries if its archive is corrupt, and otherwise unchanged."""
    if state.archived_history is not None:
        return state
    entries, is_complete = state.recover_history()
    if not is_complete:
        logger.warning("Discarding the batch ids before version %d. Do not resend those batches.", entries[0].version)
    return replace(state, manifest=replace(state.manifest, archive=None, recent=entries))


@contextmanager
def _translate_errors(directory: StateDirectory, base_version: int) -> Iterator[None]:
    """Replace an exception from reading `base_version` by its root cause, if it has one."""
    try:
        yield
    except Exception as error:
        _raise_root_cause(error, directory, base_version)
        raise


def _raise_root_cause(error: Exception, directory: StateDirectory, base_version: int) -> None:
    """Raise a more accurate exception if a concurrent writer or unshared storage explains `error`, or else return."""
    if isinstance(error, CommitConflictError):
        return
    # Once a later version exists, a vacuum may delete the files of `base_version`, so any step can fail.
    if find_latest_version(directory) > base_version:
        raise _create_conflict_error(directory, base_version) from error
    if isinstance(error, CorruptFileError) and error.is_missing:
        # If the file is new, or the driver can access it, nothing is lost: the processes use different disks.
        is_new_file = parse_file_version(error.path) > base_version
        if is_new_file or directory.has_file(error.path):
            raise create_unshared_storage_error(directory) from error


def _create_conflict_error(directory: StateDirectory, base_version: int) -> CommitConflictError:
    return CommitConflictError(
        f"Commit conflict on state={directory.uri!r}: another writer committed version {base_version + 1} "
        f"({MAX_COMMIT_ATTEMPTS} attempts). Nothing was committed; retry the command."
    )


def create_unshared_storage_error(directory: StateDirectory) -> InputError:
    """Return the error for a `directory` that is not the same storage on the executors as on the driver."""
    return InputError(
        f"The executors do not share {directory.uri} with the driver. "
        "Store the state on a shared disk, S3 or HDFS, where all of them can access it."
    )


@track_phase("commit")
def restore_version(transaction: Transaction, version: int, engine: Engine) -> StateVersion:
    """Verify the files of the earlier `version`, and commit its content as a new version.

    Raises:
        InputError: `version` does not exist, or has expired.
        CorruptStateError: A file of `version` that cannot be rebuilt is missing or corrupt.
    """
    base = transaction.base
    oldest_version = base.manifest.oldest
    newest_version = base.manifest.version
    if not oldest_version <= version <= newest_version:
        reason = "has been removed by a vacuum" if 0 < version < oldest_version else "does not exist"
        raise InputError(
            f"Version {version} {reason}. Pass a version from {oldest_version} to {newest_version}; "
            "`sparkred history` lists them."
        )
    content = base.resolve_purged_segments(Manifest.read_version(base.directory, version).content)
    required_files = [file for file in content.files if not file.path.startswith(DERIVED_DIRECTORIES)]
    engine.map_tasks(partial(_verify_file, base.directory), required_files, "Checking files")
    content = repair_indexes(transaction.writer, content, engine)
    return transaction.commit_manifest(replace(base.manifest, content=content), "rollback", parent=version)


def _verify_file(directory: StateDirectory, file: StoredFile) -> None:
    """Read and verify `file`. Return nothing, so that a task does not send the contents to the driver."""
    file.read_verified_bytes(directory)
