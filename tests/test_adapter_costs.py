"""The scikit-learn and pyspark.ml selectors take `costs` and `budget`."""

import pickle

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone

from sparkred import InputError
from sparkred.sklearn import ReductSelector

# `lab` alone determines the label, and so do `left` and `right` together, which are paid once.
ROWS = pd.DataFrame({"left": [0, 0, 1, 1] * 40, "right": [0, 1] * 80})
ROWS["lab"] = 2 * ROWS["left"] + ROWS["right"]
LABELS = ROWS["lab"].map(str)
COSTS = {"lab": 9, "left": (2, "panel"), "right": (2, "panel")}
COST_TABLE = pd.DataFrame({"column": ["lab", "left", "right"], "cost": [9, 2, 2], "group": [None, "panel", "panel"]})


@pytest.mark.parametrize(
    ("costs", "expected_cost"), [(COSTS, 2), (COST_TABLE, 2), ({2: 9, "*": 1.5}, 3), (np.array([1, 2, 9]), 3)]
)
@pytest.mark.parametrize("options", [{"method": "widar"}, {"method": "select", "budget": 3}], ids=["widar", "select"])
def test_selector_with_costs_selects_cheap_columns_after_clone_and_pickle(options, costs, expected_cost):
    selector = clone(ReductSelector(costs=costs, threads=1, **options)).partial_fit(ROWS, LABELS)
    selector = pickle.loads(pickle.dumps(selector)).partial_fit(ROWS[:8], LABELS[:8])
    assert (sorted(selector.selected_), selector.cost_) == (["left", "right"], expected_cost)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"costs": COSTS, "budget": 3}, "`budget` does not apply to method='widar'"),
        ({"costs": [1, 2]}, "no cost for 'lab'"),
        ({"costs": [1, 2, 3, 4]}, "indices from 0 to 2"),
    ],
)
def test_selector_rejects_invalid_costs(options, message):
    with pytest.raises(InputError, match=message):
        ReductSelector(**options).fit(ROWS, LABELS)


@pytest.mark.spark
@pytest.mark.long
def test_ml_selector_keeps_costs_and_budget_after_save_and_load(spark, tmp_path):
    from sparkred import ml

    frame = spark.createDataFrame(ROWS.assign(label=LABELS, other=0))
    costs = COSTS | {"other": np.int64(1)}
    ml.ReductSelector(method="select", inputCols=list(ROWS), costs=costs, budget=3).save(str(tmp_path / "stage"))
    ml.ReductSelector.load(str(tmp_path / "stage")).fit(frame).save(str(tmp_path / "model"))
    model = ml.ReductSelectorModel.load(str(tmp_path / "model"))
    assert (sorted(model.selected), model.cost) == (["left", "right"], 2)
