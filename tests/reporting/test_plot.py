"""`plot`, and the report's charts of the trade-off between cost and coverage or score."""

import math
import sys
from dataclasses import replace

import matplotlib as mpl
import pytest
from matplotlib import pyplot
from report_support import write_and_parse_report
from table_support import PROJECT_ROOT

import sparkred
from sparkred import TradeoffPoint

RESULT_DIRECTORY = PROJECT_ROOT / "tests" / "fixtures" / "release-0.2.0" / "results"
COVERAGE_POINTS = [
    TradeoffPoint(["<b>"], 8, coverage=0.9),
    TradeoffPoint(["<b>", "lab"], 12.5, coverage=0.999),
    TradeoffPoint(["<b>", "lab", "scan"], 2000, coverage=1),
]
SCORE_POINTS = [
    TradeoffPoint(["<b>"], 8, score=0.9, standard_error=0.01),
    TradeoffPoint(["<b>", "scan"], 2000, score=0.92, standard_error=0.02),
]


@pytest.fixture(autouse=True)
def close_figures():
    mpl.use("agg")
    yield
    pyplot.close("all")


def load_result(command_name, **fields):
    return replace(sparkred.load(RESULT_DIRECTORY / f"{command_name}.json"), **fields)


def test_plot_of_reduct_with_costs_shows_log_coverage_against_cost():
    axes = load_result("reduce", tradeoff=COVERAGE_POINTS).plot()
    costs, y_values = axes.lines[0].get_data()
    labels = dict(zip(axes.get_yticks(), (label.get_text() for label in axes.get_yticklabels()), strict=True))
    assert list(costs) == [8, 12.5, 2000]
    assert [labels[round(y_value)] for y_value in y_values] == ["90%", "99.9%", "all"]


def test_plot_of_evaluation_shows_score_against_cost_or_column_count():
    axes = load_result("evaluate", tradeoff=SCORE_POINTS).plot()
    assert (axes.get_xlabel(), axes.lines[0].get_xydata().tolist()) == ("cost", [[8, 0.9], [2000, 0.92]])

    evaluation = load_result("evaluate")
    axes = evaluation.plot()
    assert axes.get_xlabel() == "number of columns"
    assert list(axes.lines[0].get_ydata()) == [point.score for point in evaluation.curve]


def test_plot_of_selection_adds_one_pyplot_figure_and_changes_no_setting():
    selection = load_result("select")
    settings = dict(mpl.rcParams)
    axes = sparkred.plot(RESULT_DIRECTORY / "select.json")
    assert [label.get_text() for label in axes.get_xticklabels()] == selection.selected
    assert math.isclose(axes.lines[0].get_ydata()[-1], sum(step.gain for step in selection.steps))
    assert list(map(pyplot.figure, pyplot.get_fignums())) == [axes.figure]
    assert dict(mpl.rcParams) == settings


def test_plot_of_reduct_without_steps_shows_scores_and_names_as_text():
    name = r"$\frac{x$"
    result = sparkred.reduce({name: ["p", "q"] * 50, "other": ["r"] * 50 + ["s"] * 50, "y": [0, 1] * 50}, label="y")
    assert not result.steps
    axes = result.plot()
    axes.figure.canvas.draw()
    assert [label.get_text() for label in axes.get_yticklabels()] == [name, "other"]
    assert [bar.get_width() for bar in axes.patches] == pytest.approx([1, 0], abs=0.05)


def test_plot_of_updated_state_shows_every_attribute_of_reduct(tmp_path):
    table_path = RESULT_DIRECTORY.parent / "batch-0.csv"
    sparkred.reduce(table_path, label="label", id="id", method="widar", state=tmp_path)
    reduct = sparkred.update(tmp_path, add=RESULT_DIRECTORY.parent / "batch-1.csv").reduct
    assert [label.get_text() for label in sparkred.plot(tmp_path).get_xticklabels()] == reduct


def test_plot_of_result_without_chart_raises_input_error_and_opens_no_figure():
    with pytest.raises(sparkred.InputError, match="RulesResult has nothing to plot"):
        load_result("rules").plot()
    assert not pyplot.get_fignums()


def test_plot_without_matplotlib_raises_installation_hint(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(sparkred.InputError, match="pip install matplotlib"):
        load_result("select").plot()


def test_report_draws_and_lists_both_tradeoffs(tmp_path):
    result = load_result("reduce", tradeoff=COVERAGE_POINTS, cost=2000)
    report = write_and_parse_report(tmp_path, result, evaluation=load_result("evaluate", tradeoff=SCORE_POINTS))
    assert "2,000 cost of these columns" in report["top"]
    assert "8 90.00% <b> 12.5 99.90% <b> lab 2,000 100% <b> lab scan" in report["tradeoff"]
    assert "8 0.900 ± 0.010 <b> 2,000 0.920 ± 0.020 <b> scan" in report["scores"]
    assert all({"cost", "2,000"} <= set(report.chart_labels[section_id]) for section_id in ("tradeoff", "scores"))
