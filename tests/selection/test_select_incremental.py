"""Test that `update_selection` is stable under noise, and swaps a column only for a significantly better one."""

import numpy as np
import pyarrow as pa
import pytest

from sparkred.api.context import open_context
from sparkred.options.commands import SelectCommand
from sparkred.options.model import SelectOptions
from sparkred.selection.fit import fit_selection, update_selection
from sparkred.selection.model import ZERO_RADIUS_OPTIONS


def make_batch(rng, row_count, compute_signal):
    """Return a table whose class is the sign of `compute_signal(latent, columns)` plus noise.

    Columns `u` and `twin` are equally noisy measurements of `latent`, so a full selection may choose either one.
    """
    columns = {name: rng.normal(size=row_count) for name in ["v", "w", "x", "n0", "n1", "n2", "n3", "n4"]}
    latent = rng.normal(size=row_count)
    columns |= {name: latent + 0.4 * rng.normal(size=row_count) for name in ("u", "twin")}
    labels = compute_signal(latent, columns) + 0.3 * rng.normal(size=row_count) > 0
    return pa.table(columns | {"class": labels})


def compute_stationary_signal(latent, columns):
    """Return the signal of `make_batch` for batches without drift."""
    return latent + 0.8 * columns["v"]


def run_selection(table, previous_selection=None, **option_values):
    """Update the column names in `previous_selection` on `table`, or run a full selection if that is None."""
    options = SelectOptions(label="class", **option_values)
    command = SelectCommand(table, label="class", keep=options.keep, threads=1)
    with open_context(command) as context:
        encoded_table, roles = context.encode_input(command, ZERO_RADIUS_OPTIONS)
        if previous_selection is None:
            return fit_selection(encoded_table, roles, options)
        return update_selection(encoded_table, roles, previous_selection, options)


@pytest.mark.parametrize("top", [2, 5])
def test_update_selection_without_drift_is_stable_while_full_selection_varies(top):
    rng = np.random.default_rng(0)
    table = make_batch(rng, 600, compute_stationary_signal)
    initial_selection = run_selection(table, top=top).selected
    full_selections = set()
    for _ in range(8):
        table = pa.concat_tables([table.slice(300), make_batch(rng, 300, compute_stationary_signal)])
        result = run_selection(table, initial_selection, top=top)
        assert result.selected == initial_selection
        assert result.swaps == []
        full_selections.add(frozenset(run_selection(table, top=top).selected))
    assert len(full_selections) > 1


def test_update_selection_after_drift_swaps_column_at_same_index_and_reports_reason():
    table = make_batch(np.random.default_rng(0), 800, lambda latent, columns: latent + columns["w"])
    result = run_selection(table, ["v", "u"], top=2)
    (swap,) = result.swaps
    assert result.selected == ["w", "u"]
    assert (swap.added, swap.removed) == ("w", "v")
    assert swap.evidence > result.chance_level
    assert swap.advantage > 0.1
    assert "'w' replaces 'v'" in swap.reason
    assert run_selection(table, result.selected, top=2).swaps == []


def test_update_selection_replaces_informative_column_with_much_better_one():
    table = make_batch(np.random.default_rng(0), 800, lambda _, columns: 0.5 * columns["v"] + columns["w"])
    assert run_selection(table, ["v"], top=1).selected == ["w"]


def test_update_selection_swaps_in_both_columns_of_interaction():
    table = make_batch(np.random.default_rng(0), 800, lambda _, columns: 3 * columns["w"] * columns["x"])
    result = run_selection(table, ["u", "v"], top=2)
    assert sorted(result.selected) == ["w", "x"]
    assert sorted(swap.removed for swap in result.swaps) == ["u", "v"]


def test_update_selection_never_removes_kept_column():
    table = make_batch(np.random.default_rng(0), 800, lambda _, columns: columns["w"] + columns["x"])
    result = run_selection(table, ["n0", "v"], top=2, keep="n0")
    assert result.selected[0] == "n0"
    assert [swap.removed for swap in result.swaps] == ["v"]


def test_update_selection_without_top_adds_significant_column_and_removes_none():
    table = make_batch(np.random.default_rng(0), 800, lambda _, columns: columns["v"] + columns["w"])
    result = run_selection(table, ["v"])
    assert result.selected == ["v", "w"]
    assert [(swap.added, swap.removed) for swap in result.swaps] == [("w", None)]
    assert run_selection(table, ["n1", "w", "v"]).selected == ["n1", "w", "v"]


def test_update_selection_replaces_column_that_no_longer_exists():
    table = make_batch(np.random.default_rng(0), 800, lambda _, columns: columns["v"] + columns["w"])
    result = run_selection(table, ["gone", "v"], top=2)
    assert result.selected == ["w", "v"]
    assert "'gone', which is no longer an attribute" in result.swaps[0].reason
