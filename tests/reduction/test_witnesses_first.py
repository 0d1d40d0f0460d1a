"""Test guided proofs that need no pass over all pairs, and the states whose pair counts are therefore estimates."""

import numpy as np
import pyarrow as pa
import pytest
import reference
from hypothesis import given, settings
from hypothesis import strategies as st
from table_support import make_random_rows, to_arrow_table

import sparkred
from sparkred.pairs import planner, sampling
from sparkred.reduction import pair_states

OPTIONS = {"label": "class", "id": "id", "method": "widar"}
CORE_COLUMNS = list("abcdef")


def make_core_table(row_count, first_id=0):
    """Return independent numeric columns, which are all in the core, and a copy of two of them in other units."""
    rng = np.random.default_rng(first_id)
    columns = dict(zip(CORE_COLUMNS, rng.normal(size=(len(CORE_COLUMNS), row_count)), strict=True))
    labels = pa.array(rng.choice(["x", "y", "z"], row_count, p=[0.8, 0.15, 0.05]), mask=rng.random(row_count) < 0.5)
    copies = {"same_a": columns["a"], "scaled_b": -4 * columns["b"]}
    return pa.table(columns | copies | {"class": labels, "id": first_id + np.arange(row_count)})


@pytest.fixture
def small_sample(monkeypatch):
    monkeypatch.setattr(sampling, "MIN_DRAWS", 4096)


def test_guided_reduce_and_verify_prove_core_and_copies_without_scanning_pairs(small_sample, monkeypatch):
    table = make_core_table(3000)
    exact_result = sparkred.reduce(table, search="exact", **OPTIONS)
    monkeypatch.delattr(planner.PairTask, "iter_scans")

    result = sparkred.reduce(table, search="guided", **OPTIONS)
    verification = sparkred.verify(table, attributes=[*CORE_COLUMNS, "scaled_b"], search="guided", **OPTIONS)

    assert sorted(result.reduct) == sorted(result.witnesses) == CORE_COLUMNS
    assert not result.is_estimate
    assert result.estimated[:3] == ["pairs", "kinds", "conflicting_pairs"]
    assert not exact_result.has_estimated_counts
    assert result.pairs == pytest.approx(exact_result.pairs, rel=0.03)
    assert result.conflicting_pairs == pytest.approx(exact_result.conflicting_pairs, rel=0.1)
    assert (verification.covers, verification.redundant, verification.is_estimate) == (True, ["b", "scaled_b"], False)


def test_guided_reduce_selects_copy_that_differs_in_one_unsampled_row(monkeypatch):
    monkeypatch.setattr(sampling, "DRAW_BATCH_SIZE", 64)
    monkeypatch.setattr(sampling, "MIN_DRAWS", 64)
    columns = make_core_table(3000).select([*CORE_COLUMNS, "same_a"]).to_pydict()
    columns["same_a"][0] += 1

    result = sparkred.reduce(columns, unlabelled=True, search="guided")

    assert "same_a" in result.reduct
    assert not result.has_estimated_counts


@pytest.mark.parametrize("batch_row_count", [20, 1500], ids=["small batch", "large batch"])
def test_update_keeps_counts_estimated_until_exact_search_is_requested(small_sample, tmp_path, batch_row_count):
    table = make_core_table(3000)
    batch = make_core_table(batch_row_count, first_id=3000)
    sparkred.reduce(table, search="guided", state=tmp_path / "guided", **OPTIONS)
    sparkred.reduce(table, search="exact", state=tmp_path / "exact", **OPTIONS)

    def update_and_load_result(name, **options):
        sparkred.update(tmp_path / name, **options)
        return sparkred.history(tmp_path / name).summary["result"]

    result = update_and_load_result("guided", add=batch, delete=range(10))
    exact_result = update_and_load_result("exact", add=batch, delete=range(10))
    assert "pairs" in result["estimated"]
    assert result["pairs"] == pytest.approx(exact_result["pairs"], rel=0.03)

    result = update_and_load_result("guided", delete=[10], search="exact")
    exact_result = update_and_load_result("exact", delete=[10])
    assert "pairs" not in result["estimated"]
    assert result["kinds"] == exact_result["kinds"]


@settings(max_examples=8)
@given(st.integers(0, 10**6), st.sampled_from([0, 100]))
def test_updates_of_guided_state_match_reference(monkeypatch, tmp_path_factory, seed, small_batch_row_count):
    monkeypatch.setattr(sampling, "DRAW_BATCH_SIZE", 8)
    monkeypatch.setattr(sampling, "MIN_DRAWS", 16)
    monkeypatch.setattr(pair_states, "SMALL_BATCH_ROW_COUNT", small_batch_row_count)
    all_rows = make_random_rows(seed, rows=40, columns=1 + seed % 3)
    rows = all_rows[:20]
    radii, _ = reference.compute_radii(rows)
    has_final_types = all(
        (radius is None) == (reference.compute_radii(all_rows)[0].get(name, 0) is None)
        for name, radius in radii.items()
    )
    if not has_final_types or not reference.PairCriterion(rows, radii).pair_count:
        return
    state_path = tmp_path_factory.mktemp("state")
    reduct = sparkred.reduce(to_arrow_table(rows), search="guided", state=state_path, **OPTIONS).reduct

    for deleted_count, added_rows in [(2, all_rows[20:22]), (6, all_rows[22:]), (30, [])]:
        deleted_ids = [row["id"] for row in rows[:deleted_count]]
        retained_rows = rows[deleted_count:]
        rows = retained_rows + added_rows
        batch = to_arrow_table(added_rows) if added_rows else None
        result = sparkred.update(state_path, batch, deleted_ids, force=True)
        stored_result = sparkred.history(state_path).summary["result"]

        reduct = reference.update_reduct(reduct, retained_rows, rows, radii)
        pair_count = reference.PairCriterion(rows, radii).pair_count
        assert result.reduct == reduct
        assert bool(stored_result["pairs"]) == bool(pair_count)
        assert "pairs" in stored_result["estimated"] or stored_result["pairs"] == pair_count
        assert not any(info["missed"] for info in stored_result["kinds"].values())
