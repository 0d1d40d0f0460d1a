"""Test the default method, `informed`: WIDAR that starts from the columns that predict the label."""

import random

import numpy as np
import pyarrow as pa
import pytest
import reference
from table_support import make_random_rows, to_arrow_table

import sparkred
from sparkred.sklearn import ReductSelector

COLUMN_ROLES = {"label": "class", "id": "id"}


def make_rows_with_predictor(seed, row_count=120, first_id=0, predictor="weak"):
    """Return random rows whose label is a noisy copy of the column `predictor`, which is "weak" or "other".

    Both of these columns are binary and discern few pairs, so plain WIDAR prefers the random "wide" columns.
    """
    rng = random.Random(seed)
    rows = make_random_rows(seed, rows=row_count, columns=6, classes=2, unlabelled=0.3)
    for row_id, row in enumerate(rows, start=first_id):
        row["id"] = row_id
        row.update({f"wide{index}": f"w{rng.randrange(12)}" for index in range(12)})
        row.update({name: rng.choice("ppq") for name in ("weak", "other")})
        if row["class"] is not None:
            row["class"] = row[predictor] if rng.random() < 0.95 else rng.choice("pq")
    return rows


@pytest.mark.parametrize("coverage", [1, 0.99])
@pytest.mark.parametrize("seed", range(5))
def test_informed_equals_widar_with_predictors_kept(seed, coverage):
    rows = make_rows_with_predictor(seed)
    table = to_arrow_table(rows)

    result = sparkred.reduce(table, coverage=coverage, **COLUMN_ROLES)

    assert result.method == "informed"
    assert result.predictors[0] == "weak"
    assert result.predictors == sparkred.select(table, **COLUMN_ROLES).selected
    required_attributes = result.predictors + result.unconfirmed
    expected_reduct, _, _ = reference.find_reduct(rows, keep=required_attributes, coverage=coverage)
    assert result.reduct == expected_reduct
    assert result.reasons.keys() == set(result.reduct)
    assert all(name in required_attributes or name in result.witnesses for name in result.reduct)
    assert sparkred.reduce(table, method="widar", coverage=coverage, **COLUMN_ROLES).reduct[0] != "weak"


def test_informed_equals_widar_when_labels_are_random_or_absent():
    table = to_arrow_table(make_random_rows(2, rows=1500, columns=8, classes=2, unlabelled=0.1))
    for options in (COLUMN_ROLES, {"unlabelled": True, "id": "id", "ignore": "class"}):
        informed_result = sparkred.reduce(table, method="informed", **options)
        widar_result = sparkred.reduce(table, method="widar", **options)
        assert informed_result.predictors == informed_result.unconfirmed == []
        assert informed_result.started_from.endswith("so this is WIDAR's answer.")
        assert informed_result.reduct == widar_result.reduct
        assert informed_result.steps == widar_result.steps


def test_informed_lists_kept_column_first_and_not_as_predictor():
    result = sparkred.reduce(to_arrow_table(make_rows_with_predictor(0)), keep="other", **COLUMN_ROLES)
    assert result.reduct[:2] == ["other", "weak"]
    assert result.predictors == ["weak"]
    reasons = list(result.reasons.values())
    assert reasons[:2] == ["named in --keep", "predicts the label"]
    assert set(reasons[2:]) <= {"ranks high, but the labels are too few to confirm it", "needed to discern rows"}


def test_informed_keeps_column_whose_missingness_predicts_label():
    rng = np.random.default_rng(0)
    is_checked = rng.random(60) < 0.5
    table = {"box": np.where(is_checked, "Bike", None), "area": rng.choice(["n", "s"], 60), "class": is_checked}
    assert sparkred.reduce(table, label="class").reduct == ["box", "area"]


def test_verify_treats_predictors_as_neither_required_nor_redundant():
    table = to_arrow_table(make_rows_with_predictor(0))
    informed_reduct = sparkred.reduce(table, method="informed", **COLUMN_ROLES).reduct
    widar_reduct = sparkred.reduce(table, method="widar", **COLUMN_ROLES).reduct

    assert sparkred.verify(table, attributes=informed_reduct, **COLUMN_ROLES).is_reduct
    assert sparkred.verify(table, attributes=widar_reduct, **COLUMN_ROLES).is_reduct
    widar_verification = sparkred.verify(table, attributes=[*widar_reduct, "weak"], method="widar", **COLUMN_ROLES)
    assert widar_verification.redundant[-1] == "weak"
    assert "other" in sparkred.verify(table, attributes=[*informed_reduct, "other"], **COLUMN_ROLES).redundant


@pytest.mark.parametrize("search", ["exact", "guided"])
def test_informed_is_invariant_to_row_order_column_order_and_engine(run_options, search):
    rows = make_rows_with_predictor(1, row_count=300)
    reversed_rows = [dict(reversed(row.items())) for row in reversed(rows)]
    expected = sparkred.reduce(to_arrow_table(rows), search=search, threads=1, **COLUMN_ROLES)
    actual = sparkred.reduce(to_arrow_table(reversed_rows), search=search, **COLUMN_ROLES, **run_options)
    for field in ("reduct", "predictors", "unconfirmed", "steps", "dropped", "suspects"):
        assert actual[field] == expected[field]


def test_informed_update_revises_predictors_then_runs_widiar(tmp_path, run_options):
    rows = make_rows_with_predictor(0)
    result = sparkred.reduce(to_arrow_table(rows), state=tmp_path, **COLUMN_ROLES)
    radii, _ = reference.compute_radii(rows)
    stable_batch = make_rows_with_predictor(0, row_count=130)[120:]
    drifted_batch = make_rows_with_predictor(0, row_count=150, first_id=200, predictor="other")

    for batch, retained_rows, predictors in [(stable_batch, rows[5:], ["weak"]), (drifted_batch, [], ["other"])]:
        deleted_ids = {row["id"] for row in rows} - {row["id"] for row in retained_rows}
        previous_reduct = result.reduct
        rows = retained_rows + batch
        result = sparkred.update(tmp_path, to_arrow_table(batch), deleted_ids, **run_options)
        assert result.predictors == predictors
        required = predictors + result.unconfirmed
        initial_attributes = list(dict.fromkeys(previous_reduct + required))
        assert result.reduct == reference.update_reduct(initial_attributes, retained_rows, rows, radii, keep=required)

    reasons = {change.attribute: change.reason for change in result.reasons}
    assert reasons["other"] == "it now clearly predicts the label"
    assert reasons["weak"] == "it no longer counts as a predictor"


def test_update_and_refit_use_stored_method_instead_of_default(tmp_path):
    sparkred.reduce(to_arrow_table(make_rows_with_predictor(0)), method="widar", state=tmp_path, **COLUMN_ROLES)
    assert "weak" not in sparkred.update(tmp_path, delete=[0]).reduct
    assert "weak" not in sparkred.refit(tmp_path).reduct


def test_reduct_selector_and_evaluate_default_to_informed():
    frame = to_arrow_table(make_rows_with_predictor(0, row_count=200)).to_pandas().drop(columns="id")
    selector = ReductSelector().fit(frame.drop(columns="class"), frame["class"])
    assert selector.selected_[0] == "weak"
    evaluation = sparkred.evaluate(frame, label="class", folds=2)
    assert all(fold_columns[0] == "weak" for fold_columns in evaluation.chosen)


def test_informed_adds_predictor_when_high_cardinality_column_alone_meets_coverage():
    rng = np.random.default_rng(0)
    delays = rng.exponential(20, 30_000)
    tail_numbers = rng.integers(4000, size=30_000).astype(str)
    table = pa.table({"tail": tail_numbers, "delay": delays, "class": delays + rng.normal(0, 15, 30_000) > 30})
    assert sparkred.reduce(table, label="class", coverage=0.999, method="widar").reduct == ["tail"]
    assert sparkred.reduce(table, label="class", coverage=0.999).reduct == ["delay", "tail"]
