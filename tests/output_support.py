"""Write table outputs with `write_table`, and read them back with other libraries."""

from dataclasses import dataclass

import pyarrow as pa
from deltalake import DeltaTable

from sparkred.engine.local import ThreadEngine
from sparkred.errors import InputError
from sparkred.io.dataset import Dataset, InMemoryPartition
from sparkred.io.writer import write_table
from sparkred.options.commands.base import TableOutputOptions


class RetryingEngine(ThreadEngine):
    """An engine that runs every task twice, as Spark may do after a failure."""

    def map_tasks(self, function, tasks, title=""):
        super().map_tasks(function, tasks)
        return super().map_tasks(function, tasks)


@dataclass
class FailingPartition:
    """A partition that raises `InputError` when it is read."""

    row_count = 1

    def read(self, columns):
        raise InputError("unreadable")


def write_output(data, output, task_row_count=2, extra_partitions=(), engine_class=ThreadEngine, **options):
    """Write the table `data` in tasks of `task_row_count` rows, followed by `extra_partitions`, with `options`."""
    table = pa.table(data)
    slices = [table.slice(start, task_row_count) for start in range(0, table.num_rows, task_row_count)]
    dataset = Dataset("table", table.schema, [*map(InMemoryPartition, slices), *extra_partitions])
    with engine_class(1) as engine:
        return write_table(dataset, table.column_names, TableOutputOptions(output=output, **options), engine)


def write_delta(data, output, **options):
    return write_output(data, output, output_format="delta", **options)


def read_delta(uri, version=None, **table_options):
    """Read `version` of the Delta table at `uri` with `deltalake`."""
    return pa.table(DeltaTable(uri, version, **table_options).scan())


def list_sorted_rows(table):
    """Return the rows of `table` as dicts, in the order of its `id` column."""
    return sorted(table.to_pylist(), key=lambda row: row["id"])
