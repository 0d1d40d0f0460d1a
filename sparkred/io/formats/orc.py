"""Plan and read the splits of an ORC file."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice

import pyarrow as pa
from pyarrow import orc

from sparkred.engine.base import Engine
from sparkred.io.dataset import (
    TableSize,
    compute_long_text_sizes,
    compute_max_partition_rows,
    measure_table_size,
)
from sparkred.io.files import InputFile
from sparkred.io.formats.columnar import SPARK_VERSION_KEY, ColumnarFilePlan, pack_row_groups
from sparkred.io.formats.orc_timestamps import find_overflowing_columns, iter_microseconds
from sparkred.io.types import is_string_type

ORC_LONG_VALUE_BYTES = 16  # an ORC file that exceeds this size for each value may contain long text


@dataclass(frozen=True)
class OrcSplit:
    """Consecutive stripes of an ORC file. A split is also a `Partition`."""

    file: InputFile
    stripe_indices: range
    row_count: int
    batch_size: int
    overflowing_columns: Mapping[str, pa.DataType]  # the timestamps that Arrow cannot read, with their types

    def read(self, columns: Sequence[str]) -> pa.Table:
        """Read `columns` of all stripes at once."""
        return pa.Table.from_batches(list(self.iter_batches(columns))).select(columns)

    def iter_batches(self, columns: Sequence[str] | None = None) -> Iterator[pa.RecordBatch]:
        """Yield `columns` (default: all) in batches of at most `batch_size` rows."""
        with self.file.translate_read_errors(), self.file.open_raw() as stream:
            reader = orc.ORCFile(stream)
            # Indices, because the ORC reader parses a name as a path into a nested column.
            indices = {name: index for index, name in enumerate(reader.schema.names)}
            columns = list(indices) if columns is None else columns
            arrow_indices = [indices[name] for name in columns if name not in self.overflowing_columns]
            timestamps = {
                name: iter_microseconds(stream, self.stripe_indices, indices[name])
                for name in self.overflowing_columns.keys() & columns
            }
            for batch in reader.iter_batches(self.batch_size, self.stripe_indices, arrow_indices):
                for name, values in timestamps.items():
                    array = pa.array(islice(values, len(batch)), self.overflowing_columns[name])
                    batch = batch.append_column(name, array)
                yield batch.select(columns)


def plan_orc_splits(file: InputFile, stream: pa.NativeFile, engine: Engine) -> ColumnarFilePlan:
    """Count the rows of each stripe of the ORC `file` in `stream`, and pack the stripes into splits."""
    reader = orc.ORCFile(stream)
    schema = reader.schema
    stripe_row_counts = [
        sum(map(len, reader.iter_batches(stripes=[index], columns=[]))) for index in range(reader.nstripes)
    ]
    overflowing_columns = find_overflowing_columns(stream, schema)
    schema = pa.schema(field.with_type(overflowing_columns.get(field.name, field.type)) for field in schema)
    # The footer has no column sizes, so the first stripe is measured, but only if the file may contain long text.
    string_indices = [index for index, field in enumerate(schema) if is_string_type(field.type)]
    has_long_values = file.size > ORC_LONG_VALUE_BYTES * len(schema) * sum(stripe_row_counts)
    size_stats: TableSize = (0, {})
    if stripe_row_counts and string_indices and has_long_values:
        size_stats = measure_table_size(pa.table(reader.read_stripe(0, string_indices)))
    max_rows = compute_max_partition_rows(len(schema), compute_long_text_sizes([size_stats]), engine.task_memory_bytes)
    splits = [
        OrcSplit(file, indices, row_count, max_rows, overflowing_columns)
        for indices, row_count in pack_row_groups(stripe_row_counts, max_rows)
    ]
    # Spark writes TIMESTAMP_NTZ as an integer, and other dates and timestamps in its legacy calendar.
    intended_types = {
        field.name: pa.timestamp("us")
        for field in schema
        if (field.metadata or {}).get(b"spark.sql.catalyst.type") == b"timestamp_ntz"
    }
    is_from_spark = SPARK_VERSION_KEY in reader.metadata
    legacy_columns = [field.name for field in schema if is_from_spark and pa.types.is_temporal(field.type)]
    return ColumnarFilePlan(schema, splits, size_stats, intended_types, legacy_columns)
