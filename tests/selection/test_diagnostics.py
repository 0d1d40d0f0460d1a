"""Test the suspect columns and the drop reasons of a result, on tables whose structure is known by construction."""

from functools import partial

import numpy as np
import pandas as pd
import pytest

import sparkred

ROW_COUNT = 1500
COMMANDS = {
    "informed": sparkred.reduce,
    "select": sparkred.select,
    "widar": partial(sparkred.reduce, method="widar"),
}


def make_leak_free_table(row_count=ROW_COUNT):
    """Return a random generator and a table whose label `y` is a noisy function of `u`, `v` and `town`."""
    rng = np.random.default_rng(0)
    table = pd.DataFrame({name: rng.normal(size=row_count) for name in ("u", "v", "noise")})
    table["amount"] = rng.lognormal(14, 1, row_count).round()
    table["town"] = rng.choice(list("abcdefgh"), row_count)
    town_effect = np.where(table.town < "c", 1.5, 0)
    table["y"] = table.u + table.v + town_effect + rng.normal(size=row_count) > 0
    return rng, table


@pytest.mark.parametrize("command", COMMANDS.values(), ids=COMMANDS)
@pytest.mark.parametrize("row_count", [80, ROW_COUNT])
def test_suspects_are_empty_without_leakage(command, row_count):
    rng, table = make_leak_free_table(row_count)
    table["votes"] = rng.normal(10**6, 10**5, row_count).round()
    assert command(table, label="y").suspects == {}


@pytest.mark.parametrize("command", COMMANDS.values(), ids=COMMANDS)
@pytest.mark.parametrize("row_count", [60, ROW_COUNT])
def test_suspects_flag_target_leakage_and_are_printed_first(command, row_count):
    rng, table = make_leak_free_table(row_count)
    table["status"] = np.where(table.y, rng.choice(["won", "paid"], row_count), "lost")
    table["refund"] = np.where(table.y, rng.uniform(1, 9, row_count), rng.uniform(-9, 0, row_count))
    table["closed"] = np.where(table.y, rng.normal(size=row_count), np.nan)
    result = command(table, label="y")
    assert list(result.suspects) == ["closed", "refund", "status"]
    assert ["its missingness" in reason for reason in result.suspects.values()] == [True, False, False]
    assert repr(result).startswith("Suspect columns")


def test_suspects_flag_noisy_target_leakage():
    _, table = make_leak_free_table()
    is_flipped = table.index % 33 == 0
    table["flag"] = table.y ^ is_flipped
    assert list(sparkred.reduce(table, label="y").suspects) == ["flag"]


def test_suspects_flag_leakage_of_rare_class_and_of_regression_target():
    rng, table = make_leak_free_table(20_000)
    rare_class_table = table.assign(y=table.noise > 2.6).drop(columns=["u", "v"])
    assert list(sparkred.reduce(rare_class_table, label="y", coverage=0.9).suspects) == ["noise"]
    regression_table = table.assign(y=3 * table.u + 0.1 * rng.normal(size=20_000))
    assert list(sparkred.select(regression_table, label="y").suspects) == ["u"]


@pytest.mark.parametrize("command_name", ["informed", "select"])
def test_suspects_flag_joint_leakage_of_two_columns(command_name):
    _, table = make_leak_free_table()
    table["y"] = table.u > table.v
    suspects = COMMANDS[command_name](table, label="y").suspects
    assert set(suspects) == {"u", "v"}
    assert "together with v" in suspects["u"]


def test_suspects_with_group_omit_noise_that_is_constant_within_each_group():
    rng = np.random.default_rng(0)
    customer_ids = np.repeat(np.arange(12), 40)
    columns = {
        "customer": customer_ids,
        "age": rng.normal(size=12)[customer_ids],
        "x": rng.normal(size=480),
        "y": customer_ids % 2,
    }
    assert sparkred.select(columns, label="y", group="customer").suspects == {}


@pytest.mark.parametrize("command", COMMANDS.values(), ids=COMMANDS)
def test_suspects_flag_identifier_and_time_columns(command):
    rng, table = make_leak_free_table()
    table["created"] = pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(10**7, size=ROW_COUNT), "s")
    table["account"] = rng.permutation(np.cumsum(rng.integers(1, 50, ROW_COUNT)))
    table["shopID"] = rng.integers(100, size=ROW_COUNT)
    table["day"] = table.created.dt.strftime("%Y%m%d").astype(int)
    table["lot"] = 160_000_000 + rng.permutation(ROW_COUNT) ** 2
    suspects = command(table, label="y").suspects
    assert set(suspects) == {"created", "account", "shopID", "day", "lot"}
    assert "time" in suspects["created"]
    assert "--ignore" in suspects["account"]
    assert "--group" in suspects["shopID"]


def make_table_with_droppable_columns():
    """Return the leak-free table with additional copied, redundant, constant and identifier columns."""
    rng, table = make_leak_free_table()
    code_by_town = dict(zip("abcdefgh", [3, 1, 4, 5, 9, 2, 6, 8], strict=True))
    return table.assign(
        u_in_cm=100 * table.u + 5,
        town_code=table.town.map(code_by_town),
        vicinity=table.town < "e",
        v_echo=table.v + 0.5 * rng.normal(size=ROW_COUNT),
        zone="one",
        void=None,
        ref=[f"r{row_index}" for row_index in range(ROW_COUNT)],
    )


def test_drop_reasons_are_correct_and_independent_of_row_and_column_order():
    table = make_table_with_droppable_columns()
    result = sparkred.select(table, label="y", keep="town")
    assert {name: (reason.kind, reason.columns) for name, reason in result.dropped.items()} == {
        "u_in_cm": ("copy", ["u"]),
        "town_code": ("copy", ["town"]),
        "vicinity": ("redundant", ["town"]),
        "v_echo": ("redundant", ["v"]),
        "noise": ("no signal", []),
        "amount": ("no signal", []),
        "zone": ("constant", []),
        "void": ("constant", []),
        "ref": ("identifier", []),
    }
    reordered_table = table.sample(frac=1, random_state=0).iloc[:, ::-1]
    assert sparkred.select(reordered_table, label="y", keep="town").dropped == result.dropped


def test_drop_reason_of_noisy_sum_names_both_summands():
    rng, table = make_leak_free_table(6000)
    table["y"] = table.u + table.v + rng.normal(size=6000)
    table["total"] = table.u + table.v + 2 * rng.normal(size=6000)
    drop_reason = sparkred.select(table, label="y", keep="u,v").dropped["total"]
    assert drop_reason.reason == "adds nothing to the prediction beside u and v"
    assert drop_reason.columns == ["u", "v"]


def test_drop_reason_of_informative_column_beyond_top_is_outranked():
    _, table = make_leak_free_table()
    drop_reasons = sparkred.select(table, label="y", top=1).dropped
    informative_columns = ("u", "v", "town")
    assert {reason.kind for name, reason in drop_reasons.items() if name in informative_columns} == {"outranked"}


@pytest.mark.parametrize("method", ["informed", "widar", "neighborhood", "semi-d", "semi-p"])
def test_drop_reasons_of_independent_columns_name_no_other_column(method):
    rng = np.random.default_rng(0)
    columns = {name: rng.integers(40, size=200).astype(str) for name in "abcdef"}
    columns["y"] = rng.integers(2, size=200)
    result = sparkred.reduce(columns, label="y", method=method)
    unselected_columns = set("abcdef") - set(result.reduct)
    assert unselected_columns
    assert result.dropped.keys() == unselected_columns
    assert not any(reason.columns for reason in result.dropped.values())


def test_drop_reason_of_sparse_column_is_too_few_labels_and_not_copy():
    """Columns `a` and `b` are nonzero in only two rows each, so they look identical in a sample."""
    row_indices = np.arange(100_000)
    columns = {"a": np.zeros(100_000), "b": np.zeros(100_000), "y": row_indices % 2}
    columns["a"][[5, 6]] = [1.5, 1]
    columns["b"][[7, 8]] = [1.5, 1]
    assert sparkred.select(columns, label="y", keep="a").dropped["b"].kind == "too few labels to tell"


def test_result_has_input_path_and_class_counts_but_manifest_has_no_class_name(tmp_path):
    csv_path = tmp_path / "table.csv"
    csv_path.write_text("id,a,y\n1,p,secret\n2,q,other\n3,q,other\n4,p,\n")
    result = sparkred.reduce(csv_path, label="y", id="id", state=tmp_path / "state")
    assert result.data == str(csv_path)
    assert result.classes == {"other": 2, "secret": 1}
    assert "secret" not in (tmp_path / "state" / "manifests" / "00000001.json").read_text()
