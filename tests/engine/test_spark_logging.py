"""Spark applications and jobs are named for the command, and stderr stays parseable beside a JVM."""

import json
import os
import subprocess
import sys

import pytest
from spark_submit_support import LOOPBACK_SETTINGS, create_spark_home
from table_support import EXAMPLES_DIRECTORY, PROJECT_ROOT

import sparkred
from sparkred.engine.spark import SparkEngine
from sparkred.log_context import use_log_context
from sparkred.phases import collect_phase_timings, track_phase

pytestmark = [pytest.mark.spark, pytest.mark.long]

EXAMPLE_ARGUMENTS = [EXAMPLES_DIRECTORY / "widar.csv", "--label", "class", "--id", "id", "--method", "widar", "--json"]
ENVIRONMENT = {name: value for name, value in os.environ.items() if not name.startswith("SPARK_CONNECT")}


def run_spark_submit(directory, submit_arguments, job_arguments):
    """Submit jobs/run.py to a local master, and return the finished process and the entries of its event log."""
    spark_home = create_spark_home(directory)
    event_directory = directory / "events"
    event_directory.mkdir()
    settings = {"enabled": "true", "dir": event_directory.as_uri(), "compress": "false", "rolling.enabled": "false"}
    settings = LOOPBACK_SETTINGS | {f"spark.eventLog.{key}": value for key, value in settings.items()}
    command = [spark_home / "bin" / "spark-submit", "--master", "local[1]", *submit_arguments]
    for key, value in settings.items():
        command += ["--conf", f"{key}={value}"]
    command += ["jobs/run.py", *job_arguments]
    environment = ENVIRONMENT | {"SPARK_HOME": str(spark_home), "SPARK_SCALA_VERSION": "2.13"}
    process = subprocess.run(command, cwd=PROJECT_ROOT, env=environment, capture_output=True, text=True)
    (log_path,) = event_directory.glob("local-*")
    return process, [json.loads(line) for line in log_path.read_text().splitlines()]


def get_application_name(events):
    return next(event["App Name"] for event in events if event["Event"] == "SparkListenerApplicationStart")


def test_spark_submit_prints_result_on_stdout_and_log_on_stderr_and_names_jobs(tmp_path):
    state = tmp_path / "state"

    process, events = run_spark_submit(
        tmp_path, [], ["reduce", *EXAMPLE_ARGUMENTS, "--state", state, "--log-format", "json"]
    )

    assert json.loads(process.stdout)["version"] == 1
    entries = [json.loads(line) for line in process.stderr.splitlines() if line.startswith("{")]
    assert {"started", "spark", "committed", "finished"} <= {entry.get("event") for entry in entries}
    assert get_application_name(events) == f"sparkred reduce {state}"
    jobs = [event["Properties"] for event in events if event["Event"] == "SparkListenerJobStart"]
    labels = {job["spark.job.description"].rpartition(": ")[0] for job in jobs}
    assert labels >= {f"sparkred reduce {state} ({phase})" for phase in ("profile", "commit")}


def test_spark_submit_keeps_explicit_name_and_logs_error_on_stderr(tmp_path):
    process, events = run_spark_submit(tmp_path, ["--name", "mine"], ["history", tmp_path / "missing"])

    assert get_application_name(events) == "mine"
    assert (process.returncode, process.stdout) == (2, "")
    (error_line,) = [line for line in process.stderr.splitlines() if " ERROR [history] " in line]
    assert str(tmp_path / "missing") in error_line
    assert error_line.endswith("(exit code 2)")


def test_json_format_with_local_master_wraps_output_of_jvm():
    command = [sys.executable, "-m", "sparkred", "describe", EXAMPLE_ARGUMENTS[0], "--master", "local[1]"]

    process = subprocess.run([*command, "--log-format", "json"], env=ENVIRONMENT, capture_output=True, text=True)

    entries = [json.loads(line) for line in process.stderr.splitlines()]
    assert process.returncode == 0
    assert {"stderr", "sparkred.api.events"} <= {entry["logger"] for entry in entries}


def test_jobs_on_callers_session_are_labeled_and_restore_its_settings(spark):
    is_connect = ".connect." in type(spark).__module__

    def get_settings():
        if is_connect:
            return set(spark.getTags())
        keys = ("spark.jobGroup.id", "spark.job.description")
        return [*map(spark.sparkContext.getLocalProperty, keys), *spark.sparkContext.getJobTags()]

    if not is_connect:
        spark.sparkContext.setJobGroup("my group", "my description")
    settings_before = get_settings()
    try:
        with (
            use_log_context("update", {"state": "s3://bucket/a,b"}),
            collect_phase_timings(),
            track_phase("merge"),
            SparkEngine(spark) as engine,
        ):
            settings_inside = engine._run_job(get_settings, "Joining", task_count=1)
        sparkred.describe({"a": ["p", "q"]}, spark=spark)
        assert get_settings() == settings_before
    finally:
        if not is_connect:
            spark.sparkContext.setLocalProperty("spark.jobGroup.id", None)
            spark.sparkContext.setLocalProperty("spark.job.description", None)

    if is_connect:
        assert "sparkred update s3://bucket/a b (merge): Joining" in settings_inside
    else:
        assert settings_inside[:2] == ["my group", "sparkred update s3://bucket/a,b (merge): Joining"]
