"""Reading Parquet, ORC, Arrow, JSON, Excel and ARFF files, and published sample data sets."""

import json
from datetime import date, datetime

import openpyxl
import pyarrow as pa
import pyarrow.feather
import pyarrow.orc
import pyarrow.parquet as pq
import pytest
from reader_support import capture_read_error, read_table, use_small_chunks, use_small_partitions, write_input_file
from table_support import EXAMPLES_DIRECTORY

from sparkred.engine.local import ThreadEngine
from sparkred.errors import InputError
from sparkred.io.dataset import collect_table
from sparkred.io.reader import open_dataset, open_for_copy
from sparkred.options.read import ReadOptions

TABLE = pa.table(
    {
        "n": range(100),
        "a.b `c`": [None if index % 7 == 0 else f"w{index % 3}" for index in range(100)],
        "色泽": [date(2024, 1, 1 + index % 28) for index in range(100)],
        "nested": [[index] for index in range(100)],
    }
)
WRITERS = {"parquet": pq.write_table, "orc": pyarrow.orc.write_table, "feather": pyarrow.feather.write_feather}


@pytest.mark.parametrize("suffix", WRITERS)
def test_read_columnar_file_handles_complete_suffixless_truncated_and_empty_files(tmp_path, suffix):
    write_file = WRITERS[suffix]
    path = tmp_path / f"t.{suffix}"
    write_file(TABLE, path)
    assert read_table(path).to_pydict() == TABLE.to_pydict()

    content = path.read_bytes()
    suffixless_path = write_input_file(tmp_path, content, "no-suffix")
    assert read_table(suffixless_path).num_rows == 100

    truncated_path = write_input_file(tmp_path, content[:-20], path.name)
    assert "corrupt" in capture_read_error(truncated_path)

    write_file(TABLE.slice(0, 0), path)
    assert read_table(path).shape == (0, 4)


@pytest.mark.parametrize("row_group_size", [3, 100])
def test_open_dataset_limits_partition_size_for_any_parquet_row_group_size(tmp_path, monkeypatch, row_group_size):
    use_small_partitions(monkeypatch, 4 * 30)  # 4 columns, 30 rows
    pq.write_table(TABLE, tmp_path / "t.parquet", row_group_size=row_group_size)
    with ThreadEngine(2, memory_bytes=1000) as engine:
        dataset = open_dataset(tmp_path / "t.parquet", ReadOptions(), engine)
        assert [partition.row_count for partition in dataset.partitions] == [30, 30, 30, 10]
        string_column = dataset.partitions[0].read(["a.b `c`"])[0]
        assert pa.types.is_dictionary(string_column.type)
        assert collect_table(dataset, ["色泽", "a.b `c`"]) == TABLE.select(["色泽", "a.b `c`"])


def test_open_dataset_adds_columns_from_hive_partition_directories(tmp_path, engine):
    tables_by_directory = {
        "year=2023/town=New%20York": pa.table({"n": pa.array([1], pa.int32()), "w": ["x"]}),
        "year=2024/town=__HIVE_DEFAULT_PARTITION__": pa.table({"W": pa.nulls(1), "n": [2.5]}),
    }
    for directory, file_table in tables_by_directory.items():
        (tmp_path / directory).mkdir(parents=True)
        pq.write_table(file_table, tmp_path / directory / "part.parquet")
    (partition,) = open_dataset(tmp_path, ReadOptions(), engine).partitions
    (table,) = engine.map_tasks(lambda task_partition: task_partition.read(["town", "year", "n", "w"]), [partition])
    assert table.to_pydict() == {"town": ["New York", None], "year": [2023, 2024], "n": [1, 2.5], "w": ["x", None]}
    assert partition.read(["year"]).num_rows == partition.read([]).num_rows == 2


def test_read_rejects_directory_that_is_not_one_consistent_table(tmp_path):
    assert "no data files" in capture_read_error(tmp_path)
    assert "no file or directory" in capture_read_error(tmp_path / "absent.csv")

    pq.write_table(pa.table({"n": [1]}), tmp_path / "a.parquet")
    write_input_file(tmp_path, "n\n2\n", "c.csv")
    assert "several formats" in capture_read_error(tmp_path)
    assert read_table(tmp_path, format="csv").to_pydict() == {"n": [2]}

    pq.write_table(pa.table({"n": ["x"]}), tmp_path / "b.parquet")
    assert "'n' is string in" in capture_read_error(tmp_path, format="parquet")
    assert "--master" in capture_read_error(tmp_path, format="avro")

    write_input_file(tmp_path, "{}", "_delta_log/0.json")
    assert "Delta table" in capture_read_error(tmp_path)


def test_partition_read_raises_input_error_when_file_was_deleted(tmp_path):
    path = tmp_path / "t [1].parquet"
    pq.write_table(TABLE, path)
    with ThreadEngine(1) as engine:
        dataset = open_dataset(path, ReadOptions(), engine)
        path.unlink()
        with pytest.raises(InputError, match="Cannot open"):
            dataset.partitions[0].read(["n"])


JSON_RECORDS = [
    {"n": 1, "w": "x", "day": "2024-01-02", "ok": True, "key": 1, "tags": [1]},
    {"w": " ? ", "n": 2.5, "ok": False, "key": 2**70, "tags": {"a": "b"}},
    {"n": "NA", "w": "007", "day": None, "key": 3, "late": "2024-01-02T03:00:00"},
]


@pytest.mark.parametrize("chunk_bytes", [16, 1 << 20])
@pytest.mark.parametrize(
    "content",
    ["\r\n\n".join(map(json.dumps, JSON_RECORDS)), json.dumps(JSON_RECORDS, indent=1)],
    ids=["lines", "array"],
)
def test_read_json_infers_column_types_from_heterogeneous_records(tmp_path, monkeypatch, content, chunk_bytes):
    use_small_chunks(monkeypatch, chunk_bytes)
    path = write_input_file(tmp_path, content, "t.json")
    assert read_table(path).to_pydict() == {
        "n": [1, 2.5, None],
        "w": ["x", None, "007"],
        "day": [date(2024, 1, 2), None, None],
        "ok": [True, False, None],
        "key": ["1", str(2**70), "3"],
        "tags": [b"[1]", b'{"a": "b"}', None],
        "late": [None, None, datetime(2024, 1, 2, 3)],
    }


@pytest.mark.parametrize(
    ("last_line", "expected_message"),
    [('{"n": "oops"}', "row 41 of"), ('{"n": 1', "Line 41 of"), ("5", "not a JSON object")],
)
def test_read_jsonl_reports_invalid_line_in_later_chunk(tmp_path, monkeypatch, last_line, expected_message):
    use_small_chunks(monkeypatch)
    path = write_input_file(tmp_path, '{"n": 1}\n' * 40 + last_line, "t.jsonl")
    assert expected_message in capture_read_error(path)


def write_workbook(directory, **rows_by_sheet):
    """Write an Excel file with an empty first sheet and one sheet for each keyword, and return its path."""
    workbook = openpyxl.Workbook()
    for sheet_name, rows in rows_by_sheet.items():
        sheet = workbook.create_sheet(sheet_name)
        for row in rows:
            sheet.append(row)
    path = directory / "t.xlsx"
    workbook.save(path)
    return path


def test_read_excel_requires_sheet_option_skips_title_and_rejects_corrupt_file(tmp_path):
    rows = [
        ["Report"],
        [],
        [None, "n", "x", "code", "day", "ok"],
        ["r1", 1, 1.5, "007", datetime(2024, 1, 2), True],
        [],
        ["r2", None, "N/A", 12, datetime(2024, 1, 2, 3), False],
    ]
    path = write_workbook(tmp_path, Notes=[["hello"]], Data=rows)
    assert "'Notes', 'Data'. Choose one with --sheet" in capture_read_error(path)
    assert "no such sheet" in capture_read_error(path, sheet="Date")
    assert read_table(path, sheet="data") == read_table(path, sheet=3, skip_rows=2)
    assert read_table(path, sheet=3, skip_rows=2).to_pydict() == {
        "row_names": ["r1", "r2"],
        "n": [1, None],
        "x": [1.5, None],
        "code": ["007", "12"],
        "day": [datetime(2024, 1, 2), datetime(2024, 1, 2, 3)],
        "ok": [True, False],
    }
    corrupt_path = write_input_file(tmp_path, "a,b\n1,2\n", "t.xlsx")
    assert "corrupt" in capture_read_error(corrupt_path)


def test_read_excel_repeats_value_of_merged_cell_in_each_row(tmp_path):
    path = write_workbook(tmp_path, Data=[["n", "class"], [1, "yes"], [2], [3]])
    workbook = openpyxl.load_workbook(path)
    workbook["Data"].merge_cells("B2:B3")
    workbook.save(path)
    assert read_table(path)["class"].to_pylist() == ["yes", "yes", None]


ARFF_HEADER = """% a comment
@RELATION r
@ATTRIBUTE 'my size'\tREAL
@attribute grade{1, 2, NA}
@attribute note string
@attribute day date "dd.MM.yyyy"
@DATA
"""


def test_read_arff_parses_dense_and_sparse_rows(tmp_path):
    rows = "007, 2, 'it\\'s, 5%', 31.01.2024 % why\n% skipped\n\n?,NA,x,?\n{2 'a b'}\n{0 1.5, 1 2}\n"
    path = write_input_file(tmp_path, ARFF_HEADER + rows, "t.arff")
    with ThreadEngine(1) as engine:
        dataset = open_dataset(path, ReadOptions(), engine)
        assert dataset.declared_types == {"my size": "numeric", "grade": "categorical"}
        assert collect_table(dataset, dataset.schema.names).to_pydict() == {
            "my size": [7, None, 0, 1.5],
            "grade": ["2", "NA", "1", "2"],
            "note": ["it's, 5%", "x", "a b", None],
            "day": [datetime(2024, 1, 31), None, None, None],
        }


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        (ARFF_HEADER + "1,2,x\n", "Line 8 of"),
        (ARFF_HEADER + "big,2,x,?\n", "'big'"),
        (ARFF_HEADER + "1,2,x,?,{5}\n", "weight"),
        (ARFF_HEADER + "{9 1}\n", "index below 4"),
        ("@relation r\n@attribute bag relational\n", "Line 2 of"),
        ("a,b\n1,2\n", "--format csv"),
    ],
)
def test_read_arff_reports_cause_for_malformed_file(tmp_path, content, expected_message):
    assert expected_message in capture_read_error(write_input_file(tmp_path, content, "t.arff"))


def test_read_keel_parses_attributes_and_null_token(tmp_path):
    content = (
        "@relation r\n@attribute x real[0.0, 9.0]\n@attribute y {a, b}\n@inputs x\n@outputs y\n@data\n1.5, a\n<null>, b"
    )
    path = write_input_file(tmp_path, content, "t.dat")
    assert read_table(path).to_pydict() == {"x": [1.5, None], "y": ["a", "b"]}


@pytest.mark.parametrize(("file_name", "expected_shape"), [("widar.csv", (7, 6)), ("repruning.csv", (8, 6))])
def test_read_example_file_returns_expected_shape(file_name, expected_shape):
    assert read_table(EXAMPLES_DIRECTORY / file_name).shape == expected_shape


@pytest.mark.parametrize(
    ("file_name", "expected_shape", "required_options"),
    [
        ("adult-test-head.csv", (2436, 15), {}),
        ("bands.data", (540, 40), {}),
        ("house-votes-84.data", (435, 17), {}),
        ("horse-colic.data", (300, 28), {}),
        ("bank-additional.csv", (4119, 21), {}),
        ("Maternal Health Risk Data Set.csv", (1014, 7), {}),
        ("Heart.csv", (303, 15), {}),
        ("Default.xlsx", (10000, 5), {}),
        ("USA_cars_datasets.csv", (2499, 13), {}),
        ("watermelon3-gbk.csv", (17, 9), {"encoding": "gbk"}),
        ("soybean.arff", (683, 36), {}),
        ("medical-train.arff", (333, 1494), {}),
        ("automobile.dat", (159, 26), {}),
    ],
)
def test_read_public_sample_needs_only_options_that_errors_suggest(
    shared_directory, file_name, expected_shape, required_options
):
    path = shared_directory / "samples" / file_name
    applied_options = {}
    for option_name, value in required_options.items():
        flag = "--" + option_name.replace("_", "-")
        assert flag in capture_read_error(path, **applied_options)
        applied_options[option_name] = value
    assert read_table(path, **applied_options).shape == expected_shape


def test_read_csv_matches_csv_spectrum_reference_results(shared_directory):
    """csv-spectrum is a public suite of CSV edge cases, each with its expected rows in a JSON file."""
    suite_directory = shared_directory / "samples" / "csv-spectrum"
    paths = sorted(suite_directory.glob("csvs/*.csv"))
    assert paths
    for path in paths:
        expected_rows = json.loads((suite_directory / "json" / f"{path.stem}.json").read_text("utf-8"))
        with ThreadEngine(1) as engine:
            raw_dataset = open_for_copy(path, ReadOptions(), engine, verbatim=True)
            assert collect_table(raw_dataset, raw_dataset.schema.names).to_pylist() == expected_rows
        typed_rows_as_text = [
            {column: "" if value is None else str(value) for column, value in row.items()}
            for row in read_table(path).to_pylist()
        ]
        assert typed_rows_as_text == expected_rows
