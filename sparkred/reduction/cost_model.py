"""Estimate the time and memory of a search, and suggest the option that would reduce them.

The model assumes independent attributes, so a search over correlated attributes takes longer than estimated.
"""

import logging
import math
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from sparkred.engine.base import Engine
from sparkred.engine.memory import PROCESS_OVERHEAD_BYTES, SIGNATURE_CACHE_FRACTION
from sparkred.io.dataset import Dataset
from sparkred.options.model import ReduceOptions
from sparkred.pairs.partitioning import MAX_SPLIT_WORK_FRACTION
from sparkred.pairs.planner import MAX_BIN_SELECTIVITY, REPARTITION_COST_PER_ROW
from sparkred.pairs.projection import compute_max_pair_count
from sparkred.pairs.sampling import MAX_PAIRING_ROTATIONS, MAX_SAMPLE_BITS, MIN_DRAWS
from sparkred.pairs.sparse import estimate_non_modal_count, should_use_sparse_index
from sparkred.pairs.witnesses import MAX_PAIR_EXPANSION, compute_search_capacity
from sparkred.preprocessing.encoder import (
    PREPROCESS_SECONDS_PER_VALUE,
    EncodedTable,
    compute_max_shard_rows,
    encode_dataset,
    hash_shard_rows,
)
from sparkred.preprocessing.layout import ShardLayout
from sparkred.preprocessing.profile import Profile
from sparkred.preprocessing.shard import ShardHandle
from sparkred.results.formatting import format_duration
from sparkred.results.reduce import DryRunEstimate
from sparkred.selection.fit import estimate_scoring_seconds

logger = logging.getLogger(__name__)

# Single-core costs, fitted to the runs in docs/benchmarks.md.
SWEEP_SECONDS_PER_COMPARISON = 6e-12
PAIR_LIST_SECONDS_PER_COMPARISON = 5e-10
SPLIT_SECONDS_PER_ROW = 2.5e-8
COUNT_SECONDS_PER_VALUE = 3e-9
COUNT_SECONDS_PER_SPARSE_ENTRY = 1e-8
SIGNATURE_SCAN_SECONDS_PER_BYTE = 3e-11
SPILL_SECONDS_PER_BYTE = 2e-9
SAMPLE_SEARCH_SECONDS_PER_ATTRIBUTE = 0.025

PAIRS_PER_ROW_AT_LEAF = 80  # a block with fewer pairs per row is compared directly instead of being split further
MISSING_REPLICATION_FACTOR = 10  # rows that a split copies, relative to the rows with a missing value
NEIGHBORHOOD_COST_FACTOR = 3  # each pair is counted from both rows, and pruning takes a pass for every attribute
VERIFICATION_PAIR_FRACTION = 1e-7  # the fraction of pairs that is assumed to be undiscerned when verification starts
PRUNING_CAPACITY_FRACTION = 0.25  # of the witness search capacity, the pairs that a pruning pass aims to leave
SAMPLED_PAIR_COUNT = MIN_DRAWS * MAX_PAIRING_ROTATIONS
MAX_SAMPLE_WIDTH = MAX_SAMPLE_BITS // SAMPLED_PAIR_COUNT  # the sample of a table with more attributes has fewer pairs
MIN_SAMPLED_WITNESSES = 3  # expected for each attribute
PROJECTED_SCAN_COUNT = 2  # one for the remaining pairs, and parts of a few for witnesses
MIN_ADVISED_SPEEDUP = 1.5
TABLE_COPIES_IN_MEMORY = 3
MAX_PAIR_MEMORY_BYTES = 5e8
BITS_PER_BYTE = 8
MIN_REPORTED_SECONDS = 10
MIN_ROWS_FOR_ESTIMATE = 50_000

# The columns of `SearchCostModel._pass_costs`.
UNDISCERNED_PAIRS_COLUMN = 0
PASS_SECONDS_COLUMN = 1  # the fixed cost of a pass over the table
CANDIDATE_SECONDS_COLUMN = 2  # the additional cost of each candidate attribute that the pass scores
SHUFFLE_SECONDS_COLUMN = 3  # the cost of repartitioning the table for the pass


@dataclass(frozen=True)
class SearchCostModel:
    """The expected cost of searching a table. All times are single-core seconds.

    Attributes:
        profile: The profile of the table.
        layout: The slot of each attribute in a shard.
        selectivity: The table's `EncodedTable.selectivity`.
        row_count: The number of rows.
        shard_count: The number of shards.
        engine: The engine whose memory and parallelism apply.
        deduplicated_fraction: The fraction of the rows that remains after duplicates are merged.
    """

    profile: Profile
    layout: ShardLayout
    selectivity: np.ndarray
    row_count: int
    shard_count: int
    engine: Engine
    deduplicated_fraction: float

    @property
    def pair_count(self) -> float:
        """The number of labeled and unlabeled pairs of distinct rows, assuming classes of equal size."""
        labeled_count = self.profile.labeled_row_count
        unlabeled_count = self.row_count - labeled_count
        class_count = max(len(self.profile.classes), 1)
        ordered_pair_count = labeled_count**2 * (1 - 1 / class_count) + unlabeled_count**2
        return ordered_pair_count / 2 * self.deduplicated_fraction**2

    @property
    def peak_memory_bytes(self) -> int:
        """The expected peak memory, which is at most the engine's limit."""
        table_bytes = TABLE_COPIES_IN_MEMORY * self.row_count * self.layout.row_bytes
        pair_bytes = int(min(self.pair_count, MAX_PAIR_MEMORY_BYTES))
        return min(self.engine.memory_bytes, PROCESS_OVERHEAD_BYTES + table_bytes + pair_bytes)

    @property
    def preprocessing_seconds(self) -> float:
        """The time to profile and encode the table, and to spill it if it has several shards."""
        return self._reading_seconds + self._spill_seconds if self.shard_count > 1 else self._reading_seconds

    @property
    def _reading_seconds(self) -> float:
        """The time of a few passes that read every value."""
        return self.row_count * len(self.layout.slots) * PREPROCESS_SECONDS_PER_VALUE

    @property
    def _spill_seconds(self) -> float:
        """The time to write or read the encoded table once."""
        return self.row_count * self.layout.row_bytes * SPILL_SECONDS_PER_BYTE

    @cached_property
    def _pass_costs(self) -> np.ndarray:
        """The cost of a counting pass after each step of a search that selects the most selective attributes first.

        Row k describes the pass with k attributes selected. The `*_COLUMN` constants name the columns.
        """
        layout = self.layout
        missing_counts = [self.profile.missing_counts[name] for name in self.profile.attribute_names]
        value_selectivity, key_selectivity = self.selectivity
        undiscerned_pairs = self.pair_count
        block_pairs = self.pair_count  # the pairs in the blocks that remain after splitting on keys
        block_rows = self.row_count * self.deduplicated_fraction  # includes rows that a split copies to several blocks
        split_seconds = 0.0
        swept_count = 0  # selected attributes that are compared pair by pair, because no split decides them
        shards_per_bucket = float(self.shard_count)
        replication_factor = 1.0  # of the rows, by repartitioning
        can_repartition = self.shard_count > 1 + REPARTITION_COST_PER_ROW

        passes = [(undiscerned_pairs, 0.0, block_rows * shards_per_bucket * COUNT_SECONDS_PER_VALUE, 0.0)]
        for attribute in np.argsort(value_selectivity[layout.slots]).tolist():
            slot = layout.slots[attribute]
            missing_fraction = missing_counts[attribute] / self.row_count
            undiscerned_pairs *= value_selectivity[slot]
            is_categorical = slot < layout.code_slot_count
            can_split = is_categorical or key_selectivity[slot] < MAX_BIN_SELECTIVITY

            # Repartitioning halves a bucket, and copies the rows with a missing value to both halves.
            work_fraction = max(key_selectivity[slot], (1 + missing_fraction) ** 2 / 2 + missing_fraction**2)
            if can_split and can_repartition and shards_per_bucket > 1 and work_fraction < MAX_SPLIT_WORK_FRACTION:
                shards_per_bucket = max(1.0, shards_per_bucket * (1 + missing_fraction) / 2)
                replication_factor *= 1 + missing_fraction

            is_split = can_split and block_pairs > PAIRS_PER_ROW_AT_LEAF * block_rows * shards_per_bucket
            if is_split:
                split_seconds += block_rows * SPLIT_SECONDS_PER_ROW
                block_pairs *= key_selectivity[slot]
                block_rows *= 1 + min(1, MISSING_REPLICATION_FACTOR * missing_fraction) + layout.key_radius[slot]
            if not (is_split and is_categorical):
                swept_count += 1

            scans_per_row = shards_per_bucket * replication_factor
            if swept_count:
                pass_seconds = (split_seconds + block_rows * SPLIT_SECONDS_PER_ROW) * scans_per_row
                pass_seconds += swept_count * block_pairs * SWEEP_SECONDS_PER_COMPARISON
                candidate_seconds = min(
                    block_pairs * SWEEP_SECONDS_PER_COMPARISON, undiscerned_pairs * PAIR_LIST_SECONDS_PER_COMPARISON
                )
            else:
                pass_seconds = split_seconds * scans_per_row
                candidate_seconds = block_rows * scans_per_row * COUNT_SECONDS_PER_VALUE
            is_repartitioned = shards_per_bucket < self.shard_count
            shuffle_seconds = 2 * replication_factor * self._spill_seconds if is_repartitioned else 0.0
            passes.append((undiscerned_pairs, pass_seconds, candidate_seconds, shuffle_seconds))
        return np.array(passes)

    def _get_passes_until(self, max_undiscerned_pairs: float) -> np.ndarray:
        """Return the rows of `_pass_costs` up to and including the first with at most `max_undiscerned_pairs`."""
        earlier_pass_count = np.count_nonzero(self._pass_costs[:, UNDISCERNED_PAIRS_COLUMN] > max_undiscerned_pairs)
        return self._pass_costs[: earlier_pass_count + 1]

    @property
    def is_proven_by_sample(self) -> bool:
        """Whether a sample of pairs is expected to have witnesses that put every attribute in the core."""
        selectivity = self.selectivity[0][self.layout.slots]
        selectivity = selectivity[selectivity < 1]  # A constant attribute needs no pass either.
        witness_counts = SAMPLED_PAIR_COUNT * selectivity.prod() * (1 / selectivity - 1)
        return bool((witness_counts >= MIN_SAMPLED_WITNESSES).all())

    @property
    def is_projected(self) -> bool:
        """Whether the one-byte attributes are expected to leave so few pairs that no other is scanned."""
        code_slots = self.layout.slots[self.layout.slots < self.layout.code_slot_count]
        undiscerned_count = self.pair_count * self.selectivity[0][code_slots].prod()
        return len(self.layout.radius) > 0 and undiscerned_count <= compute_max_pair_count(self.layout, self.engine)

    @property
    def guided_proof_seconds(self) -> float:
        """The time of a guided search at coverage 1, including the profile."""
        seconds = self._reading_seconds + SAMPLE_SEARCH_SECONDS_PER_ATTRIBUTE * min(
            len(self.layout.slots), MAX_SAMPLE_WIDTH
        )
        if self.is_proven_by_sample:
            return seconds
        if self.is_projected:
            scan_seconds = self._get_passes_until(self.pair_count * VERIFICATION_PAIR_FRACTION)[-1, PASS_SECONDS_COLUMN]
            return seconds + self._reading_seconds + PROJECTED_SCAN_COUNT * float(scan_seconds)
        return seconds + self.preprocessing_seconds + self.verification_seconds

    @property
    def verification_seconds(self) -> float:
        """The time to prove with exact counts on all columns that a set covers all pairs, and to prune it."""
        verification_pass = self._get_passes_until(self.pair_count * VERIFICATION_PAIR_FRACTION)[-1]
        # A pruning pass leaves out attributes until too many pairs are undiscerned, and may end once it is at capacity.
        min_pairs = max(self._pass_costs[-1, UNDISCERNED_PAIRS_COLUMN], 1.0)
        rows_per_shard = self.row_count // self.shard_count
        capacity = self.shard_count * compute_search_capacity(rows_per_shard, len(self.layout.key_counts))
        max_pairs = max(capacity * PRUNING_CAPACITY_FRACTION, MAX_PAIR_EXPANSION * min_pairs)
        pruning_pass_count = math.log(max(self.pair_count / min_pairs, 1)) / math.log(max_pairs / min_pairs)
        scanned_fraction = min(1, capacity / max_pairs)
        pass_count = 1 + pruning_pass_count * scanned_fraction
        return float(pass_count * verification_pass[PASS_SECONDS_COLUMN] + verification_pass[SHUFFLE_SECONDS_COLUMN])

    def estimate_forward_selection_seconds(self, caches_signatures: bool) -> float:
        """Estimate the time of forward selection with exact counts.

        If `caches_signatures` is true, the undiscerned pairs are collected once they fit in memory, and later steps
        scan their signatures instead of the table.
        """
        all_passes = self._get_passes_until(1)
        if not caches_signatures:
            return self._sum_pass_seconds(all_passes)
        if should_use_sparse_index(self.profile, self.layout, self.selectivity, self.row_count, self.engine):
            entry_count = estimate_non_modal_count(self.layout, self.selectivity, self.row_count)
            # The sparse index uses one core, so this cancels the caller's division by the parallelism.
            return float(len(all_passes) * entry_count * COUNT_SECONDS_PER_SPARSE_ENTRY * self.engine.parallelism)
        signature_bytes = len(self.layout.key_counts) / BITS_PER_BYTE
        table_passes = self._get_passes_until(self.engine.memory_bytes * SIGNATURE_CACHE_FRACTION / signature_bytes)
        scanned_signature_count = 2 * all_passes[len(table_passes) - 1 :, UNDISCERNED_PAIRS_COLUMN].sum()
        scan_seconds = scanned_signature_count * signature_bytes * SIGNATURE_SCAN_SECONDS_PER_BYTE
        return self._sum_pass_seconds(table_passes) + float(scan_seconds)

    def _sum_pass_seconds(self, passes: np.ndarray) -> float:
        """Return the total time of the first `passes` of a search, each of which scores all unselected attributes."""
        candidate_counts = len(self.layout.slots) - np.arange(len(passes))
        return float((passes[:, PASS_SECONDS_COLUMN] + candidate_counts * passes[:, CANDIDATE_SECONDS_COLUMN]).sum())


def _estimate_deduplicated_fraction(table_row_count: int, shard: ShardHandle) -> float:
    """Estimate from `shard` the fraction of a table's `table_row_count` rows that remains after merging duplicates.

    The rows that are unique within the shard represent all rows of the table that have few duplicates.
    """
    _, occurrence_counts = np.unique(hash_shard_rows(shard.load_shard()), return_counts=True)
    unique_fraction = (occurrence_counts == 1).sum() / shard.row_count
    duplicate_group_sizes = occurrence_counts[occurrence_counts > 1] * table_row_count / shard.row_count
    merged_row_count = np.log2(duplicate_group_sizes).sum() / 2
    return float(min(1.0, unique_fraction + merged_row_count / table_row_count))


def estimate_search_cost(dataset: Dataset, profile: Profile, options: ReduceOptions, engine: Engine) -> DryRunEstimate:
    """Estimate the cost of searching `dataset` with `options`. Only its largest partition is encoded."""
    row_count = dataset.row_count
    largest_partition = max(dataset.partitions, key=lambda partition: partition.row_count)
    sample = encode_dataset(replace(dataset, partitions=[largest_partition]), profile, engine)
    (deduplicated_fraction,) = engine.map_tasks(
        partial(_estimate_deduplicated_fraction, row_count), sample.shards, "Estimating"
    )
    rows_per_shard = max(compute_max_shard_rows(row_count, sample.layout, engine), 1)
    shard_count = math.ceil(row_count / rows_per_shard)
    cost_model = SearchCostModel(
        profile, sample.layout, sample.selectivity, row_count, shard_count, engine, deduplicated_fraction
    )
    return _build_cost_estimate(cost_model, options)


def log_cost_estimate(table: EncodedTable, options: ReduceOptions) -> None:
    """Log the estimated cost of searching `table` with `options`, if it exceeds `MIN_REPORTED_SECONDS`."""
    if table.row_count <= MIN_ROWS_FOR_ESTIMATE:
        return
    sample = table.pool.table if table.pool else table
    deduplicated_fraction = sum(shard.deduplicated_row_count for shard in sample.shards) / sample.row_count
    cost_model = SearchCostModel(
        table.profile,
        table.layout,
        table.selectivity,
        table.row_count,
        table.shard_count,
        table.engine,
        deduplicated_fraction,
    )
    estimate = _build_cost_estimate(cost_model, options)
    if estimate.estimated_seconds > MIN_REPORTED_SECONDS:
        logger.info("%s", estimate)


def _build_cost_estimate(cost_model: SearchCostModel, options: ReduceOptions) -> DryRunEstimate:
    """Add up the phases that `options` require into a wall-clock time, with advice if the search is slow."""
    parallelism = cost_model.engine.parallelism
    is_guided = options.is_guided(cost_model.row_count)
    sampled_search_seconds = 2 * cost_model.preprocessing_seconds  # sampling costs about as much as preprocessing
    advice = "More cores (--threads or --master) would be faster."
    if options.uses_neighborhoods:
        selection_seconds = cost_model.estimate_forward_selection_seconds(caches_signatures=False)
        core_seconds = cost_model.preprocessing_seconds + NEIGHBORHOOD_COST_FACTOR * selection_seconds
        advice = "A smaller --delta would be faster."
    elif not is_guided:
        selection_seconds = cost_model.estimate_forward_selection_seconds(caches_signatures=True)
        core_seconds = cost_model.preprocessing_seconds + selection_seconds + cost_model.verification_seconds
        advice = "--search guided would be faster, and still prove its result."
    elif options.coverage == 1:
        core_seconds = cost_model.guided_proof_seconds
        if core_seconds > MIN_ADVISED_SPEEDUP * sampled_search_seconds:
            duration = format_duration(sampled_search_seconds / parallelism)
            advice = f"--coverage 0.999 would need no proof, and take roughly {duration}."
    else:
        core_seconds = sampled_search_seconds

    seconds = core_seconds / parallelism
    if options.method_spec.keeps_predictors:
        seconds += estimate_scoring_seconds(cost_model.profile)
    return DryRunEstimate(
        cost_model.row_count,
        len(cost_model.profile.attributes),
        "guided" if is_guided else "exact",
        seconds,
        cost_model.peak_memory_bytes,
        advice if seconds > MIN_REPORTED_SECONDS else "",
    )
