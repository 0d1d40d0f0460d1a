"""Find the minimal signatures among the pairs that a set of attributes does not discern.

A signature is minimal if no other is a subset of it. An attribute set that intersects every minimal signature (a
hitting set) discerns all of those pairs. In this module, signatures are int64 [signature, attribute // 64] bitsets.
"""

from collections.abc import Collection, Sequence
from functools import partial
from itertools import islice
from typing import NamedTuple

import numpy as np

from sparkred.engine.base import Engine
from sparkred.engine.jit import compile_inline, compile_kernel
from sparkred.pairs.blocks import divide_rounding_up
from sparkred.pairs.kernels.collect import COLLECTED_COUNTER
from sparkred.pairs.kernels.simd import count_trailing_zeros
from sparkred.pairs.kernels.types import BIT_INDEX_MASK, WORD_BITS, WORD_SHIFT, PairQuery
from sparkred.pairs.planner import PairPlanner, PairTask, build_query, estimate_undiscerned_fraction
from sparkred.pairs.scan import allocate_signature_buffer, get_filled_bits
from sparkred.preprocessing.encoder import EncodedTable

WORD_BYTES = 8
MAX_PAIRS_PER_TASK = 1 << 20
MAX_BITS_PER_TASK = 1 << 27
CAPACITY_SAFETY_FACTOR = 8
# The limit for one result, unless one task can collect all pairs of the table. The larger signatures beyond it
# seldom constrain a search, but would slow its every step.
MAX_SIGNATURES = 2048
# Signatures are compared with only this many words of the smallest ones, so that minimizing takes linear time. One that
# is kept although it is not minimal changes no hitting set.
MAX_COMPARED_WORDS = 1 << 14
SIGNATURES_PER_CHUNK = 32


@compile_kernel
def transpose_signatures(bits: np.ndarray, attribute_slots: np.ndarray, words: np.ndarray) -> None:
    """Convert the collected int64 [pair // 64, slot] `bits` to the zeroed int64 [attribute // 64, pair] `words`."""
    for block in range(len(bits)):
        for attribute in range(len(attribute_slots)):
            pair_bits = bits[block, attribute_slots[attribute]]
            block_words = words[attribute >> WORD_SHIFT, WORD_BITS * block :]
            for lane in range(WORD_BITS):
                block_words[lane] |= (pair_bits >> lane & 1) << (attribute & BIT_INDEX_MASK)


@compile_inline
def _is_superset_of_any(bitset: np.ndarray, other_words: np.ndarray, other_count: int) -> bool:
    """Return whether `bitset` contains one of the first `other_count` of the int64 [word, set] `other_words`."""
    for start in range(0, other_count, SIGNATURES_PER_CHUNK):
        # This loop has no branch and a constant length, so it is vectorized. It may read the padding of `other_words`.
        match_bits = 0
        for lane in range(SIGNATURES_PER_CHUNK):
            match_bits |= (other_words[0, np.uint64(start + lane)] & ~bitset[0] == 0) << lane
        while match_bits:
            other_index = start + count_trailing_zeros(match_bits)
            match_bits &= match_bits - 1
            word = 1
            while word < len(bitset) and not other_words[word, other_index] & ~bitset[word]:
                word += 1
            if word == len(bitset) and other_index < other_count:
                return True
    return False


@compile_kernel
def mark_supersets(
    bitsets: np.ndarray, other_words: np.ndarray, other_count: int, capacity: int, is_superset: np.ndarray
) -> None:
    """Set the bool [set] `is_superset` to whether each of `bitsets` contains one of the sets in `other_words`.

    `other_words` is int64 [word, set], and starts with `other_count` sets. Each of `bitsets` that is no superset is
    appended to it, until it has `capacity` sets.
    """
    for index in range(len(bitsets)):
        is_superset[index] = _is_superset_of_any(bitsets[index], other_words, other_count)
        if not is_superset[index] and other_count < capacity:
            for word in range(bitsets.shape[1]):
                other_words[word, other_count] = bitsets[index, word]
            other_count += 1


class MinimalSignatures(NamedTuple):
    """The new minimal signatures of a set of pairs."""

    signatures: np.ndarray  # The smallest first.
    is_complete: bool  # Whether each pair's signature contains one of these, or a known one.


def unpack_bitsets(words: np.ndarray, bit_count: int) -> np.ndarray:
    """Unpack the first `bit_count` bits of the last axis of the int64 array `words` into bools."""
    return np.unpackbits(words.view(np.uint8), axis=-1, count=bit_count, bitorder="little").view(bool)


def build_attribute_bitset(attributes: Collection[int], attribute_count: int) -> np.ndarray:
    """Return an int64 bitset of at least `attribute_count` bits, in which those of `attributes` are set."""
    bitset = sum(1 << attribute for attribute in attributes)
    byte_count = WORD_BYTES * divide_rounding_up(attribute_count, WORD_BITS)
    return np.frombuffer(bitset.to_bytes(byte_count, "little"), np.int64)


def sort_unique_rows(rows: np.ndarray, keys: Sequence[np.ndarray]) -> np.ndarray:
    """Sort `rows` by `keys`, most significant first, and drop duplicates. Unequal rows must differ in a key."""
    rows = rows.take(np.lexsort(keys[::-1]), axis=0)
    is_distinct = np.arange(len(rows)) == 0
    for column in rows.T:
        is_distinct[1:] |= column[1:] != column[:-1]
    return rows.compress(is_distinct, axis=0)


def find_supersets(bitsets: np.ndarray, other_bitsets: np.ndarray, capacity: int = 0) -> np.ndarray:
    """Return whether each of `bitsets` contains one of `other_bitsets`. See `mark_supersets` for `capacity`."""
    other_words = np.zeros((bitsets.shape[1], max(capacity, len(other_bitsets)) + SIGNATURES_PER_CHUNK), np.int64)
    other_words[:, : len(other_bitsets)] = other_bitsets.T
    is_superset = np.empty(len(bitsets), bool)
    mark_supersets(np.ascontiguousarray(bitsets), other_words, len(other_bitsets), capacity, is_superset)
    return is_superset


def _count_attributes(signatures: np.ndarray) -> np.ndarray:
    return np.bitwise_count(signatures.view(np.uint64)).sum(axis=1, dtype=np.uint16)


def minimize_signatures(signatures: np.ndarray, limit: int, is_complete: bool = True) -> MinimalSignatures:
    """Drop the `signatures` that contain a smaller one, and return up to `limit`, sorted by size and then by value."""
    signatures = signatures.take(np.argsort(_count_attributes(signatures), kind="stable"), axis=0)
    is_superset = find_supersets(signatures, signatures[:0], MAX_COMPARED_WORDS // signatures.shape[1])
    kept_indices = np.flatnonzero(~is_superset)
    signatures = signatures.take(kept_indices[:limit], axis=0)
    signatures = sort_unique_rows(signatures, [_count_attributes(signatures), *signatures.T])
    return MinimalSignatures(signatures, is_complete and len(kept_indices) <= limit)


def _find_task_signatures(
    attribute_slots: np.ndarray, capacity: int, limit: int, scan: tuple[PairQuery, PairTask, np.ndarray]
) -> MinimalSignatures:
    """Collect up to `capacity` undiscerned pairs of a task, and return up to `limit` new minimal signatures."""
    query, task, known_signatures = scan
    buffer = allocate_signature_buffer(capacity, len(query.key_counts))
    is_complete = all(block_scan.collect_signatures(buffer) for _, _, block_scan in task.iter_scans(query))
    bits = get_filled_bits(buffer)
    words = np.zeros((known_signatures.shape[1], WORD_BITS * len(bits)), np.int64)
    transpose_signatures(bits, attribute_slots, words)
    signatures = np.ascontiguousarray(words.T[: buffer.counters[COLLECTED_COUNTER]])
    is_known = find_supersets(signatures, known_signatures)
    return minimize_signatures(signatures.compress(~is_known, axis=0), limit, is_complete)


def _merge_task_results(results: Sequence[MinimalSignatures], word_count: int, limit: int) -> MinimalSignatures:
    if len(results) == 1:
        return results[0]
    signatures = np.concatenate([np.empty((0, word_count), np.int64), *(result.signatures for result in results)])
    return minimize_signatures(signatures, limit, all(result.is_complete for result in results))


def _load_kernels() -> None:
    """Compile or load this module's kernels, by calling them on empty arrays."""
    empty_matrix = np.zeros((0, 1), np.int64)
    transpose_signatures(empty_matrix, np.zeros(0, np.int64), empty_matrix)
    find_supersets(empty_matrix, empty_matrix)


def warm_up_signature_kernels(engine: Engine) -> None:
    """Load the kernels on the driver and the workers of `engine`, so that compiling does not count as search time."""
    _load_kernels()
    engine.initialize_workers(_load_kernels, "Loading kernels")


class MinimalSignatureFinder:
    """A finder of the minimal signatures of the pairs of `table` that attribute sets do not discern.

    A task stops when its buffer is full, so a set with very many undiscerned pairs is cheap to check too.
    """

    def __init__(self, table: EncodedTable) -> None:
        self._table = table
        self._planner = PairPlanner(table)
        total_pair_count = float(self._planner.total_pair_counts.sum())
        self._task_capacity = min(MAX_PAIRS_PER_TASK, MAX_BITS_PER_TASK // len(table.layout.key_counts))
        self._max_signature_count = self._task_capacity if total_pair_count <= self._task_capacity else MAX_SIGNATURES
        self.attributes = range(len(table.layout.slots))
        self.sets_per_job = table.engine.min_tasks_per_job
        self.selectivity = table.selectivity[0][table.layout.slots]
        # The estimated fraction of undiscerned pairs below which they fit easily in one task.
        self.max_undiscerned_fraction = self._task_capacity / CAPACITY_SAFETY_FACTOR / total_pair_count

    def find_minimal_signatures(
        self, attribute_sets: Sequence[Collection[int]], known_signatures: np.ndarray
    ) -> list[MinimalSignatures]:
        """Find, in one job, the minimal signatures of the undiscerned pairs of each of `attribute_sets`.

        Those that contain one of `known_signatures` may be omitted.
        """
        table = self._table
        all_attributes = set(self.attributes)
        fractions = [estimate_undiscerned_fraction(table, attributes) for attributes in attribute_sets]
        if max(fractions) <= self.max_undiscerned_fraction:
            # No task is expected to stop early, so a shuffle can be worth its cost.
            common_attributes = all_attributes.intersection(*attribute_sets)
            self._planner.repartition_if_cheaper(build_query(table, common_attributes, []))

        word_count = known_signatures.shape[1]
        scans = []
        task_counts = []
        for attributes in attribute_sets:
            query = build_query(table, attributes, all_attributes.difference(attributes))
            tasks = self._planner.plan_tasks(query, self._planner.get_reusable_buckets(query))
            is_hit = (known_signatures & build_attribute_bitset(attributes, len(all_attributes))).any(axis=1)
            unhit_signatures = known_signatures.compress(~is_hit, axis=0)[: MAX_COMPARED_WORDS // word_count]
            scans += [(query, task, unhit_signatures) for task in tasks]
            task_counts.append(len(tasks))

        limit = self._max_signature_count
        find_signatures = partial(_find_task_signatures, table.layout.slots, self._task_capacity, limit)
        results = iter(table.engine.map_tasks(find_signatures, scans, "Checking candidates"))
        return [_merge_task_results(list(islice(results, task_count)), word_count, limit) for task_count in task_counts]
