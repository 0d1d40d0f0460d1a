"""Test that `predict` assigns to each row the first rule that matches it."""

import random

import duckdb
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from prediction_support import EDGE_CASE_COLUMNS, OUTCOME_COLUMNS, fit_and_predict_edge_cases
from pyspark.sql.pandas.types import from_arrow_schema
from rules_support import find_deciding_rule, make_noisy_rows

import sparkred
from sparkred import InputError


@pytest.mark.spark
@pytest.mark.parametrize("column_name", EDGE_CASE_COLUMNS)
def test_spark_predict_matches_arrow_predict_on_edge_cases(column_name, spark):
    result, test_table, expected_outcomes = fit_and_predict_edge_cases(column_name, certain=column_name == "when")
    spark_schema = from_arrow_schema(test_table.schema, prefer_timestamp_ntz=True)
    dataframe = spark.createDataFrame(test_table.to_pylist(), spark_schema)

    predictions = sparkred.predict(dataframe, result)
    assert predictions.columns == dataframe.columns + OUTCOME_COLUMNS
    predicted_rows = predictions.orderBy("row_index").select(OUTCOME_COLUMNS).collect()
    assert list(map(tuple, predicted_rows)) == expected_outcomes


@pytest.mark.spark
def test_predict_with_only_default_rule_keeps_nested_spark_columns(spark):
    dataframe = spark.sql("SELECT array(id) AS `a.list`, named_struct('x', id) AS pair, 'p' AS a FROM range(3)")
    result = sparkred.rules({"a": ["p"] * 3, "y": [1, 1, 2]}, label="y")
    rows = sparkred.predict(dataframe, result).collect()
    expected = [([index], index, 1) for index in range(3)]
    assert [(row["a.list"], row.pair.x, row.prediction) for row in rows] == expected


@pytest.fixture(scope="module")
def rules_result():
    return sparkred.rules(pa.Table.from_pylist(make_noisy_rows(1, 1500)), label="y", id="id")


@pytest.mark.parametrize("input_format", ["arrow", "pandas", "polars", "csv", "parquet"])
def test_predict_applies_first_matching_rule_for_each_input_format(input_format, rules_result, tmp_path, run_options):
    rows = make_noisy_rows(2, 300)
    table = pa.Table.from_pylist(rows).drop_columns("y")
    shuffled_index = random.Random(0).sample(range(300), 300)
    dataframe = table.to_pandas().set_axis(shuffled_index)
    dataframe.to_csv(tmp_path / "csv", index=False)
    pq.write_table(table, tmp_path / "parquet", row_group_size=70)
    in_memory_inputs = {"arrow": table, "pandas": dataframe, "polars": pl.from_arrow(table)}
    data = in_memory_inputs.get(input_format, tmp_path / input_format)

    predictions = sparkred.predict(data, rules_result, **run_options)

    if "spark" in run_options and input_format not in in_memory_inputs:
        predictions = predictions.orderBy("id").toArrow()
    expected_type = type(data) if input_format in in_memory_inputs else pa.Table
    assert type(predictions) is expected_type
    deciding_rules = [find_deciding_rule(rules_result, row) for row in rows]
    expected_rows = [
        (row_id, rule.label, rule.id, rule.confidence, rule.probability) for row_id, rule in enumerate(deciding_rules)
    ]
    assert pl.DataFrame(predictions).select("id", *OUTCOME_COLUMNS).rows() == expected_rows


def test_predict_reuses_training_read_options_and_preserves_raw_text(tmp_path):
    training_lines = ["007;1,50;a", "7;1,50;b", "?;1,50;c", "7;9,00;d", "7;-1;e"] * 10
    (tmp_path / "old.csv").write_text("\n".join(["code;price;y", *training_lines]))
    result = sparkred.rules(tmp_path / "old.csv", label="y", decimal=",", missing="price=-1")

    (tmp_path / "new.csv").write_text("Price;code\n1,50;7\n-1,0;7\n9;7\n1,5;NA\n")
    sparkred.predict(tmp_path / "new.csv", result, output=tmp_path / "out.csv", prefix="p_", raw=True)
    output = pd.read_csv(tmp_path / "out.csv", dtype=str, keep_default_na=False)
    expected_rows = [["1,50", "b"], ["-1,0", "e"], ["9", "d"], ["1,5", "c"]]
    assert output[["Price", "p_prediction"]].values.tolist() == expected_rows

    typed_table = pa.table({"code": ["007", "?", "7"], "price": [1.5, 1.5, -1]})
    assert sparkred.predict(typed_table, result)["prediction"].to_pylist() == ["a", "c", "e"]
    query = f"SELECT {sparkred.sql(result, dialect='duckdb')} FROM typed_table"  # DuckDB reads the local variable
    assert duckdb.sql(query).fetchall() == [("a",), ("c",), ("e",)]


@pytest.mark.parametrize(
    ("modify_table", "expected_message"),
    [
        (lambda dataframe: dataframe.drop(columns="size"), "size"),
        (lambda dataframe: dataframe.assign(Rule=1), "Pass prefix=TEXT"),
        (lambda dataframe: dataframe.assign(size="big"), "'big'"),
        (lambda dataframe: dataframe.assign(day=3), "contained dates"),
    ],
)
def test_predict_with_incompatible_table_raises_input_error(modify_table, expected_message, rules_result):
    incompatible_table = modify_table(pd.DataFrame(make_noisy_rows(2, 30)))
    with pytest.raises(InputError, match=expected_message):
        sparkred.predict(incompatible_table, rules_result)


def test_sql_of_result_without_rules_raises_input_error():
    with pytest.raises(InputError, match="contains no rules"):
        sparkred.sql({"reduct": ["a"]})
