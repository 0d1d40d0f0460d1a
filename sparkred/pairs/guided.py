"""Answer a search's queries from proofs that need no pass over all pairs, and count pairs only if there is none.

A sampled pair that only one selected attribute discerns is a witness in the whole table too. And a set is a full cover
if each other attribute is dominated by one of its members (`dominance`). If that proves the whole reduct, only the
number of indiscernible pairs is unknown, and is estimated.
"""

from collections.abc import Collection, Sequence

import numpy as np

from sparkred.pairs.counter import ExactPairCounter
from sparkred.pairs.dominance import DominanceClaim, verify_dominance
from sparkred.pairs.sampling import SampledPairCounter
from sparkred.pairs.signatures import PairCounts
from sparkred.pairs.witnesses import WitnessPairs


class GuidedPairCounter:
    """An `ExactPairCounter` that uses `table_counter` only for the queries that `sample` does not help to prove.

    Gains and witnesses are always exact. The number of indiscernible pairs is an estimate until `table_counter` has
    had to count the pairs of some set.
    """

    def __init__(self, table_counter: ExactPairCounter, sample: SampledPairCounter | None) -> None:
        self._table_counter = table_counter
        self._sample = sample
        self.attributes = table_counter.attributes
        self.total_pair_counts = table_counter.total_pair_counts
        self._full_covers: list[frozenset[int]] = []
        self._estimated_indiscernible_counts: np.ndarray | None = None
        self._has_counted_table = False
        self._sampled_witnesses = WitnessPairs.create_empty(len(self.attributes))
        self._sets_searched_in_sample: set[frozenset[int]] = set()

    @property
    def has_estimated_counts(self) -> bool:
        """Whether the numbers of indiscernible and undiscerned pairs are estimates."""
        if self._has_counted_table:
            return self._table_counter.has_estimated_counts
        return self._estimated_indiscernible_counts is not None

    def record_full_cover(self, selected_attributes: Collection[int], estimated_counts: np.ndarray) -> None:
        """Record that `selected_attributes` are a proven full cover, which leaves about `estimated_counts` pairs."""
        self._full_covers.append(frozenset(selected_attributes))
        self._estimated_indiscernible_counts = estimated_counts

    def count_indiscernible(self) -> np.ndarray:
        """Return the number of pairs of each type that no attribute discerns."""
        if self._estimated_indiscernible_counts is None or self._has_counted_table:
            return self._table_counter.count_indiscernible()
        return self._estimated_indiscernible_counts

    def count_undiscerned(self, selected_attributes: Collection[int]) -> np.ndarray:
        """Return the number of pairs of each type that none of `selected_attributes` discerns."""
        return self.compute_pair_counts(selected_attributes).undiscerned_counts

    def compute_pair_counts(self, selected_attributes: Collection[int]) -> PairCounts:
        """Count the pairs that `selected_attributes` do not discern, and the gain of every other attribute."""
        selected_set = frozenset(selected_attributes)
        if self._is_known_full_cover(selected_set) or self._try_prove_full_cover(selected_set):
            no_gains = np.zeros((len(self.total_pair_counts), len(self.attributes)), np.int64)
            return PairCounts(self.count_indiscernible(), no_gains)
        self._has_counted_table = True
        counts = self._table_counter.compute_pair_counts(selected_set)
        if not counts.gains.any():
            self._full_covers.append(selected_set)
        return counts

    def find_witnesses(self, attribute: int, selected_attributes: Sequence[int], allow_scan: bool = True) -> np.ndarray:
        """Find some pairs that only `attribute` of `selected_attributes` discerns. See `PairCounter.find_witnesses`."""
        row_pairs = np.concatenate(
            [
                self._table_counter.find_witnesses(attribute, selected_attributes, allow_scan=False),
                self._find_sampled_witnesses(attribute, selected_attributes),
            ]
        )
        remaining_set = frozenset(selected_attributes) - {attribute}
        if len(row_pairs) or not allow_scan or self._is_known_full_cover(remaining_set):
            return row_pairs
        if not self._try_prove_dominance([attribute], remaining_set):
            row_pairs = self._table_counter.find_witnesses(attribute, selected_attributes)
        if not len(row_pairs) and self._is_known_full_cover(remaining_set | {attribute}):
            self._full_covers.append(remaining_set)
        return row_pairs

    def _is_known_full_cover(self, selected_set: frozenset[int]) -> bool:
        return any(full_cover <= selected_set for full_cover in self._full_covers)

    def _find_sampled_witnesses(self, attribute: int, selected_attributes: Sequence[int]) -> np.ndarray:
        """Return the witnesses of `attribute` in the sample, which is searched at most once for each set."""
        row_pairs = self._sampled_witnesses.select_for_attribute(attribute, selected_attributes)
        selected_set = frozenset(selected_attributes)
        if len(row_pairs) or self._sample is None or selected_set in self._sets_searched_in_sample:
            return row_pairs
        self._sets_searched_in_sample.add(selected_set)
        self._sampled_witnesses += self._sample.find_witnesses(selected_attributes)
        return self._sampled_witnesses.select_for_attribute(attribute, selected_attributes)

    def _try_prove_full_cover(self, selected_set: frozenset[int]) -> bool:
        """Return whether `selected_set` dominates every other attribute, and if so, record it as a full cover."""
        if self._sample is None or self._has_counted_table:
            return False
        # Without a discernible pair in the sample, the estimate would claim that the table has none.
        if not (self._sample.total_pair_counts - self._sample.count_indiscernible()).any():
            return False
        other_attributes = [attribute for attribute in self.attributes if attribute not in selected_set]
        if not self._try_prove_dominance(other_attributes, selected_set):
            return False
        self.record_full_cover(selected_set, self._sample.estimate_indiscernible())
        return True

    def _try_prove_dominance(self, attributes: Sequence[int], dominators: Collection[int]) -> bool:
        """Return whether the sample suggests one of `dominators` for each of `attributes`, and a sort confirms all."""
        if self._sample is None or not self.total_pair_counts.any():
            return False
        claims = []
        for attribute in attributes:
            dominator = self._sample.find_dominator(attribute, dominators)
            if dominator is None:
                return False
            claims.append(DominanceClaim(attribute, dominator))
        return verify_dominance(self._sample.table, claims, self._sample.example_rows)
