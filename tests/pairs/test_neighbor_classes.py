"""Compare neighborhoods with many classes with the naive reference, and bound the work that they take."""

import logging
import random

import numpy as np
import pytest
from pairs.test_partitioning import record_calls, repartition_results  # noqa: F401
from reduction.test_methods import assert_reduce_matches_reference
from reduction.test_regions import assert_regions_match_reference

import sparkred
from sparkred import progress
from sparkred.pairs import neighbor_classes, neighbors, scan
from sparkred.preprocessing import encoder


def make_outvoted_rows(seed):
    """Return rows in groups with equal attributes, in each of which one of 70 classes has most rows."""
    rng = random.Random(seed)
    rows = []
    for _ in range(12):
        prototype = {name: rng.choice([None, 0.0, 0.5, 0.52, 0.54, 1.0, 1.02]) for name in "xy"}
        prototype |= {name: rng.choice([None, *"pqrpqr"]) for name in "ab"}
        prototype["class"] = f"k{rng.randrange(70)}"
        for _ in range(rng.randint(1, 6)):
            label = prototype["class"] if rng.random() < 0.7 else f"k{rng.randrange(70)}"
            rows.append(prototype | {"id": len(rows), "class": label})
    return rows


@pytest.mark.parametrize("layout", ["one-shard", "deduplicated", "buckets"])
def test_neighborhoods_with_many_classes_match_reference(request, monkeypatch, layout):
    monkeypatch.setattr(neighbor_classes, "MIN_SCAN_ROWS", 1)
    majority_calls = record_calls(monkeypatch, neighbor_classes.ClassScanner, "find_majorities")
    if layout == "buckets":
        request.getfixturevalue("repartition_results")
    if layout == "deduplicated":
        monkeypatch.setattr(encoder, "MIN_ROWS_TO_DEDUPLICATE", 3)
        monkeypatch.setattr(encoder, "MAX_DEDUPLICATED_FRACTION", 1.0)
    for seed in range(1 if layout == "buckets" else 6):
        rows = make_outvoted_rows(seed)
        options = {"precision": [0.4, 0.25, 0][seed % 3], "metric": ["chebyshev", "euclidean"][seed % 2], "delta": 0.05}
        assert_reduce_matches_reference(rows, options | {"method": "neighborhood"}, threads=1)
        assert_regions_match_reference(rows, options, threads=1)
    assert any(len(rows) for _, _, rows, *_ in majority_calls)


@pytest.mark.parametrize("precision", [0, 0.2])
def test_count_pass_with_300_classes_runs_few_scans(monkeypatch, precision):
    rng = np.random.default_rng(0)
    codes = rng.integers(7, size=(3, 3000))
    labels = np.where(rng.random(3000) < 0.1, rng.integers(300, size=3000), np.dot([1, 7, 49], codes) % 300)
    table = {f"a{index}": column.astype(str) for index, column in enumerate(codes)} | {"class": labels}
    scan_calls = record_calls(monkeypatch, scan.BlockScan, "accumulate_counts")
    task_calls = record_calls(monkeypatch, neighbors._NeighborCountPass, "count_slice")

    result = sparkred.reduce(table, label="class", method="neighborhood", precision=precision, threads=1)

    assert sorted(result.reduct) == ["a0", "a1", "a2"]
    assert len(scan_calls) <= 30 * len(task_calls)


def test_neighborhood_search_logs_progress_between_passes(monkeypatch, caplog):
    monkeypatch.setattr(progress, "PROGRESS_LOG_INTERVAL_SECONDS", 0)
    table = {"a": list("ppqq"), "b": list("pqpq"), "class": list("nyyn")}
    with caplog.at_level(logging.INFO, "sparkred"):
        sparkred.reduce(table, label="class", method="neighborhood", threads=1)
    assert "Searching: 4 of 4 rows are in the positive region of 2 of 2 attributes" in caplog.messages
