"""Benchmarks on standalone Spark clusters. The reported memory is the peak of the largest process.

As a script, this compares the checkout with the last release on executors that share no disk. That requires root.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import threading
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import psutil
from common import (
    BENCHMARK_DIRECTORY,
    KILOBYTES_PER_GIGABYTE,
    PROJECT_ROOT,
    WORK_DIRECTORY,
    format_shape,
    generate_table,
    run_sparkred,
    time_command,
)
from release import prepare_release_checkout
from run import print_markdown_tables

CLUSTER_DIRECTORY = WORK_DIRECTORY / "cluster"
POLL_INTERVAL_SECONDS = 0.5
CLUSTER_ENVIRONMENT = os.environ | {
    "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
    "PYSPARK_PYTHON": sys.executable,
    "SPARK_LOCAL_IP": "127.0.0.1",
    "SPARKRED_CLUSTER_DIR": str(CLUSTER_DIRECTORY),
}
LOOPBACK_CONF = {"spark.driver.host": "127.0.0.1", "spark.driver.bindAddress": "127.0.0.1", "spark.ui.enabled": "false"}
WARMUP_ROW_COUNT = 20_000


class Case(NamedTuple):
    """A call of `command` with `options` on a generated table, which is passed as a DataFrame or as a path."""

    command: str
    options: dict
    table_type: str
    row_count: int
    column_count: int
    is_dataframe: bool = False

    def build_call(self, row_count):
        """Return the arguments of `cluster_job.time_call` for a table of `row_count` rows."""
        path = generate_table(self.table_type, row_count, self.column_count)
        return {"command": self.command, "path": str(path), "is_dataframe": self.is_dataframe, "options": self.options}


CASES = {
    "path": Case("reduce", {"method": "widar"}, "mixed", 3_000_000, 40),
    "dataframe": Case("reduce", {"method": "widar"}, "mixed", 3_000_000, 40, is_dataframe=True),
    "select": Case("select", {}, "mixed", 3_000_000, 40, is_dataframe=True),
    "exact": Case("reduce", {"method": "widar", "search": "exact"}, "mixed", 300_000, 40),
    "neighborhood": Case("reduce", {"method": "neighborhood"}, "mixed", 300_000, 40),
}


@contextmanager
def start_cluster(worker_count=2):
    """Start a cluster with `worker_count` one-core workers, yield its master URL, and stop it on exit."""
    script = PROJECT_ROOT / "scripts" / "cluster.sh"
    output = subprocess.check_output([script, "start", str(worker_count)], env=CLUSTER_ENVIRONMENT, text=True)
    try:
        yield output.strip()
    finally:
        subprocess.run([script, "stop"], env=CLUSTER_ENVIRONMENT, check=True)


def _list_spark_processes():
    """Return the cluster's daemons, their descendants, and this process's descendants, which include the driver."""
    daemons = [psutil.Process(int(path.read_text())) for path in CLUSTER_DIRECTORY.glob("*.pid")]
    descendants = [child for parent in (psutil.Process(), *daemons) for child in parent.children(recursive=True)]
    return daemons + descendants


def _read_peak_gigabytes():
    """Return the largest peak resident memory of any running Spark process."""
    peak_kilobytes = [0]
    for process in _list_spark_processes():
        with suppress(OSError):  # The process may have exited.
            lines = Path(f"/proc/{process.pid}/status").read_text().splitlines()
            peak_kilobytes += [int(line.split()[1]) for line in lines if line.startswith("VmHWM")]
    return max(peak_kilobytes) / KILOBYTES_PER_GIGABYTE


@contextmanager
def _poll_in_background(callback):
    """Call `callback` every `POLL_INTERVAL_SECONDS` on another thread, until the context exits."""
    stop_event = threading.Event()

    def poll_until_stopped():
        while not stop_event.wait(POLL_INTERVAL_SECONDS):
            callback()

    threading.Thread(target=poll_until_stopped).start()
    try:
        yield
    finally:
        stop_event.set()


def _build_submit_command(checkout, properties):
    """Return spark-submit and its options, for executors that import sparkred from `checkout`."""
    command = ["spark-submit", "--properties-file", PROJECT_ROOT / "conf" / "spark.conf"]
    for name, value in ({"spark.executorEnv.PYTHONPATH": checkout} | properties).items():
        command += ["--conf", f"{name}={value}"]
    return command


def submit_job(master_url, job_name, *arguments, core_count=2, conf=None, checkout=PROJECT_ROOT):
    """Time spark-submit of jobs/`job_name`.py with `arguments`, and return the result as `time_command` does.

    Args:
        master_url: The URL of the cluster's master.
        job_name: The name of a script in jobs/, without its suffix.
        *arguments: The job's command-line arguments.
        core_count: The number of executor cores to use.
        conf: Spark properties that override the defaults.
        checkout: The directory from which the driver and the executors import sparkred.
    """
    properties = LOOPBACK_CONF | {"spark.cores.max": core_count} | (conf or {})
    command = [*_build_submit_command(checkout, properties), "--master", master_url]
    command += [PROJECT_ROOT / "jobs" / f"{job_name}.py", *arguments, "--json"]
    environment = CLUSTER_ENVIRONMENT | {"PYTHONPATH": str(checkout)}

    memory_samples = []
    with (
        _poll_in_background(lambda: memory_samples.append(_read_peak_gigabytes())),
        open(WORK_DIRECTORY / "spark-submit.log", "a") as log_file,
    ):
        run = time_command(*command, env=environment, stderr=log_file, cwd=checkout)
    return run | {"peak_gb": max([run["peak_gb"], *memory_samples])}


def _build_record(title, run):
    return {
        "run": title,
        "attributes": len(run["reduct"]),
        "search s": run["seconds"]["search"],
        "command s": run["wall_seconds"],
        "largest process GB": run["peak_gb"],
    }


def _measure_full_coverage(title, row_count, **submit_options):
    """Time a full-coverage WIDAR reduct of a mixed table of `row_count` rows at `--memory 1g`.

    Each run starts a new cluster, so that the peak memory excludes earlier runs.
    """
    path = generate_table("mixed", row_count, 40)
    arguments = [path, "--label", "class", "--method", "widar", "--memory", "1g"]
    with start_cluster() as master_url:
        run = submit_job(master_url, "reduce", *arguments, **submit_options)
    return _build_record(f"mixed {format_shape(row_count, 40)}, {title}", run) | {"pairs": run["pairs"]}


def measure_shared_directory():
    """Time large reducts on executors that share a directory with the driver."""
    for row_count in (10**7, 3 * 10**7):
        yield _measure_full_coverage("shared directory", row_count)


def measure_last_release():
    """Time a large reduct with the last release."""
    yield _measure_full_coverage("last release", 10**7, checkout=prepare_release_checkout())


def _time_calls_on_separate_hosts(checkout, calls):
    """Return the results of cluster_job.py for `calls`, on a new cluster whose hosts import from `checkout`."""
    command = [PROJECT_ROOT / "scripts" / "namespace-cluster.sh"]
    command += _build_submit_command(checkout, {"spark.cores.max": 2, "spark.ui.enabled": "false"})
    command += [BENCHMARK_DIRECTORY / "cluster_job.py", json.dumps(calls)]
    environment = CLUSTER_ENVIRONMENT | {"PYTHONPATH": str(checkout)}
    process = subprocess.run(command, env=environment, cwd=checkout, stdout=subprocess.PIPE, text=True)
    if process.returncode:
        raise RuntimeError(f"cluster_job.py failed in {checkout}. Its output ends with: {process.stdout[-3000:]}")
    return json.loads(process.stdout.splitlines()[-1])


def compare_without_shared_disk(case_names=tuple(CASES), row_count=None):
    """Time the `CASES` with `case_names` in the last release and in this checkout, on executors that share no disk.

    A `row_count` overrides that of each case. Every case first runs on a small table, which starts the Python workers
    and compiles the kernels.
    """
    cases = [CASES[name]._replace(row_count=row_count or CASES[name].row_count) for name in case_names]
    calls = [case.build_call(WARMUP_ROW_COUNT) for case in cases] + [case.build_call(case.row_count) for case in cases]
    release_runs = _time_calls_on_separate_hosts(prepare_release_checkout(), calls)[len(cases) :]
    current_runs = _time_calls_on_separate_hosts(PROJECT_ROOT, calls)[len(cases) :]
    for name, case, release, current in zip(case_names, cases, release_runs, current_runs, strict=True):
        yield {
            "case": name,
            "table": f"{case.table_type} {format_shape(case.row_count, case.column_count)}",
            "release s": release["seconds"],
            "current s": current["seconds"],
            "speedup": release["seconds"] / current["seconds"],
            "release jobs": release["job_count"],
            "current jobs": current["job_count"],
            "release columns": len(release["columns"]),
            "current columns": len(current["columns"]),
        }


def compare_worker_counts():
    """Time an exact search in process, on two workers and on one, and check that its steps are the same."""
    arguments = [generate_table("numeric", 400_000, 30), "--label", "class", "--search", "exact"]
    local_run = run_sparkred("reduce", *arguments)
    yield _build_record("in process, two threads", local_run)
    for worker_count, title in [(2, "Spark, 2 workers"), (1, "Spark, 1 worker")]:
        with start_cluster(worker_count) as master_url:
            run = submit_job(master_url, "reduce", *arguments, core_count=worker_count)
        assert run["steps"] == local_run["steps"]
        yield _build_record(title, run)


def measure_packed_environment():
    """Pack the environment, submit it twice with an empty kernel cache, and list the kernels that executors compile."""
    archive_path = WORK_DIRECTORY / "sparkred-env.tar.gz"
    pack_script = PROJECT_ROOT / "scripts" / "pack-environment.sh"
    subprocess.run([pack_script, archive_path], check=True, stdout=subprocess.DEVNULL)
    arguments = [generate_table("mixed", 300_000, 20), "--label", "class"]
    with start_cluster() as master_url:
        for submit_number in (1, 2):
            with tempfile.TemporaryDirectory() as cache_directory:
                conf = {
                    "spark.archives": f"{archive_path}#env",
                    "spark.pyspark.python": "./env/bin/python",
                    "spark.pyspark.driver.python": sys.executable,
                    "spark.executorEnv.PYTHONPATH": "",
                    "spark.executorEnv.NUMBA_CACHE_DIR": cache_directory,
                }
                run = submit_job(master_url, "reduce", *arguments, conf=conf)
                kernel_names = [path.name.partition("-")[0] for path in Path(cache_directory).rglob("*.kernel")]
                yield {
                    "submit": submit_number,
                    "command s": run["wall_seconds"],
                    "kernels compiled": ", ".join(kernel_names) or "none",
                }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", choices=CASES, help="the cases to run (default: all)")
    parser.add_argument("--rows", type=int, help="the number of rows in every case (default: that of each case)")
    parsed_arguments = parser.parse_args()
    print_markdown_tables(compare_without_shared_disk(parsed_arguments.cases or list(CASES), parsed_arguments.rows))
