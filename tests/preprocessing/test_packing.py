"""Test the form in which encoded rows are shuffled."""

import numpy as np
import pyarrow as pa

from sparkred.api.context import open_context
from sparkred.options.commands import ReduceCommand
from sparkred.preprocessing.packing import PackedRows, unpack_rows

ROW_COUNT = 100
# For each column, its first three values, which are repeated, its last value, and the narrowest exact type's size.
COLUMN_CASES = {
    "bytes": ([0, 1, None], 254, 1),
    "byte_that_means_missing": ([0, 1, 2], 255, 2),
    "large_integers": ([0, 1, None], 65535, 4),
    "negative": ([0, 1, 2], -1, 4),
    "infinite": ([0.5, 1, -np.inf], np.inf, 4),
    "tenth": ([0, 1, None], 0.1, 8),
    "huge": ([0, 1, 2], 1e300, 8),
}


def test_packed_rows_use_narrowest_exact_types_and_unpack_to_same_shard():
    columns = {name: pa.array([*head * 33, last], pa.float64()) for name, (head, last, _) in COLUMN_CASES.items()}
    columns |= {"text": ["p", "q", None, "r"] * 25, "class": ["x", None] * 50}
    command = ReduceCommand(data=pa.table(columns), label="class", scaling="none", delta=1)
    with open_context(command) as context:
        table, _ = context.encode_input(command, command)
    shard = table.shards[0].load_shard()

    packed_rows = PackedRows.from_shard(shard, table.layout)
    parts = [PackedRows.from_arrays(packed_rows.take_arrays(rows)) for rows in np.split(np.arange(ROW_COUNT), [30])]
    unpacked_shard = unpack_rows(parts, table.layout)

    value_bytes = sum(values.nbytes for _, values in packed_rows.value_groups)
    assert value_bytes == ROW_COUNT * sum(size for _, _, size in COLUMN_CASES.values())
    assert packed_rows.codes.nbytes == packed_rows.labels.nbytes == ROW_COUNT
    np.testing.assert_equal([*unpacked_shard.encoded, unpacked_shard.labels], [*shard.encoded, shard.labels])
