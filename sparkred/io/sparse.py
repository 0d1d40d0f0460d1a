"""Convert sparse columns to Arrow's run-end encoding, whose size is proportional to their stored values.

SciPy is never imported: only the methods of the caller's matrix are used.
"""

from typing import Any

import numpy as np
import pyarrow as pa

from sparkred.errors import InputError
from sparkred.io.conversion import ConvertedPartition
from sparkred.io.dataset import Dataset, SparsePartition, collect_table
from sparkred.io.types import is_sparse_type

# Somewhat more than any command accepts as attributes. Converting a far wider matrix would delay its rejection.
MAX_MATRIX_COLUMNS = 110_000


def encode_runs(indices: np.ndarray, values: np.ndarray, fill_value: Any, length: int) -> pa.Array:
    """Encode an array of `length` that has `values` at the ascending `indices`, and `fill_value` elsewhere."""
    run_ends = np.full(2 * len(indices) + 1, length, np.int64)  # each value follows a run of `fill_value`
    run_ends[:-1:2] = indices
    run_ends[1::2] = indices + 1
    run_values = np.full(len(run_ends), fill_value, values.dtype)
    run_values[1::2] = values
    is_nonempty = np.append(run_ends[0] > 0, run_ends[1:] > run_ends[:-1])
    return pa.RunEndEncodedArray.from_arrays(run_ends[is_nonempty], pa.array(run_values[is_nonempty], from_pandas=True))


def split_sparse_matrix(key: Any, matrix: Any) -> list[tuple[str, pa.Array]]:
    """Return the named columns of the SciPy `matrix`. `key` is a tuple of names, or a prefix for numbers from 1."""
    if matrix.ndim != 2 or not np.can_cast(matrix.dtype, np.float64):
        raise InputError(
            f"A sparse matrix must be 2-D with real values of up to 64 bits, got shape {matrix.shape} and dtype "
            f"{matrix.dtype}. Convert it with `reshape` or `astype`."
        )
    row_count, column_count = map(int, matrix.shape)
    if column_count > MAX_MATRIX_COLUMNS:
        raise InputError(
            f"The sparse matrix has {column_count:,} columns, and the limit is {MAX_MATRIX_COLUMNS:,}. Pass fewer "
            "columns, for example with `max_features`, `min_df` or `n_features` of the vectorizer that made it."
        )
    names = key if isinstance(key, tuple) else [f"{key}{position}" for position in range(1, column_count + 1)]
    if len(names) != column_count:
        raise InputError(f"The sparse matrix has {column_count:,} columns, but its key has {len(names):,} names.")
    matrix = matrix.tocsc(copy=True)
    matrix.sum_duplicates()  # in place; it also sorts the indices
    # All columns are slices of one array, which is much faster to build than an array for each.
    flat_indices = np.repeat(np.arange(column_count) * row_count, np.diff(matrix.indptr)) + matrix.indices
    runs = encode_runs(flat_indices, matrix.data, 0, row_count * column_count)
    return [(str(name), runs.slice(index * row_count, row_count)) for index, name in enumerate(names)]


def get_sparse_columns(dataset: Dataset) -> dict[str, pa.ChunkedArray]:
    """Return each sparse column of `dataset` without decoding it, except those that a read option converts."""
    converted_names: set[str] = set()
    tables = []
    for partition in dataset.partitions:
        if isinstance(partition, ConvertedPartition):
            converted_names.update(partition.converters)
            partition = partition.parent
        if not isinstance(partition, SparsePartition):
            return {}
        if partition.start == 0:
            tables.append(partition.source.read(dataset.schema.names))
    table = pa.concat_tables(tables) if tables else pa.table({})
    named_columns = zip(table.column_names, table.columns, strict=True)
    return {
        name: column for name, column in named_columns if is_sparse_type(column.type) and name not in converted_names
    }


def collect_columns(dataset: Dataset, names: list[str]) -> dict[str, pa.ChunkedArray]:
    """Read the columns `names` of `dataset` as `collect_table` does, but without decoding the sparse ones."""
    sparse_columns = get_sparse_columns(dataset)
    dense_table = collect_table(dataset, [name for name in names if name not in sparse_columns])
    return {name: sparse_columns[name] if name in sparse_columns else dense_table[name] for name in names}
