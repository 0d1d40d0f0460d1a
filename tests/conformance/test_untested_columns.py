"""`predict` infers the number format of a text file from its untested columns too, as `rules` does."""

import pandas as pd
import pytest

import sparkred

AMOUNTS = [800, 900, 1250, 1500]
CLASSES = ["low", "low", "high", "high"]


def fit_amount_rules(**options):
    """Learn rules that test only `amount`."""
    prices = [index % 3 + 0.5 for index in range(48)]
    result = sparkred.rules({"amount": AMOUNTS * 12, "price": prices, "y": CLASSES * 12}, label="y", **options)
    assert result.chosen == ["amount"]
    return result


def predict_classes(directory, text, result, output_name):
    path = directory / "new.csv"
    path.write_text(text)
    output = directory / output_name
    sparkred.predict(path, result, output=output)
    read_output = pd.read_csv if output.suffix == ".csv" else pd.read_parquet
    return read_output(output)["prediction"].tolist()


@pytest.mark.parametrize("output_name", ["scored.csv", "scored.parquet"])
@pytest.mark.parametrize("options", [{}, {"attributes": ["amount"]}])
@pytest.mark.parametrize(
    ("price", "expected_classes"), [("2,5", CLASSES), ("1.250.000", CLASSES), ("2.5", ["low"] * 4)]
)
def test_predict_reads_periods_by_the_format_of_an_untested_column(
    tmp_path, price, expected_classes, options, output_name
):
    text = f"amount;price\n800;1\n900;{price}\n1.250;1\n1.500;1\n"
    assert predict_classes(tmp_path, text, fit_amount_rules(**options), output_name) == expected_classes


@pytest.mark.parametrize("output_name", ["scored.csv", "scored.parquet"])
def test_predict_infers_no_format_from_an_ignored_column(tmp_path, output_name):
    text = "amount;price\n800;2,5\n1.250;1\n"
    assert predict_classes(tmp_path, text, fit_amount_rules(ignore=["price"]), output_name) == ["low", "low"]


@pytest.mark.parametrize("output_name", ["scored.csv", "scored.parquet"])
def test_predict_accepts_invalid_values_in_an_untested_column(tmp_path, output_name):
    text = "amount;price\n800;1,2,3\n1250;unknown\n"
    assert predict_classes(tmp_path, text, fit_amount_rules(), output_name) == ["low", "high"]
