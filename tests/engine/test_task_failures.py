"""Spark retries I/O errors but not deterministic ones, and each failure reaches the caller with its own class."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = [pytest.mark.spark, pytest.mark.long]


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    """Return the outcome of each scenario of failing_job.py by name, and its error output as "stderr".

    The job runs in a subprocess, because the shared session allows only one attempt for each task.
    """
    session_type = os.environ.get("SPARKRED_TEST_SPARK", "classic")
    script_path = Path(__file__).with_name("failing_job.py")
    command = [sys.executable, script_path, session_type, tmp_path_factory.mktemp("attempts")]
    environment = {name: value for name, value in os.environ.items() if not name.startswith("SPARK_CONNECT")}
    process = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert process.returncode == 0, process.stderr
    return json.loads(process.stdout.splitlines()[-1]) | {"stderr": process.stderr}


def test_map_tasks_with_transient_io_error_succeeds_on_retry(outcomes):
    assert outcomes["transient"] == {"results": ["success"], "attempt_count": 2}


@pytest.mark.parametrize(
    ("scenario", "expected_class", "expected_message", "expected_attempt_count"),
    [
        ("storage", "StorageError", "Cannot read s3://bucket/é.parquet: timeout.", 2),
        ("input", "InputError", "Invalid value.", 1),
        ("corrupt", "CorruptStateError", "File is missing.", 1),
    ],
)
def test_map_tasks_with_sparkred_error_raises_same_class_and_message(
    outcomes, scenario, expected_class, expected_message, expected_attempt_count
):
    outcome = outcomes[scenario]
    assert outcome["class"] == expected_class
    assert outcome["message"] == expected_message
    assert outcome["attempt_count"] == expected_attempt_count
    assert f"sparkred.errors.{expected_class}: " in outcome["cause"]


def test_map_tasks_with_deterministic_error_keeps_attributes_and_cause(outcomes):
    assert outcomes["corrupt"]["attributes"] == {"missing": "rows/1.parquet"}
    assert "original cause" in outcomes["input"]["cause"]


@pytest.mark.parametrize(
    ("scenario", "expected_reason"), [("crash", "exited unexpectedly"), ("bug", "ZeroDivisionError: division by zero")]
)
def test_map_tasks_with_aborted_job_raises_execution_error_with_one_line_reason(outcomes, scenario, expected_reason):
    outcome = outcomes[scenario]
    assert outcome["class"] == "ExecutionError"
    assert expected_reason in outcome["message"]
    assert expected_reason in outcome["cause"]
    assert "\n" not in outcome["message"]


def test_local_session_with_failed_tasks_prints_no_traceback(outcomes):
    assert "Traceback" not in outcomes["stderr"]
    assert "\tat " not in outcomes["stderr"]


@pytest.mark.skipif(os.environ.get("SPARKRED_TEST_SPARK") == "connect", reason="Spark Connect does not report retries")
def test_map_tasks_warns_of_retry_only_for_job_that_succeeded(outcomes):
    warnings = [line for line in outcomes["stderr"].splitlines() if "after retries" in line]
    assert warnings == ["Spark job 0 (Working) succeeded after retries. Failed attempts: 1 of tasks, 0 of stages."]
