"""The command line logs as text or as JSON, and Python callers get the same context as record attributes."""

import json
import logging
import re
import subprocess
import sys
import warnings
from datetime import datetime

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import sparkred
from sparkred.cli.main import run_cli
from sparkred.engine.local import ThreadEngine
from sparkred.log_context import redact_credentials, use_log_context
from sparkred.options.commands import COMMANDS

TABLE = {"id": [1, 2, 3], "a": ["p", "q", "p"], "b": ["r", "r", "s"], "y": ["yes", "no", "no"]}
BATCH = {"id": [4], "a": ["q"], "b": ["s"], "y": ["no"]}
NOISY_SCRIPT = """
import os, subprocess, sys, sparkred
from sparkred.cli.main import main

def write_to_stderr(**_):
    print("from print", file=sys.stderr)
    os.write(2, b"from a native library \\xff\\n")
    subprocess.run(["sh", "-c", "echo from a child >&2"])
    print("without a newline", end="", file=sys.stderr)
    raise KeyboardInterrupt

sparkred.history = write_to_stderr
main()
"""


@pytest.fixture
def update_arguments(tmp_path):
    """The arguments of an update that inserts one row into a new state."""
    sparkred.reduce(TABLE, label="y", id="id", state=tmp_path / "state")
    pq.write_table(pa.table(BATCH), tmp_path / "batch.parquet")
    return ["update", str(tmp_path / "state"), "--add", str(tmp_path / "batch.parquet"), "--batch-id", "night-1"]


def parse_entries(stderr):
    """Parse each line of `stderr` as a JSON log entry, and check the keys that all entries have."""
    entries = [json.loads(line) for line in stderr.splitlines()]
    for entry in entries:
        assert entry.keys() >= {"time", "level", "message", "logger", "command"}
        assert datetime.fromisoformat(entry["time"]).tzinfo is not None
    return entries


def test_update_with_json_format_logs_source_findings_commit_and_duration(update_arguments, capsys):
    assert run_cli([*update_arguments, "--json", "--log-format", "JSON"]) == 0

    stdout, stderr = capsys.readouterr()
    entries = parse_entries(stderr)
    assert json.loads(stdout)["inserted"] == 1
    assert {(entry["level"], entry["command"], entry["state"], entry["batch_id"]) for entry in entries} == {
        ("INFO", "update", update_arguments[1], "night-1")
    }
    events = {entry["event"]: entry for entry in entries if "event" in entry}
    assert list(events) == ["started", "state_opened", "table_opened", "committed", "result", "finished"]
    assert events["state_opened"]["base_version"] == 1
    assert update_arguments[3] in events["table_opened"]["message"]
    assert (events["committed"]["version"], events["committed"]["rows"]) == (2, 4)
    assert events["result"]["result"]["inserted"] == 1
    assert events["finished"]["exit_code"] == 0


def test_update_at_debug_level_logs_plan_and_size_of_each_phase(update_arguments, capsys):
    assert run_cli([*update_arguments, "--json", "--log-format", "json", "--log-level", "Debug", "--threads", "1"]) == 0

    stdout, stderr = capsys.readouterr()
    result = json.loads(stdout)
    entries = parse_entries(stderr)
    phases = {entry["phase"]: entry for entry in entries if entry.get("event") == "phase"}
    assert phases.keys() == result["seconds"]["phases"].keys() >= {"read", "merge", "drift", "search", "commit"}
    assert (phases["read"]["rows"], phases["search"]["rows"]) == (1, 4)
    assert phases["commit"]["bytes"] == result["bytes_written"]
    assert sum(result["seconds"]["phases"].values()) <= result["seconds"]["total"]
    assert "It runs 1 tasks at once (limited by --threads)" in stderr
    assert "Update plan: " in stderr


@pytest.mark.parametrize("flags", [[], ["--quiet"], ["--log-level", "warning"], ["--quiet", "--log-format", "json"]])
def test_small_update_without_info_level_logs_nothing(update_arguments, capsys, flags):
    assert run_cli([*update_arguments, *flags]) == 0
    assert capsys.readouterr().err == ""


def test_text_format_with_level_has_time_level_command_and_batch_id(update_arguments, capsys):
    assert run_cli([*update_arguments, "--log-level", "info"]) == 0

    lines = capsys.readouterr().err.splitlines()
    assert "Finished update with exit code 0" in lines[-1]
    for line in lines:
        assert re.match(r"\d{4}-\S+[+-]\d\d:\d\d INFO \[update night-1\] sparkred\.\S+: \w", line)


def test_log_options_come_from_config_unless_command_line_overrides_them(update_arguments, tmp_path, capsys):
    config_path = tmp_path / "config.toml"
    config_path.write_text('log-format = "json"\nlog_level = "DEBUG"\n')
    arguments = [*update_arguments, "--dry-run", "--config", str(config_path)]

    def list_levels(*flags):
        assert run_cli([*arguments, *flags]) == 0
        return {entry["level"] for entry in parse_entries(capsys.readouterr().err)}

    assert list_levels() == {"DEBUG", "INFO"}
    assert list_levels("--quiet") == set()
    config_path.write_text('log-format = "json"\nquiet = true\n')
    assert list_levels("--log-level", "info") == {"INFO"}


def test_update_with_matched_alert_logs_warnings_with_column_and_exit_code(tmp_path, capsys):
    table = {"id": range(200), "a": ["p", "q"] * 100, "y": ["yes", "no"] * 100}
    sparkred.reduce(table, label="y", id="id", state=tmp_path / "state")
    pq.write_table(pa.table(table | {"id": range(200, 400), "a": ["P1", "Q1"] * 100}), tmp_path / "batch.parquet")
    arguments = ["update", str(tmp_path / "state"), "--add", str(tmp_path / "batch.parquet"), "--fail-on", "drift"]

    assert run_cli([*arguments, "--log-format", "json", "--log-level", "warning"]) == 4

    drift_entry, final_entry = parse_entries(capsys.readouterr().err)
    assert (drift_entry["event"], drift_entry["column"], drift_entry["kind"]) == ("drift", "a", "categories")
    assert final_entry["exit_code"] == 4


@pytest.mark.parametrize("command_name", COMMANDS)
def test_usage_error_of_each_command_is_one_json_entry_with_exit_code(command_name, capsys):
    assert run_cli([command_name, "--unknown", "--log-format=json"]) == 2

    (entry,) = parse_entries(capsys.readouterr().err)
    assert (entry["level"], entry["command"], entry["exit_code"]) == ("ERROR", command_name, 2)
    assert "--unknown" in entry["message"]


def test_invalid_log_level_is_reported_in_format_from_config(tmp_path, capsys):
    (tmp_path / "config.toml").write_text('log_format = "json"')

    assert run_cli(["history", "state", "--log-level", "loud", "--config", str(tmp_path / "config.toml")]) == 2

    (entry,) = parse_entries(capsys.readouterr().err)
    assert entry["message"] == "--log-level must be one of debug, info, warning, error, got 'loud'."


def test_input_error_is_last_json_entry_with_batch_id_and_no_traceback(tmp_path, capsys):
    assert run_cli(["update", str(tmp_path), "--add", "x.csv", "--batch-id", "7", "--log-format", "json"]) == 2

    entry = parse_entries(capsys.readouterr().err)[-1]
    assert (entry["event"], entry["error"], entry["exit_code"], entry["batch_id"]) == ("failed", "InputError", 2, "7")
    assert "traceback" not in entry


@pytest.mark.filterwarnings("default")
def test_python_warning_and_unexpected_exception_are_json_entries(monkeypatch, capsys):
    def warn_and_fail(**_):
        warnings.warn("first line\nsecond line", stacklevel=1)
        raise ZeroDivisionError("a bug")

    monkeypatch.setattr(sparkred, "history", warn_and_fail)

    assert run_cli(["history", "state", "--log-format", "json"]) == 1

    warning_entry, error_entry = parse_entries(capsys.readouterr().err)
    assert (warning_entry["level"], warning_entry["command"]) == ("WARNING", "history")
    assert "first line\nsecond line" in warning_entry["message"]
    assert (error_entry["message"], error_entry["exit_code"]) == ("Unexpected ZeroDivisionError: a bug", 1)
    assert "in warn_and_fail" in error_entry["traceback"]


def test_json_format_wraps_lines_that_other_code_writes_to_stderr():
    command = [sys.executable, "-c", NOISY_SCRIPT, "history", "state", "--log-format", "json"]

    process = subprocess.run(command, capture_output=True, text=True)

    entries = parse_entries(process.stderr)
    assert [entry["message"] for entry in entries if entry["logger"] == "stderr"] == [
        "from print",
        "from a native library \\xff",
        "from a child",
        "without a newline",
    ]
    assert [entry["exit_code"] for entry in entries if entry["level"] == "ERROR"] == [process.returncode] == [130]


def test_python_caller_gets_context_as_record_attributes_and_no_handler(update_arguments, caplog):
    with caplog.at_level(logging.DEBUG, "sparkred"):
        result = sparkred.update(update_arguments[1], add=BATCH, batch_id="night-2")

    contexts = {(record.command, record.state, record.batch_id) for record in caplog.records}
    assert contexts == {("update", update_arguments[1], "night-2")}
    assert {record.phase for record in caplog.records} == {None, *result.seconds.phases}
    assert "sparkred.state.metadata.transaction" in {record.name for record in caplog.records}
    assert not logging.getLogger("sparkred").handlers


def test_record_from_worker_thread_and_new_logger_has_context_of_command(caplog):
    with use_log_context("update", {"batch_id": 7}), ThreadEngine(2) as engine:
        engine.map_tasks(logging.getLogger("sparkred.imported_late").warning, ["first", "second"])
    logging.getLogger("sparkred.imported_late").warning("third")

    assert [record.batch_id for record in caplog.records] == ["7", "7", None]


@pytest.mark.parametrize(
    "uri",
    [
        "s3://KEY:SECRET@bucket/state",
        "s3://KEY:SE/CR@ET@bucket/state",
        "https://SECRET@host/state",
        "s3://bucket/state?region=x&secret_key=SECRET",
        "sc://host:15002/;token=SECRET",
    ],
)
def test_records_mask_credentials_in_message_and_state(uri, caplog):
    with use_log_context("update", {"state": uri}):
        logging.getLogger("sparkred.api").warning("Opened %s today.", uri)

    (record,) = caplog.records
    assert record.getMessage() == f"Opened {record.state} today."
    assert not re.search("KEY|SE|CR|ET", record.state)
    assert re.search("bucket|host", record.state)


@pytest.mark.parametrize("text", ["s3://bucket/user@example.com/state", "hdfs://host:8020/a=1/part-?.csv", "a;b=c"])
def test_redact_credentials_keeps_paths_without_credentials(text):
    assert redact_credentials(text) == text
