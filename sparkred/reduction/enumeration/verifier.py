"""Check candidate sets of attributes against a table, and collect the signatures of the pairs that they miss."""

import time

import numpy as np

from sparkred.pairs.minimal_signatures import (
    MinimalSignatureFinder,
    build_attribute_bitset,
    find_supersets,
    minimize_signatures,
    unpack_bitsets,
)
from sparkred.reduction.enumeration.hitting_sets import SearchBudget

MAX_SETS_PER_JOB = 256
JOB_GROWTH_DIVISOR = 8  # Jobs grow this slowly, because each refutes candidates that the next need not scan for.
MAX_SAMPLED_CANDIDATES = 1024
FRACTION_GROWTH_FACTOR = 1.1  # after a complete scan
FRACTION_DIVISOR = 8  # after an incomplete scan
MINIMIZE_GROWTH_FACTOR = 1.25  # Minimizing after every scan would take quadratic time.
STEPS_PER_SCAN = 1 << 21


class CandidateVerifier:
    """Decides which hitting sets of the known `signatures` cover a table, with far fewer scans than candidates.

    A scan of a set of attributes is complete if it collects every pair that the set misses. The known signatures then
    decide every superset of it. So each scan is of a set that many candidates contain.

    Attributes:
        signatures: The known signatures that `base_attributes` miss, roughly smallest first.
    """

    def __init__(self, finder: MinimalSignatureFinder, base_attributes: list[int], budget: SearchBudget) -> None:
        self._finder = finder
        self._budget = budget
        self._max_fraction = finder.max_undiscerned_fraction
        self._scan_count = 0
        self.signatures = build_attribute_bitset([], len(finder.attributes))[None][:0]
        self._complete_sets = self.signatures
        self._minimized_count = 0
        self._scan_sets([base_attributes])
        self._minimize_if_grown()

    def verify_candidates(self, candidates: np.ndarray) -> np.ndarray:
        """Return whether each bitset of `candidates` is proven before the deadline to cover the table.

        Each candidate must hit all known `signatures`.
        """
        is_cover = find_supersets(candidates, self._complete_sets)
        pending_indices = np.flatnonzero(~is_cover)
        job_seconds = 0.0
        while len(pending_indices) and not self._budget.is_past_deadline():
            start_time = time.monotonic()
            job_scale = 1 + self._scan_count // JOB_GROWTH_DIVISOR
            set_count = min(job_scale * self._finder.sets_per_job, MAX_SETS_PER_JOB)
            if start_time + 2 * job_seconds > self._budget.deadline:  # A job cannot be interrupted.
                set_count = 1
            pending_candidates = candidates.take(pending_indices, axis=0)
            new_signatures, complete_sets = self._scan_sets(self._choose_sets(pending_candidates, set_count))
            is_refuted = find_supersets(~pending_candidates, new_signatures)  # Its complement contains a signature.
            is_decided = is_refuted | find_supersets(pending_candidates, complete_sets)
            is_cover[pending_indices] = is_decided & ~is_refuted
            pending_indices = pending_indices[~is_decided]
            job_seconds = time.monotonic() - start_time
        self._minimize_if_grown()
        return is_cover

    def _minimize_if_grown(self) -> None:
        if len(self.signatures) > MINIMIZE_GROWTH_FACTOR * self._minimized_count:
            self.signatures = minimize_signatures(self.signatures, len(self.signatures)).signatures
            self._minimized_count = len(self.signatures)

    def _scan_sets(self, attribute_sets: list[list[int]]) -> tuple[np.ndarray, np.ndarray]:
        """Scan `attribute_sets` in one job. Record and return the new signatures, and the sets with complete scans."""
        scans = self._finder.find_minimal_signatures(attribute_sets, self.signatures)
        bitsets = np.array([build_attribute_bitset(subset, len(self._finder.attributes)) for subset in attribute_sets])
        complete_sets = bitsets[[scan.is_complete for scan in scans]]
        new_signatures = np.concatenate([scan.signatures for scan in scans])
        self._scan_count += len(scans)
        self._budget.step_count += STEPS_PER_SCAN * len(scans)
        self.signatures = np.concatenate([self.signatures, new_signatures])
        self._complete_sets = np.concatenate([self._complete_sets, complete_sets])
        for attributes, scan in zip(attribute_sets, scans, strict=True):
            # The estimated fraction assumes independent attributes, so the limit adapts to how the scans turn out.
            if scan.is_complete:
                fraction = min(self._max_fraction * FRACTION_GROWTH_FACTOR, self._finder.max_undiscerned_fraction)
            else:
                fraction = min(self._max_fraction, self._finder.selectivity[attributes].prod() / FRACTION_DIVISOR)
            self._max_fraction = fraction
        return new_signatures, complete_sets

    def _choose_sets(self, candidates: np.ndarray, set_count: int) -> list[list[int]]:
        """Choose up to `set_count` sets to scan, each contained in many `candidates` that contain no earlier one."""
        attribute_sets: list[list[int]] = []
        attribute_count = len(self._finder.attributes)
        while len(candidates) and len(attribute_sets) < set_count:
            sample = candidates[:: 1 + len(candidates) // MAX_SAMPLED_CANDIDATES]
            attributes = self._find_frequent_set(unpack_bitsets(sample, attribute_count))
            attribute_sets.append(attributes)
            is_superset = find_supersets(candidates, build_attribute_bitset(attributes, attribute_count)[None])
            candidates = candidates.compress(~is_superset, axis=0)
        return attribute_sets

    def _find_frequent_set(self, membership: np.ndarray) -> list[int]:
        """Return the intersection of many rows of the bool [candidate, attribute] `membership` that misses few pairs.

        Each step requires the attribute that loses the fewest candidates for the pairs that it discerns.
        """
        selectivity = self._finder.selectivity
        while True:
            frequencies = membership.mean(axis=0)
            is_common = frequencies == 1
            options = np.flatnonzero((frequencies > 0) & ~is_common)
            if not len(options) or selectivity[is_common].prod() < self._max_fraction:
                return list(np.flatnonzero(is_common).tolist())
            best_attribute = options[np.argmax(np.log(selectivity[options]) / np.log(frequencies[options]))]
            membership = membership.compress(membership[:, best_attribute], axis=0)
