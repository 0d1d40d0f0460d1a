"""No record at level INFO or DEBUG contains a row id or a data value."""

import logging
import random
import re

import pyarrow as pa
import pytest

import sparkred
from sparkred import progress
from sparkred.options.commands import COMMANDS

# Every id, category and label contains "zq", and every number starts with the digits 8675309.
CANARY_PATTERN = re.compile(r"zq|8[.,]?675,?309", re.IGNORECASE)
NUMBER_BASE = 867_530_900_000
FIT_OPTIONS = {"label": "y", "id": "id", "threads": 1}


def make_canary_table(indices, category_prefix="zq-category", number_offset=0):
    """Return a row for each of `indices`, whose label depends on its category."""
    rng = random.Random(indices[0])
    codes = [rng.randrange(3) for _ in indices]
    return pa.table(
        {
            "id": [f"zq-id-{index}" for index in indices],
            "category": [f"{category_prefix}-{code}" for code in codes],
            "noise": [f"zq-noise-{rng.randrange(4)}" for _ in indices],
            "number": [NUMBER_BASE + number_offset + rng.randrange(1000) + 0.5 for _ in indices],
            "y": [f"zq-label-{code > 0}" for code in codes],
        }
    )


@pytest.fixture
def list_checked_records(caplog, monkeypatch):
    """A function that asserts that no record below WARNING has a canary in any attribute, and returns those records."""
    monkeypatch.setattr(progress, "PROGRESS_LOG_INTERVAL_SECONDS", 0)
    caplog.set_level(logging.DEBUG, "sparkred")

    def list_records():
        records = [record for record in caplog.records if record.name.startswith("sparkred.")]
        records = [record for record in records if record.levelno < logging.WARNING]
        for record in records:
            assert not CANARY_PATTERN.search(f"{record.getMessage()} {vars(record)}"), record.getMessage()
        return records

    return list_records


def test_every_command_at_debug_level_logs_no_id_or_value(tmp_path, list_checked_records):
    table = make_canary_table(range(90))
    state = tmp_path / "state"
    rules = sparkred.rules(table, **FIT_OPTIONS)
    sparkred.reduce(table, state=state, search="guided", **FIT_OPTIONS)
    sparkred.reduce(table, method="neighborhood", **FIT_OPTIONS)
    sparkred.reduce(table, dry_run=True, **FIT_OPTIONS)
    sparkred.verify(table, attributes=["noise"], **FIT_OPTIONS)
    sparkred.evaluate(table, attributes=["category"], folds=2, **FIT_OPTIONS)
    for command in (sparkred.describe, sparkred.select, sparkred.reducts, sparkred.regions, sparkred.discretize):
        command(table, **FIT_OPTIONS)
    sparkred.predict(make_canary_table(range(9), "zq-unseen"), result=rules, output=tmp_path / "predictions.csv")
    sparkred.sql(rules)
    sparkred.update(state, delete=["zq-id-1", "zq-id-unknown"])
    sparkred.apply(state, output=tmp_path / "rows.parquet")
    sparkred.report(state, output=tmp_path / "report.html")
    sparkred.history(state)
    sparkred.refit(state)
    sparkred.rollback(state, 2)
    sparkred.vacuum(state, retain_days=0, erase_days=0)

    assert {record.command for record in list_checked_records()} == set(COMMANDS)


@pytest.mark.parametrize("command_name", ["reduce", "select", "rules"])
def test_updates_with_drift_feeds_and_replay_log_no_id_or_value(tmp_path, command_name, list_checked_records):
    state = tmp_path / "state"
    getattr(sparkred, command_name)(make_canary_table(range(200)), state=state, **FIT_OPTIONS)
    drifted_batch = make_canary_table(range(150, 350), "zq-new", number_offset=90_000)
    feed = make_canary_table(range(4)).append_column("op", pa.array(["delete", "update"] * 2))
    feed = feed.append_column("position", pa.array(range(NUMBER_BASE, NUMBER_BASE + 4)))

    results = [sparkred.update(state, add=drifted_batch, batch_id="first") for _ in range(2)]
    sparkred.update(state, changes=feed, op="op", order=["position"])
    sparkred.update(state, expire="number", before=str(NUMBER_BASE + 100))
    sparkred.update(state, snapshot=make_canary_table(range(300)))

    assert results[1].replayed
    assert CANARY_PATTERN.search(str(results[0].drifted))
    assert sum(vars(record).get("event") == "result" for record in list_checked_records()) == 6


def test_update_from_delta_feed_logs_versions_but_no_id_or_value(tmp_path, list_checked_records):
    deltalake = pytest.importorskip("deltalake")
    table_path = tmp_path / "table"
    configuration = {"delta.enableChangeDataFeed": "true"}
    deltalake.write_deltalake(
        table_path, make_canary_table(range(60)), partition_by="noise", configuration=configuration
    )
    sparkred.reduce(table_path, state=tmp_path / "state", **FIT_OPTIONS)
    deltalake.write_deltalake(table_path, make_canary_table(range(60, 70)), mode="append")

    sparkred.update(tmp_path / "state", changes=table_path)

    messages = [record.getMessage() for record in list_checked_records()]
    assert "Batch plan: the change feed of the followed Delta table after version 0." in messages
    assert any(message.startswith("Result: ") and "source_version=0" in message for message in messages)
    assert any(f"the change feed of {table_path} at Delta version 1: 10 rows" in message for message in messages)
