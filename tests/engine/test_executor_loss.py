"""Run `reduce` and `update` on hosts with separate disks, while executors are killed."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from executor_loss_job import OPTIONS, PHASES, PLAINTEXT, read_result_fields
from spark_submit_support import FAST_STARTUP_JVM_OPTIONS
from table_support import PROJECT_ROOT, make_random_rows, to_arrow_table

import sparkred

pytestmark = [pytest.mark.spark, pytest.mark.long]

SPARK_CONF = {
    "spark.dynamicAllocation.enabled": "true",
    "spark.dynamicAllocation.initialExecutors": "2",
    "spark.speculation": "true",
    "spark.speculation.quantile": "0.5",
    "spark.speculation.multiplier": "1.1",
    "spark.io.encryption.enabled": "true",
    "spark.shuffle.io.maxRetries": "0",  # a killed executor does not return, so retries only wait
    "spark.executor.extraJavaOptions": FAST_STARTUP_JVM_OPTIONS,
    "spark.ui.enabled": "false",
}


def can_create_namespaces():
    """Return whether `ip` and `unshare` are installed, and this process may create network and mount namespaces."""
    if not (shutil.which("ip") and shutil.which("unshare")):
        return False
    return subprocess.run(["unshare", "--net", "--mount", "true"], capture_output=True).returncode == 0


def write_parquet_files(table, directory):
    """Write `table` to `directory` as two files, which Spark reads as two partitions."""
    directory.mkdir()
    for index, rows in enumerate([table[: len(table) // 2], table[len(table) // 2 :]]):
        pq.write_table(rows, directory / f"{index}.parquet")


def test_reduce_and_update_with_killed_executors_match_in_process_results_and_leave_no_files(tmp_path):
    if not can_create_namespaces():
        pytest.skip("creating network namespaces requires root")
    table = to_arrow_table(make_random_rows(5, rows=600, columns=6, classes=2, unlabelled=0.3))
    table = table.append_column("constant", pa.array([PLAINTEXT.decode()] * len(table)))
    write_parquet_files(table[:400], tmp_path / "initial")
    write_parquet_files(table[400:], tmp_path / "batch")
    sparkred.reduce(table[:400], state=tmp_path / "expected", **OPTIONS)
    expected_fields = {"reduce": read_result_fields(tmp_path / "expected")}
    sparkred.update(tmp_path / "expected", add=table[400:])
    expected_fields["update"] = read_result_fields(tmp_path / "expected")
    phases = PHASES if "SPARKRED_ALL_CASES" in os.environ else ["reduce"]  # each kill costs a JVM start

    command = ["scripts/namespace-cluster.sh", "spark-submit", "--properties-file", "conf/spark.conf"]
    for key, value in SPARK_CONF.items():
        command += ["--conf", f"{key}={value}"]
    command += [Path(__file__).with_name("executor_loss_job.py"), tmp_path, *phases]
    environment = {name: value for name, value in os.environ.items() if not name.startswith("SPARK_CONNECT")}
    environment["PATH"] = f"{Path(sys.executable).parent}:{environment['PATH']}"
    environment["SPARK_DAEMON_JAVA_OPTS"] = FAST_STARTUP_JVM_OPTIONS
    process = subprocess.run(command, cwd=PROJECT_ROOT, env=environment, capture_output=True, text=True)

    assert process.returncode == 0, process.stdout[-5000:] + process.stderr[-3000:]
    output = json.loads(process.stdout.splitlines()[-1])
    for command_name, expected in expected_fields.items():
        assert output[command_name]["killed_phases"] == sorted(phases)
        assert output[command_name]["plaintext_paths"] == []
        assert output[command_name]["fields"] == expected
    assert process.stdout.count("Spark lost executor") == len(expected_fields) * len(phases)
    assert "succeeded after retries" in process.stdout
    assert output["job_description"] == "the caller's"
    assert output["cached_rdd_count"] == 0
    assert output["remaining_files"] == []
