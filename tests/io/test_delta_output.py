"""Writing Delta tables: commits, existing tables, failures, concurrent writers and type conversion."""

import uuid
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest
from deltalake import DeltaTable, write_deltalake
from output_support import FailingPartition, RetryingEngine, list_sorted_rows, read_delta, write_delta, write_output
from reader_support import capture_input_error, capture_read_error, read_table

import sparkred
from sparkred.errors import CommitConflictError, StorageError
from sparkred.io import writer
from sparkred.io.formats import delta_writer
from sparkred.storage.uri import Location

OLD = pa.table({"id": [1, 2, 3], "region": ["east", "west", "east"]})
NEW = pa.table({"id": [4, 5, 6], "region": ["north", "east", None], "score": [0.5, None, 2.0]})


def assert_delta_rows(uri, expected):
    """Assert that `deltalake` and sparkred both read the rows of `expected` from `uri`."""
    assert list_sorted_rows(read_delta(uri)) == list_sorted_rows(read_table(uri)) == expected.to_pylist()


def list_files(directory):
    return sorted(path for path in directory.rglob("*") if path.is_file())


def test_write_delta_creates_table_in_one_commit_without_duplicates_from_retried_tasks(tmp_path):
    output = tmp_path / "a b%20#" / "db.table"
    written = write_delta(NEW, output, engine_class=RetryingEngine)
    assert written.delta_version == 0
    assert DeltaTable(output).version() == 0
    assert_delta_rows(output, NEW)
    for action in pa.table(DeltaTable(output).get_add_actions()).to_pylist():
        assert action["size_bytes"] == (output / action["path"]).stat().st_size


def test_write_delta_replaces_rows_and_schema_only_with_overwrite_and_keeps_history_and_identity(tmp_path):
    write_deltalake(tmp_path, OLD, partition_by="region", configuration={"delta.enableChangeDataFeed": "true"})
    old_metadata = DeltaTable(tmp_path).metadata()
    assert "--overwrite" in capture_input_error(write_delta, NEW, tmp_path)
    assert write_delta(NEW, tmp_path, overwrite=True).delta_version == 1
    assert_delta_rows(tmp_path, NEW)
    assert list_sorted_rows(read_delta(tmp_path, version=0)) == OLD.to_pylist()
    metadata = DeltaTable(tmp_path).metadata()
    assert (metadata.id, metadata.partition_columns) == (old_metadata.id, ["region"])
    assert metadata.configuration == old_metadata.configuration


@pytest.mark.parametrize(("partition_by", "expected_columns"), [("id", ["id"]), ("", [])])
def test_write_delta_changes_partitioning_in_one_commit_and_keeps_history_and_properties(
    tmp_path, partition_by, expected_columns
):
    properties = {"delta.enableChangeDataFeed": "true"}
    write_deltalake(
        tmp_path, OLD, partition_by="region", name="scores", description="Nightly scores", configuration=properties
    )
    assert write_delta(NEW, tmp_path, overwrite=True, partition_by=partition_by).delta_version == 1
    DeltaTable(tmp_path).create_checkpoint()
    assert_delta_rows(tmp_path, NEW)
    assert list_sorted_rows(read_delta(tmp_path, version=0)) == OLD.to_pylist()
    metadata = DeltaTable(tmp_path).metadata()
    assert (metadata.name, metadata.description, metadata.configuration) == ("scores", "Nightly scores", properties)
    assert metadata.partition_columns == expected_columns


def test_write_delta_adds_naive_timestamp_to_existing_table_in_one_commit(tmp_path):
    write_delta(OLD, tmp_path)
    table = pa.table({"id": [1], "at": [datetime(2024, 1, 2, 3)]})
    write_delta(table, tmp_path, overwrite=True)
    assert DeltaTable(tmp_path).version() == 1
    assert_delta_rows(tmp_path, table)


@pytest.mark.parametrize(
    ("properties", "expected_message"),
    [
        ({"delta.appendOnly": "true"}, "delta.appendOnly"),
        ({"delta.columnMapping.mode": "name"}, "delta.columnMapping.mode"),
        ({"delta.enableDeletionVectors": "true"}, "deletionVectors"),
        ({"owner": "risk"}, "'owner'"),
        (None, "delta.constraints.positive"),
    ],
)
def test_write_delta_rejects_table_whose_properties_it_cannot_honor(tmp_path, properties, expected_message):
    table = DeltaTable.create(tmp_path, OLD.schema, configuration=properties, raise_if_key_not_exists=False)
    if properties is None:
        table.alter.add_constraint({"positive": "id > 0"})
    files = list_files(tmp_path)
    assert expected_message in capture_input_error(write_delta, NEW, tmp_path, overwrite=True, partition_by="region")
    assert list_files(tmp_path) == files


@pytest.mark.parametrize("partition_by", [None, "region"])
def test_write_delta_commits_schema_of_empty_result(tmp_path, partition_by):
    write_delta(OLD.slice(0, 0), tmp_path, partition_by=partition_by)
    assert read_delta(tmp_path).shape == (0, 2)
    write_delta(OLD, tmp_path, overwrite=True)
    write_delta(NEW.slice(0, 0), tmp_path, overwrite=True)
    assert read_delta(tmp_path).shape == read_table(tmp_path).shape == (0, 3)


def test_write_table_never_writes_plain_files_into_delta_table(tmp_path):
    write_delta(OLD, tmp_path, partition_by="region")
    files = list_files(tmp_path)
    assert "--output-format delta" in capture_input_error(write_output, NEW, tmp_path, overwrite=True)
    for name in ("new.parquet", "region=east", "_delta_log", "new/deep.csv"):
        assert "inside the Delta table" in capture_input_error(write_output, NEW, tmp_path / name, overwrite=True)
    assert "inside the Delta table" in capture_input_error(write_delta, NEW, tmp_path / "nested")
    assert list_files(tmp_path) == files


def test_write_delta_rejects_input_state_parquet_directory_and_file_as_output(tmp_path):
    write_delta(OLD, tmp_path / "input")
    write_output(OLD, tmp_path / "parquet")
    write_output(OLD, tmp_path / "file.parquet")
    sparkred.reduce(OLD, id="id", unlabelled=True, state=tmp_path / "state", threads=1)
    files = list_files(tmp_path)
    expected_messages = {
        "input": "also the input",
        "state": "neither empty nor a Delta table",
        "state/new": "inside the state",
        "parquet": "neither empty nor a Delta table",
        "file.parquet": "not a directory",
        "new.csv": "does not apply",
    }
    for name, expected_message in expected_messages.items():
        options = {"output": tmp_path / name, "output_format": "delta", "overwrite": True}
        message = capture_input_error(sparkred.apply, tmp_path / "input", tmp_path / "state", **options)
        assert expected_message in message
    assert list_files(tmp_path) == files


def test_write_delta_failed_in_task_leaves_old_table_and_no_new_file(tmp_path):
    write_delta(OLD, tmp_path)
    files = list_files(tmp_path)
    capture_input_error(write_delta, NEW, tmp_path, overwrite=True, extra_partitions=[FailingPartition()])
    assert list_files(tmp_path) == files


@pytest.mark.parametrize("retry_format", ["delta", "parquet"])
def test_write_delta_stopped_before_commit_shows_no_new_rows_and_can_be_retried(tmp_path, monkeypatch, retry_format):
    def stop_process(*_):
        raise SystemExit  # nothing is cleaned up at this point, as after a kill

    write_delta(OLD, tmp_path / "existing")
    with monkeypatch.context() as patch:
        patch.setattr(delta_writer, "_commit_files", stop_process)
        for name in ("existing", "new"):
            with pytest.raises(SystemExit):
                write_delta(NEW, tmp_path / name, overwrite=True, partition_by="region")
    assert_delta_rows(tmp_path / "existing", OLD)
    assert "no data files" in capture_read_error(tmp_path / "new")
    write_output(OLD, tmp_path / "new", output_format=retry_format)
    assert list_sorted_rows(read_table(tmp_path / "new")) == OLD.to_pylist()


def run_before(monkeypatch, owner, function_name, action):
    """Call `action` before each call of the function `function_name` of `owner`."""
    original_function = getattr(owner, function_name)

    def call_action_first(*arguments):
        action()
        return original_function(*arguments)

    monkeypatch.setattr(owner, function_name, call_action_first)


@pytest.mark.parametrize("has_table", [False, True])
def test_write_delta_raises_conflict_when_other_writer_commits_same_version(tmp_path, monkeypatch, has_table):
    if has_table:
        write_delta(OLD.slice(0, 0), tmp_path)
    run_before(monkeypatch, delta_writer, "_commit_files", lambda: write_deltalake(tmp_path, OLD, mode="append"))
    with pytest.raises(CommitConflictError, match="another writer"):
        write_delta(NEW, tmp_path, overwrite=True)
    assert_delta_rows(tmp_path, OLD)


def test_write_delta_replaces_table_created_during_write_only_with_overwrite(tmp_path, monkeypatch):
    output = tmp_path / "kept"
    run_before(monkeypatch, delta_writer.PartFileWriter, "write_dataset", lambda: write_deltalake(output, OLD))
    assert "existing Delta table" in capture_input_error(write_delta, NEW, output)
    assert_delta_rows(output, OLD)
    output = tmp_path / "replaced"
    assert write_delta(NEW, output, overwrite=True).delta_version == 1
    assert_delta_rows(output, NEW)


def test_write_delta_reports_own_version_when_repartitioning_follows_other_commit(tmp_path, monkeypatch):
    write_delta(OLD, tmp_path)
    run_before(monkeypatch, delta_writer, "_commit_files", lambda: write_deltalake(tmp_path, OLD, mode="append"))
    assert write_delta(NEW, tmp_path, overwrite=True, partition_by="region").delta_version == 2
    assert_delta_rows(tmp_path, NEW)


def test_write_delta_accepts_directory_with_only_staged_journal_of_other_run(tmp_path):
    (tmp_path / ".sparkred-0123").touch()
    write_delta(NEW, tmp_path)
    assert_delta_rows(tmp_path, NEW)


def test_write_delta_overwrites_table_on_each_storage(state_uri):
    table = NEW.set_column(1, "region", [["a/b %", "é=", None]])
    uri = f"{state_uri}/a=b,c+d@e"
    write_delta(OLD, uri, partition_by="region")
    assert write_delta(table, uri, overwrite=True).delta_version == 1
    assert list_sorted_rows(read_table(uri)) == table.to_pylist()


def test_get_table_config_rejects_hdfs_path_that_deltalake_would_percent_encode():
    location = Location.from_uri("hdfs://127.0.0.1:1/a b")
    assert "On HDFS, use a path" in capture_input_error(delta_writer.get_table_config, location)


def test_write_delta_succeeds_when_response_to_commit_is_lost(tmp_path, monkeypatch):
    create_table = delta_writer.create_table_with_add_actions

    def create_table_and_fail(*arguments, **keywords):
        create_table(*arguments, **keywords)
        raise OSError("connection reset")

    monkeypatch.setattr(delta_writer, "create_table_with_add_actions", create_table_and_fail)
    assert write_delta(NEW, tmp_path).delta_version == 0
    assert_delta_rows(tmp_path, NEW)


CONVERSIONS = {
    "uint8": (pa.array([255], pa.uint8()), 255),
    "uint16": (pa.array([2**16 - 1], pa.uint16()), 2**16 - 1),
    "uint32": (pa.array([2**32 - 1], pa.uint32()), 2**32 - 1),
    "uint64": (pa.array([2**64 - 1], pa.uint64()), Decimal(2**64 - 1)),
    "float16": (pa.array(np.array([0.25], np.float16)), 0.25),
    "decimal256": (pa.array([Decimal("1.50")], pa.decimal256(9, 2)), Decimal("1.50")),
    "null": (pa.nulls(1), None),
    "dictionary": (pa.array(["a"]).dictionary_encode(), "a"),
    "string view": (pa.array(["a"], pa.string_view()), "a"),
    "fixed binary": (pa.array([b"ab"], pa.binary(2)), b"ab"),
    "uuid": (pa.array([uuid.UUID(int=1).bytes], pa.uuid()), uuid.UUID(int=1).bytes),
    "date64": (pa.array([date(2024, 1, 2)], pa.date64()), date(2024, 1, 2)),
    "time": (pa.array([time(1, 2, 3, 4)]), "01:02:03.000004"),
    "naive ns": (pa.array([1000], pa.timestamp("ns")), datetime(1970, 1, 1, microsecond=1)),
    "zoned s": (pa.array([1], pa.timestamp("s", "Asia/Tokyo")), datetime(1970, 1, 1, second=1, tzinfo=UTC)),
    "list": (pa.array([[255, None]], pa.large_list(pa.uint8())), [255, None]),
    "vector": (pa.array([[1.0, 2.0]], pa.list_(pa.float32(), 2)), [1.0, 2.0]),
    "struct": (pa.array([{"n": 255}], pa.struct({"n": pa.uint8()})), {"n": 255}),
    "map": (pa.array([[("k", 255)]], pa.map_(pa.string(), pa.uint8())), [("k", 255)]),
    'a.b, `c` (d)={e};"色"\t': (pa.array([1]), 1),
}


def test_write_delta_converts_types_exactly_and_keeps_special_column_names(tmp_path):
    write_delta({name: array for name, (array, _) in CONVERSIONS.items()}, tmp_path)
    expected_row = {name: value for name, (_, value) in CONVERSIONS.items()}
    assert read_delta(tmp_path).to_pylist() == [expected_row]
    assert sparkred.apply(tmp_path, {"selected": list(CONVERSIONS)}).to_pylist() == [expected_row]


@pytest.mark.parametrize(
    ("columns", "expected_message"),
    [
        ({"at": pa.array([1], pa.timestamp("ns"))}, "Column 'at' has a value"),
        ({"waits": [[timedelta(1)]]}, "Column 'waits' contains the type duration"),
        ({"big": pa.array([1], pa.decimal256(40, 0))}, "Column 'big' contains the type decimal256"),
        ({"a": [1], "A": [2]}, "Duplicate field name"),
    ],
)
def test_write_delta_rejects_column_that_it_cannot_represent(tmp_path, columns, expected_message):
    assert expected_message in capture_input_error(write_delta, columns, tmp_path)
    assert not DeltaTable.is_deltatable(str(tmp_path))


def test_write_delta_without_deltalake_names_extra_and_writes_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "find_spec", lambda _: None)
    assert "`delta` extra" in capture_input_error(write_delta, NEW, tmp_path / "output")
    assert not list(tmp_path.iterdir())


def test_write_delta_on_s3_uses_explicit_endpoint_and_reports_denied_commit(s3, other_s3):
    uri = f"s3://bucket/delta output?endpoint_override={other_s3.endpoint}&region=us-east-1"
    table = NEW.set_column(1, "region", [["a/b %", "é=", None]])
    write_delta(OLD, uri, partition_by="region")
    write_delta(table, uri, overwrite=True)

    def deny_commit(request):
        is_commit = request["REQUEST_METHOD"] == "PUT" and "_delta_log" in request["RAW_URI"]
        return "403 Forbidden" if is_commit else None

    other_s3.intercept = deny_commit
    with pytest.raises(StorageError, match="Cannot commit"):
        write_delta(OLD, uri, overwrite=True)
    storage_options = {"aws_endpoint_url": other_s3.endpoint, "aws_region": "us-east-1", "aws_allow_http": "true"}
    actual = read_delta("s3://bucket/delta%20output", storage_options=storage_options)
    assert list_sorted_rows(actual) == list_sorted_rows(read_table(uri)) == table.to_pylist()
    assert not s3.requests
