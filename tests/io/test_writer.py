"""Writing selected columns to files and directories: formats, formula escaping, retries and overwrite protection."""

import csv
import json
from datetime import date
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from output_support import FailingPartition, RetryingEngine
from reader_support import read_table, use_small_partitions, write_input_file

from sparkred.engine.local import ThreadEngine
from sparkred.errors import InputError, StorageError
from sparkred.io.dataset import Dataset, InMemoryPartition
from sparkred.io.reader import open_for_copy
from sparkred.io.writer import is_delimited_output, write_table
from sparkred.options.commands.base import TableOutputOptions
from sparkred.options.read import ReadOptions

TABLE = pa.table(
    {
        "n": pa.array([1, None, -3], pa.int8()),
        "x": [0.1, float("-inf"), None],
        "w": pa.array(['é, "q"\nz', None, "x"]).dictionary_encode(),
        "day": [date(2024, 1, 2), None, date(2024, 1, 3)],
        "money": [Decimal("1.50"), None, Decimal("-2.25")],
    }
)


def copy_table(data, output_path, columns=None, engine=None, **write_options):
    """Write `columns` (default: all) of `data` to `output_path` with `write_table`, and return `output_path`."""
    if engine is None:
        with ThreadEngine(2) as thread_engine:
            return copy_table(data, output_path, columns, thread_engine, **write_options)
    options = TableOutputOptions(output=output_path, **write_options)
    dataset = open_for_copy(data, ReadOptions(), engine, verbatim=is_delimited_output(options))
    write_table(dataset, columns or dataset.schema.names, options, engine)
    return output_path


def test_write_table_preserves_values_and_types_in_parquet(tmp_path):
    input_path = tmp_path / "in.parquet"
    pq.write_table(TABLE, input_path)
    columns = ["money", "w", "n"]
    output_path = copy_table(input_path, tmp_path / "new" / "out.parquet", columns)
    assert pq.read_table(output_path) == TABLE.select(columns)


@pytest.mark.parametrize("output_name", ["out.csv", "out.tsv", "out.csv.gz", "out.jsonl"])
def test_write_table_round_trips_values_through_text_formats(tmp_path, monkeypatch, output_name):
    use_small_partitions(monkeypatch, 10)
    output_path = copy_table(TABLE, tmp_path / output_name)
    assert read_table(output_path).to_pydict() == TABLE.to_pydict()


def test_write_table_copies_csv_verbatim_to_csv_and_typed_to_parquet(tmp_path):
    content = "code,x,w\n007,1.50,Yes\n12,?,yes\n13,-2e3,\n"
    input_path = write_input_file(tmp_path, content)
    assert copy_table(input_path, tmp_path / "out.csv").read_text() == content
    parquet_path = copy_table(input_path, tmp_path / "out.parquet")
    expected_columns = {"code": ["007", "12", "13"], "x": [1.5, None, -2000], "w": ["Yes", "yes", None]}
    assert pq.read_table(parquet_path).to_pydict() == expected_columns


def test_write_table_does_not_infer_types_of_json_strings(tmp_path):
    row = {"zip": "10001", "n": 1, "day": "2024-01-02", "w": "?"}
    input_path = write_input_file(tmp_path, json.dumps(row), "in.jsonl")
    output_path = copy_table(input_path, tmp_path / "out.jsonl")
    assert json.loads(output_path.read_text()) == row


def test_write_table_escapes_spreadsheet_formulas_in_csv(tmp_path):
    formulas = ["=1+1", " =A1", "+A1", "-1+2", "@SUM(A1)", "\tx", "=\n1"]
    safe_values = ["-5", "-1.5e3", "+2", "-", "a=b", "a;=1", ""]
    output_path = copy_table({"=name": [*formulas, *safe_values, None]}, tmp_path / "out.csv")
    with output_path.open(newline="") as file:
        written_fields = [field for (field,) in csv.reader(file)]
    escaped_formulas = ["'" + formula for formula in formulas]
    assert written_fields == ["'=name", *escaped_formulas, *safe_values, ""]
    assert '"a;=1"' in output_path.read_text()  # quoted, because a spreadsheet may split fields at semicolons


def test_write_table_serializes_nested_values_as_json_in_csv(tmp_path):
    output_path = copy_table({"n": [1], "tags": [["a"]]}, tmp_path / "out.csv")
    assert output_path.read_text() == 'n,tags\n1,"[""a""]"\n'


def test_write_table_writes_one_file_per_partition_to_directory(tmp_path, monkeypatch, engine):
    use_small_partitions(monkeypatch, 10)
    output_directory = copy_table(TABLE, tmp_path / "out", engine=engine)
    name_prefixes = sorted(path.name[:11] for path in output_directory.iterdir())
    assert name_prefixes == ["_SUCCESS", "part-000000", "part-000001"]
    assert read_table(output_directory).to_pydict() == TABLE.to_pydict()


def test_write_table_does_not_duplicate_rows_when_tasks_are_retried(tmp_path):
    with RetryingEngine(2) as engine:
        output_directory = copy_table(TABLE, tmp_path / "out", engine=engine)
        assert read_table(output_directory).num_rows == 3


@pytest.mark.parametrize("output_name", ["out", "out.csv", "out.parquet"])
def test_write_table_replaces_existing_output_only_with_overwrite(tmp_path, output_name):
    output_path = copy_table(TABLE, tmp_path / output_name)
    with pytest.raises(InputError, match="--overwrite"):
        copy_table(TABLE, output_path)
    copy_table(TABLE.slice(0, 0), output_path, overwrite=True)
    assert read_table(output_path).shape == (0, 5)


@pytest.mark.parametrize("output_name", ["out", "out.csv", "out.parquet"])
def test_write_table_keeps_previous_output_when_overwrite_fails(tmp_path, output_name):
    output_path = copy_table({"n": [7]}, tmp_path / output_name)
    failing_dataset = Dataset("t", TABLE.schema, [InMemoryPartition(TABLE), FailingPartition()])
    with ThreadEngine(1) as engine, pytest.raises(InputError, match="unreadable"):
        write_table(failing_dataset, ["n"], TableOutputOptions(output=output_path, overwrite=True), engine)
    assert list(tmp_path.iterdir()) == [output_path]
    assert read_table(output_path).to_pydict() == {"n": [7]}


def test_write_table_never_overwrites_input_or_unrelated_directory(tmp_path):
    input_file = write_input_file(tmp_path, "a,b\n1,2\n", "in/part-0.csv")
    input_directory = input_file.parent
    symlink = tmp_path / "link.csv"
    symlink.symlink_to(input_file)
    overlapping_paths = [
        (input_file, input_file),
        (input_file, symlink),
        (input_file, input_directory),
        (input_directory, input_directory / "new.csv"),
    ]
    for input_path, output_path in overlapping_paths:
        with pytest.raises(InputError, match="the input"):
            copy_table(input_path, output_path, overwrite=True)
    with pytest.raises(InputError, match="not part of a previous output"):
        copy_table(TABLE, tmp_path, overwrite=True)
    assert input_file.read_text() == "a,b\n1,2\n"


def test_write_table_rejects_unknown_suffix(tmp_path):
    with pytest.raises(InputError, match=r"\.parquet, \.csv"):
        copy_table(TABLE, tmp_path / "out.xlsx")


def test_write_table_raises_storage_error_when_parent_is_a_file(tmp_path):
    with pytest.raises(StorageError, match=r"Cannot write .*table\.csv/out\.csv"):
        copy_table(TABLE, write_input_file(tmp_path, "a\n") / "out.csv")
