"""Backward compatibility with the states in tests/fixtures, which were written in each released state format."""

import shutil

import pyarrow as pa
import pytest
import reference
from fixtures.make_states import make_numeric_rows
from state_support import read_live_rows
from table_support import PROJECT_ROOT, to_arrow_table

import sparkred
from sparkred.state.metadata.manifest import FORMAT_VERSION

FIXTURES_DIRECTORY = PROJECT_ROOT / "tests" / "fixtures"
EXAMPLE_RADII = {"c1": None, "c2": None, "c3": None, "c4": 0.1}  # None marks a categorical attribute


def copy_fixture_state(format_version, name, directory):
    """Copy the fixture state `name` of `format_version` into `directory`, and return the path of the copy."""
    return shutil.copytree(FIXTURES_DIRECTORY / f"format-{format_version}" / name, directory / "state")


@pytest.mark.parametrize("method", ["widar", "neighborhood"])
@pytest.mark.parametrize("format_version", range(1, FORMAT_VERSION + 1))
def test_fixture_state_supports_replay_update_rollback_refit_and_vacuum(tmp_path, format_version, method):
    state_path = copy_fixture_state(format_version, method, tmp_path)
    initial_history = sparkred.history(state_path)
    initial_rows = read_live_rows(state_path)
    labels = {id: row["class"] for id, row in initial_rows.items()}
    assert labels == {"x2": 1, "x3": 0, "x4": None, "x5": None, "x6": 1, "x7": None}
    assert sparkred.update(state_path, delete=["x1"], batch_id="first").replayed
    assert sparkred.update(state_path, pa.table({"id": ["x6"], "class": [1]}), batch_id="late label").replayed

    new_row = {"id": "x8", "c1": "a", "c2": "a", "c3": "a", "c4": 0.62, "class": 0}
    retained_rows = [row for id, row in initial_rows.items() if id != "x7"]
    expected_reduct = reference.update_reduct(
        initial_history.reduct, retained_rows, [*retained_rows, new_row], EXAMPLE_RADII, method=method
    )
    assert expected_reduct != initial_history.reduct
    assert sparkred.update(state_path, to_arrow_table([new_row]), delete=["x7"]).reduct == expected_reduct
    assert sparkred.rollback(state_path, initial_history.version).reduct == initial_history.reduct
    sparkred.refit(state_path)
    sparkred.vacuum(state_path, retain_days=0)
    assert read_live_rows(state_path) == initial_rows


@pytest.mark.parametrize("model_type", ["select", "semi-p", "estimate"])
@pytest.mark.parametrize("format_version", range(1, FORMAT_VERSION + 1))
def test_fixture_state_of_each_model_type_supports_report_and_update(tmp_path, format_version, model_type):
    state_path = copy_fixture_state(format_version, model_type, tmp_path)
    initial_history = sparkred.history(state_path)
    initial_rows = list(read_live_rows(state_path).values())
    new_rows = make_numeric_rows(1000, 10)
    sparkred.report(state_path, tmp_path / "report.html")
    result = sparkred.update(state_path, to_arrow_table(new_rows), delete=[0])
    assert result.rows == len(initial_rows) + 9
    assert result.is_estimate == (model_type == "estimate")
    if model_type == "semi-p":
        radii = {attribute["name"]: attribute["radius"] for attribute in initial_history.summary["attributes"]}
        retained_rows = initial_rows[1:]
        assert result.reduct == reference.update_reduct(
            initial_history.reduct, retained_rows, retained_rows + new_rows, radii, method=model_type
        )
    else:
        assert result.reduct == initial_history.reduct


def test_update_of_format_2_rules_keeps_rule_ids_and_updates_counts(tmp_path):
    state_path = copy_fixture_state(2, "rules", tmp_path)
    initial_rules = sparkred.history(state_path).summary["result"]["rules"]
    result = sparkred.update(state_path, to_arrow_table(make_numeric_rows(1000, 10)), delete=[1])
    assert [rule.id for rule in result.rules] == [rule["id"] for rule in initial_rules]
    live_table = to_arrow_table(list(read_live_rows(state_path).values()))
    predictions = sparkred.predict(live_table, state_path).to_pylist()
    for rule in result.rules:
        assert rule.decided == sum(row["rule"] == rule.id and row["class"] is not None for row in predictions)


def test_update_of_format_2_state_matches_composite_ids_and_detects_replay(tmp_path):
    state_path = copy_fixture_state(2, "composite", tmp_path)
    assert sparkred.update(state_path, expire="day", before=10, batch_id="first").replayed
    result = sparkred.update(state_path, delete=[("s1", 21), ("s0", 21)], expire="day", before=20)
    assert (result.rows, result.expired, result.unknown_deletes) == (279, 10, 1)


def test_update_of_format_3_state_uses_stored_outcome_and_feed_positions(tmp_path):
    state_path = copy_fixture_state(3, "positions", tmp_path)
    applied_feed = {"id": [2, 999], "__op": ["d", "d"], "__lsn": [200, 201]}
    assert sparkred.update(state_path, changes=applied_feed, batch_id="first").unknown_ids == [999]
    late_rows = [row | {"__op": "u", "__lsn": 50} for row in make_numeric_rows(1, 3)]
    result = sparkred.update(state_path, changes=to_arrow_table(late_rows))
    assert (result.stale, result.replaced) == (2, 1)


def test_format_3_state_keeps_costs_drift_thresholds_and_schema_changes(tmp_path):
    state_path = copy_fixture_state(3, "costs", tmp_path)
    assert sparkred.history(state_path).versions[-1].new_columns == ["g"]
    new_rows = [row | {"g": "p"} for row in make_numeric_rows(120, 5)]
    result = sparkred.update(state_path, to_arrow_table(new_rows))
    assert result.drift_thresholds == {"c:missing": 0.9, "d": "off"}
    assert result.cost == 5 * bool({"a", "b"} & set(result.reduct)) + len(set(result.reduct) - {"a", "b"})


def test_refit_of_format_3_selection_stays_within_stored_budget(tmp_path):
    result = sparkred.refit(copy_fixture_state(3, "budget", tmp_path))
    assert (sorted(result.selected), result.cost) == (["a", "b"], 5)
