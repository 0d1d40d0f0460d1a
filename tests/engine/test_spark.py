"""Test behavior that is specific to Spark. Each feature's tests check that all engines return the same results."""

import stat
import subprocess
import sys
from pathlib import Path
from typing import override

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from chispa import assert_df_equality
from spark_submit_support import list_executors_by_job, submit_job
from table_support import EXAMPLES_DIRECTORY, make_random_rows, to_arrow_table

import sparkred
from sparkred.engine.local import ThreadEngine
from sparkred.engine.spark import SparkEngine
from sparkred.engine.spill import SharedDirectoryStore


@pytest.mark.spark
@pytest.mark.long
def test_spark_submit_counts_pairs_on_both_executors_and_empties_work_dir(tmp_path):
    table = to_arrow_table(make_random_rows(5, rows=3000, columns=12))
    table_path = tmp_path / "table.parquet"
    work_dir = tmp_path / "work"
    event_log_directory = tmp_path / "events"
    pq.write_table(table, table_path, row_group_size=700)
    expected = sparkred.reduce(table, label="class", id="id").to_dict()

    arguments = [table_path, "--label", "class", "--id", "id", "--state", tmp_path / "state", "--work-dir", work_dir]
    result = submit_job("reduce", arguments, event_log_directory)

    for field_name in ("reduct", "steps", "pairs"):
        assert result[field_name] == expected[field_name]
    job_description = f"sparkred reduce {tmp_path / 'state'} (search): Counting pairs"
    assert list_executors_by_job(event_log_directory)[job_description] == {"0", "1"}
    assert not list(work_dir.iterdir())


@pytest.mark.spark
@pytest.mark.long
def test_cli_with_invalid_master_prints_error_without_traceback():
    arguments = [EXAMPLES_DIRECTORY / "widar.csv", "--label", "class", "--master", "locale[2]"]
    process = subprocess.run([sys.executable, "-m", "sparkred", "reduce", *arguments], capture_output=True, text=True)
    assert process.returncode == 2
    assert "Spark did not start" in process.stderr.splitlines()[-1]
    assert "Traceback" not in process.stderr


@pytest.mark.spark
@pytest.mark.long
def test_reduce_and_apply_accept_special_column_names_and_preserve_session_settings_and_cache(spark):
    attribute_names = ["a.b", "with space", "back`tick", "色泽"]
    rows = [
        ("p", 1, "x", "绿", "yes"),
        ("q", 1, "x", "绿", "no"),
        ("p", 2, "x", "绿", "no"),
        ("p", 1, "y", "绿", "no"),
        ("p", 1, "x", "黑", "no"),
    ]
    dataframe = spark.createDataFrame([(*row, 0) for row in rows], [*attribute_names, "the.label", "constant"]).cache()
    original_settings = spark.sql("SET").collect()

    result = sparkred.reduce(dataframe, label="the.label")

    assert sorted(result.reduct) == sorted(attribute_names)
    # Select through one-letter aliases, which need no quoting. The label's alias is "e".
    alias_by_name = dict(zip(attribute_names, "abcd", strict=True))
    reduct_aliases = [alias_by_name[name] for name in result.reduct]
    expected = dataframe.toDF(*"abcdef").select(*reduct_aliases, "e").toDF(*result.reduct, "the.label")
    assert_df_equality(sparkred.apply(dataframe, result), expected)
    assert spark.sql("SET").collect() == original_settings
    assert dataframe.storageLevel.useMemory
    dataframe.unpersist()


@pytest.mark.spark
def test_master_or_session_that_conflicts_with_running_session_raises_input_error(spark):
    with pytest.raises(sparkred.InputError, match="master='session'"):
        sparkred.describe(spark.range(3), master="local[7]")
    with pytest.raises(sparkred.InputError, match="not the session that the DataFrame belongs to"):
        sparkred.describe(spark.range(3), spark=object())


@pytest.mark.spark
def test_input_error_in_task_reaches_caller_with_its_message(spark):
    with pytest.raises(sparkred.InputError, match="must be numeric, but contains text"):
        sparkred.reduce(pa.table({"a": ["p", "q"]}), unlabelled=True, numeric="a", spark=spark)


@pytest.mark.spark
def test_work_dir_inaccessible_to_executors_raises_input_error(spark, tmp_path, monkeypatch):
    # The first job checks whether each executor can access the directory.
    monkeypatch.setattr(SparkEngine, "map_tasks", lambda self, function, tasks, title: [False])
    with pytest.raises(sparkred.InputError, match="Omit `work_dir`"):
        sparkred.reduce(pa.table({"a": ["p", "q"]}), unlabelled=True, spark=spark, work_dir=tmp_path)
    assert not list(tmp_path.iterdir())


def test_reduce_and_update_return_same_results_when_every_task_runs_twice(tmp_path, monkeypatch):
    """A retried or speculative task writes its files again, and only one of its results is used."""
    repeated_job_titles = []

    class RepeatingEngine(ThreadEngine):
        """Runs each task twice and, like a Spark engine, spills all data instead of caching it."""

        @override
        def fits_in_memory(self, size_bytes=0, memory_fraction=1.0):
            return False

        @override
        def map_tasks(self, function, tasks, title=""):
            def run_twice(task):
                first_result = function(task)
                function(task)
                return first_result

            repeated_job_titles.append(title)
            return super().map_tasks(run_twice, tasks, title)

    table = to_arrow_table(make_random_rows(5, rows=600, columns=8, classes=2))

    def reduce_and_update(engine_class, method):
        monkeypatch.setattr("sparkred.engine.factory.ThreadEngine", engine_class)
        state_path = tmp_path / f"{engine_class.__name__}-{method}"
        initial = sparkred.reduce(table[:500], label="class", id="id", state=state_path, method=method, delta=0.01)
        updated = sparkred.update(state_path, add=table[500:], delete=table[:20])
        return initial.steps, initial.pairs, updated.reduct, updated.rows

    for method in ("widar", "neighborhood"):
        assert reduce_and_update(RepeatingEngine, method) == reduce_and_update(ThreadEngine, method)
    assert "Counting pairs" in repeated_job_titles


def test_default_spill_directory_is_accessible_only_to_owner_until_deleted():
    spill_store = SharedDirectoryStore.create_temporary(None)
    assert stat.S_IMODE(Path(spill_store.directory).stat().st_mode) == 0o700
    spill_store.delete_all()
    assert not spill_store.is_accessible()


@pytest.mark.spark
def test_unsupported_spark_version_raises_input_error(spark, monkeypatch):
    monkeypatch.setattr("pyspark.__version__", "3.5.10")
    with pytest.raises(sparkred.InputError, match=r"Spark 3\.5\.10 cannot run tasks.*Use Spark 4"):
        sparkred.reduce(EXAMPLES_DIRECTORY / "widar.csv", label="class", spark=spark)
