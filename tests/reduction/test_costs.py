"""Test `reduce` with `costs` against brute force, the forms of the option, and costs in a state."""

import random
import statistics

import pandas as pd
import pytest
import reference
from cost_support import compute_total_cost, find_min_cost, make_random_costs
from table_support import make_random_rows, to_arrow_table

import sparkred
from sparkred import InputError
from sparkred.pairs import sampling
from sparkred.preprocessing import pool
from sparkred.reduction import cost_search

PRICES = [0, 0.1, 1, 2.5, 7, 20, 45, 200]
OPTIONS = {"id": "id", "label": "class", "threads": 1}
# Either `scan` or both blood tests discern the classes.
PATIENTS = {
    "id": [1, 2, 3],
    "scan": ["clear", "spot", "spot"],
    "lab_a": ["low", "high", "low"],
    "lab_b": ["low", "low", "high"],
    "class": ["well", "ill", "ill"],
}
PATIENT_OPTIONS = OPTIONS | {"method": "widar"}
PANEL_COSTS = {"scan": 50, "lab_*": (30, "panel")}


def to_cost_pairs(costs):
    return {name: entry if isinstance(entry, tuple) else (entry, "") for name, entry in costs.items()}


def make_problem(seed, row_count=30, **options):
    """Return random rows, their costs, and the reference criterion for `options`."""
    rows = make_random_rows(seed, rows=row_count, columns=9, classes=2)
    radii, _ = reference.compute_radii(rows, **options)
    columns = [name for name in rows[0] if name not in ("id", "class")]
    costs = make_random_costs(random.Random(seed), columns, PRICES)
    return rows, costs, reference.build_criterion(rows, radii, **options)


@pytest.mark.parametrize("coverage", [0.99, 1])
@pytest.mark.parametrize(("method", "is_sampled"), [("widar", False), ("informed", False), ("semi-d", True)])
def test_reduce_with_costs_returns_reduct_close_to_optimum(method, is_sampled, coverage, monkeypatch):
    if is_sampled:
        monkeypatch.setattr(cost_search, "MAX_CACHED_BITS", 0)
    ratios = []
    for seed in range(2 if is_sampled else 8):
        rows, costs, criterion = make_problem(seed, coverage=coverage)
        result = sparkred.reduce(to_arrow_table(rows), costs=costs, coverage=coverage, method=method, **OPTIONS)
        required = result.predictors + result.unconfirmed
        assert set(required) <= set(result.reduct)
        assert reference.is_reduct(criterion, result.reduct, required)
        assert result.cost == float(compute_total_cost(result.reduct, costs))
        ratios.append((result.cost + 0.01) / (find_min_cost(criterion, costs, required) + 0.01))
    assert statistics.mean(ratios) <= 1.01


@pytest.mark.parametrize(
    "options",
    [
        {"method": "neighborhood"},
        {"method": "neighborhood", "precision": 0.2},
        {"method": "semi-p"},
        {"method": "widar", "search": "guided"},
    ],
    ids=str,
)
@pytest.mark.parametrize("seed", [1, 2])
def test_reduce_with_costs_returns_reduct_under_other_searches(options, seed):
    rows, costs, criterion = make_problem(seed, row_count=16, **options)
    result = sparkred.reduce(to_arrow_table(rows), costs=costs, **options, **OPTIONS)
    assert reference.is_reduct(criterion, result.reduct)
    assert [step.attribute for step in result.steps] == result.reduct
    if "precision" not in options:
        assert result.cost == float(find_min_cost(criterion, costs))


def test_reduce_with_costs_and_guided_search_meets_coverage_on_sample():
    rows, costs, criterion = make_problem(1, coverage=0.95)
    result = sparkred.reduce(to_arrow_table(rows), costs=costs, coverage=0.95, search="guided", **PATIENT_OPTIONS)
    assert criterion.is_satisfied(result.reduct)
    assert {"reduct", "tradeoff"} <= set(result.estimated)
    assert result.cost <= find_min_cost(make_problem(1, coverage=0.96)[2], costs)


@pytest.mark.parametrize("seed", range(4))
def test_tradeoff_has_exact_points_and_cheapest_set_for_each_coverage(seed):
    rows, costs, criterion = make_problem(seed)
    result = sparkred.reduce(to_arrow_table(rows), costs=costs, **OPTIONS)
    assert result.tradeoff[-1].columns == result.reduct
    assert [point.cost for point in result.tradeoff] == sorted({point.cost for point in result.tradeoff})
    for point in result.tradeoff:
        missed_and_all = zip(criterion.find_undiscerned(point.columns), criterion.signatures_by_type, strict=True)
        expected_coverage = min(1 - len(missed) / len(pairs) for missed, pairs in missed_and_all if pairs)
        assert point.coverage == pytest.approx(expected_coverage)
        assert point.cost == float(compute_total_cost(point.columns, costs))
    for coverage in (0.9, 0.99, 1):
        expected_cost = find_min_cost(make_problem(seed, coverage=coverage)[2], costs)
        assert next(point.cost for point in result.tradeoff if point.coverage >= coverage) == float(expected_cost)


def make_table_with_costly_predictor():
    labels = [index % 2 for index in range(200)]
    table = {"scan": labels, "code": [f"{label}-{index % 3}" for index, label in enumerate(labels)], "class": labels}
    return table, {"scan": 200, "code": 8}


def test_reduce_with_costs_omits_costly_predictor_by_default():
    table, costs = make_table_with_costly_predictor()
    result = sparkred.reduce(table, label="class", costs=costs, threads=1)
    assert (result.method, result.reduct, result.cost) == ("widar", ["code"], 8)
    assert "may omit columns that predict the label" in repr(result)


def test_informed_method_reports_costly_predictor_and_cheaper_set():
    table, costs = make_table_with_costly_predictor()
    result = sparkred.reduce(table, label="class", method="informed", costs=costs, threads=1)
    assert result.predictors == ["scan"]
    assert [(point.columns, point.cost, point.coverage) for point in result.tradeoff] == [
        (["code"], 8, 1),
        (["scan"], 200, 1),
    ]
    assert "whatever they cost: scan (200)" in repr(result)


@pytest.mark.parametrize("seed", range(3))
def test_reduce_with_costs_completes_set_from_tiny_sample_and_pool(seed, monkeypatch):
    for name in ("MAX_ROWS_WITHOUT_POOL", "MIN_LABELED_ROWS", "MIN_UNLABELED_ROWS", "QUOTA_MARGIN_SIGMAS"):
        monkeypatch.setattr(pool, name, 1)
    for name in ("DRAW_BATCH_SIZE", "MIN_DRAWS", "MAX_PAIRING_ROTATIONS"):
        monkeypatch.setattr(sampling, name, 2)
    rows, costs, criterion = make_problem(seed, row_count=60)
    result = sparkred.reduce(to_arrow_table(rows), costs=costs, search="guided", **PATIENT_OPTIONS)
    assert reference.is_reduct(criterion, result.reduct)
    assert result.cost == float(find_min_cost(criterion, costs))


def test_reduce_with_costs_ignores_row_and_column_order():
    rows, costs, _ = make_problem(3)
    reversed_rows = [dict(reversed(row.items())) for row in reversed(rows)]
    expected, actual = (
        sparkred.reduce(to_arrow_table(table), costs=costs, **OPTIONS) for table in (rows, reversed_rows)
    )
    assert (actual.reduct, actual.steps, actual.tradeoff) == (expected.reduct, expected.steps, expected.tradeoff)


@pytest.mark.spark
@pytest.mark.long
@pytest.mark.parametrize("options", [{"coverage": 0.99}, {"search": "guided"}], ids=str)
def test_reduce_with_costs_on_spark_matches_threads(spark, options):
    rows, costs, _ = make_problem(3, row_count=300)
    expected = sparkred.reduce(to_arrow_table(rows), costs=costs, **options, **OPTIONS)
    cost_rows = [(name, float(cost), group) for name, (cost, group) in to_cost_pairs(costs).items()]
    cost_frame = spark.createDataFrame(cost_rows, ["column", "cost", "group"])
    actual = sparkred.reduce(to_arrow_table(rows), costs=cost_frame, spark=spark, **options, **OPTIONS)
    assert (actual.reduct, actual.cost, actual.tradeoff) == (expected.reduct, expected.cost, expected.tradeoff)


@pytest.mark.parametrize(
    "content",
    [
        "column,cost,group\nscan,50,\nlab_*,30,panel\n",
        "Group;Column;Cost\n;scan;50,00\npanel;lab_a;\n Panel ;lab_b;30,00\n",
        "column,cost,group\nscan,50,-\nlab_*,30,panel\n*,1, None\n",
        "column,cost,group\nscan,50,NA\nlab_*,30,panel\n",
        "column,cost,group\nscan,$50,\nlab_*,$30,panel\n*,0,\n",
        "column,cost,group\nscan,$50, \nlab_a,$30,panel\nlab_b,$30,panel\n",
    ],
)
def test_costs_file_with_groups_is_paid_once(content, tmp_path):
    path = tmp_path / "costs.csv"
    path.write_text(content)
    result = sparkred.reduce(PATIENTS, costs=path, **PATIENT_OPTIONS)
    assert (result.reduct, result.cost) == (["lab_a", "lab_b"], 30)
    assert {name: group.lower() for name, group in result.cost_groups.items()} == {"lab_a": "panel", "lab_b": "panel"}


def test_costs_table_with_misnamed_group_column_warns(caplog):
    frame = pd.DataFrame({"column": ["scan", "lab_*"], "cost": [50, 30], "vendor": [None, "panel"]})
    assert sparkred.reduce(PATIENTS, costs=frame, **PATIENT_OPTIONS).cost == 50
    assert "If one of 'vendor' has the groups" in caplog.text


@pytest.mark.parametrize(
    ("last_cost", "message"), [("free", r"assigns '\*' the cost 'free'"), ("1", "with the same unit or currency")]
)
def test_costs_file_with_currency_names_cause_of_invalid_cost(last_cost, message, tmp_path):
    path = tmp_path / "costs.csv"
    path.write_text(f"column,cost\nscan,$50\nlab_a,$30\n*,{last_cost}\n")
    with pytest.raises(InputError, match=message):
        sparkred.reduce(PATIENTS, costs=path, **PATIENT_OPTIONS)


def test_costs_dataframe_with_missing_groups_matches_mapping():
    frame = pd.DataFrame({"column": ["scan", "lab_a", "lab_b"], "cost": [50, 30, None], "group": [None, 1, 1]})
    assert sparkred.reducts(PATIENTS, frame, **OPTIONS).costs == [30, 50]
    assert sparkred.reduce(PATIENTS, costs=frame, **PATIENT_OPTIONS).cost == 30
    assert sparkred.verify(PATIENTS, attributes="lab_a,lab_b", costs=frame, **OPTIONS).cost == 30


def test_exact_name_with_glob_character_prices_only_its_column():
    table = {"Q1?": ["p", "q"], "Q10": ["p", "q"], "class": ["yes", "no"]}
    result = sparkred.reduce(table, label="class", ignore="Q1?", costs={"Q1?": 9, "*": 1}, threads=1)
    assert (result.reduct, result.cost) == (["Q10"], 1)


@pytest.mark.parametrize(
    ("costs", "message"),
    [
        ({"scan": 5, "lab_a": (3, "panel"), "lab_b": (4, "panel")}, "group 'panel' two costs, 3 and 4"),
        ({"scan": 5, "lab_*": (None, "panel")}, r"'lab_\*' no cost"),
        ({"*": 1, "scan": (5, "a"), "SCAN": (5, "b")}, "'scan' two costs or groups"),
        ({"*": (1, "a", "b")}, "plain finite number"),
        ({}, "no cost for 'lab_a'"),
    ],
)
def test_reduce_rejects_invalid_costs(costs, message):
    with pytest.raises(InputError, match=message):
        sparkred.reduce(PATIENTS, costs=costs, **PATIENT_OPTIONS)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("coverage", [0.95, 1])
def test_update_with_costs_returns_reduct_without_costs_file(seed, coverage, tmp_path):
    rows, costs, _ = make_problem(seed)
    options = {"scaling": "none", "delta": 0, "coverage": coverage, "method": "widar"}
    path = tmp_path / "costs.csv"
    pairs = to_cost_pairs(costs)
    path.write_text(
        "column,cost,group\n" + "".join(f"{name},{cost},{group}\n" for name, (cost, group) in pairs.items())
    )
    table = to_arrow_table(rows)
    sparkred.reduce(table[:12], costs=path, state=tmp_path / "state", categorical=list(costs), **options, **OPTIONS)
    path.unlink()
    reduct = sparkred.update(tmp_path / "state", add=table[12:], threads=1).reduct
    assert reference.is_reduct(reference.PairCriterion(rows, dict.fromkeys(costs), coverage=coverage), reduct)
    assert sparkred.load(tmp_path / "state").cost == float(compute_total_cost(reduct, costs))


def test_update_adds_cheapest_attribute_that_restores_coverage(tmp_path):
    table = pd.DataFrame(PATIENTS)
    costs = {"lab_a": 1, "lab_b": 60, "scan": 70}
    assert sparkred.reduce(table[:2], costs=costs, state=tmp_path, **PATIENT_OPTIONS).reduct == ["lab_a"]
    assert sparkred.update(tmp_path, add=table[2:], threads=1).reduct == ["lab_a", "lab_b"]
    assert sparkred.refit(tmp_path, costs=costs | {"scan": 2}, threads=1).reduct == ["scan"]
    assert sparkred.load(tmp_path).cost == 2
    sparkred.refit(tmp_path, reset="costs", threads=1)
    assert sparkred.load(tmp_path).cost is None


def test_state_prices_renamed_and_added_columns(tmp_path, caplog):
    sparkred.reduce(PATIENTS, costs=PANEL_COSTS, state=tmp_path, **PATIENT_OPTIONS)
    sparkred.update(tmp_path, rename="lab_a=glucose,scan=lab_scan", threads=1)
    new_columns = {"id": [1, 2, 3], "lab_c": ["p", "p", "q"], "survey": ["p", "q", "p"]}
    sparkred.update(tmp_path, add_columns=new_columns, threads=1)
    assert "stored costs lack 'survey'" in caplog.text
    sparkred.refit(tmp_path, threads=1)
    result = sparkred.load(tmp_path)
    assert result.column_costs == {"glucose": 30, "lab_b": 30, "lab_c": 30, "lab_scan": 50, "survey": 50}
    assert (result.cost, set(result.cost_groups)) == (30, {"glucose", "lab_b", "lab_c"})
