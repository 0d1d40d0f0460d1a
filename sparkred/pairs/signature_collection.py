"""Decide when and where to cache the undiscerned pairs as signatures, and run the job that collects them.

The steps are an `estimate_*` function (whether to collect), `plan_storage` (where), `plan_task_buffers` (how much in
each task), and `run_collection`. Only the last one runs a job.
"""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from sparkred.engine.base import Engine
from sparkred.engine.spill import SpillStore
from sparkred.pairs.blocks import PAIR_TYPES
from sparkred.pairs.kernels.collect import COLLECTED_COUNTER, SKIPPED_COUNTER
from sparkred.pairs.kernels.types import WORD_BITS, PairQuery
from sparkred.pairs.planner import PairTask
from sparkred.pairs.scan import allocate_signature_buffer, get_filled_bits
from sparkred.pairs.signatures import BITS_PER_BYTE, PairCounts, SignatureCache, SignatureChunk
from sparkred.preprocessing.encoder import EncodedTable
from sparkred.preprocessing.shard import SpilledArrays

# The time to collect one pair: a constant, plus a term for each byte of its signature.
COLLECT_SECONDS_PER_PAIR = 5e-9
COLLECT_SECONDS_PER_BYTE = 5e-9
COLLECT_PAIRS_PER_ROW_THRESHOLD = 20  # Up to this many pairs per row are collected even if no scan has been timed.
ESTIMATE_SAFETY_FACTOR = 2  # Applied to a pair count that is not an upper bound.
MAX_TASK_SKEW = 8  # A task may collect this multiple of the average task's pairs.
TASK_MEMORY_FRACTION = 0.25  # The fraction of a task's memory for signatures that it will spill.
SPILL_HEADROOM_FACTOR = 2  # Spilled signatures are planned to fill at most half of the tasks' buffers.
MIN_TASK_CAPACITY = 1 << 12  # In pairs.
PAIR_INDEX_BITS = 64  # Two uint32 row indices.
ROW_INDEX_LIMIT = 1 << 32
MAX_COPIED_BYTES = 1 << 22


class CollectionEstimate(NamedTuple):
    """The expected size of a signature cache, and whether building it now is cheaper than another scan."""

    pair_count: int
    is_upper_bound: bool
    is_worthwhile: bool

    @property
    def padded_pair_count(self) -> int:
        """`pair_count` with a safety margin, unless it is an upper bound."""
        return self.pair_count if self.is_upper_bound else ESTIMATE_SAFETY_FACTOR * self.pair_count


class StoragePlan(NamedTuple):
    """Where the signatures will be stored, and the limits, in pairs, that apply."""

    spill_store: SpillStore | None  # None for the driver's memory.
    driver_capacity: int
    max_spilled_pairs_per_task: int


class CollectionPlan(NamedTuple):
    """The parameters of each collecting task."""

    task_capacity: int  # In pairs.
    with_row_pairs: bool
    spill_store: SpillStore | None


class _TaskSignatures(NamedTuple):
    chunks: list[SignatureChunk]
    indiscernible_counts: np.ndarray  # [pair type]


def _get_signature_bytes(table: EncodedTable) -> float:
    return len(table.layout.key_counts) / BITS_PER_BYTE


def estimate_from_previous_step(
    table: EncodedTable, previous_counts: PairCounts, added_attribute: int, scan_core_seconds: float
) -> CollectionEstimate:
    """Bound the discernible pairs that remain after `added_attribute`, from the `previous_counts` without it.

    Waiting one more round costs another scan of `scan_core_seconds`, and saves collecting the pairs that the next
    attribute discerns. That attribute is assumed to discern the same fraction as `added_attribute` did.
    """
    gain = int(previous_counts.gains[:, added_attribute].sum())
    undiscerned_count = int(previous_counts.undiscerned_counts.sum()) - gain
    other_gains_total = int(previous_counts.gains.sum()) - gain
    pair_count = min(undiscerned_count, other_gains_total)

    pairs_saved_by_waiting = pair_count * gain / max(gain + pair_count, 1)
    seconds_per_pair = COLLECT_SECONDS_PER_PAIR + COLLECT_SECONDS_PER_BYTE * _get_signature_bytes(table)
    is_worthwhile = pairs_saved_by_waiting * seconds_per_pair <= scan_core_seconds
    return CollectionEstimate(pair_count, is_upper_bound=True, is_worthwhile=is_worthwhile)


def estimate_from_selectivity(
    table: EncodedTable, total_pair_counts: np.ndarray, undiscerned_fraction: float
) -> CollectionEstimate:
    """Estimate the pairs to collect as `undiscerned_fraction` of `total_pair_counts`."""
    pair_count = int(total_pair_counts.sum() * undiscerned_fraction)
    is_worthwhile = pair_count <= COLLECT_PAIRS_PER_ROW_THRESHOLD * table.row_count
    return CollectionEstimate(pair_count, is_upper_bound=False, is_worthwhile=is_worthwhile)


def plan_storage(table: EncodedTable, estimate: CollectionEstimate, driver_capacity: int) -> StoragePlan | None:
    """Choose where to store the signatures of `estimate`, or return None if they fit nowhere.

    If they may exceed `driver_capacity` pairs and `table` itself is spilled, each task spills its own signatures.
    """
    pairs_per_task = int(table.engine.task_memory_bytes * TASK_MEMORY_FRACTION / _get_signature_bytes(table))
    spill_store = table.spill_store if estimate.padded_pair_count > driver_capacity else None
    capacity = pairs_per_task * table.shard_count // SPILL_HEADROOM_FACTOR if spill_store else driver_capacity
    if estimate.pair_count > capacity:
        return None
    return StoragePlan(spill_store, driver_capacity, pairs_per_task)


def plan_task_buffers(
    table: EncodedTable, estimate: CollectionEstimate, storage: StoragePlan, task_count: int, total_row_count: int
) -> CollectionPlan:
    """Size the buffer of each of `task_count` tasks, and decide whether it also stores the rows of each pair.

    `total_row_count` is the number of rows in all tables that are paired.
    """
    task_capacity = _compute_task_capacity(table, estimate, storage, task_count)
    with_row_pairs = total_row_count < ROW_INDEX_LIMIT and _should_store_row_pairs(table, estimate, storage, task_count)
    return CollectionPlan(task_capacity, with_row_pairs, storage.spill_store)


def _compute_task_capacity(
    table: EncodedTable, estimate: CollectionEstimate, storage: StoragePlan, task_count: int
) -> int:
    """Return the number of pairs at which a task overflows, which abandons the collection."""
    if estimate.is_upper_bound:
        task_capacity = estimate.pair_count
    else:
        # The estimate can be far too low, so limit the work that is lost in that case.
        total_capacity = max(MAX_TASK_SKEW * estimate.pair_count, COLLECT_PAIRS_PER_ROW_THRESHOLD * table.row_count)
        if not storage.spill_store:
            total_capacity = min(total_capacity, storage.driver_capacity)
        task_capacity = max(total_capacity // max(task_count, 1), MIN_TASK_CAPACITY)
    return min(task_capacity, storage.max_spilled_pairs_per_task) if storage.spill_store else task_capacity


def _should_store_row_pairs(
    table: EncodedTable, estimate: CollectionEstimate, storage: StoragePlan, task_count: int
) -> bool:
    """Return whether the row indices of the pairs fit in `storage`, and are worth writing.

    With them, the cache provides the witnesses of every attribute that is selected later, so pruning needs no scan for
    those. But among many pairs witnesses are frequent, and such a scan ends sooner than the indices would be written.
    """
    if storage.spill_store:
        capacity = storage.max_spilled_pairs_per_task * task_count // SPILL_HEADROOM_FACTOR
    else:
        capacity = storage.driver_capacity
    signature_bits = len(table.layout.key_counts)
    required_bits = estimate.padded_pair_count * (signature_bits + PAIR_INDEX_BITS)
    has_few_pairs = estimate.pair_count <= COLLECT_PAIRS_PER_ROW_THRESHOLD * table.row_count
    return has_few_pairs and required_bits <= capacity * signature_bits


def run_collection(
    engine: Engine, base_attributes: frozenset[int], query: PairQuery, tasks: Sequence[PairTask], plan: CollectionPlan
) -> SignatureCache | None:
    """Run `tasks` to collect the pairs that `base_attributes` do not discern. Return None if a task overflows."""
    results = engine.map_tasks(partial(_collect_task_signatures, query, plan), tasks, "Collecting pairs")
    chunks_by_task = []
    indiscernible_counts = np.zeros(len(PAIR_TYPES), np.int64)
    for result in results:
        if result is None:
            return None
        indiscernible_counts += result.indiscernible_counts
        if result.chunks:
            chunks_by_task.append(result.chunks)
    return SignatureCache(base_attributes, chunks_by_task, indiscernible_counts, plan.with_row_pairs)


def _store_array(array: np.ndarray, spill_store: SpillStore | None) -> np.ndarray | SpilledArrays:
    """Spill `array` if there is a `spill_store`. Otherwise copy it if it is small, to release its larger buffer."""
    if spill_store:
        return SpilledArrays.spill_arrays(spill_store, [array])
    return array.copy() if array.nbytes < MAX_COPIED_BYTES else array


def _collect_task_signatures(query: PairQuery, plan: CollectionPlan, task: PairTask) -> _TaskSignatures | None:
    """Collect the signatures of the undiscerned pairs of `task`. Return None if they exceed `plan.task_capacity`."""
    chunks = []
    indiscernible_counts = np.zeros(len(PAIR_TYPES), np.int64)
    # Scans with a negative weight cancel duplicate pairs. They have a capacity of their own, and need no row indices.
    capacity_by_sign = {1: plan.task_capacity, -1: plan.task_capacity}
    for pair_type, weight, block_scan in task.iter_scans(query, exact_counts=True):
        sign = 1 if weight > 0 else -1
        capacity = min(capacity_by_sign[sign], block_scan.blocks.pair_count)
        signatures = allocate_signature_buffer(capacity, len(query.key_counts), plan.with_row_pairs and weight > 0)
        if not block_scan.collect_signatures(signatures):
            return None
        bits = get_filled_bits(signatures)
        capacity_by_sign[sign] -= WORD_BITS * (len(bits) - 1)  # The last word may be almost empty.
        indiscernible_counts[pair_type] += weight * signatures.counters[SKIPPED_COUNTER]
        if not len(bits):
            continue

        row_pairs = signatures.row_pairs[: signatures.counters[COLLECTED_COUNTER]]
        if len(row_pairs) and not task.uses_table_indices:
            row_pairs[:] = task.to_table_indices(row_pairs)
        stored_bits = _store_array(bits, plan.spill_store)
        stored_row_pairs = _store_array(row_pairs, plan.spill_store) if len(row_pairs) else None
        chunks.append(SignatureChunk(pair_type, stored_bits, weight, stored_row_pairs))
    return _TaskSignatures(chunks, indiscernible_counts)
