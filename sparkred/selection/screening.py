"""Screen the columns of a very wide table, so that the search reads only the few hundred most promising ones.

Each column is divided into a few bins, and scored by an analysis of variance on all labeled rows. Only the rows outside
its largest bin are stored, so the cost is proportional to the nonzero values. Half of the survivors have the best
scores on the label. The others are chosen in rounds, on the residuals of the significant survivors so far, so that
copies of one strong predictor cannot displace all other predictors.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise, starmap
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparkred.engine.base import Engine
from sparkred.engine.jit import compile_kernel
from sparkred.engine.memory import SAMPLED_ROWS_FRACTION, SHARDS_FRACTION
from sparkred.errors import InputError
from sparkred.io.dataset import ESTIMATED_VALUE_BYTES, Dataset, collect_table, partition_table
from sparkred.io.sparse import collect_columns, get_sparse_columns
from sparkred.io.types import (
    STRING,
    ArrowColumn,
    get_canonical_type,
    is_sparse_type,
    to_canonical_array,
    to_float_array,
)
from sparkred.model.costs import AttributeCosts
from sparkred.options.columns import RadiusOptions
from sparkred.options.model import SelectOptions
from sparkred.phases import track_phase
from sparkred.preprocessing import limits
from sparkred.preprocessing.profile import profile_table
from sparkred.preprocessing.roles import ColumnRoles
from sparkred.preprocessing.sampling import parse_row_weights
from sparkred.results.columns import CONSTANT_REASON, OVER_BUDGET_REASON, SCREENED_OUT_REASON
from sparkred.selection.binned_attributes import compute_chi_squared_z_scores, divide_or_zero
from sparkred.selection.duplicates import RECORD_ID_COLUMN, is_repetition_expected
from sparkred.selection.quantization import MAX_HASH_COEFFICIENT, discretize_target, encode_classes
from sparkred.selection.scorer import compute_critical_z_score
from sparkred.selection.verification import ColumnDecoder

# A sparse table is screened above both limits, because the search would densify a large sample of its rows.
MAX_UNSCREENED_SPARSE_COLUMNS = 1000
MAX_UNSCREENED_SPARSE_VALUES = 20_000_000
MIN_SURVIVOR_COUNT = 128
SURVIVORS_PER_SELECTED_COLUMN = 4
ASSUMED_TOP = 128  # if `top` is not set
RESIDUAL_ROUND_COUNT = 8
BIN_COUNT = 10  # missing, zero, three quartiles, and the four ranges that these delimit; categories share bins
MISSING_BIN = 0
ZERO_BIN = 1
MIN_VALUES_FOR_QUARTILES = 200  # fewer nonzero values are divided only at their median
COLUMNS_PER_BLOCK = 2048
TERM_PRECISION = 2.0**-24  # sums of multiples of this are exact, and so do not depend on the order of the rows


def _bin_column(column: ArrowColumn) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows outside the largest bin of `column`, and their bins, which are renumbered so that it is 0."""
    if is_sparse_type(column.type):
        runs = pa.concat_arrays(column.chunks)  # unlike a slice, a copy has only its own runs
        values = runs.values
        run_ends = runs.run_ends.to_numpy()
    else:
        values = column
        run_ends = np.arange(1, len(values) + 1)
    run_lengths = run_ends.copy()
    run_lengths[1:] -= run_ends[:-1]
    if get_canonical_type(values.type) == STRING:
        values = to_canonical_array(values)
        ranks = pc.rank(values, tiebreaker="dense").to_numpy().astype(np.int64)
        bins = np.where(values.is_null(), MISSING_BIN, 1 + ranks % (BIN_COUNT - 1))
    else:
        numbers = to_float_array(values)
        is_nonzero = np.abs(numbers) > 0
        nonzeros = np.sort(numbers.repeat(run_lengths * is_nonzero))
        quartiles = np.array([1, 2, 3] if len(nonzeros) >= MIN_VALUES_FOR_QUARTILES else [2])
        edges = nonzeros[quartiles * len(nonzeros) // 4] if len(nonzeros) else nonzeros
        quantile_bins = ZERO_BIN + 1 + edges.searchsorted(numbers, "left") + edges.searchsorted(numbers, "right")
        bins = np.where(is_nonzero, quantile_bins, np.where(numbers == 0, ZERO_BIN, MISSING_BIN))
    bins = (bins - np.bincount(bins, run_lengths).argmax()) % BIN_COUNT
    stored_lengths = run_lengths * (bins > 0)
    rows = (run_ends - stored_lengths.cumsum()).repeat(stored_lengths)
    return (rows + np.arange(len(rows))).astype(np.int32), bins.astype(np.uint8).repeat(stored_lengths)


def _iter_columns(dataset: Dataset, names: list[str], engine: Engine) -> Iterator[ArrowColumn]:
    """Yield the columns `names` of `dataset`. Dense ones are read in blocks that fit in the memory budget."""
    sparse_columns = get_sparse_columns(dataset)
    block_size = 1 + int(SAMPLED_ROWS_FRACTION * engine.memory_bytes) // ESTIMATED_VALUE_BYTES // dataset.row_count
    for start in range(0, len(names), block_size):
        block = names[start : start + block_size]
        dense_names = [name for name in block if name not in sparse_columns]
        dense_table = collect_table(dataset, dense_names) if dense_names else {}
        yield from (sparse_columns[name] if name in sparse_columns else dense_table[name] for name in block)


@compile_kernel
def _sum_entries_by_bin(
    offsets: np.ndarray, rows: np.ndarray, bins: np.ndarray, row_terms: np.ndarray, sums: np.ndarray
) -> None:
    """Add `row_terms` [row, term] to `sums` [column, bin, term], for the entries of a `_BinnedColumns`."""
    for column in range(len(sums)):
        for entry in range(offsets[column], offsets[column + 1]):
            for term in range(row_terms.shape[1]):
                sums[column, bins[entry], term] += row_terms[rows[entry], term]


@dataclass(frozen=True)
class _BinnedColumns:
    """The concatenated results of `_bin_column`. A row that has no entry in a column is in its bin 0."""

    offsets: np.ndarray  # [column + 1]: the first entry of each column
    rows: np.ndarray  # [entry]
    bins: np.ndarray  # [entry]

    @classmethod
    def from_dataset(cls, dataset: Dataset, names: list[str], engine: Engine) -> Self:
        """Bin the columns `names` of `dataset`. Raise InputError if their entries exceed the memory budget."""
        binned_columns = []
        available_bytes = SHARDS_FRACTION * engine.memory_bytes / 2  # concatenating copies them
        for rows, bins in map(_bin_column, _iter_columns(dataset, names, engine)):
            binned_columns.append((rows, bins))
            available_bytes -= rows.nbytes + bins.nbytes
            if available_bytes < 0:
                raise InputError(
                    f"Only {len(binned_columns) - 1:,} of the {len(names):,} columns fit in memory for screening. "
                    "Increase --memory, or pass fewer rows."
                )
        rows_by_column, bins_by_column = zip(*binned_columns, strict=True)
        offsets = np.cumsum([0, *map(len, rows_by_column)])
        return cls(offsets, np.concatenate(rows_by_column), np.concatenate(bins_by_column))

    def find_record_ids(self, labels: np.ndarray) -> np.ndarray | None:
        """Return an id for each row that its duplicates share, or None if equal rows are expected by chance."""
        column_entries = list(starmap(slice, pairwise(self.offsets)))
        coefficients = np.random.default_rng(0).integers(MAX_HASH_COEFFICIENT, size=(len(column_entries), BIN_COUNT))
        row_hashes = np.zeros(len(labels), np.int64)
        for entries, bin_coefficients in zip(column_entries, coefficients, strict=True):
            row_hashes[self.rows[entries]] += bin_coefficients[self.bins[entries]]
        _, pattern_ids = np.unique(row_hashes, return_inverse=True)
        bin_counts = (
            np.append(np.bincount(self.bins[entries])[1:], len(labels) - len(self.bins[entries]))
            for entries in column_entries
        )
        return None if is_repetition_expected(bin_counts, pattern_ids, labels) else pattern_ids

    def score_columns(self, start: int, count: int, row_terms: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the z-scores and the mean residuals [column, bin, output] of `count` columns from `start`."""
        offsets = self.offsets[start : start + count + 1]
        totals = np.einsum("rt->t", row_terms)
        sums = np.zeros((len(offsets) - 1, BIN_COUNT, len(totals)))
        _sum_entries_by_bin(offsets, self.rows, self.bins, row_terms, sums)
        sums[:, 0] = totals - sums.sum(1)
        weights = sums[..., 0]
        residual_sums = sums[..., 2:]
        # Only products of different rows count, so that a single row of a rare class is no evidence.
        pair_products = (residual_sums**2).sum(2) - sums[..., 1]
        excess = divide_or_zero(pair_products * totals[0], weights * totals[1]).sum(1) + 1
        degrees_of_freedom = np.count_nonzero(pair_products, axis=1) - 1
        z_scores = compute_chi_squared_z_scores(
            divide_or_zero(excess, degrees_of_freedom), degrees_of_freedom, max(1, residual_sums.shape[2] - 1)
        )
        return np.where(degrees_of_freedom > 0, z_scores, -np.inf), divide_or_zero(residual_sums, weights[..., None])


def _build_row_terms(residuals: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return [row, term]: the weight, the sum of the squares of the weighted `residuals`, and each of those."""
    weighted_residuals = weights[:, None] * residuals
    terms = np.column_stack([weights, (weighted_residuals**2).sum(1), weighted_residuals])
    return np.asarray(np.round(terms / TERM_PRECISION) * TERM_PRECISION)


def _read_targets(dataset: Dataset, roles: ColumnRoles, engine: Engine) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the labels, the centered targets [row, output], and the weights: at most 1, and 0 if unlabeled."""
    label_roles = replace(roles, candidates=[])
    profile = profile_table(dataset, label_roles, RadiusOptions(), engine, allow_regression=True)
    table = collect_table(dataset, label_roles.required_columns)
    classes = None if profile.is_regression_target else profile.classes
    labels = ColumnDecoder(str(roles.label), classes).decode_values(table)
    is_labeled = ~np.isnan(labels)
    weights = is_labeled.astype(np.float64)
    if roles.weight is not None:
        weights *= parse_row_weights(roles.weight, to_canonical_array(table[roles.weight]), is_labeled)
    weights = divide_or_zero(weights, weights.max(keepdims=True))
    if classes is None:
        outputs = discretize_target(labels[weights > 0])[0][:, None]
    else:
        class_ids = encode_classes(labels[weights > 0])
        outputs = np.eye(class_ids.max(initial=0) + 1)[class_ids]
    targets = np.zeros((len(labels), outputs.shape[1]))
    targets[weights > 0] = outputs
    totals = _build_row_terms(targets, weights).sum(0)
    return labels, targets - divide_or_zero(totals[2:], totals[:1]), weights


def _choose_survivors(
    columns: _BinnedColumns, residuals: np.ndarray, weights: np.ndarray, priorities: np.ndarray, survivor_count: int
) -> np.ndarray:
    """Return a mask of the `survivor_count` best `columns`, by `priorities` first. `residuals` is modified."""
    column_count = len(priorities)
    critical_z_score = compute_critical_z_score(column_count)
    is_survivor = np.zeros(column_count, bool)
    row_terms = _build_row_terms(residuals, weights)
    for total_count in np.linspace(survivor_count / 2, survivor_count, 1 + RESIDUAL_ROUND_COUNT).astype(int):
        block_starts = range(0, column_count, COLUMNS_PER_BLOCK)
        z_scores = np.concatenate(
            [columns.score_columns(start, COLUMNS_PER_BLOCK, row_terms)[0] for start in block_starts]
        )
        chosen = np.lexsort((-z_scores, -priorities, is_survivor))[: total_count - is_survivor.sum()]
        is_survivor[chosen] = True
        for column in chosen[z_scores[chosen] > critical_z_score]:
            (z_score,), (mean_residuals,) = columns.score_columns(column, 1, row_terms)
            if z_score > critical_z_score:
                entries = slice(*columns.offsets[column : column + 2])
                residuals -= mean_residuals[0]
                residuals[columns.rows[entries]] -= (mean_residuals - mean_residuals[0])[columns.bins[entries]]
                row_terms = _build_row_terms(residuals, weights)
    return is_survivor


@track_phase("profile")
def screen_columns(
    dataset: Dataset, roles: ColumnRoles, options: SelectOptions, engine: Engine, previous_names: Sequence[str] = ()
) -> tuple[Dataset, ColumnRoles]:
    """Exclude most candidates of `roles` if `dataset` is too wide to search, and otherwise return both unchanged.

    The columns in `roles.keep` and `previous_names` always survive, and those that cost more than the budget are last.
    """
    names = roles.candidates
    required_names = {*roles.keep, *previous_names}
    survivor_count = max(MIN_SURVIVOR_COUNT, SURVIVORS_PER_SELECTED_COLUMN * (options.top or ASSUMED_TOP))
    survivor_count += len(required_names)
    is_large_sparse = dataset.row_count * len(names) > MAX_UNSCREENED_SPARSE_VALUES and get_sparse_columns(dataset)
    is_too_wide = len(names) > limits.MAX_COLUMNS or (is_large_sparse and len(names) > MAX_UNSCREENED_SPARSE_COLUMNS)
    if not is_too_wide or len(names) <= survivor_count or not dataset.row_count:
        return dataset, roles
    is_over_budget = np.zeros(len(names), bool)
    if options.budget is not None:
        is_over_budget = AttributeCosts.from_mapping(options.costs, names).compute_marginal_costs([]) > options.budget
    priorities = np.where([name in required_names for name in names], 1, -1 * is_over_budget)
    labels, targets, weights = _read_targets(dataset, roles, engine)
    columns = _BinnedColumns.from_dataset(dataset, names, engine)
    is_survivor = _choose_survivors(columns, targets, weights, priorities, survivor_count)

    reasons = np.array([SCREENED_OUT_REASON] * len(names), object)
    reasons[is_over_budget] = OVER_BUDGET_REASON
    reasons[np.diff(columns.offsets) == 0] = CONSTANT_REASON
    roles = roles.exclude_columns({names[index]: reasons[index] for index in np.flatnonzero(~is_survivor)})
    table = pa.table(collect_columns(dataset, roles.required_columns))
    schema = dataset.schema
    if (record_ids := columns.find_record_ids(labels)) is not None:
        table = table.append_column(RECORD_ID_COLUMN, [record_ids])
        schema = schema.append(table.field(RECORD_ID_COLUMN))
    return replace(dataset, schema=schema, partitions=partition_table(table, engine)), roles
