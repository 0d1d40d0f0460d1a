"""Compact a state, and delete the files that no version within the retention period requires.

A vacuum first commits a version that records which earlier versions have expired, and deletes files only after that.
A writer that started before the commit gets a conflict and retries; one that starts after it needs no deleted file.
On a full disk, a vacuum first frees space for that commit, from files that a concurrent writer does not require. It
then commits the expiry, deletes the expired rows, and compacts in a second version.
"""

import errno
import logging
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from itertools import pairwise

from sparkred.engine.base import Engine
from sparkred.errors import CorruptStateError, ExecutionError
from sparkred.model.summary import ModelSummary
from sparkred.options.base import PathOrUri
from sparkred.phases import track_phase
from sparkred.state.data.compaction import compact_segments
from sparkred.state.data.directory import StateDirectory
from sparkred.state.data.files import DERIVED_DIRECTORIES, CorruptFileError, list_data_files, parse_file_version
from sparkred.state.feeds.positions import erase_deleted_ids
from sparkred.state.metadata import history
from sparkred.state.metadata.manifest import EXPIRED_MANIFEST, MANIFEST_DIRECTORY, Manifest, get_manifest_path
from sparkred.state.metadata.transaction import TRUNCATED_MANIFEST, Transaction, open_latest_version, run_transaction
from sparkred.state.metadata.version import StateVersion

logger = logging.getLogger(__name__)

SCHEDULE_TOLERANCE = timedelta(hours=12)  # A nightly run that starts slightly early must not postpone erasure by a day.
STAGING_PREFIX = ".sparkred-"  # The names of the temporary files of `Storage.replace_atomically` start with this.

# Returns the model summary of a version without the values of deleted rows.
EraseValues = Callable[[StateVersion, Engine], ModelSummary]


@dataclass(frozen=True)
class VacuumOutcome:
    """The latest version after a vacuum, and the amount of data that the vacuum deleted and wrote."""

    state: StateVersion
    removed_file_count: int
    bytes_removed: int
    bytes_written: int


@dataclass(frozen=True)
class _VacuumPolicy:
    """The arguments of `vacuum_state` that determine which versions expire and when deleted rows are erased."""

    cutoff: datetime | None
    erase_interval: timedelta
    erase_values: EraseValues | None

    def is_erasure_due(self, state: StateVersion, now: datetime) -> bool:
        """Return whether a vacuum of `state` at the time `now` must erase all rows that no retained version has."""
        last_erasure_time = datetime.fromisoformat(state.manifest.erased or state.history[0].time)
        return self.cutoff is None or now - last_erasure_time > self.erase_interval - SCHEDULE_TOLERANCE


@track_phase("vacuum")
def vacuum_state(
    state_uri: PathOrUri,
    cutoff: datetime | None,
    erase_interval: timedelta,
    engine: Engine,
    erase_values: EraseValues | None = None,
) -> VacuumOutcome:
    """Compact the state at `state_uri`, expire the versions before `cutoff`, and delete unreferenced files.

    Args:
        state_uri: The state directory.
        cutoff: Retain each version that was the latest at some time after this. If None, retain only the latest
            version, and erase deleted rows now.
        erase_interval: The time between erasures, which remove all deleted rows that no retained version has.
        engine: Runs the tasks that rewrite files.
        erase_values: Removes the values of deleted rows from the model summary during an erasure.
    """
    policy = _VacuumPolicy(cutoff, erase_interval, erase_values)
    try:
        return _compact_and_clean_up(state_uri, policy, engine)
    except (OSError, ExecutionError) as error:
        if not _is_out_of_space(error):
            raise
    removed_sizes = _expire_versions_on_full_disk(state_uri, cutoff)
    bytes_removed = sum(removed_sizes.values())
    logger.warning(
        "The disk is full. Removed %d files (%d bytes) before compacting.", len(removed_sizes), bytes_removed
    )
    outcome = _compact_and_clean_up(state_uri, policy, engine)
    return replace(
        outcome,
        removed_file_count=outcome.removed_file_count + len(removed_sizes),
        bytes_removed=outcome.bytes_removed + bytes_removed,
    )


def _is_out_of_space(error: Exception) -> bool:
    """Return whether `error` reports a full disk or quota. An error from a Spark task has a message but no errno."""
    return any(os.strerror(code) in str(error) for code in (errno.ENOSPC, errno.EDQUOT))


def _compact_and_clean_up(state_uri: PathOrUri, policy: _VacuumPolicy, engine: Engine) -> VacuumOutcome:
    """Commit the compacted state with the versions before the cutoff expired, then delete the unreferenced files."""

    def compact_state(transaction: Transaction) -> tuple[StateVersion, list[Manifest], int]:
        retained_manifests = _read_retained_manifests(transaction.base, policy.cutoff)
        state = _commit_compaction(transaction, retained_manifests, policy, engine)
        return state, retained_manifests, transaction.bytes_written

    with _translate_retained_file_error(state_uri):
        state, retained_manifests, bytes_written = run_transaction(state_uri, compact_state)
    # Without a cutoff, the commit has also expired the version that it builds on.
    unexpired_manifests = [manifest for manifest in retained_manifests if manifest.version >= state.manifest.oldest]
    removed_sizes = _delete_unreferenced_files(state, unexpired_manifests)
    return VacuumOutcome(state, len(removed_sizes), sum(removed_sizes.values()), bytes_written)


def _commit_compaction(
    transaction: Transaction, retained_manifests: Sequence[Manifest], policy: _VacuumPolicy, engine: Engine
) -> StateVersion:
    """Compact the base version of `transaction`, and commit. Return the base version if nothing has changed.

    If the erasure interval has passed, also remove the values of deleted rows from all segments and from the manifest.
    """
    base = transaction.base
    now = history.get_current_time()
    is_erasure_due = policy.is_erasure_due(base, now)
    manifest = compact_segments(transaction.writer, base, retained_manifests, is_erasure_due, engine)
    manifest = replace(manifest, oldest=retained_manifests[0].version)
    if is_erasure_due:
        manifest = replace(_erase_metadata(transaction, manifest, policy, engine), erased=now.isoformat())
    if not _requires_commit(base, manifest, policy.cutoff):
        return base
    if policy.cutoff is None:
        manifest = replace(manifest, oldest=transaction.writer.version, purged={})
    return transaction.commit_manifest(manifest, "vacuum")


def _erase_metadata(transaction: Transaction, manifest: Manifest, policy: _VacuumPolicy, engine: Engine) -> Manifest:
    """Return `manifest` without the ids of deleted rows in its position files, or their values in its summary."""
    base = transaction.base
    writer = transaction.writer
    oldest_version = writer.version if policy.cutoff is None else manifest.oldest
    positions = erase_deleted_ids(writer, base.content.positions, base.stored_rows, oldest_version, engine)
    content = replace(manifest.content, positions=positions)
    if policy.erase_values:
        content = replace(content, summary=policy.erase_values(base, engine))
    return replace(manifest, content=content)


def _requires_commit(base: StateVersion, compacted: Manifest, cutoff: datetime | None) -> bool:
    """Return whether `compacted` differs from `base`, or a commit is necessary to repair or clean up the state."""
    return (
        compacted.content != base.content
        or compacted.files != base.manifest.files  # Equal contents may differ in their indexes.
        or compacted.oldest > base.manifest.oldest
        or compacted.purged != base.manifest.purged
        or base.archived_history is None  # A commit rewrites a corrupt archive.
        or _has_stale_uncommitted_files(base, cutoff)
    )


@contextmanager
def _translate_retained_file_error(state_uri: PathOrUri) -> Iterator[None]:
    """Replace the advice to roll back, which does not repair a corrupt file that only earlier versions require."""
    try:
        yield
    except CorruptFileError as error:
        latest = open_latest_version(state_uri)
        if any(file.path == error.path for file in latest.manifest.files):
            raise
        raise CorruptStateError(
            f"{error.problem} Only versions before {latest.version} require it. Restore the file from a backup, "
            "or expire those versions with `sparkred vacuum STATE --retain-days 0`."
        ) from error


def _has_stale_uncommitted_files(state: StateVersion, cutoff: datetime | None) -> bool:
    """Return whether files for the version after `state` exist, and may be older than `cutoff`.

    A killed run and a running one leave the same files. Committing that version makes them safe to remove: a writer
    that is still running gets a commit conflict, and retries.
    """
    commit_time = datetime.fromisoformat(state.manifest.recent[-1].time)
    if cutoff is not None and commit_time > cutoff:
        return False
    return any(parse_file_version(path) > state.version for path in list_data_files(state.directory, state.version))


def _expire_versions_on_full_disk(state_uri: PathOrUri, cutoff: datetime | None) -> dict[str, int]:
    """Expire the versions before `cutoff` without writing a data file. Return the sizes of the removed files."""
    removed_sizes: dict[str, int] = {}  # Includes the files that failed attempts removed.

    def commit_expiry(transaction: Transaction) -> tuple[StateVersion, list[Manifest]]:
        state = transaction.base
        retained_manifests = _read_retained_manifests(state, cutoff)
        removed_sizes.update(_free_space_for_commit(state, retained_manifests))
        oldest_version = retained_manifests[0].version
        if oldest_version > state.manifest.oldest or _has_stale_uncommitted_files(state, cutoff):
            state = transaction.commit_manifest(replace(state.manifest, oldest=oldest_version), "vacuum")
        return state, retained_manifests

    state, retained_manifests = run_transaction(state_uri, commit_expiry)
    return removed_sizes | _delete_unreferenced_files(state, retained_manifests)


def _free_space_for_commit(state: StateVersion, retained_manifests: Sequence[Manifest]) -> dict[str, int]:
    """Free space without allocating any, from the versions before `retained_manifests`. Return the removed sizes.

    A concurrent rollback may still restore such a version, so its rows stay until the commit. Its derived files can be
    rebuilt, and its manifest is not read again. The manifest is truncated, not deleted, so that no writer can commit
    its version again.
    """
    directory = state.directory
    expiring_range = range(state.manifest.oldest, retained_manifests[0].version)
    expiring_versions = [entry.version for entry in state.history if entry.version in expiring_range]
    unreferenced_sizes = _find_unreferenced_files(state, retained_manifests)
    removable_sizes = {path: size for path, size in unreferenced_sizes.items() if path.startswith(DERIVED_DIRECTORIES)}
    with suppress(CorruptFileError):  # If a manifest is unreadable, any file may belong to that expiring version.
        expiring_manifests = [Manifest.read_version(directory, version) for version in expiring_versions]
        removable_sizes |= _find_unreferenced_files(state, [*expiring_manifests, *retained_manifests])
    directory.delete_files(removable_sizes)
    for version in expiring_versions:
        directory.write_bytes(get_manifest_path(version), TRUNCATED_MANIFEST)
    return removable_sizes


def _read_retained_manifests(state: StateVersion, cutoff: datetime | None) -> list[Manifest]:
    """Return the manifests of the unexpired versions that were superseded after `cutoff`, then that of `state`."""
    superseded_times = {
        entry.version: datetime.fromisoformat(next_entry.time) for entry, next_entry in pairwise(state.history)
    }
    recent_versions = [version for version, time in superseded_times.items() if cutoff is not None and time > cutoff]
    oldest_version = max(state.manifest.oldest, min(recent_versions, default=state.version))
    earlier_manifests = [
        Manifest.read_version(state.directory, version) for version in superseded_times if version >= oldest_version
    ]
    return [*earlier_manifests, state.manifest]


def _find_unreferenced_files(state: StateVersion, retained_manifests: Sequence[Manifest]) -> dict[str, int]:
    """Return the sizes of the data files that neither `state` nor `retained_manifests` lists, keyed by path.

    Files that were written for a later version are omitted, because they may belong to a running update. No other
    unlisted file can ever be committed.
    """
    referenced_paths = {file.path for file in state.manifest.files}
    for manifest in retained_manifests:
        resolved_manifest = replace(manifest, content=state.resolve_purged_segments(manifest.content))
        referenced_paths.update(file.path for file in resolved_manifest.files)
    # An update's outcome can identify rows of the version before it, so it expires with that version.
    for entry in state.history:
        if entry.outcome_file and entry.version > state.manifest.oldest:
            referenced_paths.add(entry.outcome_file.path)
    return {
        path: size
        for path, size in list_data_files(state.directory).items()
        if path not in referenced_paths and parse_file_version(path) <= state.version
    }


def _find_staging_files(directory: StateDirectory) -> dict[str, int]:
    """Return the sizes of the temporary files that `StateDirectory.replace_atomically` has not renamed, keyed by path.

    No commit depends on one: a running writer that loses it leaves LATEST stale, or a manifest for the next vacuum.
    """
    files = directory.storage.list_files_recursively(directory.root_path)
    staging_files = [file for file in files if file.name.startswith(STAGING_PREFIX)]
    return {file.path.removeprefix(f"{directory.root_path}/"): file.size for file in staging_files}


def _delete_unreferenced_files(state: StateVersion, retained_manifests: Sequence[Manifest]) -> dict[str, int]:
    """Delete the files that neither `state` nor `retained_manifests` requires, and overwrite the expired manifests.

    Return the sizes of the deleted files, keyed by path.
    """
    directory = state.directory
    removable_sizes = _find_unreferenced_files(state, retained_manifests) | _find_staging_files(directory)
    directory.delete_files(removable_sizes)
    for path, size in directory.list_file_sizes(MANIFEST_DIRECTORY).items():
        is_expired = get_manifest_path(0) < path < get_manifest_path(state.manifest.oldest)
        if is_expired and size != len(EXPIRED_MANIFEST):
            with suppress(FileNotFoundError):  # A concurrent vacuum has deleted the staging file.
                directory.replace_atomically(path, EXPIRED_MANIFEST)
    return removable_sizes
