"""Find the latest version of a state, and read a version's rows, model and history."""

import logging
import re
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property

from sparkred.errors import CorruptStateError, InputError
from sparkred.io.dataset import Dataset
from sparkred.model.summary import StoredModel
from sparkred.state.data.directory import StateDirectory
from sparkred.state.data.files import CorruptFileError
from sparkred.state.data.rows import StoredFilePartition, StoredRows
from sparkred.state.metadata.history import HistoryEntry, deserialize_history
from sparkred.state.metadata.manifest import (
    LATEST_VERSION_FILE,
    MANIFEST_DIRECTORY,
    Manifest,
    VersionData,
    get_manifest_path,
)

logger = logging.getLogger(__name__)

_MANIFEST_PATH_PATTERN = re.compile(rf"{MANIFEST_DIRECTORY}/(\d+)\.json")


@dataclass(frozen=True)
class StateVersion:
    """One version of a state, open for reading.

    Attributes:
        directory: The state directory.
        version: The version number; the next commit is `version + 1`. It exceeds `manifest.version` only if
            `open_latest_readable_version` skipped corrupt manifests.
        manifest: The version's manifest.
    """

    directory: StateDirectory
    version: int
    manifest: Manifest

    @property
    def content(self) -> VersionData:
        """The schema, data files and model summary of this version."""
        return self.manifest.content

    def load_model(self) -> StoredModel:
        """Return the stored model. Its pair states are read lazily."""
        assert self.content.summary is not None
        pair_states = {}
        for name, pair_state in self.content.pair_states.items():
            partitions = [StoredFilePartition(self.directory, file, pair_state.schema) for file in pair_state.files]
            pair_states[name] = Dataset(name, pair_state.schema, partitions)
        return StoredModel(self.content.summary, pair_states)

    @cached_property
    def stored_rows(self) -> StoredRows:
        """The rows of this version. The first access reads the tombstone files."""
        return StoredRows.from_version_data(self.directory, self.content)

    @cached_property
    def archived_history(self) -> list[HistoryEntry] | None:
        """The entries of the history archive, or None if that file is missing or corrupt."""
        try:
            return _read_history_archive(self.directory, self.manifest)
        except CorruptFileError as error:
            logger.warning("%s Recovering the history from the retained manifests.", error.problem)
            return None

    @cached_property
    def history(self) -> list[HistoryEntry]:
        """All history entries, oldest first.

        Raises:
            CorruptStateError: Some entries cannot be recovered, so a replayed batch could not be detected.
        """
        if self.archived_history is not None:
            return self.archived_history + self.manifest.recent
        entries, is_complete = self.recover_history()
        if is_complete:
            return entries
        assert self.manifest.archive is not None
        archive_uri = self.directory.get_file_uri(self.manifest.archive.path)
        raise CorruptStateError(
            f"Corrupt state: {archive_uri} is missing or corrupt, and no other file "
            f"has the batch ids before version {entries[0].version} ({entries[0].time}). Restore the file from a "
            f"backup, or run `sparkred rollback STATE {self.version}`, which keeps every row and discards those ids. "
            "After that, do not resend those batches: they would be applied a second time."
        )

    def recover_history(self) -> tuple[list[HistoryEntry], bool]:
        """Return the entries that the retained manifests and their archives have, and whether that is all of them."""
        entries = self.manifest.recent
        for version in reversed(range(self.manifest.oldest, entries[0].version)):
            if version >= entries[0].version:
                continue  # A later manifest has supplied this version's entry.
            with suppress(CorruptFileError):
                manifest = Manifest.read_version(self.directory, version)
                entries = manifest.recent + entries
                return _read_history_archive(self.directory, manifest) + entries, True
        return entries, False

    def resolve_purged_segments(self, earlier_content: VersionData) -> VersionData:
        """Return `earlier_content` with the new file of each segment that a vacuum has rewritten since."""
        purged_files = self.manifest.purged
        segments = [
            replace(segment, file=purged_files.get(segment.file.path, segment.file))
            for segment in earlier_content.segments
        ]
        return replace(earlier_content, segments=segments)


def _read_history_archive(directory: StateDirectory, manifest: Manifest) -> list[HistoryEntry]:
    return deserialize_history(manifest.archive.read_table(directory)) if manifest.archive else []


def _read_latest_version_file(directory: StateDirectory) -> int:
    """Return the version in the file LATEST, or 0 if that is missing or corrupt."""
    try:
        return int(directory.read_bytes(LATEST_VERSION_FILE).to_pybytes())
    except FileNotFoundError:
        return 0
    except ValueError:
        logger.warning(
            "%s is corrupt. It only serves to detect a lost manifest, and the next commit rewrites it.",
            directory.get_file_uri(LATEST_VERSION_FILE),
        )
        return 0


def find_latest_version(directory: StateDirectory) -> int:
    """Return the highest committed version in `directory`, or 0 if it contains no state.

    A version whose manifest is missing still counts if the file LATEST records it.
    """
    recorded_version = _read_latest_version_file(directory)
    later_paths = directory.list_file_sizes(MANIFEST_DIRECTORY, start_after=get_manifest_path(recorded_version))
    matches = map(_MANIFEST_PATH_PATTERN.fullmatch, later_paths)
    later_versions = [int(match[1]) for match in matches if match]
    return max([recorded_version, *later_versions])


def require_latest_version(directory: StateDirectory) -> int:
    """Return the highest committed version in `directory`. Raise InputError if it contains no state."""
    if version := find_latest_version(directory):
        return version
    raise InputError(
        f"There is no state at {directory.uri}: {get_manifest_path(1)} is missing. "
        "Check the path, or create a state with `sparkred reduce DATA --id COL --state DIR`."
    )


def open_version(directory: StateDirectory, version: int) -> StateVersion:
    """Read the manifest of `version` from `directory`."""
    return StateVersion(directory, version, Manifest.read_version(directory, version))


def open_latest_readable_version(directory: StateDirectory, version: int) -> StateVersion:
    """Open `version`, with the newest intact earlier manifest if its own is corrupt.

    The result keeps the number `version`, so that a rollback can commit after the corrupt manifests.
    """
    try:
        return open_version(directory, version)
    except CorruptStateError:
        for earlier_version in range(version - 1, 0, -1):
            try:
                manifest = Manifest.read_version(directory, earlier_version)
            except CorruptStateError:
                continue
            logger.warning("No version after %d can be read; their batches must be sent again.", earlier_version)
            return StateVersion(directory, version, manifest)
        raise
