"""A state that follows a Delta table gets the table's rows, or rejects the update until a snapshot repairs it."""

import shutil
from datetime import UTC, date, datetime
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from delta_support import (
    add_parquet_file,
    assert_state_equals_table,
    change_columns,
    delete_by_vector,
    get_commit_path,
    get_last_action,
    write_commit,
)
from deltalake import DeltaTable, write_deltalake

import sparkred

PROPERTIES = {"delta.enableChangeDataFeed": "true", "delta.enableDeletionVectors": "true"}


def build_rows(ids, **constants):
    columns = {"id": list(ids), "a": ["pq"[row_id % 2] for row_id in ids], "y": ["uv"[row_id % 2] for row_id in ids]}
    return pa.table(columns | {name: pa.repeat(value, len(ids)) for name, value in constants.items()})


class FollowedTable:
    """A Delta table of nine rows with the `constants` as extra columns, and a state that has read it."""

    def __init__(self, directory, partition_by=None, ignore=(), **constants):
        self.path = directory / "table"
        self.state_path = directory / "state"
        rows = build_rows(range(9), **constants)
        write_deltalake(self.path, rows, partition_by=partition_by, configuration=PROPERTIES)
        sparkred.reduce(self.path, id="id", label="y", ignore=ignore, state=self.state_path)

    def open_table(self):
        return DeltaTable(self.path)

    def append_rows(self, ids, **constants):
        write_deltalake(self.path, build_rows(ids, **constants), mode="append")

    def overwrite_table(self, rows, partition_by=None):
        write_deltalake(self.path, rows, mode="overwrite", schema_mode="overwrite", partition_by=partition_by)

    def read_state_ids(self):
        return sorted(sparkred.apply(self.state_path, {"reduct": ["a"], "id": "id"})["id"].to_pylist())

    def assert_feed_applies(self, **options):
        result = sparkred.update(self.state_path, changes=self.path, **options)
        assert_state_equals_table(self.state_path, self.path)
        return result

    def assert_feed_is_rejected(self, message, **options):
        version = sparkred.history(self.state_path).version
        with pytest.raises(sparkred.InputError, match=message):
            sparkred.update(self.state_path, changes=self.path, **options)
        assert sparkred.history(self.state_path).version == version

    def assert_snapshot_repairs(self, **options):
        sparkred.update(self.state_path, snapshot=self.path, **options)
        assert_state_equals_table(self.state_path, self.path)
        self.open_table().delete("id = 4")
        assert self.assert_feed_applies().deleted == 1


@pytest.fixture
def table(tmp_path):
    return FollowedTable(tmp_path)


def test_update_keeps_rows_after_duplicate_append_and_restore(table):
    table.append_rows([20, 21])
    table.append_rows([20, 21])
    table.open_table().restore(1)
    assert table.assert_feed_applies().rows == 11


def test_update_rejects_duplicate_ids_until_one_copy_is_deleted(tmp_path):
    table = FollowedTable(tmp_path, load="first")
    table.append_rows([20, 21], load="second")
    table.append_rows([20, 21], load="retry")
    table.assert_feed_is_rejected("more than one row")
    table.open_table().delete("load = 'retry'")
    assert table.assert_feed_applies().rows == 11


def test_update_rejects_appended_copy_of_stored_row(table):
    table.append_rows([1])
    table.assert_feed_is_rejected("more than one row")


def test_update_keeps_corrected_copy_after_old_copy_is_deleted(tmp_path):
    table = FollowedTable(tmp_path, load="first")
    table.append_rows([0, 1], load="corrected")
    table.open_table().delete("load = 'first' and id < 2")
    assert table.assert_feed_applies().replaced == 2


@pytest.mark.parametrize(
    "value",
    [
        datetime(2030, 1, 1, 5, tzinfo=UTC),
        datetime(2030, 1, 1, 5),
        date(2030, 1, 1),
        Decimal("-1.50"),
        True,
        1.5,
        "a b/%20+:",
    ],
    ids=str,
)
def test_update_reads_partition_value_as_snapshot_does(tmp_path, value):
    table = FollowedTable(tmp_path, partition_by=["p"], p=value)
    table.append_rows([20], p=value)
    table.open_table().update({"a": "'q'"}, predicate="id = 2")
    assert sparkred.update(table.state_path, changes=table.path).rows == 10
    result = sparkred.update(table.state_path, snapshot=table.path, dry_run=True)
    assert (result.inserted, result.replaced, result.deleted) == (0, 0, 0)


def test_update_reads_int96_timestamp_beyond_nanosecond_range(tmp_path):
    timestamp = datetime(9999, 12, 31, tzinfo=UTC)
    table = FollowedTable(tmp_path, until=timestamp)
    rows = build_rows([20], until=timestamp)
    add_parquet_file(
        table.path, table.path / "x.parquet", rows, use_deprecated_int96_timestamps=True, store_schema=False
    )
    assert table.assert_feed_applies().inserted == 1


def test_update_follows_deletion_vectors_through_restores(table):
    delete_by_vector(table.path, [1])
    delete_by_vector(table.path, [1, 2])
    assert table.assert_feed_applies().deleted == 2
    table.open_table().restore(1)
    assert table.assert_feed_applies().inserted == 1
    table.open_table().restore(0)
    assert table.assert_feed_applies().rows == 9


def test_update_counts_deletion_vector_with_change_file_once(table):
    change_path = table.path / "change.parquet"
    pq.write_table(build_rows([1], _change_type="delete"), change_path)
    action = {"path": change_path.name, "partitionValues": {}, "size": change_path.stat().st_size, "dataChange": False}
    delete_by_vector(table.path, [1], extra_actions=[{"cdc": action}])
    assert table.assert_feed_applies().deleted == 1


def test_update_derives_changes_from_data_files_while_feed_property_is_unset(table):
    metadata = get_last_action(table.path, "metaData")
    table.append_rows([20])
    write_commit(table.path, {"metaData": metadata | {"configuration": {}}})
    table.open_table().update({"a": "'p'"}, predicate="id = 1")
    write_commit(table.path, {"metaData": metadata})
    assert table.assert_feed_applies().replaced == 1


def test_update_applies_feed_after_log_cleanup_up_to_seen_version(table):
    table.open_table().delete("id = 1")
    table.assert_feed_applies()
    table.open_table().delete("id = 2")
    table.open_table().create_checkpoint()
    for version in (0, 1):
        get_commit_path(table.path, version).unlink()
    assert table.assert_feed_applies().deleted == 1


def test_update_applies_overwrite_that_drops_retired_column(tmp_path):
    table = FollowedTable(tmp_path, c="x")
    table.overwrite_table(build_rows(range(1, 10)))
    assert table.assert_feed_applies(retire="c").rows == 9


def test_update_applies_feed_after_type_widening(tmp_path):
    table = FollowedTable(tmp_path, c=pa.scalar(1, pa.int32()))
    change_columns(table.path, lambda fields: [*fields[:-1], fields[-1] | {"type": "long"}])
    table.append_rows([20], c=2**40)
    assert table.assert_feed_applies().inserted == 1


def test_open_table_casts_files_to_widened_types(tmp_path):
    columns = {"i": pa.array([1], pa.int32()), "d": [date(2030, 1, 1)], "l": [1], "f": pa.array([0.5], pa.float32())}
    write_deltalake(tmp_path, pa.table(columns))
    features = ["typeWidening", "timestampNtz"]
    protocol = {"minReaderVersion": 3, "minWriterVersion": 7, "readerFeatures": features, "writerFeatures": features}
    write_commit(tmp_path, {"protocol": protocol})
    types = {"i": "decimal(10,0)", "d": "timestamp_ntz", "l": "decimal(22,2)", "f": "double"}
    change_columns(tmp_path, lambda fields: [field | {"type": types[field["name"]]} for field in fields])
    expected_row = {"i": Decimal(1), "d": datetime(2030, 1, 1), "l": Decimal("1.00"), "f": 0.5}
    assert sparkred.apply(tmp_path, {"reduct": list(columns)}).to_pylist() == [expected_row]


def add_file_by_absolute_path(table):
    add_parquet_file(table.path, table.path.with_name("outside 1.parquet"), build_rows([20]))


def remove_file_without_extended_metadata(table):
    table.append_rows([20])
    table.assert_feed_applies()
    write_commit(table.path, {"remove": {"path": get_last_action(table.path, "add")["path"], "dataChange": True}})


def restore_backup_and_append(table):
    backup_path = shutil.copytree(table.path, table.path.with_name("backup"))
    table.open_table().update({"a": "'p'"}, predicate="id = 1")
    table.assert_feed_applies()
    shutil.rmtree(table.path)
    backup_path.rename(table.path)
    table.open_table().update({"a": "'p'"}, predicate="id = 3")
    table.append_rows([20])


def add_live_file_again(table):
    write_commit(table.path, {"add": get_last_action(table.path, "add")})


@pytest.mark.parametrize(
    ("write_history", "message"),
    [
        (add_file_by_absolute_path, "with `snapshot`"),
        (remove_file_without_extended_metadata, "with `snapshot`"),
        (restore_backup_and_append, "the log was rewritten.*with `snapshot`"),
        (add_live_file_again, "more than one row"),
    ],
)
def test_update_rejects_unreliable_feed_until_snapshot(table, write_history, message):
    write_history(table)
    table.assert_feed_is_rejected(message)
    table.assert_snapshot_repairs()


def test_update_rejects_missing_last_commit_file_until_snapshot(table):
    table.append_rows([20])
    table.open_table().update({"a": "'p'"}, predicate="id = 1")
    table.open_table().create_checkpoint()
    get_commit_path(table.path, 2).unlink()
    table.assert_feed_is_rejected("version 2 of .* is missing.*with `snapshot`")
    sparkred.update(table.state_path, snapshot=table.path)
    assert_state_equals_table(table.state_path, table.path)


def test_update_rejects_text_column_retyped_as_integer_until_it_is_retired(tmp_path):
    table = FollowedTable(tmp_path, c="x")
    table.overwrite_table(build_rows(range(9), c=1))
    table.assert_feed_is_rejected("type of column 'c' changed.*with `snapshot`")
    sparkred.update(table.state_path, snapshot=table.path, retire="c")
    table.open_table().delete("id = 4")
    assert sparkred.update(table.state_path, changes=table.path).deleted == 1


def test_update_rejects_lossy_type_change_until_snapshot(tmp_path):
    table = FollowedTable(tmp_path, c=1.5)
    table.overwrite_table(build_rows(range(9), c=1))  # the feed casts the removed 1.5 to 1 too
    table.assert_feed_is_rejected("type of column 'c' changed.*with `snapshot`")
    table.assert_snapshot_repairs()


def test_update_reads_whole_table_if_column_was_replaced(tmp_path):
    table = FollowedTable(tmp_path, c="x")
    table.overwrite_table(build_rows(range(9), d=pa.scalar(None, pa.string())))
    table.assert_feed_is_rejected("missing the stored columns 'c'")
    table.assert_feed_applies(rename="c=d")  # In the feed, the removed and the added rows would cancel out.


def test_update_rejects_repartitioning_until_snapshot(tmp_path):
    table = FollowedTable(tmp_path, partition_by=["p"], p="x")
    table.overwrite_table(build_rows(range(9), p=pa.scalar(None, pa.string())), partition_by=[])
    table.assert_feed_is_rejected("partition columns changed.*with `snapshot`")
    table.assert_snapshot_repairs(force=True)


def test_update_rejects_file_with_column_in_other_case_until_snapshot(table):
    add_parquet_file(table.path, table.path / "x.parquet", build_rows([20]).rename_columns({"a": "A"}))
    table.assert_feed_is_rejected("'A' in another letter case.*with `snapshot`")
    sparkred.update(table.state_path, snapshot=table.path)
    state_table = sparkred.apply(table.state_path, {"reduct": ["id", "a"]})
    assert {"id": 20, "a": "p"} in state_table.select(["id", "a"]).to_pylist()


@pytest.mark.parametrize("constants", [{"__op": "c", "__lsn": 5}, {"__deleted": "false"}], ids=["op", "deleted"])
def test_update_follows_table_that_has_connector_columns(tmp_path, constants):
    table = FollowedTable(tmp_path, **constants)
    table.append_rows([20], **constants)
    table.open_table().delete("id = 1")
    sparkred.update(table.state_path, changes=table.path)
    assert table.read_state_ids() == [0, *range(2, 9), 20]
    result = sparkred.update(table.state_path, snapshot=table.path, dry_run=True)
    assert (result.inserted, result.replaced, result.deleted) == (0, 0, 0)


@pytest.mark.parametrize("ignore", [(), "__*"])
def test_update_rejects_recreated_table_with_op_column_until_snapshot(tmp_path, ignore):
    constants = {"__op": "c"}
    table = FollowedTable(tmp_path, ignore=ignore, **constants)
    shutil.rmtree(table.path)
    write_deltalake(table.path, build_rows(range(6), **constants), configuration=PROPERTIES)
    table.assert_feed_is_rejected("was recreated.*with `snapshot`")
    sparkred.update(table.state_path, snapshot=table.path)
    assert table.read_state_ids() == list(range(6))
    table.open_table().delete("id < 2")
    sparkred.update(table.state_path, changes=table.path)
    assert table.read_state_ids() == list(range(2, 6))
