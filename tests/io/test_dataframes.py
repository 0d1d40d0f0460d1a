"""Reading in-memory tables: dicts, NumPy arrays, Arrow tables, and pandas, Polars and Spark DataFrames."""

import subprocess
import sys
from datetime import date
from decimal import Decimal

import numpy as np
import pandas as pd
import polars
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from reader_support import capture_read_error, read_table, use_small_partitions

from sparkred.engine.factory import create_engine
from sparkred.engine.local import ThreadEngine
from sparkred.io.dataset import SpilledPartition, collect_table
from sparkred.io.reader import open_dataset
from sparkred.io.types import get_canonical_type
from sparkred.options.read import ReadOptions
from sparkred.options.runtime import RuntimeOptions

COLUMNS = {"n": [1.5, None, 3.0], "w": ["x", None, "NA"]}


@pytest.mark.parametrize(
    "create_table",
    [
        dict,
        pa.table,
        pa.record_batch,
        lambda columns: pa.table(columns).to_reader(1),
        pd.DataFrame,
        lambda columns: pd.DataFrame(columns, index=[7, 5, 6]).astype({"w": object}).fillna(np.nan),
        lambda columns: pd.DataFrame(columns).convert_dtypes(),
        lambda columns: pd.DataFrame(columns).astype({"w": "category", "n": pd.SparseDtype(float)}),
        lambda columns: pd.DataFrame(columns).set_index("n"),
        polars.DataFrame,
        lambda columns: polars.LazyFrame(columns).cast({"w": polars.Categorical}),
    ],
)
def test_read_returns_same_values_for_every_in_memory_table_type(create_table):
    assert read_table(create_table(COLUMNS)).to_pydict() == COLUMNS


def test_open_dataset_regroups_stream_batches_into_full_partitions(monkeypatch):
    use_small_partitions(monkeypatch, 4)
    stream = pa.table({"n": range(10)}).to_reader(3)
    with ThreadEngine(1) as engine:
        dataset = open_dataset(stream, ReadOptions(), engine)
        assert [partition.row_count for partition in dataset.partitions] == [4, 4, 2]
        assert collect_table(dataset, ["n"])["n"].to_pylist() == list(range(10))


def test_read_numpy_array_numbers_columns_from_one():
    assert read_table(np.array([[1, np.nan], [2, 3]])).to_pydict() == {"c1": [1, 2], "c2": [None, 3]}
    assert read_table(np.array([[1, "x"], [2.5, None]], object)).to_pydict() == {"c1": [1, 2.5], "c2": ["x", None]}
    assert read_table(np.array([["x"], ["y"]])).to_pydict() == {"c1": ["x", "y"]}


def test_read_pandas_converts_non_string_names_and_non_arrow_values():
    dataframe = pd.DataFrame(
        {
            0: pd.Categorical([3, 1]),
            ("a", "b"): [2**70, None],
            "bins": pd.cut([1, 9], [0, 5, 10]),
            "money": [Decimal("1.5"), 2.5],
            "things": [object(), None],
        }
    )
    with ThreadEngine(1) as engine:
        assert open_dataset(dataframe, ReadOptions(), engine).declared_types == {"0": "categorical"}
    table = read_table(dataframe)
    assert get_canonical_type(table["things"].type) is None
    assert table.drop_columns("things").to_pydict() == {
        "0": [3, 1],
        "a_b": [str(2**70), None],
        "bins": ["(0, 5]", "(5, 10]"],
        "money": [1.5, 2.5],
    }


def test_read_parquet_drops_unnamed_pandas_index(tmp_path):
    pd.DataFrame({"n": [1, 2, 3]}, index=[5, 3, 9]).to_parquet(tmp_path / "t.parquet")
    assert read_table(tmp_path / "t.parquet").column_names == ["n"]


@pytest.mark.parametrize(
    ("data", "expected_message"),
    [
        (pd.DataFrame({"n": [1, "oops"]}), "'oops' in row 2"),
        (pd.DataFrame({"n": ["oops", 1]}), "'oops' in row 1"),
        (pd.DataFrame([[1, 2]], columns=[1, "1"]), "more than one column named '1'"),
        (pd.Series([1]), "not a table"),
        (polars.Series([1]), "not a table"),
        (np.zeros(3), "2-D"),
        ({"a": [1], "b": [1, 2]}, "same length"),
        ({"a": 1}, "one-dimensional"),
        (None, "not a table"),
    ],
)
def test_read_reports_cause_for_invalid_in_memory_table(data, expected_message):
    assert expected_message in capture_read_error(data)


def test_read_parquet_does_not_import_other_dataframe_libraries(tmp_path):
    path = tmp_path / "t.parquet"
    pq.write_table(pa.table(COLUMNS), path)
    script = """
import sys
from sparkred.options.read import ReadOptions
assert "pyarrow" not in sys.modules
from sparkred.engine.local import ThreadEngine
from sparkred.io.reader import open_dataset
open_dataset(sys.argv[1], ReadOptions(), ThreadEngine(1)).partitions[0].read(["w"])
print([name for name in ("pyspark", "polars", "pandas", "pyarrow.dataset") if name in sys.modules])
"""
    process = subprocess.run([sys.executable, "-c", script, path], capture_output=True, text=True)
    assert process.stdout == "[]\n", process.stderr


@pytest.fixture
def spark_engine(spark):
    with create_engine(RuntimeOptions(), spark) as engine:
        yield engine


@pytest.mark.spark
def test_open_dataset_spills_spark_dataframe_on_executors_and_rejects_duplicate_names(spark, spark_engine):
    from pyspark.ml.linalg import Vectors

    column_names = ["a.b", "c `d`", "色泽", "vector"]
    rows = [(1, "x", date(2024, 1, 2), Vectors.dense(1.0)), (None, None, None, Vectors.dense(2.0))]
    dataframe = spark.createDataFrame(rows, ["a", "b", "c", "d"]).toDF(*column_names)
    dataset = open_dataset(dataframe, ReadOptions(), spark_engine)
    assert all(isinstance(partition.parent.parent, SpilledPartition) for partition in dataset.partitions)
    assert get_canonical_type(dataset.schema.field("vector").type) is None
    scalar_rows = collect_table(dataset, column_names[:3]).to_pylist()
    assert [tuple(row.values()) for row in scalar_rows] == [row[:3] for row in rows]

    duplicate_name_dataframe = dataframe.toDF("a", "a", "b", "c")
    assert "more than one column named 'a'" in capture_read_error(duplicate_name_dataframe, spark_engine)


@pytest.mark.spark
def test_read_with_spark_loads_catalog_table_and_rejects_unknown_table_or_format(spark, spark_engine, tmp_path):
    query = (
        "SELECT id, timestamp'2024-01-02 03:00:00Z' AS at, 1.5 AS x, NULL AS nothing, array(id) AS ids FROM range(2)"
    )
    spark.sql(query).createOrReplaceTempView("readers_view")
    table = read_table("readers_view", spark_engine, format="table")
    spark.catalog.dropTempView("readers_view")
    assert table["id"].to_pylist() == [0, 1]
    assert table["at"][0].as_py().isoformat() == "2024-01-02T03:00:00+00:00"
    assert "Spark cannot read readers_view as table" in capture_read_error("readers_view", spark_engine, format="table")
    assert "as no-such-format" in capture_read_error(tmp_path, spark_engine, format="no-such-format")
