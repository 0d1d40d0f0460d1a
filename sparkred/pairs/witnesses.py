"""Search for witnesses: pairs that exactly one attribute of a set discerns, and that prove it is not redundant.

If a group of attributes is removed from the set, the pairs that the others do not discern include every witness of the
group. So one scan can decide many attributes, and one or two scans often decide the whole set.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from sparkred.pairs.kernels.collect import COLLECTED_COUNTER
from sparkred.pairs.kernels.types import BIT_INDEX_MASK, WORD_BITS, WORD_SHIFT, PairQuery
from sparkred.pairs.planner import PairPlanner, PairTask, build_query
from sparkred.pairs.scan import allocate_signature_buffer, get_filled_bits
from sparkred.pairs.signatures import SignatureCache, SignatureChunk, compute_signatures, unpack_signatures
from sparkred.preprocessing.encoder import EncodedTable
from sparkred.preprocessing.sampling import fetch_rows
from sparkred.preprocessing.shard import Shard, SpilledArrays

WITNESSES_PER_ATTRIBUTE = 8  # More than one, so that deleting rows rarely removes the last witness.

# The number of pairs that a task collects. Up to these limits, collecting is cheaper than a second scan.
BASE_PAIRS_PER_TASK = 1 << 18
COLLECTED_PAIRS_PER_ROW = 4
MAX_BITS_PER_TASK = 1 << 27
SINGLE_ATTRIBUTE_CAPACITY = 1 << 11  # For a group of one attribute, every collected pair is a witness.

TARGET_FILL_FRACTION = 0.25  # A group is sized to fill this fraction of a task's capacity.
# A group may multiply the undiscerned pairs by this factor, even if tasks then overflow. Where there are so many
# pairs, witnesses are frequent, and a scan that stops early still finds them.
MAX_PAIR_EXPANSION = 8
MIN_LOG_EXPANSION = 1e-9  # Prevents a division by zero.


@dataclass(frozen=True)
class WitnessPairs:
    """Pairs of rows with the attributes that discern them, from which the witnesses for any set can be selected."""

    row_pairs: np.ndarray  # [pair, 2] row indices
    discerned_mask: np.ndarray  # bool [pair, attribute]

    @classmethod
    def create_empty(cls, attribute_count: int) -> WitnessPairs:
        """Create an instance without pairs, for a table with `attribute_count` attributes."""
        return cls(np.empty((0, 2), np.int64), np.empty((0, attribute_count), bool))

    @classmethod
    def from_row_pairs(cls, table: EncodedTable, row_pairs: np.ndarray, shard: Shard | None = None) -> WitnessPairs:
        """Compare the [pair, 2] `row_pairs` of `table`, and keep the discernible ones.

        `shard` has the distinct rows of `row_pairs` in table order. They are fetched if it is None.
        """
        if not len(row_pairs):
            return cls.create_empty(len(table.layout.slots))
        table_indices, shard_row_pairs = np.unique(row_pairs, return_inverse=True)
        if shard is None:
            shard, _ = fetch_rows(table, table_indices)
        signatures = compute_signatures(table, shard, shard_row_pairs, with_row_pairs=True)
        pair_indices = np.arange(signatures.counters[COLLECTED_COUNTER])
        discerned_mask = unpack_signatures(signatures.bits, pair_indices)[:, table.layout.slots]
        return cls(table_indices[signatures.row_pairs[pair_indices]], discerned_mask)

    @classmethod
    def merge_distinct(cls, parts: Sequence[WitnessPairs], attribute_count: int) -> WitnessPairs:
        """Concatenate `parts`, in which each pair's rows are in ascending order, and drop repeated pairs."""
        parts = [cls.create_empty(attribute_count), *parts]
        row_pairs, indices = np.unique(np.concatenate([part.row_pairs for part in parts]), return_index=True, axis=0)
        return cls(row_pairs, np.concatenate([part.discerned_mask for part in parts])[indices])

    def __add__(self, other: WitnessPairs) -> WitnessPairs:
        return WitnessPairs(
            np.concatenate([self.row_pairs, other.row_pairs]),
            np.concatenate([self.discerned_mask, other.discerned_mask]),
        )

    def __len__(self) -> int:
        return len(self.row_pairs)

    def select_for_attribute(self, attribute: int, selected_attributes: Sequence[int]) -> np.ndarray:
        """Return the row pairs that `attribute` discerns and no other member of `selected_attributes` does."""
        pair_indices = np.flatnonzero(self.discerned_mask[:, attribute])
        discerning_counts = self.discerned_mask[pair_indices][:, selected_attributes].sum(axis=1)
        return np.asarray(self.row_pairs[pair_indices[discerning_counts == 1]])

    def list_attributes_without_witness(self, selected_attributes: Sequence[int]) -> list[int]:
        """List the members of `selected_attributes` for which none of these pairs is a witness."""
        selected_mask = self.discerned_mask.take(np.array(selected_attributes, int), axis=1)
        is_witness = selected_mask.sum(axis=1, dtype=np.int32) == 1
        has_witness = selected_mask[is_witness].any(axis=0)
        return [attribute for index, attribute in enumerate(selected_attributes) if not has_witness[index]]


def _sample_evenly(indices: np.ndarray, max_count: int) -> np.ndarray:
    """Return at most `max_count` evenly spaced `indices`, because adjacent pairs often share a row."""
    stride = max(1, len(indices) // max_count)
    return indices[::stride][:max_count]


def _find_singleton_signatures(bits: np.ndarray, slots: np.ndarray, max_count: int) -> np.ndarray:
    """For each of `slots`, find up to `max_count` pairs that no other of `slots` discerns. Return all their indices.

    `bits` is int64 [pair // 64, slot], with one bit for each pair.
    """
    discerned_at_least_once = np.zeros(len(bits), np.int64)
    discerned_at_least_twice = np.zeros(len(bits), np.int64)
    for slot_words in bits.T[slots]:
        discerned_at_least_twice |= discerned_at_least_once & slot_words
        discerned_at_least_once |= slot_words
    word_indices = np.flatnonzero(discerned_at_least_once & ~discerned_at_least_twice)
    singleton_words_by_slot = bits[word_indices].T[slots] & ~discerned_at_least_twice[word_indices]

    pair_indices = [np.empty(0, np.int64)]
    for singleton_words in singleton_words_by_slot:
        # Sample words first, so that only a few of them are unpacked.
        sampled_indices = _sample_evenly(np.flatnonzero(singleton_words), max_count)
        unpacked_bits = np.unpackbits(singleton_words[sampled_indices].view(np.uint8), bitorder="little")
        bit_indices = _sample_evenly(np.flatnonzero(unpacked_bits), max_count)
        source_word_indices = word_indices[sampled_indices[bit_indices >> WORD_SHIFT]]
        pair_indices.append(WORD_BITS * source_word_indices + (bit_indices & BIT_INDEX_MASK))
    return np.concatenate(pair_indices)


def search_task_witnesses(
    query: PairQuery, attribute_slots: np.ndarray, capacity: int, max_witnesses: int, task: PairTask
) -> tuple[WitnessPairs, bool]:
    """Collect up to `capacity` undiscerned pairs of `task`, and extract `max_witnesses` of each candidate slot.

    Returns:
        The witnesses, and whether all pairs of `task` were examined.
    """
    signatures = allocate_signature_buffer(capacity, len(query.key_counts), with_row_pairs=True)
    is_complete = all(block_scan.collect_signatures(signatures) for _, _, block_scan in task.iter_scans(query))
    bits = get_filled_bits(signatures)
    pair_indices = _find_singleton_signatures(bits, query.candidate_slots, max_witnesses)
    row_pairs = np.sort(task.to_table_indices(signatures.row_pairs[pair_indices]))
    return WitnessPairs(row_pairs, unpack_signatures(bits, pair_indices)[:, attribute_slots]), is_complete


def _find_witnesses_in_chunks(
    attribute_slots: np.ndarray, target_slots: np.ndarray, chunks: Sequence[SignatureChunk]
) -> WitnessPairs:
    """Extract witnesses of `target_slots` from those `chunks` that have row indices."""
    witnesses = WitnessPairs.create_empty(len(attribute_slots))
    for chunk in chunks:
        if chunk.row_pairs is None:
            continue
        bits = chunk.load_bits()
        pair_indices = _find_singleton_signatures(bits, target_slots, WITNESSES_PER_ATTRIBUTE)
        row_pairs = chunk.row_pairs.load_arrays()[0] if isinstance(chunk.row_pairs, SpilledArrays) else chunk.row_pairs
        discerned_mask = unpack_signatures(bits, pair_indices)[:, attribute_slots]
        witnesses += WitnessPairs(np.sort(row_pairs[pair_indices]), discerned_mask)
    return witnesses


def find_cached_witnesses(
    cache: SignatureCache, selected_attributes: Sequence[int], table: EncodedTable
) -> WitnessPairs:
    """Search `cache` for a few witnesses of each selected attribute: row pairs that no other selected one discerns.

    `selected_attributes` must contain `cache.base_attributes`. Those get no witnesses, because the cache has only the
    pairs that they do not discern.
    """
    find_in_chunks = partial(_find_witnesses_in_chunks, table.layout.slots)
    witnesses_by_task = cache.map_chunks(find_in_chunks, selected_attributes, table)
    return sum(witnesses_by_task, WitnessPairs.create_empty(len(table.layout.slots)))


def compute_search_capacity(row_count: int, slot_count: int) -> int:
    """Return the limit on the pairs that a task collects from a shard of `row_count` rows and `slot_count` slots."""
    return min(max(BASE_PAIRS_PER_TASK, COLLECTED_PAIRS_PER_ROW * row_count), MAX_BITS_PER_TASK // slot_count)


def choose_attribute_group(
    table: EncodedTable,
    pairs_per_shard: float,
    selected_attributes: Sequence[int],
    target_attributes: Sequence[int],
    capacity: int,
) -> list[int]:
    """Choose the non-empty prefix of `target_attributes` to search in one scan.

    Each attribute that is removed from `selected_attributes` divides the number of undiscerned pairs by its
    selectivity, assuming independence. The group ends before that number becomes too large for `capacity`.
    """
    log_selectivity = np.log(table.selectivity[0][table.layout.slots])
    log_selected_pairs = np.log(max(pairs_per_shard, 1)) + log_selectivity[list(selected_attributes)].sum()
    # Element i is the logarithm of the undiscerned pairs without the first i + 1 targets.
    log_pair_counts = log_selected_pairs - np.cumsum(log_selectivity[list(target_attributes)])
    log_limit = max(np.log(capacity * TARGET_FILL_FRACTION), log_pair_counts[0] + np.log(MAX_PAIR_EXPANSION))
    max_group_size = max(1, int(np.sum(log_pair_counts < log_limit)))

    # For a given number of scans, groups that expand the pairs by equal factors collect the fewest pairs in total.
    log_expansions = log_pair_counts - log_pair_counts[0] - log_selectivity[target_attributes[0]]
    total_log_expansion = log_expansions[-1]
    scan_count = np.ceil(total_log_expansion / max(log_expansions[max_group_size - 1], MIN_LOG_EXPANSION))
    balanced_group_size = 1 + int(np.sum(log_expansions * scan_count <= total_log_expansion))
    return list(target_attributes[: min(max_group_size, balanced_group_size)])


class _WitnessSearch:
    """The scans of one call of `search_witnesses`, and the `witnesses` that they have found."""

    def __init__(self, planner: PairPlanner, selected_attributes: Sequence[int], group_capacity: int) -> None:
        self._planner = planner
        self._table = planner.table
        self._selected_attributes = selected_attributes
        self._group_capacity = group_capacity
        self.witnesses = WitnessPairs.create_empty(len(self._table.layout.slots))
        self.unproven_attributes = set(selected_attributes)  # Those without a witness so far.

    def scan_group(self, group: Sequence[int], is_exhaustive: bool) -> bool:
        """Scan for witnesses of the attributes in `group`, until each has one or a task overflows.

        Unless `is_exhaustive`, the current buckets are scanned even if some of the pairs lie across two of them.

        Returns:
            False if a task overflowed.
        """
        planner = self._planner
        query = build_query(self._table, set(self._selected_attributes) - set(group), group)
        capacity = self._group_capacity if len(group) > 1 else SINGLE_ATTRIBUTE_CAPACITY

        # Run one task on each core first. If witnesses are frequent, that finds them without a shuffle.
        buckets = planner.get_reusable_buckets(query) if is_exhaustive else planner.current_buckets
        tasks = planner.plan_tasks(query, buckets)
        probe_task_count = self._table.engine.parallelism
        is_complete = self._run_tasks(query, capacity, tasks[:probe_task_count])
        if not is_complete or self.unproven_attributes.isdisjoint(group):
            return is_complete

        new_buckets = planner.repartition_if_cheaper(query) if is_exhaustive else buckets
        remaining_tasks = tasks[probe_task_count:] if new_buckets is buckets else planner.plan_tasks(query, new_buckets)
        return self._run_tasks(query, capacity, remaining_tasks)

    def list_exhausted_attributes(self, group: Sequence[int], is_exhaustive: bool) -> list[int]:
        """List the attributes of `group` whose possible witnesses a complete `scan_group` has all examined.

        The two rows of a pair are in different buckets only if a partition slot discerns them. So the buckets contain
        all witnesses of the other attributes, provided that every partition slot is selected.
        """
        attribute_slots = self._table.layout.slots
        partition_slots = set() if is_exhaustive else self._planner.partition_slots
        if not partition_slots.issubset(attribute_slots[list(self._selected_attributes)].tolist()):
            return []
        return [attribute for attribute in group if attribute_slots[attribute] not in partition_slots]

    def _run_tasks(self, query: PairQuery, capacity: int, tasks: list[PairTask]) -> bool:
        """Run `tasks` and record their witnesses. Return False if one of them exceeded `capacity` pairs."""
        search_task = partial(search_task_witnesses, query, self._table.layout.slots, capacity, WITNESSES_PER_ATTRIBUTE)
        results = self._table.engine.map_tasks(search_task, tasks, "Pruning")
        for task_witnesses, _ in results:
            self.witnesses += task_witnesses
        self.unproven_attributes = set(self.witnesses.list_attributes_without_witness(self._selected_attributes))
        return all(is_complete for _, is_complete in results)


def search_witnesses(
    planner: PairPlanner, selected_attributes: Sequence[int], target_attributes: Sequence[int]
) -> tuple[WitnessPairs, list[int]]:
    """Scan the table until `target_attributes[0]` has a witness, or is proven to have none.

    Args:
        planner: The planner of the pairs to search.
        selected_attributes: The set in which a witness is discerned by exactly one attribute.
        target_attributes: Members of `selected_attributes`. Those after the first are searched in the same scans, as
            far as that is cheap.

    Returns:
        The witnesses that were found, and the attributes for which the search was exhaustive.
    """
    table = planner.table
    if not planner.total_pair_counts.any():
        return WitnessPairs.create_empty(len(table.layout.slots)), list(target_attributes)

    capacity = compute_search_capacity(table.row_count // table.shard_count, len(table.layout.key_counts))
    pairs_per_shard = planner.total_pair_counts.sum() / table.shard_count
    group = choose_attribute_group(table, pairs_per_shard, selected_attributes, target_attributes, capacity)
    primary_target = target_attributes[0]
    search = _WitnessSearch(planner, selected_attributes, capacity)
    exhausted_attributes: list[int] = []
    # Buckets that are partitioned by an attribute still contain some of its witnesses, so try them before a shuffle.
    is_exhaustive = not planner.partition_slots

    while True:
        is_complete = search.scan_group(group, is_exhaustive)
        if search.unproven_attributes.isdisjoint(group):
            break
        if is_complete:
            exhausted_attributes += search.list_exhausted_attributes(group, is_exhaustive)
        if primary_target in exhausted_attributes or primary_target not in search.unproven_attributes:
            break

        undecided_attributes = search.unproven_attributes.difference(exhausted_attributes)
        group = [attribute for attribute in group if attribute in undecided_attributes]
        if is_complete:
            is_exhaustive = True  # The remaining witnesses can only lie across buckets.
        else:
            group = group[: max(1, len(group) // 2)]  # A smaller group has fewer pairs to collect.
    return search.witnesses, exhausted_attributes
