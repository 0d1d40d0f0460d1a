"""Trends and cycles that the fitted table already had are not drift, whereas faults in the same columns are."""

import numpy as np
import pyarrow as pa
import pytest

import sparkred

ROWS_PER_DAY = 150
FITTED_DAYS = range(28)
OUTAGE_DAY = 10


def make_day(day, **replaced_columns):
    """Return the seeded rows of `day`. Days 5 and 6 of each week are a weekend."""
    rng = np.random.default_rng(day)
    is_weekend = day % 7 >= 5

    def make_column_with_nulls(null_fraction):
        return pa.array(rng.choice(["a", "b"], ROWS_PER_DAY), mask=rng.random(ROWS_PER_DAY) < null_fraction)

    columns = {
        "id": day * ROWS_PER_DAY + np.arange(ROWS_PER_DAY),
        "agent": make_column_with_nulls(0.5 if is_weekend else 0.02),
        "fax": make_column_with_nulls(0.6 if day >= 24 else 0.02),
        "phone": make_column_with_nulls(0.7 if day == OUTAGE_DAY else 0.02),
        "traffic": rng.uniform(50, 100, ROWS_PER_DAY) / (50 if is_weekend else 1),
        "price": rng.uniform(0, 9000, ROWS_PER_DAY),
        "load": [f"load-{day}"] * ROWS_PER_DAY,
        "mileage": rng.uniform(0, 50 * (day + 1), ROWS_PER_DAY),
        "WkNo": [(47 + day // 7) % 52 + 1] * ROWS_PER_DAY,
        "class": np.where(rng.random(ROWS_PER_DAY) < (0.55 if is_weekend else 0.1), "gone", "stays"),
    }
    return pa.table(columns | replaced_columns)


def create_state(state_path, table):
    sparkred.rules(table, id="id", label="class", max_rules=1, state=state_path)


def list_drift(state_path, batch, **options):
    return [(alert.column, alert.kind) for alert in sparkred.update(state_path, batch, **options).drifted]


@pytest.fixture
def state_path(tmp_path):
    """A state of the `FITTED_DAYS`, which were read in random order."""
    table = pa.concat_tables(map(make_day, FITTED_DAYS))
    create_state(tmp_path, table.take(np.random.default_rng(0).permutation(len(table))))
    return tmp_path


def test_update_reports_no_drift_for_weekends_lasting_changes_load_ids_or_growth(state_path):
    assert [list_drift(state_path, make_day(day)) for day in range(28, 38)] == [[]] * 10


@pytest.mark.parametrize(
    "run_options", ["threads", pytest.param("spark", marks=[pytest.mark.spark, pytest.mark.long])], indirect=True
)
def test_update_reports_faults_beyond_usual_variation_and_repeated_incident(state_path, run_options):
    mostly_null = ["a"] * 5 + [None] * (ROWS_PER_DAY - 5)
    batch = make_day(
        28,
        agent=mostly_null,
        fax=mostly_null,
        phone=make_day(OUTAGE_DAY)["phone"],
        mileage=make_day(28)["mileage"].to_numpy() * 1.609,
        price=make_day(28)["price"].to_numpy() / 100,
        **{"class": ["gone"] * ROWS_PER_DAY},
    )
    assert list_drift(state_path, batch, **run_options) == [
        ("agent", "missing"),
        ("fax", "missing"),
        ("phone", "missing"),
        ("class", "labels"),
        ("mileage", "range"),
        ("price", "scale"),
    ]


def test_lasting_change_is_reported_until_refit_however_few_rows_have_it(state_path):
    def list_drift_with_null_phones(day):
        return list_drift(state_path, make_day(day, phone=[None, "a"] * (ROWS_PER_DAY // 2)))

    assert list_drift_with_null_phones(28) == [("phone", "missing")]
    assert list_drift_with_null_phones(29) == [("phone", "missing")]
    sparkred.refit(state_path)
    assert list_drift_with_null_phones(30) == []


def test_update_reports_label_drift_towards_last_class_of_sorted_table(tmp_path):
    table = pa.concat_tables(map(make_day, range(4))).select(["agent", "class"]).sort_by([("class", "descending")])
    gone_rows = pa.table({"agent": ["a"] * 200, "class": ["gone"] * 200})
    table = pa.concat_tables([table, gone_rows, gone_rows]).append_column("id", [range(len(table) + 400)])
    create_state(tmp_path, table[:-200])
    assert list_drift(tmp_path, table[-200:]) == [("class", "labels")]
