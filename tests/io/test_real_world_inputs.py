"""Irregular files and DataFrames from real tools: each value is parsed correctly, or an error states the remedy."""

import ast
import json
import re
import shlex
from datetime import UTC, date, datetime
from decimal import Decimal

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from reader_support import (
    FAULT_FIXTURES_DIRECTORY,
    capture_input_error,
    capture_read_error,
    read_table,
    use_small_chunks,
    write_input_file,
)

import sparkred
from sparkred.options.keywords import use_flag_names


def profile_attributes(data, **options):
    """Run `reduce` with the last column of `data` as the label, and return the attribute descriptions by name."""
    result = sparkred.reduce(data, label="last", method="widar", **options)
    return {attribute.name: attribute for attribute in result.attributes}


def test_categorical_option_preserves_raw_text_of_numeric_codes(tmp_path):
    codes_path = FAULT_FIXTURES_DIRECTORY / "codes.csv"
    versions = read_table(codes_path, categorical_columns=["version"])["version"].to_pylist()
    assert set(versions) == {"3.1", "3.10", "3.2"}
    result = sparkred.reduce(codes_path, label="label", categorical="version")
    assert result.reduct == ["version"]
    assert "3.10" in sparkred.apply(codes_path, result)["version"].to_pylist()

    # pandas writes an integer column with nulls as floats. Such codes are still read as numbers.
    float_codes_path = write_input_file(tmp_path, "a,b\n1.0,x\n,y\n2.0,x\n")
    assert read_table(float_codes_path, categorical_columns=["a"])["a"].to_pylist() == [1, None, 2]


@pytest.mark.parametrize("input_type", ["csv", "parquet", "pandas"])
def test_missing_option_matches_by_value_in_every_input_type(tmp_path, input_type):
    csv_path = FAULT_FIXTURES_DIRECTORY / "missing-number.csv"
    parquet_path = tmp_path / "t.parquet"
    dataframe = pd.read_csv(csv_path)
    dataframe.to_parquet(parquet_path)
    data = {"csv": csv_path, "parquet": parquet_path, "pandas": dataframe}[input_type]

    attributes = profile_attributes(data, missing=",-999")
    assert {name: attribute.missing for name, attribute in attributes.items()} == {"heat": 8, "gear": 8}
    table = read_table(data, missing="HEAT=-999.00,state=OK")
    assert [column.null_count for column in table.columns[:2]] == [8, 0]
    assert "ok" not in read_table(data, missing="state=OK")["state"].to_pylist()
    assert "Did you mean 'heat'" in capture_read_error(data, missing="heet=-999")


def test_missing_option_matches_dates_decimals_and_float32_values(tmp_path):
    table = pa.table(
        {
            "day": [date(9999, 12, 31), date(2024, 1, 1)],
            "at": [datetime(9999, 12, 31, tzinfo=UTC), datetime(2024, 1, 1, tzinfo=UTC)],
            "price": [Decimal("-9.90"), Decimal("0.35")],
            "level": pa.array([-9.9, 1], pa.float32()),
            "word": pa.array([" n/a", "?"]).dictionary_encode(),
        }
    )
    sentinel_row, regular_row = read_table(table, missing="9999-12-31,-9.9,N/A").to_pylist()
    assert set(sentinel_row.values()) == {None}
    assert regular_row["price"] == 0.35
    assert regular_row["word"] == "?"

    path = write_input_file(tmp_path, "at,n\n9999-12-31 00:00:00,?\n2024-01-01 03:00:00,1\n")
    csv_table = read_table(path, missing="at=9999-12-31")
    assert [column.null_count for column in csv_table.columns] == [1, 1]


def test_case_fold_applies_to_arrow_table_except_id_columns():
    table = pa.table({"id": ["A", "a"], "colour": ["Red", "red"]})
    assert read_table(table, case="fold", id_columns=["id"]).to_pydict() == {"id": ["A", "a"], "colour": ["red", "red"]}


@pytest.mark.parametrize(
    "option", [{"delimiter": ";"}, {"skip_rows": 1}, {"no_header": True}, {"sheet": 1}, {"decimal": ","}]
)
def test_read_rejects_option_that_does_not_apply_to_input_format(tmp_path, option):
    table = pa.table({"a": [1]})
    path = tmp_path / "t.parquet"
    pq.write_table(table, path)
    (option_name,) = option
    flag = "--" + option_name.replace("_", "-")
    for data in (table, path):
        assert f"{flag} cannot apply" in capture_read_error(data, **option)
    assert "--sheet cannot apply" in capture_read_error(FAULT_FIXTURES_DIRECTORY / "ids.csv", sheet="x")
    assert "--format cannot apply" in capture_read_error(table, format="csv")


@pytest.mark.parametrize(("file_stem", "column"), [("blank-in-numbers", "spend"), ("percent", "rate")])
def test_reduce_parses_numeric_strings_in_pandas_dataframe_but_not_in_arrow_table(file_stem, column):
    path = FAULT_FIXTURES_DIRECTORY / f"{file_stem}.csv"
    dataframe = pd.read_csv(path)
    assert profile_attributes(dataframe) == profile_attributes(path)
    message = capture_input_error(profile_attributes, pa.table(dataframe))
    assert f"'{column}' of the table contains numbers as text" in message
    assert profile_attributes(dataframe, numeric=column) == profile_attributes(path)
    # Only a numeric attribute has a neighborhood radius.
    assert profile_attributes(path)[column].radius > 0
    assert profile_attributes(dataframe, categorical=column)[column].radius is None


@pytest.mark.spark
def test_reduce_requires_explicit_type_for_numeric_strings_in_spark_dataframe(spark):
    path = FAULT_FIXTURES_DIRECTORY / "blank-in-numbers.csv"
    dataframe = spark.read.csv(str(path), header=True)
    assert "contains numbers as text" in capture_input_error(profile_attributes, dataframe)
    assert profile_attributes(dataframe, numeric="spend") == profile_attributes(path)


def test_numeric_option_parses_string_columns_with_decimal_and_date_format_options():
    table = pa.table({"n": ["1,5", "?"], "day": ["31/01/2024", ""]})
    parsed_table = read_table(table, numeric_columns=["*"], decimal=",", date_format="%d/%m/%Y")
    assert parsed_table.to_pydict() == {"n": [1.5, None], "day": [datetime(2024, 1, 31), None]}
    assert "text such as '1,5'" in capture_read_error(table, numeric_columns=["n"])


def test_reduce_keeps_question_mark_in_in_memory_table_and_warns(caplog):
    assert profile_attributes({"a": ["x", "?", "y"], "y": [0, 1, 1]})["a"].missing == 0
    assert "missing=" in caplog.text


def test_read_parquet_returns_spark_int96_timestamps_as_utc_up_to_year_9999(tmp_path):
    table = pa.table({"at": [datetime(9999, 12, 31, tzinfo=UTC), datetime(1500, 1, 2, 3, tzinfo=UTC)]})
    path = tmp_path / "t.parquet"
    pq.write_table(table, path, use_deprecated_int96_timestamps=True, store_schema=False)
    assert read_table(path) == table


# The same five values, then their CSV fields with backslash escapes (as Spark writes) and doubled quotes (RFC 4180).
UNESCAPED_VALUES = ['say "hi"', "C:\\a,b\\", "C:\\a\\", 'a\\"b', "x\ny"]
BACKSLASH_ESCAPED_FIELDS = ['"say \\"hi\\""', '"C:\\\\a,b\\\\"', "C:\\a\\", '"a\\\\\\"b"', '"x\ny"']
DOUBLED_QUOTE_FIELDS = ['"say ""hi"""', '"C:\\a,b\\"', "C:\\a\\", '"a\\""b"', '"x\ny"']


@pytest.mark.parametrize("file_name", ["t.csv", "part-00000-1f-c000.csv"])
@pytest.mark.parametrize("raw_fields", [BACKSLASH_ESCAPED_FIELDS, DOUBLED_QUOTE_FIELDS], ids=["escaped", "doubled"])
@pytest.mark.parametrize("chunk_bytes", [64, 1 << 20])
def test_read_csv_applies_escape_style_of_unambiguous_field_to_whole_file(
    tmp_path, monkeypatch, file_name, raw_fields, chunk_bytes
):
    use_small_chunks(monkeypatch, chunk_bytes)
    field_indices = [1] * 40 + [2, 4, 0, 3] + [1] * 40  # field 1 is valid in both escape styles
    rows = "".join(f"{row_index},{raw_fields[field_index]}\n" for row_index, field_index in enumerate(field_indices))
    path = write_input_file(tmp_path, "n,text\n" + rows, file_name)
    assert read_table(path)["text"].to_pylist() == [UNESCAPED_VALUES[index] for index in field_indices]


def test_read_csv_resolves_ambiguous_escape_style_by_spark_file_name(tmp_path):
    ambiguous_field = BACKSLASH_ESCAPED_FIELDS[1]
    content = f"n,text\n1,{ambiguous_field}\n"
    spark_path = write_input_file(tmp_path, content, "part-00000-1f-c000.csv")
    assert read_table(spark_path)["text"].to_pylist() == [UNESCAPED_VALUES[1]]
    other_path = write_input_file(tmp_path, content)
    assert read_table(other_path)["text"].to_pylist() == [ambiguous_field.strip('"')]


def test_reduce_treats_numeric_pandas_category_in_parquet_as_categorical(tmp_path):
    pd.DataFrame({"code": pd.Categorical([10, 20, 35]), "y": [0, 1, 1]}).to_parquet(tmp_path / "t.parquet")
    assert profile_attributes(tmp_path / "t.parquet")["code"].radius is None


def test_read_keel_keeps_quoted_question_mark_and_excludes_attributes_not_in_inputs(tmp_path):
    header = "@relation r\n@attribute a {'?', x}\n@attribute b {p, q}\n@attribute y {n, m}\n"
    path = write_input_file(tmp_path, header + "@inputs a\n@outputs y\n@data\n'?',p,n\n?,p,n\nx,q,m\n", "t.dat")
    assert read_table(path)["a"].to_pylist() == ["?", None, "x"]
    result = sparkred.reduce(path, label="y")
    assert result.reduct == ["a"]
    assert list(result.left_out) == ["b"]


def test_read_excel_rejects_formula_without_cached_value_only_in_selected_sheet(tmp_path):
    workbook = openpyxl.Workbook()
    for row in [["a", "b"], [1, "=A2*2"]]:
        workbook.active.append(row)
    plain_sheet = workbook.create_sheet("plain")
    for row in [["a"], [1]]:
        plain_sheet.append(row)
    path = tmp_path / "t.xlsx"
    workbook.save(path)
    assert "formula without a saved value in cell B2" in capture_read_error(path, sheet=1)
    assert read_table(path, sheet="plain").to_pydict() == {"a": [1]}


def test_read_csv_recognizes_null_tokens_of_spreadsheets_and_databases():
    table = read_table(FAULT_FIXTURES_DIRECTORY / "null-words.csv")
    assert set(table["kind"].to_pylist()) == {"x", "y", None}
    assert set(table["label"].to_pylist()) == {"good", "bad", None}


@pytest.mark.parametrize("label", ["billing", "region"])
def test_read_csv_requires_missing_option_when_na_may_be_region_code(label):
    path = FAULT_FIXTURES_DIRECTORY / "na-region.csv"
    assert "'region' has 'NA' among codes" in capture_input_error(sparkred.reduce, path, label=label)
    assert read_table(path, missing="region=")["region"].null_count == 0
    assert read_table(path, missing="region=NA")["region"].null_count == 10


@pytest.mark.parametrize(("file_stem", "expected_row_count"), [("second-header", 30), ("units-row", 12)])
def test_read_csv_suggests_header_rows_for_second_header_row(file_stem, expected_row_count):
    path = FAULT_FIXTURES_DIRECTORY / f"{file_stem}.csv"
    message = capture_read_error(path)
    assert "line 2 has" in message
    assert "--header-rows 2" in message
    assert read_table(path, header_rows=2).num_rows == expected_row_count


@pytest.mark.parametrize(
    "extra_header_rows",
    ['"How\nold?",Which colour?\n"{""Id"":1}","{""Id"":2}"\n', "continuous,discrete\n,class\n"],
    ids=["qualtrics", "orange"],
)
def test_read_csv_suggests_header_rows_for_three_row_header(tmp_path, extra_header_rows):
    data_rows = "".join(f"{20 + index},{'rb'[index % 2]}\n" for index in range(12))
    path = write_input_file(tmp_path, "age,colour\n" + extra_header_rows + data_rows)
    assert "--header-rows 3" in capture_read_error(path)
    assert read_table(path, header_rows=3)["age"].to_pylist() == list(range(20, 32))


def test_header_rows_option_counts_blank_row(tmp_path):
    path = write_input_file(tmp_path, "a,b\nc,d\n,\n1,2\n")
    assert read_table(path, header_rows=3).to_pydict() == {"a": [1], "b": [2]}


def test_reduce_rejects_totals_row_in_id_column_unless_column_is_categorical(tmp_path):
    path = write_input_file(tmp_path, "shop,sales,size,y\nA,1200,s,a\nB,1490,m,b\nTotal,2690,,\n")
    assert "row of totals" in capture_input_error(sparkred.reduce, path, label="y", id="shop")
    assert sparkred.reduce(path, label="y", id="shop", categorical="shop").rows == 3


def test_read_csv_suggests_quote_option_for_single_quoted_fields():
    path = FAULT_FIXTURES_DIRECTORY / "single-quotes.csv"
    assert """--quote "'\"""" in capture_read_error(path)
    assert read_table(path, quote="'").to_pylist()[0] == {"heat": 29.5, "line": "a", "state": None}


@pytest.mark.parametrize(
    ("fields", "options", "expected_values"),
    [
        (["5.0%", "5.7%", "?", "-6%"], {}, [5, 5.7, None, -6]),
        (["$1.50", "-$2", "$-3.25"], {}, [1.5, -2, -3.25]),
        (["1.200,5 €", "2 €", "3 €"], {"decimal": ",", "thousands": "."}, [1200.5, 2, 3]),
        (["5 kg", "10 kg"], {}, ["5 kg", "10 kg"]),
        (["5 kg", "10 kg", "-1 kg"], {"numeric_columns": ["x"], "missing": "-1"}, [5, 10, None]),
        (["0", "$1.50", "0.00", "$2.25"], {}, [0, 1.5, 0, 2.25]),
    ],
)
def test_read_csv_strips_percent_or_currency_sign_but_other_units_only_in_numeric_columns(
    tmp_path, fields, options, expected_values
):
    rows = "".join(f"{index};{field}\n" for index, field in enumerate(fields))
    path = write_input_file(tmp_path, "n;x\n" + rows)
    assert read_table(path, **options)["x"].to_pylist() == expected_values


def test_date_format_option_parses_dates_timestamps_and_unambiguous_alternatives(tmp_path):
    date_and_timestamp_path = FAULT_FIXTURES_DIRECTORY / "two-date-forms.csv"
    assert read_table(date_and_timestamp_path) == read_table(date_and_timestamp_path, date_format="%m/%d/%Y")
    first_row = read_table(date_and_timestamp_path, date_format="%m/%d/%Y").to_pylist()[0]
    assert first_row["opened"] == date(2030, 1, 13)
    assert first_row["closed"] == datetime(2031, 1, 13, 9, 10)

    path = write_input_file(tmp_path, "a,b\n1/13/2030,14.02.2031\n")
    assert "--date-format '%m/%d/%Y|%d.%m.%Y'" in capture_read_error(path, date_format="%m/%d/%Y")
    assert read_table(path, date_format="%m/%d/%Y|%d.%m.%Y")["b"].to_pylist() == [date(2031, 2, 14)]
    ambiguous_formats_message = capture_read_error(path, date_format="%m/%d/%Y|%d/%m/%Y")
    assert "the same text as different dates" in ambiguous_formats_message


def test_read_csv_reports_errors_of_all_columns_in_one_message(tmp_path):
    rows = [
        f"{index + 1},500;12/01/20{10 + index};{['NA', 'EU'][index % 2]};{['Aa', 'aa'][index % 2]}"
        for index in range(12)
    ]
    path = write_input_file(tmp_path, "\n".join(["price;day;region;paid", *rows]))
    message = capture_read_error(path)
    for phrase in ["4 errors", "--decimal ','", "--date-format", "--missing 'region='", "--case fold"]:
        assert phrase in message


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet"])
def test_apply_and_reduce_support_nanosecond_and_string_view_columns(tmp_path, suffix):
    table = pa.table(
        {
            "at": pa.array([1, 2], pa.timestamp("ns")),
            "lasted": pa.array([1, 2], pa.duration("ns")),
            "time": pa.array([1000, 2000], pa.time64("ns")),
            "word": pa.array(["x", "y"], pa.string_view()),
        }
    )
    output_path = tmp_path / f"out.{suffix}"
    sparkred.apply(table, {"reduct": table.column_names}, output=output_path)
    if suffix == "parquet":
        assert pq.read_table(output_path).to_pylist() == table.to_pylist()
    else:
        assert "00:00:00.000000002" in output_path.read_text().splitlines()[-1]
    assert sparkred.reduce(table, label="word").reduct == ["time"]


def test_read_detects_arrow_ipc_stream_file_with_any_suffix(tmp_path):
    table = pa.table({"a": [1, 2]})
    for file_name in ("t.arrow", "t.bin"):
        path = tmp_path / file_name
        with pa.ipc.new_stream(str(path), table.schema) as writer:
            writer.write_table(table)
        assert read_table(path) == table


@pytest.mark.parametrize("data_type", [pa.date32(), pa.timestamp("s")])
def test_reduce_and_apply_reject_date_after_year_9999_unless_column_is_ignored(tmp_path, data_type):
    days = pa.array(np.array(["2024-01-01", "12000-01-01"], "datetime64[D]")).cast(data_type)
    table = pa.table({"day": days, "a": [1, 2], "y": [0, 1]})
    assert "'day' contains a date in about the year 1" in capture_input_error(sparkred.reduce, table, label="y")
    apply_message = capture_input_error(sparkred.apply, table, {"reduct": ["day"]}, output=tmp_path / "out.jsonl")
    assert "years 1 to 9999" in apply_message
    assert sparkred.reduce(table, label="y", ignore="day").reduct == ["a"]


def test_read_jsonl_includes_keys_that_first_appear_in_last_record(tmp_path):
    records = [{"n": index} for index in range(2000)]
    records.append({"n": 0, "late": 1.5, "day": "2024-01-02T00:00:00+01:00"})
    path = write_input_file(tmp_path, "\n".join(map(json.dumps, records)), "t.jsonl")
    assert read_table(path).to_pylist()[-1] == {"n": 0, "late": 1.5, "day": datetime(2024, 1, 1, 23, tzinfo=UTC)}


def extract_missing_flag_values(message):
    """Return the value of each `--missing '...'` that `message` suggests, unquoted as a shell would do."""
    quoted_values = re.findall(r"--missing ((?:'[^']*'|\\')+)", message)
    return [shlex.split(quoted_value)[0] for quoted_value in quoted_values]


def extract_missing_keyword_values(message):
    """Return the value of each `missing='...'` that `message` suggests, evaluated as a Python string literal."""
    literals = re.findall(r"""\bmissing=('(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")""", message)
    return [ast.literal_eval(literal) for literal in literals]


@pytest.mark.parametrize("column", ["heat", "heat, °C", "T[0]=max", "Joe's"])
@pytest.mark.parametrize("sentinels", [["99999"] * 3, ["n.d.", "lost, sorry"]])
def test_suggested_missing_option_adds_sentinels_to_default_null_tokens(tmp_path, column, sentinels):
    path = tmp_path / "t.csv"
    fields = [*map(str, range(10, 50)), *sentinels, "NA", "?"]
    pd.DataFrame({column: fields, "b": "x"}).to_csv(path, index=False)
    (suggestion,) = extract_missing_keyword_values(capture_input_error(sparkred.describe, path))
    with use_flag_names():
        assert extract_missing_flag_values(capture_input_error(sparkred.describe, path)) == [suggestion]
    assert sparkred.describe(path, missing=suggestion).attributes[0].missing == len(sentinels) + 2


def test_missing_option_for_one_column_keeps_default_null_tokens(tmp_path):
    fields = ["x", "?", "unknown"]
    path = write_input_file(tmp_path, "a,b\n" + "".join(f"{field},y\n" for field in fields))
    assert read_table(path, missing="a=unknown")["a"].to_pylist() == ["x", None, None]
    # "a=" disables the default null tokens, and an in-memory table has none.
    assert read_table(path, missing="a=,a=unknown")["a"].to_pylist() == ["x", "?", None]
    assert read_table({"a": fields}, missing="a=unknown")["a"].to_pylist() == ["x", "?", None]
    assert "among codes" in capture_read_error(FAULT_FIXTURES_DIRECTORY / "na-region.csv", missing="region=ZZ")
    assert "a list" in capture_read_error(path, missing={"a": "unknown"})


def test_describe_reports_sentinel_values_together_with_other_validation_errors(tmp_path):
    dataframe = pd.DataFrame({"heat": [*range(10, 37), *[99999] * 3], "region": ["NA", "EU", "AS"] * 10})
    path = tmp_path / "t.csv"
    dataframe.to_csv(path, index=False)
    csv_message = capture_input_error(sparkred.describe, path)
    assert extract_missing_keyword_values(csv_message) == ["region=", "region=NA", "heat=99999"]
    assert sparkred.describe(path, missing="region=,heat=99999").rows == 30
    assert "99999" not in capture_input_error(sparkred.select, path, label="region")

    dataframe_with_numeric_strings = dataframe.assign(spend=[f"{index}.5" for index in range(30)])
    dataframe_message = capture_input_error(sparkred.describe, dataframe_with_numeric_strings)
    assert "'spend'" in dataframe_message
    assert "heat=99999" in dataframe_message


@pytest.mark.parametrize(("field_template", "expected_price"), [("${},250.00", 1250), ("{},5 €", 1.5)])
def test_read_csv_infers_separators_of_currency_amounts(tmp_path, field_template, expected_price):
    rows = "".join(f"{field_template.format(number)};x\n" for number in range(1, 13))
    path = write_input_file(tmp_path, "price;b\n" + rows)
    assert read_table(path)["price"][0].as_py() == expected_price


def test_read_csv_suggests_missing_option_for_date_in_year_zero(tmp_path):
    path = write_input_file(tmp_path, "day,b\n" + "".join(f"{year:04}-01-01,x\n" for year in (2020, 2021, 0, 2022)))
    assert extract_missing_flag_values(capture_read_error(path)) == ["day=0000-01-01"]
    assert read_table(path, missing="day=0000-01-01")["day"].null_count == 1


def test_read_csv_accepts_years_as_header_only_when_data_rows_are_not_years(tmp_path):
    year_header_path = write_input_file(tmp_path, "country,1999,2000\nPeru,745,2666\nChad,37,80\n")
    assert read_table(year_header_path).column_names[1:] == ["1999", "2000"]
    headerless_path = write_input_file(tmp_path, "Ann,1950,2000\nBob,1931,1999\nEve,1960,2020\n")
    assert "no header" in capture_read_error(headerless_path)


def test_reduce_excludes_row_number_column_that_pandas_named_unnamed():
    dataframe = pd.read_csv(FAULT_FIXTURES_DIRECTORY / "row-numbers.csv").drop([3, 5])
    assert list(sparkred.reduce(dataframe, label="label").left_out) == ["Unnamed: 0"]


def test_describe_excludes_date_strings_with_warning_unless_declared_numeric(caplog):
    table = {"day": [f"2024-01-{day:02}" for day in range(1, 21)]}
    assert "day" in sparkred.describe(table).left_out
    assert "dates as text" in caplog.text
    assert sparkred.describe(table, numeric="day").attributes[0].type == "numeric"


def test_read_csv_suggests_missing_option_for_non_numeric_value_among_percentages(tmp_path):
    percentage_rows = "".join(f"{number}.5%,x\n" for number in range(12))
    path = write_input_file(tmp_path, "rate,b\n" + percentage_rows + "n.d.,x\n")
    assert extract_missing_flag_values(capture_read_error(path)) == ["rate=n.d."]
    assert read_table(path, missing="rate=n.d.")["rate"].to_pylist()[-2:] == [11.5, None]


def test_read_csv_suggests_categorical_instead_of_missing_for_many_non_numeric_values(tmp_path):
    fields = [*range(100), *(f"s{index}x" for index in range(12))]
    path = write_input_file(tmp_path, "subject,b\n" + "".join(f"{field},x\n" for field in fields))
    message = capture_read_error(path)
    assert not extract_missing_flag_values(message)
    assert "--categorical" in message
