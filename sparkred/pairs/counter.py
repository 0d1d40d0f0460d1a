"""Exact pair counts for sets of attributes, cached so that later queries need fewer scans of the table.

A greedy search adds one attribute in each round. `PairCounter` uses that in these ways:

- A candidate whose gain is 0 is not counted again.
- The undiscerned pairs shrink geometrically. Once they are few, they are cached as signatures, and later rounds do not
  read the table (`signature_collection`).
- If the last attribute discerned few pairs, only those are counted, and subtracted from the previous round's counts.
- A wide, sparse, categorical table is counted from its non-modal values alone (`sparse`).
"""

import time
from collections.abc import Collection, Sequence
from functools import partial
from typing import NamedTuple, Protocol

import numpy as np

from sparkred.engine.memory import SIGNATURE_CACHE_FRACTION
from sparkred.pairs.blocks import PAIR_TYPES
from sparkred.pairs.kernels.types import PairQuery
from sparkred.pairs.planner import PairPlanner, PairTask, build_query, estimate_undiscerned_fraction
from sparkred.pairs.signature_collection import (
    CollectionEstimate,
    estimate_from_previous_step,
    estimate_from_selectivity,
    plan_storage,
    plan_task_buffers,
    run_collection,
)
from sparkred.pairs.signatures import BITS_PER_BYTE, PairCounts, SignatureCache
from sparkred.pairs.sparse import MIN_SPARSE_SELECTIVITY, SparseColumnIndex
from sparkred.pairs.witnesses import WitnessPairs, find_cached_witnesses, search_witnesses
from sparkred.preprocessing.encoder import EncodedTable

# Counting by subtraction is used if the last attribute discerned less than this fraction of the undiscerned pairs.
MAX_SUBTRACTED_FRACTION = 0.45


def _count_task_pairs(query: PairQuery, task: PairTask) -> np.ndarray:
    """Return the int64 [pair type, 1 + slot] totals of `query` for the pairs of `task`."""
    totals = np.zeros((len(PAIR_TYPES), 1 + len(query.key_counts)), np.int64)
    for pair_type, weight, block_scan in task.iter_scans(query, exact_counts=True):
        totals[pair_type] += weight * block_scan.compute_slot_totals()
    return totals


class ExactPairCounter(Protocol):
    """A source of exact gains and witnesses. `PairCounter` documents the methods."""

    attributes: range
    total_pair_counts: np.ndarray

    @property
    def has_estimated_counts(self) -> bool:
        """Whether the numbers of indiscernible and undiscerned pairs are estimates."""

    def count_indiscernible(self) -> np.ndarray:
        """Return the number of pairs of each type that no attribute discerns."""

    def count_undiscerned(self, selected_attributes: Collection[int]) -> np.ndarray:
        """Return the number of pairs of each type that none of `selected_attributes` discerns."""

    def compute_pair_counts(self, selected_attributes: Collection[int]) -> PairCounts:
        """Count the pairs that `selected_attributes` do not discern, and the gain of every other attribute."""

    def find_witnesses(self, attribute: int, selected_attributes: Sequence[int], allow_scan: bool = True) -> np.ndarray:
        """Find some pairs that `attribute` discerns and no other member of `selected_attributes` does."""


class PrecomputedCount(NamedTuple):
    """A count from an earlier run, which `PairCounter` uses without verifying it."""

    selected_attributes: Collection[int]
    undiscerned_counts: np.ndarray  # [pair type]
    is_full_cover: bool  # Whether no other attribute discerns any of those pairs either.


class _PreviousStep(NamedTuple):
    """The cached counts of a set of attributes without one of its members, `added_attribute`."""

    counts: PairCounts
    added_attribute: int


class PairCounter:
    """An exact counter of the pairs within `table`, and of those between `table` and `other_table`.

    The `count_*`, `compute_*` and `find_*` methods can run jobs on the table's engine. Their results are cached.

    Args:
        table: The encoded rows.
        other_table: Rows that are paired with those of `table`, but not with each other. In the row indices of
            witnesses, they precede the rows of `table`.
        pair_types: The pair types to count. The counts of the other types are 0.
        precomputed_counts: Counts that are already known.
        witnesses: Witnesses that are already known.
    """

    has_estimated_counts = False

    def __init__(
        self,
        table: EncodedTable,
        other_table: EncodedTable | None = None,
        pair_types: Sequence[int] = PAIR_TYPES,
        precomputed_counts: Sequence[PrecomputedCount] = (),
        witnesses: WitnessPairs | None = None,
    ) -> None:
        self._planner = PairPlanner(table, other_table, pair_types)
        self._table = self._planner.table
        self._pair_types = pair_types
        self.total_pair_counts = self._planner.total_pair_counts
        self.attributes = range(len(table.layout.slots))

        self._witnesses = witnesses or WitnessPairs.create_empty(len(self.attributes))
        self._undiscerned_by_set: dict[frozenset[int], np.ndarray] = {frozenset(): self.total_pair_counts}
        self._pair_counts_by_set: dict[frozenset[int], PairCounts] = {}
        self._signature_caches: list[SignatureCache] = []
        # For each set, the attributes for which all possible witnesses have been examined.
        self._exhausted_attributes_by_set: dict[frozenset[int], set[int]] = {}
        self._last_scan_core_seconds: float | None = None
        self._sparse_index: SparseColumnIndex | None = None
        self._should_try_sparse_index = other_table is None

        if not self.total_pair_counts.any():
            self._record_undiscerned([], self.total_pair_counts, is_full_cover=True)
        for precomputed_count in precomputed_counts:
            self._record_undiscerned(*precomputed_count)

    def count_indiscernible(self) -> np.ndarray:
        """Return the number of pairs of each type that no attribute discerns."""
        if self._signature_caches:
            return self._signature_caches[0].indiscernible_counts
        return self.count_undiscerned(self.attributes)

    def count_undiscerned(self, selected_attributes: Collection[int]) -> np.ndarray:
        """Return the number of pairs of each type that none of `selected_attributes` discerns."""
        selected_set = frozenset(selected_attributes)
        if selected_set not in self._undiscerned_by_set:
            if self._find_cache(selected_set) or self._ensure_sparse_index():
                counts = self.compute_pair_counts(selected_set)
            else:
                counts = self._count_by_scan(selected_set, candidates=[])
            self._undiscerned_by_set[selected_set] = counts.undiscerned_counts
        return self._undiscerned_by_set[selected_set]

    def compute_pair_counts(self, selected_attributes: Collection[int]) -> PairCounts:
        """Count the pairs that `selected_attributes` do not discern, and the gain of every other attribute."""
        selected_set = frozenset(selected_attributes)
        if selected_set in self._pair_counts_by_set:
            return self._pair_counts_by_set[selected_set]

        cache = self._find_cache(selected_set)
        sparse_index = None if cache else self._ensure_sparse_index()
        if cache:
            counts = cache.compute_pair_counts(selected_set, self._table)
        elif sparse_index:
            counts = self._count_by_sparse_index(sparse_index, selected_set)
        else:
            candidates = self._list_candidates(selected_set)
            cache = self._try_cache_signatures(selected_set, candidates, self._estimate_collection(selected_set))
            if cache:
                counts = cache.compute_pair_counts(selected_set, self._table)
            else:
                counts = self._count_by_scan(selected_set, candidates)

        self._pair_counts_by_set[selected_set] = counts
        self._record_undiscerned(selected_set, counts.undiscerned_counts, is_full_cover=not counts.gains.any())
        if cache:
            self._add_filtered_cache_if_cheaper(cache, selected_set, counts)
        return counts

    def cache_all_pairs(self) -> None:
        """Cache the signature of every pair if they fit in memory, so that later counts need no scan."""
        estimate = CollectionEstimate(int(self.total_pair_counts.sum()), is_upper_bound=True, is_worthwhile=True)
        if estimate.pair_count:
            self._try_cache_signatures(frozenset(), list(self.attributes), estimate)

    def find_witnesses(self, attribute: int, selected_attributes: Sequence[int], allow_scan: bool = True) -> np.ndarray:
        """Find some pairs that `attribute` discerns and no other member of `selected_attributes` does.

        Args:
            attribute: A member of `selected_attributes`.
            selected_attributes: The set in which `attribute` may be redundant.
            allow_scan: Whether to search the table if no witness is known yet.

        Returns:
            Row indices, [pair, 2]. If `allow_scan`, an empty result proves that no such pair exists.
        """
        row_pairs = self._witnesses.select_for_attribute(attribute, selected_attributes)
        if len(row_pairs) or not allow_scan:
            return row_pairs

        selected_set = frozenset(selected_attributes)
        remaining_set = selected_set - {attribute}
        if self._ensure_sparse_index():
            # The index shows that `attribute` is redundant far faster than a search that finds nothing.
            self.compute_pair_counts(remaining_set)
        if self.is_known_full_cover(remaining_set):
            return row_pairs

        exhausted_attributes = self._exhausted_attributes_by_set.setdefault(selected_set, set())
        self._search_caches_for_witnesses(selected_attributes, exhausted_attributes)
        if attribute not in exhausted_attributes:
            self._search_table_for_witnesses(attribute, selected_attributes, exhausted_attributes)

        row_pairs = self._witnesses.select_for_attribute(attribute, selected_attributes)
        if not len(row_pairs) and self.is_known_full_cover(selected_set):
            self._record_undiscerned(remaining_set, self.count_indiscernible(), is_full_cover=True)
        return row_pairs

    # Cached results. These methods run no jobs.

    @property
    def _signature_capacity(self) -> int:
        """The number of additional signatures that fit in the driver's memory budget."""
        engine = self._table.engine
        available_bits = BITS_PER_BYTE * engine.budget.get_available_bytes(SIGNATURE_CACHE_FRACTION)
        return available_bits // engine.result_copy_count // len(self._table.layout.key_counts)

    def _record_undiscerned(
        self, selected_attributes: Collection[int], undiscerned_counts: np.ndarray, is_full_cover: bool = False
    ) -> None:
        selected_set = frozenset(selected_attributes)
        self._undiscerned_by_set[selected_set] = undiscerned_counts
        if is_full_cover:
            # No discernible pair remains, so an empty cache serves this set and all of its supersets.
            self._signature_caches.insert(0, SignatureCache(selected_set, [], undiscerned_counts))

    def _register_cache(self, cache: SignatureCache) -> None:
        self._signature_caches.append(cache)
        self._table.engine.budget.reserve_bytes(cache, cache.memory_bytes)

    def _find_cache(self, selected_set: frozenset[int]) -> SignatureCache | None:
        """Return the cheapest signature cache that contains every discernible pair that `selected_set` misses."""
        usable_caches = (cache for cache in self._signature_caches if cache.base_attributes <= selected_set)
        return min(usable_caches, key=lambda cache: (cache.is_spilled, cache.memory_bytes), default=None)

    def is_known_full_cover(self, selected_set: frozenset[int]) -> bool:
        """Return whether cached results prove that `selected_set` discerns every discernible pair."""
        return any(
            cache.base_attributes <= selected_set and not cache.chunks_by_task for cache in self._signature_caches
        )

    def _find_largest_counted_subset(self, selected_set: frozenset[int]) -> frozenset[int] | None:
        subsets = (counted_set for counted_set in self._pair_counts_by_set if counted_set <= selected_set)
        return max(subsets, key=len, default=None)

    def _list_candidates(self, selected_set: frozenset[int]) -> list[int]:
        """List the attributes outside `selected_set` whose gain can be positive.

        Gains never increase as attributes are added, so a gain of 0 for a subset rules an attribute out.
        """
        subset = self._find_largest_counted_subset(selected_set)
        if subset is None:
            candidates = list(self.attributes)
        else:
            candidates = np.flatnonzero(self._pair_counts_by_set[subset].gains.any(axis=0)).tolist()
        return [attribute for attribute in candidates if attribute not in selected_set]

    def _find_previous_step(self, selected_set: frozenset[int]) -> _PreviousStep | None:
        """Return the cached counts of a set that lacks exactly one attribute of `selected_set`, if there are any."""
        subset = self._find_largest_counted_subset(selected_set)
        if subset is None or len(selected_set - subset) != 1:
            return None
        (added_attribute,) = selected_set - subset
        return _PreviousStep(self._pair_counts_by_set[subset], added_attribute)

    # Cost decisions. These methods run no jobs.

    def _is_subtraction_cheaper(self, query: PairQuery, step: _PreviousStep) -> bool:
        """Return whether counting only the pairs that `step.added_attribute` discerns is cheaper than `query`."""
        layout = self._table.layout
        slot = layout.slots[step.added_attribute]
        has_dominant_category = (
            slot < layout.code_slot_count and self._table.selectivity[0][slot] > MIN_SPARSE_SELECTIVITY
        )
        if has_dominant_category:
            return True
        gain = step.counts.gains[:, step.added_attribute].sum()
        discerned_fraction = gain / max(step.counts.undiscerned_counts.sum(), 1)
        return not query.split_slot_count and bool(discerned_fraction < MAX_SUBTRACTED_FRACTION)

    def _estimate_collection(self, selected_set: frozenset[int]) -> CollectionEstimate:
        """Estimate the number of signatures for `selected_set`, and whether collecting them now saves time."""
        step = self._find_previous_step(selected_set)
        if step and self._last_scan_core_seconds is not None:
            return estimate_from_previous_step(
                self._table, step.counts, step.added_attribute, self._last_scan_core_seconds
            )
        undiscerned_fraction = estimate_undiscerned_fraction(self._table, selected_set)
        return estimate_from_selectivity(self._table, self.total_pair_counts, undiscerned_fraction)

    # Execution. These methods run jobs.

    def _ensure_sparse_index(self) -> SparseColumnIndex | None:
        """Build the sparse index on the first call, and return it. Return None if the table does not qualify."""
        if self._should_try_sparse_index:
            self._sparse_index = SparseColumnIndex.try_build(self._table)
            self._should_try_sparse_index = False
        return self._sparse_index

    def _count_by_sparse_index(self, sparse_index: SparseColumnIndex, selected_set: frozenset[int]) -> PairCounts:
        is_counted_type = np.isin(PAIR_TYPES, self._pair_types)
        totals = sparse_index.compute_slot_totals(selected_set) * is_counted_type[:, None]
        return PairCounts.from_slot_totals(totals, self._table)

    def _count_by_scan(self, selected_set: frozenset[int], candidates: list[int]) -> PairCounts:
        """Scan the table for the undiscerned pairs of `selected_set`, and the gains of `candidates`."""
        query = build_query(self._table, selected_set, candidates)
        step = self._find_previous_step(selected_set) if candidates else None
        if step and self._is_subtraction_cheaper(query, step):
            return self._count_by_subtraction(selected_set, candidates, step)
        return self._run_count_query(query)

    def _count_by_subtraction(
        self, selected_set: frozenset[int], candidates: list[int], step: _PreviousStep
    ) -> PairCounts:
        """Count the pairs that `step.added_attribute` newly discerns, and subtract them from `step.counts`."""
        previous_set = selected_set - {step.added_attribute}
        query = build_query(self._table, previous_set, candidates, required_attributes=[step.added_attribute])
        newly_discerned = self._run_count_query(query)
        undiscerned_counts = step.counts.undiscerned_counts - newly_discerned.undiscerned_counts
        # The scan is exact only for `candidates`. Every other attribute has gain 0.
        gains = (step.counts.gains - newly_discerned.gains) * np.isin(self.attributes, candidates)
        return PairCounts(undiscerned_counts, gains)

    def _run_count_query(self, query: PairQuery) -> PairCounts:
        """Run `query` as a job, and record its duration for the cost model."""
        engine = self._table.engine
        buckets = self._planner.repartition_if_cheaper(query)
        tasks = self._planner.plan_tasks(query, buckets)
        start_time = time.perf_counter()
        task_totals = engine.map_tasks(partial(_count_task_pairs, query), tasks, "Counting pairs")
        self._last_scan_core_seconds = (time.perf_counter() - start_time) * engine.parallelism
        zero_totals = np.zeros((len(PAIR_TYPES), 1 + len(query.key_counts)), np.int64)
        return PairCounts.from_slot_totals(sum(task_totals, zero_totals), self._table)

    def _try_cache_signatures(
        self, selected_set: frozenset[int], candidates: list[int], estimate: CollectionEstimate
    ) -> SignatureCache | None:
        """Collect and cache the undiscerned pairs of `selected_set`. Return None if that is too early or too large."""
        table = self._table
        storage = plan_storage(table, estimate, self._signature_capacity)
        if not candidates or not estimate.is_worthwhile or storage is None:
            return None

        query = build_query(table, selected_set, candidates)
        buckets = self._planner.repartition_if_cheaper(query)
        tasks = self._planner.plan_tasks(query, buckets)
        plan = plan_task_buffers(table, estimate, storage, len(tasks), self._planner.row_count)
        cache = run_collection(table.engine, selected_set, query, tasks, plan)
        if cache:
            self._register_cache(cache)
        return cache

    def _add_filtered_cache_if_cheaper(
        self, cache: SignatureCache, selected_set: frozenset[int], counts: PairCounts
    ) -> None:
        """Copy the undiscerned pairs of `selected_set` from `cache` to a smaller cache, if that saves time later."""
        remaining_pair_count = int((counts.undiscerned_counts - cache.indiscernible_counts).sum())
        if cache.should_filter(remaining_pair_count, self._signature_capacity):
            self._register_cache(cache.filter_signatures(selected_set, self._table))

    def _search_caches_for_witnesses(self, selected_attributes: Sequence[int], exhausted_attributes: set[int]) -> None:
        """Extract witnesses from the signature caches, and add the searched attributes to `exhausted_attributes`.

        A cache with row pairs contains every witness of the attributes that were selected after it was collected.
        """
        selected_set = frozenset(selected_attributes)
        for cache in self._signature_caches:
            if not cache.has_row_pairs or not cache.base_attributes <= selected_set:
                continue
            later_attributes = selected_set - cache.base_attributes
            if not later_attributes <= exhausted_attributes:
                self._witnesses += find_cached_witnesses(cache, selected_attributes, self._table)
                exhausted_attributes.update(later_attributes)

    def _search_table_for_witnesses(
        self, attribute: int, selected_attributes: Sequence[int], exhausted_attributes: set[int]
    ) -> None:
        """Scan for witnesses of `attribute` and of others that lack one, and update `exhausted_attributes`."""
        other_targets = [
            other_attribute
            for other_attribute in self._witnesses.list_attributes_without_witness(selected_attributes)
            if other_attribute != attribute and other_attribute not in exhausted_attributes
        ]
        witnesses, newly_exhausted = search_witnesses(self._planner, selected_attributes, [attribute, *other_targets])
        self._witnesses += witnesses
        exhausted_attributes.update(newly_exhausted)


class CompositePairCounter:
    """The sum of several counters over disjoint sets of pairs.

    Witnesses are searched for in the order of `counters`, so pass the cheapest first.
    """

    def __init__(self, *counters: ExactPairCounter) -> None:
        self._counters = counters
        self.attributes = counters[0].attributes
        self.total_pair_counts = np.sum([counter.total_pair_counts for counter in counters], axis=0)

    @property
    def has_estimated_counts(self) -> bool:
        """Whether any of the counters estimates its numbers of indiscernible and undiscerned pairs."""
        return any(counter.has_estimated_counts for counter in self._counters)

    def count_indiscernible(self) -> np.ndarray:
        """Return the number of pairs of each type that no attribute discerns."""
        return np.asarray(np.sum([counter.count_indiscernible() for counter in self._counters], axis=0))

    def count_undiscerned(self, selected_attributes: Collection[int]) -> np.ndarray:
        """Return the number of pairs of each type that none of `selected_attributes` discerns."""
        counts = [counter.count_undiscerned(selected_attributes) for counter in self._counters]
        return np.asarray(np.sum(counts, axis=0))

    def compute_pair_counts(self, selected_attributes: Collection[int]) -> PairCounts:
        """Count the pairs that `selected_attributes` do not discern, and the gain of every other attribute."""
        first_counts, *other_counts = (counter.compute_pair_counts(selected_attributes) for counter in self._counters)
        return sum(other_counts, first_counts)

    def find_witnesses(self, attribute: int, selected_attributes: Sequence[int], allow_scan: bool = True) -> np.ndarray:
        """Return all counters' known witnesses of `attribute`, or else, if `allow_scan`, search one after another."""
        row_pairs = np.concatenate(
            [counter.find_witnesses(attribute, selected_attributes, allow_scan=False) for counter in self._counters]
        )
        if allow_scan:
            for counter in self._counters:
                if len(row_pairs):
                    break
                row_pairs = counter.find_witnesses(attribute, selected_attributes)
        return row_pairs
