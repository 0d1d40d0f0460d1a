"""`evaluate --test` gives the values of the test table the meaning that they have in the input table."""

import numpy as np
import pandas as pd
import pytest

import sparkred

OPTIONS = {"label": "y", "numeric": "mass", "top": 3, "threads": 1}


def make_orders(seed, row_count):
    """Return a DataFrame of text, whose label `y` is the majority vote of a category, a boolean and a mass in kg."""
    rng = np.random.default_rng(seed)
    is_member, is_gift = rng.random((2, row_count)) < 0.5
    masses = rng.integers(1, 4000, row_count) / 1000
    votes = is_member.astype(int) + is_gift + (masses > 2)
    return pd.DataFrame(
        {
            "member": np.where(is_member, "Yes", "No"),
            "gift": np.where(is_gift, "True", "False"),
            "mass": [f"{mass} kg" for mass in masses],
            "y": np.where(votes >= 2, "High", "Low"),
        }
    )


TEST_ORDERS = make_orders(1, 80)


@pytest.fixture(scope="module")
def training_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("alignment") / "training.csv"
    make_orders(0, 200).to_csv(path, index=False)
    return path


def respell_orders(orders):
    return orders.assign(
        member=orders.member.str.lower(),
        gift=orders.gift == "True",
        mass=orders.mass.str.replace(" ", ""),
        y=orders.y.str.upper(),
    )


def test_evaluate_scores_respelled_test_table_like_original(training_path, tmp_path):
    TEST_ORDERS.to_csv(tmp_path / "original.csv", index=False)
    expected = sparkred.evaluate(training_path, test=tmp_path / "original.csv", **OPTIONS)
    assert expected.metrics.accuracy > 0.9

    respelled = respell_orders(TEST_ORDERS)
    respelled.assign(gift=respelled.gift.map({True: "TRUE", False: "FALSE"})).to_csv(tmp_path / "test.csv", index=False)
    respelled.to_json(tmp_path / "test.jsonl", orient="records", lines=True)
    unitless = respelled.assign(mass=respelled.mass.str.removesuffix("kg").astype(float))
    for test_table in (tmp_path / "test.csv", tmp_path / "test.jsonl", unitless):
        result = sparkred.evaluate(training_path, test=test_table, **OPTIONS)
        assert result.metrics == expected.metrics
        assert result.rule_metrics == expected.rule_metrics


@pytest.mark.parametrize("as_file", [True, False])
def test_evaluate_rejects_test_table_with_other_unit(training_path, tmp_path, as_file):
    in_grams = TEST_ORDERS.assign(mass=TEST_ORDERS.mass.str.replace("kg", "g"))
    in_grams.to_csv(tmp_path / "test.csv", index=False)
    with pytest.raises(sparkred.InputError, match=r"'mass'.* g'"):
        sparkred.evaluate(training_path, test=tmp_path / "test.csv" if as_file else in_grams, **OPTIONS)


def test_evaluate_reads_ambiguous_test_values_with_formats_of_input_table(tmp_path):
    """The input table has a title and decimal commas. The test table has no title, and only numbers like 1,234."""
    training_lines = [f"{tenths // 10},{tenths % 10};{tenths > 50}" for tenths in range(10, 90)]
    test_lines = [f"{units},234;{units > 4}" for units in (1, 2, 3, 7, 8)]
    (tmp_path / "training.csv").write_text("\n".join(["Orders of May", "mass;y", *training_lines]))
    (tmp_path / "test.csv").write_text("\n".join(["mass;y", *test_lines]))
    result = sparkred.evaluate(tmp_path / "training.csv", label="y", top=1, test=tmp_path / "test.csv", threads=1)
    assert result.metrics.confusion_matrix == {"False": {"False": 3}, "True": {"True": 2}}
    assert result.read_options["inferred"]["decimal"] == ","


def test_evaluate_widens_integer_and_date_columns_of_input_table():
    rng = np.random.default_rng(0)
    counts = rng.integers(0, 9, 120)
    times = pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(0, 90, 120), "D")
    table = pd.DataFrame({"count": counts, "day": times.date, "y": counts > 4})
    test_table = table.assign(count=counts + 0.25, day=times + pd.Timedelta(hours=1))
    assert sparkred.evaluate(table, label="y", top=2, test=test_table, threads=1).metrics.accuracy == 1
