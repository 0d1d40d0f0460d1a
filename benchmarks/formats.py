"""Compare the speed of sparkred's reader with that of the underlying library, for each input format.

The table has 21 mixed columns. Profiling and encoding are not timed: they follow reading, and are the same for every
format.

Usage: python benchmarks/formats.py [--rows N] [--cpu]
"""

import argparse
import gzip
import sys
import tempfile
import time
from collections import namedtuple
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.feather
import pyarrow.json
import pyarrow.orc
import pyarrow.parquet as pq
from common import PROJECT_ROOT, time_command
from python_calamine import CalamineWorkbook
from release import prepare_release_checkout, run_in_checkout

from sparkred.engine.local import ThreadEngine
from sparkred.io.reader import open_dataset
from sparkred.options.read import ReadOptions

SMALL_ROW_COUNT = 2_000
LARGE_ROW_COUNT = 500_000
SLOW_FORMAT_ROW_DIVISOR = 20  # Excel and ARFF files have this many times fewer rows, as they do in practice.
COLUMNS_PER_TYPE = 7
MISSING_FRACTION = 0.05
ROWS_PER_SMALL_FILE = 100
SMALL_ROW_GROUP_SIZE = 100_000
# Reads every value of the files in its first argument, after the SQL statements in its second.
DUCKDB_SCRIPT = """
import sys, duckdb
duckdb.execute(f"SET enable_progress_bar = false; {sys.argv[2]}")
duckdb.sql(f"SELECT min(COLUMNS(*)), max(COLUMNS(*)) FROM '{sys.argv[1]}'").fetchall()
print("{}")
"""

# `data` is the path or object that sparkred opens, and `read_with_library` reads it without sparkred.
ReadCase = namedtuple("ReadCase", ["format_name", "row_count", "data", "read_with_library"])


def build_mixed_table(row_count):
    """Return a table of `row_count` rows with string, integer and float columns that have missing values."""
    rng = np.random.default_rng(0)
    words = pa.array(["red", "green", "blue", "yellow", "black", "white"])
    columns = {}
    for index in range(COLUMNS_PER_TYPE):
        word_mask, count_mask, measure_mask = rng.random((3, row_count)) < MISSING_FRACTION
        columns[f"word{index}"] = words.take(pa.array(rng.integers(len(words), size=row_count), mask=word_mask))
        columns[f"count{index}"] = pa.array(rng.integers(1000, size=row_count), mask=count_mask)
        columns[f"measure{index}"] = pa.array(rng.normal(50, 20, row_count).round(3), mask=measure_mask)
    return pa.table(columns)


def write_arrow_formats(table, directory):
    """Write `table` to `directory` in each format that pyarrow reads, and yield a `ReadCase` for each file."""
    import polars

    def compress_csv(_table, path):
        path.write_bytes(gzip.compress((directory / "table.csv").read_bytes(), compresslevel=1))

    functions_by_suffix = {
        "parquet": (pq.write_table, pq.read_table),
        "orc": (pyarrow.orc.write_table, pyarrow.orc.read_table),
        "arrow": (pyarrow.feather.write_feather, pyarrow.feather.read_table),
        "csv": (lambda table, path: polars.from_arrow(table).write_csv(path), pyarrow.csv.read_csv),
        "csv.gz": (compress_csv, pyarrow.csv.read_csv),
        "jsonl": (lambda table, path: polars.from_arrow(table).write_ndjson(path), pyarrow.json.read_json),
    }
    for suffix, (write_file, read_file) in functions_by_suffix.items():
        path = directory / f"table.{suffix}"
        write_file(table, path)
        yield ReadCase(suffix, table.num_rows, path, partial(read_file, str(path)))


def write_excel(table, directory):
    """Write `table` to an Excel workbook in `directory`, and return its `ReadCase`."""
    import openpyxl

    path = directory / "table.xlsx"
    workbook = openpyxl.Workbook(write_only=True)
    sheet = workbook.create_sheet()
    sheet.append(table.column_names)
    for row in table.to_pylist():
        sheet.append(list(row.values()))
    workbook.save(path)

    def read_workbook():
        return CalamineWorkbook.from_path(path).get_sheet_by_index(0, load_merged_cells=True).to_python()

    return ReadCase("xlsx", table.num_rows, path, read_workbook)


def write_arff(table, directory):
    """Write `table` to an ARFF file in `directory`, and return its `ReadCase`."""
    import arff

    path = directory / "table.arff"
    attributes = [
        (name, column.drop_null().unique().to_pylist() if column.type == pa.string() else "NUMERIC")
        for name, column in zip(table.column_names, table.columns, strict=True)
    ]
    rows = [list(row.values()) for row in table.to_pylist()]
    path.write_text(arff.dumps({"relation": "r", "attributes": attributes, "data": rows}))
    return ReadCase("arff", table.num_rows, path, lambda: arff.loads(path.read_text()))


def build_in_memory_cases(table):
    """Convert `table` to each in-memory format, and return a `ReadCase` for each."""
    import polars

    pandas_frame = table.to_pandas()
    polars_frame = polars.from_arrow(table)
    array = np.ascontiguousarray(pandas_frame.select_dtypes("number").to_numpy())
    return [
        ReadCase("pandas", table.num_rows, pandas_frame, partial(pa.Table.from_pandas, pandas_frame)),
        ReadCase("polars", table.num_rows, polars_frame, polars_frame.to_arrow),
        ReadCase("numpy", table.num_rows, array, lambda: [pa.array(column, from_pandas=True) for column in array.T]),
        ReadCase("Arrow table", table.num_rows, table, partial(pa.table, table)),
    ]


def read_with_sparkred(data, engine):
    """Open `data`, and read every column of every partition on `engine`."""
    dataset = open_dataset(data, ReadOptions(), engine)
    column_names = dataset.schema.names
    engine.map_tasks(lambda partition: partition.read(column_names), dataset.partitions)


def time_fastest_call(call, repeat_count, clock):
    """Return the shortest duration of `repeat_count` calls of `call`, measured with `clock`."""
    durations = []
    for _ in range(repeat_count):
        start_time = clock()
        call()
        durations.append(clock() - start_time)
    return min(durations)


def compare_readers(large_row_count=LARGE_ROW_COUNT, repeat_count=3, clock=time.perf_counter):
    """Yield a record for each format and table size, with the best time of `repeat_count` runs."""
    with tempfile.TemporaryDirectory() as directory_name, ThreadEngine() as engine:
        directory = Path(directory_name)
        for row_count in (SMALL_ROW_COUNT, large_row_count):
            table = build_mixed_table(row_count)
            short_table = table.slice(0, max(SMALL_ROW_COUNT, row_count // SLOW_FORMAT_ROW_DIVISOR))
            cases = [
                *write_arrow_formats(table, directory),
                write_excel(short_table, directory),
                write_arff(short_table, directory),
                *build_in_memory_cases(table),
            ]
            for case in cases:
                library_seconds = time_fastest_call(case.read_with_library, repeat_count, clock)
                seconds = time_fastest_call(partial(read_with_sparkred, case.data, engine), repeat_count, clock)
                yield {
                    "format": case.format_name,
                    "rows": case.row_count,
                    "library_seconds": library_seconds,
                    "seconds": seconds,
                    "ratio": seconds / library_seconds,
                }


def write_small_files(directory, file_count):
    """Write `file_count` small files in each of three formats under `directory`, and return their globs."""
    import polars

    frame = polars.from_arrow(build_mixed_table(file_count * ROWS_PER_SMALL_FILE))
    method_by_suffix = {"csv": "write_csv", "jsonl": "write_ndjson", "parquet": "write_parquet"}
    for suffix, method_name in method_by_suffix.items():
        (directory / suffix).mkdir()
        for index, rows in enumerate(frame.iter_slices(ROWS_PER_SMALL_FILE)):
            getattr(rows, method_name)(directory / suffix / f"part-{index:05}.{suffix}")
    return [directory / suffix / f"*.{suffix}" for suffix in method_by_suffix]


def write_large_files(directory, row_count):
    """Write a table of `row_count` rows to `directory` in each streamed format, and return the paths."""
    table = build_mixed_table(row_count)
    paths = [case.data for case in write_arrow_formats(table, directory) if case.format_name != "arrow"]
    for name, row_group_size in {"small-row-groups": SMALL_ROW_GROUP_SIZE, "one-row-group": row_count}.items():
        paths.append(directory / f"{name}.parquet")
        pq.write_table(table, paths[-1], row_group_size=row_group_size)
    return paths


def compare_describe_with_duckdb(write_files, flags=(), duckdb_settings=""):
    """Yield the time and peak memory of `describe` with `flags` in the last release and this checkout, and of DuckDB.

    `write_files` takes a directory, and returns the inputs that it has written there. It runs in another process,
    because a command inherits the peak memory of this one. DuckDB computes only the range of each column.
    """
    checkouts = {"release": prepare_release_checkout(), "current": PROJECT_ROOT}
    with tempfile.TemporaryDirectory() as directory:
        with ProcessPoolExecutor(1) as pool:
            paths = pool.submit(write_files, Path(directory)).result()
        for path in paths:
            runs = {
                title: run_in_checkout(checkout, "describe", path, "--unlabelled", *flags)
                for title, checkout in checkouts.items()
            }
            runs["DuckDB"] = {}
            if path.suffix != ".orc":  # DuckDB has no reader for it.
                with suppress(RuntimeError):  # DuckDB may exceed its memory limit, and then prints why.
                    runs["DuckDB"] = time_command(sys.executable, "-c", DUCKDB_SCRIPT, path, duckdb_settings)
            record = {"input": path.name}
            for title, run in runs.items():
                record |= {f"{title} s": run.get("wall_seconds"), f"{title} GB": run.get("peak_gb")}
            yield record


def compare_small_files(file_count=2000):
    """Compare the reading of `file_count` small files with the last release and with DuckDB."""
    return compare_describe_with_duckdb(partial(write_small_files, file_count=file_count))


def compare_read_memory(row_count=4_000_000):
    """Compare the peak memory for `row_count` rows, at 128 MB and 8 threads, with the last release and with DuckDB."""
    flags = ["--memory", "128m", "--threads", 8]
    duckdb_settings = "SET memory_limit = '128MiB'; SET threads = 8"
    return compare_describe_with_duckdb(partial(write_large_files, row_count=row_count), flags, duckdb_settings)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=LARGE_ROW_COUNT, help="number of rows in the large table")
    parser.add_argument("--cpu", action="store_true", help="measure CPU time, which varies less on a loaded machine")
    arguments = parser.parse_args()
    print(f"{'format':12} {'rows':>9} {'library ms':>11} {'sparkred ms':>12} {'ratio':>6}")
    for record in compare_readers(arguments.rows, clock=time.process_time if arguments.cpu else time.perf_counter):
        library_ms = 1000 * record["library_seconds"]
        sparkred_ms = 1000 * record["seconds"]
        print(
            f"{record['format']:12} {record['rows']:9,} {library_ms:11.2f} {sparkred_ms:12.2f} {record['ratio']:6.2f}"
        )
