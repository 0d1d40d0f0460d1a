"""Check that small text files, which are parsed together, keep their own rows, partition values and positions."""

import datetime
import json

import pytest
from pairs.test_partitioning import record_calls

from sparkred.engine.local import ThreadEngine
from sparkred.errors import InputError
from sparkred.io import dataset
from sparkred.io.reader import open_dataset
from sparkred.io.text import parse_tasks
from sparkred.options.read import ReadOptions


def read_rows(path, **options):
    with ThreadEngine(2) as engine:
        opened = open_dataset(path, ReadOptions(**options), engine)
        return dataset.collect_table(opened, opened.schema.names).to_pylist()


def write_rows(path, rows):
    path.parent.mkdir(exist_ok=True)
    if path.suffix == ".csv":
        lines = ["x,word", *(f"{row['x']},{row['word']}" for row in rows)]
    else:
        lines = [json.dumps(row) for row in rows]
    path.write_text("".join(f"{line}\n" for line in lines))


@pytest.mark.parametrize("suffix", ["csv", "jsonl"])
@pytest.mark.parametrize("max_partition_values", [14, 1000])
def test_small_files_are_parsed_once_and_keep_partition_values(tmp_path, monkeypatch, suffix, max_partition_values):
    monkeypatch.setattr(dataset, "MAX_VALUES_PER_PARTITION", max_partition_values)
    parse_calls = record_calls(monkeypatch, parse_tasks, "parse_column")
    expected_rows = []
    for day in range(11, 41):
        rows = [{"x": 100 * day + index, "word": "abc"[index]} for index in range(day % 4)]
        write_rows(tmp_path / f"day={day}" / f"part.{suffix}", rows)
        expected_rows += [row | {"day": day} for row in rows]

    assert read_rows(tmp_path) == expected_rows
    assert len(parse_calls) == 2


@pytest.mark.parametrize("max_partition_values", [14, 1000])
def test_error_in_small_file_cites_its_own_row(tmp_path, monkeypatch, max_partition_values):
    monkeypatch.setattr(dataset, "MAX_VALUES_PER_PARTITION", max_partition_values)
    for file_index in range(9):
        rows = [{"x": 20 * file_index + index + 0.5, "word": "a"} for index in range(20)]
        if file_index == 5:
            rows[2]["x"] = "oops"
        write_rows(tmp_path / f"part{file_index}.csv", rows)

    with pytest.raises(InputError, match=r"row 3 \(line 4\) of \S*part5.csv"):
        read_rows(tmp_path)


def test_small_files_may_have_different_date_formats(tmp_path):
    write_rows(tmp_path / "a.csv", [{"x": "2024-01-31", "word": "a"}])
    write_rows(tmp_path / "b.csv", [{"x": "29/02/2024", "word": "b"}])

    rows = read_rows(tmp_path, date_format="%d/%m/%Y")

    assert [row["x"] for row in rows] == [datetime.date(2024, 1, 31), datetime.date(2024, 2, 29)]
