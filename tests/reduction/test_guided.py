"""Test `search="guided"`, which selects attributes from a sample of the row pairs."""

import numpy as np
import pyarrow as pa
import pytest
import reference
from hypothesis import given, settings
from hypothesis import strategies as st
from table_support import make_random_rows, to_arrow_table

import sparkred
from sparkred.pairs import counter, sampling
from sparkred.reduction.pair_coverage import compute_missed_fraction_bound


@pytest.fixture(scope="module")
def imbalanced_table():
    """6,000 rows of 24 categorical attributes. Half of the labels are missing, and 0.2% are of the rare class."""
    rng = np.random.default_rng(0)
    columns = {f"c{index}": rng.integers(3, size=6000).astype(str) for index in range(24)}
    labels = np.where(rng.random(6000) < 0.002, "rare", "usual")
    return pa.table(columns | {"class": pa.array(labels, mask=rng.random(6000) < 0.5)})


@settings(max_examples=25)
@given(st.integers(0, 10**6), st.sampled_from(["widar", "semi-d"]))
def test_guided_search_returns_exact_reduct_when_sample_misses_pairs(monkeypatch, seed, method):
    monkeypatch.setattr(sampling, "DRAW_BATCH_SIZE", 4)
    monkeypatch.setattr(sampling, "MIN_DRAWS", 4)
    rows = make_random_rows(seed)
    radii, _ = reference.compute_radii(rows)
    criterion = reference.PairCriterion(rows, radii)
    if criterion.pair_count == 0:
        return

    result = sparkred.reduce(to_arrow_table(rows), label="class", id="id", search="guided", method=method, seed=seed)

    assert reference.is_reduct(criterion, result.reduct)
    assert result.has_estimated_counts or result.pairs == criterion.pair_count
    assert result.is_estimate is False


def test_auto_search_is_guided_only_above_row_limit(imbalanced_table, monkeypatch):
    assert sparkred.reduce(imbalanced_table, label="class").search == "exact"

    monkeypatch.setattr("sparkred.options.model.MAX_EXACT_SEARCH_ROWS", imbalanced_table.num_rows - 1)
    result = sparkred.reduce(imbalanced_table, label="class")

    assert result.search == "guided"
    assert result.steps[0].estimated is True
    assert result.estimated == ["steps", "suspects", "dropped"]


@pytest.mark.parametrize("coverage", [0.9, 0.999])
def test_guided_coverage_bound_holds_for_each_pair_type(imbalanced_table, coverage):
    options = {"label": "class", "coverage": coverage}
    guided_result = sparkred.reduce(imbalanced_table, search="guided", **options)
    assert guided_result.is_estimate
    assert "estimate" in guided_result.stopped

    reduct = guided_result.reduct
    exact_result = sparkred.reduce(imbalanced_table, search="exact", keep=reduct, **options)
    assert not exact_result.steps
    for pair_type, estimate in guided_result.kinds.items():
        assert coverage <= estimate.coverage_bound <= exact_result.kinds[pair_type].coverage

    guided_verification = sparkred.verify(imbalanced_table, attributes=reduct, search="guided", **options)
    assert guided_verification.is_reduct is True
    assert guided_verification.is_estimate is True
    assert not sparkred.verify(imbalanced_table, attributes=reduct, search="exact", **options).is_estimate


def test_guided_search_counts_exactly_when_max_sample_cannot_prove_coverage(imbalanced_table, monkeypatch):
    monkeypatch.setattr(sampling, "MAX_DRAWS", 4096)
    options = {"label": "class", "coverage": 0.99999, "search": "guided"}
    result = sparkred.reduce(imbalanced_table, **options)
    assert not result.is_estimate
    assert sparkred.verify(imbalanced_table, attributes=result.reduct, **options).is_reduct


def test_missed_fraction_bound_is_tight_and_rarely_below_true_fraction():
    """Simulate 3,000 samples of 2,000 pairs each, with a true missed fraction of 0.01."""
    missed_counts = np.random.default_rng(0).binomial(2000, 0.01, size=3000).tolist()
    bounds_by_count = {count: compute_missed_fraction_bound(count, 2000, 0, 1) for count in set(missed_counts)}
    failure_rate = np.mean([bounds_by_count[count] < 0.01 for count in missed_counts])
    assert failure_rate <= 0.001
    assert bounds_by_count[20] < 0.025


def test_guided_update_samples_live_rows_like_new_reduce(imbalanced_table, tmp_path):
    state_path = tmp_path / "state"
    table = imbalanced_table.append_column("id", pa.array(np.arange(imbalanced_table.num_rows)))
    # This row has categories that no other row has. After its deletion, they must not affect the sample.
    extra_row = table[:1].to_pylist()[0] | {"id": -1, "c0": "!", "c1": "!"}
    extended_table = pa.concat_tables([table, pa.Table.from_pylist([extra_row], table.schema)])
    options = {"label": "class", "id": "id", "method": "widar", "search": "guided", "coverage": 0.99}
    sparkred.reduce(extended_table, state=state_path, **options)

    update_result = sparkred.update(state_path, delete=[-1])

    stored_result = sparkred.history(state_path).summary["result"]
    assert stored_result["search"] == "guided"
    assert update_result.is_estimate is True
    assert stored_result["kinds"] == sparkred.reduce(table, keep=update_result.reduct, **options).to_dict()["kinds"]
    assert not sparkred.update(state_path, delete=[0], search="exact").is_estimate


def test_guided_search_skips_witness_search_for_kept_duplicate_column(imbalanced_table, monkeypatch):
    """A duplicate column has no witness, so a search for one would scan all pairs."""
    searched_attributes = []
    search_witnesses = counter.search_witnesses

    def record_search(planner, selected_attributes, target_attributes):
        searched_attributes.append(target_attributes[0])
        return search_witnesses(planner, selected_attributes, target_attributes)

    monkeypatch.setattr(counter, "search_witnesses", record_search)
    table = imbalanced_table.append_column("a", imbalanced_table["c0"])

    result = sparkred.reduce(table, label="class", method="widar", search="guided", coverage=0.99, keep="a,c0")

    assert set(result.witnesses) == set(result.reduct[2:])
    assert min(searched_attributes) > 1  # "a" and "c0" have the indices 0 and 1.
