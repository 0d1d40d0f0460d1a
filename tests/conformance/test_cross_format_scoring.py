"""Rules and cuts that were fitted in one format score the same rows identically in every other, or reject them."""

import csv
import json
import os
import random
from collections import Counter
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal

import duckdb
import numpy as np
import openpyxl
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import sparkred
from sparkred import InputError

ROW_COUNT = 60
COLUMNS_PER_TABLE = 3
NULL_FRACTION = 0.1
NOON = datetime(2024, 3, 1, 12)
VALUES_BY_COLUMN = {
    "flag": [True, False],
    "answer": ["Yes", "No", "Unknown"],
    "genotype": ["AA", "Aa", "aa"],
    "padded": ["red  ", " blue", "green"],
    "accents": ["e\u0301te\u0301", "好瓜", "ΟΔΟΣ", "İzmir", 'q",'],
    "zip": ["007", "012", "100"],
    "code": ["007", "7", "08"],
    "token": ["NA", "?", "other"],
    "count": [-3, 0, 5, 20, 1500],
    "large": [2**40, 2**40 + 1],
    "ratio": [-0.25, 0.1, 0.3, 1.5, 1234.5],
    "level": list(np.array([0.05, 0.1, 0.15, 0.3, 0.7], np.float32)),
    "price": [Decimal(text) for text in ("0.35", "0.36", "0.70", "19.99")],
    "weight": ["0.5 kg", "1.25 kg", "2.0 kg", "30.5 kg"],
    "day": [date(1999, 12, 31), date(2024, 3, 1), date(2024, 3, 2), date(2024, 3, 25)],
    "time": [NOON + timedelta(seconds=offset) for offset in (0, 1, 9000, 10**6)],
    "instant": [NOON.replace(tzinfo=UTC) + timedelta(hours=offset) for offset in (0, 1, 90)],
}
# The delimiter, the spellings of null, true and false, the decimal mark, and the format of a date.
CSV_DIALECTS = {
    "python.csv": (",", "", "True", "False", ".", "%Y-%m-%d"),
    "psql.tsv": ("\t", "\\N", "t", "f", ".", "%Y-%m-%d"),
    "mysql.csv": (",", "NULL", "1", "0", ".", "%Y-%m-%d"),
    "german.csv": (";", "", "TRUE", "FALSE", ",", "%d.%m.%Y"),
}
FORMATS = [*CSV_DIALECTS, "table.jsonl", "table.xlsx", "table.parquet", "pandas", "pandas.read_csv", "polars"]
SQL_FORMATS = ["python.csv", "table.jsonl", "table.parquet"]
SEED_COUNT = int(os.environ.get("SPARKRED_FORMAT_SEEDS", len(FORMATS)))


def make_random_table(seed):
    """Return random columns of `VALUES_BY_COLUMN`, a numeric one, and a label that depends on all the former."""
    rng = random.Random(seed)
    columns = {"id": list(range(ROW_COUNT)), "noise": [rng.randrange(4) + 0.5 for _ in range(ROW_COUNT)]}
    scores = [0] * ROW_COUNT
    for name in rng.sample(sorted(VALUES_BY_COLUMN), COLUMNS_PER_TABLE):
        values = VALUES_BY_COLUMN[name]
        indices = [rng.randrange(len(values)) for _ in range(ROW_COUNT)]
        columns[name] = [None if rng.random() < NULL_FRACTION else values[index] for index in indices]
        scores = [score + index for score, index in zip(scores, indices, strict=True)]
    return pa.table(columns | {"y": [f"class {score // 2}" for score in scores]})


def list_rows(table):
    """Return the rows of `table` as lists. A float32 has the shortest digits that identify it."""
    columns = []
    for column in table.columns:
        values = column.to_pylist()
        if column.type == pa.float32():
            values = [None if value is None else float(str(np.float32(value))) for value in values]
        columns.append(values)
    return list(map(list, zip(*columns, strict=True)))


def write_csv_file(table, path):
    delimiter, null_text, true_text, false_text, decimal_mark, date_format = CSV_DIALECTS[path.name]

    def format_value(value):
        if value is None:
            return null_text
        if isinstance(value, bool):
            return true_text if value else false_text
        if isinstance(value, float | Decimal):
            return str(value).replace(".", decimal_mark)
        return value.strftime(date_format) if type(value) is date else str(value)

    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, delimiter=delimiter)
        writer.writerows([table.column_names, *(map(format_value, row) for row in list_rows(table))])


def write_workbook(table, path):
    workbook = openpyxl.Workbook()
    for row in [table.column_names, *list_rows(table)]:
        workbook.active.append([str(value) if getattr(value, "tzinfo", None) else value for value in row])
    workbook.save(path)


def export_table(table, format_name, directory):
    """Return `table` as a DataFrame, or as the path of a file in `directory`."""
    path = directory / format_name
    if format_name == "pandas":
        return table.to_pandas()
    if format_name == "polars":
        return pl.from_arrow(table)
    if format_name == "pandas.read_csv":
        return pd.read_csv(export_table(table, "python.csv", directory), keep_default_na=False, na_values=[""])
    if format_name in CSV_DIALECTS:
        write_csv_file(table, path)
    elif path.suffix == ".xlsx":
        write_workbook(table, path)
    elif path.suffix == ".parquet":
        pq.write_table(table, path)
    else:
        objects = [dict(zip(table.column_names, row, strict=True)) for row in list_rows(table)]
        path.write_text("".join(json.dumps(json_object, default=str) + "\n" for json_object in objects))
    return path


def collect_columns(output, names):
    """Return the columns `names` of a table of any library, in the order of its ids."""
    if isinstance(output, pd.DataFrame):
        output = output[["id", *names]]
    table = output.toArrow() if hasattr(output, "toArrow") else pa.table(output)
    order = np.argsort([int(row_id) for row_id in table["id"].to_pylist()])
    return [[values[index] for index in order] for values in (table[name].to_pylist() for name in names)]


def predict_in_memory(data, rules, directory):
    return collect_columns(sparkred.predict(data, rules, threads=1), ["rule"])


def predict_to_csv(data, rules, directory):
    sparkred.predict(data, rules, output=directory / "scored.csv", overwrite=True, threads=1)
    return collect_columns(pd.read_csv(directory / "scored.csv"), ["rule"])


def predict_with_sql(path, rules, directory):
    expression = sparkred.sql(rules, dialect="duckdb", outcome="rule").sql
    with duckdb.connect(config={"autoinstall_known_extensions": False, "threads": 1}) as connection:
        return [[rule for (rule,) in connection.sql(f"SELECT {expression} FROM '{path}' ORDER BY id").fetchall()]]


def apply_cuts(data, cuts, directory):
    return collect_columns(sparkred.apply(data, cuts, threads=1), list(cuts["cuts"]))


def compare_outputs(score, result, fitted_input, inputs, directory):
    """Assert that `score` gives each of `inputs` the output of `fitted_input`, unless it rejects it. Count both."""
    expected_output = (apply_cuts if score is apply_cuts else predict_in_memory)(fitted_input, result, directory)
    if score is not apply_cuts:
        decided_counts = {rule["id"]: rule["decided"] for rule in [*result["rules"], result["default"]]}
        assert Counter(expected_output[0]) == +Counter(decided_counts)
    outcomes = Counter()
    for format_name, data in inputs.items():
        try:
            output = score(data, result, directory)
        except InputError, duckdb.BinderException, duckdb.ConversionException:
            outcomes["rejected"] += 1
            continue
        assert output == expected_output, (score.__name__, format_name)
        outcomes["identical"] += 1
    return outcomes


def fit_rules_and_cuts(data, seed):
    """Return the saved rules and cuts of `data`, or None if the table itself is rejected."""
    try:
        rules = sparkred.rules(data, label="y", id="id", certain=seed % 3 > 0, threads=1)
        cuts = sparkred.discretize(data, label="y", id="id", threads=1)
    except InputError:
        return None
    return json.loads(rules.to_json()), json.loads(cuts.to_json())


def list_sql_formats(rules):
    """Return the `SQL_FORMATS` in which DuckDB's column types are those that the manual requires for `rules`."""
    domains = rules["domains"]
    if "instant" in domains and rules["types"]["instant"] == "string":  # DuckDB reads that text as timestamps
        return []
    if "level" in domains and not domains["level"]["float32"]:  # only Parquet has it as float32
        return [format_name for format_name in SQL_FORMATS if format_name != "table.parquet"]
    return SQL_FORMATS


def check_file_and_frame_formats(seed, directory):
    """Fit the table of `seed` in one of `FORMATS`, and score it in all. Return the counts of the outcomes."""
    table = make_random_table(seed)
    inputs = {format_name: export_table(table, format_name, directory) for format_name in FORMATS}
    fitted_input = inputs[FORMATS[seed % len(FORMATS)]]
    results = fit_rules_and_cuts(fitted_input, seed)
    if results is None:
        return Counter(unfitted=1)
    rules, cuts = results
    files = {format_name: data for format_name, data in inputs.items() if isinstance(data, os.PathLike)}
    outcomes = compare_outputs(predict_in_memory, rules, fitted_input, inputs, directory)
    outcomes += compare_outputs(predict_to_csv, rules, fitted_input, files, directory)
    outcomes += compare_outputs(apply_cuts, cuts, fitted_input, inputs, directory)
    sql_inputs = {format_name: inputs[format_name] for format_name in list_sql_formats(rules)}
    return outcomes + compare_outputs(predict_with_sql, rules, fitted_input, sql_inputs, directory)


def test_random_table_scored_in_another_format_is_identical_or_rejected(tmp_path):
    outcomes = sum((check_file_and_frame_formats(seed, tmp_path) for seed in range(SEED_COUNT)), Counter())
    assert outcomes["unfitted"] < SEED_COUNT / 2
    assert outcomes["identical"] > 3 * outcomes["rejected"]


@pytest.mark.spark
@pytest.mark.long
def test_random_table_scored_to_or_from_spark_is_identical_or_rejected(tmp_path, spark):
    from pyspark.errors import PythonException
    from pyspark.sql.pandas.types import from_arrow_schema

    def predict_lazily(frame, rules, directory):
        try:
            return collect_columns(sparkred.predict(frame, rules), ["rule"])
        except PythonException as error:  # a lazy DataFrame is rejected only when Spark evaluates it
            assert "InputError" in str(error) or "AmbiguousCategoryError" in str(error)
            raise InputError(str(error)) from error

    outcomes = Counter()
    for seed in range(4):
        table = make_random_table(seed)
        frame = spark.createDataFrame(table, from_arrow_schema(table.schema, prefer_timestamp_ntz=True))
        path = export_table(table, FORMATS[seed], tmp_path)
        fitted_input, new_input, predict = (frame, path, predict_to_csv) if seed == 0 else (path, frame, predict_lazily)
        if results := fit_rules_and_cuts(fitted_input, seed):
            outcomes += compare_outputs(predict, results[0], fitted_input, {"new": new_input}, tmp_path)
            outcomes += compare_outputs(apply_cuts, results[1], fitted_input, {"new": new_input}, tmp_path)
    assert outcomes["identical"] > outcomes["rejected"]
