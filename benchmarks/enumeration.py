"""Compare `reducts` with HPIValid, the enumerator of minimal unique column combinations in the desbordante package.

On a complete categorical table without labels or duplicate rows, both list the same sets. Times are CPU seconds on one
thread: the median of three runs in one process, which leaves out start-up.
"""

import math
import tempfile
import time
from pathlib import Path

import desbordante
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq
from common import generate_sparse_table, get_dataset_path

import sparkred

REPEAT_COUNT = 3


def read_category_codes(name):
    """Return the attributes of the public dataset `name` as columns of integer codes, with missing as a value."""
    table = pq.read_table(get_dataset_path(name)).drop_columns("class")
    return [pc.dictionary_encode(column.combine_chunks(), null_encoding="encode").indices for column in table.columns]


def iter_tables():
    """Yield the name and the columns of each table."""
    for name in ("dermatology", "connect-4", "diabetes-130"):
        yield name, read_category_codes(name)
    rng = np.random.default_rng(0)
    yield "random, 2 to 10 values", [rng.integers(rng.integers(2, 11), size=20_000) for _ in range(20)]
    yield "random, 4 to 29 values", [rng.integers(rng.integers(4, 30), size=50_000) for _ in range(20)]
    yield "random, 40 values", rng.integers(40, size=(80, 150))
    yield "Zipf", rng.zipf(1.5, size=(22, 3000)).clip(max=50)
    factors = rng.integers(6, size=(8, 5000))[np.arange(22) % 8]
    yield "correlated", np.where(rng.random(factors.shape) < 0.6, factors, rng.integers(8, size=factors.shape))


def run_hpivalid(csv_path):
    """Return HPIValid's sets for `csv_path`, and its CPU seconds without and with loading the file."""
    start_time = time.process_time()
    algorithm = desbordante.ucc.algorithms.HPIValid()
    algorithm.load_data(table=(str(csv_path), ",", True))
    search_start_time = time.process_time()
    algorithm.execute()
    combinations = algorithm.get_uccs()
    end_time = time.process_time()
    sets = sorted(sorted(f"c{index}" for index in combination.indices) for combination in combinations)
    return sets, end_time - search_start_time, end_time - start_time


def run_reducts(data):
    """Return all reducts of `data`, and the CPU seconds of the call."""
    start_time = time.process_time()
    result = sparkred.reducts(data, unlabelled=True, categorical="*", limit=10**7, time_limit=math.inf, threads=1)
    seconds = time.process_time() - start_time
    return sorted(result.reducts), seconds


def compare_with_hpivalid():
    """Time both programs on a table in memory and on a CSV file. Raise an error if their sets differ.

    In memory, HPIValid starts from its own encoding, whereas sparkred's time includes encoding an Arrow table.
    """
    for name, columns in iter_tables():
        rows = np.random.default_rng(0).permutation(np.unique(np.column_stack(columns), axis=0))
        table = pa.table({f"c{index}": column for index, column in enumerate(rows.T)})
        timings = []
        with tempfile.TemporaryDirectory() as directory:
            csv_path = Path(directory, "table.csv")
            pyarrow.csv.write_csv(table, csv_path)
            for _ in range(REPEAT_COUNT):
                expected_sets, *hpivalid_seconds = run_hpivalid(csv_path)
                reducts, memory_seconds = run_reducts(table)
                csv_reducts, csv_seconds = run_reducts(csv_path)
                if not expected_sets == reducts == csv_reducts:
                    raise RuntimeError(f"On the table {name!r}, sparkred and HPIValid list different sets.")
                timings.append([*hpivalid_seconds, memory_seconds, csv_seconds])
        hpivalid_memory_seconds, hpivalid_csv_seconds, memory_seconds, csv_seconds = np.median(timings, axis=0)
        yield {
            "table": f"{name}, {len(rows):,} x {len(columns)}",
            "reducts": len(reducts),
            "HPIValid s": hpivalid_memory_seconds,
            "sparkred s": memory_seconds,
            "speedup": hpivalid_memory_seconds / memory_seconds,
            "HPIValid from CSV s": hpivalid_csv_seconds,
            "sparkred from CSV s": csv_seconds,
            "speedup from CSV": hpivalid_csv_seconds / csv_seconds,
        }


def measure_smallest_reducts():
    """Search for the smallest reduct of a random binary table of 600 x 400 with 5% ones, at several time limits."""
    path = generate_sparse_table(600, 400, 0.05)
    for time_limit in (1, 5, 30):
        result = sparkred.reducts(path, label="class", time_limit=time_limit, threads=1)
        yield {
            "time limit s": time_limit,
            "smallest": len(result.reducts[0]),
            "lower bound": result.lower_bound,
            "search s": result.seconds.search,
        }
