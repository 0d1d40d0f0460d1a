"""Plan and read the splits of a Parquet file."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from sparkred.engine.base import Engine
from sparkred.io.dataset import (
    compute_long_text_sizes,
    compute_max_partition_rows,
)
from sparkred.io.files import READ_BUFFER_BYTES, InputFile
from sparkred.io.formats.columnar import SPARK_VERSION_KEY, ColumnarFilePlan, pack_row_groups
from sparkred.io.types import is_string_type

MIN_THREADED_FILE_BYTES = 256 << 10  # a smaller file is decoded faster than Arrow's threads take over its columns


@dataclass(frozen=True)
class ParquetSplit:
    """Consecutive row groups of a Parquet file. A split is also a `Partition`."""

    file: InputFile
    row_group_indices: range
    row_count: int
    dictionary_columns: Sequence[str]  # read dictionary-encoded, as Parquet stores them
    use_threads: bool  # whether Arrow may use its own thread pool
    batch_size: int

    def read(self, columns: Sequence[str]) -> pa.Table:
        """Read `columns` of all row groups at once."""
        with self.file.translate_read_errors(), self.file.open_raw() as stream:
            reader = _open_parquet_reader(
                stream, read_dictionary=self.dictionary_columns, pre_buffer=self.file.storage.is_remote
            )
            return reader.read_row_groups(self.row_group_indices, columns, use_threads=self.use_threads).select(columns)

    def iter_batches(self) -> Iterator[pa.RecordBatch]:
        """Stream all columns in batches of at most `batch_size` rows, without buffering a whole row group."""
        with self.file.translate_read_errors(), self.file.open_raw() as stream:
            reader = _open_parquet_reader(
                stream, read_dictionary=self.dictionary_columns, buffer_size=READ_BUFFER_BYTES, pre_buffer=False
            )
            yield from reader.iter_batches(self.batch_size, self.row_group_indices, use_threads=self.use_threads)


def plan_parquet_splits(file: InputFile, stream: pa.NativeFile, engine: Engine) -> ColumnarFilePlan:
    """Read the footer of the Parquet `file` from `stream`, and pack its row groups into splits."""
    reader = _open_parquet_reader(stream)
    schema = reader.schema_arrow
    footer = reader.metadata
    row_groups = [footer.row_group(index) for index in range(footer.num_row_groups)]
    leaf_columns = [reader.schema.column(index) for index in range(footer.num_columns)]
    column_bytes = {
        leaf.path: sum(row_group.column(index).total_uncompressed_size for row_group in row_groups)
        for index, leaf in enumerate(leaf_columns)
        if leaf.physical_type == "BYTE_ARRAY"
    }
    size_stats = (footer.num_rows, column_bytes)
    long_text_sizes = compute_long_text_sizes([size_stats])
    dictionary_columns = [
        field.name for field in schema if is_string_type(field.type) and field.name not in long_text_sizes
    ]
    max_rows = compute_max_partition_rows(len(schema), long_text_sizes, engine.task_memory_bytes)
    use_threads = engine.allows_nested_threads and file.size >= MIN_THREADED_FILE_BYTES
    splits = [
        ParquetSplit(file, indices, row_count, dictionary_columns, use_threads, batch_size=max_rows)
        for indices, row_count in pack_row_groups([row_group.num_rows for row_group in row_groups], max_rows)
    ]
    metadata = footer.metadata or {}
    int96_columns = [leaf.path for leaf in leaf_columns if leaf.physical_type == "INT96"]
    # Spark, Hive and Impala write INT96 timestamps in UTC. Arrow records the real type in its own schema.
    intended_types = {} if b"ARROW:schema" in metadata else dict.fromkeys(int96_columns, pa.timestamp("us", "UTC"))
    legacy_columns = []
    if _uses_legacy_calendar(metadata, b"org.apache.spark.legacyDateTime", gregorian_version=b"3.0"):
        legacy_columns += [field.name for field in schema if field.type == pa.date32() or getattr(field.type, "tz", "")]
    if _uses_legacy_calendar(metadata, b"org.apache.spark.legacyINT96", gregorian_version=b"3.1"):
        legacy_columns += int96_columns
    return ColumnarFilePlan(schema, splits, size_stats, intended_types, legacy_columns)


def _uses_legacy_calendar(metadata: Mapping[bytes, bytes], legacy_key: bytes, gregorian_version: bytes) -> bool:
    """Return whether Parquet `metadata` has `legacy_key`, or is from a Spark release before `gregorian_version`."""
    return legacy_key in metadata or metadata.get(SPARK_VERSION_KEY, gregorian_version) < gregorian_version


def _open_parquet_reader(stream: pa.NativeFile, **reader_options: Any) -> pq.ParquetFile:
    # In the default unit of nanoseconds, Spark's INT96 timestamps after the year 2262 would overflow.
    return pq.ParquetFile(stream, coerce_int96_timestamp_unit="us", page_checksum_verification=True, **reader_options)
