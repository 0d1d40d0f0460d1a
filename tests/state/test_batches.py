"""Merging a batch into the stored rows: upserts, deletes, type casts, validation and idempotency."""

from datetime import UTC, date, datetime, timedelta
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from state_support import (
    apply_batch,
    create_state,
    index_rows_by_id,
    make_people_table,
    read_all_files,
    read_live_rows,
    read_records,
    roll_back_state,
)

import sparkred
from sparkred.errors import InputError
from sparkred.state.metadata.transaction import open_latest_version


@pytest.fixture
def state_path(tmp_path):
    """The directory of a state that contains `make_people_table(range(10))`."""
    create_state(tmp_path / "state", make_people_table(range(10)))
    return tmp_path / "state"


def set_columns(table, **columns):
    """Return a copy of `table` with `columns` replaced or appended."""
    return pa.table({**table.to_pydict(), **columns})


def read_ids_with_row_ids(dataset):
    """Return (value of the id column, internal row id) for each row of `dataset`."""
    return [(row["id"], row["_row"]) for row in read_records(dataset)]


def test_apply_batch_splits_changes_into_removed_and_added_rows(state_path):
    change_sets = []
    batch = pa.concat_tables([make_people_table([11, 10, 3]), make_people_table([4], "blue")])
    counts = apply_batch(state_path, batch, delete=[1, 99], before_commit=change_sets.append).counts
    assert read_ids_with_row_ids(change_sets[0].removed) == [(1, 1), (4, 4)]
    assert read_ids_with_row_ids(change_sets[0].added) == [(4, 10), (10, 11), (11, 12)]
    assert (counts.inserted, counts.replaced, counts.unchanged, counts.deleted) == (2, 1, 1, 1)
    assert (counts.unknown_deletes, counts.unknown_ids) == (1, [99])
    assert read_live_rows(state_path) == index_rows_by_id(make_people_table([0, *range(2, 10)]), batch)


def test_apply_batch_with_only_unchanged_rows_writes_no_files(state_path):
    files_before = read_all_files(state_path)
    result = apply_batch(state_path, make_people_table(range(10)))
    assert (result.counts.unchanged, result.replayed_entry) == (10, None)
    assert read_all_files(state_path) == files_before


def test_apply_batch_with_only_labels_relabels_rows_and_inserts_none(state_path):
    counts = apply_batch(state_path, pa.table({"class": ["no", None, "no"], "id": [1, 2, 77]})).counts
    assert (counts.replaced, counts.unchanged, counts.unknown_labels, counts.unknown_ids) == (1, 1, 1, [77])
    expected_rows = index_rows_by_id(make_people_table(range(10)), make_people_table([1], label="no"))
    assert read_live_rows(state_path) == expected_rows


def test_null_label_overwrites_stored_label_only_with_erase_labels_or_delete(state_path):
    apply_batch(state_path, make_people_table([1], "blue", label=None))
    apply_batch(state_path, make_people_table([2], label=None), erase_labels=True)
    apply_batch(state_path, make_people_table([3], label=None), delete=[3])
    assert read_live_rows(state_path) == index_rows_by_id(
        make_people_table(range(10)), make_people_table([1], "blue"), make_people_table([2, 3], label=None)
    )


def test_apply_batch_matches_column_names_ignoring_case_padding_and_unicode_form(tmp_path):
    create_state(tmp_path, pa.table({"id": [1], "caf\u00e9": ["a"], "class": ["x"]}))
    batch = pa.table({"CLASS": ["y"], " Id": [2], "Cafe\u0301": ["b"], "note": [[1]]})
    assert apply_batch(tmp_path, batch).counts.extra_columns == ["note"]
    assert read_live_rows(tmp_path)[2] == {"id": 2, "caf\u00e9": "b", "class": "y"}


def test_state_round_trips_special_column_names_and_all_scalar_types(tmp_path):
    def make_table(ids):
        """Return rows that differ only in id, with a column of each scalar type."""
        constant_values = {
            "_ROW": "mine",  # collides with the default name of the internal row id column
            "a.b": "dot",
            "a": 1.5,
            "好 `x`": True,
            "day": date(2024, 1, 2),
            "local": datetime(2024, 1, 2, 3),
            "instant": datetime(2024, 1, 2, 3, tzinfo=UTC),
            "lasted": timedelta(hours=2),
            "key": Decimal(10**25),
            "empty": None,
            "class": 1,
        }
        constant_columns = {name: [value] * len(ids) for name, value in constant_values.items()}
        uint64_column = pa.array([2**63 + 1] * len(ids), pa.uint64())
        return pa.table({"id": ids, "huge": uint64_column, **constant_columns})

    state_path = tmp_path / "a #1 %20 状态"
    create_state(state_path, make_table(["x", "y", "z"]))
    assert apply_batch(state_path, make_table(["w", "x"]), delete=["y"]).counts.unchanged == 1
    assert read_live_rows(state_path) == index_rows_by_id(make_table(["x", "z", "w"]))
    assert open_latest_version(state_path).content.shape.row_column == "__row"


@pytest.mark.parametrize(
    ("stored_value", "batch_value", "expected_value"),
    [
        (1, 2.0, 2),
        (1, "2.0", 2),
        (1, 2.5, 2.5),
        (1, "2.5", 2.5),
        (1, float("nan"), None),
        (1.5, 2, 2.0),
        (True, 0, False),
        ("1", 2.0, "2"),
        (None, "word", "word"),
        (date(2024, 1, 1), datetime(2024, 1, 2), date(2024, 1, 2)),
        (date(2024, 1, 1), "2024-01-02", date(2024, 1, 2)),
    ],
)
def test_apply_batch_casts_value_or_promotes_column_type(tmp_path, stored_value, batch_value, expected_value):
    create_state(tmp_path, pa.table({"id": [1], "value": [stored_value], "class": [0]}))
    apply_batch(tmp_path, pa.table({"id": [2.0], "value": [batch_value], "class": [1.0]}))
    rows = read_live_rows(tmp_path)
    assert rows[1]["value"] == stored_value
    # Unlike ==, repr distinguishes 2 from 2.0 and 0 from False.
    assert repr(rows[2]) == repr({"id": 2, "value": expected_value, "class": 1})


@pytest.mark.parametrize(
    ("stored_value", "batch_value"),
    [
        (1, "many"),
        (1, "007"),
        (1, date(2024, 1, 1)),
        (1, [1]),
        (2**53 + 1, 0.5),
        (1.5, 2**53 + 1),
        (1.5, str(2**53 + 1)),
        (True, 2),
        ("red", 2),
        ("007", 8),
        ("1", 1.5),
        (date(2024, 1, 1), datetime(2024, 1, 2, 3)),
        (datetime(2024, 1, 1), datetime(2024, 1, 2, tzinfo=UTC)),
    ],
)
def test_apply_batch_rejects_value_without_lossless_cast(tmp_path, stored_value, batch_value):
    create_state(tmp_path, pa.table({"id": [1], "value": [stored_value], "class": [0]}))
    files_before = read_all_files(tmp_path)
    with pytest.raises(InputError, match="'value'"):
        apply_batch(tmp_path, pa.table({"id": [2], "value": [batch_value], "class": [1]}))
    assert read_all_files(tmp_path) == files_before


@pytest.mark.parametrize(
    ("batch_arguments", "message"),
    [
        ({"add": make_people_table([20, 21, 20])}, "duplicate ids, such as 20"),
        ({"add": set_columns(make_people_table([20, 21]), id=[20, None])}, "missing .* in 1 of its rows"),
        ({"add": set_columns(make_people_table([20]), id=[20.5])}, "20.5"),
        ({"add": make_people_table([20]).drop_columns("size")}, "missing the stored columns 'size'"),
        ({"add": make_people_table([20]).drop_columns("class")}, "missing the stored columns 'class'"),
        ({"add": make_people_table([20]).rename_columns(["id", "a", "b", "class"])}, "missing the stored columns"),
        ({"add": make_people_table([20]), "delete": [1, 1]}, "duplicate"),
        ({"delete": pa.table({"key": [1]})}, "missing the id column 'id'"),
        ({"add_columns": pa.table({"id": [1], "Size": [1]})}, "already has a column"),
        ({"add_columns": pa.table({"id": [1]})}, "only the id"),
        ({"retire": "class"}, "id or label"),
        ({"retire": "sise"}, "Did you mean 'size'"),
        ({}, "nothing to apply"),
    ],
)
def test_apply_batch_rejects_invalid_batch_and_writes_no_files(state_path, batch_arguments, message):
    files_before = read_all_files(state_path)
    with pytest.raises(InputError, match=message):
        apply_batch(state_path, **batch_arguments)
    assert read_all_files(state_path) == files_before


def test_apply_batch_adds_and_retires_columns_together_with_row_changes(state_path):
    new_row = set_columns(make_people_table([10]), age=[5]).drop_columns("colour")
    new_column = pa.table({"id": [2, 1, 55], "age": [32, 31, 0]})
    counts = apply_batch(state_path, new_row, delete=[0], add_columns=new_column, retire="col*").counts
    assert (counts.new_columns, counts.retired_columns, counts.unknown_column_ids) == (["age"], ["colour"], 1)
    rows = read_live_rows(state_path)
    assert {id: row["age"] for id, row in rows.items()} == {**dict.fromkeys(range(1, 10)), 1: 31, 2: 32, 10: 5}
    assert "colour" not in rows[1]


def test_csv_batch_with_case_variant_of_word_takes_stored_category_unless_case_is_kept(state_path, tmp_path):
    batch_path = tmp_path / "batch.csv"
    batch_path.write_text("id,colour,size,class\n20,red1,1,Yes\n")
    apply_batch(state_path, batch_path)
    assert read_live_rows(state_path)[20] == {"id": 20, "colour": "red1", "size": 1, "class": "yes"}
    roll_back_state(state_path, 1)
    apply_batch(state_path, batch_path, case="keep")
    assert read_live_rows(state_path)[20] == {"id": 20, "colour": "red1", "size": 1, "class": "Yes"}


def test_reused_batch_id_replays_equivalent_batch_and_rejects_different_batch(state_path):
    """Row order, column order, the id's data type and columns that are not stored do not affect equivalence."""
    original_batch = set_columns(make_people_table([20, 21]), sent=["noon", "noon"])
    apply_batch(state_path, original_batch, delete=[1, 2], batch_id="monday")
    apply_batch(state_path, make_people_table([20], "blue"))
    apply_batch(state_path, retire="colour")
    files_before = read_all_files(state_path)

    equivalent_batch = set_columns(make_people_table([21, 20]), id=[21.0, 20.0], sent=["one", "one"])
    equivalent_batch = equivalent_batch.select(equivalent_batch.column_names[::-1])
    result = apply_batch(state_path, equivalent_batch, delete=make_people_table([2, 1]), batch_id="monday")
    assert result.replayed_entry.version == 2
    with pytest.raises(InputError, match="'monday' was applied in version 2 with different content"):
        apply_batch(state_path, make_people_table([20, 21]), delete=[1], batch_id="monday")
    assert read_all_files(state_path) == files_before


def test_batch_id_of_no_op_batch_is_recorded(state_path):
    apply_batch(state_path, make_people_table([1]), batch_id="quiet")
    apply_batch(state_path, make_people_table([1], "blue"))
    assert apply_batch(state_path, make_people_table([1]), batch_id="quiet").replayed_entry
    assert read_live_rows(state_path)[1]["colour"] == "blue1"


def test_batch_without_batch_id_is_replayed_only_on_immediate_retry(state_path):
    apply_batch(state_path, make_people_table([20]))
    assert apply_batch(state_path, make_people_table([20])).replayed_entry
    apply_batch(state_path, delete=[20])
    assert apply_batch(state_path, make_people_table([20])).counts.inserted == 1


def test_rollback_frees_batch_ids_but_does_not_reuse_row_ids(state_path):
    apply_batch(state_path, make_people_table([20]), batch_id="a")
    apply_batch(state_path, make_people_table([21]), batch_id="b")
    assert roll_back_state(state_path, 2).version == 4
    assert apply_batch(state_path, make_people_table([20]), batch_id="a").replayed_entry
    assert not apply_batch(state_path, make_people_table([22]), batch_id="b").replayed_entry
    live_dataset = open_latest_version(state_path).stored_rows.live_dataset
    assert read_ids_with_row_ids(live_dataset)[-2:] == [(20, 10), (22, 12)]
    roll_back_state(state_path, 3)
    assert apply_batch(state_path, make_people_table([21]), batch_id="b").replayed_entry.version == 3


@pytest.mark.parametrize("ids", [[1, 2, 1], [1, None, 2], [None, None, None]])
def test_create_state_rejects_duplicate_or_null_ids_and_leaves_no_files(tmp_path, ids):
    with pytest.raises(InputError, match="id column 'id'"):
        create_state(tmp_path, set_columns(make_people_table(range(3)), id=ids))
    assert not read_all_files(tmp_path)


def test_apply_batch_inherits_read_options_from_initial_table(tmp_path):
    def write_gbk_file(name, text):
        path = tmp_path / name
        path.write_bytes(text.encode("gbk"))
        return path

    state_path = tmp_path / "state"
    initial_path = write_gbk_file("first.txt", "Export\nid;code;size;class\n1;007;1,5;是\n2;010;-;否\n3;011;2,5;是\n")
    read_options = {"format": "csv", "encoding": "gbk", "decimal": ",", "missing": "-", "skip_rows": 1}
    create_state(state_path, initial_path, **read_options)
    apply_batch(state_path, write_gbk_file("add.txt", "Export\nID;code;size;class\n4;12;3,5;-\n"))
    apply_batch(state_path, delete=write_gbk_file("delete.csv", "1\n2\n"))
    pq.write_table(pa.table({"id": [4], "class": ["否"]}), tmp_path / "labels.parquet")
    apply_batch(state_path, tmp_path / "labels.parquet")
    assert list(read_live_rows(state_path).values()) == [
        {"id": 3, "code": "011", "size": 2.5, "class": "是"},
        {"id": 4, "code": "12", "size": 3.5, "class": "否"},
    ]


def test_csv_batch_skips_case_validation_of_retired_column(state_path, tmp_path):
    apply_batch(state_path, retire="colour")
    batch_path = tmp_path / "batch.csv"
    batch_path.write_text("id,colour,size,class\n20,Red,1,no\n21,red,2,no\n")
    assert apply_batch(state_path, batch_path).counts.extra_columns == ["colour"]


def test_stored_case_fold_applies_to_arrow_batch_but_not_to_ids(tmp_path):
    (tmp_path / "first.csv").write_text("id,colour,class\nX1,Red,a\nX2,red,b\nX3,Blue,b\n")
    state_path = tmp_path / "state"
    sparkred.reduce(tmp_path / "first.csv", label="class", id="id", case="fold", state=state_path)
    batch = pa.table({"id": ["X1", "x3"], "colour": ["RED", "red"], "class": ["A", "a"]})
    result = sparkred.update(state_path, add=batch, delete=["X2"])
    assert (result.unchanged, result.inserted, result.deleted) == (1, 1, 1)
    assert set(read_live_rows(state_path)) == {"X1", "X3", "x3"}


def test_vacuum_erases_class_name_after_its_last_row_is_deleted(tmp_path):
    state_path = tmp_path / "state"
    table = pa.table({"id": [1, 2, 3], "colour": ["red", "blue", "green"], "class": ["a", "b", "private"]})
    sparkred.reduce(table, label="class", id="id", method="neighborhood", state=state_path)
    sparkred.update(state_path, delete=[3])
    sparkred.vacuum(state_path, retain_days=0)
    file_contents = [pq.read_table(path).to_pylist() for path in state_path.rglob("*.parquet")]
    assert "private" not in str(file_contents)
    assert sparkred.update(state_path, add=table[2:]).positive_rows == 3


def test_update_rejects_non_numeric_string_in_string_column_declared_numeric(tmp_path):
    table = pa.table({"id": [1, 2, 3], "size": ["1.5", "2.5", "9"], "class": ["a", "b", "a"]})
    sparkred.reduce(table, label="class", id="id", numeric="size", state=tmp_path / "state")
    with pytest.raises(InputError, match="'size' is stored as numbers"):
        sparkred.update(tmp_path / "state", add=pa.table({"id": [4], "size": ["big"], "class": ["a"]}))
