"""Rules under class weights, row weights and groups, checked against a recount in plain Python."""

import json
import math
import random
from collections import defaultdict

import numpy as np
import pyarrow as pa
import pytest
from rules_support import assert_rule_counts, find_deciding_rule, make_noisy_rows

import sparkred
from sparkred.cli.main import run_cli
from sparkred.errors import InputError
from sparkred.io import dataset


def make_weighted_rows(seed, count, first_id=0):
    """Return noisy rows with a weight column `w`, which is sometimes 0."""
    rng = random.Random(seed)
    rows = make_noisy_rows(seed, count, first_id, noise=0.3)
    return [row | {"w": rng.choice([0, 0.1, 1, 3]) * rng.random()} for row in rows]


def learn_rules(rows, **options):
    return sparkred.rules(pa.Table.from_pylist(rows), label="y", id="id", threads=1, **options)


def assert_least_cost_labels(result, rows, class_weight, weight_column=None):
    """Assert that the rules of `result` have exact counts and weights, and predict the class of least cost."""
    assert_rule_counts(result, rows)
    row_weights = defaultdict(list)
    for row in rows:
        if row["y"] is not None:
            row_weights[find_deciding_rule(result, row).id, row["y"]].append(row.get(weight_column, 1))
    totals = {key: math.fsum(weights) for key, weights in row_weights.items()}
    if class_weight == "balanced":
        class_weight = {name: 1 / sum(total for key, total in totals.items() if key[1] == name) for name in "abc"}
    for rule in [*result.rules, result.default]:
        rule_totals = {name: total for (rule_id, name), total in totals.items() if rule_id == rule.id}
        assert rule.weights == (pytest.approx(rule_totals) if weight_column else {})
        assert rule.label == max(rule_totals, key=lambda name: rule_totals[name] * class_weight.get(name, 1))


@pytest.mark.parametrize("weight_column", [None, "w"])
@pytest.mark.parametrize("class_weight", [{}, {"b": 7, "c": 0.5}, "balanced"])
def test_rules_with_weights_predict_least_cost_class_and_keep_unweighted_counts(class_weight, weight_column):
    rows = make_weighted_rows(0, 700)
    result = learn_rules(rows, class_weight=class_weight, weight=weight_column, sample=400)
    assert result.rules
    assert_least_cost_labels(result, rows, class_weight, weight_column)


def test_rules_with_weights_are_independent_of_row_order_and_partitioning(monkeypatch):
    rows = make_weighted_rows(1, 700)
    options = {"weight": "w", "group": "day", "class_weight": "balanced"}
    expected = learn_rules(rows, **options)
    monkeypatch.setattr(dataset, "MAX_VALUES_PER_PARTITION", 500)
    result = learn_rules(random.Random(0).sample(rows, len(rows)), **options)
    assert result.all_rules == expected.all_rules
    assert result.class_weights == expected.class_weights


def test_rules_with_class_weights_satisfy_unweighted_limits():
    rows = make_weighted_rows(2, 700)
    result = learn_rules(rows, class_weight={"b": 4}, min_support=30, min_confidence=0.6)
    assert "b" in {rule.label for rule in result.rules}
    assert all(rule.support >= 30 and rule.confidence >= 0.6 for rule in result.rules)


@pytest.mark.parametrize(("heavy_half", "expected_column"), [(0, "a"), (1, "b")])
def test_rules_ignore_rows_of_weight_zero(heavy_half, expected_column):
    rng = np.random.default_rng(0)
    halves = np.arange(400) % 2
    columns = {name: rng.random(400) < 0.5 for name in "ab"}
    columns |= {"y": np.where(halves, columns["b"], columns["a"]), "w": 1e-9 * (halves == heavy_half)}
    result = sparkred.rules(columns, label="y", weight="w")
    assert result.chosen == [expected_column]
    assert result.metrics.accuracy == 1
    assert result.labelled_rows == 400


def test_rules_with_group_do_not_memorize_labels_of_groups():
    rng = np.random.default_rng(0)
    groups = np.repeat(np.arange(40), 25)
    columns = {f"x{index}": rng.normal(size=40)[groups] + rng.normal(size=1000) / 100 for index in range(4)}
    columns |= {"patient": groups, "y": (rng.random(40) < 0.5)[groups]}
    assert sparkred.rules(columns, label="y", ignore="patient").rules
    assert not sparkred.rules(columns, label="y", group="patient").rules


@pytest.mark.parametrize(
    ("labels", "class_weight", "expected_weights"),
    [
        (["<=50K", "a,b"], '<=50K=2,"a,b=3"', {"<=50K": 2, "a,b": 3}),
        ([0, 1], {1.0: 5}, {"0": 1, "1": 5}),
        ([False, True], "true=5", {"False": 1, "True": 5}),
        (["a", "A"], ["A=5"], {"A": 5, "a": 1}),
        (["a", "a", "a", "b"], "balanced", {"a": 2 / 3, "b": 2}),
    ],
)
def test_class_weight_resolves_to_weight_of_each_class(labels, class_weight, expected_weights):
    result = sparkred.rules({"x": ["p"] * 4 * len(labels), "y": labels * 4}, label="y", class_weight=class_weight)
    assert result.class_weights == expected_weights


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ({"class_weight": "d=2"}, "names 'd', which is not a class"),
        ({"class_weight": "a=2,a=3"}, "names 'a' twice"),
        *(({"class_weight": value}, "finite weights > 0") for value in ("a", "2", "a=0", "a=nan", {"a": None})),
        ({"class_weight": "balanced", "certain": True}, "does not apply to certain rules"),
        ({"weight": "size"}, "finite weight >= 0"),
        ({"weight": "zero"}, "positive in fewer than two classes"),
        ({"weight": "only_a"}, "positive in fewer than two classes"),
    ],
)
def test_rules_with_invalid_weights_raises_input_error(options, expected_message):
    rows = [row | {"zero": 0, "only_a": row["y"] == "a"} for row in make_noisy_rows(0, 60)]
    with pytest.raises(InputError, match=expected_message):
        learn_rules(rows, **options)


def test_cli_class_weight_appears_in_json_result(tmp_path, capsys):
    path = tmp_path / "rows.csv"
    path.write_text("x,y\n" + "p,ok\np,ok\np,fraud\n" * 5)
    assert run_cli(["rules", str(path), "--label", "y", "--class-weight", "fraud=3", "--json"]) == 0
    fields = json.loads(capsys.readouterr().out)
    assert fields["class_weights"] == {"fraud": 3, "ok": 1}
    assert fields["default"]["label"] == "fraud"


def test_update_and_refit_keep_weights_equal_to_recount(tmp_path):
    rows = make_weighted_rows(3, 500)
    learn_rules(rows, weight="w", class_weight="balanced", state=tmp_path)
    for batch_index, row_count in enumerate([2, 150]):
        added_rows = make_weighted_rows(10 + batch_index, row_count, first_id=1000 * (batch_index + 1))
        deleted_ids = [row["id"] for row in rows[:row_count]]
        result = sparkred.update(tmp_path, add=pa.Table.from_pylist(added_rows), delete=deleted_ids)
        rows = rows[row_count:] + added_rows
        assert_least_cost_labels(result, rows, "balanced", "w")

    result = sparkred.refit(tmp_path, class_weight={"c": 9}, reset="weight", ignore="w")
    assert_least_cost_labels(result, rows, {"c": 9})


def test_update_accepts_weighted_class_without_rows_but_refit_rejects_it(tmp_path):
    rows = make_noisy_rows(4, 200)
    learn_rules(rows, class_weight={"b": 3}, state=tmp_path)
    result = sparkred.update(tmp_path, delete=[row["id"] for row in rows if row["y"] == "b"])
    assert {rule.label for rule in [*result.rules, result.default]} == {"a", "c"}
    with pytest.raises(InputError, match="names 'b', which is not a class"):
        sparkred.refit(tmp_path)


def test_update_that_retires_weight_column_counts_rows_equally(tmp_path):
    rows = make_weighted_rows(5, 200)
    learn_rules(rows, weight="w", state=tmp_path)
    assert_least_cost_labels(sparkred.update(tmp_path, retire="w"), rows, {})
