"""Test `select` with column costs and a budget, on its own and in a state."""

from fractions import Fraction

import numpy as np
import pyarrow as pa
import pytest

import sparkred
from sparkred.errors import InputError

PLANTED_COSTS = {"strong": 10, "medium": 9, "weak?": 3, "noise": 0}


def make_table(coefficients, row_count=600, first_id=0):
    """Return normal columns, and a class that is the sign of their sum weighted by `coefficients`."""
    rng = np.random.default_rng(first_id)
    columns = {name: rng.normal(size=row_count) for name in coefficients}
    labels = sum(coefficient * columns[name] for name, coefficient in coefficients.items()) > 0
    return pa.table({"id": first_id + np.arange(row_count), **columns, "class": labels})


def make_planted_table(strong_coefficient, **options):
    coefficients = {"strong": strong_coefficient, "medium": 0.7, "weak1": 1, "weak2": 1, "weak3": 1, "noise": 0}
    return make_table(coefficients, **options)


def select(table, **options):
    return sparkred.select(table, label="class", id="id", **options)


def compute_reference_cost(costs, names):
    return float(sum(Fraction(str(cost)) for cost, _ in {costs[name] for name in names}))


@pytest.mark.parametrize("seed", range(12))
def test_select_with_random_groups_stays_within_budget_and_reports_step_costs(seed):
    rng = np.random.default_rng(seed)
    names = [f"c{index}" for index in range(60 if seed % 6 == 0 else 9)]
    table = make_table(dict(zip(names, rng.random(len(names)) ** 4, strict=True)), 250)
    prices = rng.integers(8, size=6) / 10
    costs = {
        name: (prices[group], f"g{group}") for name, group in zip(names, rng.integers(6, size=len(names)), strict=True)
    }
    budget = compute_reference_cost(costs, names[:2])
    top = [None, 2, 5][seed % 3]

    result = select(table, costs=costs, budget=budget, top=top, keep=names[: seed % 2])

    assert result.cost == compute_reference_cost(costs, result.selected) <= budget
    assert len(result.selected) <= (top or len(names))
    assert set(names[: seed % 2]) <= set(result.selected)
    prefix_costs = [compute_reference_cost(costs, result.selected[:size]) for size in range(len(result.selected) + 1)]
    assert [step.cost for step in result.steps] == pytest.approx(np.diff(prefix_costs))
    for step in result.steps:
        replaced_list = {*result.selected, step.runner_up} - {step.attribute, None}
        assert compute_reference_cost(costs, replaced_list) <= budget


@pytest.mark.parametrize(("strong_coefficient", "expected"), [(1.3, ["weak1", "weak2", "weak3"]), (3, ["strong"])])
def test_select_spends_budget_on_better_of_one_expensive_and_several_cheap_columns(strong_coefficient, expected):
    result = select(make_planted_table(strong_coefficient), costs=PLANTED_COSTS, budget=10)
    assert sorted(result.selected) == expected
    assert "--budget" in result.stopped
    assert f"The total cost is {result.cost:g}, within the budget of 10." in str(result)


def test_select_pays_group_once_and_sums_costs_as_decimals():
    costs = {"weak?": (0.1, "panel"), "medium": 0.2, "*": 1}
    result = select(make_planted_table(1), costs=costs, budget=0.3)
    assert sorted(result.selected) == ["medium", "weak1", "weak2", "weak3"]
    assert sorted(step.cost for step in result.steps) == [0, 0, 0.1, 0.2]
    assert result.cost == 0.3


def test_select_with_zero_budget_uses_only_free_predictors():
    result = select(make_planted_table(1), costs={"weak1": 0, "noise": 0, "*": 1}, budget=0)
    assert result.selected == ["weak1"]


def test_select_with_costs_and_no_budget_returns_same_list_with_its_cost():
    table = make_planted_table(2)
    plain = select(table)
    priced = select(table, costs=PLANTED_COSTS)
    assert priced.selected == plain.selected
    assert priced.dropped == plain.dropped
    assert priced.cost == 28
    assert plain.cost is None


def test_select_with_ample_budget_prefers_cheap_copy():
    table = make_table({"a": 1, "b": 1})
    result = select(table.append_column("copy", table["a"]), costs={"a": 50, "*": 1}, budget=100)
    assert sorted(result.selected) == ["b", "copy"]
    assert result.dropped["a"].kind == "copy"


def test_select_with_top_stops_early_when_budget_is_spent():
    result = select(make_planted_table(1), costs={"*": 1}, budget=2, top=4)
    assert len(result.selected) == 2
    assert result.stopped == "No other column fits in --budget."


def test_select_on_wide_table_finds_cheap_predictor_behind_many_expensive_ones():
    rng = np.random.default_rng(0)
    signal = rng.normal(size=400)
    columns = {f"lab{index}": signal + rng.normal(size=400) for index in range(60)}
    table = pa.table({"id": np.arange(400), **columns, "cheap": signal + 2 * rng.normal(size=400), "class": signal > 0})
    assert select(table, costs={"cheap": 1, "*": 9}, budget=5).selected == ["cheap"]


@pytest.mark.parametrize(("budget", "expected_kinds"), [(7, {"left": "cost", "right": "cost"}), (10, {})])
def test_select_reports_unaffordable_interaction_as_cost_and_not_as_no_signal(budget, expected_kinds):
    table = make_table({"left": 0, "right": 0, "noise": 0}, 1500)
    table = table.set_column(4, "class", [table["left"].to_numpy() * table["right"].to_numpy() > 0])
    result = select(table, costs={"*": 5}, budget=budget)
    assert {name: drop.kind for name, drop in result.dropped.items()} == expected_kinds | {"noise": "no signal"}
    assert "No column beats chance" not in result.stopped


def test_select_reports_unaffordable_predictors_as_cost():
    result = select(make_planted_table(3, row_count=1500), costs=PLANTED_COSTS | {"noise": 1}, budget=10)
    priced_out = [name for name, drop in result.dropped.items() if drop.kind == "cost"]
    assert priced_out == ["medium", "weak1", "weak2", "weak3"]


def test_select_with_ample_budget_does_not_pay_for_noise():
    table = make_table({"signal": 1, "hidden": 1} | {f"noise{index}": 0 for index in range(20)}, 1500)
    assert select(table.drop_columns("hidden"), costs={"*": 1}, budget=100).selected == ["signal"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"budget": 5}, "requires the cost of each column"),
        ({"costs": {"*": 2}, "budget": 1.5}, "is 1.5, but the cheapest attribute costs 2"),
        ({"costs": PLANTED_COSTS, "budget": 12, "keep": ["strong", "weak1"]}, "is 12, but the columns of .* cost 13"),
        ({"costs": {"strong": 1}}, "has no cost for"),
    ],
)
def test_select_rejects_unsatisfiable_cost_options(options, message):
    with pytest.raises(InputError, match=message):
        select(make_planted_table(1), **options)


@pytest.mark.parametrize(
    "run_options", ["threads", pytest.param("spark", marks=[pytest.mark.spark, pytest.mark.long])], indirect=True
)
def test_select_with_budget_is_independent_of_order_and_engine(run_options):
    table = make_planted_table(1.7)
    shuffled = table.take(np.random.default_rng(0).permutation(len(table))).select(table.column_names[::-1])
    expected = select(table, costs=PLANTED_COSTS, budget=13, threads=1)
    actual = select(shuffled, costs=dict(reversed(PLANTED_COSTS.items())), budget=13, **run_options)
    assert actual.steps == expected.steps
    assert actual.dropped == expected.dropped


def test_update_replaces_list_within_budget_only_when_new_list_is_clearly_better(tmp_path):
    state_path = tmp_path / "state"
    initial = select(make_planted_table(1.2), costs=PLANTED_COSTS, budget=10, state=state_path)
    assert sorted(initial.selected) == ["weak1", "weak2", "weak3"]

    # Here `strong` alone is slightly better, so a fit from scratch would select it.
    close_table = make_planted_table(1.9, first_id=1000)
    assert select(close_table, costs=PLANTED_COSTS, budget=10).selected == ["strong"]
    assert sparkred.update(state_path, snapshot=close_table, force=True).selected == initial.selected

    drifted = sparkred.update(state_path, snapshot=make_planted_table(6, first_id=2000), force=True)
    assert drifted.selected == ["strong"]
    assert sorted(change.attribute for change in drifted.reasons) == ["strong", "weak1", "weak2", "weak3"]
    assert sparkred.refit(state_path).selected == ["strong"]


def test_update_gives_new_column_without_cost_the_highest_cost(tmp_path):
    select(make_table({"a": 1, "b": 1}), costs={"a": 1, "b": 4}, budget=5, state=tmp_path / "state")
    table = make_table({"a": 1, "b": 0, "new": 2}, first_id=1000)
    assert sorted(sparkred.update(tmp_path / "state", snapshot=table, force=True, merge_schema=True).selected) == [
        "a",
        "new",
    ]
