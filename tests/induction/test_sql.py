"""Test that the SQL from `sql` computes on Spark, DuckDB and PostgreSQL what `predict` computes."""

import unicodedata
from functools import partial

import duckdb
import pyarrow as pa
import pytest
from postgres_support import connect_to_temporary_server
from prediction_support import EDGE_CASE_COLUMNS, OUTCOME_COLUMNS, fit_and_predict_edge_cases
from psycopg.sql import SQL, Identifier
from pyspark.sql.pandas.types import from_arrow_schema

import sparkred
from sparkred import InputError

POSTGRES_TYPES = {
    pa.string(): "text",
    pa.float64(): "float8",
    pa.float32(): "real",
    pa.int64(): "bigint",
    pa.decimal128(9, 2): "numeric(9, 2)",
    pa.bool_(): "boolean",
    pa.date32(): "date",
    pa.timestamp("us"): "timestamp",
    pa.timestamp("us", "UTC"): "timestamptz",
    pa.duration("us"): "interval",
}
# The training categories, the options, and each new value with the index of its category, or None if it is unseen.
SPELLING_CASES = {
    "words": (["Open", "Closed"], {}, {"open": 0, " CLOSED\t": 1, "Open\u00a0": 0, "shut": None}),
    "greek and turkish": (["ΒΟΛΟΣ", "İZMİR", "x"], {"case": "fold"}, {"ΒΟΛΟΣ": 0, "İZMİR": 1, "izmir": 1, "X": 2}),
    "accents": (["Café", "Cafe"], {}, {"CAFÉ": 0, unicodedata.normalize("NFD", "Café"): 0, "cafe": 1}),
    "kept case": (["Yes", "yes", "No"], {"case": "keep"}, {"Yes": 0, "yes": 1, "YES": None, "no": None}),
    "typed booleans": (["Yes", "No"], {}, {True: 0, False: 1}),
    "spelled booleans": (["True", "False"], {}, {"t": 0, "0": 1, "FALSE": 1}),
    "padded codes": (["007", "012", "x1"], {}, {7: 0, 12: 1, 13: None}),
    "escapes": (["a\\b", "it's", "${x}"], {}, {"a\\b": 0, "it's": 1, "${x}": 2, "ab": None, "its": None}),
}


def run_duckdb_query(table, query):
    with duckdb.connect(config={"autoinstall_known_extensions": False}) as connection:
        connection.register("test_table", table)
        return connection.sql(query).fetchall()


def run_spark_query(spark, table, query):
    schema = from_arrow_schema(table.schema, prefer_timestamp_ntz=True)
    spark.createDataFrame(table.to_pylist(), schema).createOrReplaceTempView("test_table")
    return list(map(tuple, spark.sql(query).collect()))


def run_postgres_query(connection, table, query):
    columns = [SQL("{} {}").format(Identifier(field.name), SQL(POSTGRES_TYPES[field.type])) for field in table.schema]
    with connection.transaction(force_rollback=True), connection.cursor() as cursor:
        cursor.execute(SQL("CREATE TABLE test_table ({})").format(SQL(", ").join(columns)))
        with cursor.copy("COPY test_table FROM STDIN") as copy:
            for row in table.to_pylist():
                copy.write_row(tuple(row.values()))
        return cursor.execute(query).fetchall()


@pytest.fixture(scope="module")
def postgres():
    with connect_to_temporary_server() as connection:
        yield connection


@pytest.fixture(params=["duckdb", "postgresql", pytest.param("spark", marks=[pytest.mark.spark, pytest.mark.long])])
def dialect(request):
    return request.param


@pytest.fixture
def run_query(dialect, request):
    """A function that runs a query on the database of `dialect`, where `test_table` is the given Arrow table."""
    if dialect == "spark":
        return partial(run_spark_query, request.getfixturevalue("spark"))
    if dialect == "postgresql":
        return partial(run_postgres_query, request.getfixturevalue("postgres"))
    return run_duckdb_query


def learn_rule_for_each_category(categories, **options):
    """Learn certain rules that predict the index of each of `categories` from the column `value`."""
    table = pa.table({"value": categories * 10, "y": list(range(len(categories))) * 10})
    return sparkred.rules(table, label="y", certain=True, **options)


@pytest.mark.parametrize("certain", [False, True])
@pytest.mark.parametrize("column_name", EDGE_CASE_COLUMNS)
def test_sql_matches_predict_on_edge_cases(dialect, run_query, column_name, certain, monkeypatch):
    if dialect == "postgresql":  # its text cannot contain NUL
        data_type, values = EDGE_CASE_COLUMNS[column_name]
        monkeypatch.setitem(EDGE_CASE_COLUMNS, column_name, (data_type, [value for value in values if value != "é\0"]))
    result, test_table, expected_outcomes = fit_and_predict_edge_cases(column_name, certain)
    expressions = [sparkred.sql(result, dialect=dialect, outcome=outcome).sql for outcome in OUTCOME_COLUMNS]
    query = f"SELECT {', '.join(expressions)} FROM test_table ORDER BY row_index"
    assert run_query(test_table, query) == expected_outcomes


@pytest.mark.parametrize("case_name", SPELLING_CASES)
def test_sql_and_predict_match_other_spellings_of_categories(dialect, run_query, case_name):
    categories, options, expected_by_value = SPELLING_CASES[case_name]
    result = learn_rule_for_each_category(categories, **options)
    table = pa.table({"value": list(expected_by_value), "row_index": range(len(expected_by_value))})

    rows = run_query(table, f"SELECT {sparkred.sql(result, dialect=dialect)} FROM test_table ORDER BY row_index")

    assert [prediction for (prediction,) in rows] == list(expected_by_value.values())
    assert sparkred.predict(table, result)["prediction"].to_pylist() == list(expected_by_value.values())


def test_sql_ignores_collation_of_column(dialect, run_query, request):
    collation = {"spark": "UTF8_LCASE", "duckdb": "NOCASE", "postgresql": "caseless"}[dialect]
    if dialect == "postgresql":
        definition = "provider = icu, locale = 'und-u-ks-level2', deterministic = false"
        request.getfixturevalue("postgres").execute(f"CREATE COLLATION caseless ({definition})")
    result = learn_rule_for_each_category(["Yes", "yes"], case="keep")
    collated_table = f"(SELECT value COLLATE {collation} AS value FROM test_table) AS collated"

    query = f"SELECT {sparkred.sql(result, dialect=dialect)} FROM {collated_table}"

    assert sorted(run_query(pa.table({"value": ["Yes", "yes"]}), query)) == [(0,), (1,)]


@pytest.mark.spark
@pytest.mark.long
def test_spark_sql_does_not_depend_on_escaped_string_literals(spark):
    categories = ["a\\b", "it's"]
    query = f"SELECT {sparkred.sql(learn_rule_for_each_category(categories))} FROM test_table"
    spark.conf.set("spark.sql.parser.escapedStringLiterals", "true")
    try:
        assert run_spark_query(spark, pa.table({"value": categories}), query) == [(0,), (1,)]
    finally:
        spark.conf.unset("spark.sql.parser.escapedStringLiterals")


@pytest.mark.parametrize("spellings", [("true", "false"), ("Yes", "No"), ("t", "f")])
def test_duckdb_sql_runs_on_training_csv_whose_column_it_reads_as_booleans(tmp_path, spellings):
    classes_by_value = dict(zip([*spellings, ""], ["mail", "call", "ask"], strict=True))
    path = tmp_path / "train.csv"
    path.write_text("opted,y\n" + "".join(f"{value},{label}\n" for value, label in classes_by_value.items()) * 20)
    expression = sparkred.sql(sparkred.rules(path, label="y"), dialect="duckdb")

    rows = duckdb.execute(f"SELECT DISTINCT typeof(opted), y = {expression} FROM read_csv(?)", [str(path)]).fetchall()

    assert rows == [("BOOLEAN", True)]


def test_sql_with_probability_computes_fraction_of_named_class(dialect, run_query):
    labels = ["bad"] * 40 + ["good"] * 10 + ["bad"] * 5 + ["good"] * 45
    result = sparkred.rules({"value": ["p"] * 50 + ["q"] * 50, "y": labels}, label="y")
    query = f"SELECT {sparkred.sql(result, dialect=dialect, probability='bad')} FROM test_table ORDER BY value"
    assert run_query(pa.table({"value": ["p", "q"]}), query) == [(0.8,), (0.1,)]


def test_postgresql_dialect_rejects_category_with_nul():
    with pytest.raises(InputError, match="cannot contain a NUL"):
        sparkred.sql(learn_rule_for_each_category(["p\0q", "r"]), dialect="postgresql")


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [({"probability": "2"}, "must be a class"), ({"probability": "1", "outcome": "rule"}, "must be omitted")],
)
def test_sql_rejects_invalid_probability(options, expected_message):
    with pytest.raises(InputError, match=expected_message):
        sparkred.sql(learn_rule_for_each_category(["p", "q"]), **options)
