"""Test that a stated dependency or absence of signal is true of the whole table, and what verifying it costs."""

from itertools import pairwise

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from scipy import stats

import sparkred
from sparkred.api.loading import load_result_fields
from sparkred.engine.local import ThreadEngine
from sparkred.io.dataset import Dataset, InMemoryPartition
from sparkred.selection import association, verification
from sparkred.selection.dependencies import Dependency, FunctionCheck
from sparkred.selection.verification import ColumnDecoder, run_checks
from sparkred.state.data import index

TOO_FEW_LABELS = "too few labels to tell"


def make_table(row_count):
    """Return a random generator and a table whose label `y` depends on `x`, but not on `noise`."""
    rng = np.random.default_rng(0)
    table = pd.DataFrame({name: rng.normal(size=row_count) for name in ("x", "noise")})
    table["y"] = (table.x + rng.normal(size=row_count) > 0).astype(float)
    return rng, table


@pytest.fixture
def verification_reads(monkeypatch):
    """The sorted names of the columns that each verification task reads."""
    reads = []
    compute_records = verification._compute_partition_records

    def record_read(checks, partition):
        reads.append(sorted({name for check in checks for name in check.column_names}))
        return compute_records(checks, partition)

    monkeypatch.setattr(verification, "_compute_partition_records", record_read)
    return reads


def test_drop_reason_of_rare_significant_flag_is_not_no_signal():
    rng = np.random.default_rng(0)
    table = pd.DataFrame((rng.random((4000, 40)) < 0.02).astype("int8")).add_prefix("noise")
    table["y"] = (rng.random(4000) < 0.11).astype(int)
    table["main"] = table.y * (rng.random(4000) < 0.6)
    table["flag"] = table.index.isin(table.index[table.main == 1][:10])
    dropped = sparkred.select(table, label="y").dropped
    assert dropped.pop("flag").kind in ("outranked", "redundant")
    assert sum(drop.kind == "no signal" for drop in dropped.values()) >= 36


def test_drop_reason_of_near_copy_of_conditional_predictor_names_it_with_similarity():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"day": rng.normal(size=2000), "minutes": rng.normal(200, 50, 2000).round(1)})
    table["charge"] = (table.minutes * 0.045).round(2)
    table["y"] = table.day + (table.minutes - 200) / 500 > 1
    ((name, drop),) = sparkred.select(table, label="y").dropped.items()
    assert {name, *drop.columns} == {"minutes", "charge"}
    assert drop.kind == "redundant"
    assert "similarity 1.00" in drop.reason


@pytest.mark.parametrize(
    ("row_count", "labeled_count", "expected_kind"),
    [(100, 100, TOO_FEW_LABELS), (2000, 2000, "no signal"), (4000, 2000, "no signal"), (20_000, 2000, TOO_FEW_LABELS)],
)
def test_drop_reason_of_noise_depends_on_number_and_fraction_of_labels(row_count, labeled_count, expected_kind):
    _, table = make_table(row_count)
    table.loc[labeled_count:, "y"] = np.nan
    assert sparkred.select(table, label="y").dropped["noise"].kind == expected_kind


@pytest.mark.parametrize(("labeled_fraction", "expected_name"), [(1, "ABSENT"), (0.3, "INCONCLUSIVE")])
def test_classify_association_is_inconclusive_if_remaining_labels_could_confirm_it(labeled_fraction, expected_name):
    counts = np.array([[0, 0], [525, 475], [475, 525]])  # p = 0.025
    assert association.classify_association(counts, False, False, 30, labeled_fraction).name == expected_name


@pytest.mark.parametrize("is_regression", [False, True])
def test_drop_reason_of_weak_column_uses_labels_outside_scored_sample(is_regression):
    rng, table = make_table(60_000)
    if is_regression:
        table["y"] = table.x + rng.normal(size=60_000)
    effect = 0.03 * stats.zscore(table.y)
    table["number"] = rng.normal(size=60_000) + effect
    table["category"] = np.where(rng.normal(size=60_000) + effect > 0, "a", "b")
    table["sparse"] = np.where(rng.normal(size=60_000) + effect > 0, rng.normal(size=60_000), np.nan)
    dropped = sparkred.select(table, label="y", sample=1500, top=1).dropped
    assert dropped.pop("noise").kind == "no signal"
    assert {drop.kind for drop in dropped.values()} <= {"outranked", "redundant"}


@pytest.mark.parametrize("inactive_fraction", [0.03, 0.9])
def test_drop_reason_of_independent_columns_with_shared_zeros_is_no_dependency(inactive_fraction):
    rng = np.random.default_rng(0)
    is_active = rng.random(1500) > inactive_fraction
    table = pd.DataFrame({"balance": rng.uniform(1, 9000, 1500), "score": rng.integers(300, 850, 1500)})
    table = table.mul(is_active, axis=0)
    assert sparkred.reduce(table, unlabelled=True, keep="balance", coverage=0.3).dropped["score"].columns == []
    table["y"] = table.balance / 9000 + 0.7 * (850 - table.score) / 550 + rng.normal(0, 0.1, 1500) > 0.9
    assert sparkred.select(table, label="y", top=1, keep="balance").dropped["score"].kind == "outranked"


def test_drop_reason_in_table_of_duplicated_rows_is_no_dependency():
    _, table = make_table(500)
    assert sparkred.select(pd.concat([table, table]), label="y").dropped["noise"].columns == []


@pytest.mark.parametrize(
    "run_options", ["threads", pytest.param("spark", marks=[pytest.mark.spark, pytest.mark.long])], indirect=True
)
@pytest.mark.parametrize("use_shuffle", [False, True])
def test_drop_reasons_state_only_dependencies_that_hold_in_every_row(run_options, monkeypatch, use_shuffle):
    if use_shuffle:
        monkeypatch.setattr(verification, "TASK_RESULTS_FRACTION", 1e-4)
    rng, table = make_table(30_000)
    table["code"] = rng.integers(20, size=30_000).astype(str)
    dependents = pd.DataFrame({"falling": np.exp(-table.x), "name": "n" + table.code, "parity": table.code < "2"})
    exceptions = dependents.copy()
    exceptions.loc[17] = [dependents.falling[18], "n20", not dependents.parity[17]]
    table = pd.concat([table, dependents, exceptions.add_prefix("nearly_")], axis=1)
    dropped = sparkred.select(table, label="y", keep="x,code", top=2, sample=1500, **run_options).dropped
    dependencies = {name: drop.reason for name, drop in dropped.items() if drop.reason.startswith(("a copy", "determ"))}
    assert dependencies == {"falling": "a copy of x", "name": "a copy of code", "parity": "determined by code"}
    assert dropped["noise"].kind == "no signal"


def is_dependency_true(sources, targets, is_copy, is_numeric):
    pairs = set(zip(sources, targets, strict=True))
    if len({source for source, _ in pairs}) < len(pairs):
        return False
    if not is_copy:
        return True
    if len({target for _, target in pairs}) < len(pairs) or any(pair.count(None) == 1 for pair in pairs):
        return False
    increases = {left[1] < right[1] for left, right in pairwise(sorted(pairs - {(None, None)}))}
    return not is_numeric or len(increases) <= 1


@pytest.mark.parametrize("max_split_bytes", [100, 10**6])
def test_function_check_matches_naive_reference(monkeypatch, max_split_bytes):
    rng = np.random.default_rng(0)
    domain = [None, -np.inf, -2.5, -1.0, 0.0, 1.0, 3.0, np.inf]
    outcomes = set()
    with ThreadEngine(1) as engine:
        monkeypatch.setattr(verification, "TASK_RESULTS_FRACTION", max_split_bytes / engine.memory_bytes)
        for _ in range(40):
            mapping = np.array([0, *range(1, 8)[:: rng.choice([1, -1])]])
            swapped_indices = rng.integers(8, size=2)
            mapping[swapped_indices] = mapping[swapped_indices[::-1]] if rng.random() < 0.7 else rng.integers(8)
            source_indices = rng.integers(8, size=12)
            target_indices = np.where(rng.random(12) < 0.03, rng.integers(8, size=12), mapping[source_indices])
            columns = {"s": [domain[i] for i in source_indices], "t": [domain[i] for i in target_indices]}
            table = pa.table(columns)
            dataset = Dataset("table", table.schema, [InMemoryPartition(table.slice(row, 4)) for row in (0, 4, 8)])
            boundaries = np.array([-1 << 62, 0, 1 << 62])
            checks = [FunctionCheck(*map(ColumnDecoder, names), boundaries) for names in ("st", "ts")]
            records = dict(zip([(0, 1), (1, 0)], run_checks(checks, dataset, engine), strict=True))
            for claim in [(False, True), (True, False), (True, True)]:
                expected = is_dependency_true(columns["s"], columns["t"], *claim)
                assert Dependency(0, 1, *claim).is_satisfied_by(records) == expected, (columns, claim)
                outcomes.add((claim, expected))
    assert len(outcomes) == 6


def test_association_z_scores_match_scipy():
    counts = np.random.default_rng(0).poisson(30 + np.outer(range(6), range(3)) * 3)
    bins, classes = np.repeat(np.indices(counts.shape).reshape(2, -1), counts.ravel(), axis=1)
    p_values = {
        (False, False): stats.chi2_contingency(counts).pvalue,
        (True, False): stats.kruskal(*(bins[classes == class_id] for class_id in range(3))).pvalue,
        (True, True): stats.spearmanr(bins, classes).pvalue,
    }
    for rank_flags, p_value in p_values.items():
        assert association._compute_z_score(counts, *rank_flags, 0) == pytest.approx(stats.norm.isf(p_value), abs=0.1)


def test_verification_reads_only_columns_of_claims_that_sample_leaves_open(verification_reads):
    _, table = make_table(6000)
    assert sparkred.select(table, label="y").dropped["noise"].kind == "no signal"
    assert verification_reads == []
    assert sparkred.select(table.assign(z=2 * table.x), label="y").dropped["z"].kind == "copy"
    assert verification_reads == [["x", "z"]]


def test_small_update_qualifies_stored_claims_without_verifying(tmp_path, monkeypatch, verification_reads):
    monkeypatch.setattr(index, "MIN_INDEXED_VALUE_COUNT", 12)
    _, table = make_table(3002)
    table = table.assign(z=2 * table.x, id=table.index)
    sparkred.select(table[:3000], label="y", id="id", state=tmp_path / "state")
    verification_reads.clear()
    for row in (3000, 3001):
        sparkred.update(tmp_path / "state", add=table[row : row + 1].assign(z=0.0))
    assert load_result_fields(tmp_path / "state")["dropped"]["z"]["reason"] == "a copy of x (as of the last full scan)"
    assert verification_reads == []
