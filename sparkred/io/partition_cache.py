"""Cache rows that are expensive to read twice: in memory while they fit, and then in the spill store."""

import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from functools import partial

import pyarrow as pa

from sparkred.engine.base import Engine
from sparkred.engine.memory import RAW_ROWS_FRACTION
from sparkred.io.dataset import (
    Partition,
    cache_table,
    compute_long_text_sizes,
    compute_max_partition_rows,
    measure_table_size,
    spill_table,
)

CachePartition = Callable[[pa.Table], Partition]  # stores a table, and returns a partition that reads it


def create_partition_cache(engine: Engine, memory_fraction: float = RAW_ROWS_FRACTION) -> CachePartition:
    """Return a function that caches tables in memory up to `memory_fraction` of the budget, and then spills them.

    Tasks of `engine` may call it concurrently. If they run in other processes, it always spills.
    """
    if not engine.fits_in_memory():
        return partial(spill_table, engine.spill_store)
    lock = threading.Lock()
    total_bytes = 0

    def cache_or_spill(table: pa.Table) -> Partition:
        nonlocal total_bytes
        with lock:
            table_bytes = table.nbytes
            total_bytes += table_bytes
            is_within_limit = total_bytes <= memory_fraction * engine.memory_bytes
            if is_within_limit and engine.fits_in_memory(table_bytes, memory_fraction):
                return cache_table(table, engine)
            spill_store = engine.spill_store  # created on first use, so accessed under the lock
        return spill_table(spill_store, table)

    return cache_or_spill


def cache_batches(
    cache: CachePartition, batches: Iterable[pa.RecordBatch | pa.Table], task_memory_bytes: int = sys.maxsize
) -> list[Partition]:
    """Regroup `batches` of any size into full-size partitions for `task_memory_bytes`, and store each with `cache`."""
    return [cache(table) for table in _coalesce_batches(batches, task_memory_bytes)]


def _coalesce_batches(batches: Iterable[pa.RecordBatch | pa.Table], task_memory_bytes: int) -> Iterator[pa.Table]:
    """Split and concatenate `batches` into tables that reach the row limit of a partition. The last may be smaller."""
    buffered_tables: list[pa.Table] = []
    buffered_row_count = 0
    for batch in batches:
        remainder = batch if isinstance(batch, pa.Table) else pa.Table.from_batches([batch])
        long_text_sizes = compute_long_text_sizes([measure_table_size(remainder)])
        max_rows = compute_max_partition_rows(remainder.num_columns, long_text_sizes, task_memory_bytes)
        if buffered_row_count >= max_rows:  # the limit fell, because this batch has longer text than earlier ones
            yield pa.concat_tables(buffered_tables)
            buffered_tables = []
            buffered_row_count = 0
        while remainder.num_rows:
            taken_row_count = min(remainder.num_rows, max_rows - buffered_row_count)
            buffered_tables.append(remainder.slice(0, taken_row_count))
            buffered_row_count += taken_row_count
            remainder = remainder.slice(taken_row_count)
            if buffered_row_count == max_rows:
                yield pa.concat_tables(buffered_tables)
                buffered_tables = []
                buffered_row_count = 0
    if buffered_tables:
        yield pa.concat_tables(buffered_tables)
