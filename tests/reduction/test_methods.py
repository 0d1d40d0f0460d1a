"""Compare every reduct method with the naive reference implementation."""

import math
import random

import pytest
import reference
from hypothesis import given, settings
from hypothesis import strategies as st
from table_support import EXAMPLES_DIRECTORY, make_random_rows, to_arrow_table

import sparkred

SEEDS = st.integers(0, 10**6)
RADIUS_OPTIONS = st.sampled_from(
    [
        {},
        {"scaling": "minmax"},
        {"scaling": "standard"},
        {"scaling": "none", "delta": 0.1},
        {"delta": 0},
        {"lambda_": 3},
    ]
)
PAIR_METHOD_OPTIONS = st.fixed_dictionaries(
    {"method": st.sampled_from(["widar", "semi-d"]), "coverage": st.sampled_from([1, 1, 0.99, 0.9, 0.7])}
)
NEIGHBORHOOD_OPTIONS = st.fixed_dictionaries(
    {
        "method": st.just("neighborhood"),
        "precision": st.sampled_from([0, 0, 0.2, 0.25, 0.4]),
        "metric": st.sampled_from(["chebyshev", "euclidean"]),
    }
)


def reduce_rows(rows, **options):
    return sparkred.reduce(to_arrow_table(rows), label="class", id="id", **options)


def assert_witnesses_are_valid(result, rows, radii):
    """Assert that each witness in `result` is a pair that its attribute discerns, and no other one of the reduct."""
    for name, witness in result.witnesses.items():
        witness_rows = [row for row in rows if row["id"] in witness.rows]
        labeled_signatures, unlabeled_signatures = reference.list_pairs_by_type(witness_rows, radii)
        (signature,) = labeled_signatures + unlabeled_signatures
        assert signature & set(result.reduct) == {name}


def assert_reduce_matches_reference(rows, options, **run_options):
    """Assert that `reduce` returns the reference's reduct, steps and counts, or rejects a degenerate table."""
    expected_reduct, expected_steps, criterion = reference.find_reduct(rows, **options)
    if criterion.refused or not criterion.attributes or criterion.is_satisfied([]):
        with pytest.raises(sparkred.InputError):
            reduce_rows(rows, **options, **run_options)
        return

    result = reduce_rows(rows, **options, **run_options)

    assert result.reduct == expected_reduct
    assert [step.attribute for step in result.steps] == [name for name, _ in expected_steps]
    radii, delta = reference.compute_radii(rows, **options)
    assert result.delta == (pytest.approx(delta, rel=1e-9) if delta else delta)
    expected_step_counts = [count for _, count in expected_steps]
    if isinstance(criterion, reference.NeighborhoodCriterion):
        assert [step.positive_rows for step in result.steps] == expected_step_counts
        assert result.positive_rows == criterion.count_positive_rows(expected_reduct)
        assert result.excluded_rows == len(rows) - len(criterion.rows)
    if isinstance(criterion, reference.PairCriterion):
        assert [step.gain for step in result.steps] == expected_step_counts
        assert result.pairs == criterion.pair_count
        expected_missed_counts = [len(signatures) for signatures in criterion.find_undiscerned(expected_reduct)]
        assert [pair_type.missed for pair_type in result.kinds.values()] == expected_missed_counts
        labeled_signatures, _ = reference.list_pairs_by_type(rows, radii)
        assert result.conflicting_pairs == labeled_signatures.count(frozenset())
        assert set(result.witnesses) >= set(expected_reduct) - set(options.get("keep", ()))
        assert_witnesses_are_valid(result, rows, radii)


@settings(max_examples=60)
@given(SEEDS, PAIR_METHOD_OPTIONS, RADIUS_OPTIONS, st.booleans())
def test_widar_and_semi_d_match_reference(scan_config, seed, method_options, radius_options, keep_first_column):
    rows = make_random_rows(seed)
    keep = list(rows[0])[:1] if keep_first_column else []
    assert_reduce_matches_reference(rows, method_options | radius_options | {"keep": keep}, threads=1 + seed % 3)


@settings(max_examples=30)
@given(SEEDS, NEIGHBORHOOD_OPTIONS, RADIUS_OPTIONS.filter(lambda options: "lambda_" not in options))
def test_neighborhood_matches_reference(scan_config, seed, method_options, radius_options):
    rows = make_random_rows(seed, rows=8 + seed % 20)
    assert_reduce_matches_reference(rows, method_options | radius_options, threads=1 + seed % 3)


@settings(max_examples=40)
@given(SEEDS, RADIUS_OPTIONS)
def test_semi_p_matches_reference(seed, radius_options):
    rows = make_random_rows(seed, rows=8 + seed % 20)
    assert_reduce_matches_reference(rows, {"method": "semi-p"} | radius_options)


@pytest.mark.parametrize("row_count", [63, 64, 65, 129, 257])
def test_reduce_matches_reference_at_word_and_tile_boundaries(scan_config, row_count):
    rows = make_random_rows(seed=row_count, rows=row_count, columns=5, unlabelled=1)
    assert_reduce_matches_reference(rows, {})


@pytest.mark.parametrize("column_count", [63, 65, 150])
def test_reduce_matches_reference_around_and_above_64_attributes(scan_config, column_count):
    rows = make_random_rows(seed=column_count, rows=25, columns=column_count)
    assert_reduce_matches_reference(rows, {"coverage": 0.999})


@pytest.mark.parametrize("category_count", [255, 256, 300])
def test_reduce_matches_reference_when_category_codes_exceed_one_byte(category_count):
    rng = random.Random(category_count)
    rows = make_random_rows(1, rows=category_count + 60, columns=3, classes=40, unlabelled=0.3)
    last_category = f"w{category_count - 1}"
    for index, row in enumerate(rows):
        row["wide"] = f"w{index}" if index < category_count else rng.choice([None, "w0", last_category])
    expected_gain = reference.PairCriterion(rows, {"wide": None}).pair_count

    first_step = (
        sparkred.reduce(to_arrow_table(rows), label="class", categorical="wide", method="widar").steps[0].to_dict()
    )

    assert first_step["attribute"] == "wide"
    assert first_step["gain"] == expected_gain
    assert_reduce_matches_reference(rows, {"keep": ["wide"], "method": "widar"})


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"coverage": 0.9, "method": "semi-d"},
        {"method": "semi-p"},
        {"method": "neighborhood"},
        {"method": "neighborhood", "precision": 0.2, "metric": "euclidean"},
    ],
    ids=str,
)
def test_reduce_matches_reference_for_each_method_and_engine(run_options, options):
    rows = make_random_rows(11, rows=40, columns=4, classes=3, unlabelled=0.3)
    assert_reduce_matches_reference(rows, options, **run_options)


@settings(max_examples=80)
@given(SEEDS, st.one_of(PAIR_METHOD_OPTIONS, NEIGHBORHOOD_OPTIONS))
def test_verify_matches_reference_for_reduct_subset_and_superset(seed, options):
    rows = make_random_rows(seed, rows=8 + seed % 20)
    reduct, _, criterion = reference.find_reduct(rows, **options)
    if criterion.refused or not reduct:
        return
    for attributes in (reduct, reduct[1:], criterion.attributes):
        result = sparkred.verify(to_arrow_table(rows), label="class", id="id", attributes=attributes, **options)
        assert result.is_reduct == reference.is_reduct(criterion, attributes)
        if criterion.is_satisfied(attributes):
            expected_redundant = [
                name for name in attributes if criterion.is_satisfied(reference.remove_attribute(attributes, name))
            ]
            assert result.redundant == expected_redundant
        if isinstance(criterion, reference.PairCriterion):
            assert result.missed_pairs == sum(map(len, criterion.find_undiscerned(attributes)))


def test_reduce_reproduces_widar_worked_example(run_options):
    result = sparkred.reduce(
        EXAMPLES_DIRECTORY / "widar.csv", id="id", label="class", scaling="none", delta=0.1, **run_options
    )
    assert result.reduct == ["c1", "c4"]
    assert result.pairs == 5
    assert [(step.attribute, step.gain) for step in result.steps] == [("c1", 3), ("c4", 2)]


def test_neighborhood_repeats_pruning_when_precision_is_positive(run_options):
    result = sparkred.reduce(
        EXAMPLES_DIRECTORY / "repruning.csv", label="class", method="neighborhood", precision=0.3, **run_options
    )
    assert [step.attribute for step in result.steps] == ["e", "a", "c", "b"]
    assert result.reduct == ["c", "b"]


@settings(max_examples=15)
@given(SEEDS, st.sampled_from([0.35, 0.5, 0.7]))
def test_widar_matches_reference_with_large_radius(scan_config, seed, delta):
    """Each attribute discerns few pairs, so each round subtracts those pairs from the previous round's counts."""
    rng = random.Random(seed)
    rows = [
        {name: rng.choice([None, math.inf, -math.inf, *range(30)]) for name in "abcde"}
        | {"id": row["id"], "class": row["class"]}
        for row in make_random_rows(seed)
    ]
    assert_reduce_matches_reference(rows, {"method": "widar", "delta": delta})
