"""The store for the temporary tables that the tasks of one run exchange."""

import errno
import logging
import os
import posixpath
import stat
import tempfile
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import override

import pyarrow as pa

from sparkred.engine.ownership import acquire_directory_name, release_directory_name, start_lease_renewal
from sparkred.errors import InputError, StorageError, summarize_error
from sparkred.options.base import PathOrUri
from sparkred.storage.base import Storage
from sparkred.storage.uri import Location

logger = logging.getLogger(__name__)

MARKER_FILE_NAME = "_workspace"  # shows that the directory exists, since an object store has no empty directories
INVALID_DIRECTORY_ERRORS = (PermissionError, FileNotFoundError, FileExistsError, NotADirectoryError)


@contextmanager
def translate_io_errors(action: str, path: object) -> Iterator[None]:
    """Raise an OSError as a StorageError that names the `action` ("read" or "write") and the temporary `path`."""
    try:
        yield
    except OSError as error:
        is_full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        remedy = "Free disk space, or set --work-dir to a larger disk." if is_full else "Retry the command."
        raise StorageError(f"Cannot {action} temporary data at {path}: {summarize_error(error)}. {remedy}") from error


class SpillStore(ABC):
    """Stores temporary Arrow tables by name. A task may read only the tables whose names were passed to it."""

    @abstractmethod
    def put_table(self, table: pa.Table, is_encoded: bool = False) -> str:
        """Store `table`, and return its new, unique name.

        If `is_encoded`, it has encoded values or counts instead of input rows, and Spark may broadcast it.
        """

    @abstractmethod
    def get_table(self, name: str) -> pa.Table:
        """Read the table that `put_table` stored under `name`."""

    def delete_tables(self, names: Sequence[str]) -> None:  # noqa: B027
        """Delete the tables with these `names`. A store may instead keep them until `delete_all`."""

    def delete_all(self) -> None:  # noqa: B027
        """Delete all tables."""


@dataclass(frozen=True)
class SharedDirectoryStore(SpillStore):
    """A spill store in a private temporary directory that the driver and all tasks can access."""

    storage: Storage
    directory: str

    @classmethod
    def create_temporary(cls, parent: PathOrUri | None) -> SharedDirectoryStore:
        """Create a store in a new subdirectory of `parent`, or of the system's temporary directory if that is None."""
        location = Location.from_uri(parent or tempfile.gettempdir())
        storage = location.storage
        name = acquire_directory_name()
        store = cls(storage, f"{location.path}/{name}")
        with translate_io_errors("write", location.name):
            try:
                storage.create_directory(store.directory)
                if parent is None:  # Every user of the host can read the system's temporary directory.
                    os.chmod(store.directory, stat.S_IRWXU)
                with storage.open_output_stream(f"{store.directory}/{MARKER_FILE_NAME}"):
                    pass
                start_lease_renewal(storage, location.path, name)
            except OSError as error:
                release_directory_name(name)
                if isinstance(error, INVALID_DIRECTORY_ERRORS) or error.errno == errno.EROFS:
                    raise InputError(
                        f"Cannot write in {location.name}: {error}. Set --work-dir to a writable directory."
                    ) from error
                raise
        logger.debug("Spill store: a temporary directory in %s.", location.name)
        return store

    @override
    def put_table(self, table: pa.Table, is_encoded: bool = False) -> str:
        # The name is random, so that a retried or speculative task never overwrites a file in use.
        name = f"{uuid.uuid4().hex}.arrow"
        path = f"{self.directory}/{name}"
        with (
            translate_io_errors("write", path),
            self.storage.open_output_stream(path) as output_stream,
            pa.ipc.new_stream(output_stream, table.schema) as writer,
        ):
            writer.write_table(table)
        return name

    @override
    def get_table(self, name: str) -> pa.Table:
        # A local file is memory-mapped, so only the pages in use take memory.
        path = f"{self.directory}/{name}"
        with (
            translate_io_errors("read", path),
            pa.BufferReader(self.storage.read_file(path)) if self.storage.is_remote else pa.memory_map(path) as file,
        ):
            return pa.ipc.open_stream(file).read_all()

    @override
    def delete_tables(self, names: Sequence[str]) -> None:
        self.storage.delete_files(f"{self.directory}/{name}" for name in names)

    def is_accessible(self) -> bool:
        """Return whether the calling process can access the directory."""
        return self.storage.get_file_info(f"{self.directory}/{MARKER_FILE_NAME}") is not None

    @override
    def delete_all(self) -> None:
        """Remove the directory. A failure must not hide the run's result or error, so it is left to the next run."""
        release_directory_name(posixpath.basename(self.directory))
        try:
            self.storage.delete_directory(self.directory)
        except OSError as error:
            if not isinstance(error, FileNotFoundError):  # A concurrent run in this process may have removed it.
                logger.warning(
                    "Cannot remove %s: %s. The next run will remove it.", self.directory, summarize_error(error)
                )
