"""A new value has the meaning that it had in the fitted table, or is rejected, in `predict`, `apply` and `update`."""

import json
import logging
import uuid
from datetime import UTC, date, datetime, timedelta

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pytest
from reader_support import capture_input_error, read_table, use_small_partitions, write_input_file
from state_support import read_all_files, read_live_rows

import sparkred
from sparkred.io.text import reader as text_reader

ROWS_PER_CATEGORY = 12
DAYS = [date(2030, 1, 1) + timedelta(days=offset) for offset in (0, 10, 20)]


def make_training_table(categories):
    """Return a table in which the category `categories[i]` of the column `a` has the class `ci`."""
    indices = list(range(len(categories))) * ROWS_PER_CATEGORY
    return pa.table(
        {"id": range(len(indices)), "a": [categories[index] for index in indices], "y": [f"c{i}" for i in indices]}
    )


def write_training_csv(directory, categories):
    path = directory / "train.csv"
    make_training_table(categories).to_pandas().to_csv(path, index=False)
    return path


def fit_certain_rules(data, **options):
    """Learn one rule for each category, so that an unseen category is predicted as None."""
    return sparkred.rules(data, label="y", id="id", certain=True, **options)


def list_predictions(data, result, **options):
    return pa.table(sparkred.predict(data, result, **options))["prediction"].to_pylist()


def write_new_csv(directory, values):
    return write_input_file(directory, "id,a,y\n" + "".join(f"{900 + i},{v},c0\n" for i, v in enumerate(values)))


MATCHING_CASES = [
    (["Yes", "No"], ["yes", "NO", " Yes "], ["Yes", "No", "Yes"]),
    (["Yes", "No"], [True, False], ["Yes", "No"]),
    (["Yes", "No"], ["y", "N"], ["Yes", "No"]),
    (["True", "False"], ["TRUE", "f", "1", "0"], ["True", "False", "True", "False"]),
    (["True", "False"], [1, 0], ["True", "False"]),
    (["t", "f"], [True, False], ["t", "f"]),
    (["t", "f"], ["True", "0"], ["t", "f"]),
    (["t", "f", "unknown"], [True, False], ["t", "f"]),
    (["007", "012", "100"], [7, 100], ["007", "100"]),
    (["007", "012", "100"], [7.0, 12.0], ["007", "012"]),
    (["007", "012", "100"], ["7", "012"], ["007", "012"]),
    (["007", "7", "x"], ["7", "007"], ["7", "007"]),
    ([">50K", "<=50K"], [">50K."], [">50K"]),
    (["Z\u00fcrich", "Bern"], ["Zu\u0308rich", "\uff22ern"], ["Z\u00fcrich", "Bern"]),
]


@pytest.mark.parametrize(("categories", "new_values", "expected_categories"), MATCHING_CASES, ids=str)
def test_predict_and_update_map_variant_to_fitted_category(tmp_path, categories, new_values, expected_categories):
    state_path = tmp_path / "state"
    result = fit_certain_rules(write_training_csv(tmp_path, categories), state=state_path, categorical="a")
    expected_classes = [f"c{categories.index(category)}" for category in expected_categories]
    new_ids = list(range(900, 900 + len(new_values)))
    batch = pa.table({"id": new_ids, "a": new_values, "y": expected_classes})
    assert list_predictions(batch, result) == expected_classes
    assert list_predictions(write_new_csv(tmp_path, new_values), json.loads(result.to_json())) == expected_classes
    sparkred.update(state_path, batch)
    stored_rows = read_live_rows(state_path)
    assert [stored_rows[row_id]["a"] for row_id in new_ids] == expected_categories


@pytest.mark.parametrize(
    ("categories", "new_value", "expected_message"),
    [
        (["Aa", "Bb"], "aa", "case='fold'"),
        (["007", "7", "x"], 7, "could be any of them"),
        (["007", "07", "x"], "7", "could be any of them"),
        (["yes", "no"], "1", "true or false"),
        (["red", "blue"], 1, "has integers there"),
        (["red", "blue"], True, "has booleans there"),
        (["EU", "AS"], "NA", "codes such as"),
    ],
    ids=str,
)
def test_predict_and_update_reject_ambiguous_value(tmp_path, categories, new_value, expected_message):
    state_path = tmp_path / "state"
    result = fit_certain_rules(write_training_csv(tmp_path, categories), state=state_path, categorical="a")
    batch = pa.table({"id": [900], "a": [new_value], "y": ["c0"]})
    assert expected_message in capture_input_error(sparkred.predict, batch, result)
    assert expected_message in capture_input_error(sparkred.update, state_path, batch)


@pytest.mark.parametrize(
    ("categories", "new_value"),
    [(["007", "100"], "0007"), (["007", "100"], 8), (["M", "F"], "0"), (["t", "f", "n", "y"], "1"), (["f", "x"], "n")],
    ids=str,
)
def test_predict_leaves_distinct_value_unseen(categories, new_value):
    assert list_predictions({"a": [new_value]}, fit_certain_rules(make_training_table(categories))) == [None]


@pytest.mark.parametrize(
    ("case", "expected_classes"), [("fold", ["c0", "c0", "c1", "c2"]), ("keep", ["c0", None, "c1", None])]
)
def test_predict_with_case_option_matches_capitalized_categories(tmp_path, case, expected_classes):
    result = fit_certain_rules(write_training_csv(tmp_path, ["Yes", "No", "Aa"]))
    assert list_predictions(write_new_csv(tmp_path, ["Yes", "yes", "No", "aa"]), result, case=case) == expected_classes


def test_predict_with_rules_fitted_under_case_fold_prefers_category_that_differs_only_in_case(tmp_path):
    result = fit_certain_rules(write_training_csv(tmp_path, ["A", "A.", "B"]), case="fold")
    assert list_predictions({"a": ["A", "A.", "b"]}, result) == ["c0", "c1", "c2"]


def test_predict_rejects_value_that_matches_two_fitted_variants():
    result = fit_certain_rules(make_training_table(["Polish", "polish"]))
    assert list_predictions({"a": ["polish", "Polish"]}, result) == ["c1", "c0"]
    assert "could be any of them" in capture_input_error(sparkred.predict, {"a": ["POLISH"]}, result)


def test_predict_reads_booleans_of_json_workbook_and_pandas_as_fitted_text(tmp_path):
    training_path = write_training_csv(tmp_path, ["True", "False"])
    result = fit_certain_rules(training_path)
    workbook = openpyxl.Workbook()
    for value in ("a", True, False):
        workbook.active.append([value])
    workbook.save(tmp_path / "new.xlsx")
    json_path = write_input_file(tmp_path, '{"a": true}\n{"a": false}\n', "new.jsonl")
    for data in (json_path, tmp_path / "new.xlsx", pd.read_csv(training_path).head(2)):
        sparkred.predict(data, result, output=tmp_path / "out.csv", overwrite=True)
        assert list(pd.read_csv(tmp_path / "out.csv")["prediction"]) == ["c0", "c1"]


def test_predict_and_update_parse_any_boolean_token_for_fitted_booleans(tmp_path):
    result = fit_certain_rules(make_training_table([True, False]), state=tmp_path / "state")
    assert list_predictions(write_new_csv(tmp_path, ["t", "No", "1", "?"]), result) == ["c0", "c1", "c0", None]
    assert "'maybe'" in capture_input_error(sparkred.predict, {"a": ["t", "maybe"]}, result)
    sparkred.update(tmp_path / "state", write_new_csv(tmp_path, ["t"]))
    assert read_live_rows(tmp_path / "state")[900]["a"] is True


@pytest.mark.parametrize("feed_name", ["feed.jsonl", "feed.csv"])
def test_update_with_feed_of_booleans_keeps_two_classes_of_psql_dump(tmp_path, feed_name):
    dump_path = write_input_file(tmp_path, "id,active,churned\n1,True,f\n2,False,t\n3,True,f\n", "dump.csv")
    sparkred.reduce(dump_path, id="id", label="churned", method="widar", state=tmp_path / "state")
    feeds = {
        "feed.jsonl": '{"id": 1, "active": true, "churned": false, "__op": "u"}\n',
        "feed.csv": "id,active,churned,__op\n1,1,0,u\n",
    }
    result = sparkred.update(tmp_path / "state", changes=write_input_file(tmp_path, feeds[feed_name], feed_name))
    assert (result.unchanged, result.replaced) == (1, 0)


def test_update_merges_new_case_variants_of_word_and_rejects_those_of_code(tmp_path):
    fit_certain_rules(make_training_table(["Paris", "Nice"]), state=tmp_path / "words")
    sparkred.update(tmp_path / "words", write_new_csv(tmp_path, ["lyon", "Lyon", "Lyon", "NICE"]))
    assert {row["a"] for row in read_live_rows(tmp_path / "words").values()} == {"Paris", "Nice", "Lyon"}
    fit_certain_rules(make_training_table(["Bb", "Cc"]), state=tmp_path / "codes")
    code_path = write_new_csv(tmp_path, ["Aa", "aa"])
    assert "case='keep'" in capture_input_error(sparkred.update, tmp_path / "codes", code_path)


@pytest.mark.parametrize("output_name", ["out.csv", "out.parquet"])
def test_predict_reads_numbers_in_inferred_format_of_training_file_or_of_new_file(tmp_path, output_name):
    training_lines = [f"{index};{['1,5', '1.200,5', '5.000,5'][index % 3]};c{index % 3}" for index in range(36)]
    result = fit_certain_rules(write_input_file(tmp_path, "\n".join(["id;a;y", *training_lines])))
    output_path = tmp_path / output_name
    for text, expected_classes in (("1.200\n5.000,5", ["c1", "c2"]), ("1.200\n1200.5", ["c0", "c1"])):
        sparkred.predict(
            write_input_file(tmp_path, f"a\n{text}\n"), result, output=output_path, overwrite=True, delimiter=";"
        )
        assert read_table(output_path, categorical_columns=["a"])["prediction"].to_pylist() == expected_classes
    ambiguous_path = write_input_file(tmp_path, "a\n1.200\n5.000\n")
    assert "ambiguous" in capture_input_error(
        sparkred.predict, ambiguous_path, result, output=output_path, overwrite=True
    )


@pytest.mark.parametrize("output_name", ["out.csv", "out.parquet"])
def test_predict_rejects_null_token_of_text_file_that_is_fitted_category(tmp_path, output_name):
    result = fit_certain_rules(make_training_table(["NA", "other"]))
    new_path = write_new_csv(tmp_path, ["NA"])
    assert "missing='a='" in capture_input_error(sparkred.predict, new_path, result, output=tmp_path / output_name)
    assert list_predictions(new_path, result, missing="a=") == ["c0"]


def test_predict_reports_fraction_of_unseen_categories_in_result_text_and_log(tmp_path, caplog, monkeypatch):
    result = fit_certain_rules(make_training_table(["red", "blue"]))
    use_small_partitions(monkeypatch, 3)
    table = pa.table({"a": ["RED", "green", "green", "pink", None, "blue", "blue", "red"]})
    with caplog.at_level(logging.WARNING, "sparkred"):
        summary = sparkred.predict(table, result, output=tmp_path / "out.csv")
    assert summary.unseen == {"a": 3 / 8}
    assert "37.50%" in repr(summary)
    assert "'a', 3 of 8 rows (37.50%)" in caplog.text


def test_rules_with_many_categories_store_only_tested_ones_and_their_variants(tmp_path, monkeypatch):
    monkeypatch.setattr("sparkred.induction.domains.MAX_STORED_CATEGORIES", 3)
    table = pa.table(
        {"a": ["Polish", "polish", "Czech", "Greek", "Dutch"] * 20, "y": ["p", "q", None, None, None] * 20}
    )
    result = sparkred.rules(table, label="y")
    assert result.domains["a"].to_dict() == {"categories": ["Polish", "polish"], "complete": False, "float32": False}
    assert list_predictions({"a": ["Polish ", "polish"]}, result) == ["p", "q"]
    assert sparkred.predict(table, result, output=tmp_path / "out.csv").unseen == {"a": None}


def test_predict_with_result_without_domains_matches_categories_that_rules_name(tmp_path):
    saved_result = fit_certain_rules(write_training_csv(tmp_path, ["True", "False"])).to_dict()
    del saved_result["domains"]
    assert list_predictions({"a": [True, False]}, saved_result) == ["c0", "c1"]
    assert list_predictions({"a": ["TRUE", "other"]}, saved_result) == ["c0", None]


def test_vacuum_erases_untested_category_of_deleted_row_from_renamed_domain(tmp_path):
    state_path = tmp_path / "state"
    rare_row = pa.table({"id": [900], "a": ["secret"], "y": ["c1"]})
    table = pa.concat_tables([make_training_table(["red", "blue"]), rare_row])
    assert "secret" in sparkred.rules(table, label="y", id="id", state=state_path).domains["a"].categories
    sparkred.update(state_path, delete=[900], rename="a=b")
    sparkred.vacuum(state_path, retain_days=0)
    assert not any(b"secret" in content for content in read_all_files(state_path).values())
    summary = sparkred.predict({"b": ["RED", "secret"]}, state_path, output=tmp_path / "out.csv")
    assert summary.unseen == {"b": 0.5}


@pytest.mark.parametrize("output_name", ["out.csv", "out.parquet"])
def test_predict_parses_text_file_once(tmp_path, monkeypatch, output_name):
    training_path = write_training_csv(tmp_path, ["1.5 kg", "2.5 kg", "3.5 kg"])
    result = fit_certain_rules(training_path)
    opened_names = []
    open_text_files = text_reader.open_text_files

    def record_and_open(name, *arguments):
        opened_names.append(name)
        return open_text_files(name, *arguments)

    monkeypatch.setattr(text_reader, "open_text_files", record_and_open)
    sparkred.predict(training_path, result, output=tmp_path / output_name)
    assert opened_names == [str(training_path)]


@pytest.mark.parametrize(
    ("last_line", "expected_message"), [("Total,red,c0", "row of totals"), ("id,a,y", "header is repeated")]
)
def test_predict_rejects_row_of_text_file_that_is_not_data(tmp_path, last_line, expected_message):
    result = fit_certain_rules(make_training_table(["red", "blue"]))
    path = write_input_file(tmp_path, f"id,a,y\n1,red,c0\n2,blue,c1\n{last_line}\n")
    assert expected_message in capture_input_error(sparkred.predict, path, result, output=tmp_path / "out.csv")


@pytest.mark.parametrize("categories", [["red", "blue"], [True, False], [1.5, 2.5, 3.5], DAYS], ids=str)
@pytest.mark.parametrize("data_type", [pa.null(), pa.string(), pa.float64()], ids=str)
def test_predict_accepts_empty_table_and_null_column_of_any_type(categories, data_type):
    result = fit_certain_rules(make_training_table(categories))
    assert list_predictions(pa.table({"a": pa.nulls(2, data_type)}), result) == [None, None]
    assert list_predictions(pa.table({"a": pa.nulls(0, data_type)}), result) == []


def test_predict_matches_uuid_column_to_its_text():
    uuids = [uuid.UUID(int=1), uuid.UUID(int=2)]
    result = fit_certain_rules(make_training_table(list(map(str, uuids))))
    table = pa.table({"a": pa.array([value.bytes for value in uuids], pa.uuid())})
    assert list_predictions(table, result) == ["c0", "c1"]


def test_predict_with_probability_gives_fraction_of_named_class():
    table = {"a": ["l"] * 40 + ["r"] * 40, "y": [True] * 36 + [False] * 34 + [True] * 10}
    result = sparkred.rules(table, label="y")
    for reference in (True, "true"):
        assert sparkred.predict({"a": ["l", "r"]}, result, probability=reference)["probability"].to_pylist() == [
            36 / 40,
            10 / 40,
        ]
    assert "'False', 'True'" in capture_input_error(sparkred.predict, table, result, probability="maybe")


@pytest.mark.parametrize(("fitted_type", "new_type"), [(np.float32, np.float64), (np.float64, np.float32)])
def test_predict_gives_printed_and_widened_float32_the_same_rule(fitted_type, new_type):
    numbers = [0.05, 0.1, 0.15, 0.2, 0.3, 0.7]
    result = fit_certain_rules(make_training_table(np.array(numbers, fitted_type)))
    assert list_predictions({"a": np.array(numbers, new_type)}, result) == [f"c{i}" for i in range(len(numbers))]


@pytest.mark.parametrize(
    ("fitted_values", "new_value", "expected_message"),
    [
        (["1.0 kg", "2.0 kg", "3.0 kg"], "500 g", "'500 g'"),
        ([1.5, 2.5, 3.5], "500 g", "'500 g'"),
        (DAYS, 47484, "47484"),
        ([1.5, 2.5, 3.5], DAYS[0], "2030-01-01"),
        (DAYS, datetime(2030, 1, 1, tzinfo=UTC), "with a time zone"),
    ],
    ids=str,
)
def test_apply_and_predict_reject_other_unit_or_type(tmp_path, fitted_values, new_value, expected_message):
    training_path = write_training_csv(tmp_path, fitted_values)
    cuts = sparkred.discretize(training_path, label="y", id="id").to_dict()
    rules = fit_certain_rules(training_path)
    for data in (write_new_csv(tmp_path, [new_value]), {"a": [new_value]}):
        assert expected_message in capture_input_error(sparkred.apply, data, cuts)
        assert expected_message in capture_input_error(sparkred.predict, data, rules)


def test_apply_with_cuts_without_types_bins_dates_and_rejects_date_serials():
    saved_result = sparkred.discretize(make_training_table(DAYS), label="y", id="id").to_dict()
    del saved_result["types"], saved_result["units"]
    assert sparkred.apply({"a": DAYS}, saved_result)["a"].to_pylist() == saved_result["bins"]["a"]
    assert "bins of dates" in capture_input_error(sparkred.apply, {"a": [47484]}, saved_result)


def test_apply_with_result_of_reducts_projects_onto_first_reduct():
    table = {"a": list("ppqq"), "copy": list("rrss"), "b": list("tutu"), "y": ["yes", "no", "no", "no"]}
    result = sparkred.reducts(table, label="y")
    assert sparkred.apply(table, result).column_names == [*result.reducts[0], "y"]
