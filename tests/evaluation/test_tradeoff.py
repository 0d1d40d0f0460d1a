"""Test the trade-off between cost and held-out score that `evaluate` computes with `costs`."""

import numpy as np
import pyarrow as pa
import pytest

import sparkred
from sparkred.errors import InputError

COSTS = {"lab?": (12, "panel"), "bedside": 2, "unused": 100, "*": 1}


@pytest.fixture(scope="module")
def table():
    rng = np.random.default_rng(0)
    columns = {name: rng.normal(size=300) for name in ("lab1", "lab2", "bedside", "noise", "unused")}
    return pa.table({**columns, "class": columns["lab1"] + columns["lab2"] + columns["bedside"] > 0})


def evaluate(table, **options):
    return sparkred.evaluate(table, label="class", ignore="unused", folds=2, threads=1, **options)


def test_evaluate_with_costs_has_same_point_as_evaluation_under_that_budget(table):
    result = evaluate(table, costs=COSTS)
    assert result.method == "select"
    assert result.cost == 14
    assert result.total_cost == 15
    assert [(point.cost, sorted(point.columns)) for point in result.tradeoff] == [
        (0, []),
        (2, ["bedside"]),
        (14, ["bedside", "lab1", "lab2"]),
    ]
    assert result.tradeoff[-1].score == result.main_model_score.chosen.roc_auc
    assert "Cost against ROC AUC" in str(result)

    limited = evaluate(table, costs=COSTS, budget=5)
    assert limited.chosen == [["bedside"], ["bedside"]]
    assert limited.tradeoff == result.tradeoff[:2]


def test_evaluate_reduct_with_costs_reports_cost_of_each_prefix(table):
    result = evaluate(table, costs={"*": 2}, method="widar")
    assert result.cost == 2 * np.mean([len(columns) for columns in result.chosen])
    assert [point.score for point in result.tradeoff] == [point.score for point in result.curve]
    assert result.tradeoff[0].cost == 2


@pytest.mark.parametrize(
    ("options", "message"),
    [({"budget": 5, "method": "widar"}, "does not apply"), ({"budget": 0.5}, "^[^:]*the cheapest attribute costs 1")],
)
def test_evaluate_rejects_unusable_budget(table, options, message):
    with pytest.raises(InputError, match=message):
        evaluate(table, costs=COSTS, **options)
