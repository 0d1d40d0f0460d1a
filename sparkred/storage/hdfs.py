"""Storage on HDFS, through the hdfs-native client, which needs neither Java nor libhdfs."""

import errno
import io
import os
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from typing import Any, override
from urllib.parse import quote

import pyarrow as pa
from hdfs_native import Client
from hdfs_native.error import HdfsError

from sparkred.errors import InputError, StorageError, summarize_error
from sparkred.storage.base import FILE_TYPE_DIRECTORY, FILE_TYPE_REGULAR, FileInfo, Storage, open_ranged_file
from sparkred.storage.errors import create_storage_error, get_error_number, retry_read

WRITE_BUFFER_BYTES = 1 << 20
CLIENT_ERRORS = (OSError, HdfsError, NotImplementedError)


@dataclass(frozen=True)
class HdfsStorage(Storage):
    """The HDFS cluster at `url`. All other settings, such as failover and Kerberos, come from HADOOP_CONF_DIR."""

    url: str | None  # None for fs.defaultFS

    @contextmanager
    def _access_path(self, path: str) -> Iterator[Client]:
        """Yield the client, and raise its failures as a StorageError that names `path`."""
        try:
            yield _get_client(self.url, os.getpid())
        except StorageError:
            raise
        except CLIENT_ERRORS as error:
            reason = str(error).replace("\\n", "\n").partition("\n")[0]  # omits the Java stack trace
            error_number = errno.EACCES if "AccessControlException" in reason else get_error_number(error)
            raise create_storage_error(f"{self.url or 'hdfs://'}{path}", reason, error_number) from error

    @override
    def canonicalize_path(self, path: str) -> str:
        return f"hdfs://{path}"  # omits the host, because one cluster can have several host names

    @override
    def get_object_store_config(self, path: str) -> tuple[str, dict[str, str]]:
        cluster_url = self.url.removesuffix("/") if self.url else "hdfs://"
        if quote(path, safe="/=,+@") != path:  # `deltalake` would use the percent-encoded path as a directory name
            raise InputError(
                f"deltalake cannot access {cluster_url}{path}. "
                "On HDFS, use a path of ASCII letters, digits and the characters _-.=,+@ only."
            )
        return f"{cluster_url}{path}", {}

    @override
    def get_file_info(self, path: str) -> FileInfo | None:
        with suppress(FileNotFoundError), self._access_path(path) as client:
            return _to_file_info(client.get_file_info(path or "/"))
        return None

    @override
    def list_directory(self, directory: str) -> list[FileInfo]:
        with suppress(FileNotFoundError), self._access_path(directory) as client:
            statuses = client.list_status(directory or "/")
            return [_to_file_info(status) for status in statuses if status.path != directory]
        return []

    @override
    def open_input_file(self, path: str, size: int | None = None) -> AbstractContextManager[pa.NativeFile]:
        with self._access_path(path) as client:
            file = client.read(path)

        def fetch_range(start: int, stop: int) -> bytes:
            with self._access_path(path):
                return retry_read(lambda: file.read_range(start, stop - start), CLIENT_ERRORS)

        return open_ranged_file(fetch_range, file.size)

    @override
    @contextmanager
    def open_output_stream(self, path: str) -> Iterator[pa.NativeFile]:
        with (
            self._access_path(path) as client,
            client.create(path) as file,
            pa.BufferedOutputStream(pa.PythonFile(_PositionTrackingWriter(file), "w"), WRITE_BUFFER_BYTES) as stream,
        ):
            yield stream

    @override
    def write_file(self, path: str, data: bytes) -> None:
        with self._access_path(path) as client, client.create(path) as file:
            file.write(data)
            with suppress(NotImplementedError):  # erasure-coded files have no hsync; closing commits their blocks
                file.hsync()

    @override
    def _rename_if_absent(self, source: str, target: str) -> None:
        with self._access_path(target) as client:
            client.rename(source, target, overwrite=False)  # atomic in the NameNode

    @override
    def create_directory(self, path: str) -> None:
        with self._access_path(path) as client:
            client.mkdirs(path, create_parent=True)

    @override
    def move_path(self, source: str, target: str) -> None:
        with self._access_path(target) as client:
            client.rename(source, target, overwrite=True)

    @override
    def delete_files(self, paths: Iterable[str]) -> None:
        for path in paths:
            with self._access_path(path) as client:
                client.delete(path)

    @override
    def delete_directory(self, path: str) -> None:
        with self._access_path(path) as client:
            client.delete(path, recursive=True)


class _PositionTrackingWriter(io.RawIOBase):
    """A wrapper that adds `tell`, which Arrow requires, to a writable file. Closing it leaves that file open."""

    def __init__(self, file: Any) -> None:
        self._file = file
        self._position = 0

    @override
    def writable(self) -> bool:
        return True

    @override
    def tell(self) -> int:
        return self._position

    @override
    def write(self, data: Any) -> int:
        self._file.write(bytes(data))
        self._position += len(data)
        return len(data)


@cache
def _get_client(url: str | None, process_id: int) -> Client:
    """Return the client for `url`. It is cached by `process_id`, because its threads do not survive a fork."""
    try:
        return Client(url)
    except CLIENT_ERRORS as error:  # the constructor only reads the configuration; it does not connect
        raise InputError(
            f"Cannot configure a client for {url or 'hdfs://'}: {summarize_error(error)}. "
            "Write hdfs://HOST:PORT/PATH, or check HADOOP_CONF_DIR."
        ) from error


def _to_file_info(status: Any) -> FileInfo:
    file_type = FILE_TYPE_DIRECTORY if status.isdir else FILE_TYPE_REGULAR
    return FileInfo(status.path, file_type, status.length, status.modification_time)
