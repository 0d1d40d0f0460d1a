"""The table that has one row for each input column, in Python, JSON and CSV."""

import codecs
import csv
import dataclasses
import json

import numpy as np
import pandas as pd
import pytest
from report_support import write_and_parse_report
from table_support import PROJECT_ROOT

import sparkred
from sparkred.cli.main import run_cli

FIXTURE_DIRECTORY = PROJECT_ROOT / "tests" / "fixtures"
COLUMN_KEYS = "column decision kind reason rank score gain cost group paid suspect suspect_reason"
ROLE_OPTIONS = {"label": "y", "id": "id", "ignore": "note"}
COSTS = {"strong": (20, "panel"), "flat": (20, "panel"), "noise": 3, "twin": 500, "weak": 1}


def make_table(row_count=300):
    """Return a table whose label `y` depends mainly on `strong`, which `twin` copies, and a little on `weak`."""
    rng = np.random.default_rng(0)
    table = pd.DataFrame({name: rng.integers(4, size=row_count) for name in ("strong", "weak", "noise", "note")})
    return table.assign(
        id=range(row_count),
        serial=[f"s{index}" for index in range(row_count)],
        twin=table.strong,
        flat="x",
        y=2 * table.strong + table.weak + rng.normal(size=row_count) > 4.5,
    )


def index_by_column(result):
    return {entry.column: entry for entry in result.columns}


def read_csv_rows(path):
    with open(path, encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


@pytest.fixture(scope="module")
def selection():
    return sparkred.select(make_table(), **ROLE_OPTIONS)


@pytest.mark.parametrize("method", ["select", "informed", "widar", "neighborhood"])
def test_columns_has_one_row_with_decision_and_reason_for_each_input_column(method):
    table = make_table()
    fit_options = {} if method == "select" else {"method": method}
    result = (sparkred.select if method == "select" else sparkred.reduce)(table, **ROLE_OPTIONS, **fit_options)
    entries = index_by_column(result)

    assert sorted(entry.column for entry in result.columns) == sorted(table.columns)
    assert {name for name, entry in entries.items() if entry.decision == "keep"} == {*result.chosen, "id", "y"}
    assert [entries[name].rank for name in result.chosen] == list(range(1, len(result.chosen) + 1))
    assert [entries[name].reason for name in result.chosen] == [result.reasons[name] for name in result.chosen]
    expected_kinds = {"y": "role", "id": "role", "note": "excluded", "serial": "identifier", "flat": "constant"}
    assert {name: entries[name].kind for name in expected_kinds} == expected_kinds
    assert entries["twin"].reason == "a copy of strong"


def test_columns_keeps_composite_id_group_and_weight_columns():
    table = make_table().assign(shop=lambda frame: frame.id % 30, mass=1.5)
    result = sparkred.select(table, label="y", id="id,serial", group="shop", weight="mass")
    assert {entry.column for entry in result.columns if entry.kind == "role"} == {"y", "id", "serial", "shop", "mass"}


def test_columns_score_approximates_explained_variance_and_orders_dropped_columns(selection):
    table = make_table()
    entries = index_by_column(selection)
    for name in ("strong", "weak", "noise", "twin", "flat"):
        explained_fraction = table.groupby(name).y.transform("mean").var() / table.y.var()
        assert entries[name].score == pytest.approx(explained_fraction, abs=0.06)
    assert [(entry.rank, entry.column) for entry in selection.columns[:3]] == [(1, "strong"), (2, "weak"), (3, "twin")]
    assert entries["weak"].gain == selection.steps[1].gain


def test_columns_does_not_depend_on_row_or_column_order(selection):
    assert sparkred.select(make_table().iloc[::-1, ::-1], **ROLE_OPTIONS).columns == selection.columns


def test_columns_marks_suspect_with_its_reason():
    result = sparkred.select(make_table().assign(leak=lambda frame: frame.y), **ROLE_OPTIONS)
    assert {entry.column: entry.suspect_reason for entry in result.columns if entry.suspect} == result.suspects
    assert "leak" in result.suspects


def test_columns_marks_dropped_member_of_kept_group_as_paid():
    entries = index_by_column(sparkred.reduce(make_table(), **ROLE_OPTIONS, costs=COSTS))
    actual = {name: (entry.decision, entry.cost, entry.group, entry.paid) for name, entry in entries.items()}
    assert actual["strong"] == ("keep", 20, "panel", True)
    assert actual["flat"] == ("drop", 20, "panel", True)
    assert actual["twin"] == ("drop", 500, None, False)
    assert actual["y"] == ("keep", None, None, None)


def test_columns_gives_cost_as_reason_for_predictor_over_budget():
    entry = index_by_column(sparkred.select(make_table(), **ROLE_OPTIONS, costs=COSTS, budget=5))["strong"]
    assert (entry.decision, entry.kind) == ("drop", "cost")


def test_columns_is_identical_in_json_and_pandas(selection):
    rows = json.loads(selection.to_json())["columns"]
    assert rows == [dataclasses.asdict(entry) for entry in selection.columns]
    assert list(rows[0]) == COLUMN_KEYS.split()
    pd.testing.assert_frame_equal(selection.to_pandas("columns"), pd.DataFrame(rows))


@pytest.mark.parametrize("field", ["colums", "selected", "rows"])
def test_to_pandas_rejects_field_that_is_not_a_list_of_records(selection, field):
    with pytest.raises(sparkred.InputError, match=f"no list of records named '{field}'"):
        selection.to_pandas(field)


def test_report_counts_all_columns_but_lists_at_most_max_column_rows(selection, tmp_path, monkeypatch):
    monkeypatch.setattr("sparkred.reporting.page.MAX_COLUMN_ROWS", 3)
    text = write_and_parse_report(tmp_path, selection)["columns"]
    assert "All 9 columns Keep 4 and drop 5" in text
    assert "Only the first 3 are listed" in text
    assert set(text.split()) & {"weak", "twin", "noise", "flat"} == {"weak", "twin"}


@pytest.mark.parametrize("fit", [sparkred.reduce, sparkred.select])
def test_columns_of_state_follows_updates_and_is_not_in_manifest(fit, tmp_path):
    table = make_table()
    result = fit(table, **ROLE_OPTIONS, state=tmp_path)
    assert sparkred.load(tmp_path).columns == result.columns

    sparkred.update(tmp_path, retire="twin", rename="weak=minor")
    entries = index_by_column(sparkred.load(tmp_path))
    assert set(entries) == {*table.columns, "minor"} - {"weak", "twin"}
    assert entries["minor"].score > 0
    for path in tmp_path.glob("manifests/*.json"):
        assert "columns" not in json.loads(path.read_text())["summary"]["result"]


@pytest.mark.parametrize("command_name", ["reduce", "select"])
def test_report_writes_csv_for_result_of_release_0_2_0(command_name, tmp_path):
    directory = FIXTURE_DIRECTORY / "release-0.2.0"
    result_path = directory / "results" / f"{command_name}.json"
    assert run_cli(["report", str(result_path), "--output", str(tmp_path / "columns.csv")]) == 0
    rows = read_csv_rows(tmp_path / "columns.csv")
    assert sorted(row["column"] for row in rows) == sorted(pd.read_csv(directory / "batch-0.csv").columns)
    assert [row["column"] for row in rows if row["kind"] == "selected"] == sparkred.load(result_path).chosen
    assert (tmp_path / "columns.csv").read_text().startswith(COLUMN_KEYS.replace(" ", ","))


def test_report_keeps_column_and_group_names_as_text_in_csv_and_html(tmp_path):
    formula_names = ["=cmd()", "@SUM(A1)", "-2+3"]
    text_names = ["<script>a()</script>", 'a,"b";=c\nd', "客户年龄"]
    table = pd.DataFrame(np.eye(7, 6), columns=formula_names + text_names)
    result = sparkred.reduce(table, unlabelled=True, costs={"*": (1, "=<img src=x>")})

    sparkred.report(result, tmp_path / "columns.csv")
    rows = read_csv_rows(tmp_path / "columns.csv")
    assert {row["column"] for row in rows} == {*text_names, *(f"'{name}" for name in formula_names)}
    assert {row["group"] for row in rows} == {"'=<img src=x>"}
    assert (tmp_path / "columns.csv").read_bytes().startswith(codecs.BOM_UTF8)

    report = write_and_parse_report(tmp_path, result)
    assert report.tag_names.isdisjoint({"script", "img"})
    assert all(text in report["columns"] for text in (text_names[0], "=<img src=x>"))


@pytest.mark.parametrize(
    ("command_name", "options", "message"),
    [("rules", {}, "RulesResult has no table of columns"), ("select", {"title": "t"}, "title does not apply")],
)
def test_report_rejects_invalid_csv_request_and_writes_no_file(command_name, options, message, tmp_path):
    result_path = FIXTURE_DIRECTORY / "release-0.2.0" / "results" / f"{command_name}.json"
    with pytest.raises(sparkred.InputError, match=message):
        sparkred.report(result_path, tmp_path / "columns.csv", **options)
    assert list(tmp_path.iterdir()) == []
