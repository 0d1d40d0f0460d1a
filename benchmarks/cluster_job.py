"""A spark-submit job for cluster.py, which times calls on a running session and prints the results as JSON.

Its argument is a JSON list of calls. It uses only the interface that this checkout shares with the last release.
"""

import json
import sys
import time

from pyspark.sql import SparkSession

import sparkred


def time_call(spark, job_group, command, path, is_dataframe, options):
    """Call `command` on the table at `path`, and return its duration, its number of Spark jobs, and its columns."""
    data = spark.read.parquet(path) if is_dataframe else path
    spark.sparkContext.setJobGroup(job_group, command)
    start_time = time.perf_counter()
    result = getattr(sparkred, command)(data, label="class", id="id", spark=spark, **options)
    return {
        "seconds": time.perf_counter() - start_time,
        "job_count": len(spark.sparkContext.statusTracker().getJobIdsForGroup(job_group)),
        "columns": result.reduct if command == "reduce" else result.selected,
    }


if __name__ == "__main__":
    session = SparkSession.builder.getOrCreate()
    print(json.dumps([time_call(session, str(index), **call) for index, call in enumerate(json.loads(sys.argv[1]))]))
