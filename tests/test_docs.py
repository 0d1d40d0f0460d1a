"""The manual's examples run, and its relative links point to existing files."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys

import pytest
from table_support import PROJECT_ROOT

from sparkred.cli.main import run_cli

PAGES = sorted(PROJECT_ROOT.glob("docs/*.md"))
SPARK_USAGE_PATTERN = re.compile(r"\bspark\b|pyspark")


def extract_examples(page):
    """Return `(language, code)` for each runnable code block of the Markdown file `page`.

    Blocks marked `text` show output or need a cluster.
    """
    return re.findall(r"^```(bash|sh|python)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def run_shell_commands(code):
    """Run each line of `code`, and fail on a nonzero exit code."""
    search_path = os.path.dirname(sys.executable) + os.pathsep + os.environ["PATH"]
    for command in code.replace("\\\n", " ").splitlines():
        if command.startswith("sparkred "):  # run in this process, which saves a second of startup per command
            assert run_cli(shlex.split(command, comments=True)[1:]) == 0, command
        else:
            subprocess.run(command, shell=True, check=True, env=os.environ | {"PATH": search_path})


def make_page_parameter(page):
    """Return the pytest parameters `(page, needs_spark)`, marked `spark` if a Python example uses Spark."""
    python_examples = [code for language, code in extract_examples(page) if language == "python"]
    needs_spark = any(SPARK_USAGE_PATTERN.search(code) for code in python_examples)
    marks = [pytest.mark.spark] if needs_spark else []
    return pytest.param(page, needs_spark, id=page.name, marks=marks)


@pytest.fixture
def working_directory(tmp_path, monkeypatch):
    """Change to a temporary directory that contains a copy of examples/, and return it."""
    shutil.copytree(PROJECT_ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.mark.usefixtures("working_directory")
@pytest.mark.parametrize(
    ("page", "needs_spark"), [make_page_parameter(page) for page in PAGES if extract_examples(page)]
)
def test_manual_examples_run_without_error(page, needs_spark, request):
    namespace = {"spark": request.getfixturevalue("spark")} if needs_spark else {}
    for language, code in extract_examples(page):
        if language == "python":
            exec(compile(code, page.name, "exec"), namespace)
        else:
            run_shell_commands(code)


@pytest.mark.usefixtures("working_directory")
def test_first_run_page_shows_current_reduct(capsys):
    run_shell_commands("python examples/make_loans.py")
    run_shell_commands("sparkred reduce examples/loans.csv --label outcome --id loan_id --json")
    reduct = json.loads(capsys.readouterr().out)["reduct"]
    assert ", ".join(reduct) in (PROJECT_ROOT / "docs" / "first-run.md").read_text()


@pytest.mark.parametrize("page", [PROJECT_ROOT / "README.md", *PAGES], ids=lambda page: page.name)
def test_relative_links_point_to_existing_files(page):
    link_targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())
    assert [target for target in link_targets if not (page.parent / target).exists()] == []
