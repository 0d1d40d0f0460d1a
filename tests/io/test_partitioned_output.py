"""Writing Parquet directories and Delta tables with `partition_by`."""

import itertools
from datetime import date
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq
import pytest
from fault_injection import kill_at_step
from output_support import RetryingEngine, list_sorted_rows, read_delta, write_output
from reader_support import capture_input_error, read_table, use_small_partitions

import sparkred
from sparkred.engine.local import ThreadEngine
from sparkred.io import part_files
from sparkred.storage import local

SPECIAL_VALUES = ["a/b", "..", "50%", "%2F", "k=v", " a b ", "a+b", "色泽é", "x\ny", 'a:*?"<>|\\#', "_x", "null", None]
SPECIAL_TABLE = pa.table({"id": range(len(SPECIAL_VALUES)), "_the key=/": pa.array(SPECIAL_VALUES).dictionary_encode()})
TYPED_TABLE = pa.table(
    {
        "id": [1, 2, 3],
        "code": ["1", "2", None],
        "count": pa.array([-1, None, 3], pa.int8()),
        "flag": [True, False, None],
        "day": [None, date(2024, 1, 2), date(1, 1, 1)],
        "nothing": pa.nulls(3),
    }
)

pytestmark = pytest.mark.filterwarnings("ignore:.*fork")
with_each_format = pytest.mark.parametrize("output_format", ["parquet", "delta"])


def read_with_other_library(path, output_format, schema):
    """Read `path` with `deltalake` or pyarrow, which needs the types of the partition columns from `schema`."""
    if output_format == "delta":
        return read_delta(path)
    return pq.read_table(path, partitioning=ds.partitioning(schema, flavor="hive"))


@with_each_format
@pytest.mark.parametrize("table", [SPECIAL_TABLE, TYPED_TABLE], ids=["special", "typed"])
def test_partitioned_output_round_trips_partition_values(tmp_path, table, output_format):
    output = tmp_path / "output"
    partition_by = table.column_names[1:]
    write_output(table, output, output_format=output_format, partition_by=partition_by, engine_class=RetryingEngine)
    schema = pa.schema((field.name, getattr(field.type, "value_type", field.type)) for field in table.schema).remove(0)
    assert list_sorted_rows(read_with_other_library(output, output_format, schema)) == table.to_pylist()
    assert list_sorted_rows(read_table(output)) == table.to_pylist()


@pytest.mark.spark
@pytest.mark.long
def test_spark_reads_partitioned_parquet_that_its_tasks_wrote(tmp_path, isolated_spark, monkeypatch):
    use_small_partitions(monkeypatch, 10)
    monkeypatch.setattr(part_files, "MAX_EXTRA_FILES_PER_TASK", -100)  # forces the shuffle
    key = SPECIAL_TABLE.column_names[1]
    output = tmp_path / "output"
    sparkred.apply(SPECIAL_TABLE, {"selected": ["id"]}, output=output, partition_by=[key], spark=isolated_spark)
    assert list_sorted_rows(isolated_spark.read.parquet(str(output)).toArrow()) == SPECIAL_TABLE.to_pylist()


@with_each_format
@pytest.mark.parametrize(
    ("values", "partition_by", "expected_message"),
    [
        (["a", ""], "key", "--missing 'key='"),
        (["a", "__HIVE_DEFAULT_PARTITION__"], "key", "read back as null"),
        (["a", "/" * 90], "key", "does not fit in a directory name"),
        ([0.5, 1.5], "key", "whose type is double"),
        (["a", "b"], "kee", "Did you mean 'key'"),
        (["a", "b"], "id,key", "every column"),
    ],
)
def test_partitioned_output_rejects_invalid_columns(tmp_path, output_format, values, partition_by, expected_message):
    table = {"id": [1, 2], "key": values}
    options = {"output_format": output_format, "partition_by": partition_by}
    assert expected_message in capture_input_error(write_output, table, tmp_path / "output", **options)
    assert not list(tmp_path.rglob("part-0*"))


def test_apply_with_missing_option_writes_empty_partition_value_as_null(tmp_path):
    output = tmp_path / "output.parquet"
    sparkred.apply({"id": [1], "key": [""]}, {"selected": ["id"]}, output=output, partition_by="key", missing="key=")
    assert read_table(output).to_pylist() == [{"id": 1, "key": None}]


@pytest.mark.parametrize("task_row_count", [2, 10])
def test_partitioned_output_rejects_too_many_partitions_before_writing(tmp_path, monkeypatch, task_row_count):
    monkeypatch.setattr(part_files, "MAX_OUTPUT_PARTITIONS", 5)
    table = {"id": range(6), "key": range(6)}
    message = capture_input_error(write_output, table, tmp_path / "output", task_row_count, partition_by="key")
    assert "more than 5 directories" in message
    assert not list(tmp_path.iterdir())


def test_partitioned_output_shuffles_scattered_keys_into_few_files_of_bounded_size(tmp_path, monkeypatch):
    use_small_partitions(monkeypatch, 2000)
    keys = np.random.default_rng(0).integers(-50, 50, 10_000).clip(min=0)  # half of the rows have one key
    table = pa.table({"id": range(len(keys)), "key": keys})
    write_output(table, tmp_path, task_row_count=1000, partition_by="key", engine_class=RetryingEngine)
    row_counts = [pq.read_metadata(path).num_rows for path in tmp_path.glob("key=*/*")]
    assert len(row_counts) <= 50 + 10
    assert max(row_counts) < 1200
    assert list_sorted_rows(read_table(tmp_path)) == table.to_pylist()


def test_partitioned_parquet_writes_string_views_and_chunks_with_different_dictionaries(tmp_path):
    words = pa.array(map(str, range(200)))
    narrow_type = pa.dictionary(pa.int8(), pa.string())
    chunks = [words.slice(start, 100).dictionary_encode().cast(narrow_type) for start in (0, 100)]
    views = pa.array([["a"]] * 200, pa.list_(pa.string_view()))
    table = pa.table({"id": range(200), "word": pa.chunked_array(chunks), "views": views, "key": [0, 1] * 100})
    write_output(table, tmp_path, task_row_count=200, partition_by="key")
    assert list_sorted_rows(read_table(tmp_path)) == table.to_pylist()


def test_partitioned_parquet_of_empty_result_has_every_column(tmp_path):
    write_output(TYPED_TABLE.slice(0, 0), tmp_path, partition_by="code")
    assert pq.read_table(tmp_path).schema == read_table(tmp_path).schema == TYPED_TABLE.schema


def test_partitioned_parquet_overwrite_killed_at_any_step_leaves_old_or_new_output(tmp_path, monkeypatch):
    monkeypatch.setattr(local, "_exchange_paths", lambda *_: False)
    old_rows = [{"id": 1, "key": "a"}, {"id": 2, "key": "b"}]
    new_rows = [{"id": 3, "key": "b"}, {"id": 4, "key": "c"}]
    output = tmp_path / "output"
    write_partitioned = partial(write_output, output=output, partition_by="key", overwrite=True)
    for step in itertools.count(0, 2):
        write_partitioned(pa.Table.from_pylist(old_rows))
        assert sorted(path.name for path in output.iterdir()) == ["_SUCCESS", "key=a", "key=b"]
        is_killed = kill_at_step(partial(write_partitioned, pa.Table.from_pylist(new_rows)), output, step)
        assert read_table(output).to_pylist() in ([old_rows, new_rows] if is_killed else [new_rows])
        assert read_table(output / "key=b")["id"].to_pylist() in ([2], [3])
        if not is_killed:
            break


def test_partitioned_parquet_overwrite_on_s3_removes_old_partitions(s3):
    uri = "s3://bucket/partitioned"
    write_output({"id": [1], "old": ["a"]}, uri, partition_by="old")
    assert "--overwrite" in capture_input_error(write_output, TYPED_TABLE, uri)
    write_output({"id": [2], "new": ["a/é %"]}, uri, partition_by="new", overwrite=True)
    assert read_table(uri).to_pylist() == [{"id": 2, "new": "a/é %"}]


@pytest.mark.parametrize("foreign_path", ["key=a/notes.txt", "key=a/_delta_log/00000000000000000000.json"])
def test_parquet_overwrite_rejects_foreign_file_in_partition_directory(tmp_path, foreign_path):
    (tmp_path / foreign_path).parent.mkdir(parents=True)
    (tmp_path / foreign_path).touch()
    assert foreign_path in capture_input_error(write_output, TYPED_TABLE, tmp_path, overwrite=True)


@with_each_format
def test_write_table_rejects_local_path_that_executors_do_not_share(tmp_path, output_format):
    class OtherDiskEngine(ThreadEngine):
        def map_tasks(self, function, tasks, title=""):
            results = super().map_tasks(function, tasks)
            for path in list(tmp_path.rglob("part-0*")):
                path.unlink()
            return results

    options = {"output_format": output_format, "engine_class": OtherDiskEngine}
    assert "shared disk" in capture_input_error(write_output, TYPED_TABLE, tmp_path / "output", **options)
