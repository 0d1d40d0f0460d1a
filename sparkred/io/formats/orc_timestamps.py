"""Read ORC timestamps outside the years 1677 to 2262, such as 9999-12-31, which overflow Arrow's nanoseconds."""

from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import pyarrow as pa

MAX_NANOSECOND_TIMESTAMP = (2**63 - 1) // 1000  # in microseconds since 1970


def _open_reader(stream: pa.NativeFile, column_indices: list[int] | None = None) -> Any:
    """Open the ORC file in `stream` with pyorc, so that it returns timestamps as microseconds since 1970."""
    from pyorc import Reader, TypeKind

    converter = SimpleNamespace(from_orc=lambda seconds, nanos, _: seconds * 1_000_000 + nanos // 1000, to_orc=None)
    converters: Any = {TypeKind.TIMESTAMP: converter, TypeKind.TIMESTAMP_INSTANT: converter}
    return Reader(stream, column_indices=column_indices, converters=converters)


def find_overflowing_columns(stream: pa.NativeFile, schema: pa.Schema) -> dict[str, pa.DataType]:
    """Return a microsecond type for each timestamp in `schema` whose statistics in `stream` exceed nanoseconds."""
    timestamp_fields = [field for field in schema if pa.types.is_timestamp(field.type)]
    if not timestamp_fields:
        return {}
    reader = _open_reader(stream)
    overflowing_columns = {}
    for field in timestamp_fields:
        statistics = reader[reader.schema.fields[field.name].column_id].statistics
        if max(-statistics.get("minimum", 0), statistics.get("maximum", 0)) >= MAX_NANOSECOND_TIMESTAMP:
            overflowing_columns[field.name] = pa.timestamp("us", field.type.tz)
    return overflowing_columns


def iter_microseconds(stream: pa.NativeFile, stripe_indices: range, column_index: int) -> Iterator[int | None]:
    """Yield the timestamps of the column `column_index` in `stripe_indices` of the ORC file in `stream`."""
    reader = _open_reader(stream, [column_index])
    for stripe_index in stripe_indices:
        for (microseconds,) in reader.read_stripe(stripe_index):
            yield microseconds
