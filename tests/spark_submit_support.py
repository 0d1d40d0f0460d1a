"""Run a job with spark-submit, and read from its event log which executors ran tasks."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

from table_support import PROJECT_ROOT

LOOPBACK_SETTINGS = {
    "spark.driver.host": "127.0.0.1",
    "spark.driver.bindAddress": "127.0.0.1",
    "spark.ui.enabled": "false",
}
FAST_STARTUP_JVM_OPTIONS = "-XX:TieredStopAtLevel=1"  # test jobs are too short to benefit from the optimizing JIT


def create_spark_home(parent_directory):
    """Return a SPARK_HOME in `parent_directory` that links to pyspark's files, and create it if necessary.

    A local-cluster master writes its workers' files under SPARK_HOME, which therefore must not be the installation.
    """
    import pyspark

    spark_home = parent_directory / "spark-home"
    if not spark_home.exists():
        spark_home.mkdir()
        for name in ("bin", "jars", "python"):
            (spark_home / name).symlink_to(Path(pyspark.__path__[0], name))
    return spark_home


def submit_job(
    job,
    arguments,
    event_log_directory,
    master="local-cluster[2,1,1024]",
    settings=None,
    expected_exit_code=0,
    **variables,
):
    """Run `job` with spark-submit, assert its exit code, and return its parsed JSON output if it succeeds.

    Args:
        job: The name of a script in jobs/, or the `Path` of another script.
        arguments: The script's command-line arguments, to which `--json` is appended.
        event_log_directory: Where Spark writes its event log.
        master: The master URL. The default starts two executors.
        settings: Additional Spark configuration.
        expected_exit_code: The exit code that spark-submit must return.
        **variables: Additional environment variables.
    """
    event_log_directory.mkdir(exist_ok=True)
    spark_conf = {
        **LOOPBACK_SETTINGS,
        "spark.eventLog.enabled": "true",
        "spark.eventLog.dir": event_log_directory.as_uri(),
        "spark.eventLog.compress": "false",
        "spark.eventLog.rolling.enabled": "false",
        "spark.executor.extraJavaOptions": FAST_STARTUP_JVM_OPTIONS,
        **(settings or {}),
    }
    spark_home = create_spark_home(event_log_directory.parent)
    is_custom_script = isinstance(job, Path)
    script_path = job if is_custom_script else f"jobs/{job}.py"
    command = [spark_home / "bin" / "spark-submit", "--master", master, "--properties-file", "conf/spark.conf"]
    for key, value in spark_conf.items():
        command += ["--conf", f"{key}={value}"]
    command += [script_path, *map(str, arguments), "--json"]
    environment = {name: value for name, value in os.environ.items() if not name.startswith("SPARK_CONNECT")}
    environment |= {"SPARK_HOME": str(spark_home), "PYSPARK_PYTHON": sys.executable, "SPARK_SCALA_VERSION": "2.13"}

    process = subprocess.run(command, cwd=PROJECT_ROOT, env=environment | variables, capture_output=True, text=True)
    shutil.rmtree(spark_home / "work", ignore_errors=True)
    assert process.returncode == expected_exit_code, process.stdout[-3000:] + process.stderr[-3000:]
    if expected_exit_code:
        return None
    # A custom script may print warnings before its one line of JSON.
    json_text = process.stdout.splitlines()[-1] if is_custom_script else process.stdout
    return json.loads(json_text)


def list_executors_by_job(event_log_directory):
    """Return a dict from each job description in the event logs to the ids of the executors that completed a task."""
    description_by_stage = {}
    executor_ids_by_description = {}
    for log_path in event_log_directory.iterdir():
        if log_path.name.startswith("."):  # a checksum file
            continue
        for event in map(json.loads, log_path.read_text().splitlines()):
            if event["Event"] == "SparkListenerJobStart":
                description = event["Properties"].get("spark.job.description")
                description_by_stage |= dict.fromkeys(event["Stage IDs"], description)
            elif event["Event"] == "SparkListenerTaskEnd" and not event["Task Info"]["Failed"]:
                description = description_by_stage[event["Stage ID"]]
                executor_ids_by_description.setdefault(description, set()).add(event["Task Info"]["Executor ID"])
    return executor_ids_by_description
