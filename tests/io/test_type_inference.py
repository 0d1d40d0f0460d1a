"""Inferring numbers, dates and categories from text fields, and the errors for ambiguous or invalid values."""

import json
from datetime import UTC, date, datetime

import pyarrow as pa
import pytest
from reader_support import capture_read_error, read_table, use_small_chunks, write_input_file

from sparkred.errors import InputError
from sparkred.options.read import ReadOptions

NUMERIC_FIELDS = [f"{number}.5" for number in range(12)]


def write_column_csv(directory, fields):
    """Write a semicolon-delimited file with a row index `n` and the raw `fields` as column `x`, and return its path."""
    rows = "".join(f"{index};{field}\n" for index, field in enumerate(fields))
    return write_input_file(directory, "n;x\n" + rows)


@pytest.mark.parametrize(
    ("fields", "options", "expected_values"),
    [
        (["1", "", "?", "*", "nA", "n/a", "NAN", " Null "], {}, [1, *[None] * 7]),
        (["None", "none?", "NA", ""], {}, ["None", "none?", None, None]),
        (["NA", "-", "DE"], {"missing": "-"}, ["NA", None, "DE"]),
        (["a", "", "", "", "", "-"], {"missing": "-"}, ["a", "", "", "", "", None]),
        (["5", "-999", ""], {"missing": "-999"}, [5, None, None]),
        (["1e3", "-inf", "Infinity", ".5", "+2"], {}, [1000.0, float("-inf"), float("inf"), 0.5, 2.0]),
        (["0", "0.5", "00.5", "-0.25"], {}, [0.0, 0.5, 0.5, -0.25]),
        (["007", "12"], {}, ["007", "12"]),
        (["12"] * 20 + ["007"], {}, ["12"] * 20 + ["007"]),
        (["12"] * 20 + [' "007"'], {}, ["12"] * 20 + ["007"]),
        (["12"] * 20 + ["  007"], {}, ["12"] * 20 + ["007"]),
        (["12"] * 20 + ["0x1F"], {"categorical_columns": ["x"]}, ["12"] * 20 + ["0x1F"]),
        (["9007199254740993", "?"], {}, [9007199254740993, None]),
        (["1", "123456789012345678901234567"], {}, ["1", "123456789012345678901234567"]),
        (["1e300", "2"], {}, [1e300, 2.0]),
        (["true", "false"], {}, ["true", "false"]),
        (["2", "4", "more"], {}, ["2", "4", "more"]),
        (["12:30", "08:15"], {}, ["12:30", "08:15"]),
        (["1,5", "-2"], {"decimal": ","}, [1.5, -2.0]),
        (["1.234,5", "1.000"], {"decimal": ",", "thousands": "."}, [1234.5, 1000.0]),
        (["1\u00a0234", "12 345 678"], {"thousands": "space"}, [1234, 12345678]),
        (["2024-02-29", "?"], {}, [date(2024, 2, 29), None]),
        (["2024-01-02", "2024-01-02 03:04"], {}, [datetime(2024, 1, 2), datetime(2024, 1, 2, 3, 4)]),
        (["2024-01-02T03:00:00+02:00"], {}, [datetime(2024, 1, 2, 1, tzinfo=UTC)]),
        (["01/02/2024"], {"date_format": "%d/%m/%Y"}, [date(2024, 2, 1)]),
        (["20240201"], {"date_format": "%Y%m%d"}, [date(2024, 2, 1)]),
        (["Yes", "yes", "NO"], {"case": "fold"}, ["yes", "yes", "no"]),
        (["Yes", "yes"], {"case": "keep"}, ["Yes", "yes"]),
        (["Yes", "yes"], {"case": "fold", "unvalidated_columns": ["X"]}, ["Yes", "yes"]),
        ([*NUMERIC_FIELDS, "oops"], {"categorical_columns": ["last"]}, [*NUMERIC_FIELDS, "oops"]),
        (["1", "2"], {"categorical_columns": ["*"]}, [1, 2]),
    ],
)
@pytest.mark.parametrize("chunk_bytes", [8, 1 << 20])
def test_read_csv_infers_values_and_types(tmp_path, monkeypatch, fields, options, expected_values, chunk_bytes):
    use_small_chunks(monkeypatch, chunk_bytes)
    path = write_column_csv(tmp_path, fields)
    values = read_table(path, **options)["x"].to_pylist()
    assert values == expected_values
    assert [type(value) for value in values] == [type(value) for value in expected_values]


@pytest.mark.parametrize(
    ("fields", "options", "expected_phrases"),
    [
        ([*NUMERIC_FIELDS, "oops"], {}, ["'oops'", "row 13 (line 14)", "--missing", "--categorical"]),
        ([*NUMERIC_FIELDS, *["unknown"] * 30], {}, ["'unknown'", "row 13"]),
        ([*NUMERIC_FIELDS, "05"], {}, ["'05'", "leading zero"]),
        (["1,5", "2.5"], {}, ["'1,5'", "--decimal ','"]),
        (["1,234", "2,500"], {}, ["--thousands ','", "--decimal ','"]),
        (["1.5", "2"], {"decimal": ","}, ["'1.5'", "separators"]),
        (["$1.50", "2", "$3.25"], {}, ["'$1.50'", "currency"]),
        (["31/01/55", "01/02/55"], {}, ["--date-format '%d/%m/%y'."]),
        (["01/02/2024"], {}, ["'%d/%m/%Y' or --date-format '%m/%d/%Y'"]),
        (["30/01/2024", "31/02/2024"], {"date_format": "%d/%m/%Y"}, ["'31/02/2024'", "row 2"]),
        (["2024-01-01"] * 9 + ["soon"], {}, ["'soon'", "row 10"]),
        (["2024-01-01T00:00Z", "2024-01-01T00:00"], {}, ["time zone"]),
        (["aa", "AB", "aa", "Aa"], {}, ["'aa' in row 1", "'Aa' in row 4", "--case fold"]),
        (["yes", "no", "yes", "yes."], {}, ["'yes' in row 1", "'yes.' in row 4", "--case keep"]),
        (["A", "A", "\uff21"], {}, ["row 3", "their Unicode form"]),
        (["a", "A"], {"categorical_columns": ["x"]}, ["--case"]),
    ],
)
@pytest.mark.parametrize("chunk_bytes", [8, 1 << 20])
def test_read_csv_reports_column_row_and_remedy_unless_column_is_unvalidated(
    tmp_path, monkeypatch, fields, options, expected_phrases, chunk_bytes
):
    use_small_chunks(monkeypatch, chunk_bytes)
    path = write_column_csv(tmp_path, fields)
    message = capture_read_error(path, **options)
    for phrase in ["'x'", *expected_phrases]:
        assert phrase in message
    assert read_table(path, **options, unvalidated_columns=["x"])["x"].to_pylist() == fields


def test_read_csv_reports_row_of_single_non_numeric_value_in_long_column(tmp_path):
    fields = [f"{index}.25" for index in range(30_000)]
    fields[12_345] = "oops"
    assert "row 12,346" in capture_read_error(write_column_csv(tmp_path, fields))


def test_read_csv_infers_null_type_for_all_null_column(tmp_path):
    table = read_table(write_column_csv(tmp_path, ["", "?"]))
    assert table.schema.field("x").type == pa.null()


def test_read_csv_warns_about_near_duplicate_categories_and_non_null_empty_fields(tmp_path, caplog):
    read_table(write_column_csv(tmp_path, ["<=50K", "<=50K.", ""]), missing="?", case="fold")
    assert "'<=50k' and '<=50k.'" in caplog.text
    assert "Empty strings in column 'x'" in caplog.text


def test_read_csv_parses_columns_with_types_of_expected_schema(tmp_path):
    schema = pa.schema({"id": pa.string(), "grade": pa.string(), "size": pa.float64(), "ok": pa.bool_()})
    valid_path = write_input_file(tmp_path, "ID,Grade,size,ok\n7,1.50,2,TRUE\n")
    table = read_table(valid_path, expected_schema=schema)
    assert table.to_pylist() == [{"ID": "7", "Grade": "1.50", "size": 2, "ok": True}]
    invalid_path = write_input_file(tmp_path, "id,size\n7,big\n")
    assert "'big'" in capture_read_error(invalid_path, expected_schema=schema)


@pytest.mark.parametrize("content", ["id\n7\nx 1\n", "7\nx 1\n"])
def test_read_id_list_accepts_file_with_or_without_header(tmp_path, content):
    path = write_input_file(tmp_path, content, "ids.txt")
    table = read_table(path, expected_schema=pa.schema({"id": pa.string()}))
    assert table.to_pydict() == {"id": ["7", "x 1"]}


@pytest.mark.parametrize(
    "options",
    [
        {"skip_rows": -1},
        {"delimiter": "::"},
        {"decimal": ";"},
        {"thousands": "."},
        {"encoding": "klingon"},
        {"encoding": "base64"},
        {"date_format": "dd/mm/yyyy"},
        {"date_format": "%d/%d"},
        {"header": True, "no_header": True},
    ],
)
def test_read_options_reject_invalid_value_and_name_its_flag(options):
    option_name = next(iter(options))
    with pytest.raises(InputError, match=option_name.replace("_", "-")):
        ReadOptions(**options)


def test_read_options_round_trip_through_json():
    options = ReadOptions(delimiter="tab", missing="-,?", case="fold", no_header=True, sheet=2)
    serialized = json.dumps(options.get_non_default_values())
    assert ReadOptions(**json.loads(serialized)) == options
