"""Reading delimited text: delimiters, encodings, compression, headers, quoting, and parsing in chunks."""

import bz2
import csv
import gzip
import io
import lzma
import zipfile

import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from reader_support import capture_read_error, read_table, use_small_chunks, write_input_file

from sparkred.engine.local import ThreadEngine
from sparkred.io.dataset import SpilledPartition, collect_table
from sparkred.io.reader import open_dataset, open_for_copy
from sparkred.options.read import ReadOptions

CLEAN_CSV = "town,size,class\nZürich,1.5,yes\nBern,?,no\nZürich,-3,no\n"
EXPECTED_COLUMNS = {"town": ["Zürich", "Bern", "Zürich"], "size": [1.5, None, -3], "class": ["yes", "no", "no"]}
QUOTED_CSV = "".join('"' + line.replace(",", '","') + '"\n' for line in CLEAN_CSV.splitlines())
# Each of these texts represents the same table.
CSV_VARIANTS = {
    "clean": CLEAN_CSV,
    "semicolons": CLEAN_CSV.replace(",", ";"),
    "tabs": CLEAN_CSV.replace(",", "\t"),
    "pipes": CLEAN_CSV.replace(",", "|"),
    "spaces": CLEAN_CSV.replace(",", " "),
    "aligned": "  " + CLEAN_CSV.replace(",", "   ").replace("\n", " \n  "),
    "tabs and spaces": CLEAN_CSV.replace(",", " \t", 3).replace(",", " "),
    "byte-order mark": "\ufeff" + CLEAN_CSV,
    "CRLF": CLEAN_CSV.replace("\n", "\r\n"),
    "CR": CLEAN_CSV.replace("\n", "\r"),
    "no final newline": CLEAN_CSV.rstrip(),
    "blank lines": "\n\n" + CLEAN_CSV.replace("\n", "\n\n") + "  \n",
    "blank rows": CLEAN_CSV.replace("\n", "\n,,\n , ,\n"),
    "padding": CLEAN_CSV.replace(",", " , "),
    "quotes": QUOTED_CSV,
    "padded quotes": QUOTED_CSV.replace(",", ", "),
    "trailing delimiter": CLEAN_CSV.replace("\n", ",\n"),
    "trailing delimiter in the header": CLEAN_CSV.replace("\n", ",\n", 1),
    "trailing delimiter in the rows": CLEAN_CSV.replace("\n", ",\n").replace(",\n", "\n", 1),
    "trailing delimiter in one row": CLEAN_CSV.replace("yes", "yes,"),
    "decomposed Unicode": CLEAN_CSV.replace("ü", "u\u0308", 1),
    "sep= line": "sep=;\n" + CLEAN_CSV.replace(",", ";"),
}


@pytest.mark.parametrize("variant", CSV_VARIANTS)
def test_read_csv_returns_same_table_for_every_formatting_variant(tmp_path, variant):
    path = write_input_file(tmp_path, CSV_VARIANTS[variant])
    assert read_table(path).to_pydict() == EXPECTED_COLUMNS


def compress_zip(content):
    """Return the bytes of a ZIP archive whose only member is a CSV file with `content`."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr("inner.csv", content)
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("file_name", "compress"),
    [("t.csv.gz", gzip.compress), ("t.csv.bz2", bz2.compress), ("T.CSV.XZ", lzma.compress), ("t.zip", compress_zip)],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_read_csv_decompresses_file_and_rejects_truncated_file(tmp_path, file_name, compress, encoding):
    compressed = compress(CLEAN_CSV.encode(encoding))
    path = write_input_file(tmp_path, compressed, file_name)
    assert read_table(path, encoding=encoding).to_pydict() == EXPECTED_COLUMNS
    truncated_path = write_input_file(tmp_path, compressed[: len(compressed) // 2], file_name)
    assert "corrupt" in capture_read_error(truncated_path, encoding=encoding)


@pytest.mark.parametrize("encoding", ["cp1252", "gbk", "utf-16-le"])
def test_read_csv_requires_encoding_option_for_non_utf8_file(tmp_path, encoding):
    path = write_input_file(tmp_path, CLEAN_CSV.encode(encoding))
    assert "not UTF-8 text. Specify its encoding with --encoding" in capture_read_error(path)
    assert read_table(path, encoding=encoding).to_pydict() == EXPECTED_COLUMNS


def test_read_csv_rejects_invalid_utf8_byte_at_end_of_large_file(tmp_path):
    path = write_input_file(tmp_path, b"a,b\n" + b"x,1\n" * 50_000 + b"\xfc,2\n")
    assert "--encoding" in capture_read_error(path)


@pytest.mark.parametrize("title", ["Sales report\n\n", "Sales report,,\n,,\n", "# made today\n# by me\n"])
def test_read_csv_skips_title_lines_above_header(tmp_path, title):
    path = write_input_file(tmp_path, title + CLEAN_CSV)
    assert read_table(path).to_pydict() == EXPECTED_COLUMNS
    assert read_table(path, skip_rows=2).to_pydict() == EXPECTED_COLUMNS


@pytest.mark.parametrize(
    "content",
    [
        "a,1.5,yes\nb,2,no\nb,7,no\n",
        "y,n,dem\nn,n,rep\ny,y,dem\n",
        "y,y,rare\n" + "y,n,rep\nn,y,rep\n" * 3,
    ],
)
def test_read_csv_generates_column_names_when_first_row_is_data(tmp_path, content):
    path = write_input_file(tmp_path, content)
    table = read_table(path)
    assert table == read_table(path, no_header=True)
    assert table.column_names == ["c1", "c2", "c3"]
    assert table.num_rows == content.count("\n")


@pytest.mark.parametrize(
    "content",
    [
        "a,b,c\np,q,p\nq,q,p\n",
        "a,b,class\na,b,yes\nb,a,no\na,b,no\nb,b,no\n",
        "0,1,2\n0.5,1.5,1\n2.5,0.1,0\n",
        "size,400,410\n1.5,0.2,0.3\n2.5,0.1,0.4\n",
        "a,b,c\n",
    ],
)
def test_read_csv_accepts_valid_header_that_resembles_data(tmp_path, content):
    table = read_table(write_input_file(tmp_path, content))
    header_line = content.split("\n")[0]
    assert table.column_names == header_line.split(",")
    assert table.num_rows == content.count("\n") - 1


def test_read_csv_accepts_numeric_column_names_with_header_option(tmp_path):
    path = write_input_file(tmp_path, "2020,2019\n5,6\n")
    assert "--header" in capture_read_error(path)
    assert read_table(path, header=True).to_pydict() == {"2020": [5], "2019": [6]}


@pytest.mark.parametrize("content", [",a,b\nr1,1,2\nr2,3,4\n", '"a" "b"\n"r1" 1 2\n"r2" 3 4\n'])
def test_read_csv_names_unnamed_first_column_row_names(tmp_path, content):
    table = read_table(write_input_file(tmp_path, content))
    assert table.to_pydict() == {"row_names": ["r1", "r2"], "a": [1, 3], "b": [2, 4]}


def test_read_csv_does_not_split_single_column_at_spaces(tmp_path):
    path = write_input_file(tmp_path, "town\nNew York\nLos Angeles\n")
    assert read_table(path).to_pydict() == {"town": ["New York", "Los Angeles"]}


def test_read_csv_keeps_row_of_null_tokens_and_skips_blank_row(tmp_path):
    path = write_input_file(tmp_path, "a,b\n1,2\n?,?\n,\n")
    assert read_table(path).to_pydict() == {"a": [1, None], "b": [2, None]}


@pytest.mark.parametrize(
    ("raw_field", "expected_value"),
    [('"a ""b"", c"', 'a "b", c'), ('"a \\"b\\", c"', 'a "b", c'), ('5" disk', '5" disk'), ('"a\r\nb"', "a\r\nb")],
)
def test_read_csv_parses_quotes_and_line_breaks_inside_field(tmp_path, raw_field, expected_value):
    path = write_input_file(tmp_path, f"text,n\n{raw_field},1\nx,2\n")
    assert read_table(path)["text"].to_pylist() == [expected_value, "x"]


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        ("a,b,c\nx,1,2\nx,1\nx,1,2\n", "Line 3 of"),
        ("a,b,c\nx,1,2\n\nx,1,2,3\nx,1,2\n", "Line 4 of"),
        ("a,b\nx,1,5\ny,2,5\n", "has 3 fields, but the table has 2 columns"),
        ('a,b\n1,x\n2,"y\n3,z\n', "never closed"),
        ('a,b\n"x,1\ny,2\n"z",3\n', "extends into other rows"),
        ('a,"b\n1,2\n', "never closed"),
        ("a,b,a\n1,2,3\n", "more than one column named 'a'"),
        ("a,b\nx,y\na,b\nz,y\n", "header is repeated in row 2 (line 3)"),
        ("town,n\nBern,1\nBasel,2\nTotal,3\n", "row of totals"),
        ("", "is empty"),
        ("\n \n", "is empty"),
    ],
)
def test_read_csv_reports_cause_for_malformed_file(tmp_path, content, expected_message):
    assert expected_message in capture_read_error(write_input_file(tmp_path, content))


def test_read_csv_directory_aligns_columns_by_name_and_rejects_different_columns(tmp_path):
    write_input_file(tmp_path, "a,b\n1,7\n", "day=1/one.csv")
    write_input_file(tmp_path, gzip.compress(b"B;A\n007;2.5\n"), "day=2/two.csv.gz")
    for ignored_name, content in [("_SUCCESS", "x"), (".one.csv.crc", "x"), ("empty.csv", "")]:
        write_input_file(tmp_path, content, ignored_name)
    assert read_table(tmp_path).to_pydict() == {"a": [1, 2.5], "b": ["7", "007"], "day": [1, 2]}
    assert read_table(f"{tmp_path}/*/*.csv").to_pydict() == {"a": [1], "b": [7], "day": [1]}
    write_input_file(tmp_path, "a,c\n1,2\n", "day=3/three.csv")
    assert "lacks 'b' and adds 'c'" in capture_read_error(tmp_path)


def build_multiline_csv(row_count=60):
    """Return CSV text that is hard to parse in chunks, with `row_count` rows and one final row.

    Only the final row determines the column types, and some quoted fields contain lines that resemble rows.
    """
    notes = ["plain", "two\nlines", "looks\n1,2,3,like a row\nbut is none"]
    rows = [[index, f"{index}.50", index % 3, notes[index % 3]] for index in range(row_count)]
    final_row = [0.5, "007", "?", "end"]
    buffer = io.StringIO()
    csv.writer(buffer).writerows([["n", "code", "k", "note"], *rows, final_row])
    return buffer.getvalue()


def test_read_csv_in_chunks_equals_single_chunk_read(tmp_path, monkeypatch, engine):
    path = write_input_file(tmp_path, build_multiline_csv())
    single_chunk_table = read_table(path, categorical_columns=["code"])
    assert single_chunk_table.schema.types == [pa.float64(), pa.string(), pa.int64(), pa.string()]
    assert single_chunk_table["code"][1].as_py() == "1.50"
    use_small_chunks(monkeypatch)
    assert read_table(path, engine, categorical_columns=["code"]) == single_chunk_table


def test_read_csv_reports_file_line_number_for_error_in_later_chunk(tmp_path, monkeypatch):
    use_small_chunks(monkeypatch)
    leading_lines = "a,b\n" + "x,1\n" * 100
    trailing_lines = "x,1\n" * 9
    short_row_path = write_input_file(tmp_path, leading_lines + "x\n" + trailing_lines)
    assert "Line 102 of" in capture_read_error(short_row_path)
    invalid_number_path = write_input_file(tmp_path, leading_lines + "x,oops\n" + trailing_lines)
    assert "row 101 (line 102)" in capture_read_error(invalid_number_path)


def test_open_dataset_spills_csv_rows_that_exceed_memory_budget(tmp_path, monkeypatch):
    use_small_chunks(monkeypatch)
    path = write_input_file(tmp_path, "a,b\n" + "".join(f"{index},{-index}\n" for index in range(200)))
    with ThreadEngine(2, memory_bytes=4000) as engine:
        dataset = open_dataset(path, ReadOptions(), engine)
        # Each partition of the dataset concatenates the `AlignedPartition` objects of several parsed chunks.
        chunk_partitions = [aligned.parent for partition in dataset.partitions for aligned in partition.partitions]
        assert any(isinstance(partition, SpilledPartition) for partition in chunk_partitions)
        assert collect_table(dataset, ["b"])["b"].to_pylist() == [-index for index in range(200)]


FIELD_STRATEGY = st.text(',;" \nx1é', max_size=6).map(lambda text: f"x{text}x")


@settings(max_examples=60)
@given(
    rows=st.lists(st.tuples(FIELD_STRATEGY, FIELD_STRATEGY, FIELD_STRATEGY), min_size=1, max_size=25),
    delimiter=st.sampled_from(",;\t"),
    chunk_bytes=st.integers(8, 200),
    is_compressed=st.booleans(),
)
def test_open_for_copy_preserves_csv_fields_for_any_chunk_size(
    tmp_path, monkeypatch, rows, delimiter, chunk_bytes, is_compressed
):
    use_small_chunks(monkeypatch, chunk_bytes)
    buffer = io.StringIO()
    csv.writer(buffer, delimiter=delimiter).writerows([("a", "b", "c"), *rows])
    content = buffer.getvalue().encode()
    if is_compressed:
        path = write_input_file(tmp_path, gzip.compress(content), "t.csv.gz")
    else:
        path = write_input_file(tmp_path, content)
    with ThreadEngine(2) as engine:
        dataset = open_for_copy(path, ReadOptions(), engine, verbatim=True)
        table = collect_table(dataset, ["a", "b", "c"])
    assert [tuple(row.values()) for row in table.to_pylist()] == rows
