"""Test the guided proof of a table that has a pool and is not encoded, with tiny pools, partitions and buckets."""

import random

import numpy as np
import pyarrow as pa
import pytest
import reference
from pairs.test_invariance import reduce_to_comparable_dict
from pairs.test_partitioning import record_calls
from table_support import make_random_rows, to_arrow_table

import sparkred
from sparkred.io import dataset
from sparkred.pairs import planner, projection, sampling
from sparkred.preprocessing import encoder, pool
from sparkred.reduction import criteria

EXAMPLE_COUNT = 10
OPTIONS = {"label": "class", "id": "id", "search": "guided", "threads": 1}


@pytest.fixture
def tiny_pool(monkeypatch):
    """Give every table a pool of about a quarter of its rows, and a sample of a few pairs."""
    for name in ("MAX_ROWS_WITHOUT_POOL", "MIN_LABELED_ROWS", "MIN_UNLABELED_ROWS", "QUOTA_MARGIN_SIGMAS"):
        monkeypatch.setattr(pool, name, 1)
    monkeypatch.setattr(sampling, "DRAW_BATCH_SIZE", 2)
    monkeypatch.setattr(sampling, "MIN_DRAWS", 2)
    monkeypatch.setattr(sampling, "MAX_PAIRING_ROTATIONS", 2)


def force_tiny_buckets(monkeypatch, bucket_rows):
    """Make the search project its table however little that saves, and shuffle it into buckets of `bucket_rows`."""
    monkeypatch.setattr(dataset, "MAX_VALUES_PER_PARTITION", 20 * bucket_rows)
    monkeypatch.setattr(projection, "MIN_TASKS_PER_CORE", 1)
    monkeypatch.setattr(planner, "REPARTITION_COST_PER_ROW", 0)
    monkeypatch.setattr(projection, "MIN_BUCKET_ROWS", bucket_rows)
    monkeypatch.setattr(projection, "MAX_PROJECTED_FRACTION", 1)
    monkeypatch.setattr(projection, "MAX_EXTRA_ATTRIBUTES", 1)


@pytest.mark.parametrize("max_pair_count", [10**4, 30], ids=["all pairs fit", "pairs overflow"])
def test_guided_reduce_and_verify_match_reference_after_sampled_steps(tiny_pool, monkeypatch, max_pair_count):
    force_tiny_buckets(monkeypatch, bucket_rows=12)
    monkeypatch.setattr(criteria, "_get_useful_pool", lambda sample: sample.table.pool)
    monkeypatch.setattr(projection, "compute_max_pair_count", lambda *_: max_pair_count)
    monkeypatch.setattr(projection, "WITNESSES_PER_ATTRIBUTE", 1)
    monkeypatch.setattr(projection, "MAX_WITNESS_CANDIDATES", 1)
    monkeypatch.setattr(projection.ProjectedPairCounter, "_can_fetch_remaining_pairs", lambda *_: True)
    witness_searches = record_calls(monkeypatch, projection._Projection, "search_witnesses")
    for seed in range(EXAMPLE_COUNT):
        rng = random.Random(seed)
        rows = make_random_rows(seed, rows=50, columns=9, classes=rng.choice([2, 3]))
        options = OPTIONS | {"method": rng.choice(["widar", "semi-d"]), "delta": rng.choice([0.05, 0.3])}
        radii, _ = reference.compute_radii(rows, **options)
        criterion = reference.PairCriterion(rows, radii, **options)

        result = sparkred.reduce(to_arrow_table(rows), **options)

        sampled_picks = [step.attribute for step in result.steps if step.estimated]
        selected, exact_steps = reference.select_forward(criterion, sampled_picks)
        assert [(step.attribute, step.gain) for step in result.steps if not step.estimated] == exact_steps, seed
        assert result.reduct == reference.prune_attributes(criterion, selected), seed
        assert result.has_estimated_counts or result.pairs == criterion.pair_count
        for name in result.reduct:
            first_row, second_row = (rows[row_id] for row_id in result.witnesses[name].rows)
            assert reference.compute_signature(first_row, second_row, radii) & set(result.reduct) == {name}

        attributes = rng.sample(list(radii), max(1, len(radii) - 2))
        verification = sparkred.verify(to_arrow_table(rows), attributes=attributes, **options)

        missed_counts = [sum(map(len, criterion.find_undiscerned(subset))) for subset in list_subsets(attributes)]
        assert verification.missed_pairs == missed_counts[0], seed
        assert verification.redundant == [
            name for name, count in zip(attributes, missed_counts[1:], strict=True) if count == missed_counts[0]
        ], seed
    assert witness_searches


def list_subsets(attributes):
    """Return `attributes`, followed by `attributes` without each of its members."""
    return [attributes, *(reference.remove_attribute(attributes, name) for name in attributes)]


@pytest.fixture(scope="module")
def mixed_table():
    """3,000 rows of 16 categorical and 16 numeric attributes. 5% of the values and half of the labels are missing."""
    rng = np.random.default_rng(0)
    columns = {f"c{index}": rng.integers(2 + index // 2, size=3000).astype(str) for index in range(16)}
    columns |= {f"n{index}": rng.normal(size=3000) for index in range(16)}
    columns = {name: pa.array(values, mask=rng.random(3000) < 0.05) for name, values in columns.items()}
    labels = pa.array(rng.choice(["x", "y"], 3000), mask=rng.random(3000) < 0.5)
    return pa.table(columns | {"class": labels})


def test_guided_reduce_with_pool_is_invariant_to_row_order_partitions_and_projection(
    tiny_pool, mixed_table, monkeypatch
):
    options = {"search": "guided", "method": "widar"}
    expected = reduce_to_comparable_dict(mixed_table, **options, threads=1)
    rng = np.random.default_rng(0)
    shuffled_table = mixed_table.take(rng.permutation(3000)).select(rng.permutation(33).tolist())
    force_tiny_buckets(monkeypatch, bucket_rows=500)
    assert reduce_to_comparable_dict(shuffled_table, **options, threads=3) == expected
    monkeypatch.setattr(projection, "MAX_PROJECTED_FRACTION", 0)
    assert reduce_to_comparable_dict(shuffled_table, **options, threads=2) == expected


@pytest.fixture
def large_pool(monkeypatch):
    """Give `mixed_table` a pool that has enough rows for the predictors and the diagnostics, and guide its search."""
    monkeypatch.setattr("sparkred.options.model.MAX_EXACT_SEARCH_ROWS", 0)
    monkeypatch.setattr("sparkred.reduction.search.MAX_ROWS_WITHOUT_POOL", 0)
    monkeypatch.setattr(pool, "MAX_ROWS_WITHOUT_POOL", 0)
    monkeypatch.setattr(pool, "MIN_LABELED_ROWS", 700)
    monkeypatch.setattr(pool, "MIN_UNLABELED_ROWS", 700)
    monkeypatch.setattr(sampling, "MIN_DRAWS", 4096)
    monkeypatch.setattr("sparkred.selection.diagnostics.MAX_SAMPLE_ROWS", 500)
    monkeypatch.setattr("sparkred.selection.predictors.MAX_SAMPLE_ROWS", 500)


@pytest.mark.parametrize(
    ("command", "options"),
    [
        (sparkred.reduce, {"label": "class"}),
        (sparkred.select, {"label": "class"}),
        (sparkred.select, {"label": "n0", "group": "c15"}),
    ],
    ids=["reduce", "select", "select for regression"],
)
def test_command_with_pool_never_encodes_all_rows_and_columns(large_pool, mixed_table, monkeypatch, command, options):
    encodings = record_calls(monkeypatch, encoder, "_encode_shards")

    attribute_count = len(command(mixed_table, **options).attributes)

    shapes = [(rows.row_count, len(profile.attributes)) for rows, profile, _, _ in encodings]
    assert shapes
    assert (3000, attribute_count) not in shapes


def test_verify_with_pool_rejects_table_without_pairs(large_pool, mixed_table):
    table = mixed_table.drop_columns("class").append_column("class", pa.repeat("x", 3000))
    with pytest.raises(sparkred.InputError, match="one class only"):
        sparkred.verify(table, label="class", attributes="c?,c1?")


def test_state_from_pool_stores_witnesses_that_spare_update_a_search(large_pool, mixed_table, monkeypatch, tmp_path):
    table = mixed_table.append_column("id", pa.array(np.arange(3000)))
    result = sparkred.reduce(table, label="class", id="id", method="widar", state=tmp_path)
    monkeypatch.delattr("sparkred.pairs.counter.search_witnesses")

    duplicate_row = table.slice(0, 1).set_column(table.num_columns - 1, "id", [[3000]])

    assert sparkred.update(tmp_path, add=duplicate_row).reduct == result.reduct


@pytest.mark.spark
@pytest.mark.long
def test_reduce_on_dataframe_without_shared_directory_needs_at_most_twelve_jobs(
    large_pool, mixed_table, isolated_spark, monkeypatch
):
    if ".connect." in type(isolated_spark).__module__:
        pytest.skip("Spark Connect does not report its jobs")
    table = mixed_table.append_column("id", pa.array(np.arange(3000)))
    monkeypatch.setattr(projection, "MIN_BUCKET_ROWS", 600)
    expected = reduce_to_comparable_dict(table, id="id")
    frame = isolated_spark.createDataFrame(table)
    context = isolated_spark.sparkContext

    context.setJobGroup("guided proof", "")
    try:
        result = reduce_to_comparable_dict(frame, id="id")
    finally:
        context.setLocalProperty("spark.jobGroup.id", None)

    assert result == expected
    assert 0 < len(context.statusTracker().getJobIdsForGroup("guided proof")) <= 12


def test_sample_represents_heavily_duplicated_row_although_pool_takes_all_copies_or_none(tiny_pool, monkeypatch):
    monkeypatch.setattr(sampling, "MIN_DRAWS", 4096)
    monkeypatch.setattr(sampling, "DRAW_BATCH_SIZE", 4096)
    values = np.random.default_rng(0).normal(size=(2, 4000))
    values[:, :2000] = 0
    options = {"unlabelled": True, "delta": 0.01}

    result = sparkred.reduce({"a": values[0], "b": values[1]}, search="guided", **options)

    exact_result = sparkred.reduce({"a": values[0], "b": values[1]}, search="exact", **options)
    assert result.has_estimated_counts
    assert result.pairs == pytest.approx(exact_result.pairs, rel=0.03)
