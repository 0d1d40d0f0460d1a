"""Test `reducts`, which enumerates reducts in order of cost and size, against exhaustive search."""

import importlib
import itertools
import json
import math
import random
from collections import Counter

import numpy as np
import pandas as pd
import pytest
import reference
from cost_support import compute_total_cost, make_random_costs
from table_support import EXAMPLES_DIRECTORY, load_public_table, make_random_rows, to_arrow_table

import sparkred
from sparkred import InputError
from sparkred.cli.main import run_cli
from sparkred.pairs import minimal_signatures
from sparkred.reduction.enumeration import hitting_sets, kernels, local_search, ranker, subsets, verifier
from sparkred.reduction.enumeration.weights import AttributeWeights

EXAMPLE_PATH = EXAMPLES_DIRECTORY / "widar.csv"
EXAMPLE_OPTIONS = {"id": "id", "label": "class", "scaling": "none", "delta": 0.1, "threads": 1}


def iter_subsets(items):
    for size in range(len(items) + 1):
        yield from map(frozenset, itertools.combinations(items, size))


def find_minimal_hitting_sets(signatures, items, keep=()):
    """Return the minimal subsets of `items` that contain `keep` and intersect every signature, by exhaustive search."""
    all_hitting_sets = {
        subset
        for subset in iter_subsets(items)
        if subset.issuperset(keep) and all(signature & subset for signature in signatures)
    }
    return [subset for subset in all_hitting_sets if not any(subset - {item} in all_hitting_sets for item in subset)]


def find_core_and_all_reducts(rows, costs=None, **options):
    """Return the core and all reducts by exhaustive search. Reducts are sorted by cost, size and tie order.

    If no pair is discernible, both lists are empty.
    """
    radii, _ = reference.compute_radii(rows, **options)
    criterion = reference.PairCriterion(rows, radii)
    signatures = set(itertools.chain.from_iterable(criterion.signatures_by_type))
    if not signatures:
        return [], []

    def compute_sort_key(reduct):
        total_cost = compute_total_cost(reduct, costs) if costs else 0
        return total_cost, len(reduct), [criterion.attributes.index(name) for name in reduct]

    core = [name for name in criterion.attributes if {name} in signatures]
    reducts = find_minimal_hitting_sets(signatures, criterion.attributes, options.get("keep", ()))
    return core, sorted(map(reference.sort_by_tie_order, reducts), key=compute_sort_key)


def make_categorical_rows(seed, row_count, column_count):
    """Return random rows of three-valued attributes. A table with few rows and many columns has many reducts."""
    rng = random.Random(seed)
    return [
        {f"a{index}": rng.choice("xyz") for index in range(column_count)}
        | {"id": row_id, "class": rng.choice(["p", "q", None])}
        for row_id in range(row_count)
    ]


@pytest.fixture(params=["eager", "lazy", "small-step-budget"])
def enumeration_mode(request, monkeypatch):
    """Lower the memory and step limits, so that small tables take the code paths of large ones."""
    if request.param != "eager":
        monkeypatch.setattr(minimal_signatures, "MAX_SIGNATURES", 2)
        monkeypatch.setattr(minimal_signatures, "MAX_PAIRS_PER_TASK", 64)
        monkeypatch.setattr(minimal_signatures, "MAX_COMPARED_WORDS", 3)
    if request.param == "small-step-budget":
        monkeypatch.setattr(ranker, "INITIAL_STEP_COUNT", 1 << 10)
        monkeypatch.setattr(ranker, "STEPS_PER_LISTED_REDUCT", 0)
        monkeypatch.setattr(hitting_sets, "STEPS_PER_KERNEL_CALL", 0)
        monkeypatch.setattr(hitting_sets, "MAX_STEPS_PER_KERNEL_CALL", 500)
        monkeypatch.setattr(hitting_sets, "MAX_SOLUTIONS_PER_KERNEL_CALL", 2)
    return request.param


@pytest.mark.parametrize("seed", range(30))
@pytest.mark.usefixtures("enumeration_mode")
def test_reducts_matches_exhaustive_search(seed):
    rng = random.Random(seed)
    if seed % 2:
        rows = make_categorical_rows(seed, row_count=rng.randint(6, 24), column_count=10)
    else:
        rows = make_random_rows(seed, columns=rng.randint(2, 9))
    columns = [name for name in rows[0] if name not in ("id", "class")]
    options = {"keep": rng.sample(columns, rng.choice([0, 0, 1, 2])), "delta": rng.choice([None, 0.1])}
    costs = make_random_costs(rng, columns, [0, 0.1, 0.2, 0.3, 1, 7]) if seed % 3 == 0 else None
    expected_core, expected_reducts = find_core_and_all_reducts(rows, costs, **options)
    options |= {"id": "id", "label": "class", "costs": costs, "threads": 1, "time_limit": math.inf}

    if not expected_reducts:
        with pytest.raises(InputError, match="pair"):
            sparkred.reducts(to_arrow_table(rows), **options)
        return
    for limit in {1, 3, len(expected_reducts), len(expected_reducts) + 1}:
        result = sparkred.reducts(to_arrow_table(rows), limit=limit, **options)
        assert result.core == expected_core
        assert result.reducts == expected_reducts[:limit]
        assert result.complete == (limit >= len(expected_reducts))
        assert (result.proven, result.first_is_optimal) == (True, True)
        assert result.lower_bound == (result.costs[0] if costs else len(expected_reducts[0]))


def compute_weight(attributes, weights):
    return len(attributes) + sum(weights.group_weights[group] for group in set(weights.group_indices[attributes]))


def make_hitting_set_problem(seed):
    """Return a random problem with multiword bitsets, its weights, and all solutions in sort order by brute force."""
    rng = random.Random(seed)
    base_attribute, *attributes = rng.sample(range(200), 11)
    group_indices = np.arange(200)
    if seed % 3 == 0:
        for members in ([base_attribute, *attributes[:2]], attributes[2:6]):
            group_indices[members] = min(members)
    group_weights = np.array([rng.choice([0, seed % 4, seed % 7]) for _ in range(200)])[group_indices]
    weights = AttributeWeights(group_weights, group_indices)
    signatures = [set(rng.sample(attributes, rng.randint(2, 6))) for _ in range(rng.choice([3, 64, 150]))]
    bitsets = np.array([minimal_signatures.build_attribute_bitset(signature, 200) for signature in signatures])
    solutions = [sorted({base_attribute, *subset}) for subset in find_minimal_hitting_sets(signatures, attributes)]
    solutions.sort(key=lambda solution: (compute_weight(solution, weights), solution))
    return hitting_sets.create_problem(bitsets, weights, [base_attribute]), weights, solutions


@pytest.mark.parametrize("seed", range(25))
def test_find_min_weight_hitting_sets_matches_exhaustive_search_on_multiword_bitsets(seed):
    problem, _, expected_solutions = make_hitting_set_problem(seed)
    no_bound = subsets.create_weight_bound(kernels.INFINITE_WEIGHT, problem.weights)
    for limit in (1, 4, 1000):
        budget = hitting_sets.SearchBudget(math.inf, math.inf)
        found_subsets, is_exhaustive = hitting_sets.find_min_weight_hitting_sets(
            problem, limit, no_bound, 1 << 40, budget
        )
        assert subsets.list_attribute_names(found_subsets, range(200)) == expected_solutions[:limit]
        assert is_exhaustive


@pytest.mark.parametrize("seed", range(25))
def test_find_nearby_hitting_sets_finds_only_minimal_hitting_sets_and_reaches_optimum(seed):
    problem, weights, solutions = make_hitting_set_problem(seed)
    worst_subset = subsets.create_subset(solutions[-1], weights)
    search = local_search.create_local_search(problem, worst_subset)
    for max_weight in (worst_subset[0], compute_weight(solutions[0], weights)):
        budget = hitting_sets.SearchBudget(math.inf, math.inf)
        found_subsets, _ = hitting_sets.find_nearby_hitting_sets(problem, search, 20, max_weight, 1 << 22, budget)
        allowed_solutions = {
            tuple(solution) for solution in solutions if compute_weight(solution, weights) <= max_weight
        }
        found_solutions = set(map(tuple, subsets.list_attribute_names(found_subsets, range(200))))
        assert set() < found_solutions <= allowed_solutions


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.usefixtures("enumeration_mode")
def test_reducts_reports_valid_lower_bound_when_steps_run_out(seed, monkeypatch):
    monkeypatch.setattr(importlib.import_module("sparkred.api.reducts"), "STEPS_PER_SECOND", 1)
    rng = random.Random(seed)
    rows = make_categorical_rows(seed, row_count=20, column_count=9)
    costs = make_random_costs(rng, [f"a{index}" for index in range(9)], [0.1, 0.2, 1 / 3, 7]) if seed % 2 else None
    keep = ["a0"] if seed % 3 == 0 else []
    _, expected_reducts = find_core_and_all_reducts(rows, costs, keep=keep)
    optimum = compute_total_cost(expected_reducts[0], costs) if costs else len(expected_reducts[0])

    result = sparkred.reducts(to_arrow_table(rows), costs, id="id", label="class", keep=keep, time_limit=1000)

    assert not result.first_is_optimal
    assert 0 < result.lower_bound <= optimum + 1e-9
    assert ("none costs less than" if costs else f"none has fewer than {result.lower_bound} attribute") in repr(result)


def test_reducts_improves_on_greedy_search_repeatably_when_steps_run_out(monkeypatch):
    monkeypatch.setattr(importlib.import_module("sparkred.api.reducts"), "STEPS_PER_SECOND", 100_000)
    monkeypatch.setattr(ranker, "INITIAL_STEP_COUNT", 1 << 22)
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.random((150, 150)) < 0.08).add_prefix("a").assign(y=rng.integers(2, size=150))

    result = sparkred.reducts(table, label="y", limit=5, time_limit=1000, threads=1)
    reordered_result = sparkred.reducts(table.iloc[::-1, ::-1], label="y", limit=5, time_limit=1000, threads=2)

    assert not result.first_is_optimal
    assert len(result.reducts[0]) < len(sparkred.reduce(table, label="y", method="widar").reduct)
    assert (reordered_result.reducts, reordered_result.lower_bound) == (result.reducts, result.lower_bound)


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.usefixtures("enumeration_mode")
def test_reducts_lists_composite_keys_of_distinct_rows(seed):
    rng = random.Random(seed)
    table = {f"a{index}": [rng.randrange(4) / 1000 for _ in range(30)] * 2 for index in range(7)}
    table["order_id"] = [*range(30)] * 2

    def is_unique(columns):
        return len(set(zip(*(table[name] for name in columns), strict=True))) == 30

    unique_sets = [columns for columns in iter_subsets(table) if is_unique(columns)]
    expected_keys = {columns for columns in unique_sets if not any(other < columns for other in unique_sets)}

    result = sparkred.reducts(table, unlabelled=True, categorical="*", time_limit=math.inf)

    assert (set(map(frozenset, result.reducts)), result.complete) == (expected_keys, True)


def test_minimize_signatures_reports_truncation_when_kept_signatures_are_duplicates(monkeypatch):
    monkeypatch.setattr(minimal_signatures, "MAX_COMPARED_WORDS", 1)
    result = minimal_signatures.minimize_signatures(np.array([[0b1], [0b10], [0b10], [0b10], [0b1100]]), limit=3)
    assert (result.signatures.tolist(), result.is_complete) == ([[0b1], [0b10]], False)


def test_reducts_is_invariant_to_row_order_column_order_and_engine(run_options):
    rows = make_categorical_rows(1, row_count=20, column_count=10)
    reversed_rows = [dict(reversed(row.items())) for row in reversed(rows)]
    _, expected_reducts = find_core_and_all_reducts(rows)
    result = sparkred.reducts(to_arrow_table(reversed_rows), id="id", label="class", limit=7, **run_options)
    assert result.reducts == expected_reducts[:7]


def test_reducts_is_complete_when_pairs_exceed_task_capacity(run_options, monkeypatch):
    """1,200 rows have 360,000 pairs. The label is the sum of three columns, and each of those has a copy."""
    monkeypatch.setattr(minimal_signatures, "MAX_PAIRS_PER_TASK", 1 << 16)
    values = np.random.default_rng(0).integers(2, size=(1200, 6))
    table = {f"{prefix}{index}": values[:, index] for prefix in "ab" for index in range(3)}
    table |= {f"noise{index}": values[:, index] for index in range(3, 6)}
    table["class"] = values[:, :3].sum(axis=1)

    result = sparkred.reducts(table, label="class", **run_options)

    assert (result.core, len(result.reducts), result.complete) == ([], 8, True)
    assert result.reducts[:2] == [["a0", "a1", "a2"], ["a0", "a1", "b2"]]


def test_reducts_returns_first_of_a_billion_ties_in_tie_order():
    """Each of 30 necessary columns has two copies, "a" and "b", so there are 2**30 reducts of the same size."""
    values = np.vstack([np.zeros(30, int), np.eye(30, dtype=int)])
    table = {f"{index:02}{suffix}": values[:, index] for index in range(30) for suffix in "ab"}
    table["class"] = values.any(axis=1)

    result = sparkred.reducts(table, label="class", limit=4, threads=1, time_limit=math.inf)

    suffixes_by_reduct = ["".join(name[-1] for name in reduct) for reduct in result.reducts]
    assert suffixes_by_reduct == ["a" * 28 + last_suffixes for last_suffixes in ("aa", "ab", "ba", "bb")]
    assert (result.proven, result.complete) == (True, False)


@pytest.mark.parametrize("clock_ticks", [0, 3, 10, 40, 150])
def test_reducts_returns_valid_unproven_reducts_on_timeout(monkeypatch, clock_ticks):
    class FakeClock:
        """A replacement for the `time` module that advances by one second on each call."""

        monotonic = itertools.count().__next__

    for module in (verifier, hitting_sets, importlib.import_module("sparkred.api.reducts")):
        monkeypatch.setattr(module, "time", FakeClock)
    monkeypatch.setattr(ranker, "INITIAL_STEP_COUNT", 1 << 18)
    monkeypatch.setattr(hitting_sets, "MAX_STEPS_PER_KERNEL_CALL", 1 << 17)
    rows = make_categorical_rows(0, row_count=70, column_count=150)
    options = {"id": "id", "label": "class", "threads": 1}

    result = sparkred.reducts(to_arrow_table(rows), time_limit=clock_ticks + 0.5, limit=5, **options)

    radii, _ = reference.compute_radii(rows)
    criterion = reference.PairCriterion(rows, radii)
    assert all(reference.is_reduct(criterion, reduct) for reduct in result.reducts)
    assert len(result.reducts[0]) <= len(sparkred.reduce(to_arrow_table(rows), **options).reduct)
    assert not (result.proven or result.complete or result.first_is_optimal)
    assert "reached its time limit, so these are the best reducts found" in repr(result)


def test_reducts_skips_solver_when_greedy_search_exhausts_time_limit(monkeypatch):
    monkeypatch.setattr(ranker, "CandidateVerifier", None)  # Creating the verifier would scan the table again.
    result = sparkred.reducts(EXAMPLE_PATH, time_limit=1e-9, **EXAMPLE_OPTIONS)
    assert (result.reducts, result.proven) == ([["c1", "c4"]], False)


def test_reducts_cli_reads_costs_file(tmp_path, capsys):
    table_path = tmp_path / "table.csv"
    table_path.write_text("scan,age,007,class\na,x,p,1\nb,x,q,0\nb,y,p,0\n")
    costs_path = tmp_path / "costs.csv"
    costs_path.write_text("Cost;note;Column\n0.1;;*\n0.2;;007\n250;MRI;SCAN\n")

    assert run_cli(["reducts", str(table_path), "--label", "class", "--costs", str(costs_path), "--json"]) == 0

    output = json.loads(capsys.readouterr().out)
    assert output["reducts"] == [["007", "age"], ["scan"]]
    assert output["costs"] == [0.3, 250]
    assert (output["core"], output["complete"]) == ([], True)


def test_reducts_reads_first_row_of_costs_file_without_header(tmp_path):
    costs_path = tmp_path / "costs.csv"
    costs_path.write_text("c1,1\nc2,1\nc3,2\nc4,5\n")
    expected_result = sparkred.reducts(EXAMPLE_PATH, costs={"c1": 1, "c2": 1, "c3": 2, "c4": 5}, **EXAMPLE_OPTIONS)
    assert sparkred.reducts(EXAMPLE_PATH, costs=costs_path, **EXAMPLE_OPTIONS).costs == expected_result.costs


def test_reducts_accepts_costs_as_dict_series_or_dataframe():
    costs = {"c1": 1 / 3, "c2": 1e-30, "c3": 2e15, "c4": 0}
    dict_result = sparkred.reducts(EXAMPLE_PATH, costs=costs, **EXAMPLE_OPTIONS)
    assert dict_result.costs == sorted(dict_result.costs)
    expected_frame = dict_result.to_pandas()
    assert list(expected_frame.columns) == ["size", "cost", "reduct"]
    for pandas_costs in (pd.Series(costs), pd.DataFrame(costs.items(), columns=["test", "price"])):
        assert sparkred.reducts(EXAMPLE_PATH, costs=pandas_costs, **EXAMPLE_OPTIONS).to_pandas().equals(expected_frame)


@pytest.mark.parametrize(
    ("costs_csv", "message"),
    [
        ("column,cost\nc1,1\n", "no cost for 'c2', 'c3', 'c4'"),
        ("column,cost\n*,1\nc11,2\n", "costs names 'c11'.*'c1'"),
        ("column,cost\n*,1\nc1,-2\n", "'c1' the cost -2"),
        ("column,cost\n*,1\nc1,$2\n", r"line 3.* has '\$2'.*same unit or currency"),
        ("column,cost\n*,1\nc1,inf\n", "use `ignore`"),
        ("column,cost\n*,1\nc1,\n", "'c1' no cost"),
        ("column,cost\n*,1\n,2\n", "for no column"),
        ("column,cost\n*,1\nc1,2\nC1,3\n", "'c1' two costs"),
        ("a,b,c\nc1,1,2\n", "has the columns 'a', 'b', 'c'"),
        ("", "costs cannot be read"),
    ],
)
def test_reducts_rejects_invalid_costs_file(tmp_path, costs_csv, message):
    costs_path = tmp_path / "costs.csv"
    costs_path.write_text(costs_csv)
    with pytest.raises(InputError, match=message):
        sparkred.reducts(EXAMPLE_PATH, costs=costs_path, **EXAMPLE_OPTIONS)


@pytest.mark.parametrize(
    ("option_name", "value"), [("limit", 0), ("time_limit", 0), ("time_limit", math.nan), ("method", "semi-d")]
)
def test_reducts_rejects_invalid_option_by_name(option_name, value):
    with pytest.raises(InputError, match=option_name):
        sparkred.reducts(EXAMPLE_PATH, **EXAMPLE_OPTIONS, **{option_name: value})


def test_reducts_rejects_single_class():
    with pytest.raises(InputError, match="one class only"):
        sparkred.reducts({"a": [1, 2], "class": ["p", "p"]}, label="class")


def test_reducts_matches_brute_force_on_public_tables(shared_directory):
    for case in json.loads((shared_directory / "expected" / "reducts.json").read_text()):
        table = load_public_table(shared_directory, case)
        result = sparkred.reducts(table, label="class", limit=1000, time_limit=math.inf)
        assert (result.core, len(result.reducts), result.complete) == (case["core"], case["reducts"], True)
        assert Counter(str(len(reduct)) for reduct in result.reducts) == case["by_size"]


def test_reducts_finds_all_61_reducts_of_letter_dataset(shared_directory):
    letter_path = shared_directory / "data" / "letter.parquet"
    result = sparkred.reducts(letter_path, label="class", categorical="*", time_limit=math.inf)
    assert (len(result.reducts), len(result.reducts[0]), result.complete) == (61, 11, True)


def compute_preserving_signatures(rows, radii, preserve):
    """Return the signatures of the pairs that a reduct must discern to preserve the property `preserve`.

    A row's generalized decision is the set of labels of the rows that are indiscernible from it. The row must be
    discerned from all rows with any other label: always for "generalized-decision", and for "positive-region" only if
    that set has one label.
    """
    labeled_rows = [row for row in rows if row["class"] is not None]
    required_signatures = set()
    for row in labeled_rows:
        comparisons = [(other["class"], reference.compute_signature(row, other, radii)) for other in labeled_rows]
        generalized_decision = {label for label, signature in comparisons if not signature}
        if preserve == "generalized-decision" or len(generalized_decision) == 1:
            required_signatures |= {signature for label, signature in comparisons if label not in generalized_decision}
    return required_signatures


def make_inconsistent_rows(seed, row_count):
    """Return rows drawn with replacement and labeled at random, so that some equal rows have different labels."""
    rng = random.Random(seed)
    missing_fraction = rng.choice([0, 0.1, 0.3])
    classes = "pqrst"[: rng.randint(2, 5)]
    row_pool = [
        {f"a{index}": rng.choice("xy") for index in range(5)} | {"n": rng.random()} for _ in range(row_count // 2)
    ]
    return [
        {name: None if rng.random() < missing_fraction else value for name, value in rng.choice(row_pool).items()}
        | {"id": row_id, "class": rng.choice([*classes, None])}
        for row_id in range(row_count)
    ]


def assert_preserving_reducts_match_definition(rows, preserve, keep=(), **run_options):
    """Assert that `reducts(preserve=preserve)` matches exhaustive search, or rejects a table with no required pair."""
    radii, _ = reference.compute_radii(rows, delta=0.3)
    attributes = list(radii)
    signatures = compute_preserving_signatures(rows, radii, preserve)
    options = {"id": "id", "label": "class", "delta": 0.3, "preserve": preserve, "keep": keep, "time_limit": math.inf}
    if not signatures:
        with pytest.raises(InputError, match=r"every set of attributes preserves it|two classes|pair"):
            sparkred.reducts(to_arrow_table(rows), **options, **run_options)
        return

    result = sparkred.reducts(to_arrow_table(rows), **options, **run_options)

    expected_reducts = map(reference.sort_by_tie_order, find_minimal_hitting_sets(signatures, attributes, keep))
    assert result.reducts == sorted(expected_reducts, key=lambda reduct: (len(reduct), reduct))
    assert result.core == [name for name in attributes if {name} in signatures]
    assert (result.complete, result.rows, result.attributes) == (True, len(rows), attributes)


@pytest.mark.parametrize("preserve", ["positive-region", "generalized-decision"])
@pytest.mark.usefixtures("enumeration_mode")
def test_reducts_with_preserve_matches_definition(preserve):
    for seed in range(40):
        rows = make_inconsistent_rows(seed, row_count=6 + seed % 20)
        keep = ["a1"] if seed % 5 == 0 else []
        assert_preserving_reducts_match_definition(rows, preserve, keep, threads=1)


@pytest.mark.parametrize("preserve", ["positive-region", "generalized-decision"])
def test_reducts_with_preserve_matches_definition_on_spilled_shards(preserve, run_options, monkeypatch):
    monkeypatch.setattr(
        "sparkred.engine.local.ThreadEngine.fits_in_memory", lambda _, size_bytes=0, memory_fraction=1: size_bytes == 0
    )
    monkeypatch.setattr("sparkred.preprocessing.encoder.compute_max_shard_rows", lambda *_: 13)
    monkeypatch.setattr("sparkred.io.dataset.MAX_VALUES_PER_PARTITION", 40)
    assert_preserving_reducts_match_definition(make_inconsistent_rows(2, row_count=24), preserve, **run_options)


def test_reducts_with_preserve_uses_costs_and_requires_label():
    table = {"a": list("ppqr"), "b": list("ssts"), "c": list("uuvw"), "y": list("0101")}
    result = sparkred.reducts(table, label="y", preserve="positive-region", costs={"a": 5, "*": 1})
    assert (result.reducts, result.costs) == ([["c"], ["a"]], [1, 5])
    with pytest.raises(InputError, match="requires a label column"):
        sparkred.reducts(table, unlabelled=True, preserve="positive-region")
