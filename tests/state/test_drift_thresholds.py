"""Drift thresholds by column: how they are set, stored and applied."""

import shutil

import numpy as np
import pyarrow as pa
import pytest

import sparkred

STORED_ROW_COUNT = 1000
BATCH_ROW_COUNT = 200


def make_rows(first_id, row_count=BATCH_ROW_COUNT, **column_transforms):
    """Return seeded random rows. Each of `column_transforms` maps the values of that column to their replacements."""
    rng = np.random.default_rng(first_id)
    columns = {
        "id": np.arange(first_id, first_id + row_count),
        "pay_base": rng.uniform(1000, 2000, row_count),
        "pay_bonus": rng.uniform(1000, 2000, row_count),
        "plan": rng.choice(["basic", "plus"], row_count),
        "class": rng.choice(["gone", "stays"], row_count, p=[0.2, 0.8]),
    }
    return pa.table(columns | {name: transform(columns[name]) for name, transform in column_transforms.items()})


def replace_first_values(count, replacement):
    return lambda values: [replacement] * count + list(values[count:])


def list_drifted_columns(state_path, batch, **options):
    return [alert.column for alert in sparkred.update(state_path, batch, dry_run=True, **options).drifted]


NULL_PAY_ROWS = make_rows(STORED_ROW_COUNT, **dict.fromkeys(["pay_base", "pay_bonus"], replace_first_values(40, None)))


@pytest.fixture(scope="module")
def initial_state_path(tmp_path_factory):
    state_path = tmp_path_factory.mktemp("state")
    sparkred.reduce(make_rows(0, STORED_ROW_COUNT), id="id", label="class", method="widar", state=state_path)
    return state_path


@pytest.fixture
def state_path(initial_state_path, tmp_path):
    return shutil.copytree(initial_state_path, tmp_path / "state")


@pytest.mark.parametrize(
    ("column", "kind", "transform"),
    [
        ("plan", "missing", replace_first_values(40, None)),
        ("plan", "categories", replace_first_values(40, "gold")),
        ("pay_base", "range", lambda values: values + 600),
        ("pay_base", "scale", lambda values: values / 100),
        ("pay_base", "placeholder", replace_first_values(4, -999.0)),
        ("class", "labels", replace_first_values(100, "gone")),
    ],
)
def test_alert_is_raised_only_if_its_score_reaches_threshold(state_path, column, kind, transform):
    batch = make_rows(STORED_ROW_COUNT, **{column: transform})
    # Values that have shrunk are also out of range, which is tested first.
    ignored_targets = ["*:range"] if kind == "scale" else []

    def find_alerts(thresholds):
        result = sparkred.update(
            state_path, batch, dry_run=True, drift_threshold=thresholds, drift_ignore=ignored_targets
        )
        return result.drifted

    (alert,) = find_alerts({})
    assert (alert.column, alert.kind) == (column, kind)
    assert alert.threshold < alert.score
    lower_threshold = round(alert.score - 0.001, 4)
    assert [alert.threshold for alert in find_alerts({f"{column}:{kind}": lower_threshold})] == [lower_threshold]
    assert find_alerts({f"{column}:{kind}": alert.score + 0.001}) == []


def test_lower_threshold_reports_change_that_default_accepts(state_path):
    batch = make_rows(STORED_ROW_COUNT, 2000, plan=replace_first_values(60, None))
    assert list_drifted_columns(state_path, batch) == []
    assert list_drifted_columns(state_path, batch, drift_threshold="0.02") == ["plan"]


@pytest.mark.parametrize(
    ("options", "expected_columns"),
    [
        ({"drift_ignore": "pay_*"}, []),
        ({"drift_ignore": "PAY_BASE"}, ["pay_bonus"]),
        ({"drift_ignore": "pay_*:range"}, ["pay_base", "pay_bonus"]),
        ({"drift_ignore": "*", "drift_threshold": "pay_base=0.1"}, ["pay_base"]),
        ({"drift_threshold": "pay_bo*=0.1,pay_*=0.5"}, ["pay_bonus"]),
        ({"drift_threshold": "pay_base:missing=0.5,pay_base=0.1"}, ["pay_bonus"]),
    ],
)
def test_most_specific_threshold_applies(state_path, options, expected_columns):
    assert list_drifted_columns(state_path, NULL_PAY_ROWS, **options) == expected_columns


@pytest.mark.parametrize("command", [sparkred.reduce, sparkred.select, sparkred.rules])
def test_new_state_stores_thresholds(tmp_path, command):
    options = {"drift_threshold": {"pay_base": 0.5}, "drift_ignore": "pay_bonus"}
    command(make_rows(0, BATCH_ROW_COUNT), id="id", label="class", state=tmp_path, **options)
    assert sparkred.history(tmp_path).drift_thresholds == {"pay_base": 0.5, "pay_bonus": "off"}
    assert list_drifted_columns(tmp_path, NULL_PAY_ROWS) == []
    with pytest.raises(sparkred.InputError, match="drift_ignore does not apply without"):
        command(make_rows(0), label="class", drift_ignore="plan")


def test_update_without_rows_commits_only_changed_thresholds(state_path):
    data_files = set(state_path.rglob("*.parquet"))
    assert sparkred.update(state_path, drift_threshold="pay_base:missing=0.5,plan=0.1").version == 2
    assert sparkred.update(state_path, drift_threshold="plan=0.1").version == 2
    result = sparkred.update(state_path, drift_threshold="pay_base=default", drift_ignore="class")
    assert (result.version, result.drift_thresholds) == (3, {"plan": 0.1, "class": "off"})
    assert set(state_path.rglob("*.parquet")) == data_files
    history = sparkred.history(state_path)
    assert history.versions[2].changed_thresholds == {"pay_base:missing": "default", "class": "off"}
    assert "The state has these drift thresholds: plan=0.1, class=off." in repr(history)


def test_thresholds_follow_rename_refit_vacuum_and_rollback(state_path, caplog):
    sparkred.update(state_path, drift_threshold="pay_*:missing=0.5")
    renamed_thresholds = {"pay_*:missing": 0.5, "salary:missing": 0.5}
    assert sparkred.update(state_path, rename="pay_base=salary").drift_thresholds == renamed_thresholds
    assert sparkred.refit(state_path).drift_thresholds == renamed_thresholds
    assert list_drifted_columns(state_path, NULL_PAY_ROWS.rename_columns({"pay_base": "salary"})) == []
    assert sparkred.rollback(state_path, 2).drift_thresholds == {"pay_*:missing": 0.5}
    assert "The rollback replaced these drift thresholds" in caplog.text
    sparkred.vacuum(state_path, retain_days=0)
    assert list_drifted_columns(state_path, NULL_PAY_ROWS) == []


def test_replay_warns_that_it_stores_no_threshold(state_path, caplog):
    sparkred.update(state_path, NULL_PAY_ROWS, batch_id="monday")
    result = sparkred.update(state_path, NULL_PAY_ROWS, batch_id="monday", drift_ignore="plan")
    assert (result.replayed, result.drift_thresholds) == (True, {})
    assert "A replay stores no" in caplog.text


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ("plan", "COL=SCORE"),
        ("plan=2", "from 0 to 1"),
        ("plan=nan", "from 0 to 1"),
        ("plam=0.1", "Did you mean 'plan'"),
    ],
)
def test_update_rejects_invalid_threshold(state_path, entry, message):
    with pytest.raises(sparkred.InputError, match=message):
        sparkred.update(state_path, drift_threshold=entry)
