"""Test `select` on strongly correlated columns whose difference predicts the label."""

import numpy as np
import pandas as pd
import pytest

import sparkred

OPTIONS = {"label": "class", "threads": 1}
PAIR = {"actual", "scheduled"}


def make_flights(row_count=2000, seed=0):
    """Return flights that are late if `actual` exceeds `scheduled` by 15. `weather` explains a part of the delay."""
    rng = np.random.default_rng(seed)
    flights = pd.DataFrame(rng.normal(size=(row_count, 6))).add_prefix("noise")
    flights["weather"] = rng.normal(size=row_count)
    flights["scheduled"] = rng.uniform(300, 1400, row_count)
    flights["actual"] = flights["scheduled"] + 10 * flights["weather"] + rng.normal(0, 20, row_count)
    flights["class"] = np.where(flights["actual"] - flights["scheduled"] > 15, "late", "on time")
    return flights


def test_select_finds_both_columns_of_predictive_difference():
    result = sparkred.select(make_flights(30_000), top=3, **OPTIONS)
    assert result.selected == ["actual", "scheduled", "weather"]
    assert result.steps[0].together_with == ["scheduled"]
    assert result.steps[0].beats_chance


@pytest.mark.parametrize(
    "transform",
    [
        lambda flights: flights.assign(actual=5 - flights["actual"] / 60),
        lambda flights: flights.assign(actual=flights["actual"] % 1380),
        lambda flights: flights.assign(actual=flights["actual"].mask(flights.index % 5 == 0)),
        lambda flights: flights.assign(actual=flights["actual"].mask(flights.index % 200 == 0, np.inf)),
        lambda flights: flights.assign(**{"class": flights["actual"] - flights["scheduled"]}),
        lambda flights: flights.assign(**{name: pd.to_datetime(flights[name], unit="D") for name in PAIR}),
        lambda flights: flights.iloc[::-1, ::-1],
    ],
    ids=["other-unit", "past-midnight", "missing", "infinite", "regression", "timestamps", "reversed"],
)
def test_select_finds_difference_under_transformation(transform):
    assert set(sparkred.select(transform(make_flights()), top=2, **OPTIONS).selected) == PAIR


def test_select_finds_difference_among_many_correlated_pairs():
    flights = make_flights()
    rng = np.random.default_rng(1)
    base_values = rng.normal(size=(len(flights), 30))
    noisy_copies = base_values + 0.01 * rng.normal(size=base_values.shape)
    table = flights.join(pd.DataFrame(np.hstack([base_values, noisy_copies])).add_prefix("a"))
    assert set(sparkred.select(table, top=2, **OPTIONS).selected) == PAIR


def test_select_adds_second_column_when_level_predicts_more_than_difference():
    flights = make_flights()
    flights["class"] = flights["actual"] + 6 * (flights["actual"] - flights["scheduled"]) > 850
    assert sparkred.select(flights, **OPTIONS).selected[:2] == ["actual", "scheduled"]


def test_select_with_top_1_returns_column_that_predicts_alone():
    assert sparkred.select(make_flights(), top=1, **OPTIONS).selected == ["weather"]


def test_select_takes_one_of_several_copies_whose_difference_is_irrelevant():
    rng = np.random.default_rng(0)
    values = rng.lognormal(size=3000)
    copies = {"scaled": 1.8 * values + 32, "log": np.log(values), "noisy": values + 0.001 * rng.normal(size=3000)}
    table = {"original": values, **copies, "class": values > 1.37}
    assert len(sparkred.select(table, **OPTIONS).selected) == 1


def test_reduce_and_update_keep_both_columns_of_difference_as_predictors(tmp_path):
    flights = make_flights().reset_index(names="id")
    assert PAIR.issubset(sparkred.reduce(flights[:1500], id="id", state=tmp_path, **OPTIONS).predictors)
    assert PAIR.issubset(sparkred.update(tmp_path, flights[1500:], threads=1).predictors)
