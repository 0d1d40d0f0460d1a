"""Test `select` on seeded tables whose informative columns are known by construction."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import sparkred
from sparkred.cli.main import run_cli

SEEDS = range(3)


def make_noise_columns(rng, row_count, column_count):
    """Return alternating numeric and categorical random columns, whose names sort first and so win every tie."""
    columns = {}
    for index in range(column_count):
        name = f"a{index:02}"
        if index % 2:
            columns[name] = rng.integers(2 + index % 7, size=row_count).astype(str)
        else:
            columns[name] = rng.normal(size=row_count)
    return columns


def make_classification_columns(seed, row_count=900, noise_column_count=10):
    """Return a random generator and columns whose `class` depends on `x`, `kind` and `z`, in descending importance."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=row_count)
    z = rng.normal(size=row_count)
    categories = rng.choice(["p", "q", "r"], row_count)
    category_effect = np.where(categories == "q", 2.3, 0)
    labels = 1.6 * x + category_effect + 0.7 * z + 0.3 * rng.normal(size=row_count) > 0.7
    noise_columns = make_noise_columns(rng, row_count, noise_column_count)
    return rng, noise_columns | {"x": x, "z": z, "kind": categories, "class": labels}


def run_select(columns, **options):
    """Run `select` on one thread on the dict `columns`, with the label `class`."""
    return sparkred.select(pa.table(columns), label="class", threads=1, **options)


@pytest.mark.parametrize("seed", SEEDS)
def test_select_returns_only_informative_columns_in_order_of_gain(seed):
    _, columns = make_classification_columns(seed)
    result = run_select(columns)
    assert result.selected == ["x", "kind", "z"]
    assert result.stopped == "No other column beats chance."
    assert all(step.beats_chance and step.evidence > result.chance_level for step in result.steps)
    assert result.steps[0].gain > result.steps[1].gain > result.steps[2].gain > 0


@pytest.mark.parametrize("positive_fraction", [0.5, 0.05])
@pytest.mark.parametrize("seed", SEEDS)
def test_select_on_noise_returns_no_column(seed, positive_fraction):
    rng = np.random.default_rng(seed)
    columns = make_noise_columns(rng, 500, 30)
    columns["class"] = rng.random(500) < positive_fraction
    result = run_select(columns)
    assert result.selected == []
    assert result.stopped.startswith("No column beats chance.")


def test_select_with_large_top_adds_columns_marked_insignificant_and_unstable():
    _, columns = make_classification_columns(0)
    result = run_select(columns, top=5)
    assert [step.beats_chance for step in result.steps] == [True] * 3 + [False] * 2
    assert min(step.stability for step in result.steps[:3]) > 0.95
    assert max(step.stability for step in result.steps[3:]) < 0.7
    assert len(run_select(columns, top=99).selected) == 13


def test_select_with_tied_columns_reports_runner_up_and_low_stability():
    rng = np.random.default_rng(0)
    first_values, second_values = rng.normal(size=(2, 400))
    columns = {
        "u": np.append(first_values, second_values),
        "v": np.append(second_values, first_values),
        "class": np.tile(first_values + second_values > 0, 2),
    }
    (step,) = run_select(columns, top=1).steps
    assert {step.attribute, step.runner_up} == {"u", "v"}
    assert 0.2 < step.stability < 0.8


@pytest.mark.parametrize("seed", SEEDS)
def test_select_omits_high_cardinality_noise(seed):
    rng, columns = make_classification_columns(seed, noise_column_count=0)
    for cardinality in (20, 100, 300, 5000):
        columns[f"a{cardinality}"] = rng.integers(cardinality, size=900).astype(str)
    assert run_select(columns, top=3, categorical="a*").selected == ["x", "kind", "z"]


def test_select_finds_informative_high_cardinality_column():
    rng = np.random.default_rng(0)
    shop_ids = rng.integers(300, size=3000)
    label_by_shop = rng.random(300) < 0.5
    is_flipped = rng.random(3000) < 0.1
    columns = make_noise_columns(rng, 3000, 6)
    columns |= {"shop": shop_ids.astype(str), "class": label_by_shop[shop_ids] ^ is_flipped}
    assert run_select(columns).selected == ["shop"]


@pytest.mark.parametrize("top", [None, 5])
def test_select_with_copied_columns_returns_only_first_by_name(top):
    _, columns = make_classification_columns(0)
    copies = {"X copy": columns["x"], "x cubed": columns["x"] ** 3, "kind2": np.char.upper(columns["kind"])}
    selected = run_select(columns | copies, top=top).selected
    assert selected[:3] == ["x", "kind", "z"]
    assert set(selected).isdisjoint(copies)


@pytest.mark.parametrize("seed", SEEDS)
def test_select_omits_noisy_copies_of_selected_column(seed):
    rng, columns = make_classification_columns(seed)
    noisy_copies = {f"echo{index}": columns["x"] + 0.5 * rng.normal(size=900) for index in range(4)}
    assert run_select(columns | noisy_copies).selected == ["x", "kind", "z"]


def test_select_is_invariant_to_monotonic_transformations():
    _, columns = make_classification_columns(0)
    transformed_columns = columns | {
        "x": columns["x"] * 1e-9 + 3,
        "z": np.where(columns["z"] > 2, columns["z"] * 1e30, columns["z"]),
        "a00": np.exp(9 * columns["a00"]),
    }
    assert run_select(transformed_columns, top=5).steps == run_select(columns, top=5).steps


def test_select_finds_informative_column_with_outliers():
    rng, columns = make_classification_columns(0)
    is_outlier = rng.random(900) < 0.03
    columns["x"] = np.where(is_outlier, rng.choice([-1e12, np.inf], 900), columns["x"])
    assert run_select(columns, top=3).selected == ["x", "kind", "z"]


@pytest.mark.parametrize("seed", SEEDS)
def test_select_with_small_sample_finds_predictor_of_rare_class(seed):
    rng = np.random.default_rng(seed)
    x, alarm = rng.normal(size=(2, 30_000))
    labels = np.where(alarm > 3.1, "rare", np.where(x > 0, "high", "low"))
    assert (labels == "rare").mean() < 0.002
    columns = make_noise_columns(rng, 30_000, 6) | {"x": x, "alarm": alarm, "class": labels}
    assert run_select(columns, top=2, sample=1000).selected == ["x", "alarm"]


def test_select_with_sample_limits_scored_rows():
    _, columns = make_classification_columns(0, row_count=20_000)
    assert 990 <= run_select(columns, top=1, sample=1000).scored_rows <= 1000


@pytest.mark.parametrize(
    ("input_count", "is_numeric", "top"), [(2, True, 2), (2, False, None), (3, False, 3), (3, True, None)]
)
def test_select_finds_inputs_of_parity_label_among_noise(input_count, is_numeric, top):
    rng = np.random.default_rng(input_count)
    inputs = rng.normal(size=(input_count, 1500))
    input_columns = {f"x{index}": values if is_numeric else values > 0 for index, values in enumerate(inputs)}
    parity = np.count_nonzero(inputs > 0, axis=0) % 2
    is_flipped = rng.random(1500) < 0.05
    columns = make_noise_columns(rng, 1500, 20) | input_columns | {"class": parity ^ is_flipped}
    result = run_select(columns, top=top)
    assert sorted(result.selected) == list(input_columns)
    assert all(step.stability > 0.95 for step in result.steps)


def test_select_prefers_strong_interaction_to_weak_main_effects():
    rng = np.random.default_rng(0)
    u, v = rng.random((2, 1500)) < 0.5
    labels = u ^ v
    weak_columns = {f"weak{index}": labels + 2 * rng.normal(size=1500) for index in range(4)}
    columns = make_noise_columns(rng, 1500, 10) | weak_columns | {"u": u, "v": v, "class": labels}
    result = run_select(columns, top=2)
    assert [(step.attribute, step.together_with) for step in result.steps] == [("u", ["v"]), ("v", ["u"])]


def test_select_replaces_proxy_when_top_allows_both_true_predictors():
    rng = np.random.default_rng(0)
    u, v = rng.normal(size=(2, 1200))
    columns = {"proxy": u + v + rng.normal(size=1200), "u": u, "v": v, "class": u + v > 0}
    assert run_select(columns, top=1).selected == ["proxy"]
    assert sorted(run_select(columns, top=2).selected) == ["u", "v"]


@pytest.mark.parametrize("noise_column", ["a00", "a01"], ids=["numeric", "categorical"])
def test_select_finds_column_whose_missingness_predicts_label(noise_column):
    rng = np.random.default_rng(0)
    labels = rng.random(600) < 0.4
    noise_columns = make_noise_columns(rng, 600, 8)
    columns = {name: pa.array(values, mask=rng.random(600) < 0.3) for name, values in noise_columns.items()}
    uninformative_values = make_noise_columns(rng, 600, 2)[noise_column]
    is_missing = labels ^ (rng.random(600) < 0.1)
    columns |= {"gaps": pa.array(uninformative_values, mask=is_missing), "class": labels}
    assert run_select(columns).selected == ["gaps"]


def test_select_accepts_missing_values_and_scores_only_labeled_rows():
    rng, columns = make_classification_columns(0, row_count=4000)
    incomplete_columns = {name: pa.array(values, mask=rng.random(4000) < 0.1) for name, values in columns.items()}
    incomplete_columns["class"] = pa.array(columns["class"], mask=np.arange(4000) % 5 > 0)
    result = run_select(incomplete_columns, top=3)
    assert result.selected == ["x", "kind", "z"]
    assert (result.rows, result.labelled_rows, result.scored_rows) == (4000, 800, 800)


def test_select_lists_kept_columns_first_and_counts_them_toward_top():
    _, columns = make_classification_columns(0)
    result = run_select(columns, top=3, keep="a03")
    assert result.selected == ["a03", "x", "kind"]
    assert [step.kept for step in result.steps] == [True, False, False]
    assert run_select(columns, keep="a03,z").selected == ["a03", "z", "x", "kind"]


def test_select_finds_column_that_interacts_with_kept_column():
    rng = np.random.default_rng(0)
    u, v = rng.normal(size=(2, 600))
    columns = make_noise_columns(rng, 600, 20) | {"u": u, "v": v, "class": u * v > 0}
    assert run_select(columns, keep="u").selected == ["u", "v"]


def test_select_is_independent_of_order_partitioning_threads_and_engine(run_options, tmp_path):
    rng, columns = make_classification_columns(1, row_count=1500)
    columns["class"] = pa.array(columns["class"], mask=rng.random(1500) < 0.2)
    table = pa.table(columns)
    shuffled_table = table.take(rng.permutation(1500)).select(table.column_names[::-1])
    for file_index in range(3):
        pq.write_table(shuffled_table.slice(500 * file_index, 500), tmp_path / f"{file_index}.parquet")
    options = {"label": "class", "top": 5, "sample": 700}
    expected = sparkred.select(table, threads=1, **options)
    assert sparkred.select(tmp_path, **options, **run_options).steps == expected.steps


@pytest.mark.parametrize(
    "columns",
    [
        {"a": [1, 2], "class": ["p", "q"]},
        {"a": [1.0] * 4, "b": [None] * 4, "class": ["p", "q", "p", None]},
        {"a": [0.5, 1.5, 2.5, 3.5], "b": list("ppqq"), "class": list("wxyz")},
    ],
)
def test_select_on_degenerate_table_returns_finite_scores(columns):
    assert run_select(columns).selected == []
    result = run_select(columns, top=2)
    assert sorted(result.selected) == sorted(set(columns) - {"class"})
    assert all(np.isfinite([step.gain, step.score, step.evidence, step.stability]).all() for step in result.steps)


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ({"label": None}, "Pass label=COL"),
        ({"label": "same"}, "one class only"),
        ({"label": "empty"}, "no value in any row"),
        ({"top": 0}, "top must be an integer >= 1, got 0"),
        ({"sample": 5}, "sample must be an integer >= 100, got 5"),
        ({"top": 1, "keep": "x,z"}, "more than top=1"),
        ({"delta": 0.1}, "no option 'delta'"),
    ],
)
def test_select_with_invalid_option_raises_input_error(options, expected_message):
    _, columns = make_classification_columns(0, row_count=50)
    table = pa.table(columns | {"same": ["p"] * 50, "empty": [None] * 50})
    with pytest.raises(sparkred.InputError, match=expected_message):
        sparkred.select(table, **{"label": "class"} | options)


def test_select_cli_prints_json_or_text(tmp_path, capsys):
    _, columns = make_classification_columns(0)
    table_path = tmp_path / "table.parquet"
    pq.write_table(pa.table(columns), table_path)
    arguments = ["select", str(table_path), "--label", "class", "--top", "2", "--threads", "1"]

    assert run_cli([*arguments, "--json"]) == 0
    json_result = json.loads(capsys.readouterr().out)
    assert json_result["selected"] == [step["attribute"] for step in json_result["steps"]] == ["x", "kind"]
    assert json_result["seconds"]["total"] >= json_result["seconds"]["search"] > 0

    assert run_cli(arguments) == 0
    assert "Selected 2 of 13 attributes: x, kind" in capsys.readouterr().out
