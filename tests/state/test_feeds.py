"""Change feeds, snapshots, row expiry, and the validation that rejects suspicious batches unless forced."""

import json
import os
import random
from datetime import UTC, date, datetime

import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest
import reference
from reader_support import capture_input_error, write_input_file
from state_support import (
    apply_batch,
    create_state,
    index_rows_by_id,
    make_people_table,
    read_all_files,
    read_live_rows,
    read_records,
)

import sparkred
from sparkred.errors import RefusedBatchError
from sparkred.io import dataset
from sparkred.state.merge import batch, id_join
from sparkred.state.metadata.transaction import open_latest_version

SOURCE_RADII = {"a": None, "b": None, "c": None, "d": None, "x": 0.25}  # None marks a categorical attribute
SOURCE_SCHEMA = pa.schema(
    dict.fromkeys("abcd", pa.string()) | {"id": pa.int64(), "x": pa.float64(), "day": pa.int64(), "class": pa.string()}
)
BLUE_ROW = make_people_table([1], "blue")  # differs from the stored row with id 1


@pytest.fixture
def state_path(tmp_path):
    """The directory of a state that contains `make_people_table(range(20))`."""
    create_state(tmp_path / "state", make_people_table(range(20)))
    return tmp_path / "state"


@pytest.fixture(params=["small", "large"])
def batch_scale(request, monkeypatch):
    """The code path under test. For "large", a few rows span several input partitions, join partitions and segments."""
    if request.param == "large":
        monkeypatch.setattr(batch, "MAX_DRIVER_BATCH_BYTES", 0)
        monkeypatch.setattr(id_join, "IDS_PER_PARTITION", 8)
        monkeypatch.setattr(dataset, "MAX_VALUES_PER_PARTITION", 120)
    return request.param


def make_feed(*changes, op_column="_change_type", order_column="_commit_version"):
    """Return a change feed with the schema of `make_people_table`, plus `op_column` and `order_column`.

    Each of `changes` is (operation, position, row). The row is a one-row table, or just an id, in which case its other
    columns are null. If `order_column` is None, the positions are omitted.
    """
    operations = [operation for operation, _, _ in changes]
    positions = [position for _, position, _ in changes]
    rows = [row.to_pylist()[0] if isinstance(row, pa.Table) else {"id": row} for _, _, row in changes]
    feed = pa.Table.from_pylist(rows, make_people_table([]).schema).append_column(op_column, [operations])
    return feed.append_column(order_column, [positions]) if order_column else feed


def set_column_to_null(table, column_name):
    """Return a copy of `table` in which every value of `column_name` is null."""
    null_column = pa.nulls(len(table), table[column_name].type)
    return table.set_column(table.column_names.index(column_name), column_name, null_column)


class SimulatedSource:
    """An in-memory source table that changes randomly each day, and exports the changes in several formats.

    Each `export_*` method returns keyword arguments for `sparkred.update`.

    Attributes:
        rows: The current rows, keyed by id.
        change_log: The changes of the current day as (old row, new row). None marks an insert or a delete.
        first_position: The feed position of `change_log[0]`. Positions increase across days, as in a real feed.
    """

    def __init__(self, seed):
        self.rng = random.Random(seed)
        self.unused_ids = iter(range(10**6))
        self.day = 0
        self.change_log = []
        self.first_position = 0
        initial_rows = [self.make_random_row(next(self.unused_ids)) for _ in range(24)]
        self.rows = {row["id"]: row for row in initial_rows}

    def make_random_row(self, id):
        """Return a row with random attributes and label, dated within the last 8 days."""
        row = {name: self.rng.choice(["p", "q", "r", "s", None]) for name in "abcd"}
        row["x"] = self.rng.randrange(9) / 10
        row["id"] = id
        row["day"] = self.day - self.rng.randrange(8)
        row["class"] = self.rng.choice(["yes", "no", "no", None])
        return row

    def make_random_change(self):
        """Return (old row, new row) for a random insert, delete, label update or full-row update."""
        # The most recently written id has extra weight, so that one day often has several changes to one id.
        ids = list(self.rows)
        old_row = self.rows[self.rng.choice(ids + ids[-1:] * 5)]
        label_update = (old_row, old_row | {"class": self.rng.choice(["yes", "no", None])})
        insert = (None, self.make_random_row(next(self.unused_ids)))
        delete = (old_row, None)
        row_update = (old_row, self.make_random_row(old_row["id"]))
        return self.rng.choice([insert, insert, delete, label_update, row_update])

    def simulate_day(self):
        """Advance by one day, apply random changes to `rows`, and record them in a new `change_log`."""
        self.day += 1
        self.first_position += len(self.change_log)
        self.change_log = []
        for _ in range(self.rng.randrange(6, 12)):
            old_row, new_row = self.make_random_change()
            self.change_log.append((old_row, new_row))
            if old_row:
                del self.rows[old_row["id"]]
            if new_row:
                self.rows[new_row["id"]] = new_row

    def make_shuffled_table(self, rows, extra_fields=()):
        """Return `rows` in random order, as a table with `SOURCE_SCHEMA` and the (name, type) `extra_fields`."""
        shuffled_rows = self.rng.sample(list(rows), len(rows))
        return pa.Table.from_pylist(shuffled_rows, pa.schema([*SOURCE_SCHEMA, *extra_fields]))

    def export_delta_feed(self):
        """Export `change_log` as a Delta Lake change data feed, with one commit per change."""
        events = []
        for position, (old_row, new_row) in enumerate(self.change_log, self.first_position):
            if old_row:
                change_type = "update_preimage" if new_row else "delete"
                events.append(old_row | {"_change_type": change_type, "_commit_version": position})
            if new_row:
                change_type = "update_postimage" if old_row else "insert"
                events.append(new_row | {"_change_type": change_type, "_commit_version": position})
        metadata_fields = [("_change_type", pa.string()), ("_commit_version", pa.int64())]
        return {"changes": self.make_shuffled_table(events, metadata_fields)}

    def export_debezium_feed(self):
        """Export `change_log` as flattened Debezium events, of which the last two are delivered twice."""
        events = []
        for position, (old_row, new_row) in enumerate(self.change_log, self.first_position):
            if old_row is None:
                event = new_row | {"__op": "c"}
            elif new_row is None:
                event = {"id": old_row["id"], "__op": "d"}
            else:
                event = new_row | {"__op": "u"}
            events.append(event | {"__lsn": 95 + position})
        metadata_fields = [("__op", pa.string()), ("__lsn", pa.int64())]
        return {"changes": self.make_shuffled_table(events + events[-2:], metadata_fields)}

    def export_snapshot(self):
        """Export all current rows."""
        return {"snapshot": self.make_shuffled_table(self.rows.values())}

    def export_upserts_and_deletes(self):
        """Export the net effect of `change_log` as rows to add and ids to delete."""
        changed_ids = {(new_row or old_row)["id"] for old_row, new_row in self.change_log}
        upserts = self.make_shuffled_table([self.rows[id] for id in changed_ids & set(self.rows)])
        return {"add": upserts, "delete": sorted(changed_ids - set(self.rows))}


EXPORT_METHODS = {
    "delta": SimulatedSource.export_delta_feed,
    "debezium": SimulatedSource.export_debezium_feed,
    "snapshot": SimulatedSource.export_snapshot,
    "files": SimulatedSource.export_upserts_and_deletes,
}
DEFAULT_SPARK_CASES = {("delta", "small"), ("debezium", "large"), ("snapshot", "large")}


@pytest.mark.parametrize("export_format", EXPORT_METHODS)
@pytest.mark.long
def test_daily_updates_match_source_rows_and_reference_reduct(tmp_path, export_format, batch_scale, run_options):
    is_short_run = "spark" in run_options and "SPARKRED_ALL_CASES" not in os.environ
    if is_short_run and (export_format, batch_scale) not in DEFAULT_SPARK_CASES:
        pytest.skip("SPARKRED_ALL_CASES is not set")
    source = SimulatedSource(seed=len(export_format))
    state_path = tmp_path / "state"
    options = {"label": "class", "id": "id", "method": "widar", "scaling": "none", "delta": 0.25, "store": "day"}
    reduct = sparkred.reduce(source.make_shuffled_table(source.rows.values()), **options, state=state_path).reduct
    for day in range(2 if is_short_run else 30):
        old_rows = dict(source.rows)
        source.simulate_day()
        batch_arguments = EXPORT_METHODS[export_format](source)
        if day % 3 == 1:  # pass the batch's table as a CSV file
            table_keyword = next(iter(batch_arguments))
            csv_path = tmp_path / f"{day}.csv"
            pyarrow.csv.write_csv(batch_arguments[table_keyword], csv_path)
            batch_arguments[table_keyword] = csv_path
        if day % 10 == 1:  # expire old rows in both the state and the source
            batch_arguments |= {"expire": "day", "before": day - 7}
            source.rows = {id: row for id, row in source.rows.items() if row["day"] >= day - 7}
        result = sparkred.update(state_path, **batch_arguments, erase_labels=True, **run_options)

        new_rows = source.rows
        assert read_live_rows(state_path) == new_rows
        retained_rows = [row for id, row in old_rows.items() if new_rows.get(id) == row]
        assert result.reduct == reference.update_reduct(reduct, retained_rows, list(new_rows.values()), SOURCE_RADII)
        assert result.inserted == len(new_rows.keys() - old_rows)
        assert result.deleted == len(old_rows.keys() - new_rows)
        assert result.replaced == len(new_rows.keys() & old_rows) - len(retained_rows)
        reduct = result.reduct


def test_stored_rows_and_replay_detection_ignore_batch_order_and_partitioning(tmp_path, batch_scale):
    table = make_people_table(range(5, 90), "blue")
    stored_rows = {}
    for order, ordered_table in (("ascending", table), ("descending", table[::-1])):
        create_state(tmp_path / order, make_people_table(range(20)))
        apply_batch(tmp_path / order, ordered_table, batch_id="one")
        stored_rows[order] = read_records(open_latest_version(tmp_path / order).stored_rows.live_dataset)
    assert stored_rows["ascending"] == stored_rows["descending"]
    assert apply_batch(tmp_path / "ascending", table[::-1], batch_id="one").replayed_entry


def test_value_in_last_partition_is_validated_normalized_and_promotes_whole_column(tmp_path, batch_scale):
    def make_batch(ids, **last_row_overrides):
        """Return 60 people with the string `ids`, and `last_row_overrides` applied to the last row."""
        rows = make_people_table(range(60)).set_column(0, "id", [ids]).to_pylist()
        return pa.Table.from_pylist([*rows[:-1], rows[-1] | last_row_overrides])

    ids = [f"A{number}" for number in range(60)]
    csv_rows = "".join(f"A{number},red{number % 3},{number}0,yes\n" for number in range(1, 60))
    create_state(tmp_path, write_input_file(tmp_path, "id,colour,size,class\n" + csv_rows))
    assert "has 'NA'" in capture_input_error(apply_batch, tmp_path, make_batch(ids, colour="NA"))
    assert "duplicate ids, such as 'A1'" in capture_input_error(apply_batch, tmp_path, make_batch(ids, id="A1 "))
    assert "in 1 of its rows" in capture_input_error(apply_batch, tmp_path, make_batch(ids, id=None))

    new_columns = pa.table({"id": ids[::-1], "age": range(60)})
    padded_ids = [f"{id} " if id != "A0" else id for id in ids]  # A0 is the only id that is not stored yet
    table = make_batch(padded_ids, size=0.5, colour=" RED2").append_column("age", [range(59, -1, -1)])
    counts = apply_batch(tmp_path, table, add_columns=new_columns).counts
    assert (counts.inserted, counts.replaced, counts.unchanged, counts.widened_columns) == (1, 1, 58, ["size"])
    assert read_live_rows(tmp_path)["A59"] == {"id": "A59", "colour": "red2", "size": 0.5, "class": "yes", "age": 0}


def test_numeric_strings_are_cast_to_one_type_across_partitions(state_path, batch_scale):
    size_strings = [*(str(10 * id) for id in range(59)), "0.5"]
    table = make_people_table(range(60)).set_column(2, "size", [size_strings])
    assert apply_batch(state_path, table).counts.widened_columns == ["size"]
    assert sorted(row["size"] for row in read_live_rows(state_path).values()) == [0, 0.5, *range(10, 590, 10)]


def test_delta_feed_applies_deletes_before_writes_within_one_commit(state_path):
    changes = make_feed(
        ("insert", 4, make_people_table([1], "blue")),
        ("delete", 4, make_people_table([1])),
        ("update_postimage", 5, make_people_table([70])),
        ("update_preimage", 5, make_people_table([2])),  # this update changes the id from 2 to 70
        ("insert", 5, make_people_table([71])),
        ("delete", 6, 71),
        ("delete", 6, 72),
    )
    counts = apply_batch(state_path, changes=changes).counts
    assert read_live_rows(state_path) == index_rows_by_id(make_people_table([0, *range(3, 20), 70]), BLUE_ROW)
    assert (counts.unknown_ids, counts.extra_columns) == ([72], [])


def test_debezium_json_lines_are_ordered_by_binlog_file_and_position(state_path, tmp_path):
    events = [
        BLUE_ROW.to_pylist()[0] | {"__deleted": "false", "__file": "bin.000010", "__pos": 4, "__table": "people"},
        {"id": 1, "__deleted": "true", "__file": "bin.000009", "__pos": 900},
        {"id": 2, "colour": "", "size": 0, "__deleted": "true", "__file": "bin.000009", "__pos": 950},
    ]
    apply_batch(state_path, changes=write_input_file(tmp_path, "\n".join(map(json.dumps, events)), "events.jsonl"))
    assert read_live_rows(state_path) == index_rows_by_id(make_people_table([0, *range(3, 20)]), BLUE_ROW)


@pytest.mark.parametrize("string_type", [pa.string_view(), pa.large_string(), pa.dictionary(pa.int8(), pa.string())])
def test_feed_accepts_any_arrow_string_type_and_ignores_all_null_position_column(state_path, string_type):
    green_row = make_people_table([1], "green")
    feed = make_feed(("u", 1, BLUE_ROW), ("u", 2, green_row), ("d", 1, 2), op_column="__op", order_column="__ts_ms")
    columns = [column.cast(string_type) if column.type == pa.string() else column for column in feed.columns]
    apply_batch(state_path, changes=pa.table([*columns, pa.nulls(3)], [*feed.column_names, "__lsn"]))
    assert read_live_rows(state_path) == index_rows_by_id(make_people_table([0, *range(3, 20)]), green_row)


def test_feed_with_only_ids_or_only_ids_and_labels_is_applied(state_path):
    id_only_feed = pa.table({"id": [1], "kind": ["D"]})
    assert apply_batch(state_path, changes=id_only_feed, op="kind").counts.deleted == 1
    label_only_feed = pa.table({"id": [2, 3], "class": ["no", None], "is_deleted": [False, True]})
    apply_batch(state_path, changes=label_only_feed, op="is_deleted")
    expected_rows = index_rows_by_id(make_people_table([0, *range(4, 20)]), make_people_table([2], label="no"))
    assert read_live_rows(state_path) == expected_rows


@pytest.mark.parametrize(
    ("earlier_position", "later_position"),
    [("9", "10"), (9.5, 10), ("2024-01-02T09:00+01:00", "2024-01-02T08:30Z"), ("00a:9f", "00a:a0"), (2**60, 2**60 + 1)],
)
def test_feed_orders_changes_by_parsed_position_value(state_path, earlier_position, later_position):
    changes = make_feed(
        ("d", later_position, 1),
        ("u", earlier_position, make_people_table([1])),
        ("d", earlier_position, 2),
        ("c", later_position, make_people_table([2])),
        op_column="op",
        order_column="at",
    )
    apply_batch(state_path, changes=changes, op="op", order="at")
    assert set(read_live_rows(state_path)) == {0, *range(2, 20)}


@pytest.mark.parametrize(
    ("batch_arguments", "message"),
    [
        (
            {"changes": make_feed(("insert", 1, BLUE_ROW), ("delete", 2, 1), order_column=None)},
            "nothing to order them by, such as to 1",
        ),
        (
            {"changes": make_feed(("insert", 1, BLUE_ROW), ("insert", 1, make_people_table([1])))},
            "the same or no '_commit_version'",
        ),
        ({"changes": make_feed(("insert", None, BLUE_ROW), ("delete", 1, 1))}, "with `order`"),
        (
            {"changes": make_feed(("u", 1, BLUE_ROW), ("d", 1, 1), op_column="__op", order_column="__source_ts_ms")},
            "with `order`",
        ),
        ({"changes": make_feed(("u", "02/01/2024", BLUE_ROW), ("d", "01/02/2024", 1))}, "whose order is not known"),
        ({"changes": make_feed(("t", 1, 1), op_column="__op")}, "has 't', which is not a known operation"),
        ({"changes": make_feed(("d", 1, 1), (None, 1, 2))}, "a missing value"),
        ({"changes": make_feed((True, 1, 1), op_column="is_active"), "op": "is_active"}, "not a known operation"),
        ({"changes": make_feed(("insert", 1, BLUE_ROW)).drop_columns("size")}, "missing the stored columns 'size'"),
        ({"changes": make_people_table([1])}, "with `op`,"),
        ({"add": make_feed(("insert", 1, BLUE_ROW))}, "Pass it to `changes`"),
        (
            {"add": make_feed(("I", 1, BLUE_ROW), ("D", 1, 2), op_column="Op", order_column=None)},
            "Pass it to `changes` with op='Op'",
        ),
        ({"add": make_feed(("false", 1, BLUE_ROW), op_column="__deleted")}, "Pass it to `changes`"),
        ({"delete": make_feed(("insert", 1, BLUE_ROW), ("delete", 1, 2))}, "Pass it to `changes`"),
        ({"snapshot": make_people_table(range(20)).select(["id", "class"])}, "missing the stored columns"),
        ({"snapshot": make_people_table([*range(20), 1])}, "duplicate"),
        ({"snapshot": BLUE_ROW, "delete": [1]}, "Run an update for each"),
        ({"add": BLUE_ROW, "order": "size"}, "without `changes`"),
        ({"expire": "size"}, "before=VALUE"),
        ({"expire": "size", "before": "2024-01-01"}, "must be a number"),
        ({"expire": "colour", "before": "red1"}, "contains text"),
    ],
)
def test_update_rejects_ambiguous_or_invalid_batch_and_writes_no_files(state_path, batch_arguments, message):
    files_before = read_all_files(state_path)
    assert message in capture_input_error(sparkred.update, state_path, **batch_arguments)
    assert read_all_files(state_path) == files_before


def test_add_accepts_unrelated_operation_column_and_delete_accepts_delete_only_feed(state_path):
    table = BLUE_ROW.append_column("operation", [["hip"]])
    assert apply_batch(state_path, add=table, delete=make_feed(("delete", 1, 2))).counts.deleted == 1


def test_replay_detection_distinguishes_positions_input_keywords_and_expiry_cutoffs(state_path):
    apply_batch(state_path, changes=make_feed(("insert", 1, BLUE_ROW), ("delete", 2, BLUE_ROW)))
    reordered_feed = make_feed(("delete", 2, BLUE_ROW), ("insert", 1, BLUE_ROW))
    assert apply_batch(state_path, changes=reordered_feed).replayed_entry
    swapped_position_feed = make_feed(("insert", 2, BLUE_ROW), ("delete", 1, BLUE_ROW))
    assert apply_batch(state_path, changes=swapped_position_feed).counts.inserted == 1

    table = make_people_table(range(15), "blue")
    apply_batch(state_path, add=table)
    assert apply_batch(state_path, snapshot=table).counts.deleted == 5

    assert apply_batch(state_path, expire="size", before=20).counts.expired == 2
    assert apply_batch(state_path, expire="size", before=50).counts.expired == 3


def test_feed_erases_label_only_after_labeled_preimage_or_delete(state_path):
    changes = [
        ("update_preimage", 1, make_people_table([1])),
        ("update_preimage", 1, make_people_table([2], label=None)),
        ("delete", 0, make_people_table([3], label=None)),
        ("update_postimage", 1, make_people_table([1, 2, 3, 4], "blue", label=None)),
    ]
    feed = pa.concat_tables(
        table.append_column("op", [[operation] * len(table)]).append_column("at", [[position] * len(table)])
        for operation, position, table in changes
    )
    assert apply_batch(state_path, changes=feed, op="op", order="at").counts.kept_labels == 2
    rows = read_live_rows(state_path)
    assert [rows[id]["class"] for id in (1, 2, 3, 4)] == [None, "yes", None, "yes"]


def test_feed_that_reinserts_all_rows_without_labels_is_rejected(state_path):
    deletes = [("delete", 1, id) for id in range(20)]
    unlabeled_inserts = [("insert", 1, make_people_table([id], label=None)) for id in range(20)]
    with pytest.raises(RefusedBatchError, match="no value in 'class'"):
        apply_batch(state_path, changes=make_feed(*deletes, *unlabeled_inserts))


def test_snapshot_with_null_label_keeps_stored_label_unless_erase_labels(state_path):
    table = pa.concat_tables([make_people_table(range(19)), make_people_table([19], label=None)])
    counts = apply_batch(state_path, snapshot=table).counts
    assert (counts.unchanged, counts.kept_labels) == (20, 1)
    assert apply_batch(state_path, snapshot=make_people_table(range(20), label=None)).counts.kept_labels == 20
    assert apply_batch(state_path, snapshot=table, erase_labels=True).counts.replaced == 1
    assert read_live_rows(state_path) == index_rows_by_id(table)


@pytest.mark.parametrize(
    "make_january_date",
    [
        lambda day: date(2024, 1, day),
        lambda day: datetime(2024, 1, day),
        lambda day: datetime(2024, 1, day, tzinfo=UTC),
        lambda day: f"2024-01-{day:02}",
    ],
    ids=["date", "naive-timestamp", "utc-timestamp", "string"],
)
@pytest.mark.parametrize("fit_model", [sparkred.reduce, sparkred.select])
def test_store_column_supports_expire_and_is_never_an_attribute(tmp_path, make_january_date, fit_model):
    def make_dated_table(day_by_id):
        """Return one row per key of `day_by_id`, dated on that day of January 2024, or undated if the day is None."""
        columns = {
            "id": list(day_by_id),
            "day": [make_january_date(day) if day else None for day in day_by_id.values()],
            "a": ["pq"[id % 2] for id in day_by_id],
            "class": [id % 2 for id in day_by_id],
        }
        return pa.table(columns)

    options = {"label": "class", "id": "id"}
    state_path = tmp_path / "state"
    initial_table = make_dated_table({id: id or None for id in range(28)})
    assert fit_model(initial_table, **options, store="day", state=state_path).left_out["day"] == "named in --store"
    new_table = make_dated_table({1: 9, 8: 2, 30: 1, 31: 5})
    result = sparkred.update(state_path, new_table, expire="Day", before="2024-01-05")
    assert (result.inserted, result.replaced, result.deleted, result.expired) == (1, 1, 4, 5)
    assert set(read_live_rows(state_path)) == {0, 1, 5, 6, 7, *range(9, 28), 31}
    assert sparkred.refit(state_path).reduct == ["a"]
    assert "day" in fit_model(state_path).left_out

    undated_state_path = tmp_path / "undated"
    fit_model(initial_table, **options, ignore="day", state=undated_state_path)
    assert "store='day'" in capture_input_error(sparkred.update, undated_state_path, expire="day", before="2024-01-05")


@pytest.mark.parametrize(
    ("batch_arguments", "message"),
    [
        ({"snapshot": make_people_table(range(9))}, "lacks 11 of the 20"),
        ({"snapshot": make_people_table([])}, "lacks 20 of the 20"),
        ({"snapshot": make_people_table(range(100, 130))}, "lacks 20 of the 20"),
        (
            {"add": set_column_to_null(make_people_table(range(30, 130)), "size")},
            "no value in 'size' in any of its 100 rows",
        ),
        ({"add": set_column_to_null(make_people_table(range(10)), "size")}, "no value in 'size'"),
    ],
)
def test_truncated_snapshot_or_all_null_column_is_rejected_unless_forced(state_path, batch_arguments, message):
    files_before = read_all_files(state_path)
    with pytest.raises(RefusedBatchError, match=message):
        apply_batch(state_path, **batch_arguments)
    assert read_all_files(state_path) == files_before
    apply_batch(state_path, **batch_arguments, force=True)
    if "add" in batch_arguments:
        expected_rows = index_rows_by_id(make_people_table(range(20)), batch_arguments["add"])
    else:
        expected_rows = index_rows_by_id(batch_arguments["snapshot"])
    assert read_live_rows(state_path) == expected_rows


@pytest.mark.parametrize(
    "batch_arguments",
    [
        {"snapshot": make_people_table(range(10))},
        {"snapshot": make_people_table(range(15, 20)), "expire": "size", "before": 150},
        {"add": set_column_to_null(make_people_table(range(11, 80)), "size")},
        {"add": make_people_table(range(30, 200), label=None)},
        {"add": make_people_table(range(20), label=None), "erase_labels": True},
        {"changes": make_feed(*(("delete", 1, id) for id in range(15)))},
    ],
)
def test_batch_within_validation_limits_is_applied_without_force(state_path, batch_arguments):
    assert apply_batch(state_path, **batch_arguments).counts.has_table_changes


def test_all_null_batch_column_is_accepted_if_stored_column_is_mostly_null(tmp_path):
    rows_without_size = set_column_to_null(make_people_table(range(5, 20)), "size")
    create_state(tmp_path, pa.concat_tables([make_people_table(range(5)), rows_without_size]))
    assert apply_batch(tmp_path, set_column_to_null(make_people_table(range(30, 130)), "size")).counts.inserted == 100


def test_dry_run_predicts_update_result_and_writes_no_files(tmp_path, run_options):
    table = pa.table({"id": [1, 2, 3], "a": [1, 5, 9], "b": ["r", "r", "s"], "class": ["yes", "no", "no"]})
    sparkred.reduce(table, label="class", id="id", state=tmp_path)
    update_arguments = {"snapshot": table[::2].set_column(1, "a", [[1.5, 1.5]]), "batch_id": "one"} | run_options
    files_before = read_all_files(tmp_path)
    dry_run = sparkred.update(tmp_path, **update_arguments, dry_run=True)
    assert read_all_files(tmp_path) == files_before
    assert (dry_run.version, dry_run.applied_in, dry_run.rows, dry_run.added) == (1, None, 2, ["b"])
    assert "dry run" in str(dry_run)
    committed_fields = sparkred.update(tmp_path, **update_arguments).to_dict()
    differing_fields = {name for name, value in dry_run.to_dict().items() if value != committed_fields[name]}
    assert differing_fields == {"version", "applied_in", "dry_run", "bytes_written", "seconds"}


def test_csv_format_option_does_not_override_detected_parquet_directory(tmp_path):
    state_path = tmp_path / "state"
    initial_path = write_input_file(tmp_path, "id,colour,size,class\n1,red1,10,yes\n", "first.txt")
    create_state(state_path, initial_path, format="csv")
    parquet_directory = tmp_path / "new"
    pq.write_to_dataset(make_people_table([2, 3]), parquet_directory)
    assert apply_batch(state_path, parquet_directory).counts.inserted == 2
    delete_path = write_input_file(tmp_path, "id\n1\n", "delete.txt")
    assert apply_batch(state_path, parquet_directory, delete=delete_path, format="csv").counts.deleted == 1
