"""A spark-submit job for test_executor_loss.py, which runs `reduce` and `update` and kills executors meanwhile.

Its arguments are a directory with the input tables, and the `PHASES` in which to kill one. It prints JSON.
"""

import json
import os
import signal
import sys
import time
import uuid
from contextlib import suppress
from functools import partial
from pathlib import Path
from unittest import mock

from pyspark.sql import SparkSession

import sparkred
from sparkred.engine.spark_backends import RddBackend
from sparkred.pairs import planner
from sparkred.preprocessing import encoder
from sparkred.state.metadata.transaction import open_latest_version

PHASES = ("before", "map", "reduce", "after")  # before a shuffle, in one of its two stages, or after it
CLEANUP_TIMEOUT_SECONDS = 60
PLAINTEXT = b"confidential"  # a value in every input table
OPTIONS = {"label": "class", "id": "id", "method": "widar", "search": "exact", "coverage": 0.99}


def read_result_fields(state_path):
    """Return the reduct and the counts of the latest version at `state_path`."""
    result = open_latest_version(state_path).content.summary.result
    return {name: result[name] for name in ("reduct", "steps", "pairs", "kinds", "rows")}


def list_executor_files():
    """Return the files in the Spark and sparkred directories of both workers' disks."""
    cluster_directory = Path(os.environ["SPARKRED_CLUSTER_DIR"])
    return [
        Path(directory, name)
        for disk in cluster_directory.glob("host-[23]/")
        for directory, _, names in os.walk(disk)
        for name in names
        if not Path(directory).is_relative_to(disk / "work")  # the executors' logs
    ]


def list_files_containing(text):
    """Return those of the executors' files that contain the bytes `text`."""
    paths = []
    for path in list_executor_files():
        with suppress(FileNotFoundError):
            if text in path.read_bytes():
                paths.append(str(path))
    return paths


def kill_executor_once(marker_path, records):
    """Yield `records`, and then kill this task's executor, unless another task has created `marker_path`."""
    yield from records
    with suppress(FileExistsError):
        marker_path.touch(exist_ok=False)
        daemon_stat = Path(f"/proc/{os.getppid()}/stat").read_text()  # the executor's child forks the Python workers
        executor_pid = int(daemon_stat.rpartition(")")[2].split()[1])
        assert "--executor-id" in Path(f"/proc/{executor_pid}/cmdline").read_text()
        os.kill(executor_pid, signal.SIGKILL)


class FaultInjector:
    """Kills an executor in each of `phases` of the first shuffle, and records that in `directory`."""

    def __init__(self, spark, directory, phases):
        self.spark_context = spark.sparkContext
        self.directory = directory / f"kills-{uuid.uuid4().hex}"
        self.directory.mkdir()
        self.phases = phases
        self.has_shuffled = False
        self.plaintext_paths = set()

    def add_kill(self, phase, rdd):
        """Return `rdd` with a step that kills one executor, if `phase` is one of `phases`."""
        return rdd.mapPartitions(partial(kill_executor_once, self.directory / phase)) if phase in self.phases else rdd

    def kill_between_jobs(self, phase):
        if phase in self.phases and not (self.directory / phase).exists():
            self.add_kill(phase, self.spark_context.parallelize([0], 1)).count()

    def run_command(self, command, state_path):
        """Call `command`, and return its result in `state_path`, the phases of the kills, and any unencrypted files."""
        shuffle_blocks = RddBackend.shuffle_blocks
        collect_blocks = RddBackend.collect_blocks

        def shuffle_with_faults(backend, collections, partition_count):
            self.kill_between_jobs("before")
            self.has_shuffled = True
            shuffled = shuffle_blocks(backend, [self.add_kill("map", rdd) for rdd in collections], partition_count)
            return self.add_kill("reduce", shuffled)

        def collect_with_faults(backend, collection, prefixes):
            blocks = collect_blocks(backend, collection, prefixes)
            self.plaintext_paths.update(list_files_containing(PLAINTEXT))
            if self.has_shuffled:
                self.kill_between_jobs("after")
            return blocks

        with mock.patch.multiple(RddBackend, shuffle_blocks=shuffle_with_faults, collect_blocks=collect_with_faults):
            command()
        return {
            "fields": read_result_fields(state_path),
            "killed_phases": sorted(path.name for path in self.directory.iterdir()),
            "plaintext_paths": sorted(self.plaintext_paths),
        }


def main(directory, phases):
    spark = SparkSession.builder.getOrCreate()
    spark.sparkContext.setJobDescription("the caller's")
    # Several shards and a cost of 0 make the planner repartition even this small table.
    encoder.compute_max_shard_rows = lambda row_count, *_: row_count // 4
    planner.REPARTITION_COST_PER_ROW = 0
    read_dataframe = spark.read.parquet
    state_path = directory / "state"
    commands = {
        "reduce": partial(sparkred.reduce, read_dataframe(str(directory / "initial")), state=state_path, **OPTIONS),
        "update": partial(sparkred.update, state_path, add=read_dataframe(str(directory / "batch"))),
    }
    output = {
        name: FaultInjector(spark, directory, phases).run_command(command, state_path)
        for name, command in commands.items()
    }
    output["job_description"] = spark.sparkContext.getLocalProperty("spark.job.description")
    output["cached_rdd_count"] = len(spark.sparkContext._jsc.getPersistentRDDs())
    spark.stop()
    deadline = time.monotonic() + CLEANUP_TIMEOUT_SECONDS
    while list_executor_files() and time.monotonic() < deadline:
        time.sleep(0.2)
    output["remaining_files"] = list(map(str, list_executor_files()))
    print(json.dumps(output))


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
