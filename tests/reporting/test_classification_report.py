"""The report's metrics by class, for rules and evaluations, and its marks on uncertain columns."""

from functools import partial

import numpy as np
import pandas as pd
import pytest
from evaluation_support import make_rare_class_table
from report_support import write_and_parse_report
from table_support import PROJECT_ROOT

import sparkred

MARKUP_CLASS_NAMES = {"fraud": "<script>a()</script>", "ok": '"><img src=x> & {{ 7*7 }}'}
EQUAL_CLASS_WEIGHTS = {"fraud": 1, "ok": 1}


@pytest.fixture
def render_report(tmp_path):
    return partial(write_and_parse_report, tmp_path)


@pytest.fixture(scope="module")
def table():
    return make_rare_class_table()


@pytest.fixture(scope="module")
def rules(table):
    return sparkred.rules(table, label="y", threads=1)


def evaluate_with_small_ensembles(table, **options):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("sparkred.evaluation.models.FOREST_TREE_COUNT", 3)
        patch.setattr("sparkred.evaluation.models.BOOSTING_ROUND_COUNT", 5)
        return sparkred.evaluate(table, label="y", top=1, folds=2, threads=1, **options)


@pytest.fixture(scope="module")
def evaluation(table):
    return evaluate_with_small_ensembles(table)


def test_report_of_rare_class_rules_leads_with_recall_of_flagged_segment(render_report, table, rules):
    report = render_report(rules)
    counts = pd.crosstab(table.y, table.segment == "a")
    recall = counts.loc["fraud", True] / counts.loc["fraud"].sum()
    precision = counts.loc["fraud", True] / counts[True].sum()
    assert f"{recall:.1%} precision: {precision:.1%} training recall, for fraud" in report["top"]
    assert "automatically balanced" in report["top"]
    assert "learned with balanced weights" in report["summary"]
    assert f"{rules.accuracy:.1%}"[:-1] not in report["top"]
    flagged_first = [f"{count:,}" for count in counts.to_numpy()[:, ::-1].ravel()]
    assert "fraud {} {} ok {} {}".format(*flagged_first) in report["summary"]
    assert report.section_ids[:2] == ["summary", "list"]


def test_report_of_constant_rules_shows_zero_recall_and_accuracy_only_with_baseline(render_report, table):
    report = render_report(sparkred.rules(table, label="y", class_weight=EQUAL_CLASS_WEIGHTS, threads=1))
    majority_percent = f"{int((table.y == 'ok').mean() * 10_000) / 100:.2f}%"
    assert "0% never predicted training recall, for fraud" in report["top"]
    assert majority_percent not in report["top"]
    assert f"Accuracy is {majority_percent}, against {majority_percent} for always" in report["summary"]


def test_report_of_rules_with_evaluation_leads_with_held_out_metrics(render_report, rules, evaluation):
    report = render_report(rules, evaluation=evaluation)
    assert f"{evaluation.rule_metrics.roc_auc:.3f} chance: 0.5 held-out ROC AUC" in report["top"]
    assert "training" not in report["top"]
    assert report.section_ids[:3] == ["scores", "summary", "list"]


def test_report_of_rules_on_some_columns_does_not_lead_with_scores_of_all_columns(render_report, table, evaluation):
    report = render_report(sparkred.rules(table, label="y", attributes="x", threads=1), evaluation=evaluation)
    assert "held-out" not in report["top"]
    assert "do not apply to the rules below" in report["scores"]


def test_report_of_rules_does_not_lead_with_folds_that_chose_other_class_weights(render_report, rules, evaluation):
    assert evaluation.auto_balanced_folds == 2
    report = render_report(rules, evaluation=evaluation.to_dict() | {"auto_balanced_folds": 1})
    assert "held-out" not in report["top"]
    assert "some folds used other class weights" in report["scores"]
    assert "In 1 of 2 folds, the rules were learned with balanced class weights" in report["scores"]


def test_report_rejects_evaluation_of_rules_with_other_class_weights(render_report, table, evaluation):
    weighted_rules = sparkred.rules(table, label="y", class_weight={"fraud": 9}, threads=1)
    with pytest.raises(sparkred.InputError, match="differs in `class_weight`"):
        render_report(weighted_rules, evaluation=evaluation)


def test_report_of_evaluation_leads_with_metrics_by_class(render_report, table, evaluation):
    report = render_report(evaluation)
    assert "0% never predicted held-out recall, for fraud" in report["top"]
    assert f"{evaluation.metrics.average_precision:.3f} chance: {(table.y == 'fraud').mean():.3f}" in report["top"]
    assert f"fraud 0 {(table.y == 'fraud').sum()} ok 0 {(table.y == 'ok').sum():,}" in report["scores"]
    assert report.section_ids[:2] == ["scores", "list"]


def test_report_escapes_class_names_in_tiles_tables_and_sentences(render_report, table):
    renamed_table = table[:600].replace({"y": MARKUP_CLASS_NAMES})
    evaluation = evaluate_with_small_ensembles(renamed_table)
    rules = sparkred.rules(renamed_table, label="y", threads=1)
    for report in (render_report(evaluation), render_report(rules, evaluation=evaluation)):
        assert report.tag_names.isdisjoint({"script", "img"})
        assert MARKUP_CLASS_NAMES["fraud"] in report["top"]
        assert MARKUP_CLASS_NAMES["ok"] in report["scores"]


@pytest.mark.parametrize(("class_count", "heading"), [(26, "Confusion matrix"), (60, "The most frequent errors")])
def test_report_of_rules_for_many_classes_lists_every_class(render_report, class_count, heading):
    class_indices = np.arange(20 * class_count) % class_count
    many_classes = {"x": [f"v{max(index, 1)}" for index in class_indices], "y": [f"c{n}" for n in class_indices]}
    report = render_report(sparkred.rules(many_classes, label="y", threads=1))
    assert "0% never predicted lowest training recall" in report["top"]
    assert set(many_classes["y"]) <= set(report["summary"].split())
    assert heading in report["summary"]


def test_report_of_rules_shows_suspects_first(render_report, table):
    report = render_report(sparkred.rules(table.assign(refund=table.y == "fraud"), label="y", threads=1))
    assert report.section_ids[0] == "suspects"
    assert "refund" in report["suspects"]


@pytest.mark.parametrize("path", ["release-0.2.0/results/rules.json", "format-2/rules", "format-3/rules"])
def test_report_of_rules_saved_without_metrics_derives_them_from_rule_counts(render_report, path):
    report = render_report(PROJECT_ROOT / "tests" / "fixtures" / path)
    assert "training ROC AUC" in report["top"]
    assert "Confusion matrix" in report["summary"]


def test_report_of_reduct_with_few_labels_marks_unconfirmed_columns(render_report, tmp_path):
    rng = np.random.default_rng(0)
    columns = {f"c{index}": rng.choice(list("pqrs"), 200) for index in range(12)}
    few_labels = pd.DataFrame(columns).assign(id=range(200), y=["a", "b"] * 8 + [None] * 184)
    result = sparkred.reduce(few_labels, label="y", id="id", state=tmp_path / "state", threads=1)
    assert result.unconfirmed
    report = render_report(result)
    assert f"{len(result.unconfirmed)} of them unconfirmed" in report["top"]
    assert result.started_from in report["list"]
    assert all(reason.reason in report["columns"] for reason in result.dropped.values())

    update = sparkred.update(tmp_path / "state", delete=[199])
    assert set(update.unconfirmed).isdisjoint(render_report(tmp_path / "state").chart_labels["curve"])
