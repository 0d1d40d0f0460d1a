"""Check that the memory budget bounds reading at any number of threads."""

import gzip

import numpy as np
import pyarrow as pa
import pyarrow.orc
import pyarrow.parquet as pq
import pytest

from sparkred.engine.local import ThreadEngine
from sparkred.io.reader import open_dataset
from sparkred.io.text import csv_reader
from sparkred.io.text.splits import compute_chunk_bytes
from sparkred.options.read import ReadOptions

MEMORY_BYTES = 128 << 20
WRITERS = {
    "one-row-group.parquet": lambda table, path: pq.write_table(table, path, row_group_size=len(table)),
    "small-row-groups.parquet": lambda table, path: pq.write_table(table, path, row_group_size=20_000),
    "table.orc": pyarrow.orc.write_table,
}


@pytest.mark.parametrize(("memory_bytes", "expected_threads"), [(1000, 1), (MEMORY_BYTES, 2), (None, 8)])
def test_thread_engine_runs_only_as_many_tasks_as_fit_in_memory(memory_bytes, expected_threads):
    with ThreadEngine(8, memory_bytes) as engine:
        assert engine.parallelism == expected_threads


@pytest.mark.parametrize("file_name", WRITERS)
def test_concurrent_partitions_of_columnar_file_fit_in_quarter_of_budget(tmp_path, file_name):
    values = np.arange(300_000) // 1000
    table = pa.table({f"c{index}": values for index in range(20)})
    WRITERS[file_name](table, tmp_path / file_name)
    with ThreadEngine(8, MEMORY_BYTES) as engine:
        dataset = open_dataset(tmp_path / file_name, ReadOptions(), engine)
        tables = [partition.read(table.column_names) for partition in dataset.partitions]
        assert pa.concat_tables(tables).equals(table)
        assert engine.parallelism * max(part.nbytes for part in tables) < 1.05 * MEMORY_BYTES / 4


@pytest.mark.parametrize(("task_memory_bytes", "expected_bytes"), [(64 << 20, 4 << 20), (1 << 30, 32 << 20)])
def test_chunk_size_of_wide_text_file_follows_task_memory(task_memory_bytes, expected_bytes):
    assert compute_chunk_bytes(4096, task_memory_bytes) == expected_bytes


def test_compressed_files_together_start_no_more_parser_threads_than_engine_has(tmp_path, monkeypatch):
    thread_counts = []
    create_pool = csv_reader.ThreadPoolExecutor
    monkeypatch.setattr(pa, "cpu_count", lambda: 8)
    monkeypatch.setattr(csv_reader, "ThreadPoolExecutor", lambda size: thread_counts.append(size) or create_pool(size))
    for name in "ab":
        (tmp_path / f"{name}.csv.gz").write_bytes(gzip.compress(b"x,y\n1,2\n3,4\n"))
    with ThreadEngine(8, MEMORY_BYTES) as engine:
        assert open_dataset(tmp_path, ReadOptions(), engine).row_count == 4
    assert thread_counts == [1, 1]
