"""The memory budget for all data that a run caches in the driver."""

import threading
import weakref

# The largest fraction of the budget that one allocation of each category may use.
RAW_ROWS_FRACTION = 0.25
SHARDS_FRACTION = 0.45
NEIGHBOR_COUNTS_FRACTION = 0.25
SIGNATURE_CACHE_FRACTION = 0.125
SAMPLED_ROWS_FRACTION = 0.125
FETCHED_ROWS_FRACTION = 0.25
TASK_RESULTS_FRACTION = 0.125  # for the results of all tasks of one job

MAX_RESERVED_FRACTION = 0.85  # of all allocations together; the rest is for reading and for the kernels
PROCESS_OVERHEAD_BYTES = 350 << 20  # used by the imported libraries, outside the budget
MIN_TASK_MEMORY_BYTES = 64 << 20  # enough to parse a chunk of text, or to process a partition of the smallest size


class MemoryBudget:
    """Tracks how much data is cached. Callers spill, reread or recompute the data that does not fit."""

    def __init__(self, total_bytes: int) -> None:
        self.total_bytes = total_bytes
        self._reserved_bytes = 0
        self._lock = threading.RLock()

    def get_available_bytes(self, memory_fraction: float) -> int:
        """Return the size of the largest new allocation that may use up to `memory_fraction` of the budget."""
        unreserved_bytes = MAX_RESERVED_FRACTION * self.total_bytes - self._reserved_bytes
        return max(0, int(min(memory_fraction * self.total_bytes, unreserved_bytes)))

    def reserve_bytes(self, owner: object, size_bytes: int) -> None:
        """Count `size_bytes` as used until `owner` is garbage-collected."""
        self._adjust_reserved_bytes(size_bytes)
        weakref.finalize(owner, self._adjust_reserved_bytes, -size_bytes)

    def _adjust_reserved_bytes(self, delta_bytes: int) -> None:
        with self._lock:
            self._reserved_bytes += delta_bytes
