"""Test the Spark engine on executors that share no directory, where tables are in Spark's cache."""

import sys
import time
from functools import partial
from unittest import mock

import numpy as np
import pyarrow as pa
import pytest
from pyspark import cloudpickle
from pyspark.errors import PySparkException
from table_support import make_random_rows, to_arrow_table

import sparkred
from sparkred.engine.spark import SparkEngine
from sparkred.engine.spark_backends import ConnectBackend, RddBackend
from sparkred.engine.spark_store import SparkStore
from sparkred.pairs import counter, planner
from sparkred.preprocessing import encoder

pytestmark = [pytest.mark.spark, pytest.mark.long]

ROWS = make_random_rows(5, rows=400, columns=6, classes=2, unlabelled=0.3)
COMPARED_FIELDS = ("reduct", "steps", "pairs", "kinds", "positive_rows", "rows")


def get_compared_fields(result_dict):
    """Return the `COMPARED_FIELDS` of `result_dict`, which must not depend on the engine."""
    return {name: result_dict[name] for name in COMPARED_FIELDS}


def create_dataframe(spark, rows, partition_count=4):
    """Convert the list of dicts `rows` to a Spark DataFrame with `partition_count` partitions."""
    column_names = list(rows[0])
    return spark.createDataFrame([tuple(row.values()) for row in rows], column_names).repartition(partition_count)


@pytest.mark.parametrize(
    "method_options", [{"method": "widar", "search": "guided"}, {"method": "neighborhood", "precision": 0.1}], ids=str
)
def test_reduce_with_repartitioning_on_executors_matches_in_process_result(isolated_spark, monkeypatch, method_options):
    options = method_options | {"label": "class", "id": "id", "delta": 0.02}
    expected = sparkred.reduce(to_arrow_table(ROWS), **options)
    repartition_spy = mock.Mock(wraps=planner.repartition_shards)
    monkeypatch.setattr(encoder, "compute_max_shard_rows", lambda row_count, *_: row_count // 4)
    monkeypatch.setattr(planner, "REPARTITION_COST_PER_ROW", 0)
    monkeypatch.setattr(planner, "repartition_shards", repartition_spy)
    monkeypatch.setattr(counter.PairCounter, "_signature_capacity", 10)

    result = sparkred.reduce(create_dataframe(isolated_spark, ROWS), **options)

    assert get_compared_fields(result.to_dict()) == get_compared_fields(expected.to_dict())
    repartition_spy.assert_called()


@pytest.mark.parametrize("shard_count", [1, 4])
def test_regions_of_driver_table_returns_dataframe_matching_in_process_result(isolated_spark, monkeypatch, shard_count):
    expected_table = sparkred.regions(to_arrow_table(ROWS), label="class", id="id").table
    monkeypatch.setattr(encoder, "compute_max_shard_rows", lambda row_count, *_: row_count // shard_count)
    monkeypatch.setattr(planner, "REPARTITION_COST_PER_ROW", 0)
    dataframe = sparkred.regions(to_arrow_table(ROWS), label="class", id="id", spark=isolated_spark).table
    expected_regions = [(row["id"], row["region"]) for row in expected_table.to_pylist()]
    assert sorted((row.id, row.region) for row in dataframe.collect()) == expected_regions


def put_constant_table(spill_store, value, row_count=3, is_encoded=False):
    """Store a table with `row_count` rows of `value` in column `a`, and return its name."""
    return spill_store.put_table(pa.table({"a": np.full(row_count, value)}), is_encoded)


def sum_tables(spill_store, table_names):
    """Return the sum of column `a` over the stored tables with `table_names`."""
    return sum(int(spill_store.get_table(name)["a"].to_numpy().sum()) for name in table_names)


def send_to_first_two_partitions(spill_store, send, table_name):
    """Send the stored table `table_name` to the shuffle partitions 0 and 1, and return the name of a new copy."""
    table = spill_store.get_table(table_name)
    for partition_id in range(2):
        send(partition_id, table)
    return spill_store.put_table(table)


def put_concatenated_tables(spill_store, first_name, tables):
    """Store the concatenation of the stored table `first_name` and `tables`, and return its name."""
    return spill_store.put_table(pa.concat_tables([spill_store.get_table(first_name), *tables]))


def is_connect(spark):
    return ".connect." in type(spark).__module__


def spy_on_backend(spark, method_name):
    """Return a context manager that records the calls of `method_name` on the backend class of `spark`."""
    backend_class = ConnectBackend if is_connect(spark) else RddBackend
    return mock.patch.object(backend_class, method_name, autospec=True, side_effect=getattr(backend_class, method_name))


def evict_cached_blocks(spark):
    """Remove everything from the cache of `spark`, as the loss of all executors does."""
    spark.catalog.clearCache()
    if not is_connect(spark):
        for rdd in spark.sparkContext._jsc.getPersistentRDDs().values():
            rdd.unpersist(True)


@pytest.fixture
def engine(isolated_spark):
    """Yield an engine with no shared directory. This module is pickled by value, because workers cannot import it."""
    cloudpickle.register_pickle_by_value(sys.modules[__name__])
    with SparkEngine(isolated_spark, parallelism=2) as engine:
        yield engine
    cloudpickle.unregister_pickle_by_value(sys.modules[__name__])


@pytest.mark.parametrize("cache_state", ["cached", "evicted", "unsupported"])
def test_tasks_read_tables_of_earlier_jobs_in_any_cache_state(engine, monkeypatch, cache_state):
    if cache_state == "unsupported":
        if not is_connect(engine.session):
            pytest.skip("only Spark Connect can lack a cache")
        for method_name in ("persist", "unpersist"):
            error = PySparkException("PERSIST TABLE is not supported")
            monkeypatch.setattr(type(engine.session.range(1)), method_name, mock.Mock(side_effect=error))
    spill_store = engine.spill_store
    names = engine.map_tasks(partial(put_constant_table, spill_store), [1, 10, 100])
    driver_name = put_constant_table(spill_store, 1000)
    scatter = partial(send_to_first_two_partitions, spill_store)
    gather = partial(put_concatenated_tables, spill_store, names[0])
    copy_names, gathered_names = engine.run_shuffle(scatter, names, gather, 3, "Joining")
    if cache_state == "evicted":
        evict_cached_blocks(engine.session)

    compute_sum = partial(sum_tables, spill_store)
    single_table_tasks = [[name] for name in [*copy_names, *gathered_names, driver_name]]
    assert engine.map_tasks(compute_sum, single_table_tasks) == [3, 30, 300, 336, 336, 3, 3000]
    assert engine.map_tasks(compute_sum, [names, [], [names[1], gathered_names[0], driver_name]]) == [333, 0, 3366]
    assert spill_store.get_table(gathered_names[0])["a"].to_pylist()[::3] == [1, 1, 10, 100]


def test_tasks_that_each_read_one_cached_partition_need_no_shuffle(engine):
    names = engine.map_tasks(partial(put_constant_table, engine.spill_store), [1, 10])
    with spy_on_backend(engine.session, "shuffle_blocks") as shuffle_spy:
        assert engine.map_tasks(partial(sum_tables, engine.spill_store), [[name] for name in names]) == [3, 30]
    shuffle_spy.assert_not_called()


@pytest.mark.parametrize(
    ("is_encoded", "expected_fetch_count", "expected_shuffle_count"), [(True, 1, 0), (False, 0, 2)]
)
def test_table_that_several_tasks_read_is_broadcast_once_only_if_encoded(
    engine, is_encoded, expected_fetch_count, expected_shuffle_count
):
    put_table = partial(put_constant_table, engine.spill_store, row_count=100_000, is_encoded=is_encoded)
    names = engine.map_tasks(put_table, [1])
    with (
        spy_on_backend(engine.session, "shuffle_blocks") as shuffle_spy,
        mock.patch.object(
            SparkStore, "_fetch_blocks", autospec=True, side_effect=SparkStore._fetch_blocks
        ) as fetch_spy,
    ):
        for _ in range(2):
            assert engine.map_tasks(partial(sum_tables, engine.spill_store), [names] * 3) == [100_000] * 3
    assert fetch_spy.call_count == expected_fetch_count
    assert shuffle_spy.call_count == expected_shuffle_count


def test_map_tasks_transfers_result_and_table_above_connect_message_limit(engine):
    value_count = 17_000_000  # 136 MB
    assert engine.map_tasks(np.ones, [value_count])[0].sum() == value_count
    name = put_constant_table(engine.spill_store, 1, value_count)
    assert engine.map_tasks(partial(sum_tables, engine.spill_store), [[name]]) == [value_count]


def test_run_shuffle_with_functions_and_tasks_too_large_to_broadcast_returns_results(isolated_spark):
    values = np.ones(50_000, np.int64)

    def scatter(send, task):
        send(1, pa.table({"a": task + values}))

    def gather(tables):
        return int(values.sum()) + sum(int(table["a"].to_numpy().sum()) for table in tables)

    with SparkEngine(isolated_spark, parallelism=2, memory_bytes=values.nbytes) as engine:
        assert engine.run_shuffle(scatter, [values, 2 * values], gather, 2, "") == ([None, None], [50_000, 300_000])


@pytest.mark.parametrize("operation", ["map", "shuffle", "fetch"])
def test_dataframe_that_is_recomputed_with_other_rows_raises_execution_error(engine, operation):
    spill_store = engine.spill_store
    dataframe = engine.session.range(0, 1, 1, 1)
    names = engine.map_dataframe_partitions(lambda _: put_constant_table(spill_store, time.time_ns()), dataframe)
    read_table = {
        "map": partial(engine.map_tasks, partial(sum_tables, spill_store), [names]),
        "shuffle": partial(engine.run_shuffle, partial(send_to_first_two_partitions, spill_store), names, len, 2, ""),
        "fetch": partial(spill_store.get_table, names[0]),
    }[operation]
    evict_cached_blocks(engine.session)
    with pytest.raises(sparkred.ExecutionError, match="different order"):
        read_table()


def test_close_releases_cached_rdds_and_broadcast_variables(engine):
    if is_connect(engine.session):
        pytest.skip("Spark Connect has no RDDs or broadcast variables")
    spark_context = engine.session.sparkContext
    original_rdd_ids = set(spark_context._jsc.getPersistentRDDs())
    broadcasts = []
    create_broadcast = spark_context.broadcast

    def record_broadcast(value):
        broadcasts.append(create_broadcast(value))
        return broadcasts[-1]

    with mock.patch.object(spark_context, "broadcast", record_broadcast):
        put_table = partial(put_constant_table, engine.spill_store, row_count=200_000, is_encoded=True)
        names = engine.map_tasks(put_table, [np.ones(200_000, np.int64)])
        engine.map_tasks(partial(sum_tables, engine.spill_store), [names] * 2)
    assert set(spark_context._jsc.getPersistentRDDs()) > original_rdd_ids
    assert [broadcast._jbroadcast.isValid() for broadcast in broadcasts] == [True, True]

    engine.close()

    assert set(spark_context._jsc.getPersistentRDDs()) <= original_rdd_ids
    assert [broadcast._jbroadcast.isValid() for broadcast in broadcasts] == [False, False]


def test_reduce_and_update_of_small_dataframe_match_in_process_and_fetch_no_rows(isolated_spark, tmp_path, monkeypatch):
    rows = [row | {"text": f"{row['id'] % 7}.5", "notes": "unused"} for row in ROWS]
    table = to_arrow_table(rows)
    options = {"label": "class", "id": "id", "method": "widar", "numeric": "text", "ignore": "notes"}
    expected_initial = sparkred.reduce(table[:380], state=tmp_path / "expected", **options)
    expected_updated = sparkred.update(tmp_path / "expected", add=table[380:])
    driver_column_names = set()
    get_table = SparkStore.get_table

    def record_column_names(store, name):
        fetched_table = get_table(store, name)
        driver_column_names.update(fetched_table.column_names)
        return fetched_table

    monkeypatch.setattr(SparkStore, "get_table", record_column_names)

    with spy_on_backend(isolated_spark, "map_dataframe") as read_spy:
        initial = sparkred.reduce(create_dataframe(isolated_spark, rows[:380], 2), state=tmp_path / "state", **options)
    updated = sparkred.update(tmp_path / "state", add=create_dataframe(isolated_spark, rows[380:], 2))

    assert get_compared_fields(initial.to_dict()) == get_compared_fields(expected_initial.to_dict())
    assert (updated.reduct, updated.rows) == (expected_updated.reduct, expected_updated.rows)
    assert [len(call.args[-1].columns) for call in read_spy.call_args_list] == [table.num_columns - 1]
    assert driver_column_names.isdisjoint(table.column_names)
