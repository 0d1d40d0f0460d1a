"""Upstream schema changes: `update --merge-schema`, and the suggestion of `--rename`."""

import re
import shlex

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from delta_support import assert_state_equals_table
from deltalake import DeltaTable, write_deltalake
from state_support import read_live_rows

import sparkred
from sparkred.cli.main import run_cli

STORED_IDS = range(40)


def make_rows(ids, **extra_columns):
    """Return a row for each of `ids`. Each of `extra_columns` is a function of the id."""
    value_functions = {
        "id": lambda row_id: row_id,
        "colour": lambda row_id: "pqr"[row_id % 3],
        "size": lambda row_id: row_id % 7,
        "class": lambda row_id: "uv"[row_id % 2],
        **extra_columns,
    }
    return pa.table({name: [function(row_id) for row_id in ids] for name, function in value_functions.items()})


def get_parity(row_id):
    return ["even", "odd"][row_id % 2]


def read_parities(state_path):
    return {row_id: row["parity"] for row_id, row in read_live_rows(state_path).items()}


def overwrite_table(table_path, rows):
    write_deltalake(table_path, rows, mode="overwrite", schema_mode="overwrite")


@pytest.fixture
def table_path(tmp_path):
    rows = make_rows(STORED_IDS, secret_a=str)
    write_deltalake(tmp_path / "table", rows, configuration={"delta.enableChangeDataFeed": "true"})
    return tmp_path / "table"


@pytest.fixture
def state_path(tmp_path, table_path):
    sparkred.reduce(table_path, id="id", label="class", method="widar", ignore="secret_*", state=tmp_path / "state")
    return tmp_path / "state"


@pytest.mark.parametrize(
    "run_options", ["threads", pytest.param("spark", marks=[pytest.mark.spark, pytest.mark.long])], indirect=True
)
def test_merge_schema_reads_values_of_rows_that_feed_does_not_mention(state_path, table_path, run_options):
    overwrite_table(table_path, make_rows(STORED_IDS, secret_a=str, parity=get_parity))
    skipped = sparkred.update(state_path, changes=table_path)
    assert (skipped.unmerged_columns, skipped.new_columns) == (["parity"], [])
    assert "merge_schema=True" in repr(skipped)

    write_deltalake(table_path, make_rows([40, 41], secret_a=str, parity=get_parity), mode="append")
    DeltaTable(table_path).delete("id = 3")
    options = {"changes": table_path, "merge_schema": True, "batch_id": "tuesday"}
    result = sparkred.update(state_path, **options, **run_options)
    assert (result.version, result.new_columns, result.unmerged_columns) == (3, ["parity"], [])
    assert (result.inserted, result.replaced, result.deleted, result.unknown_ids) == (2, 0, 1, [])
    assert "parity" in result.reduct
    assert read_parities(state_path) == {row_id: get_parity(row_id) for row_id in range(42) if row_id != 3}
    assert sparkred.update(state_path, **options).replayed


def test_merge_schema_applies_after_table_was_read_without_it(state_path, table_path):
    overwrite_table(table_path, make_rows(STORED_IDS, secret_a=str, parity=get_parity))
    sparkred.update(state_path, changes=table_path)
    result = sparkred.update(state_path, changes=table_path, merge_schema=True)
    assert (result.replayed, result.new_columns) == (False, ["parity"])
    assert read_parities(state_path) == {row_id: get_parity(row_id) for row_id in STORED_IDS}


def test_merge_schema_stores_snapshot_columns_except_ignored_and_nested(state_path, tmp_path):
    snapshot = make_rows(range(2, 45), parity=get_parity, secret_b=str, tags=lambda row_id: [row_id])
    pq.write_table(snapshot, snapshot_path := tmp_path / "snapshot.parquet")
    options = {"snapshot": snapshot_path, "merge_schema": True, "batch_id": "monday"}
    result = sparkred.update(state_path, **options)
    assert (result.new_columns, result.extra_columns) == (["parity"], ["secret_b", "tags"])
    assert (result.inserted, result.unchanged, result.deleted, result.unknown_column_ids) == (5, 38, 2, 0)
    assert read_parities(state_path) == {row_id: get_parity(row_id) for row_id in range(2, 45)}
    assert sparkred.update(state_path, **options).replayed


def test_merge_schema_of_exported_feed_fills_only_its_rows(state_path):
    feed = make_rows([1, 1, 50], parity=get_parity).append_column("op", [["u", "u", "i"]])
    assert sparkred.update(state_path, changes=feed, op="op", merge_schema=True).new_columns == ["parity"]
    assert read_parities(state_path) == dict.fromkeys(STORED_IDS) | {1: "odd", 50: "even"}


@pytest.mark.parametrize("option", ["--changes", "--snapshot"])
def test_suggested_rename_follows_values_and_completes_same_command(state_path, table_path, capsys, option):
    # The names suggest the opposite pairs, and one of them needs quotes.
    new_names = {"colour": "size's, new", "size": "colour2"}
    rows = make_rows(range(45), size=lambda row_id: 9 if row_id < 3 else row_id % 7, colour3=get_parity)
    overwrite_table(table_path, rows.take(np.random.default_rng(0).permutation(45)).rename_columns(new_names))
    arguments = ["update", str(state_path), option, str(table_path), "--batch-id", "monday", "--merge-schema"]
    assert run_cli(arguments) == 2
    suggestion = shlex.split(re.search(r"pass (--rename .*)\. To drop", capsys.readouterr().err)[1])
    assert suggestion == ["--rename", '"colour=size\'s, new",size=colour2']

    for _ in range(2):  # The second run is a replay.
        assert run_cli([*arguments, *suggestion]) == 0
    latest_version = sparkred.history(state_path).versions[-1]
    assert (latest_version.version, latest_version.inserted, latest_version.replaced) == (2, 5, 3)
    assert (dict(latest_version.renamed), latest_version.new_columns) == (new_names, ["colour3"])
    DeltaTable(table_path).delete("id = 7")
    assert sparkred.update(state_path, changes=table_path).deleted == 1
    assert_state_equals_table(state_path, table_path)


def test_update_suggests_no_rename_for_column_with_other_values(state_path, table_path):
    overwrite_table(table_path, make_rows(STORED_IDS, color=get_parity).drop_columns("colour"))
    with pytest.raises(sparkred.InputError, match="'color' have other values") as error:
        sparkred.update(state_path, changes=table_path)
    assert "rename" not in str(error.value).partition("is missing")[2]
    sparkred.update(state_path, changes=table_path, retire="colour", merge_schema=True)
    assert_state_equals_table(state_path, table_path)


def test_rename_does_not_replace_feed_by_snapshot_if_state_lacks_rows(state_path, table_path):
    sparkred.update(state_path, delete=[0])
    overwrite_table(table_path, make_rows(STORED_IDS).rename_columns({"colour": "color"}))
    with pytest.raises(sparkred.InputError, match="were replaced by 'color'"):
        sparkred.update(state_path, changes=table_path, rename="colour=color")
