"""Fixtures that run one test body on every engine, storage backend and kernel code path.

Environment variables:
    SPARKRED_SHARED: The directory of the public tables and their expected results. Tests that need it are skipped if
        it is not set.
    SPARKRED_TEST_SPARK: If "connect", the Spark tests use Spark Connect.
    SPARKRED_TEST_NO_SHARED_DIR: If 1, the Spark tests run as if the executors shared no directory with the driver.
    SPARKRED_TEST_HDFS: The URI of an HDFS to test on, such as the one that scripts/hdfs.sh starts.
    SPARKRED_TEST_S3: The endpoint of a real S3 server, such as the one that scripts/test-s3-server.sh starts.
"""

import os
import sys
import uuid
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings
from spark_submit_support import FAST_STARTUP_JVM_OPTIONS

from sparkred.engine.factory import LOCAL_SPARK_CONF, create_engine
from sparkred.options.runtime import RuntimeOptions
from sparkred.pairs import counter, neighbors, planner, scan
from sparkred.pairs.scan import ScanConfig

settings.register_profile(
    "quick", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")

# The Spark variant of a test repeats its cases more slowly, so it runs with the long Spark tests.
ENGINES = ["threads", pytest.param("spark", marks=[pytest.mark.spark, pytest.mark.long])]
os.environ.update(PYSPARK_PYTHON=sys.executable, SPARK_LOCAL_IP="127.0.0.1", SPARK_SUBMIT_OPTS=FAST_STARTUP_JVM_OPTIONS)
# Spark's workers inherit these, so that no test can reach a real store or use a real identity.
os.environ.update(AWS_ENDPOINT_URL="http://127.0.0.1:1", AWS_REGION="us-east-1", AWS_EC2_METADATA_DISABLED="true")
os.environ.update(AWS_ACCESS_KEY_ID="dummy", AWS_SECRET_ACCESS_KEY="dummy")


@pytest.fixture(scope="session")
def shared_directory():
    """The directory of the public tables and their expected results."""
    if "SPARKRED_SHARED" not in os.environ:
        pytest.skip("SPARKRED_SHARED is not set")
    return Path(os.environ["SPARKRED_SHARED"])


@pytest.fixture(scope="session")
def spark(tmp_path_factory):
    """A local Spark session with two cores, shared by all tests."""
    from pyspark.sql import SparkSession

    warehouse_directory = tmp_path_factory.mktemp("spark")
    config = LOCAL_SPARK_CONF | {
        "spark.ui.showConsoleProgress": "false",
        "spark.sql.warehouse.dir": str(warehouse_directory),
        "spark.sql.shuffle.partitions": "2",
    }
    builder = SparkSession.builder.config(map=config)
    if os.environ.get("SPARKRED_TEST_SPARK") == "connect":
        builder = builder.remote("local[2]").config("spark.connect.grpc.binding.address", "127.0.0.1")
    else:
        builder = builder.master("local[2]")
    session = builder.getOrCreate()
    with pytest.MonkeyPatch.context() as monkeypatch:
        if os.environ.get("SPARKRED_TEST_NO_SHARED_DIR"):
            disable_shared_directory(monkeypatch)
        yield session
    session.stop()


def disable_shared_directory(monkeypatch):
    """Make the Spark engine behave as on a cluster, where the executors share no directory with the driver."""
    from sparkred.engine.spark import SparkEngine

    monkeypatch.setattr(SparkEngine, "_is_single_host", lambda _: False)


@pytest.fixture
def isolated_spark(spark, monkeypatch):
    """The Spark session, with intermediate rows stored by Spark instead of in a shared directory."""
    disable_shared_directory(monkeypatch)
    return spark


def force_parallel_tasks(monkeypatch):
    """Split pair and neighbor counting into several tasks, however small the table is."""
    monkeypatch.setattr(planner, "PARALLEL_PAIRS_THRESHOLD", 0)
    monkeypatch.setattr(neighbors, "PARALLEL_ROWS_THRESHOLD", 0)


@pytest.fixture(params=ENGINES)
def run_options(request, monkeypatch):
    """Keyword arguments that select an engine. The test runs once for each of `ENGINES`."""
    if request.param == "threads":
        return {"threads": 2}
    force_parallel_tasks(monkeypatch)
    return {"threads": 2, "spark": request.getfixturevalue("spark")}


@pytest.fixture
def engine(run_options):
    """An open engine of the type that `run_options` selects."""
    with create_engine(RuntimeOptions(threads=2), run_options.get("spark")) as open_engine:
        yield open_engine


def _run_mock_s3():
    """Return a context manager that starts a mock S3 server and points the environment to it."""
    from mock_s3 import MockS3

    return MockS3().running()


@pytest.fixture(scope="module")
def s3_server():
    with _run_mock_s3() as server:
        yield server


@pytest.fixture
def s3(s3_server):
    """The mock S3 server at AWS_ENDPOINT_URL, with an empty request log. Its hooks are reset after the test."""
    s3_server.requests.clear()
    yield s3_server
    s3_server.intercept = None
    s3_server.should_reset = None


@pytest.fixture
def other_s3(s3):
    """A second mock S3 server, reachable only by its explicit endpoint: AWS_ENDPOINT_URL still points to `s3`."""
    with _run_mock_s3() as server, pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("AWS_ENDPOINT_URL", s3.endpoint)
        yield server


@pytest.fixture
def real_s3_uri(monkeypatch):
    """An unused prefix in the bucket `bucket` of the server at SPARKRED_TEST_S3."""
    if "SPARKRED_TEST_S3" not in os.environ:
        pytest.skip("SPARKRED_TEST_S3 is not set")
    monkeypatch.setenv("AWS_ENDPOINT_URL", os.environ["SPARKRED_TEST_S3"])
    return f"s3://bucket/{uuid.uuid4().hex}"


@pytest.fixture(params=["disk", "s3", "hdfs", "real_s3"])
def state_uri(request, tmp_path):
    """An unused state location. The test runs once for each storage backend."""
    if request.param == "disk":
        return tmp_path / "state"
    if request.param == "real_s3":
        return request.getfixturevalue("real_s3_uri")
    if request.param == "hdfs":
        if "SPARKRED_TEST_HDFS" not in os.environ:
            pytest.skip("SPARKRED_TEST_HDFS is not set")
        return f"{os.environ['SPARKRED_TEST_HDFS']}/tests/{uuid.uuid4().hex}"
    request.getfixturevalue("s3")
    return f"s3://bucket/{uuid.uuid4().hex}"


SCAN_CONFIGS = {
    "default": ScanConfig(),
    "split-all": ScanConfig(tile_size=8, split_threshold=0, sweep_cost_scale=0),
    "sweep-all": ScanConfig(tile_size=5, split_threshold=1e9, sweep_cost_scale=0),
    "list-all": ScanConfig(tile_size=64, split_threshold=2, sweep_cost_scale=1e9),
}


@pytest.fixture(params=SCAN_CONFIGS)
def scan_config(request, monkeypatch):
    """Run the test once for each of `SCAN_CONFIGS`, so that small tables reach every code path of the kernels."""
    monkeypatch.setattr(scan, "DEFAULT_SCAN_CONFIG", SCAN_CONFIGS[request.param])
    if request.param != "default":
        force_parallel_tasks(monkeypatch)
    if request.param in ("split-all", "sweep-all"):
        # Without cached signatures, every round of the search runs the counting kernels.
        monkeypatch.setattr(counter.PairCounter, "_try_cache_signatures", lambda *_: None)
