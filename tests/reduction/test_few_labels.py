"""Test the informed method when the labels are too few to confirm the columns that predict them."""

import json

import numpy as np
import pandas as pd
import pytest
from table_support import PROJECT_ROOT

import sparkred
from sparkred.sklearn import ReductSelector
from sparkred.state.data import index

OPTIONS = {"label": "class", "id": "id", "threads": 1}
CAUSES = {"at_fault", "covered"}


def make_claims(seed, row_count=4000, noise_column_count=20):
    """Return claims of which 5% are fraud. Fraud requires both `CAUSES`, which discern fewer pairs than the noise."""
    rng = np.random.default_rng(seed)
    claims = pd.DataFrame(rng.integers(7, size=(row_count, noise_column_count)).astype(str)).add_prefix("noise")
    claims["at_fault"] = rng.random(row_count) < 0.73
    claims["covered"] = rng.random(row_count) < 0.67
    claims["class"] = np.where(claims["at_fault"] & claims["covered"] & (rng.random(row_count) < 0.11), "fraud", "ok")
    claims["id"] = np.arange(row_count)
    return claims


def hide_labels(claims, labeled_count=400):
    return claims.assign(**{"class": claims["class"].where(claims["id"] < labeled_count)})


@pytest.fixture(scope="module")
def claims():
    return make_claims(0)


@pytest.fixture(scope="module")
def result(claims):
    return sparkred.reduce(hide_labels(claims), **OPTIONS)


@pytest.mark.parametrize("seed", range(4))
def test_reduce_with_few_labels_keeps_causes_that_widar_drops(seed):
    table = hide_labels(make_claims(seed), 500)
    result = sparkred.reduce(table, **OPTIONS)
    assert CAUSES.issubset(result.reduct)
    assert CAUSES.issubset(result.predictors + result.unconfirmed)
    assert not CAUSES.issubset(sparkred.reduce(table, method="widar", **OPTIONS).reduct)


def test_reduce_with_few_labels_equals_widar_with_unconfirmed_columns_kept(claims, result):
    assert result.predictors == []
    assert 1 <= len(result.unconfirmed) <= 4
    widar_result = sparkred.reduce(hide_labels(claims), method="widar", keep=result.unconfirmed, **OPTIONS)
    assert result.reduct == widar_result.reduct
    assert widar_result.unconfirmed == []
    assert widar_result.started_from == "The search starts from the attributes in --keep."


def test_reduce_output_lists_unconfirmed_columns_without_calling_them_predictors(result):
    text = str(result)
    assert "which the labels are too few to confirm" in text
    assert f"These attributes are unconfirmed: {', '.join(result.unconfirmed)}." in text
    assert "predict the label" not in text
    assert {result.reasons[name] for name in result.unconfirmed} == {
        "ranks high, but the labels are too few to confirm it"
    }
    fields = json.loads(result.to_json())
    assert fields["unconfirmed"] == result.unconfirmed
    assert "too few to confirm" in fields["started_from"]


def test_reduce_to_pandas_has_every_reduct_column_with_its_source(claims):
    table = hide_labels(claims, 1500)
    result = sparkred.reduce(table, keep="noise7", **OPTIONS)
    frame = result.to_pandas()

    assert frame.loc[frame["in_reduct"], "attribute"].tolist() == result.reduct
    assert frame.groupby("source")["attribute"].agg(list).to_dict() == {
        "initial": ["noise7"],
        "predictor": result.predictors,
        "unconfirmed": result.unconfirmed,
        "step": [step.attribute for step in result.steps],
    }
    assert frame.set_index("attribute")["reason"].dropna().to_dict() == result.reasons


@pytest.mark.parametrize(
    ("labels", "expected_reason"),
    [
        ([None] * 2000, "No row is labeled"),
        (["a"] * 50 + [None] * 1950, "The labeled rows have only one class or one group"),
        (["a", "a", "b"] + [None] * 1997, "The labels are too few to confirm any attribute"),
        (["a", "b"] * 1000, "No attribute predicts the label better than chance"),
    ],
    ids=["no-labels", "one-class", "three-labels", "enough-labels"],
)
def test_reduce_without_starting_columns_reports_widar_answer_with_reason(claims, labels, expected_reason):
    table = claims[:2000].assign(**{"class": pd.Series(labels, dtype="string")})
    result = sparkred.reduce(table, **OPTIONS)
    assert result.reduct == sparkred.reduce(table, method="widar", **OPTIONS).reduct
    assert result.started_from.endswith(f"{expected_reason}, so this is WIDAR's answer.")
    assert "WIDAR's answer" in str(result)


def test_reduce_on_worked_example_has_no_unconfirmed_column():
    result = sparkred.reduce(PROJECT_ROOT / "examples" / "widar.csv", scaling="none", delta=0.1, **OPTIONS)
    assert result.reduct == ["c1", "c4"]
    assert result.unconfirmed == []


def test_reduce_on_table_of_textbook_size_has_no_unconfirmed_column(claims):
    result = sparkred.reduce(claims[:20].assign(**{"class": ["a", "b"] * 10}), **OPTIONS)
    assert result.predictors == result.unconfirmed == []


def test_reduce_on_fully_labeled_table_keeps_unconfirmed_columns_only_without_predictors(claims):
    small_result = sparkred.reduce(claims[:400], **OPTIONS)
    assert small_result.predictors == []
    assert small_result.unconfirmed
    larger_result = sparkred.reduce(claims[:1500], **OPTIONS)
    assert set(larger_result.predictors) == CAUSES
    assert larger_result.unconfirmed == []


def test_unconfirmed_columns_are_invariant_to_row_and_column_order(claims, result):
    assert sparkred.reduce(hide_labels(claims).iloc[::-1, ::-1], **OPTIONS).unconfirmed == result.unconfirmed


def test_verify_treats_unconfirmed_columns_as_neither_required_nor_redundant(claims, result):
    table = hide_labels(claims)
    widar_reduct = sparkred.reduce(table, method="widar", **OPTIONS).reduct
    assert sparkred.verify(table, attributes=widar_reduct, **OPTIONS).is_reduct
    assert sparkred.verify(table, attributes=result.reduct, **OPTIONS).is_reduct
    all_names = [attribute.name for attribute in result.attributes]
    redundant_names = sparkred.verify(table, attributes=all_names, **OPTIONS).redundant
    assert set(all_names) - set(redundant_names) == set(result.unconfirmed)


def test_update_with_late_labels_confirms_causes_and_releases_noise(tmp_path):
    claims = make_claims(0, row_count=6000)
    initial_result = sparkred.reduce(hide_labels(claims), state=tmp_path, **OPTIONS)

    result = sparkred.update(tmp_path, claims, threads=1)

    assert set(result.predictors) == CAUSES
    assert result.unconfirmed == []
    assert result.started_from == "The search starts from the previous reduct and from the predictors."
    released_names = set(initial_result.unconfirmed) & set(result.removed)
    assert {change.reason for change in result.reasons if change.attribute in released_names} == {
        "it was unconfirmed, and the current labels do not support it"
    }
    assert sparkred.verify(claims, attributes=result.reduct, **OPTIONS).is_reduct


def test_update_of_unlabeled_rows_keeps_unconfirmed_columns(tmp_path, claims, result):
    table = hide_labels(claims)
    sparkred.reduce(table[:2000], state=tmp_path, **OPTIONS)
    assert sparkred.update(tmp_path, table[2000:], threads=1).unconfirmed == result.unconfirmed


def test_update_keeps_unconfirmed_column_that_a_few_new_labels_outrank_narrowly(tmp_path, claims, result):
    sparkred.reduce(hide_labels(claims), state=tmp_path, **OPTIONS)
    assert set(sparkred.reduce(hide_labels(claims, 440), **OPTIONS).unconfirmed) != set(result.unconfirmed)
    updated_result = sparkred.update(tmp_path, claims[400:440], threads=1)
    assert {*updated_result.predictors, *updated_result.unconfirmed} == set(result.unconfirmed)


def test_small_update_uses_index_until_labels_of_rare_class_arrive(tmp_path, monkeypatch, claims):
    monkeypatch.setattr(index, "MIN_INDEXED_VALUE_COUNT", 60)
    table = hide_labels(claims)
    initial_result = sparkred.reduce(table, state=tmp_path, **OPTIONS)

    duplicate_result = sparkred.update(tmp_path, table[-1:].assign(id=len(table)), threads=1)
    assert "attributes" in duplicate_result.estimated  # only an update without a scan estimates this field
    assert duplicate_result.unconfirmed == initial_result.unconfirmed

    late_frauds = claims[table["class"].isna() & (claims["class"] == "fraud")][:40]
    assert set(sparkred.update(tmp_path, late_frauds, threads=1).predictors) == CAUSES


def test_partial_fit_confirms_unconfirmed_columns_as_labels_arrive(claims):
    features = claims.drop(columns=["id", "class"])
    selector = ReductSelector().partial_fit(features[:1000], hide_labels(claims)["class"][:1000])
    assert selector.result_.predictors == []
    assert CAUSES & set(selector.result_.unconfirmed)
    selector.partial_fit(features[1000:], claims["class"][1000:])
    assert set(selector.result_.predictors) == CAUSES


def test_select_with_few_labels_says_that_they_are_too_few(claims):
    assert "too few" in sparkred.select(hide_labels(claims), **OPTIONS).stopped
