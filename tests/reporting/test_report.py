"""The HTML report of results, evaluations and states."""

import json
import re
import sys
from functools import partial

import numpy as np
import pandas as pd
import pytest
from report_support import write_and_parse_report
from table_support import EXAMPLES_DIRECTORY, PROJECT_ROOT

import sparkred
from sparkred.cli.main import run_cli
from sparkred.reporting import state_details
from sparkred.reporting.curves import build_reduct_curve, build_selection_curve
from sparkred.results.deserialization import deserialize_fit_result

PAPER_EXAMPLE_PATH = EXAMPLES_DIRECTORY / "widar.csv"
PAPER_EXAMPLE_OPTIONS = {"label": "class", "id": "id", "scaling": "none", "delta": 0.1}
# Column names that HTML, SVG, matplotlib or Jinja could misinterpret.
SPECIAL_NAMES = ["</text><script>a()</script>", r"$\frac{x$ and $y_1$", "客户年龄", '"a" & {{ 7*7 }}', "_hidden"]


def make_table(row_count=120):
    """Return a DataFrame of 11 categorical attributes, an id, and a partly missing label `y` that depends on `a`.

    `twin` duplicates `a`, `gappy` is `b` with a quarter of its values missing, and `flat` is constant.
    """
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({name: rng.choice(list("pqrs"), row_count) for name in "abcdefgh"})
    partly_missing = frame.b.where(np.arange(row_count) % 4 > 0)
    labels = (frame.a < "r").map(str).where(np.arange(row_count) % 3 > 0)
    return frame.assign(id=range(row_count), twin=frame.a, gappy=partly_missing, flat="x", y=labels)


@pytest.fixture
def render_report(tmp_path):
    return partial(write_and_parse_report, tmp_path)


@pytest.fixture(scope="module")
def paper_example_result():
    return sparkred.reduce(PAPER_EXAMPLE_PATH, **PAPER_EXAMPLE_OPTIONS)


@pytest.fixture(scope="module")
def evaluated_table():
    return make_table().rename(columns={"b": SPECIAL_NAMES[0], "c": SPECIAL_NAMES[1]})


@pytest.fixture(scope="module")
def evaluation(evaluated_table):
    """Return an evaluation of `select` with `top=2`, compared with the two columns that have special names."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("sparkred.evaluation.models.FOREST_TREE_COUNT", 3)
        patch.setattr("sparkred.evaluation.models.BOOSTING_ROUND_COUNT", 5)
        return sparkred.evaluate(evaluated_table, label="y", id="id", top=2, folds=2, attributes=SPECIAL_NAMES[:2])


@pytest.mark.parametrize("method", ["informed", "widar", "neighborhood", "semi-d", "semi-p"])
def test_report_of_reduct_lists_selected_and_dropped_columns_with_reasons(render_report, method):
    table = make_table()
    result = sparkred.reduce(table, label="y", id="id", method=method)
    report = render_report(result)
    assert f"{len(result.reduct)} of 11 columns selected" in report["top"]
    assert all(f"{rank} {name} categorical" in report["list"] for rank, name in enumerate(result.reduct, 1))
    assert {step.attribute for step in result.steps} <= set(report.chart_labels["curve"])
    assert all(name in report["columns"].split() for name in table.columns)
    assert all(column.reason in report["columns"] for column in result.dropped.values())
    assert all(reason in report["list"] for reason in result.reasons.values())
    assert f"--method {method}" in report["run"]
    assert "gappy 25% 30" in report["missing"]


def test_report_of_selection_shows_significance_and_cutoff(render_report):
    table = make_table()
    result = sparkred.select(table, label="y", id="id", top=2)
    report = render_report(result)
    assert "1 of 2 beat chance" in report["top"]
    assert all(step.reason in report["list"] for step in result.steps)
    assert "a --top 1" in report["curve"]
    assert all(name in report["columns"].split() for name in table.columns)
    assert "gappy 25% 30" in report["missing"]


def test_report_shows_target_leakage_in_first_section(render_report):
    leaking_column = SPECIAL_NAMES[0]
    table = make_table()
    table[leaking_column] = table.y
    result = sparkred.select(table, label="y", id="id")
    report = render_report(result)
    assert report.section_ids[0] == "suspects"
    assert f"{leaking_column} {result.suspects[leaking_column]}" in report["suspects"]
    assert "script" not in report.tag_names


def test_report_lists_inferred_read_options_as_flags(render_report, tmp_path):
    lines = ["Orders of May", "mass;y", *(f"{index},5;{index > 20}" for index in range(40))]
    (tmp_path / "table.csv").write_text("\n".join(lines))
    report = render_report(sparkred.rules(tmp_path / "table.csv", label="y"))
    assert "options --label y inferred --decimal , --skip-rows 1 version" in report["run"]


def test_report_of_regression_target_shows_no_classes(render_report, tmp_path):
    table = make_table()
    table["y"] = (table.a < "r") + np.random.default_rng(1).normal(size=120)
    sparkred.select(table, label="y", id="id", state=tmp_path / "state")
    report = render_report(tmp_path / "state")
    assert "y is a regression target" in report["run"]
    assert "classes" not in report["run"]


@pytest.mark.parametrize("fit", [sparkred.reduce, sparkred.select])
def test_report_of_state_shows_class_counts_after_delete(render_report, tmp_path, fit):
    state_path = tmp_path / "state"
    table = make_table()
    fit(table, label="y", id="id", state=state_path)
    sparkred.update(state_path, delete=list(range(20)))
    report = render_report(state_path)
    assert all(f"{label} {row_count} (" in report["run"] for label, row_count in table[20:].y.value_counts().items())


@pytest.mark.parametrize("method", ["widar", "neighborhood", "select"])
@pytest.mark.parametrize("from_state", [True, False])
def test_report_of_release_0_1_0_result_marks_unrecorded_fields(render_report, method, from_state):
    state_path = PROJECT_ROOT / "tests" / "fixtures" / "format-1" / method
    latest_manifest_path = max(state_path.glob("manifests/*.json"))
    saved_result = json.loads(latest_manifest_path.read_text())["summary"]["result"]
    assert "covered_by" in saved_result
    report = render_report(state_path if from_state else saved_result)
    assert set(saved_result.get("reduct") or saved_result["selected"]) <= set(report["list"].split())
    assert "recorded no reason" in report["columns"]
    assert "suspects Not checked" in report["run"]
    if method != "select":
        assert f"--method {method}" in report["run"]


def test_report_with_matching_evaluation_shows_held_out_scores(render_report, evaluated_table, evaluation, tmp_path):
    evaluation_path = tmp_path / "scores.json"
    evaluation_path.write_text(evaluation.to_json())
    report = render_report(sparkred.select(evaluated_table, label="y", id="id", top=2), evaluation=evaluation_path)
    score = evaluation.main_model_score
    assert f"{score.chosen.roc_auc:.3f} all columns: {score.all.roc_auc:.3f}" in report["top"]
    assert "2 of 2 folds" in report["list"]
    assert {"ROC AUC", "1", "2", "a", "all 11 columns", "the rival list of 2"} <= set(report.chart_labels["scores"])
    expected_texts = [*SPECIAL_NAMES[:2], *evaluation.summarize_scores(), *evaluation.describe_splits()]
    assert all(text in report["scores"] for text in expected_texts)
    assert "script" not in report.tag_names
    assert "do not apply to the columns above" not in report["scores"]


@pytest.mark.parametrize(
    ("fit", "options", "flag"), [(sparkred.reduce, {}, "--method"), (sparkred.select, {"top": 3}, "--top")]
)
def test_report_flags_evaluation_with_different_options(render_report, evaluated_table, evaluation, fit, options, flag):
    report = render_report(fit(evaluated_table, label="y", id="id", **options), evaluation=evaluation)
    assert re.search(f"do not apply to the columns above.* differs in {flag}", report["scores"])
    assert "held-out" not in report["top"]
    assert "folds" not in report["list"]


def test_report_flags_evaluation_that_excluded_selected_column(render_report, evaluated_table, evaluation):
    time_split_evaluation = evaluation.to_dict() | {"left_out": {"a": "the time column"}}
    result = sparkred.select(evaluated_table, label="y", id="id", top=2)
    report = render_report(result, evaluation=time_split_evaluation)
    assert "differs in excluding a" in report["scores"]


def test_report_of_evaluation_shows_fold_counts_and_model_scores(render_report, evaluation):
    report = render_report(evaluation.to_dict())
    assert "2 of 11 columns selected" in report["top"]
    assert "a 2 of 2 folds 1, 1" in report["list"]
    for score in evaluation.scores:
        assert f"{score.classifier} {score.chosen.format_metric('roc_auc')}" in report["scores"]
    assert all(f"{label} {row_count}" in report["run"] for label, row_count in make_table().y.value_counts().items())


def test_report_rejects_invalid_or_mismatched_evaluation(render_report, evaluation, paper_example_result):
    evaluation_without_curve = {name: value for name, value in evaluation.to_dict().items() if name != "curve"}
    for result, evaluation_argument, message in [
        (paper_example_result, evaluation, "for the label 'y', but the result is for 'class'"),
        (paper_example_result, paper_example_result, "has no field 'scores'"),
        (evaluation, evaluation, "is itself an evaluation"),
        (evaluation_without_curve, None, "Run `sparkred evaluate` again"),
    ]:
        with pytest.raises(sparkred.InputError, match=message):
            render_report(result, evaluation=evaluation_argument)


def test_report_of_selection_state_warns_only_when_scores_are_stale(render_report, tmp_path):
    state_path = tmp_path / "state"
    initial_result = sparkred.select(make_table(), label="y", id="id", top=2, state=state_path)
    sparkred.update(state_path, delete=[0, 1])
    report = render_report(state_path)
    assert "118 rows" in report["top"]
    assert "could not be scored" not in report["top"]
    assert {*initial_result.selected, "version 2"} <= set(report.chart_labels["history"])
    sparkred.update(state_path, delete=list(range(3, 120)))
    assert "of 1 row, could not be scored" in render_report(state_path)["top"]


@pytest.mark.parametrize(("method", "min_cutoff_count"), [("widar", 2), ("informed", 1)])
def test_reduct_curve_cutoffs_are_shortest_prefixes_that_reach_their_coverage(method, min_cutoff_count):
    table = make_table()
    options = {"label": "y", "id": "id", "method": method}
    cutoffs = build_reduct_curve(sparkred.reduce(table, **options)).cutoffs
    assert len(cutoffs) >= min_cutoff_count
    for cutoff in cutoffs:
        coverage = cutoff.cli_option.split()[1]
        assert sparkred.verify(table, **options, attributes=cutoff.columns, coverage=coverage).covers is True
        assert sparkred.verify(table, **options, attributes=cutoff.columns[:-1], coverage=coverage).covers is False


def test_selection_curve_has_no_cutoff_between_interacting_columns():
    fields = sparkred.select(make_table(), label="y", id="id", top=3).to_dict()
    first_step, second_step, third_step = fields["steps"]
    first_step.update(gain=0.4, together_with=[second_step["attribute"]])
    second_step.update(gain=0.4, together_with=[first_step["attribute"]])
    third_step.update(gain=0.0, together_with=[])
    cutoffs = build_selection_curve(deserialize_fit_result(fields)).cutoffs
    assert [cutoff.cli_option for cutoff in cutoffs] == ["--top 2"]


@pytest.mark.filterwarnings("error")
def test_report_escapes_names_and_values_and_links_no_external_resource(render_report, tmp_path):
    values = np.where(np.eye(6, 5), "<img src=x>", "plain")
    table = pd.DataFrame(values, columns=SPECIAL_NAMES)
    table = table.assign(id=[f"<u>{index}" for index in range(6)], **{"bell\a": "x"})
    sparkred.reduce(table, unlabelled=True, id="id", state=tmp_path / "state")
    report = render_report(tmp_path / "state", title="</title><script>")
    assert report.tag_names.isdisjoint({"script", "img", "u", "link", "iframe"})
    link_targets = [
        value for _, attributes in report.tags for name, value in attributes.items() if name.endswith(("href", "src"))
    ]
    assert all(target.startswith("#") for target in link_targets)
    assert all(text in report["list"] for text in [*SPECIAL_NAMES, "<img src=x>", "<u>5"])
    assert r"bell\x07" in report["columns"]
    for section_id in ("curve", "history"):
        assert set(SPECIAL_NAMES[1:]) | {"</text><scri…a()</script>"} <= set(report.chart_labels[section_id])


def test_report_of_wide_table_lists_every_column(render_report):
    rng = np.random.default_rng(0)
    values = np.where(rng.random((80, 300)) < 0.75, np.nan, rng.integers(2, size=(80, 300)))
    result = sparkred.reduce(values, unlabelled=True)
    report = render_report(result)
    assert "number of columns" in report.chart_labels["curve"]
    assert set(result.reduct) <= set(report["list"].split())
    assert {f"c{number}" for number in range(1, 301)} <= set(report["columns"].split())


def test_report_of_state_shows_history_and_witness_values(render_report, tmp_path, run_options):
    state_path = tmp_path / "state"
    sparkred.reduce(PAPER_EXAMPLE_PATH, **PAPER_EXAMPLE_OPTIONS, state=state_path)
    sparkred.update(state_path, delete=["x2"], batch_id="monday")
    sparkred.rollback(state_path, 1)
    sparkred.update(state_path, delete=["x7"], batch_id="tuesday")
    report = render_report(state_path, **run_options)
    assert "update (rolled back) monday 6 1 deleted change c4" in report["history"]
    assert "rollback to 1" in report["history"]
    assert {"c1", "c4", "rolled back", "version 4"} <= set(report.chart_labels["history"])
    *witness_values, first_id, second_id = re.search(r"(\S+) / (\S+) ids (\w+), (\w+)", report["list"]).groups()
    values_by_id = pd.read_csv(PAPER_EXAMPLE_PATH, index_col="id").c4
    assert [float(value) for value in witness_values] == [values_by_id[first_id], values_by_id[second_id]]
    assert "c4" in report.chart_labels["curve"]


@pytest.mark.parametrize("options", [{}, {"keep": "h"}, {"method": "semi-p"}, {"method": "neighborhood"}])
def test_report_of_updated_state_has_same_curve_as_full_search(render_report, tmp_path, options):
    options = options | {"label": "y", "id": "id"}
    state_path = tmp_path / "state"
    table = make_table()
    full_search_result = sparkred.reduce(table, **options)
    assert not full_search_result.pruned
    sparkred.reduce(table, **options, state=state_path)
    sparkred.update(state_path, add=table[:1].assign(flat=None))  # changes only a column that discerns no pair
    assert render_report(state_path)["curve"] == render_report(full_search_result)["curve"] != ""


def test_report_estimates_curve_when_state_exceeds_max_exact_curve_rows(render_report, tmp_path, monkeypatch):
    monkeypatch.setattr(state_details, "MAX_EXACT_CURVE_ROWS", 10)
    state_path = tmp_path / "state"
    sparkred.reduce(make_table(), label="y", id="id", state=state_path)
    sparkred.update(state_path, delete=[0])
    assert "Some points are estimates" in render_report(state_path)["curve"]


@pytest.mark.parametrize("method", ["widar", "neighborhood"])
@pytest.mark.parametrize("remaining_row_count", [0, 1])
def test_report_of_degenerate_state_explains_missing_reduct(render_report, tmp_path, method, remaining_row_count):
    state_path = tmp_path / "state"
    sparkred.reduce(make_table(), label="y", id="id", method=method, state=state_path)
    degenerate_reason = sparkred.update(state_path, delete=list(range(remaining_row_count, 120))).refusal
    assert degenerate_reason in render_report(state_path)["list"]


def test_report_is_identical_for_result_object_and_saved_file(paper_example_result, tmp_path, capsys):
    result_path = tmp_path / "result.json"
    result_path.write_text(paper_example_result.to_json())
    api_output = tmp_path / "a.html"
    cli_output = tmp_path / "b.html"
    sparkred.report(paper_example_result, api_output)
    assert run_cli(["report", str(result_path), "--output", str(cli_output), "--json"]) == 0
    assert api_output.read_bytes() == cli_output.read_bytes()
    assert json.loads(capsys.readouterr().out)["bytes_written"] == cli_output.stat().st_size


@pytest.mark.parametrize(
    ("output", "overwrite", "message"),
    [
        ("result.html", True, "also the input"),
        ("old.html", False, "pass overwrite=True"),
        ("table.tsv", True, "ends in .html or .csv"),
        ("table.csv", False, "pass overwrite=True"),
        ("no/such.html", False, "its directory must exist"),
    ],
)
def test_report_rejects_invalid_output_and_changes_no_file(paper_example_result, tmp_path, output, overwrite, message):
    contents_by_name = {"result.html": paper_example_result.to_json(), "old.html": "old", "table.csv": "a,b"}
    for name, text in contents_by_name.items():
        (tmp_path / name).write_text(text)
    with pytest.raises(sparkred.InputError, match=message):
        sparkred.report(tmp_path / "result.html", output=tmp_path / output, overwrite=overwrite)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == contents_by_name


def test_report_rejects_input_that_is_not_a_result(paper_example_result, render_report, tmp_path):
    for invalid_result, message in [
        (PAPER_EXAMPLE_PATH, "Cannot read the result"),
        (tmp_path, "no state"),
        (PROJECT_ROOT / "tests/fixtures/release-0.2.0/results/reducts.json", "does not accept a ReductsResult"),
        (PROJECT_ROOT / "tests/fixtures/release-0.2.0/results/update.json", "After an update, pass the state"),
        (paper_example_result.to_dict() | {"rows": "7"}, "'rows' is missing or has the wrong type"),
    ]:
        with pytest.raises(sparkred.InputError, match=message):
            render_report(invalid_result)


def test_report_without_matplotlib_raises_installation_hint(paper_example_result, render_report, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(sparkred.InputError, match="pip install matplotlib"):
        render_report(paper_example_result)
