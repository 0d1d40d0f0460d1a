"""Test the suspects that identify one class of a label with several classes."""

import numpy as np
import pandas as pd
import pytest

import sparkred

ROW_COUNT = 5000


def make_loans():
    """Return a random generator, a table whose label `y` has two rare classes, and a mask of the class `paid`."""
    rng = np.random.default_rng(0)
    labels = rng.choice(["current", "paid", "late"], ROW_COUNT, p=[0.9, 0.045, 0.055])
    return rng, pd.DataFrame({"x": rng.normal(size=ROW_COUNT), "y": labels}), labels == "paid"


@pytest.mark.parametrize("command", [sparkred.reduce, sparkred.select, sparkred.rules])
def test_suspects_name_class_that_a_value_range_or_missingness_identifies(command):
    rng, table, is_paid = make_loans()
    amounts = rng.uniform(500, 30_000, ROW_COUNT)
    leaks = {
        "category": np.where(is_paid, rng.choice(["b", "y"], ROW_COUNT), rng.choice(["a", "m", "z"], ROW_COUNT)),
        "missing": np.where(is_paid, np.nan, amounts),
        "present": np.where(is_paid, amounts, np.nan),
        "range": np.where(is_paid, -amounts, amounts),
        "value": np.where(is_paid, 0, amounts),
    }
    suspects = command(table.assign(**leaks), label="y").suspects
    assert list(suspects) == list(leaks)
    assert all("the class 'paid', with 100% precision and 100% recall" in reason for reason in suspects.values())


def test_suspects_flag_leakage_of_one_class_with_exceptions():
    rng, table, is_paid = make_loans()
    table["balance"] = np.where(is_paid & (table.index % 60 > 0), 0, rng.uniform(500, 30_000, ROW_COUNT))
    assert list(sparkred.select(table, label="y").suspects) == ["balance"]


def test_suspects_omit_strong_predictor_and_value_that_other_classes_share():
    rng, table, is_paid = make_loans()
    table["score"] = rng.normal(size=ROW_COUNT) + 3 * is_paid
    table["flag"] = is_paid | (rng.random(ROW_COUNT) < 0.02)
    assert sparkred.select(table, label="y").suspects == {}


@pytest.mark.parametrize("command", [sparkred.reduce, sparkred.select])
def test_manifest_has_suspect_without_class_name(command, tmp_path):
    _, table, is_paid = make_loans()
    table = table.assign(flag=is_paid, id=table.index, y=table.y.replace("paid", "secret, with 'quotes'"))
    assert "secret" in command(table, label="y", id="id", state=tmp_path / "state").suspects["flag"]
    manifest = (tmp_path / "state" / "manifests" / "00000001.json").read_text()
    assert "it identifies one class, with 100% precision" in manifest
    assert "secret" not in manifest
