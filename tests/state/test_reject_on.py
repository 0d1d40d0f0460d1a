"""`update --reject-on`: the exit code of --fail-on, and no commit."""

import json
import os
import subprocess
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import sparkred
from sparkred.api import update as update_module
from sparkred.cli.main import run_cli

NIGHTLY_SCRIPT = Path(__file__).parents[2] / "scripts" / "nightly.sh"
STORED_ROW_COUNT = 200
NEW_IDS = range(STORED_ROW_COUNT, STORED_ROW_COUNT + 60)


def make_rows(ids, **columns):
    """Return rows whose label is determined by `key`. `columns` replace the generated ones."""
    generated_columns = {
        "id": ids,
        "key": ["pq"[row_id % 2] for row_id in ids],
        "note": ["rst"[row_id % 3] for row_id in ids],
        "flag": [row_id // 2 % 2 for row_id in ids],
        "class": ["uv"[row_id % 2] for row_id in ids],
    }
    return pa.table(generated_columns | columns)


DRIFTING_ROWS = make_rows(NEW_IDS, note=[None, "r"] * 30)
CHANGING_ROW = make_rows([STORED_ROW_COUNT], note=["new"], **{"class": ["v"]})  # only `note` discerns it from class u
BATCHES_BY_CONDITION = {
    "change": {"add": CHANGING_ROW},
    "drift": {"add": DRIFTING_ROWS},
    "refusal": {"delete": range(0, STORED_ROW_COUNT, 2)},
}


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@pytest.fixture
def state_path(tmp_path):
    sparkred.reduce(
        make_rows(range(STORED_ROW_COUNT)), id="id", label="class", method="widar", state=tmp_path / "state"
    )
    return tmp_path / "state"


@pytest.mark.parametrize(("condition", "exit_code"), [("change", 3), ("drift", 4), ("refusal", 5)])
def test_rejected_batch_changes_no_file_and_applies_later_with_same_id(state_path, condition, exit_code):
    files = read_files(state_path)
    batch = BATCHES_BY_CONDITION[condition] | {"batch_id": "monday", "drift_ignore": "flag"}
    rejected = sparkred.update(state_path, reject_on=condition, **batch)
    assert (rejected.rejected_on, rejected.exit_code) == ([condition], exit_code)
    assert (rejected.version, rejected.applied_in, rejected.bytes_written) == (1, None, 0)
    assert repr(rejected).startswith(f"The batch was rejected, because `reject_on` matched {condition}")
    assert (rejected.reduct, rejected.rows) == (["key"], STORED_ROW_COUNT)
    assert read_files(state_path) == files

    accepted = sparkred.update(state_path, fail_on=condition, **batch)
    assert (accepted.version, accepted.replayed, accepted.exit_code) == (2, False, exit_code)
    assert all(accepted[name] == rejected[name] for name in ("added", "removed", "inserted", "deleted", "drifted"))

    replayed = sparkred.update(state_path, reject_on=condition, **batch)
    assert (replayed.replayed, replayed.rejected_on, replayed.exit_code) == (True, [], 0)


def test_corrected_batch_applies_with_id_of_rejected_batch(state_path):
    assert sparkred.update(state_path, DRIFTING_ROWS, batch_id="monday", reject_on="drift").exit_code == 4
    result = sparkred.update(state_path, make_rows(NEW_IDS), batch_id="monday", reject_on="drift,change,refusal")
    assert (result.version, result.exit_code) == (2, 0)


def test_exit_code_of_rejection_takes_precedence_over_fail_on(state_path):
    batch = pa.concat_tables([CHANGING_ROW, DRIFTING_ROWS[1:]])
    rejected = sparkred.update(state_path, batch, fail_on="drift", reject_on="change")
    assert (rejected.failed_on, rejected.rejected_on, rejected.exit_code) == (["drift"], ["change"], 3)
    committed = sparkred.update(state_path, batch, fail_on="drift", reject_on="refusal")
    assert (committed.version, committed.exit_code) == (2, 4)


def test_dry_run_reports_that_batch_would_be_rejected(state_path):
    result = sparkred.update(state_path, DRIFTING_ROWS, reject_on="drift", dry_run=True)
    assert result.exit_code == 4
    assert "would be rejected" in repr(result)


def test_rejected_batch_does_not_store_its_automatic_refit(state_path):
    files = read_files(state_path)
    batch = DRIFTING_ROWS.set_column(3, "flag", [[2, *[0] * 59]])
    result = sparkred.update(state_path, batch, reject_on="drift")
    assert result.refitted
    assert result.rejected_on == ["drift"]
    assert read_files(state_path) == files


def test_batch_is_judged_again_after_commit_conflict(state_path, monkeypatch):
    sparkred.update(state_path, drift_ignore="note")
    plan_merge = update_module.plan_merge

    def plan_after_competing_commit(*arguments):
        monkeypatch.undo()
        sparkred.update(state_path, drift_threshold="note=default")
        return plan_merge(*arguments)

    monkeypatch.setattr(update_module, "plan_merge", plan_after_competing_commit)
    result = sparkred.update(state_path, DRIFTING_ROWS, reject_on="drift")
    assert (result.rejected_on, result.version) == (["drift"], 3)
    assert not list(state_path.glob("rows/00000003*"))


def test_cli_prints_and_saves_rejected_result_and_exits_with_6_for_guard(state_path, tmp_path, capsys):
    pq.write_table(DRIFTING_ROWS, batch_path := tmp_path / "batch.parquet")
    result_path = tmp_path / "result.json"
    arguments = ["update", str(state_path), "--json", "--reject-on", "drift,refusal"]
    assert run_cli([*arguments, "--add", str(batch_path), "--save", str(result_path)]) == 4
    printed_result = json.loads(capsys.readouterr().out)
    assert printed_result == json.loads(result_path.read_text())
    assert printed_result["rejected_on"] == ["drift"]
    assert run_cli([*arguments, "--snapshot", str(batch_path)]) == 6


def test_nightly_script_stops_at_rejected_batch_without_marking_it_applied(tmp_path):
    program_path = tmp_path / "sparkred"
    program_path.write_text("""#!/bin/sh
case $1$4 in
    history) echo '{"versions": [{"batch_id": null, "in_effect": false, "time": "2020-01-01T00:00:00+00:00"}]}' ;;
    update*-alerted) echo '{"rejected_on": []}'; exit 5 ;;
    update*-rejected) echo '{"rejected_on": ["drift"]}'; exit 4 ;;
    update*) echo '{"rejected_on": []}' ;;
esac
""")
    program_path.chmod(0o755)
    inbox_path = tmp_path / "inbox"
    for batch_name in ("1-alerted", "2-rejected", "3-later"):
        (inbox_path / batch_name).mkdir(parents=True)
        (inbox_path / batch_name / "_SUCCESS").touch()
    environment = os.environ | {"SPARKRED": str(program_path)}
    command = [NIGHTLY_SCRIPT, tmp_path / "state", inbox_path]
    process = subprocess.run(command, env=environment, check=False, capture_output=True)
    assert (process.returncode, json.loads(process.stdout)) == (4, {"rejected_on": ["drift"]})
    assert [path.parent.name for path in inbox_path.glob("*/applied.json")] == ["1-alerted"]
