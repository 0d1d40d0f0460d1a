"""`TextFilePlan` and `TextSplit`, the interface between each text format and the shared reader.

A file is divided into splits, one for each task. A task parses its split one chunk at a time, and caches each chunk
as one or more partitions.
"""

import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import pyarrow as pa

from sparkred.io.files import InputFile
from sparkred.options.read import ReadOptions

MAX_SPLIT_BYTES = 64 << 20
TARGET_SPLIT_COUNT = 8
MIN_CHUNK_BYTES = 4 << 20
PARSE_MEMORY_FACTOR = 16  # the memory to parse a chunk, relative to its size
CHUNK_BYTES_PER_COLUMN = 8 << 10  # amortizes the fixed cost of each column in each chunk


class OptionsRequiredError(Exception):
    """The input has only one valid reading, and must be read again with the read options in the only argument."""


class TextSplit(Protocol):
    """The rows of a file that one task parses."""

    def iter_chunks(self) -> Iterator[pa.Table]:
        """Yield the rows as tables of bounded size. A column contains strings, unless the format has typed values."""
        ...


@dataclass(frozen=True)
class TableSplit:
    """Rows that are already in memory, such as those of a sheet, which cannot be read in parts."""

    table: pa.Table

    def iter_chunks(self) -> Iterator[pa.Table]:
        """Yield `table` as the only chunk."""
        yield self.table


@dataclass(frozen=True)
class TextFilePlan:
    """The columns and splits of a text file, as determined from its first lines.

    Attributes:
        file: The file.
        column_names: The column names, or None if each row names its own columns, as in JSON.
        whole_file_split: All rows as one split.
        splits: The same rows as several splits, if the file can be divided. Their boundaries are speculative: parsing
            a split fails if it ends inside a record.
        unnamed_columns: The generated names of the columns whose header field is empty.
        data_types: The Arrow types that the file declares, by column.
        declared_types: "numeric" or "categorical", for each column that the file declares as such.
        excluded_columns: The reason for each column that the file excludes from the attributes.
        null_tokens: The lowercase default null tokens, if the format has its own.
        inferred_options: The header options that were inferred from the file.
    """

    file: InputFile
    column_names: Sequence[str] | None
    whole_file_split: TextSplit
    splits: Sequence[TextSplit] = ()
    unnamed_columns: frozenset[str] = frozenset()
    data_types: dict[str, pa.DataType] = field(default_factory=dict)
    declared_types: dict[str, str] = field(default_factory=dict)
    excluded_columns: dict[str, str] = field(default_factory=dict)
    null_tokens: frozenset[str] | None = None
    inferred_options: dict[str, Any] = field(default_factory=dict)


def compute_chunk_bytes(column_count: int = 0, task_memory_bytes: int = sys.maxsize) -> int:
    """Return the number of bytes to parse at a time, within `task_memory_bytes`, from `column_count` columns."""
    max_bytes = min(MAX_SPLIT_BYTES, task_memory_bytes // PARSE_MEMORY_FACTOR)
    return max(MIN_CHUNK_BYTES, min(CHUNK_BYTES_PER_COLUMN * column_count, max_bytes))


def compute_split_ranges(file: InputFile, options: ReadOptions, column_count: int = 0) -> list[tuple[int, int]]:
    """Return the approximate (start, end) byte offsets of the splits of `file`.

    The list is empty if the file is small, or is not seekable because it is compressed or must be transcoded. The
    ranges do not depend on the engine.
    """
    target_split_bytes = file.size // TARGET_SPLIT_COUNT + 1
    min_split_bytes = compute_chunk_bytes(column_count) // 2
    split_bytes = min(max(target_split_bytes, min_split_bytes), MAX_SPLIT_BYTES)
    if file.compression or file.size <= split_bytes:
        return []
    with file.open_utf8(options) as stream:
        if not stream.seekable():
            return []
    return [(start, start + split_bytes) for start in range(0, file.size, split_bytes)]
