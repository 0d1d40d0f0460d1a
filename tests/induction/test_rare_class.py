"""The default rules on a rare class, and what their result reports."""

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import average_precision_score, confusion_matrix, roc_auc_score

import sparkred


def make_fraud_table(row_count=3000, seed=0):
    """Return a table whose risk of fraud is 20% in the segment `a`, and 1% elsewhere."""
    rng = np.random.default_rng(seed)
    table = pd.DataFrame({"segment": rng.choice(list("abcd"), row_count), "x": rng.normal(size=row_count)})
    risks = np.where(table["segment"] == "a", 0.2, 0.01)
    return table.assign(y=np.where(rng.random(row_count) < risks, "fraud", "ok"))


def test_rules_on_rare_class_flag_high_risk_segment_with_balanced_weights():
    table = make_fraud_table()
    result = sparkred.rules(table, label="y")
    assert list(map(str, result.all_rules)) == ["if segment = a then fraud", "otherwise ok"]
    assert result.all_rules == sparkred.rules(table, label="y", class_weight="balanced").all_rules
    assert result.auto_balanced
    assert "learned with balanced weights" in str(result)


def test_rules_with_explicit_equal_weights_may_predict_one_class():
    result = sparkred.rules(make_fraud_table(), label="y", class_weight={"fraud": 1})
    assert not result.auto_balanced
    assert {rule.label for rule in result.all_rules} == {"ok"}
    assert "The class fraud is never predicted" in str(result)


def test_rules_from_oversampled_rare_class_are_not_constant():
    result = sparkred.rules(make_fraud_table(), label="y", sample=300)
    assert result.auto_balanced
    assert {rule.label for rule in result.all_rules} == {"fraud", "ok"}


def test_rules_metrics_equal_those_of_predictions_on_training_rows():
    table = make_fraud_table()
    result = sparkred.rules(table, label="y")
    predictions = sparkred.predict(table, result, probability="fraud")
    is_fraud = table["y"] == "fraud"
    assert result.metrics.roc_auc == pytest.approx(roc_auc_score(is_fraud, predictions["probability"]))
    expected_precision = average_precision_score(is_fraud, predictions["probability"])
    assert result.metrics.average_precision == pytest.approx(expected_precision)
    matrix = [list(counts.values()) for counts in result.metrics.confusion_matrix.values()]
    assert matrix == confusion_matrix(table["y"], predictions["prediction"]).tolist()
    text = str(result)
    assert text.index("Confusion matrix on the training rows") < text.index("Rules (")


@pytest.mark.parametrize("seed", range(4))
def test_rules_find_significant_interaction_among_noise_columns(seed):
    rng = np.random.default_rng(seed)
    columns = {f"n{index}": rng.choice(list("abc"), 1500) for index in range(29)}
    columns |= {"at_fault": rng.random(1500) < 0.73, "covered": rng.random(1500) < 0.67}
    columns["y"] = rng.random(1500) < np.where(columns["at_fault"] & columns["covered"], 0.12, 0.01)
    result = sparkred.rules(columns, label="y")
    assert sorted(result.chosen) == ["at_fault", "covered"]
    assert result.metrics.focus_class.recall > 0.8


@pytest.mark.parametrize("class_weight", [None, "balanced", {True: 10}])
def test_rules_on_rare_class_noise_return_only_default_rule(class_weight):
    for seed in range(5):
        rng = np.random.default_rng(seed)
        columns = {f"x{index}": rng.normal(size=800) for index in range(10)} | {"y": rng.random(800) < 0.08}
        result = sparkred.rules(columns, label="y", class_weight=class_weight)
        assert not result.rules
        assert not result.auto_balanced


def test_update_keeps_automatically_balanced_rules_without_refit(tmp_path):
    table = make_fraud_table(1520).reset_index()
    initial_result = sparkred.rules(table[:1500], label="y", id="index", state=tmp_path)
    result = sparkred.update(tmp_path, add=table[1500:])
    assert not result.refitted
    assert list(map(str, result.rules)) == list(map(str, initial_result.rules)) == ["if segment = a then fraud"]


def test_rules_name_leaking_column_as_suspect():
    table = make_fraud_table(600)
    result = sparkred.rules(table.assign(status=table["y"].map({"fraud": "chased", "ok": "open"})), label="y")
    assert list(result.suspects) == ["status"]
    assert str(result).lstrip().startswith("Suspect columns")


@pytest.mark.parametrize(("fraction", "expected_premise"), [(0, "year = 1995"), (0.5, "1994 < year <= 1995")])
def test_rule_prints_range_as_equality_only_for_integer_column(fraction, expected_premise):
    years = np.tile(np.arange(1992, 1998) + fraction, 20)
    result = sparkred.rules({"year": years, "y": (years > 1994) & (years <= 1995)}, label="y")
    assert [rule.premise for rule in result.rules] == [expected_premise]
    assert list(sparkred.predict({"year": [1994, 1994.5, 1995.5]}, result)["rule"].to_numpy()) == [0, 1, 0]
