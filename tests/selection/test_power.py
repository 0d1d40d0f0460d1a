"""Test when `select` reports that the labels are too few to detect a weak predictor."""

import numpy as np
import pytest

import sparkred

ROW_COUNT = 2000
ROW_INDICES = np.arange(ROW_COUNT)


@pytest.mark.parametrize(
    ("labels", "options", "has_power"),
    [
        (ROW_INDICES % 2, {}, True),
        (ROW_INDICES % 10, {}, True),
        (np.sin(ROW_INDICES), {}, True),
        (ROW_INDICES % 2, {"sample": 300}, False),
        (ROW_INDICES % 20 == 0, {}, False),
        (ROW_INDICES // 20 % 2, {"group": "customer"}, False),
        (ROW_INDICES % 2, {"weight": "amount"}, False),
    ],
    ids=["balanced", "ten-classes", "regression", "small-sample", "rare-class", "few-groups", "skewed-weights"],
)
def test_select_on_noise_reports_too_few_labels_only_without_power(labels, options, has_power):
    rng = np.random.default_rng(0)
    table = {f"noise{index}": rng.normal(size=ROW_COUNT) for index in range(5)}
    table |= {"customer": ROW_INDICES // 20, "amount": np.where(ROW_INDICES < 100, 100, 1), "class": labels}
    unused_columns = [name for name in ("customer", "amount") if name not in options.values()]

    result = sparkred.select(table, label="class", ignore=unused_columns, threads=1, **options)

    assert result.selected == []
    assert ("too few" not in result.stopped) == has_power
