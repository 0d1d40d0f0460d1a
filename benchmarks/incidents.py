"""Follow a Delta table for fourteen nights with four incidents, and resolve each from its log by docs/runbook.md.

Every night appends rows and deletes one. On one night each, the table gains a column, renames a column, and receives a
batch in which a column is mostly null, and the scheduler repeats a run that has succeeded.
"""

import io
import json
import re
import shlex
import tempfile
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from common import get_dataset_path
from deltalake import DeltaTable, write_deltalake

import sparkred
from sparkred.cli.main import run_cli

NIGHTS = range(1, 15)
INCIDENTS = {3: "new column", 6: "rename", 9: "bad batch", 12: "retry"}
NEW_NAME = "renamed"
NIGHTLY_ROW_COUNT = 1000


def run_logged_command(*arguments):
    """Run `sparkred` with `arguments`, and return its exit code and its JSON log records."""
    with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()) as stderr:
        exit_code = run_cli([*map(str, arguments), "--log-format", "json"])
    return exit_code, [json.loads(line) for line in stderr.getvalue().splitlines()]


def read_delta_table(table_path):
    """Return the current rows of the Delta table at `table_path`, by the reader of `deltalake`."""
    table = DeltaTable(table_path)
    return pa.table(table.scan()).cast(pa.schema(table.schema().to_arrow()))


def publish_rows(table_path, rows, incident, late_rows, renamed_column, faulty_column):
    """Append a night's `rows` to the table, after the upstream change or with the fault that `incident` names.

    `late_rows` has the id and the column that the table gains, for all rows.
    """
    if incident == "new column":
        table = read_delta_table(table_path).join(late_rows, "id")
        write_deltalake(table_path, table, mode="overwrite", schema_mode="overwrite")
    elif incident == "rename":
        table = read_delta_table(table_path).rename_columns({renamed_column: NEW_NAME})
        write_deltalake(table_path, table, mode="overwrite", schema_mode="overwrite")
    elif incident == "bad batch":
        values = pc.if_else(np.arange(len(rows)) % 10 == 0, rows[faulty_column], None)
        rows = rows.drop_columns(faulty_column).append_column(faulty_column, values)
    column_names = [field.name for field in DeltaTable(table_path).schema().fields]
    rows = rows.append_column(NEW_NAME, rows[renamed_column]).select(column_names)
    write_deltalake(table_path, rows, mode="append")


def commit_correction(table_path, rows, column):
    """Commit the values of `column` in `rows` to the table, as its owner does after a report of drift."""
    merger = DeltaTable(table_path).merge(rows.select(["id", column]), "source.id = target.id", "source", "target")
    merger.when_matched_update({f"`{column}`": f"source.`{column}`"}).execute()


def simulate_nights(directory, table, nightly_row_count, late_column, renamed_column, faulty_column):
    """Publish the last rows of `table` over `NIGHTS`, and yield the night, the exit code and the log of each update.

    The state and the Delta table are `state` and `source` in `directory`. `table` has the columns `id` and `class`.
    """
    table_path = directory / "source"
    state_path = directory / "state"
    first_row_count = len(table) - len(NIGHTS) * nightly_row_count
    first_rows = table[:first_row_count].drop_columns(late_column)
    write_deltalake(table_path, first_rows, configuration={"delta.enableChangeDataFeed": "true"})
    sparkred.reduce(table_path, id="id", label="class", state=state_path)
    command = ["update", state_path, "--changes", table_path, "--reject-on", "drift,refusal"]

    for night in NIGHTS:
        incident = INCIDENTS.get(night)
        rows = table.slice(first_row_count + (night - 1) * nightly_row_count, nightly_row_count)
        publish_rows(table_path, rows, incident, table.select(["id", late_column]), renamed_column, faulty_column)
        DeltaTable(table_path).delete(f"id = {night}")
        scheduled_command = [*command, "--batch-id", f"night-{night}"]
        exit_code, records = run_logged_command(*scheduled_command)
        yield night, exit_code, records

        # From here on, only the log decides what is done.
        records_by_event = {record.get("event"): record for record in records}
        if "unmerged_columns" in records_by_event:
            yield night, *run_logged_command(*command, "--merge-schema")
        if "failed" in records_by_event:
            suggestion = re.search(r"pass (--rename .+)\. To", records_by_event["failed"]["message"])[1]
            yield night, *run_logged_command(*command, *shlex.split(suggestion))
        if "rejected" in records_by_event:
            commit_correction(table_path, rows, records_by_event["drift"]["column"])
        if exit_code or incident == "retry":
            yield night, *run_logged_command(*scheduled_command)


def read_table_with_ids(name, subdirectory="data"):
    """Return the public dataset `name`, with its row numbers as the column `id`."""
    table = pq.read_table(get_dataset_path(name, subdirectory))
    return table.append_column("id", pa.array(np.arange(len(table))))


def resolve_incidents():
    """Simulate the nights on diabetes-130, whose rows are in order of time, and yield a record of each run."""
    table = read_table_with_ids("diabetes-130")
    with tempfile.TemporaryDirectory() as directory:
        runs = simulate_nights(Path(directory), table, NIGHTLY_ROW_COUNT, "number_emergency", "age", "num_medications")
        for night, exit_code, records in runs:
            yield {
                "night": night,
                "incident": INCIDENTS.get(night, ""),
                "exit code": exit_code,
                "committed": any(record.get("event") == "committed" for record in records),
                "warnings and errors": " ".join(record["message"] for record in records if record["level"] != "INFO"),
            }


def count_drift_alerts():
    """Append the last rows of public tables over `NIGHTS`, unchanged, and yield the number of nights with drift."""
    cases = [
        ("diabetes-130", "data", NIGHTLY_ROW_COUNT),
        ("diabetes-130", "data", 3 * NIGHTLY_ROW_COUNT),
        ("claims-fraud", "imbalanced", 200),
        ("online-shoppers", "imbalanced", 200),
    ]
    for name, subdirectory, row_count in cases:
        table = read_table_with_ids(name, subdirectory)
        first_row_count = len(table) - len(NIGHTS) * row_count
        with tempfile.TemporaryDirectory() as state_path:
            sparkred.select(table[:first_row_count], id="id", label="class", top=1, state=state_path)
            batches = [table.slice(start, row_count) for start in range(first_row_count, len(table), row_count)]
            drift_count = sum(bool(sparkred.update(state_path, batch).drifted) for batch in batches)
        yield {"table": name, "rows per night": row_count, "nights with drift": drift_count}
