"""The tables that the public functions write or return, in process and on Spark."""

import json
import subprocess
import sys
from datetime import UTC, datetime, time, timedelta
from decimal import Decimal
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from deltalake import DeltaTable
from output_support import list_sorted_rows, read_delta
from spark_submit_support import submit_job

import sparkred
from sparkred.cli.main import run_cli
from sparkred.engine.spark_store import SparkStore

TABLE = pa.table(
    {
        "id": range(40),
        "side": ["l", "r"] * 20,
        "size": [0.5, 2.5, 1.0, 3.0] * 10,
        "site": ["a", "a", "b", "b"] * 10,
        "y": ["no", "yes"] * 20,
    }
)
SELECTION = {"selected": ["side"], "id": "id", "label": "y"}


@pytest.fixture(scope="module")
def rules_result():
    return sparkred.rules(TABLE, label="y", id="id", threads=1)


def test_cli_apply_copies_unselected_partition_column_and_keeps_it_on_overwrite(tmp_path, capsys):
    pq.write_table(TABLE, tmp_path / "input.parquet")
    (tmp_path / "result.json").write_text(json.dumps(SELECTION))
    output = tmp_path / "output"
    arguments = ["apply", tmp_path / "input.parquet", "--result", tmp_path / "result.json", "--output", output]
    arguments = [*map(str, arguments), "--output-format", "delta"]

    assert run_cli([*arguments, "--partition-by", "SITE"]) == 0
    assert f"Wrote 40 rows to version 0 of {output}" in capsys.readouterr().out
    assert run_cli([*arguments, "--overwrite", "--json"]) == 0

    result = json.loads(capsys.readouterr().out)
    assert (result["columns"], result["output_version"]) == (["id", "side", "y", "site"], 1)
    assert DeltaTable(output).metadata().partition_columns == ["site"]
    assert list_sorted_rows(read_delta(output)) == TABLE.drop_columns("size").to_pylist()


def test_predict_regions_and_discretize_write_delta_with_rows_that_they_return(tmp_path, rules_result):
    options = {"output_format": "delta", "threads": 1}
    sparkred.predict(TABLE, rules_result, output=tmp_path / "predict", partition_by="prediction", **options)
    regions = sparkred.regions(TABLE, label="y", id="id", output=tmp_path / "regions", partition_by="region", **options)
    cuts = sparkred.discretize(TABLE, label="y", id="id", output=tmp_path / "bins", partition_by="size", **options)
    expected_tables = {
        "predict": sparkred.predict(TABLE, rules_result),
        "regions": regions.table,
        "bins": sparkred.apply(TABLE, cuts),
    }
    for name, expected in expected_tables.items():
        assert list_sorted_rows(read_delta(tmp_path / name)) == expected.to_pylist()


@pytest.mark.parametrize("options", [{"output_format": "delta"}, {"partition_by": "y"}])
def test_apply_rejects_output_option_without_output(options):
    with pytest.raises(sparkred.InputError, match="does not apply without"):
        sparkred.apply(TABLE, SELECTION, **options)


@pytest.fixture
def spark_without_fetches(isolated_spark, monkeypatch):
    """The Spark session, on which a command fails if it fetches cached rows to the driver."""
    monkeypatch.setattr(SparkStore, "_fetch_blocks", lambda *_: pytest.fail("the driver fetched rows"))
    return isolated_spark


@pytest.mark.spark
@pytest.mark.long
def test_apply_and_predict_return_state_as_dataframe_that_outlives_state(tmp_path, spark_without_fetches):
    state = tmp_path / "state"
    result = sparkred.rules(TABLE, label="y", id="id", state=state)
    functions = (sparkred.apply, sparkred.predict)
    arguments = [(state, SELECTION), (state, result)]
    expected_tables = [function(*pair) for function, pair in zip(functions, arguments, strict=True)]
    frames = [function(*pair, spark=spark_without_fetches) for function, pair in zip(functions, arguments, strict=True)]
    state.rename(tmp_path / "moved")
    for frame, expected in zip(frames, expected_tables, strict=True):
        assert list_sorted_rows(frame.toArrow()) == list_sorted_rows(expected)


@pytest.mark.spark
@pytest.mark.long
def test_apply_returns_file_as_dataframe_with_types_that_spark_lacks_converted(tmp_path, spark_without_fetches):
    conversions = {
        "id": (pa.array([2**64 - 1], pa.uint64()), Decimal(2**64 - 1)),
        "a.b `c`": (pa.array(["x"]).dictionary_encode(), "x"),
        "naive": (pa.array([1000], pa.timestamp("ns")), datetime(1970, 1, 1, microsecond=1)),
        "zoned": (pa.array([0], pa.timestamp("ms", "Asia/Tokyo")), datetime(1970, 1, 1, tzinfo=UTC)),
        "time": (pa.array([time(1, 2)]), "01:02:00.000000"),
        "wait": (pa.array([1], pa.duration("s")), timedelta(seconds=1)),
        "nothing": (pa.nulls(1), None),
    }
    path = tmp_path / "input.parquet"
    pq.write_table(pa.table({name: array for name, (array, _) in conversions.items()}), path)
    frame = sparkred.apply(path, {"selected": list(conversions)}, spark=spark_without_fetches)
    assert frame.toArrow().to_pylist() == [{name: value for name, (_, value) in conversions.items()}]


@pytest.mark.spark
@pytest.mark.long
def test_catalog_table_is_returned_as_dataframe_and_written_with_nested_columns(
    tmp_path, spark_without_fetches, rules_result
):
    spark = spark_without_fetches
    nested_columns = [
        "array(id) AS ids",
        "map(site, size) AS sizes",
        "struct(id, timestamp'2024-01-02 03:00:00Z') AS pair",
    ]
    frame = spark.createDataFrame(TABLE).repartition(2).selectExpr("*", *nested_columns)
    frame.createOrReplaceTempView("outputs_view")
    expected_rows = list_sorted_rows(sparkred.predict(frame.toArrow(), rules_result))
    options = {"format": "table", "spark": spark}

    projected = sparkred.apply("outputs_view", SELECTION, **options)
    predicted = sparkred.predict("outputs_view", rules_result, **options)
    sparkred.predict("outputs_view", rules_result, output=tmp_path, output_format="delta", partition_by="y", **options)

    assert list_sorted_rows(projected.toArrow()) == TABLE.select(["id", "side", "y"]).to_pylist()
    assert list_sorted_rows(predicted.toArrow()) == list_sorted_rows(read_delta(tmp_path)) == expected_rows
    spark.catalog.dropTempView("outputs_view")


def test_job_path_is_script_whose_directory_shadows_no_module():
    job_path = Path(subprocess.check_output([sys.executable, "-m", "sparkred.jobs"], text=True).strip())
    assert {path.name for path in job_path.parent.glob("*.py")} == {"__init__.py", "__main__.py", job_path.name}


@pytest.mark.spark
@pytest.mark.long
def test_spark_submit_runs_commands_with_and_without_master_and_passes_exit_code(tmp_path):
    state = tmp_path / "state"
    output = tmp_path / "output"
    sparkred.rules(TABLE, label="y", id="id", state=state)

    def submit(*arguments, **options):
        return submit_job("run", arguments, tmp_path / "events", master="local[1]", **options)

    assert submit("predict", state, "--output", output, "--output-format", "delta")["output_version"] == 0
    assert list_sorted_rows(read_delta(output)) == list_sorted_rows(sparkred.predict(state))
    submit("history", tmp_path / "missing", expected_exit_code=2)
