"""Read options that are inferred from all rows, and their effect on later tables."""

import datetime
import random
import shutil

import pandas as pd
import pyarrow as pa
import pytest
from reader_support import capture_input_error, capture_read_error, read_table, use_small_chunks, write_input_file
from state_support import read_live_rows
from table_support import PROJECT_ROOT

import sparkred
from sparkred.cli.parser import parse_command_line
from sparkred.engine.local import ThreadEngine
from sparkred.io.dataset import collect_table
from sparkred.io.read_spec import ReadSpec
from sparkred.io.reader import open_with_spec
from sparkred.options.read import ReadOptions

HEADER = "id;city;member;amount;joined;y\n"
ROWS = [
    {
        "id": index,
        "city": ["Porto", "Zürich", "Porto"][index % 3],
        "member": ["Yes", "No"][index % 2],
        "amount": 1000.25 + 37 * index,
        "joined": datetime.date(2030, 3, 5 + index),
        "y": ["leave", "stay", "leave"][index % 3],
    }
    for index in range(24)
]
NUMBER_STYLES = {  # (decimal, thousands)
    (",", None): lambda number: str(number).replace(".", ","),
    (".", ","): "{:,}".format,
    (",", "."): lambda number: f"{number:_}".replace(".", ",").replace("_", "."),
    (",", " "): lambda number: f"{number:_}".replace(".", ",").replace("_", "\u202f"),
    (".", "'"): lambda number: f"{number:_}".replace("_", "'"),
}
DATE_FORMATS = ["%d/%m/%Y", "%m/%d/%Y", "%d.%m.%Y", "%Y/%m/%d", "%d-%b-%y", "%d %B %Y"]


def format_rows(rows=ROWS, format_amount=str, date_format="%Y-%m-%d"):
    """Format `rows` as CSV lines without a header."""
    formatted = (
        row | {"amount": format_amount(row["amount"]), "joined": row["joined"].strftime(date_format)} for row in rows
    )
    return "".join(";".join(map(str, row.values())) + "\n" for row in formatted)


def read_with_inferred(data, stored_options=None, engine=None, **spec_fields):
    """Return the rows of `data`, read after a table with `stored_options`, and the options that were inferred."""
    read_spec = ReadSpec(ReadOptions.from_stored(stored_options or {}, {}), **spec_fields)
    dataset = open_with_spec(data, read_spec, engine or ThreadEngine(1))
    return collect_table(dataset, dataset.schema.names).to_pylist(), dataset.read_options.get_inferred()


@pytest.mark.parametrize("seed", range(15))
def test_read_infers_random_combination_of_conventions_from_all_files_and_chunks(tmp_path, monkeypatch, caplog, seed):
    use_small_chunks(monkeypatch, 200)
    generator = random.Random(seed)
    (decimal, thousands), format_amount = generator.choice(list(NUMBER_STYLES.items()))
    date_format = generator.choice(DATE_FORMATS)
    title = generator.choice(["Report;;;;;\n\n", "# exported\n# by the billing system\n"])
    encoding = generator.choice(["utf-8", "utf-8-sig", "utf-16", "utf-32"])
    # The dates of the first file are ambiguous, and only the second has a title.
    contents = [HEADER + format_rows(rows, format_amount, date_format) for rows in (ROWS[:7], ROWS[7:])]
    write_input_file(tmp_path, contents[0].replace("Yes", "YES").encode(encoding), "1.csv")
    write_input_file(tmp_path, (title + contents[1]).encode(encoding), "2.csv")
    rows, inferred = read_with_inferred(tmp_path)
    assert rows == ROWS
    assert inferred == {
        "decimal": decimal,
        "thousands": thousands,
        "date_format": date_format,
        "skip_rows": 2,
        "case": "fold",
    }
    assert caplog.text.count("Inferred these read options") == 1


@pytest.mark.spark
@pytest.mark.long
def test_read_infers_same_options_on_spark(tmp_path, monkeypatch, spark):
    from sparkred.engine.factory import create_engine
    from sparkred.options.runtime import RuntimeOptions

    use_small_chunks(monkeypatch, 400)
    content = format_rows(format_amount=NUMBER_STYLES[",", "."], date_format="%d/%m/%Y").replace("Yes", "yes", 1)
    path = write_input_file(tmp_path, "Report\n" + HEADER + content)
    with create_engine(RuntimeOptions(), spark) as engine:
        assert read_with_inferred(path, engine=engine) == (ROWS, read_with_inferred(path)[1])


@pytest.mark.parametrize(
    ("common_row", "last_row", "expected_first_row"),
    [
        ("1,234;x", "0,5;x", [1.234, "x"]),
        ("1,234;x", "1,234.5;x", [1234, "x"]),
        ("1.250;3", "2.500;3,5", [1250, 3]),
        ("1.250;3", "2.5;3", [1.25, 3]),
        ("03/04/2030;x", "13/04/2030;x", [datetime.date(2030, 4, 3), "x"]),
        ("03/04/2030;01/02/2030", "03/04/2030;01/13/2030", [datetime.date(2030, 3, 4), datetime.date(2030, 1, 2)]),
    ],
)
def test_read_resolves_ambiguous_values_by_last_row(tmp_path, monkeypatch, common_row, last_row, expected_first_row):
    use_small_chunks(monkeypatch, 1000)
    path = write_input_file(tmp_path, "a;b\n" + f"{common_row}\n" * 600 + last_row)
    assert list(read_table(path).to_pylist()[0].values()) == expected_first_row


@pytest.mark.parametrize(
    ("content", "remedy"),
    [
        ("a;b\n03/04/2030;x\n05/06/2030;x\n", "--date-format"),
        ("a;b\n24/12/31;x\n23/11/30;x\n", "--date-format"),
        ("a;b\n13/04/2030;04/13/2030\n", "--date-format"),
        ("a;b\n1,234;x\n12;x\n", "--thousands"),
        ("a;b\n1,5;2.5\n", "--decimal"),
        ("a;b\n1_100;x\n", "--thousands"),
        ("a;b\nAaBb;x\naabb;x\nunknown;x\n", "--case"),
        ("0;1;2\n2;0;1\n", "--no-header"),
        ("Ann;;;\nBob;1;1;2\nEve;3;1;2\n", "--skip-rows"),
        ("a;b\nZürich;x\n".encode("cp1252"), "--encoding"),
    ],
)
def test_read_rejects_ambiguous_file(tmp_path, content, remedy):
    assert remedy in capture_read_error(write_input_file(tmp_path, content))


def test_read_treats_spreadsheet_errors_as_missing(tmp_path):
    rows, inferred = read_with_inferred(write_input_file(tmp_path, "a,b\n#DIV/0!,x\n1.5,#REF!\n"))
    assert rows == [{"a": None, "b": "x"}, {"a": 1.5, "b": None}]
    assert inferred == {"missing": ["#div/0!", "#ref!"]}


def test_read_parses_iso_basic_timestamps_but_not_eight_digit_integers(tmp_path):
    table = read_table(write_input_file(tmp_path, "at,number\n20300102T030405,20300102\n"))
    assert table.to_pylist() == [{"at": datetime.datetime(2030, 1, 2, 3, 4, 5), "number": 20300102}]


@pytest.mark.filterwarnings("error")
def test_read_parses_date_format_without_year_without_deprecation_warning(tmp_path):
    table = read_table(write_input_file(tmp_path, "day,b\n31/01,x\n"), date_format="%d/%m")
    assert table["day"].to_pylist() == [datetime.date(1900, 1, 31)]


def test_read_uses_first_row_with_repeated_numbers_as_data_in_all_files(tmp_path):
    write_input_file(tmp_path, "1,1,0\n2,3,1\n", "1.csv")
    write_input_file(tmp_path, "4,5,6\n", "2.csv")
    assert read_table(tmp_path).to_pydict() == {"c1": [1, 2, 4], "c2": [1, 3, 5], "c3": [0, 1, 6]}


@pytest.mark.parametrize(
    ("first_rows", "expected_inferred"),
    [(",X1,X2,X3\nid,limit,age,y\n", {"skip_rows": 1}), ("id,30,20,10,y\n", {"header": True})],
)
def test_read_finds_header_by_label_name(tmp_path, first_rows, expected_inferred):
    names = first_rows.splitlines()[-1].split(",")
    content = first_rows + "".join(",".join([str(index)] * len(names)) + "\n" for index in range(9))
    rows, inferred = read_with_inferred(write_input_file(tmp_path, content), label_column="y")
    assert [row["y"] for row in rows] == list(range(9))
    assert inferred == expected_inferred


def test_read_keeps_all_rows_and_values_of_clean_file_despite_inferred_options(tmp_path):
    inferred = {
        "skip_rows": 2,
        "no_header": True,
        "decimal": ",",
        "thousands": ".",
        "date_format": "%d/%m/%Y",
        "case": "fold",
    }
    assert read_with_inferred(write_input_file(tmp_path, HEADER + format_rows()), {"inferred": inferred}) == (ROWS, {})


@pytest.mark.parametrize(
    ("inferred", "content", "expected_row"),
    [
        ({"decimal": ",", "thousands": None}, "a;b\n1,234;x", {"a": 1.234, "b": "x"}),
        ({"decimal": ".", "thousands": ","}, "a;b\n1,234;x", {"a": 1234, "b": "x"}),
        ({"date_format": "%d/%m/%Y"}, "a;b\n03/04/2030;x", {"a": datetime.date(2030, 4, 3), "b": "x"}),
        ({"date_format": "%d/%m/%Y"}, "a;b\n03/14/2030;x", {"a": datetime.date(2030, 3, 14), "b": "x"}),
        ({"no_header": True}, "p;q", {"c1": "p", "c2": "q"}),
        ({"no_header": True}, "c1;c2\np;q", {"c1": "p", "c2": "q"}),
    ],
)
def test_read_settles_only_ambiguity_by_inferred_options(tmp_path, inferred, content, expected_row):
    assert read_with_inferred(write_input_file(tmp_path, content), {"inferred": inferred})[0] == [expected_row]


def test_read_rejects_three_decimals_after_table_with_period_as_thousands_separator(tmp_path):
    stored_options = {"inferred": {"decimal": ",", "thousands": "."}}
    path = write_input_file(tmp_path, "a;b\n1.250;x\n")
    assert "ambiguous" in capture_input_error(read_with_inferred, path, stored_options)


def test_update_and_predict_read_clean_and_unclean_files_after_inferred_options(tmp_path):
    rows = [row | {"y": "high" if row["id"] >= 12 else "low"} for row in ROWS]
    style = {"format_amount": NUMBER_STYLES[",", None], "date_format": "%d/%m/%Y"}
    training_path = write_input_file(tmp_path, "Report\n" + HEADER + format_rows(rows, **style))
    state_path = tmp_path / "state"
    result = sparkred.rules(training_path, label="y", id="id", state=state_path, attributes="amount,joined", threads=1)
    assert result.read_options == {
        "inferred": {"skip_rows": 1, "decimal": ",", "thousands": None, "date_format": "%d/%m/%Y"}
    }
    clean_path = write_input_file(tmp_path, HEADER + format_rows(rows), "clean.csv")
    ambiguous_path = write_input_file(tmp_path, "A\nB\n" + HEADER + format_rows(rows[:2], **style), "ambiguous.csv")
    for path, expected_rows in [(clean_path, rows), (ambiguous_path, rows[:2])]:
        predicted = sparkred.predict(path, result, threads=1)
        assert predicted["prediction"].to_pylist() == [row["y"] for row in expected_rows]
        sparkred.update(state_path, add=path, threads=1)
        stored_rows = read_live_rows(state_path).values()
        assert [(row["amount"], row["joined"]) for row in stored_rows] == [
            (row["amount"], row["joined"]) for row in rows
        ]


def test_predict_overrides_stored_decimal_comma_with_explicit_period(tmp_path):
    rows = [row | {"y": "high" if row["id"] >= 12 else "low"} for row in ROWS]
    training_path = write_input_file(tmp_path, HEADER + format_rows(rows, NUMBER_STYLES[",", None]))
    result = sparkred.rules(training_path, label="y", attributes="amount", decimal=",", threads=1)
    clean_path = write_input_file(tmp_path, HEADER + format_rows(rows), "clean.csv")
    predicted = sparkred.predict(clean_path, result, decimal=".", threads=1)
    assert predicted["prediction"].to_pylist() == [row["y"] for row in rows]


def test_predict_inherits_encoding_but_never_garbles_utf8_file(tmp_path):
    content = HEADER + format_rows()
    cp1252_path = write_input_file(tmp_path, content.encode("cp1252"))
    result = sparkred.rules(cp1252_path, label="y", attributes="city", encoding="cp1252", threads=1)
    utf8_path = write_input_file(tmp_path, content, "utf8.csv")
    assert "valid UTF-8" in capture_input_error(sparkred.predict, utf8_path, result, threads=1)
    marked_path = write_input_file(tmp_path, content.encode("utf-8-sig"), "marked.csv")
    for path, options in [(cp1252_path, {}), (marked_path, {}), (utf8_path, {"encoding": "utf-8"})]:
        predicted = sparkred.predict(path, result, threads=1, **options)
        assert predicted["prediction"].to_pylist() == [row["y"] for row in ROWS]
    assert sparkred.predict(utf8_path, result, encoding="cp1252", threads=1)["city"][1].as_py() == "ZÃ¼rich"


def test_update_inherits_encoding_of_release_0_2_0_state_but_never_garbles_utf8_file(tmp_path):
    """Release 0.2.0 created the state from `1,Zürich,stay` and `2,Porto,leave`, with `encoding="cp1252"`."""
    state_path = shutil.copytree(PROJECT_ROOT / "tests/fixtures/release-0.2.0/cp1252-state", tmp_path / "state")

    def add_row(row_id, file_encoding, **options):
        path = write_input_file(tmp_path, f"id,city,y\n{row_id},Zürich,stay\n".encode(file_encoding))
        sparkred.update(state_path, add=path, threads=1, **options)

    add_row(3, "cp1252")
    add_row(4, "utf-8-sig")
    assert "valid UTF-8" in capture_input_error(add_row, 5, "utf-8")
    add_row(6, "utf-8", encoding="utf-8")
    add_row(7, "utf-8", encoding="cp1252")
    cities = {row_id: row["city"] for row_id, row in read_live_rows(state_path).items()}
    assert cities == {1: "Zürich", 2: "Porto", 3: "Zürich", 4: "Zürich", 6: "Zürich", 7: "ZÃ¼rich"}


@pytest.mark.parametrize(
    ("fields", "options"),
    [
        (["1", "na", "3", "4"], {"missing": ["na"]}),
        (["1.5", " ", "3", "4"], {}),
        (["1.5", "#DIV/0!", "?", "4"], {}),
        (["1.234,5", "2", "3", "4"], {}),
        (["1.5 kg", "2 kg", "3 kg", "4 kg"], {}),
        (["13/01/2030", "01/02/2030"], {}),
        (["2030-01-13", "2030-02-01"], {}),
        (["Yes", " Yes", "yes", "?", "No"], {}),
    ],
)
def test_read_returns_same_values_for_path_and_its_pandas_dataframe(tmp_path, fields, options):
    path = write_input_file(tmp_path, "x;y\n" + "".join(f"{field};a\n" for field in fields))
    assert read_table(pd.read_csv(path, sep=";"), **options) == read_table(path, **options)


def test_read_keeps_strings_that_pandas_read_csv_would_have_converted():
    columns = {"region": ["NA", "EU", ""], "code": ["1", "2", "3"], "genotype": ["Aa", "aa", "AA"]}
    assert read_table(pd.DataFrame(columns)).to_pydict() == columns


def test_read_applies_null_tokens_of_first_dataframe_to_later_typed_table():
    _, inferred = read_with_inferred(pd.DataFrame({"x": ["a", "?"]}))
    assert read_with_inferred(pa.table({"x": ["?", "b"]}), {"inferred": inferred})[0] == [{"x": None}, {"x": "b"}]


@pytest.mark.parametrize(
    ("content", "options"),
    [
        ("column;cost\ncoût;2,50\n*;1,25\n", {}),
        ("column;cost\ncoût;2,500\n*;1,250\n", {"decimal": ","}),
        ("column,cost\ncoût,$2.50\n*,$1.25\n", {}),
        ("Price list,\n,\ncolumn,cost\ncoût,2.5\n*,1.25\n", {}),
        ("column,cost\ncoût,2.5\n*,1.25\n", {"encoding": "cp1252"}),
    ],
)
def test_reducts_reads_costs_file_like_any_table(tmp_path, content, options):
    encoding = options.get("encoding", "utf-8")
    data_path = write_input_file(tmp_path, "coût,b,y\np,r,yes\nq,s,no\n".encode(encoding))
    costs_path = write_input_file(tmp_path, content.encode(encoding), "costs.csv")
    result = sparkred.reducts(data_path, costs_path, label="y", threads=1, **options)
    assert (result.reducts, result.costs) == ([["b"], ["coût"]], [1.25, 2.5])


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ('[reduce]\ndata = "t.csv"\n', "section [reduce]"),
        ('data = "C:\\Users\\kim\\t.csv"\n', "single quotes"),
        ("data = t.csv\n", "'data = t.csv'"),
        ('data = "é"'.encode("cp1252"), "not UTF-8"),
    ],
)
def test_parse_command_line_names_cause_of_invalid_config(tmp_path, content, cause):
    path = write_input_file(tmp_path, content, "config.toml")
    assert cause in capture_input_error(parse_command_line, ["reduce", "--config", str(path)])


def test_parse_command_line_reads_utf16_config_with_costs_section(tmp_path):
    path = write_input_file(tmp_path, 'data = "é.csv"\r\n[costs]\r\na = 2\r\n'.encode("utf-16"), "config.toml")
    assert parse_command_line(["reducts", "--config", str(path)]) == ("reducts", {"data": "é.csv", "costs": {"a": 2}})


def test_typed_table_accepts_explicit_utf8_and_decimal_point():
    result = sparkred.describe({"amount": [1.5, 2.5, 3.5]}, encoding="utf-8", decimal=".")
    assert result.rows == 3


def test_rules_with_result_rejects_utf8_file_under_inherited_encoding(tmp_path):
    content = HEADER + format_rows()
    cp1252_path = write_input_file(tmp_path, content.encode("cp1252"))
    result = sparkred.reduce(cp1252_path, label="y", keep="city", encoding="cp1252", threads=1)

    utf8_path = write_input_file(tmp_path, content, "utf8.csv")

    assert "valid UTF-8" in capture_input_error(sparkred.rules, utf8_path, result=result, threads=1)
    assert sparkred.rules(cp1252_path, result=result, threads=1).read_options == {"encoding": "cp1252"}
