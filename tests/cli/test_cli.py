"""Output, option validation and exit codes of the command line, and their counterparts in the Python API."""

import json
import os
import re
import resource
import shlex
import subprocess
import sys

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from table_support import EXAMPLES_DIRECTORY, PROJECT_ROOT

import sparkred
from sparkred.cli.main import run_cli
from sparkred.cli.parser import parse_command_line
from sparkred.options.commands import COMMANDS

EXAMPLE_PATH = str(EXAMPLES_DIRECTORY / "widar.csv")
EXAMPLE_OPTIONS = {"--id": "id", "--label": "class", "--scaling": "none", "--delta": "0.1"}
EXAMPLE_ARGUMENTS = [EXAMPLE_PATH, *(argument for option in EXAMPLE_OPTIONS.items() for argument in option)]


def run_python(code):
    """Run `code` in a new interpreter, assert that it succeeds, and return its stdout."""
    process = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return process.stdout


def capture_input_error(capsys, arguments):
    """Run the CLI, assert that it exits with 2 and prints only one line on stderr, and return that line."""
    assert run_cli(arguments) == 2
    stdout, stderr = capsys.readouterr()
    assert not stdout
    assert len(stderr.splitlines()) == 1
    return stderr


def test_reduce_with_json_flag_prints_only_json_on_stdout(capsys):
    assert run_cli(["reduce", *EXAMPLE_ARGUMENTS, "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    expected_fields = {"reduct": ["c1", "c4"], "pairs": 5, "rows": 7, "delta": 0.1, "search": "exact"}
    assert {name: result[name] for name in expected_fields} == expected_fields
    assert result["left_out"] == {"id": "the id column"}
    assert 0 < result["seconds"]["search"] < result["seconds"]["total"]


def test_reduce_prints_reduct_steps_and_witnesses_as_text(capsys):
    run_cli(["reduce", *EXAMPLE_ARGUMENTS])
    normalized_output = " ".join(capsys.readouterr().out.split())
    for expected_text in (
        "attributes: c1, c4",
        "1 c1 3 60.00%",
        "Stopped because",
        "Pruning removed no attribute",
        "c4 x1, x2 0.8, 0.65",
    ):
        assert expected_text in normalized_output


@pytest.mark.parametrize(
    ("attributes", "expected_exit_code", "expected_missed_pairs", "expected_redundant"),
    [("c1,c4", 0, 0, []), ("c1", 1, 2, []), ("c1,c2,c4", 1, 0, ["c2"])],
)
def test_verify_exits_with_0_only_for_reduct(
    capsys, attributes, expected_exit_code, expected_missed_pairs, expected_redundant
):
    assert run_cli(["verify", *EXAMPLE_ARGUMENTS, "--attributes", attributes, "--json"]) == expected_exit_code
    result = json.loads(capsys.readouterr().out)
    assert result["is_reduct"] == (expected_exit_code == 0)
    assert result["missed_pairs"] == expected_missed_pairs
    assert result["redundant"] == expected_redundant


def test_flags_override_config_file(capsys, monkeypatch):
    monkeypatch.chdir(PROJECT_ROOT)
    assert run_cli(["reduce", "--config", "conf/reduce.toml", "--json", "--keep", "c3"]) == 0
    assert json.loads(capsys.readouterr().out)["reduct"][0] == "c3"


def test_reduce_dry_run_prints_estimate_and_writes_no_state(capsys, tmp_path):
    assert run_cli(["reduce", *EXAMPLE_ARGUMENTS, "--dry-run", "--json", "--state", str(tmp_path / "state")]) == 0
    estimate = json.loads(capsys.readouterr().out)
    assert "reduct" not in estimate
    assert estimate["estimated_seconds"] > 0
    assert estimate["estimated_bytes"] > 0
    assert not list(tmp_path.glob("state/**/*.*"))


def test_apply_keeps_id_reduct_and_label_columns(tmp_path):
    result_path = str(tmp_path / "result.json")
    output_path = tmp_path / "reduced.csv"
    assert run_cli(["reduce", *EXAMPLE_ARGUMENTS, "--save", result_path]) == 0

    apply_arguments = ["apply", EXAMPLE_PATH, "--result", result_path, "--output", str(output_path)]
    assert run_cli(apply_arguments) == 0
    assert output_path.read_text().splitlines()[:2] == ["id,c1,c4,class", "x1,a,0.80,0"]
    assert run_cli(apply_arguments) == 2  # the output exists, and --overwrite is not set

    unlabeled_frame = pd.read_csv(EXAMPLE_PATH).drop(columns="class")
    assert sparkred.apply(unlabeled_frame, result_path).equals(unlabeled_frame[["id", "c1", "c4"]])


INVALID_TABLES = {
    "no rows": ("a,b,class\n", "no rows"),
    "one row": ("a,b,class\nx,1,yes\n", "one row"),
    "one class": ("a,b,class\nx,1,yes\ny,2,yes\n", "one class only"),
    "constant": ("a,b,class\nx,1,yes\nx,1,no\n", "constant"),
    "duplicate names": ("a,a,class\nx,1,yes\ny,2,no\n", "'a'"),
    "no attribute": ("class\nyes\nno\n", "is an attribute"),
    "continuous label": (
        "a,class\n" + "".join(f"{index % 3},{index / 7}\n" for index in range(3000)),
        "regression target",
    ),
}


@pytest.mark.parametrize(("csv_text", "expected_message"), INVALID_TABLES.values(), ids=INVALID_TABLES)
def test_reduce_rejects_invalid_table(capsys, tmp_path, csv_text, expected_message):
    table_path = tmp_path / "table.csv"
    table_path.write_text(csv_text)
    assert expected_message in capture_input_error(capsys, ["reduce", str(table_path), "--label", "class"])


@pytest.mark.parametrize(
    ("flags", "expected_message"),
    [
        ("--label clas", "Did you mean 'class'"),
        ("--coverage 1.5", "--coverage must be a fraction > 0 and <= 1, such as 0.999, got 1.5"),
        ("--coverage nan", "--coverage"),
        ("--delta wide", "must be a number"),
        ("--delta -1", ">= 0"),
        ("--lambda 0", "--lambda"),
        ("--method best", "one of informed, widar"),
        ("--precision 0.2", "--method neighborhood"),
        ("--method semi-p --coverage 0.9", "does not apply"),
        ("--method neighborhood --precision 0.4", "--precision 0.33 or less"),
        ("--keep class", "the label"),
        ("--numeric c1", "must contain numbers"),
        ("--unlabelled", "mutually exclusive"),
        ("--threads 0", "--threads"),
        ("--memory lots", "512m"),
        ("--save /no/such/directory/result.json", "--save"),
        ("--config /no/such/file.toml", "--config"),
        ("--colour", "--help"),
    ],
)
def test_reduce_rejects_invalid_option(capsys, flags, expected_message):
    other_arguments = []
    for flag, value in EXAMPLE_OPTIONS.items():
        if flag not in flags:  # a repeated flag would cause a different error
            other_arguments += [flag, value]
    assert expected_message in capture_input_error(capsys, ["reduce", EXAMPLE_PATH, *other_arguments, *flags.split()])


def test_reduce_error_names_missing_file_or_argument(capsys):
    assert "absent.csv" in capture_input_error(capsys, ["reduce", "absent.csv", "--unlabelled"])
    assert "--label" in capture_input_error(capsys, ["reduce", EXAMPLE_PATH])
    assert "--id" in capture_input_error(capsys, ["reduce", EXAMPLE_PATH, "--label", "class", "--state", "unused"])
    assert "DATA" in capture_input_error(capsys, ["reduce"])


def test_reduce_with_empty_positive_region_reports_most_conflicting_rows():
    table = pa.table({"a": ["p", "q", None, None], "b": ["r", "r", "r", "r"], "class": [0, 1, 0, 1]})
    with pytest.raises(sparkred.InputError, match="most conflicts are 2, 3"):
        sparkred.reduce(table, label="class", method="neighborhood")


def test_result_escapes_column_names_only_in_html_and_terminal_output():
    column_name = "<b>\x1b[2J"  # an HTML tag and an ANSI escape sequence
    result = sparkred.reduce(pa.table({column_name: ["p", "q"]}), unlabelled=True)
    assert "&lt;b&gt;" in result._repr_html_()
    assert "\x1b" not in repr(result)
    assert result.to_pandas()["attribute"].tolist() == [column_name]
    assert json.loads(result.to_json())["reduct"] == [column_name]


@pytest.mark.parametrize("command", COMMANDS)
def test_command_has_help_text_and_documented_function(capsys, command):
    with pytest.raises(SystemExit):
        run_cli([command, "--help"])
    assert "--json" in capsys.readouterr().out
    assert getattr(sparkred, command).__doc__


def test_parse_command_line_imports_no_numerical_library():
    code = "import sys, sparkred.cli.main as cli; cli.parse_command_line(['reduce', 'x']); print(*sys.modules)"
    module_names = run_python(code).split()
    assert {"numpy", "pyarrow", "numba", "pandas"}.isdisjoint(module_names)


def test_reduce_in_process_does_not_import_pyspark(tmp_path):
    table_path = tmp_path / "table.parquet"
    pq.write_table(pa.table({"a": ["p", "q"]}), table_path)
    code = f"import sys, sparkred; sparkred.reduce({str(table_path)!r}, unlabelled=True); print(*sys.modules)"
    assert "pyspark" not in run_python(code).split()


def test_kernel_compiles_without_writable_cache_directory():
    code = """
import numpy, pathlib
from sparkred.engine import jit
jit._get_cache_directories = lambda: [pathlib.Path("/dev/null/kernels")]
from sparkred.preprocessing.kernels import bin_values
keys = numpy.empty(2, numpy.uint8)
bin_values(numpy.array([0.5, 2.5]), 0.0, 1.0, 3, keys)
print(keys.tolist())
"""
    assert run_python(code).strip() == "[0, 2]"


def test_apply_inherits_read_options_that_are_not_overridden(tmp_path):
    table_path = tmp_path / "table.csv"
    table_path.write_text("a,class\n1,x\n-999,y\n5,y\n")
    result = sparkred.reduce(table_path, label="class", missing="-999")
    assert sparkred.apply(table_path, result, encoding="cp1252")["a"].to_pylist() == [1, None, 5]


@pytest.mark.parametrize(
    ("command_line", "expected_pattern"),
    [
        ("reduce DATA --label class --lambda 2 --delta 0.1", "--lambda does not apply together with --delta"),
        ("reduce DATA --label class --lambda 2 --method neighborhood", "--lambda does not apply to --method neigh"),
        ("evaluate DATA --label class --lambda 2 --method neighborhood", "--lambda does not apply"),
        ("describe DATA --lambda 2 --delta 0.1", "--lambda does not apply"),
        ("reducts DATA --label class --lambda 2 --delta 0.1", "--lambda does not apply"),
        ("regions DATA --label class --lambda 2", "--lambda does not apply to neighborhoods"),
        ("reduce DATA --label class --seed 1 --method widar --search exact", "--seed does not apply"),
        ("verify DATA --label class --attributes c1 --seed 1 --method semi-p", "--seed does not apply"),
        ("reduce DATA --label class --method widar --group c1", "--group does not apply"),
        ("reducts DATA --label class --weight c4", "--weight does not apply"),
        ("regions DATA --label class --group c1", "--group does not apply"),
        ("regions DATA --label class --overwrite", "--overwrite does not apply without --output"),
        ("regions DATA --label class --attributes c1 --keep c2", "--keep does not apply"),
        ("apply DATA --result r.json --output o.parquet --raw", "--raw does not apply"),
        ("update state --delete DATA --erase-labels", "--erase-labels does not apply"),
        ("update state --add a.csv --add b.csv", "--add is passed twice, as 'a.csv' and 'b.csv'.*directory or a glob"),
        ("reduce DATA --label class --id id --id c1", "--id is passed twice"),
        ("reduce DATA --label class --save a.json --save b.json", "--save is passed twice"),
        ("regions DATA --label class --output o.csv --save o.csv", "another output"),
    ],
)
def test_cli_rejects_inapplicable_or_repeated_option(capsys, tmp_path, monkeypatch, command_line, expected_pattern):
    monkeypatch.chdir(tmp_path)
    arguments = [EXAMPLE_PATH if argument == "DATA" else argument for argument in command_line.split()]
    assert re.search(expected_pattern, capture_input_error(capsys, arguments))


def test_reduce_default_method_accepts_seed_and_group_with_exact_search():
    assert run_cli(["reduce", *EXAMPLE_ARGUMENTS, "--search", "exact", "--seed", "1", "--group", "c3"]) == 0


def test_update_of_select_state_rejects_search_option(tmp_path):
    table = {"id": range(100), "side": ["l", "r"] * 50, "y": ["no", "yes"] * 50}
    sparkred.select(table, label="y", id="id", state=tmp_path)
    with pytest.raises(sparkred.InputError, match=r"^search does not apply"):
        sparkred.update(tmp_path, delete=[1], search="exact")


def test_update_and_refit_accept_state_with_stored_inapplicable_options(tmp_path, monkeypatch):
    """Earlier releases stored options that `reduce` now rejects. Disabling the check creates such a state."""
    inapplicable_flags = ["--lambda", "2", "--seed", "1", "--search", "exact", "--method", "widar"]
    with monkeypatch.context() as patch:
        patch.setattr(COMMANDS["reduce"], "reject_inapplicable_options", lambda _: None)
        assert run_cli(["reduce", *EXAMPLE_ARGUMENTS, *inapplicable_flags, "--state", str(tmp_path)]) == 0
    assert sparkred.update(tmp_path, delete=["x2"]).reduct == ["c1"]
    assert sparkred.refit(tmp_path).reduct == ["c1"]


def test_save_on_full_disk_keeps_previous_file_and_prints_result(capsys, tmp_path):
    result_path = tmp_path / "result.json"
    result_path.write_text("good")
    arguments = ["reduce", *EXAMPLE_ARGUMENTS, "--quiet", "--save", str(result_path)]

    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, hard_limit))  # a 100-byte file size limit simulates a full disk
    try:
        exit_code = run_cli(arguments)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, (soft_limit, hard_limit))

    stdout, stderr = capsys.readouterr()
    assert exit_code == 1
    assert result_path.read_text() == "good"
    assert os.listdir(tmp_path) == ["result.json"]
    assert "Cannot write" in stderr
    assert "c1, c4" in stdout

    # A successful save preserves the permissions of the file that it replaces.
    result_path.chmod(0o600)
    assert run_cli(arguments) == 0
    assert result_path.stat().st_mode & 0o777 == 0o600


def test_apply_rejects_result_with_empty_reduct(tmp_path):
    for data, output_path in ((EXAMPLE_PATH, tmp_path / "out.csv"), (pd.read_csv(EXAMPLE_PATH), None)):
        with pytest.raises(sparkred.InputError, match="has no selected columns"):
            sparkred.apply(data, {"reduct": [], "id": "id", "label": "class"}, output=output_path)
    assert not os.listdir(tmp_path)


def test_apply_escapes_and_counts_csv_formulas_unless_raw(tmp_path, caplog):
    table = {"phone": ["+44 20", "020", "+44 20", None]}
    result = {"reduct": ["phone"]}
    output_path = tmp_path / "out.csv"

    assert sparkred.apply(table, result, output=output_path).guarded_cells == 2
    assert re.search("2 values.*raw=True", caplog.text)
    assert output_path.read_text().count("'+44 20") == 2

    assert sparkred.apply(table, result, output=output_path, overwrite=True, raw=True).guarded_cells == 0
    assert output_path.read_text() == 'phone\n+44 20\n020\n+44 20\n""\n'


@pytest.mark.parametrize(("redirection", "expected_exit_code"), [(">&- 2>&-", 0), (">/dev/full", 1)])
def test_cli_with_closed_or_full_stdout_saves_result_without_traceback(tmp_path, redirection, expected_exit_code):
    result_path = tmp_path / "saved"
    command = shlex.join([sys.executable, "-m", "sparkred", "describe", EXAMPLE_PATH, "--save", str(result_path)])
    process = subprocess.run(f"{command} {redirection}", shell=True, capture_output=True, text=True)
    assert process.returncode == expected_exit_code
    assert json.loads(result_path.read_text())["rows"] == 7
    assert "Traceback" not in process.stderr


def test_result_supports_key_membership_iteration_and_lookup():
    result = sparkred.reduce(pa.table({"a": ["p", "q"]}), unlabelled=True)
    assert "reduct" in result
    assert "x" not in result
    assert list(result) == list(result.to_dict())
    with pytest.raises(KeyError):
        result["x"]


@pytest.mark.parametrize("scaling", ["robust", "minmax", "standard"])
def test_reduce_discerns_smallest_subnormal_float_from_zero(scaling):
    table = {"a": [0.0] * 6 + [5e-324] * 2, "y": list("nnnnnnyy")}
    assert sparkred.reduce(table, label="y", numeric="a", scaling=scaling).reduct == ["a"]


def test_parse_command_line_accepts_null_tokens_with_leading_minus():
    options = parse_command_line(["describe", "t.csv", "--missing", "-999,-99"])[1]
    assert options["missing"] == "-999,-99"
