"""Criteria on the positive region: variable-precision reduction, and the semi-p baseline.

[N] is Wang, Zeng, Qian and Yang (2017), and [W] is Cheng, Qian, Wang and Hu (2020). See docs/concepts.md.
"""

from collections.abc import Sequence
from fractions import Fraction
from typing import override

import numpy as np

from sparkred.pairs.blocks import UNLABELED_PAIRS
from sparkred.pairs.neighbors import PositiveRegionCounter
from sparkred.reduction.greedy import GreedyStep, ReductCriterion, exclude_attribute
from sparkred.reduction.pair_coverage import ExactPairCoverage, find_weighted_argmax


class PositiveRegionCriterion(ReductCriterion):
    """Requires a positive region at least as large as under all attributes ([N], definition 7).

    The positive region is the union of the classes' lower approximations ([N], definitions 4 and 5): the rows whose
    neighbors belong to one class, except for a fraction of at most `counter.precision`.
    """

    def __init__(self, counter: PositiveRegionCounter) -> None:
        self.counter = counter
        self.is_monotone = counter.precision == 0  # theorem 1 of [N] does not hold for a positive precision

    def compute_target_size(self) -> int:
        """Return the number of rows in the positive region under all attributes."""
        return self.compute_region_size(self.counter.attributes)

    def compute_region_size(self, selected: Sequence[int]) -> int:
        """Return the number of rows in the positive region under the `selected` attributes."""
        return int(self.counter.compute_region(selected).positive_count)

    def count_missed_pairs(self, selected: Sequence[int]) -> int:
        """Count the pairs with different labels that are neighbors under `selected`, but not under all attributes."""
        conflict_count = self.counter.compute_region(selected).conflict_count
        unavoidable_count = self.counter.compute_region(self.counter.attributes).conflict_count
        return int(conflict_count - unavoidable_count) // 2  # both rows of a pair count it

    def list_candidates(self, selected: Sequence[int]) -> list[int]:
        """Return the attributes that are not in `selected`, in ascending order."""
        return sorted(set(self.counter.attributes) - set(selected))

    @override
    def is_satisfied(self, selected: Sequence[int]) -> bool:
        return len(selected) > 0 and self.compute_region_size(selected) >= self.compute_target_size()

    @override
    def find_best_step(self, selected: Sequence[int]) -> GreedyStep | None:
        candidates = self.list_candidates(selected)
        if not candidates:
            return None
        regions = self.counter.compute_candidate_regions(selected, candidates)
        # The largest region wins, and the fewest conflicts break a tie.
        best_index = np.lexsort((regions.conflict_count, -regions.positive_count))[0]
        return GreedyStep(candidates[best_index], positive_row_count=int(regions.positive_count[best_index]))

    @override
    def compute_progress(self, selected: Sequence[int]) -> np.ndarray:
        candidates = self.list_candidates(selected)
        regions = self.counter.compute_candidate_regions(selected, candidates)
        current = self.counter.compute_region(selected)
        lacking_row_count = max(self.compute_target_size() - current.positive_count, 1)
        row_fractions = np.clip((regions.positive_count - current.positive_count) / lacking_row_count, 0, 1)
        # An attribute may remove conflicts without completing a row. Adding 1 makes every candidate eligible.
        conflict_fractions = 1 - regions.conflict_count / (current.conflict_count + 1)
        progress = np.zeros(len(self.counter.attributes))
        progress[candidates] = (row_fractions + conflict_fractions) / 2
        return progress

    @override
    def is_redundant(self, attribute: int, selected: Sequence[int]) -> bool:
        remaining_attributes = exclude_attribute(attribute, selected)
        later_attributes = selected[selected.index(attribute) + 1 :]
        if later_attributes and not self.counter.has_cached_region(remaining_attributes):
            # Pruning tests the next attribute after this one, and one pass caches the regions for both tests.
            next_attribute = later_attributes[0]
            shared_attributes = exclude_attribute(next_attribute, remaining_attributes)
            self.counter.compute_candidate_regions(shared_attributes, [attribute, next_attribute])
        return self.is_satisfied(remaining_attributes)


class SemiPCriterion(ReductCriterion):
    """Requires both the positive region and the discernible unlabeled pairs to be preserved ([W], Semi_P).

    An attribute's score is the sum of the two preserved fractions. A fraction that has reached 1 no longer counts.
    """

    def __init__(self, region_criterion: PositiveRegionCriterion, pair_coverage: ExactPairCoverage) -> None:
        self.region_criterion = region_criterion
        self.pair_coverage = pair_coverage

    def _is_region_preserved(self, selected: Sequence[int]) -> bool:
        return self.region_criterion.compute_region_size(selected) >= self.region_criterion.compute_target_size()

    @override
    def is_satisfied(self, selected: Sequence[int]) -> bool:
        return self.pair_coverage.is_satisfied(selected) and self._is_region_preserved(selected)

    @override
    def find_best_step(self, selected: Sequence[int]) -> GreedyStep:
        candidates = self.region_criterion.list_candidates(selected)
        pair_counter = self.pair_coverage.counter
        counts = pair_counter.compute_pair_counts(selected)
        gains = counts.gains[UNLABELED_PAIRS, candidates]
        target_size = self.region_criterion.compute_target_size()

        weights = []
        score_terms = []
        if self._is_region_preserved(selected):
            region_sizes = np.full(len(candidates), target_size)
        else:
            region_sizes = self.region_criterion.counter.compute_candidate_regions(selected, candidates).positive_count
            weights.append(Fraction(1, target_size))
            score_terms.append(region_sizes)
        if gains.any():
            weights.append(Fraction(1, int(self.pair_coverage.count_discernible()[UNLABELED_PAIRS])))
            score_terms.append(gains)

        best_index = find_weighted_argmax(weights, score_terms)
        best_attribute = candidates[best_index]
        discerned_counts = pair_counter.total_pair_counts - counts.undiscerned_counts + counts.gains[:, best_attribute]
        return GreedyStep(
            best_attribute, int(gains[best_index]), discerned_counts.tolist(), int(region_sizes[best_index])
        )

    @override
    def compute_progress(self, selected: Sequence[int]) -> np.ndarray:
        criterion = self.pair_coverage if self._is_region_preserved(selected) else self.region_criterion
        return criterion.compute_progress(selected)

    @override
    def is_redundant(self, attribute: int, selected: Sequence[int]) -> bool:
        if not self.pair_coverage.is_redundant(attribute, selected):
            return False
        return self._is_region_preserved(exclude_attribute(attribute, selected))
