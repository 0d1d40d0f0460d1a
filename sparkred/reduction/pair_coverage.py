"""The criterion of WIDAR and semi-d: discern the pairs of rows that the full attribute set discerns.

There are two pair types: labeled (two rows with different labels) and unlabeled (two rows without a label). Arrays of
pair counts have one element for each type. A pair is discernible if any attribute discerns it, and a set of
attributes misses a discernible pair that it does not discern.
"""

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import override

import numpy as np

from sparkred.pairs.blocks import PAIR_TYPES
from sparkred.pairs.counter import ExactPairCounter
from sparkred.pairs.sampling import PoolPairCounter, SampledPairCounter
from sparkred.reduction.greedy import GreedyStep, ReductCriterion, exclude_attribute
from sparkred.results.reduce import CONFIDENCE_LEVEL

BISECTION_STEP_COUNT = 60
MAX_PROBABILITY = 1 - 1e-15  # the divergence is infinite at 1


def _compute_bernoulli_kl_divergence(observed_fraction: float, true_fraction: float) -> float:
    outcomes = ((observed_fraction, true_fraction), (1 - observed_fraction, 1 - true_fraction))
    return sum(observed * math.log(observed / expected) for observed, expected in outcomes if observed)


def compute_missed_fraction_bound(
    missed_count: int, sample_size: int, selected_count: int, attribute_count: int
) -> float:
    """Return an upper confidence bound on the fraction of all pairs that an attribute set misses.

    The set was selected on the same sample, so a union bound makes the Chernoff bound hold for all sets at once. The
    error probability is divided between the two pair types, then among the set sizes k in fractions of
    1 / ((k + 1)(k + 2)), then among the sets of each size.

    Args:
        missed_count: The number of sampled pairs that the set misses.
        sample_size: The number of independently sampled discernible pairs.
        selected_count: The number of attributes in the set.
        attribute_count: The number of attributes in the table.
    """
    if missed_count >= sample_size:
        return 1.0
    subset_count = math.comb(attribute_count, selected_count)
    union_bound_factor = len(PAIR_TYPES) * (selected_count + 1) * (selected_count + 2) * subset_count
    max_divergence = (math.log(union_bound_factor) - math.log(1 - CONFIDENCE_LEVEL)) / sample_size
    observed_fraction = missed_count / sample_size
    low = observed_fraction
    high = MAX_PROBABILITY
    for _ in range(BISECTION_STEP_COUNT):
        middle = (low + high) / 2
        if _compute_bernoulli_kl_divergence(observed_fraction, middle) < max_divergence:
            low = middle
        else:
            high = middle
    return high


def find_weighted_argmax(weights: Sequence[Fraction], count_arrays: Sequence[np.ndarray]) -> int:
    """Return the first index at which the sum of `count_arrays`, each multiplied by its weight, is largest.

    The sums are Python integers over a common denominator, so that neither rounding nor overflow decides a tie.
    """
    denominator = math.lcm(*(weight.denominator for weight in weights))
    weighted_sums = sum(
        int(weight * denominator) * counts.astype(object) for weight, counts in zip(weights, count_arrays, strict=True)
    )
    return int(np.argmax(weighted_sums))


class PairCoverage(ReductCriterion):
    """Requires that at least the fraction `min_coverage` of the discernible pairs of each type be discerned.

    At coverage 1 this is the condition of algorithm 1 in [W].

    Args:
        counter: The source of the pair counts.
        min_coverage: The required fraction.
        normalize_gains: If false, an attribute's score is the number of additional pairs that it discerns ([W],
            definition 7). If true, that number is divided by the discernible pairs of each type, as in semi-d.
    """

    is_estimate = False

    def __init__(
        self, counter: ExactPairCounter | SampledPairCounter, min_coverage: Fraction, normalize_gains: bool
    ) -> None:
        self.counter = counter
        self.min_coverage = min_coverage
        self._normalize_gains = normalize_gains

    @property
    def has_estimated_counts(self) -> bool:
        """Whether the number of discernible pairs is an estimate, which it can be although the coverage is proven."""
        return self.is_estimate

    def count_discernible(self) -> np.ndarray:
        """Count the pairs of each type that at least one attribute of the table discerns."""
        return np.asarray(self.counter.total_pair_counts - self.counter.count_indiscernible())

    def count_missed_pairs(self, selected: Sequence[int]) -> np.ndarray:
        """Count the discernible pairs of each type that the `selected` attributes do not discern."""
        return np.asarray(self.counter.count_undiscerned(selected) - self.counter.count_indiscernible())

    def get_scale_factor(self, pair_type: int) -> Fraction:
        """Return how many of the table's pairs of `pair_type` one counted pair represents."""
        return Fraction(1)

    def scale_to_population(self, pair_counts: np.ndarray) -> list[int]:
        """Extrapolate `pair_counts` from the counted pairs to the whole table. Exact counts do not change."""
        return [round(int(pair_counts[pair_type]) * self.get_scale_factor(pair_type)) for pair_type in PAIR_TYPES]

    def count_lacking_pairs(self, selected: Sequence[int]) -> np.ndarray:
        """Count the additional pairs of each type that the `selected` attributes need to reach `min_coverage`."""
        allowed_counts = [math.floor(count * (1 - self.min_coverage)) for count in self.count_discernible().tolist()]
        return np.maximum(self.count_missed_pairs(selected) - allowed_counts, 0)

    def find_uncovered_pair_types(self, selected: Sequence[int]) -> list[int]:
        """Return the pair types for which the `selected` attributes do not reach `min_coverage`."""
        return list(np.flatnonzero(self.count_lacking_pairs(selected)).tolist())

    @override
    def compute_progress(self, selected: Sequence[int]) -> np.ndarray:
        gains = self.counter.compute_pair_counts(selected).gains
        lacking_counts = self.count_lacking_pairs(selected)[:, None]
        fractions = np.minimum(gains, lacking_counts) / np.maximum(lacking_counts, 1)
        return np.asarray(fractions.sum(axis=0) / max(np.count_nonzero(lacking_counts), 1))

    @override
    def is_satisfied(self, selected: Sequence[int]) -> bool:
        # The next step needs the gains, and one pass computes and caches both them and the undiscerned counts.
        self.counter.compute_pair_counts(selected)
        return not self.find_uncovered_pair_types(selected)

    @override
    def find_best_step(self, selected: Sequence[int]) -> GreedyStep | None:
        counts = self.counter.compute_pair_counts(selected)
        uncovered_types = self.find_uncovered_pair_types(selected)
        scored_types = [pair_type for pair_type in uncovered_types if counts.gains[pair_type].any()]
        if not scored_types:
            return None
        weights = [self._compute_gain_weight(pair_type) for pair_type in scored_types]
        best_attribute = find_weighted_argmax(weights, [counts.gains[pair_type] for pair_type in scored_types])
        best_gains = counts.gains[:, best_attribute]
        scaled_gains = self.scale_to_population(best_gains)
        total_gain = sum(scaled_gains[pair_type] for pair_type in scored_types)
        discerned_counts = self.counter.total_pair_counts - counts.undiscerned_counts + best_gains
        return GreedyStep(
            best_attribute, total_gain, self.scale_to_population(discerned_counts), is_estimate=self.is_estimate
        )

    def _compute_gain_weight(self, pair_type: int) -> Fraction:
        """Return what one counted pair of `pair_type` contributes to the score of an attribute that discerns it."""
        if self._normalize_gains:
            return Fraction(1, int(self.count_discernible()[pair_type]))
        return self.get_scale_factor(pair_type)

    @override
    def is_redundant(self, attribute: int, selected: Sequence[int]) -> bool:
        return not self.find_uncovered_pair_types(exclude_attribute(attribute, selected))


class ExactPairCoverage(PairCoverage):
    """Pair coverage based on exact counts.

    At coverage 1, an attribute is necessary if and only if it has a witness: a pair that no other selected attribute
    discerns.
    """

    counter: ExactPairCounter

    @property
    @override
    def has_estimated_counts(self) -> bool:
        return self.counter.has_estimated_counts

    @override
    def count_lacking_pairs(self, selected: Sequence[int]) -> np.ndarray:
        if self.min_coverage == 1:
            # The largest gain is a lower bound that is 0 only if no pair is missed. It avoids counting the
            # discernible pairs.
            return np.asarray(self.counter.compute_pair_counts(selected).gains.max(axis=1))
        return super().count_lacking_pairs(selected)

    @override
    def is_redundant(self, attribute: int, selected: Sequence[int]) -> bool:
        if self.min_coverage == 1:
            return len(self.counter.find_witnesses(attribute, selected)) == 0
        return super().is_redundant(attribute, selected)


class SampledPairCoverage(PairCoverage):
    """Pair coverage based on a sample: satisfied when a lower confidence bound reaches `min_coverage`.

    A sample can therefore never prove coverage 1.
    """

    counter: SampledPairCounter | PoolPairCounter
    is_estimate = True
    is_monotone = False  # the confidence interval is slightly wider for a larger set

    @override
    def get_scale_factor(self, pair_type: int) -> Fraction:
        population_count = int(self.counter.population_pair_counts[pair_type])
        sampled_count = int(self.counter.total_pair_counts[pair_type])
        return Fraction(population_count, max(1, sampled_count))

    def compute_coverage_lower_bounds(self, selected: Sequence[int]) -> list[float]:
        """Return a lower confidence bound on the coverage of `selected` for each pair type; 1 if it has no pairs."""
        missed_counts = self.count_missed_pairs(selected).tolist()
        sample_sizes = self.count_discernible().tolist()
        attribute_count = len(self.counter.attributes)
        lower_bounds: list[float] = []
        for pair_type in PAIR_TYPES:
            if self.counter.population_pair_counts[pair_type]:
                max_missed_fraction = compute_missed_fraction_bound(
                    missed_counts[pair_type], sample_sizes[pair_type], len(selected), attribute_count
                )
                lower_bounds.append(1 - max_missed_fraction)
            else:
                lower_bounds.append(1)
        return lower_bounds

    @override
    def count_lacking_pairs(self, selected: Sequence[int]) -> np.ndarray:
        shortfalls = [
            max(self.min_coverage - Fraction(bound), 0) for bound in self.compute_coverage_lower_bounds(selected)
        ]
        sample_sizes = np.maximum(self.count_discernible(), 1).tolist()
        return np.array([math.ceil(shortfall * size) for shortfall, size in zip(shortfalls, sample_sizes, strict=True)])
