"""Prove with a sort that one attribute, the dominator, discerns every pair of rows that another attribute discerns.

That holds for a copy of a column, in any unit or with other category names. Once the rows are sorted by the dominator,
the pairs that it does not discern lie within a sliding window of its radius. So it suffices that the other attribute's
range in each window is within its own radius.
"""

import math
from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from sparkred.engine.base import ShuffleWriter
from sparkred.engine.jit import compile_kernel
from sparkred.preprocessing.encoder import EncodedTable, RowLoader, RowSource
from sparkred.preprocessing.layout import ShardLayout
from sparkred.preprocessing.shard import Shard

SORT_BYTES_PER_ROW = 100  # The memory of a task that sorts, including the rows that it shares with other tasks.


class DominanceClaim(NamedTuple):
    """The claim that `dominator` discerns every pair of rows that `attribute` discerns."""

    attribute: int
    dominator: int


class _ClaimPlan(NamedTuple):
    """A claim, with the ranges of the dominator that consecutive shuffle partitions check."""

    claim: DominanceClaim
    value_radius: float
    dominator_radius: float
    range_bounds: np.ndarray  # ascending, from -inf to inf
    first_partition_id: int


@compile_kernel
def _has_wide_window(dominator_values: np.ndarray, values: np.ndarray, radii: np.ndarray, queue: np.ndarray) -> bool:
    """Return whether two rows are within the radius in `dominator_values`, and beyond it in `values`.

    Args:
        dominator_values: float64 [row], ascending and without NaN.
        values: float64 [row], without NaN.
        radii: float64 [2], the radius of `dominator_values` and that of `values`.
        queue: int64 [row], scratch space for a monotonic queue of the rows that can become a window's maximum.
    """
    for sign in (1.0, -1.0):
        head = 0
        tail = 0
        for row in range(len(values)):
            while head < tail and dominator_values[row] - dominator_values[queue[head]] > radii[0]:
                head += 1
            if head < tail and sign * values[queue[head]] - sign * values[row] > radii[1]:
                return True
            while head < tail and sign * values[queue[tail - 1]] <= sign * values[row]:
                tail -= 1
            queue[tail] = row
            tail += 1
    return False


def _sort_and_merge_ties(dominator_values: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Sort the rows by `dominator_values`, and keep only the minimum and maximum of `values` among tied rows."""
    order = np.argsort(dominator_values)
    dominator_values = dominator_values[order]
    values = values[order]
    tie_starts = np.flatnonzero(np.append(True, dominator_values[1:] != dominator_values[:-1]))
    if 2 * len(tie_starts) >= len(values):
        return dominator_values, values
    extremes = np.stack([np.minimum.reduceat(values, tie_starts), np.maximum.reduceat(values, tie_starts)], axis=1)
    return np.repeat(dominator_values[tie_starts], 2), extremes.ravel()


def _select_rows_for_range(
    dominator_values: np.ndarray, values: np.ndarray, low: float, high: float, radius: float
) -> np.ndarray:
    """Return the indices of the sorted rows that decide all pairs whose lower dominator value is in [`low`, `high`].

    A row above `high` that is within `radius` of `low` is paired with the whole range, so of those rows only the two
    with the extreme `values` matter.
    """
    start = int(np.searchsorted(dominator_values, low))
    stop = int(np.searchsorted(dominator_values, high, "right"))
    with np.errstate(invalid="ignore", over="ignore"):
        shared_stop = stop + np.count_nonzero(dominator_values[stop:] - low <= radius)
        window_stop = stop + np.count_nonzero(dominator_values[stop:] - high <= radius)
    shared_values = values[stop:shared_stop]
    extreme_rows = stop + np.array([shared_values.argmin(), shared_values.argmax()] if len(shared_values) else [], int)
    return np.concatenate([np.arange(start, stop), extreme_rows, np.arange(shared_stop, window_stop)])


def _scatter_claim_rows(
    load_rows: RowLoader, layout: ShardLayout, plans: Sequence[_ClaimPlan], send: ShuffleWriter, source: RowSource
) -> np.ndarray:
    """Send the two values of each row of `source` to the partitions of each of `plans`.

    Returns:
        float64 [plan, 2, 2]: the minimum and maximum of the claim's attribute in all rows, and then in the rows in
        which the dominator is missing. Those rows are not sent, because they form undiscerned pairs with all rows.
    """
    shard = load_rows(source, None)
    extremes = np.empty((len(plans), 2, 2))
    for plan_index, plan in enumerate(plans):
        values, dominator_values = layout.decode_attributes(shard, plan.claim)
        lacks_dominator = np.isnan(dominator_values)
        extremes[plan_index] = [
            (np.fmin.reduce(subset, initial=np.inf), np.fmax.reduce(subset, initial=-np.inf))
            for subset in (values, values[lacks_dominator])
        ]
        is_complete = ~lacks_dominator & ~np.isnan(values)
        dominator_values, values = _sort_and_merge_ties(dominator_values[is_complete], values[is_complete])
        for partition_id, (low, high) in enumerate(pairwise(plan.range_bounds), plan.first_partition_id):
            rows = _select_rows_for_range(dominator_values, values, low, high, plan.dominator_radius)
            if len(rows):
                metadata = {"plan_index": str(plan_index)}
                send(partition_id, pa.table([dominator_values[rows], values[rows]], ["by", "value"], metadata=metadata))
    return extremes


def _has_counterexample(plans: Sequence[_ClaimPlan], tables: Sequence[pa.Table]) -> bool:
    """Return whether two of the rows in `tables`, which `_scatter_claim_rows` sent, refute their claim."""
    if not tables:
        return False
    plan = plans[int(tables[0].schema.metadata[b"plan_index"])]
    dominator_values, values = (column.to_numpy() for column in pa.concat_tables(tables).columns)
    order = np.argsort(dominator_values, kind="stable")  # merges the sorted runs
    radii = np.array([plan.dominator_radius, plan.value_radius])
    return bool(_has_wide_window(dominator_values[order], values[order], radii, order))


def _choose_range_bounds(sampled_values: np.ndarray, radius: float, quantile_count: int) -> np.ndarray:
    """Divide the dominator's values, so that neither a range nor that range plus `radius` has many rows."""
    finite_values = np.sort(sampled_values[np.isfinite(sampled_values)])
    ranks = np.arange(1, quantile_count) * len(finite_values) // quantile_count
    quantiles = finite_values[ranks] if len(finite_values) else finite_values
    return np.unique(np.concatenate([[-np.inf, np.inf], quantiles, quantiles - radius]))


def verify_dominance(table: EncodedTable, claims: Sequence[DominanceClaim], sampled_rows: Shard) -> bool:
    """Return whether all `claims` hold for every two rows of `table`, whatever their labels. This runs one shuffle.

    `sampled_rows` are a few rows of `table`. They only balance the tasks.
    """
    if not claims:
        return True
    engine = table.engine
    layout = table.layout
    read_attributes = list(range(len(layout.slots)))
    if not table.is_encoded:
        read_attributes = sorted({attribute for claim in claims for attribute in claim})
        table = table.project_attributes(read_attributes)
    quantile_count = math.ceil(table.row_count * SORT_BYTES_PER_ROW / engine.task_memory_bytes)
    plans = []
    partition_count = 0
    for claim in claims:
        value_radius, dominator_radius = (layout.get_radius(attribute) for attribute in claim)
        (sampled_values,) = layout.decode_attributes(sampled_rows, [claim.dominator])
        range_bounds = _choose_range_bounds(sampled_values, dominator_radius, quantile_count)
        read_claim = DominanceClaim(*map(read_attributes.index, claim))
        plans.append(_ClaimPlan(read_claim, value_radius, dominator_radius, range_bounds, partition_count))
        partition_count += len(range_bounds) - 1

    load_rows, sources = table.plan_reading()
    tasks = [source for source, _ in sources]
    scatter = partial(_scatter_claim_rows, load_rows, table.layout, plans)
    gather = partial(_has_counterexample, plans)
    shard_extremes, is_refuted = engine.run_shuffle(scatter, tasks, gather, partition_count, "Comparing copies")

    all_minimums, unpaired_minimums = np.min(shard_extremes, axis=0)[..., 0].T
    all_maximums, unpaired_maximums = np.max(shard_extremes, axis=0)[..., 1].T
    with np.errstate(invalid="ignore", over="ignore"):
        distances = np.fmax(all_maximums - unpaired_minimums, unpaired_maximums - all_minimums)
    return not any(is_refuted) and not (distances > [plan.value_radius for plan in plans]).any()
