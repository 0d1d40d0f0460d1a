"""Test `rules` against the reference implementations in `rules_support`."""

import dataclasses
import json
import math
import random

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from rules_support import (
    assert_rule_counts,
    find_deciding_rule,
    is_certain,
    is_coverable,
    is_sure_match,
    make_noisy_rows,
)
from sklearn.utils.estimator_checks import check_estimator

import sparkred
from sparkred import InputError
from sparkred.cli.main import run_cli
from sparkred.induction import certain as certain_module
from sparkred.io import dataset
from sparkred.sklearn import RuleClassifier


def learn_rules(rows, **options):
    """Run `rules` on the list of dicts `rows`, with the label `y` and the id column `id`."""
    return sparkred.rules(pa.Table.from_pylist(rows), label="y", id="id", **options)


@pytest.mark.parametrize("options", [{}, {"sample": 300}, {"certain": True}])
def test_rules_have_exact_counts_independent_of_order_partitioning_and_engine(options, run_options, monkeypatch):
    rows = make_noisy_rows(1, 900)
    expected = learn_rules(rows, threads=1, **options)
    assert_rule_counts(expected, rows)

    monkeypatch.setattr(dataset, "MAX_VALUES_PER_PARTITION", 1000)
    shuffled_rows = random.Random(0).sample(rows, len(rows))
    reordered_rows = [dict(reversed(row.items())) for row in shuffled_rows]
    result = learn_rules(reordered_rows, **options, **run_options)
    assert result.all_rules == expected.all_rules
    assert result.uncovered == expected.uncovered


def test_rules_from_noisy_labels_are_few_and_accurate_on_held_out_rows():
    result = learn_rules(make_noisy_rows(2, 3000))
    held_out_rows = [row for row in make_noisy_rows(3, 1000, noise=0) if row["y"]]
    accuracy = np.mean([find_deciding_rule(result, row).label == row["y"] for row in held_out_rows])
    assert len(result.rules) < 20
    assert accuracy > 0.92
    assert "count is missing" in [rule.premise for rule in result.rules]


def test_rules_on_noise_returns_only_default_rule():
    rng = np.random.default_rng(0)
    columns = {f"x{index}": rng.normal(size=5000) for index in range(20)}
    columns["y"] = rng.random(5000) < 0.3
    result = sparkred.rules(columns, label="y")
    assert (result.rules, result.default.label) == ([], False)


@pytest.mark.parametrize(("threshold", "max_value"), [(37.5, 100), (0.002, 0.01), (250_000, 1e6), (99.5, 100)])
def test_rules_recover_round_threshold_exactly(threshold, max_value):
    values = np.random.default_rng(0).random(20_000) * max_value
    result = sparkred.rules({"x": values, "y": values > threshold}, label="y")
    bounds = [{condition.above, condition.at_most} for rule in result.rules for condition in rule.conditions]
    assert bounds == [{threshold, None}]
    assert result.accuracy == 1


def test_rules_describe_minority_class_and_flag_high_risk_segment():
    rng = np.random.default_rng(0)
    columns = {name: rng.integers(100, size=8000) for name in "abc"}

    minority_labels = (columns["a"] > 79) & (columns["b"] < 20)
    minority_result = sparkred.rules(columns | {"y": minority_labels}, label="y")
    assert [(rule.label, len(rule.conditions), rule.confidence) for rule in minority_result.rules] == [(True, 2, 1)]

    positive_probability = 0.02 + np.where(columns["a"] > 69, 0.1, 0)
    risk_result = sparkred.rules(columns | {"y": rng.random(8000) < positive_probability}, label="y")
    assert risk_result.chosen == ["a"]
    assert risk_result.auto_balanced
    assert {rule.label for rule in risk_result.all_rules} == {False, True}


def test_rules_cover_class_too_rare_for_proportional_sample():
    values = np.random.default_rng(0).integers(1000, size=50_000)
    result = sparkred.rules({"x": values, "y": values == 999}, label="y", sample=2000)
    assert result.accuracy > 0.999
    assert result.rules


@pytest.mark.parametrize("certain", [False, True])
@pytest.mark.parametrize(
    "limits", [{"max_rules": 3}, {"max_conditions": 1}, {"min_support": 25}, {"min_confidence": 0.85, "sample": 400}]
)
def test_rules_satisfy_limits_on_entire_table(limits, certain):
    if certain and "sample" in limits:
        with pytest.raises(InputError, match="does not apply to certain rules"):
            learn_rules([], certain=True, **limits)
        return
    rows = make_noisy_rows(4, 1000, noise=0.01 if certain else 0.1, missing=0 if certain else 0.05)
    rows[0]["count"] = 100  # an outlier, so that a certain rule with one condition exists
    result = learn_rules(rows, certain=certain, **limits)
    assert_rule_counts(result, rows)
    assert 0 < len(result.rules) <= limits.get("max_rules", math.inf)
    for rule in result.rules:
        assert len(rule.conditions) <= limits.get("max_conditions", math.inf)
        assert rule.support >= limits.get("min_support", 1)
        assert rule.confidence >= limits.get("min_confidence", 0)


def make_mixed_type_rows(seed):
    """Return random rows with 1 to 5 columns of categories, integers, floats or extreme floats, and random labels."""
    rng = random.Random(seed)
    row_count = rng.choice([6, 30, 150, 400])
    missing_probability = rng.choice([0, 0.05, 0.3])
    value_generators = [
        lambda: rng.choice("abc"),
        lambda: rng.randrange(4),
        lambda: round(rng.gauss(0, 1), 2),
        lambda: rng.choice([-math.inf, -1.7e308, -1.5, 0.0, 1e300, math.inf]),
    ]
    column_count = rng.randint(1, 5)
    generator_by_column = {f"x{index}": rng.choice(value_generators) for index in range(column_count)}
    rows = [
        {
            name: None if rng.random() < missing_probability else generate_value()
            for name, generate_value in generator_by_column.items()
        }
        for _ in range(row_count)
    ]
    labels = ["p", "q", *(rng.choice(["p", "q", "r", None]) for _ in rows)]  # at least two classes
    return [row | {"id": index, "y": labels[index]} for index, row in enumerate(rows)]


def assert_rule_is_minimal(rule, rows):
    """Assert that `rule` has no "is missing" test, and is not certain on `rows` without any one condition or bound."""
    for condition in rule.conditions:
        other_conditions = [other for other in rule.conditions if other is not condition]
        assert not condition.missing
        assert not is_certain(other_conditions, rule.label, rows)
        if condition.above is not None and condition.at_most is not None:
            for bound_name in ("above", "at_most"):
                one_sided_condition = dataclasses.replace(condition, **{bound_name: None})
                assert not is_certain([*other_conditions, one_sided_condition], rule.label, rows)


@pytest.mark.parametrize("seed", range(60))
def test_certain_rules_are_certain_minimal_and_cover_all_coverable_rows(seed):
    rows = make_mixed_type_rows(seed)
    labeled_rows = [row for row in rows if row["y"]]
    result = learn_rules(rows, certain=True, attributes="x*")
    covered_ids_by_rule = [
        {row["id"] for row in labeled_rows if is_sure_match(rule.conditions, row)} for rule in result.rules
    ]
    for index, rule in enumerate(result.rules):
        assert rule.confidence == 1
        assert is_certain(rule.conditions, rule.label, rows)
        ids_covered_by_other_rules = set().union(*covered_ids_by_rule[:index], *covered_ids_by_rule[index + 1 :])
        assert covered_ids_by_rule[index] - ids_covered_by_other_rules
        assert_rule_is_minimal(rule, rows)
    assert result.uncovered == [row["id"] for row in labeled_rows if not is_coverable(row, rows)]
    covered_ids = set().union(*covered_ids_by_rule)
    assert len(covered_ids) + len(result.uncovered) == result.labelled_rows


def test_certain_rules_above_cost_limit_raise_input_error(monkeypatch):
    monkeypatch.setattr(certain_module, "MAX_SEARCH_COST", 10_000)
    monkeypatch.setattr(certain_module, "COST_CHECK_INTERVAL", 20)
    with pytest.raises(InputError, match="omit certain=True"):
        learn_rules(make_noisy_rows(0, 1000, noise=1), certain=True)


def test_rules_use_columns_from_result_or_attributes_option(tmp_path):
    csv_path = tmp_path / "rows.csv"
    pd.DataFrame(make_noisy_rows(5, 600)).to_csv(csv_path, index=False, na_rep="gap")
    selection = sparkred.select(csv_path, label="y", top=2, missing="gap", categorical="count")

    result = sparkred.rules(csv_path, result=selection)
    assert set(result.chosen) == set(selection.selected)
    assert "count" in result.chosen
    # The selection's `categorical` option applies too, so `count` has no numeric bounds.
    conditions = [condition for rule in result.rules for condition in rule.conditions]
    count_conditions = [condition for condition in conditions if condition.attribute == "count"]
    assert all(condition.above is None and condition.at_most is None for condition in count_conditions)

    assert sparkred.rules(csv_path, label="y", missing="gap", attributes="size").chosen == ["size"]


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ({"label": None}, "requires a label column"),
        ({"label": "same"}, "only one class"),
        ({"label": "size"}, "is a regression target"),
        ({"attributes": "y"}, "not an attribute"),
        ({"weight": "count", "certain": True}, "does not apply to certain rules"),
        ({"min_confidence": 90}, "fraction from 0 to 1"),
        ({"result": {"rules": []}}, "has no list of columns"),
    ],
)
def test_rules_with_invalid_option_raises_input_error(options, expected_message):
    table = pd.DataFrame(make_noisy_rows(0, 200)).assign(same=1)
    with pytest.raises(InputError, match=expected_message):
        sparkred.rules(table, **{"label": "y"} | options)


def test_rules_saved_by_cli_agree_with_evaluate_and_render_as_escaped_html(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pd.DataFrame(make_noisy_rows(6, 500)).replace({"kind": {"p": "<b>p"}}).to_csv("rows.csv", index=False)
    assert run_cli(["rules", "rows.csv", "--label", "y", "--max-rules", "4", "--json", "--save", "rules.json"]) == 0
    json_result = json.loads(capsys.readouterr().out)
    assert {"conditions", "label", "support", "confidence"} <= json_result["rules"][0].keys()

    evaluation = sparkred.evaluate("rows.csv", label="y", max_rules=4, folds=2, method="widar")
    (rules_score,) = [score for score in evaluation.scores if score.classifier == "rules"]
    assert abs(rules_score.all.accuracy - json_result["accuracy"]) < 0.08

    sparkred.report("rules.json", "rules.html", evaluation=evaluation)
    html = (tmp_path / "rules.html").read_text()
    assert "&lt;b&gt;p" in html
    assert "<b>p" not in html
    assert rules_score.all.format_metric("accuracy") in html


@pytest.mark.parametrize("certain", [False, True])
def test_rule_classifier_passes_sklearn_estimator_checks(certain):
    expected_failures = {"check_class_weight_classifiers": "certain rules reject class_weight"} if certain else {}
    classifier = RuleClassifier(threads=1, certain=certain)
    checks = check_estimator(classifier, expected_failed_checks=expected_failures, on_skip=None)
    passed_checks = [check for check in checks if check["status"] == "passed"]
    assert len(passed_checks) > 45


def test_rule_classifier_matches_predict():
    table = pd.DataFrame(make_noisy_rows(7, 600))
    features = table.drop(columns=["id", "y"])
    classifier = RuleClassifier().fit(features, table["y"])
    expected = sparkred.predict(table, sparkred.rules(table, label="y", id="id"))
    assert list(classifier.predict(features)) == list(expected["prediction"])
    assert list(classifier.predict_proba(features).max(axis=1)) == list(expected["probability"])
