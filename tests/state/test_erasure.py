"""After a vacuum, no file of a state has a value that only deleted rows had."""

import json
import shutil
import struct
import zlib
from datetime import date, timedelta
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from table_support import PROJECT_ROOT

import sparkred
from sparkred.state.data import index
from sparkred.state.metadata import history

EPOCH = date(1970, 1, 1)
ROW_COUNT = 240
PLANTED_COUNT = 24
MODELS = {
    "informed": (sparkred.reduce, {}),
    "widar": (sparkred.reduce, {"method": "widar", "scaling": "minmax"}),
    "semi-p": (sparkred.reduce, {"method": "semi-p", "scaling": "standard"}),
    "neighborhood": (sparkred.reduce, {"method": "neighborhood"}),
    "select": (sparkred.select, {}),
    "rules": (sparkred.rules, {}),
    "certain": (sparkred.rules, {"certain": True}),
}


def generate_rows(rng, count):
    """Return `count` rows whose label follows from `doctor` and `salary`."""
    doctors = rng.choice(["Ames", "Cole", "Dunn", "Eads"], count).tolist()
    salaries = (rng.integers(30_000, 90_000, count) + 0.5).tolist()
    return [
        {
            "id": f"row-{number}",
            "doctor": doctor,
            "salary": salary,
            "balance": int(rng.integers(-5_000_000, 5_000_000)),
            "day": date(2020, 1, 1) + timedelta(int(rng.integers(700))),
            "label": "yes" if doctor == "Ames" or salary > 80_000 else "no",
        }
        for number, (doctor, salary) in enumerate(zip(doctors, salaries, strict=True))
    ]


def generate_planted_rows(rng):
    """Return rows with values that `generate_rows` never gives: new text, and numbers beyond its ranges.

    No number or day number is a multiple of 10, which the rounded end of a range could equal by chance.
    """
    suffix = rng.bytes(4).hex()
    return [
        {
            "id": f"planted-id-{number}-{suffix}",
            "doctor": f"planted-doctor-{number % 2}-{suffix}",
            "salary": round(float(rng.uniform(100_000, 130_000)), 2) + 0.00390625,
            "balance": -int(rng.integers(600_000, 700_000)) * 10 - 7,
            "day": date(2019, 1, 1) + timedelta(10 * number + 6),
            "label": f"planted-class-{suffix}" if number % 2 else "yes",
        }
        for number in range(PLANTED_COUNT)
    ]


def decode_file(path):
    """Return the names and values in the file at `path`, including unused dictionary entries."""
    if path.suffix == ".json":
        return list(flatten_values(json.loads(path.read_text())))
    if path.suffix != ".parquet":
        return []
    schema = pq.read_schema(path)
    table = pq.read_table(path, read_dictionary=[field.name for field in schema if field.type == pa.string()])
    values = list(flatten_values(table.to_pylist()))
    for column in table.columns:
        if pa.types.is_dictionary(column.type):
            values += [value for chunk in column.chunks for value in chunk.dictionary.to_pylist()]
    return values


def flatten_values(value):
    if isinstance(value, dict):
        yield from flatten_values(list(value.items()))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from flatten_values(item)
    else:
        yield value


def encode_value(value):
    """Return the byte strings that could represent `value` in a file."""
    if isinstance(value, str):
        return [value.encode(), b'"%08x"' % zlib.crc32(value.encode())]
    if isinstance(value, date):
        return [value.isoformat().encode(), struct.pack("<d", (value - EPOCH).days)]
    encodings = [struct.pack("<d", value)]
    if isinstance(value, int):
        return [*encodings, struct.pack("<q", value)]
    return [*encodings, repr(value).encode()]


def find_values(state_path, values):
    """Return the (file name, value) pairs for those of `values` that a file under `state_path` has, raw or decoded."""
    matches = []
    for path in filter(Path.is_file, state_path.rglob("*")):
        decoded = decode_file(path)
        byte_strings = [
            item.encode() if isinstance(item, str) else item for item in decoded if isinstance(item, str | bytes)
        ]
        content = b"\n".join([path.read_bytes(), *byte_strings])
        scalars = {item for item in decoded if isinstance(item, float | date)}
        integers = {item for item in decoded if isinstance(item, int)}
        for value in values:
            is_day_number = isinstance(value, date) and (value - EPOCH).days in scalars
            is_decoded = is_day_number or value in scalars or value in integers
            if is_decoded or any(encoding in content for encoding in encode_value(value)):
                matches.append((path.name, value))
    return matches


def delete_by_id(state_path, kept_rows, planted_rows):
    for start in range(0, len(planted_rows), 10):
        sparkred.update(state_path, delete=[row["id"] for row in planted_rows[start : start + 10]])
    return kept_rows


def delete_by_replacement(state_path, kept_rows, planted_rows):
    replacements = [kept | {"id": planted["id"]} for kept, planted in zip(kept_rows, planted_rows, strict=False)]
    sparkred.update(state_path, pa.Table.from_pylist(replacements))
    return kept_rows + replacements


def delete_by_snapshot(state_path, kept_rows, planted_rows):
    sparkred.update(state_path, snapshot=pa.Table.from_pylist(kept_rows))
    return kept_rows


def delete_by_feed(state_path, kept_rows, planted_rows):
    changes = [row | {"op": "delete", "position": number} for number, row in enumerate(planted_rows)]
    sparkred.update(state_path, changes=pa.Table.from_pylist(changes), op="op", order="position")
    return kept_rows


def delete_by_expiry(state_path, kept_rows, planted_rows):
    sparkred.update(state_path, expire="day", before="2020-01-01")
    return kept_rows


DELETIONS = [delete_by_id, delete_by_replacement, delete_by_snapshot, delete_by_feed, delete_by_expiry]


def collect_values(rows):
    return {value for row in rows for value in row.values()}


def create_state(state_path, model_name, rows):
    fit, options = MODELS[model_name]
    return fit(pa.Table.from_pylist(rows), label="label", id="id", state=state_path, **options)


def read_summary(state_path):
    return sparkred.history(state_path).summary


def predict_rules(state_path, rows):
    return sparkred.predict(pa.Table.from_pylist(rows), state_path).select(["prediction", "rule"]).to_pylist()


def advance_clock(monkeypatch, days):
    get_earlier_time = history.get_current_time
    monkeypatch.setattr(history, "get_current_time", lambda: get_earlier_time() + timedelta(days))
    monkeypatch.setattr("sparkred.api.versions.get_current_time", history.get_current_time)


@pytest.mark.parametrize("delete_rows", DELETIONS)
@pytest.mark.parametrize("model_name", MODELS)
def test_vacuum_after_any_deletion_leaves_no_planted_value(tmp_path, monkeypatch, model_name, delete_rows):
    seed = zlib.crc32(f"{model_name} {delete_rows.__name__}".encode())
    rng = np.random.default_rng(seed)
    if seed % 2:
        monkeypatch.setattr(index, "MIN_INDEXED_VALUE_COUNT", 600)
    kept_rows = generate_rows(rng, ROW_COUNT)
    planted_rows = generate_planted_rows(rng)
    initial_count = rng.choice([PLANTED_COUNT, PLANTED_COUNT - 4])
    create_state(tmp_path, model_name, kept_rows + planted_rows[:initial_count])
    sparkred.update(tmp_path, pa.Table.from_pylist(planted_rows))
    live_rows = delete_rows(tmp_path, kept_rows, planted_rows)
    deleted_values = collect_values(planted_rows) - collect_values(live_rows)
    assert {value for _, value in find_values(tmp_path, deleted_values)} == deleted_values
    before = read_summary(tmp_path)
    predictions = predict_rules(tmp_path, live_rows) if before["task"] == "rules" else None

    version = sparkred.vacuum(tmp_path, retain_days=0).version

    assert find_values(tmp_path, deleted_values) == []
    after = read_summary(tmp_path)
    assert after["result"]["attributes"] == before["result"]["attributes"]
    if predictions is None:
        assert after["reduct"] == before["reduct"]
    else:
        assert predict_rules(tmp_path, live_rows) == predictions
    assert sparkred.vacuum(tmp_path, retain_days=0).version == version


@pytest.mark.parametrize("model_name", MODELS)
def test_vacuum_of_emptied_state_leaves_no_value_and_allows_updates(tmp_path, model_name):
    rng = np.random.default_rng(1)
    planted_rows = generate_planted_rows(rng)
    create_state(tmp_path, model_name, planted_rows)
    sparkred.update(tmp_path, delete=[row["id"] for row in planted_rows], force=True)

    sparkred.vacuum(tmp_path, retain_days=0)

    assert find_values(tmp_path, collect_values(planted_rows) - {"yes"}) == []
    assert sparkred.update(tmp_path, pa.Table.from_pylist(generate_rows(rng, 100))).reduct


@pytest.mark.parametrize("model_name", ["widar", "neighborhood"])
def test_update_after_vacuum_gives_same_reduct_and_radii_as_without(tmp_path, model_name):
    rng = np.random.default_rng(2)
    rows = generate_rows(rng, ROW_COUNT)
    planted_rows = generate_planted_rows(rng)
    create_state(tmp_path / "erased", model_name, rows[:40] + planted_rows)
    delete_by_id(tmp_path / "erased", rows[:40], planted_rows)
    shutil.copytree(tmp_path / "erased", tmp_path / "control")
    sparkred.vacuum(tmp_path / "erased", retain_days=0)

    for name in ("erased", "control"):
        sparkred.update(tmp_path / name, pa.Table.from_pylist(rows[40:]))

    actual = read_summary(tmp_path / "erased")
    expected = read_summary(tmp_path / "control")
    assert actual["attributes"] != expected["attributes"]
    for field in ("reduct", "attributes", "pairs", "positive_rows"):
        assert actual["result"][field] == expected["result"][field]


def test_vacuum_with_mostly_zero_column_erases_deleted_maximum(tmp_path):
    rows = generate_rows(np.random.default_rng(3), ROW_COUNT)
    rows = [row | {"salary": salary} for row, salary in zip(rows, [123456.78, 5e4] + [0.0] * ROW_COUNT, strict=False)]
    create_state(tmp_path, "informed", rows)
    sparkred.update(tmp_path, delete=["row-0"])

    sparkred.vacuum(tmp_path, retain_days=0)

    assert find_values(tmp_path, [123456.78]) == []


def test_vacuum_with_deleted_outlier_clips_baseline_extreme(tmp_path):
    rows = generate_rows(np.random.default_rng(3), ROW_COUNT)
    rows[0]["salary"] = 180_000.5
    create_state(tmp_path, "informed", rows)
    sparkred.update(tmp_path, delete=["row-0"])
    assert read_summary(tmp_path)["baseline"]["columns"]["salary"]["above"] > 1

    sparkred.vacuum(tmp_path, retain_days=0)

    assert read_summary(tmp_path)["baseline"]["columns"]["salary"]["above"] < 0.1


def test_vacuum_with_radius_equal_to_deleted_value_names_working_remedy(tmp_path, caplog):
    table = {"id": [1, 2, 3, 4], "pay": [0, 7.5, 9.5, 123456.78], "kind": list("pqpq"), "label": list("abab")}
    sparkred.reduce(table, label="label", id="id", state=tmp_path, method="widar", scaling="minmax", delta=1)
    sparkred.update(tmp_path, delete=[4])

    sparkred.vacuum(tmp_path, retain_days=0)

    sparkred.vacuum(tmp_path, retain_days=0)
    assert caplog.text.count("The radius of 'pay'") == 1
    sparkred.refit(tmp_path)
    sparkred.vacuum(tmp_path, retain_days=0)
    assert find_values(tmp_path, [123456.78]) == []


@pytest.mark.parametrize(
    "convert", [lambda offset: 7_000_000 + offset, lambda offset: date(1999, 1, 1) + timedelta(offset)]
)
def test_vacuum_with_cut_at_deleted_value_moves_cut_and_keeps_predictions(tmp_path, convert):
    offsets = [*range(0, 60, 2), 123, 124, *range(125, 185, 2)]
    rows = [{"id": offset, "x": convert(offset), "label": "low" if offset <= 123 else "high"} for offset in offsets]
    assert str(convert(123)) in str(create_state(tmp_path, "certain", rows).rules[0])
    sparkred.update(tmp_path, delete=[123])
    live_rows = [row for row in rows if row["id"] != 123]
    expected = predict_rules(tmp_path, live_rows)

    sparkred.vacuum(tmp_path, retain_days=0)

    assert find_values(tmp_path, [convert(123)]) == []
    assert predict_rules(tmp_path, live_rows) == expected


def test_vacuum_with_deleted_category_removes_it_from_sql(tmp_path):
    doctors = ["Ames", "Cole", "Cole", "Dunn", "Eads"] * 100 + ["Secret"] * 30
    labels = ["yes" if doctor in ("Ames", "Secret") else "no" for doctor in doctors]
    sparkred.rules({"id": [*range(530)], "doctor": doctors, "label": labels}, label="label", id="id", state=tmp_path)
    sparkred.update(tmp_path, delete=list(range(500, 530)))
    assert "IN ('ames', 'secret')" in sparkred.sql(tmp_path).sql

    sparkred.vacuum(tmp_path, retain_days=0)

    assert "= 'ames' THEN 'yes'" in sparkred.sql(tmp_path).sql


def test_vacuum_with_one_class_left_predicts_that_class(tmp_path):
    rows = generate_rows(np.random.default_rng(4), ROW_COUNT)
    rows = [row | {"label": "deleted-class"} if row["label"] == "no" else row for row in rows]
    create_state(tmp_path, "rules", rows)
    sparkred.update(tmp_path, delete=[row["id"] for row in rows if row["label"] != "yes"], force=True)

    sparkred.vacuum(tmp_path, retain_days=0)

    assert find_values(tmp_path, ["deleted-class"]) == []
    assert {row["prediction"] for row in predict_rules(tmp_path, rows)} == {"yes"}


def test_update_after_erased_range_still_reports_drift(tmp_path):
    rows = generate_rows(np.random.default_rng(5), 2 * ROW_COUNT)
    create_state(tmp_path, "widar", rows[:ROW_COUNT])
    shifted = [row | {"salary": row["salary"] + 200_000} for row in rows]
    sparkred.update(tmp_path, pa.Table.from_pylist(shifted[:ROW_COUNT]), force=True)
    sparkred.vacuum(tmp_path, retain_days=0)

    result = sparkred.update(tmp_path, pa.Table.from_pylist(shifted[ROW_COUNT:]))

    assert [(alert.column, alert.kind) for alert in result.drifted] == [("salary", "range")]


def test_nightly_vacuum_erases_values_within_retain_days_plus_erase_days(tmp_path, monkeypatch):
    rng = np.random.default_rng(6)
    rows = generate_rows(rng, ROW_COUNT)
    planted_rows = generate_planted_rows(rng)
    create_state(tmp_path, "rules", rows + planted_rows)
    delete_by_snapshot(tmp_path, rows, planted_rows)

    for _ in range(2 + 5):
        advance_clock(monkeypatch, 1)
        sparkred.vacuum(tmp_path, retain_days=2, erase_days=5)

    assert find_values(tmp_path, collect_values(planted_rows) - collect_values(rows)) == []


@pytest.mark.parametrize("state_format", [1, 2])
def test_vacuum_of_older_format_erases_deleted_range_end(tmp_path, state_format):
    fixture_path = PROJECT_ROOT / "tests" / "fixtures" / f"format-{state_format}" / "widar"
    state_path = shutil.copytree(fixture_path, tmp_path / "state")
    manifest_path = max(state_path.glob("manifests/*.json"))
    manifest = json.loads(manifest_path.read_text())
    del manifest["crc32"]
    manifest["summary"]["attributes"][3]["high"] = 0.87654321  # the maximum of a row that is no longer stored
    if state_format == 2:
        manifest["summary"]["baseline"]["columns"]["c4"]["range"][1] = 0.87654321
    checksum = zlib.crc32(json.dumps(manifest, separators=(",", ":")).encode())
    manifest_path.write_text(json.dumps(manifest | {"crc32": checksum}))

    sparkred.vacuum(state_path, retain_days=0)

    assert find_values(state_path, [0.87654321]) == []
    assert read_summary(state_path)["attributes"][3]["radius"] == 0.1
