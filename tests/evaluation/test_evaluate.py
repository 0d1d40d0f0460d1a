"""`sparkred.evaluate` from end to end: selection in each fold, the printed summary and input validation."""

import json
import re
import sys
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from evaluation_support import (
    CLASSIFIER_NAMES,
    get_fields_without_timings,
    make_single_signal_table,
    make_visits_table,
)
from table_support import make_random_rows, to_arrow_table

import sparkred
from sparkred.cli.main import run_cli
from sparkred.evaluation import cross_validation, models
from sparkred.results.scores import ScoreCurvePoint


@pytest.mark.parametrize("method", ["widar", "neighborhood", "semi-d", "semi-p", "select"])
def test_evaluate_selects_informative_column_with_every_method(method):
    table = make_single_signal_table(unlabeled_fraction=0)
    result = sparkred.evaluate(table, label="y", method=method, top=1, folds=3)
    assert result.chosen == [["size"]] * 3
    accuracies = {score.classifier: score.chosen.accuracy for score in result.scores}
    assert accuracies == pytest.approx(dict.fromkeys(CLASSIFIER_NAMES, 1), abs=0.01)
    assert all(score.chosen_minus_all.accuracy == score.chosen.accuracy - score.all.accuracy for score in result.scores)


def test_evaluate_passes_all_unlabeled_rows_and_no_test_row_to_reduce(monkeypatch):
    table = make_single_signal_table()
    training_tables = []
    original_reduce = sparkred.reduce

    def record_training_table(data, **options):
        training_tables.append(data)
        return original_reduce(data, **options)

    monkeypatch.setattr(sparkred, "reduce", record_training_table)
    sparkred.evaluate(table, label="y", folds=3)
    sizes = table["size"].to_pylist()  # unique, so they identify rows; the first 60 rows are unlabeled
    held_out_by_fold = [set(sizes) - set(training_table["size"].to_pylist()) for training_table in training_tables]
    assert [len(held_out) for held_out in held_out_by_fold] == [60] * 3
    assert set().union(*held_out_by_fold) == set(sizes[60:])


def test_evaluate_scores_many_noise_columns_at_chance_level():
    """Selecting columns before the split, instead of in each fold, would inflate the accuracy."""
    rng = np.random.default_rng(1)
    noise_table = {f"c{index}": rng.integers(2, size=60) for index in range(400)} | {"y": np.arange(60) % 2}
    result = sparkred.evaluate(noise_table, label="y", top=5)
    assert np.mean([score.chosen.accuracy for score in result.scores]) < 0.65


def test_evaluate_with_max_rows_is_independent_of_input_order_and_engine(run_options):
    table = make_single_signal_table(600)
    options = {"label": "y", "max_rows": 90, "folds": 2}
    result = sparkred.evaluate(table, **options, threads=1)
    shuffled_table = table.take(np.random.default_rng(2).permutation(600)).select(table.column_names[::-1])
    shuffled_result = sparkred.evaluate(shuffled_table, **options, **run_options)
    assert get_fields_without_timings(shuffled_result) == get_fields_without_timings(result)
    assert (result.is_sample, result.used_unlabelled_rows) == (True, 90)
    assert 88 < result.used_labelled_rows <= 90
    assert "a sample of 600 rows (450 labeled)" in repr(result)


def test_evaluate_reports_rare_classes_and_counts_them_in_balanced_accuracy():
    table = {"x": [0] * 20 + [5] * 20 + [9], "y": ["a"] * 20 + ["b"] * 20 + ["alone"]}
    result = sparkred.evaluate(table, label="y")
    tree_metrics = result.scores[1].all
    assert result.rare_classes == {"alone": 1}
    assert tree_metrics.accuracy == pytest.approx(40 / 41)
    assert tree_metrics.balanced_accuracy == pytest.approx(2 / 3)
    assert result.majority_accuracy == pytest.approx(20 / 41)


def test_evaluate_applies_keep_and_ignore_in_every_fold():
    result = sparkred.evaluate(make_single_signal_table(), label="y", keep="const*", ignore="wild", folds=2)
    assert result.attributes == 4
    assert all(columns[0] == "constant" and "wild" not in columns for columns in result.chosen)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("seed", range(6))
def test_evaluate_scores_random_mixed_type_tables_without_warnings(seed):
    table = to_arrow_table(make_random_rows(seed, rows=60, columns=6, unlabelled=0.3))
    result = sparkred.evaluate(table, label="class", id="id", folds=2)
    assert all(0 <= score.chosen.balanced_accuracy <= 1 for score in result.scores)


def test_evaluate_regression_target_reports_r2_and_score_curve(monkeypatch):
    monkeypatch.setattr(models, "BOOSTING_ROUND_COUNT", 30)
    features = pd.DataFrame(np.random.default_rng(0).uniform(size=(300, 4)), columns=list("abcd"))
    table = features.assign(price=(2000 * features.c + 1000 * features.a).where(features.index > 9))
    result = sparkred.evaluate(table, label="price", folds=2)
    assert (result.method, result.metric, result.classes, result.used_labelled_rows) == ("select", "r2", {}, 290)
    assert [score.classifier for score in result.scores] == ["k-NN", "CART", "linear", "forest", "boosting"]
    assert all(score.chosen.r2 > 0.9 and score.chosen.accuracy is None for score in result.scores)
    first_point, *_, last_point = result.curve
    assert (first_point.columns, first_point.score) == (1, pytest.approx(0.8, abs=0.06))
    assert last_point.score == result.main_model_score.chosen.r2
    assert last_point.difference == result.main_model_score.chosen_minus_all.r2


@pytest.mark.parametrize("scale", [1e-20, 1e20])
def test_evaluate_fits_regression_target_of_extreme_scale(scale):
    table = make_visits_table(60)
    result = sparkred.evaluate(table.assign(y=table.x * scale), label="y", top=1, folds=2)
    assert min(score.chosen.r2 for score in result.scores) > 0.6


def test_evaluate_prints_target_leakage_first():
    visits = make_visits_table(120).drop(columns=["row", "day"])
    table = visits.assign(x=0.0, refund=visits.person.where(visits.y))
    result = sparkred.evaluate(table, label="y", top=1, folds=2)
    assert list(result.suspects) == ["refund"]
    assert repr(result).startswith("Suspect columns")


def test_summarize_scores_reports_shortest_sufficient_column_count():
    result = sparkred.evaluate(make_visits_table(), label="y", ignore="day", top=3, folds=2)
    assert "Truncated to 1 column, the list scores as well as all" in repr(result)
    points = [(1, 0.6, -0.2), (2, 0.81, 0.01), (3, 0.7, -0.1), (4, 0.795, -0.005), (5, 0.9, 0.1), (6, 0.8, 0)]
    curve = [ScoreCurvePoint(column_count, score, 0.01, difference, 0.01) for column_count, score, difference in points]
    paragraphs = replace(result, curve=curve).summarize_scores()
    assert re.fullmatch(r"Truncated to 4 columns.* With 5 columns, it scores higher \(0.900\).", paragraphs[-1])


def test_choose_curve_sizes_uses_geometric_spacing_for_long_lists():
    assert cross_validation.choose_curve_sizes(3) == [1, 2, 3]
    assert cross_validation.choose_curve_sizes(128) == [1, 2, 4, 8, 16, 32, 64, 128]


def test_evaluate_with_many_classes_uses_balanced_accuracy_as_primary_metric():
    rng = np.random.default_rng(0)
    table = {"x": np.arange(240) % 12 + rng.uniform(0, 0.1, 240), "y": [f"c{index % 12}" for index in range(240)]}
    result = sparkred.evaluate(table, label="y", top=1, folds=2)
    assert (result.metric, result.model) == ("balanced_accuracy", "forest")
    assert result.main_model_score.chosen.balanced_accuracy == 1
    assert {"classifier", "chosen_accuracy", "all_accuracy", "chosen_minus_all_accuracy"} < set(result.to_pandas())


def test_cli_evaluate_prints_json_result(tmp_path, capsys):
    path = tmp_path / "table.parquet"
    make_single_signal_table().to_pandas().to_parquet(path)
    arguments = ["evaluate", str(path), "--label", "y", "--top", "1", "--folds", "2", "--threads", "1", "--json"]
    assert run_cli(arguments) == 0
    result = json.loads(capsys.readouterr().out)
    assert (result["method"], result["chosen"], result["is_sample"]) == ("select", [["size"]] * 2, False)


TABLE = make_single_signal_table()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"label": None}, "Pass label="),
        ({"folds": 1}, "folds must be an integer >= 2, got 1"),
        ({"folds": 200}, "180 labeled rows"),
        ({"top": 0}, "top must be an integer >= 1, got 0"),
        ({"max_rows": 3}, "max_rows must be at least the number of folds .*, got 3"),
        ({"group": "constant"}, "the number of groups by 'constant' is 1. Lower `folds`"),
        ({"time": "colour"}, "contains 'blue'. Set it to a column of numbers"),
        ({"time": "y"}, "both name 'y'"),
        ({"time": "when"}, "no such column"),
        ({"time": "day", "test": TABLE}, "Pass only one of them"),
        ({"test": TABLE.drop_columns("size")}, "lacks the columns 'size'"),
        ({"test": make_single_signal_table(unlabeled_fraction=1)}, "No row of `test` has a label"),
        ({"test": TABLE[:0]}, "no rows"),
        ({"test": TABLE.to_pandas().assign(size="large")}, "contained numbers .* contains text such as 'large'"),
        ({"test": TABLE.to_pandas().replace({"y": {"big": "huge"}})}, "contains 'huge' in `test`"),
        ({"test": TABLE.to_pandas().assign(y="big")}, "All held-out rows have the same 'y'"),
        ({"class_weight": "huge=3"}, "names 'huge', which is not a class"),
        ({"class_weight": "big=-1"}, "class_weight"),
        ({"label": "size", "class_weight": "balanced"}, "requires classes"),
        ({"attributes": "y"}, "not an attribute"),
        ({"attributes": ""}, "at least one column"),
        ({"label": "size", "method": "widar"}, "is a regression target"),
        ({"label": "size", "coverage": 0.9}, "does not apply to method='select'"),
        ({"label": "wild", "numeric": "wild"}, "contains inf"),
        ({"top": 1, "keep": "size,day"}, "Raise `top`"),
        ({"method": "select", "delta": 0.1}, "delta does not apply"),
        ({"method": "select", "coverage": 0.9}, "does not apply to method='select'"),
        ({"label": "constant"}, "needs two classes"),
        ({"ignore": "size,day,wild,colour"}, "In training fold 1"),
    ],
)
def test_evaluate_rejects_invalid_input(options, message):
    with pytest.raises(sparkred.InputError, match=message):
        sparkred.evaluate(TABLE, **{"label": "y"} | options)


@pytest.mark.parametrize("options", [{"top": 1}, {"method": "select"}, {"method": "widar"}])
def test_evaluate_reports_read_errors_with_every_method(tmp_path, options):
    path = tmp_path / "table.csv"
    codes = ["Aa", "aa", "AA"]
    path.write_text("x,code,y\n" + "".join(f"{index / 7},{codes[index % 3]},{index % 2}\n" for index in range(60)))
    with pytest.raises(sparkred.InputError, match="'code' has categories that differ only by case"):
        sparkred.evaluate(path, label="y", **options)


def test_evaluate_without_scikit_learn_raises_installation_hint(monkeypatch):
    monkeypatch.setitem(sys.modules, "sklearn", None)
    with pytest.raises(sparkred.InputError, match="pip install scikit-learn"):
        sparkred.evaluate(make_single_signal_table(), label="y")
