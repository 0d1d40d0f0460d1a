"""The fourteen nights of benchmarks/incidents.py, on a generated table."""

import importlib
import shutil

import numpy as np
import pyarrow as pa
from delta_support import assert_state_equals_table
from table_support import PROJECT_ROOT

import sparkred

NIGHTLY_ROW_COUNT = 40
ROW_COUNT = 800


def make_table():
    rng = np.random.default_rng(0)
    columns = {
        name: rng.choice(["secret-a", "secret-b", "secret-c"], ROW_COUNT) for name in ("late", "<old>", "faulty")
    }
    labels = np.where(columns["<old>"] == "secret-a", "secret-yes", "secret-no")
    return pa.table({"id": np.arange(ROW_COUNT), **columns, "class": labels})


def test_each_incident_is_resolved_from_its_log_and_shown_in_history(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(PROJECT_ROOT / "benchmarks")
    incidents = importlib.import_module("incidents")
    runs_by_night = {}
    runs = incidents.simulate_nights(tmp_path, make_table(), NIGHTLY_ROW_COUNT, "late", "<old>", "faulty")
    for night, exit_code, records in runs:
        events = [record.get("event") for record in records]
        alerts = [record["event"] for record in records if record["level"] != "INFO" and record["event"] != "finished"]
        runs_by_night.setdefault(night, []).append((exit_code, "committed" in events, alerts))
        assert "secret" not in str(records)
        if "rejected" in events:
            message = records[events.index("rejected")]["message"]
            assert "drift in 'faulty'" in message
            assert "commits after version 18, up to 20" in message

    committed = (0, True, [])
    assert runs_by_night == {night: [committed] for night in range(1, 15)} | {
        3: [(0, True, ["unmerged_columns"]), committed],
        6: [(2, False, ["failed"]), committed, committed],
        9: [(4, False, ["drift", "rejected"]), committed],
        12: [committed, (0, False, [])],
    }
    state_path = tmp_path / "state"
    assert_state_equals_table(state_path, tmp_path / "source")

    history = sparkred.history(state_path)
    assert sum(info.inserted for info in history.versions) == 14 * NIGHTLY_ROW_COUNT
    assert [(info.version, info.list_schema_changes()) for info in history.versions if info.list_schema_changes()] == [
        (4, ["did not merge late"]),
        (5, ["added late"]),
        (8, ["renamed <old> to renamed"]),
    ]
    assert " ".join(repr(history).splitlines()[3].split()[3:11]) == "update night-1 2 279 40 inserted, 1 deleted"
    sparkred.report(state_path, tmp_path / "report.html")
    report_html = (tmp_path / "report.html").read_text()
    assert all(text in report_html for text in ("source version", "40 inserted", "renamed &lt;old&gt; to renamed"))


def test_history_of_format_1_state_has_no_counts_that_it_did_not_record(tmp_path):
    state_path = shutil.copytree(PROJECT_ROOT / "tests" / "fixtures" / "format-1" / "widar", tmp_path / "state")
    history = sparkred.history(state_path)
    info = history.versions[1]
    assert (info.deleted, info.unchanged, info.source_version) == (1, None, None)
    assert "1 deleted" in repr(history)
    assert "source" not in repr(history)
