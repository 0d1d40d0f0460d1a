"""`select` screens the columns of a very wide table. The limits are lowered, so that small tables are screened."""

import pickle

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import sparkred
from sparkred import InputError
from sparkred.preprocessing import limits
from sparkred.selection import screening
from sparkred.sklearn import ReductSelector

ROW_COUNT = 600
NAMES = tuple(f"x{index}" for index in range(300))
PLANTED = {"x7", "x120", "x299"}
SURVIVOR_COUNT = 16


@pytest.fixture(autouse=True)
def low_limits(monkeypatch):
    monkeypatch.setattr(limits, "MAX_COLUMNS", 100)
    monkeypatch.setattr(limits, "MAX_SCREENED_COLUMNS", 400)
    monkeypatch.setattr(screening, "MIN_SURVIVOR_COUNT", SURVIVOR_COUNT)
    monkeypatch.setattr(screening, "ASSUMED_TOP", 1)


def make_planted_rows(seed=0):
    """Return features with 6% nonzeros, and a numeric label that depends on the nonzeros of `PLANTED`."""
    rng = np.random.default_rng(seed)
    features = rng.lognormal(size=(ROW_COUNT, len(NAMES))) * (rng.random((ROW_COUNT, len(NAMES))) < 0.06)
    return features, (features[:, [7, 120, 299]] > 0) @ [4, 4, 4] + rng.normal(size=ROW_COUNT)


def select_sparse(features, labels, names=NAMES, other_columns=None, **options):
    data = {names: sparse.csr_array(features), "y": labels} | (other_columns or {})
    return sparkred.select(data, label="y", **{"threads": 1} | options)


@pytest.mark.parametrize("label_type", ["numeric", "class", "partly unlabeled"])
def test_select_on_wide_matrix_finds_planted_columns(label_type):
    features, labels = make_planted_rows()
    if label_type != "numeric":
        labels = np.where(labels > 2, "yes", "no").astype(object)
    if label_type == "partly unlabeled":
        labels[::4] = None
    result = select_sparse(features, labels)
    assert set(result.selected) == PLANTED
    assert len(result.attributes) == SURVIVOR_COUNT


def test_select_reports_each_unselected_column_without_claiming_no_signal():
    features, labels = make_planted_rows()
    features[:, 0] = 0
    result = select_sparse(features, labels, keep=["x1"])
    assert result.selected[0] == "x1"
    assert result.dropped.keys() == set(NAMES) - set(result.selected)
    assert result.dropped["x0"].kind == "constant"
    assert {result.dropped[name].kind for name in result.left_out if name != "x0"} == {"screened out"}
    assert "no signal" not in {drop.kind for drop in result.dropped.values()}
    assert f"Screening excluded {len(result.left_out) - 1} more columns" in str(result)


def test_select_screens_dense_and_permuted_tables_to_same_result():
    features, labels = make_planted_rows()
    features[::9, 5:9] = np.nan
    expected = select_sparse(features, labels, top=4)
    frame = pd.DataFrame(features, columns=NAMES).assign(y=labels)
    shuffled_frame = frame.sample(frac=1, random_state=0).sample(frac=1, axis="columns", random_state=0)
    result = sparkred.select(shuffled_frame, label="y", top=4, threads=2)
    assert (result.steps, result.dropped) == (expected.steps, expected.dropped)


@pytest.mark.parametrize("has_duplicates", [False, True])
def test_select_on_wide_noise_finds_no_significant_column(has_duplicates):
    features, _ = make_planted_rows(1)
    rng = np.random.default_rng(1)
    rows = rng.integers(ROW_COUNT, size=4 * ROW_COUNT) if has_duplicates else np.arange(ROW_COUNT)
    result = select_sparse(features[rows], rng.integers(2, size=ROW_COUNT)[rows])
    assert result.selected == []
    assert result.scored_rows == len(set(rows))


def test_select_finds_weak_predictor_beside_many_copies_of_strong_one():
    features, labels = make_planted_rows()
    features[:, 10:100] = features[:, [7]]
    assert set(select_sparse(features, labels + 4 * (features[:, 7] > 0)).selected) == {"x10", "x120", "x299"}


def test_select_screens_text_columns_and_ignores_rows_of_weight_zero():
    features, labels = make_planted_rows()
    is_counted = np.arange(ROW_COUNT) < 100
    sides = np.resize(["left", "right", None], ROW_COUNT)
    labels = np.where(is_counted, sides == "left", labels > 2)
    result = select_sparse(features, labels, other_columns={"side": sides, "w": is_counted}, weight="w")
    assert result.selected == ["side"]


def test_select_with_budget_screens_out_unaffordable_columns():
    result = select_sparse(*make_planted_rows(), costs={"x7": 9, "*": 1}, budget=2)
    assert set(result.selected) == PLANTED - {"x7"}
    assert (result.cost, result.dropped["x7"].kind) == (2, "cost")


@pytest.mark.parametrize(("label", "message"), [(1, "one class only"), (np.nan, "no value in any row")])
def test_select_on_wide_matrix_rejects_degenerate_label(label, message):
    with pytest.raises(InputError, match=message):
        select_sparse(make_planted_rows()[0], np.full(ROW_COUNT, label))


def test_partial_fit_on_wide_matrix_keeps_rows_sparse_and_screens_again():
    selector = ReductSelector("select", threads=1)
    features, labels = make_planted_rows()
    selector.partial_fit(sparse.csr_array(features[:300]), np.random.default_rng(0).normal(size=300) / 10)
    assert selector.selected_ == []
    selector.partial_fit(sparse.csr_array(features), labels)
    assert set(selector.selected_) == PLANTED
    assert len(pickle.dumps(selector)) < features.nbytes / 2


def test_commands_reject_table_above_their_column_limit(tmp_path):
    data = {"c": sparse.eye_array(101), "y": np.arange(101) % 2, "id": np.arange(101)}
    message = "columns, and the limit is 100, or 400 in `select`"
    with pytest.raises(InputError, match=message):
        sparkred.reduce(data, label="y", id="id")
    with pytest.raises(InputError, match=message):
        sparkred.select(data, label="y", id="id", state=tmp_path / "state")
    with pytest.raises(InputError, match=message):
        sparkred.select(sparse.eye_array(402), label="last")


def test_select_below_column_limit_screens_only_large_sparse_table(monkeypatch):
    monkeypatch.setattr(screening, "MAX_UNSCREENED_SPARSE_COLUMNS", 20)
    monkeypatch.setattr(screening, "MAX_UNSCREENED_SPARSE_VALUES", 3000)
    features, labels = make_planted_rows()
    assert select_sparse(features[:101, :30], labels[:101], NAMES[:30]).left_out
    assert not select_sparse(features[:100, :30], labels[:100], NAMES[:30]).left_out
    assert not sparkred.select(np.column_stack([features[:101, :30], labels[:101]]), label="last").left_out


def test_select_rejects_wide_table_whose_entries_exceed_memory(monkeypatch):
    monkeypatch.setattr(screening, "SHARDS_FRACTION", 1e-6)
    with pytest.raises(InputError, match="of the 300 columns fit in memory for screening"):
        select_sparse(*make_planted_rows())
