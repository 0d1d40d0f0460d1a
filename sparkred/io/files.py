"""Open one input file as bytes or text, and translate the errors of reading it."""

import codecs
import io
import lzma
import posixpath
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from itertools import chain
from typing import IO, Any, override

import pyarrow as pa

from sparkred.errors import InputError, StorageError, format_values, summarize_error
from sparkred.options.read import ReadOptions, resolve_encoding
from sparkred.storage.base import Storage
from sparkred.storage.errors import is_system_error, translate_storage_errors

COMPRESSION_BY_SUFFIX = {"gz": "gzip", "bz2": "bz2", "zst": "zstd", "lz4": "lz4", "xz": "xz", "zip": "zip"}
MAX_LINE_BYTES = 32 << 20
MAX_READ_BYTES = 1 << 20  # far below `MAX_LINE_BYTES`, so that a line over the limit spans several reads
LINE_BREAK_SEARCH_BYTES = 4 << 10
READ_BUFFER_BYTES = 64 << 10
ZIP_ENCRYPTED_FLAG = 0x1


class LineLimitedStream(io.RawIOBase):
    """A byte stream that raises InputError at a line longer than `MAX_LINE_BYTES`, before a parser has buffered it."""

    def __init__(self, stream: Any, file_name: str) -> None:
        self._stream = stream
        self._file_name = file_name
        self._line_length = 0  # bytes read since the last line break

    @override
    def readable(self) -> bool:
        return True

    @override
    def seekable(self) -> bool:
        return bool(self._stream.seekable())

    @override
    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if whence != io.SEEK_CUR:
            self._line_length = 0
        return int(self._stream.seek(offset, whence))

    @override
    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer)[:MAX_READ_BYTES]
        byte_count = self._stream.readinto(view)
        # The last line break is usually near the end, which avoids copying all bytes to search them.
        tail = bytes(view[max(0, byte_count - LINE_BREAK_SEARCH_BYTES) : byte_count])
        searched_bytes = tail if b"\n" in tail else bytes(view[:byte_count])
        line_break_index = searched_bytes.rfind(b"\n")
        if line_break_index < 0:
            line_break_index = searched_bytes.rfind(b"\r")
        if line_break_index < 0:
            self._line_length += len(searched_bytes)
        else:
            self._line_length = len(searched_bytes) - line_break_index - 1
        if self._line_length > MAX_LINE_BYTES:
            raise InputError(
                f"{self._file_name} has a line of more than {MAX_LINE_BYTES >> 20} MB, which is the limit for a line "
                "and for a field. Shorten or remove the long values. If it is not a text file, specify its format "
                "with --format."
            )
        return int(byte_count)


@dataclass(frozen=True)
class InputFile:
    """One file of an input table, in any storage, and possibly compressed."""

    storage: Storage
    path: str
    name: str  # the path as the user would write it, for messages
    size: int
    partition_values: dict[str, str | None] = field(default_factory=dict)  # from Hive-style key=value directories
    version: object = None  # `FileInfo.version` when the file was listed

    @property
    def compression(self) -> str | None:
        """The codec that the last suffix of the path denotes, or None."""
        return COMPRESSION_BY_SUFFIX.get(get_suffix(self.path))

    @property
    def suffix(self) -> str:
        """The suffix that denotes the format, such as "csv" for `data.csv.gz`."""
        uncompressed_path = posixpath.splitext(self.path)[0] if self.compression else self.path
        return get_suffix(uncompressed_path)

    @contextmanager
    def translate_read_errors(self) -> Iterator[None]:
        """Raise a decoder's failure as an InputError that names this file, and an I/O failure as a StorageError."""
        try:
            with translate_storage_errors(self.name, is_system_error):
                yield
        except MemoryError, StorageError:
            raise
        except (OSError, EOFError, pa.ArrowException, lzma.LZMAError, zipfile.BadZipFile, zlib.error) as error:
            raise self.create_corrupt_file_error(error) from error

    def create_corrupt_file_error(self, error: Exception) -> InputError:
        """Return the error to raise when a decoder has failed on this file with `error`."""
        return InputError(
            f"Cannot read {self.name}: {summarize_error(error)}. If the file is corrupt or truncated, copy or export "
            "it again. If its suffix is wrong, specify its format with --format."
        )

    def create_encoding_error(self, options: ReadOptions) -> InputError:
        """Return the error to raise when this file is not valid text in `options.encoding`."""
        return InputError(
            f"{self.name} is not {(options.encoding or 'utf-8').upper()} text. Specify its encoding with --encoding "
            "(such as gbk or cp1252), or its format with --format if it is not a text file."
        )

    def check_inherited_encoding(self, encoding: str) -> None:
        """Raise InputError if `encoding`, which was passed for an earlier table, may garble this file."""
        with suppress(UnicodeDecodeError), self.translate_read_errors(), self.open_decompressed() as stream:
            head = stream.read(MAX_READ_BYTES)
            blocks = codecs.iterdecode(chain([head], iter(lambda: stream.read(MAX_READ_BYTES), b"")), "utf-8")
            if not resolve_encoding(head, encoding).startswith("utf-8") and False in set(map(str.isascii, blocks)):
                raise InputError(
                    f"{self.name} is valid UTF-8 text, but the first table was read with --encoding {encoding}. "
                    f"Pass --encoding utf-8 if it is UTF-8, or else --encoding {encoding}."
                )

    @contextmanager
    def open_raw(self) -> Iterator[pa.NativeFile]:
        """Open the stored bytes, and on exit raise InputError if the file has changed since it was listed.

        A table is read in several passes, which must all see the same version.
        """
        try:
            with reject_inaccessible_input(self.name), self.storage.open_input_file(self.path, self.size) as stream:
                yield stream
        except Exception:
            self._check_unmodified()  # a concurrent change is the likely cause, and the more useful error
            raise
        self._check_unmodified()

    def _check_unmodified(self) -> None:
        with reject_inaccessible_input(self.name):
            current_info = self.storage.get_file_info(self.path)
        if current_info and (current_info.size, current_info.version) != (self.size, self.version):
            raise InputError(
                f"{self.name} changed while it was being read. Retry when its writer has finished, or read a copy. "
                "If each executor has its own copy, give all copies the same modification time, as `rsync -a` does."
            ) from None

    @contextmanager
    def open_utf8(self, options: ReadOptions, limit_line_length: bool = True) -> Iterator[IO[bytes]]:
        """Open the decompressed content as UTF-8 without a byte order mark. It is transcoded by `resolve_encoding`.

        With `limit_line_length`, a line longer than `MAX_LINE_BYTES` raises InputError.
        """
        try:
            with self.translate_read_errors(), self.open_decompressed() as stream:
                if limit_line_length:
                    stream = LineLimitedStream(stream, self.name)
                stream = io.BufferedReader(stream, READ_BUFFER_BYTES)
                encoding = resolve_encoding(stream.peek(), options.encoding)
                if encoding == "utf-8-sig":  # Arrow parses UTF-8 as it is, and a transcoded stream cannot seek
                    stream.read(len(codecs.BOM_UTF8))
                elif encoding != "utf-8":
                    transcoded_stream = pa.transcoding_input_stream(pa.input_stream(stream, None), encoding, "utf-8")
                    stream = io.BufferedReader(transcoded_stream, READ_BUFFER_BYTES)
                yield stream
        except UnicodeError as error:
            raise self.create_encoding_error(options) from error

    @contextmanager
    def open_text(self, options: ReadOptions) -> Iterator[IO[str]]:
        """Open the decompressed content as text in `options.encoding`, without translating line endings."""
        with self.open_utf8(options) as stream:
            yield io.TextIOWrapper(stream, "utf-8", newline="")

    @contextmanager
    def open_decompressed(self) -> Iterator[Any]:
        """Open the content as a binary stream, decompressed if the suffix denotes a codec."""
        with ExitStack() as stack:
            stream = stack.enter_context(self.open_raw())
            if self.compression == "xz":
                stream = stack.enter_context(lzma.open(stream))
            elif self.compression == "zip":
                archive = stack.enter_context(zipfile.ZipFile(stream))
                stream = stack.enter_context(archive.open(self._get_single_member(archive)))
            elif self.compression:
                stream = stack.enter_context(pa.CompressedInputStream(stream, self.compression))
            yield stream

    def _get_single_member(self, archive: zipfile.ZipFile) -> zipfile.ZipInfo:
        """Return the only file in `archive` that is not hidden. Raise InputError for any other count, or encryption."""
        members = [info for info in archive.infolist() if not info.is_dir() and not is_hidden_path(info.filename)]
        if len(members) != 1 or members[0].flag_bits & ZIP_ENCRYPTED_FLAG:
            member_names = format_values(member.filename for member in members) or "no files"
            raise InputError(
                f"{self.name} must contain exactly one unencrypted file, but contains {member_names}. "
                "Extract the archive, and pass the extracted file."
            )
        return members[0]


@contextmanager
def reject_inaccessible_input(name: str) -> Iterator[None]:
    """Raise an InputError if the input `name` is missing or access to it is denied. Other failures propagate."""
    try:
        yield
    except (FileNotFoundError, PermissionError) as error:
        raise InputError(
            f"Cannot open {name}: {error}. Check that it exists and is readable; on Spark, by every executor."
        ) from error


def get_suffix(path: str) -> str:
    """Return the last suffix of `path` in lowercase and without its dot, or "" if it has none."""
    return posixpath.splitext(path)[1].removeprefix(".").lower()


def is_hidden_path(relative_path: str) -> bool:
    """Return whether a component of `relative_path` is hidden by the conventions of Hadoop or Microsoft Office.

    Such files are markers, checksums, unfinished output and lock files. A `key=value` directory is never hidden.
    """
    components = relative_path.split("/")
    return any(component.startswith((".", "_", "~$")) and "=" not in component for component in components)
