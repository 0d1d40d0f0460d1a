"""Count pairs exactly from a few narrow columns, and fetch the other columns only for the rows of the remaining pairs.

The attributes that a sample selects leave few pairs. So a scan of a *projection* on those attributes lists these pairs
(validation), and the rest of the search runs on the driver, once their rows are fetched (refinement).
"""

import logging
import math
from collections.abc import Collection, Sequence
from functools import partial
from itertools import compress
from typing import NamedTuple, cast, override

import numpy as np

from sparkred.engine.base import Engine
from sparkred.engine.memory import FETCHED_ROWS_FRACTION
from sparkred.pairs.blocks import LABELED_PAIRS, PAIR_TYPES, UNLABELED_PAIRS, count_pairs_by_type
from sparkred.pairs.counter import ExactPairCounter, PairCounter, PrecomputedCount
from sparkred.pairs.kernels.collect import COLLECTED_COUNTER
from sparkred.pairs.kernels.types import PairQuery
from sparkred.pairs.planner import PairPlanner, PairTask, build_query, estimate_undiscerned_fraction
from sparkred.pairs.sampling import PoolPairCounter
from sparkred.pairs.scan import allocate_signature_buffer
from sparkred.pairs.signatures import PairCounts, unpack_signatures
from sparkred.pairs.sparse import should_use_sparse_index
from sparkred.pairs.witnesses import (
    WITNESSES_PER_ATTRIBUTE,
    WitnessPairs,
    choose_attribute_group,
    compute_search_capacity,
    search_task_witnesses,
)
from sparkred.preprocessing.encoder import EncodedTable, RowPool
from sparkred.preprocessing.layout import ShardLayout
from sparkred.preprocessing.sampling import fetch_rows
from sparkred.preprocessing.shard import UNLABELED

logger = logging.getLogger(__name__)

MAX_PROJECTED_FRACTION = 0.5  # Of the bytes of a row. A wider projection saves less than the fetches cost.
MAX_EXTRA_ATTRIBUTES = 8  # One-byte attributes that are projected because the search is likely to select them next.
ROW_COPIES_PER_PAIR = 6  # The driver's memory for fetching and comparing a pair, in encoded rows.
UNOBSERVED_POOL_PAIRS = 3  # Added to the pairs that a set leaves in the pool, on which it was chosen to leave few.
MAX_TASK_SKEW = 8  # A task may list this multiple of its share of the pairs that fit on the driver.
CAPACITY_FACTOR = 8  # Narrow signatures are so cheap to collect that fewer scans with more pairs are faster.
MAX_WITNESS_CANDIDATES = 1 << 15  # In one search.
# Most attributes have many witnesses, so the first job of a search scans only some of the buckets.
FIRST_JOB_FRACTION = 1 / 3
MIN_TASKS_PER_CORE = 4
# Smaller buckets are scanned faster, because they stay in the CPU's cache. But each split hides some witnesses.
MIN_BUCKET_ROWS = 1 << 19
MAX_BUCKET_COUNT = 32


class _ProjectionPlanner(PairPlanner):
    """A planner whose buckets serve the search for witnesses too."""

    @override
    def _get_max_shard_rows(self) -> int:
        return min(super()._get_max_shard_rows(), max(MIN_BUCKET_ROWS, self.row_count // MAX_BUCKET_COUNT))

    @override
    def _rank_partition_slots(self, query: PairQuery) -> np.ndarray:
        """Prefer the most selective slots, which have the most witnesses, so that some lie within a bucket."""
        return query.selected_slots[: query.split_slot_count]


class _PairList(NamedTuple):
    """All pairs that `base_attributes` do not discern. It answers the queries for every superset."""

    base_attributes: frozenset[int]
    pairs: WitnessPairs
    pair_types: np.ndarray  # [pair]

    def compute_pair_counts(self, selected_attributes: Collection[int]) -> PairCounts:
        """Count the pairs that `selected_attributes` do not discern, and the gain of every other attribute."""
        discerned_mask = self.pairs.discerned_mask
        is_undiscerned = ~discerned_mask[:, list(selected_attributes)].any(axis=1)
        masks_by_type = [discerned_mask[is_undiscerned & (self.pair_types == pair_type)] for pair_type in PAIR_TYPES]
        undiscerned_counts = np.array([len(mask) for mask in masks_by_type], np.int64)
        return PairCounts(undiscerned_counts, np.array([mask.sum(axis=0) for mask in masks_by_type], np.int64))


def _list_task_pairs(query: PairQuery, slots: np.ndarray, capacity: int, task: PairTask) -> WitnessPairs | None:
    """List the undiscerned pairs of `task`, and which `slots` discern them. Return None if they exceed `capacity`."""
    signatures = allocate_signature_buffer(capacity, len(query.key_counts), with_row_pairs=True)
    if not all(block_scan.collect_signatures(signatures) for _, _, block_scan in task.iter_scans(query)):
        return None
    pair_indices = np.arange(signatures.counters[COLLECTED_COUNTER])
    row_pairs = np.sort(task.to_table_indices(signatures.row_pairs[pair_indices]))
    return WitnessPairs(row_pairs, unpack_signatures(signatures.bits, pair_indices)[:, slots])


def _search_task_groups(
    queries: Sequence[PairQuery], slots: np.ndarray, capacity: int, max_witnesses: int, task: PairTask
) -> list[tuple[WitnessPairs, bool]]:
    return [search_task_witnesses(query, slots, capacity, max_witnesses, task) for query in queries]


class _Projection:
    """The scans of some `attributes`, for the pairs within `table` and between it and `other_table`.

    Arguments and results use the attribute indices of `table`, and the row indices of `PairCounter`.
    """

    def __init__(
        self, table: EncodedTable, other_table: EncodedTable | None, attributes: Collection[int], max_pair_count: int
    ) -> None:
        self.attributes = sorted(attributes)
        self._max_pair_count = max_pair_count
        projected_other_table = other_table.project_attributes(self.attributes) if other_table else None
        self._planner = _ProjectionPlanner(table.project_attributes(self.attributes), projected_other_table)
        self._table = self._planner.table
        self._other_attributes = sorted(set(range(len(table.layout.slots))).difference(attributes))
        all_rows = other_table.concat_with(table) if other_table else table
        self._fetched_table = all_rows.project_attributes(self._other_attributes)

    def list_undiscerned_pairs(self, selected_set: frozenset[int]) -> _PairList | None:
        """List the pairs that the projected members of `selected_set` do not discern. Return None if too many."""
        query = build_query(self._table, self._to_projected_indices(selected_set), [])._replace(collects_all=True)
        tasks = self._planner.plan_tasks(query, self._planner.repartition_if_cheaper(query))
        capacity = self._max_pair_count * MAX_TASK_SKEW // max(len(tasks), MAX_TASK_SKEW)
        list_pairs = partial(_list_task_pairs, query, self._table.layout.slots, capacity)
        results = self._table.engine.map_tasks(list_pairs, tasks, "Listing pairs")
        complete_results = [pairs for pairs in results if pairs is not None]
        if len(complete_results) < len(results):
            return None
        pairs = WitnessPairs.merge_distinct(complete_results, len(self.attributes))
        if len(pairs) > self._max_pair_count:
            return None
        return _PairList(selected_set.intersection(self.attributes), *self._compare_other_attributes(pairs))

    def search_witnesses(self, selected_set: frozenset[int], targets: Collection[int]) -> tuple[WitnessPairs, set[int]]:
        """Search the buckets for witnesses of `targets`, which are projected members of `selected_set`.

        Returns:
            Pairs that include the witnesses found, and the `targets` that are proven to have none.
        """
        base_query = build_query(self._table, self._to_projected_indices(selected_set), [])
        buckets = self._planner.repartition_if_cheaper(base_query)
        tasks = self._planner.plan_tasks(base_query, buckets)
        shard_count = sum(len(bucket.shard_refs + bucket.other_shard_refs) for bucket in buckets)
        # A pair that a partition slot discerns can lie across two buckets.
        is_partition_slot = np.isin(self._table.layout.slots, list(self._planner.partition_slots)) & (len(buckets) > 1)
        incomplete_targets = set(compress(self.attributes, is_partition_slot))

        witnesses = WitnessPairs.create_empty(len(self.attributes) + len(self._other_attributes))
        first_job_size = max(
            math.ceil(FIRST_JOB_FRACTION * len(tasks)), MIN_TASKS_PER_CORE * self._table.engine.parallelism
        )
        for job_tasks in (tasks[:first_job_size], tasks[first_job_size:]):
            if job_tasks and targets:
                candidates, truncated_targets = self._find_candidates(selected_set, targets, job_tasks, shard_count)
                incomplete_targets |= truncated_targets
                witnesses += self._compare_other_attributes(candidates)[0]
                targets = set(targets).intersection(witnesses.list_attributes_without_witness(list(selected_set)))
        return witnesses, set(targets) - incomplete_targets

    def _find_candidates(
        self, selected_set: frozenset[int], targets: Collection[int], tasks: Sequence[PairTask], shard_count: int
    ) -> tuple[WitnessPairs, set[int]]:
        """Run `tasks` to find pairs that one of `targets` discerns, and no other projected member of `selected_set`.

        Returns:
            The pairs, and the `targets` of which `tasks` may have more such pairs.
        """
        table = self._table
        selected = self._to_projected_indices(selected_set)
        capacity = compute_search_capacity(
            CAPACITY_FACTOR * self._planner.row_count // shard_count, len(table.layout.key_counts)
        )
        pairs_per_shard = self._planner.total_pair_counts.sum() / shard_count
        groups = []
        pending_targets = self._to_projected_indices(targets)
        while pending_targets:
            groups.append(choose_attribute_group(table, pairs_per_shard, selected, pending_targets, capacity))
            pending_targets = pending_targets[len(groups[-1]) :]

        queries = [build_query(table, set(selected).difference(group), group) for group in groups]
        max_candidates = min(MAX_WITNESS_CANDIDATES, self._max_pair_count)
        max_witnesses = max(WITNESSES_PER_ATTRIBUTE, max_candidates // (len(targets) * len(tasks)))
        search_task = partial(_search_task_groups, queries, table.layout.slots, capacity, max_witnesses)
        candidates = []
        truncated_targets: set[int] = set()
        for task_results in table.engine.map_tasks(search_task, tasks, "Pruning"):
            for group, (pairs, is_complete) in zip(groups, task_results, strict=True):
                candidates.append(pairs)
                is_truncated = (pairs.discerned_mask.sum(axis=0) >= max_witnesses) | (not is_complete)
                truncated_targets.update(self.attributes[index] for index in group if is_truncated[index])
        return WitnessPairs.merge_distinct(candidates, len(self.attributes)), truncated_targets

    def _to_projected_indices(self, attributes: Collection[int]) -> list[int]:
        return [index for index, attribute in enumerate(self.attributes) if attribute in attributes]

    def _compare_other_attributes(self, pairs: WitnessPairs) -> tuple[WitnessPairs, np.ndarray]:
        """Fetch the rows of `pairs`. Return the pairs with signatures over all attributes, and their pair types."""
        discerned_mask = np.empty((len(pairs), len(self.attributes) + len(self._other_attributes)), bool)
        discerned_mask[:, self.attributes] = pairs.discerned_mask
        pair_types = np.empty(0, np.int64)
        if len(pairs):
            shard, shard_row_pairs = fetch_rows(self._fetched_table, pairs.row_pairs)
            discerned_mask[:, self._other_attributes] = self._fetched_table.layout.compare_rows(shard, shard_row_pairs)
            pair_types = np.where(shard.labels[shard_row_pairs[:, 0]] == UNLABELED, UNLABELED_PAIRS, LABELED_PAIRS)
        return WitnessPairs(pairs.row_pairs, discerned_mask), pair_types


def compute_max_pair_count(layout: ShardLayout, engine: Engine) -> int:
    """Return the number of pairs whose rows, which have `layout`, the driver of `engine` can fetch at once."""
    return engine.budget.get_available_bytes(FETCHED_ROWS_FRACTION) // (ROW_COPIES_PER_PAIR * layout.row_bytes)


class ProjectedPairCounter:
    """An `ExactPairCounter` for tables that have a pool and need not be encoded. See `PairCounter` for the arguments.

    The first query determines the projection. If a query leaves more pairs than the driver can fetch, a `PairCounter`
    answers it and the later ones from all columns. The answers are the same either way.
    """

    has_estimated_counts = False

    def __init__(
        self,
        table: EncodedTable,
        other_table: EncodedTable | None = None,
        precomputed_counts: Sequence[PrecomputedCount] = (),
        witnesses: WitnessPairs | None = None,
    ) -> None:
        self._table = table
        self._other_table = other_table
        self._pool = cast(RowPool, table.pool)
        self._full_counter = PairCounter(table, other_table, PAIR_TYPES, precomputed_counts)
        self.attributes = self._full_counter.attributes
        self.total_pair_counts = self._full_counter.total_pair_counts
        self._max_pair_count = compute_max_pair_count(table.layout, table.engine)
        self._projection: _Projection | None = None
        self._should_choose_projection = True
        self._pair_lists: list[_PairList] = []
        self._witnesses = witnesses or WitnessPairs.create_empty(len(self.attributes))
        # For each set that has been searched, the attributes that are proven to have no witness.
        self._redundant_attributes_by_set: dict[frozenset[int], set[int]] = {}

    def count_indiscernible(self) -> np.ndarray:
        """Return the number of pairs of each type that no attribute discerns."""
        if self._pair_lists:
            return self.count_undiscerned(self.attributes)
        return self._full_counter.count_indiscernible()

    def count_undiscerned(self, selected_attributes: Collection[int]) -> np.ndarray:
        """Return the number of pairs of each type that none of `selected_attributes` discerns."""
        return self.compute_pair_counts(selected_attributes).undiscerned_counts

    def compute_pair_counts(self, selected_attributes: Collection[int]) -> PairCounts:
        """Count the pairs that `selected_attributes` do not discern, and the gain of every other attribute."""
        selected_set = frozenset(selected_attributes)
        if self._full_counter.is_known_full_cover(selected_set):
            return self._full_counter.compute_pair_counts(selected_set)
        source = self._ensure_pair_list(selected_set) or self._full_counter
        return source.compute_pair_counts(selected_set)

    def find_witnesses(self, attribute: int, selected_attributes: Sequence[int], allow_scan: bool = True) -> np.ndarray:
        """Find some pairs that only `attribute` of `selected_attributes` discerns. See `PairCounter.find_witnesses`."""
        selected_set = frozenset(selected_attributes)
        remaining_set = selected_set - {attribute}
        row_pairs = self._get_known_witnesses(attribute, selected_attributes)
        is_exhausted = self._find_pair_list(remaining_set) or self._full_counter.is_known_full_cover(remaining_set)
        if len(row_pairs) or not allow_scan or is_exhausted:
            return row_pairs

        redundant_attributes = self._search_witnesses_once(attribute, selected_attributes)
        row_pairs = self._get_known_witnesses(attribute, selected_attributes)
        if len(row_pairs) or attribute in redundant_attributes:
            return row_pairs
        if self._ensure_pair_list(remaining_set):
            return self._get_known_witnesses(attribute, selected_attributes)
        return self._full_counter.find_witnesses(attribute, selected_attributes)

    def _get_known_witnesses(self, attribute: int, selected_attributes: Sequence[int]) -> np.ndarray:
        row_pairs = self._witnesses.select_for_attribute(attribute, selected_attributes)
        if len(row_pairs):
            return row_pairs
        return self._full_counter.find_witnesses(attribute, selected_attributes, allow_scan=False)

    def _find_pair_list(self, selected_set: frozenset[int]) -> _PairList | None:
        return next((pair_list for pair_list in self._pair_lists if pair_list.base_attributes <= selected_set), None)

    def _ensure_pair_list(self, selected_set: frozenset[int]) -> _PairList | None:
        """Return a list with all undiscerned pairs of `selected_set`, scanning for them if needed, or else None."""
        pair_list = self._find_pair_list(selected_set)
        if pair_list is None and (projection := self._ensure_projection(selected_set)):
            pair_list = projection.list_undiscerned_pairs(selected_set)
            if pair_list is None:
                logger.debug(
                    "Proof plan: all columns, because the projection left over %d pairs.", self._max_pair_count
                )
                self._projection = None
            else:
                self._pair_lists.append(pair_list)
                self._witnesses += pair_list.pairs
        return pair_list

    def _search_witnesses_once(self, attribute: int, selected_attributes: Sequence[int]) -> set[int]:
        """Search the projection for the witnesses that `selected_attributes` lack, if `attribute` is projected.

        Returns:
            The attributes that are proven to have no witness.
        """
        selected_set = frozenset(selected_attributes)
        projection = self._ensure_projection(selected_set)
        if projection and attribute in projection.attributes and selected_set not in self._redundant_attributes_by_set:
            targets = [
                target
                for target in self._witnesses.list_attributes_without_witness(selected_attributes)
                if target in projection.attributes and not self._find_pair_list(selected_set - {target})
            ]
            witnesses, self._redundant_attributes_by_set[selected_set] = projection.search_witnesses(
                selected_set, targets
            )
            self._witnesses += witnesses
        return self._redundant_attributes_by_set.get(selected_set, set())

    def _ensure_projection(self, selected_set: frozenset[int]) -> _Projection | None:
        """Choose the projection for `selected_set` on the first call. Return None if all columns must be scanned."""
        if self._should_choose_projection:
            self._should_choose_projection = False
            if attributes := self._choose_projected_attributes(selected_set):
                self._projection = _Projection(self._table, self._other_table, attributes, self._max_pair_count)
                logger.debug("Proof plan: a projection on %d of %d attributes.", len(attributes), len(self.attributes))
            else:
                logger.debug("Proof plan: all columns, because no narrow projection would leave few enough pairs.")
        return self._projection

    def _choose_projected_attributes(self, selected_set: frozenset[int]) -> frozenset[int] | None:
        """Return the one-byte members of `selected_set`, or else all, if they are narrow and leave few enough pairs."""
        table = self._table
        layout = table.layout
        if self._other_table is None and should_use_sparse_index(
            table.profile, layout, table.selectivity, table.row_count, table.engine
        ):
            return None  # The index counts in linear time, whereas no split would speed up a scan.
        strongest_first = np.argsort(table.selectivity[0][layout.slots], kind="stable")
        one_byte_attributes = strongest_first[layout.slots[strongest_first] < layout.code_slot_count].tolist()
        extra_attributes = [attribute for attribute in one_byte_attributes if attribute not in selected_set]
        for base_set in dict.fromkeys([selected_set.intersection(one_byte_attributes), selected_set]):
            attributes = base_set.union(extra_attributes[:MAX_EXTRA_ATTRIBUTES])
            projected_row_bytes = table.project_attributes(sorted(attributes)).layout.row_bytes
            if projected_row_bytes <= MAX_PROJECTED_FRACTION * layout.row_bytes and self._can_fetch_remaining_pairs(
                base_set
            ):
                return attributes
        return None

    def _can_fetch_remaining_pairs(self, selected_set: frozenset[int]) -> bool:
        """Estimate whether the driver can fetch the undiscerned pairs of `selected_set`."""
        # This estimate assumes independent attributes, so it is usually too low, but it costs nothing.
        undiscerned_fraction = estimate_undiscerned_fraction(self._table, selected_set)
        if undiscerned_fraction * self.total_pair_counts.sum() > self._max_pair_count:
            return False
        if self.total_pair_counts.sum() < count_pairs_by_type(self._pool.table.label_counts, None).sum():
            return True  # A small batch has fewer pairs than the pool, so an attempt is cheaper than an estimate.
        pool_counter = PoolPairCounter(self._pool)
        scale_factors = self.total_pair_counts / np.maximum(pool_counter.total_pair_counts, 1)
        pool_counts = pool_counter.count_undiscerned(selected_set)
        expected_count = pool_counts @ scale_factors + UNOBSERVED_POOL_PAIRS * scale_factors.max()
        return bool(expected_count <= self._max_pair_count)


def create_pair_counter(
    table: EncodedTable,
    other_table: EncodedTable | None = None,
    pair_types: Sequence[int] = PAIR_TYPES,
    precomputed_counts: Sequence[PrecomputedCount] = (),
    witnesses: WitnessPairs | None = None,
) -> ExactPairCounter:
    """Create a `ProjectedPairCounter` if `table` has a pool and all `pair_types` count, or else a `PairCounter`."""
    if table.pool and len(pair_types) == len(PAIR_TYPES):
        return ProjectedPairCounter(table, other_table, precomputed_counts, witnesses)
    return PairCounter(table, other_table, pair_types, precomputed_counts, witnesses)
