"""`sparkred.load` returns the result that a command saved."""

import json

import pytest
from table_support import PROJECT_ROOT

import sparkred
from sparkred.api.load import RESULT_CLASS_BY_KEY
from sparkred.cli.main import run_cli

FIXTURE_DIRECTORY = PROJECT_ROOT / "tests" / "fixtures" / "release-0.2.0"
TABLE_PATH = FIXTURE_DIRECTORY / "batch-0.csv"
NEW_BATCH_PATH = FIXTURE_DIRECTORY / "batch-2.csv"
ROLE_OPTIONS = {"label": "label", "id": "id"}


def get_result_path(command_name):
    return FIXTURE_DIRECTORY / "results" / f"{command_name}.json"


def iter_results(directory):
    """Yield a result of every command except `evaluate`, which is slow."""
    reduct = sparkred.reduce(TABLE_PATH, **ROLE_OPTIONS, state=directory / "reduct")
    rules = sparkred.rules(TABLE_PATH, **ROLE_OPTIONS, state=directory / "rules")
    yield from (reduct, rules, sparkred.sql(rules), sparkred.report(reduct, directory / "columns.csv"))
    yield sparkred.reduce(TABLE_PATH, **ROLE_OPTIONS, dry_run=True)
    for command in (sparkred.select, sparkred.reducts, sparkred.describe, sparkred.discretize):
        yield command(TABLE_PATH, **ROLE_OPTIONS)
    for command in (sparkred.verify, sparkred.regions):
        yield command(TABLE_PATH, **ROLE_OPTIONS, attributes=reduct.reduct)
    yield sparkred.apply(TABLE_PATH, reduct, output=directory / "applied.csv")
    yield sparkred.predict(TABLE_PATH, rules, output=directory / "predicted.csv")
    for state_path in (directory / "reduct", directory / "rules"):
        yield sparkred.update(state_path, add=NEW_BATCH_PATH)
        yield sparkred.rollback(state_path, 1)
        yield from (command(state_path) for command in (sparkred.refit, sparkred.history, sparkred.vacuum))


def test_load_returns_same_class_json_and_text_for_every_command(tmp_path):
    loaded_classes = set()
    for result in iter_results(tmp_path):
        (tmp_path / "result.json").write_text(result.to_json())
        loaded = sparkred.load(tmp_path / "result.json")
        assert (type(loaded), loaded.to_dict(), repr(loaded)) == (type(result), result.to_dict(), repr(result))
        loaded_classes.add(type(loaded))
    assert loaded_classes == set(RESULT_CLASS_BY_KEY.values())


@pytest.mark.parametrize("command_name", ["reduce", "select", "rules", "reducts", "discretize", "evaluate", "update"])
def test_load_opens_result_of_release_0_2_0(command_name):
    result = sparkred.load(get_result_path(command_name))
    assert type(result) is getattr(sparkred, f"{command_name.title()}Result")
    assert result.rows == json.loads(get_result_path(command_name).read_text())["rows"]


@pytest.mark.parametrize(
    ("command", "command_name"),
    [(sparkred.predict, "rules"), (sparkred.apply, "select"), (sparkred.apply, "discretize")],
)
def test_loaded_result_yields_same_table_as_its_file(command, command_name):
    result_path = get_result_path(command_name)
    assert command(NEW_BATCH_PATH, sparkred.load(result_path)) == command(NEW_BATCH_PATH, result_path)


def test_load_of_state_returns_latest_result(tmp_path):
    sparkred.reduce(TABLE_PATH, **ROLE_OPTIONS, state=tmp_path)
    update = sparkred.update(tmp_path, add=NEW_BATCH_PATH)
    result = sparkred.load(tmp_path)
    assert (result.reduct, result.rows, result.version) == (update.reduct, update.rows, 2)


@pytest.mark.parametrize("state_uri", ["s3"], indirect=True)
def test_load_reads_result_from_s3(state_uri, capsys):
    assert run_cli(["describe", str(TABLE_PATH), "--label", "label", "--json", "--save", f"{state_uri}.json"]) == 0
    assert sparkred.load(f"{state_uri}.json").to_dict() == json.loads(capsys.readouterr().out)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "Cannot read the result"),
        (b"a,b\n1,2\n", "Cannot read the result"),
        (b"PAR1\xff\xfe\x00", "Cannot read the result"),
        (b"[1, 2]", "is not a result"),
        (b'{"name": "package"}', "is not a result"),
        (b'{"reduct": 7}', "'reduct' is missing or has the wrong type"),
    ],
)
def test_load_rejects_file_that_is_not_a_result(content, message, tmp_path):
    if content is not None:
        (tmp_path / "file.json").write_bytes(content)
    with pytest.raises(sparkred.InputError, match=message):
        sparkred.load(tmp_path / "file.json")
